"""The arithmetic of complex numbers, in that of their parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gir.ops import elementwise as ops
from gir.ops.base import Op
from gir.ops.complex_numbers import Conjugate, ImaginaryPart, Magnitude, Phase, RealPart


class Pair(NamedTuple):
    """Two traced values of one shape."""

    real: Any
    imag: Any

    def astype(self, dtype: Any) -> Pair:
        return Pair(self.real.astype(dtype), self.imag.astype(dtype))


def product(x: Pair, y: Pair, times: Callable[[Any, Any], Any] = np.multiply) -> Pair:
    return Pair(times(x.real, y.real) - times(x.imag, y.imag), times(x.real, y.imag) + times(x.imag, y.real))


def squared_magnitude(z: Pair) -> Any:
    return z.real * z.real + z.imag * z.imag


def magnitude(z: Pair) -> Any:
    """In float64, where the square of a float32 neither overflows nor underflows."""
    return np.sqrt(squared_magnitude(z.astype(np.float64))).astype(z.real.dtype)


def phase(z: Pair) -> Any:
    return np.arctan2(z.imag, z.real)


def polar(radius: Any, angle: Any) -> Pair:
    return Pair(radius * np.cos(angle), radius * np.sin(angle))


def _conjugate(z: Pair) -> Pair:
    return Pair(z.real, -z.imag)


def _quotient(x: Pair, y: Pair) -> Pair:
    wide = y.astype(np.float64)
    scaled, scale = product(x.astype(np.float64), _conjugate(wide)), squared_magnitude(wide)
    return Pair(scaled.real / scale, scaled.imag / scale).astype(x.real.dtype)


def _exp(z: Pair) -> Pair:
    return polar(np.exp(z.real), z.imag)


def _expm1(z: Pair) -> Pair:
    half = np.sin(z.imag * 0.5)
    return Pair(np.expm1(z.real) * np.cos(z.imag) - 2 * half * half, np.exp(z.real) * np.sin(z.imag))


def _log(z: Pair) -> Pair:
    return Pair((0.5 * np.log(squared_magnitude(z.astype(np.float64)))).astype(z.real.dtype), phase(z))


def _log1p(z: Pair) -> Pair:
    wide = z.astype(np.float64)
    real = 0.5 * np.log1p(2 * wide.real + squared_magnitude(wide))
    return Pair(real.astype(z.real.dtype), phase(Pair(z.real + 1, z.imag)))


def _sqrt(z: Pair) -> Pair:
    """The larger part comes from a sum that cannot cancel, and the smaller one from that."""
    larger = np.sqrt(0.5 * magnitude(z) + 0.5 * abs(z.real))
    smaller = abs(z.imag) / np.where(larger == 0, 1, 2 * larger)
    real, imag = np.where(z.real < 0, smaller, larger), np.where(z.real < 0, larger, smaller)
    return Pair(real, np.where((z.imag < 0) | (1 / z.imag < 0), -imag, imag))  # Also for -0.


def _power(x: Pair, y: Pair) -> Pair:
    result, at_zero = _exp(product(y, _log(x))), (x.real == 0) & (x.imag == 0)
    of_zero = ((y.real == 0) & (y.imag == 0)).astype(x.real.dtype)
    return Pair(np.where(at_zero, of_zero, result.real), np.where(at_zero, 0, result.imag))


def _sign(z: Pair) -> Pair:
    size = magnitude(z)
    size = np.where(size == 0, 1, size)
    return Pair(z.real / size, z.imag / size)


def _sinh(z: Pair) -> Pair:
    return Pair(np.sinh(z.real) * np.cos(z.imag), np.cosh(z.real) * np.sin(z.imag))


def _cosh(z: Pair) -> Pair:
    return Pair(np.cosh(z.real) * np.cos(z.imag), np.sinh(z.real) * np.sin(z.imag))


def _tanh(z: Pair) -> Pair:
    """By the addition theorem, which does not overflow as sinh and cosh do."""
    t, s = np.tanh(z.real), np.tan(z.imag)
    return _quotient(Pair(t, s), Pair(t * 0 + 1, t * s))


def _swapped(z: Pair) -> Pair:
    """i times the conjugate, which leads from the hyperbolic functions to the circular ones."""
    return Pair(z.imag, z.real)


def _equal(x: Pair, y: Pair) -> Any:
    return (x.real == y.real) & (x.imag == y.imag)


FORMULAS: dict[type[Op], Callable[..., Any]] = {
    RealPart: lambda z: z.real,
    ImaginaryPart: lambda z: z.imag,
    Magnitude: magnitude,
    Phase: phase,
    Conjugate: _conjugate,
    ops.Mul: product,
    ops.Div: _quotient,
    ops.Exp: _exp,
    ops.Expm1: _expm1,
    ops.Log: _log,
    ops.Log1p: _log1p,
    ops.Sqrt: _sqrt,
    ops.Pow: _power,
    ops.Sign: _sign,
    ops.Sinh: _sinh,
    ops.Cosh: _cosh,
    ops.Tanh: _tanh,
    ops.Sin: lambda z: _swapped(_sinh(_swapped(z))),
    ops.Cos: lambda z: _conjugate(_cosh(_swapped(z))),
    ops.Tan: lambda z: _swapped(_tanh(_swapped(z))),
    ops.Equal: _equal,
    ops.NotEqual: lambda x, y: ~_equal(x, y),
}
