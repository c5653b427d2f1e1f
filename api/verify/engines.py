"""The calls into ONNX Runtime, onnx and TensorFlow. They run in a `worker`, and know models only as files."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gir.api.verify.worker import RunError, imported, refusals
from gir.errors import GirError
from gir.ir.tensor import Array


class OnnxEngine:
    def __init__(self, path: str, optimized: bool) -> None:
        onnxruntime = imported("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        if not optimized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.configure(options, path)
        with refusals():
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def configure(self, options: Any, path: str) -> None:
        """For a subclass to change the session's options."""

    def run(self, feeds: Mapping[str, Array], fetches: Sequence[str]) -> list[Any]:
        try:
            feeds = {name: _map_strings(bytes.decode, array) for name, array in feeds.items()}
        except UnicodeDecodeError:
            raise GirError("ONNX Runtime can be given only strings that are UTF-8") from None
        with refusals():
            results = self._session.run(fetches, feeds)
        return [_map_strings(str.encode, result) for result in results]

    def shapes(self, names: Sequence[str]) -> list[None]:
        """It insists on no more than the file declares."""
        return [None for _ in names]


class OnnxProfiler(OnnxEngine):
    def configure(self, options: Any, path: str) -> None:
        options.enable_profiling, options.profile_file_prefix = True, f"{path}.trace"

    def prepare(self, targets: Sequence[str]) -> None:
        """This runtime runs every node."""

    def microseconds(self) -> Mapping[str, list[float]]:
        taken = defaultdict(list)
        for event in json.loads(Path(self._session.end_profiling()).read_text(encoding="utf-8")):
            if event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                taken[event["name"].removesuffix("_kernel_time")].append(event["dur"])
        return taken


def check_onnx(path: str, with_inference: bool) -> None:
    checker = imported("onnx.checker")
    with refusals():
        checker.check_model(path, full_check=with_inference)


class Loading(NamedTuple):
    """How a user gets a TensorFlow file ready to run."""

    path: str
    message: str
    tags: Sequence[str] = ()
    checkpoint: str | None = None  # For a metagraph's saver.
    set_up: Sequence[Sequence[str]] = ()  # The nodes to run first, step by step, where no loader does.
    assets: Mapping[str, str] = {}  # What they are fed.


class TensorFlowEngine:
    def __init__(self, loading: Loading, optimized: bool) -> None:
        self._tf = tf = _tensorflow()
        config = tf.ConfigProto(allow_soft_placement=True)
        if not optimized:
            config.graph_options.rewrite_options.disable_meta_optimizer = True
            config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
        self._session = session = tf.Session(graph=tf.Graph(), config=config)
        with refusals(), session.graph.as_default():
            if loading.message == "SavedModel":
                tf.saved_model.load(session, list(loading.tags), loading.path, clear_devices=True)
            elif loading.message == "MetaGraphDef":
                saver = tf.train.import_meta_graph(loading.path, clear_devices=True)
                if saver and loading.checkpoint:
                    saver.restore(session, loading.checkpoint)
            else:
                with open(loading.path, "rb") as file:
                    tf.import_graph_def(tf.GraphDef.FromString(file.read()), name="")
        for names in filter(None, loading.set_up):
            with contextlib.suppress(RunError), refusals():  # An output that needs it will fail in its turn.
                session.run(names, loading.assets)

    def run(self, feeds: Mapping[str, Array], fetches: Sequence[str]) -> list[Any]:
        with refusals():
            results = self._session.run(fetches, feeds)
        return [np.array(result, object) if isinstance(result, bytes) else result for result in results]

    def shapes(self, names: Sequence[str]) -> list[list[int] | None]:
        """What it insists on for these tensors, which may be more than gir knows. -1 is a free size."""
        with refusals():
            shapes = [self._session.graph.get_tensor_by_name(name).shape for name in names]
        return [None if s.rank is None else [-1 if size is None else size for size in s.as_list()] for s in shapes]


class TensorFlowProfiler(TensorFlowEngine):
    def __init__(self, loading: Loading, optimized: bool) -> None:
        super().__init__(loading, optimized)
        self._taken: defaultdict[str, list[float]] = defaultdict(list)
        if not loading.checkpoint and not os.path.exists(f"{loading.path}/variables/variables.index"):
            with refusals(), self._session.graph.as_default() as graph:
                self._session.run([step for op in graph.get_operations() if (step := _fill(self._tf, op)) is not None])

    def prepare(self, targets: Sequence[str]) -> None:
        self._targets = targets

    def run(self, feeds: Mapping[str, Array], fetches: Sequence[str]) -> list[Any]:
        options, trace = self._tf.RunOptions(trace_level="SOFTWARE_TRACE"), self._tf.RunMetadata()
        with refusals():
            self._session.run([fetches, self._targets], feeds, options, trace)
        step: defaultdict[str, float] = defaultdict(float)  # A node in a loop runs many times.
        for device in trace.step_stats.dev_stats:
            for stats in device.node_stats:
                step[stats.node_name] += stats.all_end_rel_nanos / 1e3
        for name, time in step.items():
            self._taken[name].append(time)
        return []

    def microseconds(self) -> Mapping[str, list[float]]:
        return self._taken


def _fill(tf: Any, op: Any) -> Any:
    """Give a variable some value, since its real one is not in the file and does not affect the time."""
    if op.type not in ("VarHandleOp", "Variable", "VariableV2"):
        return None
    shape, dtype = tf.TensorShape(op.get_attr("shape")), op.get_attr("dtype")
    if not shape.is_fully_defined():
        return None
    value = tf.fill(shape, tf.constant(0.01, dtype)) if dtype.is_floating else tf.zeros(shape, dtype)
    if op.type == "VarHandleOp":
        return tf.raw_ops.AssignVariableOp(resource=op.outputs[0], value=value)
    return tf.assign(op.outputs[0], value).op


def load_as_object(loading: Loading) -> None:
    """What `tf.saved_model.load` means in TensorFlow 2."""
    tf = _tensorflow()
    with refusals():
        tf.saved_model.load_v2(loading.path, list(loading.tags))


def _tensorflow() -> Any:
    is_new = "tensorflow" not in sys.modules
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    gc.collect()  # The last session's graph is full of cycles, and holds its weights.
    tf = imported("tensorflow.compat.v1")
    if is_new:
        gc.freeze()  # Or each collection would walk all of TensorFlow.
    return tf


def _map_strings(convert: Any, array: Any) -> Any:
    """ONNX Runtime holds strings as `str`, and everything else here as `bytes`."""
    if not isinstance(array, np.ndarray) or array.dtype != object:
        return array
    return np.array([convert(text) for text in array.flat], object).reshape(array.shape)
