"""The preprocessing, linear models and support vector machines of ai.onnx.ml, as ONNX Runtime computes them."""

from __future__ import annotations

from itertools import combinations
from typing import Any

import numpy as np

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.errors import Decline, require
from gir.ir.node import Value
from gir.ir.tensor import Array
from gir.ops import elementwise as ops
from gir.ops import estimators, features
from gir.ops.composed import chained
from gir.ops.shapes import Unsqueeze

_SINGLE = ops.Cast(dtypes.float32)


def read_labels(n: Reading, integers: str) -> Value:
    strings, numbers = n.get("classlabels_strings"), n.get(integers)
    return n.literal(strings, dtypes.string) if strings else n.literal(numbers or (), dtypes.int64)


def read_transform(n: Reading) -> str:
    transform: str = n["post_transform"]
    require(transform in estimators.TRANSFORMS, f"there is no post_transform {transform}")
    return transform


def _matrix(n: Reading, name: str, rows: int) -> Array:
    numbers = np.array(n[name], np.float32)
    require(rows > 0 and numbers.size and numbers.size % rows == 0, f"its {name} do not fill {rows} rows")
    return numbers.reshape(rows, -1)


def _for_each_feature(n: Reading, numbers: tuple[Any, ...], dtype: dtypes.DType) -> Value:
    require(len(numbers) == 1 or n[0].rank <= 2, "its input is neither a vector nor a matrix")
    return n.literal(numbers[0] if len(numbers) == 1 else numbers, dtype)


@onnx.views("ai.onnx.ml::Scaler")
def _scaler(n: Reading) -> View:
    require(n[0].dtype is not dtypes.unknown, "its element type is not known")
    dtype = dtypes.float64 if n[0].dtype is dtypes.float64 else dtypes.float32
    offset, scale = (_for_each_feature(n, n[name], dtype) for name in ("offset", "scale"))
    return chained(n[0], (ops.Cast(dtype),), (ops.Sub(), offset), (ops.Mul(), scale), (_SINGLE,))


@onnx.views("ai.onnx.ml::Normalizer")
def _normalizer(n: Reading) -> View:
    require(n["norm"] in ("L1", "L2", "MAX"), f"there is no norm {n['norm']}")
    require(n[0].rank in (1, 2), "its input is neither a vector nor a matrix")
    return features.NormalizeRows(n["norm"]), n[0]


@onnx.views("ai.onnx.ml::Binarizer")
def _binarizer(n: Reading) -> View:
    require(n[0].dtype is dtypes.float32, "ONNX Runtime runs it only on float32")
    return chained(n[0], (ops.Greater(), n.literal(n["threshold"], dtypes.float32)), (_SINGLE,))


@onnx.views("ai.onnx.ml::Imputer")
def _imputer(n: Reading) -> View:
    require(n[0].dtype in (dtypes.float32, dtypes.int64), "ONNX Runtime runs it only on float32 and int64")
    n.ignore("replaced_value_float", "replaced_value_int64")
    kind = "float" if n[0].dtype.is_float else "int64"
    substitutes = n[f"imputed_value_{kind}s"]
    width = n[0].dims[-1] if len(substitutes) > 1 else 1
    substitutes = substitutes[:1] if isinstance(width, int) and width != len(substitutes) else substitutes
    return features.Impute(n[f"replaced_value_{kind}"]), n[0], _for_each_feature(n, substitutes, n[0].dtype)


@onnx.views("ai.onnx.ml::OneHotEncoder")
def _one_hot_encoder(n: Reading) -> View:
    n.ignore("zeros")  # Without it, the runtime fails on what is in no category.
    is_text = n[0].dtype is dtypes.string
    listed = n["cats_strings" if is_text else "cats_int64s"]
    require(len(set(listed)) == len(listed), "it lists a category twice")
    categories = n.literal(listed, dtypes.string if is_text else dtypes.int64)
    to_integers = None if is_text else (ops.Cast(dtypes.int64),)
    return chained(n[0], to_integers, (Unsqueeze((-1,)),), (ops.Equal(), categories), (_SINGLE,))


