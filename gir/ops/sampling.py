"""Sampling images at positions that are data.

Each `_sample` method takes arrays or traced values, so it is both the evaluator and the decomposition.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes
from gir.errors import require
from gir.ir.types import Type, unknown_shape
from gir.ops.array_syntax import count_to, length, traced
from gir.ops.base import Lane, Op
from gir.ops.elementwise.base import as_dtype, at_least_single
from gir.ops.resize import interpolation_weight
from gir.ops.spatial import to_channels_first, to_channels_last
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


class Sampling(Op):
    def infer(self, *operands: Any) -> Type:
        raise NotImplementedError

    def evaluate(self, *arrays: Any) -> Any:
        return self._sample(*map(at_least_single, arrays))

    def decompose(self, b: Builder, *operands: Any) -> Value:
        if (dtype := operands[0].dtype).is_float and dtype.bits < 32:  # Too coarse for positions.
            wide = (as_dtype(b, x, dtypes.float32) if x.dtype is dtype else x for x in operands)
            return as_dtype(b, b(self, *wide), self.infer(*operands).dtype)
        result: Value = self._sample(*(traced(b, operand) for operand in operands)).value
        return result

    def _sample(self, *operands: Any, **_: Any) -> Any:
        raise NotImplementedError


def _neighbours(mode: str, position: Any) -> list[tuple[Any, Any]]:
    """The places along one axis that a position draws on, with their weights."""
    if mode == "nearest":
        return [(np.rint(position), 1)]
    below = np.floor(position)
    offsets = (0, 1) if mode == "linear" else (-1, 0, 1, 2)
    return [(below + i, interpolation_weight(mode, np.abs(below + i - position), -0.75)) for i in offsets]


def _rounded_outwards(position: Any) -> Any:
    """To the nearest whole number, and from halfway away from 0."""
    below = np.floor(position)
    return np.where((position - below > 0.5) | ((position - below == 0.5) & (position > 0)), below + 1, below)


def _blend(images: Any, which: Any, neighbours: Sequence[list[tuple[Any, Any]]]) -> Any:
    """Weighted sums of pixels of channels-last images. `which` image and the places along each axis broadcast."""
    pixels = images.reshape(-1, length(images, -1))
    total = None
    for corner in itertools.product(*neighbours):
        index = which
        for axis, (place, _) in enumerate(corner, 1):
            size = length(images, axis)
            index = index * size + np.minimum(np.maximum(place.astype(np.int64), 0), size - 1)
        term, weight = pixels.take(index, 0), math.prod(weight for _, weight in corner)
        if not isinstance(weight, int):
            term = term * np.expand_dims(weight, (index.ndim,))
        total = term if total is None else total + term
    return total


class GridSample(Sampling):
    """Operands: channels-first data, and positions from -1 to 1, with the last axis's coordinate first."""

    mode: str
    outside: str  # What lies beyond the edges: zeros, border or reflection.
    align_corners: bool

    def infer(self, x: Value, grid: Value) -> Type:
        return Type(x.dtype, (*x.dims[:2], *grid.dims[1:-1]))

    def _sample(self, x: Any, grid: Any) -> Any:
        require(x.dtype == grid.dtype, "its data and its positions have different types")
        neighbours = []
        for axis in range(2, x.ndim):
            size, share = length(x, axis).astype(grid.dtype), grid.take(x.ndim - 1 - axis, -1) + 1
            position = share / 2 * (size - 1) if self.align_corners else (share * size - 1) / 2
            neighbours.append([self._inside(*pair, size) for pair in _neighbours(self.mode, position)])
        which = np.expand_dims(count_to(length(x, 0)), tuple(range(1, x.ndim - 1)))
        return _blend(x.transpose(to_channels_last(x.ndim)), which, neighbours).transpose(to_channels_first(x.ndim))

    def _inside(self, place: Any, weight: Any, size: Any) -> tuple[Any, Any]:
        if self.outside == "zeros":
            return place, ((place >= 0) & (place < size)).astype(place.dtype) * weight
        if self.outside == "border":
            return place, weight
        period = np.maximum(2 * size - 2, 1) if self.align_corners else 2 * size
        phase = place - np.floor(place / period) * period
        return np.minimum(phase, period - phase - (0 if self.align_corners else 1)), weight

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return [Lane((0, 0), (0,))]


class RoiAlign(Sampling):
    """Operands: NCHW data, boxes (x1, y1, x2, y2), and each box's image. A bin is the mean of a square of samples."""

    bins: tuple[int, int]
    samples: int
    scale: float
    half_pixel: bool

    def infer(self, x: Value, boxes: Value, which: Value) -> Type:
        return Type(x.dtype, (boxes.dims[0], x.dims[1], *self.bins))

    def flops(self, result: Value, *operands: Any) -> Dim:
        return 8 * max(self.samples, 1) ** 2 * math.prod(result.dims)

    def _sample(self, x: Any, boxes: Any, which: Any) -> Any:
        require(self.samples, "its number of samples depends on the boxes")
        neighbours = []
        for axis, bins in enumerate(self.bins):
            start, end = (boxes.take(i - axis, 1) * self.scale - 0.5 * self.half_pixel for i in (1, 3))
            span = end - start if self.half_pixel else np.maximum(end - start, 1)
            steps = ((np.arange(bins * self.samples) + 0.5) / (bins * self.samples)).astype(x.dtype)
            position = np.expand_dims(np.expand_dims(start, (1,)) + np.expand_dims(span, (1,)) * steps, (2 - axis,))
            inside = ((position >= -1) & (position <= length(x, 2 + axis).astype(x.dtype))).astype(x.dtype)
            neighbours.append([(place, weight * inside) for place, weight in _neighbours("linear", position)])
        samples = _blend(x.transpose(to_channels_last(4)), np.expand_dims(which, (1, 2)), neighbours)
        binned = samples.reshape(length(boxes, 0), self.bins[0], self.samples, self.bins[1], self.samples, length(x, 1))
        return (binned.sum(4).sum(2) / self.samples**2).transpose(to_channels_first(4))


