"""`dataset.valid_fraction`, cross-validation, its comparison, and `evaluate --split`."""

import json
import math
import random
import shutil
import statistics
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import yaml
from conftest import SAVED_RUNS
from labelled_data import FILES
from scipy.sparse.csgraph import connected_components

import nlpexp
from nlpexp.analysis.ranking import compare_runs, find_runs
from nlpexp.data.sources import Files
from nlpexp.data.splits import NO_HASHES, hash_sentences
from nlpexp.data.stratification import assign_parts, find_clusters
from nlpexp.errors import DataError, SettingsError
from nlpexp.experiment.composition import Composer, plan_run
from nlpexp.tasks import get_example_kind
from nlpexp.tasks.labelled.data import create_split_reader

SMALL = ["model=lstm_classifier", "model.layers=0", "model.dim=8", "threads=1", "device=cpu"]


def assign(strata, fractions, seed=0, order=None):
    order = range(len(strata)) if order is None else order
    hashes = hash_sentences([str(index)] for index in order)
    rows = [strata[index] for index in order]
    return assign_parts(hashes, np.arange(len(rows)), rows, fractions, seed)


def format_texts(count):
    return "".join(f"{'aab'[n % 3]} w{n % 3} text{n}\n" for n in range(count))


def read_splits(task, parent_hashes=NO_HASHES, **settings):
    dataset = Files(train="train.txt", **settings)
    kind = get_example_kind(task)
    reader = create_split_reader(kind, dataset, dataset.texts(None), parent_hashes)
    return reader.read_all(reader.read_train)


@pytest.mark.parametrize("seed", range(10))
def test_folds_balance_every_class_and_their_sizes(seed):
    generator = random.Random(seed)
    count, size = generator.randint(2, 10), generator.randint(10, 200)
    labels = generator.choices("abcdefg", [50, 20, 9, 5, 3, 1, 1], k=size)
    folds = assign([[label] for label in labels], [1 / count] * count, seed)
    assert np.ptp(np.bincount(folds, minlength=count)) <= 1
    for label in set(labels):
        assert np.ptp(np.bincount(folds[np.array(labels) == label], minlength=count)) <= 1


def test_folds_balance_each_of_several_labels():
    generator, rates = random.Random(0), {"a": 0.5, "b": 0.3, "c": 0.1, "d": 0.03, "e": 0.01}
    strata = [[n for n in rates if generator.random() < rates[n]] for _ in range(1000)]
    folds = assign(strata, [0.2] * 5)
    assert np.ptp(np.bincount(folds)) <= 2
    for name in rates:
        assert np.ptp(np.bincount(folds[[name in row for row in strata]], minlength=5)) <= 2


