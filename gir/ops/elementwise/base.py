"""What elementwise operators share, and casts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, cast

import numpy as np

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.errors import Decline, Lacking, require
from gir.ir.tensor import Array
from gir.ir.types import Shape, Type, broadcast_shapes
from gir.ops.base import EachElement, Lane, Op, Perm, Permuted, Role, Values, broadcast_axis
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.ops.rows import Rows
    from gir.rewrite.builder import Builder

FLOAT8_MAX = {"float8_e4m3fn": 448, "float8_e4m3fnuz": 240, "float8_e5m2": 57344, "float8_e5m2fnuz": 57344}
_STAND_INS = (dtypes.int32, dtypes.int64, dtypes.float32)


@lru_cache(maxsize=1024)  # Layers repeat.
def _broadcast_type(dtype: DType, *shapes: Shape | None) -> Type:
    return Type(dtype, broadcast_shapes(*shapes))


class Elementwise(Op):
    """A subclass sets `function`, or overrides `evaluate`."""

    function: ClassVar[np.ufunc]
    on_sizes: ClassVar[Callable[..., Any] | None] = None  # The same on single `Dim`s.

    broadcasts: ClassVar[bool] = True  # False if some format's kernel wants operands of one shape.

    total = True

    def result_dtype(self, x: Value, *others: Any) -> DType:
        return x.dtype

    def infer(self, *operands: Any) -> Type:
        shapes = [operand.shape for operand in operands if operand is not None]
        return _broadcast_type(self.result_dtype(*operands), *shapes)

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        return self.function(*arrays)

    def evaluate_sizes(self, *arrays: Any) -> Any:
        on_sizes = type(self).on_sizes
        if on_sizes is None:
            return super().evaluate_sizes(*arrays)
        return np.frompyfunc(on_sizes, len(arrays), 1)(*arrays)

    def flops(self, result: Value, *operands: Any) -> Dim:
        return sizes.product(result.dims)

    def permuted(self, perm: Perm, *operands: Any) -> Permuted | None:
        return Permuted(self, (Role.DATA,) * len(operands))

    def decompose(self, b: Builder, *operands: Any, **_: Any) -> Value:
        return in_wider_type(b, self, *operands)[0]

    def lanes(self, *operands: Any) -> list[Lane]:
        rank = max(x.rank for x in operands if x)
        loose = range(len(operands) * self.broadcasts)
        return [Lane(tuple(broadcast_axis(x, axis, rank) for x in operands), (axis,), loose) for axis in range(rank)]

    def over_rows(self, b: Builder, rows: Rows, *operands: Any) -> Values:
        rank = max(rows.rank(x) for x in operands if x)
        if not self.broadcasts:
            require(all(rows.rank(x) == rank for x in operands if x), "its operands differ in rank")
            return b(self, *(x and rows.spread(x) for x in operands))
        return b(self, *(rows.aligned(x, rank) for x in operands))


class Formula(Elementwise):
    """An operator that is defined by `decompose`, which is also its evaluator and so may only call the builder."""

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        return self.decompose(ON_ARRAYS, *map(at_least_single, arrays))


class Composite(Op):
    """Like a `Formula`, but not elementwise, and its operands keep their element types."""

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        return self.decompose(ON_ARRAYS, *arrays)


def _compute(op: Op | type[Op], *operands: Any) -> Array:
    dtype = next((x.dtype for x in operands if isinstance(x, np.ndarray) and x.dtype != bool), None)
    arrays = [x if x is None else np.asarray(x, dtype if type(x) in (int, float) else None) for x in operands]
    return np.asarray((op() if isinstance(op, type) else op).evaluate(*arrays))


ON_ARRAYS = cast("Builder", _compute)  # Computes at once, so that a decomposition can serve as an evaluator.


def is_float(x: Array) -> bool:
    return dtypes.from_numpy(x.dtype).is_float


def at_least_single(x: Array) -> Array:
    """Runtimes work on narrow floats in float32, and round once at the end."""
    return x.astype(np.float32) if x.itemsize < 4 and is_float(x) else x


def finite_range(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest finite value."""
    if dtype.is_integer:
        least = -(1 << dtype.bits - 1) if dtype.is_signed else 0
        return least, least + (1 << dtype.bits) - 1
    require(dtype.name in FLOAT8_MAX or (dtype.is_float and dtype.bits >= 16), f"the range of {dtype} is not known")
    largest = (2 - 2**-7) * 2.0**127 if dtype is dtypes.bfloat16 else FLOAT8_MAX.get(dtype.name)
    largest = largest or float(np.finfo(dtype.numpy).max)
    return -largest, largest


def is_ordinary(dtype: DType) -> bool:
    """Whether it is a real number type or bool, on which all runtimes agree with numpy."""
    return dtype is dtypes.bool_ or (dtype.is_integer and dtype.bits >= 8) or (dtype.is_float and dtype.bits >= 16)


