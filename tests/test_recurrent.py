from pathlib import Path

import pytest
import torch
from conftest import assert_identical, load_checkpoint_weights, load_saved_weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import nlpexp
from nlpexp.errors import Interrupted, SettingsError
from nlpexp.nn.layers import ACTIVATIONS, EmbeddingDropout
from nlpexp.nn.recurrent import ElmanFunction, GruFunction, Recurrent
from nlpexp.utils.devices import has_bf16

TORCH_LAYERS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *sizes: nn.RNN(*sizes, nonlinearity="relu"),
}


@pytest.mark.parametrize("cell", TORCH_LAYERS)
@pytest.mark.parametrize(("hidden", "bf16", "tolerance"), [(5, False, 1e-5), (128, True, 0.05)])
def test_layer_equals_torch(cell, hidden, bf16, tolerance):
    if bf16 and not has_bf16(torch.device("cpu")):
        pytest.skip("needs bf16")
    torch.manual_seed(0)
    layer, reference = Recurrent(cell, 4, hidden), TORCH_LAYERS[cell](4, hidden)
    layer.load_state_dict(reference.state_dict())
    x, weights = torch.randn(7, 3, 4), torch.randn(7, 3, hidden)
    with torch.autocast("cpu", torch.bfloat16, bf16):
        start, state = layer(x[:3])
        y = torch.cat([start, layer(x[3:], state)[0]]).float()
    expected = reference(x)[0]
    torch.testing.assert_close(y, expected, atol=tolerance, rtol=0)
    gradients = torch.autograd.grad(y, list(layer.parameters()), weights)
    for actual, reference_gradient in zip(
        gradients, torch.autograd.grad(expected, list(reference.parameters()), weights), strict=True
    ):
        assert (actual - reference_gradient).norm() < 2 * tolerance * reference_gradient.norm()


@pytest.mark.parametrize(
    ("name", "function"), [("sigmoid", torch.sigmoid), ("hard_tanh", lambda a: a.clamp(-1, 1))]
)
def test_sigmoid_and_hard_tanh_cells_equal_a_reference_loop(name, function):
    x, w, b, h = torch.randn(4, 2, 3), torch.randn(3, 3), torch.randn(3), torch.randn(2, 3)
    for step, actual in zip(x, ElmanFunction.apply(x, w, b, h, ACTIVATIONS[name]), strict=True):
        h = function(step + h @ w.T + b)
        torch.testing.assert_close(actual, h)


@pytest.mark.parametrize("cell", ["gru", *ACTIVATIONS])
def test_backward_passes_equal_finite_differences(cell):
    torch.manual_seed(0)
    gates, function, rest = (
        (9, GruFunction, []) if cell == "gru" else (3, ElmanFunction, [ACTIVATIONS[cell]])
    )
    shapes = [(4, 2, gates), (gates, 3), (gates,), (2, 3)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(lambda *tensors: function.apply(*tensors, *rest), inputs)


def test_embedding_dropout_drops_every_occurrence_of_a_word_in_a_row():
    torch.manual_seed(0)
    tokens = torch.arange(50).repeat(2)[:, None].expand(100, 200)
    kept = EmbeddingDropout(0.25, 5000)(torch.ones(100, 200, 3), tokens)
    assert kept[:50].equal(kept[50:]) and kept[..., 0].equal(kept[..., 2])
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3])
    assert kept.mean() == pytest.approx(1, abs=0.05)
    assert not kept[:, 0].equal(kept[:, 1])


REGULARISERS = [
    "model.dropout=0.3",
    "model.dropout=0.3 model.locked_dropout=false",
    "model.embedding_dropout=0.3",
    "model.weight_dropout=0.3",
    "model.activation_penalty=2",
    "model.temporal_penalty=2",
]


@pytest.mark.parametrize("model", ["rnn_lm", "gru_lm", "lstm_lm"])
def test_each_regularizer_affects_training_but_not_evaluation(train, corpus, model):
    common = [f"model={model}", "trainer.max_steps=4"]
    plain = train(*common)
    expected = nlpexp.load(plain, device="cpu")
    losses = {plain.metrics["test"]["loss"]}
    for settings in REGULARISERS:
        run = train(*common, *settings.split())
        losses.add(run.metrics["test"]["loss"])
        loaded = nlpexp.load(run, device="cpu")
        loaded.model.load_state_dict(expected.model.state_dict())
        assert loaded.evaluate(corpus / "test.txt") == plain.metrics["test"]
    assert len(losses) == 1 + len(REGULARISERS)


