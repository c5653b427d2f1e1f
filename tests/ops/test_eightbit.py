"""TensorFlow's Quantized kernels: the interpreter and ONNX Runtime give exactly their levels and their ranges."""

import numpy as np
import pytest
from original import op_types, ours
from referees import output_names, random, run, runner, tf_graph

import gir
from gir.evaluate import interpreter

# With zero inside, at an end and outside, and with a step of one, which makes ties.
RANGES = [(-1.3, 2.9), (0, 7.7), (-128, 127), (0.5, 3), (-9, -2), (-0.004, 0.001)]
IMAGES = (2, 7, 8, 3)


def levels(*shape, dtype=np.uint8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def ranges(*names):
    """Feeds for every range, which pair each with another."""
    for i in range(len(RANGES)):
        spans = {name: np.float32(RANGES[(i + 2 * j) % len(RANGES)]) for j, name in enumerate(names)}
        yield {f"{name}{end}": np.array(span[end]) for name, span in spans.items() for end in (0, 1)}


def check_exactly(message, feed_sets):
    names, graph = output_names(message), gir.load(message).graph
    converted = gir.convert(gir.load(message), "onnx", outputs=names)
    result, referee = gir.to_message(converted), runner(message)
    runners = [runner(result, optimizing=optimizing) for optimizing in (False, True)]
    for feeds in feed_sets:
        answers = [each({value.name: feeds[value.name[:-2]] for value in result.graph.input}) for each in runners]
        answers.append(
            interpreter.run(graph, {graph.value(k): v for k, v in feeds.items()}, [*map(graph.value, names)])
        )
        for got in answers:
            for ours_, wanted in zip(got, referee(feeds), strict=True):
                np.testing.assert_array_equal(ours_, wanted, strict=True)
    return converted.operator_counts()


def check(expression, spans, **data):
    """Integer inputs have quantized types. The range of `x` is `x0` and `x1`."""
    feed_sets = [data | bounds for bounds in ranges(*spans)]
    specs = {k: (f"q{v.dtype}" if v.dtype.kind in "iu" else v.dtype, v.shape) for k, v in feed_sets[0].items()}
    if "x" in specs and data["x"].ndim:
        specs["x"] = specs["x"][0], [None] * data["x"].ndim

    def build(tf, *inputs):
        return eval(expression, {"tf": tf, "np": np, **vars(tf.raw_ops), **dict(zip(specs, inputs, strict=True))})

    return check_exactly(tf_graph(build, **specs), feed_sets)


@pytest.mark.parametrize("mode", ["MIN_FIRST", "MIN_COMBINED", "SCALED"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_quantize_and_dequantize(mode, dtype):
    x = np.concatenate([random(500) * 3, np.arange(-140, 140, 0.5, np.float32), np.float32([0.49999997])])
    quantize = f"QuantizeV2(input=x, min_range=x0, max_range=x1, T=tf.q{dtype}, mode='{mode}'"
    dequantize = f"Dequantize(input=q, min_range=x0, max_range=x1, mode='{mode}'"
    others = f"{quantize}, round_mode='HALF_TO_EVEN', narrow_range=True, ensure_minimum_range=0.5)"
    expression = f"{quantize}), {dequantize}), " + f"{others}, {dequantize}, narrow_range=True)" * (mode == "SCALED")
    check(expression, "x", x=x, q=levels(300, dtype=dtype))


@pytest.mark.parametrize("mode", ["MIN_COMBINED", "SCALED"])
def test_a_range_for_each_entry_of_an_axis(mode):
    quantized = f"tf.quantize(x, [-1, -2, 0] + x0 * 0, [1, 3, 2] + x1 * 0, tf.qint8, '{mode}', axis=1)"
    check(f"{quantized}, tf.dequantize(*{quantized}, '{mode}', axis=1)", "x", x=random(2, 3, 4))


@pytest.mark.parametrize("mode", ["MIN_FIRST", "MIN_COMBINED", "SCALED"])
def test_dequantize_from_32_bits(mode):
    check(f"tf.dequantize(x, x0, x1, '{mode}')", "x", x=levels(200, dtype=np.int32))


@pytest.mark.parametrize("shift", [0, 14])
def test_requantize(shift):
    given = "input=x, input_min=x0, input_max=x1"
    expression = f"""(RequantizationRange({given}), QuantizeDownAndShrinkRange({given}, out_type=tf.quint8),
        Requantize({given}, requested_output_min=-tf.abs(w0), requested_output_max=tf.abs(w1), out_type=tf.quint8))"""
    check(expression, "xw", x=levels(2000, dtype=np.int32) >> shift)


def test_requantize_where_float32_rounds_a_level_across_a_step():
    expression = "QuantizeDownAndShrinkRange(input=x, input_min=x0, input_max=x1, out_type=tf.quint8)"
    check(expression, "x", x=levels(1_000_000, dtype=np.int32))


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_rectifiers_and_concatenation(dtype):
    expression = f"""([f(features=x, min_features=x0, max_features=x1, out_type=tf.q{dtype})
        for f in (QuantizedRelu, QuantizedRelu6)], QuantizedReshape(tensor=x, shape=[-1], input_min=x0, input_max=x1),
        QuantizedConcat(concat_dim=1, values=[x, w], input_mins=[x0, w0], input_maxes=[x1, w1]))"""
    check(expression, "xw", x=levels(4, 90, dtype=dtype), w=levels(4, 70, dtype=dtype))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_pools(padding):
    window = f"ksize=[1, 3, 2, 1], strides=[1, 2, 1, 1], padding='{padding}'"
    pools = f"[f(input=x, min_input=x0, max_input=x1, {window}) for f in (QuantizedMaxPool, QuantizedAvgPool)]"
    check(pools, "x", x=levels(*IMAGES))


@pytest.mark.parametrize("attrs", ["", "align_corners=True", "half_pixel_centers=True"])
def test_resize(attrs):
    resize = f"QuantizedResizeBilinear(images=x, size=size, min=x0, max=x1, {attrs})"
    check(f"[{resize} for size in ([11, 5], [1, 19])]", "x", x=levels(*IMAGES))


@pytest.mark.parametrize("shapes", [((9, 30), (9, 30)), ((9, 30), (30,)), ((9, 30), ()), ((1,), (50,)), ((), ())])
def test_arithmetic(shapes):
    expression = "[f(x=x, y=w, min_x=x0, max_x=x1, min_y=w0, max_y=w1) for f in (QuantizedAdd, QuantizedMul)]"
    check(expression, "xw", x=levels(*shapes[0]), w=levels(*shapes[1], seed=1))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_bias(dtype):
    bounds = "min_input=x0, max_input=x1, min_bias=w0, max_bias=w1"
    expression = f"QuantizedBiasAdd(input=x, bias=w, {bounds}, out_type=tf.qint32)"
    check(expression, "xw", x=levels(9, 30, dtype=dtype), w=levels(30, dtype=dtype))


def test_matmul():
    product = "QuantizedMatMul(a=x, b=w, min_a=x0, max_a=x1, min_b=w0, max_b=w1, transpose_a=t, transpose_b=t)"
    assert "MatMulInteger" in check(f"[{product} for t in (False, True)]", "xw", x=levels(5, 600), w=levels(600, 5))


@pytest.mark.parametrize(("padding", "stride"), [("SAME", 1), ("SAME", 2), ("VALID", 2), ("SAME", 8), ("VALID", 7)])
def test_convolution(padding, stride):
    bounds = "min_input=x0, max_input=x1, min_filter=w0, max_filter=w1"
    expression = (
        f"QuantizedConv2D(input=x, filter=w, {bounds}, strides=[1, {stride}, {stride}, 1], padding='{padding}')"
    )
    assert "ConvInteger" in check(expression, "xw", x=levels(*IMAGES), w=levels(3, 2, 3, 4))


@pytest.mark.parametrize(
    "script", ["quantize_nodes", "quantize_weights(minimum_size=9) quantize_nodes(fallback_min=-9, fallback_max=9)"]
)
def test_what_quantize_nodes_writes(script):
    def network(tf, x):
        x = tf.nn.relu6(tf.nn.bias_add(tf.nn.conv2d(x, random(3, 3, 3, 4), 1, "SAME"), random(4)))
        x = tf.concat([tf.nn.max_pool(x, 2, 2, "SAME"), tf.nn.avg_pool(x, 3, 2, "SAME") * 0.5], 3)
        return tf.nn.relu(tf.reshape(x, [-1, 128]) @ random(128, 5) + random(5))

    quantized = ours(tf_graph(network, x=(np.float32, [None, *IMAGES[1:]])), script)
    counts = check_exactly(quantized, [{"x": random(*IMAGES)}, {"x": random(1, *IMAGES[1:]) * 9}])
    assert "QuantizedConv2D" in op_types(quantized) and counts["ConvInteger"] == counts["MatMulInteger"] == 1


def test_weights_with_a_range_for_each_channel_stay_quantized():
    def build(tf, x):
        return x @ tf.dequantize(tf.constant(levels(4, 3), tf.quint8), [-1.0, 0, 1], [1.0, 2, 3], axis=1)

    message, x = tf_graph(build, x=(np.float32, [2, 4])), random(2, 4)
    converted = gir.convert(gir.load(message), "onnx")
    assert converted.operator_counts()["DequantizeLinear"] == 1
    np.testing.assert_allclose(run(gir.to_message(converted), {"x:0": x}), run(message, {"x": x}), atol=1e-5)
