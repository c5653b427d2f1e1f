"""Operators that take tensors apart and put them together."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from gir import sizes
from gir.errors import Misfit, require
from gir.ir.tensor import Array
from gir.ir.types import Shape, Type, normalize_axis, require_equal, unknown_shape
from gir.ops import shapes
from gir.ops.arguments import ints, normalize_axes
from gir.ops.base import Lane, Op, Perm, Permuted, Role, Values, lanes_beside
from gir.ops.movement import Movement
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.ops.rows import Rows
    from gir.rewrite.builder import Builder


class Run(NamedTuple):
    """The positions that a slice takes from one axis."""

    first: Dim
    length: Dim
    step: int = 1

    @classmethod
    def of(cls, size: Dim, start: Dim, stop: Dim, step: int) -> Run:
        """What Python's `[start:stop:step]` takes."""
        if step < 0:
            mirrored = cls.of(size, -1 - start, -1 - stop, -step)
            return cls(size - 1 - mirrored.first, mirrored.length, step)
        first, last = _position(size, start), _position(size, stop)
        if first == 0 and last == size:
            span = size
        elif last == size and sizes.at_most(start, -1):
            span = sizes.minimum(-start, size)
        else:
            span = sizes.maximum(last - (start if sizes.at_most(0, start) else first), 0)
        return cls(first, sizes.ceil_divide(span, step) if step > 1 else span, step)


def _position(size: Dim, bound: Dim) -> Dim:
    if bound == size or sizes.at_most(sizes.MAX_SIZE - 1, bound):
        return size
    if bound == 0 or sizes.at_most(bound, 1 - sizes.MAX_SIZE):
        return 0
    if sizes.at_most(0, bound):
        return sizes.minimum(bound, size)
    return sizes.maximum(size + bound, 0) if sizes.at_most(bound, -1) else sizes.unknown()


class Slice(Movement):
    """Python's `[start:stop:step]` along each of `axes`. The operands are the data, the starts and the stops."""

    axes: tuple[int, ...]
    steps: tuple[int, ...]

    total = True

    def runs(self, x: Value, starts: Value, stops: Value) -> dict[int, Run]:
        """What is taken from each sliced axis."""
        require(0 not in self.steps, "a step is zero")
        axes = normalize_axes(self.axes, x.rank)
        bounds = [self._entries(bound) for bound in (starts, stops)]
        return {axis: Run.of(x.dims[axis], *rest) for axis, *rest in zip(axes, *bounds, self.steps, strict=True)}

    def _entries(self, bound: Value) -> Sequence[Dim]:
        return [sizes.any_integer() for _ in self.axes] if bound.type.static_shape is None else bound.exact_entries()

    def infer(self, x: Value, starts: Value, stops: Value) -> Type:
        runs = self.runs(x, starts, stops)
        return Type(x.dtype, tuple(runs[axis].length if axis in runs else dim for axis, dim in enumerate(x.dims)))

    def evaluate(self, x: Array, starts: Array, stops: Array) -> Any:
        index: list[Any] = [slice(None)] * x.ndim
        for axis, *bounds in zip(self.axes, ints(starts), ints(stops), self.steps, strict=True):
            index[axis] = slice(*bounds)
        return x[tuple(index)]

    def permuted(self, perm: Perm, x: Value, starts: Value, stops: Value) -> Permuted:
        axes = tuple(perm.index(axis % len(perm)) for axis in self.axes)
        return Permuted(self.replace(axes=axes), (Role.DATA, Role.FIXED, Role.FIXED))

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return lanes_beside(self.axes, x.rank)

    def over_rows(self, b: Builder, rows: Rows, x: Value, *others: Any) -> Values:
        return b(self.replace(axes=rows.axes(self.axes)), x, *rows.shared(*others))


class AlongAxis(Op):
    axis: int = 0
    passes_zeros = safe_in_half = True

    def moved(self, perm: Perm) -> Self:
        """The same operator for data that has been transposed by `perm`."""
        return self.replace(axis=perm.index(self.axis % len(perm)))

    def for_rows(self, rows: Rows) -> Self:
        return self.replace(axis=rows.axis(self.axis))


