"""The config directories and their groups, read without Hydra so that `--help` is instant."""

import os
from pathlib import Path

from nlpexp.errors import SettingsError

GROUPS = ("model", "dataset", "optimizer", "schedule", "init", "callbacks", "experiment")

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, beside it in a checkout.
BUILT_IN_CONFIGS = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"


def list_config_directories(*locations: str | os.PathLike[str] | None) -> list[Path]:
    """Return the `locations` that are given, then the built-in directory: the search order."""
    directories = [Path(each).expanduser().resolve() for each in locations if each is not None]
    if missing := [directory for directory in directories if not directory.is_dir()]:
        raise SettingsError(f"--config-dir or --config-path {missing[0]} is not a directory.")
    return [*directories, BUILT_IN_CONFIGS]


def read_group(directories: list[Path], group: str, include_shared: bool = False) -> dict[str, str]:
    """Return the YAML text of each choice of `group`, by a name such as `paper/tiny`."""
    paths = {
        path.relative_to(directory / group).with_suffix("").as_posix(): path
        for directory in reversed(directories)
        for path in (directory / group).rglob("*.yaml")
        if include_shared or path.parent.name != "shared"
    }
    return {name: paths[name].read_text(encoding="utf-8-sig") for name in sorted(paths)}


def list_choices(directories: list[Path], group: str) -> dict[str, str]:
    """Return each choice of `group` with its description, the first comment line of its file."""
    return {
        name: next((line[1:].strip() for line in text.split("\n") if _is_description(line)), "")
        for name, text in read_group(directories, group).items()
    }


def _is_description(line: str) -> bool:
    return line.startswith("#") and "@package" not in line
