"""The choices of `optimizer=`. A built-in optimizer is a schema with its update rule.

The rules are torch's, in functional form. One rule thus serves whole tensors, the rows of a sparse
gradient and CUDA graphs, without the second that `torch.optim`'s classes spend importing the
compiler. torch is imported on use, so that settings are checked without it.
"""

from __future__ import annotations

from abc import abstractmethod
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from nlpexp.errors import SettingsError
from nlpexp.settings import NonNegative, Positive, Probability, check_settings
from nlpexp.training.settings import Component, TargetSettings

if TYPE_CHECKING:
    from torch import Tensor

Scalar = Any  # a number; in a CUDA graph, a tensor with no dimensions on the device


class ParameterGroup(NamedTuple):
    """Tensors that are updated in place with the same hyperparameters."""

    weights: list[Tensor]
    gradients: list[Tensor]
    slots: dict[str, list[Tensor]]  # the optimizer's state, by name
    step_count: Scalar  # of earlier updates
    lr: Scalar
    weight_decay: float

    @property
    def is_captured(self) -> bool:
        """Whether `lr` is a tensor, which only some of torch's implementations can read."""
        return not isinstance(self.lr, int | float)

    def get_step_counters(self, on_device: bool) -> list[Tensor]:
        """Return `step_count` for each weight, or CPU zeros for a rule that ignores the value."""
        device = self.weights[0].device if on_device else "cpu"
        zeros = _import_torch().zeros(len(self.weights), device=device)
        return list((zeros + self.step_count if on_device else zeros).unbind())


@cache
def _import_torch(submodule: str = "") -> Any:
    return import_module(f"torch{submodule}")


class Optimizer(TargetSettings):
    """The settings that all optimizers share, and the interface of an update rule."""

    lr: Positive
    weight_decay: NonNegative = 0.0
    embedding_lr_scale: Positive = 1.0
    embedding_decay_scale: NonNegative = 1.0

    decouples_decay: ClassVar[bool] = False
    # Sparse updates skip these slots, which would delay a row's update until its next use.
    dense_slots: ClassVar[tuple[str, ...]] = ()

    def complete(self, steps_per_epoch: int) -> Self:
        """Return a copy with values for the null settings, which depend on the data size."""
        return self

    @abstractmethod
    def slots(self) -> dict[str, float]:
        """Return the initial value of each state tensor, by name."""

    @abstractmethod
    def update(self, group: ParameterGroup) -> None:
        """Update the weights and slots of `group` in place."""


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    momentum: Probability = 0.0

    decouples_decay = True  # without momentum, weight decay equals an L2 penalty

    def slots(self) -> dict[str, float]:
        return {"velocity": 0.0} if self.momentum else {}

    def update(self, group: ParameterGroup) -> None:
        _import_torch(".optim.sgd").sgd(
            group.weights,
            group.gradients,
            list(group.slots.get("velocity", [None] * len(group.weights))),
            lr=group.lr,
            fused=group.is_captured or group.weights[0].is_cuda or None,
            momentum=self.momentum,
            weight_decay=group.weight_decay,
            dampening=0.0,
            nesterov=False,
            maximize=False,
        )


class AdaGrad(Optimizer):
    """AdaGrad (Duchi et al. 2011)."""

    initial_sum: NonNegative = 0.0
    eps: Positive = 1e-10

    def slots(self) -> dict[str, float]:
        return {"square_sum": self.initial_sum}

    def update(self, group: ParameterGroup) -> None:
        _import_torch(".optim.adagrad").adagrad(
            group.weights,
            group.gradients,
            group.slots["square_sum"],
            group.get_step_counters(on_device=False),
            fused=group.weights[0].is_cpu or None,
            foreach=group.is_captured or None,
            lr=group.lr,
            weight_decay=group.weight_decay,
            lr_decay=0.0,
            eps=self.eps,
            maximize=False,
        )


class RowAdaGrad(Optimizer):
    """AdaGrad with one accumulator for each row. A row's RMS change in a step is at most `lr`."""

    initial_sum: NonNegative = 0.0
    eps: Positive = 1e-10

    def slots(self) -> dict[str, float]:
        return {"square_sum": self.initial_sum}

    def update(self, group: ParameterGroup) -> None:
        tensors = zip(group.weights, group.gradients, group.slots["square_sum"], strict=True)
        for weight, gradient, square_sums in tensors:
            if group.weight_decay:
                gradient = gradient + group.weight_decay * weight
            self.update_rows(weight, gradient, square_sums, group.lr, weight.shape[-1])

    def update_rows(
        self, weight: Tensor, gradient: Tensor, square_sums: Tensor, lr: Scalar, dim: int
    ) -> None:
        """Update `weight` [rows, width] and `square_sums` [rows, 1 or width] in place.

        Any columns beyond `dim` are padding, with a gradient of 0.
        """
        norms = gradient.norm(dim=-1, keepdim=True)
        square_sums.addcmul_(norms, norms, value=1 / dim)
        weight.addcmul_(gradient, lr / (square_sums.sqrt() + self.eps), value=-1)


