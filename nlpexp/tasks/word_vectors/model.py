"""The base classes of word vector models, and the allocation of their tables."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nlpexp.data.vocabulary import Vocabulary
from nlpexp.kernels.simd import allocate_aligned_table
from nlpexp.nn.layers import SparseEmbedding
from nlpexp.nn.padding import Buckets
from nlpexp.protocols import Batch, log_scalar
from nlpexp.tasks.word_vectors.data import CooccurrenceCounter
from nlpexp.training.learners import Kernel
from nlpexp.training.optimizers import Optimizer

Side = Literal["centre", "context", "mean"]


class VectorModel(nn.Module):
    """Subclasses take the vocabulary, then their settings as annotated keyword-only parameters."""

    log = staticmethod(log_scalar)
    is_word: Tensor  # [vocabulary]; other tokens get no vector and are removed from windows

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary
        self.register_buffer("is_word", torch.from_numpy(vocabulary.is_word()))

    @classmethod
    def complete(cls, arguments: dict[str, Any], vocabulary: Vocabulary) -> dict[str, Any]:
        """Return the constructor's `arguments` as they are saved, with no reference to a file."""
        return arguments

    def read_corpus(self, counter: CooccurrenceCounter, seed: int) -> None:
        """Prepare the training data from the corpus in `counter`."""
        raise NotImplementedError

    def vectors(self) -> Tensor:
        """Return the vectors to export, [vocabulary, dim]."""
        raise NotImplementedError


class IterativeModel(VectorModel):
    """A model that is trained in steps, by a kernel or through autograd."""

    is_autograd_serial = False  # on a CPU: whether autograd's steps take one thread

    def default_epochs(self, tokens: int) -> int:
        """Return the length of a run without a limit, for a corpus of `tokens` tokens."""
        raise NotImplementedError

    def default_batch_size(self, optimizer: Optimizer) -> int:
        """Return the batch size for autograd. A kernel's batches are sized from the data."""
        raise NotImplementedError

    def batches(self, epoch: int, size: int | None) -> Sequence[Batch]:
        """Return the batches of `epoch`, each of about `size` items if that is given."""
        raise NotImplementedError

    def collate(self, batch: Any, buckets: Buckets | None) -> Any:
        """Return the arrays that `loss` gets as tensors; with `buckets`, in a few shapes."""
        raise NotImplementedError

    def loss(self, inputs: Any) -> Tensor:
        """Return the loss, summed over the batch. Every kernel follows its gradient."""
        raise NotImplementedError

    def has_kernels(self, optimizer: Optimizer) -> bool:
        """Return whether the two kernels implement these settings. If not, autograd trains."""
        raise NotImplementedError

    def create_cpu_kernel(self, optimizer: Any, thread_count: int) -> Kernel:
        """Return a compiled update whose result does not depend on `thread_count`."""
        raise NotImplementedError

    def create_device_kernel(self, optimizer: Any, device: torch.device) -> Kernel:
        """Return an update in tensor operations, for a model that is on `device`."""
        raise NotImplementedError

    def is_faster_on_gpu(self, optimizer: Optimizer) -> bool:
        """Return whether training repays a GPU's start-up, whatever the thread count."""
        raise NotImplementedError


class ClosedFormModel(VectorModel):
    """A model whose weights are computed in one step."""

    def solve(self) -> float:
        """Set the weights, and return the loss."""
        raise NotImplementedError


def choose_side(side: Side, centre: Tensor, context: Tensor) -> Tensor:
    """Return the `centre` table, the `context` table or their mean, as `side` says."""
    return centre if side == "centre" else context if side == "context" else (centre + context) / 2


def create_embedding(rows: int, dim: int, bound: float) -> nn.Embedding:
    """Return a sparse embedding [rows, dim], initialized uniformly within ±`bound`."""
    table = SparseEmbedding.from_pretrained(weight := torch.empty(rows, dim), freeze=False)
    if bound:
        weight.uniform_(-bound, bound)
    else:
        weight.zero_()
    return table


def allocate_table(row_count: int, column_count: int, device: torch.device) -> Tensor:
    """Return zeros for a kernel to update, with each row padded to whole cache lines."""
    if device.type == "cpu":
        return torch.from_numpy(allocate_aligned_table(row_count, column_count))
    return torch.zeros(row_count, allocate_aligned_table(1, column_count).shape[1], device=device)
