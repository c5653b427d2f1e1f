"""The order in which nodes meet the rules."""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Iterable, Iterator
from typing import TYPE_CHECKING

from gir.ir.graph import Graph
from gir.ir.node import Node
from gir.ir.traversal import reach
from gir.rewrite.edit import Edit

if TYPE_CHECKING:
    from gir.rewrite.rules import Candidates

_WAKE_DISTANCE = 8  # How far below a change the root of a pattern may lie.
_MAX_COUNTED = 64  # Results of one node, whose readers are counted after each change.


class Worklist:
    """Every node once; again those near a change; and last, the rules that matched and declined.

    Those may have declined for a reason far from the node, such as who reads its result.
    """

    def __init__(self, graph: Graph, among: Container[Node] | None = None) -> None:
        """If only a few nodes can be unsettled, it begins `among` those."""
        first = graph.sorted() if among is None else [node for node in graph.sorted() if node in among]
        self._graph = graph
        self._queued = set(first)
        self._first_turns = _first_turns(first)
        self._added: deque[Node] = deque()
        self._woken: deque[Node] = deque()
        self._deferred: dict[Node, tuple[int, Candidates]] = {}
        self.changes = 0

    def __iter__(self) -> Iterator[tuple[Node, Candidates | None]]:
        """Yield each node with the rules to try again on it, or None for all."""
        while True:
            yield from self._drain()
            stale = [node for node, (when, _) in self._deferred.items() if when < self.changes]
            if not stale:
                return
            for node in reversed(stale):  # Readers first, since it is they that such rules wait for.
                entry = self._deferred.pop(node, None)
                if entry and node.alive:
                    yield node, entry[1] if node.inferred else None
                    yield from self._drain()

    def _drain(self) -> Iterator[tuple[Node, None]]:
        added, woken, queued, deferred = self._added, self._woken, self._queued, self._deferred
        while node := added.popleft() if added else next(self._first_turns, None) or (woken and woken.popleft()):
            queued.discard(node)
            if node in deferred:
                del deferred[node]
            if node.alive:
                yield node, None

    def defer(self, node: Node, rules: Candidates) -> None:
        self._deferred[node] = self.changes, rules

    def note(self, edit: Edit) -> None:
        self.changes += 1
        self.wake(edit.affected)
        for source in edit.relieved:
            if source._op.bodies:
                self.wake([source])  # A result may now be dropped.
            # Its last reader may now match a pattern that wants it alone.
            if source.alive and sum([len(value.uses) for value in source.outputs[:_MAX_COUNTED]]) <= 1:
                self.wake(source.successors())
        if edit.added:
            self._added.extendleft(reversed(edit.added))
            self._queued.update(edit.added)

    def wake(self, nodes: Iterable[Node]) -> None:
        """Queue nodes that have had their turn, with the readers whose patterns might reach them."""
        queued = self._queued
        for _ in range(_WAKE_DISTANCE):
            below: list[Node] = []
            for inner in nodes:
                if inner not in queued and (node := self._graph.holder(inner)) and node.alive and node not in queued:
                    queued.add(node)
                    self._woken.append(node)
                    below += node.successors()
            if not (nodes := below):
                break


def _first_turns(nodes: Iterable[Node]) -> Iterator[Node]:
    """Producers first, except for those whose results are known: most of them go before their turn has come.

    A constant waits until another kind of node reads it, and what only computes it is then folded away with it. Sizes
    wait until that reader has had its turn too, which often finds that it can do without them.
    """
    waiting: dict[Node, int] = {}  # Each with its place.

    def waiting_before(node: Node) -> list[Node]:
        return [x.node for x in node.inputs if x is not None and x.node in waiting]

    for place, node in enumerate(nodes):
        if not node.alive:
            continue
        before, reads_data = [], False
        for x in node.inputs:
            if x is not None:
                if x.node in waiting:
                    before.append(x.node)
                elif x._tensor is None and x._entries is None:
                    reads_data = True
        if not (before and reads_data) and _is_known(node):  # Inferring it before its constants change would be wasted.
            waiting[node] = place
            continue
        while before and (constants := [source for source in before if source.outputs[0]._tensor is not None]):
            for source in dict.fromkeys(constants):
                del waiting[source]
                yield source
            before = waiting_before(node)
        yield node
        for source in sorted(reach(before, waiting_before), key=waiting.__getitem__) if before else ():
            del waiting[source]
            yield source
    yield from waiting


def _is_known(node: Node) -> bool:
    if len(node.outputs) != 1:
        return False
    result = node.outputs[0]
    return result.tensor is not None or result._entries is not None
