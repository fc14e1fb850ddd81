"""Tree decoding in NumPy and Numba: constraints, MST and Eisner, the oracle and beam search."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, pairwise
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.formats.conllu import BLANK
from nlpexp.data.sentences import Indices, compute_edges
from nlpexp.data.treebank import UNKNOWN, Locator, Relations, Treebank, compute_word_numbers
from nlpexp.errors import DataError
from nlpexp.kernels import transitions
from nlpexp.kernels.decoding import MAX_ARC_SCORE, decode_eisner, decode_mst
from nlpexp.kernels.transitions import LAST_SWAP, MOVE, NULL_ROW, POPPED, PREVIOUS, SENTENCE, WORD

Decoder = Literal["mst", "eisner"]
StateTable = NDArray[np.int32]  # [states, fields], as in `kernels.transitions`

MAX_EISNER_WORDS = 1000  # its time is cubic in the length of a sentence
PRUNING_MARGIN = 10.0  # a state this far below a finished one in log-probability is dropped


class Arcs(NamedTuple):
    """Each token's head and label, [tokens]. Heads count from 1 in a sentence; 0 is the root."""

    heads: Indices
    labels: Indices


class Constraints(NamedTuple):
    """The heads and labels that the user requires, [tokens]. At least one tree satisfies them."""

    heads: Indices  # or -1
    labels: Indices  # or -1, also for a label that the parser does not know
    may_be_root: NDArray[np.bool_]
    get_location: Locator

    @classmethod
    def from_treebank(cls, treebank: Treebank, relations: Relations) -> Self:
        """Return the arcs of `treebank` as constraints. Raise `DataError` if they conflict."""
        heads, labels = treebank.heads, relations.encode_labels(treebank.labels)
        at_root, below = (np.append(mask, True)[labels] for mask in relations.get_attachment_mask())
        if len(invalid := np.flatnonzero(((heads == 0) & ~at_root) | ((heads > 0) & ~below))):
            raise DataError(
                f"{treebank.get_location(invalid[0])} has the HEAD {heads[invalid[0]]} and the "
                f"DEPREL {relations.names[labels[invalid[0]]]}, which conflict. Only the root word "
                f"has HEAD 0 and DEPREL {' or '.join(relations.at_root):.80}."
            )
        heads, offsets = np.where(below, heads, 0), treebank.words.edges
        replace(treebank, heads=heads).check_heads()
        allows_root = treebank.labels.match_form(BLANK) | ((labels >= 0) & at_root)
        may_be_root = (heads == 0) | ((heads == UNKNOWN) & allows_root)
        totals = np.cumulative_sum(may_be_root, include_initial=True)[offsets]
        if len(invalid := np.flatnonzero((np.diff(totals) == 0) & (np.diff(offsets) > 0))):
            raise DataError(
                f"{treebank.get_location(offsets[invalid[0]])} starts a sentence in which no word "
                "can be the root: each has another HEAD, or a DEPREL that the root cannot have."
            )
        return cls(heads, labels, may_be_root, treebank.get_location)

    def take(self, positions: Indices) -> Self:
        """Return the constraints of the tokens at `positions`."""
        arrays = self.heads[positions], self.labels[positions], self.may_be_root[positions]
        return type(self)(*arrays, lambda token: self.get_location(positions[token]))

    def compute_arc_mask(self) -> NDArray[np.bool_]:
        """Return the allowed arcs of one sentence, [words, 1 + words] by dependent and head."""
        heads = self.heads[:, None]
        allowed = (heads == UNKNOWN) | (heads == np.arange(len(heads) + 1))
        allowed[:, 0] = self.heads == 0 if (self.heads == 0).any() else self.may_be_root
        return allowed

    def count_dependents(self, offsets: Indices) -> Indices:
        """Return the number of required dependents of each token."""
        tokens = np.arange(len(self.heads)) - compute_word_numbers(offsets) + self.heads
        return np.bincount(tokens[self.heads > 0], minlength=len(tokens))

    def create_projectivity_error(self) -> DataError:
        """Return the error for one sentence whose constraints allow no projective tree."""
        arcs = [(h, d) for d, h in enumerate(self.heads.tolist(), start=1) if h != UNKNOWN]
        pairs = combinations(sorted(arcs, key=min), 2)
        crossing = next(((a, b) for a, b in pairs if min(a) < min(b) < max(a) < max(b)), None)
        cause = "the other words cannot be attached without a crossing"
        if crossing:
            cause = "the arc {} → {} crosses {} → {}".format(*crossing[0], *crossing[1])
        return DataError(
            f"{self.get_location(0)} starts a sentence whose fixed arcs fit no projective tree: "
            f"{cause}. Use --decoder mst."
        )


