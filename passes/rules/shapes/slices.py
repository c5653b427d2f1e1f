"""Slices, gathers and splits, and the concatenations that they undo."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np

from gir import sizes
from gir.analysis.element_order import keeps_order
from gir.errors import Decline, require
from gir.ir.node import Node, Value
from gir.ir.types import Type
from gir.ops import vectors
from gir.ops.arguments import normalize_axes
from gir.ops.base import Op
from gir.ops.indexing import Concat, Gather, Slice, Split, Stack, Unstack, with_size
from gir.ops.padding import Pad
from gir.ops.scatter import ScatterND
from gir.ops.shapes import Reshaping, Transpose
from gir.passes.manager.registry import RuleSet
from gir.passes.rules.shapes.reshapes import reshaped, waits_only_for
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import Pattern, const
from gir.sizes import Dim

simplify_slices = RuleSet(
    "simplify_slices",
    "Merge chains of slices, gathers, pads and concatenations, cancel those that undo each other, "
    "and turn slices that share out a tensor into one Split.",
)

_MAX_PAIRS = 1 << 16
_MAX_RECOPIED = 32
_MAX_RESCANNED = 16  # Among more siblings than this, only the first piece looks for the others.


class Piece(NamedTuple):
    """Neighbouring entries along one axis of a tensor. If `squeezed`, there is one, and the axis is gone."""

    source: Value
    axis: int
    first: Dim
    length: Dim
    squeezed: bool = False

    @property
    def end(self) -> Dim:
        return self.first + self.length

    def build(self, b: Edit) -> Value:
        size = self.source.dims[self.axis]
        if self.length == size and not self.squeezed:
            return self.source
        stop = vectors.END if self.end == size else self.end
        if not (isinstance(self.first, int) and isinstance(stop, int)):
            raise Decline("its bounds depend on sizes")
        if self.squeezed:
            return b(Gather(self.axis), self.source, b.constant(self.first))
        return vectors.take(b, self.source, self.axis, self.first, stop)


def pieces(node: Node) -> list[Piece]:
    """What each result of the node is a piece of, or nothing if they are not pieces."""
    op = node.op
    if not isinstance(op, Slice | Gather | Split | Unstack) or not node.pure or node.output.shape is None:
        return []
    x, *others = node.operands
    if isinstance(op, Slice):
        runs = op.runs(x, *others).items()
        cut = [(axis, run) for axis, run in runs if run.length != x.dims[axis] or run.step < 0]
        return [Piece(x, axis, run.first, run.length) for axis, run in cut if len(cut) == 1 and run.step == 1]
    axis, size = op.axis % x.rank, x.dims[op.axis]
    if isinstance(op, Unstack):
        return [Piece(x, axis, index, 1, True) for index in range(op.count)]
    if isinstance(op, Split):
        lengths = [value.dims[axis] for value in node.outputs]
        return [Piece(x, axis, *place) for place in zip(accumulate(lengths, initial=0), lengths, strict=False)]
    indices = others[0]
    if op.batch_dims or indices.tensor is None or indices.rank > 1 or not 0 < indices.tensor.size <= 1024:
        return []
    at = indices.ints()
    first = at[0] + size if op.wraps and at[-1] < 0 else at[0]
    inside = not sizes.at_most(first, -1) and not sizes.at_most(size, first + len(at) - 1)
    in_a_row = at == tuple(range(at[0], at[0] + len(at))) and (at[-1] < 0 or at[0] >= 0)
    return [Piece(x, axis, first, len(at), not indices.rank)] if inside and in_a_row else []


def piece(value: Value) -> Piece | None:
    found = pieces(value.node)
    return found[value.index] if found else None


def _taken_from(source: type[Op]) -> Pattern:
    inner = source.of(...).named("whole")
    return Slice.of(inner, ...) | Gather.of(inner, const()) | Split.of(inner, ...) | Unstack.of(inner)


@simplify_slices.rule(_taken_from(Concat))
def look_through_concat(b: Edit, node: Node, whole: Value) -> list[Value] | None:
    """A piece that lies within one part comes from that part."""
    wanted, parts = pieces(node), whole.node.operands
    if not wanted or wanted[0].axis != cast(Concat, whole.op).axis % whole.rank:
        return None
    require(len(parts) * len(whole.uses) <= _MAX_PAIRS, "it has too many parts and readers")
    axis = wanted[0].axis
    starts = list(accumulate((part.dims[axis] for part in parts), initial=0))
    index = {start: i for i, start in enumerate(starts)}
    results = []
    for one in wanted:
        if not one.squeezed and one.first in index and index.get(one.end, 0) > index[one.first]:
            chosen = parts[index[one.first] : index[one.end]]
            require(len(chosen) == 1 or (len(wanted) == 1 and whole.used_once), "it spans several parts")
            results.append(chosen[0] if len(chosen) == 1 else b(Concat(axis), *chosen))
            continue
        require(len(wanted) == 1, "its parts are not those of the Concat")
        for part, start, end in zip(parts, starts, starts[1:], strict=False):
            if sizes.at_most(start, one.first) and sizes.at_most(one.end, end):
                return [one._replace(source=part, first=one.first - start).build(b)]
        raise Decline("it spans several parts")
    return results


@simplify_slices.rule(Gather.of(Stack.of(...).named("whole"), const()) | Unstack.of(Stack.of(...).named("whole")))
def look_through_stack(b: Edit, node: Node, whole: Value) -> list[Value] | None:
    wanted = pieces(node)
    if not wanted or not wanted[0].squeezed or wanted[0].axis != cast(Stack, whole.op).axis % whole.rank:
        return None
    return [whole.node.operands[cast(int, one.first)] for one in wanted]


@simplify_slices.rule(Slice.of(Slice.of("x", const(), const()).named("inner").used_once(), const(), const()))
def merge_slices(b: Edit, node: Node, inner: Value, x: Value) -> Value:
    bounds: dict[int, Sequence[int]] = {}
    for step in (inner.node, node):
        op, (_, starts, stops) = cast(Slice, step.op), step.operands
        for axis, *new in zip(normalize_axes(op.axes, x.rank), starts.ints(), stops.ints(), op.steps, strict=True):
            bounds[axis] = _composed(x.dims[axis], bounds[axis], new) if axis in bounds else new
    axes = sorted(bounds)
    starts, stops, steps = ([bounds[axis][i] for axis in axes] for i in range(3))
    return b(Slice(tuple(axes), tuple(steps)), x, starts, stops)


def _composed(size: Dim, first: Sequence[int], second: Sequence[int]) -> tuple[int, int, int]:
    if isinstance(size, int):
        taken = range(size)[slice(*first)][slice(*second)]
        return (taken.start, -vectors.END if taken.stop < 0 else taken.stop, taken.step) if taken else (0, 0, 1)
    (start, stop, step), (skip, limit, stride) = first, second
    require(step == 1 and stride > 0 and min(start, skip) >= 0, "the bounds would depend on the size")
    if limit < sizes.MAX_SIZE:
        require((limit < 0) == (stop < 0) or stop >= sizes.MAX_SIZE, "the bounds would depend on the size")
        stop = min(stop, start + limit) if limit >= 0 else max(min(stop, 0) + limit, -vectors.END)
    return min(start + skip, vectors.END), stop, stride


@simplify_slices.rule(Slice.of("x", "starts", "stops"))
def make_slice_bounds_constant(b: Edit, op: Slice, x: Value, starts: Value, stops: Value) -> Value | None:
    """A stop that is the size of its axis need not be computed."""
    if stops.symbolic is None:
        return None
    ends = zip(op.axes, op.steps, stops.entries(), strict=True)
    new = [vectors.END if step > 0 and stop == x.dims[axis] else stop for axis, step, stop in ends]
    return b(op, x, starts, new) if all(isinstance(stop, int) for stop in new) else None


@simplify_slices.rule(Gather.of((Gather.of(...) | Slice.of(...)).named("inner"), const("indices"), batch_dims=0))
def merge_gathers(b: Edit, op: Gather, inner: Value, indices: Value) -> Value | None:
    """Constant indices can be looked up in those of an earlier Gather or Slice along the same axis."""
    axis, (x, table, *_) = op.axis % inner.rank, inner.node.operands
    if isinstance(inner.op, Gather):
        if inner.op.batch_dims or inner.op.axis % x.rank != axis or table.rank != 1 or table.tensor is None:
            return None
        return b(inner.op, x, b.constant(_looked_up(table.array(), indices, op.wraps)))
    one = piece(inner)
    if one is None or one.axis != axis or not isinstance(one.first, int) or not isinstance(one.length, int):
        return None
    return b(Gather(axis), x, b.constant(_looked_up(np.arange(one.first, one.first + one.length), indices, op.wraps)))


def _looked_up(table: np.ndarray, indices: Value, wraps: bool) -> np.ndarray:
    at = indices.array()
    require(((-len(table) * wraps <= at) & (at < len(table))).all(), "an index is out of range")
    return table[at]


@simplify_slices.rule(Reshaping.of((Gather.of(...) | Slice.of(...)).named("inner").used_once(), ...))
def absorb_reshape_into_gather(b: Edit, node: Node, inner: Value) -> Value | None:
    """A reshape of just the gathered axes is a reshape of the indices."""
    if inner.symbolic is not None:
        return None  # Sizes are spelled as a whole, by their own rule.
    shape, one = node.output.dims, piece(inner)
    if one is not None and one.length == 1 and isinstance(one.first, int):
        size = one.source.dims[one.axis]
        for squeezed in (False, True) if sizes.at_most(one.end, size) or one.squeezed else ():
            if shape == with_size(one.source.dims, one.axis, *[1] * (not squeezed)):
                return one._replace(squeezed=squeezed).build(b)
    x, indices, *_ = inner.node.operands
    if not isinstance(inner.op, Gather) or inner.op.batch_dims or indices.tensor is None:
        return None
    axis = inner.op.axis % x.rank
    middle = shape[axis : len(shape) - (x.rank - axis - 1)]
    if shape != with_size(x.dims, axis, *middle) or sizes.product(middle) != indices.tensor.size:
        return None
    return b(inner.op, x, reshaped(b, indices, middle))


@simplify_slices.rule(Gather.of(Reshaping.of("x", ...).named("inner"), const(), batch_dims=0))
def slice_before_reshape(b: Edit, node: Node, inner: Value, x: Value) -> Value | None:
    """Where a reshape cuts one axis in two, an entry of either is a slice of the whole."""
    one = piece(node.output)
    if one is None or not one.squeezed or not isinstance(one.first, int) or inner.rank != x.rank + 1:
        return None
    for axis in (one.axis, one.axis - 1):
        major, minor, *_ = (*inner.dims[max(axis, 0) :], None)
        if 0 <= axis < x.rank and isinstance(minor, int) and inner.dims == with_size(x.dims, axis, major, minor):
            if axis < one.axis:
                return vectors.take(b, x, axis, one.first, step=minor)
            require(isinstance(major, int), "the entry may not be there")
            return vectors.take(b, x, axis, one.first * minor, (one.first + 1) * minor)
    return None


@simplify_slices.rule(Slice.of("x", ...) | Gather.of("x", const()))
def split_once(b: Edit, node: Node, x: Value) -> bool | None:
    """Slices or gathers that share out a whole axis are one Split."""
    head = piece(node.output) if len(x.uses) > 1 and x.symbolic is None else None
    if head is None or (head.first != 0 and len(x.uses) > _MAX_RESCANNED):
        return None
    siblings: dict[Dim, tuple[Piece, Value]] = {}
    for reader in [node, *x.consumers]:
        is_free = waits_only_for(reader, x) and not (reader.pinned and not b.dialect.names_values)
        if is_free and len(reader.outputs) == 1 and reader.graph is node.graph and reader.device == node.device:
            one = piece(reader.output) if reader.output.tensor is None else None
            if one and (one.source, one.axis, one.squeezed) == (x, head.axis, head.squeezed) and one.length != 0:
                siblings.setdefault(one.first, (one, reader.output))
    chosen = []
    reached: Dim = 0
    while reached in siblings:
        chosen.append(siblings.pop(reached))
        reached = chosen[-1][0].end
    lengths = [one.length for one, _ in chosen]
    if len(chosen) < 2 or reached != x.dims[head.axis] or not all(isinstance(length, int) for length in lengths):
        return None
    op = (Unstack if head.squeezed else Split)(head.axis, len(chosen))
    for (_, old), new in zip(chosen, b.results(op, x, *[] if head.squeezed else [lengths]), strict=True):
        b.replace(old, new)
    return True


@simplify_slices.rule(ScatterND.of("x", const("indices"), "updates", reduction="none"))
def overwrite_whole(b: Edit, x: Value, indices: Value, updates: Value) -> Value | None:
    """A scatter that writes every element, in order, is its updates."""
    covered = Type(shape=x.dims[: indices.array().shape[-1]]).static_shape
    if covered is None or math.prod(covered) * len(covered) != indices.array().size or not covered:
        return None
    in_order = np.array_equal(indices.array().reshape(-1, len(covered)), np.argwhere(np.ones(covered, bool)))
    return reshaped(b, updates, x.dims) if in_order else None


@simplify_slices.rule(Concat.of(...))
def simplify_concat(b: Edit, node: Node, op: Concat) -> Value | None:
    """Drop empty parts, take in the parts of a nested Concat, and join neighbours that are constants or pieces."""
    if node.output.symbolic is not None and node.output.rank == 1:
        return None
    if _is_nested_in(node.output, op) and (reader := node.output.consumers[0]).op == op:
        require(reader.graph is not node.graph, "the Concat that reads it takes in its parts")
    parts: list[Value] = []
    pending = list(reversed(node.operands))
    while pending:
        if _is_nested_in(part := pending.pop(), op):
            pending += reversed(part.node.operands)
        elif not part.shape or part.shape[op.axis] != 0:
            parts.append(part)
    parts = _join_pieces(b, parts, op.axis) or [node.operands[0]]
    if len(parts) == 1:
        return parts[0]
    return None if tuple(parts) == node.operands else b(op, *parts)


def _is_nested_in(part: Value, op: Concat) -> bool:
    """A wide Concat that was flattened stays, or a chain that shows a link at a time would be copied for each."""
    node = part.node
    is_flattened = len(node.inputs) > _MAX_RECOPIED and node.origin and node.origin.rule == "simplify_concat"
    return isinstance(part.op, Concat) and part.op == op and node.pure and part.used_once and not is_flattened


def _join_pieces(b: Edit, parts: Sequence[Value], axis: int, squeezed: bool = False) -> list[Value]:
    found = {node: pieces(node) for node in {part.node for part in parts}}
    runs: list[tuple[Piece | None, list[Value]]] = []
    for part in parts:
        one = found[part.node][part.index] if found[part.node] else None
        one = one if one and (one.axis, one.squeezed) == (axis, squeezed) else None
        last = runs[-1][0] if runs else None
        if one and last and last.source is one.source and last.end == one.first:
            runs[-1] = last._replace(length=last.length + one.length, squeezed=False), runs[-1][1] + [part]
        else:
            runs.append((one, [part]))
    joined: list[Value] = []
    for one, members in runs:
        if one and len(members) > 1 and (one.length == one.source.dims[axis] or all(m.used_once for m in members)):
            with suppress(Decline):
                members = [one.build(b)]
        joined += members
    return joined


@simplify_slices.rule(Stack.of(Unstack.of(...) | Gather.of(...), ...))
def cancel_unstack(b: Edit, node: Node, op: Stack) -> Value | None:
    joined = _join_pieces(b, node.operands, op.axis, squeezed=True)
    return joined[0] if len(joined) == 1 < len(node.operands) else None


@simplify_slices.rule(Concat.of(Reshaping.of(...), Reshaping.of(...), ...))
def stack_once(b: Edit, node: Node, op: Concat) -> Value | None:
    """Parts that are each reshaped alike can be joined first."""
    if node.output.symbolic is not None or not all(keeps_order(part) and part.used_once for part in node.operands):
        return None
    sources, result = [part.node.operands[0] for part in node.operands], node.output
    axis = op.axis % result.rank
    if result.used_once and isinstance(turn := result.consumers[0].op, Transpose):
        others = [other for other in turn.perm if node.operands[0].dims[other] != 1]
        require(others != sorted(others), "the parts can take over the transpose that follows")
    if all(with_size(result.dims, axis) == x.shape for x in sources):
        with suppress(Decline):
            return b(Stack(axis), *sources)
    # The axes before the joined one must hold the same elements in both shapes.
    outer, first = sizes.product(result.dims[:axis]), sources[0].dims
    for at in range(len(first)):
        rest = with_size(first, at)
        if sizes.product(first[:at]) == outer and all(x.rank > at and with_size(x.dims, at) == rest for x in sources):
            return reshaped(b, b(Concat(at), *sources), result.dims)
    return None


@simplify_slices.rule(
    Pad.of(Pad.of("x", const("first"), "fill", mode="constant").used_once(), const("second"), "other", mode="constant")
)
def merge_pads(b: Edit, x: Value, first: Value, second: Value, fill: Value | None, other: Value | None) -> Value:
    require(vectors.is_nonnegative(first) and vectors.is_nonnegative(second), "one of them crops")
    if fill is not other:
        values = [np.zeros((), x.dtype.numpy) if value is None else value.array() for value in (fill, other)]
        require(values[0].tobytes() == values[1].tobytes(), "they pad with different values")
    return b(Pad, x, first.array() + second.array(), fill)
