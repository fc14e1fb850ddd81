"""CUDA graphs on a CPU: record a step's operators, and replay them on the same memory."""

import sys
from contextlib import nullcontext
from traceback import extract_stack

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nlpexp.training import cuda_graph

aten = torch.ops.aten
HOST_OPERATORS = {
    *(aten._local_scalar_dense.default, aten.nonzero.default),
    *(aten.masked_select.default, aten.lift_fresh.default),
}


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.backups = [], []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        is_constant = operator is aten.lift_fresh.default and not arguments[0].ndim
        if operator in HOST_OPERATORS and not is_constant and self.is_on_device(arguments[0]):
            raise RuntimeError(f"{operator} crosses between host and device")
        parameters = operator._schema.arguments
        values = dict(zip((each.name for each in parameters), arguments, strict=False)) | options
        written = [values.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        changes_shape = torch.Tag.inplace_view in operator.tags
        if not changes_shape:
            self.backups += [(tensor.data, tensor.clone()) for tensor in list_tensors(written)]
        result = operator(*arguments, **options)
        if not (changes_shape or operator.is_view or operator is aten._unsafe_view.default):
            # Aliases keep today's shapes, and the memory alive, as a graph's pool does.
            outputs = [] if written else [tensor.data for tensor in list_tensors(result)]
            self.calls.append((operator, *alias_tensors((arguments, options)), outputs))
        return result

    def is_on_device(self, tensor):
        """All but AdaGrad's step counters, which stay on the host."""
        return not any(frame.filename.endswith("adagrad.py") for frame in extract_stack())

    def undo(self):
        for tensor, backup in reversed(self.backups):
            tensor.copy_(backup)

    def replay(self):
        for operator, arguments, options, outputs in self.calls:
            results = list_tensors(operator(*arguments, **options))
            for output, result in zip(outputs, results, strict=False):
                output.copy_(result)


def alias_tensors(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, tree)


class EmulatedRecorder:
    use_stream = staticmethod(nullcontext)

    def capture(self, function):
        """Like a capture, it leaves the weights and the random generator as they were."""
        with torch.random.fork_rng(devices=[]):
            log = OperatorLog()
            try:
                with log:
                    outputs = function()
            finally:
                log.undo()
        return log.replay, outputs

    def limit_queue(self):
        pass


def emulate_gpu(monkeypatch):
    """Make CPU tensors take a GPU's code paths, and steps replay as graphs."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(cuda_graph, "create_recorder", lambda _: EmulatedRecorder())
    # oneDNN's LSTM returns a workspace that cannot be copied.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(
        sys.modules["torch.optim.rmsprop"],
        "_get_capturable_supported_devices",
        lambda **_: ["cpu", "meta"],
    )
