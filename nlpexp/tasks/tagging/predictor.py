"""The predictor that `nlpexp.load` returns for a tagger."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpexp.data.formats.conll import Conll, read_conll
from nlpexp.data.formats.conllu import MISC, Conllu
from nlpexp.data.labels import OUTSIDE, TagSet
from nlpexp.data.sentences import Indices, Sentences, compute_edges
from nlpexp.data.sources import FileText
from nlpexp.data.tagged import ENTITY_ATTRIBUTE, Tagged
from nlpexp.data.tokenizers import TokenSpans, find_sentence_edges
from nlpexp.errors import DataError, SettingsError
from nlpexp.tasks.inputs import check_words
from nlpexp.tasks.labelled.embedding import Words
from nlpexp.tasks.labelled.lexicon import Encoded
from nlpexp.tasks.labelled.predictor import RAW_HINT, LabelledPredictor
from nlpexp.tasks.labelled.report import Report, compute_word_offsets
from nlpexp.tasks.tagging.data import TaggedWords, score_tags
from nlpexp.tasks.tagging.model import TaggerModel
from nlpexp.training.sharding import map_sharded

MAX_LATTICE_TOKENS = 1 << 16  # per batch: marginals take ten times the memory of scores


class Entity(NamedTuple):
    """An entity, or a word with its part of speech. `text` is input[start:end]."""

    text: str
    label: str
    start: int
    end: int
    probability: float  # the marginal of this span with this label


class Tagger(LabelledPredictor[TaggerModel, TagSet, Tagged]):
    """A trained tagger."""

    kind = TaggedWords()
    column_separator = None

    def predict(self, texts: Iterable[str | Sequence[str]]) -> list[list[Entity]]:
        """Return each text's entities. A list of words is one sentence, joined by spaces."""
        inputs = [self._tokenize(text) for text in self.list_inputs(texts)]
        sentences = Sentences.from_lists(
            tokens.words[start:end] for _, tokens, edges in inputs for start, end in pairwise(edges)
        )
        offsets = compute_edges([len(tokens.words) for _, tokens, _ in inputs]).tolist()
        input_indices = np.repeat(np.arange(len(inputs)), np.diff(offsets)).tolist()
        entities: list[list[Entity]] = [[] for _ in inputs]
        for first, last, label, probability in sorted(self._predict_spans(sentences)):
            text, tokens, _ = inputs[index := input_indices[first]]
            start, end = tokens.starts[first - offsets[index]], tokens.ends[last - offsets[index]]
            entities[index].append(Entity(text[start:end], label, start, end, probability))
        return entities

    def tag(self, sentences: Iterable[Sequence[str]]) -> list[list[str]]:
        """Return a tag for each word of each sentence, with entities in IOB2."""
        sentences = self.list_inputs(sentences)
        if any(sentence and isinstance(sentence, str) for sentence in sentences):
            raise TypeError("tag takes lists of words. For raw text, use predict.")
        return list(self.labels.convert_to_iob2(self.decode(Sentences.from_lists(sentences))))

    def list_inputs(self, inputs: Iterable[Any]) -> list[Any]:
        """Return each input, or each cell of the training column, as a text or a list of words."""
        items = super().list_inputs(inputs)
        for index, item in enumerate(items):
            if not isinstance(item, str):
                check_words(item, index)
        return items

    def predict_file(self, file: FileText) -> Iterator[str]:
        """Yield the column or CoNLL-U `file` in chunks, with the predicted tags added."""
        if not file.may_be_columns:
            raise SettingsError(f"{file} is a table. To tag the text in it, add --raw.")
        column = file.with_default_column(self.reading.get("column"), self.column_separator).column
        vocabulary = set(self.lexicon.words.tokens)
        for path in file.paths:
            for chunk in read_conll(path, file.encoding, RAW_HINT, column, None, vocabulary):
                if isinstance(chunk, Conll) and self._is_one_line_of_text(chunk):
                    raise DataError(f"{chunk.name} is one row of {chunk.width} columns.{RAW_HINT}")
                yield self._format_tags(
                    chunk, self.labels.convert_to_iob2(self.decode(chunk.words()))
                )

    def _is_one_line_of_text(self, chunk: Conll) -> bool:
        if chunk.first_line > 1 or len(chunk.tokens) != 1 or chunk.width == 1:
            return False
        last = chunk.column(-1).forms[0]
        return last != OUTSIDE and {last, last[2:]}.isdisjoint(self.labels.names)

    def _format_tags(self, chunk: Conll | Conllu, tags: Sentences) -> str:
        if isinstance(chunk, Conll):
            return chunk.format_with_column(tags, OUTSIDE)
        if not self.labels.marks_entities:
            return chunk.format_with_cells({self.labels.conllu_column: tags})
        cells = []
        for cell, tag in zip(chunk.column(MISC).tokens(), tags.tokens(), strict=True):
            others = [a for a in cell.split("|") if a != "_" and not a.startswith(ENTITY_ATTRIBUTE)]
            cells.append("|".join([*others, ENTITY_ATTRIBUTE + tag]))
        return chunk.format_with_cells({MISC: Sentences.from_lists([cells])})

    def score(self, examples: Tagged) -> Report:
        self.labels.check(examples.locations)
        return score_tags(examples.words, examples.tags, self.decode(examples.words), self.labels)

    def _tokenize(self, text: str | Sequence[str]) -> tuple[str, TokenSpans, list[int]]:
        if isinstance(text, str):
            tokens = self.lexicon.segmenter.tokens(text)
            return text, tokens, find_sentence_edges(text, tokens)
        starts = compute_word_offsets(text)
        tokens = TokenSpans(list(text), starts[:-1], [start - 1 for start in starts[1:]])
        return " ".join(text), tokens, [0, len(text)]

    @torch.no_grad()
    def _score_batch(self, encoded: Encoded, positions: Indices, edges: Indices) -> Tensor:
        """Return the tag scores [tokens, tags] of the sentences at `positions`."""
        return self.model(Words.from_positions(encoded, positions, edges, self.model.device))

    def decode(self, sentences: Sentences) -> Sentences:
        """Return the best tags of `sentences`, in the model's own scheme (BIOES for entities)."""
        encoded, ids = self.lexicon.encode(sentences), np.empty_like(sentences.ids)

        def decode_batch(rows: Indices) -> tuple[Indices, Indices]:
            positions, edges = sentences.positions(rows)
            scores = self._score_batch(encoded, positions, edges)
            return positions, self.model.chain.decode(scores, edges)

        for _, (positions, path) in map_sharded(decode_batch, self.batches(sentences.lengths)):
            ids[positions] = path
        return Sentences(self.labels.tags, ids, sentences.edges)

    def _predict_spans(self, sentences: Sentences) -> Iterator[tuple[int, int, str, float]]:
        """Yield each span's first token, last token, label and probability."""
        encoded, crf = self.lexicon.encode(sentences), self.model.chain
        for rows in self.batches(sentences.lengths, MAX_LATTICE_TOKENS):
            positions, edges = sentences.positions(rows)
            scores = self._score_batch(encoded, positions, edges)
            path = crf.decode(scores, edges)
            starts, ends, labels = self.labels.spans(Sentences(self.labels.tags, path, edges))
            marginals = crf.compute_span_probabilities(scores, edges, path, starts, ends)
            columns = positions[starts], positions[ends - 1], labels, marginals
            yield from zip(*(column.tolist() for column in columns), strict=True)
