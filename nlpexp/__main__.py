"""`python -m nlpexp`, which is the same as the `nlpexp` command."""

from nlpexp.cli.main import run

run()
