"""Operators that read a tensor's shape, change it, or make a tensor of a given shape."""

from functools import reduce

from gir import dtypes, sizes
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import require
from gir.ir.node import Value
from gir.ir.types import Kind, pad_rank
from gir.ops import shapes as ops
from gir.ops import vectors
from gir.ops.arguments import normalize_axes
from gir.ops.bookkeeping import BroadcastAxes, ConcatOffsets, EnsureShape, IdentityN, ShapeN
from gir.ops.elementwise import Less, Maximum, Minimum, Where
from gir.ops.runtime_axes import DynamicTranspose, DynamicUnsqueeze
from gir.ops.sources import Identity
from gir.ops.subscripts import ELLIPSIS, NEW_AXIS, Item, Subscript
from gir.rewrite.builder import Builder

tf.maps(ops.Shape, "Shape", dtype="out_type")
tf.maps(ops.Size, "Size", dtype="out_type")
tf.maps(ops.Rank, "Rank")
tf.maps(ops.BroadcastShapes, "BroadcastArgs")
tf.maps(BroadcastAxes, "BroadcastGradientArgs")
tf.maps(ShapeN, "ShapeN", dtype="out_type")
tf.reads(ops.Range, "Range")
tf.reads(ops.Reshape, "Reshape")
tf.reads(ops.Expand(exact=True), "BroadcastTo")
tf.reads(ops.Fill, "Fill")
tf.reads(ops.Tile, "Tile")


@tf.views("ConcatOffset")
def _concat_offset(n: Reading) -> View:
    return ConcatOffsets(n[0].item()), *n.inputs[1:]


@tf.views("IdentityN")
def _identity_n(n: Reading) -> View:
    require(all(x.type.kind is not Kind.REFERENCE for x in n.inputs), "it reads a variable")
    return IdentityN(), *n.inputs


@tf.views("EnsureShape")
def _ensure_shape(n: Reading) -> View:
    dims = n["shape"].dims
    return Identity() if dims is None else EnsureShape(tuple(size if size >= 0 else None for size in dims)), n[0]


@tf.emits(ops.Reshape)
def _emit_reshape(b: Builder, op: ops.Reshape, x: Value, shape: Value) -> Value:
    require(not op.copies_zeros or ops.zeros_are_moot(x, shape), "TensorFlow's Reshape does not copy sizes")
    return b.native("Reshape", x, vectors.narrowed(b, shape))


tf.views("Squeeze")(lambda n: (ops.Squeeze(tuple(sorted(set(vectors.axes_of(n[0], n["squeeze_dims"])))) or None), n[0]))
tf.emits(ops.Squeeze)(lambda b, op, x: x if op.axes == () else b.native("Squeeze", x, squeeze_dims=op.axes))


@tf.views("ExpandDims")
def _expand_dims(n: Reading) -> View:
    if n[1].tensor is None:
        return DynamicUnsqueeze(), n[0], n[1]
    return ops.Unsqueeze((vectors.axis_of(n[0], n[1].item(), 1),)), n[0]


@tf.emits(ops.Unsqueeze)
def _emit_unsqueeze(b: Builder, op: ops.Unsqueeze, x: Value) -> Value:
    axes = vectors.axes_of(x, op.axes, len(op.axes))
    if len(axes) <= 1:
        return b.native("ExpandDims", x, b.constant(axes[0], dtypes.int32)) if axes else x
    if x.shape is not None and (static := op.infer(x).static_shape) is not None:
        return b(ops.Reshape, x, static)
    if b.lowering and x.shape is not None:
        return reduce(lambda x, axis: b(ops.Unsqueeze((axis,)), x), sorted(axes), x)
    front, back = range(max(*axes, -1) + 1), range(min(*axes, 0), 0)
    items = [[Item(NEW_AXIS) if axis in axes else Item() for axis in side] for side in (front, back)]
    zeros = [0] * (len(front) + 1 + len(back))
    return b(Subscript((*items[0], Item(ELLIPSIS), *items[1])), x, zeros, zeros)


@tf.views("Transpose")
def _transpose(n: Reading) -> View:
    if n[1].tensor is None:
        return DynamicTranspose(), n[0], n[1]
    perm = n[1].ints()
    return ops.Transpose(normalize_axes(perm, len(perm))), n[0]


tf.emits(ops.Transpose)(lambda b, op, x: b.native("Transpose", x, b.constant(op.perm, dtypes.int32)))


@tf.emits(ops.Expand)
def _emit_expand(b: Builder, op: ops.Expand, x: Value, shape: Value) -> Value:
    if not op.exact:
        result = op.infer(x, shape)
        if result.static_shape is not None:
            shape = b.constant(result.static_shape)
        else:
            wanted = shape.entries()
            pairs = zip(pad_rank(x.dims, len(wanted)), wanted, strict=False)
            covers = x.rank <= len(wanted) and all(own in (1, dim) or sizes.differ(dim, 1) for own, dim in pairs)
            require(covers, "the operand may be larger than the shape")
    return b.native("BroadcastTo", x, vectors.narrowed(b, shape))


tf.emits(ops.Fill)(lambda b, op, shape, value: b.native("Fill", vectors.narrowed(b, shape), value))


@tf.views("ZerosLike", "OnesLike")
def _fill_like(n: Reading) -> View:
    require(n[0].type.kind is Kind.TENSOR, "its operand is not a plain tensor")
    return ops.FillLike(int(n.node.op_type == "OnesLike")), n[0]


tf.emits(ops.FillLike)(lambda b, op, x: b.native("OnesLike" if op.value else "ZerosLike", x))


@tf.emits(ops.Range)
def _emit_range(b: Builder, op: ops.Range, start: Value, limit: Value, delta: Value) -> Value:
    require(not op.accumulates or op.is_exact(start, delta), "TensorFlow's Range rounds differently")
    if not _heads_for_limit(start, limit, delta):  # TensorFlow would fail where the result should be empty.
        require(b.lowering, "its limit may lie before its start")
        ahead, behind = b(Maximum, start, limit), b(Minimum, start, limit)
        rises = b(Less, 0, delta)
        limit = b(Where, rises, ahead, behind) if rises.tensor is None else ahead if rises.item() else behind
    scalars = (value if value.shape in ((), None) else b(ops.Reshape, value, []) for value in (start, limit, delta))
    return b.native("Range", *scalars)


def _heads_for_limit(start: Value, limit: Value, delta: Value) -> bool:
    if delta.tensor is None or not start.dtype.is_integer or start.shape is None or limit.shape is None:
        return False
    return sizes.at_most(0, (limit.entries()[0] - start.entries()[0]) * delta.item())


tf.emits(ops.Tile)(lambda b, op, x, repeats: b.native("Tile", x, vectors.narrowed(b, repeats)))
