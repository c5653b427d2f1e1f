"""Constant folding."""

from __future__ import annotations

from typing import Any

from gir.evaluate import folding
from gir.ir.node import Node, Value
from gir.ops.base import Opaque
from gir.ops.sources import Constant
from gir.passes.manager.registry import RuleSet
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import Search, Trait

constant_folding = RuleSet(
    "constant_folding", "Compute what does not depend on the inputs, unless that bloats the file."
)


def might_fold(node: Node, memory: object) -> dict[str, Any] | None:
    if not node.outputs or type(node.op) in (Constant, Opaque):
        return None
    if node.outputs[0].tensor is None:
        for operand in node.operands:
            if operand is not None and operand.tensor is None:
                return None
    return {} if node.pure else None


@constant_folding.rule(Search(might_fold, needs=Trait.CONSTANT))
def fold_constant(b: Edit, node: Node) -> list[Value | None] | None:
    return fold_within(b, node, folding.GROWTH_ALLOWANCE + bytes_freed(node))


def fold_within(b: Edit, node: Node, max_bytes: int) -> list[Value | None] | None:
    """Constants for the node's results, if they take no more than this."""
    tensors = [value.tensor for value in node.outputs]
    if any(value.used and value.tensor is None for value in node.outputs):
        types = [value.type for value in node.outputs]
        tensors = list(folding.fold(node.op, node.operands, types, max_bytes, node))
    elif sum(tensor.stored_bytes for tensor in tensors if tensor) > max_bytes:
        return None
    results = zip(node.outputs, tensors, strict=False)
    return [b.constant(tensor) if tensor and value.used else None for value, tensor in results]


def bytes_freed(node: Node) -> int:
    """The size of the constants that only this node reads."""
    own = {x for x in node.operands if x and not x.node.pinned and all(reader is node for reader, _ in x.uses)}
    return sum(value.op.tensor.stored_bytes for value in own if isinstance(value.op, Constant))
