"""Labelled texts and text pairs: from tables, labelled lines, or a directory per class."""

import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from nlpexp.data.formats.tables import (
    LABEL,
    TEXT,
    Column,
    Row,
    flatten_annotations,
    get_table_format,
)
from nlpexp.data.formats.text import HEADER_SEARCH_LINES, check_separators, read_lines
from nlpexp.data.label_cells import (
    FASTTEXT_PREFIX,
    SEPARATOR_PATTERN,
    parse_label_sets,
    parse_numbers,
)
from nlpexp.data.labels import LabelSettings, LabelType, check_labels_present, is_number
from nlpexp.data.sentences import Indices, Sentences
from nlpexp.data.sources import FileText, Source
from nlpexp.errors import DataError, SettingsError

log = logging.getLogger(__name__)

_FASTTEXT_LABEL = re.compile(rf"(?<![^ \t]){FASTTEXT_PREFIX}([^ \t]*)[ \t]*")
_LABEL_AND_TEXT = re.compile(r"[ \t]*([^ \t]*)[ \t]*(.*)", re.DOTALL)
_SUMMARY_CAPTION = re.compile(r"\s*(?:grand )?(?:totals?|sum|average|mean)?[\s:]*", re.IGNORECASE)
_LABEL_COLUMNS = {
    "multiclass": LABEL,
    "multilabel": LABEL._replace(
        default_names=("labels", "tags", "categories", *LABEL.default_names)
    ),
    "regression": LABEL._replace(default_names=("label", "score", "target", "rating")),
}

TextInput = str | tuple[str, ...]  # a text, or a pair


class Example(NamedTuple):
    """One row of a file."""

    text: TextInput
    label: Any
    location: str


@dataclass(frozen=True)
class Classified:
    """Tokenized examples and their labels. The texts of pair i are sentences 2i and 2i + 1."""

    words: Sentences
    labels: list[Any]  # by `label_type`: strings, tuples of strings, or floats
    came_tokenised: bool
    label_type: LabelType = "multiclass"
    is_pair: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def get_words(self, row: int) -> list[list[str]]:
        """Return the words of each text of the example at `row`."""
        return [self.words[2 * row], self.words[2 * row + 1]] if self.is_pair else [self.words[row]]

    def take(self, rows: Indices) -> Self:
        """Return the examples at the indices `rows`."""
        words = self.words.take(get_sentence_rows(rows, self.is_pair))
        return replace(self, words=words, labels=[self.labels[row] for row in rows.tolist()])

    def fingerprint(self) -> str:
        """Return a hash of the texts and labels that does not depend on the tokenizer."""
        texts, labels = list(map("".join, self.words)), list(map(str, self.labels))
        return Sentences.from_lists([texts, labels]).fingerprint()


def get_sentence_rows(rows: Indices, is_pair: bool) -> Indices:
    """Return the indices of the sentences of the examples at `rows`."""
    return (2 * rows[:, None] + np.arange(2)).ravel() if is_pair else rows


def select_text_columns(key: str | None, is_strict: bool = True) -> list[Column]:
    """Return the column of a text, or the two of a pair, for the value `key` of the setting."""
    columns = TEXT.bind(key, is_strict).split()
    if len(columns) > 2 or len({*columns}) < len(columns):
        raise SettingsError(f"{TEXT.option} takes one column, or two different ones, not {key}.")
    return columns


def read_text_input(row: Row, columns: list[Column]) -> TextInput:
    """Return the text of `row` in one of `columns`, or the pair in two."""
    return tuple(map(row.get_text, columns)) if len(columns) > 1 else row.get_text(columns[0])


def split_text_input(text: TextInput) -> tuple[str, ...]:
    """Return the texts of a pair, or a tuple of the one text."""
    return text if isinstance(text, tuple) else (text,)


def read_classified(source: Source, settings: LabelSettings) -> Iterator[tuple[TextInput, Any]]:
    """Return each text or pair of `source` with its label, as in `Classified.labels`."""
    if settings.labels and settings.label_type == "regression":
        raise SettingsError("dataset.labels does not apply with dataset.label_type=regression.")
    if isinstance(source, FileText) and not settings.label_column and (root := _find_root(source)):
        examples = _parse_labels(list(_read_directories(source, root)), settings)
    else:
        examples = [each for file in source.split_files() for each in _read_file(file, settings)]
    texts, labels, locations = _unzip_examples(examples)
    if len({*map(type, texts)}) > 1:
        raise DataError(f"{source} mixes tables of pairs with other files. Narrow it with a glob.")
    if settings.is_strict:
        columns = zip(*map(split_text_input, texts), strict=True)
        if len(texts) > 1 and not all(any(map(str.strip, column)) for column in columns):
            raise DataError(f"Every text in {source} is empty. Choose a column with {TEXT.option}.")
        if settings.label_type in (None, "multiclass"):
            check_labels_present(labels, locations, settings.labels or [])
    return zip(texts, labels, strict=True)


def _unzip_examples(examples: list[Example]) -> Iterator[list[Any]]:
    """Yield the texts, the labels and the locations of `examples`."""
    return ([example[index] for example in examples] for index in range(3))


