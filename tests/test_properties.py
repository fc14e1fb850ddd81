"""Property-based tests of the readers and writers, with deterministic examples."""

import csv
import io
import json
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from labelled_data import treebank
from readers import READERS, read_examples

from nlpexp.data.formats import text
from nlpexp.data.formats.conll import read_conll
from nlpexp.data.formats.conllu import DEPREL, HEAD, Conllu
from nlpexp.data.formats.vectors import read_vectors, write_vectors
from nlpexp.data.labels import TagSet
from nlpexp.data.sentences import Sentences
from nlpexp.data.sources import FileText
from nlpexp.errors import DataError
from nlpexp.tasks.parsing.data import Trees

deterministic = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)

# Letters, characters with a meaning in some format, and spaces that do not separate words.
LETTERS = "abO1é猫😀#_-.,;\"'\\\xa0\u2028\x85"
words = st.text(LETTERS, min_size=1, max_size=4)
block_sizes = st.integers(1, 40)


def sentences_of(rows):
    return st.lists(st.lists(rows, min_size=1, max_size=5), min_size=1, max_size=4)


def write_file(content, name="data"):
    Path(name).write_bytes(content.encode())
    return Path(name)


def patch_block_size(size):
    return mock.patch.multiple(text, BLOCK_CHARS=size, PARAGRAPHS_CHARS=size)


@deterministic
@given(st.text("ab é\t\n\r\ufeff\u2028"), block_sizes)
def test_lines_do_not_depend_on_the_block_size(content, size):
    lines = content.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    whole = "\n".join(line.removeprefix("\ufeff") for line in lines)
    ended = whole + "\n" if whole and not whole.endswith("\n") else whole
    path = write_file(content)
    with patch_block_size(size):
        assert list(text.read_lines(path, "utf-8")) == ended.split("\n")[:-1]
        assert "".join(text.read_blocks(path, "utf-8")) == ended
        assert "".join(text.read_paragraphs(path, "utf-8")) == whole


@deterministic
@given(st.lists(words, min_size=1), st.integers(5, 40))
def test_blocks_split_no_word(line, size):
    with patch_block_size(size):
        blocks = list(text.read_blocks(write_file(" ".join(line)), "utf-8"))
    assert [word for block in blocks for word in block.strip(" \n").split(" ") if word] == line


@deterministic
@given(
    sentences_of(st.tuples(words.filter(lambda w: not {*w[1:]} & {*",;"}), st.sampled_from("XYZ"))),
    st.sampled_from([" ", "\t", "   "]),
    block_sizes,
)
def test_columns_round_trip(sentences, separator, size):
    content = "\n".join("".join(separator.join(row) + "\n" for row in rows) for rows in sentences)
    with patch_block_size(size):
        sheets = list(read_conll(write_file(content), "utf-8"))
    pairs = [pair for s in sheets if s.width for pair in zip(s.words(), s.column(1), strict=True)]
    assert [list(zip(*pair, strict=True)) for pair in pairs] == sentences
    again = "".join(sheet.format_with_column(sheet.column(1), "O") for sheet in sheets)
    (sheet,) = read_conll(write_file(again), "utf-8")
    assert list(sheet.column(2)) == [tags for _, tags in pairs]


@st.composite
def trees(draw):
    forms = draw(st.lists(words.filter(lambda word: word[0] != '"'), min_size=1, max_size=6))
    order = draw(st.permutations(range(1, len(forms) + 1)))
    heads = {word: draw(st.sampled_from(order[:n] or [0])) for n, word in enumerate(order)}
    return [(form, "X", heads[n], draw(st.sampled_from("pé"))) for n, form in enumerate(forms, 1)]


