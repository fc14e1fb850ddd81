"""`train_data=`, `valid_data=`, `test_data=` and `evaluate(data)` equal the same data in files."""

import hashlib
import json
import os
import shutil
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from conftest import (
    assert_identical,
    generate_sentences,
    generate_topic_text,
    get_task_name,
    load_saved_weights,
)
from labelled_data import (
    FILES,
    generate_classified_texts,
    generate_parsed_sentences,
    generate_squad,
    generate_tagged_sentences,
)

import nlpexp
from nlpexp.data.questions import read_questions
from nlpexp.data.records import ColumnSettings, RecordEncoder, open_source
from nlpexp.errors import DataError, RunError, SettingsError

pandas, datasets = pytest.importorskip("pandas"), pytest.importorskip("datasets")

SHORT_RUN = ["trainer.max_steps=3", "threads=1", "device=cpu"]
CLASSIFIER = ["model=lstm_classifier", "model.hidden=8", "model.dim=8", *SHORT_RUN]
SPLIT_SIZES = {"train": 60, "valid": 12, "test": 14}


def list_texts(count=60, seed=0):
    return [(text, label) for label, text in generate_classified_texts(count, seed)]


def list_questions(count, seed):
    paragraphs = generate_squad(count, seed)["data"][0]["paragraphs"]
    return [{"context": each["context"], **each["qas"][0]} for each in paragraphs]


def transpose_sentences(sentences):
    return [tuple(map(list, zip(*words, strict=True))) for words in sentences]


def build_frame(rows, columns=None):
    """Return a DataFrame whose index is neither sorted nor unique."""
    return pandas.DataFrame(rows, columns=columns, index=[7 - n % 5 for n in range(len(rows))])


def list_forms(task, count, seed):
    """Return the text of a file, and the same data in each form that Python may hold it."""
    if task in ("language_model", "ngrams"):
        lines = (text := generate_sentences(count, seed)).splitlines()
        frame = build_frame(lines, ["text"]).assign(id=1)
        tokens = [line.split() for line in lines]
        table = datasets.Dataset.from_dict({"tokens": tokens})
        return text, [tokens, lines, [text], frame, frame["text"], iter(lines), table]
    if task == "classification":
        frame = build_frame(rows := list_texts(count, seed), ["Text", "label"])
        table = datasets.Dataset.from_dict(frame.to_dict("list")).class_encode_column("label")
        frame = frame.astype({"label": "category"}).assign(time=pandas.Timestamp(0), raw=b"\xff")
        forms = [frame, rows, table, frame.to_dict("records"), frame.itertuples(), np.array(rows)]
        forms += [table.to_iterable_dataset(), [(text.split(), label) for text, label in rows]]
    elif task == "tagging":
        rows = transpose_sentences(sentences := list(generate_tagged_sentences(count, seed)))
        names = sorted({tag for _, tags in rows for tag in tags})
        features = {"tokens": datasets.List(datasets.Value("string"))}
        features["ner_tags"] = datasets.List(datasets.ClassLabel(names=names))
        records = [{"tokens": w, "ner_tags": list(map(names.index, tags))} for w, tags in rows]
        table = datasets.Dataset.from_list(records, datasets.Features(features))
        frame = build_frame([tuple(map(np.array, row)) for row in rows], ["tokens", "tags"])
        forms = [table, rows, sentences, frame, json.loads(json.dumps(sentences))]
    elif task == "parsing":
        rows = transpose_sentences(sentences := list(generate_parsed_sentences(count, seed)))
        forms = [sentences, rows, build_frame(rows, ["tokens", "upos", "head", "deprel"])]
    else:
        records = list_questions(count, seed)
        rows = [(r["question"], r["context"], r["answers"][0]["text"]) for r in records]
        forms = [build_frame(records), records, generate_squad(count, seed), rows]
    return FILES[task][1](count, seed), forms


def train_classifier(*overrides, **data):
    return nlpexp.train(*CLASSIFIER, *overrides, quiet=True, **data)


