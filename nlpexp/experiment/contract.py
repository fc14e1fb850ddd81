"""The contract that every model keeps, as `nlpexp check` and `nlpexp gradcheck` verify it."""

import math
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpexp.errors import Interrupted, SettingsError
from nlpexp.experiment import logs
from nlpexp.experiment.composition import Composer, plan_run, quote_literal
from nlpexp.experiment.job import Job, configure_process
from nlpexp.experiment.launch import run_single
from nlpexp.experiment.run import train_nested
from nlpexp.loading import load
from nlpexp.nn.gradcheck import GradientCheck, check_gradients
from nlpexp.nn.utils import copy_to_device, map_arrays
from nlpexp.protocols import Batch, Carried, Loss
from nlpexp.runs.directory import Run, RunDirectory
from nlpexp.tasks.base import AutogradTask
from nlpexp.tasks.labelled.batches import IndexBatch
from nlpexp.tasks.labelled.task import LabelledTask
from nlpexp.training.checkpoint import load_checkpoint
from nlpexp.training.trainer import Callback, Trainer
from nlpexp.utils.devices import configure_torch

BATCH_TOLERANCE = 1e-7
MIXED_EXAMPLES = 8
BATCH_PARTS = 32  # one of which is checked
JITTER = 0.02  # moves weights off values, such as 0, at which a wrong gradient looks right


class ModelCheck(NamedTuple):
    """The results of `check_model`."""

    gradients: list[GradientCheck]
    batch_error: float | None  # relative, between examples' losses alone and in one batch


def check_model(composer: Composer, overrides: Sequence[str]) -> ModelCheck:
    """Check the training loss, with dropout, on a few rows of the data, in float64 on the CPU."""
    plan = plan_run(composer, overrides)
    if not plan.optimizer:
        raise SettingsError(f"model={plan.top.choices['model']} has no gradients to check.")
    plan = replace(
        plan,
        top=plan.top.model_copy(update={"device": "cpu"}),
        trainer=plan.trainer.model_copy(update={"precision": "fp32"}),
        arguments=plan.arguments
        | ({"use_kernel": False} if "use_kernel" in plan.arguments else {}),
    )
    with configure_torch(plan.top.seed, plan.top.threads):
        task = Job(plan, train_nested=train_nested).task
        model = task.model.double().train()
        batches = task.batches(0)
        first, second = (batches[i % len(batches)] for i in (0, 1))

        state: Carried = ()
        with torch.no_grad():
            for weight in model.parameters():
                weight += JITTER * torch.randn_like(weight)
            if second.continues:
                state = _compute_loss(task, first.split(BATCH_PARTS)[0], ()).carried

        def compute_objective() -> Tensor:
            total, _, penalty = _compute_loss(task, second.split(BATCH_PARTS)[0], state)
            return total + penalty

        return ModelCheck(check_gradients(model, compute_objective), _measure_batch_error(task))


@torch.no_grad()
def _measure_batch_error(task: Any) -> float | None:
    """Return None for word vectors, which make no prediction for an example."""
    if not isinstance(task, AutogradTask):
        return None
    batch: Any = task.batches(0)[0]
    if isinstance(task, LabelledTask):  # of unequal lengths, so that there is padding
        ranks = np.linspace(0, 0.9 * len(task.lengths), MIXED_EXAMPLES).astype(int)
        rows = np.argsort(task.lengths)[ranks]
        batch = IndexBatch(rows, task.sizes[rows], None)

    def compute_total(part: Batch) -> float:
        return _compute_loss(task, part, ()).total.item()

    task.model.eval()
    together, alone = compute_total(batch), sum(map(compute_total, batch.split(batch.size)))
    return abs(together - alone) / max(abs(alone), 1)


def _compute_loss(task: Any, batch: Batch, state: Carried) -> Loss:
    inputs = copy_to_device(task.learner.collate(batch, None), task.device)
    if task.user_classes.keys() - {
        "model"
    }:  # a user's float32 inputs must match the float64 weights
        inputs = map_arrays(lambda x: x.double() if x.is_floating_point() else x, inputs)
    return task.learner.objective(inputs, state)


