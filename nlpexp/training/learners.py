"""The three ways to update a model: by autograd, by a kernel, or by a closed-form solution."""

import inspect
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from nlpexp.errors import SettingsError
from nlpexp.nn.padding import Buckets
from nlpexp.nn.utils import copy_to_device, copy_weights, get_named_weights
from nlpexp.protocols import (
    Batch,
    Carried,
    GradientNorms,
    Learner,
    LoggedScalar,
    Loss,
    State,
    StepStats,
    collect_scalars,
)
from nlpexp.training import distributed
from nlpexp.training.cuda_graph import StepRunner, get_python_state
from nlpexp.training.distributed import DataParallel, Objective
from nlpexp.training.optimizers import Optimizer, ParameterGroup, Scalar, TorchOptimizer

MIN_TABLE_DECAY = 0.01  # less decay than this is accumulated, to save a pass over the whole table

Weights = dict[str, Tensor]
# From a micro-batch to nested tuples of arrays, which the objective gets as tensors on the device.
# Given buckets, it pads the arrays to their shapes.
Collate = Callable[[Any, Buckets | None], Any]


class Gradient(NamedTuple):
    """The gradient of the parameter `name`. A sparse one has `values` for its unique `rows`."""

    name: str
    values: Tensor
    rows: Tensor | None


class StepInputs(NamedTuple):
    """All that differs between steps. For a CUDA graph, the three numbers are arrays too."""

    micro_batches: tuple[Any, ...]
    carried: tuple[Carried, ...]  # one for each micro-batch
    loss_scale: Scalar
    lr_scale: Scalar
    step_count: Scalar
    has_rows: bool  # false on a rank that only takes part in summing the gradients


class StepOutputs(NamedTuple):
    """The results of a step's work on the device."""

    loss: Tensor
    carried: tuple[Carried, ...]
    gradient_norms: GradientNorms
    scalars: tuple[tuple[LoggedScalar, ...], ...]  # for each micro-batch
    gradients: tuple[Gradient, ...] = ()  # for a `torch.optim` optimizer, as is `objective`
    objective: Tensor | None = None


