"""What gir writes for TensorFlow passes TensorFlow's own converter to TFLite, with builtin operators only."""

import numpy as np
import pytest
from referees import assert_same, onnx_model, random, run, tensorflow, tf_graph

import gir
from gir.targets.kernels import kernels_of

IMAGES = (np.float32, [None, None, 4, 2])
EXPLICIT = [[0, 0], [1, 0], [1, 1], [0, 0]]
PROBES = {
    "explicit_padding_in_lite": lambda tf, x: tf.nn.max_pool(x, 3, 2, EXPLICIT),
    "clip_in_lite": lambda tf, x: tf.raw_ops.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=2.0),
    "new_axes_in_lite": lambda tf, x: tf.reduce_sum(x, [2, 3])[:, None, 1:],
    "wide_abs_in_lite": lambda tf, x: tf.abs(tf.cast(x, tf.int64)),
}


def test_every_row_has_a_probe():
    names = {limit.name for limits in kernels_of("tf").limits.values() for limit in limits}
    assert {name for name in names if name.endswith("_in_lite")} == PROBES.keys()


@pytest.mark.parametrize("row", PROBES)
def test_the_converter_refuses_what_the_row_says(row):
    tf = tensorflow()
    nodes = gir.load(tf_graph(PROBES[row], x=IMAGES)).nodes()
    assert row in {limit.name for node in nodes for limit in kernels_of("tf").limits_on(node)}
    function = tf.function(lambda x: PROBES[row](tf, x), [tf.TensorSpec(IMAGES[1])], autograph=False)
    with pytest.raises(Exception, match="neither a custom op nor a flex op"):
        tf.compat.v2.lite.TFLiteConverter.from_concrete_functions(
            [function.get_concrete_function()], function
        ).convert()


@pytest.mark.parametrize(
    ("sizes", "body"),
    [
        ("n,2,6,6", "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)"),
        ("n,2,6,6", "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,0]>(x, w)"),
        ("n,2,6,6", "y = Clip(x, half, root)"),
        ("n,2,6,6", "y = HardSigmoid(x)"),
        ("n,2,6,6", "y = Gelu(x)"),
        ("n,2,6,6", "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"),
        ("n,2,6,6", "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(half, a) y = Mul(x, m)"),
        ("n,m,6,6", "u = Unsqueeze(x, axes) y = Tanh(u)"),
        ("n,2,6,6", "i = Cast<to=7>(x) a = Abs(i) y = Cast<to=1>(a)"),
        ("1,2,6,6", "s = Reshape(x, steps) y = GRU<hidden_size=2>(s, gates, recurrent)"),
    ],
)
def test_results_pass_the_converter(sizes, body, tmp_path):
    constants = {"one": np.float32(1), "half": np.float32(0.5), "root": np.float32(2**0.5), "w": random(2, 3, 3, 3)}
    constants |= {"axes": [1, 2], "steps": [12, 1, 6], "gates": random(1, 6, 6), "recurrent": random(1, 6, 2)}
    message = onnx_model(f"g (float[{sizes}] x) => (float[] y) {{ {body} }}", 20, **constants)
    gir.save(gir.load(message), tmp_path / "saved")
    lite = tensorflow().compat.v2.lite
    interpreter = lite.Interpreter(
        model_content=lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")).convert()
    )
    x = 3 * random(1, 2, 6, 6)
    assert_same([interpreter.get_signature_runner()(x=x)["y"]], run(message, {"x": x}), 1e-4)
