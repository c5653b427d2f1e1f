"""Building a loop over recurrent cells as the target's own recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from gir import sizes
from gir.errors import known, require
from gir.ir import inference
from gir.ir.node import Value
from gir.ir.tensor import Array
from gir.ir.types import Kind, Type
from gir.ops import lists, vectors
from gir.ops.elementwise import Greater, Maximum, Where
from gir.ops.elementwise.base import emit_natively
from gir.ops.indexing import Concat
from gir.ops.recurrent import LSTM
from gir.ops.shapes import BroadcastShapes, Expand, Squeeze, Unsqueeze
from gir.ops.sources import Identity
from gir.passes.translate.cell_algebra import Form
from gir.passes.translate.cells import Cell
from gir.passes.translate.masks import Skipping
from gir.passes.translate.steps import Item, Steps, uniform
from gir.rewrite.builder import Builder
from gir.sizes import Dim


class RecurrentLayers:
    """Declines unless the target has the layers, and they give all that is used of the loop."""

    def __init__(self, b: Builder, steps: Steps, initial: Sequence[Value], limit: Value, bounds: Sequence[Value]):
        """`initial` is the translation of the loop's operands, and `limit` that of the least of the `bounds`."""
        self._b, self._steps, self._initial = b, steps, initial
        self._trips: Dim = reduce(sizes.minimum, (bound.entries()[0] for bound in bounds))
        self._limit = limit if sizes.at_most(0, self._trips) else b(Maximum, limit, 0)
        read = [form for form in steps.sequences if any(form in cell.inputs for cell in steps.cells.values())]
        wholes = [initial[steps.sequences[form]] for form in read]
        require(wholes and all(x.type.kind is Kind.TENSOR and x.rank == 3 for x in wholes), "it reads no sequence")
        mask = steps.mask
        runs_through = all(x.dims[0] == self._trips for x in wholes) and not (mask and mask.is_lengths)
        self._is_backward = runs_through and all(map(vectors.reversed_from, wholes))
        self._batch, self._batch_size = self._common_batch(wholes)
        require(steps.constant_rows <= {1, self._batch}, "a constant sets the size of the batch")
        self._skipping = mask and self._skipping_by(initial[mask.position], mask.is_lengths)
        self._sequences = {form: self._packed(self._in_time(x)) for form, x in zip(read, wholes, strict=True)}
        self._last: dict[Form, Value] = {}  # By the formula of a state. It is zeros where no step is taken.
        waiting = dict(steps.cells)
        while ready := [form for form, cell in waiting.items() if self._sequences.keys() >= {*cell.inputs}]:
            for form in ready:
                self._add_layer(form, waiting.pop(form))

    def results(self) -> list[Value]:
        outputs = self._steps.node.outputs
        # What is known of a result is noted on its translation, so even one that is unused needs a value of its own.
        made = [self._result(y.index) if y.used else self._b(Identity, self._initial[y.index]) for y in outputs]
        for value, result in zip(outputs, made, strict=True):
            if value.used and value.index not in self._steps.invariants:
                self._note_sizes(value, result)
        return made

    # Operands

    def _common_batch(self, sequences: Sequence[Value]) -> tuple[Dim, Value]:
        """A loop broadcasts its states, inputs and mask against each other, and a layer does not."""
        b, steps = self._b, self._steps
        found = {x.dims[1]: (x, 1) for x in sequences}
        if steps.mask is not None:
            mask, axis = self._initial[steps.mask.position], int(not steps.mask.is_lengths)
            found.setdefault(mask.dims[axis], (mask, axis))
        states = (position for position in steps.states.values() if steps.sources[position].shape)
        for position in (*states, *map(steps.sources.index, steps.broadcast)):
            found.setdefault(steps.sources[position].dims[0], (self._initial[position], 0))
        others = [dim for dim in found if dim != 1] or [1]
        chosen = [dim for dim in others if isinstance(dim, int)][:1] or others
        lengths = (vectors.sizes_of(b, found[dim][0], [found[dim][1]]) for dim in chosen)
        return reduce(sizes.broadcast, chosen), reduce(lambda p, q: b(BroadcastShapes, p, q), lengths)

    def _spread(self, x: Value, axis: int, size: Dim) -> Value:
        if size == self._batch:
            return x
        x = self._b(Expand, x, vectors.vector(self._b, self._batch_size, [1] * (x.rank - axis - 1)))
        inference.assume(x, x.type.with_shape((*x.dims[:axis], self._batch, *x.dims[axis + 1 :])))
        return x

    def _in_time(self, x: Value) -> Value:
        """A sequence's entries for the loop's trips, in the order of time."""
        if x.dims[0] != self._trips:
            x = vectors.take(self._b, x, 0, 0, self._limit)
        if self._is_backward:
            x = self._reversed(x)
        return self._spread(x, 1, x.dims[1])

    def _reversed(self, x: Value) -> Value:
        return vectors.reversed_from(x) or vectors.take(self._b, x, 0, step=-1)

    def _skipping_by(self, mask: Value, is_lengths: bool) -> Skipping:
        b = self._b
        require(mask.type.kind is Kind.TENSOR, "its mask is a list of unequal entries")
        if is_lengths:
            lengths = vectors.reshape(b, self._spread(mask, 0, mask.dims[0]), self._batch_size)
            return Skipping.after(b, lengths, self._limit)
        taken = self._in_time(mask)
        return Skipping.by(b, taken if taken.rank == 3 else b(Unsqueeze((2,)), taken), self._is_backward)

    def _packed(self, x: Value) -> Value:
        return self._skipping.packed(x) if self._skipping else x

    def _first(self, position: int) -> Value | None:
        """None for zeros."""
        source = self._steps.sources[position]
        return None if uniform(source) == 0 else self._spread(self._initial[position], 0, source.dims[0])

    def _add_layer(self, hidden: Form, cell: Cell) -> None:
        b, positions = self._b, [self._steps.states[state] for state in cell.states]
        inputs = [self._sequences[form] for form in cell.inputs]
        x = b(Concat(2), *inputs) if len(inputs) > 1 else inputs[0]
        require(all(self._steps.sources[at].dims[1:] == (cell.op.hidden,) for at in positions), "a state is broadcast")

        def weights(array: Array | None) -> Value | None:
            if array is None:
                return None
            with np.errstate(all="ignore"):
                stored = array.astype(x.dtype.numpy)
            require(np.isfinite(stored).all(), "its weights overflow")
            return b.constant(stored[None])

        first = [state and b(Unsqueeze((0,)), state) for state in map(self._first, positions)]
        operands = [x, weights(cell.w), weights(cell.r), weights(cell.bias if cell.bias.any() else None)]
        operands += [self._skipping and self._skipping.counts, *first]
        operands += [weights(cell.peepholes)] * (cell.peepholes is not None)
        op = cell.op.replace(backward=(self._is_backward,))
        # Should the last cell be missed, the loop stays a loop.
        y, *last = emit_natively(b, op.replace(needs_last_cell=False) if isinstance(op, LSTM) else op, *operands)
        self._sequences[hidden] = b(Squeeze((1,)), y)
        for position, state in zip(positions, last, strict=False):
            self._last[known(self._steps.held(position), "the next state").form] = b(Squeeze((0,)), state)

    # Results

    def _result(self, position: int) -> Value:
        b, steps = self._b, self._steps
        if position in steps.invariants:
            return self._initial[position]
        if position in steps.counters:
            return vectors.cast(b, self._limit, self._initial[position].dtype)
        if position in steps.filled:
            stacked, length = (
                self._at_each_step(steps.item(steps.filled[position])),
                steps.sources[position].type.length,
            )
            if length is not None and (length == 0 or sizes.at_most(length, self._trips)):
                return stacked
            return lists.padded_to(b, stacked, vectors.shape_of(b, self._initial[position]))
        if steps.sources[position].type.kind is Kind.TENSOR:
            return self._at_last_step(steps.item(steps.results[position]), self._first(position))
        return b(Unsqueeze((0,)), self._at_last_step(steps.item(steps.overwritten(position)), None))

    def _when_skipped(self, item: Item) -> tuple[bool, Value | None]:
        """Whether a skipped step repeats the one before, and what it gives otherwise: None for zeros."""
        steps = self._steps
        require(item.mask == steps.mask, "it is masked unlike the state")
        if item.otherwise is None:
            return True, None
        position = steps.positions.get(item.otherwise)
        if position is None:
            require(item.otherwise.tensor is not None and uniform(item.otherwise) == 0, "it is computed in the loop")
            return False, None
        repeats = position not in steps.invariants
        require(not repeats or steps.held(position) == item, "it repeats something else")
        require(steps.sources[position].rank == 2, "it is no matrix")
        return repeats, self._first(position)

    def _at_each_step(self, item: Item) -> Value:
        y = known(self._sequences.get(item.form) if item.form in self._last else None, "the value at each step")
        repeats, otherwise = self._when_skipped(item)
        if self._skipping:
            y = self._skipping.unpacked(y, repeats, otherwise)
        return self._reversed(y) if self._is_backward else y

    def _at_last_step(self, item: Item, without_trips: Value | None) -> Value:
        b, last = self._b, known(self._last.get(item.form), "the last value")
        repeats, otherwise = self._when_skipped(item)
        if self._skipping:
            last = self._skipping.at_the_end(last, repeats, otherwise)
        if sizes.at_most(1, self._trips) or (otherwise is None and without_trips is None):
            return last
        return b(Where, b(Greater, self._limit, 0), last, without_trips or 0)

    def _note_sizes(self, value: Value, result: Value) -> None:
        """The loop's own shape rule loses the batch's size, which shows that the next layer need not broadcast."""
        if value.type.kind is Kind.TENSOR:
            if result.rank == 2:
                inference.assume(value, Type(value.dtype, (self._batch, result.dims[1])))
            return
        for reader in value.consumers:
            if isinstance(reader.op, lists.ListStack):
                inference.assume(reader.output, Type(result.dtype, (result.dims[0], self._batch, result.dims[2])))
