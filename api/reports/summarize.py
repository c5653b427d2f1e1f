"""What a model takes, gives and holds."""

from __future__ import annotations

import contextlib
import math
import re
from collections import Counter
from typing import Any, NamedTuple

from gir.api.loading import as_model
from gir.errors import GirError
from gir.ir.graph import Graph
from gir.ir.model import collector_paused
from gir.ir.node import INPUT, Node, Value
from gir.ir.types import Type
from gir.ops.convolution import Conv
from gir.ops.linalg import Einsum, Product
from gir.ops.recurrent import Recurrent
from gir.ops.sources import Constant
from gir.passes.interface.switches import value_for_inference

_MEASURES = "loss|xent|entropy|metric|accuracy"
_ANSWERS = "output|predict|prob|logit|score|softmax"


class Port(NamedTuple):
    name: str
    op_type: str
    type: Type

    def to_json(self) -> dict[str, Any]:
        shape = self.type.shape
        dims = None if shape is None else [dim if isinstance(dim, int) else dim.name for dim in shape]
        return {"name": self.name, "op": self.op_type, "dtype": self.type.dtype.name, "shape": dims}


class Summary(NamedTuple):
    """A model's interface, weights and operators."""

    format: str
    opsets: dict[str, int]
    inputs: list[Port]
    outputs: list[Port]  # Those that the model declares, or else the likely ones, the likeliest first.
    outputs_declared: bool
    signatures: dict[str, tuple[dict[str, Port], dict[str, Port]]]  # Inputs and outputs, by key.
    variables: list[Port]
    variable_elements: int
    constant_elements: int
    constant_bytes: int
    control_edges: int
    functions: int
    devices: Counter[str]
    op_types: Counter[str]  # Every node, those in functions and nested graphs too.
    dangling_inputs: list[tuple[str, str]]  # A node, and the name that it reads.
    switches: dict[str, bool | int] = {}  # Inputs that seem to be for training, with what to `set` them to.

    def to_json(self) -> dict[str, Any]:
        return {name: _plain(value) for name, value in self._asdict().items()} | {
            "signatures": {k: _plain({"inputs": i, "outputs": o}) for k, (i, o) in self.signatures.items()}
        }


def _plain(value: Any) -> Any:
    if isinstance(value, Port):
        return value.to_json()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


@collector_paused()
def summarize(source: Any) -> Summary:
    """Describe a `Model`, or anything that `load` opens. A broken graph can be described too."""
    model = as_model(source)
    graph, dialect, nodes = model.graph, model.dialect, list(model.nodes())
    declared = dict.fromkeys(pin.target for pin in model.declared_outputs() if isinstance(pin.target, Value))
    variables = [Port(node.title, node.op_type, holds) for node, holds in dialect.variables(graph).items()]
    idle = (node.op for node in nodes if node.op_type in dialect.idle_op_types)
    constants = [op.tensor for op in idle if isinstance(op, Constant)]
    inputs = [value for value in graph.inputs if not dialect.is_chore(value.node) or graph.outputs]
    settings = {value.name: value_for_inference(value) for value in inputs}
    return Summary(
        format=model.format,
        opsets={domain or "ai.onnx": version for domain, version in model.opsets.items()},
        inputs=list(map(port_of, inputs)),
        outputs=list(map(port_of, declared or _likeliest_first(graph, dialect.likely_outputs(graph)))),
        outputs_declared=bool(declared),
        signatures={key: (_ports(s.input_values), _ports(s.output_values)) for key, s in model.signatures.items()},
        variables=variables,
        variable_elements=sum(math.prod(port.type.static_shape or (port.type.shape == (),)) for port in variables),
        constant_elements=sum(tensor.size for tensor in constants),
        constant_bytes=sum(tensor.stored_bytes for tensor in constants),
        control_edges=sum(len(node.controls) for node in nodes),
        functions=len(model.functions),
        devices=Counter(node.device for node in nodes if node.device),
        op_types=_by_frequency(Counter(node.op_type for node in nodes if node.op_type != INPUT)),
        dangling_inputs=[(node.title, name) for each in model.graphs() for node, name in each.dangling_inputs()],
        switches={name: setting for name, setting in settings.items() if setting is not None},
    )


def _likeliest_first(graph: Graph, values: list[Value]) -> list[Value]:
    """An answer has more layers behind it than a statistic or a helper for gradients has, and is no single number."""
    layers: dict[Node, int] = {}
    with contextlib.suppress(GirError):  # A graph with a cycle has no order.
        for node in graph.sorted() if values[1:] else ():
            sources = (layers.get(value.node, 0) for value in node.inputs if value)
            layers[node] = max(sources, default=0) + isinstance(node.op, Conv | Product | Einsum | Recurrent)

    def rank(value: Value) -> tuple[bool, bool, int, bool]:
        count, name = layers.get(value.node, 0), value.name.lower()
        is_measure = value.shape == () or value.symbolic is not None or bool(re.search(_MEASURES, name))
        return not count, is_measure, -count, not re.search(_ANSWERS, name)

    return sorted(values, key=rank)


def port_of(value: Value) -> Port:
    return Port(value.name, value.node.op_type, value.type)


def _ports(values: dict[str, Value]) -> dict[str, Port]:
    return {key: port_of(value) for key, value in values.items()}


def _by_frequency(counts: Counter[str]) -> Counter[str]:
    return Counter(dict(sorted(counts.items(), key=lambda item: (-item[1], item[0]))))
