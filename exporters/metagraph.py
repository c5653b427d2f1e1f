"""MetaGraphDef and SavedModel."""

from __future__ import annotations

from gir.dialects.tf import envelope as fields
from gir.dialects.tf.envelope import MetaGraphEnvelope, SavedModelEnvelope
from gir.exporters.graphdef import encode_graph_def
from gir.model import Model
from gir.storage import Piece


def encode_meta_graph(model: Model, add_shapes: bool = False) -> Piece:
    envelope: MetaGraphEnvelope = model.envelope or MetaGraphEnvelope()
    return envelope.shell.encode({fields.META_GRAPH_GRAPH: [encode_graph_def(model, add_shapes)]})


def encode_saved_model(model: Model, add_shapes: bool = False) -> tuple[Piece, SavedModelEnvelope]:
    """Return the SavedModel message, and the envelope that lists the other files of its folder."""
    envelope: SavedModelEnvelope = (model.envelope and model.envelope.saved_model) or SavedModelEnvelope()
    meta_graphs: list[Piece] = list(envelope.shell.payloads.get(fields.SAVED_MODEL_META_GRAPH, ()))
    meta_graphs[envelope.chosen : envelope.chosen + 1] = [encode_meta_graph(model, add_shapes)]
    return envelope.shell.encode({fields.SAVED_MODEL_META_GRAPH: meta_graphs}), envelope
