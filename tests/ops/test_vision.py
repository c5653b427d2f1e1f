"""Detection, resampling, colours, pools with indices, draws of classes and running products."""

import itertools

import numpy as np
import pytest
from referees import (
    assert_same,
    check_meaning,
    check_optimize,
    onnx_model,
    output_names,
    random,
    run,
    runner,
    tf_graph,
)

import gir
from gir.ops.resampling import FILTERS

F32, I32 = np.float32, np.int32
FREE_IMAGES = (F32, [None, None, None, 3])


def uniform(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).random(shape, F32)


def converted(message, opset=18):
    """A function of the feeds that runs the converted model as users do, and that model's operators."""
    outputs = output_names(message)
    if hasattr(message, "graph"):
        model, suffix = gir.convert(gir.load(message), "graphdef"), ""
    else:
        model, suffix = gir.convert(gir.load(message), "onnx", outputs=outputs, opset=opset), ":0"
    result = runner(gir.to_message(model), [name + suffix for name in outputs], optimizing=True)
    return lambda feeds: result({name + suffix: np.asarray(x) for name, x in feeds.items()}), model.operator_counts()


def check(message, *feed_sets, tolerance=1e-5, opset=18):
    """The evaluators and the converted model give the referee's answers."""
    (result, operators), original = converted(message, opset), runner(message)
    for feeds in feed_sets:
        assert_same(result(feeds), original(feeds), tolerance)
        check_meaning(message, {name: np.asarray(x) for name, x in feeds.items()}, tolerance)
    return operators


# Resampling

RESIZINGS = {
    "bicubic": lambda tf, x, size: [
        tf.raw_ops.ResizeBicubic(images=x, size=size, align_corners=corners, half_pixel_centers=centres)
        for corners, centres in [(False, False), (True, False), (False, True)]
    ],
    "area": lambda tf, x, size: [tf.raw_ops.ResizeArea(images=x, size=size, align_corners=c) for c in (False, True)],
    "antialiased": lambda tf, x, size: [
        tf.compat.v2.image.resize(x, size, method, antialias=True) for method in ("bilinear", "bicubic", "lanczos3")
    ],
}
SIZES = [((2, 9, 14), (4, 31)), ((1, 40, 3), (7, 1)), ((1, 1, 6), (3, 6)), ((0, 4, 4), (2, 3))]


@pytest.mark.parametrize("kind", RESIZINGS)
def test_resizing_between_free_sizes(kind):
    graph = tf_graph(RESIZINGS[kind], x=FREE_IMAGES, size=(I32, [2]))
    check(graph, *({"x": uniform(*old, 3), "size": I32(new)} for old, new in SIZES))


@pytest.mark.parametrize("kind", RESIZINGS)
def test_resizing_spreads_no_nan_or_infinity_further_than_tensorflow(kind):
    x = uniform(1, 23, 17, 2)
    x[0, 4, 16, 0], x[0, 22, 9, 1] = np.nan, np.inf
    check(tf_graph(lambda tf, x: RESIZINGS[kind](tf, x, [9, 11]), x=x), {"x": x})


@pytest.mark.parametrize("kernel", FILTERS)
def test_scaling_and_translating(kernel):
    def build(tf, x, scale, shift):
        operands = {"images": x, "size": [7, 12], "scale": scale, "translation": shift, "kernel_type": kernel}
        return [tf.raw_ops.ScaleAndTranslate(**operands, antialias=antialias) for antialias in (True, False)]

    x = (uniform(2, 14, 9, 1) * 255).astype(np.uint8)
    moves = [([0.5, 4 / 3], [0, 0]), ([0.3, 2], [1.5, -3]), ([1, 1], [0.5, 20])]
    graph = tf_graph(build, x=x, scale=(F32, [2]), shift=(F32, [2]))
    check(graph, *({"x": x, "scale": F32(scale), "shift": F32(shift)} for scale, shift in moves))


def test_shrinking_by_whole_factors_is_a_pool():
    x = uniform(2, 12, 8, 3)
    assert "AveragePool" in check(tf_graph(lambda tf, x: tf.image.resize_area(x, [4, 4]), x=x), {"x": x})


