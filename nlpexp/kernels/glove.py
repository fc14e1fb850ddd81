"""AdaGrad on GloVe's weighted least squares, record by record."""

from typing import Any

import numpy as np

from nlpexp.kernels.compiling import inlined, kernel
from nlpexp.kernels.prefetching import prefetch
from nlpexp.kernels.simd import LANES, broadcast, inverse_sqrt, load, reduce_sum, store

PREFETCH_DISTANCE = 6  # records between a prefetch and its use


@kernel
def train(centres: Any, contexts: Any, rates: Any, eps: float, records: Any) -> float:
    """Update both tables in place on `records`, and return the summed loss.

    The first half of a centre's row is [vector, bias, 1] and that of a context's [vector, 1, bias],
    so that one dot product includes both biases. The second half sums their squared gradients.
    `rates` has a row of learning rates for each table, with 0 for the ones.
    """
    width, loss = rates.shape[1], 0.0
    for index in range(len(records)):
        upcoming = records[min(index + PREFETCH_DISTANCE, len(records) - 1)]
        for column in range(0, 2 * width, LANES):
            prefetch(centres, upcoming.row, column)
            prefetch(contexts, upcoming.column, column)

        record = records[index]
        i, j, products = record.row, record.column, broadcast(0)
        for column in range(0, width, LANES):
            products = products + load(centres, i, column) * load(contexts, j, column)
        error = reduce_sum(products) - record.target
        weighted_error = record.weight * error
        loss += np.float32(0.5) * weighted_error * error
        for column in range(0, width, LANES):
            centre, context = load(centres, i, column), load(contexts, j, column)
            _apply_adagrad(
                centres, i, column, width, weighted_error * context, load(rates, 0, column), eps
            )
            _apply_adagrad(
                contexts, j, column, width, weighted_error * centre, load(rates, 1, column), eps
            )
    return loss


@inlined
def _apply_adagrad(
    table: Any, row: int, column: int, width: int, gradient: Any, rate: Any, eps: float
) -> None:
    squares = load(table, row, width + column) + gradient * gradient
    store(table, row, width + column, squares)
    step = rate * gradient * inverse_sqrt(squares + eps)
    store(table, row, column, load(table, row, column) - step)
