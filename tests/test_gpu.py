import logging

import numpy as np
import pytest
import torch
from conftest import get_task_name, list_models, load_checkpoint_weights

import nlpexp
from nlpexp.errors import Interrupted
from nlpexp.experiment.composition import Composer, plan_run
from nlpexp.experiment.job import Job
from nlpexp.models import RECIPES
from nlpexp.nn.recurrent import Recurrent
from nlpexp.nn.utils import copy_array_to_device
from nlpexp.training import cuda_graph

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("softmax", ["exact", "sampled"])
@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_learns_on_the_gpu_and_scores_alike_on_the_cpu(train, corpus, softmax, precision):
    settings = [f"model.softmax={softmax}", f"trainer.precision={precision}"]
    settings += ["model.samples=12"] * (softmax == "sampled")
    run = train("device=cuda", "trainer.max_steps=300", *settings)
    assert run.metrics["test"]["perplexity"] < 1.7
    on_cpu = nlpexp.load(run, device="cpu").evaluate(corpus / "test.txt")
    assert on_cpu["perplexity"] == pytest.approx(run.metrics["test"]["perplexity"], rel=1e-4)


def test_resumes_on_the_gpu(train, interrupt_at):
    settings = [
        "device=cuda",
        "trainer.max_steps=30",
        "model.dropout=0.2",
        "trainer.precision=fp32",
    ]
    whole = train(*settings)
    with interrupt_at(11), pytest.raises(Interrupted):
        train(*settings, "hydra.run.dir=cut")
    resumed = nlpexp.train("resume=cut")
    torch.testing.assert_close(
        load_checkpoint_weights(resumed), load_checkpoint_weights(whole), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize(
    "settings",
    [
        *(f"model={model}" for model in list_models("language_model")),
        "model=rnn_lm model.activation=sigmoid",
        "experiment=awd_lstm model.hidden=32 model.dropout=0.1 model.layers=1",
    ],
)
def test_every_language_model_learns_and_adapts_on_the_gpu(train, corpus, settings):
    run = train("device=cuda", "trainer.max_steps=400", *settings.split())
    # On a CPU too, a sigmoid's gradient vanishes before the subject: that allows 64^(1/7) = 1.81.
    assert run.metrics["test"]["perplexity"] < (1.95 if "sigmoid" in settings else 1.7)
    on_gpu, on_cpu = (
        nlpexp.evaluate_adaptive(run, corpus / "test.txt", dynamic=True, cache=True, device=device)
        for device in ("cuda", "cpu")
    )
    for name in ("perplexity", "dynamic_cache_perplexity"):
        assert on_gpu[name] == pytest.approx(on_cpu[name], rel=1e-2 if "_" in name else 1e-4)


@pytest.mark.parametrize("model", list_models("tagging", "parsing", "classification", "reading"))
def test_labelled_models_learn_on_the_gpu(train_labelled, labelled_files, model):
    run = train_labelled(model, "device=cuda", "trainer.precision=auto")
    on_cpu = nlpexp.load(run, device="cpu").evaluate(labelled_files[get_task_name(model), "test"])
    assert min(on_cpu.values()) > 0.9
    assert on_cpu == pytest.approx(run.metrics["test"], abs=0.03)


GRADIENT_MODELS = list_models("language_model", "tagging", "parsing", "classification", "reading")


@pytest.fixture
def build_task(labelled_files, corpus):
    def build_task(model, *overrides):
        data = labelled_files.get((get_task_name(model), "train"), corpus / "train.txt")
        settings = [f"model={model}", "dataset=files", f"dataset.train={data}", "device=cuda"]
        torch.manual_seed(0)
        return Job(plan_run(Composer(), [*settings, "trainer.batch_size=8", *overrides])).task

    return build_task


@pytest.mark.parametrize(
    "settings",
    [
        *GRADIENT_MODELS,
        "window_ner model.loss=max_margin",
        "lstm_tagger model.cell=gru",
        "lstm_lm dataset.context=line",
        "lstm_lm model.softmax=sampled model.samples=8",
        *(f"window_lm optimizer={name}" for name in ("sgd", "adagrad", "rmsprop")),
    ],
)
def test_graphs_replay_eager_steps_without_waiting(monkeypatch, build_task, settings):
    def compute_losses():
        task = build_task(*settings.split(), "trainer.precision=fp32")
        batches = list(task.batches(4))[:12]
        steps = [task.learner.step(batches[0], 0.1)]  # which sets the libraries up
        torch.cuda.set_sync_debug_mode("error")
        try:
            steps += [task.learner.step(b, 0.1 * 0.9**i) for i, b in enumerate(batches[1:])]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return torch.stack([step.loss for step in steps]), len(task.learner.runner.graphs)

    replayed, graph_count = compute_losses()
    assert graph_count
    monkeypatch.setattr(cuda_graph, "MAX_GRAPH_COUNT", 0)
    torch.testing.assert_close(replayed, compute_losses()[0], rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        *GRADIENT_MODELS,
        "lstm_lm model.dim=128 model.hidden=1024 trainer.batch_size=128 trainer.bptt=4",
    ],
)
def test_steps_are_captured_in_the_default_precision(build_task, settings):
    """The last case takes cuDNN's persistent kernel."""
    task = build_task(*settings.split())
    losses = [task.learner.step(task.batches(0)[0], 0.1).loss for _ in range(4)]
    assert len(task.learner.runner.graphs) == 1
    assert torch.stack(losses).isfinite().all()


