"""The base of the built-in neural language models: embeddings, softmax and default sizes.

xₜ = norm(E[wₜ]) and p(wₜ₊₁) = softmax(E norm(P hₜ) + c), with E tied (Press and Wolf 2017).
"""

import math
from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from nlpexp.data.vocabulary import Vocabulary
from nlpexp.nn.layers import EMBEDDING_INIT_STD, EmbeddingDropout, ScheduledDropout, SparseEmbedding
from nlpexp.nn.softmax import SoftmaxKind, WordSoftmax
from nlpexp.settings import Count, Probability
from nlpexp.tasks.language_model.model import LanguageModel, Workload

MAX_WIDTH = 1024


class NeuralLM(LanguageModel):
    """A subclass's `forward` computes hₜ between `embed` and `features`."""

    start_settings: tuple[str, ...] = ("unigram_bias",)  # cannot change with init_from
    unused_with = (("softmax", "exact", ("samples",)),)
    default_shape = (1.0, 1.0)  # dim and hidden, as multiples of the default width
    gpu_hidden_scale = 1.0  # a further factor on a GPU

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        dim: Count | None = None,
        hidden: Count | None = None,
        dropout: Probability | None = None,
        embedding_dropout: Probability = 0.0,
        tied: bool = True,
        layer_norm: bool = True,
        unigram_bias: bool = True,
        softmax: SoftmaxKind = "auto",
        samples: Annotated[int, Field(ge=2)] = 512,
    ) -> None:
        super().__init__()
        assert dim and hidden, "complete() chooses them"
        self.dim, self.hidden = dim, hidden
        norm = nn.LayerNorm if layer_norm else nn.Identity
        self.embedding = SparseEmbedding(len(vocabulary), dim)
        self.input_norm = norm(dim)
        self.project = nn.Identity() if hidden == dim else nn.Linear(hidden, dim, bias=False)
        self.output_norm = norm(dim)
        output_table = self.embedding if tied else SparseEmbedding(len(vocabulary), dim)
        self.softmax = WordSoftmax(output_table, vocabulary.counts, softmax, samples)
        if not unigram_bias:
            nn.init.zeros_(self.softmax.bias)

        self.dropout = ScheduledDropout(dropout or 0.0)
        self.embedding_dropout = EmbeddingDropout(embedding_dropout, len(vocabulary))
        self.dropout_is_fixed = dropout is not None

    def embed(self, tokens: Tensor) -> Tensor:
        """Map `tokens` [time, rows] to xₜ = norm(E[wₜ]), [time, rows, dim]."""
        return self.embedding_dropout(self.input_norm(self.embedding(tokens)), tokens)

    def features(self, h: Tensor) -> Tensor:
        """Map `h` [time, rows, hidden] to the softmax's input norm(P hₜ), [time, rows, dim]."""
        return self.dropout(self.output_norm(self.project(h).to(self.embedding.weight.dtype)))

    def set_training_progress(self, epochs: float) -> None:
        """Follow the dropout schedule, unless `dropout` was set."""
        if not self.dropout_is_fixed:
            self.dropout.p = compute_default_dropout(epochs)

    @classmethod
    def complete(cls, arguments: dict[str, Any], workload: Workload) -> dict[str, Any]:
        """Choose `dim` and `hidden` if they are null, and untie frozen embeddings."""
        dim, hidden = arguments["dim"], arguments["hidden"]
        default_dim, default_hidden = (
            32 * max(2, round(scale * compute_default_width(workload) / 32))
            for scale in cls.default_shape
        )
        if not workload.on_cpu and cls.gpu_hidden_scale > 1:  # sizes of cuDNN's fastest kernels
            widened = min(cls.gpu_hidden_scale * default_hidden, MAX_WIDTH)
            default_dim, default_hidden = (
                128 * max(1, round(n / 128)) for n in (default_dim, widened)
            )
        return arguments | {
            "dim": dim or workload.vector_size or hidden or default_dim,
            "hidden": hidden or dim or default_hidden,
            "tied": arguments["tied"] and not workload.freezes_embeddings,
        }

    def load_pretrained_embeddings(self, table: Tensor) -> None:
        """Copy `table` [vocabulary, dim], and rescale a tied softmax's input to match."""
        super().load_pretrained_embeddings(table)
        if self.softmax.table is self.embedding and isinstance(self.output_norm, nn.LayerNorm):
            self.output_norm.weight.data.fill_(
                EMBEDDING_INIT_STD / table.std()
            )  # keeps logits small


def compute_default_width(workload: Workload) -> float:
    """Return a layer width that grows with the training tokens and with the time limit."""
    root = workload.tokens**0.5
    if workload.reads_characters:
        width = min(root, 384)
    else:
        width = min(0.7 * root, max(256, 0.25 * root), 384)
    if workload.max_seconds is None:
        return width
    time_limited_width = (64 if workload.on_cpu else 192) * workload.max_seconds**0.3
    return min(max(width, 0.4 * root), time_limited_width, MAX_WIDTH)


def compute_default_dropout(epochs: float) -> float:
    """Return a rate that grows with `epochs`, since only repeated text can be overfitted."""
    return min(0.5, 0.12 * math.log2(max(1.0, epochs / 2.5)))
