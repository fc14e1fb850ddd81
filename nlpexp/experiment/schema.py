"""`Plan`, a checked config, and the provenance that identifies its run: command and hashes."""

import hashlib
import json
import os
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from nlpexp.data.formats.text import find_files
from nlpexp.data.sources import Content, Dataset
from nlpexp.errors import DataError, RunError, SettingsError
from nlpexp.experiment.distillation.settings import Distill
from nlpexp.models import BUILT_IN
from nlpexp.nn.init import Init
from nlpexp.runs.directory import flatten_config, set_config_values
from nlpexp.runs.migration import hash_source
from nlpexp.settings import (
    Count,
    InapplicableError,
    Location,
    Seed,
    Settings,
    check_arguments,
    check_settings,
    locate,
)
from nlpexp.tasks import TASKS, get_example_kind, get_task_class
from nlpexp.tasks.context import (
    BUILT_IN_EMBEDDER_SETTINGS,
    ENCODER_SOURCE_SETTINGS,
    FINE_TUNING_SETTINGS,
    OPTIONAL_SETTINGS,
    TRANSFORMER_SETTINGS,
    Embeddings,
    Evaluation,
)
from nlpexp.tasks.saved_model import CODE, WEIGHTS
from nlpexp.tasks.user_code import read_sources
from nlpexp.training.optimizers import Optimizer, check_optimizer
from nlpexp.training.schedules import Schedule, check_schedule
from nlpexp.training.settings import (
    Component,
    TrainerSettings,
    check_callbacks,
    find_untrusted_target,
)
from nlpexp.utils.files import hash_file

Config = dict[str, Any]
# Never a `_target_`, which would name code.
DeviceSetting = Annotated[
    str, Field(pattern=r"^(model|optimizer|schedule|init|trainer)\.[a-z]\w*$")
]


class TopLevel(Settings):
    """The schema of the settings outside any section."""

    choices: dict[str, str]
    task: str  # a key of `TASKS`, or the path of a user's class
    seed: Seed
    device: Literal["auto", "cpu", "cuda", "mps"]
    threads: Count | None
    data_dir: Location | None
    resume: Location | None
    init_from: Location | None
    cuda_defaults: dict[DeviceSetting, Any] | None = None
    device_choices: list[str] | None = None  # the settings of a run that were `auto`


@dataclass(frozen=True)
class Plan:
    """A checked config."""

    top: TopLevel
    dataset: Dataset
    optimizer: Optimizer | None
    schedule: Schedule | None
    init: Init | None
    trainer: TrainerSettings
    embeddings: Embeddings | None
    evaluation: Evaluation | None
    distill: Distill | None  # None without a teacher
    callbacks: dict[str, Component]
    model_class: type[Any]
    arguments: Config
    source_hashes: dict[str, str]  # of the user's modules that it runs, by name

    @property
    def data_dir(self) -> Path | None:
        """The directory of named data sets, if there is one."""
        return get_data_directory(self.top.data_dir)

    def config(self) -> Config:
        """Return the settings as plain values, with absolute paths."""
        config = self.top.model_dump(exclude_unset=True)
        config["model"] = {"_target_": get_target_path(self.model_class), **self.arguments}
        if self.callbacks:
            config["callbacks"] = {name: each.get_config() for name, each in self.callbacks.items()}
        for name in (*_TARGET_SECTIONS, *_FIXED_SECTIONS):
            if (part := getattr(self, name)) and name in _SECTION_CHECKERS:
                config[name] = part.get_config()
            elif part:
                target = (
                    {"_target_": get_target_path(type(part))} if name in _TARGET_SECTIONS else {}
                )
                config[name] = target | part.model_dump(exclude_unset=True)
        return config

    def select_defaults(self, for_cuda: bool) -> "Plan":
        """Return the plan with one device's defaults as its values, and no `cuda_defaults`."""
        if not self.top.cuda_defaults:
            return self
        if for_cuda:
            return self._cuda_plan
        values = self.top.model_dump(exclude_unset=True, exclude={"cuda_defaults"})
        return replace(self, top=TopLevel.model_construct(**values))

    @cached_property
    def _cuda_plan(self) -> "Plan":
        config = self.config()
        return check_config(set_config_values(config, config.pop("cuda_defaults")))


