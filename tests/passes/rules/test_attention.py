"""Attention and rotary embeddings, spelled in many ways: what is fused, and that ONNX Runtime's answers stay."""

import numpy as np
import pytest
from referees import assert_same, check_convert, check_meaning, onnx_model, random, run, runner, tf_graph

import gir

LOWEST = np.finfo("f").min
NUMBERS = {"zero": 0, "one": 1, "two": 2, "half": 0.5, "minus": -1, "lowest": LOWEST, "never": -np.inf}
NUMBERS |= {"billion": -1e9, "myriad": -1e4}
LISTS = {"i0": [0], "i1": [1], "i2": [2], "i3": [3], "i4": [4], "i8": [8], "last": [-1]}
TYPES = {"float32": "float", "float16": "float16", "bool": "bool", "int64": "int64"}


def model_of(body, feeds, opset=18, free=True, outputs="y", **constants):
    """The first axis of each input is free, and so is any of size 3 or 5. No two are known to be equal."""

    def declared(name, x):
        dims = (
            "?" if free and (n in (3, 5) or (axis == 0 and x.ndim > 2)) else str(n) for axis, n in enumerate(x.shape)
        )
        return f"{TYPES[x.dtype.name]}[{','.join(dims)}] {name}"

    dtype = next(iter(feeds.values())).dtype
    known = {name: dtype.type(x) for name, x in NUMBERS.items() if dtype != "e" or not 1e5 < -x < np.inf}
    ports = ", ".join(f"{TYPES[dtype.name]}[] {name}" for name in outputs.split())
    text = f"g ({', '.join(declared(*item) for item in feeds.items())}) => ({ports}) {{ {body} }}"
    return onnx_model(text, opset, **(known | LISTS | constants))


def fused(message, *feed_sets, tolerance=1e-5, **options):
    """The result, once it has given the same answers with the runtime's optimizer off and on."""
    gir.optimize(model := gir.load(message), **({"opset": 23} | options))
    result = gir.to_message(model)
    for got in (runner(result), runner(result, optimizing=True)):
        for feeds in feed_sets:
            assert_same(got(feeds), run(message, feeds), tolerance)
    return model


def the_attention(model):
    (node,) = (node for node in model.nodes() if node.op_type == "Attention")
    assert "Softmax" not in model.operator_counts()
    return node


QKV = {"q": random(2, 4, 3, 8), "k": random(2, 4, 5, 8), "v": random(2, 4, 5, 6)}
SEEN = random(2, 1, 3, 5) > -0.3
SEEN[0, 0, 1] = False
PADDING = np.array([[0, 1, 1, 1, 1], [0, 0, 0, 0, 0]], bool).reshape(2, 1, 1, 5)
ANY_MASK = np.where(SEEN, random(2, 1, 3, 5), LOWEST).astype("f")
ANY_MASK[0, 0, 1, :2] = ANY_MASK[1, 0, 0] = -np.inf
MASKS = {"seen": SEEN, "padding": PADDING, "given": ANY_MASK}
BIAS = random(4, 1, 1)
SCORES = "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t)"
GUARD = "p = Softmax(z) n = IsNaN(p) w = Where(n, zero, p)"


def attention(steps, feeds=QKV | MASKS, **more):
    softmax = "" if "Softmax" in steps else "w = Softmax(z)"
    return model_of(f"{SCORES} {steps} {softmax} y = MatMul(w, v)", feeds, bias=BIAS, **more)


