"""A linear-chain CRF (Lafferty et al. 2001), over the emission scores of packed sentences.

On a CPU the recursions are Numba kernels. Training on a GPU runs them in torch, to avoid copies.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from nlpexp.data.sentences import Indices
from nlpexp.kernels.decoding import MIN_RELATIVE_SCORE, compute_lattice, decode_tags
from nlpexp.nn.layout import Layout

FORBIDDEN_SCORE = -1e4  # where minus infinity would make a gradient NaN
MAX_TRANSFER_ENTRIES = 1 << 25  # tokens × tags²; beyond it, the recursion goes token by token


class CRF(nn.Module):
    """`allowed` [tags + 1, tags + 1] marks the legal transitions; its last index is the sentence
    boundary. Without `learn_transitions`, the loss is per token and `allowed` only masks decoding.

    `scores` are [tokens, tags], and `tags` are [tokens], with `IGNORE_INDEX` at padding.
    """

    forbidden: Tensor

    def __init__(self, allowed: NDArray[np.bool_], learn_transitions: bool = True) -> None:
        super().__init__()
        self.transitions = nn.Parameter(torch.zeros(allowed.shape)) if learn_transitions else None
        self.register_buffer("forbidden", torch.from_numpy(~allowed), persistent=False)
        self.is_independent = not learn_transitions and bool(allowed.all())

    def grow_from(self, smaller: Self) -> None:
        """Copy the transitions of `smaller`, whose tags are the first tags of this CRF."""
        if self.transitions is not None and smaller.transitions is not None:
            indices = torch.tensor([*range(len(smaller.transitions) - 1), -1])
            self.transitions.data.zero_()[indices[:, None], indices] = smaller.transitions.data

    def mask_transitions(self) -> Tensor:
        """Return the transition scores [tags + 1, tags + 1], minus infinity where forbidden."""
        scores = self.forbidden.float() * 0 if self.transitions is None else self.transitions
        return scores.masked_fill(self.forbidden, -torch.inf)

    def cross_entropy(self, scores: Tensor, tags: Tensor, layout: Layout) -> Tensor:
        """Return the negative log-likelihood of `tags`, summed over the sentences."""
        if self.transitions is None:
            return cross_entropy(scores, tags, reduction="sum")
        if scores.is_cpu:
            log_partition = _LogPartition.apply(scores, self.mask_transitions(), layout.edges)
        elif scores.is_mps or scores.numel() * scores.shape[1] > MAX_TRANSFER_ENTRIES:
            log_partition = self._reduce_paths(scores, tags >= 0, layout, torch.logsumexp)
        else:
            log_partition = self._multiply_transfer_matrices(scores, tags >= 0, layout)
        return log_partition - self._score_paths(scores, tags, layout)

    def margin(self, scores: Tensor, tags: Tensor, layout: Layout) -> Tensor:
        """Return the structured hinge loss of `tags` with Hamming cost, summed over sentences."""
        augmented = scores + (tags[:, None] != torch.arange(scores.shape[1], device=tags.device))
        if self.transitions is None:
            best = (augmented.max(1).values * (tags >= 0)).sum()
        elif scores.is_cpu:
            path = torch.from_numpy(self.decode(augmented, layout.edges))
            best = self._score_paths(augmented, path, layout)
        else:
            best = self._reduce_paths(augmented, tags >= 0, layout, torch.amax)
        return best - self._score_paths(scores, tags, layout)

    def decode(self, scores: Tensor, offsets: Indices) -> Indices:
        """Return the best legal tags [tokens] of the sentences that start at `offsets`."""
        if self.is_independent:
            return scores.argmax(1).cpu().numpy()
        emissions = scores.detach().cpu().contiguous().numpy()
        return decode_tags(emissions, _to_float64_array(self.mask_transitions()), offsets)

    def compute_span_probabilities(
        self, scores: Tensor, offsets: Indices, path: Indices, starts: Indices, ends: Indices
    ) -> NDArray[np.float64]:
        """Return the marginal probability of each path[start:end], as [spans]."""
        if self.is_independent:
            token_scores = _to_float64_array(scores.log_softmax(1))[np.arange(len(path)), path]
            totals = np.cumulative_sum(token_scores, include_initial=True)
            return np.exp(totals[ends] - totals[starts])
        transitions = _to_float64_array(self.mask_transitions())
        lattice = compute_lattice(_to_float64_array(scores), transitions, offsets)
        return lattice.compute_span_probabilities(transitions, path, starts, ends)

    def _reduce_paths(
        self, scores: Tensor, mask: Tensor, layout: Layout, reduce: Callable[[Tensor, int], Tensor]
    ) -> Tensor:
        """Return the sum over the sentences of `reduce` over the scores of all their paths."""
        pairs = self.mask_transitions().clamp(min=FORBIDDEN_SCORE)
        first, *others = layout.pad_by_repeating(scores)
        alpha, inner = first + pairs[-1, :-1], pairs[:-1, :-1]  # [rows, tags], [tags, tags]
        for step, is_token in zip(others, layout.is_token[1:, :, None], strict=True):
            alpha = (reduce(alpha[:, :, None] + inner, 1) + step).where(is_token, alpha)
        return (reduce(alpha + pairs[:-1, -1], 1) * mask[layout.offsets[:-1]]).sum()

    def _multiply_transfer_matrices(self, scores: Tensor, mask: Tensor, layout: Layout) -> Tensor:
        """Return the summed log partition function, in log₂(tokens) rounds of matrix products.

        A token's matrix has the potential of each tag after each tag. A sentence's first token has
        equal rows, so the product over all tokens is the product of the partition functions.
        """
        pairs, (token_count, tag_count) = self.mask_transitions().double(), scores.shape
        is_first, is_last = layout.positions[:, None] == 0, layout.reverse_positions[:, None] == 0
        maxima = scores.detach().amax(1, keepdim=True)
        relative_scores = (scores - maxima).clamp(min=MIN_RELATIVE_SCORE / 2).double()
        boundary_scores = pairs[-1, :-1].where(is_first, 0) + pairs[:-1, -1].where(is_last, 0)
        factors = (relative_scores + boundary_scores).exp()
        # Fillers, and the padding to a power of 2, have a matrix that keeps the sum of a row.
        padding = 0, 0, 0, (1 << (token_count - 1).bit_length()) - token_count
        factors = pad(factors.where(mask[:, None], 1 / tag_count), padding, value=1 / tag_count)
        has_previous = pad(mask[:, None] & ~is_first, padding)[:, :, None]
        matrices, scales = factors[:, None] * pairs[:-1, :-1].exp().where(has_previous, 1), []
        while len(matrices) > 1:
            matrices = torch.bmm(*matrices.unflatten(0, (-1, 2)).unbind(1))
            scales.append(matrices.detach().amax((1, 2)))
            matrices = matrices / scales[-1][:, None, None]
        total = torch.cat([matrices[0, 0].sum()[None], *scales]).log().sum()
        return (total + (maxima[:, 0] * mask).sum()).to(scores.dtype)

    def _score_paths(self, scores: Tensor, tags: Tensor, layout: Layout) -> Tensor:
        """Return the sum of the emission and transition scores along `tags`."""
        mask, tags, boundary = tags >= 0, tags.clamp(min=0), scores.shape[1]
        total = scores.gather(1, tags[:, None])[:, 0]
        if self.transitions is not None:
            previous, stride = tags.roll(1).where(layout.positions > 0, boundary), boundary + 1
            pairs = torch.stack([previous * stride + tags, tags * stride + boundary])
            incoming, final = self.transitions.flatten().gather(0, pairs.flatten()).view_as(pairs)
            total = total + incoming + final * (layout.reverse_positions == 0)
        return (total * mask).sum()


class _LogPartition(torch.autograd.Function):
    """log Σ exp(score of a path). Its gradient is the expected count of each tag and transition."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor, transitions: Tensor, offsets: Indices) -> Tensor:
        lattice = compute_lattice(
            _to_float64_array(scores), _to_float64_array(transitions), offsets
        )
        counts = lattice.alpha * lattice.beta, lattice.transition_counts
        ctx.save_for_backward(*(torch.from_numpy(each).to(scores) for each in counts))
        return scores.new_tensor(lattice.log_partition)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return *(d_outputs[0] * counts for counts in ctx.saved_tensors), None


def _to_float64_array(tensor: Tensor) -> NDArray[np.float64]:
    values = tensor.detach().cpu()  # before the conversion, since MPS has no float64
    return values.to(torch.float64, copy=True).contiguous().numpy()
