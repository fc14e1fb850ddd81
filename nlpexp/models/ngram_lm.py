"""The n-gram language model, with three ways to smooth it (Chen and Goodman 1998)."""

from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from nlpexp.data.vocabulary import Ids, Vocabulary
from nlpexp.errors import SettingsError
from nlpexp.settings import Positive
from nlpexp.tasks.ngrams.model import NgramCounts, NgramModel, Smoothing, count_values

FALLBACK_DISCOUNTS = np.array([0, 0.5, 1.0, 1.5])


class NgramLM(NgramModel):
    """p(w | h) = (c(hw) - D) / c(h) + γ(h) p(w | h′), where h′ is h without its first word.

    `backoff` uses the second term only for unseen words. `add_delta` is (c(hw) + δ) / (c(h) + δV).
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        order: Annotated[int, Field(ge=1, le=100)] = 5,
        smoothing: Literal["kneser_ney", "backoff", "add_delta"] = "kneser_ney",
        delta: Positive | None = None,
    ) -> None:
        super().__init__(vocabulary, order)
        if delta and smoothing != "add_delta":
            raise SettingsError("model.delta applies only with model.smoothing=add_delta.")
        self.smoothing = smoothing
        self.delta = delta or 1.0

    def get_smoothing(self, ngrams: NgramCounts) -> Smoothing:
        """Return the counts c and the discounts D for the n-grams of one length."""
        if self.smoothing == "backoff":
            return Smoothing(ngrams.counts, estimate_discounts(ngrams.counts), interpolates=False)

        counts = ngrams.counts
        if ngrams.continuation_counts is not None:
            # At lower orders Kneser-Ney counts distinct preceding words, and add-δ is uniform.
            counts = ngrams.continuation_counts * (self.smoothing == "kneser_ney")
            counts[ngrams.line_initial] = ngrams.counts[ngrams.line_initial]
        if self.smoothing == "kneser_ney":
            return Smoothing(counts, estimate_discounts(counts))
        return Smoothing(counts, np.zeros(4), prior=self.delta * len(self.vocabulary))


def estimate_discounts(counts: Ids) -> NDArray[np.float64]:
    """Return Dₖ = k - (k + 1) Y nₖ₊₁ / nₖ for k = 0, 1, 2 and 3+, with Y = n₁ / (n₁ + 2 n₂)."""
    k, n = np.arange(1, 4), count_values(counts, 5).astype(np.float64)
    if n[1:].all():
        estimates = k - (k + 1) * n[1] / (n[1] + 2 * n[2]) * n[k + 1] / n[k]
        if (estimates > 0).all():
            return np.array([0, *estimates])
    return FALLBACK_DISCOUNTS  # the text is too small or too repetitive for an estimate
