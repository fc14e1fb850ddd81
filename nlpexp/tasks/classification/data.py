"""Classification data, without torch: reading labelled texts and checking their labels."""

import logging
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.classified import Classified, read_classified, split_text_input
from nlpexp.data.formats.text import BLOCK_CHARS
from nlpexp.data.label_cells import SEPARATOR_PATTERN, format_label_list
from nlpexp.data.labels import Labels, LabelSettings, LabelType, is_number
from nlpexp.data.sentences import Sentences
from nlpexp.data.sources import Source
from nlpexp.data.splits import Hashes, hash_sentences
from nlpexp.data.tokenizers import UNK, Segmenter, choose_tokenizer, normalize_word
from nlpexp.errors import DataError, SettingsError
from nlpexp.settings import Positive
from nlpexp.tasks.labelled.data import MAX_PREVIEW_WORDS, ExampleKind

log = logging.getLogger(__name__)

REGRESSION_OUTPUT = "value"
REGRESSION_STRATA = 10


class TextLabels(Labels):
    """A classifier's outputs, one for each of `names`, and the form of its examples."""

    label_type: LabelType = "multiclass"
    is_pair: bool = False
    mean: float = 0.0  # of a regressor's training targets, which it learns standardised
    std: Positive = 1.0

    def encode(self, labels: list[Any]) -> NDArray[Any]:
        """Return training targets: class indices [examples], or floats [examples, names]."""
        if self.label_type == "multiclass":
            return self.indices(labels)
        if self.label_type == "regression":
            return ((np.array(labels) - self.mean) / self.std).astype(np.float32)[:, None]
        return self.encode_label_sets(labels).astype(np.float32)

    def encode_label_sets(self, label_sets: list[tuple[str, ...]]) -> NDArray[np.bool_]:
        """Return the indicator matrix [examples, names]. Unknown labels are left out."""
        indices = {name: index for index, name in enumerate(self.names)}
        matrix = np.zeros((len(label_sets), len(indices)), bool)
        for row, names in enumerate(label_sets):
            matrix[row, [indices[name] for name in names if name in indices]] = True
        return matrix


class Texts(ExampleKind[TextLabels, Classified]):
    """Reads texts or text pairs, each with a class, a set of labels or a number."""

    content = "classified texts"
    unit = "texts"
    reading_settings = ("column", "label_column", "labels", "label_type")
    labels_class = TextLabels

    def read(
        self, source: Source, settings: LabelSettings, segmenter: Segmenter | None
    ) -> Classified:
        rows = list(read_classified(source, settings))
        texts = [text for each, _ in rows for text in split_text_input(each)]
        came_tokenised = False
        if segmenter is None:
            came_tokenised = choose_tokenizer("\n".join(texts)[:BLOCK_CHARS]) == "whitespace"
            segmenter = Segmenter("whitespace" if came_tokenised else "words", {})
        words = tokenize_texts(texts, segmenter, split_unicode_spaces=settings.is_strict)
        labels, label_type = [label for _, label in rows], settings.label_type or "multiclass"
        return Classified(words, labels, came_tokenised, label_type, len(texts) > len(rows))

    def choose_labels(self, train: Classified, inherited: TextLabels | None) -> TextLabels:
        form = train.label_type, train.is_pair
        if inherited and (inherited.label_type, inherited.is_pair) != form:
            raise SettingsError(
                f"The model of init_from takes {format_example_form(inherited)}, and this data has "
                f"{format_example_form(train)}. To reuse only its word vectors, give it as "
                "embeddings.source="
            )
        labels = inherited or TextLabels(names=[], label_type=form[0], is_pair=form[1])
        if train.label_type == "regression":
            return _choose_scale(np.array(train.labels), labels)
        counts = self.count_labels(train, labels)
        if train.label_type == "multilabel":
            _check_label_sets(train.labels)
        else:
            _check_classes(train.labels, is_new=not inherited)
        if not inherited and len(counts) > max(10, 0.8 * counts.total()):
            raise DataError(
                f"The {len(train):,} training texts have {len(counts):,} labels, such as "
                f"{next(iter(counts))!r:.40}. A line should start with its label; otherwise give "
                "the columns' names or indices with dataset.column= and dataset.label_column="
            )
        labels = labels.with_names(counts)
        labels.check_names_distinct()
        return labels

    def format_examples(self, examples: Classified, labels: TextLabels) -> Iterator[str]:
        for row, label in enumerate(examples.labels):
            texts = (" | ".join(words[:MAX_PREVIEW_WORDS]) for words in examples.get_words(row))
            name = format_label_list(label) if isinstance(label, tuple) else label
            yield f"{'(none)' if name == '' else name}: {' || '.join(texts)}"

    def count_labels(self, examples: Classified, labels: TextLabels) -> Counter[str]:
        """Return the count of each label, or for regression of each interval of values."""
        if examples.label_type == "regression":
            power = 10.0 ** math.floor(math.log10(labels.std))
            width = power * max(n for n in (0.5, 1, 2, 5) if n * power <= labels.std)
            bins = (math.floor(round(value / width, 9)) for value in examples.labels)
            return Counter(f"[{n * width:.10g}, {(n + 1) * width:.10g})" for n in bins)
        is_nested = examples.label_type == "multilabel"
        return Counter(chain.from_iterable(examples.labels) if is_nested else examples.labels)

    def get_strata(self, examples: Classified) -> Sequence[Collection[str]]:
        """Return each example's labels, or for regression the decile of its value."""
        labels = examples.labels
        if examples.label_type == "regression":
            deciles = np.searchsorted(np.sort(labels), labels) * REGRESSION_STRATA // len(labels)
            return [[str(decile)] for decile in deciles.tolist()]
        return labels if examples.label_type == "multilabel" else [[label] for label in labels]

    def hash_examples(self, examples: Classified) -> Hashes:
        if not examples.is_pair:
            return super().hash_examples(examples)
        texts = list(examples.words)
        return hash_sentences([*a, "\t", *b] for a, b in zip(texts[::2], texts[1::2], strict=True))


