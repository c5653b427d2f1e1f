"""Masks of infinities, for a target whose sums stop at the last finite float.

That is harmless before a softmax, unless the model goes on to test for a row that is all masked, as attention does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ops.elementwise import Add, Cast, Equal, IsFinite, IsInf, IsNaN, NotEqual, Where
from gir.ops.movement import Movement
from gir.ops.normalization import Softmax
from gir.ops.reduction import Extreme
from gir.rewrite.builder import Builder

_PASS_INFINITIES = Add | Cast | Extreme | Movement | Softmax | Where
_MAX_REACH = 64


def masks_under_test(nodes: Iterable[Node]) -> dict[Node, list[int]]:
    """The sums whose infinities one of these nodes looks for, each with the operands that may bring those."""
    tested = (x for node in nodes if _tests_for_infinity(node) for x in _sources(node.operands))
    sums = dict.fromkeys(x.node for x in tested if isinstance(x.op, Add))
    return {node: [i for i, x in enumerate(node.operands) if any(map(_has_infinity, _sources([x])))] for node in sums}


def with_infinities(b: Builder, total: Value, masks: Sequence[Value]) -> Value:
    for mask in masks:
        total = b(Where, b(IsInf, mask), mask, total)
    return total


def _tests_for_infinity(node: Node) -> bool:
    is_comparison = isinstance(node.op, Equal | NotEqual) and any(map(_has_infinity, node.operands))
    return is_comparison or isinstance(node.op, IsNaN | IsInf | IsFinite)


def _sources(values: Iterable[Value]) -> Iterator[Value]:
    def step(x: Value) -> list[Value]:
        return [y for y in x.node.operands if y and y.dtype.is_float] if isinstance(x.op, _PASS_INFINITIES) else []

    return islice(reach(values, step), _MAX_REACH)


def _has_infinity(x: Value) -> bool:
    return x.dtype.is_float and x.tensor is not None and bool(np.isinf(x.array()).any())
