"""The weight initializers of `init=`. Their settings are validated without importing torch."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import nlpexp.nn
from nlpexp.settings import Positive, Settings

if TYPE_CHECKING:
    from torch import Tensor, nn

MAX_CHANCE_DEVIATIONS = 6  # of the correlation between two independent builds
MIN_LOADED_FRACTION = 0.01  # of a weight's elements; a few random ones are equal by chance


class Init(Settings):
    """Initializes linear and recurrent layers, gate by gate, and zeroes their biases.

    Embeddings, norms and modules that set `is_pretrained` keep their constructor's values.
    """

    def apply(self, model: nn.Module) -> None:
        """Initialize the layers of `model` in place."""
        for name, weight, gate_rows in _find_layer_weights(model):
            if weight.ndim == 1:
                weight.zero_()
            else:
                for gate in weight.split(gate_rows):
                    self.fill(gate, is_recurrent=name.rpartition(".")[2].startswith("weight_hh"))

    @abstractmethod
    def fill(self, matrix: Tensor, is_recurrent: bool) -> None:
        """Initialize one gate's `matrix` [outputs, inputs] in place."""


class NoInit(Init):
    """Keeps all weights as the model's constructor set them."""

    def apply(self, model: nn.Module) -> None:
        pass

    def fill(self, matrix: Tensor, is_recurrent: bool) -> None:
        pass


class Xavier(Init):
    """Uniform, with variance 2 gain² / (inputs + outputs) (Glorot and Bengio 2010)."""

    gain: Positive = 1.0

    def fill(self, matrix: Tensor, is_recurrent: bool) -> None:
        _import_torch_nn().init.xavier_uniform_(matrix, self.gain)


class Uniform(Init):
    """Uniform between `-scale` and `scale`."""

    scale: Positive = 0.1

    def fill(self, matrix: Tensor, is_recurrent: bool) -> None:
        matrix.uniform_(-self.scale, self.scale)


class Orthogonal(Init):
    """A random orthogonal matrix times `gain`."""

    gain: Positive = 1.0

    def fill(self, matrix: Tensor, is_recurrent: bool) -> None:
        _import_torch_nn().init.orthogonal_(matrix, self.gain)


class Identity(Xavier):
    """The identity for recurrent matrices, and `Xavier` for the others (Le et al. 2015)."""

    def fill(self, matrix: Tensor, is_recurrent: bool) -> None:
        if is_recurrent:
            _import_torch_nn().init.eye_(matrix)
        else:
            super().fill(matrix, is_recurrent)


def find_loaded_weights(model: nn.Module, rebuilt: nn.Module) -> list[str]:
    """Return the names of the layer weights that the model's constructor loaded or set.

    `rebuilt` is the same model built with other random numbers, so only those weights agree.
    """
    others = {name: weight for name, weight, _ in _find_layer_weights(rebuilt)}
    return [
        name
        for name, weight, _ in _find_layer_weights(model)
        if name in others
        and weight.shape == others[name].shape
        and _is_loaded(weight, others[name])
    ]


def _is_loaded(weight: Tensor, other: Tensor) -> bool:
    """Return whether two builds agree in many values, in a whole row, or up to added noise."""
    is_equal = weight.eq(other)
    if is_equal.count_nonzero() >= MIN_LOADED_FRACTION * weight.numel():
        return True
    if weight.dim() == 2 and weight.shape[1] > 1 and is_equal.all(1).any():
        return True
    first, second = (each.flatten() - each.mean() for each in (weight, other))
    correlation = first @ second / (first.norm() * second.norm())
    return bool(correlation > MAX_CHANCE_DEVIATIONS / weight.numel() ** 0.5)


def _find_layer_weights(model: nn.Module) -> Iterator[tuple[str, Tensor, int]]:
    """Yield the name, values and rows per gate of each linear or recurrent layer's parameters."""
    nn = _import_torch_nn()
    skipped = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    pretrained = (m for m in model.modules() if getattr(m, "is_pretrained", False))
    skipped |= {id(weight) for module in pretrained for weight in module.parameters()}
    for prefix, module in model.named_modules():
        if isinstance(module, nn.Linear | nlpexp.nn.Recurrent | nn.RNNBase | nn.RNNCellBase):
            for name, weight in module.named_parameters(prefix, recurse=False):
                if id(weight) not in skipped:
                    rows = len(weight) if isinstance(module, nn.Linear) else module.hidden_size
                    yield name, weight.detach(), rows


def _import_torch_nn() -> Any:
    import torch

    return torch.nn
