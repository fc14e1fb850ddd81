"""The trainer on a simulated clock and GPU: `trainer.max_seconds`, and the work around steps."""

import itertools
import random
import signal
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nlpexp.errors import Interrupted, Pruned
from nlpexp.protocols import MonitoredMetric, StepStats
from nlpexp.training.budget import ReplayLog
from nlpexp.training.callbacks import WeightAveraging
from nlpexp.training.checkpoint import Checkpointer, load_checkpoint
from nlpexp.training.loggers import HistoryLogger, SampleLogger
from nlpexp.training.metrics import MetricBuffer
from nlpexp.training.schedules import Linear
from nlpexp.training.settings import TrainerSettings
from nlpexp.training.trainer import Trainer

QUEUE_LENGTH = 8
HOST_SECONDS = 0.0002  # to queue a step


@dataclass
class Simulation:
    """Both the task and the learner. Each weight holds the number of steps taken."""

    step_seconds: float = 0.001
    steps_per_epoch: int = 200
    validation_seconds: float = 0.02
    step_delays: dict[int, float] = field(default_factory=dict)  # on the host, by step
    evaluation_delays: tuple[float, ...] = ()  # of the first calls
    probe_share: float = 0.03
    best_step: int = 10**9
    weight_count: int = 1
    on_step: object = None

    monitor, unit, keeps_best = MonitoredMetric("loss", higher_is_better=False), "tokens", True
    default_epochs, splits, lr = 1, ("valid",), 1.0

    def __post_init__(self):
        self.now, self.queue = 0.0, deque([0.0])
        self.tensors = {str(index): torch.zeros(()) for index in range(self.weight_count)}
        self.stats = StepStats(torch.ones(()), 1)
        self.lr_scales, self.shares, self.exports, self.report_count = [], [], [], 0

    def synchronize(self):
        self.now = max(self.now, self.queue[-1])

    def step(self, _batch, lr_scale):
        self.lr_scales.append(lr_scale)
        if self.on_step:
            self.on_step(len(self.lr_scales))
        self.now += HOST_SECONDS + self.step_delays.get(len(self.lr_scales) - 1, 0)
        self.queue.append(max(self.now, self.queue[-1]) + self.step_seconds)
        if len(self.queue) > QUEUE_LENGTH:
            self.now = max(self.now, self.queue.popleft())
        torch._foreach_add_(list(self.tensors.values()), 1)
        return self.stats

    def evaluate(self, _split, share=1.0):
        self.synchronize()
        delay = dict(enumerate(self.evaluation_delays)).get(len(self.shares), 0)
        self.now += share * self.validation_seconds + delay
        self.shares.append(share)
        return {"loss": abs(len(self.lr_scales) - self.best_step)}

    def batches(self, _epoch):
        return range(self.steps_per_epoch)

    def weights(self):
        return self.tensors

    def export(self, _directory):
        self.exports.append(SimpleNamespace(seconds=self.now, step=self.tensors["0"].item()))

    def report(self, _logger):
        self.report_count += 1

    def training_metrics(self, _loss):
        return {}

    def state_dict(self):
        return {"weights": self.tensors}

    def load_state_dict(self, state):
        self.tensors["0"].copy_(state["weights"]["0"])


@pytest.fixture
def fit(monkeypatch):
    pop_means = MetricBuffer.pop_means

    def fit(simulation, prepare=lambda trainer: None, **settings):
        def synchronize_and_pop(*arguments):
            simulation.synchronize()
            return pop_means(*arguments)

        monkeypatch.setattr(time, "perf_counter", lambda: simulation.now)
        monkeypatch.setattr(MetricBuffer, "pop_means", synchronize_and_pop)
        schedule = Linear(decay_share=1)
        trainer = Trainer(simulation, simulation, schedule, TrainerSettings(**settings))
        trainer.callbacks = {
            "curves": HistoryLogger(Path("history.jsonl")),
            "samples": SampleLogger(),
            "average": WeightAveraging(settings.get("average_from")),
            "checkpointer": Checkpointer(Path("last.pt"), Path("model")),
        }
        prepare(trainer)
        return trainer.fit() | trainer.get_summary()

    return fit


def create_capture_delays(shape_count, seconds=0.05):
    """Each of `shape_count` shapes is slow the first two times that a step draws it."""
    shapes = random.Random(0).choices(range(shape_count), k=2000)
    return {step: seconds for step, shape in enumerate(shapes) if shapes[:step].count(shape) < 2}


def get_schedule_error(lr_scales):
    """Return the largest distance from a straight line to zero."""
    return max(abs(scale - (1 - step / len(lr_scales))) for step, scale in enumerate(lr_scales))


