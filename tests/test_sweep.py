import json
import shutil
from pathlib import Path, PureWindowsPath
from unittest import mock

import pytest
from conftest import assert_identical, load_saved_weights

import nlpexp
from nlpexp.experiment.composition import Composer, parse_override
from nlpexp.experiment.summary import format_path
from nlpexp.experiment.sweep import acquire_worker_index, stop_workers
from nlpexp.tasks.tagging.data import TaggedWords
from nlpexp.training.metrics import MetricBuffer


@pytest.fixture
def sweep(cli, small_overrides):
    def sweep(*overrides):
        result = cli(
            "train", "-m", *small_overrides, "trainer.max_steps=5", "hydra.sweep.dir=s", *overrides
        )
        records = sorted(Path("s").glob("*/metrics.json"))
        return result, {path.parent.name: json.loads(path.read_text()) for path in records}

    return sweep


def test_each_job_equals_the_single_run(sweep, train):
    result, runs = sweep("optimizer=sgd,adam", "seed=range(1,3)")
    assert result.status == 0
    assert list(runs) == [f"optimizer={name},seed={n}" for name in ("adam", "sgd") for n in (1, 2)]
    single = train("optimizer=adam", "seed=2", "trainer.max_steps=5")
    assert_identical(load_saved_weights("s/optimizer=adam,seed=2"), load_saved_weights(single))
    assert "valid perplexity" in result.out and " ± " in result.out
    again = sweep("optimizer=sgd,adam", "seed=range(1,3)", "model.dropout=0.1")[0]
    assert "already holds a run with other settings" in again.err


def test_inapplicable_overrides_are_dropped_and_equal_jobs_run_once(sweep):
    _, runs = sweep("optimizer=sgd,adam", "optimizer.momentum=0.5,0.9")
    assert list(runs) == [
        "optimizer=adam",
        "optimizer=sgd,optimizer.momentum=0.5",
        "optimizer=sgd,optimizer.momentum=0.9",
    ]


def test_unused_with_drops_overrides(sweep):
    result, runs = sweep("model.softmax=exact", "model.samples=2,3")
    assert not runs and "model.samples does not apply with model.softmax=exact" in result.err
    _, runs = sweep("model.softmax=exact,sampled", "model.samples=2,3")
    assert list(runs) == [
        "model.softmax=exact",
        "model.softmax=sampled,model.samples=2",
        "model.softmax=sampled,model.samples=3",
    ]


def test_overrides_that_a_task_lacks_are_dropped(sweep):
    _, runs = sweep("model=ngram_lm,window_lm", "optimizer=sgd", "optimizer.lr=0.1,0.2")
    names = [f"model=window_lm,optimizer.lr={rate}" for rate in (0.1, 0.2)]
    assert list(runs) == ["model=ngram_lm", *names]


@pytest.mark.parametrize("value", ["null,v.txt", "a b,null", "1,é", "null"])
def test_escaping_is_idempotent(value):
    escaped = parse_override(f"embeddings.source={value}", is_sweep=True).input_line
    assert parse_override(escaped, is_sweep=True).input_line == escaped


def test_init_from_selects_the_model_and_its_keys(labelled_run):
    overrides = [f"init_from={labelled_run('window_ner').path}", "trainer.max_steps=1"]
    runs = nlpexp.sweep(*overrides, "model.word_dropout=0.1,0.3", quiet=True)
    assert [(run.path.name, run.metrics["status"]) for run in runs] == [
        (f"model.word_dropout={chance}", "finished") for chance in (0.1, 0.3)
    ]


def test_comma_in_sweep_directory(sweep):
    sweep("hydra.sweep.dir=a,b")
    assert Path("a,b/run/metrics.json").exists()


def test_failed_job_is_reported_and_the_others_run(sweep):
    Path("données").mkdir()
    Path("données/empty.txt").touch()
    Path("données/é.txt").write_text("a b c\n" * 50)
    result, runs = sweep("dataset.train=données/empty.txt,données/é.txt")
    assert result.status == 1
    assert {name: run["status"] for name, run in runs.items()} == {
        "dataset.train=empty.txt": "failed",
        "dataset.train=é.txt": "finished",
    }
    assert "FAILED" in result.out
    assert "Traceback" not in result.out + result.err
    assert "Traceback" in Path("s/dataset.train=empty.txt/train.log").read_text("utf-8")


