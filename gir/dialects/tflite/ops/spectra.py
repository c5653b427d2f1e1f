"""Spectra, and random numbers."""

from __future__ import annotations

from gir import dtypes, ops
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format.tensors import OUTPUT_DTYPES
from gir.dialects.tflite.ops.shapes import int32, scalar
from gir.dialects.tflite.ops.sources import result_dtype
from gir.errors import require
from gir.ir.node import Value
from gir.ops.random import Multinomial, Random
from gir.rewrite.builder import Builder

tflite.views("REAL")(lambda n: (ops.RealPart(), n[0]))
tflite.views("IMAG")(lambda n: (ops.ImaginaryPart(), n[0]))
tflite.views("COMPLEX_ABS")(lambda n: (ops.Magnitude(), n[0]))


@tflite.views("RFFT2D")
def _spectrum(n: Reading) -> View:
    """The converter writes a transform along one axis as one of a single row."""
    rows, length = n[1].ints()
    if rows == 1 and n[0].dims[-2] == 1:
        return ops.RealSpectrum(dtypes.complex64), n[0], n.literal([length], dtypes.int32)
    return ops.RealSpectrum(dtypes.complex64, 2), n[0], n[1]


@tflite.views("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def _random(n: Reading) -> View:
    seeds = n["seed"], n["seed2"]
    return Random("uniform" if n.node.op_type == "RANDOM_UNIFORM" else "normal", dtypes.float32, any(seeds)), n[0]


@tflite.emits(Random)
def _emit_random(b: Builder, op: Random, shape: Value, *bounds: Value) -> Value:
    require(not op.seeded, "another runtime would draw other numbers from its seed")
    require(op.distribution in ("uniform", "normal"), f"TFLite draws no {op.distribution} {op.dtype}")
    require(b.lowering or (op.offset, op.scale) == (0, 1), "TFLite draws from the standard distributions")
    require(op.dtype is dtypes.float32, f"TFLite draws no {op.dtype}")
    op_type = "RANDOM_UNIFORM" if op.distribution == "uniform" else "RANDOM_STANDARD_NORMAL"
    draws = b.native(op_type, int32(b, shape))
    draws = draws if op.scale == 1 else b(ops.Mul, draws, op.scale)
    return draws if op.offset == 0 else b(ops.Add, draws, op.offset)


tflite.views("MULTINOMIAL")(lambda n: (Multinomial(result_dtype(n), any((n["seed"], n["seed2"]))), n[0], n[1]))


@tflite.emits(Multinomial)
def _emit_multinomial(b: Builder, op: Multinomial, logits: Value, count: Value) -> Value:
    require(not op.seeded, "another runtime would draw other numbers from its seed")
    return b.native("MULTINOMIAL", logits, scalar(b, int32(b, count)), **{OUTPUT_DTYPES: (op.dtype,)})
