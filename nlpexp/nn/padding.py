"""Padding batches to a few shapes, in NumPy. CUDA graphs and oneDNN kernels each fit one shape."""

from collections import defaultdict

import numpy as np

IGNORE_INDEX = -100  # the target of padding; torch's losses skip it by default
MIN_LENGTH = 8
SIZE_MULTIPLE = 8  # that tensor cores and cuDNN's fastest kernels need
HEADROOM = 1.1


class Bucket:
    """The padded sizes that all batches of similar length share."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self._peaks: dict[str, int] = {}

    def fit_size(self, name: str, size: int) -> int:
        """Return the padded size of the dimension `name`, which is at least `size`."""
        self._peaks[name] = max(size, self._peaks.get(name, 0))
        if size > self.sizes.get(name, 0):
            self.restore_headroom()
        return self.sizes[name]

    def fit_length(self, name: str, length: int) -> int:
        """Like `fit_size`, for time steps, which are sequential and so get no headroom."""
        self.sizes[name] = max(self.sizes.get(name, 0), round_up_length(length))
        return self.sizes[name]

    def restore_headroom(self) -> None:
        """Set each size above the largest so far, so that later batches seldom change the shape."""
        for name, peak in self._peaks.items():
            self.sizes[name] = -(-int(peak * HEADROOM) // SIZE_MULTIPLE) * SIZE_MULTIPLE


class Buckets:
    """One `Bucket` for each rounded sequence length."""

    def __init__(self) -> None:
        self._by_length: dict[int, Bucket] = defaultdict(Bucket)

    def select_bucket(self, max_length: int) -> Bucket:
        """Return the bucket of the batches whose longest sequence has about `max_length` tokens."""
        return self._by_length[round_up_length(max_length)]

    def restore_headroom(self) -> None:
        """Call `Bucket.restore_headroom` on every bucket."""
        for bucket in self._by_length.values():
            bucket.restore_headroom()


def round_up_size(size: int, min_step: int = 1, sizes_per_doubling: int = 4) -> int:
    """Round `size` up to one of `sizes_per_doubling` evenly spaced values between powers of 2."""
    step = max(min_step, (1 << int(size - 1).bit_length()) // (2 * sizes_per_doubling))
    return size + -size % step


def round_up_length(length: int) -> int:
    """Return the bucket length for `length`: 8, 16, 24, 32, 48, 64, 96, 128 and so on."""
    return round_up_size(length, MIN_LENGTH, sizes_per_doubling=2)


def pad_targets(targets: np.ndarray, row_count: int) -> np.ndarray:
    """Return `targets` [n, ...] followed by `IGNORE_INDEX`, [row_count, ...]."""
    padded = np.full((row_count, *targets.shape[1:]), IGNORE_INDEX, targets.dtype)
    padded[: len(targets)] = targets
    return padded


def pad_inputs(inputs: np.ndarray, row_count: int) -> np.ndarray:
    """Return `inputs` [n, ...] repeated to [row_count, ...], so that padding holds valid values."""
    if row_count == len(inputs):
        return inputs
    return inputs.take(np.arange(row_count), axis=0, mode="wrap")
