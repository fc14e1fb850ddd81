"""Data from Python as the JSON Lines that each task's reader takes: naming the cells of tuples."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from nlpexp.data.formats.objects import (
    Data,
    check_tokens,
    format_row_location,
    is_location,
    list_rows,
)
from nlpexp.data.formats.tables import (
    LABEL,
    TEXT,
    TOKENS,
    Column,
    format_list,
    is_index,
    match_columns,
)
from nlpexp.data.formats.text import find_files
from nlpexp.data.labels import ColumnKey
from nlpexp.data.sources import Content, FileText, MemoryText, Source
from nlpexp.data.treebank import TABLE_COLUMNS
from nlpexp.errors import DataError
from nlpexp.settings import Settings, check_settings

PAIR_COLUMN = format_list(["text_a", "text_b"])  # of tuples with two texts

_EXPECTED_ROWS: dict[Content, str] = {
    "running text": "a string, a list of tokens or a dict",
    "classified texts": "(text, label), (text_a, text_b, label) or a dict",
    "tagged words": "(tokens, tags), [(token, tag), ...], (text, spans) or a dict",
    "trees": "(tokens, upos, heads, deprels), [(token, upos, head, deprel), ...] or a dict",
    "questions": "(question, context, answer) or a dict",
}
_TREE_KEYS = [names[0] for names in TABLE_COLUMNS]
_TREE_KEYS_BY_WIDTH = {4: _TREE_KEYS, 3: [_TREE_KEYS[0], *_TREE_KEYS[2:]]}

Record = dict[str, Any]


class ColumnSettings(Settings):
    """The settings of `dataset.` that select columns, and so name the cells of tuples."""

    column: ColumnKey | None = None
    label_column: ColumnKey | None = None
    tag_column: ColumnKey | None = None

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Return the column settings among `values`."""
        return check_settings(cls, {key: values.get(key) for key in cls.model_fields}, "dataset")

    @property
    def has_index(self) -> bool:
        """Whether any column is selected by its index."""
        columns = [part for _, key in self for part in TEXT.bind(key).split()]
        return any(is_index(column.key) for column in columns)


class RecordEncoder:
    """Converts the data of the argument `name`, for a task that reads `content`.

    `content` is None for a user's task, whose tuples are named by its call of `read_columns`.
    """

    def __init__(self, data: Any, name: str, content: Content | None) -> None:
        if content == "questions" and isinstance(data, Mapping) and "data" in data:
            data = [data]  # SQuAD's JSON
        self.rows, self.name, self.content = list_rows(data, name), name, content
        self._first_row = self.rows[0] if self.rows else {}
        self.has_column_names = isinstance(self._first_row, dict)
        self.has_token_lists = False  # set by `encode`, which joins them into texts
        self._is_by_word = content in ("tagged words", "trees") and self._is_word_major()

    def get_default_column(self) -> str | None:
        """Return the value of `dataset.column` that the rows imply: that of pairs, or None."""
        is_pair = self.content == "classified texts" and len(_flatten_pair(self._first_row)) == 3
        return PAIR_COLUMN if is_pair else None

    def encode(self, settings: ColumnSettings, by_index: bool) -> bytes:
        """Return JSON Lines. With `by_index`, a tuple's cells are the columns 0, 1 and so on."""
        lines = []
        for index, row in enumerate(self.rows):
            location = format_row_location(self.name, index)
            record = row if isinstance(row, dict) else self._name_cells(row, settings, by_index)
            if record is None:
                expected = _EXPECTED_ROWS[self.content] if self.content else "a tuple or a dict"
                raise DataError(
                    f"{location} is {row!r:.80}, and this model takes {expected}. For separate "
                    "lists of inputs and labels, pass zip(inputs, labels)."
                )
            if self.content:
                record = self._convert_cells(record, settings, location)
            try:
                lines.append(f"{json.dumps(record, ensure_ascii=False)}\n".encode())
            except UnicodeEncodeError:
                raise DataError(
                    f"{location} holds an unpaired surrogate, such as \\ud83d. Remove it."
                ) from None
        return b"".join(lines)

    def _is_word_major(self) -> bool:
        """Return whether a sentence is a tuple for each word, and not a list for each column."""
        widths = {2} if self.content == "tagged words" else _TREE_KEYS_BY_WIDTH.keys()
        tables = [row for row in self.rows if _is_rectangular(row)]
        by_word = sum(len(row[0]) in widths for row in tables)
        by_column = sum(len(row) in widths for row in tables)
        if by_word != by_column:
            return by_word > by_column
        return any(type(row) is list and type(row[0]) is tuple for row in tables)

    def _name_cells(self, row: Any, settings: ColumnSettings, by_index: bool) -> Any:
        """Return `row` as a dict, or None if it has none of the task's layouts."""
        if self.content == "running text" and not (by_index and _is_sequence(row)):
            return {settings.column or TEXT.default_names[0]: row}
        if self.content is None and (row is None or isinstance(row, str)):
            return {settings.column or TEXT.default_names[0]: row}
        if not _is_sequence(row):
            return None
        if self._is_by_word and not row:
            row = [[]] * (2 if self.content == "tagged words" else len(_TREE_KEYS))
        elif self._is_by_word and _is_rectangular(row):
            row = list(zip(*row, strict=True))
        elif self._is_by_word:
            return None
        if self.content is None:
            return row
        if by_index:
            return {str(index): cell for index, cell in enumerate(row)}
        match self.content, row:
            case "classified texts", _:
                texts = TEXT.bind(settings.column).split()
                columns = [*texts, *LABEL.bind(settings.label_column).split()]
                names = [column.key or column.default_names[0] for column in columns]
                if len(texts) > 1 and len(row) < len(names) and row and _is_sequence(row[0]):
                    row = [*row[0], *row[1:]]
            case "tagged words", [str(), spans]:  # spaCy puts the spans in a dict
                names = [settings.column or "text", settings.tag_column or "entities"]
                row = [row[0], spans.get("entities", spans) if isinstance(spans, dict) else spans]
            case "tagged words", _:
                names = [settings.column or "tokens", settings.tag_column or "tags"]
            case "trees", _:
                names = _TREE_KEYS_BY_WIDTH.get(len(row), _TREE_KEYS)
            case _:
                names = ["question", "context", "answers"]
        return dict(zip(names, row, strict=True)) if len(row) == len(names) else None

    def _convert_cells(self, record: Record, settings: ColumnSettings, location: str) -> Record:
        """Return `record` with the cells that no file has in their equivalent form."""
        if self.content == "questions":
            return _convert_answers(record)
        token_keys = _find_keys(record, [TOKENS.bind(settings.column)])
        if self.content in ("tagged words", "trees"):
            token_lists = [record[key] for key in token_keys if _is_sequence(record[key])]
            for tokens in token_lists:
                check_tokens(tokens, location)
            has_text = settings.column or "data" in record or _find_keys(record, [TEXT])
            if not (token_lists or has_text):  # `data` holds the text of a Label Studio task
                raise DataError(
                    f"{location} has no list under `tokens`, only: {', '.join(record):.200}. Each "
                    "row is one sentence. If each is a token, group them, as in "
                    "frame.groupby('sentence_id').agg(list); if lists are strings, parse them."
                )
            return record
        keys = _find_keys(record, TEXT.bind(settings.column).split())
        if not keys and token_keys and _is_sequence(record[token_keys[0]]):
            record, keys = record | {"text": record[token_keys[0]]}, ["text"]
        texts = {k: _join_tokens(record[k], location) for k in keys if _is_sequence(record[k])}
        self.has_token_lists |= bool(texts)
        return record | texts