class GradientLearner(Learner):
    """Trains `model` by autograd on `objective`, a function of a collated micro-batch."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        optimizer: Optimizer,
        *,
        collate: Collate,
        capture: bool = False,  # whether steps may replay as CUDA graphs
        clip_norm: float | None = None,
        micro_batches: int = 1,
        precision: str = "fp32",
        averages: bool = True,  # or else the loss is summed over the batch, as in a kernel
    ) -> None:
        self.model = model
        self.objective = objective
        self.collate = collate
        self.lr = optimizer.lr
        updater_class = TorchUpdater if isinstance(optimizer, TorchOptimizer) else Updater
        self.updater = updater_class(model, optimizer, clip_norm)
        self.micro_batches = micro_batches
        self.averages = averages
        self.device = next(model.parameters()).device
        self.autocast = torch.autocast(self.device.type, torch.bfloat16, precision == "bf16")
        self.runner = StepRunner(self._run_step, self.device, capture)
        self.buckets = Buckets()
        self.carried: tuple[Carried, ...] = ()
        self.parallel: DataParallel | None = None
        self._python_state: list[Any] = []  # after the last step, if it is watched
        if rank := distributed.get_rank():  # ranks share the initial weights, but not dropout masks
            torch.manual_seed(hash((torch.initial_seed(), rank)))

    def plan_buckets(self, batches: Iterable[Batch]) -> None:
        """Size the buckets on `batches`, so that few graphs are captured and then outgrown."""
        for batch in batches if self.runner.recorder else ():
            for part in batch.split(self.micro_batches):
                self.collate(part, self.buckets)
        self.buckets.restore_headroom()

    def watch_python_state(self) -> None:
        """Stop replaying graphs if, before the next step, a callback changes what they fix."""
        self._python_state = get_python_state(self.model) if self.runner.may_replay else []

    def step(self, batch: Batch, lr_scale: float) -> StepStats:
        """The host's part of a step: split and collate `batch`, and launch `_run_step`."""
        if self._python_state and self._python_state != get_python_state(self.model):
            self.runner.disable_replay("a callback changed the model's attributes or hooks")
        if not self.model.training:
            self.model.train()
        world_size = distributed.get_world_size()
        all_parts = batch.split(self.micro_batches * world_size)
        parts = all_parts[distributed.get_rank() :: world_size]
        has_rows, parts = bool(parts), parts or all_parts[:1]
        if not batch.continues or len(self.carried) != len(parts):
            self.carried = ((),) * len(parts)
        loss_scale = has_rows / (batch.size if self.averages else 1)  # not a mean of means
        numbers: list[Scalar] = [loss_scale, lr_scale, self.updater.step_count]
        buckets = None
        if self.runner.recorder:
            buckets, numbers = self.buckets, [np.array(each, np.float32) for each in numbers]
        micro_batches = tuple(self.collate(part, buckets) for part in parts)
        inputs = StepInputs._make([micro_batches, self.carried, *numbers, has_rows])

        outputs: StepOutputs = self.runner(inputs)
        if isinstance(self.updater, TorchUpdater):  # its Python state cannot be in a CUDA graph
            self.updater.step(outputs.gradients, lr_scale, lambda: self.runner(inputs))
        self.carried = outputs.carried
        self.updater.step_count += 1
        if self._python_state:
            self.watch_python_state()
        scalars = [
            scalar._replace(weight=part.size or 1)
            for part, logged in zip(parts, outputs.scalars, strict=True)
            for scalar in logged * has_rows
        ]
        return StepStats(outputs.loss, batch.size, outputs.gradient_norms, scalars)

    def _run_step(self, inputs: StepInputs) -> StepOutputs:
        """The device's part of a step: forward, backward, clipping and the update."""
        self.updater.clear_gradients()  # that a failed capture or a callback may have left
        if distributed.get_world_size() > 1 and not self.parallel:
            self.parallel = DataParallel(self.model, self._compute_loss, inputs.micro_batches[0])
        parallel, total = self.parallel, torch.zeros((), device=self.device)
        objective = parallel.objective if parallel else self._compute_loss
        carried, scalars, penalties = [], [], []
        for index, (part, state) in enumerate(zip(*inputs[:2], strict=True), start=1):
            is_last = index == len(inputs.micro_batches)
            sync = parallel.skip_sync() if parallel and not is_last else nullcontext()
            with sync, collect_scalars() as logged:
                loss, state, penalty = objective(part, state)
                ((loss + penalty) * inputs.loss_scale).backward()
            total.add_(loss.detach())
            carried.append(tuple(tensor.detach() for tensor in state))
            scalars.append(tuple(logged))
            penalties.append(penalty)

        value = None
        if self.updater.needs_closure:
            value = ((total + sum(penalties)) * inputs.loss_scale).detach()
        if parallel:
            parallel.all_reduce(total.mul_(inputs.has_rows), value)
        gradients, norms = self.updater.pop_clipped_gradients()
        outputs = StepOutputs(total, tuple(carried), norms, tuple(scalars))
        if isinstance(self.updater, TorchUpdater):
            return outputs._replace(gradients=gradients, objective=value)
        self.updater.apply(gradients, inputs.lr_scale, inputs.step_count)
        return outputs

    def _compute_loss(self, inputs: Any, state: Carried) -> Loss:
        with self.autocast:
            return self.objective(inputs, state)

    def weights(self) -> Weights:
        return get_named_weights(self.model)

    def state_dict(self) -> State:
        """Return the weights, the optimizer's state, and each rank's recurrent and RNG state."""
        random = {"cpu": torch.get_rng_state()}
        if self.device.type != "cpu":
            random[self.device.type] = torch.get_device_module(self.device).get_rng_state()
        carried = [tuple(tensor.cpu() for tensor in part) for part in self.carried]
        return {
            "weights": self.weights(),
            "optimizer": self.updater.state_dict(),
            "processes": distributed.all_gather_objects({"carried": carried, "random": random}),
        }

    def load_state_dict(self, state: State) -> None:
        """Restore `state`. If the number of ranks has changed, the recurrent state is reset."""
        copy_weights(self.weights(), state["weights"])
        self.updater.load_state_dict(state["optimizer"])
        if distributed.get_rank() >= len(state["processes"]):
            return
        local = state["processes"][distributed.get_rank()]
        if distributed.get_world_size() == len(state["processes"]):
            self.carried = copy_to_device(tuple(local["carried"]), self.device)
        torch.set_rng_state(local["random"]["cpu"])
        if self.device.type != "cpu" and self.device.type in local["random"]:
            torch.get_device_module(self.device).set_rng_state(local["random"][self.device.type])


