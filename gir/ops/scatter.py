"""Reading and writing elements by their coordinates."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes, sizes
from gir.errors import Decline, require
from gir.ir.tensor import Array
from gir.ir.types import Type, normalize_axis, unknown_shape
from gir.ops import vectors
from gir.ops.arguments import ints
from gir.ops.base import Lane, LikeOperand, Op, Perm, Permuted, Role, Values, lanes_beside
from gir.ops.elementwise import (
    Add,
    And,
    Cast,
    Div,
    FloorDiv,
    Less,
    Maximum,
    Minimum,
    Mod,
    Mul,
    Neg,
    NotEqual,
    Sqrt,
    Sub,
    Where,
)
from gir.ops.elementwise.base import ON_ARRAYS, at_least_single, emit_natively, finite_range, in_wider_type
from gir.ops.indexing import AlongAxis, Concat, Gather, Stack, Unstack
from gir.ops.reduction import CumSum, ReduceMax, ReduceMin, ReduceProd, ReduceSum, Reduction, TopK
from gir.ops.shapes import Expand, Fill, FillLike, Range, Size, Transpose, Unsqueeze

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.ops.rows import Rows
    from gir.rewrite.builder import Builder

_COMBINE = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_REDUCTIONS: dict[str, tuple[type[Reduction], type[Op]]] = {
    "add": (ReduceSum, Add),
    "mul": (ReduceProd, Mul),
    "max": (ReduceMax, Maximum),
    "min": (ReduceMin, Minimum),
}


def positions(b: Builder, x: Value, axis: int) -> Value:
    """Each element's position along one axis, in a shape that broadcasts to that of `x`."""
    counted = b(Range, 0, vectors.size_of(b, x, axis), 1)
    return b(Unsqueeze(tuple(range(1, x.rank - axis % x.rank))), counted)


def coordinates(b: Builder, like: Value, axes: Iterable[int]) -> list[Value]:
    """For each of these axes, every element's position, as a tensor with a further axis of size 1."""
    shape = vectors.shape_of(b, like)
    return [b(Unsqueeze((-1,)), b(Expand(exact=True), positions(b, like, axis), shape)) for axis in axes]


def _depth(indices: Value) -> int:
    depth = indices.dims[-1]
    if not isinstance(depth, int):
        raise Decline("the length of an index is not known")
    return depth


def _from_front(b: Builder, x: Value, indices: Value, first_axis: int = 0) -> Value:
    return vectors.from_front(b, indices, vectors.sizes_of(b, x, range(first_axis, first_axis + _depth(indices))))


def _as_index(indices: Array, wraps: bool) -> tuple[Array, ...]:
    require(wraps or indices.min(initial=0) >= 0, "an index is negative")
    require(indices.shape[-1], "an index is empty")
    return tuple(np.moveaxis(indices, -1, 0))


def _whole_indices(b: Builder, indices: Value, axis: int) -> Value:
    """From positions along one axis to coordinates on all."""
    axis = normalize_axis(axis, indices.rank)
    parts = coordinates(b, indices, [other for other in range(indices.rank) if other != axis])
    parts.insert(axis, b(Unsqueeze((-1,)), vectors.cast(b, indices, dtypes.int64)))
    return b(Concat(-1), *parts)


def _whole_index_array(indices: Array, axis: int) -> Array:
    whole = np.indices(indices.shape)
    whole[axis] = indices
    return np.moveaxis(whole, 0, -1)


