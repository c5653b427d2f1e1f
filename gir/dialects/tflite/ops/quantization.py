"""Quantizing and dequantizing, and operators on quantized tensors."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format.tensors import INPUT_LEVELS, OUTPUT_DTYPES, OUTPUT_LEVELS, levels_at
from gir.dialects.tflite.ops.sources import result_dtype
from gir.dialects.tflite.quantization import checked
from gir.errors import known, require
from gir.ir.node import Value, literal
from gir.ir.tensor import Tensor
from gir.ir.types import normalize_axis
from gir.ops.elementwise import Cast
from gir.ops.layers import Unpacked
from gir.ops.quantization import Dequantize, Linear, Quantize
from gir.ops.quantized import Levels, Quantized
from gir.ops.sources import Identity
from gir.rewrite.builder import Builder


def _literals(levels: Levels, dtype: dtypes.DType) -> tuple[Value, Value | None]:
    scale, zero = levels.operands(dtype)
    return literal(scale), None if zero is None else literal(zero)


@tflite.views("DEQUANTIZE")
def _dequantize(n: Reading) -> View:
    n.ignore(INPUT_LEVELS)
    if n[0].dtype.is_float:
        return Unpacked(Cast(dtypes.float32)), n[0]
    levels = known(checked(levels_at(n.node, INPUT_LEVELS, 0), n[0]), "the scale of its input")
    return Dequantize(dtypes.float32, levels.axis), n[0], *_literals(levels, n[0].dtype)


@tflite.views("QUANTIZE")
def _quantize(n: Reading) -> View:
    n.ignore(INPUT_LEVELS, OUTPUT_LEVELS)
    x, dtype = n[0], result_dtype(n)
    given = checked(levels_at(n.node, INPUT_LEVELS, 0), x)
    levels = known(checked(levels_at(n.node, OUTPUT_LEVELS, 0)), "the scale of its result")
    require(given or x.dtype.is_float, "the scale of its input is not known")
    if given or x.tensor is not None:  # Folding would round halves to even, where the kernel may not.
        return Quantized(Identity(), (given,), (levels,), (dtype,)), x
    return Quantize(dtype, levels.axis), x, *_literals(levels, dtype)


def levels_of(op: Linear, x: Value, scale: Value, zero: Value | None) -> Levels:
    """What a `Quantize` or a `Dequantize` with these operands says of its integers."""
    require(not op.block and scale.dtype is dtypes.float32, "TFLite has a float32 scale for a tensor or a channel")
    scales = scale.array().reshape(-1)
    zeros = Tensor.of(zero.array().reshape(-1) if zero else [0] * len(scales), dtypes.int64)
    return Levels(Tensor.of(scales), zeros, normalize_axis(op.axis, x.rank) if len(scales) > 1 else 0)


@tflite.emits(Dequantize)
def _emit_dequantize(b: Builder, op: Dequantize, x: Value, scale: Value, zero: Value | None = None) -> Value:
    require(op.dtype is dtypes.float32 and x.dtype.is_integer, "TFLite dequantizes integers to float32")
    return b.native_node("DEQUANTIZE", [x], {INPUT_LEVELS: (levels_of(op, x, scale, zero),)}).output


@tflite.emits(Quantize)
def _emit_quantize(b: Builder, op: Quantize, x: Value, scale: Value, zero: Value | None = None) -> Value:
    require(op.dtype in (dtypes.int8, dtypes.uint8, dtypes.int16), f"TFLite does not quantize to {op.dtype}")
    attrs = {OUTPUT_LEVELS: (levels_of(op, x, scale, zero),), OUTPUT_DTYPES: (op.dtype,)}
    return b.native_node("QUANTIZE", [x], attrs).output


@tflite.emits(Unpacked)
def _emit_unpacked(b: Builder, op: Unpacked, x: Value) -> Value:
    require(op.cast == Cast(dtypes.float32) and x.dtype is dtypes.float16, "TFLite widens only float16")
    return b.native("DEQUANTIZE", x)
