import gzip
import json
import math
import random
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from conftest import assert_identical, load_saved_weights

import nlpexp
from nlpexp.errors import Interrupted, RunError, SettingsError
from nlpexp.tasks.language_model import predictor
from nlpexp.tasks.ngrams import predictor as ngram_model

SMOOTHINGS = ["kneser_ney", "backoff", "add_delta"]
END = "<eos>"


def make_zipf_lines(count, seed):
    generator = random.Random(seed)
    words, weights = [f"w{n}" for n in range(150)], [(n + 1) ** -1.4 for n in range(150)]
    return [
        " ".join(generator.choices(words, weights, k=generator.randrange(9))) for _ in range(count)
    ]


TRAIN, TEST = make_zipf_lines(700, 0), make_zipf_lines(40, 1)


def train_ngrams(*settings, train=TRAIN):
    for split, lines in {"train": train, "test": TEST}.items():
        Path(split).write_text("\n".join(lines) + "\n", "utf-8")
    data = ["dataset=files", "dataset.train=train", "dataset.valid=test", "dataset.min_count=1"]
    return nlpexp.train("model=ngram_lm", *data, *settings, quiet=True)


def build_reference_model(tokens, vocabulary, order, smoothing, by_line):
    """p(word, history), from the definitions in Chen and Goodman (1998)."""
    raw, history = Counter(), [END]
    for token in tokens:
        raw.update({(*history[len(history) - n :], token) for n in range(len(history) + 1)})
        history = [*([] if by_line and token == END else history), token]
        history = history[max(0, len(history) + 1 - order) :]
    raw = Counter({gram: n for gram, n in raw.items() if len(gram) <= order})
    counts = raw
    if smoothing == "kneser_ney":
        counts = Counter(gram[1:] for gram in raw if len(gram) > 1)
        for gram in raw:
            if len(gram) == order or (by_line and len(gram) > 1 and gram[0] == END):
                counts[gram] = raw[gram]

    @cache
    def discounts(length):
        n = Counter(c for gram, c in counts.items() if len(gram) == length)
        if n[1] and n[2] and n[3] and n[4]:
            y = n[1] / (n[1] + 2 * n[2])
            if min(d := [k - (k + 1) * y * n[k + 1] / n[k] for k in (1, 2, 3)]) > 0:
                return [0, *d]
        return [0, 0.5, 1, 1.5]

    @cache
    def distribution(context):
        seen = [counts[*context, word] for word in vocabulary]
        if smoothing == "add_delta":
            return [(c + 0.3) / (sum(seen) + 0.3 * len(seen)) for c in seen]
        lower = distribution(context[1:]) if context else [1 / len(seen)] * len(seen)
        if not any(seen):
            return lower
        kept = [(c - discounts(len(context) + 1)[min(c, 3)]) / sum(seen) for c in seen]
        if smoothing == "backoff" and context:
            lower = [0 if c else p for c, p in zip(seen, lower, strict=True)]
        share = (1 - sum(kept)) / sum(lower)
        return [k + share * p for k, p in zip(kept, lower, strict=True)]

    return lambda history: distribution(tuple(history[max(0, len(history) + 1 - order) :]))


