"""Studies of saved language models: adaptive evaluation, and gradient flow through time.

Adaptive evaluation scores a text with a cache, dynamic evaluation or a second model. Its
hyperparameters are tuned on validation data, and its metrics are named after its methods.
"""

import copy
import functools
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nlpexp.data.vocabulary import Ids
from nlpexp.errors import DataError, DivergenceError, RunError, SettingsError
from nlpexp.experiment.run_data import find_model_run, load_validation_ids
from nlpexp.loading import Location, load_language_model
from nlpexp.nn.utils import copy_to_device
from nlpexp.protocols import Carried, Metrics
from nlpexp.tasks.language_model.data import (
    Batches,
    build_spans,
    compute_even_edges,
    find_line_edges,
)
from nlpexp.tasks.language_model.metrics import Floats, compute_perplexity
from nlpexp.tasks.language_model.model import LanguageModel, NeuralPredictor
from nlpexp.tasks.saved_model import SavedModel

log = logging.getLogger(__name__)

TUNING_TOKENS = 100_000

CACHE_TOKENS = 2000
CACHE_BLOCK_TOKENS = 256
SHARPNESSES = (2, 4, 6, 8, 10, 12, 15, 18, 22, 27, 33)  # the cache's grid of θ

DYNAMIC_TUNING_TOKENS = 12_000  # each candidate learning rate takes a pass over them
INITIAL_RATE, MAX_RATE_TRIALS = 1e-4, 8
SEGMENT_TOKENS = 20  # between two updates
RMS_BATCH_TOKENS, RMS_BATCH_COUNT = 400, 100  # for estimating each weight's RMS gradient
RMS_EPSILON = 1.0  # added to each RMS gradient, as a multiple of their mean
DECAY_RATE = 0.002  # towards the trained weights, in each update

GRADIENT_SAMPLE_COUNT, GRADIENT_BATCH_SIZE = 256, 32
WARMUP_TOKENS = 20  # read before the largest distance, so that the state is typical


class ScoredText(NamedTuple):
    """A text's token ids with their probabilities, and optionally the features [tokens, dim]."""

    ids: Ids
    p: Floats
    features: Tensor | None


def evaluate_adaptive(
    run: Location,
    text: Location,
    *,
    dynamic: bool = False,
    cache: bool = False,
    mix: Location | None = None,
    valid: Location | None = None,
    encoding: str = "utf-8",
    column: str | None = None,
    model_encoding: str = "utf-8",
    **load_options: Any,
) -> Metrics:
    """Score the file `text` with dynamic evaluation, a cache, the run `mix`, or several of them.

    Returns the static metrics, those of the methods (such as `cache_perplexity`), and the
    hyperparameters, which are tuned on the file `valid` or else on the run's validation data.
    """
    if not (dynamic or cache or mix):
        raise SettingsError("Choose at least one of dynamic, cache and mix.")
    lm = load_language_model(run, encoding=model_encoding, **load_options)
    other = load_language_model(mix, encoding=model_encoding, **load_options) if mix else None
    ids, statistics = lm.read_with_statistics(text, encoding, column)
    valid_ids = lm.read(valid, encoding, column) if valid else _read_validation(run, lm, "--valid")
    if np.array_equal(ids, valid_ids):
        raise SettingsError(
            f"{os.fspath(text)} is the validation text, on which the hyperparameters are tuned. "
            "Score other text, or tune on other text with --valid."
        )
    if mix and not valid and _get_validation_record(run) != _get_validation_record(mix):
        raise SettingsError(
            "The two runs do not share their validation text, so one may have trained on the "
            "other's. Give text that neither has seen with --valid."
        )
    if (dynamic or cache) and not isinstance(lm.model, LanguageModel):
        raise SettingsError(
            "A cache and dynamic evaluation need a neural model. "
            "Give the neural run first, and this one with --mix."
        )
    if other and (
        lm.vocabulary.ids.keys() != other.vocabulary.ids.keys() or lm.tokenizer != other.tokenizer
    ):
        raise SettingsError(
            "The two runs have different vocabularies or tokenizers, so their probabilities "
            "cannot be mixed. Train both with the same dataset settings."
        )

    tuned: Metrics = {}
    if dynamic:
        texts, tuned["dynamic_rate"] = _score_dynamically(lm, valid_ids, ids)
        static = lm.evaluate_ids(ids)
    else:
        scored_valid, _ = _score_statically(lm, valid_ids[:TUNING_TOKENS], cache)
        scored, static = _score_statically(lm, ids, cache)
        texts = [scored_valid, scored]
    if cache:
        texts, tuned["cache_sharpness"], tuned["cache_weight"] = _add_cache(*texts)
    if other:
        id_map = other.vocabulary.encode(lm.vocabulary.tokens)
        others = [np.exp(other.score_ids(id_map[t.ids]).log_probabilities) for t in texts]
        weight = tuned["mixed_weight"] = find_mixture_weight(texts[0].p, others[0])
        texts = [t._replace(p=_mix(t.p, q, weight)) for t, q in zip(texts, others, strict=True)]

    methods = {"dynamic": dynamic, "cache": cache, "mixed": other}
    prefix = "_".join(name for name in methods if methods[name])
    loss = _compute_loss(texts[1].p)
    metrics = compute_perplexity(loss) | lm.compute_character_metrics(loss * len(ids), statistics)
    static |= lm.compute_character_metrics(static["loss"] * len(ids), statistics)
    return static | {f"{prefix}_{name}": value for name, value in metrics.items()} | tuned


