"""Slices as TensorFlow spells them, and TFLite after it."""

from collections.abc import Sequence

import numpy as np

from gir import dtypes, sizes
from gir.dialects.base import Reading, View
from gir.errors import require
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.indexing import Gather, Slice
from gir.ops.shapes import Unsqueeze
from gir.ops.subscripts import ELLIPSIS, INDEX, NEW_AXIS, RANGE, Item, Subscript, Window
from gir.rewrite.builder import Builder

# Where an item has several of these bits, the first counts.
_KIND_MASKS = {ELLIPSIS: "ellipsis_mask", NEW_AXIS: "new_axis_mask", INDEX: "shrink_axis_mask"}


def view_strided_slice(n: Reading) -> View:
    return _plainest(n, read_subscript(n), n[0], n[1], n[2])


def read_subscript(n: Reading) -> Subscript:
    masks = {kind: n[mask] for kind, mask in _KIND_MASKS.items()}
    open_starts, open_stops = n["begin_mask"], n["end_mask"]
    items = []
    for i, step in enumerate(n[3].ints()):
        kind = next((kind for kind, mask in masks.items() if mask >> i & 1), RANGE)
        require(step > 0 or (step < 0 and kind != INDEX) or kind in (ELLIPSIS, NEW_AXIS), "a stride is not valid")
        ranged = Item(RANGE, not open_starts >> i & 1, not open_stops >> i & 1, step)
        items.append(ranged if kind == RANGE else Item(kind))
    require(masks[ELLIPSIS].bit_count() <= 1, "it has several ellipses")
    return Subscript(tuple(items))


def _plainest(n: Reading, op: Subscript, x: Value, starts: Value, stops: Value) -> View:
    """A subscript with items of one kind is a simpler operator."""
    placed = op.placed(x)
    kinds = {p.item.kind for p in placed}
    if kinds == {NEW_AXIS}:
        return Unsqueeze(tuple(p.result_axis for p in placed)), x
    if starts.tensor is not None and kinds == {INDEX} and len(placed) == 1:
        return Gather(placed[0].axis, wraps=True), x, n.literal(starts.ints()[placed[0].position])
    if starts.tensor is not None and stops.tensor is not None and kinds <= {RANGE}:
        bounds = np.array(
            [p.item.bounds(starts.ints()[p.position], stops.ints()[p.position]) for p in placed], np.int64
        )
        plain = Slice(tuple(p.axis for p in placed), tuple(p.item.step for p in placed))
        first, last = bounds.reshape(-1, 2).T
        return plain, x, n.literal(first), n.literal(last)
    return op, x, starts, stops


def emit_subscript(op_type: str, b: Builder, op: Subscript, x: Value, starts: Value, stops: Value) -> Value:
    def mask(bits: Sequence[bool]) -> int:
        return sum(bit << i for i, bit in enumerate(bits))

    dtype = next((bound.dtype for bound in (starts, stops) if bound.tensor is None), dtypes.int32)

    def fitted(bound: Value) -> Value:
        if bound.tensor is None:
            return vectors.cast(b, bound, dtype)
        return b.constant(np.clip(bound.array(), -sizes.MAX_SIZE, sizes.MAX_SIZE), dtype)

    if starts.dtype is not stops.dtype and starts.tensor is None and stops.tensor is None:
        dtype = dtypes.int64
    items = op.items
    return b.native(
        op_type,
        *(x, fitted(starts), fitted(stops), fitted(b.constant([item.step for item in items]))),
        begin_mask=mask([item.kind == RANGE and not item.has_start for item in items]),
        end_mask=mask([item.kind == RANGE and not item.has_stop for item in items]),
        **{name: mask([item.kind == kind for item in items]) for kind, name in _KIND_MASKS.items()},
    )


def emit_slice(op_type: str, b: Builder, op: Slice, x: Value, starts: Value, stops: Value) -> Value:
    axes = vectors.axes_of(x, op.axes)
    chosen = {axis: Item(RANGE, True, True, step) for axis, step in zip(axes, op.steps, strict=True)}
    places: list[int | None] = list(range(max(axes, default=-1) + 1))
    if min(axes, default=0) < 0 or not axes:
        places += [None, *range(min(axes, default=0), 0)]
    items = tuple(Item(ELLIPSIS) if axis is None else chosen.get(axis, Item()) for axis in places)
    if b.lowering:  # The file may not tell that there is a bound for each axis.
        starts, stops = (v if v.type.static_shape else vectors.reshape(b, v, len(axes)) for v in (starts, stops))
    if tuple(places) != axes:
        require(b.lowering or (starts.tensor and stops.tensor), "its bounds would need to be rearranged")
        order = [axes.index(axis) if axis in axes else 0 for axis in places]
        starts, stops = (b(Gather(0), bound, order) if axes else b.constant([0]) for bound in (starts, stops))
    return emit_subscript(op_type, b, Subscript(items), x, starts, stops)


def view_slice(n: Reading) -> View:
    x, starts, lengths = n[0], n[1], n[2]
    if starts.tensor is None or lengths.tensor is None:
        return Window(), x, starts, lengths
    pairs = enumerate(zip(starts.ints(), lengths.ints(), strict=True))
    cut = [(axis, at, vectors.END if size == -1 else at + size) for axis, (at, size) in pairs if (at, size) != (0, -1)]
    axes, first, last = np.array(cut, np.int64).reshape(-1, 3).T
    return Slice(tuple(axes.tolist()), (1,) * len(axes)), x, n.literal(first), n.literal(last)


def view_reverse(n: Reading) -> View:
    axes = vectors.axes_of(n[0], n[1].ints())
    starts, stops = (n.literal([bound] * len(axes), dtypes.int64) for bound in (-1, -vectors.END))
    return Slice(axes, (-1,) * len(axes)), n[0], starts, stops
