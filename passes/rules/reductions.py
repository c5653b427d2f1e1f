"""Reductions."""

from __future__ import annotations

from gir.edit import Edit
from gir.errors import require
from gir.node import Node, Value
from gir.ops.elementwise import Abs, Log, Mul, Pow, Sqrt, Square
from gir.ops.reduction import (
    ArgExtreme,
    ReduceAll,
    ReduceAny,
    ReduceL1,
    ReduceL2,
    ReduceLogSum,
    ReduceMax,
    ReduceMean,
    ReduceMin,
    ReduceProd,
    ReduceSum,
    ReduceSumSquare,
    Reduction,
)
from gir.ops.shapes import Reshaping, Squeeze
from gir.passes.registry import RuleSet
from gir.passes.rules.operands import any_of, require_exact, unbroadcast
from gir.patterns import Either, as_pattern

reductions = RuleSet(
    "reductions",
    "Drop reductions of single elements, and absorb into a reduction the reshape or the function that goes with it.",
)

_SELECTING = (ReduceMax, ReduceMin, ReduceAny, ReduceAll)
_PLAIN = (ReduceSum, ReduceProd, ReduceMean, *_SELECTING)


@reductions.rule(any_of(_PLAIN, "x"))
def drop_idle_reduction(b: Edit, op: Reduction, x: Value) -> Value | None:
    axes = op.axes and op.axes_for(x.rank)
    if axes is None or any(x.dims[axis] != 1 for axis in axes):
        return None
    return b(Squeeze(axes), x) if axes and not op.keepdims else x


@reductions.rule(Reshaping.of(any_of((Reduction, ArgExtreme), "x").named("reduced").used_once(), ...))
def absorb_reshape(b: Edit, node: Node, reduced: Value, x: Value) -> Value | None:
    assert isinstance(reduced.op, Reduction | ArgExtreme)
    other = reduced.op.replace(keepdims=not reduced.op.keepdims)
    return b(other, x) if other.infer(x).shape == node.output.dims != reduced.shape else None


@reductions.rule(Either(*(op.of(op.of("x").named("inner").used_once()) for op in _PLAIN)))
def join_reductions(b: Edit, op: Reduction, inner: Value, x: Value) -> Value:
    first = inner.op
    assert isinstance(first, Reduction)
    require(first.keepdims == op.keepdims, "only one of them keeps its axes")
    if not isinstance(op, _SELECTING):
        require_exact(b, x, "what is lost to rounding")
        require(x.dtype.is_float or not isinstance(op, ReduceMean), "a mean of integers rounds")
    done = first.axes_for(x.rank)
    left = [axis for axis in range(x.rank) if first.keepdims or axis not in done]
    return b(op.over(x, (*done, *(left[axis] for axis in op.axes_for(len(left)))), op.keepdims), x)


_SQUARE = Square.of("x") | Mul.of("x", "x") | Pow.of("x", as_pattern(2).named("two"))


@reductions.rule(ReduceSum.of((_SQUARE | Abs.of("x")).named("term").used_once()))
def absorb_term(b: Edit, op: Reduction, term: Value, x: Value, two: Value | None) -> Value:
    return _fused(b, ReduceL1 if isinstance(term.op, Abs) else ReduceSumSquare, op, unbroadcast(x, two))


@reductions.rule(
    Sqrt.of(ReduceSumSquare.of("x").named("total").used_once()) | Log.of(ReduceSum.of("x").named("total").used_once())
)
def absorb_function(b: Edit, op: Sqrt | Log, total: Value, x: Value) -> Value:
    assert isinstance(total.op, Reduction)
    return _fused(b, ReduceL2 if isinstance(op, Sqrt) else ReduceLogSum, total.op, x)


def _fused(b: Edit, kind: type[Reduction], like: Reduction, x: Value) -> Value:
    require(x.dtype.is_float and x.dtype.bits >= 32, "in this type the intermediate result may overflow")
    return b(kind(like.axes, like.keepdims), x)
