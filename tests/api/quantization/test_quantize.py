import json
import tracemalloc

import numpy as np
import onnx
import pytest
from quantized import (
    answers,
    block,
    deployed,
    loaded,
    network,
    noise,
    perceptron,
    quantized,
    real_error,
    texts,
    weights,
)
from referees import random, tf_graph

import gir
from gir.api.quantization.error import Reference
from gir.cli.main import dispatch

CASES = {
    "perceptron": (perceptron, lambda seed: noise(64, 128, seed=seed), "DynamicQuantizeMatMul"),
    "block": (block, lambda seed: texts(seed=seed), "DynamicQuantizeMatMul"),
    "network": (network, lambda seed: noise(1, 32, 24, 24, seed=seed), "QLinearConv"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_result_runs_in_integers_with_the_reported_error(name):
    build, samples, kernel = CASES[name]
    model, report = quantized(original := build(), samples(0))
    assert 0 < report.error < 0.05 and report.speedup > 1.2 and not report.left_in_float.keys() - {"table"}
    assert real_error(original, model, samples(50)) == pytest.approx(report.error, rel=0.25)
    assert deployed(model)[kernel] and report.weight_bytes[1] < 0.7 * report.weight_bytes[0]
    assert "2 held-out samples in the interpreter" in str(report)


@pytest.mark.parametrize("name, options", [("network", {}), ("block", {}), ("block", {"weights": "int8"})])
def test_the_interpreter_measures_what_the_runtime_does(name, options):
    build, samples, _ = CASES[name]
    own, real = (quantized(build(), samples(0), interpret=flag, **options)[1] for flag in (True, False))
    assert "ONNX Runtime" in real.measured_on and own.error == pytest.approx(real.error, rel=0.03)


@pytest.mark.parametrize("name", ["block", "network"])
def test_a_tighter_budget_leaves_more_in_float(name):
    build, samples, _ = CASES[name]
    loose = quantized(original := build(), samples(0), max_error=0.025)[1]
    model, tight = quantized(original, samples(0), max_error=loose.error * 0.7)
    assert real_error(original, model, samples(50)) < loose.error * 0.8 and 1 <= tight.speedup < loose.speedup
    assert any("its error" in reason for reason in tight.left_in_float.values())


def test_a_budget_out_of_reach_changes_nothing():
    before = gir.to_bytes(model := perceptron())
    with pytest.raises(gir.GirError, match=r"within the error 1e-06; the nearest had 0\.0"):
        gir.quantize(model, noise(64, 128), max_error=1e-6, interpret=True)
    assert gir.to_bytes(model) == before


def test_samples_beat_no_samples():
    fitted, blind = (quantized(block(), data, max_error=1) for data in (texts(), None))
    assert "made-up" in blind[1].measured_on and "made-up" in blind[1].notes[-1]
    assert real_error(block(), fitted[0], texts(seed=9)) < 0.5 * real_error(block(), blind[0], texts(seed=9))


def test_with_no_samples_convolutions_only_shrink():
    reasons = quantized(network(), None)[1].left_in_float
    assert "its error" in reasons["three"]
    model, report = quantized(network(), None, max_error=10)  # Its answers to noise hardly vary.
    assert set(report.left_in_float.values()) == {"its ranges need samples"}
    assert report.weight_bytes[1] < 0.3 * report.weight_bytes[0]
    assert deployed(model).keys() <= deployed(network()).keys()


def test_the_result_is_the_same_each_time_and_from_any_iterable():
    first, second = (quantized(network(), data)[0] for data in (noise(1, 32, 16, 16), iter(noise(1, 32, 16, 16))))
    assert gir.to_bytes(first) == gir.to_bytes(second)


def test_memory_does_not_grow_with_the_samples(monkeypatch):
    monkeypatch.setattr("gir.passes.quantize.spool._HELD_BYTES", 1)

    def peak(count):
        tracemalloc.start()
        gir.quantize(perceptron(), ({"x": random(256, 128, seed=k)} for k in range(count)), interpret=True)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(40) * 1.2 > peak(400)


@pytest.mark.parametrize("pattern", ["first", "a", "fir*"])
def test_a_kept_layer_keeps_its_weights(pattern):
    model, report = quantized(perceptron(), noise(64, 128), keep=[pattern])
    assert report.left_in_float == {"first": "it is kept"}
    assert np.array_equal(model.graph.node("first").inputs[1].array(), perceptron().graph.value("v").array())


def test_keeping_follows_a_layer_through_folding():
    original = loaded(
        "g (float[n,128] x) => (float[n,128] y) { [mine] a = MatMul(x, w) m = Mul(a, s) t = Tanh(m) y = MatMul(t, v) }",
        w=weights(128, 128),
        s=random(128),
        v=weights(128, 128, seed=1),
    )
    assert list(quantized(original, noise(64, 128), keep=["mine"])[1].left_in_float.values()) == ["it is kept"]


def test_one_batch_is_cut_so_that_some_of_it_is_held_out():
    assert "8 held-out" in quantized(perceptron(), noise(200, 128)[0])[1].measured_on
    model, report = quantized(network(), noise(1, 32, 24, 24, count=1))
    assert "one sample" in report.notes[-1] and real_error(network(), model, noise(1, 32, 24, 24, seed=9)) < 0.1


def test_every_output_is_within_the_budget():
    original = loaded(
        """g (float[n,128] x) => (float[n,128] big, float[n,16] small, int64[n] label) {
            a = MatMul(x, v)  big = Tanh(a)  small = MatMul(big, w)  label = ArgMax<axis=1, keepdims=0>(small) }""",
        v=weights(128, 128),
        w=weights(128, 16) * 1e-4,
    )
    model, report = quantized(original, noise(64, 128))
    assert list(report.errors) == ["big", "small", "label"] and report.error < 0.1
    assert real_error(original, model, noise(64, 128, seed=9), 1) == pytest.approx(report.errors["small"], rel=0.25)


def test_a_model_that_gives_only_labels():
    original = loaded(
        "g (float[n,128] x) => (int64[n] y) { a = MatMul(x, v)  y = ArgMax<axis=1, keepdims=0>(a) }",
        v=weights(128, 128),
    )
    model, report = quantized(original, noise(128, 128))
    fresh = noise(128, 128, seed=9)
    assert report.speedup > 1 and np.mean(answers(model, fresh) != answers(original, fresh)) < 0.1


def test_scaled_and_shared_weights_are_stored_once():
    original = loaded(
        """g (float[n,128] x) => (float[n,128] y) {
            a = MatMul(x, w)  t = Tanh(a)  c = MatMul(t, w)  u = Tanh(c)  y = Gemm<alpha=0.5, beta=2.0>(u, v, b) }""",
        w=weights(128, 128),
        v=weights(128, 128, seed=1),
        b=random(1, 128),
    )
    model, report = quantized(original, noise(64, 128))
    assert real_error(original, model, noise(64, 128, seed=9)) < 0.05 and report.weight_bytes[1] < 2.4 * 128 * 128


def language_model(is_tied, dtype=np.float32):
    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    arrays = {"table": random(500, 128), "v": weights(128, 200), "w": weights(200, 128)}
    arrays |= {} if is_tied else {"head": weights(128, 500)}
    return loaded(
        f"""g (int64[n,t] ids) => ({kind}[n,t,500] y) {{
            e = Gather(table, ids)  u = MatMul(e, v)  a = Tanh(u)  d = MatMul(a, w)  h = Add(d, e)
            {"head = Transpose(table)" * is_tied}  y = MatMul(h, head) }}""",
        **{name: array.astype(dtype) for name, array in arrays.items()},
    )


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("bits, error, share", [(None, 0.03, 0.28), ("int8", 0.02, 0.29), ("int4", 0.16, 0.23)])
def test_a_language_model(bits, error, share, is_tied):
    model, report = quantized(original := language_model(is_tied), texts(), weights=bits)
    assert real_error(original, model, texts(seed=9)) == pytest.approx(report.error, rel=0.2) and report.error < error
    assert report.weight_bytes[1] < share * report.weight_bytes[0] + 4 * 500 * 128 * ("e" in report.left_in_float)
    if bits:
        assert deployed(model)["MatMulNBits"] == 3 and model.opsets[""] == 21


def test_a_budget_beside_weights_widens_layers():
    original = language_model(False)
    (small, loose), (_, tight) = (quantized(original, texts(), weights="int4", max_error=e) for e in (1, 0.09))
    assert set(loose.forms.values()) == {"int4 weights"} and tight.error < 0.09 < loose.error
    assert real_error(original, small, texts(seed=9)) == pytest.approx(loose.error, rel=0.2)
    assert loose.weight_bytes[1] < tight.weight_bytes[1] < 0.3 * tight.weight_bytes[0]


@pytest.mark.parametrize("bits", [None, "int4"])
def test_a_float16_model(bits):
    model, report = quantized(original := language_model(False, np.float16), texts(), weights=bits)
    assert real_error(original, model, texts(seed=9)) == pytest.approx(report.error, rel=0.2)
    assert report.weight_bytes[1] < 0.7 * report.weight_bytes[0]


def test_layers_in_branches_and_loops():
    original = loaded(
        """g (float[n,128] x, bool c) => (float[n,128] y) {
            z = If(c) <then_branch = a () => (float[n,128] p) { [taken] p = MatMul(x, u) },
                       else_branch = b () => (float[n,128] q) { [untaken] q = MatMul(x, v) }>
            y = Loop(three, , z) <body = l (int64 i, bool go, float[n,128] h) => (bool on, float[n,128] t) {
                on = Identity(go)  [repeated] m = MatMul(h, w)  t = Tanh(m) }> }""",
        u=weights(128, 128),
        v=weights(128, 128, seed=1),
        w=weights(128, 128, seed=2),
        three=np.int64(3),
    )
    samples = [sample | {"c": np.array(True)} for sample in noise(64, 128, count=16)]
    model, report = quantized(original, samples[:8])
    assert report.left_in_float == {"untaken": "no sample reaches it"}
    assert real_error(original, model, samples[8:]) == pytest.approx(report.error, rel=0.25)


def test_a_branch_that_no_held_out_sample_takes_is_measured():
    original = loaded(
        """g (float[n,128] x, bool c) => (float[n,128] y) {
            y = If(c) <then_branch = a () => (float[n,128] p) { p = MatMul(x, u) },
                       else_branch = b () => (float[n,128] q) { q = Identity(x) }> }""",
        u=weights(128, 128),
    )
    samples = [sample | {"c": np.array(count % 4 != 1)} for count, sample in enumerate(noise(64, 128, count=8))]
    model, report = quantized(original, samples)
    assert report.error == pytest.approx(real_error(original, model, samples[2:5]), rel=0.25)


@pytest.mark.parametrize("gain", [1e20, 5e37, np.inf])
def test_a_layer_that_overflows_stays_in_float(gain):
    original = loaded(
        """g (float[n,32,16,16] x) => (float[n,32,16,16] y) {
            [mild] a = Conv(x, u)  r = Relu(a)  [wild] b = Conv(r, v)  s = Relu(b)  [last] c = Conv(s, w)
            t = Min(s, a)  k = Less(c, a)  y = Where(k, t, a) }""",
        u=weights(32, 32, 1, 1),
        v=np.abs(weights(32, 32, 1, 1)) * np.float32(gain),
        w=np.abs(weights(32, 32, 1, 1)) * np.float32(1e-20),
    )
    model, report = quantized(original, samples := noise(1, 32, 16, 16))
    assert real_error(original, model, samples) < 0.1 and report.error < 0.1


def test_an_infinity_that_is_cast_and_discarded():
    original = loaded(
        """g (float[n,128] x, float[n,1] distance) => (float[n,128] y) {
            l = Log(distance)  i = Cast<to=7>(l)  f = Cast<to=1>(i)  near = Less(distance, one)
            bucket = Where(near, distance, f)  p = MatMul(x, u)  y = Add(p, bucket) }""",
        u=weights(128, 128),
        one=np.float32(1),
    )
    samples = [sample | {"distance": np.arange(64, dtype=np.float32)[:, None]} for sample in noise(64, 128)]
    model, report = quantized(original, samples)
    assert real_error(original, model, samples) == pytest.approx(report.error, rel=0.25)


def test_an_old_opset_is_raised_unless_it_was_asked_for():
    assert quantized(perceptron(9), noise(64, 128))[0].opsets[""] == 13
    with pytest.raises(gir.GirError, match="need --opset 21"):
        quantized(perceptron(), None, weights="int4", opset=17)


def test_a_result_takes_empty_and_silent_inputs():
    model = quantized(perceptron(), noise(64, 128))[0]
    assert answers(model, [{"x": np.zeros((0, 128), np.float32)}]).shape == (0, 64)
    silent = [{"x": np.zeros((1, 128), np.float32)}]
    assert np.allclose(answers(model, silent), answers(perceptron(), silent), atol=0.05)


def test_an_operator_that_only_the_runtime_knows():
    original = loaded(
        """g (float[n,128] x) => (float[n,128] y) {
            a = MatMul(x, w)  y = com.microsoft.Trilu(a) }""",
        w=weights(128, 128),
    )
    original.opsets["com.microsoft"] = 1
    assert gir.quantize(original.copy(), noise(64, 128)).error < 0.03
    with pytest.raises(gir.GirError, match=r"sample 0: cannot run .*Trilu.*with onnxruntime installed"):
        gir.quantize(original, noise(64, 128), interpret=True)


def test_tensorrt_gets_symmetric_pairs():
    model, report = quantized(network(), noise(1, 32, 24, 24), device="tensorrt")
    pairs = [node for node in model.graph if node.op_type.endswith("Linear")]
    assert pairs and all(x.dtype.name == "int8" and not x.array().any() for x in (node.inputs[2] for node in pairs))
    assert all(node.inputs[2].tensor for node in model.graph if node.op_type == "Conv" and len(node.inputs) > 2)
    fresh = noise(1, 32, 24, 24, seed=9)
    wanted, given = answers(network(), fresh), answers(model, fresh, optimized=False)
    assert np.linalg.norm(given - wanted) / np.linalg.norm(wanted - wanted.mean(0)) == pytest.approx(
        report.error, rel=0.25
    )


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"max_error": 0}, "positive number"),
        ({"max_error": float("nan")}, "positive number"),
        ({"weights": "int3"}, "int8 or int4"),
        ({"weights": "int4", "dtype": "float16"}, "do not go together"),
        ({"keep": ["frist"]}, "no node 'frist'; did you mean 'first'"),
        ({"keep": ["first", "last"]}, "no layer of the model can be quantized: it is kept"),
        ({"data": []}, "no samples"),
        ({"data": [random(2, 128)]}, "dict of arrays"),
        ({"format": "graphdef"}, "write an .onnx or a .tflite file"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(gir.GirError, match=message):
        gir.quantize(perceptron(), **keywords)


def test_a_quantized_model_is_refused():
    with pytest.raises(gir.GirError, match="quantized already"):
        gir.quantize(quantized(perceptron(), noise(64, 128))[0])


def test_the_error_is_the_one_defined():
    wanted = [random(n, 5, seed=n) + np.arange(5) * 100 for n in (3, 9, 4)]
    given = [y + random(*y.shape, seed=1) / 10 for y in wanted]
    reference = Reference(1)
    for y in wanted:
        reference.add([y], is_kept=True)
    whole, other = np.concatenate(wanted), np.concatenate(given)
    error = reference.errors([y] for y in given)[0]
    assert error.value == pytest.approx(np.linalg.norm(other - whole) / np.linalg.norm(whole - whole.mean(0)))
    assert error.value < error.bound and reference.errors([y * np.nan] for y in given)[0].value == np.inf


def half_trap():
    """Its second product overflows float16, and its first has a bias that underflows."""
    return loaded(
        """g (float[n,64] x) => (float[n,64] y) {
            [tiny] a = Gemm(x, u, b)  t = Tanh(a)  [huge] h = MatMul(t, v)  l = LayerNormalization(h, g)
            [plain] y = MatMul(l, u2) }""",
        u=weights(64, 64),
        b=np.full(64, 1e-7, np.float32),
        v=random(64, 64) * 1e4,
        g=np.ones(64, np.float32),
        u2=weights(64, 64, seed=1),
    )


def test_half_precision_by_measurement():
    model, report = quantized(half_trap(), noise(16, 64), dtype="float16")
    assert report.forms == {"tiny": "16-bit floats", "huge": "float", "plain": "16-bit floats"}
    assert "overflow" in report.left_in_float["huge"] and 0 < report.error < 0.002
    assert real_error(half_trap(), model, noise(16, 64, seed=9)) < 0.002


def gir_command(line):
    return dispatch(line.split())


class TestCommand:
    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        gir.save(perceptron(), "m.onnx")
        (tmp_path / "data").mkdir()
        for k, sample in enumerate(noise(64, 128)):
            np.savez(f"data/{k}.npz", label=k, **sample)

    def test_it_reports(self, capsys):
        assert gir_command("quantize m.onnx -o q.onnx --data data --keep last --interpret --rename x=in,y=z") == 0
        printed = capsys.readouterr().out
        assert all(word in printed for word in ("error", "budget 0.1", "kB", "speed-up", ": it is kept"))
        assert onnx.load("q.onnx").graph.output[0].name == "z"
        assert gir_command("quantize m.onnx -o q.onnx --data data/0.npz --json --interpret") == 0
        assert 0 < json.loads(capsys.readouterr().out)["error"] < 0.1

    @pytest.mark.parametrize(
        "arrays, message",
        [
            ({"z": random(2, 128)}, "has no array for the input 'x'"),
            ({"x": random(2, 127)}, "float32[2,127]"),
            ({"x": random(2, 128).astype(complex)}, "complex128"),
            ({"x": random(2, 128) * np.nan}, "holds NaNs"),
        ],
    )
    def test_a_bad_sample_is_named(self, arrays, message, capsys, tmp_path):
        np.savez("data/bad.npz", **arrays)
        assert gir_command("quantize m.onnx -o q.onnx --data data") == 1
        printed = capsys.readouterr().err
        assert "data/bad.npz" in printed and message in printed and not (tmp_path / "q.onnx").exists()

    def test_a_sample_that_fails_is_named(self, capsys):
        gir.save(block(), "block.onnx")
        for k, sample in enumerate(texts()):
            np.savez(f"data/{k}.npz", ids=sample["ids"] + 500 * (k == 3))
        assert gir_command("quantize block.onnx -o q.onnx --data data --interpret") == 1
        assert "data/3.npz: cannot run" in capsys.readouterr().err

    def test_optimize_measures_half_precision(self, capsys):
        assert gir_command("optimize m.onnx -o h.onnx --dtype float16 --data data --keep last") == 0
        assert "last: it is kept" in capsys.readouterr().out
        assert {x.data_type for x in onnx.load("h.onnx").graph.initializer} == {1, 10}
        assert gir_command("optimize m.onnx -o h.onnx --keep last") == 2

    def test_half_precision_in_a_saved_model(self, capsys):
        gir.save(half_trap(), "saved")
        np.savez("x.npz", x=random(32, 64))
        assert gir_command("optimize saved -o half --dtype float16 --data x.npz --json") == 0
        report = json.loads(capsys.readouterr().out)
        assert list(report["errors"]) == ["y"] and list(report["forms"].values()).count("16-bit floats") == 2
        assert np.isfinite(gir.run(gir.load("half"), {"x": random(4, 64)})["y"]).all()

    def test_tensorflow_to_onnx(self, tmp_path, capsys):
        def build(tf, x):
            x = tf.nn.relu6(tf.nn.conv2d(x, weights(3, 3, 32, 32, inputs=288), 1, "SAME") + random(32))
            x = tf.nn.depthwise_conv2d(x, weights(3, 3, 32, 2, inputs=9), [1] * 4, "SAME")
            x = tf.nn.conv2d(x, weights(3, 3, 64, 64, inputs=576), 2, "SAME", name="mine")
            return tf.einsum("nhwc,cab->nhwab", x, weights(64, 4, 64))

        graph = tf_graph(build, x=("float32", [None, 24, 24, 32]))
        (tmp_path / "m.pb").write_bytes(graph.SerializeToString())
        np.savez("images.npz", x=random(8, 24, 24, 32))
        assert gir_command("quantize m.pb -o q.onnx --outputs y --data images.npz --keep mine --interpret --json") == 0
        report = json.loads(capsys.readouterr().out)
        assert len(report["forms"]) == 4 and list(report["left_in_float"].values()).count("it is kept") == 1
        fresh = [{"x:0": random(4, 24, 24, 32)}]
        error = real_error(gir.convert(gir.load(graph), "onnx", outputs=["y"]), gir.load("q.onnx"), fresh)
        assert error == pytest.approx(report["error"], rel=0.25)
