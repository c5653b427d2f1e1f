"""Recurrent layers that keep their state to themselves, until the caller resets it."""

from __future__ import annotations

from collections.abc import Mapping

from gir.errors import require
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ops.cells import ResetState, cells_in
from gir.ops.quantized import Quantized
from gir.ops.sources import Identity
from gir.passes.manager.context import Context
from gir.rewrite.edit import Edit
from gir.targets import Target

_RULE = "expose_state"


def layers_with_state(graph: Graph) -> dict[Node, list[Value]]:
    layers = (node for node in graph.sorted() if cells_in(node.op))
    found = {node: [x for x in node.operands if x and isinstance(x.op, ResetState)] for node in layers}
    return {node: states for node, states in found.items() if states}


def is_streaming(layer: Node) -> bool:
    """A layer that takes one step a call remembers nothing unless its state lasts."""
    cells = cells_in(layer.op)
    return cells is not None and cells.steps(layer.operands[0]) == 1


def pass_state_through(context: Context, layer: Node, stems: Mapping[Value, str]) -> list[tuple[Value, Value]]:
    """For each part of its state, a new input that the layer starts from, and a value for what it ends with."""
    graph = layer.graph
    is_translated = Target.of(context.model, context.options).dialect != graph.dialect.name
    require(is_translated or not isinstance(layer.op, Quantized), "only its own kernel gives its exact answers")
    with Edit(graph, None, _RULE) as edit:
        first = [edit.add_input(f"{stem}_in", state.type) for state, stem in stems.items()]
        for state, given in zip(stems, first, strict=True):
            edit.redirect(state, given)
    last = graph.dialect.give_last_state(layer)
    require(len(last) == len(first), "a part of it is not kept")
    with Edit(graph, None, _RULE) as edit:
        for value, stem in zip(last, stems.values(), strict=True):
            edit.keep(edit(Identity, value), f"{stem}_out")
    ends = [graph.value(f"{stem}_out") for stem in stems.values()]
    if not is_translated:  # No kernel gives its state, so the layer is spelled out.
        with Edit(graph, layer, _RULE, lowering=True) as edit:
            edit.drops_order = True
            edit.replace_results(layer, layer.op.decompose(edit, *layer.operands))
    return list(zip(first, ends, strict=True))
