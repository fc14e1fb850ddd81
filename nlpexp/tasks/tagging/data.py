"""Tagging data, without torch: reading tagged sentences, and scoring tags against gold."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from nlpexp.data.labels import OUTSIDE, LabelSettings, TagSet
from nlpexp.data.sentences import Sentences, find_sentence_indices
from nlpexp.data.sources import Source
from nlpexp.data.tagged import Tagged, read_tagged, suggest_columns
from nlpexp.data.tokenizers import Segmenter
from nlpexp.errors import DataError
from nlpexp.tasks.labelled.data import MAX_PREVIEW_WORDS, ExampleKind
from nlpexp.tasks.labelled.report import (
    AnnotatedText,
    Confusion,
    Mistake,
    Report,
    compute_macro_average,
    compute_micro_average,
    format_bracketed,
)


class TaggedWords(ExampleKind[TagSet, Tagged]):
    """Reads sentences with a tag for each word."""

    content = "tagged words"
    unit = "sentences"
    reading_settings = ("column", "tag_column", "labels")
    labels_class = TagSet

    def read(self, source: Source, settings: LabelSettings, segmenter: Segmenter | None) -> Tagged:
        return read_tagged(source, settings, segmenter or Segmenter("words", {}))

    def choose_labels(self, train: Tagged, inherited: TagSet | None) -> TagSet:
        if len(tags := list(train.tags.counts())) < 2:
            cause = "no entity" if tags == [OUTSIDE] else "only one class"
            raise DataError(
                f"The training data has {cause}: every tag is {tags[0]}."
                + (suggest_columns(train.other_columns) or " Check dataset.tag_column.")
            )
        return TagSet.from_tags(train.tags, train.locations, train.conllu_column, inherited)

    def format_examples(self, examples: Tagged, labels: TagSet) -> Iterator[str]:
        for words, tags in zip(examples.words, examples.tags, strict=True):
            yield format_bracketed(
                annotate_tags(words[:MAX_PREVIEW_WORDS], tags[:MAX_PREVIEW_WORDS], labels)
            )

    def count_labels(self, examples: Tagged, labels: TagSet) -> Counter[str]:
        labels.check(examples.locations)
        return Counter(labels.spans(examples.tags).labels.tolist())


def score_tags(words: Sentences, expected: Sentences, predicted: Sentences, tags: TagSet) -> Report:
    """Return span-level metrics for entities, and token-level metrics for other tags."""
    sides = expected, predicted
    gold, labels = (_get_labels_by_span(side, tags) for side in sides)
    confusion: Confusion = Counter((gold.get(key), labels.get(key)) for key in gold.keys() | labels)
    overall = (compute_micro_average if tags.marks_entities else compute_macro_average)(confusion)
    is_correct = tags.convert_to_iob2(expected).tokens() == tags.convert_to_iob2(predicted).tokens()
    scores = {"f1": overall.f1, "precision": overall.precision, "recall": overall.recall}
    accuracy = {"accuracy": float(is_correct.mean())}

    def find_errors() -> Iterator[Mistake]:
        rows = find_sentence_indices(np.flatnonzero(~is_correct), words.edges)
        for row in np.unique(rows).tolist():
            texts = [annotate_tags(words[row], side[row], tags) for side in sides]
            if not tags.marks_entities:  # every word has a tag, so show only those that differ
                same = {*texts[0].spans} & {*texts[1].spans}
                texts = [
                    AnnotatedText(t.text, [s for s in t.spans if s not in same]) for t in texts
                ]
            yield dict(zip(("expected", "predicted"), texts, strict=True))

    metrics = scores | accuracy if tags.marks_entities else accuracy | scores
    return Report(metrics, confusion, find_errors)


def annotate_tags(words: list[str], tags: list[str], tag_set: TagSet) -> AnnotatedText:
    """Return the sentence `words`, annotated with the spans that `tags` encode."""
    return AnnotatedText.from_words(
        words, _get_labels_by_span(Sentences.from_lists([tags]), tag_set)
    )


def _get_labels_by_span(sentences: Sentences, tags: TagSet) -> dict[tuple[int, int], str]:
    starts, ends, labels = (column.tolist() for column in tags.spans(sentences))
    return dict(zip(zip(starts, ends, strict=True), labels, strict=True))
