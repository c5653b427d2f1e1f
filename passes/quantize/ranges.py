"""The range that a tensor is rounded to, and the harm that this does."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gir.dtypes import DType
from gir.ir.tensor import Array
from gir.ops.elementwise import finite_range
from gir.targets.integers import Scheme

_SHARES = np.geomspace(1, 0.3, 14)  # Of the greatest element, to try as the end of the range.
# An extreme is clipped with its neighbours, all in one direction, and in a channel that matters just then. So it counts
# as this share of its channel's elements.
_CLIPPED = 0.2
_MOST_SPARE = 2.5
_WIDEST = 1e17  # Beyond this, the square of a range overflows.
_NOISE = 1 / (12 * 255**2)  # The variance of rounding to 256 levels over a range of 1.


class Grid(NamedTuple):
    """real = (level - zero) * scale."""

    scale: float
    zero: int
    dtype: DType

    @staticmethod
    def over(low: float, high: float, scheme: Scheme) -> Grid:
        least, greatest = finite_range(scheme.activations)
        if scheme.is_symmetric:
            return Grid(_usable(max(-low, high) / greatest), 0, scheme.activations)
        scale = _usable((high - low) / (greatest - least))
        return Grid(scale, least + round(-low / scale), scheme.activations)

    @property
    def ends(self) -> tuple[float, float]:
        least, greatest = finite_range(self.dtype)
        return (least - self.zero) * self.scale, (greatest - self.zero) * self.scale


def _usable(scale: float) -> float:
    return float(np.float32(scale)) if scale > 1e-20 else 1.0


def halves(bounds: Array) -> Array:
    """The lesser and the greater of what two halves of the samples reach: [half, low or high, channels].

    How they differ shows what other samples may bring.
    """
    reach = np.abs(bounds)
    if reach.shape[1] < 2:
        return np.stack([reach[:, 0] / 3, reach[:, 0]])
    return np.sort([reach[:, ::2].max(1), reach[:, 1::2].max(1)], 0)


def surprises(bounds: Array) -> Array:
    """For each channel, by how much one half goes beyond what the other would lead one to expect.

    Where channels stand for rare features, such as classes, one that was quiet so far is as likely to be next.
    """
    lesser, greater = halves(bounds).max(1)
    excess: Array = np.maximum(greater - 2 * lesser, 0)
    return excess


def static_range(
    bounds: Array, sensitivity: Array, scheme: Scheme, negligible: float, ceiling: float = math.inf
) -> tuple[Grid, float]:
    """The grid with the least harm from rounding and clipping together, given `Extremes.bounds` and their `ceiling`.

    While its harm is `negligible`, a range that varies is widened beyond that, for inputs unlike any sample.
    """
    if not (np.abs(bounds) < _WIDEST).all() or not np.isfinite(sensitivity).all():
        return Grid.over(0, 0, scheme), math.inf
    # Other samples will reach further, and the more so the more these differ, or the fewer they are.
    reach = np.abs(bounds)
    peaks = reach.max(2)
    variation = peaks.std(1) / (peaks.mean(1) + 1e-30) + 0.25 / peaks.shape[1]
    headroom = 1 + np.minimum(2 * variation, 1)
    reach = np.minimum(reach * headroom[:, None, None], ceiling)
    ends = reach.max((1, 2))[:, None] * _SHARES
    clipping = np.zeros_like(ends)
    for side in range(2):
        sample, channel = np.nonzero(reach[side] > ends[side, -1])
        excess = np.maximum(reach[side, sample, channel] - ends[side, :, None], 0)
        clipping[side] = excess**2 @ (sensitivity[channel] + sensitivity.mean()) * _CLIPPED / bounds.shape[1]
    spans = 2 * np.maximum.outer(*ends) if scheme.is_symmetric else np.add.outer(*ends)
    harms = spans**2 * (_NOISE * sensitivity.sum(dtype=np.float64)) + np.add.outer(*clipping)
    low, high = np.unravel_index(harms.argmin(), harms.shape)
    harm = float(harms[low, high])
    spare = min(
        max(math.sqrt(negligible / (harm + 1e-30)), 1),
        _MOST_SPARE,
        headroom.max() ** 2,
        ceiling / (ends[1, high] or 1e-30),
    )
    return Grid.over(-ends[0, low] * spare, ends[1, high] * spare, scheme), harm * spare**2


def dynamic_harm(bounds: Array, sensitivity: Array) -> float:
    spans = bounds[1].max(1).astype(np.float64) - bounds[0].min(1)
    return float(np.mean(spans**2) * _NOISE * sensitivity.sum(dtype=np.float64))


def row_harm(rows: Array, sensitivity: Array) -> float:
    """With each row divided by its greatest magnitude. Blocks of a row can be given as rows."""
    return float(
        np.mean((2.0 * np.abs(rows).max(-1)) ** 2, dtype=np.float64) * _NOISE * sensitivity.sum(dtype=np.float64)
    )
