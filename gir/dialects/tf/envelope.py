"""What TensorFlow's formats store around the nodes."""

from __future__ import annotations

from gir.dialects.tf.codec import PRODUCER, messages
from gir.model import Envelope, Model
from gir.node import Node, Pin
from gir.storage import Piece, Stored
from gir.wire import Shell

# Field numbers of what the IR holds.
GRAPH_NODE, GRAPH_LIBRARY = 1, 2
LIBRARY_FUNCTION = 1
FUNCTION_NODE = 3
NODE_ATTR = 5
META_GRAPH_GRAPH = 2
SAVED_MODEL_META_GRAPH = 2


class GraphDefEnvelope(Envelope):
    def __init__(self, source: Stored = b"") -> None:
        self.shell = Shell(messages.GraphDef, source, {GRAPH_NODE, GRAPH_LIBRARY})
        self.library: Shell | None = None


class FunctionEnvelope(Envelope):
    def __init__(self, source: Stored = b"") -> None:
        self.shell = Shell(messages.FunctionDef, source, {FUNCTION_NODE})
        self.port_labels: dict[Node, list[str]] = {}  # How the body names the results of operators that gir lacks.


class MetaGraphEnvelope(Envelope):
    def __init__(self, source: Stored = b"") -> None:
        self.shell = Shell(messages.MetaGraphDef, source, {META_GRAPH_GRAPH})
        self.references: dict[str, Pin] = {}  # For each name in a signature, a collection, the saver or an asset.
        self.saved_model: SavedModelEnvelope | None = None


class SavedModelEnvelope(Envelope):
    def __init__(self, source: Stored = b"") -> None:
        self.shell = Shell(messages.SavedModel, source, {SAVED_MODEL_META_GRAPH})
        self.chosen = 0  # Which of the metagraphs the model is; the others are carried along.
        self.is_text = False
        self.files: dict[str, Piece] = {}  # Variables, assets and all else in the folder, by relative path.
        self.folders: list[str] = []


def meta_graph_of(model: Model) -> MetaGraphEnvelope:
    """The model's metagraph, which a bare GraphDef gains here."""
    if model.envelope is None:
        model.envelope = MetaGraphEnvelope()
    envelope: MetaGraphEnvelope = model.envelope
    return envelope


def new_graph_def() -> GraphDefEnvelope:
    envelope = GraphDefEnvelope()
    envelope.shell.message.versions.producer = PRODUCER
    return envelope
