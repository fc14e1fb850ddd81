"""The oracle, the searches and the decoders, against brute force."""

import functools
from itertools import product

import numpy as np
import pytest
from conftest import ROOT

from nlpexp.data.sentences import compute_edges
from nlpexp.data.sources import FileText
from nlpexp.data.treebank import Relations, Treebank, read_treebank
from nlpexp.errors import DataError
from nlpexp.kernels import transitions
from nlpexp.kernels.transitions import FEATURE_NAMES, FIRST_ARC, SHIFT, SWAP
from nlpexp.tasks.parsing.decoding import Arcs, Constraints, Derivations, decode_tree

RELATIONS = Relations(names=["root", "dep"], at_root=["root"], below=["dep"], tags=[])


def is_tree(heads):
    ancestors = list(heads)
    for _ in heads:
        ancestors = [word and heads[word - 1] for word in ancestors]
    return list(heads).count(0) == 1 and not any(ancestors)


def is_projective(heads):
    arcs = [sorted(arc) for arc in enumerate(heads, start=1)]
    return not any(a < c < b < d for (a, b), (c, d) in product(arcs, arcs))


@functools.cache
def enumerate_trees(length):
    heads = np.array(list(product(range(length + 1), repeat=length)))
    ancestors = heads = heads[(heads == 0).sum(1) == 1]
    for _ in range(length):
        ancestors = np.take_along_axis(np.pad(heads, ((0, 0), (1, 0))), ancestors, 1)
    return heads[~ancestors.any(1)]


def build_constraints(heads, labels):
    treebank = Treebank.from_lists(
        [[["w"] * len(heads)], [["X"] * len(heads)], [heads], [labels]], ["s"]
    )
    return Constraints.from_treebank(treebank, RELATIONS)


def apply_moves(length, moves):
    """Return the states, final stack and buffer, and arcs of a list-based transition system."""
    stack, buffer, arcs, states = [0], list(range(1, length + 1)), {}, []
    for move in moves:
        states.append((stack[:], buffer[:]))
        if move == SHIFT:
            stack.append(buffer.pop(0))
        elif move == SWAP:
            assert 0 < stack[-2] < stack[-1]
            buffer.insert(0, stack.pop(-2))
        else:
            dependent = stack.pop(-1 if move % 2 else -2)
            arcs[dependent] = stack[-1], (move - FIRST_ARC) // 2
    return states, stack, buffer, arcs


def assert_rebuilds(trees, offsets):
    derivations = Derivations.from_trees(trees, offsets)
    assert all(
        (actual == gold).all()
        for actual, gold in zip(derivations.extract_trees(), trees, strict=True)
    )
    states, moves = derivations.get_oracle_moves()
    sentences = derivations.table[states, transitions.SENTENCE]
    for sentence_moves, start, end in zip(
        np.split(moves, np.flatnonzero(np.diff(sentences)) + 1), offsets, offsets[1:], strict=False
    ):
        _, stack, buffer, arcs = apply_moves(end - start, sentence_moves.tolist())
        heads, labels = (column[start:end].tolist() for column in trees)
        assert (stack, buffer) == ([0], [])
        assert arcs == dict(enumerate(zip(heads, labels, strict=True), start=1))
        assert end - start > 20 or (SWAP not in sentence_moves) == is_projective(heads)


@pytest.mark.parametrize("length", range(1, 7))
def test_the_oracle_rebuilds_every_tree(length):
    heads = enumerate_trees(length).ravel()
    assert len(heads) == length**length  # Cayley's formula
    assert_rebuilds(Arcs(heads, np.arange(len(heads)) % 3), np.arange(0, len(heads) + 1, length))


def test_the_oracle_rebuilds_a_long_non_projective_tree():
    random, heads = np.random.default_rng(0), np.zeros(300, np.int64)
    order = random.permutation(300)
    heads[order[1:]] = order[random.integers(np.arange(1, 300))] + 1
    assert_rebuilds(Arcs(heads, heads % 5), compute_edges([300]))


def assert_rebuilds_files(paths):
    assert paths
    treebank = read_treebank(FileText(paths))
    assert_rebuilds(Arcs(treebank.heads, treebank.labels.ids), treebank.words.edges)


def test_the_oracle_rebuilds_the_sample():
    assert_rebuilds_files([ROOT / "nlpexp/data/samples/treebank.conllu"])


def test_the_oracle_rebuilds_the_real_treebanks(real_data):
    assert_rebuilds_files(sorted(real_data.glob("ud_*/*.conllu*")))


