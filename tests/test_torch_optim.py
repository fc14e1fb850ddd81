"""`torch.optim` optimizers and schedulers, and users' subclasses, as a `_target_`."""

import copy
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import assert_identical, load_checkpoint_weights
from torch import nn, optim
from torch.optim import lr_scheduler
from training_examples import write_example_files

import nlpexp
from nlpexp.errors import Interrupted, SettingsError
from nlpexp.protocols import Loss, MonitoredMetric
from nlpexp.training.callbacks import TorchScheduler
from nlpexp.training.learners import FullBatch, GradientLearner
from nlpexp.training.optimizers import check_optimizer
from nlpexp.training.schedules import Position, check_schedule
from nlpexp.training.settings import TrainerSettings, find_untrusted_target
from nlpexp.training.trainer import Trainer

OPTIMIZER_NAMES = sorted(
    name
    for name, value in vars(optim).items()
    if isinstance(value, type) and issubclass(value, optim.Optimizer) and name != "Optimizer"
)
INPUTS = torch.tensor([4, 1, 4, 2])
PREFIX = "torch.optim.lr_scheduler."
SCHEDULERS = {
    "StepLR": {"step_size": 3},
    "MultiStepLR": {"milestones": [2, 9]},
    "ExponentialLR": {"gamma": 0.9},
    "ConstantLR": {},
    "LinearLR": {"total_iters": 9},
    "PolynomialLR": {"total_iters": 11, "power": 2.0},
    "CosineAnnealingLR": {"T_max": 12},
    "CosineAnnealingWarmRestarts": {"T_0": 5},
    "CyclicLR": {"base_lr": 0.01, "max_lr": 0.2, "step_size_up": 3},
    "OneCycleLR": {"max_lr": 0.2, "total_steps": 12},
}


@pytest.fixture(autouse=True)
def restore_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def create_learner(section):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 4, sparse=True), nn.Linear(4, 3))
    return GradientLearner(
        model,
        lambda inputs, _: Loss(model(inputs).square().sum(), penalty=model[1].bias.square().sum()),
        check_optimizer(section),
        collate=lambda *_: INPUTS,
    )


def create_reference(learner):
    """Return a dense copy of the model, and a closure for its optimizer."""
    model = copy.deepcopy(learner.model)
    model[0].sparse = False

    def compute_loss():
        model.zero_grad()
        loss = (model(INPUTS).square().sum() + model[1].bias.square().sum()) / 4
        loss.backward()
        return loss

    return model, compute_loss


def save_and_load(state):
    torch.save(state, "state.pt")
    return torch.load("state.pt", weights_only=True)


