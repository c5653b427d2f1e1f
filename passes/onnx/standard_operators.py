"""Spelling ONNX Runtime's own operators out in those of the standard."""

from __future__ import annotations

from gir.dialects.onnx.dialect import onnx
from gir.errors import Decline, GirError, require
from gir.ir.node import Node, Value
from gir.ops.base import Op, Opaque
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass
from gir.rewrite.edit import Edit

_ML = "ai.onnx.ml"


@graph_pass(dialect="onnx")
def to_standard_onnx(context: Context, *, ml: bool = False) -> None:
    """Spell ONNX Runtime's own operators out in standard ones, for other runtimes. With `ml`, those of ai.onnx.ml too.

    The model stays in its opset, and loses the imports of domains that it does not use.
    """
    model = context.model
    refused: dict[str, str] = {}
    for graph in list(model.graphs()):
        for node in graph.sorted():
            if node.alive and (_is_runtimes_own(node) or (ml and node.domain == _ML)):
                try:
                    _spell_out(node)
                except Decline as reason:
                    refused.setdefault(node.op_type, f"  {node.op_type} (node {node.title!r}): {reason}")
    if refused:
        lines = "\n".join(refused.values())
        remedy = "Leave them out by cutting the graph with --inputs and --outputs."
        raise GirError(f"these operators have no standard form in opset {model.opsets['']}:\n{lines}\n{remedy}")
    used = {"", *(node.domain for node in model.nodes()), *(key.rpartition("::")[0] for key in model.functions)}
    model.opsets = {domain: version for domain, version in model.opsets.items() if domain in used}


def _is_runtimes_own(node: Node) -> bool:
    schema = onnx.schema_of(node)
    return not schema.is_standard if schema else node.domain.startswith(("com.microsoft", "com.ms."))


def _spell_out(node: Node) -> None:
    op = node.op
    if isinstance(op, Opaque):
        raise Decline(op.reason)
    with Edit(node.graph, node, "to_standard_onnx", lowering=True) as edit:
        if node.domain == _ML:  # An emitter would write it as it is.
            require(type(op).decompose is not Op.decompose, "it has no other spelling")
            made = op.decompose(edit, *node.operands)
        else:
            made = edit.results(op, *node.operands)
        results = [made] if isinstance(made, Value) else made
        require(not any(value.used for value in node.outputs[len(results) :]), "a later result of it is used")
        for value, result in zip(node.outputs, results, strict=False):
            if value.used:
                edit.replace(value, result)
        edit.remove([node])
