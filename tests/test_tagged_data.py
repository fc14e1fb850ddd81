"""Column files, CoNLL-U, spans and tag schemes."""

import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from seqeval.metrics import classification_report

from nlpexp.data.formats import text
from nlpexp.data.labels import LabelSettings, TagSet
from nlpexp.data.sentences import Sentences
from nlpexp.data.sources import FileText
from nlpexp.data.tagged import read_tagged
from nlpexp.data.tokenizers import Segmenter
from nlpexp.errors import DataError
from nlpexp.tasks.tagging.data import score_tags

WORDS = [["Ada", "Byron", "Babbage", "wrote"], ["#", "in", "São"]]
IOB2 = [["B-PER", "I-PER", "B-PER", "O"], ["O", "O", "B-LOC"]]
CLEAN = "Ada B-PER\nByron I-PER\nBabbage B-PER\nwrote O\n\n# O\nin O\nSão B-LOC\n"
CONLLU = """\
# sent_id = 1
# text = I don't go
1\tI\tI\tPRON\tPRP\t_\t4\tnsubj\t_\t_
2-3\tdon't\t_\t_\t_\t_\t_\t_\t_\t_
2\tdo\tdo\tAUX\tVBP\t_\t4\taux\t_\t_
3\tn't\tnot\tPART\tRB\t_\t4\tadvmod\t_\t_
3.1\tgo\tgo\tVERB\tVB\t_\t_\t_\t4:conj\t_
4\tgo on\tgo\tVERB\tVB\t_\t0\troot\t_\tSpaceAfter=No

"""


def read_sentences(content, name="data.txt", **settings):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = read_tagged(FileText([Path(name)]), LabelSettings(**settings), Segmenter("words", {}))
    tags = TagSet.from_tags(data.tags, data.locations, data.conllu_column, None)
    return list(data.words), list(tags.convert_to_iob2(data.tags))


def replace_tags(*tags):
    rows = iter(tags)
    return "\n".join(line and f"{line.split()[0]} {next(rows)}" for line in CLEAN.split("\n"))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(" ", "  NN\tI-NP "),
        CLEAN.replace("\n", " \n"),
        "-DOCSTART- -X- O O\n\n" + CLEAN.replace("\n\n", "\n-DOCSTART-\n"),
        "# newdoc\n# sent_id = 1\n" + CLEAN.replace("\n\n", "\n\n# id 2\tdomain=en\n"),
        replace_tags("B-PER", "E-PER", "S-PER", "O", "O", "O", "S-LOC"),
    ],
    ids=str.split("clean columns padded documents comments bioes"),
)
@pytest.mark.parametrize("block", [5, 1000])
def test_column_file_layouts(monkeypatch, content, block):
    monkeypatch.setattr(text, "PARAGRAPHS_CHARS", block)
    monkeypatch.setattr(text, "BLOCK_CHARS", block)
    assert read_sentences(content) == (WORDS, IOB2)


@pytest.mark.parametrize("header", ["", "Word\tTag\n"])
def test_column_file_with_tsv_extension(header):
    assert read_sentences(header + CLEAN.replace(" ", "\t"), "data.tsv") == (WORDS, IOB2)


def test_entities_without_prefixes_or_without_types():
    assert read_sentences("a O\nb PER\nc PER\nd LOC\ne O\n")[1] == [
        ["O", "B-PER", "I-PER", "B-LOC", "O"]
    ]
    assert read_sentences("a B\nb M\nc E\nd S\n")[1] == [["B", "I", "I", "B"]]


def test_hashtags_and_spaces_are_words():
    assert read_sentences("#id\tO\n \tO\n#newpar-x\tB-X\n")[0] == [["#id", " ", "#newpar-x"]]


def test_between_tabs_a_word_may_hold_spaces():
    assert read_sentences("Hà Nội\tB-LOC\nlà\tO\n1\xa0000\tO\n")[0] == [
        ["Hà Nội", "là", "1\xa0000"]
    ]


def test_prefixes_are_read_in_any_letter_case():
    assert read_sentences(CLEAN.replace("B-", "b-").replace("I-", "i-").replace(" O", " o")) == (
        WORDS,
        IOB2,
    )
    assert read_sentences("a n\nb i-adj\nc v\nd o\n")[1] == [["n", "i-adj", "v", "o"]]


