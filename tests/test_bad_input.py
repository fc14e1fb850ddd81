"""Each fault gets a short message with its cause, and leaves no directory behind."""

import json
import shutil
from pathlib import Path

import pytest
import torch

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model=lstm", "Did you mean lstm_lm?"),
        ("modle=lstm_lm", "Did you mean model?"),
        ("model.hiden=3", "Did you mean model.hidden?"),
        ("lr=0.1", "Did you mean optimizer.lr?"),
        ("optimizer=sgd optimizer.beta1=0.9", "not a setting of optimizer=sgd"),
        ("+trainer.epochs=3", "trainer.epochs is not a setting"),
        ("+model.depth=3", "model.depth is not a setting"),
        ("ptb", "Settings are key=value"),
        ("seed=1,2", "add -m"),
        ("model.dropout=1.5", "model.dropout=1.5 is not valid: it should be less than 1"),
        ("model.layers=0", "model.layers=0 is not valid"),
        ("model.softmax=exact model.samples=9", "samples does not apply with model.softmax=exact"),
        ("experiment=bag_of_vectors model.cell=gru", "cell does not apply with model.layers=0"),
        ("model.layers=true", "model.layers=True is not valid"),
        ("optimizer.lr=fast", "optimizer.lr=fast is not valid"),
        ("optimizer.lr=nan", "optimizer.lr=nan is not valid"),
        ("trainer.max_seconds=-1", "trainer.max_seconds=-1 is not valid"),
        ("dataset.context=lines", "'stream' or 'line'"),
        ("dataset=files", "dataset.train is required"),
        ("dataset.train=empty.txt", "dataset=files"),
        ("dataset=files dataset.train=missing.txt", "Found no file at"),
        ("dataset=files dataset.train=empty.txt", "empty.txt holds no text"),
        ("dataset=files dataset.train=blank.txt", "blank.txt holds no text"),
        ("dataset=files dataset.train=word.txt", "lower dataset.min_count"),
        ("dataset=files dataset.train=cut.gz", "Cannot read"),
        ("dataset=files dataset.train=word.txt dataset.encoding=klingon", "Unknown encoding"),
        ("=3", "Settings are key=value"),
        ("trainer=3", "trainer is a group of settings"),
        ("~trainer", "trainer is a group of settings"),
        ("hydra.run.dir=${sed}", "'sed' not found"),
        ("-m hydra.sweep.dir=${sed}", "'sed' not found"),
        ("+tuned.adamw.lrr=5", "Did you mean tuned.adamw.lr?"),
        ("--config-dir . experiment=bare", "# @package _global_"),
        ("resume=run --cfg job", "run/config.yaml"),
        ("dataset=files dataset.train=/dev/null", "cannot read a pipe"),
        ("dataset=files dataset.train=word.txt dataset.column=body", "has no column body"),
        ("model=word2vec init=xavier", "init does not apply to model=word2vec"),
        ("model=word2vec trainer.clip_norm=1", "not a setting of model=word2vec"),
        ("model=word2vec +trainer.patience=1", "trainer.patience does not apply"),
        ("model=word2vec schedule=plateau", "no validation data"),
        ("model=svd optimizer=sgd", "optimizer does not apply to model=svd"),
        (
            "model=glove dataset=files dataset.train=word.txt dataset.valid=a",
            "dataset.valid does not",
        ),
        ("model=glove dataset=files dataset.train=word.txt", "No two words"),
        (
            "model=svd dataset=files dataset.train=word.txt dataset.min_count=2",
            "vocabulary is empty",
        ),
        ("model=svd evaluation.rank_by=nothing", "one of: analogy, wordsim353"),
        ("embeddings.freeze=true", "Add embeddings.source"),
        ("embeddings.source=missing.vec", "Cannot read"),
        ("resume=nowhere", "has no config.yaml"),
        ("init_from=nowhere", "Found no saved model"),
        ("--config-dir nowhere", "is not a directory"),
        ("-m seed=1,2 model.hiden=3", "Did you mean model.hidden?"),
        ("-m model.layers=1,0", "model.layers=0 is not valid"),
        pytest.param("device=cuda", "Use device=cpu", marks=no_gpu),
    ],
)
def test_train(cli, arguments, message):
    files = {"empty.txt": "", "blank.txt": "\n \n", "word.txt": "word", "cut.gz": "not gzip"}
    Path("experiment").mkdir()
    for name, content in (files | {"experiment/bare.yaml": "seed: 1"}).items():
        Path(name).write_text(content)
    status, _, err = cli("train", *arguments.split())
    assert status == 1
    assert message in err
    assert len(err) < 400
    assert not Path("outputs").exists()


def test_diverging_loss(cli, small_overrides):
    status, _, err = cli("train", *small_overrides, "optimizer=sgd", "optimizer.lr=1e4")
    assert status == 1
    assert "Training diverged at step" in err


def test_model_too_large_for_memory(cli, small_overrides):
    assert "Out of memory" in cli("train", *small_overrides, "model.hidden=10000000000000").err


def test_directory_that_holds_a_run_is_not_overwritten(cli, small_overrides, trained_run):
    before = (trained_run.path / "metrics.json").read_bytes()
    status, _, err = cli("train", *small_overrides, f"hydra.run.dir={trained_run.path}")
    assert status == 1
    assert "resume=" in err
    assert (trained_run.path / "metrics.json").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate RUN missing.txt", "Found no file at missing.txt"),
        ("evaluate RUN empty.txt", "nothing to score"),
        ("predict RUN latin.txt", "--encoding"),
        ("generate RUN --top-p=2", "top_p=2.0 is not valid"),
        ("generate RUN --temperature=-1", "temperature=-1.0 is not valid"),
        ("generate nowhere", "Found no saved model in nowhere"),
    ],
)
def test_inference_commands(cli, trained_run, arguments, message):
    Path("empty.txt").touch()
    Path("latin.txt").write_bytes("café".encode("cp1252"))
    status, _, err = cli(
        *(trained_run.path if word == "RUN" else word for word in arguments.split())
    )
    assert status == 1
    assert message in err


@pytest.mark.parametrize("name", ["config.json", "vocabulary.json", "weights.safetensors"])
def test_truncated_model_file(cli, trained_run, name):
    path = shutil.copytree(trained_run.path / "model", Path("copy")) / name
    path.write_bytes(path.read_bytes()[:60])
    status, _, err = cli("generate", "copy")
    assert status == 1
    assert f"{name} is missing, damaged" in err


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 99}, "newer nlpexp"), ({"model": "os.getcwd"}, "this nlpexp lacks")],
)
def test_unsupported_saved_model(cli, trained_run, change, message):
    path = shutil.copytree(trained_run.path / "model", Path("copy")) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert message in cli("generate", "copy").err
