"""Operators that combine the elements along some axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.errors import Decline, require
from gir.ir.tensor import Array
from gir.ir.types import Type, normalize_axis, unknown_shape
from gir.ops import vectors
from gir.ops.base import Lane, LikeOperand, Op, Perm, Permuted, Role, Values, lanes_beside
from gir.ops.control import Repeat, Trip
from gir.ops.elementwise import Abs, Add, Div, Exp, IsFinite, Log, Maximum, Minimum, Mul, Sqrt, Square, Sub, Where
from gir.ops.elementwise.base import as_dtype, at_least_single, finite_range, in_wider_type, is_float
from gir.ops.indexing import Gather, Stack, Unstack, with_size
from gir.ops.shapes import Fill, Transpose, inverse
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.ops.rows import Rows
    from gir.rewrite.builder import Builder

_MAX_FACTORS = 32  # Of a running product that is spelled out. A longer one takes a loop.


class Combining(Op):
    """Visits each element of its first operand once. Any other operands are axes or counts."""

    def flops(self, result: Value, *operands: Any, **_: Any) -> Dim:
        return sizes.product(operands[0].dims)

    def decompose(self, b: Builder, *operands: Any, **_: Any) -> Values:
        return in_wider_type(b, self, *operands, data=slice(1))


class Reduction(Combining):
    """Views give `axes` sorted and from the front, unless the rank is unknown. Then None stands for all of them."""

    axes: tuple[int, ...] | None = None
    keepdims: bool = False

    on_sizes: ClassVar[tuple[Any, ...]] = ()  # A function of two `Dim`s, and its neutral element if it has one.
    passes_zeros = True

    @classmethod
    def over(cls, x: Value, axes: Iterable[int] | None, keepdims: bool) -> Reduction:
        op = cls(None if axes is None else tuple(axes), bool(keepdims))
        return op if x.shape is None else cls(op.axes_for(x.rank), op.keepdims)

    def axes_for(self, rank: int) -> tuple[int, ...]:
        return tuple(range(rank) if self.axes is None else sorted({normalize_axis(a, rank) for a in self.axes}))

    def infer(self, x: Value) -> Type:
        if x.shape is None:
            return Type(x.dtype, () if self.axes is None and not self.keepdims else None)
        axes = self.axes_for(x.rank)
        dims = [1 if axis in axes else dim for axis, dim in enumerate(x.shape) if self.keepdims or axis not in axes]
        return Type(x.dtype, tuple(dims))

    def reduce(self, x: Array, **how: Any) -> Any:
        """The result, given numpy's `axis` and `keepdims`."""
        raise NotImplementedError

    def evaluate(self, x: Array) -> Any:
        how = {"axis": self.axes_for(x.ndim), "keepdims": self.keepdims}
        result = self.reduce(at_least_single(x), **how)
        if x.dtype.kind in "iu" and not isinstance(self, Extreme):
            # One runtime wraps around; another goes through float64, and saturates.
            limit = min(np.iinfo(x.dtype).max, 2**53)
            require((np.abs(self.reduce(x.astype(np.float64), **how)) <= limit).all(), "the result overflows")
        return result

    def evaluate_sizes(self, x: Array) -> Any:
        require(self.on_sizes, f"{self.name} does not work on symbolic sizes")
        combine, *neutral = self.on_sizes
        ufunc = np.frompyfunc(combine, 2, 1, identity=neutral[0] if neutral else None)
        return ufunc.reduce(x, axis=self.axes_for(x.ndim), keepdims=self.keepdims)

    def permuted(self, perm: Perm, x: Value) -> Permuted | None:
        axes = self.axes_for(len(perm))
        moved = self.replace(axes=tuple(sorted(map(perm.index, axes))))
        if self.keepdims:
            return Permuted(moved, (Role.DATA,))
        kept = [axis for axis in perm if axis not in axes]
        return Permuted(moved, (Role.DATA,), (Role.FIXED,)) if kept == sorted(kept) else None

    def decompose(self, b: Builder, x: Value, axes: Value | None = None) -> Value:
        """With `axes`, this serves a `DynamicReduction`."""
        if axes is None:
            return in_wider_type(b, self, x)[0]
        return in_wider_type(b, DynamicReduction(self), x, axes, data=slice(1))[0]

    def along(self, b: Builder, kind: type[Reduction], x: Value, axes: Value | None, keepdims: bool = False) -> Value:
        """Another reduction, over the same axes."""
        op = kind(self.axes, self.keepdims or keepdims)
        return b(op, x) if axes is None else b(DynamicReduction(op), x, axes)

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return [] if self.axes is None else lanes_beside(self.axes, x.rank, keeps=self.keepdims)

    def over_rows(self, b: Builder, rows: Rows, x: Value, *others: Any) -> Values:
        return b(self.replace(axes=rows.axes(self.axes_for(rows.rank(x)))), x)


