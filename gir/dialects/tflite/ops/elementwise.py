"""Elementwise operators."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format.tensors import OUTPUT_DTYPES
from gir.dialects.tflite.ops.activations import CLIPS, activated
from gir.dialects.tflite.ops.sources import result_dtype
from gir.errors import known, require
from gir.ir.node import Value
from gir.ir.tensor import Tensor
from gir.ops import elementwise as ops
from gir.ops.bins import Bucketize
from gir.ops.fake_quantization import FakeQuantize
from gir.rewrite.builder import Builder

_ARITHMETIC = {"ADD": ops.Add, "SUB": ops.Sub, "MUL": ops.Mul, "DIV": ops.Div}
_SAME_NAME = (
    "Abs Atan2 Ceil Cos Equal Exp Floor Greater Less Log Maximum Minimum Neg Pow PRelu Relu Round Rsqrt Sign Sin"
)

for _name in (*_SAME_NAME.split(), "Sqrt", "Square", "Tanh"):
    tflite.maps(getattr(ops, _name), _name.upper())
for _op_type, _op in {
    "FLOOR_DIV": ops.FloorDiv,
    "FLOOR_MOD": ops.Mod,
    "SQUARED_DIFFERENCE": ops.SquaredDifference,
    "LOGISTIC": ops.Sigmoid,
    "HARD_SWISH": ops.HardSwish,
    "ELU": ops.Elu,
    "NOT_EQUAL": ops.NotEqual,
    "LESS_EQUAL": ops.LessEqual,
    "GREATER_EQUAL": ops.GreaterEqual,
    "LOGICAL_NOT": ops.Not,
    "LOGICAL_AND": ops.And,
    "LOGICAL_OR": ops.Or,
    "BITWISE_XOR": ops.BitwiseXor,
    "SELECT_V2": ops.Where,
    **_ARITHMETIC,
}.items():
    tflite.maps(_op, _op_type)
tflite.maps(ops.LeakyRelu, "LEAKY_RELU", alpha="alpha")
tflite.maps(ops.Gelu, "GELU", approximate="approximate")
tflite.reads(ops.Shift(left=False, clamps=True), "RIGHT_SHIFT")
for _name, _op in {"ADD": ops.Add, "MULTIPLY": ops.Mul, "MAXIMUM": ops.Maximum, "MINIMUM": ops.Minimum}.items():
    tflite.reads(_op, f"STABLEHLO_{_name}")
tflite.reads(ops.AddN, "ADD_N")
tflite.views("BITCAST")(lambda n: (ops.Bitcast(result_dtype(n)), n[0]))
tflite.emits(ops.Bitcast)(lambda b, op, x: b.native("BITCAST", x, **{OUTPUT_DTYPES: (op.dtype,)}))


@tflite.views(*_ARITHMETIC)
def _arithmetic(n: Reading) -> View:
    n.ignore("pot_scale_int16")  # It chooses between kernels that round differently.
    return activated(n, _ARITHMETIC[n.node.op_type](), n[0], n[1])


@tflite.views(*CLIPS)
def _clip(n: Reading) -> View:
    require(n[0].dtype.is_float, "its data is an integer with no scale")
    low, high = (n.literal(bound, n[0].dtype) for bound in CLIPS[n.node.op_type])
    return ops.Clip(), n[0], low, high


@tflite.emits(ops.Clip)
def _emit_clip(b: Builder, op: ops.Clip, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    bounds = tuple(bound and bound.item() for bound in (low, high))
    return b.native(known(next((name for name in CLIPS if CLIPS[name] == bounds), None), "a kernel for its bounds"), x)


@tflite.views("SELECT")
def _select(n: Reading) -> View:
    return ops.WhereRows() if n[0].rank == 1 and n[1].rank > 1 else ops.Where(), *n.inputs


@tflite.views("CAST")
def _cast(n: Reading) -> View:
    n.ignore("in_data_type", "out_data_type")
    require(dtypes.string not in (n[0].dtype, result_dtype(n)), "it casts text")
    return ops.Cast(result_dtype(n)), n[0]


tflite.emits(ops.Cast)(lambda b, op, x: b.native("CAST", x, **{OUTPUT_DTYPES: (op.dtype,)}))


@tflite.views("BUCKETIZE")
def _bucketize(n: Reading) -> View:
    boundaries = n["boundaries"]
    return Bucketize(tuple(boundaries.numpy().tolist()) if isinstance(boundaries, Tensor) else boundaries), n[0]


@tflite.views("FAKE_QUANT")
def _fake_quantize(n: Reading) -> View:
    low, high = (n.literal(n[end], dtypes.float32) for end in ("min", "max"))
    return FakeQuantize(n["num_bits"]), n[0], low, high