# Sections whose `_target_` names their schema, and those that have only one.
_TARGET_SECTIONS = {"dataset": Dataset, "optimizer": Optimizer, "schedule": Schedule, "init": Init}
_FIXED_SECTIONS: dict[str, type[Settings]] = {
    "trainer": TrainerSettings,
    "embeddings": Embeddings,
    "evaluation": Evaluation,
    "distill": Distill,
}
_SECTIONS = (*_TARGET_SECTIONS, *_FIXED_SECTIONS, "model")
_SECTION_CHECKERS: dict[str, Any] = {"optimizer": check_optimizer, "schedule": check_schedule}
_BUILT_IN_PACKAGES = "nlpexp.data.", "nlpexp.nn."


def check_data(config: Config) -> tuple[TopLevel, Dataset]:
    """Check and return the parts of `config` that reading the data needs, without torch."""
    for name in _SECTIONS:
        if not isinstance(config.get(name, {} if name in OPTIONAL_SETTINGS else None), dict):
            raise SettingsError(f"{name} is a group of settings. Set each as {name}.NAME=...")
    top = check_settings(
        TopLevel,
        {key: value for key, value in config.items() if key not in (*_SECTIONS, "callbacks")},
    )
    dataset = _check_section(config, "dataset", Dataset)
    content: Content = kind.content if (kind := get_example_kind(top.task)) else "running text"
    if top.task in TASKS and not dataset.supports_content(content):
        raise SettingsError(
            f"dataset={top.choices.get('dataset')} holds {dataset.holds}, and "
            f"model={top.choices.get('model')} learns from {content}. See the choices in --help."
        )
    return top, dataset


def check_config(config: Config, overridden_keys: Sequence[str] = ()) -> Plan:
    """Return `config` as a `Plan`. Each of `overridden_keys` must have an effect."""
    top, dataset = check_data(config)
    parts: Config = dict.fromkeys([*_TARGET_SECTIONS, *_FIXED_SECTIONS])
    parts["dataset"] = dataset
    for name in [name for name in config if parts.get(name, True) is None]:
        parts[name] = (
            check_settings(_FIXED_SECTIONS[name], config[name], name)
            if name in _FIXED_SECTIONS
            else _check_section(config, name, _TARGET_SECTIONS[name])
        )
    if (distill := parts["distill"]) and not distill.check_applies(top.task):
        parts["distill"] = None  # so that it is not part of the run's config or identity
    model_class, values = _split_target(config, "model")  # last, because it imports torch
    arguments = check_arguments(model_class, values, "model")
    embedder = arguments.pop("embedder", None)  # a run without one has no such key
    parts["callbacks"] = check_callbacks(config.get("callbacks"))
    classes = [model_class, *(type(parts[name]) for name in ("dataset", "init") if parts[name])]
    if embedder is not None:
        arguments["embedder"] = embedder
        classes.append(_split_target({"model.embedder": embedder}, "model.embedder")[0])
    classes.append(get_task_class(top.task))
    for part in filter(None, [*map(parts.get, _SECTION_CHECKERS), *parts["callbacks"].values()]):
        classes += part.get_targets()
    hashes = _hash_sources(classes)
    plan = Plan(
        top=top, model_class=model_class, arguments=arguments, source_hashes=hashes, **parts
    )
    if reasons := _find_inapplicable(plan, config, overridden_keys):
        raise InapplicableError(reasons)
    _check_combinations(plan)
    return plan


def _hash_sources(classes: list[type]) -> dict[str, str]:
    own_classes = [
        each for each in classes if not each.__module__.startswith(("nlpexp.", "torch."))
    ]
    sources = {name: text for each in own_classes for name, text in read_sources(each).items()}
    return {name: hash_source(sources[name]) for name in sorted(sources)}


def check_saved_config(config: Config, config_dir: Path | None) -> Plan:
    """Check a run's saved, untrusted `config`, which may name other code only with `config_dir`."""
    for section in (*_TARGET_SECTIONS, "model", "callbacks", "task") if config_dir is None else ():
        if target := _find_untrusted_target(section, config.get(section)):
            raise SettingsError(
                f"This run's {section} is {target:.100}, which is not part of nlpexp. If you trust "
                "that code, give its directory as --config-dir."
            )
    if config_dir is None and (server := _find_logging_server(config.get("callbacks"))):
        raise SettingsError(
            f"This run's callbacks send its settings, and your credentials, to {server:.100}. "
            "If you trust that, add --config-dir with any directory."
        )
    if config_dir is None and flatten_config(config).get("distill.trust_code"):
        raise SettingsError(
            "This run's distill.trust_code runs the code saved with its teacher. "
            "If you trust that, add --config-dir with any directory."
        )
    check_saved_dataset(config.get("dataset"))
    return check_config(config)


