"""What each position along a tensor's last axes holds, as a formula that is the same for all its rows.

The formulas are polynomials in the columns of other tensors. `Size` is the algebra, and the operators' own evaluators
move them about, so any way to slice, join, pair or reorder columns is read alike.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gir import sizes
from gir.analysis.size_facts import SizeFacts
from gir.errors import Decline, known, require
from gir.ir.node import Value
from gir.ir.tensor import Array
from gir.ir.types import pad_rank
from gir.ops.elementwise import Add, Elementwise, Mul, Neg, Sub
from gir.ops.indexing import Concat, Gather, Slice, Split, Stack, Unstack
from gir.ops.scatter import GatherND
from gir.ops.shapes import Expand, Reshaping, Tile, Transpose
from gir.sizes import Dim

_MAX_COLUMNS = 1024
_MAX_DEPTH = 16


class Column(NamedTuple):
    value: Value
    axes: int  # How many of its last axes make up a row.
    position: int  # In a flattened row.


class Columns:
    """Called with a value and how many of its last axes make up a row, it gives an array of formulas in their shape.

    It follows moves within a row, and one sum of products. Columns that are provably equal get one symbol.
    """

    def __init__(self, facts: SizeFacts) -> None:
        self.meaning: dict[Dim, Column] = {}
        self.seen: dict[tuple[Value, int, bool], Array] = {}
        self._facts = facts

    def __call__(self, x: Value, axes: int = 1, sums: bool = True, depth: int = _MAX_DEPTH) -> Array:
        key = x, axes, sums
        if key not in self.seen:
            shape, found = self._row(x, axes), None
            with suppress(Decline):
                require(depth and x.tensor is None and x.node.pure and not x.node.gated, "it is not computed")
                found = np.broadcast_to(self._computed(x, axes, sums, depth - 1), shape)
            self.seen[key] = self._own(x, axes, depth) if found is None else found
        return self.seen[key]

    def _row(self, x: Value, axes: int) -> tuple[int, ...]:
        dims = pad_rank(x.dims, max(axes, x.rank))[-axes:] if axes else ()
        shape = tuple(known(self._facts(dim).number, "the length of a row") for dim in dims)
        require(sizes.product(shape) <= _MAX_COLUMNS, "its rows are too long")
        return shape

    def _computed(self, x: Value, axes: int, sums: bool, depth: int) -> Array:
        op, operands, leading = x.op, x.node.operands, x.rank - axes
        if isinstance(op, Neg):
            return -self(operands[0], axes, sums, depth)
        if sums and isinstance(op, Add | Sub):
            require(all(isinstance(term.op, Mul) and term.node.pure for term in operands), "it is no sum of products")
            first, second = (np.multiply(*(self(y, axes, False, depth) for y in t.node.operands)) for t in operands)
            return np.asarray(first + second if isinstance(op, Add) else first - second)
        require(
            isinstance(op, Reshaping | Concat | Stack | Slice | Split | Unstack | Gather | Expand | Tile), "it computes"
        )
        data = operands if isinstance(op, Concat | Stack) else operands[:1]
        keeps_rows = all(self._facts.same(y.dims[:leading], x.dims[:leading]) for y in data)
        require(leading >= 0 and keeps_rows and self._is_within_rows(x, leading), "it moves rows")
        rows = [self(y, y.rank - leading, sums, depth) for y in data]
        if isinstance(op, Reshaping):
            require(rows[0].size == np.prod(shape := self._row(x, axes)), "it moves rows")
            return rows[0].reshape(shape)
        if isinstance(op, Expand):
            return rows[0]
        others = [y and y.array() for y in operands[len(data) :]]
        moved = op.evaluate(*(row[(None,) * leading] for row in rows), *others)
        return np.asarray(moved[x.index] if isinstance(moved, tuple) else moved)[(0,) * leading + (...,)]

    @staticmethod
    def _is_within_rows(x: Value, leading: int) -> bool:
        op, source = x.op, x.node.operands[0]
        if isinstance(op, Slice):
            return all(axis % x.rank >= leading for axis in op.axes)
        if isinstance(op, Concat | Stack | Split | Unstack | Gather):
            return op.axis % max(source.rank, x.rank * isinstance(op, Stack)) >= leading and not vars(op).get(
                "batch_dims"
            )
        return isinstance(op, Reshaping) or source.rank == x.rank

    def _own(self, x: Value, axes: int, depth: int) -> Array:
        """Symbols for a value's own columns."""
        shape = self._row(x, axes)
        kinds: list[object] = list(range(int(np.prod(shape))))
        with suppress(Decline):
            kinds = self._kinds(x, axes, shape, depth - 1) if depth else kinds
        symbols: dict[object, Dim] = {}
        for position, kind in enumerate(kinds):
            if kind not in symbols:
                symbols[kind] = sizes.symbol(f"{x.index} {axes} {position}", str(id(x.node)))
                self.meaning[symbols[kind]] = Column(x, axes, position)
        return np.array([symbols[kind] for kind in kinds], object).reshape(shape)

    def _kinds(self, x: Value, axes: int, shape: tuple[int, ...], depth: int) -> list[object]:
        """Something for each column, which is equal for those that are."""
        if x.tensor is not None:
            return _constant_kinds(x.array().reshape(-1, np.prod(shape, dtype=int)))
        require(x.node.pure and not x.node.gated, "it is not computed")
        if isinstance(x.op, Elementwise):
            # A column that differs from all others in one operand does so in the result, as far as can be told.
            parts = []
            for operand in filter(None, x.node.operands):
                parts.append(np.broadcast_to(self(operand, axes, False, depth), shape).reshape(-1).tolist())
                require(len(set(parts[-1])) < len(parts[-1]), "its columns all differ")
            return list(zip(*parts, strict=True))
        source = x.node.operands[0] if x.node.operands else x
        if isinstance(x.op, Reshaping):
            size = self._facts(*shape)
            axes = next((n for n in range(1, source.rank + 1) if self._facts(*source.dims[-n:]) == size), 0)
            require(axes, "it cuts rows")
        else:
            require(self._copies_rows(x, axes) and self._row(source, axes) == shape, "it is not made of whole rows")
        return list(self(source, axes, False, depth).reshape(-1))

    @staticmethod
    def _copies_rows(x: Value, axes: int) -> bool:
        op = x.op
        if not isinstance(op, Transpose | Slice | Gather | GatherND | Split | Expand | Tile):
            return False
        rank = x.node.operands[0].rank
        if isinstance(op, Transpose):
            return op.perm[rank - axes :] == tuple(range(rank - axes, rank))
        if isinstance(op, GatherND):
            return sizes.at_most(x.node.operands[1].dims[-1] + op.batch_dims, rank - axes)
        touched = op.axes if isinstance(op, Slice) else (op.axis,) if isinstance(op, Gather | Split) else ()
        return all(axis % rank < rank - axes for axis in touched)


def _constant_kinds(rows: Array) -> list[object]:
    """A table may be long, so only two likenesses are looked for: of the two halves, and of neighbours."""
    half, odd = divmod(rows.shape[1], 2)
    if not odd and np.array_equal(rows[:, :half], rows[:, half:]):
        return [*range(half), *range(half)]
    require(not odd and np.array_equal(rows[:, ::2], rows[:, 1::2]), "its columns all differ")
    return [position // 2 for position in range(2 * half)]