SCENARIOS = {
    "steady": {},
    "slow first step": {"step_delays": {0: 3.5}},
    "slow first steps": {"step_delays": dict.fromkeys(range(8), 0.5)},
    "captures": {"step_delays": create_capture_delays(20) | {0: 1.5, 1: 0.5}},
    "late stalls": {"step_delays": dict.fromkeys(range(300, 6000, 500), 0.05)},
    "slow first validation": {"evaluation_delays": (2.0,)},
    "slow first probe": {"evaluation_delays": (1.0,), "steps_per_epoch": 10**6},
    "two slow probes": {"evaluation_delays": (1.0, 0.3), "steps_per_epoch": 10**6},
    "slow whole probe": {"evaluation_delays": (2.0,), "steps_per_epoch": 10**6, "probe_share": 1},
    "slow validation after probes": {"evaluation_delays": (0, 0.5), "steps_per_epoch": 800},
    "costly validation": {"validation_seconds": 1.0, "steps_per_epoch": 10**6},
    "slow steps": {"step_seconds": 0, "step_delays": dict.fromkeys(range(99), 0.1) | {0: 1}},
    "everything": {
        "step_delays": create_capture_delays(10) | {0: 2.0, 1: 0.5},
        "evaluation_delays": (1.0,),
    },
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_timed_run_uses_its_time_on_an_undistorted_schedule(fit, name):
    simulation = Simulation(**SCENARIOS[name])
    results = fit(simulation, max_seconds=6)
    assert results["seconds"] == pytest.approx(6, abs=0.1)
    assert get_schedule_error(simulation.lr_scales) < (0.4 if name == "slow steps" else 0.07)
    assert simulation.lr_scales[-1] < 0.03


def test_run_of_few_steps_decays_its_learning_rate(fit):
    delays = dict.fromkeys(range(99), 0.2)
    simulation = Simulation(step_seconds=0, step_delays=delays, validation_seconds=3)
    assert fit(simulation, max_seconds=6)["seconds"] == pytest.approx(6, abs=0.2)
    assert simulation.lr_scales[-1] < 0.1


def test_the_schedule_allows_for_validations_that_cannot_be_skipped(fit):
    simulation = Simulation(validation_seconds=0.1)
    assert fit(simulation, max_seconds=6, valid_steps=100)["seconds"] == pytest.approx(6, abs=0.11)
    assert get_schedule_error(simulation.lr_scales) < 0.05


def test_slow_first_validation_does_not_block_later_ones(fit):
    steady, delayed = Simulation(), Simulation(evaluation_delays=(1.0,))
    counts = [len(fit(each, max_seconds=6)["validated_at"]) for each in (steady, delayed)]
    assert counts[1] >= counts[0] - 2 > 15
    assert set(steady.shares) == {1.0}  # an early validation leaves nothing to probe


def test_optional_validations_stay_within_their_time_share(fit):
    results = fit(Simulation(validation_seconds=0.1), max_seconds=30)
    assert 0.07 < results["validation_seconds"] / 30 < 0.09


def test_resumed_run_ignores_its_startup_time(fit):
    first = Simulation(on_step=lambda step: step == 1500 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted):
        fit(first, max_seconds=6)
    second = Simulation(step_delays={0: 1.0, 1: 0.3}, evaluation_delays=(0.5,))
    checkpoint = load_checkpoint(Path("last.pt"))
    results = fit(second, lambda trainer: trainer.load_state_dict(checkpoint), max_seconds=6)
    assert results["seconds"] == pytest.approx(6, abs=0.1)
    assert max(abs(a - b) for a, b in itertools.pairwise(second.lr_scales)) < 0.15
    assert results["steps"] > 3800


def test_a_repeat_on_another_clock_gets_the_same_rates(fit):
    first, second = Simulation(**SCENARIOS["everything"]), Simulation(step_seconds=0.004)
    results = fit(first, max_seconds=6)
    replay_log = ReplayLog.from_metrics(results)
    repeated = fit(
        second, lambda trainer: setattr(trainer, "replay_log", replay_log), max_seconds=6
    )
    assert second.lr_scales == first.lr_scales
    assert repeated["validated_at"] == results["validated_at"]


def test_exports_and_samples_are_throttled(fit):
    simulation = Simulation()
    results = fit(simulation, max_steps=12_000)
    assert len(results["validated_at"]) == 60
    assert (len(simulation.exports), simulation.report_count) == (3, 3)
    assert simulation.exports[-1].step == 12_000
    assert 60 < Path("history.jsonl").read_text().count("train/loss") <= 120


def test_a_best_model_is_exported_soon_even_if_no_better_one_follows(fit):
    simulation = Simulation(best_step=400)
    fit(simulation, max_steps=8000)
    ((seconds, step),) = [(export.seconds, export.step) for export in simulation.exports]
    assert (seconds, step) == (pytest.approx(5, abs=0.1), 400)
    assert load_checkpoint(Path("last.pt"))["learner"]["weights"]["0"] == 8000


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt, Pruned, Interrupted])
def test_best_model_is_exported_on_any_exit(fit, error):
    def fail(step):
        if step == 700 and error is Interrupted:
            signal.raise_signal(signal.SIGTERM)
        elif step == 700:
            raise error

    simulation = Simulation(best_step=400, on_step=fail)
    with pytest.raises(error):
        fit(simulation, max_steps=1000)
    assert [export.step for export in simulation.exports] == [400]


def test_the_best_model_is_exported_before_a_checkpoint(fit):
    simulation, exported_steps = Simulation(), []

    def prepare(trainer):
        trainer.callbacks["checkpointer"].on_first_save = lambda: exported_steps.extend(
            simulation.exports
        )

    fit(simulation, prepare, max_steps=1000, checkpoint_seconds=0.5)
    assert [export.step for export in exported_steps] == [400]


def test_device_reads_and_averaging_do_not_grow_with_the_number_of_weights(fit):
    class OperatorLog(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
            names.append(operator.__name__.partition(".")[0])
            return operator(*arguments, **(keywords or {}))

    counts = []
    for weight_count in (2, 20):
        names, simulation = [], Simulation(weight_count=weight_count)
        with OperatorLog():
            fit(simulation, max_steps=600, average_from=0.1)
        counts.append([names.count(name) for name in ("_local_scalar_dense", "lerp_", "copy_")])
    assert counts[0] == counts[1]
