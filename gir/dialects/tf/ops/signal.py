"""Fourier transforms, the parts of complex numbers, and the audio front end."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import known, require
from gir.ir.node import Value
from gir.ir.types import normalize_axis
from gir.ops import complex_numbers as parts
from gir.ops import signal as ops
from gir.ops import vectors
from gir.ops.arguments import normalize_axes
from gir.ops.audio import AudioSpectrogram, Mfcc
from gir.ops.elementwise import Maximum, Mul, Sub
from gir.ops.indexing import Gather, Stack
from gir.ops.padding import Pad
from gir.ops.shapes import FillLike, Transpose, inverse
from gir.rewrite.builder import Builder

# `Tout` and `Treal` follow from the operand's type.
tf.reads(parts.RealPart, "Real", ignoring="Tout")
tf.reads(parts.ImaginaryPart, "Imag", ignoring="Tout")
tf.reads(parts.Magnitude, "ComplexAbs", ignoring="Tout")
tf.reads(parts.Phase, "Angle", ignoring="Tout")
tf.maps(parts.FromParts, "Complex", dtype="Tout")
tf.maps(
    Mfcc,
    "Mfcc",
    lower="lower_frequency_limit",
    upper="upper_frequency_limit",
    bands="filterbank_channel_count",
    coefficients="dct_coefficient_count",
)

_SUFFIXES = {1: "", 2: "2D", 3: "3D"}
for _axes, _suffix in _SUFFIXES.items():
    tf.reads(ops.Spectrum(_axes), f"FFT{_suffix}")
    tf.reads(ops.Spectrum(_axes, inverse=True), f"IFFT{_suffix}")
    tf.reads(ops.RealSignal(_axes), f"IRFFT{_suffix}", ignoring="Treal")


@tf.views(*(f"RFFT{suffix}" for suffix in _SUFFIXES.values()))
def _real_spectrum(n: Reading) -> View:
    axes = list(_SUFFIXES.values()).index(n.node.op_type.removeprefix("RFFT")) + 1
    return ops.RealSpectrum(n["Tcomplex"], axes), n[0], n[1]


@tf.emits(ops.Spectrum, ops.RealSpectrum, ops.RealSignal)
def _emit_transform(b: Builder, op: ops.Transform, x: Value, lengths: Value | None = None) -> Value:
    op_type = f"{'I' * op.inverse}{'R' * bool(lengths)}FFT{known(_SUFFIXES.get(op.axes), 'a kernel for its axes')}"
    if lengths is None:
        return b.native(op_type, x)
    result = {"Tcomplex": op.dtype} if isinstance(op, ops.RealSpectrum) else {"Treal": parts.PART_DTYPES[x.dtype]}
    return b.native(op_type, x, lengths, **result)


@tf.views("Conj")
def _conjugate(n: Reading) -> View:
    require(n[0].dtype.is_complex, "its operand is not a complex tensor")
    return parts.Conjugate(), n[0]


tf.emits(parts.Conjugate)(lambda b, op, x: b.native("Conj", x))


@tf.views("ConjugateTranspose")
def _conjugate_transpose(n: Reading) -> View:
    require(n[0].dtype is not dtypes.unknown, "its element type is not known")
    op = Transpose(normalize_axes(perm := n[1].ints(), len(perm)))
    return parts.OnConjugates(op) if n[0].dtype.is_complex else op, n[0]


@tf.views("AudioSpectrogram")
def _spectrogram(n: Reading) -> View:
    require(n["window_size"] > 1 and n["stride"] > 0, "its window is malformed")
    return AudioSpectrogram(n["window_size"], n["stride"], n["magnitude_squared"]), n[0]


@tf.emits(AudioSpectrogram)
def _emit_spectrogram(b: Builder, op: AudioSpectrogram, x: Value) -> Value:
    return b.native("AudioSpectrogram", x, window_size=op.window, stride=op.stride, magnitude_squared=op.squared)


@tf.emits(ops.Fourier)
def _emit_fourier(b: Builder, op: ops.Fourier, x: Value, length: Value | None = None) -> Value:
    """TensorFlow's transforms work on complex types, along the last axis."""
    require(b.lowering, "TensorFlow has no Fourier transform of pairs")
    require(x.dims[-1] in (1, 2), "whether the signal is real is not known")
    axis = normalize_axis(op.axis, x.rank)
    perm = (*(other for other in range(x.rank - 1) if other != axis), axis, x.rank - 1)
    # In float32, the rounding of the large bins would swamp the small ones.
    dtype, x = x.dtype, vectors.cast(b, b(Transpose(perm), x), dtypes.float64)
    size = vectors.size_of(b, x, -2)
    if length is None:
        length = b(Mul, b(Sub, size, 1), 2) if op.onesided and op.inverse else size
    else:
        missing = b(Maximum, b(Sub, vectors.cast(b, length, dtypes.int64), size), 0)
        rows = vectors.vector(b, [0] * (2 * x.rank - 3), missing, [0, 0])
        x = b(Pad, x, vectors.reshape(b, rows, x.rank, 2))
        x = x if op.onesided else vectors.take(b, x, x.rank - 2, stop=length)
    made = _transform(b, op, x, vectors.cast(b, vectors.vector(b, length), dtypes.int32))
    return b(Transpose(inverse(perm)), vectors.cast(b, b(Stack(x.rank - 1), *made), dtype))


def _transform(b: Builder, op: ops.Fourier, x: Value, length: Value) -> list[Value]:
    is_real, kind = x.dims[-1] == 1, dtypes.complex128
    real = b(Gather(x.rank - 1), x, b.constant(0))
    if op.onesided and not op.inverse:
        require(is_real, "a complex signal has a two-sided spectrum")
        result = b.native("RFFT", real, length, Tcomplex=kind)
    else:
        imaginary = b(FillLike(0), real) if is_real else b(Gather(x.rank - 1), x, b.constant(1))
        numbers = b.native("Complex", real, imaginary, Tout=kind)
        if op.onesided:
            return [b.native("IRFFT", numbers, length, Treal=x.dtype)]
        result = b.native("IFFT" if op.inverse else "FFT", numbers)
    return [b.native(part, result, Tout=x.dtype) for part in ("Real", "Imag")]
