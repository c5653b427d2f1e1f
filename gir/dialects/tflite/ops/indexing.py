"""Operators that take tensors apart, put them together, pad them, or pick their elements."""

from __future__ import annotations

from gir import dtypes, sizes
from gir.dialects import slicing
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.ops.activations import FUSED
from gir.dialects.tflite.ops.shapes import as_indices, holds_sizes, int32, merged, scalar
from gir.dialects.tflite.ops.sources import result_dtype
from gir.errors import require
from gir.ir.node import Value
from gir.ops import scatter, vectors
from gir.ops.base import Op
from gir.ops.diagonals import DiagonalMatrix, WithDiagonal
from gir.ops.elementwise import Maximum, Minimum, Neg
from gir.ops.indexing import Concat, Gather, Slice, Split, Stack, Unstack
from gir.ops.layers import UpdateWindow
from gir.ops.padding import (
    BatchBlocks,
    BatchToSpace,
    DepthBlocks,
    DepthToSpace,
    Pad,
    SpaceToBatch,
    SpaceToDepth,
    amounts,
    crop,
)
from gir.ops.selection import OneHot, ReverseSequence, Unique
from gir.ops.subscripts import NEW_AXIS, Subscript, Window
from gir.rewrite.builder import Builder
from gir.targets.tflite import RANKS

tflite.views("SLICE")(slicing.view_slice)
tflite.views("REVERSE_V2")(slicing.view_reverse)
tflite.views("STRIDED_SLICE")(slicing.view_strided_slice)
tflite.emits(Window)(lambda b, op, x, starts, lengths: b.native("SLICE", x, int32(b, starts), int32(b, lengths)))

tflite.reads(Pad, "PAD", "PADV2")
tflite.reads(scatter.GatherND, "GATHER_ND")
tflite.reads(scatter.ScatterIntoZeros, "SCATTER_ND")
tflite.reads(scatter.SparseToDense, "SPARSE_TO_DENSE", ignoring="validate_indices")
tflite.reads(scatter.SortedSegmentSum, "SEGMENT_SUM")
tflite.reads(UpdateWindow, "DYNAMIC_UPDATE_SLICE")
tflite.reads(WithDiagonal, "MATRIX_SET_DIAG")
tflite.reads(OneHot, "ONE_HOT", axis="axis")
tflite.reads(ReverseSequence, "REVERSE_SEQUENCE", batch_axis="batch_dim", time_axis="seq_dim")
SEGMENTS = {
    reduction: f"UNSORTED_SEGMENT_{name}"
    for reduction, name in {"add": "SUM", "mul": "PROD", "max": "MAX", "min": "MIN"}.items()
}
for _reduction, _op_type in SEGMENTS.items():
    tflite.reads(scatter.SegmentReduce(_reduction), _op_type)
tflite.views("MATRIX_DIAG")(lambda n: (DiagonalMatrix(), n[0], n.literal(0, n[0].dtype)))
tflite.views("MIRROR_PAD")(lambda n: (Pad(str(n["mode"]).lower()), n[0], n[1]))
tflite.views("EMBEDDING_LOOKUP")(lambda n: (Gather(0), n[1], n[0]))
tflite.views("SPACE_TO_BATCH_ND")(lambda n: (SpaceToBatch(n[1].ints()), n[0], n[2]))
tflite.views("BATCH_TO_SPACE_ND")(lambda n: (BatchToSpace(n[1].ints()), n[0], n[2]))
tflite.views("DEPTH_TO_SPACE")(lambda n: (DepthToSpace(n["block_size"], channels_last=True), n[0]))
tflite.views("SPACE_TO_DEPTH")(lambda n: (SpaceToDepth(n["block_size"], channels_last=True), n[0]))


