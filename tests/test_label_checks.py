"""What a reader returns is what its task needs, or else an error that names the cause."""

import json
from pathlib import Path

import pytest

from nlpexp.data.formats.conll import read_conll
from nlpexp.data.formats.text import find_files
from nlpexp.data.labels import LabelSettings
from nlpexp.data.sources import FileText
from nlpexp.errors import DataError
from nlpexp.tasks.classification.data import Texts
from nlpexp.tasks.parsing.data import Trees
from nlpexp.tasks.tagging.data import TaggedWords

TAGGED = [("Ada left Oslo", ["B-PER", "O", "B-LOC"])]
CLASSIFIED = [("a fine film", "pos"), ("awful", "neg")]
NUMBERED = "#\tpaper\t[2020]\n1\tAda\tB-PER\tO\n2\tleft\tO\tO\n3\tOslo\tB-LOC\tB-ORG\n"


def read(kind, name, content=None, column=None, **settings):
    """Return each example's words and labels, after the checks that training makes."""
    if content is not None:
        Path(name).write_text(content, "utf-8")
    source = FileText(find_files(name), column=column)
    examples = kind().read_checked(source, LabelSettings(**settings), None)
    kind().choose_labels(examples, None)
    labels = examples.tags if kind is TaggedWords else examples.labels
    return list(zip(map(" ".join, examples.words), labels, strict=True))


def build_conllu(misc, words=("Ada", "left", "Oslo")):
    return "".join(
        f"{index + 1}\t{word}\t_\tX\t_\t_\t{index}\tdep\t_\t{misc.format(tag)}\n"
        for index, (word, tag) in enumerate(zip(words, TAGGED[0][1], strict=True))
    )


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content, "utf-8")


@pytest.mark.parametrize(
    ("misc", "column"),
    [
        ("name={}", "misc"),
        ("SpaceAfter=No|NER={}|Gloss=I-am-not", "NER"),
        ("NE={}|name=B-X", "misc"),
        ("{}", "misc"),
    ],
)
def test_entities_in_misc(misc, column):
    assert read(TaggedWords, "a.conllu", build_conllu(misc), tag_column=column) == TAGGED


@pytest.mark.parametrize(
    ("content", "column", "tag_column"),
    [
        (NUMBERED, 1, 2),
        ("n\tterm\touter\tinner\n" + NUMBERED, "term", "Outer"),
        ("B-PER Ada\nO left\nB-LOC Oslo\n", 1, 0),
        ("word ner pos\nAda B-PER N\nleft O V\nOslo B-LOC N\n", None, "ner"),
    ],
)
def test_word_and_tag_columns_by_index_or_name(content, column, tag_column):
    assert read(TaggedWords, "a.tsv", content, column, tag_column=tag_column) == TAGGED


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("a.conllu", build_conllu("name={}"), {}, "only one class.*tag_column=misc"),
        ("a.conllu", build_conllu("_"), {"tag_column": "misc"}, "no entity"),
        ("a.conllu", build_conllu("a={0}|b={0}"), {"tag_column": "misc"}, "column=a or .*column=b"),
        ("a.txt", "Ada B-PER +\nleft O -\n", {}, "Column 1 holds entity tags.*tag_column=1"),
        ("a.txt", "Ada b-per +\nleft o -\n", {}, "tag_column=1"),
        ("a.txt", "Ada B-PER O\nleft O O\n", {}, "no entity.*tag_column=1"),
        ("a.tsv", NUMBERED, {}, "numbers its rows.*dataset.column=1"),
        ("a.tsv", NUMBERED, {"column": 1}, "Column 2 holds entity tags"),
        ("a.jsonl", '{"tokens": ["a"], "tags": ["O"], "bio": ["B-X"]}', {}, "tag_column=bio"),
        ("a.jsonl", '{"text": "a", "label": [], "gold": [[0, 1, "X"]]}', {}, "tag_column=gold"),
        ("a.jsonl", '{"tokens": ["a"], "ner": ["O"], "upos": ["X"]}', {}, "candidates.*ner.*upos"),
    ],
)
def test_ambiguous_tags_are_refused(name, content, settings, message):
    with pytest.raises(DataError, match=message):
        read(TaggedWords, name, content, **settings)


