"""`window_ner` and `lstm_tagger` against CRFsuite: F1, time to CRFsuite's F1, and tagging speed.

Both sides read the same column files, and seqeval scores what each writes.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from seqeval.metrics import f1_score
from timing import PREDICT, ROOT, TrainingResult, compare_commands, time_command, time_training

from nlpexp.data.formats.text import read_lines

PEER = [sys.executable, str(ROOT / "scripts" / "crfsuite_peer.py")]


def compute_f1(printed: str) -> float:
    blocks = [[row.split() for row in block.splitlines()] for block in printed.split("\n\n")]
    return f1_score(*([[row[i] for row in rows if row] for rows in blocks] for i in (-2, -1)))


def compare_quality(scratch: Path, models: list[str]) -> TrainingResult:
    """Train all models in `scratch`, print their scores, and return the first nlpexp run."""
    peer = time_command([*PEER, "train", "peer", "train"], scratch)
    scores = {
        split: compute_f1(time_command([*PEER, "tag", "peer", split], scratch).stdout)
        for split in ("valid", "test")
    }
    print(
        f"CRFsuite: F1 {json.dumps(scores)}, training {float(peer.stdout):.1f} s, "
        f"whole command {peer.seconds:.1f} s"
    )

    def train(label: str, *settings: str) -> TrainingResult:
        data = [f"dataset.{split}={scratch / split}" for split in ("train", "valid")]
        run = time_training(scratch, "dataset=files", *data, *settings)
        test = compute_f1(time_command([*PREDICT, str(run.run_directory), "test"], scratch).stdout)
        print(
            f"{label}: F1 valid {run.metrics['valid']['f1']:.4f}, test {test:.4f}, training with "
            f"validation {run.metrics['seconds']:.1f} s, whole command {run.seconds:.1f} s"
        )
        return run

    runs = [train(model, f"model={model}") for model in models]
    for epochs in (1, 2, 4, 8, 16):
        settings = ["model=window_ner", f"trainer.max_epochs={epochs}"]
        if train(" ".join(settings), *settings).metrics["valid"]["f1"] >= scores["valid"]:
            break
    return runs[0]


def compare_tagging(scratch: Path, run: Path, text: Path) -> None:
    tokens = 0
    with (scratch / "words").open("w", encoding="utf-8") as file:
        for line in read_lines(text, "utf-8", max_length=sys.maxsize):
            tokens += len(words := line.split())
            file.writelines(f"{word}\n\n" if word == "." else f"{word}\n" for word in words)
            file.write("\n")
    commands = {"CRFsuite": [*PEER, "tag", "peer"], "nlpexp": [*PREDICT, str(run)]}
    compare_commands({n: [*c, "words"] for n, c in commands.items()}, scratch, tokens, "tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for split in ("train", "valid", "test"):
        parser.add_argument(split, type=Path, help="a column file of entities")
    parser.add_argument("--models", nargs="+", default=["window_ner", "lstm_tagger"])
    parser.add_argument("--text", type=Path, nargs="*", default=[], help="tokenised, to time on")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        for split in ("train", "valid", "test"):
            lines = read_lines(getattr(options, split), "utf-8")
            (scratch / split).write_text("".join(f"{line}\n" for line in lines), "utf-8")
        run = compare_quality(scratch, options.models)
        for text in options.text:
            compare_tagging(scratch, run.run_directory, text)


if __name__ == "__main__":
    main()
