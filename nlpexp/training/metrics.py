"""Buffering step statistics and logged scalars, which are read from the device all at once."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from nlpexp.errors import DivergenceError
from nlpexp.protocols import GradientNorms, LoggedScalar, Metrics, StepStats
from nlpexp.training import distributed

# A finite loss has diverged once it exceeds both this and a multiple of the first loss. As a
# cross-entropy, it gives the correct answer a probability of 10^-17.
DIVERGED_LOSS = 40
DIVERGED_LOSS_RATIO = 4
# AdaGrad's first steps overshoot on a tiny vocabulary and recover, so they have a higher limit.
EARLY_STEPS = 20
EARLY_LOSS_FACTOR = 10


class Record(NamedTuple):
    """The `scalars`, by name, that were logged at `step`, after `seconds` of training."""

    step: int
    seconds: float
    scalars: Metrics


class MetricBuffer:
    """The steps and scalars since the last read of the device."""

    def __init__(self, clip_norm: float | None = None, by_layer: bool = False) -> None:
        self.clip_norm = clip_norm
        self.by_layer = by_layer
        self.first_loss: float | None = None
        self.steps: list[StepStats] = []
        self._step_seconds = 0.0
        self._scalars: list[tuple[int, float, LoggedScalar]] = []

    def add(self, stats: StepStats, start_time: float) -> None:
        """Buffer a step that began at `start_time`."""
        self.steps.append(stats)
        self._step_seconds += time.perf_counter() - start_time

    def add_scalars(self, step: int, seconds: float, scalars: Iterable[LoggedScalar]) -> None:
        """Buffer `scalars` that were logged at `step`."""
        self._scalars += [(step, seconds, scalar) for scalar in scalars]

    def pop_records(self) -> list[Record]:
        """Return each step's scalars, averaged over micro-batches and ranks. All ranks call it."""
        start_time = time.perf_counter()
        buffered, self._scalars = self._scalars, []
        values = _read_values([scalar.value for *_, scalar in buffered])
        self._step_seconds += (time.perf_counter() - start_time) * bool(self.steps)
        local_rows = [
            (step, seconds, scalar.name, value, scalar.weight)
            for (step, seconds, scalar), value in zip(buffered, values, strict=True)
        ]
        samples: dict[int, dict[str, list[tuple[float, float]]]] = {}
        times = {}
        for rows in distributed.all_gather_objects(local_rows):
            for step, seconds, name, value, weight in rows:
                times[step] = seconds
                samples.setdefault(step, {}).setdefault(name, []).append((value, weight))
        return [
            Record(step, times[step], {k: _compute_mean(v) for k, v in samples[step].items()})
            for step in sorted(samples)
        ]

    def pop_means(self, last_step: int, unit: str = "tokens") -> Metrics:
        """Return the means over the buffered steps. Raise if training has diverged."""
        start_time = time.perf_counter()
        sizes = [stats.size for stats in self.steps]
        losses = _read_values([stats.loss for stats in self.steps])
        gradients = [stats.gradient_norms for stats in self.steps if stats.gradient_norms]
        norms = _read_values([each.total for each in gradients]) or [0.0] * len(sizes)
        seconds = self._step_seconds + time.perf_counter() - start_time  # with the wait for a GPU
        self.steps, self._step_seconds = [], 0.0

        if self.first_loss is None:
            self.first_loss = losses[0] / sizes[0]
        max_loss = max(DIVERGED_LOSS, DIVERGED_LOSS_RATIO * self.first_loss)
        rows = zip(losses, sizes, norms, strict=True)
        for step, (loss, size, norm) in enumerate(rows, start=last_step - len(sizes) + 1):
            limit = max_loss * (EARLY_LOSS_FACTOR if step <= EARLY_STEPS else 1)
            if not math.isfinite(loss + norm) or loss / size > limit:
                gradient = f", its gradient norm {norm:.4g}" if gradients else ""
                raise make_divergence_error(step, f"the loss is {loss / size:.4g}{gradient}")
        means = {"loss": sum(losses) / sum(sizes), f"{unit}_per_second": sum(sizes) / seconds}
        if gradients:
            means["gradient_norm"] = fmean(norms)
        if gradients and self.clip_norm:
            means["clipped_share"] = fmean(norm > self.clip_norm for norm in norms)
        return means | (_compute_layer_norms(gradients) if self.by_layer else {})


def _read_values(values: list[Tensor | float]) -> list[float]:
    """Return `values` as floats, with one transfer for each device."""
    by_device = defaultdict(list)
    for value in values:
        if isinstance(value, Tensor):
            by_device[value.device].append(value)
    read = {device: iter(torch.stack(tensors).tolist()) for device, tensors in by_device.items()}
    return [next(read[value.device]) if isinstance(value, Tensor) else value for value in values]


def _compute_mean(samples: list[tuple[float, float]]) -> float:
    """Return the weighted mean of (value, weight) pairs, exactly if all values are equal."""
    if all(value == samples[0][0] for value, _ in samples):
        return samples[0][0]
    return sum(value * weight for value, weight in samples) / sum(weight for _, weight in samples)


def _compute_layer_norms(steps: list[GradientNorms]) -> Metrics:
    rows = iter(torch.cat([step.by_parameter for step in steps]).tolist() if steps else ())
    norms = defaultdict(list)
    for name in (name for step in steps for name in step.names):
        norms[name].append(next(rows))
    return {f"gradient_norm/{name}": fmean(values) for name, values in norms.items()}


def make_divergence_error(step: int, symptom: str) -> DivergenceError:
    """Return the error for a run that diverged at `step`."""
    return DivergenceError(
        f"Training diverged at step {step}: {symptom}. Lower optimizer.lr. "
        "Any model and checkpoint saved earlier are kept."
    )
