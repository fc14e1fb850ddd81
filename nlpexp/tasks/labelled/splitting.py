"""The splits of labelled data, for built-in and users' tasks: reading, holding out and hashing."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from nlpexp.data.sentences import Indices
from nlpexp.data.sources import Dataset, Source
from nlpexp.data.splits import (
    Hashes,
    Mask,
    Overlap,
    check_splits_differ,
    count_overlap,
    find_in_sorted,
    hold_out_examples,
    split_groups_by_position,
)
from nlpexp.data.stratification import Strata, assign_parts, find_clusters
from nlpexp.errors import DataError

log = logging.getLogger(__name__)

T = TypeVar("T")  # the examples of one split


class ExampleSchema(ABC, Generic[T]):
    """The operations on a task's examples that splitting needs."""

    unit: str  # what its examples are called

    @abstractmethod
    def take_examples(self, examples: T, rows: Indices) -> T:
        """Return the examples at `rows`."""

    @abstractmethod
    def describe_examples(self, examples: T) -> dict[str, Any]:
        """Return the sizes and the `sha256` of `examples`, for metrics.json."""

    @abstractmethod
    def hash_examples(self, examples: T) -> Hashes:
        """Return a hash of each example's input. Examples with equal hashes are duplicates."""

    @abstractmethod
    def groups(self, examples: T) -> Indices:
        """Return a group number for each example. A group is held out as a whole."""

    def get_strata(self, examples: T) -> Strata | None:
        """Return each example's classes, which folds balance, or None if the task has none."""
        return None


class Splits(NamedTuple, Generic[T]):
    """The examples of each split, with what a run records about them."""

    examples: dict[str, T]
    facts: dict[str, Any]  # the `data` entry of metrics.json
    overlap: Overlap
    training_hashes: Hashes


class _TrainingFile(NamedTuple, Generic[T]):
    """The source of the training data, divided into `train` and any held-out `valid`."""

    examples: dict[str, T]
    hashes: dict[str, Hashes]
    all_hashes: Hashes
    facts: dict[str, Any]