@pytest.mark.parametrize("free", [True, False])
@pytest.mark.parametrize(
    "steps",
    [
        *(
            f"{masking} {end}"
            for fill in ("lowest", "never", "billion")
            for masking in (f"m = Where(seen, zero, {fill}) z = Add(m, s)", f"z = Where(seen, s, {fill})")
            for end in ("", GUARD)
        ),
        "z = Where(padding, myriad, s)",
        "z = Add(s, given)",
        f"z = Add(s, given) {GUARD}",
        "c = Cast<to=1>(padding) d = Sub(one, c) m = Mul(d, lowest) z = Add(s, m)",
        "c = Cast<to=1>(padding) m = Mul(c, billion) n = Neg(m) z = Sub(s, n)",
        "a = Where(seen, s, lowest) m = Where(padding, zero, lowest) z = Add(a, m)",
        "a = Where(seen, s, lowest) m = Where(padding, zero, lowest) c = Add(a, m) z = Max(c, lowest)",
        "a = Where(seen, s, billion) z = Where(padding, a, billion)",
        "a = Where(seen, s, billion) z = Add(a, bias)",
        "a = Where(seen, s, billion) z = Div(a, two)",
        "a = Add(s, bias) m = Where(seen, zero, never) z = Add(a, m)",
        "a = Add(s, given) z = Mul(a, half)",
        "a = Add(s, given) z = Mul(a, two)",
        "a = Mul(s, bias) z = Add(a, given)",
        "z = Mul(s, minus)",
        "a = Div(s, two) c = Tanh(a) d = Mul(c, two) z = Add(d, given)",
        "z = Where(seen, s, billion) p = Softmax(z) w = Where(seen, p, zero)",
        "z = Where(seen, s, billion) p = Softmax(z) c = Cast<to=1>(seen) w = Mul(p, c)",
        "a = Transpose<perm=[1,0,3,2]>(s) p = Softmax<axis=2>(a) w = Transpose<perm=[1,0,3,2]>(p)",
        "n = Shape(s) all = Expand(seen, n) z = Where(all, s, lowest)",
    ],
)
def test_whatever_is_done_to_the_scores(steps, free):
    the_attention(fused(attention(steps, free=free), QKV | MASKS))


@pytest.mark.parametrize(
    "steps",
    [
        "a = Where(seen, s, myriad) m = Where(padding, zero, myriad) z = Add(a, m)",
        "a = Add(s, given) z = Where(seen, a, billion)",
        "a = Where(seen, s, billion) z = Where(padding, a, myriad)",
        "a = Add(s, given) z = Tanh(a)",
        "z = Mul(s, given)",
        "z = Max(s, minus)",
        "z = Where(seen, s, never) p = Softmax(z) c = Cast<to=1>(seen) w = Mul(p, c)",
        "z = Where(seen, s, billion) p = Softmax(z) w = Where(padding, p, zero)",
        "p = Softmax(s) w = Mul(p, bias)",
        "w = Softmax<axis=1>(s)",
    ],
)
def test_what_no_mask_can_say_is_left(steps):
    assert "Attention" not in fused(attention(steps), QKV | MASKS).operator_counts()


def test_only_opset_23_on_request_gives_up_empty_tensors():
    message, empty = attention("z = Add(s, given)", opset=23), {name: x[:0] for name, x in (QKV | MASKS).items()}
    for opset in (None, 22):
        assert "Attention" not in fused(message, QKV | MASKS, empty, opset=opset).operator_counts()


def test_free_sizes_may_turn_out_to_broadcast():
    feeds = QKV | MASKS
    single = [feeds | {name: feeds[name][:1] for name in names.split()} for names in ("q", "k v", "q k v", "given")]
    narrow = [feeds | {"given": np.ascontiguousarray(x)} for x in (ANY_MASK[:, :, :1], ANY_MASK[..., :1])]
    narrow.append(feeds | {"k": np.ascontiguousarray(feeds["k"][:, :, :1])})
    for opset in (23, 25):
        the_attention(fused(attention("z = Add(s, given)"), *single, *narrow, opset=opset))


def test_scores_that_are_broadcast_once_their_heads_are_unfolded():
    body = """n = Shape(x) l = Gather(n, i2) flat = Concat<axis=0>(last, l, i8) q = Reshape(x, flat)
        t = Transpose<perm=[0,2,1]>(q) s = MatMul(q, t) four = Concat<axis=0>(last, i4, l, l) a = Reshape(s, four)
        z = Add(a, m) w = Softmax(z) y = MatMul(w, x)"""
    feeds = {"x": QKV["q"], "m": np.ascontiguousarray(ANY_MASK[..., :3])}
    the_attention(fused(model_of(body, feeds), feeds, feeds | {"x": QKV["q"][:1]}))


