"""Tables from keys to values that do not change once they are filled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import known, require
from gir.ir.tensor import Array
from gir.ir.types import Kind, Type
from gir.ops import vectors
from gir.ops.array_syntax import traced
from gir.ops.base import EachElement, Effect, Op, Values
from gir.ops.decomposed import Decomposed
from gir.ops.indexing import Concat, Gather
from gir.ops.shapes import Fill

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


class FixedTable(Op):
    """A handle to a table of scalars or, in the older form, a reference."""

    key_dtype: DType
    value_dtype: DType
    shared_as: tuple[str, str] | None = None  # Nodes that have the same stand for one table.
    is_reference: bool = False

    effect = Effect.FRESH

    def infer(self) -> Type:
        holds = Type(self.value_dtype, ())
        if self.is_reference:
            return Type(dtypes.string, (2,), Kind.REFERENCE, holds)
        return Type(dtypes.resource, (), Kind.RESOURCE, holds)

    def decompose(self, b: Builder) -> Values:
        """A stand-in that nothing will read: each `TableRead` carries the table's contents itself."""
        return b.constant(0)


class FillTable(Op):
    """Operands: a table, its keys and its values."""

    effect = Effect.WRITES


class TableRead(Op):
    """Its first operand is a table."""

    entries: Mapping[Any, Any] | None = None  # What that holds, which only a conversion finds out.

    effect = Effect.READS


class TableSize(TableRead):
    is_vector: bool = False

    def infer(self, table: Value) -> Type:
        return Type(dtypes.int64, (1,) * self.is_vector)

    def decompose(self, b: Builder, table: Value) -> Value:
        count = len(known(self.entries, "what its table holds"))
        return b.constant([count] if self.is_vector else count)


class Lookup(TableRead):
    """Operands: a table, the keys to find, and the value for those that are not in it."""

    def infer(self, table: Value, keys: Value, default: Value) -> Type:
        holds = table.type.element
        return Type(default.dtype, keys.shape if holds is not None and holds.shape == () else None)

    def decompose(self, b: Builder, table: Value, x: Value, default: Value) -> Value:
        entries = known(self.entries, "what its table holds")
        keys, values = tuple(entries), tuple(entries.values())
        require(default.shape == (), "its default is not one value for all keys")
        if default.tensor is not None:
            return b(Relabel(keys, values, default.item(), default.dtype), x)
        return _by_position(b, keys, values, x, default)


class Relabel(EachElement):
    """Replaces each element by the value of its key, or else by the default."""

    keys: tuple[Any, ...]
    values: tuple[Any, ...]
    default: Any
    dtype: DType

    def infer(self, x: Value) -> Type:
        return Type(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        table = dict(zip(map(as_stored, self.keys), self.values, strict=True))
        require(len(table) == len(self.keys) and all(key == key for key in table), "a key is repeated, or is a NaN")
        found = [as_stored(table.get(as_stored(key), self.default)) for key in x.reshape(-1).tolist()]
        return np.array(found, self.dtype.numpy).reshape(x.shape)

    def decompose(self, b: Builder, x: Value) -> Value:
        default = b.constant(as_stored(self.default), self.dtype)
        if not self.keys:
            return b(Fill, vectors.shape_of(b, x), default)
        require(self.dtype is not dtypes.int64, f"the target cannot look up keys of type {x.dtype}")
        return _by_position(b, self.keys, self.values, x, default)

    def by_search(self, b: Builder, x: Value) -> Value:
        """For a target without tables: halve the range of the sorted keys until one is left."""
        require(x.dtype.is_integer or x.dtype.is_float, f"the target cannot look up keys of type {x.dtype}")
        keys = np.array(self.keys, x.dtype.numpy)
        order = np.argsort(keys)
        require(len(np.unique(keys)) == len(keys) and (keys == keys).all(), "a key is repeated, or is a NaN")
        ranked, wanted, count = traced(b, b.constant(keys[order])), traced(b, x), len(keys)
        place = traced(b, b.constant(0, dtypes.int32))
        while count > 1:
            middle = place + count // 2
            place, count = np.where(ranked[middle] <= wanted, middle, place), count - count // 2
        values = traced(b, b.constant(np.array(self.values)[order], self.dtype))
        found: Any = np.where(ranked[place] == wanted, values[place], traced(b, b.constant(self.default, self.dtype)))
        result: Value = found.value
        return result


def as_stored(item: Any) -> Any:
    """Attributes hold text, and tensors bytes."""
    return item.encode(errors="surrogateescape") if isinstance(item, str) else item


def _by_position(b: Builder, keys: tuple[Any, ...], values: tuple[Any, ...], x: Value, default: Value) -> Value:
    """Looks up where each value is, with the default last."""
    listed = b.constant(np.array([*map(as_stored, values)], default.dtype.numpy), default.dtype)
    found = b(Relabel(keys, tuple(range(len(keys))), len(keys), dtypes.int64), x)
    return b(Gather(0), b(Concat(0), listed, vectors.reshape(b, default, -1)), found)


class DecimalText(EachElement):
    """Spells integers, as a vocabulary of strings needs them."""

    def infer(self, x: Value) -> Type:
        return Type(dtypes.string, x.shape)

    def evaluate(self, x: Array) -> Array:
        return np.array([b"%d" % number for number in x.reshape(-1).tolist()], object).reshape(x.shape)


class OnlyBucket(Decomposed, EachElement):
    """Hashes into a single bucket, where the hash does not matter: every element gives 0."""

    def infer(self, x: Value) -> Type:
        return Type(dtypes.int64, x.shape)

    def decompose(self, b: Builder, x: Value) -> Value:
        return b(Fill, vectors.shape_of(b, x), b.constant(0))
