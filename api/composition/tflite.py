"""What joining two TFLite models takes beyond their nodes: subgraphs, variables, tables, metadata and a signature."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gir.api.composition.joining import free_name
from gir.api.composition.parts import Joiner
from gir.api.composition.sources import Port
from gir.dialects.tflite.format.envelope import HOME, WORKING_METADATA, ModelEnvelope
from gir.dialects.tflite.format.functions import references
from gir.errors import GirError
from gir.ir.attributes import FunctionRef
from gir.ir.model import SERVING_KEY, Signature
from gir.ir.node import Node, Value

_DESCRIPTION = "TFLITE_METADATA"  # Of one model's inputs and outputs, and of the files in its archive.


class TFLiteJoiner(Joiner):
    def reconcile(self, connected: Mapping[Value, Value]) -> None:
        """The runtime takes variables of one name, and tables of one number, for one."""
        ours, theirs = ([*part.model.nodes()] for part in (self.first, self.second))
        handles = [[node for node in nodes if node.op_type == "VAR_HANDLE"] for nodes in (ours, theirs)]
        first, second = ({node.attrs.get("shared_name", "") for node in nodes} for nodes in handles)
        taken = first | second
        names = {name: free_name(name, taken) for name in sorted(first & second)}
        for node in handles[1]:
            if new := names.get(node.attrs.get("shared_name", "")):
                node.graph.set_attrs(node, {"shared_name": new})
        offset = max((node.attrs.get("table_id", 0) + 1 for node in ours if node.op_type == "HASHTABLE"), default=0)
        for node in (node for node in theirs if node.op_type == "HASHTABLE"):
            node.graph.set_attrs(node, {"table_id": node.attrs.get("table_id", 0) + offset})
        for node in (node for node in (*ours, *theirs) if HOME in node.attrs):
            node.graph.set_attrs(node, {HOME: None})

    def rename_functions(self, names: Mapping[str, str]) -> None:
        def renamed(value: Any) -> Any:
            if isinstance(value, FunctionRef):
                return value._replace(name=names.get(value.name, value.name))
            return tuple(map(renamed, value)) if type(value) is tuple else value

        for node in filter(references, self.second.model.nodes()):
            node.graph.set_attrs(node, {key: renamed(value) for key, value in node.attrs.items()})

    def finish(self, copies: Mapping[Node, Node], values: Mapping[Value, Value], outputs: Mapping[str, Port]) -> None:
        model, graph = self.first.model, self.first.model.graph
        ours, theirs = (part.model.envelope or ModelEnvelope() for part in (self.first, self.second))
        if obstacle := theirs.obstacle:
            raise GirError(f"{self.second.source.title} cannot be edited, since {obstacle}")
        if any(fields.get("is_spare") for fields in theirs.subgraphs):
            raise GirError(f"{self.second.source.title} has a subgraph that may be known by its number; put it first")
        functions = [fields for fields in ours.subgraphs if "function" in fields]
        ours.subgraphs, ours.signatures = [{"name": "main", "outputs": ()}, *functions], {}
        self._merge_metadata(ours, theirs)
        model.envelope = ours
        model.signatures[SERVING_KEY] = Signature(
            {value.name: graph.pin(value, "signature") for value in graph.inputs},
            {pin.name: graph.pin(pin.value, "signature") for pin in graph.outputs},
        )

    def _merge_metadata(self, ours: ModelEnvelope, theirs: ModelEnvelope) -> None:
        if any(each.archive or _DESCRIPTION in dict(each.metadata) for each in (ours, theirs)):
            self.notes.append("the description of one model's ports and the files packed with it were left out")
        taken = {name for name, _ in ours.metadata}
        for name, data in theirs.metadata:
            if name not in (_DESCRIPTION, *WORKING_METADATA):
                ours.metadata.append((free_name(name, taken) if name in taken else name, data))
        ours.metadata, ours.archive = [(name, data) for name, data in ours.metadata if name != _DESCRIPTION], b""


JOINER = TFLiteJoiner
