"""The parsers against UDPipe 1: LAS, training time and parsing speed, all on one core.

Both sides get only FORM and UPOS, and the CoNLL 2018 scorer scores what each writes.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from timing import PREDICT, ROOT, compare_commands, time_command, time_training
from udtools import udeval

from nlpexp.data.formats.text import read_lines

PEER = [sys.executable, str(ROOT / "scripts" / "udpipe_peer.py")]
MODELS = ["linear_parser", "dependency_parser", "biaffine_parser"]


def copy_without_columns(source: Path, target: Path, blank: tuple[int, ...] = (2, 4, 5, 8)) -> None:
    """Copy CoNLL-U with the columns `blank` erased, and without empty nodes, which need DEPS."""
    with target.open("w", encoding="utf-8") as file:
        for line in read_lines(source, "utf-8"):
            if not line[:1].isdecimal():
                print(line, file=file)
            elif "." not in (cells := line.split("\t"))[0]:
                print(*("_" if i in blank else c for i, c in enumerate(cells)), sep="\t", file=file)


def format_scores(command: list[str], scratch: Path) -> str:
    (scratch / "parsed").write_text(time_command(command, scratch).stdout, "utf-8")
    files = (udeval.load_conllu_file(str(scratch / name)) for name in ("test", "parsed"))
    scores = udeval.evaluate(*files)
    return f"LAS {scores['LAS'].f1:.4f}, UAS {scores['UAS'].f1:.4f}"


def compare_speed(commands: dict[str, list[str]], text: Path, scratch: Path) -> None:
    copy_without_columns(text, scratch / "text", blank=(2, 4, 5, 6, 7, 8))
    sentences = sum(line.startswith("1\t") for line in read_lines(text, "utf-8"))
    compare_commands(
        {n: [*c, "text"] for n, c in commands.items()}, scratch, sentences, "sentences"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("train", type=Path)
    add("test", type=Path)
    add("--valid", type=Path)
    add("--models", nargs="*", default=MODELS, help="to train, or the directories of trained runs")
    add("--peer", type=Path, help="a model that udpipe_peer.py has trained on these files already")
    add("--text", type=Path, nargs="*", default=[], help="CoNLL-U to time the greedy parsers on")
    add("--short-text", type=Path, nargs="*", default=[], help="and to time all of them on")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        splits = ["train", "valid"] if options.valid else ["train"]
        for split in (*splits, "test"):
            copy_without_columns(getattr(options, split), scratch / split)
        copy_without_columns(options.test, scratch / "unparsed", blank=(2, 4, 5, 6, 7, 8))

        peer = str(options.peer.resolve()) if options.peer else "peer"
        if not options.peer:
            seconds = float(
                time_command([*PEER, "train", peer, *splits], scratch).stdout.split()[-1]
            )
            print(f"UDPipe: training {seconds:.0f} s")
        commands = {
            "UDPipe": [*PEER, "parse", peer, "default"],
            "UDPipe, greedy": [*PEER, "parse", peer, "beam_search=1"],
        }
        for model in options.models:
            if not (run := Path(model).resolve()).is_dir():
                data = [f"dataset.{split}={scratch / split}" for split in splits]
                ours = time_training(scratch, f"model={model}", "dataset=files", *data, "threads=1")
                print(f"{model}: training {ours.seconds:.0f} s, as a whole command")
                run = ours.run_directory
            commands[model] = [*PREDICT, str(run)]
        for name, command in commands.items():
            print(f"{name}: {format_scores([*command, 'unparsed'], scratch)}")

        greedy = {n: c for n, c in commands.items() if n != "UDPipe" and "biaffine" not in n}
        for texts, selected in ((options.text, greedy), (options.short_text, commands)):
            for text in texts:
                compare_speed(selected, text, scratch)


if __name__ == "__main__":
    main()
