"""Real processes that are killed, fill the disk or lose stdout. No saved file is lost."""

import functools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import generate_sentences, generate_topic_text
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nlpexp
from nlpexp.errors import RunError
from nlpexp.training.checkpoint import load_checkpoint

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits file sizes")

KILLS = 10
EACH_STEP = "trainer.checkpoint_seconds=0"
MODELS = {
    "lstm_lm": [
        *("model.dim=8", "model.hidden=8", "trainer.batch_size=4", "trainer.bptt=6"),
        *("trainer.max_steps=4", "trainer.valid_steps=2", EACH_STEP),
    ],
    "word2vec": ["model.dim=8", "trainer.max_steps=3", EACH_STEP],
    "ngram_lm": [],
    "svd": ["model.dim=8"],
}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    text = tmp_path_factory.mktemp("text") / "text.txt"
    text.write_text(generate_topic_text(200))
    common = ["dataset=files", f"dataset.train={text}", "threads=1", "device=cpu"]
    return {model: [f"model={model}", *common, *overrides] for model, overrides in MODELS.items()}


@pytest.fixture(scope="module")
def run_concurrently(settings, tmp_path_factory):
    script = Path(__file__).with_name("fault_server.py")
    with subprocess.Popen(
        [sys.executable, script, json.dumps([*settings.values()])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=tmp_path_factory.mktemp("server"),
        env={name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"},
        text=True,
    ) as server:

        def run_concurrently(*requests):
            print(json.dumps(requests, default=str), file=server.stdin, flush=True)
            outcomes = [SimpleNamespace(**each) for each in json.loads(server.stdout.readline())]
            for outcome in outcomes:
                assert (
                    "Traceback" not in outcome.output and "Exception ignored" not in outcome.output
                )
            return outcomes

        yield run_concurrently


def create_request(*command, directory=".", faults=None, environment=None, **others):
    """Return a request to the fault server, with a cache in its own directory."""
    Path(directory).mkdir(exist_ok=True)
    return {
        "command": command,
        "directory": Path(directory).absolute(),
        "faults": faults or {},
        "environment": {"NLPEXP_CACHE": "cache"} | (environment or {}),
    } | others


@pytest.fixture(scope="module")
def run_command(run_concurrently):
    return lambda *command, **options: run_concurrently(create_request(*command, **options))[0]


@pytest.fixture(scope="module")
def get_train_command(settings):
    return lambda model, run_directory="run": [
        "train",
        *settings[model],
        f"hydra.run.dir={run_directory}",
    ]


@pytest.fixture(scope="module")
def get_reference_run(run_command, get_train_command, tmp_path_factory):
    @functools.cache
    def get_reference_run(model):
        directory = tmp_path_factory.mktemp(model)
        outcome = run_command(*get_train_command(model), directory=directory)
        assert outcome.status == 0, outcome.output
        return SimpleNamespace(path=directory / "run", moments=outcome.moments)

    return get_reference_run


def read_metrics(run):
    return json.loads(Path(run, "metrics.json").read_text())


def read_files(run):
    """Return the names of all files but event files, with the contents of the model's."""
    return {
        str(path.relative_to(run)): path.read_bytes()
        if path.parent.name == "model" or path.name == "vectors.bin"
        else None
        for path in Path(run).rglob("*")
        if not path.name.startswith(("events.", ".lock"))
    }


def assert_same_run(run, reference):
    assert read_files(run) == read_files(reference)
    actual, expected = read_metrics(run), read_metrics(reference)
    assert actual.keys() == expected.keys()
    for key in ("status", "valid", "steps", "best_step", "data"):
        assert actual[key] == expected[key]
    events = EventAccumulator(str(run)).Reload()
    steps = [point.step for point in events.Scalars("train/loss")]
    assert steps == [*range(1, actual["steps"] + 1)]


@pytest.fixture
def assert_recovers(run_command, get_train_command, get_reference_run):
    def assert_recovers(model, directory, moments):
        """After a fault that came with the last of these moments."""
        run, past = Path(directory, "run"), moments[:-1]
        if (run / "model").exists() or "rename run/.model.part" in past:
            assert nlpexp.load(run, device="cpu").predict(["a1"])
        saves = [i for i, m in enumerate(past) if fnmatch(m, "rename *last.pt*")]
        saved_step = past[: max(saves, default=0)].count("step")

        has_config = (run / "config.yaml").exists()
        outcome = run_command("train", "resume=run", directory=directory)
        if not has_config:
            assert outcome.status == 1 and "same command" in outcome.output
            outcome = run_command(*get_train_command(model), directory=directory)
        assert outcome.status == 0, outcome.output
        assert outcome.moments.count("step") <= read_metrics(run)["steps"] - saved_step
        assert_same_run(run, get_reference_run(model).path)

    return assert_recovers


def sample_evenly(moments, count, seed):
    """Return one random item from each of `count` equal ranges."""
    edges = [len(moments) * part // count for part in range(count + 1)]
    draw = random.Random(seed).randrange
    return [moments[draw(edges[part], edges[part + 1])] for part in range(count)]


@pytest.mark.parametrize(
    ("model", "count"),
    [("lstm_lm", KILLS), ("word2vec", KILLS), ("ngram_lm", KILLS // 2), ("svd", KILLS // 2)],
)
def test_kill_at_random_moments(
    run_command, get_train_command, get_reference_run, assert_recovers, model, count
):
    moments = get_reference_run(model).moments
    in_checkpoint = len(moments) - 1 - moments[::-1].index("write run/checkpoints/.last.pt.part")
    others = [number for number in range(len(moments)) if number != in_checkpoint]
    for number in [in_checkpoint, *sample_evenly(others, count - 1, model)]:
        print("Killed at", number, moments[number])
        fault = "kill_in_next_write" if moments[number].startswith("write") else "kill"
        killed = run_command(
            *get_train_command(model), directory=str(number), faults={number: fault}
        )
        assert killed.status == -signal.SIGKILL, killed.output
        assert_recovers(model, str(number), moments[: number + 1])


@pytest.mark.parametrize(
    ("moment", "fault"),
    [
        ("write run/.metrics*", "kill"),  # between the config and the first record
        ("write run/*weights*", "kill_in_next_write"),  # of the first model
    ],
)
def test_kill_between_files_that_belong_together(
    run_command, get_train_command, assert_recovers, moment, fault
):
    killed = run_command(*get_train_command("lstm_lm"), faults={moment: fault})
    assert killed.status == -signal.SIGKILL
    assert_recovers("lstm_lm", ".", killed.moments)


def test_temporary_files_of_a_later_export_are_removed(
    run_command, get_train_command, assert_recovers
):
    killed = run_command(
        *get_train_command("lstm_lm"), faults={"write run/model/*weights*": "kill_in_next_write"}
    )
    Path(
        "run/model/.tmpAbC123"
    ).touch()  # as safetensors leaves it when killed in its overrides code
    assert_recovers("lstm_lm", ".", killed.moments)


def test_kill_while_extending_leaves_config_and_metrics_consistent(run_command, get_reference_run):
    shutil.copytree(get_reference_run("lstm_lm").path, "run")
    longer = ["train", "resume=run", "trainer.max_steps=6"]
    assert run_command(*longer, faults={"rename run/.metrics*": "kill"}).status == -signal.SIGKILL
    assert run_command("train", "resume=run").status == 0
    assert f"max_steps: {read_metrics('run')['steps']}\n" in Path("run/config.yaml").read_text()


def test_run_without_its_checkpoint_does_not_overwrite_its_model(run_command, get_train_command):
    run_command(*get_train_command("lstm_lm"), faults={"write run/model/.weights*": "kill"})
    shutil.rmtree("run/checkpoints")
    before = read_files("run")
    outcome = run_command("train", "resume=run")
    assert outcome.status == 1 and "init_from=" in outcome.output
    assert read_files("run") == before


def test_changed_data_is_refused_also_before_the_first_checkpoint(run_command, get_train_command):
    Path("text.txt").write_text(generate_sentences(100))
    run_command(*get_train_command("lstm_lm"), "dataset.train=text.txt", faults={"step": "kill"})
    Path("text.txt").write_text(generate_sentences(100, seed=1))
    outcome = run_command("train", "resume=run")
    assert outcome.status == 1 and "data has changed" in outcome.output


@pytest.mark.parametrize(
    ("model", "moment", "expected_text"),
    [
        ("lstm_lm", "write cache/*train.ids", "NLPEXP_CACHE"),
        ("lstm_lm", "write run/train.log", "config.yaml"),
        ("lstm_lm", "step", "events.out"),
        ("lstm_lm", "write run/checkpoints/*", "last.pt"),
        ("lstm_lm", "write run/model/*weights*", "weights.safetensors"),
        ("lstm_lm", "write run/*vocabulary*", "run/model/vocabulary.json"),
        ("word2vec", "write run/*vectors.bin*", "vectors.bin"),
        ("ngram_lm", "write run/*weights*", "weights.safetensors"),
    ],
)
def test_a_full_disk(run_command, get_train_command, assert_recovers, model, moment, expected_text):
    outcome = run_command(*get_train_command(model), faults={moment: "fill_disk"})
    error = outcome.output.splitlines()[-1]
    assert outcome.status == 1
    assert error.startswith("Error: ") and "File too large" in error and expected_text in error
    assert ("resume=run" in outcome.output) == Path("run/config.yaml").exists()
    reached = next(i for i, each in enumerate(outcome.moments) if fnmatch(each, moment))
    assert_recovers(model, ".", outcome.moments[: reached + 1])


def test_sweep_resumes_after_a_full_disk(run_command, settings, get_reference_run):
    sweep = ["train", "-m", *settings["lstm_lm"], "hydra.sweep.dir=sweep"]
    outcome = run_command(*sweep, faults={"write *last.pt*": "fill_disk"})
    assert outcome.status == 1
    assert re.search(r"run failed: .*File too large", outcome.output)
    assert run_command(*sweep).status == 0
    assert read_files("sweep/run") == read_files(get_reference_run("lstm_lm").path)


def test_run_that_failed_before_any_checkpoint_resumes(
    run_command, get_train_command, assert_recovers
):
    Path("run").mkdir()
    Path("run/checkpoints").touch()  # so that only checkpoints fail, as on a nearly full disk
    assert run_command(*get_train_command("lstm_lm")).status == 1
    assert (read_metrics("run")["status"], read_metrics("run")["steps"]) == ("failed", 1)
    Path("run/checkpoints").unlink()
    assert_recovers("lstm_lm", ".", [])


@pytest.fixture
def no_home():
    """Below a file, not even root can write."""
    Path("file").touch()
    unset = ["NLPEXP_CACHE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "MPLCONFIGDIR", "NUMBA_CACHE_DIR"]
    return dict.fromkeys(unset) | {"HOME": str(Path("file/home").absolute())}


def test_a_read_only_home(run_command, get_train_command, get_reference_run, no_home):
    outcome = run_command(*get_train_command("lstm_lm"), environment=no_home)
    assert outcome.status == 1 and "Set NLPEXP_CACHE" in outcome.output
    assert not Path("run").exists()
    assert (
        run_command(
            *get_train_command("lstm_lm"), environment=no_home | {"NLPEXP_CACHE": "c"}
        ).status
        == 0
    )
    Path("in.txt").write_text("a1\n")
    assert run_command("predict", "run", "in.txt", environment=no_home).status == 0
    assert run_command("compare", "run", "--out", "a.html", environment=no_home).status == 0
    assert "<svg" in Path("a.html").read_text("utf-8")


def test_kernels_compile_without_a_writable_cache(get_reference_run, no_home):
    """As when the package's directory is read-only too."""
    run = get_reference_run("ngram_lm").path
    code = (
        "import sys, nlpexp, nlpexp.kernels.compiling as kernels; kernels.always_compile();"
        "print(nlpexp.load(sys.argv[1]).predict(['a1 a2']))"
    )
    environment = {**os.environ, **no_home, "NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator"}
    environment = {name: value for name, value in environment.items() if value is not None}
    output = subprocess.check_output([sys.executable, "-c", code, run], env=environment, text=True)
    assert output == f"{nlpexp.load(run).predict(['a1 a2'])}\n"


def test_dangling_outputs_symlink_is_an_error(run_command, settings):
    Path("outputs").symlink_to("gone")
    outcome = run_command("train", *settings["ngram_lm"])
    assert outcome.status == 1 and "outputs" in outcome.output


def test_truncated_or_corrupted_checkpoint_is_refused(get_reference_run):
    original = (get_reference_run("word2vec").path / "checkpoints/last.pt").read_bytes()
    weights = load_checkpoint(get_reference_run("word2vec").path / "checkpoints/last.pt")["learner"]
    row = weights["weights"]["inputs.weight"][5].numpy().tobytes()
    truncated = [
        original[:size] for size in (0, 1, 4, *range(100, len(original), 500), len(original) - 1)
    ]
    path = Path("run/checkpoints/last.pt")
    path.parent.mkdir(parents=True)
    for content in [*truncated, original.replace(row, bytes(len(row)))]:
        path.write_bytes(content)
        with pytest.raises(RunError, match=r"damaged .* init_from=run"):
            load_checkpoint(path)


def test_truncated_cache_files_are_rebuilt(run_command, get_train_command, get_reference_run):
    shutil.copytree(get_reference_run("ngram_lm").path.with_name("cache"), "cache")
    original = {path: path.read_bytes() for path in Path("cache").glob("corpora/*/*")}
    assert len(original) >= 5
    for number, (path, content) in enumerate(original.items()):
        path.write_bytes(content[: len(content) // 2])
        assert run_command(*get_train_command("ngram_lm", number)).status == 0
        assert path.read_bytes() == content
        assert_same_run(Path(str(number)), get_reference_run("ngram_lm").path)


def test_two_runs_prepare_one_corpus_once(run_concurrently, get_train_command, get_reference_run):
    first, second = run_concurrently(
        create_request(
            *get_train_command("ngram_lm", "a"), faults={"write cache/*train.ids": "wait_for_other"}
        ),
        create_request(
            *get_train_command("ngram_lm", "b"),
            faults={"start": "wait_until_other_waits", "open cache/*.lock": "release_other"},
        ),
    )
    assert (first.status, second.status) == (0, 0)
    assert not [moment for moment in second.moments if fnmatch(moment, "* cache/*.part*")]
    for run in ("a", "b"):
        assert_same_run(Path(run), get_reference_run("ngram_lm").path)


def test_a_run_that_is_training_cannot_be_resumed(
    run_concurrently, get_train_command, get_reference_run
):
    first, second = run_concurrently(
        create_request(*get_train_command("lstm_lm"), faults={"step": "wait_for_other"}),
        create_request(
            "train",
            "resume=run",
            faults={"start": "wait_until_other_waits", "end": "release_other"},
        ),
    )
    assert second.status == 1 and "Another process is training" in second.output
    assert first.status == 0
    assert_same_run(Path("run"), get_reference_run("lstm_lm").path)


@pytest.mark.parametrize("output", ["closed pipe", "/dev/full"])
def test_training_continues_when_stdout_fails(
    run_command, get_train_command, get_reference_run, output
):
    outcome = run_command(*get_train_command("lstm_lm"), output=output)
    assert (outcome.status, outcome.output) == (0, "")
    assert_same_run(Path("run"), get_reference_run("lstm_lm").path)
    assert "Next:" in Path("run/train.log").read_text()


@pytest.mark.parametrize("lines", [1, 2000])  # within Python's buffer, and beyond it
def test_predict_into_a_closed_pipe_ends_quietly(run_command, get_reference_run, lines):
    Path("in.txt").write_text("a1 a2\n" * lines)
    outcome = run_command(
        "predict", get_reference_run("ngram_lm").path, "in.txt", output="closed pipe"
    )
    assert (outcome.status, outcome.output) == (0, "")
