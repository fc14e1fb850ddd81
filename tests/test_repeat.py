import itertools
import random
import re
import subprocess
import time
from pathlib import Path

import pytest
import yaml
from conftest import (
    assert_identical,
    generate_sentences,
    load_checkpoint_weights,
    load_saved_weights,
)

import nlpexp
from nlpexp.errors import Interrupted


def test_timed_run_that_was_stopped_and_lengthened_is_repeated_exactly(
    train, cli, interrupt_at, monkeypatch
):
    with monkeypatch.context() as patch:
        uneven = itertools.accumulate(iter(random.Random(0).random, None))
        patch.setattr(time, "perf_counter", uneven.__next__)
        with interrupt_at(30), pytest.raises(Interrupted):
            train("trainer.max_seconds=400", "trainer.average_from=0.7", "hydra.run.dir=run")
        nlpexp.train("resume=run", quiet=True)
        run = nlpexp.train("resume=run", "trainer.max_seconds=700", quiet=True)
    assert len({total for _, total in run.metrics["step_estimates"]}) > 5

    with interrupt_at(30):
        assert cli("repeat", "run", "hydra.run.dir=again").status == 130
    nlpexp.train("resume=again", quiet=True)
    assert "exactly those of again" in cli("repeat", "again", "hydra.run.dir=third").out
    for weights in (load_checkpoint_weights, load_saved_weights):
        assert_identical(weights("again"), weights(run))
        assert_identical(weights("third"), weights(run))


def test_resume_keeps_the_step_limit_that_replaced_a_time_limit(train, interrupt_at):
    steps = train("trainer.max_seconds=0.7", "hydra.run.dir=run").metrics["steps"]
    with interrupt_at(2), pytest.raises(Interrupted):
        nlpexp.train("resume=run", f"trainer.max_steps={steps + 50}", quiet=True)
    assert nlpexp.train("resume=run", quiet=True).metrics["steps"] == steps + 50


def test_run_records_its_provenance_and_is_not_repeated_on_other_data(train, cli):
    Path("my text").write_text(generate_sentences(50))
    for command in ("init", "add .", "-c user.name=a -c user.email=a@example.org commit -m a"):
        subprocess.run(["git", *command.split()], check=True, capture_output=True)
    run = train("dataset.train=my text", "trainer.max_steps=2")
    assert re.fullmatch("[0-9a-f]{40,64}", run.metrics["git"]["working_dir"])
    assert run.metrics["command"].endswith(" 'dataset.train=my text' trainer.max_steps=2")

    Path("moved").write_text(generate_sentences(50))
    Path("my text").write_text(generate_sentences(50, seed=1))
    assert "data has changed" in cli("repeat", run.path).err and not Path("outputs").exists()
    assert "exactly those" in cli("repeat", run.path, "dataset.train=moved").out
    (repeated,) = Path("outputs").glob("*/metrics.json")
    assert "-dirty" in repeated.read_text()
    assert "seed cannot change" in cli("repeat", run.path, "seed=1").err


def test_other_vectors_under_the_same_name_are_noticed(train_labelled, cli):
    runs = []
    for first in (1, 22):
        Path("vectors").write_text(f"in {first} 0\nmr 0 1\n")
        runs.append(
            train_labelled("window_ner", "embeddings.source=vectors", "trainer.max_steps=1")
        )
    assert "have changed" in cli("repeat", runs[0].path).err
    assert [[*row["settings"]] for row in nlpexp.compare(*runs)["tables"][0]["rows"]] == [
        ["data"]
    ] * 2


@pytest.mark.parametrize("section", ["model", "dataset"])
def test_untrusted_run_cannot_name_code_to_run(train, cli, monkeypatch, section):
    run = train("trainer.max_steps=1", "hydra.run.dir=run")
    Path("run/payload.py").write_text("open('it ran', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    config[section]["_target_"] = "run.payload.Thing"
    (run.path / "config.yaml").write_text(yaml.safe_dump(config))
    for command in (["repeat", "run"], ["train", "resume=run", "trainer.max_steps=2"]):
        assert "If you trust that code" in cli(*command).err
    assert not Path("it ran").exists()