@pytest.mark.parametrize(
    ("order", "context"),
    [(1, "line"), (2, "line"), (4, "line"), (7, "line"), (2, "stream"), (3, "stream")],
)
@pytest.mark.parametrize("smoothing", SMOOTHINGS)
def test_probabilities_match_the_reference_implementation(monkeypatch, smoothing, order, context):
    monkeypatch.setattr(ngram_model, "BLOCK_TOKENS", 37)
    settings = [f"model.order={order}", f"model.smoothing={smoothing}"]
    settings += [f"dataset.context={context}", *["model.delta=0.3"] * (smoothing == "add_delta")]
    run = train_ngrams(*settings)
    lm = nlpexp.load(run)
    words = lm.vocabulary.tokens
    tokens = [token for line in TRAIN for token in (*line.split(), END)]
    p = build_reference_model(tokens, words, order, smoothing, context == "line")

    logs, top_matches, history, text = [], [], [END], ""
    for token in lm.encode("\n".join(TEST) + "\n"):
        ranked = lm.next_words(text, k=None)
        actual = dict(ranked)
        if context == "line" or len(history) >= order:  # a stream's start has no counts of its own
            np.testing.assert_allclose([actual[word] for word in words], p(history), rtol=1e-5)
        explained = lm.explain(f"{text} {words[token]}")[-1].probability
        assert explained == pytest.approx(actual[words[token]], rel=1e-5)
        logs.append(math.log(actual[words[token]]))
        top_matches.append(ranked[0].word == words[token])
        history = [*([] if context == "line" and words[token] == END else history), words[token]]
        text = " ".join([*text.split()[-12:], words[token]])  # more than a line, or any order
    assert run.metrics["valid"]["loss"] == pytest.approx(-sum(logs) / len(logs), rel=1e-5)
    assert run.metrics["valid"]["accuracy"] == sum(top_matches) / len(top_matches)


def build_arpa_scorer(path):
    """A line's log10 probability, by the rules of the format."""
    rows = [line.split("\t") for line in Path(path).read_text("utf-8").split("\n") if "\t" in line]
    logs = {tuple(row[1].split(" ")): float(row[0]) for row in rows}
    weights = {tuple(row[1].split(" ")): float(row[2]) for row in rows if len(row) == 3}

    def log(gram):
        return logs[gram] if gram in logs else weights.get(gram[:-1], 0) + log(gram[1:])

    def score(line):
        words = ("<s>", *(w if (w,) in logs else "<unk>" for w in line.split()), "</s>")
        return sum(log(words[: n + 1]) for n in range(1, len(words)))

    return score


@pytest.fixture(params=["reference", "kenlm"])
def read_arpa(request):
    if request.param == "kenlm":
        return lambda path: pytest.importorskip("kenlm").Model(path).score
    return build_arpa_scorer


@pytest.mark.parametrize("order", [1, 2, 5])
@pytest.mark.parametrize("smoothing", SMOOTHINGS)
def test_exported_arpa_gives_the_same_scores(cli, read_arpa, smoothing, order):
    run = train_ngrams(
        f"model.order={order}", f"model.smoothing={smoothing}", train=[*TRAIN, "w1 <unk>"]
    )
    assert cli("ngram", "export", run.path).status == 0
    peer, lines = read_arpa("model.arpa"), [*TEST, "w1 unheard w0"]
    expected = [peer(line) * math.log(10) for line in lines]
    scores = nlpexp.load(run).predict(lines, closed_vocabulary=True)
    assert [score for score, _ in scores] == pytest.approx(expected, 1e-5)


def test_export_escapes_reserved_tokens(read_arpa):
    lm = nlpexp.load(train_ngrams("model.order=2", train=["<s> a </s> <UNK> <U+003C>s> a"] * 2))
    lm.save_arpa("words.arpa.gz")
    text = gzip.decompress(Path("words.arpa.gz").read_bytes()).decode()
    assert "\t<s> <U+003C>s>\n" in text and "\t<U+003C>UNK> <U+003C>U+003C>s>\n" in text

    lm = nlpexp.load(train_ngrams("dataset.tokenizer=chars"))
    lm.save_arpa("chars.arpa")
    expected = read_arpa("chars.arpa")("w 1 <U+0020> w 2") * math.log(10)
    assert lm.predict(["w1 w2"])[0].log_probability == pytest.approx(expected, 1e-5)


def test_export_refuses_existing_files_and_unsupported_models(cli, trained_run):
    Path("model.arpa").write_text("mine")
    assert "--force" in cli("ngram", "export", train_ngrams().path).err
    assert Path("model.arpa").read_text() == "mine"
    assert "no n-gram model" in cli("ngram", "export", trained_run.path, "--force").err
    with pytest.raises(RunError, match="cross lines"):
        nlpexp.load(train_ngrams("dataset.context=stream")).save_arpa("stream.arpa")


