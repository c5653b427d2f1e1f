"""Operators that read a tensor's shape, change it, or make a tensor of a given shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.errors import require, require_kernel
from gir.ir.tensor import Array
from gir.ir.types import Kind, Type, broadcast_shapes, require_equal, unknown_shape
from gir.ops import elementwise
from gir.ops.arguments import ints, normalize_axes
from gir.ops.base import AnyLayout, EachElement, Lane, Op, Perm, Permuted, Role, Values, lanes_beside
from gir.ops.elementwise.base import as_dtype, in_wider_type
from gir.ops.movement import Movement
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.ops.rows import Rows
    from gir.rewrite.builder import Builder


class Shape(Op):
    """The sizes of axes `start` to `end`, as Python would slice them."""

    dtype: DType = dtypes.int64
    start: int = 0
    end: int | None = None
    blind_to_zeros = safe_in_half = True

    def infer(self, x: Value) -> Type:
        return Type(self.dtype, (sizes.unknown() if x.shape is None else len(x.shape[self.start : self.end]),))

    def contents(self, x: Value) -> tuple[Dim, ...]:
        return x.dims[self.start : self.end]

    def evaluate(self, x: Array) -> list[int]:
        return list(x.shape[self.start : self.end])

    def permuted(self, perm: Perm, x: Value) -> Permuted | None:
        return None if self.start or self.end is not None else Permuted(self, (Role.DATA,), (Role.PER_AXIS,))


class Size(AnyLayout):
    """How many elements there are."""

    dtype: DType = dtypes.int64
    safe_in_half = True
    result_roles = (Role.FIXED,)

    def infer(self, x: Value) -> Type:
        return Type(self.dtype, ())

    def contents(self, x: Value) -> Dim:
        return sizes.product(x.dims)

    def evaluate(self, x: Array) -> int:
        return x.size

    def decompose(self, b: Builder, x: Value) -> Value:
        require_kernel(self.dtype is not dtypes.int64, "Size", x.dtype)
        return as_dtype(b, b(Size, x), self.dtype)


class Rank(Op):
    safe_in_half = True

    def infer(self, x: Value) -> Type:
        return Type(dtypes.int32, ())

    def contents(self, x: Value) -> int:
        return x.rank

    def evaluate(self, x: Array) -> int:
        return x.ndim

    def decompose(self, b: Builder, x: Value) -> Value:
        return b(Size(dtypes.int32), b(Shape, x))


class Reshaping(Movement):
    """Gives its first operand another shape, and leaves the elements in their order."""

    keeps_bytes = total = True


class Reshape(Reshaping):
    """One entry of the shape may be -1. If `copies_zeros`, a 0 stands for the operand's size on the same axis.

    A computed size that turns out to be 0 copies too. Otherwise a -1 beside a 0 stands for what the other sizes leave.
    """

    copies_zeros: bool = False

    def infer(self, x: Value, shape: Value) -> Type:
        wanted = list(entries := shape.entries())
        for axis, dim in enumerate(wanted):
            if self.copies_zeros and dim == 0:
                require(x.shape is None or axis < x.rank, "it copies an axis that is not there")
                wanted[axis] = sizes.unknown() if x.shape is None else x.shape[axis]
            elif self.copies_zeros and _may_copy(axis, entries, x.shape):
                wanted[axis] = sizes.any_integer()
        own = x.shape or ()
        unsure = [axis for axis, dim in enumerate(wanted) if dim not in own and not sizes.at_most(0, dim)]
        others = sizes.product(dim for axis, dim in enumerate(wanted) if axis not in unsure) if unsure else 0
        if x.shape is not None and len(unsure) == 1 and others != 0 and (-1 in wanted or sizes.differ(others, 0)):
            left = sizes.product(own) // others
            given = wanted[: unsure[0]] + wanted[unsure[0] + 1 :]
            wanted[unsure[0]] = left if self.copies_zeros or _holds_when_empty(left, own, given) else sizes.unknown()
        elif unsure and (-1 in wanted or x.shape is None or sizes.product(own) != sizes.product(wanted)):
            wanted = [sizes.unknown() if axis in unsure else dim for axis, dim in enumerate(wanted)]
        return Type(x.dtype, tuple(wanted))

    def check(self, x: Value, shape: Value) -> None:
        before, after = (sizes.product(dims) for dims in (x.dims, self.infer(x, shape).shape or ()))
        require_equal(before, after, "its operand and its result must have as many elements")

    def spells_out(self, x: Value, shape: Value) -> bool:
        """Whether each entry of the shape is -1 or the result's size, so that none relies on copying."""
        pairs = zip(shape.entries(), self.infer(x, shape).shape or (), strict=True)
        return all(entry in (-1, dim) and entry != 0 for entry, dim in pairs)

    def evaluate(self, x: Array, shape: Array) -> Array:
        wanted = ints(shape)
        require(min(wanted, default=0) >= -1, "a size is negative")
        if not self.copies_zeros and {0, -1} <= set(wanted):
            require(x.shape.count(0) == wanted.count(0) == 1, "the runtimes differ on a -1 beside several zeros")
            left = math.prod(filter(None, x.shape)) // -math.prod(filter(None, wanted))
            return x.reshape([left if size == -1 else size for size in wanted])
        return x.reshape([x.shape[i] if self.copies_zeros and size == 0 else size for i, size in enumerate(wanted)])