class GatherND(Op):
    """The last axis of the indices holds coordinates. `wraps` and `batch_dims` are as in `Gather`."""

    wraps: bool = False
    batch_dims: int = 0

    def infer(self, x: Value, indices: Value) -> Type:
        return Type(x.dtype, indices.dims[:-1] + x.dims[self.batch_dims + _depth(indices) :])

    def evaluate(self, x: Array, indices: Array) -> Any:
        batch = np.indices(indices.shape[:-1], sparse=True)[: self.batch_dims]
        return x[(*batch, *_as_index(indices, self.wraps))]

    def decompose(self, b: Builder, x: Value, indices: Value) -> Value:
        if self.wraps:
            return b(self.replace(wraps=False), x, _from_front(b, x, indices, self.batch_dims))
        require(self.batch_dims, f"the target has no GatherND for {x.dtype}")
        batch = coordinates(b, b(Gather(-1), indices, b.constant(0)), range(self.batch_dims))
        return b(GatherND, x, b(Concat(-1), *batch, vectors.cast(b, indices, dtypes.int64)))

    def lanes(self, x: Value, indices: Value) -> list[Lane]:
        batch, rest = self.batch_dims, range(self.batch_dims + _depth(indices), x.rank)
        return [
            *(Lane((axis if axis < batch else None, axis), (axis,)) for axis in range(indices.rank - 1)),
            *(Lane((axis,), (indices.rank - 1 + place,)) for place, axis in enumerate(rest)),
        ]

    def over_rows(self, b: Builder, rows: Rows, x: Value, indices: Value) -> Values:
        if x not in rows and not self.batch_dims:
            return b(self, x, indices)
        indexed: Any = x.dims[1 : 1 + _depth(indices)]
        if indices.tensor is None or self.batch_dims or not all(isinstance(dim, int) for dim in indexed):
            return b(self.replace(batch_dims=self.batch_dims + 1), rows.spread(x), rows.spread(indices))
        # Constant coordinates are positions along one axis, which need no copy for each row.
        flat = np.ravel_multi_index(_as_index(indices.array(), self.wraps), indexed, mode="wrap")
        rest = vectors.sizes_of(b, x, range(1 + len(indexed), x.rank))
        return b(Gather(1), vectors.reshape(b, x, rows.count, math.prod(indexed), rest), np.asarray(flat, np.int64))


class GatherElements(AlongAxis):
    """Each index picks along one axis, at its own position on the others. It may count from the end."""

    def infer(self, x: Value, indices: Value) -> Type:
        return Type(x.dtype, indices.shape)

    def evaluate(self, x: Array, indices: Array) -> Any:
        return GatherND(wraps=True).evaluate(x, _whole_index_array(indices, self.axis))

    def permuted(self, perm: Perm, x: Value, indices: Value) -> Permuted:
        return Permuted(self.moved(perm), (Role.DATA, Role.DATA))

    def decompose(self, b: Builder, x: Value, indices: Value) -> Value:
        indices = vectors.from_front(b, indices, vectors.size_of(b, x, self.axis))
        return b(GatherND, x, _whole_indices(b, indices, self.axis))

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return lanes_beside([self.axis], x.rank, operands=2)

    def over_rows(self, b: Builder, rows: Rows, *operands: Value) -> Values:
        return b(self.for_rows(rows), *map(rows.spread, operands))


class ScatterND(LikeOperand):
    """The data with updates written at, or combined into, the coordinates that the last axis of the indices holds."""

    reduction: str = "none"
    wraps: bool = False

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        result, index = x.copy(), _as_index(indices, self.wraps)
        if self.reduction == "none":
            result[index] = updates
        else:
            require(self.reduction in _COMBINE, f"there is no evaluator for {self.reduction}")
            ordered = self.reduction in ("max", "min")
            require(not (ordered and ((x != x).any() or (updates != updates).any())), "runtimes differ on NaNs")
            _COMBINE[self.reduction].at(result, index, updates)
        return result

    def decompose(self, b: Builder, x: Value, indices: Value, updates: Value) -> Value:
        if self.wraps:
            return b(self.replace(wraps=False), x, _from_front(b, x, indices), updates)
        if self.reduction == "sub":
            return b(ScatterND("add"), x, indices, b(Neg, updates))
        if self.reduction == "mean":
            counts = b(ScatterND("add"), b(FillLike(1), x), indices, b(FillLike(1), updates))
            return b(Div if x.dtype.is_float else FloorDiv, b(ScatterND("add"), x, indices, updates), counts)
        try:
            return in_wider_type(b, self, x, indices, updates, data=slice(None, None, 2))[0]
        except Decline:
            if self.reduction == "none":
                raise
        # The updates of each place are combined among themselves first.
        rows = vectors.count(b, x, range(_depth(indices)))
        numbered = vectors.reshape(b, b(Range, 0, rows, 1), vectors.sizes_of(b, x, range(_depth(indices))))
        places = b(GatherND, numbered, indices)
        if self.reduction == "mul" and SegmentReduce in b.dialect.emitters:
            combined = emit_natively(b, SegmentReduce("mul"), updates, places, rows)[0]
        else:
            combined = _reduced_side_by_side(b, self.reduction, updates, places, rows)
        return b(_REDUCTIONS[self.reduction][1], x, vectors.reshape(b, combined, vectors.shape_of(b, x)))

    def over_rows(self, b: Builder, rows: Rows, x: Value, indices: Value, updates: Value) -> Values:
        indices = vectors.cast(b, rows.spread(indices), dtypes.int64)
        (row,) = coordinates(b, b(Gather(-1), indices, b.constant(0)), [0])
        return b(self, rows.spread(x), b(Concat(-1), row, indices), rows.spread(updates))


