"""Nodes, the values they produce, and the pins that hold them from outside.

Read them freely. Change them through an `Edit` or their `Graph`, which keep the use lists true.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from gir import sizes
from gir.dtypes import DType
from gir.errors import Decline, GirError, known, require
from gir.io.storage import Stored
from gir.ir import inference
from gir.ir.annotations import NO_ANNOTATIONS, Annotations
from gir.ir.tensor import Array, Tensor
from gir.ir.types import Shape, Type
from gir.ops.base import OPAQUE, Effect, Op
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.graph import Graph

# What a format keeps outside its list of nodes is a node here too, in this domain.
STRUCTURAL = "gir"
INPUT, INITIALIZER, MISSING = "Input", "Initializer", "Missing"

_NO_ATTRS: Mapping[str, Any] = {}
_PURE, _WRITES = Effect.PURE, Effect.WRITES  # Members of an enum are slow to look up.


class Origin(NamedTuple):
    """The rule that made a node, and the names of the nodes it was made from."""

    rule: str
    sources: tuple[str, ...]


class Value:
    """One output port of a node."""

    __slots__ = ("node", "index", "label", "uses", "fed", "_type", "_tensor", "_entries")

    def __init__(self, node: Node, index: int) -> None:
        self.node = node
        self.index = index
        self.label: str | None = None  # Its own name, in a format that names values.
        self.uses: dict[tuple[Node, int], None] = {}  # An ordered set of (reader, input position).
        self.fed = False  # The caller supplies it, so nothing may be assumed from its producer.
        self._type: Type | None = None
        self._tensor: Tensor | None = None
        self._entries: Array | None = None

    @property
    def name(self) -> str:
        if self.label is not None:
            return self.label
        return f"{self.node.name}:{self.index}" if self.index else self.node.name

    @property
    def type(self) -> Type:
        if not self.node.inferred:
            inference.infer(self.node)
        return self._type  # type: ignore[return-value]

    @property
    def dtype(self) -> DType:
        if not self.node.inferred:
            inference.infer(self.node)
        return self._type.dtype  # type: ignore[union-attr]

    @property
    def shape(self) -> Shape | None:
        if not self.node.inferred:
            inference.infer(self.node)
        return self._type.shape  # type: ignore[union-attr]

    @property
    def dims(self) -> Shape:
        """The shape; declines if the rank is unknown."""
        return known(self.shape, "the rank")

    @property
    def rank(self) -> int:
        """Declines if the rank is unknown."""
        return len(self.dims)

    @property
    def op(self) -> Op:
        """The producer's neutral operator."""
        if not self.node.inferred:
            inference.infer(self.node)
        return self.node._op

    @property
    def tensor(self) -> Tensor | None:
        """The contents, if they are the same on every run. This is the one test of what is constant."""
        if not self.node.inferred:
            inference.infer(self.node)
        return self._tensor

    def array(self) -> Array:
        """The constant contents; declines if there are none."""
        tensor = self.tensor
        if tensor is None:
            raise Decline(f"{self.name!r} is not constant")
        return tensor.numpy()

    def ints(self) -> tuple[int, ...]:
        """The constant contents, flattened."""
        return tuple(self.array().reshape(-1).tolist())

    def item(self) -> Any:
        """The one element of a constant."""
        require(self.tensor is not None and self.tensor.size == 1, "not a constant with one element")
        return self.array().item()

    @property
    def symbolic(self) -> Array | None:
        """The contents of a small integer tensor that depends on sizes, as an object array of `Dim`s."""
        if not self.node.inferred:
            inference.infer(self.node)
        return self._entries

    def entries(self) -> tuple[Dim, ...]:
        """The elements of a small integer tensor, flattened, as far as they are known; declines if its size is not."""
        if self.tensor is not None:
            return self.ints()
        return tuple(inference.entries_of(self).flat)

    def exact_entries(self) -> tuple[Dim, ...]:
        """Like `entries`, to compare or divide: one that may have wrapped is an integer of which nothing is known."""
        bits = self.dtype.bits
        return tuple(e if isinstance(e, int) or sizes.fits(e, bits) else sizes.wrapped(e, bits) for e in self.entries())

    def as_shape(self) -> Shape | None:
        """The shape that this vector spells, or None if even its length is unknown."""
        try:
            return tuple(dim if _may_be_size(dim) else sizes.unknown() for dim in self.entries())
        except Decline:
            return None

    @property
    def consumers(self) -> list[Node]:
        return list(dict.fromkeys(node for node, _ in self.uses))

    @property
    def pins(self) -> list[Pin]:
        return [pin for pin in self.node.pins if pin.target is self]

    @property
    def used(self) -> bool:
        return bool(self.uses) or any(pin.keeps and pin.target is self for pin in self.node.pins)

    @property
    def used_once(self) -> bool:
        """Whether a single reader is all that keeps the producer alive."""
        node = self.node
        if len(self.uses) != 1 or node.followers or (node.pins and node.pinned):
            return False
        return len(node.outputs) == 1 or not any(value.uses for value in node.outputs if value is not self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _result_of, (self.node, self.index)

    def __repr__(self) -> str:
        return f"<Value {self.name}>"


class Node:
    """One operation: its native type and attributes, and the neutral operator that they mean."""

    __slots__ = (
        *("name", "op_type", "domain", "attrs", "device", "inputs", "outputs", "controls", "followers", "pins"),
        *("colocation", "subgraphs", "graph", "alive", "origin", "raw", "described_by", "dirty", "changed_attrs"),
        *("inferred", "gated", "frame_depth", "annotations", "edge_annotations", "_op", "_operands", "_effect"),
    )

    def __init__(
        self,
        op_type: str,
        name: str = "",
        inputs: Sequence[Value | None] = (),
        attrs: Mapping[str, Any] = _NO_ATTRS,
        outputs: int = 1,
        domain: str = "",
        device: str = "",
    ) -> None:
        self.name = name
        self.op_type = op_type
        self.domain = domain
        self.attrs = attrs  # Native attributes. Nodes share these mappings: use `Graph.set_attrs`.
        self.device = device
        self.inputs: Sequence[Value | None] = tuple(inputs)  # None is an optional input left out.
        self.outputs = [Value(self, 0)] if outputs == 1 else [Value(self, index) for index in range(outputs)]
        self.controls: Sequence[Node] = ()  # Nodes that must run first.
        self.followers: dict[Node, int] | None = None  # Nodes that have this one among their controls, and where.
        self.pins: tuple[Pin, ...] = ()  # Pins on this node or its values.
        self.colocation: tuple[Pin, ...] = ()  # Pins that this node holds on those it must be placed with.
        self.subgraphs: tuple[Graph, ...] = ()  # The graphs among its attributes.
        self.graph: Graph = None  # type: ignore[assignment]
        self.alive = False
        self.origin: Origin | None = None
        self.raw: Stored | None = None  # The bytes it came as.
        self.described_by: Stored | None = None  # For a new node: the bytes of the one whose notes it inherits.
        self.dirty = False  # Whether those bytes are out of date.
        self.changed_attrs: frozenset[str] | None = None  # None unless it is more than rewired or renamed.
        self.inferred = False
        self.gated = False  # Whether state, a control edge or control flow lies upstream.
        self.frame_depth = 0  # How many TF1 loops enclose it.
        self.annotations = NO_ANNOTATIONS  # Set through `graph.digraph`. Its heirs inherit them.
        self.edge_annotations: dict[Node, Annotations] | None = None  # Of the edges into it, by their sources.
        self._op: Op = OPAQUE
        self._operands: tuple[Value | None, ...] = ()
        self._effect = _WRITES

    @property
    def op(self) -> Op:
        """What this node means, whatever its format; an `Opaque` if gir does not model it."""
        if not self.inferred:
            inference.infer(self)
        return self._op

    @property
    def operands(self) -> tuple[Any, ...]:
        """The operands of `op`, each a `Value` or None. They may differ from the native `inputs`."""
        if not self.inferred:
            inference.infer(self)
        return self._operands

    @property
    def effect(self) -> Effect:
        if not self.inferred:
            inference.infer(self)
        return self._effect

    @property
    def pure(self) -> bool:
        if not self.inferred:
            inference.infer(self)
        return self._effect is _PURE

    @property
    def title(self) -> str:
        """What to call it in a message: its name or, as ONNX nodes may have none, its first result's."""
        return self.name or (self.outputs[0].name if self.outputs else self.op_type)

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def pinned(self) -> bool:
        return bool(self.pins) and any(pin.keeps for pin in self.pins)

    @property
    def used(self) -> bool:
        for value in self.outputs:
            if value.uses:
                return True
        return bool(self.followers or (self.pins and self.pinned))

    def update_attrs(self, attrs: Mapping[str, Any]) -> None:
        """`Graph.set_attrs`, for a node that is in no graph yet."""
        self.attrs = {name: value for name, value in {**self.attrs, **attrs}.items() if value is not None}
        self.changed_attrs = frozenset(attrs) | (self.changed_attrs or frozenset())

    def forget(self) -> None:
        """Drop what was inferred, which inferring again would only refine."""
        self.inferred = False
        for value in self.outputs:
            value._type = value._tensor = value._entries = None

    def annotate_edge(self, source: Node, annotations: Annotations) -> None:
        self.edge_annotations = self.edge_annotations or {}
        self.edge_annotations[source] = annotations

    def inherit_edge(self, source: Node, old_target: Node, old_source: Node) -> None:
        """Give the edge from `source` the annotations of an edge that it stands in for."""
        if inherited := (old_target.edge_annotations or {}).get(old_source):
            self.annotate_edge(source, inherited | (self.edge_annotations or {}).get(source, NO_ANNOTATIONS))

    def preview(self, op_type: str | None = None, inputs: Iterable[Value | None] | None = None) -> Node:
        """A twin beside the graph, with another operator or other inputs, to check before the node itself changes."""
        read = self.inputs if inputs is None else tuple(inputs)
        twin = Node(op_type or self.op_type, self.name, read, self.attrs, len(self.outputs), self.domain)
        twin.graph = self.graph
        return twin

    def captured(self) -> list[Value]:
        """The outer values that the graphs nested in it read. May repeat."""
        return [value for subgraph in self.subgraphs for value in subgraph.captured]

    def reads(self) -> list[Value]:
        """The inputs that it is given, and what is `captured`. May repeat."""
        return [*filter(None, self.inputs), *self.captured()]

    def sources(self) -> list[Node]:
        """The nodes that this one needs: by data, by control, or from a graph nested in it. May repeat."""
        found = []
        for value in self.inputs:
            if value is not None:
                found.append(value.node)
        if self.controls:
            found += self.controls
        for subgraph in self.subgraphs:
            found += [value.node for value in subgraph.captured]
        return found

    def predecessors(self) -> list[Node]:
        """Those of its `sources` that are in its own graph."""
        graph = self.graph
        return self.sources() if graph.parent is None else [node for node in self.sources() if node.graph is graph]

    def successors(self) -> Iterator[Node]:
        """The nodes of its own graph that need this one. May repeat."""
        for value in self.outputs:
            for reader, _ in value.uses:
                if (holder := self.graph.holder(reader)) is not None:
                    yield holder
        yield from self.followers or ()

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled as a part of its model."""
        if not self.alive:
            raise GirError(f"{self.title!r} cannot be pickled, since it is in no model")
        for name in (self.title, *(value.name for value in self.outputs[:1])):
            if self.graph.find_node(name) is self:
                return _node_of, (self.graph, name)
        return _node_of, (self.graph, list(self.graph).index(self))

    def __repr__(self) -> str:
        return f"<{self.op_type} {self.title}>"


class Pin:
    """A use that is not a node's input: a graph output, a signature, a collection, colocation.

    It follows its target when that is replaced. One that `keeps` holds the target alive; any other is left with no
    target when that goes. A `fixed` one also makes the replacement take over the name.
    """

    __slots__ = ("graph", "target", "role", "name", "keeps", "fixed")

    def __init__(self, graph: Graph, target: Value | Node, role: str, name: str, keeps: bool, fixed: bool) -> None:
        self.graph = graph
        self.target: Value | Node | None = target
        self.role = role
        self.name = name
        self.keeps = keeps
        self.fixed = fixed

    @property
    def value(self) -> Value:
        assert isinstance(self.target, Value), f"{self} does not hold a value"
        return self.target

    @property
    def node(self) -> Node | None:
        return self.target.node if isinstance(self.target, Value) else self.target

    def __repr__(self) -> str:
        return f"<Pin {self.role} {self.name}>"


def _node_of(graph: Graph, key: str | int) -> Node:
    return graph.node(key) if isinstance(key, str) else list(graph)[key]


def _result_of(node: Node, index: int) -> Value:
    return node.outputs[index]


def _may_be_size(dim: Dim) -> bool:
    """False for a negative number or an arbitrary integer, but not for the likes of `n - 2`, a convolution's size."""
    return dim >= 0 if isinstance(dim, int) else sizes.is_made_of_sizes(dim)


def literal(tensor: Tensor) -> Value:
    """A constant that belongs to no graph yet. It becomes a node when an edit uses it."""
    return inference.as_constant(Node(INITIALIZER, domain=STRUCTURAL), tensor)
