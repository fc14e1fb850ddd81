"""The language modeling task: the base that n-gram models share, and the neural task."""

import math
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpexp.data.sentences import Indices
from nlpexp.errors import SettingsError
from nlpexp.nn.padding import Buckets
from nlpexp.protocols import Carried, Loss, MediaLogger, Metrics, MonitoredMetric
from nlpexp.tasks.base import AutogradTask, TextTask
from nlpexp.tasks.context import (
    LABEL_SETTINGS,
    OPTIONAL_SETTINGS,
    SPLIT_SETTINGS,
    TRANSFORMER_SETTINGS,
    TaskContext,
)
from nlpexp.tasks.language_model.data import (
    Batch,
    Batches,
    build_spans,
    compute_even_edges,
    find_line_edges,
)
from nlpexp.tasks.language_model.metrics import compute_perplexity
from nlpexp.tasks.language_model.model import LanguageModel, NeuralPredictor, Workload
from nlpexp.tasks.language_model.predictor import LanguageModelPredictor
from nlpexp.tasks.saved_model import SavedModel
from nlpexp.tasks.word_vectors.predictor import WordVectors, log_coverage


class NextTokenTask(TextTask):
    """Evaluates any language model through its predictor."""

    monitor = MonitoredMetric("perplexity", higher_is_better=False)
    probe_share = 0.03
    commands: tuple[str, ...] = ("generate {run}", "evaluate {run} FILE")

    predictor: LanguageModelPredictor[Any]

    def get_reading_settings(self) -> dict[str, Any]:
        """Return the settings of `dataset.` that the saved model needs besides its tokenizer."""
        return self.context.dataset.model_dump(include={"context", "column"}, exclude_none=True)

    def evaluate(self, split: str, share: float = 1.0) -> Metrics:
        """Return the metrics of the first `share` of `split`."""
        self.model.eval()
        metrics = self.predictor.evaluate_ids(self.splits[split], share)
        if share < 1:
            return metrics
        total_loss = metrics["loss"] * metrics["tokens"]
        return metrics | self.predictor.compute_character_metrics(
            total_loss, self.statistics[split]
        )

    def training_metrics(self, mean_loss: float) -> Metrics:
        """Return the perplexity of `mean_loss`, and for characters also their bits."""
        bits = {"bits_per_character": mean_loss / math.log(2)}
        return compute_perplexity(mean_loss) | (bits if self.tokenizer.name == "chars" else {})

    def report(self, logger: MediaLogger) -> None:
        """Log a generated sample."""
        logger.log_text("sample", self.sample())

    def sample(self) -> str:
        """Return generated text; only a few tokens in a sweep, whose jobs should start quickly."""
        self.model.eval()
        count = 8 if self.context.is_one_of_many else 50
        return self.predictor.generate(
            tokens=count, temperature=0.7, seed=self.context.seed
        ).strip()


