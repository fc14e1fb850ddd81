"""The base classes of tasks, which build the model (`init`, `init_from`) and its learner."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nlpexp.data.corpus import prepare_corpus
from nlpexp.data.splits import Hashes, Overlap
from nlpexp.data.tokenizers import Tokenizer
from nlpexp.errors import RunError, SettingsError
from nlpexp.nn.init import NoInit, find_loaded_weights
from nlpexp.nn.padding import Buckets
from nlpexp.nn.utils import copy_leading_blocks, copy_weights, limit_parameter_count
from nlpexp.protocols import Batch, Carried, Loss, MediaLogger, Metrics, MonitoredMetric, State
from nlpexp.settings import locate
from nlpexp.tasks import CUSTOM_TASK, TASKS
from nlpexp.tasks.context import TaskContext
from nlpexp.tasks.saved_model import VOCABULARY, Description, SavedModel
from nlpexp.tasks.saved_network import construct_model, restore_network, save_network
from nlpexp.training import distributed
from nlpexp.training.cuda_graph import log_eager_steps
from nlpexp.training.learners import GradientLearner

log = logging.getLogger(__name__)

MIN_STEPS_PER_EPOCH = 40
MAX_PLANNING_BATCHES = 200  # that size the buckets before training


class BaseTask:
    """A subclass reads its data, calls `build_model`, and implements `protocols.Task`."""

    unit = "tokens"  # what the loss is summed over
    keeps_best = True
    probe_share = 0.1
    conditions: Mapping[str, str] = {}  # of its scores, such as the source of a parser's tags
    uses_cuda_defaults = False

    monitor: MonitoredMetric
    context: TaskContext
    model: nn.Module
    overlap: Overlap
    training_hashes: Hashes  # of its training examples or lines

    @property
    def device(self) -> torch.device:
        """The device that training runs on."""
        return self.context.device

    @property
    def parameters(self) -> int:
        """The model's parameter count."""
        return sum(weight.numel() for weight in self.model.parameters())

    @property
    def model_name(self) -> str:
        """The name of a built-in model, or else of the model's class."""
        return self.context.built_in_name or self.context.model_class.__name__

    @property
    def user_classes(self) -> dict[str, type]:
        """The classes whose source is saved with the model, by role."""
        context = self.context
        classes: dict[str, type] = {} if context.built_in_name else {"model": context.model_class}
        if context.task not in TASKS:
            classes["task"] = type(self)
        if embedder := context.arguments.get("embedder"):
            classes["embedder"] = locate(embedder["_target_"])
        return classes

    def get_device_choices(self) -> dict[str, Any]:
        """Return the `model.` settings chosen for the device, which a saved model leaves open."""
        return {}

    def training_metrics(self, mean_loss: float) -> Metrics:
        """Return the metrics that follow from the mean training loss, such as perplexity."""
        return {}

    def sample(self) -> str:
        """Return example output of the model."""
        raise NotImplementedError

    def report(self, logger: MediaLogger) -> None:
        """Log example output to `logger`."""
        logger.log_text("sample", self.sample())

    def record_data(self, facts: dict[str, Any]) -> None:
        """Keep the sizes and hashes of the splits. On resume they must equal the checkpoint's."""
        if self.context.resumed and self.context.resumed["data"] != facts:
            raise RunError(
                "The data has changed since this run began. Restore it to resume, "
                "or use init_from= to continue training the model on the new data."
            )
        self.data_facts = facts

    def build_model(self, arguments: dict[str, Any], dataset: dict[str, Any], *inputs: Any) -> None:
        """Set `self.model` to `model_class(*inputs, **arguments)`, with its initial weights.

        `dataset` has the `dataset.` settings that the saved model needs to read its input.
        """
        context, classes = self.context, self.user_classes
        self.description = Description(
            task=context.task if context.task in TASKS else CUSTOM_TASK,
            model=self.model_name,
            recipe=context.recipe,
            own_code="model" in classes,
            user_classes={role: f"{c.__module__}.{c.__name__}" for role, c in classes.items()},
            arguments=arguments,
            dataset=dataset,
        )
        self.model = self._construct_model(inputs)
        self._apply_init(inputs)
        if parent := self.parent():
            self._check_parent(parent)
            source = self.load_parent_model(parent, *self.get_parent_inputs(parent))
            getattr(type(self.model), "grow_from", copy_leading_blocks)(self.model, source)

    def _construct_model(self, inputs: tuple[Any, ...]) -> nn.Module:
        with limit_parameter_count():
            return construct_model(self.context.model_class, *inputs, **self.description.arguments)

    def _apply_init(self, inputs: tuple[Any, ...]) -> None:
        """Apply `init=`, except to weights that the model's constructor loaded."""
        init, loaded = self.context.init, {}
        if init is None or isinstance(init, NoInit) or self.context.resumed:
            return
        if self.description.user_classes:
            with torch.random.fork_rng(devices=[]):
                names = find_loaded_weights(self.model, self._construct_model(inputs))
            loaded = {name: self.model.get_parameter(name).detach() for name in names}
        values = {name: weight.clone() for name, weight in loaded.items()}
        init.apply(self.model)
        copy_weights(loaded, values)
        if loaded:
            log.info("init= keeps the weights that the model set: %.300s", ", ".join(loaded))

    def parent(self) -> SavedModel | None:
        """Return the saved model of `init_from`, if there is one."""
        if (parent := self.context.parent) and parent.description.model != self.model_name:
            raise SettingsError(
                f"{parent.directory} holds a {parent.description.model}, which this model cannot "
                "start from. Leave out model= to continue from it, or use its word vectors with "
                "embeddings.source="
            )
        return parent

    def get_parent_inputs(self, parent: SavedModel) -> tuple[Any, ...]:
        """Return the positional arguments that `parent` was constructed with."""
        raise NotImplementedError

    def load_parent_model(self, parent: SavedModel, *inputs: Any, **changes: Any) -> Any:
        """Return `parent`'s weights in a model with this run's settings, plus `changes`."""
        arguments = self.description.arguments | changes
        return restore_network(parent, self.context.model_class, *inputs, **arguments)

    def _check_parent(self, parent: SavedModel) -> None:
        dataset, embedder = self.description.dataset, self.description.user_classes.get("embedder")
        if dataset and parent.tokenizer() != Tokenizer.from_settings(dataset):
            raise SettingsError(
                f"The model in {parent.directory} reads text as '{parent.tokenizer()}'. "
                "Leave out dataset.tokenizer and dataset.lowercase to continue from it."
            )
        if parent.description.user_classes.get("embedder") != embedder:
            raise SettingsError(
                f"model.embedder cannot change with init_from. The model in {parent.directory} has "
                f"{parent.description.arguments.get('embedder') or 'the built-in one'}."
            )
        # A model lists there the settings that must not change under trained weights.
        for name in getattr(self.model, "start_settings", ()):
            if self.description.arguments[name] != parent.description.arguments.get(name):
                raise SettingsError(f"model.{name} cannot change with init_from. Leave it out.")


