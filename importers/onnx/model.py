"""ONNX models."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from gir.dialects.onnx.dialect import SPARSE_INITIALIZER
from gir.dialects.onnx.format import codec
from gir.dialects.onnx.format import envelope as fields
from gir.dialects.onnx.format.codec import External, messages
from gir.dialects.onnx.format.envelope import FunctionEnvelope, GraphEnvelope, ModelEnvelope, function_key, short_domain
from gir.dtypes import DType
from gir.errors import GirError
from gir.importers.folder import path_within
from gir.io import files, storage, wire
from gir.io.formats import Format
from gir.io.storage import Stored
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import INITIALIZER, INPUT, STRUCTURAL, Node, Value
from gir.ir.tensor import Tensor
from gir.ir.types import Type

Scopes = list[dict[str, Value]]  # Innermost first.


def read(model: Model, format: Format, data: Stored, tags: Sequence[str] | None) -> None:
    """Fill an empty model."""
    binary = messages.from_text(data, messages.ModelProto()) if format.is_text else data
    envelope = model.envelope = ModelEnvelope(binary)
    message = envelope.shell.message
    model.version = message.ir_version
    model.opsets = {short_domain(_text(entry.domain)): entry.version for entry in message.opset_import} or {"": 1}
    reader = _Reader(model)
    for function in envelope.shell.payloads.pop(fields.MODEL_FUNCTION, []):
        reader.read_function(function)
    reader.read_graph(model.graph, envelope.shell.payloads.pop(fields.MODEL_GRAPH, [b""])[-1], [])


def read_function(model: Model, data: Stored) -> None:
    """Add a local function."""
    _Reader(model).read_function(data)


class _Reader:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._decoded: dict[tuple[Stored, ...], Mapping[str, Any]] = {(): {}}
        self._op_types: dict[str, str] = {}  # One string for each, which is quicker to look up than many.

    def read_graph(self, graph: Graph, data: Stored, outer: Scopes) -> Graph:
        envelope = graph.envelope = GraphEnvelope(data)
        payloads = envelope.shell.payloads
        graph.name = _text(envelope.shell.message.name)
        for field in (fields.GRAPH_INITIALIZER, fields.GRAPH_SPARSE):
            for record in payloads.pop(field, []):
                is_sparse = field == fields.GRAPH_SPARSE
                name, tensor = codec.decode_sparse_tensor(record) if is_sparse else self._tensor(record)
                if name in envelope.initializers:
                    raise GirError(f"two initializers are named {name!r}")
                envelope.initializers[name] = field, tensor, record
        scopes: Scopes = [{}, *outer]
        overridable = (self._model.version or 0) >= fields.INITIALIZERS_ARE_INPUTS_BEFORE
        for record in payloads.pop(fields.GRAPH_INPUT, []):
            info = wire.parse(messages.ValueInfoProto, record)
            envelope.inputs[info.name] = record
            stored = envelope.initializers.get(info.name)
            if stored is None or overridable:
                attrs = {"type": codec.decode_type(info.type, info.name), **({"default": stored[1]} if stored else {})}
                graph.inputs.append(self._source(graph, INPUT, info.name, attrs, scopes))
        for name, (field, tensor, _) in envelope.initializers.items():
            if name not in scopes[0]:
                op_type = SPARSE_INITIALIZER if field == fields.GRAPH_SPARSE else INITIALIZER
                self._source(graph, op_type, name, {"value": tensor}, scopes)
        self._read_nodes(graph, payloads.pop(fields.GRAPH_NODE, []), scopes)
        for record in payloads.pop(fields.GRAPH_OUTPUT, []):
            name = _text(wire.parse(messages.ValueInfoProto, record).name)
            envelope.outputs[name] = record
            graph.add_output(_resolve(graph, name, scopes), name)
        graph.edited = False
        return graph

    def read_function(self, data: Stored) -> None:
        envelope = FunctionEnvelope(data)
        message, payloads = envelope.shell.message, envelope.shell.payloads
        key = function_key(*map(_text, (short_domain(message.domain), message.name, message.overload)))
        if key in self._model.functions:
            raise GirError(f"two functions are named {key!r}")
        body = self._model.functions[key] = Graph(self._model, key)
        body.envelope = envelope
        for entry in message.opset_import:
            self._model.opsets.setdefault(short_domain(entry.domain), entry.version)
        inputs, outputs = (
            [storage.read(name).decode(errors="replace") for name in payloads.pop(field, [])]
            for field in (fields.FUNCTION_INPUT, fields.FUNCTION_OUTPUT)
        )
        scopes: Scopes = [{}]
        body.inputs = [self._source(body, INPUT, name, {"type": Type()}, scopes) for name in inputs]
        self._read_nodes(body, payloads.pop(fields.FUNCTION_NODE, []), scopes)
        for name in outputs:
            body.add_output(_resolve(body, name, scopes), name)
        body.edited = False

    def _source(self, graph: Graph, op_type: str, name: str, attrs: dict[str, Any], scopes: Scopes) -> Value:
        node = Node(op_type, "", (), attrs, domain=STRUCTURAL)
        _define(node.output, name, scopes[0])
        return graph.add(node).output

    def _read_nodes(self, graph: Graph, records: list[Stored], scopes: Scopes) -> None:
        scope = scopes[0]
        parsed: list[tuple[Node, list[str], tuple[Stored, ...]]] = []
        for record in records:
            message, stored = messages.shallow_node(record)
            op_type = f"{message.op_type}:{message.overload}" if message.overload else message.op_type
            op_type, names = self._op_types.setdefault(op_type, op_type), message.outputs[:]
            node = Node(op_type, message.name, (), {}, len(names), short_domain(message.domain))
            node.raw, node.graph = record, graph
            for value in node.outputs:
                name = names[value.index]
                if op_type == "Constant" and name in scope and scope[name].node.op_type == op_type:
                    # ONNX Runtime accepts a constant that is declared twice, and keeps the last.
                    hidden = scope.pop(name)
                    hidden.label = f"{name}:hidden_{len(parsed)}"
                    graph.envelope.hidden.append(hidden.node)
                _define(value, name, scope)
            parsed.append((node, message.inputs[:], tuple(stored)))
        # Every name is defined before any is looked up, since nodes may be out of order.
        for node, names, entries in parsed:
            node.inputs = tuple([scope.get(name) or _resolve(graph, name, scopes) if name else None for name in names])
            attrs = self._decoded.get(entries)
            node.attrs = self._attrs(node, entries, scopes) if attrs is None else attrs
            graph.add(node)

    def _attrs(self, node: Node, entries: tuple[Stored, ...], scopes: Scopes) -> Mapping[str, Any]:
        attrs: dict[str, Any] = {}
        for entry in entries:
            rest, payloads = wire.split(entry, {codec.ATTR_TENSOR, codec.ATTR_GRAPH, codec.ATTR_GRAPHS})
            message = wire.parse(messages.AttributeProto, rest)
            if codec.ATTR_TENSOR in payloads:
                attrs[_text(message.name)] = self._tensor(payloads[codec.ATTR_TENSOR][-1])[1]
            elif payloads:
                records = payloads.get(codec.ATTR_GRAPH) or payloads[codec.ATTR_GRAPHS]
                graphs = tuple(self.read_graph(Graph(self._model, parent=node.graph), r, scopes) for r in records)
                attrs[_text(message.name)] = graphs[0] if codec.ATTR_GRAPH in payloads else graphs
                node.subgraphs += graphs
            else:
                attrs[_text(message.name)] = codec.attr_from_message(message)
        if not node.subgraphs:
            self._decoded[entries] = attrs
        return attrs

    def _tensor(self, record: Stored) -> tuple[str, Tensor]:
        return codec.decode_tensor(record, self._open_external)

    def _open_external(self, where: External, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        envelope, model_file = self._model.envelope, self._model.path
        if model_file and where.location not in envelope.data_files:
            path = path_within(model_file, where.location)
            if os.path.isfile(path):
                envelope.data_files[where.location] = files.open_file(path)
        file = envelope.data_files.get(where.location)
        end = where.offset + (where.length or dtype.nbytes(math.prod(shape)))
        if file is None or not where.offset <= end <= len(file):
            state = "missing" if file is None else "too short"
            tensor = Tensor.unreadable(dtype, shape, f"its data file {where.location!r} is {state}")
        else:
            tensor = Tensor(dtype, shape, file.slice(where.offset, end))
        envelope.externals[tensor] = where
        return tensor


def _text(name: str | bytes) -> str:
    """protobuf gives bytes for a name that is not valid text."""
    if isinstance(name, bytes):
        raise GirError(f"the name {name!r} is not UTF-8")
    return name


def _define(value: Value, name: str, scope: dict[str, Value]) -> None:
    value.label = _text(name)
    if name and scope.setdefault(name, value) is not value:
        raise GirError(f"two tensors are named {name!r}")


def _resolve(graph: Graph, name: str, scopes: Scopes) -> Value:
    for scope in scopes:
        if name in scope:
            return scope[name]
    stand_in = graph.stand_in(name).output
    stand_in.label = name
    return stand_in
