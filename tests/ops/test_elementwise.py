"""Elementwise operators and reductions: evaluated, and converted both ways, against the real runtimes."""

import math

import numpy as np
import onnx
import pytest
from expressions import SPECIAL, onnx_case, tf_case
from referees import check_convert, check_meaning, onnx_model, random, run
from releases import needs_pinned

import gir
from gir.ops.elementwise import Erf

COLUMN = SPECIAL[:, None]
INTEGERS = np.array([-9, -7, -2, -1, 1, 2, 3, 7, 100])
CUBE = random(2, 3, 4)


def check(model, feeds, opset=18):
    check_meaning(model, feeds)
    check_convert(model, feeds, opset=opset)


@pytest.mark.parametrize(
    "op",
    [
        *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Reciprocal", "Sqrt", "Exp", "Log", "Erf", "Sin", "Cos"),
        *("Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh"),
        *("Asinh", "Acosh", "Atanh", "Relu", "Sigmoid", "Softplus", "Softsign", "Mish", "HardSwish", "IsNaN"),
        *("IsInf", "Elu", "Selu", "Gelu", "Clip"),
        *("LeakyRelu<alpha=-2.0>", "ThresholdedRelu<alpha=0.5>", "Elu<alpha=2.0>", "Celu<alpha=2.0>"),
        *("Selu<alpha=2.0, gamma=3.0>", "HardSigmoid", "Shrink<lambd=1.0, bias=0.5>", "IsInf<detect_negative=0>"),
        *('Gelu<approximate="tanh">', "Cast<to=9>", "Cast<to=10>", "Dropout"),
    ],
)
def test_onnx_function(op):
    model, feeds = onnx_case(f"y = {op}(x)", x=SPECIAL[:-1])
    check(model, feeds)


@pytest.mark.parametrize(
    "op",
    [
        *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Rint", "Reciprocal", "Square", "Sqrt", "Rsqrt", "Exp"),
        *("Expm1", "Log", "Log1p", "Erf", "Erfc", "Sin"),
        *("Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "Sigmoid"),
        *("IsNan", "IsInf", "IsFinite"),
    ],
)
def test_tf_function(op):
    check(*tf_case(f"raw.{op}(x=x)", x=SPECIAL[:-1]))


@pytest.mark.parametrize("op", ["Relu", "Relu6", "Elu", "Selu", "LeakyRelu", "Softplus", "Softsign"])
def test_tf_activation(op):
    check(*tf_case(f"raw.{op}(features=x)", x=SPECIAL))


@pytest.mark.parametrize("op", ["Expm1", "Log1p"])
def test_tiny_arguments_keep_their_precision(op):
    check_convert(*tf_case(f"raw.{op}(x=x) / x", x=np.float32([1e-20, -1e-9, 3e-7, 1e-4, -1e-3])))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erf_is_accurate(dtype):
    x = np.concatenate([np.linspace(-7, 7, 20001), np.logspace(-30, 0, 100)]).astype(dtype)
    np.testing.assert_allclose(Erf().evaluate(x), [math.erf(v) for v in x], rtol=2 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "op",
    ["Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean", "Equal", "Less", "LessOrEqual", "Greater", "Mod<fmod=1>"],
)
def test_onnx_binary(op):
    check(*onnx_case(f"y = {op}(a, b)", a=COLUMN, b=SPECIAL))


@pytest.mark.parametrize(
    "op",
    [
        "AddV2",
        "RealDiv",
        "FloorDiv",
        "FloorMod",
        "Mod",
        "Maximum",
        "SquaredDifference",
        "NotEqual",
        "GreaterEqual",
        "MulNoNan",
        "Xlogy",
    ],
)
def test_tf_binary(op):
    check(*tf_case(f"raw.{op}(x=a, y=b)", a=COLUMN, b=SPECIAL))


@pytest.mark.parametrize("expression", ["tf.atan2(a, b)", "tf.div_no_nan(a, b)", "tf.math.xdivy(a, b)"])
def test_tf_quotients(expression):
    check(*tf_case(expression, a=COLUMN, b=SPECIAL))


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16])
def test_integers(dtype):
    a, b = INTEGERS[:, None].astype(dtype), INTEGERS.astype(dtype)
    body = "y = Div(a, b) y1 = Mod(a, b) y2 = Mod<fmod=1>(a, b) y3 = BitwiseXor(a, b) y4 = Abs(a) y5 = Mul(a, b)"
    check(*onnx_case(body, a=a, b=b))
    operators = "a // b, a % b, tf.truncatediv(a, b), tf.maximum(a, b), tf.where_v2(a < b, a, b), tf.nn.relu6(a)"
    check(*tf_case(operators, a=a, b=b))


