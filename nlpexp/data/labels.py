"""Label sets, tag schemes, and the settings that select and name the labels of a file."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

from nlpexp.data.formats.conllu import BLANK, UPOS
from nlpexp.data.formats.tables import format_list
from nlpexp.data.sentences import Indices, Sentences, concatenate_ranges, factorize
from nlpexp.errors import DataError
from nlpexp.settings import Settings


def _format_column_key(key: Any) -> Any:
    if isinstance(key, list | tuple) and key:
        return format_list(key) if len(key) > 1 else str(key[0])
    return str(key) if type(key) is int else key


# A column's name or index, or a list of them as `[a,b]`, which `Column.split` parses.
# As a string, index 0 is not mistaken for an absent setting.
ColumnKey = Annotated[str, BeforeValidator(_format_column_key)]
LabelType = Literal["multiclass", "multilabel", "regression"]

_WHOLE_NUMBER = re.compile(r"-?\d+(?:\.0+|(?:\.\d+)?[eE]\+\d\d)|[０-９]+")  # 1.00, 1E+00
_NUMBER = re.compile(r"[-+]?(?:\d+(?:[.,]\d*)?|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE)
# What R, pandas, SQL and spreadsheets write for a missing value.
_MISSING = re.compile(r"NA|<NA>|\\N|(?i:#?n/a|nan|null)|#[A-Z/0]+[!?]")
_MISSING_NUMBER = re.compile(r"(?i:none|na|-?inf(?:inity)?)|[-?.]")  # only among numbers
_LABEL_TYPE_HINTS: dict[type, str] = {
    list: " For several labels, train with dataset.label_type=multilabel.",
    float: " To predict a number, train with dataset.label_type=regression.",
}

OUTSIDE = "O"
UNTYPED = "_"  # the label of a bare B or I, as in seqeval
_ENTITY_TAG = re.compile(r"([BIESLUM])(?:-(\S.*))?")
_MALFORMED_ENTITY_TAG = re.compile(r"[BI][-_.]\w+|\w+[-_][BI]", re.IGNORECASE)
_PREFIXES = frozenset("OBIESLUM")
_AS_BIOES = {"L": "E", "U": "S", "M": "I"}


def is_number(label: str) -> bool:
    """Return whether `label` spells a number, whole or not."""
    return bool(_NUMBER.fullmatch(label))


def check_labels_present(labels: list[str], locations: list[str], declared: list[str]) -> None:
    """Raise `DataError` at the first of `labels` that marks a missing value and is not declared."""
    names = set(labels).difference(declared)
    missing = set(filter(_MISSING.fullmatch, names))
    placeholders = set(filter(_MISSING_NUMBER.fullmatch, names))
    if (others := names - missing - placeholders) and all(map(is_number, others)):
        missing |= placeholders
    if missing:
        index = min(map(labels.index, missing))
        raise DataError(
            f"{locations[index]} has no label: {labels[index]} marks a missing value. Label or "
            "remove the row. If it is a class, list all the classes in dataset.labels="
        )


class Labels(Settings):
    """The labels that a model chooses from."""

    names: list[str]

    def with_names(self, found: Iterable[str]) -> Self:
        """Return a copy with the new names in `found` appended. Existing indices are kept."""
        names = [*self.names, *sorted(set(found).difference(self.names))]
        return type(self)(**self.model_dump() | {"names": names})

    def check_names_distinct(self) -> None:
        """Raise `DataError` if two names differ only in case, Unicode form or a final dot."""
        seen: dict[str, str] = {}
        for name in self.names:
            key = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            if len(key) > 1 and seen.setdefault(key, name) != name:
                raise DataError(
                    f"The training data has the labels {seen[key]} and {name}. If they are one, "
                    "spell it one way. If they are two, rename one."
                )

    def indices(self, names: Sequence[str]) -> Indices:
        """Return the index of each of `names`."""
        numbers = {name: index for index, name in enumerate(self.names)}
        return np.fromiter(map(numbers.__getitem__, names), np.int64, len(names))


class LabelSettings(Settings):
    """The settings of `dataset.` that select and name labels."""

    tag_column: int | str | None = None
    label_column: ColumnKey | None = None
    labels: list[str] | None = None  # names, for labels that are numbers
    label_type: LabelType | None = None  # None: multiclass

    @property
    def is_strict(self) -> bool:
        """False when resuming a run of format 1, whose readers resolved ambiguities silently."""
        return True

    def parse_label(self, cell: Any, location: str) -> str:
        """Return the label in `cell` as a normalized string. `location` is for errors."""
        if not self.labels and (
            type(cell) is int or (type(cell) is str and cell.isascii() and cell.isalnum())
        ):
            return str(cell)  # the usual case, which needs no normalization
        if isinstance(cell, float | str) and _WHOLE_NUMBER.fullmatch(str(cell).strip()):
            number = Decimal(str(cell))
            is_integer = number == int(number) and (self.is_strict or str(cell).endswith(".0"))
            cell = int(number) if is_integer else cell
        if not isinstance(cell, str | int) or not (name := str(cell).strip()):
            found = "no label" if cell is None or isinstance(cell, str) else f"{cell!r:.40}"
            hint = _LABEL_TYPE_HINTS.get(type(cell), "") * (self.label_type != "multilabel")
            raise DataError(f"{location} has {found}. A label is one word or whole number.{hint}")
        if self.labels and name.isdecimal():
            if int(name) >= len(self.labels):
                raise DataError(
                    f"{location} has label {name}, for which dataset.labels has no name."
                )
            return self.labels[int(name)]
        return " ".join(unicodedata.normalize("NFC", name).split())


class Spans(NamedTuple):
    """Labelled token ranges over concatenated sentences."""

    starts: Indices
    ends: Indices  # exclusive
    labels: NDArray[np.object_]


class TagSet(Labels):
    """A tagger's labels. Entities are learned in BIOES, whatever the file's scheme."""

    marks_entities: bool  # False: each word has its own tag, such as a part of speech
    conllu_column: int = UPOS  # the column that `predict` fills with such tags

    @classmethod
    def from_tags(
        cls,
        tags: Sentences,
        locations: Mapping[str, str],
        column: int | None,
        inherited: Self | None,
    ) -> Self:
        """Build the set of `tags`, extending `inherited`. `locations` are as for `check`."""
        origin = {} if column is None else {"conllu_column": column}
        own = cls(names=[], marks_entities=marks_entities(tags.counts()), **origin)
        own.check(locations)
        known = inherited or own
        has_other_column = column not in (None, known.conllu_column) and not own.marks_entities
        if has_other_column or known.marks_entities != own.marks_entities:
            raise DataError(
                f"The model of init_from has tags of another kind, such as {known.tags[-1]}. To "
                "pass on only its word vectors, use embeddings.source="
            )
        labels = known.with_names(known.spans(tags).labels.tolist())
        if labels.marks_entities:
            labels.check_names_distinct()
        return labels

    def check(self, locations: Mapping[str, str]) -> None:
        """Raise `DataError` for a malformed tag. `locations` maps tags to their file and line."""
        for tag, location in locations.items():
            if self.marks_entities and not _is_well_formed(tag, locations):
                raise DataError(
                    f"{location}: {tag!r:.40} is not a tag. Tags are O, or B-, I-, E- or S- and a "
                    "type, such as B-PER. If they are in another column, give its name or "
                    "index with dataset.tag_column= (--tag-column)."
                )

    @cached_property
    def tags(self) -> list[str]:
        """The model's output classes. New labels are appended."""
        if not self.marks_entities:
            return self.names
        return [OUTSIDE, *(f"{prefix}-{name}" for name in self.names for prefix in "BIES")]

    def spans(self, tags: Sentences) -> Spans:
        """Return the spans of `tags`. As in conlleval, a tag that continues none starts one."""
        if not self.marks_entities:
            return Spans(np.arange(len(tags.ids)), np.arange(len(tags.ids)) + 1, tags.tokens())
        parts = [_split_tag(form) for form in tags.forms]
        names, types = factorize(["", *(name for _, name in parts)])
        types = types[1:][tags.ids]
        is_boundary = np.zeros(len(types) + 1, bool)  # before each token
        is_boundary[tags.edges] = True
        is_boundary[:-1] |= np.array([prefix in "BS" for prefix, _ in parts], bool)[tags.ids]
        is_boundary[1:] |= np.array([prefix in "ES" for prefix, _ in parts], bool)[tags.ids]
        is_boundary[1:-1] |= types[1:] != types[:-1]
        starts, lasts = (
            np.flatnonzero(side & (types > 0)) for side in (is_boundary[:-1], is_boundary[1:])
        )
        return Spans(starts, lasts + 1, np.array(names, object)[types[starts]])

    def encode(self, tags: Sentences) -> Indices:
        """Return `tags` as indices [tokens] into `self.tags`."""
        starts, ends, names = self.spans(tags)
        labels = self.indices(names.tolist())
        if not self.marks_entities:
            return labels
        ids, begin = np.zeros(len(tags.ids), np.int64), 1 + 4 * labels
        ids[concatenate_ranges(starts, ends)[0]] = np.repeat(begin + 1, ends - starts)
        ids[starts] = begin
        ids[ends - 1] = begin + np.where(ends - starts == 1, 3, 2)
        return ids

    def convert_to_iob2(self, tags: Sentences) -> Sentences:
        """Return `tags` with entities in IOB2. Other tags are unchanged."""
        if not self.marks_entities:
            return tags
        starts, ends, labels = self.spans(tags)
        names, types = factorize(labels.tolist())
        ids = np.zeros(len(tags.ids), np.int64)
        ids[concatenate_ranges(starts, ends)[0]] = np.repeat(2 + 2 * types, ends - starts)
        ids[starts] -= 1
        forms = [p if name == UNTYPED else f"{p}-{name}" for name in names for p in "BI"]
        return Sentences([OUTSIDE, *forms], ids, tags.edges)

    def get_transition_mask(self) -> NDArray[np.bool_]:
        """Return [tags + 1, tags + 1]: whether row may precede column. The last is the boundary."""
        if not self.marks_entities:
            return np.ones((len(self.tags) + 1,) * 2, bool)
        parts = [*map(_split_tag, self.tags), _split_tag(OUTSIDE)]
        open_types = np.array([name if prefix in "BI" else "" for prefix, name in parts])
        continued_types = np.array([name if prefix in "IE" else "" for prefix, name in parts])
        return open_types[:, None] == continued_types


