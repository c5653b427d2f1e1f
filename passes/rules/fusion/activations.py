"""Activation functions from their spelled-out forms."""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from gir.errors import Decline, require
from gir.ir.node import Node, Value
from gir.ops import elementwise as ops
from gir.ops.base import Op
from gir.ops.elementwise import Add, Clip, Div, Erf, Erfc, HardSigmoid, Mul, Neg, Pow, Relu, Sigmoid, Square, Sub, Tanh
from gir.passes.manager.registry import RuleSet
from gir.passes.rules.operands import any_of, keeps_shape, scalar, unbroadcast
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import as_pattern, const

activations = RuleSet(
    "activations",
    """Replace a spelled-out Gelu, Swish, Mish, HardSwish, HardSigmoid, Sigmoid, LeakyRelu or PRelu by that operator,
    where the format and opset have it.""",
)

Polynomial: TypeAlias = dict[tuple[Value, ...], float]  # Each product of values, with its coefficient.

_ARITHMETIC = (Add, Sub, Mul, Div, Neg, Square, Pow)
_GATES = (Erf, Erfc, Tanh, Sigmoid, HardSigmoid, Clip)
_GATE_DEPTH, _EXPANSION_DEPTH, _MAX_TERMS = 3, 6, 4


class _Expansion:
    """Multiplies out arithmetic on scalar constants, so that every order of the same factors looks the same.

    It stops at a value with several readers, as the argument of a gated activation has.
    """

    def __init__(self) -> None:
        self.constants: list[Value] = []

    def of(self, value: Value, depth: int = _EXPANSION_DEPTH) -> Polynomial:
        if value.tensor is not None and value.tensor.size == 1:
            self.constants.append(value)
            return {(): float(value.item())}
        if depth and value.used_once and value.node.pure and isinstance(value.op, _ARITHMETIC):
            return self.of_node(value.node, depth - 1)
        return {(value,): 1.0}

    def of_node(self, node: Node, depth: int = _EXPANSION_DEPTH) -> Polynomial:
        op, (p, *others) = node.op, [self.of(operand, depth) for operand in node.operands]
        q = others[0] if others else p
        number = q.get(()) if len(q) == 1 else None
        if isinstance(op, Add | Sub):
            sign = 1 if isinstance(op, Add) else -1
            return {term: p.get(term, 0) + sign * q.get(term, 0) for term in p | q}
        if isinstance(op, Mul | Square):
            return _product(p, q)
        if isinstance(op, Neg):
            return _product(p, {(): -1})
        if isinstance(op, Div) and number:
            return _product(p, {(): 1 / number})
        require(isinstance(op, Pow) and number in (2, 3), "it is not a polynomial")
        return _product(p, p if number == 2 else _product(p, p))


def _product(p: Polynomial, q: Polynomial) -> Polynomial:
    require(len(p) * len(q) <= _MAX_TERMS, "it has too many terms")
    result: Polynomial = defaultdict(float)
    for left, c in p.items():
        for right, d in q.items():
            result[tuple(sorted(left + right, key=id))] += c * d
    return result


def _is_close(x: Value, got: float, wanted: float) -> bool:
    """Whether a constant is the wanted one, as rounded to the type of `x`."""
    return math.isclose(got, wanted, rel_tol=2e-6 if x.dtype.bits > 16 else 8e-3)


def _has_terms(p: Polynomial, x: Value, coefficients: dict[int, float], factor: Value | None = None) -> bool:
    """Whether p has just these powers of x. With a `factor`, p must be x times such a polynomial in that."""
    terms = {tuple(sorted((x, *[factor] * n) if factor else (x,) * n, key=id)): c for n, c in coefficients.items()}
    return p.keys() == terms.keys() and all(_is_close(x, p[term], c) for term, c in terms.items())


def _gate_below(node: Node, depth: int = _GATE_DEPTH) -> Value | None:
    for operand in node.operands:
        if operand.used_once and operand.node.pure:
            if isinstance(operand.op, _GATES):
                return operand  # type: ignore[no-any-return]
            if depth > 1 and isinstance(operand.op, _ARITHMETIC) and (gate := _gate_below(operand.node, depth - 1)):
                return gate
    return None


def _argument_of(gate: Value) -> Value | None:
    """The first value with several readers that the gate is computed from, if only scalar constants lie on the way."""
    x: Value = gate.node.operands[0]
    for _ in range(_EXPANSION_DEPTH):
        if not x.used_once:
            return x
        variables = [y for y in x.node.operands if y and y.tensor is None]
        if not (variables and isinstance(x.op, (*_ARITHMETIC, ops.Softplus))):
            return None
        if any(y.tensor is not None and y.tensor.size != 1 for y in x.node.operands):
            return None
        x = variables[0]
    return None


