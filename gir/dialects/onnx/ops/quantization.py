"""Quantizing and dequantizing."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.ops.convolution import read_convolution
from gir.dialects.onnx.ops.elementwise import element_type
from gir.dialects.onnx.ops.windows import auto_pad_is_reliable
from gir.errors import require
from gir.ir.node import Value
from gir.ops.convolution import Conv
from gir.ops.linalg import MatMul
from gir.ops.quantization import Dequantize, DynamicQuantize, IntegerProduct, Linear, Quantize, QuantizedProduct
from gir.rewrite.builder import Builder


@onnx.views("QuantizeLinear", "DequantizeLinear")
def _linear(n: Reading) -> View:
    scale, zero = n[1], n.get(2)
    op = Quantize if n.node.op_type == "QuantizeLinear" else Dequantize
    dtype = element_type(code) if (code := n.get("output_dtype")) else _implied_dtype(op, scale, zero)
    require(dtype is not dtypes.unknown, "its element type is not known")
    if dtype.is_integer:
        n.ignore("saturate")
    return op(dtype, n.get("axis", 1), n.get("block_size", 0)), n[0], scale, zero


def _implied_dtype(op: type[Linear], scale: Value, zero: Value | None) -> dtypes.DType:
    return scale.dtype if op is Dequantize else zero.dtype if zero else dtypes.uint8


@onnx.emits(Quantize, Dequantize)
def _emit_linear(b: Builder, op: Linear, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = None if op.dtype is _implied_dtype(type(op), scale, zero) else op.dtype
    axis = None if scale.shape == () else op.axis
    return b.native(f"{op.name}Linear", x, scale, zero, axis=axis, block_size=op.block or None, output_dtype=dtype)


onnx.views("DynamicQuantizeLinear")(lambda n: (DynamicQuantize(), n[0]))
onnx.emits(DynamicQuantize)(lambda b, op, x: b.native_node("DynamicQuantizeLinear", [x], {}, outputs=3).outputs)


@onnx.views("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv")
def _integer_product(n: Reading) -> View:
    requantizes = n.node.op_type.startswith("QLinear")
    w, x_zero = n[3 if requantizes else 1], n.get(2)
    require(n[0].dtype.is_integer and w.dtype.is_integer, "its operands are not integers")
    require(x_zero is None or x_zero.shape in ((), (1,)), "its data has several zero points")
    product = Conv(**read_convolution(n, w)) if "Conv" in n.node.op_type else MatMul()
    if isinstance(product, Conv) and isinstance(product.padding, str):
        require(auto_pad_is_reliable(product, product.kernel_of(w)), "the runtimes disagree on its padding")
    return QuantizedProduct(IntegerProduct(product), n[7].dtype) if requantizes else IntegerProduct(product), *n.inputs
