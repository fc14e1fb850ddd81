"""Time ngram_lm beside KenLM: from text to a 5-gram model that is ready to query, then scoring."""

import argparse
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import kenlm
import smart_open
from timing import time_command, time_training

import nlpexp

LINE_WORDS = 20
REPEATS = 3

PEER_COMMAND = """\
import kenlm, sys
model = kenlm.Model(sys.argv[1])
for line in open(sys.argv[2], encoding="utf-8"):
    print(model.score(line))
"""


def write_texts(corpus: Path, scratch: Path) -> None:
    """In lines, since both sides score a line at a time. `train` is the whole corpus."""
    with smart_open.open(corpus, encoding="utf-8") as file:
        words = file.read().split()
    lines = [" ".join(words[i : i + LINE_WORDS]) + "\n" for i in range(0, len(words), LINE_WORDS)]
    (scratch / "train").write_text("".join(lines), "utf-8")
    (scratch / "valid").write_text("".join(lines[:1000]), "utf-8")


def measure_seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def print_medians(measure: str, pairs: list[tuple[float, float]]) -> None:
    peer, ours = map(statistics.median, zip(*pairs, strict=True))
    print(f"{measure}: KenLM {peer:.2f} s, nlpexp {ours:.2f} s, ratio {peer / ours:.2f}")


def compare_building(tools: Path, scratch: Path, repeats: int) -> Path:
    count = [str(tools / "lmplz"), "-o", "5", "-S", "4G", "-T", ".", "--text", "train"]
    settings = ["dataset=files", *(f"dataset.{s}={scratch / s}" for s in ("train", "valid"))]
    time_training(scratch, "model=ngram_lm")  # compiles the kernels, once for each installation
    pairs = []
    for _ in range(repeats):
        steps = [
            time_command([*count, "--arpa", "model.arpa"], scratch),
            time_command([str(tools / "build_binary"), "model.arpa", "model.bin"], scratch),
        ]
        ours = time_training(scratch, "model=ngram_lm", *settings, "dataset.min_count=1")
        pairs.append((sum(step.seconds for step in steps), ours.seconds))
        sides = zip(("lmplz", "build_binary"), steps, strict=True)
        print(*(f"{name} {step.seconds:.1f} s, {step.peak_mb:.0f} MB;" for name, step in sides))
        print(f"nlpexp {ours.seconds:.1f} s, {ours.peak_mb:.0f} MB")
    print_medians("Text to model", pairs)
    return ours.run_directory


def compare_scoring(run: Path, scratch: Path, path: Path) -> None:
    peer, ours = kenlm.Model(str(scratch / "model.bin")), nlpexp.load(run)
    with smart_open.open(path, encoding="utf-8") as file:
        lines = file.read().splitlines()
    (scratch / "scored").write_text("\n".join(lines), "utf-8")
    predict = partial(ours.predict, lines, closed_vocabulary=True)  # KenLM's score
    scores = predict()
    tokens = sum(score.tokens for score in scores)
    totals = sum(map(peer.score, lines)) * math.log(10), sum(score for score, _ in scores)
    print(f"{path.name}, {tokens:,} tokens: perplexity", *(math.exp(-t / tokens) for t in totals))
    scorers = (lambda: list(map(peer.score, lines))), predict
    print_medians(
        "  in Python",
        [(measure_seconds(scorers[0]), measure_seconds(scorers[1])) for _ in range(REPEATS)],
    )
    commands = [
        [sys.executable, "-c", PEER_COMMAND, "model.bin", "scored"],
        [sys.executable, "-m", "nlpexp", "predict", str(run), "scored", "--closed-vocabulary"],
    ]
    times = [
        [time_command(command, scratch).seconds for command in commands] for _ in range(REPEATS)
    ]
    print_medians("  whole command", [(first, second) for first, second in times])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="tokenized text")
    parser.add_argument("tools", type=Path, help="the directory of KenLM's lmplz and build_binary")
    parser.add_argument("unseen", type=Path, nargs="*", help="more files to score")
    parser.add_argument("--builds", type=int, default=REPEATS, help="of each side (default: 3)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_texts(options.corpus, scratch)
        run = compare_building(options.tools.resolve(), scratch, options.builds)
        for path in (scratch / "train", *options.unseen):
            compare_scoring(run, scratch, path)


if __name__ == "__main__":
    main()
