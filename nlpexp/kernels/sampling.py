"""Counter-based random numbers, and word2vec's subsampling, windows and negatives.

Every sample is a hash of the seed and a position, so it does not depend on the thread.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nlpexp.kernels.compiling import inlined

# SplitMix64's constants.
INCREMENT = 0x9E3779B97F4A7C15
MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
SHIFTS = 30, 27, 31
FRACTION_BITS = 24  # a float32's precision
LINE_END = -1.0  # the keep probability that marks the end-of-line token


@inlined
def hash_position(seed: int, position: int) -> Any:
    """Return 64 random bits that depend only on `seed` and `position` (SplitMix64)."""
    z = np.uint64(seed) + np.uint64(position) * np.uint64(INCREMENT)
    z = (z ^ (z >> np.uint64(SHIFTS[0]))) * np.uint64(MULTIPLIERS[0])
    z = (z ^ (z >> np.uint64(SHIFTS[1]))) * np.uint64(MULTIPLIERS[1])
    return z ^ (z >> np.uint64(SHIFTS[2]))


@inlined
def draw_uniform_int(bits: Any, limit: int) -> Any:
    """Return an integer in [0, limit), from the upper half of `bits`."""
    return np.int64(((bits >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32))


@inlined
def draw_uniform_float(bits: Any) -> Any:
    """Return a float in [0, 1), from the lower half of `bits`."""
    low_bits = np.int32(bits & np.uint64((1 << FRACTION_BITS) - 1))
    return np.float32(low_bits) * np.float32(1 / (1 << FRACTION_BITS))


class AliasTable(NamedTuple):
    """Samples a discrete distribution in constant time (Walker 1977)."""

    probabilities: NDArray[np.float32]
    aliases: NDArray[np.int32]


def build_alias_table(weights: NDArray[np.float64]) -> AliasTable:
    """Return the alias table of the distribution that is proportional to `weights`."""
    probabilities = (weights * (len(weights) / weights.sum())).tolist()
    aliases = list(range(len(probabilities)))
    small = [index for index, probability in enumerate(probabilities) if probability < 1]
    large = [index for index, probability in enumerate(probabilities) if probability >= 1]
    while small and large:
        index = small.pop()
        aliases[index] = large[-1]
        probabilities[large[-1]] -= 1 - probabilities[index]
        if probabilities[large[-1]] < 1:
            small.append(large.pop())
    return AliasTable(np.array(probabilities, np.float32), np.array(aliases, np.int32))


class Corpus(NamedTuple):
    """The token ids of a corpus, and the settings for sampling from it."""

    ids: Any
    keep: Any  # each token's keep probability, or LINE_END
    noise: AliasTable
    window: int  # context words on each side, at most
    is_window_random: bool  # whether each window's size is drawn from 1 to `window`


@inlined
def sample_windows(corpus: Corpus, spans: Any, seed: int, words: Any, extents: Any) -> int:
    """Subsample the passages ids[start:end] of `spans` into `words`, and return the word count.

    extents[i] gets the number of context words to the left and to the right of words[i], which
    stay within its line and its passage.
    """
    ids, keep, _, window, is_window_random = corpus
    count = 0
    for passage in range(len(spans)):
        position, end = spans[passage, 0], spans[passage, 1]
        while position < end:
            first = count
            while position < end:
                token = np.uint32(ids[np.uint64(position)])  # unsigned indices need no check
                if keep[token] == LINE_END:
                    break
                bits = hash_position(seed, position)
                words[np.uint64(count)] = token
                extents[np.uint64(count), 0] = (
                    1 + draw_uniform_int(bits, window) if is_window_random else window
                )
                count += draw_uniform_float(bits) < keep[token]
                position += 1
            position += 1
            for index in range(first, count):
                size = extents[np.uint64(index), 0]
                extents[np.uint64(index), 0] = min(size, index - first)
                extents[np.uint64(index), 1] = min(size, count - 1 - index)
    return count


@inlined
def draw_negatives(noise: AliasTable, seed: int, first_position: int, out: Any) -> None:
    """Fill `out` with the negatives of the passages that start at `first_position`."""
    stream = hash_position(seed, -1 - first_position)
    for index in range(len(out)):
        bits = hash_position(stream, index)
        word = np.uint32(draw_uniform_int(bits, len(noise.probabilities)))
        alias = np.uint32(noise.aliases[word])
        out[index] = word if draw_uniform_float(bits) < noise.probabilities[word] else alias