@pytest.mark.parametrize(
    "attributes", ['mode="cubic"', 'mode="cubic", antialias=1, cubic_coeff_a=-0.5', 'mode="linear", antialias=1']
)
def test_onnx_resizing_between_free_sizes(attributes):
    model = onnx_model(f"g (float[n,3,h,w] x, int64[4] s) => (float[n,3,?,?] y) {{ y = Resize<{attributes}>(x,,,s) }}")
    check(model, *({"x": uniform(2, 3, 9, 14), "s": np.array([2, 3, *new])} for new in [(4, 31), (20, 5)]))


@pytest.mark.parametrize("coordinates", ["align_corners", "asymmetric", "half_pixel"])
def test_the_nearest_neighbour_survives_tensorflows_optimizer(coordinates):
    body = f'y = Resize<coordinate_transformation_mode="{coordinates}">(x, , , s)'
    model = onnx_model(f"g (float[1,1,h,w] x) => (float[1,1,13,42] y) {{ {body} }}", s=[1, 1, 13, 42])
    check(model, *({"x": random(1, 1, size, size)} for size in range(1, 30)))


def test_a_filter_ends_where_tensorflows_does():
    def build(tf, x, size):
        return tf.compat.v2.image.resize(x, size, "gaussian", antialias=True)

    sizes = itertools.product(range(5, 30, 2), (3, 6, 9))
    feed_sets = ({"x": uniform(1, old, old + 1, 3), "size": I32([new, new])} for old, new in sizes)
    check(tf_graph(build, x=FREE_IMAGES, size=(I32, [2])), *feed_sets)


# Sampling and colours


def test_nearest_crops():
    def build(tf, x, boxes, which):
        return [tf.image.crop_and_resize(x, boxes, which, size, "nearest", 7.0) for size in ([5, 9], [1, 1])]

    boxes = np.concatenate([uniform(6, 4) * 1.6 - 0.3, F32([[0, 0, 1, 1], [1, 1, 0, 0]])])
    feeds = {"x": uniform(2, 3, 5, 3), "boxes": boxes, "which": I32([0, 1] * 4)}
    graph = tf_graph(build, x=FREE_IMAGES, boxes=(F32, [None, 4]), which=(I32, [None]))
    check(graph, feeds, feeds | {"boxes": boxes[:0], "which": I32([])})


@pytest.mark.parametrize("outside", ["CONSTANT", "NEAREST", "REFLECT", "WRAP"])
@pytest.mark.parametrize("dtype", [F32, np.uint8])
def test_projective_transforms(outside, dtype):
    def build(tf, x, m):
        operands = {"images": x, "transforms": m, "output_shape": [9, 11], "fill_value": 3.0, "fill_mode": outside}
        return [tf.raw_ops.ImageProjectiveTransformV3(**operands, interpolation=how) for how in ("BILINEAR", "NEAREST")]

    x = (uniform(2, 5, 6, 3) * 255).astype(dtype)
    turns = random(2, 8) * F32([2, 2, 9, 2, 2, 9, 0.02, 0.02])
    halves, vanishing = F32([[0.5, 0, -2.5, 0, 1.5, -6.5, 0, 0]]), F32([[1, 0, 0, 0, 1, 0, -0.25, 0]])
    graph = tf_graph(build, x=(dtype, FREE_IMAGES[1]), m=(F32, [None, 8]))
    check(graph, *({"x": x, "m": m} for m in (turns, halves, vanishing)), {"x": x[:, :1], "m": turns})


def test_colours():
    def build(tf, x, amount):
        adjustments = (tf.image.adjust_contrast, tf.image.adjust_hue, tf.image.adjust_saturation)
        return [tf.image.rgb_to_hsv(x), tf.image.hsv_to_rgb(x), *(adjust(x, amount) for adjust in adjustments)]

    ties = F32(list(itertools.product([0, 0.5, 1], repeat=3))).reshape(1, 3, 9, 3)
    images = [uniform(2, 5, 6, 3), ties, random(1, 4, 4, 3), uniform(0, 2, 2, 3)]
    feed_sets = ({"x": x, "amount": F32(amount)} for x, amount in zip(images, [0.3, -0.9, 1, 0], strict=True))
    check(tf_graph(build, x=FREE_IMAGES, amount=(F32, [])), *feed_sets)


