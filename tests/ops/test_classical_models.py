"""The operators of ai.onnx.ml, against ONNX Runtime's kernels."""

import numpy as np
import pytest
from onnx import numpy_helper

import gir
from gir.ops.estimators import TRANSFORMS
from tests.support.referees import random
from tests.support.single_nodes import Fed, check_everywhere, single_node

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
ROWS = Fed(random(12, 4), "n")
WHOLE = np.round(random(40, 4) * 1.5)  # These often equal a threshold.
GAPPY = Fed(np.where(random(40, 4, seed=1) > 1, np.nan, WHOLE), "n")


def ml(op_type, *operands, **attrs):
    return single_node(f"ai.onnx.ml::{op_type}", *operands, **attrs)


def numbers(count, seed=0):
    return random(count, seed=seed).tolist()


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def linear(scores, **attrs):
    attrs = {"coefficients": numbers(4 * scores), "intercepts": numbers(scores)} | attrs
    return ml("LinearClassifier", ROWS, results=2, **attrs)


def svc(counts, kernel, odds=False, **attrs):
    pairs, vectors = len(counts) * (len(counts) - 1) // 2, sum(counts)
    attrs |= {"prob_a": numbers(pairs, 1), "prob_b": numbers(pairs, 2)} if odds else {}
    attrs |= {"support_vectors": numbers(4 * vectors), "coefficients": numbers((len(counts) - 1) * vectors, 1)}
    attrs |= {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "classlabels_ints": [7, 3, 5, 1][: len(counts)]}
    return ml("SVMClassifier", ROWS, results=2, vectors_per_class=counts, rho=numbers(pairs), **attrs)


SVR = {"support_vectors": numbers(12), "coefficients": numbers(3), "rho": [0.1], "kernel_params": [0.3, 0.5, 2.0]}
TEXT = Fed(np.array([["b"], ["?"], ["a"]], object), "n")
PLAIN = {
    "scaler": ml("Scaler", Fed(WHOLE.astype(np.int64), "n"), offset=numbers(4), scale=numbers(4, 1)),
    **{
        norm: ml("Normalizer", Fed(np.vstack([WHOLE, [[0] * 4]], dtype="f")), norm=norm) for norm in ("L1", "L2", "MAX")
    },
    "binarizer": ml("Binarizer", Fed(WHOLE), threshold=1.0),
    "imputer": ml("Imputer", GAPPY, imputed_value_floats=numbers(4), replaced_value_float=np.nan),
    "imputer of integers": ml("Imputer", Fed(WHOLE.astype(np.int64)), imputed_value_int64s=[9], replaced_value_int64=1),
    "one hot": ml("OneHotEncoder", ROWS, cats_int64s=[1, 0, -1]),
    "one hot of text": ml("OneHotEncoder", TEXT, cats_strings=["a", "b"], opset=19),
    "extractor": ml("ArrayFeatureExtractor", ROWS, np.int64([[3], [0]])),
    "extractor of labels": ml("ArrayFeatureExtractor", np.array(["a", "b"], object), Fed(np.int64([1, 1, 0]), "n")),
    "vectorizer": ml("FeatureVectorizer", ROWS, ROWS, ROWS, inputdimensions=[4, 2, 5]),
    "regressor": ml("LinearRegressor", ROWS, coefficients=numbers(8), targets=2, post_transform="SOFTMAX"),
    "classifier": linear(3, classlabels_strings=["x", "y", "z"], post_transform="LOGISTIC"),
    "classifier of one score": linear(1, classlabels_ints=[4, 2], post_transform="LOGISTIC"),
    "svr": ml("SVMRegressor", ROWS, n_supports=3, kernel_type="POLY", **SVR),
    "one class": ml("SVMRegressor", ROWS, n_supports=3, kernel_type="RBF", one_class=1, **SVR),
    "svc": svc([2, 1, 3, 2], "RBF"),
    "svc of two": svc([2, 3], "SIGMOID"),
    "svc of two, logistic": svc([2, 3], "POLY", post_transform="LOGISTIC"),
    "svc of two, softmax": svc([2, 3], "LINEAR", post_transform="SOFTMAX"),
    "svc odds": svc([2, 1, 3], "LINEAR", odds=True),
    "svc odds of two": svc([2, 3], "RBF", odds=True),
}


def trees(prefix, targets, count=4, modes=MODES, weight=lambda random: random.normal(), seed=0):
    """Ragged ones, the first a lone leaf. `targets(tree, random)` lists those that a leaf speaks of."""
    random, nodes, leaves = np.random.default_rng(seed), [], []
    for tree in range(count):
        depths = [0]
        for number, depth in enumerate(depths):
            if depth < min(tree, 4) and random.random() < 0.9:
                test = random.choice(modes), int(random.integers(4)), float(random.integers(-1, 2))
                nodes.append((tree, number, *test, len(depths), len(depths) + 1, int(random.integers(2))))
                depths += [depth + 1] * 2
            else:
                nodes.append((tree, number, "LEAF", 0, 0.0, 0, 0, 0))
                leaves += [(tree, number, int(target), float(weight(random))) for target in targets(tree, random)]
    names = "treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"
    names += ("missing_value_tracks_true",)
    names = [f"nodes_{name}" for name in names] + [f"{prefix}_{n}" for n in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, [*zip(*nodes, strict=True), *zip(*leaves, strict=True)], strict=True))


