"""Every row of the tables of kernels, put to the runtime that it describes.

A probe is a model to which the row applies, with feeds on which the runtime must fail or give something other than the
specification's answer. If a new release mends a kernel, its probe fails here, and the row can go.
"""

import signal
import subprocess
import sys

import numpy as np
import pytest
from expressions import onnx_case, tf_case
from referees import assert_same, check_convert, check_optimize, onnx_model, random, run, runner, tensorflow, tf_graph

import gir
from gir.targets.kernels import kernels_of
from gir.targets.tf import MAX_RANKS

IMAGE, NO_ROWS = random(1, 2, 4, 4), random(1, 2, 0, 4)
WORDS = np.array([["a", "b"], ["c", "d"]], object)
LARGE = np.array([2**60 + 1, 3])
ODD, EVEN = random(2, 1, 2, 1, 2, 1), random(1, 2, 1, 2, 1, 2)
FAILS = None


def declared(inputs, body, result, opset=18, **constants):
    return onnx_model(f"g ({inputs}) => ({result} y) {{ {body} }}", opset, **constants)


def on_images(body, opset=18, **constants):
    return declared("float[1,2,?,?] x", body, "float[?,?,?,?]", opset, **constants)


def recurrence(kind, attrs=""):
    w = np.ones((1, 3, 1), np.float32 if kind == "float" else np.float64)
    return declared(f"{kind}[?,?,1] x", f"y = GRU<hidden_size=1{attrs}>(x, w, w)", f"{kind}[?,1,?,1]", w=w)


def half_scatter():
    half = np.ones(2, np.float16)
    return onnx_case('y = ScatterND<reduction="add">(x, c, x)', x=half, c=[[0], [1]])


def resize_with_axes():
    body = """t = Transpose<perm=[0,3,1,2]>(x) r = Resize<axes=[2,3]>(t, , scales) y = Transpose<perm=[0,2,3,1]>(r)"""
    return on_images(body, scales=np.float32([2, 2])), {"x": IMAGE}


def scalar_split():
    body = "parts = SplitToSequence<keepdims=0>(x, one) y = SequenceAt(parts, one)"
    return declared("float[2,1,3] x", body, "float[]", one=1), {"x": random(2, 1, 3)}


def part_of_a_shape():
    body = """parts = SplitToSequence(x) r = ConcatFromSequence<axis=0>(parts) s = Shape<start=1>(r)
        rows = Shape<end=1>(x) sizes = Concat<axis=0>(rows, s) y = Resize(x, , , sizes)"""
    return on_images(body), {"x": IMAGE}


def int8_pair(opset):
    body = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = Transpose(d)"
    return on_images(body, opset, s=np.float32(0.05), z=np.int8(-3))


def norm_of_a_vector(last="n = Div(x, root)"):
    body = f"p = Pow(x, two) m = ReduceMean<axes=[-1]>(p) a = Add(m, two) root = Sqrt(a) {last} y = Mul(w, n)"
    return declared("float[4] x", body, "float[4]", 11, two=np.float32(2), w=random(4))


def pool_with_gaps(opset):
    body = 'y = AveragePool<auto_pad="SAME_UPPER", kernel_shape=[1,1], strides=[2,2]>(x)'
    return declared("float[1,2,4,4] x", body, "float[?,?,?,?]", opset)


def cast_transpose(*shape):
    body = "t = Transpose<perm=[1,2,3,0]>(x) c = Cast<to=11>(t) i = Identity(c) y = MatMul(i, w)"
    return declared("float[1,2,4,4] x", body, "double[]", w=random(*shape).astype(float))


def resize_across_layouts():
    body = """t = Transpose<perm=[0,2,3,1]>(x) r = Resize<mode="linear">(t, , s) y = Transpose<perm=[0,3,1,2]>(r)"""
    return on_images(body, s=np.float32([1, 1, 2, 2]))


def gathering_loop(operation):
    body = f"""y = Loop(trips, yes) <body = b (int64 i, bool go) => (bool on, float[] row) {{
        on = Identity(go) {operation} }}>"""
    return declared("float[3] x, int64 trips", body, "float[]", three=[3], yes=True)


