"""Parsing data, without torch: reading treebanks and raw text, and scoring trees against gold."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count, pairwise

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.formats.conllu import is_conllu
from nlpexp.data.labels import LabelSettings
from nlpexp.data.sentences import Indices, find_sentence_indices
from nlpexp.data.sources import Source
from nlpexp.data.tokenizers import Segmenter, find_sentence_edges
from nlpexp.data.treebank import Relations, Treebank, compute_word_numbers, read_treebank
from nlpexp.errors import DataError
from nlpexp.tasks.labelled.data import ExampleKind
from nlpexp.tasks.labelled.report import AnnotatedText, Confusion, Mistake, Report, Score
from nlpexp.tasks.parsing.tree import build_trees

ARC_LENGTH_BINS = {"root": 0, "1": 1, "2": 2, "3-6": 3, "7+": 7}  # with each bin's minimum
_HORIZONTAL_SPACE = re.compile(r"[^\S\r\n]")


class Trees(ExampleKind[Relations, Treebank]):
    """Reads dependency trees."""

    content = "trees"
    unit = "sentences"
    labels_class = Relations

    def read(
        self, source: Source, settings: LabelSettings, segmenter: Segmenter | None
    ) -> Treebank:
        return read_treebank(source)

    def choose_labels(self, train: Treebank, inherited: Relations | None) -> Relations:
        return Relations.from_treebank(train, inherited)

    def format_examples(self, examples: Treebank, labels: Relations) -> Iterator[str]:
        return map(str, build_trees(examples))

    def count_labels(self, examples: Treebank, labels: Relations) -> Counter[str]:
        return Counter(examples.labels.tokens().tolist())


def convert_to_conllu(groups: Iterable[list[str]], segmenter: Segmenter) -> Iterator[str]:
    """Yield each group of raw texts as unannotated CoNLL-U. Sentence ids start at 1."""
    sentence_ids = count(1)
    for texts in groups:
        sentences = (sentence for text in texts for sentence in _format_sentences(text, segmenter))
        yield "".join(f"# sent_id = {next(sentence_ids)}\n{sentence}\n" for sentence in sentences)


def _format_sentences(text: str, segmenter: Segmenter) -> Iterator[str]:
    """CoNLL-U requires NFC, and allows no newline or tab within a sentence."""
    if is_conllu(text):
        raise DataError(f"The input is CoNLL-U, so omit --raw: {text!r:.60}")
    text = _HORIZONTAL_SPACE.sub(" ", unicodedata.normalize("NFC", text))
    words, starts, ends = tokens = segmenter.tokens(text)
    boundaries = zip(ends, [*starts[1:], -1], strict=False)
    misc = ["SpaceAfter=No" if end == start else "_" for end, start in boundaries]
    for first, stop in pairwise(find_sentence_edges(text, tokens)):
        rows = (
            f"{i - first + 1}\t{words[i]}\t_\t_\t_\t_\t_\t_\t_\t{misc[i]}\n"
            for i in range(first, stop)
        )
        sentence = " ".join(text[starts[first] : ends[stop - 1]].split())
        yield f"# text = {sentence}\n" + "".join(rows)


def score_trees(expected: Treebank, predicted: Treebank, conditions: dict[str, str]) -> Report:
    """Return LAS and UAS as in CoNLL 2018: punctuation counts, and label subtypes do not."""
    sides, offsets = (expected, predicted), expected.words.edges
    gold, labels = map(_get_universal_labels, sides)
    has_head = expected.heads == predicted.heads
    is_correct = has_head & (gold == labels)
    confusion: Confusion = Counter(zip(gold[has_head], labels[has_head], strict=True))
    confusion.update((label, None) for label in gold[~has_head])
    confusion.update((None, label) for label in labels[~has_head])

    gold_bins, bins = (_bin_arc_lengths(side.heads, offsets) for side in sides)
    samples = gold_bins[is_correct], bins, gold_bins
    counts = (np.bincount(each, minlength=len(ARC_LENGTH_BINS)).tolist() for each in samples)
    by_length = dict(zip(ARC_LENGTH_BINS, map(Score.from_counts, *counts), strict=True))

    def find_errors() -> Iterator[Mistake]:
        for row in np.unique(find_sentence_indices(np.flatnonzero(~is_correct), offsets)).tolist():
            is_wrong = ~is_correct[offsets[row] : offsets[row + 1]]
            texts = (_annotate_arcs(side, row, is_wrong) for side in sides)
            yield dict(zip(("expected", "predicted"), texts, strict=True))

    metrics = {"las": float(is_correct.mean()), "uas": float(has_head.mean())}
    return Report(metrics, confusion, find_errors, {"arc_length": by_length}, conditions)


def _get_universal_labels(trees: Treebank) -> NDArray[np.object_]:
    names = [name.partition(":")[0] for name in trees.labels.forms]
    return np.array(names, object)[trees.labels.ids]


def _bin_arc_lengths(heads: Indices, offsets: Indices) -> Indices:
    lengths = abs(heads - compute_word_numbers(offsets)) * (heads > 0)
    return np.searchsorted([*ARC_LENGTH_BINS.values()], lengths, side="right") - 1


def _annotate_arcs(trees: Treebank, row: int, mask: NDArray[np.bool_]) -> AnnotatedText:
    words, labels = trees.words[row], trees.labels[row]
    heads = trees.heads[trees.words.edges[row] :]
    annotations = {
        (i, i + 1): labels[i] + (f" of {words[heads[i] - 1]}" if heads[i] else "")
        for i in np.flatnonzero(mask).tolist()
    }
    return AnnotatedText.from_words(words, annotations)
