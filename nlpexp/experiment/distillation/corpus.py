"""Reading the unlabelled text of `distill.corpus`, by the conventions of the training data."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, pairwise

import numpy as np

from nlpexp.data.formats.conllu import is_conllu
from nlpexp.data.sentences import Indices, Sentences, factorize
from nlpexp.data.sources import FileText
from nlpexp.data.tokenizers import EOS, UNK, Segmenter, find_sentence_edges, unwrap_lines
from nlpexp.errors import DataError

MIN_LENGTH_LIMIT = 100  # in words, even if every training sentence is shorter
MIN_COLUMN_ROWS, MAX_COLUMN_COUNT, MIN_COLUMN_ROW_SHARE = 20, 10, 0.9

_WIKITEXT_JOINER = re.compile(r" @([-,.])@ ")
_PLACEHOLDER = re.compile(f"{UNK}|{EOS}")


def clean_line(line: str) -> str:
    """Return `line` without WikiText's markup, or the placeholders of a tokenized corpus."""
    if (line := line.strip()).startswith("= ") and line.endswith(" ="):  # a heading
        line = line.strip("= ")
    return _WIKITEXT_JOINER.sub(r"\1", _PLACEHOLDER.sub("", line)).strip()


def read_lines(source: FileText, unwrap: bool) -> Iterator[str]:
    """Yield the non-empty lines of `source`. With `unwrap`, a wrapped paragraph is one line."""
    for file in source.split_files():
        groups: Iterable[list[str]] = file.read_line_groups()
        if not (file.column or file.is_table):
            groups = _check_is_raw_text(iter(groups), file, may_be_columns=unwrap)
            groups = unwrap_lines(groups) if unwrap else groups
        yield from filter(None, map(clean_line, chain.from_iterable(groups)))


def _check_is_raw_text(
    groups: Iterator[list[str]], file: FileText, may_be_columns: bool
) -> Iterator[list[str]]:
    """Yield `groups` of lines. Raise `DataError` if the first has a token on each line."""
    if not (lines := next(groups, [])):
        return
    widths = Counter(len(line.split()) for line in lines)
    blank_count = widths.pop(0, 0)
    width, row_count = max(widths.items(), key=lambda item: item[1], default=(0, 0))
    is_column_file = (
        may_be_columns
        and 0 < 2 * blank_count < row_count
        and width <= MAX_COLUMN_COUNT
        and row_count >= max(MIN_COLUMN_ROWS, MIN_COLUMN_ROW_SHARE * widths.total())
    )
    if is_column_file or is_conllu("\n".join(lines)):
        raise DataError(
            f"{file} has a token on each line. distill.corpus takes raw or tokenized text, with a "
            "sentence or a paragraph on each line."
        )
    yield lines
    yield from groups


def split_sentences(line: str, segmenter: Segmenter, max_length: int) -> list[list[str]]:
    """Return the sentences of `line`. One of over `max_length` words is divided."""
    tokens = segmenter.tokens(line)
    return [
        tokens.words[start : min(start + max_length, end)]
        for first, end in pairwise(find_sentence_edges(line, tokens))
        for start in range(first, end, max_length)
    ]


def get_length_limit(train: Sentences) -> int:
    """Return the most words of a corpus sentence, for the training sentences `train`."""
    return max(MIN_LENGTH_LIMIT, int(train.lengths.max()))


def match_lower_case(words: Sentences, train: Sentences) -> Sentences:
    """Return `words` in lower case if `train` has no capitals, and otherwise unchanged."""
    if not "".join(train.forms).islower():
        return words
    forms, ids = factorize(form.lower() for form in words.forms)
    return Sentences(forms, ids[words.ids], words.edges)


def match_upper_case(words: Sentences, train: Sentences) -> Sentences:
    """Return `words` with as large a share of upper-case sentences, by tokens, as `train` has.

    News has upper-case headlines and tables, which most other text lacks.
    """
    is_upper = ["".join(sentence).isupper() for sentence in train]
    share = train.lengths[is_upper].sum() / len(train.ids)
    is_changed = np.repeat(np.random.default_rng(0).random(len(words)) < share, words.lengths)
    forms, ids = factorize([*words.forms, *map(str.upper, words.forms)])
    token_ids: Indices = ids[words.ids + len(words.forms) * is_changed]
    return Sentences(forms, token_ids, words.edges).take(np.arange(len(words)))
