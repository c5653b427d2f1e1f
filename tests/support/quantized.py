"""Small models that are worth quantizing, and what ONNX Runtime makes of a result."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from referees import onnx_model, random

import gir


def weights(*shape, seed=0, inputs=None):
    return random(*shape, seed=seed) * np.float32((inputs or shape[0]) ** -0.5)


def loaded(text, opset=18, **initializers):
    return gir.load(onnx_model(text, opset, **initializers))


def perceptron(opset=18):
    return loaded(
        """g (float[n,128] x) => (float[n,64] y) {
            [first] a = Gemm<transB=1>(x, v, b)  r = Relu(a)  [last] y = MatMul(r, w) }""",
        opset,
        v=weights(256, 128, inputs=128),
        b=random(256),
        w=weights(256, 64),
    )


def block():
    """A transformer's, whose norm has a few outlying channels."""
    gain = np.ones(128, np.float32)
    gain[::40] = 40
    return loaded(
        """g (int64[n,t] ids) => (float[n,t,128] y) {
            [table] e = Gather(table, ids)  h = LayerNormalization(e, gain, shift)
            [up] u = MatMul(h, v)  a = Add(u, b)  t = Tanh(a)
            [down] d = MatMul(t, w)  c = Add(d, shift)  s = Add(c, e)  y = LayerNormalization(s, ones, shift) }""",
        table=random(500, 128),
        gain=gain,
        ones=np.ones(128, np.float32),
        shift=random(128) / 10,
        v=weights(128, 256) / gain[:, None],
        b=random(256) / 10,
        w=weights(256, 128),
    )


def network():
    """Convolutions with a pool, a depthwise one and a residual, whose channels differ widely in range."""
    spread = np.geomspace(0.03, 10, 48, dtype=np.float32)
    return loaded(
        """g (float[n,32,h,w] x) => (float[n,48,?,?] y) {
            [one] a = Conv<pads=[1,1,1,1]>(x, u, b)  r = Relu(a)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
            [depthwise] d = Conv<pads=[1,1,1,1], group=48>(p, k)  q = Relu(d)
            [two] c = Conv<pads=[1,1,1,1]>(q, v, b)  s = Add(c, p)  t = Relu(s)
            [three] z = Conv<pads=[1,1,1,1]>(t, w)  y = Clip(z, zero, six) }""",
        u=weights(48, 32, 3, 3, inputs=288) * spread[:, None, None, None],
        b=random(48) * spread / 10,
        k=weights(48, 1, 3, 3, inputs=9),
        v=weights(48, 48, 3, 3, inputs=432) * spread[:, None, None, None] / spread[:, None, None],
        w=weights(48, 48, 3, 3, inputs=432, seed=1) / spread[:, None, None],
        zero=np.float32(0),
        six=np.float32(6),
    )


def noise(*shape, count=8, seed=0):
    return [{"x": random(*shape, seed=seed + 1000 + k)} for k in range(count)]


def texts(count=8, seed=0, words=500):
    rng = np.random.default_rng(seed)
    return [{"ids": rng.integers(words, size=(1, rng.integers(40, 80)))} for _ in range(count)]


def session(model, saved=None, optimized=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.optimized_model_filepath = 4, 1, saved or ""
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(gir.to_bytes(model), options)


def answers(model, samples, output=0, optimized=True):
    runner = session(model, optimized=optimized)
    results = [runner.run(None, sample)[output] for sample in samples]
    return np.concatenate([y.reshape(-1, y.shape[-1]) for y in results]).astype(np.float64)


def real_error(original, result, samples, output=0):
    wanted = answers(original, samples, output)
    return np.linalg.norm(answers(result, samples, output) - wanted) / np.linalg.norm(wanted - wanted.mean(0))


def deployed(model):
    """The operators that ONNX Runtime really runs."""
    with tempfile.TemporaryDirectory() as folder:
        session(model, path := str(Path(folder, "optimized.onnx")))
        return Counter(node.op_type for node in onnx.load(path).graph.node)


def quantized(original, samples, **keywords):
    """A result that is valid and standard, and its report."""
    model = original.copy()
    report = gir.quantize(model, samples, **{"interpret": True, **keywords})
    onnx.checker.check_model(message := gir.to_message(model), full_check=True)
    assert {node.domain for node in message.graph.node} == {""}
    return model, report
