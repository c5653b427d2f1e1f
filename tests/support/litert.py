"""TFLite's interpreter as a referee, and small models for it."""

import importlib
import importlib.util
import warnings

import numpy as np

import gir

_MODULE = (
    "ai_edge_litert.interpreter" if importlib.util.find_spec("ai_edge_litert") else "tensorflow.lite.python.interpreter"
)


def interpreter(content, xnnpack=False):
    module = importlib.import_module(_MODULE)
    kernels = module.OpResolverType["AUTO" if xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"]
    with warnings.catch_warnings(action="ignore"):
        return module.Interpreter(model_content=content, experimental_op_resolver_type=kernels)


def run(model, arrays, xnnpack=False):
    """The outputs of the first subgraph, for inputs in its order."""
    lite = interpreter(model if isinstance(model, bytes) else gir.to_bytes(model, "tflite"), xnnpack)
    fed = [(details["index"], np.asarray(x)) for details, x in zip(lite.get_input_details(), arrays, strict=True)]
    for index, array in fed:
        lite.resize_tensor_input(index, array.shape)
    lite.allocate_tensors()
    for index, array in fed:
        lite.set_tensor(index, array)
    lite.invoke()
    return [lite.get_tensor(details["index"]) for details in lite.get_output_details()]


def caller(content, xnnpack=False):
    """A function from inputs by name to the outputs in order. Every call goes to the same interpreter."""
    lite = interpreter(content, xnnpack)
    runner = lite.get_signature_runner()
    keys = {details["index"]: key for key, details in runner.get_output_details().items()}
    order, inputs = [keys[details["index"]] for details in lite.get_output_details()], runner.get_input_details()

    def call(feeds):
        results = runner(**{key: np.asarray(feeds[key.removesuffix(":0")]) for key in inputs})
        return [results[key] for key in order]

    return call


def meets_nothing(content, feeds):
    """Whether a tensor inside the model is empty on these inputs."""
    lite = interpreter(content)
    runner = lite.get_signature_runner()
    runner(**{key: np.asarray(feeds[key.removesuffix(":0")]) for key in runner.get_input_details()})
    return any(0 in details["shape"] for details in lite.get_tensor_details())


def inputs_for(model, free=2):
    """Floats around zero, the whole range of narrow integers, and wide ones that can be indices or divisors."""
    rng = np.random.default_rng(0)

    def draw(value):
        shape, dtype = [size if isinstance(size, int) else free for size in value.shape], value.dtype.numpy
        if dtype.kind in "fb":
            return np.asarray(rng.normal(size=shape) > 0 if dtype.kind == "b" else rng.normal(size=shape), dtype)
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize < 4 else (1, 3)
        return np.asarray(rng.integers(low, high, shape), dtype)

    return [draw(value) for value in model.graph.inputs]


def weights(*shape, dtype="float32", scale=0.5):
    """A constant in the text form."""
    values = np.random.default_rng(sum(shape) + len(shape)).normal(size=shape) * scale
    return f"{dtype}[{','.join(map(str, shape))}] {values.astype(dtype).ravel().tolist()}"


def levels(*scales, zero=0, axis=0):
    return f"[float32[{len(scales)}] {list(scales)}, int64[{len(scales)}] {zero}, {axis}]"


def parse(inputs, body, outputs="y", rest=""):
    return gir.parse(f"model tflite\ngraph({inputs}) {{\n{body}\nreturn {outputs}\n}}\n{rest}")
