import re
from pathlib import Path

import pytest
from conftest import get_task_name


@pytest.fixture
def inspect(cli):
    def inspect(model, train, valid, *settings):
        Path("train").write_text(train)
        Path("valid").write_text(valid)
        data = ["dataset=files", "dataset.train=train", "dataset.valid=valid"]
        status, out, err = cli("inspect", f"model={model}", *data, *settings)
        assert status == 0 and not Path("outputs").exists(), err
        rows = (re.split("  +", line) for line in out.splitlines())
        return {name: cells for name, *cells in rows}

    return inspect


def test_text(inspect):
    table = inspect(
        "lstm_lm", "a b c d\n\nb a\n", "a b c d\nb a\nx a b c d e\n", "dataset.min_count=1"
    )
    assert (table["lines"], table["words"]) == (["3", "3"], ["6", "12"])
    assert (table["shortest"], table["longest"]) == (["0", "2"], ["4", "6"])
    assert table["unknown words"] == ["0.0%", "16.7%"]
    assert table["lines of 4+ words also in train"] == ["1"]
    assert "a | b | c | d" in table and "b | a" in table


def test_entities(inspect):
    sentence = "Ada B-PER\nByron I-PER\nleft O\nRome B-LOC\n\n"
    table = inspect("window_ner", sentence * 2, sentence + "Acme B-ORG\n")
    assert [table[label] for label in ("PER", "LOC", "ORG")] == [["2", "1"], ["2", "1"], ["0", "1"]]
    assert table["unknown words"] == ["0.0%", "20.0%"]
    assert table["sentences of 4+ words also in train"] == ["1"]
    assert "[Ada Byron PER] left [Rome LOC]" in table


@pytest.mark.parametrize(
    ("model", "expected"),
    [("linear_parser", "►"), ("lstm_classifier", "neg: "), ("lstm_reader", "live | ? → ")],
)
def test_other_labelled_data(cli, labelled_files, model, expected):
    data = ["dataset=files", f"dataset.train={labelled_files[get_task_name(model), 'train']}"]
    assert (
        expected in cli("inspect", f"model={model}", *data).out.partition("The first training")[2]
    )
