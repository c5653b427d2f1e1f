"""Linear models and support vector machines, and what all classical models do with their scores.

They take rows of features. A regressor gives rows of scores, and a classifier gives each row's label before those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes, sizes
from gir.ir.types import Type
from gir.ops import elementwise as ops
from gir.ops import vectors
from gir.ops.base import Lane, Types, Values
from gir.ops.composed import Composed, plus
from gir.ops.control import Repeat, Trip
from gir.ops.features import as_rows
from gir.ops.indexing import Concat, Gather
from gir.ops.linalg import MatMul
from gir.ops.normalization import Softmax
from gir.ops.reduction import ArgMax, ReduceMax, ReduceSum
from gir.ops.shapes import Fill, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")

_ROW_SUM = ReduceSum((1,), True)
_NEARLY_ZERO = 1e-7
_WINITZKI = 0.147  # The constant of his approximation to the inverse of erf, which is what the runtime computes.


def count_rows(x: Value) -> Dim:
    return 1 if x.rank == 1 else x.dims[0]


def transformed(b: Builder, scores: Value, transform: str) -> Value:
    """A single column is left as it is by all but PROBIT."""
    if transform == "PROBIT":
        return _probit(b, scores)
    if transform == "NONE" or scores.dims[1] == 1:
        return scores
    if transform != "SOFTMAX_ZERO":
        return b(Softmax() if transform == "SOFTMAX" else ops.Sigmoid(), scores)
    peak = b(ReduceMax((1,), True), scores)
    counts = b(ops.Greater, b(ops.Abs, scores), _NEARLY_ZERO)
    powers = b(ops.Where, counts, b(ops.Exp, b(ops.Sub, scores, peak)), 0)
    kept = b(ops.Where, counts, powers, b(ops.Mul, scores, b(ops.Exp, b(ops.Neg, peak))))
    return b(ops.Div, kept, b(_ROW_SUM, powers))


def _probit(b: Builder, p: Value) -> Value:
    x = b(ops.Sub, b(ops.Mul, p, 2), 1)
    log = b(ops.Log, b(ops.Mul, b(ops.Sub, 1, x), b(ops.Add, x, 1)))
    centre = b(ops.Add, b(ops.Mul, log, 0.5), 2 / (3.14159 * _WINITZKI))
    root = b(ops.Sqrt, b(ops.Sub, b(ops.Square, centre), b(ops.Mul, log, 1 / _WINITZKI)))
    size = b(ops.Mul, b(ops.Sqrt, b(ops.Sub, root, centre)), math.sqrt(2))
    return b(ops.Where, b(ops.Less, x, 0), b(ops.Neg, size), size)


def for_both_classes(b: Builder, score: Value, transform: str, is_probability: bool) -> Value:
    """Two columns from the one of the second class. Of the transforms, only LOGISTIC has an effect."""
    if transform == "LOGISTIC":
        return b(ops.Sigmoid, b(Concat(1), b(ops.Neg, score), score))
    return b(Concat(1), b(ops.Sub, 1, score) if is_probability else b(ops.Neg, score), score)


def exceeds(b: Builder, score: Value, threshold: float) -> Value:
    """For each row of one score, the number of its class."""
    return b(ops.Cast(dtypes.int64), b(ops.Greater, vectors.reshape(b, score, -1), threshold))


class Estimator(Composed):
    transform: str

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return [Lane((0,), (0, 0))] if x.rank == 2 else []


class LinearModel(Estimator):
    """Operands: the rows, weights as [features, scores], optional intercepts, and a classifier's labels."""

    def decompose(self, b: Builder, x: Value, weights: Value, intercepts: Any, labels: Value | None = None) -> Values:
        scores = plus(b, b(MatMul(), as_rows(b, x), weights), intercepts)
        if labels is None:
            return transformed(b, scores, self.transform)
        if weights.dims[1] == 1:
            return b(Gather(0), labels, exceeds(b, scores, 0)), for_both_classes(b, scores, self.transform, True)
        return b(Gather(0), labels, b(ArgMax(1), scores)), transformed(b, scores, self.transform)


class KernelMachine(Estimator):
    """Its first operands: the rows, support vectors as [features, vectors], their weights in each score, intercepts."""

    kernel: str
    gamma: float
    offset: float
    degree: float

    def scores(self, b: Builder, x: Value, support: Value, weights: Value, intercepts: Value) -> Value:
        return b(ops.Add, b(MatMul(), self._likeness(b, as_rows(b, x), support), weights), intercepts)

    def _likeness(self, b: Builder, x: Value, support: Value) -> Value:
        if self.kernel == "RBF":
            # The square is multiplied out, so that this is a matrix product, in float64, so that it does not cancel.
            x, support = (b(ops.Cast(dtypes.float64), value) for value in (x, support))
            squares = b(ops.Add, b(_ROW_SUM, b(ops.Square, x)), b(ReduceSum((0,)), b(ops.Square, support)))
            distances = b(ops.Sub, squares, b(ops.Mul, b(MatMul(), x, support), 2))
            return b(ops.Exp, b(ops.Mul, b(ops.Cast(dtypes.float32), distances), -self.gamma))
        products = b(MatMul(), x, support)
        if self.kernel == "LINEAR":
            return products
        products = b(ops.Add, b(ops.Mul, products, self.gamma), self.offset)
        return b(ops.Pow, products, self.degree) if self.kernel == "POLY" else b(ops.Tanh, products)