def _holds_when_empty(left: Dim, own: Sequence[Dim], given: Sequence[Dim]) -> bool:
    """Whether a -1 stands for this size beside a 0 too, where it is worked out from the sizes that are not 0."""
    for factor in sizes.factors(sizes.product(given)):
        mine, theirs = (sizes.product(d for d in dims if not sizes.vanishes_with(d, factor)) for dims in (own, given))
        if mine != left * theirs:
            return False
    return True


def _may_copy(axis: int, target: tuple[Dim, ...], own: Sequence[Dim] | None) -> bool:
    """Whether a computed entry may be 0, copy a size that is not, and leave a Reshape that runs."""
    if own is None:
        return bool(sizes.factors(target[axis]))
    if axis >= len(own) or own[axis] == target[axis]:
        return False
    for factor in sizes.factors(target[axis]):
        if not sizes.vanishes_with(own[axis], factor):
            # An empty operand fails, unless another axis of the result is empty for it.
            copies_empty = (
                sizes.vanishes_with(e, factor) and sizes.vanishes_with(o, factor)
                for e, o in zip(target, own, strict=False)
            )
            is_open = any(not sizes.at_most(0, entry) for entry in target[:axis] + target[axis + 1 :])
            if is_open or any(copies_empty) or not sizes.vanishes_with(sizes.product(own), factor):
                return True
    return False


def zeros_are_moot(x: Value, shape: Value) -> bool:
    """Whether the shape means the same to a Reshape that copies zeros as to one that does not."""
    if shape.type.static_shape is None:
        return False
    own, target = x.shape or (), shape.entries()
    zeros = [axis for axis, dim in enumerate(target) if not sizes.differ(dim, 0)]
    return not zeros or (-1 not in target and all(own[axis : axis + 1] == (target[axis],) for axis in zeros))


class Squeeze(Reshaping):
    """Drops these axes, which have size 1; with None, all that have."""

    axes: tuple[int, ...] | None = None

    def infer(self, x: Value) -> Type:
        if self.axes is None:
            require(all(dim == 1 or sizes.differ(dim, 1) for dim in x.dims), "a size may or may not be 1")
            return Type(x.dtype, tuple(dim for dim in x.dims if dim != 1))
        axes = normalize_axes(self.axes, x.rank)
        return Type(x.dtype, tuple(dim for axis, dim in enumerate(x.dims) if axis not in axes))

    def check(self, x: Value) -> None:
        for axis in normalize_axes(self.axes or (), x.rank):
            require_equal(x.dims[axis], 1, "it drops only axes of size 1")

    def evaluate(self, x: Array) -> Array:
        return x.squeeze(self.axes)

    def permuted(self, perm: Perm, x: Value) -> Permuted | None:
        dropped = [axis % len(perm) for axis in self.axes or ()]
        kept = [axis for axis in perm if axis not in dropped]
        if not dropped or kept != sorted(kept):
            return None
        return Permuted(Squeeze(tuple(sorted(map(perm.index, dropped)))), (Role.DATA,), (Role.FIXED,))

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return [] if self.axes is None else lanes_beside(self.axes, x.rank, keeps=False)


class Unsqueeze(Reshaping):
    """Inserts axes of size 1, at these positions of the result."""

    axes: tuple[int, ...]

    def infer(self, x: Value) -> Type:
        shape = list(x.dims)
        for axis in sorted(normalize_axes(self.axes, len(shape) + len(self.axes))):
            shape.insert(axis, 1)
        return Type(x.dtype, tuple(shape))

    def evaluate(self, x: Array) -> Array:
        return np.expand_dims(x, self.axes)

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        kept = lanes_beside(self.axes, x.rank + len(self.axes))
        return [Lane((axis,), lane.results) for axis, lane in enumerate(kept)]


