"""What the target allows, LiteRT runs; and each row refuses something that it does not run."""

import litert
import numpy as np
import pytest

import gir
from gir import ops
from gir.dialects.images import read_resize
from gir.errors import Decline, require
from gir.ops.convolution import Weights
from gir.targets.tflite import RANKS, TYPES, kernels

WINDOW = True, (1, 1), (1, 1), "same"
SOLID = True, (1, 1, 1), (1, 1, 1), "same"
UNARY = """Relu Elu Gelu HardSwish Sigmoid Tanh Exp Log Sqrt Square Sin Cos Ceil Floor Round Abs Sign Neg Not
    Softmax LogSoftmax ReduceSum ReduceProd ReduceMax ReduceMin ReduceMean ReduceAny ReduceAll NonZero"""
BINARY = """Add Sub Mul Div Pow FloorDiv Mod Maximum Minimum SquaredDifference Less LessEqual Greater GreaterEqual
    Equal NotEqual And Or BitwiseXor PRelu MatMul"""


def ones(x, *shape):
    return filled(shape, x.dtype.name)


def filled(shape, dtype):
    return np.full(shape, b"a", object) if dtype == "string" else np.ones(shape, dtype)


def first(b, x):
    return b(ops.Reshape, b(ops.Window, x, [0] * x.rank, [1] * x.rank), [])


BUILDERS = [
    *(lambda b, x, name=name: b(getattr(ops, name), x) for name in UNARY.split()),
    *(lambda b, x, name=name: b(getattr(ops, name), x, ones(x, 2, 2)) for name in BINARY.split()),
    *(lambda b, x, bounds=bounds: b(ops.Clip, x, *bounds) for bounds in ((0, 6), (-1, 1), (0, 1))),
    *(lambda b, x, op=op: b(op, x) for op in (ops.ArgMax(1), ops.ArgMin(1), ops.LeakyRelu(0.1), ops.Split(0, 2))),
    *(lambda b, x, op=op: b(op, x, x) for op in (ops.Atan2, ops.MatMul, ops.Concat(0), ops.Stack(0))),
    *(lambda b, x, op=op: b(op(*WINDOW, kernel=(2, 2)), x) for op in (ops.MaxPool, ops.AveragePool)),
    lambda b, x: b(ops.Conv(*WINDOW, Weights.OHWI), x, ones(x, 3, 1, 1, 2)),
    lambda b, x: b(ops.Conv(*WINDOW, Weights.IHWO, 2), x, ones(x, 1, 1, 1, 2)),
    lambda b, x: b(ops.DepthToSpace(2, True), b(ops.SpaceToDepth(2, True), x)),
    lambda b, x: b(ops.Conv(*SOLID, Weights.HWIO), x, ones(x, 1, 1, 1, 2, 3)),
    lambda b, x: b(ops.ConvTranspose(*WINDOW, Weights.IHWO), x, ones(x, 2, 1, 1, 2), None, [2] * 4),
    lambda b, x: b(ops.ConvTranspose(*SOLID, Weights.HWIO), x, ones(x, 1, 1, 1, 2, 2), None, [2] * 5),
    *(lambda b, x, near=near: b(read_resize(near, False, False), x, [3, 3]) for near in (False, True)),
    lambda b, x: b(ops.SpaceToBatch((2, 2)), x, [[0, 0]] * 2),
    lambda b, x: b(ops.BatchToSpace((2, 1)), x, [[0, 0]] * 2),
    *(lambda b, x, how=how: b(ops.SegmentReduce(how), x, [0, -1], np.int32(2)) for how in ("add", "mul", "max", "min")),
    lambda b, x: b(ops.LRN(True, 1, 1.0, 0.5, 1.0), x),
    lambda b, x: b(ops.Multinomial(gir.dtypes.int32), b(ops.Reshape, x, [2, -1]), np.int32(2)),
    lambda b, x: b(ops.Rsqrt, b(ops.Add, x, ones(x))),
    lambda b, x: b(ops.Shift(left=False, clamps=True), x, ones(x, 2, 2)),
    lambda b, x: b(ops.CumSum, x, np.int32(0)),
    lambda b, x: b(ops.TopK(dtype=gir.dtypes.int32), x, [1]),
    lambda b, x: b(ops.Pad("reflect"), x, [[1, 0]] * x.rank),
    lambda b, x: b(ops.GatherND, x, [[1]]),
    lambda b, x: b(ops.ScatterIntoZeros, [[1], [0]], x, [2] * x.rank),
    lambda b, x: b(ops.ReverseSequence(0, 1), x, [1, 2]),
    lambda b, x: b(ops.Unique(("values",), 0), b(ops.Reshape, x, [-1])),
    lambda b, x: b(ops.OneHot(-1), [1], np.int32(2), first(b, x), first(b, x)),
    lambda b, x: b.native("RANGE", *[first(b, x)] * 3),
    lambda b, x: b(ops.Unstack(0, 2), x),
    lambda b, x: b(ops.Split(0, 2), x, [1, 1]),
    lambda b, x: b(ops.Pad, x, [[1, 0]] * x.rank),
    lambda b, x: b(ops.Pad, x, [[1, 0]] * x.rank, ones(x)),
    lambda b, x: b(ops.Fill, [2], first(b, x)),
    lambda b, x: b(ops.Tile, x, [2] * x.rank),
    lambda b, x: b(ops.Where, [True, False], x, x),
    lambda b, x: b(ops.Gather(0), x, [1]),
    lambda b, x: b(ops.Window, x, [0] * x.rank, [1] * x.rank),
    lambda b, x: b(ops.Slice((0,), (1,)), x, [0], [1]),
    lambda b, x: b(ops.Transpose(tuple(range(x.rank))[::-1]), x),
    lambda b, x: b(ops.Expand, x, [2] * x.rank),
    lambda b, x: b(ops.Cast(gir.dtypes.float32), x),
    lambda b, x: b(ops.Unpacked(ops.Cast(gir.dtypes.float32)), x),
]
KINDS = [(name, 4) for name in ["float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"]]
KINDS += [(name, 4) for name in ("uint16", "uint32", "complex64", "string")]
KINDS += [(name, rank) for name in ("float32", "int32", "bool") for rank in (5, 6, 7, 8)]
UNFED = {("CAST", "bfloat16")}  # Python's interpreter has no such arrays.


