"""Reading labelled data for training: examples, splits, lexicon and labels. It needs no torch."""

import hashlib
import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from nlpexp.data.labels import Labels, LabelSettings
from nlpexp.data.sentences import Indices, Sentences
from nlpexp.data.sources import Content, Dataset, FileText, MemoryText, Source
from nlpexp.data.splits import (
    NO_HASHES,
    Hashes,
    Overlap,
    hash_sentences,
    log_overlap,
    split_groups_by_position,
)
from nlpexp.data.tokenizers import Segmenter, Tokenizer
from nlpexp.errors import DataError, SettingsError
from nlpexp.protocols import State
from nlpexp.settings import check_settings
from nlpexp.tasks.labelled.lexicon import Encoded, Lexicon
from nlpexp.tasks.labelled.splitting import ExampleSchema, SplitReader, log_held_out
from nlpexp.tasks.saved_model import SavedModel, make_corruption_error
from nlpexp.tasks.word_vectors.predictor import WordVectors
from nlpexp.utils.files import read_json

LABELS = "labels.json"
MAX_PREVIEW_WORDS = 40  # of an example


class Examples(Protocol):
    """The labelled examples of one split."""

    @property
    def words(self) -> Sentences:
        """Their tokens."""

    @property
    def came_tokenised(self) -> bool:
        """Whether the file gave tokens, rather than raw text."""

    def __len__(self) -> int: ...

    def take(self, rows: Indices) -> Self:
        """Return the examples at `rows`."""

    def fingerprint(self) -> str:
        """Return a string that changes whenever the examples do."""


L = TypeVar("L", bound=Labels)
E = TypeVar("E", bound=Examples)


class ExampleKind(ExampleSchema[E], Generic[L, E]):
    """The reader and the label set of one task."""

    content: ClassVar[Content]
    reading_settings: ClassVar[tuple[str, ...]] = ()
    labels_class: type[L]

    @abstractmethod
    def read(self, source: Source, settings: LabelSettings, segmenter: Segmenter | None) -> E:
        """Return the examples of `source`. With no `segmenter`, the data decides the tokenizer."""

    @abstractmethod
    def choose_labels(self, train: E, inherited: L | None) -> L:
        """Return the labels of `train`, after any `inherited` through `init_from`."""

    @abstractmethod
    def format_examples(self, examples: E, labels: L) -> Iterator[str]:
        """Yield each example with its gold annotation, as readable text."""

    def count_labels(self, examples: E, labels: L) -> Counter[str]:
        """Return how often each label occurs in `examples`."""
        return Counter()

    def take_examples(self, examples: E, rows: Indices) -> E:
        return examples.take(rows)

    def describe_examples(self, examples: E) -> dict[str, Any]:
        return {
            self.unit: len(examples),
            "tokens": len(examples.words.ids),
            "sha256": hashlib.sha256(examples.fingerprint().encode()).hexdigest(),
        }

    def hash_examples(self, examples: E) -> Hashes:
        return hash_sentences(examples.words)

    def groups(self, examples: E) -> Indices:
        return np.arange(len(examples))

    def read_checked(
        self, source: Source, settings: LabelSettings, segmenter: Segmenter | None
    ) -> E:
        """Return the result of `read`, or raise `DataError` if it is empty or over a limit."""
        if not len(examples := self.read(source, settings, segmenter)):
            raise DataError(f"{source} holds no {self.unit}.")
        examples.words.check_sizes(source)
        return examples

    def load_labels(self, saved: SavedModel) -> L:
        """Return the labels of `saved`."""
        try:
            return check_settings(self.labels_class, read_json(saved.directory / LABELS))
        except (OSError, ValueError, TypeError, SettingsError):
            raise make_corruption_error(saved.directory / LABELS) from None


log = logging.getLogger(__name__)

MAX_CACHED = 4


Kind = ExampleKind[Any, Any]


class InitialState(NamedTuple):
    """The state that a run begins with, besides its data."""

    inherited: tuple[Lexicon, Any] | None = None  # with the labels, from `init_from`
    vectors: WordVectors | None = None
    resumed: State | None = None
    parent_hashes: Hashes = NO_HASHES  # of the examples that `init_from` trained on, sorted


def load_inherited(kind: Kind, parent: SavedModel | None) -> tuple[Lexicon, Any] | None:
    """Return the lexicon and the labels of `parent`, if there is one."""
    return (Lexicon.load(parent), kind.load_labels(parent)) if parent else None