class Updater:
    """Clips gradients and applies a built-in optimizer. A sparse gradient costs only its rows."""

    needs_closure = False

    def __init__(self, model: nn.Module, optimizer: Optimizer, clip_norm: float | None) -> None:
        self.optimizer = optimizer
        self.clip_norm = clip_norm
        self.weights: Weights = {n: w for n, w in model.named_parameters() if w.requires_grad}
        matrices = {id(w) for w in self.weights.values() if w.squeeze().ndim > 1}
        tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)} & matrices
        module_scales = [
            (module.lr_scale, set(map(id, module.parameters())))
            for module in model.modules()
            if isinstance(getattr(module, "lr_scale", None), int | float)
        ]
        self.table_names = {name for name, w in self.weights.items() if id(w) in tables}
        self.rates: dict[str, tuple[float, float]] = {}  # a factor on `lr`, and the weight decay
        for name, weight in self.weights.items():
            scale: Any = math.prod(each for each, ids in module_scales if id(weight) in ids)
            decay = optimizer.weight_decay * (id(weight) in matrices)  # not on biases and gains
            if name in self.table_names:
                scale *= optimizer.embedding_lr_scale
                decay *= optimizer.embedding_decay_scale
            self.rates[name] = scale, decay
        self.slots = {
            slot: {name: torch.full_like(weight, value) for name, weight in self.weights.items()}
            for slot, value in optimizer.slots().items()
        }
        self.step_count = 0  # the caller increments it: a CUDA graph replays `apply` without Python
        self.pending_decay: dict[str, float] = {}

    def clear_gradients(self) -> None:
        """Set every gradient to None."""
        for weight in self.weights.values():
            weight.grad = None

    @torch.no_grad()
    def pop_clipped_gradients(self) -> tuple[tuple[Gradient, ...], GradientNorms]:
        """Remove the gradients from the weights. Return them clipped, and their earlier norms."""
        gradients = [_pop_gradient(n, w) for n, w in self.weights.items() if w.grad is not None]
        values = [gradient.values for gradient in gradients]
        norms = torch.stack(torch._foreach_norm(values))
        norm = norms.norm()
        if self.clip_norm:
            torch._foreach_mul_(values, (self.clip_norm / (norm + 1e-6)).clamp(max=1))
        return tuple(gradients), GradientNorms(norm, norms, tuple(each.name for each in gradients))

    @torch.no_grad()
    def apply(self, gradients: Iterable[Gradient], lr_scale: Scalar, step_count: Scalar) -> None:
        """Update the weights by `gradients`, after `step_count` earlier updates."""
        base_lr = self.optimizer.lr * lr_scale
        dense: dict[tuple[float, float], list[Gradient]] = {}
        for gradient in gradients:
            scale, decay = self.rates[gradient.name]
            if gradient.rows is None:
                dense.setdefault((scale, decay), []).append(gradient)
            else:
                lr = float(base_lr * scale)
                self._update_rows(gradient, gradient.rows, lr, decay, step_count)
        for (scale, decay), group in dense.items():
            weights = [self.weights[gradient.name] for gradient in group]
            values = [gradient.values for gradient in group]
            slots = {slot: [each[g.name] for g in group] for slot, each in self.slots.items()}
            self.optimizer.update(
                ParameterGroup(weights, values, slots, step_count, base_lr * scale, decay)
            )

    def _update_rows(
        self, gradient: Gradient, rows: Tensor, lr: float, decay: float, step_count: Scalar
    ) -> None:
        """Gather `rows`, update them as one dense tensor, and scatter them back."""
        table = self.weights[name := gradient.name]
        if decay and self.optimizer.decouples_decay:
            self._decay_all_rows(name, 1 - lr * decay)
            decay = 0.0
        slot_names = [slot for slot in self.slots if slot not in self.optimizer.dense_slots]
        tables = [table, *(self.slots[slot][name] for slot in slot_names)]
        weight, *slot_rows = gathered = [each.index_select(0, rows) for each in tables]
        slots = {slot: [each] for slot, each in zip(slot_names, slot_rows, strict=True)}
        self.optimizer.update(
            ParameterGroup([weight], [gradient.values], slots, step_count, lr, decay)
        )
        for each, values in zip(tables, gathered, strict=True):
            each.index_copy_(0, rows, values)

    def _decay_all_rows(self, name: str, factor: float) -> None:
        """Decay rows without a gradient too, since rare words would otherwise overfit."""
        self.pending_decay[name] = self.pending_decay.get(name, 1.0) * factor
        if self.pending_decay[name] < 1 - MIN_TABLE_DECAY:
            self.weights[name].mul_(self.pending_decay.pop(name))

    def state_dict(self) -> State:
        """Return the step count and the optimizer's state."""
        return {"steps": self.step_count, "slots": self.slots, "owed_decay": self.pending_decay}

    def load_state_dict(self, state: State) -> None:
        """Restore a result of `state_dict`."""
        self.step_count, self.pending_decay = state["steps"], state["owed_decay"]
        for slot, tensors in self.slots.items():
            copy_weights(tensors, state["slots"][slot])