class ScatterElements(AlongAxis, LikeOperand):
    """The counterpart of `GatherElements`."""

    reduction: str = "none"

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        return ScatterND(self.reduction, wraps=True).evaluate(x, _whole_index_array(indices, self.axis), updates)

    def decompose(self, b: Builder, x: Value, indices: Value, updates: Value) -> Value:
        indices = vectors.from_front(b, indices, vectors.size_of(b, x, self.axis))
        return b(ScatterND(self.reduction), x, _whole_indices(b, indices, self.axis), updates)

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return lanes_beside([self.axis], x.rank, operands=3)

    def over_rows(self, b: Builder, rows: Rows, *operands: Value) -> Values:
        return b(self.for_rows(rows), *map(rows.spread, operands))


class ScatterIntoZeros(Op):
    """Adds updates into zeros of a given shape."""

    def infer(self, indices: Value, updates: Value, shape: Value) -> Type:
        return Type(updates.dtype, shape.as_shape())

    def evaluate(self, indices: Array, updates: Array, shape: Array) -> Array:
        return ScatterND("add").evaluate(np.zeros(shape, updates.dtype), indices, updates)

    def decompose(self, b: Builder, indices: Value, updates: Value, shape: Value) -> Value:
        return b(ScatterND("add"), b(Fill, shape, b.constant(0, updates.dtype)), indices, updates)


class SparseToDense(Op):
    """Operands: a row of coordinates for each value, the shape, the values or one for all, and the default."""

    def infer(self, indices: Value, shape: Value, values: Value, default: Value) -> Type:
        return Type(values.dtype, shape.as_shape())

    def evaluate(self, indices: Array, shape: Array, values: Array, default: Array) -> Array:
        return ScatterND().evaluate(np.full(shape, default, values.dtype), indices.reshape(-1, len(shape)), values)

    def decompose(self, b: Builder, indices: Value, shape: Value, values: Value, default: Value) -> Value:
        rows, dense = vectors.reshape(b, indices, -1, len(shape.entries())), b(Fill, shape, default)
        values = b(Expand(exact=True), values, vectors.sizes_of(b, rows, [0]))
        return b(ScatterND, dense, rows, values)


class CacheUpdate(AlongAxis, LikeOperand):
    """Writes a run of entries along one axis, beginning at a position of its own for each item of the batch."""

    circular: bool = False

    def evaluate(self, cache: Array, update: Array, starts: Array | None = None) -> Array:
        at = np.indices(update.shape)[self.axis]
        at = at if starts is None else at + starts.reshape(-1, *[1] * (cache.ndim - 1))
        return ScatterElements(self.axis).evaluate(cache, at % cache.shape[self.axis] if self.circular else at, update)

    def decompose(self, b: Builder, cache: Value, update: Value, starts: Value | None = None) -> Value:
        axis = normalize_axis(self.axis, cache.rank)
        at = b(Range, 0, vectors.size_of(b, update, axis), 1)
        if starts is not None:
            at = b(Add, at, b(Unsqueeze(tuple(range(1, axis + 1))), starts))
        if self.circular:
            at = b(Mod, at, vectors.size_of(b, cache, axis))
        at = b(Expand(exact=True), at, vectors.sizes_of(b, update, range(axis + 1)))
        return b(ScatterND, cache, _whole_indices(b, at, axis), update)


