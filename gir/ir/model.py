"""A model: the main graph, its functions, and the envelope it came in."""

from __future__ import annotations

import gc
import importlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gir import dialects
from gir.errors import GirError
from gir.io.files import Reads
from gir.io.storage import Stored
from gir.ir.graph import Graph
from gir.ir.node import Node, Pin, Value
from gir.ir.tensor import Tensor
from gir.ir.types import Shape

if TYPE_CHECKING:
    from gir.dialects.base import Dialect
    from gir.ir.snapshots import Snapshot

OLDEST_OPSET = 9  # That gir moves a model to. It reads and edits older ones too.
DEFAULT_OPSET = 18
NEWEST_OPSET = 28  # The newest that ONNX Runtime runs.
SERVING_KEY = "serving_default"


class Signature(NamedTuple):
    """A named way to call a model: pins on tensors of the main graph, by key."""

    inputs: dict[str, Pin]
    outputs: dict[str, Pin]

    @property
    def input_values(self) -> dict[str, Value]:
        return {key: pin.value for key, pin in self.inputs.items()}

    @property
    def output_values(self) -> dict[str, Value]:
        """Without the nodes that are only run."""
        return {key: pin.target for key, pin in self.outputs.items() if isinstance(pin.target, Value)}


class Envelope:
    """What a format stores around a graph or a model. Its fields are copied with the model, pins and all."""

    # What general passes ask of a model's envelope. The answers here are those of a format that has no such thing.

    @property
    def has_objects(self) -> bool:
        """Whether the functions of an object graph can be called, beside the signatures."""
        return False

    def collected(self) -> dict[str, list[Value | Node]]:
        """What callers can look up, by the name of each collection."""
        return {}

    def drop_unread_signatures(self) -> None:
        """Have saving keep no signature but the model's own, though the file had others that gir could not read."""

    def input_shape(self, signature: str, key: str) -> Shape | None:
        return None


class Model:
    """A main graph, its functions and signatures, and whatever else its file held."""

    def __init__(self, dialect: str | Dialect, opset: int = DEFAULT_OPSET) -> None:
        """An empty model in a dialect, such as "tf" or "onnx"."""
        self.dialect = dialects.named(dialect) if isinstance(dialect, str) else dialect
        self.format = self.dialect.default_format  # The format it was read from.
        self.path: Path | None = None
        self.stored: Stored | None = None  # The bytes it was read from.
        self.sources = Reads()  # Every file that it came from.
        self.opsets = {"": opset} if self.dialect.has_opsets else {}
        self.version: int | None = None  # TensorFlow's producer version or ONNX's IR version; None for a new model.
        self.functions: dict[str, Graph] = {}
        self.signatures: dict[str, Signature] = {}
        self.checkpoint: Mapping[str, Tensor] | None = None  # Variables' values, by checkpoint key.
        self.envelope: Any = None
        self.optimized = False  # If so, its outputs are saved with their best inferred shapes.
        self.graph = Graph(self, "main")

    def graphs(self) -> Iterator[Graph]:
        """Every graph: the main one, functions' bodies, and all that are nested in them."""
        for root in (self.graph, *self.functions.values()):
            yield from root.walk()

    def nodes(self) -> Iterator[Node]:
        for graph in self.graphs():
            yield from graph

    def declared_outputs(self) -> list[Pin]:
        """What the model says that a call gives, or else its signatures do; and the nodes that a call only runs."""
        keyed = [pin for signature in self.signatures.values() for pin in signature.outputs.values()]
        return [pin for pin in (self.graph.outputs or keyed) + self.graph.control_outputs if pin.target is not None]

    @property
    def edited(self) -> bool:
        return any(graph.edited for graph in self.graphs())

    @property
    def untouched(self) -> bool:
        """Whether it is as it was read, so that saving it makes a copy."""
        return not (self.optimized or self.edited)

    def operator_counts(self) -> Counter[str]:
        """How many nodes of each native type do work, which constants and inputs do not."""
        counts = Counter(map(attrgetter("op_type"), chain.from_iterable(graph.nodes for graph in self.graphs())))
        for idle in self.dialect.idle_op_types:
            del counts[idle]
        return counts

    def check(self) -> None:
        """Refuse a graph that no runtime could run."""
        for graph in self.graphs():
            if dangling := graph.dangling_inputs():
                listed = "; ".join(f"{node.title!r} reads {name!r}" for node, name in dangling[:5])
                raise GirError(f"{len(dangling)} input(s) name a tensor that does not exist: {listed}")
            for name, stand_in in graph.missing.items():
                if stand_in.pinned:
                    raise GirError(f"the output {name!r} of the graph {graph.name!r} does not exist")
            graph.sorted()

    def forget_types(self, notes_hold: bool = False) -> None:
        """Start inference afresh, after an edit that means to change types. Shapes noted in the file go stale too."""
        for root in (self.graph, *self.functions.values()):
            root.forget_types()
        for graph in self.graphs():
            graph.stale_notes |= not notes_hold

    def copy(self) -> Model:
        """An independent model that shares this one's tensors."""
        with collector_paused():
            twin: Model = _snapshot(self, in_place=False).apply()
        return twin

    def __copy__(self) -> Model:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        from gir.ir import pickling

        return pickling.unpack, (pickling.pack(self, self.dialect), self.dialect)

    def __deepcopy__(self, memo: dict[int, Any]) -> Model:
        return self.copy()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Undo everything that the block did to the model, if it raises."""
        with collector_paused():
            saved = _snapshot(self, in_place=True)
        try:
            yield
        except BaseException:
            saved.apply()
            raise

    def __str__(self) -> str:
        from gir.ir.printing import model_text

        return model_text(self)

    def _repr_svg_(self) -> str | None:
        """How Jupyter shows it. Drawing is a job of the layer above, so it is looked up only now."""
        svg: str | None = importlib.import_module("gir.api.reports.draw").svg_if_possible(self)
        return svg

    def __repr__(self) -> str:
        return f"<Model {self.format} with {len(self.graph)} nodes and {len(self.functions)} functions>"


def _snapshot(model: Model, in_place: bool) -> Snapshot:
    from gir.ir.snapshots import Snapshot

    return Snapshot(model, in_place)


@contextmanager
def collector_paused() -> Iterator[None]:
    """A graph is many long-lived objects, which the cycle collector would only scan again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
