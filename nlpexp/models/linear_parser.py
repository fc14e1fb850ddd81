"""A transition parser with a linear classifier, as in MaltParser (Nivre et al. 2007)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, pad

from nlpexp.settings import Count
from nlpexp.tasks.labelled.model import Lexicon, Words
from nlpexp.tasks.parsing.model import (
    FEATURE_NAMES,
    FIRST_ARC,
    WORD_SLOTS,
    Classifier,
    Relations,
    TransitionModel,
)

# Feature templates with a weight for each labelled move.
LABELLED = """
    s0.word, s1.word, s0.tag, s1.tag, b0.tag, s0.tag s1.tag, s0.word s1.tag, s0.tag s1.word,
    s0.tag s1.tag b0.tag, s0.tag s1.tag s2.tag, s0.tag s1.tag s1-s0, s0.left.word s1.tag,
    s1.left.word s0.tag, s0.tag s1.tag s0.left.label, s0.tag s1.tag s1.left.label,
    s0.tag s1.tag s1.right.label, s0.tag s0.left.label s0.left2.label, s0.tag s0.right.label
"""
# Sparser templates, with a weight only for each of the four move types.
UNLABELLED = """
    b0.word, b1.word, s2.word, b0.word b0.tag, s0.word s0.tag, s1.word s1.tag, s0.word s1.word,
    s0.word b0.word, s0.word b0.tag, s0.tag b0.word, s0.word s1.tag b0.tag, s0.tag s1.word b0.tag,
    s0.tag s1.tag b0.word, s0.tag b0.tag b1.tag, s0.word b0.tag b1.tag, s0.tag b0.word b1.tag,
    b0.tag b1.tag b2.tag, s0.tag b0.tag b2.tag, b1.tag b2.tag b3.tag, s0.tag s1.word s2.tag,
    s1.tag s2.tag s3.tag, s0.word s1-s0, s1.word s1-s0, s0.tag b0.tag s0-b0, s0.tag b0.tag b0-end,
    s0.left.word s1.word, s0.left.word s1.tag s2.tag, s0.left.word s0.word s1.tag,
    s0.left.word s0.tag b0.tag, s0.left.label s0.tag b0.word, s0.left.label s1.left.label s1.tag,
    s0.tag s1.tag s0.left.tag, s0.tag s1.tag s0.right.tag, s0.tag s1.tag s1.left.tag,
    s0.tag s1.tag s1.right.tag, s0.tag b0.tag s0.right.label, s1.right.word s0.tag s1.tag,
    s1.tag s1.right.label s1.right2.label, s1.tag s1.left.label s1.left2.label,
    s0.word s0.lefts, s0.tag s0.rights, s1.word s1.rights, s1.tag s1.lefts,
    s0.tag s0.before.tag s1.tag, s0.tag s1.after.tag s1.tag
"""
MOVE_TYPE_COUNT = 4
HASH_MULTIPLIER = 0x2545F4914F6CDD1D


class HashedFeatures(nn.Embedding):
    """Hashes each of `templates` to one of `rows` weight vectors of `size`, and sums them."""

    columns: Tensor

    def __init__(self, templates: str, rows: int, size: int) -> None:
        super().__init__(rows, size)
        parts = [[*map(FEATURE_NAMES.index, each.split())] for each in templates.split(",")]
        columns = torch.tensor([(each * 3)[:3] for each in parts])
        self.register_buffer("columns", columns, persistent=False)

    def reset_parameters(self) -> None:
        """Set all weights to zero."""
        nn.init.zeros_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        """Map feature values [states, features] to scores [states, size]."""
        code = torch.arange(1, 1 + len(self.columns), device=input.device) << 32
        for columns in self.columns.T:
            code = (code + input.index_select(1, columns)) * HASH_MULTIPLIER
        rows = (code >> 32) % self.num_embeddings
        return embedding_bag(rows, self.weight, mode="sum", sparse=input.is_cpu)


class LinearParser(TransitionModel):
    """scores = Σ W[feature],  over indicators such as "s0.word is 'from' and s1.tag is NOUN"."""

    epochs = 6
    fewest_steps = 300
    start_settings = ("use_tags",)

    def __init__(
        self, lexicon: Lexicon, relations: Relations, *, rows: Count | None = None, **shared: Any
    ) -> None:
        super().__init__(lexicon, relations, **shared)
        assert rows, "complete() sets it"
        self.unlabelled = HashedFeatures(UNLABELLED, rows, MOVE_TYPE_COUNT)
        self.labelled = HashedFeatures(LABELLED, -(-rows // 16), self.moves)

    @classmethod
    def complete(cls, arguments: dict[str, Any], lexicon: Lexicon, labels: Any) -> dict[str, Any]:
        default = min(1 << 21, 16 << sum(lexicon.words.counts).bit_length())
        return arguments | {"rows": arguments["rows"] or default}

    def forward(self, words: Words) -> Classifier:
        ids = pad(words.ids, (0, 1), value=-1)

        def classify(features: Tensor) -> Tensor:  # [states, features] to [states, moves]
            features = torch.cat([ids[features[:, :WORD_SLOTS]], features[:, WORD_SLOTS:]], 1)
            by_type = self.unlabelled(features)
            arcs = by_type[:, FIRST_ARC:].repeat(1, (self.moves - FIRST_ARC) // 2)
            return self.labelled(features) + torch.cat([by_type[:, :FIRST_ARC], arcs], 1)

        return classify
