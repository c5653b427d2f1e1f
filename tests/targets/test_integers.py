"""What the scheme for a CPU says of ONNX Runtime, put to ONNX Runtime."""

import numpy as np
import pytest
from quantized import answers, block, deployed, loaded, network, noise, perceptron, real_error, session, texts, weights
from referees import random

import gir
from gir.api.quantization.error import Reference
from gir.passes.quantize.running import Runner
from gir.passes.quantize.study import Study
from gir.passes.quantize.writing import write
from gir.targets import Target, devices
from gir.targets.integers import Form, Scheme, scheme_for
from gir.targets.onnx_integers import OnnxRuntimeCpu

CPU = scheme_for(Target("onnx"))


def studied(model, samples, scheme=CPU):
    study, reference = Study(model, scheme, (), None, len(samples), None), Reference(1)
    for results in study.evidence.calibration.answers(samples):
        reference.add(results, is_kept=False)
    study.evidence.sensitivity.measure(samples[:2], reference.spreads, print)
    study.conclude(0.1, print)
    return study


def written(study, forms):
    return write(study, {study.model.graph.node(name): form for name, form in forms.items()})


def departure(model, samples):
    """How far the runtime's answers are from those that gir expects of it, as a share of their spread."""
    own = Runner(model, rounds_data_in_blocks=CPU.rounds_data_in_blocks).answers(samples)
    expected, real = np.concatenate([y.reshape(-1, y.shape[-1]) for (y,) in own]), answers(model, samples)
    return np.linalg.norm(real - expected) / np.linalg.norm(real - real.mean(0))


def unshielded(**answers):
    return type("Naive", (OnnxRuntimeCpu,), {name: lambda self, node: False for name in answers})(3.8, True)


@pytest.mark.parametrize(
    "form, kernels",
    [
        (Form.STORED, {"Gemm", "FusedGemm", "MatMul"}),
        (Form.WEIGHTS, {"MatMulNBits"}),
        (Form.ROWS, {"DynamicQuantizeMatMul"}),
        (Form.DYNAMIC, {"DynamicQuantizeMatMul"}),
        (Form.STATIC, {"QGemm", "MatMulIntegerToFloat"}),
    ],
)
@pytest.mark.parametrize("rank", [2, 3])
def test_each_form_of_a_product_becomes_its_kernel(form, kernels, rank):
    build, samples, names = (
        (block, texts(), ("up", "down")) if rank == 3 else (perceptron, noise(64, 128), ("first", "last"))
    )
    model = written(studied(build(), samples), dict.fromkeys(names, form))
    operators = deployed(model)
    assert sum(operators[name] for name in kernels) == 2 and not operators.keys() & {"DequantizeLinear", "Cast"}
    assert departure(model, samples) < 0.15 * real_error(build(), model, samples) < 0.15 * 0.04


def test_it_rounds_the_data_of_a_product_with_quantized_weights():
    model = written(studied(perceptron(), samples := noise(64, 128)), {"last": Form.WEIGHTS})
    exact = answers(model, samples, optimized=False)
    assert np.linalg.norm(answers(model, samples) - exact) / np.linalg.norm(exact) > 10 * departure(model, samples)


def test_a_whole_network_stays_in_integers():
    study = studied(network(), samples := noise(1, 32, 24, 24))
    model = write(study, dict.fromkeys(study.regions.members, Form.INTEGER))
    ends = {"QuantizeLinear": 1, "Transpose": 2, "DequantizeLinear": 1}
    assert deployed(model) == {"QLinearConv": 4, "NhwcMaxPool": 1, "QLinearAdd": 1, **ends}
    assert departure(model, samples) < 0.2 * real_error(network(), model, samples)


@pytest.mark.parametrize(
    "middle, kernel",
    [
        ("m = Mul(a, a)", "QLinearMul"),
        ("m = Sigmoid(a)", "QLinearSigmoid"),
        ("m = LeakyRelu(a)", "QLinearLeakyRelu"),
        ("c = Concat<axis=2>(a, a) m = Add(c, c)", "QLinearConcat"),
        ("m = GlobalAveragePool(a)", "QLinearGlobalAveragePool"),
    ],
)
def test_what_follows_a_convolution_has_a_kernel(middle, kernel):
    text = f"g (float[1,16,8,8] x) => (float[1,16,?,?] y) {{ a = Conv(x, v) {middle} y = Conv(m, w) }}"
    original = loaded(text, v=weights(16, 16, 1, 1), w=weights(16, 16, 1, 1, seed=1))
    study = studied(original.copy(), samples := noise(1, 16, 8, 8))
    model = write(study, dict.fromkeys(study.regions.members, Form.INTEGER))
    assert deployed(model)[kernel] == 1 and deployed(model)["DequantizeLinear"] == 1
    assert departure(model, samples) < 0.3 * real_error(original, model, samples)


