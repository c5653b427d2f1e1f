"""Passing variables' values through a model as plain tensors, in place of reading and writing the variables."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence

from gir.errors import require
from gir.ir.graph import Graph
from gir.ir.node import Node, Pin, Value
from gir.ir.types import Kind, Type
from gir.ops.base import Effect, Op, Opaque
from gir.ops.bookkeeping import IdentityN
from gir.ops.control import Call, Conditional, Loop, is_private
from gir.ops.dataflow import Dataflow, Dereference
from gir.ops.sources import Identity
from gir.ops.state import Variable, VariableAccess, WriteVariable
from gir.rewrite.edit import Edit
from gir.rewrite.trace import Trace

Key = Hashable  # Stands for a variable.
_RULE = "expose_state"


class Accesses:
    """Which variables some nodes of a graph touch, there and in the graphs that they run."""

    def __init__(self, graph: Graph, nodes: Collection[Node]) -> None:
        self.variables: dict[Key, Node] = {}
        self.written: set[Key] = set()
        # Handles, references, and the copies of those, which share the variable's memory and so see later writes.
        self.keys: dict[Value, Key] = {}
        self.touched: dict[Node, set[Key]] = {}  # By the nodes that run graphs.
        self.nested: dict[Node, Op] = {}  # Their operators, which cannot be read while their bodies change.
        self.orders: dict[Graph, list[Node]] = {}
        self._follow(graph, nodes)

    def _follow(self, graph: Graph, nodes: Collection[Node]) -> set[Key]:
        found: set[Key] = set()
        self.orders[graph] = _running_order(graph, nodes)
        for node in self.orders[graph]:
            op, given = node.op, [self.keys.get(value) if value else None for value in node.operands]
            found.update(filter(None, given))
            if isinstance(op, Variable) and not node.output.fed:
                self.keys[node.output] = key = node if op.shared_as is None else ("shared", op.shared_as)
                self.variables.setdefault(key, node)
            elif isinstance(op, Identity | Dereference | WriteVariable):
                pairs = zip(node.outputs, given, strict=False)
                self.keys.update((value, key) for value, key in pairs if key and not value.fed)
                self.written.update(given[:1] if isinstance(op, WriteVariable) and given[0] else ())
            elif isinstance(op, IdentityN):
                self.keys.update((x, key) for x, key in zip(node.outputs, given, strict=True) if key and _is_handle(x))
            elif isinstance(op, Call | Conditional | Loop) and all(map(is_private, op.bodies)):
                self.touched[node] = self._follow_bodies(node, given[_first_argument(op) :])
                self.nested[node] = op
                found |= self.touched[node]
            elif isinstance(op, Opaque) and node.effect is Effect.WRITES:
                self.written.update(
                    key for value, key in zip(node.operands, given, strict=True) if key and _is_handle(value)
                )
        return found

    def _follow_bodies(self, node: Node, given: Sequence[Key | None]) -> set[Key]:
        op, arguments = node.op, node.operands[len(node.operands) - len(given) :]
        fixed = op.invariants() if isinstance(op, Loop) else range(len(given))
        passed = {
            at: key for at in fixed if (key := given[at]) and (_is_handle(arguments[at]) or not isinstance(op, Call))
        }
        self.keys.update((body.inputs[at], key) for body in op.bodies for at, key in passed.items())
        if isinstance(op, Loop):
            self.keys.update((node.outputs[at], key) for at, key in passed.items() if _is_handle(arguments[at]))
        return set().union(*(self._follow(body, body.nodes) for body in op.bodies))


def _first_argument(op: Call | Conditional | Loop) -> int:
    return 2 if isinstance(op, Loop) else op.selectors


def _is_handle(value: Value) -> bool:
    return value.type.kind in (Kind.RESOURCE, Kind.REFERENCE)


def _running_order(graph: Graph, nodes: Collection[Node]) -> list[Node]:
    """Where edges leave the order open, a read comes before a write."""
    order = [node for node in graph.sorted() if node in nodes]
    if not graph.dialect.has_control_edges:
        return order
    rounds: dict[Node, tuple[int, bool]] = {}
    for node in order:
        after = (sum(rounds.get(source, (0,))) for source in node.predecessors())
        rounds[node] = max(after, default=0), node.effect is Effect.WRITES
    return sorted(order, key=rounds.__getitem__)


class Threading:
    """Rewrites the accesses to the variables that have these types. It declines halfway at one that it cannot."""

    def __init__(self, accesses: Accesses, types: Mapping[Key, Type], trace: Trace) -> None:
        self._accesses, self._types, self._trace = accesses, types, trace
        self._keys = {value: key for value, key in accesses.keys.items() if key in types}
        self._accessing = {node for order in accesses.orders.values() for node in order if self._is_access(node)}
        self._stand_ins: dict[Node, Node] = {}  # What has taken a node's place in the order of effects.

    def thread(self, graph: Graph, first: Mapping[Key, Value]) -> dict[Key, Value]:
        """Given what the variables hold when the graph starts, return what they hold when it ends."""
        held, replaced = dict(first), []
        for node in self._accesses.orders[graph]:
            if node in self._accessing:
                self._replace(node, held)
                replaced.append(node)
                continue
            self._read_references(node, held)
            if touched := self._accesses.touched.get(node, set()) & self._types.keys():
                self._thread_bodies(node, [key for key in self._types if key in touched], held)
        self._give_last_values(graph, held)
        for node in reversed(replaced):
            if node.alive:
                self._retire(node)
        return held

    def _edit(self, graph: Graph, root: Node | None = None) -> Edit:
        edit = Edit(graph, root, _RULE, lowering=True)
        edit.changes_types = edit.drops_order = edit.is_proven = True
        edit.removes_dead = False
        return edit

    def _is_access(self, node: Node) -> bool:
        if isinstance(node.op, VariableAccess):
            return node.operands[0] in self._keys
        return isinstance(node.op, Identity | Dereference) and node.output in self._keys

    def _waits(self, node: Node) -> list[Node]:
        sources = (self._stand_ins.get(value.node) for value in node.inputs if value)
        return list(dict.fromkeys([*node.controls, *filter(None, sources)]))

    def _replace(self, node: Node, held: dict[Key, Value]) -> None:
        op, (handle, *others), edit = node.op, node.operands, self._edit(node.graph, node)
        require(not node.frame_depth, f"the {node.op_type} {node.title!r} is in a loop that has no structured form")
        value = held[key := self._keys[handle]]
        if isinstance(op, VariableAccess):
            value = op.on_value(edit, value, *(held[self._keys[x]] if x in self._keys else x for x in others))
        if node.graph.dialect.has_control_edges:
            value = edit.native("Identity", value)
            value.node.controls, value.node.inferred = tuple(self._waits(node)), False
            self._stand_ins[node] = value.node
            edit.hand_over(node, [value.node])
        edit.keep(value := edit.adopt(value), exact=False)
        if isinstance(op, WriteVariable):
            held[key] = value
        elif isinstance(op, VariableAccess):
            edit.replace(node.output, value)
        if edit.pending or edit.replacements:  # Without control edges, a plain assignment leaves nothing behind.
            self._trace.commit(edit)

    def _read_references(self, node: Node, held: Mapping[Key, Value]) -> None:
        """Any other reader of a reference sees what the variable holds when that reader runs."""
        read = [x for x in node.inputs if x in self._keys and x.type.kind is not Kind.RESOURCE]
        if not read:
            return
        changes = isinstance(node.op, Opaque) and node.effect is Effect.WRITES and any(map(_is_handle, read))
        require(not (changes or isinstance(node.op, Dataflow)), unfollowed(node))
        edit = self._edit(node.graph, node)
        inputs = [held[self._keys[x]] if x in read else x for x in node.inputs]
        edit.change(node, inputs=inputs, controls=self._waits(node))
        self._trace.commit(edit)

    def _thread_bodies(self, node: Node, keys: Sequence[Key], held: dict[Key, Value]) -> None:
        op, count = self._accesses.nested[node], len(node.outputs)
        for body in op.bodies:
            with self._edit(body) as edit:
                first = {
                    key: edit.add_input(body.fresh_name(f"state{at}"), self._types[key]) for at, key in enumerate(keys)
                }
            last = self.thread(body, first)
            if isinstance(op, Loop) and body is op.test:
                require(last == first, f"the test of the loop {node.title!r} changes it")
                continue
            with self._edit(body) as edit:
                for key in keys:
                    edit.add_output(last[key], body.fresh_name(f"next_{first[key].name}"))
        edit = self._edit(node.graph, node)
        edit.widen(node, op, [held[key] for key in keys], len(keys))
        self._trace.commit(edit)
        held.update(zip(keys, node.outputs[count:], strict=True))

    def _give_last_values(self, graph: Graph, held: Mapping[Key, Value]) -> None:
        """A reference that is an output shows what the variable holds in the end."""
        for pin in given_by(graph):
            if (old := pin.target) in self._keys and isinstance(old, Value) and old.type.kind is not Kind.RESOURCE:
                edit = self._edit(graph, old.node)
                new = edit.native("Identity", held[self._keys[old]])
                new.node.controls = tuple(filter(None, [self._stand_ins.get(old.node)]))
                edit.keep(new, exact=False)
                edit.move_pins([other for other in given_by(graph) if other.target is old], new)
                self._hand_on_name(edit, old.node, new.node)
                self._trace.commit(edit)

    def _retire(self, node: Node) -> None:
        edit = self._edit(node.graph, node)
        if (heir := self._stand_ins.get(node)) and (
            pins := [p for p in node.graph.control_outputs if p.target is node]
        ):
            edit.move_pins(pins, heir)
            self._hand_on_name(edit, node, heir)
        edit.remove([node], unless_used=True)
        self._trace.commit(edit)

    def _hand_on_name(self, edit: Edit, old: Node, new: Node) -> None:
        if (name := old.name) and edit.graph is edit.model.graph:
            edit.rename(old, edit.graph.fresh_name(name))
            edit.rename(new, name)


def given_by(graph: Graph) -> list[Pin]:
    """The pins of all that callers may ask a graph for."""
    signatures = graph.model.signatures.values() if graph is graph.model.graph else ()
    return [*graph.outputs, *graph.control_outputs, *(pin for each in signatures for pin in each.outputs.values())]


def unfollowed(node: Node) -> str:
    return f"gir cannot follow what the {node.op_type} {node.title!r} does with it"
