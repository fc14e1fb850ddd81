"""Time every model and subcommand, as commands and from Python, on an input and on ten times it.

Training is for one epoch, with a language model's width fixed, so that only the input grows. Other
tools are timed on the jobs that they can do identically. The other benchmarks train to those tools'
quality. Run nothing else meanwhile.
"""

import argparse
import importlib.util
import os
import shlex
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import benchmark_inputs as inputs
from timing import ROOT, Timing, time_command

SIZES = {"one": 0, "usual": 1, "tenfold": 10}
NEURAL_LMS = ["window_lm", "rnn_lm", "gru_lm", "lstm_lm", "transformer_lm"]
LINES = "open(file, encoding='utf-8').read().splitlines()"
BLOCKS = "open(file, encoding='utf-8').read().strip().split('\\n\\n')"
TAG = f"tag([block.split()[::2] for block in {BLOCKS}])"
ANSWER = f"predict([(row['question'], row['context']) for row in map(json.loads, {LINES})])"
PARSERS = ["dependency_parser", "linear_parser", "biaffine_parser"]


class Workload(NamedTuple):
    training_input: inputs.Input
    prediction_input: inputs.Input
    call: str = f"predict({LINES})"  # in Python, on `file`


MODELS = {
    **dict.fromkeys([*NEURAL_LMS, "ngram_lm"], Workload(inputs.TEXT, inputs.TEXT)),
    **dict.fromkeys(["word2vec", "glove", "svd"], Workload(inputs.TEXT, inputs.WORDS)),
    **dict.fromkeys(["window_ner", "lstm_tagger"], Workload(inputs.TAGGED, inputs.TAGGED, TAG)),
    **dict.fromkeys(PARSERS, Workload(inputs.TREES, inputs.TREES, f"predict({BLOCKS})")),
    "lstm_classifier": Workload(inputs.CLASSIFIED, inputs.CLASSIFIED),
    "lstm_reader": Workload(inputs.QUESTIONS, inputs.QUESTIONS, ANSWER),
}

# Each command and its Python equivalent. {MODEL} is a run directory, and {text} its corpus.
COMMANDS = {
    "--help": "",
    "inspect dataset=files dataset.train={text}": "",
    "inspect model=window_ner dataset=files dataset.train={tagged}": "",
    "evaluate {lstm_lm} {text}": "load('{lstm_lm}').evaluate('{text}')",
    "evaluate {ngram_lm} {text}": "load('{ngram_lm}').evaluate('{text}')",
    "evaluate {window_ner} {tagged} --out errors.html --force": (
        "load('{window_ner}').evaluate('{tagged}')"
    ),
    "suggest {lstm_lm} the": "load('{lstm_lm}').next_words('the')",
    "generate {lstm_lm}": "load('{lstm_lm}').generate()",
    "generate {ngram_lm}": "load('{ngram_lm}').generate()",
    "parse {biaffine_parser} 我们爱猫 --tagger {upos}": "",
    "ngram explain {ngram_lm} one of the": "load('{ngram_lm}').explain('one of the')",
    "ngram export {ngram_lm} --force": "load('{ngram_lm}').save_arpa('model.arpa')",
    "suggest model.arpa the": "load('model.arpa').next_words('the')",
    "gradcheck model=gru_lm dataset=files dataset.train={text} model.dim=64": "",
    "gradients {lstm_lm} --force": "gradient_reach('{lstm_lm}')",
    "vectors neighbours {word2vec} city": "load('{word2vec}').neighbours('city')",
    "vectors analogy {word2vec} he she his": "load('{word2vec}').analogy('he', 'she', 'his')",
    "vectors evaluate {word2vec}": "load('{word2vec}').evaluate()",
    "vectors plot {word2vec} --force": "load('{word2vec}').plot('plot.svg')",
    "vectors projector {word2vec} --force": "load('{word2vec}').project('board')",
    "vectors export {word2vec} --out words.vec --force": "load('{word2vec}').save('words.vec')",
    "vectors moved {word2vec} words.vec": "",
    "vectors senses {word2vec} state": (
        "find_senses(nlpexp.load('{word2vec}'), nlpexp.read_corpus('{text}'), 'state')"
    ),
    "vectors counts {text}": "Cooccurrences(nlpexp.read_corpus('{text}'), 5).among(['the'])",
    "vectors ratios {text} city war": "",
    "wordnet city": "",
    "compare {runs}": "compare('{runs}')",
    "repeat {ngram_lm}": "",
    "search --trials 2 model=ngram_lm model.order=2,3 dataset=files dataset.train={text}": "",
}

