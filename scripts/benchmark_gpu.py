"""Run the GPU tests, and time training on one CUDA GPU against each target. It prints one table.

It takes under 8 minutes on a data-centre GPU with 16 cores. Run nothing else meanwhile.
"""

import argparse
import filecmp
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from benchmark_lstm_lm import write_ptb
from benchmark_vectors import GENSIM, Benchmark, score_file
from timing import ROOT, TrainingResult, extract_numbers, time_command, time_training

from nlpexp.experiment.composition import Composer, plan_run
from nlpexp.experiment.job import Job, configure_process
from nlpexp.runs.directory import RunDirectory
from nlpexp.utils.threads import count_available_cores

PARTS = ("tests", "language", "labelled", "vectors", "threads")
PEER_RECIPE = ["--emsize=650", "--nhid=650", "--dropout=0.5", "--tied"]
PEER_EPOCHS = 40  # behind its published test perplexity of 76
CPU_THREADS = 8
TIMED_BATCH_COUNT = 30
THREAD_COUNTS = (1, 2, 4, 8, 16)
VECTOR_EPOCHS = 3
# Each model's data, and the validation score of its default run on a CPU, in fp32 on one thread.
# The classifier's is the mean of 4 seeds, since its 872 validation texts make one seed noisy.
# lstm_tagger's is that of docs/results.md.
CPU_SCORES = {
    "window_ner": ("conll2003", 0.915),
    "lstm_tagger": ("conll2003", 0.921),
    "linear_parser": ("ud_ewt", 0.860),
    "dependency_parser": ("ud_ewt", 0.868),
    "biaffine_parser": ("ud_ewt", 0.897),
    "lstm_classifier": ("sst2", 0.826),
    "lstm_reader": ("squad", 0.590),
}


class Row(NamedTuple):
    measure: str
    target: str
    measured: str


