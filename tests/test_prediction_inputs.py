"""Predictions line up with their inputs, whatever holds them and whichever process asks."""

import csv
import json
import os
import pickle
import subprocess
import sys
import textwrap
from collections import Counter
from pathlib import Path

import pytest
from conftest import ROOT

import nlpexp
from nlpexp.data.tokenizers import unwrap_lines
from nlpexp.errors import DataError
from nlpexp.tasks.labelled.report import check_label_sets

TEXTS = ["we saw cats with tails", "Ada left Paris", ""]
PARAGRAPHS = [
    "We saw cats with long tails in the well-known garden behind the house. They saw Ada and Bob "
    "near the river on a cold morning. Did the dogs see the birds that sat on the fence?",
    "The farmer who owns the field walked home before the rain began. Nobody followed him there.",
]


@pytest.fixture(scope="module")
def runs(train_labelled, trained_run):
    steps = "trainer.max_steps=2"
    models = ["lstm_classifier", "window_ner", "lstm_reader"]
    return {model: train_labelled(model, steps).path for model in models} | {
        "biaffine_parser": train_labelled("biaffine_parser", steps, "model.use_tags=false").path,
        "lstm_lm": trained_run.path,
    }


def train_classifier(rows, *overrides):
    with Path("train.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    data = ["dataset=files", "dataset.train=train.csv", "trainer.max_steps=2", *overrides]
    return nlpexp.train("model=lstm_classifier", *data, quiet=True).path


@pytest.mark.parametrize("name", ["lstm_classifier", "window_ner", "biaffine_parser", "lstm_lm"])
def test_predict_reads_the_rows_of_a_table(runs, name):
    pandas, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")
    model, columns = nlpexp.load(runs[name]), {"id": [7, 8, 9], "Text": [*TEXTS[:2], None]}
    frame, expected = pandas.DataFrame(columns), model.predict(TEXTS)
    tables = [columns, frame, frame.to_dict("records"), datasets.Dataset.from_dict(columns)]
    assert [model.predict(table) for table in tables] == [expected] * 4
    with pytest.raises(DataError, match=r"Its columns are: id, body\."):
        model.predict(frame.rename(columns={"Text": "body"}))
    with pytest.raises(TypeError, match="list of inputs"):
        model.predict({"text": "one text"})


def test_predict_reads_the_training_column_of_a_table():
    rows = [["title", f"word{n % 2} text{n}", n % 2] for n in range(40)]
    model = nlpexp.load(train_classifier([["text", "body", "label"], *rows], "dataset.column=body"))
    assert model.predict({"text": ["title"] * 3, "body": TEXTS}) == model.predict(TEXTS)
    with pytest.raises(DataError, match="column named 'body'"):
        model.predict({"text": TEXTS})


def test_reader_reads_the_rows_of_a_table(runs):
    reader, questions = nlpexp.load(runs["lstm_reader"]), ["Who left?", "Who saw?"]
    expected = reader.predict(zip(questions, TEXTS[:2], strict=True))
    assert reader.predict({"context": TEXTS[:2], "question": questions}) == expected


def test_parser_never_builds_one_tree_over_several_sentences(runs, cli):
    parser = nlpexp.load(runs["biaffine_parser"])
    for method, argument in (parser.predict, PARAGRAPHS[:1]), (parser.heads, PARAGRAPHS[0]):
        with pytest.raises(DataError, match=r"has 3\. .*parser\.split\(text\)"):
            method(argument)
    assert [len(tree) for tree in parser.predict(parser.split(PARAGRAPHS[1]))] == [13, 5]
    assert cli("parse", runs["biaffine_parser"], PARAGRAPHS[0]).out.count("probability") == 3


def test_eisner_refuses_a_sentence_above_its_limit(runs):
    parser, sentence = nlpexp.load(runs["biaffine_parser"]), ["cats"] * 1001
    with pytest.raises(DataError, match=r"1,001 words.*at most 1,000 words.*--decoder mst"):
        parser.using(decoder="eisner").predict([sentence])
    assert len(parser.predict([sentence])[0]) == 1001


@pytest.mark.parametrize("name", ["window_ner", "biaffine_parser"])
def test_wrapped_and_unwrapped_prose_give_the_same_output(runs, name, cli):
    Path("unwrapped.txt").write_text("\n\n".join(PARAGRAPHS))
    Path("wrapped.txt").write_text("\n\n".join(textwrap.fill(text, 42) for text in PARAGRAPHS))
    expected = cli("predict", runs[name], "unwrapped.txt", "--raw").out
    assert cli("predict", runs[name], "wrapped.txt", "--raw").out == expected != ""
    by_line = cli("predict", runs[name], "wrapped.txt", "--raw", "--keep-lines").out
    assert by_line.count("text") > expected.count("text")


@pytest.mark.parametrize("width", [20, 42, 72, 100])
def test_unwrapping_restores_paragraphs_across_groups(width):
    expected = [PARAGRAPHS[0], "", PARAGRAPHS[1], ""] * 60
    lines = [line for text in expected for line in textwrap.wrap(text, width) or [""]]
    groups = [lines[start : start + 151] for start in range(0, len(lines), 151)]
    assert [text for group in unwrap_lines(groups) for text in group] == expected


def test_unwrapping_adds_no_space_to_chinese():
    text = "今天天气很好，我们去公园散步。明天下雨，他们在家看书，晚上再去看电影。"
    assert [*unwrap_lines([textwrap.wrap(text, 10)])] == [[text]]


@pytest.mark.parametrize(
    "lines",
    [
        ["Ada left Paris on Monday.", "Bob reached Rome on Friday.", "Eve stayed at home again."],
        ["Ada leaves Paris", "Bob reaches Rome", "Eve stays home."],
        ["we saw cats with tails", "we saw dogs with ears", "we saw owls with eyes"],
        ["lol", "just saw ada in paris and it was great. wow", "so tired", "who is bob", "ok."],
    ],
    ids=["sentences", "headlines", "unpunctuated", "messages"],
)
def test_separate_texts_keep_their_lines(lines):
    assert [text for group in unwrap_lines([lines]) for text in group] == lines


def test_evaluate_refuses_another_label_set(cli):
    run = train_classifier(
        [["text", "label"], *([f"text {n} {n * 'a'}", n % 2] for n in range(40))]
    )
    Path("test.csv").write_text("text,label\ngood,pos\nbad,neg\n")
    status, _, error = cli("evaluate", run, "test.csv")
    assert status == 1 and "the labels neg, pos, and the model has 0, 1." in error


def test_tagger_refuses_another_label_set(runs):
    Path("test.conll").write_text("Ada B-person\nleft O\nParis B-location\n\n")
    with pytest.raises(DataError, match="the labels location, person, and the model has"):
        nlpexp.load(runs["window_ner"]).evaluate("test.conll")


def test_shifted_labels_are_refused_and_a_rare_unseen_label_is_not():
    with pytest.raises(DataError, match="labels 1, 2, 3, 4, 5, and the model has 0, 1, 2, 3, 4"):
        check_label_sets(Counter("12345" * 9), "01234", "test.csv")
    check_label_sets(Counter(a=50, b=50, c=5), "ab", "test.csv")
    check_label_sets(Counter(a=50, c=1), "ab", "test.csv")


def test_error_file_format_follows_its_extension(cli):
    run = train_classifier(
        [["text", "label"], *([f"text {n} {n * 'a'}", n % 2] for n in range(40))]
    )
    Path("test.csv").write_text('text,label\n"=sum , é",0\n"=sum , é",1\n', "utf-8")
    label, probability = nlpexp.load(run).predict(["=sum , é"])[0]
    contents = {}
    for extension in ("csv", "tsv", "json", "jsonl", "html"):
        assert cli("evaluate", run, "test.csv", "--out", f"errors.{extension}").status == 0
        contents[extension] = Path(f"errors.{extension}").read_text("utf-8")
    labels = {"expected": str(1 - int(label)), "predicted": label}
    row = {"text": "= sum , é", **labels, "probability": f"{probability:.4f}"}
    assert json.loads(contents["json"]) == [json.loads(contents["jsonl"])] == [row]
    for extension, delimiter in ("csv", ","), ("tsv", "\t"):
        assert contents[extension].startswith("\ufeff")
        rows = csv.DictReader(contents[extension][1:].splitlines(), delimiter=delimiter)
        assert list(rows) == [row | {"text": "'= sum , é"}]
    assert contents["html"].startswith("<!doctype html>")
    assert "End it in .html or" in cli("evaluate", run, "test.csv", "--out", "errors.pdf").err
    assert not Path("errors.pdf").exists()


def test_model_pickles_after_a_prediction(runs, vector_run):
    ngrams = nlpexp.train("model=ngram_lm", quiet=True)
    for name, path in (runs | {"vectors": vector_run, "ngrams": ngrams}).items():
        model = nlpexp.load(path)
        inputs = [("Who left?", TEXTS[1])] if name == "lstm_reader" else [*TEXTS, "a1"]
        expected = model.predict(inputs)
        assert pickle.loads(pickle.dumps(model)).predict(inputs) == expected


FORKED_POOL = """\
import multiprocessing, sys
import nlpexp, torch

model = nlpexp.load(sys.argv[1], device="cpu")
texts = ["we saw cats with tails " * 20] * 200
expected = [label for label, _ in model.predict(texts)]
torch.ones(1 << 20).exp()  # starts the thread pool, however small the model
with multiprocessing.get_context("fork").Pool(2) as pool:
    results = pool.map_async(model.predict, [texts, texts]).get(timeout=60)
assert [[label for label, _ in result] for result in results] == [expected] * 2
assert torch.get_num_threads() == 2
"""


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() == 1, reason="needs fork and 2 cores")
def test_predict_works_in_a_forked_pool(runs):
    environment = os.environ | {"OMP_NUM_THREADS": "2", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", FORKED_POOL, runs["lstm_classifier"]]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["lstm_classifier", "window_ner", "biaffine_parser", "lstm_lm"])
def test_predict_reads_a_missing_value_as_an_empty_text(runs, name):
    pandas, model = pytest.importorskip("pandas"), nlpexp.load(runs[name])
    for missing in (None, float("nan"), pandas.NA):
        texts = [*TEXTS[:2], missing]
        assert model.predict(texts) == model.predict(pandas.Series(texts)) == model.predict(TEXTS)
    for value in (5, b"text"):
        with pytest.raises(DataError, match=r"row 2 \(position 1\) holds .* not text"):
            model.predict(["a", value])
    with pytest.raises((DataError, TypeError), match=r"row 2 \(position 1\)|single texts"):
        model.predict(["a", ["a", None]])


def test_reader_checks_each_pair(runs):
    reader = nlpexp.load(runs["lstm_reader"])
    assert reader.predict([("Who?", None)]) == reader.predict([("Who?", "")])
    for pair in (None, ("Who?",), ("Who?", 5), {"question": "Who?"}):
        with pytest.raises(DataError, match=r"row 2 \(position 1\)"):
            reader.predict([("Who?", "Ada"), pair])
