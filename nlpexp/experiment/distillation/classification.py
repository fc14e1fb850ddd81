"""Distillation of classifiers and regressors, with soft targets (Hinton et al. 2015)."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, compress, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nlpexp.data.classified import Classified
from nlpexp.data.label_cells import FASTTEXT_PREFIX
from nlpexp.data.sentences import Indices, Sentences
from nlpexp.errors import DataError, SettingsError
from nlpexp.experiment.distillation.base import Distiller, Example, check_labels_known
from nlpexp.experiment.distillation.corpus import (
    clean_line,
    get_length_limit,
    read_lines,
    split_sentences,
)
from nlpexp.experiment.distillation.predictions import Arrays, Predictions
from nlpexp.experiment.distillation.teacher import Teacher
from nlpexp.tasks.classification.data import TextLabels, Texts, format_example_form
from nlpexp.tasks.classification.predictor import read_pairs

CHECKED_LINE_COUNT = 100


class ClassifierDistiller(Distiller[TextLabels, Classified]):
    """The targets are the teacher's probabilities, or its values."""

    def check_teacher(self, teacher: Teacher) -> None:
        own_form, form = format_example_form(self.labels), format_example_form(teacher.labels)
        if own_form != form:
            raise SettingsError(f"distill.teacher takes {form}, and this data has {own_form}.")
        if self.labels.label_type != "regression":
            check_labels_known(Texts().count_labels(self.train, self.labels), teacher.labels.names)
        elif self.settings.temperature:
            raise SettingsError("distill.temperature does not apply to regression. Leave it out.")

    def get_default_column(self) -> str | None:
        return getattr(self.context.dataset, "column", None)

    def read_examples(self) -> Iterator[tuple[list[str], list[Example]]]:
        """A line is one example, unless it is longer than any training text: then each sentence."""
        source, segmenter = self.open_corpus(self.labels.is_pair), self.lexicon.segmenter
        if self.labels.is_pair:
            for pair in chain.from_iterable(map(read_pairs, source.split_files())):
                texts = list(map(clean_line, pair))
                if all(example := list(map(segmenter.words, texts))):
                    yield texts, [example]
            return
        longest, max_length = self.train.words.lengths.max(), get_length_limit(self.train.words)
        lines = read_lines(source, unwrap=False)
        self._check_is_unlabelled(first_lines := list(islice(lines, CHECKED_LINE_COUNT)))
        for line in chain(first_lines, lines):
            sentences = [segmenter.words(line)]
            if len(sentences[0]) > longest:
                sentences = split_sentences(line, segmenter, max_length)
            yield [line], [[sentence] for sentence in sentences]

    def _check_is_unlabelled(self, lines: list[str]) -> None:
        """A line with its label would not be recognised as a validation or test example."""
        first_words = {line.split()[0].removeprefix(FASTTEXT_PREFIX) for line in lines}
        if len(first_words) > 1 and first_words.issubset(self.labels.names):
            raise DataError(
                f"The lines of distill.corpus start with labels, as in {lines[0]!r:.60}. Give only "
                "the texts, or a table's column with distill.column="
            )

    def label(self, teacher: Teacher, words: Sentences, description: str) -> bytes:
        def predict(chunk: Sentences) -> Arrays:
            return {"outputs": teacher.predictor.compute_outputs(chunk)}

        return teacher.label(words, predict, {}, description)

    def build_examples(self, predictions: Predictions) -> Classified:
        """The labels of the result serve only for counting, since the targets are soft."""
        (targets, rows), names = self._convert_outputs(predictions), self.labels.names
        labels: list[Any]
        if self.labels.label_type == "multiclass":
            labels = [names[index] for index in targets.argmax(1).tolist()]
        elif self.labels.label_type == "multilabel":
            labels = [tuple(compress(names, row)) for row in (targets > 0.5).tolist()]
        else:
            labels = (self.labels.mean + self.labels.std * targets[:, 0]).tolist()
        return replace(self.train, words=predictions.words, labels=labels).take(rows)

    def build_soft_targets(self, predictions: Predictions) -> NDArray[np.float32]:
        targets, rows = self._convert_outputs(predictions)
        return targets[rows]

    def _convert_outputs(self, predictions: Predictions) -> tuple[NDArray[np.float32], Indices]:
        """Return the targets [examples, student's outputs], and the examples to keep."""
        teacher, own = TextLabels(**predictions.metadata["labels"]), self.labels
        outputs = predictions.arrays["outputs"]
        rows = np.arange(len(outputs))
        if own.label_type == "regression":
            values = teacher.mean + teacher.std * outputs
            return ((values - own.mean) / own.std).astype(np.float32), rows
        logits = np.full((len(outputs), len(own.names)), -np.inf, np.float32)
        shared = [name for name in own.names if name in teacher.names]
        logits[:, own.indices(shared)] = outputs[:, teacher.indices(shared)]
        scaled = torch.from_numpy(logits) / (self.settings.temperature or 1)
        if own.label_type == "multilabel":
            return scaled.sigmoid().numpy(), rows
        return scaled.softmax(1).numpy(), rows[logits.max(1) == outputs.max(1)]

    def join_examples(self, parts: list[Classified]) -> Classified:
        words = Sentences.join([part.words for part in parts])
        return replace(self.train, words=words, labels=[x for part in parts for x in part.labels])