def _find_logging_server(callbacks: Any) -> str | None:
    """Return a remote address that a logger in `callbacks` has in place of the user's own."""
    for values in callbacks.values() if isinstance(callbacks, dict) else ():
        for key in ("tracking_uri", "settings") if isinstance(values, dict) else ():
            if values.get(key) and not str(values[key]).startswith(("sqlite:", "file:")):
                return str(values[key])
    return None


def _find_untrusted_target(section: str, values: Any) -> str | None:
    if section in (*_SECTION_CHECKERS, "callbacks"):
        return find_untrusted_target(values)
    if section == "task":
        return None if str(values) in TASKS else str(values)
    if not isinstance(values, dict):
        return None
    if values.get("embedder") is not None:
        return f"built on the embedder {values['embedder']}"
    target = str(values.get("_target_"))
    if section == "model":
        return None if target in BUILT_IN.values() else target
    return None if target.startswith(_BUILT_IN_PACKAGES) else target


def restore_automatic_precision(config: Config) -> None:
    """Reset `trainer.precision` in `config` if it was `auto`: a resume may be on another device."""
    if "precision" in (config.get("device_choices") or ()):
        config["trainer"]["precision"] = "auto"


def check_saved_dataset(values: Any) -> None:
    """Refuse a saved `dataset.id=pandas`, for which `datasets` would unpickle local files."""
    if isinstance(values, dict) and values.get("id") == "pandas":
        raise SettingsError("This run's dataset.id is pandas, which reads pickles. It is refused.")


def _find_inapplicable(
    plan: Plan, config: Config, overridden_keys: Sequence[str]
) -> dict[str, str]:
    """Return why each setting that would have no effect does not apply, by key."""
    config = config | {"dataset": plan.dataset.model_dump(exclude_unset=True)}
    values = config | flatten_config(config)
    reasons = {
        key: f"{key} does not apply to model={plan.top.choices.get('model')}. Leave it out."
        for key in sorted(
            OPTIONAL_SETTINGS
            - get_task_class(plan.top.task).get_applicable_settings(plan.model_class)
        )
        if values.get(key) is not None
    }
    # These have a value in the model's YAML file, so only an override is an error.
    for other, value, names in getattr(plan.model_class, "unused_with", ()):
        for key in (f"model.{name}" for name in names if plan.arguments.get(other) == value):
            if key in overridden_keys:
                reasons[key] = f"{key} does not apply with model.{other}={value}."
    embeddings = plan.embeddings or Embeddings()
    reasons = _find_inapplicable_to_embedder(plan, overridden_keys) | reasons
    if embeddings.corpus and not embeddings.model:
        reason = "embeddings.corpus is the text for embeddings.model. Add that too."
        reasons["embeddings.corpus"] = reason
    if plan.dataset.fold_count:
        reason = "does not apply with dataset.fold_count: it would tune on the scored fold."
        if plan.trainer.patience:
            reasons["trainer.patience"] = f"trainer.patience {reason} Set trainer.max_epochs."
        if plan.schedule and plan.schedule.needs_validation:
            reasons["schedule"] = f"schedule={plan.top.choices.get('schedule')} {reason}"
    return reasons


