"""An n-gram model's trie, and its serialization in the ARPA format of KenLM and SRILM."""

import math
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.formats.text import read_lines
from nlpexp.data.tokenizers import EOS, UNK
from nlpexp.data.vocabulary import Ids, Vocabulary
from nlpexp.errors import DataError
from nlpexp.utils.files import compressed_write

MAX_PREAMBLE_LINES = 1000  # above \data\
MISSING_UNK_LOG_PROBABILITY = -100.0  # in a file without <unk>, as in KenLM
WRITE_BLOCK_SIZE = 1 << 16  # n-grams
_COUNT = re.compile(r"ngram\s+\d+\s*=\s*(\d{1,18})")
_FIELD = re.compile(r"[^ \t]+")  # as in KenLM, a word may contain any other whitespace
_ESCAPE = re.compile(r"<U\+([0-9A-F]{4})>")
_NEEDS_ESCAPE = re.compile(r"[ \t\v\f]|^<(?=(/?s|UNK)>$)|<(?=U\+[0-9A-F]{4}>)")
_SPECIAL_TOKENS = {"<s>": EOS, "</s>": EOS, "<UNK>": UNK}

NumberedLines = Iterator[tuple[int, str]]


class Trie(NamedTuple):
    """An n-gram model in back-off form, as sorted arrays. Logarithms are to base e.

    Node 0 is the empty context, node 1 + w is the word w, and longer n-grams follow by length.
    `<eos>` also stands for the start of a line. A word's probability is that of the longest n-gram
    in the trie, times the back-off weight of each longer context.
    """

    levels: Ids  # the first node of each length from 0 to the order, and then the node count
    words: Ids  # [nodes], the last word
    counts: Ids  # [nodes]
    adjusted_counts: Ids  # [contexts], the counts that smoothing used
    log_probabilities: NDArray[np.float32]  # [nodes]
    starts: Ids  # [contexts + 1], the first child; children are sorted by word
    log_weights: NDArray[np.float32]  # [contexts], the nodes that are shorter than the order

    @property
    def order(self) -> int:
        """The length of the longest n-grams."""
        return len(self.levels) - 2

    def get_children(self, node: int) -> slice:
        """Return the nodes of the n-grams that extend `node` by one word."""
        return slice(*self.starts[node : node + 2])

    def get_words(self, nodes: Ids, length: int) -> Ids:
        """Return the word ids [nodes, length] of n-grams that all have this `length`."""
        columns = []
        for _ in range(length):
            columns.append(self.words[nodes])
            nodes = (self.starts.searchsorted(nodes, "right") - 1).astype(np.int32)
        return np.stack(columns[::-1], 1)

    def is_valid(self, vocabulary_size: int) -> bool:
        """Return whether all lookups stay inside the arrays, which the kernels do not check."""
        dtypes = ["float32" if name.startswith("log_") else "int32" for name in self._fields]
        if [(a.dtype.name, a.ndim) for a in self] != [(dtype, 1) for dtype in dtypes]:
            return False
        if self.order < 1 or (np.diff(self.levels) < 0).any():
            return False
        contexts, nodes = self.levels[-2:].tolist()
        return bool(
            list(map(len, self[1:])) == [nodes, nodes, contexts, nodes, contexts + 1, contexts]
            and self.levels[:3].tolist() == [0, 1, 1 + vocabulary_size]
            and np.array_equal(self.starts[self.levels[:-1]], self.levels[1:])
            and (self.starts[1:] >= self.starts[:-1]).all()
            and self.words.view(np.uint32).max() < vocabulary_size
        )


class _Section(NamedTuple):
    """An ARPA file's n-grams of one length. Logarithms are to base 10."""

    words: Ids  # [n-grams, length]
    log_probabilities: NDArray[np.float64]
    log_weights: NDArray[np.float64]

    def take(self, rows: Any) -> "_Section":
        return _Section(*(column[rows] for column in self))


