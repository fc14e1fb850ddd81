"""Matplotlib figures: a comparison's curves and HTML report, and gradient norms by distance."""

import html
import io
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product, repeat
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from numpy.typing import NDArray

from nlpexp.analysis.comparison import build_table_rows, get_notes
from nlpexp.analysis.ranking import (
    Comparison,
    Ranking,
    RunRecord,
    SeedGroup,
)
from nlpexp.runs.directory import format_override_value
from nlpexp.utils.formatting import escape_control_characters, format_csv, render_page, render_table

Axis = Literal["epochs", "steps", "seconds"]
Floats = NDArray[np.float64]

MAX_CURVES = 10  # in one figure
MAX_POINTS = 300
TITLE = "Comparison of runs"
WIDE_PAGE_STYLE = "<style>body { max-width: 80em; font-size: 14px } svg { max-width: 100% }</style>"
STYLE: Any = {
    "text.parse_math": False,  # labels hold settings, in which $ is literal
    "text.usetex": False,  # regardless of matplotlibrc
    "svg.fonttype": "none",  # so that a browser finds a font for any script
    "pdf.fonttype": 42,  # TrueType, which publishers accept
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
}


class MeanCurve(NamedTuple):
    """The mean and standard deviation over seeds at each `x`. `std` is None for one seed."""

    x: Floats
    mean: Floats
    std: Floats | None


def compute_mean_curve(group: SeedGroup, tag: str, axis: Axis) -> MeanCurve | None:
    """Average the scalar `tag` over seeds or folds, interpolating in the range that all cover."""
    curves = [c for runs in group.samples.values() if (c := _read_curve(runs[-1], tag, axis))]
    if not curves:
        return None
    xs = [curve[0] for curve in curves]
    x = np.unique(np.concatenate(xs))
    x = x[(x >= max(each[0] for each in xs)) & (x <= min(each[-1] for each in xs))]
    if not len(x):  # such as when each seed has one validation
        x = np.mean([each[-1] for each in xs], keepdims=True)
    x = x[np.unique(np.linspace(0, len(x) - 1, MAX_POINTS).round().astype(int))]
    values = np.array([np.interp(x, *curve) for curve in curves])
    return MeanCurve(x, values.mean(0), values.std(0, ddof=1) if len(curves) > 1 else None)


def plot_curves(ranking: Ranking, axis: Axis) -> Figure:
    """Plot the monitored metric and the training loss of the best groups against `axis`."""
    groups = ranking.groups[:MAX_CURVES]
    figure = Figure((8, 3 + 0.19 * len(groups)), layout="constrained")
    lines = {}
    for axes, tag in zip(figure.subplots(1, 2), _get_curve_tags(ranking), strict=True):
        axes.set(xlabel=axis, ylabel=tag.replace("/", " "))
        for index, group in enumerate(groups):
            if not (curve := compute_mean_curve(group, tag, axis)):
                continue
            x, mean, std = curve
            marker = "o" if len(x) < 30 else ""
            (lines[index],) = axes.plot(x, mean, marker=marker, ms=3, color=f"C{index}")
            if std is not None and len(x) == 1:
                axes.errorbar(x, mean, std, color=f"C{index}")
            elif std is not None:
                axes.fill_between(x, mean - std, mean + std, color=f"C{index}", alpha=0.2, lw=0)
        _use_log_scale_if_wide(axes, [*axes.dataLim.intervaly], "y")
    labels = [_truncate_label(groups[index].name, 130) for index in lines]
    figure.legend(lines.values(), labels, loc="outside lower left", frameon=False)
    return figure


def plot_setting(ranking: Ranking, key: str) -> Figure:
    """Plot the validation metrics against the setting `key`. Lines join otherwise equal groups."""
    groups = [group for group in ranking.groups if key in group.settings]
    values = [group.settings[key] for group in groups]
    is_numeric = all(type(value) in (int, float) for value in values)
    names = sorted(set(map(format_override_value, values)))
    series: dict[str, list[tuple[float, SeedGroup]]] = defaultdict(list)
    for group, value in zip(groups, values, strict=True):
        others = SeedGroup({k: v for k, v in group.settings.items() if k != key}, group.records)
        x = value if is_numeric else names.index(format_override_value(value))
        series[others.name].append((x, group))
    has_colors = len(series) <= MAX_CURVES

    metrics = [
        metric
        for metric in ranking.list_metrics("valid")  # without constants, such as a token count
        if metric == ranking.metric
        or len({group.records[0].metrics["valid"].get(metric) for group in groups}) > 1
    ]
    legend_rows = len(series) * (has_colors and len(series) > 1)
    size = min(12, 1 + 2.8 * len(metrics)), 2.6 + 0.19 * legend_rows
    figure = Figure(size, layout="constrained")
    lines = {}
    for axes, metric in zip(
        figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True
    ):
        axes.set(xlabel=key, ylabel=f"valid {metric}")
        for index, (name, points) in enumerate(series.items()):
            stats = [(x, s) for x, group in points if (s := group.compute_stats("valid", metric))]
            rows = np.array(sorted((x, s.mean, s.std or 0) for x, s in stats)).reshape(-1, 3)
            style = {"color": f"C{index * has_colors}", "ls": "-" * (is_numeric and has_colors)}
            lines[name] = axes.errorbar(*rows.T, marker="o", ms=4, capsize=2, **style)
        if is_numeric:
            _use_log_scale_if_wide(axes, values, "x")
        else:
            axes.set_xticks(range(len(names)), [_truncate_label(n, 20) for n in names], rotation=20)
            axes.set_xlim(-0.5, len(names) - 0.5)
    if legend_rows:
        labels = [_truncate_label(name, 130) for name in lines]
        figure.legend(lines.values(), labels, loc="outside lower left", frameon=False)
    return figure


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply `STYLE` and silence missing-glyph warnings, while a figure is built and saved."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|.*does not support .* natively")
        yield


