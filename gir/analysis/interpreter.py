"""Running a graph on numpy, with the evaluators that also fold constants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gir.analysis import folding
from gir.errors import Decline, GirError
from gir.graph import Graph
from gir.node import Node, Value
from gir.ops.base import Opaque
from gir.ops.sources import Input


def run(graph: Graph, feeds: Mapping[Value, Any], fetches: Sequence[Value]) -> list[Any]:
    """Compute the fetched values from the fed ones."""
    values = dict(feeds)
    needed = _needed(fetches, values)
    for node in graph.sorted():
        if node in needed:
            for value, result in zip(node.outputs, _execute(node, values), strict=False):
                values.setdefault(value, result)
    return [values[value] for value in fetches]


def _needed(fetches: Sequence[Value], fed: Mapping[Value, Any]) -> set[Node]:
    needed: set[Node] = set()
    pending = [value.node for value in fetches if value not in fed]
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += [value.node for value in node.inputs if value is not None and value not in fed]
    return needed


def _execute(node: Node, values: Mapping[Value, Any]) -> list[Any]:
    op = node.op
    try:
        if isinstance(op, Opaque):
            raise Decline(op.reason)
        arrays = [value and (values[value] if value in values else value.array()) for value in node.operands]
        if isinstance(op, Input):
            if not arrays:
                raise GirError(f"the input {node.output.name!r} needs a value")
            return arrays
        return folding.evaluate(op, arrays, [value.type for value in node.outputs])
    except (Decline, ValueError, IndexError, ArithmeticError) as reason:
        raise GirError(f"cannot run {node!r}: {reason}") from reason
