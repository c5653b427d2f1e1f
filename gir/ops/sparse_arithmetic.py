"""Arithmetic on sparse tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

from gir import dtypes, sizes
from gir.errors import require
from gir.ir.tensor import Array
from gir.ir.types import Type, normalize_axis
from gir.ops import vectors
from gir.ops.base import Op
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise import Abs, Div, Exp, Less, LessEqual, Minimum, Mul, NotEqual, Or, Sub, Where
from gir.ops.indexing import Concat, Gather
from gir.ops.reduction import CumSum
from gir.ops.scatter import GatherND, ScatterND, SegmentReduce, UnboundedSegmentReduce, tally
from gir.ops.shapes import Fill, Transpose, Unsqueeze
from gir.ops.sparse import column, dense_dims, entry, flat_indices, leading, picked, row_major, sparse_types, where_true
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


class _Groups(NamedTuple):
    """The entries that agree on some axes."""

    order: Value  # It sorts the entries by those axes.
    ids: Value  # The group of each, in that order.
    size: Value  # How many groups there are.
    indices: Value  # Those of one member of each group.

    @classmethod
    def of(cls, b: Builder, indices: Value, axes: Sequence[int]) -> _Groups:
        order = row_major(b, indices, axes)
        ordered = b(Gather(0), indices, order)
        keys = (column(b, ordered, axis) for axis in axes)
        changes = (b(NotEqual, key, vectors.take(b, vectors.vector(b, -1, key), 0, 0, -1)) for key in keys)
        begins = reduce(lambda p, q: b(Or, p, q), changes)
        ids = b(Sub, b(CumSum, vectors.cast(b, begins, dtypes.int64), b.constant(0)), 1)
        firsts = where_true(b, begins)
        return cls(order, ids, vectors.size_of(b, firsts, 0), b(Gather(0), ordered, firsts))

    def reduce(self, b: Builder, reduction: str, ordered: Value) -> Value:
        return b(UnboundedSegmentReduce(reduction, drops=False), ordered, self.ids, self.size)


class SparseProduct(Decomposed):
    """A sparse matrix times a dense one, either of them transposed first."""

    transpose_a: bool = False
    transpose_b: bool = False

    def infer(self, indices: Value, values: Value, shape: Value, dense: Value) -> Type:
        height = dims[self.transpose_a] if (dims := shape.as_shape()) else sizes.unknown()
        return Type(values.dtype, (height, dense.shape[not self.transpose_b] if dense.shape else sizes.unknown()))

    def flops(self, result: Value, indices: Value, *others: Value) -> Dim:
        return 2 * leading(indices) * result.dims[1]

    def decompose(self, b: Builder, indices: Value, values: Value, shape: Value, dense: Value) -> Value:
        outer, inner = (1, 0) if self.transpose_a else (0, 1)
        rows = b(Gather(0), b(Transpose((1, 0)), dense) if self.transpose_b else dense, column(b, indices, inner))
        terms = b(Mul, rows, b(Unsqueeze((1,)), values))
        return b(SegmentReduce(drops=False), terms, column(b, indices, outer), entry(b, shape, outer))


class SparseWithDense(Decomposed):
    """Each value, combined with the element at its place in a dense tensor, which is broadcast."""

    combine: Op

    def infer(self, indices: Value, values: Value, shape: Value, dense: Value) -> Type:
        return Type(values.dtype, (leading(values),))

    def decompose(self, b: Builder, indices: Value, values: Value, shape: Value, dense: Value) -> Value:
        if dense.rank:
            last = b(Sub, vectors.shape_of(b, dense), 1)
            dense = b(GatherND, dense, b(Minimum, vectors.take(b, indices, 1, -dense.rank), last))
        return b(self.combine, values, dense)


class SparseWithSparse(Decomposed):
    """Combines two sparse tensors in row-major order, wherever either has an entry. Gives indices, values and shape.

    With a threshold as the last operand, a smaller result is left out where both have an entry.
    """

    combine: Op

    def infer(self, indices: Value, values: Value, shape: Value, *others: Value) -> list[Type]:
        return sparse_types(values.dtype, len(dense_dims(indices, shape)))

    def evaluate(self, *arrays: Array) -> Any:
        for rows in (arrays[0].tolist(), arrays[3].tolist()):
            require(all(map(list.__lt__, rows, rows[1:])), "its indices are out of order")
        return super().evaluate(*arrays)

    def decompose(self, b: Builder, indices: Value, values: Value, shape: Value, *others: Value) -> list[Value]:
        other_indices, other_values, _, *threshold = others
        groups = _Groups.of(b, b(Concat(0), indices, other_indices), range(len(dense_dims(indices, shape))))
        slots = b(Unsqueeze((1,)), b(ScatterND, groups.ids, b(Unsqueeze((1,)), groups.order), groups.ids))
        zeros = b(Fill, vectors.vector(b, groups.size), b.constant(0, values.dtype))
        count = vectors.size_of(b, values, 0)
        left = b(ScatterND, zeros, vectors.take(b, slots, 0, 0, count), values)
        right = b(ScatterND, zeros, vectors.take(b, slots, 0, count), other_values)
        results = [groups.indices, b(self.combine, left, right)]
        if threshold:
            is_alone = b(Less, tally(b, groups.ids, groups.size), 2)
            results = picked(b, where_true(b, b(Or, is_alone, b(LessEqual, *threshold, b(Abs, results[1])))), *results)
        return [*results, shape]


class SparseReduce(Decomposed):
    """Combines the values along some axes, into a dense tensor that is 0 where there are none."""

    reduction: str
    axes: tuple[int, ...]
    keepdims: bool = False

    def kept(self, indices: Value, shape: Value) -> tuple[list[int], list[int]]:
        """The axes that are not reduced, and those that the result has."""
        rank = len(dense_dims(indices, shape))
        reduced = {normalize_axis(axis, rank) for axis in self.axes}
        kept = [axis for axis in range(rank) if axis not in reduced]
        return kept, list(range(rank)) if self.keepdims else kept

    def infer(self, indices: Value, values: Value, shape: Value) -> Any:
        dims, (kept, shown) = dense_dims(indices, shape), self.kept(indices, shape)
        return Type(values.dtype, tuple(dims[axis] if axis in kept else 1 for axis in shown))

    def result_shape(self, b: Builder, indices: Value, shape: Value) -> Value:
        kept, shown = self.kept(indices, shape)
        return vectors.vector(b, *(entry(b, shape, axis) if axis in kept else 1 for axis in shown))

    def decompose(self, b: Builder, indices: Value, values: Value, shape: Value) -> Any:
        kept, _ = self.kept(indices, shape)
        ids = flat_indices(b, indices, shape, kept) if kept else b(Fill, vectors.shape_of(b, values), b.constant(0))
        count = reduce(lambda p, q: b(Mul, p, q), (entry(b, shape, axis) for axis in kept), b.constant(1))
        result = b(UnboundedSegmentReduce(self.reduction, drops=False), values, ids, count)
        if self.reduction != "add":
            result = b(Where, b(Less, 0, tally(b, ids, count)), result, 0)
        return vectors.reshape(b, result, self.result_shape(b, indices, shape))


class SparseReduceToSparse(SparseReduce):
    """Its result is a sparse tensor too."""

    def infer(self, indices: Value, values: Value, shape: Value) -> Any:
        return sparse_types(values.dtype, len(self.kept(indices, shape)[1]))

    def decompose(self, b: Builder, indices: Value, values: Value, shape: Value) -> Any:
        kept, shown = self.kept(indices, shape)
        require(kept, "it reduces all axes, and gives that one number as a sparse tensor")
        groups = _Groups.of(b, indices, kept)
        places = b(Mul, b(Gather(1), groups.indices, shown), [int(axis in kept) for axis in shown])
        result = groups.reduce(b, self.reduction, b(Gather(0), values, groups.order))
        return [places, result, self.result_shape(b, indices, shape)]


class SparseSoftmax(Decomposed):
    """Over the entries that there are along the last axis. The results come in row-major order."""

    def infer(self, indices: Value, values: Value, shape: Value) -> Type:
        return Type(values.dtype, (leading(values),))

    def decompose(self, b: Builder, indices: Value, values: Value, shape: Value) -> Value:
        axes = range(len(dense_dims(indices, shape)))
        require(len(axes) > 1, "its sparse tensor is a vector")
        indices, values = picked(b, row_major(b, indices, axes[-1:]), indices, values)
        groups = _Groups.of(b, indices, axes[:-1])
        values = b(Gather(0), values, groups.order)
        powers = b(Exp, b(Sub, values, b(Gather(0), groups.reduce(b, "max", values), groups.ids)))
        return b(Div, powers, b(Gather(0), groups.reduce(b, "add", powers), groups.ids))