def test_interrupted_sweep_skips_what_has_finished_and_resumes_the_rest(sweep, interrupt_at, train):
    with interrupt_at(8):
        result, runs = sweep("seed=1,2,3")
    assert result.status == 130 and "seed=1,2,3 hydra.sweep.dir=" in result.out
    assert [run["status"] for run in runs.values()] == ["finished", "interrupted"]
    result, after = sweep("seed=1,2,3")
    assert result.status == 0 and after["seed=1"] == runs["seed=1"]
    assert [run["resumed_from"] for run in after.values()] == [None, 3, None]
    assert_identical(
        load_saved_weights("s/seed=2"), load_saved_weights(train("seed=2", "trainer.max_steps=5"))
    )
    assert sweep("seed=2")[1] == after  # it finds the job, whatever it would have called it


def test_failed_job_is_retried(sweep):
    Path("late.txt").touch()
    assert sweep("dataset.train=late.txt")[0].status == 1
    Path("late.txt").write_text("a b c\n" * 50)
    result, runs = sweep("dataset.train=late.txt")
    assert result.status == 0 and "error" not in runs["run"]
    Path("late.txt").write_text("c b a\n" * 50)
    assert "have changed since" in sweep("dataset.train=late.txt")[0].err


def test_files_with_equal_names_get_distinct_directories(sweep):
    for name in "abc":
        Path(name).mkdir()
        Path(name, "t").write_text(f"{name} b c\n" * 50)
    sweep("dataset.train=a/t,b/t")
    _, runs = sweep("dataset.train=c/t,a/t,b/t")
    assert list(runs) == ["dataset.train=b-t", "dataset.train=c-t", "dataset.train=t"]


def test_job_that_calls_exit_fails_alone(sweep):
    with mock.patch.object(MetricBuffer, "add", side_effect=SystemExit(0)):
        result, runs = sweep("seed=1,2")
    assert result.status == 1 and [run["error"] for run in runs.values()] == ["SystemExit: 0"] * 2


def test_invalid_sweep_creates_no_directory(cli):
    assert "not valid" in cli("train", "-m", "trainer.max_steps=1,0").err
    assert "nlpexp search" in cli("train", "-m", "optimizer.lr=interval(0,1)").err
    assert not Path("outputs").exists()


def test_running_jobs_get_distinct_worker_indices():
    with acquire_worker_index(Path()) as first, acquire_worker_index(Path()) as second:
        assert (first, second) == (0, 1)
    with acquire_worker_index(Path()) as again:
        assert again == 0


def test_edited_file_is_read_again():
    Path("mine/experiment").mkdir(parents=True)
    for seed in (1, 22):
        Path("mine/experiment/x.yaml").write_text(f"# @package _global_\nseed: {seed}\n")
        assert Composer("mine").compose(["experiment=x", "threads=3"]).seed == seed
    assert Composer("mine").compose(["experiment=x"]).threads is None


def test_labelled_data_is_read_once_until_it_changes(labelled_files):
    shutil.copy(labelled_files["tagging", "train"], "data")
    overrides = ["model=window_ner", "dataset=files", "dataset.train=data", "trainer.max_steps=3"]
    with mock.patch.object(TaggedWords, "read", wraps=TaggedWords().read) as read:
        _, second = nlpexp.sweep(*overrides, "seed=1,2", quiet=True)
        assert read.call_count == 1
    assert_identical(
        load_saved_weights(second), load_saved_weights(nlpexp.train(*overrides, "seed=2"))
    )
    shutil.copy(labelled_files["tagging", "test"], "data")
    (later,) = nlpexp.sweep(*overrides, quiet=True)
    assert later.metrics["data"] != second.metrics["data"]


@pytest.mark.parametrize(("platform", "signals"), [("linux", 1), ("win32", 0)])
def test_workers_are_not_signalled_where_that_would_kill_them(platform, signals):
    with (
        mock.patch("multiprocessing.active_children", return_value=[mock.Mock()]),
        mock.patch("os.kill") as kill,
        mock.patch("sys.platform", platform),
    ):
        stop_workers()
    assert kill.call_count == signals


def test_windows_path_in_a_hint_needs_no_quotes():
    assert format_path(PureWindowsPath(r"C:\outputs\sweep")) == "C:/outputs/sweep"
