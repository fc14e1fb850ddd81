"""The statistics of a data set that `nlpexp inspect` prints, in one form for every task."""

from collections import Counter
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.corpus import prepare_corpus
from nlpexp.data.sentences import Indices, Sentences, compute_edges
from nlpexp.data.sources import Dataset
from nlpexp.data.splits import NO_HASHES, Hashes
from nlpexp.errors import SettingsError
from nlpexp.tasks import TASKS, get_example_kind
from nlpexp.tasks.labelled.data import (
    MAX_PREVIEW_WORDS,
    InitialState,
    Kind,
    load_inherited,
    prepare_data,
)
from nlpexp.tasks.saved_model import SavedModel

EXAMPLE_COUNT = 3
MIN_DUPLICATE_TOKENS = 4  # a shorter line may recur in another split by chance


class SplitStats(NamedTuple):
    """The tokens and labels of one split."""

    ids: NDArray[np.integer]  # of its tokens; equal across splits
    edges: Indices  # of its lines, sentences or texts
    unknown: int  # tokens that the vocabulary lacks
    labels: Counter[str]


class DatasetStats(NamedTuple):
    """The splits of a data set, and its first training examples."""

    unit: str  # such as lines or sentences
    splits: dict[str, SplitStats]
    examples: list[str]  # of training, as they were read

    def sizes(self) -> list[list[str]]:
        """Return a table of sizes, unknown words and duplicates, with a column for each split."""
        training_rows = (
            _count_row_hashes(self.splits["train"]) if len(self.splits) > 1 else Counter[int]()
        )

        def format_column(name: str, split: SplitStats) -> list[str]:
            lengths = np.diff(split.edges)
            rows = _count_row_hashes(split) if name != "train" else {}
            shared = sum(count for row, count in rows.items() if row in training_rows)
            return [
                name,
                *(f"{number:,}" for number in (len(lengths), len(split.ids))),
                *(f"{number:,.0f}" for number in np.percentile(lengths, [0, 50, 100])),
                f"{split.unknown / max(1, len(split.ids)):.1%}",
                "" if name == "train" else f"{shared:,}",
            ]

        names = ["", self.unit, "words", "shortest", "median length", "longest", "unknown words"]
        names += [f"{self.unit} of {MIN_DUPLICATE_TOKENS}+ words also in train"]
        columns = [format_column(*item) for item in self.splits.items()]
        return list(map(list, zip(names, *columns, strict=True)))

    def labels(self) -> list[list[str]]:
        """Return a table of label counts by split, sorted by training frequency."""
        counts = {n: split.labels for n, split in self.splits.items()}
        names = sorted(sum(counts.values(), Counter[str]()), key=lambda x: (-counts["train"][x], x))
        rows = [[name, *(f"{each[name]:,}" for each in counts.values())] for name in names]
        return [["label", *counts], *rows] if rows else []


def compute_dataset_stats(
    task: str,
    dataset: Dataset,
    data_dir: Path | None,
    parent: SavedModel | None,
    parent_hashes: Hashes = NO_HASHES,
) -> DatasetStats:
    """Read `dataset` as `task` does, with the vocabulary of `parent` if there is one."""
    if kind := get_example_kind(task):
        return _compute_example_stats(
            kind,
            dataset,
            data_dir,
            InitialState(load_inherited(kind, parent), parent_hashes=parent_hashes),
        )
    if task not in TASKS:
        raise SettingsError(f"inspect applies only to built-in tasks, not to {task}.")
    inherited = parent.vocabulary().tokens if parent else []
    corpus = prepare_corpus(dataset, data_dir, inherited, task == "word_vectors", parent_hashes)
    words, splits = corpus.vocabulary, {}
    for name, ids in corpus.splits.items():
        is_end = ids == words.eos  # not counted as a word
        ends = np.flatnonzero(is_end[:-1])
        edges = np.concatenate([[0], ends - np.arange(len(ends)), [len(ids) - is_end.sum()]])
        splits[name] = SplitStats(ids[~is_end], edges, int((ids == words.unk).sum()), Counter())
    train, edges = splits["train"][:2]
    lines = (train[start:end][:MAX_PREVIEW_WORDS] for start, end in pairwise(edges) if end > start)
    examples = [" | ".join(words.tokens[i] for i in line) for line in islice(lines, EXAMPLE_COUNT)]
    return DatasetStats("lines", splits, examples)


def _compute_example_stats(
    kind: Kind, dataset: Dataset, data_dir: Path | None, start: InitialState
) -> DatasetStats:
    splits, lexicon, labels, *_ = prepare_data(kind, dataset, data_dir, start)
    words = Sentences.join([examples.words for examples in splits.values()])
    is_unknown = lexicon.encode(words).ids == lexicon.words.unk
    parts = np.split(
        words.ids, compute_edges([len(each.words.ids) for each in splits.values()])[1:-1]
    )
    stats = {
        name: SplitStats(
            ids,
            examples.words.edges,
            int(is_unknown[ids].sum()),
            kind.count_labels(examples, labels),
        )
        for (name, examples), ids in zip(splits.items(), parts, strict=True)
    }
    train = splits["train"]
    unit = f"passages and {kind.unit}" if kind.content == "questions" else kind.unit
    first = train.take(np.arange(min(EXAMPLE_COUNT, len(train))))
    return DatasetStats(unit, stats, list(kind.format_examples(first, labels)))


def _count_row_hashes(split: SplitStats) -> Counter[int]:
    spans = (
        span for span in pairwise(split.edges.tolist()) if span[1] - span[0] >= MIN_DUPLICATE_TOKENS
    )
    ids = np.asarray(split.ids)
    return Counter(hash(ids[start:end].tobytes()) for start, end in spans)
