"""From command-line overrides to a checked `Plan`, through Hydra's public config loader."""

import copy
import os
import re
import secrets
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar, cast

from hydra import initialize_config_dir
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime, env_override
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)
from yaml import YAMLError

from nlpexp.data.sources import Dataset
from nlpexp.errors import SettingsError, format_suggestion
from nlpexp.experiment.config_groups import (
    BUILT_IN_CONFIGS,
    GROUPS,
    list_config_directories,
    read_group,
)
from nlpexp.experiment.schema import Config, Plan, check_config
from nlpexp.models import RECIPES
from nlpexp.runs.directory import flatten_config, get_override_key
from nlpexp.settings import InapplicableError
from nlpexp.tasks.saved_model import CONFIG, SavedModel, make_corruption_error

T = TypeVar("T")

# Their values are strings, even if they look like a number or contain a comma.
STRING_KEYS = {
    *("dataset.train", "dataset.valid", "dataset.test"),
    *("dataset.id", "dataset.config", "dataset.revision", "dataset.column"),
    *("data_dir", "resume", "init_from", "hydra.run.dir", "hydra.sweep.dir"),
    *("dataset.label_column", "embeddings.source", "embeddings.corpus"),
    *("embeddings.transformer", "embeddings.revision"),
    *("evaluation.files", "evaluation.rank_by", "distill.teacher", "distill.corpus"),
}
MAX_CACHED_CONFIGS = 256

_merged_configs: dict[tuple[Any, ...], DictConfig] = {}
_user_directories = ContextVar[Sequence[Path]]("user_directories", default=())
_device_selector = ContextVar[Callable[[Any, Any], Any]]("selector", default=lambda cpu, _: cpu)


def parse_override(override: str, is_sweep: bool, loader: ConfigLoader | None = None) -> Override:
    """Parse `override`, quoting a value that Hydra's grammar refuses. `glob` needs `loader`."""
    key, equals, value = override.partition("=")
    is_literal = re.fullmatch(r"""(null,)*(null|'.*'|".*")(,null)*""", value)
    candidates = [] if get_override_key(key) in STRING_KEYS and not is_literal else [override]
    is_list = is_sweep and key != "hydra.sweep.dir" and not os.path.exists(value)
    items = re.split(r",(?![^\[]*\])", value) if is_list else [value]  # [a,b] is one item
    candidates.append(f"{key}={','.join(i if i == 'null' else quote_value(i) for i in items)}")
    for candidate in candidates if get_override_key(key) and (equals or key[0] == "~") else ():
        with suppress(HydraException):
            parsed = copy.copy(_parse_cached(candidate))
            if parsed.is_sweep_override() and not is_sweep:
                raise SettingsError(f"{override} has several values. To sweep over them, add -m.")
            parsed.config_loader = loader
            return parsed
    raise SettingsError(f"Cannot parse {override}. Settings are key=value, as in seed=1.")


@lru_cache(4096)
def _parse_cached(override: str) -> Override:
    return OverridesParser.create().parse_override(override)


def quote_value(text: str) -> str:
    """Return `text` as a quoted value of an override."""
    return QuotedString(text, Quote.single).with_quotes()


def escape_interpolations(text: str) -> str:
    """Return the config value that resolves to exactly `text`."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def quote_literal(text: str) -> str:
    """Return the value of an override that resolves to exactly `text`."""
    return quote_value(escape_interpolations(text))


def escape_overrides(overrides: Sequence[str]) -> list[str]:
    """Return the `overrides` of a single run, quoted as Hydra's grammar requires."""
    return [str(parse_override(override, is_sweep=False).input_line) for override in overrides]


def parse_override_values(overrides: Sequence[str]) -> dict[str, Any]:
    """Return the value of each override by its key; that of a deletion is None."""
    parsed = {get_override_key(each): parse_override(each, is_sweep=False) for each in overrides}
    return {key: None if each.is_delete() else each.value() for key, each in parsed.items()}


def is_hydra_override(override: str) -> bool:
    """Return whether `override` configures Hydra itself, and not the job."""
    return get_override_key(override).startswith(("hydra.", "hydra/"))


