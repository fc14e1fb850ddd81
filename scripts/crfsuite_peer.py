"""CRFsuite with word, affix and case features: the peer of benchmark_taggers.py.

    crfsuite_peer.py train MODEL FILE    prints the seconds that CRFsuite's optimiser took
    crfsuite_peer.py tag MODEL FILE      prints FILE with one more column

It imports nothing of nlpexp, so its timings exclude nlpexp's start-up.
"""

import sys
import time
from collections.abc import Iterator
from itertools import groupby

import pycrfsuite


def read_sentences(path: str) -> Iterator[list[list[str]]]:
    with open(path, encoding="utf-8") as file:
        rows = (line.split() for line in file if not line.startswith("-DOCSTART-"))
        yield from (list(group) for is_filled, group in groupby(rows, bool) if is_filled)


def extract_features(words: list[str]) -> list[list[str]]:
    lower = ["<s>", "<s>", *(word.lower() for word in words), "</s>", "</s>"]
    cases = ["", *(f"{w.istitle():d}{w.isupper():d}{w.isdigit():d}" for w in words), ""]
    return [
        [
            *("bias", "w=" + w, "s3=" + w[-3:], "s2=" + w[-2:], "p3=" + w[:3], "p2=" + w[:2]),
            *("-1=" + lower[i + 1], "+1=" + lower[i + 3], "-2=" + lower[i], "+2=" + lower[i + 4]),
            *("c=" + cases[i + 1], "-c=" + cases[i], "+c=" + cases[i + 2]),
        ]
        for i, w in enumerate(lower[2:-2])
    ]


def train(model: str, path: str) -> None:
    settings = {"c1": 0.1, "c2": 0.1, "max_iterations": 100, "feature.possible_transitions": True}
    trainer = pycrfsuite.Trainer(params=settings, verbose=False)
    for rows in read_sentences(path):
        trainer.append(extract_features([row[0] for row in rows]), [row[-1] for row in rows])
    started = time.perf_counter()
    trainer.train(model)
    print(time.perf_counter() - started)


def tag(model: str, path: str) -> None:
    tagger = pycrfsuite.Tagger()
    tagger.open(model)
    for rows in read_sentences(path):
        tags = tagger.tag(extract_features([row[0] for row in rows]))
        print("".join(f"{' '.join(r)} {t}\n" for r, t in zip(rows, tags, strict=True)))


if __name__ == "__main__":
    {"train": train, "tag": tag}[sys.argv[1]](*sys.argv[2:])
