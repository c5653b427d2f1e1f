"""Attribute values that Python has no type for.

The others are int, float, bool, str, `DType`, `Tensor`, `Graph`, and tuples of one of them.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from gir.dtypes import DType
from gir.ir.tensor import Tensor

_OWN_KEYS = frozenset({type(None), int, bool, str, DType})


class ShapeAttr(NamedTuple):
    """A shape as TensorFlow stores one: -1 for an unknown size, None for an unknown rank."""

    dims: tuple[int, ...] | None


class FunctionRef(NamedTuple):
    """Names an entry of `Model.functions`."""

    name: str
    attrs: Mapping[str, Any] = {}


class ReferenceDType(NamedTuple):
    """TensorFlow's `float_ref` and the like."""

    dtype: DType


class Parameter(NamedTuple):
    """In a function's body: the value of this attribute of the caller."""

    name: str


class Undecoded(NamedTuple):
    """A value that gir carries along without understanding it."""

    data: bytes


def comparable(value: Any) -> Hashable:
    """A key that is equal for equal attribute values, and tells 0.0 from -0.0."""
    if type(value) in _OWN_KEYS:
        return value  # type: ignore[no-any-return]
    if isinstance(value, Tensor):
        return _ByValue(value)
    if isinstance(value, float):
        return value.hex()
    if isinstance(value, (tuple, list)):
        return tuple(map(comparable, value))
    if isinstance(value, dict):
        return tuple((name, comparable(value[name])) for name in sorted(value))
    return value  # type: ignore[no-any-return]


class _ByValue:
    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __hash__(self) -> int:
        return hash(self.tensor.key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByValue) and self.tensor.equals(other.tensor)
