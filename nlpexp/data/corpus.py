"""Running text as memory-mapped token ids, cached by content."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np

from nlpexp.data.download import ensure_cached
from nlpexp.data.formats.text import BLOCK_CHARS
from nlpexp.data.labels import LabelSettings
from nlpexp.data.sources import Dataset, MemoryText, Text
from nlpexp.data.split_settings import SplitSettings
from nlpexp.data.splits import (
    NO_HASHES,
    Hashes,
    Lines,
    Mask,
    Overlap,
    Span,
    TokenTable,
    check_splits_differ,
    count_overlap,
    hold_out_lines,
    log_overlap,
    split_tokens_by_position,
)
from nlpexp.data.tokenizers import EOS, UNK, Tokenizer, choose_tokenizer
from nlpexp.data.vocabulary import (
    Ids,
    TextStatistics,
    Vocabulary,
    count_characters,
    summarize_splits,
)
from nlpexp.errors import DataError, SettingsError
from nlpexp.utils import limits
from nlpexp.utils.files import hash_file, read_json, write_json

log = logging.getLogger(__name__)

_FORMAT = 3  # increment it whenever the same text and settings would encode differently
_CHUNK_TOKENS = 1 << 20
_MIN_BULK_TOKENS = 1 << 20  # after which a text is likely long enough to repay loading a kernel
_BULK_BLOCK_COUNT = 8  # joined for the kernel, since the cost is mostly per distinct word


@dataclass(frozen=True)
class Corpus:
    """The encoded splits of a data set, with their tokenizer and vocabulary."""

    tokenizer: Tokenizer
    vocabulary: Vocabulary
    splits: dict[str, Ids]
    facts: dict[str, Any]  # sizes and hashes of the vocabulary and splits, for metrics.json
    overlap: Overlap  # in distinctive lines
    training_hashes: Hashes  # of the distinctive training lines
    statistics: dict[str, TextStatistics]  # of the validation and test splits

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Memory-map the corpus in the cache entry `directory`."""
        facts = read_json(directory / "facts.json")
        splits: dict[str, Ids] = {
            split: np.memmap(directory / f"{split}.ids", np.int32, "r", shape=record["tokens"])
            for split, record in facts["splits"].items()
        }
        vocabulary = Vocabulary.load(directory / "vocabulary.json")
        overlap, hashes = (
            read_json(directory / "overlap.json"),
            np.load(directory / "hashes.npy", "r"),
        )
        saved = read_json(directory / "statistics.json")
        statistics = {split: TextStatistics(*fields) for split, fields in saved.items()}
        return cls(
            Tokenizer.from_settings(facts), vocabulary, splits, facts, overlap, hashes, statistics
        )

    def copy_to_memory(self) -> Self:
        """Return a copy that maps no file. Its arrays are read-only too, for the same kernels."""
        splits = {name: np.frombuffer(ids.tobytes(), np.int32) for name, ids in self.splits.items()}
        return replace(self, splits=splits, training_hashes=np.array(self.training_hashes))


def prepare_corpus(
    dataset: Dataset,
    data_dir: Path | None = None,
    inherited: Sequence[str] = (),
    for_vectors: bool = False,
    parent_hashes: Hashes = NO_HASHES,
) -> Corpus:
    """Return `dataset` encoded, from the cache if possible.

    Its vocabulary starts with the `inherited` tokens. With `for_vectors` it has only a training
    split. `parent_hashes` are the sorted hashes of the lines that `init_from` trained on.
    """
    if len(inherited) > (dataset.max_vocab or len(inherited)):
        raise SettingsError(
            f"dataset.max_vocab is below the {len(inherited):,} tokens that init_from keeps."
        )
    texts = dataset.texts(data_dir)
    if for_vectors:
        texts = {"train": texts["train"]}
    cache_key = [
        for_vectors,
        _FORMAT,
        {split: text.fingerprint() for split, text in texts.items()},
        dataset.model_dump(
            include=Dataset.model_fields.keys()
            - {*LabelSettings.model_fields, *SplitSettings.model_fields, "holds", "context"}
        ),
        inherited,
        hashlib.sha256(parent_hashes.tobytes()).hexdigest(),
    ]
    name = f"corpora/{hashlib.sha256(json.dumps(cache_key).encode()).hexdigest()[:32]}"

    def build(directory: Path) -> None:
        _build_corpus(directory, texts, dataset, inherited, for_vectors, parent_hashes)

    if any(isinstance(text, MemoryText) for text in texts.values()):
        with TemporaryDirectory() as temporary:  # only its run keeps data that came from Python
            build(Path(temporary))
            corpus = Corpus.open(Path(temporary)).copy_to_memory()
    else:
        corpus = Corpus.open(ensure_cached(name, build))

    sizes = ", ".join(f"{split} {len(ids):,}" for split, ids in corpus.splits.items())
    log.info("Tokens: %s. Vocabulary: %s.", sizes, f"{len(corpus.vocabulary):,}")
    log.info("Tokenizer: %s. Minimum count: %d.", corpus.tokenizer, corpus.facts["min_count"])
    if corpus.facts["held_out"]:
        log.info(
            "No validation data was given, so %s tokens of the training data are held out.",
            f"{len(corpus.splits['valid']):,}",
        )
    log_overlap(corpus.overlap, "lines")
    return corpus


