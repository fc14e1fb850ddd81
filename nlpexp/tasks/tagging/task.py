"""The training task of taggers."""

import numpy as np
import torch

from nlpexp.data.labels import Spans, TagSet
from nlpexp.data.sentences import Indices, concatenate_ranges, factorize
from nlpexp.data.tagged import Tagged
from nlpexp.nn.padding import Buckets, pad_targets
from nlpexp.protocols import MonitoredMetric
from nlpexp.tasks.labelled.batches import IndexBatch
from nlpexp.tasks.labelled.data import MAX_PREVIEW_WORDS
from nlpexp.tasks.labelled.embedding import WordInputs
from nlpexp.tasks.labelled.report import format_bracketed
from nlpexp.tasks.labelled.task import LabelledTask
from nlpexp.tasks.tagging.data import annotate_tags
from nlpexp.tasks.tagging.model import TaggerModel
from nlpexp.tasks.tagging.predictor import Tagger


class Tagging(LabelledTask[TaggerModel, TagSet, Tagged]):
    """Trains a `TaggerModel` on tagged sentences."""

    predictor_class = Tagger
    commands = ("predict {run} --raw FILE", "evaluate {run} FILE --out errors.html")

    predictor: Tagger

    def prepare(self) -> tuple[Indices, Indices]:
        tags = self.predictor.labels
        for examples in self.splits.values():
            tags.check(examples.locations)
        metric = "f1" if tags.marks_entities else "accuracy"
        self.monitor = MonitoredMetric(metric, higher_is_better=True)
        self.tags = tags.encode(self.train.tags)
        self.replacement = EntityReplacement(tags.spans(self.train.tags), len(self.tags))
        return self.train.words.lengths, self.train.words.lengths

    def collate(self, batch: IndexBatch, buckets: Buckets | None) -> tuple[WordInputs, Indices]:
        positions, offsets = self.train.words.positions(batch.rows)
        if self.model.training and self.model.swap_entities:
            positions = self.replacement.apply(positions, self.model.swap_entities)
        words = self.collate_words(positions, offsets, self.select_bucket(batch, buckets))
        return words, pad_targets(self.tags[positions], len(words.tokens))

    def format_predictions(self, examples: Tagged) -> list[str]:
        sentences = [words[:MAX_PREVIEW_WORDS] for words in examples.words]
        pairs = zip(sentences, self.predictor.tag(sentences), strict=True)
        return [format_bracketed(annotate_tags(*pair, self.predictor.labels)) for pair in pairs]


class EntityReplacement:
    """Data augmentation: replaces entities with others of the same type and length, which leaves
    the tags unchanged (Dai and Adel 2020). `spans` are the entities among `token_count` tokens.
    """

    def __init__(self, spans: Spans, token_count: int) -> None:
        starts, ends, labels = spans
        groups = (ends - starts) * len(labels) + factorize(labels.tolist())[1]
        order = np.argsort(groups, kind="stable")
        self.starts, self.ends, groups = starts[order], ends[order], groups[order]
        self.group_starts = np.searchsorted(groups, groups)
        self.group_sizes = np.searchsorted(groups, groups, side="right") - self.group_starts
        self.entity_at = np.full(token_count, -1)
        self.entity_at[self.starts] = np.arange(len(order))

    def apply(self, positions: Indices, probability: float) -> Indices:
        """Return the token `positions` of whole sentences, with entities replaced at random."""
        indices = np.flatnonzero(self.entity_at[positions] >= 0)
        # From torch's generator, whose state is in the checkpoint.
        trials, choices = torch.rand(len(indices), 2, dtype=torch.float64).numpy().T
        indices, choices = indices[trials < probability], choices[trials < probability]
        old = self.entity_at[positions[indices]]
        new = self.group_starts[old] + (choices * self.group_sizes[old]).astype(np.int64)
        sources, offsets = concatenate_ranges(self.starts[new], self.ends[new])
        replaced = positions.copy()
        replaced[concatenate_ranges(indices, indices + np.diff(offsets))[0]] = sources
        return replaced