def test_remainder_of_large_integers():
    check(*tf_case("tf.truncatemod(a, b), a // b", a=np.int64([2**60 + 1, -(2**60) - 3]), b=np.int64([7, 5])))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64])
def test_shifts_by_any_count(dtype):
    a, b = np.array([[1], [-77]]).astype(dtype), np.array([-1, 0, 1, 31, 32, 40]).astype(dtype)
    check(*tf_case("tf.bitwise.left_shift(a, b), tf.bitwise.right_shift(a, b)", a=a, b=b))
    check(*onnx_case('y = BitShift<direction="LEFT">(a, b) y1 = BitShift<direction="RIGHT">(a, b)', 28, a=a, b=b))


@pytest.mark.parametrize(
    ("body", "opset", "feeds"),
    [
        ("y = Pow(a, b)", 21, {"a": np.float32([2, -3]), "b": np.int64([-2, 3])}),
        ("y = Pow(a, b)", 21, {"a": np.int32([2, 9]), "b": np.float32([3, 0.5])}),
        ("y = Clip<min=-1.0>(x)", 9, {"x": SPECIAL}),
        ("y = Clip(x, a, b)", 21, {"x": SPECIAL, "a": np.float32(2), "b": np.float32(1)}),
        ("y = Max(a, b, x) y1 = Mean(a, b, x) y2 = Sum(a)", 21, {"a": CUBE, "b": CUBE[0], "x": CUBE[1, 1]}),
        ("y = PRelu(x, c)", 21, {"x": CUBE, "c": random(3, 1)}),
        ("y = CastLike(x, a)", 21, {"x": CUBE * 9, "a": np.int8([1])}),
        ("t = Cast<to=17>(x) y = Cast<to=1>(t)", 21, {"x": SPECIAL * 40}),
        ("y, y1 = Dropout(x)", 21, {"x": CUBE}),
        ("y = Xor(a, b) y1 = Or(a, b) y2 = ReduceMax(a)", 21, {"a": CUBE > 0, "b": CUBE[0] > 0}),
        ("y = ReduceSum<axes=[-1, 0], keepdims=0>(x)", 11, {"x": CUBE}),
        ("y = ReduceL1<noop_with_empty_axes=1>(x)", 21, {"x": CUBE}),
        ("y = ReduceMean(x, c)", 21, {"x": INTEGERS[:4].astype(np.int32), "c": [0]}),
        ("y = ReduceMax(x, c) y1 = ReduceProd(x, c)", 21, {"x": CUBE[:, :0], "c": [1]}),
        ("y = ReduceLogSumExp(x, c)", 21, {"x": np.float32([[500, 501], [-np.inf, -np.inf]]), "c": [1]}),
        ("y = ArgMax<axis=-1, select_last_index=1>(x) y1 = ArgMin<keepdims=0>(x)", 21, {"x": np.sign(CUBE)}),
        ("y = CumSum<exclusive=1, reverse=1>(x, a)", 21, {"x": CUBE, "a": np.int64(-2)}),
        ("y, y1 = TopK<axis=1, largest=0>(x, c)", 21, {"x": np.sign(CUBE), "c": [2]}),
        ("y, y1 = TopK<largest=0>(x, c)", 21, {"x": np.int32([0, -(2**31), 5, 0]), "c": [3]}),
        ("y, y1 = TopK<k=2>(x)", 9, {"x": CUBE}),
    ],
)
def test_onnx_forms(body, opset, feeds):
    check(*onnx_case(body, opset, **feeds))


