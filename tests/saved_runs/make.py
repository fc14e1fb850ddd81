"""Write format_N.zip: a tiny run of each model, with its data and predictions.

Run it once for each format version, before the first release that saves it.
"""

import io
import json
import os
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from conftest import has_setting, sentences, task_of  # noqa: E402
from labelled_data import FILES  # noqa: E402

import nlpexp  # noqa: E402
from nlpexp.cli.main import main  # noqa: E402
from nlpexp.models import BUILT_IN  # noqa: E402
from nlpexp.runs.migration import FORMAT_VERSION  # noqa: E402

SIZES = {"dim": 4, "hidden": 4, "rows": 256}
SIZES |= dict.fromkeys(("spelling_dim", "character_dim", "arc_dim", "label_dim"), 2)


def save_run(model):
    task = task_of(model)
    suffix, write = FILES.get(task, ("txt", sentences))
    data = Path("data", f"{task}.{suffix}")
    data.write_text(write(24, 0))
    sizes = [f"model.{name}={size}" for name, size in SIZES.items()]
    settings = [size for size in sizes if has_setting(model, size.partition("=")[0])]
    settings += ["dataset=files", f"dataset.train={data}", "trainer.max_steps=40", "threads=1"]
    if has_setting(model, "trainer.precision"):
        settings.append("trainer.precision=fp32")
    run = nlpexp.train(f"model={model}", *settings, f"hydra.run.dir=runs/{model}", quiet=True).path
    for path in [*run.glob("events.*"), run / "train.log", run / ".lock"]:
        path.unlink(missing_ok=True)
    for path in run / "config.yaml", run / "metrics.json":
        text = path.read_text().replace(f"{Path.cwd()}{os.sep}", "")
        path.write_text(text.replace(str(Path.cwd()), "."))

    input_path = Path("data", f"{task}_input.{suffix}")
    input_path.write_text("cat\nbarn\n" if task == "word_vectors" else write(3, 1))
    with redirect_stdout(io.StringIO()) as output:
        assert main(["predict", str(run), str(input_path)]) == 0
    return {"input": input_path.as_posix(), "output": output.getvalue()}


if __name__ == "__main__":
    if (archive := HERE / f"format_{FORMAT_VERSION}.zip").exists():
        sys.exit(f"{archive.name} exists, and represents users' saved runs. Never regenerate it.")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        Path("data").mkdir()
        predictions = {model: save_run(model) for model in BUILT_IN}
        Path("predictions.json").write_text(json.dumps(predictions, indent=1))
        shutil.make_archive(str(archive.with_suffix("")), "zip")
        os.chdir(HERE)
