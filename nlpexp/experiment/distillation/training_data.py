"""Adding a teacher's predictions to a student's training data."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nlpexp.data.sentences import Sentences
from nlpexp.data.splits import Overlap
from nlpexp.errors import DataError, RunError
from nlpexp.experiment.distillation.base import Distiller
from nlpexp.experiment.distillation.classification import ClassifierDistiller
from nlpexp.experiment.distillation.corpus import match_upper_case
from nlpexp.experiment.distillation.labelling import label_texts
from nlpexp.experiment.distillation.parsing import ParserDistiller
from nlpexp.experiment.distillation.predictions import Predictions
from nlpexp.experiment.distillation.settings import Distill
from nlpexp.experiment.distillation.tagging import TaggerDistiller
from nlpexp.experiment.distillation.teacher import Teacher
from nlpexp.experiment.pretrained_vectors import TrainNested
from nlpexp.experiment.run_data import load_training_hashes
from nlpexp.runs.directory import RunDirectory
from nlpexp.tasks.context import TaskContext
from nlpexp.tasks.labelled.data import InitialState, Kind, PreparedData, create_split_reader
from nlpexp.tasks.labelled.lexicon import Lexicon
from nlpexp.tasks.labelled.mixture import Mixture
from nlpexp.training.trainer import Callback, Trainer
from nlpexp.utils.files import write_bytes

log = logging.getLogger(__name__)

DIRECTORY = "model_labelled"  # in a run directory; also the key of its hashes in the data's facts
DISTILLERS: dict[str, type[Distiller[Any, Any]]] = {
    "classification": ClassifierDistiller,
    "parsing": ParserDistiller,
    "tagging": TaggerDistiller,
}
LABELLED_SHARE, MAX_REPEATS = 0.1, 20  # of an epoch's tokens, by default


class Distillation(Callback):
    """Extends a task's training data. As a callback, it saves the predictions in the run directory.

    `resumed` is a run directory with a checkpoint, whose saved predictions replace the teacher.
    """

    teacher: Teacher  # from `attach` until it has labelled the text
    mixture: Mixture

    def __init__(
        self, settings: Distill, resumed: RunDirectory | None, train_nested: TrainNested | None
    ) -> None:
        self.settings = settings
        self.resumed = resumed
        self.train_nested = train_nested
        self.files: dict[str, bytes] = {}  # the serialized predictions, by name

    def attach(self, context: TaskContext) -> TaskContext:
        """Return `context` with this distillation. The teacher's data counts as a parent's."""
        changes: dict[str, Any] = {"add_model_labelled": self.add_model_labelled}
        if not self.resumed:
            location, trust_code = str(self.settings.teacher), bool(self.settings.trust_code)
            self.teacher = Teacher(location, context.task, context.device, trust_code)
            hashes = load_training_hashes(self.teacher.saved, context.dataset)
            if not len(hashes):
                log.warning(
                    "distill.teacher has no record of its training data, so nothing checks that "
                    "it never saw the validation or test data. Give its whole run directory."
                )
            changes["parent_hashes"] = np.union1d(context.parent_hashes, hashes)
        return replace(context, **changes)

    def add_model_labelled(
        self, context: TaskContext, kind: Kind, prepared: PreparedData, start: InitialState
    ) -> tuple[PreparedData, Mixture]:
        """Return `prepared` with the model-labelled examples after the labelled ones."""
        train = prepared.splits["train"]
        distiller = DISTILLERS[context.task](
            self.settings, context, train, prepared.lexicon, prepared.labels, self.train_nested
        )
        if self.resumed:
            assert context.resumed
            self.files = _read_files(self.resumed.path, context.resumed["data"][DIRECTORY])
        else:
            _warn_of_overlap(prepared.overlap, kind.unit)
            scored = [each for split, each in prepared.splits.items() if split != "train"]
            scored_hashes = np.concatenate(list(map(kind.hash_examples, scored)))
            self.files = label_texts(distiller, self.teacher, scored_hashes)
            del self.teacher  # frees its weights
            torch.cuda.empty_cache()

        predictions = {name: Predictions.from_bytes(file) for name, file in self.files.items()}
        parts = {name: distiller.build_examples(each) for name, each in predictions.items()}
        corpus = parts["corpus"]
        if dropped_count := len(predictions["corpus"].words) - len(corpus.words):
            message = "Dropped %s corpus %s whose predicted labels are not in the training data."
            log.info(message, f"{dropped_count:,}", kind.unit)
        if not len(corpus):
            raise DataError("distill.teacher predicts only labels that the training data lacks.")
        corpus = replace(corpus, words=match_upper_case(corpus.words, train.words))
        synthetic = [parts["synthetic"]] if "synthetic" in parts else []
        joined = distiller.join_examples([train, *synthetic, corpus])

        if not start.resumed:  # without the synthetic sentences, whose new words must be unknown
            words = Sentences.join([train.words, corpus.words])
            prepared = _rebuild_lexicon(words, context, kind, prepared, start)
        lexicon = prepared.lexicon
        mixture = Mixture(
            labelled_count=len(train),
            synthetic_count=sum(map(len, synthetic)),
            corpus_count=len(corpus),
            repeats=self.settings.repeats or _choose_repeats(train.words, joined.words),
            final_share=self.settings.final_share or 0.0,
            soft_targets=distiller.build_soft_targets(predictions["corpus"]),
        )
        _log_mixture(mixture, kind.unit, lexicon)
        self.mixture = mixture
        hashes = {name: hashlib.sha256(file).hexdigest() for name, file in self.files.items()}
        prepared = prepared._replace(
            splits=prepared.splits | {"train": joined},
            encoded=lexicon.encode(joined.words),
            facts=prepared.facts | {DIRECTORY: hashes},
            training_hashes=np.concatenate([prepared.training_hashes, kind.hash_examples(corpus)]),
        )
        return prepared, mixture

    def on_train_start(self, trainer: Trainer) -> None:
        self.mixture.get_progress = lambda: trainer.step / trainer.budget.total_steps
        if trainer.is_rank_zero and not self.resumed:
            for name, file in self.files.items():
                write_bytes(_get_path(trainer.run_directory, name), file)
        self.files = {}


def _get_path(run_directory: Path, name: str) -> Path:
    return run_directory / DIRECTORY / f"{name}.safetensors"


def _read_files(run_directory: Path, hashes: dict[str, str]) -> dict[str, bytes]:
    """Return the predictions in `run_directory`, which must have the checkpoint's `hashes`."""
    files = {}
    for name, expected in hashes.items():
        path = _get_path(run_directory, name)
        files[name] = path.read_bytes() if path.is_file() else b""
        if hashlib.sha256(files[name]).hexdigest() != expected:
            raise RunError(f"{path} is missing or damaged. Copy the whole run directory again.")
    return files


