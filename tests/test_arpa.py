"""Reading ARPA files. Writing them is tested with the n-gram models."""

import itertools
import json
import math
import random
from pathlib import Path

import pytest
import rescore
from conftest import generate_sentences

import nlpexp
from nlpexp.errors import DataError

EXAMPLE_ARPA = """\
Made by hand.

\\data\\
ngram 1=5
ngram 2=3
ngram 3=1

\\1-grams:
-2\t<unk>
-99\t<s>\t-0.5
-0.7\t</s>
-0.4\ta\t-0.3
-0.6\tb\t-0.2

\\2-grams:
-0.2\t<s> a\t-0.1
-0.3\ta b\t-0.4
-0.1\tb </s>

\\3-grams:
-0.05\t<s> a b

\\end\\
"""
# To base 10, a term or two for each word and for the end of the line.
SCORES = {
    "a b": -0.2 - 0.05 + (-0.4 - 0.1),
    "b a": (-0.5 - 0.6) + (-0.2 - 0.4) + (-0.3 - 0.7),
    "a a": -0.2 + (-0.1 - 0.3 - 0.4) + (-0.3 - 0.7),
    "z": (-0.5 - 2) - 0.7,
    "": -0.5 - 0.7,
}


def load(text):
    Path("lm.arpa").write_text(text, "utf-8")
    return nlpexp.load("lm.arpa")


def score_lines(lm, lines):
    return [score / math.log(10) for score, _ in lm.predict(list(lines), closed_vocabulary=True)]


def test_worked_example():
    assert score_lines(load(EXAMPLE_ARPA), SCORES) == pytest.approx([*SCORES.values()])


def test_missing_unk_gets_the_score_of_kenlm():
    lm = load(EXAMPLE_ARPA.replace("-2\t<unk>\n", "").replace("1=5", "1=4"))
    assert score_lines(lm, ["z", "a b"]) == pytest.approx([-0.5 - 100 - 0.7, SCORES["a b"]])


@pytest.mark.parametrize(
    ("word", "collider"), [("é", "e\u0301"), ("<unk>", "<UNK>"), ("b", "<eos>")], ids=ascii
)
def test_colliding_words_stay_distinct(word, collider):
    text = EXAMPLE_ARPA.replace("1=5", "1=6").replace("-0.7\t", f"-5\t{collider}\n-0.7\t")
    lm = load(text.replace("\tb", "\té").replace(" b", " é") if word == "é" else text)
    expected = SCORES["z"] if word == "<unk>" else -0.5 - 0.6 - 0.1
    assert score_lines(lm, [word]) == pytest.approx([expected])


@pytest.mark.parametrize(
    ("tokenizer", "order"), [("whitespace", 1), ("whitespace", 4), ("chars", 3)]
)
def test_export_loads_with_the_same_scores(tokenizer, order):
    Path("train.txt").write_text(
        generate_sentences(60) + "<s> </s> <UNK> <U+003C>s> été\n\n" * 5, "utf-8"
    )
    settings = [f"dataset.tokenizer={tokenizer}", f"model.order={order}", "dataset.train=train.txt"]
    original = nlpexp.load(nlpexp.train("model=ngram_lm", "dataset=files", *settings, quiet=True))
    original.save_arpa("lm.arpa.gz")
    loaded = nlpexp.load("lm.arpa.gz")
    lines = [
        *generate_sentences(5, seed=1).split("\n"),
        "the yak purrs",
        "<UNK> <s> <U+003C>s> </s> été",
    ]
    assert score_lines(loaded, lines) == pytest.approx(score_lines(original, lines), 1e-5)
    expected = dict(original.next_words("the cat", k=None))
    assert dict(loaded.next_words("the cat", k=None)) == pytest.approx(expected, 1e-4)


def make_random_model(seed, is_pruned):
    """Each n-gram's log-probability and weight. If pruned, its shorter forms may be missing."""
    rng = random.Random(seed)
    grams = {(word,) for word in ("<unk>", "<s>", "</s>", *"abc")}
    for length in (2, 3, 4):
        middles = [["a", "b", "c", "<unk>"]] * (length - 2)
        grams |= {
            gram
            for gram in itertools.product(["<s>", *"abc"], *middles, [*"abc", "</s>"])
            if (is_pruned or {gram[1:], gram[:-1]} <= grams)
            and rng.random() < (0.3 if is_pruned else 0.8)
        }
    return {
        gram: (-rng.randint(1, 30) / 10, rng.randint(-9, 2) / 10 * (len(gram) < 4))
        for gram in rng.sample(sorted(grams), len(grams))
    }


def format_arpa(model):
    sections = [
        [f"{p}\t{' '.join(g)}" + f"\t{w}" * (n < 4) for g, (p, w) in model.items() if len(g) == n]
        for n in (1, 2, 3, 4)
    ]
    head = [f"ngram {n}={len(rows)}" for n, rows in enumerate(sections, 1)]
    body = [line for n, rows in enumerate(sections, 1) for line in ("", f"\\{n}-grams:", *rows)]
    return "\n".join(["\\data\\", *head, *body, "", "\\end\\", ""])


def compute_backoff_score(model, gram):
    if gram in model:
        return model[gram][0]
    return model.get(gram[:-1], (0, 0))[1] + compute_backoff_score(model, gram[1:])


LINES = [" ".join(words) for n in range(5) for words in itertools.product("abcz", repeat=n)]


