"""LiteRT runs each integer operator that the target allows, within a step; and each objection has its cause."""

import itertools

import litert
import numpy as np
import pytest

import gir
from gir import dtypes, ops
from gir.errors import Decline
from gir.ops.convolution import Weights
from gir.ops.layers import Dense
from gir.ops.quantized import Levels
from gir.targets.tflite_integers import OP_TYPES, objection

WINDOW = True, (1, 1), (1, 1), "same"
UNARY = "Relu Elu Gelu HardSwish Sigmoid Tanh Exp Abs Softmax ReduceMax ReduceMin"


def weights(b, x, *shape, axis=0):
    """With a scale for each channel beside int8, and a zero point beside uint8."""
    rng, dtype = np.random.default_rng(0), x.node.operands[0].dtype
    is_signed = dtype is dtypes.int8
    levels = Levels.of(rng.uniform(1, 3, shape[axis] if is_signed else 1) / 999, 0 if is_signed else 100, axis)
    return levels.dequantize(b, b.constant(rng.integers(-127, 128, shape) + 128 * (not is_signed), dtype))


def bias(count):
    return np.linspace(-1, 1, count, dtype=np.float32)


BUILDERS = [
    *(lambda b, x, k, name=name: b(getattr(ops, name), x) for name in UNARY.split()),
    *(
        lambda b, x, k, name=name: b(getattr(ops, name), x, k)
        for name in ["Add", "Sub", "Mul", "Maximum", "Minimum", "SquaredDifference", "PRelu", "MatMul"]
    ),
    *(lambda b, x, k, op=op: b(op, x, k) for op in (ops.Concat(0), ops.Stack(1))),
    *(lambda b, x, k, bounds=bounds: b(ops.Clip, x, *bounds) for bounds in ((0, 6), (-1, 1), (0, 1))),
    *(lambda b, x, k, op=op: b(op, x) for op in (ops.LeakyRelu(0.1), ops.LeakyRelu(-2.0), ops.Split(1, 2))),
    *(lambda b, x, k, op=op: b(op, x) for op in (ops.ArgMax(1), ops.ArgMin(1), ops.Unstack(1, 4))),
    *(
        lambda b, x, k, op=op, axes=axes, keeps=keeps: b(op(axes, keeps), x)
        for op, axes, keeps in itertools.product((ops.ReduceMean, ops.ReduceSum), ((1, 2), (3,)), (True, False))
    ),
    *(lambda b, x, k, op=op: b(op(*WINDOW, kernel=(3, 3)), x) for op in (ops.MaxPool, ops.AveragePool)),
    lambda b, x, k: b(ops.Conv(*WINDOW, Weights.OHWI), x, weights(b, x, 6, 3, 3, 4), bias(6)),
    lambda b, x, k: b(ops.Conv(*WINDOW, Weights.OHWI, 2), x, weights(b, x, 6, 3, 3, 2), bias(6)),
    lambda b, x, k: b(ops.Conv(*WINDOW, Weights.IHWO, 4), x, weights(b, x, 1, 3, 3, 8, axis=3), bias(8)),
    lambda b, x, k: b(ops.ConvTranspose(*WINDOW, Weights.IHWO), x, weights(b, x, 6, 3, 3, 4), bias(6), [2, 4, 4, 6]),
    lambda b, x, k: b(Dense(keeps_rank=True), x, weights(b, x, 6, 4), bias(6)),
    lambda b, x, k: b(ops.DepthToSpace(2, True), x),
    lambda b, x, k: b(ops.SpaceToDepth(2, True), x),
    lambda b, x, k: b.native("SPACE_TO_BATCH_ND", x, np.int32([2, 2]), np.int32([[2, 0], [0, 0]])),
    lambda b, x, k: b.native("BATCH_TO_SPACE_ND", x, np.int32([2, 1]), np.int32([[1, 0], [0, 0]])),
    *(
        lambda b, x, k, name=name: b.native(name, x, np.int32([7, 9]), half_pixel_centers=True)
        for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    ),
    lambda b, x, k: b(ops.Split(1, 2), x, [1, 3]),
    lambda b, x, k: b(ops.Pad, x, [[1, 0]] * x.rank),
    lambda b, x, k: b(ops.Pad, x, [[1, 0]] * x.rank, -100.0),
    lambda b, x, k: b(ops.Pad("reflect"), x, [[1, 0]] * x.rank),
    lambda b, x, k: b(ops.Tile, x, [2] * x.rank),
    lambda b, x, k: b(ops.Gather(1), x, [1, 3]),
    lambda b, x, k: b.native("SLICE", x, *np.ones((2, x.rank), np.int32)),
    lambda b, x, k: b.native("REVERSE_V2", x, np.int32([1])),
    lambda b, x, k: b(ops.Slice((1,), (2,)), x, [0], [4]),
    lambda b, x, k: b(ops.Transpose(tuple(range(x.rank))[::-1]), x),
    lambda b, x, k: b(ops.Expand, x, [2] + [1] * x.rank),
    lambda b, x, k: b(ops.Reshape, x, [-1, 4]),
    lambda b, x, k: x,
]


