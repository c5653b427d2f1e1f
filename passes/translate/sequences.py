"""Sequences for a target that has no lists.

One that is only appended to and then joined is held joined. The slices of a tensor are held stacked.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gir.errors import Decline, require
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ir.types import Kind, normalize_axis
from gir.ops import lists, vectors
from gir.ops.base import Op
from gir.ops.control import Conditional, Loop
from gir.ops.elementwise import Mul
from gir.ops.indexing import Concat, Gather
from gir.ops.sequences import (
    EmptySequence,
    JoinSequence,
    SequenceAt,
    SequenceInsert,
    SequenceLength,
    SequenceOf,
    SplitToSequence,
    moved_axis,
)
from gir.ops.shapes import Unsqueeze
from gir.ops.sources import Identity
from gir.rewrite.builder import Builder

_READERS = (SequenceAt, SequenceLength, JoinSequence)
_OTHER_USE = "the target has no sequences, and this one is neither a tensor's slices nor just appended to and joined"


class SequenceLowering:
    """Those of one model."""

    def __init__(self) -> None:
        self._joins: dict[Value, tuple[JoinSequence, int]] = {}  # With the rank of the result.
        self._stacked: set[Value] = set()

    def concerns(self, node: Node) -> bool:
        return any(value and value.type.kind is Kind.SEQUENCE for value in (*node.operands, *node.outputs))

    def results(self, b: Builder, node: Node, operands: Sequence[Any]) -> list[Value]:
        op = node.op
        if isinstance(op, Identity) and node.operands[0] in self._joins:
            return [operands[0]]
        if isinstance(op, SplitToSequence):
            require(not any(operands[1:]) and not node.pins, _OTHER_USE)
            require(all(isinstance(reader.op, _READERS) for reader in node.output.consumers), _OTHER_USE)
            self._stacked.add(node.output)
            stacked = moved_axis(b, operands[0], op.axis, 0)
            return [b(Unsqueeze((vectors.axis_of(stacked, op.axis) + 1,)), stacked) if op.keeps_axis else stacked]
        if node.operands and node.operands[0] in self._stacked:
            return [_read_stacked(b, op, *operands)]
        if isinstance(op, JoinSequence | SequenceInsert):
            require(node.operands[0] in self._joins, _OTHER_USE)
            if isinstance(op, JoinSequence):
                return [operands[0]]
            return [_appended(b, operands[0], operands[1], self._joins[node.operands[0]][0])]
        require(isinstance(op, EmptySequence | SequenceOf), _OTHER_USE)
        join, rank = self._follow(node)
        if isinstance(op, EmptySequence):
            return [b.constant(np.zeros([0] * rank), op.dtype)]
        return [b(Concat(normalize_axis(join.axis, rank)), *(_part(b, item, join) for item in operands))]

    def _follow(self, origin: Node) -> tuple[JoinSequence, int]:
        states = list(reach([origin.output], _next_states))
        readers = [reader for state in states for reader in state.consumers]
        joins = {(node.op.axis, node.op.new_axis) for node in readers if isinstance(node.op, JoinSequence)}
        require(len(joins) == 1, _OTHER_USE)
        items = [node.operands[1] for node in readers if isinstance(node.op, SequenceInsert)]
        ranks = {item.rank for item in (*items, *(origin.operands if isinstance(origin.op, SequenceOf) else ()))}
        require(len(ranks) == 1, "the rank of its entries is not known")
        join = JoinSequence(*joins.pop())
        found = join, ranks.pop() + join.new_axis
        self._joins.update(dict.fromkeys(states, found))
        return found


def _read_stacked(b: Builder, op: Op, stacked: Value, position: Value | None = None) -> Value:
    if position is not None:
        return b(Gather(0, wraps=True), stacked, lists.scalar(b, position))
    if not isinstance(op, JoinSequence):
        return vectors.size_of(b, stacked, 0)
    axis = normalize_axis(op.axis, stacked.rank - 1 + op.new_axis)
    moved = moved_axis(b, stacked, 0, axis)
    if op.new_axis:
        return moved
    before, after = (vectors.sizes_of(b, moved, axes) for axes in (range(axis), range(axis + 2, moved.rank)))
    return vectors.reshape(b, moved, before, vectors.count(b, moved, (axis, axis + 1)), after)


def _part(b: Builder, item: Value, join: JoinSequence) -> Value:
    return b(Unsqueeze((join.axis,)), item) if join.new_axis else item


def _appended(b: Builder, joined: Value, item: Value, join: JoinSequence) -> Value:
    """Until it has an entry, all its sizes are 0."""
    part = _part(b, item, join)
    axis = normalize_axis(join.axis, part.rank)
    others = b(Mul, vectors.shape_of(b, part), [int(other != axis) for other in range(part.rank)])
    return b(Concat(axis), lists.padded_to(b, joined, others), part)


def _next_states(items: Value) -> Iterator[Value]:
    for reader, position in items.uses:
        op = reader.op
        if isinstance(op, Identity) or (isinstance(op, SequenceInsert) and not any(reader.operands[2:])):
            yield reader.output
        elif isinstance(op, Loop) and position >= 2:
            yield from (op.carried_inputs[position - 2], reader.outputs[position - 2])
        elif not isinstance(op, JoinSequence):
            raise Decline(_OTHER_USE)
    for pin in items.pins:
        body, owner = pin.graph, pin.graph.owner
        require(owner is not None and pin in body.outputs, _OTHER_USE)
        assert owner is not None
        position = body.outputs.index(pin)
        if isinstance(owner.op, Loop):
            position -= bool(owner.op.header)
            yield owner.op.carried_inputs[position]
        else:
            require(isinstance(owner.op, Conditional), _OTHER_USE)
        yield owner.outputs[position]
