"""Running numpy code on a graph's values, so that one formula is both an evaluator and a decomposition."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes
from gir.ops import elementwise as ops
from gir.ops import vectors
from gir.ops.base import Op
from gir.ops.indexing import Gather, Stack
from gir.ops.linalg import MatMul
from gir.ops.padding import Pad
from gir.ops.reduction import ReduceMax, ReduceMin, ReduceSum
from gir.ops.shapes import Range, Transpose, Unsqueeze

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

_ELEMENTWISE: dict[Any, type[Op]] = {
    np.add: ops.Add,
    np.subtract: ops.Sub,
    np.multiply: ops.Mul,
    np.divide: ops.Div,
    np.floor_divide: ops.FloorDiv,
    np.remainder: ops.Mod,
    np.minimum: ops.Minimum,
    np.maximum: ops.Maximum,
    np.absolute: ops.Abs,
    np.negative: ops.Neg,
    np.floor: ops.Floor,
    np.ceil: ops.Ceil,
    np.rint: ops.Round,
    np.where: ops.Where,
    np.less: ops.Less,
    np.less_equal: ops.LessEqual,
    np.greater: ops.Greater,
    np.greater_equal: ops.GreaterEqual,
    np.equal: ops.Equal,
    np.bitwise_and: ops.And,
    np.bitwise_or: ops.Or,
    np.invert: ops.Not,
    np.not_equal: ops.NotEqual,
    np.sign: ops.Sign,
    np.clip: ops.Clip,
    np.sqrt: ops.Sqrt,
    np.exp: ops.Exp,
    np.expm1: ops.Expm1,
    np.log: ops.Log,
    np.log1p: ops.Log1p,
    np.sin: ops.Sin,
    np.cos: ops.Cos,
    np.tan: ops.Tan,
    np.sinh: ops.Sinh,
    np.cosh: ops.Cosh,
    np.tanh: ops.Tanh,
    np.arctan2: ops.Atan2,
    np.matmul: MatMul,
}


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """A value that behaves as an array does, as far as gir's formulas need. What is done to it becomes nodes."""

    def __init__(self, b: Builder, value: Value) -> None:
        self.b, self.value = b, value

    def _make(self, op: Op | type[Op], *operands: Any) -> Traced:
        floats = [x.value.dtype for x in operands if isinstance(x, Traced) and x.value.dtype.is_float]

        def plain(x: Any) -> Any:
            if isinstance(x, np.ndarray | np.generic):
                return self.b.constant(x, floats[0] if floats and x.dtype.kind == "f" else None)
            return x.value if isinstance(x, Traced) else x

        return Traced(self.b, self.b(op, *map(plain, operands)))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **_: Any) -> Any:
        return self._make(_ELEMENTWISE[ufunc], *operands)

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.stack:
            return self._make(Stack(args[1]), *args[0])
        if function is np.pad:
            return self._make(Pad, self, args[1])
        if function is np.expand_dims:
            return self._make(Unsqueeze(args[1]), self) if args[1] else self
        return self._make(_ELEMENTWISE[function], *args)

    def __getitem__(self, index: int | Traced) -> Traced:
        return self.take(index, 0)

    @property
    def ndim(self) -> int:
        return self.value.rank

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.dtype.numpy

    def astype(self, dtype: Any) -> Traced:
        return Traced(self.b, ops.as_dtype(self.b, self.value, dtypes.from_numpy(np.dtype(dtype))))

    def take(self, indices: Any, axis: int) -> Traced:
        return self._make(Gather(axis % self.ndim), self, np.int64(indices) if isinstance(indices, int) else indices)

    def transpose(self, perm: tuple[int, ...]) -> Traced:
        return self._make(Transpose(perm), self)

    def reshape(self, *shape: Any) -> Traced:
        parts = (size.value if isinstance(size, Traced) else int(size) for size in shape)
        return Traced(self.b, vectors.reshape(self.b, self.value, *parts))

    def sum(self, axis: int) -> Traced:
        return self._make(ReduceSum((axis % self.ndim,)), self)

    def min(self) -> Traced:
        return self._make(ReduceMin(tuple(range(self.ndim))), self)

    def max(self) -> Traced:
        return self._make(ReduceMax(tuple(range(self.ndim))), self)


def traced(b: Builder, value: Value | None) -> Any:
    return value and Traced(b, value)


def length(x: Any, axis: int) -> Any:
    """The size of an axis of an array or a traced value, as an int64 scalar."""
    return Traced(x.b, vectors.size_of(x.b, x.value, axis)) if isinstance(x, Traced) else np.int64(x.shape[axis])


def count_to(stop: Any) -> Any:
    """`arange` for a scalar that may be traced."""
    if isinstance(stop, Traced):
        return Traced(stop.b, stop.b(Range, 0, stop.value, 1))
    return np.arange(stop, dtype=stop.dtype)


class ArrayFormula(Op):
    """An operator whose evaluator also takes traced values, and so is its decomposition."""

    def decompose(self, b: Builder, *operands: Value) -> Any:
        return self.evaluate(*(traced(b, operand) for operand in operands)).value
