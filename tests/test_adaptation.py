import json
import math
import random
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import generate_sentences

import nlpexp
from nlpexp.analysis import language_models
from nlpexp.analysis.language_models import (
    SEGMENT_TOKENS,
    DynamicEvaluator,
    find_learning_rate,
    find_mixture_weight,
)
from nlpexp.errors import RunError, SettingsError
from nlpexp.models.lstm_lm import LstmLM


def make_repeated_lines(seed):
    """Return three lines that are unlike the training data, each repeated 30 times."""
    generator, words = random.Random(seed), ["cat", "barn", "owl", "tree", "moos", "in"]
    return "".join((" ".join(generator.sample(words, 4)) + "\n") * 30 for _ in range(3))


@pytest.fixture
def texts():
    for seed, name in enumerate(["valid", "test", "other"]):
        Path(name).write_text(make_repeated_lines(seed))


@pytest.fixture(scope="module")
def unigram_run(small_overrides, tmp_path_factory):
    run_dir = f"hydra.run.dir={tmp_path_factory.mktemp('unigram_run')}"
    return nlpexp.train(
        *small_overrides[:4], "model=ngram_lm", "model.order=1", run_dir, quiet=True
    )


def test_cache_matches_its_definition(monkeypatch):
    monkeypatch.setattr(language_models, "CACHE_TOKENS", 6)
    monkeypatch.setattr(language_models, "CACHE_BLOCK_TOKENS", 4)
    features, ids = torch.randn(15, 3), np.random.default_rng(0).integers(3, size=15)
    expected = [math.nan]
    for t in range(1, 15):
        past = range(max(0, t - 6), t)
        weights = {
            i: (5 * torch.cosine_similarity(features[t], features[i], 0)).exp() for i in past
        }
        expected.append(
            float(sum(weights[i] for i in past if ids[i] == ids[t]) / sum(weights.values()))
        )
    (actual,) = language_models.compute_cache_probabilities(features, ids, [5])
    assert actual.tolist() == pytest.approx(expected, abs=1e-5, nan_ok=True)


def test_mixture_weight_of_a_worked_example():
    p, q = np.array([1.0, 1, 1, 0]), np.array([0.0, 0, 0, 1])
    assert find_mixture_weight(p, q) == pytest.approx(1 / 4, abs=1e-5)


@pytest.mark.parametrize("first", [1 / 16, 1, 2, 32])
def test_learning_rate_search_avoids_divergence(first):
    assert find_learning_rate(lambda rate: -rate if rate <= 1 else math.inf, first) == 1


@pytest.mark.parametrize("context", ["stream", "line"])
def test_dynamic_evaluation_scores_each_token_before_updating(train, texts, context):
    lm = nlpexp.load(train("trainer.max_steps=50", f"dataset.context={context}"), device="cpu")
    ids = lm.read("test")
    static = lm.score_ids(ids).log_probabilities
    evaluator = DynamicEvaluator(lm, lm.read("valid"))
    dynamic = np.log(evaluator.score(ids, 1e-3).p)
    assert dynamic[:5] == pytest.approx(static[:5], abs=1e-4)
    assert dynamic.mean() > static.mean()
    assert np.log(evaluator.score(ids, 0.0).p) == pytest.approx(static, abs=1e-4)
    assert lm.score_ids(ids).log_probabilities.tolist() == static.tolist()

    # A distribution sums to 1 only if it has not seen the token that it predicts.
    position, total = 2 * SEGMENT_TOKENS + 2, 0
    for word in range(len(lm.vocabulary)):
        changed = np.concatenate([ids[:position], [word]]).astype(np.int32)
        total += evaluator.score(changed, 1e-3).p[-1]
    assert total == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("methods", ["cache", "dynamic", "dynamic_cache"])
def test_adaptive_metrics_are_separate_and_tuned_on_validation_data(trained_run, texts, methods):
    options = dict.fromkeys(methods.split("_"), True) | {"valid": "valid", "device": "cpu"}
    metrics, other = (
        nlpexp.evaluate_adaptive(trained_run, t, **options) for t in ("test", "other")
    )
    static = nlpexp.load(trained_run, device="cpu").evaluate("test")
    assert metrics.items() > static.items()
    assert metrics[f"{methods}_perplexity"] < static["perplexity"] / 2
    settings = (
        metrics.keys() - static.keys() - {f"{methods}_perplexity", f"{methods}_bits_per_character"}
    )
    assert settings and all(metrics[name] == other[name] for name in settings)


def test_cache_runs_the_network_once_over_each_text(trained_run, texts):
    with mock.patch.object(LstmLM, "forward", autospec=True, side_effect=LstmLM.forward) as forward:
        nlpexp.evaluate_adaptive(trained_run, "test", cache=True, valid="valid")
    lm = nlpexp.load(trained_run)
    read = sum(call.args[1].numel() for call in forward.call_args_list)
    assert read == len(lm.read("test")) + len(lm.read("valid"))


def test_mixed_perplexity_matches_mixed_next_word_probabilities(cli, trained_run, unigram_run):
    Path("valid").write_text(generate_sentences(100) + make_repeated_lines(0))
    Path("text").write_text(generate_sentences(3, seed=7))
    command = [
        "evaluate",
        trained_run.path,
        "text",
        "--mix",
        unigram_run.path,
        "--valid=valid",
        "--json",
    ]
    metrics = json.loads(cli(*command).out)
    weight, words, loss = (
        metrics["mixed_weight"],
        generate_sentences(3, seed=7).replace("\n", " <eos> "),
        0,
    )
    models = [nlpexp.load(run, device="cpu") for run in (trained_run, unigram_run)]
    for n, word in enumerate(words := words.split()):
        p, q = (dict(m.next_words(" ".join(words[:n]), k=None))[word] for m in models)
        loss -= math.log((1 - weight) * p + weight * q) / len(words)
    assert 0.01 < weight < 0.99
    assert metrics["mixed_perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)


def test_invalid_adaptive_options_name_the_cause(train, trained_run, unigram_run, texts):
    with pytest.raises(SettingsError, match="need a neural model"):
        nlpexp.evaluate_adaptive(unigram_run, "test", cache=True)
    with pytest.raises(SettingsError, match="is the validation text"):
        nlpexp.evaluate_adaptive(trained_run, "test", cache=True, valid="test")
    with pytest.raises(SettingsError, match="may have trained on"):
        other = train("dataset.valid=valid", "trainer.max_steps=1")
        nlpexp.evaluate_adaptive(trained_run, "test", mix=other)
    small_vocabulary_run = train("dataset.max_vocab=8", "trainer.max_steps=1")
    with pytest.raises(SettingsError, match="different vocabularies"):
        nlpexp.evaluate_adaptive(trained_run, "test", mix=small_vocabulary_run, valid="valid")
    shutil.copytree(trained_run.path / "model", "model")
    with pytest.raises(RunError, match="--valid"):
        nlpexp.evaluate_adaptive("model", "test", cache=True)


def test_changed_validation_data_is_refused(train, trained_run, texts):
    run = train("dataset.valid=valid", "trainer.max_steps=1", f"init_from={trained_run.path}")
    assert "cache_weight" in nlpexp.evaluate_adaptive(run, "test", cache=True)
    Path("valid").write_text(make_repeated_lines(9))
    with pytest.raises(RunError, match="has changed"):
        nlpexp.evaluate_adaptive(run, "test", cache=True)
