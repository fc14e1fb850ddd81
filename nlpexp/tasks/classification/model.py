"""The base class of text classifiers and regressors."""

from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BeforeValidator
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from nlpexp.errors import SettingsError, format_suggestion
from nlpexp.nn.padding import IGNORE_INDEX
from nlpexp.protocols import Loss
from nlpexp.settings import Positive
from nlpexp.tasks.classification.data import TextLabels
from nlpexp.tasks.classification.metrics import DEFAULT_THRESHOLD
from nlpexp.tasks.labelled.embedding import Words
from nlpexp.tasks.labelled.model import Lexicon, WordModel

_PAIR_HINT = (
    "For text pairs, set supports_pairs = True, and pass the pooled vectors through combine_pairs, "
    "as the built-in lstm_classifier.py does."
)


def _convert_class_weights(value: Any) -> Any:
    """YAML reads the label in `{1: 5}` as an integer."""
    if isinstance(value, dict):
        return {str(label): weight for label, weight in value.items()}
    if value not in (None, "balanced"):
        raise ValueError("it should be balanced, or a mapping such as '{spam:5,ham:1}'")
    return value


ClassWeights = Annotated[
    dict[str, Positive] | Literal["balanced"] | None, BeforeValidator(_convert_class_weights)
]


class ClassifierModel(WordModel):
    """A subclass computes logits. This class adds the loss of each `dataset.label_type`."""

    supports_pairs: ClassVar[bool] = False  # whether `forward` maps sentences 2i, 2i + 1 to row i

    thresholds: Tensor  # [labels], in a multi-label model: the least probability of a prediction
    loss_weights: Tensor | None  # [labels]

    def __init__(self, lexicon: Lexicon, *, class_weights: ClassWeights = None, **shared: Any):
        super().__init__(lexicon, **shared)
        self._class_weights = class_weights
        self.register_buffer("loss_weights", None, persistent=False)

    def finish_construction(self, lexicon: Lexicon, labels: TextLabels) -> None:
        """Adapt to `labels`, which a subclass's constructor does not pass on."""
        if labels.is_pair and not self.supports_pairs:
            raise SettingsError(f"{type(self).__name__} takes single texts. {_PAIR_HINT}")
        self._text_labels = labels
        if labels.label_type == "multilabel":
            self.register_buffer("thresholds", torch.full([len(labels.names)], DEFAULT_THRESHOLD))

    def forward(self, words: Words) -> Tensor:
        """Return the logits [examples, labels], or a regressor's standardised [examples, 1]."""
        raise NotImplementedError

    def compute_outputs(self, words: Words) -> Tensor:
        """Return the result of `forward`, after checking that it has one row for each pair."""
        outputs: Tensor = self(words)
        if self._text_labels.is_pair and 2 * len(outputs) != len(words.layout):
            raise SettingsError(f"{type(self).__name__} returns a row for each text. {_PAIR_HINT}")
        return outputs

    def loss(self, words: Words, labels: Tensor) -> Loss:
        """Return the summed loss. Override it to add a penalty.

        `labels` are class indices [examples], or floats [examples, outputs]: probabilities, or
        standardised values. Those that equal `IGNORE_INDEX` are padding.
        """
        outputs, weights = self.compute_outputs(words), self.loss_weights
        if (label_type := self._text_labels.label_type) == "multiclass":
            targets = labels.clamp(min=0) if labels.is_floating_point() else labels
            return Loss(cross_entropy(outputs, targets, weights, reduction="sum"))
        if label_type == "regression":
            losses = (outputs - labels).square()
        else:
            losses = binary_cross_entropy_with_logits(
                outputs, labels.clamp(min=0), reduction="none", pos_weight=weights
            )
        return Loss(losses.masked_fill(labels == IGNORE_INDEX, 0).sum())

    def set_loss_weights(self, counts: NDArray[Any], example_count: int) -> None:
        """Apply `class_weights`, given each label's `counts` in `example_count` examples."""
        labels, setting = self._text_labels, self._class_weights
        if not setting:
            return
        if labels.label_type == "regression":
            raise SettingsError(
                "model.class_weights does not apply with dataset.label_type=regression."
            )
        if isinstance(setting, dict):
            if unknown := setting.keys() - {*labels.names}:
                raise SettingsError(
                    f"model.class_weights has {min(unknown)}, which is not a training label."
                    f"{format_suggestion(min(unknown), labels.names)} "
                    f"The labels are: {', '.join(labels.names):.400}."
                )
            weights = np.array([setting.get(name, 1.0) for name in labels.names])
        elif labels.label_type == "multilabel":
            weights = (example_count - counts).clip(1) / counts.clip(1)
        else:
            weights = example_count / (np.count_nonzero(counts) * counts.clip(1))
        self.loss_weights = torch.tensor(weights, dtype=torch.float32, device=self.device)

    @torch.no_grad()
    def initialize_biases(self, counts: NDArray[Any], example_count: int, start: int) -> None:
        """Set the output bias of each label from index `start` on to the logit of its prior.

        The output layer is the last `nn.Linear` with a bias for each label, if there is one.
        """
        biases = [each.bias for each in self.modules() if isinstance(each, nn.Linear)]
        biases = [bias for bias in biases if bias is not None and len(bias) == len(counts)]
        odds = torch.tensor((counts + 0.5) / (example_count - counts + 0.5))
        odds *= 1 if self.loss_weights is None else self.loss_weights.cpu()
        for bias in biases[-1:]:
            bias[start:].copy_(odds[start:].log())


def combine_pairs(x: Tensor) -> Tensor:
    """Map the vectors `x` [2 pairs, d] of pairs (u, v) to [u; v; |u - v|; u v], [pairs, 4 d]."""
    u, v = x.unflatten(0, (-1, 2)).unbind(1)
    return torch.cat([u, v, (u - v).abs(), u * v], 1)
