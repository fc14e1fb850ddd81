"""`nlpexp predict --out`: each row of the input, with the columns that its task predicts."""

import json
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from nlpexp.data.formats.predictions import Columns, write_predictions
from nlpexp.data.formats.tables import Column, Row, read_header
from nlpexp.data.label_cells import format_label_list
from nlpexp.data.questions import QUESTION_COLUMNS, read_question_rows
from nlpexp.data.sources import FileText
from nlpexp.errors import DataError, SettingsError
from nlpexp.tasks import CUSTOM_TASK
from nlpexp.tasks.labelled.report import AnnotatedText, format_bracketed

ROWS_PER_BATCH = 2048
LINE_COLUMN = "text"  # for a file of plain lines


@dataclass(frozen=True)
class RecordingFile(FileText):
    """A `FileText` that appends each row or line that a model reads from it to `rows`."""

    rows: deque[Row] = field(default_factory=deque)

    def read_rows(self, columns: Sequence[Column] = (), keep_empty: bool = False) -> Iterator[Row]:
        for row in super().read_rows(columns, keep_empty=True):
            self.rows.append(row)
            yield row

    def read_lines(self) -> Iterator[str]:
        for part in self.split_files():
            for line in FileText.read_lines(part):
                if not (part.column or part.is_table):
                    self.rows.append(Row(str(part), {LINE_COLUMN: line}))
                yield line

    def attach_rows(self, inputs: Iterable[Any]) -> Iterator[tuple[Row, Any]]:
        """Yield each of `inputs`, which a model reads from this file, with its row."""
        for each in inputs:
            if not self.rows:
                raise self._make_mismatch_error()
            yield self.rows.popleft(), each
        if self.rows:
            raise self._make_mismatch_error()

    def _make_mismatch_error(self) -> DataError:
        return DataError(
            f"--out needs one input for each row of {self}. The predictor's read_inputs must take "
            "them from source.read_lines() or nlpexp.read_columns(source, ...), and skip none."
        )


def write_prediction_table(
    model: Any, task: str, file: FileText, path: Path, options: Namespace
) -> None:
    """Write the rows of `file` with the predictions of `model` to `path`, and print a summary."""
    pairs = _read_inputs(model, task, file, options)
    first = list(islice(pairs, ROWS_PER_BATCH))
    # With no rows, the output is only a header.
    header = read_header(file.paths[0], file.encoding, ()) if file.is_table and not first else ()
    batches = (
        ([row for row, _ in batch], _PREDICTORS[task](model, [each for _, each in batch]))
        for batch in chain([first], iter(lambda: list(islice(pairs, ROWS_PER_BATCH)), []))
    )
    format_json = partial(json.dumps, ensure_ascii=False, default=str)
    format_list = format_label_list if task == "classification" else format_json
    row_count, names = write_predictions(path, batches, format_list, header)
    for name, new_name in names.items():
        if name != new_name:
            print(f"{file} has a column {name} already, so the new one is {new_name}.")
    print(f"Wrote {row_count:,} rows to {path}")


def _read_inputs(
    model: Any, task: str, source: FileText, options: Namespace
) -> Iterator[tuple[Row, Any]]:
    if task == "reading":
        rows = read_question_rows(source, keep_empty=True)
        return ((row, tuple(map(row.get_text, QUESTION_COLUMNS))) for row in rows)
    file = RecordingFile(source.paths, source.encoding, source.column)
    if task == "classification":
        return file.attach_rows(chain.from_iterable(model.read_input_groups(file)))
    if task == CUSTOM_TASK:
        return file.attach_rows(model.read_inputs(file))
    if file.may_be_columns and not options.raw:
        raise SettingsError(
            f"--out writes a row for each raw text. If {file} has those, add --raw. For a column "
            "or CoNLL-U file, leave out --out and redirect the output with > FILE."
        )
    return file.attach_rows(model.with_column(file).read_lines())


def _predict_entities(tagger: Any, texts: list[str]) -> Columns:
    entities = tagger.predict(texts)
    spans = ([(each.start, each.end, each.label) for each in row] for row in entities)
    return {
        "prediction": list(map(format_bracketed, map(AnnotatedText, texts, spans))),
        "entities": [[each._asdict() for each in row] for row in entities],
    }


def _predict_trees(parser: Any, texts: list[str]) -> Columns:
    sentences = list(map(parser.split, texts))
    parsed = iter(parser.predict([*chain.from_iterable(sentences)]))
    trees = [list(islice(parsed, len(row))) for row in sentences]
    return {
        "prediction": ["\n".join(map(_format_arcs, row)) for row in trees],
        "trees": [[[word._asdict() for word in tree] for tree in row] for row in trees],
    }


def _format_arcs(tree: Any) -> str:
    """Return `tree` in Stanford's notation, such as `nsubj(left-2, Curie-1)`."""
    names = ["ROOT-0", *(f"{word.text}-{number}" for number, word in enumerate(tree, start=1))]
    return " ".join(f"{w.label}({names[w.head]}, {names[i]})" for i, w in enumerate(tree, start=1))


def _predict_answers(reader: Any, pairs: list[tuple[str, str]]) -> Columns:
    answers = reader.predict(pairs)
    fields = {"prediction": "text", "probability": "probability", "start": "start", "end": "end"}
    return {name: [getattr(each, fields[name]) for each in answers] for name in fields}


def _predict_custom(predictor: Any, inputs: list[Any]) -> Columns:
    return {"prediction": to_jsonable_python(predictor.predict(inputs), fallback=_convert_object)}


def _convert_object(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


_PREDICTORS: dict[str, Callable[[Any, list[Any]], Columns]] = {
    "classification": lambda classifier, inputs: classifier.predict_columns(inputs),
    "tagging": _predict_entities,
    "parsing": _predict_trees,
    "reading": _predict_answers,
    CUSTOM_TASK: _predict_custom,
}
TABLE_TASKS = tuple(_PREDICTORS)
