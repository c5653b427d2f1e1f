"""Pools that also say where their maxima lie, and putting values back there."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import require
from gir.ir.tensor import Array
from gir.ir.types import Type, unknown_shape
from gir.ops import vectors
from gir.ops.array_syntax import count_to, length, traced
from gir.ops.base import Lane, Op
from gir.ops.elementwise.base import as_dtype, at_least_single, emit_natively, finite_range
from gir.ops.pooling import MaxPool
from gir.ops.scatter import ScatterND
from gir.ops.shapes import Expand, Fill, Size, Transpose, inverse
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

_NOWHERE = -1  # The index of padding.


def _first_greatest(taps: Iterable[tuple[Any, Any]]) -> tuple[Any, Any]:
    """Of pairs of values and indices. As in the runtimes, a NaN wins if it comes first, and only then."""
    (greatest, found), *others = taps
    for values, indices in others:
        wins = (values > greatest) | (found == _NOWHERE)
        greatest, found = np.where(wins, values, greatest), np.where(wins, indices, found)
    return greatest, found


def _lowest(dtype: DType) -> Any:
    return -math.inf if dtype.is_float else finite_range(dtype)[0]


class MaxPoolWithIndices(Op):
    """The pool's result, and the index of the first greatest element in each window.

    An index counts through the data's axes in this `order`, from the slowest to the fastest. The batch may be left out.
    """

    pool: MaxPool
    order: tuple[int, ...]
    dtype: DType = dtypes.int64

    def infer(self, x: Value) -> tuple[Type, Type]:
        result = self.pool.infer(x)
        return result, Type(self.dtype, result.shape)

    def flops(self, result: Value, x: Value) -> Dim:
        return self.pool.flops(result, x)

    def lanes(self, x: Value) -> list[Lane]:
        return [] if 0 in self.order else [Lane((0,), (0, 0))]

    def evaluate(self, x: Array) -> tuple[Array, Array]:
        x, indices = at_least_single(x), np.broadcast_to(self._indices(x), x.shape)
        lowest = _lowest(dtypes.from_numpy(x.dtype))
        taps = zip(self.pool.windows(x, lowest, lowest), self.pool.windows(indices, _NOWHERE, _NOWHERE), strict=True)
        greatest, found = _first_greatest(taps)
        require((found != _NOWHERE).all(), "a window holds nothing but padding")
        return greatest, found

    def decompose(self, b: Builder, x: Value) -> list[Value]:
        pool = self.pool.tightened(self.pool.space_of(x)) if self.pool.ceil_mode else self.pool
        padded = (
            pool.pad(b, data, pool.kernel, b.constant(fill, data.dtype))
            for data, fill in ((x, _lowest(x.dtype)), (self._every_index(b, x), _NOWHERE))
        )
        values, indices = ([traced(b, tap) for tap in pool.tapped(b, data, pool.kernel)] for data in padded)
        greatest, found = _first_greatest(zip(values, indices, strict=True))
        return [greatest.value, as_dtype(b, found.value, self.dtype)]

    def by_way_of(self, b: Builder, x: Value, channels_last: bool) -> list[Value]:
        """The results from a pool that has this layout, and counts through all its axes in order."""
        require(b.lowering, "the target counts a pool's indices in another order")
        flips = channels_last != self.pool.channels_last
        perm = self.pool.to_other_layout(x.rank) if flips else tuple(range(x.rank))

        def moved(data: Value, perm: Sequence[int]) -> Value:
            return b(Transpose(tuple(perm)), data) if flips else data

        plain = MaxPoolWithIndices(self.pool.replace(channels_last=channels_last), tuple(range(x.rank)))
        greatest, found = emit_natively(b, plain, moved(x, perm))
        if self.order != perm:
            own = traced(b, moved(self._every_index(b, x), perm)).reshape(-1)
            found = own[traced(b, found)].value
        return [moved(greatest, inverse(perm)), as_dtype(b, moved(found, inverse(perm)), self.dtype)]

    def _indices(self, x: Any) -> Any:
        """The index of each element, in a shape that broadcasts to that of the array or traced value."""
        absent = tuple(axis for axis in range(x.ndim) if axis not in self.order)
        shape = [length(x, axis) for axis in self.order]
        counted = count_to(math.prod(shape[1:], start=shape[0])).reshape(*[1] * len(absent), *shape)
        return counted.transpose(inverse(absent + self.order))

    def _every_index(self, b: Builder, x: Value) -> Value:
        indices: Value = self._indices(traced(b, x)).value
        return indices if 0 in self.order else b(Expand(exact=True), indices, vectors.shape_of(b, x))


class MaxUnpool(Op):
    """Writes channels-first values into zeros, at indices that count through the whole result. A later one wins.

    The result's shape is a third operand, or else the smallest that the pool would have taken.
    """

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[int, ...]  # The sum of both sides, for each spatial axis.

    def infer(self, x: Value, indices: Value, shape: Value | None = None) -> Type:
        rank = len(self.kernel) + 2
        if shape is not None:
            return Type(x.dtype, shape.as_shape() or unknown_shape(rank))
        return Type(x.dtype, self._shape(x.shape or unknown_shape(rank)))

    def _shape(self, pooled: Sequence[Any]) -> tuple[Any, ...]:
        axes = zip(pooled[2:], self.strides, self.kernel, self.padding, strict=True)
        return *pooled[:2], *(size * stride + (window - stride - pads) for size, stride, window, pads in axes)

    def evaluate(self, x: Array, indices: Array, shape: Array | None = None) -> Array:
        dims = self._shape(x.shape) if shape is None else shape.tolist()
        zeros = np.zeros(math.prod(dims), x.dtype)
        return ScatterND().evaluate(zeros, indices.reshape(-1, 1), x.reshape(-1)).reshape(dims)

    def decompose(self, b: Builder, x: Value, indices: Value, shape: Value | None = None) -> Value:
        if shape is None:
            dims = self._shape([length(traced(b, x), axis) for axis in range(len(self.kernel) + 2)])
            shape = vectors.vector(b, *(size.value for size in dims))
        zeros = vectors.reshape(b, b(Fill, shape, b.constant(0, x.dtype)), -1)
        count = b(Size, x)
        written = b(ScatterND, zeros, vectors.reshape(b, indices, count, 1), vectors.reshape(b, x, count))
        return vectors.reshape(b, written, shape)