class KernelRegressor(KernelMachine):
    signs: bool = False  # It gives 1 for a positive score, and otherwise -1.

    def decompose(self, b: Builder, *operands: Value) -> Value:
        scores = self.scores(b, *operands)
        return b(ops.Where, b(ops.Greater, scores, 0), b.constant(1, scores.dtype), -1) if self.signs else scores


class KernelClassifier(KernelMachine):
    """Has a score for each pair of classes, and these vote.

    Further operands: the labels, and optionally the slopes and offsets that make each score a probability.
    """

    def infer(self, x: Value, support: Value, weights: Value, intercepts: Value, labels: Value, *odds: Any) -> Types:
        columns = labels.dims[0] if odds or labels.dims[0] == 2 else weights.dims[1]
        return Type(labels.dtype, (count_rows(x),)), Type(dtypes.float32, (count_rows(x), columns))

    def flops(self, result: Value, x: Value, support: Value, weights: Value, *others: Any) -> Dim:
        return 2 * count_rows(x) * (sizes.product(support.dims) + sizes.product(weights.dims))

    def decompose(self, b: Builder, x: Value, support: Value, weights: Value, *others: Value) -> Values:
        intercepts, labels, *odds = others
        scores, classes = self.scores(b, x, support, weights, intercepts), len(labels.array())
        firsts, seconds = np.eye(classes, dtype=np.float32)[np.array(list(combinations(range(classes), 2))).T]
        wins = b(ops.Cast(dtypes.float32), b(ops.Greater, scores, 0))
        votes = b(ops.Add, b(MatMul(), wins, firsts - seconds), seconds.sum(0))
        chosen = b(Gather(0), labels, b(ArgMax(1), votes))
        if odds:
            chances = b(ops.Sigmoid, b(ops.Neg, b(ops.Add, b(ops.Mul, scores, odds[0]), odds[1])))
            scores = _coupled(b, b(ops.Clip, chances, _NEARLY_ZERO, 1 - _NEARLY_ZERO), classes)
        elif classes == 2:
            return chosen, for_both_classes(b, scores, self.transform, self.transform != "NONE")
        return chosen, transformed(b, scores, self.transform)


def _coupled(b: Builder, chances: Value, classes: int) -> Value:
    """Each class's probability from those of the pairs, by the second method of Wu, Lin and Weng.

    As in LIBSVM it minimizes p Q p one class at a time, and a row stops early, so the steps are part of the answer.
    """
    pairs = math.comb(classes, 2)
    places = np.full((classes, classes), 2 * pairs)
    places[np.triu_indices(classes, 1)] = np.arange(pairs)
    places.T[np.triu_indices(classes, 1)] = pairs + np.arange(pairs)
    listed = b(Concat(1), chances, b(ops.Sub, 1, chances), b(ops.Mul, vectors.take(b, chances, 1, 0, 1), 0))
    beats, loses = (b(Gather(1), listed, order) for order in (places, places.T))
    diagonal, units = b(ReduceSum((2,)), b(ops.Square, loses)), np.eye(classes, dtype=np.float32)
    q = b(ops.Sub, b(ops.Mul, b(Unsqueeze((2,)), diagonal), units), b(ops.Mul, beats, loses))

    def gaps(b: Builder, p: Value) -> Value:
        slopes = b(ReduceSum((2,)), b(ops.Mul, q, b(Unsqueeze((1,)), p)))
        return b(ops.Sub, b(_ROW_SUM, b(ops.Mul, p, slopes)), slopes)

    def sweep(b: Builder, trip: Value, carried: Sequence[Value]) -> Trip:
        p = before = carried[0]
        unsettled = b(ops.GreaterEqual, b(ReduceMax((1,), True), b(ops.Abs, gaps(b, p))), 0.005 / classes)
        for unit in units:
            step = b(ops.Mul, b(ops.Div, gaps(b, p), diagonal), unit)
            p = b(ops.Div, b(ops.Add, p, step), b(ops.Add, b(_ROW_SUM, step), 1))
        remaining = b(ReduceSum((0, 1)), b(ops.Cast(dtypes.float32), unsettled))
        return Trip([b(ops.Where, unsettled, p, before)], goes_on=b(ops.Greater, remaining, 0))

    even = b(Fill, vectors.shape_of(b, diagonal), b.constant(1 / classes, dtypes.float32))
    return b(Repeat(sweep, (Type(dtypes.float32, diagonal.shape),)), b.constant(100), b.constant(True), even)
