"""Finding files and decoding them. Every reader of text uses this module.

Lines end at LF, CRLF or CR only: U+2028 and similar characters stay inside a line.
"""

import codecs
import glob
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

import smart_open
from backports.zstd import ZstdError

from nlpexp.errors import DataError
from nlpexp.utils import limits

BLOCK_CHARS = 1 << 18
PARAGRAPHS_CHARS = 1 << 23
HEADER_SEARCH_LINES = 10  # a header must be among this many non-empty lines
_LAST_BLANK_LINE = re.compile(r".*\n[ \t]*\n", re.DOTALL)

_SPREADSHEET_ROWS = {
    "semicolons between its fields": re.compile(r"[^ \t;]++;[^\t]+"),
    "commas between its fields": re.compile(r"[^ \t,]++,[^\t]+"),
    "quotation marks around its fields": re.compile(r'"[^"]+"[ \t]+".*"\s*'),
}


def find_files(location: str | os.PathLike[str]) -> list[Path]:
    """Return the sorted files of a path, directory or glob, except hidden files and saved runs."""
    # The prefix that exists is never a pattern, even if it contains brackets.
    path = Path(os.path.expanduser(location))
    root = next((top for top in (path, *path.parents) if os.path.exists(top)), Path())
    if root == path and not root.is_dir():
        return [path]
    pattern = path.relative_to(root)
    names = {
        name
        for each in (pattern, pattern / "**")
        for name in glob.glob(str(each), root_dir=root, recursive=True)
    }
    directories = {Path(name).parent for name in names} - {Path()}
    runs = {directory for directory in directories if _is_run(root / directory)}
    files = {root / name for name in names if runs.isdisjoint(Path(name).parents)}
    if not (found := sorted(file for file in files if _is_file(file))):
        raise DataError(f"Found no file at {location}. Give a file, a directory or a glob.")
    return found


def _is_file(path: Path) -> bool:
    return os.path.lexists(path) and not path.is_dir()  # a broken link is reported when it is read


def _is_run(directory: Path) -> bool:
    return (directory / "train.log").exists() and (directory / "config.yaml").exists()


@contextmanager
def open_binary(path: Path | None) -> Iterator[IO[bytes]]:
    """Open a plain or compressed file, or standard input for None, and explain read errors."""
    try:
        with smart_open.open(path.absolute(), "rb") if path else sys.stdin.buffer as file:
            yield file
    except (OSError, EOFError, ImportError, zlib.error, lzma.LZMAError, ZstdError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(
            f"Cannot read {format_input_name(path)}: {reason}. Check the path and the file."
        ) from None


def format_input_name(path: Path | None) -> str:
    """Return `path` for a message. None is standard input."""
    return str(path or "standard input")


class EncodingError(DataError):
    """A file cannot be decoded. `setting` is the option that names its encoding, if any."""

    def __init__(self, fault: str, setting: str | None = "dataset.encoding= or --encoding") -> None:
        hint = f"name its encoding with {setting} (such as cp1252, utf-16 or gb18030)"
        super().__init__(
            f"{fault} If it is text, {hint if setting else 'save it as UTF-8'}. If it is "
            "compressed, end its name in .gz, .bz2, .xz or .zst."
        )
        self.fault = fault


@contextmanager
def override_encoding_hint(setting: str | None) -> Iterator[None]:
    """Make an `EncodingError` in the block recommend `setting`, or UTF-8 if it is None."""
    try:
        yield
    except EncodingError as error:
        raise EncodingError(error.fault, setting) from None


def check_encoding(encoding: str) -> None:
    """Raise `DataError` unless `encoding` names a text encoding."""
    try:
        "a".encode(encoding)
    except LookupError:
        raise DataError(f"Unknown encoding {encoding}. Try utf-8, utf-16 or cp1252.") from None


def _read_chunks(path: Path | None, encoding: str, by_line: bool = False) -> Iterator[str]:
    """Yield the text, without the byte-order mark of the file or of any concatenated to it."""
    check_encoding(encoding)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), True)
    problem, previous, line_number = f"{format_input_name(path)} is not {encoding} text", "\n", 1
    with open_binary(path) as file:
        read = partial(file.readline if by_line else file.read, BLOCK_CHARS)
        for data in chain(iter(read, b""), [b""]):
            try:
                chunk = decoder.decode(data, final=not data)
            except UnicodeDecodeError as error:
                prefix = error.object[: error.start].decode(error.encoding, "ignore")
                line_number += normalize_newlines(prefix).count("\n")
                invalid = re.findall(rb"(?s).[\x80-\xff]{0,7}", error.object[error.start :])[0]
                escapes = "".join(f"\\x{byte:02x}" for byte in invalid)
                raise EncodingError(
                    f"{problem}: line {line_number} has the bytes {escapes}."
                ) from None
            except UnicodeError as error:
                raise EncodingError(f"{problem}: {error}.") from None
            line_number += chunk.partition("\0")[0].count("\n")
            if "\0" in chunk:  # valid UTF-8, but it occurs only in binary files and UTF-16
                raise EncodingError(f"{problem}: line {line_number} has the bytes \\x00.")
            if text := (previous + chunk).replace("\n\ufeff", "\n")[1:]:
                yield text
            previous = chunk[-1:] or previous


