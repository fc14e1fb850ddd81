"""The launchers and the trainer on a real GPU."""

import json
import os
from pathlib import Path

import pytest
import torch
from conftest import load_checkpoint_weights, load_saved_weights

import nlpexp
from nlpexp.errors import Interrupted

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.skipif(os.name != "posix", reason="submitit needs signals")
def test_a_local_submitit_job_finds_the_gpu(small_overrides):
    settings = [
        *small_overrides,
        "device=auto",
        "trainer.max_steps=3",
        "hydra/launcher=submitit_local",
    ]
    (run,) = nlpexp.sweep(*settings, quiet=True)
    assert (run.metrics["status"], run.metrics.get("device")) == ("finished", "cuda"), run.metrics


def test_parallel_trials_train_on_the_gpu(cli, small_overrides):
    settings = [
        *small_overrides,
        "device=auto",
        "trainer.max_steps=5",
        "optimizer.lr=interval(0.001,0.01)",
    ]
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=s"]
    assert cli("search", "--trials=3", *settings, *launcher).status == 0
    trials = [json.loads(path.read_text()) for path in Path("s").glob("*/metrics.json")]
    assert [(trial["status"], trial["device"]) for trial in trials] == [("finished", "cuda")] * 3


def test_the_best_and_the_averaged_weights_survive_a_resume(train, interrupt_at, corpus):
    """A checkpoint brings both back on the CPU, while the live weights are on the GPU."""
    settings = ["device=cuda", "trainer.max_steps=60", "trainer.valid_steps=20"]
    settings += ["trainer.average_from=0.2", "model.dropout=0"]
    expected = train(*settings)
    with interrupt_at(30), pytest.raises(Interrupted):
        train(*settings, "hydra.run.dir=cut")
    stopped = json.loads(Path("cut/metrics.json").read_text())
    scores = nlpexp.load("cut", device="cuda").evaluate(corpus / "valid.txt")
    assert scores == pytest.approx(stopped["valid"], rel=1e-4)

    resumed = nlpexp.train("resume=cut", quiet=True)
    assert resumed.metrics["validated_at"] == [20, 40, 60]
    for get_weights in (load_checkpoint_weights, load_saved_weights):
        torch.testing.assert_close(get_weights(resumed), get_weights(expected), atol=0.02, rtol=0)
