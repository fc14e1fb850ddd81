import gzip
from pathlib import Path

import numpy as np
import pytest
from backports import zstd
from gensim.models import KeyedVectors
from gensim.models.fasttext import load_facebook_vectors
from gensim.test.utils import datapath

import nlpexp
from nlpexp.data.formats.vector_benchmarks import read_benchmarks
from nlpexp.errors import DataError

GLOVE = "café 0.5 -1 2e-1\n12 1 2 3\n猫 0 0 1\n"
TABLE = np.array([[0.5, -1, 0.2], [1, 2, 3], [0, 0, 1]], np.float32)


def build_binary(words, end=b"\n"):
    return b"3 3\n" + b"".join(
        word + b" " + row.tobytes() + end for word, row in zip(words, TABLE, strict=True)
    )


WORDS = [word.encode() for word in ("café", "12", "猫")]
FILES = {
    "glove.txt": GLOVE.encode(),
    "word2vec.txt": f"3 3\n{GLOVE}".encode(),
    "fasttext.vec": ("3 3\n" + GLOVE.replace("\n", " \n")).encode(),
    "twice.txt": (GLOVE + "12 9 9 9\n").encode(),
    "c.bin": build_binary(WORDS),
    "gensim.vectors": build_binary(WORDS, end=b""),
    "a.vec.zst": zstd.compress(f"3 3\n{GLOVE}".encode()),
    "a.bin.gz": gzip.compress(build_binary(WORDS)),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_vectors(name):
    Path(name).write_bytes(FILES[name])
    vectors = nlpexp.load_vectors(name)
    assert vectors.words == ["café", "12", "猫"]
    assert (vectors.table == TABLE).all()
    assert nlpexp.load_vectors(name, limit=2).words == ["café", "12"]


def test_words_with_spaces_or_a_truncated_character():
    Path("a.txt").write_bytes(b"the 1 2\n. . . 3 4\nat\xc2\xa0x 5 6\ncaf\xc3 7 8\nroute 66 9 0\n")
    assert nlpexp.load_vectors("a.txt").words == ["the", ". . .", "at\xa0x", "caf\\xc3", "route 66"]
    Path("a.bin").write_bytes(build_binary([b"caf\xc3", b"caf\xc4", b"a"]))
    assert nlpexp.load_vectors("a.bin").words == ["caf\\xc3", "caf\\xc4", "a"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("euclidean_vectors.bin", {"binary": True}),
        ("test_glove.txt", {"no_header": True}),
        ("lee_fasttext.vec", {}),
        ("lee_fasttext_new.bin", None),
    ],
)
def test_files_from_the_original_tools(name, options):
    path = datapath(name)
    expected = (
        load_facebook_vectors(path)
        if options is None
        else KeyedVectors.load_word2vec_format(path, **options)
    )
    actual = nlpexp.load_vectors(path)
    assert actual.words == expected.index_to_key
    assert (actual.table == expected.vectors).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_binary(WORDS)[:-9], "cut off"),
        (FILES["glove.txt"][:-4], "cut off or damaged: line 3"),
        (f"4 3\n{GLOVE}".encode(), "has 3 words, and line 1 promises 4"),
        (b"3 3\n", "cut off"),
        (f"3 2\n{GLOVE}".encode(), "more than the 2 numbers"),
        (b"", "does not start as"),
        (b"just some text\n", "does not start as"),
        (GLOVE.encode("utf-16"), "name its encoding with --model-encoding"),
        (b"2 2\na 0,5 1,25\nb 0,5 1,75\n", "line 2 is not a word and 2 numbers"),
        (b"a 1 2\nb 1 2\nc 0.125 1 2\nd 1 2\n", "line 3 is not a word and 2 numbers"),
        (b"a 1 nan\n", "not finite"),
        (b"a 1 1e99\n", "not finite"),
        (GLOVE.replace(" -1", " −1").encode(), "write numbers as in -0.5"),
    ],
)
def test_invalid_file_is_rejected(content, message):
    Path("a").write_bytes(content)
    with pytest.raises(DataError, match=message):
        nlpexp.load_vectors("a")


