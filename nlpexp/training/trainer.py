"""The training loop, and the hooks through which callbacks extend it."""

import math
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nlpexp.errors import Interrupted, SettingsError, format_suggestion
from nlpexp.protocols import (
    Learner,
    LoggedScalar,
    Metrics,
    MonitoredMetric,
    State,
    StepStats,
    Task,
    collect_scalars,
)
from nlpexp.training import distributed
from nlpexp.training.budget import Budget, ReplayLog, defer_signals
from nlpexp.training.learners import Weights, check_state, clone_weights, overwrite_weights
from nlpexp.training.metrics import MetricBuffer, Record, make_divergence_error
from nlpexp.training.schedules import Position, Schedule
from nlpexp.training.settings import TrainerSettings
from nlpexp.training.sharding import RankGroup, ScoringCancelled, score_sharded
from nlpexp.utils.formatting import format_metrics

STEPS_PER_FLUSH = 25
MAX_SECONDS_PER_FLUSH = 1  # when steps are slow
# When steps are fast: a flush waits for the device, which then idles until the next step.
MIN_SECONDS_PER_FLUSH = 0.1
MIN_SHARE_PER_FLUSH = 0.01  # of the time so far
# The words in a metric's name that make lower values better, unless `trainer.monitor_mode` is set.
MINIMIZED_WORDS = {
    *("loss", "perplexity", "bits", "entropy", "nll", "error", "errors", "distance"),
    *("rmse", "mse", "mae", "wer", "cer"),
}


class Callback:
    """Hooks into training. Every rank calls them, except that only rank 0 calls `on_log*`."""

    def on_train_start(self, trainer: "Trainer") -> None:
        """Called before the first step, and on each resume after `load_state_dict`."""

    def on_step_end(self, trainer: "Trainer") -> None:
        """Called after each optimizer step, which `trainer.step` already counts."""

    def wrap_validation(self, trainer: "Trainer") -> AbstractContextManager[Any]:
        """Return a context around a validation and its `on_validation_end`."""
        return nullcontext()

    def on_validation_end(self, trainer: "Trainer", metrics: Metrics) -> None:
        """Called with each validation's `metrics`, while the model has the validated weights."""

    def on_resume_point(self, trainer: "Trainer", is_last: bool) -> None:
        """Called after a step and its validation, where a checkpoint would resume exactly."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called when the run finishes, with the best weights and `trainer.results` in place."""

    def teardown(self, trainer: "Trainer", error: BaseException | None) -> None:
        """Called last, also after an `error` or a signal."""

    def on_log(self, trainer: "Trainer", records: list[Record]) -> None:
        """Called with the scalars that were logged since the last call, in order of steps."""

    def on_log_text(self, trainer: "Trainer", tag: str, text: str) -> None:
        """Called for each `trainer.log_text`."""

    def on_log_image(self, trainer: "Trainer", tag: str, png: bytes) -> None:
        """Called for each `trainer.log_image`."""

    def state_dict(self) -> State:
        """Return the state to save in a checkpoint: tensors and plain types."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """Restore rank 0's result of `state_dict`. Its tensors are on the CPU."""


@dataclass
class BestModel:
    """The best validation so far. The field names are checkpoint keys."""

    metrics: Metrics = field(default_factory=dict)
    weights: Weights = field(default_factory=dict)  # empty if the task keeps the last weights
    step: int = 0
    stale: int = 0  # periodic validations since the last improvement
    plateaus: int = 0
    validated_at: list[int] = field(default_factory=list)


