"""Ranks, collectives and data parallelism under torchrun. Without it, there is one rank."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from nlpexp.errors import NlpexpError, SettingsError
from nlpexp.protocols import Carried, Loss, collect_scalars

T = TypeVar("T")

# A rank that dies closes its sockets, which fails the others at once, so a timeout could only end
# a healthy run in which one rank is slow. In milliseconds, this still fits a 32-bit integer.
COLLECTIVE_TIMEOUT = timedelta(days=21)

_is_in_process_group = ContextVar("is_joined", default=False)


def is_launched() -> bool:
    """Return whether torchrun started this process, as one of several."""
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def init_process_group(device: torch.device) -> Iterator[None]:
    """Join the process group, if launched. A nested run (`embeddings.model`) has one rank."""
    is_distributed = is_launched() and not _is_in_process_group.get()
    if is_distributed and not distributed.is_available():
        raise SettingsError(
            f"This build of torch ({torch.__version__}) has no torch.distributed, so it cannot "
            "train on several processes. Start one process, without LOCAL_RANK and WORLD_SIZE."
        )
    if is_distributed and device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    if is_distributed and not distributed.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
        atexit.register(
            lambda: distributed.is_initialized() and distributed.destroy_process_group()
        )
    token = _is_in_process_group.set(is_distributed)
    try:
        yield
    finally:
        _is_in_process_group.reset(token)


def get_world_size() -> int:
    """Return the number of ranks."""
    return distributed.get_world_size() if _is_in_process_group.get() else 1


def get_rank() -> int:
    """Return the rank of this process."""
    return distributed.get_rank() if _is_in_process_group.get() else 0


def is_rank_zero() -> bool:
    """Return whether this is the rank that writes files."""
    return get_rank() == 0


def broadcast_from_rank_zero(function: Callable[[], T]) -> T:
    """Call `function` on rank 0. Return its result, or raise its `NlpexpError`, on all ranks."""
    if get_world_size() == 1:
        return function()
    outcome: list[Any] = [None]
    try:
        outcome[0] = function() if is_rank_zero() else None
    except NlpexpError as error:
        outcome[0] = error
    distributed.broadcast_object_list(outcome, device=torch.device("cpu"))
    if isinstance(outcome[0], NlpexpError):
        raise outcome[0]
    return outcome[0]


@contextmanager
def enter_on_rank_zero(context: AbstractContextManager[None]) -> Iterator[None]:
    """Enter `context` on rank 0 only."""
    with ExitStack() as stack:
        broadcast_from_rank_zero(lambda: stack.enter_context(context))
        yield


def all_gather_objects(value: T) -> list[T]:
    """Return every rank's `value`, in order of rank."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        distributed.all_gather_object(values, value)
    return values


def broadcast_tensors(tensors: Iterable[torch.Tensor]) -> None:
    """Overwrite `tensors` on every rank with the values that they have on rank 0."""
    for tensor in tensors if get_world_size() > 1 else ():
        distributed.broadcast(dense := tensor.contiguous(), src=0)
        tensor.copy_(dense)


def all_reduce_max(*values: float) -> list[float]:
    """Return the maximum of each value over the ranks. It runs on the CPU, and waits for no GPU."""
    if get_world_size() == 1:
        return list(values)
    distributed.all_reduce(
        shared := torch.tensor(values, dtype=torch.float64), distributed.ReduceOp.MAX
    )
    return shared.tolist()


Objective = Callable[[Any, Carried], Loss]  # of a micro-batch and the state carried into it


class _ObjectiveModule(nn.Module):
    """DistributedDataParallel sees only what goes through `forward`."""

    def __init__(self, model: nn.Module, objective: Objective) -> None:
        super().__init__()
        self.model = model
        self.objective = objective

    def forward(self, batch: Any, state: Carried) -> Loss:
        return self.objective(batch, state)


class DataParallel:
    """Sums the gradients of `objective` over the ranks. `example` is one micro-batch.

    DistributedDataParallel reduces the dense gradients. Sparse ones are reduced separately, so
    that they stay sparse and each row is updated as in one process.
    """

    def __init__(self, model: nn.Module, objective: Objective, example: Any) -> None:
        module = _ObjectiveModule(model, objective)
        device = next(model.parameters()).device
        with torch.random.fork_rng([device] * (device.type == "cuda")), collect_scalars():
            objective(example, ()).total.backward()  # only a pass shows which are sparse
        self.sparse_weights = {
            name: weight
            for name, weight in module.named_parameters(remove_duplicate=False)
            if weight.grad is None or weight.grad.is_sparse
        }
        model.zero_grad()
        self.parallel: DistributedDataParallel | None = None
        if any(name not in self.sparse_weights for name, _ in module.named_parameters()):
            ignored = [*self.sparse_weights, *dict(module.named_buffers(remove_duplicate=False))]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ignored)
            self.parallel = DistributedDataParallel(module)
            _register_sum_hook(self.parallel)
        self.objective: Objective = self.parallel or objective

    def skip_sync(self) -> AbstractContextManager[Any]:
        """Return a context that accumulates locally, for all micro-batches but the last."""
        return self.parallel.no_sync() if self.parallel else nullcontext()

    def all_reduce(self, *totals: Tensor | None) -> None:
        """Sum the sparse gradients and `totals` over the ranks, in place."""
        for weight in dict.fromkeys(self.sparse_weights.values()):
            if weight.grad is not None:
                distributed.all_reduce(weight.grad)
        for total in totals:
            if total is not None:
                distributed.all_reduce(total)


def _register_sum_hook(parallel: DistributedDataParallel) -> None:
    """Sum gradients instead of averaging them: each loss is divided by the whole batch's count."""

    def sum_bucket(_state: Any, bucket: distributed.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
        work = distributed.all_reduce(bucket.buffer(), async_op=True)
        assert work
        return work.get_future().then(lambda done: done.value()[0])

    parallel.register_comm_hook(None, sum_bucket)
