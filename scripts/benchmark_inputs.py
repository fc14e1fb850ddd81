"""The inputs of benchmark.py, at three sizes. None was used to tune for speed."""

import json
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from nlpexp.data.formats.text import read_lines


class Input(NamedTuple):
    """A kind of input. `items` yields whole examples, which are cycled if there are too few."""

    items: Callable[[Path], Iterator[str]]
    base_count: int
    unit: str
    suffix: str = "txt"

    def write(self, data_dir: Path, count: int, stem: Path) -> Path:
        path = stem.with_suffix(f".{self.suffix}")
        with path.open("w", encoding="utf-8") as file:
            file.writelines(islice(cycle(self.items(data_dir)), count))
        return path


def _read_lines(data_dir: Path, name: str) -> Iterator[str]:
    path = data_dir / name
    return read_lines(path if path.exists() else data_dir / f"{name}.gz", "utf-8")


def _read_blocks(data_dir: Path, name: str) -> Iterator[str]:
    text = "\n".join(line.rstrip() for line in _read_lines(data_dir, name))
    return (block.strip() + "\n\n" for block in text.split("\n\n") if block.strip())


def _read_text(data_dir: Path) -> Iterator[str]:
    lines = _read_lines(data_dir, "wikitext2/wiki.train.tokens")
    words = (word for line in lines for word in line.lower().split())
    while line := " ".join(islice(words, 20)):
        yield line + "\n"


def _read_words(data_dir: Path) -> Iterator[str]:
    words = (word for line in islice(_read_text(data_dir), 10_000) for word in line.split())
    return (word + "\n" for word in dict.fromkeys(words))


def _read_questions(data_dir: Path) -> Iterator[str]:
    for article in json.loads("".join(_read_lines(data_dir, "squad/dev-v1.1.json")))["data"]:
        for passage in article["paragraphs"]:
            for question in passage["qas"]:
                yield json.dumps(question | {"context": passage["context"]}) + "\n"


TEXT = Input(_read_text, 10_000, "lines of 20 tokens")
WORDS = Input(_read_words, 500, "words")
TAGGED = Input(lambda d: _read_blocks(d, "wnut17/wnut17train.conll"), 3_000, "sentences", "conll")
TREES = Input(lambda d: _read_blocks(d, "ud_zh_gsdsimp/zh_gsdsimp-ud-dev.conllu"), 1_000, "trees")
CLASSIFIED = Input(
    lambda d: (f"{x}\n" for x in _read_lines(d, "sst5/stsa.fine.test")), 5_000, "texts"
)
QUESTIONS = Input(_read_questions, 500, "questions", "jsonl")
