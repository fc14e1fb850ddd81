"""The `nlpexp` command: arguments, dispatch, and the translation of errors to exit statuses.

This is the lazy-import boundary. A handler's module is imported by name when its command runs, so
`--help` imports neither torch nor Hydra.
"""

import gc
import io
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from nlpexp import __version__
from nlpexp.cli import (
    AddArgument,
    add_config_dir_option,
    add_model_encoding_option,
    add_output_options,
    add_trust_code_option,
)
from nlpexp.errors import NlpexpError, translate_memory_errors

# These commands' arguments are defined by `add_commands` in cli/vectors.py.
VECTOR_COMMANDS = {
    "vectors": "query word vectors: neighbours, analogies, plots and more",
    "wordnet": "print a word's synonyms and hypernyms in WordNet",
}


def main(arguments: Sequence[str]) -> int:
    """Run the command line `arguments` in this process, and return the exit status."""
    try:
        if arguments[:1] in (["train"], ["-sc"]):  # Hydra's shell completion runs `nlpexp -sc`
            train_arguments = arguments[1:] if arguments[0] == "train" else arguments
            return int(import_module("nlpexp.cli.train").main(train_arguments))
        options = _parse_arguments(arguments or ["--help"])
        if isinstance(handler := options.handler, str):
            module, name = handler.split(".")
            handler = getattr(import_module(f"nlpexp.cli.{module}"), name)
        with translate_memory_errors("Split the input into smaller files, or shorter lines."):
            handler(options)
        sys.stdout.flush()
        return 0
    except BrokenPipeError:  # the reader, such as head, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (NlpexpError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        return 128 + int(getattr(interrupt, "signals", [signal.SIGINT])[0])


def run(*command: str) -> NoReturn:
    """The process entry point: run `command` followed by `sys.argv`, and exit."""
    # Importing torch creates a million long-lived objects. Scanning them repeatedly, and again at
    # exit, would take a third of a short command's time.
    gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # as for input
    status = main([*command, *sys.argv[1:]])
    gc.freeze()
    sys.exit(status)


def _parse_arguments(arguments: Sequence[str]) -> Namespace:
    parser = ArgumentParser("nlpexp", description="Config-driven NLP experiments.")
    parser.add_argument("--version", action="version", version=f"nlpexp {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands.add_parser("train", help="train a model, or sweep with -m; the same as train.py")
    _add_experiment_commands(commands)
    _add_inference_commands(commands)
    _add_analysis_commands(commands)
    if arguments[0] in VECTOR_COMMANDS:
        import_module("nlpexp.cli.vectors").add_commands(commands.add_parser)
    else:
        for name, summary in VECTOR_COMMANDS.items():
            commands.add_parser(name, help=summary)
    # Only a parser without subcommands accepts options between its positional arguments.
    command_parser: ArgumentParser = parser.parse_known_args(arguments)[0].parser
    return command_parser.parse_intermixed_args(arguments[len(command_parser.prog.split()) - 1 :])


def _add_command(commands: Any, name: str, handler: str, summary: str) -> AddArgument:
    """Add the subcommand `name`, whose `handler` is `module.function`. Return its add_argument."""
    parser: ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(handler=handler, parser=parser)
    return parser.add_argument


def _add_experiment_commands(commands: Any) -> None:
    def add_command(name: str, handler: str, summary: str) -> AddArgument:
        add_config_dir_option(add := _add_command(commands, name, handler, summary))
        return add

    add = add_command("search", "experiment.run_search_command", "tune hyperparameters with Optuna")
    add("overrides", metavar="KEY=VALUE", nargs="+", help="overrides as for train, with ranges")
    add("--trials", type=int, default=20, help="the total, including earlier ones (default: 20)")

    add = add_command(
        "repeat", "experiment.run_repeat_command", "reproduce a finished run, step for step"
    )
    add("run", metavar="RUN", help="a run directory")
    add("overrides", metavar="KEY=VALUE", nargs="*", help="of the environment, such as device=cpu")

    add = add_command("inspect", "experiment.inspect_data", "show how a model reads a data set")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="overrides as for train")

    summary = "check a model's gradients, and that batching changes no prediction"
    add = add_command("gradcheck", "checks.check_gradients", summary)
    add("overrides", nargs="*", metavar="KEY=VALUE", help="overrides as for train")

    summary = "check a model: gradients, batching, resume, learning and reloading"
    add = add_command("check", "checks.check_model_contract", summary)
    add("overrides", nargs="*", metavar="KEY=VALUE", help="overrides as for train")


