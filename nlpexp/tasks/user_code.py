"""Users' source code: read when a run starts, saved with its model, and imported from there."""

import ast
import hashlib
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any

from nlpexp.runs.migration import migrate_source

_LIBRARY_DIRECTORIES = ("site-packages", "dist-packages")
_sources: dict[type, dict[str, tuple[Path, bytes]]] = {}  # by class, then by module
_import_lock = threading.RLock()


def read_sources(user_class: type) -> dict[str, bytes]:
    """Return the source of the class's module, and of the modules beside it that it imports.

    The keys are module names. A class is read once, so the result stays that of the code that
    runs, whatever happens to the files.
    """
    if user_class not in _sources:
        _sources[user_class] = _read_module_tree(user_class.__module__)
    return {name: source for name, (_, source) in _sources[user_class].items()}


def unload_edited_modules() -> None:
    """Unload the modules of each class whose source was edited, so that a run imports it again."""
    for user_class, modules in list(_sources.items()):
        if any(p.is_file() and p.read_bytes() != source for p, source in modules.values()):
            del _sources[user_class]
            for name in modules.keys() - {"__main__"}:
                sys.modules.pop(name, None)
                # Bytecode is checked only by the source's size and the second of its last edit.
                Path(cache_from_source(str(modules[name][0]))).unlink(missing_ok=True)


def _read_module_tree(name: str) -> dict[str, tuple[Path, bytes]]:
    path = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    if path.suffix != ".py" or not path.is_file():
        return {}
    root = path.absolute().parents[name.count(".") + (path.stem == "__init__")]
    # Among installed libraries, only the class's own package is the user's.
    prefix = f"{name.partition('.')[0]}." if root.name in _LIBRARY_DIRECTORIES else ""
    sources: dict[str, tuple[Path, bytes]] = {}
    pending = [(name, path)]
    while pending:
        name, path = pending.pop()
        if name in sources:
            continue
        sources[name] = path, path.read_bytes()
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        for imported in _find_imports(sources[name][1], package):
            if imported.startswith(prefix) and imported.partition(".")[0] != "nlpexp":
                base = root.joinpath(*imported.split("."))
                files = base / "__init__.py", Path(f"{base}.py")
                pending += [(imported, file) for file in files if file.is_file()]
    return sources


def _find_imports(source: bytes, package: str) -> Iterator[str]:
    """Yield every absolute name that an import statement in `source` may refer to as a module."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # in a module that is imported only on demand
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".")
            parents = parents[: len(parents) + 1 - node.level] if node.level else []
            for name in ("", *(alias.name for alias in node.names if alias.name != "*")):
                if module := ".".join(filter(None, [*parents, node.module, name])):
                    yield module


@contextmanager
def use_saved_modules(files: Mapping[str, Path]) -> Iterator[None]:
    """Make `import NAME` run `files[NAME]` inside the block, and restore `sys.modules` after it."""
    importer = _SavedModuleImporter(files)
    with _import_lock:
        hidden = {name: sys.modules.pop(name) for name in importer.names if name in sys.modules}
        sys.meta_path.insert(0, importer)
        try:
            yield
        finally:
            sys.meta_path.remove(importer)
            for name in importer.names:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)


class _SavedModuleImporter(MetaPathFinder, Loader):
    def __init__(self, files: Mapping[str, Path]) -> None:
        self.files = files
        self.packages = {name[:i] for name in files for i, c in enumerate(name) if c == "."}
        self.names = self.packages | files.keys()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_saved = name in self.names
        return ModuleSpec(name, self, is_package=name in self.packages) if is_saved else None

    def exec_module(self, module: ModuleType) -> None:
        if not (path := self.files.get(module.__name__)):
            return  # a namespace package
        if module.__name__ not in self.packages:
            # pickle and `inspect` look a class's module up after the block, under this name.
            digest = hashlib.sha256(f"{path} {id(module)}".encode()).hexdigest()
            module.__name__ = f"nlpexp_saved_{digest[:32]}"
            sys.modules[module.__name__] = module
        exec(compile(migrate_source(path.read_bytes(), path), path, "exec"), vars(module))
