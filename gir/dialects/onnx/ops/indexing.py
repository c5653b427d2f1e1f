"""Operators that take tensors apart, put them together or pad them."""

import numpy as np

from gir import dtypes, sizes
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import NEGATIVE_AXES_SINCE, onnx
from gir.dialects.onnx.ops.shapes import int64, is_dynamic
from gir.errors import require
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.elementwise import And, Less, Minimum, Neg, Where
from gir.ops.indexing import Concat, Gather, Slice, Split
from gir.ops.padding import DepthBlocks, DepthToSpace, Pad, SpaceToDepth
from gir.ops.runtime_axes import DynamicPad, DynamicSlice
from gir.ops.shapes import Reshape, Transpose
from gir.rewrite.builder import Builder


@onnx.views("Slice")
def _slice(n: Reading) -> View:
    x = n[0]
    if len(n.inputs) == 1:
        starts, stops = (n.literal(n[name], dtypes.int64) for name in ("starts", "ends"))
        axes, steps = n.get("axes"), None
    elif is_dynamic(n.get(3)) or is_dynamic(n.get(4)) or not (n.get(3) or n.get(4) or n[1].type.static_shape):
        return DynamicSlice(), *n.inputs
    else:
        starts, stops = n[1], n[2]
        axes, steps = (value and value.ints() for value in (n.get(3), n.get(4)))
    axes = vectors.axes_of(x, range(len(steps or starts.entries())) if axes is None else axes)
    op = Slice(axes, steps or (1,) * len(axes))
    return (op, x, starts, stops) if _clamps_like_python(op, x, starts, stops) else (DynamicSlice(), *n.inputs)


def _clamps_like_python(op: Slice, x: Value, starts: Value, stops: Value) -> bool:
    """Going backwards, ONNX moves a start before the front to 0, and its runtime reads the largest stop as none."""
    if min(op.steps, default=1) > 0:
        return True
    if starts.type.static_shape is None or stops.type.static_shape is None:
        return False
    for axis, start, stop, step in zip(op.axes, starts.entries(), stops.entries(), op.steps, strict=True):
        inside = sizes.at_most(-1, start) or (x.shape is not None and sizes.at_most(-x.shape[axis], start))
        endless = stop in (sizes.MAX_SIZE, vectors.END) or sizes.bounds(stop)[1] == vectors.END
        if step < 0 and (endless or not inside):
            return False
    return True


@onnx.emits(Slice)
def _emit_slice(b: Builder, op: Slice, x: Value, starts: Value, stops: Value) -> Value:
    if not _clamps_like_python(op, x, starts, stops):
        require(b.lowering, "ONNX clamps these bounds differently")
        # A start before the front takes nothing, which a stop at the back ensures.
        starts, backwards = int64(b, starts), b.constant([step < 0 for step in op.steps])
        before = b(And, backwards, b(Less, starts, b(Neg, vectors.sizes_of(b, x, op.axes))))
        stops = b(Where, before, b.constant(-1), b(Minimum, int64(b, stops), sizes.MAX_SIZE - 1))
    axes, unit_steps = vectors.axes_of(x, op.axes), set(op.steps) <= {1}
    if b.opset < 10:
        require(unit_steps, "this opset's Slice has no steps")
        return b.native("Slice", x, starts=starts.ints(), ends=stops.ints(), axes=axes)
    # ONNX Runtime's fusions look for axes and steps that are spelled out.
    return b.native("Slice", x, int64(b, starts), int64(b, stops), axes, op.steps)


onnx.emits(DynamicSlice)(lambda b, op, *operands: b.native("Slice", *operands))


@onnx.views("Concat")
def _concat(n: Reading) -> View:
    return Concat(vectors.axis_of(n[0], n.get("axis", 1))), *n.inputs


onnx.emits(Concat)(lambda b, op, *parts: b.native("Concat", *parts, axis=vectors.axis_of(parts[0], op.axis)))


@onnx.views("Split")
def _split(n: Reading) -> View:
    count, lengths = len(n.node.outputs), n.get("split")
    require(n.get("num_outputs", count) == count, "num_outputs is not the number of its outputs")
    op = Split(vectors.axis_of(n[0], n.get("axis", 0)), count, even=n.opset < 18)
    return op, n[0], n.literal(lengths, dtypes.int64) if lengths else n.get(1)


