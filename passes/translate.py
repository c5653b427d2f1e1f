"""Translating a model to the other dialect: one dialect's `view`, then the other's `emit`."""

from __future__ import annotations

from collections.abc import Mapping

from gir.edit import Edit
from gir.errors import Decline, GirError, require
from gir.model import Model
from gir.node import Node, Value
from gir.ops.base import Opaque
from gir.ops.sources import Constant, Input


def translate(source: Model, target: Model, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> None:
    """Build in the empty `target` what computes these outputs of `source` from these inputs, under these names."""
    edit = Edit(target.graph, rule="translate", lowering=True)
    mapped = {value: edit.add_input(name, value.type) for name, value in inputs.items()}
    unsupported: dict[str, str] = {}
    for node in source.graph.sorted():
        if not all(value in mapped for value in node.outputs):
            try:
                mapped.update(zip(node.outputs, _translate_node(edit, node, mapped), strict=False))
            except Decline as reason:
                unsupported.setdefault(node.op_type, f"{node.op_type} (node {node.title!r}): {reason}")
                mapped.update({value: edit.input(value.type) for value in node.outputs})
    if unsupported:
        raise GirError("these operators cannot be converted:\n  " + "\n  ".join(unsupported.values()))
    for name, value in outputs.items():
        edit.add_output(mapped[value], name)
    edit.commit()


def _translate_node(edit: Edit, node: Node, mapped: Mapping[Value, Value]) -> list[Value]:
    op = node.op
    if isinstance(op, Opaque):
        raise Decline(op.reason)
    if isinstance(op, Constant):
        return [edit.constant(op.tensor)]
    require(not isinstance(op, Input), "it is not among the inputs")
    results = edit.results(op, *(mapped.get(value, value) if value else None for value in node.operands))
    require(not any(value.used for value in node.outputs[len(results) :]), "not all of its results can be had")
    return results
