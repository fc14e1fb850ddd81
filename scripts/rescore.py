"""Rescore the n-best lists of a speech recognizer or a translator with a language model.

A list's lines are `id ||| hypothesis ||| score`, as Moses writes them: any fields before the last
are skipped, and a higher score is better. References have one line for each id, in order.
"""

import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from script_runner import run_script

from nlpexp.data.formats.text import read_lines
from nlpexp.data.tokenizers import Tokenizer
from nlpexp.errors import DataError
from nlpexp.loading import load_language_model

split_words = Tokenizer("whitespace").split


class Hypothesis(NamedTuple):
    """An entry of an n-best list, with the language model's score."""

    text: str
    score: float
    log_probability: float
    word_count: int


NBestLists = list[list[Hypothesis]]


def read_lists(path: Path, lm: Any, encoding: str = "utf-8") -> NBestLists:
    """Return the n-best lists in `path`, scored by `lm`, and sorted if their ids are numbers."""
    rows = []
    for number, line in enumerate(read_lines(path, encoding), 1):
        if line.strip():
            try:
                name, text, *_, score = (field.strip() for field in line.split("|||"))
                rows.append((name, text, float(score)))
            except ValueError:
                rows.append(("", "", math.nan))
            if math.isnan(rows[-1][2]):
                raise DataError(
                    f"{path}, line {number} is not id ||| hypothesis ||| score: {line!r:.80}."
                )
    if not rows:
        raise DataError(f"{path} contains no hypotheses.")
    lists: dict[str, list[Hypothesis]] = {}
    lm_scores = lm.predict([text for _, text, _ in rows])
    for (name, text, prior), (lm_score, _) in zip(rows, lm_scores, strict=True):
        lists.setdefault(name, []).append(Hypothesis(text, prior, lm_score, len(split_words(text))))
    are_numbered = all(name.isdecimal() for name in lists)
    return [lists[name] for name in (sorted(lists, key=float) if are_numbered else lists)]


def select_best(lists: NBestLists, weight: float, bonus: float) -> list[Hypothesis]:
    """Return the best of each list. The `bonus` per word offsets the bias towards short lines."""
    return [
        max(each, key=lambda h: h.score + weight * (h.log_probability + bonus * h.word_count))
        for each in lists
    ]


class ErrorRateEvaluator:
    """Word error rates of n-best `lists` against one line of `references` for each."""

    def __init__(self, lists: NBestLists, references: Sequence[str]) -> None:
        while len(references) > len(lists) and not references[-1].strip():
            references = references[:-1]
        self.lists, self.word_count = lists, sum(len(split_words(line)) for line in references)
        if len(references) != len(lists) or not self.word_count:
            raise DataError(
                f"There are {len(lists)} lists, and {len(references)} references with "
                f"{self.word_count} words. Give one line of reference for each id."
            )
        self.errors = [
            {
                h.text: compute_edit_distance(split_words(h.text), split_words(reference))
                for h in each
            }
            for each, reference in zip(lists, references, strict=True)
        ]

    def compute_error_rate(self, weight: float, bonus: float) -> float:
        """Return the word error rate after rescoring with `weight` and `bonus`."""
        chosen = zip(self.errors, select_best(self.lists, weight, bonus), strict=True)
        return sum(errors[hypothesis.text] for errors, hypothesis in chosen) / self.word_count

    def compute_oracle_error_rate(self) -> float:
        """Return the word error rate of the best hypothesis in each list."""
        return sum(min(errors.values()) for errors in self.errors) / self.word_count

    def tune(self) -> tuple[float, float]:
        """Return the weight and the bonus with the lowest error rate, by grid search."""
        grid = product([0, *(2 ** (n / 2) for n in range(-16, 15))], range(10))
        return min(grid, key=lambda settings: self.compute_error_rate(*settings))


def compute_edit_distance(source: Sequence[str], target: Sequence[str]) -> int:
    """Return the Levenshtein distance between two sequences."""
    row = list(range(len(target) + 1))
    for i, word in enumerate(source, 1):
        previous, row = row, [i]
        for j, other in enumerate(target):
            row.append(min(previous[j] + (word != other), previous[j + 1] + 1, row[j] + 1))
    return row[-1]


def main(options: Namespace) -> None:
    lm = load_language_model(options.run, trust_code=options.trust_code)

    def load_evaluator(lists: NBestLists, path: Path) -> ErrorRateEvaluator:
        return ErrorRateEvaluator(lists, list(read_lines(path, options.encoding)))

    lists, settings = read_lists(options.lists, lm, options.encoding), options.weights
    evaluator = options.references and load_evaluator(lists, options.references)
    if options.tune:
        tuning = read_lists(options.tune[0], lm, options.encoding)
        settings = load_evaluator(tuning, options.tune[1]).tune()
        print("Tuned: --weights {:.3g} {}".format(*settings), file=sys.stderr)
    for hypothesis in select_best(lists, *settings):
        print(hypothesis.text)
    if evaluator:
        before, after = evaluator.compute_error_rate(0, 0), evaluator.compute_error_rate(*settings)
        best = evaluator.compute_oracle_error_rate()
        summary = f"{before:.2%} before, {after:.2%} after, {best:.2%} at best"
        print(f"Word error rate: {summary}.", file=sys.stderr)


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("run", metavar="RUN", help="a language model's run")
    parser.add_argument("lists", metavar="NBEST", type=Path)
    parser.add_argument("--references", metavar="FILE", type=Path, help="to report error rates")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--tune", metavar=("NBEST", "REFERENCES"), type=Path, nargs=2, help="held-out lists")
    add("--weights", metavar=("WEIGHT", "BONUS"), type=float, nargs=2, default=(0.5, 4.0))
    run_script(parser, main)