class RMSProp(Optimizer):
    """RMSProp without momentum."""

    alpha: Probability = 0.99
    eps: Positive = 1e-8

    def slots(self) -> dict[str, float]:
        return {"square_mean": 0.0}

    def update(self, group: ParameterGroup) -> None:
        _import_torch(".optim.rmsprop").rmsprop(
            group.weights,
            group.gradients,
            group.slots["square_mean"],
            [],
            [],
            group.get_step_counters(on_device=group.is_captured),
            foreach=group.is_captured or None,
            capturable=group.is_captured,
            lr=group.lr,
            alpha=self.alpha,
            eps=self.eps,
            weight_decay=group.weight_decay,
            momentum=0.0,
            centered=False,
        )


class Adam(Optimizer):
    """Adam, with `weight_decay` as an L2 penalty."""

    beta1: Probability = 0.9
    beta2: Probability = 0.999
    eps: Positive = 1e-8

    dense_slots = ("mean",)

    def slots(self) -> dict[str, float]:
        return {"mean": 0.0, "square_mean": 0.0}

    def update(self, group: ParameterGroup) -> None:
        _import_torch(".optim.adam").adam(
            group.weights,
            group.gradients,
            group.slots.get("mean", group.gradients),
            group.slots["square_mean"],
            [],
            group.get_step_counters(on_device=True),
            fused=True,
            lr=group.lr,
            beta1=self.beta1 if "mean" in group.slots else 0.0,
            beta2=self.beta2,
            eps=self.eps,
            weight_decay=group.weight_decay,
            decoupled_weight_decay=self.decouples_decay,
            amsgrad=False,
            maximize=False,
        )


class AdamW(Adam):
    """Adam with decoupled weight decay."""

    weight_decay: NonNegative | None = 0.0  # type: ignore[assignment]
    embedding_decay_scale: NonNegative | None = 1.0  # type: ignore[assignment]

    decouples_decay = True

    def complete(self, steps_per_epoch: int) -> Self:
        """Use more decay on less data, above all on embeddings. Tuned on 0.15 to 1M tokens."""
        decay = 4 / max(100, steps_per_epoch) ** 0.5
        scale = 1.0 if self.weight_decay is not None else min(3.5, max(1.0, 11 * decay))
        values = {"weight_decay": round(decay, 4), "embedding_decay_scale": round(scale, 2)}
        return self.model_copy(update={k: v for k, v in values.items() if getattr(self, k) is None})


class TorchOptimizer(Optimizer):
    """The settings of a `torch.optim.Optimizer` class, which `TorchUpdater` builds and steps."""

    component: Any

    def get_config(self) -> dict[str, Any]:
        own_values = self.model_dump(exclude_unset=True, include={"embedding_lr_scale"})
        return self.component.get_config() | own_values

    def get_targets(self) -> list[Any]:
        return self.component.get_targets()

    def slots(self) -> dict[str, float]:
        return {}

    def update(self, group: ParameterGroup) -> None:
        raise SettingsError(f"{self.component.path} needs a model that trains by autograd.")


def check_optimizer(section: dict[str, Any]) -> Optimizer:
    """Check the `optimizer` section, whose `_target_` is an `Optimizer` of nlpexp or of torch."""
    component = Component.from_config("optimizer", section)
    if component.is_subclass(f"{__name__}.Optimizer") and "component" not in section:
        return check_settings(component.target, component.arguments, "optimizer")
    if not component.is_subclass("torch.optim.Optimizer"):
        raise SettingsError(
            "optimizer._target_ must name a subclass of torch.optim.Optimizer, and "
            f"{component.path} is not one."
        )
    component, values = component.split_arguments("embedding_lr_scale")
    component.check_arguments(positional_count=1)
    lr = component.arguments.get(
        "lr", getattr(component.get_parameters().get("lr"), "default", None)
    )
    if lr is None:
        raise SettingsError(f"{component.path} must take a learning rate, given as optimizer.lr.")
    return check_settings(TorchOptimizer, values | {"lr": lr, "component": component}, "optimizer")
