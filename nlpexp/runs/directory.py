"""The files of a run directory, and access to its config by dotted keys."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any, Self

import safetensors
import yaml
from filelock import FileLock, Timeout

from nlpexp.errors import RunError
from nlpexp.runs.migration import FORMAT_VERSION, migrate_run
from nlpexp.utils.files import encode_json, read_json, write_bytes

OUTPUT_ROOT = Path("outputs")
INPUT_DATA = "input_data"  # in a run or sweep directory: the splits that were passed in Python
_HIDDEN_KEYS = ("choices.", "dataset.files.", "dataset.split_version", "resume", "device_choices")


@dataclass(frozen=True)
class Run:
    """The result of training: the run directory's `path`, and the content of its metrics.json."""

    path: Path
    metrics: dict[str, Any] = field(repr=False)

    @classmethod
    def load(cls, location: str | os.PathLike[str]) -> Self:
        """Return the run in the run directory `location`, finished or not."""
        directory = RunDirectory(Path(location).expanduser())
        return cls(directory.path, directory.read()[1])

    @cached_property
    def history(self) -> dict[str, dict[int, float]]:
        """Every logged scalar by name and step, such as `history["valid/loss"][100]`.

        `pandas.DataFrame(run.history).sort_index()` has a row for each step.
        """
        curves = RunDirectory(self.path).read_curves()
        return {tag: {int(step): value for step, _, value in curves[tag]} for tag in curves}

    def __fspath__(self) -> str:
        return str(self.path)


class RunDirectory:
    """The paths of the files in the run directory at `path`, with their readers and writers."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.json"
        self.history = self.path / "history.jsonl"
        self.curves = self.path / "curves.json"
        self.hashes = self.path / "training_hashes.safetensors"
        self.model = self.path / "model"
        self.checkpoint = self.path / "checkpoints" / "last.pt"
        self.log = self.path / "train.log"

    def check_is_unused(self) -> None:
        """Raise `RunError` if the directory already holds a run."""
        for path in filter(Path.exists, (self.metrics, self.config, self.model, self.checkpoint)):
            raise RunError(
                f"{self.path} already holds {path.name}. Choose another directory, "
                f"or resume that run: resume={self.path}"
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Create and lock the directory. Raise `RunError` if another process holds the lock."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            raise RunError(f"Another process is training in {self.path}. Stop it first.") from None
        try:
            yield
        finally:
            lock.release()

    def read(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the content of config.yaml and metrics.json, migrated to the current format."""
        if not self.config.exists():
            raise RunError(
                f"{self.path} is not a run directory: it has no config.yaml. If a run was stopped "
                "before it saved anything, start it again with the same command."
            )
        try:
            config = yaml.load(self.config.read_bytes(), yaml.CSafeLoader)
            metrics = read_json(self.metrics) if self.metrics.exists() else {}
        except (OSError, ValueError, yaml.YAMLError):
            config = None
        if not (isinstance(config, dict) and "choices" in config and isinstance(metrics, dict)):
            raise RunError(
                f"{self.path} is not a run directory, or config.yaml or metrics.json is damaged."
            )
        if metrics.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise RunError(f"{self.path} was written by a newer nlpexp. Upgrade to open it.")
        migrate_run(config, metrics, self.model)
        return config, metrics

    def write_config(self, config: dict[str, Any]) -> None:
        """Write `config` to config.yaml."""
        text = yaml.dump(config, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True)
        self._write(self.config, text.encode())

    def write_metrics(self, status: str, values: dict[str, Any]) -> Run:
        """Write `status` and `values` to metrics.json, and return the run."""
        metrics = {"status": status, **values, "format_version": FORMAT_VERSION}
        self._write(self.metrics, encode_json(metrics))
        return Run(self.path, metrics)

    def read_curves(self) -> dict[str, list[list[float]]]:
        """Return the `[step, seconds, value]` points of each logged scalar, by name."""
        try:
            if not self.history.exists():  # format 1 has curves.json in its place
                return read_json(self.curves) if self.curves.exists() else {}
        except ValueError:
            raise RunError(f"{self.curves} is damaged. Delete it to omit its curves.") from None
        points: dict[str, dict[int, list[float]]] = defaultdict(dict)
        for line in self.history.read_bytes().splitlines():
            with suppress(ValueError):  # a killed process may leave a partial line
                entry = json.loads(line)
                for tag, value in entry["scalars"].items():
                    points[tag][entry["step"]] = [entry["step"], entry["seconds"], value]
        return {tag: list(by_step.values()) for tag, by_step in points.items()}

    def read_hashes(self, name: str) -> Any:
        """Return the `own` or `inherited` array of `write_hashes`, empty if there is no file."""
        if not self.hashes.exists():  # NumPy is imported on demand, so that compare starts faster
            return import_module("numpy").empty(0, "uint64")
        try:
            arrays = import_module("safetensors.numpy").load_file(self.hashes)
            return arrays[name].astype("uint64").ravel()
        except (OSError, KeyError, safetensors.SafetensorError):
            raise RunError(f"{self.hashes} is damaged. Copy the run directory again.") from None

    def write_hashes(self, own: Any, inherited: Any) -> None:
        """Save the hashes of the run's training data, and of what `init_from` had trained on."""
        arrays = {"own": own, "inherited": inherited}
        self._write(self.hashes, import_module("safetensors.numpy").save(arrays))

    def _write(self, path: Path, content: bytes) -> None:
        write_bytes(path, content)


class ReadOnlyRunDirectory(RunDirectory):
    """Run directory for ranks above 0: every write is a no-op."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.log = Path(os.devnull)

    def _write(self, path: Path, content: bytes) -> None:
        pass


def make_timestamped_path(label: str) -> Path:
    """Return `outputs/DATE_TIME_LABEL`, without creating it."""
    return OUTPUT_ROOT / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{sanitize_filename(label)}"


def create_run_directory(label: str) -> Path:
    """Create and return a timestamped directory, with a numeric suffix if the name is taken."""
    name = make_timestamped_path(label).name
    OUTPUT_ROOT.mkdir(exist_ok=True)  # raises for a dangling symlink, where the loop would not end
    for number in count(1):
        path = OUTPUT_ROOT / (name if number == 1 else f"{name}_{number}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


def sanitize_filename(text: str) -> str:
    """Return `text` as one path component of at most 150 bytes that is valid on any system."""
    return re.sub(r"[^\w.=,+-]+", "-", text).encode()[:150].decode(errors="ignore").strip("-.")


def get_override_key(override: str) -> str:
    """Return the key of a Hydra override, such as `model.dim` for `+model.dim=8`."""
    return override.partition("=")[0].lstrip("+~")


def format_override_value(value: Any) -> str:
    """Return `value` as it is written in an override: a string as it is, anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def flatten_config(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of the nested `config` by dotted key, each key after `prefix`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, dict):
            flat |= flatten_config(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def set_config_values(config: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Set `values`, by key or `section.key`, in `config`, and return it."""
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (config.setdefault(section, {}) if section else config)[name] = value
    return config


def get_user_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return a run's group choices and settings, under the keys that overrides use."""
    flat = {k: v for k, v in flatten_config(config).items() if not k.startswith(_HIDDEN_KEYS)}
    flat |= {f"model.{n}": "auto" for n in config.get("device_choices") or () if n != "precision"}
    return config["choices"] | {k: v for k, v in flat.items() if not k.endswith("_target_")}
