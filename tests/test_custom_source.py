"""A user's own code: the weights that it loads, and its source as part of a run's identity."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
from conftest import ROOT, assert_identical, load_saved_weights
from torch import nn

import nlpexp
from nlpexp.errors import Interrupted, RunError
from nlpexp.nn.init import find_loaded_weights
from nlpexp.training.metrics import MetricBuffer

MODEL = """\
import torch
from torch import nn

from custom_helper import SCALE
from nlpexp.nn.softmax import WordSoftmax
from nlpexp.tasks.language_model.model import LanguageModel


class Custom(LanguageModel):
    def __init__(self, vocabulary, *, dim: int):
        super().__init__()
        pretrained = torch.load("pretrained.pt")
        self.embedding = nn.Embedding(len(vocabulary), dim)
        self.gru = nn.GRU(dim, dim)
        self.gru.load_state_dict(pretrained["gru"])
        self.copied, self.fresh = nn.Linear(dim, dim), nn.Linear(dim, dim)
        self.copied.weight.data[:4] = pretrained["rows"]
        self.softmax = WordSoftmax(self.embedding, vocabulary.counts)

    def forward(self, tokens, state):
        features, h = self.gru(self.embedding(tokens), *state)
        return SCALE * self.fresh(self.copied(features)), (h,)
"""
CONFIG = """\
# @package _global_
defaults: [/task: language_model, _self_]
model: {_target_: custom_model.Custom, dim: 24}
tuned: {adamw: {lr: 0.005}}
"""
UNTRAINED = "trainer.max_steps=1", "optimizer.lr=1e-30"


def write_source(name, text):
    """Write a module, which the next run imports as a new process would."""
    Path("mine", f"{name}.py").write_text(text)
    for module in ("custom_model", "custom_helper"):
        sys.modules.pop(module, None)
    importlib.invalidate_caches()


@pytest.fixture(autouse=True)
def pretrained(use_temporary_directory, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/custom.yaml").write_text(CONFIG)
    write_source("custom_model", MODEL)
    write_source("custom_helper", "SCALE = 1\n")
    weights = {"gru": nn.GRU(24, 24).state_dict(), "rows": torch.randn(4, 24)}
    torch.save(weights, "pretrained.pt")
    return weights


def test_init_keeps_loaded_weights_and_fills_the_others(train, pretrained):
    run = train("model=custom", "init=orthogonal", *UNTRAINED, config_dir="mine")
    weights = load_saved_weights(run)
    assert_identical(
        {name: weights[f"gru.{name}"] for name in pretrained["gru"]}, pretrained["gru"]
    )
    assert_identical(weights["copied.weight"][:4], pretrained["rows"])
    torch.testing.assert_close(weights["fresh.weight"] @ weights["fresh.weight"].T, torch.eye(24))
    assert weights["fresh.bias"].abs().max() < 1e-20


def test_init_keeps_the_loaded_weights_of_a_labelled_model(labelled_files):
    source = (ROOT / "nlpexp/models/lstm_classifier.py").read_text()
    write_source(
        "custom_model",
        f"""{source}
import torch

class Custom(LstmClassifier):
    def __init__(self, lexicon, labels, **shared):
        super().__init__(lexicon, labels, **shared)
        self.loaded = torch.nn.Linear(24, 4, bias=False)
        self.loaded.weight = torch.nn.Parameter(torch.load("pretrained.pt")["rows"])
