"""The metrics of multi-label classification and regression, and the choice of thresholds."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from nlpexp.protocols import Metrics
from nlpexp.tasks.labelled.report import Confusion, compute_macro_average, compute_micro_average

DEFAULT_THRESHOLD = 0.5
# Nearest to the default first, since the first of equally good thresholds is chosen.
THRESHOLDS = np.array(sorted(range(5, 100, 5), key=lambda n: abs(n - 50)), np.float32) / 100
MIN_THRESHOLD_SUPPORT = 30  # validation examples of a label; with fewer, its own would overfit

Floats = NDArray[np.float64]


def count_label_matches(
    expected: Sequence[Collection[str]], predicted: Sequence[Collection[str]]
) -> Confusion:
    """Return the counts of (label, label) for hits, (label, None) and (None, label) for errors."""
    return Counter(
        (name if name in gold else None, name if name in output else None)
        for gold, output in zip(expected, predicted, strict=True)
        for name in sorted({*gold, *output})
    )


def compute_multilabel_metrics(confusion: Confusion) -> Metrics:
    """Return `macro_f1`, over the labels that were expected or predicted, and `micro_f1`."""
    macro_f1 = compute_macro_average(confusion).f1 if confusion else 0.0
    return {"macro_f1": macro_f1, "micro_f1": compute_micro_average(confusion).f1}


def choose_thresholds(
    probabilities: NDArray[np.float32], expected: NDArray[np.bool_]
) -> NDArray[np.float32]:
    """Return the thresholds [labels] with the best F1. Both inputs are [examples, labels].

    Labels with under `MIN_THRESHOLD_SUPPORT` examples share the one with the best macro F1.
    """
    support = expected.sum(0)

    def compute_f1(threshold: float) -> Floats:
        predicted = probabilities >= threshold
        scores: Floats = 2 * (predicted & expected).sum(0) / (predicted.sum(0) + support).clip(1)
        return scores

    scores = np.stack(list(map(compute_f1, THRESHOLDS)))  # [thresholds, labels]
    shared = scores.mean(1).argmax()
    return THRESHOLDS[np.where(support >= MIN_THRESHOLD_SUPPORT, scores.argmax(0), shared)]


def compute_regression_metrics(expected: Floats, predicted: Floats) -> Metrics:
    """Return `pearson`, `spearman` and `rmse`. A correlation with constant values is 0."""
    return {
        "pearson": _compute_correlation(expected, predicted),
        "spearman": _compute_correlation(_compute_ranks(expected), _compute_ranks(predicted)),
        "rmse": float(np.sqrt(np.square(predicted - expected).mean())),
    }


def _compute_correlation(first: Floats, second: Floats) -> float:
    is_constant = np.ptp(first) == 0 or np.ptp(second) == 0
    return 0.0 if is_constant else float(np.corrcoef(first, second)[0, 1])


def _compute_ranks(values: Floats) -> Floats:
    """Equal values get the mean of their ranks. scipy.stats is too slow to import for this."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[indices]
