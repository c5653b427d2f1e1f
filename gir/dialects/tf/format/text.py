"""TensorFlow in the text form."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from pathlib import PureWindowsPath
from typing import Any

from gir.dialects.text import Described, ProtobufTextForm, serialized, without_blanks
from gir.dialects.tf.dialect import tf
from gir.dialects.tf.format import envelope as fields
from gir.dialects.tf.format.checkpoint import Checkpoint, Entry, ValuesByName
from gir.dialects.tf.format.codec import messages
from gir.dialects.tf.format.envelope import (
    EntryPoint,
    FunctionEnvelope,
    GraphDefEnvelope,
    LiftedObjects,
    MetaGraphEnvelope,
    SavedModelEnvelope,
    saved_model_of,
)
from gir.dialects.tf.format.parts import FINGERPRINT, SAVED_MODEL_PREFIX
from gir.errors import GirError, require
from gir.io import wire
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import INPUT, Node, Value
from gir.ir.tensor import Tensor
from gir.ir.types import Type

_COLOCATED = "loc:@"


class BundledValues(dict[str, Tensor]):
    """Values that came in the model's own checkpoint, for whoever can make one of them again."""


class TensorFlowText(ProtobufTextForm):
    structural_op_types = frozenset({INPUT})
    node_message, attr_field, note_fields = "NodeDef", fields.NODE_ATTR, fields.NODE_NOTES

    def attrs(self, node: Node) -> Mapping[str, Any]:
        attrs = {**dict.fromkeys(_implied(node)), **node.attrs}
        if node.colocation and type(groups := attrs.get("_class")) is tuple:
            now = {_COLOCATED + pin.name: pin.node and _COLOCATED + pin.node.name for pin in node.colocation}
            attrs["_class"] = tuple(dict.fromkeys(filter(None, (now.get(group, group) for group in groups))))
            if not attrs["_class"]:
                del attrs["_class"]
        return attrs

    def lacks_type(self, input_node: Node) -> bool:
        return not {"dtype", "T"} & input_node.attrs.keys()

    def complete(self, node: Node, declared: Type | None) -> None:
        super().complete(node, declared)
        require(None not in node.inputs, "TensorFlow has no optional operands")
        graph, attrs = node.graph, dict(node.attrs)
        signature = tf.signature_in(graph, node.op_type)
        if lacking := _implied(node) - attrs.keys():
            if isinstance(tensor := attrs.get("value"), Tensor) and node.op_type == "Const":
                attrs["dtype"] = tensor.dtype
            elif signature is not None:
                # What comes round a loop has the type of what enters it.
                inputs = [x for x in node.inputs if x]
                operands = [(inputs[0] if x.node.op_type in tf.back_edge_op_types else x).dtype for x in inputs]
                completed = signature.complete(
                    node.op_type, operands, {k: v for k, v in attrs.items() if v is not None}
                )
                attrs |= {name: completed[name] for name in lacking if name in completed}
        node.attrs = {name: value for name, value in attrs.items() if value is not None}
        node.inferred = False
        if signature is not None:
            count = len(signature.output_labels(node.attrs))
            if count == 0 and declared is None and len(node.outputs) == 1 and not node.output.used:
                node.outputs = []
            is_open = count < len(signature.outputs)  # An attribute that counts its results is lacking.
            require(is_open or len(node.outputs) <= count, f"{node.op_type} has {count} result(s)")
            node.outputs += [Value(node, index) for index in range(len(node.outputs), count)]
        if type(groups := node.attrs.get("_class")) is tuple:
            peers = (graph.find_node(str(group).removeprefix(_COLOCATED)) for group in groups)
            node.colocation = tuple(graph.pin(peer, "colocation", keeps=False) for peer in peers if peer)

    def describe_graph(self, graph: Graph) -> Described | None:
        envelope, described = graph.envelope, {}
        if isinstance(envelope, FunctionEnvelope):
            labels = {node.name: tuple(found) for node, found in envelope.port_labels.items() if node.alive and found}
            described = {"message": _message(messages.FunctionDef, envelope.shell), "port_labels": labels}
            # Such a function's own signature says more than its body can.
            described["is_template"] = bool(envelope.shell.message.signature.attr) and not graph.edited
        elif envelope is not None:
            library = envelope.library and _message(messages.FunctionDefLibrary, envelope.library)
            described = {"message": _message(messages.GraphDef, envelope.shell), "library": library}
        return without_blanks(**described, stale_notes=graph.stale_notes) or None

    def restore_graph(self, graph: Graph, described: Described) -> None:
        graph.stale_notes = bool(described.get("stale_notes"))
        if "message" not in described:
            return
        if graph is not graph.model.graph:
            graph.envelope = FunctionEnvelope(serialized(described["message"], "FunctionDef"))
            for name, labels in described.get("port_labels", {}).items():
                graph.envelope.port_labels[graph.node(name)] = list(labels)
            graph.edited = not described.get("is_template")
            return
        graph.envelope = GraphDefEnvelope(serialized(described["message"], "GraphDef"))
        if "library" in described:
            library = serialized(described["library"], "FunctionDefLibrary")
            graph.envelope.library = wire.Shell(messages.FunctionDefLibrary, library, {fields.LIBRARY_FUNCTION})

    def describe_model(self, model: Model) -> Described | None:
        envelope: MetaGraphEnvelope | None = model.envelope
        if envelope is None:
            return without_blanks(variables=_origin_of_values(model)) or None
        described = without_blanks(
            message=_message(messages.MetaGraphDef, envelope.shell),
            references=[(*key, pin) for key, pin in envelope.references.items()],
            signature_keys=tuple(sorted(envelope.signature_keys)),
            assigned=_by_variable(envelope.assigned),
            saver_removed=envelope.saver_removed,
            stored_by_object=_by_variable(envelope.stored_by_object),
            keys_of_objects=envelope.keys_of_objects,
            variables=_origin_of_values(model),
            lifted=envelope.lifted and _describe_lifted(envelope.lifted),
            saved_model=envelope.saved_model and _describe_saved_model(model, envelope.saved_model),
        )
        return described if envelope.restored is None else described | {"restored": _by_variable(envelope.restored)}

    def restore_model(self, model: Model, described: Described) -> None:
        if (values := model.checkpoint) is not None and (origin := described.get("variables")):
            is_bundled = origin == "bundled"
            model.checkpoint = BundledValues(values) if is_bundled else ValuesByName(values, values.__getitem__)
        if "message" not in described:
            return
        envelope = model.envelope = MetaGraphEnvelope(serialized(described["message"], "MetaGraphDef"))
        envelope.references = {(role, name): pin for role, name, pin in described.get("references", ())}
        envelope.signature_keys = set(described.get("signature_keys", ()))
        envelope.assigned = dict(described.get("assigned", ()))
        envelope.saver_removed = bool(described.get("saver_removed"))
        envelope.stored_by_object = {
            key: entry and Entry(*entry) for key, entry in described.get("stored_by_object", ())
        }
        envelope.keys_of_objects = list(described.get("keys_of_objects", ()))
        if "restored" in described:
            envelope.restored = {key: Entry(*entry) for key, entry in described["restored"]}
        if "lifted" in described:
            envelope.lifted = _restore_lifted(described["lifted"])
        if "saved_model" in described:
            envelope.saved_model = _restore_saved_model(described["saved_model"])


