"""No training step waits for its device. torch's meta device takes a GPU's code paths, and has no
values to read back, so this needs no GPU.
"""

import pytest
import torch
from conftest import get_task_name, has_setting, list_models
from graph_emulation import emulate_gpu
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nlpexp.experiment import job
from nlpexp.experiment.composition import Composer, plan_run
from nlpexp.nn.recurrent import Recurrent

MODELS = list_models("language_model", "tagging", "parsing", "classification", "reading")


class ForbidSynchronization(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation.name().startswith("aten::_fused_"):  # updates with no meta kernel
            return None
        result = operation(*arguments, **options or {})
        tensors = [t for t in tree_leaves([arguments, result]) if isinstance(t, torch.Tensor)]
        crosses = {tensor.is_cpu for tensor in tensors if tensor.ndim} == {True, False}
        assert not crosses or (options or {}).get("non_blocking"), f"{operation} would wait"
        return result


@pytest.mark.parametrize(
    "settings",
    [
        *(f"model={model}" for model in MODELS),
        "model=window_ner model.loss=max_margin",
        "model=lstm_lm model.softmax=sampled model.samples=8",
        *(f"model=window_lm optimizer={name}" for name in ("sgd", "adagrad", "rmsprop")),
        *(f"model={model} model.use_kernel=false device=cuda" for model in ("word2vec", "glove")),
        *(f"model={model} device=cuda" for model in ("word2vec", "glove")),
        "model=word2vec model.architecture=cbow optimizer=sgd device=cuda",
        "experiment=awd_lstm",
        "model=lstm_lm model._target_=user_extensions.LoggingLM",
    ],
)
def test_step_does_not_synchronize_with_the_device(monkeypatch, labelled_files, corpus, settings):
    model = settings.split()[0].removeprefix("model=") if "model=" in settings else "lstm_lm"
    data = labelled_files.get((get_task_name(model), "valid"), corpus / "valid.txt")
    overrides = [*settings.split(), "dataset=files", f"dataset.train={data}"]
    overrides += ["trainer.bptt=4"] * has_setting(model, "trainer.bptt")
    autocast = torch.autocast
    monkeypatch.setattr(job, "choose_device", lambda _: torch.device("meta"))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: autocast("cpu", enabled=False))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    # torch's own layer would be unrolled here, slowly.
    monkeypatch.setattr(Recurrent, "_run_fused", run_single_matmul)
    emulate_gpu(monkeypatch)  # so that the first step is the one that a graph would capture
    trainer = job.Job(plan_run(Composer(), overrides)).trainer
    with ForbidSynchronization():
        loss = trainer.learner.step(trainer.task.batches(0)[0], 1.0).loss
        trainer.log("loss", loss)
    assert loss.is_meta


def run_single_matmul(layer, x, w, state):
    return x @ layer.weight_ih_l0[: layer.hidden_size].T @ w[: layer.hidden_size], *state