# The call is timed after one that pays for the imports.
IN_PYTHON = """
import json, sys, time, nlpexp
def seconds(call, file=None):
    started = time.perf_counter()
    eval(call)
    return time.perf_counter() - started
"""
# With nlpexp's garbage collector settings, so that the baseline is not overstated.
TORCH = "import gc; gc.set_threshold(200_000); import torch; gc.freeze()"
GENSIM_TRAIN = """
import os, sys
from gensim.models import Word2Vec
model = Word2Vec(corpus_file=sys.argv[1], sg=1, vector_size=128, epochs=1, workers=os.cpu_count())
model.wv.save_word2vec_format("gensim.bin", binary=True)
"""
GENSIM_PREDICT = """
import sys
from gensim.models import KeyedVectors
vectors = KeyedVectors.load_word2vec_format(sys.argv[1], binary=True)
for word in open(sys.argv[2], encoding="utf-8").read().split():
    print(word in vectors and vectors.most_similar(word))
"""
KENLM_PREDICT = """
import kenlm, sys
model = kenlm.Model(sys.argv[1])
for line in open(sys.argv[2], encoding="utf-8"):
    print(model.score(line))
"""


def format_timing(timing: Timing) -> str:
    return f"{timing.seconds:.1f} s, {timing.peak_mb:.0f} MB"


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