# By row: the model and its feeds, then the specification's answer if the runtime gives another.
PROBES = {
    "pool_of_nothing": lambda: (on_images("y = MaxPool<kernel_shape=[1,1]>(x)"), {"x": NO_ROWS}, FAILS),
    "global_pool_of_nothing": lambda: (on_images("y = GlobalMaxPool(x)"), {"x": NO_ROWS}, FAILS),
    "convolution_to_nothing": lambda: (on_images("y = Conv(x, w)", w=random(2, 2, 1, 1)), {"x": NO_ROWS}, FAILS),
    "norm_of_nothing": lambda: (
        on_images("y = LayerNormalization<axis=2>(x, s)", s=random(1)),
        {"x": NO_ROWS},
        FAILS,
    ),
    "attention_to_nothing": lambda: (on_images("y = Attention(x, x, x)", 23), {"x": NO_ROWS}, FAILS),
    "floored_float_mod": lambda: (on_images("y = Mod(x, x)"), {"x": IMAGE}, FAILS),
    "padding_beyond_window": lambda: (
        on_images("y = MaxPool<kernel_shape=[1,1], pads=[1,0,0,0]>(x)"),
        {"x": IMAGE},
        FAILS,
    ),
    "norm_of_low_rank": lambda: (norm_of_a_vector(), {"x": random(4)}, FAILS),
    "negative_same_padding": lambda: (pool_with_gaps(18), {"x": IMAGE}, FAILS),
    "resize_with_axes": lambda: (*resize_with_axes(), FAILS),
    "recurrence_in_double": lambda: (recurrence("double"), {"x": np.ones((1, 1, 1))}, FAILS),
    "recurrent_softplus": lambda: (
        recurrence("float", ', activations=["Tanh", "Softplus"]'),
        {"x": np.float32([[[100]]])},
        np.zeros((1, 1, 1, 1)),
    ),
    "combining_half_scatter": lambda: (*half_scatter(), FAILS),
    "draw_for_no_rows": lambda: (
        declared("float[?,3] x", "y = Multinomial(x)", "int32[?,1]"),
        {"x": random(0, 3)},
        FAILS,
    ),
    "uneven_ellipses": lambda: (
        on_images('y = Einsum<equation="...a,...a->...a">(x, w)', w=random(4, 4)),
        {"x": IMAGE},
        FAILS,
    ),
    "negative_attention_scale": lambda: (on_images("y = Attention<scale=-1.0>(x, x, x)", 23), {"x": IMAGE}, FAILS),
    "broadcast_angles": lambda: (on_images("y = RotaryEmbedding(x, c, c)", 23, c=random(1, 1, 2)), {"x": IMAGE}, FAILS),
    "broadcast_mask": lambda: (on_images("y = Attention(x, x, x, m)", 23, m=random(1, 1)), {"x": IMAGE}, FAILS),
    "gather_of_string_rows": lambda: (*onnx_case("y = Gather(x, c)", x=WORDS, c=1), WORDS[1]),
    "integer_sum": lambda: (*onnx_case("y = ReduceSum<keepdims=0>(x)", x=LARGE), LARGE.sum()),
    "integer_product": lambda: (*onnx_case("y = ReduceProd<keepdims=0>(x)", x=LARGE), LARGE.prod()),
    "shrinking_integers": lambda: (*onnx_case("y = Shrink<bias=0.5>(x)", x=np.int32([3, 4])), np.int32([3, 4])),
    "split_by_scalar_without_axis": lambda: (*scalar_split(), random(2, 1, 3)[1:]),
    "part_of_inferred_shape": lambda: (*part_of_a_shape(), FAILS),
    "move_after_int8_pair": lambda: (int8_pair(21), {"x": IMAGE}, FAILS),
    "interpolation_across_layouts": lambda: (resize_across_layouts(), {"x": IMAGE}, FAILS),
    "broadcast_of_many_axes": lambda: (*tf_case("a + b", a=ODD, b=EVEN), FAILS),
    "expansion_of_many_axes": lambda: (*tf_case("tf.broadcast_to(a, [2] * 6)", a=ODD), FAILS),
    "argmax_of_nothing": lambda: (
        *tf_case("tf.nn.max_pool_with_argmax(a, [1] * 4, [1] * 4, 'VALID')[1]", a=IMAGE[:0]),
        FAILS,
    ),
    "tile_of_uint16": lambda: (*tf_case("tf.tile(a, [2])", a=np.uint16([1, 2])), FAILS),
    "image_of_nothing": lambda: (*tf_case("tf.image.resize_bilinear(a, [2, 2])", a=random(1, 2, 2, 2)[..., :0]), FAILS),
    "broadcast_after_bias": lambda: (bias_then_column(), {"x": IMAGE}, FAILS),
    "second_of_a_pair": lambda: (negated_twice(), {"x": IMAGE}, IMAGE.T),
    "exponent_of_higher_rank": lambda: (*tf_case("a ** [[2.]]", a=np.float32([2, 3])), np.float32([[4, 9]])),
}
OTHERWISE_PROBED = {
    "batched_einsum_of_nothing",
    "convolution_of_padding",
    "recurrence_over_nothing",
    "scatter_into_nothing",
    "second_factor_of_convolution",
    "product_of_cast_transpose",
    "racing_scatter",
    "too_many_axes",
    "loop_that_may_gather_nothing",
}


