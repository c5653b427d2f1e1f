"""Elementwise operators."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import require
from gir.ir.node import Value
from gir.ir.types import Kind
from gir.ops import elementwise as ops
from gir.ops.sources import Identity
from gir.rewrite.builder import Builder

_NARROW_CASTS = [
    *({wide, narrow} for wide in ("int8", "int32") for narrow in ("int4", "uint4")),
    *({wide, narrow} for wide in ("float16", "float32") for narrow in ("float8_e4m3fn", "float8_e5m2")),
]

for _name in (
    *("Sub", "Mul", "FloorDiv", "Pow", "Maximum", "Minimum", "Neg", "Abs", "Sign", "Floor", "Ceil", "Square"),
    *("SquaredDifference", "DivNoNan", "MulNoNan", "Xdivy", "Xlogy", "Xlog1py", "Sqrt", "Rsqrt", "Exp", "Expm1"),
    *("Log", "Log1p", "Erf", "Erfc", "Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Atan2", "Sinh", "Cosh", "Tanh"),
    *("Asinh", "Acosh", "Atanh", "Relu", "Elu", "Selu", "Sigmoid", "Softplus", "Softsign", "IsInf", "IsFinite"),
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
):
    tf.maps(getattr(ops, _name), _name)
tf.maps(ops.Add, "AddV2")
tf.maps(ops.Div, "Div")
tf.maps(ops.Div, "RealDiv")
tf.maps(ops.Mod, "FloorMod")
tf.maps(ops.TruncateMod, "TruncateMod", "Mod")
tf.maps(ops.Reciprocal, "Reciprocal", "Inv")
tf.maps(ops.Round, "Round", "Rint")
tf.maps(ops.LeakyRelu, "LeakyRelu", alpha="alpha")
tf.maps(ops.IsNaN, "IsNan")
tf.maps(ops.Not, "LogicalNot")
tf.maps(ops.And, "LogicalAnd")
tf.maps(ops.Or, "LogicalOr")
tf.maps(ops.BitwiseNot, "Invert")
tf.maps(ops.Where, "SelectV2")
tf.maps(ops.Bitcast, "Bitcast", dtype="type")
tf.emits(ops.StringConcat)(lambda b, op, x, y: b.native("Add", x, y))


_ADD = ops.Add()


@tf.views("Add")
def _add(n: Reading) -> View:
    return ops.StringConcat() if n[0].dtype is dtypes.string else _ADD, *n.inputs


@tf.views("Equal", "NotEqual")
def _equality(n: Reading) -> View:
    op = ops.LenientComparison(negated=n.node.op_type == "NotEqual")  # What `==` and `!=` give in TensorFlow 2.
    is_strict = n["incompatible_shape_error"] or ops.surely_broadcast(n[0].shape, n[1].shape)
    return op.strict if is_strict else op, n[0], n[1]


@tf.views("SquaredDifference")
def _squared_difference(n: Reading) -> View:
    require(not n[0].dtype.is_complex, "on complex numbers it takes a conjugate")
    return ops.SquaredDifference(), n[0], n[1]


@tf.views("AddN")
def _add_n(n: Reading) -> View:
    require(n[0].type.kind is Kind.TENSOR and n[0].dtype is not dtypes.variant, "it adds something other than tensors")
    return {1: Identity, 2: ops.Add}.get(len(n.inputs), ops.AddN)(), *n.inputs


@tf.emits(ops.AddN)
def _emit_add_n(b: Builder, op: ops.AddN, x: Value, *others: Value) -> Value:
    require(all(other.dims == x.dims for other in others), "AddN does not broadcast")
    return b.native("AddN", x, *others)


@tf.views("TruncateDiv")
def _truncate_div(n: Reading) -> View:
    require(n[0].dtype.is_integer, "gir knows it only on integers")
    return ops.Div(), n[0], n[1]


@tf.views("LeftShift", "RightShift")
def _shift(n: Reading) -> View:
    return ops.Shift(left=n.node.op_type == "LeftShift", clamps=True), n[0], n[1]


@tf.emits(ops.Shift)
def _emit_shift(b: Builder, op: ops.Shift, x: Value, count: Value) -> Value:
    require(op.clamps, "TensorFlow clamps the count")
    return b.native("LeftShift" if op.left else "RightShift", x, count)


@tf.views("Select")
def _select(n: Reading) -> View:
    condition, x = n[0].shape, n[1].shape
    lines_up = (condition is not None and len(condition) != 1) or (x is not None and len(x) == 1)
    return ops.Where() if lines_up else ops.WhereRows(), *n.inputs


tf.emits(ops.WhereRows)(lambda b, op, *operands: b.native("Select", *operands))


@tf.views("Relu6")
def _relu6(n: Reading) -> View:
    require(ops.is_ordinary(n[0].dtype), "its element type is not known")
    return ops.Clip(), n[0], n.literal(0, n[0].dtype), n.literal(6, n[0].dtype)


@tf.views("ClipByValue")
def _clip(n: Reading) -> View:
    require(ops.is_ordinary(n[0].dtype) and n[1].shape == n[2].shape == (), "its bounds are not real scalars")
    require(n[1].item() <= n[2].item(), "its bounds cross")
    return ops.Clip(), *n.inputs


@tf.emits(ops.Clip)
def _emit_clip(b: Builder, op: ops.Clip, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    least, greatest = ops.finite_range(x.dtype)
    bounds = low.item() if low else least, high.item() if high else greatest
    require(bounds[0] <= bounds[1], "where the bounds cross, ClipByValue gives the lower")
    if bounds == (0, 6):
        return b.native("Relu6", x)
    return b.native("ClipByValue", x, *bounds)


@tf.views("Cast")
def _cast(n: Reading) -> View:
    source, dtype = n[0].dtype, n["DstT"]
    require(not (source.is_quantized or dtype.is_quantized), "it casts a quantized type")
    return ops.Cast(dtype), n[0]


@tf.emits(ops.Cast)
def _emit_cast(b: Builder, op: ops.Cast, x: Value) -> Value:
    usual = all(ops.is_ordinary(dtype) or dtype.is_complex for dtype in (x.dtype, op.dtype))
    require(usual or {x.dtype.name, op.dtype.name} in _NARROW_CASTS, f"TensorFlow cannot cast {x.dtype} to {op.dtype}")
    return b.native("Cast", x, DstT=op.dtype)
