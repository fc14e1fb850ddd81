"""Thread counts that respect CPU affinity and container quotas. This does not import torch."""

import os
import sys
from functools import cache, partial

from threadpoolctl import ThreadpoolController


def count_available_cores() -> int:
    """Return `OMP_NUM_THREADS` if set, or else the CPUs that affinity and cgroup quota allow."""
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested):
        return int(requested)
    from joblib import cpu_count  # slow to import

    return cpu_count()


def limit_thread_pools() -> None:
    """Lower the thread counts of BLAS and, if it is imported, of torch to the available cores.

    Both size their pools by the host, whatever a container's quota. Each is lowered once in a
    process, so a count that is set later, as by `threads=`, stands. In a child that is
    forked afterwards, torch uses one thread.
    """
    _limit_blas_threads()
    if "torch" in sys.modules:
        _limit_torch_threads()


def get_thread_count() -> int:
    """Return the number of threads for parallel work: torch's, if it is imported."""
    limit_thread_pools()
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch else count_available_cores()


@cache
def _limit_blas_threads() -> None:
    core_count = count_available_cores()
    for library in ThreadpoolController().select(user_api="blas").lib_controllers:
        if library.num_threads > core_count:
            library.set_num_threads(core_count)


@cache
def _limit_torch_threads() -> None:
    torch = sys.modules["torch"]
    if torch.get_num_threads() > (core_count := count_available_cores()):
        torch.set_num_threads(core_count)
    if sys.platform != "win32":
        # A forked child inherits OpenMP's pool without its threads, and would wait forever.
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
