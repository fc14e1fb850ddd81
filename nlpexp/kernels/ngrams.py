"""Counting, smoothing and looking up n-grams. `nlpexp.tasks.ngrams.data.Trie` has the layout.

The n-grams that extend a context are contiguous and sorted by their last word, from
`starts[context]` up to `starts[context + 1]`. Callers allocate the outputs: NumPy gives large
arrays huge pages, and the kernels compile faster.
"""

import math
from typing import Any

import numpy as np

from nlpexp.kernels.compiling import inlined, kernel, light_kernel
from nlpexp.kernels.prefetching import prefetch

NONE = -1  # the index of an n-gram that does not exist
PREFETCH_DISTANCE = 16  # in positions; these loops are bound by memory latency
SEARCH_STEPS = 3  # of each binary search, before the finished searches are removed


@kernel
def accumulate_histogram(values: Any, totals: Any) -> None:
    """Count the `values` below `len(totals)`. np.bincount would first copy them to 64 bits."""
    for i in range(len(values)):
        if values[i] < len(totals):
            totals[values[i]] += 1


@kernel
def sort_positions(ids: Any, offsets: Any, positions: Any) -> None:
    """Counting sort of `positions` by word. `offsets` moves from each word's start to its end."""
    for position in range(len(ids)):
        positions[offsets[ids[position]]] = position
        offsets[ids[position]] += 1


@kernel
def assign_ngram_indices(
    positions: Any, ends: Any, contexts: Any, seen: Any, starts: Any, ngrams: Any
) -> None:
    """Fill `ngrams` with the index of each position's (context, word) pair, and fill `starts`.

    `positions` is sorted by word, so a pair's rank in its context is the number of distinct words
    seen there so far. `seen` [contexts, 2] holds that number, and 1 + the last word.
    """
    first, last = 0, len(positions) - 1
    context_rows, ngram_rows = contexts[:, None], ngrams[:, None]
    for word in range(len(ends)):
        for i in range(first, ends[word]):
            near = positions[min(i + PREFETCH_DISTANCE, last)]
            prefetch(context_rows, positions[min(i + 2 * PREFETCH_DISTANCE, last)], 0)
            prefetch(ngram_rows, near, 0)
            prefetch(seen, max(0, contexts[near]), 0)
            context = contexts[positions[i]]
            if context != NONE:
                seen[context, 0] += seen[context, 1] != word + 1
                seen[context, 1] = word + 1
                ngrams[positions[i]] = seen[context, 0] - 1
        first = ends[word]
    for index in range(len(seen)):
        starts[index + 1] = starts[index] + seen[index, 0]
    for position in range(len(contexts)):
        if contexts[position] != NONE:
            ngrams[position] += starts[contexts[position]]


@kernel
def fill_ngram_table(ids: Any, ngrams: Any, suffixes: Any, table: Any) -> None:
    """Fill `table` [n-grams, 3] with each n-gram's last word, count and suffix index."""
    for position in range(len(ids)):
        prefetch(table, max(0, ngrams[min(position + PREFETCH_DISTANCE, len(ids) - 1)]), 0)
        ngram = ngrams[position]
        if ngram != NONE:
            table[ngram, 0] = ids[position]
            table[ngram, 1] += 1
            table[ngram, 2] = suffixes[position]


@kernel
def smooth_counts(
    starts: Any,
    counts: Any,
    discounts: Any,
    prior: float,
    interpolates: bool,
    vocabulary_size: int,
    p: Any,
    log_weights: Any,
) -> None:
    """Replace each n-gram's lower-order probability in `p` by its own, and fill `log_weights`.

    A context reserves the mass of its discounts and of `prior` pseudo-counts. The lower order
    distributes it: over all words if `interpolates`, or else over those unseen in this context.
    """
    for context in range(len(starts) - 1):
        first, end = starts[context], starts[context + 1]
        total, reserved, unseen_mass = 0, prior, 1.0
        for ngram in range(first, end):
            total += counts[ngram]
            reserved += discounts[min(counts[ngram], 3)]
            unseen_mass -= p[ngram]
        if total:
            weight = reserved / (total + prior)
            is_interpolated = interpolates or end - first == vocabulary_size
            for ngram in range(first, end):
                discounted = counts[ngram] - discounts[min(counts[ngram], 3)]
                p[ngram] = discounted / (total + prior) + is_interpolated * weight * p[ngram]
            log_weights[context] = math.log(weight if is_interpolated else weight / unseen_mass)


@inlined
def _halve_range(words: Any, first: int, size: int, word: int) -> tuple[Any, int]:
    """Take one branchless step of a binary search for `word`. A range of size 1 is unchanged."""
    half = size >> 1
    return first + (half & -np.int32(words[np.uint32(first + half)] <= word)), size - half


@inlined
def _has_child(trie: Any, node: int, word: int) -> bool:
    first = trie.starts[node]
    size = trie.starts[node + 1] - first
    while size > 1:
        first, size = _halve_range(trie.words, first, size, word)
    return size == 1 and trie.words[first] == word


