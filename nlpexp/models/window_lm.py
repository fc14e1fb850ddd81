"""The fixed-window neural language model (Bengio et al. 2003)."""

from typing import Any

import torch
from torch import Tensor, nn

from nlpexp.data.vocabulary import Vocabulary
from nlpexp.models.neural_lm import NeuralLM
from nlpexp.nn import ACTIVATIONS, ActivationName
from nlpexp.protocols import Carried
from nlpexp.settings import Few


class WindowLM(NeuralLM):
    """hₜ = f(W [xₜ₋ₙ₊₁; …; xₜ] + b), for a `window` of n tokens."""

    start_settings = ("unigram_bias", "activation")
    default_shape = (0.6, 1.5)

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        window: Few = 5,
        activation: ActivationName = "relu",
        **shared: Any,
    ) -> None:
        super().__init__(vocabulary, **shared)
        self.window = window
        self.layer = nn.Linear(window * self.dim, self.hidden)
        self.activation = ACTIVATIONS[activation].in_place

    def forward(self, tokens: Tensor, state: Carried) -> tuple[Tensor, Carried]:
        """Map `tokens` [time, rows] to features. The state is the last embeddings, at first 0."""
        x = self.dropout(self.embed(tokens))  # [time, rows, dim]
        (past,) = state or [x.new_zeros(self.window - 1, *x.shape[1:])]
        x, time = torch.cat([past, x]), len(tokens)  # [window - 1 + time, rows, dim]
        windows = torch.cat([x[start : start + time] for start in range(self.window)], 2)
        h = self.activation(self.layer(windows))  # [time, rows, hidden]
        return self.features(h), (x[time:],)
