"""The automatic validation split, and the overlap between splits, both by 64-bit content hashes.

Each example or line draws a number in [0, 1) from its hash, and is held out if that is below the
validation fraction. The fraction only falls as the data grows, so training data never moves to
validation. Hashes are the same in every file and process.
"""

import hashlib
import logging
import zlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.sentences import Indices
from nlpexp.data.sources import FileText, Text
from nlpexp.data.vocabulary import Ids
from nlpexp.errors import DataError
from nlpexp.kernels.sampling import INCREMENT, hash_position

log = logging.getLogger(__name__)

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]
Span = tuple[int, int]  # start and end token offsets
Overlap = dict[str, dict[str, int]]  # such as {"test": {"train": 3, "valid": 0}}

SPLITS = ("train", "valid", "test")
NO_HASHES: Hashes = np.empty(0, np.uint64)

FRACTION = 0.05
SMALL_DATA_FRACTION, SMALL_DATA_EXAMPLES = 0.1, 2_000
MAX_EXAMPLES = 5_000
MAX_TOKENS = 100_000  # enough for a stable perplexity; more only slows validation
MIN_PASSAGES = 64
MAX_LINE_TOKENS = 10_000  # a longer line is cut into segments
MEAN_SEGMENT_TOKENS = 64
WINDOW_SIZE = 4

_CHUNK_TOKENS = 1 << 16
_BASE = np.uint64(INCREMENT)  # of the polynomial hash; odd, and so invertible modulo 2^64
_INVERSE_BASE = np.uint64(pow(INCREMENT, -1, 1 << 64))
# A line with fewer UTF-8 bytes than this, spaces aside, recurs naturally: a reply, or a heading.
_SHORT_LINE_BYTES = 12
_SHORT_FREQUENT_LINE_BYTES = 40
_MAX_EXEMPT_FRACTION = 0.2
_FEW_LINES = 20
_FREQUENT_LINE_COUNT = 5


def hash_sentences(sentences: Iterable[Sequence[str]]) -> Hashes:
    """Return a hash of each sentence that ignores letter case and token boundaries."""
    texts = ("".join(words).casefold().encode(errors="surrogatepass") for words in sentences)
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
    return np.frombuffer(digests, "<u8").astype(np.uint64)


def _mix_bits(values: Hashes, position: int = 0) -> Hashes:
    """Return SplitMix64's output at `position` for each of `values` as the seed."""
    return hash_position(values, position)


def draw_uniform(hashes: Hashes, seed: int) -> NDArray[np.float64]:
    """Return a number in [0, 1) for each hash, which depends only on that hash and `seed`."""
    salt = _mix_bits(np.array([seed], np.uint64), 1)
    return (_mix_bits(hashes ^ salt) >> 11) / (1 << 53)


def _hash_windows(hashes: Hashes) -> Hashes:
    """Return a hash of each item together with the `WINDOW_SIZE - 1` items before it."""
    windows = hashes.copy()
    for _ in range(WINDOW_SIZE - 1):
        windows[1:] = windows[:-1] * _BASE + hashes[1:]
    return _mix_bits(windows)


def find_in_sorted(hashes: Hashes, sorted_hashes: Hashes) -> Mask:
    """Return for each of `hashes` whether `sorted_hashes` contains it."""
    if not len(sorted_hashes):
        return np.zeros(len(hashes), bool)
    return sorted_hashes.take(np.searchsorted(sorted_hashes, hashes), mode="clip") == hashes


class TokenTable(NamedTuple):
    """The hash and the UTF-8 length of each token, by id. `<eos>` has id 0."""

    hashes: Hashes
    byte_counts: Indices

    @classmethod
    def from_tokens(cls, tokens: Iterable[str]) -> Self:
        """Build the table from the tokens in the order of their ids."""
        encoded = [token.encode(errors="surrogatepass") for token in tokens]
        checksums = np.fromiter(map(zlib.crc32, encoded), np.uint64, len(encoded))
        byte_counts = np.fromiter(map(len, map(bytes.strip, encoded)), np.int64, len(encoded))
        byte_counts[0] = 0
        return cls(_mix_bits(checksums, 1), byte_counts)