def _split_tag(tag: str) -> tuple[str, str]:
    if not (match := _ENTITY_TAG.fullmatch(tag)):
        return (OUTSIDE, "") if tag == OUTSIDE else ("I", tag)
    return _AS_BIOES.get(match[1], match[1]), match[2] or UNTYPED


def has_type(tag: str) -> bool:
    """Return whether `tag` has a prefix and an entity type, as B-PER does."""
    return "-" in tag and bool(_ENTITY_TAG.fullmatch(tag))


def holds_entity_tags(counts: Mapping[str, int]) -> bool:
    """Return whether tags with these `counts` are mostly O and BIO tags, in any letter case."""
    typed_count = sum(count for tag, count in counts.items() if has_type(_capitalize_prefix(tag)))
    outside_count = counts.get(OUTSIDE, 0) + counts.get(OUTSIDE.lower(), 0) + counts.get(BLANK, 0)
    return 2 * typed_count > sum(counts.values()) - outside_count


def normalize_prefixes(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each tag to itself, with an upper-case prefix if the tags then mark entities."""
    spellings, totals = {tag: _capitalize_prefix(tag) for tag in counts}, Counter[str]()
    for tag, count in counts.items():
        totals[spellings[tag]] += count
    is_mostly_outside = 2 * totals[OUTSIDE] > totals.total()
    is_bio = is_mostly_outside or holds_entity_tags(totals) or {"B"} <= set(totals) <= _PREFIXES
    return spellings if is_bio else {tag: tag for tag in counts}


def _capitalize_prefix(tag: str) -> str:
    upper = tag[:1].upper() + tag[1:]
    return upper if upper == OUTSIDE or _ENTITY_TAG.fullmatch(upper) else tag


def _is_well_formed(tag: str, others: Collection[str]) -> bool:
    """A file may omit types or prefixes, but only from all its tags."""
    if tag == OUTSIDE or has_type(tag):
        return True
    if tag in _PREFIXES:
        return _PREFIXES.issuperset(others)
    return OUTSIDE in others and not (
        any(map(has_type, others)) or _MALFORMED_ENTITY_TAG.match(tag)
    )


def marks_entities(counts: Mapping[str, int]) -> bool:
    """Return whether most tags mark entities, so that a malformed one changes nothing."""
    if "B" in counts and _PREFIXES.issuperset(counts):
        return True
    *others, most_common = sorted(counts, key=lambda tag: (counts[tag], tag == OUTSIDE))
    typed = sum(counts[tag] for tag in counts if has_type(tag))
    return most_common == OUTSIDE or 2 * typed > sum(
        counts[tag] for tag in others if tag != OUTSIDE
    )
