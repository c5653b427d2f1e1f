"""Functions of floats that the other formats have as operators, from those that TFLite has."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from gir import dtypes
from gir.dialects.tflite.dialect import tflite
from gir.errors import Lacking
from gir.ir.node import Value
from gir.ops import elementwise as ops
from gir.ops.array_syntax import traced
from gir.rewrite.builder import Builder

_ERF_SATURATES_AT, _ERF_DEGREE = 4.0, 5
_HUGE = 2.0**13  # Beyond it, 1 is lost beside the square.


@cache
def _erf_coefficients() -> list[float]:
    """Of the p for which erf(x) = tanh(x p(x x)), highest first. Each x is weighed by how much p matters there."""
    x = np.linspace(1e-3, _ERF_SATURATES_AT, 400)
    erf = np.vectorize(math.erf)(x)
    return [*map(float, np.polyfit(x * x, np.arctanh(erf) / x, _ERF_DEGREE, w=(1 - erf * erf + 1e-5) * x / erf))]


def _erf(x: Any) -> Any:
    square = np.minimum(x * x, _ERF_SATURATES_AT**2)
    total, *lower = _erf_coefficients()
    for coefficient in lower:
        total = square * total + coefficient
    return np.tanh(x * total)


def _cosh(x: Any) -> Any:
    root = np.exp(abs(x) * 0.5)  # exp(x) overflows before the result does.
    return (root * 0.5 + 0.5 / (root * root * root)) * root


def _asinh(x: Any) -> Any:
    size = abs(x)
    moderate = np.log1p(size + x * x / (np.sqrt(x * x + 1) + 1))
    result = np.where(size > _HUGE, np.log(size) + math.log(2), moderate)
    return np.where(x < 0, -result, result)


def _acosh(x: Any) -> Any:
    return np.where(x > _HUGE, np.log(x) + math.log(2), np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)))


def _cosine_of_sine(x: Any) -> Any:
    return np.sqrt((1 - x) * (1 + x))


_FORMULAS: dict[type[ops.Elementwise], Callable[[Any], Any]] = {
    ops.Erf: _erf,
    ops.Asin: lambda x: np.arctan2(x, _cosine_of_sine(x)),
    ops.Acos: lambda x: np.arctan2(_cosine_of_sine(x), x),
    ops.Atan: lambda x: np.arctan2(x, 1),
    ops.Sinh: lambda x: np.tanh(x) * _cosh(x),
    ops.Cosh: _cosh,
    ops.Asinh: _asinh,
    ops.Acosh: _acosh,
    ops.Atanh: lambda x: np.where(abs(x) == 1, x * math.inf, (np.log1p(x) - np.log1p(-x)) * 0.5),
}


@tflite.resorts_to(*_FORMULAS, when=lambda b: True)
def _by_formula(b: Builder, op: ops.Elementwise, x: Value) -> Value:
    if not ops.holds_all(dtypes.float32, x.dtype):
        raise Lacking(op.name, x.dtype)
    single = ops.as_dtype(b, x, dtypes.float32)
    return ops.as_dtype(b, _FORMULAS[type(op)](traced(b, single)).value, x.dtype)
