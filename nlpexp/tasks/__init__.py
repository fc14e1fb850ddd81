"""The tasks: each reads its data, makes batches, scores predictions and names its predictor."""

from typing import Any, NamedTuple

from nlpexp.errors import SettingsError
from nlpexp.settings import locate

CUSTOM_TASK = "custom"  # the task of a saved model whose task class is the user's


class TaskClasses(NamedTuple):
    """Class paths inside a task's package. Each is imported on use, since only some need torch."""

    task: str
    predictor: str
    examples: str | None = None  # the `ExampleKind` of a task on labelled data


TASKS = {
    "classification": TaskClasses("task.Classification", "predictor.Classifier", "data.Texts"),
    "language_model": TaskClasses("task.LanguageModelTask", "model.NeuralPredictor"),
    "ngrams": TaskClasses("task.NgramTask", "predictor.NgramPredictor"),
    "parsing": TaskClasses("task.Parsing", "predictor.Parser", "data.Trees"),
    "reading": TaskClasses("task.Reading", "predictor.Reader", "data.Questions"),
    "tagging": TaskClasses("task.Tagging", "predictor.Tagger", "data.TaggedWords"),
    "word_vectors": TaskClasses("task.WordVectorTask", "predictor.WordVectors"),
}


def get_task_class(name: str) -> Any:
    """Return the class of a built-in task's `name`, or of a path such as `module.MyTask`."""
    if name in TASKS:
        return locate(f"{__name__}.{name}.{TASKS[name].task}")
    if not hasattr(cls := locate(name) if "." in name else None, "load_predictor"):
        raise SettingsError(
            f"task={name} is neither a subclass of nlpexp.Task nor one of: {', '.join(TASKS)}."
        )
    return cls


def get_predictor_class(name: str) -> Any:
    """Return the class that `nlpexp.load` returns for the built-in task `name`."""
    return locate(f"{__name__}.{name}.{TASKS[name].predictor}")


def get_example_kind(name: str) -> Any:
    """Return the `ExampleKind` of a built-in task on labelled data, or None for any other task."""
    path = name in TASKS and TASKS[name].examples
    return locate(f"{__name__}.{name}.{path}")() if path else None