def read_blocks(path: Path | None, encoding: str) -> Iterator[str]:
    """Yield the text in blocks of bounded size that split no word. The last ends with a newline."""
    remainder, chunk = "", "\n"
    for chunk in _read_chunks(path, encoding):
        text = remainder + chunk
        end = text.rfind("\n") + 1 or max(text.rfind(" "), text.rfind("\t")) + 1
        if end := end or (len(text) if len(text) >= BLOCK_CHARS else 0):
            yield text[:end]
        remainder = text[end:]
    if not chunk.endswith("\n"):
        yield remainder + "\n"


def read_paragraphs(path: Path | None, encoding: str) -> Iterator[str]:
    """Yield the text in large blocks, each of which ends at a blank line or with the file."""
    chunks: list[str] = []
    size = paragraph_size = 0
    for chunk in _read_chunks(path, encoding):
        end = found.end() if (found := _LAST_BLANK_LINE.match(chunk)) else 0
        size += len(chunk)
        paragraph_size = len(chunk) - end if end else paragraph_size + len(chunk)
        if paragraph_size > limits.MAX_LINE_CHARACTERS:
            raise DataError(
                f"{format_input_name(path)} has no blank line in {limits.MAX_LINE_CHARACTERS:,} "
                "characters, which is the limit. A blank line ends each sentence; running text "
                "needs --raw."
            )
        if end and size >= PARAGRAPHS_CHARS:
            yield "".join([*chunks, chunk[:end]])
            chunks, size, chunk = [], 0, chunk[end:]
        chunks.append(chunk)
    if text := "".join(chunks):
        yield text


def read_lines(
    path: Path | None, encoding: str, max_length: int = limits.MAX_LINE_CHARACTERS
) -> Iterator[str]:
    """Yield the lines without their newlines. A line over `max_length` characters is an error."""
    parts: list[str] = []  # the parts of the current line
    size, number = 0, 1
    for chunk in _read_chunks(path, encoding, by_line=is_interactive(path)):
        first, *others = chunk.split("\n")
        parts.append(first)
        if (size := size + len(first)) > max_length:
            raise DataError(
                f"{format_input_name(path)}, line {number} has over {max_length:,} characters, "
                "which is the limit. Split it into lines."
            )
        if others:
            yield "".join(parts)
            number += len(others)
            parts = [others.pop()]
            size = len(parts[0])
            yield from others
    if size:
        yield "".join(parts)


def is_interactive(path: Path | None) -> bool:
    """Return whether `path` is standard input from a terminal."""
    return path is None and sys.stdin.isatty()


def join_into_blocks(texts: Iterable[str]) -> Iterator[str]:
    """Yield blocks in which each of `texts` ends with a newline."""
    for group in group_texts(texts):
        yield "".join(normalize_newlines(text).removesuffix("\n") + "\n" for text in group)


def group_texts(texts: Iterable[str], characters: int = BLOCK_CHARS) -> Iterator[list[str]]:
    """Yield lists of consecutive `texts` that total about `characters` characters."""
    group: list[str] = []
    size = 0
    for text in texts:
        group.append(text)
        size += len(text) + 1
        if size >= characters:
            yield group
            group, size = [], 0
    if group:
        yield group


def normalize_newlines(text: str) -> str:
    """Return `text` with CRLF and CR replaced by LF."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_separators(lines: Sequence[str], name: object, hint: str) -> None:
    """Raise `DataError` if most `lines` have a spreadsheet's separators or quoting."""
    for fault, pattern in _SPREADSHEET_ROWS.items():
        found = [line for line in lines if pattern.fullmatch(line)]
        if len(found) > max(1, len(lines) / 2):
            raise DataError(f"{name} has {fault}, as in {found[0]!r:.60}. {hint}")
