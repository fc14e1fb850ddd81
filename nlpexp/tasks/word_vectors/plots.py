"""Word vectors as a scatter plot, and in TensorBoard's projector."""

import html
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nlpexp.data.formats.vectors import VectorTable
from nlpexp.errors import SettingsError
from nlpexp.tasks.word_vectors.metrics import compute_principal_axes, normalize_rows
from nlpexp.utils.files import atomic_write, write_bytes
from nlpexp.utils.formatting import escape_control_characters, get_display_width

WIDTH, HEIGHT, MARGIN = 960, 720, 40
FONT_SIZE = 14

Box = tuple[float, float, float, float]


def write_plot(path: Path, words: Sequence[str], table: VectorTable) -> None:
    """Plot the first two principal components of the normalized `table` [words, dim].

    The file is SVG, in which labels stay text, so that a browser finds a font for any script.
    """
    if path.suffix.lower() != ".svg":
        raise SettingsError(
            f"The plot is an SVG file, so give a name that ends in .svg, not {path}."
        )
    if len(words) < 2 or table.shape[1] < 2:
        raise SettingsError("A plot needs at least two words, and two dimensions.")
    unit = normalize_rows(table)
    centred = unit - unit.mean(0)
    points = centred @ compute_principal_axes(centred)[:, :2]
    explained = np.square(points).sum() / max(np.square(centred).sum(), 1e-12)
    plot_size = np.array([WIDTH - 4 * MARGIN, HEIGHT - 2 * MARGIN])
    scale = (plot_size / np.ptp(points, axis=0).clip(min=1e-6)).min()
    points = (points - (points.min(0) + points.max(0)) / 2) * scale

    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        f'font-family="sans-serif" font-size="{FONT_SIZE}">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="8" y="{HEIGHT - 8}" fill="gray">PCA: {explained:.0%} of the variance</text>',
    ]
    boxes: list[Box] = []
    for word, (x, y) in zip(words, (points + np.array([WIDTH, HEIGHT]) / 2).tolist(), strict=True):
        left, _, _, bottom = _position_label(word, x, y, boxes)
        label = html.escape(escape_control_characters(word))
        lines.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="#d9480f"/>')
        lines.append(f'<text x="{left:.1f}" y="{bottom - 3:.1f}">{label}</text>')
    write_bytes(path, "\n".join([*lines, "</svg>\n"]).encode())


def _position_label(word: str, x: float, y: float, boxes: list[Box]) -> Box:
    """Return the box beside the point that overlaps the fewest of `boxes`, and append it."""
    width = 0.6 * FONT_SIZE * get_display_width(word)
    candidates = [
        (left, top, left + width, top + FONT_SIZE)
        for top in (y - FONT_SIZE / 2, y - 1.5 * FONT_SIZE, y + FONT_SIZE / 2)
        for left in (x + 5, x - 5 - width)
    ]

    def count_overlaps(a: Box) -> int:
        return sum(a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3] for b in boxes)

    boxes.append(min(candidates, key=count_overlaps))
    return boxes[-1]


def write_projector(directory: Path, words: Sequence[str], table: VectorTable) -> None:
    """Write `words` and `table` [words, dim] to `directory`, for TensorBoard's projector."""
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    EventFileWriter(str(directory)).close()  # so that TensorBoard lists it as a run
    # TensorBoard reads one label a line, and a tab as the start of another column.
    labels = "".join(f"{'_'.join(word.split()) or '_'}\n" for word in words)
    write_bytes(directory / "metadata.tsv", labels.encode())
    with atomic_write(directory / "tensors.tsv") as file:
        np.savetxt(file, table, "%.9g", "\t")
    config = 'tensor_name: "words" tensor_path: "tensors.tsv" metadata_path: "metadata.tsv"'
    write_bytes(directory / "projector_config.pbtxt", f"embeddings {{ {config} }}\n".encode())
