"""Reading and writing CoNLL-U."""

import re
from pathlib import Path

import pytest
from test_tagged_data import CONLLU

from nlpexp.data.formats import text
from nlpexp.data.formats.conllu import DEPREL, HEAD, Conllu
from nlpexp.data.sentences import Sentences
from nlpexp.data.sources import FileText
from nlpexp.data.treebank import Relations, read_treebank
from nlpexp.errors import DataError

SECOND = (
    "# sent_id = two\n1\t你好\t_\tINTJ\t_\t_\t0\troot\t_\t_\n2\t#\t_\tSYM\t_\t_\t1\tdep\t_\t_\n\n"
)
CLEAN = CONLLU.replace("go on", "go") + SECOND
LAYOUTS = {
    "as it is": CLEAN,
    "no final line end": CLEAN.rstrip(),
    "more blank lines": "\n" + CLEAN.replace("\n\n", "\n \n\t\t\t\t\t\t\t\t\t\n\n"),
    "spaces": CLEAN.replace("\t", "  "),
    "padded cells": CLEAN.replace("\t", " \t "),
    "empty cells": re.sub(r"(?<=\t)_(?=[\t\n])", "", CLEAN),
    "empty cells and a tab": re.sub(r"(?m)^(\d.*)$", r"\1\t", CLEAN).replace("\t_\t4", "\t\t4"),
    "two files joined": CLEAN.replace("# sent_id = two", "\ufeff# sent_id = two"),
    "a tab at each end": re.sub(r"(?m)^(\d.*)$", r"\1\t", CLEAN),
}


def read_trees(content, name="data.conllu"):
    Path(name).write_bytes(content.encode())
    found = read_treebank(FileText([Path(name)]))
    return list(found.words), list(found.tags), found.heads.tolist(), list(found.labels)


@pytest.mark.parametrize("content", LAYOUTS.values(), ids=LAYOUTS)
def test_file_layouts(content):
    assert read_trees(content) == (
        [["I", "do", "n't", "go"], ["你好", "#"]],
        [["PRON", "AUX", "PART", "VERB"], ["INTJ", "SYM"]],
        [4, 4, 4, 0, 0, 1],
        [["nsubj", "aux", "advmod", "root"], ["root", "dep"]],
    )
    part = Conllu.parse(content.replace("\ufeff", ""), "text")
    assert part.format_with_cells({HEAD: part.column(HEAD)}) == CLEAN


def test_only_the_new_cells_change():
    cells = {
        DEPREL: Sentences.from_lists([["ä", "b", "ä", "长长"]]),
        HEAD: Sentences.from_lists([["0"] * 4]),
    }
    expected = CONLLU.replace("4\tnsubj", "0\tä").replace("4\taux", "0\tb")
    expected = expected.replace("4\tadvmod", "0\tä").replace("root", "长长")
    assert Conllu.parse(CONLLU, "text").format_with_cells(cells) == expected


@pytest.mark.parametrize("block", [1 << 20, 40])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "0\troot\t_\t_",
            "2\troot\t_\t_",
            r"11 \(sentence two\) is on a cycle.*'你好' → 2 '#' → 1",
        ),
        ("1\tdep", "3\tdep", r"12 \(sentence two\) has the HEAD 3, .* from 0 to 2"),
        ("1\tdep", "-1\tdep", r"12 \(sentence two\) has the HEAD -1"),
        ("1\tdep", "0\tdep", r"12 \(sentence two\) is a second root, beside 1 '你好'"),
        ("1\tdep", "_\tdep", r"12 \(sentence two\) has no HEAD"),
        ("\tdep", "\t_", r"12 \(sentence two\) has no DEPREL"),
        ("\tSYM", "", r"12 \(sentence two\) has 9 of the 10 columns"),
        ("\tAUX", "\tAUX\tx", r"5 \(sentence 1\) has 11 columns, not the 10"),
        ("\tPRP\t", "\t\tPRP\t", r"3 \(sentence 1\) has 11 columns"),
        ("\n\n# sent_id = two", "", r"9 \(sentence 1\) should have the ID 5"),
        ("# sent_id = two\n1", "x", "10 should have the ID 1"),
    ],
)
def test_error_reports_its_line_and_sentence(monkeypatch, block, old, new, message):
    monkeypatch.setattr(text, "PARAGRAPHS_CHARS", block)
    monkeypatch.setattr(text, "BLOCK_CHARS", block)
    with pytest.raises(DataError, match=f"data.conllu, line {message}"):
        read_trees(CLEAN.replace(old, new))


def test_spreadsheet_quoting_is_reported():
    for old, new in [("\t#\t", '\t""""\t'), ("# text = I don't go", '"# text = I, too"')]:
        with pytest.raises(DataError, match="spreadsheet's quotation marks"):
            read_trees(CLEAN.replace(old, new))


def test_rare_annotation_error_does_not_change_root_labels():
    mislabelled = SECOND.replace("root", "x").replace("dep", "root").replace("\tx", "\tdep")
    Path("data").write_text(SECOND * 100 + mislabelled, "utf-8")
    relations = Relations.from_treebank(read_treebank(FileText([Path("data")])), None)
    assert (relations.at_root, relations.below) == (["root"], ["dep"])


def test_one_label_in_two_spellings_is_refused():
    Path("data").write_text(SECOND + SECOND.replace("dep", "Dep"), "utf-8")
    with pytest.raises(DataError, match="labels Dep and dep"):
        Relations.from_treebank(read_treebank(FileText([Path("data")])), None)


def test_a_table_of_lists():
    row = (
        '{"tokens": ["a", "b"], "upos": ["X", "Y"], "head": ["2", 0.0], "deprel": ["dep", "root"]}'
    )
    assert read_trees(row, "data.jsonl") == ([["a", "b"]], [["X", "Y"]], [2, 0], [["dep", "root"]])
    with pytest.raises(DataError, match="line 1 does not have equally long lists"):
        read_trees(row.replace('"2", ', ""), "data.jsonl")
    with pytest.raises(DataError, match="line 1, word 1 has the HEAD 7"):
        read_trees(row.replace('"2"', "7"), "data.jsonl")
