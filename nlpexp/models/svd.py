"""Word vectors from the truncated SVD of a weighted co-occurrence matrix."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from scipy.sparse.linalg import svds
from torch import Tensor

from nlpexp.data.formats.text import override_encoding_hint, read_lines
from nlpexp.data.tokenizers import Tokenizer
from nlpexp.data.vocabulary import Vocabulary
from nlpexp.errors import DataError
from nlpexp.settings import Count, Few, NonNegative
from nlpexp.tasks.word_vectors.data import CooccurrenceCounter, Ramp
from nlpexp.tasks.word_vectors.model import ClosedFormModel, create_embedding

Weighting = Literal["raw", "log", "capped", "ppmi", "pearson"]

MAX_COUNT = 100


class Svd(ClosedFormModel):
    """vectors = U Sᵖ, where U S Vᵀ ≈ weighting(X) and p is `singular_power`."""

    unused_with = (("context", "document", ("window", "ramp")),)

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        dim: Count = 128,
        context: Literal["window", "document"] = "window",
        window: Few = 4,
        ramp: Ramp = "linear",
        weighting: Weighting = "ppmi",
        stop_words: str | list[str] | None = None,
        singular_power: NonNegative = 0.5,
    ) -> None:
        super().__init__(vocabulary)
        self.context, self.window, self.ramp = context, window, ramp
        self.weighting, self.singular_power = weighting, singular_power
        excluded = {word.lower() for word in stop_words or ()}
        self.is_word &= torch.tensor([token.lower() not in excluded for token in vocabulary.tokens])
        self.embedding = create_embedding(len(vocabulary), dim, 0)

    @classmethod
    def complete(cls, arguments: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
        """Return `arguments` with `stop_words` as a list."""
        stop_words = arguments["stop_words"]
        if stop_words == "english":
            from gensim.parsing.preprocessing import STOPWORDS

            stop_words = sorted(STOPWORDS)
        elif isinstance(stop_words, str):
            with override_encoding_hint(None):
                lines = read_lines(Path(stop_words).expanduser(), "utf-8")
                stop_words = Tokenizer("whitespace").split(" ".join(lines))
        return arguments | {"stop_words": stop_words}

    def read_corpus(self, counter: CooccurrenceCounter, seed: int) -> None:
        """Count and weight the matrix X, [words, words] or [words, lines]."""
        by_window = self.context == "window"
        counts = (
            counter.count_by_window(self.window, self.ramp)
            if by_window
            else counter.count_by_document()
        )
        self.matrix, self.seed = apply_weighting(counts, self.weighting), seed
        if not self.matrix.nnz:
            raise DataError("No co-occurrence is more frequent than by chance. Give more text.")

    def solve(self) -> float:
        """Factor the matrix. Return the fraction of its squared norm that is discarded."""
        words = int(self.vocabulary.is_word().sum())
        dim = min(self.embedding.embedding_dim, words, self.matrix.shape[1])  # the rest stay 0
        if 2 * dim >= min(self.matrix.shape):
            u, s, _ = np.linalg.svd(self.matrix.toarray(), full_matrices=False)
        else:
            u, s, _ = svds(self.matrix, dim, tol=1e-3, rng=np.random.default_rng(self.seed))
        largest = np.argsort(-s, kind="stable")[:dim]
        u, s = u[:, largest], s[largest]
        signs = np.sign(u[np.abs(u).argmax(0), np.arange(dim)])  # the solver's are arbitrary
        self.embedding.weight.data[:, :dim] = torch.from_numpy(u * signs * s**self.singular_power)
        return max(0.0, 1 - float(np.square(s).sum() / np.square(self.matrix.data).sum()))

    def vectors(self) -> Tensor:
        """Return U Sᵖ, [vocabulary, dim]."""
        return self.embedding.weight


def apply_weighting(counts: Any, weighting: Weighting) -> Any:
    """Return the sparse `counts` transformed by `weighting`, which leaves a 0 at 0."""
    x = counts.data
    if weighting == "log":
        x = np.log1p(x)
    elif weighting == "capped":
        x = np.minimum(x, MAX_COUNT)
    elif weighting in ("ppmi", "pearson"):
        row_sums, column_sums = counts.sum(1, dtype=float), counts.sum(0, dtype=float)
        row, column = row_sums.repeat(np.diff(counts.indptr)), column_sums[counts.indices]
        total = row_sums.sum()
        if weighting == "ppmi":
            x = np.log(total * x / (row * column)).clip(min=0)
        else:  # COALS (Rohde et al. 2006)
            spread = np.sqrt(row * (total - row) * column * (total - column)).clip(min=1e-9)
            x = np.sqrt(((total * x - row * column) / spread).clip(min=0))
    weighted = counts.copy()
    weighted.data = x.astype(np.float32)
    weighted.eliminate_zeros()
    return weighted
