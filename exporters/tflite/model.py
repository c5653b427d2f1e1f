"""A model as a TFLite file."""

from __future__ import annotations

import struct
from typing import NamedTuple

from gir.dialects.tflite.format import archive, writing
from gir.dialects.tflite.format.envelope import BUFFER_LOCATION, RUNTIME_VERSION, ModelEnvelope, Numbers
from gir.dialects.tflite.format.schema import Table
from gir.errors import GirError
from gir.exporters.tflite.entries import Part, parts_of
from gir.exporters.tflite.numbering import Numbering
from gir.exporters.tflite.subgraph import SubgraphWriter
from gir.io import storage
from gir.io.storage import Piece
from gir.ir.model import SERVING_KEY, Model
from gir.ir.node import Value

_DESCRIPTIONS = "TFLITE_METADATA"
# Metadata that refers to tensors or operators by their numbers, with what is lost without it.
_NUMBERED = {
    "OfflineMemoryAllocation": "the plan of memory for a microcontroller was left out, since the tensors have changed",
    "model_control_dependencies": "",  # The order of the operators says the same.
}


class Encoded(NamedTuple):
    content: Piece
    notes: list[str]


def encode(model: Model, outside: bool | None = None) -> Encoded:
    """`outside` says whether weights follow the FlatBuffer. Otherwise they do if they did, or if they must."""
    envelope: ModelEnvelope = model.envelope or ModelEnvelope()
    try:
        if model.stored is not None and envelope.numbers and not model.edited and outside is None:
            root = _tables(model, envelope, Numbering(envelope.numbers), [])
            if (content := writing.lay_out_like(model.stored, root)) is not None:
                return Encoded(content, [])
        return _afresh(model, envelope, outside)
    except (TypeError, struct.error) as error:
        raise GirError(f"nothing was written, because an attribute has a value of the wrong kind: {error}") from None


def places_of(model: Model) -> dict[str, list[tuple[int, int]]]:
    """For each input and output, the subgraphs that `encode` puts it in, and its number in each."""
    envelope: ModelEnvelope = model.envelope or ModelEnvelope()
    numbering = Numbering(envelope.numbers if model.stored is not None and not model.edited else None)
    places: dict[str, list[tuple[int, int]]] = {}
    for index, (part, writer) in enumerate(zip(*_subgraphs(model, envelope, numbering), strict=True)):
        keyed = (pin.value for key in part.signatures for side in model.signatures[key] for pin in side.values())
        for value in () if part.function else {*part.inputs, *part.outputs, *keyed}:
            places.setdefault(value.name, []).append((index, writer.index(value)))
    return places


def _afresh(model: Model, envelope: ModelEnvelope, outside: bool | None) -> Encoded:
    if envelope.obstacle:
        raise GirError(f"this TFLite file can be copied but not changed, because {envelope.obstacle}")
    notes: list[str] = []
    numbering = Numbering(None, envelope.has_outside_buffers if outside is None else outside)
    root = _tables(model, envelope, numbering, notes)
    fits = sum(len(buffer.get("data", b"")) for buffer in numbering.buffers) <= writing.MAX_SIZE
    content = writing.build(root) if fits else b""
    if not fits or (len(content) > writing.MAX_SIZE and not numbering.outside):
        if outside is not None:
            raise GirError("a FlatBuffer holds at most 2 GiB" + "; leave out --inline-data" * (not outside))
        return _afresh(model, envelope, True)
    if envelope.archive:
        content = storage.join([content, archive.moved(envelope.archive, len(content))])
    return Encoded(content, notes)


def _subgraphs(model: Model, envelope: ModelEnvelope, numbering: Numbering) -> tuple[list[Part], list[SubgraphWriter]]:
    parts = parts_of(model, envelope)
    numbering.functions = {part.function: index for index, part in enumerate(parts) if part.function}
    return parts, [SubgraphWriter(numbering, part, index) for index, part in enumerate(parts)]


def _tables(model: Model, envelope: ModelEnvelope, numbering: Numbering, notes: list[str]) -> Table:
    parts, writers = _subgraphs(model, envelope, numbering)
    root = envelope.fields | {"subgraphs": [writer.table for writer in writers]}
    if _DESCRIPTIONS in dict(envelope.metadata) and _has_other_ports(parts[0]):
        notes.append("its metadata still describes the old inputs and outputs; --strip-metadata removes it")
    root["signature_defs"] = _signatures(model, envelope, parts, writers)
    root |= _metadata(envelope, numbering, notes)
    root |= {"operator_codes": numbering.codes, "buffers": numbering.buffers}
    return numbering.without_blanks(root, numbering.earlier and numbering.earlier.root)


def _has_other_ports(part: Part) -> bool:
    is_cut = any(value.node.origin for value in part.inputs)
    return is_cut or tuple(value.name for value in part.outputs) != tuple(part.fields["outputs"])


def _signatures(model: Model, envelope: ModelEnvelope, parts: list[Part], writers: list[SubgraphWriter]) -> list[Table]:
    places = {key: index for index, part in enumerate(parts) for key in part.signatures}
    sides = {key: (signature.input_values, signature.output_values) for key, signature in model.signatures.items()}
    if not (sides or envelope.subgraphs):  # A new model.
        graph = model.graph
        sides[SERVING_KEY] = {value.name: value for value in graph.inputs}, {p.name: p.value for p in graph.outputs}

    def entries(key: str, side: str, values: dict[str, Value]) -> list[Table]:
        names = [name for name in envelope.signatures.get(key, {}).get(side, ()) if name in values]
        writer = writers[places.get(key, 0)]
        return [{"name": name, "tensor_index": writer.index(values[name])} for name in dict.fromkeys([*names, *values])]

    return [
        {"signature_key": key, "subgraph_index": places.get(key, 0)}
        | {"inputs": entries(key, "inputs", inputs), "outputs": entries(key, "outputs", outputs)}
        for key, (inputs, outputs) in sides.items()
    ]


def _metadata(envelope: ModelEnvelope, numbering: Numbering, notes: list[str]) -> Table:
    entries, unnamed = envelope.metadata, envelope.unnamed_metadata
    if numbering.earlier is not None:
        root = numbering.earlier.root
        named = zip(entries, root.get("metadata", ()), strict=True)
        return {
            "metadata": [
                {"name": n, "buffer": numbering.buffer(data, old.get("buffer", 0))} for (n, data), old in named
            ],
            "metadata_buffer": tuple(map(numbering.buffer, unnamed, root.get("metadata_buffer", ()))),
        }
    notes += filter(None, (_NUMBERED.get(name) for name, _ in entries))
    stale = {*_NUMBERED, BUFFER_LOCATION} | ({RUNTIME_VERSION} if _needs_more(numbering, envelope.numbers) else set())
    entries = [(name, data) for name, data in entries if name not in stale]
    entries += [(BUFFER_LOCATION, b"outside flatbuffers")] * numbering.outside
    return {
        "metadata": [{"name": name, "buffer": numbering.buffer(data, is_weight=False)} for name, data in entries],
        "metadata_buffer": tuple(numbering.buffer(data, is_weight=False) for data in unnamed),
    }


def _needs_more(numbering: Numbering, earlier: Numbers | None) -> bool:
    """Whether an operator or a version is new to the model, so that the runtime which it names may be too old."""
    return earlier is not None and not numbering.operators() <= Numbering(earlier).operators()
