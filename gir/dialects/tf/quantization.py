"""Quantizing and dequantizing."""

from __future__ import annotations

from gir import dtypes
from gir.builder import Builder
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import require
from gir.node import Value
from gir.ops.quantization import FakeQuantize, RangeDequantize


@tf.views("FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def _fake_quantize(n: Reading) -> View:
    low, high = n.inputs[1:] or [n.literal(n[end], dtypes.float32) for end in ("min", "max")]
    return FakeQuantize(n["num_bits"], n["narrow_range"]), n[0], low, high


@tf.emits(FakeQuantize)
def _emit_fake_quantize(b: Builder, op: FakeQuantize, x: Value, low: Value, high: Value) -> Value:
    op_type = "FakeQuantWithMinMaxVarsPerChannel" if low.rank else "FakeQuantWithMinMaxVars"
    return b.native(op_type, x, low, high, num_bits=op.bits, narrow_range=op.narrow)


@tf.views("Dequantize")
def _dequantize(n: Reading) -> View:
    require(n["mode"] in ("MIN_COMBINED", "MIN_FIRST", "SCALED"), "gir does not know its mode")
    require(n[0].dtype.is_quantized and n[0].dtype.bits <= 16, "float32 cannot hold its values")
    return RangeDequantize(n["mode"], n["narrow_range"]), *n.inputs


tf.emits(RangeDequantize)(lambda b, op, *xs: b.native("Dequantize", *xs, mode=op.mode, narrow_range=op.narrow or None))
