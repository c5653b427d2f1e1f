"""Identities of arithmetic."""

from __future__ import annotations

import math
from typing import Any

from gir.errors import require
from gir.ir.node import Node, Value
from gir.ops import elementwise as ops
from gir.ops.base import Op
from gir.ops.convolution import BiasAdd
from gir.ops.elementwise import Abs, Add, Div, Mul, Neg, Pow, Reciprocal, Sqrt, Square, Sub
from gir.passes.manager.registry import RuleSet
from gir.passes.rules.algebra.zeros import may_be_negative_zero, sign_of_zero_shows
from gir.passes.rules.operands import any_of, keeps_shape, require_exact, unbroadcast, uniform, uniform_value
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import Either, Pattern, const

neutral_operands = RuleSet(
    "neutral_operands",
    """Remove operators that leave an operand as it is, such as `x * 1` and `x - 0`, or that ignore it.

    On floats, `x + 0` turns -0 into 0 and `x * 0` keeps NaNs, so those need `--fast-math`, unless the
    sign provably cannot reach a result.""",
)
arithmetic = RuleSet(
    "arithmetic",
    """Absorb negations, and use one operator for a reciprocal root, a squared difference or a spelled-out division.

    Successive constants are combined on integers, and with `--fast-math` on floats.""",
)

_NEUTRAL: dict[type[Op], float] = {
    **dict.fromkeys((Add, Sub, ops.Or, ops.Xor, ops.BitwiseOr, ops.BitwiseXor, ops.Shift), 0),
    **dict.fromkeys((Mul, Div, ops.FloorDiv, Pow, ops.And), 1),
    ops.Maximum: -math.inf,
    ops.Minimum: math.inf,
}
_ABSORBING: dict[type[Op], int] = {Mul: 0, ops.And: 0, ops.Or: 1, ops.BitwiseAnd: 0}
_SPECIAL = uniform("c").where(lambda c: uniform_value(c) in (0, 1, math.inf, -math.inf))


@neutral_operands.rule(any_of(_NEUTRAL, "x", _SPECIAL))
def drop_neutral_operand(b: Edit, node: Node, op: Op, x: Value, c: Value) -> Value | None:
    number = uniform_value(c)
    if number != _NEUTRAL[type(op)] or (isinstance(op, ops.FloorDiv) and not x.dtype.is_integer):
        return None
    adds_positive_zero = isinstance(op, Add | Sub) and (math.copysign(1, number) > 0) == isinstance(op, Add)
    if adds_positive_zero and x.dtype.is_float and may_be_negative_zero(x) and sign_of_zero_shows(node.output):
        require_exact(b, x, "the sign of a zero")
    return unbroadcast(x, c)


@neutral_operands.rule(BiasAdd.of("x", const("c").where(lambda c: uniform_value(c) == 0)))
def drop_zero_bias(b: Edit, node: Node, x: Value) -> Value:
    if x.dtype.is_float and may_be_negative_zero(x) and sign_of_zero_shows(node.output):
        require_exact(b, x, "the sign of a zero")
    return x


@neutral_operands.rule(any_of(_ABSORBING, "x", _SPECIAL))
def keep_absorbing_operand(b: Edit, op: Op, x: Value, c: Value) -> Value | None:
    if uniform_value(c) != _ABSORBING[type(op)]:
        return None
    if isinstance(op, Mul):
        require_exact(b, x, "a NaN or the sign of a zero")
    return unbroadcast(c, x)


@neutral_operands.rule(any_of((ops.Maximum, ops.Minimum, ops.And, ops.Or, ops.BitwiseAnd, ops.BitwiseOr), "x", "x"))
def drop_repeated_operand(b: Edit, x: Value) -> Value:
    return x


@arithmetic.rule(Either(*(op.of(op.of("x")) for op in (Neg, ops.Not, ops.BitwiseNot))))
def cancel_double_negation(b: Edit, x: Value) -> Value:
    return x


_ROUNDINGS = (ops.Floor, ops.Ceil, ops.Round)


@arithmetic.rule(
    any_of(_ROUNDINGS, any_of((*_ROUNDINGS, ops.Sign), "_").named("x"))
    | Abs.of(any_of((Abs, Square, ops.Exp), "_").named("x").where(lambda x: x.dtype.is_float))
    | ops.Sign.of(ops.Sign.of("_").named("x"))
)
def drop_idempotent(b: Edit, x: Value) -> Value:
    return x


