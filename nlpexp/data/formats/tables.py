"""Tables: CSV, TSV, workbooks, JSON, JSON Lines and Parquet, and the rule that selects a column."""

import ast
import csv
import io
import json
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice, starmap
from pathlib import Path
from typing import Any, NamedTuple, Self

from python_calamine import CalamineError, CalamineWorkbook
from smart_open.compression import get_supported_extensions

from nlpexp.data.formats.arrow import read_parquet
from nlpexp.data.formats.text import HEADER_SEARCH_LINES, format_input_name, open_binary, read_lines
from nlpexp.errors import DataError
from nlpexp.utils import limits

log = logging.getLogger(__name__)

_FORMATS = {".csv": "csv", ".tsv": "tsv", ".parquet": "parquet"}
_FORMATS |= dict.fromkeys((".json", ".jsonl", ".ndjson"), "json")
_FORMATS |= dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), "workbook")
_SEPARATORS = {"csv": ",;\t", "tsv": "\t,;", None: "\t"}  # in order of preference
_COLUMN_NAME = re.compile(r"[^\W\d][\w./-]*(?: [\w()/-]+){0,2}")  # at most three words
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_NUMERIC_CELL = re.compile(r"-?\d{1,9}(?:[.,]\d+)?")
_LIST_ITEM = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^,\s][^,]*""")

Names = tuple[str, ...]
Grid = tuple[Names, Iterable[tuple[str, list[str]]]]  # the header; each row's location and cells


class Column(NamedTuple):
    """A column that a task needs, which `dataset.<setting>` selects by name or by index."""

    setting: str
    default_names: Names  # the first, or else exactly one of the others
    key: str | None = None  # the value of the setting
    is_strict: bool = True  # False resolves an ambiguity by precedence, as format 1 did

    def bind(self, key: int | str | None, is_strict: bool = True) -> Self:
        """Return this column with `key` as the value of its setting."""
        return self._replace(key=None if key is None else str(key), is_strict=is_strict)

    def split(self) -> list[Self]:
        """Return a column for each item of a `key` such as `[a,b]`, or else this one alone."""
        keys = parse_list(self.key) if self.key and self.key[0] + self.key[-1] == "[]" else []
        return [self._replace(key=key) for key in keys] if len(keys) > 1 else [self]

    @property
    def option(self) -> str:
        """The setting and its command-line flag, for messages."""
        return f"dataset.{self.setting}= (--{self.setting.replace('_', '-')})"

    def get_index(self, names: Names, location: str, hint: str = "") -> int:
        """Return the index of the only match in `names`, or raise an error that lists choices."""
        if len(matches := match_columns(self, names)) == 1:
            return matches[0]
        if matches:
            choices = ", ".join(f"{names[index]:.40} (index {index})" for index in matches)
            raise DataError(f"{location} has several candidates for {self.option}: {choices}.")
        raise DataError(
            f"{location} has no column {self.key or self.default_names[0]}. Choose with "
            f"{self.option} from: {', '.join(name[:40] for name in names)}{hint}"
        )


TEXT = Column("column", ("text", "sentence"))
LABEL = Column("label_column", ("label", "class", "category", "sentiment"))
TOKENS = Column("column", ("tokens", "words"))
TAGS = Column("tag_column", ("ner_tags", "tags", "labels", "ner", "upos", "pos_tags"))


def is_index(key: str | None) -> bool:
    """Return whether `key` is an integer, such as 2 or -1."""
    return bool(key and key.removeprefix("-").isdecimal() and len(key) < 10)


def parse_list(text: str) -> list[str]:
    """Return the items between the brackets of `text`, as JSON, Python, NumPy or YAML prints."""

    def unquote(item: str) -> str:
        if item[0] in "'\"":
            with suppress(ValueError, SyntaxError):
                return str(json.loads(item) if item[0] == '"' else ast.literal_eval(item))
        return item.strip()

    return list(map(unquote, _LIST_ITEM.findall(text[1:-1])))


def format_list(items: Iterable[object]) -> str:
    """Return `[a,b]`, the inverse of `parse_list`."""
    names = map(str, items)
    quoted = (n if re.fullmatch(r"[\w-]+", n) else json.dumps(n, ensure_ascii=False) for n in names)
    return f"[{','.join(quoted)}]"


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().lower()


@lru_cache(1024)
def match_columns(column: Column, names: Names) -> list[int]:
    """Return the indices of the `names` that `column` matches. A name outranks an index."""
    if (key := column.key) and names.count(key) == 1:
        return [names.index(key)]
    expected, normalized = [key] if key else column.default_names, [*map(_normalize_name, names)]
    groups = [[i for i, n in enumerate(normalized) if n == _normalize_name(e)] for e in expected]
    if (group := next(filter(None, groups), None)) and not column.is_strict:
        return [max(group, key=lambda index: (names[index] in expected, index))]
    if group or not (key and is_index(key) and -len(names) <= int(key) < len(names)):
        return groups[0] or sorted(chain(*groups))
    return [int(key) % len(names)]


class Row(NamedTuple):
    """One row of a table."""

    location: str  # the file and line, for messages
    cells: Mapping[str, Any]
    header: Names | None = None  # () for a CSV, TSV or workbook without one; None for records

    def find_cell(self, *names: str) -> Any:
        """Return the cell under the first of `names` that the row has, in any case, or None."""
        keys = tuple(self.cells)
        matches = match_columns(Column("", names, is_strict=False), keys)
        return self.cells[keys[matches[0]]] if matches else None

    def get_cell(self, column: Column) -> Any:
        """Return the cell in `column`."""
        if self.header is None and (key := column.key or column.default_names[0]) in self.cells:
            return self.cells[key]
        keys = tuple(self.cells)
        return self.cells[keys[column.get_index(self.header or keys, self.location)]]

    def get_column_name(self, column: Column) -> str:
        """Return the key of `column` if it is a name; else its name in the header, if any."""
        if column.key and not is_index(column.key):
            return column.key
        names = self.header or tuple(self.cells)
        return names[column.get_index(names, self.location)]

    def get_text(self, column: Column) -> str:
        """Return the string in `column`, or "" if the cell is null."""
        if not isinstance(cell := self.get_cell(column), str | None):
            problem = f"{self.location} holds {cell!r:.40}, which is not text."
            raise DataError(f"{problem} Name a column of text with {column.option}.")
        return cell or ""


def get_table_format(path: Path | None) -> str | None:
    """Return csv, tsv, json, parquet or workbook by the extension of `path`, or None."""
    return _FORMATS.get(_get_extension(path))


def _get_extension(path: Path | None) -> str:
    if path and path.suffix.lower() in get_supported_extensions():
        path = path.with_suffix("")
    return path.suffix.lower() if path else ""


def read_rows(
    path: Path | None, encoding: str, columns: Sequence[Column], keep_empty: bool = False
) -> Iterator[Row]:
    """Yield the rows of a file that has `columns`. Unknown extensions are read as tab-separated."""
    match get_table_format(path):
        case "parquet" if path:
            return starmap(Row, read_parquet(path))
        case "json":
            return read_json_rows(path, encoding)
        case "workbook" if path:
            header, records = _read_workbook(path, columns)
        case kind:
            header, records = _read_delimited(path, encoding, _SEPARATORS[kind], columns)
    hint = "\nIts first row was taken as a header. If it is data, give each column's index, from 0."
    for column in columns if header else ():
        column.get_index(header, format_input_name(path), hint)
    return _build_rows((header, records), keep_empty)


def read_header(path: Path | None, encoding: str, columns: Sequence[Column]) -> Names:
    """Return the header that `read_rows` finds, or () if there is none, as in JSON or Parquet."""
    match get_table_format(path):
        case "parquet" | "json":
            return ()
        case "workbook" if path:
            return _read_workbook(path, columns)[0]
        case kind:
            return _read_delimited(path, encoding, _SEPARATORS[kind], columns)[0]


def read_text_column(rows: Iterable[Row], column: Column) -> Iterator[str]:
    """Yield each row's text. Records with no default name use their only column of strings."""
    for index, row in enumerate(rows):
        if not (index or row.header or column.key or match_columns(column, tuple(row.cells))):
            keys = [key for key, cell in row.cells.items() if isinstance(cell, str)]
            column = column.bind(keys[0]) if len(keys) == 1 else column
        yield row.get_text(column)


