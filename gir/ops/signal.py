"""Fourier transforms."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.errors import Decline, require
from gir.ir.tensor import Array
from gir.ir.types import Shape, Type, normalize_axis, unknown_shape
from gir.ops import vectors
from gir.ops.base import Lane, Op, lanes_beside
from gir.ops.complex_numbers import PART_DTYPES
from gir.ops.elementwise import Add, Mul, Sub, at_least_single
from gir.ops.indexing import Gather
from gir.ops.shapes import Range, Unsqueeze
from gir.sizes import Dim, unknown

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


def _length(operand: Value) -> Dim:
    return (operand.as_shape() or (unknown(),))[0]


class Transform(Op):
    """A Fourier transform over the last so many axes, to or from a complex element type."""

    axes = 1
    inverse = False

    def flops(self, result: Value, x: Value, *others: Value) -> Dim:
        """As for an FFT, if the lengths are known."""
        signal = result if self.inverse else x
        count = sizes.product(signal.dims[-self.axes :])
        if not isinstance(count, int):
            raise Decline("its length is not known")
        on_reals = not signal.dtype.is_complex
        return sizes.product(signal.dims) * 5 * (count - 1).bit_length() // (1 + on_reals)

    @property
    def last_axes(self) -> range:
        return range(-self.axes, 0)

    def lanes(self, x: Value, *others: Value) -> list[Lane]:
        return lanes_beside(self.last_axes, x.rank)

    def _shape(self, x: Value, lengths: Value, halves: bool) -> Shape | None:
        *outer, last = lengths.as_shape() or unknown_shape(self.axes)
        return x.shape and (*x.shape[: -self.axes], *outer, last // 2 + (last != 0) if halves else last)


class Spectrum(Transform):
    """From complex numbers to complex numbers."""

    axes: int = 1
    inverse: bool = False

    def infer(self, x: Value) -> Type:
        return Type(x.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return (np.fft.ifftn if self.inverse else np.fft.fftn)(x, axes=self.last_axes) if x.size else x


class RealSpectrum(Transform):
    """Of real numbers that are cut or padded to the given lengths. It has only the first half of the last axis."""

    dtype: DType
    axes: int = 1

    def infer(self, x: Value, lengths: Value) -> Type:
        return Type(self.dtype, self._shape(x, lengths, halves=True))

    def evaluate(self, x: Array, lengths: Array) -> Array:
        return np.fft.rfftn(x, lengths.tolist(), self.last_axes)


class RealSignal(Transform):
    """The inverse of `RealSpectrum`, with the given lengths."""

    axes: int = 1

    inverse = True

    def infer(self, x: Value, lengths: Value) -> Type:
        return Type(PART_DTYPES.get(x.dtype, dtypes.unknown), self._shape(x, lengths, halves=False))

    def evaluate(self, x: Array, lengths: Array) -> Array:
        return np.fft.irfftn(x, lengths.tolist(), self.last_axes)


class Fourier(Op):
    """The transform along an axis, cut or padded to an optional length.

    The last axis holds a real number, or a complex one as a pair. `onesided` is for real signals: their spectrum is
    only its first half.
    """

    axis: int
    inverse: bool = False
    onesided: bool = False

    def infer(self, x: Value, length: Value | None = None) -> Type:
        axis, halves = normalize_axis(self.axis, x.rank), self.onesided and self.inverse
        size = _length(length) if length else 2 * (x.dims[axis] - 1) if halves else x.dims[axis]
        size = size // 2 + 1 if self.onesided and not self.inverse else size
        return Type(x.dtype, (*x.dims[:axis], size, *x.dims[axis + 1 : -1], 1 if halves else 2))

    def evaluate(self, x: Array, length: Array | None = None) -> Any:
        x = at_least_single(x)
        signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
        require(not self.onesided or self.inverse or x.shape[-1] == 1, "a complex signal has a two-sided spectrum")
        transform = getattr(np.fft, "i" * self.inverse + "r" * self.onesided + "fft")
        result = transform(signal, None if length is None else length.item(), normalize_axis(self.axis, x.ndim))
        return result[..., None] if self.onesided and self.inverse else np.stack([result.real, result.imag], -1)


class ShortTimeFourier(Op):
    """The spectra of frames of [batch, time, 1 or 2]. Operands: that, the step, and a window or a length or both.

    PyTorch leaves out the last axis of a real signal, and ONNX Runtime accepts that.
    """

    onesided: bool = True

    def infer(self, x: Value, step: Value, window: Value | None = None, length: Value | None = None) -> Type:
        size = _length(length) if length else window.dims[0] if window else x.dims[1]
        frames = (x.dims[1] - size) // _length(step) + 1
        return Type(x.dtype, (x.dims[0], frames, size // 2 + 1 if self.onesided else size, 2))

    def evaluate(self, x: Array, step: Array, window: Array | None = None, length: Array | None = None) -> Any:
        size = length.item() if length is not None else x.shape[1] if window is None else len(window)
        x = x[..., None] if x.ndim == 2 else x
        frames = x[:, np.arange(0, x.shape[1] - size + 1, step.item())[:, None] + np.arange(size)]
        return Fourier(2, onesided=self.onesided).evaluate(frames if window is None else frames * window[:, None])

    def decompose(
        self, b: Builder, x: Value, step: Value, window: Value | None = None, length: Value | None = None
    ) -> Value:
        def scalar(value: Value) -> Value:
            return vectors.reshape(b, vectors.cast(b, value, dtypes.int64))

        x = b(Unsqueeze((2,)), x) if x.rank == 2 else x
        duration = vectors.size_of(b, x, 1)
        size = scalar(length) if length else vectors.size_of(b, window, 0) if window else duration
        starts = b(Range, 0, b(Add, b(Sub, duration, size), 1), scalar(step))
        frames = b(Gather(1), x, b(Add, b(Unsqueeze((1,)), starts), b(Range, 0, size, 1)))
        return b(Fourier(2, onesided=self.onesided), b(Mul, frames, b(Unsqueeze((1,)), window)) if window else frames)
