"""A factor for each channel that shares the difficulty between rounding the data and rounding the weights.

Dividing an outlying channel narrows the range of the data, and widens that of the weights which undo it. SmoothQuant
and cross-layer equalization each settle this by a formula. Here the harm of both roundings is minimized, with a high
norm in place of each maximum so that it has a gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gir.ir.tensor import Array
from gir.passes.quantize.ranges import halves, surprises
from gir.passes.quantize.rounding import Precision

_POWER = 16
_STEPS = 32
_WIDEST = 8.0  # The logarithm of the largest factor.
_QUIETEST = 0.25  # A channel may well reach this share of the usual range, though no sample shows that.
_SURPRISE = 0.99  # Or this quantile of the surprises in other channels.
_COLUMNS = 192
_TINY = 1e-200


class _Slopes(NamedTuple):
    """A harm, and the two parts of its derivative by the logarithm of each factor."""

    harm: float
    rising: Array
    falling: Array


class DataRounding:
    """A tensor with 256 levels over its range."""

    def __init__(self, bounds: Array, sensitivity: Array, is_dynamic: bool) -> None:
        reach = np.abs(bounds).astype(np.float64)
        peaks = reach.max((0, 1))
        usual = np.median(peaks[peaks > 0]) if peaks.any() else 1
        reach[1] = np.maximum(reach[1], max(_QUIETEST * usual, np.quantile(surprises(bounds), _SURPRISE)))
        # Differences between channels count only as far as two halves of the samples agree on them.
        logs = np.log(reach.max((0, 1)))
        lesser, greater = np.log(np.maximum(halves(bounds).max(1), reach[1].min()))
        doubt = min(np.mean((greater - lesser) ** 2) / 2 / (logs.var() + 1e-9), 1)
        reach *= np.exp(doubt * (logs.mean() - logs))
        self.peaks = peaks = reach.max((0, 1))
        # So few runs misjudge single channels, so each is given a little of the usual importance.
        self._sensitivity = (sensitivity + 0.2 * np.median(sensitivity * peaks**2) / peaks**2) * peaks.max() ** 2
        powers = (reach / peaks.max()) ** _POWER
        self._powers = powers if is_dynamic else powers.mean(1, keepdims=True)

    def slopes(self, factors: Array) -> _Slopes:
        shrunk = factors**-_POWER
        totals = self._powers @ shrunk + _TINY
        ends = totals ** (1 / _POWER)
        spans, noise = ends.sum(0), self._sensitivity * factors**2 / (12 * 255**2)
        pulls = np.tensordot(spans * ends / totals, self._powers, 2) * shrunk / len(spans)
        return _Slopes(np.mean(spans**2) * noise.sum(), np.mean(spans**2) * noise, noise.sum() * pulls)


class WeightRounding:
    """Weights with a scale for each column of each group."""

    def __init__(self, matrices: Array, taps: int, variances: Array, sensitivity: Array, precision: Precision) -> None:
        """`variances` are of the inputs, [groups, depth]."""
        levels, block = precision.reach, precision.block
        groups, _, width = matrices.shape
        stride = -(-width // _COLUMNS)
        sizes = np.abs(matrices[..., ::stride]).reshape(groups, taps, -1, -(-width // stride)).max(1).astype(np.float64)
        self._variances = variances.reshape(groups, taps, -1).sum(1)
        self.peaks = sizes.max(2).reshape(-1)
        if block and not sizes.shape[1] % block:
            sizes, self._variances = sizes.reshape(-1, block, sizes.shape[2]), self._variances.reshape(-1, block)
        unit = sizes.max() or 1
        self._sensitivity = sensitivity.reshape(groups, -1)[:, ::stride] * (stride * unit**2 / (12 * levels**2))
        self._powers = (sizes / unit) ** _POWER

    def slopes(self, factors: Array) -> _Slopes:
        factors = factors.reshape(self._variances.shape)
        grown, variances = factors**_POWER, self._variances / factors**2
        totals = (grown[:, None] @ self._powers)[:, 0] + _TINY
        noise, energy = self._sensitivity * totals ** (2 / _POWER), variances.sum(1, keepdims=True)
        pushes = (self._powers @ (noise / totals)[..., None])[..., 0] * grown
        falling = variances * noise.sum(1, keepdims=True)
        return _Slopes(falling.sum(), (energy * pushes).reshape(-1), falling.reshape(-1))


def balance(roundings: Sequence[DataRounding | WeightRounding]) -> tuple[Array, float]:
    """What to divide each channel of the data by, and the share of the harm that is then left."""

    def slopes(logs: Array) -> _Slopes:
        return _Slopes(*map(sum, zip(*(each.slopes(np.exp(logs)) for each in roundings), strict=True)))  # type: ignore[arg-type]

    logs = best = np.zeros(len(roundings[0].peaks))
    with np.errstate(all="ignore"):
        plain = least = (now := slopes(logs)).harm
        for step in range(_STEPS):
            imbalance = np.nan_to_num(np.log((now.falling + _TINY) / (now.rising + _TINY)))
            logs = logs + np.clip(imbalance / _POWER * (2 if step < _STEPS // 2 else 1), -0.4, 0.4)
            logs = np.clip(logs - np.median(logs), -_WIDEST, _WIDEST)
            if (now := slopes(logs)).harm < least:
                best, least = logs, now.harm
    return np.exp(best).astype(np.float32), least / plain if least < plain else 1
