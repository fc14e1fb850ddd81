"""Studies of words in a corpus: co-occurrence counts, GloVe's probability ratios, and senses."""

import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster.vq import kmeans2

from nlpexp.data.corpus import Corpus
from nlpexp.errors import DataError, SettingsError, make_unknown_word_error
from nlpexp.tasks.word_vectors.data import CooccurrenceCounter, Ramp
from nlpexp.tasks.word_vectors.metrics import normalize_rows
from nlpexp.tasks.word_vectors.predictor import Neighbour, WordVectors
from nlpexp.utils.threads import limit_thread_pools


class Ratio(NamedTuple):
    """A word's probabilities in the contexts of two other words, and their ratio."""

    word: str
    given_first: float  # P(word | first)
    given_second: float
    ratio: float | None  # None if the word is near neither


class Cooccurrences:
    """The sparse `matrix` of a corpus's counts within `window` words, weighted by `ramp`."""

    def __init__(self, corpus: Corpus, window: int, ramp: Ramp = "flat") -> None:
        if not 1 <= window <= 10_000:
            raise SettingsError(f"The window should be from 1 to 10,000, not {window}.")
        self.vocabulary, self.tokenizer = corpus.vocabulary, corpus.tokenizer
        is_word = self.vocabulary.is_word()
        self.words = list(compress(self.vocabulary.tokens, is_word))
        counter = CooccurrenceCounter(corpus.splits["train"], is_word, self.vocabulary.eos)
        self.matrix = counter.count_by_window(window, ramp)

    def among(self, words: Sequence[str]) -> list[list[float]]:
        """Return the counts between each pair of `words`, as [words, words]."""
        ids = self._encode_words(words)
        return self.matrix[ids][:, ids].toarray().tolist()

    def ratios(self, first: str, second: str, words: Sequence[str] = (), k: int = 5) -> list[Ratio]:
        """Return the ratios of `words`, or else of the `k` most significant on each side."""
        counts = self.matrix[self._encode_words([first, second])].toarray().astype(float)
        if not counts.any(1).all():
            raise DataError(f"'{first}' and '{second}' must each share a line with another word.")
        ids = self._encode_words(words)
        if not words:
            smoothed = counts + 1
            log_ratios = np.log(smoothed[0] / smoothed[1] * counts[1].sum() / counts[0].sum())
            order = np.argsort(-log_ratios / np.sqrt((1 / smoothed).sum(0)), kind="stable")
            order = order[counts.any(0)[order]].tolist()
            ids = list(dict.fromkeys(order[:k] + order[-k:]))
        probabilities = (counts / counts.sum(1, keepdims=True))[:, ids].T.tolist()
        return [
            Ratio(self.vocabulary.tokens[index], p, q, p / q if q else np.inf if p else None)
            for index, (p, q) in zip(ids, probabilities, strict=True)
        ]

    def _encode_words(self, words: Sequence[str]) -> list[int]:
        tokens = list(map(self.tokenizer.normalize, words))
        for token in tokens:
            if token not in self.vocabulary.ids:
                raise make_unknown_word_error(token, self.words)
        return [self.vocabulary.ids[token] for token in tokens]


# A word's senses come from clusters of its contexts (Huang et al. 2012; Arora et al. 2018).
#
# A context is the weighted mean of the vectors around one occurrence. Across the vocabulary,
# a word's vector is close to a linear function of its mean context. That function maps the mean
# of each cluster to the vector of one sense.


SENSE_WINDOW = 6
HALF_WEIGHT_FREQUENCY = 1e-3  # the relative frequency at which a word has half weight in a context
MIN_OCCURRENCES = 10  # for each sense, and for each word on which the function is fitted
MAX_OCCURRENCES = 20_000
NEIGHBOUR_WORDS = 12_000
RESTARTS = 8


class Sense(NamedTuple):
    """One cluster of a word's contexts, with its nearest words and its most typical context."""

    share: float  # of the word's uses
    neighbours: list[Neighbour]
    example: str


class Senses(NamedTuple):
    """A word's senses, the most frequent first, and its number of occurrences."""

    senses: list[Sense]
    uses: int
    cosine: float  # between the word's vector and the sum of its senses, weighted by their shares


