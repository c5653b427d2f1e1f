"""Elementwise operators."""

from __future__ import annotations

from typing import Any

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.format import codec
from gir.dtypes import DType
from gir.errors import known, require
from gir.ir.node import Value, literal
from gir.ops import elementwise as ops
from gir.ops.base import Op
from gir.ops.sources import Identity
from gir.rewrite.builder import Builder

_BROADCASTS_SINCE, _VARIADIC_BROADCASTS_SINCE = 7, 8

for _name in (
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Reciprocal", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Relu", "Sigmoid", "Softplus", "Softsign", "Mish", "HardSwish", "IsNaN", "Not", "Where", "StringConcat"),
    *("BitwiseNot", "BitwiseAnd", "BitwiseOr", "BitwiseXor"),
):
    onnx.maps(getattr(ops, _name), _name)
for _op in (ops.LeakyRelu, ops.ThresholdedRelu, ops.Elu, ops.Celu, ops.Swish):
    onnx.maps(_op, _op.__name__, alpha="alpha")
onnx.maps(ops.Selu, "Selu", alpha="alpha", gamma="gamma")
onnx.maps(ops.HardSigmoid, "HardSigmoid", alpha="alpha", beta="beta")
onnx.maps(ops.IsInf, "IsInf", negative="detect_negative", positive="detect_positive")
onnx.maps(ops.LessEqual, "LessOrEqual")
onnx.maps(ops.GreaterEqual, "GreaterOrEqual")


def _aligned(x: Value, y: Value, axis: int | None) -> Value:
    """The second operand of an old operator, whose axes line up with the first's from `axis` on."""
    if axis is None or (missing := x.rank - y.rank - axis % x.rank) == 0:
        return y
    tensor = known(y.tensor, "an operand that broadcasts from an inner axis")
    return literal(tensor.reshape(tensor.shape + (1,) * missing))


def _require_broadcasting(b: Builder, since: int, x: Value, *others: Value) -> None:
    if b.opset < since:
        require(all(x.dims == other.dims for other in others), f"opset {b.opset} does not broadcast here")


def _binary(op: type[Op]) -> None:
    shared = op()

    @onnx.views(shared.name)
    def view(n: Reading) -> View:
        return shared, n[0], _aligned(n[0], n[1], n.get("axis")) if n.get("broadcast") else n[1]

    @onnx.emits(op)
    def emit(b: Builder, op: Op, x: Value, y: Value) -> Value:
        _require_broadcasting(b, _BROADCASTS_SINCE, x, y)
        return b.native(op.name, x, y)


def _variadic(op_type: str, op: type[Op], binary: type[Op] | None = None) -> None:
    @onnx.views(op_type)
    def view(n: Reading) -> View:
        return ({1: Identity, 2: binary}.get(len(n.inputs)) or op)(), *n.inputs

    def emit(b: Builder, op: Op, *operands: Value) -> Value:
        _require_broadcasting(b, _VARIADIC_BROADCASTS_SINCE, *operands)
        return b.native(op_type, *operands)

    onnx.emits(op, *[binary] if binary else [])(emit)


_variadic("Sum", ops.AddN, ops.Add)
_variadic("Max", ops.MaximumN, ops.Maximum)
_variadic("Min", ops.MinimumN, ops.Minimum)
_variadic("Mean", ops.MeanN)
for _name in ("Add", "Sub", "Mul", "Div", "Pow", "Equal", "Less", "Greater", "And", "Or", "Xor"):
    _binary(getattr(ops, _name))


@onnx.views("Mod")
def _mod(n: Reading) -> View:
    return ops.TruncateMod() if n["fmod"] else ops.Mod(), n[0], n[1]


@onnx.emits(ops.Mod, ops.TruncateMod)
def _emit_mod(b: Builder, op: Op, x: Value, y: Value) -> Value:
    truncates = isinstance(op, ops.TruncateMod)
    # Floats have only fmod, for which the runtime would take integers through float64.
    require(truncates == x.dtype.is_float or (truncates and x.dtype.bits < 64), f"ONNX has no {op.name} for {x.dtype}")
    return b.native("Mod", x, y, fmod=truncates)


@onnx.views("BitShift")
def _shift(n: Reading) -> View:
    return ops.Shift(left=n["direction"] == "LEFT"), n[0], n[1]


