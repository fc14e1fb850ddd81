"""A comparison of runs as a dict, or as text: for a terminal, Markdown, LaTeX, CSV and JSON."""

import json
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from nlpexp.analysis.ranking import (
    Comparison,
    MeanDifference,
    Ranking,
    SampleStats,
    SeedGroup,
    compare_runs,
    find_runs,
)
from nlpexp.runs.directory import (
    flatten_config,
    format_override_value,
)
from nlpexp.utils.formatting import escape_control_characters, format_csv, format_table

SPLITS = ("valid", "test")
LEGEND = (
    "Mean ± standard deviation over seeds, ranked by validation. "
    "The difference is from the baseline, with its 95% interval (Welch)."
)
FOLD_LEGEND = (
    "Mean ± standard deviation over folds, each averaged over its seeds, ranked by validation. "
    "The difference is from the baseline, paired by fold, with its 95% interval (corrected t)."
)
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


def compare(
    *directories: str | os.PathLike[str], baseline: Sequence[str] = (), all_settings: bool = False
) -> dict[str, Any]:
    """Rank the finished runs under `directories`. Return what `nlpexp compare --json` prints.

    Differences are measured from the best group that has all the overrides in `baseline`.
    `all_settings` also lists the settings that follow from the others.
    """
    return convert_to_dict(compare_runs(find_runs(directories), baseline, all_settings))


def convert_to_dict(comparison: Comparison) -> dict[str, Any]:
    """Return `comparison` as JSON-compatible values, with every metric unrounded."""
    tables = [
        {
            "metric": ranking.metric,
            "rows": [_convert_group(ranking, rank, g) for rank, g in enumerate(ranking.groups, 1)],
        }
        for ranking in comparison.rankings
    ]
    return {"tables": tables, "notes": comparison.notes}


def build_table_rows(ranking: Ranking) -> list[list[str]]:
    """Return a header and a row of text for each group. The rank and the settings come first."""
    metric, columns, digits = ranking.metric, ranking.columns, _choose_decimal_count(ranking)
    has_test, has_others = metric in ranking.list_metrics("test"), len(ranking.groups) > 1
    conditions = [
        *dict.fromkeys(n for g in ranking.groups for n in g.records[0].metrics["conditions"])
    ]
    scores = [f"valid {metric}", *["difference"] * has_others, *[f"test {metric}"] * has_test]
    fold_count = ranking.baseline.fold_count
    counts = ["seeds", *["folds"] * bool(fold_count)]
    rows = [["rank", *columns, *counts, *scores, "seconds", "parameters", *conditions]]
    for rank, group in enumerate(ranking.groups, start=1):
        seconds, parameters = group.compute_stats("seconds"), group.compute_stats("parameters")
        assert seconds and parameters
        valid = group.compute_stats("valid", metric)
        difference = _format_difference(ranking.compute_difference(group), digits)
        row = [
            str(rank) if valid else "",
            *(format_override_value(group.settings.get(key, "")) for key in columns),
            str(len(group.by_seed)),
            *[f"{len(group.samples)} of {fold_count}"] * bool(fold_count),
            _format_stats(valid, digits) or "no score",
            *["baseline" if valid and group is ranking.baseline else difference] * has_others,
            *[_format_stats(group.compute_stats("test", metric), digits)] * has_test,
            f"{seconds.mean:,.1f}",
            f"{parameters.mean:,.0f}",
            *(group.records[0].metrics["conditions"].get(name, "") for name in conditions),
        ]
        rows.append(row)
    return [[" ".join(escape_control_characters(c).splitlines()) for c in row] for row in rows]


def get_notes(comparison: Comparison) -> list[str]:
    """Return the notes to print below the tables, after the legend of any spread."""
    groups = [g for ranking in comparison.rankings for g in ranking.groups if len(g.samples) > 1]
    legends = dict.fromkeys(FOLD_LEGEND if group.fold_count else LEGEND for group in groups)
    return [*legends, *map(escape_control_characters, comparison.notes)]


def format_text(comparison: Comparison) -> str:
    """Return `comparison` as aligned tables for a terminal."""
    tables = [
        "\n".join(format_table(build_table_rows(ranking), 1 + len(ranking.columns)))
        for ranking in comparison.rankings
    ]
    return "\n\n".join(filter(None, [*tables, "\n".join(get_notes(comparison))])) + "\n"


