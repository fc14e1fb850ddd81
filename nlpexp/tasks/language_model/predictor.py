"""A trained language model, as `nlpexp.load` returns it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, repeat
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from nlpexp.data.formats.objects import Data
from nlpexp.data.formats.text import group_texts
from nlpexp.data.records import open_source
from nlpexp.data.sentences import Indices
from nlpexp.data.sources import Context, FileText
from nlpexp.data.tokenizers import Tokenizer
from nlpexp.data.vocabulary import Ids, TextStatistics, Vocabulary, count_characters
from nlpexp.errors import DataError, SettingsError
from nlpexp.protocols import Metrics
from nlpexp.settings import check_settings
from nlpexp.tasks.inputs import list_texts
from nlpexp.tasks.language_model.data import Spans, build_spans, compute_even_edges, find_line_edges
from nlpexp.tasks.language_model.decoding import Sampler, softmax
from nlpexp.tasks.language_model.metrics import (
    SCORING_BATCH_SIZE,
    Floats,
    OpenVocabulary,
    Scorer,
    TokenScores,
    compute_perplexity,
)
from nlpexp.tasks.ranking import get_top_k_indices
from nlpexp.tasks.saved_model import SavedModel
from nlpexp.training.sharding import get_shard_count, map_sharded

BLOCK_CHARACTERS = 1 << 20
# A stream is scored in parallel spans, each of which first reads the end of the previous one.
MIN_SPAN_TOKENS = 2048
CONTEXT_TOKENS = 128

Model = TypeVar("Model")


class LineScore(NamedTuple):
    """A line's log-probability and token count, both with its `<eos>`."""

    log_probability: float  # base e
    tokens: int

    def __str__(self) -> str:
        return f"{self.log_probability:.4f}\t{self.tokens}"


class NextWord(NamedTuple):
    """A candidate for the next token."""

    word: str
    probability: float


class EncodedText(NamedTuple):
    """Token ids, with the words that were encoded as `<unk>`. A literal `<unk>` is not one."""

    ids: Ids
    unknown_positions: Indices  # in `ids`
    unknown_indices: Ids  # in `unknown_words`, for each of those positions
    unknown_words: list[str]


