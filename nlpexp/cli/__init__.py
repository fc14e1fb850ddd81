"""The command line: `main` parses arguments, and the other modules hold the commands' handlers.

This module has the options and output helpers that they share.
"""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nlpexp.errors import SettingsError
from nlpexp.utils.formatting import format_number, format_table

AddArgument = Callable[..., Any]  # a parser's `add_argument`


def add_model_encoding_option(add: AddArgument, *aliases: str) -> None:
    """Add `--model-encoding`, also under the names in `aliases`."""
    summary = "encoding of an ARPA or vector file (default: utf-8)"
    add("--model-encoding", *aliases, default="utf-8", metavar="ENCODING", help=summary)


def add_trust_code_option(add: AddArgument) -> None:
    """Add `--trust-code`."""
    add("--trust-code", action="store_true", help="run the Python source saved with a user's model")


def add_config_dir_option(add: AddArgument) -> None:
    """Add `--config-dir`."""
    add("--config-dir", "-cd", metavar="DIR", help="a directory of your own YAML and Python files")


def add_output_options(add: AddArgument, **arguments: Any) -> None:
    """Add `--out`, with the argparse `arguments`, and `--force`."""
    add("--out", **arguments)
    add("--force", action="store_true", help="overwrite existing output")


def reject_options(options: Namespace, names: Iterable[str], subject: str = "this model") -> None:
    """Raise `SettingsError` if one of the options in `names` is set: none applies to `subject`."""
    for name in names:
        if (value := getattr(options, name)) is not None and value is not False:
            raise SettingsError(f"--{name.replace('_', '-')} does not apply to {subject}.")


def check_extension(path: Path, extensions: Sequence[str]) -> str:
    """Return the extension of `--out` in lower case. It must be one of `extensions`."""
    if (extension := path.suffix.lower()) not in extensions:
        raise SettingsError(
            f"--out {path} has no supported extension. End it in {' or '.join(extensions)}."
        )
    return extension


def check_output_path(
    options: Namespace, is_directory: bool = False, inputs: Iterable[Path | None] = ()
) -> Path:
    """Return the path of `--out`. It may exist only with `--force`, and never among `inputs`.

    An input of None is standard input.
    """
    path = Path(options.out).expanduser()
    for each in inputs if path.exists() else ():
        with suppress(OSError):  # a missing input is reported when it is read
            if os.path.samestat(path.stat(), os.stat(each or sys.stdin.fileno())):
                raise SettingsError(f"--out {path} is also the input. Give another file.")
    if path.exists() and path.is_dir() != is_directory:
        kind = "directory" if is_directory else "file"
        raise SettingsError(f"--out should name a {kind}, not {path}.")
    if path.exists() and not options.force:
        raise SettingsError(f"{path} exists. Give another with --out, or replace it with --force.")
    return path


def print_table(rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """Print `rows`, with the first `left` columns left-aligned and the rest right-aligned."""
    sys.stdout.writelines(f"{line}\n" for line in format_table(rows, left))


def print_metrics(metrics: Mapping[str, float], conditions: Mapping[str, str] = {}) -> None:
    """Print one line for each of `metrics`, and for each of the evaluation `conditions`."""
    print_table([*([n, format_number(value)] for n, value in metrics.items()), *conditions.items()])
