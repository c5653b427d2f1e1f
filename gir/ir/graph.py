"""A graph, and the primitive changes that keep its use lists, captures and names true.

To replace values, use an `Edit`: it is built on these, and also looks after types, names and the order of effects.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gir.errors import GirError, did_you_mean
from gir.ir.node import MISSING, STRUCTURAL, Node, Pin, Value
from gir.ir.traversal import running_order
from gir.ir.types import Type
from gir.ops.base import Effect

if TYPE_CHECKING:
    import networkx

    from gir.ir.model import Model

MAX_NESTING = 64
_WIDE = 64  # Inputs.
_WRITES = Effect.WRITES


class Graph:
    """The main graph, a function's body, or a branch or loop body nested in a node."""

    def __init__(self, model: Model, name: str = "", parent: Graph | None = None) -> None:
        self.model = model
        self.dialect = model.dialect
        self.name = name
        self.parent = parent  # The graph whose values this one may capture.
        self.depth: int = parent.depth + 1 if parent else 0
        if self.depth > MAX_NESTING:
            raise GirError(f"graphs are nested more than {MAX_NESTING} deep")
        self._may_nest = False  # Whether a graph was ever made within this one.
        if parent is not None:
            parent._may_nest = True
        self.owner: Node | None = None  # The node that holds it as an attribute, or a private function's one user.
        self.nodes: dict[Node, None] = {}  # An ordered set.
        self._inputs: list[Value] = []
        self._dropped: dict[Value, None] = {}  # Inputs that have gone, and have yet to be taken off that list.
        self.outputs: list[Pin] = []
        self.control_outputs: list[Pin] = []  # Nodes that must run although no output needs them.
        self.captured: dict[Value, int] = {}  # Outer values read here or deeper, and how often.
        self.missing: dict[str, Node] = {}  # Stand-ins for names that are read but never defined.
        self.bound: dict[Value, Type] = {}  # What the only caller is known to pass in.
        self.envelope: Any = None  # What the format stores beside the nodes.
        self.edited = False
        self.sealed = False  # More than its values matter, as when it is differentiated at run time: no edit applies.
        self.stale_notes = False  # Whether types changed, so that shapes noted in the file no longer hold.
        self.retyped: list[Node] | None = None  # While rules run: nodes whose operands' types were refined.
        self._nodes_by_name: dict[str, Node] = {}
        self._values_by_label: dict[str, Value] = {}
        self._suffixes: dict[str, int] = {}
        self._order: tuple[Node, ...] | None = None
        self._places: dict[Node, int] | None = None  # In that order.

    # Looking things up

    def __iter__(self) -> Iterator[Node]:
        """Iterate over a snapshot, so that the graph may be edited meanwhile."""
        return iter(list(self.nodes))

    def __len__(self) -> int:
        return len(self.nodes)

    def __bool__(self) -> bool:
        return True

    @property
    def inputs(self) -> list[Value]:
        if self._dropped:  # A new list, since a caller may be going through the old one.
            self.inputs = [value for value in self._inputs if value not in self._dropped]
        return self._inputs

    @inputs.setter
    def inputs(self, values: list[Value]) -> None:
        self._inputs, self._dropped = values, {}

    @property
    def digraph(self) -> networkx.DiGraph:
        """This graph as a live `networkx.DiGraph` of `Node`s, which can be annotated and edited."""
        from gir.nx.view import LiveDiGraph

        return LiveDiGraph.of(self)

    @property
    def nodes_by_name(self) -> Mapping[str, Node]:
        return self._nodes_by_name

    def find_node(self, name: str) -> Node | None:
        """The node with this name, or the producer of the value with this name."""
        node = self._nodes_by_name.get(name)
        if node is None and (value := self.find_value(name)) is not None:
            return value.node
        return node

    def find_value(self, name: str) -> Value | None:
        """The value with this name; `node` and `node:port` work in every format."""
        if (value := self._values_by_label.get(name)) is not None:
            return value
        stem, colon, port = name.rpartition(":")
        if name in self._nodes_by_name or not (colon and port.isdecimal()):
            stem, port = name, "0"
        if port == "0" and stem in self._values_by_label:
            return self._values_by_label[stem]
        node = self._nodes_by_name.get(stem)
        return node.outputs[int(port)] if node is not None and int(port) < len(node.outputs) else None

    def node(self, name: str) -> Node:
        if (node := self.find_node(name)) is None:
            raise self._not_found("node", name)
        return node

    def value(self, name: str) -> Value:
        if (value := self.find_value(name)) is None:
            raise self._not_found("tensor", name)
        return value

    def _not_found(self, what: str, name: str) -> GirError:
        hint = did_you_mean(name, [*self._nodes_by_name, *self._values_by_label])
        return GirError(f"there is no {what} named {name!r}{hint or '; `gir summarize` lists inputs and outputs'}")

    def has_name(self, name: str) -> bool:
        return name in self._nodes_by_name or name in self._values_by_label or name in self.missing

    def fresh_name(self, base: str, reserved: Container[str] = ()) -> str:
        name = base
        while self.has_name(name) or name in reserved:
            self._suffixes[base] = suffix = self._suffixes.get(base, 0) + 1
            name = f"{base}_{suffix}"
        return name

    def holder(self, node: Node) -> Node | None:
        """The node of this graph that is, or encloses, the given one."""
        holder: Node | None = node
        while holder is not None and holder.graph is not self:
            holder = holder.graph.owner
        return holder

    def walk(self) -> Iterator[Graph]:
        """This graph and all that are nested in it, outermost first."""
        pending = [self]
        while pending:
            graph = pending.pop()
            yield graph
            if graph._may_nest:
                pending += reversed([inner for node in graph.nodes if node.subgraphs for inner in node.subgraphs])

    def sinks(self) -> list[Node]:
        read = {node for node in self.nodes for value in node.outputs if value.uses}
        return [node for node in self.nodes if node not in read and not node.followers]

    def sorted(self) -> Sequence[Node]:
        """The nodes in an order in which they can run, as close to their present order as that allows."""
        if self._order is None:
            self._order, self._places = tuple(running_order(self)), None
        return self._order

    def sorted_part(self, nodes: Iterable[Node]) -> list[Node]:
        """Those that are its own, as `sorted` has them. It does not go through the others each time."""
        order = self.sorted()
        places = self._places = self._places or {node: place for place, node in enumerate(order)}
        return sorted((node for node in nodes if node in places), key=places.__getitem__)

    def dangling_inputs(self) -> list[tuple[Node, str]]:
        """Each node that reads a name which nothing defines, with that name."""
        return [
            (reader, name)
            for name, stand_in in self.missing.items()
            for reader in [*(node for value in stand_in.outputs for node, _ in value.uses), *(stand_in.followers or ())]
        ]

    # Nodes

    def add(self, node: Node) -> Node:
        """Add a node whose names are free."""
        node.graph, node.alive = self, True
        self.nodes[node] = None
        if node.name:
            self._nodes_by_name[node.name] = node
        for value in node.outputs:
            if value.label:
                self._values_by_label[value.label] = value
        if node.inputs or node.controls or node.subgraphs:
            self._link(node)
        self._changed()
        return node

    def connect(self, node: Node, inputs: Sequence[Value | None], controls: Sequence[Node] = ()) -> None:
        """Give its edges to a node that was added without any, as an importer must if sources may come later."""
        node.inputs, node.controls = tuple(inputs), tuple(dict.fromkeys(controls)) if controls else ()
        self._link(node)

    def remove(self, node: Node) -> None:
        """Remove a node. Its readers must be gone, or be removed with it."""
        self._unlink(node)
        for subgraph in node.subgraphs:
            subgraph.release()
        for pin in node.pins + node.colocation:
            self.unpin(pin)
        del self.nodes[node]
        if self._nodes_by_name.get(node.name) is node:
            del self._nodes_by_name[node.name]
        for value in node.outputs:
            if value.label and self._values_by_label.get(value.label) is value:
                del self._values_by_label[value.label]
            if value.fed or node.op_type in self.dialect.input_op_types:
                self._dropped[value] = None
        node.alive = False
        self._changed()

    def remove_unused(self, nodes: Iterable[Node]) -> list[Node]:
        """Remove those that nothing uses and that have no effect, then their producers likewise.

        Returns the nodes that lost a reader and stay.
        """
        survivors = []
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if not node.alive:
                continue
            if node.used or not node.op.removable or node._effect is _WRITES:
                survivors.append(node)
            else:
                pending += node.sources()
                node.graph.remove(node)
        return survivors

    def release(self) -> None:
        """Let go of every outer value, because this graph is being dropped."""
        for pin in self.outputs:
            self.unpin(pin)
        for node in self.nodes:
            self._unlink(node)
            node.inputs, node.controls, node.alive = (), (), False
            for subgraph in node.subgraphs:
                subgraph.release()

    def stand_in(self, name: str) -> Node:
        """A node outside the graph that takes the place of an undefined name."""
        if name not in self.missing:
            node = self.missing[name] = Node(MISSING, name, domain=STRUCTURAL)
            node.graph = self
        return self.missing[name]

    # Edges

    def set_inputs(self, node: Node, inputs: Sequence[Value | None]) -> None:
        self._unlink(node)
        node.inputs, node.changed_attrs = tuple(inputs), node.changed_attrs or frozenset()
        self._link(node)
        self.touch(node)

    def set_controls(self, node: Node, controls: Iterable[Node]) -> None:
        self._unlink(node)
        node.controls = tuple(dict.fromkeys(controls))
        self._link(node)
        self.touch(node)

    def replace_control(self, node: Node, old: Node, new: Iterable[Node]) -> None:
        """Swap one control edge for others, without going through the rest; a NoOp may have thousands."""
        assert old.followers is not None
        place = old.followers.pop(node)
        added = tuple(control for control in dict.fromkeys(new) if node not in (control.followers or ()))
        controls = node.controls if isinstance(node.controls, list) else list(node.controls)
        if len(controls) > _WIDE:  # It keeps a list from now on, and only its end moves.
            last = [] if place == len(controls) - 1 else [controls.pop()]
            controls[place : place + 1] = last
            moved = [*enumerate(last, place), *enumerate(added, len(controls))]
            controls.extend(added)
        else:
            controls[place : place + 1] = added
            moved = list(enumerate(controls))
        for position, control in moved:
            control.followers = control.followers or {}
            control.followers[node] = position
        node.controls = controls if len(controls) > _WIDE else tuple(controls)
        for control in added if node.edge_annotations else ():
            node.inherit_edge(control, node, old)
        self.touch(node)

    def redirect(self, old: Value, new: Value, uses: Iterable[tuple[Node, int]]) -> None:
        """Make these uses of `old` read `new`."""
        for reader, position in uses:
            # A very wide node keeps a list from now on. A copy of its inputs for each change would be quadratic.
            inputs = reader.inputs if isinstance(reader.inputs, list) else list(reader.inputs)
            inputs[position] = new
            reader.inputs = inputs if len(inputs) > _WIDE else tuple(inputs)
            del old.uses[reader, position]
            new.uses[reader, position] = None
            if reader.graph.parent is not None:
                reader.graph._capture(old, -1)
                reader.graph._capture(new, 1)
            target = reader if reader.graph is self else self.holder(reader)
            if target is not None and target.edge_annotations:
                target.inherit_edge(new.node, target, old.node)
            reader.graph.touch(reader)

    def _link(self, node: Node) -> None:
        for position, value in enumerate(node.inputs):
            if value is not None:
                value.uses[node, position] = None
                if self.parent is not None:
                    self._capture(value, 1)
        if node.controls:
            node.controls = tuple(node.controls)  # They may have been copied from a node that keeps a list.
            for position, control in enumerate(node.controls):
                control.followers = control.followers or {}
                control.followers[node] = position
        for subgraph in node.subgraphs:
            subgraph.owner = node

    def _unlink(self, node: Node) -> None:
        for position, value in enumerate(node.inputs):
            if value is not None:
                del value.uses[node, position]
                if self.parent is not None:
                    self._capture(value, -1)
        for control in node.controls:
            assert control.followers is not None
            control.followers.pop(node, None)

    def _capture(self, value: Value, change: int) -> None:
        graph = self
        while graph is not value.node.graph and graph.parent is not None:
            graph.captured[value] = count = graph.captured.get(value, 0) + change
            if count == 0:
                del graph.captured[value]
            if graph.owner is not None:
                graph.owner.inferred = False
            graph = graph.parent
            graph._order = None

    # Names, attributes and placement

    def rename(self, target: Node | Value, name: str) -> None:
        """Rename a node, or a value in a format that names values. Every use follows."""
        if isinstance(target, Node):
            table: dict[str, Any] = self._nodes_by_name
            node, old_name = target, target.name
        else:
            table = self._values_by_label
            node, old_name = target.node, target.label or ""
        if table.get(name, target) is not target:
            raise GirError(f"cannot rename {old_name!r}: the name {name!r} is taken")
        if table.get(old_name) is target:
            del table[old_name]
        table[name] = target
        node.dirty = self.edited = True
        if isinstance(target, Value):
            target.label = name
            readers = [reader for reader, _ in target.uses]
        else:
            node.name = name
            readers = [reader for value in node.outputs if value.label is None for reader, _ in value.uses]
        for reader in [*readers, *(node.followers or ())]:
            reader.dirty = True

    def set_attrs(self, node: Node, attrs: Mapping[str, Any]) -> None:
        """Set native attributes; None removes one."""
        node.update_attrs(attrs)
        self.touch(node)

    def set_op_type(self, node: Node, op_type: str, domain: str | None = None) -> None:
        """Change the native operator. If types may change with it, call `Model.forget_types` afterwards."""
        node.op_type, node.domain = op_type, node.domain if domain is None else domain
        node.changed_attrs = node.changed_attrs or frozenset()
        for reader in (reader for value in node.outputs for reader, _ in value.uses):
            reader.dirty = True  # In a TensorFlow function, it spells this input by the operator's name for it.
        self.touch(node)

    def keep_results(self, node: Node, positions: Sequence[int]) -> None:
        """Drop the node's other results, which nothing may read."""
        for pin in [pin for value in node.outputs if value.index not in positions for pin in value.pins]:
            self.unpin(pin)
        node.outputs = [node.outputs[position] for position in positions]
        for index, value in enumerate(node.outputs):
            for reader in value.consumers if value.index != index else ():
                reader.dirty = True
            value.index = index
        self.touch(node)

    def add_results(self, node: Node, count: int) -> None:
        first = len(node.outputs)
        node.outputs = [*node.outputs, *(Value(node, first + offset) for offset in range(count))]
        self.touch(node)

    def set_device(self, node: Node, device: str) -> None:
        node.device = device
        self.touch(node)

    def reorder(self, nodes: Iterable[Node]) -> None:
        """List the same nodes in another order."""
        self.nodes = dict.fromkeys(nodes)
        self._changed()

    def touch(self, node: Node) -> None:
        """Note that a node no longer matches its bytes, or what was inferred for it."""
        node.dirty, node.inferred = True, False
        self.edited, self._order = True, None

    def _changed(self) -> None:
        self.edited, self._order = True, None

    # Pins

    def pin(self, target: Value | Node, role: str, name: str = "", keeps: bool = True, fixed: bool = True) -> Pin:
        pin = Pin(self, target, role, name or target.name, keeps, fixed and keeps)
        pin.target = None
        self.move_pin(pin, target)
        return pin

    def unpin(self, pin: Pin) -> None:
        pin.graph.move_pin(pin, None)

    def move_pin(self, pin: Pin, target: Value | Node | None) -> None:
        if (node := pin.node) is not None:
            place = node.pins.index(pin)
            node.pins = node.pins[:place] + node.pins[place + 1 :]
            if isinstance(pin.target, Value):
                pin.graph._capture(pin.target, -1)
        pin.target = target
        if (node := pin.node) is not None:
            node.pins += (pin,)
            if isinstance(target, Value):
                pin.graph._capture(target, 1)

    def add_output(self, target: Value | Node, name: str = "") -> Pin:
        """Make a value an output, or a node a control output."""
        fixed = self.dialect.names_values or self is self.model.graph
        pin = self.pin(target, "output", name, fixed=fixed)
        (self.outputs if isinstance(target, Value) else self.control_outputs).append(pin)
        self.edited = True
        return pin

    def set_outputs(self, targets: Iterable[Value | Node]) -> None:
        for pin in self.outputs + self.control_outputs:
            self.unpin(pin)
        self.outputs, self.control_outputs = [], []
        for target in targets:
            self.add_output(target)

    # Inference

    def bind(self, types: Sequence[Type]) -> list[Type]:
        """Say what the graph's only caller passes in, and return the types of its outputs."""
        bound = dict(zip(self.inputs, types, strict=True))
        if bound != self.bound:
            self.forget_types()
            self.bound = bound
        return [pin.value.type for pin in self.outputs]

    def forget_types(self) -> None:
        for graph in self.walk():
            graph.bound = {}
            for node in graph.nodes:
                node.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled as a part of its model."""
        if self.parent is not None and self.owner is not None:
            return _nested_graph, (self.owner, self.owner.subgraphs.index(self))
        if self is self.model.graph:
            return getattr, (self.model, "graph")
        return _function, (self.model, next(key for key, body in self.model.functions.items() if body is self))

    def __str__(self) -> str:
        from gir.ir.printing import graph_text

        return graph_text(self)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r} with {len(self.nodes)} nodes>"


def graphs_in(attrs: Mapping[str, Any]) -> tuple[Graph, ...]:
    items = (item for value in attrs.values() for item in (value if type(value) is tuple else (value,)))
    return tuple(item for item in items if isinstance(item, Graph))


def with_graphs(value: Any, convert: Callable[[Graph], Any]) -> Any:
    """An attribute's value, with each graph in it converted."""
    if type(value) is tuple and value and isinstance(value[0], Graph):
        return tuple(map(convert, value))
    return convert(value) if isinstance(value, Graph) else value


def _nested_graph(owner: Node, index: int) -> Graph:
    return owner.subgraphs[index]


def _function(model: Model, name: str) -> Graph:
    return model.functions[name]
