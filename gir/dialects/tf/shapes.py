"""Operators that read or rearrange a tensor's shape."""

from gir import dtypes
from gir.builder import Builder
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.node import Value
from gir.ops.shapes import Shape, Transpose

tf.maps(Shape, "Shape", dtype="out_type")


@tf.views("Transpose")
def _transpose(n: Reading) -> View:
    return Transpose(n[1].ints()), n[0]


@tf.emits(Transpose)
def _emit_transpose(b: Builder, op: Transpose, x: Value) -> Value:
    return b.native("Transpose", x, b.constant(op.perm, dtypes.int32))
