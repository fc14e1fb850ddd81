"""The word vector kernels, against autograd or brute force."""

import copy
from dataclasses import replace

import numba
import numpy as np
import pytest
import torch

from nlpexp.data.vocabulary import Vocabulary
from nlpexp.kernels import compiling, simd
from nlpexp.kernels.sampling import build_alias_table
from nlpexp.models import word2vec
from nlpexp.models.glove import GloVe
from nlpexp.models.word2vec import Word2Vec
from nlpexp.nn.utils import copy_to_device
from nlpexp.tasks.word_vectors import glove_steps, word2vec_steps
from nlpexp.tasks.word_vectors.data import CooccurrenceCounter, Tiles, TileShape
from nlpexp.tasks.word_vectors.word2vec_steps import TileSampler
from nlpexp.training.optimizers import SGD, AdaGrad, RowAdaGrad

CPU = torch.device("cpu")
WORDS, UNK, EOS = 42, 40, 41
IDS = np.append(np.random.default_rng(0).zipf(1.2, 30_000) % WORDS, EOS).astype(np.int32)
COUNTS = np.bincount(IDS)
VOCABULARY = Vocabulary([*map(str, range(40)), "<unk>", "<eos>"], COUNTS.tolist())


def build_model(model_class, ids=IDS, **settings):
    torch.manual_seed(0)
    model = model_class(VOCABULARY, **settings)
    for weight in model.parameters():
        weight.data.normal_(std=0.4)
    model.read_corpus(CooccurrenceCounter(ids, VOCABULARY.is_word(), EOS), seed=0)
    return model


def split_lines(ids):
    return [line[line < UNK].tolist() for line in np.split(ids, np.flatnonzero(ids == EOS))]


def test_sigmoid():
    @numba.njit
    def apply(table):
        for row in range(len(table)):
            simd.store(table, row, 0, simd.sigmoid(simd.load(table, row, 0)))

    x = np.append(np.linspace(-30, 30, 1598), [-1e30, 1e30]).astype(np.float32).reshape(-1, 16)
    expected = torch.tensor(x).sigmoid().numpy()
    apply(x)
    np.testing.assert_allclose(x, expected, atol=1e-5)


def compute_loss(model, batch):
    return model.loss(copy_to_device(model.collate(batch, None), CPU))


def make_batch(model, spans):
    spans = np.array(spans)
    shape = {"max_count": len(spans), "usual_length": int(np.diff(spans).max())}
    return replace(model.batches(0, None)[0], spans=spans, **shape)


def sample_tiles(model, batch, shape, tile_count=None):
    sampler = TileSampler(model.sampler, TileShape(*shape))
    return sampler(copy_to_device(model.collate(batch, None), CPU), tile_count)


def sample_cpu_tiles(model, batch, shape):
    """In the CPU kernel's CBOW, consecutive windows take the tiles' negatives in rotation."""
    tiles = sample_tiles(model, batch, shape)
    if not model.is_cbow:
        return tiles
    negatives = tiles.target_ids[:, -shape.negative_count :]
    singles = sample_tiles(model, batch, (1, shape.negative_count))
    singles.target_ids[:, 1:] = negatives[torch.arange(len(singles.weights)) % len(negatives)]
    return singles


def compute_updated_weights(model, loss, optimizer, lr):
    """Return the weights after one update with autograd's gradient, by the rule's definition."""
    weights = list(model.parameters())
    updated = []
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        gradient = gradient.to_dense()
        if isinstance(optimizer, RowAdaGrad):
            scale = (optimizer.initial_sum + gradient.square().mean(1)).rsqrt()
        else:
            scale = (word2vec.MAX_ROW_NORM / gradient.norm(dim=1)).clamp(max=1)
        updated.append(weight.detach() - lr * scale[:, None] * gradient)
    return updated


@pytest.fixture(params=["row_adagrad", "sgd"])
def optimizer(request, monkeypatch):
    monkeypatch.setattr(word2vec, "MAX_ROW_NORM", 20.0)  # some rows' gradients exceed it
    return SGD(lr=1.0) if request.param == "sgd" else RowAdaGrad(lr=1.0, initial_sum=30.0)


WORD2VEC_SETTINGS = [
    {"architecture": architecture} | settings
    for architecture in ("skipgram", "cbow")
    for settings in (
        {"dim": 16},
        {"dim": 50, "negatives": 2, "window": 12, "reuse_negatives": 1, "subsample": 0.0},
        {"dim": 7, "negatives": 14, "window": 1, "reuse_negatives": 100},
        {"dim": 7, "window": 500, "dynamic_window": False},
    )
]
SPANS = [[0, 380], [900, 1100], [1500, 1501], [29_800, len(IDS)]]