@pytest.mark.parametrize("name", OPTIMIZER_NAMES)
def test_every_torch_optimizer_trains_a_sparse_model_and_resumes(name):
    arguments = {"lr": 0.02} | ({"line_search_fn": "strong_wolfe"} if name == "LBFGS" else {})
    section = {"_target_": f"torch.optim.{name}"} | arguments
    learner, resumed = create_learner(section), create_learner(section)
    reference, compute_loss = create_reference(learner)
    initial = copy.deepcopy(learner.weights())
    losses = [learner.step(FullBatch(4), 1.0).loss for _ in range(2)]
    resumed.load_state_dict(save_and_load(learner.state_dict()))
    for each in (learner, resumed):
        losses += [each.step(FullBatch(4), 1.0).loss for _ in range(2)]
    assert_identical(resumed.weights(), learner.weights())
    assert losses[-1] < losses[0]
    assert not any(weight.equal(initial[key]) for key, weight in learner.weights().items())
    if name not in ("Muon", "SparseAdam"):  # which torch cannot apply to the whole model
        optimizer = getattr(optim, name)(reference.parameters(), **arguments)
        for _ in range(4):
            optimizer.step(compute_loss)
        torch.testing.assert_close(learner.weights(), reference.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("target", ["torch.optim.SGD", "nlpexp.training.optimizers.SGD"])
def test_module_and_embedding_scales_multiply_the_learning_rate(monkeypatch, target):
    def compute_changes(**arguments):
        learner = create_learner({"_target_": target, "lr": 0.1} | arguments)
        initial = copy.deepcopy(learner.weights())
        learner.step(FullBatch(4), 0.5)
        return [weight - initial[name] for name, weight in learner.weights().items()]

    table, weight, bias = compute_changes()
    monkeypatch.setattr(nn.Linear, "lr_scale", 0.5, raising=False)
    expected = [3 * table, weight / 2, bias / 2]
    torch.testing.assert_close(compute_changes(embedding_lr_scale=3.0), expected)


def create_scheduler(section, optimizer="torch.optim.SGD", **limits):
    momentum = {"momentum": 0.5} if optimizer.endswith("SGD") else {}
    learner = create_learner({"_target_": optimizer, "lr": 0.1} | momentum)
    task = SimpleNamespace(
        monitor=MonitoredMetric("f1", True),
        batches=lambda _: range(4),
        keeps_best=True,
        default_epochs=3,
    )
    schedule = check_schedule(section)
    return TorchScheduler(schedule, Trainer(task, learner, schedule, TrainerSettings(**limits)))


def get_scales(scheduler, steps, total_steps=12):
    return [scheduler.get_scale(Position(step, total_steps, 4, 0)) for step in steps]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_torch_scheduler_equals_plain_torch_across_a_resume(name):
    section = {"_target_": PREFIX + name} | SCHEDULERS[name]
    scheduler = create_scheduler(section)
    reference, compute_loss = create_reference(scheduler.trainer.learner)
    optimizer = optim.SGD(reference.parameters(), lr=0.1, momentum=0.5)
    expected = getattr(lr_scheduler, name)(optimizer, **SCHEDULERS[name])
    for step in range(12):
        if step == 5:
            states = save_and_load([scheduler.state_dict(), scheduler.trainer.learner.state_dict()])
            scheduler = create_scheduler(section)
            scheduler.load_state_dict(states[0])
            scheduler.trainer.learner.load_state_dict(states[1])
        scheduler.trainer.learner.step(FullBatch(4), *get_scales(scheduler, [step]))
        optimizer.step(compute_loss)
        expected.step()
    torch.testing.assert_close(scheduler.trainer.learner.weights(), reference.state_dict())


def halve_each_step(step, floor):
    return max(floor, 0.5**step)


def test_nested_targets_epoch_interval_and_warmup():
    function = {"_target_": f"{__name__}.halve_each_step", "floor": 0.2}
    schedulers = [
        {"_target_": PREFIX + "ConstantLR", "factor": 0.1},
        {"_target_": PREFIX + "LambdaLR", "lr_lambda": function},
    ]
    section = {"_target_": PREFIX + "SequentialLR", "schedulers": schedulers, "milestones": [2]}
    scheduler, resumed = create_scheduler(section), create_scheduler(section)
    assert get_scales(scheduler, range(4)) == pytest.approx([0.1, 0.1, 1, 0.5])
    resumed.load_state_dict(save_and_load(scheduler.state_dict()))
    assert get_scales(resumed, [4, 5]) == pytest.approx([0.25, 0.2])
    assert find_untrusted_target(section) == function["_target_"]

    section = {"_target_": PREFIX + "ExponentialLR", "gamma": 0.5}
    scheduler = create_scheduler(section | {"interval": "epoch", "warmup_steps": 2})
    assert get_scales(scheduler, range(6)) == pytest.approx([0.5, 1, 1, 1, 0.5, 0.5])


def test_omitted_length_follows_a_step_limit_and_a_time_limit():
    section = {"_target_": PREFIX + "CosineAnnealingLR"}
    assert get_scales(create_scheduler(section), [0, 6]) == pytest.approx([1, 0.5])
    timed = create_scheduler(section, max_seconds=5.0)
    assert get_scales(timed, [50], total_steps=100) == pytest.approx([0.5])
    assert get_scales(timed, [51], total_steps=153) == pytest.approx([0.75], abs=1e-3)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"_target_": "torch.optim.Adam"}, "must name a subclass"),
        ({"_target_": PREFIX + "StepLR"}, r"requires schedule\.step_size"),
        ({"_target_": PREFIX + "ExponentialLR", "gama": 0.5}, r"mean schedule\.gamma"),
        ({"_target_": PREFIX + "OneCycleLR", "max_lr": 1, "total_steps": 5}, "ends after 5"),
        ({"_target_": PREFIX + "OneCycleLR", "max_lr": 1, "cycle_momentum": True}, "momentum"),
        (
            {"_target_": PREFIX + "LambdaLR", "lr_lambda": {"_target_": PREFIX + "partial"}},
            "must name a scheduler or your own code",
        ),
    ],
)
def test_invalid_schedules_are_rejected(section, message):
    with pytest.raises(SettingsError, match=message):
        create_scheduler(section, "nlpexp.training.optimizers.AdamW")


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"_target_": "pathlib.Path"}, r"subclass of torch\.optim\.Optimizer"),
        ({"_target_": "torch.optim.RAdam", "beta1": 0.9}, r"mean optimizer\.betas"),
        ({"_target_": "torch.optim.RAdam", "lr": -1.0}, r"optimizer\.lr=-1"),
        ({"_target_": "torch.optim.RAdam", "betas": [2.0, 0.9]}, "Invalid beta"),
    ],
)
def test_invalid_optimizers_are_rejected(section, message):
    with pytest.raises(SettingsError, match=message):
        create_learner(section)


