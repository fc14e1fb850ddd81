"""The files and commands of docs/callbacks.md."""

import re
import shlex
from pathlib import Path

PAGE = (Path(__file__).parents[1] / "docs" / "callbacks.md").read_text("utf-8")


def write_example_files():
    """Write each code block whose first line names a file in `mine/`."""
    for name, content in re.findall(r"```\w+\n# (mine/\S+)\n(.*?)```", PAGE, re.DOTALL):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


def list_example_commands():
    """Return the overrides of each training command."""
    lines = re.findall(r"^python train\.py (?:--config-dir mine )?(.*)", PAGE, re.MULTILINE)
    return [shlex.split(line) for line in lines]
