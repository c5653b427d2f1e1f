"""ONNX in the text form."""

from __future__ import annotations

from typing import Any

from gir.dialects.onnx.dialect import SPARSE_INITIALIZER, onnx
from gir.dialects.onnx.format import codec
from gir.dialects.onnx.format import envelope as fields
from gir.dialects.onnx.format.codec import External, messages
from gir.dialects.onnx.format.envelope import FunctionEnvelope, GraphEnvelope, ModelEnvelope
from gir.dialects.text import Described, ProtobufTextForm, serialized, without_blanks
from gir.dtypes import DType
from gir.errors import require
from gir.io import storage, wire
from gir.ir.attributes import Parameter
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import INITIALIZER, INPUT, STRUCTURAL, Node
from gir.ir.tensor import Tensor
from gir.ir.types import Type


class OnnxText(ProtobufTextForm):
    structural_op_types = frozenset({INPUT, INITIALIZER, SPARSE_INITIALIZER})
    node_message, attr_field, note_fields = "NodeProto", fields.NODE_ATTR, fields.NODE_NOTES

    def complete(self, node: Node, declared: Type | None) -> None:
        super().complete(node, declared)
        require(node.domain != STRUCTURAL or node.op_type != INPUT or "type" in node.attrs, "an input needs a type")
        node.attrs = {name: codec.encode_dtype(v) if isinstance(v, DType) else v for name, v in node.attrs.items()}

    def lacks_type(self, input_node: Node) -> bool:
        return input_node.domain == STRUCTURAL and "type" not in input_node.attrs

    def needs_record(self, node: Node, value: Any) -> bool:
        has_no_kind = isinstance(value, Parameter) or (type(value) is tuple and not value)
        return super().needs_record(node, value) or (has_no_kind and onnx.schema_of(node) is None)

    def describe_graph(self, graph: Graph) -> Described | None:
        envelope = graph.envelope
        if envelope is None:
            return without_blanks(stale_notes=graph.stale_notes) or None
        is_function = isinstance(envelope, FunctionEnvelope)
        message = wire.parse(messages.FunctionProto if is_function else messages.GraphProto, envelope.shell.encode({}))
        for index, info in reversed(list(enumerate(message.value_info))):
            if (value := graph.find_value(info.name)) is None or (value.node.origin and not _has_notes(info)):
                del message.value_info[index]
            elif value.node.origin:
                info.type.CopyFrom(codec.encode_type(codec.without_shape(value.type)))
        if not is_function:
            _describe_ends(graph, envelope, message)
        return without_blanks(message=message, stale_notes=graph.stale_notes)

    def restore_graph(self, graph: Graph, described: Described) -> None:
        graph.stale_notes = bool(described.get("stale_notes"))
        if "message" not in described:
            return
        if graph.parent is None and graph is not graph.model.graph:
            graph.envelope = FunctionEnvelope(serialized(described["message"], "FunctionProto"))
            return
        envelope = graph.envelope = GraphEnvelope(serialized(described["message"], "GraphProto"))
        payloads = envelope.shell.payloads
        envelope.inputs, envelope.outputs = (
            {wire.name_of(record): record for record in payloads.pop(field, [])}
            for field in (fields.GRAPH_INPUT, fields.GRAPH_OUTPUT)
        )
        for value in graph.inputs:
            if (record := envelope.inputs.get(value.name)) is not None:
                said = codec.decode_type(wire.parse(messages.ValueInfoProto, record).type)
                if codec.encode_type(said) != codec.encode_type(value.node.attrs["type"]):
                    value.node.changed_attrs = frozenset({"type"})
        for field in (fields.GRAPH_INITIALIZER, fields.GRAPH_SPARSE):
            for record in payloads.pop(field, []):
                is_sparse = field == fields.GRAPH_SPARSE
                name, stored = codec.decode_sparse_tensor(record) if is_sparse else codec.decode_tensor(record, _absent)
                # The record is written again only while the text gives the tensor no other values.
                tensor = _weight(graph, name)
                is_current = tensor is not None and (tensor.problem or tensor.equals(stored))
                envelope.initializers[name] = field, tensor if tensor and is_current else stored, record
        for name in envelope.inputs:
            # Before IR version 4 a weight is listed as an input too, which is kept only along with its record.
            if name not in envelope.initializers and (tensor := _weight(graph, name)) and not tensor.problem:
                record = storage.read(codec.encode_tensor(tensor, name))
                envelope.initializers[name] = fields.GRAPH_INITIALIZER, tensor, record

    def describe_model(self, model: Model) -> Described | None:
        return model.envelope and {"message": wire.parse(messages.ModelProto, model.envelope.shell.encode({}))}

    def restore_model(self, model: Model, described: Described) -> None:
        model.envelope = ModelEnvelope(serialized(described["message"], "ModelProto"))
        for entry in model.envelope.shell.message.opset_import:
            model.opsets.setdefault(fields.short_domain(entry.domain), entry.version)


def _describe_ends(graph: Graph, envelope: GraphEnvelope, message: Any) -> None:
    """Add the records of the outputs, and those of the inputs and weights that say more than the text does."""
    message.ClearField("name")
    lists_weights = (graph.model.version or 0) < fields.INITIALIZERS_ARE_INPUTS_BEFORE
    for name, record in envelope.inputs.items():
        info = wire.parse(messages.ValueInfoProto, record)
        plain = messages.ValueInfoProto(name=name, type=codec.encode_type(codec.decode_type(info.type)))
        if (lists_weights or info != plain) and graph.find_value(name) is not None:
            message.input.append(info)
    for name in dict.fromkeys(pin.name for pin in graph.outputs if pin.name in envelope.outputs):
        message.output.add().MergeFromString(storage.read(envelope.outputs[name]))
    for name, (field, stored, record) in envelope.initializers.items():
        if (tensor := _weight(graph, name)) is None:
            continue
        if field == fields.GRAPH_SPARSE:
            if tensor is stored:
                message.sparse_initializer.add().MergeFromString(storage.read(record))
        elif tensor is stored and tensor.problem:
            message.initializer.add().MergeFromString(storage.read(record))
        elif notes := wire.select(record, fields.TENSOR_NOTES):
            message.initializer.add(name=name).MergeFromString(storage.read(storage.join(notes)))


def _has_notes(info: Any) -> bool:
    return bool(info.doc_string or info.metadata_props)


def _weight(graph: Graph, name: str) -> Tensor | None:
    value = graph.find_value(name)
    attrs = value.node.attrs if value is not None and value.node.domain == STRUCTURAL else {}
    return attrs.get("value") or attrs.get("default")


def _absent(where: External, dtype: DType, shape: tuple[int, ...]) -> Tensor:
    return Tensor.unreadable(dtype, shape, f"its data file {where.location!r} is missing")


text_form = OnnxText()
