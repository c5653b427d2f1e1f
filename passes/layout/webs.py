"""A web: one tensor, in all the arrangements of its axes in which a graph holds it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from gir.analysis.element_order import core
from gir.errors import Decline
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ir.types import Kind
from gir.ops.base import Perm
from gir.ops.shapes import Reshape, Reshaping, Transpose
from gir.ops.spatial import to_channels_first, to_channels_last
from gir.passes.rules.shapes.reshapes import reshaped
from gir.rewrite.builder import Builder

# For each axis, which of the tensor's own axes it is; None for one of size 1, whose position moves no bytes.
Arrangement: TypeAlias = tuple[int | None, ...]


def at_rank(move: Perm, rank: int) -> Perm | None:
    """The same move for another rank, if it is one of the channels. At rank 3 its direction cannot be told."""
    if rank == len(move):
        return move
    for direction in (to_channels_first, to_channels_last) if len(move) > 3 and rank > 2 else ():
        if move == direction(len(move)):
            return direction(rank)
    return None


def permute(items: Sequence[Any], perm: Perm) -> tuple[Any, ...]:
    return tuple([items[axis] for axis in perm])


def arrangement_of(shape: Sequence[Any]) -> Arrangement:
    return tuple([None if size == 1 else axis for axis, size in enumerate(shape)])


def order(arrangement: Arrangement) -> Arrangement:
    """Arrangements with the same order have the same bytes."""
    return tuple([axis for axis in arrangement if axis is not None])


def perm_between(source: Arrangement, target: Arrangement) -> Perm:
    """Where axes of size 1 leave a choice, a move of the channels is preferred."""
    for perm in (to_channels_first(len(source)), to_channels_last(len(source))) if len(source) > 2 else ():
        if permute(source, perm) == target:
            return perm
    ones = (position for position, axis in enumerate(source) if axis is None)
    return tuple([next(ones) if axis is None else source.index(axis) for axis in target])


def link_perm(node: Node) -> Perm | None:
    """The permutation of a transpose, or of a reshape that only moves axes of size 1."""
    op = node.op
    if not isinstance(op, (Transpose, Reshape)) or node.controls or not node.pure:
        return None
    x = node.operands[0]
    if x.tensor is not None or x.type.kind is not Kind.TENSOR:
        return None
    if isinstance(op, Transpose):
        fits = sorted(op.perm) == list(range(len(op.perm) if x.shape is None else len(x.shape)))
        return op.perm if fits else None
    before, after = x.shape, node.output.shape
    if before is None or after is None or len(before) != len(after) or before == after or core(before) != core(after):
        return None
    axes = iter(order(source := arrangement_of(before)))
    return perm_between(source, tuple([None if size == 1 else next(axes) for size in after]))


def locate(value: Value, rank: int, graph: Graph) -> tuple[Value, Arrangement, Arrangement]:
    """The root of the web in this graph, its arrangement, and the value's."""
    perms = []
    while value.node.graph is graph and (perm := link_perm(value.node)) is not None and len(perm) == rank:
        perms.append(perm)
        value = value.node.operands[0]
    own = found = tuple(range(rank)) if value.shape is None else arrangement_of(value.shape)
    for perm in reversed(perms):
        found = permute(found, perm)
    return value, own, found


def rearrange(b: Builder, value: Value, source: Arrangement, target: Arrangement) -> Value:
    """The value in another arrangement, by a reshape if that will do."""
    if source == target:
        return value
    perm = perm_between(source, target)
    if order(source) == order(target) and value.shape is not None:
        with suppress(Decline):
            return reshaped(b, value, permute(value.shape, perm))
    return b(Transpose(perm), value)


class Web:
    """A root value, and what the transposes of one graph make of it."""

    def __init__(self, value: Value, rank: int, graph: Graph) -> None:
        self.graph = graph
        self.root, own, _ = locate(value, rank, graph)
        self.arrangements = {self.root: own}  # Producers first.
        self.readers: list[tuple[Node, Value]] = []
        self.needed = {self.root}  # Values that more than the web's own transposes depend on.
        pending = [self.root]
        for member in pending:
            if member.node.pinned or member.node.followers:
                self.needed.add(member)
            for node in member.consumers:
                perm = link_perm(node) if node.graph is self.graph else None
                if perm is not None and len(perm) == rank and node.operands[0] is member:
                    self.arrangements[node.output] = permute(self.arrangements[member], perm)
                    pending.append(node.output)
                else:
                    self.readers.append((node, member))
                    self.needed.add(member)

    def can_start_as(self, arrangement: Arrangement) -> bool:
        """Whether the root is made by a reshape that could as well give this other arrangement."""
        root, own = self.root, self.arrangements[self.root]
        is_reshaped = isinstance(root.op, Reshaping) and root.node.pure and root.node.graph is self.graph
        if is_reshaped and arrangement != own and order(arrangement) == order(own):
            with suppress(Decline):
                reshaped(Builder(self.graph), root.node.operands[0], permute(root.dims, perm_between(own, arrangement)))
                return True
        return False

    def members(self) -> Iterator[tuple[Node | None, Value]]:
        """Whatever gives or takes an arrangement, with the value that has it. None stands for a use from outside."""
        root = self.root
        yield root.node, root
        yield from self.readers
        for value in self.arrangements:
            node = value.node
            by_name = any(pin.keeps and pin.target in (value, node) for pin in node.pins)
            if by_name or (node.followers and value is not root):
                yield None, value
