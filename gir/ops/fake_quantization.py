"""TensorFlow's quantization, which is described by a range of real numbers rather than a scale."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes
from gir.ir.tensor import Array
from gir.ir.types import Type
from gir.ops import vectors
from gir.ops.array_syntax import traced
from gir.ops.base import Lane, Op, Perm, Permuted, Role, lanes_beside
from gir.ops.elementwise import (
    Add,
    And,
    Clip,
    Div,
    Equal,
    Floor,
    Greater,
    Less,
    Maximum,
    Minimum,
    Mul,
    Round,
    Sub,
    Where,
)
from gir.ops.elementwise.base import Composite, finite_range
from gir.ops.levels import Scale, single
from gir.ops.quantization import Dequantize
from gir.ops.reduction import ReduceMax, ReduceMin

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.ops.rows import Rows
    from gir.rewrite.builder import Builder


class Simulated(Composite):
    """Rounds real numbers to 2**bits levels between two bounds. `narrow` leaves the lowest level out."""

    bits: int = 8
    narrow: bool = False

    foldable = False

    def infer(self, x: Value, low: Value, high: Value) -> Type:
        return x.type

    def permuted(self, perm: Perm, x: Value, low: Value, high: Value) -> Permuted | None:
        return Permuted(self, (Role.DATA, Role.FIXED, Role.FIXED)) if low.shape == () else None


class FakeQuantize(Simulated):
    """The bounds are single, or per entry of the last axis, and are first nudged so that zero is a level."""

    divides: bool = False  # By the step, where others multiply by its inverse. At a tie they land a level apart.

    def decompose(self, b: Builder, x: Value, low: Value, high: Value) -> Value:
        first, last = int(self.narrow), 2**self.bits - 1
        empty = b(And, b(Equal, low, 0), b(Equal, high, 0))
        width = b(Where, empty, 1, b(Sub, high, low))
        scale, inverse = b(Div, width, last - first), b(Div, last - first, width)
        zero = b(Floor, b(Add, b(Clip, b(Sub, first, b(Div, low, scale)), first, last), 0.5))
        low, high = b(Mul, b(Sub, first, zero), scale), b(Mul, b(Sub, last, zero), scale)
        shifted = b(Sub, b(Maximum, b(Minimum, x, high), low), low)
        steps = b(Div, shifted, scale) if self.divides else b(Mul, shifted, inverse)
        return b(Mul, b(Floor, b(Add, b(Sub, steps, b(Sub, zero, first)), 0.5)), b(Where, empty, 0, scale))

    def lanes(self, x: Value, low: Value, high: Value) -> list[Lane]:
        return lanes_beside([-1] * low.rank, x.rank)

    def over_rows(self, b: Builder, rows: Rows, x: Value, *bounds: Value) -> Value:
        return b(self, x, *rows.shared(*bounds))


class SymmetricFakeQuantize(Simulated):
    """The levels are whole multiples of one step. If `measures`, the bounds are the operand's own extremes."""

    signed: bool = True
    measures: bool = False

    def decompose(self, b: Builder, x: Value, low: Value, high: Value) -> Value:
        last = 2 ** (self.bits - self.signed) - 1
        first = -last - (not self.narrow) if self.signed else 0
        if self.measures:
            low, high = b(ReduceMin, x), b(ReduceMax, x)
        unbounded = finite_range(dtypes.float32)[1]
        from_low = b(Where, b(Greater, b(Mul, low, first), 0), b(Div, first, low), unbounded)
        from_high = b(Where, b(Greater, high, 0), b(Div, last, high), unbounded)
        low_decides = b(Less, from_low, from_high)
        step = b(Where, low_decides, b(Div, low, first), b(Div, high, last))
        if not self.measures:
            low, high = b(Where, low_decides, low, b(Mul, step, first)), b(Where, low_decides, b(Mul, step, last), high)
            x = b(Maximum, b(Minimum, x, high), low)
        return b(Mul, b(Round, b(Mul, x, b(Minimum, from_low, from_high))), step)


class RangeDequantize(Op):
    """From one of TensorFlow's quantized types, whose values span the range that two scalar operands give.

    With an `axis`, each entry of that has a range of its own.
    """

    mode: str  # "MIN_COMBINED", "MIN_FIRST" or "SCALED"
    narrow: bool = False
    axis: int | None = None

    foldable = False

    def infer(self, x: Value, low: Value, high: Value) -> Type:
        return Type(dtypes.float32, x.shape)

    def _step(self, scale: Scale) -> Any:
        if self.mode != "SCALED":
            return scale.step
        from_high = scale.high / scale.highest
        return np.maximum(scale.low / (scale.lowest + self.narrow), from_high) if scale.lowest else from_high

    def _reals(self, levels: Any, scale: Scale) -> Any:
        if self.mode == "MIN_FIRST":
            return scale.reals(levels)
        if self.mode == "SCALED":
            return single(levels) * self._step(scale)
        return (single(levels) - scale.lowest if scale.lowest else single(levels)) * scale.step + scale.low

    def evaluate(self, x: Array, low: Array, high: Array) -> Any:
        shape = () if self.axis is None else (-1, *[1] * (x.ndim - 1 - self.axis))
        return self._reals(x, Scale(low.reshape(shape), high.reshape(shape), x.dtype))

    def decompose(self, b: Builder, x: Value, low: Value, high: Value) -> Any:
        scale = Scale.along(b, low, high, x.dtype.numpy, x, self.axis)
        if any(value.tensor is None for value in (x, low, high)) or x.dtype.bits > 8:
            return self._reals(traced(b, x), scale).value
        # Weights stay quantized.
        step, offset = self._step(scale).value, self._reals(traced(b, b.constant(0, x.dtype)), scale).value
        step = step if self.axis is None else vectors.reshape(b, step, -1)
        real = b(Dequantize(dtypes.float32, 1 if self.axis is None else self.axis), x, step)
        return b(Add, real, offset) if offset.array().any() else real
