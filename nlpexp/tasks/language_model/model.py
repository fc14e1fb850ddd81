"""The base class of neural language models, and the scorer and predictor that run one."""

from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from nlpexp.data.vocabulary import Ids, Vocabulary
from nlpexp.errors import SettingsError
from nlpexp.nn.softmax import WordSoftmax
from nlpexp.nn.utils import copy_array_to_device
from nlpexp.protocols import Carried, Loss, log_scalar
from nlpexp.tasks.language_model.data import PADDING, Batches, Spans
from nlpexp.tasks.language_model.metrics import SCORING_BATCH_SIZE, Floats, TokenScores
from nlpexp.tasks.language_model.predictor import LanguageModelPredictor
from nlpexp.tasks.saved_model import NetworkFactory, SavedModel
from nlpexp.training.sharding import check_cancelled

__all__ = ["Carried", "LanguageModel", "Loss", "NeuralPredictor", "Vocabulary", "Workload"]

SCORING_WINDOW_SIZE = 64  # time steps in a batch


class Workload(NamedTuple):
    """The properties of a run from which `LanguageModel.complete` may choose a model's size."""

    tokens: int  # in the training split
    reads_characters: bool
    max_seconds: float | None
    on_cpu: bool  # or on a GPU with too little text for its defaults
    vector_size: int | None  # of `embeddings.source`
    freezes_embeddings: bool


class LanguageModel(nn.Module):
    """Subclasses take the vocabulary, then their settings as annotated keyword-only parameters."""

    log = staticmethod(log_scalar)
    max_threads: ClassVar[int] = 8  # the default limit on a CPU

    embedding: nn.Embedding
    softmax: WordSoftmax

    def forward(self, tokens: Tensor, state: Carried) -> tuple[Tensor, Carried]:
        """Map `tokens` [time, rows] to the softmax's input [time, rows, dim] and the next state.

        `state` is empty at the start of a text.
        """
        raise NotImplementedError

    def loss(self, tokens: Tensor, targets: Tensor, state: Carried) -> Loss:
        """Return the summed cross-entropy of `targets` [time, rows], in which -1 is padding."""
        features, state = self(tokens, state)
        return Loss(self.softmax.loss(features, targets), state)

    @classmethod
    def complete(cls, arguments: dict[str, Any], workload: Workload) -> dict[str, Any]:
        """Return the constructor's `arguments`, with values for those that the user left null."""
        return arguments

    def load_pretrained_embeddings(self, table: Tensor) -> None:
        """Copy `table` [vocabulary, dim] into the input embeddings."""
        if table.shape != self.embedding.weight.shape:
            raise SettingsError(
                f"The vectors of embeddings.source have {table.shape[1]} dimensions. "
                f"Set model.dim={table.shape[1]}."
            )
        self.embedding.weight.data.copy_(table)

    def set_training_progress(self, epochs: float) -> None:
        """Receive the fractional number of completed `epochs`, before each training step."""

    @property
    def device(self) -> torch.device:
        """The device of the model's weights."""
        return self.softmax.bias.device


class NeuralScorer(NamedTuple):
    """The `Scorer` of a `LanguageModel`."""

    model: LanguageModel
    eos: int

    @torch.no_grad()
    def score(
        self, ids: Ids, spans: Spans, with_accuracy: bool, features_out: Tensor | None = None
    ) -> TokenScores:
        """Score `spans`, and fill any `features_out` [tokens, dim] with the softmax's input."""
        scores, device = TokenScores.allocate(spans.end), self.model.device
        state: Carried = ()
        results = []  # copied to the host at the end, so that no batch waits for the device
        for batch in Batches(ids, self.eos, spans, SCORING_BATCH_SIZE, SCORING_WINDOW_SIZE):
            check_cancelled()
            indices = np.flatnonzero(batch.targets != PADDING)
            positions, targets = batch.positions.ravel()[indices], batch.targets.ravel()[indices]
            inputs = copy_array_to_device(batch.inputs, device)
            features, state = self.model(inputs, state if batch.continues else ())
            features = features.flatten(0, 1).index_select(0, copy_array_to_device(indices, device))
            results.append(
                (
                    positions,
                    self.model.softmax.score(features, copy_array_to_device(targets, device)),
                )
            )
            if features_out is not None:
                features_out[torch.from_numpy(positions)] = features
        for positions, values in results:
            for column, value in zip(scores, values, strict=True):
                column[positions] = value.cpu().numpy()
        return scores

    @torch.no_grad()
    def advance(self, ids: list[int], state: Carried) -> tuple[Floats, Carried]:
        """Read `ids` after `state`. Return the next token's logits [vocabulary] and the state."""
        for window in torch.tensor(ids, dtype=torch.long).split(8 * SCORING_WINDOW_SIZE):
            features, state = self.model(window[:, None].to(self.model.device), state)
        return self.model.softmax.logits(features[-1])[0].cpu().double().numpy(), state


class NeuralPredictor(LanguageModelPredictor[LanguageModel]):
    """A trained neural language model, as `nlpexp.load` returns it."""

    @classmethod
    def load(cls, saved: SavedModel, network: NetworkFactory) -> Self:
        """Return the predictor of `saved`. `network` restores the module from its vocabulary."""
        vocabulary = saved.vocabulary()
        return cls.from_saved(network(vocabulary), vocabulary, saved)

    @property
    def scorer(self) -> NeuralScorer:
        """The `Scorer` of the network."""
        return NeuralScorer(self.model, self.vocabulary.eos)
