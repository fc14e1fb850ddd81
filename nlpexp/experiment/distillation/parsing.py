"""Distillation of parsers. If the teacher or the student reads tags, a tagger predicts them."""

import hashlib
import logging
import shutil
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from nlpexp import __version__
from nlpexp.data.download import ensure_cached
from nlpexp.data.formats.conllu import BLANK
from nlpexp.data.sentences import Sentences
from nlpexp.data.treebank import Relations, Treebank
from nlpexp.errors import SettingsError
from nlpexp.experiment.composition import quote_literal
from nlpexp.experiment.distillation.base import Distiller, check_labels_known, find_rows_without
from nlpexp.experiment.distillation.predictions import Arrays, Predictions
from nlpexp.experiment.distillation.teacher import Teacher
from nlpexp.loading import load
from nlpexp.utils.files import encode_json

log = logging.getLogger(__name__)


class ParserDistiller(Distiller[Relations, Treebank]):
    """The targets are the teacher's best trees."""

    def check_teacher(self, teacher: Teacher) -> None:
        check_labels_known(Counter(self.train.labels.counts()), teacher.labels.names)
        tags = Counter(self.train.tags.counts())
        if _reads_tags(teacher.saved.description.arguments):
            if BLANK in tags:
                raise SettingsError(
                    "distill.teacher reads UPOS tags, and the training data has none to train a "
                    "tagger on. Train the teacher with model.use_tags=false."
                )
            check_labels_known(tags, teacher.labels.tags)

    def label(self, teacher: Teacher, words: Sentences, description: str) -> bytes:
        arguments = teacher.saved.description.arguments, self.context.arguments
        tagger_key = self._hash_tagged_words() if any(map(_reads_tags, arguments)) else None
        tag_names = sorted(self.train.tags.counts()) if tagger_key else [BLANK]
        load_tagger = cache(self._load_tagger)

        def predict(chunk: Sentences) -> Arrays:
            tag_ids = np.zeros_like(chunk.ids)
            if tagger_key:
                predicted = load_tagger(tagger_key).decode(chunk)
                tag_ids = np.array(list(map(tag_names.index, predicted.forms)))[predicted.ids]
            tags = Sentences(tag_names, tag_ids, chunk.edges)
            inputs = Treebank.from_words(chunk, tags, _get_location)
            trees = teacher.predictor.parse(inputs, constrained=False)
            arrays = {"tags": tag_ids, "heads": trees.heads, "relations": trees.labels.ids}
            return {name: array.astype(np.int32) for name, array in arrays.items()}

        return teacher.label(words, predict, {"tagger": tagger_key, "tags": tag_names}, description)

    def build_examples(self, predictions: Predictions) -> Treebank:
        """A relation's subtype is removed if the student lacks it."""
        known, words = set(self.labels.names), predictions.words
        names = [
            name if name in known else name.partition(":")[0]
            for name in predictions.metadata["labels"]["names"]
        ]
        relations = predictions.get_column("relations", names)
        tags = predictions.get_column("tags", predictions.metadata["tags"])
        heads = predictions.arrays["heads"].astype(np.int64)
        is_unknown = np.array([name not in known for name in names])[relations.ids]
        rows = find_rows_without(np.flatnonzero(is_unknown), words)
        return Treebank(words, tags, heads, relations, _get_location).take(rows)

    def join_examples(self, parts: list[Treebank]) -> Treebank:
        return Treebank.join(parts)

    def _hash_tagged_words(self) -> str:
        content = __version__ + self.train.words.fingerprint() + self.train.tags.fingerprint()
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    def _load_tagger(self, key: str) -> Any:
        """Return a `window_ner` of the training data's tags, which is cached under `key`."""

        def build(directory: Path) -> None:
            assert self.train_nested, "a parser that reads tags needs train_nested"
            log.info("Training a tagger on the training data, to tag distill.corpus, once.")
            pairs = zip(self.train.words, self.train.tags, strict=True)
            rows = ({"tokens": words, "tags": tags} for words, tags in pairs)
            path = directory / "train.jsonl"
            path.write_bytes(b"".join(encode_json(row, indent=None) for row in rows))
            overrides = ["model=window_ner", "trainer.max_epochs=10", "device=cpu", "dataset=files"]
            overrides += [f"dataset.train={quote_literal(str(path))}", "dataset.tag_column=tags"]
            self.train_nested(overrides, directory / "run")
            shutil.copytree(directory / "run" / "model", directory, dirs_exist_ok=True)
            shutil.rmtree(directory / "run")
            path.unlink()

        return load(ensure_cached(f"taggers/{key}", build), device=self.context.device.type)


def _reads_tags(arguments: dict[str, Any]) -> bool:
    return bool(arguments.get("use_tags", True))


def _get_location(token: int) -> str:
    return "distill.corpus"
