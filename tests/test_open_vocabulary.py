"""Unknown words, Unicode spaces and table columns in the scores of language models."""

import json
import math
import sys
from pathlib import Path

import pytest
import regex
from conftest import generate_sentences

import nlpexp
from nlpexp.data.tokenizers import Tokenizer

UNIGRAM_ARPA = """\
\\data\\
ngram 1=5

\\1-grams:
-0.5\t<unk>
-99\t<s>
-1\t</s>
-1\ta
-1\t{word}

\\end\\
"""


def load_arpa(word="ab"):
    Path("lm.arpa").write_text(UNIGRAM_ARPA.format(word=word), "utf-8")
    return nlpexp.load("lm.arpa")


def train_ngrams(text, *overrides, name="train.txt"):
    Path(name).write_text(text, "utf-8")
    settings = ["model=ngram_lm", "dataset=files", f"dataset.train={name}", *overrides]
    return nlpexp.train(*settings, quiet=True)


# Of the words a and ab: p(a) = 2/6, p(b) = 1/6, p(end of word) = 2/6.
KNOWN_SPELLING_MASS = 2 / 6 * 2 / 6 + 2 / 6 * 1 / 6 * 2 / 6
LOG_SHARE_OF_BB = math.log(1 / 6 * 1 / 6 * 2 / 6 / (1 - KNOWN_SPELLING_MASS))


@pytest.mark.parametrize("line_count", [1, 2000], ids=["python", "bulk"])
def test_unknown_word_gets_its_share_of_unk(line_count):
    lm, lines = load_arpa(), ["bb a bb", "<unk> a <unk>", "a"] * line_count
    closed = [-3 * math.log(10), -3 * math.log(10), -2 * math.log(10)]
    expected = [closed[0] + 2 * LOG_SHARE_OF_BB, *closed[1:]]
    assert [score for score, _ in lm.predict(lines)] == pytest.approx(expected * line_count)
    scores = lm.predict(lines, closed_vocabulary=True)
    assert [score for score, _ in scores] == pytest.approx(closed * line_count)


def test_commands_score_unknown_words(cli):
    load_arpa()
    Path("text.txt").write_text("bb a <unk>\n")
    closed = -3 * math.log(10)
    assert cli("predict", "lm.arpa", "text.txt").out == f"{closed + LOG_SHARE_OF_BB:.4f}\t4\n"
    assert cli("predict", "lm.arpa", "text.txt", "--closed-vocabulary").out == f"{closed:.4f}\t4\n"
    metrics = json.loads(cli("evaluate", "lm.arpa", "text.txt", "--json").out)
    assert metrics["perplexity"] == pytest.approx(10 ** (3 / 4))
    bits = -(closed + LOG_SHARE_OF_BB) / math.log(2)
    assert metrics["bits_per_character"] == pytest.approx(bits / len("bb a ?\n"))


def test_unknown_words_score_below_known_words():
    rare_lines = "".join(f"rare{n} odd{n} word{n}\n" for n in range(400))
    lm = nlpexp.load(train_ngrams(generate_sentences(200) + rare_lines))
    lines = ["the cat in the barn purrs", "qzx vvk jjw pfft zzyx kwq"]
    known, unknown = lm.predict(lines)
    assert unknown.log_probability < known.log_probability - 50
    known, unknown = lm.predict(["barn cat tree", "qzx vvk jjw"], closed_vocabulary=True)
    assert unknown.log_probability > known.log_probability


def test_bits_per_character_does_not_reward_a_small_vocabulary():
    Path("test.txt").write_text(generate_sentences(50, seed=1))
    full, small_overrides = (
        nlpexp.load(train_ngrams(generate_sentences(300), f"dataset.max_vocab={size}")).evaluate(
            "test.txt"
        )
        for size in (100, 4)
    )
    assert small_overrides["perplexity"] < full["perplexity"]
    assert small_overrides["bits_per_character"] > 5 * full["bits_per_character"]


@pytest.mark.parametrize("name", ["words", "whitespace"])
def test_every_unicode_space_separates_words(name):
    spaces = regex.findall(r"[^\P{White_Space}\r\n]", "".join(map(chr, range(sys.maxunicode))))
    assert len(spaces) == 23
    for space in spaces:
        assert Tokenizer(name).split(f"a{space}b") == ["a", "b"]
    assert Tokenizer(name, ascii_spaces_only=True).split("a\xa0b") == ["a\xa0b"]


@pytest.mark.parametrize("line_count", [1, 2000], ids=["python", "bulk"])
def test_vocabulary_entry_with_a_no_break_space_stays_reachable(line_count):
    lm = load_arpa("10\xa0km")
    scores = lm.predict(["10\xa0km a\xa0a"] * line_count)
    assert scores[-1] == pytest.approx((-4 * math.log(10), 4))


@pytest.mark.parametrize("model", [["model=ngram_lm"], ["model=lstm_lm", "trainer.max_steps=2"]])
def test_language_model_reads_its_training_column(model, cli):
    bodies = generate_sentences(60).splitlines()
    table = "text,body\n" + "".join(f"title,{body}\n" for body in bodies)
    run = train_ngrams(table, *model, "dataset.column=body", name="table.csv")
    lm = nlpexp.load(run)
    assert lm.evaluate("table.csv")["tokens"] == 7 * 60
    assert lm.evaluate("table.csv", column="text")["tokens"] == 2 * 60
    assert cli("predict", run.path, "table.csv").out.count("\t7\n") == 60
    assert lm.predict({"text": ["title"], "body": bodies[:1]}) == lm.predict(bodies[:1])
    Path("plain.txt").write_text(generate_sentences(3))
    assert lm.evaluate("plain.txt")["tokens"] == 21


def test_run_metrics_charge_for_unknown_words_as_evaluate_does():
    Path("test.txt").write_text("the yak\xa0in the <unk> zzz yak\n", "utf-8")
    run = train_ngrams(generate_sentences(99).replace(" in", "\xa0in"), "dataset.test=test.txt")
    lm = nlpexp.load(run)
    assert "in" in lm.vocabulary.ids
    bits = -lm.predict(["the yak in the <unk> zzz yak"])[0].log_probability / math.log(2)
    expected = pytest.approx(bits / len("the yak in the ? zzz yak\n"))
    assert run.metrics["test"]["bits_per_character"] == expected
    assert lm.evaluate("test.txt")["bits_per_character"] == expected


def test_format_1_run_with_no_break_spaces_resumes_and_keeps_its_tokens():
    text = generate_sentences(99).replace(" in", "\xa0in")
    settings = ["model=lstm_lm", "+dataset.split_version=1", "trainer.max_steps=2"]
    run = train_ngrams(text, *settings)
    resumed = nlpexp.train(f"resume={run.path}", "trainer.max_steps=3", quiet=True)
    assert nlpexp.load(resumed).tokenizer.split("cat\xa0in the\xa0barn") == [
        "cat\xa0in",
        "the",
        "barn",
    ]