def _pop_gradient(name: str, weight: Tensor) -> Gradient:
    gradient, weight.grad = weight.grad, None
    assert gradient is not None
    if not gradient.is_sparse:
        return Gradient(name, gradient, None)
    gradient = gradient.coalesce()
    return Gradient(name, gradient.values(), gradient.indices()[0])


class TorchUpdater(Updater):
    """Steps a `torch.optim.Optimizer`, with one parameter group for each learning rate."""

    def __init__(self, model: nn.Module, optimizer: Any, clip_norm: float | None) -> None:
        super().__init__(model, optimizer, clip_norm)
        component, names, other_names = optimizer.component, list(self.weights), []
        if component.is_subclass("torch.optim.Muon"):  # it is defined for hidden matrices only
            names = [n for n in names if self.weights[n].ndim == 2 and n not in self.table_names]
            other_names = [name for name in self.weights if name not in names]
        self.instances = [component.build(self._group_parameters(names))]
        if other_names:
            groups = self._group_parameters(other_names)
            self.instances.append(torch.optim.AdamW(groups, optimizer.lr, weight_decay=0))
        if any("lr" not in group for group in self.param_groups):
            raise SettingsError(f"{component.path} must keep `lr` in its parameter groups.")
        self.base_lrs = [group["lr"] for group in self.param_groups]
        self.needs_sparse = component.is_subclass("torch.optim.SparseAdam")
        closure = inspect.signature(self.instances[0].step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The parameter groups of all `instances`."""
        return [group for instance in self.instances for group in instance.param_groups]

    def _group_parameters(self, names: list[str]) -> list[Any]:
        by_scale: dict[float, list[Tensor]] = {}
        for name in names:
            by_scale.setdefault(self.rates[name][0], []).append(self.weights[name])
        if list(by_scale) == [1]:
            return by_scale[1]
        return [{"params": each, "lr": self.optimizer.lr * k} for k, each in by_scale.items()]

    def step(
        self, gradients: Iterable[Gradient], lr_scale: float, recompute: Callable[[], StepOutputs]
    ) -> None:
        """Update the weights by `gradients`. `recompute` repeats the forward and backward pass."""

        def run_closure() -> Tensor | None:
            with torch.enable_grad():
                outputs = recompute()
            self._set_gradients(outputs.gradients)
            return outputs.objective

        for group, base_lr in zip(self.param_groups, self.base_lrs, strict=False):
            group["lr"] = base_lr * lr_scale
        self._set_gradients(gradients)
        for instance in self.instances:
            instance.step(*[run_closure] * self.needs_closure)
        self.clear_gradients()

    def _set_gradients(self, gradients: Iterable[Gradient]) -> None:
        """Convert each gradient to the layout that the optimizer supports."""
        for name, values, rows in gradients:
            weight = self.weights[name]
            if rows is not None:
                values = torch.sparse_coo_tensor(
                    rows[None], values, weight.shape, is_coalesced=True, check_invariants=False
                )
            if values.is_sparse != self.needs_sparse:
                values = values.to_sparse() if self.needs_sparse else values.to_dense()
            weight.grad = values

    def state_dict(self) -> State:
        states = [instance.state_dict() for instance in self.instances]
        return {"steps": self.step_count, "instances": check_state(states, "optimizer")}

    def load_state_dict(self, state: State) -> None:
        self.step_count = state["steps"]
        for instance, saved in zip(self.instances, state["instances"], strict=True):
            instance.load_state_dict(saved)


class Kernel(NamedTuple):
    """A model's update. All kernels of a model have the same `slots`, whatever their device."""

    step: Callable[[Any, float], Tensor | float]  # from a batch and a learning rate to a total loss
    slots: dict[str, Tensor]  # the optimizer's state, which it also updates in place


class KernelLearner(Learner):
    """Trains `model` by a `kernel` that updates its tables in place, without autograd."""

    def __init__(self, model: nn.Module, kernel: Kernel, lr: float) -> None:
        self.model = model
        self.kernel = kernel
        self.lr = lr

    def step(self, batch: Batch, lr_scale: float) -> StepStats:
        loss = self.kernel.step(batch, self.lr * lr_scale)
        if not isinstance(loss, Tensor):
            loss = torch.tensor(loss, dtype=torch.float64)
        return StepStats(loss, batch.size)

    def weights(self) -> Weights:
        return get_named_weights(self.model)

    def state_dict(self) -> State:
        return {"weights": self.weights(), "slots": self.kernel.slots}

    def load_state_dict(self, state: State) -> None:
        copy_weights(self.weights(), state["weights"])
        copy_weights(self.kernel.slots, state["slots"])


def bind_parameter(parameter: Tensor, view: Tensor) -> None:
    """Move `parameter` into `view`, part of a table on the same device that a kernel updates."""
    parameter.data = view.copy_(parameter.detach())


def create_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return a pool whose threads flush denormals as the training thread does, on any platform."""
    return ThreadPoolExecutor(thread_count, initializer=torch.set_flush_denormal, initargs=(True,))


def fits_on_device(byte_count: int, device: torch.device) -> bool:
    """Return whether data of this size leaves at least half of the device's free memory."""
    if device.type == "cuda":
        return 2 * byte_count <= torch.cuda.mem_get_info(device)[0]
    return byte_count <= 2**30  # other devices share the host's memory


class FullBatch(NamedTuple):
    """The single batch of a closed-form model, with `size` tokens."""

    size: int
    continues: bool = False

    def split(self, parts: int) -> list[Self]:
        """Return this batch alone, whatever `parts` is."""
        return [self]


class ClosedFormLearner(Learner):
    """Trains `model` in one step by `solve`, which sets the weights and returns the mean loss.

    If `is_quick`, solving takes about as long as saving, so a checkpoint omits the weights.
    """

    lr = 0.0

    def __init__(
        self, model: nn.Module, solve: Callable[[], float], is_quick: bool = False
    ) -> None:
        self.model = model
        self.solve = solve
        self.is_quick = is_quick

    def step(self, batch: Batch, lr_scale: float) -> StepStats:
        return StepStats(torch.tensor(self.solve() * batch.size, dtype=torch.float64), batch.size)

    def weights(self) -> Weights:
        return get_named_weights(self.model)

    def state_dict(self) -> State:
        return {} if self.is_quick else {"weights": self.weights()}

    def load_state_dict(self, state: State) -> None:
        if self.is_quick:
            self.solve()
        else:
            copy_weights(self.weights(), state["weights"])


def overwrite_weights(targets: Weights, sources: Weights) -> None:
    """Overwrite each of `targets` with the tensor of its name in `sources`, in one launch."""
    if targets:
        torch._foreach_copy_(list(targets.values()), [sources[name] for name in targets])


def clone_weights(weights: Weights) -> Weights:
    """Return copies of `weights` on their device."""
    clones = {name: torch.empty_like(weight) for name, weight in weights.items()}
    overwrite_weights(clones, weights)
    return clones


@contextmanager
def preserve_weights(weights: Weights) -> Iterator[None]:
    """Undo, on exit, whatever the block writes into `weights`."""
    snapshot = clone_weights(weights)
    try:
        yield
    finally:
        overwrite_weights(weights, snapshot)


_PLAIN_TYPES = (type(None), bool, int, float, complex, str, bytes, Tensor, nn.Parameter)


def check_state(state: Any, key: str) -> Any:
    """Return a copy of `state` that loads with `weights_only=True`. An error names it as `key`."""
    kind = type(state)
    if kind in (*_PLAIN_TYPES, torch.dtype, torch.device, torch.Size):
        return state
    if isinstance(state, np.generic):
        return state.item()
    if kind in (list, tuple, set):
        return kind(check_state(item, f"{key}[{index}]") for index, item in enumerate(state))
    if kind in (dict, OrderedDict, Counter):
        return kind({check_state(k, key): check_state(v, f"{key}.{k}") for k, v in state.items()})
    raise SettingsError(
        f"The state_dict at {key} has a value of type {kind.__name__}, which a checkpoint cannot "
        "load safely. Use only tensors, numbers, strings, None, lists, tuples, sets and dicts."
    )
