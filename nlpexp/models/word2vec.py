"""Skip-gram and CBOW (Mikolov et al. 2013), with CBOW's true gradient (İrsoy et al. 2021)."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from nlpexp.data.vocabulary import Vocabulary
from nlpexp.kernels.parallel_updates import UpdateRule
from nlpexp.nn.padding import Buckets
from nlpexp.settings import Count, Few, Probability
from nlpexp.tasks.word_vectors.data import CooccurrenceCounter, Passages, WindowSampler
from nlpexp.tasks.word_vectors.model import (
    IterativeModel,
    Side,
    allocate_table,
    choose_side,
    create_embedding,
)
from nlpexp.tasks.word_vectors.word2vec_steps import (
    CpuStep,
    DeviceStep,
    PassageArrays,
    TileSampler,
    WindowTiles,
    collate_passages,
)
from nlpexp.training.learners import Kernel, bind_parameter
from nlpexp.training.optimizers import SGD, Optimizer, RowAdaGrad

# A kernel's SGD clips each row's summed gradient to this norm, or frequent rows would overshoot.
MAX_ROW_NORM = 10.0
AUTOGRAD_POOLED_SETS = 6  # of negatives in a tile, which has as many windows
LARGE_CORPUS_TOKENS = 10_000_000
MIN_GPU_TOKENS = 2_000_000


class Word2Vec(IterativeModel):
    """loss = -log σ(u_w · x) - Σₙ log σ(-u_n · x), for a word w and negative samples n.

    x is the input vector of each word in w's window (skip-gram), or their mean (CBOW).
    """

    start_settings = ("architecture",)
    unused_with = (("objective", "softmax", ("negatives", "reuse_negatives")),)

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        architecture: Literal["skipgram", "cbow"] = "skipgram",
        dim: Count = 128,
        window: Few = 5,
        dynamic_window: bool = True,
        subsample: Probability = 1e-3,
        objective: Literal["negative_sampling", "softmax"] = "negative_sampling",
        negatives: Few = 5,
        reuse_negatives: Few = 16,
        export: Side | None = None,
        use_kernel: bool = True,
    ) -> None:
        super().__init__(vocabulary)
        self.is_cbow, self.is_sampled = architecture == "cbow", objective == "negative_sampling"
        self.is_autograd_serial = self.is_sampled  # the softmax's large products need all threads
        self.window, self.dynamic_window, self.subsample = window, dynamic_window, subsample
        self.negatives, self.reuse_negatives = negatives, reuse_negatives
        self.dim, self.export, self.use_kernel = dim, export, use_kernel
        self.inputs = create_embedding(len(vocabulary), dim, 1 / dim)
        # CBOW learns sooner from random outputs, but only a large corpus averages their noise out.
        scale = self.is_cbow * min(1.0, sum(vocabulary.counts) / LARGE_CORPUS_TOKENS)
        self.outputs = create_embedding(len(vocabulary), dim, scale / dim**0.5)

    def loss(self, inputs: PassageArrays) -> Tensor:
        """Return the summed loss of the windows that are sampled from `inputs`."""
        tile_count = -(-inputs.window_count // self.sample_tiles.shape.window_count)
        return self.compute_tile_loss(
            self.sample_tiles(inputs, None if inputs.spans.is_cpu else tile_count)
        )

    def compute_tile_loss(self, tiles: WindowTiles) -> Tensor:
        """Return the summed loss of `tiles`."""
        x = self.inputs(tiles.input_ids)  # [tiles, windows, dim]: each of these predicts words
        if tiles.shares is not None:
            x = tiles.shares @ x  # or in CBOW, each window's mean does
        scores = x @ self.outputs(tiles.target_ids).mT  # [tiles, windows, positives + negatives]
        if self.is_sampled:
            return compute_sampled_loss(scores, tiles.weights, tiles.noise_weights)
        logits = linear(x, self.outputs.weight).masked_fill(~self.is_word, -torch.inf)
        return (tiles.weights * (logits.logsumexp(2, keepdim=True) - scores)).sum()

    def has_kernels(self, optimizer: Optimizer) -> bool:
        """Return whether this is negative sampling with plain SGD or row-wise AdaGrad."""
        is_plain = type(optimizer) is RowAdaGrad or (
            type(optimizer) is SGD and not optimizer.momentum
        )
        return self.use_kernel and self.is_sampled and is_plain and not optimizer.weight_decay

    def create_cpu_kernel(self, optimizer: RowAdaGrad | SGD, thread_count: int) -> Kernel:
        """Return the compiled update, on `thread_count` threads."""
        table, square_sums = self._move_into_table(optimizer)
        eps = optimizer.eps if isinstance(optimizer, RowAdaGrad) else 0.0
        step = CpuStep(
            self.sampler,
            table,
            square_sums,
            UpdateRule(isinstance(optimizer, RowAdaGrad), self.dim, eps, MAX_ROW_NORM),
            reuse_negatives=self.reuse_negatives,
            thread_count=thread_count,
        )
        return _wrap_step(step, optimizer, square_sums)

    def create_device_kernel(self, optimizer: RowAdaGrad | SGD, device: torch.device) -> Kernel:
        """Return the update in batched matrix products."""
        table, square_sums = self._move_into_table(optimizer)

        def apply_gradient(gradient: Tensor, lr: Tensor) -> None:
            if isinstance(optimizer, RowAdaGrad):
                optimizer.update_rows(table, gradient, square_sums, lr, self.dim)
            else:
                norms = gradient.norm(dim=1, keepdim=True).clamp(min=MAX_ROW_NORM)
                table.addcmul_(gradient, lr / norms, value=-MAX_ROW_NORM)

        step = DeviceStep(
            self.sampler,
            table,
            apply_gradient,
            compute_sampled_loss,
            reuse_negatives=self.reuse_negatives,
        )
        return _wrap_step(step, optimizer, square_sums)

    def _move_into_table(self, optimizer: RowAdaGrad | SGD) -> tuple[Tensor, Tensor]:
        """Return one table that holds the inputs and then the outputs, and AdaGrad's row sums."""
        word_count, device = len(self.is_word), self.is_word.device
        table = allocate_table(2 * word_count, self.dim, device)
        bind_parameter(self.inputs.weight, table[:word_count, : self.dim])
        bind_parameter(self.outputs.weight, table[word_count:, : self.dim])
        initial_sum = optimizer.slots().get("square_sum", 0.0)
        return table, allocate_table(1, len(table), device)[0, : len(table), None].fill_(
            initial_sum
        )

    def is_faster_on_gpu(self, optimizer: Optimizer) -> bool:
        """Return whether the corpus is large enough for a GPU."""
        if self.has_kernels(optimizer):
            return len(self.sampler.ids) >= MIN_GPU_TOKENS
        return len(self.sampler.ids) >= MIN_GPU_TOKENS // 100  # autograd is far slower on a CPU

    def read_corpus(self, counter: CooccurrenceCounter, seed: int) -> None:
        """Build the subsampling and noise distributions of the corpus."""
        self.seed = seed
        self.sampler = WindowSampler(
            counter.ids,
            np.array(self.vocabulary.counts, float) * counter.is_kept,
            counter.eos,
            is_cbow=self.is_cbow,
            window=self.window,
            is_dynamic=self.dynamic_window,
            subsample=self.subsample,
            negatives=self.negatives if self.is_sampled else 0,
        )
        shape = self.sampler.choose_tile_shape(AUTOGRAD_POOLED_SETS, reuse=1, multiple=1)
        self.sample_tiles = TileSampler(self.sampler, shape)

    def collate(self, batch: Passages, buckets: Buckets | None) -> PassageArrays:
        """Return `batch` padded to the shapes that all steps share."""
        return collate_passages(batch)

    def batches(self, epoch: int, size: int | None) -> list[Passages]:
        """Return the shuffled passages of `epoch`."""
        return self.sampler.batches(self.seed, epoch, size)

    def default_epochs(self, tokens: int) -> int:
        """Return 5 (1 for the softmax), or more for a small corpus."""
        target_token_count = 10e6 if self.is_sampled else 1e6  # the softmax is far slower
        return min(max(5 if self.is_sampled else 1, round(target_token_count / tokens)), 100)

    def default_batch_size(self, optimizer: Optimizer) -> int:
        """Return the tokens in a step of autograd."""
        if not isinstance(optimizer, SGD):
            return 4096 if self.is_sampled else 512
        # SGD adds up a frequent word's steps, which overshoots if a batch has too many of them.
        return min(
            max(int(150 * (1 - optimizer.momentum) / self.sampler.max_predictions_per_token), 8),
            512,
        )

    def vectors(self) -> Tensor:
        """Return the side that `export` names, or else the input vectors, [vocabulary, dim]."""
        inputs, outputs = self.inputs.weight, self.outputs.weight
        centre, context = (outputs, inputs) if self.is_cbow else (inputs, outputs)
        return choose_side(self.export, centre, context) if self.export else inputs


def compute_sampled_loss(scores: Tensor, weights: Tensor, noise_weights: Tensor) -> Tensor:
    """Return the negative-sampling loss of `scores` [tiles, windows, positives + negatives]."""
    positives, negatives = scores.tensor_split([weights.shape[2]], dim=2)
    return (weights * softplus(-positives)).sum() + (noise_weights * softplus(negatives)).sum()


def _wrap_step(
    step: Callable[[Passages, float], Tensor | float], optimizer: Optimizer, square_sums: Tensor
) -> Kernel:
    slots = {"square_sums": square_sums} if isinstance(optimizer, RowAdaGrad) else {}
    return Kernel(lambda batch, lr: step(batch, lr * optimizer.embedding_lr_scale), slots)
