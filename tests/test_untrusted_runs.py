"""An untrusted run directory executes no code and reads no secret. User text is escaped."""

import csv
import io
import json
import pickle
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import yaml
from conftest import generate_topic_text
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from nlpexp.experiment.schema import _hash_files
from nlpexp.utils.formatting import format_csv

MARKER = Path("it ran")
CODE = f"open({str(MARKER)!r}, 'w').close()\n"
SECRET = "s3cr3t"
SECRET_INTERPOLATION = "${oc.env:NLPEXP_TEST_SECRET}"

SHORT = ["trainer.max_steps=1", "threads=1", "device=cpu", "hydra.run.dir=new"]
LOCAL_DATA = ["dataset=files", "dataset.train=text.txt", *SHORT]
COMMANDS = {
    "load": ["predict", "run", "text.txt"],
    "init_from": ["train", "init_from=run", *LOCAL_DATA],
    "embeddings": ["train", "embeddings.source=run", "model.dim=8", "model.hidden=8", *LOCAL_DATA],
    "resume": ["train", "resume=run", "trainer.max_steps=2"],
    "repeat": ["repeat", "run", "hydra.run.dir=new"],
    "compare": ["compare", "run", "--all-settings", "--json"],
    "cache": ["evaluate", "run", "text.txt", "--cache"],
    "gradients": ["gradients", "run", "--distance=2", "--force", "--out=gradients.svg"],
    "senses": ["vectors", "senses", "run", "a1"],
}


class Payload:
    def __reduce__(self):
        return exec, (CODE,)


@pytest.fixture(scope="module")
def trusted_run(train, topic_corpus):
    data = [f"dataset.train={topic_corpus}", "dataset.valid=null", "dataset.test=null"]
    return train(*data, "trainer.max_steps=1", "model.dim=8", "model.hidden=8")


@pytest.fixture
def find_failures(trusted_run, cli, monkeypatch):
    """Create `run` with a payload. Yield a function that returns the commands that fail on it."""
    shutil.copytree(trusted_run.path, "run")
    Path("text.txt").write_text(generate_topic_text(30))
    for name in ("run/payload.py", "run/model/model.py"):
        Path(name).write_text(CODE)
    monkeypatch.syspath_prepend(Path.cwd())  # as under `python -m nlpexp`
    monkeypatch.setenv("NLPEXP_TEST_SECRET", SECRET)

    def find_failures(*names):
        shutil.copytree("run", "backup", symlinks=True)
        failures = set()
        for name in names or COMMANDS:
            status, out, err = cli(*COMMANDS[name])
            assert not MARKER.exists(), name
            assert SECRET not in out + err, name
            for path in filter(Path.is_file, Path().rglob("*")):
                assert SECRET.encode() not in bytes(path) + path.read_bytes(), (name, path)
            failures |= {name} if status else set()
            for directory in ("new", "run"):
                shutil.rmtree(directory, ignore_errors=True)
            shutil.copytree("backup", "run", symlinks=True)
        shutil.rmtree("backup")
        return failures

    yield find_failures
    for name in ("run", "run.payload"):
        sys.modules.pop(name, None)


def edit_run_file(name, changes):
    path = Path("run", name)
    read, write = (yaml.safe_load, yaml.safe_dump) if "yaml" in name else (json.loads, json.dumps)
    content = read(path.read_text())
    for key, value in changes.items():
        section, _, last = key.rpartition(".")
        (content[section] if section else content)[last] = value
    path.write_text(write(content))


READ_THE_MODEL = {"load", "init_from", "embeddings", "cache", "gradients", "senses"}
BUILD_THE_MODEL = {"load", "init_from", "cache", "gradients"}
READ_THE_DATA = {"resume", "repeat", "cache", "gradients", "senses"}


def test_load_ignores_unreferenced_source_files(find_failures):
    assert find_failures() == set()


