"""From a batch of words to an encoder's input arrays: subwords, windows and packing. No torch."""

import bisect
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import regex

from nlpexp.data.sentences import Indices, compute_edges, concatenate_ranges
from nlpexp.data.tokenizers import UNSPACED_SCRIPTS
from nlpexp.errors import SettingsError, import_extra
from nlpexp.nn.padding import Bucket
from nlpexp.tasks.labelled.lexicon import TextBatch
from nlpexp.tasks.transformer.spec import EncoderSpec

OVERLAP_FRACTION = 0.25  # of a window, at least
MIN_WINDOW_SUBWORDS = 4
MIN_ROW_WIDTH = 48
MAX_SEARCHED_ROWS = 128  # a larger batch tries fewer widths
ATTENTION_WIDTH = 1024  # in a row of this width, attention costs about as much as the rest
MAX_CACHED_WORDS = 1 << 18
WORD_START = "▁"

_UNSPACED_CHARACTER = regex.compile(rf"[{UNSPACED_SCRIPTS}\u3001-\u303f\uff01-\uff60]")


class SubwordInputs(NamedTuple):
    """An encoder's input, each [rows, width]. A row holds one or more windows, then padding."""

    ids: Any
    type_ids: Any
    positions: Any  # within the window
    windows: Any  # the window's number, from 1; 0 at padding
    tokens: Any  # the token whose vector the subword is part of; the token count for none


class _Piece(NamedTuple):
    """Consecutive subwords of a window, and the range of them that tokens take vectors from."""

    start: int
    end: int
    owned_start: int
    owned_end: int


class SubwordTokenizer:
    """Builds `SubwordInputs`. Each word is tokenized alone, so its subwords are always known."""

    def __init__(self, spec: EncoderSpec, lowercase: bool, packs: bool) -> None:
        """With `packs`, several windows may share a row."""
        tokenizers = import_extra("tokenizers", "transformers", "A pretrained Transformer")
        self.spec, self.lowercase, self.packs = spec, lowercase, packs
        self.backend = tokenizers.Tokenizer.from_str(spec.tokenizer)
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = {i for i, token in added.items() if token.special} - {spec.unknown_id}
        self.templates = {count: self._read_template(count) for count in (1, 2)}
        min_length = len(self.templates[2]) - 2 + 2 * MIN_WINDOW_SUBWORDS
        if spec.max_length < min_length:
            raise SettingsError(f"embeddings.max_length must be at least {min_length}.")
        self._cache: dict[str, list[int]] = {}

    def _read_template(self, text_count: int) -> list[tuple[int | None, int, int]]:
        """Return each part of a window: its text's index (None if special), id and type id."""
        encoding = self.backend.encode(*[" a"] * text_count)
        parts = list(zip(encoding.sequence_ids, encoding.ids, encoding.type_ids, strict=True))
        return [p for i, p in enumerate(parts) if p[0] is None or not i or p[0] != parts[i - 1][0]]

    def tokenize(self, words: list[str]) -> list[list[int]]:
        """Return the subword ids of each of `words`. None is empty or has a special token."""
        cache = self._cache = self._cache if len(self._cache) < MAX_CACHED_WORDS else {}
        missing = [word for word in words if word not in cache]
        for word, ids in zip(missing, self._encode(missing), strict=True):
            if not self.special_ids.isdisjoint(ids):  # such as "</s>" in a user's text
                ids = [i for i in chain(*self._encode(list(word))) if i not in self.special_ids]
            cache[word] = ids or [self.spec.unknown_id]
        return [cache[word] for word in words]

    def _encode(self, words: list[str]) -> Iterator[list[int]]:
        for word in words:
            text = (word.lower() if self.lowercase else word).encode(errors="replace").decode()
            if _UNSPACED_CHARACTER.match(text):
                yield self._encode_unspaced(text)
            else:  # byte-level BPE needs the space to mark a word's start, and others ignore it
                yield self.backend.encode(" " + text, add_special_tokens=False).ids

    def _encode_unspaced(self, word: str) -> list[int]:
        """Leave out the word-start marker, which SentencePiece adds and Chinese text lacks."""
        encoding = self.backend.encode(word, add_special_tokens=False)
        ids: list[int] = encoding.ids
        if not ids or not encoding.tokens[0].startswith(WORD_START):
            return ids
        if not (bare := encoding.tokens[0].removeprefix(WORD_START)):
            return ids[1:]
        return [self.backend.token_to_id(bare) or ids[0], *ids[1:]]

    def collate(self, batch: TextBatch) -> SubwordInputs:
        """Return the arrays of `batch`. Each subword counts for its token in exactly one window."""
        forms, inverse = np.unique(batch.source.ids[batch.positions], return_inverse=True)
        by_form = self.tokenize([batch.source.forms[index] for index in forms.tolist()])
        form_edges = compute_edges(list(map(len, by_form)))
        indices, token_edges = concatenate_ranges(form_edges[inverse], form_edges[inverse + 1])
        subwords = np.fromiter(chain.from_iterable(by_form), np.int64)[indices]
        owners = np.repeat(np.arange(len(inverse)), np.diff(token_edges))

        # The special tokens follow the subwords, so that every part of a window is a `_Piece`.
        examples = batch.examples.reshape(-1, 1) if self.spec.is_frozen else batch.examples
        template, edges = self.templates[examples.shape[1]], token_edges[batch.offsets].tolist()
        specials = [_Piece(i, i + 1, 0, 0) for i, _ in enumerate(template, len(subwords))]
        capacity = self.spec.max_length - sum(text is None for text, _, _ in template)
        pieces = [
            special if text is None else window[text]
            for rows in examples.tolist()
            for window in split_example([(edges[row], edges[row + 1]) for row in rows], capacity)
            for special, (text, _, _) in zip(specials, template, strict=True)
        ]
        starts, ends, owned_starts, owned_ends = np.array(pieces, np.int64).T
        sources, piece_edges = concatenate_ranges(starts, ends)
        sizes, lengths = ends - starts, np.diff(piece_edges[:: len(template)])
        is_owned = (sources >= owned_starts.repeat(sizes)) & (sources < owned_ends.repeat(sizes))
        _, special_ids, type_ids = zip(*template, strict=True)
        columns = (
            np.concatenate([subwords, special_ids])[sources],
            np.tile(type_ids, len(lengths)).repeat(sizes),
            concatenate_ranges(0 * lengths, lengths)[0],
            np.arange(1, len(lengths) + 1).repeat(lengths),
            np.where(is_owned, owners.take(sources, mode="clip"), len(inverse)),
        )

        offsets, shape = arrange_windows(lengths, self.packs, batch.bucket)
        cells = concatenate_ranges(offsets, offsets + lengths)[0]
        padding = self.spec.config.get("pad_token_id") or 0, 0, 0, 0, len(inverse)
        arrays = [np.full(shape, value, np.int64) for value in padding]
        for array, column in zip(arrays, columns, strict=True):
            array.flat[cells] = column
        return SubwordInputs(*arrays)