@pytest.mark.parametrize(
    "steps", ["z = Add(s, m)", "a = Add(s, m) c = Cast<to=1>(a) p = Softmax(c) w = Cast<to=10>(p)"]
)
def test_half_precision(steps):
    feeds = {name: x.astype("e") for name, x in QKV.items()} | {"m": np.where(SEEN, 0, -65504).astype("e")}
    the_attention(fused(attention(steps, feeds), feeds, tolerance=5e-3))


@pytest.mark.parametrize(
    ("first", "second", "shapes"),
    [
        ("aecd,abcd->acbe", "acbe,aecd->abcd", [(2, 5, 4, 8), (2, 3, 4, 8), (2, 5, 4, 6)]),
        ("bsd,btd->bst", "bst,btd->bsd", [(2, 3, 8), (2, 5, 8), (2, 5, 6)]),
        ("sd,td->st", "st,td->ds", [(3, 8), (5, 8), (5, 6)]),
        ("bhsd,btd->bhst", "bhst,btd->bshd", [(2, 4, 3, 8), (2, 5, 8), (2, 5, 6)]),
        ("bskgd,btkd->bkgst", "bkgst,btkd->bskgd", [(2, 3, 2, 4, 8), (2, 5, 2, 8), (2, 5, 2, 6)]),
    ],
)
@pytest.mark.parametrize("free", [True, False])
def test_any_rank_and_order(first, second, shapes, free):
    feeds = {name: random(*shape) for name, shape in zip("abv", shapes, strict=True)} | {"m": SEEN[0, 0]}
    body = f"""s = Einsum<equation="{first}">(a, b) z = Where(m, s, lowest) w = Softmax(z)
        y = Einsum<equation="{second}">(w, v)"""
    the_attention(fused(model_of(body, feeds, free=free), feeds))


def test_heads_that_are_folded_into_the_batch():
    body = """n = Shape(x) b = Gather(n, i0) l = Gather(n, i1) c = Reshape(x, cut) h = Transpose<perm=[0,2,1,3]>(c)
        flat = Concat<axis=0>(last, l, i8) q = Reshape(h, flat) t = Transpose<perm=[0,2,1]>(q) s = MatMul(q, t)
        four = Concat<axis=0>(b, i2, l, l) a = Reshape(s, four) z = Add(a, m)
        three = Concat<axis=0>(last, l, l) f = Reshape(z, three) w = Softmax(f) o = MatMul(w, q)
        back = Concat<axis=0>(b, i2, l, i8) r = Reshape(o, back) u = Transpose<perm=[0,2,1,3]>(r) y = Reshape(u, n)"""
    feeds = {"x": random(2, 3, 16), "m": np.ascontiguousarray(ANY_MASK[..., :3])}
    model = fused(model_of(body, feeds, cut=[0, 0, 2, 8]), feeds)
    assert the_attention(model).attrs["q_num_heads"] == 2 and "Transpose" not in model.operator_counts()


REPEATS = {
    "expanded": "{0}u = Unsqueeze({0}a, i2) {0}e = Expand({0}u, twice) {0}r = Reshape({0}e, four)",
    "tiled": "{0}u = Unsqueeze({0}a, i2) {0}e = Tile({0}u, twice) {0}r = Reshape({0}e, four)",
    "gathered": "{0}r = Gather<axis=1>({0}a, heads)",
    "in turns": "{0}r = Concat<axis=1>({0}a, {0}a)",
}


@pytest.mark.parametrize("outputs", ["y ka va", "y"])
@pytest.mark.parametrize("repeat", REPEATS)
def test_grouped_queries_with_a_cache(repeat, outputs):
    body = f"""q = Tanh(x) k = Slice(x, i0, i2, i1) v = Slice(x, i2, i4, i1)
        ka = Concat<axis=2>(pk, k) va = Concat<axis=-2>(pv, v)
        {REPEATS[repeat].format("k")} {REPEATS[repeat].format("v")}
        n = Shape(ka) all = Gather(n, i2) m = Slice(given, i0, all, i3)
        h = Mul(kr, half) t = Transpose<perm=[0,1,3,2]>(h) s = MatMul(q, t) z = Add(s, m)
        w = Softmax(z) y = MatMul(w, vr)"""
    feeds = {"x": random(2, 4, 3, 8), "pk": random(2, 2, 5, 8), "pv": random(2, 2, 5, 8, seed=1)}
    constants = {"twice": [1, 1, 2, 1, 1], "four": [0, 4, -1, 8], "heads": [0, 0, 1, 1], "given": random(1, 1, 1, 9)}
    empty = feeds | {name: feeds[name][:, :, :0] for name in ("pk", "pv")}
    node = the_attention(fused(model_of(body, feeds, outputs=outputs, **constants), feeds, empty))
    assert (node.inputs[1].dims[1], len(node.inputs)) == ((4, 4) if repeat == "in turns" else (2, 6))


