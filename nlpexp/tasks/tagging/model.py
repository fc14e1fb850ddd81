"""The base class of taggers."""

from typing import Any, Literal

from torch import Tensor, nn

from nlpexp.data.labels import TagSet as TagSet
from nlpexp.errors import SettingsError
from nlpexp.nn.crf import CRF
from nlpexp.protocols import Loss
from nlpexp.settings import Probability
from nlpexp.tasks.labelled.embedding import Words
from nlpexp.tasks.labelled.lexicon import Lexicon
from nlpexp.tasks.labelled.model import WordModel

MAX_CRF_TAGS = 100  # the cost of a CRF is quadratic in the tag count
SMALL_DATA_TOKENS = 100_000


class TaggerModel(WordModel):
    """A subclass computes emission scores. This class adds the CRF and the loss."""

    fine_tuning_epochs = 5

    def __init__(
        self,
        lexicon: Lexicon,
        tags: TagSet,
        *,
        crf: bool | None = None,
        loss: Literal["cross_entropy", "max_margin"] = "cross_entropy",
        swap_entities: Probability | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(lexicon, **shared)
        self.chain = CRF(tags.get_transition_mask(), learn_transitions=bool(crf))
        self.objective = loss
        self.swap_entities = swap_entities

    def forward(self, words: Words) -> Tensor:
        """Return the emission scores [tokens, tags]."""
        raise NotImplementedError

    def loss(self, words: Words, tags: Tensor) -> Loss:
        """Return the summed loss of the gold `tags` [tokens]. Override it to add a penalty."""
        loss = self.chain.margin if self.objective == "max_margin" else self.chain.cross_entropy
        scores = self(words).to(next(self.parameters()).dtype)
        return Loss(loss(scores, tags, words.layout))

    @classmethod
    def complete(cls, arguments: dict[str, Any], lexicon: Lexicon, labels: Any) -> dict[str, Any]:
        if arguments["swap_entities"] and not labels.marks_entities:
            raise SettingsError("model.swap_entities does not apply: these tags mark no entities.")
        is_small = sum(lexicon.words.counts) < SMALL_DATA_TOKENS
        defaults = {
            "crf": labels.marks_entities or len(labels.tags) <= MAX_CRF_TAGS,
            "swap_entities": 0.3 if labels.marks_entities and is_small else 0.0,
        }
        chosen = {name: value for name, value in defaults.items() if arguments[name] is None}
        return super().complete(arguments, lexicon, labels) | chosen

    def grow_from(self, smaller: nn.Module) -> None:
        super().grow_from(smaller)
        assert isinstance(smaller, TaggerModel)
        self.chain.grow_from(smaller.chain)
