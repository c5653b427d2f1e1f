"""Recurrent layers that keep their state in a tensor of their own, as TFLite's do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gir import sizes
from gir.errors import known
from gir.ir.tensor import Array
from gir.ir.types import Type, require_equal
from gir.ops import vectors
from gir.ops.base import Effect, Op
from gir.ops.control import Repeat, Trip
from gir.ops.decomposed import Decomposed
from gir.ops.elementwise import Add, Clip, Div, Mul, Round, Sigmoid, Sqrt, Square, Sub, Tanh
from gir.ops.indexing import Concat, Gather, Split
from gir.ops.linalg import MatMul
from gir.ops.quantized import Quantized
from gir.ops.recurrent import LSTM, RNN
from gir.ops.reduction import ReduceMean, ReduceSum
from gir.ops.shapes import Reshape, Squeeze, Transpose, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

_TIMES_ROWS = MatMul(transpose_b=True)
_SWAP = Transpose((1, 0, 2))
_LEAST_VARIANCE = 1e-8


class ResetState(Op):
    """A layer's state as it is on the first call, and once the caller has reset it."""

    holds: Type
    fill: int = 0

    effect = Effect.FRESH

    def infer(self) -> Type:
        return self.holds

    def evaluate(self) -> Array:
        return np.full(known(self.holds.static_shape, "its shape"), self.fill, self.holds.dtype.numpy)

    def decompose(self, b: Builder) -> Value:
        return b.constant(self.evaluate())


class Cells(Decomposed):
    """The data is one step as [batch, inputs], or a sequence of them."""

    activation: Op | None = None
    bounds: tuple[float, ...] = ()  # The activation's further operands.
    batch_first: bool = False
    gives_state: bool = False  # The state that the call leaves behind follows the outputs, as further results.

    def steps(self, x: Value) -> Dim:
        return 1 if x.rank == 2 else x.dims[int(self.batch_first)]

    def with_state(self, outputs: Type, *state: Value) -> list[Type]:
        return [outputs, *(Type(outputs.dtype, value.shape) for value in state if self.gives_state)]

    def results(self, b: Builder, outputs: Value, last: Sequence[Value], first: Sequence[Value]) -> list[Value]:
        pairs = zip(last, first, strict=True) if self.gives_state else ()
        return [outputs, *(b(Reshape, new, vectors.shape_of(b, old)) for new, old in pairs)]

    def activate(self, b: Builder, x: Value) -> Value:
        return b(self.activation, x, *self.bounds) if self.activation else x

    def flops(self, result: Value, x: Value, *others: Value | None) -> Dim:
        weights = sum(sizes.product(w.dims) for w in others if w is not None and w.rank == 2 and w.tensor is not None)
        return 2 * sizes.product(x.dims[:-1]) * weights

    def check_batch(self, x: Value, state: Value) -> None:
        batch = x.dims[0 if self.batch_first else -2]
        require_equal(batch, state.dims[0] if state.rank == 2 else batch, "its state is for another batch size")

    def by_time(self, b: Builder, x: Value, run: Callable[[Value], list[Value]], *first: Value) -> list[Value]:
        """`run` takes and gives [time, batch, features], and then gives the last state."""
        if x.rank == 2:
            y, *last = run(b(Unsqueeze((0,)), x))
            return self.results(b, b(Squeeze((0,)), y), last, first)
        y, *last = run(b(_SWAP, x) if self.batch_first else x)
        return self.results(b, b(_SWAP, y) if self.batch_first else y, last, first)

    def scan(self, b: Builder, cell: Callable[..., list[Value]], steps: Value, state: Sequence[Value]) -> list[Value]:
        """The first part of the state after each step, and then all of it after the last."""
        if steps.dims[0] == 1:
            last = cell(b, b(Squeeze((0,)), steps), *state)
            return [b(Unsqueeze((0,)), last[0]), *last]

        def trip(b: Builder, index: Value, before: Sequence[Value]) -> Trip:
            after = cell(b, b(Gather(0), steps, index), *before)
            return Trip(after, after[:1])

        *last, y = b.results(Repeat(trip, tuple(x.type for x in state)), vectors.size_of(b, steps, 0), None, *state)
        return [y, *last]


def _standard(b: Builder, layer: Op, x: Value, w: Value, r: Value, bias: Value, *rest: Value | None) -> list[Value]:
    """One direction of a layer that the other formats have."""
    both = b(Concat(0), bias, b.constant(np.zeros(bias.type.static_shape or ()), bias.dtype))
    operands = (value and b(Unsqueeze((0,)), value) for value in (w, r, both, None, *rest))
    y, *last = b.results(layer, x, *operands)
    return [b(Squeeze((1,)), y), *last]


