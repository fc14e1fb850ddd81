"""A BiLSTM classifier. With no layers and mean pooling, it is a bag-of-vectors model."""

from typing import Any, Literal

import torch
from torch import Tensor

from nlpexp.errors import SettingsError
from nlpexp.nn import Bidirectional, CellName, Dense, Layout
from nlpexp.settings import Count, Natural
from nlpexp.tasks.classification.alignment import MATCH_KINDS, Alignment, summarize_matches
from nlpexp.tasks.classification.data import TextLabels
from nlpexp.tasks.classification.model import ClassifierModel, combine_pairs
from nlpexp.tasks.labelled.model import Lexicon, Words


class LstmClassifier(ClassifierModel):
    """logits = U pool(BiLSTM(x)) + c

    For a pair, as in ESIM (Chen et al. 2017), each text is aligned with the other:
    u, v = pool(BiLSTM(align(BiLSTM([x; matches])))),  logits = U [u; v; |u - v|; u v] + c
    With no layers there is no alignment, and u, v = tanh(pool(x)).
    """

    supports_pairs = True
    start_settings = ("pooling",)
    unused_with = (("layers", 0, ("cell", "hidden")),)

    def __init__(
        self,
        lexicon: Lexicon,
        labels: TextLabels,
        *,
        cell: CellName = "lstm",
        hidden: Count = 64,
        layers: Natural = 1,
        pooling: Literal["max", "mean", "final"] = "max",
        **shared: Any,
    ) -> None:
        super().__init__(lexicon, **shared)
        if pooling == "final" and not layers:
            raise SettingsError("model.pooling=final needs a recurrent layer. Use mean or max.")
        self.is_pair, self.is_aligned = labels.is_pair, labels.is_pair and layers > 0
        size = self.embedding.size + MATCH_KINDS * self.is_aligned
        self.encoder = Bidirectional(cell, size, hidden, layers, self.dropout.p)
        if self.is_aligned:
            self.alignment = Alignment(lexicon, self.encoder.size, hidden)
            self.composer = Bidirectional(cell, hidden + MATCH_KINDS, hidden, 1, self.dropout.p)
        self.pool = {"max": Layout.max, "mean": Layout.mean, "final": select_final_states}[pooling]
        self.output = Dense(self.encoder.size * (4 if self.is_pair else 1), len(labels.names))

    def forward(self, words: Words) -> Tensor:
        x, layout = self.embed(words), words.layout
        h = self.encode_aligned(x, words) if self.is_aligned else self.encoder(x, layout)
        pooled = self.pool(layout, h)  # [texts, 2 hidden]
        if self.is_pair:  # tanh bounds the products of a pretrained encoder's largest features
            pooled = combine_pairs(pooled if self.is_aligned else pooled.tanh())
        return self.output(self.dropout(pooled))  # [examples, labels]

    def encode_aligned(self, x: Tensor, words: Words) -> Tensor:
        """Map `x` [tokens, size] to states [tokens, 2 hidden] that depend on the other text."""
        matches, layout = self.alignment.find_matches(words), words.layout
        has_match = summarize_matches(matches, layout).to(x)  # [tokens, MATCH_KINDS]
        h = self.encoder(torch.cat([x, has_match], 1), layout)
        compared = self.dropout(self.alignment(h, matches, layout))  # [tokens, hidden]
        return self.composer(torch.cat([compared, has_match], 1), layout)


def select_final_states(layout: Layout, x: Tensor) -> Tensor:
    """Return each direction's last state, from `x` [tokens, 2 hidden] to [texts, 2 hidden]."""
    forward, backward = x.chunk(2, 1)
    return torch.cat([forward[layout.offsets[1:] - 1], backward[layout.offsets[:-1]]], 1)
