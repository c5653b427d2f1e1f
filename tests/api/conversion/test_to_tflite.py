"""Models without control flow, converted to TFLite. Each must allocate as it is, and run at several sizes."""

import itertools
from collections import Counter

import litert
import numpy as np
import onnx
import onnx.parser
import pytest
import referees

import gir


def onnx_model(inputs, body, outputs="y", **constants):
    """A constant is an array, or the shape of random weights."""
    message = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 19]> g ({inputs}) => ({outputs}) {{ {body} }}'
    )
    rng = np.random.default_rng(1)
    for name, value in constants.items():
        array = rng.normal(size=value).astype(np.float32) if type(value) is tuple else np.asarray(value)
        array = array.astype(np.float32) if array.dtype == float else array
        message.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return message


def converted(message, **options):
    return gir.convert(gir.load(message.SerializeToString()), "tflite", **options)


def check(message, *feeds, free=(6, 9), rtol=1e-4, atol=1e-5):
    """Returns how many operators of each type the result has."""
    model = converted(message)
    content, names = gir.to_bytes(model), [value.name for value in model.graph.inputs]
    litert.interpreter(content, xnnpack=True).allocate_tensors()
    for arrays in feeds or [litert.inputs_for(model, size) for size in free]:
        wanted = referees.run(message, dict(zip(names, arrays, strict=True)))
        for xnnpack in (False, True) if all(x.size for x in arrays) else (False,):  # It refuses empty tensors.
            for got, expected in zip(litert.run(content, arrays, xnnpack), wanted, strict=True):
                assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
                if got.dtype.kind == "f":
                    np.testing.assert_allclose(got, expected, rtol, atol)
                else:
                    np.testing.assert_array_equal(got, expected)
    return Counter(model.operator_counts())


