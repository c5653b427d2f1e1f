"""Loops over recurrent cells, and TensorFlow's fused kernels, as ONNX's recurrent layers."""

import numpy as np
import pytest
from referees import assert_same, check_convert, check_meaning, random, run, tensorflow, tf_graph
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import gir

pytestmark = pytest.mark.filterwarnings("ignore")

SEQUENCES = (np.float32, (None, None, 3))
GAPS = np.array([[1, 0, 1, 1, 0], [0, 0, 1, 0, 1], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]], bool)


def layers_in(operators):
    return {name: operators[name] for name in ("LSTM", "GRU", "RNN", "Loop") if name in operators}


def traced(layers, **inputs):
    """The frozen graph of `layers(keras.layers, *inputs)`, with random weights."""
    import keras

    tf = tensorflow()
    given = [keras.Input(batch_shape=shape, dtype=np.dtype(dtype).name) for dtype, shape in inputs.values()]
    model = keras.Model(given, layers(keras.layers, *given))
    for seed, weight in enumerate(model.trainable_weights):
        weight.assign(random(*weight.shape, seed=seed) / 2)

    @tf.function(autograph=False)
    def call(*values):
        return [tf.identity(y, name="y") for y in tf.nest.flatten(model(list(values) if values[1:] else values[0]))]

    specs = [tf.TensorSpec(shape, dtype, name) for name, (dtype, shape) in inputs.items()]
    return convert_variables_to_constants_v2(call.get_concrete_function(*specs), False).graph.as_graph_def()


EVERYTHING = {"return_sequences": True, "return_state": True}
KERAS = {
    "stacked": (lambda k, x: k.LSTM(2)(k.LSTM(4, return_sequences=True)(x)), {"LSTM": 2}),
    "bidirectional": (lambda k, x: k.Bidirectional(k.LSTM(4, **EVERYTHING))(x), {"LSTM": 1}),
    "backward, no bias": (lambda k, x: k.GRU(4, go_backwards=True, use_bias=False, **EVERYTHING)(x), {"GRU": 1}),
    "reset before": (lambda k, x: k.GRU(4, "relu", "hard_sigmoid", reset_after=False)(x), {"GRU": 1}),
    "linear": (lambda k, x: k.Bidirectional(k.SimpleRNN(4, None, **EVERYTHING))(x), {"RNN": 1}),
    "other activations": (lambda k, x: k.LSTM(4, "softsign", "hard_sigmoid", **EVERYTHING)(x), {"LSTM": 1}),
    "cells in one loop": (lambda k, x: k.RNN([k.GRUCell(4, "elu"), k.LSTMCell(2, None)])(x), {"GRU": 1, "LSTM": 1}),
    "no such activation": (lambda k, x: k.LSTM(4, "gelu")(x), {"Loop": 1}),
}


@pytest.mark.parametrize("name", KERAS)
def test_keras_layers(name):
    layers, wanted = KERAS[name]
    feeds = [{"x": random(*shape, 3)} for shape in ((2, 5), (1, 1), (0, 2))]
    assert layers_in(check_convert(traced(layers, x=SEQUENCES), *feeds)) == wanted


MASKED = {
    "repeats": lambda k, x, mask, h: k.LSTM(4, **EVERYTHING)(x, mask=mask, initial_state=[h, h * 2]),
    "backward": lambda k, x, mask, h: k.GRU(4, go_backwards=True, **EVERYTHING)(x, mask=mask, initial_state=h),
    "zeros": lambda k, x, mask, h: k.Bidirectional(k.GRU(4, **EVERYTHING))(x, mask=mask, initial_state=[h, -h]),
    "last": lambda k, x, mask, h: k.SimpleRNN(4, zero_output_for_mask=True)(x, mask=mask, initial_state=h),
}


@pytest.mark.parametrize("name", MASKED)
def test_any_mask_and_first_state(name):
    graph = traced(MASKED[name], x=SEQUENCES, mask=(bool, (None, None)), h=(np.float32, (None, 4)))
    x, h = np.where(GAPS[..., None], random(4, 5, 3), np.float32(np.nan)), random(4, 4)
    feeds = [{"x": x[:rows], "mask": GAPS[:rows], "h": h[:rows]} for rows in (4, 0)]
    feeds.append({"x": x[3:], "mask": GAPS, "h": h})  # The loop broadcasts.
    assert "Loop" not in check_convert(graph, *feeds)


def test_both_directions_from_first_states():
    def layers(k, x, h):
        return k.Bidirectional(k.GRU(4, **EVERYTHING))(x, initial_state=[h, -h])

    graph = traced(layers, x=SEQUENCES, h=(np.float32, (None, 4)))
    feeds = [{"x": random(batch, 5, 3), "h": random(rows, 4)} for batch, rows in ((2, 2), (2, 1), (0, 0))]
    assert layers_in(check_convert(graph, *feeds)) == {"GRU": 1}


