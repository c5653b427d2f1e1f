"""GraphDef, and the functions in its library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from gir.dialects.tf.dialect import tf
from gir.dialects.tf.format import codec
from gir.dialects.tf.format import envelope as fields
from gir.dialects.tf.format.codec import messages
from gir.dialects.tf.format.envelope import FunctionEnvelope, new_graph_def
from gir.io import storage, wire
from gir.io.storage import Piece
from gir.io.wire import Shell
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import INPUT, STRUCTURAL, Node, Value
from gir.ops.base import Effect

_NODE_FIELDS = {field.number for field in messages.ShallowNode.DESCRIPTOR.fields}


def encode_graph_def(model: Model, add_shapes: bool = False) -> Piece:
    envelope = model.graph.envelope or new_graph_def()
    libraries = []
    if envelope.library or model.functions:
        library = envelope.library or Shell(messages.FunctionDefLibrary, b"", {fields.LIBRARY_FUNCTION})
        functions = [_encode_function(name, body, add_shapes) for name, body in model.functions.items()]
        libraries.append(library.encode({fields.LIBRARY_FUNCTION: functions}))
    nodes = _encode_nodes(model.graph, lambda value: value.name, add_shapes)
    shell: Shell = envelope.shell
    return shell.encode({fields.GRAPH_NODE: nodes, fields.GRAPH_LIBRARY: libraries})


def _encode_function(name: str, body: Graph, add_shapes: bool) -> Piece:
    envelope = body.envelope or FunctionEnvelope()
    shell: Shell = envelope.shell

    @cache  # A node may have thousands of results.
    def labels_of(node: Node) -> Sequence[str]:
        signature = tf.signature_in(body, node.op_type)
        return envelope.port_labels.get(node) or (signature.output_labels(node.attrs) if signature else [])

    def spell(value: Value) -> str:
        node = value.node
        if node.domain == STRUCTURAL:
            return node.name
        labels = labels_of(node)
        return f"{node.name}:{labels[value.index] if value.index < len(labels) else f'output:{value.index}'}"

    if body.edited or shell.message.signature.name != name:
        shell = shell.copy()
        _describe_function(shell.message, name, body, spell)
    if body.stale_notes:
        shell = shell.copy()
        shell.message.attr.pop("_input_shapes", None)
        for notes in shell.message.arg_attr.values():
            notes.attr.pop("_output_shapes", None)
    return shell.encode({fields.FUNCTION_NODE: _encode_nodes(body, spell, add_shapes)})


def _describe_function(message: Any, name: str, body: Graph, spell: Callable[[Value], str]) -> None:
    signature = message.signature
    signature.name = name
    old_positions = {arg.name: position for position, arg in enumerate(signature.input_arg)}
    if list(old_positions) != [value.name for value in body.inputs]:
        _move_argument_notes(message, [old_positions.get(value.name) for value in body.inputs])
    _set_args(signature.input_arg, [(value.name, value) for value in body.inputs])
    _set_args(signature.output_arg, [(pin.name, pin.value) for pin in body.outputs])
    message.ret.clear()
    message.ret.update({pin.name: spell(pin.value) for pin in body.outputs})
    control = {pin.name: pin.node.name for pin in body.control_outputs if pin.node is not None}
    signature.control_output[:] = control
    message.control_ret.clear()
    message.control_ret.update(control)
    if body.envelope is None and any(node.effect > Effect.PURE and node.op_type != INPUT for node in body.nodes):
        signature.is_stateful = True


def _set_args(args: Any, ports: list[tuple[str, Value]]) -> None:
    old = {arg.name: arg.SerializeToString() for arg in args}
    del args[:]
    for name, value in ports:
        arg = args.add(name=name)
        arg.MergeFromString(old.get(name, b""))
        if not (arg.type_attr or arg.type_list_attr):
            arg.type = codec.encode_dtype(value.dtype) or arg.type


def _move_argument_notes(message: Any, old_positions: list[int | None]) -> None:
    notes = {position: note.SerializeToString() for position, note in message.arg_attr.items()}
    identities = dict(message.resource_arg_unique_id)
    message.arg_attr.clear()
    message.resource_arg_unique_id.clear()
    message.attr.pop("_input_shapes", None)
    for position, old in enumerate(old_positions):
        if old in notes:
            message.arg_attr[position].MergeFromString(notes[old])
        if old in identities:
            message.resource_arg_unique_id[position] = identities[old]


def _encode_nodes(graph: Graph, spell: Callable[[Value], str], add_shapes: bool) -> list[Piece]:
    encoded: list[Piece] = []
    for node in graph.sorted() if graph.edited else graph.nodes:
        if node.domain != STRUCTURAL:
            notes = _notes(node, add_shapes) if node.colocation or add_shapes or graph.stale_notes else {}
            encoded.append(node.raw if node.raw and not (node.dirty or notes) else _encode_node(node, spell, notes))
    return encoded


def _notes(node: Node, add_shapes: bool) -> dict[str, Any]:
    """Attributes that follow from the IR, where they differ from what the node has. None removes one."""
    notes: dict[str, Any] = {}
    if node.colocation and "_class" in node.attrs:
        now = {f"loc:@{pin.name}": pin.node and f"loc:@{pin.node.name}" for pin in node.colocation}
        groups = tuple(dict.fromkeys(filter(None, (now.get(group, group) for group in node.attrs["_class"]))))
        if any(old != new for old, new in now.items()):
            notes["_class"] = groups or None
    if add_shapes and node.outputs:
        notes["_output_shapes"] = tuple(codec.shape_attr(value.shape) for value in node.outputs)
    elif node.graph.stale_notes:
        notes["_output_shapes"] = None
    return {name: value for name, value in notes.items() if node.attrs.get(name) != value}


def _encode_node(node: Node, spell: Callable[[Value], str], notes: dict[str, Any]) -> Piece:
    inputs = [spell(value) for value in node.inputs if value is not None]
    if node.controls:
        inputs += [f"^{other.name}" for other in node.controls]
    head = messages.ShallowNode(name=node.name, op_type=node.op_type, inputs=inputs, device=node.device)
    names = (node.changed_attrs or ()) if node.raw else node.attrs
    changed = {name: node.attrs.get(name) for name in names} | notes if names else notes
    parts: list[Piece] = [head.SerializeToString()]
    trailing = wire.select(node.described_by, fields.NODE_NOTES)
    for number, wire_type, payload in wire.records(node.raw or b""):
        if number not in _NODE_FIELDS:
            trailing.append(wire.record(number, wire_type, payload))
        elif number == fields.NODE_ATTR and not (changed and wire.name_of(payload) in changed):
            parts.append(wire.field(number, payload))
    for name in sorted(changed):
        if changed[name] is not None:
            parts.append(wire.field(fields.NODE_ATTR, codec.encode_attr_entry(name, changed[name])))
    return storage.join(parts + trailing)
