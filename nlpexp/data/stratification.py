"""Stratified partitions of labelled examples, for `dataset.valid_fraction` and the folds."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import chain

import numpy as np

from nlpexp.data.sentences import Indices
from nlpexp.data.splits import Hashes, draw_uniform

Strata = Sequence[Collection[str]]  # for each example, its classes

# Below 1, so that the balance of a cluster's rarest stratum outranks that of the parts' sizes.
_SIZE_WEIGHT = 0.25


def find_clusters(hashes: Hashes, groups: Indices) -> Indices:
    """Return a cluster index for each example. Equal `hashes` or `groups` link, transitively."""
    links = [np.unique(values, return_inverse=True)[1] for values in (hashes, groups)]
    roots = np.arange(len(hashes))
    while True:
        previous = roots
        for link in links:
            lowest = np.full(len(roots), len(roots))
            np.minimum.at(lowest, link, roots)
            roots = lowest[link]
        if np.array_equal(roots := roots[roots], previous):
            return np.unique(roots, return_inverse=True)[1]


def assign_parts(
    hashes: Hashes, clusters: Indices, strata: Strata | None, fractions: Sequence[float], seed: int
) -> Indices:
    """Return each example's index in `fractions`, which are the parts' target shares.

    Each of `clusters` goes, whole, to the part that is furthest below its share of that cluster's
    `strata` and of all examples. Large clusters go first, and then those with rare strata, as in
    iterative stratification (Sechidis et al. 2011). The order of the examples has no effect.
    """
    sizes = np.bincount(clusters).tolist()
    draws = np.ones(len(sizes))
    np.minimum.at(draws, clusters, draw_uniform(hashes, seed))
    names: list[list[str]] = [[] for _ in sizes]  # by cluster, with repeats
    for cluster, example_strata in zip(clusters.tolist(), strata or (), strict=False):
        names[cluster] += set(example_strata)
    totals = Counter(chain.from_iterable(names))
    rarest = [min(((totals[n], n) for n in each), default=(len(hashes), "")) for each in names]
    sort_keys = list(zip((-n.bit_length() for n in sizes), rarest, draws.tolist(), strict=True))

    # By stratum, each part's count minus its share of those assigned. None counts every example.
    surpluses: dict[str | None, list[float]] = {n: [0.0] * len(fractions) for n in (None, *totals)}
    parts = np.empty(len(sizes), np.int64)
    for cluster in sorted(range(len(sizes)), key=sort_keys.__getitem__):
        terms = [(surpluses[None], sizes[cluster], _SIZE_WEIGHT)]
        terms += [
            (surpluses[name], names[cluster].count(name), rarest[cluster][0] / totals[name])
            for name in sorted(set(names[cluster]))
        ]
        costs = [0.0] * len(fractions)
        for surplus, count, weight in terms:
            for index, fraction in enumerate(fractions):
                surplus[index] -= count * fraction
                costs[index] += weight * count * surplus[index]
        parts[cluster] = part = costs.index(min(costs))
        for surplus, count, _ in terms:
            surplus[part] += count
    return parts[clusters]
