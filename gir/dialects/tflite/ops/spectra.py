"""Spectra, and random numbers."""

from __future__ import annotations

from gir import dtypes, ops
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.ops.random import Random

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
