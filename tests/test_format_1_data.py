"""A resumed run of format 1 reads its data as the release that saved it did."""

import json
from pathlib import Path

import pytest

from nlpexp.data.classified import read_classified
from nlpexp.data.sources import Files
from nlpexp.data.tagged import read_tagged
from nlpexp.data.tokenizers import Segmenter
from nlpexp.errors import DataError

SPANS = {"text": "Yahoo! Inc sells iPhones", "label": [[0, 10, "O"], [17, 23, "P"], [23, 24, "Q"]]}
TOKENS = {"tokens": ["Ada"], "pos_tags": ["NNP"], "upos": ["PROPN"]}


def write_dataset(name, content, split_version):
    Path(name).write_text(content, "utf-8")
    dataset = Files(train=name, split_version=split_version)
    return dataset.texts(None)["train"], dataset


@pytest.mark.parametrize(
    ("name", "content", "expected", "message"),
    [
        ("a.csv", "text,label\na,1.00\nb,NA\n", [("a", "1.00"), ("b", "NA")], "missing value"),
        ("a.csv", "text,sentiment,category\na,1,x\n", [("a", "x")], "several candidates"),
        ("a.csv", "text,label,text\na,1,b\n", [("b", "1")], "several candidates"),
        ("a.tsv", "x\t1\ta\nx\t0\tb\n", [("1\ta", "x"), ("0\tb", "x")], "3 columns and no header"),
    ],
)
def test_classes_that_new_runs_reject(name, content, expected, message):
    assert list(read_classified(*write_dataset(name, content, 1))) == expected
    with pytest.raises(DataError, match=message):
        read_classified(*write_dataset(name, content, 2))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", json.dumps(SPANS), [["B-O", "I-O"], ["I-O", "O", "B-P"]]),
        ("a.jsonl", json.dumps(TOKENS), [["PROPN"]]),
        ("a.txt", "Ada B-PER +\nleft O -\n", [["+", "-"]]),
        ("a.txt", "Ada b-per\nleft o\n", [["b-per", "o"]]),
    ],
)
def test_tags(name, content, expected):
    tagged = read_tagged(*write_dataset(name, content, 1), Segmenter("words", {}))
    assert list(tagged.tags) == expected
