"""Timing of commands for the benchmarks, from an empty cache, and on the CPU by default."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PREDICT = [sys.executable, "-m", "nlpexp", "predict"]
ONE_CORE = ["taskset", "--cpu-list", "0"]


class Timing(NamedTuple):
    """The wall time, output and peak memory of one command."""

    seconds: float
    stdout: str
    peak_mb: float  # as Linux counts it: with mapped files, and at least this process's own


class TrainingResult(NamedTuple):
    """The `Timing` of a whole training command, with the run that it wrote."""

    seconds: float
    stdout: str
    peak_mb: float
    metrics: dict[str, Any]
    run_directory: Path

    @property
    def training_seconds(self) -> float:
        """The time without start-up and validation."""
        return self.metrics["seconds"] - self.metrics["validation_seconds"]


def time_command(
    command: list[str], cwd: Path, status: int = 0, max_characters: int = -1, **variables: str
) -> Timing:
    """Run `command` with the environment `variables`. Exit unless it ends with `status`."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=cwd, env=environment, stdout=output, stderr=errors)
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        output.seek(0)
        errors.seek(0)
        stdout, stderr = output.read(max_characters), errors.read()
    if process.returncode != status:
        sys.exit(f"{' '.join(command)} failed:\n{stdout}{stderr}")
    return Timing(seconds, stdout, usage.ru_maxrss / 1024)


def time_training(
    scratch: Path, *overrides: str, cache: Path | None = None, gpu: str = ""
) -> TrainingResult:
    """Run train.py with `overrides` in a new directory under `scratch`, which is its data_dir."""
    cwd = Path(tempfile.mkdtemp(dir=scratch))
    variables = {"NLPEXP_CACHE": str(cache or cwd / "cache"), "NLPEXP_DATA": str(scratch)}
    variables["CUDA_VISIBLE_DEVICES"] = gpu
    command = [sys.executable, str(ROOT / "train.py"), *overrides]
    timing = time_command(command, cwd, 0, -1, **variables)
    (metrics_path,) = cwd.glob("outputs/*/metrics.json")
    return TrainingResult(*timing, json.loads(metrics_path.read_text()), metrics_path.parent)


def compare_commands(commands: dict[str, list[str]], scratch: Path, count: int, unit: str) -> None:
    """Run `commands` interleaved on one core, and print each one's median of three runs."""
    rounds = [
        {name: time_command([*ONE_CORE, *each], scratch, 0, 0) for name, each in commands.items()}
        for _ in range(3)
    ]
    for name in commands:
        seconds = statistics.median(timings[name].seconds for timings in rounds)
        print(
            f"{name}: {count:,} {unit} in {seconds:.1f} s, {count / seconds:,.0f} a second, "
            f"{rounds[0][name].peak_mb:.0f} MB"
        )


def extract_numbers(pattern: str, text: str) -> list[float]:
    """Return the matches of `pattern` in `text` as floats."""
    return [float(number) for number in re.findall(pattern, text)]
