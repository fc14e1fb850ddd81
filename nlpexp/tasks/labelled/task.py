"""The base class of the tasks on labelled sentences."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic

import numpy as np
import torch
from torch import Tensor

from nlpexp.data.sentences import Indices
from nlpexp.errors import SettingsError
from nlpexp.nn.layout import BatchShape
from nlpexp.nn.padding import Bucket, Buckets
from nlpexp.nn.utils import copy_weights, get_named_weights
from nlpexp.protocols import Carried, Loss, Metrics, State
from nlpexp.tasks.base import AutogradTask
from nlpexp.tasks.context import (
    LABEL_SETTINGS,
    OPTIONAL_SETTINGS,
    TRANSFORMER_SETTINGS,
    TaskContext,
)
from nlpexp.tasks.labelled.batches import IndexBatch, make_training_batches
from nlpexp.tasks.labelled.data import LABELS, E, InitialState, L, load_inherited, prepare_data
from nlpexp.tasks.labelled.embedding import FormTables, WordEmbedding, WordInputs, Words
from nlpexp.tasks.labelled.model import WordModel
from nlpexp.tasks.labelled.predictor import LabelledPredictor, M
from nlpexp.tasks.saved_model import SavedModel
from nlpexp.tasks.saved_network import save_network
from nlpexp.tasks.transformer.embedder import (
    MAX_TRAINING_WORDS,
    TransformerEmbedder,
    attach_encoder,
)
from nlpexp.tasks.word_vectors.predictor import log_coverage
from nlpexp.utils.files import write_json
from nlpexp.utils.formatting import escape_control_characters

SAMPLE_COUNT = 3  # of the validation data, shown with their predictions
MAX_EPOCHS = 100  # of a run without a limit
MIN_FINE_TUNING_STEPS, MAX_FINE_TUNING_EPOCHS = 300, 20
GPU_EPOCH_SCALE = 1.4  # its larger batches need more epochs for the same score


class LabelledTask(AutogradTask, ABC, Generic[M, L, E]):
    """A task on labelled sentences. Subclasses define `prepare`, `collate` and `show`."""

    model: M
    predictor_class: type[LabelledPredictor[M, L, E]]
    splits: dict[str, E]

    def __init__(self, context: TaskContext) -> None:
        if context.batch_size is None:
            raise SettingsError("trainer.batch_size=null is not valid for this model.")
        self.context = context
        kind, parent = self.predictor_class.kind, self.parent()
        start = InitialState(
            load_inherited(kind, parent), context.vectors, context.resumed, context.parent_hashes
        )
        prepared = prepare_data(
            kind, context.dataset, context.data_dir, start, context.is_one_of_many
        )
        self.mixture = None
        if context.add_model_labelled:
            prepared, self.mixture = context.add_model_labelled(context, kind, prepared, start)
        self.splits, lexicon, labels, self.encoded, facts, *_ = prepared
        self.overlap, self.training_hashes = prepared.overlap, prepared.training_hashes
        self.record_data(facts)
        lexicon, encoder_weights = attach_encoder(lexicon, context)
        self.train = self.splits["train"]
        context = self.choose_context(lambda each: len(self.train) / (each.batch_size or 1))
        assert context.batch_size

        reading = context.dataset.model_dump(include={*kind.reading_settings})
        arguments = context.model_class.complete(context.arguments, lexicon, labels)
        self.inherited = start.inherited
        self.build_model(arguments, lexicon.tokenizer.settings | reading, lexicon, labels)
        self.model.to(context.device)
        self.fine_tuned = self._configure_embedder(encoder_weights)
        lexicon = self.model.bind_lexicon(lexicon)
        self.encoded = replace(self.encoded, collate_text=lexicon.collate_text)
        self.predictor = self.predictor_class(self.model, lexicon, labels, reading)
        if context.dataset.split_version > 1 and not context.resumed:
            for split in sorted(self.splits.keys() - {"train", "valid" * facts["held_out"]}):
                self.predictor.check_labels(self.splits[split], f"dataset.{split}")

        if context.vectors is not None:
            log_coverage(abs(self.encoded.vectors).sum(1) > 0, np.bincount(self.train.words.ids))
        self.lengths, self.sizes = self.prepare()
        epoch_size = self.mixture.epoch_size if self.mixture else len(self.sizes)
        self.steps_per_epoch = math.ceil(epoch_size / context.batch_size)
        self.default_epochs = self._choose_epoch_count()
        self.create_learner(self.steps_per_epoch)
        self._has_saved_words = False

    def _configure_embedder(self, weights: dict[str, Tensor]) -> TransformerEmbedder | None:
        """Apply `embeddings.`, and an encoder's `weights`. Return one that is fine-tuned."""
        embedder, settings = getattr(self.model, "embedding", None), self.context.embeddings
        if isinstance(embedder, WordEmbedding):
            embedder.words.requires_grad_(not settings.freeze)
        if not isinstance(embedder, TransformerEmbedder):
            return None
        if weights:
            embedder.encoder.load_state_dict(weights)
        assert self.context.optimizer
        embedder.set_learning_rates(settings, self.context.optimizer)
        if settings.freeze:
            if self.context.resumed_weights:
                copy_weights(get_named_weights(self.model), self.context.resumed_weights)
            embedder.cache_features({split: each.words for split, each in self.splits.items()})
        return None if settings.freeze else embedder

    def _choose_epoch_count(self) -> int:
        epochs, min_steps, max_epochs = self.model.epochs, self.model.fewest_steps, MAX_EPOCHS
        if self.fine_tuned:
            epochs, min_steps = self.model.fine_tuning_epochs, MIN_FINE_TUNING_STEPS
            max_epochs = MAX_FINE_TUNING_EPOCHS
        scale = GPU_EPOCH_SCALE if self.uses_cuda_defaults else 1
        scale *= self.mixture.epoch_scale if self.mixture else 1
        return max(
            round(scale * epochs), min(max_epochs, math.ceil(min_steps / self.steps_per_epoch))
        )

    def get_parent_inputs(self, parent: SavedModel) -> tuple[Any, ...]:
        """Return the lexicon and the labels of `parent`. New words and labels add rows."""
        assert self.inherited
        return self.inherited

    @abstractmethod
    def prepare(self) -> tuple[Indices, Indices]:
        """Encode the targets of `self.train`. Return each example's token and prediction counts."""

    def select_bucket(self, batch: IndexBatch, buckets: Buckets | None) -> Bucket | None:
        """Return the padding bucket of `batch`, if there are `buckets`. Mixed lengths share one."""
        max_length = 1 if batch.lengths is None else int(batch.lengths.max())
        return buckets.select_bucket(max_length) if buckets else None

    def collate_words(
        self,
        positions: Indices,
        edges: Indices,
        bucket: Bucket | None,
        pairs: Indices | None = None,
    ) -> WordInputs:
        """Return the inputs for the training tokens at `positions`, split at `edges`."""
        shape = BatchShape.from_offsets(edges, bucket)
        return WordInputs.collate(self.encoded, positions, shape, bucket, pairs)

    @cached_property
    def tables(self) -> FormTables:
        """The features of every training form, on the device."""
        return FormTables.from_encoded(self.encoded, self.device)

    def loss(self, inputs: tuple[Any, Any], state: Carried) -> Loss:
        """Return the model's loss on the words and targets from `collate`."""
        words, targets = inputs
        return self.model.loss(Words.gather(self.tables, words), targets)

    @abstractmethod
    def format_predictions(self, examples: E) -> list[str]:
        """Return each of `examples` with the model's prediction, as readable text."""

    @classmethod
    def get_applicable_settings(cls, model_class: type[Any]) -> set[str]:
        """Return the `OPTIONAL_SETTINGS` that apply to `model_class`."""
        used = {f"dataset.{name}" for name in cls.predictor_class.kind.reading_settings}
        unused = LABEL_SETTINGS - used
        unused |= (
            set() if issubclass(model_class, WordModel) else {"embeddings", *TRANSFORMER_SETTINGS}
        )
        return OPTIONAL_SETTINGS - {"evaluation", "trainer.bptt", "dataset.context", *unused}

    def batches(self, epoch: int) -> Sequence[IndexBatch]:
        """Return the batches of `epoch`, which depend only on it and the seed."""
        random = np.random.default_rng([self.context.seed, epoch])
        if self.mixture:
            return self.mixture.make_batches(self._make_batches, random)
        return self._make_batches(np.arange(len(self.sizes)), random)

    def _make_batches(self, rows: Indices, random: np.random.Generator) -> list[IndexBatch]:
        # Sorting by length only biases the batches of an encoder that packs its sentences.
        is_sorted = not self.fine_tuned.packs if self.fine_tuned else self.model.pads
        lengths = self.lengths[rows] if is_sorted else None
        batches = make_training_batches(lengths, self.sizes[rows], self.steps_per_epoch, random)
        batches = [batch._replace(rows=rows[batch.rows]) for batch in batches]
        if not self.fine_tuned:
            return batches
        return [
            batch._replace(lengths=self.lengths[batch.rows], max_tokens=MAX_TRAINING_WORDS)
            for batch in batches
        ]

    def evaluate(self, split: str, share: float = 1.0) -> Metrics:
        """Return the metrics of about `share` of `split`."""
        self.model.eval()
        examples = self.splits[split]
        if share < 1:
            examples = examples.take(np.arange(0, len(examples), round(1 / share)))
        return self.predictor.score(examples).metrics

    def sample(self) -> str:
        """Return a few validation examples with their predictions."""
        self.model.eval()
        return escape_control_characters(
            "\n".join(self.format_predictions(self.splits["valid"].take(self.select_sample_rows())))
        )

    def select_sample_rows(self) -> Indices:
        """Return the indices of the validation examples for `sample`."""
        count = len(self.splits["valid"])
        return np.arange(0, count, math.ceil(count / SAMPLE_COUNT))

    def export(self, directory: Path) -> None:
        """Write the saved model into `directory`."""
        if not self._has_saved_words:  # they never change, and pretrained vectors are large
            self.predictor.lexicon.save(directory)
            write_json(directory / LABELS, self.predictor.labels.model_dump())
            self._has_saved_words = True
        save_network(directory, self.model, self.description, self.user_classes)

    def state_dict(self) -> State:
        """Return the hashes of the data, the lexicon and the labels."""
        lexicon = self.predictor.lexicon
        return {
            "data": self.data_facts,
            "lexicon": lexicon.to_dict(),
            "vectors": lexicon.vectors and torch.from_numpy(lexicon.vectors.table),
            "labels": self.predictor.labels.model_dump(),
        }
