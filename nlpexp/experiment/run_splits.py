"""Scoring a saved model on a split of its own run, which is reread and checked against its hash."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from nlpexp.data.sources import Dataset, FileText
from nlpexp.errors import DataError, RunError
from nlpexp.experiment.run_data import find_model_run, load_corpus, load_dataset_settings
from nlpexp.protocols import Metrics
from nlpexp.runs.directory import RunDirectory
from nlpexp.tasks import CUSTOM_TASK, get_example_kind
from nlpexp.tasks.labelled.data import create_split_reader
from nlpexp.tasks.saved_model import SavedModel

_HINT = "Give a FILE in place of --split."


def score_split(location: str | os.PathLike[str], model: Any, split: str) -> Any:
    """Return the scores of `model`, loaded from `location`, on its run's `split`.

    They are a `Report` for a built-in task on labelled data, and otherwise `Metrics`.
    """
    run = _find_run(location)
    recorded = run.read()[1].get("data", {}).get("splits", {})
    task = SavedModel.find(location).description.task
    if task == "word_vectors":
        raise RunError(f"--split does not apply to word vectors. {_HINT}")
    if split not in recorded:
        raise RunError(f"{run.path} has no {split} data. {_HINT}")
    if task != CUSTOM_TASK and not get_example_kind(task):
        return _score_text(run, model, split, recorded[split])
    with _explain_read_errors(run, split):
        dataset, sources = _load_sources(run)
        arguments = dataset, sources, run.read_hashes("inherited")
        if task == CUSTOM_TASK:
            custom = import_module("nlpexp.tasks.custom")  # it imports torch
            reader = custom.create_pair_reader(model.task_class, *arguments)
            examples = reader.read_split(split, reader.read_train)
        else:
            reader = create_split_reader(model.kind, *arguments)
            examples = reader.read_split(
                split, lambda file: model.kind.read_checked(file, dataset, model.lexicon.segmenter)
            )
    _check_unchanged(run, split, reader.schema.describe_examples(examples), recorded[split])
    return model.score(examples)


def list_data_files(location: str | os.PathLike[str]) -> list[Path | None]:
    """Return the files of every split of the run at `location`."""
    with _explain_read_errors(run := _find_run(location), "training"):
        sources = _load_sources(run)[1].values()
    return [path for source in sources if isinstance(source, FileText) for path in source.paths]


def _score_text(run: RunDirectory, model: Any, split: str, recorded: dict[str, Any]) -> Metrics:
    with _explain_read_errors(run, split):
        corpus = load_corpus(run, model.vocabulary.tokens)
    _check_unchanged(run, split, corpus.facts["splits"].get(split), recorded)
    _check_unchanged(run, "train", corpus.vocabulary.tokens, model.vocabulary.tokens)
    metrics: Metrics = model.evaluate_ids(ids := corpus.splits[split])
    if statistics := corpus.statistics.get(split):
        metrics |= model.compute_character_metrics(metrics["loss"] * len(ids), statistics)
    return metrics


def _find_run(location: str | os.PathLike[str]) -> RunDirectory:
    is_directory = Path(location).expanduser().is_dir()
    if not (run := is_directory and find_model_run(SavedModel.find(location).directory)):
        raise RunError(f"{os.fspath(location)} is not in its run, which records the data. {_HINT}")
    return run


def _load_sources(run: RunDirectory) -> tuple[Dataset, dict[str, Any]]:
    dataset, data_dir = load_dataset_settings(run, {})
    return dataset, dataset.texts(data_dir)


@contextmanager
def _explain_read_errors(run: RunDirectory, split: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise RunError(f"Cannot reread the {split} data of {run.path}: {error} {_HINT}") from None


def _check_unchanged(run: RunDirectory, split: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise RunError(
            f"The data has changed since {run.path} trained, so its {split} split cannot be "
            "reproduced. Restore the data that its config.yaml names, or give a FILE."
        )
