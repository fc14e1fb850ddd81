import copy
from functools import partial

import pytest
import torch
from conftest import load_checkpoint_weights
from torch import nn, optim

from nlpexp.training.learners import Updater
from nlpexp.training.optimizers import SGD, AdaGrad, Adam, AdamW, RMSProp

RULES = {
    "sgd": (SGD, optim.SGD),
    "momentum": (partial(SGD, momentum=0.9), partial(optim.SGD, momentum=0.9)),
    "adagrad": (AdaGrad, optim.Adagrad),
    "rmsprop": (RMSProp, optim.RMSprop),
    "adam": (Adam, optim.Adam),
    "adamw": (AdamW, optim.AdamW),
}


def apply_gradients(updater, lr_scale, step):
    """Return the gradient norm."""
    gradients, norms = updater.pop_clipped_gradients()
    updater.apply(gradients, lr_scale, step)
    return norms.total


@pytest.mark.parametrize("rule", RULES)
def test_updates_and_clipping_equal_torch_optim(rule):
    torch.manual_seed(0)
    actual = nn.Linear(6, 4)
    expected = copy.deepcopy(actual)
    updater = Updater(actual, RULES[rule][0](lr=0.05, weight_decay=0.1), clip_norm=0.5)
    groups = [{"params": [expected.weight], "weight_decay": 0.1}, {"params": [expected.bias]}]
    reference = RULES[rule][1](groups, lr=0.025, weight_decay=0)
    for step, x in enumerate(torch.randn(12, 3, 6)):
        for model in (actual, expected):
            model(x).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(expected.parameters(), 0.5)
        reference.step()
        reference.zero_grad()
        torch.testing.assert_close(apply_gradients(updater, 0.5, step), norm)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


@pytest.mark.parametrize("rule", ["sgd", "adagrad", "rmsprop", "adam"])
def test_sparse_updates_equal_dense_ones_and_do_not_change_other_rows(rule):
    torch.manual_seed(0)
    actual = nn.Embedding(6, 4, sparse=True)
    expected = nn.Embedding.from_pretrained(actual.weight.detach().clone(), freeze=False)
    updater = Updater(actual, RULES[rule][0](lr=0.01, embedding_lr_scale=3.0), clip_norm=None)
    no_momentum = {"betas": (0.0, 0.999)} if rule == "adam" else {}
    reference = RULES[rule][1](expected.parameters(), lr=0.03, **no_momentum)
    for step, scale in enumerate(torch.randn(12, 4, 4)):
        for model in (actual, expected):
            (model(torch.tensor([4, 1, 4, 2])).square() * scale).sum().backward()
        apply_gradients(updater, 1.0, step)
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(actual.weight, expected.weight)


def test_unused_rows_decay():
    table = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=True)
    updater = Updater(table, AdamW(lr=0.01, weight_decay=0.1), clip_norm=None)
    for step in range(200):
        table(torch.tensor([0])).sum().backward()
        apply_gradients(updater, 1.0, step)
    assert table.weight[2, 0].item() == pytest.approx(0.999**200, rel=0.011)


@pytest.mark.parametrize("context", ["stream", "line"])
def test_micro_batches_equal_the_whole_batch(train, tmp_path, context):
    """The parts hold unequal numbers of tokens, so a mean of means would differ."""
    (tmp_path / "ragged.txt").write_text("".join("a b c " * (n % 9) + "\n" for n in range(90)))
    settings = [f"dataset.train={tmp_path / 'ragged.txt'}", f"dataset.context={context}"]
    settings += ["optimizer=sgd", "model.dropout=0", "trainer.precision=fp32"]
    whole, parts = (
        load_checkpoint_weights(
            train(*settings, "trainer.max_steps=15", f"trainer.micro_batches={count}")
        )
        for count in (1, 3)
    )
    torch.testing.assert_close(parts, whole, atol=1e-4, rtol=0)


def test_adamw_decay_follows_the_epoch_unless_it_is_given():
    unresolved = AdamW(lr=0.005, weight_decay=None, embedding_decay_scale=None)
    completed = [unresolved.complete(steps) for steps in (10, 400, 2500)]
    decays = [(each.weight_decay, each.embedding_decay_scale) for each in completed]
    assert decays == [(0.4, 3.5), (0.2, 2.2), (0.08, 1)]
    given = AdamW(lr=0.005, weight_decay=0.3, embedding_decay_scale=None)
    assert given.complete(10).embedding_decay_scale == 1
    assert AdamW(lr=0.005, weight_decay=0.0).complete(2500).weight_decay == 0
