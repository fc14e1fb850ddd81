import json
from pathlib import Path

import pytest
from sklearn.metrics import accuracy_score, f1_score

import nlpexp
from nlpexp.data.classified import read_classified
from nlpexp.data.labels import LabelSettings
from nlpexp.data.sources import FileText
from nlpexp.errors import DataError

PAIRS = [('fine, "really"', "1"), ("très mal", "0")]


def read_pairs(name, content, column=None, **settings):
    Path(name).write_text(content, encoding="utf-8")
    return list(read_classified(FileText([Path(name)], column=column), LabelSettings(**settings)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", '1 fine, "really"\n\n0  très mal'),
        ("a.txt", 'label\ttext\n1\tfine, "really"\n0\ttrès mal\n'),
        ("a.txt", 'Label\treview text\n1.0\tfine, "really"\n0.0\ttrès mal\n'),
        ("a.txt", '__label__1 fine, "really"\n__label__0 très mal\n'),
        ("a.csv", 'text,label\n"fine, ""really""",1\ntrès mal,0\n'),
        ("a.csv", 'Reviews;\n\nLabel; Text\n1;"fine, ""really"""\n;\n0 ;très mal\n'),
        ("a.tsv", 'sentence\tlabel\nfine, "really"\t1\ntrès mal\t0\n'),
        (
            "a.jsonl",
            '{"text": "fine, \\"really\\"", "label": 1}\n{"text": "très mal", "label": 0.0}',
        ),
        ("a.json", json.dumps([{"text": x, "label": y} for x, y in PAIRS], indent=1)),
    ],
)
def test_reads_every_file_format(name, content):
    assert read_pairs(name, content) == PAIRS


def test_tsv_without_a_header_or_with_stray_quotation_marks():
    rows, pairs = 'a\t"Bad\nb\tfine\na\twow"\n', [('"Bad', "a"), ("fine", "b"), ('wow"', "a")]
    assert read_pairs("a.tsv", rows) == read_pairs("a.tsv", "label\ttext\n" + rows) == pairs
    assert read_pairs("a.tsv", 'label\ttext\na\t"two\nlines"\n') == [("two\nlines", "a")]


def test_named_columns_and_labels():
    pairs = read_pairs(
        "a.csv", "stars,body\n1,hi\n", "body", label_column="stars", labels=["no", "yes"]
    )
    assert pairs == [("hi", "yes")]
    assert read_pairs("a.txt", "very good\tone two\n") == [("one two", "very good")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "1 fine\n\n0\n", "line 3 is not a label, a space and a text"),
        ("a.txt", "__label__a __label__b text\n", "line 1 has several labels"),
        ("a.csv", 'text,label\n"two\nlines",1\nshort\n', "line 4 has no label"),
        ("a.csv", "text,label\nfine, really,1\n", "line 2 has 3 cells"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', "line 2 has no column label"),
        ("a.jsonl", '{"text": "cut \\ud83d", "label": 1}', "line 1 holds half of a character"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', r"line 1 has \[1, 2\]"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(name, content, message):
    with pytest.raises(DataError, match=f"{name}, {message}"):
        read_pairs(name, content)


def test_text_without_labels_is_rejected(train_labelled):
    Path("a.txt").write_text("".join(f"word{n} and more\n" for n in range(40)))
    with pytest.raises(DataError, match="should start with its label"):
        train_labelled("lstm_classifier", "dataset.train=a.txt")


def test_one_label_in_two_spellings_is_rejected(train_labelled):
    Path("a.txt").write_text("pos a\nneg b\nPos. c\n")
    with pytest.raises(DataError, match=r"labels Pos\. and pos"):
        train_labelled("lstm_classifier", "dataset.train=a.txt")


@pytest.mark.parametrize("pooling", ["final", "mean"])
def test_every_pooling_learns_and_ignores_padding(train_labelled, pooling):
    run = train_labelled("lstm_classifier", f"model.pooling={pooling}", "trainer.max_steps=300")
    classifier = nlpexp.load(run)
    assert run.metrics["test"]["accuracy"] > 0.95
    alone, padded = (classifier.probabilities(["not bad", *more])[0] for more in ([], ["it " * 50]))
    assert alone == pytest.approx(padded, abs=1e-5)


def test_bag_of_vectors_ignores_word_order():
    Path("a.txt").write_text("pos it is good\nneg it is bad\n" * 20)
    data = ["dataset=files", "dataset.train=a.txt", "trainer.max_steps=100"]
    bag = nlpexp.load(nlpexp.train("experiment=bag_of_vectors", *data, quiet=True))
    assert [each.label for each in bag.predict(["Good!", "bad"])] == ["pos", "neg"]
    one, other = bag.probabilities(["good it bad", "bad good it"])
    assert one == pytest.approx(other, abs=1e-6)


def test_metrics_equal_scikit_learn_with_an_unseen_label(labelled_run, cli):
    run, labels = labelled_run("lstm_classifier").path, ["pos", "neg", "neg", "other", "pos"]
    texts = ["we not bad it", "we not bad it", "we bad not it", "it good", "we good not it"]
    Path("test.txt").write_text("".join(map("{} {}\n".format, labels, texts)))
    Path("texts.txt").write_text("\n".join([*texts, "", ""]))
    lines = [line.split("\t") for line in cli("predict", run, "texts.txt").out.splitlines()]
    assert len(lines) == 6 and all(0.5 <= float(probability) <= 1 for _, probability in lines)
    predicted = [label for label, _ in lines[:5]]
    assert nlpexp.load(run).evaluate("test.txt") == {
        "accuracy": accuracy_score(labels, predicted),
        "macro_f1": pytest.approx(f1_score(labels, predicted, average="macro")),
    }