def format_example_form(holder: TextLabels | Classified) -> str:
    """Return the kind of input and the label type of `holder`, for a message."""
    return f"{'text pairs' if holder.is_pair else 'single texts'} with {holder.label_type} labels"


def _choose_scale(values: NDArray[np.float64], labels: TextLabels) -> TextLabels:
    """Return `labels` with the mean and deviation of `values`, unless inherited ones are close."""
    mean, std = float(values.mean()), float(values.std())
    if not (np.ptp(values) and std):
        raise DataError(f"Every training text has the value {values[0]:g}.")
    is_close = abs(mean - labels.mean) < 2 * labels.std and 1 / 2 < std / labels.std < 2
    if labels.names and is_close:
        return labels
    return labels.model_copy(update={"names": [REGRESSION_OUTPUT], "mean": mean, "std": std})


def _check_classes(values: list[str], is_new: bool) -> None:
    """Raise `DataError` unless `values` are classes. Only `is_new` ones may not be fractions."""
    if len(names := set(values)) < 2:
        raise DataError(f"Every training text has the label {values[0]}. A classifier needs two.")
    non_integers = [name for name in sorted(names) if not name.lstrip("+-").isdecimal()]
    if is_new and non_integers and all(map(is_number, names)):
        raise DataError(
            f"The training labels are real numbers, such as {non_integers[0]}, and a classifier "
            "would learn each as a separate class. Add dataset.label_type=regression (or "
            "multilabel, if they are lists), or choose another column with dataset.label_column="
        )
    words = [label for label in non_integers if not is_number(label)]
    if len(values) > 10 and len(words) == 1 and values.count(words[0]) == 1:
        raise DataError(
            f"One training text has the label {words[0]!r:.40}, and every other label is a "
            "number. Correct or remove that row."
        )
    for name in sorted(filter(SEPARATOR_PATTERN.search, names)):
        if name.startswith("[") or names.issuperset(map(str.strip, SEPARATOR_PATTERN.split(name))):
            message = "%.60r is one class. If it is a list, add dataset.label_type=multilabel."
            log.warning(message, name)
            break


def _check_label_sets(label_sets: list[tuple[str, ...]]) -> None:
    """Raise `DataError` if all `label_sets` are equal, or were not split at their separator."""
    if len(set(label_sets)) < 2:
        found = format_label_list(label_sets[0]) or "none"
        raise DataError(f"Every training text has the same labels: {found:.100}.")
    names = set(chain.from_iterable(label_sets))
    joined = sorted(name for name in names if " " in name and names.issuperset(name.split()))
    if joined and max(map(len, label_sets)) == 1:
        raise DataError(
            f"{joined[0]!r:.60} looks like several labels. Separate them with commas, semicolons "
            "or |, since a label may contain a space."
        )


def tokenize_texts(
    texts: list[str], segmenter: Segmenter, split_unicode_spaces: bool = True
) -> Sentences:
    """Return the words of each of `texts`. An empty text becomes one unknown word.

    With `split_unicode_spaces`, a no-break space separates words, unless it is in a known word.
    """

    def split_word(word: str) -> list[str]:
        return [word] if normalize_word(word) in segmenter.known else word.split()

    def tokenize(text: str) -> list[str]:
        words = segmenter.words(text)
        if split_unicode_spaces and not text.isascii():
            words = [part for word in words for part in split_word(word)]
        return words or [UNK]

    return Sentences.from_lists(map(tokenize, texts))