# Suppression


def boxes_in(*shape):
    corners = uniform(*shape, 2) * 1.2 - 0.2
    return np.concatenate([corners, corners + uniform(*shape, 2, seed=1) * 0.6 - 0.05], -1)


@pytest.mark.parametrize(
    ("declared", "shares", "pads", "clips"),
    [(1, True, False, True), (None, False, True, False), (None, True, True, True)],
)
def test_combined_suppression(declared, shares, pads, clips):
    def build(tf, boxes, scores, each, total, lowest):
        return list(tf.image.combined_non_max_suppression(boxes, scores, each, total, 0.3, lowest, pads, clips))

    def feeds(batch, count, classes, each, total, lowest):
        limits = {"each": I32(each), "total": I32(total), "lowest": F32(lowest)}
        scores = random(batch, count, classes)
        scores[1:2] -= 9  # An image with nothing in it.
        return {"boxes": boxes_in(batch, count, 1 if shares else classes), "scores": scores, **limits}

    scalars = {"each": (I32, []), "total": (I32, []), "lowest": (F32, [])}
    graph = tf_graph(build, boxes=(F32, [None, None, declared, 4]), scores=(F32, [None] * 3), **scalars)
    trials = [(3, 40, 4, 5, 12, 0), (3, 6, 2, 9, 30, 0.5), (2, 20, 3, 20, 50, -np.inf), (2, 5, 2, 3, 4, 99)]
    trials += [(0, 5, 2, 3, 4, 0), (2, 0, 2, 3, 4, 0)]
    assert "Loop" not in check(graph, *itertools.starmap(feeds, trials), opset=14)


def test_combined_suppression_breaks_ties_by_class_and_then_by_box():
    boxes, scores = F32([[[[0, i, 1, i + 1]] for i in range(5)]]), np.ones((1, 5, 2), F32)
    graph = tf_graph(
        lambda tf, b, s: list(tf.image.combined_non_max_suppression(b, s, 4, 6, clip_boxes=False)), b=boxes, s=scores
    )
    found, _, classes, _ = converted(graph)[0]({"b": boxes, "s": scores})
    assert (found[0, :, 1].tolist(), classes[0].tolist()) == ([0, 1, 2, 3, 0, 1], [0, 0, 0, 0, 1, 1])


@pytest.mark.parametrize("padded", [False, True])
def test_soft_and_padded_suppression(padded):
    def build(tf, boxes, scores, most, lowest, sigma):
        limits = {"max_output_size": most, "iou_threshold": 0.3, "score_threshold": lowest}
        operands = {"boxes": boxes, "scores": scores, "pad_to_max_output_size": padded, **limits}
        soft = [tf.raw_ops.NonMaxSuppressionV5(**operands, soft_nms_sigma=s) for s in (sigma, 0.25)]
        return [*soft[0], *soft[1], *tf.raw_ops.NonMaxSuppressionV4(**operands)]

    def feeds(scores, most, lowest, sigma):
        limits = {"most": I32(most), "lowest": F32(lowest), "sigma": F32(sigma)}
        return {"boxes": boxes_in(len(scores)), "scores": scores, **limits}

    scalars = {"most": (I32, []), "lowest": (F32, []), "sigma": (F32, [])}
    graph = tf_graph(build, boxes=(F32, [None, 4]), scores=(F32, [None]), **scalars)
    trials = [(uniform(60), 25, 0.2, 0.1), (random(30), 40, -np.inf, 0.5), (np.ones(30, F32), 20, 0.5, 0)]
    trials += [(uniform(9), 0, 0, 1), (uniform(9), 4, 2, 1), (uniform(0), 3, 0, 1)]
    check(graph, *itertools.starmap(feeds, trials))


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("limits", ["m, t", "m, t, lowest"])
def test_suppression_by_class_with_free_sizes(centred, limits):
    def feeds(batch, classes, count):
        scores = np.round(random(batch, classes, count) * 2)  # With ties.
        return {"x": boxes_in(batch, count), "s": np.where(scores == -1, -np.inf, scores)}

    body = f"y = NonMaxSuppression<center_point_box={centred}>(x, s, {limits})"
    constants = {"m": [20], "t": F32([0.2]), "lowest": F32([0])}
    model = onnx_model(f"g (float[b,n,4] x, float[b,c,n] s) => (int64[k,3] y) {{ {body} }}", **constants)
    check(model, *itertools.starmap(feeds, [(2, 3, 30), (1, 1, 1), (0, 2, 5), (2, 0, 5), (2, 2, 0)]))


