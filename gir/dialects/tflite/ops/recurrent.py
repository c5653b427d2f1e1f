"""The fused LSTM, for the layers of other formats. Any that it does not fit is a loop."""

from __future__ import annotations

from typing import Any

import numpy as np

from gir import dtypes, sizes
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.ops.activations import FUSED
from gir.errors import require
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.elementwise import Sigmoid, Tanh
from gir.ops.indexing import Gather, Stack
from gir.ops.recurrent import LSTM
from gir.ops.reduction import ReduceSum
from gir.ops.shapes import Unsqueeze
from gir.rewrite.builder import Builder

_GATES = (0, 2, 3, 1)  # Where the kernel's input, forget, cell and output gates are in the neutral order.
_PEEPHOLES = (0, 2, 1)


@tflite.emits(LSTM)
def _emit_lstm(b: Builder, op: LSTM, x: Value, *others: Any) -> list[Value]:
    """Its first state is a plain value, which the file copies into the kernel's variables on every call."""
    (w, r), (bias, lengths, hidden, cell, peepholes) = others[:2], [*others[2:], *[None] * 5][:5]
    time, batch_axis = int(op.batch_first), int(not op.batch_first)
    batch = x.dims[batch_axis]
    is_usual = set(op.activations) == {(Sigmoid(), Tanh(), Tanh())} and op.clip is None and not op.couples_gates
    require(b.lowering and is_usual and x.dtype is dtypes.float32, "the fused LSTM has other gates")
    require(lengths is None and not op.needs_last_cell, "the fused LSTM takes no lengths, and does not give its cell")
    require(isinstance(batch, int) and batch > 0, "the fused LSTM's variables need a fixed batch")
    require(x.dims[time] not in (0, 1), "one step needs no layer")

    def parts(weights: Value, direction: int, order: tuple[int, ...]) -> list[Value]:
        gates = np.split(weights.array()[direction], len(order))
        return [b.constant(gates[gate]) for gate in order]

    def first(state: Value | None, direction: int) -> Value:
        zeros = np.zeros((batch, op.hidden), np.float32)  # type: ignore[type-var]
        return b(Gather(time), state, b.constant(direction)) if state else b.constant(zeros)

    halves = bias.array() if bias else np.zeros((len(op.backward), 8 * op.hidden), np.float32)
    sums, steps, last = b.constant(np.add(*np.split(halves, 2, axis=1))), [], []
    for direction, backward in enumerate(op.backward):
        operands: list[Value | None] = [vectors.take(b, x, time, step=-1) if backward else x]
        operands += [*parts(w, direction, _GATES), *parts(r, direction, _GATES)]
        operands += parts(peepholes, direction, _PEEPHOLES) if peepholes else [None] * 3
        operands += [*parts(sums, direction, _GATES), None, None, first(hidden, direction), first(cell, direction)]
        attrs = {FUSED: "TANH", "time_major": not op.batch_first}
        y = b.native("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, *[None] * 4, **attrs)
        final = vectors.take(b, y, time, -1)
        has_steps = sizes.at_most(1, x.dims[time])
        last.append(b(Gather(time), final, b.constant(0)) if has_steps else b(ReduceSum((time,)), final))
        steps.append(vectors.take(b, y, time, step=-1) if backward else y)
    return [_by_direction(b, steps, time + 1), _by_direction(b, last, time)]


def _by_direction(b: Builder, values: list[Value], axis: int) -> Value:
    return b(Stack(axis), *values) if values[1:] else b(Unsqueeze((axis,)), values[0])
