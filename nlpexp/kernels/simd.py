"""A SIMD type of 16 floats for kernels, and small matrix products over indexed table rows.

Numba's vectorizer cannot keep a block of rows in registers, and spends most of a short row in
remainder loops. Tables are padded to a multiple of LANES instead, and start on a cache line.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

from nlpexp.kernels.compiling import inlined

LANES = 16
BLOCK = 6  # rows of a product at a time; their accumulators take 12 of AVX2's 16 registers

_INDEX = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_WORDS = ir.VectorType(_INDEX, LANES)
_FUSE = ("contract",)  # a * b + c may be one instruction


def allocate_aligned_table(rows: int, columns: int) -> NDArray[np.float32]:
    """Return cache-aligned zeros [rows, columns], with `columns` rounded up to LANES."""
    width = -(-columns // LANES) * LANES
    memory = np.zeros(rows * width + LANES, np.float32)
    start = -memory.ctypes.data // memory.itemsize % LANES
    return memory[start : start + rows * width].reshape(rows, width)


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("lanes")


lanes = _Lanes()


@register_model(_Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _get_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return the address of table[row, column], the first three arguments, with no bounds check."""
    kind, *index_kinds = signature.args[:3]
    table = context.make_array(kind)(context, builder, arguments[0])
    pairs = zip(arguments[1:3], index_kinds, strict=True)
    indices = [context.cast(builder, index, source, types.intp) for index, source in pairs]
    pointer = cgutils.get_item_pointer(context, builder, kind, table, indices)
    return builder.bitcast(pointer, _FLOATS.as_pointer())


def _call_intrinsic(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, name), arguments, **options
    )


def _shuffle(builder: Any, first: Any, second: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INDEX, len(indices))(indices))


def _splat(builder: Any, number: Any) -> Any:
    single = builder.insert_element(_FLOATS(ir.Undefined), number, _INDEX(0))
    return _shuffle(builder, single, single, [0] * LANES)


def _convert_to_lanes(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == lanes:
        return value
    return _splat(builder, context.cast(builder, value, kind, types.float32))


@intrinsic
def load(_: Any, table: Any, row: Any, column: Any) -> Any:
    """Return table[row, column : column + LANES] as a vector."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_address(context, builder, signature, arguments), align=4)

    return lanes(table, row, column), build


@intrinsic
def store(_: Any, table: Any, row: Any, column: Any, value: Any) -> Any:
    """Write the vector `value` to table[row, column : column + LANES]."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[3], _get_address(context, builder, signature, arguments), align=4)

    return types.void(table, row, column, lanes), build


def _define_prefetch(is_write: bool) -> Any:
    """Return an intrinsic that prefetches the cache line of table[row, column]."""

    @intrinsic
    def prefetch(_: Any, table: Any, row: Any, column: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            address = _get_address(context, builder, signature, arguments)
            options = map(_INDEX, (int(is_write), 3, 1))
            _call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), address, *options)

        return types.void(table, row, column), build

    return prefetch


prefetch_write = _define_prefetch(is_write=True)
prefetch_read = _define_prefetch(is_write=False)  # leaves other cores' copies valid


@intrinsic
def broadcast(_: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _convert_to_lanes(context, builder, arguments[0], number)

    return lanes(number), build


@intrinsic
def reduce_sum(_: Any, value: Any) -> Any:
    """Return the sum of the lanes of `value`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name, zero = f"llvm.vector.reduce.fadd.v{LANES}f32", ir.FloatType()(-0.0)
        return _call_intrinsic(builder, name, zero.type, zero, *arguments, fastmath=("reassoc",))

    return types.float32(lanes), build


@intrinsic
def reduce_sums(_: Any, values: Any) -> Any:
    """Return the sum of each of up to 8 vectors, in the first lanes of one vector."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        zero = _FLOATS([0.0] * LANES)
        parts, run = cgutils.unpack_tuple(builder, arguments[0]), LANES
        while run := run // 2:  # fold runs of lanes in half, two vectors into one
            low = [lane for lane in range(2 * LANES) if lane // run % 2 == 0]
            high = [lane + run for lane in low]
            parts = [
                builder.fadd(_shuffle(builder, a, b, low), _shuffle(builder, a, b, high))
                for a, b in zip(parts[::2], [*parts[1::2], zero], strict=False)
            ]
        return parts[0]

    return lanes(values), build


@intrinsic
def pack(_: Any, first: Any, second: Any) -> Any:
    """Round two vectors to bfloat16, and return them as the upper and lower halves of each lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        half_unit = _WORDS([0x8000] * LANES)
        upper, lower = (builder.add(builder.bitcast(each, _WORDS), half_unit) for each in arguments)
        upper = builder.and_(upper, _WORDS([0xFFFF0000] * LANES))
        return builder.bitcast(
            builder.or_(upper, builder.lshr(lower, _WORDS([16] * LANES))), _FLOATS
        )

    return lanes(lanes, lanes), build


@intrinsic
def unpack(_: Any, pair: Any) -> Any:
    """Return the two vectors that `pack` took."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = builder.bitcast(arguments[0], _WORDS)
        upper = builder.and_(words, _WORDS([0xFFFF0000] * LANES))
        halves = upper, builder.shl(words, _WORDS([16] * LANES))
        values = [builder.bitcast(half, _FLOATS) for half in halves]
        return context.make_tuple(builder, signature.return_type, values)

    return types.UniTuple(lanes, 2)(lanes), build


@intrinsic
def inverse_sqrt(_: Any, value: Any) -> Any:
    """Return an approximation of 1 / √value in each lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        root = _call_intrinsic(
            builder, f"llvm.sqrt.v{LANES}f32", _FLOATS, *arguments, fastmath=("fast",)
        )
        return builder.fdiv(_FLOATS([1.0] * LANES), root, flags=("fast",))

    return lanes(lanes), build


@intrinsic
def sigmoid(_: Any, value: Any) -> Any:
    """Return 1 / (1 + e^-x) within 1e-5, from a cubic for e^(-x/64) squared six times."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def constant(number: float) -> Any:
            return _FLOATS([number] * LANES)

        x = arguments[0]
        for comparison, limit in (("<", constant(-16.0)), (">", constant(16.0))):
            x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
        x, power = builder.fmul(x, constant(-1 / 64)), constant(1 / 6)
        for coefficient in (0.5, 1.0, 1.0):
            product = builder.fmul(power, x, flags=_FUSE)
            power = builder.fadd(product, constant(coefficient), flags=_FUSE)
        for _ in range(6):
            power = builder.fmul(power, power)
        return builder.fdiv(constant(1.0), builder.fadd(power, constant(1.0)))

    return lanes(lanes), build


def _define_operator(operation: Any, instruction: Callable[[Any, Any, Any], Any]) -> None:
    """Define `operation` on two vectors, and on a vector and a scalar."""

    @type_callable(operation)
    def _(context: Any) -> Any:
        return lambda left, right: lanes if lanes in (left, right) else None

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return instruction(builder, *(_convert_to_lanes(context, builder, *pair) for pair in pairs))

    for kinds in [(lanes, lanes), (lanes, types.Number), (types.Number, lanes)]:
        lower_builtin(operation, *kinds)(build)


_define_operator(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_FUSE))
_define_operator(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_FUSE))
_define_operator(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_FUSE))


