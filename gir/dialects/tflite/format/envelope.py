"""What a TFLite file holds around its operators and tensors."""

from __future__ import annotations

from typing import NamedTuple

from gir.dialects.tflite.format.schema import Table
from gir.io.storage import Piece, Stored
from gir.ir.model import Envelope

# The file's subgraphs that callers enter are all in the main graph, where signatures are. If there are several, this
# attribute of a node says which one it came from, for the sake of those that no output needs.
HOME = "_subgraph"

RUNTIME_VERSION, BUFFER_LOCATION = "min_runtime_version", "buffer_location"
# Metadata that changes how the model is run.
WORKING_METADATA = (RUNTIME_VERSION, "reduced_precision_support", "OfflineMemoryAllocation", "COMPRESSION_METADATA")


class Numbers(NamedTuple):
    """How the file numbered things. A model that was not edited is numbered in the same way."""

    root: Table
    labels: tuple[tuple[str, ...], ...]  # Of each subgraph's tensors.


class ModelEnvelope(Envelope):
    def __init__(self) -> None:
        self.fields: Table = {"version": 3, "description": "gir"}  # Those of the model that the IR does not hold.
        self.metadata: list[tuple[str, Piece]] = []
        self.unnamed_metadata: list[Piece] = []
        # For each subgraph, its own further fields, and either its `function` or the labels of its `outputs`.
        self.subgraphs: list[Table] = []
        self.signatures: dict[str, Table] = {}  # Each one's `subgraph`, and the order of its `inputs` and `outputs`.
        self.has_outside_buffers = False
        self.archive: Stored = b""
        self.obstacle = ""  # Why the file cannot be written in another layout.
        self.numbers: Numbers | None = None


class GraphEnvelope(Envelope):
    def __init__(self) -> None:
        self.names: dict[str, str | None] = {}  # By label, for tensors that have no name, or share theirs.