def test_a_cache_that_the_mask_is_computed_from_stays_outside():
    body = """k = Concat<axis=2>(pk, q) v = Concat<axis=2>(pv, q) t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t)
        m = ReduceMax(t, i2) z = Add(s, m) w = Softmax(z) y = MatMul(w, v)"""
    feeds = {"q": random(2, 4, 3, 8), "pk": random(2, 4, 5, 8), "pv": random(2, 4, 5, 8, seed=1)}
    assert len(the_attention(fused(model_of(body, feeds), feeds)).inputs) == 4


def test_sizes_that_are_only_named_alike_never_change_an_answer():
    text = """g (float[b,s,16] x, float[b,s] other) => (float[] y) {
        n = Shape(other) cut = Concat<axis=0>(n, tail) c = Reshape<allowzero=1>(x, cut) q = Transpose<perm=[0,2,1,3]>(c)
        t = Transpose<perm=[0,2,3,1]>(c) s = MatMul(q, t) w = Softmax(s) o = MatMul(w, q)
        y = Transpose<perm=[0,2,1,3]>(o) }"""
    message, feeds = onnx_model(text, tail=[-1, 8]), {"x": random(2, 4, 16), "other": random(2, 4)}
    the_attention(model := fused(message, feeds))
    with pytest.raises(Exception, match="Reshape"):
        run(gir.to_message(model), feeds | {"other": random(2, 2)})


@pytest.mark.parametrize("batch", [2, None])
def test_keras_forms_after_conversion(batch):
    def build(tf, x, seen):
        q, k, v = (tf.einsum("abc,cde->abde", x, random(6, 2, 4, seed=seed)) for seed in range(3))
        scores = tf.einsum("aecd,abcd->acbe", k, q * 0.5) + (1 - tf.cast(seen[:, None], tf.float32)) * -1e9
        return tf.einsum("acbe,aecd->abcd", tf.nn.softmax(scores), v)

    message = tf_graph(build, x=(np.float32, (batch, 3, 6)), seen=(bool, (batch, 3, 3)))
    assert check_convert(message, {"x": random(2, 3, 6), "seen": SEEN[:, 0, :, :3]}, opset=23)["Attention"] == 1


# Rotary embeddings

ANGLES = "a = Unsqueeze(angles, {heads}) c = Cos(a) s = Sin(a)"
HALVES = "p, r = Split<axis=3, num_outputs=2>(u)"
NEIGHBOURS = "p = Slice(u, i0, i8, i3, i2) r = Slice(u, i1, i8, i3, i2)"
TURNED = "pc = Mul(p, c) rs = Mul(r, s) ps = Mul(s, p) rc = Mul(c, r)"
PAIRED = (
    "{0}1 = Unsqueeze({1}, i4) {0}2 = Unsqueeze({2}, i4) {0}3 = Concat<axis=4>({0}1, {0}2) {0} = Reshape({0}3, flat)"
)
SUMMED = "f = Mul(u, cc) g = Mul(swapped, ss) t = Add(f, g)"
ROTATIONS = [
    f"{HALVES} n = Neg(r) swapped = Concat<axis=3>(n, p) cc = Concat<axis=3>(c, c) ss = Concat<axis=3>(s, s) {SUMMED}",
    f"{HALVES} {TURNED} f = Sub(pc, rs) g = Add(ps, rc) t = Concat<axis=-1>(f, g)",
    f"{HALVES} {TURNED} f = Add(pc, rs) g = Sub(rc, ps) t = Concat<axis=-1>(f, g)",
    f"{NEIGHBOURS} {TURNED} f = Sub(pc, rs) g = Add(ps, rc) {PAIRED.format(*'tfg')}",
    " ".join(
        [NEIGHBOURS, "n = Neg(r)", *(PAIRED.format(*x.split()) for x in ("swapped n p", "cc c c", "ss s s")), SUMMED]
    ),
]