def find_mixture_weight(p: Floats, q: Floats) -> float:
    """Return the maximum-likelihood weight of `q` in a mixture with `p`, by bisection."""
    low, high = 0.0, 1.0
    for _ in range(20):
        weight = (low + high) / 2
        is_rising = np.nansum((q - p) / _mix(p, q, weight)) > 0
        low, high = (weight, high) if is_rising else (low, weight)
    return weight


def _mix(p: Floats, q: Floats, weight: float) -> Floats:
    """Return (1 - weight) p + weight q, or p where q is NaN."""
    return np.where(np.isnan(q), p, (1 - weight) * p + weight * q)


def _compute_loss(p: Floats) -> float:
    """Return the mean of -log p, which is infinite if the model has diverged."""
    return -float(np.log(p).mean()) if (p > 0).all() else math.inf


def _score_statically(lm: Any, ids: Ids, with_features: bool) -> tuple[ScoredText, Metrics]:
    """Score `ids` with the trained weights, in one pass."""
    spans, features = lm.split_into_spans(ids), None
    if with_features:
        table = lm.model.softmax.table.weight
        features = table.new_empty(len(ids), table.shape[1])
        scores = lm.scorer.score(ids, spans, with_accuracy=True, features_out=features)
    else:
        scores = lm.scorer.score(ids, spans, with_accuracy=True)
    scored = ScoredText(ids, np.exp(scores.log_probabilities), features)
    return scored, lm.compute_metrics(ids, scores)


def compute_cache_probabilities(features: Tensor, ids: Ids, sharpnesses: Sequence[float]) -> Floats:
    """Return each token's neural cache probability (Grave et al. 2017), [sharpnesses, tokens].

    Each cached token has the weight exp(θ × cosine) between its `features` [tokens, dim] and
    those of the predicted token. The first token has an empty cache, and gets NaN.
    """
    keys = torch.nn.functional.normalize(features)
    words = torch.from_numpy(np.array(ids)).to(keys.device)
    times = torch.arange(len(ids), device=keys.device)
    p = keys.new_empty(len(sharpnesses), len(ids))
    for start in range(0, len(ids), CACHE_BLOCK_TOKENS):
        block = slice(start, start + CACHE_BLOCK_TOKENS)
        past = slice(max(0, start - CACHE_TOKENS), block.stop)
        distances = times[block, None] - times[past]
        is_cached = (distances > 0) & (distances <= CACHE_TOKENS)
        cosines = (keys[block] @ keys[past].T).where(is_cached, -torch.inf)
        is_match = (words[block, None] == words[past]).to(keys.dtype)
        for row, sharpness in enumerate(sharpnesses):
            p[row, block] = torch.linalg.vecdot((sharpness * cosines).softmax(1), is_match)
    return p.cpu().double().numpy()


