"""A cache prefetch for kernels that also run uncompiled, without importing Numba."""

from functools import cached_property
from typing import Any

from nlpexp.kernels.compiling import InlinedFunction


class _Prefetch(InlinedFunction):
    @cached_property
    def compiled(self) -> Any:
        from nlpexp.kernels.simd import prefetch_write

        return prefetch_write


@_Prefetch
def prefetch(table: Any, row: int, column: int) -> None:
    """Prefetch the cache line of table[row, column] for writing."""
