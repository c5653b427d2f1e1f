"""What an installed runtime adds: the answers that users will really get, and nodes that the interpreter cannot run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gir.api.verify.engines import OnnxEngine
from gir.api.verify.runtimes import Runtime, real_runtime
from gir.api.verify.runtimes.onnx import OnnxRuntime
from gir.api.verify.worker import RunError
from gir.errors import Decline, GirError, require
from gir.io import storage
from gir.ir.model import Model
from gir.ir.node import Node
from gir.passes.quantize.running import Feeds, Foreign, outputs_of


def deployed_answers(
    runtime: type[Runtime], model: Model, samples: Iterable[Feeds], optimized: bool
) -> Iterator[list[Any]]:
    """The runtime's optimizer changes the arithmetic."""
    graph = model.graph
    outputs = outputs_of(model)
    try:
        with runtime(model, graph.inputs, outputs) as ready, ready.session(optimized) as session:
            for sample in samples:
                yield session.run({graph.value(name): x for name, x in sample.items()}, outputs)
    except RunError as error:
        raise GirError(f"the result does not run ({error}); --interpret measures it without {runtime.name}") from None


def foreign_for(model: Model, runtime: type[Runtime]) -> Foreign | None:
    if real_runtime(model) is not OnnxRuntime:
        return None
    return _SingleNodes() if runtime.is_real else _advise


def _advise(node: Node, arrays: list[Any], reason: Decline) -> list[Any]:
    raise Decline(f"{reason}; with onnxruntime installed, and without --interpret, that runs such nodes")


class _SingleNodes:
    """Runs one node of an ONNX model at a time on ONNX Runtime."""

    def __init__(self) -> None:
        self._engines: dict[Node, OnnxEngine] = {}

    def __call__(self, node: Node, arrays: list[Any], reason: Decline) -> list[Any]:
        given = {f"x{i}": x for i, x in enumerate(arrays) if x is not None}
        require(node.raw is not None and not node.subgraphs, str(reason))
        require(all(isinstance(x, np.ndarray) for x in given.values()), str(reason))
        try:
            if node not in self._engines:
                self._engines[node] = OnnxEngine(_alone(node, given), optimized=False)  # type: ignore[arg-type]
            return self._engines[node].run(given, [])
        except RunError as error:
            raise Decline(str(error)) from None


def _alone(node: Node, given: Feeds) -> bytes:
    import onnx
    from onnx import helper

    message = onnx.NodeProto.FromString(storage.read(node.raw or b""))
    message.input[:] = [f"x{i}" if x else "" for i, x in enumerate(node.inputs)]
    message.output[:] = [name and f"y{i}" for i, name in enumerate(message.output)]
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), None) for n, x in given.items()
    ]
    graph = helper.make_graph([message], "alone", inputs, [onnx.ValueInfoProto(name=n) for n in message.output if n])
    opsets = [helper.make_opsetid(*entry) for entry in node.graph.model.opsets.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=node.graph.model.version or 10).SerializeToString()
