"""Writing products of small integers."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.ops.windows import auto_pad_is_reliable, window_attrs
from gir.errors import require
from gir.ir.node import Value
from gir.ops.convolution import Conv, Weights
from gir.ops.linalg import MatMul
from gir.ops.quantization import IntegerProduct
from gir.ops.shapes import Transpose
from gir.ops.spatial import static_pads, to_channels_first, to_channels_last
from gir.rewrite.builder import Builder


@onnx.emits(IntegerProduct)
def _emit_integer_product(
    b: Builder, op: IntegerProduct, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    product = op.product
    if not isinstance(product, Conv):
        require(product == MatMul(), "ONNX multiplies integers only as they are stored")
        require(x.dtype is dtypes.uint8 or w.dtype is dtypes.int8, "ONNX Runtime does not multiply int8 by uint8")
        return b.native("MatMulInteger", x, w, x_zero, w_zero)
    require(b.lowering, "only a conversion writes a convolution of integers")
    require(x.dtype is w.dtype is dtypes.uint8, "its operands are not both uint8")
    require(w_zero is None or w_zero.shape in ((), (1,)), "ConvInteger has one zero point for all the weights")
    conv, w = product.stored_as(b, w, Weights.OIHW)
    if product.channels_last:
        conv, x = conv.replace(channels_last=False), b(Transpose(to_channels_first(conv.rank)), x)
    kernel = conv.kernel_of(w)
    if static_pads(conv.pads(conv.space_of(x), kernel)) is None and not auto_pad_is_reliable(conv, kernel):
        conv, x = conv.unpadded(), conv.pad(b, x, kernel, x_zero)
    attrs = window_attrs(conv, conv.space_of(x), kernel)
    sums = b.native("ConvInteger", x, w, x_zero, w_zero, group=conv.groups, **attrs)
    return b(Transpose(to_channels_last(conv.rank)), sums) if product.channels_last else sums
