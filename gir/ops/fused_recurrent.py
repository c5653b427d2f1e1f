"""Recurrent cells and layers as TensorFlow's fused kernels take them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import sizes
from gir.errors import Decline, require
from gir.ir.tensor import Array
from gir.ir.types import Type, unknown_shape
from gir.ops import vectors
from gir.ops.base import Types
from gir.ops.control import Repeat, Trip
from gir.ops.elementwise import Add, Clip, Mul, Sigmoid, Sub, Tanh
from gir.ops.indexing import Concat, Gather, Split
from gir.ops.linalg import MatMul
from gir.ops.lists import padded_to
from gir.ops.recurrent import GRU, LSTM, Recurrent, Stepwise
from gir.ops.shapes import Reshape, Transpose, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


def _like_state(x: Value, state: Value, rank: int, count: int) -> list[Type]:
    """Results with the leading sizes of `x` and the state's width."""
    return [Type(x.dtype, (*(x.shape or unknown_shape(rank))[:-1], (state.shape or unknown_shape(2))[-1]))] * count


class GRUStep(Stepwise):
    """Operands: x, the state, the weights of the gates and of the candidate, and their biases. The weights have rows
    for x and then for the state. The results are the reset and update gates, the candidate and the next state."""

    def infer(self, x: Value, h: Value, *weights: Value) -> Types:
        return _like_state(x, h, 2, 4)

    def flops(self, result: Value, x: Value, h: Value, *weights: Value) -> Dim:
        return 6 * sizes.product(result.dims) * (x.dims[1] + h.dims[1])

    def decompose(self, b: Builder, x: Value, h: Value, *weights: Value) -> list[Value]:
        of_gates, of_new, gates_bias, new_bias = weights
        gates = b(Sigmoid, b(Add, b(MatMul, b(Concat(1), x, h), of_gates), gates_bias))
        reset, update = b.results(Split(1, 2, even=True), gates)
        new = b(Tanh, b(Add, b(MatMul, b(Concat(1), x, b(Mul, reset, h)), of_new), new_bias))
        return [reset, update, new, b(Add, b(Mul, update, b(Sub, h, new)), new)]


class LSTMStep(Stepwise):
    """Operands: x, the cell and hidden states, the weights, the input, forget and output gates' peepholes, the bias.

    The results are the input gate, the cell state, the forget and output gates, the candidate, the cell state's tanh,
    and the hidden state.
    """

    order: str = "icfo"  # Of the input gate, the candidate, and the forget and output gates among the columns.
    forget_bias: float = 0.0
    cell_clip: float | None = None
    peeps: bool = False

    def infer(self, x: Value, c: Value, *others: Value) -> Types:
        return _like_state(x, c, 2, 7)

    def flops(self, result: Value, x: Value, c: Value, *others: Value) -> Dim:
        return 8 * sizes.product(result.dims) * (x.dims[-1] + c.dims[1])

    def decompose(self, b: Builder, x: Value, c: Value, h: Value, w: Value, *others: Value) -> list[Value]:
        *peepholes, bias = others
        parts = b.results(Split(1, 4, even=True), b(Add, b(MatMul, b(Concat(1), x, h), w), bias))
        sums = dict(zip(self.order, parts, strict=True))
        if self.forget_bias:
            sums["f"] = b(Add, sums["f"], self.forget_bias)

        def gate(name: str, cell: Value) -> Value:
            seen = b(Add, sums[name], b(Mul, cell, peepholes["ifo".index(name)])) if self.peeps else sums[name]
            return b(Sigmoid, seen)

        entering, staying, new = gate("i", c), gate("f", c), b(Tanh, sums["c"])
        cell = b(Add, b(Mul, entering, new), b(Mul, staying, c))
        if self.cell_clip is not None:
            cell = b(Clip, cell, -self.cell_clip, self.cell_clip)
        output, squashed = gate("o", cell), b(Tanh, cell)
        return [entering, cell, staying, output, new, squashed, b(Mul, output, squashed)]


