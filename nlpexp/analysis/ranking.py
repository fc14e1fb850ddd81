"""Runs grouped over seeds and folds, and ranked by the validation metric that they monitor."""

import hashlib
import json
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import getitem
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Self, cast

from nlpexp.errors import RunError, SettingsError
from nlpexp.runs.directory import (
    RunDirectory,
    format_override_value,
    get_override_key,
    get_user_settings,
)

CONFIDENCE = 0.95
# These do not affect the experiment. They separate groups only if the user swept over them.
ENVIRONMENT_KEYS = re.compile(
    r"threads|data_dir|trainer\.(checkpoint_seconds|cuda_graph)|callbacks(\.(mlflow|wandb)\..*)?"
)
DATA_HASH_KEY = "data"  # the column for a hash of the data, shown if nothing else differs
SOURCE_HASH_KEY = "source"  # likewise for a hash of the user's source code
FOLD_KEY, FOLD_COUNT_KEY = "dataset.fold", "dataset.fold_count"
TEACHER_KEY = "distill.teacher"


class MeanDifference(NamedTuple):
    """A difference of means. Its confidence interval needs two seeds or folds on each side."""

    mean: float
    low: float | None
    high: float | None


class SampleStats(NamedTuple):
    """The mean and sample standard deviation of `n` values. `std` is None for a single value."""

    mean: float
    std: float | None
    n: int

    @classmethod
    def from_values(cls, values: list[float]) -> Self:
        """Return the statistics of `values`."""
        mean, n = math.fsum(values) / len(values), len(values)
        squares = math.fsum((value - mean) ** 2 for value in values)
        return cls(mean, math.sqrt(squares / (n - 1)) if n > 1 else None, n)

    def subtract(self, other: Self) -> MeanDifference:
        """Return this mean minus that of `other`, with Welch's confidence interval."""
        mean = self.mean - other.mean
        if self.std is None or other.std is None:
            return MeanDifference(mean, None, None)
        first, second = self.std**2 / self.n, other.std**2 / other.n
        if not (variance := first + second):
            return MeanDifference(mean, mean, mean)
        degrees_of_freedom = 1 / (
            (first / variance) ** 2 / (self.n - 1) + (second / variance) ** 2 / (other.n - 1)
        )
        return _add_interval(mean, variance, degrees_of_freedom)


def subtract_folds(
    first: dict[int, float], second: dict[int, float], fold_count: int
) -> MeanDifference | None:
    """Return the mean difference over the folds that both have, or None if there are none.

    The folds share training data, so the paired t interval has the variance correction of Nadeau
    and Bengio (2003).
    """
    if not (differences := [first[fold] - second[fold] for fold in first if fold in second]):
        return None
    mean, std, count = SampleStats.from_values(differences)
    if std is None:
        return MeanDifference(mean, None, None)
    return _add_interval(mean, std**2 * (1 / count + 1 / (fold_count - 1)), count - 1)


def _add_interval(mean: float, variance: float, degrees_of_freedom: float) -> MeanDifference:
    from scipy.special import stdtrit  # slow to import

    margin = float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(variance)
    return MeanDifference(mean, mean - margin, mean + margin)


class RunRecord(NamedTuple):
    """A finished run, with its settings by dotted key and the content of its metrics.json."""

    directory: RunDirectory
    settings: dict[str, Any]
    metrics: dict[str, Any]


class RankingKey(NamedTuple):
    """What runs must share to be ranked together: the monitored metric and two hashes."""

    metric: str
    validation_data: str | None
    vocabulary: str | None  # only for perplexity


def get_ranking_key(metrics: dict[str, Any]) -> RankingKey:
    """Return the ranking key of the run whose metrics.json holds `metrics`. Folds share one."""
    data, metric = metrics["data"], metrics["goal"]["metric"]
    vocabulary = data["vocabulary"]["sha256"] if metric == "perplexity" else None
    return RankingKey(metric, get_split_hash(metrics, "valid"), vocabulary)


