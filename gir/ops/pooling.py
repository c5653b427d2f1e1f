"""Pooling over a window. Pooling over all of space is a reduction."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import sizes
from gir.errors import require
from gir.ops.spatial import Windowed, widened
from gir.sizes import Dim
from gir.tensor import Array
from gir.types import Type

if TYPE_CHECKING:
    from gir.node import Value


class Pooling(Windowed):
    """A pool or its gradient. With `ceil_mode` a last window may overhang, if it starts before the data ends."""

    kernel: tuple[int, ...]
    ceil_mode: bool = False

    def result_space(self, space: Sequence[Dim], kernel: Sequence[Dim]) -> tuple[Any, ...]:
        if not self.ceil_mode or isinstance(self.padding, str):
            return super().result_space(space, kernel)
        axes = zip(space, self.padding, self.extents(kernel), self.strides, strict=True)
        return tuple(
            [
                (size + before + min(after + stride - 1 - reach, -1)) // stride + 1
                for size, (before, after), reach, stride in axes
            ]
        )

    def overhang(self, space: Sequence[Dim]) -> list[Any]:
        """How far the last window reaches past the padding, along each axis."""
        counts, pads = self.result_space(space, self.kernel), self.pads(space, self.kernel)
        axes = zip(space, counts, pads, self.extents(self.kernel), self.strides, strict=True)
        return [sizes.maximum((n - 1) * stride + reach - size - sum(pad), 0) for size, n, pad, reach, stride in axes]


class Pool(Pooling):
    def infer(self, x: Value) -> Type:
        batch, channels, space = self.split(self.dims_of(x))
        return Type(x.dtype, self.join(batch, channels, self.result_space(space, self.kernel)))

    def flops(self, result: Value, x: Value) -> Dim:
        return sizes.product((*result.dims, *self.kernel))

    def _windows(self, x: Array, padding: Any, beyond: Any) -> Iterator[Array]:
        """For each position in the window, the elements that it meets."""
        x = self.channels_to_end(x)
        space = x.shape[1:-1]
        x = np.pad(x, [(0, 0), *self.pads(space, self.kernel), (0, 0)], constant_values=padding)
        x = np.pad(x, [(0, 0), *((0, extra) for extra in self.overhang(space)), (0, 0)], constant_values=beyond)
        for _, index in self.taps(self.kernel, self.result_space(space, self.kernel)):
            yield self.channels_from_end(x[index])


class MaxPool(Pool):
    """Padding never wins."""

    def evaluate(self, x: Array) -> Array:
        x = widened(x)
        require(np.isfinite(x).all(), "the runtimes disagree on values that are not finite")
        lowest = (np.finfo if x.dtype.kind == "f" else np.iinfo)(x.dtype).min
        return functools.reduce(np.maximum, self._windows(x, lowest, lowest))


class AveragePool(Pool):
    counts_padding: bool = False

    def evaluate(self, x: Array) -> Any:
        return sum(self._windows(widened(x), 0, 0)) / self.divisors(self.split(x.shape)[2])

    def divisors(self, space: Sequence[int]) -> Any:
        """How many elements each window averages."""
        return sum(self._windows(np.ones(self.join(1, 1, space), np.float32), self.counts_padding, 0))


class LpPool(Pool):
    p: float = 2

    def evaluate(self, x: Array) -> Any:
        return sum(self._windows(np.abs(widened(x)) ** self.p, 0, 0)) ** (1 / self.p)
