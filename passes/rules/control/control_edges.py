"""Control edges, and the nodes that exist only to order others."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Any

from gir.errors import require
from gir.ir import effects
from gir.ir.node import Node
from gir.ir.traversal import ancestors, reach
from gir.ops.base import Effect
from gir.ops.bookkeeping import IdentityN
from gir.ops.dataflow import NoOp
from gir.ops.sources import Input
from gir.passes.manager.registry import RuleSet
from gir.rewrite import control_edges
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import Search, Trait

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
        idle.update(_among_reads(node, node.controls, memory))
    return {"idle": idle} if idle else None


def _implied(node: Node) -> set[Node]:
    """Some of the nodes that must have run, and been live, even without the node's own edge to them."""

    def certain_sources(source: Node) -> list[Node]:
        may_be_fed = isinstance(source.op, Input) or any(value.fed for value in source.outputs)
        return source.sources() if source.gated and not (may_be_fed or source.op.joins or source.op.frame_step) else []

    read = [value.node for value in node.inputs if value]
    nearby = islice(reach([*node.controls, *read], certain_sources), _MAX_SEARCHED + len(node.controls))
    return {*read, *(above for source in nearby for above in certain_sources(source))}


def _among_reads(node: Node, others: Iterable[Node], memory: dict[Any, Any]) -> set[Node]:
    """Those that have nothing but reads above them, provided that no write waits for the node. Reads commute."""
    graph = node.graph
    if graph is not graph.model.graph:  # A function's caller may go on to write.
        return set()
    if not memory:
        memory["only reads above"] = graph.nodes.keys() - effects.after(graph, Effect.FLOW)
        memory["no write below"] = graph.nodes.keys() - ancestors(effects.writers(graph))
    return {other for other in others if other in memory["only reads above"] and node in memory["no write below"]}


@remove_control_edges.rule(Search(_idle_controls, needs=Trait.CONTROLS))
def remove_idle_control_edges(b: Edit, node: Node, idle: set[Node]) -> bool:
    b.change(node, controls=[control for control in node.controls if control not in idle])
    b.revisit([control for control in node.controls if control in idle])
    return True


def _idle_control_output(node: Node, memory: object) -> dict[str, Any] | None:
    graph = node.graph
    if not node.pins or graph is graph.model.graph:
        return None
    is_output = any(pin.target is node for pin in graph.control_outputs)
    return {} if is_output and (not node.gated or isinstance(node.op, NoOp)) else None


@remove_control_edges.rule(Search(_idle_control_output, needs=Trait.PINS))
def remove_idle_control_output(b: Edit, node: Node) -> bool:
    b.drop_control_output(node, node.controls)
    return True


@remove_control_edges.rule(NoOp.of(...))
def remove_no_op(b: Edit, node: Node) -> bool:
    require(not node.pinned, "callers know it by name")
    return _release_followers(b, node, list(node.controls))


def _release_followers(b: Edit, node: Node, sources: list[Node]) -> bool:
    """Have the node's followers wait for these instead."""
    control_edges.check_forwardable(sources, node.followers or ())
    b.hand_over(node, sources)
    b.revisit([node])
    return True


def _identity_n(node: Node, memory: dict[Any, Any]) -> dict[str, Any]:
    return {"orders_nothing": node.gated and _among_reads(node, [node], memory)}


@remove_control_edges.rule(Search(_identity_n, IdentityN))
def bypass_identity_n(b: Edit, node: Node, orders_nothing: object) -> bool:
    require(node.pure, "the caller feeds it")
    require(not (node.gated and "_gradient_op_type" in node.attrs), "it carries a custom gradient")
    require(not node.device or all(x.node.device in ("", node.device) for x in node.operands), "it crosses devices")
    pairs = [(result, operand) for result, operand in zip(node.outputs, node.operands, strict=True) if result.used]
    if orders_nothing:
        b.drops_order = True
    elif node.gated and node.followers:
        require(not any(x.op.branches or x.fed for x in node.operands), "a control edge cannot name its operand")
        return _release_followers(b, node, [source for source in dict.fromkeys(node.sources()) if source.gated])
    for result, operand in pairs:
        b.replace(result, operand)
    return True
