"""Spelling out what opsets 9 to 12 lack, where an operator's own decomposition cannot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gir.dialects.base import Emitter
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.ops.shapes import int64
from gir.errors import known, require, require_kernel
from gir.ir.node import Value
from gir.ir.types import Type
from gir.ops import elementwise as ops
from gir.ops import vectors
from gir.ops.base import Op
from gir.ops.elementwise import Add, Div, Greater, Less, Maximum, Minimum, Mul, Neg, Not, Or, Sub, Where
from gir.ops.indexing import Concat, Gather, Slice
from gir.ops.linalg import Gemm
from gir.ops.padding import Pad, amounts
from gir.ops.reduction import ArgExtreme, ArgMax, ArgMin, CumSum, TopK
from gir.ops.scatter import GatherND, ScatterElements
from gir.ops.shapes import Fill, Range, Reshape, Squeeze
from gir.rewrite.builder import Builder


def _before(opset: int, *kinds: type[Op]) -> Callable[[Emitter], Emitter]:
    return onnx.resorts_to(*kinds, when=lambda b: b.opset < opset)


@_before(11, ops.Equal)
def _equal(b: Builder, op: ops.Equal, x: Value, y: Value) -> Value:
    require_kernel(x.dtype.is_float, op.name, x.dtype)
    is_unordered = b(Or, b.native("IsNaN", x), b.native("IsNaN", y))
    return b(Not, b(Or, b(Or, b(Less, x, y), b(Greater, x, y)), is_unordered))


@_before(12, Maximum, Minimum)
def _integer_extreme(b: Builder, op: Op, x: Value, y: Value) -> Value:
    require_kernel(x.dtype.is_integer, op.name, x.dtype)
    return b(Where, b(Less if isinstance(op, Minimum) else Greater, x, y), x, y)


@_before(11, ops.Round)
def _round(b: Builder, op: ops.Round, x: Value) -> Value:
    below = b(ops.Floor, x)
    fraction, half = b(Sub, x, below), b(Mul, below, 0.5)
    is_odd = b(Greater, half, b(ops.Floor, half))
    goes_up = b(Or, b(Greater, fraction, 0.5), b(ops.And, is_odd, b(Not, b(Less, fraction, 0.5))))
    return b(Where, goes_up, b(ops.Ceil, x), below)


@_before(11, Range)
def _range(b: Builder, op: Range, start: Value, limit: Value, delta: Value) -> Value:
    """The coordinates of a vector of ones count from 0."""
    require_kernel(start.dtype.is_integer, op.name, start.dtype)
    first, last, step = (int64(b, x if x.shape == () else b(Reshape, x, [])) for x in (start, limit, delta))
    span = b(Sub, last, first)
    if step.tensor is None or step.item() != 1:
        span = b(Div, b(Add, span, b(Sub, step, b(ops.Sign, step))), step)
    ones = b(Fill, vectors.vector(b, span if vectors.is_nonnegative(span) else b(Maximum, span, 0)), b.constant(True))
    return vectors.cast(b, b(Add, first, b(Mul, b(Squeeze((0,)), b.native("NonZero", ones)), step)), start.dtype)


@_before(10, Slice)
def _slice(b: Builder, op: Slice, x: Value, starts: Value, stops: Value) -> Value:
    require_kernel(len(op.axes) == 1, op.name, x.dtype)
    (axis,), (step,) = op.axes, op.steps
    size, shift = vectors.size_of(b, x, axis), int(step < 0)

    def inside(bound: Value) -> Value:
        position = vectors.from_front(b, b(Reshape, int64(b, bound), []), size)
        return b(Minimum, b(Maximum, position, -shift), b(Sub, size, shift))

    return b(Gather(axis), x, b(Range, inside(starts), inside(stops), step))


@_before(11, Pad)
def _pad(b: Builder, op: Pad, x: Value, pads: Value, value: Value | None = None) -> Value:
    require(op.mode == "constant" and vectors.is_nonnegative(pads), "its amounts must be constant")
    for axis, row in enumerate(amounts(pads)):
        counts = b(Gather(0), pads, b.constant(axis))
        outer, inner = (vectors.sizes_of(b, x, axes) for axes in (range(axis), range(axis + 1, x.rank)))
        shapes = (vectors.vector(b, outer, b(Gather(0), counts, [side]), inner) for side in (0, 1))
        before, after = (b(Fill, shape, value or b.constant(0, x.dtype)) for shape in shapes)
        x = b(Concat(axis), *[before] * (row[0] != 0), x, *[after] * (row[1] != 0)) if row != (0, 0) else x
    return x


@_before(11, GatherND)
def _gather_nd(b: Builder, op: GatherND, x: Value, indices: Value) -> Value:
    depth = indices.dims[-1]
    require(isinstance(depth, int) and depth and not op.batch_dims, "the length of its coordinates is not known")
    assert isinstance(depth, int)
    flat: Any = b.constant(0)
    for axis in range(depth):
        size, own = vectors.size_of(b, x, axis), b(Gather(-1), int64(b, indices), b.constant(axis))
        flat = b(Add, b(Mul, flat, size), vectors.from_front(b, own, size) if op.wraps else own)
    rows = vectors.reshape(b, x, vectors.count(b, x, range(depth)), vectors.sizes_of(b, x, range(depth, x.rank)))
    return b(Gather(0), rows, flat)


@_before(11, CumSum)
def _cumulative_sum(b: Builder, op: CumSum, x: Value, along: Value) -> Value:
    """Each round adds what lies twice as far back."""
    axis = vectors.axis_of(x, along.item())
    (length,) = known(Type(shape=[x.dims[axis]]).static_shape, "the length of its axis")

    def shifted(x: Value, by: int) -> Value:
        pads = np.zeros((x.rank, 2), np.int64)
        pads[axis, int(op.reverse)] = by
        return b(Pad, vectors.take(b, x, axis, *((by, None) if op.reverse else (0, -by))), pads)

    x = shifted(x, 1) if op.exclusive and length else x
    for power in range(max(length - 1, 0).bit_length()):
        x = b(Add, x, shifted(x, 1 << power))
    return x


@_before(11, ScatterElements)
def _scatter(b: Builder, op: ScatterElements, x: Value, indices: Value, updates: Value) -> Value:
    require_kernel(op.reduction == "none", op.name, None)
    indices = vectors.from_front(b, int64(b, indices), vectors.size_of(b, x, op.axis))
    return b.native("Scatter", x, indices, updates, axis=op.axis)


@_before(11, TopK)
def _top_k(b: Builder, op: TopK, x: Value, k: Value) -> list[Value]:
    require_kernel(x.dtype.is_float, op.name, x.dtype)
    x = x if op.largest else b(Neg, x)
    operands, attrs = ([x], {"k": k.item()}) if b.opset < 10 else ([x, vectors.vector(b, k)], {})
    values, indices = b.native_node("TopK", operands, {"axis": op.axis, **attrs}, outputs=2).outputs
    return [values if op.largest else b(Neg, values), vectors.cast(b, indices, op.dtype)]


@_before(12, ArgMax, ArgMin)
def _last_extreme(b: Builder, op: ArgExtreme, x: Value) -> Value:
    require_kernel(op.last, op.name, x.dtype)
    from_end = b(op.replace(last=False), vectors.take(b, x, op.axis, step=-1))
    return b(Sub, vectors.cast(b, b(Sub, vectors.size_of(b, x, op.axis), 1), op.dtype), from_end)


@_before(11, Gemm)
def _gemm(b: Builder, op: Gemm, x: Value, y: Value, bias: Value | None = None) -> Value:
    require_kernel(bias is None, op.name, x.dtype)
    return b(op, x, y, b.constant(0, x.dtype))
