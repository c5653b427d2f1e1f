"""The fused recurrent layers."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format import operators, tensors
from gir.dialects.tflite.format.tensors import INPUT_LEVELS, OUTPUT_LEVELS
from gir.dialects.tflite.ops.activations import cell_activation
from gir.dialects.tflite.ops.layers import ROUNDING_OPTIONS, require_alike
from gir.dialects.tflite.quantization import checked
from gir.errors import known, require
from gir.ir.node import Node
from gir.ops.cells import BothWays, FilterBank, GatedCells, Grid, PlainCells, ResetState, StoredState
from gir.ops.quantized import Levels
from gir.targets.kernels import operand

_INTERMEDIATES = 5  # The sums of the four gates, and the hidden state.
_INPUT_GATE = (1, 5, 12)
_GATE_OPERANDS = (2, 3, 4, 6, 7, 8, 13, 14, 15)  # Those of the three gates that every LSTM has.


def _prepare(n: Reading, *states: int) -> bool:
    """Returns whether the batch comes before the time."""
    n.ignore(*ROUNDING_OPTIONS)
    require_alike(*n.inputs)
    stored = n.node.output.node.inputs  # The node's own, where this reading has stand-ins for them.
    is_own = (state is not None and isinstance(state.op, ResetState) for state in map(stored.__getitem__, states))
    require(max(states) < len(stored) and all(is_own), "its state is not a variable of its own")
    require(n[0].rank in (2, 3), "its data is neither a step nor a sequence")
    return n[0].rank == 3 and not n.get("time_major", True)


@tflite.views("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _rnn(n: Reading) -> View:
    return PlainCells(**cell_activation(n), batch_first=_prepare(n, 4)), *n.inputs


@tflite.views("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(n: Reading) -> View:
    require(len(n.inputs) in (20, 24) and len(n.node.outputs) == 1, "it is in a form from before variables")
    op, node = _gated(n, _prepare(n, 18, 19), 0), n.node.output.node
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


def _gated(n: Reading, batch_first: bool, *offsets: int) -> GatedCells:
    """The operands of each direction lie at an offset from those of a plain LSTM."""
    for offset in offsets:
        is_whole = len({n.get(offset + position) is None for position in _INPUT_GATE}) == 1
        require(is_whole and all(n.get(offset + position) for position in _GATE_OPERANDS), "it lacks a gate")
    clips = {"cell_clip": n["cell_clip"], "projection_clip": n["proj_clip"]}
    return GatedCells(**cell_activation(n), batch_first=batch_first, **clips)


@tflite.views("BIDIRECTIONAL_SEQUENCE_RNN")
def _rnn_both_ways(n: Reading) -> View:
    require(not any(n.inputs[9:]), "it has a second input")
    cells = PlainCells(**cell_activation(n), batch_first=_prepare(n, 4, 8))
    return BothWays(cells, _merges(n)), *n.inputs[:9]


@tflite.views("BIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm_both_ways(n: Reading) -> View:
    require(not any(n.inputs[39:]), "it has a second input")
    cells, inputs = _gated(n, _prepare(n, 35, 36, 37, 38), 0, 17), n.inputs
    mixes_rows = cells.batch_first and n["merge_outputs"] and n[0].dims[0] != 1
    require(not mixes_rows, "its kernel mixes up the states of a batch that comes first, if it merges its outputs")
    operands = inputs[:18] + inputs[35:37] + inputs[18:35] + inputs[37:39]
    return BothWays(cells, _merges(n)), *operands


def _merges(n: Reading) -> bool:
    require(n[0].rank == 3 and len(n.node.outputs) == 2 - n["merge_outputs"], "it has the wrong number of outputs")
    return bool(n["merge_outputs"])


@tflite.views("SVDF")
def _svdf(n: Reading) -> View:
    _prepare(n, 4)
    require(n["rank"] > 0, "its rank is not positive")
    op, node = FilterBank(**cell_activation(n), rank=n["rank"]), n.node.output.node
    if (levels := tensors.levels_at(node, INPUT_LEVELS, 4)) is not None and (state := node.inputs[4]):
        # The kernel for integers saturates its state, and has no activation but the range of its result.
        (scale, zero), half = _grid(levels), 1 << state.dtype.bits - 1
        op = op.replace(activation=None, bounds=(), state_bounds=((-half - zero) * scale, (half - 1 - zero) * scale))
    return op, *n.inputs
