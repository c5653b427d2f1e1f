"""Each operator that gir reads from TFLite: evaluated, optimized and converted, against TFLite's own kernels."""

import base64
import struct
import tracemalloc

import litert
import numpy as np
import onnxruntime
import pytest
from flatbuffers import flexbuffers
from litert import levels
from litert import weights as w

import gir
from gir.ir.model import collector_paused
from gir.ops.base import Opaque

X, PAIR, IMAGE = "x: float32[2,3,4]", "x: float32[2,3,4], z: float32[3,1]", "x: float32[2,6,5,4]"
INTEGERS = "x: int32[2,3], z: int32[3]"
WINDOW = 'stride_h=2, stride_w=1, padding="SAME"'
POOL = f"{WINDOW}, filter_height=3, filter_width=2"
TANH = 'fused_activation_function="TANH"'
RELU6 = 'fused_activation_function="RELU6"'


def ints(*values):
    return f"int32[{len(values)}] {list(values)}"


def state(name, *shape):
    return f"{name} = Variable() {{_tensors=[{{shape={list(shape)}, is_variable=true}}]}}\n"


def cell_weights(coupled=False, peepholes=False, projection=False, scale=0.7):
    def gates(*shape, present=True, count=4):
        parts = [w(*shape, scale=scale + gate / 3 * (-1) ** gate) if present else "_" for gate in range(count)]
        return ["_" if coupled else parts[0], *parts[1:]]

    operands = [*gates(5, 4), *gates(5, 2 if projection else 5), *gates(5, present=peepholes, count=3), *gates(5)]
    return ", ".join(operands + ([w(2, 5), w(2)] if projection else ["_", "_"]))


def lstm(options, norms=False, kind="UNIDIRECTIONAL_SEQUENCE_LSTM", **features):
    scales = ", ".join(w(5, scale=1 + gate) if norms else "_" for gate in range(4))
    call = f"y = {kind}(x, {cell_weights(**features)}, h, c, {scales}) {{{TANH}, {options}}}"
    return state("h", 2, 2 if features.get("projection") else 5) + state("c", 2, 5) + call


UNARY = """ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH L2_NORMALIZATION LOGISTIC LOG_SOFTMAX MATRIX_DIAG NEG RANK RELU
    RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH ZEROS_LIKE"""
BINARY = """ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM SQUARED_DIFFERENCE EQUAL NOT_EQUAL LESS LESS_EQUAL
    GREATER GREATER_EQUAL"""