class AutogradTask(BaseTask):
    """A subclass defines `batches`, `collate` and `loss`, and calls `create_learner`."""

    def batches(self, epoch: int) -> Sequence[Batch]:
        """Return the batches of `epoch`, which depend only on it and the seed."""
        raise NotImplementedError

    def collate(self, batch: Any, buckets: Buckets | None) -> Any:
        """Return a micro-batch as nested tuples of arrays, padded if there are `buckets`."""
        raise NotImplementedError

    def loss(self, inputs: Any, state: Carried) -> Loss:
        """Return the loss of `inputs`, the result of `collate` as tensors on the device."""
        raise NotImplementedError

    def choose_context(self, count_steps: Callable[[TaskContext], float]) -> TaskContext:
        """Select the CUDA defaults, unless their larger batches leave an epoch too few steps."""
        candidate = self.context.with_cuda_defaults
        if candidate and count_steps(candidate) >= MIN_STEPS_PER_EPOCH:
            self.context, self.uses_cuda_defaults = candidate, True
        return self.context

    def create_learner(self, steps_per_epoch: int) -> None:
        """Move the model to the device, and set `self.optimizer` and `self.learner`."""
        context = self.context
        assert context.optimizer
        self.optimizer = context.optimizer.complete(steps_per_epoch)
        self.learner = GradientLearner(
            self.model.to(context.device),
            self.loss,
            self.optimizer,
            collate=self.collate,
            capture=should_capture(context),
            clip_norm=context.clip_norm,
            micro_batches=context.micro_batches,
            precision=context.precision,
        )
        if self.learner.runner.recorder:
            batches = self.batches(0)
            indices = range(0, len(batches), -(-len(batches) // MAX_PLANNING_BATCHES))
            self.learner.plan_buckets(batches[index] for index in indices)


def should_capture(context: TaskContext) -> bool:
    """Return whether steps may replay as CUDA graphs, which freeze Python's values."""
    if context.cuda_graph is False:
        return False
    reason = None
    if distributed.get_world_size() > 1:
        reason = "the run is distributed"
    elif not context.cuda_graph and (
        not context.built_in_name or context.arguments.get("embedder")
    ):
        reason = (
            f"{context.model_class.__name__} is your own model, or has your embedder. If it "
            "follows the rules in docs/gpu.md, add trainer.cuda_graph=true"
        )
    if reason and context.device.type == "cuda":
        log_eager_steps(reason)
    return not reason


class TextTask(BaseTask):
    """Reads the corpus of `context` into `splits`, arrays of token ids."""

    def __init__(self, context: TaskContext) -> None:
        self.context = context
        self.inherited: list[str] = []
        if context.resumed:
            self.inherited = context.resumed["inherited"]
        elif parent := self.parent():
            self.inherited = parent.vocabulary().tokens
        for_vectors = context.task == "word_vectors"
        corpus = prepare_corpus(
            context.dataset, context.data_dir, self.inherited, for_vectors, context.parent_hashes
        )
        self.overlap, self.training_hashes = corpus.overlap, corpus.training_hashes
        self.record_data(corpus.facts)
        self.splits = corpus.splits
        self.statistics = corpus.statistics
        self.vocabulary = corpus.vocabulary
        self.tokenizer = corpus.tokenizer

    def build(self, arguments: dict[str, Any], **dataset: str) -> None:
        """Call `build_model` with the vocabulary. `dataset` adds to the tokenizer's settings."""
        self.build_model(arguments, self.tokenizer.settings | dataset, self.vocabulary)

    def get_parent_inputs(self, parent: SavedModel) -> tuple[Any, ...]:
        """Return the vocabulary of `parent`."""
        return (parent.vocabulary(),)

    def export(self, directory: Path) -> None:
        """Write the saved model into `directory`."""
        self.vocabulary.save(directory / VOCABULARY)
        save_network(directory, self.model, self.description, self.user_classes)

    def state_dict(self) -> State:
        """Return the hashes of the data, and the vocabulary inherited through `init_from`."""
        return {"data": self.data_facts, "inherited": self.inherited}
