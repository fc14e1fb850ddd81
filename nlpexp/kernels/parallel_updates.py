"""Deterministic multithreaded sparse updates: gradient reduction, and a lock-free task queue.

Each task writes one gradient row for each table row that it uses, grouped by partition. Each
partition then sums its rows in task order, and updates them. A frequent word has at most one
gradient row per task, which keeps the partitions balanced. Passing these rows between cores takes
longer than the arithmetic on them, so they are passed as bfloat16.
"""

import ctypes
import sys
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from nlpexp.kernels.compiling import inlined
from nlpexp.kernels.prefetching import prefetch
from nlpexp.kernels.simd import (
    LANES,
    add_lanes,
    allocate_aligned_table,
    broadcast,
    load,
    pack,
    prefetch_read,
    prefetch_row,
    reduce_sum,
    store,
    unpack,
    zero_rows,
)

PARTITION_COUNT = 64
PREFETCH_DISTANCE = 8  # rows between a prefetch and its use
POLLS_PER_YIELD = 256
# Indices into the queue. The counters only grow, and are in separate cache lines.
_PUBLISHED, _FIRST, _YIELD_ADDRESS, _CLAIMED, _FINISHED = 16, 17, 18, 32, 48


class SparseGradients(NamedTuple):
    """The gradient rows of all tasks of an update."""

    packed: Any  # [tasks × capacity, width / 2]
    rows: Any  # [tasks × capacity]: the table row of each of those
    offsets: Any  # [tasks, partitions + 1]: where each partition starts in both


class RowSums(NamedTuple):
    """One thread's gradient for a list of table rows, in which equal rows share a slot."""

    values: Any  # [slots, width]. Whatever reads a slot zeroes it, while it is in the cache
    rows: Any  # the list
    slots: Any  # of each row of the list
    unique_rows: Any  # of each slot
    slot_of_row: Any  # -1 throughout, between calls
    indices: Any  # scratch, like the next
    scales: Any


class UpdateRule(NamedTuple):
    """Row-wise AdaGrad, or else SGD with each row's gradient clipped to a norm of `max_norm`."""

    is_adagrad: bool
    dim: int
    eps: float
    max_norm: float