class DynamicReduction(Combining):
    """A reduction whose axes are its second operand."""

    reduction: Reduction

    def infer(self, x: Value, axes: Value) -> Type:
        if x.shape is None or not (self.reduction.keepdims or axes.type.static_shape in ((), (1,))):
            return Type(x.dtype)  # Axes may repeat, so their count does not settle the rank.
        return Type(x.dtype, unknown_shape(x.rank if self.reduction.keepdims else x.rank - 1))

    def evaluate(self, x: Array, axes: Array) -> Any:
        return self.reduction.replace(axes=tuple(axes.reshape(-1).tolist())).evaluate(x)

    def decompose(self, b: Builder, x: Value, axes: Value) -> Value:
        return self.reduction.decompose(b, x, axes)


def _total(x: Array, **how: Any) -> Any:
    # numpy adds pairwise only along the last axis; elsewhere float32 would drift.
    return x.sum(**how, dtype=np.float64 if is_float(x) else None)


class ReduceSum(Reduction):
    on_sizes = (lambda a, b: a + b, 0)

    def reduce(self, x: Array, **how: Any) -> Any:
        return _total(x, **how)


class ReduceProd(Reduction):
    on_sizes = (lambda a, b: a * b, 1)

    def reduce(self, x: Array, **how: Any) -> Any:
        return x.prod(**how)


class ReduceMean(Reduction):
    def reduce(self, x: Array, **how: Any) -> Any:
        total, count = np.asarray(_total(x, **how)), math.prod(x.shape[axis] for axis in how["axis"])
        require(count, "runtimes differ on the mean of nothing")
        return Div().evaluate(total, np.asarray(count, total.dtype))


def _require_ordered(x: Array) -> None:
    require(not (x != x).any(), "runtimes differ on where a NaN ranks")


class Extreme(Reduction):
    greatest: ClassVar[bool]
    safe_in_half = True

    def reduce(self, x: Array, **how: Any) -> Any:
        _require_ordered(x)
        least, greatest = (-math.inf, math.inf) if is_float(x) else finite_range(dtypes.from_numpy(x.dtype))
        return x.max(**how, initial=least) if self.greatest else x.min(**how, initial=greatest)

    def decompose(self, b: Builder, x: Value, axes: Value | None = None) -> Value:
        if not x.dtype.is_integer or x.dtype.bits >= 32 or (x.shape and sizes.differ(sizes.product(x.shape), 0)):
            return super().decompose(b, x, axes)
        # The extreme of nothing is the end of its type's range, which is not the wider type's.
        wide = self.along(b, type(self), as_dtype(b, x, dtypes.int32), axes)
        least, greatest = finite_range(x.dtype)
        return as_dtype(b, b(Maximum, wide, least) if self.greatest else b(Minimum, wide, greatest), x.dtype)


class ReduceMax(Extreme):
    greatest, on_sizes = True, (sizes.maximum,)


class ReduceMin(Extreme):
    greatest, on_sizes = False, (sizes.minimum,)


class ReduceAny(Reduction):
    def reduce(self, x: Array, **how: Any) -> Any:
        return x.any(**how)

    def decompose(self, b: Builder, x: Value, axes: Value | None = None) -> Value:
        return as_dtype(b, self.along(b, ReduceSum, as_dtype(b, x, dtypes.int32), axes), dtypes.bool_)


