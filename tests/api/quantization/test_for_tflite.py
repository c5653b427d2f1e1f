"""`quantize` writes TFLite models, whose error on LiteRT is the one that it reports."""

import litert
import numpy as np
import pytest
from quantized import answers, block, loaded, network, noise, perceptron, texts, weights
from referees import random

import gir
from gir.cli.main import dispatch


def classifier():
    return loaded(
        """g (float[n,4,16,16] x) => (float[n,10] y) { centred = Sub(x, mean)  i = Div(centred, spread)
            a = Conv<pads=[2,2,2,2], strides=[2,2]>(i, u, b)  g = Sigmoid(a)  s = Mul(a, g)
            p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(s)
            c = Conv(p, v)  h = HardSwish(c)  d = Conv(p, v2)  r = Clip(d, zero, six)  j = Concat<axis=1>(h, r)
            m = AveragePool<kernel_shape=[2,2], strides=[2,2]>(j)  f = Flatten(m)  [last] l = Gemm(f, w, shift)
            y = Softmax(l) }""",
        mean=random(4, 1, 1),
        spread=np.float32([1, 2, 1.5, 1]).reshape(4, 1, 1),
        u=weights(16, 4, 3, 3, inputs=36),
        b=random(16) / 4,
        v=weights(8, 16, 1, 1, inputs=16),
        v2=weights(8, 16, 1, 1, inputs=16, seed=1),
        w=weights(64, 10) * 2,
        shift=random(10) / 4,
        zero=np.float32(0),
        six=np.float32(6),
    )


def for_tflite(original, samples, **keywords):
    report = gir.quantize(model := original.copy(), samples, format="tflite", **{"interpret": True, **keywords})
    return gir.load(gir.to_bytes(model)), report


def errors_on_litert(original, result, samples):
    """Without XNNPACK and with it. Quantized ports are served as a caller would."""
    lite, wanted = litert.interpreter(gir.to_bytes(result)), answers(original, samples)
    (taken,), (given,) = lite.get_input_details(), lite.get_output_details()

    def answer(x, xnnpack):
        if scale := taken["quantization"][0]:
            limits = np.iinfo(taken["dtype"])
            x = np.clip(np.rint(x / scale) + taken["quantization"][1], limits.min, limits.max).astype(taken["dtype"])
        y, (scale, zero) = litert.run(result, [x], xnnpack)[0].astype(float), given["quantization"]
        return ((y - zero) * scale if scale else y).reshape(-1, y.shape[-1])

    runs = (np.concatenate([answer(*each.values(), xnnpack) for each in samples]) for xnnpack in (False, True))
    return [np.linalg.norm(y - wanted) / np.linalg.norm(wanted - wanted.mean(0)) for y in runs]


def floats(model):
    return [node.op_type for node in model.graph if node.inputs and node.output.dtype.is_float]


@pytest.mark.parametrize("interpret", [True, False])
@pytest.mark.parametrize(
    ("build", "draw"),
    [
        (network, lambda seed: noise(2, 32, 12, 12, seed=seed)),
        (perceptron, lambda seed: noise(64, 128, seed=seed)),
        (block, lambda seed: texts(seed=seed)),
    ],
)
def test_the_reported_error_is_the_real_one(build, draw, interpret):
    result, report = for_tflite(original := build(), draw(0), interpret=interpret)
    assert report.weight_bytes[1] < 0.65 * report.weight_bytes[0] and report.speedup > 1
    assert errors_on_litert(original, result, draw(50)) == pytest.approx([report.error] * 2, rel=0.25)


