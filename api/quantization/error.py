"""How far a model's answers are from the float model's.

For a float output, the error is the root mean square difference as a share of how much that output itself varies, once
the mean of each feature (each entry of the last axis) is taken out. For any other output, it is the share of its
elements that differ.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gir.ir.tensor import Array
from gir.passes.quantize.gradients import is_real
from gir.passes.quantize.spool import Spool


class Error(NamedTuple):
    value: float
    bound: float  # One standard error more, for the luck of the samples.


def worst(measurements: Iterable[list[Error]]) -> list[Error]:
    """For each output."""
    return [Error(*map(max, zip(*own, strict=True))) for own in zip(*measurements, strict=True)]


class _Spread:
    """The mean and the variance of an output's features."""

    def __init__(self) -> None:
        self.rows, self.mean, self.squares = 0, np.zeros(0), 0.0

    def add(self, y: Array) -> None:
        if self.rows and len(self.mean) not in (1, y.shape[-1] if y.ndim else 1):  # Its last axis is not of features.
            self.squares += self.rows * float(np.square(self.mean - self.mean.mean()).sum())
            self.rows, self.mean = self.rows * len(self.mean), self.mean.mean(keepdims=True)
        rows = self._as_rows(y)
        mean, total = rows.mean(0, dtype=np.float64), self.rows + len(rows)
        shift = mean - self.mean if self.rows else mean
        self.squares += _energy(rows - mean.astype(rows.dtype)) + float(shift @ shift) * self.rows * len(rows) / total
        self.rows, self.mean = total, mean - shift * (self.rows / total)

    def _as_rows(self, y: Array) -> Array:
        return _finite(y).reshape(-1, len(self.mean) if self.rows else y.shape[-1] if y.ndim else 1)

    @property
    def varies(self) -> bool:
        return self.squares > 1e-10 * self.rows * float(self.mean @ self.mean)

    @property
    def total(self) -> float:
        """An output that does not vary, as with a single sample, is measured against its own size."""
        return self.squares if self.varies else self.rows * float(self.mean @ self.mean)

    def of(self, y: Array) -> float:
        rows = self._as_rows(y)
        return _energy(rows - self.mean.astype(rows.dtype) if self.varies else rows)


class Reference:
    """The float model's answers: how they vary over all samples, and what they are on those that it is measured by."""

    def __init__(self, outputs: int) -> None:
        self._spreads = [_Spread() for _ in range(outputs)]
        self._kept: list[list[Callable[[], Array]]] = []
        self._spool, self._count = Spool(), 0

    def add(self, answers: Sequence[Any], is_kept: bool) -> None:
        self._count += 1
        arrays = [*map(_as_array, answers)]
        for spread, y in zip(self._spreads, arrays, strict=True):
            if is_real(y) and y.size:
                spread.add(y)
        if is_kept:
            self._kept.append([*map(self._spool.keep, arrays)])

    @property
    def spreads(self) -> list[float]:
        """What each output's squared error is divided by, in an average sample."""
        return [spread.total / self._count for spread in self._spreads]

    @property
    def has_many_rows(self) -> bool:
        return all(spread.rows >= 64 * self._count for spread in self._spreads)

    def errors(self, answers: Iterable[Sequence[Any]], fitted: int = 0) -> list[Error]:
        """For each output, given another model's answers to the kept samples.

        So many of those come first and were `fitted` to. They count apart, so that they cannot flatter the others.
        """
        parts = [
            [_compare(load(), _as_array(y), spread) for load, y, spread in zip(kept, own, self._spreads, strict=True)]
            for kept, own in zip(self._kept, answers, strict=True)
        ]
        return worst(map(self._pooled, filter(None, (parts[:fitted], parts[fitted:]))))

    def _pooled(self, parts: list[list[tuple[float, float]]]) -> list[Error]:
        errors = []
        for (wrong, whole), spread in zip(np.transpose(parts, (1, 2, 0)), self._spreads, strict=True):
            if not (np.isfinite(wrong).all() and whole.any()):
                errors.append(Error(*[math.inf if wrong.any() else 0.0] * 2))
                continue
            share, count = wrong.sum() / whole.sum(), len(wrong)
            doubt = math.sqrt(_energy(wrong - share * whole) * count / max(count - 1, 1)) / whole.sum()
            errors.append(Error(*(float(x) ** (0.5 if spread.rows else 1) for x in (share, share + doubt))))
        return errors


def _compare(wanted: Array, given: Array, spread: _Spread) -> tuple[float, float]:
    """How much is wrong, and out of how much. An answer of another shape is all wrong."""
    if not is_real(wanted):
        is_alike = wanted.shape == given.shape
        return (
            (int(np.count_nonzero(wanted != given)), wanted.size) if is_alike else (max(wanted.size, given.size),) * 2
        )
    whole = spread.of(wanted) if wanted.size else 0
    if wanted.shape != given.shape:
        return (whole or spread.total * given.size / max(spread.rows * len(spread.mean), 1),) * 2
    difference = given.astype(np.result_type(np.float32, _finite(wanted))) - _finite(wanted)
    return _energy(np.where(np.isfinite(wanted), difference, 0)), whole


def _as_array(answer: Any) -> Array:
    """A sequence counts as its elements."""
    if isinstance(answer, np.ndarray):
        return answer
    if isinstance(answer, dict):
        return np.array([*answer.values()], np.float32)
    parts = [_as_array(part).reshape(-1) for part in answer] if isinstance(answer, Sequence) else []
    return np.concatenate(parts) if parts else np.zeros(0, np.float32)


def _finite(y: Array) -> Array:
    y = y if y.itemsize >= 4 else y.astype(np.float32)
    return y if np.isfinite(y).all() else np.nan_to_num(y, posinf=0, neginf=0)


def _energy(x: Array) -> float:
    return float(np.einsum("i,i", x.reshape(-1), x.reshape(-1), dtype=np.float64))