class _Gated(NamedTuple):
    """A polynomial in x and a gate, whose argument is a polynomial in x."""

    x: Value
    gate: Value
    outer: Polynomial
    inner: Polynomial

    @staticmethod
    def at(node: Node) -> _Gated | None:
        if (gate := _gate_below(node)) is None or not gate.dtype.is_float or (x := _argument_of(gate)) is None:
            return None
        expansion = _Expansion()
        outer, inner = expansion.of_node(node), expansion.of(gate.node.operands[0])
        return _Gated(x, gate, outer, inner) if keeps_shape(x, *expansion.constants) else None

    def spells(self, outside: dict[int, float], inside: dict[int, float] | None = None) -> bool:
        x, gate, outer, inner = self
        return _has_terms(outer, x, outside, gate) and (inside is None or _has_terms(inner, x, inside))

    def gelu_sign(self) -> int:
        """If it is an exact Gelu, the sign of x within the gate; otherwise 0."""
        ways: list[tuple[type[Op], dict[int, float], int]]
        ways = [(Erf, {0: 0.5, 1: 0.5}, 1), (Erf, {0: 0.5, 1: -0.5}, -1), (Erfc, {1: 0.5}, -1)]
        found = ((outside, sign) for kind, outside, sign in ways if isinstance(self.gate.op, kind))
        return next((sign for outside, sign in found if self.spells(outside, {1: sign * math.sqrt(0.5)})), 0)


def gelu_argument(node: Node) -> Value | None:
    """The x of which this node is a Gelu that is spelled with the error function."""
    with suppress(Decline):
        if isinstance(node.op, Mul | Div) and (gated := _Gated.at(node)) and gated.gelu_sign():
            return gated.x
    return None


def _may_be_gated(y: Value) -> bool:
    """Most products are not, and a rule that declines is tried again."""
    return (gate := _gate_below(y.node)) is not None and _argument_of(gate) is not None


@activations.rule(any_of((Mul, Div), any_of((Add, Sub, Mul, Div, *_GATES), ...), "_").where(_may_be_gated))
def fuse_gated_activation(b: Edit, node: Node) -> Value | None:
    if (gated := _Gated.at(node)) is None:
        return None
    (x, gate, _, inner), spells = gated, gated.spells
    root_two_over_pi = math.sqrt(2 / math.pi)
    match gate.op:
        case Erf() if sign := gated.gelu_sign():
            is_misspelled = sign < 0 or (
                b.dialect.kernels.knows_gelu_by_its_spelling and not _halves_first(node, x, gate)
            )
            return _operator_or_usual_spelling(b, ops.Gelu(), x) if is_misspelled else b(ops.Gelu, x)
        case Erfc() if gated.gelu_sign():
            return b(ops.Gelu, x) if b.target.has(Erfc) else _operator_or_usual_spelling(b, ops.Gelu(), x)
        case Tanh() if spells({0: 0.5, 1: 0.5}, {1: root_two_over_pi, 3: root_two_over_pi * ops.GELU_CUBIC}):
            return b(ops.Gelu(approximate=True), x)
        case Tanh() if spells({1: 1}) and _is_softplus_of(gate.node.operands[0], x):
            return b(ops.Mish, x)
        case Sigmoid() if spells({1: 1}) and inner.keys() == {(x,)}:
            require(x.dtype.bits <= 32, "its factor would be rounded to float32")
            return b(ops.Swish(inner[x,]), x)
        case HardSigmoid(alpha=alpha, beta=beta) if spells({1: 1}, {1: 1}):
            require(_is_close(x, alpha, 1 / 6) and _is_close(x, beta, 0.5), "its slope or offset is not HardSwish's")
            return b(ops.HardSwish, x)
        case Clip() if _bounds(gate) == (0, 6) and spells({1: 1 / 6}, {0: 3, 1: 1}):
            require(x.dtype.bits <= 32, "its factor would be rounded to float32")
            has_gate = HardSigmoid in b.dialect.emitters
            return b(Mul, x, b(HardSigmoid(1 / 6, 0.5), x)) if has_gate else b(ops.HardSwish, x)
        case Clip() if _bounds(gate) == (0, 1) and spells({1: 1}, {0: 0.5, 1: 1 / 6}):
            require(x.dtype.bits <= 32, "its factor would be rounded to float32")
            return b(ops.HardSwish, x)
    return None