def read_arpa(path: Path, encoding: str) -> tuple[Trie, Vocabulary]:
    """Return the model in the ARPA file at `path`, or raise `DataError` if it is malformed."""
    numbered = enumerate(read_lines(path, encoding), start=1)
    lines = ((number, text) for number, line in numbered if (text := line.strip(" \t")))
    word_ids: dict[str, int] = {}  # in the file's spelling and order
    sizes = _read_header(lines, path)
    sections = [_read_section(lines, n + 1, sizes, word_ids, path) for n in range(len(sizes))]
    if number := next((number for number, line in lines if line.lower() == "\\data\\"), None):
        raise DataError(f"{path}, line {number} starts a second model. Put each in its own file.")
    if not {"<s>", "</s>"} <= word_ids.keys():
        raise DataError(f"{path} lacks <s> or </s> among its 1-grams, so it cannot score a line.")

    # <eos> gets the back-off weight of <s>, and the probability of </s>.
    start, end, unigrams = word_ids["<s>"], word_ids["</s>"], sections[0]
    unigrams.log_weights[end] = unigrams.log_weights[start]
    tokens, scores = _convert_to_tokens(word_ids), unigrams.log_probabilities
    order = [row for row in np.argsort(-scores, kind="stable") if row != start]
    # ARPA has no counts, so the vocabulary gets the expected counts in a billion tokens.
    counts = {tokens[row]: max(1, round(10 ** (9 + scores[row]))) for row in order}
    vocabulary = Vocabulary.from_counts(counts | {UNK: counts.get(UNK, 0)})

    ids = vocabulary.encode(tokens)
    for length, section in enumerate(sections, start=1):
        words = section.words
        is_unused = (words[:, :-1] == end).any(1) | (words[:, int(length > 1) :] == start).any(1)
        sections[length - 1] = section._replace(words=ids[words]).take(~is_unused)
    if UNK not in counts:
        words = np.array([[vocabulary.unk]], np.int32)
        unknown = _Section(words, np.array([MISSING_UNK_LOG_PROBABILITY]), np.zeros(1))
        sections[0] = _concatenate(sections[0], unknown)
    return _convert_to_trie(_restore_pruned(sections, path)), vocabulary


def _read_header(lines: NumberedLines, path: Path) -> list[int]:
    """Return the declared number of n-grams of each length, and consume the first heading."""
    if any(line.lower() == "\\data\\" for _, line in islice(lines, MAX_PREAMBLE_LINES)):
        sizes = []
        while count := _COUNT.fullmatch(line := next(lines, (0, ""))[1].lower()):
            sizes.append(int(count[1]))
        if sizes and line == "\\1-grams:":
            return sizes
    raise DataError(
        f"{path} does not start as an ARPA file does, with \\data\\ and the counts of its n-grams. "
        "Give a run directory or an ARPA file. For word vectors, use nlpexp vectors."
    )


def _read_section(
    lines: NumberedLines, length: int, sizes: list[int], word_ids: dict[str, int], path: Path
) -> _Section:
    """Read the n-grams of `length`, and consume the next heading. 1-grams extend `word_ids`."""
    words, scores, weights = array("i"), array("d"), array("d")
    for number, line in lines:
        if line[0] == "\\":
            heading = f"\\{length + 1}-grams:" if length < len(sizes) else "\\end\\"
            if line.lower() != heading:
                raise DataError(f"{path}, line {number} should be {heading}, to match the header.")
            break
        fields = _FIELD.findall(line)
        try:
            (weight,) = fields[1 + length :] or ["0"]
            scores.append(float(fields[0]))
            weights.append(float(weight))
            if length == 1:
                word_ids.setdefault(fields[1], len(word_ids))
            words.extend(map(word_ids.__getitem__, fields[1 : 1 + length]))
            is_valid = scores[-1] <= 0 and weights[-1] < math.inf
            if not is_valid or len(words) != length * len(weights):
                raise ValueError
        except (ValueError, IndexError):
            raise DataError(
                f"{path}, line {number} is not a log-probability, {length} words and an optional "
                f"back-off weight, separated by tabs or spaces: {line!r:.80}."
            ) from None
        except KeyError as word:
            raise DataError(f"{path}, line {number} has {word}, which is not a 1-gram.") from None
    else:
        raise DataError(f"{path} is truncated: it does not end with \\end\\. Copy it again.")
    if length == 1 and len(word_ids) < len(weights):
        raise DataError(f"{path} lists one of its 1-grams twice.")
    if (size := sizes[length - 1]) != len(weights):
        raise DataError(f"{path} declares {size:,} {length}-grams, and has {len(weights):,}.")
    word_table = np.array(words, np.int32).reshape(-1, length)
    return _Section(word_table, np.array(scores), np.array(weights))


def _convert_to_tokens(words: Iterable[str]) -> list[str]:
    """Unescape `words`. If two would collide, such as <unk> and <UNK>, one keeps its spelling."""
    tokens = {word: _SPECIAL_TOKENS.get(word) or _unescape(word) for word in words}
    used = {EOS, *(word for word, token in tokens.items() if word == token)}
    for word, token in tokens.items():
        if word == EOS:  # an ordinary word in ARPA
            tokens[word] = "<U+003C>eos>"
        elif token in used and word not in ("<s>", "</s>"):
            tokens[word] = word
        used.add(tokens[word])
    return list(tokens.values())


def _unescape(word: str) -> str:
    return unicodedata.normalize("NFC", _ESCAPE.sub(lambda code: chr(int(code[1], 16)), word))


def _encode_keys(words: Ids) -> NDArray[np.bytes_]:
    """Return a byte string for each row of `words`, which sort as the rows do."""
    return np.ascontiguousarray(words, ">u4").view(f"S{4 * words.shape[1]}")[:, 0]


