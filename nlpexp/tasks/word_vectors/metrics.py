"""Geometry and benchmark scores of word vectors."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from nlpexp.data.formats.vector_benchmarks import VectorBenchmark
from nlpexp.data.formats.vectors import VectorTable
from nlpexp.kernels.analogies import update_analogy_answers
from nlpexp.protocols import Metrics
from nlpexp.utils.threads import limit_thread_pools


def compute_row_norms(table: VectorTable) -> VectorTable:
    """Return the norm of each row, clipped above 0 so that a zero vector has cosines of 0."""
    return np.sqrt(np.vecdot(table, table)).clip(min=1e-12)


def normalize_rows(table: VectorTable) -> VectorTable:
    """Return `table` [words, dim] with each row scaled to norm 1."""
    return table / compute_row_norms(table)[:, None]


def compute_principal_axes(centred: VectorTable) -> VectorTable:
    """Return the principal axes of `centred` [words, dim] as columns, by descending variance."""
    limit_thread_pools()
    return np.linalg.eigh(centred.T @ centred).eigenvectors[:, ::-1]


# Analogy accuracy and rank correlation with similarity ratings follow gensim's definitions.


ANALOGY_WORDS = 30_000  # the most frequent, as questions and as answers
PAIR_WORDS = 300_000
MIN_COVERAGE = 0.2
MIN_PAIRS = 3
CANDIDATE_BLOCK_SIZE = 512


class Score(NamedTuple):
    """The result of one benchmark or section, on the `covered` of its `total` items."""

    name: str
    value: float | None  # None where too little is covered
    covered: int
    total: int
    sections: tuple["Score", ...] = ()


def convert_to_metrics(scores: Sequence[Score]) -> Metrics:
    """Return the value of each of `scores` that has one, and each one's coverage."""
    values = {score.name: score.value for score in scores if score.value is not None}
    return values | {f"{score.name}_coverage": score.covered / score.total for score in scores}


class BenchmarkScorer:
    """Scores vectors of `words` on `tests`. Of case variants, the most frequent one is used."""

    def __init__(self, words: list[str], tests: Sequence[VectorBenchmark]) -> None:
        self.words, self.tests = words, tests
        folded = [word.upper() for word in words[:PAIR_WORDS]]
        first = {word: index for index, word in reversed(list(enumerate(folded)))}
        self.canonical_ids = np.array([first[word] for word in folded[:ANALOGY_WORDS]])
        self.items = [_look_up_items(test, first) for test in tests]
        self.is_covered: list[Any] = [
            (items < (PAIR_WORDS if test.ratings else ANALOGY_WORDS)).all(1)
            for test, items in zip(tests, self.items, strict=True)
        ]

    def describe_missing_scores(self) -> Iterator[str]:
        """Yield a message for each benchmark that has too little coverage for a score."""
        for test, is_covered in zip(self.tests, self.is_covered, strict=True):
            if not _has_enough_coverage(is_covered, test):
                yield (
                    f"No {test.name} score: the vocabulary covers only {is_covered.sum():,} of its "
                    f"{len(is_covered):,} items."
                )

    def load_libraries(self, table: VectorTable) -> None:
        """Answer one analogy, so that a later `score` takes only the time of its own work."""
        self._answer_analogies(
            normalize_rows(table[:CANDIDATE_BLOCK_SIZE]), np.zeros((1, 3), np.int64)
        )

    def score(self, table: VectorTable) -> list[Score]:
        """Return the score of `table` [words, dim] on each benchmark."""
        limit_thread_pools()
        unit = normalize_rows(table[:PAIR_WORDS])
        return [
            self._score_benchmark(unit, *parts)
            for parts in zip(self.tests, self.items, self.is_covered, strict=True)
        ]

    def _score_benchmark(
        self, unit: VectorTable, test: VectorBenchmark, items: Any, is_covered: Any
    ) -> Score:
        score = Score(test.name, None, int(is_covered.sum()), len(is_covered))
        if not _has_enough_coverage(is_covered, test):
            return score
        items = items[is_covered]
        if test.ratings:
            cosines = (unit[items[:, 0]] * unit[items[:, 1]]).sum(1)
            return score._replace(
                value=_compute_spearman(cosines, np.array(test.ratings)[is_covered])
            )

        is_correct = np.zeros(len(is_covered), bool)
        is_correct[is_covered] = self._answer_analogies(unit, items[:, :3]) == items[:, 3]

        def compute_accuracy(name: str, rows: Any) -> Score:
            covered = int(is_covered[rows].sum())
            is_enough = _has_enough_coverage(is_covered[rows], test)
            value = int(is_correct[rows].sum()) / covered if is_enough else None
            return Score(name, value, covered, len(is_covered[rows]))

        names = np.array(test.sections)
        sections = tuple(
            compute_accuracy(name, names == name) for name in dict.fromkeys(test.sections) if name
        )
        return compute_accuracy(test.name, slice(None))._replace(sections=sections)

    def _answer_analogies(self, unit: VectorTable, questions: Any) -> Any:
        """Return the predicted word index for each of the analogy `questions` [questions, 3]."""
        query_ids, rows = np.unique(questions, return_inverse=True)
        best, answers = np.full(len(rows), -np.inf, np.float32), np.full(len(rows), -1)
        queries = unit[query_ids]
        for start in range(0, min(len(self.canonical_ids), len(unit)), CANDIDATE_BLOCK_SIZE):
            candidates = self.canonical_ids[start : start + CANDIDATE_BLOCK_SIZE]
            cosines = queries @ unit[start : start + len(candidates)].T
            update_analogy_answers(cosines, candidates, rows, query_ids, best, answers)
        return answers


def _look_up_items(test: VectorBenchmark, index_of_word: dict[str, int]) -> Any:
    """Return [items, words of an item]: each word's index, or PAIR_WORDS if it has none."""
    words = list(chain.from_iterable(test.items))
    indices = {word: index_of_word.get(word.upper(), PAIR_WORDS) for word in set(words)}
    return np.array(list(map(indices.__getitem__, words))).reshape(len(test.items), -1)


def _has_enough_coverage(is_covered: Any, test: VectorBenchmark) -> bool:
    min_count = MIN_PAIRS if test.ratings else 1
    return bool(is_covered.sum() >= max(min_count, MIN_COVERAGE * len(is_covered)))


def _compute_spearman(x: Any, y: Any) -> float:
    """Return Spearman's correlation. SciPy's takes half a second to import."""
    if not (np.ptp(x) and np.ptp(y)):
        return 0.0
    return float(np.corrcoef(_compute_ranks(x), _compute_ranks(y))[0, 1])


def _compute_ranks(values: Any) -> Any:
    """Return the rank of each value, with the mean rank for ties."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]
