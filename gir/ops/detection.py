"""The last step of a single-shot detector."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes
from gir.ir.types import Type
from gir.ops import vectors
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise import Add, Cast, Div, Exp, Minimum, Mul, Sub
from gir.ops.indexing import Concat, Gather, Unstack
from gir.ops.padding import Pad
from gir.ops.reduction import ArgMax, ReduceMax, TopK
from gir.ops.scatter import GatherND
from gir.ops.shapes import Squeeze, Transpose, Unsqueeze
from gir.ops.suppression import SuppressOverlaps, SuppressOverlapsByClass

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

_SINGLE = Cast(dtypes.float32)


class Detections(Decomposed):
    """Decodes boxes against their anchors, and keeps the best that do not overlap.

    Operands: offsets as [1, anchors, 4 or more], scores as [1, anchors, classes] after any for the background, and the
    anchors as (y, x, height, width). Results, as floats padded with zeros: corners, classes, scores, their count.
    """

    most: int
    classes: int
    scales: tuple[float, ...]  # What each offset was multiplied by.
    least_score: float
    overlap: float
    per_class: int | None = None  # How many of each class survive. With None, each anchor has only its best class.

    def infer(self, *operands: Any) -> list[Type]:
        return [Type(dtypes.float32, shape) for shape in ((1, self.most, 4), (1, self.most), (1, self.most), (1,))]

    def decompose(self, b: Builder, offsets: Value, scores: Value, anchors: Value) -> list[Value]:
        boxes = self._corners(b, b(Squeeze((0,)), offsets), anchors)
        scores = vectors.take(b, b(Squeeze((0,)), scores), 1, -self.classes)
        # A score that equals the least one counts. The step below it is never a denormal, which may be taken for 0.
        least = np.float32(self.least_score)
        below = min(np.nextafter(least, np.float32(-np.inf)), least - np.finfo(np.float32).tiny)
        limits = b.constant(self.overlap, dtypes.float32), b.constant(below, dtypes.float32)
        kept, labels, best = (self._each_class if self.per_class else self._best_class)(b, boxes, scores, limits)
        count = vectors.sizes_of(b, kept, (0,))
        missing = b(Sub, self.most, count)

        def filled(x: Value) -> Value:
            pads = vectors.reshape(b, vectors.vector(b, 0, missing, [0, 0] * (x.rank - 1)), x.rank, 2)
            return vectors.reshape(b, b(Pad, x, pads), 1, self.most, [4] * (x.rank - 1))

        return [filled(b(Gather(0), boxes, kept)), filled(b(_SINGLE, labels)), filled(best), b(_SINGLE, count)]

    def _corners(self, b: Builder, offsets: Value, anchors: Value) -> Value:
        def pair(x: Value, start: int) -> Value:
            return vectors.take(b, x, 1, start, start + 2)

        shift, growth = (b(Div, pair(offsets, i), b.constant(self.scales[i : i + 2], dtypes.float32)) for i in (0, 2))
        centres = b(Add, b(Mul, shift, pair(anchors, 2)), pair(anchors, 0))
        halves = b(Mul, b(Mul, b(Exp, growth), 0.5), pair(anchors, 2))
        return b(Concat(1), b(Sub, centres, halves), b(Add, centres, halves))

    def _best_class(self, b: Builder, boxes: Value, scores: Value, limits: tuple[Value, Value]) -> list[Value]:
        best = b(ReduceMax((1,)), scores)
        kept = b(SuppressOverlaps, boxes, best, b.constant(self.most, dtypes.int32), *limits)
        return [kept, b(Gather(0), b(ArgMax(1), scores), kept), b(Gather(0), best, kept)]

    def _each_class(self, b: Builder, boxes: Value, scores: Value, limits: tuple[Value, Value]) -> list[Value]:
        by_class = b(Unsqueeze((0,)), b(Transpose((1, 0)), scores))
        rows = b(SuppressOverlapsByClass, b(Unsqueeze((0,)), boxes), by_class, b.constant(self.per_class), *limits)
        count = b(Minimum, vectors.sizes_of(b, rows, (0,)), self.most)
        best, order = b.results(TopK(), b(GatherND, by_class, rows), count)
        _, labels, kept = b.results(Unstack(1, 3), b(Gather(0), rows, order))
        return [kept, labels, best]
