"""The base classes of parsers: `GraphModel` scores arcs, and `TransitionModel` scores moves."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from nlpexp.data.sentences import Indices, concatenate_ranges
from nlpexp.data.treebank import Relations as Relations
from nlpexp.kernels.transitions import COUNT_SLOTS as COUNT_SLOTS
from nlpexp.kernels.transitions import COUNTS as COUNTS
from nlpexp.kernels.transitions import FEATURE_NAMES as FEATURE_NAMES
from nlpexp.kernels.transitions import FIRST_ARC as FIRST_ARC
from nlpexp.kernels.transitions import LABEL_SLOTS as LABEL_SLOTS
from nlpexp.kernels.transitions import MOVE
from nlpexp.kernels.transitions import TAG_SLOTS as TAG_SLOTS
from nlpexp.kernels.transitions import WORD_SLOTS as WORD_SLOTS
from nlpexp.nn.layout import Layout
from nlpexp.nn.padding import Bucket, pad_inputs, pad_targets
from nlpexp.protocols import Loss
from nlpexp.tasks.labelled.model import LabelledModel, Lexicon, Words
from nlpexp.tasks.parsing.decoding import (
    Arcs,
    Constraints,
    Decoder,
    Derivations,
    StateTable,
    decode_labels,
    decode_tree,
    extract_state_features,
    repair_heads,
)
from nlpexp.utils import limits

Classifier = Callable[[Tensor], Tensor]  # [states, features] to [states, moves]
Beam = Annotated[int, Field(ge=1, le=1024)]

ARCS_PER_CHUNK = 8192  # whose labels are scored at once
MIN_CONSTRAINED_BEAM = 16  # greedy search detects a violation only when it is unavoidable
HEAD_DISTRIBUTION_BEAM = 64


class HeadDistribution(NamedTuple):
    """Each arc's probability and best label, both [words, 1 + words] by dependent and head."""

    probabilities: NDArray[np.float64]
    labels: Indices


class ParserModel(LabelledModel):
    """The interface of a parser. `tags` [tokens] are tag indices from 1, or -1 if missing."""

    fine_tuning_epochs = 10
    max_sentence_length = limits.MAX_SENTENCE_WORDS
    search: dict[str, Any]  # the keyword arguments of `parse`, with their defaults

    def __init__(
        self, lexicon: Lexicon, relations: Relations, *, use_tags: bool = True, **shared: Any
    ) -> None:
        super().__init__(lexicon, **shared)
        self.use_tags, self.label_mask = use_tags, relations.get_attachment_mask()

    def collate_targets(
        self, forms: Indices, offsets: Indices, tags: Indices, gold: Arcs, bucket: Bucket | None
    ) -> Any:
        """Return the arrays of `loss`'s targets. `forms` [tokens] includes any filler tokens."""
        raise NotImplementedError

    def loss(self, words: Words, targets: Any) -> Loss:
        """Return the summed loss. `targets` are those of `collate_targets`, as tensors."""
        raise NotImplementedError

    def parse(
        self, words: Words, tags: Indices, constraints: Constraints | None, **search: Any
    ) -> Arcs:
        """Return a single-root tree for each sentence."""
        raise NotImplementedError

    def get_beam_size(self, constraints: Constraints | None, search: dict[str, Any]) -> int:
        """Return the number of hypotheses per sentence that `parse` holds."""
        return 1

    def compute_head_distribution(self, words: Words, tags: Indices) -> HeadDistribution:
        """Return the distribution over each word's heads, for one sentence."""
        raise NotImplementedError


class Scores(NamedTuple):
    """The output of a graph-based parser."""

    arcs: Tensor  # [tokens, 1 + max length]: the root, then each word of the sentence as the head
    # Maps dependents and heads, as token indices, to [arcs, labels]. The token count is the root.
    labels: Callable[[Tensor, Tensor], Tensor]