RUN_STEPS = 6
INTERRUPT_STEP = 3
OVERFIT_STEPS = 10
OVERFIT_LR_SCALE = 0.3
METRIC_TOLERANCE = 1e-5


class ContractResult(NamedTuple):
    """One property of a model, whether it holds, and what to look for if it does not."""

    name: str
    passed: bool
    hint: str


class Interrupter(Callback):
    """Sends the process a Ctrl-C after `INTERRUPT_STEP`."""

    def on_step_end(self, trainer: Trainer) -> None:
        """Raise SIGINT, on which the trainer writes a checkpoint and stops."""
        if trainer.step == INTERRUPT_STEP:
            signal.raise_signal(signal.SIGINT)


def check_contract(composer: Composer, overrides: Sequence[str]) -> Iterator[ContractResult]:
    """Yield a result for each property of the model that `overrides` select, trained on the CPU."""
    gradients, batch_error = check_model(composer, overrides)
    wrong = ", ".join(check.parameter for check in gradients if not check.passed)
    yield ContractResult("gradients match the loss", not wrong, f"See nlpexp gradcheck: {wrong}.")
    if batch_error is not None:
        hint = "Mask the padding after each layer, and let no operation mix a batch's rows."
        yield ContractResult("batching changes no loss", batch_error <= BATCH_TOLERANCE, hint)

    limits = ["trainer.max_seconds=null", "trainer.max_epochs=null"]
    overrides = [*overrides, "device=cpu", *limits, f"trainer.max_steps={RUN_STEPS}"]
    with tempfile.TemporaryDirectory() as name, logs.detach_handlers():
        complete, resumed = _train_with_interruption(composer, overrides, Path(name))
        expected, actual = (
            load_checkpoint(RunDirectory(run.path).checkpoint)["learner"]["weights"]
            for run in (complete, resumed)
        )
        is_equal = all(weight.equal(actual[key]) for key, weight in expected.items())
        hint = "Keep all state in parameters or buffers, and draw random numbers from torch."
        resume_result = ContractResult("a resumed run has the same weights", is_equal, hint)
        with configure_process(plan := plan_run(composer, overrides), None):
            task = Job(plan, train_nested=train_nested).task
            results = [resume_result, _check_overfits(task), *_check_reloads(task, complete)]
    yield from results


def _train_with_interruption(
    composer: Composer, overrides: list[str], directory: Path
) -> tuple[Run, Run]:
    """Return an uninterrupted run, and an equal one that was interrupted and resumed."""
    first, second = (quote_literal(str(directory / name)) for name in ("complete", "resumed"))
    complete = run_single(composer, [*overrides, f"hydra.run.dir={first}"])
    callback = f"+callbacks.interrupter._target_={__name__}.Interrupter"
    with suppress(Interrupted):
        run_single(composer, [*overrides, callback, f"hydra.run.dir={second}"])
    trusting = composer if composer.config_dir else Composer(directory)  # to import the callback
    return complete, run_single(trusting, [f"resume={second}"])


def _check_overfits(task: Any) -> ContractResult:
    batch, losses = task.batches(0)[0], []
    for _ in range(OVERFIT_STEPS):
        torch.manual_seed(0)  # the same dropout masks, so that only the weights change the loss
        losses.append(float(task.learner.step(batch, OVERFIT_LR_SCALE).loss))
    hint = f"The loss went from {losses[0]:.4g} to {losses[-1]:.4g}. Check it, and optimizer.lr."
    return ContractResult("the loss of one batch falls", min(losses[-3:]) < losses[0], hint)


def _check_reloads(task: Any, run: Run) -> Iterator[ContractResult]:
    predictor = load(run.path, device="cpu", trust_code=True)
    if hasattr(task, "predictor"):
        task.predictor = predictor
        is_equal = all(
            math.isclose(value, run.metrics["valid"][name], rel_tol=METRIC_TOLERANCE)
            for name, value in task.evaluate("valid").items()
        )
        hint = "Keep all state in parameters or buffers, and use no randomness in eval mode."
        yield ContractResult("the saved model has the same scores", is_equal, hint)