FLOAT = [
    *((X, f"y = {name}(x)") for name in UNARY.split()),
    *((X, f"y = {name}(ABS(x))") for name in ("LOG", "SQRT", "RSQRT")),
    *((PAIR, f"y = {name}(x, z)") for name in (*BINARY.split(), "PRELU")),
    *((INTEGERS, f"y = {name}(SUB(x, int32[] 4), z)") for name in (*BINARY.split(), "BITWISE_XOR", "RIGHT_SHIFT")),
    *((X, f"y = {name}(x, {ints(-1, 0, 2)})") for name in ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")),
    *(("x: bool[2,3]", f"y = REDUCE_{name}(x, {ints(1)}) {{keep_dims=true}}") for name in ("ANY", "ALL")),
    *((IMAGE, f"y = {name}_POOL_2D(x) {{{POOL}, {RELU6}}}") for name in ("MAX", "AVERAGE", "L2")),
    *(
        (IMAGE, f"y = RESIZE_{name}(x, {ints(*size)}) {{{option}}}")
        for name in ("BILINEAR", "NEAREST_NEIGHBOR")
        for option in ("align_corners=false", "align_corners=true", "half_pixel_centers=true")
        for size in ((11, 9), (4, 3))
    ),
    *((X, f"y = UNSORTED_SEGMENT_{name}(x, {ints(1, 1)}, int32[] 3)") for name in ("SUM", "PROD", "MAX", "MIN")),
    ("x: bool[2,3], z: bool[3]", "y = LOGICAL_OR(LOGICAL_AND(x, z), LOGICAL_NOT(x))"),
    (PAIR, "y = POW(ABS(x), z)"),
    (X, "y = ATAN2(x, COS(x))"),
    (X, "y = ADD_N(x, x, EXP(x))"),
    (PAIR, 'y = SUB(x, z) {fused_activation_function="RELU_N1_TO_1"}'),
    (INTEGERS, f"y = MUL(MUL(x, int32[] 3), z) {{{RELU6}}}"),
    (X, "y = GELU(x) {approximate=true}"),
    (X, "y = LEAKY_RELU(x) {alpha=1.5}"),
    (X, "y = SOFTMAX(x) {beta=0.5}"),
    (X, "y: int32[2,3,4] = CAST(MUL(x, float32[] 3))"),
    (X, "y: int32[2,3,4] = BITCAST(x)"),
    (X, "y = BUCKETIZE(x) {boundaries=[-1.0, 0.5]}"),
    (X, "y = FAKE_QUANT(x) {min=-1.0, max=2.0, num_bits=6}"),
    ("x: float32[2,2], c: bool[2]", "y = SELECT(c, x, NEG(x))"),
    ("x: float32[2,2], c: bool[2]", "y = SELECT_V2(c, x, NEG(x))"),
    (IMAGE, f"y = CONV_2D(x, {w(3, 2, 3, 4)}, {w(3)}) {{{WINDOW}, {RELU6}}}"),
    (
        IMAGE,
        f'y = CONV_2D(x, {w(6, 2, 2, 2)}, {w(6)}) {{stride_h=1, stride_w=1, padding="VALID", dilation_h_factor=2}}',
    ),
    (IMAGE, f"y = DEPTHWISE_CONV_2D(x, {w(1, 3, 2, 8)}, {w(8)}) {{{WINDOW}, depth_multiplier=2}}"),
    (IMAGE, f"y = MUL(CONV_2D(MUL(x, {w(4)}), {w(3, 2, 3, 4)}, {w(3)}) {{{WINDOW}}}, {w(3)})"),
    (IMAGE, f"y = ADD(MUL(DEPTHWISE_CONV_2D(MUL(x, {w(4)}), {w(1, 3, 2, 8)}, {w(8)}) {{{WINDOW}}}, {w(8)}), {w(8)})"),
    (IMAGE, f"y = TRANSPOSE_CONV({ints(2, 11, 5, 3)}, {w(3, 3, 2, 4)}, x, {w(3)}) {{{WINDOW}, {RELU6}}}"),
    (IMAGE, f'y = TRANSPOSE_CONV({ints(2, 13, 6, 3)}, {w(3, 3, 2, 4)}, x) {{stride_h=2, stride_w=1, padding="VALID"}}'),
    ("x: float32[1,3,4,4,2]", f"y = CONV_3D(x, {w(2, 3, 2, 2, 3)}, {w(3)}) {{{WINDOW}, stride_d=2}}"),
    (
        "x: float32[1,3,2,4,2]",
        f"y = CONV_3D_TRANSPOSE({ints(1, 3, 4, 4, 3)}, {w(2, 3, 2, 3, 2)}, x) {{{WINDOW}, stride_d=1}}",
    ),
    (IMAGE, "y = LOCAL_RESPONSE_NORMALIZATION(x) {radius=1, bias=2.0, alpha=0.3, beta=0.75}"),
    (X, f"y = FULLY_CONNECTED(x, {w(5, 4)}, {w(5)}) {{keep_num_dims=true, {RELU6}}}"),
    ("x: float32[n,3,4]", f"y = FULLY_CONNECTED(x, {w(5, 12)}, _)"),
    ("x: float32[2,4,3], z: float32[5,4]", "y = BATCH_MATMUL(x, z) {adj_x=true, adj_y=true}"),
    (X, "y = RESHAPE(x) {new_shape=[4, -1]}"),
    (X, f"y = SQUEEZE(EXPAND_DIMS(TRANSPOSE(x, {ints(2, 0, 1)}), int32[] -2))"),
    ("x: float32[n,3]", "y = FILL(SHAPE(x) {out_type=int32}, float32[] 2)"),
    ("x: int32[]", "y = RANGE(x, int32[] 9, int32[] 2)"),
    ("x: int32[2]", f"y = BROADCAST_ARGS(x, {ints(5, 1, 1)})"),
    (X, f"y = TILE(BROADCAST_TO(x, {ints(2, 2, 3, 4)}), {ints(1, 2, 1, 2)})"),
    (X, f"y = SLICE(REVERSE_V2(x, {ints(1)}), {ints(0, 1, 1)}, {ints(-1, 2, 2)})"),
    (
        X,
        f"y = STRIDED_SLICE(x, {ints(-1, 0, 3)}, {ints(0, 0, 0)}, {ints(1, 2, -2)}) {{shrink_axis_mask=1, end_mask=2}}",
    ),
    (
        X,
        f"y = STRIDED_SLICE(x, {ints(0, 0, 1)}, {ints(0, 0, 3)}, {ints(1, 1, 1)}) {{ellipsis_mask=1, new_axis_mask=2}}",
    ),
    (X, "a, b = UNPACK(x) {num=2}\ny = PACK(b, a) {values_count=2, axis=-1}"),
    (X, "a, b = SPLIT(int32[] -1, x) {num_splits=2}\ny = CONCATENATION(b, a) {axis=1}"),
    (X, f"a, y = SPLIT_V(x, {ints(1, -1)}, int32[] 1) {{num_splits=2}}"),
    (X, "y = PADV2(PAD(x, int32[3,2] [0,1,2,0,1,1]), int32[3,2] 1, float32[] 7)"),
    (X, 'y = MIRROR_PAD(MIRROR_PAD(x, int32[3,2] 1), int32[3,2] 2) {mode="SYMMETRIC"}'),
    (IMAGE, f"y = SPACE_TO_BATCH_ND(x, {ints(2, 3)}, int32[2,2] [0,0,1,0])"),
    (IMAGE, f"y = BATCH_TO_SPACE_ND(x, {ints(2, 1)}, int32[2,2] [1,0,0,2])"),
    (IMAGE, "y = SPACE_TO_DEPTH(NEG(DEPTH_TO_SPACE(x) {block_size=2})) {block_size=2}"),
    (f"{X}, i: int32[2,2]", "y = GATHER(x, i) {axis=-1, batch_dims=1}"),
    ("x: float32[3,3,4], i: int32[5,2]", "y = GATHER_ND(x, i)"),
    ("x: int32[4]", f"y = EMBEDDING_LOOKUP(x, {w(3, 2)})"),
    ("x: float32[3,2], i: int32[3,1]", f"y = SCATTER_ND(i, x, {ints(4, 2)})"),
    ("x: float32[2]", f"y = SPARSE_TO_DENSE(int32[2,2] [0,1,2,0], {ints(3, 2)}, x, float32[] 7)"),
    ("x: float32[4,2]", f"y = SEGMENT_SUM(x, {ints(0, 0, 1, 1)})"),
    (f"{X}, z: float32[1,2,4], i: int32[3]", "y = DYNAMIC_UPDATE_SLICE(x, z, i)"),
    ("x: float32[2,3,3], z: float32[2,3]", "y = MATRIX_SET_DIAG(x, z)"),
    ("x: int32[2,3]", "y = ONE_HOT(x, int32[] 4, float32[] 2, float32[] -1) {axis=1}"),
    (X, f"y = REVERSE_SEQUENCE(x, {ints(3, 2)}) {{seq_dim=2}}"),
    (X, "y = CUMSUM(x, int32[] 1) {exclusive=true, reverse=true}"),
    (X, "y = ADD(ARG_MAX(x, int32[] -1) {output_type=int64}, ARG_MIN(x, int32[1] 2) {output_type=int64})"),
    (X, "v, y = TOPK_V2(x, int32[] 2)"),
    ("x: int32[6]", "v, y = UNIQUE(x)"),
    ("x: bool[2,3]", "y = WHERE(x)"),
    ("x: float32[2,4]", state("h", 2, 3) + f"y = RNN(x, {w(3, 4)}, {w(3, 3)}, {w(3)}, h) {{{RELU6}}}"),
    *(
        (X, state("h", batch, 5) + f"y = UNIDIRECTIONAL_SEQUENCE_RNN(x, {w(5, 4)}, {w(5, 5)}, {w(5)}, h) {{{options}}}")
        for batch, options in ((2, 'fused_activation_function="TANH"'), (3, f"time_major=true, {RELU6}"))
    ),
    ("x: float32[2,4]", state("h", 2, 18) + f"y = SVDF(x, {w(6, 4)}, {w(6, 3)}, {w(3)}, h) {{rank=2, {RELU6}}}"),
    (
        X,
        "".join(state(name, 3, 5) for name in "hcgd")
        + f"y = BIDIRECTIONAL_SEQUENCE_LSTM(x, {cell_weights()}, {cell_weights(scale=0.2)}, h, c, g, d{', _' * 9}) "
        + f"{{{TANH}, time_major=true, merge_outputs=true}}",
    ),
    (
        X,
        state("h", 3, 5)
        + state("g", 3, 2)
        + f"f, y = BIDIRECTIONAL_SEQUENCE_RNN(x, {w(5, 4)}, {w(5, 5)}, {w(5)}, h, "
        + f"{w(2, 4)}, {w(2, 2)}, {w(2)}, g, _, _, _) {{{TANH}, time_major=true}}",
    ),
    *((X, f"y = STABLEHLO_{name}(x, COS(x))") for name in ("ADD", "MULTIPLY", "MAXIMUM", "MINIMUM")),
    *(("x: float32[2,1,8]", f"y = {name}(RFFT2D(x, {ints(1, 8)}))") for name in ("REAL", "IMAG", "COMPLEX_ABS")),
    (X, f"y = RELU6(ADD(FULLY_CONNECTED(x, {w(5, 4)}, _) {{keep_num_dims=true}}, {w(5)}))"),
    (X, lstm("cell_clip=10.0")),
    (X, lstm("cell_clip=0.0", peepholes=True)),
    (X, lstm("cell_clip=0.3", coupled=True, peepholes=True)),
    ("x: float32[3,2,4]", lstm("time_major=true, proj_clip=0.2", projection=True, norms=True)),
    ("x: float32[2,4]", lstm("cell_clip=0.2", kind="LSTM")),
]


RESULT = levels(0.05, zero=-3)


def quantized(call, *inputs, result=RESULT, dtype="int8", options=""):
    inputs = ", ".join(each or "[]" for each in inputs)
    return f"y: {dtype}[...] = {call} {{input_quantization=[{inputs}], output_quantization=[{result}], {options}}}"


BYTES, DATA = "x: int8[2,6,5,4]", levels(0.02, zero=5)
KERNEL, BIAS = w(3, 2, 2, 4, dtype="int8", scale=30), w(3, dtype="int32", scale=900)
DEPTHWISE = f"DEPTHWISE_CONV_2D(x, {w(1, 2, 2, 4, dtype='int8', scale=30)}, int32[4] 700)"
QUANTIZED = [
    (
        BYTES,
        quantized(
            f"CONV_2D(x, {KERNEL}, {BIAS})",
            DATA,
            levels(0.01, 0.02, 0.005),
            levels(2e-4, 4e-4, 1e-4),
            options=f"{WINDOW}, {RELU6}",
        ),
    ),
    (
        BYTES,
        quantized(
            DEPTHWISE, DATA, levels(0.01, 0.02, 0.005, 0.01, axis=3), levels(2e-4, 4e-4, 1e-4, 2e-4), options=WINDOW
        ),
    ),
    (
        BYTES,
        quantized(
            f"TRANSPOSE_CONV({ints(2, 12, 5, 3)}, {KERNEL}, x)", "", levels(0.01, 0.02, 0.005), DATA, options=WINDOW
        ),
    ),
    (
        BYTES,
        quantized(f"FULLY_CONNECTED(x, {w(3, 4, dtype='int8', scale=30)}, {BIAS})", DATA, levels(0.01), levels(2e-4)),
    ),
    (BYTES, quantized("ADD(x, int8[4] [1,-90,30,7])", DATA, levels(0.03, zero=-9), options=RELU6)),
    (BYTES, quantized("MUL(x, x)", DATA, DATA)),
    (BYTES, quantized(f"MEAN(x, {ints(1, 2)})", DATA, "", result=levels(0.01))),
    (BYTES, quantized("AVERAGE_POOL_2D(x)", DATA, result=DATA, options=POOL)),
    (BYTES, quantized("PAD(x, int32[4,2] 1)", DATA, "", result=DATA)),
    (BYTES, quantized("RELU6(x)", DATA)),
    (BYTES, quantized("LOGISTIC(x)", DATA, result=levels(1 / 256, zero=-128))),
    (BYTES, quantized("QUANTIZE(x)", DATA, result=levels(0.03, zero=120), dtype="uint8")),
    (BYTES, quantized(f"TRANSPOSE(x, {ints(0, 3, 1, 2)})", DATA, "", result=DATA)),
    (BYTES, quantized("ARG_MAX(x, int32[] 1)", DATA, "", result="[]", dtype="int32", options="output_type=int32")),
    ("x: int16[2,4]", quantized("MUL(x, x)", levels(1e-3), levels(1e-3), result=levels(0.04), dtype="int16")),
    (
        "x: uint8[2,4], z: uint8[2,1]",
        quantized("CONCATENATION(x, z)", DATA, levels(0.1, zero=128), result=DATA, dtype="uint8", options="axis=1"),
    ),
    (
        "x: int32[4]",
        quantized("EMBEDDING_LOOKUP(x, int8[3,2] [1,2,3,4,5,6])", "", levels(0.5), result="[]", dtype="float32"),
    ),
]


def on_onnx_runtime(model, arrays):
    session = onnxruntime.InferenceSession(gir.to_bytes(model, "onnx"))
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), arrays, strict=True)})