def _build_rows(grid: Grid, keep_empty: bool) -> Iterator[Row]:
    header, records = grid
    template = {
        f"{name}.{i}" if name in header[:i] else name: None for i, name in enumerate(header)
    }
    for location, cells in records:
        template = template or dict.fromkeys(map(str, range(len(cells))))
        if any(cells[(width := len(template)) :]):
            raise DataError(
                f"{location} has {len(cells)} cells, and the first row has {width}. "
                "Put a cell that holds the separator in quotation marks."
            )
        is_row = len(cells) > 1 or width == 1  # a blank line in a wider table is not a row
        if any(map(str.strip, cells)) or len(cells) == width == 1 or (keep_empty and is_row):
            yield Row(location, template | dict(zip(template, cells, strict=False)), header)


def _find_header(rows: Iterable[list[str]], columns: Sequence[Column]) -> tuple[bool, int, Names]:
    """Return whether a header was recognized, the number of rows above the data, and the header."""
    numbered = ((n, tuple(row)) for n, row in enumerate(rows, start=1) if any(map(str.strip, row)))
    top = list(islice(numbered, HEADER_SEARCH_LINES)) or [(0, ())]
    named = [column for column in columns if not is_index(column.key)]
    for column in named:
        if found := next((pair for pair in top if match_columns(column, pair[1])), None):
            return True, *found
    if len(named) == len(columns):
        return False, *top[0]
    # With columns by index, the first row is data unless it consists of names.
    names = [_normalize_name(cell) for cell in top[0][1] if cell.strip()]
    invalid_indices = [
        c.key for c in columns if c not in named and int(c.key or 0) >= len(top[0][1])
    ]
    body = zip(*(row for _, row in top[1:]), strict=False)
    has_numbers = len(top) > 2 and any(
        all(_NUMERIC_CELL.fullmatch(cell.strip()) for cell in cells) for cells in body
    )
    is_header = (
        not {*TEXT.default_names, *LABEL.default_names, *invalid_indices}.isdisjoint(names)
        or names == list(map(str, range(len(names))))  # pandas' default names
        or (has_numbers and all(map(_COLUMN_NAME.fullmatch, names)))
    )
    return (is_header, *top[0]) if is_header or named else (False, 0, ())