class Lines(NamedTuple):
    """The lines of a running text, with any very long line cut into segments."""

    edges: Indices  # [lines + 1], token offsets
    hashes: Hashes
    is_distinctive: NDArray[np.bool_]  # false for a short line that recurs naturally

    @classmethod
    def from_ids(cls, ids: Ids, table: TokenTable) -> Self:
        """Hash the lines of `ids`, which it reads in chunks of bounded size."""
        edges = _find_edges(ids, table)
        powers = np.multiply.accumulate(np.full(min(len(ids), _CHUNK_TOKENS), _BASE))
        sums, byte_counts = np.zeros(len(edges) - 1, np.uint64), np.zeros(len(edges) - 1, np.int64)
        for start in range(0, len(ids), _CHUNK_TOKENS):
            chunk = np.asarray(ids[start : start + _CHUNK_TOKENS], np.intp)
            first, last = np.searchsorted(edges, [start, start + len(chunk) - 1], "right") - 1
            rows = slice(first, last + 1)
            offsets = np.maximum(edges[rows] - start, 0)
            partial_sums = np.add.reduceat(table.hashes[chunk] * powers[: len(chunk)], offsets)
            sums[rows] += partial_sums * np.uint64(pow(int(_BASE), start, 1 << 64))
            byte_counts[rows] += np.add.reduceat(table.byte_counts[chunk], offsets)
        # A polynomial hash modulo 2^64, shifted to each line's own start.
        hashes = _mix_bits(sums * _INVERSE_BASE ** edges[:-1].astype(np.uint64))

        is_distinctive = byte_counts >= _SHORT_LINE_BYTES
        short = np.flatnonzero(is_distinctive & (byte_counts < _SHORT_FREQUENT_LINE_BYTES))
        _, inverse, counts = np.unique(hashes[short], return_inverse=True, return_counts=True)
        is_distinctive[short] = counts[inverse] < _FREQUENT_LINE_COUNT
        # Many different short lines that fill much of the text are its content, as queries are.
        is_exempt = ~is_distinctive & (byte_counts > 0)
        if np.diff(edges)[is_exempt].sum() > _MAX_EXEMPT_FRACTION * len(ids):
            is_distinctive |= is_exempt & (len(np.unique(hashes[is_exempt])) > _FEW_LINES)
        return cls(edges, hashes, is_distinctive)


