"""Ragged tensors: flat values, and for each ragged axis a partition that says which entries make a row."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import TYPE_CHECKING

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.ir.types import Type, unknown_shape
from gir.ops import vectors
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise import Add, And, Ceil, Div, Equal, FloorDiv, Less, Maximum, Mod, Mul, Neg, Sub, Where
from gir.ops.indexing import Gather, Stack
from gir.ops.reduction import CumSum
from gir.ops.scatter import ScatterND, largest, places_in_runs, positions, tally
from gir.ops.shapes import Expand, Range, Size
from gir.ops.sparse import entry, leading, picked, sparse_types, where_true
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


def row_count(splits: Value) -> Dim:
    return sizes.maximum(leading(splits) - 1, 0)


class Partition:
    """Rows, given by the splits between them. Each description is an int64 value, built when it is first asked for."""

    def __init__(self, b: Builder, splits: Value) -> None:
        self._b, self.splits = b, vectors.cast(b, splits, dtypes.int64)

    @staticmethod
    def of_lengths(b: Builder, lengths: Value) -> Partition:
        return Partition(b, b(CumSum, vectors.vector(b, 0, lengths), b.constant(0)))

    @cached_property
    def count(self) -> Value:
        return self._b(Sub, vectors.size_of(self._b, self.splits, 0), 1)

    @cached_property
    def lengths(self) -> Value:
        b = self._b
        return b(Sub, vectors.take(b, self.splits, 0, 1), vectors.take(b, self.splits, 0, 0, -1))

    @cached_property
    def rows(self) -> Value:
        """That of each entry, which is how many rows have ended before it."""
        b, total = self._b, self._b(Gather(0, wraps=True), self.splits, self._b.constant(-1))
        ended = tally(b, vectors.take(b, self.splits, 0, 1), b(Add, total, 1))
        return b(CumSum, vectors.take(b, ended, 0, 0, -1), b.constant(0))

    @cached_property
    def columns(self) -> Value:
        """Each entry's position in its row."""
        b = self._b
        return b(Sub, positions(b, self.rows, 0), b(Gather(0), self.splits, self.rows))


def _descend(b: Builder, coordinates: Sequence[Value], rows: Value, columns: Value) -> list[Value]:
    """From the coordinates of some rows, if they have any yet, to those of their entries."""
    return [*(picked(b, rows, *coordinates) or [rows]), columns]


class RaggedToDense(Decomposed):
    """Operands: the shape, where -1 is as much as is needed, the values, the padding, and the partitions."""

    by_rows: tuple[bool, ...]  # For each partition, whether it lists each entry's row rather than the splits.
    has_height: bool = False  # The number of rows comes before the partitions.

    def infer(self, shape: Value, values: Value, default: Value, *partitions: Value) -> Type:
        first = partitions[0]
        height = (first.as_shape() or unknown_shape(1))[0] if self.has_height else row_count(first)
        needed = (height, *unknown_shape(len(self.by_rows)))
        wanted = [-1] * len(needed) if shape.shape == () else shape.exact_entries() if shape.type.static_shape else ()
        dims = [
            own if size == -1 else size if sizes.at_most(0, size) else sizes.unknown()
            for own, size in zip(needed, wanted, strict=False)
        ]
        return Type(values.dtype, (*(dims or unknown_shape(len(needed))), *values.dims[1:]))

    def decompose(self, b: Builder, shape: Value, values: Value, default: Value, *partitions: Value) -> Value:
        needed, coordinates = self._layout(b, [vectors.cast(b, value, dtypes.int64) for value in partitions])
        extents, limits = list(needed), []
        for axis in range(len(needed)) if shape.rank else ():
            size = entry(b, vectors.cast(b, shape, dtypes.int64), axis)
            if size.tensor is None or size.item() >= 0:
                extents[axis] = size if size.tensor is not None else b(Where, b(Less, size, 0), needed[axis], size)
                limits.append(b(Less, coordinates[axis], extents[axis]))
        places = b(Stack(1), *coordinates)
        if limits:
            places, values = picked(b, where_true(b, reduce(lambda p, q: b(And, p, q), limits)), places, values)
        else:  # Values beyond the last row are overlooked.
            values = vectors.take(b, values, 0, 0, vectors.size_of(b, places, 0))
        inner = vectors.sizes_of(b, values, range(1, values.rank))
        return b(ScatterND, b(Expand(exact=True), default, vectors.vector(b, *extents, inner)), places, values)

    def _layout(self, b: Builder, partitions: list[Value]) -> tuple[list[Value], list[Value]]:
        """For each axis up to the last ragged one: the size that holds everything, and each value's coordinate."""
        needed = [partitions.pop(0) if self.has_height else Partition(b, partitions[0]).count]
        coordinates: list[Value] = []
        for by_rows, given in zip(self.by_rows, partitions, strict=True):
            if by_rows:
                rows, columns = given, places_in_runs(b, given)
                needed.append(b(Add, largest(b, columns, -1), 1))
            else:
                partition = Partition(b, given)
                rows, columns = partition.rows, partition.columns
                needed.append(largest(b, partition.lengths))
            coordinates = _descend(b, coordinates, rows, columns)
        return needed, coordinates