# Pools with indices


def with_ties(*shape, dtype=F32):
    x = np.round(random(*shape) * 1.5)
    if dtype is F32 and x.size:
        x.flat[::11], x.flat[::5] = np.nan, -np.inf
    return (np.abs(x) if dtype is np.uint8 else x).astype(dtype)


@pytest.mark.parametrize(("dtype", "declared"), [(F32, [None, 7, 8, 3]), (F32, [None] * 4), (I32, [2, 7, 8, 3])])
def test_pools_with_argmax(dtype, declared):
    def build(tf, x):
        windows = [(2, 2, "VALID", tf.int64), ([3, 2], [2, 1], "SAME", tf.int32), (1, 3, "SAME", tf.int64)]
        return [
            list(
                tf.compat.v2.nn.max_pool_with_argmax(x, *window, output_dtype=kind, include_batch_in_index=counts_batch)
            )
            for (*window, kind), counts_batch in itertools.product(windows, (False, True))
        ]

    operators = check(tf_graph(build, x=(dtype, declared)), {"x": with_ties(2, 7, 8, 3, dtype=dtype)})
    assert ("MaxPool" in operators) == (dtype is F32)


@pytest.mark.parametrize(
    ("space", "attributes"),
    [
        ((9,), "kernel_shape=[3], strides=[2], pads=[2,1]"),
        ((7, 8), "kernel_shape=[2,2], strides=[2,2]"),
        ((7, 8), 'kernel_shape=[3,2], strides=[2,2], auto_pad="SAME_UPPER", storage_order=1'),
        ((7, 8), "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1"),
        ((7, 8), "kernel_shape=[2,3], dilations=[2,1], pads=[1,0,0,2], storage_order=1"),
        ((4, 5, 3), 'kernel_shape=[2,2,2], strides=[1,2,1], auto_pad="SAME_LOWER", storage_order=1'),
    ],
)
@pytest.mark.parametrize("is_free", [False, True])
def test_onnx_pools_with_indices(space, attributes, is_free):
    dims = ",".join("?" if is_free else str(size) for size in (2, 3, *space))
    model = onnx_model(f"g (float[{dims}] x) => (float[] y, int64[] i) {{ y, i = MaxPool<{attributes}>(x) }}", 22)
    check(model, {"x": with_ties(2, 3, *space)}, *[{"x": with_ties(0, 3, *space)}] * is_free)


@pytest.mark.parametrize("shape", ["", ", s"])
@pytest.mark.parametrize("window", ["kernel_shape=[2,2], strides=[2,2]", "kernel_shape=[3,3], pads=[1,1,1,1]"])
def test_unpooling(window, shape):
    body = f"p, i = MaxPool<{window}>(x) s = Shape(x) q = CumSum(p, last) y = MaxUnpool<{window}>(q, i{shape})"
    model = onnx_model(f"g (float[n,3,h,w] x) => (float[n,3,?,?] y) {{ {body} }}", last=-1)
    feed_sets = [{"x": random(2, 3, 6 + bool(shape), 8)}, {"x": random(0, 3, 4, 4)}]
    check(model, *feed_sets)
    check_optimize(model, *feed_sets)


# Draws and running products

CHANCES = F32([[0.1, 0.2, 0.7, 0], [0, 0.5, 0, 0.5]])
with np.errstate(divide="ignore"):
    LOGITS = np.log(CHANCES) + 500


def assert_drawn_by_chance(draws):
    shares = np.stack([np.bincount(row, minlength=4) for row in draws]) / draws.shape[1]
    assert np.abs(shares - CHANCES).max() < 0.05
    assert not shares[CHANCES == 0].any()


