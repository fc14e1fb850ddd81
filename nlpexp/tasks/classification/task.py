"""The training task of text classifiers and regressors."""

import textwrap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.classified import Classified, get_sentence_rows
from nlpexp.data.sentences import Indices
from nlpexp.nn.padding import Buckets, pad_targets
from nlpexp.protocols import Metrics, MonitoredMetric
from nlpexp.tasks.classification.data import TextLabels
from nlpexp.tasks.classification.metrics import DEFAULT_THRESHOLD
from nlpexp.tasks.classification.model import ClassifierModel
from nlpexp.tasks.classification.predictor import (
    PREDICTOR_CLASSES,
    Classifier,
    MultiLabelClassifier,
    TextPredictor,
    count_example_tokens,
    index_pairs,
)
from nlpexp.tasks.context import TaskContext
from nlpexp.tasks.labelled.batches import IndexBatch
from nlpexp.tasks.labelled.embedding import WordInputs
from nlpexp.tasks.labelled.task import LabelledTask

MONITORED_METRICS = {"multiclass": "accuracy", "multilabel": "macro_f1", "regression": "pearson"}


class Classification(LabelledTask[ClassifierModel, TextLabels, Classified]):
    """Trains a `ClassifierModel` on labelled texts or text pairs."""

    unit = "texts"
    predictor_class: type[TextPredictor[Any]] = Classifier
    commands = ("predict {run} FILE", "evaluate {run} FILE --out errors.html")

    predictor: TextPredictor[Any]

    def __init__(self, context: TaskContext) -> None:
        label_type = context.dataset.label_type or "multiclass"
        self.predictor_class = PREDICTOR_CLASSES[label_type]
        self.monitor = MonitoredMetric(MONITORED_METRICS[label_type], higher_is_better=True)
        super().__init__(context)

    def prepare(self) -> tuple[Indices, Indices]:
        labels, example_count = self.predictor.labels, len(self.train)
        self.labels = labels.encode(self.train.labels)
        if self.mixture:
            self.labels = self.mixture.apply_soft_targets(self.labels)
        label_counts = self.predictor.kind.count_labels(self.train, labels)
        counts = np.array([label_counts[name] for name in labels.names])
        self.model.set_loss_weights(counts, example_count)
        if labels.label_type == "multilabel":
            inherited_count = len(self.inherited[1].names) if self.inherited else 0
            self.model.initialize_biases(counts, example_count, inherited_count)
            if self.context.dataset.fold_count:  # inherited ones may have been tuned on the fold
                self.model.thresholds.fill_(DEFAULT_THRESHOLD)
        lengths = count_example_tokens(self.train.words, labels.is_pair)
        return lengths, np.ones(example_count, np.int64)

    def collate(
        self, batch: IndexBatch, buckets: Buckets | None
    ) -> tuple[WordInputs, NDArray[Any]]:
        is_pair = self.train.is_pair
        positions, offsets = self.train.words.positions(get_sentence_rows(batch.rows, is_pair))
        pairs = index_pairs(len(batch.rows)) if is_pair else None
        words = self.collate_words(positions, offsets, self.select_bucket(batch, buckets), pairs)
        row_count = len(words.shape.offsets) - 1  # a bucket's is even, so fillers pair up too
        return words, pad_targets(self.labels[batch.rows], row_count // (2 if is_pair else 1))

    def evaluate(self, split: str, share: float = 1.0) -> Metrics:
        """Return the metrics of `share` of `split`. A validation also chooses any thresholds.

        They are a buffer of the model, so the trainer keeps them with the best weights. A fold
        chooses none, since its score must not be tuned on it.
        """
        may_tune = split == "valid" and share == 1 and not self.context.dataset.fold_count
        if may_tune and isinstance(self.predictor, MultiLabelClassifier):
            self.model.eval()
            return self.predictor.fit_thresholds(self.splits[split]).metrics
        return super().evaluate(split, share)

    def format_predictions(self, examples: Classified) -> list[str]:
        lines = []
        for row, prediction in enumerate(self.predictor.classify(examples.words)):
            label, _, probability = self.predictor.format_prediction(prediction).partition("\t")
            texts = [textwrap.shorten(" ".join(x[:100]), 200) for x in examples.get_words(row)]
            suffix = f" ({probability})" if probability else ""
            lines.append(f"{label or '(none)'}{suffix}: {' || '.join(texts)}")
        return lines
