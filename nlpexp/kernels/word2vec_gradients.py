"""The gradient of word2vec's negative-sampling loss on one passage, for skip-gram and CBOW.

The windows of a tile weight their negatives (Ji et al. 2016). Skip-gram's pairs form a band matrix
of windows by positions. In CBOW, prefix sums make a window's cost independent of its size.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nlpexp.kernels.compiling import inlined
from nlpexp.kernels.simd import (
    BLOCK,
    LANES,
    add_block_product,
    add_lanes,
    allocate_aligned_table,
    broadcast,
    dot_block,
    load,
    prefetch_row,
    reduce_sum,
    sigmoid,
    store,
    zero_rows,
)

PREFETCH_DISTANCE = 8  # windows between a prefetch and its use
BAND_PADDING = 8  # zeros before each row of the band: at least BLOCK - 1


class Task(NamedTuple):
    """One passage's windows, and the buffer for their gradient."""

    table: Any
    gradients: Any
    rows: Any  # of the table: each window's input, each one's output, then each tile's negatives
    slots: Any  # the row of `gradients` for each of those
    extents: Any  # [windows, 2]: the number of context words to the left and to the right
    window_count: int  # a multiple of BLOCK
    loss_window: int  # the one window whose loss is computed


class NoiseWorkspace(NamedTuple):
    """Scratch memory for one tile. A source is an input row, or in CBOW a mean of input rows."""

    window_count: int  # of a tile; a multiple of BLOCK, as is the next
    negative_count: int
    weight: float  # of each negative, for each prediction
    source_rows: Any  # of the current tile. The caller fills this and the next two
    source_slots: Any
    prediction_counts: Any
    scores: Any  # [window_count, negative_count + LANES]
    errors: Any  # the loss's derivative with respect to each score
    error_values: Any  # the same, flat


def create_noise_workspace(
    window_count: int, negative_count: int, negatives: int
) -> NoiseWorkspace:
    """Return scratch memory for tiles of this shape, with `negatives` for each prediction."""
    errors = allocate_aligned_table(window_count, negative_count)
    return NoiseWorkspace(
        window_count,
        negative_count,
        negatives / negative_count,
        np.zeros(window_count, np.uint32),
        np.zeros(window_count, np.uint32),
        np.zeros(window_count, np.float32),
        allocate_aligned_table(window_count, negative_count + LANES),
        errors,
        errors.ravel(),
    )


@inlined
def add_noise_gradients(
    task: Task,
    noise: NoiseWorkspace,
    tile: int,
    size: int,
    sources: Any,
    out: Any,
    overwrites: bool,
) -> None:
    """Add the gradient of the negatives of `tile` to their slots, and its `size` sources' to `out`.

    With `overwrites`, it replaces the rows of `out`, which may then be `sources`.
    """
    table, rows, row_length = task.table, task.rows, noise.errors.shape[1]
    first = 2 * task.window_count + tile * noise.negative_count
    for block in range(0, noise.negative_count, BLOCK):
        upcoming = first + noise.negative_count + block
        for index in range(size):
            if index < BLOCK and upcoming < len(rows):
                prefetch_row(table, rows[upcoming + index])
            scores = dot_block(sources, noise.source_rows[index], table, rows, first + block)
            store(noise.scores, index, block, scores)
    for index in range(size):
        weight = noise.prediction_counts[index] * noise.weight
        for column in range(0, noise.negative_count, LANES):
            store(noise.errors, index, column, sigmoid(load(noise.scores, index, column)) * weight)
    for block in range(0, noise.negative_count, BLOCK):
        add_block_product(
            (task.gradients, task.slots, first + block),
            (noise.error_values, block, 1, row_length),
            (sources, noise.source_rows, 0, size),
            False,
        )
    for block in range(0, size, BLOCK):
        add_block_product(
            (out, noise.source_slots, block),
            (noise.error_values, block * row_length, row_length, 1),
            (table, rows, first, noise.negative_count),
            overwrites,
        )


@inlined
def compute_noise_loss(noise: NoiseWorkspace, index: int) -> float:
    """Return the negatives' loss for source `index` of the last tile."""
    loss = 0.0
    for column in range(noise.negative_count):
        loss += softplus(noise.scores[index, column])
    return loss * noise.prediction_counts[index] * noise.weight


@inlined
def softplus(x: float) -> float:
    """Return log(1 + e^x), without overflow."""
    return max(x, 0) + np.log1p(np.exp(-abs(x)))


@inlined
def prefetch_window(task: Task, window: int) -> None:
    """Prefetch the input and the output row of `window`; past the last one, the first negatives."""
    if window < task.window_count:
        prefetch_row(task.table, task.rows[window])
    prefetch_row(task.table, task.rows[min(task.window_count + window, len(task.rows) - 1)])