def with_size(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """The shape with these sizes in place of one axis."""
    axis = normalize_axis(axis, len(shape))
    return shape[:axis] + dims + shape[axis + 1 :]


def stacked_type(entry: Type, count: Dim | None, axis: int = 0) -> Type:
    """The type of so many tensors, joined along a new axis."""
    if entry.shape is None:
        return Type(entry.dtype)
    axis = normalize_axis(axis, len(entry.shape) + 1)
    return Type(entry.dtype, (*entry.shape[:axis], sizes.unknown() if count is None else count, *entry.shape[axis:]))


def _common_shape(shapes: Sequence[Shape]) -> Shape:
    """The best description of shapes that must be equal."""
    common = tuple(next((dim for dim in dims if isinstance(dim, int)), dims[0]) for dims in zip(*shapes, strict=True))
    if any(Type(shape=common).contradicts(Type(shape=shape)) for shape in shapes):
        raise Misfit("its operands differ in shape")
    return common


class Concat(AlongAxis, Movement):
    total = True

    def infer(self, *parts: Value) -> Type:
        ranked = [part.shape for part in parts if part.shape is not None]
        require(ranked, "the rank is not known")
        filled = [shape for shape in ranked if 0 not in shape] or ranked  # Runtimes overlook an empty part's shape.
        shape = _common_shape([with_size(shape, self.axis, 0) for shape in filled])
        if 0 not in with_size(shape, self.axis) and any(0 in with_size(part, self.axis) for part in ranked):
            raise ValueError("an empty part leaves a gap")
        length = sum(sizes.unknown() if part.shape is None else part.shape[self.axis] for part in parts)
        return Type(parts[0].dtype, with_size(shape, self.axis, length))

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def permuted(self, perm: Perm, *parts: Value) -> Permuted:
        return Permuted(self.moved(perm), (Role.DATA,) * len(parts))

    def lanes(self, *parts: Value) -> list[Lane]:
        require(len({part.rank for part in parts}) == 1, "its operands differ in rank")
        return lanes_beside([self.axis], parts[0].rank, len(parts))

    def over_rows(self, b: Builder, rows: Rows, *parts: Value) -> Values:
        return b(self.for_rows(rows), *map(rows.spread, parts))


class Stack(AlongAxis, Movement):
    """Joins its operands along a new axis."""

    total = True

    def infer(self, *parts: Value) -> Type:
        ranked = [part.shape for part in parts if part.shape is not None]
        require(ranked, "the rank is not known")
        return stacked_type(Type(parts[0].dtype, _common_shape(ranked)), len(parts), self.axis)

    def evaluate(self, *parts: Array) -> Array:
        return np.stack(parts, self.axis)

    def decompose(self, b: Builder, *parts: Value) -> Value:
        return b(Concat(self.axis), *(b(shapes.Unsqueeze((self.axis,)), part) for part in parts))

    def lanes(self, *parts: Value) -> list[Lane]:
        lanes = shapes.Unsqueeze((self.axis,)).lanes(parts[0])
        return [lane._replace(operands=lane.operands * len(parts)) for lane in lanes]

    def over_rows(self, b: Builder, rows: Rows, *parts: Value) -> Values:
        return b(self.for_rows(rows), *map(rows.spread, parts))


class Split(AlongAxis, Movement):
    """`count` parts, of the given lengths (one may be -1) or else equal; unless `even`, the last may be short."""

    count: int = 2
    even: bool = False

    def lengths(self, size: Dim, given: Sequence[Dim] | None) -> list[Dim]:
        if given is None and self.even:
            return [size // self.count] * self.count
        if given is None:
            each = sizes.ceil_divide(size, self.count)
            return [each] * (self.count - 1) + [size - each * (self.count - 1)]
        rest = size - sum(given) - 1
        return [rest if dim == -1 else dim if sizes.at_most(0, dim) else sizes.unknown() for dim in given]

    def infer(self, x: Value, lengths: Value | None = None) -> list[Type]:
        shape, axis = x.dims, normalize_axis(self.axis, x.rank)
        if lengths is not None and lengths.type.static_shape is None:
            parts: Sequence[Dim] = unknown_shape(self.count)
        else:
            parts = self.lengths(shape[axis], lengths.entries() if lengths else None)
        return [Type(x.dtype, with_size(shape, axis, length)) for length in parts]

    def check(self, x: Value, lengths: Value | None = None) -> None:
        parts = (kind.shape[self.axis] for kind in self.infer(x, lengths) if kind.shape)
        require_equal(sum(parts), x.dims[self.axis], "its parts must add up")

    def evaluate(self, x: Array, lengths: Array | None = None) -> tuple[Array, ...]:
        size = x.shape[self.axis]
        parts: list[Any] = self.lengths(size, None if lengths is None else ints(lengths))
        require(sum(parts) == size and min(parts) >= 0, "its parts do not add up")
        return tuple(np.split(x, list(accumulate(parts[:-1])), self.axis))

    def permuted(self, perm: Perm, x: Value, *lengths: Value | None) -> Permuted:
        return Permuted(self.moved(perm), (Role.DATA, Role.FIXED)[: 1 + len(lengths)], (Role.DATA,) * self.count)

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return lanes_beside([self.axis], x.rank, results=self.count)

    def over_rows(self, b: Builder, rows: Rows, x: Value, *others: Any) -> Values:
        return b.results(self.for_rows(rows), x, *rows.shared(*others))


class Unstack(AlongAxis, Movement):
    """The `count` entries of one axis, each without that axis."""

    count: int = 1

    def infer(self, x: Value) -> list[Type]:
        return [Type(x.dtype, with_size(x.dims, self.axis))] * self.count

    def evaluate(self, x: Array) -> tuple[Array, ...]:
        return tuple(part.squeeze(self.axis) for part in np.split(x, self.count, self.axis))

    def decompose(self, b: Builder, x: Value) -> list[Value]:
        return [b(Gather(self.axis), x, b.constant(index)) for index in range(self.count)]

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return lanes_beside([self.axis], x.rank, results=self.count, keeps=False)

    def over_rows(self, b: Builder, rows: Rows, x: Value, *others: Any) -> Values:
        return b.results(self.for_rows(rows), x, *rows.shared(*others))


class Gather(AlongAxis, Movement):
    """Takes entries of one axis. If `wraps`, an index may count from the end.

    The first `batch_dims` axes of the data and of the indices correspond.
    """

    wraps: bool = False
    batch_dims: int = 0

    def infer(self, x: Value, indices: Value) -> Type:
        return Type(x.dtype, with_size(x.dims, self.axis, *indices.dims[self.batch_dims :]))

    def evaluate(self, x: Array, indices: Array) -> Any:
        if indices.dtype == object:
            indices = np.array(ints(indices), np.int64).reshape(indices.shape)
        require(self.wraps or indices.min(initial=0) >= 0, "an index is negative")
        if not (self.batch_dims or x.flags.aligned):  # As a table may lie in its file. `take` would copy all of it.
            return x[*[slice(None)] * (self.axis % x.ndim), indices]
        if not self.batch_dims:
            return np.take(x, indices, self.axis)
        axis, batch = self.axis % x.ndim, x.shape[: self.batch_dims]
        result = np.empty(x.shape[:axis] + indices.shape[self.batch_dims :] + x.shape[axis + 1 :], x.dtype)
        for at in np.ndindex(*batch):
            result[at] = np.take(x[at], indices[at], axis - self.batch_dims)
        return result

    def permuted(self, perm: Perm, x: Value, indices: Value) -> Permuted | None:
        if self.batch_dims or indices.shape is None or len(indices.shape) > 1:
            return None
        moved = Permuted(self.moved(perm), (Role.DATA, Role.FIXED))
        if indices.shape:
            return moved
        kept = [axis for axis in perm if axis != self.axis % len(perm)]
        return moved._replace(results=(Role.FIXED,)) if kept == sorted(kept) else None

    def lanes(self, x: Value, indices: Value) -> list[Lane]:
        axis, batch = normalize_axis(self.axis, x.rank), self.batch_dims
        return [
            *(Lane((own, own if own < batch else None), (own,)) for own in range(axis)),
            *(Lane((None, own), (axis + own - batch,)) for own in range(batch, indices.rank)),
            *(Lane((own,), (own + indices.rank - batch - 1,)) for own in range(axis + 1, x.rank)),
        ]

    def over_rows(self, b: Builder, rows: Rows, x: Value, indices: Value) -> Values:
        if indices not in rows and not self.batch_dims:
            return b(self.for_rows(rows), x, indices)
        if x not in rows and not self.batch_dims:
            axis, taken = normalize_axis(self.axis, x.rank), b(self, x, indices)
            return b(shapes.Transpose((axis, *range(axis), *range(axis + 1, taken.rank))), taken)
        return b(self.for_rows(rows).replace(batch_dims=self.batch_dims + 1), rows.spread(x), rows.spread(indices))
