"""A stack of recurrent layers, with the regularizers of AWD-LSTM (Merity et al. 2018)."""

from bisect import bisect_right
from typing import Any

from torch import Tensor, nn

from nlpexp.data.vocabulary import Vocabulary
from nlpexp.errors import SettingsError
from nlpexp.models.neural_lm import NeuralLM
from nlpexp.nn.layers import Dropout
from nlpexp.nn.recurrent import GATE_COUNTS, Cell, Recurrent
from nlpexp.protocols import Carried, Loss
from nlpexp.settings import Count, NonNegative, Probability
from nlpexp.tasks.language_model.model import Workload


class RecurrentLM(NeuralLM):
    """hₜ = cell(xₜ, hₜ₋₁) in each layer. A subclass names the `cell`."""

    cell: Cell

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        layers: Count = 1,
        layer_weights: Count | None = None,  # complete() turns it into `hidden`
        locked_dropout: bool = True,
        weight_dropout: Probability = 0.0,
        activation_penalty: NonNegative = 0.0,
        temporal_penalty: NonNegative = 0.0,
        **shared: Any,
    ) -> None:
        super().__init__(vocabulary, **shared)
        self.layers = nn.ModuleList(
            Recurrent(self.cell, self.hidden if i else self.dim, self.hidden) for i in range(layers)
        )
        self.dropout.locked = locked_dropout
        self.weight_dropout = Dropout(weight_dropout)
        self.activation_penalty = activation_penalty
        self.temporal_penalty = temporal_penalty

    def run_layers(self, tokens: Tensor, state: Carried) -> tuple[Tensor, Carried]:
        """Return the top layer's output [time, rows, hidden], and every layer's next state."""
        x, next_state = self.embed(tokens), ()  # [time, rows, dim]
        size = len(state) // len(self.layers)  # tensors in each layer's state
        for i, layer in enumerate(self.layers):
            layer_state = state[i * size : (i + 1) * size]
            x, layer_state = layer(self.dropout(x), layer_state, self.weight_dropout)
            next_state += layer_state
        return x, next_state

    def forward(self, tokens: Tensor, state: Carried) -> tuple[Tensor, Carried]:
        """Map `tokens` [time, rows] to features [time, rows, dim] and the next state."""
        h, state = self.run_layers(tokens, state)
        return self.features(h), state

    def loss(self, tokens: Tensor, targets: Tensor, state: Carried) -> Loss:
        """Return the cross-entropy, with the penalty α mean(hₜ²) + β mean((hₜ - hₜ₋₁)²)."""
        h, state = self.run_layers(tokens, state)
        mask, penalty = targets >= 0, 0.0
        if self.activation_penalty:
            penalty += self.activation_penalty * _sum_mean_squares(h, mask)
        if self.temporal_penalty:
            penalty += self.temporal_penalty * _sum_mean_squares(h[1:] - h[:-1], mask[1:])
        return Loss(self.softmax.loss(self.features(h), targets), state, penalty)

    @classmethod
    def complete(cls, arguments: dict[str, Any], workload: Workload) -> dict[str, Any]:
        """Also turn `layer_weights` into the largest `hidden` with at most so many parameters."""
        completed = super().complete(arguments, workload)
        if (max_count := arguments["layer_weights"]) is None:
            return completed
        if arguments["hidden"]:
            raise SettingsError(
                "model.layer_weights chooses model.hidden. Set one of them, and the other to null."
            )

        def count_weights(hidden: int) -> int:
            input_size = completed["dim"] + (arguments["layers"] - 1) * hidden
            gate_size = hidden * (input_size + arguments["layers"] * (hidden + 2))
            return GATE_COUNTS[cls.cell] * gate_size + hidden * completed["dim"]

        if not (hidden := bisect_right(range(1, max_count), max_count, key=count_weights)):
            raise SettingsError(f"model.layer_weights should be at least {count_weights(1)}.")
        return completed | {"hidden": hidden, "layer_weights": None}


def _sum_mean_squares(h: Tensor, mask: Tensor) -> Any:
    """Return h² averaged over units and summed over the tokens in `mask`, like the loss."""
    return (h.square().mean(2) * mask.to(h.dtype)).sum()
