"""Copying a model, and undoing what was done to one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from gir.io.wire import Shell
from gir.ir.annotations import Annotations
from gir.ir.graph import Graph
from gir.ir.model import Envelope, Model, Signature
from gir.ir.node import Node, Origin, Pin, Value
from gir.ops.base import OPAQUE, Effect

# Inference holds graphs inside operators, so a copy redoes it.
_NOT_INFERRED = {"inferred": False, "_op": OPAQUE, "_operands": (), "_type": None, "_tensor": None, "_entries": None}
SLOTS = {kind: [name for name in kind.__slots__ if name not in _NOT_INFERRED] for kind in (Node, Value, Pin)}
RESETS = {kind: [item for item in _NOT_INFERRED.items() if item[0] in kind.__slots__] for kind in SLOTS}
GETTERS = {kind: attrgetter(*names) for kind, names in SLOTS.items()}
_IMMUTABLE = {str, int, bool, bytes, float, type(None), Annotations, Effect, Origin}
_EMPTY = ()


class Snapshot:
    """The state of all that is mutable in a model, to give to new objects or, `in_place`, back to the same ones."""

    def __init__(self, model: Model, in_place: bool) -> None:
        self._in_place = in_place
        self._twins: dict[int, Any] = {}
        self._originals: list[Any] = []
        self._copiers: dict[type, Callable[[Any], Any]] = {dict: self._dict, list: self._each, tuple: self._tuple}
        self._states: list[tuple[Any, Sequence[str], list[Any]]] = []
        self._twin(model)
        for original in self._originals:  # Which grows meanwhile.
            kind = type(original)
            names = SLOTS.get(kind) or list(vars(original))
            values = GETTERS[kind](original) if kind in SLOTS else vars(original).values()
            self._states.append((self._twins[id(original)], names, self._each(values)))
        self._copiers.clear()  # They refer back to it, which would leave it to the cycle collector.

    def apply(self) -> Any:
        for target, names, values in self._states:
            for name, value in zip(names, values, strict=True):
                setattr(target, name, value)
            for name, value in RESETS.get(type(target), ()):
                setattr(target, name, value)
        return self._states[0][0]

    def _each(self, values: Any) -> list[Any]:
        copies = list(values)
        for place, value in enumerate(copies):
            if type(value) not in _IMMUTABLE and value is not _EMPTY:
                copies[place] = self._twins.get(id(value)) or (self._copiers.get(type(value)) or self._other)(value)
        return copies

    def _tuple(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(self._each(values))

    def _dict(self, items: dict[Any, Any]) -> dict[Any, Any]:
        """It is copied once, since like nodes share their attributes, and by that their views."""
        twin = self._twins[id(items)] = dict(zip(self._each(items), self._each(items.values()), strict=True))
        return twin

    def _twin(self, original: object) -> Any:
        twin = self._twins[id(original)] = original if self._in_place else object.__new__(type(original))
        self._originals.append(original)
        return twin

    def _other(self, value: Any) -> Any:
        """The first of its type."""
        kind = type(value)
        copier: Callable[[Any], Any] = _same
        if issubclass(kind, Node | Value | Pin | Graph | Model | Envelope):
            copier = self._twin
        elif kind is Signature:
            copier = self._signature
        elif kind is Shell:
            copier = Shell.copy
        elif kind is set or hasattr(value, "SerializeToString"):
            copier = copy.copy
        self._copiers[kind] = copier
        return copier(value)

    def _signature(self, signature: Signature) -> Signature:
        return Signature(*self._each(signature))


def _same(value: Any) -> Any:
    return value
