"""Quantizing and dequantizing."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import require
from gir.ir.node import Value
from gir.ops.fake_quantization import FakeQuantize, RangeDequantize, SymmetricFakeQuantize
from gir.rewrite.builder import Builder


@tf.views("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def _fake_quantize(n: Reading) -> View:
    low, high = n.inputs[1:] or [n.literal(n[end], dtypes.float32) for end in ("min", "max")]
    return FakeQuantize(n["num_bits"], n["narrow_range"], n.node.op_type == "FakeQuantWithMinMaxVars"), n[0], low, high


@tf.emits(FakeQuantize)
def _emit_fake_quantize(b: Builder, op: FakeQuantize, x: Value, low: Value, high: Value) -> Value:
    attrs = {"num_bits": op.bits, "narrow_range": op.narrow}
    if op.divides or low.rank:
        return b.native("FakeQuantWithMinMaxVars" + "PerChannel" * (not op.divides), x, low, high, **attrs)
    return b.native("FakeQuantWithMinMaxArgs", x, min=low.item(), max=high.item(), **attrs)


@tf.views("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def _symmetric_fake_quantize(n: Reading) -> View:
    require(n[0].dtype is dtypes.float32, "gir models it only for float32")
    return SymmetricFakeQuantize(n["num_bits"], n["narrow_range"], n["signed_input"], not n["range_given"]), *n.inputs


def mode_of(n: Reading) -> str:
    mode: str = n["mode"]
    require(mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED"), "gir does not know its mode")
    return mode


def axis_of_ranges(n: Reading) -> int | None:
    axis: int = n["axis"]
    require(axis == -1 or (axis >= 0 and n["mode"] != "MIN_FIRST"), "TensorFlow has no such ranges along an axis")
    return None if axis == -1 else axis


@tf.views("Dequantize")
def _dequantize(n: Reading) -> View:
    require(n[0].dtype.is_quantized, "its element type is not known")
    return RangeDequantize(mode_of(n), n["narrow_range"], axis_of_ranges(n)), *n.inputs


@tf.emits(RangeDequantize)
def _emit_dequantize(b: Builder, op: RangeDequantize, *operands: Value) -> Value:
    return b.native("Dequantize", *operands, mode=op.mode, narrow_range=op.narrow or None, axis=op.axis)
