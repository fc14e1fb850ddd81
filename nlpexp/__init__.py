"""Config-driven NLP experiments on PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from nlpexp.errors import NlpexpError as NlpexpError

if TYPE_CHECKING:
    from nlpexp.analysis.comparison import compare as compare
    from nlpexp.analysis.language_models import evaluate_adaptive as evaluate_adaptive
    from nlpexp.analysis.language_models import gradient_reach as gradient_reach
    from nlpexp.analysis.word_vectors import Cooccurrences as Cooccurrences
    from nlpexp.analysis.word_vectors import find_senses as find_senses
    from nlpexp.api import sweep as sweep
    from nlpexp.api import train as train
    from nlpexp.experiment.run_data import read_corpus as read_corpus
    from nlpexp.loading import load as load
    from nlpexp.loading import load_vectors as load_vectors
    from nlpexp.protocols import Loss as Loss
    from nlpexp.protocols import MonitoredMetric as MonitoredMetric
    from nlpexp.runs.directory import Run as Run
    from nlpexp.tasks.custom import Predictor as Predictor
    from nlpexp.tasks.custom import Task as Task
    from nlpexp.tasks.custom import read_columns as read_columns
    from nlpexp.tasks.labelled.embedding import Embedder as Embedder
    from nlpexp.training.trainer import Callback as Callback

__version__ = "0.1.0"

# Imported on first use: `load` needs no Hydra, and `--help` needs neither that nor torch.
_MODULES = {
    "Task": "tasks.custom",
    "Predictor": "tasks.custom",
    "read_columns": "tasks.custom",
    "Embedder": "tasks.labelled.embedding",
    "Loss": "protocols",
    "MonitoredMetric": "protocols",
    "train": "api",
    "sweep": "api",
    "compare": "analysis.comparison",
    "read_corpus": "experiment.run_data",
    "Callback": "training.trainer",
    "Run": "runs.directory",
    "load": "loading",
    "load_vectors": "loading",
    "evaluate_adaptive": "analysis.language_models",
    "gradient_reach": "analysis.language_models",
    "Cooccurrences": "analysis.word_vectors",
    "find_senses": "analysis.word_vectors",
}
__all__ = ["NlpexpError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'nlpexp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"nlpexp.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
