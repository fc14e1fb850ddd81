import itertools
import json
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from conftest import generate_sentences
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

import nlpexp
from nlpexp.errors import DivergenceError
from nlpexp.experiment.config_groups import BUILT_IN_CONFIGS, list_choices
from nlpexp.training import schedules
from nlpexp.training.budget import Budget
from nlpexp.training.learners import GradientLearner
from nlpexp.training.loggers import TensorBoardLogger

STEPS_PER_EPOCH = 44  # 4,200 tokens in batches of 8 x 12


def read_events(directory):
    return EventAccumulator(str(directory), {"scalars": 0, "tensors": 0}).Reload()


DEFAULT_CHOICES = ("schedule=linear", "init=xavier")  # the same run as optimizer=adamw


@pytest.mark.parametrize(
    "choice",
    [
        f"{group}={name}"
        for group in ("optimizer", "schedule", "init")
        for name in list_choices([BUILT_IN_CONFIGS], group)
        if f"{group}={name}" not in DEFAULT_CHOICES
    ]
    + ["experiment=pytorch_examples"],
)
def test_each_choice_learns(train, choice):
    # Word frequencies alone give a perplexity of 11.
    assert train(choice, "trainer.max_steps=150").metrics["valid"]["perplexity"] < 2.5


@pytest.mark.parametrize(
    ("schedule", "scales"),
    [
        (schedules.Constant(warmup_steps=900, max_warmup_share=0.5), [0.02, 0.52, 1, 1, 1]),
        (schedules.Constant(warmup_steps=50), [0.02, 0.52, 1, 1, 1]),
        (schedules.Step(epochs=2, factor=0.5), [1, 1, 0.5, 0.5, 0.25]),
        (schedules.Linear(decay_share=0.5), [1, 1, 1, 0.5, 0]),
        (schedules.Cosine(), [1, 0.85355, 0.5, 0.14645, 0]),
        (schedules.Cyclic(cycles=1, floor=0.2), [0.2, 0.6, 1, 0.6, 0.2]),
        (schedules.Plateau(patience=1, factor=0.5), [0.25] * 5),
    ],
)
def test_schedule_values(schedule, scales):
    positions = [schedules.Position(step, 100, 25, plateau_count=2) for step in range(0, 101, 25)]
    assert list(map(schedule.get_scale, positions)) == pytest.approx(scales, abs=1e-5)


def test_the_first_limit_ends_the_run(train):
    by_epochs = train("trainer.max_epochs=2", "trainer.max_steps=500").metrics
    assert (by_epochs["steps"], by_epochs["tokens"]) == (2 * STEPS_PER_EPOCH, 8400)
    assert train("trainer.max_seconds=900", "trainer.max_steps=7").metrics["steps"] == 7


def test_the_schedule_stretches_to_a_time_limit(train, monkeypatch):
    """On a simulated clock, where a step takes 0.1 s at first and then 0.2 s."""
    now, step = [0.0], GradientLearner.step

    def slow_step(*arguments):
        now[0] += 0.1 if now[0] < 10 else 0.2
        return step(*arguments)

    monkeypatch.setattr(GradientLearner, "step", slow_step)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    run = train("trainer.max_seconds=30")
    assert run.metrics["steps"] == pytest.approx(200, abs=2)
    assert run.metrics["step_estimates"][-1][1] == pytest.approx(200, abs=2)
    rates = [point.value for point in read_events(run.path).Scalars("train/learning_rate")]
    assert rates[-1] < 0.02 * max(rates)


def test_timed_run_validates_early_epochs_at_any_cost(train, monkeypatch):
    monkeypatch.setattr(Budget, "_can_afford_validation", lambda _: False)
    run = train("trainer.max_seconds=9999", "trainer.max_epochs=16", "trainer.batch_size=64")
    assert run.metrics["validated_at"] == [6 * epoch for epoch in (1, 2, 4, 16)]