def create_gradients(task_count: int, task_rows: int, table_shape: Any) -> SparseGradients:
    """Return buffers for `task_count` tasks, each with a list of at most `task_rows` rows."""
    capacity = task_count * min(task_rows, table_shape[0])
    return SparseGradients(
        allocate_aligned_table(capacity, table_shape[1] // 2),
        np.zeros(capacity, np.uint32),
        np.zeros((task_count, PARTITION_COUNT + 1), np.int64),
    )


def create_row_sums(gradients: SparseGradients, task_rows: int, table_shape: Any) -> RowSums:
    """Return a thread's buffers, large enough for the rows of a task or of a partition."""
    row_count, width = table_shape
    length = max(task_rows, len(gradients.rows)) + 1
    slot_count = min(max(task_rows, row_count // PARTITION_COUNT + LANES), length, row_count)
    rows, slots, unique_rows, indices = np.zeros((4, length), np.uint32)
    slot_of_row, scales = np.full(row_count, -1, np.int32), np.zeros(slot_count, np.float32)
    values = allocate_aligned_table(slot_count, width)
    return RowSums(values, rows, slots, unique_rows, slot_of_row, indices, scales)


@inlined
def assign_slots(sums: RowSums, row_count: int) -> int:
    """Give the first `row_count` of `sums.rows` their slots, and return how many."""
    slot_count = 0
    for index in range(row_count):  # without a branch, so that the cache misses overlap
        row = sums.rows[index]
        is_new = sums.slot_of_row[row] < 0
        slot = sums.slot_of_row[row] + is_new * (slot_count + 1)
        sums.slot_of_row[row] = sums.slots[index] = slot
        sums.unique_rows[np.uint64(slot_count)] = row
        slot_count += is_new
    for slot in range(slot_count):
        sums.slot_of_row[sums.unique_rows[slot]] = -1
    return slot_count


@inlined
def publish_gradient(gradients: SparseGradients, task: int, sums: RowSums, slot_count: int) -> None:
    """Move the first `slot_count` slots of `sums` to those of `task`, sorted by partition."""
    offsets, width = gradients.offsets[task], sums.values.shape[1]
    first = task * (len(gradients.rows) // len(gradients.offsets))
    offsets[:] = 0
    offsets[0] = first
    for slot in range(slot_count):
        offsets[_get_partition(sums.unique_rows[slot])] += 1
    for partition in range(PARTITION_COUNT):
        offsets[partition + 1] += offsets[partition]
    for slot in range(slot_count):  # moves each offset from its partition's end to its start
        partition = _get_partition(sums.unique_rows[slot])
        offsets[partition] -= 1
        sums.indices[np.uint64(offsets[partition] - first)] = slot
    for index in range(slot_count):
        slot = sums.indices[index]
        gradients.rows[np.uint64(first + index)] = sums.unique_rows[slot]
        for column in range(0, width, 2 * LANES):
            prefetch(
                gradients.packed,
                first + min(index + PREFETCH_DISTANCE, slot_count - 1),
                column // 2,
            )
            second = load(sums.values, slot, min(column + LANES, width - LANES))
            pair = pack(load(sums.values, slot, column), second)
            store(gradients.packed, first + index, column // 2, pair)
        zero_rows(sums.values, slot, slot + 1)


@inlined
def sum_partition(
    gradients: SparseGradients, task_count: int, partition: int, sums: RowSums
) -> int:
    """Sum the rows of `partition` from `task_count` tasks into `sums`; return its slot count."""
    packed, rows, offsets = gradients
    row_count, width = 0, sums.values.shape[1]
    for task in range(task_count):
        for index in range(offsets[task, partition], offsets[task, partition + 1]):
            sums.indices[np.uint64(row_count)] = index
            row_count += 1
    for index in range(row_count):
        sums.rows[index] = rows[sums.indices[index]]
    for index in range(min(2 * PREFETCH_DISTANCE, row_count)):
        prefetch_row(packed, sums.indices[index])
    slot_count = assign_slots(sums, row_count)
    for index in range(row_count):
        upcoming = sums.indices[np.uint64(min(index + 2 * PREFETCH_DISTANCE, row_count - 1))]
        source, slot = sums.indices[index], sums.slots[index]
        for column in range(0, width, 2 * LANES):
            prefetch_read(packed, upcoming, column // 2)
            first, second = unpack(load(packed, source, column // 2))
            add_lanes(sums.values, slot, column, first)
            if column + LANES < width:
                add_lanes(sums.values, slot, column + LANES, second)
    return slot_count


@inlined
def apply_gradient(
    table: Any, square_sums: Any, sums: RowSums, slot_count: int, rule: UpdateRule, lr: float
) -> None:
    """Update the rows of the first `slot_count` slots in `table` and in `square_sums` [rows, 1]."""
    values, rows = sums.values, sums.unique_rows
    # In three passes, so that no row waits for the square root and the division of another.
    for slot in range(slot_count):
        row, squares = rows[slot], broadcast(0)
        prefetch(square_sums, row, 0)
        for column in range(0, values.shape[1], LANES):
            prefetch(table, row, column)
            squares = squares + load(values, slot, column) * load(values, slot, column)
        sums.scales[slot] = reduce_sum(squares)
    for slot in range(slot_count):
        sums.scales[slot] = -lr * _compute_scale(rule, square_sums, rows[slot], sums.scales[slot])
    for slot in range(slot_count):
        row, scale = rows[slot], sums.scales[slot]
        for column in range(0, values.shape[1], LANES):
            add_lanes(table, row, column, load(values, slot, column) * scale)
        zero_rows(values, slot, slot + 1)


@inlined
def _compute_scale(rule: UpdateRule, square_sums: Any, row: int, square_norm: float) -> Any:
    """Return the factor on the rate for a row with this gradient, and update AdaGrad's sum."""
    if not rule.is_adagrad:
        return rule.max_norm / max(np.sqrt(square_norm), rule.max_norm)
    square_sums[row, 0] += square_norm / np.float32(rule.dim)
    return 1 / (np.sqrt(square_sums[row, 0]) + rule.eps)


@inlined
def _get_partition(row: int) -> Any:
    """LANES consecutive rows share a partition, since their AdaGrad sums share a cache line."""
    return np.uint64(row // LANES % PARTITION_COUNT)


def create_queue() -> NDArray[np.int64]:
    """Return an empty queue, through which threads share tasks without the GIL.

    One thread publishes a phase of numbered tasks, and the next once all have finished. A waiting
    thread holds no task, so descheduling it delays no other thread.
    """
    if sys.platform == "win32":
        yield_function = ctypes.windll.kernel32.SwitchToThread
    else:
        yield_function = ctypes.CDLL(None).sched_yield
    queue = np.zeros(64, np.int64)
    queue[_YIELD_ADDRESS] = ctypes.cast(yield_function, ctypes.c_void_p).value or 0
    return queue


@inlined
def publish_tasks(queue: Any, task_count: int) -> None:
    """Start a phase. Whatever this thread wrote before is visible to those that claim a task."""
    queue[_FIRST] = queue[_PUBLISHED]
    _add_atomic(queue, _PUBLISHED, task_count)


@inlined
def claim_task(queue: Any) -> int:
    """Return the index of a task within its phase, or -1 if all have been claimed."""
    while True:
        claimed = _load_atomic(queue, _CLAIMED)
        if claimed >= _load_atomic(queue, _PUBLISHED):
            return -1
        if _increment_if_equal(queue, _CLAIMED, claimed):
            return claimed - queue[_FIRST]


@inlined
def finish_task(queue: Any) -> None:
    """Mark one claimed task as finished."""
    _add_atomic(queue, _FINISHED, 1)


@inlined
def is_phase_finished(queue: Any) -> bool:
    """Return whether all published tasks have finished."""
    return _load_atomic(queue, _FINISHED) == _load_atomic(queue, _PUBLISHED)


@inlined
def back_off(queue: Any, poll_count: int) -> None:
    """After `poll_count` polls without work, periodically yield the core."""
    if poll_count % POLLS_PER_YIELD == 0:
        _call_address(queue[_YIELD_ADDRESS])


def _get_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


@intrinsic
def _load_atomic(_: Any, array: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, signature, arguments)
        return builder.load_atomic(pointer, "acquire", 8, typ=ir.IntType(64))

    return types.int64(array, types.intp), build


@intrinsic
def _add_atomic(_: Any, array: Any, index: Any, amount: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, signature, arguments)
        builder.atomic_rmw("add", pointer, arguments[2], "acq_rel")

    return types.void(array, types.intp, types.int64), build


@intrinsic
def _increment_if_equal(_: Any, array: Any, index: Any, expected: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, signature, arguments)
        incremented = builder.add(arguments[2], ir.IntType(64)(1))
        outcome = builder.cmpxchg(pointer, arguments[2], incremented, "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(array, types.intp, types.int64), build


@intrinsic
def _call_address(_: Any, address: Any) -> Any:
    """Call a C function without arguments. Numba cannot cache a kernel that uses ctypes."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.IntType(32), [])
        builder.call(builder.inttoptr(arguments[0], function_type.as_pointer()), [])

    return types.void(types.int64), build