def open_source(
    data: Data,
    content: Content | None,
    encoding: str,
    given: Mapping[str, Any],
    trained: Mapping[str, Any],
    separator: str | None = "\t",
) -> tuple[Source, dict[str, Any]]:
    """Return the argument of a predictor's `evaluate` as a source, and the settings that read it.

    `given` has the caller's settings, and `trained` those of training, which apply if `data` can
    have such columns. `separator` is that of `FileText.with_default_column`.
    """
    given = {name: value for name, value in given.items() if value is not None}
    explicit, values = ColumnSettings.from_values(given), {**trained, **given}
    source: Source
    if is_location(data):
        file = FileText(find_files(data), encoding, explicit.column)
        source = file = file.with_default_column(trained.get("column"), separator)
        may_be_columns, has_names = file.may_be_columns, bool(file.is_table or file.column)
    else:
        encoder = RecordEncoder(data, "the data", content)
        may_be_columns, has_names = False, encoder.has_column_names
        if not has_names:
            column = explicit.column or encoder.get_default_column()
            values |= explicit.model_dump() | {"column": column}
        settings = ColumnSettings.from_values(values)
        source = MemoryText(
            encoder.encode(settings, explicit.has_index), "the data", settings.column
        )
    # Training may have read another kind of file, whose columns this data cannot have.
    if isinstance(values.get("tag_column"), int) and not may_be_columns:
        values["tag_column"] = given.get("tag_column")
    if not has_names:
        values["label_column"] = given.get("label_column")
    return source, {name: value for name, value in values.items() if name != "column"}


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_rectangular(row: Any) -> bool:
    """Return whether `row` consists of sequences of one length."""
    return _is_sequence(row) and all(map(_is_sequence, row)) and len({*map(len, row)}) == 1


def _flatten_pair(row: Any) -> Sequence[Any]:
    """Return the cells of `row`, with `((a, b), label)` as three. A list there holds tokens."""
    if not _is_sequence(row):
        return ()
    return [*row[0], *row[1:]] if row and isinstance(row[0], tuple) else row


def _find_keys(record: Record, columns: list[Column]) -> list[str]:
    keys = tuple(record)
    return [keys[index] for column in columns for index in match_columns(column, keys)]


def _join_tokens(tokens: Sequence[Any], location: str) -> str:
    check_tokens(tokens, location)
    words = [word for token in tokens if (word := token.strip())]
    if phrase := next((word for word in words if len(word.split()) > 1), None):
        raise DataError(
            f"{location} is read as a list of tokens, and {phrase!r:.60} has a space. Replace the "
            "space, or pass the text as a string. A pair of texts is a tuple."
        )
    return " ".join(words)


def _convert_answers(record: Record) -> Record:
    """An answer that is only a string is the occurrence nearest to `answer_start`, or the first."""
    answers = record.get("answers", record.get("answer"))
    answers = [answers] if isinstance(answers, str) else answers
    if isinstance(answers, list | tuple) and all(isinstance(each, str) for each in answers):
        starts = record.get("answer_start") or 0
        starts = starts if _is_sequence(starts) else [starts] * len(answers)
        return record | {"answers": {"text": answers, "answer_start": starts}}
    return record
