"""Which subgraphs a model's file has. The main graph is taken apart into one for each way in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gir.dialects.tflite.format.envelope import HOME, ModelEnvelope
from gir.dialects.tflite.format.schema import Table
from gir.errors import GirError
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ir.traversal import ancestors


class Part(NamedTuple):
    graph: Graph
    fields: Table
    nodes: Sequence[Node]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    signatures: Sequence[str] = ()
    function: str = ""


def parts_of(model: Model, envelope: ModelEnvelope) -> list[Part]:
    """In the order that they had, with a way in first."""
    listed = dict(enumerate(envelope.subgraphs or [{"name": model.graph.name, "outputs": ()}]))
    entries = {index: fields for index, fields in listed.items() if "function" not in fields}
    parts = _entries(model, envelope, entries)
    first = parts.pop(min(parts))
    places = {fields["function"]: index for index, fields in listed.items() if "function" in fields}
    for count, (name, body) in enumerate(model.functions.items()):
        place = places.get(name, len(listed) + count)
        parts[place] = _whole(body, listed.get(place, {"name": name}))._replace(function=name)
    for index, place in enumerate(sorted(parts), 1):
        if parts[place].fields.get("is_spare") and index != place:
            raise GirError(f"nothing was written: subgraph {place} would have another number, and may be known by that")
    return [first, *(parts[place] for place in sorted(parts))]


def _whole(graph: Graph, fields: Table) -> Part:
    return Part(graph, fields, _ordered(graph), graph.inputs, [pin.value for pin in graph.outputs])


def _ordered(graph: Graph) -> Sequence[Node]:
    return graph.sorted() if graph.edited else list(graph.nodes)


def _entries(model: Model, envelope: ModelEnvelope, entries: dict[int, Table]) -> dict[int, Part]:
    graph = model.graph
    if len(entries) == 1:
        return {0: _whole(graph, entries[0])._replace(signatures=list(model.signatures))}
    keys: dict[int, list[str]] = {index: [] for index in entries}
    ends: dict[int, list[Value]] = {index: [] for index in entries}
    for key, signature in model.signatures.items():
        outputs = list(signature.output_values.values())
        index = envelope.signatures[key]["subgraph"] if key in envelope.signatures else _home(outputs)
        keys[index].append(key)
        ends[index] += outputs
    for pin in graph.outputs:
        homes = (index for index, fields in entries.items() if pin.name in fields["outputs"])
        ends[next(homes, None) or _home([pin.value])].append(pin.value)
    alive = [index for index in entries if keys[index] or ends[index] or not graph.edited] or [0]
    order, parts = _ordered(graph), {}
    for index in alive:
        given = [value for key in keys[index] for value in model.signatures[key].input_values.values()]
        unread = (node for node in order if node.attrs.get(HOME) == index and not node.used)
        needed = ancestors([*(value.node for value in ends[index] + given), *unread])
        outputs = [value for name in entries[index]["outputs"] if (value := graph.find_value(name)) in ends[index]]
        outputs += [value for value in dict.fromkeys(ends[index]) if value not in outputs and graph.edited]
        inputs = [value for value in graph.inputs if value.node in needed]
        nodes = [node for node in order if node in needed]
        parts[index] = Part(graph, entries[index], nodes, inputs, list(filter(None, outputs)), keys[index])
    return parts


def _home(values: Sequence[Value]) -> int:
    """Constants may have come from any subgraph."""
    nodes = ancestors(value.node for value in values)
    return min((node.attrs[HOME] for node in nodes if HOME in node.attrs and "value" not in node.attrs), default=0)