def find_senses(
    vectors: WordVectors, corpus: Corpus, word: str, count: int = 2, k: int = 8
) -> Senses:
    """Cluster the contexts of `word` in `corpus` into `count` senses, each with `k` neighbours."""
    if count < 1:
        raise SettingsError(f"The number of senses should be at least 1, not {count}.")
    target = vectors.get_row(word)
    limit_thread_pools()
    vocabulary, ids = corpus.vocabulary, np.asarray(corpus.splits["train"])
    rows = np.array(
        [-1 if row is None else row for row in map(vectors.find_row, vocabulary.tokens)]
    )
    is_known, is_target = (rows >= 0) & vocabulary.is_word(), rows == target
    counts = np.array(vocabulary.counts, np.float32)
    centre = np.average(vectors.table[rows], 0, counts * is_known + 1e-12)
    table = (vectors.table[rows] - centre).astype(np.float32)
    weights = (HALF_WEIGHT_FREQUENCY / (HALF_WEIGHT_FREQUENCY + counts / counts.sum())) * is_known

    uses = np.flatnonzero(is_target[ids])
    windows = _extract_windows(ids, uses[:: 1 + len(uses) // MAX_OCCURRENCES], vocabulary.eos)
    window_weights = (weights * ~is_target)[windows]
    windows, window_weights = windows[window_weights.any(1)], window_weights[window_weights.any(1)]
    if len(windows) < MIN_OCCURRENCES * count:
        raise DataError(
            f"The corpus has {len(windows)} uses of '{word}' in context, and {count} senses need "
            f"{MIN_OCCURRENCES * count}. Give more text."
        )
    sizes = window_weights.sum(1, keepdims=True)
    contexts = np.einsum("nw,nwd->nd", window_weights, table[windows]) / sizes

    # The function is fitted on the other words, so the word's own vector is a fair test of it.
    pairs = CooccurrenceCounter(
        ids, np.arange(len(rows)) != vocabulary.eos, vocabulary.eos
    ).count_by_window(SENSE_WINDOW)
    pairs = pairs - sparse.diags_array(pairs.diagonal())
    totals = pairs @ weights
    fitted = is_known & ~is_target & (counts >= MIN_OCCURRENCES) & (totals > 0)
    means = (pairs @ (weights[:, None] * table))[fitted] / totals[fitted, None]
    to_vector = _fit_affine_map(means, table[fitted], np.log(counts[fitted]))

    labels, typicality = _cluster_contexts(contexts, count)
    # Neighbours are limited to frequent words, since a mean of contexts is nearest to rare ones.
    common = sorted({target, *rows[fitted][:NEIGHBOUR_WORDS].tolist()})
    candidates = WordVectors([vectors.words[row] for row in common], vectors.table[common])
    senses, rebuilt = [], np.zeros(vectors.dim)
    for label in np.unique(labels):
        in_cluster = labels == label
        vector = to_vector(np.average(contexts[in_cluster], 0, sizes[in_cluster, 0]))
        rebuilt += in_cluster.mean() * vector
        example = windows[in_cluster][typicality[in_cluster].argmax()]
        text = corpus.tokenizer.join(vocabulary.tokens[index] for index in example).strip()
        neighbours = candidates.find_nearest(
            (vector + centre).astype(np.float32), k, exclude=[word]
        )
        senses.append(Sense(float(in_cluster.mean()), neighbours, text))
    original = vectors.table[target] - centre
    cosine = rebuilt @ original / (np.linalg.norm(rebuilt) * np.linalg.norm(original))
    return Senses(sorted(senses, key=lambda sense: -sense.share), len(uses), float(cosine))


def _extract_windows(ids: Any, uses: Any, eos: int) -> Any:
    """Return the ids around `uses`, [uses, 2 × SENSE_WINDOW + 1], with `<eos>` beyond the line."""
    padded = np.clip(uses[:, None] + np.arange(-SENSE_WINDOW, SENSE_WINDOW + 1), -1, len(ids) - 1)
    windows = np.where(padded < 0, eos, ids[padded])
    for side in (windows[:, SENSE_WINDOW:], windows[:, SENSE_WINDOW::-1]):
        side[np.logical_or.accumulate(side == eos, 1)] = eos
    return windows


def _fit_affine_map(inputs: Any, outputs: Any, weights: Any) -> Any:
    """Return the affine map from `inputs` to `outputs`, fitted by weighted least squares."""
    if len(inputs) < 2 * inputs.shape[1]:
        raise DataError(
            f"Only {len(inputs)} corpus words occur {MIN_OCCURRENCES} times and have a vector, "
            f"and finding senses needs {2 * inputs.shape[1]}. Give more text."
        )
    design = np.c_[inputs, np.ones(len(inputs))] * weights[:, None]
    solution = np.linalg.lstsq(design, outputs * weights[:, None], rcond=1e-4)[0]
    return lambda context: np.append(context, 1) @ solution


def _cluster_contexts(contexts: Any, count: int) -> tuple[Any, Any]:
    """Run k-means on unit vectors. Return each one's cluster and negated squared distance."""
    unit = normalize_rows(contexts)
    trials = []
    with warnings.catch_warnings(action="ignore"):  # identical contexts leave clusters empty
        for seed in range(RESTARTS):
            centroids, labels = kmeans2(
                unit, count, 20, minit="++", rng=np.random.default_rng(seed)
            )
            trials.append((labels, -np.square(unit - centroids[labels]).sum(1)))
    return max(trials, key=lambda attempt: attempt[1].sum())
