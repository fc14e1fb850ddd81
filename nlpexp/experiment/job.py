"""One run: building its task and trainer, training, and recording the outcome."""

import logging
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
import torch

from nlpexp import __version__
from nlpexp.errors import NlpexpError, Pruned, SettingsError
from nlpexp.experiment import logs, summary
from nlpexp.experiment.distillation.training_data import Distillation
from nlpexp.experiment.pretrained_vectors import TrainNested, load_pretrained_vectors
from nlpexp.experiment.run_data import load_training_hashes
from nlpexp.experiment.schema import Plan, get_target_path
from nlpexp.models import BUILT_IN, RECIPES
from nlpexp.protocols import State
from nlpexp.runs.directory import ReadOnlyRunDirectory, Run, RunDirectory, get_user_settings
from nlpexp.tasks import get_task_class
from nlpexp.tasks.context import Embeddings, TaskContext
from nlpexp.tasks.saved_model import SavedModel
from nlpexp.training import distributed
from nlpexp.training.budget import ReplayLog
from nlpexp.training.callbacks import (
    EarlyStopping,
    Pruning,
    TorchScheduler,
    WeightAveraging,
)
from nlpexp.training.checkpoint import Checkpointer
from nlpexp.training.learners import GradientLearner
from nlpexp.training.loggers import HistoryLogger, ProgressLogger, SampleLogger, TensorBoardLogger
from nlpexp.training.schedules import Constant, TorchSchedule
from nlpexp.training.settings import TrainerSettings
from nlpexp.training.trainer import Callback, Trainer
from nlpexp.utils.devices import choose_device, choose_precision, configure_torch
from nlpexp.utils.threads import get_thread_count

log = logging.getLogger(__name__)


@contextmanager
def configure_process(plan: Plan, threads: int | None) -> Iterator[None]:
    """Set up the process group, seed and threads, around building and running a job."""
    with (
        distributed.init_process_group(choose_device(plan.top.device)),
        configure_torch(plan.top.seed, threads or choose_thread_count(plan, get_thread_count())),
        nullcontext() if distributed.is_rank_zero() else logs.detach_handlers(),
    ):
        yield


def choose_thread_count(plan: Plan, core_count: int) -> int:
    """Return the default of `threads`. A small network's step only gets slower with more."""
    if plan.embeddings and plan.embeddings.transformer:
        return core_count
    return min(core_count, getattr(plan.model_class, "max_threads", core_count))


def open_run_directory(path: Path) -> RunDirectory:
    """Return the run directory at `path`, read-only on ranks above 0."""
    return RunDirectory(path) if distributed.is_rank_zero() else ReadOnlyRunDirectory(path)


def _build_task_context(
    plan: Plan,
    checkpoint: State | None,
    resumed: RunDirectory | None,
    is_one_of_many: bool,
    train_nested: TrainNested | None,
    distillation: Distillation | None,
) -> TaskContext:
    device = choose_device(plan.top.device)
    parent = SavedModel.find(plan.top.init_from) if plan.top.init_from and not checkpoint else None
    hashes = (
        resumed.read_hashes("inherited")
        if checkpoint and resumed
        else load_training_hashes(parent, plan.dataset)
    )
    names = {target: name for name, target in BUILT_IN.items()}
    embeddings = plan.embeddings or Embeddings()
    context = TaskContext(
        task=plan.top.task,
        dataset=plan.dataset,
        data_dir=plan.data_dir,
        model_class=plan.model_class,
        built_in_name=names.get(get_target_path(plan.model_class)),
        recipe=choice if (choice := plan.top.choices.get("model")) in RECIPES else None,
        evaluation=plan.evaluation,
        **_get_training_settings(plan, device),
        vectors=None
        if checkpoint
        else load_pretrained_vectors(embeddings, plan.arguments.get("dim"), train_nested),
        embeddings=embeddings,
        seed=plan.top.seed,
        device=device,
        is_device_automatic=plan.top.device == "auto",
        parent=parent,
        parent_hashes=hashes,
        is_one_of_many=is_one_of_many,
        resumed=checkpoint["task"] if checkpoint else None,
        resumed_weights=checkpoint["learner"].get("weights") if checkpoint else None,
    )
    context = distillation.attach(context) if distillation else context
    if device.type in ("cpu", "mps") or not plan.top.cuda_defaults:
        return context
    changes = _get_training_settings(plan.select_defaults(for_cuda=True), device)
    return replace(context, with_cuda_defaults=replace(context, **changes))