def _rebuild_lexicon(
    words: Sentences, context: TaskContext, kind: Kind, prepared: PreparedData, start: InitialState
) -> PreparedData:
    """Return `prepared` with the lexicon of `words`, and the scored splits as that tokenizes them.

    A resumed run and `nlpexp evaluate` read them with the same lexicon.
    """
    original, dataset = prepared.lexicon, context.dataset
    parent = start.inherited[0] if start.inherited else None
    sizes = dataset.min_count or 1, dataset.max_vocab
    lexicon = Lexicon.from_sentences(
        words, original.tokenizer, original.came_tokenised, *sizes, start.vectors, parent
    )
    sources = dataset.texts(context.data_dir)
    splits, facts, *_ = create_split_reader(kind, dataset, sources, start.parent_hashes).read_all(
        lambda source: kind.read_checked(source, dataset, lexicon.segmenter)
    )
    lexicon.pin_encoding(splits["valid"].words)
    return prepared._replace(splits=splits, lexicon=lexicon, facts=facts)


def _choose_repeats(train: Sentences, joined: Sentences) -> int:
    ratio = len(joined.ids) / len(train.ids) - 1
    return min(MAX_REPEATS, max(1, round(ratio * LABELLED_SHARE / (1 - LABELLED_SHARE))))


def _warn_of_overlap(overlap: Overlap, unit: str) -> None:
    """Duplicates that the student's own training data has too are only logged, as overlap."""
    for split, counts in overlap.items():
        if (count := counts.get("init_from", 0)) > counts["train"]:
            log.warning(
                "distill.teacher or init_from was trained on %s %s %s, so the %s score is too "
                "high. Train the teacher on the same split as the student.",
                *(f"{count:,}", split, unit, split),
            )


def _log_mixture(mixture: Mixture, unit: str, lexicon: Lexicon) -> None:
    synthetic = f", {mixture.synthetic_count:,} synthetic" * bool(mixture.synthetic_count)
    log.info(
        f"Model-labelled {unit}: {mixture.corpus_count:,} from the corpus{synthetic}. An epoch has "
        f"those, and the labelled ones × {mixture.repeats}. Vocabulary: {len(lexicon.words):,}."
    )
