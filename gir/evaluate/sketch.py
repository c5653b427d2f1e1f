"""Going through an operator's decomposition with types alone, which gives its shape rule and its cost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gir.evaluate import folding
from gir.ir.node import STRUCTURAL, Node, Value, literal
from gir.ir.types import Type
from gir.ops.base import Effect, Op
from gir.rewrite.builder import Builder


class Sketch(Builder):
    """Notes each step of a decomposition, in nodes that belong to no graph and use no value."""

    def __init__(self, op: Op, operands: Sequence[Value | None]) -> None:
        self.lowering = True
        self.steps: list[Node] = []
        made = op.decompose(self, *operands)
        self.types = [value.type for value in ([made] if isinstance(made, Value) else made)]

    def results(self, op: Op | type[Op], *operands: Any) -> list[Value]:
        op = op() if isinstance(op, type) else op
        values = self.as_values(operands)
        types = op.infer(*values)
        types = [types] if isinstance(types, Type) else types
        holds_sizes = op.foldable and folding.may_hold_sizes(types[0])
        if holds_sizes and all(value is None or value.tensor for value in values):
            return list(map(literal, folding.fold(op, values, types, folding.GROWTH_ALLOWANCE)))
        node = Node(op.name, outputs=len(types), domain=STRUCTURAL)
        node.inferred, node._op, node._operands, node._effect = True, op, tuple(values), Effect.PURE
        for value, kind in zip(node.outputs, types, strict=True):
            value._type = kind
        if holds_sizes:
            folding.propagate(op, values, node.outputs)
        self.steps.append(node)
        return node.outputs