@pytest.mark.parametrize("settings", WORD2VEC_SETTINGS, ids=str)
def test_word2vec_cpu_kernel_follows_the_gradient(optimizer, settings):
    model = build_model(Word2Vec, **settings)
    pooled_sets = word2vec_steps.CPU_POOLED_SETS[settings["architecture"]]
    shape = model.sampler.choose_tile_shape(pooled_sets, model.reuse_negatives, 6)
    tasks = [make_batch(model, [span]) for span in SPANS]
    loss = sum(model.compute_tile_loss(sample_cpu_tiles(model, task, shape)) for task in tasks)
    expected = compute_updated_weights(model, loss, optimizer, 0.1)
    kernel, batch = model.create_cpu_kernel(optimizer, 2), make_batch(model, SPANS)
    before = [weight.detach().clone() for weight in model.parameters()]
    kernel.step(batch, 0.1)
    for old, new, expected_weight in zip(before, model.parameters(), expected, strict=True):
        errors, changes = (new - expected_weight).norm(dim=1), (expected_weight - old).norm(dim=1)
        assert (errors <= 0.01 * changes + 1e-6).all()  # tasks pass their gradients as bfloat16


@pytest.mark.parametrize("settings", WORD2VEC_SETTINGS, ids=str)
@pytest.mark.parametrize("fits", [True, False])
def test_word2vec_device_kernel_follows_the_gradient(optimizer, settings, fits, monkeypatch):
    monkeypatch.setattr(word2vec_steps, "fits_on_device", lambda *_: fits)
    monkeypatch.setattr(word2vec_steps, "LOSS_STRIDE", 1)
    model = build_model(Word2Vec, **settings)
    shape = model.sampler.choose_tile_shape(
        word2vec_steps.DEVICE_POOLED_SETS, model.reuse_negatives, 8
    )
    batch = make_batch(model, SPANS)
    loss = model.compute_tile_loss(sample_tiles(model, batch, shape))
    expected = compute_updated_weights(model, loss, optimizer, 0.1)
    reported = model.create_device_kernel(optimizer, CPU).step(batch, 0.1)
    assert reported.item() == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(list(model.parameters()), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("architecture", ["skipgram", "cbow"])
def test_word2vec_kernels_estimate_the_loss_over_several_updates(architecture, monkeypatch):
    monkeypatch.setattr(word2vec_steps, "UPDATE_TOKENS", 20_000)
    model = build_model(Word2Vec, architecture=architecture, dim=4, subsample=0.0)
    batch = make_batch(model, [[start, start + 40] for start in range(0, 29_900, 20)])
    expected = pytest.approx(compute_loss(model, batch).item(), rel=0.05)
    assert model.create_cpu_kernel(SGD(lr=1.0), 2).step(batch, 0.0) == expected
    assert model.create_device_kernel(SGD(lr=1.0), CPU).step(batch, 0.0).item() == expected


@pytest.mark.parametrize("architecture", ["skipgram", "cbow"])
def test_word2vec_cpu_kernel_is_identical_on_any_thread_count(architecture, optimizer):
    def train(thread_count):
        model = build_model(Word2Vec, architecture=architecture, dim=20, subsample=0.0)
        kernel = model.create_cpu_kernel(optimizer, thread_count)
        batch = make_batch(model, [[start, start + 250] for start in range(0, 29_000, 100)])
        losses = [kernel.step(replace(batch, seed=seed), 0.05) for seed in range(10)]
        return losses, model.state_dict(), kernel.slots

    expected = train(1)
    for thread_count in (2, 3, 16, 100):
        torch.testing.assert_close(train(thread_count), expected, atol=0, rtol=0)


@pytest.mark.parametrize("architecture", ["skipgram", "cbow"])
def test_word2vec_losses_by_hand(architecture):
    ids = np.array([3, 5, 8, EOS, 9, EOS], np.int32)
    settings = {"architecture": architecture, "dim": 4, "window": 2, "subsample": 0.0}
    settings["dynamic_window"] = architecture == "skipgram"
    model = build_model(Word2Vec, ids, negatives=2, **settings)
    batch = make_batch(model, [[0, len(ids)]])
    x, y = model.inputs.weight.detach(), model.outputs.weight.detach()
    # Each prediction's weight, source and word. A word at distance 2 has half the weight.
    predictions = [(1, x[3], 5), (1, x[5], 3), (1, x[5], 8), (1, x[8], 5)]
    predictions += [(0.5, x[3], 8), (0.5, x[8], 3)]
    if architecture == "cbow":
        means = (x[5] + x[8]) / 2, (x[3] + x[8]) / 2, (x[3] + x[5]) / 2
        predictions = list(zip([1, 1, 1], means, [3, 5, 8], strict=True))
    shape = model.sample_tiles.shape
    noise = y[sample_tiles(model, batch, shape).target_ids[0, -shape.negative_count :]]
    sampled = sum(
        -weight * ((y[word] @ h).sigmoid().log() + 2 * (-noise @ h).sigmoid().log().mean())
        for weight, h, word in predictions
    )
    assert compute_loss(model, batch).item() == pytest.approx(sampled.item(), rel=1e-5)

    model = build_model(Word2Vec, ids, objective="softmax", **settings)
    exact = sum(-weight * (y[:UNK] @ h).log_softmax(0)[word] for weight, h, word in predictions)
    assert compute_loss(model, batch).item() == pytest.approx(exact.item(), rel=1e-5)


GLOVE_OPTIMIZER = AdaGrad(lr=0.2, embedding_lr_scale=0.25, initial_sum=0.5)


def train_glove_by_autograd(model, batches):
    """Apply torch's AdaGrad with the settings of GLOVE_OPTIMIZER, and return the summed loss."""
    vectors, biases = list(model.parameters())[:2], list(model.parameters())[2:]
    groups = [{"params": vectors, "lr": 0.05}, {"params": biases}]
    reference = torch.optim.Adagrad(groups, lr=0.2, initial_accumulator_value=0.5)
    total = 0.0
    for records in batches:
        reference.zero_grad()
        loss = compute_loss(model, Tiles([records]))
        loss.backward()
        for weight in model.parameters():
            weight.grad = weight.grad.to_dense()
        reference.step()
        total += loss.item()
    return total


@pytest.mark.parametrize("dim", [5, 14, 16, 50])
def test_glove_cpu_kernel_is_adagrad_on_the_gradient(dim):
    model = build_model(GloVe, dim=dim, x_max=500.0)
    reference = copy.deepcopy(model)
    kernel = model.create_cpu_kernel(GLOVE_OPTIMIZER, 1)
    records = np.concatenate(model.batches(0, None)[0].records * 2)
    expected = train_glove_by_autograd(reference, np.split(records, len(records)))
    assert kernel.step(Tiles([records]), 0.2) == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("fits", "size"), [(True, None), (False, None), (True, 50)])