class PreparedData(NamedTuple):
    """The splits of a data set, with their lexicon, labels and hashes."""

    splits: dict[str, Any]
    lexicon: Lexicon
    labels: Any
    encoded: Encoded  # the training words
    facts: dict[str, Any]
    overlap: Overlap
    training_hashes: Hashes


_cache: dict[tuple[Any, ...], PreparedData] = {}  # for the later jobs of a sweep


def prepare_data(
    kind: Kind,
    dataset: Dataset,
    data_dir: Path | None,
    start: InitialState,
    is_one_of_many: bool = False,
) -> PreparedData:
    """Read and split `dataset`. With `is_one_of_many`, a sweep's jobs share the result."""
    sources: dict[str, Any] = dataset.texts(data_dir)
    is_from_scratch = not (start.inherited or start.vectors or start.resumed)
    if (
        is_one_of_many
        and is_from_scratch
        and all(type(s) in (FileText, MemoryText) for s in sources.values())
    ):
        key = type(kind), repr(dataset), *(source.fingerprint() for source in sources.values())
        if key not in _cache:
            if len(_cache) >= MAX_CACHED:
                _cache.clear()
            _cache[key] = _prepare(kind, dataset, sources, start)
        prepared = _cache[key]
    else:
        prepared = _prepare(kind, dataset, sources, start)
    _log_summary(prepared, dataset, kind.unit)
    return prepared


def create_split_reader(
    kind: Kind, dataset: Dataset, sources: dict[str, Any], parent_hashes: Hashes
) -> SplitReader[Any]:
    """Return the reader of `sources`. The training data is tokenized without a lexicon."""
    segmenter = None if dataset.tokenizer == "auto" else Segmenter(dataset.tokenizer, {})

    def read_train(source: Source) -> Any:
        return kind.read_checked(source, dataset, segmenter)

    return SplitReader(kind, dataset, sources, read_train, parent_hashes)


def _prepare(
    kind: Kind, dataset: Dataset, sources: dict[str, Any], start: InitialState
) -> PreparedData:
    """Read the training split first, since it decides how the others are tokenized."""
    reader = create_split_reader(kind, dataset, sources, start.parent_hashes)
    train = reader.train
    if start.resumed:
        lexicon = Lexicon.from_dict(start.resumed["lexicon"], start.resumed["vectors"])
        labels = kind.labels_class(**start.resumed["labels"])
    else:
        old_lexicon, old_labels = start.inherited or (None, None)
        name = "words" if dataset.tokenizer == "auto" else dataset.tokenizer
        tokenizer = Tokenizer(name, dataset.lowercase)
        sizes = dataset.min_count or 1, dataset.max_vocab
        lexicon = Lexicon.from_sentences(
            train.words, tokenizer, train.came_tokenised, *sizes, start.vectors, old_lexicon
        )
        labels = kind.choose_labels(train, old_labels)
    splits, facts, overlap, hashes = reader.read_all(
        lambda source: kind.read_checked(source, dataset, lexicon.segmenter)
    )
    lexicon.pin_encoding(splits["valid"].words)
    return PreparedData(
        splits, lexicon, labels, lexicon.encode(train.words), facts, overlap, hashes
    )


def hash_first_examples(
    kind: Kind, source: Any, dataset: Dataset, count: int, split_seed: int | None
) -> Hashes:
    """Return the hashes of the first `count` examples of `source`.

    With a `split_seed`, those that the split by position holds out are left out.
    """
    examples = kind.read_checked(source, dataset, None)
    examples = examples.take(np.arange(min(count, len(examples))))
    hashes = kind.hash_examples(examples)
    return (
        hashes
        if split_seed is None
        else hashes[split_groups_by_position(kind.groups(examples), split_seed)[0]]
    )


def _log_summary(prepared: PreparedData, dataset: Dataset, unit: str) -> None:
    splits, lexicon, labels, _, facts, overlap, _ = prepared
    sizes = ", ".join(f"{split} {len(examples):,}" for split, examples in splits.items())
    log.info("%s: %s. Vocabulary: %s.", unit.capitalize(), sizes, f"{len(lexicon.words):,}")
    log.info("Tokenizer, for raw text: %s.", lexicon.tokenizer)
    if labels.names:
        log.info("Labels (%d): %.300s", len(labels.names), ", ".join(labels.names))
    log_held_out(facts, dataset, unit)
    log_overlap(overlap, unit)
