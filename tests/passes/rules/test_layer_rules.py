"""The rules that fold into layers or recognize them. Each case names the operators that must be left."""

from collections import Counter

import numpy as np
import onnx
import pytest
from referees import check_convert, check_optimize, onnx_model, random, tf_graph

import gir

W, DEPTHWISE, MATRIX = random(3, 3, 4, 6), random(3, 3, 4, 2), random(4, 4)


def statistics(channels):
    return [random(channels, seed=seed) for seed in range(3)] + [abs(random(channels, seed=3)) + 0.1]


def conv(tf, x, w=W, padding="SAME", **options):
    return tf.nn.conv2d(x, w, 1, padding, **options)


def norm(tf, x, is_training=False, **options):
    channels = x.shape[1 if options else -1]
    return tf.nn.fused_batch_norm(x, *statistics(channels), is_training=is_training, **options)[0]


def pad(tf, x, before=1, after=1, **options):
    return tf.pad(x, [[0, 0], [before, after], [before, after], [0, 0]], **options)


def twice(build):
    return lambda tf, x: (lambda y: [y, norm(tf, y)])(build(tf, x))


def keras_layer_norm(tf, x, scale=1.0):
    rows = tf.reduce_prod(tf.shape(x)[:3])
    flat = tf.reshape(x, [1, rows, 4, 1])
    y = tf.nn.fused_batch_norm(flat, tf.fill([rows], scale), tf.fill([rows], 0.0), data_format="NCHW")[0]
    return tf.reshape(y, tf.shape(x)) * random(4) + random(4, seed=1)


def attention_scores(tf, x):
    return tf.matmul(tf.einsum("abcd,de->abce", x, MATRIX) + random(4), tf.tanh(x), transpose_b=True) / 3


