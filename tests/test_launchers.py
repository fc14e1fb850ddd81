"""Sweeps in other processes, with a user's own model, data set and experiment."""

import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from conftest import assert_identical, load_checkpoint_weights, start_train_py

import nlpexp
from nlpexp.cli.main import main
from nlpexp.experiment.composition import Composer
from nlpexp.experiment.sweep import Worker

USER_FILES = {
    "own.py": """
import os
import time
from pathlib import Path

from nlpexp.data.sources import Dataset, FileText
from nlpexp.models.window_lm import WindowLM


class Beside(Dataset):
    def texts(self, data_dir):
        return {"train": FileText([Path(__file__).with_name("text.txt")])}


class Slow(WindowLM):
    def set_training_progress(self, epochs):
        if Path("slow").exists():
            Path(f"{os.getpid()}.pid").touch()
            while len(list(Path().glob("*.pid"))) < (1 if Path("alone").exists() else 2):
                time.sleep(0.05)
            time.sleep(0.2)


class SlowToBuild(WindowLM):
    def to(self, device):
        Path(f"{os.getpid()}.pid").touch()
        while Path("slow").exists():
            time.sleep(0.05)
        return super().to(device)


class Recording(WindowLM):
    max_threads = 2

    def set_training_progress(self, epochs):
        Path("visible_gpus").write_text(os.environ.get("CUDA_VISIBLE_DEVICES", "unset"))
""",
    "dataset/beside.yaml": "defaults: [shared/text, _self_]\n_target_: own.Beside\n",
    "model/slow.yaml": "# @package _global_\ndefaults: [window_lm, _self_]\n"
    "model: {_target_: own.Slow, dim: 8}\n",
    "experiment/mine.yaml": "# @package _global_\n"
    "defaults: [override /model: slow, override /dataset: beside]\n"
    "trainer: {max_steps: 60, batch_size: 4}\ndevice: cpu\n",
}
SWEEP = ["-m", "--config-dir", "own", "experiment=mine", "hydra.sweep.dir=s"]
SEARCH = ["search", "--trials=3", *SWEEP[1:], "optimizer.lr=interval(0.001,0.01)"]
PARALLEL = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends signals")


@pytest.fixture(autouse=True)
def config_directory(use_temporary_directory, corpus, monkeypatch):
    for name, content in (USER_FILES | {"text.txt": (corpus / "train.txt").read_text()}).items():
        Path("own", name).parent.mkdir(parents=True, exist_ok=True)
        Path("own", name).write_text(content)
    Path("slow").touch()
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("own", None)


def wait_for_workers(count, is_running):
    while len(paths := list(Path().glob("*.pid"))) < count:
        assert is_running(), "the command ended before its workers trained"
        time.sleep(0.05)
    return [int(path.stem) for path in paths]


@pytest.fixture
def run_with_signals(capfd, monkeypatch):
    """Run a command, and call `send_signals(wait)` on a thread. Return its status and output."""
    monkeypatch.setenv("OMP_NUM_THREADS", "2")

    def run_with_signals(arguments, send_signals):
        statuses = []
        with ThreadPoolExecutor(1) as pool:
            sender = pool.submit(send_signals, lambda n: wait_for_workers(n, lambda: not statuses))
            try:
                statuses.append(main(arguments))
            finally:
                statuses.append(None)
        output = "".join(capfd.readouterr())
        assert sender.exception() is None and "Traceback" not in output, output
        return statuses[0], output

    return run_with_signals


def read_metrics(name):
    return json.loads(Path("s", name, "metrics.json").read_text())


def assert_equals_single_run(name):
    single = nlpexp.train("experiment=mine", name, "threads=1", config_dir="own", quiet=True)
    assert_identical(load_checkpoint_weights(Path("s", name)), load_checkpoint_weights(single))


def test_parallel_jobs_share_the_cores_and_stop_with_checkpoints(cli):
    overrides = [*SWEEP, "seed=1,2,3", *PARALLEL]
    sweep = start_train_py(*overrides, env=os.environ | {"OMP_NUM_THREADS": "2"})
    wait_for_workers(2, lambda: sweep.poll() is None)
    sweep.terminate()
    out, _ = sweep.communicate()
    assert sweep.returncode == 128 + signal.SIGTERM and "hydra.sweep.dir=" in out, out
    assert "Traceback" not in out and not Path("s/seed=3/metrics.json").exists()
    for name in ("seed=1", "seed=2"):
        assert (read_metrics(name)["status"], read_metrics(name)["threads"]) == ("interrupted", 1)

    Path("slow").unlink()
    assert cli("train", *SWEEP, "seed=1,2,3").status == 0
    assert read_metrics("seed=2")["resumed_from"]
    assert_equals_single_run("seed=2")
    assert nlpexp.load("s/seed=2", trust_code=True).next_words("the", k=1)