""",
    )
    data = "dataset=files", f"dataset.train={labelled_files['classification', 'train']}"
    model = "model=lstm_classifier", "model._target_=custom_model.Custom"
    run = nlpexp.train(*model, *data, *UNTRAINED, config_dir="mine", quiet=True)
    assert_identical(load_saved_weights(run)["loaded.weight"], torch.load("pretrained.pt")["rows"])


def test_init_none_keeps_the_constructors_values(train):
    bias = load_saved_weights(train("init=none", "model=lstm_lm", *UNTRAINED))[
        "layers.0.bias_ih_l0"
    ]
    assert 0.5 < bias.abs().max() * 24**0.5 <= 1


@pytest.mark.parametrize(
    ("module", "text"),
    [("custom_model", MODEL.replace("SCALE *", "2 *")), ("custom_helper", "SCALE = 2\n")],
    ids=["model", "helper"],
)
def test_a_sweep_keeps_two_programs_apart(small_overrides, module, text):
    def sweep(seeds):
        settings = *small_overrides, "model=custom", "trainer.max_steps=2", "hydra.sweep.dir=sweep"
        return nlpexp.sweep(*settings, f"seed={seeds}", config_dir="mine", quiet=True)

    first = sweep("1,2")
    assert sweep("1,2") == first
    write_source(module, text)
    second = sweep("1,2,3")
    assert not {run.path for run in first} & {run.path for run in second}
    rows = nlpexp.compare("sweep")["tables"][0]["rows"]
    assert sorted(row["seeds"] for row in rows) == [[1, 2], [1, 2, 3]]
    assert [list(row["settings"]) for row in rows] == [["source"]] * 2


def test_an_edit_between_runs_of_one_process_takes_effect(train):
    first = train("model=custom", "trainer.max_steps=2", config_dir="mine")
    Path("mine/custom_helper.py").write_text("SCALE = 2\n")
    second = train("model=custom", "trainer.max_steps=2", config_dir="mine")
    assert first.metrics["valid"]["loss"] != second.metrics["valid"]["loss"]
    assert first.metrics["source_sha256"] != second.metrics["source_sha256"]
    assert (second.path / "model/code/custom_helper.py").read_text() == "SCALE = 2\n"


def test_noisy_copies_and_single_rows_count_as_loaded_weights():
    pretrained = torch.randn(200, 8)

    def build_model():
        model = nn.ModuleDict({name: nn.Linear(8, 200) for name in ("noisy", "row", "fresh")})
        model["noisy"].weight.data = pretrained + 0.01 * torch.randn(200, 8)
        model["row"].weight.data[3] = 0.1 * pretrained[3]
        return model

    assert find_loaded_weights(build_model(), build_model()) == ["noisy.weight", "row.weight"]


def test_a_search_refuses_changed_source(small_overrides, cli):
    pytest.importorskip("optuna")
    command = [
        "search",
        "--config-dir",
        "mine",
        *small_overrides,
        "model=custom",
        "trainer.max_steps=1",
    ]
    command += ["optimizer.lr=interval(0.001,0.01)", "hydra.sweep.dir=search"]
    assert cli(*command, "--trials=1").status == 0
    write_source("custom_helper", "SCALE = 2\n")
    assert "Your source has changed" in cli(*command, "--trials=2").err


def test_the_saved_source_is_that_of_the_start(train, monkeypatch):
    add = MetricBuffer.add

    def add_and_edit(*arguments):
        Path("mine/custom_model.py").write_text("edited during the run")
        return add(*arguments)

    monkeypatch.setattr(MetricBuffer, "add", add_and_edit)
    run = train("model=custom", "trainer.max_steps=2", config_dir="mine")
    assert (run.path / "model/model.py").read_text() == MODEL


@pytest.mark.parametrize("format_version", [1, 2])
def test_resume_and_repeat_refuse_changed_source(train, interrupt_at, cli, format_version):
    with interrupt_at(2), pytest.raises(Interrupted):
        train("model=custom", "trainer.max_steps=4", "hydra.run.dir=run", config_dir="mine")
    if format_version == 1:
        metrics = json.loads(Path("run/metrics.json").read_text()) | {"format_version": 1}
        del metrics["source_sha256"]
        Path("run/metrics.json").write_text(json.dumps(metrics))
    write_source("custom_model", MODEL.replace("SCALE *", "2 *"))
    with pytest.raises(RunError, match=r"custom_model has changed.*Put it back from .*model\.py"):
        nlpexp.train("resume=run", config_dir="mine")
    write_source("custom_model", MODEL)
    assert nlpexp.train("resume=run", config_dir="mine", quiet=True).metrics["steps"] == 4
    write_source("custom_model", MODEL.replace("SCALE *", "2 *"))
    assert "custom_model has changed" in cli("repeat", "run", "--config-dir", "mine").err
