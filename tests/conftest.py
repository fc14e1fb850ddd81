import functools
import gc
import itertools
import os
import random
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import omegaconf.base
import pytest
import safetensors.torch
import torch
from labelled_data import FILES

import nlpexp
from nlpexp.cli.main import main
from nlpexp.data import download
from nlpexp.experiment.composition import Composer
from nlpexp.models import RECIPES
from nlpexp.training.metrics import MetricBuffer

ROOT = Path(__file__).parents[1]
SAVED_RUNS = ROOT / "tests" / "saved_runs"
REAL_DATA = os.environ.get("NLPEXP_DATA")
HUB_ENVIRONMENT = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
os.environ["HF_HUB_OFFLINE"] = "1"  # before a test module imports the hub's client

# The verb follows from the subject three words earlier, which only a model with memory can learn.
VERBS = {"cat": "purrs", "dog": "barks", "cow": "moos", "owl": "hoots"}
LOCATIONS = ["barn", "house", "field", "tree"]
SMALL_OVERRIDES = [
    "model.dim=24",
    "trainer.batch_size=8",
    "trainer.bptt=12",
    "threads=1",
    "device=cpu",
]


def generate_sentences(count, seed=0):
    """Return `count` lines of 7 tokens, from 16 equally likely ones: perplexity 16^(1/7)."""
    choose = random.Random(seed).choice
    subjects = [choose(list(VERBS)) for _ in range(count)]
    return "".join(
        f"the {subject} in the {choose(LOCATIONS)} {VERBS[subject]}\n" for subject in subjects
    )


@functools.cache
def get_default_config(model):
    return Composer().compose([f"model={model}"])


def get_task_name(model):
    return get_default_config(model).task


def has_setting(model, key):
    section, name = key.split(".")
    return name in get_default_config(model).get(section, {})


def list_models(*tasks):
    names = sorted(path.stem for path in ROOT.glob("configs/model/*.yaml"))
    return [name for name in names if name not in RECIPES and get_task_name(name) in tasks]


def generate_topic_text(lines=1500):
    """Return lines that each use one of five topics, with the words a0 to a7, b0 to b7 etc."""
    choose = random.Random(0).choice
    topics = [choose("abcde") for _ in range(lines)]
    return "".join(
        " ".join(topic + choose("01234567") for _ in range(8)) + "\n" for topic in topics
    )


def load_saved_weights(run):
    return safetensors.torch.load_file(Path(run, "model", "weights.safetensors"))


def load_checkpoint_weights(run):
    checkpoint = torch.load(Path(run, "checkpoints", "last.pt"), weights_only=True)
    return checkpoint["learner"]["weights"]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def approximate_numbers(text):
    """Split `text` into strings and approximate floats, for comparison with ==."""
    parts = re.split(r"(-?\d+\.\d+(?:e-\d+)?)", text)
    return [pytest.approx(float(p), abs=2e-3) if i % 2 else p for i, p in enumerate(parts)]


def start_train_py(*arguments, **options):
    command = [sys.executable, ROOT / "train.py", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, encoding="utf-8", **pipes | options)


def pytest_collection_finish():
    # Full collections would scan the million objects that torch and pytest keep alive.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NLPEXP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
        patch.setenv("OMP_NUM_THREADS", "1")  # test processes share the cores
        patch.setenv("OMP_WAIT_POLICY", "passive")  # so idle threads of subprocesses do not spin
        patch.delenv("NLPEXP_DATA", raising=False)
        torch.set_num_threads(1)
        yield


