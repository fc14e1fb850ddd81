"""Oversized or binary input is rejected with its cause, in bounded memory."""

import gzip
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from labelled_data import treebank
from readers import READERS, format_json_lines

import nlpexp
from nlpexp.errors import DataError, SettingsError
from nlpexp.utils import limits

LONG_TOKEN = "x" * (limits.MAX_TOKEN_CHARACTERS + 1)


def test_token_size_limit_in_running_text(cli):
    def inspect(token):
        Path("a.txt").write_text(f"a a {token} b b\n" * 2)
        return cli("inspect", "dataset=files", "dataset.train=a.txt")

    assert inspect(LONG_TOKEN[1:]).status == 0
    assert "a.txt holds a token of over 100,000 characters" in inspect(LONG_TOKEN).err


@pytest.mark.parametrize("name", ["columns", "conllu trees", "csv", "squad"])
def test_token_size_limit_in_labelled_data(name):
    content = READERS[name].clean
    for word in ("Paris", "dort", "bon", "boit"):
        content = content.replace(word, LONG_TOKEN)
    with pytest.raises(DataError, match="holds a token of over 100,000 characters"):
        READERS[name].read_content(content)


@pytest.mark.parametrize("name", sorted(READERS.keys() - {"text", "squad"}))
def test_line_size_limit(name):
    with pytest.raises(DataError, match="10,000,000 characters, which is the limit"):
        READERS[name].read_content(b"x" * (limits.MAX_LINE_CHARACTERS + 1))


def test_unterminated_quoted_cell():
    with pytest.raises(DataError, match=r"line 2 has a stray quotation mark.*limit"):
        READERS["csv"].read_content('label,text\npos,"' + ("x" * 9999 + "\n") * 1001)


@pytest.mark.parametrize("line_end", ["\n", ""])
def test_json_value_size_limit(monkeypatch, line_end):
    monkeypatch.setattr(limits, "MAX_JSON_CHARACTERS", 100)
    with pytest.raises(DataError, match="over 100 characters, which is the limit"):
        READERS["squad"].read_content(READERS["squad"].clean.replace("\n", line_end))


@pytest.mark.parametrize(
    ("name", "start", "word"), [("columns", "", "a O\n"), ("label first", "1", " a")]
)
def test_sentence_size_limit(name, start, word):
    assert len(READERS[name].read_content(start + word * limits.MAX_SENTENCE_WORDS)) == 1
    with pytest.raises(DataError, match="100,001 words, and the limit is 100,000"):
        READERS[name].read_content(start + word * (limits.MAX_SENTENCE_WORDS + 1))


def test_question_size_limit():
    row = {"context": "a", "answers": [{"text": "a", "answer_start": 0}]}
    assert READERS["squad"].read_content(format_json_lines(row | {"question": "a " * 500}))
    with pytest.raises(DataError, match="question 0 has 501 words, and the limit is 500"):
        READERS["squad"].read_content(format_json_lines(row | {"question": "a " * 501}))


def test_graph_parser_sentence_size_limit(train_labelled):
    chain = [("a", "X", head, "dep" if head else "root") for head in range(5001)]
    Path("long.conllu").write_text(treebank([chain]))
    Path("short.conllu").write_text(treebank([chain[:3]]))
    data = ["dataset.train=long.conllu", "dataset.valid=short.conllu", "dataset.test=null"]
    with pytest.raises(DataError, match=r"line 2 .* 5,001 words. This parser takes 5,000"):
        train_labelled("biaffine_parser", *data)


@pytest.mark.parametrize("model", ["word2vec", "glove", "svd"])
def test_window_size_limit(model):
    with pytest.raises(SettingsError, match=r"model.window=10001 .* equal to 10000"):
        nlpexp.train(f"model={model}", "model.window=10001", quiet=True)


@pytest.mark.parametrize("size", ["model.layers=1000000", f"model.hidden={10**15}"])
def test_model_size_limit(train, size):
    with pytest.raises(SettingsError, match="2,000,000,000 parameters in 1,000 tensors"):
        train(size)


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_binary_file_is_rejected(reader):
    compressed = gzip.compress(reader.clean.encode(), mtime=0)
    for content in (b"\x89PNG\0" + random.Random(0).randbytes(9000), bytes(9000), compressed):
        with pytest.raises(DataError, match=r"If it is text, name its encoding.* compressed"):
            reader.read_content(content)


# The cap is on top of what the libraries have mapped, which differs from build to build.
MEMORY_LIMITED_SCRIPT = """
import json, resource, sys
import nlpexp.api, nlpexp.models.lstm_lm, nlpexp.models.word2vec
from nlpexp.cli.main import main

mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30),) * 2)
sys.stderr = sys.stdout
for command in json.loads(sys.argv[1]):
    print("status", main(command.split()), end="\\0")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce RLIMIT_AS")
def test_errors_under_a_memory_limit(train, corpus):
    for name, unit in {"word.gz": b"ab", "words.jsonl.gz": b"1 ", "rows.gz": b"a O\n"}.items():
        member = gzip.compress(unit * ((1 << 22) // len(unit)))
        Path(name).write_bytes(member * 1000)  # 4 GB of text
    shutil.copy(corpus / "train.txt", "a.txt")
    config = shutil.copytree(train("trainer.max_steps=1").path / "model", Path("m")) / "config.json"
    saved = json.loads(config.read_text())
    saved["arguments"]["dim"] = 10**9
    config.write_text(json.dumps(saved))

    reading = "dataset=files dataset.train="
    training = f"train device=cpu threads=1 {reading}a.txt"
    messages = {
        f"inspect {reading}word.gz": "a token of over 100,000 characters",
        f"inspect {reading}words.jsonl.gz": "line 1 has over 10,000,000 characters",
        f"inspect model=window_ner {reading}rows.gz": "no blank line in 10,000,000 characters",
        "vectors neighbours words.jsonl.gz a": "line 1 has over 10,000,000 characters",
        "predict word.gz a.txt": "line 1 has over 10,000,000 characters",
        f"{training} model.dim=1000000000": "may have 2,000,000,000 parameters",
        f"{training} model=word2vec model.dim=1000000000": "may have 2,000,000,000 parameters",
        f"{training} model.dim=50000000": "Out of memory. Use a smaller model",
        "generate m --device=cpu": "do not fit this model",
    }
    command = [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, json.dumps(list(messages))]
    process = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True)
    for message, output in zip(messages.values(), process.stdout.split("\0")[:-1], strict=True):
        assert message in output and output.endswith("status 1")
