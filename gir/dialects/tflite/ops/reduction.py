"""Operators that combine the elements along some axes."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.ops.sources import result_dtype
from gir.errors import require
from gir.ir.node import Value
from gir.ops import reduction as ops
from gir.ops import vectors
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
    return b.native(_OP_TYPES[type(op)], x, b.constant(op.axes_for(x.rank), dtypes.int32), keep_dims=op.keepdims)


@tflite.views("ARG_MAX", "ARG_MIN")
def _arg_extreme(n: Reading) -> View:
    require(n["output_type"] in (dtypes.int32, dtypes.int64), "its result is not an index")
    return (ops.ArgMax if n.node.op_type == "ARG_MAX" else ops.ArgMin)(n[1].item(), dtype=n["output_type"]), n[0]


@tflite.emits(ops.ArgMax, ops.ArgMin)
def _emit_arg_extreme(b: Builder, op: ops.ArgExtreme, x: Value) -> Value:
    require(not (op.keepdims or op.last), "TFLite gives the first extreme's index, without its axis")
    op_type = "ARG_MAX" if isinstance(op, ops.ArgMax) else "ARG_MIN"
    return b.native(op_type, x, b.constant(op.axis, dtypes.int32), output_type=op.dtype)