def test_glove_device_kernel_is_adagrad_on_the_summed_gradient(fits, size, monkeypatch):
    monkeypatch.setattr(glove_steps, "fits_on_device", lambda *_: fits)
    monkeypatch.setattr(glove_steps, "UPDATE_PAIRS_PER_WORD", 2)
    model = build_model(GloVe, dim=15, x_max=500.0)
    reference = copy.deepcopy(model)
    kernel = model.create_device_kernel(GLOVE_OPTIMIZER, CPU)
    batches, update_count = list(model.batches(0, size))[:6], 1 if size else 2
    updates = [
        np.concatenate(batch.records)[first::update_count].copy()
        for batch in batches
        for first in range(update_count)
    ]
    expected = train_glove_by_autograd(reference, updates)
    assert sum(kernel.step(batch, 0.2).item() for batch in batches) == pytest.approx(expected, 1e-4)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-4, rtol=0)


def test_glove_cpu_kernel_is_identical_on_any_thread_count(monkeypatch):
    monkeypatch.setattr(glove_steps, "MIN_THREAD_PAIRS", 1)
    models = {thread_count: build_model(GloVe, dim=8) for thread_count in (1, 4)}
    for thread_count, model in models.items():
        kernel = model.create_cpu_kernel(GLOVE_OPTIMIZER, thread_count)
        for batch in model.batches(0, None):
            kernel.step(batch, 0.2)
    torch.testing.assert_close(models[1].state_dict(), models[4].state_dict(), atol=0, rtol=0)


def count_by_brute_force(weights):
    counts = np.zeros((WORDS, WORDS))
    for line in split_lines(IDS):
        for distance, weight in enumerate(weights, start=1):
            np.add.at(counts, (line[distance:], line[:-distance]), weight)
    return counts + counts.T


@pytest.mark.parametrize(
    ("ramp", "weights"),
    [("flat", [1]), ("linear", [3, 2, 1]), ("harmonic", [1, 1 / 2, 1 / 3, 1 / 4])],
)
def test_counts_by_window(ramp, weights):
    counts = CooccurrenceCounter(IDS, VOCABULARY.is_word(), EOS).count_by_window(len(weights), ramp)
    np.testing.assert_allclose(counts.toarray(), count_by_brute_force(weights), rtol=1e-6)


def test_counts_by_document():
    counts = CooccurrenceCounter(IDS, VOCABULARY.is_word(), EOS).count_by_document().toarray()
    lines = split_lines(IDS)[:-1]
    assert counts.T.tolist() == [
        np.bincount(np.array(line, int), minlength=WORDS).tolist() for line in lines
    ]