class CropAndResize(Sampling):
    """Operands: NHWC data, boxes (y1, x1, y2, x2) from 0 to 1, each box's image, and the size of a crop."""

    extrapolation: float
    nearest: bool = False

    def infer(self, x: Value, boxes: Value, which: Value, size: Value) -> Type:
        (count, _), (_, _, _, channels) = boxes.shape or unknown_shape(2), x.shape or unknown_shape(4)
        return Type(dtypes.float32, (count, *(size.as_shape() or unknown_shape(2)), channels))

    def _sample(self, x: Any, boxes: Any, which: Any, size: Any) -> Any:
        neighbours, inside = [], []
        for axis in range(2):
            count, last = size[axis].astype(np.float32), length(x, 1 + axis).astype(np.float32) - 1
            start, end = (np.expand_dims(boxes.take(i + axis, 1), (1,)) for i in (0, 2))
            index = count_to(size[axis].astype(np.int64)).astype(np.float32)
            spread = start * last + index * ((end - start) * last / np.maximum(count - 1, 1))
            position = np.expand_dims(np.where(count > 1, spread, 0.5 * (start + end) * last), (2 - axis,))
            neighbours.append([(_rounded_outwards(position), 1)] if self.nearest else _neighbours("linear", position))
            inside.append((position >= 0) & (position <= last))
        crops = _blend(x.astype(np.float32), np.expand_dims(which.astype(np.int64), (1, 2)), neighbours)
        return np.where(np.expand_dims(inside[0] & inside[1], (3,)), crops, np.float32(self.extrapolation))


class ProjectiveTransform(Sampling):
    """Operands: NHWC data, transforms for each image or one for all, the new height and width, and a fill value.

    A transform is a 3 by 3 matrix without its last entry, which is 1. It takes a new pixel's (x, y, 1) to its source.
    """

    outside: str  # What lies beyond the edges: the constant fill, the nearest pixel, or the image to reflect or wrap.
    nearest: bool = False

    def infer(self, x: Value, transforms: Value, size: Value, fill: Value) -> Type:
        batch, _, _, channels = x.shape or unknown_shape(4)
        return Type(x.dtype, (batch, *(size.as_shape() or unknown_shape(2)), channels))

    def lanes(self, x: Value, transforms: Value, *others: Any) -> list[Lane]:
        return [Lane((0, 0), (0,), broadcasts=(1,))]

    def _sample(self, x: Any, transforms: Any, size: Any, fill: Any) -> Any:
        rows, columns = (count_to(size[axis].astype(np.int64)).astype(np.float32) for axis in range(2))
        rows, m = np.expand_dims(rows, (1,)), [np.expand_dims(transforms.take(i, 1), (1, 2)) for i in range(8)]
        depth = m[6] * columns + m[7] * rows + 1
        height, width = (length(x, axis).astype(np.float32) for axis in (1, 2))
        down = self._inside((m[3] * columns + m[4] * rows + m[5]) / depth, height)
        across = self._inside((m[0] * columns + m[1] * rows + m[2]) / depth, width)
        which, fill = np.expand_dims(count_to(length(x, 0)), (1, 2)), fill.astype(x.dtype)

        def read(row: Any, column: Any) -> Any:
            exists = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            return np.where(np.expand_dims(exists, (3,)), _blend(x, which, [[(row, 1)], [(column, 1)]]), fill)

        def between(position: Any, at: Callable[[Any], Any]) -> Any:
            below = np.floor(position)
            before, after = (np.expand_dims(weight, (3,)) for weight in (below + 1 - position, position - below))
            return before * at(below).astype(np.float32) + after * at(below + 1).astype(np.float32)

        if self.nearest:
            pixels = read(_rounded_outwards(down), _rounded_outwards(across))
        else:
            pixels = between(down, lambda row: between(across, partial(read, row))).astype(x.dtype)
        return np.where(np.expand_dims(depth == 0, (3,)), fill, pixels)

    def _inside(self, position: Any, size: Any) -> Any:
        if self.outside == "constant":
            return position
        moved = position
        if self.outside == "wrap":
            turns = np.floor(np.abs(position) / np.maximum(size - 1, 1))
            moved = np.where(position < 0, position + size * (turns + 1), position - size * turns)
        elif self.outside == "reflect":
            period = 2 * size
            phase = np.abs(position) - period * np.floor(np.abs(position) / period)
            before = np.where(phase > size, period - phase, phase - 1)
            moved = np.where(position < 0, before, np.where(phase >= size, period - phase - 1, phase))
        moved = np.where((position < 0) | (position > size - 1), moved, position)
        return np.minimum(np.maximum(moved, 0), size - 1)
