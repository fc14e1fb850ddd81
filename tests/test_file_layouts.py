"""Every reader gives the clean file's result however the file was saved, or says why it cannot."""

import bz2
import gzip
import lzma
import re
import unicodedata
from pathlib import Path

import pytest
from readers import READERS

from nlpexp.data.sources import FileText
from nlpexp.errors import DataError

every_reader = pytest.mark.parametrize("reader", READERS.values(), ids=READERS)

EDITOR_CHANGES = {
    "clean": str,
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "no final newline": str.rstrip,
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
}


@every_reader
@pytest.mark.parametrize("change", EDITOR_CHANGES.values(), ids=EDITOR_CHANGES)
def test_editor_changes_do_not_affect_the_result(reader, change):
    assert reader.read_content(change(reader.clean)) == reader.result


@every_reader
@pytest.mark.parametrize("codec", [gzip, bz2, lzma], ids=["gz", "bz2", "xz"])
def test_compressed_file_with_special_characters_in_its_path(reader, codec):
    suffix = {gzip: "gz", bz2: "bz2", lzma: "xz"}[codec]
    file = f"l'été [1] 语料 #2/my {reader.file.upper()}.{suffix}"
    assert reader.read_content(codec.compress(reader.clean.encode()), file) == reader.result


@every_reader
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "cp1252", "gb18030"])
def test_other_encodings_work_when_named_and_only_then(reader, encoding):
    content = reader.clean.encode(encoding)
    assert reader.read_content(content, encoding=encoding) == reader.result
    with pytest.raises(DataError, match=f"{reader.file}.*name its encoding"):
        reader.read_content(content)


def build_substitution(*pairs):
    def change(text):
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            text = re.sub(old, new, text)
        return text

    return change


def build_prefixer(lines, change=str):
    return lambda text: lines + change(text)


TITLE = "Our data of 2024\n\n"
TABS, SEMICOLONS, COMMAS = (build_substitution(" ", mark) for mark in "\t;,")
BLANK_ROWS = build_prefixer("\n", build_substitution("\n", "\n \n\n"))
LONGER_BREAKS = build_prefixer("\n", build_substitution("\n\n", "\n \n\t\n\n"))
CAPITALS = build_substitution("label", "Label", "text", "TEXT")
SAME = None

