"""The callbacks that record a run: the terminal, `history.jsonl`, TensorBoard, MLflow and W&B."""

import json
import logging
import math
import os
import re
import sys
import textwrap
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary
from tqdm import tqdm

from nlpexp.errors import Pruned, SettingsError, import_extra
from nlpexp.protocols import Metrics, State
from nlpexp.training.budget import UNKNOWN_STEPS, Throttle
from nlpexp.training.metrics import Record
from nlpexp.training.trainer import Callback, Trainer
from nlpexp.utils.files import add_path_to_errors
from nlpexp.utils.formatting import format_metrics

log = logging.getLogger(__name__)

SECONDS_PER_PROGRESS_LINE = 10
MAX_HISTOGRAM_VALUES = 1_000_000  # a larger tensor is subsampled
SQLITE_PREFIX = "sqlite:///"
MLFLOW_BATCH_SIZE = 1000  # the most metrics that a server accepts in one request


class ProgressLogger(Callback):
    """Prints validation results, and progress as a bar on a terminal or as lines elsewhere."""

    def __init__(self, show_bar: bool) -> None:
        self.show_bar = show_bar

    def on_train_start(self, trainer: Trainer) -> None:
        self._bar = tqdm(
            total=1,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            disable=not (self.show_bar and sys.stderr.isatty()),
            dynamic_ncols=True,
            leave=False,
        )
        self._line_time = time.perf_counter()
        if trainer.settings.monitor:
            direction = "higher" if trainer.monitor.higher_is_better else "lower"
            log.info("Monitoring %s: %s is better.", trainer.monitor.metric, direction)

    def on_log(self, trainer: Trainer, records: list[Record]) -> None:
        scalars, budget, unit = records[-1].scalars, trainer.budget, trainer.task.unit
        speed = scalars.get(f"train/{unit}_per_second")
        if speed is None or budget.total_steps == UNKNOWN_STEPS:
            return
        seconds_left = min(
            (budget.total_steps - trainer.step) * budget.seconds / trainer.step,
            (budget.max_seconds or math.inf) - budget.seconds,
        )
        status = (
            f"epoch {trainer.epoch:.2f}, loss {scalars['train/loss']:.3f}, {speed:,.0f} {unit}/s, "
            f"{tqdm.format_interval(max(0, seconds_left))} left"
        )
        self._bar.n = progress = min(1.0, trainer.step / budget.total_steps)
        self._bar.set_description_str(status)
        if time.perf_counter() - self._line_time >= SECONDS_PER_PROGRESS_LINE:
            self._line_time = time.perf_counter()
            level = logging.INFO if self._bar.disable else logging.DEBUG  # the log file only
            log.log(level, "%3.0f%%  %s", 100 * progress, status)

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        text = format_metrics(metrics) + " (best)" * (trainer.has_improved and trainer.selects_best)
        log.info("Epoch %.2f, step %d: valid %s", trainer.epoch, trainer.step, text)

    def teardown(self, trainer: Trainer, error: BaseException | None) -> None:
        self._bar.close()


