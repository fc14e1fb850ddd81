"""A transition parser with a feed-forward classifier (Chen and Manning 2014)."""

from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nlpexp.nn import ACTIVATIONS, ActivationName, Dense, sum_slots
from nlpexp.settings import Count, Probability
from nlpexp.tasks.labelled.model import Lexicon, WordModel, Words
from nlpexp.tasks.parsing.model import (
    COUNT_SLOTS,
    COUNTS,
    FEATURE_NAMES,
    LABEL_SLOTS,
    TAG_SLOTS,
    WORD_SLOTS,
    Classifier,
    Relations,
    TransitionModel,
)

SYMBOL_DIM = 32  # of a tag, a label or a count
SLOTS = WORD_SLOTS, TAG_SLOTS, LABEL_SLOTS, COUNT_SLOTS
# A few features decide most moves, and on small data the others mostly add noise. So these are
# scaled up and dropped less: the primary never, and the secondary half as often as the rest.
PRIMARY = ["s0.tag", "s1.tag", "b0.tag", "s1-s0"]
SECONDARY = [
    *("s0.word", "s1.word", "b0.word", "s0.left.word", "s1.left.word", "b1.tag", "s2.tag"),
    *("s0.left.label", "s0.right.label", "s1.left.label", "s1.right.label"),
]
FEATURE_SCALES = 2.0, 1.0, 0.25  # primary, secondary, the rest


class DependencyParser(TransitionModel, WordModel):
    """h = f(Wʷ [words] + Wᵗ [tags] + Wˡ [labels] + Wᶜ [counts] + b),  scores = U h + c"""

    epochs = 15
    fewest_steps = 600
    usual_dim = 32
    start_settings = ("activation", "use_tags")
    by_size: ClassVar = {
        "hidden": (384, 128),
        "layers": (2, 1),
        "dropout": (0.5, 0.1),
        "word_dropout": (0.3, 0.3),
        "rare_word_dropout": (5.0, 1.0),
        "feature_dropout": (0.3, 0.05),
    }
    weights: Tensor
    kept: Tensor

    def __init__(
        self,
        lexicon: Lexicon,
        relations: Relations,
        *,
        hidden: Count | None = None,
        layers: Count | None = None,
        activation: ActivationName = "relu",
        feature_dropout: Probability | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(lexicon, relations, **shared)
        assert hidden and layers and feature_dropout is not None, "complete() sets them"
        values = 1 + len(relations.tags), len(relations.names), COUNTS
        self.symbols = nn.ParameterList(0.5 * torch.randn(count, SYMBOL_DIM) for count in values)
        sizes = self.embedding.size, SYMBOL_DIM, SYMBOL_DIM, SYMBOL_DIM
        self.first = nn.ModuleList(
            Dense(size, count * hidden, bias=False)
            for size, count in zip(sizes, SLOTS, strict=True)
        )
        self.bias = nn.Parameter(torch.zeros(hidden))
        self.others = nn.ModuleList(Dense(*p) for p in pairwise([hidden] * layers + [self.moves]))
        self.activation = ACTIVATIONS[activation].in_place
        ranks = torch.tensor(
            [(name not in PRIMARY) + (name not in PRIMARY + SECONDARY) for name in FEATURE_NAMES]
        )
        self.register_buffer("weights", torch.tensor(FEATURE_SCALES)[ranks], persistent=False)
        self.register_buffer("kept", 1 - feature_dropout * ranks / 2, persistent=False)

    def forward(self, words: Words) -> Classifier:
        # W [x₁; x₂; ...] is Σ Wₖ xₖ, so each distinct word, tag and label is projected once for
        # each slot, and a state sums rows.
        embeddings = self.dropout(self.embedding(words)), *self.symbols
        by_kind = zip(self.first, embeddings, self.weights.split(SLOTS), strict=True)
        projections = [
            layer(x).view(len(x), len(weights), -1) * weights[:, None]  # [values, slots, hidden]
            for layer, x, weights in by_kind
        ]

        def classify(features: Tensor) -> Tensor:  # [states, features]
            if self.training:
                is_kept = torch.rand(features.shape, device=features.device) < self.kept
                features = features.where(is_kept, -1)
            h = sum_slots(features, projections).add_(self.bias)  # [states, hidden]
            for layer in self.others:
                h = layer(self.dropout(self.activation(h)))
            return h  # [states, moves]

        return classify
