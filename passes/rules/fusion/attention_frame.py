"""Bringing the operands of spelled-out attention, whatever their ranks and orders, to [batch, heads, rows, columns]."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gir import sizes
from gir.analysis.head_layout import transposed
from gir.analysis.size_facts import ONE, SizeFacts
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.shapes import Expand, Reshape, Squeeze, Unsqueeze, inverse
from gir.passes.rules.fusion.attention_scores import Placed, Scores
from gir.rewrite.edit import Edit
from gir.sizes import Dim


class Frame:
    """The batch and the heads that the scores' leading axes come to. It is the model's own choice, if it makes one."""

    def __init__(self, b: Edit, facts: SizeFacts, scores: Scores) -> None:
        self._b, self._facts = b, facts
        last = scores.stages[0]
        fallback = (sizes.product(last[:1]), sizes.product(last[1:]))
        self.batch, self.heads = next((stage for stage in scores.stages if len(stage) == 2), fallback)
        self._regrouped = scores.arrival or (self.batch, self.heads)
        operands = [scores.q, scores.k, scores.v, *(step.operand for step in scores.steps if step.operand)]
        self.holders = [placed.value for placed in operands]  # Where sizes can be read.

    def sizes(self, dims: Iterable[Dim]) -> Value:
        return self._facts.vector(self._b, dims, self.holders)

    def place(self, placed: Placed) -> Value:
        """With four axes, of which the first two may still have to be broadcast."""
        b, facts, leading = self._b, self._facts, placed.leading
        x = transposed(b, placed.value, [axis for axis in placed.axes if axis is not None])
        if missing := tuple(position for position, axis in enumerate(placed.axes) if axis is None):
            x = b(Unsqueeze(missing), x)
        if facts.same(leading, (self.batch, self.heads)):
            return x
        keeps_batch = facts(*leading[:1]) == facts(self._regrouped[0])
        if facts(*x.dims[keeps_batch:-2]) == ONE:  # It is the same for all heads.
            kept = int(keeps_batch and bool(leading))
            x = b(Squeeze(tuple(range(kept, x.rank - 2))), x) if kept < x.rank - 2 else x
            return b(Unsqueeze(tuple(range(kept, 2))), x)
        x = self.spread(x, leading)
        return b(Reshape, x, vectors.vector(b, self.sizes(self._regrouped), vectors.sizes_of(b, x, (-2, -1))))

    def place_term(self, placed: Placed) -> Value:
        """Like `place`, but it may lack leading axes."""
        own = [axis for axis in placed.axes if axis is not None]
        is_in_order = own == sorted(own) and placed.axes[len(placed.axes) - len(own) :] == tuple(own)
        if is_in_order and (len(own) <= 2 or self._facts.same(placed.leading, (self.batch, self.heads))):
            return placed.value
        return self.place(placed)

    def spread(self, x: Value, wanted: Sequence[Dim | None], at_end: bool = False) -> Value:
        """`x` with these sizes on its first or its last axes, but for those that are None."""
        padding = [None] * (x.rank - len(wanted))
        wanted = [*padding, *wanted] if at_end else [*wanted, *padding]
        own = [*[None] * (len(wanted) - x.rank), *x.dims]
        target = [
            1 if dim is None or (mine is not None and self._facts(mine) == self._facts(dim)) else dim
            for mine, dim in zip(own, wanted, strict=True)
        ]
        if None not in own and all(dim == 1 for dim in target):
            return x
        return self._b(Expand, x, self.sizes(target[-2:] if at_end else target))

    def restore(self, y: Value, result: Placed) -> Value:
        """The reverse of `place`."""
        b, leading = self._b, result.leading
        if len(leading) < 2 and self._facts(self.heads) == ONE:
            y = b(Squeeze(tuple(range(len(leading), 2))), y)
        elif not self._facts.same(leading, (self.batch, self.heads)):
            first = [-1] if len(leading) == 1 else leading
            y = b(Reshape, y, vectors.vector(b, self.sizes(first), vectors.sizes_of(b, y, (2, 3))))
        return transposed(b, y, inverse([axis for axis in result.axes if axis is not None]))
