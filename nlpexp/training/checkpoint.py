"""Saving checkpoints and `model/`. Files are atomic, versioned, and load with `weights_only`."""

import io
import pickle
import zipfile
import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from torch import Tensor

from nlpexp.errors import RunError
from nlpexp.protocols import State
from nlpexp.training.budget import Throttle
from nlpexp.training.learners import GradientLearner, Weights, overwrite_weights, preserve_weights
from nlpexp.training.trainer import Callback, Trainer
from nlpexp.utils.files import atomic_directory, atomic_write

FORMAT_VERSION = 2  # 1 has no frozen file, and so loads as it is
MIN_FROZEN_ELEMENTS = 1 << 14  # a smaller tensor is not worth a second file
_WEIGHT_HOLDERS = ("learner", "best", "average")
_READ_ERRORS = (
    *(OSError, RuntimeError, EOFError, LookupError, TypeError, ValueError),
    *(pickle.UnpicklingError, zipfile.BadZipFile),
)


class Checkpointer(Callback):
    """Saves a checkpoint every `trainer.checkpoint_seconds`, and keeps `model/` as recent as it.

    It must be the last callback. It calls `on_first_save` once a checkpoint exists.
    """

    def __init__(
        self, path: Path, model_directory: Path, on_first_save: Callable[[], object] = lambda: None
    ) -> None:
        self.path = path
        self.model_directory = model_directory
        self.on_first_save = on_first_save
        self.has_checkpoint = False
        self._export_throttle = Throttle()
        self._exported: tuple[int, bool] | None = None

    def on_train_start(self, trainer: Trainer) -> None:
        trainer.get_callback_states()  # rejects an unloadable state before any training
        self._saved_seconds = trainer.budget.seconds
        is_autograd = isinstance(trainer.learner, GradientLearner)
        parameters = trainer.model.named_parameters() if is_autograd else ()
        self._frozen_names = [name for name, weight in parameters if not weight.requires_grad]

    def on_resume_point(self, trainer: Trainer, is_last: bool) -> None:
        seconds = trainer.budget.seconds - self._saved_seconds
        if is_last or seconds >= trainer.settings.checkpoint_seconds:
            self._save(trainer)
        elif self._export_throttle.is_due():
            self._export_best(trainer)

    def teardown(self, trainer: Trainer, error: BaseException | None) -> None:
        with suppress(Exception):  # a full disk or a failed GPU must not hide `error`
            self._export_best(trainer)

    def _save(self, trainer: Trainer) -> None:
        trainer.flush_logs()  # also the check for divergence
        trainer.check_weights()
        self._export_best(trainer)
        self._saved_seconds, state, best = (
            trainer.budget.seconds,
            trainer.state_dict(),
            trainer.best,
        )
        if best.weights and best.step == trainer.step:
            live = state["learner"].get("weights", {})  # equal tensors are stored once
            state["best"]["weights"] = {
                name: live[name]
                if name in live and each.equal(live[name].to(each.device))
                else each
                for name, each in best.weights.items()
            }
        if trainer.is_rank_zero:
            save_checkpoint(self.path, state, self._frozen_names)
        if not self.has_checkpoint:
            self.has_checkpoint = True
            self.on_first_save()
        if not best.weights:  # the last weights are the model
            self._export(trainer, trainer.step, {})

    def _export_best(self, trainer: Trainer) -> None:
        if trainer.best.weights:
            self._export(trainer, trainer.best.step, trainer.best.weights)

    def _export(self, trainer: Trainer, step: int, weights: Weights) -> None:
        """Save the model of `step`, once: with `weights`, or with the live ones if it is empty."""
        key = step, bool(weights)  # a validation of the same step may select averaged weights
        if key == self._exported or not trainer.is_rank_zero:
            return
        live = trainer.learner.weights() if weights else {}
        with (
            self._export_throttle.time_work(),
            preserve_weights(live),
            atomic_directory(self.model_directory) as directory,
        ):
            overwrite_weights(live, weights)
            trainer.task.export(directory)
        self._exported = key


