"""The messages at the start and the end of a run, a sweep or a search."""

import logging
import os
import shlex
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nlpexp.analysis.comparison import format_text
from nlpexp.analysis.ranking import compare_runs
from nlpexp.runs.directory import Run
from nlpexp.utils.formatting import format_metrics

log = logging.getLogger(__name__)


def log_run_header(path: Path, config: dict[str, Any], facts: dict[str, Any]) -> None:
    """Log the model, device and directory of a run that starts."""
    log.info(
        "Model: %s%s, on %s (%s, threads=%d%s).",
        config["choices"]["model"],
        f", {facts['parameters']:,} parameters" if facts["parameters"] else "",
        facts["device"],
        facts["precision"],
        facts["threads"],
        f", in each of {facts['processes']} processes" * (facts["processes"] > 1),
    )
    resumed = "" if facts["resumed_from"] is None else f", from step {facts['resumed_from']}"
    log.info("Run: %s%s", format_path(path), resumed)


def log_run_results(run: Run) -> None:
    """Log the length and the final metrics of `run`."""
    metrics = run.metrics
    log.info("\nFinished at step %d, after %.1f s.", metrics["steps"], metrics["seconds"])
    if metrics["best_step"] != metrics["steps"]:
        log.info("The best weights are from step %d.", metrics["best_step"])
    for split in ("valid", "test"):
        if split in metrics:
            log.info("  %-5s  %s%s", split, format_metrics(metrics[split]), _format_conditions(run))


def log_next_steps(run: Run, sample: str, commands: Sequence[str], own_code: bool) -> None:
    """Log `sample`, and `commands` with the path of `run` in place of `{run}`."""
    log.info("\nSample:\n%s", textwrap.indent(sample, "  "))
    model = format_path(run.path) + (" --trust-code" if own_code else "")
    log.info("\nNext:")
    for command in commands:
        log.info("  %s %s", format_program("nlpexp"), command.format(run=model))
    log.info("  %s --logdir %s", format_program("tensorboard"), format_path(run.path.parent))


def log_resume_hint(command: list[str], step: int | None = None) -> None:
    """Log the `command` that resumes an interrupted run or sweep."""
    where = "" if step is None else f" at step {step}"
    log.warning(
        "Stopped%s. To resume:\n  %s %s", where, format_program("nlpexp"), shlex.join(command)
    )


def log_write_failure(command: list[str], step: int) -> None:
    """Log the `command` that resumes a run after a failed write."""
    log.warning(
        "Stopped at step %d. Earlier saves are kept. After fixing the error, resume with:\n  %s %s",
        step,
        format_program("nlpexp"),
        shlex.join(command),
    )


def log_repeat_results(run: Run, original: Run) -> None:
    """Log whether `run` has the metrics of `original`, and any conditions that differ."""
    actual, expected = run.metrics, original.metrics
    if all(actual.get(split) == expected.get(split) for split in ("valid", "test")):
        log.info("\nThe results are exactly those of %s.", format_path(original.path))
        return
    conditions = ("device", "precision", "threads", "processes", "versions", "git")
    changed = ", ".join(key for key in conditions if actual[key] != expected[key])
    log.warning(
        "\nThe results differ from those of %s: valid %s.\n%s",
        format_path(original.path),
        format_metrics(expected["valid"]),
        f"These differ too: {changed}."
        if changed
        else "GPUs and other processors sum in a different order.",
    )


def log_sweep_results(directory: Path, runs: list[Run]) -> None:
    """Log the comparison of the finished `runs`, and the errors of the others."""
    log.info("\nSweep finished.")
    _log_comparison([run for run in runs if run.metrics["status"] == "finished"])
    for run in runs:
        if run.metrics["status"] != "finished":
            log.error("FAILED %s: %s", run.path.name, run.metrics["error"])
    log.info(
        "\nNext:\n  %s compare %s --out report.html",
        format_program("nlpexp"),
        format_path(directory),
    )
    log.info("  %s --logdir %s", format_program("tensorboard"), format_path(directory))


def log_search_results(
    runs: list[Run], other_count: int, best: Path, config_dir: Path | None
) -> None:
    """Log the comparison of `runs`, and how to use the settings in the file `best`."""
    log.info("\nSearch finished; %d trials were pruned or failed.", other_count)
    _log_comparison(runs)
    log.info("\nThe best settings are in %s. To try them over seeds:", format_path(best))
    if config_dir:
        log.info("  copy that file into %s", format_path(config_dir / "experiment"))
    directory = format_path(config_dir or best.parents[1])
    log.info(
        "  %s train -m --config-dir %s experiment=best seed=1,2,3",
        format_program("nlpexp"),
        directory,
    )


def _log_comparison(runs: list[Run]) -> None:
    if runs:
        log.info("\n%s", format_text(compare_runs([run.path for run in runs])).rstrip())


def _format_conditions(run: Run) -> str:
    return "".join(f" ({name}: {value})" for name, value in run.metrics["conditions"].items())


def get_relative_path(path: Path) -> str:
    """Return `path` relative to the working directory if it is below it, with forward slashes."""
    is_below = path != Path.cwd() and path.is_relative_to(Path.cwd())
    return (path.relative_to(Path.cwd()) if is_below else path).as_posix()


def format_path(path: Path) -> str:
    """Return `path` relative to the working directory, quoted for a shell."""
    return shlex.quote(get_relative_path(path))


def format_program(name: str) -> str:
    """Return `name`, with its directory if that is an inactive virtual environment."""
    directory = Path(sys.executable).parent
    is_active = str(directory) in os.get_exec_path()
    return name if is_active or not (directory / name).exists() else format_path(directory / name)
