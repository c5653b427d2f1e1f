"""Quantized ONNX and TensorFlow models become TFLite's integer operators."""

import warnings

import litert
import numpy as np
import pytest
from quantized import loaded, session
from referees import random

import gir
from gir.ops.layers import Unpacked

RNG = np.random.default_rng(0)


def grid(name, scale, zero, dtype):
    return {f"{name}s": np.float32(scale), f"{name}z": np.asarray(zero + 128 * (dtype == "uint8"), dtype)}


def through(name, levels=None):
    """`name` rounded, which is then called `name_`."""
    levels = f"{levels or name}s, {levels or name}z"
    return f"{name}q = QuantizeLinear({name}, {levels})  {name}_ = DequantizeLinear({name}q, {levels})\n"


def stored(name, *shape, axis=None, zero=0, bits=8):
    count, shift = () if axis is None else shape[axis], 8 - bits
    levels = (RNG.integers(-127, 128, shape) >> shift) + 128 * bool(zero)
    dtype = np.uint8 if zero else np.int8
    scales = np.float32(RNG.uniform(1, 2, count) / 600 * 2**shift)
    return {f"{name}q": levels.astype(dtype), f"{name}s": scales, f"{name}z": np.full(count, zero, dtype)}


def network(dtype, by_channel=True, zero=0):
    first, last = (0, 1) if by_channel else (None, None)
    return loaded(
        f"""g (float[n,3,13,13] x) => (float[n,5] y_) {{ {through("x")}
            u = DequantizeLinear<axis=0>(uq, us, uz)  k = DequantizeLinear<axis=0>(kq, ks, kz)
            w = DequantizeLinear<axis=1>(wq, ws, wz)
            c = Conv<pads=[2,2,2,2], strides=[2,2]>(x_, u, bias)  a = Relu(c)  {through("a")}
            p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(a_)  {through("p", "a")}
            e = Conv<pads=[1,1,1,1], group=8>(p_, k)  d = Clip(e, none, six)  {through("d")}
            s = Add(d_, p_)  {through("s")}  j = Concat<axis=1>(s_, d_)  {through("j", "s")}
            m = GlobalAveragePool(j_)  {through("m")}  f = Flatten(m_)
            t = MatMul(f, w)  y = Add(t, shift)  {through("y")} }}""",
        **stored("u", 8, 3, 3, 3, axis=first, zero=zero),
        **stored("k", 8, 1, 3, 3, axis=first, zero=zero),
        **stored("w", 16, 5, axis=last, zero=zero),
        **grid("x", 0.03, 3, dtype) | grid("a", 0.02, -100, dtype) | grid("d", 0.03, -120, dtype),
        **grid("s", 0.04, -128, dtype) | grid("m", 0.02, -128, dtype) | grid("y", 0.03, 0, dtype),
        bias=random(8) / 4,
        shift=random(5) / 4,
        none=np.float32(0),
        six=np.float32(6),
    )


def converted(model, **options):
    with warnings.catch_warnings(record=True, action="always") as notes:
        return gir.convert(model, "tflite", **options), " ".join(str(note.message) for note in notes)


def in_float(model):
    nodes = (node for node in model.graph if node.inputs and node.output.dtype.is_float)
    return sorted(node.op_type for node in nodes)


def assert_near(original, result, x, step, steps=1):
    wanted = session(original, optimized=False).run(None, {"x": x})[0]
    for xnnpack in (False, True):
        given = litert.run(result, [x], xnnpack)[0]
        assert given.dtype == wanted.dtype and np.abs(given.astype(float) - wanted).max() < (steps + 0.01) * step
    assert np.ptp(wanted) > 20 * step


@pytest.mark.parametrize(("dtype", "by_channel"), [("int8", True), ("uint8", True), ("uint8", False)])
def test_qdq(dtype, by_channel):
    result, notes = converted(original := network(dtype, by_channel))
    assert in_float(result) == ["DEQUANTIZE"] and not notes
    assert not {"RELU", "RELU6"} & result.operator_counts().keys()
    assert result.operator_counts()["TRANSPOSE"] == 1
    assert not [node for node in result.graph if node.output.dtype.name == "uint8"]
    assert_near(original, result, random(3, 3, 13, 13), 0.03)
    again = gir.load(gir.to_bytes(result))
    gir.optimize(again)
    assert np.array_equal(*(litert.run(each, [random(2, 3, 13, 13)])[0] for each in (result, again)))


@pytest.mark.parametrize(("device", "signed"), [(None, 1), ("cpu", 1), ("cpu-vnni", 3), ("tensorrt", 3)])
def test_weights_come_back_unsigned_where_their_products_may_saturate(device, signed, monkeypatch):
    monkeypatch.setitem(globals(), "RNG", np.random.default_rng(0))  # The same weights for each device.
    lite, x = converted(original := network("int8"))[0], random(3, 3, 13, 13)
    result = gir.convert(lite, "onnx", device=device)
    weights = [node.operands[0] for node in result.graph if node.op_type == "DequantizeLinear"]
    dtypes = [w.dtype.name for w in weights if w.tensor and w.rank > 1]
    assert (dtypes.count("int8"), dtypes.count("uint8")) == (signed, 3 - signed)
    for optimized in (False, True) if signed == 1 else (False,):
        np.testing.assert_allclose(
            session(result, None, optimized).run(None, {"x": x}), litert.run(lite, [x]), 0, 0.031
        )
    again, notes = converted(result)
    assert in_float(again) == ["DEQUANTIZE"] and not notes
    assert_near(original, again, x, 0.03)