class Trainer:
    """Trains `learner` on `task`, and calls `callbacks` in their order."""

    def __init__(
        self,
        task: Task,
        learner: Learner,
        schedule: Schedule,
        settings: TrainerSettings,
        replay_log: ReplayLog | None = None,
    ) -> None:
        self.task = task
        self.learner = learner
        self.schedule = schedule
        self.settings = settings
        self.replay_log = replay_log  # if given, it replaces the clock and the limits
        self.callbacks: dict[str, Callback] = {}  # by the checkpoint key of their state
        self.get_lr_scale: Callable[[Position], float] = schedule.get_scale
        self.run_directory = Path()
        self.config: dict[str, Any] = {}  # the run's settings, by dotted key
        self.monitor = _choose_monitor(task.monitor, settings)
        self.steps_per_epoch = len(task.batches(0))
        requires_validation = (
            settings.valid_steps
            or settings.patience
            or schedule.needs_validation
            or (task.keeps_best and not settings.max_seconds)
        )
        self.budget = Budget(
            settings, self.steps_per_epoch, task.default_epochs, not requires_validation
        )
        self.step = 0
        self.token_count = 0
        self.learning_rate = 0.0  # of the last step
        self.best = BestModel()
        self.has_improved = False  # in the last validation
        self.selects_best = True  # False: each validation's weights replace the earlier ones
        self.should_stop = False
        self.results: dict[str, Metrics] = {}  # by split, once the run has finished
        self._buffer = MetricBuffer(settings.clip_norm, settings.log_layers)
        self._last_stats = StepStats(torch.tensor(math.nan), 1)
        self._gpus = {weight.device for weight in learner.weights().values() if weight.is_cuda}
        self._signals: list[int] = []
        self._stop_signal = 0
        self._is_validation_pending = False  # it is due at this step, and has not been completed

    @property
    def model(self) -> nn.Module:
        """The model in training."""
        return self.learner.model

    @property
    def epoch(self) -> float:
        """The number of epochs so far, with a fraction."""
        return self.step / self.steps_per_epoch

    @property
    def loss(self) -> Tensor:
        """The last step's mean loss, on the device."""
        return self._last_stats.loss / self._last_stats.size

    @property
    def is_rank_zero(self) -> bool:
        """Whether this process writes the run directory. It is true without torchrun."""
        return distributed.is_rank_zero()

    def log(self, name: str, value: Tensor | float) -> None:
        """Send a number or a one-element tensor to every logger, without waiting for the device."""
        scalar = LoggedScalar.from_value(name, value)
        self._buffer.add_scalars(self.step, self.budget.seconds, [scalar])

    def log_text(self, tag: str, text: str) -> None:
        """Send `text` to the loggers that show text."""
        self._call_loggers("on_log_text", tag, text)

    def log_image(self, tag: str, png: bytes) -> None:
        """Send a PNG file's content to the loggers that show images."""
        self._call_loggers("on_log_image", tag, png)

    def stop(self) -> None:
        """Finish the run after this step, on all ranks: validate, test and save as at a limit."""
        self.should_stop = True

    def fit(self) -> dict[str, Any]:
        """Train to the limit, and return the best weights' metrics by split, and the `seconds`."""
        self._start_time = time.perf_counter() - self.budget.seconds
        self._flush_seconds = self.budget.seconds
        with defer_signals() as self._signals, ExitStack() as stack:
            self._start_callbacks(stack)
            with suppress(ScoringCancelled):
                self._run_loop()
            seconds = self._synchronize()
            self._call_hook("on_resume_point", True)
            self._synchronize()
            if not self._stop_signal:
                with suppress(ScoringCancelled):
                    self._finish()
                self._synchronize()
            if self._stop_signal:
                raise Interrupted(self._signals or [self._stop_signal])
        return {**self.results, "seconds": seconds}

    def _run_loop(self) -> None:
        batches = self.task.batches(self.step // self.steps_per_epoch)
        if self._is_validation_pending:  # a signal cancelled it
            self._validate()
        while not (self._stop_signal or self.is_done()):
            start_time = time.perf_counter()
            epoch, index = divmod(self.step, self.steps_per_epoch)
            if index == 0 and epoch:
                batches = self.task.batches(epoch)
            self._run_step(batches, index, start_time)
            self._call_hook("on_step_end")
            self._synchronize()
            self.budget.record_step()
            if self._is_flush_due():
                self.flush_logs()
            if self._is_validation_due():
                self._is_validation_pending = True
                self._validate()
            if not self.replay_log:
                self._revise_budget()
            self._call_hook("on_resume_point", False)
        self.flush_logs()
        if not self._stop_signal and self.best.validated_at[-1:] != [self.step]:
            self._validate()

    def _run_step(self, batches: Any, index: int, start_time: float) -> None:
        if self.replay_log:
            self.replay_log.apply(self.step, self.budget)
        lr_scale = self.get_lr_scale(
            Position(self.step, self.budget.total_steps, self.steps_per_epoch, self.best.plateaus)
        )
        with collect_scalars() as scalars:
            stats = self._last_stats = self.learner.step(batches[index], lr_scale)
        self._buffer.add(stats, start_time)
        self.step += 1
        self.token_count += stats.size
        self.learning_rate = self.learner.lr * lr_scale
        self._buffer.add_scalars(self.step, self.budget.seconds, [*scalars, *stats.scalars])

    def _validate(self) -> None:
        self.flush_logs()
        start_seconds = self._synchronize()
        self.check_weights()
        with ExitStack() as stack:
            for callback in self.callbacks.values():
                stack.enter_context(callback.wrap_validation(self))
            metrics = self._evaluate("valid")
            self._update_best(metrics)
            self._log_group("valid/", metrics)
            with self.fork_rng():
                self._call_hook("on_validation_end", dict(metrics))
        self._is_validation_pending = False
        self.flush_logs()
        self.budget.record_validation(self._synchronize() - start_seconds)

    def _update_best(self, metrics: Metrics) -> None:
        """Keep these weights unless earlier ones were better. A tie favours more training."""
        if not all(map(math.isfinite, metrics.values())):
            raise make_divergence_error(self.step, f"validation gives {format_metrics(metrics)}")
        if self.settings.monitor:
            self._check_monitor_name(metrics)
        best, is_better = self.best, self.monitor.is_better
        is_comparable = self.selects_best and self.task.keeps_best and bool(best.metrics)
        self.has_improved = (
            is_better(metrics, best.metrics) if is_comparable else self.task.keeps_best
        )
        if not (is_comparable and is_better(best.metrics, metrics)):
            best.metrics, best.step = metrics, self.step
            best.weights = clone_weights(self.learner.weights() if self.task.keeps_best else {})
        best.validated_at.append(self.step)
        if self.is_periodic_validation():
            best.stale = 0 if self.has_improved else best.stale + 1
            best.plateaus += self.schedule.is_plateau(best.stale)

    def _finish(self) -> None:
        if self.best.weights:
            overwrite_weights(self.learner.weights(), self.best.weights)
        self.results = {"valid": self.best.metrics}
        if "test" in self.task.splits:
            self.results["test"] = self._evaluate("test")
        for split, metrics in self.results.items():
            self._log_group(f"final/{split}_", metrics)
        self._call_hook("on_train_end")
        self.flush_logs()

    def _evaluate(self, split: str, share: float = 1.0) -> Metrics:
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        if share == 1 and world_size > 1:  # buffers, as in batch normalisation, differ by rank
            distributed.broadcast_tensors(self.learner.weights().values())
        with self.fork_rng():
            return score_sharded(
                lambda: self.task.evaluate(split, share),
                RankGroup(rank, world_size, distributed.all_gather_objects),
                is_cancelled=lambda: bool(self._signals),
            )

    def _start_callbacks(self, stack: ExitStack) -> None:
        with self.fork_rng():
            for callback in self.callbacks.values():
                callback.on_train_start(self)
                stack.push(partial(self._tear_down, callback))
        self._synchronize(reads_signals=False)  # a run takes at least one step

    def _tear_down(self, callback: Callback, _type: Any, error: Any, _traceback: Any) -> None:
        callback.teardown(self, error)

    def _call_hook(self, name: str, *arguments: Any) -> None:
        for callback in self.callbacks.values():
            getattr(callback, name)(self, *arguments)

    def _call_loggers(self, name: str, *arguments: Any) -> None:
        if self.is_rank_zero:
            self._call_hook(name, *arguments)

    def _log_group(self, prefix: str, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self.log(prefix + name, value)

    def flush_logs(self) -> None:
        """Read the device, call `on_log`, and raise if training diverged. All ranks call it."""
        records = self._buffer.pop_records()
        try:
            if self._buffer.steps:
                means = self._buffer.pop_means(self.step, self.task.unit)
                means |= self.task.training_metrics(means["loss"])
                means["learning_rate"] = self.learning_rate
                self._flush_seconds = self.budget.seconds
                scalars = {f"train/{name}": value for name, value in means.items()}
                records.append(Record(self.step, self.budget.seconds, scalars))
        finally:  # the scalars before a divergence help to explain it
            if records:
                self._call_loggers("on_log", records)

    def _synchronize(self, reads_signals: bool = True) -> float:
        """Share the clock, signals and `should_stop`, so that all ranks decide alike."""
        self.budget.seconds, signal, should_stop = distributed.all_reduce_max(
            time.perf_counter() - self._start_time,
            max(self._signals, default=0) * reads_signals,
            self.should_stop,
        )
        self._stop_signal, self.should_stop = int(signal), bool(should_stop)
        return self.budget.seconds

    def is_done(self) -> bool:
        """Return whether the run takes no further step."""
        if self.replay_log:
            return self.step >= self.replay_log.steps
        return self.should_stop or self.budget.is_spent(self.step)

    def is_periodic_validation(self) -> bool:
        """Return whether the validation in progress is not just the one after the last step."""
        return self._is_validation_pending and self.step % self.budget.validation_interval == 0

    def _is_flush_due(self) -> bool:
        elapsed = self.budget.seconds - self._flush_seconds
        return elapsed > MAX_SECONDS_PER_FLUSH or (
            self.step % STEPS_PER_FLUSH == 0
            and elapsed >= max(MIN_SECONDS_PER_FLUSH, MIN_SHARE_PER_FLUSH * self.budget.seconds)
        )

    def _is_validation_due(self) -> bool:
        if self.replay_log:
            return self.step in self.replay_log.validated_at
        return self.budget.is_validation_due(self.step, self.steps_per_epoch)

    def _revise_budget(self) -> None:
        """Under a time limit, time a sample of the validation, and estimate the total of steps."""
        while self.budget.needs_probe(share := self.task.probe_share):
            self.flush_logs()  # waits for the steps that are queued
            start_seconds = self._synchronize()
            self._evaluate("valid", share)
            self.budget.record_validation(self._synchronize() - start_seconds, share)
        self.budget.revise_if_due(self.step)

    def fork_rng(self) -> AbstractContextManager[None]:
        """Return a context whose random draws do not affect those of training."""
        return torch.random.fork_rng(self._gpus)

    def check_weights(self) -> None:
        """Raise if a weight is not finite. It waits for the device once."""
        weights = self.learner.weights().values()
        if not math.isfinite(sum(each.sum() for each in weights if each.is_floating_point())):
            raise make_divergence_error(self.step, "a weight is no longer finite")

    def check_monitor(self) -> None:
        """Raise if a validation of the untrained model does not give `trainer.monitor`."""
        if self.monitor.metric != self.task.monitor.metric:
            metrics = self._evaluate("valid", self.task.probe_share)
            if self.monitor.metric not in metrics:  # some need the whole split
                self._check_monitor_name(self._evaluate("valid"))

    def _check_monitor_name(self, metrics: Metrics) -> None:
        if (name := self.monitor.metric) not in metrics:
            raise SettingsError(
                f"trainer.monitor={name} is not a validation metric of this model."
                f"{format_suggestion(name, metrics)} Choose from: {', '.join(metrics)}."
            )

    def get_summary(self) -> dict[str, Any]:
        """Return the progress and the clock's decisions, for `metrics.json`."""
        return {
            "goal": self.monitor._asdict(),
            "steps": self.step,
            "epochs": self.epoch,
            self.task.unit: self.token_count,
            "best_step": self.best.step,
            "stopped_early": self.should_stop,
            "validation_seconds": self.budget.validation_seconds,
            "validated_at": self.best.validated_at,
            "step_estimates": self.budget.revisions,
            "step_limits": self.budget.limits,
        }

    def state_dict(self) -> State:
        """Return a checkpoint of the trainer, task, learner and callbacks. All ranks call it."""
        return {
            "step": self.step,
            "tokens": self.token_count,
            "first_loss": self._buffer.first_loss,
            "is_validation_pending": self._is_validation_pending,
            "should_stop": self.should_stop,
            "task": self.task.state_dict(),
            "learner": self.learner.state_dict(),
            "budget": self.budget.state_dict(),
            "best": dict(vars(self.best)),
            "script": self.replay_log and tuple(self.replay_log),
        } | self.get_callback_states()

    def get_callback_states(self) -> State:
        """Return each callback's state by key. Raise if a checkpoint could not load one."""
        return {key: check_state(each.state_dict(), key) for key, each in self.callbacks.items()}

    def load_state_dict(self, state: State) -> None:
        """Resume from a checkpoint."""
        if state["learner"].keys() != self.learner.state_dict().keys():
            raise SettingsError(
                "This model learns in another way on this device. Leave out device=, or start a "
                f"new run from its weights with init_from={self.run_directory}"
            )
        self.step, self.token_count = state["step"], state["tokens"]
        self._buffer.first_loss = state["first_loss"]
        self._is_validation_pending = state.get("is_validation_pending", False)
        self.budget.load_state_dict(state["budget"], self.step)
        self.best = BestModel(**state["best"])
        self.learner.load_state_dict(state["learner"])
        with self.fork_rng():
            for key in filter(state.__contains__, self.callbacks):
                self.callbacks[key].load_state_dict(state[key])
        if not self.budget.has_new_limits:
            self.should_stop = state.get("should_stop", False)
            self.replay_log = ReplayLog(*state["script"]) if state["script"] else self.replay_log
        elif self.budget.is_spent(self.step):
            raise SettingsError(
                f"This run has already taken {self.step} steps "
                f"({self.epoch:.2f} epochs, {self.budget.seconds:.0f} s). "
                "Limits count from its start, so give a higher one."
            )


def _choose_monitor(default: MonitoredMetric, settings: TrainerSettings) -> MonitoredMetric:
    name = (settings.monitor or default.metric).removeprefix("valid/")
    if settings.monitor_mode:
        return MonitoredMetric(name, settings.monitor_mode == "max")
    if name == default.metric:
        return default
    return MonitoredMetric(name, MINIMIZED_WORDS.isdisjoint(re.split(r"[\W_]+", name.lower())))