def test_early_stopping_keeps_the_best_weights_and_plateaus_cut_the_rate(train):
    reversed_text = "".join(
        " ".join(line.split()[::-1]) + "\n" for line in generate_sentences(40).splitlines()
    )
    Path("reversed.txt").write_text(reversed_text)
    settings = ["dataset.valid=reversed.txt", "trainer.valid_steps=40", "schedule=plateau"]
    run = train(*settings, "trainer.patience=2", "trainer.max_steps=5000")
    assert run.metrics["stopped_early"]
    assert run.metrics["steps"] == run.metrics["best_step"] + 80
    assert nlpexp.load(run, device="cpu").evaluate("reversed.txt") == run.metrics["valid"]
    rates = [point.value for point in read_events(run.path).Scalars("train/learning_rate")]
    assert rates[-1] == pytest.approx(max(rates) / 4)


def test_divergence_names_its_step_and_keeps_the_last_good_model(train, corpus, monkeypatch):
    step, calls = GradientLearner.step, itertools.count(1)

    def step_with_nan(learner, *arguments):
        if next(calls) == 60:
            learner.model.softmax.bias.data[0] = torch.nan
        return step(learner, *arguments)

    monkeypatch.setattr(GradientLearner, "step", step_with_nan)
    with pytest.raises(DivergenceError, match="at step 60"):
        train("hydra.run.dir=run", "trainer.max_steps=200", "trainer.checkpoint_seconds=0")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (metrics["status"], metrics["best_step"]) == ("failed", STEPS_PER_EPOCH)
    assert nlpexp.load("run", device="cpu").evaluate(corpus / "valid.txt") == metrics["valid"]
    assert torch.load("run/checkpoints/last.pt", weights_only=True)["step"] == 59


def test_tensorboard_gets_curves_text_and_settings(trained_run):
    events = read_events(trained_run.path)
    train_curves = ["loss", "perplexity", "learning_rate", "gradient_norm", "tokens_per_second"]
    assert {f"train/{name}" for name in train_curves} <= set(events.Tags()["scalars"])
    for name in ("loss", "perplexity", "accuracy"):
        points = {point.step: point.value for point in events.Scalars(f"valid/{name}")}
        assert points[trained_run.metrics["best_step"]] == pytest.approx(
            trained_run.metrics["valid"][name]
        )
    assert b"in the" in events.Tensors("sample/text_summary")[-1].tensor_proto.string_val[0]
    content = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
    settings = parse_session_start_info_plugin_data(content).hparams
    assert (settings["model"].string_value, settings["model.dim"].number_value) == ("lstm_lm", 24)


def test_tensorboard_text_is_escaped():
    logger, trainer = TensorBoardLogger(), SimpleNamespace(run_directory=Path(), step=0, config={})
    logger.on_train_start(trainer)
    logger.on_log_text(trainer, "sample", "<b>bold</b> *star*\n\n# title ![x](y.png)")
    logger.teardown(trainer, None)
    logged = read_events(".").Tensors("sample/text_summary")[0].tensor_proto.string_val[0]
    assert markdown_to_safe_html(logged.decode()) == (
        "<pre><code>&lt;b&gt;bold&lt;/b&gt; *star*\n\n# title ![x](y.png)\n</code></pre>"
    )


def test_run_prints_plain_lines_and_writes_its_files(cli, corpus):
    status, out, err = cli(
        "train", "dataset=files", f"dataset.train={corpus / 'train.txt'}", "trainer.max_steps=3"
    )
    (directory,) = Path("outputs").iterdir()
    assert (status, err) == (0, "")
    for phrase in (
        "are held out",
        "Tokenizer: whitespace",
        f"generate {directory}",
        "--logdir outputs",
    ):
        assert phrase in out
        assert phrase in (directory / "train.log").read_text()
    assert "test" not in json.loads((directory / "metrics.json").read_text())
    config = yaml.safe_load((directory / "config.yaml").read_text())
    assert config["model"]["dim"] > 0
    assert config["optimizer"]["lr"] > 0


def test_runs_get_separate_directories_and_restore_torch_state(small_overrides):
    before = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        runs = [
            nlpexp.train(*small_overrides, "trainer.max_steps=1", "threads=2", quiet=True)
            for _ in range(3)
        ]
    assert len({run.path for run in runs}) == 3
    assert torch.get_rng_state().equal(before[0])
    assert torch.get_num_threads() == before[1]
