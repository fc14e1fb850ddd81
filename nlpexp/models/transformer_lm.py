"""A small causal transformer (Vaswani et al. 2017) with ALiBi attention biases."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention

from nlpexp.errors import SettingsError
from nlpexp.models.neural_lm import NeuralLM
from nlpexp.settings import Count
from nlpexp.tasks.language_model.model import Carried, Vocabulary, Workload


class TransformerLM(NeuralLM):
    """Pre-norm blocks, each of which attends to the last `window` tokens."""

    start_settings = ("unigram_bias", "heads")
    default_shape = (0.5, 0.5)
    slopes: Tensor

    def __init__(
        self, vocabulary: Vocabulary, *, layers: Count, heads: Count, window: Count, **shared: Any
    ) -> None:
        super().__init__(vocabulary, **shared)
        dim, hidden = self.dim, self.hidden
        if hidden % heads:
            raise SettingsError(
                f"model.hidden={hidden} should be divisible by model.heads={heads}."
            )
        self.project_input = nn.Identity() if hidden == dim else nn.Linear(dim, hidden, bias=False)
        self.blocks = nn.ModuleList(Block(hidden, heads, self.dropout) for _ in range(layers))
        # Without it, the tied softmax would find each input word in the residual, and predict it.
        self.project = nn.Linear(hidden, dim, bias=False)
        self.register_buffer("slopes", torch.logspace(0, -5, heads, base=2), persistent=False)
        self.window = window

    def forward(self, tokens: Tensor, state: Carried) -> tuple[Tensor, Carried]:
        """Map `tokens` [time, rows] to features. The state is each layer's key-value cache."""
        x = self.dropout(self.embed(tokens)).transpose(0, 1)  # [rows, time, dim]
        x = self.project_input(x).to(x.dtype)  # [rows, time, hidden]
        bias = self.fading(x, past=state[0].shape[3] if state else 0)
        next_state = []
        for block, memory in zip(self.blocks, state or [None] * len(self.blocks), strict=True):
            x, memory = block(x, memory, bias)
            next_state.append(memory[:, :, :, -self.window :])
        return self.features(x.transpose(0, 1)), tuple(next_state)

    @classmethod
    def complete(cls, arguments: dict[str, Any], workload: Workload) -> dict[str, Any]:
        """Unless the user set `hidden`, round it up to a multiple of `heads`."""
        completed = super().complete(arguments, workload)
        if not arguments["hidden"]:
            completed["hidden"] += -completed["hidden"] % arguments["heads"]
        return completed

    def fading(self, x: Tensor, past: int) -> Tensor:
        """Return the attention bias -slope × distance, [heads, time, past + time]."""
        times = torch.arange(past + x.shape[1], device=x.device)
        distances = times[past:, None] - times
        slopes = self.slopes[:, None, None]
        return (-slopes * distances).where((distances >= 0) & (distances < self.window), -torch.inf)


class Block(nn.Module):
    """x += Attention(norm(x)), then x += MLP(norm(x))."""

    def __init__(self, dim: int, heads: int, dropout: nn.Module) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim))
        self.attention_out = nn.Linear(dim, dim)
        self.mlp_in = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 4 * dim))
        self.mlp_out = nn.Linear(4 * dim, dim)
        self.heads, self.dropout = heads, dropout

    def forward(self, x: Tensor, memory: Tensor | None, bias: Tensor) -> tuple[Tensor, Tensor]:
        """Map `x` [rows, time, dim] to the same shape, and extend the key-value `memory`."""
        qkv = self.attention_in(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Keys and values: [2, rows, heads, past + time, dim / heads]
        memory = qkv[1:] if memory is None else torch.cat([memory.to(qkv), qkv[1:]], 3)
        # softmax(q kᵀ / √d + bias) v: [rows, heads, time, dim / heads]
        attended = scaled_dot_product_attention(qkv[0], memory[0], memory[1], bias[None])
        x = x + self.dropout(self.attention_out(attended.transpose(1, 2).flatten(2)))
        return x + self.dropout(self.mlp_out(gelu(self.mlp_in(x)))), memory
