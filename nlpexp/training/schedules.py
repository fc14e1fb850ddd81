"""The choices of `schedule=`. A built-in schedule is a pure function of the run's progress."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple

from nlpexp.errors import SettingsError
from nlpexp.settings import Count, Natural, Positive, Probability, Share, check_settings
from nlpexp.training.settings import SCHEDULER_BASE, Component, TargetSettings

LENGTH_PARAMETERS = ("T_max", "total_steps")  # of torch's schedulers; by default the run's length


class Position(NamedTuple):
    """A run's progress before a step."""

    step: int  # steps taken so far
    total_steps: int
    steps_per_epoch: int
    plateau_count: int

    @property
    def progress(self) -> float:
        """The fraction of the run that is done."""
        return min(1.0, self.step / self.total_steps)


class Schedule(TargetSettings):
    """A factor on the learning rate: a linear warm-up times `get_decay`."""

    needs_validation: ClassVar[bool] = False

    warmup_steps: Natural = 0
    max_warmup_share: Share | None = None  # of the run

    def get_scale(self, position: Position) -> float:
        """Return the factor on `optimizer.lr` at `position`."""
        warmup_steps: float = self.warmup_steps
        if self.max_warmup_share:
            warmup_steps = min(warmup_steps, self.max_warmup_share * position.total_steps)
        return min(1.0, (position.step + 1) / max(1, warmup_steps)) * self.get_decay(position)

    @abstractmethod
    def get_decay(self, position: Position) -> float:
        """Return the factor at `position`, without the warm-up."""

    def is_plateau(self, stale_count: int) -> bool:
        """Return whether `stale_count` validations without improvement reduce the rate."""
        return False


class Constant(Schedule):
    """No decay."""

    def get_decay(self, position: Position) -> float:
        return 1.0


class Step(Schedule):
    """Multiplies the rate by `factor` every `epochs`."""

    epochs: Positive
    factor: Share

    def get_decay(self, position: Position) -> float:
        return self.factor ** int(position.step / (position.steps_per_epoch * self.epochs))


class Linear(Schedule):
    """Decays linearly to 0 over the last `decay_share` of the run."""

    decay_share: Share

    def get_decay(self, position: Position) -> float:
        return min(1.0, (1 - position.progress) / self.decay_share)


class Cosine(Schedule):
    """Decays to 0 along half a cosine period."""

    def get_decay(self, position: Position) -> float:
        return (1 + math.cos(math.pi * position.progress)) / 2


class Cyclic(Schedule):
    """Triangular `cycles` between `floor` and 1."""

    cycles: Count
    floor: Probability

    def get_decay(self, position: Position) -> float:
        triangle = 1 - abs(2 * (position.progress * self.cycles % 1) - 1)
        return self.floor + (1 - self.floor) * triangle


class Plateau(Schedule):
    """Multiplies the rate by `factor` after every `patience` validations without improvement."""

    needs_validation = True

    patience: Count
    factor: Share

    def get_decay(self, position: Position) -> float:
        return self.factor**position.plateau_count

    def is_plateau(self, stale_count: int) -> bool:
        return stale_count > 0 and stale_count % self.patience == 0


class TorchSchedule(Constant):
    """The settings of an `LRScheduler` class, whose decay the `TorchScheduler` callback applies."""

    component: Any
    interval: Literal["step", "epoch"] = "step"

    def get_config(self) -> dict[str, Any]:
        own_values = self.model_dump(exclude_unset=True, exclude={"component"})
        return self.component.get_config() | own_values

    def get_targets(self) -> list[Any]:
        return self.component.get_targets()


class TorchPlateauSchedule(TorchSchedule):
    """The settings of `ReduceLROnPlateau`, which steps after each validation."""

    needs_validation = True


def check_schedule(section: dict[str, Any]) -> Schedule:
    """Check the `schedule` section, whose `_target_` is a `Schedule` or an `LRScheduler`."""
    component = Component.from_config("schedule", section)
    if component.is_subclass(f"{__name__}.Schedule") and "component" not in section:
        return check_settings(component.target, component.arguments, "schedule")
    if not component.is_subclass(SCHEDULER_BASE):
        raise SettingsError(
            f"schedule._target_ must name a subclass of {SCHEDULER_BASE} or of "
            f"{__name__}.Schedule, and {component.path} is neither."
        )
    is_plateau = component.is_subclass("torch.optim.lr_scheduler.ReduceLROnPlateau")
    component, values = component.split_arguments("warmup_steps", *["interval"] * (not is_plateau))
    component.check_arguments(1, *LENGTH_PARAMETERS)
    schema = TorchPlateauSchedule if is_plateau else TorchSchedule
    return check_settings(schema, values | {"component": component}, "schedule")
