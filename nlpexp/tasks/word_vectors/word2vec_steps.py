"""Word2vec's examples as fixed-shape tensors, and its training steps for a CPU and for a GPU.

`TileSampler` makes the same random draws on a device as the CPU kernel does.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nlpexp.kernels import word2vec as compiled
from nlpexp.kernels.parallel_updates import (
    UpdateRule,
    create_gradients,
    create_queue,
    create_row_sums,
)
from nlpexp.kernels.sampling import FRACTION_BITS, INCREMENT, LINE_END, MULTIPLIERS, SHIFTS
from nlpexp.kernels.simd import BLOCK
from nlpexp.kernels.word2vec_gradients import (
    create_cbow_workspace,
    create_noise_workspace,
    create_skipgram_workspace,
)
from nlpexp.nn.utils import map_arrays
from nlpexp.tasks.word_vectors.data import (
    MAX_PASSAGE_TOKENS,
    Passages,
    TileShape,
    WindowSampler,
    round_up,
)
from nlpexp.training.cuda_graph import StepRunner
from nlpexp.training.learners import create_thread_pool, fits_on_device

HALO_MULTIPLE = 2  # keeps the rows of the score matrix aligned for tensor cores


class PassageArrays(NamedTuple):
    """A `Passages` in fixed shapes: arrays on the host, and tensors on the device."""

    spans: Any  # [passages, 2], padded with empty ones
    seed: Any
    tokens: Any  # [passages, max_length] from each span's start; None if the device has the corpus
    max_length: int
    window_count: int  # capacity for the words that subsampling keeps


class WindowTiles(NamedTuple):
    """In each tile, a source vector for each window predicts some of the tile's targets."""

    input_ids: Tensor  # [tiles, inputs]
    shares: Tensor | None  # [tiles, windows, inputs] for CBOW's means; None: each input is a source
    target_ids: Tensor  # [tiles, positives + negatives]
    weights: Tensor  # [tiles, windows, positives]: of each prediction
    noise_weights: Tensor  # [tiles, windows, 1]: of each negative


def collate_passages(batch: Passages, includes_tokens: bool = True) -> PassageArrays:
    """Pad `batch` to the shapes that all steps share."""
    spans = np.zeros((batch.max_count, 2), np.int64)
    spans[: len(batch.spans)] = batch.spans
    tokens = None
    if includes_tokens:
        tokens = batch.sampler.ids.take(spans[:, :1] + np.arange(batch.max_length), mode="clip")
    # Each passage's count of kept words has a standard deviation far below half its length.
    expected = batch.max_count * batch.sampler.keep_rate
    passage_count = min(expected + batch.max_count**0.5 / 2, batch.max_count) + 0.5
    window_count = int(passage_count * batch.usual_length)
    return PassageArrays(spans, np.array(batch.seed), tokens, batch.max_length, window_count)


