"""Between real numbers and the small integers that stand for them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import known, require
from gir.ops import vectors
from gir.ops.base import Op, Perm, Permuted, Role
from gir.ops.convolution import Conv
from gir.ops.elementwise import (
    ON_ARRAYS,
    Add,
    And,
    Cast,
    Clip,
    Div,
    Equal,
    Floor,
    Maximum,
    Minimum,
    Mul,
    Neg,
    Round,
    SaturatingCast,
    Sub,
    Where,
    finite_range,
)
from gir.ops.indexing import Gather
from gir.ops.reduction import ReduceMax, ReduceMin
from gir.ops.shapes import Range, Reshape, Unsqueeze
from gir.sizes import Dim
from gir.tensor import Array, Tensor
from gir.types import Type, normalize_axis

if TYPE_CHECKING:
    from gir.builder import Builder
    from gir.node import Value

_SINGLE = Cast(dtypes.float32)


class Linear(Op):
    """real = (stored - zero) * scale. The scale and zero point are single, per entry of `axis`, or per block of it."""

    dtype: DType  # Of the result.
    axis: int = 1
    block: int = 0

    def infer(self, x: Value, scale: Value, zero: Value | None = None) -> Type:
        return Type(self.dtype, x.shape)

    def formula(self, b: Builder, x: Any, scale: Any, zero: Any) -> Value:
        """The result from operands that broadcast."""
        raise NotImplementedError

    def evaluate(self, x: Array, scale: Array, zero: Array | None = None) -> Any:
        def spread(parameter: Array) -> Array:
            if parameter.size == 1:
                return parameter.reshape(())
            if self.block:
                return parameter.take(np.arange(x.shape[self.axis]) // self.block, self.axis)
            return parameter.reshape((-1,) + (1,) * (x.ndim - 1 - normalize_axis(self.axis, x.ndim)))

        return self.formula(ON_ARRAYS, x, spread(scale), None if zero is None else spread(zero))

    def permuted(self, perm: Perm, x: Value, scale: Value, zero: Value | None = None) -> Permuted | None:
        role = Role.DATA if self.block else Role.FIXED
        moved = self if _is_single(scale) else self.replace(axis=perm.index(normalize_axis(self.axis, len(perm))))
        return Permuted(moved, (Role.DATA, role, role)[: 2 if zero is None else 3])

    def decompose(self, b: Builder, x: Value, scale: Value, zero: Value | None = None) -> Value:
        def spread(parameter: Value) -> Value:
            parameter = _in_whole_bytes(b, parameter)
            if _is_single(parameter):
                return b(Reshape, parameter, []) if parameter.rank else parameter
            axis = normalize_axis(self.axis, x.rank)
            if self.block:
                blocks = b(Div, b(Range, 0, vectors.size_of(b, x, axis), 1), self.block)
                return b(Gather(axis), b(_SINGLE, parameter), blocks)
            return b(Unsqueeze(tuple(range(1, x.rank - axis))), parameter) if axis < x.rank - 1 else parameter

        if zero is not None and zero.tensor is not None and not zero.array().any():
            zero = None
        return self.formula(b, _in_whole_bytes(b, x), spread(scale), zero and spread(zero))


def _is_single(parameter: Value) -> bool:
    return all(dim == 1 for dim in parameter.dims)


def _in_whole_bytes(b: Builder, x: Value) -> Value:
    """A constant of packed integers, as the narrowest type that every target can store."""
    if (tensor := x.tensor) is None or not (x.dtype.is_integer and x.dtype.bits < 8):
        return x
    return b.constant(Tensor(dtypes.int8, tensor.shape, lambda: tensor.numpy().astype(np.int8)))


class Quantize(Linear):
    """Rounds halves to even, and saturates."""

    def formula(self, b: Builder, x: Any, scale: Any, zero: Any) -> Value:
        steps = b(Div, b(_SINGLE, x), b(_SINGLE, scale))
        steps = b(Round, steps) if self.dtype.is_integer else steps
        steps = steps if zero is None else b(Add, steps, b(_SINGLE, zero))
        if self.dtype.is_float:
            return b(SaturatingCast(self.dtype), steps)
        steps = b(Clip, steps, *finite_range(self.dtype))
        return b(Cast(self.dtype), b(Cast(dtypes.int32), steps) if self.dtype.bits < 8 else steps)


class Dequantize(Linear):
    foldable = False

    def formula(self, b: Builder, x: Any, scale: Any, zero: Any) -> Value:
        steps = b(_SINGLE, x) if zero is None else b(Sub, b(_SINGLE, x), b(_SINGLE, zero))
        return b(Cast(self.dtype), b(Mul, steps, b(_SINGLE, scale)))


class DynamicQuantize(Op):
    """To uint8, over a range that holds zero and every element. The results are the data, the scale and the zero."""

    def infer(self, x: Value) -> tuple[Type, Type, Type]:
        return Type(dtypes.uint8, x.shape), Type(x.dtype, ()), Type(dtypes.uint8, ())

    def evaluate(self, x: Array) -> Any:
        return self.decompose(ON_ARRAYS, x)

    def decompose(self, b: Builder, x: Any) -> tuple[Value, Value, Value]:
        low, high = b(Minimum, b(ReduceMin, x), 0), b(Maximum, b(ReduceMax, x), 0)
        scale = b(Where, b(Equal, low, high), 1, b(Div, b(Sub, high, low), 255))
        zero = b(Quantize(dtypes.uint8), b(Neg, low), scale)
        return b(Quantize(dtypes.uint8), x, scale, zero), scale, zero


class IntegerProduct(Op):
    """A MatMul or a Conv of small integers less their zero points, summed in int32.

    Operands: the data, the weights, and their optional zero points. The weights may have one for each output channel.
    """

    product: Op

    def infer(self, x: Value, w: Value, *zeros: Value | None) -> Type:
        kind = self.product.infer(x, w)
        assert isinstance(kind, Type)
        return Type(dtypes.int32, kind.shape)

    def evaluate(self, *arrays: Any) -> Any:
        return self.decompose(ON_ARRAYS, *arrays)

    def flops(self, result: Value, x: Value, w: Value, *others: Value | None) -> Dim:
        return self.product.flops(result, x, w)

    def per_channel(self, b: Builder, parameter: Any, trailing: int) -> Any:
        """A parameter with an entry for each output channel, for a tensor with so many axes after the channels."""
        return b(Reshape, parameter, [-1] + [1] * trailing) if isinstance(self.product, Conv) else parameter

    def decompose(self, b: Builder, x: Any, w: Any, x_zero: Any = None, w_zero: Any = None) -> Value:
        exact = Cast(dtypes.float64)  # Targets have more kernels for it than for int32, and it holds every sum.
        trailing = len(known(w.shape, "the rank")) - 1
        x, w = b(exact, x), b(exact, w)
        if x_zero is not None:
            x = b(Sub, x, b(exact, x_zero))
        if w_zero is not None:
            w = b(Sub, w, self.per_channel(b, b(exact, w_zero), trailing))
        return b(Cast(dtypes.int32), b(self.product, x, w))


class QuantizedProduct(Op):
    """An `IntegerProduct`, quantized again.

    Operands: the data and the weights, each with its scale and zero point; the result's; and an optional int32 bias.
    """

    sums: IntegerProduct
    dtype: DType

    def infer(self, *operands: Any) -> Type:
        return Type(self.dtype, self.sums.infer(operands[0], operands[3]).shape)

    def evaluate(self, *arrays: Any) -> Any:
        return self.decompose(ON_ARRAYS, *arrays)

    def flops(self, result: Value, *operands: Any) -> Dim:
        return self.sums.flops(result, operands[0], operands[3])

    def decompose(self, b: Builder, *operands: Any) -> Value:
        x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = (*operands, None)[:9]
        sums, trailing = b(self.sums, x, w, x_zero, w_zero), len(known(w.shape, "the rank")) - 2
        if bias is not None:
            sums = b(Add, sums, self.sums.per_channel(b, bias, trailing))
        factor = b(Div, b(Mul, b(_SINGLE, x_scale), b(_SINGLE, w_scale)), b(_SINGLE, scale))
        return b(Quantize(self.dtype), b(Mul, b(_SINGLE, sums), self.sums.per_channel(b, factor, trailing)), 1, zero)


class FakeQuantize(Op):
    """Rounds to 2**bits levels between two bounds, which are first nudged so that zero is a level.

    The bounds are single, or per entry of the last axis. `narrow` leaves the lowest level out.
    """

    bits: int = 8
    narrow: bool = False

    foldable = False

    def infer(self, x: Value, low: Value, high: Value) -> Type:
        return x.type

    def evaluate(self, x: Array, low: Array, high: Array) -> Any:
        return self.decompose(ON_ARRAYS, x, low, high)

    def permuted(self, perm: Perm, x: Value, low: Value, high: Value) -> Permuted | None:
        return Permuted(self, (Role.DATA, Role.FIXED, Role.FIXED)) if low.shape == () else None

    def decompose(self, b: Builder, x: Any, low: Any, high: Any) -> Value:
        first, last = int(self.narrow), 2**self.bits - 1
        empty = b(And, b(Equal, low, 0), b(Equal, high, 0))
        width = b(Where, empty, 1, b(Sub, high, low))
        scale, inverse = b(Div, width, last - first), b(Div, last - first, width)
        zero = b(Floor, b(Add, b(Clip, b(Sub, first, b(Div, low, scale)), first, last), 0.5))
        low, high = b(Mul, b(Sub, first, zero), scale), b(Mul, b(Sub, last, zero), scale)
        steps = b(Mul, b(Sub, b(Maximum, b(Minimum, x, high), low), low), inverse)
        return b(Mul, b(Floor, b(Add, b(Sub, steps, b(Sub, zero, first)), 0.5)), b(Where, empty, 0, scale))


class RangeDequantize(Op):
    """From one of TensorFlow's quantized types, whose values span the range that two scalar operands give."""

    mode: str  # "MIN_COMBINED", "MIN_FIRST" or "SCALED"
    narrow: bool = False

    foldable = False

    def infer(self, x: Value, low: Value, high: Value) -> Type:
        return Type(dtypes.float32, x.shape)

    def _line(self, stored: np.dtype[Any], low: Array, high: Array) -> tuple[Any, Any]:
        """The real value of one step, and of a stored zero."""
        least, greatest = finite_range(dtypes.from_numpy(stored))
        low, high = low.reshape(()), high.reshape(())
        if self.mode == "SCALED":
            return max(low / (least + self.narrow), high / greatest) if least else high / greatest, 0
        scale = (high - low) / (greatest - least)
        if self.mode == "MIN_FIRST" and scale:
            low = np.copysign(np.floor(np.abs(low / scale) + 0.5), low) * scale
        return scale, low - least * scale

    def evaluate(self, x: Array, low: Array, high: Array) -> Any:
        scale, offset = self._line(x.dtype, low, high)
        return x.astype(np.float32) * scale + offset

    def decompose(self, b: Builder, x: Value, low: Value, high: Value) -> Value:
        tensor = known(x.tensor, "a quantized operand that is computed")
        require(x.dtype.bits == 8, f"the target cannot dequantize {x.dtype}")
        scale, offset = self._line(x.dtype.numpy, low.array(), high.array())
        stored = b.constant(Tensor(dtypes.from_numpy(x.dtype.numpy), tensor.shape, tensor.numpy))
        real = b(Dequantize(dtypes.float32), stored, b.constant(scale, dtypes.float32))
        return b(Add, real, float(offset)) if offset else real
