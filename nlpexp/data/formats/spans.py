"""Entities given as character offsets into a text, converted to tokens and tags."""

import logging
import unicodedata
from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import Any

from nlpexp.data.formats.tables import TEXT, Column, Row, match_columns
from nlpexp.data.labels import OUTSIDE, LabelSettings
from nlpexp.data.sentences import Sentences
from nlpexp.data.tokenizers import Segmenter, TokenSpans, find_sentence_edges
from nlpexp.errors import DataError

log = logging.getLogger(__name__)

SPANS = Column("tag_column", ("entities", "spans", "ents", "label", "labels"))
_HINT = "Offsets count Unicode characters from 0, not UTF-16 units or bytes, and exclude the end."

Span = tuple[int, int, str]  # start, end, label


def read_spans(
    rows: list[Row], column: str | None, settings: LabelSettings, segmenter: Segmenter
) -> tuple[Sentences, Sentences]:
    """Return the words and IOB2 tags of the texts in `column`. Every span is kept exactly."""
    is_strict, sentences, misaligned, span_count = settings.is_strict, [], [], 0
    text_column, span_column = TEXT.bind(column, is_strict), SPANS.bind(settings.tag_column)
    # Tools omit the key from a row without spans, or fill the unused keys with [].
    candidates = [span_column._replace(default_names=(name,)) for name in SPANS.default_names]
    keys = {
        names: [names[index] for each in candidates for index in match_columns(each, names)]
        for names in {tuple(row.cells) for row in rows}
    }
    if not any(keys.values()):
        rows[0].get_cell(span_column)
    for row in rows:
        text, cells = row.get_text(text_column), [row.cells[k] for k in keys[tuple(row.cells)]]
        lists = [cell for cell in cells if cell and isinstance(cell, list)]
        spans = _parse_spans(next(iter(lists or cells), None) or [], text, row.location, settings)
        if is_strict and any(c != lists[0] and not isinstance(c[0], str) for c in lists):
            names = " and ".join(keys[tuple(row.cells)])  # a list of strings holds classes instead
            raise DataError(f"{row.location} has different spans in {names}. Set {SPANS.option}.")
        words, starts, ends = tokens = segmenter.tokens(text)
        sentence_starts = [starts[edge] for edge in find_sentence_edges(text, tokens)[:-1]]
        # Format 1 widened spans to whole tokens, and divided them at the end of a sentence.
        if is_strict and (cuts := {x for span in spans for x in span[:2] if _is_inside(x, tokens)}):
            misaligned += _find_misaligned(spans, cuts, text, tokens, row.location)
            starts, ends = sorted([*starts, *cuts]), sorted([*ends, *cuts])
            words = [text[start:end] for start, end in zip(starts, ends, strict=True)]
        tags = [OUTSIDE] * len(words)
        for start, end, label in spans:
            first, after = bisect_right(ends, start), bisect_left(starts, end)
            if first < after and tags[first] == OUTSIDE:
                tags[first:after] = [f"B-{label}"] + [f"I-{label}"] * (after - first - 1)
        firsts = (bisect_left(starts, start) for start in sentence_starts)
        edges = [*(i for i in firsts if not (is_strict and tags[i].startswith("I-"))), len(words)]
        sentences += [(words[start:end], tags[start:end]) for start, end in pairwise(edges)]
        span_count += len(spans)
    if len(misaligned) >= max(3, span_count / 10):
        raise DataError(
            f"{len(misaligned):,} of {span_count:,} spans start or end inside a word, as in "
            f"{misaligned[0]}. {_HINT} If entities are parts of words, add dataset.tokenizer=chars"
        )
    if misaligned:
        log.info("Split words at the ends of %d spans, as in %s.", len(misaligned), misaligned[0])
    return Sentences.from_lists(pair[0] for pair in sentences), Sentences.from_lists(
        pair[1] for pair in sentences
    )


def _parse_spans(cell: Any, text: str, location: str, settings: LabelSettings) -> list[Span]:
    """Return the spans in `cell` in order, validated against `text` and each other."""
    spans = set()
    for span in cell if isinstance(cell, list) else [cell]:
        fields, quoted, problem = span, None, ""
        if isinstance(span, dict):
            labels, quoted = span.get("labels"), span.get("text", span.get("word"))
            label = (
                labels[0]
                if type(labels) is list and len(labels) == 1
                else span.get("label", labels)
            )
            fields = *(span.get(key, span.get(f"{key}_offset")) for key in ("start", "end")), label
        match fields:
            case [int(start), int(end), label] if 0 <= start < end <= len(text):
                spans.add((start, end, settings.parse_label(label, location)))
            case _:
                raise DataError(
                    f"{location}: {span!r:.80} is not [start, end, label] within the "
                    f"{len(text):,} characters of its text. {_HINT}"
                )
        if isinstance(quoted, str) and _normalize_text(quoted) != _normalize_text(text[start:end]):
            problem = f"a span's text is {quoted!r:.60}, but its offsets {start} to {end} select "
            problem += f"{text[start:end]!r:.60}"
        elif any(map(unicodedata.combining, text[start] + text[end : end + 1])):
            problem = f"{span!r:.80} separates a letter from its accent"
        elif text[start:end].isspace():
            problem = f"{span!r:.80} selects only spaces"
        if problem and settings.is_strict:
            raise DataError(f"{location}: {problem}. {_HINT}")
    for one, other in pairwise(ordered := sorted(spans)):
        if other[0] < one[1]:
            raise DataError(f"{location}: {list(one)} overlaps {list(other)}. Keep one of them.")
    return ordered


def _normalize_text(text: str) -> str:
    """Remove whitespace: annotation tools trim a span's text, and some escape its newlines."""
    return "".join(unicodedata.normalize("NFC", text).replace("\\n", "").split())


def _is_inside(offset: int, tokens: TokenSpans) -> bool:
    index = bisect_left(tokens.starts, offset) - 1
    return index >= 0 and offset < tokens.ends[index]


def _find_misaligned(
    spans: list[Span], cuts: set[int], text: str, tokens: TokenSpans, location: str
) -> list[str]:
    """Describe the `spans` that start or end inside a word. Raise if they count UTF-16 units."""
    descriptions, units = [], text.encode("utf-16-le")
    for span in spans:
        if any(offset in cuts and text[offset - 1 : offset + 1].isalnum() for offset in span[:2]):
            descriptions.append(f"{location}: {list(span)} selects {text[span[0] : span[1]]!r:.60}")
            start, end = (len(units[: 2 * i].decode("utf-16-le", "ignore")) for i in span[:2])
            if start in tokens.starts and end in tokens.ends:
                intended = text[start:end]
                raise DataError(
                    f"{descriptions[-1]}, and in UTF-16 units {intended!r:.60}. {_HINT}"
                )
    return descriptions
