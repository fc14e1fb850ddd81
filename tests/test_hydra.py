"""Hydra's own flags, settings, callbacks and plugins work as its manual says."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import yaml
from conftest import assert_identical, load_saved_weights
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import OmegaConf

import nlpexp
from nlpexp.experiment.composition import Composer

PROBE = """
import logging
import os
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback

from nlpexp.models.window_lm import WindowLM


def record(*values):
    with Path(__file__).with_name("events").open("a") as file:
        print(*values, file=file)


class Recorder(Callback):
    def on_run_start(self, config, **_):
        record("run_start", Path(config.hydra.run.dir).name)

    def on_run_end(self, config, **_):
        record("run_end")

    def on_multirun_start(self, config, **_):
        record("multirun_start")

    def on_multirun_end(self, config, **_):
        record("multirun_end")

    def on_job_start(self, config, **_):
        record("job_start", config.seed, Path(config.hydra.runtime.output_dir).name)

    def on_job_end(self, config, job_return, **_):
        is_completed = job_return.status.name == "COMPLETED"
        record("job_end", job_return.status.name, is_completed and job_return.return_value > 1)


class Model(WindowLM):
    def to(self, device):
        logging.getLogger(__name__).debug("probe detail")
        record(HydraConfig.get().job.name, Path.cwd().name, os.environ.get("PROBE"))
        return super().to(device)
"""
PLUGINS = """
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.utils import run_job
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper


class ReverseLauncher(Launcher):
    def setup(self, *, hydra_context, task_function, config):
        self.context, self.task_function, self.config = hydra_context, task_function, config

    def launch(self, job_overrides, initial_job_idx):
        results = []
        for index, overrides in reversed(list(enumerate(job_overrides, initial_job_idx))):
            config = self.context.config_loader.load_sweep_config(self.config, list(overrides))
            config.hydra.job.num = index
            keys = "hydra.sweep.dir", "hydra.sweep.subdir"
            results.insert(0, run_job(self.task_function, config, *keys, self.context))
        return results


class ListSweeper(Sweeper):
    def __init__(self, rates):
        self.rates = rates

    def setup(self, *, hydra_context, task_function, config):
        self.hydra_context, self.config = hydra_context, config
        plugins = Plugins.instance()
        self.launcher = plugins.instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments):
        jobs = [[*arguments, f"optimizer.lr={rate}"] for rate in self.rates]
        self.validate_batch_is_legal(jobs)
        values = [result.return_value for result in self.launcher.launch(jobs, 0)]
        Path("values.json").write_text(str(values))