def ascending(b: Builder, keys: Value) -> Value:
    """The order that sorts a vector, and keeps equal entries as they are."""
    return b.results(TopK(0, largest=False), keys, vectors.size_of(b, keys, 0))[1]


def largest(b: Builder, x: Value, at_least: int = 0) -> Value:
    """Of an integer vector, which may be empty."""
    return b(ReduceMax((0,)), vectors.vector(b, at_least, x))


def places_in_runs(b: Builder, ids: Value) -> Value:
    """For each entry of a vector of natural numbers, how many equal ones come directly before it."""
    at, before = positions(b, ids, 0), vectors.take(b, vectors.vector(b, -1, ids), 0, 0, -1)
    begins = vectors.cast(b, b(NotEqual, ids, before), dtypes.int64)
    run = b(CumSum, begins, b.constant(0))
    # Runs count from 1, and the entries that begin none all write to slot 0.
    starts = b(ScatterND, vectors.vector(b, 0, at), b(Unsqueeze((1,)), b(Mul, run, begins)), at)
    return b(Sub, at, b(Gather(0), starts, run))


class SegmentReduce(Op):
    """Combines the data's entries that have the same id, into `count` rows. A negative id drops its entry."""

    reduction: str = "add"
    drops: bool = True  # False if no id is negative.

    def start(self, dtype: dtypes.DType) -> Any:
        """What each row holds before any entry is combined into it."""
        if self.reduction in ("add", "mul"):
            return int(self.reduction == "mul")
        return finite_range(dtype)[self.reduction == "min"]

    def infer(self, x: Value, ids: Value, count: Value) -> Type:
        return Type(x.dtype, (count.as_shape() or unknown_shape(1)) + x.dims[ids.rank :])

    def evaluate(self, x: Array, ids: Array, count: Array) -> Array:
        neutral = self.start(dtypes.from_numpy(x.dtype))
        empty = np.full((count.item(), *x.shape[ids.ndim :]), neutral, x.dtype)
        return ScatterND(self.reduction).evaluate(empty, ids[ids >= 0][:, None], x[ids >= 0])

    def decompose(self, b: Builder, x: Value, ids: Value, count: Value) -> Value:
        ids, count = (vectors.cast(b, value, dtypes.int64) for value in (ids, count))
        if self.drops:  # Dropped entries go to one more row, which is cut off.
            ids = b(Where, b(Less, ids, 0), count, ids)
            return vectors.take(b, b(self.replace(drops=False), x, ids, b(Add, count, 1)), 0, 0, -1)
        inner = vectors.take(b, vectors.shape_of(b, x), 0, ids.rank)
        empty = b(Fill, vectors.vector(b, count, inner), b.constant(self.start(x.dtype), x.dtype))
        return b(ScatterND(self.reduction), empty, b(Unsqueeze((-1,)), ids), x)


class UnboundedSegmentReduce(SegmentReduce):
    """Its maxima and minima start from infinity, and not from the end of the finite range."""

    def start(self, dtype: dtypes.DType) -> Any:
        start = super().start(dtype)
        return math.copysign(math.inf, start) if dtype.is_float and self.reduction in ("max", "min") else start


def _reduced_side_by_side(b: Builder, reduction: str, x: Value, ids: Value, count: Value) -> Value:
    """A `SegmentReduce` for a target whose scatter cannot combine: each segment is padded to the longest."""
    inner = vectors.sizes_of(b, x, range(ids.rank, x.rank))
    x, ids = vectors.reshape(b, x, b(Size, ids), inner), vectors.reshape(b, ids, -1)
    order = ascending(b, ids)
    rows = b(Gather(0), ids, order)
    columns = places_in_runs(b, rows)
    padding = b.constant(UnboundedSegmentReduce(reduction).start(x.dtype), x.dtype)
    empty = b(Fill, vectors.vector(b, count, b(Add, largest(b, columns), 1), inner), padding)
    laid = b(ScatterND, empty, b(Stack(1), rows, columns), b(Gather(0), x, order))
    return b(_REDUCTIONS[reduction][0]((1,)), laid)


