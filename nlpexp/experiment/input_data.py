"""The files in which a run or a sweep stores the splits that were passed in Python.

A split's setting, such as `dataset.train=memory:HASH`, names its content. So it identifies a
sweep's job, and stays valid when the run directory moves.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from nlpexp.data.sources import MEMORY_PREFIX, Dataset, Files
from nlpexp.errors import DataError, RunError
from nlpexp.runs.directory import INPUT_DATA
from nlpexp.utils.files import write_bytes

Contents = Mapping[str, bytes]  # JSON Lines, by their value of `dataset.train` and so on

D = TypeVar("D", bound=Dataset)


def compute_reference(content: bytes) -> str:
    """Return `memory:HASH`, the value of a split's setting for the JSON Lines `content`."""
    return MEMORY_PREFIX + hashlib.sha256(content).hexdigest()[:16]


def _get_path(directory: Path, reference: str) -> Path:
    return directory / INPUT_DATA / f"{reference.removeprefix(MEMORY_PREFIX)}.jsonl"


def _find_file(run_path: Path, reference: str) -> Path | None:
    """Return the file in the run directory, or else in that of its sweep."""
    paths = (_get_path(each, reference) for each in (run_path, *run_path.absolute().parents))
    return next(filter(os.path.isfile, paths), None)


def load_input_data(dataset: D, run_path: Path) -> D:
    """Return `dataset` with the content of its splits from Python, as stored in `run_path`."""
    if not isinstance(dataset, Files):
        return dataset
    contents = {}
    for split, reference in dataset.get_references().items():
        if reference in dataset.contents:
            continue
        if not (path := _find_file(run_path, reference)):
            raise DataError(
                f"dataset.{split}={reference} was passed in Python as {split}_data=, and "
                f"{_get_path(run_path, reference)} does not exist. Restore that file, or call "
                "nlpexp.train with the data. To repeat such a run, use nlpexp repeat RUN."
            )
        contents[reference] = path.read_bytes()
        if compute_reference(contents[reference]) != reference:
            raise RunError(
                f"{path} has changed since it was stored. Restore it, or start a new run."
            )
    return dataset.with_contents(contents)


def store_input_data(dataset: Dataset, run_path: Path) -> None:
    """Write the splits of `dataset` that came from Python into `run_path`, unless it has them."""
    if not isinstance(dataset, Files):
        return
    for reference in dataset.get_references().values():
        if (path := _get_path(run_path, reference)).exists():
            continue
        if shared := _find_file(run_path, reference):  # a sweep's jobs share the disk space
            path.parent.mkdir(exist_ok=True)
            with suppress(OSError):  # some file systems have no hard links
                path.hardlink_to(shared)
        if not path.exists():
            write_bytes(path, dataset.contents[reference])


@contextmanager
def share_input_data(contents: Contents, sweep_path: Path) -> Iterator[None]:
    """Store `contents` in `sweep_path`, for jobs in any process. Remove what no job came to use.

    After an interrupt everything stays, for the command that resumes the sweep.
    """
    paths = {_get_path(sweep_path, reference): content for reference, content in contents.items()}
    new_paths = [path for path in paths if not path.exists()]
    new_directories = [each for path in new_paths[:1] for each in path.parents if not each.exists()]

    def remove_unused() -> None:
        for path in new_paths:
            if not any(sweep_path.glob(f"*/**/{INPUT_DATA}/{path.name}")):
                path.unlink(missing_ok=True)
        with suppress(OSError):  # not empty
            for directory in new_directories:
                directory.rmdir()

    try:
        for path in new_paths:
            write_bytes(path, paths[path])
        yield
    except Exception:
        remove_unused()
        raise
    remove_unused()