def interpreted(model, arrays):
    return list(gir.run(model, {x.name: array for x, array in zip(model.graph.inputs, arrays, strict=True)}).values())


def assert_close(got, wanted, steps=0):
    for x, y in zip(got, wanted, strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        is_float = y.dtype.kind == "f"
        np.testing.assert_allclose(x.astype(float), y, 1e-4 * is_float, 1e-5 if is_float else steps)


@pytest.mark.filterwarnings("ignore:each call starts")
@pytest.mark.parametrize(("inputs", "body"), FLOAT + QUANTIZED, ids=lambda text: text.rpartition("y")[2][:24])
def test_an_operator_means_what_its_kernel_does(inputs, body):
    content = gir.to_bytes(litert.parse(inputs, body))
    model, steps = gir.load(content), int("quantization" in body)
    assert not [node.op.reason for node in model.nodes() if isinstance(node.op, Opaque)]
    wanted = litert.run(content, arrays := litert.inputs_for(model))
    assert_close(interpreted(model, arrays), wanted, steps)
    is_streaming = any(f"= {name}(" in body for name in ("RNN", "LSTM", "SVDF"))  # It converts only with its state.
    if not is_streaming and "BITCAST" not in body and "RFFT" not in body:  # ONNX has neither at opset 18.
        assert_close(on_onnx_runtime(model, arrays), wanted, steps)
    if not is_streaming and "RFFT" not in body:
        assert_close(interpreted(gir.convert(model, "saved_model"), arrays), wanted, steps)
    gir.optimize(model)
    assert_close(litert.run(model, arrays), wanted)


def test_an_integer_lstm_reads_its_state_and_its_result_on_other_scales_than_it_writes_them():
    inputs, recurrent = ([w(5, size, dtype="int8", scale=20 + gate) for gate in range(4)] for size in (4, 5))
    operands = ", ".join(["x", *inputs, *recurrent, *"___", *[w(5, dtype="int32", scale=900)] * 4, *"__hc____"])
    hidden, cell = levels(0.004, zero=9), levels(2**-14)
    given = DATA, *[levels(0.01)] * 8, *[""] * 3, *[levels(2e-4)] * 4, "", "", hidden, cell
    inner = "{type=int8, quantization={scale=float32[1] 0.006, zero_point=int64[1] -9}}"
    note = f'_operator={{type="UNIDIRECTIONAL_SEQUENCE_LSTM", intermediates=[{"{}, " * 4}{inner}]}}'
    body = "".join(
        f"{name} = Variable() {{_tensors=[{{shape=[2,5], type={kind}, is_variable=true}}], "
        f"output_quantization=[{own}]}}\n"
        for name, kind, own in (("h", "int8", hidden), ("c", "int16", cell))
    )
    body += quantized(
        f"UNIDIRECTIONAL_SEQUENCE_LSTM({operands})", *given, result=levels(0.007), options=f"{TANH}, {note}"
    )
    model = gir.load(gir.to_bytes(litert.parse("x: int8[2,9,4]", body)))
    arrays = litert.inputs_for(model)
    with pytest.warns(UserWarning, match="from zeros"):
        assert_close(on_onnx_runtime(model, arrays), litert.run(model, arrays), steps=2)


def custom_options(data):
    return f'custom_options=base64 "{base64.b64encode(data).decode()}"'


@pytest.mark.parametrize("regular", [False, True])
def test_detections_with_tied_scores(regular):
    options = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3, "detections_per_class": 2}
    options |= {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.3, "use_regular_nms": regular}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    attrs = custom_options(flexbuffers.Dumps(options))
    body = f"b, c, s, n = custom::TFLite_Detection_PostProcess(x, z, anchors) {{{attrs}}}"
    model = litert.parse("x: float32[1,12,4], z: float32[1,12,4], anchors: float32[12,4]", body, "b, c, s, n")
    offsets, scores, anchors = litert.inputs_for(model)
    arrays = [offsets, np.round(scores * 2) / 4 + 0.25, np.abs(anchors) / 2 + np.float32([0, 0, 0.5, 0.5])]
    *wanted, count = litert.run(model, arrays)
    *got, found = on_onnx_runtime(model, arrays)
    assert found == count > 2
    for results in (got, interpreted(model, arrays)[:3]):
        assert_close(*([x[:, : int(count[0])] for x in side] for side in (results, wanted)))