def decode_tree(
    arcs: NDArray[np.floating], decoder: Decoder, constraints: Constraints | None = None
) -> Indices:
    """Return the heads [words] of the best tree under the scores `arcs` [words, 1 + words]."""
    size = len(arcs) + 1
    scores, heads = np.zeros((size, size)), np.empty(len(arcs), np.int64)
    np.fmin(np.fmax(arcs, -MAX_ARC_SCORE), MAX_ARC_SCORE, out=scores[1:])  # also replaces NaN
    if constraints:
        scores[1:][~constraints.compute_arc_mask()] = -np.inf
    if decoder == "mst":
        work = np.zeros((5, 2 * size), np.int64)
        decode_mst(scores, heads, np.empty((size, size), np.int32), np.empty(2 * size), work)
        return heads
    chart, splits = np.empty((3, size, size)), np.empty((2, size, size), np.int32)
    if decode_eisner(scores, heads, chart, splits, np.empty((2 * size, 3), np.int64)) == -np.inf:
        assert constraints
        raise constraints.create_projectivity_error()
    return heads


def decode_labels(
    scores: NDArray[np.floating], heads: Indices, label_mask: NDArray[np.bool_]
) -> Indices:
    """Return the argmax of `scores` [arcs, labels] among the labels that `heads` allow."""
    return np.where(label_mask[np.minimum(heads, 1)], np.nan_to_num(scores), -np.inf).argmax(1)


def repair_heads(heads: Indices, offsets: Indices, constraints: Constraints) -> Indices:
    """Return the trees that satisfy `constraints` and keep the most arcs of `heads`."""
    is_invalid_root = (heads == 0) & ~constraints.may_be_root
    is_violated = np.where(constraints.heads < 0, is_invalid_root, heads != constraints.heads)
    repaired = heads.copy()
    for start, end in pairwise(offsets.tolist()):
        if is_violated[start:end].any():
            candidates = np.arange(end - start + 1)
            distances = abs(candidates[1:, None] - candidates) / len(candidates) ** 2
            arcs = (heads[start:end, None] == candidates) - distances
            repaired[start:end] = decode_tree(arcs, "mst", constraints.take(np.arange(start, end)))
    return repaired


def extract_state_features(
    table: StateTable, states: Indices, offsets: Indices, forms: Indices, tags: Indices
) -> NDArray[np.int32]:
    """Return the features [states, FEATURE_COUNT] of the rows `states` of `table`."""
    features = np.empty((len(states), transitions.FEATURE_COUNT), np.int32)
    transitions.extract_features(table, states, offsets, forms, tags, features)
    return features


