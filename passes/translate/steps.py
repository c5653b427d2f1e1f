"""Reading a counted loop as recurrent cells that step through sequences, perhaps skipping what a mask leaves out."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gir import dtypes, sizes
from gir.errors import MISFIT, Decline, known, require
from gir.ir.node import Node, Value
from gir.ops import lists
from gir.ops.base import Effect
from gir.ops.control import Loop, passed_on
from gir.ops.elementwise import GreaterEqual, Less, Not, Where, WhereRows
from gir.ops.fused_recurrent import GRUStep, LSTMStep
from gir.ops.indexing import Gather
from gir.ops.linalg import MatMul
from gir.ops.shapes import Expand, Fill, FillLike, Reshaping, Tile
from gir.passes.translate.cell_algebra import SLICES, Algebra, Form
from gir.passes.translate.cells import Cell, cell_with
from gir.sizes import Dim

_MAX_NODES = 1000  # In a body.


class Mask(NamedTuple):
    position: int  # Of the loop's operand that says which steps are taken.
    is_lengths: bool  # It has how many, for each item. Otherwise it has a bool for each step and item.


class Item(NamedTuple):
    """What a step gives: a form where it is taken, and something else where it is skipped."""

    form: Form
    mask: Mask | None = None
    otherwise: Value | None = None


class Steps:
    """Declines unless the loop has cells. Positions are those of its carried values."""

    def __init__(self, node: Node, counters: Collection[int], filled: Mapping[int, Value]) -> None:
        op = node.op
        assert isinstance(op, Loop)
        require(len(op.body) <= _MAX_NODES and op.effects() is Effect.PURE and not op.gathered, "it does more")
        self.node, self.counters, self.filled, self.invariants = node, counters, filled, op.invariants()
        self.sources: tuple[Value, ...] = node.operands[2:]
        self.results = [passed_on(value) for value in op.body_results]
        self.positions = {value: position for position, value in enumerate(op.carried_inputs)}
        self.sequences: dict[Form, int] = {}
        self.states: dict[Form, int] = {}
        self.broadcast: list[Value] = []  # Matrices that hold nothing but a number, and whose rows count all the same.
        self.constant_rows: set[Dim] = set()  # Likewise, those of constants.
        self._forms: dict[Value, Any] = {}
        self._algebra = Algebra()
        for inner in op.body.sorted():
            with suppress(Decline, *MISFIT), np.errstate(all="ignore"):
                self._forms.update(zip(inner.outputs, self._meanings(inner), strict=False))
        self._following = {h: item for h in self.states if (item := self.held(self.states[h]))}
        after = {state: item.form for state, item in self._following.items()}
        self.cells: dict[Form, Cell] = {after[h]: cell for h in after if (cell := cell_with(h, after))}
        masks = {self._following[state].mask for cell in self.cells.values() for state in cell.states}
        require(len(masks) == 1, "it has no cell, or its states skip different steps")
        self.mask = masks.pop()

    def item(self, value: Value) -> Item:
        value = passed_on(value)
        if not isinstance(value.op, Where | WhereRows):
            return Item(self._form(value))
        condition, *choices = map(passed_on, value.node.operands)
        require(condition.rank == 2 or (condition.rank == 1 and isinstance(value.op, WhereRows)), "it picks columns")
        mask, is_negated = self._mask(condition)
        taken, skipped = reversed(choices) if is_negated else choices
        return Item(self._form(taken), mask, skipped)

    def held(self, position: int) -> Item | None:
        """What a carried value becomes, if a step that is skipped leaves it as it was."""
        with suppress(Decline):
            item = self.item(self.results[position])
            return item if item.otherwise is None or self.positions.get(item.otherwise) == position else None
        return None

    def overwritten(self, position: int) -> Value:
        """What each step puts into a new list of one entry."""
        write = self.results[position].node
        first = self.sources[position]
        require(isinstance(first.op, lists.NewList) and first.type.length == 1, "its list has other entries")
        require(isinstance(write.op, lists.ListSet), "its list is not set")
        items, index, entry = map(passed_on, write.operands)
        require(self.positions.get(items) == position and index.item() == 0, "it sets another entry")
        return entry

    def outer(self, value: Value) -> Value:
        """The operand that a value of the body is on every trip, or else the value itself."""
        position = self.positions.get(passed_on(value))
        return self.sources[position] if position is not None and position in self.invariants else passed_on(value)

    def _form(self, value: Value) -> Form:
        form = self._forms.get(value)
        if not isinstance(form, Form):
            raise Decline("it is not a cell's arithmetic")
        return form

    def _meanings(self, node: Node) -> list[Any]:
        require(node.outputs, "it has no result")
        op, value = node.op, node.output
        if self.outer(value).tensor is not None or uniform(self.outer(value)) is not None:
            return []  # `_operand` sees to these.
        if (position := self.positions.get(value)) is not None:
            require(position not in self.invariants, "it is not constant")
            return [self._atom(value, self.states, position)]
        if (position := self._sequence_of(value)) is not None:
            return [self._atom(value, self.sequences, position)]
        require(node.operands and all(result.shape is None or result.rank == 2 for result in node.outputs), "no matrix")
        require(not isinstance(op, MatMul) or self.outer(node.operands[1]).tensor, "its weights are computed")
        operands = [x and self._operand(x, op.is_layer or isinstance(op, LSTMStep | GRUStep)) for x in node.operands]
        if not isinstance(op, SLICES):
            return self._algebra.results(op, *operands)
        rows = node.operands[0].dims[0]
        require(all(result.dims[0] == rows for result in node.outputs), "it takes a part of the batch")
        return self._algebra.results(op, *operands, rows=rows if isinstance(rows, int) else 2)

    def _atom(self, value: Value, table: dict[Form, int], position: int) -> Form:
        shape = value.shape or self.sources[position].shape
        if not (value.dtype.is_float and shape and len(shape) == 2 and isinstance(shape[1], int) and shape[1]):
            raise Decline("it is no matrix of known width")
        table[form := Form(shape[1])] = position
        return form

    def _operand(self, value: Value, is_weights: bool) -> Any:
        if value in self._forms:
            return self._forms[value]
        source = self.outer(value)
        if source.tensor is not None:
            self.constant_rows.update(source.dims[:1] if source.rank == 2 and not is_weights else ())
            return source.array()
        number = known(uniform(source), "its value")  # Dropout that is turned off leaves a product with ones.
        require(source.rank == 2, "it is no matrix")
        if source in self.sources:
            self.broadcast.append(source)
        else:
            batches = {size for x in self._forms if x.shape for size in sizes.symbols(x.dims[0])}
            rows = source.dims[0]
            require(not isinstance(rows, int) and sizes.symbols(rows) <= batches, "it may have other rows")
        require(isinstance(source.dims[1], int), "its width is not known")
        return np.full((1, source.dims[1]), number)

    def _sequence_of(self, value: Value) -> int | None:
        """The position of the list or tensor whose entry for this step it is."""
        op = value.op
        if isinstance(op, lists.ListGet) or (isinstance(op, Gather) and op.axis == op.batch_dims == 0):
            whole, index = (self.positions.get(passed_on(x)) for x in value.node.operands[:2])
            if whole in self.invariants and index in self.counters:
                return whole
        return None

    def _mask(self, condition: Value) -> tuple[Mask, bool]:
        """Also whether the condition is true for the steps that are skipped."""
        is_negated = False
        while isinstance(op := condition.op, Not | Tile | Expand | Reshaping):
            operand = passed_on(condition.node.operands[0])
            if isinstance(op, Not):
                is_negated = not is_negated
            elif isinstance(op, Tile):
                require(condition.node.operands[1].entries()[0] == 1, "it repeats rows")
            else:
                keeps_rank = isinstance(op, Reshaping) or operand.rank == condition.rank
                require(keeps_rank and operand.dims[:1] == condition.dims[:1], "it moves rows")
            condition = operand
        require(condition.dims[1:] in ((), (1,)) and condition.rank, "it has more than a bool for each item")
        if (position := self._sequence_of(condition)) is not None:
            return Mask(position, False), is_negated
        require(isinstance(op, Less | GreaterEqual), "it is no mask")
        time, lengths = (self.positions.get(passed_on(x)) for x in condition.node.operands)
        require(time in self.counters and lengths in self.invariants, "it is no mask")
        return Mask(known(lengths, "the lengths"), True), is_negated != isinstance(op, GreaterEqual)


def uniform(value: Value) -> float | None:
    """The number that is everywhere in a tensor of floats, whatever its shape."""
    value = passed_on(value)
    if isinstance(value.op, FillLike):
        return value.op.value
    if isinstance(value.op, Fill | Expand):
        value = value.node.operands[isinstance(value.op, Fill)]
    if value.tensor is None or not value.tensor.size or value.dtype is dtypes.string:
        return None
    array = value.array()
    return float(array.flat[0]) if (array == array.flat[0]).all() else None
