"""Where to cut a model so that what cannot be converted is left out."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterable

from gir import dtypes
from gir.api.conversion.interface import Interface
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ir.traversal import descendants, needed_for
from gir.ir.types import Kind
from gir.ops.sources import Input

_MOST = 12  # Tensors. With more, the refused nodes are all over the model, and no cut is of use.


def cuts_around(graph: Graph, interface: Interface, refused: Iterable[Node]) -> list[str]:
    """The flags for the part after those nodes and for the part before them, where there is such a part."""
    nodes = set(filter(None, map(graph.holder, refused)))
    if not all(node.inputs or node.subgraphs for node in nodes):
        return []  # An input or a weight is at fault.
    order, outputs = graph.sorted(), set(interface.outputs.values())
    needed = needed_for(outputs, {value for node in nodes for value in node.outputs})
    results = (value for node in order if node in nodes for value in node.outputs)
    after = [value for value in results if value in outputs or not needed.isdisjoint(value.consumers)]
    tainted = descendants(nodes)
    operands = (value for node in order if node in nodes for value in node.inputs if value)
    before = [v for v in operands if v.node not in tainted and v.tensor is None and not isinstance(v.op, Input)]
    before += [value for value in interface.outputs.values() if value.node not in tainted]
    lines = []
    if _can_cut(after) and not outputs.issubset(after):
        untyped = "".join(f" --input-type {_spelled([v])}=TYPE" for v in after if v.dtype is dtypes.unknown)
        lines.append(f"  the part after them: --inputs {_spelled(after)}{untyped}")
    if _can_cut(before := list(dict.fromkeys(before))):
        lines.append(f"  the part before them: --outputs {_spelled(before)}")
    return ["To leave them out, convert", *lines] if lines else []


def _can_cut(values: Collection[Value]) -> bool:
    def is_plain(value: Value) -> bool:
        is_handle = value.dtype in (dtypes.resource, dtypes.variant)
        return value.type.kind is Kind.TENSOR and not (is_handle or value.dtype.is_complex or value.node.frame_depth)

    return 0 < len(values) <= _MOST and all(map(is_plain, values))


def _spelled(values: Iterable[Value]) -> str:
    return shlex.quote(",".join(value.node.graph.dialect.tensor_name(value) for value in values))
