"""Finding the rank of an input that declares none, from what reads it."""

from __future__ import annotations

from gir.ir.graph import Graph
from gir.ir.node import Value
from gir.ir.types import Kind, unknown_shape
from gir.ops.base import Opaque
from gir.ops.sources import Input
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass

_RANKS = range(9)


@graph_pass()
def infer_input_ranks(context: Context) -> None:
    """Give each input of unknown rank the only rank with which its readers can run, if there is just one."""
    graph = context.model.graph
    undeclared = {}  # An old GraphDef cannot say that a Placeholder is a scalar.
    for value in graph.inputs:
        if value.shape is None and value.type.kind is Kind.TENSOR and isinstance(value.op, Input):
            kind, understood = value.type, _understood(graph)
            possible = []
            for rank in _RANKS:
                graph.forget_types()
                graph.bound = {value: kind.with_shape(unknown_shape(rank))}
                if understood <= _understood(graph):
                    possible.append(graph.bound[value])
            if len(possible) == 1:
                graph.set_attrs(value.node, graph.dialect.make_input(graph, possible[0]).attrs)
            graph.forget_types()
            if len(possible) == 1 and value.shape is None:
                undeclared[value] = possible[0]
    if undeclared:
        graph.forget_types()
        graph.bound = undeclared


def _understood(graph: Graph) -> set[tuple[Value, int | None]]:
    """The values that are modelled, and the ranks that are known.

    Knowing more of an input can change or lose one only if that makes no sense.
    """
    nodes = (node for node in graph.sorted() if not isinstance(node.op, Opaque) and not node.gated)
    values = [value for node in nodes for value in node.outputs]
    return {(value, None) for value in values} | {(value, value.rank) for value in values if value.shape is not None}