def _add_inference_commands(commands: Any) -> None:
    def add_command(name: str, handler: str, summary: str) -> AddArgument:
        add = _add_command(commands, name, f"inference.{handler}", summary)
        add("run", metavar="RUN", help="a run directory, a model directory or an ARPA file")
        add_model_encoding_option(add)
        devices = ["auto", "cpu", "cuda", "mps"]
        add("--device", default="auto", choices=devices, help="auto: cuda if available, else cpu")
        add_trust_code_option(add)
        return add

    def add_input_options(add: AddArgument) -> None:
        add("--encoding", default="utf-8", help="encoding of FILE (default: utf-8)")
        add("--column", help="name or index of the text column, if FILE is a table")

    def add_parser_options(add: AddArgument) -> None:
        add("--tagger", metavar="RUN", help="the tagger that supplies a parser's tags")
        add("--beam", type=int, help="a transition parser's beam width (default: as in training)")
        add("--decoder", choices=["mst", "eisner"], help="for a graph parser (default: as trained)")

    add = add_command("evaluate", "evaluate_file", "score a model on a file, or on its run's data")
    add("file", metavar="FILE", nargs="?", help="a file, a directory or a glob")
    add("--split", choices=["train", "valid", "test"], help="the run's own data, in place of FILE")
    add_input_options(add)
    add("--json", action="store_true", help="print the metrics as JSON")
    add("--tag-column", type=_parse_column, help="for a tagger (default: as in training)")
    add("--label-column", help="for a classifier (default: as in training)")
    add_output_options(add, metavar="FILE", help="write errors: .html, .csv, .tsv, .json or .jsonl")
    add("--cache", action="store_true", help="also score with a neural cache")
    add("--dynamic", action="store_true", help="also score with dynamic evaluation")
    add("--mix", metavar="RUN", help="also score interpolated with this run")
    add("--valid", metavar="FILE", help="text to tune those on (default: the validation split)")
    add_parser_options(add)

    add = add_command("predict", "predict_file", "print a model's predictions for a file")
    add("file", metavar="FILE", nargs="?", default="-", help="default: standard input")
    add_input_options(add)
    summary = "write each input row with its prediction: .csv, .tsv or .jsonl"
    add_output_options(add, metavar="FILE", help=summary)
    add("--raw", action="store_true", help="for a tagger or parser: FILE is raw text")
    add("--keep-lines", action="store_true", help="with --raw, never join hard-wrapped lines")
    formats = ["json", "color", "html", "conllu", "tree"]
    add("--format", choices=formats, help="json or color for a tagger, conllu or tree for a parser")
    add("--constrained", action="store_true", help="a parser keeps the heads and labels in FILE")
    summary = "a language model scores each unknown word as <unk>, as KenLM does"
    add("--closed-vocabulary", action="store_true", help=summary)
    add_parser_options(add)

    add = add_command("suggest", "suggest_words", "print the most probable next words")
    add("text", metavar="TEXT", nargs="*", help="the start of a line")
    add("-k", type=int, default=5, help="number of words (default: 5)")

    add = add_command("generate", "generate_text", "sample text from a language model")
    add("--prompt", default="", help="the text to continue")
    add("--tokens", type=int, help="number of tokens (default: 100)")
    add("--temperature", type=float, help="softmax temperature; 0 is greedy (default: 0.8)")
    add("--top-k", type=int, metavar="K", help="sample from the K most probable tokens")
    add("--top-p", type=float, metavar="P", help="sample from the top tokens of total mass P")
    add("--seed", type=int, help="random seed, for reproducible text")

    add = add_command("parse", "parse_text", "draw a sentence's tree, with each candidate head")
    add("text", metavar="TEXT", nargs="+", help="one or more sentences")
    add("--tags", help="part-of-speech tags, such as 'NOUN VERB', in place of --tagger")
    add("--steps", action="store_true", help="print each transition")
    add_output_options(add, metavar="TREE.svg", help="write the tree as SVG")
    add_parser_options(add)

    ngram = commands.add_parser("ngram", help="explain an n-gram probability, or export as ARPA")
    subcommands = ngram.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_ngram_command(name: str, summary: str) -> AddArgument:
        add = _add_command(subcommands, name, f"inference.{name}_ngrams", summary)
        add("run", metavar="RUN", help="a run directory, a model directory or an ARPA file")
        add_model_encoding_option(add, "--encoding")
        return add

    add = add_ngram_command("explain", "show the counts and back-off weights of the last token")
    add("text", metavar="TEXT", nargs="+", help="the start of a line")
    add = add_ngram_command("export", "write the model in the ARPA format")
    add_output_options(add, default="model.arpa", help="default: model.arpa; may end in .gz")


def _add_analysis_commands(commands: Any) -> None:
    summary = "rank runs, with the mean and standard deviation over seeds or folds"
    add = _add_command(commands, "compare", "analysis.compare_directories", summary)
    add("directories", metavar="DIR", nargs="+", help="run directories, or their parents")
    formats = ["table", "markdown", "csv", "json", "latex", "html"]
    add("--format", choices=formats, help="default: by the extension of --out, or table")
    add("--json", dest="format", action="store_const", const="json", help="--format json")
    add_output_options(add, metavar="FILE", help="the output file, such as report.html")
    add("--curves", metavar="FILE.pdf", help="save the curves, and their points in FILE.csv")
    add("--against", choices=["epochs", "steps", "seconds"], default="epochs", help="the x-axis")
    summary = "measure differences from the best group with this setting; repeatable"
    add("--baseline", metavar="KEY=VALUE", action="append", default=[], help=summary)
    add("--all-settings", action="store_true", help="also show settings implied by the others")

    summary = "plot the gradient norm against the distance back in time"
    add = _add_command(commands, "gradients", "analysis.plot_gradients", summary)
    add("runs", metavar="RUN", nargs="+", help="run directories of neural language models")
    add("--distance", type=int, default=50, help="maximum distance in tokens (default: 50)")
    add("--text", metavar="FILE", help="default: each run's validation split")
    add("--encoding", default="utf-8", help="encoding of FILE (default: utf-8)")
    add_output_options(add, default="gradients.png", help="PNG, SVG or PDF (default: %(default)s)")
    add("--json", action="store_true", help="print the norm at every distance as JSON")
    add_trust_code_option(add)


def _parse_column(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text
