"""ONNX models."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from gir import dtypes
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.format import codec
from gir.dialects.onnx.format import envelope as fields
from gir.dialects.onnx.format.codec import messages
from gir.dialects.onnx.format.envelope import FunctionEnvelope, GraphEnvelope, new_model_envelope
from gir.exporters.onnx.data import DataPlan, tensors_of
from gir.exporters.onnx.declarations import declare, is_stale, redeclare, unique_names
from gir.io import storage, wire
from gir.io.storage import Piece, Stored
from gir.io.wire import Shell
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import INPUT, STRUCTURAL, Node, Value
from gir.ir.tensor import Tensor

_NODE_FIELDS = {field.number for field in messages.ShallowNode.DESCRIPTOR.fields}
# The IR version that each opset came with.
_IR_VERSIONS = {28: 14, 25: 13, 24: 12, 23: 11, 21: 10, 19: 9, 15: 8, 12: 7, 11: 6, 10: 5, 9: 4, 0: 3}


def encode_onnx(model: Model, plan: DataPlan, add_shapes: bool = False) -> Piece:
    shell: Shell = (model.envelope or new_model_envelope()).shell.copy()
    message = shell.message
    _drop_imports(message, model)
    declared = {fields.short_domain(entry.domain): entry for entry in message.opset_import}
    if model.edited:
        in_use = {node.domain for graph in model.graph.walk() for node in graph.nodes if node.raw is None or node.dirty}
        for domain in sorted((in_use | {""}) - declared.keys() - {STRUCTURAL}):
            message.opset_import.add(domain=domain, version=model.opsets.get(domain, 1))
    moved = {domain for domain, entry in declared.items() if entry.version != model.opsets[domain]}
    for entry in message.opset_import:  # The default domain has two names, and a file may list both.
        if (domain := fields.short_domain(entry.domain)) in moved:
            entry.version = model.opsets[domain]
            message.ir_version = max(message.ir_version, _ir_version(model))
    is_new = model.envelope is None or (model.stored is None and not message.ir_version)
    if is_new or (model.version or 0) > message.ir_version:
        message.ir_version = model.version or _ir_version(model)
    writer = _Writer(model, plan, add_shapes, message.ir_version)
    functions = [writer.function(key, body) for key, body in model.functions.items()]
    return shell.encode({fields.MODEL_GRAPH: [writer.graph(model.graph)], fields.MODEL_FUNCTION: functions})


def _drop_imports(message: Any, model: Model) -> None:
    """Those of the domains that a pass has taken from the model's opsets."""
    for entry in list(message.opset_import):
        if fields.short_domain(entry.domain) not in model.opsets:
            message.opset_import.remove(entry)


def _ir_version(model: Model) -> int:
    return next(version for opset, version in _IR_VERSIONS.items() if model.opsets.get("", 0) >= opset)


