"""Numbers, terminal tables, CSV and HTML. Users' text is escaped for each destination."""

import csv
import html
import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_STYLE = """\
body { font: 16px/1.9 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em }
p, dd { white-space: pre-wrap; overflow-wrap: anywhere }
mark { padding: .1em .3em; border-radius: .3em; background: hsl(var(--hue) 80% 85%) }
mark::after { content: attr(data-label); font-size: .7em; font-weight: bold; margin-left: .4em }
table { border-collapse: collapse; display: block; overflow-x: auto; margin-bottom: 1em }
td, th { padding: 0 .6em; text-align: right; white-space: nowrap; border: 1px solid #ddd }
dl { display: grid; grid-template-columns: 6em 1fr; border-top: 1px solid #ddd; margin: 0 }
figure { margin: 1em 0; overflow-x: auto }
dt { color: #666 } dd { margin: 0 }"""


def format_metrics(metrics: dict[str, float]) -> str:
    """Return `metrics` on one line, such as "f1 0.912, tokens 1,024"."""
    return ", ".join(f"{name} {format_number(value)}" for name, value in metrics.items())


def format_number(value: float) -> str:
    """Return `value` with the number of digits that suits its magnitude."""
    if isinstance(value, int):
        return f"{value:,}"
    if 0 < value < 0.001:
        return f"{value:.2g}"
    return f"{value:.3f}" if value < 10 else f"{value:.2f}" if value < 1e6 else f"{value:.2e}"


def escape_control_characters(text: str) -> str:
    """Return `text` with terminal control codes, and characters invalid in XML, escaped."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def get_display_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies."""
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in text
    )


def format_table(rows: Sequence[Sequence[str]], left: int) -> Iterator[str]:
    """Yield a line for each row, with the first `left` columns left-aligned and the rest right."""
    rows = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(get_display_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for index, cell in enumerate(row):
            padding = " " * (widths[index] - get_display_width(cell))
            cells.append(cell + padding if index < left else padding + cell)
        yield "  ".join(cells).rstrip(" ")


def format_csv(rows: Iterable[Iterable[object]], delimiter: str = ",") -> str:
    """Return `rows` as CSV. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    return "".join(_format_csv_row(row, delimiter) for row in rows)


def _format_csv_row(row: Iterable[object], delimiter: str) -> str:
    text = io.StringIO()
    # With lineterminator="\n", `csv` would leave a "\r" unquoted, which starts a new row.
    csv.writer(text, delimiter=delimiter, lineterminator="\r\n").writerow(map(_escape_formula, row))
    return text.getvalue().removesuffix("\r\n") + "\n"


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell


def render_page(title: str, body: Iterable[str]) -> Iterator[str]:
    """Yield the parts of a self-contained HTML page. `title` is text, and `body` is HTML."""
    yield (
        '<!doctype html>\n<meta charset="utf-8">\n'
        f"<title>{html.escape(title)}</title>\n<style>\n{_STYLE}\n</style>\n"
    )
    yield from (f"{part}\n" for part in body)


def render_table(rows: list[list[str]]) -> str:
    """Return `rows` of text as an HTML table. The first row is the header."""
    lines = (
        "<tr>" + "".join(f"<{'td' if index else 'th'}>{html.escape(cell)}" for cell in row)
        for index, row in enumerate(rows)
    )
    return "<table>\n" + "\n".join(lines) + "\n</table>"