def test_one_layer_for_both_directions_under_a_mask():
    def layers(k, ids):
        return k.Bidirectional(k.LSTM(4, **EVERYTHING))(k.Embedding(3, 3, mask_zero=True)(ids))

    graph = traced(layers, ids=(np.int32, (None, None)))
    assert layers_in(check_convert(graph, {"ids": GAPS * np.int32([1, 2, 2, 1, 2])})) == {"LSTM": 1}


def looped(cell, states=1, dtype=np.float32, lowered=False):
    """A loop as TensorFlow 1's `dynamic_rnn` has it. `cell(tf, x, *state)` gives the next state, hidden first."""

    def build(tf, x, lengths):
        steps = tf.shape(x)[0]
        zeros = tf.zeros([tf.shape(x)[1], 4], dtype)
        inputs = tf.TensorArray(dtype, steps, element_shape=[None, 3]).unstack(x)

        def body(time, outputs, state):
            after, ended = cell(tf, inputs.read(time), *state), time >= lengths
            kept = [tf.where(ended, old, new) for old, new in zip(state, after, strict=True)]
            return time + 1, outputs.write(time, tf.where(ended, zeros, after[0])), kept

        longest = tf.minimum(steps, tf.maximum(1, tf.reduce_max(lengths)))
        first = 0, tf.TensorArray(dtype, steps, element_shape=[None, 4]), [zeros + 0.5] * states
        _, outputs, state = tf.while_loop(lambda time, *_: time < longest, body, first, maximum_iterations=steps)
        return outputs.stack(), state

    tf = tensorflow()
    try:
        (tf.disable_control_flow_v2 if lowered else tf.enable_control_flow_v2)()
        return tf_graph(build, x=(dtype, (None, None, 3)), lengths=(np.int32, (None,)))
    finally:
        tf.enable_control_flow_v2()


def peeping(tf, x, h, c):
    o, j, f, i = tf.split(tf.concat([h, x], 1) @ random(7, 16) + random(16), 4, 1)
    c = tf.tanh(j) * tf.sigmoid(i + random(4) * c) + c * tf.sigmoid(f + 1 + c * random(4, seed=1))
    return [tf.tanh(c) * tf.sigmoid(o + c * random(4, seed=2)), c]


def coupled(tf, x, h, c):
    total = x @ random(3, 12) + h @ random(4, 12)
    entering = tf.sigmoid(total[:, 8:])
    c = (1 - entering) * c + entering * tf.tanh(total[:, :4])
    return [tf.sigmoid(total[:, 4:8]) * tf.tanh(c), c]


def gated(tf, x, h, mistake=lambda new, h: new):
    reset, update = tf.split(tf.sigmoid(tf.concat([x, h], 1) @ random(7, 8) + random(8)), 2, 1)
    new = tf.tanh(tf.concat([x, reset * h], 1) @ random(7, 4))
    return [h + update * (mistake(new, h) - h)]


def lstm_block(tf, x, h, c, clip=-1.0):
    peepholes = {name: random(4, seed=seed) for seed, name in enumerate(("wci", "wcf", "wco"))}
    made = tf.raw_ops.LSTMBlockCell(
        x=x, cs_prev=c, h_prev=h, w=random(7, 16), b=random(16), use_peephole=True, cell_clip=clip, **peepholes
    )
    return [made.h, made.cs]


def gru_block(tf, x, h):
    weights = {"w_ru": random(7, 8), "w_c": random(7, 4), "b_ru": random(8), "b_c": random(4)}
    return [tf.raw_ops.GRUBlockCell(x=x, h_prev=h, **weights).h]


CELLS = {
    "peepholes": (lambda: looped(peeping, 2, lowered=True), "LSTM"),
    "coupled gates": (lambda: looped(coupled, 2), "LSTM"),
    "blend": (lambda: looped(gated, lowered=True), "GRU"),
    "LSTM block": (lambda: looped(lstm_block, 2), "LSTM"),
    "GRU block": (lambda: looped(gru_block), "GRU"),
    "clipped": (lambda: looped(lambda *given: lstm_block(*given, clip=0.3), 2), "Loop"),
    "scaled candidate": (lambda: looped(lambda *given: gated(*given, lambda new, h: new * 1.001)), "Loop"),
    "residual": (lambda: looped(lambda *given: gated(*given, lambda new, h: new + h)), "Loop"),
    "rows mix": (lambda: looped(lambda *given: gated(*given, lambda new, h: new[::-1])), "Loop"),
}


@pytest.mark.parametrize("name", CELLS)
def test_cells_by_their_arithmetic(name):
    build, wanted = CELLS[name]
    feeds = [{"x": random(5, 3, 3), "lengths": np.array(lengths, np.int32)} for lengths in ([3, 0, 1], [7, -1, 5])]
    assert layers_in(check_convert(build(), *feeds, tolerance=3e-5)) == {wanted: 1}


