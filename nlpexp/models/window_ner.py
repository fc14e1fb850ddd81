"""A feed-forward tagger over a window of word vectors (Collobert et al. 2011)."""

from itertools import pairwise
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import embedding_bag

from nlpexp.nn import ACTIVATIONS, ActivationName, Dense
from nlpexp.nn.utils import copy_leading_block
from nlpexp.settings import Count, Natural
from nlpexp.tasks.labelled.model import Lexicon, Words
from nlpexp.tasks.tagging.model import TaggerModel, TagSet

MAX_BATCH_SCORES = 1 << 24  # in prediction; a larger batch has fewer distinct words per token
CPU_BLOCK_TOKENS = 2048  # so that the hidden activations fit in the CPU cache


class WindowNer(TaggerModel):
    """h = f(W [x₋₂; x₋₁; x₀; x₁; x₂] + b),  scores = U h + c"""

    epochs = 10
    fewest_steps = 800
    pads = False
    start_settings = ("combine", "activation")
    unused_with = (("layers", 0, ("hidden", "activation")),)

    def __init__(
        self,
        lexicon: Lexicon,
        tags: TagSet,
        *,
        window: Annotated[int, Field(ge=0, le=10_000)] = 3,
        combine: Literal["concatenate", "average"] = "concatenate",
        hidden: Count = 128,
        layers: Natural = 1,
        activation: ActivationName = "relu",
        **shared: Any,
    ) -> None:
        super().__init__(lexicon, tags, **shared)
        self.window = window
        self.tokens_at_a_time = MAX_BATCH_SCORES // len(tags.tags)
        self.positions = 2 * window + 1 if combine == "concatenate" else 1
        sizes = [hidden] * layers + [len(tags.tags)]
        self.beyond = nn.Parameter(torch.zeros(1, self.embedding.size))  # outside the sentence
        self.first = Dense(self.embedding.size, self.positions * sizes[0], bias=False)
        self.bias = nn.Parameter(torch.zeros(sizes[0]))
        self.others = nn.ModuleList(Dense(*pair) for pair in pairwise(sizes))
        self.activation = ACTIVATIONS[activation].in_place

    def forward(self, words: Words) -> Tensor:
        x = self.dropout(torch.cat([self.embedding(words), self.beyond]))  # [forms + 1, size]
        windows = words.layout.windows(words.tokens.int(), self.window, outside=len(x) - 1)
        # W [x₋₂; ...; x₂] is Σ Wₖ xₖ, so each distinct word is projected once.
        projections = self.first(x).view(-1, len(self.bias))  # [forms × positions, hidden]
        blocks = windows.split(CPU_BLOCK_TOKENS) if windows.is_cpu else [windows]
        return torch.cat([self._score_windows(projections, block) for block in blocks])

    def _score_windows(self, projections: Tensor, windows: Tensor) -> Tensor:
        if self.positions == 1:
            h = embedding_bag(windows, projections, mode="mean")
        else:
            positions = torch.arange(self.positions, dtype=windows.dtype, device=windows.device)
            h = embedding_bag(windows * self.positions + positions, projections, mode="sum")
        h = h.add_(self.bias)
        for layer in self.others:
            h = layer(self.dropout(self.activation(h)))
        return h

    def grow_from(self, smaller: nn.Module) -> None:
        """Copy the weights of `smaller`. With no hidden layer, new tags add rows per position."""
        assert isinstance(smaller, WindowNer)
        super().grow_from(smaller)
        by_position = (m.first.weight.data.unflatten(0, (m.positions, -1)) for m in (self, smaller))
        self.first.weight.data.zero_()
        copy_leading_block(*by_position)
