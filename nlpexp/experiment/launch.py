"""Single runs as Hydra jobs: new, resumed and repeated ones, and Hydra's informational flags."""

import logging
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, configure_log, run_job
from hydra.errors import InstantiationException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from nlpexp.data.sources import Files
from nlpexp.errors import RunError, SettingsError
from nlpexp.experiment import logs, summary
from nlpexp.experiment.composition import (
    Composer,
    check_new_run,
    compose_run,
    escape_interpolations,
    escape_overrides,
    get_setting,
    get_version_base,
    is_hydra_override,
    parse_override,
    parse_override_values,
    resolve_config,
)
from nlpexp.experiment.config_groups import BUILT_IN_CONFIGS
from nlpexp.experiment.input_data import Contents, load_input_data
from nlpexp.experiment.schema import (
    PROVENANCE_KEYS,
    Plan,
    build_provenance,
    check_initial_weights,
    check_saved_config,
    check_source,
    get_git_commits,
    restore_automatic_precision,
)
from nlpexp.runs.directory import (
    OUTPUT_ROOT,
    Run,
    RunDirectory,
    create_run_directory,
    format_override_value,
    get_override_key,
    set_config_values,
)
from nlpexp.tasks.labelled.lexicon import Lexicon
from nlpexp.tasks.saved_model import SavedModel
from nlpexp.training.settings import LIMIT_NAMES

log = logging.getLogger(__name__)

LIMIT_KEYS = [f"trainer.{name}" for name in LIMIT_NAMES]
# These say where a run trains. Any other key but a limit would make it another experiment.
ENVIRONMENT_KEYS = [
    *("trainer.checkpoint_seconds", "trainer.precision", "trainer.cuda_graph"),
    *("device", "threads", "data_dir"),
]
RESUME_KEYS = [*LIMIT_KEYS, "trainer.patience", *ENVIRONMENT_KEYS]
REPEAT_KEYS = ["dataset.train", "dataset.valid", "dataset.test", *ENVIRONMENT_KEYS]


class HydraCallbacks:
    """Calls `hydra.callbacks`. As in Hydra, ends go in reverse order, and errors only warn."""

    def __init__(self, config: DictConfig) -> None:
        self.callbacks = [hydra.utils.instantiate(c) for c in config.hydra.callbacks.values()]

    def notify(self, hook: str, **arguments: Any) -> None:
        """Call the method `hook` of each callback with `arguments`."""
        for callback in self.callbacks[:: -1 if hook.endswith("_end") else 1]:
            try:
                getattr(callback, hook)(**arguments)
            except Exception as error:
                name = f"{type(callback).__name__}.{hook}"
                warnings.warn(f"Callback {name} raised {error!r}", stacklevel=1)

    def on_job_start(self, **arguments: Any) -> None:
        """Forward the call from Hydra's `run_job`."""
        self.notify("on_job_start", **arguments)

    def on_job_end(self, **arguments: Any) -> None:
        """Forward the call from Hydra's `run_job`."""
        self.notify("on_job_end", **arguments)


@contextmanager
def open_hydra_context(composer: Composer, config: DictConfig) -> Iterator[HydraContext]:
    """Yield the context for the jobs of `config`, with the global state that `hydra.main` has."""
    with composer.replace_global_hydra(composer.hydra), logs.restore_logging():
        configure_log(config.hydra.hydra_logging, config.hydra.verbose)
        try:
            yield HydraContext(composer, cast(Any, HydraCallbacks(config)))
        except InstantiationException as error:  # of a callback, launcher or sweeper
            raise SettingsError(f"{error}\n{error.__cause__ or ''}".strip()) from None


def notify_callbacks(context: HydraContext, hook: str, config: DictConfig, **rest: Any) -> None:
    """Call `hook`, one of those around a whole run or multirun, on Hydra's callbacks."""
    name = config.hydra.job.config_name
    cast(HydraCallbacks, context.callbacks).notify(hook, config=config, config_name=name, **rest)


def get_objective(run: Run) -> float | None:
    """Return the monitored validation metric: the job's result for sweepers and callbacks."""
    return run.metrics["valid"].get(run.metrics["goal"]["metric"])


def run_hydra_job(
    context: HydraContext, config: DictConfig, train: Callable[[], Run | None]
) -> tuple[JobReturn, Callable[[], Run | None]]:
    """Call `train` as Hydra's job. Return Hydra's result, and a getter of the run or its error."""
    outcomes: list[Run | Exception | None] = []

    def run_task(_: DictConfig) -> float | None:
        try:
            outcomes.append(run := train())
        except Exception as error:
            outcomes.append(error)
            raise
        return get_objective(run) if run and run.metrics["status"] == "finished" else None

    def get_run() -> Run | None:  # JobReturn.return_value would print a second error message
        if isinstance(outcome := outcomes[0], Exception):
            raise outcome
        return outcome

    keys = ("hydra.sweep.dir", "hydra.sweep.subdir")
    directory_key, subdir_key = keys if is_multirun_config(config) else ("hydra.run.dir", None)
    return run_job(run_task, config, directory_key, subdir_key, context), get_run