@pytest.fixture(scope="session", autouse=True)
def reduce_run_overhead():
    """Avoid two fixed costs of every run: parsing the same interpolations, and ten fsync calls."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(omegaconf.base, "parse", functools.cache(omegaconf.base.parse))
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    for seed, (split, lines) in enumerate({"train": 600, "valid": 80, "test": 70}.items()):
        (directory / f"{split}.txt").write_text(generate_sentences(lines, seed))
    return directory


@pytest.fixture(scope="session")
def small_overrides(corpus):
    """Overrides for a tiny language model on `corpus`."""
    splits = [f"dataset.{split}={corpus / split}.txt" for split in ("train", "valid", "test")]
    return ["dataset=files", *splits, *SMALL_OVERRIDES]


@pytest.fixture(scope="session")
def train(small_overrides, tmp_path_factory):
    directory, numbers = tmp_path_factory.mktemp("runs"), itertools.count()

    def train(*overrides, **options):
        run_directory = f"hydra.run.dir={directory / str(next(numbers))}"
        return nlpexp.train(*small_overrides, run_directory, *overrides, quiet=True, **options)

    return train


@pytest.fixture(scope="session")
def trained_run(train):
    return train("trainer.max_steps=300")


@pytest.fixture(scope="session")
def topic_corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("topics") / "topics.txt"
    path.write_text(generate_topic_text())
    return path


@pytest.fixture(scope="session")
def train_vectors(topic_corpus, tmp_path_factory):
    directory, numbers = tmp_path_factory.mktemp("vectors"), itertools.count()

    def train_vectors(*overrides):
        data = ["dataset=files", f"dataset.train={topic_corpus}", "model.dim=10", "threads=1"]
        run_directory = f"hydra.run.dir={directory / str(next(numbers))}"
        return nlpexp.train(*data, run_directory, "trainer.max_epochs=8", *overrides, quiet=True)

    return train_vectors


@pytest.fixture(scope="session")
def vector_run(train_vectors):
    return train_vectors("model=word2vec")


@pytest.fixture(scope="session")
def labelled_files(tmp_path_factory):
    """Paths of synthetic labelled data, by (task, split)."""
    directory, paths = tmp_path_factory.mktemp("labelled"), {}
    for task, (suffix, write) in FILES.items():
        for seed, (split, count) in enumerate({"train": 200, "valid": 30, "test": 40}.items()):
            paths[task, split] = directory / f"{split}.{suffix}"
            paths[task, split].write_text(write(count, seed))
    return paths


@pytest.fixture(scope="session")
def train_labelled(labelled_files, tmp_path_factory):
    directory, numbers = tmp_path_factory.mktemp("labelled_runs"), itertools.count()

    def train_labelled(model, *overrides, **options):
        task = get_task_name(model)
        data = [f"dataset.{s}={labelled_files[task, s]}" for s in ("train", "valid", "test")]
        has_encoder = model in RECIPES or "embeddings.transformer" in str(overrides)
        sizes = [*["model.spelling_dim=16"] * (not has_encoder), "model.dropout=0.1"]
        sizes += ["model.hidden=16"] * ("model.layers=0" not in overrides and model not in RECIPES)
        sizes = [size for size in sizes if has_setting(model, size.partition("=")[0])]
        run_directory = f"hydra.run.dir={directory / str(next(numbers))}"
        steps = ["trainer.batch_size=8", "trainer.max_steps=200", "trainer.precision=fp32"]
        defaults = [*sizes, *steps, "threads=1", "device=cpu", run_directory]
        settings = [f"model={model}", "dataset=files", *data, *defaults, *overrides]
        return nlpexp.train(*settings, quiet=True, **options)

    return train_labelled


@pytest.fixture(scope="session")
def labelled_run(train_labelled):
    """A cached `train_labelled`: each model is trained once in a process."""
    return functools.cache(train_labelled)


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    """A function from a model type to the directory of a tiny random encoder."""
    from tiny_encoders import save_encoder  # transformers takes seconds to import

    return functools.cache(lambda name: save_encoder(tmp_path_factory.mktemp(name), name))


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def cli(*arguments):
        return CommandResult(main(list(map(str, arguments))), *capsys.readouterr())

    return cli


@pytest.fixture
def shorten_wikipedia_sample(tmp_path_factory, monkeypatch):
    """A function that reduces the default corpus to 100 paragraphs and `extra_lines`.

    A neural language model takes over 10 s to score the whole sample's validation split.
    """

    def shorten(*extra_lines):
        paragraphs = download.ensure_wikipedia_sample().read_text("utf-8").splitlines()[:100]
        monkeypatch.setenv("NLPEXP_CACHE", str(tmp_path_factory.mktemp("cache")))
        with mock.patch.object(download, "_read_paragraphs", lambda: [*paragraphs, *extra_lines]):
            download.ensure_wikipedia_sample()

    return shorten


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA:
        pytest.skip("NLPEXP_DATA does not name a directory of data sets")
    return Path(REAL_DATA)


@pytest.fixture
def interrupt_at():
    """A context manager that raises SIGINT during the given training step."""

    @contextmanager
    def interrupt_at(number):
        add, calls = MetricBuffer.add, itertools.count(1)

        def add_and_signal(*arguments):
            if next(calls) == number:
                signal.raise_signal(signal.SIGINT)
            return add(*arguments)

        with mock.patch.object(MetricBuffer, "add", add_and_signal):
            yield

    return interrupt_at
