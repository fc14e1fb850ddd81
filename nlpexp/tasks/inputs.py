"""Selecting a model's inputs from a list, a table or a file, with one input for each row."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from nlpexp.data.formats.objects import (
    check_tokens,
    convert_value,
    format_row_location,
    get_column_names,
)
from nlpexp.data.formats.tables import TEXT
from nlpexp.data.formats.text import is_interactive
from nlpexp.data.records import open_source
from nlpexp.data.sources import FileText
from nlpexp.data.tokenizers import unwrap_lines
from nlpexp.errors import DataError

_NOT_A_LIST = "predict takes a list of inputs. Put a single one in a list."


def read_raw_texts(file: FileText, keep_lines: bool) -> Iterator[list[str]]:
    """Yield groups of texts: table cells, lines, or the paragraphs of hard-wrapped prose."""
    for part in file.split_files():
        is_verbatim = keep_lines or part.column or part.is_table or is_interactive(part.paths[0])
        yield from part.read_line_groups() if is_verbatim else unwrap_lines(part.read_line_groups())


def list_inputs(inputs: Iterable[Any], column: object = None) -> list[Any]:
    """Return the items of `inputs`, or the cells of its text column if it is a table.

    Each is a string or a list. `column` is the column that the model was trained on, or None for
    the default names.
    """
    column_names: Sequence[Any] = TEXT.default_names if column is None else [column]
    if (available := _get_column_names(inputs)) is not None:
        inputs = _read_column(inputs, _find_column(available, column_names))
    cells = (
        item[_find_column(list(item), column_names, index)] if isinstance(item, Mapping) else item
        for index, item in enumerate(inputs)
    )
    return [_convert_cell(cell, index) for index, cell in enumerate(cells)]


def list_texts(inputs: Iterable[Any], column: object = None) -> list[str]:
    """Like `list_inputs`, for a model that takes only strings."""
    return [_convert_text(cell, index) for index, cell in enumerate(list_inputs(inputs, column))]


def list_records(inputs: Iterable[Any], column_names: Sequence[str]) -> list[tuple[str, ...]]:
    """Return the texts under `column_names` for each tuple, dict or table row of `inputs`."""
    if (available := _get_column_names(inputs)) is not None:
        columns = [_read_column(inputs, _find_column(available, [name])) for name in column_names]
        inputs = zip(*columns, strict=True)
    records = []
    for index, item in enumerate(inputs):
        if isinstance(item, Mapping):
            item = [item[_find_column(list(item), [name], index)] for name in column_names]
        expected = f"predict takes a list of pairs: [({', '.join(column_names)}), ...]."
        if isinstance(item, str):
            raise TypeError(expected)
        if not isinstance(item, Iterable) or len(item := list(item)) != len(column_names):
            raise DataError(f"{_format_location(index)} is {item!r:.60}. {expected}")
        records.append(tuple(_convert_text(cell, index) for cell in item))
    return records


def list_custom_inputs(inputs: Iterable[Any], read: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """Return the inputs of a user's task. Of a table, they are what `read` finds in its source."""
    if _get_column_names(inputs) is not None:
        return list(read(open_source(inputs, None, "utf-8", {}, {})[0]))
    items = list(inputs)
    is_missing = [not isinstance(item, Iterable) and convert_value(item) is None for item in items]
    if any(is_missing) and any(isinstance(item, str) for item in items):
        return ["" if missing else item for item, missing in zip(items, is_missing, strict=True)]
    if any(is_missing):
        raise DataError(f"{_format_location(is_missing.index(True))} is missing. Remove it.")
    return items


def check_words(words: Iterable[Any], index: int) -> None:
    """Raise `DataError` unless all `words`, those of the input at `index`, are strings."""
    check_tokens(words, _format_location(index))


def _format_location(index: int) -> str:
    return format_row_location("The input", index)


def _get_column_names(inputs: Any) -> list[Any] | None:
    if isinstance(inputs, str | bytes) or inputs is None:
        raise TypeError(_NOT_A_LIST)
    return get_column_names(inputs)


def _find_column(
    available: list[Any], column_names: Sequence[Any], index: int | None = None
) -> Any:
    """Match names only: a file's column index need not be a DataFrame's integer label."""
    for name in (name for name in column_names if isinstance(name, str)):
        matches = [each for each in available if each == name] or [
            each for each in available if str(each).strip().lower() == name.lower()
        ]
        if len(matches) == 1:
            return matches[0]
    location = "The table" if index is None else _format_location(index)
    raise DataError(
        f"{location} has no unique column named {' or '.join(map(repr, column_names))}. Its "
        f"columns are: {', '.join(map(str, available)):.200}. Pass the inputs themselves, as in "
        "predict(table[COLUMN])."
    )


def _read_column(table: Any, name: Any) -> Iterable[Any]:
    cells = table[name]
    if isinstance(cells, str) or not isinstance(cells, Iterable):
        raise TypeError(_NOT_A_LIST)
    return cells.values() if isinstance(cells, Mapping) else cells  # as from DataFrame.to_dict()


def _convert_cell(cell: Any, index: int) -> Any:
    """A missing value is an empty text, as an empty cell of a CSV file is."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, Iterator | Sequence) and not isinstance(cell, bytes):
        return list(cell)
    return value if isinstance(value := convert_value(cell), list) else _convert_text(cell, index)


def _convert_text(cell: Any, index: int) -> str:
    if not isinstance(value := convert_value(cell), str | None):
        raise DataError(f"{_format_location(index)} holds {cell!r:.40}, which is not text.")
    return value or ""
