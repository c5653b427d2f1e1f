"""Sorting values into bins, and counting them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes
from gir.ir.types import Shape, Type, unknown_shape
from gir.ops import vectors
from gir.ops.array_syntax import ArrayFormula, length
from gir.ops.base import EachElement
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise import Add, Less, Minimum, Mul, Where
from gir.ops.indexing import Concat, Stack
from gir.ops.ragged import Partition, row_count
from gir.ops.scatter import SegmentReduce, largest, positions
from gir.ops.shapes import Expand, Fill, Size
from gir.ops.sparse import column, dense_dims, entry, picked, sparse_types, where_true
from gir.ops.sparse_arithmetic import SparseReduceToSparse

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


class Bucketize(ArrayFormula, EachElement):
    """For each element, how many of the ascending boundaries are not above it. Integers are compared as float32."""

    boundaries: tuple[float, ...]

    def infer(self, x: Value) -> Type:
        return Type(dtypes.int32, x.shape)

    def evaluate(self, x: Any) -> Any:
        x = x if x.dtype.kind == "f" else x.astype(np.float32)
        above = np.expand_dims(x, (x.ndim,)) < np.array(self.boundaries, np.float32)
        return len(self.boundaries) - above.astype(np.int32).sum(-1)


class SearchSorted(ArrayFormula):
    """Where each value would go in its own row of an ascending matrix: before the entries that equal it, or `after`."""

    after: bool
    dtype: dtypes.DType

    def infer(self, ordered: Value, x: Value) -> Type:
        return Type(self.dtype, x.shape or unknown_shape(2))

    def evaluate(self, ordered: Any, x: Any) -> Any:
        entries, x = np.expand_dims(ordered, (1,)), np.expand_dims(x, (2,))
        count = (x < entries if self.after else entries < x).astype(np.int64).sum(-1)
        return (length(ordered, 1) - count if self.after else count).astype(self.dtype.numpy)


class Counting(Decomposed):
    """Counts natural numbers, row by row. Operands: the numbers, a bound, weights, and what tells their rows apart.

    That is nothing for a vector or a matrix, the splits of a ragged matrix, or a sparse tensor's indices and shape.
    With weights, unless they are empty, it sums those that go with each number; if `binary`, it tells which occur.
    """

    dtype: dtypes.DType
    binary: bool = False

    def heights(self, x: Value, *layout: Value) -> Shape:
        """The number of rows, or nothing for a vector."""
        if len(layout) == 1:
            return (row_count(*layout),)
        return (dense_dims(*layout) if layout else x.dims)[:-1][:1]

    def rows(self, b: Builder, x: Value, *layout: Value) -> tuple[list[Value], list[Value]]:
        """The row of each number and how many rows there are, or nothing for a vector."""
        if not self.heights(x, *layout):
            return [], []
        if len(layout) == 1:
            partition = Partition(b, *layout)
            return [partition.rows], [partition.count]
        if layout:
            return [column(b, layout[0], 0)], [entry(b, layout[1], 0)]
        return [positions(b, x, 0)], [vectors.size_of(b, x, 0)]

    def amounts(self, b: Builder, x: Value, weights: Value | None) -> Value:
        """What each number adds."""
        if weights is not None and weights.shape == x.dims:
            return weights
        ones = b(Fill, vectors.shape_of(b, x), b.constant(1, self.dtype))
        if weights is None:
            return ones
        either = b(Concat(0), *(vectors.reshape(b, value, -1) for value in (weights, ones)))
        return vectors.reshape(b, vectors.take(b, either, 0, 0, b(Size, x)), vectors.shape_of(b, x))


class Bincount(Counting):
    """A dense result, with an entry for each number below the bound."""

    def infer(self, x: Value, size: Value, weights: Value | None, *layout: Value) -> Type:
        return Type(self.dtype, (*self.heights(x, *layout), *(size.as_shape() or unknown_shape(1))))

    def decompose(self, b: Builder, x: Value, size: Value, weights: Value | None, *layout: Value) -> Value:
        x, size = (vectors.cast(b, value, dtypes.int64) for value in (x, size))
        rows, heights = self.rows(b, x, *layout)
        places, count = (b(Add, b(Mul, *rows, size), x), b(Mul, *heights, size)) if rows else (x, size)
        total = b(SegmentReduce, self.amounts(b, x, weights), b(Where, b(Less, x, size), places, -1), count)
        return vectors.reshape(b, b(Minimum, total, 1) if self.binary else total, *heights, size)


class CountToSparse(Counting):
    """A sparse result. Without a bound, it is wide enough for all the numbers."""

    least_width: int = 0

    def infer(self, x: Value, size: Value | None, weights: Value | None, *layout: Value) -> list[Type]:
        return sparse_types(self.dtype, len(self.heights(x, *layout)) + 1)

    def decompose(self, b: Builder, x: Value, size: Value | None, weights: Value | None, *layout: Value) -> list[Value]:
        x = vectors.cast(b, x, dtypes.int64)
        rows, heights = self.rows(b, x, *layout)
        rows = [b(Expand(exact=True), row, vectors.shape_of(b, x)) for row in rows]
        amounts, *places = (vectors.reshape(b, value, -1) for value in (self.amounts(b, x, weights), *rows, x))
        if size is not None:
            amounts, *places = picked(b, where_true(b, b(Less, places[-1], size)), amounts, *places)
        width = size or b(Add, largest(b, places[-1], max(self.least_width - 1, 0)), 1)
        merge = SparseReduceToSparse("add", ())
        indices, total, shape = b.results(merge, b(Stack(1), *places), amounts, vectors.vector(b, *heights, width))
        return [indices, b(Minimum, total, 1) if self.binary else total, shape]
