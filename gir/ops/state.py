"""Variables, and reading and writing them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.ir.types import Kind, Type
from gir.ops import vectors
from gir.ops.base import Effect, Op
from gir.ops.scatter import ScatterND
from gir.ops.shapes import Expand, Range, Reshape, Size, Unsqueeze
from gir.ops.subscripts import Subscript

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


class Variable(Op):
    """State that outlives a run. The result is a handle to it or, in the older form, a reference."""

    holds: Type
    is_reference: bool = False
    shared_as: str | None = None  # Nodes with the same name here stand for one variable.

    effect = Effect.FRESH

    def infer(self) -> Type:
        if self.is_reference:
            # Each reader sees the variable at another moment, so one symbol cannot stand for a size that is left open.
            return Type(self.holds.dtype, self.holds.static_shape, Kind.REFERENCE)
        return Type(dtypes.resource, (), Kind.RESOURCE, self.holds)


class VariableAccess(Op):
    """Its first operand is a variable's handle or reference."""

    effect = Effect.READS

    def on_value(self, b: Builder, held: Value, *others: Value) -> Value:
        """Given what the variable holds: the result of a read, or what it holds after a write."""
        raise NotImplementedError


class ReadVariable(VariableAccess):
    """The value that the variable behind a handle has now."""

    dtype: DType

    def on_value(self, b: Builder, held: Value, *others: Value) -> Value:
        return held

    def infer(self, handle: Value) -> Type:
        holds = handle.type.element
        if holds is None or holds.shape is None:
            return Type(self.dtype)
        return Type(self.dtype, tuple(dim if isinstance(dim, int) else sizes.unknown() for dim in holds.shape))


class InspectVariable(VariableAccess):
    """An operator on that value and the other operands, which does not copy it first."""

    action: Op

    def on_value(self, b: Builder, held: Value, *others: Value) -> Value:
        return b(self.action, held, *others)


class WriteVariable(VariableAccess):
    """Gives a variable the second operand for its value or, with an `update`, what that makes of its value and the
    other operands. A result, if there is one, is the reference again."""

    update: Op | None = None

    effect = Effect.WRITES

    def on_value(self, b: Builder, held: Value, *others: Value) -> Value:
        return others[0] if self.update is None else b(self.update, held, *others)


class WriteRows(WriteVariable):
    """Its `update` is a `ScatterND`, but each index is a number, and the rows may be one scalar."""

    def on_value(self, b: Builder, held: Value, *others: Value) -> Value:
        indices, rows = others
        if not rows.shape:
            row = vectors.take(b, vectors.shape_of(b, held), 0, 1)
            rows = b(Expand, rows, vectors.vector(b, vectors.shape_of(b, indices), row))
        return super().on_value(b, held, b(Unsqueeze((-1,)), indices), rows)


class WriteSlice(WriteVariable):
    """The operands after the variable are the `Subscript`'s starts and stops, and the values for that part."""

    part: Subscript = Subscript(())

    def on_value(self, b: Builder, held: Value, *others: Value) -> Value:
        starts, stops, values = others
        shape = vectors.shape_of(b, held)
        places = b(self.part, b(Reshape, b(Range, 0, b(Size, held), 1), shape), starts, stops)
        values = b(Reshape, b(Expand, values, vectors.shape_of(b, places)), [-1])
        return b(Reshape, b(ScatterND, b(Reshape, held, [-1]), b(Reshape, places, [-1, 1]), values), shape)