def _parse_labels(examples: list[Example], settings: LabelSettings) -> list[Example]:
    texts, cells, locations = _unzip_examples(examples)
    labels: list[Any]
    match settings.label_type:
        case "multilabel":
            labels = parse_label_sets(cells, locations, settings)
        case "regression":
            labels = parse_numbers(cells, locations)
        case _:
            labels = list(map(settings.parse_label, cells, locations))
    return list(map(Example, texts, labels, locations))


def _read_file(source: Source, settings: LabelSettings) -> list[Example]:
    examples, may_start_with_title = None, False
    label_type = settings.label_type or "multiclass"
    if isinstance(source, FileText) and source.may_be_lines and not settings.label_column:
        numbered = enumerate(read_lines(source.paths[0], source.encoding), start=1)
        lines = [(number, line) for number, line in numbered if line.strip()]
        start = _find_first_example([line for _, line in lines], source.is_table, label_type)
        if start is not None:
            examples = list(_parse_lines(source, lines[start:], label_type == "multilabel"))
            may_start_with_title = bool(lines) and not start and FASTTEXT_PREFIX not in lines[0][1]
            tab_counts = {_count_tabs(line, label_type == "multilabel") for _, line in lines}
            is_table = len(lines) > 1 and len(tab_counts) == 1 and max(tab_counts) > 1
            if is_table and may_start_with_title and settings.is_strict:
                raise DataError(
                    f"{source} has {max(tab_counts) + 1} columns and no header. Give the indices, "
                    f"from 0, of two with {TEXT.option} and {LABEL.option}."
                )
            if may_start_with_title and settings.is_strict and 0 in tab_counts:
                _check_labels_are_not_words(examples, source)
    if examples is None:
        examples, may_start_with_title = _read_table(source, settings)
    if settings.is_strict and len(examples) > 10 and label_type != "regression":
        _check_first_and_last_rows(examples, label_type, may_start_with_title)
    examples = _parse_labels(examples, settings)
    if len(examples) > 2 and label_type == "regression":
        _check_last_value(examples)
    return examples


def _read_table(source: Source, settings: LabelSettings) -> tuple[list[Example], bool]:
    """Return the examples of a table, with unparsed labels, and whether it lacks a header."""
    texts = select_text_columns(source.column, settings.is_strict)
    label = _LABEL_COLUMNS[settings.label_type or "multiclass"]
    labels = label.bind(settings.label_column, settings.is_strict).split()
    if len(labels) > 1 and (settings.label_type != "multilabel" or settings.labels):
        raise SettingsError(
            f"A list of columns in {LABEL.option} needs dataset.label_type=multilabel, and no "
            "dataset.labels: each column is one label."
        )

    def read_label(row: Row) -> Any:
        if len(labels) > 1:
            return {row.get_column_name(column): row.get_cell(column) for column in labels}
        return row.get_cell(labels[0])

    examples, lacks_header = [], False
    for row in flatten_annotations(source.read_rows([*texts, *labels]), "choices"):
        examples.append(Example(read_text_input(row, texts), read_label(row), row.location))
        lacks_header = row.header == () and len(labels) == 1
    return examples, lacks_header


def _check_first_and_last_rows(
    examples: list[Example], label_type: LabelType, may_start_with_title: bool
) -> None:
    """Raise `DataError` for a title, a header or a total: the only row with its label."""
    names = [str(example.label).strip() for example in examples]
    last_text = split_text_input(examples[-1].text)[0].lower()
    counts = Counter(names)
    if label_type == "multilabel":
        counts = Counter(part.strip() for name in names for part in SEPARATOR_PATTERN.split(name))
    unique = [name for name, count in counts.items() if count == 1]
    if len(counts) > 2 and len(unique) == 1:
        cause = f"no other row has the label {unique[0]!r:.40}. Remove it"
        if may_start_with_title and unique[0] == names[0]:
            raise DataError(
                f"{examples[0].location} looks like a header or a title: {cause}, or give that "
                f"name as {LABEL.option}. If it is data, add a header such as: label text"
            )
        if unique[0] == names[-1] and last_text[:5] in ("total", ""):
            raise DataError(f"{examples[-1].location} is the total of the rows above it: {cause}.")


def _check_last_value(examples: list[Example]) -> None:
    """Raise `DataError` if the last of a regression's `examples` sums or averages the others."""
    *values, last = (example.label for example in examples)
    is_summary = _SUMMARY_CAPTION.fullmatch(" ".join(split_text_input(examples[-1].text)))
    summaries = sum(values), sum(values) / len(values)
    if is_summary and any(math.isclose(last, each, rel_tol=0.01) for each in summaries):
        raise DataError(f"{examples[-1].location} is the total of the rows above it. Remove it.")


def _check_labels_are_not_words(examples: list[Example], source: Source) -> None:
    """Raise `DataError` if the lines' first words are the common words of their texts."""
    if len(labels := {str(label).lower() for _, label, _ in examples}) <= 10:
        return
    words = [word for text, *_ in examples[:1000] for word in str(text).lower().split()]
    if sum(word in labels for word in words) > len(words) / 4:
        raise DataError(
            f"The lines of {source} start with ordinary words, such as {examples[0][1]!r:.40}, "
            "and not with labels. Put each label first, or name the columns of a table with "
            f"{TEXT.option} and {LABEL.option}. If they are labels, add the header: label text"
        )


