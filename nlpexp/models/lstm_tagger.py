"""A BiLSTM-CRF tagger (Huang et al. 2015; Ma and Hovy 2016)."""

from typing import Any

from torch import Tensor

from nlpexp.nn import Bidirectional, CellName, Dense
from nlpexp.settings import Count, Natural
from nlpexp.tasks.labelled.model import Lexicon, Words
from nlpexp.tasks.tagging.model import TaggerModel, TagSet


class LstmTagger(TaggerModel):
    """scores = U BiLSTM(x) + V x + c, or U x + c with no layers"""

    epochs = 25
    max_threads = 8
    fewest_steps = 1500
    unused_with = (("layers", 0, ("cell", "hidden")),)

    def __init__(
        self,
        lexicon: Lexicon,
        tags: TagSet,
        *,
        cell: CellName = "lstm",
        hidden: Count = 128,
        layers: Natural = 2,
        **shared: Any,
    ) -> None:
        super().__init__(lexicon, tags, **shared)
        self.encoder = Bidirectional(cell, self.embedding.size, hidden, layers, self.dropout.p)
        self.output = Dense(self.encoder.size, len(tags.tags))
        self.shortcut = Dense(self.embedding.size, len(tags.tags), bias=False) if layers else None

    def forward(self, words: Words) -> Tensor:
        x = self.embed(words)  # [tokens, size]
        if not self.shortcut:
            return self.output(x)
        h = self.dropout(self.encoder(x, words.layout))  # [tokens, 2 hidden]
        return self.output(h) + self.shortcut(x)  # [tokens, tags]