class Flatten(Reshaping):
    """A matrix whose rows are the axes before `axis`."""

    axis: int = 1

    def infer(self, x: Value) -> Type:
        if x.shape is None:
            return Type(x.dtype, unknown_shape(2))
        return Type(x.dtype, (sizes.product(x.shape[: self.axis]), sizes.product(x.shape[self.axis :])))

    def evaluate(self, x: Array) -> Array:
        return x.reshape(math.prod(x.shape[: self.axis]), math.prod(x.shape[self.axis :]))


class Transpose(Movement):
    """Axis i of the result is axis `perm[i]` of the operand."""

    perm: Perm

    total = True

    def infer(self, x: Value) -> Type:
        shape = unknown_shape(len(self.perm)) if x.shape is None else x.shape
        require(sorted(self.perm) == list(range(len(shape))), "perm is not a permutation of the axes")
        return Type(x.dtype, tuple(shape[axis] for axis in self.perm))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.perm)

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return [Lane((axis,), (self.perm.index(axis),)) for axis in range(len(self.perm))]

    def over_rows(self, b: Builder, rows: Rows, x: Value, *others: Any) -> Values:
        return b(Transpose((0, *rows.axes(self.perm))), x)


def inverse(perm: Sequence[int]) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


class Expand(Movement):
    """Broadcasts a tensor against a shape. If `exact`, that shape is known to be the result's."""

    exact: bool = False

    total = True

    def infer(self, x: Value, shape: Value) -> Type:
        wanted = shape.as_shape()
        return Type(x.dtype, wanted if self.exact else broadcast_shapes(x.shape, wanted))

    def check(self, x: Value, shape: Value) -> None:
        broadcast_shapes(x.shape, shape.as_shape())

    def evaluate(self, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, ints(shape)))

    def permuted(self, perm: Perm, x: Value, shape: Value) -> Permuted | None:
        return Permuted(self, (Role.DATA, Role.PER_AXIS)) if shape.shape == (len(perm),) else None

    def decompose(self, b: Builder, x: Value, shape: Value) -> Value:
        if self.exact:
            return in_wider_type(b, self, x, shape, data=slice(1))[0]
        return b(Expand(exact=True), x, b(BroadcastShapes, b(Shape(shape.dtype), x), shape))

    def lanes(self, x: Value, shape: Value) -> list[Lane]:
        target = shape.entries()
        rank, lanes = max(x.rank, len(target)), []
        for axis in range(-x.rank, 0):
            is_stated = -axis <= len(target) and (self.exact or target[axis] != 1)
            lanes.append(Lane((axis + x.rank,), (axis + rank,), stated=(1, axis + len(target)) if is_stated else None))
        return lanes

    def over_rows(self, b: Builder, rows: Rows, x: Value, shape: Value) -> Values:
        rank = max(rows.rank(x), length := len(shape.entries()))
        rows.shared(shape)
        padded = rows.prefixed([1] * (rank - length), shape)
        return b(self, rows.aligned(x, rank), rows.prefixed(rows.count if self.exact else 1, padded))


class BroadcastShapes(Op):
    """The shape that results where two shapes, given as vectors, are broadcast."""

    commutative = symbolic = True

    def infer(self, a: Value, b: Value) -> Type:
        return Type(a.dtype, (sizes.maximum(a.dims[0], b.dims[0]),))

    def evaluate(self, a: Array, b: Array) -> Array:
        return np.array(broadcast_shapes(tuple(a.tolist()), tuple(b.tolist())), object)


class Fill(AnyLayout):
    """A tensor of a shape, with one scalar everywhere."""

    total = symbolic = modular = True
    operand_roles = (Role.PER_AXIS,)

    def infer(self, shape: Value, value: Value) -> Type:
        return Type(value.dtype, shape.as_shape())

    def evaluate(self, shape: Array, value: Array) -> Array:
        return np.broadcast_to(value.reshape(()), ints(shape))

    def decompose(self, b: Builder, shape: Value, value: Value) -> Value:
        return b(Expand(exact=True), value, shape)

    def over_rows(self, b: Builder, rows: Rows, shape: Value, value: Value) -> Values:
        return b(Expand(exact=True), rows.aligned(value, len(shape.entries())), rows.prefixed(rows.count, shape))