def split_example(texts: list[tuple[int, int]], capacity: int) -> list[list[_Piece]]:
    """Return the windows of one or two ranges of subwords, with at most `capacity` in each.

    The shorter of two texts is whole in every window, if it takes no more than half of one.
    """
    lengths = [end - start for start, end in texts]
    if sum(lengths) <= capacity:
        return [[_Piece(*text, *text) for text in texts]]
    first = min(lengths[0], max(capacity // 2, capacity - sum(lengths[1:])))
    sizes = first, capacity - first
    splits = [_split_range(*text, size) for text, size in zip(texts, sizes, strict=False)]
    return [
        [each[i] if i < len(each) else _Piece(*each[-1][:2], 0, 0) for each in splits]
        for i in range(max(map(len, splits)))
    ]


def _split_range(start: int, end: int, size: int) -> list[_Piece]:
    """Return evenly spaced windows of `size`. Each owns its half of an overlap."""
    size = min(size, end - start)
    stride = size - int(size * OVERLAP_FRACTION)
    count = 1 + -(-(end - start - size) // stride)
    starts = [start + (end - start - size) * i // max(1, count - 1) for i in range(count)]
    cuts = [start, *((starts[i - 1] + size + starts[i]) // 2 for i in range(1, count)), end]
    return [_Piece(each, each + size, *cuts[i : i + 2]) for i, each in enumerate(starts)]


def arrange_windows(
    lengths: Indices, packs: bool, bucket: Bucket | None
) -> tuple[Indices, tuple[int, int]]:
    """Return each window's flat offset in an array [rows, width], and that shape."""
    longest, total = int(lengths.max()), int(lengths.sum())
    width = max(longest, min(total, MIN_ROW_WIDTH)) if packs else longest
    widths = [bucket.fit_length("subword_width", width) if bucket else width]
    if packs and not bucket:  # which width leaves the least padding depends on all the lengths
        step = max(4, width // (8 if total < MAX_SEARCHED_ROWS * width else 2))
        widths += range(width + step, 2 * width + 1, step)

    def arrange(width: int) -> tuple[Indices, tuple[int, int]]:
        offsets = _pack_windows(lengths, width) if packs else width * np.arange(len(lengths))
        row_count = int(offsets.max()) // width + 1
        return offsets, (bucket.fit_size("subword_rows", row_count) if bucket else row_count, width)

    def estimate_cost(shape: tuple[int, int]) -> int:
        return shape[0] * shape[1] * (ATTENTION_WIDTH + shape[1])

    return min(map(arrange, widths), key=lambda result: estimate_cost(result[1]))


def _pack_windows(lengths: Indices, width: int) -> Indices:
    """Return flat offsets in rows of `width`, by best-fit decreasing bin packing."""
    offsets, row_count = np.empty_like(lengths), 0
    rows: list[tuple[int, int]] = []  # sorted: free cells, row index
    order = np.argsort(-lengths, kind="stable")
    for index, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if (best := bisect.bisect_left(rows, (length, 0))) < len(rows):
            free, row = rows.pop(best)
        else:
            free, row, row_count = width, row_count, row_count + 1
        offsets[index] = (row + 1) * width - free
        bisect.insort(rows, (free - length, row))
    return offsets