class RaggedToSparse(Decomposed):
    """Operands: the splits of each ragged axis, then the values."""

    def infer(self, *operands: Value) -> list[Type]:
        *splits, values = operands
        return sparse_types(values.dtype, len(splits) + values.rank, sizes.product(values.dims))

    def decompose(self, b: Builder, *operands: Value) -> list[Value]:
        *splits, values = operands
        partitions = [Partition(b, value) for value in splits]
        coordinates: list[Value] = []
        for partition in partitions:
            coordinates = _descend(b, coordinates, partition.rows, partition.columns)
        for axis in range(1, values.rank):
            at = b(Range, 0, vectors.count(b, values, range(axis + 1)), 1)
            size = b(Maximum, vectors.size_of(b, values, axis), 1)
            coordinates = _descend(b, coordinates, b(Div, at, size), b(Mod, at, size))
        widths = (largest(b, partition.lengths) for partition in partitions)
        shape = vectors.vector(b, partitions[0].count, *widths, vectors.sizes_of(b, values, range(1, values.rank)))
        return [b(Stack(1), *coordinates), vectors.reshape(b, values, -1), shape]


class RaggedGather(Decomposed):
    """Takes rows. Operands: the splits of each ragged axis, the values and the indices. Gives splits and values."""

    def infer(self, *operands: Value) -> list[Type]:
        *splits, values, indices = operands
        # Each axis of the indices after the first adds splits, and a scalar takes the outermost away.
        lengths = [sizes.product(indices.dims[:axis]) + 1 for axis in range(indices.rank + 1)]
        lengths = [*lengths, *unknown_shape(len(splits) - 1)][1:]
        gathered = Type(values.dtype, values.shape and (sizes.unknown(), *values.shape[1:]))
        return [*(Type(splits[0].dtype, (length,)) for length in lengths), gathered]

    def decompose(self, b: Builder, *operands: Value) -> list[Value]:
        *splits, values, indices = operands
        made = []
        for axis in range(indices.rank):
            rows = b(Range, 0, b(Add, vectors.count(b, indices, range(axis)), 1), 1)
            made.append(b(Mul, rows, vectors.size_of(b, indices, axis)))
        picks = vectors.reshape(b, indices, -1)
        for given in splits:
            old = Partition(b, given)
            starts, lengths = picked(b, picks, old.splits, old.lengths)
            new = Partition.of_lengths(b, lengths)
            made.append(new.splits)
            picks = b(Add, b(Gather(0), starts, new.rows), new.columns)
        return [*(vectors.cast(b, value, splits[0].dtype) for value in made[1:]), b(Gather(0), values, picks)]


class RaggedRange(Decomposed):
    """A row for each start, limit and step, which are vectors or scalars. Gives the splits and the values."""

    dtype: DType = dtypes.int64  # Of the splits.

    def infer(self, *operands: Value) -> list[Type]:
        height = next((x.dims[0] for x in operands if x.shape), 1 if all(x.shape == () for x in operands) else None)
        length = sizes.unknown() if height is None else height + 1
        return [Type(self.dtype, (length,)), Type(operands[0].dtype, unknown_shape(1))]

    def decompose(self, b: Builder, starts: Value, limits: Value, steps: Value) -> list[Value]:
        if starts.dtype.is_float:
            lengths = vectors.cast(b, b(Ceil, b(Div, b(Sub, limits, starts), steps)), dtypes.int64)
        else:
            first, last, step = (vectors.cast(b, value, dtypes.int64) for value in (starts, limits, steps))
            lengths = b(Neg, b(FloorDiv, b(Sub, first, last), step))
        partition = Partition.of_lengths(b, b(Maximum, vectors.reshape(b, lengths, -1), 0))
        starts, steps = (b(Gather(0), x, partition.rows) if x.rank else x for x in (starts, steps))
        values = b(Add, starts, b(Mul, vectors.cast(b, partition.columns, starts.dtype), steps))
        return [vectors.cast(b, partition.splits, self.dtype), values]


class Distribute(Decomposed):
    """Deals entries out to `count` results. The second operand says to which each goes."""

    count: int

    def infer(self, x: Value, numbers: Value) -> list[Type]:
        return [Type(x.dtype, (sizes.unknown(), *x.dims[numbers.rank :])) for _ in range(self.count)]

    def decompose(self, b: Builder, x: Value, numbers: Value) -> list[Value]:
        if numbers.rank != 1:
            x = vectors.reshape(b, x, b(Size, numbers), vectors.sizes_of(b, x, range(numbers.rank, x.rank)))
            numbers = vectors.reshape(b, numbers, -1)
        return [b(Gather(0), x, where_true(b, b(Equal, numbers, number))) for number in range(self.count)]
