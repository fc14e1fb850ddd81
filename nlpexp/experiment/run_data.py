"""Reading a corpus as training does, and rereading the data of a saved run."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nlpexp.data.corpus import Corpus, hash_first_lines, prepare_corpus
from nlpexp.data.sources import Dataset, Files, Hub, Named, Sample, Universal, WikipediaSample
from nlpexp.data.splits import NO_HASHES, Hashes
from nlpexp.data.vocabulary import Ids
from nlpexp.errors import DataError, NlpexpError, RunError
from nlpexp.experiment.input_data import load_input_data
from nlpexp.experiment.schema import check_saved_dataset, get_data_directory, get_target_path
from nlpexp.runs.directory import RunDirectory
from nlpexp.settings import check_settings
from nlpexp.tasks import get_example_kind
from nlpexp.tasks.labelled.data import hash_first_examples
from nlpexp.tasks.saved_model import SavedModel

log = logging.getLogger(__name__)


def read_corpus(path: str | os.PathLike[str], **settings: Any) -> Corpus:
    """Return the corpus in a file, directory, glob or run, with `settings` of `dataset=files`."""
    if is_run(run := RunDirectory(Path(path).expanduser())):
        return prepare_corpus(*load_dataset_settings(run, settings), for_vectors=True)
    dataset = check_settings(Files, {"train": os.fspath(path)} | settings, "dataset")
    return prepare_corpus(dataset, for_vectors=True)


def is_run(directory: RunDirectory) -> bool:
    """Return whether `directory` has a config and metrics."""
    return directory.config.exists() and directory.metrics.exists()


def find_model_run(model_directory: Path) -> RunDirectory | None:
    """Return the run that holds `model_directory`, or None if it was copied out of its run."""
    run = RunDirectory(model_directory.absolute().parent)
    return run if is_run(run) and run.model == model_directory.absolute() else None


def load_training_hashes(saved: SavedModel | None, new_dataset: Dataset) -> Hashes:
    """Return the sorted hashes of what a model and its ancestors trained on, from its run.

    `new_dataset` is that of the run that starts from the model.
    """
    if not (saved and (run := find_model_run(saved.directory))):
        return NO_HASHES
    if not run.hashes.exists():
        return _recover_training_hashes(run, saved, new_dataset)
    return np.unique(np.concatenate([run.read_hashes("own"), run.read_hashes("inherited")]))


def _recover_training_hashes(run: RunDirectory, saved: SavedModel, new_dataset: Dataset) -> Hashes:
    """Reread the data of a run of format 1, which saved no hashes.

    Its split depended only on position, so it can be found again at the start of a grown file.
    """
    _, metrics = run.read()
    if saved.description.task == "word_vectors" or "data" not in metrics:
        return NO_HASHES
    try:
        dataset, data_dir = load_dataset_settings(run, {})
        remote = {"id", "config", "revision", "name", "files"}
        if dataset.model_dump(include=remote) not in ({}, new_dataset.model_dump(include=remote)):
            return NO_HASHES  # it would download data that the new run does not read
        source, facts = dataset.texts(data_dir)["train"], metrics["data"]
        source.fingerprint()  # refuses a pipe, on which a read would block
        splits = [facts["splits"][name] for name in ("train", "valid")[: 1 + facts["held_out"]]]
        seed = dataset.split_seed if facts["held_out"] else None
        if kind := get_example_kind(saved.description.task):
            count = sum(split[kind.unit] for split in splits)
            return np.unique(hash_first_examples(kind, source, dataset, count, seed))
        count = sum(split["tokens"] for split in splits)
        return np.unique(hash_first_lines(source, saved.tokenizer(), count, seed))
    except NlpexpError as error:
        log.info(
            "Cannot reread what %s trained on, to keep it out of validation: %s", run.path, error
        )
        return NO_HASHES


def load_dataset_settings(
    run: RunDirectory, changes: dict[str, Any]
) -> tuple[Dataset, Path | None]:
    """Return the data set of `run` with `changes`, and its directory of named data sets."""
    config, _ = run.read()
    values = dict(config["dataset"])
    check_saved_dataset(values)
    # Only built-in kinds, since a run directory may come from anyone.
    built_in = (Files, Hub, Named, Sample, Universal, WikipediaSample)
    kinds = {get_target_path(kind): kind for kind in built_in}
    if (schema := kinds.get(values.pop("_target_"))) is None:
        raise RunError(f"{run.path} read its text with your own code. Give the text's files.")
    dataset = load_input_data(check_settings(schema, values | changes, "dataset"), run.path)
    return dataset, get_data_directory(config["data_dir"])


def load_corpus(run: RunDirectory, tokens: Sequence[str]) -> Corpus:
    """Return the corpus of `run`, a language model with the vocabulary `tokens`, as it is now."""
    inherited, hashes = tokens if run.read()[0]["init_from"] else (), run.read_hashes("inherited")
    return prepare_corpus(*load_dataset_settings(run, {}), inherited, parent_hashes=hashes)


def load_validation_ids(model_directory: Path, tokens: Sequence[str], option: str) -> Ids:
    """Return the validation token ids of the run that holds a model with the vocabulary `tokens`.

    Error messages name `option` as the way to give other text.
    """
    hint = f"Give some with {option}."
    if not (run := find_model_run(model_directory)):
        raise RunError(f"{model_directory} is not in its run, so has no validation text. {hint}")
    try:
        corpus = load_corpus(run, tokens)
    except (DataError, RunError) as error:
        raise RunError(f"Cannot read the run's validation text. {hint}\n{error}") from None
    if corpus.facts != run.read()[1]["data"]:
        raise RunError(f"The run's data has changed, and its validation text is lost. {hint}")
    return corpus.splits["valid"]
