"""`decompose` for the operators that `vectors` is built on, or that lie below it.

These spell each other: part of a Shape is a Slice, and a Gather from the end needs a Shape. So, unlike those of other
operators, their decompositions cannot be written in their classes without a cycle of imports. Every builder has a
dialect, and `gir.dialects.base` imports this module, so they are in place before one can be called.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import accumulate
from typing import TYPE_CHECKING

from gir import dtypes
from gir.errors import known, require, require_kernel
from gir.ir.types import normalize_axis
from gir.ops import vectors
from gir.ops.base import Op, Values
from gir.ops.elementwise import Add, Equal, FloorDiv, Sub, Where, WhereRows
from gir.ops.indexing import Gather, Slice, Split, Unstack
from gir.ops.shapes import BroadcastShapes, Fill, FillLike, Flatten, Range, Reshape, Shape, Transpose, Unsqueeze

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


def _decomposes(kind: type[Op]) -> Callable[[Callable[..., Values]], None]:
    return lambda function: setattr(kind, "decompose", function)


@_decomposes(WhereRows)
def _where_rows(op: WhereRows, b: Builder, condition: Value, x: Value, y: Value) -> Value:
    added = tuple(range(condition.rank, len(known(op.infer(condition, x, y).shape, "the rank"))))
    return b(Where, b(Unsqueeze(added), condition) if added else condition, x, y)


@_decomposes(Shape)
def _shape(op: Shape, b: Builder, x: Value) -> Value:
    if op.start or op.end is not None:
        return vectors.take(b, b(Shape(op.dtype), x), 0, op.start, op.end)
    require_kernel(op.dtype is not dtypes.int64, "Shape", x.dtype)
    return vectors.cast(b, b(Shape, x), op.dtype)


@_decomposes(Reshape)
def _reshape(op: Reshape, b: Builder, x: Value, shape: Value) -> Value:
    require_kernel(op.copies_zeros, "Reshape", x.dtype)
    if shape.tensor is not None:
        parts = [size or vectors.sizes_of(b, x, [axis]) for axis, size in enumerate(shape.ints())]
        return vectors.reshape(b, x, *parts)
    if x.shape is not None and op.spells_out(x, shape):
        return b(Reshape, x, shape)
    length = len(shape.entries())
    own = vectors.take(b, vectors.vector(b, b(Shape, x), [0] * length), 0, 0, length)
    return b(Reshape, x, b(Where, b(Equal, shape, 0), own, shape))


@_decomposes(Flatten)
def _flatten(op: Flatten, b: Builder, x: Value) -> Value:
    shape = op.infer(x).shape or ()
    if any(isinstance(dim, int) and dim > 0 for dim in shape):
        return b(Reshape, x, [dim if isinstance(dim, int) else -1 for dim in shape])
    axes = range(x.rank)
    return vectors.reshape(b, x, *(vectors.count(b, x, part) for part in (axes[: op.axis], axes[op.axis :])))


@_decomposes(BroadcastShapes)
def _broadcast_shapes(op: BroadcastShapes, b: Builder, first: Value, second: Value) -> Value:
    lengths = [len(operand.entries()) for operand in (first, second)]
    p, q = (vectors.vector(b, [1] * (max(lengths) - n), v) for n, v in zip(lengths, (first, second), strict=True))
    return vectors.cast(b, b(Where, b(Equal, p, 1), q, p), first.dtype)


@_decomposes(FillLike)
def _fill_like(op: FillLike, b: Builder, x: Value) -> Value:
    require(x.dtype.numpy.kind != "O", "it is not numeric")
    return b(Fill, vectors.shape_of(b, x), b.constant(op.value, x.dtype))


@_decomposes(Slice)
def _slice(op: Slice, b: Builder, x: Value, starts: Value, stops: Value) -> Value:
    require_kernel(len(op.axes) > 1, "Slice", x.dtype)
    for i, (axis, step) in enumerate(zip(op.axes, op.steps, strict=True)):
        start, stop = (vectors.take(b, bound, 0, i, i + 1) for bound in (starts, stops))
        x = vectors.take(b, x, axis, start, stop, step)
    return x


@_decomposes(Split)
def _split(op: Split, b: Builder, x: Value, lengths: Value | None = None) -> list[Value]:
    size = vectors.size_of(b, x, op.axis)
    if lengths is None:
        each = b(FloorDiv, b(Add, size, op.count - 1), op.count)
        parts = [each] * op.count
    else:
        parts = b.results(Unstack(0, op.count), vectors.cast(b, lengths, size.dtype))
        if not vectors.is_nonnegative(lengths):
            *_, total = accumulate(parts, lambda p, q: b(Add, p, q))
            parts = [vectors.from_front(b, part, b(Sub, size, total)) for part in parts]
    ends = list(accumulate(parts, lambda p, q: b(Add, p, q)))
    return [vectors.take(b, x, op.axis, start, end) for start, end in zip([None, *ends], ends, strict=False)]


@_decomposes(Gather)
def _gather(op: Gather, b: Builder, x: Value, indices: Value) -> Value:
    if op.wraps:
        return b(op.replace(wraps=False), x, vectors.from_front(b, indices, vectors.size_of(b, x, op.axis)))
    require_kernel(op.batch_dims, "Gather", x.dtype)
    # Fold the batch axes into the gathered one, and point each batch's indices at its own stretch.
    axis, batch = normalize_axis(op.axis, x.rank), range(op.batch_dims)
    between, after = range(op.batch_dims, axis), range(axis + 1, x.rank)
    size, total = vectors.size_of(b, x, axis), vectors.count(b, x, [*batch, axis])
    data = b(Transpose((*batch, axis, *between, *after)), x)
    data = vectors.reshape(b, data, total, vectors.sizes_of(b, x, [*between, *after]))
    own = indices.rank - op.batch_dims
    offsets = vectors.reshape(b, b(Range, 0, total, size), vectors.sizes_of(b, x, batch), [1] * own)
    taken = b(Gather(0), data, b(Add, vectors.cast(b, indices, size.dtype), offsets))
    rest = range(indices.rank, taken.rank)
    order = (*batch, *rest[: len(between)], *range(op.batch_dims, indices.rank), *rest[len(between) :])
    return b(Transpose(order), taken)
