import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import generate_sentences

from nlpexp.data import corpus as corpus_module
from nlpexp.data.corpus import prepare_corpus
from nlpexp.data.formats import text as text_module
from nlpexp.data.sources import Files, WikipediaSample
from nlpexp.data.vocabulary import Vocabulary
from nlpexp.errors import DataError


def prepare(train, **settings):
    return prepare_corpus(Files(train=str(train), **settings))


def decode_split(corpus, split="train"):
    return " ".join(corpus.vocabulary.tokens[index] for index in corpus.splits[split])


def read(train, **settings):
    Path("valid.txt").write_text("x\n", encoding=settings.get("encoding", "utf-8"))
    return decode_split(prepare(train, valid="valid.txt", min_count=1, **settings))


def test_corpus_reads_encodings_and_line_ends():
    Path("l'été [1] 语料 #2?.txt").write_text("cafe\u0301\tnoir\n\nlait", "utf-16", newline="\r\n")
    assert read("l'été [1] 语料 #2?.txt", encoding="utf-16") == "café noir <eos> <eos> lait <eos>"


def test_directories_and_globs_are_read_in_order_without_hidden_files():
    Path("texts/sub").mkdir(parents=True)
    for name, content in {"b.txt": "b", "a.txt": "a", "sub/c.md": "c", ".DS_Store": "\0"}.items():
        Path("texts", name).write_text(content)
    assert read("texts") == "a <eos> b <eos> c <eos>"
    assert read("texts/*.txt") == "a <eos> b <eos>"


def test_glob_handles_brackets_and_skips_run_directories(trained_run, monkeypatch):
    shutil.copytree(trained_run.path, "é [1]/outputs/run")
    monkeypatch.chdir("é [1]")
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("a")
    assert read("n*/*.txt") == read("n*") == "a <eos>"
    Path("valid.txt").unlink()
    assert text_module.find_files(".") == [Path("notes/a.txt")]


def test_training_directory_must_not_contain_the_validation_file(corpus):
    with pytest.raises(DataError, match="also validation or test data"):
        prepare(corpus, valid=str(corpus / "valid.txt"))


def test_long_line_is_read_completely_in_bounded_blocks(monkeypatch):
    monkeypatch.setattr(text_module, "BLOCK_CHARS", 64)
    line = " ".join(f"word{number % 97}" for number in range(30_000))
    Path("line.txt").write_text(line)
    assert max(map(len, text_module.read_blocks(Path("line.txt"), "utf-8"))) < 128
    assert read("line.txt") == line + " <eos>"


def test_vocabulary_comes_from_training_data_only():
    Path("train.txt").write_text("a a a b b once\n")
    Path("valid.txt").write_text("a new new once b\n")
    assert (
        decode_split(prepare("train.txt", valid="valid.txt"), "valid")
        == "a <unk> <unk> <unk> b <eos>"
    )
    limited = prepare("train.txt", valid="valid.txt", max_vocab=3).vocabulary
    assert dict(zip(limited.tokens, limited.counts, strict=True)) == {
        "a": 3,
        "<unk>": 3,
        "<eos>": 1,
    }


def test_split_seed_selects_the_held_out_lines():
    lines = [f"line{number} line{number}" for number in range(2000)]
    Path("a.txt").write_text("\n".join(lines))
    first, other = prepare("a.txt"), prepare("a.txt", split_seed=1)
    assert len(first.splits["train"]) + len(first.splits["valid"]) == 6000
    assert len(first.splits["valid"]) == pytest.approx(300, rel=0.1)
    assert set(decode_split(first, "valid").split()) == {"<unk>", "<eos>"}
    assert decode_split(first) != decode_split(other)


@pytest.mark.parametrize("text", ["a a\na a\n", "a b " * 20_000, "a b\n" + "a b " * 500])
def test_degenerate_text_keeps_most_tokens_for_training(text):
    Path("a.txt").write_text(text)
    splits = prepare("a.txt").splits
    assert 0 < len(splits["valid"]) <= len(splits["train"])


def test_cache_is_keyed_by_content_and_rebuilt_if_truncated():
    for name in ("a.txt", "copy.txt"):
        Path(name).write_text(generate_sentences(50, seed=77))
    ids = prepare("a.txt").splits["train"]
    assert isinstance(ids, np.memmap)
    assert prepare("copy.txt").splits["train"].filename == ids.filename
    expected, path = ids.tolist(), Path(ids.filename)
    del ids
    path.write_bytes(b"cut!")
    assert prepare("a.txt").splits["train"].tolist() == expected
    Path("a.txt").write_text(generate_sentences(50, seed=78))
    assert prepare("a.txt").splits["train"].tolist() != expected


def test_built_in_sample_is_prose_without_markup():
    corpus = prepare_corpus(WikipediaSample(tokenizer="words", lowercase=True))
    assert len(corpus.splits["train"]) > 400_000
    assert corpus.vocabulary.tokens[0] == "the"
    assert not {"{", "|", "=", "nbsp"} & set(corpus.vocabulary.tokens)


def test_bulk_encoding_of_joined_blocks_gives_the_same_ids(monkeypatch):
    monkeypatch.setattr(text_module, "BLOCK_CHARS", 64)
    monkeypatch.setattr(corpus_module, "_MIN_BULK_TOKENS", 20)
    Path("a.txt").write_text(text := generate_sentences(99, seed=79))
    assert read("a.txt") == text.replace("\n", " <eos> ").strip()


def test_vocabulary_is_sorted_by_count_and_then_alphabetically():
    counts = {"<eos>": 3, "b": 3, "a": 3, "1": 3, "c": 9, "rare": 1, "old": 0, "z": 2}
    selected = Vocabulary.select(counts, 2, 7, ["old"]).as_dict()
    assert list(selected) == ["old", "c", "1", "<eos>", "<unk>", "a", "b"]
    assert list(selected.values()) == [0, 9, 3, 3, 3, 3, 3]


def test_saved_vocabulary_keeps_the_bytes_that_runs_have_hashed():
    counts = {"<unk>": 0, "<eos>": 2, '语 "a",\n': 1}
    Vocabulary.from_counts(counts).save(path := Path("vocabulary.json"))
    assert path.read_bytes().decode() == json.dumps(counts, indent=1, ensure_ascii=False) + "\n"
