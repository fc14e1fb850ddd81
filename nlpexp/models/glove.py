"""GloVe (Pennington et al. 2014): a weighted least-squares fit to the log co-occurrence counts."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nlpexp.data.vocabulary import Vocabulary
from nlpexp.nn.padding import Buckets
from nlpexp.settings import Count, Few, NonNegative, Positive
from nlpexp.tasks.word_vectors.data import CooccurrenceCounter, TiledCounts, Tiles
from nlpexp.tasks.word_vectors.glove_steps import CpuStep, DeviceStep, pack_records, unpack_records
from nlpexp.tasks.word_vectors.model import (
    IterativeModel,
    Side,
    allocate_table,
    choose_side,
    create_embedding,
)
from nlpexp.training.learners import Kernel, bind_parameter
from nlpexp.training.optimizers import SGD, AdaGrad, Optimizer

MIN_GPU_PAIRS = 3_000_000


class GloVe(IterativeModel):
    """loss = ½ Σ f(Xᵢⱼ) (vᵢ · uⱼ + aᵢ + bⱼ - log Xᵢⱼ)², over the nonzero counts X."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        dim: Count = 100,
        window: Few = 15,
        x_max: Positive = 10.0,
        alpha: NonNegative = 0.75,
        export: Side = "mean",
        memory_gb: NonNegative = 2.0,
        use_kernel: bool = True,
    ) -> None:
        super().__init__(vocabulary)
        self.count_settings = window, x_max, alpha, memory_gb * 2**30
        self.export, self.use_kernel = export, use_kernel
        self.centres = create_embedding(len(vocabulary), dim, 0.5 / dim)
        self.contexts = create_embedding(len(vocabulary), dim, 0.5 / dim)
        self.centre_biases = create_embedding(len(vocabulary), 1, 0)
        self.context_biases = create_embedding(len(vocabulary), 1, 0)

    def loss(self, inputs: Tensor) -> Tensor:
        """Return the summed loss of the packed records `inputs` [pairs, 4]."""
        i, j, log_count, weight = unpack_records(inputs)  # weight = min(1, count / x_max) ** alpha
        biases = self.centre_biases(i) + self.context_biases(j)  # [n, 1]
        fit = (self.centres(i) * self.contexts(j)).sum(1) + biases[:, 0]
        return (weight * (fit - log_count) ** 2).sum() / 2

    def has_kernels(self, optimizer: Optimizer) -> bool:
        """Return whether `optimizer` is AdaGrad without weight decay."""
        return self.use_kernel and type(optimizer) is AdaGrad and not optimizer.weight_decay

    def create_cpu_kernel(self, optimizer: AdaGrad, thread_count: int) -> Kernel:
        """Return the compiled update, on `thread_count` threads."""
        rates = self._build_rates(optimizer)
        # A row's sums of squares follow its weights, so that one prefetch gets both.
        tables = allocate_table(2 * len(self.is_word), 2 * rates.shape[1], rates.device)
        tables = tables.unflatten(0, (2, -1))
        weights, square_sums = tables.chunk(2, dim=2)
        slots = self._move_into_tables(weights, square_sums, optimizer)
        return Kernel(CpuStep(tables, rates, optimizer.eps, thread_count), slots)

    def create_device_kernel(self, optimizer: AdaGrad, device: torch.device) -> Kernel:
        """Return the update in tensor operations."""
        rates = self._build_rates(optimizer)
        weights, square_sums = rates.new_zeros(2, 2, len(self.is_word), rates.shape[1])
        slots = self._move_into_tables(weights, square_sums, optimizer)
        return Kernel(DeviceStep(self.counts, weights, square_sums, rates, optimizer.eps), slots)

    def _build_rates(self, optimizer: AdaGrad) -> Tensor:
        """Return [2, width]: for each side, the scale of the rate in each column of its table."""
        dim = self.centres.embedding_dim
        rates = allocate_table(2, dim + 2, self.is_word.device)
        rates[:, :dim] = optimizer.embedding_lr_scale
        rates[0, dim] = rates[1, dim + 1] = 1
        return rates

    def _move_into_tables(
        self, weights: Tensor, square_sums: Tensor, optimizer: AdaGrad
    ) -> dict[str, Tensor]:
        """Fill both arguments, [2, words, width], and return the optimizer's slots.

        A centre's row is [vector, bias, 1] and a context's is [vector, 1, bias], so that one dot
        product includes both biases.
        """
        dim = self.centres.embedding_dim
        sides = [(self.centres, self.centre_biases), (self.contexts, self.context_biases)]
        for side, (vectors, biases) in enumerate(sides):
            bind_parameter(vectors.weight, weights[side, :, :dim])
            bind_parameter(biases.weight, weights[side, :, dim + side, None])
            weights[side, :, dim + 1 - side] = 1
        square_sums.fill_(optimizer.initial_sum)
        return {f"square_sums_{side}": square_sums[side] for side in range(2)}

    def is_faster_on_gpu(self, optimizer: Optimizer) -> bool:
        """Return whether there are enough pairs for a GPU; fewer for autograd, which is slow."""
        return self.counts.pair_count >= MIN_GPU_PAIRS // (1 if self.has_kernels(optimizer) else 20)

    def collate(self, batch: Tiles, buckets: Buckets | None) -> NDArray[np.int32]:
        """Return the records of `batch` as an array [pairs, 4], padded if there are `buckets`."""
        size = buckets.select_bucket(1).fit_size("pairs", batch.size) if buckets else batch.size
        return pack_records(batch, size)

    def read_corpus(self, counter: CooccurrenceCounter, seed: int) -> None:
        """Count the co-occurrences of the corpus."""
        self.counts = TiledCounts(counter, *self.count_settings, seed)

    def batches(self, epoch: int, size: int | None) -> Sequence[Tiles]:
        """Return the shuffled tiles of `epoch`."""
        return self.counts.batches(epoch, size)

    def default_epochs(self, tokens: int) -> int:
        """Return 15, or more for a small corpus."""
        return min(max(15, round(10e6 / tokens)), 100)

    def default_batch_size(self, optimizer: Optimizer) -> int:
        """Return the pairs in a step. SGD sums a frequent word's steps, and so needs fewer."""
        return 2048 if isinstance(optimizer, SGD) else 8192

    def vectors(self) -> Tensor:
        """Return the side that `export` names, [vocabulary, dim]."""
        return choose_side(self.export, self.centres.weight, self.contexts.weight)
