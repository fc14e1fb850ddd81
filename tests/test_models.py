"""The contract that every language model's YAML keeps."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from conftest import assert_identical, list_models, load_checkpoint_weights, load_saved_weights

import nlpexp
from nlpexp.errors import Interrupted

pytestmark = pytest.mark.parametrize("model", list_models("language_model"))

OPTIMAL_PERPLEXITY = 16 ** (1 / 7)
MEMORYLESS_PERPLEXITY = 64 ** (1 / 7)
LINES = ["the cat in the barn purrs", "", "the dog", "an unseen word", "the owl in the tree " * 30]


@pytest.mark.parametrize("context", ["stream", "line"])
def test_learns_what_needs_memory(train, model, context):
    metrics = train(f"model={model}", f"dataset.context={context}", "trainer.max_steps=600").metrics
    for split in ("valid", "test"):
        assert (
            0.98 * OPTIMAL_PERPLEXITY < metrics[split]["perplexity"] < 0.88 * MEMORYLESS_PERPLEXITY
        )


def test_passes_the_contract_check(cli, small_overrides, model):
    result = cli("check", *small_overrides, f"model={model}", "model.dropout=0.1")
    assert (result.status, result.out.count("ok ")) == (0, 5), result.out + result.err


def test_the_seed_decides_the_weights(train, model):
    first, again, other = (
        load_saved_weights(train(f"model={model}", f"seed={seed}", "trainer.max_steps=20"))
        for seed in (1, 1, 2)
    )
    assert_identical(first, again)
    assert not any(first[name].equal(other[name]) for name in first)


@pytest.mark.parametrize(
    "variant",
    [
        "model.softmax=exact",
        "model.softmax=sampled model.samples=6 trainer.micro_batches=3",
        "dataset.context=line optimizer=sgd optimizer.momentum=0.5 schedule=plateau",
    ],
)
def test_resumes_mid_epoch_to_the_same_weights(train, tmp_path, interrupt_at, model, variant):
    settings = [f"model={model}", "model.dropout=0.2", "trainer.max_steps=40", *variant.split()]
    settings += ["trainer.batch_size=24"]  # so that it ends in its third epoch
    uninterrupted = train(*settings)
    with interrupt_at(22), pytest.raises(Interrupted):
        train(*settings, "hydra.run.dir=cut")
    resumed = nlpexp.train("resume=cut", quiet=True)
    assert resumed.metrics["resumed_from"] == 22
    assert resumed.metrics["test"] == uninterrupted.metrics["test"]
    assert_identical(load_checkpoint_weights(resumed), load_checkpoint_weights(uninterrupted))
    assert_identical(load_saved_weights(resumed), load_saved_weights(uninterrupted))


@pytest.mark.parametrize("context", ["stream", "line"])
def test_a_copied_model_directory_has_the_run_scores(train, corpus, model, context):
    run = train(f"model={model}", f"dataset.context={context}", "trainer.max_steps=30")
    shutil.move(run.path / "model", "elsewhere")
    loaded = nlpexp.load("elsewhere", device="cpu")
    assert loaded.evaluate(corpus / "test.txt") == pytest.approx(run.metrics["test"])


def test_predicts_the_same_alone_in_a_batch_and_across_threads(train, capsys, model):
    loaded = nlpexp.load(train(f"model={model}", "trainer.max_steps=30"), device="cpu")
    together = loaded.predict(LINES)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(lambda line: loaded.predict([line])[0], LINES * 8))
    for one, other in zip(alone, together * 8, strict=True):
        assert one == pytest.approx(other, rel=1e-4)
    assert capsys.readouterr() == ("", "")


def test_reading_token_by_token_gives_the_same_from_a_state_of_fixed_size(train, model):
    loaded = nlpexp.load(train(f"model={model}", "trainer.max_steps=30"), device="cpu")
    ids = loaded.encode(LINES[-1]).tolist()
    state, sizes = (), []
    for token in ids:
        logits, state = loaded.scorer.advance([token], state)
        sizes.append(sum(part.numel() for part in state))
    torch.testing.assert_close(logits, loaded.scorer.advance(ids, ())[0], atol=1e-4, rtol=0)
    assert sizes[-1] == sizes[60]


def test_a_corpus_smaller_than_a_batch_and_odd_prompts(cli, model):
    Path("tiny.txt").write_text("a b a\nb a\n")
    run = nlpexp.train(f"model={model}", "dataset=files", "dataset.train=tiny.txt", quiet=True)
    for prompt in ("", "never seen"):
        assert cli("generate", run.path, "--prompt", prompt, "--tokens=3").status == 0
        assert len(cli("suggest", run.path, "-k2", prompt).out.splitlines()) == 2