def bias_then_column():
    def layer(tf, x):
        return tf.nn.depthwise_conv2d(x, random(1, 1, 4, 3), [1] * 4, "SAME")

    return tf_graph(lambda tf, x: tf.nn.bias_add(layer(tf, x), random(12)) + random(1, 1, 4, 1), x=IMAGE)


def negated_twice():
    graph = tf_graph(lambda tf, x: tf.negative(tf.transpose(-x), name="y"), x=IMAGE)
    del graph.node[-1]
    return graph


def rows_for(node):
    kernels = kernels_of(node.graph.dialect.name)
    names = [limit.name for limit in kernels.limits_on(node)]
    names += [need.name for need in kernels.needs.get(node.op_type, ()) if kernels.may_be_empty(need.sizes(node), [])]
    tests = (test for table in (kernels.fragile, kernels.shielded) for test in table.get(node.op_type, ()))
    return names + [test.__name__ for test in tests if test(node)]


def rows_in(message):
    return {name for node in gir.load(message).nodes() for name in rows_for(node)}


def test_every_row_has_a_probe():
    names = set()
    for kernels in map(kernels_of, ("onnx", "tf")):
        names |= {row.name for table in (kernels.limits, kernels.needs) for rows in table.values() for row in rows}
        names |= {t.__name__ for tests in (*kernels.fragile.values(), *kernels.shielded.values()) for t in tests}
    assert {name for name in names if not name.endswith("_in_lite")} == PROBES.keys() | OTHERWISE_PROBED


@pytest.mark.parametrize("row", PROBES)
def test_the_runtime_does_as_the_row_says(row):
    message, feeds, specified = PROBES[row]()
    assert row in rows_in(message)
    if specified is FAILS:
        with pytest.raises(Exception) as failure:
            runner(message, optimizing=True)(feeds)
        assert type(failure.value).__module__.startswith(("onnxruntime", "tensorflow"))
    else:
        assert not np.array_equal(runner(message, optimizing=True)(feeds)[0], specified)


BY_RANK = {
    "MirrorPad": "tf.pad(x, [[1, 0]] * r, 'REFLECT')",
    "Pad": "tf.pad(x, [[1, 0]] * r)",
    "PadV2": "tf.pad(x, [[1, 0]] * r, constant_values=1.)",
    "ArgMax": "tf.argmax(x, 1)",
    "ArgMin": "tf.argmin(x, 1)",
    "SelectV2": "tf.where_v2(x > 0, x, 0.)",
    "ReverseV2": "tf.reverse(x, [0, 2])",
    "Slice": "tf.slice(x, [1] * r, [1] * r)",
    "StridedSlice": "x[::-1, 1:]",
    "Where": "tf.where(x > 0)",
}


