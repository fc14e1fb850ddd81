"""The LSTM language model (Zaremba et al. 2014)."""

from nlpexp.models.recurrent_lm import RecurrentLM


class LstmLM(RecurrentLM):
    """cₜ = f ∘ cₜ₋₁ + i ∘ tanh(U xₜ + W hₜ₋₁ + b) and hₜ = o ∘ tanh(cₜ), with gates i, f and o."""

    cell = "lstm"
    gpu_hidden_scale = 3.0
