"""Building small models with the real frameworks, and checking gir against what those compute.

TensorFlow is imported on first use, so that tests of ONNX alone start quickly.
"""

import functools

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from releases import needs_pinned

import gir
from gir.evaluate import interpreter
from gir.sizes import Size


@functools.cache
def tensorflow():
    import tensorflow.compat.v1 as tf

    return tf


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def onnx_model(text, opset=18, ir_version=None, **initializers):
    """A model from a graph in ONNX's text syntax, such as `g (float[n,3] x) => (float[n,3] y) { y = Relu(x) }`."""
    if opset > onnx.defs.onnx_opset_version():
        needs_pinned("onnx", f"it lacks opset {opset}")
    ir_version = ir_version or max(7, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    model = onnx.parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]>\n{text}')
    arrays = (onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in initializers.items())
    model.graph.initializer.extend(arrays)
    return model


def tf_graph(build, **inputs):
    """A GraphDef whose outputs `y`, `y_1`, ... are `build(tf, *placeholders)`. Inputs: arrays or (dtype, shape)."""
    tf = tensorflow()
    with tf.Graph().as_default() as graph:
        specs = {name: (v.dtype, v.shape) if isinstance(v, np.ndarray) else v for name, v in inputs.items()}
        results = build(tf, *(tf.placeholder(*spec, name=name) for name, spec in specs.items()))
        for result in tf.nest.flatten(results):
            tf.identity(result, name="y")
    return graph.as_graph_def()


def output_names(message):
    if isinstance(message, onnx.ModelProto):
        return [value.name for value in message.graph.output]
    return [node.name for node in message.node if node.name == "y" or node.name.removeprefix("y_").isdecimal()]


def run(message, feeds, outputs=None):
    """The answers of ONNX Runtime or TensorFlow, with their own optimizers off."""
    return runner(message, outputs)(feeds)


def runner(message, outputs=None, optimizing=False):
    """Like `run`, as a function of the feeds. If `optimizing`, the runtime is set up as users have it."""
    outputs = outputs or output_names(message)
    if isinstance(message, onnx.ModelProto):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        if not optimizing:
            options.enable_mem_reuse = False  # That takes sizes of one name for equal, on some plans.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return functools.partial(onnxruntime.InferenceSession(message.SerializeToString(), options).run, outputs)
    tf = tensorflow()
    with tf.Graph().as_default():
        tf.import_graph_def(message, name="")
        session = tf.Session(config=None if optimizing else tf_config())
    return lambda feeds: session.run(list(map(_tensor, outputs)), {_tensor(name): v for name, v in feeds.items()})


def tf_config():
    tf = tensorflow()
    config = tf.ConfigProto(allow_soft_placement=True, operation_timeout_in_ms=60_000)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return config


def _tensor(name):
    return name if ":" in name else f"{name}:0"


def is_close(got, wanted, tolerance):
    """Elementwise. Beside its own size, each may be off by a share of a typical element's: never of the largest's."""
    tiny = np.finfo(wanted.dtype).tiny if wanted.dtype in (np.float32, np.float64) else 0  # Some kernels flush these.
    got, wanted = (np.asarray(x, np.complex128 if wanted.dtype.kind == "c" else np.float64) for x in (got, wanted))
    magnitudes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
    typical = np.quantile(magnitudes, 0.5, method="lower") if magnitudes.size else 0
    with np.errstate(all="ignore"):
        return np.isclose(got, wanted, rtol=10 * tolerance, atol=2 * tolerance * typical + float(tiny), equal_nan=True)


def assert_same(got, wanted, tolerance=1e-5, signed=False):
    """If `signed`, a zero must keep its sign."""
    for a, b in zip(got, wanted, strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if b.dtype.kind in "fc":
            close = is_close(a, b, max(tolerance, 1e-3 if b.dtype == np.float16 else 0))
            assert close.all(), f"{a[~close]} in place of {b[~close]}"
        else:
            np.testing.assert_array_equal(a, b)
        if signed and b.dtype.kind == "f":
            assert (np.signbit(a) == np.signbit(b))[(a == 0) & (b == 0)].all(), "a zero changed its sign"


# Between 0 and -0 these choose by the element's place in the tensor, or differently in each runtime.
_EITHER_ZERO = "Max Min Maximum Minimum Relu Relu6 Clip Selu Celu Where Xlogy Xdivy GridSample LeakyRelu"


def settles_zeros(*messages):
    return not any(gir.load(message).operator_counts().keys() & _EITHER_ZERO.split() for message in messages)


def check_meaning(message, feeds, tolerance=1e-5):
    """gir's evaluators give the referee's answers, and its inferred types agree with them. Returns those types."""
    wanted = run(message, feeds)
    graph = gir.load(message).graph
    fetches = [graph.value(name) for name in output_names(message)]
    got = interpreter.run(graph, {graph.value(n): v for n, v in feeds.items()}, fetches)
    assert_same(got, wanted, tolerance, settles_zeros(message))
    actual = {
        dim: size
        for name, array in feeds.items()
        for dim, size in zip(graph.value(name).shape or (), np.shape(array), strict=False)
        if isinstance(dim, Size)
    }
    for value, answer in zip(fetches, map(np.asarray, wanted), strict=True):
        assert value.dtype.numpy == answer.dtype
        assert value.shape is not None, f"no rank inferred for {value.name}"
        for dim, size in zip(value.shape, answer.shape, strict=True):
            concrete = gir.sizes.substitute(dim, actual)
            assert isinstance(concrete, Size) or concrete == size, f"{value.type} for {answer.shape}"
    return [value.type for value in fetches]


def check_optimize(message, *feed_sets, tolerance=1e-5, signed=True, **options):
    """Optimize, check the answers with the referee on each set of feeds, and return the operators that are left."""
    model = gir.load(message)
    if not isinstance(message, onnx.ModelProto):
        options.setdefault("outputs", output_names(message))
    gir.optimize(model, **options)
    result = gir.to_message(model)
    signed = signed and settles_zeros(message) and not options.get("fast_math")
    for feeds in feed_sets:
        outputs = list(options.get("outputs", ())) or None
        assert_same(run(result, feeds, outputs), run(message, feeds, outputs), tolerance, signed)
    return dict(model.operator_counts())


def check_convert(message, *feed_sets, tolerance=1e-5, opset=18):
    """Convert to the other framework, check the answers in both referees, and return the result's operators."""
    outputs = output_names(message)
    if isinstance(message, onnx.ModelProto):
        converted, rename = gir.convert(gir.load(message), "graphdef"), str
    else:
        converted, rename = gir.convert(gir.load(message), "onnx", outputs=outputs, opset=opset), _tensor
    result = gir.to_message(converted)
    if isinstance(result, onnx.ModelProto):
        onnx.checker.check_model(result, full_check=True)
    for feeds in feed_sets:
        got = run(result, {rename(name): value for name, value in feeds.items()}, list(map(rename, outputs)))
        assert_same(got, run(message, feeds), tolerance, settles_zeros(message, result))
    return dict(converted.operator_counts())