def _as_rows(b: Builder, state: Value, width: Dim) -> Value:
    return vectors.reshape(b, state, -1, width)  # type: ignore[arg-type]


class PlainCells(Cells):
    """Operands: data, input weights, recurrent weights, bias and state."""

    def infer(self, x: Value, w: Value, *others: Value) -> list[Type]:
        return self.with_state(Type(x.dtype, (*x.dims[:-1], w.dims[0])), others[-1])

    def check(self, x: Value, *others: Value) -> None:
        self.check_batch(x, others[-1])

    def decompose(self, b: Builder, x: Value, w: Value, r: Value, bias: Value, state: Value) -> list[Value]:
        def cell(b: Builder, step: Value, before: Value) -> list[Value]:
            return [self.activate(b, b(Add, step, b(_TIMES_ROWS, before, r)))]

        def run(x: Value) -> list[Value]:
            if isinstance(self.activation, Tanh):
                return _standard(
                    b, RNN(known(w.type.static_shape, "its size")[0], (False,), ((Tanh(),),)), x, w, r, bias, state
                )
            return self.scan(b, cell, b(Add, b(_TIMES_ROWS, x, w), bias), [state])

        return self.by_time(b, x, run, state)


class Grid(NamedTuple):
    scale: float
    zero: int


class StoredState(NamedTuple):
    """A hidden state of integers. It is written on one grid; the next step and the caller read it on others."""

    bits: int
    written: Grid
    as_state: Grid
    as_result: Grid

    def state(self, b: Builder, hidden: Value) -> Value:
        half, steps = 1 << self.bits - 1, b(Round, b(Div, hidden, self.written.scale))
        stored = b(Clip, b(Add, steps, self.written.zero), -half, half - 1)
        return b(Mul, b(Sub, stored, self.as_state.zero), self.as_state.scale)

    def result(self, b: Builder, state: Value) -> Value:
        if self.as_state == self.as_result:
            return state
        steps = b(Add, b(Div, state, self.as_state.scale), self.as_state.zero - self.as_result.zero)
        return b(Mul, steps, self.as_result.scale)


class GatedCells(Cells):
    """An LSTM. Its gates are input, forget, cell and output; with no input gate, that is one minus the forget gate.

    Operands: data; the gates' input weights, and their recurrent weights; peepholes for all but the cell gate; the
    gates' biases; a projection's weights and bias; the hidden state and the cell; the gates' layer norm scales.
    """

    cell_clip: float = 0  # Bounds the cell, unless it is 0.
    projection_clip: float = 0
    stored: StoredState | None = None

    def infer(self, x: Value, *others: Any) -> list[Type]:
        return self.with_state(Type(x.dtype, (*x.dims[:-1], others[7].dims[1])), *others[17:19])

    def check(self, x: Value, *others: Any) -> None:
        self.check_batch(x, others[17])

    def decompose(self, b: Builder, x: Value, *others: Any) -> list[Value]:
        w, r, (peep_in, peep_forget, peep_out), biases = others[:4], others[4:8], others[8:11], others[11:15]
        projection, projection_bias, hidden, cell, *norms = others[15:]
        units, norms = w[3].dims[0], norms or [None] * 4
        state = _as_rows(b, hidden, r[3].dims[1]), _as_rows(b, cell, units)
        gates = range(w[0] is None, 4)

        def joined(parts: Sequence[Value], order: Sequence[int] = gates) -> Value:
            return b(Concat(0), *(parts[gate] for gate in order))

        def step(b: Builder, projected: Value, hidden: Value, cell: Value) -> list[Value]:
            total = b(Add, projected, b(_TIMES_ROWS, hidden, recurrent))
            sums = dict(zip(gates, b.results(Split(1, len(gates), even=True), total), strict=True))

            def gate(index: int, peephole: Value | None, cell: Value) -> Value:
                x = b(Add, sums[index], b(Mul, peephole, cell)) if peephole else sums[index]
                return b(Add, b(Mul, _normalized(b, x), norms[index]), biases[index]) if norms[3] else x

            staying = b(Sigmoid, gate(1, peep_forget, cell))
            entering = b(Sigmoid, gate(0, peep_in, cell)) if 0 in sums else b(Sub, 1, staying)
            cell = b(Add, b(Mul, staying, cell), b(Mul, entering, self.activate(b, gate(2, None, cell))))
            cell = _clipped(b, cell, self.cell_clip)
            hidden = b(Mul, b(Sigmoid, gate(3, peep_out, cell)), self.activate(b, cell))
            if projection:
                hidden = b(_TIMES_ROWS, hidden, projection)
                hidden = _clipped(
                    b, b(Add, hidden, projection_bias) if projection_bias else hidden, self.projection_clip
                )
            return [self.stored.state(b, hidden) if self.stored else hidden, cell]

        def run(x: Value) -> list[Value]:
            if w[0] and not (projection or norms[3]) and self._is_standard(x, cell):
                layer = LSTM(units, (False,), ((Sigmoid(), Tanh(), Tanh()),))
                peepholes = b(Concat(0), peep_in, peep_out, peep_forget) if peep_out else None
                weights = (joined(parts, (0, 3, 1, 2)) for parts in (w, r, biases))
                return _standard(b, layer, x, *weights, *state, peepholes)
            projected = b(_TIMES_ROWS, x, joined(w))
            return self.scan(b, step, projected if norms[3] else b(Add, projected, joined(biases)), state)

        recurrent = joined(r)
        y, *last = self.by_time(b, x, run, hidden, cell)
        return [self.stored.result(b, y) if self.stored else y, *last]

    def _is_standard(self, x: Value, cell: Value) -> bool:
        """A step adds less than 1 to the cell, so a short sequence from zeros never reaches the bound."""
        is_zero = cell.tensor is not None and not cell.array().any()
        is_unbounded = self.cell_clip <= 0 or (is_zero and sizes.at_most(x.dims[0], int(self.cell_clip)))
        return isinstance(self.activation, Tanh) and is_unbounded and not self.stored


