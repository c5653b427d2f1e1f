"""Operators that read a tensor's shape, change it, or make a tensor of a given shape."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from gir import dtypes, sizes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.errors import require
from gir.ir.node import Value
from gir.ir.traversal import reach
from gir.ir.types import Shape
from gir.ops import shapes as ops
from gir.ops import vectors
from gir.ops.arguments import normalize_axes
from gir.ops.elementwise import Cast, Elementwise, Greater, Maximum, Minimum, Mod, Where, as_dtype
from gir.ops.indexing import Concat, Stack
from gir.ops.reduction import ReduceProd
from gir.ops.runtime_axes import DynamicTranspose, DynamicUnsqueeze
from gir.rewrite.builder import Builder

_MAX_STEPS = 48
_ON_SIZES = (Maximum, Minimum, Mod, ReduceProd)
_JOINS = (Elementwise, Concat, Stack)  # Of the others, only the first operand is data.

tflite.maps(ops.Rank, "RANK")
tflite.reads(ops.BroadcastShapes, "BROADCAST_ARGS")
tflite.reads(ops.Range(accumulates=True), "RANGE")
tflite.reads(ops.Expand(exact=True), "BROADCAST_TO")
tflite.reads(ops.FillLike, "ZEROS_LIKE")
tflite.reads(ops.Fill, "FILL")
tflite.reads(ops.Tile, "TILE")


def int32(b: Builder, x: Value) -> Value:
    """Sizes and axes, as most kernels take them."""
    if b.lowering and x.dtype is dtypes.int64 and x.tensor is None:
        return _computed_in_int32(b, x)
    return vectors.cast(b, vectors.narrowed(b, x), dtypes.int32)


def _computed_in_int32(b: Builder, x: Value) -> Value:
    """LiteRT works sizes out before it runs a model, but not through a cast. Delegates take only such models whole."""

    def steps_back(value: Value) -> list[Value]:
        op, is_sizes = value.op, value.tensor is None and value.symbolic is not None
        if not (is_sizes and len(value.node.outputs) == 1 and (op.modular or isinstance(op, _ON_SIZES))):
            return []
        operands = value.node.operands[: None if isinstance(op, _JOINS) else 1]
        wide = [operand for operand in operands if operand.dtype is dtypes.int64]
        return wide if op.modular or all(map(holds_sizes, wide)) else []

    cone = list(islice(reach([x], steps_back), _MAX_STEPS))
    made: dict[Value, Value] = {}

    def narrow(value: Value) -> Value:
        if value not in made:
            op, operands, wide = value.op, value.node.operands, steps_back(value) if value in cone else []
            if isinstance(op, ops.Shape):
                made[value] = b(op.replace(dtype=dtypes.int32), *operands)
            elif wide and not isinstance(op, Cast | ops.Fill):
                made[value] = b(op, *(narrow(operand) if operand in wide else operand for operand in operands))
            else:
                made[value] = as_dtype(b, operands[0] if _was_int32(value) else value, dtypes.int32)
        return made[value]

    return narrow(x)


def _was_int32(x: Value) -> bool:
    return isinstance(x.op, Cast) and x.node.operands[0].dtype is dtypes.int32


def holds_sizes(x: Value) -> bool:
    """Whether its elements are known to fit int32."""
    if x.tensor is not None:
        return bool(abs(x.array().astype(float)).max(initial=0) <= sizes.MAX_SIZE)
    return _was_int32(x) or (x.symbolic is not None and all(sizes.fits(dim, 32) for dim in x.exact_entries()))


def as_indices(b: Builder, x: Value) -> Value:
    """For a kernel that takes int32 and int64. The first is chosen where that costs no cast."""
    return int32(b, x) if x.dtype is not dtypes.int64 or (b.lowering and holds_sizes(x)) else vectors.narrowed(b, x)


def scalar(b: Builder, x: Value) -> Value:
    require(b.lowering or x.shape == () or x.tensor is not None, "TFLite needs a scalar here")
    return x if x.shape == () else vectors.reshape(b, x)


def merged(b: Builder, x: Value, runs: Iterable[Iterable[int]]) -> Value:
    """`x` with one axis for each run of its own."""
    return vectors.reshape(b, x, *(vectors.count(b, x, run) for run in runs))


def _sizes(b: Builder, x: Value) -> Value:
    """For a kernel that takes either type. Only arithmetic in int32 is done before the model runs."""
    return int32(b, x) if b.lowering else vectors.narrowed(b, x)


tflite.emits(ops.BroadcastShapes)(
    lambda b, op, p, q: vectors.cast(
        b, b.native("BROADCAST_ARGS", *((int32(b, x) if b.lowering else x) for x in (p, q))), p.dtype
    )
)


@tflite.emits(ops.Size)
def _emit_size(b: Builder, op: ops.Size, x: Value) -> Value:
    require(b.lowering, "TFLite has no operator for it")
    return b(ReduceProd((0,)), b(ops.Shape(op.dtype), x))


@tflite.emits(ops.Range)
def _emit_range(b: Builder, op: ops.Range, *operands: Value) -> Value:
    start, limit, delta = (scalar(b, x) for x in operands)
    if b.lowering and start.dtype is dtypes.int64 and all(map(holds_sizes, (start, limit, delta))):
        return as_dtype(b, b(op, *(int32(b, x) for x in (start, limit, delta))), dtypes.int64)
    require(op.accumulates or op.is_exact(start, delta), "TFLite's RANGE adds its step over and over")
    # The kernel refuses a limit that lies behind the start, where the range is empty.
    if delta.tensor is None:
        require(b.lowering, "its range may be empty")
        limit = b(Where, b(Greater, delta, 0), b(Maximum, start, limit), b(Minimum, start, limit))
    elif not _is_ordered(*((start, limit) if delta.item() > 0 else (limit, start))):
        require(b.lowering, "its range may be empty")
        limit = b(Maximum if delta.item() > 0 else Minimum, start, limit)
    return b.native("RANGE", start, limit, delta)


def _is_ordered(low: Value, high: Value) -> bool:
    return low.dtype.is_integer and sizes.at_most(low.exact_entries()[0], high.exact_entries()[0])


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
    if b.lowering and shape.tensor is None and (stated := _with_one_free(op.infer(x, shape).shape)) is not None:
        shape = b.constant(stated)
    return b.native("RESHAPE", x, int32(b, shape))


def _with_one_free(shape: Shape | None) -> list[int] | None:
    """The shape as a constant, if -1 can stand for all that is free in it."""
    stated = [size if isinstance(size, int) else -1 for size in shape or ()]
    return None if shape is None or stated.count(-1) > 1 or {0, -1} <= {*stated} else stated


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
    require(x.shape is not None or len({axis < 0 for axis in op.axes}) < 2, "the rank is not known")
    # Where the rank is not known, axes that count from the end are added from there.
    for axis in sorted(vectors.axes_of(x, op.axes, len(op.axes)), key=lambda axis: (axis < 0, abs(axis))):
        x = b.native("EXPAND_DIMS", x, b.constant(axis, dtypes.int32))
    return x


@tflite.emits(ops.Flatten, ops.Unsqueeze, ops.Squeeze)
def _emit_as_reshape(b: Builder, op: ops.Reshaping, x: Value) -> Value:
    """Delegates have RESHAPE, and seldom the others."""
    shape = _with_one_free(op.infer(x).shape)  # type: ignore[union-attr]
    require(shape is not None, "its sizes would have to be computed")
    return b.native("RESHAPE", x, b.constant(shape, dtypes.int32))


@tflite.views("TRANSPOSE")
def _transpose(n: Reading) -> View:
    if n[1].tensor is None:
        return DynamicTranspose(), n[0], n[1]
    return ops.Transpose(normalize_axes(perm := n[1].ints(), len(perm))), n[0]


tflite.emits(ops.Transpose)(lambda b, op, x: b.native("TRANSPOSE", x, b.constant(op.perm, dtypes.int32)))
tflite.emits(ops.Fill)(lambda b, op, shape, value: b.native("FILL", _sizes(b, shape), scalar(b, value)))
tflite.emits(ops.Tile)(lambda b, op, x, repeats: b.native("TILE", x, _sizes(b, repeats)))
tflite.emits(DynamicTranspose)(lambda b, op, x, perm: b.native("TRANSPOSE", x, int32(b, perm)))
tflite.emits(DynamicUnsqueeze)(lambda b, op, x, axes: b.native("EXPAND_DIMS", x, int32(b, _single(axes))))


def _single(axes: Value) -> Value:
    require(axes.shape in ((), (1,)), "TFLite's EXPAND_DIMS adds one axis")
    return axes


@tflite.emits(ops.Expand)
def _emit_expand(b: Builder, op: ops.Expand, x: Value, shape: Value) -> Value:
    kind = op.infer(x, shape)
    static = kind.static_shape
    require(op.exact or static is not None or kind.shape == shape.entries(), "the operand may be larger than the shape")
    return b.native("BROADCAST_TO", x, _sizes(b, shape if static is None else b.constant(static)))
