"""Merging nodes that compute the same thing, and constants that hold the same bytes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from gir import dtypes
from gir.ir.attributes import comparable
from gir.ir.node import Node, Value
from gir.ops.base import Opaque
from gir.ops.sources import Identity
from gir.passes.manager.registry import RuleSet
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import Search

merge_duplicates = RuleSet("merge_duplicates", "Merge pure nodes that compute the same thing, and equal weights.")


def computation_key(node: Node) -> Hashable:
    """Equal for two nodes of a graph that compute the same thing from the same values."""
    op, given = node.op, node._operands
    operands: Hashable = given
    if op.commutative and len(given) == 2 and node.outputs[0].dtype is not dtypes.string:
        operands = frozenset(given)
    elif given != node.inputs:  # Some may be literals, which only this node has.
        operands = tuple([x if x is None or x.node.graph else comparable(x.tensor) for x in given])
    meaning = (node.domain, node.op_type, _attrs_key(node)) if type(op) is Opaque else op.key()
    return meaning, operands, len(node.outputs), node.device, node.controls and frozenset(node.controls)


def _attrs_key(node: Node) -> Hashable:
    attrs = {**node.graph.dialect.defaults(node), **node.attrs}
    return comparable({name: value for name, value in attrs.items() if name not in ("_output_shapes", "_class")})


def _earlier_twin(node: Node, seen: dict[Any, Any]) -> dict[str, Any] | None:
    if not node.pure or not node.outputs or node.subgraphs:
        return None
    key = computation_key(node)
    twin = seen.setdefault(key, node)
    if twin is node:
        return None
    if not twin.alive or computation_key(twin) != key:
        seen[key] = node
        return None
    return {"twin": twin}


@merge_duplicates.rule(Search(_earlier_twin))
def merge_duplicate(b: Edit, node: Node, twin: Node) -> list[Value] | None:
    if isinstance(node.op, Identity) and all(any(pin.fixed for pin in one.pins) for one in (node, twin)):
        return None  # Each bears a name. One would become an Identity of the other, and many a chain, link by link.
    # An output that ONNX leaves unnamed is not computed.
    if any(value.used and other.label == "" for value, other in zip(node.outputs, twin.outputs, strict=True)):
        return None
    return twin.outputs
