"""`lstm_classifier` against scikit-learn's logistic regression on TF-IDF features."""

import argparse
import statistics
import tempfile
import time
from itertools import product
from pathlib import Path

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from timing import time_training

from nlpexp.data.classified import read_classified
from nlpexp.data.labels import LabelSettings
from nlpexp.data.sources import FileText

SPLITS = ("train", "valid", "test")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for split in SPLITS:
        parser.add_argument(split, type=Path, help="tokenised texts with labels")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="overrides for nlpexp")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    paths = {split: getattr(options, split).absolute() for split in SPLITS}

    started = time.perf_counter()
    train, valid, test = (
        list(zip(*read_classified(FileText([path]), LabelSettings()), strict=True))
        for path in paths.values()
    )
    peers = [
        make_pipeline(
            TfidfVectorizer(ngram_range=(1, order), token_pattern=r"\S+", sublinear_tf=True),
            LogisticRegression(C=c, max_iter=500),
        ).fit(*train)
        for order, c in product((1, 2), (1, 4, 16, 64))
    ]
    best = max(peers, key=lambda peer: peer.score(*valid))
    print(
        f"TF-IDF, the best of {len(peers)} on validation: valid {best.score(*valid):.4f}, "
        f"test {best.score(*test):.4f}, {time.perf_counter() - started:.1f} s for all"
    )

    data = ["dataset=files", *(f"dataset.{split}={path}" for split, path in paths.items())]
    with tempfile.TemporaryDirectory() as scratch:
        runs = [
            time_training(
                Path(scratch), "model=lstm_classifier", *data, *options.settings, f"seed={n}"
            )
            for n in range(options.seeds)
        ]
    for split in SPLITS[1:]:
        scores = [run.metrics[split]["accuracy"] for run in runs]
        each = ", ".join(f"{score:.4f}" for score in scores)
        print(f"nlpexp: {split} {statistics.fmean(scores):.4f} ({each})")
    print(f"nlpexp: {statistics.median(run.seconds for run in runs):.1f} s a run")


if __name__ == "__main__":
    main()