class GraphModel(ParserModel):
    """A parser that scores every arc, and then decodes the best tree with `decoder`."""

    max_sentence_length = 5000  # memory is quadratic in it

    def __init__(
        self, lexicon: Lexicon, relations: Relations, *, decoder: Decoder = "mst", **shared: Any
    ) -> None:
        super().__init__(lexicon, relations, **shared)
        self.search = {"decoder": decoder}

    def forward(self, words: Words, tags: Tensor) -> Scores:
        """Return the arc and label scores of `words`, whose tags are `tags` [tokens]."""
        raise NotImplementedError

    def collate_targets(
        self, forms: Indices, offsets: Indices, tags: Indices, gold: Arcs, bucket: Bucket | None
    ) -> tuple[Indices, ...]:
        return pad_inputs(tags, len(forms)), *(pad_targets(column, len(forms)) for column in gold)

    def loss(self, words: Words, targets: tuple[Tensor, ...]) -> Loss:
        """Return the cross-entropy of each word's head, plus that of its gold arc's label."""
        tags, heads, labels = targets
        scores = self._score_arcs(words, tags)
        dependents = torch.arange(len(tags), device=tags.device)
        label_scores = scores.labels(dependents, _get_head_tokens(words.layout, dependents, heads))
        head_loss = cross_entropy(scores.arcs, heads, reduction="sum")
        return Loss(head_loss + cross_entropy(label_scores, labels, reduction="sum"))

    def parse(
        self, words: Words, tags: Indices, constraints: Constraints | None, **search: Any
    ) -> Arcs:
        layout, scores = words.layout, self._score_arcs(words, words.layout.tensor(tags))
        arcs = scores.arcs.cpu().numpy()
        if constraints:  # add log p(required label | arc) to each candidate arc
            labelled = np.flatnonzero((constraints.labels >= 0) & (constraints.heads < 0))
            for dependents, heads, logits in _score_candidate_labels(scores, layout, labelled):
                required = np.arange(len(heads)), constraints.labels[dependents]
                arcs[dependents, heads] += logits.log_softmax(1).cpu().numpy()[required]
        heads = np.empty(len(arcs), np.int64)
        for start, end in pairwise(layout.edges.tolist()):
            subset = constraints and constraints.take(np.arange(start, end))
            sentence_arcs = arcs[start:end, : 1 + end - start]
            heads[start:end] = decode_tree(sentence_arcs, search["decoder"], subset)
        logits = _score_labels(scores, layout, np.arange(len(heads)), heads)
        return Arcs(heads, decode_labels(logits.cpu().numpy(), heads, self.label_mask))

    def compute_head_distribution(self, words: Words, tags: Indices) -> HeadDistribution:
        scores = self._score_arcs(words, words.layout.tensor(tags))
        labels, tokens = np.empty(scores.arcs.shape, np.int64), np.arange(len(tags))
        for dependents, heads, logits in _score_candidate_labels(scores, words.layout, tokens):
            labels[dependents, heads] = decode_labels(logits.cpu().numpy(), heads, self.label_mask)
        return HeadDistribution(scores.arcs.cpu().double().softmax(1).numpy(), labels)

    def _score_arcs(self, words: Words, tags: Tensor) -> Scores:
        """Call `forward`, and mask self-loops and padding with minus infinity."""
        layout, (arcs, labels) = words.layout, self(words, tags)
        heads = torch.arange(arcs.shape[1], device=arcs.device)
        lengths = layout.spread(layout.token_counts)[:, None]
        is_invalid = (heads > lengths) | (heads == 1 + layout.positions[:, None])
        return Scores(arcs.masked_fill(is_invalid, -torch.inf), labels)


def _score_candidate_labels(
    scores: Scores, layout: Layout, tokens: Indices
) -> Iterator[tuple[Indices, Indices, Tensor]]:
    """Yield chunks of the possible arcs into `tokens`: dependents, heads and label scores."""
    counts = layout.lengths[layout.rows[tokens]] + 1
    dependents, (heads, _) = np.repeat(tokens, counts), concatenate_ranges(0 * counts, counts)
    for start in range(0, len(heads), ARCS_PER_CHUNK):
        chunk = dependents[start : start + ARCS_PER_CHUNK], heads[start : start + ARCS_PER_CHUNK]
        yield *chunk, _score_labels(scores, layout, *chunk)


def _score_labels(scores: Scores, layout: Layout, dependents: Indices, heads: Indices) -> Tensor:
    tokens = layout.tensor(dependents)
    return scores.labels(tokens, _get_head_tokens(layout, tokens, layout.tensor(heads)))


def _get_head_tokens(layout: Layout, dependents: Tensor, heads: Tensor) -> Tensor:
    """Convert `heads` from word numbers within a sentence to token indices in the batch."""
    tokens = dependents - layout.positions[dependents] + heads - 1
    return tokens.where(heads > 0, layout.token_count)


