"""Run a model in its own framework. Nothing here uses gir."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def load(path: Path, case: dict[str, Any], optimized: bool = False) -> Callable[[list[Any]], list[Any]]:
    """Return a function from the case's input arrays to its output arrays.

    With optimized=False the runtime's own graph optimizer is off, so the file alone is judged.
    """
    path = Path(path)
    if path.suffix == ".onnx":
        return _load_onnx(path, case, optimized)
    return (_load_tflite if path.suffix == ".tflite" else _load_tensorflow)(path, case, optimized)


def _load_tflite(path: Path, case: dict[str, Any], optimized: bool) -> Callable[[list[Any]], list[Any]]:
    import tensorflow as tf

    kernels = tf.lite.experimental.OpResolverType["AUTO" if optimized else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"]
    runner = tf.lite.Interpreter(str(path), experimental_op_resolver_type=kernels).get_signature_runner()
    return lambda feed: [*map(runner(**dict(zip(case["inputs"], feed, strict=True))).get, case["outputs"])]


def _load_onnx(path: Path, case: dict[str, Any], optimized: bool) -> Callable[[list[Any]], list[Any]]:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(case["outputs"], dict(zip(case["inputs"], feed, strict=True)))


def _load_tensorflow(path: Path, case: dict[str, Any], optimized: bool) -> Callable[[list[Any]], list[Any]]:
    import tensorflow.compat.v1 as tf

    config = tf.ConfigProto(allow_soft_placement=True)
    if not optimized:
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    session = tf.Session(graph=tf.Graph(), config=config)
    inputs, outputs = case["inputs"], case["outputs"]
    with session.graph.as_default():
        if path.is_dir():
            signature = tf.saved_model.load(session, case["tags"], str(path)).signature_def[case["signature"]]
            inputs = [signature.inputs[key].name for key in inputs]
            outputs = [signature.outputs[key].name for key in outputs]
        elif path.suffix == ".meta":
            saver = tf.train.import_meta_graph(str(path), clear_devices=True)
            if saver and "checkpoint" in case:
                saver.restore(session, str(path.parent / case["checkpoint"]))
        else:
            tf.import_graph_def(read_graph_def(path), name="")
    inputs, outputs = ([n if ":" in n else n + ":0" for n in names] for names in (inputs, outputs))
    return lambda feed: session.run(outputs, dict(zip(inputs, feed, strict=True)))


def read_graph_def(path: Path) -> Any:
    from google.protobuf import text_format
    from tensorflow.core.framework.graph_pb2 import GraphDef

    if str(path).endswith("txt"):
        return text_format.Parse(Path(path).read_text(), GraphDef())
    return GraphDef.FromString(Path(path).read_bytes())
