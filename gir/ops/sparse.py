"""Operators that rearrange sparse tensors, each given as a matrix of indices, a vector of values and a shape."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.errors import Decline
from gir.ir.types import Shape, Type, normalize_axis, unknown_shape
from gir.ops import vectors
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise import Add, And, Div, Less, LessEqual, Maximum, Minimum, Mod, Mul, Sub, Where
from gir.ops.indexing import Concat, Gather, Stack
from gir.ops.scatter import InvertPermutation, ScatterND, ascending
from gir.ops.selection import NonZero
from gir.ops.shapes import Fill, Range, Squeeze, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


def dense_dims(indices: Value, shape: Value) -> Shape:
    """What is known of the shape that a sparse tensor stands for."""
    if (dims := shape.as_shape()) is not None:
        return dims
    if indices.shape is None or not isinstance(rank := indices.shape[-1], int):
        raise Decline("the rank of its sparse tensor is not known; --input-shape can give the length of its shape")
    return unknown_shape(rank)


def sparse_types(dtype: DType, rank: int, count: Dim | None = None) -> list[Type]:
    """Those of the indices, the values and the shape."""
    count = sizes.unknown() if count is None else count
    return [Type(dtypes.int64, (count, rank)), Type(dtype, (count,)), Type(dtypes.int64, (rank,))]


def leading(x: Value) -> Dim:
    return x.shape[0] if x.shape else sizes.unknown()


def entry(b: Builder, vector: Value, position: int) -> Value:
    return b(Gather(0), vector, b.constant(position))


def column(b: Builder, indices: Value, axis: int) -> Value:
    return b(Gather(1), indices, b.constant(axis))


def picked(b: Builder, positions: Value, *tensors: Value) -> list[Value]:
    return [b(Gather(0), x, positions) for x in tensors]


def where_true(b: Builder, mask: Value) -> Value:
    """The positions in a vector."""
    return b(Squeeze((0,)), b(NonZero(by_axis=True), mask))


def row_major(b: Builder, indices: Value, axes: Sequence[int]) -> Value:
    """The order that sorts indices by these axes. Each takes a turn, since one key for all might overflow."""
    order = ascending(b, column(b, indices, axes[-1]))
    for axis in reversed(axes[:-1]):
        order = b(Gather(0), order, ascending(b, b(Gather(0), column(b, indices, axis), order)))
    return order


def flat_indices(b: Builder, indices: Value, shape: Value, axes: Sequence[int]) -> Value:
    """Each entry's place among the elements of a tensor that has just these axes."""
    place = column(b, indices, axes[0])
    for axis in axes[1:]:
        place = b(Add, b(Mul, place, entry(b, shape, axis)), column(b, indices, axis))
    return place


class SparseReshape(Decomposed):
    """Operands: the indices, the shape, and a new shape in which one size may be -1. Gives new indices and shape."""

    def infer(self, indices: Value, shape: Value, wanted: Value) -> list[Type]:
        return sparse_types(dtypes.int64, len(wanted.entries()), leading(indices))[::2]

    def decompose(self, b: Builder, indices: Value, shape: Value, wanted: Value) -> list[Value]:
        old, new = range(len(dense_dims(indices, shape))), range(len(wanted.entries()))
        if not vectors.is_nonnegative(wanted):
            total, given = (
                reduce(lambda p, q: b(Mul, p, q), (entry(b, x, axis) for axis in axes), b.constant(1))
                for x, axes in ((shape, old), (wanted, new))
            )
            missing = b(Div, total, b(Maximum, b(Mul, given, -1), 1))
            wanted = b(Where, b(Less, wanted, 0), missing, wanted)
        if not old or not new:
            return [b(Fill, vectors.vector(b, vectors.size_of(b, indices, 0), len(new)), b.constant(0)), wanted]
        place = flat_indices(b, indices, shape, old)
        columns: list[Value] = []
        for axis in reversed(new[1:]):
            size = b(Maximum, entry(b, wanted, axis), 1)
            place, columns = b(Div, place, size), [b(Mod, place, size), *columns]
        return [b(Stack(1), place, *columns), wanted]


class SparseReorder(Decomposed):
    """The indices and the values, in row-major order."""

    def infer(self, indices: Value, values: Value, shape: Value) -> list[Type]:
        return sparse_types(values.dtype, len(dense_dims(indices, shape)), leading(indices))[:2]

    def decompose(self, b: Builder, indices: Value, values: Value, shape: Value) -> list[Value]:
        return picked(b, row_major(b, indices, range(len(dense_dims(indices, shape)))), indices, values)


