"""Pooling over a window. Pooling over all of space is a reduction."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gir import sizes
from gir.errors import require
from gir.ir.tensor import Array
from gir.ir.types import Type
from gir.ops import vectors
from gir.ops.elementwise import Abs, Add, Div, Maximum, Mul, Pow, at_least_single
from gir.ops.shapes import Fill
from gir.ops.spatial import Windowed, static_pads
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


class Pooling(Windowed):
    """A pool or its gradient. With `ceil_mode` a last window may overhang, if it starts before the data ends."""

    kernel: tuple[int, ...]
    ceil_mode: bool = False

    def result_space(self, space: Sequence[Dim], kernel: Sequence[Dim]) -> tuple[Any, ...]:
        return self.floored().result_space(space, kernel) if self.ceil_mode else super().result_space(space, kernel)

    def floored(self) -> Self:
        """The same windows without `ceil_mode`, and with more padding at the end in its place."""
        if not self.ceil_mode or isinstance(self.padding, str):
            return self.replace(ceil_mode=False)
        axes = zip(self.padding, self.extents(self.kernel), self.strides, strict=True)
        padding = tuple((before, min(after + stride, extent) - 1) for (before, after), extent, stride in axes)
        return self.replace(ceil_mode=False, padding=padding)

    def overhang(self, space: Sequence[Dim]) -> list[Any]:
        """How far the last window reaches past the padding, along each axis."""
        counts, pads = self.result_space(space, self.kernel), self.pads(space, self.kernel)
        axes = zip(space, counts, pads, self.extents(self.kernel), self.strides, strict=True)
        return [sizes.maximum((n - 1) * stride + reach - size - sum(pad), 0) for size, n, pad, reach, stride in axes]

    def tightened(self, space: Sequence[Dim]) -> Self:
        """`floored`, with no more padding than the windows use on data of these sizes."""
        axes = zip(self.pads(space, self.kernel), self.overhang(space), strict=True)
        padding = static_pads([(before, after + extra) for (before, after), extra in axes])
        fits = padding is not None and self.replace(ceil_mode=False, padding=padding)
        same = fits and fits.result_space(space, self.kernel) == self.result_space(space, self.kernel)
        return fits if fits and same else self.floored()

    def with_unit_axis(self) -> Self:
        return super().with_unit_axis().replace(kernel=(1, *self.kernel))


class Pool(Pooling):
    truncates: bool = False  # Then data that is shorter than a window, by less than a stride, gives one result.
    passes_zeros = True
    per_image = True

    def infer(self, x: Value) -> Type:
        batch, channels, space = self.split(self.dims_of(x))
        result = self.result_space(space, self.kernel)
        if self.truncates and not self.ceil_mode and not isinstance(self.padding, str):
            axes = zip(self.extents(self.kernel), self.padding, strict=True)
            lacks = (extent - sum(pads) - 1 for extent, pads in axes)
            result = tuple(map(_truncated_count, result, lacks, self.strides))
        return Type(x.dtype, self.join(batch, channels, result))

    def flops(self, result: Value, x: Value) -> Dim:
        return sizes.product((*result.dims, *self.kernel))

    def windows(self, x: Array, padding: Any, beyond: Any) -> Iterator[Array]:
        """For each position in the window, the elements that it meets."""
        x = self.channels_to_end(x)
        space = x.shape[1:-1]
        x = np.pad(x, [(0, 0), *self.pads(space, self.kernel), (0, 0)], constant_values=padding)
        x = np.pad(x, [(0, 0), *((0, extra) for extra in self.overhang(space)), (0, 0)], constant_values=beyond)
        for _, index in self.taps(self.kernel, self.result_space(space, self.kernel)):
            yield self.channels_from_end(x[index])


def _truncated_count(floored: Dim, most_lacking: Dim, stride: int) -> Dim:
    if stride == 1 or sizes.at_most(most_lacking, 0) or sizes.at_most(1, floored):
        return floored
    return sizes.maximum(floored, 1) if sizes.at_most(most_lacking, stride - 1) else sizes.unknown()


class MaxPool(Pool):
    """Padding never wins."""

    safe_in_half = True

    def evaluate(self, x: Array) -> Array:
        x = at_least_single(x)
        require(np.isfinite(x).all(), "the runtimes disagree on values that are not finite")
        lowest = (np.finfo if x.dtype.kind == "f" else np.iinfo)(x.dtype).min
        return functools.reduce(np.maximum, self.windows(x, lowest, lowest))

    def decompose(self, b: Builder, x: Value) -> Value:
        if self.ceil_mode:
            return b(self.tightened(self.space_of(x)), x)
        if self.padded:
            lowest = -np.inf if x.dtype.is_float else np.iinfo(x.dtype.numpy).min
            return b(self.unpadded(), self.pad(b, x, self.kernel, b.constant(lowest, x.dtype)))
        return functools.reduce(functools.partial(b, Maximum), self.tapped(b, x, self.kernel))


class AveragePool(Pool):
    counts_padding: bool = False

    def evaluate(self, x: Array) -> Any:
        ones = np.ones(self.join(1, 1, self.split(x.shape)[2]), np.float32)
        return sum(self.windows(at_least_single(x), 0, 0)) / sum(self.windows(ones, self.counts_padding, 0))

    def decompose(self, b: Builder, x: Value) -> Value:
        if not (self.padded or self.ceil_mode):
            total = functools.reduce(functools.partial(b, Add), self.tapped(b, x, self.kernel))
            return b(Div, total, math.prod(self.kernel))
        space = self.space_of(x)
        tight = self.tightened(space)
        if self.ceil_mode and (not self.counts_padding or not self.padded or tight.padding == self.padding):
            return b(tight.replace(counts_padding=self.counts_padding and self.padded), x)
        plain = tight.unpadded()
        means = b(plain, tight.pad(b, x, self.kernel))
        if self.counts_padding and not self.ceil_mode:
            return means
        # Divide by the share of each window that counts.
        one = b.constant(1, x.dtype)
        shape: tuple[vectors.Part, ...] = self.join(1, 1, [self.computed_space(b, x)])
        counted = b(Fill, vectors.vector(b, *shape), one)
        if self.counts_padding:
            pairs = zip(self.pads(space, self.kernel), tight.pads(space, self.kernel), strict=True)
            tight = tight.replace(padding=tuple((0, whole[1] - own[1]) for own, whole in pairs))
            counted = self.pad(b, counted, self.kernel, one)
        return b(Div, means, b(plain, tight.pad(b, counted, self.kernel)))


class LpPool(Pool):
    p: float = 2

    def evaluate(self, x: Array) -> Any:
        return sum(self.windows(np.abs(at_least_single(x)) ** self.p, 0, 0)) ** (1 / self.p)

    def decompose(self, b: Builder, x: Value) -> Value:
        window = {name: value for name, value in vars(self.floored()).items() if name != "p"}
        means = b(AveragePool(**window, counts_padding=True), b(Pow, b(Abs, x), self.p))
        return b(Pow, b(Mul, means, math.prod(self.kernel)), 1 / self.p)
