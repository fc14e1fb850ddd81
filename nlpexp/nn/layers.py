"""Activations, linear layers, embeddings and dropout."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, embedding, embedding_bag, hardtanh_, linear, pad

from nlpexp.kernels.compiling import is_interpreting
from nlpexp.kernels.transitions import accumulate_slot_gradients, accumulate_slot_rows
from nlpexp.nn.padding import round_up_size

ActivationName = Literal["sigmoid", "tanh", "hard_tanh", "relu"]

MIN_ONEDNN_MULTIPLICATIONS = 1 << 22  # below it, compiling a kernel costs more than it saves
EMBEDDING_INIT_STD = 0.05


class Activation(NamedTuple):
    """An activation function, applied in place, and its derivative as a function of its output."""

    in_place: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor], Tensor]


ACTIVATIONS = {
    "sigmoid": Activation(torch.sigmoid_, lambda y: y * (1 - y)),
    "tanh": Activation(torch.tanh_, lambda y: 1 - y * y),
    "hard_tanh": Activation(hardtanh_, lambda y: (y.abs() < 1).to(y.dtype)),
    "relu": Activation(torch.relu_, torch.sign),
}


def get_compute_dtype(weight: Tensor) -> torch.dtype:
    """Return the autocast dtype of the device of `weight`, or its own dtype if autocast is off."""
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


class Dense(nn.Linear):
    """An `nn.Linear` that stays fast on a CPU when the row count changes from batch to batch."""

    def forward(self, input: Tensor) -> Tensor:
        """Map [..., in_features] to [..., out_features], in the dtype of the weights."""
        return apply_linear(input, self.weight, self.bias)


def apply_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `linear(input, weight, bias)` in the dtype of `weight`, also under autocast."""
    if input.ndim != 2:
        output = apply_linear(input.reshape(-1, input.shape[-1]), weight, bias)
        return output.view(*input.shape[:-1], len(weight))
    if not input.is_cpu:
        return linear(input, weight, bias).to(weight.dtype)
    row_count, is_bf16 = len(input), get_compute_dtype(weight) != weight.dtype
    # oneDNN's fp32 operator has no backward pass, but can be twice as fast as torch's default.
    is_inference = not torch.is_grad_enabled() and weight.dtype == torch.float32
    can_use_onednn = is_bf16 or (is_inference and torch.backends.mkldnn.is_available())
    if row_count * weight.numel() < MIN_ONEDNN_MULTIPLICATIONS or not can_use_onednn:
        with torch.autocast("cpu", enabled=False):
            return linear(input.to(weight.dtype), weight, bias)
    # oneDNN compiles a kernel for each shape, which takes longer than running it.
    padding = round_up_size(row_count, min_step=16) - row_count
    padded = pad(input, (0, 0, 0, padding)) if padding else input
    if is_bf16:
        return linear(padded, weight, bias)[:row_count].to(weight.dtype)
    return torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")[:row_count]


class SparseEmbedding(nn.Embedding):
    """An embedding with sparse gradients on a CPU, initialized small enough to tie to a softmax."""

    def reset_parameters(self) -> None:
        """Sample the weights from a normal distribution with `EMBEDDING_INIT_STD`."""
        nn.init.normal_(self.weight, std=EMBEDDING_INIT_STD)

    def forward(self, input: Tensor) -> Tensor:
        """Map indices [...] to vectors [..., embedding_dim]."""
        return embedding(input, self.weight, sparse=input.is_cpu)