def test_what_is_allowed_runs():
    tried, failed = set(), []
    for build in BUILDERS:
        for dtype, rank in KINDS:
            model = gir.Model("tflite")
            try:
                with gir.Edit(model.graph) as b:
                    y = build(b, b.add_input("x", gir.Type(dtype, [2] * rank)))
                    require(y.shape is not None, "the operator has no meaning at this rank")
                    b.add_output(y, "y")
            except Decline:
                continue
            tried.update((op_type, dtype) for op_type in model.operator_counts())
            try:
                litert.run(model, [filled([2] * rank, dtype)])
            except (RuntimeError, ValueError):
                failed.append((*model.operator_counts(), dtype, rank))
    assert not failed
    assert {(op_type, dtype) for op_type, names in TYPES.items() for dtype in names} - UNFED <= tried
    assert RANKS.keys() <= TYPES.keys()


@pytest.mark.parametrize(
    ("row", "inputs", "body"),
    [
        ("element_types", "x: float64[2]", "y = LOGISTIC(x)"),
        ("ranks", "x: float32[1,1,1,1,1,2,2]", "y = BATCH_MATMUL(x, x)"),
        ("result_of_cast", "x: float32[2]", "y = CAST(x) {output_dtypes=[uint64]}"),
        ("floor_of_division_by_zero", "x: float32[2]", "y = FLOOR_DIV(x, float32[] 0)"),
        ("unlike_operands", "x: float32[2], z: int32[2]", "y = POW(x, z)"),
    ],
)
def test_what_is_refused_does_not_run(row, inputs, body):
    model = litert.parse(inputs, body)
    assert [limit.name for limit in kernels.limits_on(model.graph.node("y"))] == [row]
    with pytest.raises(RuntimeError):
        litert.run(model, litert.inputs_for(model))


def test_python_fetches_an_empty_result_only_as_a_copy():
    made = litert.parse("x: bool[2]", "y = WHERE(x)")
    assert kernels.needs_shield(made.graph.node("y"))
    with pytest.raises(ValueError, match="Invalid tensor size"):
        litert.run(made, [[False, False]])
    assert litert.run(litert.parse("x: bool[2]", "y = Identity(WHERE(x))"), [[False, False]])[0].shape == (0, 1)


def test_xnnpack_may_not_know_the_reciprocal_root_of_zero():
    model = litert.parse("x: float32[16]", "y = RSQRT(x)")
    assert [limit.name for limit in kernels.limits_on(model.graph.node("y"))] == ["reciprocal_root_of_zero"]
    if np.isinf(litert.run(model, [np.zeros(16, "f")], xnnpack=True)).all():
        pytest.skip("its kernel for this processor does")


def test_a_model_that_allocates_without_the_flex_delegate_still_does():
    body = """rows = CAST(CAST(SLICE(SHAPE(x) {out_type=int32}, int32[1] 0, int32[1] 1)) {output_dtypes=[int64]}) {
          output_dtypes=[int32]}
        y: float32[...] = custom::FlexErf(RESHAPE(x, CONCATENATION(rows, int32[1] 6)))"""
    content = gir.to_bytes(litert.parse("x: float32[n,2,3]", body))
    gir.optimize(kept := gir.load(content))
    litert.interpreter(gir.to_bytes(kept)).allocate_tensors()
    settled = litert.parse("x: float32[n,2,3]", "y: float32[...] = custom::FlexErf(RESHAPE(x, int32[2] [-1, 6]))")
    with pytest.raises(RuntimeError, match="Flex"):
        litert.interpreter(gir.to_bytes(settled)).allocate_tensors()
