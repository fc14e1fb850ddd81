"""`nlpexp.Task` and `nlpexp.Predictor`: the base classes of a user's task on a list of examples."""

import hashlib
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic_core import from_json, to_json
from torch import nn

from nlpexp.data.formats.objects import Data
from nlpexp.data.formats.tables import Column
from nlpexp.data.records import open_source
from nlpexp.data.sentences import Indices
from nlpexp.data.sources import Dataset, FileText, MemoryText, Source
from nlpexp.data.splits import Hashes, hash_sentences, log_overlap
from nlpexp.data.stratification import Strata
from nlpexp.errors import DataError, SettingsError
from nlpexp.nn.padding import Buckets
from nlpexp.nn.utils import copy_to_device, map_arrays
from nlpexp.protocols import Carried, Loss, Metrics, State
from nlpexp.tasks.base import AutogradTask
from nlpexp.tasks.context import LABEL_SETTINGS, OPTIONAL_SETTINGS, TaskContext
from nlpexp.tasks.inputs import list_custom_inputs
from nlpexp.tasks.labelled.batches import IndexBatch, make_training_batches
from nlpexp.tasks.labelled.splitting import ExampleSchema, SplitReader, log_held_out
from nlpexp.tasks.saved_model import NetworkFactory, SavedModel
from nlpexp.tasks.saved_network import save_network
from nlpexp.training.sharding import map_sharded
from nlpexp.utils.files import write_json
from nlpexp.utils.formatting import escape_control_characters

log = logging.getLogger(__name__)

METADATA_FILE = "metadata.json"
SAMPLE_COUNT = 3  # validation examples shown with their predictions
_TEXT_SETTINGS = {"tokenizer", "lowercase", "min_count", "max_vocab"}

Example = tuple[Any, Any]  # an input and its target


class _NamedColumn(Column):
    @property
    def option(self) -> str:
        return "the task's call of read_columns"


def read_columns(source: Source, *names: str) -> Iterator[tuple[Any, ...]]:
    """Yield the cells of the columns `names` for each row of a table. CSV cells are strings."""
    columns = [_NamedColumn("column", (name,)) for name in names]
    for row in source.read_rows(columns):
        cells = tuple(map(row.get_cell, columns))
        if isinstance(source, MemoryText) and None in cells:
            name = names[cells.index(None)]
            raise DataError(f"{row.location} has no {name}. Fill it in, or remove the row.")
        yield cells


class PairSchema(ExampleSchema[list[Example]]):
    """Splits (input, target) pairs. A target that is a string or an integer is a class."""

    def __init__(self, unit: str) -> None:
        self.unit = unit

    def take_examples(self, examples: list[Example], rows: Indices) -> list[Example]:
        return [examples[row] for row in rows]

    def describe_examples(self, examples: list[Example]) -> dict[str, Any]:
        digest = hashlib.sha256(_encode_json(examples)).hexdigest()
        return {self.unit: len(examples), "sha256": digest}

    def hash_examples(self, examples: list[Example]) -> Hashes:
        return hash_sentences([_encode_json(example[0]).decode()] for example in examples)

    def groups(self, examples: list[Example]) -> Indices:
        return np.arange(len(examples))

    def get_strata(self, examples: list[Example]) -> Strata:
        return [[str(target)] if isinstance(target, str | int) else [] for _, target in examples]


