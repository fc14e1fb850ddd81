"""Write format_1_extra.zip, which tests unpack over format_1.zip.

It holds users' copies of built-in models, sweeps and a search, and in `expected.json` the output of
the first release for every run of both archives. It runs only with that release (commit 75a6936):

    PYTHONPATH=CHECKOUT python tests/saved_runs/record_format_1.py
"""

import importlib
import io
import itertools
import json
import os
import shutil
import signal
import sys
import tempfile
import zipfile
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest import mock

import nlpexp
from nlpexp.cli.main import main

HERE = Path(__file__).resolve().parent
CHECKOUT = Path(nlpexp.__file__).parents[1]
COPIED_MODELS = [
    *("transformer_lm", "lstm_tagger", "lstm_classifier", "lstm_reader"),
    *("dependency_parser", "biaffine_parser"),
]
LM_OVERRIDES = [
    *("model.dim=4", "model.hidden=4", "model.dropout=0.0", "dataset=files"),
    *("dataset.train=data/language_model.txt", "trainer.max_steps=40", "trainer.valid_steps=10"),
    *("trainer.precision=fp32", "threads=1"),
]
SWEEPS = {
    "optimizers": ["optimizer=adagrad,adam,adamw,rmsprop,sgd", *LM_OVERRIDES],
    "schedules": ["schedule=constant,cosine,cyclic,plateau,step", *LM_OVERRIDES],
    "inits": ["model=rnn_lm", "init=identity,orthogonal,uniform", *LM_OVERRIDES],
    "averaging": ["trainer.average_from=0.5", "trainer.patience=3,4", *LM_OVERRIDES],
    "own_model": ["model=my_transformer_lm", "seed=1,2", *LM_OVERRIDES],
    # Default settings and bundled data. Only the config and the metrics of these are kept.
    "defaults": ["model=lstm_lm,window_ner,lstm_classifier", "trainer.max_steps=1", "threads=1"],
    "interrupted": ["seed=1,2,3", *LM_OVERRIDES],
}
SEARCH = ["optimizer.lr=interval(0.001,0.01)", *LM_OVERRIDES]
INTERRUPTED_STEP = 65  # step 25 of the second job
RESUMED_STEP_COUNT = 50


def run_command(*arguments, expected_status=0):
    with redirect_stdout(io.StringIO()) as output:
        assert main([*map(str, arguments)]) == expected_status
    return output.getvalue()


def read_metrics(run):
    return json.loads(Path(run, "metrics.json").read_text())


def train_copy(model):
    """Copy a built-in model as the manual says, and train it like the original."""
    Path("mine/model").mkdir(parents=True, exist_ok=True)
    shutil.copy(CHECKOUT / "nlpexp" / "models" / f"{model}.py", f"mine/my_{model}.py")
    config = (CHECKOUT / "configs" / "model" / f"{model}.yaml").read_text()
    config = config.replace(f"nlpexp.models.{model}", f"my_{model}")
    Path(f"mine/model/my_{model}.yaml").write_text(config)
    importlib.invalidate_caches()
    overrides = [f"model=my_{model}", *read_metrics(f"runs/{model}")["overrides"][1:-1]]
    nlpexp.train(*overrides, f"hydra.run.dir=runs/my_{model}", config_dir="mine", quiet=True)


def run_sweep(name):
    metric_buffer = importlib.import_module("nlpexp.trainer.window").Window
    add, steps = metric_buffer.add, itertools.count(1)

    def add_and_interrupt(*arguments):
        if name == "interrupted" and next(steps) == INTERRUPTED_STEP:
            signal.raise_signal(signal.SIGINT)
        return add(*arguments)

    arguments = ["-m", *SWEEPS[name], f"hydra.sweep.dir=sweeps/{name}"]
    arguments += ["--config-dir", "mine"] * (name == "own_model")
    with mock.patch.object(metric_buffer, "add", add_and_interrupt):
        run_command("train", *arguments, expected_status=130 * (name == "interrupted"))
    return arguments


def remove_machine_paths():
    for pattern in "events.*", "*.log", ".lock", "multirun.yaml":
        for path in Path().rglob(pattern):
            path.unlink()
    for path in [*Path().rglob("config.yaml"), *Path().rglob("metrics.json")]:
        text = path.read_text().replace(f"{Path.cwd()}{os.sep}", "")
        path.write_text(text.replace(str(Path.cwd()), "."))


def record_outputs(run, input_file):
    """Return what predict and compare print, and the metrics after resuming a copy of `run`."""
    copy = shutil.copytree(run, tempfile.mkdtemp(), dirs_exist_ok=True)
    limit = f"trainer.max_steps={RESUMED_STEP_COUNT}"
    resumed = nlpexp.train(f"resume={copy}", limit, config_dir="mine", quiet=True).metrics
    shutil.rmtree(copy)
    return {
        "input": input_file,
        "predict": run_command("predict", run, input_file, "--trust-code"),
        "compare": run_command("compare", run),
        "resumed": {key: resumed.get(key) for key in ("steps", "resumed_from", "valid")},
    }


def record_all():
    shutil.unpack_archive(HERE / "format_1.zip")
    predictions = json.loads(Path("predictions.json").read_text())
    inputs = {model: prediction["input"] for model, prediction in predictions.items()}
    for model in COPIED_MODELS:
        train_copy(model)
    sweeps = {name: {"arguments": run_sweep(name)} for name in SWEEPS}
    search_arguments = [*SEARCH, "hydra.sweep.dir=search"]
    run_command("search", *search_arguments, "--trials=2")
    for name in "model", "checkpoints":
        for path in Path().glob(f"sweeps/defaults/*/{name}"):
            shutil.rmtree(path)
    remove_machine_paths()
    for name, sweep in sweeps.items():
        sweep["compare"] = run_command("compare", f"sweeps/{name}")
    runs = {
        run.as_posix(): record_outputs(
            run, inputs.get(run.name.removeprefix("my_"), inputs["gru_lm"])
        )
        for run in sorted([*Path().glob("runs/*"), *Path().glob("sweeps/*/*")])
        if (run / "model").exists() and read_metrics(run)["status"] == "finished"
    }
    expected = {"runs": runs, "sweeps": sweeps, "search": search_arguments}
    Path("expected.json").write_text(json.dumps(expected, indent=1))


if __name__ == "__main__":
    if (archive_path := HERE / "format_1_extra.zip").exists():
        sys.exit(f"{archive_path.name} exists. Never regenerate it.")
    sys.dont_write_bytecode = True
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        record_all()
        existing_names = zipfile.ZipFile(HERE / "format_1.zip").namelist()
        with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(Path().rglob("*")):
                if path.is_file() and path.as_posix() not in existing_names:
                    archive.write(path)
