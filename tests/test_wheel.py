"""Installed outside the checkout, the wheel trains every model on its default data."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from conftest import ROOT

from nlpexp.models import BUILT_IN

# The test environment has the extras, so this makes importing them fail.
PROGRAM = """
import runpy, sys
sys.modules.update(dict.fromkeys(["datasets", "jieba", "nltk", "optuna", "submitit", "sklearn"]))
sys.modules.update(dict.fromkeys(["mlflow", "wandb"]))
import nlpexp
assert nlpexp.__file__.startswith(sys.argv[1]), nlpexp.__file__
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def reuse_compiled_kernels(installed):
    """Copy Numba's cache from the checkout, with the modification times that validate it."""
    kernels = ROOT / "nlpexp" / "kernels"
    for path in kernels.glob("*.py"):
        shutil.copystat(path, installed / path.name)
    for path in kernels.glob("__pycache__/*.nb[ci]"):
        shutil.copy(path, installed / "__pycache__")


def test_every_model_trains_from_the_wheel(shorten_wikipedia_sample):
    shorten_wikipedia_sample()
    site, pip = Path("my packages").absolute(), [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", ROOT], check=True)
    (wheel,) = Path().glob("nlpexp-*.whl")
    subprocess.run([*pip, "install", *offline, "--target", site, wheel], check=True)
    reuse_compiled_kernels(site / "nlpexp" / "kernels")

    def run_nlpexp(*arguments):
        command = [sys.executable, "-c", PROGRAM, site, site / "bin/nlpexp", *arguments]
        variables = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, env=variables, capture_output=True, encoding="utf-8")

    result = run_nlpexp("train", "-m", f"model={','.join(BUILT_IN)}", "trainer.max_steps=1")
    assert result.returncode == 0, result.stdout + result.stderr
    records = [json.loads(path.read_bytes()) for path in Path().glob("outputs/*/*/metrics.json")]
    assert [record["status"] for record in records] == ["finished"] * len(BUILT_IN)
    assert "pip install 'nlpexp[wordnet]'" in run_nlpexp("wordnet", "good").stderr