class Predictor:
    """What `nlpexp.load` returns for a user's task. Subclasses define `collate` and `decode`."""

    batch_size = 256

    def __init__(self, model: nn.Module, metadata: Any, task_class: type["Task"]) -> None:
        """`metadata` is the result of the task's `build_metadata`."""
        self.model, self.metadata, self.task_class = model, metadata, task_class

    def collate(self, inputs: list[Any]) -> Any:
        """Return `inputs` as a NumPy array, or nested tuples of them, for the model's `forward`."""
        raise NotImplementedError

    def decode(self, outputs: Any, inputs: list[Any]) -> Iterable[Any]:
        """Return one prediction for each of `inputs`, from the model's `outputs` as arrays."""
        raise NotImplementedError

    def read_inputs(self, source: FileText) -> Iterable[Any]:
        """Return the inputs in a file given to `nlpexp predict`; by default, its lines."""
        return source.read_lines()

    def predict(self, inputs: Iterable[Any]) -> list[Any]:
        """Return a prediction for each of `inputs`, or each row of a table, computed in batches."""
        inputs = list_custom_inputs(inputs, self.read_inputs)
        results = map_sharded(self._predict_batch, _make_batches(inputs, self.batch_size))
        return [prediction for _, predictions in results for prediction in predictions]

    def predict_file(self, source: FileText) -> Iterator[str]:
        """Yield the output of `nlpexp predict`: the `str` of each prediction, on its own line."""
        for batch in _make_batches(self.read_inputs(source), self.batch_size):
            yield "".join(f"{prediction}\n" for prediction in self.predict(batch))

    def evaluate(
        self, location: Data, encoding: str = "utf-8", column: str | None = None
    ) -> Metrics:
        """Return the task's metrics on a file, directory or glob, or on data like `train_data=`."""
        source, _ = open_source(location, None, encoding, {"column": column}, {})
        return self.score(_read_examples(self.task_class, source))

    def score(self, examples: Sequence[Example]) -> Metrics:
        """Return the task's metrics on (input, target) pairs."""
        inputs, targets = map(list, zip(*examples, strict=True))
        metrics = self.task_class.score(self.predict(inputs), targets)
        return {name: float(value) for name, value in metrics.items()}

    @torch.no_grad()
    def _predict_batch(self, inputs: list[Any]) -> list[Any]:
        device = next(self.model.parameters()).device
        outputs = self.model(copy_to_device(self.collate(inputs), device))
        predictions = list(self.decode(map_arrays(lambda x: x.cpu().numpy(), outputs), inputs))
        if len(predictions) != len(inputs):
            raise ValueError(f"decode returned {len(predictions)} results for {len(inputs)} inputs")
        return predictions