def tally(b: Builder, ids: Value, count: Value) -> Value:
    """How often each number below `count` occurs in a vector that holds no others."""
    return b(SegmentReduce(drops=False), b(Fill, vectors.shape_of(b, ids), b.constant(1)), ids, count)


class SortedSegments(Op):
    """Combines the rows, or the picked rows, that have the same id. The ids ascend, and the last settles the length of
    the result unless a count does."""

    def infer(self, x: Value, ids: Value, picks: Value | None = None, count: Value | None = None) -> Type:
        return Type(x.dtype, (*((count and count.as_shape()) or unknown_shape(1)), *x.dims[1:]))

    def evaluate(self, x: Array, ids: Array, picks: Array | None = None, count: Array | None = None) -> Any:
        require(ids.min(initial=0) >= 0, "an id is negative")
        x = x if picks is None else Gather().evaluate(x, picks)
        count = np.asarray(ids.max(initial=-1) + 1) if count is None else count
        members = np.bincount(ids, minlength=count.item()).reshape(-1, *[1] * (x.ndim - 1))
        return self.combine(ON_ARRAYS, at_least_single(x), ids, count, lambda: members)

    def decompose(
        self, b: Builder, x: Value, ids: Value, picks: Value | None = None, count: Value | None = None
    ) -> Value:
        x, ids = x if picks is None else b(Gather(0), x, picks), vectors.vector(b, ids)
        length = count or b(Add, b(Gather(0, wraps=True), vectors.vector(b, -1, ids), b.constant(-1)), 1)

        def members() -> Value:
            counted = tally(b, ids, length)
            return b(Unsqueeze(tuple(range(1, x.rank))), counted) if x.rank > 1 else counted

        return self.combine(b, x, ids, length, members)

    def combine(self, b: Builder, x: Any, ids: Any, count: Any, members: Callable[[], Any]) -> Value:
        """On values or on arrays. `members` gives each segment's number of rows, as a column."""
        raise NotImplementedError


class SortedSegmentSum(SortedSegments):
    mean: bool = False
    root: bool = False  # The mean divides by the square root of the number of rows.

    def combine(self, b: Builder, x: Any, ids: Any, count: Any, members: Callable[[], Any]) -> Value:
        total = b(SegmentReduce(drops=False), x, ids, count)
        if not self.mean:
            return total
        divisor = b(Cast(dtypes.of(x.dtype)), b(Maximum, members(), 1))
        return b(Div, total, b(Sqrt, divisor) if self.root else divisor)


class SortedSegmentReduce(SortedSegments):
    """The largest or the least entry of a segment that has none is 0."""

    reduction: str = "max"

    def combine(self, b: Builder, x: Any, ids: Any, count: Any, members: Callable[[], Any]) -> Value:
        result = b(UnboundedSegmentReduce(self.reduction, drops=False), x, ids, count)
        return result if self.reduction == "mul" else b(Where, b(Less, 0, members()), result, 0)


