"""The more general ways to slice. Where their bounds allow it, dialects view them as a plain `Slice` instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gir import sizes
from gir.errors import Misfit, require
from gir.ir.tensor import Array
from gir.ir.types import Type, unknown_shape
from gir.ops import elementwise, vectors
from gir.ops.arguments import ints
from gir.ops.base import AnyLayout, Lane, Role, Values
from gir.ops.indexing import Gather, Run, Slice
from gir.ops.movement import Movement
from gir.ops.shapes import Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.ops.rows import Rows
    from gir.rewrite.builder import Builder

# What stands between the commas of a subscript.
RANGE, INDEX, NEW_AXIS, ELLIPSIS = "range", "index", "new axis", "ellipsis"


class Item(NamedTuple):
    kind: str = RANGE
    has_start: bool = False
    has_stop: bool = False
    step: int = 1

    def bounds(self, start: Any, stop: Any) -> tuple[Any, Any]:
        """The given bounds, or those that stand for an open end."""
        first, last = (0, vectors.END) if self.step > 0 else (-1, -vectors.END)
        return start if self.has_start else first, stop if self.has_stop else last


class Placed(NamedTuple):
    """An item, with its position among the bounds, its axis in the operand and its axis in the result."""

    item: Item
    position: int
    axis: int
    result_axis: int


class Subscript(Movement):
    """numpy's basic indexing, such as `x[i, ..., None, a:b]`. The starts and stops have an entry for each item."""

    items: tuple[Item, ...]

    def placed(self, x: Value) -> list[Placed]:
        """The items that do something. If the rank is unknown, axes after an ellipsis count from the end."""
        kinds = [item.kind for item in self.items]
        if x.shape is not None and kinds.count(RANGE) + kinds.count(INDEX) > len(x.shape):
            raise Misfit("it has more subscripts than its operand has axes")
        placed, axis, result_axis = [], 0, 0
        for position, item in enumerate(self.items):
            if item.kind == ELLIPSIS:
                rest = kinds[position + 1 :]
                read, made = len(rest) - rest.count(NEW_AXIS), len(rest) - rest.count(INDEX)
                skipped = None if x.shape is None else len(x.shape) - read - axis
                axis, result_axis = (-read, -made) if skipped is None else (axis + skipped, result_axis + skipped)
                continue
            if item != Item():
                placed.append(Placed(item, position, axis, result_axis))
            axis += item.kind != NEW_AXIS
            result_axis += item.kind != INDEX
        return placed

    def infer(self, x: Value, starts: Value, stops: Value) -> Type:
        shape: list[Dim | None] = list(x.dims)
        placed, first, last = self.placed(x), starts.entries(), stops.entries()
        for item, position, axis, _ in placed:
            if item.kind == RANGE:
                shape[axis] = Run.of(x.dims[axis], *item.bounds(first[position], last[position]), item.step).length
            elif item.kind == INDEX:
                shape[axis] = None
        result = [dim for dim in shape if dim is not None]
        for entry in placed:
            if entry.item.kind == NEW_AXIS:
                result.insert(entry.result_axis, 1)
        return Type(x.dtype, tuple(result))

    def evaluate(self, x: Array, starts: Array, stops: Array) -> Any:
        index: list[Any] = []
        for item, start, stop in zip(self.items, ints(starts), ints(stops), strict=True):
            forms = {INDEX: start, NEW_AXIS: None, ELLIPSIS: ...}
            index.append(forms.get(item.kind, slice(*item.bounds(start, stop), item.step)))
        return x[tuple(index if ... in index else [*index, ...])]

    def decompose(self, b: Builder, x: Value, starts: Value, stops: Value) -> Value:
        placed = self.placed(x)
        ranges, indices, new = ([p for p in placed if p.item.kind == kind] for kind in (RANGE, INDEX, NEW_AXIS))
        if ranges:
            defaults = [p.item.bounds(None, None) for p in ranges]
            bounds = [_pick(b, v, ranges, [pair[i] for pair in defaults]) for i, v in enumerate((starts, stops))]
            x = b(Slice(tuple(p.axis for p in ranges), tuple(p.item.step for p in ranges)), x, *bounds)
        # Taking an axis away must not renumber those that are still to go.
        for p in sorted(indices, key=lambda p: (p.axis < 0, -abs(p.axis))):
            x = b(Gather(p.axis, wraps=True), x, b(Gather(0), starts, b.constant(p.position)))
        return b(Unsqueeze(tuple(p.result_axis for p in new)), x) if new else x

    def lanes(self, x: Value, starts: Value, stops: Value) -> list[Lane]:
        placed = self.placed(x)
        read = {p.axis for p in placed if p.item.kind != NEW_AXIS}
        made = {p.result_axis for p in placed if p.item.kind != INDEX}
        places = (axis for axis in range(x.rank + len(made)) if axis not in made)
        return [Lane((axis,), (next(places),)) for axis in range(x.rank) if axis not in read]

    def over_rows(self, b: Builder, rows: Rows, x: Value, starts: Value, stops: Value) -> Values:
        return b(Subscript((Item(), *self.items)), x, rows.prefixed(0, starts), rows.prefixed(0, stops))


def _pick(b: Builder, bound: Value, ranges: Sequence[Placed], defaults: Sequence[int | None]) -> Value:
    """The entries of `bound` that these ranges use, with a default in place of each that is left open."""
    parts = [b(Gather(0), bound, [p.position]) if d is None else d for p, d in zip(ranges, defaults, strict=True)]
    return vectors.vector(b, *parts)


class Window(Movement, AnyLayout):
    """From each axis, `lengths` entries beginning at `starts`. A length of -1 takes all the rest."""

    operand_roles = (Role.DATA, Role.PER_AXIS, Role.PER_AXIS)

    def infer(self, x: Value, starts: Value, lengths: Value) -> Type:
        wanted = lengths.entries()
        shape = unknown_shape(len(wanted)) if x.shape is None else x.shape
        first = starts.as_shape() or unknown_shape(len(wanted))
        dims = (
            size - start if length == -1 else length if sizes.at_most(0, length) else sizes.unknown()
            for size, start, length in zip(shape, first, wanted, strict=True)
        )
        return Type(x.dtype, tuple(dims))

    def evaluate(self, x: Array, starts: Array, lengths: Array) -> Array:
        index = []
        for size, start, length in zip(x.shape, ints(starts), ints(lengths), strict=True):
            stop = size if length == -1 else start + length
            require(0 <= start <= stop <= size, "it reaches outside its operand")
            index.append(slice(start, stop))
        return x[tuple(index)]

    def decompose(self, b: Builder, x: Value, starts: Value, lengths: Value) -> Value:
        rank = x.rank if x.shape is not None else len(lengths.entries())
        starts, lengths = vectors.vector(b, starts), vectors.vector(b, lengths)
        stops = b(elementwise.Add, starts, lengths)
        if not vectors.is_nonnegative(lengths):
            stops = b(elementwise.Where, b(elementwise.Less, lengths, 0), b.constant(vectors.END), stops)
        return b(Slice(tuple(range(rank)), (1,) * rank), x, starts, stops)

    def lanes(self, x: Value, starts: Value, lengths: Value) -> list[Lane]:
        return [
            Lane((axis,), (axis,), stated=None if length == -1 else (2, axis))
            for axis, (start, length) in enumerate(zip(starts.entries(), lengths.entries(), strict=True))
            if start == 0
        ]

    def over_rows(self, b: Builder, rows: Rows, x: Value, starts: Value, lengths: Value) -> Values:
        return b(self, x, rows.prefixed(0, starts), rows.prefixed(-1, lengths))