def list_files(directory="."):
    return sorted(path.as_posix() for path in Path(directory).rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    directory = f"hydra.run.dir={tmp_path_factory.mktemp('classifier')}"
    return nlpexp.load(train_classifier(directory, train_data=list_texts()))


@pytest.mark.parametrize(
    "model",
    ["lstm_classifier", "window_ner", "biaffine_parser", "lstm_reader", "rnn_lm", "ngram_lm"],
)
def test_data_from_python_gives_the_results_of_files(model):
    task, files, data = get_task_name(model), [], {}
    for seed, (split, count) in enumerate(SPLIT_SIZES.items()):
        text, forms = list_forms(task, count, seed)
        path = Path(f"{split}.{FILES.get(task, ['txt'])[0]}")
        path.write_text(text)
        files.append(f"dataset.{split}={path}")
        data[f"{split}_data"] = forms[seed]
    settings = [f"model={model}", *SHORT_RUN]
    expected = nlpexp.train(*settings, "dataset=files", *files, quiet=True)
    actual = nlpexp.train(*settings, quiet=True, **data)
    for key in ("valid", "test", "data"):
        assert actual.metrics[key] == expected.metrics[key]
    assert_identical(load_saved_weights(actual), load_saved_weights(expected))
    predictor = nlpexp.load(expected)
    metrics, forms = predictor.evaluate(path), list_forms(task, count, seed)[1]
    assert [predictor.evaluate(form) for form in forms] == [metrics] * len(forms)


def test_word_vectors_train_and_evaluate_on_lists(monkeypatch):
    monkeypatch.setenv("NLPEXP_CACHE", "cache")
    Path("text.txt").write_text(text := generate_topic_text(200))
    settings = ["model=word2vec", "model.dim=8", *SHORT_RUN]
    actual = nlpexp.train(*settings, train_data=map(str.split, text.splitlines()), quiet=True)
    assert not list_files("cache")
    expected = nlpexp.train(*settings, train_data="text.txt", quiet=True)
    vectors = nlpexp.load(actual)
    assert np.array_equal(vectors.table, nlpexp.load(expected).table)
    assert nlpexp.read_corpus(actual).facts == nlpexp.read_corpus("text.txt").facts
    pairs = [(f"a{n % 8}", f"{'abc'[n % 3]}{n // 8}", n / 4) for n in range(40)]
    (frame := pandas.DataFrame(pairs, columns=["x", "y", "z"])).to_csv("data.csv", index=False)
    assert vectors.evaluate(pairs) == vectors.evaluate(frame) == vectors.evaluate("data.csv") != {}
    with pytest.raises(DataError, match=r"row 1 \(position 0\): every row should hold two words"):
        vectors.evaluate([("a0", "a1", None), *pairs])
    assert vectors.predict(["a0", None]) == vectors.predict(["a0", ""])
    with pytest.raises(SettingsError, match="valid_data= does not apply to model=word2vec"):
        nlpexp.train(*settings, train_data=["a b"], valid_data=["b c"])


@pytest.mark.parametrize("label_type", ["multiclass", "multilabel", "regression"])
def test_tuples_of_pairs_give_the_results_of_a_table(label_type):
    labels = {
        "multiclass": lambda n: "ab"[n % 2],
        "multilabel": lambda n: ["a", "b", "c"][n % 3 : n % 4],
        "regression": lambda n: n / 8,
    }
    rows = [(text, f"word{n}", labels[label_type](n)) for n, (text, _) in enumerate(list_texts())]
    frame = build_frame(rows, ["a", "b", "label"])
    frame.to_csv("pairs.csv", index=False)
    setting = f"dataset.label_type={label_type}"
    expected = train_classifier(setting, "dataset.column=[a,b]", train_data=Path("pairs.csv"))
    actual = train_classifier(setting, train_data=rows)
    assert_identical(load_saved_weights(actual), load_saved_weights(expected))
    model, nested = nlpexp.load(expected), [((a, b), label) for a, b, label in rows]
    assert model.evaluate(frame) == model.evaluate(nested) == model.evaluate("pairs.csv")
    assert nlpexp.load(actual).evaluate(rows) == model.evaluate(rows) == model.evaluate(frame)


def test_folds_of_data_from_python_can_be_scored_again(cli):
    rows = [(f"{text} {n}", label) for n, (text, label) in enumerate(list_texts())]
    folds = ["dataset.fold_count=2", "dataset.fold=range(2)"]
    runs = nlpexp.sweep(*CLASSIFIER, *folds, train_data=rows, quiet=True)
    assert sum(run.metrics["data"]["splits"]["valid"]["texts"] for run in runs) == len(rows)
    runs[1].path.rename("moved")
    shutil.rmtree("outputs")
    metrics = json.loads(cli("evaluate", "moved", "--split", "valid", "--json").out)
    assert metrics.items() >= runs[1].metrics["valid"].items()


def test_token_lists_keep_their_tokens():
    sentences = [["U.S.", "prices,", f"rose{n}", "\n"] for n in range(40)]
    run = nlpexp.train("model=ngram_lm", train_data=sentences, quiet=True)
    assert {"U.S.", "prices,"} <= {*nlpexp.load(run).vocabulary.tokens}


def test_a_moved_run_resumes_and_repeats_from_its_own_directory(cli, interrupt_at):
    rows = [
        (f'{text}\nsecond\u2028line "{n}"', label) for n, (text, label) in enumerate(list_texts())
    ]
    data = {"train_data": rows, "test_data": list_texts(10, 1)}
    expected = train_classifier("trainer.max_steps=6", **data)
    with interrupt_at(3), pytest.raises(KeyboardInterrupt):
        train_classifier("trainer.max_steps=6", "hydra.run.dir=first", **data)
    assert nlpexp.Run.load("first").metrics["status"] == "interrupted"
    Path("first").rename("moved")
    assert cli("train", "resume=moved").status == 0
    assert_identical(load_saved_weights("moved"), load_saved_weights(expected))
    history = nlpexp.Run.load("moved").history
    assert history.keys() == expected.history.keys()
    assert history["valid/accuracy"] == expected.history["valid/accuracy"]

    assert cli("repeat", "moved", "hydra.run.dir=again").status == 0
    assert_identical(load_saved_weights("again"), load_saved_weights(expected))
    stored = {path.name: path.read_bytes() for path in Path("again/input_data").iterdir()}
    assert sorted(content.count(b"\n") for content in stored.values()) == [10, 60]
    assert all(hashlib.sha256(v).hexdigest().startswith(k[:16]) for k, v in stored.items())
    assert not any(b"second\xe2" in Path(name).read_bytes() for name in list_files("again/model"))

    path = next(Path("moved/input_data").iterdir())
    path.write_bytes(path.read_bytes().replace(b"pos", b"neg", 1))
    with pytest.raises(RunError, match="has changed since it was stored"):
        nlpexp.train("resume=moved", "trainer.max_steps=9")
    shutil.rmtree("moved/input_data")
    with pytest.raises(DataError, match=r"train_data=, and .*input_data.* does not exist"):
        nlpexp.train("resume=moved", "trainer.max_steps=9")


def test_sweep_recognizes_its_jobs_only_for_the_same_data(cli, interrupt_at):
    settings, rows = [*CLASSIFIER, "seed=1,2", "hydra.sweep.dir=sweep"], list_texts()
    with interrupt_at(5), pytest.raises(KeyboardInterrupt):
        nlpexp.sweep(*settings, train_data=rows, quiet=True)
    finished = nlpexp.Run.load("sweep/seed=1")
    runs = nlpexp.sweep(*settings, train_data=build_frame(rows, ["text", "label"]), quiet=True)
    assert runs[0] == finished
    assert (runs[1].metrics["status"], runs[1].metrics["resumed_from"]) == ("finished", 2)
    files = list_files("sweep")
    with pytest.raises(RunError, match="already holds a run with other settings"):
        nlpexp.sweep(*settings, train_data=[*rows[:-1], ("other text", "pos")], quiet=True)
    assert list_files("sweep") == files
    runs[1].path.rename("job")
    shutil.rmtree("sweep")
    assert cli("train", "resume=job", "trainer.max_steps=4").status == 0


def test_invalid_input_leaves_no_data_behind():
    rows = [*list_texts(), ("secret", None)]
    with pytest.raises(DataError, match=r"train_data, row 61 \(position 60\) has no label"):
        train_classifier(train_data=rows)
    with pytest.raises(SettingsError, match=r"model\.hidden=0"):
        nlpexp.sweep(*CLASSIFIER, "model.hidden=0,1", train_data=rows, quiet=True)
    assert os.listdir() == []
    (run,) = nlpexp.sweep(*CLASSIFIER, train_data=rows, quiet=True)
    assert "row 61" in run.metrics["error"]
    assert not any("input_data" in name for name in list_files())


def test_files_and_data_from_python_combine():
    build_frame(list_texts(), ["body", "y"]).to_csv("a,b.csv", index=False)
    columns, rows = ["dataset.column=body", "dataset.label_column=y"], list_texts(12, 1)
    run = train_classifier(*columns, "dataset.train=a,b.csv", valid_data=rows)
    model = nlpexp.load(run)
    assert model.evaluate(rows) == run.metrics["valid"]
    assert model.evaluate(build_frame(rows, ["body", "y"])) == run.metrics["valid"]
    swapped = [row[::-1] for row in rows]
    assert model.evaluate(swapped, column=1, label_column=0) == run.metrics["valid"]
    assert list(model.report(rows).mistakes()) == list(model.report(iter(rows)).mistakes())


@pytest.mark.parametrize(
    ("overrides", "split", "message"),
    [
        (["dataset.train=a.csv"], "train", r"train_data= and dataset\.train= are both given"),
        (["dataset=sst5"], "valid", "valid_data= does not apply with dataset=sst5"),
        (["dataset=sst5"], "train", "train_data= does not apply with dataset=sst5"),
        ([], "valid", "valid_data= needs training data"),
        (["resume=run"], "train", "train_data= does not apply with resume="),
        (["dataset.encoding=cp1252"], "train", r"dataset\.encoding applies to files"),
    ],
)
def test_conflicting_settings_are_errors(overrides, split, message):
    with pytest.raises(SettingsError, match=message):
        train_classifier(*overrides, **{f"{split}_data": list_texts()})


def test_missing_and_numpy_values_read_as_in_a_csv_file(classifier):
    rows = list_texts(20)
    texts = [None, np.nan, pandas.NA, np.str_("good it"), *(text for text, _ in rows[4:])]
    frame = pandas.DataFrame({"text": texts, "label": [label for _, label in rows]}, dtype=object)
    frame.to_csv("rows.csv", index=False)
    assert classifier.evaluate(frame) == classifier.evaluate("rows.csv")
    numbers = [np.int8(0), np.float32(1), 0.0, np.int64(1)] * 5
    run = train_classifier(train_data=zip((text for text, _ in rows), numbers, strict=True))
    assert nlpexp.load(run).labels.names == ["0", "1"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "the data holds no texts"),
        (5, "has the type int"),
        ({("a", "pos")}, "has the type set"),
        (["a text"], r"row 1 \(position 0\) is 'a text', and this model takes \(text, label\)"),
        ((["a"] * 5, ["pos"] * 5), r"zip\(inputs, labels\)"),
        ([("a", "pos"), ("b", np.nan)], r"row 2 \(position 1\) has no label"),
        ([("a", "pos"), (b"b", "pos")], r"row 2 .*bytes.* is not text"),
        ([("a", "pos"), ("\ud83d", "pos")], r"row 2 .* unpaired surrogate"),
        ([(["a b", "c"], "pos")], r"row 1 .* 'a b' has a space.* A pair of texts is a tuple"),
        ([{"text": "a", "label": "pos"}, {"text": "b"}], "row 2 .* has no column label"),
        ([namedtuple("Row", "x y")("a", "pos")], "has no column text.* from: x, y"),
        ({"text": "a", "label": "pos"}, "Put a single row in a list"),
        ({"text": ["a", "b"], "label": ["pos"]}, "differ in length: text 2, label 1"),
        (pandas.DataFrame([["a", "b"]], columns=["text"] * 2), "several columns named text"),
        (
            datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})),
            r"the data\['train'\] is a table",
        ),
    ],
)
def test_malformed_data_names_its_fault(classifier, data, message):
    with pytest.raises(DataError, match=message):
        classifier.evaluate(data)