def _find_first_example(lines: list[str], is_tsv: bool, label_type: LabelType) -> int | None:
    """Return the index of the first labelled line, or None if `lines` are a table with a header."""
    firsts = [line.split("\t" if "\t" in line else None, 1)[0].strip().lower() for line in lines]
    if label_type == "multilabel":
        firsts = [SEPARATOR_PATTERN.split(first)[0] for first in firsts]
    label_names = _LABEL_COLUMNS[label_type].default_names
    for index, line in enumerate(top := lines[:HEADER_SEARCH_LINES]):
        names = {name.strip() for name in line.lower().split("\t" if "\t" in line else None)}
        is_row = "\t" in line or len(line.split()) == 2
        if is_row and names & {*label_names} and names & {*TEXT.default_names}:
            return index + 1 if firsts[index] in label_names and not is_tsv else None
    if lines and firsts[0] not in ("", *TEXT.default_names) and firsts.count(firsts[0]) > 1:
        return 0  # a label recurs, and a column name does not
    if lines and label_type == "regression" and is_number(firsts[0]):
        return 0
    if is_tsv and not any(map(_FASTTEXT_LABEL.search, top)):
        return None
    return int(bool(lines) and firsts[0] in label_names)


def _count_tabs(line: str, is_multilabel: bool) -> int:
    """A leading tab follows an empty list of labels, and is otherwise indentation."""
    return (line.rstrip() if is_multilabel else line.strip()).count("\t")


def _parse_lines(
    file: FileText, lines: list[tuple[int, str]], is_multilabel: bool
) -> Iterator[Example]:
    hint = "Put a tab or a space after each label, or add a header and end its name in .csv."
    check_separators([line for _, line in lines[:1000]], file, hint)
    has_tabs = 2 * sum(_count_tabs(line, is_multilabel) > 0 for _, line in lines) > len(lines)
    prefixed_count = sum(FASTTEXT_PREFIX in line for _, line in lines)
    is_fasttext = 2 * prefixed_count > len(lines) or (
        is_multilabel and any(line.startswith(FASTTEXT_PREFIX) for _, line in lines)
    )
    for number, line in lines:
        location = f"{file}, line {number}"
        labels = _FASTTEXT_LABEL.findall(line) if FASTTEXT_PREFIX in line else []
        if len(labels) > 1 and not is_multilabel:
            raise DataError(
                f"{location} has several labels, which needs dataset.label_type=multilabel."
            )
        if labels or is_fasttext:
            label = labels if is_multilabel else "".join(labels)
            text = _FASTTEXT_LABEL.sub("", line).strip(" \t")
        else:  # a label that ends with a tab may contain spaces
            label, text = (
                line.partition("\t")[::2] if has_tabs else _LABEL_AND_TEXT.findall(line)[0]
            )
        if not text.strip():
            separator = "a tab" if has_tabs else "a space"
            raise DataError(f"{location} is not a label, {separator} and a text: {line!r:.60}.")
        yield Example(text, label, location)


def _find_root(source: FileText) -> Path | None:
    """Return the parent of the class directories, or None if the files hold labelled lines."""
    if source.column or len(paths := list(filter(None, source.paths))) < 2:
        return None
    parents = list({path.parent for path in paths})
    root = Path(os.path.commonpath(parents)) if len(parents) > 1 else parents[0].parent
    paths, class_count = [path for path in paths if path.parent != root], len({*parents} - {root})
    if any(map(get_table_format, paths)):
        return None
    sample = paths[:: max(1, len(paths) // 100)]
    files = (filter(None, map(str.strip, read_lines(path, source.encoding))) for path in sample)
    lines = [line for file in files for line in islice(file, 100)]
    if all("\t" in line or FASTTEXT_PREFIX in line for line in lines):
        return None
    if class_count in (1, len(paths)):  # the layout alone is no evidence: require one-line files
        return root if len(lines) <= len(sample) and (class_count > 1 or len(paths) >= 10) else None
    # Files of labelled lines are long, and their first words recur.
    return root if len(lines) < 5 * max(len(sample), len({x.split()[0] for x in lines})) else None


def _read_directories(source: FileText, root: Path) -> Iterator[Example]:
    paths = list(filter(None, source.paths))
    skipped = {path for path in paths if path.parent in (root, root / "unsup")}  # as in IMDB
    log.info("Each file in %s is one text, and its directory is its label.", root)
    if skipped:
        log.info("Skipping %d files in no class's directory: %s, ...", len(skipped), min(skipped))
    for path in (path for path in paths if path not in skipped):
        if path.parent.parent != root:
            raise DataError(
                f"{path} is not directly in a class's directory of {root}. Give the directory "
                f"whose subdirectories are the classes, such as {path.parent.parent}."
            )
        yield Example("\n".join(read_lines(path, source.encoding)), path.parent.name, str(path))