def test_weights_with_a_zero_point():
    original, x = network("uint8", by_channel=False, zero=100), random(3, 3, 13, 13)
    result, notes = converted(original)
    assert "CONV_2D" in in_float(result) and "--fast-math" in notes
    assert_near(original, result, x, 0.03)
    result, notes = converted(original, fast_math=True)
    assert in_float(result) == ["DEQUANTIZE"] and not notes
    assert_near(original, result, x, 0.03)


def test_a_layer_that_has_no_kernel_stays_in_float():
    result, notes = converted(original := network("uint8", zero=100), fast_math=True)
    assert "CONV_2D" in in_float(result) and "no zero point" in notes
    assert_near(original, result, random(3, 3, 13, 13), 0.03)


@pytest.mark.parametrize(
    ("scale", "fast_math", "is_integer"),
    [(1 / 256, False, True), (1 / 255, False, False), (1 / 255, True, True), (1 / 999, True, False)],
)
def test_a_scale_that_the_kernel_dictates(scale, fast_math, is_integer):
    original = loaded(
        f"g (float[4,9] x) => (float[4,9] y_) {{ {through('x')}  y = Sigmoid(x_)  {through('y')} }}",
        **grid("x", 0.03, 3, "uint8") | grid("y", scale, -128, "uint8"),
    )
    result, _ = converted(original, fast_math=fast_math)
    assert ("LOGISTIC" not in in_float(result)) == is_integer
    assert_near(original, result, random(4, 9), scale)


def test_qoperator_with_integer_ports_in_an_old_opset():
    original = loaded(
        """g (uint8[n,3,8,8] x) => (uint8[n,5] y) {
            c = QLinearConv<pads=[1,1,1,1]>(x, xs, xz, uq, us, uz, cs, cz, bias)
            p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)  f = Flatten(p)
            y = QLinearMatMul(f, cs, cz, wq, ws, wz, ys, yz) }""",
        12,
        **stored("u", 4, 3, 3, 3, axis=0, bits=7) | stored("w", 64, 5, bits=7),  # The referee saturates without VNNI.
        **grid("x", 0.01, 3, "uint8") | grid("c", 0.02, -30, "uint8") | grid("y", 0.05, 0, "uint8"),
        bias=np.int32([900, -4000, 0, 77]),
    )
    x = RNG.integers(256, size=(3, 3, 8, 8)).astype(np.uint8)
    result, notes = converted(original)
    assert "CONV_2D" in in_float(result) and "--fast-math" in notes
    assert_near(original, result, x, 1)
    result, notes = converted(original, fast_math=True)
    assert not in_float(result) and not notes
    assert_near(original, result, x, 1)


def test_fake_quantization():
    import tensorflow as tf

    fake, w, k = tf.quantization, random(3, 3, 3, 8) / 4, random(3, 3, 8, 1) / 3
    peaks = np.abs(w).max((0, 1, 2))

    @tf.function(input_signature=[tf.TensorSpec([None, 9, 9, 3], name="x")])
    def call(x):
        x = fake.fake_quant_with_min_max_args(x, -3.1, 2.7)
        filters = fake.fake_quant_with_min_max_vars_per_channel(w, -peaks, peaks, narrow_range=True)
        x = tf.nn.relu(tf.nn.conv2d(x, filters, 1, "SAME") * np.abs(random(8)) + random(8))
        x = fake.fake_quant_with_min_max_vars(x, 0.0, 5.0, num_bits=7)
        x = tf.nn.depthwise_conv2d(x, fake.fake_quant_with_min_max_args(k, -1, 1, narrow_range=True), [1] * 4, "SAME")
        return fake.fake_quant_with_min_max_args(x, -6, 6)

    result, _ = converted(gir.load(call.get_concrete_function().graph.as_graph_def()), outputs=["Identity"])
    assert in_float(result) == ["DEQUANTIZE"]
    x = random(2, 9, 9, 3)
    for xnnpack in (False, True):
        apart = np.abs(litert.run(result, [x], xnnpack)[0] - call(x).numpy()) * 255 / 12
        assert apart.max() < 1.01 and apart.mean() < 0.02


def test_optimizing_keeps_floats_between_quantizers():
    model = gir.convert(network("int8"), "tflite", skip=["fuse_integers"])
    gir.optimize(model)
    assert "CONV_2D" in in_float(model)


def test_half_weights():
    original = loaded(
        """g (float[n,3,8,8] x) => (float[n,40] y) { c = Conv(x, u, b)  r = Relu(c)  f = Flatten(r)
            g = Gemm(f, w, shift)  h = MatMul(g, huge)  y = Mul(h, tiny) }""",
        u=random(8, 3, 3, 3),
        b=random(8),
        w=random(288, 40),
        shift=random(40),
        huge=random(40, 40) * 1e6,
        tiny=random(40),
    )
    single, (half, notes) = gir.convert(original, "tflite"), converted(original, dtype="float16")
    assert sum(isinstance(node.op, Unpacked) for node in half.graph) == 2 and not notes
    assert half.operator_counts() - single.operator_counts() == {"DEQUANTIZE": 2}
    assert len(gir.to_bytes(half)) < 0.6 * len(gir.to_bytes(single))
    wanted = litert.run(single, [x := random(2, 3, 8, 8)])[0]
    for xnnpack in (False, True):
        assert np.abs(litert.run(half, [x], xnnpack)[0] - wanted).max() < 2e-3 * np.abs(wanted).max()
    gir.optimize(single, dtype="float16")
    assert single.operator_counts() == half.operator_counts()
    with pytest.raises(gir.GirError, match="TFLite has no bfloat16"):
        gir.convert(original, "tflite", dtype="bfloat16")
