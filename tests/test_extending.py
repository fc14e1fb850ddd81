"""The examples of docs/extending.md and docs/tasks.md, as they are printed."""

import csv
import json
import pickle
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import ROOT, assert_identical, get_task_name, load_checkpoint_weights

import nlpexp
from nlpexp.errors import DataError, Interrupted, RunError, SettingsError

USER_MODULES = (
    "my_gru",
    "my_lm",
    "cnn",
    "hashed",
    "penalised",
    "similarity",
    "parts",
    "parts.sizes",
)
EMBEDDER = ["+model.embedder._target_=hashed.Hashed", "+model.embedder.bucket_count=997"]


@pytest.fixture(autouse=True)
def manual_files(use_temporary_directory, monkeypatch):
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("extending.md", "tasks.md"))
    for name, content in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)```", pages, re.DOTALL | re.M):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    unload_user_modules()


def unload_user_modules():
    for name in USER_MODULES:
        sys.modules.pop(name, None)


def delete_user_code():
    shutil.rmtree("mine")
    unload_user_modules()


def replace_in_file(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def test_a_model_learns_and_loads_without_its_directory_only_with_trust(train, corpus):
    Path("mine/parts").mkdir()
    Path("mine/parts/__init__.py").write_text("from .sizes import STD\n")
    Path("mine/parts/sizes.py").write_text("STD = 0.1\n")
    replace_in_file("mine/my_gru.py", "from torch", "import parts\nfrom torch")
    replace_in_file("mine/my_gru.py", "std=0.1", "std=parts.STD")
    run = train("model=my_gru", "trainer.max_steps=200", config_dir="mine")
    assert run.metrics["test"]["perplexity"] < 2
    delete_user_code()
    with pytest.raises(RunError, match="trust_code=True"):
        nlpexp.load(run)
    loaded = nlpexp.load(run, trust_code=True, device="cpu")
    assert loaded.evaluate(corpus / "test.txt") == pytest.approx(run.metrics["test"])
    assert not sys.modules.keys() & {"my_gru", "parts"}
    assert pickle.loads(pickle.dumps(loaded)).predict(["the cat"]) == loaded.predict(["the cat"])


def test_a_copy_of_the_transformer_trains_to_the_same_weights(train):
    for directory in ("nlpexp", "configs"):
        Path(directory).symlink_to(ROOT / directory)
    steps = re.search(r"```sh\n(mkdir.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)
    subprocess.run(["sh", "-ec", steps[1]], check=True)
    copy = train("model=my_lm", "trainer.max_steps=9", config_dir="mine")
    built_in = train("model=transformer_lm", "trainer.max_steps=9")
    assert_identical(load_checkpoint_weights(copy), load_checkpoint_weights(built_in))
    assert type(nlpexp.load(copy, trust_code=True).model).__module__.startswith("nlpexp_saved")


def test_a_model_is_listed_validated_and_swept(cli, small_overrides):
    command = ["train", "--config-dir", "mine"]
    assert "my GRU language model" in cli(*command, "--help").out
    assert "model.dim=0 is not valid" in cli(*command, "model=my_gru", "model.dim=0").err
    overrides = [*small_overrides, "model=my_gru,lstm_lm", "trainer.max_steps=2"]
    assert cli(*command, "-m", *overrides).status == 0
    assert len(list(Path("outputs").glob("*/model=*/model/config.json"))) == 2


FORWARD = "        features, h = self.gru(self.embedding(tokens), *state)\n"


@pytest.mark.parametrize(
    ("line", "failures"),
    [
        ("pass", []),
        ("features = features + features.detach()", ["gradients match"]),
        ("features = features + features.mean(1, keepdim=True)", ["batching changes"]),
        (
            "self.n = getattr(self, 'n', 0) + self.training; features = features * (1 + self.n)",
            ["gradients match", "a resumed run", "the saved model"],
        ),
    ],
)
def test_check_reports_each_broken_property(cli, small_overrides, line, failures):
    replace_in_file("mine/my_gru.py", FORWARD, f"{FORWARD}        {line}\n")
    result = cli("check", "--config-dir", "mine", *small_overrides, "model=my_gru")
    failed = [row for row in result.out.splitlines() if row.startswith("FAILED")]
    assert bool(result.status) == bool(failed) == bool(failures), result.out + result.err
    assert all(any(name in row for row in failed) for name in failures), result.out
    assert len(re.findall(r"^(ok|FAILED) ", result.out, re.M)) == 5


