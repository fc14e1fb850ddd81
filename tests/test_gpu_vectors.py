"""word2vec and GloVe on a real GPU. test_vector_devices.py runs the same code on a CPU."""

import pytest
import torch
from test_kernels import CPU, build_model
from test_vector_devices import KERNEL_SETTINGS
from test_vector_models import measure_topic_accuracy

import nlpexp
from nlpexp.errors import Interrupted
from nlpexp.models.glove import GloVe
from nlpexp.models.word2vec import Word2Vec
from nlpexp.tasks.word_vectors import glove_steps, word2vec_steps
from nlpexp.training.optimizers import AdaGrad, RowAdaGrad

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

CUDA = torch.device("cuda")


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("name", ["skipgram", "cbow", "glove"])
def test_replayed_steps_match_the_cpu_and_never_wait(monkeypatch, name, fits):
    for module in (word2vec_steps, glove_steps):
        monkeypatch.setattr(module, "fits_on_device", lambda *_: fits)

    def train(device):
        if name == "glove":
            model, optimizer = build_model(GloVe, dim=20), AdaGrad(lr=1.0, initial_sum=25.0)
        else:
            model = build_model(Word2Vec, architecture=name, dim=20)
            optimizer = RowAdaGrad(lr=1.0, initial_sum=1.0)
        kernel = model.to(device).create_device_kernel(optimizer, device)
        batches = model.batches(0, None)[:6]
        losses = [kernel.step(batch, 0.1) for batch in batches[:2]]  # one eager, one captured
        torch.cuda.set_sync_debug_mode("error")
        try:
            losses += [kernel.step(batch, 0.05) for batch in batches[2:]]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return losses, model.state_dict(), kernel.slots

    torch.testing.assert_close(train(CUDA), train(CPU), atol=5e-3, rtol=5e-3, check_device=False)


@pytest.mark.parametrize(
    "settings",
    [
        *KERNEL_SETTINGS,
        "model=word2vec model.use_kernel=false",
        "model=word2vec model.objective=softmax optimizer=adam",
        "model=glove model.use_kernel=false",
    ],
)
def test_learns_the_topics_as_a_cuda_graph(train_vectors, settings):
    run = train_vectors(*settings.split(), "device=cuda")
    assert run.metrics["device"] == "cuda" and measure_topic_accuracy(run) > 0.95
    assert "eagerly" not in (run.path / "train.log").read_text()


@pytest.mark.parametrize("model", ["word2vec", "glove"])
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_checkpoint_resumes_on_the_other_device(train_vectors, interrupt_at, model, devices):
    with interrupt_at(20), pytest.raises(Interrupted):
        train_vectors(f"model={model}", f"device={devices[0]}", "hydra.run.dir=cut")
    run = nlpexp.train("resume=cut", f"device={devices[1]}")
    assert (run.metrics["device"], run.metrics["epochs"]) == (devices[1], 8)
    assert measure_topic_accuracy(run) > 0.95


def test_auto_keeps_a_small_corpus_on_the_cpu(train_vectors):
    assert train_vectors("model=word2vec", "device=auto").metrics["device"] == "cpu"
