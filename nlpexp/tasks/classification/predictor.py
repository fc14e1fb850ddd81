"""The predictors that `nlpexp.load` returns for a classifier, one for each label type."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from nlpexp.data.classified import (
    Classified,
    TextInput,
    get_sentence_rows,
    read_text_input,
    select_text_columns,
    split_text_input,
)
from nlpexp.data.formats.tables import TEXT
from nlpexp.data.formats.text import is_interactive
from nlpexp.data.label_cells import format_label_list
from nlpexp.data.sentences import Indices, Sentences
from nlpexp.data.sources import FileText
from nlpexp.errors import DataError
from nlpexp.tasks.classification.data import TextLabels, Texts, format_example_form, tokenize_texts
from nlpexp.tasks.classification.metrics import (
    choose_thresholds,
    compute_multilabel_metrics,
    compute_regression_metrics,
    count_label_matches,
)
from nlpexp.tasks.classification.model import ClassifierModel
from nlpexp.tasks.inputs import list_records, list_texts
from nlpexp.tasks.labelled.embedding import Words
from nlpexp.tasks.labelled.predictor import LabelledPredictor
from nlpexp.tasks.labelled.report import (
    AnnotatedText,
    Confusion,
    Mistake,
    Report,
    compute_macro_average,
)
from nlpexp.tasks.saved_model import NetworkFactory, SavedModel
from nlpexp.training.sharding import map_sharded

PAIRS_PER_GROUP = 4096  # of a file, predicted together

P = TypeVar("P")  # the prediction for one example


class Label(NamedTuple):
    """A predicted label and its probability."""

    label: str
    probability: float

    def __str__(self) -> str:
        return f"{self.label}\t{self.probability:.4f}"


class TextPredictor(LabelledPredictor[ClassifierModel, TextLabels, Classified], Generic[P]):
    """A trained model of texts or text pairs. A subclass decodes and scores one label type."""

    kind = Texts()

    @classmethod
    def load(cls, saved: SavedModel, network: NetworkFactory) -> Any:
        """Return the predictor of `saved`, of the class for its label type."""
        loaded = super().load(saved, network)
        return PREDICTOR_CLASSES[loaded.labels.label_type](**vars(loaded))

    @abstractmethod
    def decode(self, outputs: NDArray[np.float32]) -> list[P]:
        """Return the prediction for each row of `outputs`, the result of `compute_outputs`."""

    @abstractmethod
    def format_prediction(self, prediction: P) -> str:
        """Return the line that `nlpexp predict` prints for `prediction`."""

    @abstractmethod
    def predict_columns(self, texts: Iterable[TextInput]) -> dict[str, list[Any]]:
        """Return the result of `predict` as the columns of a table, by name."""

    def predict(self, texts: Iterable[TextInput]) -> list[P]:
        """Return the prediction for each text or pair of texts, or for each row of a table."""
        return self.classify(self.tokenize(texts))

    def classify(self, texts: Sentences) -> list[P]:
        """Like `predict`, for tokenized `texts`."""
        return self.decode(self.compute_outputs(texts))

    def predict_file(self, file: FileText) -> Iterator[str]:
        """Yield a line for each text or pair of `file`."""
        for texts in self.read_input_groups(file):
            yield "".join(f"{self.format_prediction(each)}\n" for each in self.predict(texts))

    def read_input_groups(self, file: FileText) -> Iterator[list[Any]]:
        """Yield lists of inputs for `predict`, with one for each line or row of `file`."""
        if file.column and (len(select_text_columns(file.column)) > 1) != self.labels.is_pair:
            count = "two columns, as in [a,b]" if self.labels.is_pair else "one column"
            raise DataError(f"This model takes {count}, not {file.column}.")
        file = self.with_column(file)
        if not self.labels.is_pair:
            return file.read_line_groups()
        pairs = chain.from_iterable(map(read_pairs, file.split_files()))
        size = 1 if is_interactive(file.paths[0]) else PAIRS_PER_GROUP
        return iter(lambda: list(islice(pairs, size)), [])

    def list_inputs(self, inputs: Iterable[Any]) -> list[Any]:
        """Return the items of `inputs`, or the cells of the training columns if it is a table."""
        if not self.labels.is_pair:
            return list_texts(inputs, self.reading.get("column"))
        names = [str(column.key) for column in select_text_columns(self.reading["column"])]
        return list_records(inputs, names)

    def tokenize(self, inputs: Iterable[TextInput]) -> Sentences:
        """Return the words of the argument of `predict`, with two sentences for each pair."""
        texts = [text for each in self.list_inputs(inputs) for text in split_text_input(each)]
        return tokenize_texts(texts, self.lexicon.segmenter)

    @torch.no_grad()
    def compute_outputs(self, texts: Sentences) -> NDArray[np.float32]:
        """Return the logits [examples, labels] of tokenized `texts`, or the standardised values."""
        encoded, is_pair = self.lexicon.encode(texts), self.labels.is_pair

        def predict_batch(rows: Indices) -> NDArray[np.float32]:
            positions, edges = texts.positions(get_sentence_rows(rows, is_pair))
            pairs = index_pairs(len(rows)) if is_pair else None
            words = Words.from_positions(encoded, positions, edges, self.model.device, pairs)
            return self.model.compute_outputs(words).float().cpu().numpy()

        lengths = count_example_tokens(texts, is_pair)
        table = np.empty((len(lengths), len(self.labels.names)), np.float32)
        for rows, outputs in map_sharded(predict_batch, self.batches(lengths)):
            table[rows] = outputs
        return table

    def check_labels(self, examples: Classified, source: object) -> None:
        """Raise `DataError` if `examples`, read from `source`, are not of the model's kind."""
        if (found := format_example_form(examples)) != format_example_form(self.labels):
            raise DataError(
                f"{source} was read as {found}, and the model takes "
                f"{format_example_form(self.labels)}. Choose columns with {TEXT.option}; a pair's "
                "are given as [a,b]."
            )
        if examples.label_type != "regression":
            super().check_labels(examples, source)


