"""Complex numbers, Fourier transforms and the audio front end, on their way to ONNX."""

import re

import numpy as np
import pytest
from expressions import tf_case
from referees import assert_same, check_convert, check_meaning, check_optimize, random, run, tensorflow, tf_graph
from releases import needs_pinned

import gir

A, B = random(2, 3, 4), random(2, 3, 4, seed=1)
FREE = (np.float32, [None, 3, 4])


def parts(tf, results):
    return [[tf.real(z), tf.imag(z)] if z.dtype.is_complex else z for z in tf.nest.flatten(results)]


def on_complex(expression, spec=FREE):
    """The expression is in the complex `z` and `w`, and their real parts `a` and `b`."""

    def build(tf, a, b):
        names = {"a": a, "b": b, "z": tf.complex(a, b), "w": tf.complex(b * b + 0.5, a - b)}
        return parts(tf, eval(expression, {"np": np, "tf": tf, "raw": tf.raw_ops, **names}))

    return tf_graph(build, a=spec, b=spec)


def check(message, *feed_sets, tolerance=1e-5, opset=18):
    check_meaning(message, feed_sets[0], tolerance)
    return check_convert(message, *feed_sets, tolerance=tolerance, opset=opset)


@pytest.mark.parametrize(
    "expression",
    [
        "z + w, z - w, -z, z * w, z / w, tf.conj(z), tf.add_n([z, w, z]), z * (2 - 1j), z * np.arange(4) + 1j",
        "tf.abs(z), tf.angle(z), tf.sign(z), tf.square(z), tf.reciprocal(z), tf.div_no_nan(z, w - w)",
        "tf.exp(z), tf.expm1(z * 1e-4), tf.log(z), tf.log1p(z), tf.sqrt(z), tf.rsqrt(z), z**w, z**2",
        "tf.sin(z), tf.cos(z), tf.tan(z), tf.sinh(z), tf.cosh(z), tf.tanh(z), tf.sigmoid(z)",
        "tf.abs(z * 1e30), tf.abs(z * 1e-30), (z * 1e25) / (w * 1e25), tf.sqrt(z * 1e30)",
        "tf.sqrt(tf.cast(a, tf.complex64)), tf.angle(tf.conj(tf.cast(a, tf.complex64))), z",
        "tf.abs(tf.sqrt(z - z)), tf.abs((z - z)**w)",
        "tf.complex(0.0, a), tf.complex(a[:, :1], b[..., :1]), tf.cast(z, tf.complex128) * 1j, tf.cast(z, tf.int32)",
        "tf.equal(z, w), tf.not_equal(z, tf.complex(a, tf.abs(b))), tf.where_v2(a > 0, z, 1j), tf.ones_like(z)",
        "tf.reduce_sum(z, 1), tf.reduce_mean(z, -1), tf.reduce_prod(z, 2), tf.cumsum(z, -1), tf.norm(z, axis=1)",
        "tf.matmul(z, w, adjoint_b=True), tf.matmul(z, w, transpose_a=True), tf.einsum('bij,bik->bjk', z, w)",
        "tf.linalg.adjoint(z), tf.transpose(z), z[..., ::-1], z[:, 1, None], tf.reshape(z, [-1, 6]), tf.shape(z)",
        "tf.concat([z, w], -1), tf.stack([z, w], -1), tf.split(z, 2, -1), tf.unstack(z, axis=1), tf.tile(z, [1, 2, 1])",
        "tf.pad(z, [[0, 0], [1, 0], [0, 2]], constant_values=2j), tf.gather(z, [3, 0], axis=-1), tf.roll(z, 1, 2)",
        "tf.boolean_mask(z, a > 0), tf.matrix_band_part(z, 1, 0), tf.matrix_diag(z), tf.fill(tf.shape(a), 1 + 2j)",
        "tf.bitcast(z, tf.float32), tf.bitcast(a[..., :2], tf.complex64), tf.signal.fftshift(z, [1, 2])",
    ],
)
def test_operators(expression):
    if "tf.norm" in expression:
        needs_pinned("tensorflow", "2.18 gives a norm a small imaginary part")
    message = on_complex(expression)
    check(message, {"a": A, "b": B}, tolerance=3e-5)
    check_optimize(message, {"a": A, "b": B}, signed=False)


