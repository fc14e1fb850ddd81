"""Runs, sweeps and users' models saved by the first release, against the output that it gave."""

import hashlib
import json
import re
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import SAVED_RUNS, approximate_numbers

import nlpexp
from nlpexp.experiment.run_data import load_validation_ids
from nlpexp.models import BUILT_IN
from nlpexp.runs.migration import MOVED_IMPORTS, MOVED_TARGETS, hash_source

ARCHIVES = [SAVED_RUNS / "format_1.zip", SAVED_RUNS / "format_1_extra.zip"]
EXPECTED = json.loads(zipfile.Path(ARCHIVES[1], "expected.json").read_bytes())
COPIES = [run.removeprefix("runs/") for run in EXPECTED["runs"] if run.startswith("runs/my_")]


def unpack(*directories):
    """Extract data/, mine/ and `directories`, with the absolute paths that the release wrote."""
    prefixes = tuple(f"{name}/" for name in ("data", "mine", *directories))
    for path in ARCHIVES:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(members=[n for n in archive.namelist() if n.startswith(prefixes)])
    for path in Path().rglob("config.yaml"):
        path.write_text(path.read_text().replace(": data/", f": {Path.cwd() / 'data'}/"))


def update_imports():
    """Edit the files in mine/ as the changelog says."""
    for path in Path("mine").glob("*.py"):
        source = path.read_text("utf-8")
        path.write_text(
            re.sub(r"nlpexp[\w.]+", lambda m: MOVED_IMPORTS.get(m[0], m[0]), source), "utf-8"
        )


def read_metrics(run):
    return json.loads(Path(run, "metrics.json").read_text())


def snapshot_metrics(directory):
    return {path.parent.name: path.read_text() for path in Path(directory).glob("*/metrics.json")}


def assert_same_scores(metrics, expected):
    scores = {name: metrics["valid"][name] for name in expected["valid"]}
    assert scores == pytest.approx(expected["valid"], rel=1e-4)


@pytest.fixture(autouse=True)
def forget_user_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name in COPIES:
        sys.modules.pop(name, None)


def test_every_model_has_a_saved_run():
    assert {f"runs/{model}" for model in BUILT_IN} <= EXPECTED["runs"].keys()


@pytest.mark.parametrize("run", EXPECTED["runs"])
def test_predict_compare_and_resume_match_the_release(run, cli):
    unpack(run)
    expected = EXPECTED["runs"][run]
    options = ["--closed-vocabulary"] * ("tokens" in read_metrics(run).get("valid", ()))
    predicted = cli("predict", run, expected["input"], "--trust-code", *options).out
    assert approximate_numbers(predicted) == approximate_numbers(expected["predict"])
    assert cli("compare", run).out == expected["compare"]

    update_imports()
    resumed = nlpexp.train(f"resume={run}", "trainer.max_steps=50", config_dir="mine", quiet=True)
    assert resumed.metrics["status"] == "finished"
    for key in "steps", "resumed_from":
        assert resumed.metrics[key] == expected["resumed"][key]
    if expected["resumed"]["valid"]:
        assert_same_scores(resumed.metrics, expected["resumed"])


@pytest.mark.parametrize(
    "model", ["lstm_lm", "ngram_lm", "window_ner", "lstm_reader", "my_transformer_lm"]
)
def test_repeat_and_resume_keep_the_positional_split(model, cli):
    unpack(run := f"runs/{model}")
    update_imports()
    saved = read_metrics(run)
    for source, destination in (run, "repeated"), ("repeated", "again"):
        assert cli("repeat", source, f"hydra.run.dir={destination}", "-cd", "mine").status == 0
    assert read_metrics("again")["data"] == saved["data"]
    for steps in (41, 42):  # the first resume rewrites the directory in the current format
        limit = f"trainer.max_steps={steps}"
        resumed = nlpexp.train(f"resume={run}", limit, config_dir="mine", quiet=True)
        assert resumed.metrics["data"] == saved["data"]


def test_repeat_reproduces_the_released_scores(cli):
    unpack(run := "sweeps/optimizers/optimizer=adamw")
    assert cli("repeat", run, "hydra.run.dir=repeated").status == 0
    assert_same_scores(read_metrics("repeated"), read_metrics(run))


def test_validation_text_is_read_again():
    unpack("runs/lstm_lm")
    ids = load_validation_ids(Path("runs/lstm_lm/model"), (), "--valid")
    expected = read_metrics("runs/lstm_lm")["data"]["splits"]["valid"]["sha256"]
    assert hashlib.sha256(ids).hexdigest() == expected


