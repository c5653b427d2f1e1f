"""Loading users' passes, rules and operators: from files, and from installed distributions."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType

from gir.errors import GirError
from gir.io.files import as_path, real, record

GROUP = "gir.plugins"

loaded: list[str] = []  # Each plugin whose code has run.


def load_plugins(files: Iterable[str | os.PathLike[str]] = ()) -> None:
    """Import each entry point of the group `gir.plugins`, then these Python files. Each is imported once."""
    _load_entry_points()
    for file in files:
        _load_file(path := real(as_path(file)))
        record(path)


@cache
def _load_entry_points() -> None:
    if any(map(_declares_group, sys.path)):
        from importlib import metadata

        for entry in metadata.entry_points(group=GROUP):
            with _blaming(f"{entry.name} = {entry.value}"):
                entry.load()


def _declares_group(folder: str) -> bool:
    """Whether a distribution in this folder has such an entry point. `importlib.metadata` is too slow to import."""
    try:
        names = [name for name in os.listdir(folder or ".") if name.endswith((".dist-info", ".egg-info"))]
    except OSError:
        return False
    for name in names:
        with contextlib.suppress(OSError), open(os.path.join(folder, name, "entry_points.txt"), "rb", 0) as file:
            if f"[{GROUP}]".encode() in file.read():
                return True
    return False


@cache
def _load_file(path: Path) -> None:
    if not os.path.isfile(path):
        raise GirError(f"the plugin {path} is not a file")
    name = f"gir_plugin_{len(sys.modules)}_{path.stem}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    with _blaming(str(path)):
        # Importing it would leave a __pycache__ beside it.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))


@contextlib.contextmanager
def _blaming(plugin: str) -> Iterator[None]:
    loaded.append(plugin)
    try:
        yield
    except Exception as error:
        import traceback

        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == plugin]
        place = f" at line {lines[-1]}" if lines else ""
        raise GirError(f"the plugin {plugin} failed{place}: {type(error).__name__}: {error}") from error