class SplitReader(Generic[T]):
    """Reads the `sources` of `dataset`, and holds out validation data if they have none.

    `read_train` reads the training source. The sorted `parent_hashes` are never held out.
    """

    def __init__(
        self,
        schema: ExampleSchema[T],
        dataset: Dataset,
        sources: Mapping[str, Any],
        read_train: Callable[[Source], T],
        parent_hashes: Hashes,
    ) -> None:
        self.schema, self.dataset = schema, dataset
        self.read_train, self.parent_hashes = read_train, parent_hashes
        self.ignores_valid = "valid" in sources and dataset.split_key is not None
        self.sources = {k: v for k, v in sources.items() if k != "valid" or not self.ignores_valid}

    @property
    def train(self) -> T:
        """The examples to train on."""
        return self._training_file.examples["train"]

    def read_split(self, split: str, read: Callable[[Source], T]) -> T:
        """Return the examples of `split`. `read` reads any source but the training one."""
        if split != "train" and split in self.sources:
            return read(self.sources[split])
        return self._training_file.examples[split]

    def read_all(self, read: Callable[[Source], T]) -> Splits[T]:
        """Return every split, after checking that they differ. `read` is as for `read_split`."""
        schema, training = self.schema, self._training_file
        others = {split: self.read_split(split, read) for split in self.sources if split != "train"}
        hashes = {split: schema.hash_examples(examples) for split, examples in others.items()}
        if self.dataset.split_version > 1:
            check_splits_differ(self.sources, {"train": training.all_hashes} | hashes)
        examples = training.examples | others
        facts = {
            "held_out": "valid" not in self.sources,
            "splits": {split: schema.describe_examples(each) for split, each in examples.items()},
        }
        facts |= training.facts | ({"ignores_valid": True} if self.ignores_valid else {})
        overlap = count_overlap(training.hashes | hashes, self.parent_hashes)
        return Splits(examples, facts, overlap, training.hashes["train"])

    @cached_property
    def _training_file(self) -> _TrainingFile[T]:
        examples = self.read_train(self.sources["train"])
        hashes = self.schema.hash_examples(examples)
        facts: dict[str, Any] = {}
        if "valid" in self.sources:
            return _TrainingFile({"train": examples}, {"train": hashes}, hashes, facts)
        if self.dataset.fold_count:
            folds = self._assign_folds(examples, hashes, self.dataset.fold_count)
            is_held = folds == self.dataset.fold
            # It is the same for every fold, so that `compare` can tell which belong together.
            content = self.schema.describe_examples(examples)["sha256"].encode()
            digest = hashlib.sha256(content + folds.astype("<i8").tobytes()).hexdigest()
            facts["folds"] = {"count": self.dataset.fold_count, "sha256": digest}
        elif self.dataset.valid_fraction:
            is_held = self._hold_out_fraction(examples, hashes, self.dataset.valid_fraction)
        else:
            is_held = self._hold_out_default(examples, hashes)
        rows = {"train": np.flatnonzero(~is_held), "valid": np.flatnonzero(is_held)}
        parts = {split: self.schema.take_examples(examples, rows[split]) for split in rows}
        return _TrainingFile(parts, {split: hashes[rows[split]] for split in rows}, hashes, facts)

    def _hold_out_default(self, examples: T, hashes: Hashes) -> Mask:
        groups, seed = self.schema.groups(examples), self.dataset.split_seed
        if self.dataset.split_version > 1:
            is_held = hold_out_examples(hashes, groups, seed, self.parent_hashes)
            if is_held.any():
                return is_held
        # The split of format 1, which also serves when there are only a few distinct examples.
        if not len(rows := split_groups_by_position(groups, seed)[1]):
            raise DataError(
                "The training data is too small to hold any out. Give more, or add dataset.valid="
            )
        return np.isin(np.arange(len(groups)), rows)

    def _hold_out_fraction(self, examples: T, hashes: Hashes, fraction: float) -> Mask:
        clusters = find_clusters(hashes, self.schema.groups(examples))
        strata, seed = self.schema.get_strata(examples), self.dataset.split_seed
        is_held: Mask = assign_parts(hashes, clusters, strata, (1 - fraction, fraction), seed) == 1
        if (is_held & (is_trained := self._find_trained(hashes, clusters))).any():
            is_held = hold_out_examples(
                hashes, clusters, seed, np.sort(hashes[is_trained]), fraction
            )
        if is_held.all() or not is_held.any():
            raise DataError(
                f"dataset.valid_fraction={fraction} leaves nothing to "
                f"{'train' if is_held.any() else 'validate'} on: {self._format_counts(clusters)}. "
                "Choose another fraction, or give more data."
            )
        return is_held

    def _assign_folds(self, examples: T, hashes: Hashes, count: int) -> Indices:
        """Return each example's fold, or -1 if it stays in training because of `parent_hashes`."""
        clusters = find_clusters(hashes, self.schema.groups(examples))
        if clusters.max() + 1 < count:
            raise DataError(
                f"dataset.fold_count={count} is too high: {self._format_counts(clusters)}."
            )
        strata, seed = self.schema.get_strata(examples), self.dataset.split_seed
        folds = assign_parts(hashes, clusters, strata, [1 / count] * count, seed)
        is_trained = self._find_trained(hashes, clusters)
        # A parent that was trained with the same `dataset.fold` leaves that fold whole.
        if is_trained.any() and not np.array_equal(is_trained, folds != self.dataset.fold):
            folds[is_trained] = -1
            if self.dataset.fold not in folds:
                raise DataError(
                    "The model of init_from or distill.teacher has trained on all of dataset.fold="
                    f"{self.dataset.fold}, so its score would not be from unseen data. Use a "
                    "model that was trained on the same fold, or on other data."
                )
            log.warning(
                "The model of init_from or distill.teacher has trained on %s of the %s, so no "
                "fold scores those.",
                f"{is_trained.sum():,}",
                self.schema.unit,
            )
        return folds

    def _find_trained(self, hashes: Hashes, clusters: Indices) -> Mask:
        """Return for each example whether its cluster has one of `parent_hashes`."""
        return np.isin(clusters, clusters[find_in_sorted(hashes, self.parent_hashes)])

    def _format_counts(self, clusters: Indices) -> str:
        text = f"{self.sources['train']} has {len(clusters):,} {self.schema.unit}"
        if (count := clusters.max() + 1) < len(clusters):
            text += f", in {count:,} groups of duplicates or related {self.schema.unit}"
        return text


def log_held_out(facts: dict[str, Any], dataset: Dataset, unit: str) -> None:
    """Log where the validation data comes from, if it is held out. `facts` are of `Splits`."""
    if dataset.fold_count:
        log.info(
            "Validating on fold %d of the training data's folds 0 to %d. The last weights are "
            "kept, since selecting an epoch on that fold would inflate its score.",
            dataset.fold,
            dataset.fold_count - 1,
        )
    elif dataset.valid_fraction:
        log.info("Validating on %g%% of the training data.", 100 * dataset.valid_fraction)
    elif facts["held_out"]:
        log.info("No validation data was given, so those %s are held out of training.", unit)
    if facts.get("ignores_valid"):
        log.info("With %s, the data set's own validation split is not used.", dataset.split_key)
