"""A model's scores and mistakes on labelled data, and their rendering with escaping."""

import html
import json
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from statistics import fmean
from typing import NamedTuple, Self

from nlpexp.errors import DataError
from nlpexp.protocols import Metrics
from nlpexp.utils.formatting import escape_control_characters, format_csv, render_page, render_table

# Counts by expected and predicted label. None: there was no such entity or arc.
Confusion = Counter[tuple[str | None, str | None]]


class AnnotatedText(NamedTuple):
    """A text with labelled spans."""

    text: str
    spans: Sequence[tuple[int, int, str]] = ()  # start, end and label, in order

    @classmethod
    def from_words(cls, words: Sequence[str], labels: Mapping[tuple[int, int], str]) -> Self:
        """Join `words` with spaces. `labels` are by each span's start and end word indices."""
        starts = compute_word_offsets(words)
        return cls(" ".join(words), [(starts[i], starts[j] - 1, x) for (i, j), x in labels.items()])


def compute_word_offsets(words: Sequence[str]) -> list[int]:
    """Return each word's offset in the space-joined text, and the offset after the last."""
    return [0, *accumulate(len(word) + 1 for word in words)]


Mistake = dict[str, AnnotatedText]  # by caption


class Score(NamedTuple):
    """Precision, recall and F1."""

    precision: float
    recall: float
    f1: float
    support: int  # how many were expected

    @classmethod
    def from_counts(cls, correct: int, predicted: int, expected: int) -> Self:
        """Return the score of `correct` matches among `predicted` and `expected` items."""
        f1 = 2 * correct / max(1, predicted + expected)
        return cls(correct / max(1, predicted), correct / max(1, expected), f1, expected)


@dataclass(frozen=True)
class Report:
    """The metrics, confusion counts and mistakes of a model on a data set."""

    metrics: Metrics
    confusion: Confusion
    mistakes: Callable[[], Iterator[Mistake]]
    others: dict[str, dict[str, Score]] = field(default_factory=dict)  # than by label
    conditions: dict[str, str] = field(default_factory=dict)  # such as where the tags came from
    mistake_columns: Sequence[str] = ("expected", "predicted")  # the keys of each mistake

    @property
    def breakdowns(self) -> dict[str, dict[str, Score]]:
        """The scores by label, and by any other category, under their titles."""
        return ({"labels": self.labels} if self.confusion else {}) | self.others

    @property
    def labels(self) -> dict[str, Score]:
        """The score of each label."""
        return compute_label_scores(self.confusion)


def compute_label_scores(confusion: Confusion) -> dict[str, Score]:
    """Return the score of every label that was expected or predicted."""
    expected, predicted = Counter[str | None](), Counter[str | None]()
    for (gold, output), count in confusion.items():
        expected[gold] += count
        predicted[output] += count
    return {
        label: Score.from_counts(confusion[label, label], predicted[label], expected[label])
        for label in sorted(filter(None, expected | predicted))
    }


def compute_micro_average(confusion: Confusion) -> Score:
    """Return the score of all items together."""
    return Score.from_counts(
        sum(count for (gold, output), count in confusion.items() if gold == output),
        sum(count for (_, output), count in confusion.items() if output),
        sum(count for (gold, _), count in confusion.items() if gold),
    )


def compute_macro_average(confusion: Confusion) -> Score:
    """Return the unweighted mean of the labels' scores."""
    precision, recall, f1, support = zip(*compute_label_scores(confusion).values(), strict=True)
    return Score(fmean(precision), fmean(recall), fmean(f1), sum(support))


def check_label_sets(counts: Counter[str], model_labels: Sequence[str], source: object) -> None:
    """Raise `DataError` if `counts`, the labels of `source`, follow another labelling scheme.

    That is so if the model lacks the labels of most examples, or if the two sets have the same
    size and differ in a frequent label, as 1 to 5 and 0 to 4 do. Other unseen labels are misses.
    """
    known = set(model_labels)
    unknown_count = sum(count for label, count in counts.items() if label not in known)
    may_be_shifted = len(counts) == len(known) and unknown_count > 1
    max_unknown_share = 1 / (2 * len(known)) if may_be_shifted else 1 / 2
    if unknown_count > max_unknown_share * counts.total():
        raise DataError(
            f"{source} has the labels {', '.join(sorted(counts)):.400}, and the model has "
            f"{', '.join(sorted(known)):.400}. Rename the labels in the file, or choose another "
            "column with dataset.label_column= (--label-column) or "
            "dataset.tag_column= (--tag-column)."
        )


