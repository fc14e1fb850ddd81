"""Arrow tables from the Hugging Face hub and from Parquet files, read through `datasets`."""

import glob
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from nlpexp.errors import DataError, NlpexpError, import_extra

_HUB_SPLITS = {"train": ["train"], "valid": ["validation", "valid", "dev"], "test": ["test"]}
_SCRIPT_HINT = (
    "It needs a loading script, which the datasets library no longer runs. Read the hub's Parquet "
    "copy with dataset.revision=refs/convert/parquet"
)

Record = tuple[str, Mapping[str, Any]]  # a row's location, for messages, and its cells


def read_parquet(path: Path) -> Iterator[Record]:
    """Yield the rows of a Parquet file."""
    datasets = import_extra("datasets", "hub", f"Reading {path.name}")
    with (
        tempfile.TemporaryDirectory() as cache_dir,
        _translate_errors(datasets, path, "Check its format."),
    ):
        pattern = glob.escape(str(path))
        table = datasets.Dataset.from_parquet(pattern, streaming=True, cache_dir=cache_dir)
        yield from read_records(table, str(path))


def read_records(table: Any, name: str) -> Iterator[Record]:
    """Yield the rows of a `datasets` table, with class indices as their names and -1 as None."""
    features = table.features or {}

    def convert_column(batch: Any, key: str) -> list[Any]:
        cells: list[Any] = batch[key].to_pylist()
        decode = _build_label_decoder(features.get(key))
        return list(map(decode, cells)) if decode else cells

    first = 1
    for batch in table.with_format("arrow").iter(10_000):
        keys, column = batch.column_names, cache(partial(convert_column, batch))
        for index in range(len(batch)):
            yield f"{name}, row {first + index}", _LazyCells(keys, column, index)
        first += len(batch)


def _build_label_decoder(feature: Any) -> Callable[[Any], Any] | None:
    """Return a function that names the `ClassLabel`s in a cell, or None if `feature` has none."""
    if hasattr(feature, "names"):
        return dict(enumerate(feature.names)).get
    if isinstance(feature, Mapping):
        fields = {key: f for key, kind in feature.items() if (f := _build_label_decoder(kind))}
        if fields:
            return lambda cell: cell and cell | {key: f(cell[key]) for key, f in fields.items()}
    elif hasattr(feature, "feature") and (decode := _build_label_decoder(feature.feature)):
        return lambda cell: cell and list(map(decode, cell))
    return None


class _LazyCells(Mapping[str, Any]):
    """A row that converts a column only on access, since others may hold images or web pages."""

    def __init__(self, keys: list[str], column: Callable[[str], list[Any]], index: int) -> None:
        self._keys, self._column, self._index = keys, column, index

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return self._column(key)[self._index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def load_hub(hub_id: str, config: str | None, revision: str | None) -> dict[str, Any]:
    """Return the tables of the data set `hub_id`, under the keys train, valid and test."""
    datasets = import_extra("datasets", "hub", "dataset=hub")
    hint = "Check dataset.id (it needs its owner, as in Salesforce/wikitext) and the network."
    with _translate_errors(datasets, hub_id, hint):
        loaded = datasets.load_dataset(hub_id, config, revision=revision)
    if "train" not in loaded:
        raise DataError(f"{hub_id} has no train split, only {', '.join(loaded)}.")
    return {
        split: loaded[name]
        for split, names in _HUB_SPLITS.items()
        for name in reversed(names)
        if name in loaded
    }


@contextmanager
def _translate_errors(datasets: Any, name: object, hint: str) -> Iterator[None]:
    """Raise `DataError` for any exception: `datasets` propagates Arrow's and HTTP clients'."""
    verbosity = datasets.logging.get_verbosity()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        yield
    except NlpexpError:
        raise
    except Exception as error:
        reason = str(error.__cause__ or error).strip().rstrip(".")
        hint = _SCRIPT_HINT if "scripts are no longer supported" in reason else hint
        raise DataError(f"Cannot read {name}: {reason:.400}. {hint}") from None
    finally:
        datasets.logging.set_verbosity(verbosity)
