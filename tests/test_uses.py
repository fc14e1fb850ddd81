"""The example scripts, which use a language model through its public interface."""

import math
import runpy
import sys
from itertools import product
from pathlib import Path

import pytest
import rescore
from authorship import AuthorRanker
from conftest import ROOT, generate_sentences
from spell import Speller, generate_edits

import nlpexp
from nlpexp.errors import DataError, RunError


def train_ngrams(text, *settings):
    Path("train.txt").write_text(text, "utf-8")
    data = ["dataset=files", "dataset.train=train.txt", "dataset.tokenizer=words"]
    return nlpexp.train("model=ngram_lm", *data, *settings, quiet=True).path


@pytest.fixture
def script(monkeypatch, capsys):
    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")
        return capsys.readouterr()

    return run_script


def test_generate_edits():
    expected = {"ab", "a", "b", "ba", "xb", "ax", "xab", "axb", "abx"}
    assert generate_edits("ab", ["x"]) == expected


def test_spelling_uses_context_and_keeps_other_text(script):
    text = generate_sentences(900) + "the cot in the house is small .\n" * 100
    run = train_ngrams(text, "dataset.lowercase=true")
    corrections = {
        "The cct in the barn purrs": "The cat in the barn purrs",
        "Teh  cct in the house is small.": "The  cot in the house is small.",
        "the cot in the tree purrs": "the cat in the tree purrs",
        "the owl in the fyelt hoots": "the owl in the field hoots",
        "the zebra, 3rd <unk> don't": "the zebra, 3rd <unk> don't",
        "": "",
    }
    Path("typed.txt").write_text("\n".join(corrections) + "\n")
    printed = script("spell.py", run, "typed.txt", "--edit-cost=4").out
    assert printed.splitlines() == list(corrections.values())


def test_spelling_handles_punctuation_with_a_whitespace_tokenizer():
    lm = nlpexp.load(train_ngrams(generate_sentences(99), "dataset.tokenizer=whitespace"))
    assert Speller(lm).correct("the cat in the barn prurs.") == "the cat in the barn purrs."


def test_spelling_requires_a_word_model():
    with pytest.raises(RunError, match="model of words"):
        Speller(nlpexp.load(train_ngrams(generate_sentences(50), "dataset.tokenizer=chars")))


def test_unknown_words_share_the_probability_of_unk():
    lm = nlpexp.load(train_ngrams("a b a b ab ab ba\n" * 3 + "bb\naa\n", "model.order=1"))
    words = {"".join(word) for n in range(1, 13) for word in product("ab", repeat=n)}
    scores = [score for score, _ in lm.predict(words.difference(lm.vocabulary.tokens))]
    share = sum(map(math.exp, scores)) / math.exp(lm.predict(["<unk>"])[0].log_probability)
    assert 0.2 < share < 1  # the rest is for the empty word, and for other letters


def test_authorship_does_not_favor_a_small_vocabulary(script):
    author_run = train_ngrams(generate_sentences(300))
    unrelated_run = train_ngrams("".join(f"rare{n} odd{n} word{n}, and\n" for n in range(300)))
    text = "the cat in the tree hoots\n\nthe barn in the dog purrs\n"
    models = [nlpexp.load(run) for run in (author_run, unrelated_run)]
    closed_scores = [lm.predict(["cat tree dog"], closed_vocabulary=True)[0][0] for lm in models]
    assert closed_scores[0] < closed_scores[1]
    open_scores = AuthorRanker(models).score_text(["cat tree dog"])
    assert open_scores[0] > open_scores[1]
    Path("text.txt").write_text(text)
    ranked = script("authorship.py", "text.txt", unrelated_run, author_run).out.splitlines()
    assert [line.split("\t")[1] for line in ranked] == [str(author_run), str(unrelated_run)]


def test_authorship_requires_one_tokenizer():
    runs = (
        train_ngrams(generate_sentences(50)),
        train_ngrams(generate_sentences(50), "dataset.lowercase=true"),
    )
    with pytest.raises(RunError, match="different tokenizers"):
        AuthorRanker([nlpexp.load(run) for run in runs])


@pytest.mark.parametrize(
    ("source", "target", "distance"), [("kitten", "sitting", 3), ("", "ab", 2), ("ab", "ba", 2)]
)
def test_edit_distance(source, target, distance):
    assert (
        rescore.compute_edit_distance(source, target)
        == rescore.compute_edit_distance(target, source)
        == distance
    )


def test_rescoring_lowers_the_error_rate(trained_run, script):
    Path("lists").write_text(
        "10 ||| the owl in tree hoots ||| -2\n"
        "10 ||| the owl in the field hoots ||| -2.1\n"
        "9 ||| the cat in the barn barks ||| LM0= -3 ||| -1.0\n"
        "9 ||| the cat in the barn purrs ||| LM0= -4 ||| -1.5\n"
    )
    best = "the cat in the barn purrs\nthe owl in the field hoots\n"
    Path("references").write_text(best.replace("field", "tree"))
    output = script("rescore.py", trained_run.path, "lists", "--references=references")
    assert output.out == best
    assert "16.67% before, 8.33% after, 8.33% at best" in output.err

    lists = rescore.read_lists(Path("lists"), nlpexp.load(trained_run))
    evaluator = rescore.ErrorRateEvaluator(lists, best.splitlines())
    assert evaluator.compute_error_rate(*evaluator.tune()) == 0 < evaluator.compute_error_rate(0, 0)
    with pytest.raises(DataError, match="2 lists, and 1 references"):
        rescore.ErrorRateEvaluator(lists, ["one"])


@pytest.mark.parametrize("line", ["a ||| no score", "a ||| text ||| high", "a ||| text ||| nan"])
def test_malformed_list_error_names_its_line(trained_run, line):
    Path("lists").write_text(f"a ||| fine ||| 0\n\n{line}\n")
    with pytest.raises(DataError, match="line 3"):
        rescore.read_lists(Path("lists"), nlpexp.load(trained_run))