@pytest.mark.parametrize("kind", [TaggedWords, Trees])
def test_a_treebank_without_its_text_is_refused(kind):
    with pytest.raises(DataError, match=r"a\.conllu has no text.*FORM"):
        read(kind, "a.conllu", build_conllu("_", words="___"))


def build_task(text, *results):
    annotations = [{"result": [{"value": value} for value in values]} for values in results]
    return {"id": 1, "data": {"text": text}, "annotations": annotations}


def test_label_studio_export():
    spans = [
        {"start": 9, "end": 13, "text": "Oslo", "labels": ["LOC"]},
        {"start": 0, "end": 3, "text": "Ada", "labels": ["PER"]},
    ]
    tasks = [build_task("Ada left Oslo", spans), build_task("Not annotated by Ada")]
    assert read(TaggedWords, "a.json", json.dumps(tasks)) == TAGGED
    assert list(FileText([Path("a.json")]).read_lines()) == [
        "Ada left Oslo",
        "Not annotated by Ada",
    ]
    tasks = [build_task(text, [{"choices": [label]}]) for text, label in CLASSIFIED]
    assert read(Texts, "a.json", json.dumps(tasks)) == CLASSIFIED
    with pytest.raises(DataError, match="item 1 has annotations that disagree"):
        read(TaggedWords, "a.json", json.dumps([build_task("Ada left Oslo", spans, spans[:1])]))


def test_lines_are_words_if_the_vocabulary_has_words_with_spaces():
    def read_words(content):
        Path("a.txt").write_text(content, "utf-8")
        (sheet,) = read_conll(Path("a.txt"), "utf-8", vocabulary={"học sinh", "học", "đi"})
        return list(sheet.words())

    assert read_words("Học sinh\nđi\nthành phố\n.\n") == [["Học sinh", "đi", "thành phố", "."]]
    assert read_words("học sinh\nthành phố\n") == [["học sinh", "thành phố"]]
    assert read_words("học O\nđi O\n") == [["học", "đi"]]


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.txt", "a fine film __label__pos\nawful __label__neg\n", {}),
        ("a.txt", "a fine __label__pos film\n__label__neg awful\n", {}),
        ("a.tsv", "a fine film\t__label__pos\nawful\t__label__neg\n", {}),
        ("a.txt", "text\tlabel\na fine film\tpos\nawful\tneg\n", {}),
        ("a.txt", "a fine film\tpos\nawful\tneg\n", {"column": 0, "label_column": 1}),
        ("a.csv", "pos,x,a fine film\nneg,y,awful\n", {"column": 2, "label_column": 0}),
        ("a.csv", "text,category,label\na fine film,x,pos\nawful,y,neg\n", {}),
        ("a.csv", "text,label\na fine film,1.00\nawful,0\n", {"labels": ["neg", "pos"]}),
    ],
)
def test_label_positions(name, content, settings):
    assert read(Texts, name, content, **settings) == CLASSIFIED


def test_subdirectories_are_classes():
    texts = {"d/neg/1.txt": "awful", "d/pos/1.txt": "a fine\n\nfilm\n", "d/pos/2.txt": "a joy"}
    write_files(texts | {"d/urls_pos.txt": "an address", "d/unsup/1.txt": "unrated"})
    assert read(Texts, "d") == [("awful", "neg"), ("a fine film", "pos"), ("a joy", "pos")]
    write_files({"d/other/pos/1.txt": "good"})
    with pytest.raises(DataError, match="whose subdirectories are the classes"):
        read(Texts, "d")


def test_one_directory_of_texts_is_one_class():
    write_files({f"d/pos/{n}.txt": f"{'the' if n % 2 else 'this'} film" for n in range(10)})
    with pytest.raises(DataError, match="Every training text has the label pos"):
        read(Texts, "d/pos")


