"""Measure spell.py, rescore.py and authorship.py on real text, against a model without context.

The spelling mistakes and the n-best lists are synthetic, in sentences of the Penn Treebank.
"""

import argparse
import os
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import rescore
from authorship import AuthorRanker
from spell import WORD, Speller, generate_edits

import nlpexp
from nlpexp.data.formats.text import read_lines

LETTERS = list("abcdefghijklmnopqrstuvwxyz")
SENTENCE_COUNT = 300


def train(scratch: Path, *settings: str) -> Any:
    run_dir = f"hydra.run.dir={tempfile.mkdtemp(dir=scratch)}"
    return nlpexp.load(nlpexp.train(*settings, run_dir, quiet=True))


def sample_ptb_sentences(data_dir: Path, split: str) -> list[str]:
    (path,) = data_dir.glob(f"ptb/ptb.{split}.txt*")
    lines = [line.strip() for line in read_lines(path, "utf-8") if len(line.split()) >= 5]
    return random.Random(0).sample(lines, SENTENCE_COUNT)


def measure_spelling(models: dict[str, Any], sentences: list[str]) -> None:
    """Insert one typo in each sentence. In every second one it is a known word, if possible."""
    generator, known = random.Random(0), set(next(iter(models.values())).vocabulary.tokens)
    cases = []
    for number, sentence in enumerate(sentences):
        words = sentence.split()
        index = generator.choice(
            [i for i, w in enumerate(words) if WORD.fullmatch(w) and len(w) > 1]
        )
        near = generate_edits(words[index], LETTERS) - {words[index]}
        typo = generator.choice(sorted((number % 2 and near & known) or near - known))
        cases.append((words, [*words[:index], typo, *words[index + 1 :]], index))
    for name, model in models.items():
        speller, outcomes = Speller(model), defaultdict(list)
        for right, typed, index in cases:
            for i, word in enumerate(speller.correct(" ".join(typed)).split()):
                kind = "correct" if i != index else "real" if typed[i] in known else "non-word"
                outcomes[kind].append(word == right[i])
        print(f"Spelling, {name}: right after correction:", end="")
        print(*(f" {kind} {fmean(o):.2%} of {len(o)}" for kind, o in sorted(outcomes.items())))


def write_lists(path: Path, sentences: list[str], known: set[str]) -> Path:
    """Write 20 hypotheses each, in which one word in seven may be deleted or substituted."""
    generator, lines = random.Random(0), []
    for number, sentence in enumerate(sentences):
        beam = [("", 0.0)]
        for word in sentence.split():
            options = [(word, 0.0)]
            if WORD.fullmatch(word) and generator.random() < 1 / 7:
                confusions = sorted(generate_edits(word, LETTERS) & known - {word})
                others = ["", *generator.sample(confusions, min(3, len(confusions)))]
                options += [(other, generator.gauss(-0.5, 1)) for other in others]
            longer = [(f"{text} {w}", total + s) for text, total in beam for w, s in options]
            beam = sorted(longer, key=lambda pair: -pair[1])[:20]
        lines += [f"{number} ||| {' '.join(text.split())} ||| {score}\n" for text, score in beam]
    path.write_text("".join(lines), "utf-8")
    return path


def measure_rescoring(models: dict[str, Any], splits: list[list[str]], scratch: Path) -> None:
    known = set(next(iter(models.values())).vocabulary.tokens)
    paths = [write_lists(scratch / f"{i}.nbest", lines, known) for i, lines in enumerate(splits)]
    for name, model in models.items():
        valid, test = (
            rescore.ErrorRateEvaluator(rescore.read_lists(path, model), lines)
            for path, lines in zip(paths, splits, strict=True)
        )
        settings = valid.tune()
        before, after = test.compute_error_rate(0, 0), test.compute_error_rate(*settings)
        print(
            f"Rescoring, {name}, with {settings}: word error rate {before:.2%} to {after:.2%}; "
            f"at best {test.compute_oracle_error_rate():.2%}"
        )


def read_ewt_by_genre(data_dir: Path, split: str) -> dict[str, list[str]]:
    (path,) = data_dir.glob(f"ud_ewt/en_ewt-ud-{split}.conllu*")
    genres = defaultdict(list)
    for line in read_lines(path, "utf-8"):
        if line.startswith("# sent_id = "):
            genre = line.removeprefix("# sent_id = ").partition("-")[0]
        elif line.startswith("# text = "):
            genres[genre].append(line.removeprefix("# text = "))
    return genres


def measure_authorship(data_dir: Path, scratch: Path) -> None:
    """The five genres of the English Web Treebank stand for authors. Texts are five sentences."""
    known, unknown = read_ewt_by_genre(data_dir, "train"), read_ewt_by_genre(data_dir, "test")
    texts = [
        (author, lines[start : start + 5])
        for author, lines in enumerate(map(unknown.__getitem__, known))
        for start in range(0, len(lines) - 4, 5)
    ]
    for genre, lines in known.items():
        (scratch / genre).write_text("\n".join(lines), "utf-8")
    kinds = ["model=ngram_lm model.order=1", "model=ngram_lm model.order=3", "model=lstm_lm"]
    for kind in kinds:
        data = [*kind.split(), "dataset=files", "dataset.tokenizer=words"]
        models = [train(scratch, *data, f"dataset.train={scratch / genre}") for genre in known]
        small = train(
            scratch, *data, f"dataset.train={scratch / next(iter(known))}", "dataset.max_vocab=500"
        )
        for label, group in {"": models, ", one of 500 words": [small, *models[1:]]}.items():
            authors, open_results, closed_results = AuthorRanker(group), [], []
            for author, lines in texts:
                scores = authors.score_text(lines)
                open_results.append(scores[author] == max(scores))
                scores = [
                    sum(score for score, _ in model.predict(lines, closed_vocabulary=True))
                    for model in group
                ]
                closed_results.append(scores[author] == max(scores))
            print(
                f"Authorship, {kind}{label}: {fmean(open_results):.1%} of {len(texts)} right; "
                f"{fmean(closed_results):.1%} if unknown words cost only <unk>"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", metavar="RUN", nargs="*", help="more models of dataset=ptb")
    data = os.environ.get("NLPEXP_DATA")
    parser.add_argument("--data-dir", type=Path, default=data, required=not data)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, ptb = Path(name), ["model=ngram_lm", "dataset=ptb", f"data_dir={options.data_dir}"]
        models = {f"{n}-gram": train(scratch, *ptb, f"model.order={n}") for n in (1, 5)}
        models |= {run: nlpexp.load(run) for run in options.runs}
        valid, test = (sample_ptb_sentences(options.data_dir, split) for split in ("valid", "test"))
        measure_spelling(models, test)
        measure_rescoring(models, [valid, test], scratch)
        measure_authorship(options.data_dir, scratch)


if __name__ == "__main__":
    main()
