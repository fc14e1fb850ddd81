"""The CRF against brute-force enumeration of all paths."""

from itertools import pairwise, product

import numpy as np
import pytest
import torch

from nlpexp.data.labels import TagSet
from nlpexp.data.sentences import Sentences
from nlpexp.nn.crf import CRF
from nlpexp.nn.layout import BatchShape, Layout
from nlpexp.nn.utils import copy_to_device

ENTITIES = TagSet(names=["X"], marks_entities=True)
WORDS = TagSet(names=["a", "b", "c"], marks_entities=False)
OFFSETS = np.array([0, 1, 5, 7])
GOLD = {True: [4, 1, 2, 3, 0, 0, 4], False: [0, 1, 2, 2, 0, 1, 1]}

pytestmark = [
    pytest.mark.parametrize("tags", [ENTITIES, WORDS], ids=["entities", "words"]),
    pytest.mark.parametrize("learn_transitions", [True, False]),
]


def build_crf_and_scores(tags, learn_transitions):
    torch.manual_seed(0)
    crf = CRF(tags.get_transition_mask(), learn_transitions).double()
    if learn_transitions:
        torch.nn.init.normal_(crf.transitions)
    return crf, (2 * torch.randn(7, len(tags.tags), dtype=torch.float64)).requires_grad_()


def build_layout(offsets):
    return Layout(copy_to_device(BatchShape.from_offsets(offsets), torch.device("cpu")))


def enumerate_paths(crf, tags, scores):
    """Yield each sentence's start, end and the scores of its well-formed paths."""
    boundary, pairs = len(tags.tags), crf.transitions
    for start, end in pairwise(OFFSETS):
        paths = {}
        for path in product(range(boundary), repeat=end - start):
            if tuple(tags.encode(Sentences.from_lists([[tags.tags[tag] for tag in path]]))) == path:
                paths[path] = scores[range(start, end), path].sum()
                if pairs is not None:
                    paths[path] += sum(
                        pairs[pair] for pair in pairwise([boundary, *path, boundary])
                    )
        yield start, end, paths


def test_decodes_the_best_well_formed_path(tags, learn_transitions):
    crf, scores = build_crf_and_scores(tags, learn_transitions)
    best = [max(paths, key=paths.get) for _, _, paths in enumerate_paths(crf, tags, scores)]
    assert crf.decode(scores, OFFSETS).tolist() == [tag for path in best for tag in path]


def test_span_probability_equals_marginal(tags, learn_transitions):
    crf, scores = build_crf_and_scores(tags, learn_transitions)
    path = np.array(GOLD[tags.marks_entities])
    starts, ends, _ = tags.spans(Sentences(tags.tags, path, OFFSETS))
    expected = []
    for start, end, paths in enumerate_paths(crf, tags, scores):
        probabilities = dict(
            zip(paths, torch.stack([*paths.values()]).softmax(0).tolist(), strict=True)
        )
        for i, j in ((i, j) for i, j in zip(starts, ends, strict=True) if start <= i < end):
            matching = [p for p in paths if p[i - start : j - start] == tuple(path[i:j])]
            expected.append(sum(map(probabilities.get, matching)))
    assert crf.compute_span_probabilities(scores, OFFSETS, path, starts, ends) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("loss", ["cross_entropy", "margin"])
@pytest.mark.parametrize("method", ["kernels", "matrix products", "token by token"])
def test_losses_and_gradients_equal_brute_force(monkeypatch, tags, learn_transitions, loss, method):
    monkeypatch.setattr(torch.Tensor, "is_cpu", method == "kernels")
    if method == "token by token":
        monkeypatch.setattr("nlpexp.nn.crf.MAX_TRANSFER_ENTRIES", 0)
    crf, scores = build_crf_and_scores(tags, learn_transitions)
    gold, expected = GOLD[tags.marks_entities], 0
    unconstrained = TagSet(names=tags.tags, marks_entities=False)
    for start, end, paths in enumerate_paths(
        crf, tags if learn_transitions else unconstrained, scores
    ):
        gold_path = tuple(gold[start:end])
        if loss == "margin":
            total = max(s + np.not_equal(path, gold_path).sum() for path, s in paths.items())
        else:
            total = torch.stack([*paths.values()]).logsumexp(0)
        expected += total - paths[gold_path]
    actual, inputs = getattr(crf, loss)(scores, torch.tensor(gold), build_layout(OFFSETS)), [scores]
    inputs += crf.parameters()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs) for each in (actual, expected)))


@pytest.mark.parametrize("is_cpu", [True, False], ids=["kernels", "matrix products"])
def test_extreme_scores_in_long_sentence_stay_finite(monkeypatch, tags, learn_transitions, is_cpu):
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
    crf, _ = build_crf_and_scores(tags, learn_transitions)
    scores, offsets = 1000 * torch.randn(5000, len(tags.tags)).double(), np.array([0, 5000])
    path = crf.decode(scores, offsets)
    starts, ends, _ = tags.spans(Sentences(tags.tags, path, offsets))
    probabilities = crf.compute_span_probabilities(scores, offsets, path, starts, ends)
    assert ((probabilities >= 0) & (probabilities <= 1)).all()
    assert crf.cross_entropy(scores, torch.from_numpy(path), build_layout(offsets)).isfinite()
