"""Walking a graph. Nothing here recurses, and every walk gives its nodes in the same order on each run."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from gir.errors import GirError
from gir.ir.node import Node, Value

if TYPE_CHECKING:
    from gir.ir.graph import Graph

Item = TypeVar("Item")


def reach(starts: Iterable[Item], step: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """The starts and all that steps lead to: each once, nearest first, and lazily, so that `islice` bounds the work."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for item in found:
        yield item
        for other in step(item):
            if other not in seen:
                seen.add(other)
                found.append(other)


def within(radius: int, start: Item, step: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """Like `reach`, but no further than so many steps."""
    distance = {start: 0}
    return reach([start], lambda item: [x for x in step(item) if distance.setdefault(x, distance[item] + 1) <= radius])


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all in their graph that they need."""
    return set(reach(nodes, Node.predecessors))


def descendants(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all in their graph that need them."""
    return set(reach(nodes, Node.successors))


def upstream(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes and those that compute their data, nearest first. Constants and inputs are left out."""
    return reach(nodes, lambda node: [x.node for x in node.inputs if x is not None and x.node.inputs and not x.fed])


def needed_for(targets: Iterable[Value | Node], fed: Container[Value] = ()) -> set[Node]:
    """What must run to give these values and run these nodes, once other values are fed.

    As in TensorFlow, feeding a value does not excuse its node from a control edge, unless that node is an input.
    """

    def step(node: Node) -> Iterator[Node]:
        yield from (value.node for value in node.reads() if value not in fed)
        inputs = node.graph.dialect.input_op_types
        yield from (other for other in node.controls if not (other.op_type in inputs and other.output in fed))

    starts = (target if isinstance(target, Node) else target.node for target in targets if target not in fed)
    return set(reach(starts, step))


def running_order(graph: Graph) -> list[Node]:
    """An order in which the nodes can run, as close to their present one as that allows."""
    placed: dict[Node, None] = {}
    back_edges = graph.dialect.back_edge_op_types
    waiting: set[Node] = set()
    is_placed = placed.__contains__
    for root in graph.nodes:
        if all(map(is_placed, root.sources())):  # As is usual.
            placed[root] = None
            continue
        stack = [root]
        while stack:
            node = stack[-1]
            if node in placed:
                stack.pop()
                continue
            needed = [p for p in node.predecessors() if p not in placed and p.alive and p.op_type not in back_edges]
            if not needed:
                placed[stack.pop()] = None
            elif node in waiting:
                raise GirError(f"the graph has a cycle through {node.title!r}")
            else:
                waiting.add(node)
                stack += reversed(needed)
    return list(placed)


def in_order(graph: Graph) -> Iterable[Node]:
    """In running order or, since a graph with a cycle can be shown and compared all the same, as they are listed."""
    try:
        return graph.sorted()
    except GirError:
        return graph.nodes