@pytest.mark.parametrize("name", [name for name in EXPECTED["sweeps"] if name != "interrupted"])
def test_finished_sweep_is_recognised(name, cli):
    unpack(directory := f"sweeps/{name}")
    update_imports()
    before = snapshot_metrics(directory)
    result = cli("train", *EXPECTED["sweeps"][name]["arguments"])
    assert result.status == 0, result.err
    assert snapshot_metrics(directory) == before
    assert cli("compare", directory).out == EXPECTED["sweeps"][name]["compare"]


@pytest.mark.parametrize("model", [model for model in BUILT_IN if model != "word2vec"])
def test_every_model_is_recognised_as_a_sweep_job(model):
    unpack(run := f"runs/{model}")
    before = snapshot_metrics("runs")
    nlpexp.sweep(*read_metrics(run)["overrides"][:-1], "hydra.sweep.dir=runs", quiet=True)
    assert snapshot_metrics("runs") == before


def test_interrupted_sweep_resumes_and_can_be_extended(cli):
    unpack(directory := "sweeps/interrupted")
    arguments, before = EXPECTED["sweeps"]["interrupted"]["arguments"], snapshot_metrics(directory)
    assert cli("train", *arguments).status == 0
    after = snapshot_metrics(directory)
    assert after.keys() == {"seed=1", "seed=2", "seed=3"} and after["seed=1"] == before["seed=1"]
    assert json.loads(after["seed=2"])["resumed_from"] == 25
    (table,) = nlpexp.compare(directory)["tables"]
    assert [row["seeds"] for row in table["rows"]] == [[1, 2, 3]]

    assert cli("train", *arguments, "trainer.clip_norm=1.0,null").status == 0
    extended = snapshot_metrics(directory)
    assert len(extended) == 6 and after.items() <= extended.items()


def test_search_resumes(cli):
    unpack("search")
    before = snapshot_metrics("search")
    result = cli("search", *EXPECTED["search"], "--trials=3")
    assert result.status == 0, result.err
    after = snapshot_metrics("search")
    assert len(after) == 3 and before.items() <= after.items()


def test_history_is_read_from_format_1():
    unpack(path := "sweeps/optimizers/optimizer=adamw")
    run = nlpexp.Run.load(path)
    assert list(run.history["valid/loss"]) == [10, 20, 30, 40]
    resumed = nlpexp.train(f"resume={path}", "trainer.max_steps=50", quiet=True)
    assert list(resumed.history["valid/loss"]) == [10, 20, 30, 40, 50]


@pytest.mark.parametrize("model", COPIES)
def test_moved_import_in_config_dir_names_the_new_path(model, cli):
    unpack()
    source = Path("mine", f"{model}.py").read_text("utf-8")
    moved = [name for name in re.findall(r"from (\S+) import", source) if name in MOVED_IMPORTS]
    result = cli("train", "--config-dir", "mine", f"model={model}", "trainer.max_steps=1")
    assert result.status == (1 if moved else 0)
    assert all(f"{name} is now {MOVED_IMPORTS[name]}" in result.err for name in moved)


def test_edited_copy_is_not_resumed(cli):
    unpack(run := "runs/my_lstm_tagger")
    update_imports()
    path = Path("mine/my_lstm_tagger.py")
    path.write_text(path.read_text().replace(" + self.shortcut(x)", ""))
    result = cli("train", "--config-dir", "mine", f"resume={run}", "trainer.max_steps=50")
    assert "my_lstm_tagger has changed" in result.err


def test_source_hash_ignores_only_the_module_of_an_nlpexp_import():
    original = b"from nlpexp.nn.dense import Dense\nfrom nlpexp.nn.slots import sum_slots\nx = 1\n"
    merged = b"from nlpexp.nn import (\n    sum_slots,\n    Dense,\n)\nx = 1\n"
    assert hash_source(merged) == hash_source(original)
    for old, new in (b"x = 1", b"x = 2"), (b"Dense", b"CRF as Dense"), (b"nlpexp.nn.s", b"my_s"):
        assert hash_source(original.replace(old, new)) != hash_source(original)


def test_user_yaml_may_name_a_moved_target(train):
    run = train("optimizer._target_=nlpexp.learners.optimizers.AdamW", "trainer.max_steps=1")
    assert "nlpexp.training.optimizers.AdamW" in (run.path / "config.yaml").read_text()


def test_changelog_lists_every_moved_module():
    rows = (SAVED_RUNS.parents[1] / "CHANGELOG.md").read_text("utf-8").splitlines()
    for old, new in (MOVED_TARGETS | MOVED_IMPORTS).items():
        assert any(f"`{old}`" in row and f"`{new}`" in row for row in rows), old
