"""The base class of n-gram models, which counts token ids into a smoothed trie."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from nlpexp.data.vocabulary import Ids, Vocabulary
from nlpexp.errors import DataError
from nlpexp.kernels import ngrams as kernels
from nlpexp.kernels.ngrams import NONE
from nlpexp.tasks.ngrams.data import Trie

MAX_NODES = 2**31 - 1


@dataclass
class NgramCounts:
    """The distinct n-grams of one length, indexed from 0."""

    starts: Ids  # [contexts + 1], the first n-gram that extends each context
    words: Ids  # the last word
    counts: Ids
    suffixes: Ids  # the index of the n-gram without its first word
    line_initial: slice  # the n-grams that start a line, and so have no preceding word
    continuation_counts: Ids | None = None  # distinct preceding words; None at the highest order


class Smoothing(NamedTuple):
    """The parameters that turn the n-grams of one length into probabilities."""

    counts: Ids
    discounts: NDArray[np.float64]  # for counts of 0, 1, 2, and 3 or more
    prior: float = 0.0  # pseudo-counts for each context, distributed by the lower order
    interpolates: bool = True  # or else it backs off, only for unseen words


class NgramModel(nn.Module):
    """A subclass defines `get_smoothing`. The trie's arrays are the module's buffers."""

    trie: Trie

    def __init__(self, vocabulary: Vocabulary, order: int) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.order = order

    def get_smoothing(self, ngrams: NgramCounts) -> Smoothing:
        """Return the counts and discounts with which to smooth `ngrams`."""
        raise NotImplementedError

    def fit(self, ids: Ids, by_line: bool) -> None:
        """Build `trie` from `ids` [tokens]. With `by_line`, no n-gram crosses a line end."""
        size = len(self.vocabulary)
        # An upper bound on the node count. Only the pages that are written take memory.
        if (capacity := 2 + size + (self.order - 1) * len(ids)) > 1 + MAX_NODES:
            raise DataError(
                f"An n-gram model holds up to {MAX_NODES:,} n-grams, and {len(ids):,} tokens at "
                f"model.order={self.order} may give more. Lower the order, or use less text."
            )
        words, counts, adjusted_counts, starts = (np.zeros(capacity, np.int32) for _ in range(4))
        log_probabilities, log_weights = (np.zeros(capacity, np.float32) for _ in range(2))
        levels, p = [0, 1], np.array([1 / size])
        for ngrams in _count_ngrams(np.array(ids), size, self.vocabulary.eos, self.order, by_line):
            first_context, first = levels[-2:]
            levels.append(first + len(ngrams.words))
            contexts, nodes = slice(first_context, first), slice(first, levels[-1])
            adjusted, *parameters = self.get_smoothing(ngrams)
            p = p[ngrams.suffixes]
            kernels.smooth_counts(
                ngrams.starts,
                np.ascontiguousarray(adjusted),
                *parameters,
                size,
                p,
                log_weights[contexts],
            )
            np.log(p, out=log_probabilities[nodes])
            np.add(ngrams.starts, first, out=starts[first_context : first + 1])
            words[nodes], counts[nodes] = ngrams.words, ngrams.counts
            if ngrams.continuation_counts is not None:
                adjusted_counts[nodes] = adjusted
        counts[0] = len(ids)
        context_count, node_count = levels[-2:]
        self.trie = Trie(
            np.array(levels, np.int32),
            words[:node_count],
            counts[:node_count],
            adjusted_counts[:context_count],
            log_probabilities[:node_count],
            starts[: context_count + 1],
            log_weights[:context_count],
        )
        for name, array in self.trie._asdict().items():
            self.register_buffer(name, torch.from_numpy(array))


def count_values(values: Ids, limit: int) -> Ids:
    """Return how often each number below `limit` occurs in `values`, [limit]."""
    kernels.accumulate_histogram(np.ascontiguousarray(values), totals := np.zeros(limit, np.int32))
    return totals


def _count_ngrams(
    ids: Ids, size: int, eos: int, order: int, by_line: bool
) -> Iterator[NgramCounts]:
    """Yield the n-grams of each length from 1 to `order`, over a vocabulary of `size` words."""
    words, totals = np.arange(size, dtype=np.int32), count_values(ids, size)
    ngrams = NgramCounts(np.array([0, size], np.int32), words, totals, 0 * words, slice(0, 0))
    ends, positions = totals.cumsum() - totals, np.empty_like(ids)
    kernels.sort_positions(ids, ends, positions)
    line_initial = slice(eos, eos + 1) if by_line else slice(0, 0)
    indices = ids  # of the n-gram that ends at each position
    for length in range(2, order + 1):
        contexts, context_count = np.roll(indices, 1), len(ngrams.words)
        contexts[0] = eos if length == 2 else NONE
        if by_line and length > 2:
            contexts[1:][ids[:-1] == eos] = NONE
        suffixes, indices = indices, np.full_like(ids, NONE)
        starts, seen = np.zeros(context_count + 1, np.int32), np.zeros((context_count, 2), np.int32)
        kernels.assign_ngram_indices(positions, ends, contexts, seen, starts, indices)
        del contexts, seen
        table = np.zeros((starts[-1], 3), np.int32)
        kernels.fill_ngram_table(ids, indices, suffixes, table)
        del suffixes
        ngrams.continuation_counts = count_values(table[:, 2], context_count)
        yield ngrams
        line_initial = slice(starts[line_initial.start], starts[line_initial.stop])
        ngrams = NgramCounts(starts, table[:, 0], table[:, 1], table[:, 2], line_initial)
    del positions, indices
    yield ngrams