def test_doubles_stay_a_loop():
    def cell(tf, x, h):
        w, r = (random(*shape).astype(np.float64) for shape in ((3, 4), (4, 4)))
        return [tf.tanh(x @ w + h @ r)]

    feeds = {"x": random(5, 2, 3, dtype=np.float64), "lengths": np.array([2, 5], np.int32)}
    assert layers_in(check_convert(looped(cell, dtype=np.float64), feeds)) == {"Loop": 1}


@pytest.mark.parametrize("first", [0.0, 0.5])
@pytest.mark.parametrize(("cell", "states"), [(gated, 1), (coupled, 2)])
def test_no_steps_leave_the_first_state(cell, states, first):
    def build(tf, x):
        def body(time, state):
            return time + 1, cell(tf, tf.gather(x, time), *state)

        steps = tf.shape(x)[0]
        return tf.while_loop(lambda time, _: time < steps, body, (0, [tf.fill([tf.shape(x)[1], 4], first)] * states))

    feeds = [{"x": random(*shape, 3)} for shape in ((0, 2), (3, 2), (0, 0))]
    assert "Loop" not in check_convert(tf_graph(build, x=SEQUENCES), *feeds)


@pytest.mark.parametrize(
    ("kernel", "attrs", "results", "wanted"),
    [
        ("BlockLSTM", {"cell_clip": -1.0, "use_peephole": True}, "h", "LSTM"),
        ("BlockLSTMV2", {}, "h", "LSTM"),
        ("BlockLSTM", {"cell_clip": 0.4}, "h cs", "Loop"),
    ],
)
def test_block_lstm(kernel, attrs, results, wanted):
    def build(tf, x, count, h):
        weights = {name: random(4, seed=seed) for seed, name in enumerate(("wci", "wcf", "wco"))}
        weights |= {"w": random(7, 16), "b": random(16)}
        made = getattr(tf.raw_ops, kernel)(seq_len_max=count, x=x, cs_prev=-h, h_prev=h, **weights, **attrs)
        return [getattr(made, name) for name in results.split()]

    graph = tf_graph(build, x=SEQUENCES, count=(np.int64, ()), h=(np.float32, (None, 4)))
    feeds = [{"x": random(5, 2, 3), "count": np.array(count), "h": random(2, 4)} for count in (3, 5, 0)]
    check_meaning(graph, feeds[0])
    assert layers_in(check_convert(graph, *feeds)) == {wanted: 1}


@pytest.mark.parametrize("mode", ["lstm", "gru"])
@pytest.mark.parametrize("time_major", [True, False])
def test_cudnn_agrees_with_keras(mode, time_major):
    """There is no kernel for a CPU, so the weights are packed as Keras packs them for cuDNN."""
    import keras

    kind, order = (keras.layers.LSTM, [0, 1, 2, 3]) if mode == "lstm" else (keras.layers.GRU, [1, 0, 2])
    wanted, x, matrices, biases = random(2, 5, 3), random(2, 5, 3), [], []
    for level in range(2):
        layer = keras.layers.Bidirectional(kind(4, return_sequences=True))
        layer.build(wanted.shape)
        layer.set_weights([random(*w.shape, seed=10 * level + at) / 2 for at, w in enumerate(layer.weights)])
        wanted = layer(wanted).numpy()
        for kernel, recurrent, bias in (layer.forward_layer.get_weights(), layer.backward_layer.get_weights()):
            matrices += [np.split(w, len(order), 1)[gate].T for w in (kernel, recurrent) for gate in order]
            both = bias if mode == "gru" else [np.zeros_like(bias), bias]
            biases += [np.split(each, len(order))[gate] for each in both for gate in order]

    def build(tf, x):
        shared = {"rnn_mode": mode, "direction": "bidirectional"}
        sizes = {"num_layers": 2, "num_units": 4, "input_size": 3}
        params = tf.raw_ops.CudnnRNNCanonicalToParams(weights=matrices, biases=biases, **sizes, **shared)
        shared |= {"params": params, "is_training": False}
        if time_major:
            zeros = tf.zeros([4, 2, 4])
            y = tf.raw_ops.CudnnRNN(input=tf.transpose(x, [1, 0, 2]), input_h=zeros, input_c=zeros, **shared).output
            return tf.transpose(y, [1, 0, 2])
        zeros, shared["sequence_lengths"] = tf.zeros([2, 4, 4]), [5, 5]
        return tf.raw_ops.CudnnRNNV3(input=x, input_h=zeros, input_c=zeros, time_major=False, **shared).output

    model = gir.load(tf_graph(build, x=x))
    assert_same([gir.run(model, {"x": x}, ["y"])["y"]], [wanted])
    converted = gir.convert(model, "onnx", outputs=["y"])
    assert layers_in(converted.operator_counts()) == {mode.upper(): 2}
    assert_same(run(gir.to_message(converted), {"x:0": x}), [wanted])