class TransitionModel(ParserModel):
    """A parser that classifies states, and searches over moves with a beam of size `beam`."""

    pads = False
    tokens_at_a_time = 16384

    def __init__(
        self, lexicon: Lexicon, relations: Relations, *, beam: Beam = 1, **shared: Any
    ) -> None:
        super().__init__(lexicon, relations, **shared)
        self.search = {"beam": beam}
        self.moves = FIRST_ARC + 2 * len(relations.names)

    def forward(self, words: Words) -> Classifier:
        """Return the batch's classifier over `FEATURE_NAMES`. A word feature indexes its forms."""
        raise NotImplementedError

    def collate_targets(
        self, forms: Indices, offsets: Indices, tags: Indices, gold: Arcs, bucket: Bucket | None
    ) -> tuple[NDArray[np.int32], Indices]:
        """Return the features of each state of the oracle, and the move from it."""
        derivations = Derivations.from_trees(gold, offsets)
        states, moves = derivations.get_oracle_moves()
        states = pad_inputs(states, bucket.fit_size("states", len(states))) if bucket else states
        features = extract_state_features(derivations.table, states, offsets, forms, tags)
        return features, pad_targets(moves, len(states))

    def loss(self, words: Words, targets: tuple[Tensor, Tensor]) -> Loss:
        features, moves = targets
        return Loss(cross_entropy(self(words)(features), moves, reduction="sum"))

    def search_derivations(
        self, words: Words, tags: Indices, constraints: Constraints | None, beam: int
    ) -> Derivations:
        """Return the finished derivations of a beam search over each sentence."""
        scorer = self._create_scorer(words, tags)

        def score(table: StateTable, states: Indices) -> NDArray[np.float32]:
            logits = scorer(table, states)  # greedy search needs no normalization
            return (logits.log_softmax(1) if beam > 1 else logits).cpu().contiguous().numpy()

        return Derivations.search(score, words.layout.edges, self.label_mask, beam, constraints)

    def parse(
        self, words: Words, tags: Indices, constraints: Constraints | None, **search: Any
    ) -> Arcs:
        beam, offsets = self.get_beam_size(constraints, search), words.layout.edges
        arcs = self.search_derivations(words, tags, constraints, beam).select_best().extract_trees()
        heads = repair_heads(arcs.heads, offsets, constraints) if constraints else arcs.heads
        if np.array_equal(heads, arcs.heads):
            return arcs
        # The whole beam violated a constraint. Label the repaired arcs from the oracle's states.
        derivations = Derivations.from_trees(Arcs(heads, arcs.labels), offsets)
        states = derivations.find_attachment_states()
        logits = self._create_scorer(words, tags)(derivations.table, states).cpu().numpy()
        by_direction = logits[:, FIRST_ARC:].reshape(len(heads), -1, 2)  # [tokens, labels, 2]
        logits = by_direction[np.arange(len(heads)), :, derivations.table[states + 1, MOVE] % 2]
        labels = decode_labels(logits, heads, self.label_mask)
        return Arcs(heads, np.where(heads == arcs.heads, arcs.labels, labels))

    def get_beam_size(self, constraints: Constraints | None, search: dict[str, Any]) -> int:
        return max(search["beam"], MIN_CONSTRAINED_BEAM if constraints else 1)

    def compute_head_distribution(self, words: Words, tags: Indices) -> HeadDistribution:
        """An arc's probability is the total of the derivations in a wide beam that contain it."""
        derivations = self.search_derivations(words, tags, None, HEAD_DISTRIBUTION_BEAM)
        weights = torch.from_numpy(derivations.scores).softmax(0).numpy()
        tokens, shape = np.arange(len(tags)), (len(tags), len(tags) + 1)
        heads, labels = (each.reshape(-1, len(tags)) for each in derivations.extract_trees())
        distribution = HeadDistribution(np.zeros(shape), np.zeros(shape, np.int64))
        for rank in reversed(range(len(weights))):  # so that the best derivation's label is last
            distribution.probabilities[tokens, heads[rank]] += weights[rank]
            distribution.labels[tokens, heads[rank]] = labels[rank]
        return distribution

    def _create_scorer(self, words: Words, tags: Indices) -> Callable[..., Tensor]:
        """Return a function from a state table and its rows to the logits [states, moves]."""
        classifier, layout, forms = self(words), words.layout, words.tokens.cpu().numpy()
        return lambda table, states: classifier(
            layout.tensor(extract_state_features(table, states, layout.edges, forms, tags))
        )
