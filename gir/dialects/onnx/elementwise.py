"""Elementwise operators."""

from gir.dialects.base import Reading, View
from gir.dialects.onnx import codec
from gir.dialects.onnx.dialect import onnx
from gir.errors import known
from gir.ops import elementwise as ops

onnx.maps(ops.Add, "Add")
onnx.maps(ops.Sub, "Sub")
onnx.maps(ops.Mul, "Mul")
onnx.maps(ops.Tanh, "Tanh")
onnx.emits(ops.Cast)(lambda b, op, x: b.native("Cast", x, to=op.dtype))


@onnx.views("Cast")
def _cast(n: Reading) -> View:
    return ops.Cast(known(codec.DTYPES.get(n["to"]), "its element type")), n[0]
