"""The tree ensembles of ai.onnx.ml, as ONNX Runtime computes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.ops.classical import read_labels, read_transform
from gir.dtypes import DType
from gir.errors import require
from gir.ir.node import Value
from gir.ir.tensor import Array, Tensor
from gir.ops.estimators import TRANSFORMS
from gir.ops.forests import AT_MOST, BELOW, EQUAL, MEMBER, Forest, ForestClassifier, ForestRegressor, levels

# In the order of their numbers: the test that each mode makes, and whether it takes the opposite.
_MODES = {
    "BRANCH_LEQ": (AT_MOST, False),
    "BRANCH_LT": (BELOW, False),
    "BRANCH_GTE": (BELOW, True),
    "BRANCH_GT": (AT_MOST, True),
    "BRANCH_EQ": (EQUAL, False),
    "BRANCH_NEQ": (EQUAL, True),
    "BRANCH_MEMBER": (MEMBER, False),
}
_LEAF = len(_MODES)
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_MALFORMED = "its lists do not describe trees"


def _precision(n: Reading) -> DType:
    require(n[0].dtype not in (dtypes.unknown, dtypes.float16), "its input is not known to be of a type that it takes")
    return dtypes.float64 if n[0].dtype is dtypes.float64 else dtypes.float32


def _integers(n: Reading, *names: str) -> Array:
    """Lists of one length, as rows."""
    lists = [n[name] for name in names]
    require(len(set(map(len, lists))) == 1, _MALFORMED)
    return np.array(lists, np.int64)


def _floats(n: Reading, name: str) -> Array:
    stored = n.get(f"{name}_as_tensor") or n.get(name, ())
    return np.array(stored.numpy() if isinstance(stored, Tensor) else stored, _precision(n).numpy).reshape(-1)


def _tracks_nans(n: Reading, count: int) -> Array:
    listed = n.get("nodes_missing_value_tracks_true", ())[:count]
    return np.array(listed + (0,) * (count - len(listed))).astype(bool)


def _leaf_weights(count: int, targets: int, leaves: Array, ids: Array, weights: Array) -> Array:
    require(len(ids) == len(weights) and ((ids >= 0) & (ids < targets)).all(), "a leaf is for a target that it lacks")
    require(not np.isnan(weights).any(), "a leaf's weight is NaN")
    require(len(np.unique(leaves * targets + ids)) == len(ids), "a leaf has two weights for one target")
    table = np.full((count, targets), np.nan, weights.dtype)
    table[leaves, ids] = weights
    return table


def _forest(roots: Array, weights: Array, sets: Array, *branches: Array) -> Forest:
    modes, features, thresholds, children, tracks_nans = branches
    require(len(set(map(len, branches))) == 1 and roots.size and features.min(initial=0) >= 0, _MALFORMED)
    require(all(((x >= 0) & (x < len(weights) + len(modes))).all() for x in (roots, children)), _MALFORMED)
    require(not np.isnan(thresholds).any(), "a threshold is NaN")
    tests, negated = np.array(list(_MODES.values()))[modes].T
    children = np.where(negated[:, None], children[:, ::-1], children)
    passes_nans = (tracks_nans | ((tests == EQUAL) & (negated == 1))) != negated
    roots, features, tests, children = (x.astype(np.int32) for x in (roots, features, tests, children))
    depth = len(levels(roots, children, len(weights)))
    columns = (features, tests, thresholds, children, passes_nans, sets)
    return Forest(Tensor.of(roots), Tensor.of(weights), depth, *map(Tensor.of, columns))


def _listed_forest(n: Reading, prefix: str, targets: int) -> Forest:
    """From the lists that have an entry for every node, which is known by its tree's number and its own."""
    n.ignore("nodes_hitrates", "nodes_hitrates_as_tensor")
    names = ("treeids", "nodeids", "featureids", "falsenodeids", "truenodeids")
    trees, ids, features, *children = _integers(n, *(f"nodes_{name}" for name in names))
    numbers = {name: number for number, name in enumerate(_MODES) if name != "BRANCH_MEMBER"} | {"LEAF": _LEAF}
    require(set(n["nodes_modes"]) <= numbers.keys(), "gir does not model one of its nodes' modes")
    modes, thresholds = np.array([numbers[mode] for mode in n["nodes_modes"]]), _floats(n, "nodes_values")
    require(len(trees) == len(modes) == len(thresholds) > 0, _MALFORMED)
    is_leaf, keys = modes == _LEAF, (trees << 32) + ids
    order, places = np.argsort(keys), np.argsort(np.argsort(~is_leaf, kind="stable"))

    def find(trees: Array, ids: Array) -> Any:
        found = order[np.searchsorted(keys[order], (trees << 32) + ids).clip(max=len(keys) - 1)]
        require((keys[found] == (trees << 32) + ids).all(), "it refers to a node that it lacks")
        return places[found]

    *owners, target_ids = _integers(n, f"{prefix}_treeids", f"{prefix}_nodeids", f"{prefix}_ids")
    leaves, weights = find(*owners), _floats(n, f"{prefix}_weights")
    require(len(weights) == len(leaves), _MALFORMED)
    counts = leaves < is_leaf.sum()  # Old exporters give weights to branches too.
    table = _leaf_weights(is_leaf.sum(), targets, leaves[counts], target_ids[counts], weights[counts])
    roots = places[np.flatnonzero(np.diff(trees, prepend=trees[0] - 1))]
    branch = ~is_leaf
    targets_of = find(trees[branch, None], np.stack(children, 1)[branch])
    columns = modes[branch], features[branch], thresholds[branch], targets_of, _tracks_nans(n, len(modes))[branch]
    return _forest(roots, table, np.zeros((0, 0), table.dtype), *columns)


