"""The output layer of a language model: a softmax over the vocabulary, with a fused loss."""

import threading
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from nlpexp.nn.layers import apply_linear, get_compute_dtype
from nlpexp.nn.padding import SIZE_MULTIPLE, round_up_size
from nlpexp.nn.utils import copy_array_to_device

SoftmaxKind = Literal["auto", "exact", "sampled"]

SAMPLING_POWER = 0.6
MAX_GPU_EXACT_WORDS = 50_000
MAX_CPU_LOGITS = 1 << 23  # elements per chunk
MAX_GPU_LOGITS = 1 << 28
MAX_CPU_SCORING_LOGITS = 1 << 21  # much larger arrays cost page faults
MIN_PROBABILITY = torch.finfo(torch.float32).tiny

_thread_local = threading.local()


class WordSoftmax(nn.Module):
    """p(word | h) ∝ exp(table[word] · h + bias[word]). The bias starts at the log of `counts`.

    Scoring is always exact. Training may use a sampled softmax (Jean et al. 2015): the vocabulary
    is partitioned into `samples` groups, one word is sampled from each, and the target replaces
    the sample of its own group. With each logit corrected for its sampling probability, the
    sampled loss has the same optimum as the exact one.
    """

    groups: Tensor
    correction: Tensor

    def __init__(
        self,
        table: nn.Embedding,
        counts: Sequence[int],
        kind: SoftmaxKind = "auto",
        samples: int = 512,
    ) -> None:
        super().__init__()
        smoothed = torch.tensor(counts, dtype=torch.float64) + 0.5
        self.table = table
        self.bias = nn.Parameter((smoothed / smoothed.sum()).log().float()[:, None])
        self.kind, self.samples = kind, min(samples, len(counts))
        weights = smoothed**SAMPLING_POWER
        groups = assign_balanced_groups(weights, self.samples)
        probabilities = weights / groups.bincount(weights)[groups]  # within the group
        self.cumulative = probabilities.cumsum(0)  # not a buffer, since MPS has no float64
        self.register_buffer("groups", groups, persistent=False)
        self.register_buffer("correction", -probabilities.log().float(), persistent=False)

    @property
    def training_kind(self) -> SoftmaxKind:
        """`exact` or `sampled`: for `auto`, whichever is faster on the device."""
        if self.kind != "auto":
            return self.kind
        max_exact_size = max(2 * self.samples, 0 if self.bias.is_cpu else MAX_GPU_EXACT_WORDS)
        return "sampled" if len(self.bias) > max_exact_size else "exact"

    def loss(self, features: Tensor, targets: Tensor) -> Tensor:
        """Return the summed cross-entropy of `features` [..., d]. `targets` of -1 are padding."""
        features, targets = features.flatten(0, -2), targets.flatten()
        if not self.training or self.training_kind == "exact":
            weight, bias = self.table.weight, self.bias[:, 0]
            return LinearCrossEntropy.apply(features, weight, bias, targets, None)

        negatives = copy_array_to_device(self.sample_negatives(), targets.device)
        words = torch.cat([negatives, targets.clamp(min=0)])
        sizes, sparse = [self.samples, len(targets)], words.is_cpu
        weight, target_weight = embedding(words, self.table.weight, sparse=sparse).split(sizes)
        biases = embedding(words, self.bias, sparse=sparse)[:, 0] + self.correction[words]
        bias, target_bias = biases.split(sizes)
        target_logits = (features * target_weight).sum(1) + target_bias
        columns = self.groups[targets].where(targets >= 0, -1)
        return LinearCrossEntropy.apply(features, weight, bias, columns, target_logits)

    def sample_negatives(self) -> Tensor:
        """Return one word from each group, as [samples]."""
        device = torch.device("cpu") if self.bias.is_mps else self.bias.device
        self.cumulative = copy_array_to_device(self.cumulative, device)
        uniform = torch.rand(self.samples, dtype=torch.float64, device=device).clamp(1e-9, 1 - 1e-9)
        points = torch.arange(self.samples, device=device) + uniform
        return torch.searchsorted(self.cumulative, points)

    def logits(self, features: Tensor) -> Tensor:
        """Map `features` [n, d] to logits [n, words]."""
        return torch.addmm(self.bias[:, 0], features, self.table.weight.T)

    @torch.no_grad()
    def score(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the exact log-probability of `targets` [n], and whether each is the argmax."""
        scores = features.new_empty(len(features), 2)
        max_logits = MAX_CPU_SCORING_LOGITS if features.is_cpu else MAX_GPU_LOGITS
        chunk_size = round_up_size(max(1, max_logits // len(self.bias)), min_step=64)
        for start in range(0, len(features), chunk_size):
            rows = slice(start, start + chunk_size)
            logits = apply_linear(features[rows], self.table.weight, self.bias[:, 0])
            torch.log_softmax(logits, 1, out=logits)
            scores[rows, :1] = logits.gather(1, targets[rows, None])
            scores[rows, 1] = logits.amax(1)
            del logits  # so that the next chunk reuses the memory
        return scores[:, 0], scores[:, 0] == scores[:, 1]


def assign_balanced_groups(weights: Tensor, count: int) -> Tensor:
    """Return each item's index among `count` contiguous groups of near-equal total weight."""
    descending = weights.sort(descending=True).values
    tail_sums = descending.flip(0).cumsum(0).flip(0)[:count]
    # If the k heaviest items are singletons, the rest fill count - k groups. k maximizes the scale.
    scale = ((count - torch.arange(count)) / tail_sums).max()
    fractions = (scale * weights).clamp(max=1)
    return (fractions.cumsum(0) - fractions / 2).long()


class LinearCrossEntropy(torch.autograd.Function):
    """The summed cross-entropy of a linear layer's logits. Negative targets are padding.

    One bounded buffer holds the logits, then the probabilities, then their gradient. The loss
    saturates at 87 nats a row, where a probability underflows, but the gradient stays exact.
    """

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,  # [n, d]
        weight: Tensor,  # [classes, d]
        bias: Tensor,  # [classes]
        targets: Tensor,  # [n]
        target_logits: Tensor | None,  # [n]: replaces each row's logit in its target's column
    ) -> Tensor:
        dtype, compute = weight.dtype, get_compute_dtype(weight)
        mask, columns = (targets >= 0)[:, None], targets.clamp(min=0)
        x, w, b = features.to(compute) * mask, weight.to(compute), bias.to(compute)
        if not x.is_cpu and (padding := -len(w) % SIZE_MULTIPLE):  # for tensor cores
            w, b = pad(w, (0, 0, 0, padding)), pad(b, (0, padding), value=-torch.inf)

        d_x, d_w, d_b = torch.empty_like(x), None, None
        p_target, buffer = x.new_empty(len(x)), _get_logits_buffer(x, len(w))
        with torch.autocast(x.device.type, enabled=False):
            for start in range(0, len(x), len(buffer)):
                rows = slice(start, start + len(buffer))
                logits = torch.addmm(b, x[rows], w.T, out=buffer[: len(x) - start])
                # Indexed, because scatter_ copies a whole bf16 array to fp32 and back.
                at_targets = torch.arange(len(logits), device=x.device), columns[rows]
                if target_logits is not None:
                    logits[at_targets] = target_logits[rows].to(compute)
                gradient = torch.softmax(logits, 1, out=logits)  # p, minus 1 at the target
                p_target[rows] = p = gradient[at_targets]
                gradient[at_targets] = p - 1 if target_logits is None else p * 0
                torch.mm(gradient, w, out=d_x[rows])
                d_w = _accumulate(d_w, (gradient.T @ x[rows])[: len(weight)].to(dtype))
                column_sums = mask[rows].T.to(compute) @ gradient
                d_b = _accumulate(d_b, column_sums[0, : len(bias)].to(dtype))

        p_target = p_target.to(dtype).where(mask[:, 0], 1)
        d_target_logits = None if target_logits is None else p_target - 1
        ctx.gradients = d_x.mul_(mask).to(features.dtype), d_w, d_b, None, d_target_logits
        return -p_target.clamp(min=MIN_PROBABILITY).log().sum()

    @staticmethod
    def backward(ctx: Any, *d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(None if d is None else d * d_loss[0] for d in ctx.gradients)


def _get_logits_buffer(features: Tensor, class_count: int) -> Tensor:
    """Return a buffer [chunk rows, class_count], valid until this thread's next call."""
    max_logits = MAX_CPU_LOGITS if features.is_cpu else MAX_GPU_LOGITS
    row_count = max(1, min(len(features), max_logits // class_count))
    if not features.is_cpu:
        return features.new_empty(row_count, class_count)
    # Cached, because the page faults of a new buffer cost half as much as the matrix product.
    size = row_count * class_count * features.itemsize
    if not hasattr(_thread_local, "memory") or len(_thread_local.memory) < size:
        with torch.inference_mode(False):
            _thread_local.memory = torch.empty(size, dtype=torch.uint8, device="cpu")
    return _thread_local.memory[:size].view(features.dtype).view(row_count, class_count)


def _accumulate(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.add_(term)
