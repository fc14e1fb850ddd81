"""Migration of runs and saved models from format 1, which the first release wrote.

Everything is migrated in memory as it is read. The files stay as they are.
"""

import ast
import hashlib
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2

# The modules that a `_target_` can name. Class names are unchanged.
MOVED_TARGETS = {
    "nlpexp.data.ud": "nlpexp.data.sources",
    "nlpexp.learners.optimizers": "nlpexp.training.optimizers",
    "nlpexp.trainer.schedules": "nlpexp.training.schedules",
}
# The modules that users' copies of built-in models import. Imported names are unchanged.
MOVED_IMPORTS = {
    "nlpexp.data.relations": "nlpexp.tasks.parsing.model",
    "nlpexp.data.tags": "nlpexp.tasks.tagging.model",
    "nlpexp.nn.bidirectional": "nlpexp.nn",
    "nlpexp.nn.cells": "nlpexp.nn",
    "nlpexp.nn.dense": "nlpexp.nn",
    "nlpexp.nn.dropout": "nlpexp.nn",
    "nlpexp.nn.slots": "nlpexp.nn",
    "nlpexp.tasks.labelled.words": "nlpexp.tasks.labelled.model",
    "nlpexp.tasks.parsing.graph": "nlpexp.tasks.parsing.model",
    "nlpexp.tasks.parsing.transition": "nlpexp.tasks.parsing.model",
    "nlpexp.tasks.reading.clues": "nlpexp.tasks.reading.model",
}
# In a planned config, these select how a device runs a job, or which copy of a file it downloads.
_NON_IDENTIFYING_KEYS = ("cuda_defaults", "trainer.cuda_graph", "dataset.files.")


def migrate_run(config: dict[str, Any], metrics: dict[str, Any], model_directory: Path) -> None:
    """Update a run's `config` and `metrics` in place. `model_directory` holds its saved model."""
    for section in config.values():  # also of a run that has no metrics.json, and so no version
        if isinstance(section, dict) and isinstance(section.get("_target_"), str):
            section["_target_"] = migrate_target(section["_target_"])
    if metrics.get("format_version", FORMAT_VERSION) >= FORMAT_VERSION:
        return
    if isinstance(dataset := config.get("dataset"), dict):
        dataset["split_version"] = 1
    model = config.get("model")
    if isinstance(model, dict) and (source := model_directory / "model.py").is_file():
        module = str(model.get("_target_")).rpartition(".")[0]
        if not module.startswith("nlpexp."):
            metrics["source_sha256"] = {module: hash_source(source.read_bytes())}


def migrate_target(target: str) -> str:
    """Return the current path of the class that the `_target_` path `target` names."""
    module, _, name = target.rpartition(".")
    return f"{MOVED_TARGETS[module]}.{name}" if module in MOVED_TARGETS else target


def migrate_source(source: bytes, path: Path) -> ast.Module:
    """Parse `source`, a saved model's file at `path`, and point its imports at current modules."""
    tree = ast.parse(source, path)
    for node, module in _find_moved_imports(tree):
        node.module = module
    return tree


def format_import_hint(error: ImportError) -> str:
    """Return the edits that the file which raised `error` needs, or "" if no import has moved."""
    path = traceback.extract_tb(error.__traceback__)[-1].filename
    with suppress(OSError, SyntaxError, ValueError):
        imports = _find_moved_imports(ast.parse(Path(path).read_bytes()))
        if edits := [f"  line {node.lineno}: {node.module} is now {new}" for node, new in imports]:
            return "\n".join([f"{path} imports modules that have moved. Update them:", *edits])
    return ""


def hash_source(source: bytes) -> str:
    """Return the SHA-256 of a user's `source`, ignoring which nlpexp module a name comes from.

    A run therefore keeps its identity when the user updates, merges or sorts those imports.
    """
    lines, names = source.splitlines(), list[str]()
    with suppress(SyntaxError, ValueError):
        for node in reversed(ast.parse(source).body):
            if isinstance(node, ast.ImportFrom) and str(node.module).split(".")[0] == "nlpexp":
                names += map(ast.unparse, node.names)
                del lines[node.lineno - 1 : node.end_lineno]
    return hashlib.sha256(b"\n".join([" ".join(sorted(names)).encode(), *lines])).hexdigest()


def is_same_job(
    planned: dict[str, Any],
    planned_overrides: Sequence[str],
    saved: dict[str, Any],
    saved_overrides: Sequence[str],
) -> bool:
    """Return whether a sweep's `planned` job is the `saved` one of format 1. Configs are flat.

    Its `settings_sha256` covers module paths and so cannot match, nor can it be recomputed, since
    config.yaml holds the values chosen for `null` and `auto`. This compares the settings instead.
    """
    new, old = (
        {key.lstrip("+"): value for key, _, value in (each.partition("=") for each in overrides)}
        for overrides in (planned_overrides, saved_overrides)
    )
    return saved.get("dataset.split_version") == 1 and all(
        saved.get(key) == value
        or (key not in saved and not value)  # a later setting that is turned off
        or (new.get(key) == old.get(key) and (key in new or value in (None, "auto")))
        for key, value in planned.items()
        if not key.startswith(_NON_IDENTIFYING_KEYS)
    )


def _find_moved_imports(tree: ast.Module) -> Iterator[tuple[ast.ImportFrom, str]]:
    moved_modules = MOVED_TARGETS | MOVED_IMPORTS
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in moved_modules:
            yield node, moved_modules[node.module]
