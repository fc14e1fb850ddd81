"""The base class of trained taggers, parsers, classifiers and readers."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import torch

from nlpexp.data.formats.objects import Data
from nlpexp.data.formats.vectors import VectorTable
from nlpexp.data.labels import LabelSettings
from nlpexp.data.records import open_source
from nlpexp.data.sentences import Indices, Sentences
from nlpexp.data.sources import FileText
from nlpexp.errors import RunError, SettingsError
from nlpexp.protocols import Metrics
from nlpexp.settings import check_settings
from nlpexp.tasks.inputs import list_inputs
from nlpexp.tasks.labelled.batches import make_prediction_batches
from nlpexp.tasks.labelled.data import E, ExampleKind, L
from nlpexp.tasks.labelled.embedding import WordEmbedding, Words
from nlpexp.tasks.labelled.lexicon import Lexicon
from nlpexp.tasks.labelled.model import LabelledModel
from nlpexp.tasks.labelled.report import Report, check_label_sets
from nlpexp.tasks.saved_model import NetworkFactory, SavedModel
from nlpexp.tasks.word_vectors.predictor import WordVectors

RAW_HINT = " If it is raw text, add --raw."

M = TypeVar("M", bound=LabelledModel)


@dataclass(frozen=True, repr=False)
class LabelledPredictor(ABC, Generic[M, L, E]):
    """A model with its lexicon and labels. It is stateless, so threads may share it."""

    model: M
    lexicon: Lexicon
    labels: L
    reading: dict[str, Any]  # the columns that it was trained on, and the names of numbered labels

    kind: ClassVar[ExampleKind[Any, Any]]
    column_separator: ClassVar[str | None] = "\t"  # in labelled files; None: any whitespace

    @classmethod
    def load(cls, saved: SavedModel, network: NetworkFactory) -> Self:
        """Return the predictor of `saved`, whose module `network` builds."""
        lexicon, labels = Lexicon.load(saved), cls.kind.load_labels(saved)
        reading = {name: saved.description.dataset.get(name) for name in cls.kind.reading_settings}
        model = network(lexicon, labels)
        return cls(model, model.bind_lexicon(lexicon), labels, reading)

    @abstractmethod
    def score(self, examples: E) -> Report:
        """Return the metrics and mistakes of the model on `examples`."""

    @abstractmethod
    def predict_file(self, file: FileText) -> Iterator[str]:
        """Yield the output of `nlpexp predict` for `file`, in chunks."""

    def evaluate(self, location: Data, encoding: str = "utf-8", **reading: Any) -> Metrics:
        """Return the metrics of labelled data, as validation computes them.

        `location` is a file, directory or glob, or data in any form that `train_data=` takes.
        """
        return self.report(location, encoding, **reading).metrics

    def report(self, location: Data, encoding: str = "utf-8", **reading: Any) -> Report:
        """Return the metrics, per-label scores, confusion matrix and mistakes for `location`.

        `reading` has `column`, `tag_column`, `label_column` or `labels`, if not as in training.
        """
        given = {name: value for name, value in reading.items() if value is not None}
        if unused := given.keys() - {*self.kind.reading_settings}:
            raise SettingsError(f"{min(unused)} does not apply to this model. Leave it out.")
        source, values = open_source(
            location, self.kind.content, encoding, given, self.reading, self.column_separator
        )
        settings = check_settings(LabelSettings, values)
        examples = self.kind.read_checked(source, settings, self.lexicon.segmenter)
        self.check_labels(examples, source)
        return self.score(examples)

    def check_labels(self, examples: E, source: object) -> None:
        """Raise `DataError` if `examples`, read from `source`, follow another labelling scheme."""
        counts = Counter[str]()
        for label, count in self.kind.count_labels(examples, self.labels).items():
            counts[self.get_scored_label(label)] += count
        check_label_sets(counts, list(map(self.get_scored_label, self.labels.names)), source)

    def get_scored_label(self, label: str) -> str:
        """Return the part of `label` that the metrics compare."""
        return label

    def with_column(self, file: FileText) -> FileText:
        """Return `file` with the column that training read, unless it names another."""
        return file.with_default_column(self.reading.get("column"))

    def list_inputs(self, inputs: Iterable[Any]) -> list[Any]:
        """Return the items of `inputs`, or the cells of the training column if it is a table."""
        return list_inputs(inputs, self.reading.get("column"))

    def batches(self, lengths: Indices, max_tokens: float = math.inf) -> Iterator[Indices]:
        """Yield the indices of batches of sentences with `lengths`, of at most `max_tokens`."""
        tokens = int(min(max_tokens, self.model.prediction_tokens))
        return make_prediction_batches(lengths, tokens, self.model.pads)

    @torch.no_grad()
    def embed_words(self, words: Sequence[str]) -> VectorTable:
        """Return [words, dim]: each word's pretrained plus learnt vector, without its spelling."""
        if not isinstance(embedder := getattr(self.model, "embedding", None), WordEmbedding):
            reason = ": its pretrained Transformer replaces them" * bool(self.lexicon.encoder)
            raise RunError(f"This {type(self.model).__name__} has no word vectors{reason}.")
        encoded = self.lexicon.encode(Sentences.from_lists([words]))
        inputs = Words.from_rows(encoded, np.arange(1), self.model.device)
        return embedder.embed_word_ids(inputs)[inputs.tokens].cpu().numpy()

    def word_vectors(self) -> WordVectors:
        """Return the result of `embed_words` for the training vocabulary."""
        vocabulary = self.lexicon.words
        table = self.embed_words(vocabulary.tokens)
        return WordVectors.from_embeddings(vocabulary, table, self.lexicon.tokenizer)

    def __repr__(self) -> str:
        labels = f" for {', '.join(self.labels.names):.200}" if self.labels.names else ""
        return f"<{type(self.model).__name__}{labels}>"
