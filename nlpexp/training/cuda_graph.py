"""Running a training step as a CUDA graph: one launch from Python, in place of hundreds."""

import gc
import logging
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, nn

from nlpexp.nn.utils import copy_to_device, map_arrays

log = logging.getLogger(__name__)

MAX_GRAPH_COUNT = 128  # inputs of any further shape run eagerly
MAX_QUEUED_STEPS = 8  # the host runs this far ahead of the device, so that its clock stays true
ALIGNMENT = 256  # bytes, of each array in a transfer
_FROZEN_TYPES = {bool, int, float, str}
_HOOK_NAMES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")

_runners: WeakSet["StepRunner"] = WeakSet()


class StepRunner:
    """Calls `step(inputs)` on the device, where `inputs` is nested tuples of arrays and constants.

    On CUDA, inputs with a new signature (shapes, types and constants) run eagerly, which loads
    their kernels. The second such step is captured, and later ones replay it. So `step` must
    update its state in place, get every changing value as an array, and never read the device.
    """

    def __init__(
        self, step: Callable[[Any], Any], device: torch.device, capture: bool = True
    ) -> None:
        if any(runner.graphs for runner in _runners):
            gc.collect()  # an earlier run's graphs hold their memory until its cycles are collected
        self.step = step
        self.device = device
        self.recorder = create_recorder(device) if capture else None
        self.graphs: dict[Hashable, _Graph] = {}
        self.may_replay = bool(self.recorder)
        self._seen: set[Hashable] = set()
        _runners.add(self)

    def __call__(self, inputs: Any) -> Any:
        """Return the step's outputs: nested tuples of tensors, which later steps leave intact."""
        if not self.recorder:
            return self.step(copy_to_device(inputs, self.device))
        signature = map_arrays(lambda array: (tuple(array.shape), array.dtype), inputs)
        graph = self.graphs.get(signature) if self.may_replay else None
        may_capture = self.may_replay and len(self.graphs) < MAX_GRAPH_COUNT
        if not graph and may_capture and signature in self._seen:
            try:
                graph = self.graphs[signature] = _Graph(self, self.recorder, inputs)
            except RuntimeError as error:
                log_eager_steps(str(error.__context__ or error).partition("\n")[0])
                self.recorder, self.graphs, self.may_replay = None, {}, False
                return self(inputs)
        if graph:
            outputs = graph.replay(inputs)
        else:
            self._seen.add(signature)
            with self.recorder.use_stream():
                outputs = self.step(copy_to_device(inputs, self.device))
        self.recorder.limit_queue()
        return outputs

    def disable_replay(self, reason: str) -> None:
        """Run all later steps eagerly, with the same padding, and log `reason`."""
        self.may_replay = False
        log_eager_steps(reason)


def log_eager_steps(reason: str) -> None:
    """Tell the user the `reason` why steps do not replay as a graph."""
    log.info("Steps run eagerly, not as a CUDA graph: %s.", reason.rstrip("."))


def get_python_state(model: nn.Module) -> list[Any]:
    """Return the attributes, hook counts and parameter identities that a graph of `model` fixes."""
    state: list[Any] = []
    for module in model.modules():
        values = vars(module)
        state += [v for k, v in values.items() if type(v) in _FROZEN_TYPES and k != "training"]
        state += [id(module), *(len(values[name]) for name in _HOOK_NAMES)]
        for weight in module._parameters.values():
            state += () if weight is None else (weight.requires_grad, weight.data_ptr())
    return state


class _Graph:
    """A captured step, with the device memory from which it reads its inputs."""

    def __init__(self, runner: StepRunner, recorder: "Recorder", inputs: Any) -> None:
        arrays, tensors = _list_leaves(inputs)
        sizes = [-(-array.nbytes // ALIGNMENT) * ALIGNMENT for array in arrays]
        self.offsets = np.cumsum([0, *sizes]).tolist()
        self.buffer = torch.empty(self.offsets[-1], dtype=torch.uint8, device=runner.device)
        self.tensors = [tensor.clone() for tensor in tensors]
        offsets, copies = iter(self.offsets), iter(self.tensors)

        def get_static_input(leaf: np.ndarray | Tensor) -> Tensor:
            if isinstance(leaf, Tensor):
                return next(copies)
            memory = self.buffer.narrow(0, next(offsets), leaf.nbytes)
            return memory.view(getattr(torch, leaf.dtype.name)).view(leaf.shape)

        static_inputs = map_arrays(get_static_input, inputs)
        self._load(inputs)
        self.launch, self.outputs = recorder.capture(lambda: runner.step(static_inputs))

    def replay(self, inputs: Any) -> Any:
        self._load(inputs)
        self.launch()
        return map_arrays(Tensor.clone, self.outputs)  # all graphs share one memory pool

    def _load(self, inputs: Any) -> None:
        arrays, tensors = _list_leaves(inputs)
        staging = torch.empty(len(self.buffer), dtype=torch.uint8, pin_memory=self.buffer.is_cuda)
        memory = staging.numpy()
        for array, offset in zip(arrays, self.offsets, strict=False):
            np.ndarray(array.shape, array.dtype, memory, offset)[...] = array
        self.buffer.copy_(staging, non_blocking=True)
        if tensors:
            torch._foreach_copy_(self.tensors, tensors)


def _list_leaves(inputs: Any) -> tuple[list[np.ndarray], list[Tensor]]:
    arrays: list[Any] = []
    tensors: list[Any] = []
    map_arrays(lambda leaf: (tensors if isinstance(leaf, Tensor) else arrays).append(leaf), inputs)
    return arrays, tensors


class Recorder:
    """The CUDA operations that `StepRunner` uses: streams, capture and events."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()  # its own: a freed graph frees its stream's workspace
        self.pool = torch.cuda.graph_pool_handle()
        self.events: deque[torch.cuda.Event] = deque()

    @contextmanager
    def use_stream(self) -> Iterator[None]:
        """Eager steps use the capture stream too: cuBLAS and autograd keep state for a stream."""
        current = torch.cuda.current_stream()
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            current.wait_stream(self.stream)

    def capture(self, function: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Return a function that replays `function`, and the outputs that each replay overwrites.

        `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
        """
        graph = torch.cuda.CUDAGraph()
        with self.use_stream(), _guard_capture():
            graph.capture_begin(self.pool, capture_error_mode="thread_local")
            try:
                outputs = function()
            finally:
                self._end_capture(graph)
        return graph.replay, outputs

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):  # some versions of torch have done it already
                torch._C._cuda_endAllocateToPool(self.stream.device_index, self.pool)
            raise

    def limit_queue(self) -> None:
        """Wait until at most `MAX_QUEUED_STEPS` steps are queued on the device."""
        self.events.append(torch.cuda.current_stream().record_event())
        if len(self.events) > MAX_QUEUED_STEPS:
            self.events.popleft().synchronize()


def create_recorder(device: torch.device) -> Recorder | None:
    """Return a recorder for `device`, or None if it has no graphs."""
    return Recorder() if device.type == "cuda" else None


@contextmanager
def _guard_capture() -> Iterator[None]:
    """Raise before a read of the device invalidates the capture, and free no graph during it."""
    sync_mode, was_collecting = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    generator_state = generator.clone_state()
    gc.disable()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError:  # an invalidated capture leaves the generator unusable outside a graph
        generator.graphsafe_set_state(generator_state)
        raise
    finally:
        torch.cuda.set_sync_debug_mode(sync_mode)
        if was_collecting:
            gc.enable()