def test_a_classifier_from_scratch_learns_and_keeps_the_contract(cli, labelled_files):
    data = ["dataset=files", f"dataset.train={labelled_files['classification', 'train']}"]
    overrides = ["model=cnn", *data, "threads=1"]
    run = nlpexp.train(*overrides, "trainer.max_steps=100", config_dir="mine", quiet=True)
    assert run.metrics["valid"]["accuracy"] > 0.9
    assert cli("check", "--config-dir", "mine", *overrides).status == 0


def test_a_penalty_is_minimised_and_logged_apart_from_the_loss(train_labelled):
    overrides = ["trainer.max_steps=1", "model.dropout=0"]
    plain = train_labelled("lstm_classifier", *overrides)
    target = "model._target_=penalised.Penalised"
    run = train_labelled("lstm_classifier", *overrides, target, config_dir="mine")
    assert run.history["train/loss"] == plain.history["train/loss"]
    assert [name for name in run.history.keys() - plain.history.keys() if "penalty" in name]
    weights, plain_weights = map(load_checkpoint_weights, (run, plain))
    assert not weights["embedding.words.weight"].equal(plain_weights["embedding.words.weight"])


@pytest.mark.parametrize(
    "model",
    [
        "window_ner",
        "lstm_tagger",
        "lstm_classifier",
        "biaffine_parser",
        "dependency_parser",
        "lstm_reader",
    ],
)
def test_an_embedder_learns_under_every_head_and_reloads(labelled_files, model):
    files = {split: labelled_files[get_task_name(model), split] for split in ("train", "test")}
    data = ["dataset=files", *(f"dataset.{split}={path}" for split, path in files.items())]
    overrides = [
        f"model={model}",
        *data,
        *EMBEDDER,
        "trainer.max_steps=200",
        "model.dropout=0.1",
        "trainer.batch_size=8",
        "model.hidden=16",
        "threads=1",
    ]
    run = nlpexp.train(*overrides, config_dir="mine", quiet=True)
    assert min(run.metrics["test"].values()) > 0.85
    assert "embedding.table.weight" in load_checkpoint_weights(run)
    delete_user_code()
    with pytest.raises(RunError, match=r"hashed.py.*trust_code=True"):
        nlpexp.load(run)
    with pytest.raises(SettingsError, match="--config-dir"):
        nlpexp.train(f"resume={run.path}", "trainer.max_steps=121")
    loaded = nlpexp.load(run, trust_code=True, device="cpu")
    assert loaded.evaluate(files["test"]) == pytest.approx(run.metrics["test"])


def test_an_embedder_keeps_the_contract_and_has_a_schema(cli, labelled_files):
    data = ["dataset=files", f"dataset.train={labelled_files['tagging', 'train']}"]
    overrides = ["--config-dir", "mine", "model=window_ner", *data, *EMBEDDER]
    assert cli("check", *overrides).status == 0
    for override, message in {
        "+model.embedder.size=0": "model.embedder.size=0 is not valid",
        "model.spelling_dim=8": "model.spelling_dim does not apply with model.embedder",
        "++model.embedder._target_=torch.nn.Linear": "subclass of nlpexp.Embedder",
    }.items():
        assert message in cli("train", *overrides, override).err


@pytest.fixture
def pair_overrides():
    """A pair's score is its count of shared words. Every training pair occurs twice."""
    generator, words = random.Random(0), [f"w{number}" for number in range(8)]
    for name, count in {"train": 300, "test": 100}.items():
        pairs = [[generator.sample(words, 3) for _ in range(2)] for _ in range(count)]
        rows = [[" ".join(a), " ".join(b), len({*a} & {*b})] for a, b in pairs]
        with open(f"{name}.csv", "w", newline="") as file:
            csv.writer(file).writerows(
                [["first", "second", "score"], *rows * (1 + (name == "train"))]
            )
    return ["model=siamese", "dataset.train=train.csv", "dataset.test=test.csv", "threads=1"]


def train_task(*overrides):
    return nlpexp.train(*overrides, config_dir="mine", quiet=True)


