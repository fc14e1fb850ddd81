"""`nlpexp train`, which is also `python train.py`. It takes Hydra's command-line flags."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from nlpexp.experiment.config_groups import GROUPS, list_choices, list_config_directories

EXAMPLES = """\
examples:
  python train.py model=lstm_lm dataset=ptb trainer.max_seconds=300
  python train.py dataset=files dataset.train=corpus.txt.gz
  python train.py model=window_ner dataset=files dataset.train=train.conll
  python train.py -m optimizer=sgd,adamw seed=1,2,3 hydra/launcher=joblib
  python train.py resume=outputs/my-run
  python train.py init_from=outputs/my-run dataset=files dataset.train=more.txt
"""
INFO_CHOICES = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]


def build_parser() -> argparse.ArgumentParser:
    """Return a parser of Hydra's flags, which also accepts them between the overrides."""
    parser = argparse.ArgumentParser(
        "nlpexp train", description="Train a model. The same as python train.py.", add_help=False
    )
    add, add_action = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="a choice from below, or any setting")
    add_action("-r", "--run", action="store_true", help="train one run (the default)")
    add_action("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    add_action("-c", "--cfg", choices=["job", "hydra", "all"], help="print the config, and stop")
    add_action("-i", "--info", nargs="?", const="all", choices=INFO_CHOICES, help="describe it")
    add_action("-sc", "--shell-completion", action="store_true", help="with install=bash, say")
    add_action("--experimental-rerun", metavar="FILE", help="train from Hydra's config.pickle")
    add("--resolve", action="store_true", help="with --cfg, resolve the interpolations")
    add("-p", "--package", help="with --cfg, print only this section")
    add("-cd", "--config-dir", metavar="DIR", help="a directory of your own YAML and Python files")
    add("-cp", "--config-path", metavar="DIR", help="the directory of the primary config")
    add("-cn", "--config-name", metavar="NAME", help="the primary config (default: train)")
    add("--hydra-help", action="store_true", help="show Hydra's help")
    add("--version", action="store_true", help="show Hydra's version")
    add("-h", "--help", action="store_true", help="show this help")
    return parser


def main(arguments: Sequence[str]) -> int:
    """Run the command with `arguments`, and return its exit status."""
    parser = build_parser()
    options = parser.parse_intermixed_args(arguments)
    if options.shell_completion and "COMP_LINE" in os.environ:
        _apply_completion_line(options)
    if options.config_path and not Path(options.config_path).exists():  # Hydra's is from the script
        options.config_path = Path(sys.argv[0]).parent / options.config_path
    if options.help:
        directories = list_config_directories(options.config_path, options.config_dir)
        print(parser.format_help(), _format_choices(directories), EXAMPLES, sep="\n")
        return 0
    if (options.resolve or options.package) and not options.cfg:
        parser.error("--resolve and --package need --cfg")

    from nlpexp.experiment import composition, launch, logs, sweep  # these import Hydra

    composer = composition.Composer(options.config_dir, options.config_name, options.config_path)
    overrides = options.overrides
    with logs.log_to_console():
        if options.cfg == "job":
            launch.print_job_config(composer, overrides, options.package)
        elif flags := _list_delegated_flags(options):
            if options.cfg or options.info:
                composer.compose(
                    overrides := composition.escape_overrides(overrides)
                )  # checks them
            launch.run_hydra_main(composer, [*overrides, *flags])
        elif options.multirun or launch.requests_multirun(composer, overrides):
            runs = sweep.run_sweep(composer, overrides)
            return int(any(run.metrics["status"] != "finished" for run in runs))
        else:
            launch.run_single(composer, overrides)
    return 0


def _list_delegated_flags(options: argparse.Namespace) -> list[str]:
    """Return the flags that `hydra.main` handles itself."""
    names = "cfg info shell_completion experimental_rerun resolve package hydra_help version"
    values = {f"--{name.replace('_', '-')}": getattr(options, name) for name in names.split()}
    return [flag if value is True else f"{flag}={value}" for flag, value in values.items() if value]


def _apply_completion_line(options: argparse.Namespace) -> None:
    """Complete from the `--config-dir` that is being typed too, and after `nlpexp train`."""
    line = os.environ["COMP_LINE"] = re.sub(r"^(\s*\S+)\s+train\s", r"\1 ", os.environ["COMP_LINE"])
    if match := re.search(r"\s(?:-cd|--config-dir)[ =](\S+)\s", line):
        options.config_dir = match[1] if Path(match[1]).expanduser().is_dir() else None


def _format_choices(directories: list[Path]) -> str:
    return "\n".join(
        f"{group}=\n"
        + "".join(f"  {k:<20}  {text}\n" for k, text in list_choices(directories, group).items())
        for group in GROUPS
    )
