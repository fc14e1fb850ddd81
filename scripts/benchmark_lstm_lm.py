"""Time lstm_lm beside word_language_model of pytorch/examples, on PTB and on the CPU.

It takes record 25 minutes on two cores. Run nothing else meanwhile.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import smart_open
import yaml
from timing import ROOT, extract_numbers, time_command, time_training

from nlpexp.data.download import RemoteFile

TARGET_PERPLEXITY = 110
PEER_BATCH_TOKENS = 20 * 35


class Curve(NamedTuple):
    seconds: float  # of training and validation
    tokens_per_second: float  # of training alone
    perplexities: list[float]  # on validation data, by epoch


def write_ptb(data_dir: Path | None, scratch: Path) -> None:
    """The same plain files for both sides, each under the names that it expects."""
    for directory in ("ptb", "peer"):
        (scratch / directory).mkdir()
    for split, record in yaml.safe_load((ROOT / "configs/dataset/ptb.yaml").read_text())[
        "files"
    ].items():
        with smart_open.open(RemoteFile(**record).ensure_file("ptb", data_dir), "rb") as source:
            (scratch / "ptb" / record["file"]).write_bytes(source.read())
        shutil.copy(scratch / "ptb" / record["file"], scratch / "peer" / f"{split}.txt")


def run_peer(peer: Path, scratch: Path, epochs: int) -> Curve:
    options = ["--tied", f"--data={scratch / 'peer'}", f"--epochs={epochs}"]
    _, printed, _ = time_command(
        [sys.executable, str(peer.resolve() / "main.py"), *options], scratch
    )
    return Curve(
        sum(extract_numbers(r"time: +([\d.]+)s", printed)),
        PEER_BATCH_TOKENS * 1000 / statistics.mean(extract_numbers(r"ms/batch +([\d.]+)", printed)),
        extract_numbers(r"valid ppl +([\d.]+)", printed),
    )


def run_peer_recipe(scratch: Path, epochs: int) -> Curve:
    recipe = ["experiment=pytorch_examples", "dataset=ptb", f"trainer.max_epochs={epochs}"]
    _, printed, _, metrics, _ = run = time_training(scratch, *recipe)
    return Curve(
        metrics["seconds"],
        metrics["tokens"] / run.training_seconds,
        extract_numbers(r"valid perplexity ([\d.]+)", printed),
    )


def run_with_time_limit(scratch: Path, limit: float) -> tuple[float, float]:
    settings = ["model=lstm_lm", "dataset=ptb", f"trainer.max_seconds={limit:g}"]
    seconds, _, _, metrics, _ = time_training(scratch, *settings)
    perplexity = metrics["valid"]["perplexity"]
    print(f"{settings[-1]}, {metrics['precision']}: {seconds:.1f} s, perplexity {perplexity:.1f}")
    return seconds, perplexity


def measure_time_to_target(scratch: Path, limit: float) -> float:
    """Raise the time limit by 5% until a run reaches the target."""
    while (result := run_with_time_limit(scratch, limit))[1] > TARGET_PERPLEXITY:
        limit = round(1.05 * limit, 1)
    return result[0]


def time_small_commands(scratch: Path) -> None:
    seconds, _, _, metrics, _ = time_training(scratch)
    print(f"train.py alone: {seconds:.1f} s, perplexity {metrics['valid']['perplexity']:.1f}")
    for arguments, status in [
        ("--help", 0),
        ("train trainer.max_step=5", 1),
        ("train model.dropout=2", 1),
    ]:
        command = [sys.executable, "-m", "nlpexp", *arguments.split()]
        median = statistics.median(time_command(command, scratch, status)[0] for _ in range(5))
        print(f"nlpexp {arguments}: {median:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("peer", type=Path, help="the word_language_model directory of pytorch/examples")
    add("--data-dir", type=Path, default=os.environ.get("NLPEXP_DATA"), help="default: download")
    add("--epochs", type=int, default=7, help="of the peer (default: 7)")
    add("--recipe-epochs", type=int, default=3, help="of nlpexp with its recipe (default: 3)")
    add("--seconds", type=float, default=20, help="the first time limit to try (default: 20)")
    options = parser.parse_args()
    if not (options.peer / "main.py").exists():
        parser.error(f"{options.peer} holds no main.py")

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        write_ptb(options.data_dir, scratch)
        time_small_commands(scratch)
        # Before, between and after the long runs, in case the machine's speed drifts.
        ours = [measure_time_to_target(scratch, options.seconds)]
        peer = run_peer(options.peer, scratch, options.epochs)
        print(f"pytorch/examples: {peer}")
        ours.append(measure_time_to_target(scratch, options.seconds))
        same = run_peer_recipe(scratch, min(options.recipe_epochs, options.epochs))
        print(f"nlpexp with its recipe: {same}")
        ours.append(measure_time_to_target(scratch, options.seconds))

    median = statistics.median(ours)
    print(f"\nTo perplexity {TARGET_PERPLEXITY}: {median:.1f} s (median of 3)")
    print(f"The peer's {options.epochs} epochs take {peer.seconds / median:.1f} times as long")
    print(f"Same recipe: {same.tokens_per_second / peer.tokens_per_second:.2f} times the tokens/s")
    for epoch, (value, peers) in enumerate(zip(same.perplexities, peer.perplexities, strict=False)):
        print(f"Same recipe: perplexity {value / peers - 1:+.1%} after epoch {epoch + 1}")


if __name__ == "__main__":
    main()