onnx.reads(features.PickColumns, "ai.onnx.ml::ArrayFeatureExtractor")
onnx.reads(features.JoinColumns, "ai.onnx.ml::FeatureVectorizer", widths="inputdimensions")


@onnx.views("ai.onnx.ml::ZipMap")
def _zip_map(n: Reading) -> View:
    raise Decline("it gives a list of dictionaries, which is no tensor; its input has the same numbers")


@onnx.views("ai.onnx.ml::LinearRegressor")
def _linear_regressor(n: Reading) -> View:
    weights, intercepts = _matrix(n, "coefficients", n["targets"]), n.get("intercepts", ())
    given = n.literal(intercepts, dtypes.float32) if len(intercepts) == len(weights) else None
    return estimators.LinearModel(read_transform(n)), n[0], n.literal(weights.T), given


@onnx.views("ai.onnx.ml::LinearClassifier")
def _linear_classifier(n: Reading) -> View:
    n.ignore("multi_class")
    intercepts, labels, transform = n["intercepts"], read_labels(n, "classlabels_ints"), read_transform(n)
    require(labels.dims[0] == max(len(intercepts), 2), "it has not one label for each class")
    require(len(intercepts) > 1 or transform != "PROBIT", "ONNX Runtime leaves half of its scores unset")
    weights = n.literal(_matrix(n, "coefficients", len(intercepts)).T)
    return estimators.LinearModel(transform), n[0], weights, n.literal(intercepts, dtypes.float32), labels


def _kernel(n: Reading) -> tuple[str, float, float, float]:
    kernel, parameters = n["kernel_type"], n.get("kernel_params") or (0.0, 0.0, 0.0)
    require(kernel in ("LINEAR", "POLY", "RBF", "SIGMOID") and len(parameters) == 3, "its kernel is malformed")
    gamma, offset, degree = parameters
    return kernel, gamma, offset, degree


@onnx.views("ai.onnx.ml::SVMRegressor")
def _svm_regressor(n: Reading) -> View:
    require(read_transform(n) == "NONE", "ONNX Runtime ignores its post_transform")
    op = estimators.KernelRegressor("NONE", *_kernel(n), bool(n["one_class"]))
    if n["n_supports"]:
        support, weights = _matrix(n, "support_vectors", n["n_supports"]), _matrix(n, "coefficients", n["n_supports"])
    else:
        op, support, weights = op.replace(kernel="LINEAR"), _matrix(n, "coefficients", 1), np.ones((1, 1), np.float32)
    return op, n[0], n.literal(support.T), n.literal(weights), n.literal(n["rho"][:1], dtypes.float32)


@onnx.views("ai.onnx.ml::SVMClassifier")
def _svm_classifier(n: Reading) -> View:
    labels, counts, transform = read_labels(n, "classlabels_ints"), n["vectors_per_class"], read_transform(n)
    require(labels.dims[0] == len(counts) > 1, "it has not one label for each class")
    support, stored = _matrix(n, "support_vectors", sum(counts)), _matrix(n, "coefficients", len(counts) - 1)
    pairs, owners = list(combinations(range(len(counts)), 2)), np.repeat(np.arange(len(counts)), counts)
    # A vector's weights are stored for each of the other classes in turn.
    weights = np.stack([stored[j - 1] * (owners == i) + stored[i] * (owners == j) for i, j in pairs], 1)
    intercepts, *odds = (n[name] for name in ("rho", "prob_a", "prob_b") if name == "rho" or n.get(name))
    require({len(intercepts), *map(len, odds)} == {len(pairs)}, "it has not one score for each pair of classes")
    require(odds or len(counts) > 2 or transform != "PROBIT", "ONNX Runtime leaves half of its scores unset")
    numbers = [n.literal(listed, dtypes.float32) for listed in (support.T, weights, intercepts, *odds)]
    operands = [n[0], *numbers[:3], labels, *numbers[3:]]
    return estimators.KernelClassifier(transform, *_kernel(n)), *operands