@pytest.mark.parametrize("build", [network, perceptron])
def test_dynamic_ranges_need_no_samples(build):
    result, report = for_tflite(original := build(), None, max_error=0.5)
    assert any("dynamic" in form for form in report.forms.values())
    assert not {"QUANTIZE", "RELU6"} & result.operator_counts().keys()
    samples = noise(2, 32, 12, 12) if build is network else noise(64, 128)
    assert max(errors_on_litert(original, result, samples)) < 2 * report.error


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integers_from_port_to_port(dtype):
    types = {"input_types": {"*": dtype}, "output_types": {"y": dtype}, "rename": {"y": "scores"}}
    result, report = for_tflite(original := classifier(), noise(16, 4, 16, 16), max_error=0.2, **types)
    assert not floats(result) and result.operator_counts()["QUANTIZE"] == 2 * (dtype == "uint8")
    assert [x.dtype.name for x in (*result.graph.inputs, result.graph.outputs[0].value)] == [dtype] * 2
    assert any(note.startswith(f"'scores' is {dtype}, with the scale 0.00390625") for note in report.notes)
    errors = errors_on_litert(original, result, noise(16, 4, 16, 16, seed=50))
    assert errors == pytest.approx([report.error] * 2, rel=0.3)


def test_coordinates_are_never_rounded():
    original = loaded(
        """g (float[n,8,h,w] x) => (float[n,8,?,?] y) {
            c = Conv(x, k)  y = Resize<mode="cubic">(c, , scales) }""",
        k=weights(8, 8, 1, 1),
        scales=np.float32([1, 1, 2, 2]),
    )
    result, report = for_tflite(original, noise(1, 8, 48, 40), input_types={"*": "int8"})
    assert errors_on_litert(original, result, noise(1, 8, 70, 9, seed=50)) == pytest.approx([report.error] * 2, rel=0.5)


def test_constants_that_balancing_has_changed():
    original = loaded(
        """g (float[n,8,6,6] x) => (float[n,2,8,8] y) {
            s = Mul(x, gain)  c = Conv(s, w)  y = DepthToSpace<blocksize=2>(c) }""",
        gain=np.geomspace(0.1, 5, 8, dtype=np.float32).reshape(8, 1, 1),
        w=weights(8, 8, 3, 3),
    )
    result, report = for_tflite(original, noise(8, 8, 6, 6), input_types={"*": "int8"}, output_types={"*": "int8"})
    assert not floats(result)
    assert errors_on_litert(original, result, noise(8, 8, 6, 6, seed=50)) == pytest.approx([report.error] * 2, rel=0.3)


def test_from_a_tflite_model_with_half_weights(tmp_path, capsys):
    gir.save(gir.convert(original := classifier(), "tflite", dtype="float16"), source := tmp_path / "half.tflite")
    np.savez(data := tmp_path / "x.npz", x=random(64, 4, 16, 16))
    flags = f"--data {data} --max-error 0.2 --input-type int8 --interpret --keep last"
    assert not dispatch(["quantize", str(source), "-o", str(tmp_path / "out.tflite"), *flags.split()])
    assert "still compute in float: FULLY_CONNECTED" in capsys.readouterr().err
    result = gir.load(tmp_path / "out.tflite")
    assert result.graph.inputs[0].dtype.name == "int8" and "CONV_2D" not in floats(result)
    assert max(errors_on_litert(original, result, noise(16, 4, 16, 16))) < 0.2


@pytest.mark.parametrize("keywords", [{"weights": "int8"}, {"dtype": "float16"}])
def test_weights_alone(keywords):
    result, report = for_tflite(original := perceptron(), noise(64, 128), keep=["last"], **keywords)
    assert result.operator_counts() == {"FULLY_CONNECTED": 2, "DEQUANTIZE": 1}
    assert list(report.forms.values()).count("float") == 1
    assert errors_on_litert(original, result, noise(64, 128, seed=50)) == pytest.approx([report.error] * 2, rel=0.25)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"weights": "int4"}, "no int4 weights"),
        ({"input_types": {"*": "int8"}, "data": None}, "need --data"),
        ({"input_types": {"*": "int16"}}, "needs a name"),
        ({"input_types": {"*": "int8"}, "format": "onnx"}, "needs a name"),
        ({"input_types": {"z": "int8"}}, "has no input 'z'"),
        ({"output_types": {"*": "int8"}, "keep": ["last"]}, "cannot make 'y' int8: the FULLY_CONNECTED"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(gir.GirError, match=message):
        gir.quantize(perceptron(), **{"data": noise(16, 128), "format": "tflite", "interpret": True, **keywords})