TF_CASES = {
    "batch norm": (lambda tf, x: norm(tf, tf.nn.bias_add(conv(tf, x), random(6))), "Conv2D BiasAdd"),
    "scale and shift": (lambda tf, x: random(6) - random(1, 1, 1, 6) * conv(tf, x) / 3, "Conv2D BiasAdd"),
    "shift becomes a bias": (lambda tf, x: conv(tf, x) + random(1, 1, 6), "Conv2D BiasAdd"),
    "multiplier": (
        lambda tf, x: norm(tf, tf.nn.depthwise_conv2d(x, DEPTHWISE, [1] * 4, "SAME")),
        "DepthwiseConv2dNative BiasAdd",
    ),
    "groups, which cannot fuse a BiasAdd": (lambda tf, x: norm(tf, conv(tf, x, random(1, 1, 2, 6))), "Conv2D AddV2"),
    "transposed": (
        lambda tf, x: norm(tf, tf.nn.conv2d_transpose(x, random(3, 3, 5, 4), [2, 12, 12, 5], 2)),
        "Conv2DBackpropInput BiasAdd",
    ),
    "concat": (
        lambda tf, x: norm(tf, tf.concat([conv(tf, x), conv(tf, x, random(1, 1, 4, 2))], 3)),
        "Conv2D Conv2D BiasAdd BiasAdd ConcatV2",
    ),
    "atrous": (lambda tf, x: norm(tf, tf.nn.atrous_conv2d(x, W, 2, "SAME")), "Conv2D BiasAdd"),
    "atrous depthwise": (
        lambda tf, x: norm(tf, tf.nn.depthwise_conv2d(x, DEPTHWISE, [1] * 4, "SAME", rate=[2, 2])),
        "SpaceToBatchND DepthwiseConv2dNative BiasAdd BatchToSpaceND",
    ),
    "second reader": (twice(conv), "Conv2D FusedBatchNormV3"),
    "training": (lambda tf, x: norm(tf, conv(tf, x), True), "Conv2D FusedBatchNormV3"),
    "other layout": (lambda tf, x: norm(tf, conv(tf, x), data_format="NCHW"), "Conv2D FusedBatchNormV3"),
    "scale along the width": (lambda tf, x: conv(tf, x) * random(6, 1), "Conv2D Mul"),
    "infinite scale": (lambda tf, x: conv(tf, x) * np.inf, "Conv2D Mul"),
    "shifts that absorb": (lambda tf, x: tf.nn.bias_add(conv(tf, x), [1e8] * 6) - 1e8, "Conv2D BiasAdd Sub"),
    "half overflow": (
        lambda tf, x: conv(tf, tf.cast(tf.tanh(x) / 1e3, "half"), (W * 100).astype("half")) * 1e3,
        "Tanh RealDiv Cast Conv2D Mul",
    ),
    "scale before": (lambda tf, x: conv(tf, x * random(4), random(3, 3, 2, 6)), "Conv2D"),
    "norm before": (lambda tf, x: conv(tf, norm(tf, x), padding="VALID"), "Conv2D BiasAdd"),
    "norm before padding": (lambda tf, x: conv(tf, norm(tf, x)), "FusedBatchNormV3 Conv2D"),
    "transpose_b": (lambda tf, x: tf.matmul(x, MATRIX, transpose_b=True) * random(4), "Einsum"),
    "einsum": (lambda tf, x: tf.einsum("abcd,fde->aebcf", x, random(2, 4, 3)) * random(3, 1, 1, 2), "Einsum"),
    "einsum, scaled elsewhere": (lambda tf, x: tf.einsum("abcd,de->aebc", x, MATRIX) * random(6), "Einsum Mul"),
    "attention's factor": (attention_scores, "Einsum AddV2 Tanh BatchMatMulV2"),
    "pad": (lambda tf, x: conv(tf, pad(tf, x, 2, 0)), "Conv2D"),
    "pad with ones": (lambda tf, x: conv(tf, pad(tf, x, constant_values=1)), "PadV2 Conv2D"),
    "pad that is SAME": (
        lambda tf, x: tf.nn.depthwise_conv2d(pad(tf, x, 0, 1), DEPTHWISE, [1, 2, 2, 1], "VALID"),
        "DepthwiseConv2dNative",
    ),
    "explicit depthwise, which can crash": (
        lambda tf, x: tf.nn.depthwise_conv2d(pad(tf, x, 2, 1), DEPTHWISE, [1] * 4, "VALID"),
        "Pad DepthwiseConv2dNative",
    ),
    "pad that TFLite needs apart": (
        lambda tf, x: tf.nn.max_pool2d(pad(tf, x, constant_values=-np.inf), 3, 2, "VALID"),
        "PadV2 MaxPool",
    ),
    "pad that can win": (lambda tf, x: tf.nn.max_pool2d(pad(tf, x), 3, 1, "VALID"), "Pad MaxPool"),
    "transposed operands": (lambda tf, x: tf.linalg.matrix_transpose(x) @ tf.tanh(x), "Tanh BatchMatMulV2"),
    "transposed product": (lambda tf, x: tf.linalg.matrix_transpose(tf.matmul(x, x, True)), "BatchMatMulV2"),
    "other transpose": (lambda tf, x: tf.matmul(tf.transpose(x, [0, 2, 1, 3]), x, True), "Transpose BatchMatMulV2"),
    "transposes around einsum": (
        lambda tf, x: tf.transpose(tf.einsum("abcd,ebd->ace", tf.transpose(x, [1, 0, 2, 3]), random(3, 2, 4))),
        "Einsum",
    ),
    "transposed features": (
        lambda tf, x: tf.reshape(tf.tanh(tf.transpose(x, [0, 3, 1, 2])), [-1, 144]) @ random(144, 3),
        "Tanh Reshape MatMul",
    ),
    "transposed batch": (
        lambda tf, x: tf.reshape(tf.transpose(x, [3, 0, 1, 2]), [4, 72]) @ random(72, 3),
        "Transpose Reshape MatMul",
    ),
    "tensordot": (lambda tf, x: tf.tensordot(x, random(4, 3), 1), "Einsum"),
    "keras layer norm": (keras_layer_norm, "Mean Sub Square Mean AddV2 Rsqrt Mul Mul AddV2"),
    "scaled rows": (lambda tf, x: keras_layer_norm(tf, x, 2.0), "Reshape FusedBatchNormV3 Reshape Mul AddV2"),
}


def without_identities(left):
    return {op_type: count for op_type, count in left.items() if op_type != "Identity"}


