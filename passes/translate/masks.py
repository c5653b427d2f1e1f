"""Skipping steps with a recurrent layer that can only stop early.

Each item's steps that are taken move to the front, in their order. The layer runs over just those, and its results
move back. That is exact for any mask.
"""

from __future__ import annotations

from typing import NamedTuple

from gir import dtypes
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.elementwise import Add, Cast, Greater, Less, Maximum, Minimum, Sub, Where
from gir.ops.indexing import Concat
from gir.ops.reduction import CumSum, ReduceSum
from gir.ops.scatter import GatherND, ScatterND
from gir.ops.shapes import Expand, Range, Unsqueeze
from gir.rewrite.builder import Builder


class Skipping(NamedTuple):
    """In its methods, a skipped step `repeats` the last one taken, if there is one, or gives `otherwise` or zeros."""

    b: Builder
    taken: Value  # bool[time, batch, 1]
    counts: Value  # int64[batch]
    is_backward: bool = False
    is_packed: bool = False  # The steps that are taken come first already.

    @staticmethod
    def by(b: Builder, taken: Value, is_backward: bool) -> Skipping:
        return Skipping(b, taken, b(ReduceSum((0, 2), False), b(Cast(dtypes.int64), taken)), is_backward)

    @staticmethod
    def after(b: Builder, lengths: Value, steps: Value) -> Skipping:
        counts = b(Minimum, b(Maximum, vectors.cast(b, lengths, dtypes.int64), 0), steps)
        taken = b(Less, b(Unsqueeze((1, 2)), b(Range, 0, steps, 1)), b(Unsqueeze((1,)), counts))
        return Skipping(b, taken, counts, is_packed=True)

    def packed(self, x: Value) -> Value:
        if self.is_packed:
            return x
        b, so_far = self.b, self._so_far()
        steps_left = b(Unsqueeze((1, 2)), b(Range, vectors.size_of(b, self.taken, 0), 0, -1))
        places = b(Sub, b(Where, self.taken, so_far, b(Add, so_far, steps_left)), 1)  # The skipped fill the end.
        return b(ScatterND, x, self._with_items(places), x)

    def unpacked(self, y: Value, repeats: bool, otherwise: Value | None) -> Value:
        b, so_far = self.b, self._so_far()
        if self.is_packed and not repeats:
            return y if otherwise is None else b(Where, self.taken, y, otherwise)
        if self.is_backward:
            places = b(Sub, so_far, b(Cast(dtypes.int64), self.taken))
            has_one = b(Less, places, b(Unsqueeze((1,)), self.counts))
        else:
            places, has_one = b(Sub, so_far, 1), b(Greater, so_far, 0)
        found = b(GatherND, y, self._with_items(b(Where, has_one, places, 0)))
        return b(Where, has_one if repeats else self.taken, found, otherwise or 0)

    def at_the_end(self, last: Value, repeats: bool, otherwise: Value | None) -> Value:
        """What the last step gives, from the state after the last one that is taken."""
        b = self.b
        if repeats and otherwise is None:
            return last
        final = vectors.take(b, self.taken, 0, *((0, 1) if self.is_backward else (-1, None)))
        counts = self.counts if repeats else Skipping.by(b, final, self.is_backward).counts
        return b(Where, b(Greater, b(Unsqueeze((1,)), counts), 0), last, otherwise or 0)

    def _so_far(self) -> Value:
        return self.b(CumSum, self.b(Cast(dtypes.int64), self.taken), self.b.constant(0))

    def _with_items(self, places: Value) -> Value:
        b = self.b
        items = b(Unsqueeze((1,)), b(Range, 0, vectors.size_of(b, self.taken, 1), 1))
        return b(Concat(2), places, b(Expand, items, vectors.shape_of(b, self.taken)))
