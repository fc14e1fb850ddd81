"""Log handlers for the terminal and a run's `train.log`, and their interplay with Hydra's."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from nlpexp.utils.formatting import escape_control_characters

_logger = logging.getLogger("nlpexp")


class _ConsoleHandler(logging.Handler):
    def __init__(self, level: int, stream: TextIO) -> None:
        super().__init__(level)
        self.stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        """Write above the progress bar. Errors are ignored, since the line is in train.log."""
        try:
            tqdm.write(escape_control_characters(record.getMessage()), file=self.stream)
            self.stream.flush()
        except UnicodeEncodeError:
            pass
        except OSError:  # a closed pipe or a full disk, on which Python would fail again at exit
            with suppress(OSError), open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), self.stream.fileno())


class _FileHandler(logging.FileHandler):
    """Ignores a full disk, which the run's next save reports once and without a traceback."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class _BufferHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


def log_to_console(
    quiet: bool = False, stream: TextIO | None = None
) -> AbstractContextManager[Any]:
    """Return a context that prints messages to `stream` (stdout); with `quiet`, only warnings."""
    level = logging.WARNING if quiet else logging.INFO
    return _attach_handler(_ConsoleHandler(level, stream or sys.stdout))


def ensure_console() -> AbstractContextManager[Any]:
    """Return `log_to_console()`, unless this process prints messages already."""
    return nullcontext() if any(map(_is_console, _logger.handlers)) else log_to_console()


def is_quiet() -> bool:
    """Return whether the terminal shows no informational messages, and so no progress bar."""
    return not any(_is_console(h) and h.level <= logging.INFO for h in _logger.handlers)


@contextmanager
def buffer_log_records() -> Iterator[list[logging.LogRecord]]:
    """Yield a list that collects the records logged before a run has a log file."""
    with _attach_handler(handler := _BufferHandler()):
        yield handler.records


@contextmanager
def detach_handlers() -> Iterator[None]:
    """Suspend the current handlers, for a nested run or a rank above 0."""
    handlers, _logger.handlers = _logger.handlers, []
    try:
        yield
    finally:
        _logger.handlers = handlers


def log_to_file(path: Path, records: list[logging.LogRecord]) -> AbstractContextManager[Any]:
    """Return a context that appends the earlier `records`, and then all messages, to `path`."""
    if any(getattr(handler, "baseFilename", None) == str(path) for handler in _logger.handlers):
        return nullcontext()  # hydra/job_logging writes this file
    if path.is_symlink():  # in an untrusted run directory, it could point to any file
        path.unlink()
    handler = _FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for record in records:
        handler.handle(record)
    return _attach_handler(handler)


@contextmanager
def follow_hydra_logging(hydra_config: Any) -> Iterator[None]:
    """Apply the `job_logging` and `verbose` of `hydra_config`, which Hydra has just configured."""
    verbose, root = hydra_config.verbose, logging.getLogger()
    names = [verbose] if isinstance(verbose, str) else verbose or []
    is_verbose = verbose is True or any(name.partition(".")[0] == "nlpexp" for name in names)
    handlers, root_handlers = _logger.handlers, root.handlers
    if hydra_config.job_logging.get("root"):  # its handlers replace the console's
        _logger.handlers = [*(h for h in handlers if not _is_console(h)), *root.handlers]
        for handler in root.handlers if not is_verbose else ():
            handler.addFilter(_is_not_own_debug_record)
    elif verbose:
        handler = logging.StreamHandler(sys.stdout)
        handler.setFormatter(
            logging.Formatter("[%(asctime)s][%(name)s][%(levelname)s] %(message)s")
        )
        root.handlers = [*root.handlers, handler]
        if is_verbose:
            _logger.handlers = [*(h for h in handlers if not _is_console(h)), handler]
    try:
        yield
    finally:
        _logger.handlers, root.handlers = handlers, root_handlers


@contextmanager
def restore_logging() -> Iterator[None]:
    """Undo Hydra's changes to the loggers on exit, so that they do not reach the next run."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    states = {
        each: (each.level, each.disabled) for each in loggers if isinstance(each, logging.Logger)
    }
    root_handlers = list(logging.root.handlers)
    try:
        yield
    finally:
        for handler in set(logging.root.handlers).difference(root_handlers):
            handler.close()
        logging.root.handlers = root_handlers
        for logger, (level, is_disabled) in states.items():
            logger.disabled = is_disabled
            if logger.level != level:
                logger.setLevel(level)


def _is_console(handler: logging.Handler) -> bool:
    return isinstance(handler, _ConsoleHandler)


def _is_not_own_debug_record(record: logging.LogRecord) -> bool:
    return record.levelno > logging.DEBUG or not record.name.startswith("nlpexp.")


@contextmanager
def _attach_handler(handler: logging.Handler) -> Iterator[None]:
    level, propagate = _logger.level, _logger.propagate
    _logger.setLevel(logging.DEBUG)
    _logger.propagate = False
    _logger.addHandler(handler)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        handler.close()
        _logger.setLevel(level)
        _logger.propagate = propagate
