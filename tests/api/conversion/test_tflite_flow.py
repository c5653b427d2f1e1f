"""Branches, loops, recurrent layers, tables, spectra and suppression, converted to TFLite."""

import litert
import numpy as np
import pytest
import referees
from referees import onnx_model, random, tf_graph

import gir


def check(message, *feed_sets, outputs=None, tolerance=1e-5):
    """The file gives the same answers on every call, also once it is optimized again or converted on. Its operators."""
    content = gir.to_bytes(gir.convert(gir.load(message), "tflite", **({"outputs": outputs} if outputs else {})))
    gir.optimize(again := gir.load(content))
    back = gir.to_message(gir.convert(gir.load(content), "onnx"))
    calls = [litert.caller(file, xnnpack) for file in (content, gir.to_bytes(again)) for xnnpack in (False, True)]
    calls.append(lambda feeds: referees.run(back, {x.name: feeds[x.name.removesuffix(":0")] for x in back.graph.input}))
    for feeds in feed_sets * 2:
        wanted = referees.run(message, feeds, outputs)
        for call in calls:
            referees.assert_same(call(feeds), wanted, tolerance)
    return gir.load(content).operator_counts()


def test_branches_with_results_of_other_shapes():
    model = onnx_model("""g (bool c, float[n,3] x) => (float[?,3] y, float[n,3] z) {
        y, z = If(c) <then_branch = t () => (float[?,3] p, float[n,3] q) { p = Concat<axis=0>(x, x) q = Identity(x) },
            else_branch = e () => (float[?,3] r, float[n,3] s) { r = Neg(x) s = Identity(r) }> }""")
    assert check(model, *({"c": np.array(c), "x": random(n, 3)} for c, n in ((True, 2), (False, 4))))["IF"] == 1


def test_a_branch_that_cannot_run_on_the_sizes_for_which_it_is_not_taken():
    model = onnx_model(
        """g (float[n,6] x) => (float[?,?] y) { count = Size(x) c = Equal(count, twelve)
        y = If(c) <then_branch = t () => (float[3,4] p) { q = Reshape(x, shape) p = Tanh(q) },
            else_branch = e () => (float[n,6] r) { r = Neg(x) }> }""",
        twelve=12,
        shape=[3, 4],
    )
    check(model, *({"x": random(n, 6)} for n in (2, 3, 1)))


@pytest.mark.parametrize("verdict", ["Identity(on)", "Less(i, two)"])
@pytest.mark.parametrize("entry", ["Mul(a, b)", "Concat<axis=0>(a, b)", "ReduceSum<keepdims=0>(a)"])
def test_a_loop_that_swaps_its_values_and_gathers(verdict, entry):
    rank = "" if "Sum" in entry else ",?,3"
    model = onnx_model(
        f"""g (int64 trips, float[n,3] x) => (float[n,3] y, float[n,3] z, float[?{rank}] all) {{ other = Cos(x)
        y, z, all = Loop(trips, yes, x, other) <body = body (int64 i, bool on, float[n,3] a, float[n,3] b) =>
            (bool more, float[n,3] c, float[n,3] d, float{f"[{rank[1:]}]" if rank else ""} e) {{
            more = {verdict} c = Add(b, x) d = Identity(a) e = {entry} }}> }}""",
        two=2,
        yes=True,
    )
    feeds = [{"trips": np.array(trips), "x": random(n, 3)} for trips, n in ((5, 2), (1, 4), (2, 1))]
    assert check(model, *feeds)["WHILE"] == 1
    content = gir.to_bytes(gir.convert(gir.load(model), "tflite"))
    y, _, gathered = litert.caller(content)({"trips": np.array(0), "x": (x := random(2, 3))})
    assert (y == x).all() and len(gathered) == 0


@pytest.mark.parametrize("join", ["axis=1", "axis=-2", "axis=1, new_axis=1"])
def test_a_sequence_that_is_appended_to_and_joined(join):
    stop = "next" if join == "axis=1" else "one"
    model = onnx_model(
        f"""g (int64 trips, float[n,4] x) => (float[?,?{",?" * ("new" in join)}] y) {{ none = SequenceEmpty()
        all = Loop(trips, yes, none) <body = body (int64 i, bool on, seq(float[?,?]) some) =>
            (bool more, seq(float[?,?]) longer) {{ more = Identity(on) next = Add(i, one) f = Cast<to=1>(i)
            part = Slice(x, zero, {stop}, one) item = Add(part, f) longer = SequenceInsert(some, item) }}>
        y = ConcatFromSequence<{join}>(all) }}""",
        one=[1],
        zero=[0],
        yes=True,
    )
    check(model, *({"trips": np.array(trips), "x": random(n, 4)} for trips, n in ((3, 2), (1, 5))))


@pytest.mark.parametrize("keeps", [0, 1])
def test_the_slices_of_a_tensor_as_a_sequence(keeps):
    more = ",?" * keeps
    model = onnx_model(f"""g (float[2,n,3] x, int64 i) => (float[?,?{more}] y, float[?,?{more}] z, int64 count) {{
        all = SplitToSequence<axis=-2, keepdims={keeps}>(x) y = SequenceAt(all, i)
        z = ConcatFromSequence<axis=-1>(all) count = SequenceLength(all) }}""")
    check(model, {"x": random(2, 4, 3), "i": np.array(-1)}, {"x": random(2, 2, 3), "i": np.array(0)})


