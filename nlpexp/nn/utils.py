"""Copying arrays to a device, copying weights between models, and limiting a model's size."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nlpexp.errors import NlpexpError, SettingsError
from nlpexp.utils import limits

_TENSOR_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)

_parameter_callback = ContextVar[Callable[[Tensor], None] | None]("callback", default=None)


def copy_array_to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`, without waiting for the work queued there."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda" and tensor.is_cpu:
        if torch.cuda.is_current_stream_capturing():  # every replay would copy the same values
            raise RuntimeError("the step copies an array from the host")
        tensor = tensor.contiguous().pin_memory()
    # On MPS the source could be freed before it is read.
    return tensor.to(device, non_blocking=device.type != "mps")


def map_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each array and tensor in nested tuples, and keep all other values."""
    if isinstance(tree, np.ndarray | Tensor):
        return function(tree)
    if not isinstance(tree, tuple):
        return tree
    items = [map_arrays(function, item) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)


def copy_to_device(tree: Any, device: torch.device) -> Any:
    """Return the same nested tuples, with each array as a tensor on `device`."""
    return map_arrays(lambda array: copy_array_to_device(array, device), tree)


def get_named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict of `model`, sharing its memory. A tied weight appears once."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor.detach()))
    return dict(unique.values())


def copy_weights(target: dict[str, Tensor], source: dict[str, Tensor]) -> None:
    """Overwrite each tensor of `target` in place with the one of the same name in `source`."""
    for name, tensor in target.items():
        tensor.copy_(source[name])


def copy_leading_block(larger: Tensor, smaller: Tensor) -> None:
    """Copy `smaller` into the first indices of each dimension of `larger`."""
    larger[tuple(map(slice, smaller.shape))] = smaller


def copy_leading_blocks(larger: nn.Module, smaller: nn.Module) -> None:
    """Copy into `larger` the weights of `smaller`, the same model over fewer words or labels."""
    targets = get_named_weights(larger)
    for name, weight in get_named_weights(smaller).items():
        copy_leading_block(targets[name], weight)


@contextmanager
def limit_parameter_count(
    max_count: int = limits.MAX_PARAMETERS, error: NlpexpError | None = None
) -> Iterator[None]:
    """Raise `error`, or `SettingsError`, once the block creates over `max_count` parameters."""
    reason = (
        f"A model may have {max_count:,} parameters in {limits.MAX_WEIGHT_TENSORS:,} tensors, "
        "and this one has more. Lower model.dim, model.hidden or model.layers."
    )
    sizes: dict[int, int] = {}

    def count_parameter(weight: Tensor) -> None:
        sizes[id(weight)] = weight.numel()
        if sum(sizes.values()) > max_count or len(sizes) > limits.MAX_WEIGHT_TENSORS:
            raise error or SettingsError(reason)

    token = _parameter_callback.set(count_parameter)
    try:
        with _TensorSizeLimit(error or SettingsError(f"Out of memory. {reason}")):
            yield
    finally:
        _parameter_callback.reset(token)


class _TensorSizeLimit(TorchFunctionMode):
    """Raises `error` before an oversized tensor is allocated. Parameters are counted only after."""

    def __init__(self, error: NlpexpError) -> None:
        self.error = error

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TENSOR_FACTORIES and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            if math.prod(shape) > limits.MAX_PARAMETERS:
                raise self.error
        return func(*args, **kwargs or {})


def _on_new_parameter(_module: nn.Module, _name: str, weight: Tensor) -> None:
    if callback := _parameter_callback.get():
        callback(weight)


nn.modules.module.register_module_parameter_registration_hook(_on_new_parameter)
