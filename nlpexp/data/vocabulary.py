"""A model's vocabulary, and the statistics of a text that bits per character needs."""

import json
import unicodedata
from bisect import insort
from collections.abc import Mapping, Sequence
from itertools import repeat
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.tokenizers import EOS, UNK
from nlpexp.utils.files import read_json, write_bytes

Ids = NDArray[np.int32]


class Vocabulary:
    """Tokens with their counts in the training data. `<unk>` and `<eos>` are always there."""

    def __init__(self, tokens: Sequence[str], counts: Sequence[int]) -> None:
        self.tokens = list(tokens)
        self.counts = list(counts)
        self.ids = {token: index for index, token in enumerate(tokens)}
        self.unk = self.ids[UNK]
        self.eos = self.ids[EOS]

    @classmethod
    def from_counts(cls, counts: dict[str, int]) -> Self:
        """Build it from the count of each token, in the order of their ids."""
        return cls(list(counts), list(counts.values()))

    @classmethod
    def select(
        cls,
        counts: dict[str, int],
        min_count: int,
        max_size: int | None,
        inherited: Sequence[str] = (),
    ) -> Self:
        """Keep the `inherited` tokens with their ids, then the most frequent up to `max_size`."""

        kept = {UNK, EOS, *inherited}
        frequent = sorted(t for t, count in counts.items() if count >= min_count and t not in kept)
        frequent.sort(key=counts.__getitem__, reverse=True)  # stable, so ties are alphabetical
        frequent = frequent[: None if max_size is None else max(0, max_size - len(kept))]
        selected = {token: counts.get(token, 0) for token in (*kept, *frequent)}
        selected[UNK] += sum(counts.values()) - sum(selected.values())
        for token in {UNK, EOS}.difference(inherited):
            insort(frequent, token, key=lambda token: (-selected[token], token))
        return cls(tokens := [*inherited, *frequent], [selected[token] for token in tokens])

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, tokens: Sequence[str]) -> Ids:
        """Return the id of each of `tokens`, or that of `<unk>`."""
        return np.fromiter(map(self.ids.get, tokens, repeat(self.unk)), np.int32, len(tokens))

    def is_word(self) -> NDArray[np.bool_]:
        """Return for each token whether it is neither `<unk>`, nor `<eos>`, nor a space."""
        return np.array([token not in (UNK, EOS) and not token.isspace() for token in self.tokens])

    def as_dict(self) -> dict[str, int]:
        """Return the count of each token, in the order of their ids."""
        return dict(zip(self.tokens, self.counts, strict=True))

    def save(self, path: Path) -> None:
        """Write the tokens and their counts to `path` as JSON."""
        # The bytes of indent=1, whose hash runs record, from the much faster C encoder.
        entries = json.dumps(self.as_dict(), ensure_ascii=False, separators=(",\n ", ": "))[1:-1]
        write_bytes(path, f"{{\n {entries}\n}}\n".encode(errors="backslashreplace"))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a vocabulary that `save` wrote."""
        return cls.from_counts(read_json(path))


class TextStatistics(NamedTuple):
    """What bits per character needs of a text, and its token ids do not record."""

    character_count: int
    unknown_word_counts: dict[str, int]  # excludes a literal `<unk>`


def count_characters(text: str) -> int:
    """Return the length of `text` in NFC. A literal `<unk>` or `<eos>` counts as one character."""
    excess = sum(text.count(token) * (len(token) - 1) for token in (UNK, EOS)) if "<" in text else 0
    return len(unicodedata.normalize("NFC", text)) - excess


def summarize_splits(
    token_counts: Mapping[str, NDArray[np.int64]],
    character_counts: Mapping[str, int],
    tokens: Sequence[str],
    vocabulary: Vocabulary,
    keeps_spaces: bool,
) -> dict[str, TextStatistics]:
    """Return the statistics of the scored splits, from each split's count of each of `tokens`.

    A split without a character count was held out of `train`. It gets a part of that text's
    characters in proportion to the length of its tokens.
    """
    lengths = np.fromiter(map(len, tokens), np.int64, len(tokens)) + (not keeps_spaces)
    lengths[[tokens.index(token) for token in (UNK, EOS) if token in tokens]] = 1
    statistics = {}
    for split, counts in token_counts.items():
        if split == "train":
            continue
        if (character_count := character_counts.get(split)) is None:
            share = (counts @ lengths) / ((counts + token_counts["train"]) @ lengths)
            character_count = max(1, round(float(share) * character_counts["train"]))
        present = {tokens[index]: int(counts[index]) for index in np.flatnonzero(counts).tolist()}
        unknown = {word: count for word, count in present.items() if word not in vocabulary.ids}
        statistics[split] = TextStatistics(character_count, unknown)
    return statistics
