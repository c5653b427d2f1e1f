"""Between which numbers the elements of a tensor lie, as far as the few nodes that make a mask or a bias tell."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from gir import dtypes
from gir.ir.node import Value
from gir.ops import elementwise as ops
from gir.ops.indexing import Concat, Stack
from gir.ops.movement import Movement
from gir.ops.padding import Pad
from gir.ops.scatter import GatherElements, GatherND
from gir.ops.selection import Triangle
from gir.ops.shapes import Fill

_MAX_DEPTH = 16


class Bounds(NamedTuple):
    """They say nothing of NaNs, and ignore rounding."""

    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def around(numbers: Iterable[float]) -> Bounds:
        listed = list(numbers)
        return Bounds() if not listed or any(map(math.isnan, listed)) else Bounds(min(listed), max(listed))

    def within(self, limit: float) -> bool:
        return -limit <= self.low and self.high <= limit


class Bounding:
    """Called with a value, it gives its bounds. What a product or a convolution gives is taken to be in `of_layers`."""

    def __init__(self, of_layers: Bounds) -> None:
        self._of_layers = of_layers
        self._known: dict[Value, Bounds] = {}

    def __call__(self, x: Value, depth: int = _MAX_DEPTH) -> Bounds:
        if x not in self._known:
            self._known[x] = self._find(x, depth - 1) if depth else Bounds()
        return self._known[x]

    def _find(self, x: Value, depth: int) -> Bounds:
        if x.dtype is dtypes.bool_:
            return Bounds(0, 1)
        if x.dtype.is_integer:
            return Bounds(*ops.finite_range(x.dtype))
        if not x.dtype.is_float or not (x.tensor is not None or x.node.pure):
            return Bounds()
        if x.tensor is not None:
            return Bounds.around([float(x.array().min()), float(x.array().max())] if x.tensor.size else [])
        op, operands = x.op, x.node.operands
        if op.is_layer:
            return self._of_layers
        if isinstance(op, ops.Sigmoid | ops.Tanh | ops.Sin | ops.Cos):
            return Bounds(-1, 1)
        if isinstance(op, ops.Add | ops.Sub | ops.Mul):
            first, second = (self(operand, depth) for operand in operands)
            if isinstance(op, ops.Mul):
                return _fitted(Bounds.around(p * q for p in first for q in second), x)
            sign = -1 if isinstance(op, ops.Sub) else 1
            return _fitted(Bounds.around(p + sign * q for p in first for q in second), x)
        if isinstance(op, ops.Div) and (divisor := self(operands[1], depth)).low > 0:
            return _fitted(Bounds.around(p / q for p in self(operands[0], depth) for q in divisor), x)
        if isinstance(op, ops.Neg | ops.Abs):
            own = self(operands[0], depth)
            return Bounds.around([-own.low, -own.high, *((0, *own) if isinstance(op, ops.Abs) else ())])
        if isinstance(op, Triangle):
            return Bounds.around([0, *self(operands[0], depth)])
        return _fitted(Bounds.around(end for source in _copied_from(x) for end in self(source, depth)), x)


def _copied_from(x: Value) -> tuple[Value, ...]:
    """The operands among whose elements are all of its own, if there are such."""
    op, operands = x.op, tuple(x.node.operands)
    if isinstance(op, Concat | Stack | ops.Maximum | ops.Minimum):
        return operands
    if isinstance(op, ops.Where | Fill):
        return operands[1:]
    return (
        operands[:1] if isinstance(op, Movement | GatherND | GatherElements | ops.Cast) and type(op) is not Pad else ()
    )


def _fitted(bounds: Bounds, x: Value) -> Bounds:
    """What is beyond the range of its type overflows."""
    largest = ops.finite_range(x.dtype)[1] if x.dtype.bits >= 16 else 0
    return Bounds(*(end if abs(end) <= largest else math.copysign(math.inf, end) for end in bounds))
