"""What cannot be translated, in the words of the user's model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gir import dtypes
from gir.errors import GirError, Lacking
from gir.ir.model import Model
from gir.ir.node import Node

_CUT = "Leave them out by cutting the graph with --inputs and --outputs, or add mappings with --plugin."


class Unsupported(GirError):
    """The nodes that cannot be translated, each with the reason."""

    def __init__(self, nodes: Mapping[Node, str], remedies: Sequence[str] = ()) -> None:
        self.nodes = nodes
        super().__init__("\n".join(["these operators cannot be converted:", *_causes(nodes), *(remedies or [_CUT])]))


def _causes(nodes: Mapping[Node, str]) -> list[str]:
    by_type: dict[str, list[Node]] = {}
    for node in nodes:
        by_type.setdefault(node.op_type, []).append(node)
    return [
        f"  {op_type} (node {_located(first)}{f' and {len(rest)} more' if rest else ''}): {nodes[first]}"
        for op_type, (first, *rest) in by_type.items()
    ]


def _located(node: Node) -> str:
    """A graph can be cut only outside its branches and loops."""
    holder = node.graph.model.graph.holder(node)
    return repr(node.title) + (f" inside {holder.title!r}" if holder and holder is not node else "")


def worded(reason: Exception, node: Node, target: Model) -> str:
    """Users know neither gir's neutral operators nor what it calls the target."""
    title = target.dialect.title
    if not isinstance(reason, Lacking):
        return str(reason).replace("the target", title)
    if reason.dtype is dtypes.float64 and not any(x and x.dtype is reason.dtype for x in (*node.inputs, *node.outputs)):
        return f"its exact answers need float64, in which {title} cannot compute it"
    version = f" in opset {target.opsets['']}" if target.dialect.has_opsets else ""
    elements = "" if reason.dtype in (None, dtypes.unknown) else f" on {reason.dtype}"
    return f"{title} cannot compute it{elements}{version}"