def test_classes_are_drawn_by_their_chances():
    def build(tf, x, count):
        return [tf.random.categorical(x, 4000), tf.random.categorical(x, 4000), tf.random.categorical(x, count, I32)]

    graph = tf_graph(build, x=(F32, [None, None]), count=(I32, []))
    result, _ = converted(graph)
    first, second, counted = result({"x": LOGITS, "count": I32(5000)})
    for draws in (first, second, counted):
        assert_drawn_by_chance(draws)
    assert (first != second).any()
    certain = F32([[np.inf, np.nan, 0, -np.inf]])
    for feeds in ({"x": LOGITS[:0], "count": I32(3)}, {"x": certain, "count": I32(0)}):
        assert_same(result(feeds), run(graph, feeds))


def test_classes_are_drawn_in_tensorflow():
    result, _ = converted(onnx_model("g (float[n,4] x) => (int32[n,4000] y) { y = Multinomial<sample_size=4000>(x) }"))
    assert_drawn_by_chance(*result({"x": LOGITS}))


@pytest.mark.parametrize("draw", ["categorical", "stateless_categorical"])
def test_seeded_draws_are_refused(draw):
    graph = tf_graph(lambda tf, x: getattr(tf.random, draw)(x, 2, seed=[1, 2] if "less" in draw else 1), x=LOGITS)
    with pytest.raises(gir.GirError, match="other numbers from its seed"):
        converted(graph)


@pytest.mark.parametrize("dtype", [F32, I32, np.int8])
@pytest.mark.parametrize("is_free", [False, True])
def test_running_products(dtype, is_free):
    def build(tf, x):
        ways = [(1, False, False), (-1, True, False), (1, False, True), (0, True, True)]
        return [tf.math.cumprod(x, *way) for way in ways]

    x = (random(3, 6, 4) * 90).astype(I32).astype(dtype)
    if dtype is F32:
        x[0, :, 0], x[1, :, 1] = [0, 1e30, 1e30, -1, 2, 3], [1e30, 1e30, 1e-30, 1e-30, 0, 1]
    empty = [{"x": x[:, :0]}, {"x": x[:0]}] * is_free
    operators = check(tf_graph(build, x=(dtype, [None] * 3 if is_free else x.shape)), {"x": x}, *empty)
    assert ("Loop" in operators) == is_free


# Under optimization

ON_ONE_IMAGE = {
    "ScaleAndTranslate": lambda tf, x: tf.compat.v2.image.resize(x, [5, 13], "lanczos3"),
    "AdjustContrastv2": lambda tf, x: tf.image.adjust_contrast(x, 2.0),
    "MaxPoolWithArgmax": lambda tf, x: tf.compat.v2.nn.max_pool_with_argmax(x, 3, 2, "SAME")[1],
    "CombinedNonMaxSuppression": lambda tf, x: tf.image.combined_non_max_suppression(x[:, :, :1], x[:, :, 1], 3, 5)[0],
}


@pytest.mark.parametrize("op_type", ON_ONE_IMAGE)
def test_a_batch_passes_through(op_type):
    x = uniform(3, 9, 8, 4)
    graph = tf_graph(ON_ONE_IMAGE[op_type], x=x[:1])
    gir.optimize(model := gir.load(graph), outputs=["y"], input_shapes={"x": ["n", 9, 8, 4]})
    assert op_type in {node.op_type for node in model.graph.nodes}
    original = runner(graph)
    assert_same(run(gir.to_message(model), {"x": x}), [np.concatenate([original({"x": row[None]})[0] for row in x])])


def test_constants_fold_unless_the_order_of_ties_is_open():
    def build(tf):
        x = tf.constant(uniform(1, 9, 8, 4))
        kept = tf.image.non_max_suppression(boxes_in(30), np.round(random(30)), 9, 0.2)
        return [kept, *(operation(tf, x) for operation in ON_ONE_IMAGE.values())]

    assert check_optimize(tf_graph(build), {}).keys() - {"Const", "Identity"} == {"CombinedNonMaxSuppression"}
