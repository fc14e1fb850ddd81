"""Platforms that are simulated in a subprocess: a container's CPU quota, and a smaller torch."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import SAVED_RUNS, get_task_name

from nlpexp.models import BUILT_IN

# A host with 8 CPUs, from which the libraries have sized their pools, and `docker --cpus=2`.
CONTAINER = """
import builtins, io, json, os, sys
import numpy, threadpoolctl
threadpoolctl.threadpool_limits(8, "blas")
os.cpu_count, os.sched_getaffinity = lambda: 8, lambda _: set(range(affinity))
QUOTA, real_open, exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists
os.path.exists = lambda path: path == QUOTA or exists(path)
builtins.open = lambda path, *a, **k: (
    io.StringIO("200000 100000") if path == QUOTA else real_open(path, *a, **k)
)
import nlpexp
from nlpexp.utils.threads import get_thread_count
def import_torch():
    import torch
    torch.set_num_threads(8)
    return torch
def get_blas_threads():
    return max(p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas")
"""

WITHOUT_DISTRIBUTED = """
import json, os, sys

class RemoveDistributed:
    '''Deletes the entry points that a build with USE_DISTRIBUTED=0 lacks, before their use.'''

    def find_spec(self, name, *_):
        for part in ("c10d", "rpc", "dist_autograd", "faulty_agent"):
            vars(sys.modules.get("torch._C", self)).pop(f"_{part}_init", None)

sys.meta_path.insert(0, RemoveDistributed())
import torch, nlpexp
assert not torch.distributed.is_available()
assert "torch._C._distributed_c10d" not in sys.modules
"""


def run_python(program, **variables):
    """Return the JSON on the last line that `program` prints."""
    inherited = {key: value for key, value in os.environ.items() if "_NUM_THREADS" not in key}
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, env=inherited | variables, encoding="utf-8")
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize(
    ("affinity", "variables", "expected"),
    [
        (8, {}, 2),
        (1, {}, 1),
        (8, {"OMP_NUM_THREADS": "3"}, 3),
        (8, {"OMP_NUM_THREADS": "3,1"}, 3),
        (8, {"OMP_NUM_THREADS": ""}, 2),
    ],
)
def test_kernels_without_torch_respect_the_available_cores(affinity, variables, expected):
    program = (
        "print(json.dumps([get_thread_count(), get_blas_threads() <= 3, 'torch' in sys.modules]))"
    )
    outcome = run_python(f"affinity = {affinity}{CONTAINER}{program}", **variables)
    assert outcome == [expected, True, False]


def test_training_respects_the_cpu_quota_unless_threads_are_given(small_overrides):
    settings = [each for each in small_overrides if each != "threads=1"] + ["trainer.max_steps=1"]
    program = f"""
import_torch()
runs = [nlpexp.train(*{settings}, *more, quiet=True) for more in ([], ["threads=3"])]
sweep = ["seed=1,2,3", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
print([run.metrics["threads"] for run in [*runs, *nlpexp.sweep(*{settings}, *sweep, quiet=True)]])
"""
    assert run_python(f"affinity = 8{CONTAINER}{program}") == [2, 3, 1, 1, 1]


def test_prediction_respects_the_cpu_quota_until_set_num_threads():
    shutil.unpack_archive(SAVED_RUNS / "format_1.zip")
    program = """
torch = import_torch()
nlpexp.load("runs/lstm_lm")
limited = torch.get_num_threads()
torch.set_num_threads(3)
nlpexp.load("runs/lstm_lm")
print([limited, get_thread_count()])
"""
    assert run_python(f"affinity = 8{CONTAINER}{program}") == [2, 3]


def test_every_model_trains_and_resumes_on_a_torch_without_distributed(
    labelled_files, topic_corpus
):
    runs = [
        [
            f"model={model}",
            f"dataset.train={labelled_files.get((get_task_name(model), 'valid'), topic_corpus)}",
        ]
        + ["model.dim=8"] * (get_task_name(model) == "word_vectors")
        for model in BUILT_IN
    ]
    Path("runs.json").write_text(json.dumps(runs))
    program = """
statuses = []
for settings in json.load(open("runs.json")):
    settings += ["dataset=files", "trainer.max_steps=2", "threads=1", "device=cpu"]
    run = nlpexp.train(*settings, quiet=True)
    run = nlpexp.train(f"resume={run.path}", "trainer.max_steps=3", quiet=True) if (
        run.metrics["steps"] > 1
    ) else run
    nlpexp.load(run)
    statuses.append(run.metrics["status"])
os.environ.update(LOCAL_RANK="0", WORLD_SIZE="2")
try:
    nlpexp.train(*settings)
except nlpexp.NlpexpError as error:
    print(json.dumps([statuses, str(error)]))
"""
    statuses, error = run_python(WITHOUT_DISTRIBUTED + program, OMP_NUM_THREADS="1")
    assert statuses == ["finished"] * len(BUILT_IN)
    assert "has no torch.distributed" in error