class _Writer:
    def __init__(self, model: Model, plan: DataPlan, add_shapes: bool, ir_version: int) -> None:
        self._model, self._plan, self._add_shapes = model, plan, add_shapes
        self._lists_initializers = ir_version < fields.INITIALIZERS_ARE_INPUTS_BEFORE
        self._renamed = unique_names(model)

    def _name(self, value: Value | None) -> str:
        return "" if value is None else self._renamed.get(value) or value.label or ""

    def graph(self, graph: Graph) -> Piece:
        envelope: GraphEnvelope = graph.envelope or GraphEnvelope()
        shell = envelope.shell.copy()
        if graph.envelope is None or graph.name != shell.message.name:
            shell.message.name = graph.name or "body"
        ordered = graph.sorted() if graph.edited else list(graph.nodes)
        # Before IR version 4 an initializer must be an input, which in a nested graph would change its arity.
        as_nodes = self._lists_initializers and graph.parent is not None
        weights: dict[str, Tensor] = {}
        nodes = []
        for node in ordered:
            if node.domain != STRUCTURAL:
                nodes.append(self._node(node))
            elif (tensor := node.attrs.get("value") or node.attrs.get("default")) is not None:
                if as_nodes and node.output.label not in envelope.initializers:
                    nodes.append(self._constant_node(node))
                else:
                    weights[self._name(node.output)] = tensor
        records: dict[int, list[Piece]] = {fields.GRAPH_NODE: nodes, **self._initializers(envelope, weights)}
        records[fields.GRAPH_INPUT] = self._inputs(graph, envelope, weights)
        records[fields.GRAPH_OUTPUT] = [
            declare(self._name(pin.value), pin.value, envelope.outputs.get(pin.name), graph, self._add_shapes)
            for pin in graph.outputs
        ]
        records[fields.GRAPH_VALUE_INFO] = self._notes(graph, shell.payloads.get(fields.GRAPH_VALUE_INFO, ()))
        return shell.encode(records)

    def _initializers(self, envelope: GraphEnvelope, weights: Mapping[str, Tensor]) -> dict[int, list[Piece]]:
        records: dict[int, list[Piece]] = {fields.GRAPH_INITIALIZER: [], fields.GRAPH_SPARSE: []}
        for name in _in_old_order(weights, envelope.initializers):
            tensor = weights[name]
            field, stored, record = envelope.initializers.get(name, (0, None, b""))
            if stored is tensor and record and tensor not in self._plan.moved:
                records[field].append(record)
            else:
                notes = wire.select(record, fields.TENSOR_NOTES) if field == fields.GRAPH_INITIALIZER else []
                encoded = codec.encode_tensor(tensor, name, self._plan.place(tensor))
                records[fields.GRAPH_INITIALIZER].append(storage.join([encoded, *notes]))
        return records

    def _inputs(self, graph: Graph, envelope: GraphEnvelope, weights: Mapping[str, Tensor]) -> list[Piece]:
        records: dict[str, Piece] = {}
        for value in graph.inputs:
            name, old = self._name(value), envelope.inputs.get(value.name)
            if old is not None and (value.node.origin or value.node.changed_attrs):
                records[name] = redeclare(name, value.node.attrs["type"], old)
            else:
                records[name] = declare(name, value, old, graph, False)
        if not self._lists_initializers:
            return list(records.values())
        for name, tensor in weights.items():
            if name in envelope.inputs and envelope.initializers.get(name, (0, None))[1] is tensor:
                records.setdefault(name, envelope.inputs[name])
            elif graph.edited:
                info = messages.ValueInfoProto(name=name, type=codec.encode_type(tensor.type))
                records.setdefault(name, info.SerializeToString())
        return [records[name] for name in (records if graph.edited else _in_old_order(records, envelope.inputs))]

    def _notes(self, graph: Graph, old: Iterable[Stored]) -> list[Piece]:
        """The `value_info` records."""
        if self._add_shapes:
            outputs = {pin.target for pin in graph.outputs}
            values = [value for node in graph.sorted() if node.domain != STRUCTURAL for value in node.outputs]
            typed = [v for v in values if v.label and (v.dtype is not dtypes.unknown or v.type.element)]
            return [declare(self._name(value), value, None, graph, True) for value in typed if value not in outputs]
        if not (graph.edited or graph.stale_notes):
            return list(old)
        named = ((graph.find_value(wire.name_of(record)), record) for record in old)
        live = [(value, record) for value, record in named if value and value not in self._renamed]
        return [
            record if holds else redeclare(value.name, codec.without_shape(value.type), record)
            for value, record in live
            if (holds := not (graph.stale_notes or value.node.origin or is_stale(record, value)))
            or wire.select(record, fields.VALUE_NOTES)
        ]

    def function(self, key: str, body: Graph) -> Piece:
        shell: Shell = (body.envelope or FunctionEnvelope()).shell.copy()
        message = shell.message
        if body.envelope is None:
            message.domain, _, message.name = key.rpartition("::")
        _drop_imports(message, self._model)
        if body.edited:
            declared = {entry.domain: entry for entry in message.opset_import}
            for domain in sorted({node.domain for graph in body.walk() for node in graph.nodes} - {STRUCTURAL} | {""}):
                entry = declared.get(domain) or message.opset_import.add(domain=domain)
                entry.version = self._model.opsets.get(domain, 1)
        nodes = [
            self._constant_node(node) if node.domain == STRUCTURAL else self._node(node)
            for node in (body.sorted() if body.edited else body.nodes)
            if (node.domain, node.op_type) != (STRUCTURAL, INPUT)
        ]
        return shell.encode(
            {
                fields.FUNCTION_INPUT: [self._name(value).encode() for value in body.inputs],
                fields.FUNCTION_OUTPUT: [self._name(pin.value).encode() for pin in body.outputs],
                fields.FUNCTION_NODE: nodes,
                fields.FUNCTION_VALUE_INFO: self._notes(body, shell.payloads.get(fields.FUNCTION_VALUE_INFO, ())),
            }
        )

    def _constant_node(self, node: Node) -> Piece:
        head = messages.ShallowNode(op_type="Constant", outputs=[self._name(node.output)]).SerializeToString()
        return storage.join([head, wire.field(fields.NODE_ATTR, self._attr(node, "value", None))])

    def _node(self, node: Node) -> Piece:
        changed = set(node.changed_attrs or ()) if node.raw else set(node.attrs)
        if self._plan.moved and any(tensor in self._plan.moved for tensor in tensors_of(node)):
            changed.update(name for name, value in node.attrs.items() if isinstance(value, Tensor))
        renamed = self._renamed and any(value in self._renamed for value in (*node.inputs, *node.outputs))
        if node.raw and not (node.dirty or changed or renamed or node.subgraphs):
            return node.raw
        if node.raw and not (node.dirty or renamed):
            shell = Shell(messages.NodeProto, node.raw, {fields.NODE_ATTR})
            return shell.encode({fields.NODE_ATTR: self._attrs(node, shell.payloads[fields.NODE_ATTR], changed)})
        op_type, _, overload = node.op_type.partition(":")
        head = messages.ShallowNode(
            inputs=map(self._name, node.inputs),
            outputs=map(self._name, node.outputs),
            name=node.name,
            op_type=op_type,
            domain=node.domain,
            overload=overload,
        )
        old_attrs, trailing = [], wire.select(node.described_by, fields.NODE_NOTES)
        for number, wire_type, payload in wire.records(node.raw or b""):
            if number == fields.NODE_ATTR:
                old_attrs.append(payload)
            elif number not in _NODE_FIELDS:
                trailing.append(wire.record(number, wire_type, payload))
        attrs = [wire.field(fields.NODE_ATTR, attr) for attr in self._attrs(node, old_attrs, changed)]
        return storage.join([head.SerializeToString(), *attrs, *trailing])

    def _attrs(self, node: Node, old: list[Stored], changed: set[str]) -> list[Piece]:
        if not changed and not node.subgraphs:
            return list(old)
        records = {wire.name_of(record): record for record in old}
        return [
            self._attr(node, name, None if name in changed else records.get(name))
            for name in _in_old_order(node.attrs, records)
        ]

    def _attr(self, node: Node, name: str, old: Stored | None) -> Piece:
        value = node.attrs[name]
        payloads: list[Piece]
        if isinstance(value, Graph):
            kind, field, payloads = codec.GRAPH, codec.ATTR_GRAPH, [self.graph(value)]
        elif type(value) is tuple and value and isinstance(value[0], Graph):
            kind, field, payloads = codec.GRAPHS, codec.ATTR_GRAPHS, [self.graph(graph) for graph in value]
        elif old is not None:
            return old
        elif isinstance(value, Tensor):
            encoded = codec.encode_tensor(value, None, self._plan.place(value))
            kind, field, payloads = codec.TENSOR, codec.ATTR_TENSOR, [encoded]
        else:
            schema = onnx.schema_of(node)
            return codec.encode_attr(name, value, schema.attr_kinds.get(name) if schema else None)
        source = old or messages.AttributeProto(name=name, type=kind).SerializeToString()
        return Shell(messages.AttributeProto, source, {field}).encode({field: payloads})


def _in_old_order(names: Mapping[str, Any], old: Mapping[str, Any]) -> list[str]:
    return [name for name in old if name in names] + [name for name in names if name not in old]
