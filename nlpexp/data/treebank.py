"""Dependency trees, from CoNLL-U or from a table of lists, and their relation labels."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.formats.conllu import (
    BLANK,
    DEPREL,
    HEAD,
    ID,
    UPOS,
    Conllu,
    check_has_text,
    read_conllu,
)
from nlpexp.data.formats.tables import TOKENS, Row
from nlpexp.data.formats.text import format_input_name, read_paragraphs
from nlpexp.data.labels import Labels
from nlpexp.data.sentences import Indices, Sentences, concatenate_ranges, find_sentence_indices
from nlpexp.data.sources import FileText, Source
from nlpexp.errors import DataError

UNKNOWN = -1  # a blank HEAD
TABLE_COLUMNS = (("tokens", "words"), ("upos",), ("head", "heads"), ("deprel", "deprels"))

Locator = Callable[[int], str]  # from a token's index to its file and line

MIN_ATTACHMENT_RATIO = 0.02  # a rarer use of a label, at or below the root, is an annotation error


@dataclass(frozen=True)
class Treebank:
    """Sentences with a part of speech, a head and a relation for each word."""

    words: Sentences
    tags: Sentences
    heads: Indices  # words count from 1 in each sentence, and 0 is the root
    labels: Sentences
    get_location: Locator

    came_tokenised = True

    @classmethod
    def from_words(cls, words: Sentences, tags: Sentences, get_location: Locator) -> Self:
        """Return the sentences `words` with blank heads and relations."""
        blank = Sentences([BLANK], np.zeros_like(words.ids), words.edges)
        return cls(words, _strip_cells(tags), np.full(len(words.ids), UNKNOWN), blank, get_location)

    @classmethod
    def from_conllu(cls, part: Conllu, with_arcs: bool) -> Self:
        """Return the sentences of `part`; with its heads and relations if `with_arcs`."""
        words = part.words()
        expected = compute_word_numbers(words.edges)
        if len(invalid := np.flatnonzero(_parse_numbers(part.column(ID)) != expected)):
            raise DataError(
                f"{part.get_location(invalid[0])} should have the ID {expected[invalid[0]]}. "
                "Words count from 1, and a blank line ends each sentence."
            )
        found = cls.from_words(words, part.column(UPOS), part.get_location)
        return found.with_arcs(part.column(HEAD), part.column(DEPREL)) if with_arcs else found

    @classmethod
    def from_lists(
        cls, columns: Sequence[Sequence[Sequence[object]]], locations: list[str]
    ) -> Self:
        """Build from words, tags, heads and relations, each a list per sentence. None is blank."""
        words, tags, heads, labels = (
            Sentences.from_lists([_format_cell(cell) for cell in row] for row in column)
            for column in columns
        )

        def get_location(token: int) -> str:
            row = find_sentence_indices(token, words.edges)
            return f"{locations[row]}, word {token - words.edges[row] + 1}"

        return cls.from_words(words, tags, get_location).with_arcs(heads, labels)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Return the concatenation of `parts`."""
        firsts = np.cumsum([0, *(len(part.heads) for part in parts)])

        def get_location(token: int) -> str:
            index = find_sentence_indices(token, firsts)
            return parts[index].get_location(token - firsts[index])

        words, tags, labels = (
            Sentences.join([getattr(part, name) for part in parts])
            for name in ("words", "tags", "labels")
        )
        heads = np.concatenate([firsts[:0], *(part.heads for part in parts)])
        return cls(words, tags, heads, labels, get_location)

    def __len__(self) -> int:
        return len(self.words)

    def take(self, rows: Indices) -> Self:
        """Return the sentences at the indices `rows`."""
        positions, _ = self.words.positions(rows)
        words, tags, labels = (column.take(rows) for column in (self.words, self.tags, self.labels))
        return type(self)(
            words,
            tags,
            self.heads[positions],
            labels,
            lambda token: self.get_location(positions[token]),
        )

    def fingerprint(self) -> str:
        """Return a string that identifies the words, tags and trees."""
        columns = self.words, self.tags, self.labels
        return "".join(column.fingerprint() for column in columns) + str(self.heads.tolist())

    def with_arcs(self, cells: Sentences, labels: Sentences) -> Self:
        """Return a copy with the heads `cells` and `labels`. Those not blank must fit a tree."""
        heads, lengths = _parse_numbers(cells), np.repeat(self.words.lengths, self.words.lengths)
        if len(invalid := np.flatnonzero((heads < UNKNOWN) | (heads > lengths))):
            token = invalid[0]
            raise DataError(
                f"{self.get_location(token)} has the HEAD {cells.forms[cells.ids[token]]:.20}, "
                f"which is not a number from 0 to {lengths[token]}, the length of its sentence."
            )
        found = replace(self, heads=heads, labels=_strip_cells(labels))
        found.check_heads()
        return found

    def check_heads(self) -> None:
        """Raise `DataError` for a second root or a cycle."""
        heads, edges = self.heads, self.words.edges
        firsts, roots = np.repeat(edges[:-1], np.diff(edges)), np.flatnonzero(heads == 0)
        if len(invalid := np.flatnonzero(np.diff(firsts[roots]) == 0)):
            one, other = roots[invalid[0] : invalid[0] + 2]
            raise DataError(
                f"{self.get_location(other)} is a second root, beside {self._format_word(one)}."
            )
        # Pointer doubling: a token that does not reach the root ends up on a cycle.
        ancestors = np.append(np.where(heads > 0, firsts + heads - 1, -1), -1)
        for _ in range(int(np.diff(edges).max(initial=0)).bit_length()):
            ancestors = ancestors[ancestors]
        if len(cyclic := ancestors[ancestors >= 0]):
            cycle = [cyclic.min()]
            while (head := firsts[cycle[0]] + heads[cycle[-1]] - 1) != cycle[0]:
                cycle.append(head)
            names = " → ".join(map(self._format_word, [*cycle, cycle[0]]))
            raise DataError(f"{self.get_location(cycle[0])} is on a cycle of heads: {names:.300}")

    def _format_word(self, token: int) -> str:
        first = self.words.edges[find_sentence_indices(token, self.words.edges)]
        return f"{token - first + 1} {self.words.forms[self.words.ids[token]]!r:.40}"


