"""Writing products of integers."""

from gir.dialects.onnx.dialect import onnx
from gir.errors import require
from gir.ir.node import Value
from gir.ops.linalg import MatMul
from gir.ops.quantization import IntegerProduct
from gir.rewrite.builder import Builder


@onnx.emits(IntegerProduct)
def _emit_integer_product(b: Builder, op: IntegerProduct, *operands: Value | None) -> Value:
    require(op.product == MatMul(), "it is not a plain matrix product")
    return b.native("MatMulInteger", *operands)