def test_tag_column_counts_from_zero():
    content = "a DT B-NP O\ndog NN I-NP B-PET\n"
    assert read_sentences(content, tag_column=1)[1] == [["DT", "NN"]]
    assert read_sentences(content, tag_column=-2)[1] == [["B-NP", "I-NP"]]
    for invalid in (0, 4, "upos"):
        with pytest.raises(DataError, match=f"no tags in column {invalid}"):
            read_sentences(content, tag_column=invalid)


def test_conllu_skips_comments_multiword_tokens_and_empty_nodes():
    assert read_sentences(CONLLU) == (
        [["I", "do", "n't", "go on"]],
        [["PRON", "AUX", "PART", "VERB"]],
    )
    assert read_sentences(CONLLU, tag_column="XPOS")[1] == [["PRP", "VBP", "RB", "VB"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("in O", "in"), "line 7 has 1 of the 2 columns"),
        (CLEAN.replace("Ada B-PER", "Ada"), "line 1 has 1 of the 2 columns"),
        (CLEAN.replace("in O", "in x O"), "line 7 has 3 columns"),
        (CLEAN.replace(" ", " NN ").replace("in NN O", "in NN"), "line 7 has 2 of the 3"),
        (CLEAN.replace("B-LOC", "LOC"), "line 8: 'LOC' is not a tag"),
        (CLEAN.replace("B-LOC", "B-"), "line 8: 'B-' is not a tag"),
        (CLEAN.replace("B-LOC", "B"), "line 8: 'B' is not a tag"),
        (CLEAN.replace("I-PER", "X-PER"), "line 2: 'X-PER' is not a tag"),
        (CLEAN.replace("in O", "in 0"), "line 7: '0' is not a tag"),
        (CLEAN.replace("-", "_"), "line 1: 'B_PER' is not a tag"),
        (CLEAN.replace(" O", " 0"), "line 4: '0' is not a tag"),
        ("to\tADP\nNew York\t\nwe\tPRON\n", "line 2 has no label"),
        ("a\tx\t\tNOUN\nb\tx\tADJ\t\n", "line 2 has no label"),
        ("a\nb\n", "line 1 has a word and no tag"),
        ("1 a O\n2 b O\n3 c O\n4 d B-X\n\n1 e O\n", "numbers its rows"),
        (CONLLU.replace("\tRB", ""), "line 6 .sentence 1. has 9 of the 10"),
        (CONLLU.replace("\tPRP", ""), "line 3 has 9 of the 10"),
        (CONLLU + CONLLU.replace("\n4\t", "\n\n4\t"), "line 18: the row numbers and the blank"),
        (CONLLU[:-1] + CONLLU, "line 11 .sentence 1.: the row numbers and the blank"),
        (CONLLU.replace("AUX", "_"), "line 5 .sentence 1. has no UPOS"),
    ],
    ids=lambda value: value if len(value) < 40 and "\n" not in value else "",
)
def test_a_bad_row_is_reported_with_its_line(content, message):
    with pytest.raises(DataError, match=f"data.txt,? {message}"):
        read_sentences(content)


def test_lines_are_counted_across_blocks(monkeypatch):
    monkeypatch.setattr(text, "PARAGRAPHS_CHARS", 20)
    monkeypatch.setattr(text, "BLOCK_CHARS", 20)
    with pytest.raises(DataError, match="line 28 has 1 of"):
        read_sentences((CLEAN + "\n") * 3 + "oops\n")


@pytest.mark.parametrize(
    "spans",
    [
        {"label": [[0, 9, "PER"], [19, 27, "LOC"]]},
        {"entities": [], "label": [[0, 9, "PER"], {"start": 19, "end": 27, "labels": ["LOC"]}]},
        {"entities": [[18, 27, "LOC"], [0, 10, "PER"], [0, 10, "PER"]]},
        {
            "spans": [
                {"start": 0, "end": 9, "label": "PER"},
                {"start": 19, "end": 27, "label": "LOC"},
            ]
        },
        {"entities": [{"start_offset": 0, "end_offset": 9, "label": "PER"}, [19, 27, "LOC"]]},
    ],
)
def test_span_export_formats(caplog, spans):
    rows = [{"text": "Nothing."}, {"text": "Ada Byron left. In New York!"} | spans]
    assert read_sentences("\n".join(map(json.dumps, rows)), "data.jsonl") == (
        [["Nothing", "."], ["Ada", "Byron", "left", "."], ["In", "New", "York", "!"]],
        [["O", "O"], ["B-PER", "I-PER", "O", "O"], ["O", "B-LOC", "I-LOC", "O"]],
    )
    assert not caplog.records


