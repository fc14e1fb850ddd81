"""A parsed sentence, and its rendering as text and as SVG."""

import html
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nlpexp.data.treebank import Treebank
from nlpexp.utils.formatting import escape_control_characters, get_display_width

UP, DOWN, LEFT, RIGHT = 1, 2, 4, 8
BOX_CHARACTERS = " ╵╷│╴┘┐┤╶└┌├─┴┬┼"  # indexed by the sum of their directions
CHARACTER_WIDTH, LEVEL_HEIGHT, MARGIN = 9, 24, 12  # pixels
LINE_COLOR = "#555"


class Word(NamedTuple):
    """A word of a `Tree`. Words are numbered from 1, and a `head` of 0 is the root."""

    text: str
    tag: str
    head: int
    label: str


class Diagram(NamedTuple):
    """The polylines and texts of a tree, in pixels."""

    width: int
    height: int
    lines: list[list[tuple[int, int]]]
    texts: list[tuple[int, int, str, int, str]]  # centre, baseline, text, font size, colour


class Tree(list[Word]):
    """A dependency tree, as a list of words. `str(tree)` draws it with one word per line."""

    def __str__(self) -> str:
        children: dict[int, list[int]] = defaultdict(list)
        for row, word in enumerate(self):
            if word.head:
                children[word.head - 1].append(row)
        spans = {head: (min(head, *rows), max(head, *rows) + 1) for head, rows in children.items()}
        levels = _assign_levels(spans)
        grid = np.zeros((len(self), max(levels.values(), default=0) + 1), np.uint8)
        for head, (start, end) in spans.items():
            level, rows = levels[head], [head, *children[head]]
            grid[start : end - 1, level] |= DOWN
            grid[start + 1 : end, level] |= UP
            grid[rows, : level + 1] |= RIGHT
            grid[rows, :level] |= LEFT
        texts = [escape_control_characters(word.text) for word in self]
        width, digit_count = max(map(get_display_width, texts), default=0), len(str(len(self)))
        return "\n".join(
            "".join(BOX_CHARACTERS[cell] for cell in cells[::-1])
            + f"{'►' if word.head else '─'} {number:>{digit_count}} {text}"
            + " " * (width - get_display_width(text))
            + escape_control_characters(f"  {word.tag:<5}  {word.label}")
            for number, (word, text, cells) in enumerate(zip(self, texts, grid, strict=True), 1)
        )

    def svg(self) -> str:
        """Return the tree as an SVG document."""
        width, height, lines, texts = self.build_diagram()
        size = f'width="{width}" height="{height}"'
        path = "".join("M" + " ".join(f"{x},{y}" for x, y in line) for line in lines)
        elements = "".join(
            f'<text x="{x}" y="{y}" font-size="{font_size}" fill="{color}">'
            f"{html.escape(escape_control_characters(text))}</text>\n"
            for x, y, text, font_size, color in texts
        )
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" '
            f'text-anchor="middle">\n<rect {size} fill="#fff"/>\n'
            f'<path d="{path}" fill="none" stroke="{LINE_COLOR}"/>\n{elements}</svg>\n'
        )

    _repr_svg_ = svg  # for notebooks

    def build_diagram(self) -> Diagram:
        """Lay out the words in a row, under arrows from heads to dependents."""
        lengths = [max(map(get_display_width, (w.text, w.tag, w.label))) for w in self]
        widths = [CHARACTER_WIDTH * (length + 2) for length in lengths]
        centers = (MARGIN + np.cumsum(widths) - np.floor_divide(widths, 2)).tolist()
        levels = _assign_levels({i: sorted((i, w.head - 1)) for i, w in enumerate(self) if w.head})
        root_level = max(levels.values(), default=0) + 1
        base = MARGIN + LEVEL_HEIGHT * root_level + LEVEL_HEIGHT // 2
        diagram = Diagram(sum(widths) + 2 * MARGIN, base + 36 + MARGIN, [], [])
        for index, (word, x) in enumerate(zip(self, centers, strict=True)):
            y, source = base - LEVEL_HEIGHT * levels.get(index, root_level), x
            if word.head:
                source = centers[word.head - 1] + (8 if word.head <= index else -8)
            diagram.lines.append([(source, base), (source, y), (x, y), (x, base)])
            diagram.lines.append([(x - 3, base - 7), (x, base), (x + 3, base - 7)])
            diagram.texts.append(((source + x) // 2, y - 4, word.label, 12, "#05a"))
            diagram.texts.append((x, base + 18, word.text, 15, "#000"))
            diagram.texts.append((x, base + 36, word.tag, 12, "#666"))
        return diagram


def build_trees(parsed: Treebank) -> list[Tree]:
    """Return a `Tree` for each sentence of `parsed`."""
    columns = parsed.words.tokens(), parsed.tags.tokens(), parsed.heads, parsed.labels.tokens()
    words = list(map(Word, *(column.tolist() for column in columns)))
    return [Tree(words[start:end]) for start, end in pairwise(parsed.words.edges.tolist())]


def _assign_levels(spans: Mapping[int, Sequence[int]]) -> dict[int, int]:
    """Give each span a level from 1, so that overlapping spans differ and shorter are lower."""
    heights, levels = np.zeros(max((end for _, end in spans.values()), default=0), int), {}
    for key, (start, end) in sorted(spans.items(), key=lambda item: item[1][1] - item[1][0]):
        heights[start:end] = levels[key] = int(heights[start:end].max()) + 1
    return levels