def read_trials():
    return {p.parent.name: read_metrics(p.parent.name) for p in Path().glob("s/*/metrics.json")}


@pytest.mark.parametrize("event", ["Ctrl-C", "SIGTERM", "worker stopped", "worker killed"])
def test_parallel_search_stops_and_resumes(run_with_signals, monkeypatch, event):
    def send_signals(wait):
        workers = wait(2)
        processes, number = {
            "Ctrl-C": ([os.getpid(), *workers], signal.SIGINT),  # a terminal signals them all
            "SIGTERM": ([os.getpid()], signal.SIGTERM),
            "worker stopped": (workers[:1], signal.SIGTERM),
            "worker killed": (workers[:1], signal.SIGKILL),
        }[event]
        for process in processes:
            os.kill(process, number)

    status, output = run_with_signals([*SEARCH, *PARALLEL], send_signals)
    assert status == {"Ctrl-C": 130, "worker killed": 1}.get(event, 143), output
    assert ("was killed" if event == "worker killed" else "hydra.sweep.dir=") in output
    stopped = read_trials()
    assert [trial["threads"] for trial in stopped.values()] == [1, 1]

    Path("slow").unlink()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert main(SEARCH) == 0
    trials = read_trials()
    assert [trial["status"] for trial in trials.values()] == ["finished"] * 3
    for name, trial in stopped.items():
        assert trials[name]["resumed_from"] == (trial["steps"] or None)
        assert (trial["steps"] > 0) == (event != "worker killed")
    assert_equals_single_run(name)


def test_signal_while_workers_build_their_jobs_is_not_lost(run_with_signals):
    def send_signals(wait):
        for process in [*wait(2), os.getpid()]:
            os.kill(process, signal.SIGTERM)
        Path("slow").unlink()

    arguments = [*SEARCH, *PARALLEL, "model._target_=own.SlowToBuild"]
    assert run_with_signals(arguments, send_signals)[0] == 143
    results = [(trial["status"], trial["steps"]) for trial in read_trials().values()]
    assert results == [("interrupted", 1)] * 2


@pytest.mark.parametrize(
    ("visible_gpus", "gpus_per_node", "expected"), [(None, None, None), ("5,7", 0, "")]
)
def test_worker_restores_visible_gpus(monkeypatch, visible_gpus, gpus_per_node, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_gpus or "")
    if visible_gpus is None:
        del os.environ["CUDA_VISIBLE_DEVICES"]
    worker = Worker(composer := Composer())
    hydra = composer.compose(["hydra/launcher=submitit_local"]).hydra
    hydra.launcher.gpus_per_node = gpus_per_node
    with worker.configure(hydra, 1):
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # as submitit does
        worker._restore_visible_gpus()
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == expected


def test_local_job_sees_the_gpus_and_keeps_to_the_models_thread_limit(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    launcher = ["hydra/launcher=submitit_local", "hydra.launcher.gpus_per_node=1"]
    launcher += ["hydra.launcher.cpus_per_task=32"]
    overrides = ["model._target_=own.Recording", "trainer.max_steps=1"]
    assert cli("train", *SWEEP, *launcher, *overrides).status == 0
    assert Path("visible_gpus").read_text() == "5,7"
    assert read_metrics("run")["threads"] == 2


def test_preempted_job_is_requeued_and_resumes(run_with_signals):
    def send_signals(wait):
        (job,) = wait(1)
        os.kill(job, signal.SIGTERM)  # as Slurm does
        os.kill(job, signal.SIGUSR2)
        wait(2)
        Path("slow").unlink()

    Path("alone").touch()
    arguments = ["train", *SWEEP, "seed=1", "threads=1", "hydra/launcher=submitit_local"]
    status, output = run_with_signals(arguments, send_signals)
    assert status == 0 and "valid perplexity" in output, output
    assert read_metrics("run")["resumed_from"]
    Path("s/run").rename("s/seed=1")
    assert_equals_single_run("seed=1")
