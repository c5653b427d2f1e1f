"""The fused recurrent layers."""

from __future__ import annotations

from typing import Any

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format import operators, tensors
from gir.dialects.tflite.format.operators import GIVES_STATE, STATE_AT
from gir.dialects.tflite.format.tensors import INPUT_LEVELS, OUTPUT_LEVELS
from gir.dialects.tflite.ops.activations import cell_activation
from gir.dialects.tflite.ops.layers import ROUNDING_OPTIONS, require_alike
from gir.dialects.tflite.quantization import checked
from gir.dialects.tflite.state import is_set_afresh, is_variable
from gir.errors import known, require
from gir.ir.node import Node, Value
from gir.ops.cells import BothWays, FilterBank, GatedCells, Grid, PlainCells, ResetState, StoredState
from gir.ops.quantized import Levels
from gir.targets.kernels import operand

_INTERMEDIATES = 5  # The sums of the four gates, and the hidden state.
_INPUT_GATE = (1, 5, 12)
_GATE_OPERANDS = (2, 3, 4, 6, 7, 8, 13, 14, 15)  # Those of the three gates that every LSTM has.


def _prepare(n: Reading) -> dict[str, Any]:
    """The parameters that all layers have."""
    n.ignore(*ROUNDING_OPTIONS)
    require_alike(*n.inputs)
    stored = n.node.output.node.inputs  # The node's own, where this reading has stand-ins for them.
    places = STATE_AT[n.node.op_type]
    require(max(places) < len(stored) and all(_is_own(stored[at]) for at in places), "its state is not its own")
    require(n[0].rank in (2, 3), "its data is neither a step nor a sequence")
    batch_first = n[0].rank == 3 and not n.get("time_major", True)
    return cell_activation(n) | {"batch_first": batch_first, "gives_state": bool(n.get(GIVES_STATE))}


def _is_own(state: Value | None) -> bool:
    """The kernel changes its state in place. Any other value is copied for it when the model is written."""
    return state is not None and (isinstance(state.op, ResetState) or not is_variable(state) or is_set_afresh(state))


def _outputs(n: Reading) -> int:
    return len(n.node.outputs) - int(n.get(GIVES_STATE, 0))


@tflite.views("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(n: Reading) -> View:
    return PlainCells(**_prepare(n)), *n.inputs


@tflite.views("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(n: Reading) -> View:
    require(len(n.inputs) in (20, 24) and _outputs(n) == 1, "it is in a form from before variables")
    op, node = _gated(n, 0), n.node.output.node
    return _on_integers(op, node) if operand(node).dtype.is_integer else op, *n.inputs


def _grid(levels: Levels | None) -> Grid:
    levels = known(checked(levels), "the scale of its state")
    return Grid(float(levels.scale.numpy()[0]), int(levels.zero.numpy()[0]))


def _on_integers(op: GatedCells, node: Node) -> GatedCells:
    """The kernel saturates its cell, and copies the bytes of its hidden state without looking at their scales."""
    inner = node.attrs.get(operators.NOTED, {}).get("intermediates", ())
    require(len(inner) == _INTERMEDIATES, "it is not the integer kernel that has a 16-bit cell")
    state, cell = (_grid(tensors.levels_at(node, INPUT_LEVELS, position)) for position in (18, 19))
    hidden = state if node.inputs[16] else _grid(tensors.take_levels({**inner[-1], "type": dtypes.int8}))
    result, bound = _grid(tensors.levels_at(node, OUTPUT_LEVELS, 0)), cell.scale * (2**15 - 1)
    stored = StoredState(operand(node).dtype.bits, hidden, state, result)
    return op.replace(stored=stored, cell_clip=min(op.cell_clip, bound) if op.cell_clip > 0 else bound)


def _gated(n: Reading, *offsets: int) -> GatedCells:
    """The operands of each direction lie at an offset from those of a plain LSTM."""
    for offset in offsets:
        is_whole = len({n.get(offset + position) is None for position in _INPUT_GATE}) == 1
        require(is_whole and all(n.get(offset + position) for position in _GATE_OPERANDS), "it lacks a gate")
    clips = {"cell_clip": n["cell_clip"], "projection_clip": n["proj_clip"]}
    return GatedCells(**_prepare(n), **clips)


@tflite.views("BIDIRECTIONAL_SEQUENCE_RNN")
def _rnn_both_ways(n: Reading) -> View:
    require(not any(n.inputs[9:]), "it has a second input")
    cells = PlainCells(**_prepare(n))
    return BothWays(cells, _merges(n)), *n.inputs[:9]


@tflite.views("BIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm_both_ways(n: Reading) -> View:
    require(not any(n.inputs[39:]), "it has a second input")
    cells, inputs = _gated(n, 0, 17), n.inputs
    mixes_rows = cells.batch_first and n["merge_outputs"] and n[0].dims[0] != 1
    require(not mixes_rows, "its kernel mixes up the states of a batch that comes first, if it merges its outputs")
    operands = inputs[:18] + inputs[35:37] + inputs[18:35] + inputs[37:39]
    return BothWays(cells, _merges(n)), *operands


def _merges(n: Reading) -> bool:
    require(n[0].rank == 3 and _outputs(n) == 2 - n["merge_outputs"], "it has the wrong number of outputs")
    return bool(n["merge_outputs"])


@tflite.views("SVDF")
def _svdf(n: Reading) -> View:
    require(n["rank"] > 0, "its rank is not positive")
    op, node = FilterBank(**_prepare(n), rank=n["rank"]), n.node.output.node
    if (levels := tensors.levels_at(node, INPUT_LEVELS, 4)) is not None and (state := node.inputs[4]):
        # The kernel for integers saturates its state, and has no activation but the range of its result.
        (scale, zero), half = _grid(levels), 1 << state.dtype.bits - 1
        op = op.replace(activation=None, bounds=(), state_bounds=((-half - zero) * scale, (half - 1 - zero) * scale))
    return op, *n.inputs
