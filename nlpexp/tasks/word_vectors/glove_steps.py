"""GloVe's step on one diagonal of tiles, for a CPU and for a GPU. Both apply AdaGrad."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nlpexp.kernels import glove as compiled
from nlpexp.kernels.cooccurrence import RECORD
from nlpexp.tasks.word_vectors.data import TiledCounts, Tiles
from nlpexp.training.cuda_graph import StepRunner
from nlpexp.training.learners import create_thread_pool, fits_on_device

MIN_THREAD_PAIRS = 10_000  # fewer take less time than waking a thread does
UPDATE_PAIRS_PER_WORD = 4  # on a GPU, where every update passes over the whole tables


class CpuStep:
    """Trains `tables` [2, words, 2 × width] pair by pair, with the tiles divided among threads."""

    def __init__(self, tables: Tensor, rates: Tensor, eps: float, thread_count: int) -> None:
        self.tables, self.rates, self.floor = tables.numpy(), rates.numpy(), _get_floor(eps)
        self.thread_count = thread_count
        self.pool = create_thread_pool(thread_count)

    def __call__(self, batch: Tiles, lr: float) -> float:
        rates = self.rates * np.float32(lr)

        def train(part: Tiles) -> float:
            return sum(compiled.train(*self.tables, rates, self.floor, t) for t in part.records)

        first, *others = batch.split(min(self.thread_count, 1 + batch.size // MIN_THREAD_PAIRS))
        losses = self.pool.map(train, others)
        return train(first) + sum(losses)


class StepInputs(NamedTuple):
    """The inputs of one `DeviceStep`: arrays on the host, and tensors on the device."""

    records: Any  # [pairs, 4], packed; None if all records are on the device
    first: Any  # the index of the step's first record
    count: Any
    lr: Any
    update_count: int
    update_size: int


class DeviceStep:
    """Trains `weights` [2, words, width] in a few updates, each on its pairs' summed gradient.

    The counts stay on the device. If they do not fit, each step copies its own.
    """

    def __init__(
        self, counts: TiledCounts, weights: Tensor, square_sums: Tensor, rates: Tensor, eps: float
    ) -> None:
        self.weights, self.square_sums, self.rates = weights, square_sums, rates[:, None]
        self.floor = _get_floor(eps)
        self.summed_gradient = torch.empty_like(weights)
        self.max_size = max(diagonal.size for diagonal in counts.diagonals)
        self.diagonals = set(counts.diagonals)
        self.offsets: dict[Tiles, int] = {}
        if fits_on_device(counts.pair_count * RECORD.itemsize, weights.device):
            self.records = weights.new_empty((counts.pair_count, 4), dtype=torch.int32)
            first = 0
            for diagonal in counts.diagonals:
                packed = torch.from_numpy(pack_records(diagonal, diagonal.size))
                self.records[first : first + len(packed)] = packed
                self.offsets[diagonal], first = first, first + len(packed)
        self.runner = StepRunner(self._run_step, weights.device)

    def __call__(self, batch: Tiles, lr: float) -> Tensor:
        size = batch.size
        # With `trainer.batch_size`, a batch is a slice of a diagonal.
        padded_size = self.max_size if batch in self.diagonals else 1 << (size - 1).bit_length()
        update_count = -(-padded_size // (UPDATE_PAIRS_PER_WORD * self.weights.shape[1]))
        records = None if batch in self.offsets else pack_records(batch, padded_size)
        scalars = np.array(self.offsets.get(batch, 0)), np.array(size), np.array(lr, np.float32)
        update_size = -(-padded_size // update_count)
        return self.runner(StepInputs(records, *scalars, update_count, update_size))

    def _run_step(self, inputs: StepInputs) -> Tensor:
        records = self.records if inputs.records is None else inputs.records
        # Each update takes every `update_count`-th record, and so a sample of each tile.
        indices = torch.arange(inputs.update_count * inputs.update_size, device=records.device)
        indices = indices.view(-1, inputs.update_count).T.flatten()
        rows, columns, targets, pair_weights = unpack_records(
            records[inputs.first + indices % inputs.count]
        )
        pair_weights = pair_weights * (indices < inputs.count)
        word_count, rates = self.weights.shape[1], self.rates * inputs.lr
        ids = torch.stack([rows, columns + word_count])
        parts = (each.split(inputs.update_size, -1) for each in (ids, targets, pair_weights))
        errors = torch.cat([self._update(rates, *part) for part in zip(*parts, strict=True)])
        return (pair_weights * errors * errors).sum() / 2

    def _update(self, rates: Tensor, ids: Tensor, targets: Tensor, pair_weights: Tensor) -> Tensor:
        """Step along the gradient of the pairs `ids` [2, n], and return their errors before it."""
        rows = self.weights.flatten(0, 1).index_select(0, ids.flatten()).unflatten(0, ids.shape)
        errors = (rows[0] * rows[1]).sum(1) - targets
        rows.mul_((pair_weights * errors)[:, None])  # each is now the other side's gradient
        gradient = self.summed_gradient.zero_()
        gradient.flatten(0, 1).index_add_(0, ids.flip(0).flatten(), rows.flatten(0, 1))
        self.square_sums.addcmul_(gradient, gradient)
        self.weights.addcdiv_(
            gradient.mul_(rates), (self.square_sums + self.floor).sqrt_(), value=-1
        )
        return errors


def pack_records(tiles: Tiles, row_count: int) -> NDArray[np.int32]:
    """Return the records as the rows of a [row_count, 4] array, padded with ones of weight 0."""
    packed, size = np.empty((row_count, 4), np.int32), tiles.size
    np.concatenate(
        [tile.view(np.int32).reshape(-1, 4) for tile in tiles.records], out=packed[:size]
    )
    packed[size:] = packed[np.arange(row_count - size) % size]  # equal rows would contend on a GPU
    packed[size:, 3] = 0
    return packed


def unpack_records(packed: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the rows, columns, targets and weights of packed records."""
    floats = packed.view(torch.float32)
    return packed[:, 0].long(), packed[:, 1].long(), floats[:, 2], floats[:, 3]


def _get_floor(eps: float) -> float:
    """Return the term added to a sum of squares under the root; never 0 in float32."""
    return max(eps**2, 1e-30)
