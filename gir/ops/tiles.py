"""MediaPipe's pair of pools, on channels-last images that their windows tile.

A place in a tile counts along its rows. It is held as a float, whose fraction means nothing.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from gir.ir.types import Type
from gir.ops import vectors
from gir.ops.array_syntax import length, traced
from gir.ops.base import Lane
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise.base import finite_range
from gir.ops.indexing import Slice

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

_FRACTION = np.float32(0.1)  # The kernel adds it, so that cutting it off is safe at any precision.


class MaxOfTiles(Decomposed):
    """The greatest element of each tile, and the first place that has it."""

    tile: tuple[int, int]

    def infer(self, x: Value) -> list[Type]:
        batch, height, width, channels = x.dims
        return [Type(x.dtype, (batch, height // self.tile[0], width // self.tile[1], channels))] * 2

    def lanes(self, x: Value) -> list[Lane]:
        return [Lane((0,), (0, 0))]

    def decompose(self, b: Builder, x: Value) -> list[Value]:
        greatest: Any = np.float32(finite_range(x.dtype)[0])
        found: Any = _FRACTION
        for place, starts in enumerate(np.ndindex(self.tile)):
            tap = traced(b, b(Slice((1, 2), self.tile), x, list(starts), [vectors.END] * 2))
            wins = tap > greatest
            greatest, found = np.where(wins, tap, greatest), np.where(wins, np.float32(place) + _FRACTION, found)
        return [greatest.value, found.value]


class SpreadToTiles(Decomposed):
    """Each element becomes a tile of zeros, with itself at the place that the second operand gives."""

    tile: tuple[int, int]

    def infer(self, x: Value, places: Value) -> Type:
        batch, height, width, channels = x.dims
        return Type(x.dtype, (batch, height * self.tile[0], width * self.tile[1], channels))

    def lanes(self, x: Value, places: Value) -> list[Lane]:
        return [Lane((0, 0), (0,))]

    def decompose(self, b: Builder, x: Value, places: Value) -> Any:
        data, (down, across) = traced(b, x), self.tile
        batch, height, width, channels = (length(data, axis) for axis in range(4))
        values, chosen = (y.reshape(batch * height, 1, width, 1, channels) for y in (data, np.floor(traced(b, places))))
        grid = np.arange(math.prod(self.tile), dtype=np.float32).reshape(down, 1, across, 1)
        spread: Any = np.where(chosen == grid, values, 0)
        return spread.reshape(batch, height * down, width * across, channels).value
