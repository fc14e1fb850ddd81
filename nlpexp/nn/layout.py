"""Conversion between packed sentences, [tokens, ...], and padded ones, [time, rows, ...]."""

from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from nlpexp.data.sentences import Indices
from nlpexp.nn.padding import Bucket, round_up_size
from nlpexp.nn.utils import copy_array_to_device


class BatchShape(NamedTuple):
    """The input of a `Layout`. Only `offsets` differs between the batches of a bucket."""

    offsets: Any  # [rows + 1], an array or a tensor: each sentence's first token, then the end
    token_count: int
    max_length: int

    @classmethod
    def from_offsets(cls, offsets: Indices, bucket: Bucket | None = None, name: str = "") -> Self:
        """Return the shape, with filler sentences up to the sizes of `bucket` prefixed by `name`.

        Each filler has one token but the last, which has the rest and may exceed `max_length`.
        """
        token_count, max_length = int(offsets[-1]), int(np.diff(offsets).max())
        if not bucket:
            return cls(offsets, token_count, max_length)
        filler_count = bucket.fit_size(f"{name}rows", len(offsets)) - (len(offsets) - 1)
        padded_count = bucket.fit_size(f"{name}tokens", token_count + filler_count)
        padded = np.concatenate([offsets, token_count + np.arange(1, filler_count), [padded_count]])
        return cls(padded, padded_count, bucket.fit_length(f"{name}time", max_length))


class Layout:
    """The sentence boundaries of a batch. No sentence is empty, and padding follows a sentence.

    Its methods and tensors never wait for the device. Its NumPy arrays (`edges`, `lengths`, `rows`
    and `places`) are for decoders: in a training step, they are read back from the device.
    """

    def __init__(self, shape: BatchShape) -> None:
        self.offsets: Tensor = shape.offsets
        self.token_count, self.max_length = shape.token_count, shape.max_length
        self.device = self.offsets.device
        self._indices: dict[tuple[Any, ...], Tensor] = {}

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def tensor(self, array: np.ndarray) -> Tensor:
        """Return `array` as a tensor on the device of the batch."""
        return copy_array_to_device(array, self.device)

    @cached_property
    def edges(self) -> Indices:
        """`offsets` as a NumPy array."""
        return self.offsets.cpu().numpy()

    @cached_property
    def lengths(self) -> Indices:
        """`token_counts` as a NumPy array."""
        return np.diff(self.edges)

    @cached_property
    def rows(self) -> Indices:
        """`sentence_indices` as a NumPy array."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def places(self) -> Indices:
        """`positions` as a NumPy array."""
        return np.arange(self.token_count) - self.edges[self.rows]

    @cached_property
    def token_counts(self) -> Tensor:
        """[rows]: each sentence's length."""
        return self.offsets.diff()

    @cached_property
    def sentence_indices(self) -> Tensor:
        """[tokens]: the index of each token's sentence."""
        return torch.repeat_interleave(self.token_counts, output_size=self.token_count)

    @cached_property
    def positions(self) -> Tensor:
        """[tokens]: each token's index within its sentence."""
        return self._arange(self.token_count) - self.spread(self.offsets[:-1])

    @cached_property
    def reverse_positions(self) -> Tensor:
        """[tokens]: how many tokens follow each token in its sentence."""
        return self.spread(self.token_counts - 1) - self.positions

    @cached_property
    def is_token(self) -> Tensor:
        """[time, rows]: the mask of a padded tensor, false at padding."""
        return self._arange(self.max_length)[:, None] < self.token_counts

    def pad(self, x: Tensor, backwards: bool = False) -> Tensor:
        """Pad `x` [tokens, ...] with zeros to [time, rows, ...]. `backwards` reverses each row."""
        is_padding = ~self.is_token.view(*self.is_token.shape, *[1] * (x.ndim - 1))
        return self.pad_by_repeating(x, backwards).masked_fill(is_padding, 0)

    def pad_by_repeating(self, x: Tensor, backwards: bool = False, rounded: bool = False) -> Tensor:
        """Like `pad`, but faster: the last token repeats. `rounded` rounds up both sizes."""
        if (key := ("pad", backwards, rounded)) not in self._indices:
            step_count, starts, last = self.max_length, self.offsets[:-1], self.token_counts - 1
            if rounded:
                step_count, rows = round_up_size(step_count), self._arange(round_up_size(len(self)))
                starts, last = starts[rows % len(self)], last[rows % len(self)]
            time = torch.minimum(self._arange(step_count)[:, None], last)
            self._indices[key] = starts + (last - time if backwards else time)
        indices = self._indices[key]
        return x.index_select(0, indices.flatten()).unflatten(0, indices.shape)

    def unpad(self, x: Tensor, backwards: bool = False) -> Tensor:
        """Invert `pad`: map `x` [time, rows, ...] to [tokens, ...]."""
        if (key := ("unpad", backwards, x.shape[1])) not in self._indices:
            time = self.reverse_positions if backwards else self.positions
            time = time.clamp(max=self.max_length - 1)  # only the last filler is longer
            self._indices[key] = self.sentence_indices.add(time, alpha=x.shape[1])
        return x.flatten(0, 1).index_select(0, self._indices[key])

    def spread(self, x: Tensor) -> Tensor:
        """Repeat each sentence's row of `x` [rows, ...] for its tokens, as [tokens, ...]."""
        return x.index_select(0, self.sentence_indices)

    def mean(self, x: Tensor) -> Tensor:
        """Mean-pool `x` [tokens, d] over each sentence, to [rows, d]."""
        totals = x.new_zeros(len(self), x.shape[1]).index_add(0, self.sentence_indices, x)
        return totals / self.token_counts[:, None]

    def max(self, x: Tensor) -> Tensor:
        """Max-pool `x` [tokens, d] over each sentence, to [rows, d]."""
        return self.pad_by_repeating(x).max(0).values

    def windows(self, values: Tensor, reach: int, outside: int) -> Tensor:
        """Map `values` [tokens] to windows [tokens, 2 reach + 1], padded with `outside`."""
        starts = self._arange(len(values)).add_(self.sentence_indices, alpha=reach)
        padded = values.new_full((len(values) + reach * (len(self) + 1),), outside)
        padded = padded.index_copy(0, starts + reach, values)
        return padded.unfold(0, 2 * reach + 1, 1).index_select(0, starts)

    def _arange(self, end: int) -> Tensor:
        return torch.arange(end, device=self.device)
