"""Moving an ONNX model to another opset."""

from __future__ import annotations

from gir.dialects.onnx.dialect import Schema, onnx
from gir.edit import Edit
from gir.errors import Decline, GirError, require
from gir.graph import Graph
from gir.model import NEWEST_OPSET
from gir.node import Node, Value
from gir.ops.base import Op, Opaque
from gir.passes.registry import Context, graph_pass
from gir.passes.translate import Unsupported

OLDEST_OPSET = 11  # Before 11, many operators take less than their schemas show, such as no negative axis.

# Versions at which an operator's meaning changed, though its old spelling stayed valid.
_CHANGED_MEANING = {"GridSample": 20, "GroupNormalization": 21, "RoiAlign": 16, "Resize": 11, "Dropout": 12}


@graph_pass(dialect="onnx")
def set_opset(context: Context, *, version: int) -> None:
    """Move the model to this opset, respelling each operator whose definition differs there."""
    model = context.model
    old = model.opsets.get("", version)
    if version != old and not OLDEST_OPSET <= version <= NEWEST_OPSET:
        raise GirError(f"gir moves models to opsets {OLDEST_OPSET} to {NEWEST_OPSET}, not {version}")
    meanings = {node: (node.op, node.operands, node.inputs) for node in model.nodes() if not node.domain}
    model.opsets[""] = version
    unsupported: dict[Node, str] = {}

    def move(graph: Graph) -> None:
        graph.edited = True
        for node in graph.sorted():
            for subgraph in node.subgraphs:
                move(subgraph)
            if node.alive and node in meanings and not _means_the_same(node, old, version):
                op, operands, inputs = meanings[node]
                current = dict(zip(inputs, node.inputs, strict=True))
                try:
                    _respell(node, op, [current.get(value, value) for value in operands])
                except Decline as reason:
                    unsupported[node] = str(reason)

    for graph in (model.graph, *model.functions.values()):
        move(graph)
    if unsupported:
        raise Unsupported(unsupported)
    for graph in (model.graph, *model.functions.values()):
        graph.forget_types()


def _means_the_same(node: Node, old: int, new: int) -> bool:
    before, after = (onnx.schema(node.op_type, "", opset) for opset in (old, new))
    if before is None or after is None or after.deprecated:
        return before is None
    if before.since == after.since:
        return True
    if min(old, new) < _CHANGED_MEANING.get(node.op_type, 0) <= max(old, new):
        return False
    return _spelled_alike(node, before, after) and (new > old or _accepts(node, after))


def _spelled_alike(node: Node, before: Schema, after: Schema) -> bool:
    return (
        len(before.inputs) == len(after.inputs)
        and len(before.outputs) == len(after.outputs)
        and node.attrs.keys() <= after.attr_kinds.keys()
        and all(after.defaults.get(name, default) == default for name, default in before.defaults.items())
        and (node.op_type != "Split" or ("num_outputs" in before.attr_kinds) == ("num_outputs" in after.attr_kinds))
    )


def _accepts(node: Node, schema: Schema) -> bool:
    """Older versions take fewer types."""
    return all(schema.runs_on(variable, kind.dtype) for variable, kind in schema.variables(node.inputs))


def _respell(node: Node, op: Op, operands: list[Value | None]) -> None:
    if isinstance(op, Opaque):
        raise Decline(f"its definition differs in that opset, and {op.reason}")
    with Edit(node.graph, node, "set_opset", lowering=True) as edit:
        edit.changes_types = True  # The old node can no longer be read, so there is nothing to check against.
        results = edit.results(op, *operands)
        require(not any(value.used for value in node.outputs[len(results) :]), "a later result of it is used")
        for value, result in zip(node.outputs, results, strict=False):
            edit.replace(value, result)