def _split_line(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return [line]


def _read_delimited(
    path: Path | None, encoding: str, separators: str, columns: Sequence[Column]
) -> Grid:
    """Use the separator that finds the header, or else the one that splits most rows equally."""
    piped_lines = None if path and path.is_file() else list(read_lines(path, encoding))
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_LINE_CHARACTERS))

    def get_lines(start: int, stop: int | None = None) -> Iterator[str]:
        lines = read_lines(path, encoding) if piped_lines is None else piped_lines
        return (f"{line}\n" for line in islice(lines, start, stop))

    top, candidates = list(get_lines(0, 10 * HEADER_SEARCH_LINES)), []
    for separator in separators:
        rows = [_split_line(line, separator) for line in top]
        is_recognized, start, header = _find_header(rows, columns)
        row_count = max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
        rank = (0, start, -len(header)) if is_recognized else (1, 0, -row_count)
        candidates.append((rank, separator, start, header))
    _, separator, start, header = min(candidates, key=lambda candidate: candidate[0])
    quoting: Any = csv.QUOTE_MINIMAL
    if separator == "\t":  # spreadsheets quote cells, but in NLP corpora a quotation mark is text
        widths = Counter(line.count("\t") + 1 for line in get_lines(start) if line != "\n")
        is_rectangular = widths.keys() == {len(header) or max(widths, default=0)} != {1}
        try:
            row_count = sum(map(bool, csv.reader(get_lines(start), delimiter="\t", strict=True)))
            quoting = csv.QUOTE_NONE if is_rectangular and row_count < widths.total() else quoting
        except csv.Error:
            quoting = csv.QUOTE_NONE

    def read_records() -> Iterator[tuple[str, list[str]]]:
        dialect: Any = {"delimiter": separator, "skipinitialspace": separator != "\t"}
        reader = csv.reader(get_lines(start), quoting=quoting, strict=True, **dialect)
        name, number = format_input_name(path), start + 1
        try:
            for cells in reader:
                yield f"{name}, line {number}", cells
                number = start + reader.line_num + 1
        except csv.Error as error:
            raise DataError(f"{name}, line {number} has a stray quotation mark: {error}.") from None

    return header, read_records()


