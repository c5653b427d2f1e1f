"""Pickling what `pickle` alone cannot: graphs of any depth, and messages of a private pool."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from gir.io.storage import Span
from gir.ir.annotations import Annotations
from gir.ir.graph import Graph
from gir.ir.model import Envelope, Model, collector_paused
from gir.ir.node import Node, Pin, Value
from gir.ir.snapshots import GETTERS, RESETS, SLOTS
from gir.ir.tensor import Tensor

if TYPE_CHECKING:
    from gir.dialects.base import Dialect

_PARTS = (Node, Value, Pin, Graph, Model, Envelope)


class Packed(NamedTuple):
    """A snapshot that any pickler can take. Weights are only referred to, so it is cheap, and they stay shared."""

    data: bytes
    outside: list[Any]


@collector_paused()
def pack(whole: Any, dialect: Dialect, refer: Callable[[Node | Value | Pin], Any] | None = None) -> Packed:
    """With `refer`, nodes, values and pins are left outside, as whatever it makes of them."""
    stream = io.BytesIO()
    packer = _Packer(stream, dialect, refer)
    packer.dump(whole)
    # Parts go in empty and are filled in later rounds, so that pickle never follows a chain of them.
    parts = packer.unfilled
    while parts:
        packer.unfilled = []
        packer.dump([(part, GETTERS.get(type(part), vars)(part)) for part in parts])
        parts = packer.unfilled
    packer.dump([])
    return Packed(stream.getvalue(), packer.outside)


@collector_paused()
def unpack(packed: Packed, dialect: Dialect, resolve: Callable[[Any], Any] = lambda item: item) -> Any:
    unpacker = _Unpacker(io.BytesIO(packed.data))
    unpacker.dialect, unpacker.outside = dialect, list(map(resolve, packed.outside))
    whole = unpacker.load()
    while states := unpacker.load():
        for part, state in states:
            if type(state) is dict:
                vars(part).update(state)
            else:
                for name, item in (*zip(SLOTS[type(part)], state, strict=True), *RESETS[type(part)]):
                    setattr(part, name, item)
    return whole


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, dialect: Dialect, refer: Callable[[Any], Any] | None) -> None:
        super().__init__(stream, protocol=4)
        self._dialect, self._refer = dialect, refer
        self.outside: list[Any] = []
        self.unfilled: list[Any] = []

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, _PARTS):
            if self._refer and isinstance(item, Node | Value | Pin):
                return self._leave_outside(self._refer(item))
            self.unfilled.append(item)
            return _empty, (type(item),)
        if isinstance(item, Tensor | Span) or _is_checkpoint(item):
            return self._leave_outside(item)
        if hasattr(item, "SerializeToString") and self._is_private(item.DESCRIPTOR):
            name = item.DESCRIPTOR.full_name
            if isinstance(item, type):
                return _Unpacker.message_class, (name,)
            return _parsed, (type(item), item.SerializeToString(deterministic=True))
        return NotImplemented

    def _is_private(self, descriptor: Any) -> bool:
        return hasattr(self._dialect, "messages") and descriptor.file.pool is self._dialect.messages.pool

    def _leave_outside(self, item: Any) -> tuple[Any, ...]:
        self.outside.append(item)
        return _Unpacker.from_outside, (len(self.outside) - 1,)


class _Unpacker(pickle.Unpickler):
    dialect: Dialect
    outside: list[Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return found.__get__(self) if found in (_Unpacker.from_outside, _Unpacker.message_class) else found

    def from_outside(self, index: int) -> Any:
        return self.outside[index]

    def message_class(self, name: str) -> Any:
        from google.protobuf import message_factory

        return message_factory.GetMessageClass(self.dialect.messages.pool.FindMessageTypeByName(name))


def _is_checkpoint(item: Any) -> bool:
    """Or any other mapping that fetches its values when asked."""
    return isinstance(item, Mapping) and not isinstance(item, dict | Annotations)


def _empty(kind: type) -> Any:
    return object.__new__(kind)


def _parsed(message_class: Any, data: bytes) -> Any:
    return message_class.FromString(data)