MAX_MISTAKES = 2000  # on one page
MAX_LABELS = 60  # in a confusion matrix
ERROR_FORMATS = (".html", ".htm", ".csv", ".tsv", ".json", ".jsonl")


def format_bracketed(annotated: AnnotatedText) -> str:
    """Return `annotated` with each span as `[text label]`."""
    return _render(
        annotated, str, lambda text, label: f"[{text} {label}]" if label else f"[{text}]"
    )


def format_colored(annotated: AnnotatedText, labels: list[str]) -> str:
    """Return `annotated` with ANSI colours, chosen by each label's index in `labels`."""

    def add_color(text: str, label: str) -> str:
        color = 31 + (labels.index(label) if label in labels else 0) % 6
        return f"\x1b[1;{color}m{text}\x1b[22m [{label}]\x1b[0m"

    return _render(annotated, escape_control_characters, add_color)


def format_html(annotated: AnnotatedText) -> str:
    """Return `annotated` as escaped HTML, with a `<mark>` for each span."""

    def mark(text: str, label: str) -> str:
        hue = zlib.crc32(label.encode()) % 360
        return f'<mark style="--hue: {hue}" data-label="{label}">{text}</mark>'

    return _render(annotated, html.escape, mark)


def build_score_tables(report: Report) -> Iterator[list[list[str]]]:
    """Yield a table of precision, recall, F1 and support for each breakdown of `report`."""
    for title, scores in report.breakdowns.items():
        rows = [
            [name, *(f"{value:.3f}" for value in score[:3]), f"{score.support:,}"]
            for name, score in scores.items()
        ]
        yield [[title.replace("_", " "), "precision", "recall", "f1", "support"], *rows]


def format_errors(report: Report, title: str, extension: str) -> str:
    """Return the file content for one of `ERROR_FORMATS`. A table has a row for each mistake."""
    if extension in (".html", ".htm"):
        return render_error_page(report, title)
    rows = [
        {name: format_bracketed(text) for name, text in each.items()} for each in report.mistakes()
    ]
    if extension == ".json":
        return json.dumps(rows, ensure_ascii=False, indent=1) + "\n"
    if extension == ".jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    cells = ([row[name] for name in report.mistake_columns] for row in rows)
    table = format_csv([report.mistake_columns, *cells], "\t" if extension == ".tsv" else ",")
    return table if table.isascii() else "\ufeff" + table  # without the mark, Excel garbles UTF-8


def render_error_page(report: Report, title: str) -> str:
    """Return an HTML page of the scores, confusion matrix and mistakes of `report`."""
    mistakes = report.mistakes()
    items = [
        "<dl>"
        + "".join(f'<dt>{name}<dd dir="auto">{format_html(text)}' for name, text in mistake.items())
        + "</dl>"
        for mistake in islice(mistakes, MAX_MISTAKES)
    ]
    omitted_count = sum(1 for _ in mistakes)
    overall = {name: f"{value:.3f}" for name, value in report.metrics.items()} | report.conditions
    body = [
        f"<h1>{html.escape(title)}</h1>",
        *map(render_table, [[[*overall], [*overall.values()]], *build_score_tables(report)]),
    ]
    if report.confusion:
        body += [
            "<h2>Confusion matrix</h2>",
            render_table(_format_confusion_matrix(report.confusion)),
        ]
    body += [f"<h2>Examples with a mistake: {len(items) + omitted_count:,}</h2>", *items]
    return "".join(
        render_page(
            title, body + [f"<p>{omitted_count:,} more are not shown.</p>"] * bool(omitted_count)
        )
    )


def _format_confusion_matrix(confusion: Confusion) -> list[list[str]]:
    """Return the confusion matrix as a table, over the `MAX_LABELS` labels of its largest cells."""
    all_labels = dict.fromkeys(label for pair, _ in confusion.most_common() for label in pair)
    labels = sorted(islice(all_labels, MAX_LABELS), key=lambda label: (label is None, label))
    names = [label or "(none)" for label in labels]
    rows = [
        [f"{confusion[expected, predicted] or ''}" for predicted in labels] for expected in labels
    ]
    return [
        ["expected ↓ predicted →", *names],
        *([n, *r] for n, r in zip(names, rows, strict=True)),
    ]


def _render(
    annotated: AnnotatedText, escape: Callable[[str], str], mark: Callable[[str, str], str]
) -> str:
    text, parts, position = annotated.text, [], 0
    for start, end, label in annotated.spans:
        parts += [escape(text[position:start]), mark(escape(text[start:end]), escape(label))]
        position = end
    return "".join(parts) + escape(text[position:])
