"""The colours of channels-last images. Each evaluator also takes traced values, and so is the decomposition."""

from __future__ import annotations

from functools import reduce
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gir import sizes
from gir.ops.array_syntax import ArrayFormula, length
from gir.ops.base import Lane, LikeOperand, lanes_beside
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value


def _channels(x: Any) -> list[Any]:
    return [x.take(channel, -1) for channel in range(3)]


def _extremes(channels: list[Any]) -> tuple[Any, Any]:
    return reduce(np.minimum, channels), reduce(np.maximum, channels)


def _share(part: Any, whole: Any) -> Any:
    return np.where(whole > 0, part / whole, 0)


def _unit(x: Any) -> Any:
    return np.minimum(np.maximum(x, 0), 1)


def _hue(channels: list[Any], least: Any, greatest: Any) -> Any:
    """In sixths of a turn, from -1 to 5."""
    (red, green, blue), spread = channels, greatest - least
    others = np.where(green == greatest, (blue - red) / spread + 2, (red - green) / spread + 4)
    return np.where(spread > 0, np.where(red == greatest, (green - blue) / spread, others), 0)


def _pure_colour(hue: Any) -> list[Any]:
    """The red, green and blue of a hue from 0 to 6."""
    return [_unit(np.abs(hue - 3) - 1), _unit(2 - np.abs(hue - 2)), _unit(2 - np.abs(hue - 4))]


class Recolouring(ArrayFormula, LikeOperand):
    flops_per_element: ClassVar[int] = 8
    image_axes: ClassVar[tuple[int, ...]] = (-1,)  # Those of what it treats as a whole.

    def flops(self, result: Value, *operands: Any) -> Dim:
        return self.flops_per_element * sizes.product(result.dims)

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return lanes_beside(self.image_axes, x.rank)


class RgbToHsv(Recolouring):
    def evaluate(self, x: Any) -> Any:
        least, greatest = _extremes(channels := _channels(x))
        hue = _hue(channels, least, greatest) / 6
        return np.stack([np.where(hue < 0, hue + 1, hue), _share(greatest - least, greatest), greatest], -1)


class HsvToRgb(Recolouring):
    def evaluate(self, x: Any) -> Any:
        hue, saturation, value = _channels(x)
        grey = 1 - saturation
        return np.stack([(grey + saturation * part) * value for part in _pure_colour(hue * 6)], -1)


class AdjustHue(Recolouring):
    """Turns the hues of an RGB image by a share of a whole turn."""

    def evaluate(self, x: Any, turn: Any) -> Any:
        least, greatest = _extremes(channels := _channels(x))
        hue = _hue(channels, least, greatest) + turn.astype(x.dtype) * 6
        spread = greatest - least
        return np.stack([least + spread * part for part in _pure_colour(hue - np.floor(hue / 6) * 6)], -1)


class AdjustSaturation(Recolouring):
    """Multiplies the saturation of an RGB image, and keeps it between 0 and 1."""

    def evaluate(self, x: Any, factor: Any) -> Any:
        least, greatest = _extremes(channels := _channels(x))
        spread = greatest - least
        chroma = _unit(_share(spread, greatest) * factor.astype(x.dtype)) * greatest
        grey = greatest - chroma
        return np.stack([grey + chroma * _share(channel - least, spread) for channel in channels], -1)


class AdjustContrast(Recolouring):
    """Multiplies each pixel's distance from the mean of its image and channel."""

    flops_per_element = 4
    image_axes = (-3, -2, -1)

    def evaluate(self, x: Any, factor: Any) -> Any:
        wide, count = x.astype(np.float32), length(x, -3) * length(x, -2)
        mean = np.expand_dims(wide.sum(-3).sum(-2), (x.ndim - 3, x.ndim - 2)) / count.astype(np.float32)
        return (mean + (wide - mean) * factor).astype(x.dtype)
