"""Distillation of taggers, with synthetic sentences for those of entities."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nlpexp.data.labels import TagSet
from nlpexp.data.sentences import Sentences, find_sentence_indices
from nlpexp.data.tagged import Tagged
from nlpexp.errors import SettingsError
from nlpexp.experiment.distillation.base import Distiller, check_labels_known, find_rows_without
from nlpexp.experiment.distillation.predictions import Arrays, Predictions
from nlpexp.experiment.distillation.teacher import Teacher

SYNTHETIC_COPY_COUNT = 4
# The probabilities that an entity is replaced; that the replacement is from the corpus, and of any
# type; and that each of its words is spliced with another, which gives an unseen word.
REPLACE_PROBABILITY = 0.7
CORPUS_PROBABILITY = 0.5
ANY_TYPE_PROBABILITY = 0.1
SPLICE_PROBABILITY = 0.3
MAX_ENTITY_WORDS = 5
MIN_SPLICED_CHARACTERS = 4

Entities = dict[str, list[tuple[str, ...]]]  # the distinct entities of each type


class TaggerDistiller(Distiller[TagSet, Tagged]):
    """The targets are the teacher's best tag sequences."""

    def check_teacher(self, teacher: Teacher) -> None:
        if teacher.labels.marks_entities != self.labels.marks_entities:
            raise SettingsError(
                f"distill.teacher has tags such as {teacher.labels.tags[-1]}, and the training "
                f"data has tags of another kind, such as {self.labels.tags[-1]}."
            )
        if self.settings.synthetic_copies and not self.labels.marks_entities:
            raise SettingsError(
                "distill.synthetic_copies does not apply: these tags mark no entities."
            )
        counts = Counter(self.labels.spans(self.train.tags).labels.tolist())
        check_labels_known(counts, teacher.labels.names)

    def label(self, teacher: Teacher, words: Sentences, description: str) -> bytes:
        def predict(chunk: Sentences) -> Arrays:
            return {"tags": teacher.predictor.decode(chunk).ids.astype(np.int32)}

        return teacher.label(words, predict, {}, description)

    def build_examples(self, predictions: Predictions) -> Tagged:
        tags = predictions.get_column("tags", TagSet(**predictions.metadata["labels"]).tags)
        starts, _, names = self.labels.spans(tags)
        known = set(self.labels.names)
        is_unknown = np.array([name not in known for name in names], bool)
        rows = find_rows_without(starts[is_unknown], tags)
        return Tagged(predictions.words, tags, {}).take(rows)

    def join_examples(self, parts: list[Tagged]) -> Tagged:
        words = Sentences.join([part.words for part in parts])
        return replace(self.train, words=words, tags=Sentences.join([part.tags for part in parts]))

    @property
    def synthetic_copy_count(self) -> int:
        count = self.settings.synthetic_copies
        return (SYNTHETIC_COPY_COUNT if count is None else count) * self.labels.marks_entities

    def synthesize(self, corpus: Tagged) -> Sentences:
        """Return copies of the training sentences that have entities, with other entities."""
        sampler = EntitySampler(self._collect_entities(self.train), self._collect_entities(corpus))
        sentences = list(self.train.words)
        spans = defaultdict[int, list[tuple[int, int, str]]](list)
        for row, start, end, label in self._iterate_spans(self.train):
            spans[row].append((start, end, label))
        return Sentences.from_lists(
            sampler.replace_entities(sentences[row], spans[row])
            for _ in range(self.synthetic_copy_count)
            for row in spans
        )

    def _iterate_spans(self, examples: Tagged) -> Iterator[tuple[int, int, int, str]]:
        """Yield each entity's sentence, its start and end in that sentence, and its type."""
        starts, ends, labels = self.labels.spans(examples.tags)
        rows = find_sentence_indices(starts, examples.words.edges)
        offsets = examples.words.edges[rows]
        columns = rows, starts - offsets, ends - offsets, labels
        return zip(*(column.tolist() for column in columns), strict=True)

    def _collect_entities(self, examples: Tagged) -> Entities:
        entities = defaultdict[str, set[tuple[str, ...]]](set)
        for row, start, end, label in self._iterate_spans(examples):
            if end - start <= MAX_ENTITY_WORDS:
                entities[label].add(tuple(examples.words[row][start:end]))
        return {label: sorted(entities[label]) for label in sorted(entities)}


class EntitySampler:
    """Draws distinct entities uniformly, so that rare ones occur in the training data's contexts.

    Its seed is fixed, so that the jobs of a sweep share the teacher's predictions.
    """

    def __init__(self, train: Entities, corpus: Entities) -> None:
        self.train, self.corpus = train, corpus
        self.random = random.Random(0)

    def replace_entities(self, words: list[str], spans: list[tuple[int, int, str]]) -> list[str]:
        """Return `words` with most of `spans`, each a start, an end and a type, replaced."""
        words = words.copy()
        for start, end, label in reversed(spans):
            if self.random.random() < REPLACE_PROBABILITY and (entity := self._draw_entity(label)):
                original = "".join(words[start:end])
                is_headline = original.isupper() and len(original) > MIN_SPLICED_CHARACTERS
                is_upper = is_headline or "".join(words).isupper()
                words[start:end] = [word.upper() for word in entity] if is_upper else entity
        return words

    def _draw_entity(self, label: str) -> list[str]:
        draw = self.random.random
        source = self.corpus if draw() < CORPUS_PROBABILITY and label in self.corpus else self.train
        if label not in source:
            return []
        if draw() < ANY_TYPE_PROBABILITY:
            label = self.random.choice(list(source))
        entity, other = self.random.choices(source[label], k=2)
        return [
            _splice_words(word, other[min(index, len(other) - 1)])
            if draw() < SPLICE_PROBABILITY
            else word
            for index, word in enumerate(entity)
        ]


def _splice_words(first: str, second: str) -> str:
    """Return the first half of `first` and the second half of `second`, if both are names."""
    words = first, second
    if all(w.isalpha() and w.istitle() and len(w) >= MIN_SPLICED_CHARACTERS for w in words):
        return first[: len(first) // 2] + second[len(second) // 2 :]
    return first
