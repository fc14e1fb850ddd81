"""A language model of gated recurrent units (Cho et al. 2014)."""

from nlpexp.models.recurrent_lm import RecurrentLM


class GruLM(RecurrentLM):
    """hₜ = z ∘ hₜ₋₁ + (1 - z) ∘ tanh(U xₜ + b + r ∘ (W hₜ₋₁ + b′)), with gates r and z."""

    cell = "gru"
