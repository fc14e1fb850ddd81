"""Training data for word vectors: co-occurrence counts, word2vec's passages and GloVe's tiles."""

import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from nlpexp.data.download import get_cache_root
from nlpexp.data.vocabulary import Ids
from nlpexp.errors import DataError
from nlpexp.kernels.cooccurrence import RECORD, count_cooccurrences, shuffle_into_tiles
from nlpexp.kernels.sampling import LINE_END, Corpus, build_alias_table
from nlpexp.utils.threads import get_thread_count

Ramp = Literal["flat", "linear", "harmonic"]
T = TypeVar("T")

BLOCK_WORDS = 900  # GloVe's rows for this many words fit a core's cache
_CHUNK_TOKENS = 1 << 16


class Cells(NamedTuple):
    """The nonzero entries of a co-occurrence matrix, in coordinate format."""

    rows: NDArray[np.int32]
    columns: NDArray[np.int32]
    counts: NDArray[np.float32]


class CooccurrenceCounter:
    """Counts co-occurrences within lines, after removing the words that are not `is_kept`."""

    def __init__(self, ids: Ids, is_kept: NDArray[np.bool_], eos: int) -> None:
        self.ids, self.is_kept, self.eos = np.asarray(ids), is_kept, eos
        # Word i is in block i % blocks, which spreads the frequent ones. An odd number also
        # spreads a block's rows over the cache.
        self.block_count = min(max(len(is_kept) // BLOCK_WORDS, 15), 127) | 1

    def check_has_pairs(self) -> None:
        """Raise `DataError` unless two kept words share a line."""
        for start in range(0, len(self.ids), _CHUNK_TOKENS):
            ids = self.ids[start : start + 2 * _CHUNK_TOKENS]
            is_kept = self.is_kept[ids[self.is_kept[ids] | (ids == self.eos)]]
            if (is_kept[:-1] & is_kept[1:]).any():
                return
        raise DataError(
            "No two words of the vocabulary share a line, so there is nothing to learn from. "
            "Give running text, with a sentence or more on each line."
        )

    def count_by_block(
        self, window: int, ramp: Ramp, convert: Callable[[int, Cells], T]
    ) -> Iterator[T]:
        """Yield `convert(block, cells)` for each block of rows, without the whole matrix."""
        distances = np.arange(1.0, window + 1)
        weights = {
            "flat": distances**0,
            "linear": distances[::-1].copy(),
            "harmonic": 1 / distances,
        }
        words = np.arange(len(self.is_kept))
        token_blocks = np.where(self.is_kept, words % self.block_count, self.block_count).astype(
            "u1"
        )[self.ids]
        rank_type = np.min_scalar_type(len(words) // self.block_count)

        def count_block(block: int) -> T:
            positions = np.flatnonzero(token_blocks == block)
            ranks = (self.ids[positions] // self.block_count).astype(rank_type)
            positions = positions[np.argsort(ranks, kind="stable")]
            capacity = 1 + int(np.minimum(2 * window * np.bincount(ranks), len(words)).sum())
            cells = Cells(
                np.empty(capacity, "i4"), np.empty(capacity, "i4"), np.empty(capacity, "f4")
            )
            text = self.ids.reshape(-1, 1)
            size = count_cooccurrences(
                text, positions, self.is_kept, self.eos, weights[ramp], *cells
            )
            return convert(block, Cells._make(array[:size] for array in cells))

        worker_count = get_thread_count()
        with ThreadPoolExecutor(worker_count) as pool:
            for first in range(
                0, self.block_count, 2 * worker_count
            ):  # bounds the memory of results
                yield from pool.map(
                    count_block, range(self.block_count)[first : first + 2 * worker_count]
                )

    def count_by_window(self, window: int, ramp: Ramp = "flat") -> Any:
        """Return the sparse [words, words] counts within `window` words, weighted by `ramp`."""
        blocks = self.count_by_block(window, ramp, lambda _, cells: cells)
        rows, columns, counts = map(np.concatenate, zip(*blocks, strict=True))
        return sparse.csr_array((counts, (rows, columns)), shape=[len(self.is_kept)] * 2)

    def count_by_document(self) -> Any:
        """Return the sparse [words, lines] counts."""
        lines, is_counted = np.cumsum(self.ids == self.eos, dtype=np.int32), self.is_kept[self.ids]
        if lines[-1] < 2:
            raise DataError(
                "model.context=document needs at least 2 lines, which are the documents."
            )
        cells = self.ids[is_counted], lines[is_counted]
        shape = len(self.is_kept), lines[-1]
        return sparse.csr_array((np.ones(len(cells[0]), "f4"), cells), shape=shape)


# Word2vec's batches are short passages from all over the corpus, in a new order each epoch.


PASSAGE_TOKENS = 256
MAX_PASSAGE_TOKENS = PASSAGE_TOKENS * 3 // 2 + 2  # the first and the last passage can be longer
STEP_TOKENS = 200_000  # at most, so that signals and the time limit are checked often
MIN_STEPS = 100  # per epoch, so that the learning rate falls smoothly
NOISE_POWER = 0.75
MIN_SUBSAMPLED_COUNT = 50  # in a tiny corpus every word exceeds the frequency threshold


class TileShape(NamedTuple):
    """A tile is `window_count` consecutive windows, which share `negative_count` negatives."""

    window_count: int
    negative_count: int


class WindowSampler:
    """The corpus, with the distributions from which word2vec's examples are drawn."""

    def __init__(
        self,
        ids: Ids,
        counts: NDArray[np.float64],  # 0 for tokens that are not trained
        eos: int,
        *,
        is_cbow: bool,
        window: int,
        is_dynamic: bool,
        subsample: float,
        negatives: int,
    ) -> None:
        self.ids = np.asarray(ids)
        self.is_cbow, self.negatives = is_cbow, negatives
        ratio = max(subsample * counts.sum(), MIN_SUBSAMPLED_COUNT) / np.maximum(counts, 1)
        self.keep = ((np.sqrt(ratio) + ratio if subsample else 1.0) * (counts > 0)).astype("f4")
        self.keep[eos] = LINE_END
        noise, kept = counts**NOISE_POWER, counts * self.keep.clip(0, 1) / len(ids)
        # Skip-gram's loss is a sum over pairs, so it takes the expectation over the window's size.
        self.corpus = Corpus(
            self.ids, self.keep, build_alias_table(noise), window, is_dynamic and is_cbow
        )
        self.keep_rate = float(kept.sum())
        self.reach = min(window, MAX_PASSAGE_TOKENS)
        distances = np.arange(self.reach + 1)
        weights = (window + 1 - distances) / window if is_dynamic and not is_cbow else 1.0
        self.pair_weights = (weights * (distances > 0)).astype("f4")  # by distance
        # For each token read, about how many predictions the most frequent word is part of.
        self.max_predictions_per_token = window * (
            kept.max() + kept.sum() * negatives * noise.max() / noise.sum()
        )

    def choose_tile_shape(self, pooled_sets: int, reuse: int, multiple: int) -> TileShape:
        """Pool `pooled_sets` sets of negatives, and draw a set for about every `reuse` windows.

        Both sizes are rounded up to a `multiple`.
        """
        negative_count = round_up(pooled_sets * self.negatives, multiple)
        set_count = negative_count / self.negatives if self.negatives else pooled_sets
        window_count = min(round(set_count * reuse), MAX_PASSAGE_TOKENS)
        return TileShape(round_up(window_count, multiple), negative_count)

    def batches(self, seed: int, epoch: int, size: int | None) -> list["Passages"]:
        """Return an epoch's steps, each of about `size` tokens at most."""
        tokens, generator = len(self.ids), np.random.default_rng([seed, epoch])
        count = -(-tokens // min(PASSAGE_TOKENS, size or tokens))
        edges = np.arange(count + 1) * tokens // count
        edges[1:-1] += generator.integers(tokens // count) - tokens // count // 2
        spans = np.stack([edges[:-1], edges[1:]], 1).take(generator.permutation(count), axis=0)
        steps = min(count, max(MIN_STEPS, tokens // (size or STEP_TOKENS)))
        step_seed, shape = int(generator.integers(2**63)), (-(-count // steps), tokens // count + 1)
        return [Passages(self, part, step_seed, *shape) for part in np.array_split(spans, steps)]


@dataclass(frozen=True)
class Passages:
    """One step's passages. `max_count` and `usual_length` are the same in all steps of a run."""

    sampler: WindowSampler
    spans: NDArray[np.int64]  # [passages, 2], start and end offsets in the corpus
    seed: int
    max_count: int
    usual_length: int  # only the corpus's first and last passage exceed it, by half at most
    continues = False

    @property
    def size(self) -> int:
        """The number of tokens."""
        return int((self.spans[:, 1] - self.spans[:, 0]).sum())

    @property
    def max_length(self) -> int:
        """An upper bound on the length of a passage."""
        return self.usual_length * 3 // 2

    def split(self, parts: int) -> list[Self]:
        """Return the passages as at most `parts` micro-batches."""
        pieces = np.array_split(self.spans, min(parts, len(self.spans)))
        return [
            replace(self, spans=piece, max_count=-(-self.max_count // parts)) for piece in pieces
        ]


def round_up(value: int, multiple: int) -> int:
    """Return the least multiple of `multiple` that is at least `value`."""
    return value + -value % multiple


# GloVe's batches are tiles of the counts, by the blocks of their rows and columns.
#
# A tile's rows stay in the CPU cache. The tiles of one diagonal share no row and no column, so
# threads can train on them in parallel and deterministically (Gemulla et al. 2011).


log = logging.getLogger(__name__)

Records = NDArray[Any]


@dataclass(frozen=True, eq=False)
class Tiles:
    """One step's tiles, each an array of `RECORD`."""

    records: list[Records]
    continues = False

    @property
    def size(self) -> int:
        """The number of word pairs."""
        return sum(map(len, self.records))

    def split(self, parts: int) -> list[Self]:
        """Return the tiles in at most `parts` groups of similar size."""
        by_size = sorted(self.records, key=len)
        return [type(self)(by_size[part::parts]) for part in range(min(parts, len(by_size)))]


class TiledCounts:
    """A corpus's shuffled GloVe records. Those beyond `max_bytes` spill to a temporary file."""

    def __init__(
        self,
        counter: CooccurrenceCounter,
        window: int,
        x_max: float,
        alpha: float,
        max_bytes: float,
        seed: int,
    ) -> None:
        block_count, self.seed = counter.block_count, seed

        def to_records(block: int, cells: Cells) -> tuple[Records, NDArray[np.int64]]:
            tiles = (cells.columns % block_count).astype("u1")
            edges = np.concatenate([[0], np.bincount(tiles, minlength=block_count).cumsum()])
            targets, weights = np.log(cells.counts), np.minimum(cells.counts / x_max, 1) ** alpha
            records = np.empty(len(tiles), RECORD)
            shuffle_seed = int(np.random.default_rng([seed, block]).integers(2**63))
            shuffle_into_tiles(
                cells.rows, cells.columns, targets, weights, tiles, edges, shuffle_seed, records
            )
            return records, edges

        rows, pairs, self.spilled_count = [], 0, 0
        for records, edges in counter.count_by_block(window, "harmonic", to_records):
            pairs += len(records)
            if len(records) and pairs * RECORD.itemsize > max_bytes:
                self.spilled_count += len(records)
                records = _spill_to_disk(records)
            rows.append(np.split(records, edges[1:-1]))
        on_disk = f", {self.spilled_count:,} of them on disk" if self.spilled_count else ""
        log.info("Counted %s pairs of words%s.", f"{pairs:,}", on_disk)
        diagonals = (
            [rows[i][(i + shift) % block_count] for i in range(block_count)]
            for shift in range(block_count)
        )
        self.diagonals = [tiles for tiles in map(Tiles, diagonals) if tiles.size]
        self.pair_count = pairs

    def batches(self, epoch: int, size: int | None) -> Sequence[Tiles]:
        """Return the diagonals in the order of `epoch`, or slices of about `size` pairs of them."""
        order = np.random.default_rng([self.seed, epoch]).permutation(len(self.diagonals))
        diagonals = [self.diagonals[index] for index in order]
        return _Slices(diagonals, size) if size else diagonals


class _Slices(Sequence[Tiles]):
    def __init__(self, diagonals: list[Tiles], size: int) -> None:
        self.diagonals = diagonals
        slices = [min(-(-d.size // size), max(map(len, d.records))) for d in diagonals]
        self.edges = np.cumsum([0, *slices])

    def __len__(self) -> int:
        return int(self.edges[-1])

    def __getitem__(self, index: Any) -> Any:
        diagonal = int(self.edges.searchsorted(index, "right")) - 1
        tiles = self.diagonals[diagonal].records
        first, stop = self.edges[diagonal : diagonal + 2]
        part, parts = index - first, stop - first
        return Tiles([t[len(t) * part // parts : len(t) * (part + 1) // parts] for t in tiles])


def _spill_to_disk(records: Records) -> Records:
    (root := get_cache_root()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=root) as file:
        file.write(records.data)
        file.flush()
        return np.asarray(np.memmap(file, RECORD, "r+"))
