"""The building blocks of a model: `from nlpexp.nn import Bidirectional, Dense`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nlpexp.nn.crf import CRF as CRF
    from nlpexp.nn.layers import ACTIVATIONS as ACTIVATIONS
    from nlpexp.nn.layers import ActivationName as ActivationName
    from nlpexp.nn.layers import Dense as Dense
    from nlpexp.nn.layers import Dropout as Dropout
    from nlpexp.nn.layers import SparseEmbedding as SparseEmbedding
    from nlpexp.nn.layers import sum_slots as sum_slots
    from nlpexp.nn.layout import Layout as Layout
    from nlpexp.nn.recurrent import Bidirectional as Bidirectional
    from nlpexp.nn.recurrent import CellName as CellName
    from nlpexp.nn.recurrent import Recurrent as Recurrent
    from nlpexp.nn.softmax import WordSoftmax as WordSoftmax

# Imported on first use, so that `nlpexp.nn.init` and `nlpexp.nn.padding` load without torch.
_EXPORTS = {
    "crf": ["CRF"],
    "layers": ["ACTIVATIONS", "ActivationName", "Dense", "Dropout", "SparseEmbedding", "sum_slots"],
    "layout": ["Layout"],
    "recurrent": ["Bidirectional", "CellName", "Recurrent"],
    "softmax": ["WordSoftmax"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_MODULES)
