"""Word2vec's negative-sampling updates, with the same result on any number of threads.

An update has two phases. First each task computes the gradient of one passage, and only reads
the table. Then each partition of the rows applies the summed gradients, and alone writes them.
"""

from typing import Any, NamedTuple

from nlpexp.kernels.compiling import inlined, kernel
from nlpexp.kernels.parallel_updates import (
    PARTITION_COUNT,
    POLLS_PER_YIELD,
    RowSums,
    SparseGradients,
    UpdateRule,
    apply_gradient,
    assign_slots,
    back_off,
    claim_task,
    finish_task,
    is_phase_finished,
    publish_gradient,
    publish_tasks,
    sum_partition,
)
from nlpexp.kernels.sampling import (
    Corpus,
    draw_negatives,
    draw_uniform_int,
    hash_position,
    sample_windows,
)
from nlpexp.kernels.word2vec_gradients import (
    CbowWorkspace,
    NoiseWorkspace,
    SkipgramWorkspace,
    Task,
    add_cbow_gradients,
    add_skipgram_gradients,
)

MAX_IDLE_POLLS = 2000 * POLLS_PER_YIELD  # a millisecond or more: longer than the gap between steps
SEED, SPAN_COUNT, IS_APPLYING = range(3)  # indices into SharedState.phase


class SharedState(NamedTuple):
    """The state that all threads of `train` share."""

    corpus: Corpus
    rule: UpdateRule
    table: Any  # each word's input row, then each word's output row
    square_sums: Any  # [rows, 1]: AdaGrad's
    gradients: SparseGradients
    losses: Any  # of each task
    queue: Any
    spans: Any  # the passages of the current update, one for each task
    phase: Any
    lr: Any  # [1]


class Workspace(NamedTuple):
    """One thread's scratch memory."""

    sums: RowSums
    extents: Any  # as in `Task`
    noise: NoiseWorkspace
    window_multiple: int  # to which a task's windows are padded


@kernel
def train(
    shared: SharedState,
    workspace: Workspace,
    skipgram: SkipgramWorkspace | None,
    cbow: CbowWorkspace | None,
    spans: Any,
    seed: int,
    lr: float,
) -> float:
    """Train on the passages of `spans`, and return their loss, estimated from a sample.

    With empty `spans`, run the tasks that another thread publishes, until it stops doing so.
    One of `skipgram` and `cbow` is None, and only the other's code is compiled.
    """
    queue, phase = shared.queue, shared.phase
    update_count = -(-len(spans) // len(shared.spans))
    phase_index, poll_count, loss = 0, 0, 0.0
    while update_count or poll_count < MAX_IDLE_POLLS:
        index = claim_task(queue)
        if index >= 0:
            if phase[IS_APPLYING]:
                slot_count = sum_partition(
                    shared.gradients, phase[SPAN_COUNT], index, workspace.sums
                )
                table, square_sums, rule = shared.table, shared.square_sums, shared.rule
                apply_gradient(table, square_sums, workspace.sums, slot_count, rule, shared.lr[0])
            else:
                _compute_gradients(shared, workspace, skipgram, cbow, index)
            finish_task(queue)
            poll_count = 0
        elif update_count and is_phase_finished(queue):
            update, phase[IS_APPLYING] = divmod(phase_index, 2)
            if update == update_count:
                break
            if phase[IS_APPLYING]:
                for index in range(phase[SPAN_COUNT]):
                    loss += shared.losses[index]
                publish_tasks(queue, PARTITION_COUNT)
            else:
                start = len(spans) * update // update_count
                span_count = len(spans) * (update + 1) // update_count - start
                for index in range(span_count):
                    for side in range(2):
                        shared.spans[index, side] = spans[start + index, side]
                phase[SEED], phase[SPAN_COUNT], shared.lr[0] = seed, span_count, lr
                publish_tasks(queue, span_count)
            phase_index += 1
        else:
            poll_count += 1
            back_off(queue, poll_count)
    return loss


@inlined
def _compute_gradients(
    shared: SharedState, workspace: Workspace, skipgram: Any, cbow: Any, index: int
) -> None:
    """Write the gradient and the loss of passage `index` of the update."""
    spans, seed = shared.spans[index : index + 1], shared.phase[SEED]
    count, row_count = _sample_rows(shared.corpus, workspace, spans, seed)
    sums = workspace.sums
    rows, slot_count = sums.rows[:row_count], assign_slots(sums, row_count)
    # A logarithm for every score would take longer than its gradient.
    loss_window, loss = draw_uniform_int(hash_position(~seed, spans[0, 0]), count), 0.0
    task = Task(shared.table, sums.values, rows, sums.slots, workspace.extents, count, loss_window)
    if skipgram is not None:
        loss = add_skipgram_gradients(task, skipgram, workspace.noise) if count else 0.0
    if cbow is not None:
        loss = add_cbow_gradients(task, cbow, workspace.noise) if count else 0.0
    shared.losses[index] = count * loss
    publish_gradient(shared.gradients, index, sums, slot_count)


@inlined
def _sample_rows(corpus: Corpus, workspace: Workspace, spans: Any, seed: int) -> tuple[int, int]:
    """Fill `workspace.sums.rows`, and return the number of windows, with padding, and of rows."""
    rows, word_count = workspace.sums.rows, len(corpus.keep)
    count = sample_windows(corpus, spans, seed, rows, workspace.extents)
    while count % workspace.window_multiple:  # a window without context has no gradient
        rows[count], workspace.extents[count, 0], workspace.extents[count, 1] = (
            rows[count - 1],
            0,
            0,
        )
        count += 1
    row_count = (
        2 * count + -(-count // workspace.noise.window_count) * workspace.noise.negative_count
    )
    draw_negatives(corpus.noise, seed, spans[0, 0], rows[2 * count : row_count])
    for index in range(count):
        rows[count + index] = rows[index] + word_count
    for index in range(2 * count, row_count):
        rows[index] += word_count
    return count, row_count
