"""Operators that read a tensor's shape, change it, or make a tensor of a given shape."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.errors import require
from gir.ir.node import Value
from gir.ops import shapes as ops
from gir.ops import vectors
from gir.ops.arguments import normalize_axes
from gir.ops.runtime_axes import DynamicTranspose, DynamicUnsqueeze
from gir.rewrite.builder import Builder

tflite.maps(ops.Rank, "RANK")
tflite.maps(ops.BroadcastShapes, "BROADCAST_ARGS")
tflite.reads(ops.Range(accumulates=True), "RANGE")
tflite.reads(ops.Expand(exact=True), "BROADCAST_TO")
tflite.reads(ops.FillLike, "ZEROS_LIKE")
tflite.reads(ops.Fill, "FILL")
tflite.reads(ops.Tile, "TILE")


def int32(b: Builder, x: Value) -> Value:
    """Sizes and axes, as most kernels take them."""
    return vectors.cast(b, vectors.narrowed(b, x), dtypes.int32)


@tflite.views("SHAPE")
def _shape(n: Reading) -> View:
    require(n["out_type"] in (dtypes.int32, dtypes.int64), "its result is not a size")
    return ops.Shape(n["out_type"]), n[0]


@tflite.emits(ops.Shape)
def _emit_shape(b: Builder, op: ops.Shape, x: Value) -> Value:
    is_whole = op.start == 0 and op.end is None
    require(is_whole or b.lowering, "TFLite's SHAPE gives every size")
    whole = b.native("SHAPE", x, out_type=op.dtype)
    return whole if is_whole else vectors.take(b, whole, 0, op.start, op.end)


@tflite.views("RESHAPE")
def _reshape(n: Reading) -> View:
    shape, stated = n.get(1), n.get("new_shape", ())
    if shape is None or shape.dtype is not dtypes.int32 or (shape.shape is not None and shape.rank != 1):
        require(shape is None or shape.dtype is not dtypes.unknown, "the type of its shape is not known")
        shape = n.literal(() if stated == (0,) else stated, dtypes.int32)  # Old files spell a scalar's shape [0].
    return ops.Reshape(), n[0], shape


@tflite.emits(ops.Reshape)
def _emit_reshape(b: Builder, op: ops.Reshape, x: Value, shape: Value) -> Value:
    require(not op.copies_zeros or ops.zeros_are_moot(x, shape), "TFLite's RESHAPE does not copy sizes")
    return b.native("RESHAPE", x, int32(b, shape))


@tflite.views("SQUEEZE")
def _squeeze(n: Reading) -> View:
    return ops.Squeeze(tuple(sorted(set(vectors.axes_of(n[0], n.get("squeeze_dims", ()))))) or None), n[0]


@tflite.views("EXPAND_DIMS")
def _expand_dims(n: Reading) -> View:
    if n[1].tensor is None:
        return DynamicUnsqueeze(), n[0], n[1]
    return ops.Unsqueeze((vectors.axis_of(n[0], n[1].item(), 1),)), n[0]


tflite.emits(ops.Squeeze)(lambda b, op, x: x if op.axes == () else b.native("SQUEEZE", x, squeeze_dims=op.axes))


@tflite.emits(ops.Unsqueeze)
def _emit_unsqueeze(b: Builder, op: ops.Unsqueeze, x: Value) -> Value:
    require(len(op.axes) == 1 or b.lowering, "TFLite's EXPAND_DIMS adds one axis")
    for axis in sorted(normalize_axes(op.axes, x.rank + len(op.axes))):
        x = b.native("EXPAND_DIMS", x, b.constant(axis, dtypes.int32))
    return x


@tflite.emits(ops.Flatten, ops.Unsqueeze, ops.Squeeze)
def _emit_as_reshape(b: Builder, op: ops.Reshaping, x: Value) -> Value:
    """Delegates have RESHAPE, and seldom the others."""
    shape = op.infer(x).shape  # type: ignore[union-attr]
    free = [size for size in shape or () if not isinstance(size, int)]
    require(shape is not None and len(free) <= 1 and 0 not in shape, "its sizes would have to be computed")
    return b.native("RESHAPE", x, b.constant([-1 if size in free else size for size in shape or ()], dtypes.int32))


@tflite.views("TRANSPOSE")
def _transpose(n: Reading) -> View:
    if n[1].tensor is None:
        return DynamicTranspose(), n[0], n[1]
    return ops.Transpose(normalize_axes(perm := n[1].ints(), len(perm))), n[0]


tflite.emits(ops.Transpose)(lambda b, op, x: b.native("TRANSPOSE", x, b.constant(op.perm, dtypes.int32)))
tflite.emits(ops.Fill)(lambda b, op, shape, value: b.native("FILL", vectors.narrowed(b, shape), value))
tflite.emits(ops.Tile)(lambda b, op, x, repeats: b.native("TILE", x, vectors.narrowed(b, repeats)))


@tflite.emits(ops.Expand)
def _emit_expand(b: Builder, op: ops.Expand, x: Value, shape: Value) -> Value:
    static = op.infer(x, shape).static_shape
    require(op.exact or static is not None, "the operand may be larger than the shape")
    return b.native("BROADCAST_TO", x, vectors.narrowed(b, shape if static is None else b.constant(static)))