def format_markdown(comparison: Comparison) -> str:
    """Return `comparison` as Markdown tables."""

    def escape(text: str) -> str:
        return re.sub(r"([\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w))", r"\\\1", text)

    tables = []
    for ranking in comparison.rankings:
        header, *rows = ([*map(escape, row)] for row in build_table_rows(ranking))
        rule = [":--" if i <= len(ranking.columns) else "--:" for i in range(len(header))]
        tables.append("\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows]))
    return "\n\n".join([*tables, *map(escape, get_notes(comparison))]) + "\n"


def format_latex(comparison: Comparison) -> str:
    """Return `comparison` as LaTeX `tabular` environments, with the notes as comments."""

    def escape(text: str) -> str:  # {} prevents ligatures, such as a dash for --
        return re.sub(r"(?<=[-`'!?,])(?=[-`',])", "{}", text.translate(_LATEX_ESCAPES))

    tables = []
    for ranking in comparison.rankings:
        rows = build_table_rows(ranking)
        spec = ("l" * (1 + len(ranking.columns))).ljust(len(rows[0]), "r")
        header, *body = (" & ".join(map(escape, row)) + r" \\" for row in rows)
        lines = [rf"\begin{{tabular}}{{{spec}}}", r"\hline", header, r"\hline", *body, r"\hline"]
        tables.append("\n".join([*lines, r"\end{tabular}"]))
    notes = "".join(f"% {line}\n" for note in get_notes(comparison) for line in note.splitlines())
    return "\n\n".join(tables) + "\n" + notes


def format_json(comparison: Comparison) -> str:
    """Return `convert_to_dict(comparison)` as JSON."""
    return json.dumps(convert_to_dict(comparison), indent=1, ensure_ascii=False, default=str) + "\n"


def format_spreadsheet(comparison: Comparison) -> str:
    """Return `comparison` as CSV, with one row for each group and every metric unrounded."""
    counted = ("seeds", "folds")
    rows = [
        {"table": number, "rank": row["rank"], **row["settings"]}
        | {key: len(row[key]) for key in counted if key in row}
        | flatten_config({k: v for k, v in row.items() if k not in ("settings", "runs", *counted)})
        for number, table in enumerate(convert_to_dict(comparison)["tables"], start=1)
        for row in table["rows"]
    ]
    header = [*dict.fromkeys(key for row in rows for key in row)]
    return format_csv([header, *([row.get(key) for key in header] for row in rows)])


TEXT_FORMATS: dict[str, Callable[[Comparison], str]] = {
    "table": format_text,
    "markdown": format_markdown,
    "latex": format_latex,
    "csv": format_spreadsheet,
    "json": format_json,
}


def _convert_group(ranking: Ranking, rank: int, group: SeedGroup) -> dict[str, Any]:
    def summarize(*keys: str) -> dict[str, float | None] | None:
        return (stats := group.compute_stats(*keys)) and {"mean": stats.mean, "std": stats.std}

    differences = {split: ranking.compute_difference(group, split) for split in SPLITS}
    folds = {"folds": list(group.samples), "fold_count": group.fold_count}
    return {
        "rank": rank if group.compute_stats("valid", ranking.metric) else None,
        "settings": group.settings,
        "seeds": list(group.by_seed),
        **(folds if group.fold_count else {}),
        **{s: {m: v for m in ranking.list_metrics(s) if (v := summarize(s, m))} for s in SPLITS},
        "difference": {split: each._asdict() for split, each in differences.items() if each},
        "seconds": summarize("seconds"),
        "parameters": group.records[0].metrics["parameters"],
        "conditions": group.records[0].metrics["conditions"],
        "runs": [str(record.directory.path) for record in group.records],
    }


def _choose_decimal_count(ranking: Ranking) -> int:
    """Return the number of decimals that gives the best score four significant digits."""
    best = ranking.groups[0].compute_stats("valid", ranking.metric)
    return max(0, 3 - math.floor(math.log10(max(abs(best.mean) if best else 0, 0.1))))


def _format_stats(stats: SampleStats | None, digits: int) -> str:
    values = [] if stats is None else [value for value in stats[:2] if value is not None]
    return " ± ".join(f"{value:.{digits}f}" for value in values)


def _format_difference(difference: MeanDifference | None, digits: int) -> str:
    if not difference:
        return ""
    mean, *bounds = (f"{value:+.{digits}f}" for value in difference if value is not None)
    return f"{mean} ({' to '.join(bounds)})" if bounds else mean
