"""Operators that combine the elements along some axes."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format.tensors import OUTPUT_DTYPES
from gir.dialects.tflite.ops.shapes import int32, scalar
from gir.dialects.tflite.ops.sources import result_dtype
from gir.errors import require
from gir.ir.node import Value
from gir.ir.types import normalize_axis
from gir.ops import reduction as ops
from gir.ops import vectors
from gir.ops.elementwise import BitwiseNot, Equal, Neg, Sub, as_dtype
from gir.ops.sequences import moved_axis
from gir.ops.shapes import Range, Rank, Unsqueeze
from gir.rewrite.builder import Builder

_REDUCTIONS = {
    "SUM": ops.ReduceSum,
    "MEAN": ops.ReduceMean,
    "REDUCE_PROD": ops.ReduceProd,
    "REDUCE_MAX": ops.ReduceMax,
    "REDUCE_MIN": ops.ReduceMin,
    "REDUCE_ANY": ops.ReduceAny,
    "REDUCE_ALL": ops.ReduceAll,
}
_OP_TYPES: dict[type, str] = {op: op_type for op_type, op in _REDUCTIONS.items()}

tflite.reads(ops.CumSum, "CUMSUM", exclusive="exclusive", reverse="reverse")
tflite.views("TOPK_V2")(lambda n: (ops.TopK(dtype=result_dtype(n, 1, dtypes.int32)), n[0], n[1]))


@tflite.views(*_REDUCTIONS)
def _reduce(n: Reading) -> View:
    op, x, axes = _REDUCTIONS[n.node.op_type], n[0], n[1]
    if axes.tensor is None:
        return ops.DynamicReduction(op(None, n["keep_dims"])), x, axes
    return op.over(x, sorted(set(vectors.axes_of(x, axes.ints()))), n["keep_dims"]), x


@tflite.emits(*_REDUCTIONS.values())
def _emit_reduce(b: Builder, op: ops.Reduction, x: Value) -> Value:
    if x.shape is None and op.axes is None:
        require(b.lowering, "the rank is not known")
        axes = b(Range, 0, b(Rank, x), 1)
    else:
        axes = b.constant(op.axes if x.shape is None else op.axes_for(x.rank), dtypes.int32)
    return b.native(_OP_TYPES[type(op)], x, axes, keep_dims=op.keepdims)


@tflite.emits(ops.DynamicReduction)
def _emit_dynamic_reduce(b: Builder, op: ops.DynamicReduction, x: Value, axes: Value) -> Value:
    require(type(op.reduction) in _OP_TYPES, "TFLite has no such reduction")
    return b.native(_OP_TYPES[type(op.reduction)], x, int32(b, axes), keep_dims=op.reduction.keepdims)


@tflite.emits(ops.CumSum)
def _emit_running_sum(b: Builder, op: ops.CumSum, x: Value, axis: Value) -> Value:
    return b.native("CUMSUM", x, scalar(b, int32(b, axis)), exclusive=bool(op.exclusive), reverse=bool(op.reverse))


@tflite.emits(ops.TopK)
def _emit_top_k(b: Builder, op: ops.TopK, x: Value, k: Value) -> list[Value]:
    axis, last = (op.axis, -1) if op.axis == -1 else (normalize_axis(op.axis, x.rank), x.rank - 1)
    require(b.lowering or (op.largest and axis == last), "TFLite finds the largest along the last axis")

    def in_order(x: Value) -> Value:
        return x if op.largest else b(Neg if x.dtype.is_float else BitwiseNot, x)

    inputs = [moved_axis(b, in_order(x), axis, last), scalar(b, int32(b, k))]
    values, indices = b.native_node("TOPK_V2", inputs, {OUTPUT_DTYPES: (x.dtype, dtypes.int32)}, 2).outputs
    return [in_order(moved_axis(b, values, last, axis)), vectors.cast(b, moved_axis(b, indices, last, axis), op.dtype)]


@tflite.views("ARG_MAX", "ARG_MIN")
def _arg_extreme(n: Reading) -> View:
    require(n["output_type"] in (dtypes.int32, dtypes.int64), "its result is not an index")
    return (ops.ArgMax if n.node.op_type == "ARG_MAX" else ops.ArgMin)(n[1].item(), dtype=n["output_type"]), n[0]


@tflite.emits(ops.ArgMax, ops.ArgMin)
def _emit_arg_extreme(b: Builder, op: ops.ArgExtreme, x: Value) -> Value:
    is_plain = not (op.keepdims or op.last) and op.dtype in (dtypes.int32, dtypes.int64) and x.dtype is not dtypes.int64
    if is_plain:
        op_type = "ARG_MAX" if op.greatest else "ARG_MIN"
        return b.native(op_type, x, b.constant(op.axis, dtypes.int32), output_type=op.dtype)
    require(b.lowering, "TFLite gives the first extreme's index, without its axis")
    if op.keepdims:
        return b(Unsqueeze((op.axis,)), b(op.replace(keepdims=False), x))
    if op.last:
        from_end = b(op.replace(last=False), vectors.take(b, x, op.axis, step=-1))
        return b(Sub, as_dtype(b, b(Sub, vectors.size_of(b, x, op.axis), 1), op.dtype), from_end)
    if x.dtype is dtypes.int64:
        extreme = b((ops.ReduceMax if op.greatest else ops.ReduceMin).over(x, [op.axis], True), x)
        return b(ops.ArgMax(op.axis, dtype=op.dtype), int32(b, b(Equal, x, extreme)))
    return as_dtype(b, b(op.replace(dtype=dtypes.int32), x), op.dtype)