def read_treebank(source: Source) -> Treebank:
    """Return the trees of `source`, which must be complete."""
    found = Treebank.join([part for one in source.split_files() for part in _read_file(one)])
    check_has_text(found.words, source)
    for column, is_blank in {
        "HEAD": found.heads < 0,
        "DEPREL": found.labels.match_form(BLANK),
    }.items():
        if is_blank.any():
            raise DataError(
                f"{found.get_location(int(is_blank.argmax()))} has no {column}. Training and "
                "scoring need whole trees."
            )
    return found


def compute_word_numbers(edges: Indices) -> Indices:
    """Return each token's number [tokens], counted from 1 in each sentence."""
    return concatenate_ranges(np.ones_like(edges[1:]), np.diff(edges) + 1)[0]


def _read_file(source: Source) -> Iterator[Treebank]:
    if isinstance(source, FileText) and source.may_be_lines:
        (path,) = source.paths
        for part in read_conllu(read_paragraphs(path, source.encoding), format_input_name(path)):
            yield Treebank.from_conllu(part, with_arcs=True)
    elif rows := [
        (row.location, lists) for row in source.read_rows([TOKENS]) if (lists := _get_lists(row))[0]
    ]:
        locations, sentences = zip(*rows, strict=True)
        yield Treebank.from_lists(list(zip(*sentences, strict=True)), list(locations))


def _get_lists(row: Row) -> list[list[object]]:
    words, tags, *arcs = (row.find_cell(*names) for names in TABLE_COLUMNS)
    lists: list[Any] = [
        words,
        [None] * len(words) if tags is None and isinstance(words, list) else tags,
        *arcs,
    ]
    if not all(isinstance(each, list) for each in lists) or len({*map(len, lists)}) > 1:
        raise DataError(
            f"{row.location} does not have equally long lists called tokens, upos, head and deprel."
        )
    return lists


def _format_cell(cell: object) -> str:
    return BLANK if cell is None else str(cell).strip(" ") or str(cell)


def _strip_cells(cells: Sentences) -> Sentences:
    return replace(cells, forms=[form.strip() or BLANK for form in cells.forms])


def _parse_numbers(cells: Sentences) -> Indices:
    """Return the integers [tokens]: UNKNOWN for a blank, and UNKNOWN - 1 for a non-number."""
    values = [
        int(cell) if cell.isdecimal() and len(cell) < 10 else UNKNOWN - (cell != BLANK)
        for cell in (form.removesuffix(".0") for form in cells.forms)  # as pandas writes them
    ]
    return np.array(values, np.int64)[cells.ids]


class Relations(Labels):
    """A parser's relation labels (`names`) and input tags. None has a built-in meaning."""

    at_root: list[str]  # the labels of arcs from the root in training
    below: list[str]  # those of all other arcs
    tags: list[str]

    @classmethod
    def from_treebank(cls, treebank: Treebank, inherited: Self | None) -> Self:
        """Collect the labels and tags of `treebank`. Those of `inherited` keep their indices."""
        known = inherited or cls(names=[], at_root=[], below=[], tags=[])
        labels, is_root = treebank.labels.tokens(), treebank.heads == 0
        at_root, below = Counter(labels[is_root]), Counter(labels[~is_root])
        found = {
            "names": {*labels},
            "at_root": {
                x
                for x, n in at_root.items()
                if n >= min(below[x], MIN_ATTACHMENT_RATIO * at_root.total())
            },
            "below": {x for x, n in below.items() if n >= MIN_ATTACHMENT_RATIO * at_root[x]},
            "tags": {*treebank.tags.counts()} - {BLANK},
        }
        lists = {k: [*old, *sorted(found[k].difference(old))] for k, old in dict(known).items()}
        if not lists["below"]:
            raise DataError("The training data has no sentence of more than one word.")
        for kind in ("names", "tags"):
            Labels(names=lists[kind]).check_names_distinct()
        return cls(**lists)

    def get_attachment_mask(self) -> NDArray[np.bool_]:
        """Return [2, labels]: whether each may label an arc from the root, and any other arc."""
        return np.array([np.isin(self.names, names) for names in (self.at_root, self.below)])

    def encode_labels(self, labels: Sentences) -> Indices:
        """Return the indices [tokens] of `labels`, with -1 for an unknown one."""
        return _encode_names(labels, self.names, first=0)

    def encode_tags(self, tags: Sentences) -> Indices:
        """Return the indices [tokens] of `tags`: 0 is the root's, and -1 is unknown."""
        return _encode_names(tags, self.tags, first=1)


def _encode_names(cells: Sentences, names: list[str], first: int) -> Indices:
    numbers = {name: number for number, name in enumerate(names, first)}
    folded = {name.lower(): number for name, number in numbers.items()}
    found = [numbers.get(form, folded.get(form.lower(), -1)) for form in cells.forms]
    return np.array(found, np.int64)[cells.ids]