class Classifier(TextPredictor[Label]):
    """A trained classifier. It predicts the most probable `Label`."""

    def probabilities(self, texts: Iterable[TextInput]) -> NDArray[np.float32]:
        """Return the probabilities [texts, classes], in the order of `labels.names`."""
        return _softmax(self.compute_outputs(self.tokenize(texts)))

    def decode(self, outputs: NDArray[np.float32]) -> list[Label]:
        table = _softmax(outputs)
        names = [self.labels.names[index] for index in table.argmax(1).tolist()]
        return list(map(Label, names, table.max(1).tolist()))

    def format_prediction(self, prediction: Label) -> str:
        return str(prediction)

    def predict_columns(self, texts: Iterable[TextInput]) -> dict[str, list[Any]]:
        predictions = self.predict(texts)
        return {
            "prediction": [each.label for each in predictions],
            "probability": [each.probability for each in predictions],
        }

    def score(self, examples: Classified) -> Report:
        predictions = self.classify(examples.words)
        pairs = list(zip(examples.labels, (each.label for each in predictions), strict=True))
        confusion: Confusion = Counter(pairs)

        def find_errors() -> Iterator[tuple[int, tuple[str, ...]]]:
            for row in sorted(range(len(pairs)), key=lambda row: -predictions[row].probability):
                if pairs[row][0] != pairs[row][1]:
                    yield row, (*pairs[row], f"{predictions[row].probability:.4f}")

        accuracy = sum(expected == predicted for expected, predicted in pairs) / len(pairs)
        metrics = {"accuracy": accuracy, "macro_f1": compute_macro_average(confusion).f1}
        return _build_report(examples, metrics, confusion, find_errors, "probability")


class MultiLabelClassifier(TextPredictor[list[Label]]):
    """A trained multi-label classifier. It predicts a list of `Label`, most probable first."""

    @property
    def thresholds(self) -> NDArray[np.float32]:
        """The least probability at which each of `labels.names` is predicted."""
        return self.model.thresholds.cpu().numpy().copy()

    def probabilities(self, texts: Iterable[TextInput]) -> NDArray[np.float32]:
        """Return the independent probabilities [texts, labels], in the order of `labels.names`."""
        return _sigmoid(self.compute_outputs(self.tokenize(texts)))

    def decode(self, outputs: NDArray[np.float32]) -> list[list[Label]]:
        table, names = _sigmoid(outputs), self.labels.names
        rows, columns = np.nonzero(table >= self.thresholds)
        predictions: list[list[Label]] = [[] for _ in table]
        for index in np.argsort(-table[rows, columns], kind="stable"):
            row, column = rows[index], columns[index]
            predictions[row].append(Label(names[column], float(table[row, column])))
        return predictions

    def format_prediction(self, prediction: list[Label]) -> str:
        names, probabilities = _split_labels(prediction)
        return f"{format_label_list(names)}\t{format_label_list(probabilities)}"

    def predict_columns(self, texts: Iterable[TextInput]) -> dict[str, list[Any]]:
        cells = list(map(_split_labels, self.predict(texts)))
        return {"prediction": [c[0] for c in cells], "probability": [c[1] for c in cells]}

    def score(self, examples: Classified) -> Report:
        return self._score_outputs(examples, self.compute_outputs(examples.words))

    def fit_thresholds(self, examples: Classified) -> Report:
        """Set the model's thresholds to the best for validation `examples`, and score those."""
        outputs = self.compute_outputs(examples.words)
        expected = self.labels.encode_label_sets(examples.labels)
        thresholds = choose_thresholds(_sigmoid(outputs), expected)
        self.model.thresholds.copy_(torch.from_numpy(thresholds))
        return self._score_outputs(examples, outputs)

    def _score_outputs(self, examples: Classified, outputs: NDArray[np.float32]) -> Report:
        predictions, expected = list(map(_split_labels, self.decode(outputs))), examples.labels
        confusion = count_label_matches(expected, [names for names, _ in predictions])

        def find_errors() -> Iterator[tuple[int, tuple[str, ...]]]:
            counts = [len({*expected[row]} ^ {*each[0]}) for row, each in enumerate(predictions)]
            for row in sorted(range(len(counts)), key=lambda row: -counts[row]):
                if counts[row]:
                    yield row, tuple(map(format_label_list, (expected[row], *predictions[row])))

        metrics = compute_multilabel_metrics(confusion)
        return _build_report(examples, metrics, confusion, find_errors, "probability")