@inlined
def dot_block(left: Any, left_row: int, right: Any, right_rows: Any, first: int) -> Any:
    """Return left[left_row] · right[right_rows[first + i]] in lane i, for i below BLOCK."""
    ra, rb, rc, rd, re, rf = _get_block(right_rows, first)
    a = b = c = d = e = f = broadcast(0)
    for column in range(0, left.shape[1], LANES):
        x = load(left, left_row, column)
        a, b = a + x * load(right, ra, column), b + x * load(right, rb, column)
        c, d = c + x * load(right, rc, column), d + x * load(right, rd, column)
        e, f = e + x * load(right, re, column), f + x * load(right, rf, column)
    return reduce_sums((a, b, c, d, e, f))


@inlined
def add_block_product(
    out: tuple[Any, Any, int],
    matrix: tuple[Any, int, int, int],
    terms: tuple[Any, Any, int, int],
    overwrites: bool,
) -> None:
    """Add a [BLOCK, term_count] matrix times term_count rows of a table to BLOCK rows of another.

    `out` is (table, rows, first) and `terms` is (table, rows, first, term_count); rows may repeat.
    `matrix` is (values, offset, row_stride, term_stride), a strided view of a flat array.
    With `overwrites`, the product replaces the rows of `out`.
    """
    out_table, out_rows, out_first = out
    values, offset, row_stride, term_stride = matrix
    table, rows, first, term_count = terms
    ra, rb, rc, rd, re, rf = _get_block(out_rows, out_first)
    for column in range(0, table.shape[1], LANES):
        a = b = c = d = e = f = broadcast(0)
        for term in range(term_count):
            x = load(table, rows[np.uint64(first + term)], column)
            ga, gb, gc, gd, ge, gf = _get_strided(values, offset + term * term_stride, row_stride)
            a, b, c = a + ga * x, b + gb * x, c + gc * x
            d, e, f = d + gd * x, e + ge * x, f + gf * x
        _write_lanes(out_table, ra, column, a, overwrites)
        _write_lanes(out_table, rb, column, b, overwrites)
        _write_lanes(out_table, rc, column, c, overwrites)
        _write_lanes(out_table, rd, column, d, overwrites)
        _write_lanes(out_table, re, column, e, overwrites)
        _write_lanes(out_table, rf, column, f, overwrites)


@inlined
def _write_lanes(table: Any, row: int, column: int, value: Any, overwrites: bool) -> None:
    store(table, row, column, value if overwrites else load(table, row, column) + value)


@inlined
def add_lanes(table: Any, row: int, column: int, change: Any) -> None:
    """Add the vector `change` to table[row, column : column + LANES]."""
    store(table, row, column, load(table, row, column) + change)


@inlined
def zero_rows(table: Any, start: int, stop: int) -> None:
    """Set table[start:stop] to zero."""
    for row in range(start, stop):
        for column in range(0, table.shape[1], LANES):
            store(table, row, column, broadcast(0))


@inlined
def prefetch_row(table: Any, row: int) -> None:
    """Prefetch table[row] for reading."""
    for column in range(0, table.shape[1], LANES):
        prefetch_read(table, row, column)


@inlined
def _get_block(rows: Any, first: int) -> Any:
    return _get_strided(rows, first, 1)


@inlined
def _get_strided(values: Any, first: int, stride: int) -> Any:
    """Return BLOCK elements. Unsigned indices skip the check for negative ones."""
    return (
        values[np.uint64(first)],
        values[np.uint64(first + stride)],
        values[np.uint64(first + 2 * stride)],
        values[np.uint64(first + 3 * stride)],
        values[np.uint64(first + 4 * stride)],
        values[np.uint64(first + 5 * stride)],
    )
