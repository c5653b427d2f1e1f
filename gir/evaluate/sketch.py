"""Going through an operator's decomposition with types alone, which gives its shape rule, its cost and its lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gir.evaluate import folding
from gir.ir.node import STRUCTURAL, Node, Value, literal
from gir.ir.types import Type
from gir.ops.base import Effect, Lane, Op
from gir.rewrite.builder import Builder


class Sketch(Builder):
    """Notes each step of a decomposition, in nodes that belong to no graph and use no value."""

    def __init__(self, op: Op, operands: Sequence[Value | None]) -> None:
        self.lowering = True
        self.steps: list[Node] = []
        made = op.decompose(self, *operands)
        self.operands, self.made = operands, [made] if isinstance(made, Value) else list(made)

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

    def lane_from(self, x: Value, axis: int) -> Lane | None:
        """The lane that runs from this axis of an operand through every step, if the steps have one."""
        places = {x: axis}
        for step in self.steps:
            if met := {position: places[value] for position, value in enumerate(step.operands) if value in places}:
                lanes = (lane for lane in step.op.lanes(*step.operands) if not lane.stated)
                lane = next((lane for lane in lanes if met.items() <= dict(enumerate(lane.operands)).items()), None)
                if lane is None:
                    return None
                places.update(zip(step.outputs, lane.results, strict=False))
                for value, place in zip(step.operands, lane.operands, strict=False):
                    if value is not None and place is not None and not self._trace_back(value, place, places):
                        return None
        first = places.get(self.made[0])
        results = () if first is None else tuple(places.get(value, first) for value in self.made)
        return Lane(tuple(places.get(x) if x else None for x in self.operands), results) if results else None

    def _trace_back(self, value: Value, axis: int, places: dict[Value, int]) -> bool:
        """Follow a lane that joins from the side back to the operand that it starts at."""
        while value not in places and value not in self.operands and value.node in self.steps:
            lanes = (lane for lane in value.op.lanes(*value.node.operands) if lane.results[0] == axis)
            lane = next((lane for lane in lanes if set(lane.operands[1:]) <= {None} and not lane.stated), None)
            if lane is None or lane.operands[0] is None:
                return False
            value, axis = value.node.operands[0], lane.operands[0]
        return (value in places or value in self.operands) and places.setdefault(value, axis) == axis
