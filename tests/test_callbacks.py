"""Callbacks, logged scalars, `trainer.monitor`, and the MLflow and W&B loggers."""

import json
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import assert_identical, load_checkpoint_weights, load_saved_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_examples import list_example_commands, write_example_files

import nlpexp
from nlpexp.errors import Interrupted, SettingsError

SHORT = ["trainer.max_steps=12", "trainer.valid_steps=5"]


class Recorder(nlpexp.Callback):
    """Records its calls, and perturbs the weights by an amount that depends on its state."""

    calls = []  # noqa: RUF012

    def __init__(self, stop_step=None):
        self.stop_step = stop_step
        self.total = torch.rand(())

    def on_train_start(self, trainer):
        torch.rand(1)
        self.calls.append(("start", trainer.step))

    def on_step_end(self, trainer):
        self.total += trainer.loss + torch.rand(())
        next(trainer.model.parameters()).data += 1e-4 * self.total
        trainer.log("recorder/total", self.total)
        if trainer.step == self.stop_step:
            trainer.stop()

    def on_validation_end(self, trainer, metrics):
        self.total += metrics["loss"]
        trainer.log("recorder/loss@1", metrics["loss"])
        self.calls.append(("validation", trainer.step))

    def on_train_end(self, trainer):
        trainer.log("recorder/final", trainer.results["test"]["loss"])
        self.calls.append(("end", trainer.step))

    def teardown(self, trainer, error):
        self.calls.append(("teardown", error and type(error)))

    def state_dict(self):
        return {"total": self.total, "numpy_scalar": np.float64(1)}

    def load_state_dict(self, state):
        self.total = state["total"]


class Passive(nlpexp.Callback):
    def __init__(self):
        torch.rand(1)

    def on_train_start(self, trainer):
        torch.rand(1)

    def on_validation_end(self, trainer, metrics):
        metrics.clear()
        torch.rand(1)


class UnloadableState(nlpexp.Callback):
    def state_dict(self):
        return {"paths": [Path()]}


class VectorLogger(nlpexp.Callback):
    def on_step_end(self, trainer):
        trainer.log("vector", torch.zeros(3))


def add_callback(callback_class):
    return f"+callbacks.own._target_={__name__}.{callback_class.__name__}"


def resume(*overrides):
    return nlpexp.train("resume=run", *overrides, config_dir=".", quiet=True)