@arithmetic.rule(any_of((Abs, Square, ops.Cos), Neg.of("x") | Abs.of("x")))
def drop_sign_before_even_function(b: Edit, op: Op, x: Value) -> Value:
    return b(op, x)


@arithmetic.rule(any_of((Add, Sub), "x", Neg.of("y").used_once()))
def absorb_negated_term(b: Edit, op: Op, x: Value, y: Value) -> Value:
    return b(Sub if isinstance(op, Add) else Add, x, y)


def _scaling(x: Any) -> Pattern:
    return any_of((Mul, Div), x, const("c").where(lambda c: c.dtype.is_float))


@arithmetic.rule(_scaling(Neg.of("x").used_once()) | Neg.of(_scaling("x").named("scaled").used_once()))
def negate_constant(b: Edit, node: Node, scaled: Value | None, x: Value, c: Value) -> Value | None:
    scaled = scaled or node.output
    if any(isinstance(reader.op, ops.Erfc) for reader in scaled.consumers):
        require(not b.target.kernels.knows_gelu_by_its_spelling, "the runtime knows a Gelu only with this Neg")
    require(c.tensor is not None and (c.tensor.size == 1 or c.used_once), "its constant is shared")
    return b(scaled.op, x, b(Neg, c))


def _reciprocal(x: Any) -> Pattern:
    return Reciprocal.of(x) | Div.of(const("one").where(lambda one: uniform_value(one) == 1), x)


@arithmetic.rule(_reciprocal(Sqrt.of("x").used_once()))
def fuse_rsqrt(b: Edit, x: Value, one: Value | None) -> Value:
    return b(ops.Rsqrt, unbroadcast(x, one))


@arithmetic.rule(Mul.of("x", _reciprocal("y").used_once()))
def fuse_division(b: Edit, x: Value, y: Value, one: Value | None) -> Value:
    require(y.dtype.is_float and y.dtype.bits >= 32, "in this type a reciprocal can overflow or be truncated")
    if not isinstance(y.op, Sqrt):  # A root is never so small that its reciprocal overflows.
        require_exact(b, y, "what overflows")
    return b(Div, x, unbroadcast(y, one))


@arithmetic.rule(Pow.of("x", const("two").where(lambda two: uniform_value(two) == 2)))
def square_by_multiplying(b: Edit, x: Value, two: Value) -> Value:
    return b(Square, unbroadcast(x, two))


@arithmetic.rule(Square.of(Sub.of("x", "y").used_once()))
def fuse_squared_difference(b: Edit, x: Value, y: Value) -> Value:
    require(not x.dtype.is_complex, "on complex numbers it would take a conjugate")
    return b(ops.SquaredDifference, x, y)


@arithmetic.rule(any_of((Add, Sub), any_of((Add, Sub), "x", const("c")).named("inner").used_once(), const("d")))
def combine_offsets(b: Edit, op: Op, inner: Value, x: Value, c: Value, d: Value) -> Value:
    require_exact(b, x, "what is lost to rounding")
    return b(inner.op, x, _combined(b, Add if op == inner.op else Sub, c, d))


@arithmetic.rule(any_of((Add, Sub), Add.of("x", const("c")).used_once(), Add.of("y", const("d")).used_once()))
def gather_offsets(b: Edit, op: Op, x: Value, c: Value, y: Value, d: Value) -> Value | None:
    """For integers, such as sizes. On floats it would take a bias away from its layer."""
    return b(Add, b(op, x, y), _combined(b, type(op), c, d)) if x.dtype.is_integer else None


@arithmetic.rule(any_of((Mul, Div), any_of((Mul, Div), "x", const("c")).named("inner").used_once(), const("d")))
def combine_factors(b: Edit, op: Op, inner: Value, x: Value, c: Value, d: Value) -> Value:
    require_exact(b, x, "what overflows")
    require(x.dtype.is_float or op == inner.op == Mul(), "division of integers rounds")
    return b(inner.op, x, _combined(b, Mul if op == inner.op else Div, c, d))


def _combined(b: Edit, op: type[Op], c: Value, d: Value) -> Value:
    require(keeps_shape(c, d) or keeps_shape(d, c), "the combined constant would be larger")
    return b(op, c, d)