def record_overrides(config: DictConfig, overrides: Sequence[str]) -> None:
    """Set `hydra.overrides` and `hydra.job.override_dirname`, as Hydra would for `overrides`."""
    hydra, task_overrides = config.hydra, [o for o in overrides if not is_hydra_override(o)]
    hydra.overrides.hydra = list(filter(is_hydra_override, overrides))
    hydra.overrides.task = task_overrides
    options = hydra.job.config.override_dirname
    items = sorted(
        override.replace("'", "") if key in STRING_KEYS else override
        for override in task_overrides
        if (key := get_override_key(override)) not in options.exclude_keys
    )
    hydra.job.override_dirname = options.item_sep.join(items).replace("=", options.kv_sep)


class UserSearchPath(SearchPathPlugin):
    """Puts the user's directories first. After Hydra's `--config-dir`, they would shadow none."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        """Insert the current `Composer`'s directories into `search_path`."""
        for directory in _user_directories.get():
            search_path.prepend("command-line", f"file://{directory}", SearchPathQuery("main"))


class Composer(ConfigLoader):
    """Wraps Hydra's config loader, to add a cache and error messages with suggestions.

    The arguments are those of the flags `--config-dir`, `--config-name` and `--config-path`.
    """

    def __init__(
        self,
        config_dir: str | os.PathLike[str] | None = None,
        config_name: str | None = None,
        config_path: str | os.PathLike[str] | None = None,
    ) -> None:
        self.directories = list_config_directories(config_path, config_dir)
        self.user_directories = self.directories[:-1]
        self.config_dir = self.user_directories[-1] if self.user_directories else None
        self.config_name = config_name or "train"
        self.flags = ["--config-name", config_name] if config_name else []  # to repeat in commands
        self.flags += ["--config-path", self.directories[0].as_posix()] * (config_path is not None)
        if config_dir is not None:
            self.flags += ["--config-dir", self.directories[-2].as_posix()]
        # A notebook's user may edit the files between two runs.
        file_versions = [path.stat().st_mtime_ns for path in BUILT_IN_CONFIGS.rglob("*.yaml")]
        self.cache_key = secrets.token_hex() if self.user_directories else tuple(file_versions)
        self._add_import_paths()
        # A version_base of 1.1 is the caller's choice, which Hydra has warned of already.
        with self.replace_global_hydra(None), warnings.catch_warnings(action="ignore"):
            initialize_config_dir(str(BUILT_IN_CONFIGS), "train", get_version_base())
            self.hydra = GlobalHydra.instance().hydra
            self.loader = GlobalHydra.instance().config_loader()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a launcher's worker process, make the user's modules importable too."""
        vars(self).update(state)
        self._add_import_paths()

    def _add_import_paths(self) -> None:
        sys.path[:0] = [str(path) for path in self.user_directories if str(path) not in sys.path]

    @contextmanager
    def replace_global_hydra(self, hydra: Any) -> Iterator[None]:
        """Install `hydra` (None: uninitialized) and the search path, then restore the caller's."""
        Plugins.instance().register(UserSearchPath)
        previous, token = GlobalHydra.instance().hydra, _user_directories.set(self.user_directories)
        GlobalHydra.instance().hydra, job_name = hydra, JobRuntime().get("name")
        try:
            yield
        finally:
            GlobalHydra.instance().hydra = previous
            JobRuntime().set("name", job_name)
            _user_directories.reset(token)

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        """Return the unresolved config for escaped `overrides`, or raise `SettingsError`."""
        try:
            config = self.load_configuration(self.config_name, list(overrides), RunMode.RUN)
        except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
            self._check_choices(overrides)
            reason = str(error).split("\n\n")[0]
            if reason.startswith("Could not override"):
                self._check_keys(overrides)
            raise SettingsError(reason) from None
        if "experiment" in config:
            raise SettingsError("Start the experiment's file with this line: # @package _global_")
        tuned = OmegaConf.to_container(config.get("tuned") or DictConfig({}))
        for key in flatten_config({"tuned": tuned}):
            if not any(fnmatchcase(key, pattern) for pattern in self._tuned_keys):
                suggestion = format_suggestion(key, self._tuned_keys)
                raise SettingsError(f"{key} is not a setting.{suggestion}")
        return config

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """Compose as Hydra does. Merging files is slow, so configs that share them merge once."""
        parsed = list(map(_parse_cached, overrides))
        # A plain assignment can be applied after the merge, unless an addition or deletion follows.
        start = max((i + 1 for i, each in enumerate(overrides) if each[0] in "+~"), default=0)
        values = [each for each in parsed[start:] if not self._selects_files(each)]
        selections = [str(each.input_line) for each in parsed if each not in values]
        key = self.cache_key, config_name, run_mode, *selections
        if (merged := _merged_configs.get(key)) is None:
            merged = self.loader.load_configuration(config_name, selections, run_mode, from_shell)
        if merged.hydra.searchpath:  # its groups and files are unknown here
            return self.loader.load_configuration(config_name, overrides, run_mode, from_shell)
        if len(_merged_configs) >= MAX_CACHED_CONFIGS:
            _merged_configs.clear()
        _merged_configs[key] = merged
        config = copy.deepcopy(merged)
        for override in values:
            try:
                OmegaConf.update(config, override.key_or_group, override.value())
            except (ConfigAttributeError, ConfigKeyError):
                raise HydraException(f"Could not override '{override.key_or_group}'.") from None
        record_overrides(config, overrides)
        config.hydra.runtime.cwd = os.getcwd()
        with open_dict(job := config.hydra.job):
            job.env_set.update({name: os.environ[name] for name in job.env_copy})
        return config

    def _selects_files(self, override: Override) -> bool:
        key = override.key_or_group
        if override.is_sweep_override() or override.package or key == "hydra.searchpath":
            return True
        is_value = "." in key or isinstance(override.value(), dict)
        return not is_value and any(source.is_group(key) for source in self.get_sources())

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        """Return the config of one job. Sweepers and launchers call this."""
        hydra_overrides = cast(
            list[str], OmegaConf.to_container(master_config.hydra.overrides.hydra)
        )
        config = compose_run(self, [*hydra_overrides, *sweep_overrides])
        OmegaConf.copy_cache(master_config, config)  # for the same ${now:...}
        return config

    def get_search_path(self) -> ConfigSearchPath:
        """Return Hydra's search path."""
        return self.loader.get_search_path()

    def get_sources(self) -> list[ConfigSource]:
        """Return a source for each entry of the search path."""
        return self.loader.get_sources()

    def list_groups(self, parent_name: str) -> list[str]:
        """Return the names of the groups inside `parent_name`."""
        return self.loader.list_groups(parent_name)

    def get_group_options(self, *arguments: Any, **keywords: Any) -> list[str]:
        """Return the choices of a group, as Hydra's loader does."""
        return self.loader.get_group_options(*arguments, **keywords)

    def compute_defaults_list(self, *arguments: Any, **keywords: Any) -> Any:
        """Return the defaults list, as Hydra's loader does."""
        return self.loader.compute_defaults_list(*arguments, **keywords)

    @cached_property
    def _tuned_keys(self) -> list[str]:
        """The `tuned.` keys that some YAML file reads, with * for an interpolated part."""
        text = "".join(
            text
            for group in (*GROUPS, "task")
            for text in read_group(self.directories, group, include_shared=True).values()
        )
        return re.findall(r"(tuned\.[\w.*]+)", re.sub(r"\.\$\{[\w.]+\}", ".*", text))

    def _check_choices(self, overrides: Sequence[str]) -> None:
        for override in map(_parse_cached, overrides):
            group, value = override.key_or_group, override.value()
            if group in GROUPS and isinstance(value, str | None) and not override.is_delete():
                names = list(read_group(self.directories, group))
                if str(value).removesuffix(".yaml") not in names:
                    raise SettingsError(
                        f"There is no {override.input_line}.{format_suggestion(str(value), names)} "
                        f"The choices are: {', '.join(names)}."
                    )

    def _check_keys(self, overrides: Sequence[str]) -> None:
        """Raise `InapplicableError` for the keys that the selected config files lack."""
        selections = [o for o in overrides if self._selects_files(_parse_cached(o))]
        if len(selections) == len(overrides):
            return
        config = self.compose(selections)
        known = [*flatten_config(cast(Config, OmegaConf.to_container(config))), *GROUPS]
        known += [get_override_key(override) for override in overrides if override[0] == "+"]
        if reasons := {
            key: self._explain_unknown_key(key, known, config.hydra.runtime.choices)
            for override in overrides
            if override not in selections and override[0] not in "+~"
            if (key := get_override_key(override)) not in known
            if not any(name.startswith(f"{key}.") for name in known)
        }:
            raise InapplicableError(reasons)

    def _explain_unknown_key(self, key: str, known: list[str], choices: DictConfig) -> str:
        section, _, name = key.rpartition(".")
        hidden = ("tuned.",) if is_hydra_override(key) else ("tuned.", "hydra.")
        known = [each for each in known if "._" not in each and not each.startswith(hidden)]
        matches = [each for each in known if each.endswith(f".{name}")]
        hint = f" Did you mean {matches[0]}?" if matches else format_suggestion(key, known)
        line = re.compile(rf"^ *{re.escape(name)}:", re.MULTILINE)
        files = read_group(self.directories, section) if section in GROUPS else {}
        if owners := [f"{section}={choice}" for choice, text in files.items() if line.search(text)]:
            hint = f" It belongs to {' or '.join(owners)}."
        group = section if section in GROUPS and choices.get(section) else "model"
        owner = f" of {group}={choices.get(group)}" * bool(section and not is_hydra_override(key))
        siblings = [k.rpartition(".")[2] for k in known if k.rpartition(".")[0] == section]
        listing = f" There are: {', '.join(siblings)}." if siblings else " See --help."
        return f"{key} is not a setting{owner}.{hint}{listing}"


