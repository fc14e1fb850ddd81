import io
import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import VERBS, generate_sentences

import nlpexp
from nlpexp.tasks.language_model.data import PADDING, Batches, build_spans
from nlpexp.tasks.language_model.decoding import Sampler


@pytest.fixture(scope="module")
def lm(trained_run):
    return nlpexp.load(trained_run, device="cpu")


def score_in_one_pass(lm, text):
    """Return each token's log-probability and top-1 match, from one pass with torch's softmax."""
    ids = torch.tensor([lm.vocabulary.eos, *lm.vocabulary.encode(lm.tokenizer.split(text))]).long()
    with torch.no_grad():
        features, _ = lm.model(ids[:-1, None], ())
        logits = features[:, 0] @ lm.model.embedding.weight.T + lm.model.softmax.bias.T
    log_probabilities = logits.double().log_softmax(1).gather(1, ids[1:, None])[:, 0]
    return log_probabilities, logits.argmax(1) == ids[1:]


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 4), (50, 7), (4, 500)])
def test_batches_predict_every_token_once_from_its_predecessor(rows, width):
    ids = np.arange(1, 101, dtype=np.int32)
    spans = build_spans(np.array([0, 1, 40, 43, 44, 70, 100]), context_length=2)
    pairs = []
    for batch in Batches(ids, 0, spans, rows, width, np.random.default_rng(0)):
        is_target = batch.targets != PADDING
        assert batch.size == is_target.sum()
        pairs += zip(
            batch.inputs[is_target].tolist(), batch.targets[is_target].tolist(), strict=True
        )
    assert sorted(pairs) == [(number, number + 1) for number in range(100)]


@pytest.mark.parametrize("lines", [3, 1500])
def test_perplexity_equals_one_pass_over_the_whole_text(lm, lines):
    text = generate_sentences(lines, seed=9) + "\nthe zebra in the barn moos\n"
    Path("text.txt").write_text(text)
    log_probabilities, is_top = score_in_one_pass(lm, text)
    metrics = lm.evaluate("text.txt")
    assert metrics["tokens"] == 7 * lines + 8
    assert metrics["unknown_rate"] == 1 / metrics["tokens"]
    assert metrics["perplexity"] == pytest.approx(
        math.exp(-log_probabilities.mean().item()), rel=1e-4
    )
    assert metrics["accuracy"] == pytest.approx(is_top.double().mean().item(), abs=1e-3)


def test_predict_and_next_words_obey_the_chain_rule(lm):
    words = ["the", "cat", "in", "the", "barn", "purrs", "<eos>"]
    distributions = [dict(lm.next_words(" ".join(words[:n]), k=None)) for n in range(7)]
    assert [sum(p.values()) for p in distributions] == pytest.approx([1] * 7)
    chain = sum(math.log(p[word]) for p, word in zip(distributions, words, strict=True))
    (score,) = lm.predict([" ".join(words[:-1])])
    assert score == pytest.approx((chain, 7), rel=1e-4)
    assert chain == pytest.approx(score_in_one_pass(lm, " ".join(words))[0].sum().item(), rel=1e-4)


def test_greedy_generation_follows_the_prompt(lm):
    for who, verb in VERBS.items():
        prompt = f"the {who} in the tree"
        assert lm.generate(prompt, tokens=2, temperature=0) == f"{prompt} {verb}\n"


def test_generation_is_seeded_and_never_emits_unk(lm):
    first, again, other = (lm.generate(tokens=100, temperature=50, seed=s) for s in (1, 1, 2))
    assert first == again != other
    assert "<unk>" not in first


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [p / 0.345 for p in (0.01, 0.25, 0.0225, 0.0625)]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),
    ],
)
def test_sampling_distributions_of_a_worked_example(options, expected):
    defaults = {"tokens": 1, "temperature": 1, "top_k": None, "top_p": None, "seed": None}
    logits = np.log([0.1, 0.5, 0.15, 0.25])
    assert Sampler(**defaults | options).compute_probabilities(logits).tolist() == pytest.approx(
        expected
    )


@pytest.mark.parametrize("tokenizer", ["auto", "chinese"])
def test_chinese_is_generated_without_spaces(tokenizer):
    Path("中文.txt").write_text(
        "今天天气很好，我们去公园。\n明天下雨，他们在家看书。\n" * 80, "utf-8"
    )
    settings = ["dataset=files", "dataset.train=中文.txt", f"dataset.tokenizer={tokenizer}"]
    run = nlpexp.train(*settings, "model.dim=24", "trainer.max_steps=100", quiet=True)
    assert (
        nlpexp.load(run)
        .generate("今天天气", tokens=9, temperature=0)
        .startswith("今天天气很好，我们")
    )
    valid = run.metrics["valid"]
    bits_per_token = pytest.approx(math.log2(valid["perplexity"]))
    assert (valid["bits_per_character"] == bits_per_token) == (tokenizer == "auto")


def test_predict_uses_the_training_tokenizer(train):
    lm = nlpexp.load(
        train("dataset.lowercase=true", "dataset.tokenizer=words", "trainer.max_steps=2")
    )
    assert lm.predict(["The CAT, in"]) == lm.predict(["the cat , in"])


def test_commands_match_the_api(cli, trained_run, lm, corpus, monkeypatch):
    on_cpu = [trained_run.path, "--device=cpu"]
    evaluated = cli("evaluate", *on_cpu, corpus / "test.txt", "--json")
    assert json.loads(evaluated.out) == pytest.approx(trained_run.metrics["test"])

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"the cat\r\n\r\nmoos")))
    rows = [line.split("\t") for line in cli("predict", *on_cpu).out.splitlines()]
    assert [count for _, count in rows] == ["3", "1", "2"]
    expected = [score.log_probability for score in lm.predict(["the cat", "", "moos"])]
    assert [float(score) for score, _ in rows] == pytest.approx(expected, abs=1e-4)

    generated = cli("generate", *on_cpu, "--prompt=the yak", "--top-k=3", "--seed=4")
    assert generated.out == lm.generate("the yak", top_k=3, seed=4) + "\n"
    assert "read as <unk>: yak" in generated.err