def test_the_oracle_swaps_lazily():
    """Nivre, Kuhlmann and Hall's example: A hearing is scheduled on the issue today ."""
    heads = np.array([2, 3, 0, 3, 2, 7, 5, 4, 3])
    _, moves = Derivations.from_trees(Arcs(heads, 0 * heads), compute_edges([9])).get_oracle_moves()
    assert (moves == SWAP).sum() == 2  # where the eager oracle has 6


def test_features_match_their_names():
    heads = enumerate_trees(6)[::97].ravel()
    for tree in [*heads.reshape(-1, 6), np.array([5, 5, 5, 5, 0, 7, 5, 9, 7, 5, 5])]:
        length = len(tree)
        numbers, offsets = np.arange(1, length + 1), compute_edges([length])
        derivations = Derivations.from_trees(Arcs(tree, numbers), offsets)
        states, moves = derivations.get_oracle_moves()
        features = np.empty((len(states), len(FEATURE_NAMES)), np.int32)
        transitions.extract_features(
            derivations.table, states, offsets, 100 + numbers, numbers, features
        )
        for step, row in enumerate(features.tolist()):
            _, stack, buffer, _ = replayed = apply_moves(length, moves[:step].tolist())
            sides = {"left": {}, "right": {}}
            for word, move in zip(
                replayed[3], moves[:step][moves[:step] >= FIRST_ARC], strict=True
            ):
                sides["right" if move % 2 else "left"].setdefault(tree[word - 1], []).insert(
                    0, word
                )
            for name, value in zip(FEATURE_NAMES, row, strict=True):
                if "-" in name:
                    continue
                first, *path, kind = name.split(".")
                word = dict(enumerate(stack[::-1] if first[0] == "s" else buffer)).get(
                    int(first[1])
                )
                for link in path:
                    if link in ("before", "after"):
                        word = word + (1 if link == "after" else -1) if word else None
                        word = word if word is not None and word <= length else None
                    else:
                        children = sides[link.rstrip("2")].get(word, [])
                        word = dict(enumerate(children)).get(int(link.endswith("2")))
                if kind in ("lefts", "rights"):
                    assert value == len(sides[kind[:-1]].get(word, [])) - 1, name
                elif kind == "word":
                    assert value == (100 + word if word else -1), name
                else:
                    assert value == (-1 if word is None else word), name


@pytest.mark.parametrize("decoder", ["mst", "eisner"])
@pytest.mark.parametrize("length", range(1, 6))
def test_decoder_finds_the_best_constrained_tree(decoder, length):
    random, trees = np.random.default_rng(length), enumerate_trees(length)
    trees = trees if decoder == "mst" else trees[list(map(is_projective, trees.tolist()))]
    for trial in range(200):
        arcs = random.normal(size=(length, length + 1)).round(trial % 3)  # with ties
        arcs[:, 0] += trial % 5  # and a bias towards several roots
        gold, probability = random.choice(enumerate_trees(length)), 0.4 * (trial % 2)
        has_head, has_label = random.random((2, length)) < probability
        names = np.where(has_label, np.where(gold, "dep", "root"), None)
        constraints = (
            build_constraints(np.where(has_head, gold, None), names) if probability else None
        )
        satisfies = ((trees == gold) | ~has_head) & (((trees == 0) == (gold == 0)) | ~has_label)
        if not len(allowed := trees[satisfies.all(1)]):
            with pytest.raises(DataError, match="fit no projective tree"):
                decode_tree(arcs, decoder, constraints)
            continue
        result = decode_tree(arcs, decoder, constraints)
        assert result.tolist() in allowed.tolist()
        best = arcs[np.arange(length), allowed].sum(1).max()
        assert arcs[np.arange(length), result].sum() == pytest.approx(best)


@pytest.mark.parametrize("special_value", [0.0, np.nan, np.inf, -np.inf, 1e30])
def test_any_scores_give_a_tree_with_one_root(special_value):
    random = np.random.default_rng(0)

    def scores(*shape):
        values = np.where(
            random.random(shape) < random.random(), special_value, random.normal(size=shape)
        )
        return values.astype(np.float32)

    lengths = [1, 2, 7, 30, 60]
    for length in lengths:
        assert is_tree(decode_tree(scores(length, length + 1), "mst").tolist())
        heads = decode_tree(scores(length, length + 1), "eisner").tolist()
        assert is_tree(heads) and is_projective(heads)
    offsets = compute_edges(lengths)
    for beam in (1, 4):
        with np.errstate(invalid="ignore"):
            result = Derivations.search(
                lambda _, states: scores(len(states), 6),
                offsets,
                RELATIONS.get_attachment_mask(),
                beam,
                None,
            )
        heads, labels = result.select_best().extract_trees()
        assert all(is_tree(each.tolist()) for each in np.split(heads, offsets[1:-1]))
        assert ((heads == 0) == (labels == 0)).all()


