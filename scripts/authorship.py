"""Rank language models, one for each author, by the probability that they assign to a text."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from script_runner import run_script

from nlpexp.data.formats.text import read_lines
from nlpexp.errors import DataError, RunError
from nlpexp.loading import load_language_model


class AuthorRanker:
    """Language models that share one distribution over unknown words."""

    def __init__(self, models: Sequence[Any]) -> None:
        if len(tokenizers := {str(model.tokenizer) for model in models}) > 1:
            raise RunError(
                f"The runs have different tokenizers ({'; '.join(sorted(tokenizers))}). "
                "Train them with the same dataset.tokenizer and dataset.lowercase."
            )
        vocabularies = tuple(model.vocabulary for model in models)
        self.models = [replace(model, peer_vocabularies=vocabularies) for model in models]

    def score_text(self, lines: Sequence[str]) -> list[float]:
        """Return the log-probability of `lines` under each model."""
        if not (lines := [line for line in lines if line.strip()]):
            raise DataError("The text is empty, so there is nothing to attribute.")
        return [math.fsum(score for score, _ in model.predict(lines)) for model in self.models]


def main(options: Namespace) -> None:
    models = [load_language_model(path, trust_code=options.trust_code) for path in options.runs]
    scores = AuthorRanker(models).score_text(list(read_lines(options.file, options.encoding)))
    for score, path in sorted(zip(scores, options.runs, strict=True), reverse=True):
        print(f"{score:.2f}\t{path}")


if __name__ == "__main__":
    parser = ArgumentParser(description=f"{__doc__} Prints log-probabilities, the best first.")
    parser.add_argument("file", metavar="FILE", type=Path, help="the text to attribute")
    parser.add_argument("runs", metavar="RUN", nargs="+", help="one run for each author")
    run_script(parser, main)