def test_penalties_exclude_padding(train):
    run = train("model.activation_penalty=2", "model.temporal_penalty=3", "trainer.max_steps=1")
    model = nlpexp.load(run, device="cpu").model
    tokens, targets = torch.tensor([[1], [2], [3]]), torch.tensor([[2], [3], [-1]])
    first, second, _ = model.run_layers(tokens, ())[0]
    expected = 2 * (first**2 + second**2).mean() + 3 * ((second - first) ** 2).mean()
    torch.testing.assert_close(model.loss(tokens, targets, ()).penalty, expected)


def test_averaging_saves_the_mean_and_trains_the_raw_weights(train, interrupt_at):
    constant = ["schedule=constant", "trainer.valid_steps=20"]
    settings = [*constant, "trainer.max_steps=40", "trainer.average_from=0.55"]
    run = train(*settings)
    points = [
        load_checkpoint_weights(train(*constant, f"trainer.max_steps={n}")) for n in (24, 32, 40)
    ]
    mean = {name: sum(point[name] for point in points) / 3 for name in points[0]}
    torch.testing.assert_close(load_saved_weights(run), mean)
    assert_identical(load_checkpoint_weights(run), points[-1])

    with interrupt_at(35), pytest.raises(Interrupted):
        train(*settings, "hydra.run.dir=cut")
    assert_identical(
        load_saved_weights(nlpexp.train("resume=cut", quiet=True)), load_saved_weights(run)
    )


def test_averaging_does_not_trigger_early_stopping(train):
    settings = ["trainer.valid_steps=2", "trainer.patience=2", "trainer.average_from=0.1"]
    assert not train("trainer.max_steps=30", *settings).metrics["stopped_early"]


def test_irnn_starts_from_the_identity(train):
    run = train("experiment=irnn", "trainer.max_steps=1", "optimizer.lr=1e-9")
    assert nlpexp.load(run).model.layers[0].cell == "relu"
    torch.testing.assert_close(load_saved_weights(run)["layers.0.weight_hh_l0"], torch.eye(24))


def test_awd_lstm_learns(train):
    small_overrides = ["model.hidden=32", "trainer.max_steps=300"]
    assert train("experiment=awd_lstm", *small_overrides).metrics["test"]["perplexity"] < 2


@pytest.mark.parametrize("layers", [1, 2])
def test_compare_cells_matches_parameter_counts(cli, small_overrides, layers):
    settings = [f"model.layers={layers}", "trainer.max_steps=2", "hydra.sweep.dir=cells"]
    assert cli("train", "-m", "experiment=compare_cells", *small_overrides, *settings).status == 0
    runs = sorted(Path("cells").glob("model=*"))
    assert [run.name for run in runs] == ["model=gru_lm", "model=lstm_lm", "model=rnn_lm"]
    sizes = [sum(weight.numel() for weight in load_saved_weights(run).values()) for run in runs]
    assert max(sizes) < 1.015 * min(sizes)


def test_layer_weights_conflicts_with_hidden(train):
    with pytest.raises(SettingsError, match="layer_weights chooses"):
        train("model.layer_weights=5000", "model.hidden=8")


def test_layer_norms_clipping_and_histograms_reach_tensorboard(train):
    def events(*settings):
        return EventAccumulator(str(train("trainer.max_steps=1", *settings).path)).Reload()

    board = events("trainer.log_layers=true", "trainer.clip_norm=1e-6")
    tags = [tag for tag in board.Tags()["scalars"] if tag.startswith("train/gradient_norm/")]
    assert "train/gradient_norm/layers.0.weight_hh_l0" in tags
    total = sum(board.Scalars(tag)[0].value ** 2 for tag in tags) ** 0.5
    assert total == pytest.approx(board.Scalars("train/gradient_norm")[0].value, rel=1e-5)
    assert board.Scalars("train/clipped_share")[0].value == 1
    assert board.Histograms("weights/layers.0.weight_hh_l0")[0].histogram_value.num == 96 * 24

    board = events("trainer.clip_norm=1e6")
    assert board.Scalars("train/clipped_share")[0].value == 0
    assert not board.Tags()["histograms"]
