"""`nlpexp predict --out`, and the manual's page that leads to it."""

import codecs
import csv
import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from conftest import ROOT

import nlpexp
from nlpexp.cli import predictions

ROWS = [
    ["id", "text", "note", "note"],
    ["007", 'not "good", it\nsaid', "-5.5", "Zoë"],
    ["", "", "", ""],
    ["3", "", "a", "b"],
    ["4", "=1+1", "@SUM(A1)", "-2+3"],
]


def write_csv(name, rows):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def read_csv(name, **dialect):
    with open(name, newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file, **dialect))


def read_records(name):
    return list(map(json.loads, Path(name).read_text("utf-8").splitlines()))


@pytest.fixture(scope="module")
def classifier(train_labelled):
    return train_labelled("lstm_classifier", "trainer.max_steps=10").path


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_rows_keep_their_cells_and_stay_text(name, delimiter, classifier, cli, monkeypatch):
    monkeypatch.setattr(predictions, "ROWS_PER_BATCH", 3)
    write_csv("in.csv", ROWS)
    assert cli("predict", classifier, "in.csv", "--out", name).status == 0
    header, *rows = read_csv(name, delimiter=delimiter)
    assert header == [*ROWS[0], "prediction", "probability"]
    assert [row[:4] for row in rows] == [*ROWS[1:4], ["4", "'=1+1", "'@SUM(A1)", "'-2+3"]]
    expected = nlpexp.load(classifier).predict([row[1] for row in ROWS[1:]])
    assert [row[4] for row in rows] == [label for label, _ in expected]
    assert [float(row[5]) for row in rows] == pytest.approx([p for _, p in expected], abs=1e-4)
    assert Path(name).read_bytes().startswith(codecs.BOM_UTF8)


def test_records_keep_their_types_and_their_own_prediction(classifier, cli):
    records = [{"text": "=é", "id": -1}, {"text": None, "tags": ["a"], "prediction": "old"}]
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert "prediction_2" in cli("predict", classifier, "in.jsonl", "--out", "out.jsonl").out
    for record, written in zip(records, read_records("out.jsonl"), strict=True):
        assert list(written) == [*record, "prediction_2", "probability"]
        assert {key: written[key] for key in record} == record
    cli("predict", classifier, "in.jsonl", "--out", "out.csv")
    assert [row[:4] for row in read_csv("out.csv")] == [
        ["text", "id", "tags", "prediction"],
        ["'=é", "-1", "", ""],
        ["", "", '["a"]', "old"],
    ]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("in.txt", "good, it\n\nbad\n", [["text"], ["good, it"], [""], ["bad"]]),
        ("in.csv", "id;text\n", [["id", "text"]]),
    ],
)
def test_lines_and_a_table_without_rows(name, content, expected, classifier, cli):
    Path(name).write_text(content)
    assert cli("predict", classifier, name, "--out", "out.csv").status == 0
    assert [row[:-2] for row in read_csv("out.csv")] == expected
    assert not Path("out.csv").read_bytes().startswith(codecs.BOM_UTF8)


def test_no_file_is_lost(classifier, cli, monkeypatch):
    monkeypatch.setattr(predictions, "ROWS_PER_BATCH", 1)
    files = {"in.csv": "id,text\n1,good\n2,bad,extra\n", "out.csv": "earlier"}
    for name, content in files.items():
        Path(name).write_text(content)
    for arguments, message in [
        (["./in.csv", "--force"], "also the input"),
        (["out.csv"], "--force"),
        (["out.csv", "--force"], "line 3 has 3 cells"),
        (["out.xlsx"], ".csv or .tsv or .jsonl"),
    ]:
        result = cli("predict", classifier, "in.csv", "--out", *arguments)
        assert result.status == 1 and message in result.err
        assert {path.name: path.read_text() for path in Path().iterdir()} == files


def test_pairs_and_several_labels(cli):
    rows = [[f"a{n}", f"b{n % 2}", ["x", "x,y"][n % 2]] for n in range(20)]
    write_csv("in.csv", [["first", "second", "label"], *rows])
    settings = ["dataset=files", "dataset.train=in.csv", "dataset.column=[first,second]"]
    settings += ["dataset.label_type=multilabel", "dataset.fold_count=2", "dataset.fold=0"]
    run = nlpexp.train("model=lstm_classifier", *settings, "trainer.max_steps=3", "threads=1")
    cli("predict", run.path, "in.csv", "--out", "out.csv")
    expected = nlpexp.load(run).predict_columns([tuple(row[:2]) for row in rows])["prediction"]
    assert any(expected)
    assert [row[:4] for row in read_csv("out.csv")[1:]] == [
        [*row, ",".join(labels)] for row, labels in zip(rows, expected, strict=True)
    ]
    scores = json.loads(cli("evaluate", run.path, "--split=valid", "--json").out)
    assert scores["macro_f1"] == run.metrics["valid"]["macro_f1"]