def _find_inapplicable_to_embedder(plan: Plan, overridden_keys: Sequence[str]) -> dict[str, str]:
    embeddings, reasons = plan.embeddings or Embeddings(), dict[str, str]()
    given = {f"embeddings.{name}" for name, value in embeddings if value}

    def reject(keys: Iterable[str], reason: str) -> None:
        reasons.update({key: f"{key} {reason}" for key in sorted(keys)})

    overridden = BUILT_IN_EMBEDDER_SETTINGS.intersection(overridden_keys)
    if "embedder" in plan.arguments:
        keys = overridden | (given & {"embeddings.freeze", "embeddings.transformer"})
        reject(keys, "does not apply with model.embedder, which has its own settings.")
    elif embeddings.transformer:
        reject(
            overridden, "does not apply with embeddings.transformer, which replaces word vectors."
        )
    elif embeddings.freeze and not (embeddings.source or embeddings.model or plan.top.init_from):
        reject(["embeddings.freeze"], "needs vectors to freeze. Add embeddings.source=...")
    if plan.top.init_from:  # a recipe names an encoder, so only an override is an error
        keys = given & ENCODER_SOURCE_SETTINGS.intersection(overridden_keys)
        reject(keys, "does not apply with init_from, which brings its own.")
    elif not embeddings.transformer:
        reject(given & TRANSFORMER_SETTINGS, "needs an encoder. Add embeddings.transformer=...")
    if embeddings.freeze:
        keys = FINE_TUNING_SETTINGS.intersection(overridden_keys)
        reject(keys, "does not apply with embeddings.freeze=true.")
    return reasons


def _check_combinations(plan: Plan) -> None:
    task, model = get_task_class(plan.top.task), f"model={plan.top.choices.get('model')}"
    for name in task.get_applicable_settings(plan.model_class) & _TARGET_SECTIONS.keys():
        if getattr(plan, name) is None:
            raise SettingsError(f"{model} needs a choice of {name}. Add {name}=...")
    if plan.schedule and plan.schedule.needs_validation and not task.keeps_best:
        raise SettingsError(f"{model} has no validation data for this schedule to follow.")
    embeddings = plan.embeddings or Embeddings()
    sources = {
        "embeddings.source": embeddings.source,
        "embeddings.model": embeddings.model,
        "embeddings.transformer": not plan.top.init_from and embeddings.transformer,
        "init_from": plan.top.init_from,
    }
    if len(given := [name for name, value in sources.items() if value]) > 1:
        raise SettingsError(f"{given[0]} does not apply with {given[1]}, which has its own.")


def get_data_directory(data_dir: str | None) -> Path | None:
    """Return the setting `data_dir` as a path, or else `$NLPEXP_DATA`, or else None."""
    location = data_dir or os.environ.get("NLPEXP_DATA")
    return Path(location).expanduser() if location else None


def get_target_path(cls: type[Any]) -> str:
    """Return the `_target_` that names `cls`."""
    return f"{cls.__module__}.{cls.__name__}"


def _check_section(config: Config, section: str, base: type[Any]) -> Any:
    if section in _SECTION_CHECKERS:  # these accept torch.optim's classes too
        return _SECTION_CHECKERS[section](config[section])
    schema, values = _split_target(config, section)
    if not (isinstance(schema, type) and issubclass(schema, base)):
        raise SettingsError(f"{section}._target_ must name a subclass of {get_target_path(base)}.")
    return check_settings(schema, values, section)


def _split_target(config: Config, section: str) -> tuple[Any, Config]:
    values = dict(config[section])
    if "_target_" not in values:
        raise SettingsError(f"{section}._target_ is required: it names the class to build.")
    return locate(str(values.pop("_target_"))), values


# In metrics.json. The last two are those of a sweep's job and of a repeat.
PROVENANCE_KEYS = (
    *("command", "overrides", "working_dir", "git", "settings_sha256", "starts_from"),
    *("source_sha256", "evaluation_sha256", "planned_settings", "data_files", "repeats"),
)

_CHECKOUT = Path(__file__).resolve().parents[2]


def get_git_commits(config_dir: Path | None) -> dict[str, str]:
    """Return the commits of nlpexp, `config_dir` and the working directory; -dirty if edited."""
    directories = {
        "nlpexp": _CHECKOUT if (_CHECKOUT / ".git").exists() else None,
        "config_dir": config_dir,
        "working_dir": Path.cwd(),
    }
    found = {
        directory: _get_git_commit(directory) for directory in {*directories.values()} if directory
    }
    return {
        name: found[directory]
        for name, directory in directories.items()
        if directory and found[directory]
    }


