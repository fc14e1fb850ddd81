"""A short command imports only what it needs, and gives what a long one would."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import SAVED_RUNS, approximate_numbers

from nlpexp.kernels import compiling
from nlpexp.models import BUILT_IN


@pytest.fixture(autouse=True)
def inputs(use_temporary_directory):
    shutil.unpack_archive(SAVED_RUNS / "format_1.zip")
    Path("raw.txt").write_text("we saw mr Kalora today. it met the cats with spots\n")
    predictions = json.loads(Path("predictions.json").read_text())
    return {model: saved["input"] for model, saved in predictions.items()}


def list_imported_modules(commands, status=0):
    program = (
        "import sys; from nlpexp.cli.main import main\n"
        f"for command in {commands}: assert main(command.split()) == {status}, command\n"
        "print(*sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], encoding="utf-8")
    return set(printed.splitlines()[-1].split())


def test_help_imports_nothing_heavy():
    assert not list_imported_modules(["train --help"]) & {"torch", "hydra", "numpy"}


def test_invalid_settings_are_reported_without_torch():
    assert "torch" not in list_imported_modules(
        ["train model.hiden=3", "train optimizer.lr=-1"], status=1
    )


def test_only_networks_need_torch(inputs):
    text = inputs["ngram_lm"]
    commands = [
        "compare runs --out report.html",
        "inspect model=window_ner",
        "inspect model=dependency_parser",
        "inspect model=lstm_classifier",
        "inspect model=lstm_reader",
        f"inspect dataset=files dataset.train={text} dataset.valid=data/language_model.txt",
        f"predict runs/word2vec {inputs['word2vec']}",
        "vectors analogy runs/glove cat purrs dog",
        "vectors evaluate runs/svd",
        "vectors export runs/svd --out vectors.txt",
        "vectors plot vectors.txt",
        "vectors projector vectors.txt",
        f"vectors counts {text} the in",
        f"evaluate runs/ngram_lm {text}",
        "generate runs/ngram_lm",
        "ngram export runs/ngram_lm --out model.arpa",
        "suggest model.arpa the",
    ]
    assert "torch" not in list_imported_modules(commands)


def test_short_prediction_needs_neither_numba_nor_hydra(inputs):
    models = ["lstm_lm", "ngram_lm", "lstm_tagger", "dependency_parser"]
    heavy = {"numba", "hydra", "omegaconf", "tensorboard", "gensim", "scipy", "matplotlib"}
    assert not list_imported_modules([f"predict runs/{m} {inputs[m]}" for m in models]) & heavy


@pytest.mark.parametrize(
    "command",
    [
        *(f"{model} {{}}" for model in BUILT_IN),
        "window_ner raw.txt --raw",
        "dependency_parser {} --beam 4",
        "linear_parser {} --constrained",
        "biaffine_parser {} --decoder eisner",
    ],
)
def test_interpreted_kernels_give_what_compiled_ones_do(inputs, command, cli, monkeypatch):
    def predict(steps_left):
        monkeypatch.setattr(compiling, "_steps_left", steps_left)
        result = cli("predict", *f"runs/{command}".format(inputs[command.split()[0]]).split())
        assert result.status == 0
        return approximate_numbers(result.out)

    assert predict(10**12) == predict(-1)


def test_truncated_file_in_numbas_cache_is_compiled_again():
    program = (
        "import numpy as np; from nlpexp.kernels.ngrams import accumulate_histogram\n"
        "accumulate_histogram(np.int32([1, 1, 0]), totals := np.zeros(2, np.int32)); print(totals)"
    )
    variables = os.environ | {"NUMBA_CACHE_DIR": "compiled"}
    for _ in range(2):
        printed = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
        assert printed == "[1 2]\n"
        (code,) = Path("compiled").rglob("*.nbc")
        code.write_bytes(code.read_bytes()[:100])
