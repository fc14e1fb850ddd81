"""`resume=` and `init_from=`."""

import inspect
import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from conftest import (
    assert_identical,
    generate_sentences,
    load_checkpoint_weights,
    load_saved_weights,
    start_train_py,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nlpexp
from nlpexp.errors import Interrupted, RunError, SettingsError
from nlpexp.nn.softmax import WordSoftmax

LONG = ["trainer.max_steps=60", "model.softmax=sampled", "model.samples=6"]


@pytest.fixture(scope="module")
def uninterrupted(train):
    return train(*LONG)


@pytest.fixture
def interrupted_run(train, interrupt_at, corpus):
    shutil.copy(corpus / "train.txt", "train.txt")
    with interrupt_at(10), pytest.raises(Interrupted):
        train("hydra.run.dir=interrupted", "dataset.train=train.txt", "trainer.max_steps=50")
    return Path("interrupted")


class SendSignal(nlpexp.Callback):
    """In a new run, makes a checkpoint at step 20 and sends a signal at step 50."""

    def __init__(self, name):
        self.number = getattr(signal, name)

    def on_train_start(self, trainer):
        self.is_new_run = trainer.step == 0

    def on_step_end(self, trainer):
        if trainer.step == 20:
            trainer.callbacks["checkpointer"].on_resume_point(trainer, is_last=True)
        if trainer.step == 50 and self.is_new_run:
            trainer.flush_logs()
            os.kill(os.getpid(), self.number)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_stopped_process_resumes_to_the_same_weights(small_overrides, uninterrupted, cli, name):
    Path("send_signal.py").write_text(f"import os, signal, nlpexp\n{inspect.getsource(SendSignal)}")
    arguments = ["--config-dir", ".", *small_overrides, *LONG, "hydra.run.dir=run"]
    arguments += ["+callbacks.stop._target_=send_signal.SendSignal", f"+callbacks.stop.name={name}"]
    if name == "SIGKILL":
        process = start_train_py(*arguments)
        output, _ = process.communicate()
        assert process.returncode == -signal.SIGKILL, output
    else:
        exit_status, output, error_output = cli("train", *arguments)
        status = json.loads(Path("run/metrics.json").read_text())["status"]
        assert (exit_status, status) == (128 + getattr(signal, name), "interrupted")
        assert "resume=run" in output
        assert "Traceback" not in output + error_output

    resumed = nlpexp.train("resume=run", config_dir=".", quiet=True)
    assert resumed.metrics["resumed_from"] == (20 if name == "SIGKILL" else 50)
    assert_identical(load_checkpoint_weights(resumed), load_checkpoint_weights(uninterrupted))
    assert_identical(load_saved_weights(resumed), load_saved_weights(uninterrupted))
    steps = [point.step for point in EventAccumulator("run").Reload().Scalars("train/loss")]
    assert steps == sorted(set(steps))


@pytest.mark.parametrize(
    ("scoring_number", "validated_at"), [(2, [20]), (4, [20, 40, 60]), (5, [20, 40, 60, 70])]
)
def test_a_signal_cancels_scoring_and_a_resume_redoes_it(
    train, monkeypatch, scoring_number, validated_at
):
    """In a periodic validation, in the final one, and in the test set. Each has 4 batches."""
    Path("other.txt").write_text("purrs barn the in cat the\n" * 30)
    Path("last.txt").write_text("moos barn the in cow the\n" * 30)
    settings = ["dataset.valid=other.txt", "dataset.test=last.txt", "schedule=plateau"]
    settings += ["trainer.valid_steps=20", "trainer.max_steps=70", "trainer.average_from=0.3"]
    expected = train(*settings)
    score, calls = WordSoftmax.score, itertools.count(1)
    signal_call = 4 * (scoring_number - 1) + 2

    def score_and_signal(*arguments):
        torch.rand(1)  # as in a model that samples while it is evaluated
        if next(calls) == signal_call:
            signal.raise_signal(signal.SIGTERM)
        return score(*arguments)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(WordSoftmax, "score", score_and_signal)
        train(*settings, "hydra.run.dir=interrupted")
    assert next(calls) == signal_call + 1
    stopped = json.loads(Path("interrupted/metrics.json").read_text())
    assert (stopped["status"], stopped["validated_at"]) == ("interrupted", validated_at)

    resumed = nlpexp.train("resume=interrupted", quiet=True)
    for key in ("valid", "test", "validated_at", "best_step"):
        assert resumed.metrics[key] == expected.metrics[key]
    assert_identical(load_checkpoint_weights(resumed), load_checkpoint_weights(expected))
    assert_identical(load_saved_weights(resumed), load_saved_weights(expected))


def test_new_limit_extends_a_finished_run(train):
    short = train("schedule=constant", "trainer.max_steps=30")
    assert nlpexp.train(f"resume={short.path}", quiet=True) == short
    with pytest.raises(SettingsError, match="already taken 30 steps"):
        nlpexp.train(f"resume={short.path}", "trainer.max_steps=20")
    longer = nlpexp.train(f"resume={short.path}", "trainer.max_epochs=2", quiet=True)
    expected = train("schedule=constant", "trainer.max_epochs=2")
    assert_identical(load_checkpoint_weights(longer), load_checkpoint_weights(expected))


def test_extended_timed_run_keeps_its_model_and_elapsed_time(corpus):
    data = ["dataset=files", f"dataset.train={corpus / 'train.txt'}"]
    first = nlpexp.train(*data, "trainer.max_seconds=0.5", quiet=True)
    second = nlpexp.train(f"resume={first.path}", f"trainer.max_steps={first.metrics['steps'] + 1}")
    assert second.metrics["parameters"] == first.metrics["parameters"]
    assert second.metrics["seconds"] > first.metrics["seconds"]


def test_a_moved_run_resumes_from_another_working_directory(interrupted_run, monkeypatch):
    Path("other").mkdir()
    interrupted_run.rename("other/été 1")
    monkeypatch.chdir("other")
    assert nlpexp.train("resume=été 1", quiet=True).metrics["steps"] == 50


def test_refused_resume_changes_no_file(interrupted_run):
    before = {
        path: path.read_bytes()
        for path in interrupted_run.rglob("*")
        if path.suffix in (".pt", ".json")
    }
    with pytest.raises(SettingsError, match=r"optimizer\.lr cannot change .* init_from="):
        nlpexp.train("resume=interrupted", "optimizer.lr=0.1")
    Path("train.txt").write_text(generate_sentences(600, seed=5))
    with pytest.raises(RunError, match="data has changed"):
        nlpexp.train("resume=interrupted")
    assert {path: path.read_bytes() for path in before} == before


def test_truncated_checkpoint_is_refused(interrupted_run):
    path = interrupted_run / "checkpoints/last.pt"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(RunError, match=r"damaged .* init_from="):
        nlpexp.train("resume=interrupted")


def test_init_from_keeps_weights_and_adds_new_words(trained_run):
    Path("more.txt").write_text(generate_sentences(200) + "the fox in the barn yips\n" * 40)
    settings = [f"init_from={trained_run.path}", "dataset=files", "dataset.train=more.txt"]
    unchanged = nlpexp.train(*settings, "optimizer.lr=1e-12", "trainer.max_steps=1", quiet=True)
    old, new = nlpexp.load(trained_run), nlpexp.load(unchanged)
    assert new.vocabulary.tokens == [*old.vocabulary.tokens, "fox", "yips"]
    for name, weight in load_saved_weights(trained_run).items():
        assert load_saved_weights(unchanged)[name][: len(weight)].allclose(weight, atol=1e-6)

    tuned = nlpexp.train(*settings, "trainer.max_steps=150", quiet=True)
    assert nlpexp.load(tuned).next_words("the fox in the barn")[0].word == "yips"
    with pytest.raises(RunError, match="do not fit this model"):
        nlpexp.train(*settings, "model.layers=2")


@pytest.mark.parametrize("model", ["window_ner", "lstm_classifier"])
def test_init_from_inherits_how_labelled_data_is_read(train_labelled, model):
    parent = train_labelled(model, "trainer.max_steps=1")
    child = train_labelled(model, "trainer.max_steps=1", f"init_from={parent.path}")
    assert child.metrics["data"] == parent.metrics["data"]


def test_a_run_from_init_from_resumes_without_its_parent(train, trained_run, interrupt_at):
    shutil.copytree(trained_run.path, "parent")
    Path("more.txt").write_text("the fox in the barn yips\n" * 40)
    settings = ["init_from=parent", "dataset.train=more.txt", "trainer.max_steps=9"]
    expected = train(*settings)
    with interrupt_at(4), pytest.raises(Interrupted):
        train(*settings, "hydra.run.dir=interrupted")
    shutil.rmtree("parent")
    assert_identical(
        load_checkpoint_weights(nlpexp.train("resume=interrupted")),
        load_checkpoint_weights(expected),
    )


def test_fine_tuning_at_a_low_rate_barely_changes_the_weights(train, trained_run):
    tuned = train(f"init_from={trained_run.path}", "optimizer.lr=1e-6", "trainer.max_steps=100")
    for name, weight in load_saved_weights(trained_run).items():
        assert load_checkpoint_weights(tuned)[name].allclose(weight, atol=1e-3)


@pytest.mark.parametrize(
    "setting", ["model.unigram_bias=false", "init=uniform", "dataset.max_vocab=5"]
)
def test_init_from_refuses_settings_without_effect(train, trained_run, setting):
    with pytest.raises(SettingsError, match=setting.partition("=")[0] + " .*init_from"):
        train(f"init_from={trained_run.path}", setting)


def test_experiment_overrides_inherited_settings(train, trained_run):
    Path("experiment").mkdir()
    Path("experiment/tune.yaml").write_text("# @package _global_\nmodel: {dropout: 0.4}\n")
    run = train(
        f"init_from={trained_run.path}", "experiment=tune", "trainer.max_steps=1", config_dir="."
    )
    assert "dropout: 0.4" in (run.path / "config.yaml").read_text()


def test_higher_patience_resumes_an_early_stopped_run(train):
    Path("other.txt").write_text("purrs barn the in cat the\n" * 9)
    stopped = train("dataset.valid=other.txt", "trainer.patience=1", "trainer.valid_steps=20")
    resumed = nlpexp.train(f"resume={stopped.path}", "trainer.patience=3")
    assert resumed.metrics["steps"] == stopped.metrics["steps"] + 40
