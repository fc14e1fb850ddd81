"""The decorators that compile kernels with Numba, lazily.

Importing Numba takes longer than predicting one line. So it is imported on first use, and until
then a `light_kernel` with little work runs in the Python interpreter.
"""

import dis
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from types import FunctionType
from typing import Any

import numpy as np

Function = Callable[..., Any]

# The inner-loop iterations that may still be interpreted: about the cost of importing Numba.
_steps_left = 250_000


def always_compile() -> None:
    """Stop interpreting kernels, so that rounding does not depend on the process's earlier work."""
    global _steps_left
    _steps_left = -1


def is_interpreting() -> bool:
    """Return whether light kernels still run in the interpreter."""
    return _steps_left >= 0


class InlinedFunction:
    """A function that is inlined into compiled kernels, and runs as Python elsewhere."""

    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    @cached_property
    def compiled(self) -> Any:
        """Its Numba form."""
        return self.jit(forceinline=True, no_cpython_wrapper=True)

    def jit(self, **options: bool) -> Any:
        """Compile a copy of the function that calls the compiled forms of its inlined functions."""
        import numba

        code, names = self.function.__code__, self.function.__globals__
        used = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
        callees = {
            name: names[name].compiled
            for name in used
            if isinstance(names.get(name), InlinedFunction)
        }
        return numba.njit(FunctionType(code, names | callees), error_model="numpy", **options)


class _Kernel(InlinedFunction):
    def __init__(self, function: Function, steps: Callable[..., int] | None) -> None:
        super().__init__(function)
        self.steps = steps

    def __call__(self, *arguments: Any) -> Any:
        global _steps_left
        if not self.steps:
            always_compile()  # Numba is loaded anyway
        elif is_interpreting():
            steps = self.steps(*arguments)  # first, so as not to undo another thread's update
            _steps_left -= steps
        if not is_interpreting():
            return self.compiled(*arguments)
        with np.errstate(all="ignore"):
            return self.function(*arguments)

    @cached_property
    def compiled(self) -> Any:
        """Compiled for Python threads: Numba's own pool would reset torch's thread count."""
        compiled = self.jit(nogil=True)
        with suppress(RuntimeError):  # without a writable cache, each process compiles it
            compiled.enable_caching()
            compiled._cache._guard_against_spurious_io_errors = partial(
                _ignore_cache_errors, compiled._cache
            )
        return compiled


@contextmanager
def _ignore_cache_errors(cache: Any) -> Iterator[None]:
    """Recompile instead of failing on a full disk or a truncated file in Numba's cache."""
    try:
        yield
    except (OSError, EOFError, pickle.UnpicklingError):
        with suppress(OSError):
            cache.flush()


def kernel(function: Function) -> Any:
    """Decorate a `function` to be compiled on its first call."""
    return _Kernel(function, None)


def light_kernel(steps: Callable[..., int]) -> Callable[[Function], Any]:
    """Like `kernel`, but may be interpreted. `steps` maps its arguments to an iteration count."""
    return lambda function: _Kernel(function, steps)


def inlined(function: Function) -> Any:
    """Decorate a `function` that only kernels call, to be inlined into them."""
    return InlinedFunction(function)