@pytest.fixture(autouse=True)
def isolate_state(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Recorder.calls.clear()


@pytest.mark.parametrize("overrides", list_example_commands(), ids=" ".join)
def test_documented_commands_train(train, train_labelled, overrides):
    write_example_files()
    if "model=lstm_classifier" in overrides:
        run = train_labelled("lstm_classifier", *overrides[1:], *SHORT)
        assert run.metrics["goal"] == {"metric": "macro_f1", "higher_is_better": True}
        return
    run = train(*overrides, *SHORT, config_dir="mine")
    assert run.metrics["steps"] == (5 if "callbacks=probe" in overrides else 12)
    assert ("probe/weight_norm" in run.history) == ("probe" in overrides[0])
    assert ("state/magnitude" in run.history) == ("logging_lm" in overrides[-1])


def test_callback_resumes_exactly_and_its_scalars_reach_the_loggers(train, interrupt_at):
    expected = train(add_callback(Recorder), *SHORT)
    validations = [("validation", step) for step in (5, 10, 12)]
    assert Recorder.calls == [("start", 0), *validations, ("end", 12), ("teardown", None)]
    assert list(expected.history["recorder/total"]) == list(range(1, 13))
    assert expected.history["recorder/loss@1"] == expected.history["valid/loss"]
    assert expected.history["recorder/final"] == {12: expected.metrics["test"]["loss"]}
    points = EventAccumulator(str(expected.path)).Reload().Scalars("recorder/total")
    assert {point.step: point.value for point in points} == expected.history["recorder/total"]

    Recorder.calls.clear()
    with interrupt_at(5), pytest.raises(Interrupted):  # cancels the validation of step 5
        train(add_callback(Recorder), *SHORT, "hydra.run.dir=run")
    with pytest.raises(SettingsError, match="--config-dir"):
        nlpexp.train("resume=run")
    with open("run/history.jsonl", "a") as file:  # as after a kill
        file.write('{"step": 6, "seconds": 1, "scalars": {"lost": 1}}\n{"step": 7, "sec')
    resumed = resume()
    assert Recorder.calls[1:4] == [("teardown", Interrupted), ("start", 5), ("validation", 5)]
    assert_identical(load_checkpoint_weights(resumed), load_checkpoint_weights(expected))
    assert resumed.history.keys() == expected.history.keys()
    assert resumed.history["recorder/total"] == expected.history["recorder/total"]


def test_passive_callback_does_not_change_training(train):
    plain, observed = train(*SHORT), train(*SHORT, add_callback(Passive))
    assert_identical(load_checkpoint_weights(observed), load_checkpoint_weights(plain))
    assert observed.metrics["valid"] == plain.metrics["valid"]


def test_stop_survives_an_interrupt_and_a_new_limit_clears_it(train, interrupt_at):
    with interrupt_at(3), pytest.raises(Interrupted):
        train(add_callback(Recorder), "+callbacks.own.stop_step=3", *SHORT, "hydra.run.dir=run")
    metrics = resume().metrics
    assert (metrics["status"], metrics["steps"], metrics["stopped_early"]) == ("finished", 3, True)
    metrics = resume("trainer.max_steps=6").metrics
    assert (metrics["steps"], metrics["stopped_early"]) == (6, False)


def test_callbacks_run_with_kernels_and_closed_form_models(train_vectors):
    for model, step_count in (("word2vec", 2), ("svd", 1)):
        with mock.patch.object(Passive, "on_step_end", lambda _, t: t.log("loss", t.loss)):
            run = train_vectors(f"model={model}", add_callback(Passive), "trainer.max_steps=2")
        assert len(run.history["loss"]) == step_count


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+callbacks.own._target_=pathlib.Path"], "subclass of nlpexp.Callback"),
        (["+callbacks.own.stop_step=1"], r"callbacks\.own\._target_ is required"),
        ([add_callback(Recorder), "+callbacks.own.stop_stp=1"], r"mean callbacks\.own\.stop_step"),
        (["trainer.monitor=acuracy"], "Did you mean accuracy.*Choose from: .*bits_per_character"),
    ],
)
def test_invalid_settings_fail_before_the_run_directory_exists(train, overrides, message):
    with pytest.raises(SettingsError, match=message):
        train(*overrides, "hydra.run.dir=run")
    assert not Path("run").exists()


def test_unloadable_state_and_non_scalar_values_are_rejected(train):
    with pytest.raises(SettingsError, match=r"callbacks\.own\.paths\[0\] .* type \w*Path"):
        train(add_callback(UnloadableState), "hydra.run.dir=run")
    assert json.loads(Path("run/metrics.json").read_text())["steps"] == 0
    with pytest.raises(ValueError, match=r"'vector'.* shape \[3\]"):
        train(add_callback(VectorLogger))


def test_model_scalars_are_weighted_over_micro_batches_and_ignored_in_prediction(train):
    settings = ["model._target_=user_extensions.LoggingLM", "trainer.max_steps=3"]
    whole, split = (train(*settings, f"trainer.micro_batches={count}") for count in (1, 3))
    assert list(whole.history["target_mean"]) == [1, 2, 3]
    assert split.history["target_mean"] == pytest.approx(whole.history["target_mean"])
    model = nlpexp.load(whole, trust_code=True)
    assert model.model.log("unused", torch.zeros(3)) is None


@pytest.mark.parametrize(
    ("overrides", "monitor", "select"),
    [
        (["trainer.monitor=bits_per_character"], "bits_per_character", min),
        (["trainer.monitor=accuracy"], "accuracy", max),
        (["trainer.monitor=valid/loss", "trainer.monitor_mode=max"], "loss", max),
    ],
)
def test_monitor_selects_the_best_weights(train, overrides, monitor, select):
    run = train(*overrides, *SHORT)
    assert run.metrics["goal"] == {"metric": monitor, "higher_is_better": select is max}
    assert run.metrics["valid"][monitor] == select(run.history[f"valid/{monitor}"].values())