@pytest.mark.parametrize(("op_type", "rank"), MAX_RANKS.items())
def test_the_most_axes_that_a_kernel_takes(op_type, rank):
    def case(rank):
        return tf_case(BY_RANK[op_type].replace("* r", f"* {rank}"), x=random(*[2] * rank))

    message, feeds = case(rank)
    assert op_type in gir.load(message).operator_counts() and not rows_in(message)
    run(message, feeds)
    with pytest.raises(Exception, match=r"(?i)dim|rank|not supported"):
        run(*case(rank + 1))


def test_what_a_loop_gathers_in_no_trips_depends_on_what_the_runtime_infers():
    feeds = {"x": random(3), "trips": np.array(0)}
    plain = gathering_loop("row = Neg(x)")
    obscure = gathering_loop("s = Shape(x) n = Abs(s) m = Max(n, three) row = Reshape(x, m)")
    assert run(plain, feeds)[0].shape != run(obscure, feeds)[0].shape
    assert "loop_that_may_gather_nothing" in rows_in(obscure)
    check_optimize(obscure, feeds)


def test_a_product_of_a_cast_transpose_ends_the_process():
    message = cast_transpose(1, 3)
    del message.graph.node[2]
    message.graph.node[2].input[0] = "c"
    assert "product_of_cast_transpose" in rows_in(message)
    script = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.stdin.buffer.read())"
    ended = subprocess.run([sys.executable, "-c", script], input=message.SerializeToString(), capture_output=True)
    assert ended.returncode < 0


def test_a_recurrence_over_nothing_ends_the_process():
    message = recurrence("float")
    assert "recurrence_over_nothing" in rows_in(message)
    script = """import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.stdin.buffer.read()).run(None, {"x": numpy.ones((2, 0, 1), "f")})"""
    ended = subprocess.run([sys.executable, "-c", script], input=message.SerializeToString(), capture_output=True)
    assert ended.returncode < 0


def test_a_scatter_into_nothing_does_not_load():
    message = tf_graph(lambda tf, x: tf.tensor_scatter_nd_update(x, [[0]], x[:1]), x=(np.float32, [2, None]))
    message.node[0].attr["shape"].shape.dim[1].size = 0
    assert "scatter_into_nothing" in rows_in(message)
    with pytest.raises(ValueError, match="empty input"):
        runner(message)


def scaled_twice():
    def build(tf, x):
        scaled = tf.nn.conv2d(x, random(2, 1, 1, 4), 1, "SAME") / (random(4) + 5)
        return tf.tanh(scaled * 3)

    return tf_graph(build, x=(np.float32, [1, None, 2, 1]))


def padding_alone():
    def build(tf, x):
        return tf.nn.bias_add(tf.nn.conv2d(x, random(2, 1, 1, 4), 1, [[0, 0], [1, 1], [0, 0], [0, 0]]), random(4))

    return tf_graph(build, x=(np.float32, [1, None, 2, 1]))


@pytest.mark.parametrize(
    ("row", "build", "rows"),
    [("second_factor_of_convolution", scaled_twice, 3), ("convolution_of_padding", padding_alone, 0)],
)
def test_tensorflows_optimizer_ends_the_process(row, build, rows):
    assert row in rows_in(build())
    script = f"""import sys, numpy, tensorflow.compat.v1 as tf
with tf.Session() as session:
    tf.import_graph_def(tf.GraphDef.FromString(sys.stdin.buffer.read()), name="")
    session.run("y:0", {{"x:0": numpy.ones((1, {rows}, 2, 1))}})"""
    ended = subprocess.run([sys.executable, "-c", script], input=build().SerializeToString(), capture_output=True)
    assert ended.returncode < 0
    result = gir.to_message(gir.convert(gir.convert(gir.load(build()), "onnx", outputs=["y"]), "graphdef"))
    assert row not in rows_in(result)
    x = random(1, rows, 2, 1)
    [name], [fetch] = ([node.name for node in result.node if node.name.startswith(end + "_0")][:1] for end in "xy")
    assert_same(runner(result, [fetch], optimizing=True)({name: x}), run(build(), {"x": x}))


def test_a_softmax_over_several_axes_takes_empty_tensors_at_opset_13():
    message = declared("float[2,?,?] x", "y = Softmax<axis=0>(x)", "float[2,?,?]", 11)
    check_optimize(message, {"x": random(2, 3, 0)}, {"x": random(2, 3, 2)}, opset=13)