@pytest.mark.parametrize("op", ["Sum", "Prod", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"])
def test_onnx_reduction(op):
    body = f"y = Reduce{op}(x) y1 = Reduce{op}<keepdims=0>(x, c) t = Reduce{op}(x, axis) y2 = ReduceSum(t, c1)"
    check(*onnx_case(body, x=np.abs(CUBE), c=[2, -3], c1=[0], axis=np.int64([1])))


@pytest.mark.parametrize(
    ("expression", "feeds"),
    [
        ("tf.where(a, x, -x)", {"a": np.array([True, False]), "x": CUBE}),
        ("tf.where_v2(x > 0, x > 1, x < -1)", {"x": CUBE}),
        ("tf.add_n([x, x * x, -x])", {"x": CUBE}),
        ("raw.ClipByValue(t=x, clip_value_min=-1., clip_value_max=2.)", {"x": SPECIAL}),
        ("tf.reduce_all(x, 1), tf.reduce_any(x, 0), tf.reduce_all(x[:0], 0)", {"x": CUBE > -0.5}),
        ("tf.reduce_sum(x, []), tf.reduce_min(x, [-1], True), tf.math.reduce_euclidean_norm(x, 1)", {"x": CUBE}),
        ("tf.reduce_mean(x, axis)", {"x": CUBE, "axis": np.array(1, np.int32)}),
        ("tf.reduce_sum(x), tf.reduce_max(x)", {"x": np.int16([30000, -300])}),
        ("tf.argmax(x, -1, output_type=tf.int32), tf.argmin(x, 1), tf.cumsum(x, 1, True)", {"x": np.sign(CUBE)}),
        ("tuple(tf.nn.top_k(x, k))", {"x": CUBE, "k": np.array(2, np.int32)}),
        ("tf.nn.l2_loss(x), tf.check_numerics(x, 'x')", {"x": CUBE}),
        ("tuple(raw.SoftmaxCrossEntropyWithLogits(features=x, labels=x * x))", {"x": CUBE[0]}),
        (
            "tuple(raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=a))",
            {"x": CUBE[0], "a": np.int32([3, 0, 1])},
        ),
    ],
)
def test_tf_forms(expression, feeds):
    check(*tf_case(expression, **feeds))


def test_gradients():
    names = ["sigmoid", "tanh", "sqrt", "rsqrt", "reciprocal"]
    names += ["nn.relu", "nn.relu6", "nn.leaky_relu", "nn.elu", "nn.selu"]
    gradients = ", ".join(f"tf.gradients(tf.{name}(x), x, x + 2)" for name in names)
    check(*tf_case(f"{gradients}, raw.SoftplusGrad(gradients=x + 2, features=x)", x=CUBE))


def test_bitcast():
    check_meaning(
        *tf_case("tf.bitcast(x, tf.uint8), tf.bitcast(x, tf.int32), tf.bitcast(x, tf.int64)", x=CUBE[..., :2])
    )
    needs_pinned("onnx", "1.18 lacks opset 26")
    check(*tf_case("tf.bitcast(x, tf.int32)", x=CUBE), opset=26)


@pytest.mark.parametrize(
    ("attrs", "scale", "zero"),
    [
        ("", np.float32(0.01), np.uint8(100)),
        ("<axis=-2>", np.float32([0.01, 0.02, 0.5]), np.int8([-3, 0, 7])),
        ("<axis=2, block_size=3>", np.abs(random(2, 3, 2)) / 9, np.arange(12, dtype=np.int16).reshape(2, 3, 2)),
    ],
)
def test_linear_quantization(attrs, scale, zero):
    body = f"y = QuantizeLinear{attrs}(x, c, c0) y1 = DequantizeLinear{attrs}(y, c, c0)"
    check(*onnx_case(body, x=CUBE, c=scale, c0=zero))


@pytest.mark.parametrize("x", [CUBE, np.abs(CUBE), 0 * CUBE])
def test_dynamic_quantization(x):
    check(*onnx_case("y, y1, y2 = DynamicQuantizeLinear(x)", x=x))


@pytest.mark.parametrize(
    ("body", "data", "weights"),
    [
        ("y = MatMulInteger(x, c, c_xz, c_wz)", (2, 3, 4), (4, 2)),
        ("y = QLinearMatMul(x, c_s, c_xz, c, c_ws, c_wz, c_s, c_xz)", (3, 4), (4, 2)),
        ("y = ConvInteger<pads=[1, 0, 1, 0]>(x, c, c_xz)", (1, 3, 4, 4), (2, 3, 3, 3)),
        ("y = QLinearConv<pads=[1, 1, 1, 1]>(x, c_s, c_xz, c, c_ws, c_z, c_s, c_xz, c_b)", (1, 3, 4, 4), (2, 3, 3, 3)),
    ],
)
def test_integer_products(body, data, weights):
    x, w = (np.uint8(np.abs(40 * random(*shape))) for shape in (data, weights))
    scales = {"c_s": np.float32(0.11), "c_ws": np.float32([0.0031, 0.0073])}
    zeros = {"c_xz": np.uint8(30), "c_wz": np.uint8([9, 40]), "c_z": np.uint8(20), "c_b": np.int32([500, -70])}
    check(*onnx_case(body, x=x, c=w, **scales, **zeros))


def test_packed_weights_convert():
    weights = np.arange(-8, 8).astype(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))
    check(*onnx_case("w = DequantizeLinear(c, c1) y = Mul(x, w)", x=random(16), c=weights, c1=np.float32(0.5)))


@pytest.mark.parametrize(("low", "high"), [(-1.0, 2.0), (0.5, 1.0), (-3.0, -0.1), (-1.0, 1.0)])
@pytest.mark.parametrize("options", ["", "4, True"])
def test_fake_quantization(low, high, options):
    calls = (
        f"tf.fake_quant_with_min_max_args(x, {low}, {high}, {options})",
        f"tf.fake_quant_with_min_max_vars(x, {low}, {high}, {options})",
        f"tf.fake_quant_with_min_max_vars_per_channel(x, [{low}, 0., -4.], [{high}, 0., 1.], {options})",
        f"tf.quantization.quantize_and_dequantize(x, {low}, {high}, range_given=True, narrow_range={bool(options)})",
        f"tf.quantization.quantize_and_dequantize_v2(x * x, 0, 0, signed_input={bool(options)}, num_bits=5)",
    )
    check(*tf_case(", ".join(calls), x=random(200, 3)))


@pytest.mark.parametrize("mode", ["MIN_COMBINED", "MIN_FIRST", "SCALED"])
@pytest.mark.parametrize(("dtype", "values"), [("quint8", [0, 1, 128, 255]), ("qint8", [-128, -1, 0, 127])])
def test_tf_dequantize(mode, dtype, values):
    check(
        *tf_case(
            f"x * tf.dequantize(tf.constant(np.{dtype[1:]}({values}), tf.{dtype}), -1.3, 2.9, '{mode}')", x=random(4)
        )
    )


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = DFT(x) y1 = DFT<inverse=1, axis=2>(x, c) y2 = DFT(x, c)", (2, 8, 5, 2)),
        ("y = DFT(x) y1 = DFT<onesided=1>(x, c) y2 = DFT<onesided=1, axis=2>(x, c)", (2, 8, 5, 1)),
        ("y = DFT<onesided=1, inverse=1>(x) y1 = DFT<onesided=1, inverse=1>(x, c)", (2, 5, 2)),
        ("y = STFT(x, c_step, c_window) y1 = STFT<onesided=0>(x, c_step, , c)", (2, 20, 1)),
    ],
)
def test_fourier_transforms(body, shape):
    if "onesided=1, inverse=1" in body:
        needs_pinned("onnx", "1.18 infers no type for an inverse of one side")
    model, feeds = onnx_case(body, 18, x=random(*shape), c=6, c_step=3, c_window=random(6))
    model.graph.input[0].type.tensor_type.shape.dim[-1].dim_value = shape[-1]
    check(model, feeds)