def _add_cache(valid: ScoredText, test: ScoredText) -> tuple[list[ScoredText], float, float]:
    """Return both texts mixed with a cache, and the sharpness and weight tuned on `valid`."""
    assert valid.features is not None and test.features is not None
    candidates = compute_cache_probabilities(valid.features, valid.ids, SHARPNESSES)
    weights = [find_mixture_weight(valid.p, q) for q in candidates]
    mixtures = [_mix(valid.p, q, weight) for q, weight in zip(candidates, weights, strict=True)]
    best = int(np.argmin(list(map(_compute_loss, mixtures))))
    (q,) = compute_cache_probabilities(test.features, test.ids, [SHARPNESSES[best]])
    texts = [valid._replace(p=mixtures[best]), test._replace(p=_mix(test.p, q, weights[best]))]
    return texts, SHARPNESSES[best], weights[best]


class DynamicEvaluator:
    """Dynamic evaluation (Krause et al. 2018): score a segment, then take a gradient step on it.

    It updates a copy of `lm.model`. As in RMSprop, each weight's step is divided by its RMS
    gradient, which is estimated on `tuning_ids`.
    """

    def __init__(self, lm: NeuralPredictor, tuning_ids: Ids) -> None:
        self.lm = lm
        self.model = copy.deepcopy(lm.model).requires_grad_()
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass in eval mode
                module.train().dropout = 0.0
        self.weights: list[Tensor] = list(self.model.parameters())
        self.trained_weights = [weight.detach() for weight in lm.model.parameters()]

        ids = tuning_ids[-RMS_BATCH_COUNT * RMS_BATCH_TOKENS :]
        squares = [torch.zeros_like(weight) for weight in self.trained_weights]
        for _, _, gradients in self._score_segments(ids, RMS_BATCH_TOKENS):
            torch._foreach_addcmul_(squares, gradients, gradients, 1 / len(ids))
        roots = [square.sqrt_() for square in squares]
        mean = sum(root.sum() for root in roots) / sum(root.numel() for root in roots)
        self.step_sizes = [1 / (root + RMS_EPSILON * mean) for root in roots]

    @torch.no_grad()
    def score(self, ids: Ids, rate: float) -> ScoredText:
        """Score each of `ids` before updating on it at `rate`, from the trained weights on."""
        torch._foreach_copy_(self.weights, self.trained_weights)
        segments = []
        for *segment, gradients in self._score_segments(ids, SEGMENT_TOKENS):
            segments.append(segment)
            torch._foreach_lerp_(self.weights, self.trained_weights, DECAY_RATE)
            torch._foreach_addcmul_(self.weights, gradients, self.step_sizes, rate)
        scores, features = map(torch.cat, zip(*segments, strict=True))
        return ScoredText(ids, np.exp(scores.cpu().double().numpy()), features)

    def _score_segments(self, ids: Ids, width: int) -> Iterator[tuple[Tensor, Tensor, Any]]:
        """Yield each segment's log-probabilities, its features, and the gradients of their sum."""
        eos, model, by_line = self.lm.vocabulary.eos, self.model, self.lm.context == "line"
        edges = find_line_edges(ids, eos) if by_line else compute_even_edges(len(ids), 1)
        for start, end in pairwise(edges):
            state: Carried = ()
            for batch in Batches(ids, eos, build_spans(np.array([start, end])), 1, width):
                inputs, targets = copy_to_device((batch.inputs, batch.targets), model.device)
                with torch.enable_grad():
                    features, state = model(inputs, state)
                    scores = model.softmax.logits(features[:, 0]).log_softmax(1).gather(1, targets)
                    grads = torch.autograd.grad(scores.sum(), self.weights, materialize_grads=True)
                state = tuple(part.detach() for part in state)
                yield scores[:, 0].detach(), features[:, 0].detach(), [g.to_dense() for g in grads]