def _along_axis(b: Builder, op: Op, x: Value, axis: int, *others: Value | None) -> Value:
    """An operator for the middle axis of three, where the data has more axes than its kernel takes."""
    before, after = range(axis), range(axis + 1, x.rank)
    result = b(op, merged(b, x, [before, [axis], after]), *others)
    length = vectors.size_of(b, result, 1)
    return vectors.reshape(b, result, vectors.sizes_of(b, x, before), length, vectors.sizes_of(b, x, after))


@tflite.emits(Slice, Subscript)
def _emit_strided_slice(b: Builder, op: Slice | Subscript, x: Value, starts: Value, stops: Value) -> Value:
    if stops.tensor is not None and 0 in stops.ints():  # XNNPACK takes a stop of 0 for the end.
        steps = op.steps if isinstance(op, Slice) else [item.step * item.has_stop for item in op.items]
        pairs = zip(stops.ints(), steps, strict=True)
        stops = b.constant([-sizes.MAX_SIZE if stop == 0 < step else stop for stop, step in pairs])

    def narrow(bound: Value) -> Value:
        if bound.tensor is not None or bound.dtype is dtypes.int32:
            return bound
        require(b.lowering, "TFLite's STRIDED_SLICE takes its bounds as int32")
        if holds_sizes(bound):
            return int32(b, bound)
        return int32(b, b(Maximum, b(Minimum, bound, sizes.MAX_SIZE), -sizes.MAX_SIZE))

    if isinstance(op, Slice):
        if b.lowering and len(x.shape or ()) > RANKS["STRIDED_SLICE"] and len(op.axes) == 1:
            return _along_axis(b, op.replace(axes=(1,)), x, vectors.axis_of(x, op.axes[0]), starts, stops)
        return slicing.emit_slice("STRIDED_SLICE", b, op, x, narrow(starts), narrow(stops))
    added = sum(item.kind == NEW_AXIS for item in op.items)
    require(len(x.shape or ()) + added <= RANKS["STRIDED_SLICE"], "LiteRT has no kernel for so many axes")
    return slicing.emit_subscript("STRIDED_SLICE", b, op, x, narrow(starts), narrow(stops))


def _count(n: Reading, attr: str, count: int) -> int:
    require(n[attr] == count > 0, f"its {attr} is not the number of its parts")
    return count


@tflite.views("CONCATENATION")
def _concatenation(n: Reading) -> View:
    require(n[FUSED] == "NONE", "its kernel has no fused activation")
    return Concat(vectors.axis_of(n[0], n["axis"])), *n.inputs


@tflite.views("PACK")
def _pack(n: Reading) -> View:
    _count(n, "values_count", len(n.inputs))
    return Stack(vectors.axis_of(n[0], n["axis"], 1)), *n.inputs


@tflite.views("UNPACK")
def _unpack(n: Reading) -> View:
    return Unstack(vectors.axis_of(n[0], n["axis"]), _count(n, "num", len(n.node.outputs))), n[0]


@tflite.views("SPLIT", "SPLIT_V")
def _split(n: Reading) -> View:
    count = _count(n, "num_splits", len(n.node.outputs))
    if n.node.op_type == "SPLIT":
        return Split(vectors.axis_of(n[1], n[0].item()), count, even=True), n[1]
    return Split(vectors.axis_of(n[0], n[2].item()), count), n[0], n[1]


tflite.emits(Concat)(lambda b, op, *xs: b.native("CONCATENATION", *xs, axis=op.axis) if xs[1:] else xs[0])
tflite.emits(Stack)(lambda b, op, *xs: b.native("PACK", *xs, axis=op.axis, values_count=len(xs)))
tflite.emits(Unstack)(
    lambda b, op, x: b.native_node("UNPACK", [x], {"axis": op.axis, "num": op.count}, op.count).outputs
)