def test_batched_scores_equal_single_line_scores(monkeypatch):
    lm, lines = nlpexp.load(train_ngrams("dataset.context=stream")), [*TEST, "w1\nw2 <eos>", *TEST]
    expected = [lm.predict([line])[0] for line in lines]
    monkeypatch.setattr(predictor, "BLOCK_CHARACTERS", 7)
    monkeypatch.setattr(type(lm), "min_bulk_characters", 0)
    assert lm.predict(lines) == expected and expected[len(TEST)].tokens == 5


def test_explain_worked_example(cli):
    run = train_ngrams("model.order=2", train=["a b", "a b", "a c", "c b"])
    unigram, bigram = nlpexp.load(run).explain("a b")
    # b follows 2 words, among 7 kinds of bigram. So few counts get the discounts 0.5 and 1.
    p = (2 - 1) / 7 + (3.5 / 7) / 5
    assert unigram == ((), "b", 12, 3, 2, pytest.approx(3.5 / 7), pytest.approx(p))
    assert bigram == (("a",), "b", 3, 2, 2, pytest.approx(1.5 / 3), pytest.approx(1 / 3 + p / 2))
    assert "p(b | a)" in cli("ngram", "explain", run.path, "a", "b").out


@pytest.mark.parametrize("smoothing", SMOOTHINGS)
@pytest.mark.parametrize("text", [["a"], ["a a a a a a a a"] * 50, ["a <unk>", "a a", "a"]])
def test_degenerate_text_gives_probabilities_that_sum_to_one(smoothing, text):
    lm = nlpexp.load(train_ngrams(f"model.smoothing={smoothing}", train=text))
    for prompt in ("", "a", "a a a a a", "new"):
        lines = [f"{prompt} {word}" for word in lm.vocabulary.tokens]
        assert sum(lm.explain(line)[-1].probability for line in lines) == pytest.approx(1)
    assert len(lm.generate(tokens=5, seed=0)) >= 5


def test_interrupted_run_resumes_to_the_same_model(interrupt_at):
    with interrupt_at(1), pytest.raises(Interrupted):
        train_ngrams("hydra.run.dir=cut")
    resumed, whole = (
        nlpexp.train("resume=cut", quiet=True),
        train_ngrams("trainer.max_seconds=0.001"),
    )
    assert resumed.metrics["valid"] == whole.metrics["valid"]
    assert_identical(load_saved_weights(resumed), load_saved_weights(whole))


@pytest.mark.parametrize("array", ["starts", "words", "levels"])
def test_trie_with_out_of_range_indices_is_refused(array):
    run = train_ngrams()
    weights = {name: tensor.clone() for name, tensor in load_saved_weights(run).items()}
    weights[array][5] = 10**9
    safetensors.torch.save_file(weights, run.path / "model/weights.safetensors")
    with pytest.raises(RunError, match="damaged"):
        nlpexp.load(run)


@pytest.mark.parametrize("setting", ["model.delta=0.1", "optimizer=sgd", "trainer.bptt=3"])
def test_inapplicable_setting_is_an_error(setting):
    with pytest.raises(SettingsError, match=setting.partition("=")[0]):
        train_ngrams(setting)


def test_sweep_ranks_all_language_models_on_one_vocabulary(cli, small_overrides):
    models = "model=ngram_lm,window_lm,rnn_lm,gru_lm,lstm_lm,transformer_lm"
    swept = cli(
        "train", "-m", *small_overrides, models, "trainer.max_steps=2", "hydra.sweep.dir=all"
    )
    assert swept.status == 0 and swept.out.count("\nrank ") == 1 and "\n6 " in swept.out
    runs = [json.loads(path.read_text()) for path in Path("all").glob("*/metrics.json")]
    assert len(runs) == 6
    assert all(run["data"] == runs[0]["data"] and run["test"]["tokens"] == 490 for run in runs)