@pytest.mark.parametrize("scheme, expected", [(CPU, 2), (unshielded(would_quantize_after=False), 3)])
def test_it_would_quantize_a_float_layer_between_integer_ones(scheme, expected):
    text = "g (float[1,16,8,8] x) => (float[1,16,8,8] y) { [p] a = Conv(x, u) b = Conv(a, v) [q] y = Conv(b, w) }"
    model = loaded(text, **{name: weights(16, 16, 1, 1, seed=seed) for seed, name in enumerate("uvw")})
    study = studied(model, noise(1, 16, 8, 8), scheme)
    assert deployed(written(study, dict.fromkeys("pq", Form.INTEGER)))["QLinearConv"] == expected


@pytest.mark.parametrize("scheme", [CPU, unshielded(would_quantize_before=False)])
def test_it_would_pool_integers_with_channels_first(scheme, tmp_path):
    text = "g (float[1,16,8,8] x) => (float[1,16,7,7] y) { p = MaxPool<kernel_shape=[2,2]>(x) [c] y = Conv(p, w) }"
    study = studied(loaded(text, w=weights(16, 16, 1, 1)), noise(1, 16, 8, 8), scheme)
    model = written(study, {"c": Form.INTEGER})
    session(model, path := str(tmp_path / "optimized.onnx"))
    pool = next(node for node in gir.load(path).graph if node.op_type == "MaxPool")
    assert (pool.inputs[0].node.op_type == "QuantizeLinear") == (scheme is not CPU)


@pytest.mark.parametrize("scheme", [CPU, unshielded(would_misfuse=False)])
def test_it_would_misfuse_sums(scheme):
    text = """g (float[1,40,64] x) => (float[1,40,64] y) {
        [p] m = MatMul(x, w)  a = Add(m, b)  r = Relu(a)  s = Add(r, x)  y = LayerNormalization(s, b, b2) }"""
    study = studied(loaded(text, w=weights(64, 64), b=random(64), b2=random(64, seed=1)), noise(1, 40, 64), scheme)
    operators = deployed(written(study, {"p": Form.STATIC}))
    assert bool(operators["SkipLayerNormalization"]) == bool(operators["DequantizeLinear"]) == (scheme is not CPU)


@pytest.mark.parametrize("device, is_limited", [(None, True), ("cpu", True), ("cpu-vnni", False)])
def test_pairs_of_weights_cannot_saturate(device, is_limited):
    for build, samples in ((network, noise(1, 32, 24, 24)), (perceptron, noise(64, 128))):
        gir.quantize(model := build(), samples, device=device, interpret=True)
        stored = [
            x.array().astype(int) for node in model.graph for x in node.outputs if x.tensor and x.dtype.name == "int8"
        ]
        columns = [
            w.T if w.ndim == 2 else np.moveaxis(w, 1, -1).reshape(len(w), -1)
            for w in stored
            if w.ndim > 1 and w.shape[1] > 1
        ]
        assert columns and (max(np.abs(w[:, ::2] + w[:, 1::2]).max() for w in columns) <= 128) == is_limited


def test_a_profile_says_whether_products_saturate(tmp_path):
    (path := tmp_path / "old.toml").write_text('kind = "cpu"\nbandwidth = 1e9\n[peak]\nfloat32 = 1e9')
    assert devices.load(path).int8_saturates
    path.write_text('extends = "cpu"\nint8_saturates = 1')
    with pytest.raises(gir.GirError, match="true or false"):
        devices.load(path)


class AllIntegers(Scheme):
    """As for a microcontroller."""

    name = "a test"

    def layer_times(self, work):
        return {Form.INTEGER: work.flops}

    def other_times(self, node, elements):
        return {Form.INTEGER: elements}

    def fixed_grid(self, node):
        return (1 / 256, -128) if node.op_type == "Softmax" else None


def test_a_target_can_demand_integers_everywhere(monkeypatch):
    monkeypatch.setattr("gir.api.quantization.driver.scheme_for", lambda target: AllIntegers())
    original = loaded(
        """g (float[n,8,6,6] x) => (float[n,10] y) {
            s = Mul(x, half)  t = Tanh(s)  c = Conv(t, k)  r = Relu(c)  f = Flatten(r)
            g = Gemm(f, w, b)  y = Softmax(g) }""",
        half=np.float32(0.5),
        k=weights(8, 8, 3, 3, inputs=20),
        w=weights(128, 10),
        b=random(10),
    )
    report = gir.quantize(model := original.copy(), noise(16, 8, 6, 6), interpret=True)
    working = [node for node in model.graph if node.inputs and not node.op_type.endswith("Linear")]
    assert len(working) == 6 and report.error < 0.1
    assert all(x.node.op_type == "DequantizeLinear" for node in working for x in node.inputs)
    assert all(node.output.consumers[0].op.dtype.name == "int8" for node in working)
    assert model.graph.outputs[0].value.node.inputs[1].item() == 1 / 256
