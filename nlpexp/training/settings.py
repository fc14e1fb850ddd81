"""The schemas of `trainer` and `callbacks`, and checks for a `_target_` class. Needs no torch."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from nlpexp.errors import SettingsError, format_suggestion
from nlpexp.settings import Count, NonNegative, Positive, Probability, Settings, locate

LIMIT_NAMES = ("max_epochs", "max_steps", "max_seconds")
TRUSTED_PREFIXES = (  # of a `_target_` in a saved config
    *("nlpexp.training.optimizers.", "nlpexp.training.schedules.", "torch.optim."),
    *("nlpexp.training.loggers.MLflowLogger", "nlpexp.training.loggers.WandbLogger"),
)
SCHEDULER_BASE = "torch.optim.lr_scheduler.LRScheduler"


class TrainerSettings(Settings):
    """The settings under `trainer`."""

    max_epochs: Count | None = None
    max_steps: Count | None = None
    max_seconds: Positive | None = None
    monitor: str | None = None
    monitor_mode: Literal["min", "max"] | None = None
    patience: Count | None = None
    valid_steps: Count | None = None
    checkpoint_seconds: NonNegative = 60.0
    batch_size: Count | None = None
    bptt: Count = 16
    micro_batches: Count = 1
    clip_norm: Positive | None = None
    average_from: Probability | None = None
    log_layers: bool = False
    precision: Literal["auto", "fp32", "bf16"] = "fp32"
    cuda_graph: bool | None = None


class TargetSettings(Settings):
    """A config section whose `_target_` names its schema."""

    def get_config(self) -> dict[str, Any]:
        """Return the section as plain values."""
        target = f"{type(self).__module__}.{type(self).__name__}"
        return {"_target_": target} | self.model_dump(exclude_unset=True)

    def get_targets(self) -> list[Any]:
        """Return the classes and functions that the section names."""
        return [type(self)]


class Component(NamedTuple):
    """A config section whose `_target_` names a class, and whose other keys are its arguments."""

    key: str  # of the section, such as `callbacks.probe`
    path: str  # the `_target_`
    target: Any
    arguments: dict[str, Any]

    @classmethod
    def from_config(cls, key: str, section: Any) -> "Component":
        """Import the `_target_` of `section`."""
        if not isinstance(section, dict) or "_target_" not in section:
            raise SettingsError(f"{key}._target_ is required: it names the class to build.")
        arguments = dict(section)
        path = str(arguments.pop("_target_"))
        return cls(key, path, locate(path), arguments)

    def get_config(self) -> dict[str, Any]:
        """Return the section as plain values."""
        return {"_target_": self.path} | self.arguments

    def get_targets(self) -> list[Any]:
        """Return the classes and functions that the section names, at any depth."""
        return [locate(path) for path in _iterate_targets(self.get_config())]

    def get_parameters(self) -> dict[str, inspect.Parameter]:
        """Return the parameters of the target's constructor."""
        return dict(inspect.signature(self.target).parameters)

    def is_subclass(self, base_path: str) -> bool:
        """Return whether the target is a subclass of the class at `base_path`."""
        return isinstance(self.target, type) and issubclass(self.target, locate(base_path))

    def split_arguments(self, *names: str) -> tuple["Component", dict[str, Any]]:
        """Return a copy without those of `names` that the target does not take, and those."""
        extra_names = (set(names) & set(self.arguments)) - set(self.get_parameters())
        arguments = {k: v for k, v in self.arguments.items() if k not in extra_names}
        return self._replace(arguments=arguments), {k: self.arguments[k] for k in extra_names}

    def check_arguments(self, positional_count: int = 0, *supplied_names: str) -> None:
        """Raise for an unknown argument, or a missing one that is not in `supplied_names`."""
        parameters = list(self.get_parameters().values())
        named = [each for each in parameters if not str(each).startswith("*")][positional_count:]
        keys = [f"{self.key}.{each.name}" for each in named]
        if all(each.kind is not each.VAR_KEYWORD for each in parameters):
            for key in (f"{self.key}.{name}" for name in self.arguments):
                if key not in keys:
                    hint = format_suggestion(key, keys)
                    names = ", ".join(each.name for each in named) or "none"
                    raise SettingsError(
                        f"{key} is not a parameter of {self.path}.{hint} Its parameters: {names}."
                    )
        for key, each in zip(keys, named, strict=True):
            if each.default is each.empty and each.name not in (*self.arguments, *supplied_names):
                raise SettingsError(f"{self.path} requires {key}. Add +{key}=...")

    def build(self, *positional: Any, **defaults: Any) -> Any:
        """Call the target with `positional` and the arguments, which override `defaults`."""
        arguments = {k: self._resolve(k, v, positional) for k, v in self.arguments.items()}
        try:
            return self.target(*positional, **defaults | arguments)
        except (TypeError, ValueError, RuntimeError, KeyError, AssertionError) as error:
            raise SettingsError(f"{self.key}: cannot construct {self.path}: {error}") from error

    def _resolve(self, name: str, value: Any, positional: tuple[Any, ...]) -> Any:
        """Build a nested scheduler or class, and bind the arguments of a nested function."""
        if isinstance(value, list):
            return [self._resolve(name, item, positional) for item in value]
        if not (isinstance(value, dict) and "_target_" in value):
            return value
        nested = Component.from_config(f"{self.key}.{name}", value)
        if nested.is_subclass(SCHEDULER_BASE):
            return nested.build(*positional)
        if nested.path.startswith(TRUSTED_PREFIXES):  # a saved config must not call arbitrary code
            raise SettingsError(f"{nested.key}._target_ must name a scheduler or your own code.")
        if isinstance(nested.target, type):
            return nested.build()
        return partial(nested.target, **nested.arguments)


def check_callbacks(section: Any) -> dict[str, Component]:
    """Check the `callbacks` section, and return its entries by name, without null ones."""
    if not isinstance(section, dict | None):
        raise SettingsError("callbacks is a group of settings. Use +callbacks.NAME._target_=...")
    if section and "_target_" in section:  # a file with one callback, and no name for it
        section = {str(section["_target_"]).rpartition(".")[2]: section}
    components = {
        name: Component.from_config(f"callbacks.{name}", entry)
        for name, entry in (section or {}).items()
        if entry is not None
    }
    for component in components.values():
        if not component.is_subclass("nlpexp.training.trainer.Callback"):
            raise SettingsError(
                f"{component.key}._target_ must name a subclass of nlpexp.Callback, "
                f"and {component.path} is not one."
            )
        component.check_arguments()
    return components


def find_untrusted_target(section: Any) -> str | None:
    """Return the first `_target_` in `section`, at any depth, that needs `--config-dir`."""
    paths = _iterate_targets(section)
    return next((path for path in paths if not path.startswith(TRUSTED_PREFIXES)), None)


def _iterate_targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from [str(value["_target_"])] if "_target_" in value else ()
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _iterate_targets(item)
