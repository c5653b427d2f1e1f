"""TFLite in the text form. Its nodes have no notes, since their attributes hold all that the file says."""

from __future__ import annotations

from gir.dialects.text import Described, TextForm, without_blanks
from gir.dialects.tflite.format.envelope import GraphEnvelope, ModelEnvelope
from gir.dialects.tflite.format.operators import CUSTOM, SOURCES
from gir.dialects.tflite.format.tensors import INPUT_LEVELS, OUTPUT_DTYPES
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Node
from gir.ir.types import Type

_TYPED_BY_RESULT = ("CAST", "BITCAST", "QUANTIZE", "READ_VARIABLE")


class TFLiteText(TextForm):
    structural_op_types = SOURCES

    def complete(self, node: Node, declared: Type | None) -> None:
        super().complete(node, declared)
        is_open = node.op_type in _TYPED_BY_RESULT or node.domain == CUSTOM or INPUT_LEVELS in node.attrs
        if is_open and declared and len(node.outputs) == 1 and node.op_type != "DEQUANTIZE":
            node.attrs = {OUTPUT_DTYPES: (declared.dtype,), **node.attrs}

    def lacks_type(self, input_node: Node) -> bool:
        return "type" not in input_node.attrs

    def describe_graph(self, graph: Graph) -> Described | None:
        return without_blanks(names=graph.envelope and graph.envelope.names, stale_notes=graph.stale_notes) or None

    def restore_graph(self, graph: Graph, described: Described) -> None:
        graph.envelope, graph.stale_notes = GraphEnvelope(), bool(described.get("stale_notes"))
        graph.envelope.names.update(described.get("names", {}))

    def describe_model(self, model: Model) -> Described | None:
        return model.envelope and without_blanks(**{**vars(model.envelope), "numbers": None})

    def restore_model(self, model: Model, described: Described) -> None:
        envelope = model.envelope = ModelEnvelope()
        for name, value in described.items():
            is_list = isinstance(getattr(envelope, name), list)
            setattr(envelope, name, list(value) if is_list else value)


text_form = TFLiteText()
