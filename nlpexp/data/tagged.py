"""Sentences with a tag for each word: from column files, CoNLL-U, or tables of tokens or spans."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nlpexp.data.formats.conll import SEPARATOR_HINT, Conll, read_conll
from nlpexp.data.formats.conllu import BLANK, COLUMNS, DEPREL, MISC, UPOS, Conllu, check_has_text
from nlpexp.data.formats.spans import read_spans
from nlpexp.data.formats.tables import (
    TAGS,
    TOKENS,
    Row,
    flatten_annotations,
    get_table_format,
    match_columns,
)
from nlpexp.data.labels import (
    OUTSIDE,
    LabelSettings,
    has_type,
    holds_entity_tags,
    marks_entities,
    normalize_prefixes,
)
from nlpexp.data.sentences import Indices, Sentences, factorize
from nlpexp.data.sources import FileText, Source
from nlpexp.data.tokenizers import Segmenter
from nlpexp.errors import DataError

ENTITY_ATTRIBUTE = "NE="  # in the MISC column of CoNLL-U


@dataclass(frozen=True)
class Tagged:
    """Sentences and their tags, in the file's own tag scheme."""

    words: Sentences
    tags: Sentences
    locations: dict[str, str]  # the file and line of each tag's first occurrence
    came_tokenised: bool = True
    conllu_column: int | None = None  # the index of the tag column, for CoNLL-U
    other_columns: tuple[str, ...] = ()  # those with entities, if the tag column has none

    def __len__(self) -> int:
        return len(self.words)

    def take(self, rows: Indices) -> Self:
        """Return the sentences at the indices `rows`."""
        return replace(self, words=self.words.take(rows), tags=self.tags.take(rows))

    def fingerprint(self) -> str:
        """Return a hash of the words and tags."""
        return self.words.fingerprint() + self.tags.fingerprint()


def read_tagged(source: Source, settings: LabelSettings, segmenter: Segmenter) -> Tagged:
    """Return all the sentences of `source`. `segmenter` tokenizes texts that have spans."""
    parts = [
        part for file in source.split_files() for part in _read_file(file, settings, segmenter)
    ]
    words, tags = Sentences.join([p.words for p in parts]), Sentences.join([p.tags for p in parts])
    locations = {tag: at for part in reversed(parts) for tag, at in part.locations.items()}
    locations = {tag: locations[tag] for tag in tags.forms if tag in locations}
    if settings.is_strict:
        check_has_text(words, source)
        normalized = normalize_prefixes(tags.counts())
        tags = _replace_forms(tags, [normalized[tag] for tag in tags.forms])
        locations = {normalized[tag]: location for tag, location in locations.items()}
    others = tuple(dict.fromkeys(name for part in parts for name in part.other_columns))
    column = parts[0].conllu_column if parts else None
    return Tagged(words, tags, locations, all(p.came_tokenised for p in parts), column, others)


def suggest_columns(names: tuple[str, ...]) -> str:
    """Return a sentence that offers the entity columns `names`, or "" if there are none."""
    choices = " or ".join(f"dataset.tag_column={name}" for name in names)
    return (
        choices
        and f" Column {' and '.join(names)} holds entity tags: add {choices} (--tag-column)."
    )


def _replace_forms(cells: Sentences, new_forms: list[str]) -> Sentences:
    forms, ids = factorize(new_forms)
    return Sentences(forms, ids[cells.ids], cells.edges)


def _read_file(source: Source, settings: LabelSettings, segmenter: Segmenter) -> Iterator[Tagged]:
    if isinstance(source, FileText) and source.may_be_columns:
        key = TAGS.bind(settings.tag_column).key
        blocks = read_conll(source.paths[0], source.encoding, "", source.column, key)
        yield from (_read_block(block, key, settings) for block in blocks if len(block.tokens))
    elif isinstance(source, FileText) and get_table_format(source.paths[0]) in ("csv", "workbook"):
        raise DataError(f"{source} is a CSV file or a workbook. {SEPARATOR_HINT} Name it *.tsv.")
    elif rows := list(flatten_annotations(source.read_rows(), "labels")):
        column = TOKENS.bind(source.column, settings.is_strict)
        words = rows[0].get_cell(column) if match_columns(column, tuple(rows[0].cells)) else None
        if isinstance(words, list) and all(isinstance(word, str) for word in words):
            tagged = _read_token_lists(rows, source.column, settings)
        else:
            tagged = Tagged(*read_spans(rows, source.column, settings, segmenter), {}, False)
        others = _find_entity_keys(rows[:1000]) if len(tagged.tags.forms) < 2 else ()
        yield replace(tagged, other_columns=others)


def _read_token_lists(rows: list[Row], column: str | None, settings: LabelSettings) -> Tagged:
    sentences, tags, locations = [], [], dict[str, str]()
    columns = (
        TOKENS.bind(column, settings.is_strict),
        TAGS.bind(settings.tag_column, settings.is_strict),
    )
    for row in rows:
        words, cells = map(row.get_cell, columns)
        if not (isinstance(words, list) and isinstance(cells, list) and len(words) == len(cells)):
            raise DataError(f"{row.location} does not have a list of tokens and a tag for each.")
        if not settings.labels and any(isinstance(cell, int) for cell in cells):
            hint = "Name them in order, as in dataset.labels=[O,B-PER,I-PER]"
            raise DataError(f"{row.location} has numbers for tags. {hint}")
        if words:
            sentences.append([str(word).strip(" ") or str(word) for word in words])
            tags.append([settings.parse_label(cell, row.location) for cell in cells])
            locations |= {tag: row.location for tag in tags[-1] if tag not in locations}
    return Tagged(Sentences.from_lists(sentences), Sentences.from_lists(tags), locations)