class SampleLogger(Callback):
    """Logs the task's samples of model output: at the end, and at throttled validations."""

    def __init__(self) -> None:
        self._throttle = Throttle()

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        if self._throttle.is_due() and not trainer.is_done():
            with self._throttle.time_work():
                trainer.task.report(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        trainer.task.report(trainer)


class HistoryLogger(Callback):
    """Appends each record to `path` as a JSON line. A resume drops those after its checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.byte_count = 0
        self._released_curves: dict[str, list[list[Any]]] = {}

    def on_train_start(self, trainer: Trainer) -> None:
        if self.path.is_symlink():  # in an untrusted directory, it could point to any file
            self.path.unlink()
        self._file = self.path.open("ab")
        self.byte_count = self._file.truncate(min(self.byte_count, self._file.tell()))
        by_time: dict[tuple[int, float], Metrics] = defaultdict(dict)
        for name, points in self._released_curves.items():
            for step, seconds, value in points:
                by_time[step, seconds][name] = value
        self.on_log(trainer, [Record(*key, by_time[key]) for key in sorted(by_time)])

    def on_log(self, trainer: Trainer, records: list[Record]) -> None:
        rows = (record._asdict() | {"seconds": round(record.seconds, 3)} for record in records)
        content = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
        with add_path_to_errors(self.path):
            self.byte_count += self._file.write(content)
            self._file.flush()

    def teardown(self, trainer: Trainer, error: BaseException | None) -> None:
        with suppress(OSError):  # `on_log` has raised it already
            self._file.close()

    def state_dict(self) -> State:
        return {"byte_count": self.byte_count}

    def load_state_dict(self, state: State) -> None:
        """A checkpoint of format 1 holds the curves themselves."""
        self.byte_count, self._released_curves = state.get("byte_count", 0), state.get("points", {})


class TensorBoardLogger(Callback):
    """Writes an event file in the run directory.

    TensorBoard's own writer has a thread, which can hang its caller on a full disk.
    """

    def on_train_start(self, trainer: Trainer) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # files are read in order of name
        self.path = trainer.run_directory / f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}"
        self._writer = RecordWriter(self.path.open("xb"))
        # The start event purges what a killed process logged after the checkpoint.
        first_step = trainer.step and trainer.step + 1
        values = {k: v if type(v) in (int, float) else str(v) for k, v in trainer.config.items()}
        # Without an experiment summary in any run, TensorBoard shows the columns of all runs.
        _experiment, session_start, _session_end = summary.hparams(values, {})
        self._write(
            _create_event(first_step, file_version="brain.Event:2"),
            _create_event(first_step, session_log=SessionLog(status=SessionLog.START)),
            _create_event(0, summary=session_start),
        )

    def on_log(self, trainer: Trainer, records: list[Record]) -> None:
        events = []
        for step, _, scalars in records:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
            events.append(_create_event(step, summary=Summary(value=values)))
        self._write(*events)

    def on_log_text(self, trainer: Trainer, tag: str, text: str) -> None:
        code_block = textwrap.indent(text, "    ", lambda _: True)  # not read as Markdown or HTML
        self._write(_create_event(trainer.step, summary=summary.text(tag, code_block)))

    def on_log_image(self, trainer: Trainer, tag: str, png: bytes) -> None:
        value = Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=png))
        self._write(_create_event(trainer.step, summary=Summary(value=[value])))

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        for name, weight in (
            trainer.learner.weights().items() if trainer.settings.log_layers else ()
        ):
            sample = weight.flatten()[:: 1 + weight.numel() // MAX_HISTOGRAM_VALUES].float()
            histogram = summary.histogram(f"weights/{name}", sample, bins=64)
            self._write(_create_event(trainer.step, summary=histogram))

    def teardown(self, trainer: Trainer, error: BaseException | None) -> None:
        with suppress(OSError):  # `_write` has raised it already
            self._writer.close()

    def _write(self, *events: Event) -> None:
        with add_path_to_errors(self.path):
            for event in events:
                self._writer.write(event.SerializeToString())
            self._writer.flush()


def _create_event(step: int, **content: Any) -> Event:
    return Event(wall_time=time.time(), step=step, **content)


class MLflowLogger(Callback):
    """Sends the settings and every scalar to an MLflow run, which a resume continues."""

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment_name: str | None = None,
        run_name: str | None = None,
        tags: dict[str, Any] | None = None,
    ) -> None:
        self.mlflow: Any = import_extra("mlflow", "mlflow", "callbacks=mlflow")
        self.tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.experiment_name = experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME", "nlpexp")
        self.run_name = run_name
        self.tags = {str(key): str(value) for key, value in (tags or {}).items()}
        self.run_id: str | None = None
        self.client: Any = None
        self._pending: list[Any] = []
        self._throttle = Throttle()

    def on_train_start(self, trainer: Trainer) -> None:
        if not trainer.is_rank_zero:
            return
        try:
            self.tracking_uri = self.tracking_uri or self.mlflow.get_tracking_uri()
            self.client = self.mlflow.MlflowClient(self.tracking_uri)
            run = self._find_run() or self._create_run(trainer.run_directory)
        except self.mlflow.MlflowException as error:
            raise SettingsError(f"callbacks.mlflow: {error}") from error
        self.run_id, saved = run.info.run_id, run.data.params
        self.client.update_run(self.run_id, status="RUNNING")
        values = {_sanitize_key(key): str(value) for key, value in trainer.config.items()}
        entities = self.mlflow.entities
        self.client.log_batch(  # a parameter is immutable, so a changed one becomes a tag
            self.run_id,
            params=[entities.Param(k, v) for k, v in values.items() if k not in saved],
            tags=[
                entities.RunTag(f"resumed.{key}", value)
                for key, value in values.items()
                if saved.get(key, value) != value
            ],
        )

    def _find_run(self) -> Any:
        try:
            return self.run_id and self.client.get_run(self.run_id)
        except self.mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            log.warning("MLflow has no run %s here, so a new one starts.", self.run_id)
            return None

    def _create_run(self, directory: Path) -> Any:
        if not self.client.get_experiment_by_name(self.experiment_name):
            with suppress(self.mlflow.MlflowException):  # a parallel job may be first
                self.client.create_experiment(self.experiment_name)
        if not (experiment := self.client.get_experiment_by_name(self.experiment_name)):
            self.client.create_experiment(self.experiment_name)  # raises the cause
        tags = {"run_directory": str(directory)} | self.tags
        name = self.run_name or directory.name
        return self.client.create_run(experiment.experiment_id, tags=tags, run_name=name)

    def on_log(self, trainer: Trainer, records: list[Record]) -> None:
        milliseconds = time.time_ns() // 10**6
        self._pending += [
            self.mlflow.entities.Metric(_sanitize_key(name), value, milliseconds, record.step)
            for record in records
            for name, value in record.scalars.items()
        ]
        if self._throttle.is_due():
            self._send_pending()

    def _send_pending(self) -> None:
        """Keep the metrics for the next attempt if the server fails, so that training continues."""
        with self._throttle.time_work():
            try:
                while batch := self._pending[:MLFLOW_BATCH_SIZE]:
                    self.client.log_batch(self.run_id, metrics=batch)
                    del self._pending[: len(batch)]
            except self.mlflow.MlflowException as error:
                log.warning("MLflow has not received %d metrics: %s", len(self._pending), error)

    def teardown(self, trainer: Trainer, error: BaseException | None) -> None:
        if self.client:
            self._send_pending()
            failure = "KILLED" if isinstance(error, KeyboardInterrupt | Pruned) else "FAILED"
            with suppress(self.mlflow.MlflowException):  # `_send_pending` has warned
                self.client.set_terminated(self.run_id, failure if error else "FINISHED")

    def state_dict(self) -> State:
        """Also send the pending metrics, which a resume from this state would not log again."""
        if self._pending:
            self._send_pending()
        is_sqlite = (uri := self.tracking_uri or "").startswith(SQLITE_PREFIX)  # no credentials
        return {"run_id": self.run_id, "database": uri.removeprefix(SQLITE_PREFIX) * is_sqlite}

    def load_state_dict(self, state: State) -> None:
        """Also keep the default store, which was in the first working directory."""
        self.run_id = state["run_id"]
        if not self.tracking_uri and Path(state["database"]).is_file():
            self.tracking_uri = SQLITE_PREFIX + state["database"]


def _sanitize_key(key: str) -> str:
    """Replace the characters that MLflow refuses in a key."""
    return re.sub(r"[^\w./ -]", "_", key)


class WandbLogger(Callback):
    """Sends the settings and every scalar to a W&B run, which a resume continues.

    `options`, such as `project`, `entity`, `tags` and `mode`, go to `wandb.init`.
    """

    def __init__(self, **options: Any) -> None:
        self.wandb: Any = import_extra("wandb", "wandb", "callbacks=wandb")
        self.options = {key: value for key, value in options.items() if value is not None}
        self.run_id: str | None = None
        self.run: Any = None

    def on_train_start(self, trainer: Trainer) -> None:
        if not trainer.is_rank_zero:
            return
        directory = trainer.run_directory
        options = {"name": directory.name, "dir": directory, "reinit": "create_new"}
        options |= {"project": os.environ.get("WANDB_PROJECT", "nlpexp")} | self.options
        if self.run_id:
            options |= {"id": self.run_id, "resume": "allow"}
        try:
            self.run = self.wandb.init(**options)
        except (self.wandb.Error, TypeError, ValueError) as error:
            raise SettingsError(f"callbacks.wandb: {error}") from error
        self.run_id = self.run.id
        self.run.config.update(trainer.config, allow_val_change=True)
        # W&B drops rows whose own step decreases, as it would after a resume from a checkpoint.
        self.run.define_metric("*", step_metric="step")

    def on_log(self, trainer: Trainer, records: list[Record]) -> None:
        for record in records:
            self.run.log(record.scalars | {"step": record.step})

    def teardown(self, trainer: Trainer, error: BaseException | None) -> None:
        if self.run:
            self.run.finish(exit_code=int(error is not None))

    def state_dict(self) -> State:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: State) -> None:
        self.run_id = state["run_id"]
