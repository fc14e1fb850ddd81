"""Trained word vectors, as `nlpexp.load_vectors` returns them."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from nlpexp.data.formats.objects import Data
from nlpexp.data.formats.vector_benchmarks import load_builtin_benchmarks, read_benchmarks
from nlpexp.data.formats.vectors import VectorTable, write_vectors
from nlpexp.data.sources import FileText
from nlpexp.data.tokenizers import Tokenizer
from nlpexp.data.vocabulary import Vocabulary
from nlpexp.errors import DataError, SettingsError, make_unknown_word_error
from nlpexp.protocols import Metrics
from nlpexp.tasks.inputs import list_texts
from nlpexp.tasks.ranking import get_top_k_indices
from nlpexp.tasks.saved_model import VECTORS, NetworkFactory, SavedModel, make_corruption_error
from nlpexp.tasks.word_vectors.metrics import (
    BenchmarkScorer,
    Score,
    compute_principal_axes,
    compute_row_norms,
    convert_to_metrics,
    normalize_rows,
)
from nlpexp.tasks.word_vectors.plots import write_plot, write_projector
from nlpexp.utils.threads import limit_thread_pools

VECTORS_FILE = "vectors.bin"  # in a run directory
COSINE_BLOCK_SIZE = 1 << 23


class Neighbour(NamedTuple):
    """A word with its cosine similarity to a query."""

    word: str
    cosine: float


class Neighbourhood(NamedTuple):
    """A word with its nearest neighbours."""

    word: str
    neighbours: list[Neighbour]  # none if the word is unknown

    def __str__(self) -> str:
        return "\t".join([self.word, *(f"{word} {cosine:.3f}" for word, cosine in self.neighbours)])


class WordVectors:
    """`words`, the most frequent first, and their `table` [words, dim]. Threads may share it."""

    def __init__(
        self, words: list[str], table: VectorTable, tokenizer: Tokenizer | None = None
    ) -> None:
        self.words, self.table, self.tokenizer = words, table, tokenizer

    @classmethod
    def from_embeddings(
        cls, vocabulary: Vocabulary, table: VectorTable, tokenizer: Tokenizer
    ) -> Self:
        """Build it from a model's embeddings [vocabulary, dim], without the special tokens."""
        is_word = vocabulary.is_word()
        return cls(list(compress(vocabulary.tokens, is_word)), table[is_word], tokenizer)

    @classmethod
    def load(cls, saved: SavedModel, _network: NetworkFactory) -> Self:
        """Return the memory-mapped vectors of `saved`."""
        arrays = saved.arrays(VECTORS)
        words = list(compress(saved.vocabulary().tokens, arrays.get("is_word", ())))
        if np.shape(arrays.get("table", ()))[:-1] != (len(words),):
            raise make_corruption_error(saved.directory / VECTORS)
        return cls(words, arrays["table"], saved.tokenizer())

    @property
    def dim(self) -> int:
        """The size of each vector."""
        return self.table.shape[1]

    @cached_property
    def keyed_vectors(self) -> Any:
        """The same words and table as gensim's `KeyedVectors`."""
        from gensim.models import KeyedVectors

        keyed = KeyedVectors(self.dim)
        keyed.index_to_key, keyed.key_to_index, keyed.vectors = self.words, self._rows, self.table
        keyed.norms = self._norms
        return keyed

    @cached_property
    def _norms(self) -> VectorTable:
        return compute_row_norms(self.table)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {word: row for row, word in enumerate(self.words)}

    def find_row(self, word: str) -> int | None:
        """Return the row of `word` or else of its lower-case form, or None."""
        composed = unicodedata.normalize("NFC", word)
        rows = map(self._rows.get, (word, composed, composed.lower()))
        return next((row for row in rows if row is not None), None)

    def get_row(self, word: str) -> int:
        """Return the row that `find` does, or raise an error that suggests similar words."""
        if (row := self.find_row(word)) is None:
            raise make_unknown_word_error(word, self.words)
        return row

    def __contains__(self, word: str) -> bool:
        return self.find_row(word) is not None

    def __getitem__(self, word: str) -> VectorTable:
        return self.table[self.get_row(word)]

    def neighbours(self, word: str, k: int = 10) -> list[Neighbour]:
        """Return the `k` other words with the highest cosine to `word`."""
        return self.find_nearest(self[word], k, exclude=[word])

    def analogy(self, a: str, b: str, c: str, k: int = 5) -> list[Neighbour]:
        """Return the `k` words nearest to b - a + c, other than those three in any letter case."""
        rows = [self.get_row(word) for word in (a, b, c)]
        unit = normalize_rows(self.table[rows])
        query_words = {word.upper() for word in (a, b, c, *(self.words[row] for row in rows))}
        _check_k(k)
        found = self.find_nearest(unit[1] - unit[0] + unit[2], k + 30)  # allows for case variants
        return [answer for answer in found if answer.word.upper() not in query_words][:k]

    def find_nearest(
        self, vector: VectorTable, k: int, exclude: Sequence[str] = ()
    ) -> list[Neighbour]:
        """Return the `k` words with the highest cosine to `vector` [dim], except for `exclude`."""
        return next(self._search_nearest(vector[None], k, [{*map(self.get_row, exclude)}]))

    def _search_nearest(
        self, vectors: VectorTable, k: int, excluded: list[set[int]]
    ) -> Iterator[list[Neighbour]]:
        _check_k(k)
        size = max(1, COSINE_BLOCK_SIZE // len(self.words))
        if len(vectors) > size:  # for fewer queries, this would take longer than they do
            limit_thread_pools()
        for start in range(0, len(vectors), size):
            table = normalize_rows(vectors[start : start + size]) @ self.table.T
            for index, cosines in enumerate(table, start):
                cosines /= self._norms
                rows = (
                    get_top_k_indices(cosines, k + len(excluded[index]))
                    if vectors[index].any()
                    else ()
                )
                kept = [row for row in rows if row not in excluded[index]][:k]
                yield [Neighbour(self.words[row], float(cosines[row])) for row in kept]

    def predict(self, words: Iterable[str], k: int = 10) -> list[Neighbourhood]:
        """Return the `k` neighbours of each of `words`; none for an unknown word."""
        words = list(map(str.strip, list_texts(words)))
        rows = {word: row for word in words if (row := self.find_row(word)) is not None}
        found = self._search_nearest(
            self.table[[*rows.values()]], k, [{row} for row in rows.values()]
        )
        by_word = dict(zip(rows, found, strict=True))
        return [Neighbourhood(word, list(by_word.get(word, ()))) for word in words]

    def predict_file(self, file: FileText) -> Iterator[str]:
        """Yield the output of `nlpexp predict`, in blocks of lines."""
        for words in file.read_line_groups():
            yield "".join(f"{each}\n" for each in self.predict(words))

    def scores(self, files: Data | None = None, encoding: str = "utf-8") -> list[Score]:
        """Return the scores on `files` of word pairs or analogies, or on the built-in ones.

        `files` may also be a table or a list, of (word, word, rating) or of four words.
        """
        if isinstance(files, str) and not files:
            files = None
        tests = load_builtin_benchmarks() if files is None else read_benchmarks(files, encoding)
        return BenchmarkScorer(self.words, tests).score(self.table)

    def evaluate(
        self,
        files: Data | None = None,
        encoding: str = "utf-8",
        column: str | None = None,
    ) -> Metrics:
        """Return the results of `scores` as a dictionary of metrics."""
        if column:
            raise SettingsError("A column does not apply to word pairs or analogies.")
        return convert_to_metrics(self.scores(files, encoding))

    def without_top(self, components: int) -> Self:
        """Return the vectors minus their mean and top principal `components` (Mu et al. 2018)."""
        if not 0 <= components < self.dim:
            raise SettingsError(f"Remove from 0 to {self.dim - 1} components, not {components}.")
        centred = self.table - self.table.mean(0, dtype=np.float64).astype(np.float32)
        top = compute_principal_axes(centred)[:, :components]
        return type(self)(self.words, centred - centred @ top @ top.T, self.tokenizer)

    def moved_from(self, before: "WordVectors", k: int = 20) -> list[Neighbour]:
        """Return the `k` words with the lowest cosine to their vectors in `before`."""
        _check_k(k)
        shared = [word for word in self.words if word in before]
        if before.dim != self.dim or not shared:
            raise DataError("The two sets of vectors differ in size, or have no word in common.")
        current, previous = (v.table[[v.get_row(word) for word in shared]] for v in (self, before))
        cosines = np.vecdot(normalize_rows(current), normalize_rows(previous))
        return [Neighbour(shared[index], float(cosines[index])) for index in cosines.argsort()[:k]]

    def plot(self, path: str | os.PathLike[str], words: Sequence[str] = ()) -> None:
        """Write an SVG scatter plot of `words`, or else of the 100 most frequent, to `path`."""
        rows = list(dict.fromkeys(map(self.get_row, words or self.words[:100])))
        write_plot(Path(path).expanduser(), [self.words[row] for row in rows], self.table[rows])

    def project(self, folder: str | os.PathLike[str], limit: int = 10_000) -> None:
        """Write the `limit` most frequent words to a directory, for TensorBoard's projector."""
        write_projector(Path(folder).expanduser(), self.words[:limit], self.table[:limit])

    def save(self, path: str | os.PathLike[str], binary: bool | None = None) -> None:
        """Write word2vec's format to `path`: by default binary if its name has .bin, else text."""
        path = Path(path).expanduser()
        binary = ".bin" in path.suffixes if binary is None else binary
        write_vectors(path, self.words, self.table, binary)

    def __repr__(self) -> str:
        return f"<WordVectors of {len(self.words):,} words in {self.dim} dimensions>"


def _check_k(k: int) -> None:
    if k < 1:
        raise SettingsError(f"k={k} is not valid: it should be at least 1.")


# How much of a model's vocabulary pretrained vectors cover.


log = logging.getLogger(__name__)


def log_coverage(is_found: np.ndarray, counts: np.ndarray) -> None:
    """Log how many words and tokens have a vector, or raise `DataError` if none has."""
    if not is_found.any():
        raise DataError("embeddings.source has a vector for none of the words of this data.")
    log.info(
        "Pretrained vectors cover %s of %s words, which make up %.1f%% of the running words.",
        f"{is_found.sum():,}",
        f"{len(is_found):,}",
        100 * np.average(is_found, weights=counts),
    )