class ReduceAll(Reduction):
    def reduce(self, x: Array, **how: Any) -> Any:
        return x.all(**how)

    def decompose(self, b: Builder, x: Value, axes: Value | None = None) -> Value:
        return as_dtype(b, self.along(b, ReduceMin, as_dtype(b, x, dtypes.int32), axes), dtypes.bool_)


class ReduceL1(Reduction):
    def reduce(self, x: Array, **how: Any) -> Any:
        return _total(np.abs(x), **how)

    def decompose(self, b: Builder, x: Value, axes: Value | None = None) -> Value:
        return self.along(b, ReduceSum, b(Abs, x), axes)


class ReduceSumSquare(Reduction):
    def reduce(self, x: Array, **how: Any) -> Any:
        return _total(x * x, **how)

    def decompose(self, b: Builder, x: Value, axes: Value | None = None) -> Value:
        return self.along(b, ReduceSum, b(Square, x), axes)


class ReduceL2(Reduction):
    def reduce(self, x: Array, **how: Any) -> Any:
        return np.sqrt(_total((x * x.conj()).real, **how))

    def decompose(self, b: Builder, x: Value, axes: Value | None = None) -> Value:
        require(x.dtype.is_float, f"the target has no {self.name} for {x.dtype}")
        return b(Sqrt, self.along(b, ReduceSumSquare, x, axes))


class ReduceLogSum(Reduction):
    def reduce(self, x: Array, **how: Any) -> Any:
        require(is_float(x), "runtimes differ on the logarithm of an integer")
        return np.log(_total(x, **how))

    def decompose(self, b: Builder, x: Value, axes: Value | None = None) -> Value:
        return b(Log, self.along(b, ReduceSum, x, axes))


class ReduceLogSumExp(Reduction):
    def reduce(self, x: Array, **how: Any) -> Any:
        require(is_float(x), "runtimes differ on the logarithm of an integer")
        return np.logaddexp.reduce(x.astype(np.float64), **how, initial=-math.inf)

    def decompose(self, b: Builder, x: Value, axes: Value | None = None) -> Value:
        if x.dtype.bits < 32:  # The sum would overflow.
            return as_dtype(b, self.decompose(b, as_dtype(b, x, dtypes.float32), axes), x.dtype)
        peak = self.along(b, ReduceMax, x, axes, keepdims=True)
        peak = b(Where, b(IsFinite, peak), peak, 0)
        total = self.along(b, ReduceLogSum, b(Exp, b(Sub, x, peak)), axes)
        return b(Add, total, peak if self.keepdims else self.along(b, ReduceSum, peak, axes))


class ArgExtreme(Combining):
    """Where along the axis the first extreme element is, or the `last`."""

    axis: int
    keepdims: bool = False
    dtype: DType = dtypes.int64
    last: bool = False

    greatest: ClassVar[bool]
    blind_to_zeros = safe_in_half = True

    def infer(self, x: Value) -> Type:
        return Type(self.dtype, Reduction((self.axis,), self.keepdims).infer(x).shape)

    def evaluate(self, x: Array) -> Any:
        _require_ordered(x)
        find = functools.partial(np.argmax if self.greatest else np.argmin, axis=self.axis, keepdims=self.keepdims)
        return x.shape[self.axis] - 1 - find(np.flip(x, self.axis)) if self.last else find(x)

    def permuted(self, perm: Perm, x: Value) -> Permuted | None:
        moved = Reduction((self.axis,), self.keepdims).permuted(perm, x)
        return moved and moved._replace(op=self.replace(axis=perm.index(normalize_axis(self.axis, len(perm)))))

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return lanes_beside([self.axis], x.rank, keeps=self.keepdims)

    def over_rows(self, b: Builder, rows: Rows, x: Value, *others: Any) -> Values:
        return b.results(self.replace(axis=rows.axis(self.axis)), x, *rows.shared(*others))


class ArgMax(ArgExtreme):
    greatest = True


class ArgMin(ArgExtreme):
    greatest = False


