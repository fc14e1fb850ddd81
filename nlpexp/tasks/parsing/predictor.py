"""The predictor that `nlpexp.load` returns for a parser."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from nlpexp.data.formats.conllu import BLANK, DEPREL, HEAD, UPOS, Conllu, is_conllu, read_conllu
from nlpexp.data.formats.objects import convert_value
from nlpexp.data.formats.text import format_input_name, normalize_newlines, read_paragraphs
from nlpexp.data.sentences import Indices, Sentences, find_sentence_indices
from nlpexp.data.sources import FileText
from nlpexp.data.tokenizers import find_sentence_edges
from nlpexp.data.treebank import Relations, Treebank
from nlpexp.errors import DataError, SettingsError
from nlpexp.settings import Settings, check_settings
from nlpexp.tasks.inputs import check_words
from nlpexp.tasks.labelled.batches import make_prediction_batches
from nlpexp.tasks.labelled.embedding import Words
from nlpexp.tasks.labelled.predictor import RAW_HINT, LabelledPredictor
from nlpexp.tasks.labelled.report import Report
from nlpexp.tasks.parsing.data import Trees, convert_to_conllu, score_trees
from nlpexp.tasks.parsing.decoding import MAX_EISNER_WORDS, Arcs, Constraints, Decoder
from nlpexp.tasks.parsing.model import Beam, ParserModel, TransitionModel
from nlpexp.tasks.parsing.tree import Tree, Word, build_trees
from nlpexp.tasks.tagging.predictor import Tagger
from nlpexp.training.sharding import map_sharded

# Raw text, CoNLL-U, or a list of words: each a string or a prefix of (word, tag, head, label).
Sentence = str | Sequence[str | Sequence[Any]]
ParsedChunks = Iterator[tuple[Conllu, Treebank]]

log = logging.getLogger(__name__)

MAX_UNKNOWN_TAGS = 10  # beyond it, a majority of unknown tags indicates another tag set
_TAGGER_HINT = (
    "This parser requires tags. Add --tagger RUN, with an lstm_tagger trained on the same "
    "treebank, or train a parser with model.use_tags=false."
)


class SearchSettings(Settings):
    """The search options of `Parser.using`."""

    beam: Beam | None = None
    decoder: Decoder | None = None


class HeadCandidate(NamedTuple):
    """A possible head of a word, with that arc's best label and its probability."""

    head: int
    label: str
    probability: float


class Transition(NamedTuple):
    """A state of a transition parser, with the top of the stack last, and the move from it."""

    stack: list[str]
    buffer: list[str]
    move: str


