"""Text pairs, multi-label classification, regression and class weights."""

import csv
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import assert_identical, load_checkpoint_weights, load_saved_weights
from graph_emulation import emulate_gpu
from scipy.stats import pearsonr, spearmanr
from sklearn.metrics import f1_score, root_mean_squared_error
from sklearn.preprocessing import MultiLabelBinarizer
from sklearn.utils.class_weight import compute_class_weight

import nlpexp
from nlpexp.data.classified import read_classified
from nlpexp.data.formats.tables import format_list, parse_list
from nlpexp.data.label_cells import format_label_list, parse_label_sets
from nlpexp.data.labels import LabelSettings
from nlpexp.data.sources import FileText
from nlpexp.errors import DataError, Interrupted, SettingsError
from nlpexp.experiment.composition import Composer, compose_config, parse_override, plan_run
from nlpexp.experiment.job import Job
from nlpexp.experiment.schema import check_data
from nlpexp.nn.padding import Buckets
from nlpexp.nn.utils import copy_to_device
from nlpexp.tasks.classification import metrics
from nlpexp.tasks.classification.data import Texts
from nlpexp.tasks.labelled.embedding import Words

TOPICS = {"billing": "invoice", "login": "password", "shipping": "parcel"}
PAIR = "dataset.column=[first,second]"
SETTINGS = {
    "pairs": [PAIR, "dataset.label_column=overlap"],
    "multilabel": ["dataset.column=first", "dataset.label_type=multilabel"],
    "regression": ["dataset.column=first", "dataset.label_type=regression"],
}
COLUMNS = ["first", "second", "overlap", "labels", "score"]


