"""Layers on quantized tensors, which round where ONNX Runtime's kernels do."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gir import dtypes
from gir.dtypes import DType
from gir.ops import vectors
from gir.ops.base import Lane, Op, lanes_beside
from gir.ops.composed import Composed, Sizeless, plus
from gir.ops.elementwise import Cast, Div, Floor, Mul, Reciprocal, Sub, as_dtype
from gir.ops.linalg import MatMul, last_two_swapped
from gir.ops.normalization import Softmax
from gir.ops.quantization import Dequantize, DynamicQuantize, IntegerProduct, Quantize, is_single
from gir.ops.reduction import ReduceSum
from gir.ops.shapes import Reshape, Transpose

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

_SINGLE = Cast(dtypes.float32)


def _scalar(b: Builder, parameter: Value | None) -> Any:
    return b(Reshape, parameter, []) if parameter and parameter.rank and is_single(parameter) else parameter


def _real(b: Builder, x: Value, scale: Value, zero: Value | None) -> Value:
    return b(Dequantize(dtypes.float32), x, _scalar(b, scale), _scalar(b, zero))


def _rounded(b: Builder, steps: Value, zero: Value | None, dtype: DType) -> Value:
    return b(Quantize(dtype), steps, 1, _scalar(b, zero) or b.constant(0, dtype))


class Requantized(Sizeless):
    """An operator on the real numbers that its operands stand for, quantized again.

    Operands: the result's scale and zero point, `plain` operands that are taken as they are, and then each quantized
    one with its scale and zero point.
    """

    op: Op
    dtype: DType
    plain: int = 0
    shifts_first: bool = False  # The zero point is added before rounding, which decides the ties otherwise.

    def decompose(self, b: Builder, scale: Value, zero: Value | None, *others: Any) -> Value:
        reals = [_real(b, *others[i : i + 3]) for i in range(self.plain, len(others), 3)]
        y, scale, zero = b(self.op, *others[: self.plain], *reals), _scalar(b, scale), _scalar(b, zero)
        if self.shifts_first:
            return _rounded(b, plus(b, b(Div, y, scale), zero and b(_SINGLE, zero)), None, self.dtype)
        return b(Quantize(self.dtype), y, scale, zero or b.constant(0, self.dtype))


class QuantizedSoftmax(Sizeless):
    """Operands: the data, its scale and zero point, and the result's. 1 is a whole number of the result's steps."""

    softmax: Softmax

    def decompose(self, b: Builder, x: Value, x_scale: Value, x_zero: Any, scale: Value, zero: Any) -> Value:
        whole = b(Floor, b(Reciprocal, _scalar(b, scale)))
        return _rounded(b, b(Mul, b(self.softmax, _real(b, x, x_scale, x_zero)), whole), zero, x.dtype)


class QuantizedMean(Composed):
    """Sums the integers, and scales once. Operands: the data, its scale and zero point, and the result's."""

    axes: tuple[int, ...]

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return lanes_beside(self.axes, x.rank)

    def decompose(self, b: Builder, x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value) -> Value:
        total = b(ReduceSum(self.axes, True), b(Sub, b(_SINGLE, x), b(_SINGLE, _scalar(b, x_zero))))
        factor = b(Div, x_scale, b(Mul, scale, b(_SINGLE, vectors.count(b, x, self.axes))))
        return _rounded(b, b(Mul, total, _scalar(b, factor)), zero, x.dtype)


class ScaledIntegerProduct(Sizeless):
    """alpha * (a product of small integers + an int32 bias), in real numbers or quantized again.

    Operands: the data and the weights, each with its scale and zero point, then optionally the bias and the result's
    scale and zero point. The weights may have a scale and a zero point for each column of the result.
    """

    product: MatMul = MatMul()
    alpha: float = 1.0

    def decompose(self, b: Builder, x: Value, x_scale: Value, x_zero: Any, w: Value, *others: Any) -> Value:
        w_scale, w_zero, bias, scale, zero = (*others, None, None, None)[:5]
        x = b(Transpose(last_two_swapped(x.rank)), x) if self.product.transpose_a else x
        w = b(Transpose(last_two_swapped(w.rank)), w) if self.product.transpose_b else w
        sums = plus(b, b(IntegerProduct(MatMul()), x, w, _scalar(b, x_zero), _scalar(b, w_zero)), bias)
        factor = b(_SINGLE, _scalar(b, x_scale))
        factor = b(Mul, factor if self.alpha == 1 else b(Mul, factor, self.alpha), b(_SINGLE, _scalar(b, w_scale)))
        if scale is None or zero is None:
            return as_dtype(b, b(Mul, b(_SINGLE, sums), factor), x_scale.dtype)
        return _rounded(b, b(Mul, b(_SINGLE, sums), b(Div, factor, _scalar(b, scale))), zero, zero.dtype)


class DynamicIntegerProduct(Composed):
    """Quantizes the data over its own range first. Operands: the data, the weights, their scale and zero point."""

    def decompose(self, b: Builder, x: Value, *weights: Value | None) -> Value:
        return b(ScaledIntegerProduct(), *b.results(DynamicQuantize, x), *weights)