def _build_corpus(
    directory: Path,
    texts: dict[str, Text],
    dataset: Dataset,
    inherited: Sequence[str],
    for_vectors: bool,
    parent_hashes: Hashes,
) -> None:
    """Encode `texts` into `directory`: as provisional ids, which are then counted and remapped."""
    character_counts = dict.fromkeys(texts, 0)

    def read_blocks(split: str) -> Iterator[str]:
        # The training text's length is needed only if validation text is held out of it.
        is_counted = not for_vectors and (split != "train" or "valid" not in texts)
        for block in texts[split].read_blocks():
            character_counts[split] += count_characters(block) if is_counted else 0
            yield block

    blocks = {split: read_blocks(split) for split in texts}
    name = dataset.tokenizer
    if name == "auto":
        sample, blocks["train"] = _peek_start(blocks["train"])
        name = choose_tokenizer(sample)
    tokenizer = Tokenizer(name, dataset.lowercase, ascii_spaces_only=dataset.split_version == 1)

    provisional: dict[str, int] = defaultdict(count(1).__next__, {EOS: 0})
    parts: dict[str, tuple[Ids, list[Span]]] = {}
    for split, text in texts.items():
        path = directory / f"{split}.provisional"
        if not _write_provisional(path, blocks[split], tokenizer, provisional, text):
            raise DataError(f"{text} holds no text. The {split} data must not be empty.")
        parts[split] = np.memmap(path, np.int32, "r"), [(0, path.stat().st_size // 4)]
    holds_out = "valid" not in parts and not for_vectors
    hashes = {"train": NO_HASHES}
    if not for_vectors:
        table = TokenTable.from_tokens(provisional)
        hashes = _split_lines(parts, texts, table, dataset, parent_hashes)
    write_json(directory / "overlap.json", count_overlap(hashes, parent_hashes))
    np.save(directory / "hashes.npy", hashes["train"])

    totals = {split: np.zeros(len(provisional), np.int64) for split in parts}
    for split in parts:
        for chunk in _iterate_chunks(*parts[split]):
            np.add.at(totals[split], chunk, 1)
    counts = dict(zip(provisional, totals["train"].tolist(), strict=True))
    min_count = dataset.min_count or _choose_min_count(counts, name, for_vectors)
    vocabulary = Vocabulary.select(counts, min_count, dataset.max_vocab, inherited)
    if len(vocabulary) == 2:
        raise DataError(
            f"The vocabulary is empty: no token occurs {min_count} times in the training part of "
            f"{texts['train']}. Give more text, or lower dataset.min_count."
        )
    vocabulary.save(directory / "vocabulary.json")
    statistics = summarize_splits(
        totals, character_counts, list(provisional), vocabulary, tokenizer.keeps_spaces
    )
    write_json(directory / "statistics.json", statistics)

    id_map = vocabulary.encode(list(provisional))
    splits = {
        split: _write_final(directory / f"{split}.ids", _iterate_chunks(*parts[split]), id_map)
        for split in ("train", "valid", "test")
        if split in parts
    }
    parts.clear()  # Windows cannot delete a mapped file
    for path in directory.glob("*.provisional"):
        path.unlink()
    facts = {
        **tokenizer.settings,
        "min_count": min_count,
        "held_out": holds_out,
        "vocabulary": {"size": len(vocabulary), "sha256": hash_file(directory / "vocabulary.json")},
        "splits": splits,
    }
    write_json(directory / "facts.json", facts)


def _split_lines(
    parts: dict[str, tuple[Ids, list[Span]]],
    texts: dict[str, Text],
    table: TokenTable,
    dataset: Dataset,
    parent_hashes: Hashes,
) -> dict[str, Hashes]:
    """Add `valid` to `parts` if it is missing. Return each split's distinctive lines' hashes."""
    lines = {split: Lines.from_ids(ids, table) for split, (ids, _) in parts.items()}
    if dataset.split_version > 1:
        check_splits_differ(texts, {split: each.hashes for split, each in lines.items()})
    hashes = {split: each.hashes[each.is_distinctive] for split, each in lines.items()}
    if "valid" in parts:
        return hashes
    ids, train = parts["train"][0], lines["train"]
    is_held = np.zeros(len(train.hashes), bool)
    if dataset.split_version > 1:
        is_held = hold_out_lines(train, dataset.split_seed, parent_hashes)
    if is_held.any():
        train_spans, valid_spans = _find_spans(train, ~is_held), _find_spans(train, is_held)
    else:  # also for a text of only a few distinct lines
        train_spans, valid_spans = split_tokens_by_position(ids, 0, dataset.split_seed)
        is_held = _mask_spans(train, valid_spans)
    parts |= {"train": (ids, train_spans), "valid": (ids, valid_spans)}
    masks = {"train": ~is_held, "valid": is_held}
    return hashes | {split: train.hashes[m & train.is_distinctive] for split, m in masks.items()}


def hash_first_lines(
    text: Text, tokenizer: Tokenizer, token_count: int, split_seed: int | None
) -> Hashes:
    """Return the hashes of the lines in the first `token_count` tokens of `text`.

    With a `split_seed`, those that the split by position holds out are left out.
    """
    provisional: dict[str, int] = defaultdict(count(1).__next__, {EOS: 0})
    tokenizer = replace(tokenizer, ascii_spaces_only=True)  # as a run of format 1 read it
    with TemporaryDirectory() as directory:
        path = Path(directory, "ids")
        if not _write_provisional(path, text.read_blocks(), tokenizer, provisional, text):
            return NO_HASHES
        ids = np.fromfile(path, np.int32)[:token_count]
    lines = Lines.from_ids(ids, TokenTable.from_tokens(provisional))
    held_spans = [] if split_seed is None else split_tokens_by_position(ids, 0, split_seed)[1]
    return lines.hashes[lines.is_distinctive & ~_mask_spans(lines, held_spans)]


def _mask_spans(lines: Lines, spans: list[Span]) -> Mask:
    """Return for each line whether it starts in one of the sorted `spans`."""
    is_inside: Mask = np.searchsorted(np.ravel(spans), lines.edges[:-1], "right") % 2 == 1
    return is_inside


def _find_spans(lines: Lines, mask: Mask) -> list[Span]:
    """Return the token spans of the runs of lines for which `mask` is true."""
    bounds = lines.edges[np.flatnonzero(np.diff(mask, prepend=False, append=False))].tolist()
    return list(zip(bounds[::2], bounds[1::2], strict=True))


def _choose_min_count(counts: dict[str, int], tokenizer: str, for_vectors: bool) -> int:
    if for_vectors:
        tokens = sum(counts.values())
        return 5 if tokens >= 100_000 else 2 if tokens >= 2_000 else 1
    # Tokenized text that contains <unk> has had its rare words replaced already.
    return 1 if tokenizer == "whitespace" and counts.get(UNK) else 2


def _peek_start(blocks: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Return the start of the text, and an iterator over all of it."""
    start = ""
    while len(start) < BLOCK_CHARS and (block := next(blocks, None)) is not None:
        start += block
    return start[:BLOCK_CHARS], chain([start], blocks)


def _write_provisional(
    path: Path, blocks: Iterator[str], tokenizer: Tokenizer, ids: dict[str, int], text: Text
) -> bool:
    """Write the text's provisional ids, extending `ids`. Return whether it is not blank."""

    def encode_tokens(tokens: list[str]) -> Ids:
        return np.fromiter(map(ids.__getitem__, tokens), np.int32, len(tokens))

    has_text = False
    with path.open("wb") as file:
        for block in blocks:
            if in_bulk := tokenizer.name == "whitespace" and file.tell() > 4 * _MIN_BULK_TOKENS:
                block = "".join([block, *islice(blocks, _BULK_BLOCK_COUNT - 1)])
            has_text = has_text or bool(block.strip())
            known_count = len(ids)
            file.write(tokenizer.encode(block, encode_tokens, in_bulk).data)
            limits.check_token_lengths(islice(reversed(ids), len(ids) - known_count), text)
    return has_text


def _write_final(path: Path, chunks: Iterator[Ids], id_map: Ids) -> dict[str, Any]:
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(id_map[chunk].data)
    return {"tokens": path.stat().st_size // 4, "sha256": hash_file(path)}


def _iterate_chunks(ids: Ids, spans: list[Span]) -> Iterator[Ids]:
    for start, end in spans:
        for position in range(start, end, _CHUNK_TOKENS):
            yield ids[position : min(position + _CHUNK_TOKENS, end)]