def _operator_or_usual_spelling(b: Edit, op: ops.Formula, x: Value) -> Value:
    try:
        return b(op, x)
    except Decline:
        return op.decompose(b, x)


def _halves_first(node: Node, x: Value, gate: Value) -> bool:
    """Whether it multiplies something made directly of `x` by something made directly of the gate."""
    factors = [factor.node.operands for factor in node.operands]
    return any(x in first and gate in second for first, second in (factors, factors[::-1]))


def _is_softplus_of(value: Value, x: Value) -> bool:
    return isinstance(value.op, ops.Softplus) and value.used_once and value.node.operands[0] is x


def _bounds(clipped: Value) -> tuple[float | None, ...]:
    return tuple(bound and bound.item() for bound in clipped.node.operands[1:])


def _factor(scaled: Value, c: Value) -> float:
    """What a Mul or a Div by the constant multiplies by."""
    require(c.dtype.is_float and c.dtype.bits <= 32, "its constants would be rounded to float32")
    require(0 < abs(c.item()) < math.inf, "its factor is zero or not finite")
    return float(1 / c.item() if isinstance(scaled.op, Div) else c.item())


_SCALED = any_of((Mul, Div), "x", scalar("c")).named("scaled").used_once()


@activations.rule(Clip.of(Add.of(_SCALED, scalar("offset")).used_once(), 0, 1))
def fuse_clipped_line(b: Edit, scaled: Value, x: Value, c: Value, offset: Value) -> Value:
    return b(HardSigmoid(_factor(scaled, c), float(offset.item())), unbroadcast(x, c, offset))


_SHIFTED = Add.of("x", scalar("offset")).used_once() | "x"


@activations.rule(any_of((Mul, Div), Clip.of(_SHIFTED, 0, scalar("high")).used_once(), scalar("c")))
def fuse_scaled_clip(b: Edit, node: Node, x: Value, offset: Value | None, high: Value, c: Value) -> Value | None:
    factor = _factor(node.output, c)
    if factor < 0 or not _is_close(x, factor * high.item(), 1):
        return None
    return b(HardSigmoid(factor, factor * offset.item() if offset else 0.0), unbroadcast(x, c, offset))


_ONE = as_pattern(1)
_LOGISTIC_DIVISOR = Add.of(ops.Exp.of(Neg.of("x")).used_once(), _ONE.named("one")).used_once()


@activations.rule(
    ops.Reciprocal.of(_LOGISTIC_DIVISOR) | Div.of(_ONE.named("dividend"), _LOGISTIC_DIVISOR), fast_math=True
)
def fuse_sigmoid(b: Edit, x: Value, one: Value, dividend: Value | None) -> Value:
    # A runtime's Sigmoid may be accurate only in absolute terms, which a logarithm of it would show.
    return b(Sigmoid, unbroadcast(x, one, dividend))


@activations.rule(ops.Maximum.of("x", _SCALED))
def fuse_leaky_maximum(b: Edit, scaled: Value, x: Value, c: Value) -> Value:
    require(0 < (slope := _factor(scaled, c)) < 1, "the slope is not between 0 and 1")
    return b(ops.LeakyRelu(slope), unbroadcast(x, c))


_ZERO = as_pattern(0).named("zero")


@activations.rule(
    ops.Where.of(any_of((ops.Greater, ops.GreaterEqual), "x", _ZERO), "x", _SCALED)
    | ops.Where.of(any_of((ops.Less, ops.LessEqual), "x", _ZERO), _SCALED, "x")
)
def fuse_leaky_choice(b: Edit, scaled: Value, x: Value, c: Value, zero: Value) -> Value:
    require((slope := _factor(scaled, c)) > 0, "a negative slope could change the sign of a zero")
    return b(ops.LeakyRelu(slope), unbroadcast(x, c, zero))


_NEGATIVE_PART = Mul.of(Relu.of(Neg.of("x")).used_once(), const("slope")).used_once()


@activations.rule(any_of((Add, Sub), Relu.of("x"), _NEGATIVE_PART))
def fuse_two_slopes(b: Edit, op: Op, x: Value, slope: Value) -> Value:
    require(x.dtype.is_float and x.dtype.bits <= 32, "the target has it only for narrower floats")
    slope = b(Neg, slope) if isinstance(op, Add) else slope
    if slope.array().size == 1 and slope.item() > 0:
        return b(ops.LeakyRelu(float(slope.item())), unbroadcast(x, slope))
    return b(ops.PRelu, x, slope)