def _precision(dtype: DType) -> int:
    """The bits of magnitude that it holds exactly."""
    if dtype.is_float:
        return {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}[dtype.name]
    return 1 if dtype is dtypes.bool_ else dtype.bits - dtype.is_signed


def holds_all(wide: DType, narrow: DType) -> bool:
    """Whether a cast from `narrow` to `wide` keeps every value."""
    if not (is_ordinary(wide) and is_ordinary(narrow)) or wide is narrow:
        return wide is narrow
    if narrow.is_float:
        return wide.is_float and wide.bits > narrow.bits
    return _precision(wide) >= _precision(narrow) and (wide.is_float or wide.is_signed or not narrow.is_signed)


def as_dtype(b: Builder, x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else b(Cast(dtype), x)


def emit_natively(b: Builder, op: Op, *operands: Value | None) -> list[Value]:
    """The target's own operator, where falling back on `decompose` would go round in circles."""
    built = b.dialect.emit(b, op, operands)
    return list(built) if isinstance(built, Sequence) else [built]


def in_wider_type(b: Builder, op: Op, *operands: Any, data: slice = slice(None)) -> list[Value]:
    """An operator for whose element type the target has no kernel, between casts. `data` picks the operands to cast."""
    narrow, types = operands[data][0].dtype, op.infer(*operands)
    for wide in _STAND_INS:
        if wide is narrow or wide.is_float != narrow.is_float or not holds_all(wide, narrow):
            continue
        widened = list(operands)
        widened[data] = [x and as_dtype(b, x, wide) for x in operands[data]]
        try:
            results = emit_natively(b, op, *widened)
        except Decline:
            continue
        wanted = [types] if isinstance(types, Type) else types
        return [as_dtype(b, result, kind.dtype) for result, kind in zip(results, wanted, strict=True)]
    raise Lacking(op.name, narrow)


class Cast(Elementwise):
    """Floats are truncated to integers, and integers wrap."""

    dtype: DType

    @property
    def total(self) -> bool:  # type: ignore[override]
        return self.dtype.bits >= 16

    @property
    def modular(self) -> bool:  # type: ignore[override]
        return self.dtype is dtypes.int32

    def result_dtype(self, x: Value, *others: Any) -> DType:
        return self.dtype

    def evaluate(self, x: Array) -> Any:
        source, target = dtypes.from_numpy(x.dtype), self.dtype
        if target.is_integer and target.bits < 8:
            require((x.astype(target.numpy).astype(x.dtype) == x).all(), "runtimes differ on what does not fit")
        if source.is_complex and not target.is_complex:
            x = x.real
        elif not is_ordinary(source) and not source.is_complex:
            x = x.astype(np.float32)
        if target.is_float and target.bits < 16:
            require(target.name in FLOAT8_MAX, "gir does not model how it rounds")
            require(not (np.abs(x) > FLOAT8_MAX[target.name]).any(), "runtimes differ on what overflows")
        if target.is_integer and not source.is_integer:
            require(self.is_defined(x).all(), "the result is undefined")
        return x.astype(target.numpy)

    def is_defined(self, x: Array) -> Array:
        """For each float, whether the integer type has it."""
        (least, greatest), whole = finite_range(self.dtype), np.trunc(x.astype(np.float64))
        return np.asarray((least <= whole) & (whole < greatest + 1))

    def evaluate_sizes(self, x: Array) -> Any:
        if self.dtype is dtypes.bool_:
            return np.frompyfunc(bool, 1, 1)(x)
        require(self.dtype in (dtypes.int32, dtypes.int64), "sizes are followed only in these")
        return x

    def decompose(self, b: Builder, x: Value) -> Value:
        wide = dtypes.int32 if x.dtype.is_integer else dtypes.float32
        require(x.dtype.bits <= 8 and self.dtype is not wide, f"the target cannot cast {x.dtype} to {self.dtype}")
        return b(self, b(Cast(wide), x))


class TextCast(EachElement):
    """A cast to or from strings, which each runtime spells and reads in its own way."""

    dtype: DType

    def infer(self, x: Value) -> Type:
        return Type(self.dtype, x.shape)


class Bitcast(Op):
    """The same bytes as another type. To a narrower one it adds a last axis, and to a wider one it takes that away."""

    dtype: DType

    def infer(self, x: Value) -> Type:
        if x.shape is None or x.dtype.bits == self.dtype.bits:
            return Type(self.dtype, x.shape)
        return Type(self.dtype, (*x.shape, parts) if (parts := x.dtype.bits // self.dtype.bits) else x.shape[:-1])

    def evaluate(self, x: Array) -> Array:
        require(self.dtype is not dtypes.bool_, "not every byte is a boolean")
        view = np.ascontiguousarray(x[..., None] if x.itemsize * 8 >= self.dtype.bits else x).view(self.dtype.numpy)
        return view if x.itemsize * 8 > self.dtype.bits else view[..., 0]
