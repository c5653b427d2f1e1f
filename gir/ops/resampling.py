"""Resizing channels-last images with a filter, first along their height and then along their width.

A filter is a table of places and weights for each row of the result. It is worked out in float32 and in the order that
TensorFlow takes, since rounding decides which pixels are read. A dense matrix would spread one NaN over a whole line.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from gir import dtypes, sizes
from gir.errors import require
from gir.ir.types import Type, unknown_shape
from gir.ops.array_syntax import ArrayFormula, count_to, length
from gir.ops.base import Lane
from gir.ops.elementwise.base import as_dtype
from gir.ops.pooling import AveragePool
from gir.ops.resize import interpolation_weight
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

_CUBIC_STEPS = 1024  # TensorFlow looks its cubic up in a table, with so many entries to a pixel.
_LEAST_TOTAL = 1000 * float(np.finfo(np.float32).tiny)


def _up_to(count: Any) -> Any:
    return count_to(count.astype(np.int64)).astype(np.float32)


def _column(count: Any) -> Any:
    return np.expand_dims(_up_to(count), (1,))


def _normalized(weights: Any) -> Any:
    total = np.expand_dims(weights.sum(1), (1,))
    return np.where(np.abs(total) >= _LEAST_TOTAL, weights / total, 0)


def _step(old: Any, new: Any, align_corners: bool) -> Any:
    """How many old pixels lie between two new ones."""
    return np.where((old > 1) & (new > 1), (old - 1) / (new - 1), old / new) if align_corners else old / new


class Resampling(ArrayFormula):
    """Operands: NHWC data, the new height and width, and any other such pairs. The result is float32."""

    skips: ClassVar[bool] = True  # Its tables may name the place just past the end, to read nothing.

    def infer(self, x: Value, size: Value, *pairs: Value) -> Type:
        batch, _, _, channels = x.shape or unknown_shape(4)
        return Type(dtypes.float32, (batch, *(size.as_shape() or unknown_shape(2)), channels))

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return [Lane((0,), (0,))]

    def flops(self, result: Value, x: Value, *others: Any) -> Dim:
        # A filter that covers the image reads every pixel a few times, or a few pixels for every new one.
        return 4 * self._radius() * sizes.maximum(sizes.product(x.dims), sizes.product(result.dims))

    def evaluate(self, x: Any, size: Any, *pairs: Any) -> Any:
        x = x.astype(np.float32)
        batch, channels = length(x, 0), length(x, 3)
        for axis in range(2):
            old, across, new = length(x, 1), length(x, 2), size[axis].astype(np.int64)
            places, weights = self._table(old.astype(np.float32), new.astype(np.float32), *(p[axis] for p in pairs))
            lines = x.reshape(batch, old, across * channels)
            lines = np.pad(lines, [(0, 0), (0, 1), (0, 0)]) if self.skips else lines
            blended = np.expand_dims(weights, (1,)) @ lines.take(places.astype(np.int64), 1)
            x = blended.reshape(batch, new, across, channels).transpose((0, 2, 1, 3))
        return x

    def _table(self, old: Any, new: Any, *entries: Any) -> tuple[Any, Any]:
        """For one axis: the places that each new pixel draws on, and their weights."""
        raise NotImplementedError

    def _radius(self) -> int:
        raise NotImplementedError


class CubicResampling(Resampling):
    """Cubic interpolation, at positions that are rounded to 1/1024 of a pixel."""

    align_corners: bool = False
    half_pixel: bool = False  # This also picks Keys's cubic, and leaves out what lies beyond the edges.

    skips = False

    def _radius(self) -> int:
        return 2

    def _table(self, old: Any, new: Any, *entries: Any) -> tuple[Any, Any]:
        require(not (self.align_corners and self.half_pixel), "it aligns both the corners and the centres")
        index, step = _column(new), _step(old, new, self.align_corners)
        positions = (index + 0.5) * step - 0.5 if self.half_pixel else index * step
        below, offsets = np.floor(positions), np.arange(-1, 3, dtype=np.float32)
        fraction = np.rint((positions - below) * _CUBIC_STEPS) / _CUBIC_STEPS
        weights = interpolation_weight("cubic", np.abs(offsets - fraction), -0.5 if self.half_pixel else -0.75)
        places = below + offsets
        inside = np.minimum(np.maximum(places, 0), old - 1)
        return inside, _normalized(np.where(inside == places, weights, 0)) if self.half_pixel else weights


class AreaResampling(Resampling):
    """Each new pixel is the mean of the area that it covers."""

    align_corners: bool = False

    def _radius(self) -> int:
        return 1

    def decompose(self, b: Builder, *operands: Value) -> Any:
        x, result = operands[0], self.infer(*operands)
        factors: Any = tuple(map(sizes.exact_divide, x.dims[1:3], (result.shape or ())[1:3]))
        if self.align_corners or not all(isinstance(factor, int) for factor in factors):
            return super().decompose(b, *operands)
        pool = AveragePool(True, factors, (1, 1), ((0, 0), (0, 0)), factors)
        return b(pool, as_dtype(b, x, dtypes.float32))

    def _table(self, old: Any, new: Any, *entries: Any) -> tuple[Any, Any]:
        index, step = _column(new), _step(old, new, self.align_corners)
        start, end = index * step, (index + 1) * step
        places = np.floor(start) + _up_to((np.ceil(end) - np.floor(start)).max())
        shared = np.minimum(places + 1, end) - np.maximum(places, start)
        weights = np.where((places < start) & (places + 1 > end), step, shared) / step
        return np.where(places < end, np.minimum(places, old - 1), old), weights


def _lanczos(radius: int, distance: Any) -> Any:
    angle = distance * math.pi
    lobes = radius * np.sin(angle) * np.sin(angle / radius) / (angle * angle)
    return np.where(distance > radius, 0, np.where(distance <= 1e-3, 1, lobes))


def _gaussian(distance: Any) -> Any:
    return np.where(distance < 1.5, np.exp(distance * distance * -2), 0)


def _box(distance: Any) -> Any:
    return ((distance < 0.5).astype(np.float32) + (distance <= 0.5).astype(np.float32)) / 2


def _mitchell(distance: Any) -> Any:
    near = (7 / 6 * distance - 2) * distance * distance + 8 / 9
    far = ((-7 / 18 * distance + 2) * distance - 10 / 3) * distance + 16 / 9
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


class Filter(NamedTuple):
    radius: float
    weight: Callable[[Any], Any]  # Of a pixel at some distance.


FILTERS = {
    **{f"lanczos{radius}": Filter(radius, partial(_lanczos, radius)) for radius in (1, 3, 5)},
    "gaussian": Filter(1.5, _gaussian),
    "box": Filter(1, _box),
    "triangle": Filter(1, partial(interpolation_weight, "linear", a=0)),
    "keyscubic": Filter(2, partial(interpolation_weight, "cubic", a=-0.5)),
    "mitchellcubic": Filter(2, _mitchell),
}


class ScaleAndTranslate(Resampling):
    """Its further operands are the scales and the shifts. A new pixel whose centre lies outside the image is 0."""

    filter: str
    antialias: bool = True  # Then the filter widens as the image shrinks.

    def _radius(self) -> int:
        return math.ceil(FILTERS[self.filter].radius)

    def _table(self, old: Any, new: Any, *entries: Any) -> tuple[Any, Any]:
        (scale, shift), (radius, weight) = entries, FILTERS[self.filter]
        step = 1 / scale
        width, narrowing = (np.maximum(step, 1), np.minimum(1 / step, 1)) if self.antialias else (1, 1)
        centres, reach = (_column(new) + 0.5) * step - step * shift, np.float32(radius) * width
        inside = (centres >= 0) & (centres <= old)
        first = np.where(inside, np.minimum(np.maximum(np.ceil(centres - reach - 0.5), 0), old - 1), 0)
        last = np.minimum(np.maximum(np.floor(centres + reach - 0.5), 0), old - 1)
        places = first + _up_to(np.minimum(2 * np.ceil(reach) + 1, old))
        weights = weight(np.abs((places + 0.5 - centres) * narrowing))
        return np.minimum(places, old), _normalized(np.where(inside & (places <= last), weights, 0))
