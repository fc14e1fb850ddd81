"""The rules of graph capture, checked without a GPU."""

import gc
import logging
import sys
import weakref
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from conftest import assert_identical, get_task_name, list_models, load_checkpoint_weights
from graph_emulation import emulate_gpu

import nlpexp
from nlpexp.experiment.composition import Composer, plan_run
from nlpexp.experiment.job import Job
from nlpexp.nn.padding import Buckets, round_up_length
from nlpexp.nn.recurrent import HalfPrecisionRegion, Recurrent
from nlpexp.nn.utils import copy_to_device
from nlpexp.training import cuda_graph
from nlpexp.training.cuda_graph import StepRunner

CPU = torch.device("cpu")
LABELLED = [
    *(f"model={model}" for model in list_models("tagging", "parsing", "classification", "reading")),
    "model=window_ner model.loss=max_margin",
    "model=window_ner model.loss=max_margin model.crf=false",
    "model=window_ner model.crf=false model.combine=average",
    "model=lstm_classifier model.pooling=mean",
    "model=lstm_classifier model.pooling=final model.cell=gru",
]
BY_LINE = ["model=lstm_lm dataset.context=line", "model=transformer_lm dataset.context=line"]
STREAMS = [
    *(f"model={model}" for model in list_models("language_model")),
    "model=rnn_lm model.activation=sigmoid",
    "model=lstm_lm model.softmax=sampled model.samples=8",
    "model=lstm_lm trainer.micro_batches=2",
    *(f"model=window_lm optimizer={name}" for name in ("sgd", "adagrad", "rmsprop")),
    "model=window_lm optimizer=sgd optimizer.momentum=0.5",
    "model=lstm_lm experiment=awd_lstm model.hidden=16",
]


@pytest.fixture
def build_task(labelled_files):
    Path("ragged.txt").write_text("".join("a b c " * (n % 5) + f"w{n % 9}\n" for n in range(60)))
    Path("valid.txt").write_text("a b c w1\n")

    def build_task(settings, config_directory=None):
        overrides = settings.split()
        model = overrides[0].removeprefix("model=")
        task = "language_model" if config_directory else get_task_name(model)
        data = labelled_files.get((task, "valid"), "ragged.txt")
        valid = labelled_files.get((task, "test"), "valid.txt")
        overrides += ["dataset=files", f"dataset.train={data}", f"dataset.valid={valid}"]
        overrides += ["device=cpu", "trainer.precision=fp32"]
        if task == "language_model":
            overrides += ["model.dim=16", "trainer.batch_size=16", "trainer.bptt=8"]
        else:
            overrides += ["trainer.batch_size=8"]
        torch.manual_seed(0)
        return Job(plan_run(Composer(config_directory), overrides)).task

    return build_task


def train_epochs(task, epoch_count):
    """Train on each epoch's first and last batches, late enough for the dropout rate to grow."""
    epochs = [list(task.batches(3 + epoch)) for epoch in range(epoch_count)]
    batches = [batch for epoch in epochs for batch in epoch[:2] + epoch[2:][-1:]]
    steps = [task.learner.step(batch, 0.9**index) for index, batch in enumerate(batches)]
    return [(step.loss, step.gradient_norms.total) for step in steps], task.learner.weights()


@pytest.mark.parametrize("settings", [*LABELLED, *BY_LINE, *STREAMS])
def test_replayed_steps_equal_eager_steps(monkeypatch, build_task, settings):
    emulate_gpu(monkeypatch)
    task = build_task(settings)
    task.learner.watch_python_state()
    replayed = train_epochs(task, 3)
    assert task.learner.runner.may_replay
    assert 0 < len(task.learner.runner.graphs) <= len(replayed[0]) / 2
    monkeypatch.setattr(cuda_graph, "MAX_GRAPH_COUNT", 0)
    assert_identical(replayed, train_epochs(build_task(settings), 3))


@pytest.mark.parametrize("settings", [*LABELLED, *BY_LINE])
def test_padding_and_gpu_code_paths_change_no_loss_or_gradient(monkeypatch, build_task, settings):
    task = build_task(
        settings + " model.swap_entities=0" * ("ner" in settings or "tagg" in settings)
    )
    weights = list(task.model.double().eval().parameters())
    for weight in weights:
        weight.data += 0.1 * torch.randn_like(weight)

    def compute_gradients(buckets):
        results, state = [], ()
        for batch in task.batches(0):
            inputs = copy_to_device(task.collate(batch, buckets), CPU)
            loss, state, _ = task.loss(inputs, state if batch.continues else ())
            state = tuple(part.detach() for part in state)
            results.append(
                [loss, *(each.to_dense() for each in torch.autograd.grad(loss, weights))]
            )
        return results

    expected = compute_gradients(None)
    emulate_gpu(monkeypatch)
    torch.testing.assert_close(compute_gradients(Buckets()), expected, atol=1e-5, rtol=1e-5)


class FreezeSoftmax(nlpexp.Callback):
    def on_step_end(self, trainer):
        if trainer.step == 6:
            trainer.model.softmax.requires_grad_(False)
        trainer.log("graph_count", len(trainer.learner.runner.graphs))
        trainer.log("may_replay", trainer.learner.runner.may_replay)


