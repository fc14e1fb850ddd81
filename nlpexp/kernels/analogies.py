"""Answering a batch of analogies by 3CosAdd, from the cosines of the words that they use."""

from typing import Any

import numpy as np

from nlpexp.kernels.compiling import kernel


@kernel
def update_analogy_answers(
    cosines: Any,  # [query words, candidates]
    candidates: Any,  # each candidate's word id, shared by its case variants
    questions: Any,  # [n, 3]: the rows of a, b and c
    ids: Any,  # the word id of each row of `cosines`
    best: Any,
    answers: Any,
) -> None:
    """Update `best` and `answers` where a candidate but a, b and c scores higher on b - a + c."""
    for index in range(len(questions)):
        a, b, c = questions[index, 0], questions[index, 1], questions[index, 2]
        first, second, third, threshold = cosines[a], cosines[b], cosines[c], best[index]
        better = np.int32(0)
        for column in range(len(first)):  # this loop is vectorized, and usually finds none
            better |= np.int32(second[column] - first[column] + third[column] > threshold)
        for column in range(len(first) if better else 0):
            score, word = second[column] - first[column] + third[column], candidates[column]
            if score > best[index] and word != ids[a] and word != ids[b] and word != ids[c]:
                best[index], answers[index] = score, word