def is_multirun_config(config: DictConfig) -> bool:
    """Return whether `config` has `hydra.mode=MULTIRUN`."""
    return bool(config.hydra.mode == RunMode.MULTIRUN)


def requests_multirun(composer: Composer, overrides: Sequence[str]) -> bool:
    """Return whether an override or a YAML file sets `hydra.mode=MULTIRUN`, which stands for -m."""
    with suppress(SettingsError):
        if any(parse_override(each, is_sweep=True).is_sweep_override() for each in overrides):
            keys = ("hydra.mode", "experiment")  # the others may apply to some jobs only
            overrides = [o for o in overrides if get_override_key(o) in keys and "," not in o]
        return is_multirun_config(compose_run(composer, overrides))
    return False


def import_run_experiment() -> Callable[..., Run]:
    """Return `run_experiment`. It imports torch, which no check of settings should wait for."""
    from nlpexp.experiment.run import run_experiment

    return run_experiment


def run_single(
    composer: Composer, overrides: Sequence[str], contents: Contents | None = None
) -> Run:
    """Train the new run that `overrides` describe, or resume the one that `resume=` names.

    `contents` has the splits that were passed in Python.
    """
    if parse_override_values(overrides).get("resume") is not None:
        return _resume_run(composer, overrides)
    config = compose_run(composer, overrides)
    if is_multirun_config(config) or config.hydra.sweeper.get("params"):
        raise SettingsError("This config is a sweep. Run it from the command line with -m.")
    if {"hydra.sweep.dir", "hydra/launcher"}.intersection(map(get_override_key, overrides)):
        raise SettingsError("hydra.sweep.dir and hydra/launcher apply to sweeps. Add -m.")
    return _start_run(composer, config, overrides, contents)


def _start_run(
    composer: Composer,
    config: DictConfig,
    overrides: Sequence[str],
    contents: Contents | None = None,
) -> Run:
    working_directory = Path.cwd()

    def train(path: Path) -> Run:
        with chdir(working_directory):  # relative paths ignore hydra.job.chdir
            plan = check_new_run(config, overrides)
            commits = get_git_commits(composer.config_dir)
            provenance = build_provenance(plan, overrides, composer.flags, commits)
        if contents and isinstance(plan.dataset, Files):
            plan = replace(plan, dataset=plan.dataset.with_contents(contents))
        return import_run_experiment()(plan, path, provenance, composer.flags)

    return _launch(composer, config, config.hydra.runtime.choices, train)


def repeat_run(composer: Composer, location: str, overrides: Sequence[str]) -> Run:
    """Train a new run with the settings, data and timing decisions of the one in `location`."""
    original = RunDirectory(Path(location).expanduser())
    saved_config, metrics = original.read()
    if metrics.get("status") != "finished":
        raise RunError(f"{original.path} has not finished. Resume it: resume={original.path}")
    config, values = _split_overrides(composer, overrides)
    if fixed := [key for key in values if key not in REPEAT_KEYS]:
        raise SettingsError(f"{fixed[0]} cannot change in a repeat; {', '.join(REPEAT_KEYS)} can.")
    recorded = {"threads": metrics["threads"]}
    if "precision" in saved_config["trainer"]:
        recorded["trainer.precision"] = metrics["precision"]
    if (saved_config.get("embeddings") or {}).get("transformer") and not saved_config["init_from"]:
        encoder = Lexicon.load(SavedModel.find(original.path)).encoder
        if encoder and encoder.commit:  # a branch on the hub may have moved since
            recorded["embeddings.revision"] = encoder.commit
    saved_config = set_config_values(saved_config, recorded | values)
    plan = check_saved_config(saved_config, composer.config_dir)
    plan = replace(plan, dataset=load_input_data(plan.dataset, original.path))
    check_initial_weights(plan, metrics)
    check_source(plan, metrics, original.path)
    provenance = {key: metrics[key] for key in PROVENANCE_KEYS if key in metrics}
    provenance |= {"repeats": str(original.path), "git": get_git_commits(composer.config_dir)}
    train = partial(_train, plan, provenance, composer.flags, repeats=metrics)
    run = _launch(composer, config, plan.top.choices, train)
    summary.log_repeat_results(run, Run(original.path, metrics))
    return run