@pytest.mark.parametrize("name", TF_CASES)
def test_tensorflow_rule(name):
    (build, expected), x = TF_CASES[name], random(2, 6, 6, 4)
    assert without_identities(check_optimize(tf_graph(build, x=x), {"x": x})) == Counter(expected.split())


CONSTANTS = {
    **dict(zip("stmv", statistics(4), strict=True)),
    "w": random(4, 4, 3, 3),
    "grouped": random(4, 2, 3, 3),
    "column": random(4, 1, 1),
    "row": random(6),
    "square": random(6, 6),
    "small": random(4, 4),
    "dense": random(4, 144),
    "wide": random(6, 12),
    "eps": np.float32(1e-3),
    "two": np.float32(2),
    "half": np.float32(0.5),
    "pads": [0, 0, 1, 2, 0, 0, 1, 0],
    "crops": [0, 0, -1, 0, 0, 0, 0, 0],
    "last": [-1],
    "space": [2, 3],
    "second": [1],
    "flat": [-1, 6],
    "back": [2, 4, 6, 6],
    "mixed": [4, 2, 6, 6],
    "heads": [2, 4, 6, 4, 3],
    "by_head": random(4, 1),
    "within_head": random(3),
}


def standardized(axes, other_axes=None):
    return f"""mean = ReduceMean(x, {axes}) d = Sub(x, mean) sq = Pow(d, two) var = ReduceMean(sq, {other_axes or axes})
        e = Add(var, eps) root = Sqrt(e) n = Div(d, root)"""


SPELLED = "ReduceMean Sub Pow ReduceMean Add Sqrt Div"
SHIFTED = "peak = ReduceMax(x, last) z = Sub(x, peak) e = Exp(z)"
FLAT = "f = Reshape(x, flat)"
ONNX_CASES = [
    ("c = Conv<group=2>(x, grouped, m) y = BatchNormalization(c, s, t, m, v)", "Conv"),
    ("c = ConvTranspose<group=2>(x, grouped) y = BatchNormalization(c, s, t, m, v)", "ConvTranspose"),
    ("c = Conv(x, w) d = Mul(column, c) y = Add(d, column)", "Conv"),
    ("c = Conv<pads=[1,1,1,1]>(x, w) y = Add(c, row)", "Conv Add"),
    ("n = BatchNormalization(x, s, t, m, v) d = Mul(n, column) y = Sub(d, two)", "BatchNormalization"),
    ("n = BatchNormalization(x, s, t, m, v) y = Conv<group=2>(n, grouped, t)", "Conv"),
    (
        "f = ReduceMax<keepdims=0>(x, space) n = BatchNormalization(f, s, t, m, v)"
        " y = Gemm<alpha=2.0, transB=1>(n, small, t)",
        "ReduceMax Gemm",
    ),
    ("e = Erf(x) p = Mul(x, e) h = Mul(p, half) y = MatMul(h, square)", "Erf Mul Mul MatMul"),
    (
        "p = MatMul(x, wide) q, k = Split<axis=3, num_outputs=2>(p) a = MatMul(q, k) y = Div(a, two)",
        "MatMul Split MatMul",
    ),
    (f"{FLAT} p = Gemm<beta=0.5, transB=1>(f, square, row) y = Mul(p, row)", "Reshape Gemm"),
    (f"{FLAT} p = MatMul(f, square) y = Add(f, p)", "Reshape Gemm"),
    (f"{FLAT} p = MatMul(f, square) y = Add(column, p)", "Reshape MatMul Add"),
    (f"{FLAT} p = Gemm<transB=1>(f, square, row) y = Reshape(p, back)", "MatMul Add"),
    (f"{FLAT} p = Gemm(f, square, row) y = Reshape(p, mixed)", "Reshape Gemm Reshape"),
    ("p = MatMul(x, wide) h = Reshape(p, heads) y = Mul(h, by_head)", "MatMul Reshape"),
    ("p = MatMul(x, wide) h = Reshape(p, heads) y = Mul(h, within_head)", "MatMul Reshape Mul"),
    ('y = Einsum<equation="abcd,ed->abce">(x, square)', "MatMul"),
    ('y = Einsum<equation="abcd,ed->abec">(x, square)', "Einsum"),
    ("p = Transpose<perm=[0,2,3,1]>(x) f = Flatten(p) y = Gemm<transB=1>(f, dense, m)", "Flatten Gemm"),
    ("p = Pad(x, pads) y = Conv<pads=[1,0,0,1]>(p, w)", "Conv"),
    ("p = Pad(x, crops) y = Conv<pads=[1,1,1,1]>(p, w)", "Pad Conv"),
    ("p = Pad(x, pads) y = AveragePool<kernel_shape=[3,3]>(p)", "AveragePool"),
    ("p = Pad(x, pads) y = AveragePool<kernel_shape=[4,4], pads=[1,1,1,1]>(p)", "Pad AveragePool"),
    (f"{standardized('last')} g = Mul(n, row) y = Add(g, row)", "LayerNormalization"),
    (f"{standardized('last')} y = Mul(n, column)", "LayerNormalization Mul"),
    (f"{standardized('space')} y = Mul(n, column)", "InstanceNormalization"),
    (f"{standardized('second')} y = Neg(n)", f"{SPELLED} Neg"),
    (f"{standardized('last', 'space')} y = Neg(n)", "ReduceMean Sub RMSNormalization Neg"),
    (
        "q = Mul(x, x) p = ReduceMean(q, last) e = Add(p, eps) r = Sqrt(e) n = Div(x, r) y = Mul(row, n)",
        "RMSNormalization",
    ),
    (f"{SHIFTED} total = ReduceSum(e, last) y = Div(e, total)", "Softmax"),
    (f"{SHIFTED} total = ReduceSum(e, last) l = Log(total) y = Sub(z, l)", "LogSoftmax"),
    (f"{SHIFTED} total = ReduceSum(e, second) y = Div(e, total)", "ReduceMax Sub Exp ReduceSum Div"),
]


