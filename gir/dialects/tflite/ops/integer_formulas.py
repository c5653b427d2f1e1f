"""Exact arithmetic on the integers, and the bits, for which TFLite has no kernel."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from gir import dtypes
from gir.dialects.tflite.dialect import tflite
from gir.errors import Lacking, require
from gir.ir.node import Value
from gir.ops import elementwise as ops
from gir.ops.array_syntax import traced
from gir.ops.indexing import Gather
from gir.rewrite.builder import Builder

_MAX_FACTORS = 8  # Of a power that is written as a product.
_SHORT = 1 - 2.0**-22  # An estimate of a quotient that is scaled by this cannot overflow.


def _floor_quotient(x: Any, y: Any) -> Any:
    """Each estimate in float32 settles 21 bits. The last is of a whole number that is small enough to be exact."""

    def ratio(rest: Any) -> Any:
        return rest.astype(np.float32) / y.astype(np.float32)

    first = (ratio(x) * _SHORT).astype(np.int64)
    rest = x - first * y
    rounds_down = _is_inexact_and_negative(rest, y).astype(np.int64)
    rest = rest - rest % y + rounds_down * y  # The multiple toward zero, since the other may overflow.
    second = ratio(rest).astype(np.int64)
    return first + second + np.rint(ratio(rest - second * y)).astype(np.int64) - rounds_down


def _is_inexact_and_negative(x: Any, y: Any) -> Any:
    return (x % y != 0) & (((x < 0) & (y > 0)) | ((x > 0) & (y < 0)))


def _power(x: Any, y: Any) -> Any:
    """By squaring. With an exponent of 64 or more only 0, 1 and -1 do not overflow."""
    if y.value.tensor is not None and y.value.shape == () and 0 < y.value.item() <= _MAX_FACTORS:
        return reduce(np.multiply, [x] * y.value.item())
    y, factors = np.where((y > 63) | (y < 0), y % 2 + 62, y), []
    for bit in range(6):
        factors.append(np.where(y % (2 << bit) >= 1 << bit, x, 1))
        x = x * x
    return reduce(np.multiply, factors)


_OF_INT64: dict[type[ops.Elementwise], Callable[..., Any]] = {
    ops.Abs: lambda x: np.maximum(x, -x),
    ops.Sign: lambda x: np.minimum(np.maximum(x, -1), 1),
    ops.FloorDiv: _floor_quotient,
    ops.Div: lambda x, y: x // y + _is_inexact_and_negative(x, y).astype(np.int64),
    ops.Pow: _power,
    ops.SquaredDifference: lambda x, y: (x - y) * (x - y),
}


def in_int64(b: Builder, op: ops.Elementwise, *operands: Value) -> Value:
    """An operator whose kernel stops at int32."""
    if type(op) not in _OF_INT64:
        raise Lacking(op.name, dtypes.int64)
    if isinstance(op, ops.Div) and all(map(ops.is_natural, operands)):
        op = ops.FloorDiv()
    result: Value = _OF_INT64[type(op)](*(traced(b, x) for x in operands)).value
    return result


@tflite.emits(ops.TruncateMod)
def _emit_remainder(b: Builder, op: ops.TruncateMod, *operands: Value) -> Value:
    require(b.lowering, "TFLite's remainder has the divisor's sign")
    x, y = (traced(b, value) for value in operands)

    def floored(x: Any, y: Any) -> Any:
        return traced(b, b.native("FLOOR_MOD", x.value, y.value))

    if x.value.dtype.is_float:
        size = floored(abs(x), abs(y))
        return np.where(x < 0, -size, np.where(x == 0, x, size)).value  # type: ignore[attr-defined,no-any-return]
    rest = floored(x, y)
    return np.where(_is_inexact_and_negative(x, y), rest - y, rest).value  # type: ignore[attr-defined,no-any-return]


@tflite.emits(ops.BitwiseNot)
def _emit_complement(b: Builder, op: ops.BitwiseNot, x: Value) -> Value:
    return b(ops.BitwiseXor, x, ~np.zeros((), x.dtype.numpy))


@tflite.resorts_to(ops.BitwiseAnd, ops.BitwiseOr, ops.BitwiseXor, when=lambda b: True)
def _bitwise(b: Builder, op: ops.Elementwise, x: Value, y: Value) -> Value:
    if not x.dtype.is_integer:
        raise Lacking(op.name, x.dtype)
    if x.dtype is not dtypes.int32:
        as_type: Any = ops.Cast if x.dtype.bits < 32 else ops.Bitcast
        return b(as_type(x.dtype), b(op, *(b(as_type(dtypes.int32), value) for value in (x, y))))
    # x + y = (x ^ y) + 2 (x & y), where the halves leave room for the carry.
    halves = [b(ops.Shift(left=False, clamps=True), value, 1) for value in (x, y)]
    upper = b(ops.Sub, b(ops.Add, *halves), b(ops.BitwiseXor, *halves))
    both = b(ops.Add, upper, b(ops.Mul, b(ops.Mod, x, 2), b(ops.Mod, y, 2)))
    return both if isinstance(op, ops.BitwiseAnd) else b(ops.Add, both, b(ops.BitwiseXor, x, y))


@tflite.emits(ops.Shift)
def _emit_shift(b: Builder, op: ops.Shift, x: Value, count: Value) -> Value:
    require(op.clamps, "TFLite's shift moves its count into range")
    bits = x.dtype.bits
    if not op.left and bits < 64:
        return b.native("RIGHT_SHIFT", x, count)
    require(b.lowering and x.dtype is not dtypes.uint64, f"TFLite has no such shift of {x.dtype}")
    count = b(ops.Minimum, b(ops.Maximum, count, 0), bits - 1)

    def power(exponent: Value) -> Value:
        powers = np.left_shift(1, np.arange(bits)).astype(x.dtype.numpy)
        return b(Gather(0), powers, ops.as_dtype(b, exponent, dtypes.int32))

    if op.left:
        return b(ops.Mul, x, power(count))
    sign = b(ops.Neg, b(ops.Cast(x.dtype), b(ops.Less, x, 0)))  # 2**63 is no int64.
    return b(ops.Where, b(ops.Equal, count, bits - 1), sign, b(ops.FloorDiv, x, power(count)))