def test_scalars_torch_optimizers_and_callbacks_equal_eager_steps(monkeypatch, train):
    emulate_gpu(monkeypatch)
    settings = ["model._target_=user_extensions.LoggingLM", "trainer.cuda_graph=true"]
    settings += [f"+callbacks.change._target_={__name__}.FreezeSoftmax", "trainer.max_steps=9"]
    settings += ["optimizer=sgd", "optimizer._target_=torch.optim.SGD", "optimizer.momentum=0.5"]
    settings += ["trainer.micro_batches=2", "trainer.precision=fp32", "trainer.valid_steps=3"]
    replayed = train(*settings)
    monkeypatch.setattr(cuda_graph, "MAX_GRAPH_COUNT", 0)
    eager = train(*settings)
    assert (replayed.history["graph_count"][4], eager.history["graph_count"][4]) == (1, 0)
    assert list(replayed.history["may_replay"].values()) == [1] * 6 + [0] * 3
    assert len(set(eager.history["target_mean"].values())) > 5
    assert replayed.history["target_mean"] == eager.history["target_mean"]
    assert_identical(load_checkpoint_weights(replayed), load_checkpoint_weights(eager))


def test_length_buckets():
    buckets = defaultdict(list)
    for length in range(1, 129):
        buckets[round_up_length(length)].append(length)
    assert list(buckets) == [8, 16, 24, 32, 48, 64, 96, 128]
    assert all(size == max(lengths) for size, lengths in buckets.items())


def test_a_step_that_reads_the_device_runs_eagerly_with_one_log_line(monkeypatch, caplog):
    emulate_gpu(monkeypatch)
    total = torch.zeros(())
    runner = StepRunner(lambda values: total.add_(1).add_(values.sum().item()).clone(), CPU)
    with caplog.at_level(logging.INFO, "nlpexp"):
        assert [runner(np.array([n, n])).item() for n in range(4)] == [1, 4, 9, 16]
    assert caplog.text.count("Steps run eagerly") == 1


def test_a_new_run_frees_the_graphs_of_finished_runs(monkeypatch, build_task):
    emulate_gpu(monkeypatch)
    gc.disable()
    try:
        train_epochs(task := build_task("model=window_lm"), 1)
        graph = weakref.ref(next(iter(task.learner.runner.graphs.values())))
        del task
        build_task("model=window_lm")
        assert graph() is None
    finally:
        gc.enable()


def test_a_users_model_is_captured_only_on_request(monkeypatch, build_task):
    Path("mine/model").mkdir(parents=True)
    Path("mine/own_lm.py").write_text(
        "from nlpexp.models.lstm_lm import LstmLM\nclass OwnLM(LstmLM): pass\n"
    )
    Path("mine/model/own.yaml").write_text(
        "# @package _global_\ndefaults: [lstm_lm, _self_]\nmodel: {_target_: own_lm.OwnLM}\n"
    )
    monkeypatch.setattr(sys, "path", sys.path.copy())
    emulate_gpu(monkeypatch)
    assert not build_task("model=own", "mine").learner.runner.recorder
    assert build_task("model=own trainer.cuda_graph=true", "mine").learner.runner.recorder
    assert not build_task("model=lstm_lm trainer.cuda_graph=false").learner.runner.recorder


@pytest.mark.parametrize(("cell", "dtype"), [("lstm", torch.half), ("tanh", torch.float)])
def test_the_cudnn_call_has_one_weight_block_and_the_same_gradient(monkeypatch, cell, dtype):
    torch.manual_seed(0)
    layer, x = Recurrent(cell, 8, 16), torch.randn(5, 3, 8, requires_grad=True)

    def compute_gradients(is_half):
        with torch.autocast("cpu", torch.bfloat16, is_half):
            output, state = layer(x)
        loss = 1e-9 * (output.square().sum() + state[-1].sum())
        return torch.autograd.grad(loss, [x, *layer.parameters()])

    expected = compute_gradients(False)
    emulate_gpu(monkeypatch)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with mock.patch.object(layer, "_call_torch", wraps=layer._call_torch) as call:
        actual = compute_gradients(True)
    weights = call.call_args.args[2]
    assert {(w.dtype, w.untyped_storage().data_ptr()) for w in weights} == {
        (dtype, weights[0].data_ptr())
    }
    for gradient, reference in zip(actual, expected, strict=True):
        assert (gradient - reference).norm() < 0.01 * reference.norm()


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_half_precision_keeps_gradients_of_any_magnitude(scale):
    torch.manual_seed(0)
    x, weight = (torch.randn(8, 8, requires_grad=True) for _ in range(2))
    expected = torch.autograd.grad((x @ weight).square().sum() * scale, (x, weight))
    region = HalfPrecisionRegion()
    half_x, half_weight = region.cast_inputs((x, weight))
    product, _unused = region.cast_outputs((half_x @ half_weight, half_x + 1))
    actual = torch.autograd.grad(product.square().sum() * scale, (x, weight))
    torch.testing.assert_close(actual, expected, atol=0.1 * scale, rtol=0.01)