@dataclass(frozen=True, repr=False)
class Parser(LabelledPredictor[ParserModel, Relations, Treebank]):
    """A trained dependency parser."""

    tagger: Tagger | None = None
    search: dict[str, Any] = field(default_factory=dict)

    kind = Trees()

    def using(
        self, tagger: Tagger | None = None, beam: int | None = None, decoder: Decoder | None = None
    ) -> Self:
        """Return a copy that takes its tags from `tagger`, or uses another `beam` or `decoder`."""
        settings = check_settings(SearchSettings, {"beam": beam, "decoder": decoder})
        search = settings.model_dump(exclude_none=True)
        if unused := search.keys() - self.model.search.keys():
            raise SettingsError(
                f"{min(unused)} does not apply to this parser, which has {min(self.model.search)}."
            )
        if tagger is not None and not self.model.use_tags:
            raise SettingsError("This parser has model.use_tags=false. Omit the tagger.")
        if isinstance(tagger, str | os.PathLike):
            raise TypeError("Load the tagger first: using(tagger=nlpexp.load(path)).")
        if tagger is not None:
            names = tagger.labels.names if isinstance(tagger, Tagger) else []
            if 2 * len({*names} & {*self.labels.tags}) <= min(len(names), len(self.labels.tags)):
                raise SettingsError(
                    f"{tagger} does not predict this parser's tags, which are "
                    f"{', '.join(self.labels.tags):.200}. Train an lstm_tagger on its treebank."
                )
        return replace(self, tagger=tagger or self.tagger, search=self.search | search)

    def predict(self, sentences: Iterable[Sentence]) -> list[Tree]:
        """Return a tree for each sentence. A head or label given with a word is a constraint.

        Raw text of several sentences is an error: pass it through `split` first.
        """
        treebank = self._read_inputs(self.list_inputs(sentences))
        return build_trees(self.parse(treebank, constrained=True))

    def split(self, text: str) -> list[list[str]]:
        """Return the raw `text` as sentences of words."""
        tokens = self.lexicon.segmenter.tokens(text)
        return [tokens.words[i:j] for i, j in pairwise(find_sentence_edges(text, tokens))]

    def predict_file(self, file: FileText, constrained: bool = False) -> Iterator[str]:
        """Yield the CoNLL-U of `file` in chunks, filled in as by `predict_conllu`."""
        return (self.format_conllu(*pair) for pair in self.parse_file(file, constrained))

    def predict_conllu(self, text: str, constrained: bool = False) -> str:
        """Return `text` with HEAD and DEPREL filled in. If `constrained`, given ones are kept."""
        parsed = self._parse_chunks(read_conllu([_normalize_text(text)], "the text"), constrained)
        return "".join(self.format_conllu(*pair) for pair in parsed)

    def parse_file(self, file: FileText, constrained: bool) -> ParsedChunks:
        """Yield each chunk of the CoNLL-U `file`, with its predicted trees."""
        if not file.may_be_lines:
            raise SettingsError(f"{file} is a table. To parse the text in it, add --raw.")
        for path in file.paths:
            paragraphs = read_paragraphs(path, file.encoding)
            chunks = read_conllu(paragraphs, format_input_name(path), RAW_HINT)
            for chunk, parsed in self._parse_chunks(chunks, constrained):
                self.warn_of_unknown_tags(parsed)
                yield chunk, parsed

    def parse_raw(self, groups: Iterable[list[str]]) -> ParsedChunks:
        """Yield each group of raw texts as CoNLL-U, with its predicted trees."""
        if self.model.use_tags and not self.tagger:
            raise DataError(f"Raw text has no tags. {_TAGGER_HINT}")
        chunks = read_conllu(convert_to_conllu(groups, self.lexicon.segmenter), "the output")
        return self._parse_chunks(chunks, constrained=False)

    def format_conllu(self, chunk: Conllu, trees: Treebank) -> str:
        """Return the text of `chunk` with the arcs of `trees`, and their tags if predicted."""
        numbers = list(map(str, range(trees.heads.max(initial=0) + 1)))
        columns = {HEAD: Sentences(numbers, trees.heads, chunk.edges), DEPREL: trees.labels}
        return chunk.format_with_cells(columns | ({UPOS: trees.tags} if self.tagger else {}))

    @torch.no_grad()
    def heads(self, sentence: Sentence, least: float = 0.01) -> list[list[HeadCandidate]]:
        """Return each word's heads of probability `least` or more, the most probable first."""
        distribution = self.model.compute_head_distribution(*self._encode_sentence(sentence)[1:])
        return [
            [
                HeadCandidate(head, self.labels.names[labels[head]], float(row[head]))
                for head in np.argsort(-row, kind="stable").tolist()
                if row[head] and row[head] >= min(least, row.max())
            ]
            for row, labels in zip(*distribution, strict=True)
        ]

    @torch.no_grad()
    def transitions(self, sentence: Sentence) -> list[Transition]:
        """Return each state of the best derivation of `sentence`, with the move from it."""
        if not isinstance(self.model, TransitionModel):
            raise SettingsError("This parser makes no transitions: it scores all arcs at once.")
        texts, words, tags = self._encode_sentence(sentence)
        beam, names = (self.model.search | self.search)["beam"], ["ROOT", *texts]
        arcs = [f"{side}-arc {name}" for name in self.labels.names for side in ("left", "right")]
        moves = ["shift", "swap", *arcs]
        steps = self.model.search_derivations(words, tags, None, beam).trace_steps()
        return [
            Transition([names[i] for i in stack], [names[i] for i in buffer], moves[move])
            for stack, buffer, move in steps
        ]

    def score(self, examples: Treebank) -> Report:
        parsed, conditions = self.parse(examples, constrained=False), {"tags": self.tag_source}
        if len(unknown := self._find_unknown_tags(parsed)):
            conditions["unknown_tags"] = f"{len(unknown):,}"
        return score_trees(examples, parsed, conditions)

    def get_scored_label(self, label: str) -> str:
        return label.partition(":")[0]

    def warn_of_unknown_tags(self, treebank: Treebank) -> None:
        """Log a warning if `treebank` has tags that are not in the training data."""
        if len(unknown := self._find_unknown_tags(treebank)):
            log.warning(
                "Tags that are not in the training data, and are treated as missing: %s. The "
                "first is %r, in %s.",
                f"{len(unknown):,}",
                treebank.tags.tokens()[unknown[0]],
                treebank.get_location(unknown[0]),
            )

    @property
    def tag_source(self) -> str:
        """Where the input tags come from: `predicted`, `gold` or `none`."""
        return "predicted" if self.tagger else "gold" if self.model.use_tags else "none"

    @torch.no_grad()
    def parse(self, treebank: Treebank, constrained: bool) -> Treebank:
        """Return `treebank` with predicted arcs. If `constrained`, its own arcs are kept."""
        treebank, search = self._apply_tagger(treebank), self.model.search | self.search
        sentences, tags = treebank.words, self.encode_input_tags(treebank)
        if search.get("decoder") == "eisner":
            hint = (
                f"The eisner decoder takes cubic time, and at most {MAX_EISNER_WORDS:,} words. "
                "Split the sentence, or use --decoder mst (in training, model.decoder=mst)."
            )
            _check_lengths(treebank, MAX_EISNER_WORDS, hint)
        has_label = ~treebank.labels.match_form(BLANK) & constrained
        fixed_tokens = np.flatnonzero(has_label | ((treebank.heads >= 0) & constrained))
        fixed = Constraints.from_treebank(treebank, self.labels) if len(fixed_tokens) else None
        # Constrained sentences are batched apart, since their wider beam could change the others.
        is_constrained = np.zeros(len(treebank), bool)
        is_constrained[find_sentence_indices(fixed_tokens, sentences.edges)] = True
        encoded, arcs = self.lexicon.encode(sentences), Arcs(*np.empty((2, len(tags)), np.int64))

        def parse_batch(constraints: Constraints | None, rows: Indices) -> tuple[Indices, Arcs]:
            positions, offsets = sentences.positions(rows)
            words = Words.from_positions(encoded, positions, offsets, self.model.device)
            subset = constraints and constraints.take(positions)
            return positions, self.model.parse(words, tags[positions], subset, **search)

        for constraints, mask in ((None, ~is_constrained), (fixed, is_constrained)):
            size = self.model.prediction_tokens // self.model.get_beam_size(constraints, search)
            batches = make_prediction_batches(sentences.lengths * mask, max(1, size), pads=True)
            for _, (positions, result) in map_sharded(partial(parse_batch, constraints), batches):
                arcs.heads[positions], arcs.labels[positions] = result
        ids = np.where(has_label, len(self.labels.names) + treebank.labels.ids, arcs.labels)
        labels = Sentences([*self.labels.names, *treebank.labels.forms], ids, sentences.edges)
        return replace(treebank, heads=arcs.heads, labels=labels)

    def encode_input_tags(self, treebank: Treebank) -> Indices:
        """Return the tag indices [tokens]. Raise `DataError` if the model cannot read the input."""
        max_length = self.model.max_sentence_length
        _check_lengths(treebank, max_length, f"This parser takes {max_length:,}: split it.")
        if not self.model.use_tags:
            return np.full(len(treebank.heads), -1)
        if len(blank := np.flatnonzero(treebank.tags.match_form(BLANK))):
            raise DataError(f"{treebank.get_location(blank[0])} has no UPOS tag. {_TAGGER_HINT}")
        ids = self.labels.encode_tags(treebank.tags)
        if len(unknown := np.flatnonzero(ids < 0)) > max(MAX_UNKNOWN_TAGS, len(ids) / 2):
            location, tag = treebank.get_location(unknown[0]), treebank.tags.tokens()[unknown[0]]
            raise DataError(
                f"{location} has the tag {tag:.40}. Like most others, it is not one of this "
                f"parser's: {', '.join(self.labels.tags):.200}."
            )
        return ids

    def _find_unknown_tags(self, treebank: Treebank) -> Indices:
        return np.flatnonzero((self.labels.encode_tags(treebank.tags) < 0) & self.model.use_tags)

    def _apply_tagger(self, trees: Treebank) -> Treebank:
        return replace(trees, tags=self.tagger.decode(trees.words)) if self.tagger else trees

    def _parse_chunks(self, chunks: Iterable[Conllu], constrained: bool) -> ParsedChunks:
        for chunk in chunks:
            yield chunk, self.parse(Treebank.from_conllu(chunk, with_arcs=constrained), constrained)

    def _read_inputs(self, sentences: list[Sentence]) -> Treebank:
        rows = _read_conllu_batch(sentences) or list(map(self._read_sentence, sentences))
        for number, row in enumerate(rows):
            check_words((word[0] if word else word for word in row), number)
        columns = [
            [[word[index] if index < len(word) else None for word in row] for row in rows]
            for index in range(len(Word._fields))
        ]
        return Treebank.from_lists(columns, [f"Sentence {n + 1}" for n in range(len(rows))])

    def _read_sentence(self, sentence: Sentence) -> list[Sequence[Any]]:
        if isinstance(sentence, str) and is_conllu(text := _normalize_text(sentence)):
            treebank = Treebank.from_conllu(Conllu.parse(text, "the text"), with_arcs=False)
            if len(treebank) > 1:
                raise DataError("An input is one sentence. For more, use predict_conllu.")
            return list(zip(treebank.words.tokens(), treebank.tags.tokens(), strict=True))
        words = self._split_one_sentence(sentence) if isinstance(sentence, str) else sentence
        fields = map(convert_value, words)  # a missing tag, head or label becomes None
        return [word if isinstance(word, tuple | list) else (word,) for word in fields]

    def _split_one_sentence(self, text: str) -> list[str]:
        if len(sentences := self.split(text)) > 1:
            raise DataError(
                f"An input is one sentence, and {text!r:.60} has {len(sentences)}. For a tree for "
                "each, use parser.predict(parser.split(text)). To force one sentence, pass a list "
                "of its words."
            )
        return sentences[0] if sentences else []

    def _encode_sentence(self, sentence: Sentence) -> tuple[list[str], Words, Indices]:
        treebank = self._apply_tagger(self._read_inputs([sentence]))
        if not len(treebank.heads):
            raise DataError("The sentence has no words.")
        if (treebank.heads >= 0).any() or not treebank.labels.match_form(BLANK).all():
            raise DataError("Only predict takes fixed heads and labels. Pass words and tags.")
        words = Words.from_rows(
            self.lexicon.encode(treebank.words), np.arange(1), self.model.device
        )
        return treebank.words[0], words, self.encode_input_tags(treebank)


def _check_lengths(treebank: Treebank, max_length: int, hint: str) -> None:
    if (lengths := treebank.words.lengths).max(initial=0) > max_length:
        location = treebank.get_location(treebank.words.edges[lengths.argmax()])
        raise DataError(f"{location} starts a sentence of {lengths.max():,} words. {hint}")


def _read_conllu_batch(sentences: list[Sentence]) -> list[list[Sequence[Any]]] | None:
    """Read all `sentences` in one pass, or return None unless each is one valid CoNLL-U block."""
    texts = [_normalize_text(each).strip("\n") for each in sentences if isinstance(each, str)]
    if len(texts) == len(sentences) and all(is_conllu(t) and "\n\n" not in t for t in texts):
        with suppress(DataError):
            trees = Treebank.from_conllu(
                Conllu.parse("\n\n".join(texts), "the text"), with_arcs=False
            )
            if len(trees) == len(texts):
                pairs = zip(trees.words, trees.tags, strict=True)
                return [list(zip(words, tags, strict=True)) for words, tags in pairs]
    return None


def _normalize_text(text: str) -> str:
    """Remove a byte order mark and normalize newlines, as reading a file does."""
    return normalize_newlines(text.removeprefix("\ufeff"))
