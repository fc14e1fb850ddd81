"""Benchmarks for word vectors: files of rated word pairs, and of analogies."""

import csv
import math
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from nlpexp.data.download import find_gensim_file
from nlpexp.data.formats.objects import Data, format_row_location, is_location, list_rows
from nlpexp.data.formats.text import HEADER_SEARCH_LINES, find_files, read_lines
from nlpexp.errors import DataError

_BUILT_IN = {
    "analogy": "questions-words.txt",  # Mikolov et al. 2013
    "wordsim353": "wordsim353.tsv",  # Finkelstein et al. 2002
    "simlex999": "simlex999.txt",  # Hill et al. 2015
}
_WORD_COLUMN = re.compile(r"(?:word|term|w)[ _]?[12ab]", re.IGNORECASE)

Rows = list[tuple[int, str, list[str]]]  # the number, the section and the cells of each


@dataclass(frozen=True)
class VectorBenchmark:
    """Word pairs with `ratings`, or four-word analogies with `sections`."""

    name: str
    items: list[list[str]]
    ratings: list[float] = field(default_factory=list)  # one for each pair
    sections: list[str] = field(default_factory=list)  # one for each analogy


def load_builtin_benchmarks() -> list[VectorBenchmark]:
    """Return the benchmarks that gensim bundles."""
    return [_read_file(find_gensim_file(file), name, "utf-8") for name, file in _BUILT_IN.items()]


def read_benchmarks(location: Data, encoding: str = "utf-8") -> list[VectorBenchmark]:
    """Return a benchmark for each file at `location`, named uniquely after the file.

    The benchmark of a table or a list is named `data`.
    """
    if not is_location(location):
        return [_read_objects(location)]
    benchmarks: dict[str, VectorBenchmark] = {}
    for path in find_files(location):
        name = path.name.partition(".")[0]
        if name in benchmarks or name in _BUILT_IN:
            name = f"{name}_{len(benchmarks) + 1}"
        benchmarks[name] = _read_file(path, name, encoding)
    return list(benchmarks.values())


def _read_objects(data: Any) -> VectorBenchmark:
    def make_error(index: int) -> DataError:
        return DataError(
            f"{format_row_location('the data', index)}: every row should hold two words and their "
            "rating, or else every row the four words of an analogy."
        )

    rows: Rows = []
    for index, row in enumerate(list_rows(data, "the data")):
        if not isinstance(
            cells := list(row.values()) if isinstance(row, dict) else row, list | tuple
        ):
            raise make_error(index)
        texts = ["" if cell is None else str(cell).strip() for cell in cells]
        rows.append((index, "", [unicodedata.normalize("NFC", text) for text in texts]))
    return _build_benchmark(rows, "data", "the data", make_error, may_have_header=False)


def _read_file(path: Path, name: str, encoding: str) -> VectorBenchmark:
    rows: Rows = []
    section = ""
    for number, line in enumerate(read_lines(path, encoding), start=1):
        line = unicodedata.normalize("NFC", line).strip()
        if line.startswith(":"):
            section = line[1:].strip()
        elif not line.startswith("#"):
            try:
                rows += [(number, section, cells)] if (cells := _split_cells(line)) else []
            except csv.Error:
                raise _make_line_error(path, number) from None
    top = enumerate(rows[:HEADER_SEARCH_LINES], start=1)
    del rows[: (skipped := next((n for n, row in top if _is_header(row[2])), 0))]  # and any title
    return _build_benchmark(rows, name, path, partial(_make_line_error, path), not skipped)


def _build_benchmark(
    rows: Rows,
    name: str,
    source: object,
    make_error: Callable[[int], DataError],
    may_have_header: bool,
) -> VectorBenchmark:
    """`source` names `rows` in messages, and `make_error` takes the number of an invalid one."""
    if not rows:
        raise DataError(f"{source} holds no word pairs and no analogies.")
    if invalid := [number for number, _, cells in rows[may_have_header:] if not all(cells[:2])]:
        raise make_error(invalid[0])

    if 2 * sum(_find_rating(cells) is not None for *_, cells in rows) < len(rows):
        if invalid := [number for number, _, cells in rows if len(cells) != 4 or not all(cells)]:
            raise make_error(invalid[0])
        return VectorBenchmark(name, [row[2] for row in rows], sections=[row[1] for row in rows])

    if may_have_header and not any(re.match(r"[-+]?[.,]?\d", cell) for cell in rows[0][2][2:]):
        del rows[0]  # a header with other names
    if all(cells[0].isdigit() and (_find_rating(cells) or 0) > 2 for *_, cells in rows):
        rows = [(number, "", cells[1:]) for number, _, cells in rows]  # drop the row numbers
    column, ratings = _find_rating(rows[0][2]) or 2, []
    for number, _, cells in rows:
        rating = _parse_number("".join(cells[column : column + 1]))
        if rating is None or len(cells) != len(rows[0][2]):
            raise make_error(number)
        ratings.append(rating)
    if len(set(ratings)) == 1:
        raise DataError(f"Every pair in {source} has the same rating, so there is nothing to rank.")
    return VectorBenchmark(name, [cells[:2] for *_, cells in rows], ratings)


def _split_cells(line: str) -> list[str]:
    if separator := next((each for each in "\t;," if line.count(each) >= 2), None):
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]
        return cells if any(cells) else []
    return [cell for cell in line.replace("\t", " ").split(" ") if cell]


def _is_header(cells: list[str]) -> bool:
    names = [cell for cell in cells if _WORD_COLUMN.fullmatch(cell)]
    return len(names) >= 2 and _find_rating(cells) is None


def _find_rating(cells: list[str]) -> int | None:
    return next((n for n in range(2, len(cells)) if _parse_number(cells[n]) is not None), None)


def _parse_number(cell: str) -> float | None:
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _make_line_error(path: Path, number: int) -> DataError:
    return DataError(
        f"{path}, line {number}: every line should hold two words and their rating, or else "
        "every line the four words of an analogy. Start any other line with #."
    )