def test_tagger_columns(labelled_run, cli):
    run = labelled_run("window_ner").path
    write_csv("in.csv", [["id", "text"], ["1", "we saw mr Kalora today."], ["2", ""]])
    cli("predict", run, "in.csv", "--out", "out.csv")
    header, first, second = read_csv("out.csv")
    assert header == ["id", "text", "prediction", "entities"]
    assert first[2] == "we saw mr [Kalora PER] today." and second == ["2", "", "", "[]"]
    assert [(each["start"], each["end"]) for each in json.loads(first[3])] == [(10, 16)]
    Path("words.conll").write_text("we\nsaw\n")
    assert "add --raw" in cli("predict", run, "words.conll", "--out", "other.csv").err


def test_parser_columns(train_labelled, cli):
    run = train_labelled("dependency_parser", "model.use_tags=false", "trainer.max_steps=60").path
    Path("in.txt").write_text("we saw cats. It met cats.\n\nwe met cats\n")
    cli("predict", run, "in.txt", "--raw", "--out", "out.jsonl")
    records = read_records("out.jsonl")
    assert [len(record["trees"]) for record in records] == [2, 0, 1]
    assert records[2]["prediction"] == "nsubj(met-2, we-1) root(ROOT-0, met-2) obj(met-2, cats-3)"


def test_reader_columns(train_labelled, labelled_files, cli):
    run = train_labelled("lstm_reader", "trainer.max_steps=2").path
    write_csv("in.csv", [["question", "context"], ["Where?", "Ada lives in Rome."], ["", ""]])
    for file, count in [("in.csv", 2), (labelled_files["reading", "valid"], 30)]:
        cli("predict", run, file, "--out", "out.jsonl", "--force")
        records = read_records("out.jsonl")
        assert len(records) == count
        for record in records:
            assert record["context"][record["start"] : record["end"]] == record["prediction"]
            assert 0 < record["probability"] <= 1


def test_own_task(cli, monkeypatch):
    page = (ROOT / "docs/tasks.md").read_text()
    for name, content in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL | re.M):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    settings = ["dataset.train=pairs.csv", "dataset.fold_count=2", "dataset.fold=1", "threads=1"]
    try:
        run = nlpexp.train("model=siamese", *settings, "trainer.max_steps=2", config_dir="mine")
    finally:
        sys.modules.pop("similarity", None)
    assert run.metrics["data"]["splits"]["valid"]["examples"] == 4
    result = cli("evaluate", run.path, "--split=valid", "--json", "--trust-code")
    assert json.loads(result.out.splitlines()[-1]) == run.metrics["valid"]
    cli("predict", run.path, "valid.csv", "--out", "out.csv", "--trust-code")
    header, *rows = read_csv("out.csv")
    assert header == ["first", "second", "score", "prediction"]
    expected = nlpexp.load(run, trust_code=True).predict([tuple(row[:2]) for row in rows])
    assert len(rows) == 3 and [float(row[3]) for row in rows] == expected


def test_the_tickets_page(cli):
    page = (ROOT / "docs/tickets.md").read_text("utf-8")
    for name, content in re.findall(r"^`(\S+\.csv)` has.*\n\n```csv\n([^`]*)```", page, re.M):
        Path(name).write_text(content, "utf-8")
    outputs = {}
    for line in "".join(re.findall(r"```sh\n([^`]*)```", page)).replace("\\\n", "").splitlines():
        _, *arguments = shlex.split(line.replace("python train.py", "nlpexp train"))
        limits = ["trainer.max_steps=3", "threads=1"] * (arguments[0] == "train")
        result = outputs[arguments[0]] = cli(*arguments, *limits)
        assert result.status == 0, f"{line}\n{result.out}{result.err}"
    assert re.search(r"5 of 5 +\d\.\d+ ± \d\.\d+", outputs["compare"].out)
    assert read_csv("errors.csv")[0] == ["text", "expected", "predicted", "probability"]
    header, *rows = read_csv("predictions.csv")
    assert header == ["id", "customer", "message", "prediction", "probability"]
    assert [row[:3] for row in rows] == read_csv("new_tickets.csv")[1:]
    assert {row[3] for row in rows} <= {"billing", "technical", "shipping"}


def test_json_lines_output_has_null_for_non_finite_input(cli, labelled_run):
    Path("input.jsonl").write_text('{"text": "not good it", "a": NaN, "b": [Infinity]}\n')
    result = cli(
        "predict", labelled_run("lstm_classifier").path, "input.jsonl", "--out", "out.jsonl"
    )
    assert result.status == 0
    assert '"a": null, "b": [null]' in Path("out.jsonl").read_text()
