"""The n-gram language modeling task."""

import logging
from typing import Any

from nlpexp.errors import SettingsError
from nlpexp.tasks.context import TaskContext
from nlpexp.tasks.language_model.task import NextTokenTask
from nlpexp.tasks.ngrams.model import NgramModel
from nlpexp.tasks.ngrams.predictor import NgramPredictor, NgramScorer
from nlpexp.training.learners import ClosedFormLearner, FullBatch

log = logging.getLogger(__name__)

TRAINING_LOSS_TOKENS = 100_000  # from the start of the text


class NgramTask(NextTokenTask):
    """Fits an `NgramModel` in closed form, in one step over the whole training text."""

    keeps_best = False
    default_epochs = 1
    optimizer = None
    commands = (*NextTokenTask.commands, "ngram explain {run} TEXT", "ngram export {run}")

    model: NgramModel

    def __init__(self, context: TaskContext) -> None:
        if context.device.type != "cpu":
            raise SettingsError("N-grams are counted on the CPU. Leave out device=.")
        super().__init__(context)
        self.build(context.arguments, **self.get_reading_settings())
        self.learner = ClosedFormLearner(self.model, self._fit_model, is_quick=True)

    def _fit_model(self) -> float:
        """Count and smooth the n-grams, and return the training loss."""
        ids = self.splits["train"]
        self.model.fit(ids, by_line=self.context.dataset.context == "line")
        scorer = NgramScorer(self.model.trie, self.vocabulary.eos)
        self.predictor = NgramPredictor(
            scorer, self.vocabulary, self.tokenizer, self.context.dataset.context
        )
        sizes = self.model.trie.levels[2:] - self.model.trie.levels[1:-1]
        log.info("N-grams by length: %s.", ", ".join(f"{size:,}" for size in sizes))
        return -self.predictor.score_ids(ids[:TRAINING_LOSS_TOKENS]).log_probabilities.mean()

    @property
    def parameters(self) -> int:
        """The number of probabilities and back-off weights; 0 before counting."""
        if not hasattr(self.model, "trie"):
            return 0
        return len(self.model.trie.log_probabilities) + len(self.model.trie.log_weights)

    @staticmethod
    def get_applicable_settings(model_class: type[Any]) -> set[str]:
        """Return the optional settings that apply to this task."""
        return {"dataset.valid", "dataset.test", "dataset.context", "dataset.split_seed"}

    def batches(self, epoch: int) -> list[FullBatch]:
        """Return a single batch that stands for the whole training text."""
        return [FullBatch(len(self.splits["train"]))]
