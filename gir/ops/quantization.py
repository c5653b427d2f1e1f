"""Between real numbers and the small integers that stand for them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import known, require
from gir.ir.tensor import Array, Tensor
from gir.ir.types import Type, normalize_axis
from gir.ops import vectors
from gir.ops.base import Lane, Op, Perm, Permuted, Role, Values, lanes_beside
from gir.ops.convolution import Conv
from gir.ops.elementwise import Add, Clip, Div, Equal, Maximum, Minimum, Mul, Neg, Round, SaturatingCast, Sub, Where
from gir.ops.elementwise.base import ON_ARRAYS, Cast, Composite, finite_range
from gir.ops.indexing import Gather
from gir.ops.reduction import ReduceMax, ReduceMin
from gir.ops.shapes import Range, Reshape, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.ops.rows import Rows
    from gir.rewrite.builder import Builder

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
        moved = self if is_single(scale) else self.replace(axis=perm.index(normalize_axis(self.axis, len(perm))))
        return Permuted(moved, (Role.DATA, role, role)[: 2 if zero is None else 3])

    def decompose(self, b: Builder, x: Value, scale: Value, zero: Value | None = None) -> Value:
        def spread(parameter: Value) -> Value:
            parameter = in_whole_bytes(b, parameter)
            if is_single(parameter):
                return b(Reshape, parameter, []) if parameter.rank else parameter
            axis = normalize_axis(self.axis, x.rank)
            if self.block and is_even:
                return b(Unsqueeze((axis + 1,)), parameter)
            if self.block:
                blocks = b(Div, b(Range, 0, vectors.size_of(b, x, axis), 1), self.block)
                return b(Gather(axis), b(_SINGLE, parameter), blocks)
            return b(Unsqueeze(tuple(range(1, x.rank - axis))), parameter) if axis < x.rank - 1 else parameter

        if zero is not None and zero.tensor is not None and not zero.array().any():
            zero = None
        x = in_whole_bytes(b, x)
        # Blocks that fill the axis get one of their own, along which their parameters broadcast.
        is_even = self.block and scale.rank == x.rank < 5 and x.dims[self.axis] == scale.dims[self.axis] * self.block
        if not is_even:
            return self.formula(b, x, spread(scale), zero and spread(zero))
        axis = normalize_axis(self.axis, x.rank)
        before, after = (vectors.sizes_of(b, scale, axes) for axes in (range(axis + 1), range(axis + 1, x.rank)))
        blocked = vectors.reshape(b, x, before, self.block, after)
        return b(Reshape, self.formula(b, blocked, spread(scale), zero and spread(zero)), vectors.shape_of(b, x))

    def lanes(self, x: Value, scale: Value, zero: Value | None = None) -> list[Lane]:
        require(not self.block, "it has a scale for each block")
        return lanes_beside(() if scale.shape in ((), (1,)) else [self.axis], x.rank)

    def over_rows(self, b: Builder, rows: Rows, x: Value, scale: Value, zero: Value | None = None) -> Values:
        require(not self.block, "it has a scale for each block")
        op = self if scale.shape in ((), (1,)) else self.replace(axis=rows.axis(self.axis))
        return b(op, x, *rows.shared(scale, zero))


def is_single(parameter: Value) -> bool:
    return all(dim == 1 for dim in parameter.dims)


def in_whole_bytes(b: Builder, x: Value) -> Value:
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


class DynamicQuantize(Composite):
    """To uint8, over a range that holds zero and every element. The results are the data, the scale and the zero."""

    def infer(self, x: Value) -> tuple[Type, Type, Type]:
        return Type(dtypes.uint8, x.shape), Type(x.dtype, ()), Type(dtypes.uint8, ())

    def decompose(self, b: Builder, x: Value) -> tuple[Value, Value, Value]:
        low, high = b(Minimum, b(ReduceMin, x), 0), b(Maximum, b(ReduceMax, x), 0)
        scale = b(Where, b(Equal, low, high), 1, b(Div, b(Sub, high, low), 255))
        zero = b(Quantize(dtypes.uint8), b(Neg, low), scale)
        return b(Quantize(dtypes.uint8), x, scale, zero), scale, zero


class IntegerProduct(Composite):
    """A MatMul or a Conv of small integers less their zero points, summed in int32.

    Operands: the data, the weights, and their optional zero points. The weights may have one for each output channel.
    """

    product: Op

    def infer(self, x: Value, w: Value, *zeros: Value | None) -> Type:
        kind = self.product.infer(x, w)
        assert isinstance(kind, Type)
        return Type(dtypes.int32, kind.shape)

    def flops(self, result: Value, x: Value, w: Value, *others: Value | None) -> Dim:
        return self.product.flops(result, x, w)

    def lanes(self, x: Value, w: Value, x_zero: Value | None = None, *others: Any) -> list[Lane]:
        require(x_zero is None or x_zero.shape in ((), (1,)), "it has a zero point for each row")
        return [lane for lane in self.product.lanes(x, w) if set(lane.operands[1:]) <= {None}]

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


class QuantizedProduct(Composite):
    """An `IntegerProduct`, quantized again.

    Operands: the data and the weights, each with its scale and zero point; the result's; and an optional int32 bias.
    """

    sums: IntegerProduct
    dtype: DType

    def infer(self, *operands: Any) -> Type:
        return Type(self.dtype, self.sums.infer(operands[0], operands[3]).shape)

    def flops(self, result: Value, *operands: Any) -> Dim:
        return self.sums.flops(result, operands[0], operands[3])

    def lanes(self, *operands: Any) -> list[Lane]:
        require(operands[1].shape in ((), (1,)), "it has a scale for each row")
        return self.sums.lanes(operands[0], operands[3], operands[2])

    def decompose(self, b: Builder, *operands: Any) -> Value:
        x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = operands
        sums, trailing = b(self.sums, x, w, x_zero, w_zero), len(known(w.shape, "the rank")) - 2
        if bias and bias[0] is not None:
            sums = b(Add, sums, self.sums.per_channel(b, bias[0], trailing))
        factor = b(Div, b(Mul, b(_SINGLE, x_scale), b(_SINGLE, w_scale)), b(_SINGLE, scale))
        return b(Quantize(self.dtype), b(Mul, b(_SINGLE, sums), self.sums.per_channel(b, factor, trailing)), 1, zero)