class Benchmark:
    def __init__(self, data_dir: Path, scratch: Path, scale: float) -> None:
        self.data_dir, self.scratch, self.scale = data_dir, scratch, scale

    def write_input(self, kind: inputs.Input, size: str) -> str:
        count = max(1, round(kind.base_count * self.scale * SIZES[size]))
        stem = self.scratch / f"{count}_{kind.unit.split()[0]}"
        return str(kind.write(self.data_dir, count, stem))

    def time_python(self, *arguments: object) -> Timing:
        command = [sys.executable, *map(str, arguments)]
        return time_command(
            command, self.scratch, max_characters=1000, NLPEXP_CACHE=str(self.scratch / "cache")
        )

    def time_nlpexp(self, *arguments: object) -> Timing:
        return self.time_python("-m", "nlpexp", *arguments)

    def train(self, model: str, size: str, kind: inputs.Input | None = None) -> Timing:
        settings = [f"dataset.train={self.write_input(kind or MODELS[model].training_input, size)}"]
        settings += ["model.dim=64"] * (model in NEURAL_LMS)
        run_directory = f"hydra.run.dir={size}/{'upos' if kind else model}"
        one_epoch = "trainer.max_epochs=1"
        return self.time_nlpexp(
            "train", f"model={model}", "dataset=files", one_epoch, run_directory, *settings
        )

    def time_model(self, model: str) -> None:
        _, kind, call = MODELS[model]
        training = [format_timing(self.train(model, size)) for size in ("usual", "tenfold")]
        run, (one, *files) = f"usual/{model}", (self.write_input(kind, size) for size in SIZES)
        rounds = [
            (self.time_nlpexp("predict", run, one), self.time_python("-c", TORCH)) for _ in range(5)
        ]
        start, torch = (
            statistics.median(timings[i].seconds for timings in rounds) for i in range(2)
        )
        command_cells = [format_timing(self.time_nlpexp("predict", run, file)) for file in files]
        calls = f"print(*(seconds({'model.' + call!r}, f) for f in {[files[0], *files]}))"
        stdout = self.time_python("-c", f"{IN_PYTHON}model = nlpexp.load({run!r})\n{calls}").stdout
        python_cells = (f"{float(seconds):.2f} s" for seconds in stdout.split()[1:])
        print_row(
            f"`{model}`",
            *training,
            f"{start:.2f} s ({start - torch:+.2f})",
            *command_cells,
            *python_cells,
        )
        self.time_baseline(model, [one, *files])

    def time_baseline(self, model: str, files: list[str]) -> None:
        training, usual = ["", ""], self.write_input(MODELS[model].training_input, "usual")
        predict: list[object]
        if model == "word2vec":
            texts = (self.write_input(inputs.TEXT, size) for size in ("usual", "tenfold"))
            training = [format_timing(self.time_python("-c", GENSIM_TRAIN, text)) for text in texts]
            name, predict = "gensim", ["-c", GENSIM_PREDICT, "usual/word2vec/vectors.bin"]
        elif model == "ngram_lm" and importlib.util.find_spec("kenlm"):
            self.time_nlpexp("ngram", "export", "usual/ngram_lm", "--out", "peer.arpa")
            name, predict = "KenLM, from ARPA", ["-c", KENLM_PREDICT, "peer.arpa"]
        elif model == "window_ner":
            self.time_python(script := ROOT / "scripts/crfsuite_peer.py", "train", "crf", usual)
            name, predict = "CRFsuite", [script, "tag", "crf"]
        elif model == "dependency_parser":
            subset = inputs.TREES.write(
                self.data_dir, 100, self.scratch / "subset"
            )  # it learns slowly
            self.time_python(script := ROOT / "scripts/udpipe_peer.py", "train", "udpipe", subset)
            name, predict = "UDPipe, greedy", [script, "parse", "udpipe", "beam_search=1"]
        else:
            return
        one, *others = (self.time_python(*predict, file) for file in files)
        print_row(name, *training, f"{one.seconds:.2f} s", *map(format_timing, others), "", "")

    def time_commands(self) -> None:
        results: dict[str, list[str]] = {command: [] for command in COMMANDS}
        for size in ("usual", "tenfold"):
            names = {model: f"{size}/{model}" for model in MODELS} | {"runs": size}
            names |= {"text": self.write_input(inputs.TEXT, size), "upos": "usual/upos"}
            names["tagged"] = self.write_input(inputs.TAGGED, size)
            for model in MODELS:
                is_needed = f"{{{model}}}" in "".join(COMMANDS)
                if is_needed and not (self.scratch / names[model]).exists():
                    self.train(model, size)
            if size == "usual":
                self.train("window_ner", size, inputs.TREES)
            for command, call in COMMANDS.items():
                results[command].append(
                    format_timing(self.time_nlpexp(*shlex.split(command.format(**names))))
                )
                once = f"seconds({'nlpexp.' + call.format(**names)!r})"
                stdout = call and self.time_python("-c", f"{IN_PYTHON}{once}; print({once})").stdout
                results[command].append(stdout and f"{float(stdout):.2f} s")
        for command, (first, first_python, second, second_python) in results.items():
            print_row(f"`{command}`", first, second, first_python, second_python)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    data = os.environ.get("NLPEXP_DATA")
    parser.add_argument("parts", nargs="*", help="models' names, or commands (default: all)")
    parser.add_argument("--data-dir", type=Path, default=data, required=not data)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every input")
    options = parser.parse_args()
    parts = options.parts or [*MODELS, "commands"]
    if unknown := {*parts} - {*MODELS, "commands"}:
        parser.error(f"there is no model called {unknown.pop()}")
    with tempfile.TemporaryDirectory() as name:
        benchmark = Benchmark(options.data_dir, Path(name), options.scale)
        print("In brackets: the seconds beyond importing torch.\n")
        print_row("model", "train", "× 10", "predict one", "predict", "× 10", "in Python", "× 10")
        print_row(*["---"] * 8)
        for model in filter(MODELS.__contains__, parts):
            benchmark.time_model(model)
        if "commands" in parts:
            print()
            print_row("nlpexp ...", "command", "× 10", "in Python", "× 10")
            print_row(*["---"] * 5)
            benchmark.time_commands()


if __name__ == "__main__":
    main()