@pytest.mark.parametrize("sigma", [None, 0, 0.4])
def test_suppression_takes_an_overlap_at_the_threshold_for_too_much(sigma):
    limits = "int32[] 5, float32[] 0.5, float32[] 0.1"
    body = f"y, n = NON_MAX_SUPPRESSION_V4(x, z, {limits})"
    if sigma is not None:
        body = f"y, s, n = NON_MAX_SUPPRESSION_V5(x, z, {limits}, float32[] {sigma})"
    model = litert.parse("x: float32[4,4], z: float32[4]", body, body.partition(" =")[0])
    arrays = [np.float32([[0, 0, 2, 2], [0, 0, 2, 1], [1, 1, 3, 3], [5, 5, 6, 6]]), np.float32([0.9, 0.8, 0.7, 0.68])]
    wanted = litert.run(model, arrays)
    assert wanted[-1] == 3
    assert_close(interpreted(model, arrays), wanted)
    assert_close(on_onnx_runtime(model, arrays), wanted)


def test_a_spectrum_of_two_axes():
    body = f"y = COMPLEX_ABS(RFFT2D(x, {ints(4, 8)}) {{output_dtypes=[complex64]}})"
    model = litert.parse("x: float32[2,3,9]", body)
    assert_close(on_onnx_runtime(model, arrays := litert.inputs_for(model)), litert.run(model, arrays))


