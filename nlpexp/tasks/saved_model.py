"""The format of a run's `model/` directory: JSON, safetensors and users' source; no pickle."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from pydantic import Field

from nlpexp.data.tokenizers import Tokenizer, TokenizerName
from nlpexp.data.vocabulary import Vocabulary
from nlpexp.errors import RunError, SettingsError
from nlpexp.settings import Settings, check_settings
from nlpexp.tasks import CUSTOM_TASK
from nlpexp.utils.files import atomic_path, read_json

FORMAT_VERSION = 1
CONFIG = "config.json"
WEIGHTS = "weights.safetensors"
VOCABULARY = "vocabulary.json"
VECTORS = "vectors.safetensors"
CODE = "model.py"  # the module of a user's model class
CODE_DIRECTORY = "code"  # every other module of the user's
_TYPES = {"F32": "<f4", "I32": "<i4", "BOOL": "?"}


# Builds the saved module from the positional arguments of its class.
NetworkFactory = Callable[..., Any]


class Description(Settings):
    """The contents of `config.json`."""

    format_version: int = FORMAT_VERSION
    task: str
    model: str  # a built-in model's name, or else the name of its class in `CODE`
    recipe: str | None = None  # the `model=` whose defaults `init_from` continues with
    own_code: bool
    user_classes: dict[str, str] = Field(default_factory=dict)  # paths into the saved source
    arguments: dict[str, Any]
    dataset: dict[str, Any]  # the settings under `dataset.` that shape the model's input

    @property
    def model_target(self) -> str:
        """The import path of a user's model class, inside `use_saved_modules`."""
        return self.user_classes.get("model", f"nlpexp_saved_model.{self.model}")

    @property
    def runs_user_code(self) -> bool:
        """Whether loading imports anything that the description names, and so needs trust."""
        has_embedder = self.arguments.get("embedder") is not None
        return self.own_code or has_embedder or self.task == CUSTOM_TASK

    def get_source_path(self, module: str) -> str:
        """Return the path of the saved source of `module`, relative to the model's directory."""
        is_model = self.own_code and module == self.model_target.rpartition(".")[0]
        return CODE if is_model else f"{CODE_DIRECTORY}/{module}.py"


class _TokenizerSettings(Settings):
    tokenizer: TokenizerName
    lowercase: bool


def write_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Write `arrays` to the safetensors file `path`, atomically."""
    for stale in path.parent.glob(".tmp??????"):  # safetensors' temporary file, after a crash
        stale.unlink()
    with atomic_path(path) as temporary:
        temporary.touch()
        default_mode = temporary.stat().st_mode
        try:
            safetensors.numpy.save_file(arrays, temporary)  # with no copy in memory
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot write the model's {path.name}: {error}") from None
        temporary.chmod(default_mode)  # safetensors makes a private file


@dataclass(frozen=True)
class SavedModel:
    """A `model/` directory and its description."""

    directory: Path
    description: Description

    @classmethod
    def find(cls, location: str | os.PathLike[str]) -> Self:
        """Return the model in `location`, a run directory or a model directory."""
        path = Path(location).expanduser()
        directory = path / "model" if (path / "model").is_dir() else path
        if not (directory / CONFIG).exists():
            raise RunError(
                f"Found no saved model in {path}. Give the directory of a run that has validated "
                "at least once, or its model directory."
            )
        try:
            config = read_json(directory / CONFIG)
            if config["format_version"] > FORMAT_VERSION:
                raise RunError(f"{directory} was saved by a newer nlpexp. Upgrade to load it.")
            saved = cls(directory, check_settings(Description, config))
            if saved.description.task != CUSTOM_TASK:
                check_settings(_TokenizerSettings, saved.tokenizer().settings)
            return saved
        except (ValueError, KeyError, TypeError, RecursionError, SettingsError):
            raise make_corruption_error(directory / CONFIG) from None

    def get_source_files(self) -> dict[str, Path]:
        """Return the saved source of the user's modules, by module name."""
        files = {path.stem: path for path in sorted(self.directory.glob(f"{CODE_DIRECTORY}/*.py"))}
        if self.description.own_code:
            files[self.description.model_target.rpartition(".")[0]] = self.directory / CODE
        return files

    def read_json(self, name: str) -> Any:
        """Return the contents of the JSON file `name`."""
        try:
            return read_json(self.directory / name)
        except (OSError, ValueError):
            raise make_corruption_error(self.directory / name) from None

    def arrays(self, name: str) -> dict[str, Any]:
        """Return the arrays of the file `name`, memory-mapped (safetensors maps only for torch)."""
        path = self.directory / name
        try:
            safetensors.safe_open(path, "numpy")  # checks the header against the file
            content = np.memmap(path, np.uint8, "c").view(np.ndarray)
            start = 8 + int.from_bytes(content[:8].tobytes(), "little")
            header = json.loads(content[8:start].tobytes())
            return {
                key: content[start:][slice(*entry["data_offsets"])]
                .view(_TYPES[entry["dtype"]])
                .reshape(entry["shape"])
                for key, entry in header.items()
            }
        except (OSError, KeyError, safetensors.SafetensorError):
            raise make_corruption_error(path) from None

    def vocabulary(self) -> Vocabulary:
        """Return the vocabulary of a model of running text."""
        try:
            return Vocabulary.load(self.directory / VOCABULARY)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise make_corruption_error(self.directory / VOCABULARY) from None

    def tokenizer(self) -> Tokenizer:
        """Return the tokenizer that training used."""
        return Tokenizer.from_settings(self.description.dataset)

    @property
    def context(self) -> Any:
        """A language model's `dataset.context`."""
        return self.description.dataset.get("context", "stream")


def make_corruption_error(path: Path) -> RunError:
    """Return the error for an unreadable file of a saved model."""
    return RunError(f"{path} is missing, damaged or not nlpexp's. Copy the whole model again.")
