"""Control edges, and the nodes that exist only to order others."""

from __future__ import annotations

from typing import Any

from gir import ordering
from gir.edit import Edit
from gir.errors import require
from gir.graph import Graph
from gir.node import Node, Pin, Value
from gir.ops.base import Effect, Opaque
from gir.ops.control import Together
from gir.ops.dataflow import NoOp
from gir.ops.sources import Input
from gir.passes.registry import RuleSet
from gir.patterns import Search

remove_control_edges = RuleSet(
    "remove_control_edges", "Remove control edges that order nothing, and NoOp and IdentityN nodes."
)

_MAX_SEARCHED = 32


def _idle_controls(node: Node, memory: dict[Any, Any]) -> dict[str, Any] | None:
    if not node.controls:
        return None
    idle = {control for control in node.controls if not control.gated}
    if len(idle) < len(node.controls) and not node.op.joins:
        idle.update(_implied(node).intersection(node.controls))
        if node.graph is node.graph.model.graph:
            if not memory:
                memory["only reads above"], memory["no write below"] = _away_from_writes(node.graph)
            if node in memory["no write below"]:
                idle.update(memory["only reads above"].intersection(node.controls))
    return {"idle": idle} if idle else None


def _implied(node: Node) -> set[Node]:
    """Some of the nodes that must have run, and been live, even without the node's own edge to them."""
    found = {value.node for value in node.inputs if value}
    pending = [*node.controls, *(value.node for value in node.inputs if value)]
    for source in pending:
        if len(pending) > _MAX_SEARCHED + len(node.controls):
            break
        may_be_fed = isinstance(source.op, Input) or any(value.fed for value in source.outputs)
        if source.gated and not (may_be_fed or source.op.joins or source.op.frame_step):
            above = source.sources()
            found.update(above)
            pending += above
    return found


def _away_from_writes(graph: Graph) -> tuple[set[Node], set[Node]]:
    """The nodes with nothing but reads above them, and those that no write waits for. Reads commute."""
    only_reads: set[Node] = set()
    for node in graph.sorted():
        if node.effect <= Effect.READS and only_reads.issuperset(node.sources()):
            only_reads.add(node)
    return only_reads, set(graph.nodes) - graph.ancestors(node for node in graph.nodes if node.effect is Effect.WRITES)


@remove_control_edges.rule(Search(_idle_controls))
def remove_idle_control_edges(b: Edit, node: Node, idle: set[Node]) -> bool:
    def detach() -> list[Node]:
        dropped = [control for control in node.controls if control in idle]
        node.graph.set_controls(node, [control for control in node.controls if control not in idle])
        b.relieved += node.graph.remove_unused(dropped)
        return [node, *(control for control in dropped if control.alive)]

    b.then(detach)
    return True


def _idle_control_output(node: Node, memory: object) -> dict[str, Any] | None:
    graph = node.graph
    if not node.pins or graph is graph.model.graph:
        return None
    pins = [pin for pin in graph.control_outputs if pin.target is node]
    return {"pins": pins} if pins and (not node.gated or isinstance(node.op, NoOp)) else None


@remove_control_edges.rule(Search(_idle_control_output))
def remove_idle_control_output(b: Edit, node: Node, pins: list[Pin]) -> bool:
    graph = node.graph

    def unpin() -> list[Node]:
        graph.control_outputs = [pin for pin in graph.control_outputs if pin not in pins]
        for pin in pins:
            graph.unpin(pin)
        for control in node.controls:
            if not any(pin.target is control for pin in graph.control_outputs):
                graph.add_output(control)
        graph.edited = True
        waited_for = node.controls
        b.relieved += graph.remove_unused([node])
        return [node, *waited_for]

    b.then(unpin)
    return True


@remove_control_edges.rule(NoOp.of(...))
def remove_no_op(b: Edit, node: Node) -> bool:
    return _bypass(b, node, list(node.controls))


def _only_waited_for(node: Node, memory: object) -> dict[str, Any] | None:
    idle = node.followers and node.inputs and node.pure and not any(value.uses for value in node.outputs)
    return {} if idle and not isinstance(node.op, Opaque) else None


@remove_control_edges.rule(Search(_only_waited_for))
def remove_unread_node(b: Edit, node: Node) -> bool:
    """Such as the gradient of a network's input, which the updates only wait for."""
    sources = [source for source in dict.fromkeys(node.sources()) if source.gated]
    require(not any(source.op.branches for source in sources), "it is the pivot of a branch")
    require(not any(value.fed for source in sources for value in source.outputs), "the caller feeds its operand")
    return _bypass(b, node, sources)


def _bypass(b: Edit, node: Node, sources: list[Node]) -> bool:
    """Have the node's followers wait for these instead."""
    require(not node.pinned, "callers know it by name")
    followers = list(node.followers or ())
    ordering.check_forwardable(sources, followers)

    def bypass() -> list[Node]:
        for follower in followers:
            others = [control for control in follower.controls if control is not node]
            node.graph.set_controls(follower, [*others, *sources])
        b.relieved += node.graph.remove_unused([node])
        return followers

    b.then(bypass)
    return True


@remove_control_edges.rule(Together.of(...))
def remove_identity_n(b: Edit, node: Node) -> list[Value | None]:
    require(node.pure, "the caller feeds it")
    require(not (node.gated and "_gradient_op_type" in node.attrs), "it carries a custom gradient")
    require(not node.followers or not node.gated, "other nodes wait for all that it does")
    return [operand if result.used else None for result, operand in zip(node.outputs, node.operands, strict=True)]