def test_a_task_trains_evaluates_and_predicts_without_its_directory(cli, pair_overrides):
    run = train_task(*pair_overrides)
    assert run.metrics["test"]["pearson"] > 0.9
    assert run.metrics["overlap"]["valid"]["train"] == 0
    assert {"train/loss", "valid/pearson"} <= run.history.keys()
    assert list(run.path.rglob("events.out.tfevents.*"))
    delete_user_code()
    assert "--trust-code" in cli("predict", run.path, "test.csv").err
    metrics = json.loads(cli("evaluate", run.path, "test.csv", "--trust-code", "--json").out)
    assert metrics == pytest.approx(run.metrics["test"])
    predictions = np.array(cli("predict", run.path, "test.csv", "--trust-code").out.split(), float)
    scores = np.loadtxt("test.csv", delimiter=",", skiprows=1, usecols=2)
    assert np.sqrt(np.mean((predictions - scores) ** 2)) == pytest.approx(metrics["rmse"])


def test_a_task_takes_data_from_python(pair_overrides):
    pandas, steps = pytest.importorskip("pandas"), "trainer.max_steps=3"
    expected = train_task(*pair_overrides, steps)
    frame, test = pandas.read_csv("train.csv"), pandas.read_csv("test.csv")
    rows = list(test.itertuples(index=False, name=None))
    data = {"train_data": frame, "test_data": [((a, b), score) for a, b, score in rows]}
    run = nlpexp.train("model=siamese", "threads=1", steps, config_dir="mine", quiet=True, **data)
    assert (run.metrics["valid"], run.metrics["test"]) == tuple(
        expected.metrics[split] for split in ("valid", "test")
    )
    model = nlpexp.load(run, trust_code=True)
    assert model.evaluate(rows) == model.evaluate(test) == model.evaluate("test.csv")
    assert model.predict(test) == model.predict([row[:2] for row in rows])
    with pytest.raises(DataError, match=r"row 2 \(position 1\) has no second"):
        model.evaluate([rows[0], ("w1", None, 1)])
    with pytest.raises(DataError, match="has 2 cells, and the task reads 3: first, second, score"):
        model.evaluate([("w1", 1)])
    with pytest.raises(DataError, match=r"row 2 \(position 1\) is missing"):
        model.predict([("w1", "w2"), None])


def test_a_task_keeps_the_contract_and_sweeps(cli, pair_overrides):
    assert cli("check", "--config-dir", "mine", *pair_overrides).status == 0
    overrides = [*pair_overrides, "model.dim=4,8", "trainer.max_steps=3", "trainer.monitor=rmse"]
    result = cli("train", "--config-dir", "mine", "-m", *overrides)
    assert result.status == 0 and "rmse" in result.out
    assert len(list(Path("outputs").glob("*/model.dim=*/model/metadata.json"))) == 2


def test_init_from_keeps_the_metadata_and_weights_of_a_task(pair_overrides):
    parent = train_task(*pair_overrides)
    data = ["dataset.train=pairs.csv", "dataset.valid=valid.csv", "dataset.test=test.csv"]
    overrides = [f"init_from={parent.path}", "trainer.max_steps=1", "optimizer.lr=1e-9"]
    run = train_task("model=siamese", *data, *overrides)
    assert run.metrics["test"] == pytest.approx(parent.metrics["test"], rel=1e-4)


def test_a_task_refuses_changed_data_and_unused_settings(pair_overrides, interrupt_at):
    with interrupt_at(2), pytest.raises(Interrupted):
        train_task(*pair_overrides, "hydra.run.dir=interrupted")
    with pytest.raises(SettingsError, match="--config-dir"):
        nlpexp.train("resume=interrupted")
    replace_in_file("test.csv", ",1\n", ",2\n")
    with pytest.raises(RunError, match="data has changed"):
        train_task("resume=interrupted")
    for override in ("dataset.lowercase=true", "+trainer.bptt=3"):
        with pytest.raises(SettingsError, match="does not apply"):
            train_task(*pair_overrides, override)
    replace_in_file("train.csv", "second", "other")
    with pytest.raises(DataError, match="no column second"):
        train_task(*pair_overrides)
    replace_in_file("mine/model/siamese.yaml", "similarity.Similarity", "similarity.Siamese")
    with pytest.raises(SettingsError, match=r"subclass of nlpexp\.Task"):
        train_task(*pair_overrides)