def save_checkpoint(path: Path, state: State, frozen_names: Collection[str] = ()) -> None:
    """Write `state` to `path`, except for large tensors that training does not change.

    Those are the task's tensors and the weights in `frozen_names`. They go to a file beside `path`
    that is named after their checksum, and so is written again only if they do change.
    """
    state, frozen = _split_frozen(state, frozen_names)
    frozen_path = None
    if tensors := [tensor for group in frozen.values() for tensor in group.values()]:
        state["frozen_checksum"] = _compute_checksum(tensors)
        if not (frozen_path := _get_frozen_path(path, state["frozen_checksum"])).exists():
            _save_file(frozen_path, frozen)
    _save_file(path, {"format_version": FORMAT_VERSION, **state})
    for stale_path in set(path.parent.glob("frozen-*.pt")) - {frozen_path}:
        stale_path.unlink()


def load_checkpoint(path: Path) -> State:
    """Return the `state` of `save_checkpoint`, with the frozen tensors."""
    current_path = path
    try:
        state = _load_file(path)
        if state["format_version"] > FORMAT_VERSION:
            raise RunError(f"{path} was written by a newer nlpexp. Upgrade to resume it.")
        if "frozen_checksum" in state:
            current_path = _get_frozen_path(path, state.pop("frozen_checksum"))
            frozen = _load_file(current_path)
            state["task"] |= frozen["task"]
            for holder in _WEIGHT_HOLDERS:
                weights = state[holder]["weights"]
                weights |= {
                    name: frozen["weights"][name] for name in weights if weights[name] is None
                }
    except _READ_ERRORS:
        problem = "is damaged or is not a checkpoint" if current_path.exists() else "is missing"
        raise RunError(
            f"{current_path} {problem}. "
            f"To start from the saved model instead, use init_from={path.parents[1]}"
        ) from None
    return state


def _split_frozen(state: State, frozen_names: Collection[str]) -> tuple[State, State]:
    """Return a copy of `state` with None for each frozen tensor, and those tensors."""

    def select_large(values: State) -> dict[str, Tensor]:
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        return {name: each for name, each in tensors.items() if each.numel() >= MIN_FROZEN_ELEMENTS}

    task = select_large(state["task"])
    weights = select_large({name: state["learner"]["weights"][name] for name in frozen_names})
    state = state | {"task": state["task"] | dict.fromkeys(task)}
    for holder in _WEIGHT_HOLDERS if weights else ():
        # A model may itself change a weight that has no gradient, and then a snapshot differs.
        kept = {
            name: None if name in weights and each.equal(weights[name].to(each.device)) else each
            for name, each in state[holder]["weights"].items()
        }
        state[holder] = state[holder] | {"weights": kept}
    return state, {"task": task, "weights": weights}


def _compute_checksum(tensors: list[Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(tensor.cpu().contiguous().view(torch.uint8).numpy().data, checksum)
    return checksum


def _get_frozen_path(path: Path, checksum: int) -> Path:
    return path.with_name(f"frozen-{checksum:08x}.pt")


class _ErrorDeferringWriter(io.RawIOBase):
    """Keeps a write's OSError, which torch.save would replace with an obscure RuntimeError."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.error: OSError | None = None

    def write(self, content: Any) -> int:
        try:
            return len(content) if self.error else self.file.write(content)
        except OSError as error:
            self.error = error
            return len(content)


def _save_file(path: Path, state: State) -> None:
    with atomic_write(path) as file:
        torch.save(state, cast(BinaryIO, writer := _ErrorDeferringWriter(file)))
        if writer.error:
            raise writer.error


def _load_file(path: Path) -> State:
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():  # torch writes checksums, but does not read them
            raise zipfile.BadZipFile
    state: State = torch.load(path, map_location="cpu", weights_only=True)
    return state