@pytest.mark.parametrize(("memory_gb", "size"), [(1.0, None), (1e-5, None), (0.0, 20)])
def test_a_glove_epoch_has_every_count_once_from_memory_or_disk(memory_gb, size):
    model = build_model(GloVe, window=2, x_max=30.0, memory_gb=memory_gb)
    assert (model.counts.spilled_count > 0) == (memory_gb < 1)
    records = np.concatenate([tile for batch in model.batches(3, size) for tile in batch.records])
    expected = count_by_brute_force([1, 1 / 2])
    cells = list(zip(records["row"].tolist(), records["column"].tolist(), strict=True))
    assert sorted(cells) == list(map(tuple, np.argwhere(expected)))
    counts = expected[records["row"], records["column"]]
    np.testing.assert_allclose(records["target"], np.log(counts), atol=1e-6)
    np.testing.assert_allclose(records["weight"], np.minimum(1, (counts / 30) ** 0.75), rtol=1e-5)


def test_alias_table_holds_the_distribution():
    weights = np.array([5.0, 0, 1, 30, 2, 0, 2])
    kept, aliases = build_alias_table(weights)
    probabilities = (kept + np.bincount(aliases, 1 - kept, minlength=7)) / 7
    np.testing.assert_allclose(probabilities, weights / 40, atol=1e-6)


def test_windows_hold_every_word_and_stay_in_their_line():
    ids = np.array([1, 2, UNK, 3, 4, EOS, 5, EOS, EOS, 6, 7, EOS], np.int32)
    model = build_model(Word2Vec, ids, window=2, dynamic_window=False, subsample=0.0)
    tiles = sample_tiles(model, make_batch(model, [[0, len(ids)]]), (8, 1))
    contexts = [tiles.target_ids[0, :-1][row > 0].tolist() for row in tiles.weights[0]]
    assert tiles.input_ids[0, :7].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert contexts == [[2, 3], [1, 3, 4], [1, 2, 4], [2, 3], [], [7], [6], []]


@pytest.mark.parametrize("size", [None, 1, 7, 1000])
def test_fixed_shapes_have_room_for_every_kept_word(size):
    model = build_model(Word2Vec, IDS[: 500 if size in (1, 7) else None], subsample=0.0)
    batches = [batch for epoch in range(3) for batch in model.batches(epoch, size)]
    arrays = [model.collate(batch, None) for batch in batches]
    ((_, max_length),) = {each.tokens.shape for each in arrays}
    (window_count,) = {each.window_count for each in arrays}
    for batch in batches:
        assert np.diff(batch.spans).max() <= max_length
        assert sum((IDS[start:end] < UNK).sum() for start, end in batch.spans) <= window_count


def test_cbow_window_sizes_are_uniform():
    ids = IDS[IDS < UNK]
    model = build_model(Word2Vec, ids, architecture="cbow", subsample=0.0)
    tiles = sample_tiles(model, make_batch(model, [[0, len(ids)]]), (8, 1))
    context_sizes = np.bincount((tiles.shares > 0).sum(2).ravel()) / len(ids)
    np.testing.assert_allclose(context_sizes[2::2], [0.2] * 5, atol=0.01)


def test_epochs_cover_the_corpus_in_new_orders():
    model = build_model(Word2Vec)
    first, second = (np.concatenate([b.spans for b in model.batches(e, None)]) for e in (0, 1))
    for spans in (first, second):
        assert np.sort(np.concatenate([np.arange(*span) for span in spans])).tolist() == list(
            range(len(IDS))
        )
    assert abs(np.corrcoef(first[:, 0], second[:, 0])[0, 1]) < 0.3


def test_subsampling_and_negatives_follow_their_distributions():
    ids = np.tile(IDS[IDS < UNK], 10)
    model = build_model(Word2Vec, ids, subsample=0.01)
    tiles = sample_tiles(model, make_batch(model, [[0, len(ids)]]), (1, 3))
    words, negatives = tiles.input_ids.numpy().ravel(), tiles.target_ids[:, -3:].numpy()
    counts = COUNTS[:UNK]
    ratio = 0.01 * counts.sum() / counts
    kept = np.bincount(words) / (10 * counts)
    np.testing.assert_allclose(kept, np.minimum(1, np.sqrt(ratio) + ratio), atol=0.03)
    noise = np.bincount(negatives.ravel()) / negatives.size
    np.testing.assert_allclose(noise, counts**0.75 / (counts**0.75).sum(), rtol=0.1)


def test_a_kernel_in_mid_call_cannot_undo_the_order_to_compile(monkeypatch):
    def steps():
        compiling.always_compile()  # as another thread might, which starts to train
        return 1

    monkeypatch.setattr(compiling, "_steps_left", 100)
    kernel = compiling.light_kernel(steps)(lambda: "interpreted")
    kernel.compiled = lambda: "compiled"
    assert kernel() == "compiled"
