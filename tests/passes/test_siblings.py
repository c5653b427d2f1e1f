"""Three or more projections of one tensor become one product and a Split."""

import numpy as np
import pytest
import referees
from referees import check_optimize, onnx_model, random, tensorflow, tf_graph

import gir

DEPTH = 128
JOIN = "s = Mul(q, k) y = Add(s, v)"
PLAIN = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv) "
BIASED = "a = MatMul(x, wq) b = MatMul(x, wk) c = MatMul(x, wv) q = Add(a, bq) k = Add(bk, b) v = Add(c, bv) "
HEADS = "qh = Reshape(q, heads) kh = Reshape(k, heads) vh = Reshape(v, heads) "


def model_of(body, shape="n,t", widths=(8, 8, 8), depth=DEPTH, results="float[] y", opset=18, **given):
    constants = {"heads": [0, 0, -1, 4], "pairs": [0, 0, 2, 4]}
    for seed, (name, width) in enumerate(zip("qkv", widths, strict=True)):
        weights = random(depth, width, seed=seed) / np.float32(depth**0.5)
        constants |= {f"w{name}": weights, f"t{name}": weights.T.copy(), f"b{name}": random(width, seed=seed + 3)}
    used = {name: value for name, value in (constants | given).items() if name in body}
    return onnx_model(f"g (float[{shape},{depth}] x) => ({results}) {{ {body} }}", opset, **used)


def optimized(message, *shapes, depth=DEPTH, **options):
    feeds = [{"x": random(*shape, depth)} for shape in shapes or [(2, 3), (0, 3), (2, 0)]]
    return check_optimize(message, *feeds, **options)


def test_products():
    assert optimized(model_of(PLAIN + JOIN)) == {"MatMul": 1, "Split": 1, "Mul": 1, "Add": 1}


def test_their_biases_join_too():
    assert optimized(model_of(BIASED + JOIN)) == {"MatMul": 1, "Split": 1, "Mul": 1, "Add": 2}


@pytest.mark.parametrize("last", ["v = MatMul(x, wv)", "c = MatMul(x, wv) v = Add(c, one)"])
def test_biases_stay_apart_unless_all_are_alike(last):
    body = f"a = MatMul(x, wq) b = MatMul(x, wk) q = Add(a, bq) k = Add(b, bk) {last} {JOIN}"
    counts = optimized(model_of(body, one=np.float32(1)))
    assert (counts["MatMul"], counts["Add"]) == (1, 3 + ("one" in last))


@pytest.mark.parametrize("opset", [9, 13, 18])
def test_fully_connected_layers(opset):
    body = " ".join(f"{name} = Gemm<transB=1>(x, t{name}, b{name})" for name in "qkv")
    counts = optimized(model_of(f"{body} {JOIN}", "n", opset=opset), (5,), (0,))
    assert counts == {"Gemm": 1, "Split": 1, "Mul": 1, "Add": 1}


@pytest.mark.parametrize("widths", [(8, 8, 8), (16, 4, 4)])
def test_heads_are_split_off_once(widths):
    message = model_of(BIASED + HEADS + "s = Mul(qh, kh) y = Add(s, vh)", widths=widths)
    assert optimized(message, (2, 3)) == {"MatMul": 1, "Reshape": 1, "Split": 1, "Mul": 1, "Add": 2}


def test_a_second_run_changes_nothing():
    second = "d = MatMul(z, uq) e = MatMul(z, uk) f = MatMul(z, uv) m = Mul(d, e) n = Add(m, f) y = Add(n, r)"
    weights = {f"u{name}": random(DEPTH, 8, seed=seed) for seed, name in enumerate("qkv", 9)}
    message = model_of(f"{BIASED} s = Mul(q, k) r = Add(s, v) z = Neg(x) {second}", **weights)
    gir.optimize(model := gir.load(message))
    assert model.operator_counts()["Split"] == 2
    gir.optimize(again := gir.load(content := gir.to_bytes(model)))
    assert gir.to_bytes(again) == content


@pytest.mark.parametrize(
    "message",
    [
        pytest.param(model_of("q = MatMul(x, wq) k = MatMul(x, wk) y = Mul(q, k)"), id="two"),
        pytest.param(model_of(PLAIN + JOIN, results="float[] y, float[] q"), id="an output"),
        pytest.param(model_of(PLAIN + "y = Mul(q, k) z = Neg(v)", results="float[] y, float[] z"), id="apart"),
        pytest.param(
            model_of(PLAIN + "s = Mul(q, k) n = Neg(x) m = MatMul(n, wq) r = Mul(m, v) y = Add(s, r)"), id="tied"
        ),
    ],
)
def test_what_is_left_alone(message):
    assert "Split" not in optimized(message)


def test_short_sums_are_left_alone():
    assert "Split" not in optimized(model_of(PLAIN + JOIN, depth=16), depth=16)


def test_it_can_be_skipped():
    assert optimized(model_of(PLAIN + JOIN), skip=["join_products"])["MatMul"] == 3


def test_attention_is_still_found_afterwards():
    body = (
        "qh = Reshape(q, pairs) kh = Reshape(k, pairs) vh = Reshape(v, pairs)"
        " qt = Transpose<perm=[0,2,1,3]>(qh) kt = Transpose<perm=[0,2,3,1]>(kh) vt = Transpose<perm=[0,2,1,3]>(vh)"
        " s = MatMul(qt, kt) p = Softmax(s) y = MatMul(p, vt)"
    )
    gir.optimize(model := gir.load(model_of(BIASED + body)))
    counts = optimized(gir.to_message(model), (2, 3), opset=23)
    assert (counts["Attention"], counts["MatMul"]) == (1, 1)


@pytest.mark.parametrize("by_head", [False, True])
def test_tensorflow(by_head):
    tf, shape = tensorflow(), (2, 4) if by_head else (8,)

    def project(x, seed):
        weights, bias = random(DEPTH, *shape, seed=seed) / 11, random(*shape, seed=seed + 3)
        return tf.einsum("ac,cde->ade", x, weights) + bias if by_head else tf.nn.bias_add(x @ weights, bias)

    message = tf_graph(lambda _, x: project(x, 0) * project(x, 1) - project(x, 2), x=(np.float32, [None, DEPTH]))
    counts = check_optimize(message, {"x": random(3, DEPTH)}, {"x": random(0, DEPTH)})
    assert counts["Einsum" if by_head else "MatMul"] == counts["AddV2" if by_head else "BiasAdd"] == 1
    referees.check_convert(message, {"x": random(3, DEPTH)})
