"""The training task of readers."""

from typing import Any

import numpy as np

from nlpexp.data.labels import Labels
from nlpexp.data.sentences import Indices
from nlpexp.nn.padding import Buckets, pad_targets
from nlpexp.protocols import Carried, Loss, MonitoredMetric
from nlpexp.tasks.labelled.batches import IndexBatch
from nlpexp.tasks.labelled.task import LabelledTask
from nlpexp.tasks.reading.data import EncodedQuestions
from nlpexp.tasks.reading.model import MatchFeaturizer, PairInputs, ReaderModel
from nlpexp.tasks.reading.predictor import Reader


class Reading(LabelledTask[ReaderModel, Labels, EncodedQuestions]):
    """Trains a `ReaderModel` on questions with answer spans."""

    unit = "questions"
    monitor = MonitoredMetric("f1", higher_is_better=True)
    predictor_class = Reader
    commands = ("predict {run} FILE.json", "evaluate {run} FILE.json --out errors.html")

    predictor: Reader

    def prepare(self) -> tuple[Indices, Indices]:
        self.featurizer = MatchFeaturizer(
            self.train, self.encoded, self.predictor.lexicon, self.device
        )
        self.spans = self.train.find_answer_tokens()
        return self.train.lengths, np.ones(len(self.train), np.int64)

    def collate(self, batch: IndexBatch, buckets: Buckets | None) -> tuple[PairInputs, Indices]:
        pairs = self.featurizer.collate(batch.rows, self.select_bucket(batch, buckets))
        return pairs, pad_targets(self.spans[batch.rows], len(pairs.passages.offsets) - 1)

    def loss(self, inputs: tuple[Any, Any], state: Carried) -> Loss:
        return self.model.loss(self.featurizer.featurize(inputs[0]), inputs[1])

    def format_predictions(self, examples: EncodedQuestions) -> list[str]:
        pairs = zip(examples.questions, self.predictor.answer(examples), strict=True)
        return [f"{question.text} → {answer.text}" for question, answer in pairs]