def _resume_run(composer: Composer, overrides: Sequence[str]) -> Run:
    config, values = _split_overrides(composer, overrides)
    directory = RunDirectory(Path(values.pop("resume")).expanduser())
    saved_config, metrics = directory.read()
    fixed = [key for key in values if key not in RESUME_KEYS]
    if fixed := fixed + [key for key in map(get_override_key, overrides) if key == "hydra.run.dir"]:
        raise SettingsError(
            f"{fixed[0]} cannot change when resuming; only {', '.join(RESUME_KEYS)} can. "
            f"For a new run from these weights, use init_from={directory.path}"
        )
    has_new_limit = any(key in values for key in LIMIT_KEYS)
    changes = (dict.fromkeys(LIMIT_KEYS) if has_new_limit else {}) | values
    restore_automatic_precision(saved_config)
    plan = check_saved_config(set_config_values(saved_config, changes), composer.config_dir)
    if metrics.get("status") == "finished" and not (has_new_limit or "trainer.patience" in values):
        limit = "patience" if metrics.get("stopped_early") else "max_epochs"
        hint = f" To lengthen it, add a higher trainer.{limit}=" if plan.schedule else ""
        log.info("This run has finished.%s", hint)
        return Run(directory.path, metrics)
    check_source(plan, metrics, directory.path)
    provenance = {key: metrics[key] for key in PROVENANCE_KEYS if key in metrics}
    command = [f"resume={directory.path}"]
    if not directory.checkpoint.exists():  # it restarts, which must not replace a trained model
        if metrics.get("has_checkpoint"):
            raise RunError(
                f"There is no {directory.checkpoint} to resume from. "
                f"For a new run from the saved model, use init_from={directory.path}"
            )
        if not provenance:  # it was stopped before it wrote metrics.json
            commits = get_git_commits(composer.config_dir)
            provenance = build_provenance(plan, command, composer.flags, commits)
        check_initial_weights(plan, provenance)
    if values and provenance:
        command += [f"{key}={format_override_value(value)}" for key, value in values.items()]
        provenance["command"] += " && " + shlex.join(["nlpexp", "train", *composer.flags, *command])
    train = partial(_train, plan, provenance, composer.flags, resumes=metrics)
    return _launch(composer, config, plan.top.choices, train, directory.path)


def _train(
    plan: Plan, provenance: dict[str, Any], flags: list[str], path: Path, **rest: Any
) -> Run:
    return import_run_experiment()(plan, path, provenance, flags, **rest)


def _split_overrides(
    composer: Composer, overrides: Sequence[str]
) -> tuple[DictConfig, dict[str, Any]]:
    """Return the config of Hydra's own overrides, and the values of the others."""
    config = composer.compose(escape_overrides(list(filter(is_hydra_override, overrides))))
    return config, parse_override_values([o for o in overrides if not is_hydra_override(o)])


def _launch(
    composer: Composer,
    config: DictConfig,
    choices: dict[str, str],
    train: Callable[[Path], Run],
    resumed_path: Path | None = None,
) -> Run:
    """Run `train` as Hydra's job in a run directory. An error removes what is still empty."""
    location = resumed_path or get_setting(config, "hydra.run.dir")
    path = Path(location or OUTPUT_ROOT).expanduser().absolute()
    created = [each for each in (path, *path.parents) if not each.exists()]
    if location and not resumed_path:
        RunDirectory(path).check_is_unused()  # before Hydra writes hydra.output_subdir there
    if "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0":
        path, created = path if location else Path.cwd(), []  # rank 0 broadcasts the directory
        config.hydra.callbacks, config.hydra.output_subdir = {}, None
    elif not location:
        path = create_run_directory(f"{choices.get('model')}_{choices.get('dataset')}").absolute()
        created.insert(0, path)
    config.hydra.mode, config.hydra.run.dir = RunMode.RUN, escape_interpolations(str(path))

    def run_task() -> Run:
        with logs.follow_hydra_logging(config.hydra):
            return train(path)

    try:
        with open_hydra_context(composer, config) as context:
            notify_callbacks(context, "on_run_start", config)
            result, get_run = run_hydra_job(context, config, run_task)
            notify_callbacks(context, "on_run_end", config, job_return=result)
        return cast(Run, get_run())
    except BaseException:
        with suppress(OSError):
            if created and os.listdir(path) == [".lock"]:
                with RunDirectory(path).lock():
                    (path / ".lock").unlink()
            for each in created:
                each.rmdir()
        raise


def print_job_config(composer: Composer, overrides: Sequence[str], package: str | None) -> None:
    """Print the resolved settings, or only those in `package`, for `--cfg job`."""
    values: Any = resolve_config(compose_run(composer, overrides))
    if values.get("resume"):
        raise SettingsError(f"A resumed run's settings are in {values['resume']}/config.yaml.")
    if package not in (None, "_global_"):
        for name in str(package).split("."):
            if not (isinstance(values, dict) and name in values):
                raise SettingsError(f"--package {package} is not in the config.")
            values = values[name]
        print(f"# @package {package}\n" * isinstance(values, dict), end="")
    print(yaml.safe_dump(values, sort_keys=False, allow_unicode=True).removesuffix("...\n"), end="")


def run_hydra_main(composer: Composer, arguments: Sequence[str]) -> None:
    """Let `hydra.main` handle `arguments`, which have a flag that prints, or that reruns a job."""

    def rerun(task_config: DictConfig) -> None:
        config = OmegaConf.create({"hydra": HydraConfig.get()})
        with read_write(config.hydra), open_dict(config):
            config.merge_with(task_config)
        OmegaConf.set_readonly(config.hydra, False)
        config.hydra.run.dir = ""  # the original is never overwritten
        _start_run(composer, config, list(config.hydra.overrides.task))

    previous, sys.argv = sys.argv, [sys.argv[0], *arguments]
    try:
        with composer.replace_global_hydra(None), logs.restore_logging():
            hydra.main(str(BUILT_IN_CONFIGS), composer.config_name, get_version_base())(rerun)()
    finally:
        sys.argv = previous
