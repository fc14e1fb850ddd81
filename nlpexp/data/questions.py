"""Questions about passages: from SQuAD's JSON, or from tables with a question in each row."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nlpexp.data.formats.tables import Column, Row, read_json_rows
from nlpexp.data.sources import FileText, Source
from nlpexp.errors import DataError, SettingsError

_KEYS = ("id", "title", "question", "context", "answers")


class _QuestionColumn(Column):
    @property
    def option(self) -> str:
        return "the names question and context"


QUESTION_COLUMNS = [_QuestionColumn("column", (name,)) for name in ("question", "context")]


class Question(NamedTuple):
    """A question with its passage and answers."""

    id: str
    text: str
    passage: str
    title: str
    answers: list[tuple[str, int]]  # each with its character offset in the passage
    location: str


def read_questions(source: Source) -> Iterator[Question]:
    """Yield the questions of `source`, whose ids must be unique."""
    seen: set[str] = set()
    for row in read_question_rows(source):
        question = _parse_question(row, default_id=str(len(seen)))
        if question.id in seen:
            raise DataError(f"{question.location} has the id of an earlier question.")
        seen.add(question.id)
        yield question


def read_question_rows(source: Source, keep_empty: bool = False) -> Iterator[Row]:
    """Yield a row for each question of `source`. `keep_empty` keeps rows of empty cells."""
    if source.column:
        raise SettingsError("A column does not apply to questions, whose keys are SQuAD's.")
    for part in source.split_files():
        if not isinstance(part, FileText):
            rows = part.read_rows()
        elif part.is_table:
            rows = part.read_rows(QUESTION_COLUMNS[:1], keep_empty)
        else:  # JSON, whatever its name
            rows = read_json_rows(part.paths[0], part.encoding)
        yield from _flatten_articles(rows)


def _flatten_articles(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        if row.header or "data" not in row.cells:
            yield row
            continue
        name = row.location.rpartition(", ")[0]
        try:
            for article in row.cells["data"]:
                for paragraph in article["paragraphs"]:
                    shared = {"title": article.get("title"), "context": paragraph["context"]}
                    yield from (Row(name, shared | cells) for cells in paragraph["qas"])
        except (KeyError, TypeError) as error:
            raise DataError(
                f"{name} is not laid out as SQuAD is, with data, paragraphs, context and qas: "
                f"{type(error).__name__} {error}."
            ) from None


def _parse_question(row: Row, default_id: str) -> Question:
    cells = {key: cell for key in _KEYS if (cell := row.find_cell(key)) is not None}
    name = str(cells.get("id", default_id))
    location = f"{row.location}, question {name}"
    text, passage, answers = cells.get("question"), cells.get("context"), cells.get("answers") or []
    if not (isinstance(text, str) and isinstance(passage, str)):
        raise DataError(f"{location} needs text under both 'question' and 'context'.")
    try:
        if isinstance(answers, dict):  # as on the hub
            pairs = list(zip(answers["text"], answers["answer_start"], strict=True))
        else:
            pairs = [(answer["text"], answer["answer_start"]) for answer in answers]
        pairs = [(str(answer), int(start)) for answer, start in pairs]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise DataError(f"{location} needs 'text' and 'answer_start' for each answer.") from None
    return Question(name, text, passage, str(cells.get("title") or ""), pairs, location)
