"""The built-in callbacks that affect training: early stopping, averaging and torch's schedulers."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nlpexp.errors import SettingsError
from nlpexp.protocols import Metrics, State
from nlpexp.training.budget import UNKNOWN_STEPS
from nlpexp.training.learners import Weights, clone_weights, preserve_weights
from nlpexp.training.schedules import LENGTH_PARAMETERS, Position, TorchSchedule
from nlpexp.training.trainer import Callback, Trainer

log = logging.getLogger(__name__)

STEPS_PER_SAMPLE = 8  # of the average: consecutive steps are too similar to be worth the pass
TIMED_SCHEDULE_LENGTH = 1000  # scheduler steps over a run whose total of steps is an estimate
SCHEDULED_KEYS = ("momentum", "betas", "weight_decay")  # that a scheduler may set, besides `lr`


class EarlyStopping(Callback):
    """Stops the run after `patience` periodic validations without improvement."""

    def __init__(self, patience: int | None) -> None:
        self.patience = patience or math.inf
        self.has_stopped = False

    def on_train_start(self, trainer: Trainer) -> None:
        if trainer.budget.has_new_limits and trainer.best.stale >= self.patience:
            trainer.best.stale = 0
        self._update(trainer)

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        self._update(trainer)

    def _update(self, trainer: Trainer) -> None:
        if self.has_stopped:  # a resume may have raised the patience
            trainer.should_stop = False
        self.has_stopped = trainer.best.stale >= self.patience
        if self.has_stopped:
            log.info("Stopping early: no improvement in %d validations.", trainer.best.stale)
            trainer.stop()

    def state_dict(self) -> State:
        return {"has_stopped": self.has_stopped}

    def load_state_dict(self, state: State) -> None:
        self.has_stopped = state["has_stopped"]


class WeightAveraging(Callback):
    """Validates the mean of the weights since `start_share` of the run (Polyak averaging)."""

    def __init__(self, start_share: float | None) -> None:
        self.start_share = math.inf if start_share is None else start_share
        self.means: Weights = {}
        self.sample_count = 0

    def on_step_end(self, trainer: Trainer) -> None:
        start_step = self.start_share * trainer.budget.total_steps
        if trainer.budget.limits[-1][0] == trainer.step - 1 < start_step:  # a new limit delays it
            self.means, self.sample_count = {}, 0
        if trainer.step % STEPS_PER_SAMPLE or trainer.step < start_step:
            return
        live = trainer.learner.weights()
        self.sample_count += 1
        if self.sample_count == 1:
            self.means = clone_weights({k: w for k, w in live.items() if w.is_floating_point()})
        else:
            torch._foreach_lerp_(*self._pair_with(live), 1 / self.sample_count)

    @contextmanager
    def wrap_validation(self, trainer: Trainer) -> Iterator[None]:
        """Swap in the mean, in which the live weights stand for the steps since the last sample."""
        live = trainer.learner.weights() if self.means else {}
        with preserve_weights({name: live[name] for name in self.means}):
            if self.means:
                means, weights = self._pair_with(live)
                step_count = self.sample_count * STEPS_PER_SAMPLE
                share = step_count / (step_count + trainer.step % STEPS_PER_SAMPLE)
                torch._foreach_lerp_(weights, means, share)
            yield

    def _pair_with(self, live: Weights) -> tuple[list[Tensor], list[Tensor]]:
        """Return the means and their `live` weights. A checkpoint's means move to the device."""
        self.means = {name: mean.to(live[name]) for name, mean in self.means.items()}
        return list(self.means.values()), [live[name] for name in self.means]

    def state_dict(self) -> State:
        return {"weights": self.means, "samples": self.sample_count}

    def load_state_dict(self, state: State) -> None:
        self.means, self.sample_count = state["weights"], state["samples"]


class _ProxyOptimizer(torch.optim.Optimizer):
    def step(self, closure: Any = None) -> Any:
        """Do nothing: a scheduler only reads and writes the parameter group."""


