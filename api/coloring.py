"""What a picture's colours can stand for."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from gir.analysis.grouping import Group
from gir.exporters.dot import Coloring
from gir.graph import Graph
from gir.node import Node
from gir.ops.sources import Input

_PLAIN = "#f1f3f5"
_PALETTE = ("#cfe3fb", "#d3f0d9", "#fde7c2", "#e6dcf8", "#fbd5d5", "#cdeff0", "#f6f0b8", "#f6d6ec")

# By the module of `gir.ops` that defines the operator, weightiest first.
_FAMILY_FILLS = {
    **dict.fromkeys(("convolution", "linalg", "attention", "recurrent", "gradients"), _PALETTE[0]),
    **dict.fromkeys(("normalization", "pooling", "reduction", "resize"), _PALETTE[1]),
    **dict.fromkeys(("control", "dataflow", "state", "lists"), _PALETTE[3]),
    "elementwise": _PALETTE[2],
}


def by_kind(graph: Graph, groups: Sequence[Group], device: str | None) -> Coloring:
    def fill(nodes: Sequence[Node]) -> str:
        if isinstance(nodes[0].op, Input):
            return "white"
        families = {type(node.op).__module__.split(".")[2] for node in nodes if "gir.ops." in type(node.op).__module__}
        return next((fill for family, fill in _FAMILY_FILLS.items() if family in families), _PLAIN)

    return Coloring(fill, {})


def by_device(graph: Graph, groups: Sequence[Group], device: str | None) -> Coloring:
    return _by_category({node: node.device for node in graph if node.device})


def _by_category(categories: Mapping[Node, str]) -> Coloring:
    """A group takes the colour of its commonest category."""
    fills = dict(zip(dict.fromkeys(categories.values()), itertools.cycle(_PALETTE)))

    def fill(nodes: Sequence[Node]) -> str:
        counts = Counter(categories[node] for node in nodes if node in categories)
        return fills[counts.most_common(1)[0][0]] if counts else _PLAIN

    return Coloring(fill, dict(itertools.islice(fills.items(), len(_PALETTE))))


COLORINGS: dict[str, Callable[[Graph, Sequence[Group], str | None], Coloring]] = {
    "kind": by_kind,
    "device": by_device,
}
