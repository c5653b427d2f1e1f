"""Lists whose entries may differ in shape, as sequences. Any other list is one tensor, and these emitters decline it.

An unset entry is a scalar. What reads one fails, since the shape of the zeros that it stands for is not known.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gir import dtypes, sizes
from gir.dialects.onnx.dialect import onnx
from gir.dtypes import DType
from gir.errors import require
from gir.ir.node import Value
from gir.ir.types import Kind, Type
from gir.ops import lists, vectors
from gir.ops.base import Op, Values
from gir.ops.control import Choose, Repeat, Trip
from gir.ops.elementwise import Less
from gir.ops.indexing import Gather
from gir.ops.sequences import (
    EmptySequence,
    JoinSequence,
    SequenceAt,
    SequenceErase,
    SequenceInsert,
    SequenceLength,
    SplitToSequence,
)
from gir.ops.shapes import Fill, Reshape, Shape
from gir.rewrite.builder import Builder


def _on_sequence(kind: type[Op]) -> Callable[[Callable[..., Values]], None]:
    def register(emitter: Callable[..., Values]) -> None:
        @onnx.emits(kind)
        def emit(b: Builder, op: Op, items: Value, *others: Any) -> Values:
            require(items.type.kind is Kind.SEQUENCE, "ONNX has no lists")
            return emitter(b, op, items, *others)

    return register


@onnx.emits(lists.NewList)
def _new(b: Builder, op: lists.NewList, length: Value, shape: Value) -> Value:
    require(op.uneven, "ONNX has no lists")
    if length.tensor is not None and length.item() == 0:
        return b(EmptySequence(op.dtype))
    unset = b(SplitToSequence(0, False), b(Fill, vectors.vector(b, length), b.constant(0, op.dtype)))
    # Having held a vector, it is not inferred to hold only scalars.
    return b(SequenceErase, b(SequenceInsert, unset, b.constant([0], op.dtype)))


@onnx.emits(lists.ListOf)
def _rows(b: Builder, op: lists.ListOf, x: Value) -> Value:
    require(op.uneven, "ONNX has no lists")
    return b(SplitToSequence(0, False), x)


onnx.emits(lists.ListSplit)(lambda b, op, x, lengths: b(SplitToSequence(0), x, lengths))
_on_sequence(lists.ListLength)(lambda b, op, items: vectors.cast(b, b(SequenceLength, items), dtypes.int32))
_on_sequence(lists.ListPush)(lambda b, op, items, item: b(SequenceInsert, items, item))
_on_sequence(lists.ListStack)(lambda b, op, items, shape: b(JoinSequence(0, True), items))


@_on_sequence(lists.ListGet)
def _get(b: Builder, op: lists.ListGet, items: Value, index: Value, shape: Value) -> Value:
    return _entry(b, items, index)


@_on_sequence(lists.ListPop)
def _pop(b: Builder, op: lists.ListPop, items: Value, shape: Value) -> list[Value]:
    return [b(SequenceErase, items), _entry(b, items, b.constant(-1))]


def _entry(b: Builder, items: Value, index: Value) -> Value:
    entry = b(SequenceAt, items, lists.scalar(b, index))
    shape = b(Shape, entry)
    # Taking the first size fails for an unset entry.
    return b(Reshape, entry, vectors.vector(b, b(Gather(0), shape, [0]), vectors.take(b, shape, 0, 1)))


@_on_sequence(lists.ListGather)
def _gather(b: Builder, op: lists.ListGather, items: Value, indices: Value, shape: Value) -> Value:
    def trip(b: Builder, at: Value, carried: Sequence[Value]) -> Trip:
        return Trip([b(SequenceInsert, carried[0], _entry(b, items, b(Gather(0), indices, at)))])

    chosen = b(Repeat(trip, (_of(op.dtype),)), vectors.size_of(b, indices, 0), None, b(EmptySequence(op.dtype)))
    return b(JoinSequence(0, True), chosen)


@_on_sequence(lists.ListSet)
def _set(b: Builder, op: lists.ListSet, items: Value, index: Value, item: Value) -> Value:
    at = vectors.cast(b, lists.scalar(b, index), dtypes.int64)

    def replaced(b: Builder) -> list[Value]:
        return [b(SequenceInsert, b(SequenceErase, items, at), item, at)]

    def appended(b: Builder) -> list[Value]:
        return [b(SequenceInsert, items, item, at)]

    if not op.grows:
        return replaced(b)[0]
    if at.tensor is not None and isinstance(length := items.type.length, int):
        require(at.item() <= length, "it leaves entries unset, whose shape is not known")
        return replaced(b)[0] if at.item() < length else b(SequenceInsert, items, item)
    return b(Choose(replaced, appended), b(Less, at, b(SequenceLength, items)))


@_on_sequence(lists.ListScatter)
def _scatter(b: Builder, op: lists.ListScatter, items: Value, indices: Value, rows: Value) -> Value:
    def trip(b: Builder, at: Value, carried: Sequence[Value]) -> Trip:
        return Trip([b(lists.ListSet(grows=True), carried[0], b(Gather(0), indices, at), b(Gather(0), rows, at))])

    return b(Repeat(trip, (_of(rows.dtype),)), vectors.size_of(b, indices, 0), None, items)


@_on_sequence(lists.ListConcat)
def _concat(b: Builder, op: lists.ListConcat, items: Value, shape: Value) -> list[Value]:
    def length(b: Builder, at: Value, carried: Sequence[Value]) -> Trip:
        return Trip([], [vectors.size_of(b, b(SequenceAt, items, at), 0)])

    parts, rest = items, (shape.as_shape() or ())[1:] if shape.shape else None
    if rest is not None and all(isinstance(size, int) for size in rest) and not sizes.differ(items.type.length or 0, 0):
        nothing = b(Fill, [0, *rest], b.constant(0, op.dtype))  # An empty sequence cannot be joined.
        parts = b(SequenceInsert, items, nothing)
    return [b(JoinSequence(0), parts), b(Repeat(length, ()), b(SequenceLength, items), None)]


def _of(dtype: DType) -> Type:
    return Type(kind=Kind.SEQUENCE, element=Type(dtype))
