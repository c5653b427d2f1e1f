"""Telling an LSTM, a GRU or a plain recurrent cell from the formulas for its next state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from gir.errors import Decline, require
from gir.ir.tensor import Array
from gir.ops.base import Op
from gir.ops.elementwise import HardSigmoid, Sigmoid
from gir.ops.recurrent import GRU, LSTM, RNN, Recurrent
from gir.ops.sources import Identity
from gir.passes.translate.cell_algebra import ONE, Form, Gate


class Cell(NamedTuple):
    """One direction of a `Recurrent`, with its weights."""

    op: Recurrent
    states: tuple[Form, ...]
    inputs: list[Form]  # Side by side, they are its operand.
    w: Array
    r: Array
    bias: Array
    peepholes: Array | None = None


def cell_with(h: Form, following: Mapping[Form, Form]) -> Cell | None:
    """The cell whose hidden state this is, given what a step makes of each state."""
    for recognize in (_lstm, _gru, _rnn):
        with suppress(Decline):
            return recognize(h, following)
    return None


def _rnn(h: Form, following: Mapping[Form, Form]) -> Cell:
    after = following[h]
    require(after.products or (len(after.atoms) == 1 and after.equals((1, after.atoms))), "it is not one activation")
    gate = _as_gate(after if after.products else after.atoms[0])
    return _assembled(RNN, (h,), [gate.activation], [gate.inner])


def _gru(h: Form, following: Mapping[Form, Form]) -> Cell:
    update, new = _blend(following[h], h)
    total, state_bias = new.inner, np.zeros(h.width)
    require(h not in total.products, "the state bypasses the reset gate")
    scaled = [factors for factors in total.terms if factors != ONE]
    if scaled:  # reset * (h @ r + bias)
        pairs = permutations(scaled[0], 2) if len(scaled[0]) == 2 else ()
        reset, part = _first(pair for pair in pairs if pair[1].products.keys() == {h})
        require(part.terms.keys() <= {ONE}, "the reset gate scales something else")
        part = part.scaled(total.terms[scaled[0]])
        total, state_bias = _without(total, scaled[0]), part.terms.get(ONE, state_bias)
        products = {**total.products, h: part.products[h]}
    else:  # (reset * h) @ r
        reset, part = _first((atom, x) for x in total.products for atom in x.atoms if x.equals((1, (atom, h))))
        products = {h if x is part else x: matrix for x, matrix in total.products.items()}
    reset = _as_gate(reset)
    require(reset.activation == update.activation, "its gates differ")
    sums = [update.inner, reset.inner, Form(h.width, total.terms, products)]
    cell = _assembled(GRU, (h,), [update.activation, new.activation], sums, resets_product=bool(scaled))
    cell.bias[-h.width :] = state_bias
    return cell


def _lstm(h: Form, following: Mapping[Form, Form]) -> Cell:
    outputs = ((c, found) for c in following if c is not h for found in _output_gates(following[h], following[c]))
    c, (output, squash) = _first(outputs)
    entering, staying, new = _cell_gates(following[c], c)
    require(entering.activation == staying.activation == output.activation, "its gates differ")
    seen = [(entering.inner, c), (output.inner, following[c]), (staying.inner, c)]
    sums, peepholes = zip(*(_peephole(*pair) for pair in seen), strict=True)
    cell = _assembled(LSTM, (h, c), [output.activation, new.activation, squash], [*sums, new.inner])
    return cell._replace(peepholes=np.concatenate(peepholes)) if np.any(peepholes) else cell


def _output_gates(after: Form, cell: Form) -> Iterator[tuple[Gate, Op]]:
    """The gate and the activation, if `after` is `gate * activation(cell)`."""
    for gate in (atom for atom in after.atoms if isinstance(atom, Gate) and atom not in cell.atoms):
        for other in after.atoms:
            if isinstance(other, Gate) and other.inner is cell and after.equals((1, (gate, other))):
                yield gate, other.activation
        if not cell.products and after.equals(
            *((weights, (gate, *factors)) for factors, weights in cell.terms.items())
        ):
            yield gate, Identity()


def _cell_gates(after: Form, c: Form) -> tuple[Gate, Gate, Gate]:
    """The input gate, the forget gate and the candidate."""
    others = [atom for atom in after.atoms if atom is not c]
    if len(others) != 3:
        staying, new = _blend(after, c)
        return _complement(staying), staying, new
    for i, f, g in permutations(others):
        if after.equals((1, (f, c)), (1, (i, g))) and _as_gate(i).activation == _as_gate(f).activation:
            return _as_gate(i), _as_gate(f), _as_gate(g)
    raise Decline("it is no LSTM")


def _blend(after: Form, state: Form) -> tuple[Gate, Gate]:
    """`kept` and `new`, if `after` is `kept * state + (1 - kept) * new`."""
    others = [atom for atom in after.atoms if atom is not state]
    for gate, new in permutations(others) if len(others) == 2 else ():
        if after.equals((1, (gate, state)), (1, (new,)), (-1, (gate, new))):
            return _as_gate(gate), _as_gate(new)
        if after.equals((1, (state,)), (-1, (gate, state)), (1, (gate, new))):
            return _complement(_as_gate(gate)), _as_gate(new)
    raise Decline("it is no blend of the state and a candidate")


def _complement(gate: Gate) -> Gate:
    """One minus the gate."""
    activation, negated = gate.activation, gate.inner.scaled(-1)
    if isinstance(activation, HardSigmoid) and activation.alpha:
        return Gate(activation, negated.shifted((1 - 2 * activation.beta) / activation.alpha))
    require(isinstance(activation, Sigmoid), "its gate is not symmetric")
    return Gate(activation, negated)


def _peephole(total: Form, cell: Form) -> tuple[Form, Array]:
    """The sum without its multiple of the cell state, and that multiple."""
    found = [total.terms.get(factors, np.zeros(cell.width)) / weights for factors, weights in cell.terms.items()]
    require(all(np.allclose(weights, found[0], 1e-7, 0) for weights in found), "it sees a part of the cell state")
    return _without(total, *cell.terms), found[0]


def _assembled(
    kind: type[Recurrent], states: tuple[Form, ...], activations: Sequence[Op], sums: Sequence[Form], **more: Any
) -> Cell:
    h, width = states[0], states[0].width
    require(all(total.terms.keys() <= {ONE} and total.width == width for total in sums), "a gate has other terms")
    inputs = list(dict.fromkeys(x for total in sums for x in total.products if x is not h))
    require(inputs and any(h in total.products for total in sums), "it has no input, or does not recur")

    def rows_for(x: Form) -> Array:
        return np.concatenate([total.products.get(x, np.zeros((x.width, width), np.float32)).T for total in sums])

    bias = np.concatenate([*(total.terms.get(ONE, np.zeros(width)) for total in sums), np.zeros(len(sums) * width)])
    op = kind(width, (False,), (tuple(activations),), **more)
    return Cell(op, states, inputs, np.concatenate([*map(rows_for, inputs)], 1), rows_for(h), bias)


def _as_gate(atom: Form) -> Gate:
    require(isinstance(atom, Gate) or atom.products, "it is no gate")
    return atom if isinstance(atom, Gate) else Gate(Identity(), atom)


def _without(total: Form, *keys: frozenset[Form]) -> Form:
    return Form(total.width, {key: w for key, w in total.terms.items() if key not in keys}, total.products)


def _first(found: Iterator[Any]) -> Any:
    for item in found:
        return item
    raise Decline("a part of the cell is missing")