def _get_training_settings(plan: Plan, device: torch.device) -> dict[str, Any]:
    """Return the fields of `TaskContext` whose defaults may depend on the device."""
    names = {"batch_size", "bptt", "clip_norm", "micro_batches", "cuda_graph", "max_seconds"}
    return plan.trainer.model_dump(include=names) | {
        "arguments": plan.arguments,
        "init": plan.init,
        "optimizer": plan.optimizer,
        "precision": choose_precision(plan.trainer.precision, device),
    }


class Job:
    """A run of `plan`. Construction writes nothing, so invalid input leaves no run directory."""

    def __init__(
        self,
        plan: Plan,
        checkpoint: State | None = None,
        replay_log: ReplayLog | None = None,
        is_one_of_many: bool = False,
        resumed: RunDirectory | None = None,
        train_nested: TrainNested | None = None,
    ) -> None:
        """`resumed` is the run directory that `checkpoint` is from. `train_nested` trains the
        vectors of `embeddings.model`.
        """
        self.start_time = time.perf_counter()
        self.checkpoint = checkpoint
        self.distillation = (
            Distillation(plan.distill, resumed if checkpoint else None, train_nested)
            if plan.distill
            else None
        )
        context = _build_task_context(
            plan, checkpoint, resumed, is_one_of_many, train_nested, self.distillation
        )
        self.task = get_task_class(plan.top.task)(context)
        if distributed.get_world_size() > 1 and not isinstance(self.task.learner, GradientLearner):
            hint = ", or add model.use_kernel=false" * ("use_kernel" in plan.arguments)
            raise SettingsError(
                f"model={plan.top.choices['model']} does not learn by autograd, and cannot be "
                f"distributed. Run it without torchrun{hint}."
            )
        plan = plan.select_defaults(for_cuda=self.task.uses_cuda_defaults)
        context, trainer = self.task.context, plan.trainer
        description, choices = self.task.description, self.task.get_device_choices()
        arguments = description.arguments | choices
        # A resumed or repeated run keeps the model's choices, and its saved model has `auto`.
        names = [name for name in choices or plan.top.device_choices or () if name != "precision"]
        unresolved = description.arguments | dict.fromkeys(names, "auto")
        if trainer.precision == "auto":  # a resume chooses it again
            names.append("precision")
            trainer = trainer.model_copy(update={"precision": context.precision})
        if names or plan.top.device_choices:
            plan = replace(plan, top=plan.top.model_copy(update={"device_choices": names}))
        self.task.description = description.model_copy(update={"arguments": unresolved})
        self.plan = replace(
            plan, optimizer=self.task.optimizer, arguments=arguments, trainer=trainer
        )
        self.facts: dict[str, Any] = {
            "resumed_from": checkpoint["step"] if checkpoint else None,
            "device": self.task.device.type,
            "precision": context.precision,
            "threads": torch.get_num_threads(),
            "processes": distributed.get_world_size(),
            "conditions": self.task.conditions,
            "data": self.task.data_facts,
            "overlap": self.task.overlap,
            "versions": {
                "nlpexp": __version__,
                "python": platform.python_version(),
                "torch": str(torch.__version__),
                "numpy": numpy.__version__,
            },
        }
        self.trainer = self._create_trainer(replay_log)

    def _create_trainer(self, replay_log: ReplayLog | None) -> Trainer:
        """Return the trainer, with the callbacks that need no run directory."""
        plan, learner = self.plan, self.task.learner
        settings = plan.trainer
        if not plan.schedule:  # a closed-form model takes one step, whatever the limits
            monitor = settings.model_dump(include={"monitor", "monitor_mode"})
            settings = TrainerSettings(max_steps=1, **monitor)
        trainer = Trainer(self.task, learner, plan.schedule or Constant(), settings, replay_log)
        # A fold's score would be optimistic if that fold also selected the epoch.
        trainer.selects_best = not plan.dataset.fold_count
        if plan.schedule and not self.checkpoint:
            trainer.check_monitor()
        callbacks = trainer.callbacks
        callbacks |= {"distillation": self.distillation} if self.distillation else {}
        callbacks["early_stopping"] = EarlyStopping(settings.patience)
        callbacks["average"] = WeightAveraging(settings.average_from)
        with trainer.fork_rng():
            if isinstance(plan.schedule, TorchSchedule):
                callbacks["schedule"] = TorchScheduler(plan.schedule, trainer)
            configured = {each.key: each.build() for each in plan.callbacks.values()}
        callbacks |= configured
        if configured and isinstance(learner, GradientLearner):
            learner.watch_python_state()
        return trainer

    def run(
        self,
        directory: RunDirectory,
        provenance: dict[str, Any],
        flags: list[str] | None,
        watch: Callable[[float, float], None] | None = None,
    ) -> Run:
        """Train in `directory`, and record the outcome, with `provenance`, in its `metrics.json`.

        `flags` are those that a resume command must repeat, or None for a job of a sweep.
        `watch` gets the progress and the best cost after each validation, and may raise `Pruned`.
        """
        trainer, config = self.trainer, self.plan.config()

        def write_metrics(status: str, **results: Any) -> Run:
            best = {"valid": trainer.best.metrics} if trainer.best.metrics else {}
            progress = trainer.get_summary() | {"has_checkpoint": checkpointer.has_checkpoint}
            facts = {"parameters": self.task.parameters} | self.facts | provenance
            return directory.write_metrics(status, best | results | progress | facts)

        checkpointer = Checkpointer(
            directory.checkpoint, directory.model, lambda: write_metrics("running")
        )
        trainer.run_directory, trainer.config = directory.path, get_user_settings(config)
        trainer.callbacks = _create_loggers(directory) | trainer.callbacks
        trainer.callbacks |= {"pruning": Pruning(watch)} if watch else {}
        trainer.callbacks["checkpointer"] = checkpointer
        if self.checkpoint:
            trainer.load_state_dict(self.checkpoint)
            checkpointer.has_checkpoint = True
        self.facts["startup_seconds"] = time.perf_counter() - self.start_time

        # A crash must leave neither metrics without a config, nor a new config beside the metrics
        # of a run that finished under the old one.
        if directory.config.exists():
            directory.write_config(directory.read()[0])  # migrated, as the metrics will be
            write_metrics("running")
        directory.write_config(config)
        if (
            "init_from" in self.task.get_applicable_settings(self.plan.model_class)
            and "valid" in self.task.splits
        ):
            directory.write_hashes(self.task.training_hashes, self.task.context.parent_hashes)
        summary.log_run_header(directory.path, config, write_metrics("running").metrics)
        command = ["train", f"resume={summary.get_relative_path(directory.path)}", *(flags or ())]
        try:
            run = write_metrics("finished", **trainer.fit())
        except KeyboardInterrupt:
            write_metrics("interrupted")
            if flags is not None:
                summary.log_resume_hint(command, trainer.step)
            raise
        except Pruned:
            write_metrics("interrupted", pruned=True)
            raise
        except (Exception, SystemExit) as error:
            with suppress(OSError):  # a full disk must not hide the first error
                write_metrics("failed", error=_log_failure(error))
            if isinstance(error, OSError) and flags is not None:
                summary.log_write_failure(command, trainer.step)
            raise
        summary.log_run_results(run)
        if flags is not None and not logs.is_quiet():
            own_code = self.task.description.runs_user_code
            summary.log_next_steps(run, self.task.sample(), self.task.commands, own_code)
        return run


def _create_loggers(directory: RunDirectory) -> dict[str, Callback]:
    if not distributed.is_rank_zero():
        return {}
    return {
        "tensorboard": TensorBoardLogger(),
        "curves": HistoryLogger(directory.history),  # its key in format 1
        "progress": ProgressLogger(show_bar=not logs.is_quiet()),
        "samples": SampleLogger(),
    }


def _log_failure(error: BaseException) -> str:
    """Write the traceback to the log file only, and return the message."""
    log.debug("The run failed.", exc_info=error)
    return str(error) if isinstance(error, NlpexpError) else f"{type(error).__name__}: {error}"