def get_version_base() -> str:
    """Return Hydra's process-wide `version_base`, which a calling Hydra application has set."""
    version = VersionBase.instance().getbase()
    return str(version) if hasattr(version, "major") else "1.3"


def _select_device_default(cpu_value: Any, cuda_value: Any) -> Any:
    """The resolver `${by_device:CPU,CUDA}`. Launchers pickle it, so it cannot be a lambda."""
    return _device_selector.get()(cpu_value, cuda_value)


def _select_teacher_default(value: Any, distilled_value: Any, *, _root_: DictConfig) -> Any:
    """The resolver `${by_teacher:WITHOUT,WITH}`, which follows `distill.teacher`."""
    return distilled_value if OmegaConf.select(_root_, "distill.teacher") else value


OmegaConf.register_new_resolver("by_device", _select_device_default, replace=True)
OmegaConf.register_new_resolver("by_teacher", _select_teacher_default, replace=True)


@contextmanager
def _resolve_in_job(config: DictConfig) -> Iterator[None]:
    """Resolve `${hydra:...}` and `${oc.env:...}` as the job will, and shorten the errors."""
    holder = HydraConfig.instance()
    previous = holder.cfg
    holder.cfg = cast(Any, config) if "hydra" in config else previous
    try:
        with env_override(HydraConfig.get().job.env_set):
            yield
    except MissingMandatoryValue as error:
        raise SettingsError(f"{error.full_key} is required. Add {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise SettingsError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    finally:
        holder.cfg = previous


def get_setting(config: DictConfig, key: str) -> Any:
    """Return the resolved value of the dotted `key`, or None if `config` lacks it."""
    with _resolve_in_job(config):
        return OmegaConf.select(config, key, throw_on_missing=True)


def resolve_config(config: DictConfig) -> Config:
    """Return the job's settings as plain values, with the `choices` of its groups.

    The device is unknown yet, as on a cluster's login node. So a `${by_device:...}` gets its CPU
    value, and `cuda_defaults` lists the CUDA values that differ.
    """
    cuda_defaults: Config = {}
    alternatives: list[Any] = []  # those that the current value has passed over

    def select_cpu_value(cpu_value: Any, cuda_value: Any) -> Any:
        alternatives.append(cuda_value)
        return cpu_value

    def read_value(node: DictConfig, name: str, selector: Callable[[Any, Any], Any]) -> Any:
        token = _device_selector.set(selector)
        try:
            if OmegaConf.is_config(value := node[name]):
                return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
            return value
        finally:
            _device_selector.reset(token)

    def resolve_value(node: DictConfig, name: str, key: str) -> Any:
        if not OmegaConf.is_interpolation(node, name) and OmegaConf.is_dict(section := node[name]):
            return {each: resolve_value(section, each, f"{key}.{each}") for each in section}
        alternatives.clear()
        value = read_value(node, name, select_cpu_value)
        if alternatives and (cuda_value := read_value(node, name, lambda _, cuda: cuda)) != value:
            cuda_defaults.update(flatten_config({key: cuda_value}))
        return value

    with _resolve_in_job(config):
        names = [name for name in map(str, config) if name not in ("hydra", "tuned")]
        resolved = {name: resolve_value(config, name, name) for name in names}
        choices = HydraConfig.get().runtime.choices
    resolved |= {"cuda_defaults": cuda_defaults} if cuda_defaults else {}
    groups = [g for g in GROUPS if g != "callbacks" and isinstance(choices.get(g), str)]
    return resolved | {"choices": {group: choices[group] for group in groups}}


def compose_run(composer: Composer, overrides: Sequence[str]) -> DictConfig:
    """Compose a run. With `init_from`, the saved model's settings replace the defaults."""
    overrides = escape_overrides(overrides)
    values = parse_override_values(overrides)
    # The saved model decides which other keys there are, so it is read first.
    if (parent := values.get("init_from")) is None:
        config = composer.compose(overrides)
        if (parent := config.get("init_from")) is None:  # a YAML file may set it
            return config
    if keys := [key for key in values if key.partition(".")[0] == "init"]:
        reason = "does not apply with init_from, which brings its weights."
        raise InapplicableError({key: f"{key} {reason}" for key in keys})
    saved = (saved_model := SavedModel.find(parent)).description
    choice = saved.recipe if saved.recipe in RECIPES else saved.model
    model = [] if "model" in values or saved.own_code else [f"model={choice}"]
    config = composer.compose([*model, *overrides])
    if saved.own_code and config.model._target_.rpartition(".")[2] != saved.model:
        raise SettingsError(
            f"{parent} holds your own {saved.model}. Add its model= and --config-dir."
        )
    selections = [o for o in overrides if get_override_key(o) in ("model", "dataset")]
    defaults = composer.compose([*model, *selections])
    reading_keys = {*Dataset.model_fields, "column"}  # how data is read, and not where it is
    for section, settings in {"model": saved.arguments, "dataset": saved.dataset}.items():
        for name, value in settings.items():
            # A saved model is untrusted: it must name neither code nor files, nor interpolate.
            if name.startswith("_") or (section == "dataset" and name not in reading_keys):
                raise make_corruption_error(saved_model.directory / CONFIG)
            if name not in defaults[section] or f"{section}.{name}" in values:
                continue
            if config[section].get(name) == defaults[section][name]:
                if "${" in str(value):
                    raise SettingsError(
                        f"The saved setting {value} cannot be inherited: it holds '${{'."
                    )
                config[section][name] = value
    return config


def compose_config(composer: Composer, overrides: Sequence[str]) -> Config:
    """Return the resolved, unchecked settings of the run that `overrides` describe."""
    return resolve_config(compose_run(composer, overrides))


def check_new_run(config: DictConfig, overrides: Sequence[str]) -> Plan:
    """Resolve and check `config`, to which every one of `overrides` must apply."""
    if (resolved := resolve_config(config)).get("resume"):
        raise SettingsError("Give resume= on the command line, for one run at a time.")
    return check_config(resolved, [get_override_key(override) for override in overrides])


def plan_run(composer: Composer, overrides: Sequence[str]) -> Plan:
    """Return the checked settings of the run that `overrides` describe."""
    return check_new_run(compose_run(composer, overrides), overrides)


def drop_inapplicable(
    function: Callable[[list[str]], T], overrides: Sequence[str]
) -> tuple[T, list[str], dict[str, str]]:
    """Call `function` with those `overrides` that it does not refuse by `InapplicableError`.

    Return its result, those overrides, and the reason for the key of each of the others.
    """
    reasons: dict[str, str] = {}
    while True:
        kept = [override for override in overrides if get_override_key(override) not in reasons]
        try:
            return function(kept), kept, reasons
        except InapplicableError as error:
            dropped = {
                key: reason
                for key in map(get_override_key, kept)
                for refused, reason in error.reasons.items()
                if f"{key}.".startswith(f"{refused}.") and not is_hydra_override(key)
            }
            if not dropped:
                raise
            reasons |= dropped
