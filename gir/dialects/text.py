"""What the text form needs of a dialect: what may go without saying, and its envelopes as plain values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

from gir.io import storage, wire
from gir.ir import checker
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Node
from gir.ir.tensor import Tensor
from gir.ir.types import Type

# Its values may be attributes' values, bytes, messages, and lists and dicts of those; a model's also nodes and pins.
Described: TypeAlias = dict[str, Any]


class TextForm(ABC):
    structural_op_types: frozenset[str]  # Those of gir's own domain, which is not written.

    def attrs(self, node: Node) -> Mapping[str, Any]:
        """All of a node's attributes, and None for each that it lacks and `complete` would add."""
        return node.attrs

    def complete(self, node: Node, declared: Type | None) -> None:
        """Add what a text may leave out. The operands are complete; `declared` is the first result's written type."""
        dialect = node.graph.dialect
        if declared and declared != Type() and node.op_type in dialect.input_op_types and self.lacks_type(node):
            node.attrs = {**dialect.make_input(node.graph, declared).attrs, **node.attrs}

    @abstractmethod
    def lacks_type(self, input_node: Node) -> bool: ...

    @abstractmethod
    def describe_graph(self, graph: Graph) -> Described | None: ...

    @abstractmethod
    def restore_graph(self, graph: Graph, described: Described) -> None: ...

    @abstractmethod
    def describe_model(self, model: Model) -> Described | None: ...

    @abstractmethod
    def restore_model(self, model: Model, described: Described) -> None: ...

    def notes(self, node: Node) -> Any:
        """What the node's bytes hold and the IR does not, or None."""
        return None

    def restore_notes(self, node: Node, notes: Any) -> None:
        raise TypeError("nodes of this dialect have no notes")

    def stored_attr(self, node: Node, name: str) -> list[bytes]:
        """The bytes that an attribute came as, to compare those that gir cannot decode."""
        return []


class ProtobufTextForm(TextForm):
    """For a dialect whose nodes are messages."""

    node_message: str
    attr_field: int
    note_fields: tuple[int, ...]  # What a new node inherits from the one that it replaces.

    def stored_attr(self, node: Node, name: str) -> list[bytes]:
        entries = (payload for number, _, payload in wire.records(node.raw or b"") if number == self.attr_field)
        return [storage.read(entry) for entry in entries if wire.name_of(entry) == name]

    def needs_record(self, node: Node, value: Any) -> bool:
        """Whether an attribute cannot be written again from its value."""
        if type(value) is tuple:
            return any(isinstance(item, Tensor) and item.problem for item in value)
        return isinstance(value, Tensor) and bool(value.problem)

    def notes(self, node: Node) -> Any:
        if node.raw is None and node.described_by is None:
            return None
        messages = node.graph.dialect.messages
        held = messages.ShallowNode.DESCRIPTOR.fields_by_number
        kept = {name for name, value in node.attrs.items() if self.needs_record(node, value)}
        records = wire.select(node.described_by, self.note_fields)
        for number, wire_type, payload in wire.records(node.raw or b""):
            if number not in held or (kept and number == self.attr_field and wire.name_of(payload) in kept):
                records.append(wire.record(number, wire_type, payload))
        message = wire.parse(getattr(messages, self.node_message), storage.join(records))
        if node.raw is not None and node.graph.edited and checker.invalidity(node):
            message.name = node.title  # Having bytes says that it came from a file, so that saving does not refuse it.
        return message if message.ByteSize() else None

    def restore_notes(self, node: Node, notes: Any) -> None:
        node.raw, node.dirty = serialized(notes, self.node_message), True
        recorded = {wire.name_of(record) for record in wire.split(node.raw, {self.attr_field})[1][self.attr_field]}
        kept = {name for name in recorded if self.needs_record(node, node.attrs.get(name))}
        node.changed_attrs = frozenset((node.attrs.keys() | recorded) - kept)


def serialized(message: Any, kind: str) -> bytes:
    if message.DESCRIPTOR.name != kind:
        raise TypeError(f"a {kind} belongs where the {message.DESCRIPTOR.name} is")
    return bytes(message.SerializeToString(deterministic=True))


def without_blanks(**described: Any) -> Described:
    return {name: value for name, value in described.items() if value}