@pytest.mark.parametrize("part", ["tf.abs", "tf.real", "tf.imag", "tf.angle"])
def test_spectrograms(part):
    check(*tf_case(f"{part}(tf.signal.rfft(x, [8])), {part}(tf.signal.rfft(x, [11]))", x=random(2, 3, 10)))


def test_random_draws_convert_with_their_distribution():
    model, feeds = onnx_case("y = RandomNormalLike<mean=5.0, scale=2.0>(x)", x=random(20000))
    (draws,) = run(gir.to_message(gir.convert(gir.load(model), "graphdef")), feeds, ["y"])
    assert (draws.mean(), draws.std()) == pytest.approx((5, 2), abs=0.15)
    graph, feeds = tf_case("tf.random_uniform(tf.shape(x), 2, 4)", x=random(20000))
    (draws,) = run(gir.to_message(gir.convert(gir.load(graph), "onnx", outputs=["y"])), {"x:0": feeds["x"]})
    assert (draws.min(), draws.mean(), draws.max()) == pytest.approx((2, 3, 4), abs=0.05)
    graph, _ = tf_case("tf.random_uniform([9999], -1, 2, tf.int32)")
    (draws,) = run(gir.to_message(gir.convert(gir.load(graph), "onnx", outputs=["y"])), {})
    assert set(draws) == {-1, 0, 1}


