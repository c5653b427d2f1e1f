"""Adding a module to a package is all it takes to register what it holds, yet a run imports only those that it needs.

A package's `index.json`, which `scripts/generate_reference.py` writes, says which modules register which keys. It only
saves time: a module that it does not list, or lists with another size, is imported all the same.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from types import FrameType
from typing import Any, TypeVar

Key = TypeVar("Key", bound=str | type)
Entry = TypeVar("Entry")


class Index:
    """Which of a package's modules to import for a key. Its sections are named by those who ask."""

    def __init__(self, package: str) -> None:
        self.package = package

    @property
    def folder(self) -> str:
        return importlib.import_module(self.package).__path__[0]

    @property
    def file(self) -> str:
        return os.path.join(self.folder, "index.json")

    def sizes(self) -> dict[str, int]:
        """Each module that is there now, by its relative name."""
        return dict(_modules_in(self.folder, "."))

    def homes(self, section: str, key: str) -> list[str]:
        """The modules that register a key, in the order in which they do."""
        return [self._absolute(name) for name in self._sections.get(section, {}).get(key, "").split()]

    def load(self, section: str, key: str) -> None:
        import_modules(self.homes(section, key))

    def load_unlisted(self) -> None:
        """Import the modules that may register what the index does not know of."""
        import_modules(self._unlisted)

    def load_all(self) -> None:
        import_modules(self._all)

    @cached_property
    def _sections(self) -> dict[str, dict[str, Any]]:
        try:
            with open(self.file, "rb") as file:
                return dict(json.load(file))
        except (OSError, ValueError):  # There is none yet, or it is half merged.
            return {}

    @cached_property
    def _unlisted(self) -> list[str]:
        listed = self._sections.get("sizes", {})
        return [self._absolute(name) for name, size in self.sizes().items() if listed.get(name) != size]

    @cached_property
    def _all(self) -> list[str]:
        return list(map(self._absolute, self.sizes()))

    def _absolute(self, name: str) -> str:
        return self.package + name if name.startswith(".") else name


index_of = cache(Index)


class Table(Mapping[Key, Entry]):
    """What a package's modules register under a name or a class. Asking for a key imports those that do."""

    def __init__(self, package: str, section: str) -> None:
        self.index, self.section = index_of(package), section
        self._added: dict[Key, list[tuple[str, Entry]]] = {}  # Each with the module that added it.
        self._settled: dict[Key, tuple[Entry, ...]] = {}

    def add(self, keys: Iterable[Key], entry: Entry) -> None:
        module = _running_module()
        for key in keys:
            self._added.setdefault(key, []).append((module, entry))
            self._settled.pop(key, None)

    def every(self, key: Key) -> tuple[Entry, ...]:
        """All that was added for a key, the latest first, as if every module had been imported before a user's."""
        if (entries := self._settled.get(key)) is None:
            import_modules(homes := self.index.homes(self.section, _name(key)))
            self.index.load_unlisted()

            def lateness(added: tuple[str, Entry]) -> tuple[bool, int]:
                return not added[0].startswith("gir."), [*homes, added[0]].index(added[0])

            in_order = sorted(self._added.get(key, ()), key=lateness)
            entries = self._settled[key] = tuple(entry for _, entry in reversed(in_order))
        return entries

    def __getitem__(self, key: Key) -> Entry:
        if not (entries := self.every(key)):
            raise KeyError(key)
        return entries[0]

    def __iter__(self) -> Iterator[Key]:
        self.index.load_all()
        return iter(list(self._added))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def homes(self) -> dict[str, list[str]]:
        """Its section of the index."""
        homes: dict[str, list[str]] = {}
        for key in self:
            homes.setdefault(_name(key), []).extend(module for module, _ in self._added[key])
        return homes


def import_modules(names: Iterable[str]) -> None:
    for name in names:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # Otherwise it has gone since the index was written.
                raise


def _modules_in(folder: str, prefix: str) -> Iterator[tuple[str, int]]:
    for file in sorted(os.scandir(folder), key=lambda file: file.name):
        if file.name.startswith(("_", ".")):
            continue
        if file.name.endswith(".py"):
            yield prefix + file.name.removesuffix(".py"), file.stat().st_size
        elif os.path.isfile(os.path.join(file, "__init__.py")):
            yield from _modules_in(file.path, f"{prefix}{file.name}.")


def _name(key: str | type) -> str:
    return key.__name__ if isinstance(key, type) else key


def _running_module() -> str:
    """The one whose top level is running, through whatever helpers."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "")) if frame else ""
