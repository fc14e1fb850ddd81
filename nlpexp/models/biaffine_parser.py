"""A BiLSTM with biaffine arc and label scorers (Dozat and Manning 2017)."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, pad

from nlpexp.nn import Bidirectional, CellName, Dense, Layout
from nlpexp.settings import Count, Natural, Probability
from nlpexp.tasks.labelled.model import Lexicon, WordModel, Words
from nlpexp.tasks.parsing.model import GraphModel, Relations, Scores

TAG_DIM = 96
MAX_DISTANCE = 15  # in words; longer arcs are clipped to it


class BiaffineParser(GraphModel, WordModel):
    """arc(d ← h)    = (U dependent_d + u)ᵀ head_h + (V dependent_d)[h - d]
    labels(d ← h) = W [dependent_d ∘ head_h; dependent_d; head_h] + b,  with separate projections
    """

    epochs = 15
    max_threads = 8
    fewest_steps = 1500
    tokens_at_a_time = 2048
    start_settings = ("use_tags",)
    unused_with = (("layers", 0, ("cell", "hidden")),)
    by_size: ClassVar = {
        "layers": (2, 3),
        "dropout": (0.4, 0.2),
        "word_dropout": (0.3, 0.15),
        "rare_word_dropout": (5.0, 1.0),
    }

    def __init__(
        self,
        lexicon: Lexicon,
        relations: Relations,
        *,
        cell: CellName = "lstm",
        hidden: Count = 128,
        layers: Natural | None = None,
        arc_dim: Count = 192,
        label_dim: Count = 128,
        tag_dropout: Probability = 0.05,
        **shared: Any,
    ) -> None:
        super().__init__(lexicon, relations, **shared)
        assert layers is not None, "complete() sets it"
        self.tags = nn.Embedding(1 + len(relations.tags), TAG_DIM) if self.use_tags else None
        if self.tags:
            nn.init.normal_(self.tags.weight, std=0.5)
        self.tag_dropout = tag_dropout
        size = self.embedding.size + TAG_DIM * self.use_tags
        self.encoder = Bidirectional(cell, size, hidden, layers, self.dropout.p)
        self.sizes = [arc_dim, label_dim, arc_dim, label_dim]  # as a dependent, and as a head
        self.roles = Dense(self.encoder.size + size * bool(layers), sum(self.sizes))
        self.root = nn.Parameter(0.1 * torch.randn(arc_dim + label_dim))
        self.arc = Dense(arc_dim, arc_dim)
        self.distance = Dense(arc_dim, 2 * MAX_DISTANCE + 2)
        self.label = Dense(3 * label_dim, len(relations.names))

    def forward(self, words: Words, tags: Tensor) -> Scores:
        x = self.embed(words)  # [tokens, size]
        if self.tags:
            if self.training:
                tags = tags * (torch.rand(tags.shape, device=tags.device) >= self.tag_dropout)
            x = torch.cat([x, self.dropout(self.tags(tags.clamp(min=0)))], 1)
        if self.encoder.layers:
            x = torch.cat([self.dropout(self.encoder(x, words.layout)), x], 1)
        roles = self.dropout(leaky_relu(self.roles(x), 0.1))
        dependent, label_dependent, head, label_head = roles.split(self.sizes, 1)
        root, label_root = self.root.split(self.sizes[2:])
        label_head = torch.cat([label_head, label_root[None]])  # [tokens + 1, label_dim]

        def score_labels(dependents: Tensor, heads: Tensor) -> Tensor:
            d, h = label_dependent.index_select(0, dependents), label_head.index_select(0, heads)
            return self.label(torch.cat([d * h, d, h], 1))  # [arcs, labels]

        return Scores(self.arcs(dependent.contiguous(), head, root, words.layout), score_labels)

    def arcs(self, dependent: Tensor, head: Tensor, root: Tensor, layout: Layout) -> Tensor:
        """Return the arc scores [tokens, 1 + time], from projections [tokens, arc_dim]."""
        query = self.arc(dependent) / len(root) ** 0.5
        roots = root.expand(1, len(layout), -1)
        heads = torch.cat([roots, layout.pad(head)])  # [1 + time, rows, d]
        with torch.autocast(head.device.type, enabled=False):
            pairs = layout.pad(query).transpose(0, 1) @ heads.permute(1, 2, 0)
        positions = torch.arange(len(heads) - 1, device=head.device)
        offsets = (positions - layout.positions[:, None]).clamp(-MAX_DISTANCE, MAX_DISTANCE)
        distances = self.distance(dependent).gather(1, pad(offsets + MAX_DISTANCE + 1, (1, 0)))
        return layout.unpad(pairs.transpose(0, 1)) + distances