@dataclass(frozen=True, repr=False)
class LanguageModelPredictor(Generic[Model]):
    """Scores and generates text. It is stateless, so threads may share it."""

    model: Model
    vocabulary: Vocabulary
    tokenizer: Tokenizer
    context: Context
    column: str | None = None  # the table column that it was trained on, if one was named
    peer_vocabularies: tuple[Vocabulary, ...] = ()  # see `OpenVocabulary`

    min_bulk_characters: ClassVar[float] = (
        math.inf
    )  # for a network, tokenizing takes negligible time

    @classmethod
    def from_saved(cls, model: Model, vocabulary: Vocabulary, saved: SavedModel) -> Self:
        """Return a predictor that reads text with the settings in `saved`."""
        tokenizer = saved.tokenizer().preserve_tokens(vocabulary.tokens)
        column = saved.description.dataset.get("column")
        return cls(model, vocabulary, tokenizer, saved.context, column)

    def predict(self, lines: Iterable[str], *, closed_vocabulary: bool = False) -> list[LineScore]:
        """Score each of `lines` by itself. An unknown word gets part of the probability of `<unk>`.

        With `closed_vocabulary`, it gets all of that probability, as in KenLM.
        """
        groups = group_texts(list_texts(lines, self.column), BLOCK_CHARACTERS)
        return list(chain.from_iterable(self._score_lines(g, closed_vocabulary) for g in groups))

    def predict_file(self, file: FileText, closed_vocabulary: bool = False) -> Iterator[str]:
        """Yield the output of `nlpexp predict`, in blocks of lines."""
        for lines in file.with_default_column(self.column).read_line_groups(BLOCK_CHARACTERS):
            yield "".join(f"{score}\n" for score in self._score_lines(lines, closed_vocabulary))

    def _score_lines(self, lines: list[str], closed_vocabulary: bool) -> Iterator[LineScore]:
        lines = [line.rstrip("\r\n") for line in lines]
        ids, positions, indices, words = self._encode_with_unknown_words("\n".join(lines) + "\n")
        edges = find_line_edges(ids, self.vocabulary.eos)
        if len(edges) > 1 + len(lines):  # a line contains line ends of its own
            edges = np.cumsum([0, *(len(self.encode(line + "\n")) for line in lines)])
        scores = self.scorer.score(ids, build_spans(edges), with_accuracy=False)
        if words and not closed_vocabulary:
            spelling_scores = self.open_vocabulary.score_unknown_words(words)
            scores.log_probabilities[positions] += spelling_scores[indices]
        totals = np.add.reduceat(scores.log_probabilities, edges[:-1])
        pairs = zip(totals.tolist(), np.diff(edges).tolist(), strict=True)
        return map(partial(tuple.__new__, LineScore), pairs)  # saves a Python call per line

    @cached_property
    def open_vocabulary(self) -> OpenVocabulary:
        """The distribution over unknown words."""
        return OpenVocabulary(self.vocabulary, self.peer_vocabularies)

    def evaluate(
        self, location: Data, encoding: str = "utf-8", column: str | None = None
    ) -> Metrics:
        """Return the metrics of a text, as validation computes them.

        `location` is a file, directory or glob, or data in any form that `train_data=` takes.
        """
        ids, statistics = self.read_with_statistics(location, encoding, column)
        metrics = self.evaluate_ids(ids)
        return metrics | self.compute_character_metrics(metrics["loss"] * len(ids), statistics)

    def compute_character_metrics(self, total_loss: float, statistics: TextStatistics) -> Metrics:
        """Return `bits_per_character`: `total_loss`, in nats, plus the unknown words' spelling."""
        if counts := statistics.unknown_word_counts:
            words = sorted(counts)  # the order of additions decides the last bits
            spelling_scores = self.open_vocabulary.score_unknown_words(words)
            total_loss -= float((spelling_scores * [counts[word] for word in words]).sum())
        return {"bits_per_character": total_loss / math.log(2) / statistics.character_count}

    def next_words(self, text: str, k: int | None = 5) -> list[NextWord]:
        """Return the `k` likeliest tokens after `text`, which starts a line; all if `k` is None."""
        if k is not None and k < 1:
            raise SettingsError(f"k={k} is not valid: it should be at least 1, or None for all.")
        logits, _ = self._advance([self.vocabulary.eos, *self.encode(text)], ())
        best = get_top_k_indices(p := softmax(logits), k)
        words = [self.vocabulary.tokens[index] for index in best.tolist()]
        return list(map(NextWord, words, p[best].tolist()))

    def generate(
        self,
        prompt: str = "",
        *,
        tokens: int = 100,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> str:
        """Return `prompt` and `tokens` sampled tokens, never `<unk>`. Temperature 0 is greedy."""
        options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        sampler = check_settings(Sampler, {"tokens": tokens, **options})
        generator = np.random.default_rng(seed)

        input_ids = [self.vocabulary.eos, *self.encode(prompt)]
        state: Any = ()
        generated: list[str] = []
        for _ in range(tokens):
            logits, state = self._advance(input_ids, state)
            logits[self.vocabulary.unk] = -np.inf
            input_ids = [sampler.sample_token(logits, generator)]
            generated.append(self.vocabulary.tokens[input_ids[0]])

        last = self.tokenizer.split(prompt)[-1:]  # decides the spacing before the first new token
        suffix = self.tokenizer.join(last + generated).removeprefix(self.tokenizer.join(last))
        return (prompt if self.tokenizer.keeps_spaces else prompt.rstrip(" ")) + suffix

    def unknown_words(self, text: str) -> list[str]:
        """Return the distinct tokens of `text` that the model reads as `<unk>`."""
        tokens = dict.fromkeys(self.tokenizer.split(text))
        return [token for token in tokens if token not in self.vocabulary.ids]

    def encode(self, text: str) -> Ids:
        """Return the token ids of `text`."""
        in_bulk = len(text) >= self.min_bulk_characters
        return self.tokenizer.encode(text, self.vocabulary.encode, in_bulk)

    def _encode_with_unknown_words(self, text: str) -> EncodedText:
        unknown_words: list[str] = []

        def encode_tokens(tokens: list[str]) -> Ids:
            """Encode `unknown_words[index]` as the negative number `~index`."""
            lookups = map(self.vocabulary.ids.get, tokens, repeat(-1))
            ids = np.fromiter(lookups, np.int32, len(tokens))
            positions = np.flatnonzero(ids < 0)
            unknown_words.extend(map(tokens.__getitem__, positions.tolist()))
            ids[positions] = ~np.arange(len(positions))
            return ids

        ids = self.tokenizer.encode(text, encode_tokens, len(text) >= self.min_bulk_characters)
        positions = np.flatnonzero(ids < 0)
        indices = ~ids[positions]
        ids[positions] = self.vocabulary.unk
        return EncodedText(ids, positions, indices, unknown_words)

    def read(self, location: Data, encoding: str = "utf-8", column: str | None = None) -> Ids:
        """Encode the text that `evaluate` would score. `column` defaults to the training column."""
        return self.read_with_statistics(location, encoding, column)[0]

    def read_with_statistics(
        self, location: Data, encoding: str, column: str | None
    ) -> tuple[Ids, TextStatistics]:
        """Return the ids that `read` does, and the text's statistics."""
        text, _ = open_source(
            location, "running text", encoding, {"column": column}, {"column": self.column}
        )
        parts, character_count, counts = [np.empty(0, np.int32)], 0, Counter[str]()
        for block in text.read_blocks():
            ids, _, indices, words = self._encode_with_unknown_words(block)
            parts.append(ids)
            character_count += count_characters(block)
            counts.update(map(words.__getitem__, indices.tolist()))
        ids = np.concatenate(parts)
        if (ids == self.vocabulary.eos).all():
            raise DataError(f"{text} contains no text, so there is nothing to score.")
        return ids, TextStatistics(character_count, counts)

    def evaluate_ids(self, ids: Ids, share: float = 1.0) -> Metrics:
        """Return the token metrics of the first `share` of `ids`, sharded over all ranks."""

        def score_shard(spans: Spans) -> TokenScores:
            start = spans.starts[0] + spans.context_lengths[0]
            scores = self.scorer.score(ids, spans, with_accuracy=True)
            return TokenScores._make(column[start:] for column in scores)

        shards = self.split_into_spans(ids, share).split(get_shard_count())
        parts = [scores for _, scores in map_sharded(score_shard, shards)]
        return self.compute_metrics(
            ids, TokenScores._make(map(np.concatenate, zip(*parts, strict=True)))
        )

    def compute_metrics(self, ids: Ids, scores: TokenScores) -> Metrics:
        """Return the token metrics of `scores`, which cover a prefix of `ids`."""
        tokens, loss = len(scores.is_top_prediction), -float(scores.log_probabilities.mean())
        return {
            **compute_perplexity(loss),
            "accuracy": float(scores.is_top_prediction.mean()),
            "unknown_rate": float((ids[:tokens] == self.vocabulary.unk).mean()),
            "loss": loss,
            "tokens": tokens,
        }

    def score_ids(self, ids: Ids) -> TokenScores:
        """Return the log-probability of each of `ids`, without accuracy."""
        return self.scorer.score(ids, self.split_into_spans(ids), with_accuracy=False)

    def split_into_spans(self, ids: Ids, share: float = 1.0) -> Spans:
        """Return spans over the first `share` of `ids`, whose scoring time is proportional."""
        part = ids[: math.ceil(share * len(ids))]
        if self.context == "line":
            return build_spans(find_line_edges(part, self.vocabulary.eos))
        edges = compute_even_edges(
            len(part), min(SCORING_BATCH_SIZE, 1 + len(ids) // MIN_SPAN_TOKENS)
        )
        return build_spans(edges, int(share * CONTEXT_TOKENS))

    def truncate_context(self, ids: list[int]) -> list[int]:
        """Return the suffix of `ids` on which the next token is conditioned."""
        if self.context == "line" and self.vocabulary.eos in ids:
            return ids[len(ids) - 1 - ids[::-1].index(self.vocabulary.eos) :]
        return ids

    @property
    def scorer(self) -> Scorer:
        """The `Scorer` of `model`."""
        raise NotImplementedError

    def _advance(self, ids: list[int], state: Any) -> tuple[Floats, Any]:
        resets_state = self.context == "line" and self.vocabulary.eos in ids
        return self.scorer.advance(self.truncate_context(ids), () if resets_state else state)

    def __repr__(self) -> str:
        size = len(self.vocabulary)
        return f"<{type(self.model).__name__} over {size:,} tokens ({self.tokenizer})>"