# A change, and then SAME or the message that each of these readers gives for it.
LAYOUTS = {
    "blank rows": (
        BLANK_ROWS,
        dict.fromkeys(READERS.keys() - {"text", "columns", "conllu tags", "conllu trees"}, SAME),
    ),
    "longer breaks": (LONGER_BREAKS, {"columns": SAME, "conllu tags": SAME, "conllu trees": SAME}),
    "old mac line ends": (build_substitution("\n", "\r"), dict.fromkeys(READERS, SAME)),
    "tabs": (
        TABS,
        dict.fromkeys(
            ["text", "columns", "label first", "glove", "word2vec", "arpa", "pairs", "analogies"],
            SAME,
        )
        | {"n-best": SAME, "csv": SAME},
    ),
    "spaces": (
        build_substitution("\t", "  "),
        {"conllu tags": SAME, "conllu trees": SAME, "arpa": SAME, "tsv": "no column text"},
    ),
    "semicolons": (
        SEMICOLONS,
        {
            "columns": "semicolons between its fields, as in 'Ada;B-PER'",
            "label first": "semicolons between its fields",
            "glove": "separated by spaces or tabs.*'café;0.5;-1",
            "word2vec": "separated by spaces or tabs.*'2;2",
            "pairs": SAME,
        },
    ),
    "semicolons for tabs": (
        build_substitution("\t", ";"),
        {
            "tsv": SAME,
            "conllu tags": "semicolons between its fields",
            "conllu trees": "line 2 .* has 1 of the 10 columns.*'1;Zoé;",
            "arpa": "line 6 .* by tabs or spaces: '-99;<s>",
        },
    ),
    "semicolons for commas": (build_substitution(",(?! )", ";", '"', ""), {"csv": SAME}),
    "semicolons for bars": (
        build_substitution(r" \|+ ", ";"),
        {"n-best": r"line 1 is not id \|\|\|.*'0;un"},
    ),
    "semicolons in rows": (build_substitution(r"(?<!:) ", ";"), {"analogies": SAME}),
    "decimal commas": (
        build_substitution(" ", "\t", r"\.", ","),
        {"pairs": SAME, "glove": "write numbers as in -0.5", "n-best": "line 1 is not id"},
    ),
    "commas": (
        COMMAS,
        {
            "columns": "commas between its fields",
            "label first": "commas between its fields",
            "pairs": SAME,
        },
    ),
    "quoted": (
        build_substitution(r"(?m)^(\S+)[ \t](.+)$", r'"\1"\t"\2"'),
        {"tsv": SAME, "columns": "quotation marks", "label first": "quotation marks"},
    ),
    "a title": (
        build_prefixer(TITLE),
        dict.fromkeys(["csv", "tsv", "arpa", "pairs"], SAME)
        | dict.fromkeys(["jsonl", "spans", "squad"], "line 1 is not valid JSON")
        | dict.fromkeys(["glove", "word2vec"], "Remove any title.*'Our data of 2024")
        | dict.fromkeys(["columns", "conllu tags", "conllu trees"], "line 1 has .*'Our data")
        | {"n-best": "line 1 is not id.*'Our data"},
    ),
    "a title over analogies": (build_prefixer("Analogies\n"), {"analogies": "line 1: .* with #"}),
    "notes": (
        build_prefixer("# Exported: today\n# By: me\n"),
        {"csv": SAME, "tsv": SAME, "pairs": SAME},
    ),
    "a title and a header": (build_prefixer(TITLE + "Label Text\n"), {"label first": SAME}),
    "a title and column names": (build_prefixer(TITLE + "WORD NER_Tag\n"), {"columns": SAME}),
    "the names of conllu's columns": (
        build_prefixer("ID FORM LEMMA UPOS XPOS FEATS HEAD DEPREL DEPS MISC\n".replace(" ", "\t")),
        {"conllu tags": "numbers its rows.*no header", "conllu trees": "line 1 should have the ID"},
    ),
    "capitals": (CAPITALS, dict.fromkeys(["csv", "tsv", "jsonl", "spans"], SAME)),
    "capitals in a header": (
        build_substitution(r"word\d|\\\S+|ngram|\"(question|id)\"", lambda match: match[0].upper()),
        dict.fromkeys(["pairs", "arpa", "squad"], SAME),
    ),
    "the tag first": (
        build_substitution(r"(?m)^(\S+) (\S+)$", r"\2 \1"),
        {"columns": "tags in its first column"},
    ),
    "nothing": (
        lambda _: "\n",
        dict.fromkeys(READERS.keys() - {"text"}, "(holds|contains) no|does not start"),
    ),
}


@pytest.mark.parametrize(
    ("layout", "name"), [(key, name) for key, case in LAYOUTS.items() for name in sorted(case[1])]
)
def test_layouts(layout, name):
    reader, (change, outcomes) = READERS[name], LAYOUTS[layout]
    content = change(reader.clean)
    assert content != reader.clean
    if outcomes[name] is SAME:
        assert reader.read_content(content) == reader.result
    else:
        with pytest.raises(DataError, match=f"{reader.file}.*({outcomes[name]})"):
            reader.read_content(content)


def test_column_file_as_csv_is_rejected_with_a_hint():
    with pytest.raises(DataError, match=r"is a CSV file.*Save it with tabs"):
        READERS["columns"].read_content("word,tag\nAda,B-PER\n", "a.csv")


def test_rows_that_only_resemble_a_header_or_a_spreadsheet():
    rows = ["form B-PARTNER", "word B-TAG", "1,000 O", "; O", '" O']
    assert READERS["columns"].read_content("\n".join(rows)) == [
        " ".join(r.replace(" ", "/") for r in rows)
    ]
    assert READERS["columns"].read_content("cats N;PL\nran V;PST\n") == ["cats/N;PL ran/V;PST"]
    assert READERS["label first"].read_content("pos a\nclass text of it\n")[1] == (
        "class",
        "text of it",
    )


def test_a_page_break_ends_a_sentence():
    assert READERS["columns"].read_content("a X\n\f\nb Y\n") == ["a/X", "b/Y"]


def test_column_name_matches_in_any_unicode_form():
    Path("a.csv").write_text("Re\u0301sume\u0301\nbon\n", "utf-8")
    assert list(FileText([Path("a.csv")], column="résumé").read_lines()) == ["bon"]


def test_a_no_break_space_separates_the_words_of_pretokenized_text():
    assert READERS["label first"].read_content("pos a\xa0fine film .\nneg bad\n")[0] == (
        "pos",
        "a fine film .",
    )
