"""The source files of a user's task: those that define it, and those of theirs that they import."""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from secot.tasks.base import Task


@cache
def own_files(task: type) -> list[Path]:
    """A file is the user's if it lies beside the task's top module or package, or inside that."""
    classes = [cls for cls in task.__mro__ if issubclass(cls, Task)]
    modules = [cls.__module__ for cls in classes if not cls.__module__.startswith("secot.")]
    files: list[Path] = []
    for module in modules:
        if path := getattr(sys.modules[module], "__file__", None):
            depth = module.count(".") + (Path(path).stem == "__init__")
            files += _with_imports(Path(path), Path(path).parents[depth])
    return list(dict.fromkeys(files))


def _with_imports(first: Path, root: Path) -> list[Path]:
    # An installed task has other people's libraries beside it, so only its own package counts.
    installed = root.name in ("site-packages", "dist-packages")
    inside = root / first.relative_to(root).parts[0] if installed else root
    files = [first]
    for file in files:
        for module in _imported(file, root) if file.suffix == ".py" else ():
            for found in (module.with_suffix(".py"), module / "__init__.py"):
                is_ours = found.is_relative_to(Path(__file__).parents[1])
                if found.is_file() and found.is_relative_to(inside) and not is_ours:
                    files += [] if found in files else [found]
    return files


def _imported(file: Path, root: Path) -> Iterator[Path]:
    """Where each module that the file may import would lie, without its suffix."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (root.joinpath(*alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = file.parents[node.level - 1] if node.level else root
            package = start.joinpath(*(node.module or "").split("."))
            yield from (package, *(package / alias.name for alias in node.names))
