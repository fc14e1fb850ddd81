"""Grouping examples into batches. Examples of similar length go together, to limit padding."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from nlpexp.data.sentences import Indices

LENGTH_JITTER = 0.05  # of a length, so that batches differ from epoch to epoch
MAX_PADDED_TOKENS = 1 << 16  # in one forward pass of training


class IndexBatch(NamedTuple):
    """A batch, as the indices of its examples."""

    rows: Indices
    sizes: Indices  # how many predictions each makes
    lengths: Indices | None  # if they are padded to the longest
    continues: bool = False
    max_tokens: int = MAX_PADDED_TOKENS  # in one forward pass, without padding

    @property
    def size(self) -> int:
        """The number of predictions in the batch."""
        return int(self.sizes.sum())

    def split(self, parts: int) -> list[Self]:
        """Return `parts` micro-batches, or more if one would exceed a limit on tokens."""
        shares = [self.take(slice(i, None, parts)) for i in range(min(parts, len(self.rows)))]
        shares = [part for share in shares for part in share._limit_tokens()]
        return [part for share in shares for part in share._limit_padding()]

    def take(self, indices: Indices | slice) -> Self:
        """Return the examples at `indices`."""
        lengths = None if self.lengths is None else self.lengths[indices]
        return self._replace(rows=self.rows[indices], sizes=self.sizes[indices], lengths=lengths)

    def _limit_tokens(self) -> list[Self]:
        if self.lengths is None or self.max_tokens >= min(MAX_PADDED_TOKENS, self.lengths.sum()):
            return [self]
        return list(map(self.take, make_prediction_batches(self.lengths, self.max_tokens, False)))

    def _limit_padding(self) -> list[Self]:
        if self.lengths is None or len(self.rows) * self.lengths.max() <= MAX_PADDED_TOKENS:
            return [self]
        return list(map(self.take, make_prediction_batches(self.lengths, MAX_PADDED_TOKENS, True)))


def make_training_batches(
    lengths: Indices | None, sizes: Indices, count: int, random: np.random.Generator
) -> list[IndexBatch]:
    """Return `count` batches of about equal total `sizes`, sorted by `lengths` if given."""
    noise = random.standard_normal(len(sizes))
    order = np.argsort(noise if lengths is None else np.log(lengths + 2) + LENGTH_JITTER * noise)
    totals, steps = sizes[order].cumsum(), np.arange(1, count)
    boundaries = np.searchsorted(totals, totals[-1] * steps / count, side="right")
    # No batch is empty, even next to an example that is larger than a batch.
    boundaries = steps + np.maximum.accumulate(boundaries - steps).clip(0, len(order) - count)
    everything, groups = (
        IndexBatch(np.arange(len(sizes)), sizes, lengths),
        np.split(order, boundaries),
    )
    return [everything.take(groups[index]) for index in random.permutation(count)]


def make_prediction_batches(lengths: Indices, max_tokens: int, pads: bool) -> Iterator[Indices]:
    """Yield the indices of non-empty examples, `max_tokens` at a time, counting padding."""
    order = np.argsort(-lengths, kind="stable") if pads else np.arange(len(lengths))
    order = order[lengths[order] > 0]
    totals, start = lengths[order].cumsum(), 0
    while start < len(order):
        if pads:
            end = start + max(1, max_tokens // int(lengths[order[start]]))
        else:
            end = int(np.searchsorted(totals, totals[start] + max_tokens))
        yield order[start:end]
        start = end
