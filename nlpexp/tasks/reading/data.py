"""Question answering data, without torch: reading and tokenizing questions, and SQuAD metrics."""

import re
import string
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from nlpexp.data.labels import Labels, LabelSettings
from nlpexp.data.questions import Question, read_questions
from nlpexp.data.sentences import Indices, Sentences, factorize
from nlpexp.data.sources import Source
from nlpexp.data.splits import Hashes
from nlpexp.data.tokenizers import UNK, Segmenter, TokenSpans, find_sentence_edges
from nlpexp.errors import DataError
from nlpexp.tasks.labelled.data import ExampleKind
from nlpexp.utils import limits

MIN_ARTICLE_COUNT = 20  # to hold out whole articles instead of passages
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


@dataclass(frozen=True)
class EncodedQuestions:
    """Tokenized questions and their passages."""

    questions: list[Question]
    passages: list[TokenSpans]  # distinct
    passage_indices: Indices  # [questions]
    words: Sentences  # the passages, and then the questions
    sentence_numbers: Indices  # [passage tokens]: the sentence's index within its passage
    came_tokenised: bool = False

    @classmethod
    def from_questions(cls, questions: list[Question], segmenter: Segmenter) -> Self:
        """Tokenize `questions` with `segmenter`. An empty text becomes one unknown word."""
        texts, indices = factorize(question.passage for question in questions)
        passages, numbers = [], [indices[:0]]
        for text in texts:
            tokens = segmenter.tokens(text)
            passages.append(tokens if tokens.words else TokenSpans([UNK], [0], [0]))
            lengths = np.diff(find_sentence_edges(text, passages[-1]))
            numbers.append(np.repeat(np.arange(len(lengths)), lengths))
        question_words = (segmenter.words(question.text) or [UNK] for question in questions)
        words = Sentences.from_lists([*(tokens.words for tokens in passages), *question_words])
        if (lengths := words.lengths[len(passages) :]).max(initial=0) > limits.MAX_QUESTION_WORDS:
            location = questions[lengths.argmax()].location or "A question"
            raise DataError(
                f"{location} has {lengths.max():,} words, and the limit is "
                f"{limits.MAX_QUESTION_WORDS}. Check that question and passage are not swapped."
            )
        return cls(questions, passages, indices, words, np.concatenate(numbers))

    def __len__(self) -> int:
        return len(self.questions)

    def take(self, rows: Indices) -> Self:
        """Return the questions at `rows`, with their passages."""
        used, indices = np.unique(self.passage_indices[rows], return_inverse=True)
        return type(self)(
            [self.questions[row] for row in rows.tolist()],
            [self.passages[index] for index in used.tolist()],
            indices,
            self.words.take(np.concatenate([used, len(self.passages) + rows])),
            self.sentence_numbers[self.words.positions(used)[0]],
        )

    def fingerprint(self) -> str:
        """Return a string that identifies the questions, passages and answers."""
        return repr([(each.text, each.passage, each.answers) for each in self.questions])

    @property
    def lengths(self) -> Indices:
        """[questions]: the token count of each question's passage."""
        return self.words.lengths[self.passage_indices]

    def find_answer_tokens(self) -> Indices:
        """Return the first and last token of each question's first answer, as [questions, 2]."""
        spans = []
        for question, passage in zip(self.questions, self.passage_indices.tolist(), strict=True):
            start, end = locate_answer(question)
            tokens = self.passages[passage]
            spans.append((bisect_right(tokens.ends, start), bisect_left(tokens.starts, end) - 1))
        return np.array(spans)


def locate_answer(question: Question) -> tuple[int, int]:
    """Return the span of the answer's occurrence nearest to its offset, which may be inexact."""
    text, start = question.answers[0]
    matches = re.finditer(f"(?={re.escape(text.strip())})", question.passage)
    if not (offsets := [match.start() for match in matches]):
        raise DataError(
            f"{question.location} has an answer that is not in its passage: {text!r:.60}."
        )
    start = min(offsets, key=lambda offset: abs(offset - start))
    return start, start + len(text.strip())


class Questions(ExampleKind[Labels, EncodedQuestions]):
    """Reads questions with their passages and answers."""

    content = "questions"
    unit = "questions"
    labels_class = Labels

    def read(
        self, source: Source, settings: LabelSettings, segmenter: Segmenter | None
    ) -> EncodedQuestions:
        questions = list(read_questions(source))
        for question in questions:
            if not (question.answers and question.answers[0][0].strip()):
                raise DataError(
                    f"{question.location} has no answer. A reader always selects a span, so "
                    "remove unanswerable questions, such as SQuAD 2.0's."
                )
        return EncodedQuestions.from_questions(questions, segmenter or Segmenter("words", {}))

    def hash_examples(self, examples: EncodedQuestions) -> Hashes:
        """Return the hash of each question's passage."""
        return super().hash_examples(examples)[examples.passage_indices]

    def groups(self, examples: EncodedQuestions) -> Indices:
        """Group by article or passage, so that no validation passage is in the training split."""
        titles, articles = factorize(question.title for question in examples.questions)
        has_articles = len(titles) >= MIN_ARTICLE_COUNT and "" not in titles
        return articles if has_articles else examples.passage_indices

    def choose_labels(self, train: EncodedQuestions, inherited: Labels | None) -> Labels:
        return Labels(names=[])

    def format_examples(self, examples: EncodedQuestions, labels: Labels) -> Iterator[str]:
        for row, (first, last) in enumerate(examples.find_answer_tokens().tolist()):
            answer = examples.words[examples.passage_indices[row]][first : last + 1]
            question = examples.words[len(examples.passages) + row]
            yield f"{' | '.join(question)} → {' | '.join(answer)}"


def score_answer(predicted: str, accepted: Iterable[str]) -> tuple[bool, float]:
    """Return SQuAD v1.1's exact match and F1 of `predicted`, each the maximum over `accepted`."""
    words, references = _normalize_answer(predicted), list(map(_normalize_answer, accepted))
    return words in references, max(_compute_token_f1(words, reference) for reference in references)


def _normalize_answer(answer: str) -> list[str]:
    return _ARTICLE.sub(" ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _compute_token_f1(predicted: list[str], reference: list[str]) -> float:
    overlap = (Counter(predicted) & Counter(reference)).total()
    return overlap and 2 * overlap / (len(predicted) + len(reference))
