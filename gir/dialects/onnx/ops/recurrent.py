"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gir import dtypes, sizes
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.errors import known, require
from gir.ir import inference
from gir.ir.node import Value
from gir.ir.types import Type
from gir.ops import vectors
from gir.ops.base import Op
from gir.ops.elementwise import Greater, Maximum, Sub, Where
from gir.ops.indexing import Slice
from gir.ops.recurrent import ACTIVATIONS, GRU, LSTM, RNN, Recurrent
from gir.ops.shapes import Shape, Squeeze, Transpose
from gir.ops.sources import Identity
from gir.rewrite.builder import Builder

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_DIRECTION_NAMES = {backward: name for name, backward in _DIRECTIONS.items()}
_ACTIVATIONS = {kind.__name__.lower(): kind for kind in ACTIVATIONS}
_USUAL = {RNN: ["Tanh"], GRU: ["Sigmoid", "Tanh"], LSTM: ["Sigmoid", "Tanh", "Tanh"]}
_PARAMETERS = ("alpha", "beta")
_AFFINE = {"alpha": 1.0, "beta": 0.0}  # With which it is no activation at all.


def _shared(n: Reading, usual: Sequence[str]) -> dict[str, Any]:
    n.ignore("output_sequence")
    backward = known(_DIRECTIONS.get(n["direction"]), "its direction")
    names = n.get("activations") or [*usual] * len(backward)
    require(len(names) >= len(usual) * len(backward), "it names too few activations")
    supply = {parameter: iter(n.get(f"activation_{parameter}", ())) for parameter in _PARAMETERS}
    made: list[Op] = []
    for name in names:
        if name.lower() == "affine":
            require({p: next(supply[p], None) for p in _PARAMETERS} == _AFFINE, "gir does not model its Affine")
            made.append(Identity())
            continue
        kind = known(_ACTIVATIONS.get(name.lower()), f"the activation {name}")
        made.append(kind(*(known(next(supply[p], None), f"the {p} of {name}") for p in kind.parameters)))
    return {
        "hidden": n["hidden_size"],
        "backward": backward,
        "activations": tuple(tuple(made[i * len(usual) :][: len(usual)]) for i in range(len(backward))),
        "clip": n.get("clip"),
        "batch_first": bool(n.get("layout")),
    }


@onnx.views("RNN")
def _rnn(n: Reading) -> View:
    return RNN(**_shared(n, _USUAL[RNN])), *n.inputs


@onnx.views("GRU")
def _gru(n: Reading) -> View:
    return GRU(**_shared(n, _USUAL[GRU]), resets_product=bool(n.get("linear_before_reset"))), *n.inputs


@onnx.views("LSTM")
def _lstm(n: Reading) -> View:
    return LSTM(**_shared(n, _USUAL[LSTM]), couples_gates=bool(n["input_forget"])), *n.inputs


@onnx.emits(RNN, GRU, LSTM)
def _emit(b: Builder, op: Recurrent, x: Value, *others: Value | None) -> list[Value]:
    w, r, bias, lengths, *rest = [*others, *[None] * 4][: 4 + op.states + isinstance(op, LSTM)]
    first, peepholes = rest[: op.states], rest[op.states :]
    if op.batch_first:  # ONNX Runtime has no kernel for that layout.
        require(b.lowering, "its batch comes first")
        swap = Transpose((1, 0, 2))
        x, first = b(swap, x), [state and b(swap, state) for state in first]
        y, *last = _emit(b, op.replace(batch_first=False), x, w, r, bias, lengths, *first, *peepholes)
        return [b(Transpose((2, 0, 1, 3)), y), *(b(swap, state) for state in last)]

    def layer(x: Value, lengths: Value | None, *first: Value | None) -> list[Value]:
        operands = [x, w, r, bias, lengths and vectors.cast(b, lengths, dtypes.int32), *first, *peepholes]
        return b.native_node(op.name, operands, _attributes(op), 1 + op.states).outputs

    needed = {LSTM: [1], GRU: [0, 1]}.get(type(op), []) if b.lowering else []
    if not (axes := [axis for axis in needed if x.shape is None or not sizes.differ(x.shape[axis], 0)]):
        return layer(x, lengths, *first)
    # ONNX Runtime ends the process if one of these axes is empty, so it is given an entry that is dropped afterwards.
    lacking = [axis for axis in axes if axis]
    states = [state and _filled_up(b, state, 3, lacking) for state in first]
    filled = _before_cut(b, x, axes) or _filled_up(b, x, 3, axes)
    y, *last = layer(filled, lengths and _filled_up(b, lengths, 1, [0] * len(lacking)), *states)
    types = op.infer(x)
    assert not isinstance(types, Type)
    y = b(_cut(axes), y, [0] * len(axes), _sizes(b, x, axes))
    last = [vectors.take(b, state, 1, 0, _sizes(b, x, [1])) if lacking else state for state in last]
    if 0 in axes and lengths is None:
        last = [b(Where, b(Greater, _sizes(b, x, [0]), 0), state, 0) for state in last]
    for value, kind in zip([y, *last], types, strict=True):
        inference.assume(value, kind)
    return [y, *last]


def _cut(axes: Sequence[int]) -> Slice:
    """Along the axes of the result that stand for these of the input."""
    return Slice(tuple(2 * axis for axis in axes), (1,) * len(axes))


def _sizes(b: Builder, x: Value, axes: Sequence[int]) -> Value:
    return vectors.take(b, b(Shape, x), 0, axes[0], axes[-1] + 1)


def _filled_up(b: Builder, x: Value, rank: int, axes: Sequence[int]) -> Value:
    """With an entry of zeros along each of these axes that has none."""
    if not axes:
        return x
    missing = b(Maximum, b(Sub, [int(axis in axes) for axis in range(rank)], b(Shape, x)), 0)
    return b.native("Pad", x, vectors.vector(b, [0] * rank, missing))


def _before_cut(b: Builder, x: Value, axes: Sequence[int]) -> Value | None:
    """If `x` is the result of a layer that was filled up likewise: that result with its further entries."""
    if x.op != Squeeze((1,)) or (cut := x.node.operands[0]).op != _cut(axes):
        return None
    y, starts, _ = cut.node.operands
    if not isinstance(y.op, Recurrent) or starts.tensor is None or any(starts.ints()):
        return None
    is_filled_up = all(y.dims[2 * axis] == x.dims[axis] + sizes.maximum(1 - x.dims[axis], 0) for axis in axes)
    return b(Squeeze((1,)), y) if is_filled_up else None


def _attributes(op: Recurrent) -> dict[str, Any]:
    activations = [activation for direction in op.activations for activation in direction]
    require(all(isinstance(each, (Identity, *ACTIVATIONS)) for each in activations), "ONNX cannot name its activation")
    names = ["Affine" if isinstance(each, Identity) else each.name for each in activations]
    given = [
        _AFFINE if isinstance(each, Identity) else {p: getattr(each, p) for p in each.parameters}
        for each in activations
    ]
    return {
        "hidden_size": op.hidden,
        "direction": known(_DIRECTION_NAMES.get(op.backward), "the direction"),
        "activations": None if names == _USUAL[type(op)] * len(op.backward) else names,
        **{f"activation_{p}": [float(each[p]) for each in given if p in each] or None for p in _PARAMETERS},
        "clip": op.clip,
        "linear_before_reset": 1 if isinstance(op, GRU) and op.resets_product else None,
        "input_forget": 1 if isinstance(op, LSTM) and op.couples_gates else None,
    }
