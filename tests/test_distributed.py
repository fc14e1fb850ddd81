"""Two real processes on gloo. One launch does all the runs, since startup dominates."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import (
    assert_identical,
    generate_sentences,
    get_default_config,
    get_task_name,
    list_models,
    load_checkpoint_weights,
)

import nlpexp

SCORED_MODELS = list_models("language_model", "tagging", "parsing", "classification", "reading")
MODELS = [*SCORED_MODELS, "word2vec", "glove"]


@pytest.fixture(scope="module")
def launch(tmp_path_factory, corpus, labelled_files, topic_corpus, small_overrides):
    directory = tmp_path_factory.mktemp("distributed")
    (directory / "long.txt").write_text(generate_sentences(1100))  # four spans of 31 windows each
    (directory / "one.txt").write_text(generate_sentences(1))
    (directory / "one.conll").write_text("mr O\nBo B-PER\n")

    def get_deterministic_overrides(model):
        """Plain SGD, under which a wrong scale of the gradient would show."""
        values = {
            key: 0.0
            for key in get_default_config(model).model
            if key.endswith(("dropout", "entities"))
        }
        values |= {"locked_dropout": False, "use_kernel": False, "softmax": "exact", "hidden": 16}
        settings = [
            f"model.{k}={v}" for k, v in values.items() if k in get_default_config(model).model
        ]
        if get_task_name(model) == "word_vectors":
            settings += [f"dataset.train={topic_corpus}", "trainer.batch_size=3000"]
        else:
            data = labelled_files.get((get_task_name(model), "valid"), corpus / "valid.txt")
            settings += [f"dataset.train={data}", "trainer.batch_size=5", "trainer.precision=fp32"]
            test = labelled_files.get((get_task_name(model), "test"), directory / "long.txt")
            settings += ["trainer.clip_norm=null", f"dataset.test={test}"]
        common = ["dataset=files", "optimizer=sgd", "optimizer.lr=0.01", "schedule.warmup_steps=0"]
        return [
            f"model={model}",
            *common,
            "trainer.max_steps=4",
            "threads=1",
            "device=cpu",
            *settings,
        ]

    stochastic = [
        *small_overrides,
        "trainer.max_steps=12",
        "trainer.micro_batches=2",
        "model.dropout=0.2",
    ]
    stochastic += ["model.softmax=sampled", "model.samples=6"]
    validated = [*stochastic, f"dataset.valid={directory / 'long.txt'}", "trainer.valid_steps=9"]
    validated += ["trainer.average_from=0.5"]
    extensions = ["model._target_=user_extensions.LoggingLM", "trainer.max_steps=9"]
    extensions += ["+callbacks.stop._target_=user_extensions.StopOnLastRank"]
    extensions += ["optimizer._target_=torch.optim.SGD"]
    runs = {model: get_deterministic_overrides(model) for model in MODELS} | {
        "one row": [*get_deterministic_overrides("lstm_lm"), "trainer.batch_size=1"],
        "adam": [*get_deterministic_overrides("window_ner"), "optimizer=adam"],
        "uninterrupted": stochastic,
        "logged": [*get_deterministic_overrides("lstm_lm"), *extensions],
        "logged on one rank": [
            *get_deterministic_overrides("lstm_lm"),
            *extensions,
            "trainer.batch_size=1",
        ],
        "interrupted": [*stochastic, "hydra.run.dir=interrupted"],
        "resumed": ["resume=interrupted"],
        "lines": [*get_deterministic_overrides("lstm_lm"), "dataset.context=line"],
        "one line": [
            *get_deterministic_overrides("lstm_lm"),
            f"dataset.test={directory / 'one.txt'}",
        ],
        "one sentence": [
            *get_deterministic_overrides("lstm_tagger"),
            f"dataset.test={directory / 'one.conll'}",
        ],
        "averaged": validated,
        "interrupted in validation": [*validated, "hydra.run.dir=interrupted_in_validation"],
        "resumed in validation": ["resume=interrupted_in_validation"],
        "error in a batch": [*validated, "hydra.run.dir=failed"],
        "error before the batches": validated,
        "other buffers": get_deterministic_overrides("lstm_lm"),
        "slow rank": stochastic,
        "timed": [*small_overrides, "trainer.max_seconds=1", "trainer.checkpoint_seconds=0.2"],
        "kernel": [
            "model=word2vec",
            "dataset=files",
            f"dataset.train={topic_corpus}",
            "device=cpu",
        ],
        "counts": ["model=ngram_lm", "dataset=files", f"dataset.train={topic_corpus}"],
    }
    (directory / "runs.json").write_text(json.dumps(runs))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [Path(__file__).with_name("distributed_runs.py"), "runs.json"]
    result = subprocess.run(
        [*torchrun, *on_loopback, *script],
        cwd=directory,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    first, second = (
        json.loads((directory / f"outcomes{rank}.json").read_text()) for rank in (0, 1)
    )
    return runs, first, second, directory, result.stdout


def test_two_processes(launch, subtests):
    """One test, so that pytest-xdist launches the processes once."""
    runs, outcomes, other_outcomes, directory, output = launch
    with subtests.test("training"):
        check_training(runs, outcomes, directory, output)
    with subtests.test("scoring"):
        check_scoring(outcomes, other_outcomes)
    with subtests.test("faults in scoring"):
        check_faults(outcomes, other_outcomes, directory)


def check_scoring(outcomes, other_outcomes):
    for name, outcome in outcomes.items():
        for key in ("path", "steps", "valid", "test"):
            assert outcome.get(key) == other_outcomes[name].get(key), name
    for name in [*SCORED_MODELS, "lines", "one line", "one sentence", "averaged", "other buffers"]:
        assert outcomes[name]["test"] == pytest.approx(outcomes[name]["single_test"], 1e-6), name
    for name in [*SCORED_MODELS, "lines"]:
        for outcome in (outcomes[name], other_outcomes[name]):
            assert 0.3 < outcome["output_count"] / outcome["single_output_count"] < 0.7, name
    for name in ("one line", "one sentence"):
        assert other_outcomes[name]["output_count"] == 0 < outcomes[name]["output_count"]
    assert outcomes["slow rank"]["steps"] == 12


def check_faults(outcomes, other_outcomes, directory):
    for each in (outcomes, other_outcomes):
        assert (
            each["interrupted"]["error"]
            == each["interrupted in validation"]["error"]
            == "Interrupted()"
        )
        assert each["error before the batches"]["error"] == "DataError('bad data')"
        assert "a bug" in each["error in a batch"]["error"]
    assert "Rank 1 failed" in json.loads((directory / "failed/metrics.json").read_text())["error"]
    assert "KeyError: 'a bug'" in (directory / "failed/train.log").read_text()

    assert outcomes["interrupted in validation"].get("scored_batch_count", 0) <= 1
    resumed, expected = outcomes["resumed in validation"], outcomes["averaged"]
    assert (resumed["valid"], resumed["test"]) == (expected["valid"], expected["test"])
    assert_identical(
        load_checkpoint_weights(directory / "interrupted_in_validation"),
        load_checkpoint_weights(expected["path"]),
    )
    metrics = json.loads((directory / "interrupted_in_validation/metrics.json").read_text())
    assert (metrics["resumed_from"], metrics["validated_at"]) == (9, [9, 12])


def check_training(runs, outcomes, directory, output):
    for name in [*MODELS, "one row", "adam", "logged", "logged on one rank"]:
        single_process = nlpexp.train(*runs[name], quiet=True)
        if name.startswith("logged"):
            assert list(single_process.history["target_mean"]) == [1, 2, 3]
            expected = pytest.approx(list(single_process.history["target_mean"].values()))
            assert outcomes[name]["target_means"] == expected
        torch.testing.assert_close(
            load_checkpoint_weights(outcomes[name]["path"]),
            load_checkpoint_weights(single_process),
            rtol=1e-3,
            atol=1e-4 if name == "adam" else 1e-6,
            msg=lambda message, name=name: f"{name}: {message}",
        )
        assert outcomes[name]["valid"] == pytest.approx(
            single_process.metrics["valid"], rel=1e-4
        ), name
    assert len(list(directory.glob("outputs/*"))) == len(MODELS) + 13
    assert output.count("Finished at step") == len(MODELS) + 14
    assert len(list(Path(outcomes["uninterrupted"]["path"]).glob("events*"))) == 1

    assert_identical(
        load_checkpoint_weights(directory / "interrupted"),
        load_checkpoint_weights(outcomes["uninterrupted"]["path"]),
    )
    assert json.loads((directory / "interrupted/metrics.json").read_text())["resumed_from"] == 5
    assert outcomes["timed"]["steps"] > 0
    assert "cannot be distributed" in outcomes["counts"]["error"]
    assert "model.use_kernel=false" in outcomes["kernel"]["error"]
    assert (
        nlpexp.train(f"resume={directory / 'interrupted'}", "trainer.max_steps=14").metrics[
            "processes"
        ]
        == 1
    )
