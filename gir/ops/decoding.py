"""From a network's scores to sequences of labels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gir import dtypes
from gir.ir.types import Type, unknown_shape
from gir.ops import vectors
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise import Add, And, Less, NotEqual, Sub, Where
from gir.ops.indexing import Concat, Stack
from gir.ops.reduction import ArgMax, ReduceMax, ReduceSum
from gir.ops.scatter import GatherND, largest, places_in_runs, positions
from gir.ops.selection import NonZero
from gir.ops.shapes import Fill, Transpose, Unsqueeze
from gir.ops.sparse import column, sparse_types

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


class GreedyCTC(Decomposed):
    """The best class of each step, but for blanks. Operands: scores by step, item and class, and each item's length.

    Gives the labels as a sparse matrix with a row for each item, and a column of the negated sums of the best scores.
    """

    merges: bool = False  # A class that the step before had too is left out.
    blank: int = -1

    def infer(self, scores: Value, lengths: Value) -> list[Type]:
        _, batch, _ = scores.shape or unknown_shape(3)
        return [*sparse_types(dtypes.int64, 2), Type(scores.dtype, (batch, 1))]

    def decompose(self, b: Builder, scores: Value, lengths: Value) -> list[Value]:
        best, peaks = (b(Transpose((1, 0)), b(op, scores)) for op in (ArgMax(2), ReduceMax((2,))))
        batch, classes = vectors.size_of(b, scores, 1), vectors.size_of(b, scores, 2)
        running = b(Less, positions(b, best, 1), b(Unsqueeze((1,)), vectors.cast(b, lengths, dtypes.int64)))
        keep = b(And, running, b(NotEqual, best, b(Add, classes, self.blank) if self.blank < 0 else self.blank))
        if self.merges:
            before = b(Concat(1), b(Fill, vectors.vector(b, batch, 1), b.constant(-1)), best)
            keep = b(And, keep, b(NotEqual, best, vectors.take(b, before, 1, 0, -1)))
        kept = b(NonZero, keep)
        rows = column(b, kept, 0)
        columns = places_in_runs(b, rows)
        shape = vectors.vector(b, batch, b(Add, largest(b, columns, -1), 1))
        cost = b(Sub, 0, b(ReduceSum((1,), keepdims=True), b(Where, running, peaks, 0)))
        return [b(Stack(1), rows, columns), b(GatherND, best, kept), shape, cost]