def regressor(targets, lists, x=GAPPY, **attrs):
    return ml("TreeEnsembleRegressor", x, n_targets=targets, version=3, **lists, **attrs)


def classifier(labels, lists, **attrs):
    attrs["classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"] = labels
    return ml("TreeEnsembleClassifier", GAPPY, results=2, **lists, **attrs)


def only(*targets):
    return lambda tree, random: targets


def any_one(tree, random):
    return random.integers(3, size=1)


def share(random):
    return random.random() / 4


def tensor(values, dtype=np.float32):
    return numpy_helper.from_array(np.array(values, dtype))


FORESTS = {
    **{
        name: regressor(3, trees("target", any_one), aggregate_function=name, base_values=numbers(3))
        for name in ("SUM", "AVERAGE", "MIN", "MAX")
    },
    **{name: regressor(3, trees("target", any_one, weight=share), post_transform=name) for name in TRANSFORMS[1:]},
    "one target": regressor(1, trees("target", only(0), modes=MODES[:1]), post_transform="LOGISTIC"),
    "doubles": regressor(1, trees("target", only(0)), Fed(WHOLE.astype(float) + 1e-12, "n")),
    "no rows": regressor(1, trees("target", only(0)), Fed(WHOLE[:0], "n")),
    "a lone leaf": regressor(1, trees("target", only(0), count=1)),
    "boosted": classifier([5, 6, 7], trees("class", lambda tree, _: [tree % 3], 6), post_transform="SOFTMAX"),
    "unscored classes": classifier(["a", "b", "c"], trees("class", any_one, weight=lambda random: -share(random))),
    "tied votes": classifier([5, 6], trees("class", only(0), 50, weight=lambda random: 0.02 * random.integers(2))),
    **{
        f"{kind} for {classes}, {len(base)} bases, {transform}": classifier(
            [5, 6],
            trees("class", only(*classes), **{"weight": share} if kind == "shares" else {}),
            post_transform=transform,
            **{"base_values": base} if base else {},
        )
        for kind in ("shares", "margins")
        for classes in ([0], [1], [0, 1])
        for base, transform in [([], "NONE"), ([0.1], "LOGISTIC"), ([0.1, 0.2][: 2 - classes[-1]], "SOFTMAX")]
    },
    "sets": ml(
        *("TreeEnsemble", GAPPY),
        version=5,
        n_targets=2,
        tree_roots=[0, 2],
        nodes_featureids=[0, 1, 2],
        nodes_truenodeids=[1, 0, 3],
        nodes_trueleafs=[0, 1, 1],
        nodes_missing_value_tracks_true=[1, 0, 0],
        nodes_falsenodeids=[2, 1, 4],
        nodes_falseleafs=[1, 1, 1],
        leaf_targetids=[0, 1, 0, 1, 0],
        nodes_modes=tensor([6, 3, 6], np.uint8),
        membership_values=tensor([1, -1, 2, np.nan, 0, np.nan]),
        nodes_splits=tensor([0, 0, 0]),
        leaf_weights=tensor(numbers(5)),
    ),
}


@cases(PLAIN)
def test_features_and_linear_models(case):
    check_everywhere(*case)


@cases(FORESTS)
def test_forests(case):
    check_everywhere(*case)


@pytest.mark.parametrize(
    ("name", "entry", "reason"),
    [
        ("nodes_truenodeids", 0, "a cycle"),
        ("nodes_truenodeids", 99, "a node that it lacks"),
        ("nodes_featureids", -1, "do not describe trees"),
        ("target_ids", 1, "a target that it lacks"),
    ],
)
def test_damaged_trees_are_refused(name, entry, reason):
    lists = trees("target", only(0))
    lists[name] = lists[name][0], entry, *lists[name][2:]
    with pytest.raises(gir.GirError, match=reason):
        gir.convert(gir.load(regressor(1, lists)[0]), "graphdef")


def test_dictionaries_are_refused_with_the_cut_that_leaves_them_out():
    message, _ = linear(2, classlabels_ints=[0, 1])
    message.graph.node.add(op_type="ZipMap", domain="ai.onnx.ml", input=["y1"], output=["z"])
    message.graph.output[1].name = "z"
    with pytest.raises(gir.GirError, match=r"(?s)list of dictionaries.*--outputs y1,y0"):
        gir.convert(gir.load(message), "graphdef")