class FillLike(AnyLayout, EachElement):
    """Zeros or ones, of the operand's type and shape."""

    value: int = 0

    def infer(self, x: Value) -> Type:
        return x.type if x.type.kind is Kind.VARIANT else Type(x.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        require(x.dtype != object, "it is not numeric")
        return np.full(x.shape, self.value, x.dtype)


class Range(Op):
    """For floats there are two ways, which differ by rounding and so even in length. One divides and multiplies in the
    element type. The other `accumulates`: it divides in float64, and adds the step over and over."""

    accumulates: bool = False

    def infer(self, start: Value, limit: Value, delta: Value) -> Type:
        length: Dim = sizes.unknown()
        if start.dtype.is_integer and delta.tensor is not None and (step := delta.item()):
            if start.shape is not None and limit.shape is not None:
                span = (limit.exact_entries()[0] - start.exact_entries()[0]) * (1 if step > 0 else -1)
                length = sizes.maximum(sizes.ceil_divide(span, abs(step)), 0)
        elif start.tensor is not None and limit.tensor is not None and delta.tensor is not None:
            length = self._length(start.array(), limit.array(), delta.array())
        return Type(start.dtype, (length,))

    def _length(self, start: Array, limit: Array, delta: Array) -> int:
        first, last, step = start.item(), limit.item(), delta.item()
        require(step != 0 and math.isfinite(last - first + step), "it has no end")
        if isinstance(step, int):
            return len(range(first, last, step))
        require(start.itemsize >= 4, "runtimes differ on a range of narrow floats")
        span = limit - start
        return max(math.ceil(span.item() / step if self.accumulates else (span / delta).item()), 0)

    def evaluate(self, start: Array, limit: Array, delta: Array) -> Any:
        length = self._length(start, limit, delta)
        if self.accumulates:
            return np.append(start, np.repeat(delta, length))[:length].cumsum(dtype=start.dtype)
        return start.reshape(()) + np.arange(length).astype(start.dtype) * delta.reshape(())

    def evaluate_sizes(self, start: Array, limit: Array, delta: Array) -> list[Dim]:
        first, (step,) = start.item(), ints(delta)
        (span,) = ints(np.array(limit.item() - first))
        return [first + offset for offset in range(0, span, step)]

    @staticmethod
    def is_exact(start: Value, delta: Value) -> bool:
        """Whether the two ways agree."""
        if not start.dtype.is_float:
            return True
        is_constant = start.tensor is not None and delta.tensor is not None
        return is_constant and abs(delta.item()) == 1 and float(start.item()).is_integer()

    def decompose(self, b: Builder, start: Value, limit: Value, delta: Value) -> Value:
        if not start.dtype.is_float:
            return in_wider_type(b, self, start, limit, delta)[0]
        start, limit, delta = (x if x.shape == () else b(Reshape, x, []) for x in (start, limit, delta))
        ratio = [b(elementwise.Sub, limit, start), delta]
        ratio = [as_dtype(b, x, dtypes.float64) for x in ratio] if self.accumulates else ratio
        length = as_dtype(b, b(elementwise.Ceil, b(elementwise.Div, *ratio)), dtypes.int64)
        return b(elementwise.Add, start, b(elementwise.Mul, as_dtype(b, b(Range, 0, length, 1), start.dtype), delta))


class Tile(Movement, AnyLayout):
    total = True
    operand_roles = (Role.DATA, Role.PER_AXIS)

    def infer(self, x: Value, repeats: Value) -> Type:
        counts = repeats.as_shape() or unknown_shape(x.rank)
        shape = unknown_shape(len(counts)) if x.shape is None else x.shape
        return Type(x.dtype, tuple(dim * count for dim, count in zip(shape, counts, strict=True)))

    def evaluate(self, x: Array, repeats: Array) -> Array:
        return np.tile(x, ints(repeats))

    def decompose(self, b: Builder, x: Value, repeats: Value) -> Value:
        return in_wider_type(b, self, x, repeats, data=slice(1))[0]

    def lanes(self, x: Value, repeats: Value) -> list[Lane]:
        return lanes_beside((axis for axis, count in enumerate(repeats.entries()) if count != 1), x.rank)

    def over_rows(self, b: Builder, rows: Rows, x: Value, repeats: Value) -> Values:
        return b(self, x, rows.prefixed(1, repeats))
