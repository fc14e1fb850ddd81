"""Scoring a split across the ranks of a distributed run, with cancellation between batches.

A predictor passes its batches to `map_sharded`. Outside `score_sharded`, as in a loaded model,
that is a plain lazy map. This module needs no torch, since n-gram models use it too.
"""

import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from nlpexp.errors import NlpexpError

T = TypeVar("T")
R = TypeVar("R")

STATUS_INTERVAL_SECONDS = 0.5  # between the exchanges that spread an error or a cancellation


class ScoringCancelled(Exception):
    """Raised on every rank once `is_cancelled` is true on any of them."""


class RankGroup(NamedTuple):
    """This process's rank, the number of ranks, and an all-gather of one object from each."""

    rank: int
    size: int
    all_gather: Callable[[Any], list[Any]]


class _Coordinator:
    """Each rank reports that it is busy, that it is idle, or an exception.

    All of these go through the same collective, so the ranks stay matched wherever one fails.
    """

    def __init__(self, group: RankGroup, is_cancelled: Callable[[], bool]) -> None:
        self.group = group
        self.is_cancelled = is_cancelled
        self.has_failed = False  # and every rank has been told
        self.exchanged_at = time.monotonic()

    def poll(self, is_busy: bool) -> bool:
        """Exchange statuses. Return whether any rank is busy, or raise any rank's exception."""
        if self.is_cancelled():
            raise ScoringCancelled
        return any(self._exchange(is_busy))

    def gather(self, value: T) -> list[T]:
        """Wait until all ranks are idle, and return the `value` of each."""
        while self.poll(is_busy=False):
            pass
        return self.group.all_gather(value)

    def report_failure(self, error: Exception) -> None:
        """Send this rank's `error` to the others."""
        if isinstance(error, ScoringCancelled):
            self._exchange(error)  # raises it, or the error with which another rank failed
        elif isinstance(error, NlpexpError):
            self.group.all_gather(error)
        else:  # it may not be picklable
            message = f"Rank {self.group.rank} failed in scoring: {type(error).__name__}: {error}"
            substitute = RuntimeError(message)
            substitute.add_note("".join(traceback.format_exception(error)))
            self.group.all_gather(substitute)

    def _exchange(self, status: bool | Exception) -> list[bool | Exception]:
        statuses = self.group.all_gather(status)
        self.exchanged_at = time.monotonic()
        if errors := [each for each in statuses if isinstance(each, Exception)]:
            self.has_failed = True
            raise min(errors, key=lambda error: isinstance(error, ScoringCancelled))
        return statuses


_coordinator = ContextVar[_Coordinator | None]("coordinator", default=None)


def score_sharded(score: Callable[[], T], group: RankGroup, is_cancelled: Callable[[], bool]) -> T:
    """Call `score` on every rank, with `map_sharded` dividing the work. Return rank 0's result.

    An exception on any rank is raised on all of them.
    """
    coordinator = _Coordinator(group, is_cancelled)
    token = _coordinator.set(coordinator)
    try:
        check_cancelled()
        return coordinator.gather(score())[0]
    except Exception as error:
        if not coordinator.has_failed:
            coordinator.report_failure(error)
        raise
    finally:
        _coordinator.reset(token)


def get_shard_count() -> int:
    """Return the number of ranks over which `map_sharded` divides its items."""
    return coordinator.group.size if (coordinator := _coordinator.get()) else 1


def map_sharded(function: Callable[[T], R], items: Iterable[T]) -> Iterator[tuple[T, R]]:
    """Yield each item with `function(item)`, in order. One rank computes it, and all receive it.

    Every rank must pass the same `items`. Results must be picklable, and on the CPU.
    """
    if not (coordinator := _coordinator.get()):
        return ((item, function(item)) for item in items)
    items, size, results = list(items), coordinator.group.size, []
    for item in items[coordinator.group.rank :: size]:
        check_cancelled()
        results.append(function(item))
    shards = coordinator.gather(results)
    return ((item, shards[index % size][index // size]) for index, item in enumerate(items))


def check_cancelled() -> None:
    """Raise if scoring was cancelled, or failed on another rank. Call it between batches."""
    if (coordinator := _coordinator.get()) and (
        coordinator.is_cancelled()
        or time.monotonic() - coordinator.exchanged_at >= STATUS_INTERVAL_SECONDS
    ):
        coordinator.poll(is_busy=True)
