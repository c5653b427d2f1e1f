"""Fourier transforms, from the one kernel that TFLite has for them and from products with matrices."""

from __future__ import annotations

from typing import Any

from gir import dtypes
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format.tensors import OUTPUT_DTYPES
from gir.errors import require
from gir.ir.node import Value
from gir.ir.types import normalize_axis
from gir.ops import fourier
from gir.ops.audio import AudioSpectrogram
from gir.ops.indexing import Gather, Stack
from gir.ops.sequences import moved_axis
from gir.ops.shapes import FillLike, Squeeze, Unsqueeze
from gir.ops.signal import Fourier
from gir.rewrite.builder import Builder


def _by_kernel(b: Builder, x: Value, size: Value) -> list[Value]:
    """Half the spectrum of the last axis, at a length that is a power of two. The kernel computes in float64."""
    rows, lengths = b(Unsqueeze((x.rank - 1,)), x), b.constant([1, size.item()], dtypes.int32)
    spectrum = b.native_node("RFFT2D", [rows, lengths], {OUTPUT_DTYPES: (dtypes.complex64,)}).output
    return [b(Squeeze((x.rank - 1,)), b.native(part, spectrum)) for part in ("REAL", "IMAG")]


@tflite.emits(AudioSpectrogram)
def _emit_spectrogram(b: Builder, op: AudioSpectrogram, x: Value) -> Value:
    require(b.lowering, "TFLite has no builtin spectrogram")
    result: Value = op.by_way_of(b, x, _by_kernel)
    return result


@tflite.emits(Fourier)
def _emit_fourier(b: Builder, op: Fourier, x: Value, length: Value | None = None) -> Value:
    require(b.lowering and x.dtype is dtypes.float32, "TFLite transforms only float32, and at a fixed length")
    require(x.dims[-1] in (1, 2), "whether the signal is real is not known")
    axis, last = normalize_axis(op.axis, x.rank), x.rank - 2
    given = x.dims[axis]
    size: Any = length.item() if length else 2 * (given - 1) if op.onesided and op.inverse else given
    require(isinstance(size, int) and size > 0, "TFLite transforms only at a fixed length")
    real, *rest = (
        moved_axis(b, b(Gather(last + 1), x, b.constant(part)), axis, last) for part in (0, 1)[: 1 + (x.dims[-1] == 2)]
    )
    is_half = op.onesided and not op.inverse
    require(not (is_half and rest), "a complex signal has a two-sided spectrum")
    if is_half and size > 1 and size.bit_count() == 1:
        parts = _by_kernel(b, real, b.constant(size))
    else:
        require(fourier.fits_matrices(size), f"TFLite has no transform of length {size}")
        imaginary = rest[0] if rest else b(FillLike(0), real)
        if is_half:
            parts = fourier.spectrum_of_real(b, real, b.constant(size))
        elif op.onesided:
            parts = [fourier.real_of_spectrum(b, real, imaginary, b.constant(size))]
        else:
            parts = fourier.spectrum(b, real, imaginary, -1, b.constant(size), op.inverse)
    return b(Stack(last + 1), *(moved_axis(b, part, last, axis) for part in parts))