@tflite.emits(Split)
def _emit_split(b: Builder, op: Split, x: Value, lengths: Value | None = None) -> list[Value]:
    attrs, axis = {"num_splits": op.count}, b.constant(op.axis, dtypes.int32)
    if lengths is None:
        size = x.dims[op.axis]
        if op.even or size % op.count == 0:
            return b.native_node("SPLIT", [axis, x], attrs, op.count).outputs
        require(isinstance(size, int), "its parts may be unequal")
        lengths = b.constant(op.lengths(size, None))
    return b.native_node("SPLIT_V", [x, int32(b, lengths), axis], attrs, op.count).outputs


@tflite.views("GATHER")
def _gather(n: Reading) -> View:
    batch_dims = n["batch_dims"] + (n[1].rank if n["batch_dims"] < 0 else 0)
    return Gather(vectors.axis_of(n[0], n["axis"]), batch_dims=batch_dims), n[0], n[1]


@tflite.emits(Gather)
def _emit_gather(b: Builder, op: Gather, x: Value, indices: Value) -> Value:
    if op.wraps and not vectors.is_nonnegative(indices):
        size = x.dims[op.axis]
        require(b.lowering or (indices.tensor is not None and isinstance(size, int)), "an index may be negative")
        indices = vectors.from_front(b, indices, vectors.size_of(b, x, op.axis))
    return b.native("GATHER", x, as_indices(b, indices), axis=op.axis, batch_dims=op.batch_dims)


@tflite.emits(Pad)
def _emit_pad(b: Builder, op: Pad, x: Value, pads: Value, value: Value | None = None) -> Value:
    if vectors.is_nonnegative(pads):
        return _grown(b, op, x, pads, value)
    require(b.lowering and op.mode == "constant", "TFLite's PAD does not crop")
    return crop(b, _grown(b, op, x, b(Maximum, pads, 0), value), b(Maximum, b(Neg, pads), 0))


def _grown(b: Builder, op: Pad, x: Value, pads: Value, value: Value | None) -> Value:
    if b.lowering and len(x.shape or ()) > RANKS["PAD"]:
        for axis in (axis for axis, row in enumerate(amounts(pads)) if row != (0, 0)):
            x = _along_axis(b, op, x, axis, b(Pad, b(Gather(0), pads, [axis]), [[1, 1], [0, 0]]), value)
        return x
    if op.mode != "constant":
        require(op.mode in ("reflect", "symmetric"), f"TFLite has no {op.mode} padding")
        spare = [
            size - int(op.mode == "reflect") - n
            for size, row in zip(x.dims, amounts(pads), strict=True)
            for n in row
            if n != 0
        ]
        require(not any(sizes.at_most(left, -1) for left in spare), "TFLite mirrors only once")
        return b.native("MIRROR_PAD", x, int32(b, pads), mode=op.mode.upper())
    if value is None or (value.tensor is not None and repr(value.item()) in ("0", "0.0", "False")):
        return b.native("PAD", x, int32(b, pads))
    return b.native("PADV2", x, int32(b, pads), scalar(b, value))


@tflite.emits(SpaceToBatch, BatchToSpace)
def _emit_batch_blocks(b: Builder, op: BatchBlocks, x: Value, pads: Value) -> Value:
    require(x.rank == len(op.block) + 2 and x.rank in (3, 4), "TFLite has it for one or two axes, with channels last")
    op_type = "SPACE_TO_BATCH_ND" if isinstance(op, SpaceToBatch) else "BATCH_TO_SPACE_ND"
    return b.native(op_type, x, b.constant(op.block, dtypes.int32), int32(b, pads))


@tflite.emits(DepthToSpace, SpaceToDepth)
def _emit_depth_blocks(b: Builder, op: DepthBlocks, x: Value) -> Value:
    require(op.channels_last and op.blocks_first, "TFLite has it for channels last, with the blocks first")
    return b.native("DEPTH_TO_SPACE" if isinstance(op, DepthToSpace) else "SPACE_TO_DEPTH", x, block_size=op.block)


@tflite.views("UNIQUE")
def _unique(n: Reading) -> View:
    return Unique(("values", "inverse"), 0, dtype=result_dtype(n, 1, n["idx_out_type"])), n[0]
