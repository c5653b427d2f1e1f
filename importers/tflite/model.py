"""A TFLite file as a model. The subgraphs that callers enter make the main graph, and the others are functions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from gir.dialects.tflite.format import archive, schema
from gir.dialects.tflite.format.envelope import GraphEnvelope, ModelEnvelope, Numbers
from gir.dialects.tflite.format.functions import COMPOSITE, references
from gir.dialects.tflite.format.reading import Reader, damaged
from gir.dialects.tflite.format.schema import Table
from gir.importers.tflite.subgraph import Shared, SubgraphReader, at
from gir.io.formats import Format
from gir.io.storage import Stored
from gir.ir.graph import Graph
from gir.ir.model import Model, Signature
from gir.ir.node import INPUT, Node, Pin, Value

_HELD = ("operator_codes", "subgraphs", "buffers", "metadata", "metadata_buffer", "signature_defs")
_SLACK = 1024  # Bytes of padding and of deprecated fields, which nothing reads.
_COMPRESSION = "COMPRESSION_METADATA"


def read(model: Model, format: Format, data: Stored, tags: Sequence[str] | None) -> None:
    reader = Reader(data)
    root = reader.model()
    if not (tables := root.get("subgraphs")):
        raise damaged("it has no subgraph")
    envelope = model.envelope = ModelEnvelope()
    envelope.fields = {key: value for key, value in root.items() if key not in _HELD}
    signatures = root.get("signature_defs", ())
    entries = {0, *(signature.get("subgraph_index", 0) for signature in signatures)}
    shared = Shared(reader, root, _function_names(tables, entries), len(entries) > 1)
    envelope.has_outside_buffers = shared.has_outside_buffers

    model.graph.name, model.graph.envelope = tables[0].get("name") or "main", GraphEnvelope()
    parts = []
    for index, table in enumerate(tables):
        graph = model.graph
        if name := shared.functions[index]:
            graph = model.functions[name] = Graph(model, name)
            graph.envelope = GraphEnvelope()
        parts.append(part := SubgraphReader(shared, graph, table, index))
        role = {"function": name} if name else {"outputs": tuple(value.name for value in part.outputs)}
        envelope.subgraphs.append(part.fields | role)

    for signature in signatures:
        _read_signature(model, signature, at(parts, signature.get("subgraph_index", 0), "subgraph"))
    keyed = {value for signature in model.signatures.values() for value in signature.output_values.values()}
    for part in parts:
        # Among several ways in, a signature alone holds its outputs, so that they go when it does.
        for value in part.outputs:
            if not (shared.has_several_entries and value in keyed):
                part.graph.add_output(value)
    _settle_functions(model)

    metadata = root.get("metadata", ())
    envelope.metadata = [(entry.get("name", ""), shared.buffer(entry.get("buffer", 0))) for entry in metadata]
    envelope.unnamed_metadata = list(map(shared.buffer, root.get("metadata_buffer", ())))
    envelope.numbers = Numbers(root, tuple(part.labels for part in parts))
    _read_rest(envelope, reader, shared)
    for graph in model.graphs():
        graph.edited = False


def _function_names(tables: Sequence[Table], entries: set[int]) -> list[str]:
    names: dict[str, None] = {}
    for index, table in enumerate(tables):
        name = table.get("name") or "subgraph"
        while name in names:
            name += f"_{index}"
        names[name] = None
    return ["" if index in entries else name for index, name in enumerate(names)]


def _read_signature(model: Model, table: Table, part: SubgraphReader) -> None:
    """The keys are put in the subgraph's order, which is the one that its callers by position know."""
    key = table.get("signature_key", "")

    def side(name: str, ends: Sequence[Value]) -> dict[str, Pin]:
        places = {value: place for place, value in enumerate(ends)}
        keyed = {entry.get("name", ""): part.value(entry.get("tensor_index", 0)) for entry in table.get(name, ())}
        if key in model.signatures or len(keyed) < len(table.get(name, ())):
            raise damaged(f"the signature {key!r} or one of its keys is there twice")
        if not all(name.isprintable() for name in (key, *keyed)):
            raise damaged(f"the signature {key!r} has a key that is not text")
        model.envelope.signatures.setdefault(key, {"subgraph": part.index})[name] = tuple(keyed)
        ordered = sorted(keyed.items(), key=lambda item: places.get(item[1], len(places)))
        return {name: model.graph.pin(value, "signature") for name, value in ordered}

    signature = model.signatures[key] = Signature(side("inputs", part.inputs), side("outputs", part.outputs))
    for value in signature.input_values.values():
        value.fed = value.node.op_type != INPUT


def _settle_functions(model: Model) -> None:
    """A function with one user is private to it, which tells its inputs' shapes. Those in the file may be stale."""
    users: defaultdict[str, list[Node]] = defaultdict(list)
    for node in model.nodes() if model.functions else ():
        for reference in references(node):
            users[reference.name].append(node)
    for fields in model.envelope.subgraphs:
        if (name := fields.get("function")) and name not in users:
            fields["is_spare"] = True
    for name, body in model.functions.items():
        if all(node.op_type != COMPOSITE for node in users[name]):
            for value in body.inputs:
                value.node.attrs = {**value.node.attrs, "type": value.node.attrs["type"].with_shape(None)}
            if len(users[name]) == 1 and users[name][0].graph is not body:
                body.owner = users[name][0]


def _read_rest(envelope: ModelEnvelope, reader: Reader, shared: Shared) -> None:
    """What follows the model, and what would keep it from being written after an edit."""
    tail = reader.rest()
    options = {*schema.enumeration("BuiltinOptions").codes, *schema.enumeration("BuiltinOptions2").codes}
    if archive.is_in(tail):
        envelope.archive = tail
    elif len(tail) > _SLACK and not reader.newer:
        envelope.obstacle = f"it ends in {len(tail):,} bytes that gir does not understand"
    if newer := sorted(name for name in reader.newer if isinstance(name, str) and name not in options):
        envelope.obstacle = f"its {newer[0]} tables have fields that are newer than gir"
    if any(name == _COMPRESSION for name, _ in envelope.metadata):
        envelope.obstacle = "its weights are compressed for a microcontroller"
    envelope.obstacle = envelope.obstacle or shared.obstacle
