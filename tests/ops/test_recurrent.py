import numpy as np
import onnx.reference
import pytest
from referees import assert_same, check_convert, check_meaning, onnx_model, random, run
from releases import needs_pinned

import gir

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN, BATCH = 4, 3


def layer(op, attrs="", operands="B", steps="t", batch_first=False):
    count, gates = 1 + ("bidirectional" in attrs), GATES[op]
    state = (BATCH, count, HIDDEN) if batch_first else (count, BATCH, HIDDEN)
    weights = {
        "W": random(count, gates * HIDDEN, 2),
        "R": random(count, gates * HIDDEN, HIDDEN),
        "B": random(count, 2 * gates * HIDDEN),
        "L": np.array([5, 2, 0], np.int32),
        "H": random(*state),
        "C": random(*state, seed=1),
        "P": random(count, 3 * HIDDEN),
    }
    outputs = ["y", "h", "c"][: 2 + (op == "LSTM")]
    declared = ", ".join(f"float[?,?,?{',?' * (name == 'y')}] {name}" for name in outputs)
    call = f"{op}<hidden_size = {HIDDEN}{attrs and ', '}{attrs}>(x, W, R{operands and ', '}{operands})"
    return onnx_model(f"g (float[{steps},n,2] x) => ({declared}) {{ {', '.join(outputs)} = {call} }}", **weights)


BOTH, BACK = 'direction = "bidirectional"', 'direction = "reverse"'


@pytest.mark.parametrize(
    ("op", "attrs", "operands"),
    [
        ("RNN", "", ""),
        ("RNN", f'{BOTH}, clip = 0.7, activations = ["Relu", "LeakyRelu"], activation_alpha = [0.3]', "B, L, H"),
        ("GRU", BACK, "B"),
        ("GRU", f"{BOTH}, linear_before_reset = 1, clip = 0.9", "B, L, H"),
        ("GRU", "linear_before_reset = 1", ", , H"),
        ("LSTM", "", "B"),
        ("LSTM", f"{BOTH}, clip = 0.6", "B, L, H, C, P"),
        ("LSTM", f"{BACK}, input_forget = 1", "B, , H, C, P"),
        (
            "LSTM",
            'activations = ["HardSigmoid", "Softsign", "Elu"], activation_alpha = [0.2, 0.8], activation_beta = [0.5]',
            "B",
        ),
    ],
)
def test_layers(op, attrs, operands):
    message, feeds = layer(op, attrs, operands), {"x": random(5, BATCH, 2)}
    check_meaning(message, feeds)
    check_convert(message, feeds)


def test_one_step_needs_no_loop():
    counts = check_convert(layer("LSTM", BOTH, "B, , H, C", steps="1"), {"x": random(1, BATCH, 2)})
    assert not [op for op in counts if "While" in op]


def test_batch_first():
    needs_pinned("onnx", "ONNX Runtime lacks this layout, and the evaluator of 1.18 fails on it")
    message, feeds = layer("GRU", "layout = 1", "B", batch_first=True), {"x": random(BATCH, 5, 2)}
    converted = gir.to_message(gir.convert(gir.load(message), "graphdef"))
    assert_same(run(converted, feeds, ["y", "h"]), onnx.reference.ReferenceEvaluator(message).run(None, feeds))
