"""The batches of a distilled student, which mix labelled and model-labelled examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.sentences import Indices
from nlpexp.tasks.context import TaskContext
from nlpexp.tasks.labelled.batches import IndexBatch
from nlpexp.tasks.labelled.data import InitialState, Kind, PreparedData

EPOCH_SCALE_EXPONENT = 0.25

MakeBatches = Callable[[Indices, np.random.Generator], list[IndexBatch]]  # an epoch of some rows


@dataclass
class Mixture:
    """Training examples in this order: labelled, synthetic, and from the corpus."""

    labelled_count: int
    synthetic_count: int
    corpus_count: int
    repeats: int  # of each labelled example in an epoch
    final_share: float  # the fraction of the run, at its end, that leaves out the corpus
    soft_targets: NDArray[np.float32] | None  # [corpus_count, outputs], of a classifier
    # Returns the fraction of the run that is done: 0 until the trainer starts.
    get_progress: Callable[[], float] = field(default_factory=lambda: lambda: 0.0)

    @property
    def epoch_size(self) -> int:
        """The number of examples in an epoch."""
        return self.repeats * self.labelled_count + self.synthetic_count + self.corpus_count

    @property
    def epoch_scale(self) -> float:
        """The factor on the model's default number of epochs, since each one is longer."""
        return float((self.labelled_count / self.epoch_size) ** EPOCH_SCALE_EXPONENT)

    def apply_soft_targets(self, targets: NDArray[Any]) -> NDArray[np.float32]:
        """Return a classifier's `targets` as [examples, outputs], with the teacher's soft ones."""
        assert self.soft_targets is not None
        labelled = targets[: self.labelled_count]
        if labelled.ndim == 1:
            labelled = labelled[:, None] == np.arange(self.soft_targets.shape[1])
        return np.concatenate([labelled, self.soft_targets], dtype=np.float32)

    def make_batches(self, make: MakeBatches, random: np.random.Generator) -> Sequence[IndexBatch]:
        """Return the batches of an epoch, of which `make` builds those of each phase."""
        repeated = np.tile(np.arange(self.labelled_count), self.repeats - 1)
        rows = np.append(repeated, np.arange(self.epoch_size - len(repeated)))
        final_random = random.spawn(1)[0]
        batches = make(rows, random)

        @cache
        def make_final_batches() -> list[IndexBatch]:
            order = final_random.permutation(rows[: -self.corpus_count])
            return make(np.resize(order, len(rows)), final_random)

        def get_batch(index: int) -> IndexBatch:
            is_final = self.get_progress() > 1 - self.final_share
            return (make_final_batches() if is_final else batches)[index]

        return _LazyBatches(get_batch, len(batches))


# Returns the data with model-labelled examples appended to its training split, and their mixture.
AddModelLabelled = Callable[
    [TaskContext, Kind, PreparedData, InitialState], tuple[PreparedData, Mixture]
]


@dataclass(frozen=True)
class _LazyBatches(Sequence[IndexBatch]):
    """Chooses a batch as its step starts, since a time limit keeps revising the run's length."""

    get_batch: Callable[[int], IndexBatch]
    batch_count: int

    def __len__(self) -> int:
        return self.batch_count

    def __getitem__(self, index: Any) -> Any:
        return self.get_batch(index)