def test_fraction_holds_for_many_small_classes():
    strata = [[str(index // 7)] for index in range(700)]
    is_held = assign(strata, [0.8, 0.2]) == 1
    assert abs(is_held.sum() - 140) <= 2
    assert set(is_held.reshape(100, 7).sum(1)) == {1, 2}


def test_folds_depend_on_the_split_seed_and_not_on_row_order():
    strata = [["abc"[index % 3]] for index in range(60)]
    order = np.random.default_rng(0).permutation(60)
    folds = assign(strata, [0.25] * 4)
    assert assign(strata, [0.25] * 4, order=order).tolist() == folds[order].tolist()
    assert assign(strata, [0.25] * 4, seed=1).tolist() != folds.tolist()


@pytest.mark.parametrize("seed", range(5))
def test_clusters_are_the_connected_components(seed):
    hashes, groups = np.random.default_rng(seed).integers(70, size=(2, 80))
    expected = connected_components((hashes[:, None] == hashes) | (groups[:, None] == groups))[1]
    clusters = find_clusters(hashes.astype(np.uint64), groups)
    assert ((clusters[:, None] == clusters) == (expected[:, None] == expected)).all()


@pytest.mark.parametrize("task", FILES)
def test_each_example_is_held_out_once_and_apart_from_its_duplicates(task):
    Path("train.txt").write_text(FILES[task][1](90))
    kind = get_example_kind(task)
    folds = [read_splits(task, fold_count=3, fold=fold) for fold in range(3)]
    hashes = [{s: kind.hash_examples(e).tolist() for s, e in f.examples.items()} for f in folds]
    held = Counter(value for fold in hashes for value in fold["valid"])
    assert held.total() == 90
    for fold in hashes:
        assert Counter(fold["train"] + fold["valid"]) == held
        assert set(fold["train"]).isdisjoint(fold["valid"])
    assert len({fold.facts["folds"]["sha256"] for fold in folds}) == 1


def test_fraction_is_stratified_by_class():
    Path("train.txt").write_text(format_texts(90))
    valid = read_splits("classification", valid_fraction=0.2).examples["valid"]
    assert Counter(valid.labels) == {"a": 12, "b": 6}


@pytest.mark.parametrize("settings", [{"valid_fraction": 0.3}, {"fold_count": 3, "fold": 1}])
def test_what_the_parent_trained_on_is_not_held_out(settings):
    Path("train.txt").write_text(format_texts(60))
    parent_hashes = np.sort(read_splits("classification").training_hashes)
    Path("train.txt").write_text(format_texts(120))
    splits = read_splits("classification", parent_hashes, **settings)
    assert splits.overlap["valid"] == {"init_from": 0, "train": 0}
    assert len(splits.examples["valid"]) > 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fold_count": 5, "fold": 0}, "too high: .* has 8 texts, in 4 groups"),
        ({"valid_fraction": 0.01}, "nothing to validate on"),
        ({"valid_fraction": 0.99}, "nothing to train on"),
    ],
)
def test_too_little_data(settings, message):
    Path("train.txt").write_text(format_texts(4) * 2)
    with pytest.raises(DataError, match=message):
        read_splits("classification", **settings)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("dataset.fold=0", "Add dataset.fold_count"),
        ("dataset.fold_count=5", r"dataset.fold=range\(5\)"),
        ("dataset.fold_count=5 dataset.fold=5", "from 0 to 4"),
        ("dataset.valid_fraction=20", "less than 1"),
        ("dataset.fold_count=5 dataset.fold=0 dataset.valid_fraction=0.2", "does not apply"),
        ("dataset=files dataset.train=a dataset.valid=b dataset.valid_fraction=0.2", "not apply"),
        ("dataset.fold_count=5 dataset.fold=0 trainer.patience=2", "scored fold"),
        ("dataset.fold_count=5 dataset.fold=0 schedule=plateau", "scored fold"),
        ("model=lstm_lm +dataset.valid_fraction=0.2", "does not apply to model=lstm_lm"),
    ],
)
def test_invalid_settings(overrides, message):
    with pytest.raises(SettingsError, match=message):
        plan_run(Composer(), ["model=lstm_classifier", *overrides.split()])


def test_fraction_replaces_the_validation_split_of_a_named_set(real_data, cli):
    settings = ["dataset=sst5", f"data_dir={real_data}", "dataset.valid_fraction=0.2"]
    result = cli("inspect", "model=lstm_classifier", *settings)
    assert "train 6,836, valid 1,708, test 2,210" in result.out  # of 8,544, where 20% is 1,708.8
    assert "own validation split is not used" in result.out


@pytest.fixture(scope="module")
def fold_runs(tmp_path_factory):
    """Three folds of noise, of 100 or 101 steps an epoch, on which the weight decay depends."""
    directory, generator = tmp_path_factory.mktemp("folds"), random.Random(0)
    lines = (f"{generator.choice('ab')} w{generator.randrange(20)} x{n}\n" for n in range(151))
    (directory / "train.txt").write_text("".join(lines))
    settings = ["dataset=files", f"dataset.train={directory / 'train.txt'}", *SMALL]
    settings += ["trainer.batch_size=1", "trainer.max_steps=40", "trainer.valid_steps=5"]
    settings += ["optimizer.weight_decay=null", "optimizer.lr=0.05", "dataset.fold_count=3"]
    return nlpexp.sweep(
        *settings, "dataset.fold=range(3)", f"hydra.sweep.dir={directory / 'runs'}", quiet=True
    )


