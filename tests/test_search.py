import json
from pathlib import Path

import pytest
from conftest import assert_identical, load_saved_weights

import nlpexp
from nlpexp.experiment import search as search_module

SPACE = [
    "optimizer.lr=tag(log,interval(1e-5,0.02))",
    "model.layers=range(1,3)",
    "init=xavier,uniform",
]
PARALLEL = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]


@pytest.fixture
def search(cli, small_overrides):
    def search(*overrides, trials=2):
        common = [
            *small_overrides,
            "trainer.max_steps=20",
            "trainer.valid_steps=5",
            "hydra.sweep.dir=s",
        ]
        result = cli("search", f"--trials={trials}", *common, *overrides)
        paths = sorted(Path("s").glob("*/metrics.json"))
        return result, {path.parent: json.loads(path.read_text()) for path in paths}

    return search


def test_search_prunes_resumes_and_writes_the_best_as_an_experiment(
    search, interrupt_at, monkeypatch
):
    monkeypatch.setattr(search_module, "MIN_TRIALS_TO_PRUNE", 2)
    with interrupt_at(27):
        result, before = search(*SPACE, trials=7)
    assert result.status == 130 and len(before) == 2
    result, runs = search(*SPACE, trials=7)
    assert result.status == 0 and len(runs) == 7
    assert {runs[path]["resumed_from"] for path in before} == {None, 7}
    pruned = [run for run in runs.values() if run.get("pruned")]
    assert pruned and all(run["steps"] < 20 and "test" not in run for run in pruned)

    finished = [path for path, run in runs.items() if run["status"] == "finished"]
    best = min(finished, key=lambda path: runs[path]["valid"]["perplexity"])
    again = nlpexp.train("experiment=best", config_dir="s", quiet=True)
    assert_identical(load_saved_weights(again), load_saved_weights(best))
    assert search(*SPACE, trials=7)[1] == runs
    assert "holds a search with other settings" in search(*SPACE[:2])[0].err


def test_parallel_trials_are_pruned_and_exactly_as_many_as_asked(search, monkeypatch):
    monkeypatch.setattr(search_module, "MIN_TRIALS_TO_PRUNE", 2)
    result, runs = search(*SPACE, *PARALLEL, trials=9)
    assert result.status == 0 and len(runs) == result.out.count(" of 9: ") == 9
    pruned = [run for run in runs.values() if run.get("pruned")]
    assert pruned and all(run["steps"] < 20 for run in pruned)
    finished = [path for path, run in runs.items() if run["status"] == "finished"]
    assert len(finished) + len(pruned) == 9
    best = min(finished, key=lambda path: runs[path]["valid"]["perplexity"])
    again = nlpexp.train("experiment=best", config_dir="s", quiet=True)
    assert_identical(load_saved_weights(again), load_saved_weights(best))


def test_parallel_trials_do_not_repeat_one_that_is_running(search):
    result, runs = search("model.layers=range(1,2)", *PARALLEL, trials=4)
    assert result.status == 0 and "After 1 trials" in result.out
    assert result.out.count(" of 4: ") == 1
    assert [run["status"] for run in runs.values()] == ["finished"]


def test_best_builds_on_an_experiment_and_a_model(cli, labelled_files):
    data = ["dataset=files", f"dataset.train={labelled_files['classification', 'train']}"]
    overrides = ["experiment=bag_of_vectors", "optimizer=sgd", "optimizer.lr=1e-9,0.5", *data]
    overrides += ["trainer.max_steps=9", "threads=1", "hydra.sweep.dir=s"]
    assert "After 2 trials" in cli("search", "--trials=4", *overrides).out
    (best,) = nlpexp.compare("s")["tables"][0]["rows"][0]["runs"]
    again = nlpexp.train("experiment=best", config_dir="s", quiet=True)
    assert_identical(load_saved_weights(again), load_saved_weights(best))


def test_values_stay_in_their_range(search):
    result, runs = search("optimizer.beta2=interval(0.9995,0.9999)")
    assert result.status == 0 and len(runs) == 2
    assert all(0.9995 <= float(path.name.partition("=")[2]) <= 0.9999 for path in runs)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "needs ranges"),
        (["seed=1,2"], "one seed"),
        (["model.layers=1,2", "hydra/launcher=submitit_local"], "use hydra/launcher=joblib"),
        (["model.dropout=interval(0,2)"], "model.dropout=2.0 is not valid"),
        (["model.dropot=0.1,0.2"], "Did you mean model.dropout"),
        (["optimizer.lr=tag(log,interval(0,1))"], "Cannot search"),
        (["dataset.max_vocab=int(interval(4,9))"], "does not compare"),
    ],
)
def test_invalid_search(search, overrides, message):
    assert message in search(*overrides, trials=4)[0].err
