"""Pretrained and frozen embedding tables, in language models and in checkpoints."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import LOCATIONS, VERBS, assert_identical, load_saved_weights

import nlpexp
from nlpexp.errors import Interrupted, RunError
from nlpexp.training import checkpoint
from nlpexp.training.checkpoint import load_checkpoint

WORDS = ["the", "in", *LOCATIONS, *VERBS, *VERBS.values()]


def write_vectors(dim):
    table = np.random.default_rng(0).normal(size=(len(WORDS), dim)).astype(np.float32)
    lines = (" ".join([word, *map(str, row)]) for word, row in zip(WORDS, table, strict=True))
    Path("vectors.txt").write_text("\n".join(lines))
    return table


@pytest.mark.parametrize(("dim", "heads"), [(50, 4), (100, 4), (300, 4), (7, 3)])
def test_a_transformer_takes_vectors_of_any_dimension(train, dim, heads):
    table = write_vectors(dim)
    vectors = "embeddings.source=vectors.txt", "embeddings.freeze=true", "model.dim=null"
    run = train("model=transformer_lm", f"model.heads={heads}", *vectors, "trainer.max_steps=60")
    assert (nlpexp.load_vectors(run)["the"] == table[0]).all()
    assert run.metrics["valid"]["perplexity"] < 5  # a unigram model has 10.3


@pytest.mark.parametrize("model", ["lstm_lm", "transformer_lm"])
def test_freezing_unties_a_tied_parent(train, model):
    parent = train(f"model={model}", "trainer.max_steps=20")
    table, start = load_saved_weights(parent)["embedding.weight"], f"init_from={parent.path}"
    unchanged = train(start, "embeddings.freeze=true", "trainer.max_steps=1", "optimizer.lr=1e-30")
    assert unchanged.metrics["valid"] == pytest.approx(parent.metrics["valid"])
    weights = load_saved_weights(train(start, "embeddings.freeze=true", "trainer.max_steps=5"))
    assert_identical(weights["embedding.weight"], table)
    assert not weights["softmax.table.weight"].equal(table)


@pytest.mark.parametrize("model", ["lstm_lm", "window_ner"])
def test_a_frozen_table_is_written_once(train, train_labelled, interrupt_at, monkeypatch, model):
    table, written = write_vectors(40), []
    save_file = checkpoint._save_file
    monkeypatch.setattr(checkpoint, "MIN_FROZEN_ELEMENTS", table.size)
    monkeypatch.setattr(
        checkpoint,
        "_save_file",
        lambda path, content: (written.append(path), save_file(path, content)),
    )

    def start_run(*overrides):
        settings = ["embeddings.source=vectors.txt", "embeddings.freeze=true", "model.dim=null"]
        settings += ["trainer.max_steps=20", "trainer.valid_steps=4", "trainer.average_from=0.1"]
        if model == "lstm_lm":
            return train(*settings, *overrides)
        return train_labelled(model, *settings, *overrides)

    expected = load_checkpoint(start_run().path / "checkpoints/last.pt")
    written.clear()
    with interrupt_at(10), pytest.raises(Interrupted):
        start_run("hydra.run.dir=run", "trainer.checkpoint_seconds=1e-9")
    Path("vectors.txt").unlink()
    nlpexp.train("resume=run", quiet=True)
    (frozen_path,) = Path("run/checkpoints").absolute().glob("frozen-*.pt")
    assert written.count(frozen_path) == 1 < len(written) - 10
    resumed = load_checkpoint(path := Path("run/checkpoints/last.pt"))
    name = "embedding.weight" if model == "lstm_lm" else "embedding.words.weight"
    stored = torch.load(path, weights_only=True)
    assert stored["task"].get("vectors") is None
    for holder in ("learner", "best", "average"):
        assert_identical(resumed[holder]["weights"], expected[holder]["weights"])
        assert stored[holder]["weights"][name] is None
    frozen_path.unlink()
    with pytest.raises(RunError, match=r"frozen-\w+\.pt is missing"):
        load_checkpoint(path)