class Task(AutogradTask):
    """A task on (input, target) pairs. Subclasses set `monitor` and `predictor_class`, and define
    `read`, `build_metadata`, `collate_targets` and `score`.

    The model is an `nn.Module` constructed as `Model(metadata, **settings)`, with
    `forward(inputs)` and `loss(inputs, targets) -> Loss`.
    """

    predictor_class: ClassVar[type[Predictor]]
    default_epochs = 10
    unit = "examples"
    commands = ("predict {run} FILE", "evaluate {run} FILE")

    @staticmethod
    def read(source: Source) -> Iterable[Example]:
        """Return the (input, target) pairs of one split, as strings, numbers, lists or tuples."""
        raise NotImplementedError

    def build_metadata(self, examples: list[Example]) -> Any:
        """Return JSON data, such as a vocabulary, from the training `examples`."""
        return {}

    def collate_targets(self, targets: list[Any]) -> Any:
        """Return `targets` as a NumPy array, or nested tuples of them, for the model's `loss`."""
        raise NotImplementedError

    @staticmethod
    def score(predictions: list[Any], targets: list[Any]) -> Metrics:
        """Return metrics by name, including that of `monitor`."""
        raise NotImplementedError

    def __init__(self, context: TaskContext) -> None:
        """Read the splits, and build the model, the predictor and the learner."""
        if unused := _TEXT_SETTINGS & context.dataset.model_dump(exclude_defaults=True).keys():
            raise SettingsError(f"dataset.{min(unused)} does not apply to {context.task}.")
        if context.batch_size is None:
            raise SettingsError("trainer.batch_size=null is not valid for this model.")
        self.context = context
        self._read_splits()
        train = self.splits["train"]
        context = self.choose_context(lambda each: len(train) / (each.batch_size or 1))
        if context.resumed:
            self.metadata = context.resumed["metadata"]
        elif parent := self.parent():
            self.metadata = parent.read_json(METADATA_FILE)
        else:  # through JSON, so that a loaded model gets equal values
            self.metadata = from_json(_encode_json(self.build_metadata(train)))
        self.build_model(context.arguments, {}, self.metadata)
        self.predictor = self.predictor_class(self.model, self.metadata, type(self))
        self.steps_per_epoch = math.ceil(len(train) / (context.batch_size or 1))
        self.create_learner(self.steps_per_epoch)

    def _read_splits(self) -> None:
        context = self.context
        sources = context.dataset.texts(context.data_dir)
        reader = create_pair_reader(type(self), context.dataset, sources, context.parent_hashes)
        self.splits, facts, self.overlap, self.training_hashes = reader.read_all(reader.read_train)
        sizes = ", ".join(f"{split} {len(each):,}" for split, each in self.splits.items())
        log.info("%s: %s.", self.unit.capitalize(), sizes)
        log_held_out(facts, context.dataset, self.unit)
        log_overlap(self.overlap, self.unit)
        self.record_data(facts)

    @classmethod
    def load_predictor(cls, saved: SavedModel, network: NetworkFactory) -> Predictor:
        """Return the predictor of `saved`, whose module `network` builds."""
        metadata = saved.read_json(METADATA_FILE)
        return cls.predictor_class(network(metadata), metadata, cls)

    def get_parent_inputs(self, parent: SavedModel) -> tuple[Any, ...]:
        """Return the metadata, which a run with `init_from` takes from `parent`."""
        return (self.metadata,)

    @staticmethod
    def get_applicable_settings(model_class: type[Any]) -> set[str]:
        """Return the `OPTIONAL_SETTINGS` that apply."""
        unused = {"embeddings", "evaluation", "trainer.bptt", "dataset.context"}
        return OPTIONAL_SETTINGS - unused - LABEL_SETTINGS

    def batches(self, epoch: int) -> list[IndexBatch]:
        """Return the shuffled batches of `epoch`. The loss is averaged over their examples."""
        random = np.random.default_rng([self.context.seed, epoch])
        sizes = np.ones(len(self.splits["train"]), np.int64)
        return make_training_batches(None, sizes, self.steps_per_epoch, random)

    def collate(self, batch: IndexBatch, buckets: Buckets | None) -> tuple[Any, Any]:
        """Return the arrays of the inputs and of the targets of `batch`."""
        inputs, targets = zip(*(self.splits["train"][row] for row in batch.rows), strict=True)
        return self.predictor.collate(list(inputs)), self.collate_targets(list(targets))

    def loss(self, inputs: tuple[Any, Any], state: Carried) -> Loss:
        """Return the model's loss on the result of `collate`, as tensors."""
        return self.model.loss(*inputs)  # type: ignore[operator]

    def evaluate(self, split: str, share: float = 1.0) -> Metrics:
        """Return the metrics of about `share` of `split`."""
        self.model.eval()
        examples = self.splits[split]
        return self.predictor.score(examples[:: max(1, min(round(1 / share), len(examples) // 8))])

    def sample(self) -> str:
        """Return a few validation inputs with their predictions."""
        self.model.eval()
        inputs = [example[0] for example in self.splits["valid"][:SAMPLE_COUNT]]
        pairs = zip(inputs, self.predictor.predict(inputs), strict=True)
        return escape_control_characters("\n".join(f"{x!s:.200} → {y!s:.200}" for x, y in pairs))

    def export(self, directory: Path) -> None:
        """Write the saved model into `directory`."""
        write_json(directory / METADATA_FILE, self.metadata)
        save_network(directory, self.model, self.description, self.user_classes)

    def state_dict(self) -> State:
        """Return the hashes of the data, and the metadata."""
        return {"data": self.data_facts, "metadata": self.metadata}


def create_pair_reader(
    task_class: type[Task], dataset: Dataset, sources: dict[str, Any], parent_hashes: Hashes
) -> SplitReader[list[Example]]:
    """Return the reader of `sources` for `task_class`. Its `read_train` reads any of them."""
    read = partial(_read_examples, task_class)
    return SplitReader(PairSchema(task_class.unit), dataset, sources, read, parent_hashes)


def _read_examples(task_class: type[Task], source: Source) -> list[Example]:
    if not (examples := list(task_class.read(source))):
        raise DataError(f"{source} holds no examples.")
    return examples


def _encode_json(value: Any) -> bytes:
    return to_json(value, fallback=lambda array: array.tolist())


def _make_batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