def _find_edges(ids: Ids, table: TokenTable) -> Indices:
    """Return the offsets of the line starts, of the cuts in very long lines, and of the end."""
    starts = range(0, len(ids), _CHUNK_TOKENS)
    ends = [
        s + 1 + np.flatnonzero(ids[s : min(s + _CHUNK_TOKENS, len(ids) - 1)] == 0) for s in starts
    ]
    edges = np.concatenate([[0], *ends, [len(ids)]])
    cuts = []
    for row in np.flatnonzero(np.diff(edges) > MAX_LINE_TOKENS):
        for start in range(edges[row] + WINDOW_SIZE, edges[row + 1], _CHUNK_TOKENS):
            chunk = ids[start - WINDOW_SIZE : min(start + _CHUNK_TOKENS, edges[row + 1]) - 1]
            windows = _hash_windows(table.hashes[chunk])[WINDOW_SIZE - 1 :]
            cuts.append(start + np.flatnonzero(windows < (1 << 64) // MEAN_SEGMENT_TOKENS))
    return np.sort(np.concatenate([edges, *cuts])) if cuts else edges


def hold_out_examples(
    hashes: Hashes, groups: Indices, seed: int, parent_hashes: Hashes, fraction: float | None = None
) -> Mask:
    """Return which examples to validate on. Those with equal `hashes` or `groups` share a split.

    None is among the sorted `parent_hashes`, which the model of `init_from` trained on. The
    default `fraction` depends on the number of examples.
    """
    count = len(hashes)
    if fraction is None:
        is_small = count < SMALL_DATA_EXAMPLES
        fraction = SMALL_DATA_FRACTION if is_small else _limit_fraction(count, MAX_EXAMPLES)
    draws = draw_uniform(hashes, seed)[_find_first_equal(groups)][_find_first_equal(hashes)]
    is_trained = find_in_sorted(hashes, parent_hashes)
    return _select(draws, np.ones(count, np.int64), fraction, is_trained, np.ones(count, bool))


def hold_out_lines(lines: Lines, seed: int, parent_hashes: Hashes) -> Mask:
    """Return which lines to validate on: passages, so that both splits read as running text.

    Every copy of a distinctive line goes to the split of its first occurrence.
    """
    sizes, token_count = np.diff(lines.edges), int(lines.edges[-1])
    fraction = _limit_fraction(token_count, MAX_TOKENS)
    passage_tokens = 1
    while 4 * passage_tokens * MIN_PASSAGES <= fraction * token_count:
        passage_tokens *= 4
    keys = _hash_windows(lines.hashes)
    is_start = draw_uniform(_mix_bits(keys), seed) * passage_tokens < sizes
    draws = draw_uniform(keys, seed)[_find_last_true(is_start)]

    first = _find_first_equal(lines.hashes)
    # Boilerplate would fill the validation data with copies of one line.
    copied_tokens = (np.bincount(first)[first] - 1) * sizes
    is_boilerplate = copied_tokens > fraction * token_count / 4
    draws = np.where(lines.is_distinctive, draws[first] + is_boilerplate, draws)
    is_trained = find_in_sorted(lines.hashes, parent_hashes) & lines.is_distinctive
    return _select(draws, sizes, fraction, is_trained, lines.is_distinctive)


def _select(
    draws: NDArray[np.float64],
    sizes: Indices,
    fraction: float,
    is_trained: Mask,
    is_distinctive: Mask,
) -> Mask:
    """Return the items to hold out: never all, and none if each cluster of equal draws is huge."""
    target_size = fraction * sizes.sum()
    _, clusters = np.unique(draws, return_inverse=True)
    draws = draws + (np.bincount(clusters, sizes)[clusters] > max(2 * target_size, sizes.sum() / 5))
    is_held = (draws < fraction) | (draws == draws.min())
    is_held &= draws < min(1, draws.max())
    if not (is_held & is_trained).any():
        return is_held

    # The parent had another split. Up to half of the data that is new to it makes up the loss.
    candidates = np.flatnonzero(~is_trained[_find_last_true(is_distinctive)])
    if not is_distinctive[candidates].any():
        raise DataError(
            "The model of init_from or distill.teacher has trained on all of the training data, so "
            "none of it can be held out for validation. Add dataset.valid=FILE, with data that it "
            "has not seen."
        )
    candidates = candidates[np.argsort(draws[candidates], kind="stable")]
    totals = sizes[candidates].cumsum()
    last = candidates[np.searchsorted(totals, min(target_size, totals[-1] / 2))]
    selected = np.zeros(len(draws), bool)
    selected[candidates] = is_held[candidates] | (draws[candidates] <= draws[last])
    return selected


def _limit_fraction(size: int, max_size: int) -> float:
    """Return `FRACTION`, halved until that fraction of `size` is at most `max_size`."""
    fraction = FRACTION
    while fraction * size > max_size:
        fraction /= 2
    return fraction


def _find_first_equal(values: Hashes | Indices) -> Indices:
    """Return for each item the index of the first one with its value."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first[inverse]


def _find_last_true(mask: Mask) -> Indices:
    """Return for each index the latest one up to it at which `mask` is true, or else 0."""
    return np.maximum.accumulate(np.arange(len(mask)) * mask)


# The split by position is that of `dataset.split_version=1`. Run directories of format 1 resume and
# repeat on it, so its results must never change. It also splits data with few distinct examples.
_V1_FRACTION, _V1_SMALL_DATA_FRACTION = 0.05, 0.1
_V1_MIN_EXAMPLES, _V1_MAX_EXAMPLES = 100, 5_000
_V1_MAX_TOKENS, _V1_MAX_LINE_TOKENS, _V1_PASSAGE_COUNT = 100_000, 10_000, 25


def split_tokens_by_position(ids: Ids, eos: int, seed: int) -> tuple[list[Span], list[Span]]:
    """Return the training and validation spans: passages of whole lines from all over `ids`."""
    target_size = min(_V1_FRACTION * len(ids), _V1_MAX_TOKENS)
    even_cuts = range(0, len(ids), max(1, int(target_size / _V1_PASSAGE_COUNT)))[1:]
    cuts = sorted({_find_line_start(ids, cut, eos) for cut in even_cuts} - {len(ids)})
    edges = [0, *(cuts or [len(ids) - max(1, int(target_size))]), len(ids)]
    lengths = np.diff(edges)
    order = np.random.default_rng(seed).permutation(len(lengths))
    # A passage far longer than the target size is held out only if there is no shorter one.
    order = order[np.argsort(lengths[order] > 4 * target_size, kind="stable")]
    held_count = int(np.searchsorted(lengths[order].cumsum(), target_size)) + 1
    short_count = int((lengths <= 4 * target_size).sum())
    held = set(order[: min(held_count, short_count)] if short_count else [lengths.argmin()])
    spans = list(pairwise(edges))
    return (
        [span for index, span in enumerate(spans) if index not in held],
        [span for index, span in enumerate(spans) if index in held],
    )


def split_groups_by_position(groups: Indices, seed: int) -> tuple[Indices, Indices]:
    """Return the training and validation indices. Examples with equal `groups` share a split."""
    sizes, total = np.bincount(groups), len(groups)
    min_size = min(_V1_MIN_EXAMPLES, _V1_SMALL_DATA_FRACTION * total)
    target_size = np.clip(_V1_FRACTION * total, min_size, _V1_MAX_EXAMPLES)
    order = np.random.default_rng(seed).permutation(len(sizes))
    held_count = int(np.searchsorted(sizes[order].cumsum(), target_size)) + 1
    is_held = np.isin(groups, order[: min(held_count, len(sizes) - 1)])
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def _find_line_start(ids: Ids, position: int, eos: int) -> int:
    """Return the first line start from `position` on, or `position` inside a very long line."""
    ends = np.flatnonzero(ids[position - 1 : position + _V1_MAX_LINE_TOKENS] == eos)
    return position + int(ends[0]) if len(ends) else position


def check_splits_differ(sources: Mapping[str, Text], hashes: Mapping[str, Hashes]) -> None:
    """Raise `DataError` if two of the given splits share a file, or are copies of each other."""
    for first, second in combinations([split for split in SPLITS if split in sources], 2):
        shared = _get_files(sources[first]) & _get_files(sources[second])
        if shared or np.array_equal(np.sort(hashes[first]), np.sort(hashes[second])):
            cause = (
                f"both read {min(shared)}"
                if shared
                else f"have the same content ({sources[second]})"
            )
            result = ", to hold out part of the training data" * (second == "valid")
            raise DataError(
                f"dataset.{first} and dataset.{second} {cause}, so the {second} score would not be "
                f"from unseen data. Give another file, or leave out dataset.{second}{result}."
            )


def count_overlap(hashes: Mapping[str, Hashes], parent_hashes: Hashes) -> Overlap:
    """Return how many items of each scored split occur in each earlier one, or in `init_from`."""
    splits = [split for split in SPLITS if split in hashes]
    overlap: Overlap = {split: {} for split in splits[1:]}
    known = {"init_from": parent_hashes} if len(parent_hashes) else {}
    for earlier, split in zip(splits, overlap, strict=False):
        known[earlier] = np.sort(hashes[earlier])
        for name, sorted_hashes in known.items():
            overlap[split][name] = int(find_in_sorted(hashes[split], sorted_hashes).sum())
    return overlap


def log_overlap(overlap: Overlap, unit: str) -> None:
    """Log the counts that are not zero. `unit` names what was counted, in the plural."""
    names = {"init_from": "the training data of init_from or distill.teacher"}
    parts = [
        f"{count:,} {split} {unit} are also in {names.get(other, other)}"
        for split, counts in overlap.items()
        for other, count in counts.items()
        if count
    ]
    if parts:
        log.info("Overlap: %s.", "; ".join(parts))


def _get_files(source: Text) -> set[str]:
    paths = source.paths if isinstance(source, FileText) else ()
    return {str(path.resolve()) for path in paths if path}