@light_kernel(lambda words, starts, ids, *_: 100 * len(ids))
def _find_children(
    words: Any, starts: Any, ids: Any, contexts: Any, nodes: Any, scratch: Any
) -> None:
    """Find each id among its context's children. Searches interleave, to overlap cache misses."""
    positions, targets, firsts, sizes = scratch[0], scratch[1], scratch[2], scratch[3]
    for t in range(len(ids)):
        context = max(0, contexts[t])
        firsts[t] = starts[context]
        sizes[t] = (starts[context + 1] - starts[context]) * (contexts[t] != NONE)
    count = 0
    for t in range(len(ids)):
        size = min(sizes[t], ids[t] + 1)  # at most ids[t] words sort before it
        positions[count], targets[count], firsts[count], sizes[count] = t, ids[t], firsts[t], size
        count += size > 0
    while count:
        for _ in range(SEARCH_STEPS):
            for i in range(count):
                firsts[i], sizes[i] = _halve_range(words, firsts[i], sizes[i], targets[i])
        active = 0
        for i in range(count):
            t, word, first, size = positions[i], targets[i], firsts[i], sizes[i]
            nodes[t] = NONE + (words[first] == word) * (first - NONE)
            positions[active], targets[active], firsts[active], sizes[active] = t, word, first, size
            active += size > 1
        count = active


def match_ngrams(trie: Any, ids: Any, is_start: Any) -> Any:
    """Return the node of the n-gram of each length that ends at each position, [1 + order, ids].

    No n-gram begins before a position that is marked in `is_start`.
    """
    nodes = np.full((1 + trie.order, len(ids)), NONE, np.int32)
    nodes[0], nodes[1] = 0, ids + 1
    scratch = np.empty((4, len(ids)), np.int32)
    for n in range(2, len(nodes)):
        is_possible = (nodes[n - 1, 1:] != NONE) & ((n == 2) | ~is_start[:-1])
        contexts = np.where(is_possible, nodes[n - 1, :-1], NONE)
        _find_children(trie.words, trie.starts, ids[1:], contexts, nodes[n, 1:], scratch)
    return nodes


@inlined
def _find_context_length(nodes: Any, is_start: Any, t: int) -> int:
    n = min(len(nodes) - 2, 1) if is_start[t - 1] else len(nodes) - 2
    while nodes[n, t - 1] == NONE:
        n -= 1
    return n


@light_kernel(lambda trie, nodes, *_: 5 * nodes.size)
def compute_log_probabilities(trie: Any, nodes: Any, is_start: Any, scores: Any) -> None:
    """Fill `scores` for each position after the first, from the `nodes` of `match_ngrams`."""
    weights, probabilities = trie.log_weights[:, None], trie.log_probabilities[:, None]
    for t in range(1, nodes.shape[1]):
        ahead, context = min(t + PREFETCH_DISTANCE, nodes.shape[1] - 1), 0
        for length in range(1, len(nodes) - 1):
            context = max(context, nodes[length, ahead])  # the longest has the highest index
        prefetch(weights, context, 0)
        prefetch(probabilities, max(context, nodes[len(nodes) - 1, ahead]), 0)
        n, weight = _find_context_length(nodes, is_start, t), np.float64(0)
        while nodes[n + 1, t] == NONE:
            weight += trie.log_weights[nodes[n, t - 1]]
            n -= 1
        scores[t - 1] = weight + trie.log_probabilities[nodes[n + 1, t]]


@kernel
def compute_child_maxima(trie: Any, maxima: Any) -> None:
    """Raise each context's entry in `maxima` to the highest log-probability of its children."""
    for node in range(len(maxima)):
        for child in range(trie.starts[node], trie.starts[node + 1]):
            maxima[node] = max(maxima[node], trie.log_probabilities[child])


@inlined
def _has_better_word(trie: Any, maxima: Any, contexts: Any, target: int, score: float) -> bool:
    """Return whether a word scores above `score` after `contexts`, or ties with a lower id."""
    weight = 0.0
    for n in range(len(contexts) - 1, -1, -1):
        node = contexts[n]
        bound = weight + maxima[node]
        for child in range(trie.starts[node], trie.starts[node + 1]):
            word, word_score = trie.words[child], weight + trie.log_probabilities[child]
            if bound < score or (bound == score and word >= target):
                break
            is_better = word_score > score or (word_score == score and word < target)
            # If the longer context has the word as a child, that probability applies instead.
            if is_better and (
                n + 1 == len(contexts) or not _has_child(trie, contexts[n + 1], word)
            ):
                return True
        weight += trie.log_weights[node]
    return False


@kernel
def mark_top_predictions(
    trie: Any, maxima: Any, nodes: Any, is_start: Any, scores: Any, is_top: Any
) -> None:
    """Fill `is_top` with whether each token after the first is the model's top prediction."""
    for t in range(1, nodes.shape[1]):
        contexts = nodes[: _find_context_length(nodes, is_start, t) + 1, t - 1]
        is_top[t - 1] = not _has_better_word(trie, maxima, contexts, nodes[1, t] - 1, scores[t - 1])