class GpuBenchmark:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch, self.has_failed = options, scratch, False
        self.data = [f"data_dir={options.data_dir.resolve()}"] if options.data_dir else []

    def train(self, *overrides: str) -> TrainingResult:
        """A whole command, so that its training time includes loading CUDA's libraries."""
        settings = [*overrides, *self.data, "device=cuda"]
        return time_training(
            self.scratch, *settings, cache=self.scratch / "cache", gpu=self.options.gpu
        )

    def run_tests(self) -> Iterator[Row]:
        files = sorted(map(str, ROOT.glob("tests/test_gpu*.py")))
        command = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses=8", *files]
        variables = os.environ | {"CUDA_VISIBLE_DEVICES": self.options.gpu}
        result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
        if result.returncode:
            print(result.stdout, result.stderr, file=sys.stderr)
        self.has_failed = bool(result.returncode)
        yield Row("GPU tests", "all pass", result.stdout.strip().rpartition("\n")[2])

    def run_language(self) -> Iterator[Row]:
        if self.options.peer:
            yield Row("pytorch/examples, 40 epochs", "", f"{self.estimate_peer_seconds():.0f} s")
        runs = [("model=lstm_lm", 13, 76), ("experiment=awd_lstm", 120, 62)]
        for recipe, seconds, target in (
            runs + [("experiment=awd_lstm", 600, 57)] * self.options.long
        ):
            run = self.train(recipe, "dataset=ptb", f"trainer.max_seconds={seconds}")
            valid, test = (run.metrics[split]["perplexity"] for split in ("valid", "test"))
            measured = f"{test:.1f} (validation {valid:.1f}) in {format_seconds(run)}"
            yield Row(f"PTB test perplexity, {recipe}", f"{target} in {seconds} s", measured)

    def estimate_peer_seconds(self) -> float:
        """From its second epoch, which has no start-up in it."""
        write_ptb(self.options.data_dir, self.scratch)
        main_py = self.options.peer.resolve() / "main.py"
        on_gpu = "--accel" if "--accel" in main_py.read_text("utf-8") else "--cuda"
        options = [on_gpu, *PEER_RECIPE, "--epochs=2", f"--data={self.scratch / 'peer'}"]
        command = [sys.executable, str(main_py), *options]
        printed = time_command(command, self.scratch, CUDA_VISIBLE_DEVICES=self.options.gpu).stdout
        return PEER_EPOCHS * extract_numbers(r"time: +([\d.]+)s", printed)[-1]

    def run_labelled(self) -> Iterator[Row]:
        for model, (dataset, target) in CPU_SCORES.items():
            settings = [f"model={model}", f"dataset={dataset}"]
            run, cpu_seconds = self.train(*settings), estimate_cpu_seconds([*settings, *self.data])
            metric = run.metrics["goal"]["metric"]
            curve = RunDirectory(run.run_directory).read_curves()[f"valid/{metric}"]
            reached = [seconds for _, seconds, score in curve if round(score, 3) >= target]
            when = f"{reached[0]:.1f} s ({cpu_seconds / reached[0]:.1f}x)" if reached else "never"
            yield Row(
                f"{model}, validation {metric}",
                f"{target} in {cpu_seconds / 5:.1f} s (5x {CPU_THREADS} cores)",
                f"{when}; {run.metrics['valid'][metric]:.3f} in {format_seconds(run)}",
            )

    def run_vectors(self) -> Iterator[Row]:
        if not self.options.corpus:
            yield Row("word vectors", "", "skipped: give --corpus")
            return
        vectors = Benchmark(self.options.corpus, self.scratch)
        cache, core_count = vectors.cache, count_available_cores()
        options = map(str, (vectors.lines, 1, 128, VECTOR_EPOCHS, core_count))
        printed = time_command([sys.executable, "-c", GENSIM, *options], self.scratch).stdout
        peer_seconds = extract_numbers(r"trained in (\S+)", printed)[0]
        peer_quality = score_file(self.scratch / "gensim.bin")
        yield Row(f"gensim, {core_count} cores", "", f"{peer_seconds:.1f} s; {peer_quality}")

        data = ["dataset=files", f"dataset.train={vectors.text}"]
        word2vec = ["model=word2vec", f"trainer.max_epochs={VECTOR_EPOCHS}", *data]
        run = self.train(*word2vec)
        speed = f"{run.training_seconds:.2f} s ({peer_seconds / run.training_seconds:.0f}x)"
        yield Row(
            "word2vec", "30x gensim", f"{speed}; {score_file(run.run_directory / 'vectors.bin')}"
        )
        run = self.train("model=glove", *data)
        scores = score_file(run.run_directory / "vectors.bin")
        yield Row("glove", "", f"{run.training_seconds:.1f} s; {scores}")

        one, many = (
            time_training(
                self.scratch, *word2vec, "trainer.max_epochs=1", f"threads={n}", cache=cache
            )
            for n in (1, core_count)
        )
        is_same = filecmp.cmp(
            one.run_directory / "vectors.bin", many.run_directory / "vectors.bin", False
        )
        yield Row(
            f"word2vec, {core_count} cores against 1",
            "10x on 16; identical vectors",
            f"{one.training_seconds / many.training_seconds:.1f}x; "
            + ("identical" if is_same else "DIFFERENT"),
        )

    def run_threads(self) -> Iterator[Row]:
        counts = [count for count in THREAD_COUNTS if count <= count_available_cores()]
        datasets = {"lstm_lm": "ptb", "transformer_lm": "ptb"}
        for model, dataset in (datasets | {m: d for m, (d, _) in CPU_SCORES.items()}).items():
            overrides = [f"model={model}", f"dataset={dataset}", *self.data, "device=cpu"]
            with configure_process(plan := plan_run(Composer(), overrides), None):
                task, default_count = Job(plan).task, torch.get_num_threads()
                seconds = [time_cpu_step(task, count, TIMED_BATCH_COUNT // 3) for count in counts]
            yield Row(
                f"{model}, ms a CPU step on {', '.join(map(str, counts))} threads",
                f"none faster than {default_count}",
                ", ".join(f"{1000 * each:.1f}" for each in seconds),
            )


def time_cpu_step(task: Any, thread_count: int, batch_count: int) -> float:
    """Return the mean seconds of a warm training step on `thread_count` threads."""
    torch.set_num_threads(thread_count)
    batches = task.batches(0)
    for _ in range(2):  # the first pass compiles a kernel for each shape
        start_time = time.perf_counter()
        for index in range(batch_count):
            task.learner.step(batches[index], 1.0)
    return (time.perf_counter() - start_time) / batch_count


def estimate_cpu_seconds(overrides: list[str]) -> float:
    """Return the time of a default CPU run, extrapolated from warm steps and a warm validation."""
    plan = plan_run(Composer(), [*overrides, "device=cpu"])
    with configure_process(plan, CPU_THREADS):
        task = Job(plan).task
        epoch_seconds = len(task.batches(0)) * time_cpu_step(task, CPU_THREADS, TIMED_BATCH_COUNT)
        for _ in range(2):
            start_time = time.perf_counter()
            task.evaluate("valid")
        validation_seconds = time.perf_counter() - start_time
    return task.default_epochs * (epoch_seconds + validation_seconds)


def format_seconds(run: TrainingResult) -> str:
    fallback = ", WITHOUT GRAPHS" * ("Steps run eagerly" in run.stdout)
    return f"{run.metrics['seconds']:.1f} s, whole command {run.seconds:.1f} s{fallback}"


def print_table(rows: list[Row]) -> None:
    rows = [Row(*Row._fields), Row("---", "---", "---"), *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("peer", nargs="?", type=Path, help="word_language_model of pytorch/examples, to time it")
    add("--data-dir", type=Path, default=os.environ.get("NLPEXP_DATA"), help="default: download")
    add("--corpus", type=Path, default=os.environ.get("CORPUS"), help="in the format of text8")
    add("--gpu", default="0", help="its index (default: 0)")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--long", action="store_true", help="add the 10-minute language model")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} finds no CUDA GPU")
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        benchmark = GpuBenchmark(options, Path(scratch))
        for part in options.parts:
            for row in getattr(benchmark, f"run_{part}")():
                print(*row, sep="; ", file=sys.stderr, flush=True)
                rows.append(row)
    print(f"\n{torch.cuda.get_device_name(int(options.gpu))}, torch {torch.__version__}\n")
    print_table(rows)
    sys.exit(benchmark.has_failed)


if __name__ == "__main__":
    main()
