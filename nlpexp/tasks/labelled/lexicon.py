"""A model's vocabularies of words, spelling features and characters, and pretrained vectors."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.formats.vectors import VectorTable
from nlpexp.data.sentences import Indices, Sentences
from nlpexp.data.tokenizers import Segmenter, Tokenizer, normalize_word
from nlpexp.data.vocabulary import Ids, Vocabulary
from nlpexp.nn.padding import Bucket
from nlpexp.tasks.saved_model import VECTORS, SavedModel, make_corruption_error, write_arrays
from nlpexp.tasks.transformer.spec import EncoderSpec
from nlpexp.tasks.word_vectors.metrics import normalize_rows
from nlpexp.tasks.word_vectors.predictor import WordVectors
from nlpexp.utils.files import read_json, write_json

LEXICON = "lexicon.json"
_TABLES = ("words", "spellings", "characters")


class TextBatch(NamedTuple):
    """The text of a batch, with any filler sentences that pad it to the sizes of `bucket`."""

    source: Sentences
    positions: Indices  # [tokens], in `source`
    offsets: Indices  # [sentences + 1], in `positions`
    examples: Indices  # [examples, 1 or 2]: each one's sentences. Fillers are in none.
    bucket: Bucket | None = None

    def list_sentences(self) -> list[list[str]]:
        """Return the words of each sentence."""
        words = [self.source.forms[index] for index in self.source.ids[self.positions].tolist()]
        return [words[start:end] for start, end in pairwise(self.offsets.tolist())]


CollateText = Callable[[TextBatch], Any]  # `Embedder.collate_batch`


@dataclass(frozen=True)
class Encoded:
    """Sentences, and the features of each of their forms (distinct words)."""

    sentences: Sentences
    ids: Ids  # [forms]
    spellings: Ids  # [forms, spelling features]
    characters: Ids  # [forms, MAX_WORD_CHARACTERS + 2]
    vectors: VectorTable  # [forms, size of the pretrained vectors, or 0]
    collate_text: CollateText | None  # of a contextual embedder


@dataclass(frozen=True)
class Lexicon:
    """The vocabularies, pretrained vectors and tokenizer of a model of labelled sentences."""

    words: Vocabulary  # by `normalize_word`
    spellings: Vocabulary
    characters: Vocabulary
    vectors: WordVectors | None  # all that were given, not only those of the training words
    tokenizer: Tokenizer
    came_tokenised: bool
    encoder: EncoderSpec | None = None  # of `embeddings.transformer`
    collate_text: CollateText | None = None
    _pinned: list[Encoded] = field(default_factory=list, init=False, repr=False, compare=False)

    @classmethod
    def from_sentences(
        cls,
        sentences: Sentences,
        tokenizer: Tokenizer,
        came_tokenised: bool,
        min_count: int,
        max_words: int | None,
        vectors: WordVectors | None,
        parent: Self | None,
    ) -> Self:
        """Build the lexicon of training `sentences`. Entries of `parent` keep their indices."""
        counts = sentences.counts()
        forms = [form.lower() for form in counts] if tokenizer.lowercase else list(counts)
        keys = list(map(normalize_word, forms))

        def build_vocabulary(
            table: str, columns: Iterable[Iterable[str]], threshold: int
        ) -> Vocabulary:
            inherited: Vocabulary | None = getattr(parent, table, None)
            totals = Counter(inherited.as_dict() if inherited else {})
            for column in columns:
                for item, count in zip(column, counts.values(), strict=True):
                    totals[item] += count
            max_size = max_words if table == "words" else None
            return Vocabulary.select(
                totals, threshold, max_size, inherited.tokens if inherited else ()
            )

        return cls(
            build_vocabulary("words", [keys], min_count),
            build_vocabulary("spellings", compute_spelling_features(forms, keys), 1),
            build_vocabulary("characters", build_character_matrix(forms).T.tolist(), 1),
            parent.vectors if parent else vectors and standardize_vectors(vectors),
            tokenizer,
            came_tokenised or bool(parent and parent.came_tokenised),
            parent.encoder if parent else None,
        )

    @property
    def vector_size(self) -> int:
        """The dimension of the pretrained vectors, or 0."""
        return self.vectors.dim if self.vectors else 0

    @cached_property
    def segmenter(self) -> Segmenter:
        """The tokenizer of raw text, which keeps the training data's tokens whole."""
        return Segmenter(self.tokenizer.name, self.words.as_dict() if self.came_tokenised else {})

    def pin_encoding(self, sentences: Sentences) -> None:
        """Encode `sentences` once, for all later calls of `encode` with that very object."""
        self._pinned.append(self.encode(sentences))

    def encode(self, sentences: Sentences) -> Encoded:
        """Return `sentences` with the indices and vectors of their distinct words."""
        if pinned := [each for each in self._pinned if each.sentences is sentences]:
            return pinned[0]
        sentences.check_sizes("The input")
        forms = sentences.forms
        forms = [form.lower() for form in forms] if self.tokenizer.lowercase else forms
        keys = list(map(normalize_word, forms))
        codes = build_character_matrix(forms).view(np.uint32)
        by_code = np.bincount(codes.ravel()).astype(np.int32)
        used = np.flatnonzero(by_code)
        by_code[used] = self.characters.encode(used.astype(np.uint32).view("U1").tolist())
        return Encoded(
            sentences,
            self.words.encode(keys),
            np.stack(list(map(self.spellings.encode, compute_spelling_features(forms, keys))), 1),
            by_code[codes],
            self._look_up_vectors(forms),
            self.collate_text,
        )

    def _look_up_vectors(self, forms: list[str]) -> VectorTable:
        """Return each form's vector; else the mean of its parts' (London-based); else zeros."""
        table = np.zeros((len(forms), self.vector_size), np.float32)
        if not (vectors := self.vectors):
            return table
        for index, form in enumerate(forms):
            if (row := vectors.find_row(form)) is not None:
                table[index] = vectors.table[row]
            elif not form.isalpha():
                rows = [
                    row for row in map(vectors.find_row, re.split(r"\W", form)) if row is not None
                ]
                table[index] = vectors.table[rows].mean(0) if rows else 0
        return table

    def to_dict(self) -> dict[str, Any]:
        """Return everything but the table of vectors, as JSON data."""
        return {table: getattr(self, table).as_dict() for table in _TABLES} | {
            "vector_words": self.vectors.words if self.vectors else None,
            "tokenizer": self.tokenizer.settings,
            "came_tokenised": self.came_tokenised,
            **({"encoder": self.encoder.model_dump()} if self.encoder else {}),
        }

    @classmethod
    def from_dict(cls, plain: dict[str, Any], table: Any) -> Self:
        """Return the lexicon of the result of `to_dict`, and its `table` of vectors."""
        words, spellings, characters = (Vocabulary.from_counts(plain[name]) for name in _TABLES)
        vector_words = plain["vector_words"]
        vectors = (
            WordVectors(vector_words, np.asarray(table).reshape(len(vector_words), -1))
            if vector_words
            else None
        )
        tokenizer = Tokenizer.from_settings(plain["tokenizer"])
        encoder = EncoderSpec(**plain["encoder"]) if "encoder" in plain else None
        tables = words, spellings, characters
        return cls(*tables, vectors, tokenizer, plain["came_tokenised"], encoder)

    def save(self, directory: Path) -> None:
        """Write the lexicon into the model's `directory`."""
        write_json(directory / LEXICON, self.to_dict(), indent=None)
        if self.vectors:
            write_arrays(directory / VECTORS, {"table": self.vectors.table})

    @classmethod
    def load(cls, saved: SavedModel) -> Self:
        """Return the lexicon of `saved`."""
        try:
            plain = read_json(saved.directory / LEXICON)
            return cls.from_dict(plain, plain["vector_words"] and saved.arrays(VECTORS)["table"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            raise make_corruption_error(saved.directory / LEXICON) from None


def standardize_vectors(vectors: WordVectors) -> WordVectors:
    """Return `vectors` centred and of unit length, so that any source suits the same settings."""
    table = normalize_rows(vectors.table - vectors.table.mean(0))
    return WordVectors(vectors.words, np.ascontiguousarray(table, np.float32))


PREFIX_LENGTHS = (1, 2, 3, 4)
SUFFIX_LENGTHS = (1, 2, 3, 4, 5)
MAX_WORD_CHARACTERS = 14  # of a longer word, half come from each end

_REPEATED_CHARACTER = re.compile(r"(.)\1+")


class _ShapeTable(dict[int, str]):
    """For `str.translate`: X, x and 0 stand for cased letters and digits; others by script."""

    def __missing__(self, code: int) -> str:
        category = unicodedata.category(character := chr(code))
        kind = {"Lu": "X", "Lt": "X", "Ll": "x", "Nd": "0"}.get(category, character)
        if category in ("Lo", "Lm", "So"):
            kind = unicodedata.name(character, "?")[0]  # such as C for CJK, and K for Katakana
        self[code] = kind = "" if category[0] == "M" else kind
        return kind


_SHAPE_TABLE = _ShapeTable()


def compute_spelling_features(forms: list[str], keys: list[str]) -> Iterator[list[str]]:
    """Yield each feature (shapes, prefixes, suffixes) for all `forms`, normalised as `keys`."""
    shapes = [form.translate(_SHAPE_TABLE) for form in forms]
    short = {shape: "~" + _REPEATED_CHARACTER.sub(r"\1", shape) for shape in set(shapes)}
    yield [short[shape] for shape in shapes]
    yield [f"={shape[:6]}" for shape in shapes]
    for size in PREFIX_LENGTHS:
        yield [f"{size}<{key[:size]}" for key in keys]
    for size in SUFFIX_LENGTHS:
        yield [f"{size}>{key[-size:]}" for key in keys]


def build_character_matrix(forms: list[str]) -> NDArray[np.str_]:
    """Return [forms, MAX_WORD_CHARACTERS + 2]: each word between spaces, padded with ''."""
    half = MAX_WORD_CHARACTERS // 2
    composed = (unicodedata.normalize("NFC", form) for form in forms)
    truncated = [
        f" {w} " if len(w) <= MAX_WORD_CHARACTERS else f" {w[:half]}{w[-half:]} " for w in composed
    ]
    return (
        np.array(truncated, f"U{MAX_WORD_CHARACTERS + 2}")
        .view("U1")
        .reshape(len(forms), MAX_WORD_CHARACTERS + 2)
    )
