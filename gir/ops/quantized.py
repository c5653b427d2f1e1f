"""Operators whose operands and results are integers that stand for real numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import require
from gir.ir.tensor import Tensor
from gir.ir.types import Type, normalize_axis
from gir.ops.base import Effect, Lane, Op
from gir.ops.convolution import Convolution, Weights
from gir.ops.decomposed import Decomposed
from gir.ops.layers import Activated, unactivated
from gir.ops.quantization import Dequantize, Linear, Quantize
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


class Levels(NamedTuple):
    """real = (stored - zero) * scale. Both are vectors, with one entry, or one for each entry of `axis`."""

    scale: Tensor
    zero: Tensor
    axis: int = 0

    @staticmethod
    def of(scale: Any, zero: Any, axis: int = 0) -> Levels:
        scales = np.asarray(scale, np.float32).reshape(-1)
        zeros = np.broadcast_to(np.asarray(zero, np.int64).reshape(-1), scales.shape)
        return Levels(Tensor.of(scales), Tensor.of(zeros.copy()), axis if len(scales) > 1 else 0)

    @property
    def grid(self) -> tuple[float, int]:
        """The one scale and zero point."""
        require(self.scale.size == 1, "it has a scale for each channel")
        return float(self.scale.numpy()[0]), int(self.zero.numpy()[0])

    def retyped(self, old: DType, new: DType) -> Levels:
        """For the same real numbers, between int8 and uint8."""
        return Levels.of(self.scale.numpy(), self.zero.numpy() + 128 * (old.is_signed - new.is_signed), self.axis)

    def operands(self, dtype: DType) -> tuple[Tensor, Tensor | None]:
        """The scale and the zero point, as `Quantize` and `Dequantize` take them."""
        shape = () if self.scale.size == 1 else (self.scale.size,)
        zero = np.broadcast_to(self.zero.numpy(), self.scale.size).reshape(shape)
        is_left_out = dtype.bits > 16 and not zero.any()
        return self.scale.reshape(shape), None if is_left_out else Tensor.of(zero.astype(dtype.numpy), dtype)

    def dequantize(self, b: Builder, x: Value) -> Value:
        return b(Dequantize(dtypes.float32, self.axis), x, *self.operands(x.dtype))

    def quantize(self, b: Builder, x: Value, dtype: DType) -> Value:
        return b(Quantize(dtype, self.axis), x, *self.operands(dtype))


def levels_of(op: Linear, x: Value, scale: Value, zero: Value | None) -> Levels:
    """What a `Quantize` or a `Dequantize` with these operands says of its integers."""
    require(not op.block and scale.dtype is dtypes.float32, "the target has a float32 scale for a tensor or a channel")
    scales = scale.array()
    return Levels.of(scales, zero.array() if zero else 0, normalize_axis(op.axis, x.rank) if scales.size > 1 else 0)


class Quantized(Decomposed):
    """`op` on the real numbers that its operands stand for, with its results quantized. None is for a plain tensor.

    Runtimes compute it in integers, each with roundings of its own. So it is never folded, and no rule looks inside.
    """

    op: Op
    operands: tuple[Levels | None, ...]
    results: tuple[Levels | None, ...]
    types: tuple[DType, ...]  # Of the results, as they are stored.
    on_integers: bool = False  # It only moves the stored integers, so that the levels merely label its results.

    foldable = False

    def effects(self) -> Effect:
        return self.op.effects()

    def infer(self, *operands: Any) -> list[Type]:
        kinds = self.op.infer(*operands)
        kinds = [kinds] if isinstance(kinds, Type) else kinds
        return [Type(dtype, kind.shape) for dtype, kind in zip(self.types, kinds, strict=False)]

    def check(self, *operands: Any) -> None:
        self.op.check(*operands)

    def flops(self, result: Value, *operands: Any) -> Dim:
        return self.op.flops(result, *operands)

    def lanes(self, *operands: Any) -> list[Lane]:
        return self.op.lanes(*operands)

    def decompose(self, b: Builder, *operands: Any) -> list[Value]:
        if self.on_integers:
            return b.results(self.op, *operands)
        op, values, levels = self.op, list(operands), list(self.operands)
        layer = unactivated(op)
        if isinstance(layer, Convolution) and (of_weights := levels[1]) is not None:
            # A runtime knows a quantized layer only if nothing stands between it and its `Dequantize`.
            axis = layer.weights.axes(layer.rank)[of_weights.axis]
            layer, values[1] = layer.stored_as(b, values[1], Weights.OIHW)
            op, levels[1] = op.replace(op=layer) if isinstance(op, Activated) else layer, of_weights._replace(axis=axis)
        real = [own.dequantize(b, x) if own else x for x, own in zip(values, levels, strict=True)]
        results = []
        for result, own, dtype in zip(b.results(op, *real), self.results, self.types, strict=False):
            require(own or result.dtype is dtype, "its result is an integer with no scale")
            results.append(own.quantize(b, result, dtype) if own else result)
        return results