def _base(n: Reading, *counts: int) -> Value | None:
    base = _floats(n, "base_values")
    require(len(base) in (0, *counts), "it has not one base value for each score")
    return n.literal(base) if base.size else None


@onnx.views("ai.onnx.ml::TreeEnsembleRegressor")
def _regressor(n: Reading) -> View:
    require(n["aggregate_function"] in _AGGREGATES, "its aggregate_function is not known")
    forest = _listed_forest(n, "target", n["n_targets"])
    op = ForestRegressor(read_transform(n), forest, dtypes.float32, n["aggregate_function"])
    return op, n[0], _base(n, n["n_targets"])


@onnx.views("ai.onnx.ml::TreeEnsembleClassifier")
def _classifier(n: Reading) -> View:
    labels, transform = read_labels(n, "classlabels_int64s"), read_transform(n)
    if (classes := len(labels.array())) == 2:
        return _binary_classifier(n, labels, transform)
    require(classes > 2, "it has fewer than two classes")
    op = ForestClassifier(transform, _listed_forest(n, "class", classes), dtypes.float32)
    return op, n[0], _base(n, classes), labels


def _binary_classifier(n: Reading, labels: Value, transform: str) -> View:
    """The specification is silent on these. The runtime goes by which classes have weights, and by their signs."""
    weighed, base = sorted(set(n["class_ids"])), _floats(n, "base_values")
    require(weighed and len(base) <= (2 if weighed == [0] else 1), "ONNX Runtime drops its second class's weights")
    targets = 1 if weighed == [0] and len(base) < 2 else 2
    require(targets == 2 or transform != "PROBIT", "ONNX Runtime leaves half of its scores unset")
    forest = _listed_forest(n, "class", targets)
    require(forest.covers()[:, weighed, 1].any(0).all(), "some rows get no score for one of its two classes")
    threshold = 0.5 if len(weighed) == 1 and (_floats(n, "class_weights") >= 0).all() else 0.0
    if len(weighed) == 2 and labels.dtype is dtypes.int64:
        labels = n.literal([0, 1])  # The runtime does not look these up.
    added = n.literal(np.pad(base[:1], (0, targets - 1))) if base.size and 0 in weighed else None
    return ForestClassifier(transform, forest, dtypes.float32, threshold, weighed[-1]), n[0], added, labels


@onnx.views("ai.onnx.ml::TreeEnsemble")
def _ensemble(n: Reading) -> View:
    n.ignore("nodes_hitrates")
    transform, aggregate = n["post_transform"], n["aggregate_function"]
    require(0 <= transform < len(TRANSFORMS) and 0 <= aggregate < len(_AGGREGATES), "it has an unknown function")
    names = ("featureids", "falsenodeids", "truenodeids", "falseleafs", "trueleafs")
    lists = _integers(n, *(f"nodes_{name}" for name in names))
    (ids,), weights = _integers(n, "leaf_targetids"), _floats(n, "leaf_weights")
    table = _leaf_weights(len(ids), n["n_targets"], np.arange(len(ids)), ids, weights)
    modes, thresholds = n["nodes_modes"].numpy().astype(np.int64), _floats(n, "nodes_splits")
    require(len(modes) == len(thresholds) and (modes < _LEAF).all(), _MALFORMED)

    members, asks = _floats(n, "membership_values"), modes == list(_MODES).index("BRANCH_MEMBER")
    runs = np.split(members, np.flatnonzero(np.isnan(members)) + 1)[: asks.sum()]  # A NaN ends each set.
    require(len(runs) == asks.sum(), "it has not one set for each test of membership")
    sets = np.full((len(runs), max(map(len, runs), default=0)), np.nan, members.dtype)
    for row, run in zip(sets, runs, strict=True):
        row[: len(run)] = run
    thresholds[asks] = np.arange(len(runs))

    children = (lists[1:3] + len(table) * (lists[3:] == 0)).T
    roots = _integers(n, "tree_roots")[0] + len(table)
    forest = _forest(roots, table, sets, modes, lists[0], thresholds, children, _tracks_nans(n, len(modes)))
    return ForestRegressor(TRANSFORMS[transform], forest, n[0].dtype, _AGGREGATES[aggregate]), n[0], None
