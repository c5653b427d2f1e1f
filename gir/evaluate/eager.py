"""Evaluating an operator by way of its decomposition, so that its meaning is written once."""

from __future__ import annotations

from contextlib import closing
from typing import Any

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.evaluate import folding
from gir.ir.node import Value
from gir.ir.tensor import Array, Tensor
from gir.ir.types import Type
from gir.ops.base import Op
from gir.ops.control import Repeat
from gir.rewrite.builder import Builder


def evaluate_decomposed(op: Op, *arrays: Array | None) -> tuple[Array, ...]:
    with closing(Eager()) as b:
        results = op.decompose(b, *(None if array is None else b.holding(array) for array in arrays))
        return tuple(value.array() for value in ([results] if isinstance(results, Value) else results))


class Eager(Builder):
    """Computes each operator at once, and builds nothing."""

    def __init__(self) -> None:
        self.lowering = True
        self._made: list[Value] = []

    def holding(self, array: Array) -> Value:
        """A constant that shares the array's memory."""
        is_plain = isinstance(array, np.ndarray) and array.dtype.kind not in "OSU"
        return self.constant(Tensor.owning(array.view(), dtypes.from_numpy(array.dtype)) if is_plain else array)

    def constant(self, data: Any, dtype: DType | None = None) -> Value:
        self._made.append(value := super().constant(data, dtype))
        return value

    def close(self) -> None:
        """A value and its node refer to each other, and would keep the array until the cycle collector came."""
        for value in self._made:
            value.node.outputs = []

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
        return [*map(self.holding, results)]

    def _repeat(self, op: Repeat, limit: Any, start: Any, *carried: Any) -> list[Value]:
        trips: list[list[Array]] = []
        while (limit is None or len(trips) < limit.item()) and (start is None or start.item()):
            made = op.step(self, self.constant(len(trips)), carried)
            carried, start = tuple(made.carried), made.goes_on
            trips.append([value.array() for value in made.gathered])
        return [*carried, *(self.constant(np.stack(slices)) for slices in zip(*trips, strict=True))]
