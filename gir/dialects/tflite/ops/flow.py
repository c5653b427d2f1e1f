"""New branches and loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from gir import dtypes, sizes
from gir.dialects.functional import Pile, as_functions, branches_of, repeat_by_while
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format.tensors import OUTPUT_DTYPES
from gir.errors import require
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ir.types import Type, unknown_shape
from gir.ops import vectors
from gir.ops.control import Choose, Repeat
from gir.ops.elementwise import Maximum, Mul
from gir.ops.indexing import Concat
from gir.ops.shapes import Fill, Reshape, Unsqueeze
from gir.rewrite.builder import Builder
from gir.sizes import Dim


def _running(b: Builder, op_type: str, inputs: Sequence[Value], attrs: Mapping[str, Any], *bodies: Graph) -> Node:
    """The first of the bodies gives the node's results."""
    results = tuple(pin.value.dtype for pin in bodies[0].outputs)
    node = b.native_node(op_type, inputs, {**attrs, OUTPUT_DTYPES: results}, len(results))
    for body in bodies:
        body.owner = node
    return node


@tflite.emits(Choose)
def _emit_choose(b: Builder, op: Choose, condition: Value) -> list[Value]:
    then, otherwise = branches_of(b, op)
    refs, captured = as_functions(then_branch=then, else_branch=otherwise)
    return _running(b, "IF", [condition, *captured], refs, then, otherwise).outputs


def _make_while(b: Builder, test: Graph, body: Graph, initial: Sequence[Value]) -> Node:
    refs, captured = as_functions(cond=test, body=body)
    for value in body.inputs[len(initial) :]:
        body.add_output(value, value.name)  # The kernel does not copy an input that is also the output in its place.
    return _running(b, "WHILE", [*initial, *captured], refs, body, test)


@tflite.emits(Repeat)
def _emit_repeat(b: Builder, op: Repeat, *operands: Value | None) -> list[Value]:
    outer = {size: (x, axis) for x in operands[2:] if x for axis, size in enumerate(x.shape or ())}
    return repeat_by_while(b, op, operands, partial(_pile, outer), _make_while)


def _pile(outer: Mapping[Dim, tuple[Value, int]], entry: Type, limit: Value | None) -> Pile:
    require(entry.shape is not None, "the rank of what it gathers is not known")
    is_sized = all(isinstance(size, int) or size in outer for size in entry.shape or ())
    return _Rows(entry, limit, outer) if limit is not None and is_sized else _Growing(entry, limit)


class _Rows(Pile):
    """Room for every trip's entry, so that the runtime plans its memory once."""

    limit: Value

    def __init__(self, entry: Type, limit: Value, outer: Mapping[Dim, tuple[Value, int]]) -> None:
        super().__init__(entry, limit)
        self._outer, self._dims = outer, entry.shape or ()
        self._trips = limit.entries()[0]
        self.types = [Type(entry.dtype, (sizes.maximum(self._trips, 1), *self._dims))]

    def empty(self, b: Builder) -> list[Value]:
        """The runtime checks that a row fits even if no trip writes one."""
        row = (size if isinstance(size, int) else vectors.size_of(b, *self._outer[size]) for size in self._dims)
        return [b(Fill, vectors.vector(b, b(Maximum, self.limit, 1), *row), b.constant(0, self.entry.dtype))]

    def add(self, b: Builder, held: Sequence[Value], index: Value, item: Value) -> list[Value]:
        starts = b(Mul, vectors.cast(b, index, dtypes.int32), b.constant([1] + [0] * item.rank, dtypes.int32))
        return [b.native("DYNAMIC_UPDATE_SLICE", *held, b(Unsqueeze((0,)), item), starts)]

    def stacked(self, b: Builder, held: Sequence[Value], count: Value) -> Value:
        return held[0] if sizes.at_most(1, self._trips) else vectors.take(b, held[0], 0, 0, b(Maximum, self.limit, 0))


class _Growing(Pile):
    """The entries' elements in one vector, and the shape of the last entry."""

    def __init__(self, entry: Type, limit: Value | None) -> None:
        super().__init__(entry, limit)
        self._dims = entry.shape or ()
        shapes = [Type(dtypes.int64, (len(self._dims),))] if entry.static_shape is None else []
        self.types = [Type(entry.dtype, unknown_shape(1)), *shapes]

    def _least_shape(self, b: Builder) -> Value:
        return b.constant([size if isinstance(size, int) else 0 for size in self._dims])

    def empty(self, b: Builder) -> list[Value]:
        """An element that is no entry's comes first, since the runtime takes an empty tensor for a missing one."""
        return [b.constant([0], self.entry.dtype), self._least_shape(b)][: len(self.types)]

    def add(self, b: Builder, held: Sequence[Value], index: Value, item: Value) -> list[Value]:
        return [b(Concat(0), held[0], b(Reshape, item, [-1])), vectors.shape_of(b, item)][: len(self.types)]

    def stacked(self, b: Builder, held: Sequence[Value], count: Value) -> Value:
        elements, shape = (*held, self._least_shape(b))[:2]
        return vectors.reshape(b, vectors.take(b, elements, 0, 1), count, shape)
