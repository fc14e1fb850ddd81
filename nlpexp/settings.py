"""Building blocks of schemas: value ranges, and validation with short error messages."""

import importlib
import inspect
import os
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, create_model

from nlpexp.errors import SettingsError, format_suggestion
from nlpexp.runs.migration import format_import_hint, migrate_target

Count = Annotated[int, Field(ge=1, le=10**15)]
Natural = Annotated[int, Field(ge=0, le=10**15)]
Few = Annotated[int, Field(ge=1, le=10_000)]  # such as the words of a window
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
# Absolute, so that a run's saved config means the same from any working directory.
Location = Annotated[
    str, Field(min_length=1), AfterValidator(lambda path: os.path.abspath(os.path.expanduser(path)))
]


class Settings(BaseModel):
    """A strict schema: no unknown keys, and no conversions such as "3" or true to a number."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        protected_namespaces=(),
    )


class InapplicableError(SettingsError):
    """Settings that have no effect. A single run fails, and a sweep drops them from that job."""

    def __init__(self, reasons: dict[str, str]) -> None:
        """`reasons` has a message for each dotted key."""
        super().__init__(reasons)
        self.reasons = reasons

    def __str__(self) -> str:
        return "\n".join(self.reasons.values())


S = TypeVar("S", bound=Settings)


def check_settings(schema: type[S], values: Mapping[str, Any], section: str = "") -> S:
    """Return `values` as a `schema`, or raise `SettingsError` with keys prefixed by `section`."""
    try:
        return schema.model_validate(dict(values))
    except ValidationError as error:
        prefix = f"{section}." if section else ""
        problems = [_format_validation_error(problem, prefix, schema) for problem in error.errors()]
        raise SettingsError("\n".join(problems)) from None


def check_arguments(cls: Any, values: Mapping[str, Any], section: str) -> dict[str, Any]:
    """Return `values` checked against the keyword-only parameters of `cls`, with defaults."""
    return dict(check_settings(_build_argument_schema(cls), values, section))


@lru_cache(64)
def _build_argument_schema(cls: type[Any]) -> type[Settings]:
    fields: dict[str, Any] = {
        name: (
            Any if parameter.annotation is parameter.empty else parameter.annotation,
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for name, parameter in _get_constructor_parameters(cls).items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    return create_model("Arguments", __base__=Settings, **fields)


def _get_constructor_parameters(cls: type[Any]) -> dict[str, inspect.Parameter]:
    """A class that takes `**` keywords passes them to its base, and so has its parameters too."""
    found: dict[str, inspect.Parameter] = {}
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        own = inspect.signature(vars(base)["__init__"], eval_str=True).parameters
        found |= own | found
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in own.values()):
            break
    return found


def locate(target: str) -> Any:
    """Return the class or function that a `_target_` such as `package.module.Name` names."""
    module, _, name = migrate_target(target).rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        if isinstance(error, ImportError) and (hint := format_import_hint(error)):
            raise SettingsError(hint) from None
        raise SettingsError(
            f"Cannot import _target_ {target}: {error}. "
            "For your own code, pass its directory as --config-dir."
        ) from None


def _format_validation_error(
    problem: Mapping[str, Any], prefix: str, schema: type[Settings]
) -> str:
    key = prefix + ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        known = [prefix + name for name in schema.model_fields]
        return f"{key} is not a setting here.{format_suggestion(key, known)}"
    if problem["type"] == "missing":
        return f"{key} is required. Add {key}=..."
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    return f"{key}={problem['input']} is not valid: {reason}." if problem["loc"] else reason
