"""A dialect is two thin directions: `view` reads a native node as a neutral operator, and `emit` writes one."""

from __future__ import annotations

import importlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from gir import dialects
from gir.discovery import Table
from gir.dtypes import DType
from gir.errors import Decline, GirError, Lacking
from gir.io.formats import Format
from gir.io.wire import Messages
from gir.ir import effects
from gir.ir.attributes import Parameter, ReferenceDType, Undecoded
from gir.ir.node import Node, Value, literal
from gir.ir.tensor import Tensor
from gir.ir.types import Kind, Shape, Type
from gir.ops import decompositions  # noqa: F401  It completes the operators that emitters fall back on.
from gir.ops.base import Effect, Op, Opaque, Values
from gir.targets.kernels import Kernels, kernels_of

if TYPE_CHECKING:
    from gir.dialects.text import TextForm
    from gir.ir.graph import Graph
    from gir.ir.model import Model
    from gir.rewrite.builder import Builder

View: TypeAlias = tuple[Op, *tuple[Value | None, ...]]
ShapeRule: TypeAlias = Callable[[Node], Sequence[Shape | None]]
Resort: TypeAlias = "tuple[Callable[[Builder], bool], Callable[..., Values]]"
Viewer = TypeVar("Viewer", bound=Callable[["Reading"], View])
Emitter = TypeVar("Emitter", bound=Callable[..., Values])
Workaround = TypeVar("Workaround", bound=Callable[["Builder", Node], Value])

CALL_BY_NAME = "*"  # In place of an operator's type: the view for nodes that may be named after a function.
_REQUIRED: Any = object()
_SHARED_VIEWS: dict[Hashable, tuple[Op, object]] = {}  # With the attributes, whose identity must stay taken.
_MAX_SHARED_VIEWS = 512
_NOT_VALUES = (Parameter, Undecoded, ReferenceDType)


class Reading:
    """A native node as a view sees it: `n[0]` is an input, and `n["axis"]` an attribute with its default applied.

    It notes which attributes were read. One that was not, and is not at its default, makes the node opaque.
    """

    __slots__ = ("node", "inputs", "_defaults", "_read")

    def __init__(self, node: Node, defaults: Mapping[str, Any]) -> None:
        self.node = node
        self.inputs: tuple[Any, ...] = tuple(node.inputs)
        self._defaults = defaults
        self._read: list[str] = []

    def __getitem__(self, key: int | str) -> Any:
        return self.get(key, _REQUIRED)

    def get(self, key: int | str, otherwise: Any = None) -> Any:
        """An input or attribute that may be absent."""
        if isinstance(key, int):
            found = self.inputs[key] if key < len(self.inputs) else None
        else:
            self._read.append(key)
            found = self.node.attrs.get(key, self._defaults.get(key))
            if isinstance(found, _NOT_VALUES):
                raise Decline(f"its attribute {key!r} has no value here")
        if found is None and otherwise is _REQUIRED:
            raise Decline(f"it lacks {'input' if isinstance(key, int) else 'the attribute'} {key!r}")
        return otherwise if found is None else found

    def ignore(self, *names: str) -> None:
        """These attributes do not affect the results."""
        self._read += names

    @property
    def opset(self) -> int:
        return self.node.graph.model.opsets.get(self.node.domain, 0)

    @staticmethod
    def literal(data: Any, dtype: DType | None = None) -> Value:
        """An operand for what this node keeps in an attribute."""
        return literal(Tensor.of(data, dtype))

    def check_all_read(self, implied: Callable[[Node, str], bool]) -> None:
        for name, value in self.node.attrs.items():
            if name not in self._read and not implied(self.node, name) and self._defaults.get(name) != value:
                raise Decline(f"gir does not model its attribute {name!r}")