def between_quantizers(build, dtype, rank, scale):
    model = gir.Model("tflite")
    given, other, result = (Levels.of(*grid).retyped(dtypes.int8, dtype) for grid in ((0.02, 9), (0.013, -20), scale))
    with gir.Edit(model.graph, lowering=True) as b:
        x, k = (b.add_input(name, gir.Type(dtype, [2] + [4] * (rank - 1))) for name in "xk")
        y = build(b, given.dequantize(b, x), other.dequantize(b, k))
        b.add_output(result.quantize(b, y, dtype) if y.dtype.is_float else y, "y")
    return model


def test_what_is_allowed_runs():
    tried, failed = set(), []
    kinds = [(dtypes.int8, 4), (dtypes.uint8, 4), (dtypes.int8, 5), (dtypes.int8, 6)]
    for build, (dtype, rank), grid in itertools.product(BUILDERS, kinds, [(0.037, -7), (0.0004, 50)]):
        try:
            model = between_quantizers(build, dtype, rank, grid)
            wanted = litert.run(model, arrays := litert.inputs_for(model))[0]
        except (Decline, gir.GirError, ValueError, RuntimeError):
            assert rank > 4
            continue
        gir.Pipeline("fuse_integers").run(model, gir.Options(fast_math=True))
        fused = {node.op_type for node in model.graph if node.inputs and node.output.dtype.is_integer}
        tried.update(fused)
        for xnnpack in (False, True):
            try:
                apart = np.abs(litert.run(model, arrays, xnnpack)[0].astype(int) - wanted).max()
            except RuntimeError as error:
                apart = str(error)
            if apart not in (0, 1):
                failed.append((*fused - {"QUANTIZE"}, dtype, rank, grid, xnnpack, apart))
    assert not failed, "\n".join(map(str, failed))
    assert OP_TYPES - tried <= {"SQUEEZE", "EXPAND_DIMS", "SLICE", "REVERSE_V2"}  # These are written as others.


HALF, QUARTER = litert.levels(0.5), litert.levels(0.25)
STRIDES = 'padding="VALID", stride_h=1, stride_w=1,'
POOL = f"{STRIDES} filter_height=1, filter_width=1,"
FILTER = "int8[2,1,1,2] [1, 2, 3, 4], int32[2] [0, 0]"
MATRIX = "int8[2,2] [1, 2, 3, 4]"


@pytest.mark.parametrize(
    ("call", "options", "given", "result", "reason"),
    [
        ("AVERAGE_POOL_2D(x)", POOL, HALF, QUARTER, "keeps the scale"),
        ("MAX_POOL_2D(x)", POOL, HALF, QUARTER, "keeps the scale"),
        ("CONCATENATION(x, x)", "", f"{HALF}, {QUARTER}", QUARTER, "keeps the scale"),
        ("SOFTMAX(x)", "beta=1.0,", HALF, litert.levels(1 / 64), "a scale of its own"),
        ("LOGISTIC(x)", "", HALF, litert.levels(1 / 64), "a scale of its own"),
        ("FLOOR(x)", "", HALF, QUARTER, "has no FLOOR for int8"),
        ("MUL(x, x)", "", f"{litert.levels(0.5, 0.25, axis=3)}, {HALF}", HALF, "one scale for all"),
        (f"CONV_2D(x, {FILTER})", STRIDES, f"{HALF}, {litert.levels(0.5, zero=30)}, {QUARTER}", HALF, "no zero point"),
        (f"FULLY_CONNECTED(x, {MATRIX})", "", f"{HALF}, {litert.levels(0.5, 0.1, axis=1)}", HALF, "each output"),
        (f"FULLY_CONNECTED(x, {MATRIX})", "", f"{HALF}, {HALF}", litert.levels(1e-4), "too fine"),
    ],
)
def test_an_objection_has_a_cause(call, options, given, result, reason):
    levels = f"input_quantization=[{given}], output_quantization=[{result}], output_dtypes=[int8]"
    model = litert.parse("x: int8[1,1,2,2]", f"y = {call} {{{options} {levels}}}")
    node, x = model.graph.value("y").node, np.int8([[[[3, -1], [2, 5]]]])
    assert reason in objection(node.op_type, node.op, [each and each.dtype for each in node.operands], [4])
    wanted = gir.run(model, {"x": x})["y"].astype(int)
    try:
        apart = max(np.abs(litert.run(model, [x], xnnpack)[0] - wanted).max() for xnnpack in (False, True))
    except RuntimeError:
        return
    assert apart > 1


def test_the_mean_of_an_image_has_no_drift():
    def drift(model):
        x = np.random.default_rng(0).integers(-128, 128, (2, 4, 4, 512), np.int8)
        return abs((litert.run(model, [x])[0] - gir.run(model, {"x": x})["y"].astype(int)).mean())

    given, result = litert.levels(0.11, zero=-125), litert.levels(0.1)
    levels = f"output_dtypes=[int8], input_quantization=[{given}], output_quantization=[{result}]"
    whole = litert.parse("x: int8[2,4,4,512]", f"y = MEAN(x, int32[2] [1, 2]) {{keep_dims=true, {levels}}}")
    parts = litert.parse(
        "x: int8[2,4,4,512]",
        f"""real = DEQUANTIZE(x) {{input_quantization=[{given}]}}
        mean = MEAN(real, int32[2] [1, 2]) {{keep_dims=true}}
        y = QUANTIZE(mean) {{output_dtypes=[int8], output_quantization=[{result}]}}""",
    )
    gir.Pipeline("fuse_integers").run(parts)
    assert parts.operator_counts() == {"MEAN": 1, "RESHAPE": 1} and drift(parts) < 0.1 < drift(whole)
