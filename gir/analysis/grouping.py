"""Gathering a large graph's nodes into few enough groups to take in at a glance."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from gir.ir.node import Node
from gir.ops.dataflow import Dereference
from gir.ops.sources import Constant, Identity, Input
from gir.ops.state import ReadVariable, Variable

_MAX_READS = 8  # In a row. The rest of a longer chain is drawn.
_READS = (Identity, Dereference, ReadVariable)
_TOO_FEW = 12  # Fewer groups than this hide the model's structure.


class Group(NamedTuple):
    name: str
    nodes: list[Node]


def holds_weight(node: Node) -> bool:
    return isinstance(node.op, Constant | Variable)


def is_weight(node: Node) -> bool:
    """Whether it only holds or reads a constant or a variable for others, so that it needs no place of its own."""
    if (node.pinned and any(pin.role == "output" for pin in node.pins)) or not any(v.uses for v in node.outputs):
        return False
    for _ in range(_MAX_READS):
        if not (type(node.op) in _READS and node.inputs and node.inputs[0]):
            break
        node = node.inputs[0].node
    return holds_weight(node)


def by_scope(nodes: Sequence[Node], depth: int) -> list[Group]:
    """One group for each name scope of that depth, below the scope that all share. An input stands alone."""
    paths = {node: node.title.strip("/").split("/") for node in nodes if not isinstance(node.op, Input)}
    shared = _shared_depth([path for path in paths.values() if len(path) > 1])
    members: dict[str | Node, list[Node]] = {}
    for node in nodes:
        path = paths.get(node, ())
        members.setdefault("/".join(path[: shared + depth]) if len(path) > shared + depth else node, []).append(node)
    return [
        Group(key if isinstance(key, str) and found[1:] else found[0].title, found) for key, found in members.items()
    ]


def at_most(nodes: Sequence[Node], limit: int) -> list[Group]:
    """The deepest scopes that give at most about `limit` groups; where names do not help, runs of nodes in order."""
    coarser: list[Group] = []
    for depth in itertools.count(1):
        groups = by_scope(nodes, depth)
        if len(groups) > limit:
            break
        if len(groups) == len(nodes):
            return groups
        coarser = groups
    return coarser if len(coarser) >= _TOO_FEW else _stages(groups, limit // 3)


def _stages(groups: list[Group], count: int) -> list[Group]:
    """Join neighbours into about `count` stages of like size, which end where the fewest results are still needed."""
    inputs = [group for group in groups if isinstance(group.nodes[0].op, Input)][:count]
    groups = [group for group in groups if group not in inputs]
    position = {node: index for index, group in enumerate(groups) for node in group.nodes}
    change = [0] * (len(groups) + 1)
    for node, index in position.items():
        readers = (reader for value in node.outputs for reader in value.consumers)
        if (last := max((position.get(reader, 0) for reader in readers), default=0)) > index:
            change[index + 1] += 1
            change[last + 1] -= 1
    crossing = list(itertools.accumulate(change))
    before = [0, *itertools.accumulate(len(group.nodes) for group in groups)]
    size = len(position) / count
    cuts = [0]
    while cuts[-1] < len(groups):
        first, last = (min(bisect.bisect_left(before, before[cuts[-1]] + k * size), len(groups)) for k in (0.6, 2.5))
        cuts.append(min(range(first, last + 1), key=crossing.__getitem__))
    return inputs + [_joined(groups[start:stop]) for start, stop in itertools.pairwise(cuts)]


def _joined(groups: list[Group]) -> Group:
    first, last = (group.name.strip("/").split("/") for group in (groups[0], groups[-1]))
    name = f"{'/'.join(first)} … {'/'.join(last[_shared_depth([first, last]) :])}" if groups[1:] else groups[0].name
    return Group(name, [node for group in groups for node in group.nodes])


def _shared_depth(paths: Sequence[Sequence[str]]) -> int:
    levels = zip(*(path[:-1] for path in paths), strict=False)
    return len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