class TorchScheduler(Callback):
    """Runs an `LRScheduler` on a proxy optimizer, so that it serves every kind of learner."""

    def __init__(self, schedule: TorchSchedule, trainer: Trainer) -> None:
        self.schedule = schedule
        self.trainer = trainer
        self.updater = getattr(trainer.learner, "updater", None)
        instances = getattr(self.updater, "instances", None)
        defaults = instances[0].defaults if instances else {}
        self.defaults = {key: defaults[key] for key in SCHEDULED_KEYS if key in defaults}
        self.interval_steps = trainer.steps_per_epoch if schedule.interval == "epoch" else 1
        component = schedule.component
        self.length_names = [
            name
            for name in LENGTH_PARAMETERS
            if name in component.get_parameters() and not {name, "epochs"} & {*component.arguments}
        ]
        self._build(self._get_length())
        step_count = math.ceil(trainer.budget.max_steps / self.interval_steps)
        if not self.length_names and getattr(self.scheduler, "total_steps", math.inf) < step_count:
            raise SettingsError(
                f"{component.path} ends after {self.scheduler.total_steps} steps, before the run's "
                "limit. Leave out its total_steps and epochs, so that it spans the run."
            )
        trainer.get_lr_scale = self.get_scale

    def _is_timed(self) -> bool:
        budget = self.trainer.budget
        return budget.total_steps == UNKNOWN_STEPS or bool(budget.revisions)

    def _get_length(self) -> int:
        """Return the value for `length_names`, or 0 if there are none."""
        length = math.ceil(self.trainer.budget.total_steps / self.interval_steps)
        return (TIMED_SCHEDULE_LENGTH if self._is_timed() else length) * bool(self.length_names)

    def _build(self, length: int) -> None:
        self.length, self.step_count = length, 0
        proxy = _ProxyOptimizer([torch.zeros(())], self.defaults | {"lr": self.trainer.learner.lr})
        self.group = proxy.param_groups[0]
        parameters = self.schedule.component.get_parameters()
        defaults: dict[str, Any] = dict.fromkeys(self.length_names, length)
        if "steps_per_epoch" in parameters:
            defaults["steps_per_epoch"] = self.trainer.steps_per_epoch // self.interval_steps
        if "cycle_momentum" in parameters:
            defaults["cycle_momentum"] = bool({"momentum", "betas"} & {*self.defaults})
        if "mode" in parameters and self.schedule.needs_validation:
            defaults["mode"] = "max" if self.trainer.monitor.higher_is_better else "min"
        with self._forward_changes():
            self.scheduler = self.schedule.component.build(proxy, **defaults)
        proxy.step()  # or the scheduler warns of the order of calls

    @contextmanager
    def _forward_changes(self) -> Iterator[None]:
        """Copy to the real optimizer what the block changes in the proxy, besides `lr`."""
        previous = dict(self.group)
        yield
        for key in SCHEDULED_KEYS:
            if self.group.get(key) == previous.get(key):
                continue
            if key not in self.defaults:
                raise SettingsError(
                    f"{self.schedule.component.path} sets {key}, which needs an optimizer whose "
                    "_target_ is a torch.optim class with that parameter."
                )
            for group in self.updater.instances[0].param_groups:  # type: ignore[union-attr]
                group[key] = self.group[key]

    def get_scale(self, position: Position) -> float:
        """Step the scheduler up to `position`, and return its factor on `optimizer.lr`."""
        if not self.schedule.needs_validation:
            length, step_count = self._get_length(), position.step // self.interval_steps
            if length and self._is_timed():
                step_count = min(length - 1, int(position.progress * length))
            if length != self.length or step_count < self.step_count:  # the run got longer
                self._build(length)
            with self._forward_changes():
                for _ in range(self.step_count, step_count):
                    self.scheduler.step()
            self.step_count = step_count
        return self.schedule.get_scale(position) * float(self.group["lr"]) / self.trainer.learner.lr

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        if self.schedule.needs_validation and trainer.is_periodic_validation():
            self.scheduler.step(metrics[trainer.monitor.metric])

    def state_dict(self) -> State:
        """Leave out functions, which the constructor restores."""
        return {
            "length": self.length,
            "step_count": self.step_count,
            "group": {key: value for key, value in self.group.items() if key != "params"},
            "scheduler": {k: v for k, v in self.scheduler.state_dict().items() if not callable(v)},
        }

    def load_state_dict(self, state: State) -> None:
        self.length, self.step_count = state["length"], state["step_count"]
        self.scheduler.load_state_dict(state["scheduler"])
        self.group.update(state["group"])


class Pruning(Callback):
    """Calls `report` with the run's progress and best cost, so that a search can end the trial."""

    def __init__(self, report: Callable[[float, float], None]) -> None:
        self.report = report

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        if trainer.monitor.metric in trainer.best.metrics and not trainer.is_done():
            progress = trainer.step / trainer.budget.total_steps
            self.report(progress, trainer.monitor.get_cost(trainer.best.metrics))