@onnx.emits(ops.Shift)
def _emit_shift(b: Builder, op: ops.Shift, x: Value, count: Value) -> Value:
    require(not op.clamps, "BitShift does not clamp its count")
    return b.native("BitShift", x, count, direction="LEFT" if op.left else "RIGHT")


@onnx.views("PRelu")
def _prelu(n: Reading) -> View:
    per_channel = n.opset < _BROADCASTS_SINCE and n[1].rank == 1 and n[1].dims != (1,)
    return ops.PRelu(), n[0], _aligned(n[0], n[1], 1 if per_channel else None)


@onnx.emits(ops.PRelu)
def _emit_prelu(b: Builder, op: ops.PRelu, x: Value, slope: Value) -> Value:
    require(b.opset >= _BROADCASTS_SINCE and op.infer(x, slope).shape == x.dims, "the slope must broadcast to the data")
    return b.native("PRelu", x, slope)


@onnx.views("Shrink")
def _shrink(n: Reading) -> View:
    require(n[0].dtype.is_float, "gir does not model how it rounds integers")
    return ops.Shrink(n["lambd"], n["bias"]), n[0]


@onnx.views("Gelu")
def _gelu(n: Reading) -> View:
    require(n["approximate"] in ("none", "tanh"), "gir does not know its approximation")
    return ops.Gelu(n["approximate"] == "tanh"), n[0]


onnx.emits(ops.Gelu)(lambda b, op, x: b.native("Gelu", x, approximate="tanh" if op.approximate else None))


@onnx.views("Clip")
def _clip(n: Reading) -> View:
    if n.opset >= 11:
        bounds = n.get(1), n.get(2)
        require(all(bound is None or not bound.shape for bound in bounds), "a bound is not a scalar")
        return ops.Clip(), n[0], *bounds
    require(n[0].dtype.is_float, "its element type is not known")
    low, high = (None if n.get(end) is None else n.literal(n[end], n[0].dtype) for end in ("min", "max"))
    return ops.Clip(), n[0], low, high


@onnx.emits(ops.Clip)
def _emit_clip(b: Builder, op: ops.Clip, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if b.opset >= 11:
        return b.native("Clip", x, low, high)
    require(x.dtype is dtypes.float32, f"the bounds are float32 in opset {b.opset}")
    return b.native("Clip", x, min=low and low.item(), max=high and high.item())


def element_type(code: Any) -> DType:
    return known(codec.DTYPES.get(code), "its element type")


@onnx.views("Cast", "CastLike")
def _cast(n: Reading) -> View:
    dtype = n[1].dtype if n.node.op_type == "CastLike" else element_type(n["to"])
    require(dtype is not dtypes.unknown, "its element type is not known")
    n.ignore("saturate", "round_mode")
    if (dtype is dtypes.string) != (n[0].dtype is dtypes.string):
        return ops.TextCast(dtype), n[0]
    if dtype.is_float and dtype.bits < 16 and dtype is not n[0].dtype:
        require(dtype.name in ops.FLOAT8_MAX and n[0].dtype.bits <= 32, "gir does not model how it rounds")
        if n["saturate"]:
            return ops.SaturatingCast(dtype), n[0]
    return ops.Cast(dtype), n[0]


@onnx.emits(ops.Cast)
def _emit_cast(b: Builder, op: ops.Cast, x: Value) -> Value:
    require(b.opset >= 6 and not op.dtype.is_complex, f"opset {b.opset} has no such Cast")
    require(ops.is_ordinary(op.dtype) or op.dtype is x.dtype, f"runtimes differ on casts to {op.dtype}")
    return b.native("Cast", x, to=op.dtype)


onnx.emits(ops.SaturatingCast)(lambda b, op, x: b.native("Cast", x, to=op.dtype))


@onnx.views("BitCast")
def _bitcast(n: Reading) -> View:
    require(n[0].dtype.bits >= 8, "its elements are packed")
    return ops.Bitcast(element_type(n["to"])), n[0]


@onnx.emits(ops.Bitcast)
def _emit_bitcast(b: Builder, op: ops.Bitcast, x: Value) -> Value:
    require(x.dtype.bits == op.dtype.bits, "ONNX's BitCast keeps the width")
    return b.native("BitCast", x, to=op.dtype)