@pytest.mark.parametrize(
    "expression",
    [
        "tf.cond(a[0, 0, 0] > 0, lambda: z * w, lambda: tf.conj(z))",
        "tf.while_loop(lambda i, s: i < tf.shape(a)[0], lambda i, s: (i + 1, s * z + w), (0, z))",
        "tf.while_loop(lambda s: tf.reduce_max(tf.abs(s)) < 50, lambda s: s * (1 + 1j), [z])",
        "tf.map_fn(lambda row: tf.signal.fft(row) * row, z), tf.scan(lambda s, row: s * row, w)",
    ],
)
@pytest.mark.parametrize("structured", [False, True])
def test_branches_and_loops(expression, structured):
    tf = tensorflow()
    was_structured = tf.control_flow_v2_enabled()
    (tf.enable_control_flow_v2 if structured else tf.disable_control_flow_v2)()
    try:
        message = on_complex(expression)
    finally:
        (tf.enable_control_flow_v2 if was_structured else tf.disable_control_flow_v2)()
    check_convert(message, {"a": A, "b": B}, {"a": -A[:1], "b": B[:1]})


TRANSFORMS = """[f(z) for f in (tf.signal.fft, tf.signal.ifft, tf.signal.fft2d, tf.signal.ifft2d, tf.signal.fft3d,
    tf.signal.ifft3d, tf.signal.irfft, tf.signal.irfft2d)], tf.signal.fft(tf.cast(a, z.dtype)),
    tf.signal.rfft(a), tf.signal.rfft(a, [3]), tf.signal.rfft(a, [9]), tf.signal.rfft2d(a, [5, 3]), tf.signal.rfft3d(a),
    tf.signal.irfft(z, [5]), tf.signal.irfft(z, [12]), tf.signal.irfft3d(z, [1, 4, 7]), tf.signal.rfft(a, [1])"""


@pytest.mark.parametrize(("shape", "opset"), [([2, 3, 4], 13), ([None] * 3, 18), ([None] * 3, 21)])
def test_transforms(shape, opset):
    others = [] if shape[0] else [{"a": random(1, 5, 7), "b": random(1, 5, 7, seed=1)}]
    counts = check(on_complex(f"({TRANSFORMS})", (np.float32, shape)), {"a": A, "b": B}, *others, opset=opset)
    assert ("DFT" in counts) == (not shape[0])


@pytest.mark.parametrize(
    ("length", "dtype", "opset", "uses_dft"),
    [(1200, "f", 18, False), (1125, "f", 18, False), (1024, "f", 18, False), (512, "d", 13, False)]
    + [(1031, "f", 18, True), (256, "d", 18, True), (30, "d", 18, False)],
)
def test_long_transforms(length, dtype, opset, uses_dft):
    expression = f"tf.signal.rfft(a), tf.signal.ifft(z), tf.signal.irfft(z, [{length}])"
    a, b = (random(2, length, dtype=dtype, seed=seed) for seed in (0, 1))
    message = on_complex(expression, (np.dtype(dtype), [None, length]))
    counts = check(message, {"a": a, "b": b}, {"a": a[:0], "b": b[:0]}, opset=opset)
    assert ("DFT" in counts) == uses_dft


@pytest.mark.parametrize("length", [6, 1200, 2062, None])
def test_the_phase_of_a_real_bin(length):
    message = tf_graph(lambda tf, x: tf.angle(tf.signal.rfft(x)), x=(np.float32, [16, length]))
    x = random(16, length or 10)
    [got] = run(gir.to_message(gir.convert(gir.load(message), "onnx", outputs=["y"])), {"x:0": x})
    assert_same([got[:, [0, -1]]], [run(message, {"x": x})[0][:, [0, -1]]])


def test_a_padded_frame_meets_only_its_own_rows_of_the_matrices():
    message = tf_graph(lambda tf, x: tf.abs(tf.signal.rfft(x, [16])), x=(np.float32, [None, 10]))
    assert check_convert(message, {"x": random(2, 10)}) == {"MatMul": 2, "Mul": 2, "Add": 1, "Sqrt": 1}


