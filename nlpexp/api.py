"""Training from Python."""

import os
from functools import partial

from nlpexp.data.formats.objects import Data
from nlpexp.experiment.composition import Composer, compose_run, quote_literal
from nlpexp.experiment.data_arguments import convert_arguments, rename_inapplicable
from nlpexp.experiment.input_data import share_input_data
from nlpexp.experiment.launch import run_single
from nlpexp.experiment.logs import log_to_console
from nlpexp.experiment.sweep import compose_sweep, run_sweep
from nlpexp.runs.directory import Run, get_override_key
from nlpexp.tasks.user_code import unload_edited_modules


def train(
    *overrides: str,
    train_data: Data | None = None,
    valid_data: Data | None = None,
    test_data: Data | None = None,
    config_dir: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> Run:
    """Train one run with `train.py`'s `overrides`, and return it. Bad input raises `NlpexpError`.

    `train_data`, `valid_data` and `test_data` each take a DataFrame, a list, a `datasets.Dataset`
    or a path. All but a path are stored in the run's `input_data/`, so that it can be resumed.
    `config_dir` is `--config-dir`, and `quiet` prints only warnings.
    """
    unload_edited_modules()
    splits = {"train": train_data, "valid": valid_data, "test": test_data}
    with log_to_console(quiet), rename_inapplicable(splits):
        composer = Composer(config_dir)
        arguments, contents = convert_arguments(overrides, splits, partial(compose_run, composer))
        return run_single(composer, arguments, contents)


def sweep(
    *overrides: str,
    train_data: Data | None = None,
    valid_data: Data | None = None,
    test_data: Data | None = None,
    config_dir: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> list[Run]:
    """Run a sweep as `train.py -m` does, with the arguments of `train`, and return its runs.

    The metrics of a job that failed have the `status` `failed`, and an `error`.
    """
    unload_edited_modules()
    splits = {"train": train_data, "valid": valid_data, "test": test_data}
    with log_to_console(quiet), rename_inapplicable(splits):
        composer = Composer(config_dir)
        compose = partial(compose_sweep, composer, label="sweep")
        arguments, contents = convert_arguments(overrides, splits, lambda each: compose(each)[0])
        if not contents:
            return run_sweep(composer, arguments)
        _, path = compose(arguments)
        arguments = [each for each in arguments if get_override_key(each) != "hydra.sweep.dir"]
        with share_input_data(contents, path):
            return run_sweep(composer, [*arguments, f"hydra.sweep.dir={quote_literal(str(path))}"])