@pytest.mark.parametrize(
    ("overrides", "config_directory"),
    [
        (["optimizer=signum", "schedule=inverse_sqrt"], "mine"),
        (
            ["optimizer=radam", "schedule=one_cycle", "model.softmax=sampled", "model.samples=6"],
            None,
        ),
    ],
)
def test_run_resumes_exactly(train, interrupt_at, overrides, config_directory):
    """A run that names only torch's classes resumes without `--config-dir`."""
    write_example_files()
    expected = train(*overrides, "trainer.max_steps=12", config_dir="mine")
    with interrupt_at(7), pytest.raises(Interrupted):
        train(*overrides, "trainer.max_steps=12", "hydra.run.dir=run", config_dir="mine")
    resumed = nlpexp.train("resume=run", config_dir=config_directory, quiet=True)
    assert_identical(load_checkpoint_weights(resumed), load_checkpoint_weights(expected))
    assert list(resumed.metrics.get("source_sha256", ())) == (
        ["inverse_sqrt", "signum"] if config_directory else []
    )


def test_plateau_scheduler_follows_the_monitored_metric(train):
    Path("schedule").mkdir()
    section = {"_target_": PREFIX + "ReduceLROnPlateau", "patience": 0, "factor": 0.5}
    Path("schedule/reduce.yaml").write_text(json.dumps(section))
    settings = ["schedule=reduce", "optimizer.lr=0.004", "trainer.valid_steps=2"]
    for mode, expected in (("min", 0.004), ("max", 0.001)):
        run = train(
            *settings, "trainer.max_steps=8", f"trainer.monitor_mode={mode}", config_dir="."
        )
        assert run.history["train/learning_rate"][8] == pytest.approx(expected)


@pytest.mark.parametrize("optimizer", ["sgd", "radam"])
def test_word_vectors_take_torch_schedulers_and_optimizers(topic_corpus, optimizer):
    write_example_files()
    settings = ["model=word2vec", "model.dim=8", "dataset=files", f"dataset.train={topic_corpus}"]
    settings += [f"optimizer={optimizer}", "optimizer.lr=0.02", "schedule=inverse_sqrt"]
    run = nlpexp.train(*settings, "trainer.max_steps=2", config_dir="mine", quiet=True)
    assert run.history["train/learning_rate"][2] == pytest.approx(0.002)
    checkpoint = torch.load(run.path / "checkpoints/last.pt", weights_only=True)
    assert checkpoint["task"]["uses_kernel"] == (optimizer == "sgd")
