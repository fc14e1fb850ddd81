"""File hashes, JSON, and atomic writes: a crash leaves either the old content or the new."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO


def fsync_file(path: Path) -> None:
    """Flush the file at `path` to disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Make an `OSError` name `path`, in place of a temporary file or (for ENOSPC) no file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) if error.errno else error from None


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` on success. Allows one writer at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _get_temporary_path(path)
    with add_path_to_errors(path):
        temporary_path.unlink(missing_ok=True)  # in an untrusted directory, it may be a symlink
        try:
            yield temporary_path
            fsync_file(temporary_path)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield `path` if it exists, or else a temporary directory that is renamed to it on success."""
    if path.exists():
        yield path
        return
    shutil.rmtree(temporary_path := _get_temporary_path(path), ignore_errors=True)
    temporary_path.mkdir(parents=True)
    try:
        yield temporary_path
        temporary_path.rename(path)
    except OSError as error:
        if isinstance(error.filename, str):
            error.filename = error.filename.replace(str(temporary_path), str(path))
        raise
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


def _get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.part")  # fixed, so the next write removes a stale one


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` on success."""
    with atomic_path(path) as temporary_path, temporary_path.open("wb") as file:
        yield file


@contextmanager
def compressed_write(path: Path) -> Iterator[IO[bytes]]:
    """Like `atomic_write`, with compression if `path` ends in .gz, .bz2, .xz or .zst."""
    from smart_open.compression import compression_wrapper  # slow to import

    options = {"compresslevel": 1} if path.suffix.lower() == ".gz" else None
    with (
        atomic_write(path) as raw,
        compression_wrapper(raw, "wb", filename=path.name, compression_kwargs=options) as file,
    ):
        yield file


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    """Write `content` to `path` atomically."""
    with atomic_write(path) as file:
        file.write(content)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    """Write `value` to `path` atomically. For large values, `indent=None` is much faster."""
    write_bytes(path, encode_json(value, indent))


def encode_json(value: Any, indent: int | None = 1) -> bytes:
    """Return `value` as JSON in UTF-8, with a final newline."""
    text = json.dumps(value, indent=indent, ensure_ascii=False) + "\n"
    return text.encode(errors="backslashreplace")


def read_json(path: Path) -> Any:
    """Return the value in the JSON file at `path`."""
    return json.loads(path.read_bytes())


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hash_stream(file)


def hash_stream(file: Any) -> str:
    """Return the hexadecimal SHA-256 of the rest of the binary `file`."""
    return hashlib.file_digest(file, "sha256").hexdigest()
