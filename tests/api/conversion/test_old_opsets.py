"""What opsets 9 to 12 lack is spelled out."""

import numpy as np
import onnx
import pytest
from referees import assert_same, check_convert, onnx_model, random, run, tf_graph

import gir

CORNERS = np.float32([[0.5, 1.5, -0.5, -2.5, 2.4999], [np.nan, np.inf, -np.inf, 1e10, 2.5]])


@pytest.mark.parametrize("opset", [9, 10, 11, 12])
@pytest.mark.parametrize(
    "expression",
    [
        "x >= x[::-1], x <= 0.5, tf.equal(x, x), tf.round(x)",
        "x[1:, ::-2], x[-9::-1], x[:n], x[n - 1 :: -1], tf.range(n, -3, -2), tf.range(n), tf.range(n, n)",
        "tf.pad(x, [[0, n], [n, 1]], constant_values=2.), tf.maximum(n, 1), tf.minimum(n, 1)",
        "tf.cumsum(x, 1), tf.cumsum(x, -1, exclusive=True, reverse=True)",
        "tf.gather_nd(x, [[0, 1], [0, 4]]), tf.gather_nd(x, [[0]]), tf.concat([x, x], -1), tf.argmax(x[:1], -1)",
        "tuple(tf.nn.top_k(x[:1], 2)), x[:1] @ tf.transpose(x[:1]), tf.one_hot([n], 4)",
    ],
)
def test_tensorflow_to_an_old_opset(expression, opset):
    def build(tf, x):
        return eval(expression, {"tf": tf, "x": x, "n": tf.shape(x)[0]})

    message = tf_graph(build, x=(np.float32, [None, 5]))
    check_convert(message, {"x": CORNERS}, {"x": random(3, 5)}, {"x": random(1, 5)}, opset=opset)


@pytest.mark.parametrize(
    "body", ["y = Gather<axis=-1>(x, at)", "y = Flatten<axis=-1>(x)", "y = Softmax<axis=-2>(x)", "y = Mish(x)"]
)
def test_nothing_counts_from_the_end_in_opset_9(body):
    message = onnx_model(f"g (float[2,3,4] x, int64[2] at) => (float[] y) {{ {body} }}")
    gir.modify(model := gir.load(message), opset=9)
    result, feeds = gir.to_message(model), {"x": random(2, 3, 4), "at": np.array([-1, 2])}
    assert all(min([a.i, *a.ints]) >= 0 for node in result.graph.node for a in node.attribute)
    assert ("Where" in model.operator_counts()) or "Gather" not in body
    assert_same(run(result, feeds), run(message, feeds))


def test_an_operator_that_gir_does_not_model_is_spelled_by_its_schema():
    message = onnx_model("g (float[2,3] x, int64[2] at) => (float y) { y = SoftmaxCrossEntropyLoss(x, at) }")
    gir.modify(model := gir.load(message), opset=9)
    feeds = {"x": random(2, 3), "at": np.array([0, 2])}
    onnx.checker.check_model(result := gir.to_message(model), full_check=True)
    assert_same(run(result, feeds), run(message, feeds))
