"""Defaults that follow the device. torch's meta device stands for a GPU."""

import json
import random
from pathlib import Path

import pytest
import torch
import yaml
from labelled_data import FILES

import nlpexp
from nlpexp.errors import Interrupted, SettingsError
from nlpexp.experiment import job
from nlpexp.experiment.composition import Composer, plan_run
from nlpexp.runs.directory import get_user_settings
from nlpexp.utils import devices


@pytest.fixture(scope="module")
def large_files(tmp_path_factory):
    directory, generator = tmp_path_factory.mktemp("large"), random.Random(0)
    lines = (" ".join(f"w{generator.randrange(2000)}" for _ in range(19)) for _ in range(8000))
    (directory / "text.txt").write_text("\n".join(lines))
    (directory / "tags.conll").write_text(FILES["tagging"][1](6500))
    return directory


@pytest.fixture
def get_config(monkeypatch):
    """Return what a new run on that device would write to config.yaml."""
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: autocast("cpu", enabled=False))
    monkeypatch.setattr(devices, "has_bf16", lambda device: device.type == "meta")

    def get_config(device, path, *overrides):
        monkeypatch.setattr(job, "choose_device", lambda _: torch.device(device))
        data = ["dataset=files", f"dataset.train={path}"]
        return job.Job(plan_run(Composer(), [*data, *overrides])).plan.config()

    return get_config


def test_language_models_config_records_each_devices_choices(get_config, large_files):
    on_cpu, on_gpu = (get_config(device, large_files / "text.txt") for device in ("cpu", "meta"))
    assert [
        (
            *(config["trainer"][name] for name in ("batch_size", "bptt", "precision")),
            *(config["model"][name] for name in ("dim", "hidden", "softmax")),
        )
        for config in (on_cpu, on_gpu)
    ] == [(64, 12, "fp32", 256, 256, "sampled"), (128, 24, "bf16", 256, 768, "exact")]
    assert "cuda_defaults" not in on_cpu | on_gpu


def test_overrides_replace_cuda_defaults(get_config, large_files):
    path, model = large_files / "tags.conll", "model=window_ner"
    configs = [
        get_config("cpu", path, model),
        get_config("meta", path, model),
        get_config("meta", path, model, "trainer.batch_size=64"),
        get_config("meta", path, model, "optimizer.lr=0.0025"),
    ]
    assert [(c["trainer"]["batch_size"], c["optimizer"]["lr"]) for c in configs] == [
        (64, 0.0025),
        (128, 0.0035),
        (64, 0.0035),
        (128, 0.0025),
    ]


def test_recipe_replaces_both_of_a_models_defaults(get_config, large_files):
    recipe = large_files / "text.txt", "experiment=pytorch_examples"
    assert get_config("meta", *recipe) == get_config("cpu", *recipe)


def test_small_data_keeps_the_cpus_batches(get_config, labelled_files):
    config = get_config("meta", labelled_files["tagging", "train"], "model=window_ner")
    assert (config["trainer"]["batch_size"], config["optimizer"]["lr"]) == (64, 0.0025)


def test_resume_chooses_the_precision_again(train, interrupt_at, monkeypatch):
    monkeypatch.setattr(devices, "has_bf16", lambda _: True)
    with interrupt_at(2), pytest.raises(Interrupted):
        train("model=window_lm", "trainer.max_steps=4", "hydra.run.dir=run")
    assert yaml.safe_load(Path("run/config.yaml").read_text())["trainer"]["precision"] == "bf16"
    monkeypatch.setattr(devices, "has_bf16", lambda _: False)
    assert nlpexp.train("resume=run").metrics["precision"] == "fp32"


def test_saved_model_leaves_the_softmax_to_the_next_device(trained_run):
    assert (
        yaml.safe_load((trained_run.path / "config.yaml").read_text())["model"]["softmax"]
        == "exact"
    )
    description = json.loads((trained_run.path / "model/config.json").read_text())
    assert description["arguments"]["softmax"] == "auto"


def test_resumed_run_still_leaves_the_softmax_open(train):
    run = train("trainer.max_steps=1")
    nlpexp.train(f"resume={run.path}", "trainer.max_steps=2", quiet=True)
    config = yaml.safe_load((run.path / "config.yaml").read_text())
    assert (config["model"]["softmax"], get_user_settings(config)["model.softmax"]) == (
        "exact",
        "auto",
    )
    description = json.loads((run.path / "model/config.json").read_text())
    assert description["arguments"]["softmax"] == "auto"


def test_saved_config_cannot_name_code_in_cuda_defaults(train):
    path = train("trainer.max_steps=1").path
    with (path / "config.yaml").open("a") as file:
        file.write("cuda_defaults: {model._target_: mine.Model}\n")
    with pytest.raises(SettingsError, match="cuda_defaults"):
        nlpexp.train(f"resume={path}", "trainer.max_steps=2")


@pytest.mark.parametrize(
    ("model", "expected"),
    [("window_ner", 4), ("lstm_tagger", 8), ("lstm_lm", 8), ("word2vec", 64), ("ngram_lm", 64)],
)
def test_default_threads_on_64_cores(monkeypatch, model, expected):
    monkeypatch.setattr(job, "get_thread_count", lambda: 64)
    plan = plan_run(Composer(), [f"model={model}", "device=cpu"])
    for threads in (None, 12):
        with job.configure_process(plan, threads):
            assert torch.get_num_threads() == (threads or expected)