def encode_rows(rows, content):
    lines = RecordEncoder(rows, "rows", content).encode(ColumnSettings(), by_index=False)
    return list(map(json.loads, lines.splitlines()))


def test_sentences_of_two_words_are_not_transposed():
    expected = [{"tokens": ["in", "Rome"], "tags": ["O", "B-LOC"]}]
    assert encode_rows([(["in", "Rome"], ["O", "B-LOC"])], "tagged words") == expected
    assert encode_rows([[("in", "O"), ("Rome", "B-LOC")]], "tagged words") == expected
    with pytest.raises(DataError, match=r"row 1 .*: token 2 is None.*keep_default_na"):
        encode_rows([(["in", np.nan], ["O", "O"])], "tagged words")


def test_a_table_with_a_row_for_each_token_is_refused():
    frame = pandas.DataFrame({"sentence_id": 1, "tokens": ["in", "Rome"], "tags": ["O", "B-LOC"]})
    with pytest.raises(DataError, match="Each row is one sentence"):
        encode_rows(frame, "tagged words")
    expected = [{"tokens": ["in", "Rome"], "tags": ["O", "B-LOC"]}]
    assert encode_rows(frame.groupby("sentence_id").agg(list), "tagged words") == expected


def test_an_answer_column_keeps_its_offset():
    row = {"question": "Who?", "context": "Ada met Ada", "answer": "Ada", "answer_start": 8}
    source, _ = open_source([row], "questions", "utf-8", {}, {})
    assert [each.answers for each in read_questions(source)] == [[("Ada", 8)]]


def test_class_labels_inside_spans_keep_their_names():
    span = {"start": datasets.Value("int32"), "end": datasets.Value("int32")}
    span["label"] = datasets.ClassLabel(names=["PER", "LOC"])
    features = datasets.Features({"text": datasets.Value("string"), "entities": [span]})
    spans = [{"start": 3, "end": 7, "label": 1}]
    table = datasets.Dataset.from_list([{"text": "in Rome", "entities": spans}], features)
    named = [spans[0] | {"label": "LOC"}]
    expected = [{"text": "in Rome", "entities": named}]
    assert encode_rows(table, "tagged words") == expected
    assert encode_rows([("in Rome", {"entities": named})], "tagged words") == expected