def render_report(comparison: Comparison, axis: Axis) -> str:
    """Return `comparison` as a self-contained HTML page, with curves against `axis`."""
    body = [WIDE_PAGE_STYLE, f"<h1>{TITLE}</h1>"]
    body += [f"<p>{html.escape(note)}</p>" for note in get_notes(comparison)]
    with use_plot_style():
        for ranking in comparison.rankings:
            subset = f" of the best {MAX_CURVES}" if len(ranking.groups) > MAX_CURVES else ""
            body += [
                f"<h2>By validation {html.escape(ranking.metric)}</h2>",
                render_table(build_table_rows(ranking)),
                f"<h3>Curves{subset}, with a band of one standard deviation</h3>",
                _render_figure(plot_curves(ranking, axis)),
            ]
            for key in ranking.columns:
                values = (group.settings[key] for group in ranking.groups if key in group.settings)
                varies = len({*map(format_override_value, values)}) > 1
                if varies and ranking.metric in ranking.list_metrics("valid"):
                    body.append(f"<h3>Against {html.escape(key)}</h3>")
                    body.append(_render_figure(plot_setting(ranking, key)))
    return "".join(render_page(TITLE, body))


def render_curves_pdf(comparison: Comparison, axis: Axis) -> bytes:
    """Return a PDF with one page of `plot_curves` for each ranking."""
    with use_plot_style(), PdfPages(content := io.BytesIO()) as pages:
        for ranking in comparison.rankings:
            pages.savefig(plot_curves(ranking, axis))
    return content.getvalue()


def format_curves_csv(comparison: Comparison, axis: Axis) -> str:
    """Return the points of every group's mean curves as CSV."""
    rows: list[list[object]] = [["table", "group", "curve", axis, "mean", "std"]]
    for number, ranking in enumerate(comparison.rankings, start=1):
        for group, tag in product(ranking.groups, _get_curve_tags(ranking)):
            if curve := compute_mean_curve(group, tag, axis):
                stds = repeat(None) if curve.std is None else curve.std.tolist()
                points = zip(curve.x.tolist(), curve.mean.tolist(), stds, strict=False)
                rows += [[number, group.name, tag, *point] for point in points]
    return format_csv(rows)


def render_gradient_norms(norms_by_run: dict[str, list[float]], image_format: str) -> bytes:
    """Return an image of each run's gradient norms at distances of 1, 2, ... tokens."""
    figure = Figure(figsize=(7, 4.5), dpi=130, layout="constrained")
    axes = figure.add_subplot(
        xlabel="tokens before the prediction", ylabel="gradient norm, relative to the last token"
    )
    lines = [
        axes.semilogy(range(1, len(norms) + 1), [norm or math.nan for norm in norms])[0]
        for norms in norms_by_run.values()
    ]
    axes.grid(alpha=0.3)
    for label in axes.legend(lines, list(norms_by_run)).get_texts():
        label.set_parse_math(False)  # a run's name may contain $
    figure.savefig(content := io.BytesIO(), format=image_format)
    return content.getvalue()


def _render_figure(figure: Figure) -> str:
    figure.savefig(text := io.StringIO(), format="svg", metadata={"Creator": None, "Date": None})
    return f"<figure>{text.getvalue()[text.getvalue().index('<svg') :]}</figure>"


def _get_curve_tags(ranking: Ranking) -> list[str]:
    return [f"valid/{ranking.metric}", "train/loss"]


def _read_curve(record: RunRecord, tag: str, axis: Axis) -> tuple[Floats, Floats] | None:
    points = [p for p in record.directory.read_curves().get(tag, ()) if math.isfinite(p[2])]
    if not points:
        return None
    steps, seconds, values = np.array(points, np.float64).T
    starts = np.arange(0, len(points), math.ceil(len(points) / MAX_POINTS))
    ends = np.append(starts[1:], len(points))  # a long curve is averaged over these windows
    values = np.add.reduceat(values, starts) / (ends - starts)
    steps, seconds = steps[ends - 1], seconds[ends - 1]
    epochs = steps * record.metrics["epochs"] / record.metrics["steps"]
    return {"steps": steps, "seconds": seconds, "epochs": epochs.round(9)}[axis], values


def _use_log_scale_if_wide(axes: Any, values: list[float], axis: str) -> None:
    if 0 < 20 * min(values) <= max(values):
        axes.set(**{f"{axis}scale": "log"})
        getattr(axes, f"{axis}axis").set_major_formatter("{x:g}")
        getattr(axes, f"{axis}axis").set_minor_formatter("")


def _truncate_label(text: str, max_length: int) -> str:
    text = " ".join(escape_control_characters(text).splitlines())
    return text if len(text) <= max_length else f"…{text[1 - max_length :]}"
