"""The GPU paths of word2vec and GloVe, on CPU tensors and with emulated CUDA graphs."""

from dataclasses import replace

import pytest
import torch
from conftest import assert_identical
from graph_emulation import emulate_gpu
from test_vector_models import CBOW, measure_topic_accuracy

import nlpexp
from nlpexp.errors import Interrupted
from nlpexp.experiment.composition import Composer, plan_run
from nlpexp.experiment.job import Job
from nlpexp.models import glove, word2vec
from nlpexp.tasks.word_vectors import glove_steps, word2vec_steps
from nlpexp.tasks.word_vectors.task import WordVectorTask
from nlpexp.training import cuda_graph
from nlpexp.training.learners import GradientLearner, KernelLearner

CPU, META = torch.device("cpu"), torch.device("meta")
KERNEL_SETTINGS = ["model=word2vec", CBOW, "model=word2vec optimizer=sgd", "model=glove"]


def use_device_kernels(monkeypatch):
    def create_kernel(model, optimizer, thread_count):
        return model.create_device_kernel(optimizer, CPU)

    for model_class in (word2vec.Word2Vec, glove.GloVe):
        monkeypatch.setattr(model_class, "create_cpu_kernel", create_kernel)


@pytest.fixture
def build_task(topic_corpus):
    def build_task(settings):
        data = ["dataset=files", f"dataset.train={topic_corpus}", "model.dim=10", "device=cpu"]
        torch.manual_seed(0)
        return Job(plan_run(Composer(), [*data, *settings.split()])).task

    return build_task


def train_steps(task):
    batches = [batch for epoch in range(2) for batch in list(task.batches(epoch))[:8]]
    losses = [task.learner.step(batch, 0.9**index).loss for index, batch in enumerate(batches)]
    return losses, task.learner.weights()


@pytest.mark.parametrize(
    "settings",
    [
        *KERNEL_SETTINGS,
        "model=word2vec model.use_kernel=false",
        "model=word2vec model.objective=softmax optimizer=adam",
        "model=glove model.use_kernel=false",
    ],
)
def test_replayed_steps_equal_eager_steps(monkeypatch, build_task, settings):
    emulate_gpu(monkeypatch)
    use_device_kernels(monkeypatch)
    monkeypatch.setattr(word2vec_steps, "UPDATE_TOKENS", 100)
    monkeypatch.setattr(glove_steps, "UPDATE_PAIRS_PER_WORD", 1)
    replays, replay = [], cuda_graph._Graph.replay
    monkeypatch.setattr(cuda_graph._Graph, "replay", lambda *a: replays.append(a[0]) or replay(*a))
    replayed = train_steps(build_task(settings))
    assert len(replays) >= 12 and len(set(replays)) <= 2
    monkeypatch.setattr(cuda_graph, "MAX_GRAPH_COUNT", 0)
    assert_identical(replayed, train_steps(build_task(settings)))


@pytest.mark.parametrize("settings", ["model=word2vec", "model=glove model.memory_gb=0"])
def test_data_that_does_not_fit_on_the_device_trains_identically(monkeypatch, build_task, settings):
    emulate_gpu(monkeypatch)
    use_device_kernels(monkeypatch)
    resident = train_steps(build_task(settings))
    for module in (word2vec_steps, glove_steps):
        monkeypatch.setattr(module, "fits_on_device", lambda *_: False)
    assert_identical(train_steps(build_task(settings)), resident)


@pytest.mark.parametrize("settings", KERNEL_SETTINGS)
@pytest.mark.parametrize("starts_on_device", [True, False])
def test_checkpoint_resumes_with_the_other_kernel(
    train_vectors, interrupt_at, monkeypatch, settings, starts_on_device
):
    with monkeypatch.context() as patch, interrupt_at(20), pytest.raises(Interrupted):
        if starts_on_device:
            use_device_kernels(patch)
        train_vectors(*settings.split(), "device=cpu", "hydra.run.dir=cut")
    if not starts_on_device:
        use_device_kernels(monkeypatch)
    run = nlpexp.train("resume=cut")
    assert (run.metrics["resumed_from"], run.metrics["epochs"]) == (20, 8)
    assert measure_topic_accuracy(run) > 0.95


@pytest.mark.parametrize("model", ["word2vec", "glove"])
def test_auto_uses_the_gpu_only_for_enough_data(monkeypatch, build_task, model):
    setup = replace(build_task(f"model={model}").context, device=META, is_device_automatic=True)
    task = WordVectorTask(setup)
    assert task.device == task.model.vectors().device == CPU
    monkeypatch.setattr(word2vec, "MIN_GPU_TOKENS", 1000)
    monkeypatch.setattr(glove, "MIN_GPU_PAIRS", 100)
    task = WordVectorTask(setup)
    assert task.device == task.model.vectors().device == META


def test_auto_solves_svd_on_the_cpu(build_task):
    setup = replace(build_task("model=svd").context, device=META, is_device_automatic=True)
    assert WordVectorTask(setup).device == CPU


def test_gpu_checkpoint_of_the_autograd_learner_keeps_that_learner(monkeypatch, build_task):
    monkeypatch.setattr(torch, "autocast", lambda *_: None)  # which has no meta device
    task = build_task("model=glove")
    state = task.state_dict()
    on_gpu = replace(task.context, device=META, resumed=state)
    assert isinstance(WordVectorTask(on_gpu).learner, KernelLearner)
    del state["uses_kernel"]  # as format 1 saved it, when only CPUs had kernels
    resumed = WordVectorTask(on_gpu)
    assert isinstance(resumed.learner, GradientLearner)
    on_cpu = replace(task.context, resumed=resumed.state_dict())
    assert isinstance(WordVectorTask(on_cpu).learner, GradientLearner)