def test_spans_are_kept_across_token_and_sentence_boundaries():
    spans = [[0, 10, "ORG"], [17, 23, "P"], [23, 24, "Q"]]
    assert read_sentences(
        json.dumps({"text": "Yahoo! Inc sells iPhones", "label": spans}), "a.jsonl"
    ) == (
        [["Yahoo", "!", "Inc", "sells", "iPhone", "s"]],
        [["B-ORG", "I-ORG", "I-ORG", "O", "B-P", "B-Q"]],
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {"text": "Ada saw", "label": [{"start": 4, "end": 7, "text": "Ada", "label": "X"}]},
            "line 1: a span's text is 'Ada', but its offsets 4 to 7 select 'saw'",
        ),
        ({"text": "🎉 Ada saw it", "label": [[3, 6, "X"]]}, "line 1: .* in UTF-16 units 'Ada'"),
        ({"text": "Ada saw it", "label": [[0, 2, "X"]]}, "3 of 3 spans start or end inside a word"),
        ({"text": "Zoe\u0301 saw", "label": [[0, 3, "X"]]}, "a letter from its accent"),
        ({"text": "Ada saw", "label": [[3, 4, "X"]]}, "line 1: .* selects only spaces"),
        ({"text": "Ada", "ents": [[0, 3, "X"]], "spans": [[0, 3, "Y"]]}, "different spans"),
    ],
)
def test_invalid_offsets_are_rejected(row, message):
    with pytest.raises(DataError, match=message):
        read_sentences((json.dumps(row) + "\n") * 3, "a.jsonl")


@pytest.mark.parametrize(
    ("spans", "message"),
    [([[0, 99, "X"]], "within the 7"), ([[0, 3, "X"], [2, 7, "Y"]], "overlaps"), (["X"], "is not")],
)
def test_invalid_spans_are_rejected(spans, message):
    with pytest.raises(DataError, match=f"data.jsonl, line 2.*{message}"):
        read_sentences("\n" + json.dumps({"text": "one two", "label": spans}), "data.jsonl")


def test_tags_that_are_numbers_need_names():
    import datasets

    table = {"tokens": [["Ada", "ran"]], "ner_tags": [[1, 0]]}
    pq.write_table(pa.table(table), "bare.parquet")
    bare = Path("bare.parquet").read_bytes()
    with pytest.raises(DataError, match=r"dataset\.labels"):
        read_sentences(bare, "data.parquet")
    assert read_sentences(bare, "data.parquet", labels=["O", "B-PER"])[1] == [["B-PER", "O"]]
    names = datasets.List(datasets.ClassLabel(names=["O", "B-ORG"]))
    datasets.Dataset.from_dict(table).cast_column("ner_tags", names).to_parquet("named.parquet")
    assert read_sentences(Path("named.parquet").read_bytes(), "data.parquet")[1] == [["B-ORG", "O"]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
@pytest.mark.parametrize("seed", range(5))
def test_scores_equal_seqevals_on_ill_formed_tags(prefixes, seed):
    choose = random.Random(seed).choice
    choices = ["O"] * 3 + [f"{p}-{name}" for p in prefixes for name in ("A", "B", "x-y")]
    expected = [
        [choose([*choices, "B-unseen"]) for _ in range(choose(range(1, 9)))] for _ in range(80)
    ]
    predicted = [[choose([tag, tag, choose(choices)]) for tag in tags] for tags in expected]
    sides = Sentences.from_lists(expected), Sentences.from_lists(predicted)
    report = score_tags(sides[0], *sides, TagSet(names=["A"], marks_entities=True))
    reference = classification_report(expected, predicted, output_dict=True)
    assert report.labels.keys() == {"A", "B", "x-y", "unseen"}
    for label, score in report.labels.items():
        assert score == pytest.approx(tuple(reference[label].values()))
    overall = [report.metrics[name] for name in ("precision", "recall", "f1")]
    assert overall == pytest.approx([*reference["micro avg"].values()][:3])


def test_numbered_rows_must_agree_with_blank_lines():
    def read_lengths(numbers):
        Path("a.txt").write_text("".join(f"{n} a O\n" if n != " " else "\n" for n in numbers))
        source, segmenter = FileText([Path("a.txt")], column=1), Segmenter("words", {})
        return read_tagged(source, LabelSettings(), segmenter).words.lengths.tolist()

    assert read_lengths("123 12 1234") == [3, 2, 4]
    assert read_lengths("123 45 6789") == [3, 2, 4]  # numbered through the file
    with pytest.raises(DataError, match="line 8: the row numbers and the blank lines disagree"):
        read_lengths("123 12 34 123")
