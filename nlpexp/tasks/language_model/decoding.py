"""Sampling the next token from a language model's logits."""

import numpy as np

from nlpexp.settings import Count, Natural, NonNegative, Seed, Settings, Share
from nlpexp.tasks.language_model.metrics import Floats
from nlpexp.tasks.ranking import get_top_k_indices


class Sampler(Settings):
    """The validated options of `generate`. A `temperature` of 0 is greedy."""

    tokens: Natural
    temperature: NonNegative
    top_k: Count | None
    top_p: Share | None
    seed: Seed | None

    def compute_probabilities(self, logits: Floats) -> Floats:
        """Return the distribution [vocabulary] after temperature, then top-k, then top-p."""
        if self.temperature == 0:
            return (np.arange(len(logits)) == logits.argmax()).astype(np.float64)
        p = softmax(logits, self.temperature)
        if self.top_k or self.top_p:
            top = p[ids := get_top_k_indices(p, self.top_k)]
            mass_before = (top.cumsum() - top) / top.sum()
            top[mass_before >= (self.top_p or 1)] = 0
            p = np.bincount(ids, top / top.sum(), len(p)).astype(np.float64)
        return p

    def sample_token(self, logits: Floats, generator: np.random.Generator) -> int:
        """Return a token id drawn from `compute_probabilities(logits)`."""
        cumulative = self.compute_probabilities(logits).cumsum()
        return int(cumulative.searchsorted(generator.random() * cumulative[-1], "right"))


def softmax(logits: Floats, temperature: float = 1.0) -> Floats:
    """Return the probabilities [vocabulary] that are proportional to exp(logits / temperature)."""
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits.max()) / temperature)
    return weights / weights.sum()
