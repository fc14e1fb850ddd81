"""CoNLL column files: a token on each line, and a blank line after each sentence."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.formats.conllu import Conllu, is_conllu, make_width_error, read_conllu
from nlpexp.data.formats.tables import TOKENS, is_index, match_columns
from nlpexp.data.formats.text import (
    HEADER_SEARCH_LINES,
    check_separators,
    format_input_name,
    read_paragraphs,
)
from nlpexp.data.sentences import Indices, Sentences, factorize, find_edges_at_breaks
from nlpexp.data.tokenizers import normalize_word, split_whitespace
from nlpexp.errors import DataError
from nlpexp.kernels.words import factorize_words

DOCUMENT_START = "-DOCSTART-"
SEPARATOR_HINT = "Save it with tabs or spaces between the columns, and without quoting."
TOKEN, BREAK, OTHER = range(3)  # line types

_COMMENT = re.compile(r"#(?: ?[\w.:-]+(?: \w+)? =| id| newdoc| newpar)(?: |$)")  # else # is a word
_SUBTOKEN_OR_COMMENT = re.compile(r"(?:#|\d+[-.]\d+)(?:\s|$)")  # in a file with numbered rows
_HEADER = re.compile(
    r"(?i)(?:word|token|form)s?(?:[ \t].*)?[ \t]"
    r"(?![BIESLUM]-)(?:\S*tag|\S*label|ner|[ux]?pos)s?[ \t]*"
)

Splitter = Callable[[str], list[str]]


@dataclass(frozen=True)
class Conll:
    """Whole sentences of a column file. Each distinct line is split only once."""

    name: str
    first_line: int
    lines: list[str]  # distinct
    cells: list[list[str]]  # of each distinct line; empty unless it is a token
    line_ids: NDArray[np.int32]  # [file lines]: indices into `lines`
    tokens: Indices  # [tokens]: indices into `line_ids`
    edges: Indices  # [sentences + 1]: indices into `tokens`
    names: tuple[str, ...]  # of the columns: from the header, or else their indices
    word_index: int

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.names)

    def column(self, index: int) -> Sentences:
        """Return the cells of column `index`."""
        is_token = np.array(list(map(bool, self.cells)))
        forms, ids = factorize([cells[index] for cells in self.cells if cells])
        return Sentences(forms, ids[is_token.cumsum()[self.line_ids[self.tokens]] - 1], self.edges)

    def words(self) -> Sentences:
        """Return the word column."""
        return self.column(self.word_index)

    def get_location(self, token: int) -> str:
        """Return the file and line of the token at index `token`."""
        return f"{self.name}, line {self.first_line + self.tokens[token]}"

    def format_with_column(self, values: Sentences, outside: str) -> str:
        """Return the text with `values` as a last column, and `outside` on -DOCSTART- lines."""
        example = self.lines[self.line_ids[self.tokens[0]]] if len(self.tokens) else ""
        separator = " " if self.width > 1 and "\t" not in example else "\t"
        prefixes = np.array(self.lines, object)
        for index, (line, cells) in enumerate(zip(self.lines, self.cells, strict=True)):
            if line.startswith(DOCUMENT_START):
                prefixes[index] = line.rstrip(" \t") + separator + outside
            elif cells and cells[-1] != " ":
                prefixes[index] = line.rstrip(" \t")
        suffixes = np.array([f"{separator}{form}\n" for form in values.forms], object)
        parts = np.full((len(self.line_ids), 2), "\n", object)
        parts[:, 0], parts[self.tokens, 1] = prefixes[self.line_ids], suffixes[values.ids]
        return "".join(parts.ravel().tolist())


def read_conll(
    path: Path | None,
    encoding: str,
    hint: str = "",
    column: str | None = None,
    tag_column: str | None = None,
    vocabulary: Collection[str] = (),
) -> Iterator[Conll | Conllu]:
    """Yield a column file, whose words are in `column`, or a CoNLL-U file, in blocks of sentences.

    `hint` ends the error for a row of the wrong width. A model's `vocabulary` distinguishes words
    that contain spaces from space-separated columns.
    """
    name, blocks = format_input_name(path), read_paragraphs(path, encoding)
    if is_conllu(first := next(blocks, "")) and (column or "1").lower() in ("1", "form"):
        yield from read_conllu(chain([first], blocks), name, hint)
        return
    top = [line for line in first[: 1 << 16].split("\n")[:1000] if _classify_line(line) == TOKEN]
    keys = [key for key in (column, tag_column) if key and not is_index(key)]
    header = next((line for line in top[:HEADER_SEARCH_LINES] if _is_header(line, keys)), "")
    is_numbered, is_word_list = _is_numbered(top), _is_word_list(top, vocabulary)
    first_line, width = 1, 0
    for text in filter(None, chain([first], blocks)):
        lines, line_ids = factorize_words(text.removesuffix("\n"), "\n", min_length=0)
        types = np.array([TOKEN if x[:1].isalnum() else _classify_line(x) for x in lines])
        if is_numbered:
            types[[bool(_SUBTOKEN_OR_COMMENT.match(line)) for line in lines]] = OTHER
        if header and header in lines:  # it recurs in concatenated files
            end = lines.index(header) + 1
            skipped = types[0 if first_line == 1 else end - 1 : end]  # with any title above it
            skipped[skipped == TOKEN] = OTHER
        tokens = np.flatnonzero((types == TOKEN)[line_ids])
        edges = find_edges_at_breaks((types == BREAK)[line_ids], tokens)
        rows, row_ids = (
            np.where(types == TOKEN, np.array(lines, object), "").tolist(),
            line_ids[tokens],
        )
        if not width:
            check_separators([rows[index] for index in row_ids[:1000]], name, SEPARATOR_HINT)
        splitters = [_split_nonempty_cells] if is_word_list else _choose_splitters(rows)
        cells, width, invalid = _split_rows(rows, row_ids, width, splitters)
        if len(invalid):
            location, index = f"{name}, line {first_line + tokens[invalid[0]]}", row_ids[invalid[0]]
            raise make_width_error(location, len(cells[index]), width, lines[index], hint)
        if is_numbered and not column:
            raise DataError(
                f"{name} numbers its rows, but is not CoNLL-U, which has ten columns and no "
                "header. Give the word and tag columns by name or index, as in "
                "dataset.column=1 dataset.tag_column=2 (--column, --tag-column)."
            )
        if len(names := _split_header(header)) != width:
            names = tuple(map(str, range(width)))
        word_index = TOKENS.bind(column).get_index(names, name) if column and width else 0
        yield Conll(name, first_line, lines, cells, line_ids, tokens, edges, names, word_index)
        first_line += len(line_ids)


def _classify_line(line: str) -> int:
    if not line.strip(" \t\f\v") or line.startswith(DOCUMENT_START):
        return BREAK
    return OTHER if line[0] == "#" and _COMMENT.match(line) else TOKEN


def _split_header(line: str) -> tuple[str, ...]:
    return tuple(line.rstrip().split("\t") if "\t" in line else line.split())


def _is_header(line: str, keys: list[str]) -> bool:
    has_keys = all(match_columns(TOKENS.bind(key), _split_header(line)) for key in keys)
    return bool(keys and has_keys) or bool(_HEADER.fullmatch(line))


def _is_numbered(lines: list[str]) -> bool:
    """Return whether a third of `lines` start with the successor of the previous line's number."""
    firsts = (cells[0] for line in lines if len(cells := line.split(None, 1)) > 1)
    steps = np.diff([int(first) if is_index(first) else -2 for first in firsts])
    return bool(np.count_nonzero(steps == 1) >= max(2, len(steps) / 3))


