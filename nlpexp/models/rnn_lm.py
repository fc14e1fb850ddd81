"""The plain recurrent language model (Mikolov et al. 2010)."""

from typing import Any

from nlpexp.data.vocabulary import Vocabulary
from nlpexp.models.recurrent_lm import RecurrentLM
from nlpexp.nn import ActivationName
from nlpexp.nn.recurrent import Cell


class RnnLM(RecurrentLM):
    """hₜ = f(U xₜ + W hₜ₋₁ + b), where f is the `activation`."""

    cell: Cell = "tanh"
    start_settings = ("unigram_bias", "activation")

    def __init__(
        self, vocabulary: Vocabulary, *, activation: ActivationName = "tanh", **shared: Any
    ) -> None:
        self.cell = activation
        super().__init__(vocabulary, **shared)
