import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import nlpexp.nn
from nlpexp.nn import softmax as fused
from nlpexp.nn.init import Identity, Orthogonal, Uniform, Xavier
from nlpexp.nn.layers import Dense, Dropout
from nlpexp.nn.layout import BatchShape, Layout
from nlpexp.nn.padding import round_up_size
from nlpexp.nn.softmax import WordSoftmax, assign_balanced_groups


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def compute_loss_and_gradients(loss, inputs):
    return [loss, *(g.to_dense() for g in torch.autograd.grad(loss * 0.3, inputs))]


def build_softmax(kind, words=200, samples=40):
    table = nn.Embedding(words, 8)
    nn.init.normal_(table.weight, std=0.2)
    return WordSoftmax(table, [5000 // rank for rank in range(1, words + 1)], kind, samples)


@pytest.mark.parametrize("max_logits", [10**6, 50])
@pytest.mark.parametrize("has_target_logits", [False, True])
def test_fused_loss_equals_autograd(monkeypatch, max_logits, has_target_logits):
    monkeypatch.setattr(fused, "MAX_CPU_LOGITS", max_logits)
    shapes = [(13, 5), (11, 5), (11,), (13,)][: 3 + has_target_logits]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    x, weight, bias, target_logits = [*inputs, None][:4]
    targets = torch.randint(11, (13,)).index_fill(0, torch.tensor([2, 12]), -1)

    logits = x @ weight.T + bias
    if has_target_logits:
        logits = logits.scatter(1, targets.clamp(min=0)[:, None], target_logits[:, None])
    expected = cross_entropy(logits, targets, ignore_index=-1, reduction="sum")
    actual = fused.LinearCrossEntropy.apply(x, weight, bias, targets, target_logits)
    torch.testing.assert_close(
        compute_loss_and_gradients(actual, inputs), compute_loss_and_gradients(expected, inputs)
    )


def test_underflowing_target_has_finite_loss_and_exact_gradient():
    bias = torch.tensor([0.0, -500.0], requires_grad=True)
    zeros = torch.zeros(1, 1), torch.zeros(2, 1)
    loss = fused.LinearCrossEntropy.apply(*zeros, bias, torch.tensor([1]), None)
    loss.backward()
    assert 87 < loss < 88
    assert bias.grad.tolist() == [1, -1]


@pytest.mark.parametrize("kind", ["exact", "sampled"])
def test_bf16_gradients_are_near_fp32(kind):
    softmax, x = build_softmax(kind), torch.randn(64, 8, requires_grad=True)
    targets, results = torch.randint(200, (64,)), []
    for enabled in (False, True):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16, enabled):
            loss = softmax.loss(x, targets)
        results.append(compute_loss_and_gradients(loss, [x, *softmax.parameters()]))
    for exact, fast in zip(*results, strict=True):
        assert 0 < (fast - exact).norm() < 0.03 * exact.norm()


def test_sampling_every_word_is_the_exact_softmax():
    softmax, x = build_softmax("sampled", samples=200), torch.randn(30, 8, requires_grad=True)
    targets, inputs = torch.randint(-1, 200, (30,)), [x, *softmax.parameters()]
    sampled = compute_loss_and_gradients(softmax.loss(x, targets), inputs)
    exact = compute_loss_and_gradients(softmax.eval().loss(x, targets), inputs)
    torch.testing.assert_close(sampled, exact)


def test_the_sampled_loss_has_the_exact_optimum(monkeypatch):
    """The expected gradient is zero when targets are sampled from the model itself."""
    softmax, x = build_softmax("sampled", words=9, samples=3), 5 * torch.randn(1, 8)
    distribution, probabilities = (
        softmax.logits(x)[0].softmax(0).detach(),
        (-softmax.correction).exp(),
    )
    members = [(softmax.groups == group).nonzero()[:, 0] for group in range(3)]
    terms = []
    for sample in torch.cartesian_prod(*members):
        monkeypatch.setattr(softmax, "sample_negatives", sample.clone)
        for target in torch.arange(9):
            (gradient,) = torch.autograd.grad(softmax.loss(x, target[None]), softmax.bias)
            terms.append(gradient.to_dense() * probabilities[sample].prod() * distribution[target])
    assert torch.stack(terms).abs().sum() > 0.5
    assert torch.stack(terms).sum(0).abs().max() < 1e-6


def test_negatives_are_distinct_and_match_the_correction():
    softmax = build_softmax("sampled")
    samples = torch.stack([softmax.sample_negatives() for _ in range(4000)])
    assert (samples.diff() > 0).all()
    frequencies = torch.bincount(samples.flatten(), minlength=200) / 4000
    torch.testing.assert_close(frequencies, (-softmax.correction).exp(), atol=0.03, rtol=0)


def test_balanced_groups_isolate_a_heavy_item():
    groups = assign_balanced_groups(torch.tensor([100.0, 2, 1, 1, 1, 1, 1, 1]), 3)
    assert groups.tolist() == [0, 1, 1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize("count", [1, 7, 150, 299, 300])
def test_no_group_is_empty_in_any_order_of_words(count):
    groups = assign_balanced_groups(torch.rand(300, dtype=torch.float64) ** -2, count)
    assert groups.unique_consecutive().tolist() == list(range(count))


@pytest.mark.parametrize("locked", [False, True])
def test_dropout_keeps_the_mean_and_is_off_in_evaluation(locked):
    dropout, ones = Dropout(0.3, locked), torch.ones(3, 201, 203)
    dropped = dropout(ones)
    assert (dropped == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert dropped.max() == pytest.approx(1 / 0.7, rel=1e-4)
    assert dropped[0].equal(dropped[2]) == locked
    assert dropout.eval()(ones).equal(ones)


def initialize_gates(init):
    lstm = nn.LSTM(100, 50)
    init.apply(lstm)
    assert not lstm.bias_ih_l0.any()
    return lstm.weight_ih_l0.detach().split(50), lstm.weight_hh_l0.detach().split(50)


def test_each_init_fills_gate_by_gate():
    for gate in initialize_gates(Xavier())[0]:
        assert gate.abs().max() == pytest.approx((6 / (100 + 50)) ** 0.5, rel=0.01)
    for gate in initialize_gates(Uniform(scale=0.5))[0]:
        assert gate.abs().max() == pytest.approx(0.5, rel=0.01)
    for gate in initialize_gates(Orthogonal())[1]:
        torch.testing.assert_close(gate @ gate.T, torch.eye(50))
    for gate in initialize_gates(Identity())[1]:
        assert gate.equal(torch.eye(50))


@pytest.mark.parametrize("shape", [(256,), (101, 7, 256), (0, 3, 256), (2, 3, 101, 256)])
@pytest.mark.parametrize("has_gradient", [False, True])
def test_dense_equals_linear_for_any_leading_dimensions(shape, has_gradient):
    layer, x = Dense(256, 256), torch.randn(shape)
    with torch.set_grad_enabled(has_gradient):
        torch.testing.assert_close(layer(x), torch.nn.Linear.forward(layer, x))


def test_round_up_size_gives_few_sizes_per_doubling():
    assert {round_up_size(size) for size in range(33, 65)} == {40, 48, 56, 64}
    assert {round_up_size(size, 8, 2) for size in np.arange(1, 65)} == {8, 16, 24, 32, 48, 64}


def test_public_names_resolve():
    assert all(getattr(nlpexp.nn, name) for name in dir(nlpexp.nn))
    assert nlpexp.nn.Dense is Dense and not hasattr(nlpexp.nn, "Missing")


def test_layout_pads_with_zeros_and_masks_them():
    layout, x = Layout(BatchShape(torch.tensor([0, 1, 4]), 4, 3)), torch.tensor([1, 2, 3, 4])
    assert layout.pad(x).T.tolist() == [[1, 0, 0], [2, 3, 4]]
    assert layout.pad(x, backwards=True).T.tolist() == [[1, 0, 0], [4, 3, 2]]
    assert layout.is_token.equal(layout.pad(x) > 0)
    assert layout.max(-x).tolist() == [-1, -2]