class SkipgramWorkspace(NamedTuple):
    """Skip-gram's scratch memory. A column is an offset from the centre, up to ±radius."""

    radius: int
    left_weights: Any  # of the pairs on the left, for each extent
    right_weights: Any
    side_totals: Any  # the summed weight of one side, for each extent
    scores: Any  # [windows, width + LANES]
    band: (
        Any  # [windows + 1, BAND_PADDING + width]: the loss's derivative with respect to each score
    )
    band_values: Any  # the same, flat


def create_skipgram_workspace(
    max_windows: int, pair_weights: NDArray[np.float32]
) -> SkipgramWorkspace:
    """Return scratch memory, given the weight of a pair at each distance from 0 to the maximum."""
    radius = len(pair_weights) - 1
    left, right = (allocate_aligned_table(radius + 1, 2 * radius + 1) for _ in range(2))
    right[:, radius : 2 * radius + 1] = np.tri(radius + 1) * pair_weights
    left[:, : radius + 1] = right[:, 2 * radius : radius - 1 : -1]
    scores = allocate_aligned_table(max_windows, left.shape[1] + LANES)
    band = np.zeros((max_windows + 1, BAND_PADDING + left.shape[1]), np.float32)
    return SkipgramWorkspace(radius, left, right, pair_weights.cumsum(), scores, band, band.ravel())


