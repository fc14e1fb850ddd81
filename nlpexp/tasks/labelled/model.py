"""The base classes of models of labelled sentences."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from nlpexp.data.labels import Labels
from nlpexp.errors import SettingsError
from nlpexp.nn.layers import Dropout
from nlpexp.nn.utils import copy_leading_blocks
from nlpexp.protocols import Loss, log_scalar
from nlpexp.settings import Count, Natural, NonNegative, Probability
from nlpexp.tasks.labelled.embedding import Embedder, WordEmbedding, Words, create_embedder
from nlpexp.tasks.labelled.lexicon import Lexicon
from nlpexp.tasks.transformer.embedder import TransformerEmbedder

__all__ = ["LabelledModel", "Labels", "Lexicon", "WordModel", "Words"]

LARGE_DATA_TOKENS = 60_000
GPU_PREDICTION_TOKENS = 1 << 15


class LabelledModel(nn.Module):
    """Subclasses take the lexicon and the labels, then their settings as keyword parameters."""

    log = staticmethod(log_scalar)
    epochs: ClassVar[int] = 10  # of a run without a limit
    fine_tuning_epochs: ClassVar[int] = 4  # in their place, with a pretrained Transformer
    fewest_steps: ClassVar[int] = 500  # small data gets more epochs, up to this many steps
    max_threads: ClassVar[int] = 4  # by default, on a CPU
    pads: ClassVar[bool] = True  # so a batch should hold sentences of similar length
    tokens_at_a_time: int = 4096  # in prediction
    # The default of each setting that is null: on small data, and on large.
    by_size: ClassVar[dict[str, tuple[Any, Any]]] = {}

    def __init__(self, lexicon: Lexicon) -> None:
        super().__init__()

    @classmethod
    def complete(cls, arguments: dict[str, Any], lexicon: Lexicon, labels: Any) -> dict[str, Any]:
        """Return `arguments` with each null replaced by its default for the data's size."""
        is_large = sum(lexicon.words.counts) >= LARGE_DATA_TOKENS
        return arguments | {k: v[is_large] for k, v in cls.by_size.items() if arguments[k] is None}

    def loss(self, inputs: Any, targets: Any, /) -> Loss:
        """Return the loss summed over a batch. Targets that equal `IGNORE_INDEX` are padding."""
        raise NotImplementedError

    def grow_from(self, smaller: nn.Module) -> None:
        """Copy the weights of `smaller`, the same model over fewer words or labels."""
        copy_leading_blocks(self, smaller)

    def bind_lexicon(self, lexicon: Lexicon) -> Lexicon:
        """Return `lexicon` with the `collate` of the model's embedder, if that is contextual."""
        embedder: Any = getattr(self, "embedding", None)
        return (
            replace(lexicon, collate_text=embedder.collate_batch) if self.is_contextual else lexicon
        )

    @property
    def is_contextual(self) -> bool:
        """Whether its embedder computes a vector for each token, not each distinct word."""
        return getattr(getattr(self, "embedding", None), "is_contextual", False)

    @property
    def prediction_tokens(self) -> int:
        """The size of a batch in prediction. A GPU needs more tokens than a CPU to be busy."""
        tokens = LabelledModel.tokens_at_a_time if self.is_contextual else self.tokens_at_a_time
        return max(tokens, GPU_PREDICTION_TOKENS * (self.device.type == "cuda"))

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.parameters()).device


class WordModel(LabelledModel):
    """A model whose input layer, `self.embedding`, is an `Embedder`."""

    usual_dim: ClassVar[int] = 64
    by_size: ClassVar = {
        "dropout": (0.3, 0.3),
        "word_dropout": (0.2, 0.2),
        "rare_word_dropout": (1.0, 1.0),
    }

    def __init__(
        self,
        lexicon: Lexicon,
        *,
        dim: Count | None = None,
        spelling_dim: Natural = 64,
        character_dim: Natural = 0,
        dropout: Probability | None = None,
        word_dropout: Probability | None = None,
        rare_word_dropout: NonNegative | None = None,
        embedder: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(lexicon)
        assert dim and dropout is not None, "complete() chooses them"
        assert word_dropout is not None and rare_word_dropout is not None
        settings = dim, spelling_dim, character_dim, word_dropout, rare_word_dropout
        self.embedding: Embedder
        if lexicon.encoder:
            self.embedding = TransformerEmbedder(lexicon)
        elif embedder:
            self.embedding = create_embedder(lexicon, embedder)
        else:
            self.embedding = WordEmbedding(lexicon, *settings)
        self.dropout = Dropout(dropout)

    def embed(self, words: Words) -> Tensor:
        """Return a vector for each token, with dropout: [tokens, embedding.size]."""
        return self.dropout(self.embedding(words).index_select(0, words.tokens))

    @classmethod
    def complete(cls, arguments: dict[str, Any], lexicon: Lexicon, labels: Any) -> dict[str, Any]:
        """Return `arguments` with defaults, and the `dim` of any pretrained vectors."""
        size = lexicon.vector_size
        if size and arguments["dim"] not in (None, size):
            raise SettingsError(
                f"The pretrained vectors have {size} dimensions. Set model.dim={size}, or null."
            )
        dim = arguments["dim"] or size or cls.usual_dim
        return super().complete(arguments, lexicon, labels) | {"dim": dim}
