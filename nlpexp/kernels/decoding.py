"""Exact inference for tag sequences and dependency trees, in NumPy and Numba.

Sentences are packed: sentence i has the tokens from offsets[i] to offsets[i + 1]. Transitions are
[tags + 1, tags + 1], from a row's tag to a column's, and the last index is the sentence boundary.
Arc scores are [words + 1, words + 1], by dependent and then head, and index 0 is the root.
Minus infinity forbids a transition or an arc.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nlpexp.kernels.compiling import light_kernel

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

MIN_RELATIVE_SCORE = -200.0  # below a token's maximum; any lower, every legal path might underflow
MAX_ARC_SCORE = 1e4  # in absolute value
ROOT_COST = 4 * MAX_ARC_SCORE  # more than a second arc from the root could gain


class Lattice(NamedTuple):
    """The result of forward-backward. alpha × beta is each tag's marginal, [tokens, tags]."""

    log_partition: float
    alpha: Floats
    beta: Floats
    potentials: Floats  # of the emissions, scaled as alpha is
    transition_counts: Floats  # expected

    def compute_span_probabilities(
        self, transitions: Floats, path: Integers, starts: Integers, ends: Integers
    ) -> Floats:
        """Return the marginal probability of each path[start:end], as [spans]."""
        emissions, lasts = np.log(self.potentials[np.arange(len(path)), path]), ends - 1
        totals = np.cumsum(emissions + transitions[np.roll(path, 1), path])
        inner = np.exp(totals[lasts] - totals[starts])
        return (self.alpha[starts, path[starts]] * inner * self.beta[lasts, path[lasts]]).clip(
            max=1
        )


def compute_lattice(scores: Floats, transitions: Floats, offsets: Integers) -> Lattice:
    """Run forward-backward over the emission `scores` [tokens, tags]."""
    maxima, pairs = scores.max(1, keepdims=True), np.exp(transitions)
    emit = np.exp(np.maximum(scores - maxima, MIN_RELATIVE_SCORE))
    alpha, beta, counts = np.zeros_like(emit), np.zeros_like(emit), np.zeros_like(pairs)
    scale = np.ones(len(emit))
    log_total = _forward_backward(emit, pairs, pairs.T.copy(), offsets, alpha, beta, scale, counts)
    return Lattice(log_total + maxima.sum(), alpha, beta, emit / scale[:, None], counts * pairs)


def decode_tags(scores: NDArray[np.floating], transitions: Floats, offsets: Integers) -> Integers:
    """Return the Viterbi path [tokens] for the emission `scores` [tokens, tags]."""
    allowed = transitions[:-1] != -np.inf
    sources = np.nonzero(allowed.T)[1].astype(np.uint64)
    starts = np.cumulative_sum(allowed.sum(0), include_initial=True).astype(np.uint64)
    path, best = np.empty(len(scores), np.int64), np.empty((np.diff(offsets).max(), len(allowed)))
    _viterbi(scores, transitions, offsets, sources, starts, best, path)
    return path


@light_kernel(lambda emit, pairs, *_: 3 * len(emit) * pairs.size)
def _forward_backward(
    emit: Any,
    pairs: Any,
    reverse: Any,
    offsets: Any,
    alpha: Any,
    beta: Any,
    scale: Any,
    counts: Any,
) -> float:
    """Return the log partition function of the potentials `emit` and `pairs` (`reverse.T`).

    It fills `alpha`, `beta` and `counts`, which start as zeros, and `scale`, the divisor of alpha.
    """
    tags, log_total = emit.shape[1], 0.0
    for sentence in range(len(offsets) - 1):
        first, last = offsets[sentence], offsets[sentence + 1] - 1
        if last < first:
            continue
        for t in range(first, last + 1):
            for i in range(tags if t > first else 0):
                previous = alpha[t - 1, i]
                for j in range(tags):
                    alpha[t, j] += previous * pairs[i, j]
            total = 0.0
            for j in range(tags):
                alpha[t, j] = emit[t, j] * (alpha[t, j] if t > first else pairs[tags, j])
                total += alpha[t, j]
            for j in range(tags):
                alpha[t, j] /= total
            scale[t] = total
            log_total += np.log(total)

        total = 0.0
        for i in range(tags):
            total += alpha[last, i] * pairs[i, tags]
        log_total += np.log(total)
        for i in range(tags):
            beta[last, i] = pairs[i, tags] / total
            counts[i, tags] += alpha[last, i] / total
        for t in range(last, first - 1, -1):
            for j in range(tags):
                weight = emit[t, j] * beta[t, j] / scale[t]
                if t == first:
                    counts[tags, j] += weight
                    continue
                for i in range(tags):
                    beta[t - 1, i] += weight * reverse[j, i]
                for i in range(tags):
                    counts[i, j] += weight * alpha[t - 1, i]
    return log_total