class LanguageModelTask(NextTokenTask, AutogradTask):
    """Trains a `LanguageModel` by truncated backpropagation through time."""

    keeps_best = True

    model: LanguageModel

    def __init__(self, context: TaskContext) -> None:
        if context.batch_size is None:
            raise SettingsError("trainer.batch_size=null is not valid for a language model.")
        super().__init__(context)
        if context.vectors is not None and self.tokenizer.name == "chars":
            raise SettingsError(
                "embeddings.source gives vectors of words, and this model reads characters. "
                "Leave it out, or set dataset.tokenizer=words (or chinese)."
            )

        tokens = len(self.splits["train"])
        context = self.choose_context(lambda each: tokens / ((each.batch_size or 1) * each.bptt))
        assert context.init and context.optimizer and context.batch_size
        self.batch_size = context.batch_size
        workload = Workload(
            tokens,
            reads_characters=self.tokenizer.name == "chars",
            max_seconds=context.max_seconds,
            on_cpu=not self.uses_cuda_defaults,
            vector_size=None if context.vectors is None else context.vectors.dim,
            freezes_embeddings=context.embeddings.freeze,
        )
        self.build(
            context.model_class.complete(context.arguments, workload), **self.get_reading_settings()
        )
        if context.vectors is not None:
            self.model.load_pretrained_embeddings(self._build_embedding_table(context.vectors))
        if context.embeddings.freeze:
            self.model.embedding.requires_grad_(False)
        self.model.to(context.device)

        self.predictor = NeuralPredictor(
            self.model, self.vocabulary, self.tokenizer, context.dataset.context
        )
        self.default_epochs = compute_default_epochs(workload)
        self.create_learner(len(self.batches(0)))

    def _build_embedding_table(self, vectors: WordVectors) -> Tensor:
        """Return [vocabulary, dim]. Tokens without a vector get a random one of the same scale."""
        rows, is_word = (
            list(map(vectors.find_row, self.vocabulary.tokens)),
            self.vocabulary.is_word(),
        )
        is_found = np.array([row is not None for row in rows])
        log_coverage(is_found[is_word], np.array(self.vocabulary.counts)[is_word])
        found = torch.from_numpy(vectors.table[[row for row in rows if row is not None]])
        table = torch.randn(len(rows), vectors.dim) * found.std(correction=0)
        table[is_found] = found
        return table

    def load_parent_model(self, parent: SavedModel, *inputs: Any, **changes: Any) -> Any:
        """Restore `parent`. If only it is tied, both of this model's tables start from its one."""
        is_tied = self.description.arguments.get("tied", True)
        if is_tied or not parent.description.arguments.get("tied"):
            return super().load_parent_model(parent, *inputs, **changes)
        model = super().load_parent_model(parent, *inputs, **changes, tied=True)
        model.softmax.table = deepcopy(model.softmax.table)
        return model

    def get_device_choices(self) -> dict[str, Any]:
        """Return the training softmax that `softmax=auto` selected for the device."""
        is_automatic = self.description.arguments.get("softmax") == "auto"
        return {"softmax": self.model.softmax.training_kind} if is_automatic else {}

    @staticmethod
    def get_applicable_settings(model_class: type[Any]) -> set[str]:
        """Return the optional settings that apply to this task."""
        return OPTIONAL_SETTINGS - {
            "evaluation",
            *LABEL_SETTINGS,
            *SPLIT_SETTINGS,
            *TRANSFORMER_SETTINGS,
        }

    def batches(self, epoch: int) -> Batches:
        """Return the training batches of `epoch`, which depend only on it and the seed."""
        ids, eos, context = self.splits["train"], self.vocabulary.eos, self.context
        generator = np.random.default_rng([context.seed, epoch])
        if context.dataset.context == "line":
            edges = find_line_edges(ids, eos)
        else:
            # Fewer rows for a tiny text, or none would be longer than a few tokens.
            row_count = min(self.batch_size, math.ceil(len(ids) / context.bptt))
            # A small offset moves the window boundaries. A large one would repeat some passages
            # much sooner than an epoch later, and overfitting them costs several points.
            edges = compute_even_edges(len(ids), row_count) + generator.integers(context.bptt)
        return Batches(
            ids, eos, build_spans(edges), self.batch_size, context.bptt, generator, epoch
        )

    def collate(self, batch: Batch, buckets: Buckets | None) -> tuple[Indices, Indices]:
        """Return the inputs and targets [time, rows], padded if there are `buckets`."""
        self.model.set_training_progress(batch.epochs)
        if buckets and self.context.dataset.context == "line":  # a stream has few shapes already
            return batch.pad_to_bucket(buckets, self.context.bptt)
        return batch.inputs, batch.targets

    def loss(self, inputs: tuple[Tensor, Tensor], state: Carried) -> Loss:
        """Return the model's loss on the arrays of `collate`, starting from `state`."""
        return self.model.loss(*inputs, state)


def compute_default_epochs(workload: Workload) -> int:
    """Return 3, or more for a small text, which needs the steps, and fewer for a large one."""
    tokens, target_tokens = workload.tokens, 1.2e6 if workload.on_cpu else 12e6
    epochs = max(min(3, math.ceil(10e6 / tokens)), min(20, round(target_tokens / tokens)))
    # Character n-grams are a strong baseline, which takes more epochs to beat.
    return max(epochs, min(8, round(4e6 / tokens))) if workload.reads_characters else epochs
