"""The predictor that `nlpexp.load` returns for a reader."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from nlpexp.data.labels import Labels
from nlpexp.data.questions import Question, read_questions
from nlpexp.data.sentences import Indices
from nlpexp.data.sources import FileText
from nlpexp.nn.utils import copy_to_device
from nlpexp.tasks.inputs import list_records
from nlpexp.tasks.labelled.predictor import LabelledPredictor
from nlpexp.tasks.labelled.report import AnnotatedText, Mistake, Report
from nlpexp.tasks.reading.data import EncodedQuestions, Questions, score_answer
from nlpexp.tasks.reading.model import MatchFeaturizer, ReaderModel
from nlpexp.training.sharding import map_sharded

MAX_ANSWER_TOKENS = 30
QUESTIONS_PER_CHUNK = 4096


class Answer(NamedTuple):
    """A predicted answer. `text` is passage[start:end]."""

    text: str
    start: int
    end: int
    probability: float


class Reader(LabelledPredictor[ReaderModel, Labels, EncodedQuestions]):
    """A trained extractive question answering model."""

    kind = Questions()

    def predict(self, inputs: Iterable[tuple[str, str] | Mapping[str, str]]) -> list[Answer]:
        """Answer each (question, passage), or each dictionary with `question` and `context`."""
        pairs = list_records(inputs, ("question", "context"))
        questions = [Question("", text, passage, "", [], "") for text, passage in pairs]
        return self.answer(EncodedQuestions.from_questions(questions, self.lexicon.segmenter))

    def predict_file(self, file: FileText) -> Iterator[str]:
        """Yield, in chunks, one JSON object that maps each question id to its answer."""
        questions, separator = read_questions(file), "{"
        while chunk := list(islice(questions, QUESTIONS_PER_CHUNK)):
            answers = self.answer(EncodedQuestions.from_questions(chunk, self.lexicon.segmenter))
            texts = {q.id: answer.text for q, answer in zip(chunk, answers, strict=True)}
            yield separator + json.dumps(texts, ensure_ascii=False, indent=0)[1:-2]
            separator = ","
        yield "{}\n" if separator == "{" else "\n}\n"

    def score(self, examples: EncodedQuestions) -> Report:
        pairs = list(zip(examples.questions, self.answer(examples), strict=True))
        scores = [score_answer(a.text, (text for text, _ in q.answers)) for q, a in pairs]

        def find_errors() -> Iterator[Mistake]:
            for (question, answer), (is_exact, _) in zip(pairs, scores, strict=True):
                if not is_exact:
                    yield {
                        "question": AnnotatedText(question.text),
                        "expected": AnnotatedText(" | ".join(dict(question.answers))),
                        "predicted": AnnotatedText(
                            question.passage, [(answer.start, answer.end, "")]
                        ),
                    }

        exact_match, f1 = map(fmean, zip(*scores, strict=True))
        metrics = {"f1": f1, "exact_match": exact_match}
        columns = ("question", "expected", "predicted")
        return Report(metrics, Counter(), find_errors, mistake_columns=columns)

    @torch.no_grad()
    def answer(self, examples: EncodedQuestions) -> list[Answer]:
        """Like `predict`, for tokenized `examples`."""
        device, answers = self.model.device, {}
        featurizer = MatchFeaturizer(
            examples, self.lexicon.encode(examples.words), self.lexicon, device
        )

        def predict_batch(rows: Indices) -> list[list[Any]]:
            pairs = featurizer.featurize(copy_to_device(featurizer.collate(rows), device))
            spans = decode_spans(self.model.log_probabilities(pairs).float().cpu().numpy())
            return [column.tolist() for column in spans]

        for rows, spans in map_sharded(predict_batch, self.batches(examples.lengths)):
            for row, first, last, probability in zip(rows, *spans, strict=True):
                tokens = examples.passages[examples.passage_indices[row]]
                start, end = tokens.starts[first], tokens.ends[last]
                passage = examples.questions[row].passage
                answers[row] = Answer(passage[start:end], start, end, probability)
        return [answers[row] for row in range(len(examples))]


def decode_spans(log_probabilities: NDArray[np.float32]) -> tuple[np.ndarray, ...]:
    """Return the best span's first token, last token and probability, from [time, pairs, 2]."""
    starts, ends = log_probabilities.transpose(2, 0, 1)
    ends = np.pad(ends, ((0, MAX_ANSWER_TOKENS - 1), (0, 0)), constant_values=-np.inf)
    windows = sliding_window_view(ends, MAX_ANSWER_TOKENS, axis=0)  # [time, pairs, answer length]
    scores = starts + windows.max(2)
    first = scores.argmax(0)
    return first, first + windows[first, np.arange(len(first))].argmax(1), np.exp(scores.max(0))