class LSTMSteps(Stepwise):
    """An `LSTMStep` for each of the first so many entries of x. That count comes before the step's operands."""

    step: LSTMStep

    def infer(self, count: Value, x: Value, c: Value, *others: Value) -> Types:
        return _like_state(x, c, 3, 7)

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        require(arrays[0] > 0, "it takes no step")
        return super().evaluate(*arrays)

    def flops(self, result: Value, count: Value, *operands: Value) -> Dim:
        return self.step.flops(result, *operands)

    def decompose(self, b: Builder, count: Value, x: Value, c: Value, h: Value, *weights: Value) -> list[Value]:
        def trip(b: Builder, time: Value, state: Sequence[Value]) -> Trip:
            made = self.step.decompose(b, b(Gather(0), x, time), *state, *weights)
            return Trip([made[1], made[6]], made)

        results = b.results(Repeat(trip, (Type(c.dtype, c.shape),) * 2), count, None, c, h)[2:]
        shape = vectors.vector(b, vectors.sizes_of(b, x, [0, 1]), vectors.size_of(b, c, 1))
        results = [padded_to(b, y, shape) for y in results]
        if self.step.cell_clip is not None or not isinstance(hidden := c.dims[1], int):
            return results
        # Unless another result is used, this leaves no loop.
        if count.entries() == x.dims[:1]:
            return [*results[:6], self._layer(b, hidden, x, c, h, *weights)]
        y = self._layer(b, hidden, vectors.take(b, x, 0, 0, count), c, h, *weights)
        return [*results[:6], padded_to(b, y, shape)]

    def _layer(self, b: Builder, hidden: int, x: Value, c: Value, h: Value, w: Value, *others: Value) -> Value:
        *peepholes, bias = others
        order = _reordering(self.step.order, "iofc", hidden)
        rows = b(Unsqueeze((0,)), b(Gather(0), b(Transpose((1, 0)), w), order))
        forget = b.constant(np.repeat([0, 0, self.step.forget_bias, 0], hidden), x.dtype)
        operands = [vectors.take(b, rows, 2, 0, -hidden), vectors.take(b, rows, 2, -hidden)]
        rest = [b(Concat(0), b(Gather(0), bias, order), forget), None, h, c]
        rest += [b(Concat(0), peepholes[0], peepholes[2], peepholes[1])] if self.step.peeps else []
        layer = LSTM(hidden, (False,), ((Sigmoid(), Tanh(), Tanh()),))
        return b(Gather(1), b(layer, x, *operands, *(v and b(Unsqueeze((0,)), v) for v in rest)), b.constant(0))


def _reordering(given: str, wanted: str, hidden: int) -> Array:
    return np.concatenate([np.arange(hidden) + hidden * given.index(gate) for gate in wanted])


class PackWeights(Stepwise):
    """The elements of all its operands, as one vector."""

    def infer(self, *parts: Value) -> Type:
        return Type(parts[0].dtype, (sum(sizes.product(part.dims) for part in parts),))

    def decompose(self, b: Builder, *parts: Value) -> Value:
        return b(Concat(0), *(b(Reshape, part, [-1]) for part in parts))


class LayerStack(Stepwise):
    """Recurrent layers on top of each other, with their weights in one vector, as cuDNN has them.

    That has the input and recurrent weights of each layer and direction, then likewise all the biases. The operands are
    x, the vector, the optional lengths, and the first state. The results are the top layer's steps and the last state.
    """

    layer: Recurrent
    count: int

    def infer(self, x: Value, weights: Value, lengths: Value | None, *first: Value) -> Types:
        width = len(self.layer.backward) * self.layer.hidden
        return [Type(x.dtype, (*(x.shape or unknown_shape(3))[:2], width)), *(Type(x.dtype, s.shape) for s in first)]

    def flops(self, result: Value, x: Value, weights: Value, *others: Any) -> Dim:
        return 2 * sizes.product(x.dims[:2]) * weights.dims[0]

    def decompose(self, b: Builder, x: Value, weights: Value, lengths: Value | None, *first: Value) -> list[Value]:
        layer, directions, hidden = self.layer, len(self.layer.backward), self.layer.hidden
        if not isinstance(width := x.dims[2], int):
            raise Decline("the width of its input is not known")
        units, state_axis = layer.gates * hidden, int(layer.batch_first)
        widths = [width, *[directions * hidden] * (self.count - 1)]
        ends = np.cumsum([0, *(directions * units * (each + hidden) for each in widths)]).tolist()
        order = _reordering(*{LSTM: ("ifco", "iofc"), GRU: ("rzh", "zrh")}.get(type(layer), ("h", "h")), hidden)
        biases = vectors.take(b, weights, 0, ends[-1], ends[-1] + self.count * directions * 2 * units)
        biases = b(Gather(3), b(Reshape, biases, [self.count, directions, 2, units]), order)
        lasts = []
        for level, width in enumerate(widths):
            own = b(Reshape, vectors.take(b, weights, 0, ends[level], ends[level + 1]), [directions, -1])
            w, r = (
                b(Gather(1), b(Reshape, part, [directions, units, -1]), order)
                for part in b.results(Split(1, 2), own, [units * width, units * hidden])
            )
            bias = b(Reshape, b(Gather(0), biases, b.constant(level)), [directions, -1])
            state = (vectors.take(b, s, state_axis, level * directions, (level + 1) * directions) for s in first)
            y, *last = b.results(layer, x, w, r, bias, lengths, *state)
            y = y if layer.batch_first else b(Transpose((0, 2, 1, 3)), y)
            x = vectors.reshape(b, y, vectors.sizes_of(b, y, [0, 1]), directions * hidden)
            lasts.append(last)
        return [x, *(b(Concat(state_axis), *parts) for parts in zip(*lasts, strict=True))]