def recurrent(kind="LSTM", batch=2, outputs="y, h", rest="", direction="forward", attrs=""):
    count, gates = 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[kind] * 5
    ranks = {"y": "?,?,?,5", "h": "?,?,5", "c": "?,?,5"}
    results = ", ".join(f"float[{ranks[name]}] {name}" for name in outputs.split(", "))
    shapes = {"w": (gates, 3), "r": (gates, 5), "b": (2 * gates,), "p": (15,), "c0": (2, 5)}
    model = onnx_model(
        f"""g (float[t,{batch},3] x, float[{count},{batch},5] h0, int32[{batch}] n) => ({results}) {{
        {outputs} = {kind}<hidden_size=5, direction="{direction}"{attrs}>(x, w, r, b{rest}) }}""",
        **{name: random(count, *shape, seed=len(name) + sum(shape)) for name, shape in shapes.items()},
    )
    feeds = ({"x": random(t, 2, 3), "h0": random(count, 2, 5), "n": np.int32([t, 1])} for t in (4, 1, 7))
    return check(model, *feeds)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("rest", ["", ', "", h0, c0, p'])
def test_a_fused_lstm_starts_afresh_on_every_call(direction, rest):
    counts = recurrent(rest=rest, direction=direction)
    assert counts["UNIDIRECTIONAL_SEQUENCE_LSTM"] == 1 + (direction == "bidirectional") and "WHILE" not in counts


@pytest.mark.parametrize(
    "layer",
    [
        {"batch": "m"},
        {"outputs": "y, h, c"},
        {"rest": ", n, h0", "direction": "reverse"},
        {"attrs": ", clip=0.5"},
        {"kind": "GRU", "batch": "m", "direction": "bidirectional"},
        {"kind": "RNN"},
    ],
    ids=str,
)
def test_other_layers_are_loops(layer):
    counts = recurrent(**layer)
    assert "WHILE" in counts and "UNIDIRECTIONAL_SEQUENCE_LSTM" not in counts


def test_tensorflow_s_loops_and_lists():
    def build(tf, x):
        sums = tf.scan(lambda total, row: tf.cond(row[0] > 0, lambda: total + row, lambda: total * row), x)
        return tf.map_fn(lambda row: tf.foldl(tf.maximum, row), sums)

    check(tf_graph(build, x=("float32", [None, 3])), {"x": random(4, 3)}, {"x": random(1, 3)}, outputs=["y"])


@pytest.mark.parametrize(
    ("kind", "keys", "given"),
    [
        ("int64", "keys_int64s=[7, -2, 40, 3, 5]", np.array([3, 4, -9, 40, 41, -2, 7, 5])),
        ("string", 'keys_strings=["a", "bb", "", "d", "e"]', np.array(["bb", "x", "", "e"], object)),
    ],
)
def test_a_table(kind, keys, given):
    model = onnx_model(f"""g ({kind}[n] x) => (float[n] y) {{
        y = ai.onnx.ml.LabelEncoder<{keys}, values_floats=[1.0, 2.0, 3.0, 4.0, 5.0], default_float=-1.0>(x) }}""")
    model.opset_import.add(domain="ai.onnx.ml", version=2)
    content = gir.to_bytes(gir.convert(gir.load(model), "tflite"))
    wanted, call = referees.run(model, {"x": given}), litert.caller(content)
    for _ in range(2):
        referees.assert_same(call({"x": given.astype("S") if kind == "string" else given}), wanted)
    referees.assert_same(referees.run(gir.to_message(gir.convert(gir.load(content), "onnx")), {"x": given}), wanted)


@pytest.mark.parametrize(
    ("parts", "call"),
    [(1, "DFT<onesided=1>(x)"), (1, "DFT<onesided=1>(x, six)"), (1, "DFT(x)"), (2, "DFT<inverse=1>(x, twelve)")],
)
def test_a_fourier_transform(parts, call):
    model = onnx_model(f"g (float[n,8,{parts}] x) => (float[n,?,2] y) {{ y = {call} }}", six=6, twelve=12)
    check(model, {"x": random(3, 8, parts)}, tolerance=1e-4)


def test_a_spectrogram_and_its_cepstrum():
    def build(tf, x):
        power = tf.raw_ops.AudioSpectrogram(input=x, window_size=100, stride=40, magnitude_squared=True)
        return tf.raw_ops.Mfcc(spectrogram=power, sample_rate=16000)

    check(
        tf_graph(build, x=("float32", [None, 2])),
        {"x": random(300, 2)},
        {"x": random(100, 2)},
        outputs=["y"],
        tolerance=1e-4,
    )


def test_suppression_with_tied_scores_and_flat_boxes():
    def build(tf, boxes, scores):
        return tf.image.non_max_suppression(boxes, scores, 6, 0.25, 0.0)

    boxes, scores = np.round(random(30, 4) * 2), np.round(random(30))
    feeds = ({"boxes": boxes[:n], "scores": scores[:n] - less} for n, less in ((30, 0), (9, 0), (9, 100)))
    check(tf_graph(build, boxes=("float32", [None, 4]), scores=("float32", [None])), *feeds, outputs=["y"])