store = ConfigStore.instance().store
store("reverse", {"_target_": f"{__name__}.ReverseLauncher"}, "hydra/launcher")
store("list", {"_target_": f"{__name__}.ListSweeper", "rates": [0.01, 0.02]}, "hydra/sweeper")
"""
FILES = {
    "probe.py": PROBE,
    "hydra_plugins/example.py": PLUGINS,
    "experiment/paper/tiny.yaml": "# @package _global_\n# a tiny recipe\nseed: 7\n",
    "experiment/grid.yaml": "# @package _global_\nhydra: {mode: MULTIRUN}\n",
    "other.yaml": "defaults: [train, _self_]\nseed: 9\n",
}
RECORDER = ["--config-dir=mine", "+hydra.callbacks.recorder._target_=probe.Recorder"]
PROBE_MODEL = ["--config-dir=mine", "model=window_lm", "model._target_=probe.Model"]


@pytest.fixture(autouse=True)
def config_directory(tmp_path, monkeypatch):
    for name, content in FILES.items():
        (path := tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("probe", None)


@pytest.fixture
def train_cli(cli, small_overrides):
    def train_cli(*arguments, status=0):
        result = cli("train", *small_overrides, "trainer.max_steps=1", *arguments)
        assert result.status == status, result
        return result

    return train_cli


def read_events():
    return Path("mine/events").read_text().splitlines()


def read_config(path):
    return yaml.safe_load(Path(path, "config.yaml").read_text())


def list_runs(path="s"):
    return sorted(p.parent.relative_to(path).as_posix() for p in Path(path).rglob("metrics.json"))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--cfg job", "lr: 0.008"),
        ("--cfg job --resolve --package optimizer", "# @package optimizer\n_target_"),
        ("-c job -p optimizer.lr optimizer.lr=0.5", "0.5\n"),
        ("--cfg all", "lr: ${oc.select:"),
        ("--cfg all --resolve -p optimizer", "lr: 0.008"),
        ("--cfg hydra -p hydra.job seed=3 model=svd", "override_dirname: model=svd,seed=3"),
        ("--info defaults-tree model=glove", "model: glove"),
        ("--config-dir mine --info searchpath", "mine"),
        ("-sc install=bash", "hydra_bash_completion"),
        ("--config-dir mine experiment=paper/tiny --cfg job", "seed: 7"),
        ("--config-dir mine --help", "paper/tiny            a tiny recipe"),
        ("--config-dir mine --config-name other --cfg job", "seed: 9"),
        ("--config-path mine --config-name other --cfg all", "seed: 9"),
        ("hydra.searchpath=[file://mine] experiment=paper/tiny --cfg job", "seed: 7"),
    ],
)
def test_flags_that_print(cli, arguments, expected):
    result = cli("train", *arguments.split())
    assert result.status == 0 and expected in result.out
    assert not Path("outputs").exists()


def test_hydra_help(cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("train", "--hydra-help")
    assert "hydra/launcher: basic, joblib" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python train.py model=lstm_t", "model=lstm_tagger"),
        ("nlpexp train model=svd model.wei", "model.weighting="),
        ("python train.py --config-dir mine experiment=gr", "experiment=grid"),
    ],
)
def test_tab_completion(cli, monkeypatch, line, expected):
    monkeypatch.setenv("COMP_LINE", line)
    assert cli("train", "-sc", "query=bash").out.split() == [expected]


@pytest.mark.parametrize(
    "overrides",
    [
        ["seed=3", "model=window_ner", "trainer={max_steps:4}", "hydra.job.name=x"],
        ["seed=1", "++seed=2", "+a.b=[1]", "a.b=[2]", "~task", "optimizer=sgd", "device=cpu"],
        ["seed=1", "hydra.job.env_copy=[PATH]", "hydra.job.config.override_dirname.kv_sep=_"],
    ],
)
def test_cached_composition_equals_hydra(overrides):
    composer = Composer()
    expected = composer.loader.load_configuration("train", overrides, RunMode.RUN)
    assert OmegaConf.to_container(composer.compose(overrides)) == OmegaConf.to_container(expected)


def test_callbacks_see_new_resumed_repeated_and_failed_runs(train_cli, cli):
    train_cli(*RECORDER, "seed=4", "hydra.run.dir=a")
    assert read_events() == ["run_start a", "job_start 4 a", "job_end COMPLETED True", "run_end"]
    cli("train", *RECORDER, "resume=a", "trainer.max_steps=2")
    cli("repeat", "a", *RECORDER, "hydra.run.dir=b")
    train_cli(*RECORDER, "dataset.train=missing", "hydra.run.dir=c/d", status=1)
    assert read_events()[4::4] == ["run_start a", "run_start b", "run_start d"]
    assert read_events()[-2] == "job_end FAILED False" and not Path("c").exists()


def test_callbacks_see_sweeps_and_searches(train_cli, cli, small_overrides):
    train_cli("-m", *RECORDER, "seed=1,2")
    jobs = [[f"job_start {seed} seed={seed}", "job_end COMPLETED True"] for seed in (1, 2)]
    assert read_events() == ["multirun_start", *jobs[0], *jobs[1], "multirun_end"]
    cli("search", "--trials=1", *RECORDER, *small_overrides, "trainer.max_steps=1,2")
    assert [event.split()[0] for event in read_events()[6:]] == [
        *("multirun_start", "job_start", "job_end", "multirun_end")
    ]


@pytest.mark.parametrize("location", ["hydra.run.dir=s/run", "-m hydra.sweep.dir=s"])
def test_job_settings(train_cli, small_overrides, location):
    Path("relative.txt").write_text("a b c\n" * 50)
    job = ["hydra.job.name=mine", "hydra.job.chdir=true", "+hydra.job.env_set.PROBE=set"]
    job += ["dataset.train=relative.txt", "data_dir=${hydra:runtime.output_dir}"]
    train_cli(*PROBE_MODEL, *job, "hydra.output_subdir=.hydra", *location.split())
    assert read_events()[0] == "mine run set" and "PROBE" not in os.environ
    assert read_config("s/run")["data_dir"] == str(Path("s/run").absolute())
    assert "model=window_lm" in Path("s/run/.hydra/overrides.yaml").read_text()


def test_override_dirname_has_value_overrides():
    Path("t").write_text("a b c\n" * 50)
    overrides = ["model=ngram_lm", "dataset=files", "dataset.train=t"]
    overrides += ["hydra.job.config.override_dirname.exclude_keys=[model,dataset]"]
    run = nlpexp.train(*overrides, "model.order=2", "hydra.run.dir=${hydra.job.override_dirname}")
    assert run.path.name == "dataset.train=t,model.order=2"
    overrides += ["hydra.sweep.dir=s", "hydra.sweep.subdir=${seed}/${hydra.job.override_dirname}"]
    for _ in range(2):
        nlpexp.sweep(*overrides, "model.order=2,3")
        assert list_runs() == [f"0/dataset.train=t,model.order={order}" for order in (2, 3)]


def test_jobs_cannot_share_a_subdirectory(train_cli):
    result = train_cli("-m", "seed=1,2", "hydra.sweep.subdir=same", status=1)
    assert "already holds a run with other settings" in result.err
    assert not Path("outputs").exists()


def test_verbose_applies_to_one_run(train_cli):
    state = logging.root.level, list(logging.root.handlers)
    assert "[probe][DEBUG] probe detail" in train_cli(*PROBE_MODEL, "hydra.verbose=probe").out
    assert "[nlpexp.experiment.summary][INFO] Run:" in train_cli("hydra.verbose=true").out
    assert "probe detail" not in train_cli(*PROBE_MODEL).out
    assert (logging.root.level, logging.root.handlers) == state


def test_job_logging_replaces_the_format(train_cli):
    assert not train_cli("hydra/job_logging=disabled").out
    output = train_cli("hydra/job_logging=default", "hydra.run.dir=a").out
    for text in (output, Path("a/train.log").read_text()):
        assert text.count("Run: a") == text.count("[INFO] - Run: a") == 1


def test_glob_and_multirun_mode(train_cli):
    overrides = ["--config-dir=mine", "experiment=grid", "hydra.sweep.dir=s"]
    train_cli(*overrides, "model=glob(*_lm,exclude=[*r*])", "hydra.sweeper.max_batch_size=1")
    assert list_runs() == ["model=lstm_lm", "model=window_lm"]
    assert Path("s/multirun.yaml").exists()


@pytest.mark.filterwarnings("ignore:Experimental rerun")
def test_experimental_rerun_starts_a_new_run(train_cli, cli):
    callback = "hydra.experimental.callbacks.PickleJobInfoCallback"
    overrides = [f"+hydra.callbacks.pickle._target_={callback}", "hydra.output_subdir=.hydra"]
    train_cli(*overrides, "seed=5", "hydra.run.dir=a")
    assert cli("train", "--experimental-rerun", "a/.hydra/config.pickle").status == 0
    (rerun,) = Path("outputs").iterdir()
    assert_identical(load_saved_weights(rerun), load_saved_weights("a"))


def test_training_inside_a_hydra_application(train):
    with hydra.initialize_config_dir(str(Path("mine").absolute()), "host", version_base="1.3"):
        host = GlobalHydra.instance().hydra
        train("trainer.max_steps=1")
        assert GlobalHydra.instance().hydra is host
        assert hydra.compose("experiment/paper/tiny").seed == 7


def test_launcher_and_sweeper_plugins(small_overrides):
    common = [*small_overrides, "trainer.max_steps=1", "hydra/launcher=reverse", "-m"]
    program = f"""
from nlpexp.cli.main import main
assert main(["train", *{common}, "seed=1,2", "hydra.sweep.dir=grid"]) == 0
for seed, status in [(0, 0), (0, 0), (1, 1)]:  # run, resume, and refuse to overwrite
    overrides = ["hydra/sweeper=list", "hydra.sweep.dir=s", f"seed={{seed}}"]
    assert main(["train", *{common}, *overrides]) == status
"""
    paths = os.pathsep.join(["mine", *sys.path])
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.index("Job 2 of 2") < result.stdout.index("Job 1 of 2")
    assert result.stdout.count("Finished at step") == 4 and "other settings" in result.stderr
    assert list_runs("grid") == ["seed=1", "seed=2"] and list_runs() == ["0", "1"]
    metrics = [json.loads(Path("s", name, "metrics.json").read_text()) for name in "01"]
    values = json.loads(Path("values.json").read_text())
    assert values == [each["valid"]["perplexity"] for each in metrics]
    assert read_config("s/1")["optimizer"]["lr"] == 0.02
