"""Where a [batch, heads, sequence, size] tensor really comes from, behind whatever only moves, repeats or scales it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, permutations
from typing import NamedTuple, TypeAlias

import numpy as np

from gir import dtypes
from gir.analysis.size_facts import ONE, Extent, SizeFacts, product
from gir.errors import Decline, require
from gir.ir.node import Value
from gir.ir.types import pad_rank
from gir.ops.base import Perm
from gir.ops.elementwise import Cast, Div, Mul
from gir.ops.indexing import Concat, Gather
from gir.ops.shapes import Expand, Reshape, Reshaping, Tile, Transpose, inverse
from gir.rewrite.builder import Builder

BATCH, HEADS, SEQUENCE, SIZE = BY_HEAD = (0, 1, 2, 3)
BY_TOKEN = (BATCH, SEQUENCE, HEADS, SIZE)

_MAX_STEPS = 24


class Origin(NamedTuple):
    """A tensor is `scale` times the source, with its axes put in order, and perhaps each head repeated."""

    source: Value
    order: Perm  # What the source's axes are. If it has only three, the order is `BY_TOKEN` and the last two are one.
    extents: tuple[Extent, ...]  # Its batch, heads, sequence and size.
    scale: float = 1.0

    def lies_as(self, order: Perm) -> bool:
        """Whether it can be had in this order without moving any element."""
        mine, other = ([axis for axis in axes if self.extents[axis] != ONE] for axes in (self.order, order))
        return mine == other

    @property
    def can_join(self) -> bool:
        return bool(self.extents[HEADS].number and self.extents[SIZE].number)

    def by_head(self, b: Builder) -> Value:
        """The source as [batch, heads, sequence, size]."""
        x = self.source
        if x.rank == 3:
            x = b(Reshape(copies_zeros=True), x, [0, 0, self.extents[HEADS].number, self.extents[SIZE].number])
        return transposed(b, x, inverse(self.order))

    def joined(self, b: Builder) -> Value:
        """The source as [batch, sequence, heads * size]."""
        if self.source.rank == 3:
            return self.source
        x = transposed(b, self.source, tuple(map(self.order.index, BY_TOKEN)))
        return b(Reshape(copies_zeros=True), x, [0, 0, (self.extents[HEADS] * self.extents[SIZE]).number])


def transposed(b: Builder, x: Value, perm: Sequence[int]) -> Value:
    return x if list(perm) == sorted(perm) else b(Transpose(tuple(perm)), x)


def cut_into_heads(b: Builder, joined: Value, heads: Extent, size: Extent) -> Value:
    """The reverse of `Origin.joined`."""
    return Origin(joined, BY_TOKEN, (ONE, heads, ONE, size)).by_head(b)


class _Digit(NamedTuple):
    """A part of the index along one of the four axes. Sorting puts the more significant first."""

    place: tuple[int, ...]  # The axis, then which half was taken each time that it was cut in two.
    extent: Extent


_Axes: TypeAlias = list[list[_Digit]]  # The digits that make up the index along each axis of a tensor.


def origin_of(
    x: Value, facts: SizeFacts, scaled: bool = False, repeated: bool = False, widened: bool = False
) -> Origin:
    """The furthest one. The flags say what, besides moving elements, may lie between it and `x`."""
    found = Origin(x, BY_HEAD, tuple(map(facts, x.dims)))
    with suppress(Decline):
        for source, axes, dropped, scale in islice(_trace(x, facts, scaled, widened), _MAX_STEPS):
            kept = [sorted(d for d in chain(*axes) if d.place[0] == axis) for axis in BY_HEAD]
            # Neighbouring heads share their keys, so only the least significant digits may count the copies.
            if all(repeated and d.place[0] == HEADS and all(own < d for own in kept[HEADS]) for d in dropped):
                extents = tuple(product(digit.extent for digit in digits) for digits in kept)
                origin = Origin(source, BY_TOKEN, extents, scale)
                if axes == [kept[BATCH], kept[SEQUENCE], kept[HEADS] + kept[SIZE]] and origin.can_join:
                    found = origin
                elif order := next((o for o in permutations(BY_HEAD) if axes == [kept[axis] for axis in o]), None):
                    found = origin._replace(order=order)
    return found


def _trace(
    x: Value, facts: SizeFacts, scaled: bool, widened: bool
) -> Iterator[tuple[Value, _Axes, list[_Digit], float]]:
    """Each tensor further up, with the digits of its axes, those that only count copies, and the factor so far."""
    axes = [[_Digit((axis,), facts(dim))] * (facts(dim) != ONE) for axis, dim in enumerate(x.dims)]
    dropped: list[_Digit] = []
    scale = 1.0
    while x.tensor is None and x.node.pure and not x.node.gated and x.node.operands:
        op, (source, *others) = x.op, x.node.operands
        if isinstance(op, Transpose):
            axes = [axes[axis] for axis in inverse(op.perm)]
        elif isinstance(op, Reshaping):
            require(x.node not in facts.presumed, "it must stay, so that other sizes fail")
            axes = _regrouped(list(chain(*axes)), list(map(facts, source.dims)))
        elif isinstance(op, Expand | Tile) or (isinstance(op, Concat) and set(others) == {source}):
            for axis, (own, dim) in enumerate(zip(pad_rank(source.dims, x.rank), x.dims, strict=True)):
                if facts(own) != facts(dim):
                    require(facts(own) == ONE, "it may or may not repeat")
                    dropped, axes[axis] = dropped + axes[axis], []
            axes = axes[x.rank - source.rank :]
        elif isinstance(op, Gather) and not op.batch_dims and (count := facts(source.dims[op.axis]).number):
            copies = others[0].array().size // count
            require(copies and np.array_equal(others[0].array(), np.arange(count).repeat(copies)), "it picks entries")
            axes[op.axis], copying = _regrouped(axes[op.axis], [Extent(count), Extent(copies)])
            dropped = dropped + copying
        elif isinstance(op, Mul | Div) and scaled:
            source, factor = (others[0], source) if isinstance(op, Mul) and source.tensor else (source, others[0])
            require(0 < factor.item() < math.inf and source.rank == x.rank, "it is no plain scale")
            scale *= factor.item() if isinstance(op, Mul) else 1 / factor.item()
        else:
            require(widened and isinstance(op, Cast) and source.dtype is dtypes.float16, "it computes")
            require(x.dtype is dtypes.float32, "it rounds")
        x = source
        yield x, axes, dropped, scale


def _regrouped(digits: Sequence[_Digit], extents: Sequence[Extent]) -> _Axes:
    """The digits dealt out to axes of these sizes, and cut in two where they must be."""
    left, axes = list(digits[::-1]), []
    for room in extents:
        taken = []
        while room != ONE:
            require(left, "its sizes are not known well enough")
            digit = left.pop()
            if not (room / digit.extent).is_whole:
                require((digit.extent / room).is_whole, "it mixes axes")
                left.append(_Digit((*digit.place, 1), digit.extent / room))
                digit = _Digit((*digit.place, 0), room)
            taken.append(digit)
            room /= digit.extent
        axes.append(taken)
    require(not left, "its sizes are not known well enough")
    return axes
