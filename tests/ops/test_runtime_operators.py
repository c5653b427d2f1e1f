"""ONNX Runtime's own operators, against its kernels for a CPU."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from releases import needs_pinned

import gir
from tests.support.referees import assert_same, onnx_model, random, run
from tests.support.single_nodes import Fed, check_everywhere, lowered, single_node

needs_pinned("onnx", "1.18 takes no int4 arrays")

f32, i32, u8, i8 = np.float32, np.int32, np.uint8, np.int8


def own(op_type, *operands, **attrs):
    return single_node(f"com.microsoft::{op_type}", *operands, **attrs)


def levels(*shape, dtype=u8, low=None, high=None, seed=0):
    low, high = np.iinfo(dtype).min if low is None else low, high or np.iinfo(dtype).max + 1
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def tokens(length=3, width=16, seed=0, free="bs", batch=2):
    return Fed(random(batch, length, width, seed=seed), free)


def cache(length, heads=2, size=8, seed=0, batch=2):
    return Fed(random(batch, heads, length, size, seed=seed), "b_p")


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


IMAGE, KERNEL, VECTOR = Fed(random(2, 3, 6, 6), "n"), random(4, 3, 3, 3), random(16)
IDS, TABLES = Fed(levels(2, 3, dtype=i32, low=0, high=5), "bs"), [random(5, 16, seed=seed) for seed in range(3)]
MASK = Fed(i32([[1, 1, 0], [0, 1, 1]]), "bs")

LAYERS = {
    "bias gelu": own("BiasGelu", tokens(), VECTOR),
    "fast gelu": own("FastGelu", tokens(), VECTOR),
    "quick gelu": own("QuickGelu", tokens()),
    "scale": single_node("Scale", tokens(), scale=3.0, opset=9),
    "scaled tanh": single_node("ScaledTanh", tokens(), alpha=2.0, beta=0.3, opset=9),
    "softplus": single_node("ParametricSoftplus", tokens(), alpha=2.0, beta=0.3, opset=9),
    "affine": single_node("Affine", tokens(), alpha=2.0, opset=9),
    "crop": single_node("Crop", IMAGE, border=[1, 2, 0, 1], opset=9),
    "crop to a size": single_node("Crop", IMAGE, border=[1, 2, 0, 1], scale=[2, 3], opset=9),
    "conv": own("FusedConv", IMAGE, KERNEL, random(4), Fed(random(2, 4, 4, 4), "n"), activation="Relu"),
    "conv clip": own("FusedConv", IMAGE, KERNEL, activation="Clip", activation_params=[0.0, 2.0], pads=[1, 0, 1, 0]),
    "conv hard": own("FusedConv", IMAGE, KERNEL, activation="HardSigmoid", activation_params=[0.3, 0.4]),
    "gemm": own(
        "FusedGemm", Fed(random(3, 5)), random(16, 5), VECTOR, transB=1, activation="LeakyRelu", activation_alpha=0.2
    ),
    "matmul": own("FusedMatMul", tokens(), tokens(4, seed=1, free="b"), transB=1, alpha=0.3),
    "matmul batch": own(
        "FusedMatMul", Fed(random(5, 2, 3, 4)), Fed(random(5, 2, 3, 6)), transA=1, transBatchA=1, transBatchB=1
    ),
    "old layer norm": single_node("LayerNormalization", tokens(), VECTOR, VECTOR, opset=12),
    "rms norm": single_node("SimplifiedLayerNormalization", tokens(), VECTOR, opset=14),
    "skip": own("SkipLayerNormalization", tokens(), tokens(seed=1), VECTOR, VECTOR, VECTOR, results=[1, 0, 0, 1]),
    "skip shared": own("SkipLayerNormalization", tokens(free="b"), random(3, 16), VECTOR, epsilon=0.1),
    "skip rms": own("SkipSimplifiedLayerNormalization", tokens(), tokens(seed=1), VECTOR, VECTOR, results=[1, 0, 0, 1]),
    "embed": own("EmbedLayerNormalization", IDS, IDS, *TABLES, VECTOR, VECTOR, MASK, results=3),
    "embed at": own("EmbedLayerNormalization", IDS, None, *TABLES[:2], None, VECTOR, VECTOR, None, IDS, results=2),
}

PROJECTED = tokens(), random(16, 48) / 4, random(48)
QKV = tokens(), tokens(5, seed=1, free="bt"), tokens(5, seed=2, free="bt")
SELF = tokens(), tokens(seed=1), tokens(seed=2)
POSITIONS, ANGLES = Fed(np.int64([[3, 1, 4], [0, 2, 5]]), "bs"), (random(12, 4), random(12, 4, seed=1))


def grouped(length, past, ends, *more, packed=False, **attrs):
    """Four heads of size 16 share two."""
    batch = len(ends)
    given = [tokens(length, width, seed, batch=batch) for seed, width in enumerate([128] if packed else [64, 32, 32])]
    caches = [None if past is None else cache(past, 2, 16, seed, batch) for seed in range(2)]
    lengths = Fed(i32(ends) - 1, "b"), Fed(i32(max(ends)))
    operands = *given, *[None, None] * packed, *caches, *lengths, *more
    return own("GroupQueryAttention", *operands, results=3, num_heads=4, kv_num_heads=2, **attrs)


WIDE_ANGLES = random(12, 8), random(12, 8, seed=1)
ATTENTION = {
    "plain": own("Attention", *PROJECTED, num_heads=2),
    "ends": own("Attention", *PROJECTED, Fed(i32([2, 0]), "b"), num_heads=2, mask_filter_value=-2.0),
    "ends and starts": own("Attention", *PROJECTED, Fed(i32([2, 3, 0, 1]), "m"), num_heads=2, scale=0.2),
    "causal mask": own("Attention", *PROJECTED, MASK, num_heads=2, unidirectional=1, mask_filter_value=-2.0),
    "nothing to see": own(
        "Attention", *PROJECTED, MASK, num_heads=2, unidirectional=1, mask_filter_value=-3.4028234e38, opset=23
    ),
    "widths": own(
        *("Attention", *PROJECTED, Fed(levels(2, 3, 3, dtype=i32, low=0, high=2), "bss"), None),
        Fed(random(1, 2, 3, 3), "__ss"),
        num_heads=2,
        qkv_hidden_sizes=[12, 12, 24],
        mask_filter_value=-3.0,
    ),
    "past": own(
        "Attention", *PROJECTED, None, Fed(random(2, 2, 2, 4, 8), "_b_p"), results=2, num_heads=2, unidirectional=1
    ),
    "quantized": own(
        *("QAttention", Fed(levels(2, 3, 16), "bs"), levels(16, 48, dtype=i8, low=-60, high=60), random(48), f32(0.01)),
        *(f32(0.01) + abs(random(48)) / 100, MASK, u8(120), np.zeros(48, i8)),
        num_heads=2,
    ),
    "cross": own("MultiHeadAttention", *QKV, random(48), Fed(i32([4, 2]), "b"), num_heads=2, results=3),
    "cross causal": own("MultiHeadAttention", *QKV, num_heads=2, unidirectional=1),
    "cross by head": own("MultiHeadAttention", tokens(), cache(5), cache(5, seed=1), random(48), num_heads=2),
    "cached": own(
        *("MultiHeadAttention", *SELF, None, None, Fed(random(2, 1, 3, 7), "b_st"), cache(4), cache(4, seed=1)),
        results=3,
        num_heads=2,
        unidirectional=1,
        opset=23,
    ),
    "rotary": own("RotaryEmbedding", tokens(), POSITIONS, *ANGLES),
    "rotary from": own("RotaryEmbedding", cache(3), Fed(np.int64([2])), *ANGLES, interleaved=1),
    "rotary part": own("RotaryEmbedding", tokens(width=32), POSITIONS, *ANGLES, num_heads=2, rotary_embedding_dim=8),
    "prompt": grouped(3, None, [3, 3], scale=0.1),
    "padded prompt": grouped(4, 0, [4, 2], *WIDE_ANGLES, do_rotary=1),
    "step": grouped(1, 4, [5, 3], *WIDE_ANGLES, do_rotary=1, rotary_interleaved=1, packed=True, opset=23),
    "step in a buffer": grouped(1, 8, [5, 3], softcap=1.5),
    "second prompt": grouped(3, 4, [7], *WIDE_ANGLES, do_rotary=1, local_window_size=2),
    "positions": grouped(3, 4, [7], *WIDE_ANGLES, Fed(np.int64([[3, 1, 4]]), "bs"), do_rotary=1),
    "first positions": grouped(3, 0, [3, 3], *WIDE_ANGLES, POSITIONS, do_rotary=1),
    "sinks": grouped(3, 4, [7], None, None, None, Fed(random(1, 4, 3, 7), "__st"), random(4), softcap=2.0),
    "smooth": grouped(3, 6, [3, 3], smooth_softmax=1),
    "both ways": grouped(3, 0, [3, 2], causal=0),
}


def on_grid(*shape, dtype=u8, seed=0, scale=0.0625, zero=3):
    return Fed(levels(*shape, dtype=dtype, seed=seed), "n"), f32(scale), dtype(zero)


def softmax(*operands, since):
    message, feeds = own("QLinearSoftmax", *operands, axis=1)
    message.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", since))
    return message, feeds


def packed(bits, depth=40, block=16, zero=None, groups=None, weights=lambda array: array, **attrs):
    blocks = -(-depth // block)
    zeros = {"packed": levels(6, -(-blocks * bits // 8)), "float": random(6, blocks) + 4, None: None}[zero]
    stored = weights(levels(6, blocks, block * bits // 8)), random(6, blocks), zeros, groups, random(6)
    return own("MatMulNBits", tokens(width=depth), *stored, K=depth, N=6, bits=bits, block_size=block, **attrs)


WEIGHTS = levels(16, 5, dtype=i8, low=-60, high=60), abs(random(5)) / 50, levels(5, dtype=i8, low=-3, high=3)
ROWS = Fed(np.int64([[0, -1, 2], [4, 1, 7]]), "bs")
NIBBLES = levels(5, 40, dtype=i8, low=-8, high=8).astype(ml_dtypes.int4)
QUANTIZED = {
    "quantize": own("QuantizeLinear", tokens(), f32(0.001), np.uint16(30000)),
    "dequantize": own("DequantizeLinear", Fed(levels(3, 5, dtype=i8)), *WEIGHTS[1:], axis=1),
    "add": own("QLinearAdd", *on_grid(4, 50), *on_grid(4, 1, seed=1), f32(0.125), u8(7)),
    "mul": own("QLinearMul", *on_grid(4, 50, dtype=i8), *on_grid(4, 50, dtype=i8, seed=1), f32(0.25), i8(7)),
    "sigmoid": own("QLinearSigmoid", *on_grid(4, 50, zero=128), f32(1 / 256), None),
    "leaky": own("QLinearLeakyRelu", *on_grid(4, 50, dtype=i8), f32(0.125), i8(-7), alpha=0.25),
    "concat": own("QLinearConcat", f32(0.125), u8(7), *on_grid(4, 50), *on_grid(4, 9, scale=0.125, zero=7), axis=1),
    "where": own("QLinearWhere", random(50) > 0, *on_grid(4, 50), *on_grid(4, 50, scale=0.1), f32(0.125), u8(7)),
    "softmax": softmax(*on_grid(9, 3, 4, scale=0.02), f32(0.00399), u8(0), since=13),
    "flat softmax": softmax(*on_grid(9, 3, 4, scale=0.02), f32(1 / 256), u8(0), since=11),
    "signed softmax": softmax(*on_grid(30, 3, dtype=i8, scale=0.2), f32(1 / 256), i8(-128), since=13),
    "global pool": own("QLinearGlobalAveragePool", *on_grid(9, 2, 2, 8), f32(0.0625), u8(7), channels_last=1),
    "pool": own("QLinearAveragePool", *on_grid(2, 3, 7, 7), f32(0.0625), u8(7), kernel_shape=[2, 2], pads=[1, 0, 0, 1]),
    "pool of all": own("QLinearAveragePool", *on_grid(9, 8, 2, 2), f32(0.0625), u8(7), kernel_shape=[2, 2]),
    "gemm": own("QGemm", *on_grid(4, 16), *WEIGHTS, levels(5, dtype=i32, low=-99, high=99), f32(0.3), u8(99)),
    "gemm to floats": own("QGemm", *on_grid(16, 4), WEIGHTS[0].T, *WEIGHTS[1:], transA=1, transB=1, alpha=0.5),
    "dynamic": own("DynamicQuantizeMatMul", tokens(), *WEIGHTS, random(5)),
    "to floats": own("MatMulIntegerToFloat", Fed(levels(2, 16)), WEIGHTS[0], f32(0.1), WEIGHTS[1], u8(9), WEIGHTS[2]),
    "4 bits": packed(4, 32),
    "4 bits, new opset": packed(4, zero="packed", opset=21),
    "float zeros": packed(4, zero="float", opset=21),
    "groups": packed(4, 32, zero="float", groups=levels(32, dtype=i32, low=0, high=2)),
    "fed weights": packed(4, zero="packed", weights=Fed),
    "2 bits": packed(2, zero="packed"),
    "8 bits": packed(8, 64, 32),
    "8-bit data": packed(4, 72, 32, accuracy_level=4),
    "8-bit data and weights": packed(8, 64, 32, zero="packed", accuracy_level=4),
    "gather": own("GatherBlockQuantized", levels(5, 24), ROWS, random(5, 3), levels(5, 2), block_size=16),
    "gather bytes": own("GatherBlockQuantized", levels(5, 32), ROWS, random(5, 2), block_size=16, bits=8, opset=21),
    "gather int4": own("GatherBlockQuantized", NIBBLES, ROWS, random(5, 3), NIBBLES[:, :3], block_size=16),
    "gather in blocks": own("GatherBlockQuantized", NIBBLES, ROWS, random(5, 3), block_size=16, gather_axis=1),
}


@cases(LAYERS)
def test_layers(case):
    check_everywhere(*case)


@cases(ATTENTION)
def test_attention(case):
    check_everywhere(*case)


@cases(QUANTIZED)
def test_quantized(case):
    check_everywhere(*case)


def test_quantized_weights_stay_quantized():
    weights = levels(256, 8, 16), abs(random(256, 8))
    for opset, dtype in [(18, "int8"), (21, "uint4")]:
        message, _ = own("MatMulNBits", tokens(width=256), *weights, K=256, N=256, block_size=32, opset=opset)
        for model, wanted in [
            (gir.load(lowered(message)), dtype),
            (gir.convert(gir.load(message), "graphdef"), "int8"),
        ]:
            gir.optimize(model)
            tensors = [node.output.tensor for node in model.nodes() if node.output.tensor]
            assert [tensor.dtype.name for tensor in tensors if tensor.size == 256 * 256] == [wanted]
    assert "MatMulInteger" in gir.load(lowered(QUANTIZED["gemm"][0])).operator_counts()


def test_lowering_reaches_branches_and_functions_and_keeps_other_domains():
    message = onnx_model("""g (float[n,4] x, bool c) => (float[n,4] y) {
        y = If(c) <then_branch = t () => (float[n,4] a) { a = com.microsoft.BiasGelu(x, w) },
                   else_branch = e () => (float[n,4] b) { b = local.F(x) }> }
        <domain: "local", opset_import: ["": 18, "com.microsoft": 1]>
        F (p) => (q) { q = com.microsoft.BiasGelu(p, p) }""", w=random(4))  # fmt: skip
    message.opset_import.add(domain="com.microsoft", version=1)
    model = gir.load(message)
    gir.optimize(model, passes="inline to_standard_onnx")
    result = gir.to_message(model)
    assert b"com.microsoft" not in result.SerializeToString()
    feeds = {"x": random(2, 4), "c": np.array(True)}
    assert_same(run(result, feeds), run(message, feeds))
    kept = gir.load(single_node("mine::Gelu", tokens())[0])
    gir.optimize(kept, passes="to_standard_onnx")
    assert kept.opsets.keys() == {"", "mine"}


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (own("Attention", *PROJECTED, num_heads=2, do_rotary=1), "does not rotate"),
        (own("Attention", *PROJECTED, num_heads=2, of_a_later_release=1), "of_a_later_release"),
        (own("FusedConv", IMAGE, KERNEL, activation="Mish"), "its activation Mish"),
        (packed(4, 32, zero="packed", groups=np.zeros(32, i32)), "ignores its zero points"),
        (own("Inverse", Fed(random(2, 2))), "Inverse"),
    ],
)
def test_what_is_not_modelled_is_kept_and_refused(case, reason):
    model = gir.load(case[0])
    gir.optimize(model)
    assert gir.to_message(model).graph.node == case[0].graph.node
    with pytest.raises(gir.GirError, match=reason):
        lowered(case[0])


def test_the_runtimes_own_are_never_created():
    message, feeds = single_node("LayerNormalization", tokens(), VECTOR)
    model = gir.load(message)
    gir.optimize(model, opset=13)
    assert "LayerNormalization" not in model.operator_counts()
    assert_same(run(gir.to_message(model), feeds), run(message, feeds))


ONE = Fed(levels(1, 50)), f32(0.1), u8(3)


@pytest.mark.parametrize(
    ("case", "loops"),
    [
        (own("FusedConv", Fed(random(1, 3, 6, 6)), KERNEL, None, Fed(random(1, 4, 4, 4)), activation="Relu"), False),
        (own("SkipLayerNormalization", Fed(random(1, 3, 16)), Fed(random(1, 3, 16, seed=1)), VECTOR), False),
        (own("QLinearAdd", *ONE, *ONE, f32(0.25), u8(7)), False),
        (own("FusedConv", Fed(random(1, 3, 6, 6)), KERNEL, None, random(1, 4, 4, 4), activation="Relu"), False),
        (own("DynamicQuantizeMatMul", Fed(random(1, 16)), *WEIGHTS), True),
    ],
)
def test_a_batch_goes_through_unless_the_rows_would_meet(case, loops):
    message, feeds = case
    rows = [feeds, {name: x // 2 for name, x in feeds.items()}]
    model = gir.load(message)
    gir.optimize(model, input_shapes={name: (2, *x.shape[1:]) for name, x in feeds.items()})
    assert ("Loop" in model.operator_counts()) == loops
    got = run(gir.to_message(model), {name: np.concatenate([row[name] for row in rows]) for name in feeds})
    assert_same(got, [np.concatenate([run(message, row)[0] for row in rows])])


def test_the_statistics_of_a_large_image_keep_their_digits():
    x, ones = np.repeat(np.repeat(random(1, 3, 8, 8) + 9, 90, 2), 90, 3), np.ones(3, f32)
    # The convolution puts the channels last, where TensorFlow's sums are least exact.
    text = "g (float[n,3,h,w] x) => (float[n,3,h,w] y) { c = Conv(x, w) y = InstanceNormalization(c, s, s) }"
    message = onnx_model(text, w=np.eye(3, dtype=f32)[..., None, None], s=ones)
    model = gir.convert(gir.load(message), "graphdef", inputs_as="nhwc", outputs_as="nhwc")
    x = x.transpose(0, 2, 3, 1)
    exact = (x - x.mean((1, 2), float)) / np.sqrt(x.var((1, 2), float) + 1e-5) + 1
    np.testing.assert_allclose(run(gir.to_message(model), {"x": x}, ["y"])[0], exact, atol=2e-4)
