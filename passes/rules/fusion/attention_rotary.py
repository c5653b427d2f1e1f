"""Recognizing rotary embeddings, by what each column of the result is in terms of those of the data and two tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from gir import sizes
from gir.analysis.columns import Columns
from gir.analysis.head_layout import BY_HEAD, BY_TOKEN, HEADS, SIZE, cut_into_heads, origin_of, transposed
from gir.analysis.size_facts import ONE, SizeFacts
from gir.errors import Decline, require
from gir.ir.node import Node, Value
from gir.ir.types import pad_rank
from gir.ops import vectors
from gir.ops.attention import RotaryEmbedding
from gir.ops.elementwise import Neg
from gir.ops.indexing import Concat, Gather, Stack
from gir.ops.shapes import Expand, Reshape, Reshaping, Squeeze, Unsqueeze
from gir.passes.rules.fusion.attention_masks import accepts_kernel_limits
from gir.rewrite.edit import Edit
from gir.sizes import Dim, Size

_MAX_JOINS = 5


class _Table(NamedTuple):
    """Some columns of a value, perhaps negated."""

    value: Value
    axes: int
    positions: tuple[int, ...]
    sign: int

    @property
    def leading(self) -> tuple[Dim, ...]:
        return self.value.dims[: max(self.value.rank - self.axes, 0)]


class _Rotation(NamedTuple):
    result: Value
    x: Value
    cos: _Table
    sin: _Table
    interleaved: bool
    order: tuple[int, ...]  # Of the data's axes, if it has four.


def fuse(b: Edit, node: Node) -> None:
    """Replace the rotation that this sum is, or is a part of."""
    require(accepts_kernel_limits(b), "the kernel broadcasts less; --opset or --fast-math accepts that")
    facts = SizeFacts(node)
    found = next(_rotations(node.output, facts), None)
    if found is None:
        raise Decline("it does not provably turn pairs of features, each pair by one angle")
    x, order, pairs = found.x, found.order, len(found.cos.positions)
    by_head = b(Unsqueeze((HEADS,)), x) if x.rank == 3 else transposed(b, x, order)
    origin = origin_of(by_head, facts)
    batch, _, length, _ = by_head.dims
    tables = [_spelled(b, facts, table, x, order, (batch, length)) for table in (found.cos, found.sin)]
    op = RotaryEmbedding(found.interleaved, turned=0 if origin.extents[SIZE].number == 2 * pairs else 2 * pairs)
    if origin.can_join and origin.lies_as(BY_TOKEN):
        y = b(op.replace(heads=origin.extents[HEADS].number), origin.joined(b), *tables)
        y = cut_into_heads(b, y, origin.extents[HEADS], origin.extents[SIZE])
    else:
        y = b(op, by_head, *tables)
    b.replace(found.result, b(Squeeze((HEADS,)), y) if x.rank == 3 else transposed(b, y, order))


def _rotations(start: Value, facts: SizeFacts) -> Iterator[_Rotation]:
    """The sum may be only a part of the result, and so the furthest of what it is joined into comes first."""
    columns, joined = Columns(facts), [start]
    while len(joined) <= _MAX_JOINS and joined[-1].used_once:
        (reader,) = joined[-1].consumers
        if not (isinstance(reader.op, Concat | Stack | Reshaping) and reader.graph is start.node.graph):
            break
        joined.append(reader.output)
    for result in reversed(joined):
        with suppress(Decline):
            formulas = columns(result).tolist()
            for (x, axes, _), own in list(columns.seen.items()):
                for interleaved in (False, True) if axes == 1 and own.shape == (len(formulas),) else ():
                    with suppress(Decline):
                        require(x.rank == result.rank in (3, 4), "its data is not split into heads")
                        tables = _tables(formulas, own.tolist(), interleaved, columns)
                        yield _Rotation(result, x, *tables, interleaved, _order_of(x, tables, facts))


def _tables(y: Sequence[Dim], x: Sequence[Dim], interleaved: bool, columns: Columns) -> tuple[_Table, _Table]:
    turned = sum(new != old for new, old in zip(y, x, strict=True))
    require(turned and turned % 2 == 0 and y[turned:] == x[turned:], "it does not change the first few pairs")
    cosines, sines = [], []
    for pair in range(turned // 2):
        first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + turned // 2)
        cos, sin = _factor(y[first], x[first]), _factor(y[second], x[first])
        is_turned = y[first] == x[first] * cos - x[second] * sin and y[second] == x[first] * sin + x[second] * cos
        require(is_turned, "it is no rotation")
        cosines.append(cos)
        sines.append(sin)
    return _table(cosines, columns), _table(sines, columns)


def _factor(formula: Dim, column: Dim) -> Dim:
    """What the column is multiplied by in the formula."""
    terms = formula.terms if isinstance(formula, Size) else ()
    factors = [found for term in terms if (found := sizes.exact_divide(Size((term,)), column)) is not None]
    require(len(terms) == 2 and len(factors) == 1, "it is no rotation")
    return factors[0]


def _table(factors: Sequence[Dim], columns: Columns) -> _Table:
    sign = 1 if factors[0] in columns.meaning else -1
    require(all(factor * sign in columns.meaning for factor in factors), "its table is not a tensor")
    taken = [columns.meaning[factor * sign] for factor in factors]
    require(len({column[:2] for column in taken}) == 1, "its table is not one tensor")
    return _Table(taken[0].value, taken[0].axes, tuple(column.position for column in taken), sign)


def _order_of(x: Value, tables: Sequence[_Table], facts: SizeFacts) -> tuple[int, ...]:
    """The heads are the axis along which the angles stay the same."""
    require(all(len(table.leading) < x.rank for table in tables), "its angles add axes to the data")
    varies = [any(facts(pad_rank(t.leading, x.rank - 1)[axis]) != ONE for t in tables) for axis in range(x.rank - 1)]
    is_stretched = any(differs and facts(dim) == ONE for differs, dim in zip(varies, x.dims, strict=False))
    require(not is_stretched, "its angles broadcast the data")
    if x.rank == 3:
        return BY_HEAD
    require(not (varies[1] and varies[2]), "its angles differ from head to head")
    return BY_TOKEN if varies[1] or (not varies[2] and facts(x.dims[1]) == ONE) else BY_HEAD


def _spelled(b: Edit, facts: SizeFacts, table: _Table, x: Value, order: Sequence[int], rows: Sequence[Dim]) -> Value:
    """The table as [batch, sequence, pairs]. The kernel broadcasts nothing."""
    value, positions, leading = table.value, table.positions, len(table.leading)
    width = facts(*value.dims[leading:]).number
    if value.rank != leading + 1:
        value = b(Reshape(copies_zeros=True), value, [0] * leading + [width])
    step = positions[1] - positions[0] if len(positions) > 1 else 1
    if step < 1 or positions != tuple(range(positions[0], positions[-1] + 1, step)):
        value = b(Gather(leading), value, positions)
    elif len(positions) != width:
        value = vectors.take(b, value, leading, positions[0], positions[-1] + 1, step)
    # Heads that are the first of three axes have size 1, and so serve as the batch.
    if x.rank == 4 and (heads := order.index(HEADS) - x.rank + value.rank) > 0:
        value = b(Squeeze((heads,)), value)
    value = value if table.sign > 0 else b(Neg, value)
    own = pad_rank(value.dims, 3)[:2]
    if value.rank == 3 and facts.same(own, rows):
        return value
    target = [1 if facts(mine) == facts(dim) else dim for mine, dim in zip(own, rows, strict=True)]
    return b(Expand, value, facts.vector(b, [*target, 1], [x]))