def build_provenance(
    plan: Plan, overrides: Sequence[str], flags: Sequence[str] | None, git: dict[str, str]
) -> Config:
    """Return the entries of metrics.json that say how `plan` was started, and identify it."""
    config = plan.config()
    # These choose how a device runs an experiment, not which one it is.
    config.pop("cuda_defaults", None)
    config["trainer"].pop("cuda_graph", None)
    settings = json.dumps(config, sort_keys=True)
    # For `compare`: what is null here may be completed differently in each fold's config.yaml.
    planned = {name: config[name] for name in ("model", "optimizer") if name in config}
    return ({"planned_settings": planned} if plan.dataset.fold_count else {}) | {
        "command": shlex.join(["nlpexp", "train", *(flags or ()), *overrides]),
        "overrides": list(overrides),
        "working_dir": str(Path.cwd()),
        "git": git,
        "settings_sha256": hashlib.sha256(settings.encode()).hexdigest(),
        "starts_from": hash_initial_weights(plan),
        "source_sha256": plan.source_hashes,
        "evaluation_sha256": _hash_files(plan.evaluation and plan.evaluation.files),
    }


def get_job_key(provenance: Config) -> str:
    """Return what identifies a sweep's job, from its provenance or metrics: settings and source."""
    return json.dumps(
        [provenance.get("settings_sha256"), provenance.get("source_sha256", {})], sort_keys=True
    )


def check_source(plan: Plan, provenance: Config, run_path: Path) -> None:
    """Raise `RunError` if `plan` runs other source than `provenance` records for `run_path`."""
    for module, expected in provenance.get("source_sha256", {}).items():
        if plan.source_hashes.get(module) != expected:
            copy = run_path / "model" / CODE
            has_copy = copy.is_file() and hash_source(copy.read_bytes()) == expected
            raise RunError(
                f"The source of the module {module} has changed since {run_path} began. "
                f"Put it back{f' from {copy}' * has_copy}, or start a new run"
                f"{f' from these weights with init_from={run_path}' * copy.is_file()}"
            )


def check_initial_weights(plan: Plan, provenance: Config) -> None:
    """Raise `RunError` if `plan` starts from other weights or vectors than `provenance` records."""
    if hash_initial_weights(plan) != provenance.get("starts_from"):
        raise RunError(
            "The vectors or weights that the run started from have changed, or are gone."
            + " That includes distill.teacher and distill.corpus." * bool(plan.distill)
        )


def hash_initial_weights(plan: Plan) -> str | None:
    """Return a hash of the weights or vectors that `plan` starts from, or of their corpus."""
    vectors = plan.embeddings or Embeddings()
    if (saved := plan.top.init_from or vectors.source) and Path(saved).is_dir():
        model = Path(saved, "model")
        saved = str((model if model.is_dir() else Path(saved)) / "weights.safetensors")
    encoder = vectors.transformer if os.path.isabs(vectors.transformer or "") else None
    start_hash = _hash_files(saved or vectors.corpus or encoder)
    if not (plan.distill and plan.distill.teacher):
        return start_hash
    teacher = Path(plan.distill.teacher)
    locations = teacher / WEIGHTS, teacher / "model" / WEIGHTS, plan.distill.corpus
    hashes = [start_hash, *(_hash_files(str(location)) for location in locations)]
    return hashlib.sha256(" ".join(filter(None, hashes)).encode()).hexdigest()


def hash_data_files(plan: Plan) -> list[str | None]:
    """Return a hash of each split's files, which can change under the same name."""
    return [_hash_files(getattr(plan.dataset, split, None)) for split in ("train", "valid", "test")]


def _hash_files(location: Any) -> str | None:
    """Return None if `location` has nothing to read, which the run itself reports."""
    try:
        paths = find_files(location) if isinstance(location, str) else []
        hashes = [
            _hash_file_cached(p, p.stat().st_mtime_ns, p.stat().st_size)
            for p in paths
            if p.is_file()
        ]
    except (DataError, OSError):
        return None
    return hashlib.sha256("".join(hashes).encode()).hexdigest() if hashes else None


@lru_cache(4096)
def _hash_file_cached(path: Path, *_version: int) -> str:
    return hash_file(path)


def _get_git_commit(directory: Path) -> str:
    command = ["git", "-c", "core.fsmonitor=", "describe"]
    command += ["--always", "--dirty", "--abbrev=64", "--exclude=*"]
    try:  # as bytes, since its error messages need not be in the locale's encoding
        return subprocess.run(command, cwd=directory, capture_output=True).stdout.decode().strip()
    except OSError:
        return ""
