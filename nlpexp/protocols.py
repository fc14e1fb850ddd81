"""The interfaces between the trainer and tasks, models and learners. This module needs no torch."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

if TYPE_CHECKING:
    from torch import Tensor, nn

Metrics = dict[str, float]
State = dict[str, Any]  # tensors and plain types only, for torch.load(weights_only=True)
Carried = tuple["Tensor", ...]  # recurrent state between batches; empty at the start of a sequence


class Loss(NamedTuple):
    """A model's output for a batch. `total + penalty` is minimised, and `total` is logged."""

    total: Tensor  # summed over the batch's predictions
    carried: Carried = ()
    penalty: Tensor | float = 0.0


class LoggedScalar(NamedTuple):
    """One logged value. A step's values with the same name are averaged by `weight`."""

    name: str
    value: Tensor | float
    weight: float = 1.0

    @classmethod
    def from_value(cls, name: str, value: Any) -> Self:
        """Copy a number or a one-element tensor, without reading the device."""
        if not hasattr(value, "detach"):
            return cls(str(name), float(value))
        if value.numel() != 1:
            raise ValueError(f"log({name!r}) takes one number, not shape {list(value.shape)}.")
        return cls(str(name), value.detach().reshape(()).float().clone())


_scalars = ContextVar[list[LoggedScalar] | None]("scalars", default=None)


def log_scalar(name: str, value: Tensor | float) -> None:
    """Log `value` at the current training step. In validation and prediction it does nothing."""
    if (scalars := _scalars.get()) is not None:
        scalars.append(LoggedScalar.from_value(name, value))


@contextmanager
def collect_scalars() -> Iterator[list[LoggedScalar]]:
    """Yield the list to which `log_scalar` appends inside the block."""
    scalars: list[LoggedScalar] = []
    token = _scalars.set(scalars)
    try:
        yield scalars
    finally:
        _scalars.reset(token)


class GradientNorms(NamedTuple):
    """The L2 norms of one step's gradients, before clipping."""

    total: Tensor
    by_parameter: Tensor  # [parameters]
    names: tuple[str, ...]  # of those parameters


class StepStats(NamedTuple):
    """One step's totals. Tensors stay on the device, so that a step never waits for it."""

    loss: Tensor
    size: int
    gradient_norms: GradientNorms | None = None
    scalars: Sequence[LoggedScalar] = ()


class MonitoredMetric(NamedTuple):
    """The validation metric that selects the best weights and ranks runs."""

    metric: str
    higher_is_better: bool

    def get_cost(self, metrics: Metrics) -> float:
        """Return its value in `metrics`, negated if higher is better."""
        return metrics[self.metric] * (-1 if self.higher_is_better else 1)

    def is_better(self, new: Metrics, old: Metrics) -> bool:
        """Return whether `new` is strictly better than `old`."""
        return self.get_cost(new) < self.get_cost(old)


class Batch(Protocol):
    """The data of one optimizer step."""

    @property
    def size(self) -> int:
        """The number of predictions that the loss sums over."""

    @property
    def continues(self) -> bool:
        """Whether each row continues the same row of the previous batch."""

    def split(self, parts: int) -> Sequence[Self]:
        """Return at most `parts` micro-batches that divide the rows."""


class MediaLogger(Protocol):
    """Where a task sends samples of its model's output."""

    def log_text(self, tag: str, text: str) -> None:
        """Log `text` under `tag` at the current step."""

    def log_image(self, tag: str, png: bytes) -> None:
        """Log a PNG file's content under `tag` at the current step."""


class Task(Protocol):
    """The data, evaluation and export that the trainer needs."""

    monitor: MonitoredMetric  # the default of `trainer.monitor`
    unit: str  # what a batch's size counts, such as tokens
    keeps_best: bool  # or else the last weights, as when its only metrics are benchmarks
    probe_share: float  # of the validation data, scored to estimate the time for all of it
    default_epochs: int  # the length of a run that has no limit

    @property
    def splits(self) -> Collection[str]:
        """The names of the splits that have data."""

    def batches(self, epoch: int) -> Sequence[Batch]:
        """Return lazy batches, determined by the seed and `epoch`, equally many in each epoch."""

    def evaluate(self, split: str, share: float = 1.0) -> Metrics:
        """Return the metrics of `share` of a split. All ranks call it; see `map_sharded`."""

    def training_metrics(self, mean_loss: float) -> Metrics:
        """Return the metrics that derive from the training loss, such as perplexity."""

    def report(self, logger: MediaLogger, /) -> None:
        """Log samples of the model's output."""

    def export(self, directory: Path, /) -> None:
        """Save the model, with its current weights, in `directory`."""

    def state_dict(self) -> State:
        """Return what a resume needs to rebuild the task and to detect changed data."""


class Learner(Protocol):
    """The algorithm that updates a model's weights."""

    lr: float
    model: nn.Module

    def step(self, batch: Any, lr_scale: float) -> StepStats:
        """Update the weights on `batch`, at the learning rate `lr * lr_scale`."""

    def weights(self) -> dict[str, Tensor]:
        """Return the model's tensors by name. They share its memory."""

    def state_dict(self) -> State:
        """Return the weights and the optimizer's state."""

    def load_state_dict(self, state: State) -> None:
        """Restore a result of `state_dict`."""