@dataclass(frozen=True)
class Derivations:
    """Sequences of moves for a batch of sentences, from the oracle or from a search."""

    table: StateTable
    offsets: Indices  # of the sentences
    final_states: Indices  # by sentence, and then by descending score
    scores: NDArray[np.float64]  # of the final states

    @classmethod
    def from_trees(cls, trees: Arcs, offsets: Indices) -> Self:
        """Return the oracle's derivation of each tree."""
        work = np.empty((6, np.diff(offsets).max() + 1), np.int64)
        table = _allocate_table(4 * len(trees.heads))
        while not (row_count := transitions.run_oracle(table, *trees, offsets, work)):
            table = _allocate_table(4 * len(table))
        table = table[:row_count]
        final_states = np.flatnonzero((table[:, WORD] == 0) & (table[:, PREVIOUS] != NULL_ROW))
        return cls(table, offsets, final_states, np.zeros(len(final_states)))

    @classmethod
    def search(
        cls,
        score: Callable[[StateTable, Indices], NDArray[np.float32]],
        offsets: Indices,
        label_mask: NDArray[np.bool_],
        beam: int,
        constraints: Constraints | None,
    ) -> Self:
        """Run beam search on all sentences at once. `score` returns additive [states, moves]."""
        count = len(offsets) - 1
        table, used = _allocate_table(1 + count + 2 * beam * int(offsets[-1] + count)), 1 + count
        transitions.initialize_states(table, count)
        states, totals, required = np.arange(1, used), np.zeros(count), np.empty((0, 3), np.int64)
        if constraints:
            columns = constraints.heads, constraints.labels, constraints.count_dependents(offsets)
            required = np.stack(columns, 1)
        final_states, final_scores, best = [], [], np.full(count, -np.inf)
        while len(states):
            capacity = beam * min(count, len(states))
            if used + capacity > len(table):
                table = np.concatenate([table, _allocate_table(len(table))])
            inputs = states, totals, score(table, states), offsets, label_mask, required, beam
            totals, choices = np.empty(capacity), np.empty(capacity, np.int64)
            end = used + transitions.advance_beams(table, used, *inputs, totals, choices)
            states, totals, rows = np.arange(used, end), totals[: end - used], table[used:end]
            used = end
            if (is_final := rows[:, WORD] == 0).any():
                final_states.append(states[is_final])
                final_scores.append(totals[is_final])
                np.fmax.at(best, rows[is_final, SENTENCE], totals[is_final])
            if final_states:
                is_active = ~(is_final | (totals < best[rows[:, SENTENCE]] - PRUNING_MARGIN))
                states, totals = states[is_active], totals[is_active]
        states, totals = np.concatenate(final_states), np.concatenate(final_scores)
        order = np.lexsort([-totals, table[states, SENTENCE]])
        return cls(table, offsets, states[order], totals[order])

    def select_best(self) -> Self:
        """Return only the best derivation of each sentence."""
        best = np.flatnonzero(np.diff(self.table[self.final_states, SENTENCE], prepend=-1))
        return replace(self, final_states=self.final_states[best], scores=self.scores[best])

    def extract_trees(self) -> Arcs:
        """Return the trees of all derivations, concatenated."""
        starts = compute_edges(np.diff(self.offsets)[self.table[self.final_states, SENTENCE]])
        trees = Arcs(*np.empty((2, starts[-1]), np.int64))
        transitions.read_arcs(self.table, self.final_states, starts, *trees)
        return trees

    def get_oracle_moves(self) -> tuple[Indices, Indices]:
        """Return every non-final state of the oracle, and the move from each."""
        rows = np.flatnonzero(self.table[:, PREVIOUS])
        return rows - 1, self.table[rows, MOVE].astype(np.int64)

    def find_attachment_states(self) -> Indices:
        """Return the state from which the oracle attaches each token, as [tokens]."""
        table, rows = self.table, np.flatnonzero(self.table[:, MOVE] >= transitions.FIRST_ARC)
        tokens = self.offsets[table[rows, SENTENCE]] + table[table[rows, POPPED], WORD]
        return rows[tokens.argsort()] - 1

    def trace_steps(self) -> Iterator[tuple[list[int], list[int], int]]:
        """Yield the first derivation's steps: stack and buffer as word numbers, and the move."""
        table, length = self.table, int(self.offsets[1])
        rows = list(_follow_pointers(self.final_states[0], lambda row: table[row, PREVIOUS]))[::-1]
        for state, successor in pairwise(rows):
            stack = _follow_pointers(state, lambda row: table[row, transitions.BELOW])
            swaps = _follow_pointers(
                table[state, LAST_SWAP], lambda row: table[table[row, PREVIOUS], LAST_SWAP]
            )
            buffer = [int(table[table[row, POPPED], WORD]) for row in swaps]
            buffer += range(table[state, transitions.NEXT_WORD], length + 1)
            yield (
                [int(table[row, WORD]) for row in stack][::-1],
                buffer,
                int(table[successor, MOVE]),
            )


def _follow_pointers(row: int, get_next: Callable[[int], int]) -> Iterator[int]:
    while row != NULL_ROW:
        yield row
        row = get_next(row)


def _allocate_table(row_count: int) -> StateTable:
    table = np.empty((row_count, transitions.FIELD_COUNT), np.int32)
    table[NULL_ROW], table[NULL_ROW, WORD] = 0, -1
    return table
