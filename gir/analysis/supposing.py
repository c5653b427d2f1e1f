"""What would follow if a node had given certain results, such as those of one of its branches."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from graphlib import TopologicalSorter
from itertools import islice

from gir.ir import checker
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ops.control import If

_MAX_FOLLOWED = 64  # Nodes, in each graph.


def readers_fail(node: Node, results: Sequence[Value]) -> bool:
    """Whether a nearby node of its graph, which may run as things stand, provably fails after these results."""
    nearby = dict.fromkeys(islice(reach([node], Node.successors), 1, _MAX_FOLLOWED))
    ordered = TopologicalSorter({one: [other for other in one.sources() if other in nearby] for one in nearby})
    return _fails(ordered.static_order(), dict(zip(node.outputs, results, strict=False)))


def _fails(nodes: Iterable[Node], supposed: dict[Value, Value]) -> bool:
    """Infer twins of the nodes, beside the graph. What is passed over keeps its type, which is true in any case."""
    for node in nodes:
        inputs = [x and (x if x.fed else supposed.get(x, x)) for x in node.inputs]
        if isinstance(node.op, If):
            if inputs[0] is None or (condition := inputs[0].tensor) is None or condition.size != 1:
                continue
            body = node.op.chosen(condition.numpy())
            if _fails(body.sorted()[:_MAX_FOLLOWED], supposed):
                return True
            results = [supposed.get(pin.value, pin.value) for pin in body.outputs]
        elif node.op.bodies or node.subgraphs or inputs == list(node.inputs):
            continue
        elif checker.fault(twin := node.preview(inputs=inputs)) and not checker.fault(node):
            return True
        else:
            results = twin.outputs
        supposed.update(zip(node.outputs, results, strict=False))
    return False
