"""Choosing the texts that a teacher labels. None equals a validation or test example."""

import logging
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from nlpexp.data.formats.tables import TEXT
from nlpexp.data.formats.text import override_encoding_hint
from nlpexp.data.sentences import Sentences
from nlpexp.data.splits import Hashes, hash_sentences
from nlpexp.errors import DataError
from nlpexp.experiment.distillation.base import Distiller, Example
from nlpexp.experiment.distillation.corpus import match_lower_case
from nlpexp.experiment.distillation.predictions import Predictions
from nlpexp.experiment.distillation.teacher import Teacher

log = logging.getLogger(__name__)

BLOCK_SENTENCES = 50_000  # of the corpus, held as strings at a time


def label_texts(
    distiller: Distiller[Any, Any], teacher: Teacher, scored_hashes: Hashes
) -> dict[str, bytes]:
    """Return the serialized `Predictions` for the `corpus`, and for any `synthetic` text.

    `scored_hashes` are those of the validation and test examples.
    """
    distiller.check_teacher(teacher)
    words = match_lower_case(_read_corpus(distiller, scored_hashes), distiller.train.words)
    files = {"corpus": distiller.label(teacher, words, "distill.corpus")}
    if distiller.synthetic_copy_count:
        corpus = distiller.build_examples(Predictions.from_bytes(files["corpus"]))
        words = distiller.synthesize(corpus)
        words = words.take(np.flatnonzero(~np.isin(hash_sentences(words), scored_hashes)))
        if len(words):
            files["synthetic"] = distiller.label(teacher, words, "synthetic text")
    return files


def _read_corpus(distiller: Distiller[Any, Any], scored_hashes: Hashes) -> Sentences:
    """Return the sentences of the corpus, with two for each pair."""
    settings, excluded, dropped_count = distiller.settings, set(scored_hashes.tolist()), 0

    def is_scored(example: Example) -> bool:
        text = "\t".join(map("".join, example))  # as `hash_examples` joins a pair
        return int(hash_sentences([[text]])[0]) in excluded

    def read_unscored_examples() -> Iterator[Example]:
        nonlocal dropped_count
        for texts, examples in distiller.read_examples():
            is_line_scored = len(examples) > 1 and is_scored([text.split() for text in texts])
            kept = [] if is_line_scored else [each for each in examples if not is_scored(each)]
            dropped_count += len(examples) - len(kept)
            yield from kept

    sentences = chain.from_iterable(islice(read_unscored_examples(), settings.max_examples))
    blocks = iter(lambda: list(islice(sentences, BLOCK_SENTENCES)), [])
    try:
        with override_encoding_hint("distill.encoding="):
            words = Sentences.join(list(map(Sentences.from_lists, blocks)))
    except DataError as error:  # the readers name the setting of the training data
        raise DataError(str(error).replace(TEXT.option, "distill.column=")) from None
    if dropped_count:
        message = "Dropped %s examples of distill.corpus that equal validation or test data."
        log.info(message, f"{dropped_count:,}")
    if not len(words):
        rest = " besides validation or test data" * bool(dropped_count)
        raise DataError(f"distill.corpus={settings.corpus} holds no text{rest}.")
    words.check_sizes(settings.corpus)
    return words