@onnx.emits(Split)
def _emit_split(b: Builder, op: Split, x: Value, lengths: Value | None = None) -> list[Value]:
    attrs: dict[str, object] = {"axis": vectors.axis_of(x, op.axis)}
    size = sizes.unknown() if x.shape is None else x.shape[op.axis]
    if isinstance(size, int) and (lengths is None or lengths.tensor is not None):
        lengths = b.constant(op.lengths(size, lengths.ints() if lengths else None), dtypes.int64)
    if lengths is None:
        require(b.opset >= 18 or op.even or size % op.count == 0, "this opset's Split makes equal parts")
        attrs["num_outputs"] = op.count if b.opset >= 18 else None
    else:
        require(vectors.is_nonnegative(lengths), "ONNX's Split has no -1")
        attrs["split"], lengths = (lengths.ints(), None) if b.opset < 13 else (None, int64(b, lengths))
    return b.native_node("Split", [x, lengths], attrs, op.count).outputs


onnx.views("Gather")(lambda n: (Gather(vectors.axis_of(n[0], n["axis"]), wraps=True), n[0], n[1]))


@onnx.emits(Gather)
def _emit_gather(b: Builder, op: Gather, x: Value, indices: Value) -> Value:
    require(not op.batch_dims, "ONNX's Gather has no batch axes")
    if b.opset < NEGATIVE_AXES_SINCE and b.lowering and op.wraps:
        require(vectors.is_nonnegative(indices), "this opset's Gather has no negative indices")
    indices = indices if indices.dtype is dtypes.int32 else int64(b, indices)
    return b.native("Gather", x, indices, axis=vectors.axis_of(x, op.axis))


@onnx.views("Pad")
def _pad(n: Reading) -> View:
    x, op = n[0], Pad(n["mode"])
    require(op.mode in ("constant", "reflect", "edge", "wrap"), "its mode is not known")
    if len(n.inputs) == 1:
        number = n.get("value", 0.0)
        flat, value = n.get("pads") or n["paddings"], n.literal(number, x.dtype) if repr(number) != "0.0" else None
    elif is_dynamic(n[1]) or is_dynamic(n.get(3)) or (n.get(3) and x.shape is None):
        return DynamicPad(op.mode), *n.inputs
    else:
        flat, value = n[1].ints(), n.get(2)
    rows = np.array(flat, np.int64).reshape(2, -1).T
    if (axes := n.get(3)) is not None:
        given, rows = rows, np.zeros((x.rank, 2), np.int64)
        rows[list(axes.ints())] = given
    return op, x, n.literal(rows), value if op.mode == "constant" else None


@onnx.emits(Pad)
def _emit_pad(b: Builder, op: Pad, x: Value, pads: Value, value: Value | None = None) -> Value:
    require(op.mode != "symmetric" and (op.mode != "wrap" or b.opset >= 19), f"this opset has no {op.mode} padding")
    require(b.lowering or pads.tensor is not None, "its amounts would need to be rearranged")
    flat = b(Reshape, b(Transpose((1, 0)), int64(b, pads)), [-1])
    if b.opset < 11:
        return b.native("Pad", x, pads=flat.ints(), mode=op.mode, value=value and value.item())
    return b.native("Pad", x, flat, value, mode=op.mode)


@onnx.emits(DynamicPad)
def _emit_dynamic_pad(b: Builder, op: DynamicPad, *operands: Value | None) -> Value:
    require(b.opset >= (19 if op.mode == "wrap" else 18 if any(operands[3:]) else 11), "this opset's Pad is plainer")
    return b.native("Pad", *operands, mode=op.mode)


@onnx.views("DepthToSpace", "SpaceToDepth")
def _depth_blocks(n: Reading) -> View:
    op = DepthToSpace if n.node.op_type == "DepthToSpace" else SpaceToDepth
    return op(n["blocksize"], blocks_first=n.get("mode", "DCR") == "DCR"), n[0]


@onnx.emits(DepthToSpace, SpaceToDepth)
def _emit_depth_blocks(b: Builder, op: DepthBlocks, x: Value) -> Value:
    require(not op.channels_last, f"ONNX's {op.name} has channels first")
    return b.native(op.name, x, blocksize=op.block, mode=None if op.blocks_first else "CRD")