def onnx_graph(body, opset=23):
    model = onnx_model(f"g (float[2,4,6,6] x) => (float y) {{ {body} }}", opset, **CONSTANTS)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(("body", "expected"), ONNX_CASES)
def test_onnx_rule(body, expected):
    assert check_optimize(onnx_graph(body), {"x": random(2, 4, 6, 6)}) == Counter(expected.split())


def moments_layer_norm(tf, x):
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, [3], keepdims=True), random(4), random(4, seed=1), 1e-3)


@pytest.mark.parametrize("build", [keras_layer_norm, moments_layer_norm])
def test_layer_norm_converts_to_one_node(build):
    graph = tf_graph(build, x=(np.float32, (None, None, None, 4)))
    assert check_convert(graph, {"x": random(2, 3, 5, 4)}) == {"LayerNormalization": 1}


def test_atrous_depthwise_converts_to_one_convolution():
    graph = tf_graph(TF_CASES["atrous depthwise"][0], x=(np.float32, (None, None, None, 4)))
    assert check_convert(graph, {"x": random(2, 7, 6, 4)}) == {"Transpose": 2, "Conv": 1}


def test_a_convolution_that_cannot_be_written_again_keeps_its_bias():
    text = """g (float[1,4,h,w] x) => (float[1,4,?,?] y) {
        c = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, k, t) y = Add(c, column) }"""
    model = onnx_model(text, k=random(4, 4, 2, 1), t=random(4), column=random(4, 1, 1))
    assert check_optimize(model, {"x": random(1, 4, 5, 7)}) == {"Conv": 1, "Add": 1}


def test_a_pool_whose_last_window_is_disputed_passes_the_checker():
    text = """g (float[1,1,4,4] x) => (float[1,1,?,?] y) {
        p = MaxPool<auto_pad="SAME_UPPER", ceil_mode=1, kernel_shape=[1,1], strides=[2,2]>(x) y = Identity(p) }"""
    gir.optimize(model := gir.load(onnx_model(text)))
    onnx.checker.check_model(gir.to_message(model), full_check=True)


def test_the_padding_of_an_empty_sequence_stays_out_of_its_convolution():
    def build(tf, x):
        return tf.nn.conv1d(tf.pad(x, [[0, 0], [2, 2], [0, 0]]), random(3, 4, 6), 1, "VALID")

    empty = np.zeros((1, 0, 4), np.float32)
    assert "Pad" in check_optimize(tf_graph(build, x=empty), {"x": empty})