@deterministic
@given(st.lists(trees(), min_size=1, max_size=3), block_sizes)
def test_conllu_round_trip(sentences, size):
    with patch_block_size(size):
        actual = read_examples(Trees, write_file(content := treebank(sentences)))
    assert list(actual.words) == [[row[0] for row in rows] for rows in sentences]
    assert actual.heads.tolist() == [row[2] for rows in sentences for row in rows]
    blank = treebank([[(*row[:2], "_", "_") for row in rows] for rows in sentences])
    cells = {HEAD: Sentences.from_lists([list(map(str, actual.heads))]), DEPREL: actual.labels}
    assert Conllu.parse(blank, "blank").format_with_cells(cells) == content


cells = st.lists(st.text(LETTERS + " \t\n", max_size=6), min_size=1, max_size=5)


@deterministic
@given(cells, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_csv_round_trip(texts, separator, quoting):
    texts = [cell.lstrip(" ") for cell in texts]  # a space after a separator is padding
    writer = csv.writer(file := io.StringIO(), delimiter=separator, quoting=quoting)
    writer.writerows([("id", "text"), *enumerate(texts)])
    assert list(FileText([write_file(file.getvalue(), "a.csv")]).read_lines()) == texts


@deterministic
@given(cells, st.booleans(), block_sizes)
def test_json_lines_round_trip(texts, escaped, size):
    content = "\n".join(json.dumps({"text": cell}, ensure_ascii=escaped) for cell in texts)
    with patch_block_size(size):
        assert list(FileText([write_file(content, "a.jsonl")]).read_lines()) == texts


@deterministic
@given(st.lists(words, min_size=1, max_size=5, unique=True), st.booleans(), st.data())
def test_vectors_round_trip(names, binary, data):
    numbers = st.floats(allow_nan=False, allow_infinity=False, width=32)
    shape = len(names), data.draw(st.integers(1, 5))
    table = data.draw(arrays(np.float32, shape, elements=numbers))
    write_vectors(Path("vectors"), names, table, binary)
    actual_names, actual_table = read_vectors(Path("vectors"))
    assert (actual_names, actual_table.tobytes()) == (names, table.tobytes())


def encode_chunks(chunks, scheme):
    """Each chunk is a type, or None for outside, and a length."""
    tags, before = [], None
    for name, length in chunks:
        if scheme == "IOB1":
            prefixes = ("B" if name == before else "I") + "I" * (length - 1)
        else:
            first, inner, last, single = scheme
            prefixes = single if length == 1 else first + inner * (length - 2) + last
        tags += [f"{prefix}-{name}" if name else "O" for prefix in prefixes]
        before = name
    return tags


@deterministic
@given(
    sentences_of(st.tuples(st.sampled_from([None, "PER", "B-x"]), st.integers(1, 4))),
    st.sampled_from(["IOB1", "BIIB", "BIES", "BILU", "BMES"]),
)
def test_every_tag_scheme_round_trips_to_iob2(sentences, scheme):
    tag_set = TagSet(names=["PER", "B-x"], marks_entities=True)
    tags = Sentences.from_lists(encode_chunks(chunks, scheme) for chunks in sentences)
    encoded = Sentences(tag_set.tags, tag_set.encode(tags), tags.edges)
    assert list(encoded) == [encode_chunks(chunks, "BIES") for chunks in sentences]
    assert list(tag_set.convert_to_iob2(encoded)) == [
        encode_chunks(chunks, "BIIB") for chunks in sentences
    ]


SPECIAL_STRINGS = [
    *'\n\r\t ",;:#[]{}\\-_0.\f\xa0²',
    "\n\n",
    "null",
    "1e99",
    "-1",
    "9" * 5000,
    "\ufeff",
    "",
]
mutations = st.binary(max_size=8) | st.sampled_from(SPECIAL_STRINGS).map(str.encode)


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
@deterministic
@given(st.data())
def test_any_bytes_give_a_result_or_a_data_error(reader, data):
    """Mutating a valid file reaches more of a reader than random bytes would."""
    content = reader.clean.encode()
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        length = data.draw(st.sampled_from([0, 1, 2, 5, 20, len(content)]))
        content = content[:start] + data.draw(mutations) + content[start + length :]
    with suppress(DataError):
        reader.read_content(content)
