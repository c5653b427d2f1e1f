"""Comparisons, selection, and logic on booleans and bits."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.errors import require
from gir.ops.elementwise.base import Elementwise, Formula, in_wider_type
from gir.sizes import Dim
from gir.tensor import Array

if TYPE_CHECKING:
    from gir.builder import Builder
    from gir.node import Value


class Predicate(Elementwise):
    def result_dtype(self, x: Value, *others: Any) -> DType:
        return dtypes.bool_


def _equal_sizes(a: Dim, b: Dim) -> bool:
    require(a == b or sizes.differ(a, b), "the sizes may or may not be equal")
    return a == b


class Equal(Predicate):
    function, on_sizes, commutative = np.equal, _equal_sizes, True


class NotEqual(Predicate):
    function, on_sizes, commutative = np.not_equal, lambda a, b: not _equal_sizes(a, b), True

    def decompose(self, b: Builder, x: Value, y: Value) -> Value:
        return b(Not, b(Equal, x, y))


class Less(Predicate):
    function, on_sizes = np.less, operator.lt


class LessEqual(Predicate):
    function, on_sizes = np.less_equal, operator.le


class Greater(Predicate):
    function, on_sizes = np.greater, operator.gt


class GreaterEqual(Predicate):
    function, on_sizes = np.greater_equal, operator.ge


class IsNaN(Predicate, Formula):
    def decompose(self, b: Builder, x: Value) -> Value:
        return b(NotEqual, x, x)


class IsInf(Predicate, Formula):
    negative: bool = True
    positive: bool = True

    def decompose(self, b: Builder, x: Value) -> Value:
        if self.negative and self.positive:
            return b(Or, b(Equal, x, -math.inf), b(Equal, x, math.inf))
        return b(Equal, x, -math.inf if self.negative else math.inf if self.positive else math.nan)


class IsFinite(Predicate, Formula):
    def decompose(self, b: Builder, x: Value) -> Value:
        return b(And, b(Less, x, math.inf), b(Greater, x, -math.inf))


class Not(Predicate):
    function = np.logical_not


class And(Predicate):
    function, commutative = np.logical_and, True


class Or(Predicate):
    function, commutative = np.logical_or, True


class Xor(Predicate, Formula):
    commutative = True

    def decompose(self, b: Builder, x: Value, y: Value) -> Value:
        return b(NotEqual, x, y)


class Where(Elementwise):
    """The second operand where the first is true, else the third."""

    symbolic = True

    def result_dtype(self, x: Value, *others: Any) -> DType:
        dtype: DType = others[0].dtype
        return dtype

    def evaluate(self, condition: Array, x: Array, y: Array) -> Array:
        return np.where(condition, x, y)

    def decompose(self, b: Builder, *operands: Value) -> Value:
        return in_wider_type(b, self, *operands, data=slice(1, None))[0]


class BitwiseNot(Elementwise):
    function = np.invert


class BitwiseAnd(Elementwise):
    function, commutative = np.bitwise_and, True


class BitwiseOr(Elementwise):
    function, commutative = np.bitwise_or, True


class BitwiseXor(Elementwise):
    function, commutative = np.bitwise_xor, True


class Shift(Elementwise):
    """A count outside [0, bits) shifts every bit out or, if `clamps`, is moved into that range."""

    left: bool
    clamps: bool = False

    def evaluate(self, x: Array, count: Array) -> Any:
        if self.clamps:
            count = np.clip(count, 0, 8 * x.itemsize - 1)
        return (np.left_shift if self.left else np.right_shift)(x, count)

    def decompose(self, b: Builder, x: Value, count: Value) -> Value:
        last = x.dtype.bits - 1
        if self.clamps:
            count = b(Where, b(Less, count, 0), 0, b(Where, b(Greater, count, last), last, count))
            return _native(b, Shift(self.left), x, count)
        outside = b(Or, b(Less, count, 0), b(Greater, count, last))
        clamping = Shift(self.left, clamps=True)
        if x.dtype.is_signed and not self.left:
            return _native(b, clamping, x, b(Where, outside, last, count))
        return b(Where, outside, 0, _native(b, clamping, x, count))


def _native(b: Builder, op: Shift, x: Value, count: Value) -> Value:
    """Each kind of shift is spelled in the other, so this must not fall back on `decompose`."""
    built = b.dialect.emit(b, op, [x, count])
    return built[0] if isinstance(built, list | tuple) else built  # type: ignore[return-value]
