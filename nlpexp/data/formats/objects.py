"""Python objects as data: DataFrames, Arrow tables, `datasets.Dataset`s, arrays and iterables.

Their libraries are recognized by attributes, and never imported.
"""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any, TypeGuard
from uuid import UUID

from nlpexp.data.formats.arrow import read_records
from nlpexp.errors import DataError

Data = str | os.PathLike[str] | Iterable[Any]  # a file, directory or glob; or the data itself

_MISSING_TYPES = ("NoneType", "NAType", "NaTType")  # None, pandas.NA and pandas.NaT


def is_location(data: Data) -> TypeGuard[str | os.PathLike[str]]:
    """Return whether `data` names files."""
    return isinstance(data, str | os.PathLike)


def format_row_location(name: str, index: int) -> str:
    """Return the location of the row at `index` of the argument `name`, for messages."""
    return f"{name}, row {index + 1} (position {index})"


def get_column_names(data: Any) -> list[Any] | None:
    """Return the columns of a dict, a DataFrame, an Arrow table or a `Dataset`; else None."""
    if isinstance(data, Mapping):
        return list(data)
    for attribute in ("column_names", "columns"):
        # On a Series itself, an index label would be found as an attribute.
        if hasattr(type(data), attribute) and (names := getattr(data, attribute)) is not None:
            return list(names)
    return None


def convert_value(value: Any) -> Any:
    """Return `value` as JSON types, keeping tuples. A missing value, such as NaN, becomes None."""
    if type(value) in (str, int, bool):
        return value
    if type(value).__name__ in _MISSING_TYPES:
        return None
    if isinstance(value, Enum):
        return convert_value(value.value)
    if isinstance(value, float):
        return None if math.isnan(value) else float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): convert_value(cell) for key, cell in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(convert_value, value))
    if isinstance(value, Set):  # sorted, since the order of strings differs between processes
        return sorted(map(convert_value, value), key=repr)
    if isinstance(value, str | date | time | timedelta | Decimal | UUID | os.PathLike):
        return str(value)
    for method in ("tolist", "to_pylist", "as_py"):  # NumPy, pandas, torch and Arrow
        if hasattr(value, method) and type(plain := getattr(value, method)()) is not type(value):
            return convert_value(plain)
    return {"unsupported_type": type(value).__name__}  # an error only if a task reads its column


def list_rows(data: Any, name: str) -> list[Any]:
    """Return the rows of a table as dicts, or the items of another iterable, by `convert_value`.

    `name` is the argument that holds `data`.
    """
    if isinstance(data, Set | bytes) or (not isinstance(data, Iterable) and not _is_table(data)):
        raise DataError(
            f"{name} has the type {type(data).__name__}. Pass a list, a DataFrame, a "
            "datasets.Dataset or a path."
        )
    if hasattr(type(data), "with_format") and not isinstance(data, Mapping):  # of `datasets`
        return [convert_value(cells) for _, cells in read_records(data, name)]
    if (column_names := get_column_names(data)) is None:
        return [convert_value(_name_fields(item)) for item in data]
    keys = list(map(str, column_names))
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise DataError(f"{name} has several columns named {repeated[0]:.40}. Keep one of them.")
    columns = [_list_cells(data[key], f"{name}[{key!r}]") for key in column_names]
    if len({*map(len, columns)}) > 1:
        lengths = ", ".join(
            f"{key} {len(cells):,}" for key, cells in zip(keys, columns, strict=True)
        )
        raise DataError(f"The columns of {name} differ in length: {lengths:.200}.")
    return [dict(zip(keys, cells, strict=True)) for cells in zip(*columns, strict=True)]


def check_tokens(tokens: Iterable[Any], location: str) -> None:
    """Raise `DataError`, naming `location`, unless all `tokens` are strings."""
    for index, token in enumerate(tokens):
        if not isinstance(token, str):
            hint = " pandas reads the words null and NA as missing, unless keep_default_na=False."
            raise DataError(
                f"{location}: token {index + 1} is {token!r:.40}, which is not a string."
                + hint * (convert_value(token) is None)
            )


def _is_table(data: Any) -> bool:
    return get_column_names(data) is not None


def _name_fields(item: Any) -> Any:
    """A named tuple, as from `DataFrame.itertuples`, is a row with column names."""
    return item._asdict() if hasattr(type(item), "_asdict") else item


def _list_cells(column: Any, name: str) -> list[Any]:
    if not isinstance(column, Mapping) and _is_table(column):  # as in a DatasetDict
        raise DataError(f"{name} is a table, and not a column. Pass one table, such as that one.")
    if isinstance(column, str | Set) or not isinstance(column, Iterable):
        raise DataError(f"{name} is not a column of values. Put a single row in a list.")
    return list(map(convert_value, column.values() if isinstance(column, Mapping) else column))
