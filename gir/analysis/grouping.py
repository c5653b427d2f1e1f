"""Gathering a large graph's nodes into few enough groups to take in at a glance."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from typing import NamedTuple

from gir.node import Node
from gir.ops.sources import Input

_TOO_FEW = 12  # Fewer groups than this hide the model's structure.


class Group(NamedTuple):
    name: str
    nodes: list[Node]


def by_scope(nodes: Sequence[Node], depth: int) -> list[Group]:
    """One group for each name scope of that depth, below the scope that all share. An input stands alone."""
    paths = {node: node.title.strip("/").split("/") for node in nodes if not isinstance(node.op, Input)}
    shared = len(os.path.commonprefix([path[:-1] for path in paths.values() if len(path) > 1]))
    members: dict[str | Node, list[Node]] = {}
    for node in nodes:
        path = paths.get(node, ())
        members.setdefault("/".join(path[: shared + depth]) if len(path) > shared + depth else node, []).append(node)
    return [Group(key if isinstance(key, str) and found[1:] else found[0].title, found) for key, found in members.items()]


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
    """Join neighbours into about `count` stages, which end where the fewest results are still needed."""
    inputs = [group for group in groups if isinstance(group.nodes[0].op, Input)][:count]
    groups = [group for group in groups if group not in inputs]
    position = {node: index for index, group in enumerate(groups) for node in group.nodes}
    change = [0] * (len(groups) + 1)
    for node, index in position.items():
        if (last := max((position.get(reader, 0) for reader in node.successors()), default=0)) > index:
            change[index + 1] += 1
            change[last + 1] -= 1
    crossing = list(itertools.accumulate(change))
    length = max(2, len(groups) // count)
    cuts = [0]
    while cuts[-1] + 2 * length < len(groups):
        nearby = range(cuts[-1] + length * 2 // 3 + 1, cuts[-1] + 2 * length)
        cuts.append(min(nearby, key=crossing.__getitem__))
    return inputs + [_joined(groups[start:stop]) for start, stop in itertools.pairwise([*cuts, len(groups)])]


def _joined(groups: list[Group]) -> Group:
    first, last = groups[0].name, groups[-1].name
    scope = os.path.commonprefix([first, last]).rpartition("/")[0]
    name = f"{first} … {last.removeprefix(scope + '/')}" if groups[1:] else first
    return Group(name, [node for group in groups for node in group.nodes])