def test_the_audio_front_end():
    frames = {"window_size": 100, "stride": 40, "magnitude_squared": True}
    bands = {"lower_frequency_limit": 20.9, "upper_frequency_limit": 4000.0}
    bands |= {"filterbank_channel_count": 12, "dct_coefficient_count": 5}
    body = f"""power = custom::AudioSpectrogram(x) {{{custom_options(flexbuffers.Dumps(frames))}}}
        y = custom::Mfcc(power, int32[1] 16000) {{{custom_options(flexbuffers.Dumps(bands))}}}"""
    model = litert.parse("x: float32[300,2]", body, "power, y")
    assert_close(on_onnx_runtime(model, arrays := litert.inputs_for(model)), litert.run(model, arrays))


def test_mediapipe_s_pool_and_its_inverse_put_each_maximum_back():
    options = custom_options(struct.pack("<10i", 1, 3, 2, 3, 2, 0, 0, 0, 0, 0))
    body = f"""most, places = custom::MaxPoolingWithArgmax2D(x) {{{options}}}
        y = custom::MaxUnpooling2D(most, places) {{{options}}}"""
    model = litert.parse("x: float32[n,4,6,3]", body, "most, places, y")
    (x,) = arrays = litert.inputs_for(model)
    tiles = x.reshape(2, 2, 2, 2, 3, 3).transpose(0, 1, 3, 5, 2, 4).reshape(2, 2, 2, 3, 6)
    most = tiles.max(-1)
    wanted = [most, tiles.argmax(-1).astype("f") + 0.1, np.where(x == most.repeat(2, 1).repeat(3, 2), x, 0)]
    assert_close(interpreted(model, arrays), wanted)
    assert_close(on_onnx_runtime(model, arrays), wanted)