@pytest.mark.parametrize("name", ["a.bin", "a.txt"])
def test_the_encoding_applies_to_binary_and_text_files(name):
    words = [word.encode("cp1251") for word in ("кот", "12", "пёс")]
    text = b"".join(word + b" 1 2 3\n" for word in words)
    Path(name).write_bytes(build_binary(words) if name == "a.bin" else text)
    with pytest.raises(DataError, match="are not UTF-8"):
        nlpexp.load_vectors(name)
    assert nlpexp.load_vectors(name, encoding="cp1251").words == ["кот", "12", "пёс"]


def test_a_supervised_fasttext_model_is_named_as_the_cause():
    with pytest.raises(DataError, match="is a supervised fastText model"):
        nlpexp.load_vectors(datapath("pang_lee_polarity_fasttext.bin"))


@pytest.mark.parametrize("fraction", [0.00001, 0.0002, 0.01, 0.3, 0.45])
def test_truncated_fasttext_model_is_rejected(fraction):
    content = Path(datapath("lee_fasttext_new.bin")).read_bytes()
    Path("a.bin").write_bytes(content[: 4 + int(fraction * len(content))])
    with pytest.raises(DataError, match="cut off"):
        nlpexp.load_vectors("a.bin")


@pytest.mark.parametrize("name", ["out.txt", "out.bin", "out.vec.gz", "out.bin.bz2"])
def test_gensim_reads_what_is_exported(cli, vector_run, name):
    assert cli("vectors", "export", vector_run.path, "--out", name).status == 0
    actual, expected = (
        nlpexp.load(vector_run),
        KeyedVectors.load_word2vec_format(name, binary="bin" in name),
    )
    assert actual.words == expected.index_to_key
    assert (actual.table == expected.vectors).all()
    assert "--force" in cli("vectors", "export", vector_run.path, "--out", name).err


@pytest.mark.parametrize(
    "content",
    [
        "# a comment\ncafé thé 7.5\n\nchat  thé 1",
        '\ufeffWord 1,Word 2,Score\r\ncafé,thé,7.5\r\n"chat",thé,1\r\n,,\r\n',
        ": part 1\n1\tcafé\tthé\t7.5\n2\tchat\tthé\t1\n",
        "a;b;score\ncafe\u0301;thé;7,5\nchat;thé;1\n",
        "word1\tword2\tPOS\tSimLex999\tconc\ncafé\tthé\tN\t7.5\t3\nchat\tthé\tN\t1\t4\n",
    ],
)
def test_pair_file_layouts(content):
    Path("mine.txt").write_bytes(content.encode())
    (test,) = read_benchmarks("mine.txt")
    assert (test.name, test.items, test.ratings) == (
        "mine",
        [["café", "thé"], ["chat", "thé"]],
        [7.5, 1],
    )


@pytest.mark.parametrize(
    "content",
    [
        "a b 1\nc d 2\ne f high\n",
        "a b c d\ne f g h\ni j k\n",
        "a b 1\nc d 2\ne f 3 4\n",
        "a,b,1\nc,d,2\nTotal,,3\n",
    ],
)
def test_malformed_line_is_reported(content):
    Path("mine.txt").write_text(content)
    with pytest.raises(DataError, match="line 3"):
        read_benchmarks("mine.txt")


def test_a_byte_order_mark_may_be_a_word_as_it_is_in_wikitext():
    Path("a").write_text("\ufeff2 1\na 1\n\ufeff 2\n", "utf-8")
    assert nlpexp.load_vectors("a").words == ["a", "\ufeff"]


def test_first_pair_with_an_invalid_rating_is_not_dropped_as_a_header():
    Path("mine.txt").write_text("a b ６．５\nc d 2\ne f 3\n", "utf-8")
    with pytest.raises(DataError, match="line 1"):
        read_benchmarks("mine.txt")
