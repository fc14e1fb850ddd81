"""Every reader of text files, as a function from a path to plain values, with a clean sample."""

import json
import math
import unicodedata
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import rescore

from nlpexp.data.formats.vector_benchmarks import read_benchmarks
from nlpexp.data.formats.vectors import read_vectors
from nlpexp.data.labels import LabelSettings, TagSet
from nlpexp.data.sources import FileText
from nlpexp.data.tokenizers import Tokenizer
from nlpexp.tasks.classification.data import Texts
from nlpexp.tasks.ngrams.data import read_arpa
from nlpexp.tasks.parsing.data import Trees
from nlpexp.tasks.reading.data import Questions
from nlpexp.tasks.tagging.data import TaggedWords


def read_examples(kind, path, encoding="utf-8"):
    return kind().read_checked(FileText([path], encoding), LabelSettings(), None)


def join_normalized(words):
    """Return `words` joined in NFC, the form in which models look them up."""
    return unicodedata.normalize("NFC", " ".join(words))


def read_text(path, encoding):
    blocks = FileText([path], encoding).read_blocks()
    return " ".join(token for block in blocks for token in Tokenizer("words").split(block))


def read_tags(path, encoding):
    found = read_examples(TaggedWords, path, encoding)
    tags = TagSet.from_tags(found.tags, found.locations, found.conllu_column, None).convert_to_iob2(
        found.tags
    )
    return [
        join_normalized(map("{}/{}".format, *pair)) for pair in zip(found.words, tags, strict=True)
    ]


def read_trees(path, encoding):
    found = read_examples(Trees, path, encoding)
    return list(map(join_normalized, found.words)), found.heads.tolist(), list(found.labels)


def read_classes(path, encoding):
    found = read_examples(Texts, path, encoding)
    return list(zip(found.labels, map(join_normalized, found.words), strict=True))


def read_questions(path, encoding):
    return [
        join_normalized([line])
        for line in Questions().format_examples(read_examples(Questions, path, encoding), 0)
    ]


def read_vector_table(path, encoding):
    words, table = read_vectors(path, None, encoding)
    return dict(zip(words, table.tolist(), strict=True))


def read_arpa_scores(path, encoding):
    trie, vocabulary = read_arpa(path, encoding)
    return vocabulary.tokens, [round(x / math.log(10), 4) for x in trie.log_probabilities.tolist()]


def read_benchmark(path, encoding):
    (test,) = read_benchmarks(path, encoding)
    return list(map(" ".join, test.items)), test.ratings or test.sections


def read_n_best(path, encoding):
    scorer = SimpleNamespace(predict=lambda lines: [(0.0, 1.0)] * len(lines))
    lists = rescore.read_lists(path, scorer, encoding)
    return [[(join_normalized(h.text.split()), h.score) for h in each] for each in lists]


class Reader(NamedTuple):
    read: Callable[[Path, str], Any]
    file: str
    clean: str
    result: Any

    def read_content(self, content, file=None, encoding="utf-8"):
        path = Path(file or self.file)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return self.read(path, encoding)


def format_json_lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


CLASSES = [("pos", "un café , noir"), ("neg", "le thé"), ("pos", "bon")]
TAGS = ["Ada/B-PER Byron/I-PER a/O été/O ,/O là/O", "Paris/B-LOC"]
ANSWER = {"text": "un café", "answer_start": 9}
QUESTION = {"id": "1", "question": "Où?", "answers": [ANSWER]}
PASSAGE = {"context": "Ada boit un café.", "qas": [QUESTION]}
CONLLU = """\
# sent_id = 1
1\tZoé\t_\tPROPN\t_\t_\t2\tnsubj\t_\t_
2\tdort\t_\tVERB\t_\t_\t0\troot\t_\t_

1-2\tau\t_\t_\t_\t_\t_\t_\t_\t_
1\tà\t_\tADP\t_\t_\t2\tcase\t_\t_
2\tle\t_\tDET\t_\t_\t0\troot\t_\t_

"""
ARPA = """\
\\data\\
ngram 1=4
ngram 2=1

\\1-grams:
-99\t<s>\t-0.5
-0.4\tcafé\t-0.2
-0.5\t</s>
-1\t<unk>

\\2-grams:
-0.1\t<s> café

\\end\\
"""

READERS = {
    "text": Reader(
        read_text, "a.txt", "un café; noir\nle thé\n", "un café ; noir <eos> le thé <eos>"
    ),
    "columns": Reader(
        read_tags, "a.conll", "Ada B-PER\nByron I-PER\na O\nété O\n, O\nlà O\n\nParis B-LOC\n", TAGS
    ),
    "spans": Reader(
        read_tags,
        "a.jsonl",
        format_json_lines(
            {"text": "Ada Byron a été, là", "label": [[0, 9, "PER"]]},
            {"text": "Paris", "label": [[0, 5, "LOC"]]},
        ),
        TAGS,
    ),
    "conllu tags": Reader(read_tags, "a.conllu", CONLLU, ["Zoé/PROPN dort/VERB", "à/ADP le/DET"]),
    "conllu trees": Reader(
        read_trees,
        "a.conllu",
        CONLLU,
        (["Zoé dort", "à le"], [2, 0, 2, 0], [["nsubj", "root"], ["case", "root"]]),
    ),
    "label first": Reader(
        read_classes, "a.txt", "pos un café, noir\nneg le thé\npos bon\n", CLASSES
    ),
    "csv": Reader(
        read_classes, "a.csv", 'label,text\npos,"un café, noir"\nneg,le thé\npos,bon\n', CLASSES
    ),
    "tsv": Reader(
        read_classes, "a.tsv", "label\ttext\npos\tun café, noir\nneg\tle thé\npos\tbon\n", CLASSES
    ),
    "jsonl": Reader(
        read_classes,
        "a.jsonl",
        format_json_lines(*({"label": y, "text": x.replace(" ,", ",")} for y, x in CLASSES)),
        CLASSES,
    ),
    "squad": Reader(
        read_questions,
        "a.json",
        json.dumps({"data": [{"paragraphs": [PASSAGE]}]}, ensure_ascii=False, indent=1) + "\n",
        ["Où | ? → un | café"],
    ),
    "glove": Reader(
        read_vector_table, "a.txt", "café 0.5 -1\nthé 2 3\n", {"café": [0.5, -1], "thé": [2, 3]}
    ),
    "word2vec": Reader(
        read_vector_table,
        "a.vec",
        "2 2\ncafé 0.5 -1\nthé 2 3\n",
        {"café": [0.5, -1], "thé": [2, 3]},
    ),
    "arpa": Reader(
        read_arpa_scores, "a.arpa", ARPA, (["café", "<eos>", "<unk>"], [0, -0.4, -0.5, -1, -0.1])
    ),
    "pairs": Reader(
        read_benchmark,
        "a.txt",
        "word1 word2 score\ncafé thé 7.5\nchat thé 1\n",
        (["café thé", "chat thé"], [7.5, 1]),
    ),
    "analogies": Reader(
        read_benchmark,
        "a.txt",
        ": lands\nRome Italie Athènes Grèce\nAthènes Grèce Paris France\n",
        (["Rome Italie Athènes Grèce", "Athènes Grèce Paris France"], ["lands", "lands"]),
    ),
    "n-best": Reader(
        read_n_best,
        "a.txt",
        "0 ||| un café ||| -1.5\n0 ||| un thé ||| -2\n1 ||| là ||| -1\n",
        [[("un café", -1.5), ("un thé", -2)], [("là", -1)]],
    ),
}
