"""Computing on levels whose range is known only at run time, as TensorFlow's Quantized kernels do.

Each tensor of levels comes with two float32 scalars, the real values of its lowest and highest level.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.errors import require
from gir.ir.types import Type, broadcast_shapes
from gir.ops import vectors
from gir.ops.array_syntax import count_to, length, traced
from gir.ops.base import Op
from gir.ops.convolution import Conv
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise import Maximum, Minimum
from gir.ops.indexing import Concat
from gir.ops.levels import Scale, double, rounded, saturated, single
from gir.ops.linalg import MatMul
from gir.ops.pooling import AveragePool
from gir.ops.quantization import IntegerProduct
from gir.ops.resize import Resize
from gir.ops.shapes import Fill, Size, Transpose
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

_BOUND = Type(dtypes.float32, ())
_UNBOUNDED = float(np.finfo(np.float32).max)
_ONE = 1 << 16  # In the fixed-point numbers with which levels are narrowed.
_WHOLE_WEIGHT = 1 << 7  # Of an interpolation.


class OnLevels(Decomposed):
    """Its results are levels, and the two ends of their range."""

    def levels_type(self, *operands: Any) -> Any:
        return Type(operands[0].dtype, operands[0].shape)

    def infer(self, *operands: Value) -> list[Type]:
        return [self.levels_type(*operands), _BOUND, _BOUND]

    def flops(self, result: Value, *operands: Value) -> Dim:
        return sizes.product(result.dims)


def _results(levels: Any, scale: Scale) -> list[Value]:
    return [levels.value, scale.low.value, scale.high.value]


class RangeQuantize(OnLevels):
    """From float32, over a range that is first widened to hold zero and to be no narrower than `least_width`.

    With an `axis`, each entry of that has a range of its own.
    """

    dtype: DType
    mode: str  # "MIN_COMBINED", "MIN_FIRST" or "SCALED"
    to_even: bool = False
    narrow: bool = False
    least_width: float = 0.01  # As a share of the larger bound, or of 1.
    axis: int | None = None

    def infer(self, *operands: Value) -> list[Type]:
        x, low, _ = operands
        bound = _BOUND if self.axis is None else Type(dtypes.float32, low.shape)
        return [Type(self.dtype, x.shape), bound, bound]

    def decompose(self, b: Builder, x: Value, low: Value, high: Value) -> list[Value]:
        given = Scale.along(b, low, high, self.dtype.numpy, x, self.axis)
        least_width = np.maximum(np.maximum(abs(given.low), abs(given.high)), 1) * self.least_width
        scale = given._replace(low=np.minimum(given.low, 0))
        scale = scale._replace(high=np.maximum(np.maximum(given.high, scale.low + least_width), 0))
        if self.mode == "MIN_FIRST":
            levels = scale.levels(traced(b, x))
        elif self.mode == "SCALED":
            levels, scale = self._scaled(traced(b, x), scale)
        else:
            steps = (_within(traced(b, x), scale) - scale.low) * single(scale.steps / double(scale.width))
            levels = saturated(rounded(steps + scale.lowest) if scale.lowest else steps + 0.5, scale.stored)
        if self.axis is not None:
            scale = scale._replace(low=scale.low.reshape(-1), high=scale.high.reshape(-1))
        return _results(levels, scale)

    def _scaled(self, x: Any, scale: Scale) -> tuple[Any, Scale]:
        first, last = scale.lowest + self.narrow, scale.highest
        from_low = np.where(first * scale.low > 0, first / scale.low, _UNBOUNDED)
        factor = np.minimum(from_low, np.where(scale.high > 0, last / scale.high, _UNBOUNDED))
        low = np.where(factor == _UNBOUNDED, 0, first / factor) if first > 0 else first / factor  # Never a denormal.
        scale = scale._replace(low=low, high=last / factor)
        return saturated((np.rint if self.to_even else rounded)(_within(x, scale) * factor), scale.stored), scale


def _within(x: Any, scale: Scale) -> Any:
    return np.maximum(np.minimum(x, scale.high), scale.low)


class UsedRange(OnLevels):
    """Only a range: from the least of some levels, or from zero if that is less, to the greatest."""

    def infer(self, *operands: Value) -> list[Type]:
        return [_BOUND, _BOUND]

    def flops(self, result: Value, *operands: Value) -> Dim:
        return 2 * sizes.product(operands[0].dims)

    def decompose(self, b: Builder, x: Value, low: Value, high: Value) -> list[Value]:
        scale, levels = Scale.of(b, low, high, x.dtype.numpy), traced(b, x if x.shape else vectors.reshape(b, x, -1))
        return [np.minimum(scale.real(levels.min()), 0).value, scale.real(levels.max()).value]


class Requantize(OnLevels):
    """From 32 bits to 8, over the range that two more operands give, or else over the one that is used."""

    def levels_type(self, x: Value, *bounds: Value) -> Type:
        return Type(dtypes.quint8, x.shape)

    def decompose(self, b: Builder, x: Value, low: Value, high: Value, *wanted: Value) -> list[Value]:
        new_low, new_high = wanted or UsedRange().decompose(b, x, low, high)
        old, new = Scale.of(b, low, high, np.int32), Scale.of(b, new_low, new_high, np.uint8)
        width = double(new.width)
        factor = new.unless_empty(255 * _ONE * double(old.width) / width).astype(np.int64)
        middle = (old.low + old.high) * 0.5 * new.unless_empty(single(255 / width)) * _ONE
        origin = new.unless_empty(rounded(double(new.low) * 255 * _ONE / width))
        offset = (double(middle.astype(np.int64)) - origin) / _ONE + 0.5
        # The kernel reads a level by way of float32. Its shifts are here a scaling that the last cast truncates.
        levels = double(single(traced(b, x)).astype(np.int64) * factor) * (2**-32 / _ONE) + offset
        return _results(saturated(levels, new.stored), new)


class KeepingRange(OnLevels):
    """An operator that works on the levels themselves. Its own operands come first, and then the range."""

    op: Op

    def levels_type(self, *operands: Value) -> Any:
        return self.op.infer(*operands[:-2])

    def flops(self, result: Value, *operands: Value) -> Dim:
        return self.op.flops(result, *operands[:-2])

    def decompose(self, b: Builder, *operands: Value) -> list[Value]:
        x, *others, low, high = operands
        if isinstance(self.op, AveragePool):
            # The mean is truncated. A whole one may come out just too low, but by less than the next is away.
            means = traced(b, b(self.op, single(traced(b, x)).value))
            levels = (means + 0.5 / int(np.prod(self.op.kernel))).astype(x.dtype.numpy)
        elif isinstance(self.op, Resize):
            levels = _interpolated(self.op.coordinates, traced(b, x), traced(b, others[0]))
        else:
            levels = traced(b, b(self.op, x, *others))
        return _results(levels, Scale.of(b, low, high, x.dtype.numpy))


def _interpolated(coordinates: str, images: Any, size: Any) -> Any:
    """Bilinear, with weights of seven bits. Quotients of integers are truncated."""

    def neighbours(axis: int) -> tuple[Any, Any, Any]:
        old, new = length(images, axis), size[axis - 1].astype(np.int64)
        places, step = single(count_to(new)), single(old) / single(new)
        if coordinates == "align_corners":
            step = single(old - 1) / single(np.maximum(new - 1, 1))
        places = (places + 0.5) * step - 0.5 if coordinates == "half_pixel" else places * step
        after = np.minimum(np.ceil(places).astype(np.int64), old - 1)
        before = np.minimum(np.maximum(np.floor(places).astype(np.int64), 0), after)
        weights = ((places - np.floor(places)) * _WHOLE_WEIGHT).astype(np.int32)
        return before, after, weights.reshape(-1, *[1] * (3 - axis))

    (above, below, down), (left, right, across) = neighbours(1), neighbours(2)
    lefts, rights = (images.take(side, 2).astype(np.int32) for side in (left, right))
    rows = lefts * _WHOLE_WEIGHT + (rights - lefts) * across
    top = rows.take(above, 1)
    mixed = top + (rows.take(below, 1) - top) / _WHOLE_WEIGHT * down
    return ((mixed + _WHOLE_WEIGHT // 2) / _WHOLE_WEIGHT).astype(images.dtype)


class RectifyLevels(OnLevels):
    """Raises what is below the level of zero, and lowers what is above that of `ceiling`."""

    ceiling: int | None = None

    def decompose(self, b: Builder, x: Value, low: Value, high: Value) -> list[Value]:
        scale = Scale.of(b, low, high, x.dtype.numpy)
        last = scale.highest if self.ceiling is None else scale.level(self.ceiling)
        return _results(np.clip(traced(b, x), scale.level(0), last), scale)


class ConcatLevels(OnLevels):
    """Over a range that holds all the others. Operands: all the levels, all the lower ends, all the upper ends."""

    axis: int

    def levels_type(self, *operands: Value) -> Any:
        return Concat(self.axis).infer(*operands[: len(operands) // 3])

    def decompose(self, b: Builder, *operands: Value) -> list[Value]:
        count, stored = len(operands) // 3, operands[0].dtype.numpy
        scales = [Scale.of(b, operands[count + i], operands[2 * count + i], stored) for i in range(count)]
        low = np.minimum(reduce(np.minimum, [scale.low for scale in scales]), 0)
        high = reduce(np.maximum, [scale.high for scale in scales])
        if stored.kind == "i":
            high = np.maximum(abs(low), abs(high))
            low = -high
        whole, parts = Scale(low, high, stored), []
        for x, scale in zip(operands, scales, strict=False):
            fits = (scale.low == low) & (scale.high == high)
            if fits.value.tensor is not None and fits.value.item():
                parts.append(x)
            else:
                parts.append(np.where(fits, traced(b, x), whole.levels(scale.reals(traced(b, x)))).value)
        return _results(traced(b, b(Concat(self.axis), *parts)), whole)


class Widening(OnLevels):
    """Combines two tensors of 8 bits into one of 32. Operands: both, then the range of each."""

    def levels_type(self, x: Value, y: Value, *bounds: Value) -> Type:
        return Type(dtypes.qint32, broadcast_shapes(x.shape, y.shape))

    def decompose(self, b: Builder, x: Value, y: Value, *bounds: Value) -> list[Value]:
        scales = Scale.of(b, bounds[0], bounds[1], x.dtype.numpy), Scale.of(b, bounds[2], bounds[3], y.dtype.numpy)
        return _results(*self.combine(b, traced(b, x), traced(b, y), *scales))

    def combine(self, b: Builder, x: Any, y: Any, x_scale: Scale, y_scale: Scale) -> tuple[Any, Scale]:
        raise NotImplementedError


def _scale_of_sum(x: Scale, y: Scale, headroom: int) -> Scale:
    high = np.maximum(np.maximum(x.high, y.high), -np.minimum(x.low, y.low)) * headroom
    return Scale(-high, high, np.dtype(np.int32))


def _scale_of_product(x: Scale, y: Scale) -> Scale:
    high = x.step * y.step * 2**31
    return Scale(-high, high, np.dtype(np.int32))


class AddLevels(Widening):
    def combine(self, b: Builder, x: Any, y: Any, x_scale: Scale, y_scale: Scale) -> tuple[Any, Scale]:
        total = _scale_of_sum(x_scale, y_scale, 1 << 14)

        def widened(levels: Any, scale: Scale, is_scalar: Any) -> Any:
            """On the line through the first two levels, except that the kernel converts one scalar by itself."""
            first, second = (total.unbounded_level(scale.real(level)).astype(np.int32) for level in (0, 1))
            step, wide = second - first, levels.astype(np.int32)
            if is_scalar.value.tensor is None or is_scalar.value.item():
                only = wide.reshape(-1).max()
                first = np.where(is_scalar, total.level(scale.real(only)) - only * step, first)
            return wide * step + first

        x_is_scalar, y_is_scalar = _has_one_element(b, x.value), _has_one_element(b, y.value)
        return widened(x, x_scale, x_is_scalar) + widened(y, y_scale, y_is_scalar & ~x_is_scalar), total


def _has_one_element(b: Builder, x: Value) -> Any:
    if any(sizes.differ(dim, 1) for dim in x.shape or ()):
        return traced(b, b.constant(False))
    return traced(b, b(Size, x)) == 1


class BiasAddLevels(Widening):
    def combine(self, b: Builder, x: Any, y: Any, x_scale: Scale, y_scale: Scale) -> tuple[Any, Scale]:
        total = _scale_of_sum(x_scale, y_scale, 1 << 17)
        return total.levels(x_scale.reals(x)) + (total.levels(y_scale.reals(y)) + total.level(0)), total


def _zero(scale: Scale) -> Any:
    return scale.unbounded_level(0).astype(np.int32)


class MulLevels(Widening):
    def combine(self, b: Builder, x: Any, y: Any, x_scale: Scale, y_scale: Scale) -> tuple[Any, Scale]:
        products = (x.astype(np.int32) - _zero(x_scale)) * (y.astype(np.int32) - _zero(y_scale))
        return products, _scale_of_product(x_scale, y_scale)


class ProductOfLevels(Widening):
    """A MatMul or a Conv.

    An integer product takes only a zero point that is itself a level. Where a range may lack zero, it is given the
    zero point's low byte, and what that leaves out is added afterwards.
    """

    product: Op

    def levels_type(self, x: Value, w: Value, *bounds: Value) -> Type:
        return Type(dtypes.qint32, IntegerProduct(self.product).infer(x, w).shape)

    def flops(self, result: Value, *operands: Value) -> Dim:
        return self.product.flops(result, *operands[:2])

    def combine(self, b: Builder, x: Any, y: Any, x_scale: Scale, y_scale: Scale) -> tuple[Any, Scale]:
        op, data, weights = self.product, x.value, y.value
        if isinstance(op, MatMul):
            data = b(Transpose((1, 0)), data) if op.transpose_a else data
            weights = b(Transpose((1, 0)), weights) if op.transpose_b else weights
            op = MatMul()
        else:
            assert isinstance(op, Conv)
            data = _from_first_window(b, op, data, weights)
        (x_zero, x_rest), (w_zero, w_rest) = _split_zero(x_scale), _split_zero(y_scale)

        def ones(*shape: vectors.Part) -> Value:
            return b(Fill, vectors.vector(b, *shape), b.constant(1, dtypes.uint8))

        def sums(op: Op, *operands: Any) -> Any:
            return traced(b, b(IntegerProduct(op), *operands))

        window = vectors.sizes_of(b, weights, range(weights.rank - 1))

        def product(w: Value, zero: Value | None) -> Any:
            total = sums(op, data, w, x_zero.value, zero)
            if x_rest is None:
                return total
            counted = sums(op.unpadded() if isinstance(op, Conv) else op, ones(1, window), w, None, zero)
            if isinstance(op, Conv) and op.padded and not _is_bounded(x_scale.low.value, Minimum):
                # The kernel pads with the low byte too, unless the zero point is negative.
                inside = sums(op, ones(1, vectors.sizes_of(b, data, (1, 2, 3))), w, None, zero)
                counted = np.where(x_rest > 0, inside, counted)
            return total + x_rest * counted

        total = product(weights, w_zero.value)
        if w_rest is not None:
            total = total + w_rest * product(ones(window, 1), None)
        return total, _scale_of_product(x_scale, y_scale)


def _split_zero(scale: Scale) -> tuple[Any, Any]:
    """The low byte of the zero point, and by how much that is greater; None if it never is."""
    zero = _zero(scale)
    if _is_bounded(scale.low.value, Minimum) and _is_bounded(scale.high.value, Maximum):
        return zero.astype(np.uint8), None
    byte = zero % 256
    return byte.astype(np.uint8), byte - zero


def _is_bounded(x: Value, by: type[Minimum | Maximum]) -> bool:
    """Whether taking the minimum, or the maximum, with zero would provably change nothing."""
    limits: Sequence[Value] = x.node.operands if x.tensor is None and isinstance(x.op, by) else [x]
    return any(limit.tensor is not None and by.function(limit.item(), 0) == limit.item() for limit in limits)


def _from_first_window(b: Builder, op: Conv, x: Value, w: Value) -> Value:
    """Where long strides leave data over, the kernel skips about half of that at the start."""
    for axis, stride, size in zip((1, 2), op.strides, op.kernel_of(w), strict=True):
        require(isinstance(size, int), "the window's size is not known")
        if stride - (size if op.padded else 2) > 1:
            extent = length(traced(b, x), axis)
            spare = (extent - 1) % stride + 1 - size if op.padded else (extent - size) % stride - 1
            x = vectors.take(b, x, axis, (np.maximum(spare, 0) / 2).value)
    return x
