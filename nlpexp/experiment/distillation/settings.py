"""The schema of `distill.`. This module needs no torch."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from nlpexp.data.labels import ColumnKey
from nlpexp.settings import Count, Few, InapplicableError, Location, Positive, Probability, Settings

TASKS = ("classification", "parsing", "tagging")
# The settings that only one task has.
TASK_SETTINGS = {"synthetic_copies": "tagging", "temperature": "classification"}


class Distill(Settings):
    """A teacher, the text that it labels, and how the student learns from that."""

    teacher: Location | None = None
    corpus: Location | None = None
    column: ColumnKey | None = None
    encoding: str | None = None
    max_examples: Count | None = None
    synthetic_copies: Annotated[int, Field(ge=0, le=1000)] | None = None
    repeats: Few | None = None
    final_share: Probability | None = None
    temperature: Positive | None = None
    trust_code: bool | None = None

    @model_validator(mode="after")
    def _check_has_corpus(self) -> Self:
        if self.teacher and not self.corpus:
            raise ValueError("distill.teacher needs unlabelled text. Add distill.corpus=FILE")
        return self

    def check_applies(self, task: str) -> bool:
        """Return whether there is a teacher. Raise for settings that have no effect in `task`."""
        reasons = {}
        for name in self.model_dump(exclude_none=True):
            key = f"distill.{name}"
            if task not in TASKS:
                reasons[key] = f"{key} applies only to taggers, classifiers and parsers."
            elif not self.teacher:
                reasons[key] = f"{key} needs a teacher. Add distill.teacher=RUN"
            elif TASK_SETTINGS.get(name, task) != task:
                reasons[key] = f"{key} applies only to {TASK_SETTINGS[name]}. Leave it out."
        if reasons:
            raise InapplicableError(reasons)
        return bool(self.teacher)