def _find_entity_keys(rows: list[Row]) -> tuple[str, ...]:
    """Return the keys under which `rows` have lists of BIO tags or of spans."""
    counts = defaultdict[str, Counter[str]](Counter)
    for key, cell in (item for row in rows for item in row.cells.items() if type(item[1]) is list):
        counts[key].update("B-span" if isinstance(x, list | dict) else str(x) for x in cell)
    return tuple(key for key in counts if holds_entity_tags(counts[key]))


def _read_block(block: Conll | Conllu, key: str | None, settings: LabelSettings) -> Tagged:
    words, index, is_conllu = block.words(), _get_tag_index(block, key), isinstance(block, Conllu)
    if len(words.forms) > 1 and all(form == OUTSIDE or has_type(form) for form in words.forms):
        raise DataError(
            f"{block.name} has tags in its first column, or wherever the words should be. Give "
            f"the columns' names or indices with {TOKENS.option} and {TAGS.option}."
        )
    if block.word_index and settings.is_strict:
        _check_numbering(block)
    cells = _read_column(block, index, key)
    locations = list(map(block.get_location, np.unique(cells.ids, return_index=True)[1]))
    names = list(map(settings.parse_label, cells.forms, locations))
    tags, problem = _replace_forms(cells, names), ""
    if is_conllu and BLANK in names and index in (UPOS, DEPREL):
        problem = f"{locations[names.index(BLANK)]} has no {COLUMNS[index].upper()} tag."
    # The default, the last column, is never chosen silently over one that has the entities.
    is_doubtful = settings.is_strict and not is_conllu and key is None
    if is_doubtful and not block.word_index:
        normalized = normalize_prefixes(counts := tags.counts())
        is_doubtful = not marks_entities({normalized[tag]: counts[tag] for tag in counts})
    others = tuple(
        name
        for i, name in enumerate(block.names if problem or is_doubtful or len(names) < 2 else ())
        if i not in (index, block.word_index) and holds_entity_tags(_read_column(block, i).counts())
    )
    if is_doubtful and others:
        problem = f"{block.name} has several columns that could be the tags. The last has "
        problem += f"{', '.join(tags.forms[:4]):.60}; to learn those, add dataset.tag_column=-1."
    if problem:
        raise DataError(problem + suggest_columns(others))
    first_locations = {name: locations[names.index(name)] for name in tags.forms}
    return Tagged(words, tags, first_locations, True, index if is_conllu else None, others)


def _check_numbering(block: Conll | Conllu) -> None:
    """If most sentences are numbered from 1, raise `DataError` where a blank line disagrees."""
    ones, starts = np.flatnonzero(block.column(0).match_form("1")), block.edges[:-1]
    if 0 < len(invalid := np.setxor1d(ones, starts)) <= len(np.intersect1d(ones, starts)):
        raise DataError(
            f"{block.get_location(invalid[0])}: the row numbers and the blank lines disagree on "
            "where a sentence starts. Put a blank line before each row 1, and nowhere else."
        )


def _get_tag_index(block: Conll | Conllu, key: str | None) -> int:
    if block.width == 1:
        raise DataError(f"{block.get_location(0)} has a word and no tag, as all its rows do.")
    is_conllu = isinstance(block, Conllu)
    key, reserved = (
        key or ("upos" if is_conllu else "-1"),
        {block.word_index, 0 if is_conllu else -1},
    )
    matches = match_columns(TAGS.bind(key), block.names)
    if is_conllu and not matches and any(f"|{key}=" in f"|{c}" for c in block.column(MISC).forms):
        return MISC
    if len(matches) != 1 or matches[0] in reserved:
        raise DataError(
            f"{block.name} has no tags in column {key}. Its {block.width} columns count from 0, "
            f"or from -1 at the end. Choose with {TAGS.option} from: "
            + ", ".join(name for index, name in enumerate(block.names) if index not in reserved)
        )
    return matches[0]


def _read_column(block: Conll | Conllu, index: int, key: str | None = None) -> Sentences:
    """Return a column; of CoNLL-U's MISC, the attribute `key`, else NE, else the one with tags."""
    cells = block.column(index)
    if isinstance(block, Conll) or index != MISC:
        return cells
    parsed = [dict(item.rpartition("=")[::2] for item in cell.split("|")) for cell in cells.forms]
    attributes = {
        name: _replace_forms(cells, [each.get(name) or OUTSIDE for each in parsed])
        for name in dict.fromkeys(name for each in parsed for name in each)
    }
    names = [name for name in (key, ENTITY_ATTRIBUTE[:-1]) if name in attributes][:1]
    names = names or [name for name, tags in attributes.items() if holds_entity_tags(tags.counts())]
    if len(names) > 1:
        raise DataError(f"{block.name} has several tags in MISC.{suggest_columns(tuple(names))}")
    return attributes[names[0]] if names else _replace_forms(cells, [OUTSIDE] * len(parsed))