def get_split_hash(metrics: dict[str, Any], split: str) -> str | None:
    """Return the hash of the data of a run's `split`, or of the benchmark files of word vectors.

    In cross-validation, `train` and `valid` have the hash of all the folds together.
    """
    data = metrics["data"]
    facts = data["folds"] if "folds" in data and split != "test" else data["splits"].get(split, {})
    split_hash: str | None = facts.get("sha256")
    return split_hash or metrics.get("evaluation_sha256")


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in their seeds and folds, with the `settings` that the table shows."""

    settings: dict[str, Any]
    records: list[RunRecord]

    @cached_property
    def by_seed(self) -> dict[int, list[RunRecord]]:
        """The records of each seed, in order of the seeds."""
        return _group_records(self.records, "seed")

    @property
    def fold_count(self) -> int | None:
        """The number of folds of the cross-validation, or None if the runs are not one."""
        return self.records[0].settings.get(FOLD_COUNT_KEY)

    @cached_property
    def samples(self) -> dict[int, list[RunRecord]]:
        """The records of each unit that statistics are over: a fold, or without folds a seed."""
        return _group_records(self.records, FOLD_KEY) if self.fold_count else self.by_seed

    def find_missing_folds(self) -> dict[int, list[int]]:
        """Return the folds that have no finished run, for each seed that lacks any."""
        folds = set(range(self.fold_count or 0))
        return {
            seed: sorted(missing)
            for seed, records in self.by_seed.items()
            if (missing := folds - {record.settings.get(FOLD_KEY) for record in records})
        }

    def get_values(self, *keys: str) -> dict[int, float]:
        """Return the metrics.json entry at `keys` for each of `samples`; {} if a run lacks it.

        The value of a fold is the mean over its seeds, and runs with the same seed count as one.
        """

        def compute_mean(records: list[RunRecord]) -> float:
            return fmean(
                fmean(cast(float, reduce(getitem, keys, record.metrics)) for record in repeats)
                for repeats in _group_records(records, "seed").values()
            )

        try:
            return {sample: compute_mean(records) for sample, records in self.samples.items()}
        except KeyError:
            return {}

    def compute_stats(self, *keys: str) -> SampleStats | None:
        """Return the statistics of `get_values`, or None if there are no values."""
        values = list(self.get_values(*keys).values())
        return SampleStats.from_values(values) if values else None

    def get_split_hash(self, split: str) -> str | None:
        """Return the hash of the data of `split`, which all runs of the group share."""
        return get_split_hash(self.records[0].metrics, split)

    @property
    def name(self) -> str:
        """The group's label in a legend."""
        pairs = (f"{key}={format_override_value(value)}" for key, value in self.settings.items())
        return ", ".join(pairs) or str(self.records[0].settings["model"])


@dataclass(frozen=True)
class Ranking:
    """Groups with the same `RankingKey`, best first by the validation value of `metric`."""

    metric: str
    groups: list[SeedGroup]
    baseline: SeedGroup

    @property
    def columns(self) -> list[str]:
        """The keys of the settings that the table shows."""
        return [*dict.fromkeys(key for group in self.groups for key in group.settings)]

    def list_metrics(self, split: str) -> list[str]:
        """Return the names of the metrics that any group reports for `split`."""
        return [*dict.fromkeys(m for g in self.groups for m in g.records[0].metrics.get(split, ()))]

    def compute_difference(self, group: SeedGroup, split: str = "valid") -> MeanDifference | None:
        """Return `group`'s mean minus the baseline's, or None if their `split` data differs."""
        baseline = self.baseline
        if group is baseline or group.get_split_hash(split) != baseline.get_split_hash(split):
            return None
        if group.fold_count:
            scores = group.get_values(split, self.metric), baseline.get_values(split, self.metric)
            return subtract_folds(*scores, group.fold_count)
        first, second = (each.compute_stats(split, self.metric) for each in (group, baseline))
        return first.subtract(second) if first and second else None