@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("rotation", ROTATIONS)
def test_rotations(rotation, partial, heads):
    cut, join = "u, rest = Split<axis=3>(x, parts)", "y = Concat<axis=3>(t, rest)"
    cut, join = (cut, join) if partial else ("u = Identity(x)", "y = Identity(t)")
    feeds = {"x": random(2, *(4, 3)[:: 3 - 2 * heads], 10 if partial else 8), "angles": random(2, 3, 4)}
    body = f"{ANGLES.format(heads=f'i{heads}')} {cut} {rotation} {join}"
    model = fused(model_of(body, feeds, parts=[8, 2], flat=[0, 0, 0, 8]), feeds, feeds | {"angles": random(1, 3, 4)})
    (node,) = (node for node in model.nodes() if node.op_type == "RotaryEmbedding")
    assert node.op.turned == 8 * partial and "Mul" not in model.operator_counts()


@pytest.mark.parametrize(("order", "fuses"), [([0, 1, 2, 3] * 2, True), ([0, 0, 1, 1, 2, 2, 3, 3], False)])
def test_angles_from_a_table(order, fuses):
    body = f"""rows = Unsqueeze(positions, i1) cc = Gather(cosines, rows) ss = Gather(sines, rows)
        {HALVES} n = Neg(r) swapped = Concat<axis=3>(n, p) {SUMMED} y = Identity(t)"""
    feeds, angles = {"u": random(2, 4, 3, 8), "positions": np.array([[0, 1, 2], [6, 0, -1]])}, random(7, 4)[:, order]
    model = fused(model_of(body, feeds, cosines=np.cos(angles), sines=np.sin(angles)), feeds)
    assert ("RotaryEmbedding" in model.operator_counts()) == fuses


# The operators themselves

X, TABLE = random(2, 4, 3, 8), random(2, 3, 4)
LOOKED_UP = {"x": random(2, 3, 16), "c": random(7, 2), "s": random(7, 2, seed=1), "p": np.array([[0, 1, 6], [3, 3, 0]])}


@pytest.mark.parametrize(
    ("node", "feeds"),
    [
        ("Attention(q, k, v, m)", QKV | {"m": ANY_MASK}),
        ("Attention<softcap=2.0>(q, k, v, m)", QKV | {"m": SEEN}),
        ("Attention<is_causal=1>(q, q, q, m)", {"q": X, "m": np.ascontiguousarray(ANY_MASK[..., :3])}),
        ("RotaryEmbedding(x, c, s)", {"x": X, "c": TABLE, "s": TABLE**2}),
        ("RotaryEmbedding<interleaved=1>(x, c, s)", {"x": X, "c": TABLE, "s": TABLE**2}),
        ("RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(x, c, s, p)", LOOKED_UP),
        ("RotaryEmbedding<num_heads=4, interleaved=1>(x, c, s, p)", LOOKED_UP),
    ],
)
def test_the_operators_are_evaluated_spelled_out_and_converted(node, feeds):
    message = model_of(f"y = {node}", feeds, 23)
    check_meaning(message, feeds)
    check_convert(message, feeds)
    assert not fused(message, feeds, opset=11).operator_counts().keys() & {"Attention", "RotaryEmbedding"}


def test_a_mask_at_the_lowest_float_is_kept_from_the_kernel():
    """It gives zeros for a row of them, which the neutral operator does only if it says so."""
    feeds = QKV | {"m": np.full((3, 5), LOWEST)}
    assert not run(model_of("y = Attention(q, k, v, m)", feeds, 23), feeds)[0].any()
    model = gir.load(model_of("y = Identity(q)", feeds, 23))
    with gir.Edit(model.graph, lowering=True) as b:
        b.add_output(b(gir.ops.Attention, *model.graph.inputs), "mean")
    assert_same(run(gir.to_message(model), feeds, ["mean"]), [QKV["v"].mean(2, keepdims=True).repeat(3, 2)])
