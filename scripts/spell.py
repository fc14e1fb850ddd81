"""Correct spelling in context, also where the mistake is itself a word.

Candidates are the known words within one edit, or two for an unknown word that has none. The one
with the highest log-probability in context, minus the cost of its edits, is chosen.
"""

import unicodedata
from argparse import ArgumentParser, Namespace
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import regex
from script_runner import run_script

from nlpexp.data.formats.text import read_lines
from nlpexp.errors import RunError
from nlpexp.loading import load_language_model

EDIT_COST = 8.0  # in nats: a given typo occurs in about one word in 3,000
CONTEXT_CHARACTERS = 60  # on each side
MAX_LETTERS = 64  # the most frequent ones may be inserted or substituted
MAX_WORD_LENGTH = 24
# Not part of a number, a contraction, an address or a tag such as <unk>.
WORD = regex.compile(r"(?<![\w<'’@/-]|\w\.)\p{L}[\p{L}\p{M}]*+(?![\w>'’@/-]|\.\w)")


class Speller:
    """A noisy-channel spelling corrector, with a fixed `edit_cost` in nats."""

    def __init__(self, lm: Any, edit_cost: float = EDIT_COST) -> None:
        if lm.tokenizer.keeps_spaces:
            raise RunError("Spelling needs a model of words that are separated by spaces.")
        self.lm, self.edit_cost = lm, edit_cost
        self.known = set(filter(WORD.fullmatch, lm.vocabulary.tokens))
        letters = Counter("".join(sorted(self.known)).lower())
        self.letters = [letter for letter, _ in letters.most_common(MAX_LETTERS)]
        self.find_candidates = cache(self._find_candidates)

    def correct(self, line: str) -> str:
        """Return `line` corrected from left to right, each word after those before it."""
        line, corrected, end = unicodedata.normalize("NFC", line), "", 0
        for found in WORD.finditer(line):
            corrected, end = corrected + line[end : found.start()], found.end()
            before, after = corrected[-CONTEXT_CHARACTERS:], line[end : end + CONTEXT_CHARACTERS]
            if len(before) < len(corrected):
                before = before.partition(" ")[2]
            corrected += self._select_candidate(before, found[0], after)
        return corrected + line[end:]

    def _select_candidate(self, before: str, word: str, after: str) -> str:
        edits = self.find_candidates(word)
        if len(edits) == 1:
            return word
        scores = self.lm.predict([f"{before} {candidate} {after}" for candidate in edits])
        totals = {c: s - self.edit_cost * edits[c] for c, (s, _) in zip(edits, scores, strict=True)}
        return max(totals, key=totals.__getitem__)

    def _find_candidates(self, word: str) -> dict[str, int]:
        """Return each candidate with its edit count, starting with `word` itself."""
        normalized = self.lm.tokenizer.normalize(word)
        if len(normalized) > MAX_WORD_LENGTH or (word.isupper() and normalized not in self.known):
            return {word: 0}
        near = generate_edits(normalized, self.letters)
        found, edits = near & self.known - {normalized}, 1
        if not found and normalized not in self.known:
            found = {far for w in near for far in generate_edits(w, self.letters) & self.known}
            edits = 2
        case = str if normalized == word else str.upper if word[1:].isupper() else str.capitalize
        return {word: 0} | {case(other): edits for other in sorted(found) if case(other) != word}


def generate_edits(word: str, letters: list[str]) -> set[str]:
    """Return the strings within one deletion, insertion, substitution or transposition."""
    cuts = [(word[:i], word[i:]) for i in range(len(word) + 1)]
    changed = {a + new + b[skip:] for a, b in cuts for new in ("", *letters) for skip in (0, 1)}
    return changed | {a + b[1::-1] + b[2:] for a, b in cuts}


def main(options: Namespace) -> None:
    lm = load_language_model(options.run, trust_code=options.trust_code)
    speller = Speller(lm, options.edit_cost)
    for line in read_lines(options.file, options.encoding):
        print(speller.correct(line))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("run", metavar="RUN", help="a language model's run")
    add("file", metavar="FILE", type=Path, nargs="?", help="default: standard input")
    add("--edit-cost", type=float, default=EDIT_COST, help="higher changes less (default: 8)")
    run_script(parser, main)