def test_swap_limit_keeps_search_linear():
    def score(table, states):
        return np.tile(np.float32([1, 2, 0, 0, 0, 0]), (len(states), 1))

    result = Derivations.search(
        score, compute_edges([200]), RELATIONS.get_attachment_mask(), 1, None
    )
    assert len(list(result.trace_steps())) == 2 * 200 * (1 + transitions.MAX_SWAPS_PER_WORD)


def enumerate_derivations(length, moves=()):
    _, stack, buffer, _ = apply_moves(length, moves)
    if stack == [0] and not buffer:
        yield moves
    allowed = [SHIFT] * bool(buffer) + [FIRST_ARC + 1] * (len(stack) == 2 and not buffer)
    if len(stack) > 2:
        allowed += [FIRST_ARC + 2, FIRST_ARC + 3] + [SWAP] * (stack[-2] < stack[-1])
    for move in allowed:
        yield from enumerate_derivations(length, (*moves, move))


@pytest.mark.parametrize("length", range(1, 5))
def test_wide_beam_finds_the_best_constrained_derivation(length):
    random = np.random.default_rng(length)
    derivations = [(moves, apply_moves(length, moves)) for moves in enumerate_derivations(length)]
    trees = np.array([[arcs[w + 1][0] for w in range(length)] for _, (*_, arcs) in derivations])
    assert {*map(tuple, trees)} == {*map(tuple, enumerate_trees(length))}
    all_steps = [
        (index, stack[-1], [-1, *stack][-2], move)
        for index, (moves, (states, *_)) in enumerate(derivations)
        for (stack, _), move in zip(states, moves, strict=True)
    ]
    indices, *features = np.array(all_steps).T
    for trial in range(30):
        weights = -random.random((length + 1, length + 2, 6), np.float32)  # by s0, s1 and move
        totals = np.bincount(indices, weights[*features])
        gold, has_head = random.choice(trees), random.random(length) < 0.5 * (trial % 2)
        constraints = build_constraints(np.where(has_head, gold, None), [None] * length)

        def score(table, states, weights=weights):
            below = table[states, transitions.BELOW]
            return weights[table[states, transitions.WORD], table[below, transitions.WORD]]

        result = Derivations.search(
            score, compute_edges([length]), RELATIONS.get_attachment_mask(), 2000, constraints
        ).select_best()
        satisfies = ((trees == gold) | ~has_head).all(1)
        assert result.scores[0] == pytest.approx(totals[satisfies].max(), abs=1e-5)
        assert result.extract_trees().heads.tolist() in trees[satisfies].tolist()
        steps = list(result.trace_steps())
        assert [step[:2] for step in steps] == apply_moves(length, [step[2] for step in steps])[0]


@pytest.mark.parametrize(
    ("heads", "labels", "message"),
    [
        ([2, 3, 1], [None] * 3, "word 1 is on a cycle of heads: 1 'w' → 2 'w' → 3 'w' → 1 'w'"),
        ([2, 2, None], [None] * 3, "word 2 is on a cycle of heads: 2 'w' → 2 'w'"),
        ([0, None, 0], [None] * 3, "word 3 is a second root, beside 1 'w'"),
        ([0, None], [None, "root"], "word 2 is a second root"),
        ([None, 1], [None, "root"], "word 2 has the HEAD 1 and the DEPREL root, which conflict"),
        ([0, None], ["dep", None], "word 1 has the HEAD 0 and the DEPREL dep, which conflict"),
        ([2, None], [None, "dep"], "no word can be the root"),
        ([None, 3], [None] * 2, "word 2 has the HEAD 3, which is not a number from 0 to 2"),
    ],
)
def test_conflicting_constraints_raise(heads, labels, message):
    with pytest.raises(DataError, match=message):
        build_constraints(heads, labels)


def test_eisner_error_names_the_crossing_arcs():
    with pytest.raises(DataError, match="the arc 3 → 1 crosses 4 → 2"):
        decode_tree(np.zeros((4, 5)), "eisner", build_constraints([3, 4, None, None], [None] * 4))