def test_subdirectories_may_hold_labelled_lines():
    names = ["d/2023/a.txt", "d/2023/b.txt", "d/2024/a.txt"]
    write_files(dict.fromkeys(names, "pos a fine film\nneg awful\n" * 3))
    assert read(Texts, "d") == CLASSIFIED * 9


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,3.9\nb,1\n", "real numbers, such as 3.9"),
        ('text,label\na,"3,9"\nb,1\n', "real numbers, such as 3,9"),
        *((f"text,label\na,x\nb,{x}\n", "line 3 has no label") for x in ("NA", "null", "#N/A")),
        ("text,label\na,1\nb,None\n", "line 3 has no label"),
        ("text,label\na,1\nb,1.00\n", "Every training text has the label 1"),
        ("text,stars\na,1\n", "no column label.*label_column.*text, stars"),
        ("only row,1\n", "first row was taken as a header"),
        ("text,label\na,1E+00\nb,１\n", "Every training text has the label 1"),
        ("text,label\n,0\n,1\n", "Every text in a.csv is empty"),
        ("text,label\n" + "a,0\nb,1\n" * 5 + "c,about 1\n", "has the label 'about 1'"),
        ("text,label\n" + "a,0\nb,1\n" * 5 + "Total,5\n", "line 12 is the total"),
        ("text,label,Text\na,1,b\n", r"text \(index 0\), Text \(index 2\)"),
        ("text,label,label\na,1,b\n", r"label \(index 1\), label \(index 2\)"),
        ("text,category,sentiment\na,b,1\n", r"category \(index 1\), sentiment \(index 2\)"),
    ],
)
def test_ambiguous_classes_are_refused(content, message):
    with pytest.raises(DataError, match=message):
        read(Texts, "a.csv", content)


@pytest.mark.parametrize("suffix", ["", " pos", ";joy"])
def test_first_words_of_unlabelled_text_are_not_classes(suffix):
    lines = [" ".join(f"w{(i + step) % 12}" for step in range(5)) + suffix for i in range(60)]
    with pytest.raises(DataError, match="start with ordinary words"):
        read(Texts, "a.txt", "\n".join(lines))
    assert len(read(Texts, "a.txt", "\n".join(["label text", *lines]))) == 60


def test_classes_that_resemble_missing_values():
    assert read(Texts, "a.txt", "None a\nhate b\n") == [("a", "None"), ("b", "hate")]
    assert read(Texts, "a.txt", "NA a\nEU b\n", labels=["NA", "EU"]) == [("a", "NA"), ("b", "EU")]


def test_a_header_does_not_become_a_class():
    with pytest.raises(DataError, match=r"line 1 looks like a header.*'polarity'"):
        read(Texts, "a.csv", "review,polarity\n" + "a,pos\nb,neg\n" * 6, 0, label_column=1)
    with pytest.raises(DataError, match=r"line 1 looks like a header or a title.*'Our'"):
        read(Texts, "a.txt", "Our reviews\n" + "pos a\nneg b\n" * 6)


def test_a_tagger_reads_the_columns_that_it_trained_on(train_labelled, cli):
    rows = [f"1\tHà Nội\tB-LOC\tO\n2\tis\tO\tO\n3\tw{n}\tO\tO\n\n" for n in range(40)]
    write_files({"a.tsv": "".join(rows), "b.conll": rows[0]})
    write_files({"words.txt": "Hà Nội\nis\nw1\n"})
    data = ["dataset.train=a.tsv", "dataset.valid=null", "dataset.test=null"]
    columns = ["dataset.column=1", "dataset.tag_column=2"]
    run = train_labelled("window_ner", *data, *columns, "trainer.max_steps=60").path
    assert json.loads(cli("evaluate", run, "b.conll", "--json").out)["f1"] == 1
    assert cli("predict", run, "b.conll").out.startswith("1\tHà Nội\tB-LOC\tO\tB-LOC\n")
    assert cli("predict", run, "words.txt").out == "Hà Nội\tB-LOC\nis\tO\nw1\tO\n"


def test_a_classifier_reads_the_columns_that_it_trained_on(train_labelled, cli):
    rows = "".join(f"1,w{n},good {n}\n2,w{n},bad {n}\n" for n in range(40))
    write_files({"a.csv": rows, "b.txt": "1\tbad\tgood\n2\tgood\tbad\n"})
    write_files({"one.csv": "text\ngood\n\nbad\n"})
    data = ["dataset.train=a.csv", "dataset.valid=null", "dataset.test=null"]
    columns = ["dataset.column=2", "dataset.label_column=0"]
    run = train_labelled("lstm_classifier", *data, *columns, "trainer.max_steps=100").path
    assert json.loads(cli("evaluate", run, "b.txt", "--json").out)["accuracy"] == 1
    labels = [line[0] for line in cli("predict", run, "one.csv", "--column", "0").out.splitlines()]
    assert (len(labels), labels[0], labels[2]) == (3, "1", "2")