class Stitch(Op):
    """Operands: several tensors of row numbers, then as many of rows. A later row replaces an earlier one."""

    def infer(self, *operands: Value) -> Type:
        numbers, first = operands[: len(operands) // 2], operands[len(operands) // 2]
        known = all(value.tensor is not None for value in numbers)
        length = max(max(value.ints(), default=-1) for value in numbers) + 1 if known else sizes.unknown()
        return Type(first.dtype, (length, *first.dims[numbers[0].rank :]))

    def evaluate(self, *arrays: Array) -> Array:
        numbers, rows = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]
        filled = {
            number: row
            for these, data in zip(numbers, rows, strict=True)
            for number, row in zip(ints(these), data.reshape(these.size, *data.shape[these.ndim :]), strict=True)
        }
        require(sorted(filled) == list(range(len(filled))), "a row is left undefined")
        stitched = np.array([filled[number] for number in range(len(filled))])
        return stitched.reshape(len(filled), *rows[0].shape[numbers[0].ndim :])

    evaluate_sizes = evaluate

    def decompose(self, b: Builder, *operands: Value) -> Value:
        numbers, rows = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        inner = vectors.sizes_of(b, rows[0], range(numbers[0].rank, rows[0].rank))
        flat = vectors.vector(b, *(vectors.reshape(b, value, -1) for value in numbers))
        data = (vectors.reshape(b, x, b(Size, these), inner) for these, x in zip(numbers, rows, strict=True))
        count = b(Add, largest(b, flat, -1), 1)
        latest = b(SegmentReduce("max", drops=False), positions(b, flat, 0), flat, count)
        return b(Gather(0), b(Concat(0), *data), b(Maximum, latest, 0))


class InvertPermutation(LikeOperand):
    def evaluate(self, perm: Array) -> Array:
        require(sorted(perm.tolist()) == list(range(len(perm))), "it is not a permutation")
        return np.argsort(perm)

    def decompose(self, b: Builder, perm: Value) -> Value:
        return b(ScatterND, perm, b(Unsqueeze((1,)), perm), vectors.cast(b, positions(b, perm, 0), perm.dtype))


class ColumnsToImage(Op):
    """Adds sliding blocks into an image. Operands: a column for each block, the image's shape and a block's."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...]  # All those before, then all those after.

    def infer(self, columns: Value, image: Value, block: Value) -> Type:
        batch, rows, _ = columns.dims
        extent, kernel = (vector.as_shape() or unknown_shape(len(self.strides)) for vector in (image, block))
        return Type(columns.dtype, (batch, rows // sizes.product(kernel), *extent))

    def evaluate(self, columns: Array, image: Array, block: Array) -> Array:
        count, steps = len(image), np.array(self.strides)
        before, padded = np.array(self.pads[:count]), image + self.pads[:count] + self.pads[count:]
        places = (padded - (block - 1) * self.dilations - 1) // steps + 1
        blocks = columns.reshape(len(columns), -1, *block, *places)
        result = np.zeros((*blocks.shape[:2], *padded), columns.dtype)
        for at in np.ndindex(*block):
            first = np.multiply(at, self.dilations)
            result[:, :, *map(slice, first, first + places * steps, steps)] += blocks[:, :, *at]
        return result[:, :, *map(slice, before, before + image)]

    def decompose(self, b: Builder, columns: Value, image: Value, block: Value) -> Value:
        count, batch = len(self.strides), vectors.size_of(b, columns, 0)
        extents, kernel = (b.results(Unstack(0, count), vector) for vector in (image, block))
        # For each place in a block and each block, the pixel that it adds to; negative if that is padding.
        pixels = b.constant(0)
        for axis, (size, width) in enumerate(zip(extents, kernel, strict=True)):
            offsets = b(Mul, b(Range, 0, width, 1), self.dilations[axis])
            room = b(Sub, b(Add, size, self.pads[count + axis]), b(Mul, b(Sub, width, 1), self.dilations[axis]))
            corners = b(Range, -self.pads[axis], room, self.strides[axis])
            offsets = b(Unsqueeze(tuple(range(1, 2 * count - axis))), offsets)
            at = b(Add, offsets, b(Unsqueeze(tuple(range(1, count - axis))), corners))
            inside = b(And, b(Less, -1, b(Minimum, at, pixels)), b(Less, at, size))
            pixels = b(Where, inside, b(Add, b(Mul, pixels, size), at), b.constant(-1))
        channels = b(FloorDiv, vectors.size_of(b, columns, 1), b(ReduceProd((0,)), block))
        data = b(Transpose((2, 0, 1)), vectors.reshape(b, columns, batch, channels, b(Size, pixels)))
        summed = b(SegmentReduce, data, vectors.reshape(b, pixels, -1), b(ReduceProd((0,)), image))
        return vectors.reshape(b, b(Transpose((1, 2, 0)), summed), batch, channels, image)
