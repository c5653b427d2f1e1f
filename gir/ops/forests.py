"""Ensembles of decision trees. All rows go down all trees together, one level at a time."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import require
from gir.ir.tensor import Array, Tensor
from gir.ir.types import Type
from gir.ops import elementwise as ops
from gir.ops import vectors
from gir.ops.base import Types, Values
from gir.ops.composed import plus
from gir.ops.estimators import Estimator, count_rows, exceeds, for_both_classes, transformed
from gir.ops.features import as_rows
from gir.ops.indexing import Gather
from gir.ops.linalg import MatMul
from gir.ops.reduction import ArgMax, CumSum, ReduceAny, ReduceMax, ReduceMin, ReduceSum
from gir.ops.shapes import Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

AT_MOST, BELOW, EQUAL, MEMBER = range(4)
_COMPARISONS = {AT_MOST: ops.LessEqual, BELOW: ops.Less, EQUAL: ops.Equal}


class Forest(NamedTuple):
    """The leaves are numbered first, and then the branches. The second group of fields has an entry for each branch."""

    roots: Tensor
    weights: Tensor  # [leaves, targets]. A NaN where a leaf says nothing of a target.
    depth: int

    features: Tensor
    tests: Tensor
    thresholds: Tensor  # For MEMBER, the number of a row of `sets`.
    children: Tensor  # [branches, 2]: where a row goes if the test fails, and if it holds.
    passes_nans: Tensor

    sets: Tensor  # Filled up with NaNs.

    def reached(self, b: Builder, x: Value) -> Value:
        """The leaf of each row in each tree."""
        leaves = self.weights.shape[0]

        def table(column: Array) -> Value:
            return b.constant(np.concatenate([np.zeros(leaves, column.dtype), column]))

        # A leaf is its own child, so a row that has arrived stays.
        stays = np.arange(leaves, dtype=np.int32).repeat(2)
        children = b.constant(np.concatenate([stays, self.children.numpy().reshape(-1)]))
        features, thresholds = table(self.features.numpy()), table(self.thresholds.numpy())
        tests, passes_nans = self.tests.numpy(), self.passes_nans.numpy()
        kinds = {kind: table(tests == kind) for kind in np.unique(tests).tolist() or [AT_MOST]}
        set_numbers = table(np.where(tests == MEMBER, self.thresholds.numpy(), 0).astype(np.int32))
        sets, nan_passing, at = b.constant(self.sets), table(passes_nans), b.constant(self.roots)
        for _ in range(max(self.depth, 1)):
            seen, outcomes = b(Gather(1, batch_dims=at.rank - 1), x, b(Gather(0), features, at)), []
            bound = b(Gather(0), thresholds, at)
            for kind, applies in kinds.items():
                if kind == MEMBER:
                    members = b(Gather(0), sets, b(Gather(0), set_numbers, at))
                    holds = b(ReduceAny((2,)), b(ops.Equal, b(Unsqueeze((2,)), seen), members))
                else:
                    holds = b(_COMPARISONS[kind], seen, bound)
                outcomes.append(holds if len(kinds) == 1 else b(ops.And, holds, b(Gather(0), applies, at)))
            if passes_nans.any():
                outcomes.append(b(ops.And, b(ops.IsNaN, seen), b(Gather(0), nan_passing, at)))
            side = b(ops.Cast(dtypes.int32), reduce(partial(b, ops.Or), outcomes))
            at = b(Gather(0), children, b(ops.Add, b(ops.Add, at, at), side))
        return at

    def covers(self) -> Array:
        """[trees, targets, 2]: whether some leaf of a tree speaks of a target, and whether every one does."""
        weighs = ~np.isnan(self.weights.numpy())
        flags = np.zeros((len(weighs) + self.children.shape[0], weighs.shape[1], 2), bool)
        flags[: len(weighs)] = weighs[..., None]
        for level in reversed(levels(self.roots.numpy(), self.children.numpy(), len(weighs))):
            left, right = flags[self.children.numpy()[level - len(weighs)].T]
            flags[level] = np.stack([left[..., 0] | right[..., 0], left[..., 1] & right[..., 1]], -1)
        return flags[self.roots.numpy()]


def levels(roots: Array, children: Array, leaves: int) -> list[Array]:
    """The branches at each depth."""
    found: list[Array] = []
    while (roots := np.unique(roots[roots >= leaves])).size:
        require(len(found) < len(children), "its trees have a cycle")
        found.append(roots)
        roots = children[roots - leaves]
    return found


class Ensemble(Estimator):
    forest: Forest
    dtype: DType  # Of the scores that it gives. It computes in that of the weights.

    def flops(self, result: Value, x: Value, *others: Any) -> Dim:
        return count_rows(x) * self.forest.roots.size * (self.forest.depth + 1)

    def _reached(self, b: Builder, x: Value) -> Value:
        return self.forest.reached(b, as_rows(b, x, self.forest.weights.dtype))

    def _sums(self, b: Builder, leaves: Value, in_order: bool = False) -> Value:
        """`in_order` adds tree after tree, since the rounding of equal votes decides between tied classes."""
        weights, speaks = self.forest.weights.numpy(), self.forest.covers()[..., 0]
        weights = np.where(np.isnan(weights), 0, weights)
        if weights.shape[1] > 1 and speaks.sum(1).max() == 1 and np.isfinite(weights).all():
            # Each tree is for one target, as in boosting, so a leaf needs only one number.
            return b(MatMul(), b(Gather(0), weights.sum(1), leaves), speaks.astype(weights.dtype))
        votes = b(Gather(0), weights, leaves)
        if not in_order:
            return b(ReduceSum((1,)), votes)
        return b(Gather(1), b(CumSum, votes, b.constant(1)), b.constant(len(speaks) - 1))

    def _is_scored(self, b: Builder, leaves: Value) -> Value | None:
        """Whether any of a row's leaves speaks of each target. None if one always does."""
        if self.forest.covers()[..., 1].any(0).all():
            return None
        return b(ReduceAny((1,)), b(Gather(0), ~np.isnan(self.forest.weights.numpy()), leaves))


