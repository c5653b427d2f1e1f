"""Operators that take tensors apart, put them together or pad them."""

from collections.abc import Sequence

import numpy as np

from gir import dtypes, sizes
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import require
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.indexing import Concat, Gather, Slice, Split, Stack, Unstack
from gir.ops.padding import BatchToSpace, DepthBlocks, DepthToSpace, Pad, SpaceToBatch, SpaceToDepth, amounts
from gir.ops.shapes import Unsqueeze
from gir.ops.subscripts import ELLIPSIS, INDEX, NEW_AXIS, RANGE, Item, Subscript, Window
from gir.rewrite.builder import Builder

# Where an item has several of these bits, the first counts.
_KIND_MASKS = {ELLIPSIS: "ellipsis_mask", NEW_AXIS: "new_axis_mask", INDEX: "shrink_axis_mask"}

tf.reads(Pad, "Pad", "PadV2")


def _axis(b: Builder, axis: int) -> Value:
    return b.constant(axis, dtypes.int32)


@tf.views("StridedSlice")
def _strided_slice(n: Reading) -> View:
    return _plainest(n, read_subscript(n), n[0], n[1], n[2])


def read_subscript(n: Reading) -> Subscript:
    masks = {kind: n[mask] for kind, mask in _KIND_MASKS.items()}
    open_starts, open_stops = n["begin_mask"], n["end_mask"]
    items = []
    for i, step in enumerate(n[3].ints()):
        kind = next((kind for kind, mask in masks.items() if mask >> i & 1), RANGE)
        require(step > 0 or (step < 0 and kind != INDEX) or kind in (ELLIPSIS, NEW_AXIS), "a stride is not valid")
        ranged = Item(RANGE, not open_starts >> i & 1, not open_stops >> i & 1, step)
        items.append(ranged if kind == RANGE else Item(kind))
    require(masks[ELLIPSIS].bit_count() <= 1, "it has several ellipses")
    return Subscript(tuple(items))


def _plainest(n: Reading, op: Subscript, x: Value, starts: Value, stops: Value) -> View:
    """A subscript with items of one kind is a simpler operator."""
    placed = op.placed(x)
    kinds = {p.item.kind for p in placed}
    if kinds == {NEW_AXIS}:
        return Unsqueeze(tuple(p.result_axis for p in placed)), x
    if starts.tensor is not None and kinds == {INDEX} and len(placed) == 1:
        return Gather(placed[0].axis, wraps=True), x, n.literal(starts.ints()[placed[0].position])
    if starts.tensor is not None and stops.tensor is not None and kinds <= {RANGE}:
        bounds = np.array(
            [p.item.bounds(starts.ints()[p.position], stops.ints()[p.position]) for p in placed], np.int64
        )
        plain = Slice(tuple(p.axis for p in placed), tuple(p.item.step for p in placed))
        first, last = bounds.reshape(-1, 2).T
        return plain, x, n.literal(first), n.literal(last)
    return op, x, starts, stops


@tf.emits(Subscript)
def _emit_subscript(b: Builder, op: Subscript, x: Value, starts: Value, stops: Value) -> Value:
    def mask(bits: Sequence[bool]) -> int:
        return sum(bit << i for i, bit in enumerate(bits))

    dtype = next((bound.dtype for bound in (starts, stops) if bound.tensor is None), dtypes.int32)

    def fitted(bound: Value) -> Value:
        if bound.tensor is None:
            return vectors.cast(b, bound, dtype)
        return b.constant(np.clip(bound.array(), -sizes.MAX_SIZE, sizes.MAX_SIZE), dtype)

    if starts.dtype is not stops.dtype and starts.tensor is None and stops.tensor is None:
        dtype = dtypes.int64
    items = op.items
    return b.native(
        "StridedSlice",
        *(x, fitted(starts), fitted(stops), fitted(b.constant([item.step for item in items]))),
        begin_mask=mask([item.kind == RANGE and not item.has_start for item in items]),
        end_mask=mask([item.kind == RANGE and not item.has_stop for item in items]),
        **{name: mask([item.kind == kind for item in items]) for kind, name in _KIND_MASKS.items()},
    )


@tf.emits(Slice)
def _emit_slice(b: Builder, op: Slice, x: Value, starts: Value, stops: Value) -> Value:
    axes = vectors.axes_of(x, op.axes)
    chosen = {axis: Item(RANGE, True, True, step) for axis, step in zip(axes, op.steps, strict=True)}
    places: list[int | None] = list(range(max(axes, default=-1) + 1))
    if min(axes, default=0) < 0 or not axes:
        places += [None, *range(min(axes, default=0), 0)]
    items = tuple(Item(ELLIPSIS) if axis is None else chosen.get(axis, Item()) for axis in places)
    if tuple(places) != axes:
        require(b.lowering or (starts.tensor and stops.tensor), "its bounds would need to be rearranged")
        order = [axes.index(axis) if axis in axes else 0 for axis in places]
        starts, stops = (b(Gather(0), bound, order) if axes else b.constant([0]) for bound in (starts, stops))
    return _emit_subscript(b, Subscript(items), x, starts, stops)


@tf.views("Slice")
def _slice(n: Reading) -> View:
    x, starts, lengths = n[0], n[1], n[2]
    if starts.tensor is None or lengths.tensor is None:
        return Window(), x, starts, lengths
    pairs = enumerate(zip(starts.ints(), lengths.ints(), strict=True))
    cut = [(axis, at, vectors.END if size == -1 else at + size) for axis, (at, size) in pairs if (at, size) != (0, -1)]
    axes, first, last = np.array(cut, np.int64).reshape(-1, 3).T
    return Slice(tuple(axes.tolist()), (1,) * len(axes)), x, n.literal(first), n.literal(last)


@tf.views("ReverseV2")
def _reverse(n: Reading) -> View:
    axes = vectors.axes_of(n[0], n[1].ints())
    starts, stops = (n.literal([bound] * len(axes), dtypes.int64) for bound in (-1, -vectors.END))
    return Slice(axes, (-1,) * len(axes)), n[0], starts, stops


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