class TileSampler(nn.Module):
    """Turns `PassageArrays` into `WindowTiles`, without reading the device."""

    keep: Tensor
    alias_probabilities: Tensor
    aliases: Tensor
    distances: Tensor  # [windows, windows + 2 × halo]
    band: Tensor  # the weight of each of those

    def __init__(self, sampler: WindowSampler, shape: TileShape) -> None:
        super().__init__()
        self.shape, self.is_cbow = shape, sampler.is_cbow
        corpus = sampler.corpus
        self.random_window = corpus.window if corpus.is_window_random else None
        self.negative_weight = sampler.negatives / max(1, shape.negative_count)
        self.halo = round_up(sampler.reach, HALO_MULTIPLE)
        positions = np.arange(-self.halo, shape.window_count + self.halo)
        distances = np.abs(positions - np.arange(shape.window_count)[:, None])
        probabilities, aliases = corpus.noise
        buffers = {
            "keep": sampler.keep,
            "alias_probabilities": probabilities,
            "aliases": aliases.astype(np.int64),
            "distances": distances,
            "band": sampler.pair_weights[np.where(distances > sampler.reach, 0, distances)],
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.from_numpy(values), persistent=False)

    def forward(
        self, passages: PassageArrays, tile_count: int | None, corpus: Tensor | None = None
    ) -> WindowTiles:
        """Return `tile_count` tiles; with None, which reads the device, as many as are needed.

        Words beyond the last tile are skipped. `corpus` replaces `passages.tokens`.
        """
        words, lines, window_sizes = self._subsample(passages, tile_count, corpus)
        size, halo = self.shape.window_count, self.halo
        words, lines = (each.unfold(0, size + 2 * halo, size) for each in (words, lines))
        weights = self.band * (lines[:, halo:-halo, None] == lines[:, None])
        if window_sizes is not None:
            weights *= self.distances <= window_sizes[halo:-halo].view(-1, size, 1)
        totals = weights.sum(2, keepdim=True)
        inputs, shares, positives = words[:, halo:-halo], None, words
        if self.is_cbow:
            inputs, shares, positives = positives, weights / totals.clamp(min=1e-6), inputs
            totals = totals.sign()
            weights = totals[:, :, 0].diag_embed()
        targets = torch.cat([positives, self._draw_negatives(passages, len(words))], 1)
        return WindowTiles(inputs, shares, targets, weights, totals * self.negative_weight)

    def _subsample(
        self, passages: PassageArrays, tile_count: int | None, corpus: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the kept words, their lines and any drawn window sizes, between two halos."""
        spans, tokens = passages.spans, passages.tokens
        offsets = torch.arange(passages.max_length, device=spans.device)
        positions = spans[:, :1] + offsets  # [passages, max_length]
        if corpus is not None:
            tokens = corpus[positions.clamp(max=len(corpus) - 1)]
        keep, bits = self.keep[tokens], _hash(passages.seed, positions)
        is_kept = (_to_fraction(bits) < keep) & (positions < spans[:, 1:])
        line_numbers = ((keep == LINE_END) | (offsets == 0)).flatten().cumsum(0)
        ranks = is_kept.flatten().cumsum(0)
        if tile_count is None:
            tile_count = max(1, -(-int(ranks[-1]) // self.shape.window_count))
        length = tile_count * self.shape.window_count + 2 * self.halo
        # Every skipped token goes to an extra last element.
        destinations = (ranks + (self.halo - 1)).where(is_kept.flatten(), length).clamp(max=length)
        # Each padding word is alone in its line. They differ, or their updates would contend.
        padding = torch.arange(length + 1, device=spans.device)
        words, lines = padding % len(self.keep), -1 - padding
        words[destinations], lines[destinations] = tokens.flatten().long(), line_numbers
        if not self.random_window:
            return words[:-1], lines[:-1], None
        window_sizes = torch.zeros_like(words)
        window_sizes[destinations] = 1 + _to_index(bits, self.random_window).flatten()
        return words[:-1], lines[:-1], window_sizes[:-1]

    def _draw_negatives(self, passages: PassageArrays, tile_count: int) -> Tensor:
        """Return [tile_count, negative_count] words from the alias table."""
        indices = torch.arange(tile_count * self.shape.negative_count, device=self.keep.device)
        bits = _hash(_hash(passages.seed, -1 - passages.spans[0, 0]), indices)
        words = _to_index(bits, len(self.alias_probabilities))
        words = words.where(
            _to_fraction(bits) < self.alias_probabilities[words], self.aliases[words]
        )
        return words.view(tile_count, self.shape.negative_count)


def _hash(seed: Tensor, positions: Tensor) -> Tensor:
    """`hash_position` in int64, whose products wrap around as unsigned ones do."""
    bits = seed + positions * (INCREMENT - 2**64)
    for shift, multiplier in zip(SHIFTS, MULTIPLIERS, strict=False):
        bits = (bits ^ _shift_right(bits, shift)) * (multiplier - 2**64)
    return bits ^ _shift_right(bits, SHIFTS[-1])


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """A logical shift: torch's is arithmetic."""
    return (bits >> count) & (2 ** (64 - count) - 1)


def _to_index(bits: Tensor, limit: int) -> Tensor:
    return (_shift_right(bits, 32) * limit) >> 32


def _to_fraction(bits: Tensor) -> Tensor:
    return (bits & (2**FRACTION_BITS - 1)) * 2.0**-FRACTION_BITS


# The CPU step allocates the memory and the threads of the compiled kernel.


# These two decide the result, so they must not depend on the machine.
UPDATE_PASSAGES = 64  # at most. More keep more threads busy, but their gradients outgrow the cache
CPU_POOLED_SETS = {"skipgram": 4, "cbow": 1}  # of negatives in a tile

NO_SPANS = np.empty((0, 2), np.int64)


class CpuStep:
    """Trains `table`, the input rows and then the output rows, on a `Passages` at each call."""

    def __init__(
        self,
        sampler: WindowSampler,
        table: Tensor,
        square_sums: Tensor,
        rule: UpdateRule,
        *,
        reuse_negatives: int,
        thread_count: int,
    ) -> None:
        is_cbow = sampler.is_cbow
        pooled_sets = CPU_POOLED_SETS["cbow" if is_cbow else "skipgram"]
        shape = sampler.choose_tile_shape(pooled_sets, reuse_negatives, BLOCK)
        max_windows = round_up(MAX_PASSAGE_TOKENS, shape.window_count)
        max_rows = (
            (2 * shape.window_count + shape.negative_count) * max_windows // shape.window_count
        )
        gradients = create_gradients(UPDATE_PASSAGES, max_rows, table.shape)
        width = table.shape[1]
        self.shared = compiled.SharedState(
            sampler.corpus,
            rule,
            table.numpy(),
            square_sums.numpy(),
            gradients,
            losses=np.zeros(UPDATE_PASSAGES),
            queue=create_queue(),
            spans=np.zeros((UPDATE_PASSAGES, 2), np.int64),
            phase=np.zeros(3, np.int64),
            lr=np.zeros(1),
        )
        self.workspaces = [
            (
                compiled.Workspace(
                    sums=create_row_sums(gradients, max_rows, table.shape),
                    extents=np.zeros((max_windows, 2), np.int32),
                    noise=create_noise_workspace(*shape, sampler.negatives),
                    window_multiple=shape.window_count if is_cbow else BLOCK,
                ),
                None if is_cbow else create_skipgram_workspace(max_windows, sampler.pair_weights),
                create_cbow_workspace(max_windows, sampler.reach, width) if is_cbow else None,
            )
            for _ in range(min(thread_count, UPDATE_PASSAGES))
        ]
        self.pool = create_thread_pool(len(self.workspaces))
        self.helpers: dict[int, Future[float]] = {}

    def __call__(self, batch: Passages, lr: float) -> float:
        """Helper threads stay in the kernel between steps, so a step seldom has to wake one."""
        for index in range(1, min(len(self.workspaces), len(batch.spans))):
            if index not in self.helpers or self.helpers[index].done():
                self.helpers[index] = self.pool.submit(self._train, index, NO_SPANS, 0, 0.0)
        return self._train(0, batch.spans, batch.seed, lr)

    def _train(self, thread_index: int, spans: np.ndarray, seed: int, lr: float) -> float:
        return compiled.train(self.shared, *self.workspaces[thread_index], spans, seed, lr)


# The GPU step is a few large updates, each of one gather, batched products and a sum.


# An update reads this many tokens at most, unless an epoch has MIN_UPDATES anyway.
UPDATE_TOKENS = 45_000
MIN_UPDATES = 300
DEVICE_POOLED_SETS = 4  # of negatives in a tile
TILE_MULTIPLE = 8  # for tensor cores
LOSS_STRIDE = 16  # the reported loss is that of every so many tiles, scaled up

# Takes the summed gradient of the whole table, and the rate.
ApplyGradient = Callable[[Tensor, Tensor], None]
# From scores, weights and noise weights, as in `WindowTiles`, to their loss.
ComputeLoss = Callable[[Tensor, Tensor, Tensor], Tensor]


class DeviceStep:
    """Trains `table`, the input rows and then the output rows, on a `Passages` at each call.

    The corpus stays on the table's device. If it does not fit, each step copies its own passages.
    """

    def __init__(
        self,
        sampler: WindowSampler,
        table: Tensor,
        apply_gradient: ApplyGradient,
        compute_loss: ComputeLoss,
        *,
        reuse_negatives: int,
    ) -> None:
        self.table, self.apply_gradient, self.compute_loss = table, apply_gradient, compute_loss
        shape = sampler.choose_tile_shape(DEVICE_POOLED_SETS, reuse_negatives, TILE_MULTIPLE)
        self.sample_tiles = TileSampler(sampler, shape).to(table.device)
        self.summed_gradient = torch.empty_like(table)
        self.update_tokens = max(UPDATE_TOKENS, len(sampler.ids) // MIN_UPDATES)
        self.corpus = None
        if fits_on_device(sampler.ids.nbytes, table.device):
            self.corpus = torch.tensor(sampler.ids, device=table.device)
        self.runner = StepRunner(self._run_step, table.device)

    def __call__(self, batch: Passages, lr: float) -> Tensor:
        passages = collate_passages(batch, includes_tokens=self.corpus is None)
        update_count = -(-batch.max_count * batch.usual_length // self.update_tokens)
        return self.runner((passages, update_count, np.array(lr, np.float32)))

    def _run_step(self, inputs: tuple[PassageArrays, int, Tensor]) -> Tensor:
        passages, update_count, lr = inputs
        update_windows = update_count * self.sample_tiles.shape.window_count
        update_tiles = -(-passages.window_count // update_windows)
        tiles = self.sample_tiles(passages, update_count * update_tiles, self.corpus)
        sampled_scores = []
        with _allow_tf32():
            for start in range(0, len(tiles.weights), update_tiles):
                part = slice(start, start + update_tiles)
                part_tiles = map_arrays(itemgetter(part), tiles)
                sampled_scores.append(
                    self._update(part_tiles, lr)[-start % LOSS_STRIDE :: LOSS_STRIDE]
                )
        sample = slice(None, None, LOSS_STRIDE)
        scores = torch.cat(sampled_scores)
        loss = self.compute_loss(scores, tiles.weights[sample], tiles.noise_weights[sample])
        return loss * (len(tiles.weights) / len(scores))

    def _update(self, tiles: WindowTiles, lr: Tensor) -> Tensor:
        """Step along the gradient of `tiles`, and return their scores from before the step."""
        input_ids, shares, target_ids, weights, noise_weights = tiles
        ids = torch.cat([input_ids.flatten(), target_ids.flatten() + len(self.table) // 2])
        rows = self.table.index_select(0, ids)
        gradients = torch.empty_like(rows)

        def split_rows(flat: Tensor) -> tuple[Tensor, Tensor]:
            first, second = flat.split([input_ids.numel(), target_ids.numel()])
            return first.unflatten(0, input_ids.shape), second.unflatten(0, target_ids.shape)

        inputs, targets = split_rows(rows)
        input_gradients, target_gradients = split_rows(gradients)
        sources = inputs if shares is None else shares @ inputs
        scores = sources @ targets.mT  # [tiles, windows, positives + negatives]
        errors = scores.sigmoid()
        errors[:, :, : weights.shape[2]].sub_(1).mul_(weights)
        errors[:, :, weights.shape[2] :].mul_(noise_weights)
        torch.bmm(errors.mT, sources, out=target_gradients)
        if shares is None:
            torch.bmm(errors, targets, out=input_gradients)
        else:
            torch.bmm(shares.mT, errors @ targets, out=input_gradients)
        self.apply_gradient(self.summed_gradient.zero_().index_add_(0, ids, gradients), lr)
        return scores


@contextmanager
def _allow_tf32() -> Iterator[None]:
    """Multiply on tensor cores. Their rounding error is far below the gradient's noise."""
    previous = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = previous