def test_a_batched_einsum_of_nothing_ends_the_process(tmp_path):
    message, _ = onnx_case('y = Einsum<equation="btnh,bsnh->bnts">(x, x)', x=random(2, 2, 3, 2))
    assert "batched_einsum_of_nothing" in rows_in(message)
    script = """import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.stdin.buffer.read()).run(None, {"x": numpy.zeros((0, 2, 3, 2), "f")})"""
    done = subprocess.run([sys.executable, "-c", script], input=message.SerializeToString(), cwd=tmp_path)
    assert done.returncode == -signal.SIGFPE


@pytest.mark.parametrize("equation", ["btnh,bsnh->bnts", "abcd,abef->bfaced", "abcd,ebcd->bea", "abcd,abcd->ba"])
def test_a_batched_einsum_is_converted_to_a_matrix_product(equation):
    message, feeds = tf_case(f"tf.einsum('{equation}', x, x + 1)", x=random(2, 3, 4, 2))
    assert "Einsum" not in check_convert(message, feeds, {"x": random(0, 3, 4, 2)}, {"x": random(2, 0, 4, 2)})


# What gir writes in place of what a row forbids


@pytest.mark.parametrize(
    ("expression", "feeds"),
    [
        ("tf.einsum('a...,a...->...', x, y)", {"x": random(2, 3), "y": random(2, 4, 1)}),
        ("x[1], tf.gather(x, [1, 1, 0])", {"x": WORDS}),
        ("tf.reduce_sum(x), tf.reduce_sum(x[:0]), tf.reduce_sum([x, x], 1, True)", {"x": LARGE}),
        ("tf.reduce_sum(x)", {"x": np.int32([2**31 - 1, 5])}),
        ("tf.reduce_prod(tf.reshape(tf.tile(x, [3]), [2, 3]), 1), tf.reduce_prod(tf.shape(x))", {"x": LARGE}),
        ("tf.math.unsorted_segment_sum(x, [0, 1, 0], 2)", {"x": np.float16([1, 2, 3])}),
        ("tf.scatter_nd([[1], [3]], x[0], [5])", {"x": WORDS}),
        ("x % 0.3", {"x": IMAGE}),
    ],
)
def test_conversions_to_onnx_work_around_rows(expression, feeds):
    message, _ = tf_case(expression, **feeds)
    result = gir.to_message(gir.convert(gir.load(message), "onnx"))
    got = runner(result, optimizing=True)({f"{name}:0": x for name, x in feeds.items()})
    by_name = dict(zip((info.name for info in result.graph.output), got, strict=True))
    for name, wanted in zip(by_name, run(message, feeds, list(by_name)), strict=True):
        assert_same([gir.Tensor.of(by_name[name]).numpy()], [wanted])


def test_a_product_of_an_unknown_number_of_integers_is_refused():
    with pytest.raises(gir.GirError, match="Prod"):
        gir.convert(gir.load(tf_case("tf.reduce_prod(x)", x=LARGE)[0]), "onnx")


@pytest.mark.parametrize(
    ("body", "feeds"),
    [
        ("y = Add(a, b)", {"a": ODD, "b": EVEN}),
        ("y = Expand(a, c)", {"a": ODD, "c": [2] * 6}),
        ("y = ScatterND(a, c, b)", {"a": random(2, 0), "c": [[0]], "b": random(1, 0)}),
        ("y = Tile(a, c)", {"a": np.uint16([1, 2]), "c": [2]}),
        ("y = Pow(a, c)", {"a": np.float32([2, 3]), "c": np.float32([[0.5]])}),
        ("n = Neg(a) t = Transpose(n) y = Neg(t)", {"a": IMAGE}),
    ],
)
def test_conversions_to_tensorflow_work_around_rows(body, feeds):
    message, feeds = onnx_case(body, **feeds)
    result = gir.to_message(gir.convert(gir.load(message), "graphdef"))
    assert_same(runner(result, ["y"], optimizing=True)(feeds), run(message, feeds))


