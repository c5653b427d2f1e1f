"""MetaGraphDef and SavedModel."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from gir import storage, wire
from gir.dialects.tf import envelope as fields
from gir.dialects.tf.codec import messages
from gir.dialects.tf.envelope import MetaGraphEnvelope, SavedModelEnvelope
from gir.errors import GirError
from gir.importers.folder import path_within
from gir.importers.graphdef import read_graph_def
from gir.model import Model, Signature
from gir.node import Pin
from gir.storage import File, Stored

_META_INFO = 1


def read_meta_graph(model: Model, data: Stored) -> None:
    envelope = model.envelope = MetaGraphEnvelope(data)
    read_graph_def(model, (envelope.shell.payloads.pop(fields.META_GRAPH_GRAPH, None) or [b""])[-1])

    def pin(name: str) -> Pin | None:
        target = model.graph.find_value(name) or model.graph.find_node(name)
        if target is not None and name not in envelope.references:
            envelope.references[name] = model.graph.pin(target, "signature", name)
        return envelope.references.get(name)

    for key, signature in sorted(envelope.shell.message.signature_def.items()):
        sides = (signature.inputs, signature.outputs)
        inputs, outputs = ({k: found for k in sorted(side) if (found := pin(side[k].name))} for side in sides)
        model.signatures[key] = Signature(inputs, outputs)


def read_saved_model(model: Model, data: Stored, is_text: bool, tags: Sequence[str] | None) -> None:
    envelope = SavedModelEnvelope(data)
    envelope.is_text = is_text
    meta_graphs = envelope.shell.payloads[fields.SAVED_MODEL_META_GRAPH]
    if not meta_graphs:
        raise GirError("it holds no metagraph")
    envelope.chosen = _choose([_tags(meta_graph) for meta_graph in meta_graphs], tags)
    read_meta_graph(model, meta_graphs[envelope.chosen])
    model.envelope.saved_model = envelope
    if model.path is not None:
        _carry_files(envelope, model.path)


def _tags(meta_graph: Stored) -> list[str]:
    info = b"".join(storage.read(payload) for number, _, payload in wire.records(meta_graph) if number == _META_INFO)
    return list(wire.parse(messages.MetaGraphDef.MetaInfoDef, info).tags)


def _choose(available: list[list[str]], wanted: Sequence[str] | None) -> int:
    sets = [set(tags) for tags in available]
    if set(wanted or ["serve"]) in sets:
        return sets.index(set(wanted or ["serve"]))
    if wanted:
        listed = " or ".join(repr(",".join(tags)) for tags in available)
        raise GirError(f"no metagraph has the tags {','.join(wanted)!r}; use --tags {listed}")
    return 0


def _carry_files(envelope: SavedModelEnvelope, model_file: Path) -> None:
    root = model_file.parent
    for folder, subfolders, names in os.walk(root):
        subfolders.sort()
        linked = [name for name in subfolders if Path(folder, name).is_symlink()]
        if linked:
            raise GirError(f"{linked[0]!r} is a link to a folder; replace the link with the folder")
        envelope.folders += [Path(folder, name).relative_to(root).as_posix() for name in subfolders]
        for name in sorted(names):
            location = Path(folder, name).relative_to(root).as_posix()
            if location != model_file.name and (path := path_within(model_file, location)).is_file():
                envelope.files[location] = File(path).whole()
