"""Handlers of `search`, `repeat` and `inspect`, which compose a config with Hydra."""

from argparse import Namespace

from nlpexp.analysis.datasets import compute_dataset_stats
from nlpexp.cli import print_table
from nlpexp.experiment import launch, logs
from nlpexp.experiment.composition import Composer, compose_config
from nlpexp.experiment.run_data import load_training_hashes
from nlpexp.experiment.schema import check_data, get_data_directory
from nlpexp.tasks.saved_model import SavedModel
from nlpexp.utils.formatting import escape_control_characters

MAX_PRINTED_LABELS = 60


def run_search_command(options: Namespace) -> None:
    """Run `nlpexp search`."""
    from nlpexp.experiment.search import run_search  # needs Optuna

    with logs.log_to_console():
        run_search(Composer(options.config_dir), options.overrides, options.trials)


def run_repeat_command(options: Namespace) -> None:
    """Run `nlpexp repeat`."""
    with logs.log_to_console():
        launch.repeat_run(Composer(options.config_dir), options.run, options.overrides)


def inspect_data(options: Namespace) -> None:
    """Run `nlpexp inspect`."""
    top, dataset = check_data(compose_config(Composer(options.config_dir), options.overrides))
    parent = SavedModel.find(top.init_from) if top.init_from else None
    with logs.log_to_console():
        hashes = load_training_hashes(parent, dataset)
        stats = compute_dataset_stats(
            top.task, dataset, get_data_directory(top.data_dir), parent, hashes
        )
    labels = stats.labels()
    for table in filter(None, (stats.sizes(), labels[: 1 + MAX_PRINTED_LABELS])):
        print()
        print_table(table)
    if len(labels) > 1 + MAX_PRINTED_LABELS:
        print(f"and {len(labels) - 1 - MAX_PRINTED_LABELS:,} more")
    print(
        "\nThe first training examples:",
        *map(escape_control_characters, stats.examples),
        sep="\n\n",
    )