@pytest.mark.parametrize(
    ("changes", "expected_failures"),
    [
        ({"own_code": True}, BUILD_THE_MODEL),
        ({"model": "run.payload.Thing"}, READ_THE_MODEL),
        ({"model": SECRET_INTERPOLATION}, READ_THE_MODEL),
        ({"task": "run.payload"}, READ_THE_MODEL - {"init_from"}),
        ({"arguments._target_": "run.payload.Thing"}, BUILD_THE_MODEL),
        ({"arguments.dim": {"_target_": "run.payload.Thing"}}, BUILD_THE_MODEL),
        ({"arguments.dim": SECRET_INTERPOLATION}, BUILD_THE_MODEL),
        ({"dataset._target_": "run.payload.Thing"}, {"init_from"}),
        ({"dataset.context": SECRET_INTERPOLATION}, {"init_from"}),
        ({"dataset.test": "run/payload.py"}, {"init_from"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_untrusted_model_config(find_failures, changes, expected_failures):
    edit_run_file("model/config.json", changes)
    assert find_failures(*sorted(expected_failures)) == expected_failures


@pytest.mark.parametrize("section", ["dataset", "optimizer", "schedule", "init"])
@pytest.mark.parametrize("target", ["run.payload.Thing", "nlpexp.data.download.ensure_cached"])
def test_untrusted_target_in_run_config(find_failures, section, target):
    edit_run_file("config.yaml", {f"{section}._target_": target})
    expected_failures = READ_THE_DATA if section == "dataset" else {"resume", "repeat"}
    assert find_failures(*sorted(expected_failures)) == expected_failures


def test_a_yaml_tag(find_failures):
    with Path("run/config.yaml").open("a") as file:
        file.write(f"tag: !!python/object/apply:builtins.exec [{json.dumps(CODE)}]\n")
    assert find_failures() == READ_THE_DATA | {"compare"}


def test_interpolations_in_the_runs_config(find_failures):
    keys = ["dataset.train", "dataset.encoding", "choices.dataset", "data_dir"]
    edit_run_file("config.yaml", dict.fromkeys(keys, SECRET_INTERPOLATION))
    assert find_failures() == READ_THE_DATA


@pytest.mark.parametrize("slashes", [0, 1, 2])
def test_an_interpolation_does_not_reach_the_run_that_makes_embeddings(find_failures, cli, slashes):
    corpus = Path("text.txt").absolute()
    interpolation = "\\" * slashes + SECRET_INTERPOLATION
    edit_run_file(
        "config.yaml",
        {"embeddings": {"model": "svd", "corpus": str(corpus), "encoding": interpolation}},
    )
    edit_run_file("metrics.json", {"starts_from": _hash_files(str(corpus))})
    assert find_failures("repeat") == {"repeat"}
    assert interpolation in cli(*COMMANDS["repeat"]).err


def test_pickled_weights_and_checkpoint(find_failures):
    for name in ("model/weights.safetensors", "model/weights.pt", "checkpoints/last.pt"):
        torch.save({"format_version": 1, "learner": Payload()}, Path("run", name))
    assert find_failures() == READ_THE_MODEL | {"resume"}
    Path("run/checkpoints/last.pt").write_bytes(pickle.dumps(Payload()))
    assert find_failures("resume") == {"resume"}
    pickle.loads(Path("run/checkpoints/last.pt").read_bytes())
    assert MARKER.exists()  # the payload runs under plain pickle


def test_hub_pickle_builder_is_rejected(find_failures, cli):
    """For older `datasets`, the id pandas means: unpickle the files under the working directory."""
    edit_run_file(
        "config.yaml", {"dataset": {"_target_": "nlpexp.data.sources.Hub", "id": "pandas"}}
    )
    for name in READ_THE_DATA:
        assert "reads pickles" in cli(*COMMANDS[name]).err


@pytest.mark.parametrize("name", ["train.log", ".config.yaml.part", "checkpoints/.last.pt.part"])
def test_resuming_does_not_write_through_a_link(find_failures, name):
    (target := Path("target.txt")).write_text("target")
    Path("run", name).unlink(missing_ok=True)
    Path("run", name).symlink_to(target.absolute())
    assert find_failures("resume") == set()
    assert target.read_text() == "target"


MARKUP = ['"><script>x</script>', "![x](y.png)", "\x1b[2J"]


def parse_html_tags(page):
    parser, tags = HTMLParser(), set()
    parser.handle_starttag = lambda tag, attributes: tags.update([tag, *dict(attributes)])
    parser.feed(page)
    return tags


def test_words_of_a_corpus_stay_text_in_tensorboard_and_on_the_terminal(cli):
    Path("text.txt").write_text((" ".join(MARKUP) + "\n") * 50)
    data = ["dataset=files", "dataset.train=text.txt", "dataset.tokenizer=whitespace"]
    out = cli("train", "model=ngram_lm", *data, "hydra.run.dir=run").out
    assert "[2J" in out and "\x1b" not in out
    logged = EventAccumulator("run").Reload().Tensors("sample/text_summary")[0]
    page = markdown_to_safe_html(logged.tensor_proto.string_val[0].decode())
    assert "y.png" in page and parse_html_tags(page) == {"pre", "code"}


def test_labels_and_file_names_stay_text_in_pages(train_labelled, labelled_files, cli):
    label, name = '"onclick="x"><script>', "<img src=x>.conll"
    Path(name).write_text(labelled_files["tagging", "train"].read_text().replace("PER", label))
    data = [f"dataset.train={name}", "dataset.valid=null", "dataset.test=null"]
    run = train_labelled("window_ner", *data, "trainer.max_steps=1")
    assert cli("evaluate", run.path, name, "--out", "errors.html").status == 0
    page = Path("errors.html").read_text("utf-8")
    assert 'data-label="&quot;onclick' in page and "&lt;img" in page
    assert not parse_html_tags(page) & {"script", "img", "onclick"}


@pytest.mark.parametrize("cell", ["+1", "-1", "@SUM(1)", "\t=1", "a\r=1", "a\n=1", 'a",=1'])
def test_csv_cells_are_not_formulas(cell):
    ((number, text),) = csv.reader(io.StringIO(format_csv([[-1, cell]]), newline=""))
    assert (number, text) == ("-1", cell if cell[0] == "a" else f"'{cell}")


def test_commands_and_ligatures_stay_text_in_latex(trusted_run, cli):
    for seed, text in enumerate([r"\input{x}^^5c~", "a--b!`''\n\\end"]):
        shutil.copytree(trusted_run.path, "run")
        edit_run_file("config.yaml", {"dataset.column": text})
        Path("run").rename(f"run{seed}")
    latex = cli("compare", "run0", "run1", "--format", "latex").out
    assert r"\textbackslash{}input\{x\}" in latex and not {*"^~"} & {*latex}
    assert r"a-{}-b!{}`{}'{}' \textbackslash{}end &" in latex


@pytest.mark.parametrize(
    "logger",
    [
        {"_target_": "nlpexp.training.loggers.MLflowLogger", "tracking_uri": "unknown://server"},
        {"_target_": "nlpexp.training.loggers.WandbLogger", "settings": {"mode": "offline"}},
    ],
)
def test_a_saved_config_cannot_choose_a_logging_server(find_failures, cli, logger):
    edit_run_file("config.yaml", {"callbacks": {"logger": logger}})
    assert "your credentials" in cli("repeat", "run").err
