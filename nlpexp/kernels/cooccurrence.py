"""Counting co-occurrences, and distributing the counts into shuffled tiles."""

from typing import Any

import numpy as np

from nlpexp.kernels.compiling import kernel
from nlpexp.kernels.prefetching import prefetch
from nlpexp.kernels.sampling import draw_uniform_int, hash_position

PREFETCH_DISTANCE = 8
RECORD = np.dtype([("row", "i4"), ("column", "i4"), ("target", "f4"), ("weight", "f4")])


@kernel
def count_cooccurrences(
    ids: Any,  # [tokens, 1]
    positions: Any,  # grouped by word
    is_kept: Any,  # by word; other words do not count towards a window's size
    eos: int,
    weights: Any,  # by distance, from 1
    rows: Any,
    columns: Any,
    counts: Any,
) -> int:
    """Fill `rows`, `columns` and `counts` with the non-zero counts, and return their number.

    One row is counted at a time, in a dense array. That needs no hashing, sorting or merging.
    """
    sums = np.zeros(len(is_kept), np.float64)
    size = row_start = 0
    for index in range(len(positions)):
        upcoming = positions[min(index + PREFETCH_DISTANCE, len(positions) - 1)]
        for offset in (-len(weights), 0, len(weights)):
            prefetch(ids, upcoming + offset, 0)
        for direction in (-1, 1):
            position, distance = positions[index] + direction, 0
            while distance < len(weights) and 0 <= position < len(ids):
                other = np.uint32(ids[position, 0])
                if is_kept[other]:
                    columns[size] = other
                    size += sums[other] == 0
                    sums[other] += weights[distance]
                    distance += 1
                elif other == eos:
                    break
                position += direction

        word = ids[positions[index], 0]
        if index + 1 == len(positions) or ids[positions[index + 1], 0] != word:
            for cell in range(row_start, size):
                rows[cell], counts[cell] = word, sums[columns[cell]]
                sums[columns[cell]] = 0
            row_start = size
    return size


@kernel
def shuffle_into_tiles(
    rows: Any,
    columns: Any,
    targets: Any,
    weights: Any,
    tiles: Any,
    offsets: Any,
    seed: int,
    records: Any,
) -> None:
    """Write each record at a random index within its tile (inside-out Fisher-Yates)."""
    ends = offsets.copy()
    for index in range(len(rows)):
        start, end = offsets[tiles[index]], ends[tiles[index]]
        chosen = start + draw_uniform_int(hash_position(seed, index), end - start + 1)
        records[end] = records[chosen]
        record = records[chosen]
        record.row, record.column = rows[index], columns[index]
        record.target, record.weight = targets[index], weights[index]
        ends[tiles[index]] += 1