@light_kernel(lambda scores, pairs, *_: len(scores) * pairs.size)
def _viterbi(
    scores: Any, pairs: Any, offsets: Any, sources: Any, starts: Any, best: Any, path: Any
) -> None:
    """Fill `path`. The legal predecessors of tag j are sources[starts[j] : starts[j + 1]].

    `best` [max length, tags] is workspace: the score of the best path to each tag at each token.
    """
    tags = np.uint64(scores.shape[1])  # unsigned indices skip Numba's wraparound check
    for sentence in range(len(offsets) - 1):
        first, length = offsets[sentence], offsets[sentence + 1] - offsets[sentence]
        for j in range(tags if length else np.uint64(0)):
            best[0, j] = pairs[tags, j] + scores[first, j]
        for t in range(1, length):
            for j in range(tags):
                maximum = -np.inf
                for k in range(starts[j], starts[j + np.uint64(1)]):
                    maximum = max(maximum, best[t - 1, sources[k]] + pairs[sources[k], j])
                best[t, j] = maximum + scores[first + t, j]
        following = tags
        for t in range(length - 1, -1, -1):
            maximum, tag = -np.inf, np.uint64(0)
            for k in range(starts[following], starts[following + np.uint64(1)]):
                score = best[t, sources[k]] + pairs[sources[k], following]
                if score > maximum:
                    maximum, tag = score, sources[k]
            path[first + t] = following = tag


@light_kernel(lambda scores, *_: 3 * scores.size)
def decode_mst(scores: Any, heads: Any, targets: Any, values: Any, work: Any) -> None:
    """Fill `heads` with the best single-root tree, in quadratic time (Chu-Liu-Edmonds).

    Each node takes its best arc. A cycle is contracted into a node that overwrites the scores of
    one member with each head's gain from entering the cycle, and `targets` with the word entered.
    `values` is [2 size] and `work` is [5, 2 size]. The scores must allow at least one tree.
    """
    size = nodes = len(scores)
    rows, source, target, cycles, group = work[0], work[1], work[2], work[3], work[4]
    for word in range(size):
        scores[word, 0] -= ROOT_COST
        rows[word] = group[word] = word
        for head in range(size):
            targets[word, head] = word
    node = 1
    while node < nodes:
        row, head, best = rows[node], 0, -np.inf
        for other in range(size):
            if scores[row, other] > best and group[other] != node:
                head, best = other, scores[row, other]
        source[node], target[node], values[node], cycles[node] = head, targets[row, head], best, 0
        member = group[head]
        while 0 < member < node:
            member = group[source[member]]
        if member == node:
            for other in range(size):
                scores[row, other] -= best
            cycles[node], rows[nodes], member = nodes, row, group[head]
            while member != node:
                for other in range(size):
                    gain = scores[rows[member], other] - values[member]
                    if gain > scores[row, other]:
                        scores[row, other] = gain
                        targets[row, other] = targets[rows[member], other]
                cycles[member], member = nodes, group[source[member]]
            for word in range(1, size):
                if cycles[group[word]] == nodes and group[word] <= node:
                    group[word] = nodes
            nodes += 1
        node += 1
    for node in range(nodes - 1, 0, -1):  # expand: an arc into a cycle replaces the one inside it
        if source[node] >= 0:
            heads[target[node] - 1], inner = source[node], target[node]
            while inner != node:
                source[inner], inner = -1, cycles[inner]


@light_kernel(lambda scores, *_: len(scores) ** 3)
def decode_eisner(scores: Any, heads: Any, chart: Any, splits: Any, agenda: Any) -> float:
    """Fill `heads` with the best projective tree (Eisner 1996). Return its score, or -inf.

    chart[0, h, e] is the best complete span of head h that ends at e, and chart[1, h, d] the best
    incomplete span with an arc from h to d. chart[2] is chart[0] transposed, so that every inner
    loop reads along rows. `splits` is [2, size, size] and `agenda` is [2 size, 3].
    """
    size, complete, incomplete, transposed = len(scores), chart[0], chart[1], chart[2]
    for word in range(size):
        complete[word, word] = transposed[word, word] = 0.0
    for width in range(1, size - 1):
        for i in range(1, size - width):
            j, best, split = i + width, -np.inf, i
            for k in range(i, j):
                if complete[i, k] + complete[j, k + 1] > best:
                    best, split = complete[i, k] + complete[j, k + 1], k
            incomplete[i, j], incomplete[j, i] = best + scores[j, i], best + scores[i, j]
            splits[1, i, j] = splits[1, j, i] = split
            for side in range(2):
                head, end = (j, i) if side else (i, j)
                best = -np.inf
                for k in range(i + 1 - side, j + 1 - side):
                    if incomplete[head, k] + transposed[end, k] > best:
                        best, split = incomplete[head, k] + transposed[end, k], k
                complete[head, end] = transposed[end, head] = best
                splits[0, head, end] = split
    best, root = -np.inf, 1
    for word in range(1, size):
        if scores[word, 0] + complete[word, 1] + complete[word, size - 1] > best:
            best, root = scores[word, 0] + complete[word, 1] + complete[word, size - 1], word
    if best == -np.inf:
        return best

    heads[root - 1], pending = 0, 2
    agenda[0, 0], agenda[0, 1], agenda[0, 2] = 0, root, 1
    agenda[1, 0], agenda[1, 1], agenda[1, 2] = 0, root, size - 1
    while pending:
        pending -= 1
        is_incomplete, head, end = agenda[pending, 0], agenda[pending, 1], agenda[pending, 2]
        if head == end:
            continue
        k, one, other = splits[is_incomplete, head, end], agenda[pending], agenda[pending + 1]
        if is_incomplete:
            heads[end - 1] = head
            one[0], one[1], one[2] = 0, min(head, end), k
            other[0], other[1], other[2] = 0, max(head, end), k + 1
        else:
            one[0], one[1], one[2] = 1, head, k
            other[0], other[1], other[2] = 0, k, end
        pending += 2
    return best
