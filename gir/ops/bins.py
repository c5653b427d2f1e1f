"""Sorting values into bins, and counting them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes
from gir.ir.types import Type, unknown_shape
from gir.ops import vectors
from gir.ops.array_syntax import ArrayFormula, length
from gir.ops.base import EachElement
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise import Add, Less, Minimum, Mul, Where
from gir.ops.indexing import Concat
from gir.ops.ragged import Partition, row_count
from gir.ops.scatter import SegmentReduce, positions
from gir.ops.shapes import Fill, Size
from gir.ops.sparse import column, dense_dims, entry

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


class Bincount(Decomposed):
    """How often each number below `size` occurs in a vector, or in each row of a matrix.

    With weights, unless they are empty, the sum of those that go with it; if `binary`, whether it occurs.
    """

    dtype: dtypes.DType
    binary: bool = False

    def infer(self, x: Value, size: Value, weights: Value | None, *rows: Value) -> Type:
        return Type(self.dtype, (*x.dims[:-1], *(size.as_shape() or unknown_shape(1))))

    def decompose(self, b: Builder, x: Value, size: Value, weights: Value | None, *rows: Value) -> Value:
        x, size = (vectors.cast(b, value, dtypes.int64) for value in (x, size))
        places, count, shape = x, size, [size]
        if found := self.rows_of(b, x, *rows):
            row, height = found
            places, count, shape = b(Add, b(Mul, row, size), x), b(Mul, height, size), [height, size]
        places = b(Where, b(Less, x, size), places, -1)
        ones = b(Fill, vectors.shape_of(b, x), b.constant(1, self.dtype))
        if weights is not None and weights.shape != x.shape:
            either = b(Concat(0), *(vectors.reshape(b, value, -1) for value in (weights, ones)))
            weights = vectors.reshape(b, vectors.take(b, either, 0, 0, b(Size, x)), vectors.shape_of(b, x))
        total = b(SegmentReduce, weights or ones, places, count)
        return vectors.reshape(b, b(Minimum, total, 1) if self.binary else total, *shape)

    def rows_of(self, b: Builder, x: Value, *rows: Value) -> tuple[Value, Value] | None:
        """The row of each number, and how many rows there are; None if they are all counted together."""
        return None if x.rank == 1 else (positions(b, x, 0), vectors.size_of(b, x, 0))


class RaggedBincount(Bincount):
    """A last operand holds the splits between the rows."""

    def infer(self, x: Value, size: Value, weights: Value | None, *rows: Value) -> Type:
        return Type(self.dtype, (row_count(rows[0]), *(size.as_shape() or unknown_shape(1))))

    def rows_of(self, b: Builder, x: Value, *rows: Value) -> tuple[Value, Value]:
        partition = Partition(b, rows[0])
        return partition.rows, partition.count


class SparseBincount(Bincount):
    """The last operands are the indices and the shape of a sparse vector or matrix, which holds the numbers."""

    def infer(self, x: Value, size: Value, weights: Value | None, *rows: Value) -> Type:
        return Type(self.dtype, (*dense_dims(*rows)[:-1], *(size.as_shape() or unknown_shape(1))))

    def rows_of(self, b: Builder, x: Value, *rows: Value) -> tuple[Value, Value] | None:
        indices, shape = rows
        return None if len(dense_dims(*rows)) == 1 else (column(b, indices, 0), entry(b, shape, 0))