@pytest.mark.parametrize(
    "read_device",
    [
        lambda x: x.item(),
        lambda x: torch.cuda.synchronize(),
        lambda x: copy_array_to_device(np.ones(1), x.device),
    ],
    ids=["item", "synchronize", "host array"],
)
def test_a_failed_capture_continues_eagerly(caplog, read_device):
    total = torch.zeros((), device="cuda")

    def step(value):
        total.add_(value + 0 * torch.rand((), device="cuda"))
        read_device(total)
        return total.clone()

    runner = cuda_graph.StepRunner(step, total.device)
    with caplog.at_level(logging.INFO, "nlpexp"):
        assert [runner(np.array(n, np.float32)).item() for n in range(1, 5)] == [1, 3, 6, 10]
    assert caplog.text.count("Steps run eagerly") == 1


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_half_precision_layers_have_the_float32_gradient(cell):
    torch.manual_seed(0)
    layer, x = Recurrent(cell, 128, 256).cuda(), torch.randn(20, 16, 128, device="cuda")

    def compute_gradients(is_half):
        with torch.autocast("cuda", torch.bfloat16, is_half):
            output, state = layer(x)
        loss = 1e-9 * (output.square().sum() + state[-1].sum())
        return torch.autograd.grad(loss, list(layer.parameters()))

    for actual, expected in zip(compute_gradients(True), compute_gradients(False), strict=True):
        assert 0 < (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_checkpoint_moves_between_devices(train, interrupt_at, devices):
    with interrupt_at(150), pytest.raises(Interrupted):
        train(f"device={devices[0]}", "trainer.max_steps=300", "hydra.run.dir=cut")
    metrics = nlpexp.train("resume=cut", f"device={devices[1]}").metrics
    assert metrics["device"] == devices[1] and metrics["test"]["perplexity"] < 1.7


def test_a_torch_optimizer_and_logged_scalars_match_eager_steps(train):
    overrides = ["device=cuda", "model._target_=user_extensions.LoggingLM", "model.dropout=0"]
    overrides += ["model.weight_dropout=0", "trainer.max_steps=12", "trainer.precision=fp32"]
    overrides += ["optimizer=sgd", "optimizer._target_=torch.optim.SGD", "optimizer.lr=0.1"]
    replayed, eager = (train(*overrides, f"trainer.cuda_graph={x}") for x in ("true", "false"))
    assert "eagerly" not in (replayed.path / "train.log").read_text()
    (name,) = (name for name in eager.history if "target_mean" in name)
    assert replayed.history[name] == pytest.approx(eager.history[name])
    torch.testing.assert_close(
        load_checkpoint_weights(replayed), load_checkpoint_weights(eager), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("model", RECIPES)
def test_an_encoder_fine_tunes_as_a_graph_and_scores_alike_on_the_cpu(
    train_labelled, labelled_files, tiny_encoder, model
):
    settings = f"embeddings.transformer={tiny_encoder('bert')}", "embeddings.lr=0.003"
    run = train_labelled(model, *settings, "device=cuda", "trainer.precision=auto")
    assert "eagerly" not in (run.path / "train.log").read_text("utf-8")
    metric = run.metrics["goal"]["metric"]
    on_cpu = nlpexp.load(run, device="cpu").evaluate(labelled_files[get_task_name(model), "test"])
    assert run.metrics["test"][metric] > 0.7
    assert on_cpu[metric] == pytest.approx(run.metrics["test"][metric], abs=0.05)
