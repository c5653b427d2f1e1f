"""Resizing by interpolation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from gir import sizes
from gir.dtypes import DType
from gir.errors import require
from gir.ir.tensor import Array
from gir.ir.types import Type, unknown_shape
from gir.ops.array_syntax import count_to, length, traced
from gir.ops.base import Lane, Perm
from gir.ops.spatial import Spatial
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

CROP = "tf_crop_and_resize"
_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_HALFWAY_SLACK = 1e-6  # ONNX Runtime takes a position that is this close for halfway.
_TRIAL_SIZES = (1, 2, 3, 7, 1000, 4099)


def interpolation_weight(mode: str, distance: Any, a: float) -> Any:
    """How much an element counts at this distance. `a` shapes the cubic."""
    if mode == "linear":
        return np.maximum(1 - distance, 0)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


class Resize(Spatial):
    """Operands: the data, then for `axes` either their new sizes or their scales, then an optional region.

    The parameters have ONNX's meanings. Positions are worked out in float32, as the runtimes do it.
    """

    rank: int
    axes: tuple[int, ...]
    mode: Literal["nearest", "linear", "cubic"]
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    extrapolation: float = 0.0
    aspect: str = "stretch"
    steps: bool = False  # Multiplies by old / new where ONNX divides by new / old, which can pick another neighbour.
    dtype: DType | None = None  # The result's, if the data is first cast.

    def infer(self, x: Value, new: Value | None, scales: Value | None = None, region: Value | None = None) -> Type:
        shape = list(x.shape or unknown_shape(self.rank))
        require(len(shape) == self.rank, "the data has the wrong rank")
        resized = unknown_shape(len(self.axes))
        if new is not None and self.aspect == "stretch":
            resized = new.as_shape() or resized
        elif scales is not None and scales.tensor is not None and region is None:
            resized = tuple(_scaled(shape[axis], scale) for axis, scale in zip(self.axes, scales.array(), strict=True))
        for axis, size in zip(self.axes, resized, strict=True):
            shape[axis] = size
        return Type(self.dtype or x.dtype, tuple(shape))

    def flops(self, result: Value, x: Value, *others: Any) -> Dim:
        taps: int = _TAPS[self.mode] ** sum(old != new for old, new in zip(x.dims, result.dims, strict=True))
        return 0 if self.mode == "nearest" else 2 * taps * sizes.product(result.dims)

    def flipped(self, perm: Perm) -> Self:
        return super().flipped(perm).replace(axes=tuple(map(perm.index, self.axes)))

    def changes(self, x: Value, new: Value | None, scales: Value | None) -> dict[int, tuple[Dim, Dim]] | None:
        """The old and new size of each axis that may change, if nothing but those decides what is sampled."""
        if self.coordinates == CROP or self.aspect != "stretch" or (scales is not None and scales.tensor is None):
            return None
        before, after = x.shape or unknown_shape(self.rank), self.infer(x, new, scales).shape or ()
        for axis, scale in zip(self.axes, scales.array().tolist(), strict=True) if scales else ():
            numerator, denominator = scale.as_integer_ratio()
            if after[axis] * denominator != before[axis] * numerator:
                return None
        return {axis: (before[axis], after[axis]) for axis in self.axes if before[axis] != after[axis]}

    def samples_like(self, other: Resize, old: Dim, new: Dim) -> bool:
        """Whether another way to map and round positions gives the same along an axis of these sizes."""
        names = ("coordinates", "rounding", "steps") if self.mode == "nearest" else ("coordinates",)
        if all(getattr(self, name) == getattr(other, name) for name in names):
            return True
        if isinstance(old, int) and isinstance(new, int):
            trials = [(old, new)]
        elif isinstance(factor := sizes.exact_divide(new, old), int):
            trials = [(size, size * factor) for size in _TRIAL_SIZES]
        else:
            return False
        return all(np.allclose(self._samples(*trial), other._samples(*trial), rtol=1e-6, atol=1e-6) for trial in trials)

    def _samples(self, old: int, new: int) -> Any:
        with np.errstate(all="ignore"):
            positions = self._positions(np.float32(old), np.float32(new), np.float32(new) / np.float32(old), None)
        return np.clip(self._rounded(positions) if self.mode == "nearest" else positions, 0, old - 1)

    def evaluate(self, x: Array, new: Array | None, scales: Array | None = None, region: Array | None = None) -> Any:
        whole = scales is not None and not (np.take(x.shape, self.axes) * scales % 1).any()
        return self._resize(self.axes, whole, x, new, scales, region)

    def decompose(
        self, b: Builder, x: Value, new: Value | None, scales: Value | None = None, region: Value | None = None
    ) -> Value:
        changes = self.changes(x, new, scales)
        axes = self.axes if changes is None else tuple(changes)
        operands = (traced(b, value) for value in (x, new, scales, region))
        result: Value = self._resize(axes, changes is not None, *operands).value
        return result

    # From here on, the data may be arrays or traced values.

    def _resize(self, axes: tuple[int, ...], whole: bool, x: Any, new: Any, scales: Any, region: Any) -> Any:
        by_lengths = self.coordinates in ("align_corners", CROP)
        require(scales is None or whole or not by_lengths, "the runtimes disagree where a scale gives no whole size")
        kind = x.dtype if self.dtype is None else self.dtype.numpy
        require(self.mode == "nearest" or kind.kind == "f", "the runtimes round interpolated integers differently")
        x = x.astype(kind if self.mode == "nearest" else np.result_type(kind, np.float32))
        olds = [length(x, axis).astype(np.float32) for axis in self.axes]
        if scales is not None:
            news = [np.floor(old * scales[i]) for i, old in enumerate(olds)]
        else:
            news = [new[i].astype(np.float32) for i in range(len(olds))]
            scales = [self._quotient(size, old) for size, old in zip(news, olds, strict=True)]
        if self.aspect != "stretch":
            offered = np.stack(scales, 0)
            scales = [offered.min() if self.aspect == "not_larger" else offered.max()] * len(olds)
            news = [np.floor(old * scales[0] + 0.5) for old in olds]
        elif not whole and region is None:
            # The runtime copies an image whose sizes all stay as they are, whatever the scales.
            stays = np.stack([old == size for old, size in zip(olds, news, strict=True)], 0)
            scales = [np.where(stays.astype(np.float32).min() > 0, np.float32(1), scales[i]) for i in range(len(olds))]
        outside = []
        for axis in axes:
            i = self.axes.index(axis)
            ends = None if region is None else [region[j].astype(np.float32) for j in (i, i + len(olds))]
            positions = self._positions(olds[i], news[i], scales[i], ends)
            x = self._sample(x, axis, positions, olds[i] - 1, scales[i])
            if self.coordinates == CROP:
                outside.append(self._along((positions < 0) | (positions > olds[i] - 1), 1, axis))
        for mask in outside:
            x = np.where(mask, np.array(self.extrapolation, x.dtype), x)
        return x.astype(kind)

    def _positions(self, old: Any, new: Any, scale: Any, ends: list[Any] | None) -> Any:
        """Where each element of the result lies in the data, along one axis."""
        index, gaps = count_to(new.astype(np.int64)).astype(np.float32), np.maximum(new - 1, 1)
        if self.coordinates == "align_corners":
            return index * ((old - 1) / gaps) if self.steps else self._quotient(index * (old - 1), gaps)
        if self.coordinates == CROP:
            start, end = ends or (0, 1)
            spread = start * (old - 1) + index * (end - start) * (old - 1) / gaps
            return np.where(new > 1, spread, 0.5 * (start + end) * (old - 1) + 0 * index)
        if self.coordinates != "asymmetric":
            index = index + 0.5
        positions = index * (old / new) if self.steps else self._quotient(index, scale)
        if self.coordinates == "half_pixel_symmetric":
            return old / 2 * (1 - new / (scale * old)) + positions - 0.5
        if self.coordinates == "pytorch_half_pixel":
            return np.where(new > 1, positions - 0.5, 0)
        return positions - 0.5 if self.coordinates == "half_pixel" else positions

    def _quotient(self, x: Any, divisor: Any) -> Any:
        """Of numbers that are not negative, where the last digit may pick a neighbour.

        TensorFlow's optimizer multiplies by the reciprocal of a constant divisor, so this one does not look constant.
        """
        return x / (np.minimum(divisor, divisor + x) if self.mode == "nearest" else divisor)

    def _rounded(self, positions: Any) -> Any:
        if self.rounding in ("floor", "ceil"):
            return np.floor(positions) if self.rounding == "floor" else np.ceil(positions)
        below = np.floor(positions)
        past_half, slack = positions - below - 0.5, 0.0 if self.steps else _HALFWAY_SLACK
        up = past_half > slack if self.rounding == "round_prefer_floor" else past_half >= -slack
        return np.where(up, below + 1, below)

    def _sample(self, x: Any, axis: int, positions: Any, last: Any, scale: Any) -> Any:
        def at(places: Any) -> Any:
            return x.take(np.minimum(np.maximum(places, 0), last).astype(np.int64), axis)

        if self.mode == "nearest":
            return at(self._rounded(positions))
        shrink = np.minimum(scale, 1) if self.antialias else np.float32(1)
        reach = np.ceil(_TAPS[self.mode] / 2 / shrink)
        offsets = count_to((2 * reach).astype(np.int64)).astype(np.float32) - (reach - 1)
        positions = np.expand_dims(positions, (1,))
        places = np.floor(positions) + offsets
        weights = interpolation_weight(self.mode, np.abs(places - positions) * shrink, self.cubic_a)
        if self.exclude_outside:
            weights = np.where((places < 0) | (places > last), 0, weights)
        if self.exclude_outside or self.antialias:
            weights = weights / np.expand_dims(weights.sum(1), (1,))
        return (at(places) * self._along(weights.astype(x.dtype), 2, axis)).sum(axis + 1)

    def _along(self, array: Any, rank: int, axis: int) -> Any:
        """An array of this rank, shaped to broadcast from `axis` on."""
        return np.expand_dims(array, tuple(range(rank, rank + self.rank - 1 - axis)))

    def lanes(
        self, x: Value, new: Value | None, scales: Value | None = None, region: Value | None = None
    ) -> list[Lane]:
        if 0 not in self.axes:
            return [Lane((0,), (0,))]
        entry = self.axes.index(0)
        stays = self.coordinates not in (CROP, "tf_half_pixel_for_nn") and self.aspect == "stretch"
        require(stays and (scales is None or scales.array()[entry] == 1), "it resamples its first axis")
        return [Lane((0,), (0,), stated=None if new is None else (1, entry))]


def _scaled(size: Dim, scale: np.float32) -> Dim:
    if isinstance(size, int):
        # The runtime multiplies in float32, and ONNX's own inference in float64.
        return whole if (whole := int(np.float32(size) * scale)) == int(size * float(scale)) else sizes.unknown()
    numerator, denominator = float(scale).as_integer_ratio()
    return size * numerator // denominator if denominator <= 16 else sizes.unknown()
