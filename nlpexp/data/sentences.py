"""Concatenated sentences over a table of distinct forms, and helpers for arrays of offsets."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nlpexp.errors import DataError
from nlpexp.utils import limits

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Sentences:
    """A ragged list of tokenized sentences. Per-word work runs once for each distinct form."""

    forms: list[str]  # distinct
    ids: Indices  # [tokens], indices in `forms`
    edges: Indices  # [sentences + 1], token offsets

    @classmethod
    def from_lists(cls, sentences: Iterable[Sequence[str]]) -> Self:
        """Build it from each sentence's words."""
        rows = list(sentences)
        return cls(*factorize(chain.from_iterable(rows)), compute_edges(list(map(len, rows))))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Return the concatenation of `parts`."""
        forms, id_map = factorize(chain.from_iterable(part.forms for part in parts))
        starts = compute_edges([len(part.forms) for part in parts])
        ids = [id_map[start + part.ids] for start, part in zip(starts, parts, strict=False)]
        lengths = [length for part in parts for length in part.lengths.tolist()]
        return cls(forms, np.concatenate([id_map[:0], *ids]), compute_edges(lengths))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, row: int) -> list[str]:
        return [self.forms[i] for i in self.ids[self.edges[row] : self.edges[row + 1]].tolist()]

    def __iter__(self) -> Iterator[list[str]]:
        tokens = self.tokens().tolist()
        return (tokens[start:end] for start, end in pairwise(self.edges.tolist()))

    def tokens(self) -> NDArray[np.object_]:
        """Return the form of each token, [tokens]."""
        return np.array(self.forms, object)[self.ids]

    @property
    def lengths(self) -> Indices:
        """The token count of each sentence, [sentences]."""
        return np.diff(self.edges)

    def match_form(self, form: str) -> NDArray[np.bool_]:
        """Return for each token whether its form is `form`, [tokens]."""
        return np.array([each == form for each in self.forms], bool)[self.ids]

    def positions(self, rows: Indices) -> tuple[Indices, Indices]:
        """Return the token indices of the sentences at `rows`, and their edges in that array."""
        return concatenate_ranges(self.edges[rows], self.edges[rows + 1])

    def take(self, rows: Indices) -> Self:
        """Return the sentences at `rows`, without the forms that they do not use."""
        positions, edges = self.positions(rows)
        used, ids = np.unique(self.ids[positions], return_inverse=True)
        return type(self)([self.forms[i] for i in used.tolist()], ids, edges)

    def check_sizes(self, source_name: object) -> None:
        """Raise `DataError`, naming `source_name`, if a token or a sentence is too long."""
        limits.check_token_lengths(self.forms, source_name)
        if (max_length := self.lengths.max(initial=0)) > limits.MAX_SENTENCE_WORDS:
            start = self.edges[self.lengths.argmax()]
            raise DataError(
                f"{source_name} has a sentence or text of {max_length:,} words, and the limit is "
                f"{limits.MAX_SENTENCE_WORDS:,}. Split it; in a column file, with blank lines. "
                f"It starts: {' '.join(self.forms[i] for i in self.ids[start : start + 8])!r:.80}"
            )

    def counts(self) -> dict[str, int]:
        """Return the number of tokens of each form that occurs."""
        totals = np.bincount(self.ids, minlength=len(self.forms)).tolist()
        return {form: total for form, total in zip(self.forms, totals, strict=True) if total}

    def fingerprint(self) -> str:
        """Return the SHA-256 of the tokens and the sentence boundaries."""
        # The JSON of [tokens, edges], with each distinct form encoded once.
        quoted = np.array(list(map(json.encoder.encode_basestring_ascii, self.forms)), object)
        content = f"[[{', '.join(quoted[self.ids].tolist())}], {self.edges.tolist()}]"
        return hashlib.sha256(content.encode()).hexdigest()


def factorize(items: Iterable[str]) -> tuple[list[str], Indices]:
    """Return the distinct `items` by first occurrence, and each item's index in them."""
    indices: dict[str, int] = defaultdict(count().__next__)
    ids = np.fromiter(map(indices.__getitem__, items), np.int64)
    return list(indices), ids


def compute_edges(lengths: Sequence[int] | Indices) -> Indices:
    """Return the offsets [len(lengths) + 1] of consecutive ranges with these `lengths`."""
    return np.cumulative_sum(np.asarray(lengths, np.int64), include_initial=True)


def find_sentence_indices(tokens: Any, edges: Indices) -> Any:
    """Return the sentence index of one token index, or of each in an array."""
    return np.searchsorted(edges, tokens, side="right") - 1


def find_edges_at_breaks(is_break: NDArray[np.bool_], tokens: Indices) -> Indices:
    """Return sentence edges from a file's separator lines and the line index of each token."""
    sentence = is_break.cumsum()[tokens]
    return np.flatnonzero(np.diff(sentence, prepend=-1, append=len(is_break) + 1))


def concatenate_ranges(starts: Indices, ends: Indices) -> tuple[Indices, Indices]:
    """Return the indices of all ranges `starts[i]:ends[i]` in one array, and their edges."""
    edges = compute_edges(ends - starts)
    return np.arange(edges[-1]) + np.repeat(starts - edges[:-1], ends - starts), edges