class ForestRegressor(Ensemble):
    """Operands: the rows, and optionally what is added to the "SUM", "AVERAGE", "MIN" or "MAX" of the trees.

    A target of which none of a row's leaves speaks scores 0, with nothing added.
    """

    aggregate: str

    def infer(self, x: Value, base: Value | None) -> Type:
        return Type(self.dtype, (count_rows(x), self.forest.weights.shape[1]))

    def decompose(self, b: Builder, x: Value, base: Value | None) -> Value:
        leaves, weights = self._reached(b, x), self.forest.weights.numpy()
        if self.aggregate in ("MIN", "MAX"):
            extreme, never = (ReduceMin, math.inf) if self.aggregate == "MIN" else (ReduceMax, -math.inf)
            scores = b(extreme((1,)), b(Gather(0), np.where(np.isnan(weights), never, weights), leaves))
        else:
            scores = self._sums(b, leaves)
            scores = b(ops.Div, scores, self.forest.roots.size) if self.aggregate == "AVERAGE" else scores
        scores = plus(b, scores, base)
        if (base or self.aggregate in ("MIN", "MAX")) and (scored := self._is_scored(b, leaves)):
            scores = b(ops.Where, scored, scores, 0)
        return ops.as_dtype(b, transformed(b, scores, self.transform), self.dtype)


class ForestClassifier(Ensemble):
    """Operands: the rows, optionally what is added to the sums of the trees, and the labels.

    With one sum for two classes, that is the second's: a probability if `threshold` is a half, and else a margin.
    """

    threshold: float | None = None  # For two classes: the second wins where the `deciding` sum is above it.
    deciding: int = 0

    def infer(self, x: Value, base: Value | None, labels: Value) -> Types:
        return Type(labels.dtype, (count_rows(x),)), Type(self.dtype, (count_rows(x), labels.dims[0]))

    def decompose(self, b: Builder, x: Value, base: Value | None, labels: Value) -> Values:
        leaves = self._reached(b, x)
        scores = plus(b, self._sums(b, leaves, in_order=True), base)
        if self.threshold is not None:
            chosen = exceeds(b, vectors.take(b, scores, 1, self.deciding, self.deciding + 1), self.threshold)
        else:
            scored = None if base else self._is_scored(b, leaves)
            chosen = b(ArgMax(1), b(ops.Where, scored, scores, -math.inf) if scored else scores)
        if scores.dims[1] == 1:
            scores = for_both_classes(b, scores, self.transform, bool(self.threshold))
        else:
            scores = transformed(b, scores, self.transform)
        return b(Gather(0), labels, chosen), ops.as_dtype(b, scores, self.dtype)
