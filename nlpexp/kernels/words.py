"""Splitting text into words or lines without creating a Python string for each occurrence."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nlpexp.kernels.compiling import light_kernel


def factorize_words(
    text: str, separator: str = " ", min_length: int = 1
) -> tuple[list[str], NDArray[np.int32]]:
    """Return the distinct fields of `text` by first occurrence, and each field's index in them."""
    data = np.frombuffer((text + separator).encode(errors="surrogatepass"), np.uint8)
    max_count = len(data) // 2 if min_length else text.count(separator) + 1
    indices, offsets = np.empty(max_count, np.int32), np.zeros(max_count + 1, np.int64)
    slots, buffer = np.zeros(2 << max_count.bit_length(), np.int32), np.empty_like(data)
    token_count, byte_count = _index_words(data, min_length, slots, buffer, offsets, indices)
    words = buffer[:byte_count].tobytes().decode(errors="surrogatepass").split(separator)
    return words[:-1], indices[:token_count]


@light_kernel(lambda data, *_: 2 * len(data))
def _index_words(
    data: Any, min_length: int, slots: Any, buffer: Any, offsets: Any, indices: Any
) -> tuple[int, int]:
    """Fill `indices`, and return the number of tokens and of bytes used in `buffer`.

    `slots` is a hash table of 1 + a word's index. `buffer` has its bytes and a separator.
    """
    token_count = word_count = start = 0
    code: Any = 0
    for end in range(len(data)):
        if data[end] != data[-1]:
            code = (code ^ np.int64(data[end])) * 0x100000001B3  # FNV-1a
            continue
        if end - start >= min_length:
            slot = (code ^ code >> 32) & (len(slots) - 1)
            while slots[slot]:
                offset, i = offsets[slots[slot] - 1], 0
                while start + i <= end and buffer[offset + i] == data[start + i]:
                    i += 1
                if start + i > end:
                    break
                slot = (slot + 1) & (len(slots) - 1)
            if not slots[slot]:
                for i in range(end + 1 - start):
                    buffer[offsets[word_count] + i] = data[start + i]
                offsets[word_count + 1] = offsets[word_count] + end + 1 - start
                word_count += 1
                slots[slot] = word_count
            indices[token_count] = slots[slot] - 1
            token_count += 1
        start, code = end + 1, 0
    return token_count, offsets[word_count]