def _clipped(b: Builder, x: Value, bound: float) -> Value:
    return b(Clip, x, -bound, bound) if bound > 0 else x


def _normalized(b: Builder, x: Value) -> Value:
    mean = ReduceMean((1,), True)
    centred = b(Sub, x, b(mean, x))
    return b(Div, centred, b(Sqrt, b(Add, b(mean, b(Square, centred)), _LEAST_VARIANCE)))


class BothWays(Decomposed):
    """A layer run forwards, and another backwards. Operands: the data, and then the others of each in turn."""

    cells: Cells
    merges: bool = False  # The two results are joined along their last axis.

    def _halves(self, others: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        return others[: len(others) // 2], others[len(others) // 2 :]

    def infer(self, x: Value, *others: Any) -> list[Type]:
        halves: list[Any] = [self.cells.infer(x, *half) for half in self._halves(others)]
        kinds = [half[0] for half in halves]
        outputs = [Type(x.dtype, (*x.dims[:-1], sum(kind.shape[-1] for kind in kinds)))] if self.merges else kinds
        return [*outputs, *halves[0][1:], *halves[1][1:]]

    def flops(self, result: Value, x: Value, *others: Value | None) -> Dim:
        return self.cells.flops(result, x, *others)

    def decompose(self, b: Builder, x: Value, *others: Any) -> list[Value]:
        def reverse(steps: Value) -> Value:
            return vectors.take(b, steps, int(self.cells.batch_first), step=-1)

        forward, backward = self._halves(others)
        ahead, behind = b.results(self.cells, x, *forward), b.results(self.cells, reverse(x), *backward)
        outputs = [ahead[0], reverse(behind[0])]
        return ([b(Concat(2), *outputs)] if self.merges else outputs) + ahead[1:] + behind[1:]


class FilterBank(Cells):
    """One step of an SVDF: features of the input, each filtered over time, and summed in groups of `rank`.

    Operands: data, weights for the features, weights for time, an optional bias, and the features' past values.
    """

    rank: int = 1
    state_bounds: tuple[float, ...] = ()  # The range of a state that is quantized.

    def infer(self, x: Value, features: Value, *others: Any) -> list[Type]:
        return self.with_state(Type(x.dtype, (x.dims[0], features.dims[0] // self.rank)), others[-1])

    def check(self, x: Value, *others: Any) -> None:
        self.check_batch(x, others[-1])

    def decompose(self, b: Builder, x: Value, features: Value, times: Value, bias: Value | None, state: Value) -> Any:
        filters, memory = known(times.type.static_shape, "the shape of its weights")
        newest = b(_TIMES_ROWS, x, features)
        newest = b(Clip, newest, *self.state_bounds) if self.state_bounds else newest
        past = vectors.take(b, vectors.reshape(b, state, -1, filters, memory), 2, 1)
        remembered = b(Concat(2), past, b(Unsqueeze((2,)), newest))
        weighted = b(Mul, remembered, times)
        sums = b(ReduceSum((2,)), vectors.reshape(b, weighted, -1, filters // self.rank, self.rank * memory))
        return self.results(b, self.activate(b, sums if bias is None else b(Add, sums, bias)), [remembered], [state])


def cells_in(op: Op) -> Cells | None:
    op = op.op if isinstance(op, Quantized) else op
    op = op.cells if isinstance(op, BothWays) else op
    return op if isinstance(op, Cells) else None
