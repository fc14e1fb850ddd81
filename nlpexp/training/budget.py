"""What ends a run: limits in epochs, steps and seconds, and signals. This module needs no torch."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple, Self

from nlpexp.protocols import State
from nlpexp.training.settings import TrainerSettings

REVISIONS = 40  # about this many over a timed run, and a few more as its end nears
VALIDATION_SHARE = 0.08  # of the time, the most that validations may take where they are optional
VALIDATION_SAMPLE_COUNT = 3  # recent timings. The fastest counts, since the first ones warm up
PROBE_AFTER_SHARE = 0.1  # of `max_seconds`. A validation before then makes the probe unnecessary
NEGLIGIBLE_SHARE = 0.02  # of `max_seconds`: a validation this quick is not timed again
ESTIMATE_BY_SHARE = 0.2  # of `max_seconds`: the longest wait for steps to reach their speed
UNKNOWN_STEPS = 2**62

LOADING_STEP_COUNT = 8  # each of these may take seconds, to load libraries
MIN_STEP_COUNT = 64  # before any estimate, unless they take longer than `timeout_seconds`
STARTUP_STEP_COUNT = 256  # in which most steps may still compile or capture a new shape
STARTUP_SLOWDOWN = 5  # the most that the estimate then exceeds the fastest tenth of the steps
BLOCK_COUNT = 8
MIN_STEP_SECONDS = 1e-6

MIN_INTERVAL_SECONDS = 5.0
MAX_TIME_SHARE = 0.02


class Budget:
    """Converts the limits in epochs, steps and seconds into one number, `total_steps`."""

    def __init__(
        self,
        limits: TrainerSettings,
        steps_per_epoch: int,
        default_epochs: int,
        may_skip_validation: bool,
    ) -> None:
        self.max_seconds = limits.max_seconds
        step_limits = [limits.max_steps, (limits.max_epochs or 0) * steps_per_epoch]
        fallback = UNKNOWN_STEPS if self.max_seconds else default_epochs * steps_per_epoch
        self.max_steps = min(filter(None, step_limits), default=fallback)
        self.total_steps = self.max_steps
        self.revisions: list[list[int]] = []  # [step, total from then on]
        self.validation_interval = limits.valid_steps or steps_per_epoch
        self.may_skip_validation = may_skip_validation
        self.validation_seconds = 0.0  # spent so far
        self.validation_count = 0.0  # a probe counts as its share
        self.validation_costs: list[float] = []  # recent timings, scaled to the whole split
        self.has_new_limits = False  # since the checkpoint
        # [step, `max_steps` from then on]
        self.limits: list[list[int | None]] = [[0, self._step_limit]]
        self.seconds = 0.0  # spent so far; the trainer keeps it up to date
        self._timer = StepTimer(0.0)
        self._next_revision_seconds, self._next_revision_step = 0.0, 0

    @property
    def _step_limit(self) -> int | None:
        return None if self.max_steps == UNKNOWN_STEPS else self.max_steps

    @property
    def _validation_cost(self) -> float:
        return min(self.validation_costs, default=0.0)

    def is_spent(self, step: int) -> bool:
        """Return whether a limit is reached after `step` steps."""
        return step >= self.total_steps or (step > 0 and self._get_seconds_left() <= 0)

    def is_validation_due(self, step: int, steps_per_epoch: int) -> bool:
        """Return whether to validate after `step`. An optional validation must fit its share."""
        if step % self.validation_interval:
            return False
        if not self.may_skip_validation or self._can_afford_validation():
            return True
        # With time for many epochs, a small corpus reaches its best long before the end.
        return self._is_in_first_quarter(step) and (step // steps_per_epoch).bit_count() == 1

    def _is_in_first_quarter(self, step: int) -> bool:
        if self.total_steps == UNKNOWN_STEPS and self.max_seconds:
            return 4 * self.seconds <= self.max_seconds
        return 4 * step <= self.total_steps

    def record_step(self) -> None:
        """Count a step that ended at `seconds`."""
        self._timer.record_step(self.seconds - self.validation_seconds)

    def revise_if_due(self, step: int) -> None:
        """Estimate the total again. It is due at the old total, so a low one never ends a run."""
        is_due = step >= self._next_revision_step or self.seconds >= self._next_revision_seconds
        if not (self.max_seconds and is_due):
            return
        seconds_left = max(0.0, self._get_seconds_left())
        timeout = min(ESTIMATE_BY_SHARE * self.max_seconds, seconds_left / 2)
        if not (cost := self._timer.estimate_step_seconds(timeout)):
            return
        total = min(self.max_steps, self._extrapolate_total(step, cost, seconds_left))
        if total != self.total_steps:
            self.set_estimate(step, total)
        wait = min(self.max_seconds / REVISIONS, max(seconds_left / 2, 0.05))
        self._next_revision_seconds = self.seconds + wait
        self._next_revision_step = min(total, step + total // REVISIONS)

    def _extrapolate_total(self, step: int, step_seconds: float, seconds_left: float) -> int:
        """Return the step reached after `seconds_left`, with the validations on the way."""
        interval, validation_seconds = self.validation_interval, self._validation_cost
        if self.may_skip_validation:
            validation_seconds = min(validation_seconds, VALIDATION_SHARE * interval * step_seconds)
        done_count, offset = divmod(step, interval)
        count, rest = divmod(
            offset * step_seconds + seconds_left, interval * step_seconds + validation_seconds
        )
        return max(step, int((done_count + count) * interval + min(interval, rest / step_seconds)))

    def set_estimate(self, step: int, total: int) -> None:
        """Expect `total` steps, from `step` on."""
        self.total_steps = total
        self.revisions.append([step, total])

    def set_limit(self, step: int, max_steps: int | None) -> None:
        """Allow `max_steps`, from `step` on."""
        self.total_steps = max_steps or UNKNOWN_STEPS
        self.limits = [*(self.limits if step else []), [step, max_steps]]

    def _can_afford_validation(self) -> bool:
        """Count earlier ones at the current cost, so that a slow first one blocks no others."""
        spent = (self.validation_count + 1) * self._validation_cost
        return spent <= VALIDATION_SHARE * self.seconds

    def needs_probe(self, share: float) -> bool:
        """Return whether to time `share` of a validation, to reserve time for the last one."""
        if not self.max_seconds or self.seconds >= self.max_seconds:
            return False
        if not self.validation_costs:
            return self.seconds >= PROBE_AFTER_SHARE * self.max_seconds
        sample_count = VALIDATION_SAMPLE_COUNT if share < 1 else 2
        return (
            len(self.validation_costs) < sample_count
            and self._validation_cost > NEGLIGIBLE_SHARE * self.max_seconds
        )

    def record_validation(self, seconds: float, share: float = 1.0) -> None:
        """Count `seconds` spent on `share` of the validation data."""
        self.validation_seconds += seconds
        self.validation_count += share
        self.validation_costs = [*self.validation_costs, seconds / share][-VALIDATION_SAMPLE_COUNT:]

    def _get_seconds_left(self) -> float:
        if self.max_seconds is None:
            return float("inf")
        # However slow validation is, half of the time goes to training.
        reserve = min(self._validation_cost, self.max_seconds / 2)
        return self.max_seconds - reserve - self.seconds

    def state_dict(self) -> State:
        """Return the time spent, the estimates and the limits."""
        return {
            "seconds": self.seconds,
            "validation_seconds": self.validation_seconds,
            "validation_count": self.validation_count,
            "validation_costs": self.validation_costs,
            "revisions": self.revisions,
            "total_steps": self.total_steps,
            "step_limits": self.limits,
            "limits": [self.max_steps, self.max_seconds],
        }

    def load_state_dict(self, state: State, step: int) -> None:
        """Restore the `state` of a checkpoint at `step`, and detect changed limits."""
        self.seconds = state["seconds"]
        self.validation_seconds = state["validation_seconds"]
        if cost := state.get("validation_cost"):  # an older checkpoint has only the last timing
            self.validation_count, self.validation_costs = self.validation_seconds / cost, [cost]
        elif "validation_costs" in state:
            self.validation_count = state["validation_count"]
            self.validation_costs = state["validation_costs"]
        self._timer = StepTimer(self.seconds - self.validation_seconds)
        self.revisions = state["revisions"]
        self.has_new_limits = state["limits"] != [self.max_steps, self.max_seconds]
        self.limits = state["step_limits"] + [[step, self._step_limit]] * self.has_new_limits
        if not self.has_new_limits:
            self.total_steps = state["total_steps"]


class StepTimer:
    """Times blocks of steps, since a single step on a GPU only waits for an earlier one."""

    def __init__(self, training_seconds: float) -> None:
        self._seconds = self._block_start = training_seconds
        self._block_size = 0
        self._blocks: deque[tuple[float, int]] = deque(maxlen=BLOCK_COUNT)  # seconds a step, steps
        self._first_durations: list[float] = []

    def record_step(self, training_seconds: float) -> None:
        """Count a step that ended at `training_seconds`, a clock that excludes validation."""
        if len(self._first_durations) < STARTUP_STEP_COUNT:
            self._first_durations.append(training_seconds - self._seconds)
        self._seconds = training_seconds
        if len(self._first_durations) <= LOADING_STEP_COUNT:
            self._block_start = training_seconds
        else:
            self._block_size += 1

    def estimate_step_seconds(self, timeout_seconds: float) -> float | None:
        """End the current block, and return the median over the steps of the recent blocks.

        A slow block holds few steps, so the first fast one outweighs it. Return None while all
        steps so far may have been slow ones, but for at most `timeout_seconds` after loading.
        """
        durations = self._first_durations
        if (
            len(durations) < MIN_STEP_COUNT
            and sum(durations[LOADING_STEP_COUNT:]) <= timeout_seconds
        ):
            return None
        if size := self._block_size:
            self._blocks.append(((self._seconds - self._block_start) / size, size))
            self._block_start, self._block_size = self._seconds, 0
        remaining = sum(size for _, size in self._blocks) / 2
        median = next(
            mean for mean, size in sorted(self._blocks) if (remaining := remaining - size) <= 0
        )
        if len(durations) < STARTUP_STEP_COUNT:
            median = min(median, STARTUP_SLOWDOWN * sorted(durations)[len(durations) // 10])
        return max(median, MIN_STEP_SECONDS)


class ReplayLog(NamedTuple):
    """The decisions that the clock and resumes made in a run, so that a repeat makes the same."""

    steps: int
    validated_at: list[int]
    estimates: dict[int, int]  # `total_steps`, by the step at which it was estimated
    limits: dict[int, int | None]  # `max_steps`, by the step at which it was set

    @classmethod
    def from_metrics(cls, metrics: dict[str, Any]) -> Self:
        """Read it from the content of `metrics.json`."""
        changes = (dict(metrics[name]) for name in ("step_estimates", "step_limits"))
        return cls(metrics["steps"], metrics["validated_at"], *changes)

    def apply(self, step: int, budget: Budget) -> None:
        """Make the changes to `budget` that the original run made at `step`."""
        if step in self.estimates:
            budget.set_estimate(step, self.estimates[step])
        if step in self.limits:
            budget.set_limit(step, self.limits[step])


class Throttle:
    """Limits optional work to once in `MIN_INTERVAL_SECONDS`, and to `MAX_TIME_SHARE`."""

    def __init__(self) -> None:
        self._due_at = time.perf_counter() + MIN_INTERVAL_SECONDS

    def is_due(self) -> bool:
        """Return whether the work may run now."""
        return time.perf_counter() >= self._due_at

    @contextmanager
    def time_work(self) -> Iterator[None]:
        """Wrap the work, to set when it is next due."""
        started = time.perf_counter()
        yield
        now = time.perf_counter()
        self._due_at = now + max(MIN_INTERVAL_SECONDS, (now - started) / MAX_TIME_SHARE)


_received = ContextVar[list[int] | None]("received", default=None)  # of the enclosing block


@contextmanager
def defer_signals(
    on_first: Callable[[], None] = lambda: None, only_if: bool = True
) -> Iterator[list[int]]:
    """Yield a list that collects SIGINT and SIGTERM. A second SIGINT raises at once.

    A nested block shares the outer one's list, and so sees the signals that came before it.
    """
    if (outer := _received.get()) is not None:
        yield outer
        return
    received: list[int] = []

    def record_signal(number: int, _frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if len(received) == 1:
            on_first()

    # On one of these, submitit would requeue the job and end it in the middle of a step.
    user_signals = (getattr(signal, name, None) for name in ("SIGUSR1", "SIGUSR2"))
    numbers = [signal.SIGINT, signal.SIGTERM]
    numbers += [
        number
        for number in user_signals
        if number and _is_submitit_handler(signal.getsignal(number))
    ]
    may_handle = only_if and threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, record_signal) for number in numbers if may_handle}
    token = _received.set(received if may_handle else None)
    try:
        yield received
    finally:
        _received.reset(token)
        for number, handler in previous.items():
            signal.signal(number, handler)


def _is_submitit_handler(handler: object) -> bool:
    return getattr(handler, "__module__", "").startswith("submitit.")
