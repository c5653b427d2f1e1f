"""Operators that are nothing but their decompositions: one node of some runtime that does the work of several."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gir import dtypes
from gir.evaluate.sketch import Sketch
from gir.ops.base import Lane, Op, Types, Values
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise import Add, as_dtype
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


class Composed(Decomposed):
    """`decompose` is also its evaluator, its shape rule and its cost. No rule looks inside, so the node stays."""

    foldable = False

    def infer(self, *operands: Any) -> Types:
        return [value.type for value in Sketch(self, operands).made]

    def flops(self, result: Value, *operands: Any) -> Dim:
        return sum(step.op.flops(step.output, *step.operands) for step in Sketch(self, operands).steps)


class Sizeless(Composed):
    """Its decomposition reads no sizes, so its lanes are those that run through all the steps."""

    def lanes(self, *operands: Any) -> list[Lane]:
        sketch, data = Sketch(self, operands), next((x for x in operands if x and x.tensor is None), operands[0])
        return [lane for axis in range(data.rank) if (lane := sketch.lane_from(data, axis))]


class Chain(Sizeless):
    """Each step is an operator and a count. It is applied to the result so far, and to so many further operands."""

    steps: tuple[tuple[Op, int], ...]

    def decompose(self, b: Builder, x: Value, *others: Value | None) -> Values:
        for op, count in self.steps:
            x, others = b(op, x, *others[:count]), others[count:]
        return x


def chained(x: Value, *steps: tuple[Any, ...] | None) -> tuple[Any, ...]:
    """A `Chain` and its operands, from steps that are `(operator, *further operands)`, or None for nothing."""
    given = [step for step in steps if step]
    return Chain(tuple((op, len(more)) for op, *more in given)), x, *(value for _, *more in given for value in more)


def plus(b: Builder, x: Value, term: Value | None) -> Value:
    return x if term is None else b(Add, x, term)


def widened(b: Builder, x: Value | None) -> Any:
    """A kernel that does several things to narrow floats does them in float32, and rounds once."""
    return as_dtype(b, x, dtypes.float32) if x is not None and x.dtype.bits < 32 else x