@pytest.mark.parametrize(
    "op",
    [
        *("com.microsoft.Gelu", "com.microsoft.FastGelu", "com.microsoft.QuickGelu"),
        *("Affine<alpha=2.0, beta=3.0>", "ImageScaler<scale=2.0, bias=[1.0, 2.0]>"),
    ],
)
def test_operators_outside_the_standard(op):
    model = onnx_model(f"g (float[n,2,3,4] x) => (float[n,2,3,4] y) {{ y = {op}(x) }}", 9)
    model.opset_import.add(domain="com.microsoft", version=1)
    check(model, {"x": CUBE[None]})


@pytest.mark.parametrize(
    ("expression", "x", "reason"),
    [("tf.random_uniform(tf.shape(x), seed=1)", CUBE, "seed"), ("tf.erf(x)", CUBE.astype(np.float64), "float64")],
)
def test_what_cannot_be_exact_is_refused(expression, x, reason):
    with pytest.raises(gir.GirError, match=reason):
        gir.convert(gir.load(tf_case(expression, x=x)[0]), "onnx", outputs=["y"])


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        ("e = Equal(s, minus) y = Where(e, two, s)", "[n, 6]"),
        ("t = Mul(s, two) u = Neg(t) y = Div(u, two)", "[-n, -6]"),
        ("t = Add(s, two) y = Max(t, two)", "[n+2, 8]"),
        ("y = ReduceProd(s)", "[6*n]"),
        ("e = Equal(s, two) y = Where(e, minus, s)", "[?, ?]"),
        ("e = Less(s, two) y = Where(e, minus, s)", "[?, ?]"),
    ],
)
def test_symbolic_sizes(body, wanted):
    model = onnx_model(f"g (float[n,6] x) => (int64[k] y) {{ s = Shape(x) {body} }}", minus=-1, two=2)
    assert str(list(gir.load(model).graph.value("y").entries())) == wanted