def _score_dynamically(lm: Any, valid_ids: Ids, ids: Ids) -> tuple[list[ScoredText], float]:
    """Return the scored validation and test texts, and the learning rate tuned on the first."""
    # RMS gradients are estimated on other tokens than those that tune the rate.
    cut = min(DYNAMIC_TUNING_TOKENS, (len(valid_ids) + 1) // 2)
    evaluator = DynamicEvaluator(lm, valid_ids[cut:] if cut < len(valid_ids) else valid_ids)

    @functools.cache
    def score_validation(rate: float) -> ScoredText:
        scored = evaluator.score(valid_ids[:cut], rate)
        log.info("Learning rate %.2g: validation loss %.3f", rate, _compute_loss(scored.p))
        return scored

    rate = find_learning_rate(lambda rate: _compute_loss(score_validation(rate).p), INITIAL_RATE)
    log.info("Scoring %s tokens at learning rate %.2g.", f"{len(ids):,}", rate)
    if _compute_loss((scored := evaluator.score(ids, rate)).p) == math.inf:
        raise DivergenceError(
            f"Dynamic evaluation diverged at learning rate {rate:.2g}, which was tuned on the "
            "validation text. Give --valid text that resembles this text, or use --cache alone."
        )
    return [score_validation(rate), scored], rate


def find_learning_rate(compute_loss: Callable[[float], float], rate: float) -> float:
    """Return `rate`, doubled or else halved for as long as that lowers `compute_loss(rate)`."""
    factor = 2.0 if compute_loss(2 * rate) < compute_loss(rate) else 0.5
    for _ in range(MAX_RATE_TRIALS):
        if compute_loss(factor * rate) >= compute_loss(rate) < math.inf:
            break
        rate *= factor
    return rate


def gradient_reach(
    run: Location,
    text: Location | None = None,
    *,
    distance: int = 50,
    encoding: str = "utf-8",
    trust_code: bool = False,
) -> list[float]:
    """Return the gradient norm 1 to `distance` tokens before a prediction, relative to the first.

    The predictions come from the file `text`, or else from the run's validation data.
    """
    if not 1 <= distance <= 1000:
        raise SettingsError(f"distance={distance} is not valid: it should be from 1 to 1000.")
    lm = load_language_model(run, device="cpu", trust_code=trust_code)
    if not isinstance(lm.model, LanguageModel):
        raise RunError(f"{os.fspath(run)} holds counts, which have no gradients. Leave it out.")
    ids = lm.read(text, encoding) if text else _read_validation(run, lm, "--text")
    return compute_gradient_norms(lm.model, ids, distance)


def compute_gradient_norms(model: LanguageModel, ids: Ids, distance: int) -> list[float]:
    """Return the mean of |∂ loss(t) / ∂ embedding(t - d)| for d = 1 to `distance`, over d = 1's."""
    length = WARMUP_TOKENS + distance + 1
    if len(ids) < length:
        raise DataError(
            f"A distance of {distance} needs {length} tokens of text, and there are {len(ids)}. "
            "Give a longer text or a shorter distance."
        )
    starts = np.unique(np.linspace(0, len(ids) - length, GRADIENT_SAMPLE_COUNT).astype(int))
    windows = torch.from_numpy(ids[starts + np.arange(length)[:, None]]).long()  # [length, samples]

    model = copy.deepcopy(model).cpu().double()  # a vanishing gradient soon underflows in fp32
    embeddings: list[Tensor] = []

    def record_embeddings(_module: object, _tokens: object, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    model.embedding.register_forward_hook(record_embeddings)
    totals = torch.zeros(length - 1, dtype=torch.float64)
    for batch in windows.split(GRADIENT_BATCH_SIZE, 1):
        with torch.enable_grad():
            features, _ = model(batch[:-1], ())
            if [x.shape[:2] for x in embeddings] != [batch[:-1].shape]:
                raise RunError("To be traced, a model must call self.embedding(tokens) once.")
            loss = model.softmax.loss(features[-1], batch[-1])
            (gradient,) = torch.autograd.grad(loss, embeddings.pop())
        totals += gradient.norm(dim=2).sum(1)
    return (totals.flip(0)[:distance] / totals[-1]).tolist()


def _get_validation_record(run: Location) -> Any:
    """Return the size and hash of the run's validation split, or None outside a run directory."""
    directory = find_model_run(_find_model_path(run))
    return directory and directory.read()[1]["data"]["splits"]["valid"]


def _read_validation(run: Location, lm: Any, option: str) -> Ids:
    return load_validation_ids(_find_model_path(run), lm.vocabulary.tokens, option)


def _find_model_path(run: Location) -> Path:
    path = Path(run).expanduser()
    return path if path.is_file() else SavedModel.find(path).directory
