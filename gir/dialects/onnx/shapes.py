"""Operators that read or rearrange a tensor's shape."""

from gir import dtypes
from gir.builder import Builder
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.errors import require
from gir.node import Value
from gir.ops.shapes import Shape, Transpose


@onnx.views("Shape")
def _shape(n: Reading) -> View:
    return Shape(dtypes.int64, n.get("start", 0), n.get("end")), n[0]


@onnx.emits(Shape)
def _emit_shape(b: Builder, op: Shape, x: Value) -> Value:
    require(op.dtype is dtypes.int64, "ONNX's Shape is int64")
    return b.native("Shape", x, start=op.start or None, end=op.end)


@onnx.views("Transpose")
def _transpose(n: Reading) -> View:
    return Transpose(n.get("perm") or tuple(reversed(range(n[0].rank)))), n[0]


onnx.emits(Transpose)(lambda b, op, x: b.native("Transpose", x, perm=op.perm))