def _read_workbook(path: Path, columns: Sequence[Column]) -> Grid:
    """Read the only sheet that has `columns`."""
    try:
        with open_binary(path) as file:
            workbook = CalamineWorkbook.from_filelike(io.BytesIO(file.read()))
        sheets = {}
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            if rows := sheet.to_python(skip_empty_area=False):  # every number is a float
                sheets[name] = [
                    [str(int(c) if type(c) is float and c.is_integer() else c) for c in row]
                    for row in rows
                ]
    except CalamineError as error:
        raise DataError(f"Cannot read {path} as a workbook: {error}. Check its format.") from None
    names = [name for name in sheets if _find_header(sheets[name], columns)[0]] or list(sheets)
    if len(names) > 1:
        raise DataError(
            f"{path} has several sheets that could hold the data: {', '.join(names)}. "
            "Name a column that only one of them has, or save each sheet as its own file."
        )
    _, start, header = _find_header(cells := sheets[names[0]] if names else [], columns)
    return header, ((f"{path}, row {n}", row) for n, row in enumerate(cells[start:], start + 1))


def read_json_rows(path: Path | None, encoding: str) -> Iterator[Row]:
    """Yield the objects of a JSON Lines file, or of one JSON value over any number of lines."""
    name, is_by_line = format_input_name(path), _get_extension(path) in (".jsonl", ".ndjson")
    max_length = limits.MAX_LINE_CHARACTERS if is_by_line else limits.MAX_JSON_CHARACTERS
    lines = enumerate(read_lines(path, encoding, max_length), start=1)
    for index, (number, text) in enumerate(pair for pair in lines if pair[1].strip()):
        location = f"{name}, line {number}"
        try:
            try:
                value = json.loads(text)
            except json.JSONDecodeError:
                if index or text.lstrip()[0] not in "[{":
                    raise
                value = json.loads(text := _join_lines(text, lines, name))
            if _ESCAPED_SURROGATE.search(text):
                json.dumps(value, ensure_ascii=False).encode()
        except json.JSONDecodeError as error:
            location = f"{name}, line {number + error.lineno - 1}"
            raise DataError(f"{location} is not valid JSON: {error.msg}.") from None
        except UnicodeEncodeError:
            problem = "holds half of a character: an unpaired surrogate, such as \\ud83d"
            raise DataError(f"{location} {problem}. Remove it.") from None
        except (ValueError, RecursionError):
            raise DataError(f"{location} nests too deeply, or has a huge number.") from None
        for item, cells in enumerate(value if isinstance(value, list) else [value], start=1):
            location = location if cells is value else f"{name}, item {item}"
            if not isinstance(cells, dict):
                raise DataError(f"{location} is not a JSON object.")
            yield build_json_row(location, cells)


def build_json_row(location: str, cells: dict[str, Any]) -> Row:
    """Return the row of a JSON object. A Label Studio task's `data` holds its columns."""
    return Row(location, cells | cells["data"] if _is_annotation_task(cells) else cells)


def _join_lines(first: str, lines: Iterable[tuple[int, str]], name: str) -> str:
    parts, size = [first], len(first)
    for _, line in lines:
        parts.append(line)
        if (size := size + len(line) + 1) > limits.MAX_JSON_CHARACTERS:
            raise DataError(
                f"{name} starts a JSON value of over {limits.MAX_JSON_CHARACTERS:,} characters, "
                "which is the limit. Save it as JSON Lines, with a whole object on each line."
            )
    return "\n".join(parts)


def _is_annotation_task(cells: Mapping[str, Any]) -> bool:
    return type(cells) is dict and "annotations" in cells and isinstance(cells.get("data"), dict)


def flatten_annotations(rows: Iterable[Row], result_type: str) -> Iterator[Row]:
    """Yield `rows`, with a Label Studio task's `labels` (spans) or `choices` as its `label`."""
    skipped_count = 0
    for row in rows:
        if not _is_annotation_task(row.cells):
            yield row
            continue
        try:
            annotations = (a for a in row.cells["annotations"] if not a.get("was_cancelled"))
            versions = [_extract_label(each["result"], result_type) for each in annotations]
        except (KeyError, TypeError, AttributeError):
            raise DataError(
                f"{row.location} has a Label Studio annotation without a result."
            ) from None
        if any(version != versions[0] for version in versions):
            raise DataError(f"{row.location} has annotations that disagree. Keep one of them.")
        skipped_count += not versions
        yield from (Row(row.location, {**row.cells, "label": label}) for label in versions[:1])
    if skipped_count:
        log.info("Skipping %d Label Studio tasks that have no annotation.", skipped_count)


def _extract_label(results: list[Any], result_type: str) -> Any:
    values = [each["value"] for each in results if result_type in each.get("value", ())]
    if result_type == "labels":
        return sorted(values, key=lambda value: (value["start"], value["end"]))
    choices = sorted(choice for value in values for choice in value["choices"])
    return choices if len(choices) > 1 else next(iter(choices), None)