def generate_rows(count, seed):
    """`overlap` says whether the texts share a word, and those words differ between seeds."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        topics = [topic for topic in TOPICS if generator.random() < 0.3]
        words = ["".join(generator.choices("abcdefgh", k=5)) for _ in range(6)]
        first = [*words[: generator.randint(1, 3)], *map(TOPICS.get, topics)]
        overlap = generator.choice(["yes", "no", "no"])
        second = [*words[3 : generator.randint(4, 6)], *first[: overlap == "yes"]]
        cells = " ".join(first), " ".join(second), overlap, ";".join(topics)
        rows.append([*cells, 5000 + 100 * len(topics) + generator.random()])
    return rows


def write_rows(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([COLUMNS, *rows])


@pytest.fixture(scope="module")
def splits(tmp_path_factory):
    directory = tmp_path_factory.mktemp("label_types")
    for seed, (split, count) in enumerate({"train": 160, "valid": 40, "test": 50}.items()):
        write_rows(directory / f"{split}.csv", generate_rows(count, seed))
    return {split: directory / f"{split}.csv" for split in ("train", "valid", "test")}


@pytest.fixture(scope="module")
def overrides(splits):
    sizes = ["model.dim=8", "model.spelling_dim=8", "model.dropout=0.0", "model.word_dropout=0.0"]
    training = ["trainer.batch_size=16", "trainer.precision=fp32", "optimizer.lr=0.03"]
    data = ["dataset=files", *(f"dataset.{split}={path}" for split, path in splits.items())]
    return ["model=lstm_classifier", *data, *sizes, *training, "threads=1", "device=cpu"]


@pytest.fixture(scope="module")
def get_run(overrides, tmp_path_factory):
    runs = {}

    def get_run(name):
        if name not in runs:
            directory = f"hydra.run.dir={tmp_path_factory.mktemp(name)}"
            settings = [*SETTINGS[name], "model.hidden=8", "trainer.max_steps=50", directory]
            runs[name] = nlpexp.train(*overrides, *settings, quiet=True)
        return runs[name]

    return get_run


@pytest.fixture
def build_task(overrides):
    def build_task(*settings):
        torch.manual_seed(0)
        return Job(plan_run(Composer(), [*overrides, *settings])).task

    return build_task


def read_file(name, content, column=None, **settings):
    Path(name).write_text(content, encoding="utf-8")
    return list(read_classified(FileText([Path(name)], column=column), LabelSettings(**settings)))


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", 'text,labels\nx,"b, a"\ny,\nz,a\n', {}),
        ("a.csv", "text,label\nx,a;b;\ny, \nz,a;a\n", {}),
        ("a.csv", "text;tags\nx;a | b\ny;\nz;a\n", {}),
        ("a.csv", "text,labels\nx,\"['a', 'b']\"\ny,[]\nz,['a']\n", {}),
        ("a.csv", "text,labels\nx,['a' 'b']\ny,[]\nz,['a']\n", {}),
        ("a.csv", "text,labels\nx,\"{'a', 'b'}\"\ny,set()\nz,\"('a',)\"\n", {}),
        ("a.csv", 'text,labels\nx,"[""a"", ""b""]"\ny,[]\nz,"[""\\u0061""]"\n', {}),
        ("a.csv", "text,labels\nx,[0 1]\ny,[]\nz,0.0\n", {"labels": ["a", "b"]}),
        ("a.csv", "text,labels\nx,[1. 1.]\ny,[0. 0.]\nz,[1. 0.]\n", {"labels": ["a", "b"]}),
        ("a.csv", "text,labels\nx,__label__a __label__b\ny,\nz,__label__a\n", {}),
        ("a.csv", "text,A,B\nx,1E+00,TRUE\ny,0,\nz,1.0,no\n", {"label_column": ["a", "b"]}),
        ("a.csv", "text,a,b\nx,1,1\ny,0,0\nz,1,0\n", {"label_column": "[1, 2]"}),
        ("a.tsv", "a,b\tx\n\ty\na\tz\n", {}),
        ("a.txt", "__label__b __label__a x\ny\n__label__a z\n", {}),
        (
            "a.jsonl",
            '{"text": "x", "labels": ["a", "b"]}\n{"text": "y", "labels": null}\n'
            '{"text": "z", "labels": {"a": true, "b": false}}',
            {},
        ),
    ],
)
def test_reads_label_sets_as_people_save_them(name, content, settings):
    rows = read_file(name, content, label_type="multilabel", **settings)
    assert rows == [("x", ("a", "b")), ("y", ()), ("z", ("a",))]


def test_a_second_separator_splits_only_known_labels():
    cells = ["Arts, Crafts|Music", "Arts, Crafts", "Music, Film"]
    assert parse_label_sets(cells, "123", LabelSettings()) == [
        ("Arts, Crafts", "Music"),
        ("Arts, Crafts",),
        ("Film", "Music"),
    ]


def test_formatted_lists_are_parsed_back():
    generator = random.Random(0)
    for _ in range(200):
        items = {"é" + "".join(generator.choices("a,;|'\"[]\\", k=3)) for _ in range(3)}
        assert parse_list(format_list(names := sorted(items))) == names
        assert parse_label_sets([format_label_list(names)], "1", LabelSettings()) == [(*names,)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,score\nx,1.25\ny,-3e2\n"),
        ("a.csv", "text;label\nx;1,250\ny;\N{MINUS SIGN}300,0\n"),
        ("a.tsv", "1.25\tx\n-300\ty\n"),
        ("a.jsonl", '{"text": "x", "label": 1.25}\n{"text": "y", "label": -300}'),
    ],
)
def test_reads_numbers(name, content):
    assert read_file(name, content, label_type="regression") == [("x", 1.25), ("y", -300)]


@pytest.mark.parametrize("column", ["[b,a]", "[1, 0]", ["b", "a"], "['B', 'A']"])
def test_reads_pairs_by_names_or_indices(column):
    content = "a,b,c\nx y,z,0.5\nu,,2\n"
    rows = read_file("a.csv", content, column, label_column=2, label_type="regression")
    assert rows == [(("z", "x y"), 0.5), (("", "u"), 2)]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ("x,1,0\ny,,0", {"label_type": "regression"}, "line 3 has no label"),
        ("x,1,0\ny,nan,0", {"label_type": "regression"}, "line 3 has the label 'nan'"),
        ('x,"1,200",0', {"label_type": "regression"}, "thousands or decimals"),
        ('x,1.200,0\ny,"1,5",0', {"label_type": "regression"}, "line 2 has 1.200, whose"),
        ("x,1e999,0", {"label_type": "regression"}, "the limit is"),
        ("x,1,0\n" * 11 + "Total,11,0", {"label_type": "regression"}, "line 13 is the total"),
        ("x,a,0\ny,NA,0", {"label_type": "multilabel"}, "line 3 has no label: NA"),
        ("x,1,-1", {"label_type": "multilabel", "label_column": [1, 2]}, "'-1' under other"),
        ("x,1,0", {"label_column": [1, 2]}, "needs dataset.label_type=multilabel"),
        ("x,1,0", {"column": "[0,1,2]"}, "one column, or two different ones"),
        ("x,1,0", {"column": "[text,body]"}, "has no column body"),
    ],
)
def test_bad_labels_and_columns_are_reported(rows, settings, message):
    with pytest.raises((DataError, SettingsError), match=message):
        read_file("a.csv", f"text,label,other\n{rows}\n", **settings)


def test_space_separated_labels_are_not_read_as_one():
    Path("a.csv").write_text("text,labels\nx,a b\ny,a\nz,b\n")
    examples = Texts().read(FileText([Path("a.csv")]), LabelSettings(label_type="multilabel"), None)
    with pytest.raises(DataError, match="'a b' looks like several labels"):
        Texts().choose_labels(examples, None)


@pytest.mark.parametrize("seed", range(5))
def test_metrics_equal_scikit_learn_and_scipy(seed):
    generator = np.random.default_rng(seed)
    expected, predicted = (
        [{name for name in names if generator.random() < 0.3} for _ in range(30)]
        for names in ("abcd", "bcde")
    )
    matrices = list(
        map(MultiLabelBinarizer().fit(expected + predicted).transform, [expected, predicted])
    )
    assert metrics.compute_multilabel_metrics(metrics.count_label_matches(expected, predicted)) == {
        f"{name}_f1": pytest.approx(f1_score(*matrices, average=name))
        for name in ("macro", "micro")
    }
    x, y = generator.normal(size=(2, 40)).round(1)  # with ties
    assert metrics.compute_regression_metrics(x, y) == pytest.approx(
        {"pearson": pearsonr(x, y)[0], "spearman": spearmanr(x, y)[0]}
        | {"rmse": root_mean_squared_error(x, y)}
    )
    assert metrics.compute_regression_metrics(x, 0 * y)["pearson"] == 0


def test_frequent_labels_get_their_own_threshold():
    expected = np.arange(100)[:, None] < [40, 40, 2]
    probabilities = np.where(expected, [0.22, 0.92, 0.22], [0.17, 0.87, 0.02]).astype(np.float32)
    assert metrics.choose_thresholds(probabilities, expected) == pytest.approx([0.2, 0.9, 0.2])


def test_pair_model_matches_unseen_words(get_run, splits, cli):
    run, rows = get_run("pairs"), generate_rows(50, 2)
    model, pairs = nlpexp.load(run), [row[:2] for row in rows]
    assert model.evaluate(splits["test"]) == run.metrics["test"]
    assert run.metrics["test"]["accuracy"] > 0.9
    table = model.probabilities(pairs)
    assert model.probabilities(pairs[:1])[0] == pytest.approx(table[0], abs=1e-5)
    records = [dict(zip(COLUMNS, row, strict=True)) for row in rows]
    columns = {name: [each[name] for each in records] for name in COLUMNS}
    assert model.predict(records) == model.predict(columns) == model.predict(pairs)
    Path("pairs.txt").write_text("".join(f"{a}\t{b}\n" for a, b in pairs))
    lines = [str(label) for label in model.predict(pairs)]
    for path in (splits["test"], "pairs.txt"):
        assert cli("predict", run.path, path).out.splitlines() == lines
    assert "two columns" in cli("predict", run.path, splits["test"], "--column", "first").err
    assert "takes text pairs" in cli("evaluate", run.path, splits["test"], "--column", "0").err
    with pytest.raises(TypeError, match="list of pairs"):
        model.predict(["ab", "cd"])
    with pytest.raises(DataError, match="too many to align"):
        model.predict([("a " * 10_000, "b")])


def test_multilabel_model_keeps_its_validation_thresholds(get_run, splits, cli):
    run, rows = get_run("multilabel"), generate_rows(40, 1)
    model = nlpexp.load(run)
    assert run.metrics["test"]["macro_f1"] > 0.9
    assert [model.evaluate(splits[name]) for name in ("valid", "test")] == [
        run.metrics[name] for name in ("valid", "test")
    ]
    assert [[each.label for each in labels] for labels in model.predict(["parcel", "abcde"])] == [
        ["shipping"],
        [],
    ]
    lines = cli("predict", run.path, splits["valid"]).out.splitlines()
    is_predicted = model.probabilities([row[0] for row in rows]) >= model.thresholds
    assert [{*line.split("\t")[0].split(",")} - {""} for line in lines] == [
        {*np.array(model.labels.names)[row]} for row in is_predicted
    ]
    write_rows("wrong.csv", [["parcel", "", "", "login;shipping", 0], ["abcde", "", "", "", 0]])
    assert cli("evaluate", run.path, "wrong.csv", "--out", "errors.json").status == 0
    [error] = json.loads(Path("errors.json").read_text())
    assert (error["expected"], error["predicted"]) == ("login,shipping", "shipping")


def test_only_a_whole_validation_chooses_thresholds(build_task):
    task = build_task(*SETTINGS["multilabel"])
    task.evaluate("test"), task.evaluate("valid", 0.5)
    assert task.predictor.thresholds.tolist() == [0.5] * 3
    task.evaluate("valid")
    assert task.predictor.thresholds.max() < 0.5
    priors = task.model.output.bias.detach().sigmoid().numpy()
    assert priors == pytest.approx(task.labels.mean(0), abs=0.01)


def test_a_fold_inherits_no_thresholds(overrides):
    parent = nlpexp.train(*overrides, *SETTINGS["multilabel"], "trainer.max_steps=1", quiet=True)
    assert nlpexp.load(parent).thresholds.tolist() != [0.5] * 3
    rows = [(f"new text {'x' * i}", ["a", "b"][: i % 3]) for i in range(1, 13)]
    settings = "dataset.fold_count=2", "dataset.fold=0", "trainer.max_steps=1"
    run = nlpexp.train(f"init_from={parent.path}", *settings, train_data=rows, quiet=True)
    assert set(nlpexp.load(run).thresholds) == {0.5}


def test_a_fold_chooses_no_thresholds(build_task):
    folds = ["dataset.valid=null", "dataset.fold_count=2", "dataset.fold=0"]
    task = build_task(*SETTINGS["multilabel"], *folds)
    task.evaluate("valid")
    assert task.predictor.thresholds.tolist() == [0.5] * 3


def test_regressor_predicts_in_the_units_of_the_data(get_run, splits, cli):
    run, rows = get_run("regression"), generate_rows(50, 2)
    predicted = nlpexp.load(run).predict([row[0] for row in rows])
    rmse = root_mean_squared_error([row[-1] for row in rows], predicted)
    assert run.metrics["test"]["rmse"] == pytest.approx(rmse) and rmse < 40
    lines = cli("predict", run.path, splits["test"]).out.split()
    assert list(map(float, lines)) == pytest.approx(predicted, abs=0.01)
    assert "spearman" in cli("evaluate", run.path, splits["test"], "--out", "errors.html").out


def test_init_from_keeps_the_label_type_and_the_scale(get_run, splits):
    parent = get_run("regression")
    data = ["dataset=files", f"dataset.train={splits['valid']}", "threads=1", "trainer.max_steps=1"]
    settings = [f"init_from={parent.path}", *data, "optimizer.lr=1e-9"]
    child = nlpexp.load(nlpexp.train(*settings, quiet=True))
    assert child.predict(["parcel"]) == pytest.approx(nlpexp.load(parent).predict(["parcel"]))
    write_rows("rescaled.csv", [[*row[:-1], row[-1] / 1000] for row in generate_rows(40, 1)])
    rescaled = nlpexp.train(*settings, "dataset.train=rescaled.csv", quiet=True)
    assert rescaled.metrics["valid"]["rmse"] < 0.1
    with pytest.raises(SettingsError, match="takes single texts with regression labels"):
        nlpexp.train(*settings, "dataset.label_type=multilabel", quiet=True)


def test_multilabel_pairs_resume_to_the_same_weights(overrides, interrupt_at):
    settings = [*overrides, PAIR, "dataset.label_type=multilabel"]
    settings += ["model.hidden=4", "trainer.max_steps=8", "trainer.valid_steps=3"]
    uninterrupted = nlpexp.train(*settings, quiet=True)
    with interrupt_at(5), pytest.raises(Interrupted):
        nlpexp.train(*settings, "hydra.run.dir=cut", quiet=True)
    shutil.rmtree("cut/model", ignore_errors=True)
    resumed = nlpexp.train("resume=cut", quiet=True)
    assert_identical(load_checkpoint_weights(resumed), load_checkpoint_weights(uninterrupted))
    assert_identical(load_saved_weights(resumed), load_saved_weights(uninterrupted))
    assert (load_saved_weights(resumed)["thresholds"] != 0.5).all()


@pytest.mark.parametrize(
    "settings",
    [
        ["dataset.label_column=overlap", "model.class_weights=balanced", "model.layers=0"],
        ["dataset.label_type=multilabel", "model.class_weights={login:3}", "model.hidden=4"],
        ["dataset.label_type=regression", "model.pooling=final", "model.hidden=4"],
    ],
)
def test_padded_pairs_have_the_same_loss_and_replay_as_a_graph(build_task, monkeypatch, settings):
    emulate_gpu(monkeypatch)
    task = build_task(PAIR, *settings)
    task.model.eval()
    batch = task.batches(0)[0]
    padded, plain = (
        task.loss(copy_to_device(task.collate(batch, buckets), task.device), ()).total
        for buckets in (Buckets(), None)
    )
    torch.testing.assert_close(padded, plain)
    assert all(task.learner.step(batch, 1.0).loss.isfinite() for _ in range(3))
    assert task.learner.runner.may_replay and task.learner.runner.graphs


def test_class_weights_scale_the_loss_of_hard_and_soft_targets(build_task):
    task = build_task(*SETTINGS["pairs"], "model.class_weights=balanced", "model.layers=0")
    weights = compute_class_weight("balanced", classes=np.arange(2), y=task.labels)
    words = Words.from_rows(task.encoded, np.arange(20), task.device)
    model, labels = task.model.eval(), torch.from_numpy(task.labels[:10])
    losses = -model(words).log_softmax(1)[range(10), labels] * torch.tensor(weights)[labels]
    assert model.loss(words, labels).total.item() == pytest.approx(losses.sum().item())
    soft = torch.eye(2)[labels] * (torch.arange(10) < 7)[:, None]
    assert model.loss(words, soft).total.item() == pytest.approx(losses[:7].sum().item())


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("multilabel", "{logn:2}", "logn, which is not a training label. Did you mean"),
        ("regression", "balanced", "does not apply with dataset.label_type=regression"),
        ("pairs", "even", "should be balanced, or a mapping"),
    ],
)
def test_invalid_class_weights_are_rejected(build_task, name, weights, message):
    with pytest.raises(SettingsError, match=message):
        build_task(*SETTINGS[name], f"model.class_weights={weights}")


def test_a_model_of_single_texts_takes_every_label_type_but_no_pairs(build_task, monkeypatch):
    Path("single_text.py").write_text(
        "from torch import nn\n"
        "from nlpexp.tasks.classification.model import ClassifierModel\n"
        "class Bag(ClassifierModel):\n"
        "    def __init__(self, lexicon, labels, *, cell, hidden, layers, pooling, **shared):\n"
        "        super().__init__(lexicon, **shared)\n"
        "        self.output = nn.Linear(self.embedding.size, len(labels.names))\n"
        "    def forward(self, words):\n"
        "        return self.output(words.layout.mean(self.embed(words)))\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    for name in ("multilabel", "regression"):
        task = build_task(*SETTINGS[name], "model._target_=single_text.Bag")
        assert task.learner.step(task.batches(0)[0], 1.0).loss > 0
        assert task.monitor.metric in task.evaluate("valid")
    with pytest.raises(SettingsError, match="Bag takes single texts"):
        build_task(*SETTINGS["pairs"], "model._target_=single_text.Bag")


def test_a_sweep_keeps_a_list_of_columns_whole():
    override = parse_override("dataset.column=[a,b],c", is_sweep=True)
    assert [each.text for each in override.sweep_iterator()] == ["[a,b]", "c"]


@pytest.mark.parametrize(
    ("settings", "count", "first_label"),
    [
        ("dataset=sick", 500, "CONTRADICTION"),
        ("dataset=sick dataset.label_type=regression", 500, 3.6),
        ("dataset=goemotions", 5426, ("neutral",)),
    ],
)
def test_named_sets(real_data, settings, count, first_label):
    config = compose_config(Composer(), ["model=lstm_classifier", *settings.split()])
    dataset = check_data(config)[1]
    rows = list(read_classified(dataset.texts(Path(real_data))["valid"], dataset))
    assert (len(rows), rows[0][1]) == (count, first_label)
