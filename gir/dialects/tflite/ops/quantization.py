"""Quantizing and dequantizing, and operators on quantized tensors."""

from __future__ import annotations

from typing import Any

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format.tensors import INPUT_LEVELS, OUTPUT_DTYPES, OUTPUT_LEVELS, levels_at
from gir.dialects.tflite.ops.layers import ROUNDING_OPTIONS
from gir.dialects.tflite.ops.sources import result_dtype
from gir.dialects.tflite.quantization import checked, stand_in
from gir.errors import Decline, known, require
from gir.ir.node import Value, literal
from gir.ops.elementwise import Cast
from gir.ops.layers import Unpacked
from gir.ops.quantization import Dequantize, Quantize, in_whole_bytes
from gir.ops.quantized import Levels, Quantized, levels_of
from gir.ops.sources import Identity
from gir.rewrite.builder import Builder
from gir.targets.tflite_integers import objection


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


@tflite.emits(Dequantize)
def _emit_dequantize(b: Builder, op: Dequantize, x: Value, scale: Value, zero: Value | None = None) -> Value:
    require(op.dtype is dtypes.float32 and x.dtype.is_integer, "TFLite dequantizes integers to float32")
    x = in_whole_bytes(b, x) if b.lowering else x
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


@tflite.emits(Quantized)
def _emit_quantized(b: Builder, op: Quantized, *operands: Value | None) -> list[Value]:
    """The node that the float operator would be, with the integers in place of their stand-ins."""
    require(b.lowering and not op.on_integers, "another kernel might round otherwise")
    reals = [stand_in(b.adopt(x)) if x and levels else x for x, levels in zip(operands, op.operands, strict=True)]
    behind = {real: (x, levels) for real, x, levels in zip(reals, operands, op.operands, strict=True) if levels}
    attrs: dict[str, Any] = {}
    if isinstance(op.op, Identity):
        op_type, inputs = "QUANTIZE", reals
    else:
        node = Builder(b.graph).results(op.op, *reals)[0].node
        require(behind.keys() <= {*node.inputs}, "it takes several operators")
        op_type, attrs = node.op_type, dict(node.attrs)
        inputs = [x if x is None or x in reals else b.constant(known(x.tensor, "an operand")) for x in node.inputs]
    types = [x.dtype if x else dtypes.unknown for x in operands]
    if reason := objection(op_type, op, types, [len(x.shape or ()) for x in operands if x]):
        raise Decline(reason)
    if (old := b.forerunner(node) if inputs is not reals else None) and isinstance(old.op, Quantized):
        attrs |= {name: old.attrs[name] for name in ROUNDING_OPTIONS if name in old.attrs}
    elif op_type == "FULLY_CONNECTED" and op.operands[0] is None:
        attrs["asymmetric_quantize_inputs"] = True  # As XNNPACK does, whatever the file says.
    values, levels = zip(*(behind.get(x, (x, None)) for x in inputs), strict=True)
    attrs |= {INPUT_LEVELS: levels, OUTPUT_LEVELS: op.results if any(op.results) else None, OUTPUT_DTYPES: op.types}
    return b.native_node(op_type, values, attrs, len(op.types)).outputs
