"""Fourier transforms in real arithmetic, on the two parts of a signal.

A product with a matrix is the fastest form at the lengths that audio models use, and is as accurate as an FFT. A longer
transform is made of two such products. A runtime's own transform is for what is left.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from gir import dtypes
from gir.errors import Decline, require
from gir.ir.tensor import Array
from gir.ops import vectors
from gir.ops.array_syntax import count_to, length, traced
from gir.ops.elementwise import as_dtype
from gir.ops.indexing import Stack, Unstack
from gir.ops.linalg import last_two_swapped
from gir.ops.padding import Pad
from gir.ops.shapes import Expand, Fill, Transpose
from gir.ops.signal import Fourier

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

Parts: TypeAlias = tuple[Any, Any]  # Traced values or arrays: the real part, and the imaginary one or None.

_MAX_MATRIX = 1024  # Rows. The work and the file grow with the square.
_MAX_WHOLE = 512  # Beyond this length two small matrices are faster than one, unless either is tiny.
_MIN_FACTOR = 8
# The powers of two beyond which a runtime's FFT is better: in float64 for its speed, and otherwise for the file's size.
_FFT_BEYOND = {dtypes.float32: 1 << 16, dtypes.float64: 1 << 7}


def spectrum_of_real(b: Builder, x: Value, size: Value) -> list[Value]:
    """The first half of the spectrum of the last axis, which is cut or padded to a length."""
    return _transform(b, x, None, size, bins=(traced(b, size) // 2 + 1).value)


def spectrum(b: Builder, real: Value, imaginary: Value, axis: int, size: Value | None, inverse: bool) -> list[Value]:
    """The transform along an axis, counted from the end, which is cut or padded to an optional length."""
    is_real, size = _is_zero(imaginary), size or vectors.size_of(b, real, axis)
    order = list(range(real.rank))
    order[axis], order[-1] = order[-1], order[axis]

    def swapped(x: Value) -> Value:
        return x if axis == -1 else b(Transpose(tuple(order)), x)

    parts = _transform(b, swapped(real), None if is_real else swapped(imaginary), size, size, inverse)
    return list(map(swapped, parts))


def real_of_spectrum(b: Builder, real: Value, imaginary: Value, size: Value) -> Value:
    """The signal of a length, from the first half of its spectrum along the last axis."""
    n = traced(b, size)
    bins = n // 2 + 1
    real, imaginary = (_fitted(b, part, bins.value) for part in (real, imaginary))
    if _takes_one_matrix(size, real):
        # Each bin but the first and the middle one also stands for its mirror image.
        weights = np.where(2 * np.arange(bins.value.item()) % size.item(), 2, 1)[:, None] / size.item()
        cosines, sines = _roots(size.item(), len(weights), size.item(), inverse=False)
        result: Value = (traced(b, real) @ (cosines * weights) + traced(b, imaginary) @ (sines * weights)).value
        return result
    weights = np.not_equal(2 * count_to(bins) % n, 0).astype(real.dtype.numpy) + 1
    return _transform(b, (traced(b, real) * weights).value, (traced(b, imaginary) * weights).value, size, size, True)[0]


def _transform(
    b: Builder, real: Value, imaginary: Value | None, size: Value, bins: Value, inverse: bool = False
) -> list[Value]:
    """The first bins of the transform of the last axis."""
    if _takes_one_matrix(size, real):
        real = real if imaginary else _before_padding(real)
        rows = min(size.item(), given) if isinstance(given := real.dims[-1], int) else size.item()
        parts = [x and traced(b, _fitted(b, x, b.constant(rows))) for x in (real, imaginary)]
        return [x.value for x in _by_matrix((parts[0], parts[1]), size.item(), rows, bins.item(), inverse)]
    real, imaginary = _fitted(b, real, size), imaginary and _fitted(b, imaginary, size)
    if size.tensor is None or (factor := _middle_factor(size.item())) is None:
        return _by_runtime(b, real, imaginary, size, bins, inverse)
    if _suits_fft(size.item(), real):
        with suppress(Decline):
            return _by_runtime(b, real, imaginary, size, bins, inverse)
    return _by_two_matrices(b, real, imaginary, factor, size.item() // factor, bins.item(), inverse)


def fits_matrices(size: int) -> bool:
    """Whether a transform of this length in float32 is spelled without the runtime's own."""
    return size <= _FFT_BEYOND[dtypes.float32] and (size <= _MAX_MATRIX or _middle_factor(size) is not None)


def _takes_one_matrix(size: Value, x: Value) -> bool:
    if size.tensor is None:
        return False
    require(size.item() > 0, "its length is 0")
    if size.item() > _MAX_MATRIX or _suits_fft(size.item(), x):
        return False
    return bool(size.item() <= _MAX_WHOLE or (_middle_factor(size.item()) or 1) < _MIN_FACTOR)


def _suits_fft(size: int, x: Value) -> bool:
    return size.bit_count() == 1 and size > _FFT_BEYOND[x.dtype]