@pytest.mark.parametrize("build", [negated_twice, bias_then_column, lambda: tf_case("-tf.transpose(-x)", x=IMAGE)[0]])
def test_results_are_safe_from_the_runtimes_optimizer(build):
    gir.optimize(model := gir.load(build()), outputs=["y"])
    assert_same(runner(gir.to_message(model), ["y"], optimizing=True)({"x": IMAGE}), run(build(), {"x": IMAGE}))


@pytest.mark.parametrize(
    ("message", "options"),
    [
        (int8_pair(18), {"opset": 21}),
        (resize_across_layouts(), {}),
        (pool_with_gaps(19), {"opset": 18}),
        *((cast_transpose(*shape), {}) for shape in [(1,), (1, 3), (4, 1, 3), (2, 1, 1, 1, 3)]),
    ],
)
def test_onnx_results_are_safe_from_the_runtimes_optimizer(message, options):
    gir.optimize(model := gir.load(message), **options)
    assert_same(runner(gir.to_message(model), optimizing=True)({"x": IMAGE}), run(message, {"x": IMAGE}))


def test_a_vector_is_not_divided_by_its_norm():
    gir.optimize(model := gir.load(message := norm_of_a_vector("r = Reciprocal(root) n = Mul(x, r)")))
    assert_same(runner(gir.to_message(model), optimizing=True)({"x": random(4)}), run(message, {"x": random(4)}))


def test_a_fold_flushes_denormals_as_tensorflow_does():
    message, feeds = tf_case("x + tf.constant(1e-40) * 1e30 * 1e10", x=np.zeros(2, np.float32))
    assert not run(message, feeds)[0].any()
    check_optimize(message, feeds)


def test_an_operator_that_ran_by_its_schemas_body_is_respelled():
    message, feeds = onnx_case("y = Relu(x)", 18, x=np.array([-1, 2]))
    check_optimize(message, feeds, opset=24)


def test_too_many_axes_are_refused():
    with pytest.raises(gir.GirError, match="ArgMax"):
        check_convert(*onnx_case("y = ArgMax(x)", x=random(*[2] * 8)))


@pytest.mark.parametrize("format", ["onnx", "onnx_text"])
def test_rules_ask_the_target_and_not_the_formats_name(format):
    message, feeds = tf_case("tf.abs(tf.signal.rfft(x, [8]))", x=random(2, 8))
    result = gir.to_message(gir.convert(gir.load(message), format))
    assert_same(run(result, {"x:0": feeds["x"]}), run(message, feeds), 1e-4)


def test_the_names_that_the_runtimes_optimizer_overwrites_are_vacated():
    from tensorflow.python.grappler import tf_optimizer

    def build(tf, x):
        for suffix in suffixes:
            x = tf.tanh(x, name=f"norm{suffix}")
        return tf.nn.fused_batch_norm(x, *np.ones([4, 4], "f"), is_training=False, name="norm")[0]

    tf, suffixes = tensorflow(), kernels_of("tf").claimed["FusedBatchNormV3"]
    message, feeds = tf_graph(build, x=IMAGE), {"x": IMAGE}
    gir.optimize(model := gir.load(message), outputs=["y"], skip=["remove_passthrough"])
    assert_same(runner(gir.to_message(model), optimizing=True)(feeds), run(message, feeds))

    config, graph = tf.ConfigProto(), tf.MetaGraphDef(graph_def=gir.to_message(model))
    config.graph_options.rewrite_options.optimizers.append("remap")
    graph.collection_def["train_op"].node_list.value.append("y")
    remapped = tf_optimizer.OptimizeGraph(config, graph)
    assert {f"norm{suffix}" for suffix in suffixes} <= {node.name for node in remapped.node}


def test_a_rebuilt_batch_norm_survives_the_runtimes_optimizer():
    def build(tf, x):
        return tf.nn.fused_batch_norm(x, *np.ones([4, 4], "f"), is_training=False)[0] * 3 + 1

    message, feeds = tf_graph(build, x=IMAGE), {"x": IMAGE}
    gir.optimize(model := gir.load(message), outputs=["y"])
    assert model.operator_counts() == {"FusedBatchNormV3": 1}
    assert_same(runner(gir.to_message(model), optimizing=True)(feeds), run(message, feeds))
