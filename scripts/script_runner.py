"""The options and the error handling that the example scripts share."""

import io
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

import nlpexp


def run_script(parser: ArgumentParser, main: Callable[[Namespace], None]) -> None:
    """Add the shared options to `parser`, call `main`, and print any error as a message."""
    parser.add_argument("--encoding", default="utf-8", help="of the files (default: utf-8)")
    parser.add_argument("--trust-code", action="store_true", help="run a model's own code")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        main(parser.parse_args())
    except nlpexp.NlpexpError as error:
        sys.exit(f"Error: {error}")
