"""Checking autograd's gradients against central differences."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

STEP = 1e-4
KINK_STEP = 1e-6  # a second try, since a step across a kink, such as ReLU's, measures no slope
TOLERANCE = 1e-4
ENTRY_COUNT = 4  # of each kind in a parameter


class GradientCheck(NamedTuple):
    """The result for one parameter."""

    parameter: str
    shape: tuple[int, ...]
    error: float  # the largest, relative to the slope
    retries: int  # with the smaller step

    @property
    def passed(self) -> bool:
        """Whether the error is within `TOLERANCE`."""
        return self.error <= TOLERANCE


def check_gradients(model: nn.Module, loss: Callable[[], Tensor]) -> list[GradientCheck]:
    """Return a result for each parameter of a float64 `model`. Each `loss()` gets the same seed."""

    def compute_seeded_loss() -> Tensor:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return loss()

    weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
    value = compute_seeded_loss()
    gradients = torch.autograd.grad(value, list(weights.values()), materialize_grads=True)
    noise = 1e-6 * max(1.0, abs(value.item()))  # slopes below it are lost in rounding
    with torch.no_grad():
        return [
            GradientCheck(
                name,
                tuple(weight.shape),
                *_measure_error(weight, gradient.to_dense(), compute_seeded_loss, noise),
            )
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True)
        ]


def _measure_error(
    weight: Tensor, gradient: Tensor, loss: Callable[[], Tensor], noise: float
) -> tuple[float, int]:
    original = weight.clone()

    def compute_error(direction: Tensor, step: float) -> Tensor:
        losses = []
        for sign in (1, -1):
            torch.add(original, direction, alpha=sign * step, out=weight)
            losses.append(loss())
        weight.copy_(original)
        numerical, analytical = (losses[0] - losses[1]) / (2 * step), (gradient * direction).sum()
        return (numerical - analytical).abs() / numerical.abs().maximum(analytical.abs()).clamp(
            min=noise
        )

    errors, retries = [], 0
    for direction in _generate_directions(gradient):
        errors.append(compute_error(direction, STEP))
        if errors[-1] > TOLERANCE:
            errors[-1] = errors[-1].minimum(compute_error(direction, KINK_STEP))
            retries += 1
    return torch.stack(errors).max().nan_to_num(torch.inf).item(), retries


def _generate_directions(gradient: Tensor) -> Iterator[Tensor]:
    """Yield unit vectors: the largest entries of `gradient`, other non-zero ones, and random ones.

    The last direction is dense, to reveal a gradient missing from a few rows of a large table.
    """
    flat = gradient.flatten()
    nonzero = flat.nonzero()[:, 0]
    entries = [
        flat.abs().topk(min(ENTRY_COUNT, len(flat))).indices,
        nonzero[torch.randperm(len(nonzero))[:ENTRY_COUNT]],
        torch.randint(len(flat), (ENTRY_COUNT,)),
    ]
    for entry in torch.cat(entries).unique():
        yield torch.zeros_like(flat).index_fill_(0, entry, 1).view(gradient.shape)
    yield torch.randn_like(gradient) / len(flat) ** 0.5
