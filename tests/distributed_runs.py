"""The program of each rank in test_distributed.py: it trains the runs in a JSON file in turn.

A run's name selects the fault that is injected into it.
"""

import json
import os
import signal
import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
from torch.distributed import distributed_c10d

import nlpexp
from nlpexp.errors import DataError, Interrupted, NlpexpError
from nlpexp.nn.softmax import WordSoftmax
from nlpexp.tasks.labelled.model import LabelledModel
from nlpexp.tasks.language_model.task import NextTokenTask
from nlpexp.training import sharding
from nlpexp.training import trainer as trainer_module
from nlpexp.training.metrics import MetricBuffer

RANK = int(os.environ["RANK"])
DEFAULT_TIMEOUT_SECONDS = 4  # in place of torch's 30 minutes


def patch_before(owner, attribute, action):
    """Return a patch that calls `action(call_number, *arguments)` before the original."""
    original, calls = getattr(owner, attribute), []

    def call(*arguments, **keywords):
        calls.append(None)
        action(len(calls), *arguments)
        return original(*arguments, **keywords)

    return mock.patch.object(owner, attribute, call)


def signal_at(call_number):
    return lambda number, *_: number == call_number and signal.raise_signal(signal.SIGTERM)


def raise_error(error):
    return mock.Mock(side_effect=error)


def create_faults(outcome):
    """Return the patches for this rank, by the name of the run."""

    def count_batch(number, *_):
        outcome["scored_batch_count"] = number
        time.sleep(0.02)

    def shift_weights(_, trainer, *__):
        for weight in trainer.learner.weights().values():
            weight.add_(torch.randn_like(weight))

    if RANK == 0:
        return {
            "interrupted in validation": [
                patch_before(WordSoftmax, "score", count_batch),
                mock.patch.object(sharding, "STATUS_INTERVAL_SECONDS", 0),
            ],
            "slow rank": [
                patch_before(
                    NextTokenTask, "report", lambda *_: time.sleep(DEFAULT_TIMEOUT_SECONDS + 1)
                )
            ],
        }
    return {
        "interrupted": [patch_before(MetricBuffer, "add", signal_at(5))],
        "interrupted in validation": [patch_before(WordSoftmax, "score", signal_at(1))],
        "error in a batch": [patch_before(WordSoftmax, "score", raise_error(KeyError("a bug")))],
        "error before the batches": [
            patch_before(NextTokenTask, "evaluate", raise_error(DataError("bad data")))
        ],
        "other buffers": [patch_before(trainer_module.Trainer, "_evaluate", shift_weights)],
    }


def count_outputs(function, *arguments, **keywords):
    """Return `function`'s result, and the number of values that modules computed for it."""
    counts = []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda _module, _inputs, output: counts.append(getattr(output, "numel", int)())
    ):
        return function(*arguments, **keywords), sum(counts)


def train(name, settings):
    outcome = {}

    def score_and_count(*arguments, **keywords):
        metrics, outcome["output_count"] = count_outputs(
            sharding.score_sharded, *arguments, **keywords
        )
        return metrics

    try:
        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(trainer_module, "score_sharded", score_and_count))
            for patch in create_faults(outcome).get(name, ()):
                stack.enter_context(patch)
            run = nlpexp.train(*settings)
    except (Interrupted, NlpexpError, KeyError, RuntimeError) as error:
        return outcome | {"error": repr(error)}
    outcome |= {key: run.metrics.get(key) for key in ("steps", "valid", "test")}
    test_paths = [each.partition("=")[2] for each in settings if each.startswith("dataset.test=")]
    if RANK == 0:
        outcome["target_means"] = list(run.history.get("target_mean", {}).values())
    if test_paths:
        evaluate = nlpexp.load(run, device="cpu", trust_code=True).evaluate
        outcome["single_test"], outcome["single_output_count"] = count_outputs(
            evaluate, test_paths[-1]
        )
    return outcome | {"path": str(run.path)}


def use_small_batches(_, model):
    model.tokens_at_a_time = 60


distributed_c10d.default_pg_timeout = timedelta(seconds=DEFAULT_TIMEOUT_SECONDS)
with patch_before(LabelledModel, "eval", use_small_batches):
    runs = json.loads(Path(sys.argv[1]).read_text())
    outcomes = {name: train(name, settings) for name, settings in runs.items()}
Path(f"outcomes{RANK}.json").write_text(json.dumps(outcomes))
