"""Sizes at run time: helpers for emitters and decompositions. What they return is int64, and constant if it can be."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.errors import require
from gir.ir.types import normalize_axis
from gir.ops import elementwise, indexing, shapes

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

Part: TypeAlias = "int | Sequence[int] | Value"

END = 2**63 - 1  # A bound beyond the end of any axis; its negative is before the start.


def shape_of(b: Builder, x: Value) -> Value:
    static = x.type.static_shape
    return b(shapes.Shape, x) if static is None else b.constant(static)


def size_of(b: Builder, x: Value, axis: int) -> Value:
    """The size of one axis, as a scalar."""
    if x.shape is not None and isinstance(size := x.shape[axis], int):
        return b.constant(size)
    return b(indexing.Gather(0, wraps=True), b(shapes.Shape, x), b.constant(axis))


def sizes_of(b: Builder, x: Value, axes: Iterable[int]) -> Value:
    """The sizes of some axes, as a vector."""
    axes = [normalize_axis(axis, x.rank) for axis in axes]
    if all(isinstance(x.dims[axis], int) for axis in axes):
        return b.constant([x.dims[axis] for axis in axes])
    return b(indexing.Gather(0), b(shapes.Shape, x), axes)


def count(b: Builder, x: Value, axes: Iterable[int]) -> Value:
    """The product of the sizes of some axes, as a scalar."""
    factors = [size_of(b, x, axis) for axis in axes]
    return reduce(lambda p, q: b(elementwise.Mul, p, q), factors) if factors else b.constant(1)


def vector(b: Builder, *parts: Part) -> Value:
    """One vector from numbers, lists, and integer scalars and vectors."""
    pieces: list[Value] = []
    for part in parts:
        piece = b.constant(part, dtypes.int64) if isinstance(part, int | Sequence) else cast(b, part, dtypes.int64)
        piece = b(shapes.Unsqueeze((0,)), piece) if piece.shape == () else piece
        if pieces and pieces[-1].tensor is not None and piece.tensor is not None:
            pieces[-1] = b.constant(pieces[-1].ints() + piece.ints())
        elif piece.shape != (0,):
            pieces.append(piece)
    return b(indexing.Concat(0), *pieces) if len(pieces) > 1 else pieces[0] if pieces else b.constant([])


def reshape(b: Builder, x: Value, *parts: Part) -> Value:
    """`x` in the shape that the parts spell; see `vector`."""
    return b(shapes.Reshape, x, vector(b, *parts))


def take(
    b: Builder, x: Value, axis: int, start: int | Value | None = None, stop: int | Value | None = None, step: int = 1
) -> Value:
    """`x[start:stop:step]` along one axis."""
    start = (0 if step > 0 else -1) if start is None else start
    stop = (END if step > 0 else -END) if stop is None else stop
    return b(indexing.Slice((axis,), (step,)), x, vector(b, start), vector(b, stop))


def reversed_from(x: Value) -> Value | None:
    """The tensor of which this one is all the entries of the first axis, last first."""
    if x.op != indexing.Slice((0,), (-1,)) or not x.node.pure:
        return None
    whole, starts, stops = x.node.operands
    if starts.tensor is None or stops.tensor is None or starts.item() != -1:
        return None
    is_whole = stops.item() <= -sizes.MAX_SIZE or (x.shape is not None and whole.shape == x.shape)
    return whole if is_whole else None


def cast(b: Builder, x: Value, dtype: DType) -> Value:
    """`x` in this element type. Declines if that takes a node which an emitter may not add."""
    if x.dtype is dtype:
        return x
    require(b.lowering or x.tensor is not None, f"the target needs {dtype} here")
    return b(elementwise.Cast(dtype), x)


def narrowed(b: Builder, x: Value) -> Value:
    """A constant as int32, which is what TensorFlow's tools expect of sizes and axes; anything else as it is."""
    if x.tensor is None or x.dtype is not dtypes.int64 or np.abs(x.array()).max(initial=0) > sizes.MAX_SIZE:
        return x
    return b.constant(x.array(), dtypes.int32)


def from_front(b: Builder, indices: Value, size: Value) -> Value:
    """Indices with `size` added to those that are negative."""
    if is_nonnegative(indices):
        return indices
    wrapped = b(elementwise.Add, indices, cast(b, size, indices.dtype))
    return b(elementwise.Where, b(elementwise.Less, indices, 0), wrapped, indices)


def is_nonnegative(x: Value) -> bool:
    """Whether that is provable of every element."""
    moves = shapes.Reshaping | shapes.Expand | indexing.Slice | indexing.Gather
    while x.tensor is None and x.symbolic is None and isinstance(x.op, moves) and x.node.pure:
        x = x.node.operands[0]
    counted = x.node.operands[::2] if isinstance(x.op, shapes.Range) and x.node.pure else [x]
    return all(map(elementwise.is_natural, counted))


def axis_of(x: Value, axis: int, added: int = 0) -> int:
    """The axis counted from the front, if the rank is known. `added` is how many axes the result gains."""
    return axis if x.shape is None else normalize_axis(axis, len(x.shape) + added)


def axes_of(x: Value, axes: Iterable[int], added: int = 0) -> tuple[int, ...]:
    return tuple(axis_of(x, axis, added) for axis in axes)