def test_a_fold_is_scored_with_the_last_weights(fold_runs, cli):
    curves = [run.history["valid/accuracy"] for run in fold_runs]
    assert any(max(curve.values()) > curve[40] for curve in curves)
    for run, curve in zip(fold_runs, curves, strict=True):
        assert run.metrics["valid"]["accuracy"] == pytest.approx(curve[40])
        scores = json.loads(cli("evaluate", run.path, "--split", "valid", "--json").out)
        assert scores["accuracy"] == run.metrics["valid"]["accuracy"]


def test_compare_gives_folds_one_row_although_their_defaults_differ(fold_runs):
    configs = [yaml.safe_load((run.path / "config.yaml").read_text()) for run in fold_runs]
    assert len({config["optimizer"]["weight_decay"] for config in configs}) > 1
    comparison = nlpexp.compare(fold_runs[0].path.parent)
    ((row,),) = (table["rows"] for table in comparison["tables"])
    scores = [run.metrics["valid"]["accuracy"] for run in fold_runs]
    expected = {"mean": statistics.mean(scores), "std": statistics.stdev(scores)}
    assert row["valid"]["accuracy"] == pytest.approx(expected)
    assert (row["folds"], row["seeds"], comparison["notes"]) == ([0, 1, 2], [0], [])


def test_compare_pairs_folds_averages_seeds_and_names_missing_folds(fold_runs, cli):
    scores = {
        (1, 0): [0.5, 0.7, 0.9],
        (1, 1): [0.7, 0.7, 0.9],
        (2, 0): [0.5, 0.65, 0.7],
        (4, 0): [0.99, None, 0.99],
    }
    for (batch_size, seed), values in scores.items():
        for fold, (run, value) in enumerate(zip(fold_runs, values, strict=True)):
            config = yaml.safe_load((run.path / "config.yaml").read_text()) | {"seed": seed}
            config["trainer"]["batch_size"] = batch_size
            changes = {"valid": {"accuracy": value}} if value else {"status": "failed"}
            path = Path(shutil.copytree(run.path, f"runs/{batch_size}_{seed}_{fold}"))
            (path / "config.yaml").write_text(yaml.safe_dump(config))
            (path / "metrics.json").write_text(json.dumps(run.metrics | changes))
    (table,) = nlpexp.compare("runs")["tables"]
    assert [row["settings"]["trainer.batch_size"] for row in table["rows"]] == [1, 2, 4]
    means = [0.6, 0.7, 0.9]
    assert table["rows"][0]["valid"]["accuracy"]["std"] == pytest.approx(statistics.stdev(means))
    low, high = scipy.stats.ttest_rel(scores[2, 0], means).confidence_interval()
    mean, margin = (low + high) / 2, (high - low) / 2 * math.sqrt(1 + 3 / 2)
    expected = {"mean": mean, "low": mean - margin, "high": mean + margin}
    assert table["rows"][1]["difference"]["valid"] == pytest.approx(expected)
    text = cli("compare", "runs").out
    assert "2 of 3" in text and "over folds" in text
    assert "trainer.batch_size=4 has no finished run with dataset.fold=1." in text


@pytest.mark.parametrize("model", ["window_ner", "dependency_parser", "lstm_reader"])
def test_evaluate_split_gives_the_recorded_scores(model, train_labelled, cli):
    settings = ["dataset.valid=null", "dataset.valid_fraction=0.1", "trainer.max_steps=4"]
    run = train_labelled(model, *settings)
    for split in ("valid", "test"):
        scores = json.loads(cli("evaluate", run.path, "--split", split, "--json").out)
        assert {name: scores[name] for name in run.metrics[split]} == run.metrics[split]


