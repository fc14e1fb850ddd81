"""Exact token log-probabilities in float64, perplexity, and the probabilities of unknown words."""

import math
import sys
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.sentences import compute_edges
from nlpexp.data.tokenizers import EOS, UNK
from nlpexp.data.vocabulary import Ids, Vocabulary
from nlpexp.protocols import Metrics
from nlpexp.tasks.language_model.data import Spans

Floats = NDArray[np.float64]

SCORING_BATCH_SIZE = 64  # fixed, so that a score does not depend on the training settings
CODE_POINT_COUNT = sys.maxunicode + 1


class TokenScores(NamedTuple):
    """A model's results for each token of a text, both [tokens]."""

    log_probabilities: Floats
    is_top_prediction: NDArray[np.bool_]

    @classmethod
    def allocate(cls, token_count: int) -> Self:
        """Return uninitialized scores for `token_count` tokens."""
        return cls(np.empty(token_count), np.zeros(token_count, np.bool_))


class Scorer(Protocol):
    """The interface through which a predictor queries a neural or an n-gram model."""

    def score(self, ids: Ids, spans: Spans, with_accuracy: bool) -> TokenScores:
        """Score consecutive `spans`. The result is indexed like `ids`, up to `spans.end`.

        Entries before the first span are undefined. `is_top_prediction` needs `with_accuracy`.
        """

    def advance(self, ids: list[int], state: Any) -> tuple[Floats, Any]:
        """Read `ids` after `state`, which is () at first. Return the next logits and state."""


def compute_perplexity(loss: float) -> Metrics:
    """Return the `perplexity` metric of a mean `loss` in nats; infinite on overflow."""
    return {"perplexity": math.inf if loss > 700 else math.exp(loss)}


class OpenVocabulary:
    """p(word | `<unk>`) for the words outside `vocabulary` (Ueberla 1994).

    If every unknown word got the whole probability of `<unk>`, a smaller vocabulary would score
    better. This is an equal mixture of the vocabularies' mean word frequencies and a character
    unigram model of their words. Models that are compared share it, by listing their `peers`.
    """

    def __init__(self, vocabulary: Vocabulary, peers: Sequence[Vocabulary] = ()) -> None:
        self.vocabularies = [vocabulary, *(peer for peer in peers if peer is not vocabulary)]
        self.frequencies = [_compute_frequencies(each) for each in self.vocabularies]
        all_words = vocabulary.ids.copy()
        all_words.update(chain.from_iterable(each.ids.items() for each in self.vocabularies[1:]))
        del all_words[UNK], all_words[EOS]

        # The last entry stands for every code point above the largest that was seen.
        counts = np.append(np.bincount(_encode_code_points(list(all_words))), 0)
        total = counts.sum() + len(all_words) + 1  # characters, word ends, and unseen characters
        self.character_log_probabilities = np.log(np.maximum(counts, 1 / CODE_POINT_COUNT) / total)
        self.end_log_probability = math.log(max(1, len(all_words)) / total)
        known_words = list(all_words)[: len(vocabulary) - 2]
        frequency_mass = self.frequencies[0].sum() + sum(
            values[each.encode(known_words)].sum()
            for each, values in zip(self.vocabularies[1:], self.frequencies[1:], strict=True)
        )
        spelling_mass = np.exp(self._score_spellings(known_words)).sum()
        known_mass = (frequency_mass / len(self.vocabularies) + spelling_mass) / 2
        self.unknown_log_mass = math.log1p(-known_mass)

    def score_unknown_words(self, words: Sequence[str]) -> Floats:
        """Return log p(word | `<unk>`) for each of `words`, which are outside the vocabulary."""
        log_probabilities = self._score_spellings(words)
        if len(self.vocabularies) > 1:  # otherwise every frequency is 0
            pairs = zip(self.vocabularies, self.frequencies, strict=True)
            frequency = np.mean([values[each.encode(words)] for each, values in pairs], axis=0)
            with np.errstate(divide="ignore"):
                log_probabilities = np.logaddexp(np.log(frequency), log_probabilities)
        return log_probabilities - math.log(2) - self.unknown_log_mass

    def _score_spellings(self, words: Sequence[str]) -> Floats:
        table = self.character_log_probabilities
        totals = np.cumulative_sum(
            table.take(_encode_code_points(words), mode="clip"), include_initial=True
        )
        edges = compute_edges(np.fromiter(map(len, words), np.int64, len(words)))
        return np.diff(totals[edges]) + self.end_log_probability


def _compute_frequencies(vocabulary: Vocabulary) -> Floats:
    """Return each token's relative frequency, with 0 for `<unk>` and `<eos>`."""
    counts = np.array(vocabulary.counts, np.float64)
    counts[[vocabulary.unk, vocabulary.eos]] = 0
    return counts / max(1.0, float(counts.sum()))


def _encode_code_points(words: Sequence[str]) -> NDArray[np.uint32]:
    return np.frombuffer("".join(words).encode("utf-32-le", "surrogatepass"), "<u4")
