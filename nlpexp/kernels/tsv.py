"""Splitting tab-separated lines into cells and joining them again, on arrays of bytes."""

from typing import Any

from nlpexp.kernels.compiling import light_kernel

TAB, NEWLINE, SPACE = b"\t\n "


@light_kernel(lambda data, *_: len(data))
def find_cells(data: Any, bounds: Any, is_regular: Any) -> None:
    """Fill `bounds` [lines, width + 1] with each cell's start, and then the next line's start.

    `is_regular` marks the lines of exactly `width` cells, none empty or padded with spaces.
    """
    line = cell = start = 0
    width, regular = bounds.shape[1] - 1, True
    for position in range(len(data)):
        if data[position] == TAB or data[position] == NEWLINE:
            regular = (
                regular
                and position > start
                and data[start] != SPACE
                and data[position - 1] != SPACE
            )
            bounds[line, min(cell, width)] = start
            cell, start = cell + 1, position + 1
            if data[position] == NEWLINE:
                bounds[line, width], is_regular[line] = start, regular and cell == width
                line, cell, regular = line + 1, 0, True


@light_kernel(lambda *arguments: len(arguments[-1]))
def concatenate_slices(data: Any, starts: Any, ends: Any, joined: Any) -> None:
    """Fill `joined` with each data[start:end], in order."""
    size = 0
    for index in range(len(starts)):
        for position in range(starts[index], ends[index]):
            joined[size] = data[position]
            size += 1
