"""Errors that a user can fix. The command line prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

_TORCH_MEMORY_MESSAGES = "allocate memory", "out of memory", "size calculation overflowed"


class NlpexpError(Exception):
    """Base class of the errors whose message names the cause and the fix."""


class SettingsError(NlpexpError):
    """A setting is unknown, out of range, or does not apply."""


class DataError(NlpexpError):
    """Input data is missing or cannot be read."""


class RunError(NlpexpError):
    """A run directory or saved model does not support the requested operation."""


class DivergenceError(NlpexpError):
    """The loss or the weights are no longer finite."""


class Pruned(Exception):
    """A hyperparameter search stopped a trial early."""


class Interrupted(KeyboardInterrupt):
    """Training stopped on one of `signals`, after saving a checkpoint."""

    def __init__(self, signals: list[int]) -> None:
        super().__init__()
        self.signals = signals


@contextmanager
def translate_memory_errors(hint: str) -> Iterator[None]:
    """Turn Python's and torch's allocation failures into a `SettingsError` that ends in `hint`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or any(m in str(error) for m in _TORCH_MEMORY_MESSAGES):
            raise SettingsError(f"Out of memory. {hint}") from None
        raise


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the choice closest to `word`, or "" if none is close."""
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.7)
    return f" Did you mean {matches[0]}?" if matches else ""


def make_unknown_word_error(
    word: str, words: Sequence[str], source_name: str = "the vocabulary"
) -> DataError:
    """Return the error for a missing `word`, with suggestions from the first 200,000 `words`."""
    matches = difflib.get_close_matches(word, words[:200_000], n=3, cutoff=0.7)
    hint = f" Near spellings: {', '.join(matches)}." if matches else ""
    return DataError(f"'{word}' is not in {source_name}.{hint}")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional `module`. If it is missing, the error says to install `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not module.startswith(error.name or "?"):
            raise
        raise NlpexpError(
            f"{purpose} needs the {module.rpartition('.')[2]} package. "
            f"Run pip install 'nlpexp[{extra}]', or in a checkout: pip install '.[{extra}]'"
        ) from None
