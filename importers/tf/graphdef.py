"""GraphDef, and the functions in its library."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from gir.dialects.tf.dialect import tf
from gir.dialects.tf.format import codec
from gir.dialects.tf.format import envelope as fields
from gir.dialects.tf.format.codec import messages
from gir.dialects.tf.format.envelope import FunctionEnvelope, GraphDefEnvelope
from gir.dialects.tf.format.names import TensorName
from gir.dialects.tf.format.signature import OpSignature
from gir.errors import GirError
from gir.io import storage, wire
from gir.io.storage import Stored
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import INPUT, STRUCTURAL, Node, Value

_Kind: TypeAlias = tuple[str, Mapping[str, Any], list[str] | None]  # What like nodes share: type, attributes, labels.

_MAX_UNDECLARED_PORTS = 4096


def read_graph_def(model: Model, data: Stored) -> None:
    """Fill an empty model."""
    envelope = model.graph.envelope = GraphDefEnvelope(data)
    message = envelope.shell.message
    model.version = message.versions.producer or message.version
    reader = _Reader(model)
    if libraries := envelope.shell.payloads.pop(fields.GRAPH_LIBRARY, None):
        merged = libraries[0] if len(libraries) == 1 else b"".join(map(storage.read, libraries))
        envelope.library = wire.Shell(messages.FunctionDefLibrary, merged, {fields.LIBRARY_FUNCTION})
        # All signatures come first, since a function may call one that follows it.
        bodies = [reader.declare(data) for data in envelope.library.payloads.pop(fields.LIBRARY_FUNCTION, [])]
        for body in bodies:
            reader.read_function(body)
    reader.read_nodes(model.graph, envelope.shell.payloads.pop(fields.GRAPH_NODE, []))
    for graph in model.graphs():
        graph.edited = False


class _Reader:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._functions: dict[str, OpSignature] = {}
        self._entries: dict[Stored, tuple[str, Any]] = {}
        self._decoded: dict[tuple[Any, ...], _Kind] = {}
        self._op_types: dict[str, str] = {}  # One string for each, which is quicker to look up than many.
        self._labels: dict[Node, list[str]] = {}

    def declare(self, data: Stored) -> Graph:
        envelope = FunctionEnvelope(data)
        op_def = envelope.shell.message.signature
        if op_def.name in self._model.functions:
            raise GirError(f"two functions are named {op_def.name!r}")
        body = self._model.functions[op_def.name] = Graph(self._model, op_def.name)
        body.envelope = envelope
        self._functions[op_def.name] = OpSignature.from_op_def(op_def)
        return body

    def read_function(self, body: Graph) -> None:
        shell = body.envelope.shell
        message = shell.message
        for arg in message.signature.input_arg:
            attrs = {"dtype": codec.decode_dtype(arg.type)}
            body.inputs.append(body.add(Node(INPUT, arg.name, (), attrs, domain=STRUCTURAL)).output)
        self.read_nodes(body, shell.payloads.pop(fields.FUNCTION_NODE, []))
        for arg in message.signature.output_arg:
            body.add_output(self._function_value(body, message.ret.get(arg.name, arg.name)), arg.name)
        for name in message.signature.control_output:
            target = message.control_ret.get(name, name)
            body.add_output(body.find_node(target) or body.stand_in(target), name)

    def read_nodes(self, graph: Graph, records: list[Stored]) -> None:
        is_function = graph is not self._model.graph
        by_name = graph.nodes_by_name
        readers, colocated = [], []
        for record in records:
            node, names, labels = self._parse(record)
            if node.name in by_name:
                raise GirError(f"two nodes are named {node.name!r}")
            graph.add(node)
            if is_function:
                self._labels[node] = labels or []
                if labels is None:
                    graph.envelope.port_labels[node] = self._labels[node]
            if "_class" in node.attrs:
                colocated.append(node)
            if node.op_type in tf.input_op_types and not is_function:
                graph.inputs.append(node.output)
            if names:
                readers.append((node, names))
        for node, names in readers:
            inputs, controls = [], []
            for name in names:
                source = by_name.get(name)
                if source is not None and source.outputs:
                    inputs.append(source.outputs[0])
                elif name.startswith("^"):
                    controls.append(self._node(graph, TensorName.parse(name).node))
                else:
                    inputs.append(self._function_value(graph, name) if is_function else self._value(graph, name))
            graph.connect(node, inputs, controls)
        for node in colocated:
            if type(groups := node.attrs["_class"]) is tuple:
                peers = (by_name.get(str(group).removeprefix("loc:@")) for group in groups)
                node.colocation = tuple(graph.pin(peer, "colocation", keeps=False) for peer in peers if peer)

    def _parse(self, record: Stored) -> tuple[Node, list[str], list[str] | None]:
        message, entries = messages.shallow_node(record)
        key = (message.op_type, *entries)
        op_type, attrs, labels = self._decoded.get(key) or self._decode_kind(key)
        node = Node(op_type, message.name, (), attrs, 1 if labels is None else len(labels), "", message.device)
        node.raw = record
        return node, message.inputs[:], labels

    def _decode_kind(self, key: tuple[Any, ...]) -> _Kind:
        op_type = self._op_types.setdefault(key[0], key[0])
        attrs = {}
        for entry in key[1:]:
            name, value = self._entries.get(entry) or self._entries.setdefault(entry, codec.decode_attr_entry(entry))
            attrs[name] = value
        signature = tf.signature(op_type) or self._functions.get(op_type)
        kind = self._decoded[key] = op_type, attrs, signature.output_labels(attrs) if signature else None
        return kind

    def _node(self, graph: Graph, name: str) -> Node:
        return graph.nodes_by_name.get(name) or graph.stand_in(name)

    def _value(self, graph: Graph, text: str) -> Value:
        name = TensorName.parse(text)
        return self._port(graph, self._node(graph, name.node), name.port, text)

    def _port(self, graph: Graph, node: Node, port: int, text: str) -> Value:
        if port >= len(node.outputs):
            signature = tf.signature(node.op_type)
            declared = signature is not None and len(signature.outputs) <= len(node.outputs)
            if declared or port >= _MAX_UNDECLARED_PORTS:
                return graph.stand_in(text).output
            node.outputs += [Value(node, index) for index in range(len(node.outputs), port + 1)]
        return node.outputs[port]

    def _function_value(self, body: Graph, text: str) -> Value:
        """In a function, a result is `node:output_name:index`, and an argument is just its name."""
        name, _, label = text.partition(":")
        node = body.nodes_by_name.get(name)
        if node is None:
            return body.stand_in(text).output
        labels = self._labels.get(node)
        if labels is None or label.isdecimal() or not label:
            return self._port(body, node, int(label) if label.isdecimal() else 0, text)
        if label not in labels and node in body.envelope.port_labels:
            labels.append(label)
        elif label not in labels:
            label += ":0"
        return self._port(body, node, labels.index(label), text) if label in labels else body.stand_in(text).output