@pytest.mark.parametrize(
    "expression",
    [
        "tf.signal.inverse_stft(tf.signal.stft(x, 24, 8) * 0.5j, 24, 8, window_fn=tf.signal.inverse_stft_window_fn(8))",
        "tf.signal.mfccs_from_log_mel_spectrograms(tf.abs(tf.signal.stft(x, 16, 4, pad_end=True)))",
        "tf.signal.dct(x[:, :12]), tf.signal.dct(x, 1), tf.signal.dct(x, 4), tf.signal.idct(x, norm='ortho')",
        "tf.signal.inverse_mdct(tf.signal.mdct(x, 16))",
    ],
)
def test_signal_processing(expression):
    message, feeds = tf_case(expression, x=random(2, 100))
    check_convert(message, feeds, {"x": random(3, 57)}, tolerance=1e-4)


@pytest.mark.parametrize(("window", "stride", "squared"), [(400, 160, True), (64, 100, False), (2, 1, True)])
def test_audio_spectrogram(window, stride, squared):
    expression = f"raw.AudioSpectrogram(input=x, window_size={window}, stride={stride}, magnitude_squared={squared})"
    message, feeds = tf_case(expression, x=random(900, 2))
    check(message, feeds, {"x": random(window, 1)}, {"x": random(window - 1, 1)})


@pytest.mark.parametrize(
    "attrs", ["", "lower_frequency_limit=300, upper_frequency_limit=3400, dct_coefficient_count=5"]
)
def test_mfcc(attrs):
    spectrogram = "raw.AudioSpectrogram(input=x, window_size=400, stride=160, magnitude_squared=True)"
    expression = f"raw.Mfcc(spectrogram={spectrogram}, sample_rate=rate, {attrs})"
    noise, tone = random(900, 1), np.sin(np.arange(900, dtype=np.float32) / 5)[:, None]
    message, feeds = tf_case(expression, x=noise, rate=np.array(16000, np.int32))
    rates = ({"x": noise, "rate": np.array(rate, np.int32)} for rate in (8000, 44100, 6000))
    check(
        message,
        feeds,
        feeds | {"x": tone},
        feeds | {"x": noise * (np.arange(900) > 400)[:, None]},
        *rates,
        tolerance=1e-4,
    )


def test_an_old_keyword_spotter_is_cut_at_its_decoder():
    def build(tf, wav):
        samples, rate = tf.audio.decode_wav(wav, name="decoded")
        spectrogram = tf.raw_ops.AudioSpectrogram(input=samples, window_size=400, stride=160, magnitude_squared=True)
        return tf.raw_ops.Mfcc(spectrogram=spectrogram, sample_rate=rate)

    message = tf_graph(build, wav=("string", ()))
    message.versions.producer = 0  # Where a Placeholder cannot say that it is a scalar.
    feeds = {"decoded:0": random(900, 1), "decoded:1": np.array(16000, np.int32)}
    converted = gir.convert(gir.load(message), "onnx", inputs=list(feeds))
    assert converted.graph.inputs[1].shape == ()
    assert_same(run(gir.to_message(converted), feeds), run(message, feeds), 1e-4)
    check_optimize(message, feeds, inputs=list(feeds))


@pytest.mark.parametrize("side", ["input", "output"])
def test_a_complex_port_is_refused_with_a_cut_that_works(side):
    if side == "input":
        message = tf_graph(lambda tf, x: tf.tanh(tf.abs(x * x)), x=(np.complex64, [4]))
    else:
        message = tf_graph(lambda tf, x: tf.signal.rfft(tf.tanh(x)) * 2j, x=(np.float32, [4]))
    with pytest.raises(gir.GirError, match=f"ONNX has no complex {side}s") as refusal:
        gir.convert(gir.load(message), "onnx")
    cut = re.search(rf"are real with --{side}s (\S+)", str(refusal.value))[1]
    assert gir.convert(gir.load(message), "onnx", **{f"{side}s": [cut]}).operator_counts()["Tanh"] == 1


def test_what_has_no_formula_is_refused():
    with pytest.raises(gir.GirError, match=r"Asinh \(node 'Asinh'\): ONNX has no complex numbers"):
        gir.convert(gir.load(on_complex("tf.asinh(z)")), "onnx")
