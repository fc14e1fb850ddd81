"""The task of training word vectors."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from nlpexp.data.formats.text import override_encoding_hint
from nlpexp.data.formats.vector_benchmarks import load_builtin_benchmarks, read_benchmarks
from nlpexp.errors import SettingsError
from nlpexp.protocols import (
    Batch,
    Learner,
    Loss,
    MediaLogger,
    Metrics,
    MonitoredMetric,
    State,
    StepStats,
)
from nlpexp.tasks.base import TextTask
from nlpexp.tasks.context import Evaluation, TaskContext
from nlpexp.tasks.saved_model import VECTORS, write_arrays
from nlpexp.tasks.word_vectors.data import CooccurrenceCounter
from nlpexp.tasks.word_vectors.metrics import BenchmarkScorer, convert_to_metrics
from nlpexp.tasks.word_vectors.model import ClosedFormModel, IterativeModel, VectorModel
from nlpexp.tasks.word_vectors.predictor import VECTORS_FILE, WordVectors
from nlpexp.training import distributed
from nlpexp.training.learners import ClosedFormLearner, FullBatch, GradientLearner, KernelLearner

log = logging.getLogger(__name__)

SAMPLE_WORDS = 5
CPU = torch.device("cpu")


class SerialLearner(GradientLearner):
    """Steps on one CPU thread, since torch's thread count decides the order of its sums."""

    def step(self, batch: Batch, lr_scale: float) -> StepStats:
        """Train on `batch` with torch limited to one thread."""
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return super().step(batch, lr_scale)
        finally:
            torch.set_num_threads(thread_count)


class WordVectorTask(TextTask):
    """Trains a `VectorModel` on a whole corpus, and scores it on word benchmarks."""

    keeps_best = False
    probe_share = 1.0
    commands = ("vectors neighbours {run} WORD", "vectors evaluate {run}", "vectors plot {run}")

    model: VectorModel

    def __init__(self, context: TaskContext) -> None:
        evaluation = context.evaluation or Evaluation()
        custom_tests = []
        if evaluation.files:
            with override_encoding_hint("evaluation.encoding="):
                custom_tests = read_benchmarks(evaluation.files, evaluation.encoding)
        tests = load_builtin_benchmarks() + custom_tests
        self.monitor = MonitoredMetric(
            evaluation.rank_by or (custom_tests or tests)[0].name, higher_is_better=True
        )
        if self.monitor.metric not in (names := [test.name for test in tests]):
            raise SettingsError(f"evaluation.rank_by should be one of: {', '.join(names)}.")

        super().__init__(context)
        self.build(context.model_class.complete(context.arguments, self.vocabulary))
        is_word = self.is_word = self.model.is_word.numpy()
        counter = CooccurrenceCounter(self.splits["train"], is_word, self.vocabulary.eos)
        counter.check_has_pairs()
        self.model.read_corpus(counter, context.seed)
        self.word_ids = is_word.nonzero()[0]
        self.scorer = BenchmarkScorer(
            [self.vocabulary.tokens[index] for index in self.word_ids], tests
        )
        for reason in self.scorer.describe_missing_scores():
            log.info("%s", reason)

        self.optimizer, self.batch_size, self.default_epochs = (
            context.optimizer,
            context.batch_size,
            1,
        )
        self.learner = self._choose_learner()

    @property
    def device(self) -> torch.device:
        """With `device=auto`, the CPU unless the model trains faster on the GPU."""
        model, context = self.model, self.context
        if not context.is_device_automatic or distributed.get_world_size() > 1:
            return context.device
        if isinstance(model, IterativeModel) and context.optimizer:
            return context.device if model.is_faster_on_gpu(context.optimizer) else CPU
        return CPU

    def _choose_learner(self) -> Learner:
        model, device, optimizer = self.model, self.device, self.optimizer
        if isinstance(model, ClosedFormModel):
            if device.type != "cpu":
                raise SettingsError("This model is solved on the CPU. Leave out device=.")
            return ClosedFormLearner(model, model.solve)
        assert isinstance(model, IterativeModel) and optimizer
        self.default_epochs = model.default_epochs(len(self.splits["train"]))
        # Warm up, or the trainer would count library loading in the cost of every validation.
        self.scorer.load_libraries(self._export_vectors().table)
        self.sample()
        model.to(device)
        # A checkpoint keeps its kind of learner. One without this key had kernels only on a CPU.
        resumed = self.context.resumed
        may_use_kernel = not resumed or resumed.get("uses_kernel", device.type == "cpu")
        if may_use_kernel and model.has_kernels(optimizer):
            if device.type == "cpu":
                kernel = model.create_cpu_kernel(optimizer, torch.get_num_threads())
            else:
                kernel = model.create_device_kernel(optimizer, device)
            return KernelLearner(model, kernel, optimizer.lr)
        log.info("These settings train through PyTorch's autograd, not a kernel.")
        self.batch_size = self.batch_size or model.default_batch_size(optimizer)
        self.optimizer = optimizer.complete(len(self.batches(0)))
        is_serial = device.type == "cpu" and model.is_autograd_serial
        return (SerialLearner if is_serial else GradientLearner)(
            model,
            lambda inputs, _: Loss(model.loss(inputs)),
            self.optimizer,
            collate=model.collate,
            capture=distributed.get_world_size() == 1,
            averages=False,
        )

    @staticmethod
    def get_applicable_settings(model_class: type[Any]) -> set[str]:
        """Return the optional settings that apply to `model_class`."""
        if issubclass(model_class, ClosedFormModel):
            return {"evaluation"}
        return {"evaluation", "optimizer", "schedule", "init_from", "trainer.batch_size"}

    def batches(self, epoch: int) -> Sequence[Batch]:
        """Return the model's batches of `epoch`, or a single one for a closed-form model."""
        if isinstance(self.model, IterativeModel):
            return self.model.batches(epoch, self.batch_size)
        return [FullBatch(len(self.splits["train"]))]

    def evaluate(self, split: str, share: float = 1.0) -> Metrics:
        """Return the benchmark scores, which depend on no split."""
        return convert_to_metrics(self.scorer.score(self._export_vectors().table))

    def training_metrics(self, mean_loss: float) -> Metrics:
        return {}

    def report(self, board: MediaLogger) -> None:
        """Log the neighbours of a few words."""
        board.log_text("neighbours", self.sample())

    def sample(self) -> str:
        """Return a few words with their neighbours, one on each line."""
        vectors = self._export_vectors()
        start = min(len(vectors.words) // 20, 300)  # past the function words
        spread = vectors.words[start :: max(1, start // 2)][: 2 * SAMPLE_WORDS]
        words = sorted(spread, key=str.isalpha, reverse=True)[:SAMPLE_WORDS]
        return "\n".join(
            f"{word}: {' '.join(near.word for near in neighbours)}"
            for word, neighbours in vectors.predict(words, k=6)
        )

    def export(self, directory: Path) -> None:
        """Save the model, and `vectors.bin` beside its directory."""
        vectors = self._export_vectors()
        write_arrays(directory / VECTORS, {"table": vectors.table, "is_word": self.is_word})
        super().export(directory)
        vectors.save(directory.parent / VECTORS_FILE)

    def state_dict(self) -> State:
        """Return the task's state, with the kind of learner that a resumed run must keep."""
        return super().state_dict() | {"uses_kernel": isinstance(self.learner, KernelLearner)}

    def _export_vectors(self) -> WordVectors:
        return WordVectors(
            self.scorer.words, self.model.vectors().detach().cpu().numpy()[self.word_ids]
        )
