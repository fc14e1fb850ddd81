"""The vector files of word2vec (text or binary), GloVe and fastText, plain or compressed."""

import io
import re
import struct
import unicodedata
from array import array
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.formats.text import EncodingError, check_encoding, open_binary
from nlpexp.errors import DataError
from nlpexp.utils import limits
from nlpexp.utils.files import compressed_write

VectorTable = NDArray[np.float32]  # [words, dim]

_ESCAPE = "surrogateescape"  # the original tools truncate words, even inside a character
_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
_HEADER = re.compile(rb"\s*(\d{1,18})[ \t]+(\d{1,18})\s*")
_NUMBER = re.compile(rb"[-+]?([\d.]++(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
# A word that ends with the start of a UTF-8 sequence, other than a Latin-1 letter as in café.
_TRUNCATED = re.compile(
    r"[^\udc80-\udcff]*[\udcc2-\udcf4][\udc80-\udcbf]{0,2}(?<![a-z][\udcdf-\udcff])"
)


def read_vectors(
    path: Path, limit: int | None = None, encoding: str = "utf-8"
) -> tuple[list[str], VectorTable]:
    """Return the first `limit` words and their vectors. A repeated word keeps its first vector."""
    check_encoding(encoding)
    try:
        with open_binary(path) as raw, io.TextIOWrapper(raw, encoding, _ESCAPE) as file:
            is_fasttext = raw.peek(4).startswith(_FASTTEXT_MAGIC)  # type: ignore[attr-defined]
            # Fields are split as bytes, so that Unicode spaces stay inside words.
            texts = iter(partial(file.readline, limits.MAX_LINE_CHARACTERS), "")
            numbered = enumerate((text.encode(errors=_ESCAPE) for text in texts), start=1)
            parsed = None if is_fasttext else _parse_text(numbered, path, limit, encoding)
        words, table = parsed or _read_binary(path, limit, encoding, is_fasttext)
    except UnicodeError:
        raise EncodingError(f"{path} is not {encoding} text.") from None
    if not words or not np.isfinite(table).all():
        raise DataError(f"{path} holds no vectors, or numbers that are not finite.")
    non_ascii = {word for word in words if not word.isascii()}
    invalid = [word for word in non_ascii if re.search("[\udc80-\udcff]", word)]
    if 2 * len(invalid) > len(non_ascii) and not all(map(_TRUNCATED.fullmatch, invalid)):
        raise EncodingError(f"The words in {path} are not {encoding.upper()}.")
    renamed = {
        w: nfc for w in non_ascii if (nfc := unicodedata.normalize("NFC", w)) not in non_ascii
    }
    renamed |= {w: w.encode(errors=_ESCAPE).decode(errors="backslashreplace") for w in invalid}
    words = [renamed.get(word, word) for word in words]
    rows = sorted({word: row for row, word in reversed(list(enumerate(words)))}.values())
    return ([words[row] for row in rows], table[rows]) if len(rows) < len(words) else (words, table)


@np.errstate(over="ignore")  # the caller rejects numbers that are not finite
def _parse_text(
    numbered: Iterator[tuple[int, bytes]], path: Path, limit: int | None, encoding: str
) -> tuple[list[str], VectorTable] | None:
    """Return the words and vectors of UTF-8 lines, or None for the binary word2vec format."""
    first_line = next(numbered, (1, b""))[1].removeprefix("\ufeff".encode())  # later, it is a word
    lines = (pair for pair in chain([(1, first_line)], numbered) if pair[1].strip())
    (top, first), (_, second) = head = [next(lines, (0, b"")) for _ in range(2)]
    if b"\0" in first:
        raise EncodingError(f"{path} holds no word2vec, GloVe or fastText vectors in {encoding}.")
    _check_length(first, top, path)
    header, excerpt = _HEADER.fullmatch(first), first[:40].decode(errors="replace")
    count, dim = map(int, header.groups()) if header else (0, _count_numbers(first))
    as_plain = second.replace(b",", b".").replace("−".encode(), b"-")  # invalid text, not binary
    if header and _count_numbers(as_plain) < min(dim, 3):
        return None
    if not dim:
        raise DataError(
            f"{path} does not start as a vector file does: with a word and its numbers, or the "
            f"counts of words and dimensions, separated by spaces or tabs. Found {excerpt!r}."
        )
    if header and _count_numbers(second) > dim:
        raise _make_error(path, f"line {head[1][0]} has more than the {dim} numbers of the header")
    words, values = [], array("f")
    for number, line in islice(chain(head[bool(header) : 1 + bool(second)], lines), limit):
        _check_length(line, number, path)
        word, *numbers = line.rsplit(maxsplit=dim)  # a word may contain spaces
        try:
            if re.search(rb"\s-?\d+\.\d{3}", word):  # a surplus number, or two joined lines
                raise ValueError
            values.frombytes(np.array(numbers, np.float32).reshape(dim).data.cast("B"))
        except ValueError:
            raise _make_error(path, f"line {number} is not a word and {dim} numbers") from None
        words.append(word.strip().decode(errors=_ESCAPE))
    sample = words[1:100] or words
    if 2 * sum(bool(re.search(r"[ \t][^ \t]*\d", word)) for word in sample) > len(sample):
        raise DataError(
            f"{path}, line {top} ends in fewer plain numbers than most lines have fields. "
            f"Remove any title, and write numbers as in -0.5. Found {excerpt!r}."
        )
    if len(words) < min(count, limit or count):
        raise DataError(
            f"{path} has {len(words):,} words, and line {top} promises {count:,}. If none is "
            "missing, correct that number. Otherwise download or copy the file again."
        )
    return words, np.frombuffer(values, np.float32).reshape(-1, dim)


def _check_length(line: bytes, number: int, path: Path) -> None:
    if len(line) >= (maximum := limits.MAX_LINE_CHARACTERS):
        raise DataError(
            f"{path}, line {number} has over {maximum:,} characters, which is the limit."
        )


def _count_numbers(line: bytes) -> int:
    """Return how many numbers end `line`, after its first field."""
    return sum(1 for _ in takewhile(_NUMBER.fullmatch, line.split()[:0:-1]))


def _read_binary(
    path: Path, limit: int | None, encoding: str, is_fasttext: bool
) -> tuple[list[str], VectorTable]:
    from gensim.models import KeyedVectors, fasttext

    name, options = str(path.absolute()), {"encoding": encoding, "unicode_errors": _ESCAPE}
    try:
        if is_fasttext:
            vectors: Any = fasttext.load_facebook_vectors(name, encoding)
        else:
            vectors = KeyedVectors.load_word2vec_format(name, binary=True, limit=limit, **options)
    except NotImplementedError:
        hint = "Give the .vec file that fastText saved beside it."
        raise DataError(f"{path} is a supervised fastText model. {hint}") from None
    except (EOFError, AssertionError, ValueError, struct.error) as error:
        raise _make_error(path, f"its vectors do not match its header ({error})") from None
    words = list(vectors.key_to_index)[:limit]
    return words, vectors.vectors[: len(words)]


def _make_error(path: Path, problem: str) -> DataError:
    return DataError(f"{path} is cut off or damaged: {problem}. Download or copy it again.")


def write_vectors(path: Path, words: list[str], table: VectorTable, binary: bool) -> None:
    """Write word2vec's text or `binary` format. A space in a word becomes an underscore."""
    line = " ".join(["%.9g"] * table.shape[1])  # enough digits for the same float32
    with compressed_write(path) as file:
        file.write(b"%d %d\n" % table.shape)
        for word, row in zip(words, table.astype("<f4", copy=False), strict=True):
            numbers = row.tobytes() if binary else (line % tuple(row.tolist())).encode()
            file.write(b"%s %s\n" % (word.replace(" ", "_").encode(), numbers))