class FillEmptyRows(Decomposed):
    """Sorts the entries by row, and puts a default value at the start of each row that has none.

    Gives the indices, the values, which rows were empty, and where each old entry went.
    """

    ragged: bool = False  # The indices are only row numbers, and the shape is the number of rows.

    def infer(self, indices: Value, values: Value, shape: Value, default: Value) -> list[Type]:
        dims, count = (
            (shape.as_shape() or unknown_shape(1)) if self.ragged else dense_dims(indices, shape),
            sizes.unknown(),
        )
        return [
            Type(dtypes.int64, (count,) if self.ragged else (count, len(dims))),
            Type(values.dtype, (count,)),
            Type(dtypes.bool_, dims[:1]),
            Type(dtypes.int64, (leading(indices),)),
        ]

    def decompose(self, b: Builder, indices: Value, values: Value, shape: Value, default: Value) -> list[Value]:
        rows, height = (indices, shape) if self.ragged else (column(b, indices, 0), entry(b, shape, 0))
        vacant = b(Fill, vectors.vector(b, height), b.constant(True))
        empty = b(ScatterND, vacant, b(Unsqueeze((1,)), rows), b(Fill, vectors.shape_of(b, rows), b.constant(False)))
        missing = added = where_true(b, empty)
        if not self.ragged:
            added = b(Mul, b(Unsqueeze((1,)), missing), [1] + [0] * (len(dense_dims(indices, shape)) - 1))
        order = ascending(b, b(Concat(0), rows, missing))
        indices = b(Concat(0), indices, added)
        values = b(Concat(0), values, b(Fill, vectors.shape_of(b, missing), default))
        moved = vectors.take(b, b(InvertPermutation, order), 0, 0, vectors.size_of(b, rows, 0))
        return [*picked(b, order, indices, values), empty, moved]


class SparseSlice(Decomposed):
    """The last operands give, for each axis, a start and a length, which may reach beyond the end."""

    def infer(self, indices: Value, values: Value, shape: Value, start: Value, lengths: Value) -> list[Type]:
        return sparse_types(values.dtype, len(dense_dims(indices, shape)))

    def decompose(
        self, b: Builder, indices: Value, values: Value, shape: Value, start: Value, lengths: Value
    ) -> list[Value]:
        moved = b(Sub, indices, start)
        within = b(And, b(LessEqual, 0, moved), b(Less, moved, lengths))
        axes = (column(b, within, axis) for axis in range(len(dense_dims(indices, shape))))
        kept, room = where_true(b, reduce(lambda p, q: b(And, p, q), axes)), b(Sub, shape, start)
        return [*picked(b, kept, moved, values), b(Maximum, b(Minimum, lengths, room), 0)]


class SparseSplit(Decomposed):
    """`count` parts, of which the first may be one longer. Gives all their indices, then values, then shapes."""

    axis: int
    count: int

    def infer(self, indices: Value, values: Value, shape: Value) -> list[Type]:
        parts = [sparse_types(values.dtype, len(dense_dims(indices, shape))) for _ in range(self.count)]
        return [kind for kinds in zip(*parts, strict=True) for kind in kinds]

    def decompose(self, b: Builder, indices: Value, values: Value, shape: Value) -> list[Value]:
        axis, is_axis = _marked_axis(b, self.axis, len(dense_dims(indices, shape)))
        size, numbers = entry(b, shape, axis), b(Range, 0, b.constant(self.count + 1), 1)
        bounds = b(Add, b(Mul, numbers, b(Div, size, self.count)), b(Minimum, numbers, b(Mod, size, self.count)))
        parts = []
        for number in range(self.count):
            start, stop = entry(b, bounds, number), entry(b, bounds, number + 1)
            window = b(Where, is_axis, start, 0), b(Where, is_axis, b(Sub, stop, start), shape)
            parts.append(b.results(SparseSlice, indices, values, shape, *window))
        return [value for results in zip(*parts, strict=True) for value in results]


class SparseConcat(Decomposed):
    """Operands: all the parts' indices, then their values, then their shapes."""

    axis: int

    def infer(self, *operands: Value) -> list[Type]:
        indices, values, shapes = _thirds(operands)
        return sparse_types(values[0].dtype, len(dense_dims(indices[0], shapes[0])), sum(map(leading, indices)))

    def decompose(self, b: Builder, *operands: Value) -> list[Value]:
        indices, values, shapes = _thirds(operands)
        _, is_axis = _marked_axis(b, self.axis, len(dense_dims(indices[0], shapes[0])))
        moved, shape = [indices[0]], shapes[0]
        for own, size in zip(indices[1:], shapes[1:], strict=True):
            offset = b(Where, is_axis, shape, 0)
            moved, shape = [*moved, b(Add, own, offset)], b(Add, size, offset)
        return [*b.results(SparseReorder, b(Concat(0), *moved), b(Concat(0), *values), shape), shape]


def _thirds(operands: Sequence[Value]) -> list[Sequence[Value]]:
    count = len(operands) // 3
    return [operands[start : start + count] for start in range(0, len(operands), count)]


def _marked_axis(b: Builder, axis: int, rank: int) -> tuple[int, Value]:
    """The axis counted from the front, and a vector that is true there."""
    axis = normalize_axis(axis, rank)
    return axis, b.constant([other == axis for other in range(rank)])
