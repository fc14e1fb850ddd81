"""Time a sweep job's overhead, the gain from two parallel jobs, and `compare`."""

import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from timing import time_command

NLPEXP = [sys.executable, "-m", "nlpexp"]
MODELS = ["lstm_lm", "window_ner", "dependency_parser", "lstm_classifier"]
JOB_COUNT = 10
RUN_COUNT = 1000


def time_sweep(scratch: Path, *overrides: str) -> tuple[float, list[Path]]:
    directory = Path(tempfile.mkdtemp(dir=scratch))
    command = [*NLPEXP, "train", "-m", "threads=1", f"hydra.sweep.dir={directory}", *overrides]
    seconds = time_command(command, scratch, NLPEXP_CACHE=str(scratch / "cache")).seconds
    return seconds, [path.parent for path in directory.glob("*/metrics.json")]


def measure_job_overhead(scratch: Path, *overrides: str) -> float:
    """Return the seconds outside training that each further job adds, test scoring included."""
    overheads = []
    for job_count in (1, 1, 1 + JOB_COUNT):  # the first fills the cache
        seconds, runs = time_sweep(
            scratch, *overrides, "trainer.max_steps=2", f"seed=range({job_count})"
        )
        training_seconds = (
            json.loads((run / "metrics.json").read_text())["seconds"] for run in runs
        )
        overheads.append(seconds - sum(training_seconds))
    return (overheads[2] - overheads[1]) / JOB_COUNT


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for overrides in [[f"model={m}"] for m in MODELS] + [a.split() for a in sys.argv[1:]]:
            print(f"{' '.join(overrides)}: {measure_job_overhead(scratch, *overrides):.2f} s a job")

        small = ["model=gru_lm,lstm_lm", "model.dim=64", "trainer.max_steps=600", "seed=range(6)"]
        serial, runs = time_sweep(scratch, *small)
        parallel, _ = time_sweep(
            scratch, *small, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
        )
        gain = serial / parallel
        print(f"{len(runs)} jobs: {serial:.1f} s, two at a time {parallel:.1f} s, {gain:.2f}x")

        for number in range(RUN_COUNT):
            run, copy = runs[number % len(runs)], scratch / "many" / str(number)
            copy.mkdir(parents=True)
            shutil.copy(run / "metrics.json", copy)
            config = (run / "config.yaml").read_text()
            (copy / "config.yaml").write_text(config.replace("dim: 64", f"dim: {number // 12}"))
        times = [time_command([*NLPEXP, "compare", "many"], scratch).seconds for _ in range(3)]
        print(f"compare, {RUN_COUNT:,} runs: {statistics.median(times):.2f} s")


if __name__ == "__main__":
    main()
