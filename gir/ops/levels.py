"""The arithmetic of TensorFlow's quantized kernels, in which integer levels span a range of real numbers.

A rounding error can move a result to the next level, so each step is done in the kernels' own order and precision.
They have two sets of conversions, which do not agree: one in float32 for tensors, and one in float64 for scalars.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gir.ops import vectors
from gir.ops.array_syntax import traced

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

_LAST_SINGLE_IN_INT32 = 2**31 - 128


def single(x: Any) -> Any:
    return x.astype(np.float32)


def double(x: Any) -> Any:
    return x.astype(np.float64)


def rounded(x: Any) -> Any:
    """With halves away from zero. Adding all of 0.5 would round up the float just below it, too."""
    return np.sign(x) * np.floor(abs(x) + float(np.nextafter(x.dtype.type(0.5), 0)))


def saturated(x: Any, stored: np.dtype[Any]) -> Any:
    """A float as an integer, truncated, or the nearest that fits."""
    limits = np.iinfo(stored)
    last = min(limits.max, _LAST_SINGLE_IN_INT32) if x.dtype == np.float32 else limits.max
    return np.clip(x, limits.min, last).astype(stored)


class Scale(NamedTuple):
    """The real values of the lowest and the highest level of an integer type, as arrays or traced values."""

    low: Any
    high: Any
    stored: np.dtype[Any]

    @classmethod
    def of(cls, b: Builder, low: Value, high: Value, stored: Any) -> Scale:
        """From two operands of one element each."""
        low, high = (x if x.shape == () else vectors.reshape(b, x) for x in (low, high))
        return cls(traced(b, low), traced(b, high), np.dtype(stored))

    @classmethod
    def along(cls, b: Builder, low: Value, high: Value, stored: Any, x: Value, axis: int | None) -> Scale:
        """From two operands with an element for each entry of an axis of `x`, if there is an axis."""
        if axis is None:
            return cls.of(b, low, high, stored)
        low, high = (vectors.reshape(b, bound, -1, [1] * (x.rank - 1 - axis)) for bound in (low, high))
        return cls(traced(b, low), traced(b, high), np.dtype(stored))

    @property
    def lowest(self) -> int:
        return int(np.iinfo(self.stored).min)

    @property
    def highest(self) -> int:
        return int(np.iinfo(self.stored).max)

    @property
    def steps(self) -> int:
        return self.highest - self.lowest

    @property
    def width(self) -> Any:
        return self.high - self.low

    @property
    def step(self) -> Any:
        return single(double(self.width) / self.steps) if self.stored.itemsize > 2 else self.width / self.steps

    def unless_empty(self, x: Any, otherwise: Any = 0) -> Any:
        return np.where(self.low == self.high, otherwise, x)

    # For tensors

    def reals(self, levels: Any) -> Any:
        step = self.step
        first = self.unless_empty(rounded(self.low / step) * step, self.low)
        return single(levels) * step + (first - self.lowest * step if self.lowest else first)

    def levels(self, reals: Any) -> Any:
        factor = self.unless_empty(single(self.steps / double(self.width)))
        return saturated(rounded(reals * factor) - (rounded(self.low * factor) - self.lowest), self.stored)

    # For scalars

    @property
    def _exact_step(self) -> Any:
        # The kernels stretch the width and then divide it. ONNX Runtime would drop a factor that is so near to 1.
        return double(self.width) * ((self.steps + 1) / self.steps / (self.steps + 1))

    def real(self, level: Any) -> Any:
        step = self._exact_step
        first = rounded(self.low / single(step)) * single(step)
        above_first = (level if isinstance(level, int) else double(single(level))) - self.lowest
        return self.unless_empty(single(double(first) + above_first * step), self.low)

    def unbounded_level(self, real: Any) -> Any:
        """A float64, which may lie beyond the levels."""
        factor = 2 / (2 * self._exact_step)  # It would also merge a reciprocal into the product that follows.
        origin = rounded(double(self.low) * factor)
        if isinstance(real, int):
            level = rounded(real * factor) - origin if real else -origin
        else:
            level = rounded(double(real) * factor) - origin
        return self.unless_empty(level) + self.lowest

    def level(self, real: Any) -> Any:
        return saturated(self.unbounded_level(real), self.stored)
