"""Run the commands of docs/results.md, and save each section's output in outputs/results.

A command that names an unset variable, such as a baseline tool's directory, is skipped.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def parse_sections(page: str) -> dict[str, list[str]]:
    """Return the shell commands of each section of `page`, by the slug of its title."""
    sections = {}
    for title, text in re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", page, re.DOTALL | re.MULTILINE):
        blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
        sections["-".join(re.findall(r"\w+", title.lower()))] = blocks.replace(
            "\\\n", ""
        ).splitlines()
    return {name: commands for name, commands in sections.items() if commands}


def run_section(commands: list[str], output_directory: Path) -> list[str]:
    """Run `commands` with $OUT set to `output_directory`. Return the skips and failures."""
    output_directory.mkdir(parents=True)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"OUT": str(output_directory), "PATH": path}
    problems = []
    with (output_directory / "output.txt").open("w", encoding="utf-8") as log:
        for command in commands:
            if unset := {*re.findall(r"\$([A-Z_]+)", command)} - variables.keys():
                problems.append(f"Skipped, without ${unset.pop()}: {command}")
                continue
            for file in (sys.stdout, log):
                print(f"$ {command}", file=file, flush=True)
            shell = ["bash", "-e", "-o", "pipefail", "-c", command]
            if subprocess.call(shell, cwd=ROOT, env=variables, stdout=log, stderr=log):
                problems.append(f"Failed, see {log.name}: {command}")
    return problems


def main() -> None:
    sections = parse_sections((ROOT / "docs/results.md").read_text("utf-8"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"default: all of {', '.join(sections)}")
    parser.add_argument("--out", type=Path, default=ROOT / "outputs/results")
    options = parser.parse_args()
    selected, out = options.sections or list(sections), options.out.resolve()
    for name in selected:
        if name not in sections:
            parser.error(f"there is no section {name}. Choose from: {', '.join(sections)}")
        if (out / name).exists():
            parser.error(f"{out / name} exists. Move it, or give another --out")
    problems = [line for name in selected for line in run_section(sections[name], out / name)]
    print(*problems, f"The results are in {out}.", sep="\n")
    sys.exit(any(line.startswith("Failed") for line in problems))


if __name__ == "__main__":
    main()