class Dialect(ABC):
    name: str
    title: str  # As messages call it.
    default_format: str
    messages: Messages  # Only a dialect whose files are protobuf has these.
    names_values: bool  # Values have names of their own; otherwise one is known by its node's name and its port.
    has_control_edges: bool
    has_opsets: bool
    runs_unused_nodes: bool  # Whether the main graph's effects happen when no output needs them.
    input_op_types: frozenset[str]
    idle_op_types: frozenset[str]  # Inputs and constants.
    back_edge_op_types: frozenset[str] = frozenset()
    variable_op_types: frozenset[str] = frozenset()
    ports_op_type = ""  # Passes several values on at once. Only a dialect that does not name its values needs one.
    places_nodes = False  # Whether its files say on which device a node runs.
    has_checkpoints = False  # Whether its variables' values are kept apart, until they are frozen.
    needs_ranks = False  # Whether its own tools refuse an input or an output that may have any rank.

    def __init__(self, signatures: Path) -> None:
        self._signatures_file = signatures
        package = f"gir.dialects.{self.name}.ops"
        self.viewers: Table[str, Callable[[Reading], View]] = Table(package, "viewers")
        self.emitters: Table[type[Op], Callable[..., Values]] = Table(package, "emitters")
        self.resorts: Table[type[Op], Resort] = Table(package, "resorts")
        self.exclusive: Table[str, tuple[str, ShapeRule | None]] = Table(package, "exclusive")
        self.workarounds: Table[str, Callable[[Builder, Node], Value]] = Table(package, "workarounds")
        self._rows: set[object] = set()  # The viewers that look at nothing but attributes.

    def __reduce__(self) -> tuple[Any, ...]:
        return dialects.named, (self.name,)

    @cached_property
    def kernels(self) -> Kernels:
        """What its runtime accepts, and where that deviates."""
        return kernels_of(self.name)

    @cached_property
    def text_form(self) -> TextForm:
        form: TextForm = importlib.import_module(f"gir.dialects.{self.name}.format.text").text_form
        return form

    # The tables

    def views(self, *op_types: str) -> Callable[[Viewer], Viewer]:
        """Register a function from a `Reading` to `(operator, *operands)`. Write a domain as `domain::Type`."""

        def register(viewer: Viewer) -> Viewer:
            self.viewers.add(op_types, viewer)
            return viewer

        return register

    def emits(self, *ops: type[Op]) -> Callable[[Emitter], Emitter]:
        """Register a function from `(builder, operator, *operands)` to native results. Later ones are tried first.

        Unless the builder is `lowering`, it must make one working node or decline: a rule fires only if the target
        really has the operator.
        """

        def register(emitter: Emitter) -> Emitter:
            self.emitters.add(ops, emitter)
            return emitter

        return register

    def resorts_to(self, *ops: type[Op], when: Callable[[Builder], bool]) -> Callable[[Emitter], Emitter]:
        """Register what a lowering builds if the emitters and the operator's decomposition all decline."""

        def register(emitter: Emitter) -> Emitter:
            self.resorts.add(ops, (when, emitter))
            return emitter

        return register

    def alone_can(self, deed: str, op_types: str, shapes: ShapeRule | None = None) -> None:
        """Rows for operators that stay opaque since no other format could express them."""
        self.exclusive.add(op_types.split(), (deed, shapes))

    def works_around(self, limit: str) -> Callable[[Workaround], Workaround]:
        """Register what a lowering builds in place of a node to which this row of the target's table applies."""

        def register(workaround: Workaround) -> Workaround:
            self.workarounds.add([limit], workaround)
            return workaround

        return register

    def reads(self, op: Op | type[Op], *op_types: str, ignoring: str = "", **attrs: str) -> None:
        """A row for `view`, where operands are the same and `parameter="attribute"` pairs up the rest."""
        shared, ignored = op() if isinstance(op, type) else op, ignoring.split()

        @self.views(*op_types)
        def view(n: Reading) -> View:
            n._read += ignored
            return type(shared)(**{name: n[attr] for name, attr in attrs.items()}) if attrs else shared, *n.inputs

        self._rows.add(view)

    def maps(self, op: type[Op], op_type: str, *aliases: str, ignoring: str = "", **attrs: str) -> None:
        """Like `reads`, for both directions."""
        self.reads(op, op_type, *aliases, ignoring=ignoring, **attrs)
        domain, _, bare_type = op_type.rpartition("::")

        @self.emits(op)
        def emit(b: Builder, instance: Op, *operands: Value | None) -> Values:
            for parameter in op.parameters:
                if parameter not in attrs and getattr(instance, parameter) != getattr(op, parameter):
                    raise Decline(f"{op_type} has no {parameter}")
            given = {attr: getattr(instance, parameter) for parameter, attr in attrs.items()}
            return b.native_node(bare_type, operands, given, domain=domain).outputs

    # The two directions

    def viewer_of(self, node: Node) -> Callable[[Reading], View] | None:
        return self.viewers.get(f"{node.domain}::{node.op_type}" if node.domain else node.op_type)

    def view(self, node: Node) -> View:
        viewer = self.viewer_of(node)
        if viewer is None and node.graph.model.functions:
            viewer = self.viewers.get(CALL_BY_NAME)
        if viewer is None:
            raise self.unknown(node)
        kind, model = None, node.graph.model
        if viewer in self._rows and None not in (inputs := node.inputs):  # Like nodes share attributes, and so a view.
            kind = viewer, node.op_type, id(node.attrs), len(inputs), len(node.outputs), model.opsets.get(node.domain)
            if shared := _SHARED_VIEWS.get(kind):
                return shared[0], *inputs
        reading = Reading(node, self.check_form(node))
        view = viewer(reading)
        if node.attrs:
            reading.check_all_read(self.is_implied)
        if kind:
            if len(_SHARED_VIEWS) > _MAX_SHARED_VIEWS:
                _SHARED_VIEWS.clear()
            _SHARED_VIEWS[kind] = view[0], node.attrs
        return view

    def unknown(self, node: Node) -> Decline:
        """Why a node has no view."""
        if node.op_type in self.exclusive:
            return Decline(f"only {self.title} can {self.exclusive[node.op_type][0]}")
        return Decline(Opaque.reason)

    def emit(self, b: Builder, op: Op, operands: Sequence[Value | None]) -> Values:
        reason: Decline = Lacking(op.name)
        for emitter in self.emitters.every(type(op)):
            try:
                return emitter(b, op, *operands)
            except Decline as declined:
                reason = declined
        raise reason

    def notable_attrs(self, node: Node) -> dict[str, Any]:
        """The attributes that say something which the node's types do not."""
        defaults = self.defaults(node)
        return {k: v for k, v in node.attrs.items() if not self.is_implied(node, k) and defaults.get(k) != v}

    # What follows from the format's operator signatures

    @cached_property
    def _signature_table(self) -> dict[str, str]:
        with open(self._signatures_file, encoding="utf-8") as lines:
            return dict(line.partition("\t")[::2] for line in lines)

    def _signature_record(self, name: str) -> Any:
        return json.loads(self._signature_table.get(name, "null"))

    def known_op_types(self) -> list[str]:
        return list(self._signature_table)

    @abstractmethod
    def defaults(self, node: Node) -> Mapping[str, Any]:
        """The default of each attribute that has one."""

    @abstractmethod
    def check_form(self, node: Node) -> Mapping[str, Any]:
        """Decline a node that does not fit its signature; otherwise return `defaults`."""

    @abstractmethod
    def check(self, node: Node) -> None:
        """Decline a node that is invalid at the model's opset: in its form, its attributes, its types or its ranks."""

    @abstractmethod
    def is_implied(self, node: Node, attr: str) -> bool:
        """Whether an attribute only repeats the operands' types, or is a note with no bearing on the results."""

    @abstractmethod
    def effect(self, node: Node) -> Effect:
        """The effect of an opaque node."""

    @abstractmethod
    def result_types(self, node: Node) -> list[Type]:
        """What the signature alone says of each result."""

    @abstractmethod
    def make_node(
        self, graph: Graph, op_type: str, domain: str, inputs: list[Value | None], attrs: dict[str, Any], outputs: int
    ) -> Node:
        """A native node; declines unless the format has it and its runtime runs it on a CPU, with these types."""

    def check_constant(self, graph: Graph, dtype: DType) -> None:  # noqa: B027
        """Decline unless this graph can hold a new constant of this type."""

    @abstractmethod
    def make_constant(self, tensor: Tensor) -> Node: ...

    @abstractmethod
    def make_input(self, graph: Graph, kind: Type) -> Node: ...

    @abstractmethod
    def give_default(self, b: Builder, new_input: Node, default: Tensor) -> None: ...

    def legal_name(self, name: str) -> str:
        """The name, changed as little as the format demands."""
        return name

    def tensor_name(self, value: Value) -> str:
        """The full spelling, which the format's runtime takes."""
        return value.name if self.names_values else f"{value.node.name}:{value.index}"

    # What only some formats have. The answers here are those of one that has no such thing.

    def variables(self, graph: Graph) -> dict[Node, Type]:
        """Each with the type that it is declared to hold."""
        return {}

    def live(self, graph: Graph, runs_effects: bool) -> set[Node]:
        """All but dead code. Unless it `runs_effects`, callers want only the graph's outputs."""
        return effects.live(graph, runs_effects)

    def first_values(self, model: Model, variables: Collection[Node]) -> dict[Node, Tensor]:
        """What these variables start as, in a format that sets them up without checkpoints."""
        return {}

    def forget_variables(self, model: Model, variables: Collection[Node]) -> None:  # noqa: B027
        """Remove that setting up, now that the main graph does without them. Declines if anything else uses one."""

    def give_last_state(self, node: Node) -> list[Value]:
        """Give a layer that keeps its own state further results for that, which only a translation can carry out."""
        raise Decline("its layer cannot give its state")

    def takes_checkpoint(self, model: Model) -> bool:
        return False

    def draws(self, node: Node) -> bool:
        """Whether it may draw random numbers."""
        return False

    def seed_attrs(self, node: Node, seed: int) -> dict[str, Any]:
        """The attributes that give this seed to a node that draws. None are needed if it has a seed of its own."""
        return {}

    def noted_types(self, graph: Graph) -> Callable[[Value], Type]:
        """What the file notes about each value, which only a cut trusts."""
        return lambda value: Type()

    def declare_outputs(self, graph: Graph, types_at: Callable[[list[Value]], Mapping[Value, Type]]) -> None:  # noqa: B027
        """Record the types of the outputs that the file did not have, where inference would stop short of them."""

    def rename_ports(self, graph: Graph, names: Mapping[str, str]) -> None:  # noqa: B027
        """Have what the file declares of these inputs and outputs follow them to their new names."""

    def retype_output(self, graph: Graph, name: str, dtype: DType) -> None:  # noqa: B027
        """Have the file declare another element type for this output, and the same sizes."""

    def strip_metadata(self, model: Model) -> list[str]:
        """Remove all that only describes the model or its making. Returns what the user should know."""
        return []

    def set_metadata(self, model: Model, entries: Mapping[str, str], format: Format) -> None:
        raise GirError(f"{self.title} models have no place for metadata; leave out --metadata")

    def holds_numbers(self, value: Value) -> bool:
        """Whether fetching it gives a tensor that means something."""
        return value.type.kind is Kind.TENSOR

    def is_chore(self, node: Node) -> bool:
        """Whether it seems to be there for training, checking, logging or saving."""
        return False

    def likely_outputs(self, graph: Graph) -> list[Value]:
        """A guess for reports, where a model declares none."""
        return [value for node in graph.sinks() for value in node.outputs]

    def answers_among(self, graph: Graph, pinned: Collection[Value]) -> list[Value]:
        """Those of a graph's pinned outputs, or else of its sinks, that are safe to fetch and worth comparing."""
        return list(pinned) or self.likely_outputs(graph)
