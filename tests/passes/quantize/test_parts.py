import itertools
import math

import numpy as np
import pytest
from quantized import answers, block, loaded, network, noise, texts, weights
from referees import random

from gir import ops
from gir.ops.convolution import Weights
from gir.passes.quantize import webs
from gir.passes.quantize.calibration import Calibration
from gir.passes.quantize.gradients import pull_back
from gir.passes.quantize.layers import find_layers
from gir.passes.quantize.rounding import Correlations, Precision, round_weights
from gir.passes.quantize.running import quickly
from gir.passes.quantize.search import Choice, Joint, Search
from gir.targets.integers import Form

WINDOW = {"strides": (2, 1), "dilations": (1, 1), "padding": ((1, 1), (0, 1))}


@pytest.mark.parametrize(
    "op, shapes",
    [
        (ops.MatMul(), [(2, 1, 3, 4), (5, 4, 6)]),
        (ops.MatMul(), [(4,), (3, 4, 6)]),
        (ops.Gemm(True, True, 0.5), [(4, 3), (6, 4), (6,)]),
        (ops.Einsum("abc,dc->dab"), [(2, 3, 4), (5, 4)]),
        (ops.Mul(), [(3, 1), (2, 3, 4)]),
        (ops.Gelu(), [(50,)]),
        (ops.Softmax(1), [(2, 5, 3)]),
        (ops.LayerNorm(-1, 1e-5), [(3, 8), (8,), (8,)]),
        (ops.ReduceMean((1,)), [(2, 5, 3)]),
        (ops.Concat(1), [(2, 3), (2, 4)]),
        (ops.Transpose((2, 0, 1)), [(2, 3, 4)]),
        (ops.MaxPool(channels_last=False, kernel=(2, 2), **WINDOW), [(1, 2, 6, 5)]),
        (ops.Conv(channels_last=False, groups=2, **WINDOW), [(2, 4, 6, 5), (6, 2, 3, 2)]),
    ],
    ids=lambda given: getattr(given, "name", ""),
)
def test_gradients_predict_small_changes(op, shapes):
    def result(arrays):
        return made[0] if isinstance(made := op.evaluate(*arrays), tuple) else made

    xs = [random(*shape, seed=seed, dtype=np.float64) for seed, shape in enumerate(shapes)]
    g = random(*(y := result(xs)).shape, seed=7)
    for position, gradient in pull_back(op, xs, [y], {0: g}, range(1 if isinstance(op, ops.Conv) else len(xs))).items():
        nudge = random(*shapes[position], seed=8) * 1e-5
        change = result([x + nudge if i == position else x for i, x in enumerate(xs)]) - y
        assert (gradient * nudge).sum() == pytest.approx((g * change).sum(), rel=0.02)


@pytest.mark.parametrize("op, more", [(ops.Erf(), []), (ops.Gelu(), []), (ops.Pow(), [np.float32(3)])])
def test_quick_evaluators_are_close(op, more):
    x = np.linspace(-8, 8, 999, dtype=np.float32)
    assert np.allclose(quickly(op, [x, *more]), op.evaluate(x, *more), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("channels_last, layout", itertools.product([False, True], [Weights.OIHW, Weights.HWIO]))
def test_both_ways_to_convolve_agree(channels_last, layout, monkeypatch):
    op = ops.Conv(channels_last=channels_last, groups=2, weights=layout, **WINDOW)
    x, w = random(*op.join(2, 4, (6, 5))), random(*((6, 2, 3, 2) if layout is Weights.OIHW else (3, 2, 2, 6)))
    whole = op.evaluate(x, w, random(6))
    monkeypatch.setattr("gir.ops.convolution._MAX_PATCH_BYTES", 0)
    assert np.allclose(whole, op.evaluate(x, w, random(6)), atol=1e-5)


def chain(middle, outputs=""):
    text = f"g (float[n,8] x) => (float[n,8] y {outputs}) {{ a = MatMul(x, u) {middle} y = MatMul(m, v) }}"
    return loaded(
        text, u=weights(8, 8), v=weights(8, 8, seed=1), k=weights(8, 8, seed=2), b=random(8), one=np.float32(1)
    )


@pytest.mark.parametrize(
    "model, samples, count",
    [
        (network(), noise(1, 32, 8, 8, count=1), 2),
        (block(), texts(1), 1),
        (chain("c = Add(a, b) m = LeakyRelu(c)"), noise(4, 8), 1),
        (chain("g = MatMul(x, k) s = Sigmoid(g) m = Mul(s, a)"), noise(4, 8), 1),
        (chain("m = Mul(a, a)"), noise(4, 8), 0),
        (chain("s = Sigmoid(a) m = Mul(s, a)"), noise(4, 8), 0),
        (chain("m = Add(a, one)"), noise(4, 8), 0),
        (chain("m = Add(a, x)"), noise(4, 8), 0),
        (chain("m = Relu(a)", ", float[n,8] a"), noise(4, 8), 0),
        (chain("r = Relu(a) m = MatMul(r, u)"), noise(4, 8), 0),
    ],
)
def test_rescaling_a_web_changes_no_answer(model, samples, count):
    wanted, found = answers(model, samples), list(webs.find_webs(dict(find_layers(model)), ()))
    for web in found:
        value, axis = web.sites[0]
        webs.rescale(web, np.exp(random(value.shape[axis])))
    assert len(found) == count and np.allclose(answers(model, samples), wanted, atol=1e-4)


@pytest.mark.parametrize("precision", [Precision(8), Precision(8, 0, 128), Precision(4, 32)])
def test_compensating_beats_the_nearest_level(precision):
    model = loaded("g (float[n,600] x) => (float[n,40] y) { y = MatMul(x, w) }", w=(w := weights(600, 40)))
    rows = random(1400, 20) @ random(20, 600) + random(1400, 600) + 3
    (layer,) = (layers := dict(find_layers(model))).values()
    calibration = Calibration(model, None, [], layers, 1)
    next(calibration.answers([{"x": rows[:1000]}]))
    known = Correlations(calibration.moments[layer.patches], np.ones((1, 600), np.float32), 0, has_bias=True)

    def error(known):
        rounded = round_weights(w[None], precision, known)
        scales, zeros = (0 if x is None else x[0].repeat(precision.block or 600, 0)[:600] for x in rounded[1:3])
        missed = rows[1000:] @ (w - (rounded.levels[0].astype(np.float32) - zeros) * scales) - rounded.drift
        return np.square(missed).mean(), rounded.noise.mean()

    (real, expected), (nearest, _) = error(known), error(known.variances)
    assert real < 0.25 * nearest and 0.2 * expected < real < 1.5 * expected


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_the_best_plan_at_a_price(seed):
    draw = np.random.default_rng(seed).random
    choices = {
        n: [Choice(Form.FLOAT, 2 * draw(), 0, 0), Choice(Form.INTEGER, draw() / 2, 0, draw() / 4)] for n in range(7)
    }
    joints = [Joint([n, n + 1, *[n + 2] * (n % 2)], draw() / 4, draw(), n == 0) for n in range(5)]

    def cost(labels):
        touched = [(joint, [labels[n] for n in joint.nodes]) for joint in joints]
        crossings = sum(j.harm + j.time * (j.meets_float or not all(own)) for j, own in touched if any(own))
        return crossings + sum(
            own[label].time + own[label].harm for own, label in zip(choices.values(), labels, strict=True)
        )

    plan = Search(choices, joints, 1, 0).at_price(1)
    assert math.isclose(plan.time + plan.harm, min(map(cost, itertools.product((0, 1), repeat=7))))