class Cumulative(Combining, LikeOperand):
    """Running results along the axis that the second operand names. `exclusive` leaves each element out of its own."""

    exclusive: bool = False
    reverse: bool = False

    function: ClassVar[np.ufunc]

    def evaluate(self, x: Array, axis: Array) -> Any:
        order = slice(None, None, -1 if self.reverse else 1)
        running = self.function.accumulate(np.moveaxis(x, axis.item(), 0)[order], dtype=x.dtype)
        if self.exclusive:
            running = np.concatenate([np.full_like(running[:1], self.function.identity), running[:-1]])
        return np.moveaxis(running[order], 0, axis.item())

    def lanes(self, x: Value, axis: Value) -> list[Lane]:
        return lanes_beside([axis.item()], x.rank)

    def over_rows(self, b: Builder, rows: Rows, x: Value, axis: Value) -> Values:
        return b(self, x, b.constant(rows.axis(axis.item()), axis.dtype))


class CumSum(Cumulative):
    function = np.add


class CumProd(Cumulative):
    function = np.multiply

    def decompose(self, b: Builder, x: Value, axis: Value) -> Value:
        """A factor at a time. Logarithms lose signs and digits, and products in another order overflow elsewhere."""
        with suppress(Decline):
            return in_wider_type(b, self, x, axis, data=slice(1))[0]
        require(axis.tensor is not None, "its axis is not a constant")
        along, step = normalize_axis(axis.item(), x.rank), -1 if self.reverse else 1
        perm = (along, *(other for other in range(x.rank) if other != along))
        ones = b(Fill, vectors.sizes_of(b, x, perm[1:]), b.constant(1, x.dtype))
        if isinstance(count := x.dims[along], int) and 0 < count <= _MAX_FACTORS:
            factors = b.results(Unstack(along, count), x)[::step]
            products = list(accumulate([ones, *factors[:-1]] if self.exclusive else factors, functools.partial(b, Mul)))
            return b(Stack(along), *products[::step])

        rows = b(Transpose(perm), x)
        rows = vectors.take(b, rows, 0, step=-1) if self.reverse else rows

        def multiply(b: Builder, index: Value, carried: Sequence[Value]) -> Trip:
            product = b(Mul, carried[0], b(Gather(0), rows, index))
            return Trip([product], carried if self.exclusive else [product])

        running = b.results(Repeat(multiply, (ones.type,)), vectors.size_of(b, rows, 0), None, ones)[1]
        running = vectors.reshape(b, running, vectors.shape_of(b, rows))  # A loop of no trips loses the other sizes.
        return b(Transpose(inverse(perm)), vectors.take(b, running, 0, step=-1) if self.reverse else running)


class CumLogSumExp(Cumulative):
    function = np.logaddexp

    def evaluate(self, x: Array, axis: Array) -> Any:
        return super().evaluate(at_least_single(x), axis)


class TopK(Combining):
    """The k extreme elements along an axis, and their indices. Of equal ones, the first comes first."""

    axis: int = -1
    largest: bool = True
    sorted: bool = True
    dtype: DType = dtypes.int64

    def infer(self, x: Value, k: Value) -> tuple[Type, Type]:
        (count,) = k.as_shape() or unknown_shape(1)
        shape = None if x.shape is None else with_size(x.shape, self.axis, count)
        return Type(x.dtype, shape), Type(self.dtype, shape)

    def evaluate(self, x: Array, k: Array) -> tuple[Array, Array]:
        require(self.sorted, "the runtime chooses the order")
        _require_ordered(x)
        require(0 <= k.item() <= x.shape[self.axis], "k is out of range")
        keys = x if not self.largest else -x if is_float(x) else ~x
        indices = np.argsort(keys, self.axis, kind="stable").take(np.arange(k.item()), self.axis)
        return np.take_along_axis(x, indices, self.axis), indices

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return lanes_beside([self.axis], x.rank, results=2)

    def over_rows(self, b: Builder, rows: Rows, x: Value, *others: Any) -> Values:
        return b.results(self.replace(axis=rows.axis(self.axis)), x, *rows.shared(*others))
