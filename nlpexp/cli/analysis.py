"""Handlers of `compare` and `gradients`."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from types import ModuleType

import nlpexp
from nlpexp.analysis.comparison import TEXT_FORMATS
from nlpexp.analysis.ranking import compare_runs, find_runs
from nlpexp.cli import check_output_path, print_table
from nlpexp.errors import SettingsError
from nlpexp.utils.files import write_bytes

FORMATS = {
    ".txt": "table",
    ".md": "markdown",
    ".csv": "csv",
    ".json": "json",
    ".tex": "latex",
    ".html": "html",
}
IMAGE_FORMATS = ("png", "svg", "pdf")


def compare_directories(options: Namespace) -> None:
    """Run `nlpexp compare`."""
    path = options.out and check_output_path(options)
    output_format = options.format or (FORMATS.get(path.suffix.lower()) if path else "table")
    if not output_format:
        raise SettingsError(f"Add --format, or end the name {path} in one of {' '.join(FORMATS)}")
    curve_paths = _check_curve_paths(options, path) if options.curves else []
    runs = find_runs(options.directories)
    comparison = compare_runs(runs, options.baseline, options.all_settings)
    if output_format == "html":
        text = _import_plots().render_report(comparison, options.against)
    else:
        text = TEXT_FORMATS[output_format](comparison)
    files = {path: text.encode(errors="backslashreplace")} if path else {}
    if curve_paths:
        files[curve_paths[0]] = _import_plots().render_curves_pdf(comparison, options.against)
        points = _import_plots().format_curves_csv(comparison, options.against)
        files[curve_paths[1]] = points.encode(errors="backslashreplace")
    sys.stdout.write("" if path else text)
    for note in comparison.notes if output_format == "csv" else ():
        print(note, file=sys.stderr)
    for file, content in files.items():
        write_bytes(file, content)
        print(f"Wrote {file}", file=sys.stderr)


def plot_gradients(options: Namespace) -> None:
    """Run `nlpexp gradients`."""
    path = check_output_path(options)
    if (image_format := path.suffix[1:].lower()) not in IMAGE_FORMATS:
        raise SettingsError(f"--out should end in one of: .{', .'.join(IMAGE_FORMATS)}.")
    settings = {name: getattr(options, name) for name in ("distance", "encoding", "trust_code")}
    norms = {run: nlpexp.gradient_reach(run, options.text, **settings) for run in options.runs}
    are_distinct = len({Path(run).name for run in norms}) == len(norms)
    by_name = {(are_distinct and Path(run).name) or run: values for run, values in norms.items()}
    write_bytes(path, _import_plots().render_gradient_norms(by_name, image_format))
    if options.json:
        print(json.dumps(norms))
        return
    distances = sorted({min(d, options.distance) for d in (1, 2, 5, 10, 20, 50, options.distance)})
    rows = [[name, *(f"{row[d - 1]:.2g}" for d in distances)] for name, row in by_name.items()]
    print_table([["tokens back", *map(str, distances)], *rows])
    print(f"Wrote {path}")


def _import_plots() -> ModuleType:
    from nlpexp.analysis import plots  # Matplotlib takes longer to import than a text comparison

    return plots


def _check_curve_paths(options: Namespace, output_path: Path | None) -> list[Path]:
    """Return the paths of the PDF and CSV files of `--curves`."""
    if (pdf := Path(options.curves)).suffix.lower() != ".pdf":
        raise SettingsError(f"--curves should end in .pdf, unlike {pdf}.")
    paths = [pdf, pdf.with_suffix(".csv")]
    paths = [check_output_path(Namespace(out=path, force=options.force)) for path in paths]
    if output_path and output_path.resolve() in [path.resolve() for path in paths]:
        raise SettingsError(f"--curves also writes {output_path}. Give --out another name.")
    return paths