def test_evaluate_split_of_data_from_python_in_a_moved_run(cli):
    rows = [{"text": f"w{n % 3} text{n}", "label": "aab"[n % 3]} for n in range(40)]
    settings = ["dataset.fold_count=2", "dataset.fold=1", "trainer.max_steps=2"]
    run = nlpexp.train(*SMALL, *settings, train_data=rows, quiet=True)
    shutil.move(run.path, "moved")
    scores = json.loads(cli("evaluate", "moved", "--split=valid", "--json", "--out=errors.csv").out)
    assert {name: scores[name] for name in run.metrics["valid"]} == run.metrics["valid"]
    assert sum(label["support"] for label in scores["labels"].values()) == 20


def test_evaluate_split_of_released_runs(cli):
    shutil.unpack_archive(SAVED_RUNS / "format_1.zip")
    for model in ("lstm_classifier", "lstm_lm", "ngram_lm"):
        config = yaml.safe_load((path := Path("runs", model, "config.yaml")).read_text())
        config["dataset"]["train"] = f"data/{Path(config['dataset']['train']).name}"
        path.write_text(yaml.safe_dump(config))
        expected = json.loads(path.with_name("metrics.json").read_text())["valid"]
        scores = json.loads(cli("evaluate", path.parent, "--split", "valid", "--json").out)
        assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_evaluate_split_refuses_what_it_cannot_reproduce(cli):
    rows = [f"w{n % 3} text{n},{'aab'[n % 3]}\n" for n in range(40)]
    Path("train.csv").write_text(content := "text,label\n" + "".join(rows))
    settings = ["dataset=files", "dataset.train=train.csv", "trainer.max_steps=1"]
    run = nlpexp.train(*SMALL, *settings, quiet=True).path

    def get_error(*arguments):
        result = cli("evaluate", *arguments)
        assert result.status == 1
        return result.err

    scores = json.loads(cli("evaluate", run, "--split=train", "--json", "--out=errors.csv").out)
    count = sum(label["support"] for label in scores["labels"].values())
    assert (
        count == json.loads((run / "metrics.json").read_text())["data"]["splits"]["train"]["texts"]
    )
    assert len(Path("errors.csv").read_text().splitlines()) - 1 == round(
        count * (1 - scores["accuracy"])
    )
    assert "either FILE" in get_error(run)
    assert "either FILE" in get_error(run, "train.csv", "--split=valid")
    assert "no test data" in get_error(run, "--split=test")
    assert "--column does not apply" in get_error(run, "--split=valid", "--column=text")
    assert "not in its run" in get_error(shutil.copytree(run / "model", "copy"), "--split=valid")
    for source in ("--split=valid", "train.csv"):
        assert "also the input" in get_error(run, source, "--out=train.csv", "--force")
    Path("train.csv").write_text(content.replace(",a\n", ",c\n").replace(",b\n", ",a\n"))
    assert "data has changed" in get_error(run, "--split=valid")
    Path("train.csv").unlink()
    assert "Cannot reread the valid data" in get_error(run, "--split=valid")


def test_students_of_each_folds_teacher_get_one_row(cli):
    rows = [f"{'ab'[i % 2]} text {'x' * i}\n" for i in range(1, 13)]
    Path("train.txt").write_text("".join(rows))
    Path("corpus.txt").write_text("some other text\n")
    common = ["model=lstm_classifier", "model.layers=0", "dataset=files", "dataset.train=train.txt"]
    common += ["dataset.fold_count=2", "dataset.fold=0,1", "trainer.max_steps=1", "threads=1"]
    nlpexp.sweep(*common, "hydra.sweep.dir=teachers", quiet=True)
    distill = "distill.teacher=teachers/dataset.fold=${dataset.fold}", "distill.corpus=corpus.txt"
    result = cli("train", "-m", *common, *distill, "hydra.sweep.dir=students")
    assert "no fold scores" not in result.out + result.err
    (ranking,), notes = compare_runs(find_runs(["teachers", "students"]))
    assert [len(group.samples) for group in ranking.groups] == [2, 2] and not notes