def _implied(node: Node) -> set[str]:
    """The attributes that follow from a node's operands, or from its value."""
    if node.op_type == "Const":
        return {"dtype"}
    signature = tf.signature_in(node.graph, node.op_type)
    return signature.implied - {""} if signature else set()


def _origin_of_values(model: Model) -> str:
    saved_model = saved_model_of(model)
    if isinstance(model.checkpoint, Checkpoint) and (not saved_model or saved_model.checkpoint is model.checkpoint):
        return "bundled"
    return "by name" if isinstance(model.checkpoint, ValuesByName) else ""


def _message(kind: Any, shell: wire.Shell) -> Any:
    return wire.parse(kind, shell.encode({}))


def _by_variable(table: Mapping[Hashable, Any]) -> list[Any]:
    return [(key, value) for key, value in table.items() if not isinstance(key, Node) or key.alive]


def _describe_lifted(lifted: LiftedObjects) -> Described:
    return {
        "message": lifted.message,
        "constants": list(lifted.constants.items()),
        "bound": list(lifted.bound.items()),
        "entry_points": [(key, e.path, e.head, e.inputs, e.outputs) for key, e in lifted.entry_points.items()],
        "as_they_are": lifted.as_they_are,
        "on_trial": lifted.on_trial,
    }


def _restore_lifted(described: Described) -> LiftedObjects:
    lifted = LiftedObjects(described["message"], dict(described["constants"]))
    lifted.bound = dict(described["bound"])
    for key, path, head, inputs, outputs in described["entry_points"]:
        lifted.entry_points[key] = EntryPoint(path, head, list(inputs), list(outputs))
    lifted.as_they_are, lifted.on_trial = list(described["as_they_are"]), list(described["on_trial"])
    return lifted


def _describe_saved_model(model: Model, envelope: SavedModelEnvelope) -> Described:
    """Without its chosen metagraph and its checkpoint, which are the rest of the text, or the fingerprint of those."""
    meta_graphs = list(envelope.shell.payloads.get(fields.SAVED_MODEL_META_GRAPH, ()))
    meta_graphs[envelope.chosen : envelope.chosen + 1] = [b""]
    is_written_anew = model.checkpoint is not None or envelope.checkpoint is not None
    files = [(name, file) for name, file in envelope.files.items() if name != FINGERPRINT]
    return without_blanks(
        message=wire.parse(messages.SavedModel, envelope.shell.encode({fields.SAVED_MODEL_META_GRAPH: meta_graphs})),
        files=[(name, file) for name, file in files if not (is_written_anew and name.startswith(SAVED_MODEL_PREFIX))],
        folders=tuple(envelope.folders),
        chosen=envelope.chosen,
        is_text=envelope.is_text,
        serving_only=envelope.serving_only,
    )


def _restore_saved_model(described: Described) -> SavedModelEnvelope:
    envelope = SavedModelEnvelope(serialized(described["message"], "SavedModel"))
    envelope.files, envelope.folders = dict(described.get("files", ())), list(described.get("folders", ()))
    for name in (*envelope.files, *envelope.folders):
        if (path := PureWindowsPath(name)).anchor or ".." in path.parts:  # It knows both kinds of separator.
            raise GirError(f"{name!r} lies outside the SavedModel's folder")
    envelope.chosen = int(described.get("chosen", 0))
    envelope.is_text, envelope.serving_only = bool(described.get("is_text")), bool(described.get("serving_only"))
    return envelope


text_form = TensorFlowText()
