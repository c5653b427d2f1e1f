"""Choosing among boxes that overlap. The best score goes first, and of equal scores the earlier box."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes, sizes
from gir.errors import require
from gir.ir.tensor import Array
from gir.ir.types import Type, unknown_shape
from gir.ops import elementwise as ops
from gir.ops import vectors
from gir.ops.array_syntax import Traced, count_to, length, traced
from gir.ops.base import Lane, Op
from gir.ops.control import Repeat, Trip
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise.base import finite_range
from gir.ops.indexing import Concat, Gather
from gir.ops.padding import Pad
from gir.ops.reduction import ArgMax, TopK
from gir.ops.scatter import ScatterND
from gir.ops.selection import NonZero
from gir.ops.shapes import Fill, Squeeze, Unsqueeze

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

_MAX_LISTS = 128  # How many batch entries times classes are worth spelling out. More take a loop.
_VACANT = -1  # The score and the class of a place that no box fills.


def _measured(boxes: Any) -> list[Any]:
    """The top, left, bottom, right and area of boxes that are given by any two opposite corners."""
    y1, x1, y2, x2 = (boxes.take(i, 1) for i in range(4))
    top, left, bottom, right = np.minimum(y1, y2), np.minimum(x1, x2), np.maximum(y1, y2), np.maximum(x1, x2)
    return [top, left, bottom, right, (bottom - top) * (right - left)]


def _overlaps(measures: Sequence[Any], index: Any) -> Any:
    """The intersection over the union, of each box and the one at the index."""
    top, left, bottom, right, area = measures
    height, width = (
        np.maximum(np.minimum(end, end[index]) - np.maximum(start, start[index]), 0)
        for start, end in ((top, bottom), (left, right))
    )
    shared = height * width
    return np.where(shared > 0, shared / (area + area[index] - shared), 0)


def _lengthened(b: Builder, x: Value, axis: int, more: vectors.Part, fill: float = 0) -> Value:
    pads = vectors.vector(b, [0] * (2 * axis + 1), more, [0, 0] * (x.rank - 1 - axis))
    return b(Pad, x, vectors.reshape(b, pads, x.rank, 2), b.constant(fill, x.dtype))


class SuppressOverlaps(Op):
    """Non-maximum suppression, which gives the int32 indices of the boxes that are kept.

    Operands: boxes as corners, scores, then scalars: how many to keep, the overlap that suppresses, the lowest score.
    """

    def infer(self, *operands: Any) -> Type:
        return Type(dtypes.int32, (sizes.unknown(),))

    def evaluate(self, boxes: Array, scores: Array, most: Array, overlap: Array, lowest: Array) -> Array:
        require(boxes.dtype == overlap.dtype == np.float32, "runtimes differ on how they round an overlap")
        require(np.isfinite(boxes).all() and not np.isnan(scores).any(), "runtimes differ on what is not a number")
        require(boxes.shape == (len(scores), 4) and 0 <= overlap <= 1 and most >= 0, "its operands are not valid")
        order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > lowest)]
        measures, left, kept = _measured(boxes[order]), np.ones(len(order), bool), list[int]()
        while len(kept) < most and left.any():
            kept.append(best := int(left.argmax()))
            left &= _overlaps(measures, best) <= overlap
            left[best] = False
        return order[kept]


class SuppressOverlapsAndCount(Decomposed):
    """The indices, followed by the boxes' scores if `with_scores`, and by how many are kept.

    If `padded`, zeros fill the indices and the scores up to the limit.
    """

    with_scores: bool
    padded: bool

    def infer(self, boxes: Value, scores: Value, most: Value, *thresholds: Value) -> list[Type]:
        shape = (self.padded and most.as_shape()) or unknown_shape(1)
        return [Type(dtypes.int32, shape), *[Type(scores.dtype, shape)] * self.with_scores, Type(dtypes.int32, ())]

    def decompose(self, b: Builder, boxes: Value, scores: Value, most: Value, *thresholds: Value) -> list[Value]:
        results = self._kept(b, boxes, scores, most, *thresholds)[: 1 + self.with_scores]
        count = vectors.size_of(b, results[0], 0)
        if self.padded:
            missing = b(ops.Sub, vectors.cast(b, most, dtypes.int64), count)
            results = [_lengthened(b, x, 0, missing) for x in results]
        return [*results, vectors.cast(b, count, dtypes.int32)]

    def _kept(self, b: Builder, boxes: Value, scores: Value, *limits: Value) -> list[Value]:
        kept = b(SuppressOverlaps, boxes, scores, *limits)
        return [kept, b(Gather(0), scores, kept)]


class SuppressOverlapsSoftly(SuppressOverlapsAndCount):
    """Each box that is kept scales the others' scores by `exp(-overlap² / (2 * sigma))`, and suppresses none.

    Sigma is a further operand. If it is 0, the suppression is the usual one.
    """

    also_hard: bool = False  # Too much overlap suppresses a box whatever sigma is.

    foldable = False  # The last digit of a product could change the order.

    def _kept(self, b: Builder, boxes: Value, scores: Value, *limits: Value) -> list[Value]:
        require(scores.dtype is dtypes.float32, f"gir does not model how it rounds scores of {scores.dtype}")
        boxes, scores = vectors.reshape(b, boxes, -1, 4), vectors.reshape(b, scores, -1)  # Their ranks may be open.
        most, overlap, lowest, sigma = (traced(b, limit) for limit in limits)
        candidates = traced(b, b(Squeeze((1,)), b(NonZero, b(ops.Greater, scores, lowest.value))))
        given, measures = traced(b, scores)[candidates], _measured(traced(b, boxes)[candidates])
        count = length(given, 0)
        rate = np.where(sigma > 0, -0.5 / sigma, 0)
        too_much = overlap if self.also_hard else np.where(sigma > 0, math.inf, overlap)
        fixed: list[Any] = [count_to(count), rate, too_much, lowest, *measures]
        outer = [x.value for x in fixed]

        def keep_best(b: Builder, trip: Value, carried: Sequence[Value]) -> Trip:
            # A negative score rises as it is scaled, but keeps its rank. What is out of the running ranks at -∞.
            ranks: Any
            current, ranks, places, rate, too_much, lowest, *measures = (traced(b, x) for x in (*carried, *outer))
            best = traced(b, b(ArgMax(0), ranks.value))
            overlaps = _overlaps(measures, best)
            scaled = current * np.exp(rate * overlaps * overlaps)
            ranks = np.where((places == best) | (overlaps > too_much), -math.inf, np.minimum(ranks, scaled))
            return Trip([scaled.value, ranks.value], [best.value, current[best].value], (ranks.max() > lowest).value)

        loop = Repeat(keep_best, (Type(dtypes.float32, unknown_shape(1)),) * 2)
        *_, kept, scaled = b.results(loop, most.astype(np.int64).value, (count > 0).value, given.value, given.value)
        return [candidates[traced(b, kept)].astype(np.int32).value, scaled]

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        scores, most, _, lowest = arrays[1:5]
        if most > 0 and (scores > lowest).any():
            return super().evaluate(*arrays)
        return SuppressOverlapsAndCount(self.with_scores, self.padded).evaluate(*arrays[:5])  # A loop of no trips.


class SuppressOverlapsByClass(Decomposed):
    """Suppression for each batch entry and class, with optional limits. It gives rows of (batch entry, class, box)."""

    centred: bool = False  # Boxes are given by their centres and sizes.

    def infer(self, *operands: Any) -> Type:
        return Type(dtypes.int64, (sizes.unknown(), 3))

    def decompose(self, b: Builder, boxes: Value, scores: Value, *limits: Any) -> Value:
        if len(limits) < 3 or limits[2] is None:  # Then even a score of -∞ counts.
            scores = b(ops.Maximum, scores, finite_range(scores.dtype)[0])
        defaults = (b.constant(0), b.constant(0, dtypes.float32), b.constant(-math.inf, dtypes.float32))
        most, *thresholds = (vectors.reshape(b, x or default) for x, default in itertools.zip_longest(limits, defaults))
        most = b(ops.Cast(dtypes.int32), b(ops.Maximum, b(ops.Minimum, most, sizes.MAX_SIZE), 0))
        if self.centred:
            centres, spans = vectors.take(b, boxes, 2, 0, 2), b(ops.Maximum, vectors.take(b, boxes, 2, 2), 0)
            halves = b(ops.Mul, spans, 0.5)
            boxes = b(Concat(2), b(ops.Sub, centres, halves), b(ops.Add, centres, halves))
        classes, lists = vectors.size_of(b, scores, 1), vectors.count(b, scores, (0, 1))

        def rows_of(b: Builder, number: Value) -> Value:
            entry = b(ops.Div, number, classes)
            label = b(ops.Sub, number, b(ops.Mul, entry, classes))
            own_boxes, own_scores = (b(Gather(0), x, entry) for x in (boxes, scores))
            kept = b(SuppressOverlaps, own_boxes, b(Gather(0), own_scores, label), most, *thresholds)
            column = b(Unsqueeze((1,)), b(ops.Cast(dtypes.int64), kept))
            return b(ops.Add, b(Pad, column, [[0, 0], [2, 0]]), vectors.vector(b, entry, label, 0))

        if lists.tensor is not None and 0 < lists.item() <= _MAX_LISTS:
            rows = [rows_of(b, b.constant(number)) for number in range(lists.item())]
            return b(Concat(0), *rows) if len(rows) > 1 else rows[0]
        loop = Repeat(lambda b, number, rows: Trip([b(Concat(0), rows[0], rows_of(b, number))]), (self.infer(),))
        return b(loop, lists, None, np.zeros((0, 3), np.int64))


class BestDetections(Decomposed):
    """Suppression within each class, and then the best of each image over all classes. Ties go to the lower class.

    Operands: boxes [batch, boxes, classes or 1, 4], scores [batch, boxes, classes], then scalars: how many to keep of a
    class and of an image, the overlap that suppresses, the lowest score. Results: each image's boxes, scores and
    classes (as floats), padded with zeros, and how many it has.
    """

    pad_per_class: bool = False  # The results are no longer than all classes together could fill.
    clip: bool = True  # The boxes that result are clipped to the unit square.

    foldable = False  # TensorFlow leaves the order of equal scores to its C++ library.

    def infer(self, boxes: Value, scores: Value, per_class: Value, total: Value, *thresholds: Value) -> list[Type]:
        batch, _, classes = scores.shape or unknown_shape(3)
        (count,), (each,) = (limit.as_shape() or unknown_shape(1) for limit in (total, per_class))
        shape = batch, sizes.minimum(count, each * classes) if self.pad_per_class else count
        return [Type(dtypes.float32, (*shape, 4)), *[Type(dtypes.float32, shape)] * 2, Type(dtypes.int32, (batch,))]

    def lanes(self, *operands: Any) -> list[Lane]:
        return [Lane((0, 0), (0,) * 4)]

    def decompose(self, b: Builder, boxes: Value, scores: Value, *limits: Value) -> list[Value]:
        batch, count, classes = (traced(b, vectors.size_of(b, scores, axis)) for axis in range(3))
        per_class, total = (traced(b, limit).astype(np.int64) for limit in limits[:2])
        total = np.minimum(total, per_class * classes) if self.pad_per_class else total
        owners, *found = _survivors(traced(b, boxes), traced(b, scores), per_class, *limits[2:])
        found_boxes, found_scores, found_classes = (
            traced(b, _lengthened(b, x.value, 0, 1, fill)) for x, fill in zip(found, (0, _VACANT, _VACANT), strict=True)
        )
        if self.clip:
            found_boxes = np.maximum(np.minimum(found_boxes, 1), 0)

        # Each image has a place for every box that could survive. Vacant places rank too, as in TensorFlow.
        starts, ends = (np.expand_dims(bound, (1,)) for bound in _runs(owners, batch))
        room, vacant = classes * np.minimum(per_class, count), length(owners, 0)

        def row_at(places: Any) -> Any:
            return np.where(starts + places < ends, starts + places, vacant)

        taken = np.minimum(total, room)
        best = row_at(traced(b, b.results(TopK(1), found_scores[row_at(count_to(room))].value, taken.value)[1]))
        is_filled = count_to(taken) < ends - starts
        tables: list[Any] = [np.where(np.expand_dims(is_filled, (2,)), found_boxes[best], 0)]
        tables += [np.where(is_filled, x[best], 0) for x in (found_scores, found_classes)]
        counts = np.minimum(ends - starts, total).reshape(batch).astype(np.int32)
        return [*(_lengthened(b, x.value, 1, (total - taken).value) for x in tables), counts.value]


def _survivors(boxes: Traced, scores: Traced, most: Traced, *thresholds: Value) -> list[Any]:
    """The image, box, score and class of whatever survives in its class, in the order of the images."""
    b = boxes.b
    # Classes with boxes of their own are suppressed as if each were an image.
    batch, count, groups = (length(boxes, axis) for axis in range(3))
    sharing = length(scores, 2) // np.maximum(groups, 1)
    boxes = boxes.transpose((0, 2, 1, 3)).reshape(batch * groups, count, 4)
    scores = scores.transpose((0, 2, 1)).reshape(batch * groups, sharing, count)
    limits = (b(Unsqueeze((0,)), limit) for limit in (most.value, *thresholds))
    rows = b(SuppressOverlapsByClass(), boxes.value, scores.value, *limits)
    group, member, box = (traced(b, rows).take(column, 1) for column in range(3))
    image = traced(b, b(ops.Div, group.value, groups.value))
    label = (group - image * groups) * sharing + member
    own_box = boxes.reshape(-1, 4)[group * count + box]
    return [image, own_box, scores.reshape(-1)[(group * sharing + member) * count + box], label.astype(np.float32)]


def _runs(owners: Any, count: Any) -> list[Any]:
    """Where each of so many owners' entries start and end in a sorted vector. One that has none gets 0 and 0."""
    b, places = owners.b, count_to(length(owners, 0))
    fenced = traced(b, vectors.vector(b, -1, owners.value, -1))
    zeros = b(Fill, vectors.vector(b, (count + 1).value), b.constant(0))  # A spare one takes all inner places.
    bounds = []
    for neighbours, bound in ((fenced[places], places), (fenced[places + 2], places + 1)):
        targets: Any = np.expand_dims(np.where(neighbours == owners, count, owners), (1,))
        bounds.append(traced(b, vectors.take(b, b(ScatterND, zeros, targets.value, bound.value), 0, 0, -1)))
    return bounds
