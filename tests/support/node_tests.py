"""ONNX's own tests of single operators, and what gir must get right on each.

A check returns "right", or the reason why gir declined. It raises if gir is wrong.
"""

import functools
import warnings

import litert
import numpy as np
import onnx
import referees
from onnx import numpy_helper

import gir
from gir.ir.model import NEWEST_OPSET
from gir.passes.translate.refusals import Unsupported

RIGHT = "right"


@functools.cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def round_trip(case):
    data = case.model.SerializeToString()
    assert gir.to_bytes(gir.load(data)) == data, "the bytes changed"
    return RIGHT


def fold(case):
    """With its inputs made constant, it folds to the expected values or is left alone."""
    inputs, expected = _data(case)
    if not all(isinstance(x, np.ndarray) for x in inputs):
        return "an input is not a tensor"
    message = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph = message.graph
    graph.initializer.extend(numpy_helper.from_array(x, info.name) for x, info in zip(inputs, graph.input, strict=True))
    del graph.input[:]
    model = gir.load(message)
    gir.optimize(model)
    values = [pin.value for pin in model.graph.outputs]
    for value, wanted in zip(values, expected, strict=True):
        if isinstance(wanted, np.ndarray):
            assert not value.type.contradicts(gir.Tensor.of(wanted).type), f"{value.type} for {wanted.shape}"
    verdict = _judge(case, [value.tensor and value.tensor.numpy() for value in values])
    return ", ".join(sorted(model.operator_counts())) or verdict


def convert(case):
    """Converted to TensorFlow, it gives the expected values or is refused."""
    inputs, _ = _data(case)
    try:
        model = gir.convert(gir.load(case.model), "graphdef")
    except Unsupported as refusal:
        node, reason = next(iter(refusal.nodes.items()))
        return f"{node.op_type}: {reason}"
    except gir.GirError as refusal:
        return str(refusal)
    signature = model.signatures["serving_default"]
    feeds = {signature.inputs[info.name].value.name: x for info, x in zip(case.model.graph.input, inputs, strict=True)}
    fetches = [signature.outputs[info.name].value.name for info in case.model.graph.output]
    results = referees.run(gir.to_message(model), feeds, fetches)
    return _judge(case, [np.asarray(got, object if isinstance(got, bytes) else None) for got in results])


def to_tflite(case):
    """Converted to TFLite, it gives the expected values with and without XNNPACK, or is refused."""
    inputs, _ = _data(case)
    try:
        content = gir.to_bytes(model := gir.convert(gir.load(case.model), "tflite"))
    except Unsupported as refusal:
        node, reason = next(iter(refusal.nodes.items()))
        return f"{node.op_type}: {reason}"
    except gir.GirError as refusal:
        return str(refusal)
    if any(x.dtype.type.__module__ != "numpy" or x.dtype.kind in "OUS" for side in _data(case) for x in side):
        return "the runtime cannot be fed"
    # XNNPACK refuses empty tensors, and without AVX-512 its logarithm of an infinity or a NaN is finite.
    loses_infinities = "LOG" in model.operator_counts() and not all(np.isfinite(x).all() for x in inputs)
    ways = (True, False) if all(x.size for x in inputs) and not loses_infinities else (False,)
    verdicts = [_judge(case, [*map(_unsaturated, litert.run(content, inputs, xnnpack))]) for xnnpack in ways]
    return verdicts[-1]


def _unsaturated(x):
    """LiteRT's plain arithmetic stops at the last finite float."""
    return np.where(abs(x) == np.finfo(x.dtype).max, np.copysign(np.inf, x), x) if x.dtype == np.float32 else x


def lower(case, opset):
    """Moved to an old opset, with its axes and sizes made constant, it is valid and right there, or is refused."""
    message = onnx.ModelProto.FromString(case.model.SerializeToString())
    feeds = {info.name: x for info, x in zip(message.graph.input, _data(case)[0], strict=True)}
    try:
        _judge(case, referees.run(message, feeds))
    except Exception:
        if any(each.domain for each in message.opset_import) or message.opset_import[0].version <= NEWEST_OPSET:
            return "the runtime does not run the original"
    for info in message.graph.input[1:]:
        if isinstance(x := feeds[info.name], np.ndarray) and x.dtype.kind == "i" and x.ndim < 2:
            message.graph.initializer.append(numpy_helper.from_array(feeds.pop(info.name), info.name))
            message.graph.input.remove(info)
    model = gir.load(message)
    if model.opsets.get("", 0) <= opset:
        return "it is no newer"
    try:
        if gir.modify(model, opset=opset).notes:
            return "the runtime has no kernel"
    except Unsupported as refusal:
        node, reason = next(iter(refusal.nodes.items()))
        return f"{node.op_type}: {reason}"
    onnx.checker.check_model(message := gir.to_message(model), full_check=True)
    if not all(isinstance(x, np.ndarray) and x.dtype.isbuiltin for side in _data(case) for x in side):
        return "the runtime cannot be fed"
    return _judge(case, referees.run(message, feeds))


CHECKS = {"round_trip": round_trip, "fold": fold, "convert": convert, "tflite": to_tflite}
CHECKS |= {f"opset_{opset}": functools.partial(lower, opset=opset) for opset in (9, 10, 12)}


def _data(case):
    def plain(x):
        x = numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
        return np.asarray(x) if isinstance(x, np.generic | int | float) else x

    return [list(map(plain, side)) for side in case.data_sets[0]]


def _judge(case, results):
    """A few tests expect more than ONNX Runtime gives; to side with the runtime is neither right nor wrong."""
    inputs, expected = _data(case)
    try:
        for got, wanted in zip(results, expected, strict=True):
            _assert_expected(case, got, wanted)
    except AssertionError as mismatch:
        feeds = {info.name: x for info, x in zip(case.model.graph.input, inputs, strict=True)}
        try:
            for got, wanted in zip(results, referees.run(case.model, feeds), strict=True):
                _assert_expected(case, got, wanted)
        except Exception:
            raise mismatch from None
        return "it misses the expected values just as ONNX Runtime does"
    return RIGHT


def _assert_expected(case, got, wanted):
    if got is None:
        return
    assert got.shape == wanted.shape, f"shape {got.shape} in place of {wanted.shape}"
    if wanted.dtype.kind in "OUS":
        assert gir.Tensor.of(got).equals(gir.Tensor.of(wanted)), f"{got} in place of {wanted}"
        return
    assert got.dtype == wanted.dtype, f"{got.dtype} in place of {wanted.dtype}"
    if any(node.op_type.startswith(("Random", "Bernoulli")) for node in case.model.graph.node):
        return  # The expected values are one generator's draws.
    if "float" not in wanted.dtype.name:
        np.testing.assert_array_equal(got, wanted)
        return
    got, wanted, narrow = got.astype(np.float64), wanted.astype(np.float64), wanted.dtype.name
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    rounding = {"float16": 2e-3, "bfloat16": 2e-2}.get(narrow, 1e-6)
    np.testing.assert_allclose(
        got, wanted, rtol=max(case.rtol, rounding), atol=max(case.atol, rounding * min(scale, 10))
    )
