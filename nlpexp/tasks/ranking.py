"""Top-k selection."""

import numpy as np
from numpy.typing import NDArray

from nlpexp.data.sentences import Indices


def get_top_k_indices(scores: NDArray[np.floating], k: int | None) -> Indices:
    """Return the indices of the `k` largest `scores` in descending order; ties by index."""
    k = min(k or len(scores), len(scores))
    best = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
    return best[np.argsort(-scores[best], kind="stable")][:k]