def test_mediapipe_s_transposed_convolution_is_the_builtin_one_with_a_bias():
    operands, options = f"{w(3, 4, 2, 4)}", custom_options(np.int32([1, 2, 2]).tobytes())
    custom = litert.parse(
        "x: float32[1,4,6,4]", f"y = custom::Convolution2DTransposeBias(x, {operands}, {w(3)}) {{{options}}}"
    )
    plain = f"y = TRANSPOSE_CONV({ints(1, 8, 12, 3)}, {operands}, x, {w(3)}) {{stride_h=2, stride_w=2}}"
    arrays = litert.inputs_for(custom)
    assert_close(on_onnx_runtime(custom, arrays), litert.run(litert.parse("x: float32[1,4,6,4]", plain), arrays))


@pytest.mark.parametrize("flag", [False, True])
def test_a_branch(flag):
    functions = """function yes(a: float32[...], b: float32[...]) { r = MUL(a, b) return r }
        function no(a: float32[...], b: float32[...]) { r = NEG(a) return r }"""
    call = "y = IF(c, x, float32[] 3) {then_branch=@yes, else_branch=@no}"
    model = gir.load(
        gir.to_bytes(litert.parse("d: bool[1], x: float32[3]", f"c = LOGICAL_NOT(d)\n{call}", rest=functions))
    )
    wanted = litert.run(model, arrays := [np.array([flag]), np.float32([1, 2, 3])])
    assert_close(on_onnx_runtime(model, arrays), wanted)
    gir.optimize(model)
    assert model.operator_counts() == {"IF": 1, "MUL": 1, "NEG": 1}
    assert_close(litert.run(model, arrays), wanted)


def test_running_keeps_no_tensor_for_the_cycle_collector():
    layers = "\n".join(f"t{i + 1} = FULLY_CONNECTED(t{i}, w, _)" for i in range(40))
    model = litert.parse("t0: float32[4096,64]", f"w = {litert.weights(64, 64, scale=0.1)}\n{layers}", "t40")
    gir.run(model, feeds := {"t0": np.ones((4096, 64), np.float32)})
    with collector_paused():  # As in the command's process.
        tracemalloc.start()
        gir.run(model, feeds)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 8 * feeds["t0"].nbytes
