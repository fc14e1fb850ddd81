"""Writing the rows of an input with their predictions, as CSV, TSV or JSON Lines."""

import json
import pickle
import re
from collections import UserString
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from nlpexp.data.formats.tables import Row
from nlpexp.utils.files import atomic_write
from nlpexp.utils.formatting import format_csv

DELIMITERS = {".csv": ",", ".tsv": "\t"}
PREDICTION_FORMATS = (*DELIMITERS, ".jsonl")

_NEGATIVE_NUMBER = re.compile(r"-\d+(?:[.,]\d+)*(?:[eE][-+]?\d+)?%?")

Columns = dict[str, list[Any]]  # JSON values by column name, one for each row


def write_predictions(
    path: Path,
    batches: Iterable[tuple[Sequence[Row], Columns]],
    format_list: Callable[[list[Any]], str],
    input_names: Sequence[str] = (),
) -> tuple[int, dict[str, str]]:
    """Write the rows of `batches`, each followed by its predictions, atomically.

    The extension of `path` is one of `PREDICTION_FORMATS`. `format_list` gives the CSV cell of a
    prediction that is a list. `input_names` are columns to write even if no row has them. Return
    the row count, and the name written for each predicted column.
    """
    extension = path.suffix.lower()
    titles = {name: name for name in input_names}  # of the input columns, by key
    added: list[str] = []
    row_count, is_ascii = 0, True
    # The header depends on every row, since JSON records may differ in their keys.
    with atomic_write(path) as file, TemporaryFile(dir=path.parent) as spool:
        for rows, columns in batches:
            for row in rows:
                titles |= zip(row.cells, row.header or row.cells, strict=True)
            added = list(columns)
            values = zip(*columns.values(), strict=True)
            records = list(zip((dict(row.cells) for row in rows), values, strict=True))
            row_count += len(records)
            is_ascii = is_ascii and _dump_json(records).isascii()
            pickle.dump(records, spool)
        names = [_choose_name(name, titles) for name in added]

        def format_records(records: list[tuple[dict[str, Any], tuple[Any, ...]]]) -> str:
            if extension not in DELIMITERS:
                merged = (cells | dict(zip(names, each, strict=True)) for cells, each in records)
                return "".join(_dump_json(_replace_non_finite(each)) + "\n" for each in merged)
            lines = (
                [*map(cells.get, titles), *(format_list(v) if type(v) is list else v for v in each)]
                for cells, each in records
            )
            return format_csv((map(_convert_cell, line) for line in lines), DELIMITERS[extension])

        if extension in DELIMITERS:
            header = format_csv([[*titles.values(), *names]], DELIMITERS[extension])
            # Without a byte order mark, Excel reads only ASCII correctly.
            file.write(header.encode("utf-8" if is_ascii else "utf-8-sig", "backslashreplace"))
        for text in map(format_records, _load_pickles(spool)):
            file.write(text.encode(errors="backslashreplace"))
    return row_count, dict(zip(added, names, strict=True))


def _choose_name(name: str, input_names: Iterable[str]) -> str:
    """Return `name`, with a numeric suffix if an input column has it in any letter case."""
    taken = {each.strip().lower() for each in input_names}
    candidates = chain([name], (f"{name}_{number}" for number in count(2)))
    return next(each for each in candidates if each not in taken)


def _convert_cell(cell: Any) -> Any:
    """Return `cell` for `format_csv`, which would take a `str` such as -5 for a formula."""
    if isinstance(cell, str):
        return UserString(cell) if _NEGATIVE_NUMBER.fullmatch(cell) else cell
    return _dump_json(cell) if isinstance(cell, list | dict) else cell


def _replace_non_finite(record: dict[str, Any]) -> dict[str, Any]:
    """Return `record` with None for NaN and infinity, which strict JSON lacks."""
    return json.loads(_dump_json(record), parse_constant=lambda _: None)


def _dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _load_pickles(file: IO[bytes]) -> Iterator[Any]:
    file.seek(0)
    with suppress(EOFError):
        while True:
            yield pickle.load(file)
