"""Scoring with a trained n-gram model, and explaining its probabilities."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.tokenizers import EOS, UNK, Tokenizer
from nlpexp.data.vocabulary import Ids
from nlpexp.errors import RunError
from nlpexp.kernels.ngrams import (
    NONE,
    compute_child_maxima,
    compute_log_probabilities,
    mark_top_predictions,
    match_ngrams,
)
from nlpexp.tasks.language_model.data import Spans
from nlpexp.tasks.language_model.metrics import Floats, TokenScores
from nlpexp.tasks.language_model.predictor import LanguageModelPredictor
from nlpexp.tasks.ngrams.data import Trie, read_arpa, write_arpa
from nlpexp.tasks.saved_model import WEIGHTS, NetworkFactory, SavedModel, make_corruption_error
from nlpexp.utils.threads import get_thread_count

BLOCK_TOKENS = 1 << 14  # that one thread scores at a time


@dataclass(frozen=True, eq=False)
class NgramScorer:
    """The `Scorer` of a `Trie`."""

    trie: Trie
    eos: int

    def score(self, ids: Ids, spans: Spans, with_accuracy: bool) -> TokenScores:
        """Score consecutive `spans` of `ids`, in parallel blocks."""
        end = spans.end
        text = np.concatenate([np.array([self.eos], np.int32), ids[:end]])
        is_start = np.zeros(len(text), np.bool_)
        is_start[spans.starts[spans.context_lengths == 0]] = True
        scores = TokenScores.allocate(end)
        maxima = self._child_maxima if with_accuracy else None

        def score_block(start: int) -> None:
            first, stop = max(0, start - self.trie.order), start + BLOCK_TOKENS
            starts = is_start[first : stop + 1]
            nodes = match_ngrams(self.trie, text[first : stop + 1], starts)
            block = TokenScores.allocate(len(starts) - 1)
            compute_log_probabilities(self.trie, nodes, starts, block.log_probabilities)
            if with_accuracy:
                mark_top_predictions(self.trie, maxima, nodes, starts, *block)
            for column, values in zip(scores, block, strict=True):
                column[start:stop] = values[start - first :]

        if end <= BLOCK_TOKENS:
            score_block(0)
        else:
            with ThreadPoolExecutor(get_thread_count()) as pool:
                list(pool.map(score_block, range(0, end, BLOCK_TOKENS)))
        return scores

    def advance(self, ids: list[int], state: Any) -> tuple[Floats, Any]:
        """Return the next token's log-probabilities [vocabulary], and the last ids as the state."""
        trie, history = self.trie, [*state, *ids][-self.trie.order :]
        root, *contexts = self.find_nodes(history)[: trie.order, -1]
        scores = trie.log_probabilities[trie.get_children(root)].astype(np.float64)
        for node in filter(lambda node: node != NONE, contexts):
            scores += trie.log_weights[node]
            children = trie.get_children(node)
            scores[trie.words[children]] = trie.log_probabilities[children]
        return scores, history

    def find_nodes(self, ids: list[int]) -> Ids:
        """Return the node of the n-gram of each length that ends at each of `ids`, or -1."""
        return match_ngrams(self.trie, np.array(ids, np.int32), np.zeros(len(ids), np.bool_))

    @cached_property
    def _child_maxima(self) -> NDArray[np.float32]:
        maxima = np.full_like(self.trie.log_weights, -np.inf)
        compute_child_maxima(self.trie, maxima)
        return maxima


class Estimate(NamedTuple):
    """A word's probability after one context, with the counts that it comes from."""

    context: tuple[str, ...]
    word: str
    context_count: int  # how often any word followed the context
    count: int  # type: ignore[assignment]  # how often this word did
    adjusted_count: int  # the count that smoothing used instead
    weight: float  # the back-off weight of the context
    probability: float


class NgramPredictor(LanguageModelPredictor[NgramScorer]):
    """A trained n-gram model or an ARPA file, as `nlpexp.load` returns it."""

    min_bulk_characters = 10_000

    @classmethod
    def load(cls, saved: SavedModel, _network: NetworkFactory) -> Self:
        """Return the predictor of `saved`, whose trie is memory-mapped."""
        vocabulary, arrays = saved.vocabulary(), saved.arrays(WEIGHTS)
        is_complete = arrays.keys() == {*Trie._fields}
        if not (is_complete and (trie := Trie(**arrays)).is_valid(len(vocabulary))):
            raise make_corruption_error(saved.directory / WEIGHTS)
        return cls.from_saved(NgramScorer(trie, vocabulary.eos), vocabulary, saved)

    @classmethod
    def read_arpa(cls, path: Path, encoding: str) -> Self:
        """Load an ARPA file. It reads characters if its words are characters, a space included."""
        trie, vocabulary = read_arpa(path, encoding)
        are_characters = " " in vocabulary.ids and all(
            len(token) == 1 or token in (UNK, EOS) for token in vocabulary.tokens
        )
        tokenizer = Tokenizer("chars" if are_characters else "whitespace")
        tokenizer = tokenizer.preserve_tokens(vocabulary.tokens)
        return cls(NgramScorer(trie, vocabulary.eos), vocabulary, tokenizer, "line")

    @property
    def scorer(self) -> NgramScorer:
        """The `Scorer` of the trie."""
        return self.model

    def explain(self, text: str) -> list[Estimate]:
        """Return an estimate of the last token of `text` for each context length, from 0.

        `text` starts a line. The last estimate is the model's probability.
        """
        eos, trie = self.vocabulary.eos, self.model.trie
        *history, target = self.encode(text).tolist() or [eos]
        ids = [*self.truncate_context([eos, *history]), target][-trie.order :]
        nodes = self.model.find_nodes([eos, *ids]).tolist()
        *tokens, word = (self.vocabulary.tokens[index] for index in ids)
        estimates, p = [], 0.0
        for length in range(len(ids)):
            context, ngram = nodes[length][-2], nodes[length + 1][-1]
            total = int(trie.counts[trie.get_children(context)].sum()) if context >= 0 else 0
            weight = math.exp(trie.log_weights[context]) if context >= 0 else 1.0
            count = adjusted = int(trie.counts[ngram]) if ngram >= 0 else 0
            if 0 <= ngram < len(trie.adjusted_counts):
                adjusted = int(trie.adjusted_counts[ngram])
            p = math.exp(trie.log_probabilities[ngram]) if ngram >= 0 else weight * p
            context_tokens = tuple(tokens[len(tokens) - length :])
            estimates.append(Estimate(context_tokens, word, total, count, adjusted, weight, p))
        return estimates

    def save_arpa(self, path: str | os.PathLike[str]) -> None:
        """Write the model to `path` in the ARPA format, compressed if the name ends in .gz."""
        if self.context != "line":
            raise RunError(
                "ARPA has no n-grams that cross lines. Train with dataset.context=line to export."
            )
        write_arpa(Path(path).expanduser(), self.model.trie, self.vocabulary)