class Regressor(TextPredictor[float]):
    """A trained regressor. It predicts a `float`, in the units of the training data."""

    def decode(self, outputs: NDArray[np.float32]) -> list[float]:
        return [self.labels.mean + self.labels.std * value for value in outputs[:, 0].tolist()]

    def format_prediction(self, prediction: float) -> str:
        """Return `prediction`, rounded to 4 digits below the training data's deviation."""
        return f"{prediction:.{max(0, 4 - round(np.log10(self.labels.std)))}f}"

    def predict_columns(self, texts: Iterable[TextInput]) -> dict[str, list[Any]]:
        return {"prediction": self.predict(texts)}

    def score(self, examples: Classified) -> Report:
        expected, predicted = np.array(examples.labels), np.array(self.classify(examples.words))

        def find_errors() -> Iterator[tuple[int, tuple[str, ...]]]:
            errors = abs(predicted - expected)
            for row in np.argsort(-errors, kind="stable").tolist():
                values = expected[row], predicted[row], errors[row]
                yield row, tuple(map(self.format_prediction, values))

        metrics = compute_regression_metrics(expected, predicted)
        return _build_report(examples, metrics, Counter(), find_errors, "absolute_error")


PREDICTOR_CLASSES: dict[str, type[TextPredictor[Any]]] = {
    "multiclass": Classifier,
    "multilabel": MultiLabelClassifier,
    "regression": Regressor,
}


def index_pairs(count: int) -> Indices:
    """Return [count, 2]: the rows of each pair's texts in a batch of `count` pairs."""
    return np.arange(2 * count).reshape(count, 2)


def count_example_tokens(texts: Sentences, is_pair: bool) -> Indices:
    """Return the token count of each text, or of each pair of consecutive `texts`."""
    return np.diff(texts.edges[:: 2 if is_pair else 1])


def read_pairs(file: FileText) -> Iterator[TextInput]:
    """Yield the pairs in two columns of a table, or else on lines with one tab."""
    if file.column:
        columns = select_text_columns(file.column)
        yield from (read_text_input(row, columns) for row in file.read_rows(columns, True))
        return
    for number, line in enumerate(file.read_lines(), start=1):
        if len(pair := line.split("\t") if line.strip() else ["", ""]) != 2:
            raise DataError(
                f"{file}, line {number} is not two texts with a tab between them. For a table, "
                "give its two columns as --column [a,b]."
            )
        yield tuple(pair)


def _build_report(
    examples: Classified,
    metrics: dict[str, float],
    confusion: Confusion,
    find_errors: Callable[[], Iterator[tuple[int, tuple[str, ...]]]],
    last_column: str,
) -> Report:
    """`find_errors` yields a row's index, with its cells for expected, predicted, `last_column`."""
    text_columns = ("first_text", "second_text") if examples.is_pair else ("text",)
    columns = (*text_columns, "expected", "predicted", last_column)

    def list_mistakes() -> Iterator[Mistake]:
        for row, cells in find_errors():
            texts = *map(" ".join, examples.get_words(row)), *cells
            yield dict(zip(columns, map(AnnotatedText, texts), strict=True))

    return Report(metrics, confusion, list_mistakes, mistake_columns=columns)


def _split_labels(prediction: list[Label]) -> tuple[list[str], list[float]]:
    return [each.label for each in prediction], [each.probability for each in prediction]


def _softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    return torch.from_numpy(logits).softmax(1).numpy()


def _sigmoid(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    return torch.from_numpy(logits).sigmoid().numpy()