class Comparison(NamedTuple):
    """One ranking for each table, and notes on what was skipped or is not comparable."""

    rankings: list[Ranking]
    notes: list[str]


def find_runs(directories: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Return the distinct run directories at any depth under `directories`."""
    paths: dict[Path, None] = {}
    for root in directories:
        if not (runs := sorted(_walk_runs(Path(root).expanduser()))):
            raise RunError(f"Found no run in {os.fspath(root)}. Give a run or sweep directory.")
        paths |= dict.fromkeys(path.resolve() for path in runs)
    return list(paths)


def compare_runs(
    paths: Sequence[Path], baseline: Sequence[str] = (), all_settings: bool = False
) -> Comparison:
    """Group and rank the runs at `paths`. The other parameters are those of `nlpexp.compare`."""
    records, skipped = _read_finished_runs(paths)
    if not records:
        raise RunError(f"None of the {len(paths):,} runs has finished ({skipped}).")
    groups = _group_by_settings(records, all_settings)
    by_key = defaultdict(list)
    for group in groups:
        by_key[get_ranking_key(group.records[0].metrics)].append(group)
    if baseline and not any(_matches_overrides(group, baseline) for group in groups):
        raise SettingsError(f"No finished run has {' '.join(baseline)}, as --baseline requires.")
    notes = [f"Left out: {skipped}."] if skipped else []
    if len(by_key) > 1:
        causes = (
            name.replace("_", " ")
            for name, values in zip(RankingKey._fields, zip(*by_key, strict=True), strict=True)
            if len({*values} - {None}) > 1
        )
        notes.append(f"The tables are not ranked together: they differ in {' and '.join(causes)}.")
    rankings = [_rank_groups(comparable, baseline) for comparable in by_key.values()]
    if any(
        len({g.get_split_hash("test") for g in r.groups if g.compute_stats("test", r.metric)}) > 1
        for r in rankings
    ):
        notes.append("The rows have different test data, so their test scores do not compare.")
    if any(not group.compute_stats("valid", r.metric) for r in rankings for group in r.groups):
        notes.append(
            "Vectors that cover too little of a test have no score, and no rank. "
            "evaluation.rank_by=wordsim353 needs fewer words."
        )
    notes += [note for r in rankings for group in r.groups for note in _format_missing_folds(group)]
    return Comparison(rankings, notes)


def _format_missing_folds(group: SeedGroup) -> Iterator[str]:
    for seed, folds in group.find_missing_folds().items():
        name = group.name + f", seed={seed}" * (len(group.by_seed) > 1)
        yield (
            f"Incomplete cross-validation: {name} has no finished run with "
            f"{FOLD_KEY}={','.join(map(str, folds))}."
        )


def _group_records(records: list[RunRecord], key: str) -> dict[int, list[RunRecord]]:
    """Return the records for each value of the setting `key`, in order of the values."""
    groups = defaultdict(list)
    for record in records:
        groups[record.settings[key]].append(record)
    return dict(sorted(groups.items()))


def _walk_runs(root: Path) -> Iterator[Path]:
    for path, subdirectories, files in os.walk(root):
        if "metrics.json" in files and "config.yaml" in files:
            subdirectories[:] = [n for n in subdirectories if n not in ("model", "checkpoints")]
            yield Path(path)


def _read_finished_runs(paths: Sequence[Path]) -> tuple[list[RunRecord], str]:
    """Return the finished runs, and a summary of the others such as "2 failed"."""
    records, skipped = [], Counter[str]()
    for directory in map(RunDirectory, paths):
        try:
            config, metrics = directory.read()
            if metrics["status"] != "finished":
                skipped["pruned" if metrics.get("pruned") else metrics["status"]] += 1
                continue
            hashes = [get_split_hash(metrics, split) or "" for split in metrics["data"]["splits"]]
            resolved = {"device": metrics["device"], "trainer.precision": metrics["precision"]}
            if pattern := _find_teacher_pattern(metrics):
                resolved[TEACHER_KEY] = pattern
            else:
                hashes += filter(None, map(metrics.get, ("starts_from", "evaluation_sha256")))
            # A default that depends on the size of the data may differ between folds.
            config |= metrics.get("planned_settings", {})
            settings = {k: resolved.get(k, value) for k, value in get_user_settings(config).items()}
            if sources := metrics.get("source_sha256"):
                joined = "".join(sorted(sources.values()))
                settings[SOURCE_HASH_KEY] = hashlib.sha256(joined.encode()).hexdigest()[:8]
            settings[DATA_HASH_KEY] = "/".join(each[:6] for each in hashes)
            records.append(RunRecord(directory, settings, metrics))
        except (RunError, KeyError, TypeError, AttributeError):
            skipped[f"unreadable ({directory.path})"] += 1
    return records, ", ".join(f"{count:,} {status}" for status, count in skipped.items())


def _find_teacher_pattern(metrics: dict[str, Any]) -> str | None:
    """Return the override of `distill.teacher` if it interpolates the fold: folds share it."""
    values = {get_override_key(o): o.partition("=")[2] for o in metrics.get("overrides", ())}
    pattern: str = values.get(TEACHER_KEY, "").strip("'")
    return pattern if f"${{{FOLD_KEY}}}" in pattern else None


def _group_by_settings(records: list[RunRecord], all_settings: bool) -> list[SeedGroup]:
    overrides = dict.fromkeys(o for record in records for o in record.metrics.get("overrides", ()))
    override_counts = Counter(map(get_override_key, overrides))
    keys = [*dict.fromkeys(key for record in records for key in record.settings)]
    # A run that is older than a setting lacks its key, which is equivalent to null.
    texts = [{key: repr(record.settings.get(key)) for key in keys} for record in records]
    varying = [key for key in keys if len({text[key] for text in texts}) > 1]
    varying = [key for key in varying if key not in ("seed", FOLD_KEY)]
    varying = [
        key for key in varying if override_counts[key] > 1 or not ENVIRONMENT_KEYS.fullmatch(key)
    ]
    members = defaultdict(list)
    for record, text in zip(records, texts, strict=True):
        members[tuple(map(text.get, varying))].append(record)

    def count_distinct(columns: list[str]) -> int:
        indices = list(map(varying.index, columns))
        return len({tuple(row[index] for index in indices) for row in members})

    # A setting that the user did not override is shown only if it distinguishes more groups.
    shown = [key for key in override_counts if key in varying]
    for key in sorted(varying, key=lambda key: key in (SOURCE_HASH_KEY, DATA_HASH_KEY)):
        if key not in shown and (
            all_settings or count_distinct([*shown, key]) > count_distinct(shown)
        ):
            shown.append(key)
    shown.sort(key=keys.index)
    return [
        SeedGroup({key: runs[0].settings[key] for key in shown if key in runs[0].settings}, runs)
        for runs in members.values()
    ]


def _matches_overrides(group: SeedGroup, overrides: Sequence[str]) -> bool:
    def is_equal(value: Any, text: str) -> bool:
        try:
            return format_override_value(value) == text or value == json.loads(text)
        except ValueError:
            return False

    settings, pairs = group.records[0].settings, (o.partition("=") for o in overrides)
    return all(key in settings and is_equal(settings[key], text) for key, _, text in pairs)


def _rank_groups(groups: list[SeedGroup], baseline: Sequence[str]) -> Ranking:
    monitor = groups[0].records[0].metrics["goal"]

    def get_sort_key(group: SeedGroup) -> tuple[int, float]:
        """A mean over only some folds does not compare, so that group follows the complete ones."""
        stats = group.compute_stats("valid", monitor["metric"])
        cost = math.inf if not stats else -stats.mean if monitor["higher_is_better"] else stats.mean
        return -len(group.samples) if group.fold_count else 0, cost

    ranked = sorted(groups, key=get_sort_key)
    baseline_group = next((g for g in ranked if _matches_overrides(g, baseline)), ranked[0])
    return Ranking(monitor["metric"], ranked, baseline_group)
