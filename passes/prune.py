"""Keeping only what the outputs need."""

from __future__ import annotations

from collections.abc import Sequence

from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Value
from gir.ops.sources import Identity
from gir.passes.interface.boundary import cut_at_inputs, freeze_defaults
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass
from gir.passes.rules.cleanup.passthrough import require_removable
from gir.rewrite.edit import Edit


@graph_pass(heeds=["input_shapes", "freeze_defaults"])
def extract(context: Context, *, keep_defaults: bool = False) -> None:
    """Cut the graph at the named inputs, and drop whatever the outputs do not need.

    Without `keep_defaults`, an input that the named inputs or the signatures omit becomes its default.
    """
    cut_at_inputs(context)
    if not keep_defaults:
        freeze_defaults(context)
    graph, options = context.model.graph, context.options
    remove_unneeded(context.model, drop_effects=bool(options.outputs))
    if options.inputs or options.outputs or context.model.signatures:
        remove_unused_inputs(graph, graph.inputs)


def remove_unused_inputs(graph: Graph, inputs: Sequence[Value]) -> None:
    """Remove those of these inputs that nothing uses, and then whatever only their defaults needed."""
    nodes = [value.node for value in inputs]
    while unused := [node for node in nodes if node.alive and not node.used]:
        has_defaults = any(node.inputs or node.controls for node in unused)
        for node in unused:
            graph.remove(node)
        if has_defaults:
            remove_unneeded_nodes(graph, graph.dialect.runs_unused_nodes)


@graph_pass(heeds=["input_shapes", "freeze_defaults"])
def prune(context: Context) -> None:
    """Route readers around pass-through nodes, and drop whatever the outputs do not need.

    With no outputs named, any node might be fetched: none is removed, only bypassed.
    """
    for graph in list(context.model.graphs()):
        for node in graph.sorted():
            if isinstance(node.op, Identity) and node.pure and not node.pinned:
                with context.attempt(Edit(graph, node, "prune")) as edit:
                    edit.removes_dead = edit.may_rename = False
                    require_removable(node, keep_gradient_stops=False)
                    edit.replace(node.output, node.operands[0])
    if context.outputs_named:
        extract(context)
    elif context.options.input_shapes or context.options.freeze_defaults:
        cut_at_inputs(context)
        freeze_defaults(context)


def remove_unneeded(model: Model, drop_effects: bool = False) -> None:
    """Remove each node that no pin needs. Inputs stay, and so do effects wherever they would run unasked."""
    for graph in filter(_has_loose_ends, reversed(list(model.graphs()))):
        runs_effects = graph is not model.graph or (model.dialect.runs_unused_nodes and not drop_effects)
        remove_unneeded_nodes(graph, runs_effects)


def _has_loose_ends(graph: Graph) -> bool:
    """Dead code ends in a node that nothing uses, or in a loop."""
    back_edges = graph.dialect.back_edge_op_types
    return any(node.op_type in back_edges or not node.used for node in graph.nodes)


def remove_unneeded_nodes(graph: Graph, runs_effects: bool = False) -> None:
    needed = graph.dialect.live(graph, runs_effects)
    for node in [node for node in graph.nodes if node not in needed]:
        graph.remove(node)