def _is_word_list(lines: list[str], vocabulary: Collection[str]) -> bool:
    """Return whether whole `lines` are words of a `vocabulary` whose words may contain spaces."""
    known = [
        line for line in map(str.strip, lines) if vocabulary and normalize_word(line) in vocabulary
    ]
    is_known = any(" " in line for line in known) or 2 * len(known) >= len(lines)
    return is_known and any(" " in word.strip() for word in vocabulary)


def _split_rows(
    rows: list[str], row_ids: NDArray[np.int32], width: int, splitters: Sequence[Splitter]
) -> tuple[list[list[str]], int, Indices]:
    """Return the cells, the width and the indices of invalid `row_ids`, by the best splitter."""
    results = []
    for split in splitters:
        cells = list(map(split, rows))
        widths = np.array(list(map(len, cells)))[row_ids]
        counts = np.bincount(widths, minlength=1)
        expected = width or int(np.flatnonzero(counts == counts.max())[-1])
        results.append((cells, expected, invalid := np.flatnonzero(widths != expected)))
        if not len(invalid):
            break
    return min(results, key=lambda result: len(result[2]))


def _choose_splitters(rows: list[str]) -> list[Splitter]:
    """Return splitters in order of preference. Between tabs, a cell may be blank or have spaces."""
    tabbed = [row for row in rows if "\t" in row]
    if 2 * len(tabbed) <= sum(map(bool, rows)):
        # str.split is faster, but also splits at Unicode spaces, which are not printable.
        return [str.split if "".join(rows).isprintable() else split_whitespace]
    is_mixed = 2 * sum(" " in row[: row.index("\t")].strip() for row in tabbed) > len(tabbed) + 1
    is_padded = all(row[0] == "\t" for row in tabbed) or all(row[-1] == "\t" for row in tabbed)
    aligned: list[Splitter] = [split_whitespace, _split_nonempty_cells]
    return aligned if is_mixed or is_padded else [_split_cells, *aligned]


def _split_cells(line: str) -> list[str]:
    return [cell.strip(" ") or " " for cell in line.split("\t")] if line else []


def _split_nonempty_cells(line: str) -> list[str]:
    return list(filter(None, [cell.strip(" ") for cell in line.split("\t")]))
