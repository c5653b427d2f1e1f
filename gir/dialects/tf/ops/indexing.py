"""Operators that take tensors apart, put them together or pad them."""

from functools import partial

from gir import dtypes, sizes
from gir.dialects import slicing
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import require
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.indexing import Concat, Gather, Slice, Split, Stack, Unstack
from gir.ops.padding import BatchToSpace, DepthBlocks, DepthToSpace, Pad, SpaceToBatch, SpaceToDepth, amounts
from gir.ops.subscripts import INDEX, Item, Subscript, Window
from gir.rewrite.builder import Builder

tf.reads(Pad, "Pad", "PadV2")


def _axis(b: Builder, axis: int) -> Value:
    return b.constant(axis, dtypes.int32)


tf.views("StridedSlice")(slicing.view_strided_slice)
tf.views("Slice")(slicing.view_slice)
tf.views("ReverseV2")(slicing.view_reverse)
tf.emits(Subscript)(partial(slicing.emit_subscript, "StridedSlice"))
tf.emits(Slice)(partial(slicing.emit_slice, "StridedSlice"))


@tf.emits(Window)
def _emit_window(b: Builder, op: Window, x: Value, starts: Value, lengths: Value) -> Value:
    dtype = lengths.dtype if starts.tensor is not None else starts.dtype
    return b.native("Slice", x, vectors.cast(b, starts, dtype), vectors.cast(b, lengths, dtype))


@tf.views("ConcatV2", "Concat")
def _concat(n: Reading) -> View:
    parts = list(n.inputs)
    axis = parts.pop(0 if n.node.op_type == "Concat" else -1)
    require(parts, "it has nothing to join")
    return Concat(vectors.axis_of(parts[0], axis.item())), *parts


@tf.emits(Concat)
def _emit_concat(b: Builder, op: Concat, *parts: Value) -> Value:
    return parts[0] if len(parts) == 1 else b.native("ConcatV2", *parts, _axis(b, op.axis))


@tf.views("Pack")
def _pack(n: Reading) -> View:
    return Stack(vectors.axis_of(n[0], n["axis"], 1)), *n.inputs


tf.emits(Stack)(lambda b, op, *parts: b.native("Pack", *parts, axis=op.axis))
tf.views("Unpack")(lambda n: (Unstack(vectors.axis_of(n[0], n["axis"]), n["num"]), n[0]))
tf.emits(Unstack)(lambda b, op, x: b.native_node("Unpack", [x], {"axis": op.axis, "num": op.count}).outputs)
tf.views("Split")(lambda n: (Split(vectors.axis_of(n[1], n[0].item()), n["num_split"], even=True), n[1]))
tf.views("SplitV")(lambda n: (Split(vectors.axis_of(n[0], n[2].item()), n["num_split"]), n[0], n[1]))


@tf.emits(Split)
def _emit_split(b: Builder, op: Split, x: Value, lengths: Value | None = None) -> list[Value]:
    attrs = {"num_split": op.count}
    if lengths is None:
        if op.even or x.dims[op.axis] % op.count == 0:
            return b.native_node("Split", [_axis(b, op.axis), x], attrs).outputs
        size = x.dims[op.axis]
        require(isinstance(size, int), "its parts may be unequal")
        lengths = b.constant(op.lengths(size, None))
    return b.native_node("SplitV", [x, vectors.narrowed(b, lengths), _axis(b, op.axis)], attrs).outputs


@tf.views("Gather", "GatherV2")
def _gather(n: Reading) -> View:
    n.ignore("validate_indices")
    x, indices, axis, batch_dims = n[0], n[1], n.get(2), n.get("batch_dims", 0)
    batch_dims += indices.rank if batch_dims < 0 else 0
    return Gather(vectors.axis_of(x, axis.item() if axis else 0), batch_dims=batch_dims), x, indices


@tf.emits(Gather)
def _emit_gather(b: Builder, op: Gather, x: Value, indices: Value) -> Value:
    axis = vectors.axis_of(x, op.axis)
    if indices.shape == () and indices.tensor is not None and axis >= 0:
        items = (*[Item()] * axis, Item(INDEX))
        return b(Subscript(items), x, [0] * axis + [indices.item()], [0] * axis + [indices.item() + 1])
    require(not op.wraps or vectors.is_nonnegative(indices), "an index may be negative")
    return b.native("GatherV2", x, indices, _axis(b, axis), batch_dims=op.batch_dims or None)


@tf.views("MirrorPad")
def _mirror_pad(n: Reading) -> View:
    return Pad(n["mode"].lower()), *n.inputs


@tf.emits(Pad)
def _emit_pad(b: Builder, op: Pad, x: Value, pads: Value, value: Value | None = None) -> Value:
    require(vectors.is_nonnegative(pads), "TensorFlow's Pad does not crop")
    pads = vectors.narrowed(b, pads)
    if op.mode == "constant":
        if value is None or (value.tensor is not None and repr(value.item()) in ("0", "0.0", "False")):
            return b.native("Pad", x, pads)
        return b.native("PadV2", x, pads, value if value.shape == () else vectors.reshape(b, value))
    require(op.mode in ("reflect", "symmetric"), f"TensorFlow has no {op.mode} padding")
    if x.shape is not None:
        room = [size - (op.mode == "reflect") for size in x.shape]
        too_wide = (sizes.at_most(most + 1, n) for most, row in zip(room, amounts(pads), strict=True) for n in row)
        require(not any(too_wide), "TensorFlow mirrors only once")
    return b.native("MirrorPad", x, pads, mode=op.mode.upper())


for _op in (SpaceToBatch, BatchToSpace):
    tf.views(f"{_op.__name__}ND")(lambda n, op=_op: (op(n[1].ints()), n[0], n[2]))
    tf.views(_op.__name__)(lambda n, op=_op: (op((n["block_size"],) * 2), n[0], n[1]))


@tf.emits(SpaceToBatch, BatchToSpace)
def _emit_blocks(b: Builder, op: SpaceToBatch | BatchToSpace, x: Value, rows: Value) -> Value:
    return b.native(f"{op.name}ND", x, b.constant(op.block, dtypes.int32), vectors.narrowed(b, rows))


@tf.views("DepthToSpace", "SpaceToDepth")
def _depth_blocks(n: Reading) -> View:
    require(n["data_format"] in ("NHWC", "NCHW"), "its layout is vectorized")
    op = DepthToSpace if n.node.op_type == "DepthToSpace" else SpaceToDepth
    return op(n["block_size"], channels_last=n["data_format"] == "NHWC"), n[0]


@tf.emits(DepthToSpace, SpaceToDepth)
def _emit_depth_blocks(b: Builder, op: DepthBlocks, x: Value) -> Value:
    require(op.channels_last and op.blocks_first and op.block > 1, f"TensorFlow has no such {op.name} for a CPU")
    return b.native(op.name, x, block_size=op.block)
