"""Spans of token ids, each read from an empty state, and their batches for training and scoring."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from nlpexp.data.sentences import Indices
from nlpexp.data.vocabulary import Ids
from nlpexp.nn.padding import Buckets, round_up_length

PADDING = -1  # a target that is not predicted


class Spans(NamedTuple):
    """Ranges of a text's tokens: single lines, or long sections of a stream."""

    starts: Indices
    lengths: Indices
    context_lengths: Indices  # leading tokens that are read as context, and not predicted

    @property
    def end(self) -> int:
        """The token offset at which the last span ends."""
        return int(self.starts[-1] + self.lengths[-1])

    def take(self, indices: Indices | slice) -> "Spans":
        """Return the spans at `indices`."""
        return Spans(*(column[indices] for column in self))

    def split(self, part_count: int) -> list["Spans"]:
        """Return at most `part_count` runs of consecutive spans, of about equal token counts."""
        midpoints = self.lengths.cumsum() - self.lengths / 2
        cuts = midpoints.searchsorted(compute_even_edges(int(self.lengths.sum()), part_count))
        return [self.take(slice(*bounds)) for bounds in pairwise(np.unique(cuts))]


def build_spans(edges: Indices, context_length: int = 0) -> Spans:
    """Return the spans between `edges`, each extended left by up to `context_length` tokens."""
    context_lengths = np.minimum(edges[:-1], context_length)
    return Spans(edges[:-1] - context_lengths, np.diff(edges) + context_lengths, context_lengths)


def compute_even_edges(token_count: int, part_count: int) -> Indices:
    """Return the offsets that cut `token_count` tokens into at most `part_count` equal parts."""
    part_count = min(part_count, token_count)
    return np.arange(part_count + 1) * token_count // part_count


def find_line_edges(ids: Ids, eos: int) -> Indices:
    """Return the offset of each line's start in `ids`, and then `len(ids)`."""
    return np.concatenate([[0], np.flatnonzero(ids[:-1] == eos) + 1, [len(ids)]])


@dataclass(frozen=True)
class Batch:
    """One window of time steps over a group of spans, with a span in each row."""

    inputs: Indices  # [time, rows]
    targets: Indices  # [time, rows]
    size: int  # the number of targets that are not padding
    continues: bool  # whether it starts from the state of the previous batch
    is_last: bool  # of its group, so that no batch reads its final state
    positions: Indices  # [time, rows], of the targets in the ids
    epochs: float  # completed before this batch

    def split(self, parts: int) -> list[Self]:
        """Return the rows as at most `parts` micro-batches."""
        if parts == 1:
            return [self]
        row_count = self.inputs.shape[1]
        step = -(-row_count // parts)
        slices = (np.s_[:, start : start + step] for start in range(0, row_count, step))
        pairs = ((self.inputs[s], self.targets[s]) for s in slices)
        return [
            replace(self, inputs=x, targets=y, size=int((y != PADDING).sum())) for x, y in pairs
        ]

    def pad_to_bucket(self, buckets: Buckets, max_width: int) -> tuple[Indices, Indices]:
        """Return the inputs and targets, with more rows and time steps of padding."""
        width, row_count = self.inputs.shape
        padded_rows = row_count
        if self.is_last and not self.continues:  # otherwise the rows must match the carried state
            padded_rows = buckets.select_bucket(width).fit_size("rows", row_count)
        padded_width = min(round_up_length(width), max_width) if self.is_last else width
        padding = (0, padded_width - width), (0, padded_rows - row_count)
        return np.pad(self.inputs, padding), np.pad(self.targets, padding, constant_values=PADDING)


class Batches(Sequence[Batch]):
    """Every token of `spans` once, in batches of at most `row_count` × `width` tokens.

    Spans of similar length form a group. Those shorter than `width` get more rows, so that steps
    weigh tokens equally. A span that passes the end of `ids` wraps around. `generator` shuffles.
    """

    def __init__(
        self,
        ids: Ids,
        eos: int,
        spans: Spans,
        row_count: int,
        width: int,
        generator: np.random.Generator | None = None,
        epoch: int = 0,
    ) -> None:
        self.ids, self.eos, self.spans, self.epoch = np.asarray(ids), eos, spans, epoch
        span_count = len(spans.lengths)
        order = generator.permutation(span_count) if generator else np.arange(span_count)
        order = order[np.argsort(-spans.lengths[order], kind="stable")]
        self.groups: list[Indices] = []
        while len(order):
            group_size = max(row_count, row_count * width // spans.lengths[order[0]])
            self.groups.append(order[:group_size])
            order = order[group_size:]
        if generator:
            generator.shuffle(self.groups)
        window_counts = [-(-spans.lengths[group[0]] // width) for group in self.groups]
        self.group_edges = np.cumsum([0, *window_counts])

    def __len__(self) -> int:
        return int(self.group_edges[-1])

    def __getitem__(self, index: Any) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        group = int(self.group_edges.searchsorted(index, "right")) - 1
        first, stop = self.group_edges[group : group + 2]
        starts, lengths, context_lengths = self.spans.take(self.groups[group])
        # Windows have near-equal widths, since a short last one would give a noisy gradient.
        begin, end = (lengths[0] * (i - first) // (stop - first) for i in (index, index + 1))

        times = np.arange(begin, end)[:, None]
        positions = (starts + times) % len(self.ids)
        is_target = (context_lengths <= times) & (times < lengths)
        return Batch(
            inputs=np.where(positions, self.ids[positions - 1], self.eos).astype(np.int64),
            targets=np.where(is_target, self.ids[positions], PADDING).astype(np.int64),
            size=int(is_target.sum()),
            continues=bool(index > first),
            is_last=bool(index + 1 == stop),
            positions=positions,
            epochs=self.epoch + index / len(self),
        )
