"""`run_experiment`, through which new, resumed, repeated and swept runs all train."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from nlpexp.errors import RunError
from nlpexp.experiment import logs
from nlpexp.experiment.composition import Composer, plan_run
from nlpexp.experiment.input_data import load_input_data, store_input_data
from nlpexp.experiment.job import Job, choose_thread_count, configure_process, open_run_directory
from nlpexp.experiment.schema import Plan, build_provenance
from nlpexp.runs.directory import Run
from nlpexp.training.budget import ReplayLog
from nlpexp.training.checkpoint import load_checkpoint
from nlpexp.training.distributed import broadcast_from_rank_zero, enter_on_rank_zero


def run_experiment(
    plan: Plan,
    path: Path,
    provenance: dict[str, Any],
    flags: list[str] | None,
    *,
    resumes: dict[str, Any] | None = None,
    repeats: dict[str, Any] | None = None,
    core_count: int | None = None,
    watch: Callable[[float, float], None] | None = None,
) -> Run:
    """Train `plan` in the run directory `path`, and return the finished run.

    `resumes` has the metrics that `path` holds, and `repeats` those of a run to replay. `flags` are
    for the command to resume. They are None for a sweep's job, whose caller holds the directory's
    lock and log file, and may limit its default threads to `core_count`.
    """
    # The thread count decides the order of sums, and so the last bits of the weights.
    threads = plan.top.threads or (resumes or {}).get("threads")
    if core_count and not threads:
        threads = choose_thread_count(plan, core_count)
    with configure_process(plan, threads), ExitStack() as stack:
        directory = open_run_directory(broadcast_from_rank_zero(lambda: path))
        if flags is not None:
            stack.enter_context(enter_on_rank_zero(directory.lock()))
            if resumes is None:
                broadcast_from_rank_zero(directory.check_is_unused)
            elif broadcast_from_rank_zero(directory.read)[1] != resumes:
                raise RunError(f"Another process has just trained in {path}. Resume it again.")
        plan = replace(plan, dataset=load_input_data(plan.dataset, directory.path))
        has_checkpoint = directory.checkpoint.exists()
        with logs.buffer_log_records() as records:
            job = Job(
                plan,
                load_checkpoint(directory.checkpoint) if has_checkpoint else None,
                ReplayLog.from_metrics(repeats) if repeats else None,
                is_one_of_many=flags is None,
                resumed=directory,
                train_nested=train_nested,
            )
        expected_data = (repeats or resumes or {}).get("data")
        if not has_checkpoint and expected_data not in (None, job.facts["data"]):
            raise RunError(
                "The data has changed since that run began. Put it back, or start a new run."
            )
        broadcast_from_rank_zero(lambda: store_input_data(plan.dataset, directory.path))
        if flags is not None:
            stack.enter_context(logs.log_to_file(directory.log, records))
        return job.run(directory, provenance, flags, watch)


def train_nested(overrides: Sequence[str], path: Path) -> Run:
    """Train a run that another run needs, in `path`, without Hydra's callbacks or any output."""
    plan = plan_run(Composer(), overrides)
    with logs.detach_handlers():
        return run_experiment(plan, path, build_provenance(plan, overrides, [], {}), [])
