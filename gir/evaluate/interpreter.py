"""Running a graph on numpy, with the evaluators that also fold constants."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any

from gir.errors import Decline, GirError
from gir.evaluate import folding
from gir.evaluate.frames import run_dataflow
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ir.traversal import needed_for
from gir.ops.base import Opaque
from gir.ops.control import Nested
from gir.ops.dataflow import Dataflow
from gir.ops.sources import Input

_MAX_CALL_DEPTH = 64


def run(graph: Graph, feeds: Mapping[Value, Any], fetches: Sequence[Value]) -> list[Any]:
    """Compute the fetched values from the fed ones."""
    return _Interpreter().run(graph, dict(feeds), fetches, ())


class _Interpreter:
    def __init__(self) -> None:
        self._plans: dict[Graph, tuple[list[Node], bool]] = {}  # A loop's body is planned once.
        self._depth = 0

    def run(
        self, graph: Graph, values: MutableMapping[Value, Any], fetches: Sequence[Value], effects: Iterable[Node]
    ) -> list[Any]:
        if graph not in self._plans:
            needed = needed_for([*fetches, *effects], values)
            nodes = graph.sorted_part(needed)
            self._plans[graph] = nodes, any(isinstance(node.op, Dataflow) for node in nodes)
        nodes, has_dataflow = self._plans[graph]
        if has_dataflow:
            return run_dataflow(nodes, values, fetches, self._execute)
        for node in nodes:
            for value, result in zip(node.outputs, self._execute(node, values), strict=False):
                values.setdefault(value, result)
        return [values[value] for value in fetches]

    def _call(self, outer: Mapping[Value, Any], body: Graph, arguments: Sequence[Any]) -> list[Any]:
        if self._depth == _MAX_CALL_DEPTH:
            raise Decline(f"calls nest more than {_MAX_CALL_DEPTH} deep")
        values = {value: outer[value] for value in body.captured} | dict(zip(body.inputs, arguments, strict=True))
        self._depth += 1
        try:
            effects = [pin.node for pin in body.control_outputs if pin.node]
            return self.run(body, values, [pin.value for pin in body.outputs], effects)
        finally:
            self._depth -= 1

    def _execute(self, node: Node, values: Mapping[Value, Any]) -> list[Any]:
        op = node.op
        try:
            if isinstance(op, Opaque):
                raise Decline(op.reason)
            arrays = [value and (values[value] if value in values else value.array()) for value in node.operands]
            if isinstance(op, Input):
                if not arrays:
                    raise GirError(f"the input {node.output.name!r} needs a value")
                return arrays
            if isinstance(op, Nested):
                return op.run(partial(self._call, values), *arrays)
            return folding.evaluate(op, arrays, [value.type for value in node.outputs])
        except (Decline, ValueError, IndexError, ArithmeticError) as reason:
            raise GirError(f"cannot run {node!r}: {reason}") from reason
