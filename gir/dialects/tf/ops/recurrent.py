"""TensorFlow's fused recurrent cells and layers. gir reads them and never writes them."""

from __future__ import annotations

from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import Decline, known, require
from gir.ops.base import Op
from gir.ops.elementwise import Relu, Sigmoid, Tanh
from gir.ops.fused_recurrent import GRUStep, LayerStack, LSTMStep, LSTMSteps, PackWeights
from gir.ops.recurrent import GRU, LSTM, RNN, Recurrent

_CUDNN_MODES: dict[str, tuple[type[Recurrent], tuple[Op, ...]]] = {
    "lstm": (LSTM, (Sigmoid(), Tanh(), Tanh())),
    "gru": (GRU, (Sigmoid(), Tanh())),
    "rnn_tanh": (RNN, (Tanh(),)),
    "rnn_relu": (RNN, (Relu(),)),
}

tf.reads(GRUStep, "GRUBlockCell")


@tf.views("LSTMBlockCell", "BlockLSTM", "BlockLSTMV2")
def _block_lstm(n: Reading) -> View:
    order = "ifco" if n.node.op_type == "BlockLSTMV2" else "icfo"
    clip = n["cell_clip"]
    step = LSTMStep(order, n.get("forget_bias", 0.0), clip if clip > 0 else None, n["use_peephole"])
    return step if n.node.op_type == "LSTMBlockCell" else LSTMSteps(step), *n.inputs


def _require_plain(n: Reading) -> None:
    n.ignore("seed", "seed2")
    require(n["input_mode"] == "linear_input", "its first layer may have no input weights")
    require(not n.get("num_proj"), "it projects its state")


@tf.views("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
def _cudnn(n: Reading) -> View:
    _require_plain(n)
    x, h, c, weights = n.inputs[:4]
    kind, activations = known(_CUDNN_MODES.get(n["rnn_mode"]), "its mode")
    backward = (False, True) if n["direction"] == "bidirectional" else (False,)
    batch_first = not n.get("time_major", True)
    runs, hidden = h.dims[batch_first], h.dims[2]
    if not (isinstance(runs, int) and isinstance(hidden, int)):
        raise Decline("the shape of its state is not known")
    count, is_training, dropout = runs // len(backward), n["is_training"], n["dropout"]
    require(not (is_training and dropout and count > 1), "it drops out between its layers")
    require(not any(value.used for value in n.node.outputs[1 + kind.states :]), "it is being trained")
    layer = kind(hidden, backward, (activations,) * len(backward), batch_first=batch_first)
    operands = (x, weights, n.get(4), *(h, c)[: kind.states])
    return LayerStack(layer.replace(resets_product=True) if kind is GRU else layer, count), *operands


@tf.views("CudnnRNNCanonicalToParams", "CudnnRNNCanonicalToParamsV2")
def _pack(n: Reading) -> View:
    _require_plain(n)
    n.ignore("rnn_mode", "direction", "dropout")
    return PackWeights(), *n.inputs[3:]