@pytest.mark.parametrize("seed", range(4))
def test_pruned_model_matches_the_backoff_definition(seed):
    model = make_random_model(seed, is_pruned=True)
    assert any(gram[:-1] not in model for gram in model if len(gram) == 4)
    assert any(gram[1:] not in model for gram in model if len(gram) == 4)

    def score(line):
        words = ("<s>", *line.replace("z", "<unk>").split(), "</s>")
        return sum(compute_backoff_score(model, words[: end + 1]) for end in range(1, len(words)))

    lm = load(format_arpa(model))
    assert score_lines(lm, LINES) == pytest.approx(list(map(score, LINES)), abs=1e-4)
    for word in "abc":
        expected = 10 ** compute_backoff_score(model, ("<s>", "b", "a", word))
        assert lm.explain(f"b a {word}")[-1].probability == pytest.approx(expected, 1e-4)


def test_scores_match_kenlm():
    kenlm = pytest.importorskip("kenlm")
    no_unk = EXAMPLE_ARPA.replace("-2\t<unk>\n", "").replace("1=5", "1=4")
    for text in (EXAMPLE_ARPA, no_unk, format_arpa(make_random_model(0, is_pruned=False))):
        lm = load(text.removeprefix("Made by hand."))
        assert score_lines(lm, LINES) == pytest.approx(
            [*map(kenlm.Model("lm.arpa").score, LINES)], 1e-5
        )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\\data\\", "", "does not start as an ARPA file"),
        ("\\end\\", "", "is truncated"),
        ("2=3", "2=4", "declares 4 2-grams, and has 3"),
        ("ngram 3=1\n", "", r"line 19 should be \\end\\"),
        ("\\2-grams:", "\\3-grams:", r"line 15 should be \\2-grams:"),
        ("-0.6\tb", "-0.6\ta", "lists one of its 1-grams twice"),
        ("b </s>", "a b", "lists one of its 2-grams twice"),
        ("b </s>", "c </s>", "line 18 has 'c', which is not a 1-gram"),
        ("b </s>", "b", "line 18 is not a log-probability, 2 words"),
        ("b </s>", "b a a", "line 18 is not"),
        ("-0.1\tb", "0.1\tb", "line 18 is not"),
        ("-0.1\tb", "nan\tb", "line 18 is not"),
        ("b\t-0.4", "b\tinf", "line 17 is not"),
        ("\\end\\", "\\end\\\n" + EXAMPLE_ARPA, "line 26 starts a second model"),
        ("-0.1\tb", "-0,1\tb", "line 18 is not"),
        ("</s>", "END", "lacks <s> or </s>"),
    ],
)
def test_malformed_file_is_refused(old, new, message):
    with pytest.raises(DataError, match=f"lm.arpa,? {message}"):
        load(EXAMPLE_ARPA.replace(old, new))


def test_binary_file_error_points_to_the_run_directory():
    Path("vectors.bin").write_bytes(b"1 1\nword \x00\x00\x80\x3f\n")
    with pytest.raises(DataError, match=r"give a run.*--model-encoding"):
        nlpexp.load("vectors.bin")


def test_arpa_file_rescores_lists_with_unknown_words():
    Path("lists").write_text("0 ||| b a ||| 0\n0 ||| a zz ||| 0\n0 ||| a b ||| -0.1\n")
    lists = rescore.read_lists(Path("lists"), load(EXAMPLE_ARPA))
    assert [best.text for best in rescore.select_best(lists, weight=1, bonus=0)] == ["a b"]


def test_commands_accept_an_arpa_file(cli):
    Path("lm.arpa").write_text(EXAMPLE_ARPA, "utf-16")
    Path("a.txt").write_text("a b\nb a\n")
    assert "--model-encoding" in cli("predict", "lm.arpa", "a.txt").err

    def run(*words):
        status, out, err = cli(*words, "--model-encoding=utf-16")
        assert status == 0, err
        return out

    perplexity = json.loads(run("evaluate", "lm.arpa", "a.txt", "--json"))["perplexity"]
    assert perplexity == pytest.approx(10 ** -((SCORES["a b"] + SCORES["b a"]) / 6))
    score, tokens = run("predict", "lm.arpa", "a.txt").split()[:2]
    assert (float(score), tokens) == (pytest.approx(SCORES["a b"] * math.log(10), 1e-3), "3")
    assert run("suggest", "lm.arpa", "a", "-k", 1).split()[0] == "b"
    assert run("generate", "lm.arpa", "--temperature=0", "--tokens=5").split() == [*"abab"]
    last = run("ngram", "explain", "lm.arpa", "a", "b").splitlines()[-1]
    assert "p(b | <eos> a)" in last and last.endswith(f"{10**-0.05:.4g}")


@pytest.mark.parametrize("space", ["\f", "\v", "\x85", "\xa0", "\u2028"])
def test_only_spaces_and_tabs_separate_fields(space):
    text = EXAMPLE_ARPA.replace("1=5", "1=6").replace("-2\t<unk>", f"-2\t<unk>\n-3\ta{space}1")
    Path("a.arpa").write_bytes(text.encode())
    model = nlpexp.load("a.arpa")
    assert f"a{space}1" in model.vocabulary.tokens
    assert model.predict(["a b"])[0].log_probability == pytest.approx(SCORES["a b"] * math.log(10))
