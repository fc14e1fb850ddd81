"""The base class of what distillation does differently for each task."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.classified import select_text_columns
from nlpexp.data.formats.text import find_files
from nlpexp.data.sentences import Indices, Sentences, find_sentence_indices
from nlpexp.data.sources import FileText
from nlpexp.errors import SettingsError
from nlpexp.experiment.distillation.corpus import get_length_limit, read_lines, split_sentences
from nlpexp.experiment.distillation.predictions import Predictions
from nlpexp.experiment.distillation.settings import Distill
from nlpexp.experiment.distillation.teacher import Teacher
from nlpexp.experiment.pretrained_vectors import TrainNested
from nlpexp.tasks.context import TaskContext
from nlpexp.tasks.labelled.data import E, L
from nlpexp.tasks.labelled.lexicon import Lexicon

MAX_UNKNOWN_SHARE = 0.01  # of the gold annotations, whose labels the teacher may lack

Example = list[list[str]]  # one sentence, or the two of a pair


@dataclass(frozen=True)
class Distiller(ABC, Generic[L, E]):
    """Converts text to a teacher's predictions, and those to a student's training examples."""

    settings: Distill
    context: TaskContext
    train: E  # the labelled examples
    lexicon: Lexicon  # of `train`
    labels: L  # the student's
    train_nested: TrainNested | None

    @abstractmethod
    def check_teacher(self, teacher: Teacher) -> None:
        """Raise `SettingsError` if the labels of `teacher` do not fit the training data."""

    @abstractmethod
    def label(self, teacher: Teacher, words: Sentences, description: str) -> bytes:
        """Return the result of `teacher.label` for `words`."""

    @abstractmethod
    def build_examples(self, predictions: Predictions) -> E:
        """Return `predictions` as examples, without those that have a label the student lacks."""

    @abstractmethod
    def join_examples(self, parts: list[E]) -> E:
        """Return the concatenation of `parts`, the first of which is `train`."""

    def build_soft_targets(self, predictions: Predictions) -> NDArray[np.float32] | None:
        """Return [examples, outputs] for the result of `build_examples`, if the task has them."""
        return None

    @property
    def synthetic_copy_count(self) -> int:
        """The number of altered copies of `train` that the teacher labels."""
        return 0

    def synthesize(self, corpus: E) -> Sentences:
        """Return the altered copies of `train`, with material from the model-labelled `corpus`."""
        raise NotImplementedError

    def open_corpus(self, is_pair: bool = False) -> FileText:
        """Return the files of `distill.corpus`."""
        settings = self.settings
        if settings.column and (len(select_text_columns(settings.column)) > 1) != is_pair:
            expected = "two columns, as in [a,b]" if is_pair else "one column"
            raise SettingsError(f"distill.column takes {expected} here, not {settings.column}.")
        paths = find_files(str(settings.corpus))
        source = FileText(paths, settings.encoding or "utf-8", settings.column)
        return source.with_default_column(self.get_default_column())

    def get_default_column(self) -> str | None:
        """Return the column of a table's text, for `distill.column=null`."""
        return None

    def read_examples(self) -> Iterator[tuple[list[str], list[Example]]]:
        """Yield the texts of each line or row of the corpus, and the examples that it gives."""
        source = self.open_corpus()
        max_length = get_length_limit(self.train.words)
        for line in read_lines(source, unwrap=True):
            sentences = split_sentences(line, self.lexicon.segmenter, max_length)
            yield [line], [[sentence] for sentence in sentences]


def check_labels_known(counts: Counter[str], teacher_names: Collection[str]) -> None:
    """Raise `SettingsError` if the teacher lacks more than the rarest labels in `counts`."""
    unknown = sorted(counts.keys() - teacher_names)
    if sum(map(counts.__getitem__, unknown)) > MAX_UNKNOWN_SHARE * counts.total():
        raise SettingsError(
            f"The training data has the labels {', '.join(unknown):.200}, which distill.teacher "
            f"never predicts. It has {', '.join(sorted(teacher_names)):.400}. Rename the labels, "
            "or train the teacher on this data."
        )


def find_rows_without(tokens: Indices, words: Sentences) -> Indices:
    """Return the indices of the sentences in `words` that have none of `tokens`."""
    return np.setdiff1d(np.arange(len(words)), find_sentence_indices(tokens, words.edges))