def test_monitor_drives_early_stopping_and_does_not_change_training(train):
    settings = ["trainer.monitor=loss", "trainer.monitor_mode=max", "trainer.patience=1"]
    run = train(*settings, *SHORT, "schedule=constant")
    assert (run.metrics["best_step"], run.metrics["steps"]) == (5, 10)
    expected = train("trainer.max_steps=5", "schedule=constant")
    assert_identical(load_saved_weights(run), load_saved_weights(expected))


def test_interrupt_from_a_callback_saves_a_checkpoint_at_its_step(train):
    def interrupt(_, trainer):
        return trainer.step == 3 and signal.raise_signal(signal.SIGINT)

    with mock.patch.object(Passive, "on_step_end", interrupt), pytest.raises(Interrupted):
        train(add_callback(Passive), *SHORT, "hydra.run.dir=run")
    assert resume().metrics["resumed_from"] == 3


def test_mlflow_gets_settings_and_scalars_and_continues_its_run(train, interrupt_at, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    mlflow = pytest.importorskip("mlflow")
    with interrupt_at(7), pytest.raises(Interrupted):
        train("callbacks=mlflow", add_callback(Recorder), *SHORT, "hydra.run.dir=run")
    client = mlflow.MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    experiments = [client.get_experiment_by_name("nlpexp").experiment_id]
    assert [each.info.status for each in client.search_runs(experiments)] == ["KILLED"]

    monkeypatch.chdir("run")  # the default store is relative to the working directory
    run = nlpexp.train("resume=.", "trainer.max_steps=14", config_dir="..", quiet=True)
    (logged,) = client.search_runs(experiments)
    assert (logged.info.status, logged.info.run_name) == ("FINISHED", "run")
    assert (logged.data.params["model.dim"], logged.data.params["model"]) == ("24", "lstm_lm")
    assert logged.data.tags["resumed.trainer.max_steps"] == "14"
    for name, values in run.history.items():
        points = client.get_metric_history(logged.info.run_id, name.replace("@", "_"))
        assert sorted((point.step, point.value) for point in points) == list(values.items())


def read_wandb_records(directory):
    """Return the records of an offline run, whose file is a LevelDB log after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, data, records = next(directory.glob("*.wandb")).read_bytes(), 7, b"", []
    while offset + 7 <= len(content):
        if (padding := -offset % 32768) < 7:
            offset += padding
        size, kind = int.from_bytes(content[offset + 4 : offset + 6], "little"), content[offset + 6]
        data, offset = data + content[offset + 7 : offset + 7 + size], offset + 7 + size
        if kind in (1, 4):  # a whole record, or its last fragment
            records.append(Record.FromString(data))
            data = b""
    return records


def test_wandb_gets_settings_and_scalars_and_continues_its_run(train, interrupt_at, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path(name).absolute()))
    wandb = pytest.importorskip("wandb")
    # The test needs no system metrics or host details.
    settings = [
        "callbacks=wandb",
        "+callbacks.wandb.settings={x_disable_stats:true,x_disable_meta:true}",
    ]
    try:
        with interrupt_at(7), pytest.raises(Interrupted):
            train(*settings, *SHORT, "hydra.run.dir=run")
        Path("run/wandb").rename("first")  # its directories are named by the second
        run = nlpexp.train("resume=run", config_dir=".", quiet=True)
    finally:
        wandb.teardown()
    directories = [*Path("first").glob("offline-run-*"), *Path("run/wandb").glob("offline-run-*")]
    records = [record for each in directories for record in read_wandb_records(each)]
    assert len(directories) == 2
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1

    def convert_items(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    assert convert_items(item for each in records for item in each.config.update)["model.dim"] == 24
    rows = [convert_items(each.history.item) for each in records if each.HasField("history")]
    for name, values in run.history.items():
        assert {row["step"]: row[name] for row in rows if name in row} == values


def test_missing_extra_names_the_install_command(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(nlpexp.NlpexpError, match=r"nlpexp\[wandb\]"):
        train("callbacks=wandb", "hydra.run.dir=run")
    assert not Path("run").exists()