def _middle_factor(size: int) -> int | None:
    """The smaller of the two nearest factors, unless the larger is too large for a matrix."""
    factor = next(factor for factor in range(math.isqrt(size), 0, -1) if size % factor == 0)
    return factor if size // factor <= _MAX_MATRIX else None


def _roots(size: int, rows: int, columns: int, inverse: bool) -> tuple[Array, Array]:
    """A corner of the transform's matrix. Its zeros are exact, since their sign decides between the phases ±π."""
    steps = np.arange(size)
    angles = steps * (2 * np.pi / size)
    cosines = np.where(4 * steps % (2 * size) == size, 0, np.cos(angles))
    sines = np.where(2 * steps % size, np.sin(angles if inverse else -angles), 0)
    powers = np.outer(steps[:rows], steps[:columns]) % size
    return cosines[powers], sines[powers]


def _times(x: Parts, factor: Parts, multiply: Any) -> Parts:
    (real, imaginary), (cosines, sines) = x, factor
    if imaginary is None:
        return multiply(real, cosines), multiply(real, sines)
    return multiply(real, cosines) - multiply(imaginary, sines), multiply(real, sines) + multiply(imaginary, cosines)


def _by_matrix(x: Parts, size: int, rows: int, bins: int, inverse: bool) -> Parts:
    cosines, sines = _roots(size, rows, bins, inverse)
    return _times(x, (cosines / size, sines / size) if inverse else (cosines, sines), np.matmul)


def _by_two_matrices(
    b: Builder, real: Value, imaginary: Value | None, p: int, q: int, bins: int, inverse: bool
) -> list[Value]:
    """One step of Cooley and Tukey's: fold the signal into p rows, transform the columns, turn, transform the rows."""

    def swapped(x: Parts) -> Parts:
        return x[0].transpose(last_two_swapped(3)), x[1] and x[1].transpose(last_two_swapped(3))

    grid = traced(b, real).reshape(-1, p, q), imaginary and traced(b, imaginary).reshape(-1, p, q)
    columns = _by_matrix(swapped(grid), p, p, p, inverse)
    turned = _times(columns, _roots(p * q, q, p, inverse), np.multiply)
    kept = -(-bins // p)
    flat = (x.reshape(-1, kept * p).value for x in swapped(_by_matrix(swapped(turned), q, q, kept, inverse)))
    batch = vectors.sizes_of(b, real, range(real.rank - 1))
    return [vectors.reshape(b, _fitted(b, x, b.constant(bins)), batch, bins) for x in flat]


def _by_runtime(
    b: Builder, real: Value, imaginary: Value | None, size: Value, bins: Value, inverse: bool
) -> list[Value]:
    # In float32, ONNX Runtime keeps only three or four digits at a length that is not a power of two.
    dtype = real.dtype if size.tensor is not None and size.item().bit_count() == 1 else dtypes.float64
    parts = [as_dtype(b, x, dtype) for x in (real, imaginary) if x]
    rows = vectors.count(b, real, range(real.rank - 1))
    signal = b(Stack(2), *(vectors.reshape(b, x, rows, size) for x in parts))
    result = _fitted(b, b(Fourier(1, inverse, onesided=bins is not size), signal), bins, axis=1)
    batch = vectors.sizes_of(b, real, range(real.rank - 1))
    made = [vectors.reshape(b, as_dtype(b, x, real.dtype), batch, bins) for x in b.results(Unstack(2, 2), result)]
    if imaginary is None:  # These bins of a real signal are real. Rounding must not decide their phases.
        is_complex = np.not_equal(2 * count_to(traced(b, bins)) % traced(b, size), 0)
        made[1] = (traced(b, made[1]) * is_complex.astype(real.dtype.numpy) + 0).value
    return made


def _fitted(b: Builder, x: Value, size: Value, axis: int = -1) -> Value:
    """Cut, or padded with zeros, to a length."""
    axis %= x.rank
    if x.dims[axis] == size.entries()[0]:
        return x
    missing = np.maximum(traced(b, size) - length(traced(b, x), axis), 0).value
    if missing.tensor is None or missing.item():
        rows = vectors.vector(b, [0] * (2 * axis + 1), missing, [0] * (2 * (x.rank - 1 - axis)))
        x = b(Pad, x, vectors.reshape(b, rows, x.rank, 2))
        if missing.tensor is not None:
            return x
    return vectors.take(b, x, axis, stop=size)


def _before_padding(x: Value) -> Value:
    """Zeros at the end of a signal need no rows in a matrix."""
    if x.op != Pad():
        return x
    source, pads, fill = (*x.node.operands, None)[:3]
    only_appends = pads and pads.tensor is not None and not any(pads.ints()[:-1]) and pads.ints()[-1] >= 0
    is_sized = source and source.shape and isinstance(source.dims[-1], int) and source.dims[-1]
    return source if source and only_appends and is_sized and (fill is None or _is_zero(fill)) else x


def _is_zero(x: Value) -> bool:
    if x.tensor is None and isinstance(x.op, Fill | Expand):
        x = x.node.operands[isinstance(x.op, Fill)]
    return x.tensor is not None and not x.array().any()
