"""CoNLL-U, the format of Universal Dependencies. Only the requested columns are decoded."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.sentences import (
    Indices,
    Sentences,
    compute_edges,
    find_edges_at_breaks,
    find_sentence_indices,
)
from nlpexp.data.tokenizers import split_whitespace
from nlpexp.errors import DataError
from nlpexp.kernels.tsv import NEWLINE, TAB, concatenate_slices, find_cells
from nlpexp.kernels.words import factorize_words

COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
ID, FORM, _, UPOS, _, _, HEAD, DEPREL, _, MISC = range(len(COLUMNS))
BLANK = "_"

_START = re.compile(
    r"(?:(?:#.*|[ \t]*)\n)*+[01](?:[-.]\d+)?"
    r"(?:(?:\t.*?){9}|(?: +\S+){5} +[\d_]+(?: +\S+){3} *$)",  # space-separated: HEAD is a number
    re.MULTILINE,
)
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # multiword tokens and empty nodes
_QUOTED = re.compile(r'\t"(?:,|"")"\t')  # a comma, or a quotation mark
_SENTENCE_ID = re.compile(r"^# *sent_id *=? *(.*)", re.MULTILINE)

Bytes = NDArray[np.uint8]


def is_conllu(text: str) -> bool:
    """Return whether the first row of `text` has the layout of CoNLL-U."""
    return bool(_START.match(text))


@dataclass(frozen=True)
class Conllu:
    """Whole sentences of a CoNLL-U file, as UTF-8 bytes with the offsets of their cells."""

    name: str
    first_line: int
    data: Bytes
    bounds: Indices  # [lines, columns + 1]: where each cell starts, and then the next line
    tokens: Indices  # [tokens]: the indices of the lines that are words
    edges: Indices  # [sentences + 1]: indices into `tokens`

    names, width, word_index = COLUMNS, len(COLUMNS), FORM

    @classmethod
    def parse(cls, text: str, name: str, first_line: int = 1, hint: str = "") -> Self:
        """Parse `text`. `hint` ends the error for a row of the wrong width."""
        text = text.removesuffix("\n") + "\n"
        if text.startswith('"#') or '\n"#' in text or _QUOTED.search(text):
            raise DataError(
                f"{name} has a spreadsheet's quotation marks around cells, which CoNLL-U does not "
                "use. Save it as tab-separated text without quoting."
            )
        data = _encode_text(text)
        bounds = np.empty((np.count_nonzero(data == NEWLINE), cls.width + 1), np.int64)
        is_regular = np.empty(len(bounds), bool)
        find_cells(data, bounds, is_regular)
        is_break, is_comment = (data[bounds[:, 0]] == ord(first) for first in "\n#")
        if len(irregular := np.flatnonzero(~(is_regular | is_break | is_comment))):
            lines = text.split("\n")
            for line in irregular.tolist():
                cells = _split_irregular_line(lines[line])
                if len(cells) not in (0, cls.width):
                    location = _format_location(
                        name, first_line + line, "\n".join(lines[: line + 1])
                    )
                    raise make_width_error(location, len(cells), cls.width, lines[line], hint)
                lines[line] = "\t".join(cells)
            return cls.parse("\n".join(lines), name, first_line)
        rows = np.flatnonzero(~(is_break | is_comment))
        ids, index = _factorize_cells(data, bounds[rows, ID], bounds[rows, ID + 1])
        tokens = rows[np.array([not _NOT_A_WORD.fullmatch(each) for each in ids], bool)[index]]
        return cls(name, first_line, data, bounds, tokens, find_edges_at_breaks(is_break, tokens))

    def column(self, index: int) -> Sentences:
        """Return the cells of column `index`."""
        starts, ends = (self.bounds[self.tokens, index + end] for end in range(2))
        return Sentences(*_factorize_cells(self.data, starts, ends), self.edges)

    def words(self) -> Sentences:
        """Return the FORM column."""
        return self.column(FORM)

    def get_location(self, token: int) -> str:
        """Return the file, line and sentence id of the token at index `token`."""
        line = self.tokens[token]
        sentence = find_sentence_indices(token, self.edges)
        start = self.bounds[self.tokens[self.edges[sentence] - 1], 0] if sentence else 0
        before = _decode_text(self.data[start : self.bounds[line, -1] - 1])
        return _format_location(self.name, self.first_line + line, before)

    def format_with_cells(self, columns: dict[int, Sentences]) -> str:
        """Return the text with `columns` replaced, and a blank line after each sentence."""
        sources, size = [self.data], len(self.data)
        # For each new cell: the old text up to it, and then its value.
        starts, ends = np.empty((2, len(self.tokens), len(columns), 2), np.int64)
        cell_ends = np.empty((len(self.tokens), len(columns)), np.int64)
        for number, (index, values) in enumerate(sorted(columns.items())):
            sources.append(_encode_text("".join(values.forms)))
            offsets = size + compute_edges([len(_encode_text(form)) for form in values.forms])
            size = offsets[-1]
            ends[:, number, 0] = self.bounds[self.tokens, index]
            starts[:, number, 1], ends[:, number, 1] = offsets[values.ids], offsets[values.ids + 1]
            cell_ends[:, number] = self.bounds[self.tokens, index + 1] - 1
        copy_starts = np.append(0, cell_ends)
        starts[:, :, 0] = copy_starts[:-1].reshape(cell_ends.shape)
        pieces = np.append(starts, copy_starts[-1]), np.append(ends, len(self.data))
        text = _decode_text(_join_ranges(np.concatenate(sources), *pieces)).strip("\n")
        text = re.sub("\n{3,}", "\n\n", text) if "\n\n\n" in text else text
        return text and text + "\n\n"


def read_conllu(paragraphs: Iterable[str], name: str, hint: str = "") -> Iterator[Conllu]:
    """Parse `paragraphs`, blocks of text that each end with a whole sentence."""
    first_line = 1
    for text in paragraphs:
        yield (part := Conllu.parse(text, name, first_line, hint))
        first_line += len(part.bounds)


def check_has_text(words: Sentences, source: object) -> None:
    """Raise `DataError` if most of `words` are blanks, as in a corpus whose text is withheld."""
    blank_ids = [words.forms.index(form) for form in (BLANK, " ") if form in words.forms]
    if 2 * np.isin(words.ids, blank_ids).sum() > max(2, len(words.ids)):
        raise DataError(
            f"{source} has no text: most of its words (FORM) are {BLANK} or empty. Some corpora "
            "are distributed without their text, for licensing reasons. Restore it as the "
            "corpus's README describes, or choose another."
        )


def make_width_error(location: str, found: int, width: int, line: str, hint: str) -> DataError:
    """Return the error for a `line` with `found` columns where `width` are expected."""
    count = f"of the {width} columns" if found < width else f"columns, not the {width}"
    return DataError(f"{location} has {found} {count} that a row needs: {line!r:.80}.{hint}")


def _split_irregular_line(line: str) -> list[str]:
    """Split a line whose cells are padded, empty or separated by spaces."""
    cells = [cell.strip(" ") for cell in line.split("\t")]
    while cells and not cells[-1] and (len(cells) > len(COLUMNS) or not cells[ID]):
        cells.pop()
    return split_whitespace(line) if len(cells) == 1 else [cell or BLANK for cell in cells]


def _format_location(name: str, line: int, preceding_text: str) -> str:
    found = _SENTENCE_ID.search(preceding_text.rpartition("\n\n")[2])
    return f"{name}, line {line}" + (f" (sentence {found[1].strip():.100})" if found else "")


def _factorize_cells(data: Bytes, starts: Indices, ends: Indices) -> tuple[list[str], Indices]:
    """Return the distinct cells, which end with a tab or a newline, and each cell's index."""
    if not len(starts):
        return [], starts
    cells = _join_ranges(data, starts, ends)
    cells[cells == NEWLINE] = TAB
    forms, ids = factorize_words(_decode_text(cells[:-1]), "\t")
    return forms, ids.astype(np.int64)


def _join_ranges(data: Bytes, starts: Indices, ends: Indices) -> Bytes:
    joined = np.empty((ends - starts).sum(), np.uint8)
    concatenate_slices(data, starts, ends, joined)
    return joined


def _encode_text(text: str) -> Bytes:
    return np.frombuffer(bytearray(text, "utf-8", "surrogatepass"), np.uint8)


def _decode_text(data: Bytes) -> str:
    return str(data.data, "utf-8", "surrogatepass")