def sum_slots(features: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """Return Σₖ table[features[:, k], k] as [rows, size]. A feature of -1 adds nothing.

    Each table is [values, slots, size], and reads the next `slots` columns of `features`.
    """
    # `embedding_bag` is slower: it also sums the empty slots, and its backward pass sorts.
    if features.is_cpu and not is_interpreting():
        return _SlotSum.apply(features, *tables)
    return sum_slots_in_torch(features, tables)


def sum_slots_in_torch(features: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """Compute `sum_slots` on any device, without Numba."""
    sums = []
    for values, table in zip(features.split([t.shape[1] for t in tables], 1), tables, strict=True):
        slots = torch.arange(table.shape[1], device=values.device)
        rows, mask = values.clamp(min=0) * len(slots) + slots, (values >= 0).to(table.dtype)
        sums.append(embedding_bag(rows, table.flatten(0, 1), mode="sum", per_sample_weights=mask))
    return torch.stack(sums).sum(0)


class _SlotSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, *tables: Tensor) -> Tensor:
        ctx.features, ctx.shapes = features.contiguous().numpy(), [t.shape for t in tables]
        ctx.offsets = list(accumulate((shape[1] for shape in ctx.shapes[:-1]), initial=0))
        sums = tables[0].new_zeros(len(features), tables[0].shape[2])
        for table, offset in zip(tables, ctx.offsets, strict=True):
            values = table.detach().contiguous().numpy()
            accumulate_slot_rows(values, ctx.features, offset, sums.numpy())
        return sums

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        d_sums = d_outputs[0].contiguous()
        d_tables = [d_sums.new_zeros(shape) for shape in ctx.shapes]
        for d_table, offset in zip(d_tables, ctx.offsets, strict=True):
            accumulate_slot_gradients(d_table.numpy(), ctx.features, offset, d_sums.numpy())
        return None, *d_tables


class Dropout(nn.Module):
    """Dropout with probability `p`. `locked` shares a mask over time (Gal and Ghahramani 2016)."""

    def __init__(self, p: float, locked: bool = False) -> None:
        super().__init__()
        self.p, self.locked = p, locked

    def forward(self, x: Tensor) -> Tensor:
        """Apply dropout to `x` in training. If `locked`, `x` is [time, rows, d]."""
        if not self.training or not self.p:
            return x
        if not (self.locked or x.is_cpu):
            return dropout(x, self.p)  # one kernel
        return x * _sample_mask(x, x.shape[1:] if self.locked else x.shape, self.p)


class ScheduledDropout(Dropout):
    """Dropout whose `p` may change between steps. A CUDA graph reads it from the device."""

    keep_probability: Tensor

    def __init__(self, p: float) -> None:
        super().__init__(p)
        self.register_buffer("keep_probability", torch.tensor(1.0 - p), persistent=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "p" and hasattr(self, "keep_probability") and value != self.p:
            self.keep_probability.fill_(1 - value)
        super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu or not self.training:
            return super().forward(x)
        uniform = torch.rand(x.shape[1:] if self.locked else x.shape, device=x.device)
        return x * ((uniform < self.keep_probability) / self.keep_probability).to(x.dtype)


class EmbeddingDropout(nn.Module):
    """Dropout of word types: within a row, it zeroes every occurrence of a word or none."""

    def __init__(self, p: float, vocabulary_size: int) -> None:
        super().__init__()
        self.p, self.size = p, vocabulary_size

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        """Apply dropout to `x` [time, rows, d], the embeddings of `tokens` [time, rows]."""
        if not self.training or not self.p:
            return x
        # All rows read one mask over the vocabulary, each from its own random offset.
        indices = tokens + torch.randint_like(tokens[0], self.size)
        return x * _sample_mask(x, torch.Size([self.size, 1]), self.p)[indices % self.size]


def _sample_mask(like: Tensor, shape: torch.Size, p: float) -> Tensor:
    """Return a mask whose entries are 0 with probability `p`, and otherwise 1 / (1 - p)."""
    if not like.is_cpu:
        return dropout(like.new_ones(shape), p)
    # Four 16-bit samples from each random number: on a CPU, generating them is most of the cost.
    bits = like.new_empty(math.ceil(shape.numel() / 4), dtype=torch.int64).random_(-(2**63), None)
    samples, threshold = bits.view(torch.int16)[: shape.numel()].view(shape), int(p * 2**16)
    return (samples >= threshold - 2**15).to(like.dtype).mul_(1 / (1 - threshold / 2**16))