def image(rank, is_free, channels=4):
    return f"float[{'n' if is_free else 2},{channels},{','.join(('hwd' if is_free else '787')[:rank])}] x"


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_convolutions(op_type, is_free):
    windows = [(3, 1, (1, 1), 1), (3, 2, (1, 1), 1), (4, 2, (1, 1), 1), (2, 2, (0, 0), 1), (3, 2, (0, 1), 1)]
    for rank, (kernel, stride, pads, dilation), groups in [
        *itertools.product((1, 2, 3), windows, [1]),
        *itertools.product((1, 2), [(3, 1, (2, 0), 2), (3, 2, (1, 1), 1)], (1, 2, 4)),
        (3, (2, 1, (0, 1), 2), 2),
    ]:
        attrs = f"strides={[stride] * rank}, pads={[pads[0]] * rank + [pads[1]] * rank}, dilations={[dilation] * rank}"
        attrs += f", output_padding={[1] * rank}" * (op_type == "ConvTranspose" and (kernel, stride) == (3, 2))
        shape = (8, 4 // groups) if op_type == "Conv" else (4, 8 // groups)
        body = f"c = {op_type}<{attrs}, group={groups}>(x, w, bias) y = Relu(c)"
        counts = check(onnx_model(image(rank, is_free), body, w=(*shape, *[kernel] * rank), bias=(8,)), atol=1e-4)
        assert counts["TRANSPOSE"] == 2 or groups > 1 or rank == 1


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize("op", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "])
def test_pools(op, is_free):
    for rank, (stride, pad, ceil) in itertools.product((1, 2, 3), [(1, 1, 0), (2, 1, 0), (2, 0, 1), (2, 1, 1)]):
        attrs = f"kernel_shape={[3] * rank}, strides={[stride] * rank}, pads={[pad] * 2 * rank}, ceil_mode={ceil}"
        check(onnx_model(image(rank, is_free), f"y = {op}{attrs}>(x)"))


def test_a_pool_after_a_relu_is_padded_with_zeros():
    pool = "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)"
    assert check(onnx_model(image(2, True), f"r = Relu(x) {pool}"))["PAD"] == 1
    assert check(onnx_model(image(2, True), f"r = Tanh(x) {pool}"))["PADV2"] == 1


def test_activations_and_biases_are_fused_across_reshapes():
    body = "a = Conv(x, v) r = Relu(a) c = Conv(r, w) y = Relu(c)"
    counts = check(onnx_model("float[n,4,9] x", body, v=(5, 4, 3), w=(2, 5, 3)))
    assert counts["CONV_2D"] == 2 and not counts["RELU"] and counts["RESHAPE"] <= 2
    body = 'p = Einsum<equation="abc,cde->abde">(x, w) s = Add(p, bias) y = Relu(s)'
    counts = check(onnx_model("float[n,5,4] x", body, w=(4, 2, 3), bias=(2, 3)))
    assert counts.keys() == {"FULLY_CONNECTED", "RESHAPE"}
    body = "p = MatMul(x, w) r = Reshape(p, shape) y = Add(r, bias)"
    assert check(onnx_model("float[2,4] x", body, w=(4, 6), shape=[3, 4], bias=(4,)))["ADD"] == 1


def test_a_spelled_out_gelu_is_one_operator():
    body = "d = Div(x, root) e = Erf(d) s = Add(e, one) m = Mul(x, s) y = Mul(m, half)"
    assert check(onnx_model("float[n,8] x", body, root=2**0.5, one=1.0, half=0.5)) == {"GELU": 1}
    assert "GELU" not in check(onnx_model("float[n,8] x", body, root=1.5, one=1.0, half=0.5))


@pytest.mark.parametrize(
    "gate", ["s = Add(x, three) c = Clip(s, zero, six) g = Div(c, six)", "g = HardSigmoid<alpha=0.16666667>(x)"]
)
def test_a_spelled_out_hard_swish_is_one_operator(gate):
    message = onnx_model("float[n,8] x", f"{gate} y = Mul(x, g)", three=3.0, zero=0.0, six=6.0)
    message.opset_import[0].version = 13
    assert check(message) == {"HARD_SWISH": 1}


@pytest.mark.parametrize("name", ["Erf", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"])
def test_formulas_keep_their_digits(name):
    sizes = np.concatenate([np.logspace(-20, 1.9, 200), np.linspace(0, 5, 201), [1 + 1e-6, 1 - 1e-6]])
    sizes = np.append(sizes, [] if name in ("Sinh", "Cosh") else [1e4, 1e19, 1e30])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    x = x[abs(x) != 1] if name == "Atanh" else x
    # XNNPACK's logarithm has an absolute error near 1.
    check(onnx_model("float[n] x", f"y = {name}(x)"), [x], rtol=5e-6, atol=2e-7 * (name in ("Asinh", "Atanh")))


@pytest.mark.parametrize("dtype", ["int64", "int32", "int8", "uint8", "uint32"])
def test_integer_arithmetic_is_exact(dtype):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    shifts = rng.integers(0, info.bits, 60).astype(dtype)
    some = [*(rng.integers(info.min, info.max, 60, dtype) >> shifts), info.min, info.min + 1, info.max, 0, 1, 2, 3]
    x, z = np.array(
        [(p, q) for p in some for q in (*some, -1 * bool(info.min)) if q and (p, q) != (info.min, -1)], dtype
    ).T.copy()
    ops = ["Div", "Mod", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Add", "Mul", "Less", "Max"]
    ops += ["Mod<fmod=1>"] * (dtype != "int64")  # ONNX Runtime goes through float64.
    body = " ".join(f"y{i} = {op}(x, z)" for i, op in enumerate(ops)) + " a = Abs(x) s = Sign(x) c = BitwiseNot(x)"
    outputs = ", ".join([*(f"y{i}" for i in range(len(ops))), *"asc"])
    check(onnx_model(f"{dtype}[n] x, {dtype}[n] z", body, outputs), [x, z])


def test_powers_of_int64():
    x, z = np.array([(p, q) for p in (-3, -1, 0, 1, 2) for q in (0, 1, 2, 7, 33)] + [(-1, 101), (2, 52)]).T.copy()
    check(onnx_model("int64[n] x, int64[n] z", "y = Pow(x, z) c = Pow(x, three)", "y, c", three=3), [x, z])


@pytest.mark.parametrize(
    ("inputs", "body", "constants"),
    [
        ("float[n,2,1,3,2,2,2] x, float[2,3,3,1,1,2] z", "y = Add(x, z)", {}),
        ("float[n,1,2,1,2] x, float[3,1,2,1] z", "y = Less(x, z)", {}),
        ("float[n,m,2,3,2] x, float[n,m,2,1,2] z", "y = Greater(x, z)", {}),
        ("bool[2,1,2,1,2,1] c, float[2,2,2,2,2,2] x, float[2] z", "y = Where(c, x, z)", {}),
        ("float[n,2,3,2,1,2,3] x", "y = Transpose<perm=[0,2,3,4,1,6,5]>(x)", {}),
        ("float[n,2,3,2,2,2,3] x", "y = Transpose<perm=[6,5,4,3,2,1,0]>(x)", {}),
        ("float[n,1,2,2,3,4] x, float[3,1,2,4,2] z", "y = MatMul(x, z)", {}),
        ("float[n,2,3,2,2,4] x", "y = Slice(x, s, e, a)", {"s": [1, 1], "e": [3, 9], "a": [2, 5]}),
        ("float[n,2,3,2,2,4] x", "y = Pad(x, p)", {"p": [0, 1, 0, 0, 0, 2, 1, 0, 0, 0, 0, -1]}),
        ("float[n,m] x", 'y = Pad<mode="reflect">(x, p)', {"p": [2, 1, 0, 3]}),
        ("float[n,m] x", 'y = Pad<mode="edge">(x, p)', {"p": [2, 1, 0, 3]}),
        ("float[n,m] x", "y = Size(x)", {}),
        ("float[n,m,3] x", "y = Softmax<axis=1>(x)", {}),
        ("float[n,m] x", "v, y = TopK<axis=0, largest=0>(x, k)", {"k": [4]}),
        ("int64[n,m] x", "y = ArgMin<axis=1, select_last_index=1>(x)", {}),
        ("int32[n,3] x, int32[3,m] z", "y = MatMul(x, z)", {}),
        ("float[n,n,3] x, float[3,m] z", 'y = Einsum<equation="iij,jk->i">(x, z)', {}),
        ("float[n,m,2,3] x", 'y = Einsum<equation="abcd,decf->abfe">(x, w)', {"w": (3, 4, 2, 5)}),
        ("float[n,2,m] x", 'y = Einsum<equation="abc,bd->acd">(x, w)', {"w": (2, 4)}),
        ("float[n,2,3] x", 'y = Einsum<equation="abc,bcd->abd">(x, w)', {"w": (2, 3, 4)}),
        ("float[n,3] x", 'y = Einsum<equation="ab,b->a">(x, w)', {"w": (3,)}),
        ("int64[n,2] x", "v, f, y = Unique<axis=0>(x)", {}),
        ("float[n,4] x, int64[n,2] i", "y = GatherElements<axis=1>(x, i)", {}),
        ("double[n,4] x, int64[2] i", "g = Gather(x, i) y = Transpose(g)", {}),
        ("uint64[n] x", "s = Add(x, x) y = Cast<to=6>(s)", {}),
        ("float[n,8,h,w] x", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)', {}),
        ("float[n,5,h,w] x", "y = LRN<size=3>(x)", {}),
        ("float[n,3,h,w] x", 'y = Resize<mode="linear">(x, , s)', {"s": [1.0, 1, 2, 3]}),
        ("float[n,3,h,w] x", 'y = Resize<mode="nearest">(x, , s)', {"s": [1.0, 1, 2, 2]}),
        ("float[n,3,h,w] x", 'y = Resize<mode="cubic">(x, , s)', {"s": [1.0, 1, 1.5, 0.75]}),
    ],
)
def test_what_the_kernels_lack_is_spelled_out(inputs, body, constants):
    check(onnx_model(inputs, body, **constants), free=(6, 7))


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatters(reduction):
    model = onnx_model("float[n,3,2] x, int64[k,2] i, float[k,2] u", f'y = ScatterND<reduction="{reduction}">(x, i, u)')
    x, updates = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in [(4, 3, 2), (3, 2)])
    indices = np.array([[0, 1], [-1, 2], [0, 1] if reduction != "none" else [2, -3]])
    if reduction in ("max", "min"):
        x[1, 1] = np.inf, -np.inf
    check(model, [x, indices, updates], [x, indices[:0], updates[:0]])


@pytest.mark.parametrize("size", ["5", "n"])
def test_slices_clamp_their_bounds(size):
    bounds = [-(2**63), -7, -2, 0, 2, 7, 2**63 - 1]
    cuts = list(itertools.product(bounds[1:-1], bounds[:-1], (-2,))) + list(itertools.product(bounds, bounds, (1, 2)))
    cuts = [cut for cut in cuts if cut[2] > 0 or cut[0] > -7]
    constants = {f"{name}{i}": [n] for i, cut in enumerate(cuts) for name, n in zip("set", cut, strict=True)}
    body = " ".join(f"y{i} = Slice(x, s{i}, e{i}, a, t{i})" for i in range(len(cuts)))
    outputs = ", ".join(f"y{i}" for i in range(len(cuts)))
    check(onnx_model(f"float[2,{size}] x", body, outputs, a=[1], **constants), free=(5, 9, 1))


def test_empty_results_can_be_fetched():
    ranges = onnx_model("int64 a, int64 z, int64 step", "y = Range(a, z, step)")
    check(ranges, *([*map(np.array, given)] for given in [(0, 5, 2), (5, 0, 1), (0, 5, -1), (5, 0, -2)]))
    check(onnx_model("float[n] x", "y = NonZero(x)"), [np.zeros(3, "f")], [np.ones(3, "f")])
    expands = onnx_model("float[1,2] x, int64[2] s", "y = Expand(x, s)")
    check(expands, *([np.ones((1, 2), "f"), np.array([rows, 1])] for rows in (0, 3)))


def test_a_product_along_an_empty_axis_keeps_its_bias():
    check(onnx_model("float[2,k] x, float[k,3] z", "y = Gemm(x, z, bias)", bias=(3,)), free=(4, 0))


@pytest.mark.parametrize("test", ["t = IsNaN(p)", "top = ReduceMax(s, last) t = Equal(top, hidden)"])
def test_a_row_that_is_all_masked_is_found(test):
    body = f"m = Where(seen, zero, hidden) s = Add(x, m) p = Softmax(s) {test} y = Where(t, zero, p)"
    message = onnx_model("float[n,2,3] x, bool[2,3] seen", body, zero=0.0, hidden=-np.inf, last=[-1])
    check(message, [np.float32(np.arange(12).reshape(2, 2, 3)), np.array([[True, False, True], [False] * 3])])


def test_a_mask_that_nothing_tests_is_just_added():
    body = "m = Where(seen, zero, hidden) s = Add(x, m) y = Softmax(s)"
    model = converted(onnx_model("float[n,2,3] x, bool[2,3] seen", body, zero=0.0, hidden=-np.inf))
    assert model.operator_counts() == {"SELECT_V2": 1, "ADD": 1, "SOFTMAX": 1}


def test_a_gelu_whose_parts_have_other_readers():
    body = "h = Mul(x, root) e = Erf(h) g = Add(e, one) p = Mul(x, g) y = Mul(p, half) z = Sub(g, h)"
    check(onnx_model("float[n,3] x", body, "y, z", root=0.5**0.5, one=1.0, half=0.5))


def test_division_by_zero_does_not_stop_the_model():
    body = "q = Div(x, z) y = Floor(q) r = Sqrt(z) s = Reciprocal(r)"
    content = gir.to_bytes(converted(onnx_model("float[2] x, float[2] z", body, "y, s")))
    got = litert.run(content, [np.float32([1, 3]), np.float32([0, 4])], xnnpack=True)
    np.testing.assert_allclose(got, [[np.inf, 0], [np.inf, 0.5]])


def test_sizes_are_computed_in_int32():
    body = """s = Shape(x) n = Gather(s, first) m = Gather(s, second) twice = Mul(m, two)
        t = Concat<axis=0>(twice, n, two) y = Reshape<allowzero=1>(x, t)"""
    assert "CAST" not in check(onnx_model("float[n,m,4] x", body, first=[0], second=[1], two=[2]))


@pytest.mark.parametrize(
    ("inputs", "body", "shapes"),
    [
        ("float[n,c,h,v] x", "a = Conv(x, w) y = Conv<strides=[2,2]>(a, w)", [[1, 3, 5, 5]]),
        ("float[n,h,v] x", "y = Reshape(x, rows)", [[1, 28, 28]]),
        ("float[n,3,h,v] x, float[n,3,p,q] z", "a = Conv(x, w) y = Concat<axis=1>(z, a)", [[1, 3, 3, 3], [1, 3, 1, 1]]),
        ("float[n,3,h,v] x", "y = SpaceToDepth<blocksize=4>(x)", [[1, 3, 4, 4]]),
    ],
)
def test_free_sizes_begin_where_the_model_allocates(inputs, body, shapes):
    lite = litert.interpreter(gir.to_bytes(converted(onnx_model(inputs, body, w=(3, 3, 3, 3), rows=[-1, 784]))))
    lite.allocate_tensors()
    assert [details["shape"].tolist() for details in lite.get_input_details()] == shapes
    assert all(-1 in details["shape_signature"] for details in lite.get_input_details())


def test_weights_that_are_listed_as_inputs_become_constants():
    message = onnx_model("float[1,2] x, float[2,3] w, float[3] c", "p = MatMul(x, w) y = Add(p, c)", w=(2, 3), c=(3,))
    with pytest.warns(match="those of 'w', 'c' are constants"):
        assert [value.name for value in converted(message).graph.inputs] == ["x"]


def test_any_other_default_needs_a_choice():
    message = onnx_model("float[2] x, float[2] w", "y = Add(x, w)", w=(2,))
    with pytest.raises(gir.GirError, match="default for 'w'; --freeze-defaults"):
        converted(message)
    assert [value.name for value in converted(message, freeze_defaults=True).graph.inputs] == ["x"]
    with pytest.warns(match="'w' must be fed"):
        assert [value.name for value in converted(message, inputs=["x", "w"]).graph.inputs] == ["x", "w"]


def test_inputs_of_unknown_rank():
    body = "p = Gemm(x, w) e = Unsqueeze(z, last) r = Relu(e) y = ReduceSum<keepdims=0>(r)"
    message = onnx_model("float[] x, float[] z", body, "p, y", w=(3, 2), last=[-1])
    assert [value.shape and value.rank for value in converted(message).graph.inputs] == [2, None]
    check(message, *([np.ones((2, 3), "f"), np.ones(shape, "f")] for shape in [(3,), (2, 2, 2)]))


def test_a_file_in_which_no_rank_is_known_is_not_taken_for_one_of_scalars():
    content = gir.to_bytes(converted(onnx_model("float[] x", "y = Sin(x)")))
    assert gir.load(content).graph.inputs[0].shape is None
    np.testing.assert_allclose(litert.run(content, [x := np.ones((2, 3), "f")])[0], np.sin(x), rtol=1e-6)


def test_rows_of_text_are_gathered():
    content = gir.to_bytes(converted(onnx_model("string[n,2] x", "y = Gather(x, i)", i=[1])))
    assert litert.run(content, [np.array([[b"a", b"b"], [b"c", b"d"]], object)])[0].tolist() == [[b"c", b"d"]]


def test_a_refusal_does_not_blame_the_model_for_float64():
    with pytest.raises(gir.GirError, match=r"MatMulInteger.*exact answers need float64"):
        converted(onnx_model("uint8[2,3] x, uint8[3,4] z", "y = MatMulInteger(x, z)"))


def test_float64_arithmetic_is_refused():
    with pytest.raises(gir.GirError, match=r"Exp.*TFLite cannot compute it on float64"):
        converted(onnx_model("double[2] x", "y = Exp(x)"))
