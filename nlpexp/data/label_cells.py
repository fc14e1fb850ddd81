"""Parsing the label cells of multi-label and regression data, as people save them."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from nlpexp.data.formats.tables import LABEL, format_list, parse_list
from nlpexp.data.labels import LabelSettings, check_labels_present, is_number
from nlpexp.errors import DataError

FASTTEXT_PREFIX = "__label__"
SEPARATORS = "|;,\n"  # a file's own is the first that it contains
MAX_MAGNITUDE = 1e100  # so that a variance is finite

SEPARATOR_PATTERN = re.compile(f"[{SEPARATORS}]")
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\((?:\s*['\"\d].*)?\)", re.DOTALL)
_SPACED_NUMBERS = re.compile(r"\d+(?:\.0*)?(?:\s+\d+(?:\.0*)?)+")  # as NumPy prints an array
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
_TRUE = re.compile(r"1(?:[.,]0*)?(?:e\+00)?|true|t|yes|y|x")
_FALSE = re.compile(r"0(?:[.,]0*)?(?:e\+00)?|false|f|no|n|")


def parse_label_sets(
    cells: Sequence[Any], locations: Sequence[str], settings: LabelSettings
) -> list[tuple[str, ...]]:
    """Return the sorted, distinct labels in each of one file's `cells`."""
    texts = "".join(c for c in cells if isinstance(c, str) and not _BRACKETED.fullmatch(c.strip()))
    separator = next((each for each in SEPARATORS if each in texts), ",")
    rows = [_split_cell(*pair, separator) for pair in zip(cells, locations, strict=True)]
    if _is_multi_hot(rows):
        rows = [[index for index, value in enumerate(row) if float(value)] for row in rows]
    # Another separator is part of a name, as in "Arts, Crafts|Music", unless it joins labels.
    known = {*(item for row in rows for item in row if isinstance(item, str))}
    known.update(settings.labels or ())

    def parse_item(item: Any, location: str) -> list[str]:
        parts = _split_text(item, SEPARATOR_PATTERN) if isinstance(item, str) else [item]
        is_joined = len(parts) > 1 and not known.isdisjoint(parts)
        is_joined &= item not in (settings.labels or ())
        return [settings.parse_label(each, location) for each in (parts if is_joined else [item])]

    label_sets = []
    for cell, row, location in zip(cells, rows, locations, strict=True):
        if isinstance(cell, str) and not _BRACKETED.fullmatch(cell.strip()):
            names = {name for item in row for name in parse_item(item, location)}
        else:
            names = {settings.parse_label(item, location) for item in row}
        label_sets.append(tuple(sorted(names)))
    check_labels_present(
        [name for names in label_sets for name in names],
        [location for names, location in zip(label_sets, locations, strict=True) for _ in names],
        settings.labels or [],
    )
    return label_sets


def _split_cell(cell: Any, location: str, separator: str) -> list[Any]:
    if isinstance(cell, Mapping):
        return [name for name in cell if _parse_indicator(cell[name], name, location)]
    if not isinstance(cell, str):
        return list(cell) if isinstance(cell, Iterable) else [] if _is_null(cell) else [cell]
    if (text := cell.strip()).startswith(FASTTEXT_PREFIX):
        return [name.strip(SEPARATORS + " ") for name in text.split(FASTTEXT_PREFIX)[1:]]
    is_bracketed = bool(_BRACKETED.fullmatch(text))
    if _SPACED_NUMBERS.fullmatch(content := text[1:-1].strip() if is_bracketed else text):
        return [int(float(number)) for number in content.split()]
    if is_bracketed and text[0] == "{" and re.match(r"""(["']).*?\1\s*:""", content):
        raise DataError(f"{location} has a mapping, {text:.40}. Give a list of its labels.")
    if is_bracketed or text == "set()":
        return [item for item in parse_list(text) if item] if is_bracketed else []
    return _split_text(text, re.compile(re.escape(separator)))


def _split_text(text: str, separator: re.Pattern[str]) -> list[str]:
    return list(filter(None, map(str.strip, separator.split(text))))


def _is_null(cell: Any) -> bool:
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _is_multi_hot(rows: list[list[Any]]) -> bool:
    """Return whether `rows` are vectors of 0 and 1, and not lists of the labels 0 and 1."""
    if len({*map(len, rows)}) != 1 or len(rows[0]) < 2:
        return False
    vectors = {tuple(str(value).removesuffix(".0") for value in row) for row in rows}
    return vectors != {("0", "1")} and all({*vector} <= {"0", "1"} for vector in vectors)


def _parse_indicator(cell: Any, name: str, location: str) -> bool:
    text = "" if _is_null(cell) else str(cell).strip().lower()
    if not (_TRUE.fullmatch(text) or _FALSE.fullmatch(text)):
        raise DataError(
            f"{location} has {cell!r:.40} under {name:.40}. Each column in a list of label "
            "columns must hold 0 or 1, false or true, or no or yes."
        )
    return bool(_TRUE.fullmatch(text))


def format_label_list(items: Sequence[object]) -> str:
    """Return `items` as a cell for `parse_label_sets`: `a,b`, or a list if that is ambiguous."""
    names = [f"{item:.4f}" if isinstance(item, float) else str(item) for item in items]
    is_ambiguous = any(map(SEPARATOR_PATTERN.search, names))
    return format_list(names) if is_ambiguous else ",".join(names)


def parse_numbers(cells: Sequence[Any], locations: Sequence[str]) -> list[float]:
    """Return the number in each of one file's `cells`, which may have a decimal comma."""
    texts = [str(cell).strip().replace("\N{MINUS SIGN}", "-") for cell in cells]
    has_decimal_comma = any("," in text and not _THOUSANDS.fullmatch(text) for text in texts)
    values = []
    for cell, text, location in zip(cells, texts, locations, strict=True):
        if not (isinstance(cell, str | Real) and is_number(text)):
            found = "no label" if _is_null(cell) or not text else f"the label {cell!r:.40}"
            raise DataError(
                f"{location} has {found}, and dataset.label_type=regression needs a number. "
                f"Correct or remove the row, or choose another column with {LABEL.option}."
            )
        if _THOUSANDS.fullmatch(text) and ("," in text) != has_decimal_comma:
            raise DataError(
                f"{location} has {text}, whose separator may mark thousands or decimals. "
                "Save the numbers with a decimal point and no thousands separator."
            )
        values.append(float(text.replace(",", ".")))
        if abs(values[-1]) > MAX_MAGNITUDE:
            raise DataError(f"{location} has {text:.40}, and the limit is {MAX_MAGNITUDE:g}.")
    return values
