"""The settings and inputs that an experiment passes to a task."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, Field

from nlpexp.settings import Count, Location, Positive, Settings

if TYPE_CHECKING:
    import torch

    from nlpexp.data.sources import Dataset
    from nlpexp.data.splits import Hashes
    from nlpexp.nn.init import Init
    from nlpexp.protocols import State
    from nlpexp.tasks.labelled.mixture import AddModelLabelled
    from nlpexp.tasks.saved_model import SavedModel
    from nlpexp.tasks.word_vectors.predictor import WordVectors
    from nlpexp.training.optimizers import Optimizer

# Not every model has these. A task's `get_applicable_settings` says which apply.
OPTIONAL_SETTINGS = {
    *("optimizer", "schedule", "init", "init_from", "embeddings", "evaluation", "distill"),
    *("dataset.valid", "dataset.test", "dataset.context", "dataset.split_seed"),
    *("trainer.batch_size", "trainer.bptt", "trainer.patience", "trainer.micro_batches"),
    *("trainer.clip_norm", "trainer.precision", "trainer.average_from", "trainer.log_layers"),
    "trainer.cuda_graph",
}
LABEL_SETTINGS = {
    *("dataset.tag_column", "dataset.label_column", "dataset.labels", "dataset.label_type"),
}
SPLIT_SETTINGS = {"dataset.valid_fraction", "dataset.fold_count", "dataset.fold"}
OPTIONAL_SETTINGS |= LABEL_SETTINGS | SPLIT_SETTINGS
FINE_TUNING_SETTINGS = {"embeddings.lr", "embeddings.layer_decay"}
ENCODER_SOURCE_SETTINGS = {"embeddings.transformer", "embeddings.revision", "embeddings.max_length"}
TRANSFORMER_SETTINGS = FINE_TUNING_SETTINGS | ENCODER_SOURCE_SETTINGS
OPTIONAL_SETTINGS |= TRANSFORMER_SETTINGS
BUILT_IN_EMBEDDER_SETTINGS = {
    *("model.dim", "model.spelling_dim", "model.character_dim", "model.word_dropout"),
    "model.rare_word_dropout",
}


def _resolve_encoder_name(name: str) -> str:
    """Return a directory as an absolute path, and a hub id as it is."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) or path.startswith(".") else path


class Embeddings(Settings):
    """The schema of `embeddings.`: pretrained word vectors, or a pretrained Transformer."""

    source: Location | None = None
    model: Literal["word2vec", "glove", "svd"] | None = None
    corpus: Location | None = None
    encoding: str = "utf-8"
    freeze: bool = False
    transformer: (
        Annotated[str, Field(min_length=1), AfterValidator(_resolve_encoder_name)] | None
    ) = None
    revision: str | None = None
    max_length: Count | None = None
    lr: Positive | None = None
    layer_decay: Annotated[float, Field(ge=0.1, le=1)] | None = None


class Evaluation(Settings):
    """The schema of `evaluation.`: the benchmarks of word vectors."""

    files: Location | None = None
    encoding: str = "utf-8"
    rank_by: str | None = None


@dataclass(frozen=True)
class TaskContext:
    """Everything that a task needs to read its data and build its model and learner."""

    task: str
    dataset: Dataset
    data_dir: Path | None
    model_class: type[Any]
    built_in_name: str | None  # None for a user's own class
    recipe: str | None  # the choice of `model=`, if it is one of `RECIPES`
    arguments: dict[str, Any]
    init: Init | None
    optimizer: Optimizer | None
    evaluation: Evaluation | None
    vectors: WordVectors | None  # from `embeddings.source`, unless the run is resumed
    embeddings: Embeddings
    batch_size: int | None
    bptt: int
    clip_norm: float | None
    micro_batches: int
    precision: str
    cuda_graph: bool | None
    max_seconds: float | None
    seed: int
    device: torch.device
    is_device_automatic: bool  # with `device=auto`, a task may choose the CPU instead
    parent: SavedModel | None  # from `init_from`
    parent_hashes: Hashes  # of what that model and its ancestors trained on, sorted
    is_one_of_many: bool  # as in a sweep, whose later jobs may reuse the data
    resumed: State | None  # the task's part of the checkpoint
    resumed_weights: dict[str, torch.Tensor] | None  # which the trainer restores later
    add_model_labelled: AddModelLabelled | None = None  # with `distill.teacher`
    with_cuda_defaults: TaskContext | None = (
        None  # which a task selects if its data is large enough
    )
