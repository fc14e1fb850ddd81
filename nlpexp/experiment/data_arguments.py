"""Converting `train_data=`, `valid_data=` and `test_data=` to overrides and JSON Lines."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, ListConfig

from nlpexp.data.formats.objects import Data, is_location
from nlpexp.data.records import ColumnSettings, RecordEncoder
from nlpexp.data.sources import Content, Files
from nlpexp.errors import SettingsError
from nlpexp.experiment.composition import get_setting, parse_override, quote_literal
from nlpexp.experiment.input_data import Contents, compute_reference
from nlpexp.experiment.schema import get_target_path
from nlpexp.runs.directory import get_override_key
from nlpexp.settings import InapplicableError
from nlpexp.tasks import TASKS, get_example_kind

Compose = Callable[[list[str]], DictConfig]  # from overrides to the config of a run, or a first job


def convert_arguments(
    overrides: Sequence[str], arguments: Mapping[str, Data | None], compose: Compose
) -> tuple[list[str], Contents]:
    """Return `overrides` with those for the data of each split in `arguments`, and its content."""
    if not (given := {split: data for split, data in arguments.items() if data is not None}):
        return list(overrides), {}
    keys = set(map(get_override_key, overrides))
    _check_conflicts(keys, given)
    overrides = _select_files(list(overrides), keys, min(given), compose)
    config = compose(overrides)
    if "train" not in given and "dataset.train" not in keys and "train" not in config.dataset:
        raise SettingsError(f"{min(given)}_data= needs training data. Add train_data=")

    task = str(get_setting(config, "task"))
    content: Content | None = None
    if task in TASKS:
        content = kind.content if (kind := get_example_kind(task)) else "running text"
    encoders = {
        split: RecordEncoder(data, f"{split}_data", content)
        for split, data in given.items()
        if not is_location(data)
    }
    values = {name: _get_dataset_setting(config, name) for name in ColumnSettings.model_fields}
    explicit = {name: value for name, value in values.items() if f"dataset.{name}" in keys}
    by_index = ColumnSettings.from_values(explicit).has_index
    train = encoders.get("train")
    if train and values["column"] is None and (column := train.get_default_column()):
        values["column"] = column
        overrides.append(f"dataset.column={quote_literal(column)}")

    contents = {}
    for split, data in given.items():
        if is_location(data):
            overrides.append(f"dataset.{split}={quote_literal(os.fspath(data))}")
            continue
        encoded = encoders[split].encode(ColumnSettings.from_values(values), by_index)
        contents[reference := compute_reference(encoded)] = encoded
        overrides.append(f"dataset.{split}={reference}")
    is_tokenized = train and train.has_token_lists and content == "running text"
    if is_tokenized and "dataset.tokenizer" not in keys and config.dataset.tokenizer == "auto":
        overrides.append("dataset.tokenizer=whitespace")
    return overrides, contents


def _check_conflicts(keys: set[str], given: Mapping[str, Data]) -> None:
    if "resume" in keys:
        raise SettingsError(
            f"{min(given)}_data= does not apply with resume=: the run has its data. Leave it out, "
            "or for new data use init_from="
        )
    for split in given:
        if f"dataset.{split}" in keys:
            raise SettingsError(
                f"{split}_data= and dataset.{split}= are both given. Leave one out."
            )
    has_files = any(map(is_location, given.values())) or not keys.isdisjoint(
        ("dataset.train", "dataset.valid", "dataset.test")
    )
    if "dataset.encoding" in keys and not has_files:
        raise SettingsError("dataset.encoding applies to files, and none is given. Leave it out.")


def _select_files(overrides: list[str], keys: set[str], split: str, compose: Compose) -> list[str]:
    """Return `overrides` with an explicit `dataset=`: `files`, or a user's choice of that class."""
    selections = [each for each in overrides if not get_override_key(each).startswith("dataset.")]
    config = compose(selections)
    choice = config.hydra.runtime.choices.get("dataset")
    is_files = get_setting(config, "dataset._target_") == get_target_path(Files)
    if "dataset" not in keys:
        return [f"dataset={choice if is_files else 'files'}", *overrides]
    typed = [each for each in overrides if get_override_key(each) == "dataset"][-1]
    if not is_files or parse_override(typed, is_sweep=True).is_sweep_override():
        raise SettingsError(
            f"{split}_data= does not apply with {typed}, which has its own splits. Leave out "
            "dataset=, and give train_data= or dataset.train=. To score a trained model on other "
            "data, use model.evaluate(data)."
        )
    return overrides


def _get_dataset_setting(config: DictConfig, name: str) -> Any:
    value = get_setting(config, f"dataset.{name}")
    return list(value) if isinstance(value, ListConfig) else value


@contextmanager
def rename_inapplicable(arguments: Mapping[str, Data | None]) -> Iterator[None]:
    """Make an `InapplicableError` name the argument, such as `valid_data=`, that was given."""
    try:
        yield
    except InapplicableError as error:
        for split, data in arguments.items():
            if data is not None and (reason := error.reasons.get(key := f"dataset.{split}")):
                error.reasons[key] = reason.replace(key, f"{split}_data=")
        raise