def _concatenate(*sections: _Section) -> _Section:
    return _Section(*map(np.concatenate, zip(*sections, strict=True)))


def _restore_pruned(sections: list[_Section], path: Path) -> list[_Section]:
    """Sort `sections`, and add each n-gram's missing prefix and suffix with a score of NaN."""
    sections, longer = sections.copy(), np.empty((0, len(sections) + 1), np.int32)
    for index in reversed(range(len(sections))):
        required = np.concatenate([longer[:, :-1], longer[:, 1:]])
        placeholders = _Section(required, np.full(len(required), np.nan), np.zeros(len(required)))
        merged, size = _concatenate(sections[index], placeholders), len(sections[index].words)
        first_rows = np.unique(_encode_keys(merged.words), return_index=True)[1]
        if (first_rows < size).sum() < size:
            raise DataError(f"{path} lists one of its {index + 1}-grams twice.")
        sections[index] = merged.take(first_rows)
        longer = sections[index].words
    return sections


def _convert_to_trie(sections: list[_Section]) -> Trie:
    levels = np.cumsum([0, 1, *(len(section.words) for section in sections)], dtype=np.int32)
    starts = [levels[1:2]]
    for shorter, section, first in zip(sections, sections[1:], levels[2:], strict=False):
        keys, is_pruned = _encode_keys(shorter.words), np.isnan(section.log_probabilities)
        parents = keys.searchsorted(_encode_keys(section.words[:, :-1]))
        suffixes = keys.searchsorted(_encode_keys(section.words[is_pruned, 1:]))
        backed_off = shorter.log_weights[parents[is_pruned]] + shorter.log_probabilities[suffixes]
        section.log_probabilities[is_pruned] = backed_off
        starts.append(first + parents.searchsorted(np.arange(len(keys))))

    def to_natural_log(columns: list[Any]) -> Any:
        return (np.concatenate([[0], *columns]) * math.log(10)).astype(np.float32)

    context_count, node_count = levels[-2:]
    return Trie(
        levels,
        words=np.concatenate([[0], *(s.words[:, -1] for s in sections)]).astype(np.int32),
        counts=np.zeros(node_count, np.int32),
        adjusted_counts=np.zeros(context_count, np.int32),
        log_probabilities=to_natural_log([section.log_probabilities for section in sections]),
        starts=np.concatenate([*starts, [node_count]]).astype(np.int32),
        log_weights=to_natural_log([section.log_weights for section in sections[:-1]]),
    )


def write_arpa(path: Path, trie: Trie, vocabulary: Vocabulary) -> None:
    """Write `trie` to `path` in the ARPA format, compressed as the suffix of `path` says."""
    with compressed_write(path) as file:
        for text in _format_arpa(trie, vocabulary):
            file.write(text.encode())


def _format_arpa(trie: Trie, vocabulary: Vocabulary) -> Iterator[str]:
    escaped = [_NEEDS_ESCAPE.sub(lambda c: f"<U+{ord(c[0]):04X}>", t) for t in vocabulary.tokens]
    context_words, last_words = np.array(escaped, object), np.array(escaped, object)
    context_words[vocabulary.eos], last_words[vocabulary.eos] = "<s>", "</s>"

    # KenLM requires a section of bigrams, but it may be empty.
    sizes = [*np.diff(trie.levels[1:]).tolist(), 0][: max(2, trie.order)]
    sizes[0] += 1  # <s>
    yield "\\data\\\n" + "".join(f"ngram {n}={size}\n" for n, size in enumerate(sizes, 1))
    for length in range(1, len(sizes) + 1):
        yield f"\n\\{length}-grams:\n"
        if length == 1:
            weight = trie.log_weights[1 + vocabulary.eos] if trie.order > 1 else 0
            yield f"-99\t<s>\t{weight / math.log(10):.7g}\n"
        first = trie.levels[length]
        end = trie.levels[length + 1] if length <= trie.order else first
        for start in range(first, end, WRITE_BLOCK_SIZE):
            nodes = np.arange(start, min(end, start + WRITE_BLOCK_SIZE), dtype=np.int32)
            *context, last = trie.get_words(nodes, length).T
            columns = [trie.log_probabilities[nodes] / math.log(10)]
            columns += [*(context_words[ids] for ids in context), last_words[last]]
            template = "%.7g\t" + " ".join(["%s"] * length)
            if length < trie.order:
                weights = trie.log_weights[nodes] / math.log(10)
                columns.append(np.where(last == vocabulary.eos, 0, weights))
                template += "\t%.7g"
            rows = zip(*(column.tolist() for column in columns), strict=True)
            yield "".join(map(f"{template}\n".__mod__, rows))
    yield "\n\\end\\\n"