@inlined
def add_skipgram_gradients(
    task: Task, workspace: SkipgramWorkspace, noise: NoiseWorkspace
) -> float:
    """Add the gradient of `task` to its slots, and return the loss of its `loss_window`."""
    table, gradients, rows, slots, extents, count, loss_window = task
    loss = 0.0
    for window in range(PREFETCH_DISTANCE + workspace.radius):
        prefetch_window(task, window)
    for start in range(0, count, noise.window_count):
        size = min(noise.window_count, count - start)
        for block in range(start, start + size, BLOCK):
            _fill_band(task, workspace, block)
            _add_band_product(task, workspace, block, False)
        for index in range(size):
            window = start + index
            noise.source_rows[index], noise.source_slots[index] = rows[window], slots[window]
            left, right = extents[window, 0], extents[window, 1]
            noise.prediction_counts[index] = (
                workspace.side_totals[left] + workspace.side_totals[right]
            )
        add_noise_gradients(task, noise, start // noise.window_count, size, table, gradients, False)
        if start <= loss_window < start + size:
            loss = compute_noise_loss(noise, loss_window - start)
    for block in range(0, count, BLOCK):
        _add_band_product(task, workspace, block, True)

    left, right = extents[loss_window, 0], extents[loss_window, 1]
    for column in range(workspace.radius - left, workspace.radius + right + 1):
        weight = workspace.left_weights[left, column] + workspace.right_weights[right, column]
        loss += weight * softplus(-workspace.scores[loss_window, column])
    return loss


@inlined
def _fill_band(task: Task, workspace: SkipgramWorkspace, block: int) -> None:
    """Score the pairs of BLOCK windows from `block`, and write their rows of the band."""
    table, rows, extents = task.table, task.rows, task.extents
    for window in range(block, block + BLOCK):
        prefetch_window(task, window + PREFETCH_DISTANCE + workspace.radius)
        for offset in range(-extents[window, 0], extents[window, 1] + 1, BLOCK):
            scores = dot_block(
                table, rows[window], table, rows, task.window_count + window + offset
            )
            store(workspace.scores, window, workspace.radius + offset, scores)
    for window in range(block, block + BLOCK):
        left, right = extents[window, 0], extents[window, 1]
        for column in range(0, workspace.left_weights.shape[1], LANES):
            weights = load(workspace.left_weights, left, column) + load(
                workspace.right_weights, right, column
            )
            errors = sigmoid(load(workspace.scores, window, column)) - 1
            store(workspace.band, window, BAND_PADDING + column, errors * weights)


@inlined
def _add_band_product(
    task: Task, workspace: SkipgramWorkspace, block: int, is_transposed: bool
) -> None:
    """Add the pairs' gradient for BLOCK inputs from `block`; if transposed, for those outputs."""
    count, first = task.window_count, max(0, block - workspace.radius)
    term_count = min(count, block + BLOCK + workspace.radius) - first
    # The pair of a window and a position is at band_values[origin + window × skew + position].
    origin, skew = BAND_PADDING + workspace.radius, workspace.band.shape[1] - 1
    row_stride, term_stride = (1, skew) if is_transposed else (skew, 1)
    offset = origin + block * row_stride + first * term_stride
    add_block_product(
        (task.gradients, task.slots, block + count * is_transposed),
        (workspace.band_values, offset, row_stride, term_stride),
        (task.table, task.rows, first + count * (not is_transposed), term_count),
        False,
    )


class CbowWorkspace(NamedTuple):
    """CBOW's scratch memory."""

    radius: int  # the largest extent of a window
    ring: Any  # a ring buffer of rows, indexed by position; its length is a power of 2
    means: Any  # [windows, table width], which their gradients then replace
    scores: Any  # [1, windows]: of each mean and its centre word
    errors: Any  # the loss's derivative with respect to each score


def create_cbow_workspace(max_windows: int, radius: int, width: int) -> CbowWorkspace:
    """Return scratch memory for a table of `width` columns."""
    ring = allocate_aligned_table(1 << (2 * radius + 2).bit_length(), width)
    scores, errors = (allocate_aligned_table(1, max_windows) for _ in range(2))
    return CbowWorkspace(radius, ring, allocate_aligned_table(max_windows, width), scores, errors)


@inlined
def add_cbow_gradients(task: Task, workspace: CbowWorkspace, noise: NoiseWorkspace) -> float:
    """Add the gradient of `task` to its slots, and return the loss of its `loss_window`.

    The task's windows must fill whole tiles.
    """
    count, means = task.window_count, workspace.means
    _compute_means(task, workspace)
    for first in range(0, count, LANES):
        store(workspace.errors, 0, first, sigmoid(load(workspace.scores, 0, first)) - 1)
    loss = softplus(-workspace.scores[0, task.loss_window]) * (
        _count_context(task, task.loss_window) > 0
    )

    tile_count = count // noise.window_count
    for tile in range(tile_count):
        for index in range(noise.window_count):
            # Neighbouring windows have nearly equal means, so a tile takes distant ones.
            window = tile + index * tile_count
            noise.source_rows[index] = noise.source_slots[index] = window
            noise.prediction_counts[index] = _count_context(task, window) > 0
            slot, error = task.slots[count + window], workspace.errors[0, window]
            for column in range(0, means.shape[1], LANES):
                add_lanes(task.gradients, slot, column, error * load(means, window, column))
        add_noise_gradients(task, noise, tile, noise.window_count, means, means, True)
        if task.loss_window % tile_count == tile:
            loss += compute_noise_loss(noise, task.loss_window // tile_count)
    _add_input_gradients(task, workspace)
    return loss


@inlined
def _compute_means(task: Task, workspace: CbowWorkspace) -> None:
    """Write each window's mean, which is 0 without context, and its score with the centre word."""
    table, rows, count = task.table, task.rows, task.window_count
    sums, mask = workspace.ring, len(workspace.ring) - 1
    zero_rows(sums, 0, 1)  # sums[i] is the sum of the inputs before position i
    for window in range(PREFETCH_DISTANCE):
        prefetch_window(task, window)
    for position in range(count + workspace.radius):
        prefetch_window(task, position + PREFETCH_DISTANCE)
        if position < count:
            row = rows[position]
            for column in range(0, table.shape[1], LANES):
                summed = load(sums, position & mask, column) + load(table, row, column)
                store(sums, (position + 1) & mask, column, summed)
        window = position - workspace.radius
        if window >= 0:
            start, end = _get_bounds(task, window, mask)
            row, centre, products = rows[window], rows[count + window], broadcast(0)
            weight = _compute_context_weight(task, window)
            for column in range(0, table.shape[1], LANES):
                summed = load(sums, end, column) - load(sums, start, column)
                mean = (summed - load(table, row, column)) * weight
                store(workspace.means, window, column, mean)
                products = products + mean * load(table, centre, column)
            workspace.scores[0, window] = reduce_sum(products)


@inlined
def _add_input_gradients(task: Task, workspace: CbowWorkspace) -> None:
    """Backpropagate each mean to its context words. The original C omits the division."""
    table, count, changes, mask = (
        task.table,
        task.window_count,
        workspace.ring,
        len(workspace.ring) - 1,
    )
    # A position's gradient is the sum of the changes up to it, less its workspace window's.
    zero_rows(changes, 0, len(changes))
    for window in range(count + workspace.radius):
        if window < count:
            start, end = _get_bounds(task, window, mask)
            centre, error = task.rows[count + window], workspace.errors[0, window]
            weight = _compute_context_weight(task, window)
            for column in range(0, table.shape[1], LANES):
                gradient = load(workspace.means, window, column) + error * load(
                    table, centre, column
                )
                gradient = gradient * weight
                store(workspace.means, window, column, gradient)
                add_lanes(changes, start, column, gradient)
                store(changes, end, column, load(changes, end, column) - gradient)
        position = window - workspace.radius
        if position >= 0:
            slot = task.slots[position]
            for column in range(0, table.shape[1], LANES):
                summed = load(changes, position & mask, column)
                store(changes, position & mask, column, broadcast(0))
                add_lanes(changes, (position + 1) & mask, column, summed)
                add_lanes(
                    task.gradients, slot, column, summed - load(workspace.means, position, column)
                )


@inlined
def _get_bounds(task: Task, window: int, mask: int) -> tuple[int, int]:
    """Return the ring indices of the first position of `window`, and of the one after its last."""
    return (window - task.extents[window, 0]) & mask, (window + task.extents[window, 1] + 1) & mask


@inlined
def _count_context(task: Task, window: int) -> int:
    return task.extents[window, 0] + task.extents[window, 1]


@inlined
def _compute_context_weight(task: Task, window: int) -> Any:
    """Return each context word's weight in the mean of `window`; 0 if there is none."""
    count = _count_context(task, window)
    return np.float32(count > 0) / np.float32(max(count, 1))
