"""Evaluating an operator by way of its decomposition, so that its meaning is written once."""

from __future__ import annotations

from typing import Any

import numpy as np

from gir.evaluate import folding
from gir.ir.node import Value, literal
from gir.ir.tensor import Array, Tensor
from gir.ir.types import Type
from gir.ops.base import Op
from gir.ops.control import Repeat
from gir.rewrite.builder import Builder


def evaluate_decomposed(op: Op, *arrays: Array | None) -> tuple[Array, ...]:
    results = op.decompose(Eager(), *(None if array is None else literal(Tensor.of(array)) for array in arrays))
    return tuple(value.array() for value in ([results] if isinstance(results, Value) else results))


class Eager(Builder):
    """Computes each operator at once, and builds nothing."""

    def __init__(self) -> None:
        self.lowering = True

    def results(self, op: Op | type[Op], *operands: Any) -> list[Value]:
        op = op() if isinstance(op, type) else op
        values = self.as_values(operands)
        if isinstance(op, Repeat):
            return self._repeat(op, *values)
        if type(op).evaluate is Op.evaluate:
            made = op.decompose(self, *values)
            return [made] if isinstance(made, Value) else list(made)
        types = op.infer(*values)
        arrays = [value and value.array() for value in values]
        results = folding.evaluate(op, arrays, [types] if isinstance(types, Type) else types)
        return [self.constant(result) for result in results]

    def _repeat(self, op: Repeat, limit: Any, start: Any, *carried: Any) -> list[Value]:
        trips: list[list[Array]] = []
        while (limit is None or len(trips) < limit.item()) and (start is None or start.item()):
            made = op.step(self, self.constant(len(trips)), carried)
            carried, start = tuple(made.carried), made.goes_on
            trips.append([value.array() for value in made.gathered])
        return [*carried, *(self.constant(np.stack(slices)) for slices in zip(*trips, strict=True))]
