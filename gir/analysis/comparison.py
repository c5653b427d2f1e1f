"""The differences between two models of one dialect. Nodes are paired by name, and what is left over by structure."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gir.ir.attributes import FunctionRef, comparable
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ir.tensor import Tensor
from gir.ir.traversal import in_order
from gir.ir.types import Type

KINDS = ("added", "removed", "changed", "renamed")

_BLOCK = 1 << 20


class Change(NamedTuple):
    kind: str  # One of KINDS.
    graph: str  # Empty for the main graph; else a function, or the path to a nested graph.
    name: str
    subject: str  # A node's operator, or "function", "interface", "signature", "opset" or "variable".
    details: Sequence[str] = ()
    new_name: str | None = None

    def __str__(self) -> str:
        text = f"{self.kind} {self.subject} {self.name}".rstrip() + (f" -> {self.new_name}" if self.new_name else "")
        return text + (self.graph and f" in {self.graph}") + (f": {'; '.join(self.details)}" if self.details else "")


def compare(old: Model, new: Model, notes: bool = True) -> list[Change]:
    return list(_Comparison(old, new, notes).changes())


class _Comparison:
    def __init__(self, old: Model, new: Model, notes: bool) -> None:
        self._old, self._new, self._notes = old, new, notes
        self._functions = _pair_functions(old.functions, new.functions)
        self._twins: dict[Node, Node] = {}  # From the old model to the new.

    def changes(self) -> Iterator[Change]:
        old, new = self._old, self._new
        yield from self._graphs(old.graph, new.graph, "")
        for name, body in old.functions.items():
            if (twin := self._functions.get(name)) is None:
                yield Change("removed", "", name, "function")
                continue
            if twin != name:
                yield Change("renamed", "", name, "function", new_name=twin)
            yield from self._graphs(body, new.functions[twin], name)
        paired = set(self._functions.values())
        yield from (Change("added", "", name, "function") for name in new.functions if name not in paired)
        yield from _entries("opset", *({k or "ai.onnx": v for k, v in m.opsets.items()} for m in (old, new)))
        yield from _entries("signature", _signatures(old), _signatures(new))
        if old.checkpoint is not None and new.checkpoint is not None:
            yield from _entries("variable", old.checkpoint, new.checkpoint)

    def _graphs(self, old: Graph, new: Graph, path: str) -> Iterator[Change]:
        old_nodes, new_nodes = _by_name(old), _by_name(new)
        self._twins.update({node: new_nodes[name] for name, node in old_nodes.items() if name in new_nodes})
        self._pair_by_structure(
            [node for node in in_order(old) if node not in self._twins],
            [node for name, node in new_nodes.items() if name not in old_nodes],
        )
        paired = set()
        for name, node in old_nodes.items():
            if (twin := self._twins.get(node)) is None:
                yield Change("removed", path, name, node.op_type)
                continue
            paired.add(twin)
            if name != _name(twin) or node.name != twin.name:
                names = (name, _name(twin)) if name != _name(twin) else (node.title, twin.title)
                yield Change("renamed", path, names[0], node.op_type, new_name=names[1])
            if details := list(self._node_details(node, twin)):
                yield Change("changed", path, name, node.op_type, details)
            for key, first, second in _nested_graphs(node, twin):
                yield from self._graphs(first, second, f"{path}{path and '/'}{name}.{key}")
        yield from (Change("added", path, name, node.op_type) for name, node in new_nodes.items() if node not in paired)
        if details := list(self._interface_details(old, new)):
            yield Change("changed", path, "", "interface", details)

    def _pair_by_structure(self, old: Iterable[Node], new: Iterable[Node]) -> None:
        candidates: defaultdict[Hashable, deque[Node]] = defaultdict(deque)
        for node in new:
            candidates[self._structure(node, {}, {})].append(node)
        for node in old:
            if candidates and (found := candidates.get(self._structure(node, self._twins, self._functions))):
                self._twins[node] = found.popleft()

    def _structure(self, node: Node, twins: Mapping[Node, Node], functions: Mapping[str, str]) -> Hashable:
        back_edges = node.graph.dialect.back_edge_op_types
        inputs = [_port(value, twins) for value in node.inputs if not value or value.node.op_type not in back_edges]
        attrs = {name: _plain(value, functions) for name, value in node.attrs.items() if not name.startswith("_")}
        controls = frozenset(twins.get(control, control) for control in node.controls)
        return node.domain, functions.get(node.op_type, node.op_type), tuple(inputs), controls, comparable(attrs)

    def _node_details(self, old: Node, new: Node) -> Iterator[str]:
        if (old.domain, self._functions.get(old.op_type, old.op_type)) != (new.domain, new.op_type):
            yield f"operator {old.domain}{old.domain and '::'}{old.op_type} -> {new.op_type}"
        if old.device != new.device:
            yield f"device {old.device!r} -> {new.device!r}"
        yield from self._values("inputs", old.inputs, new.inputs)
        first, second = ([value.label for value in node.outputs[1:] if value.label] for node in (old, new))
        if first != second:
            yield f"further outputs ({', '.join(first)}) -> ({', '.join(second)})"
        yield from self._node_sets("control inputs", old.controls, new.controls)
        if self._notes:
            yield from self._node_sets("colocation", *([p.node for p in n.colocation if p.node] for n in (old, new)))
        for name in sorted(old.attrs.keys() | new.attrs.keys()):
            if name.startswith("_") and (not self._notes or name == "_class"):
                continue
            a, b = _plain(old.attrs.get(name), self._functions), _plain(new.attrs.get(name), {})
            if comparable(a) != comparable(b) and not _same_unreadable(a, b, old, new, name):
                yield f"{name} {_difference(a, b)}"

    def _interface_details(self, old: Graph, new: Graph) -> Iterator[str]:
        if old.dialect.names_values or old is not self._old.graph:  # Placeholders have no order.
            yield from self._values("inputs", old.inputs, new.inputs)
            yield from self._values("outputs", *([pin.value for pin in graph.outputs] for graph in (old, new)))
            ends = ([pin.node for pin in graph.control_outputs if pin.node] for graph in (old, new))
            yield from self._node_sets("control outputs", *ends)

    def _values(self, what: str, old: Sequence[Value | None], new: Sequence[Value | None]) -> Iterator[str]:
        if [_port(value, self._twins) for value in old] != [_port(value, {}) for value in new]:
            first, second = ([value.name if value else "" for value in side] for side in (old, new))
            yield f"{what} ({', '.join(first)}) -> ({', '.join(second)})"

    def _node_sets(self, what: str, old: Sequence[Node], new: Sequence[Node]) -> Iterator[str]:
        if {_identity(node, self._twins) for node in old} != {_identity(node, {}) for node in new}:
            first, second = (", ".join(sorted(node.name for node in side)) for side in (old, new))
            yield f"{what} ({first}) -> ({second})"


def _name(node: Node) -> str:
    """In ONNX it is a node's first result that others know it by."""
    return next((value.label for value in node.outputs if value.label), node.title)


def _by_name(graph: Graph) -> dict[str, Node]:
    return {_name(node): node for node in graph.nodes}


def _identity(node: Node, twins: Mapping[Node, Node]) -> Hashable:
    return twins.get(node, node) if node.alive else node.name


def _port(value: Value | None, twins: Mapping[Node, Node]) -> Hashable:
    return value and (_identity(value.node, twins), value.index)


def _pair_functions(old: Mapping[str, Graph], new: Mapping[str, Graph]) -> dict[str, str]:
    """By name, and then by name without the number that TensorFlow ends it with, which changes with each trace."""
    pairs = {name: name for name in old if name in new}
    spare: defaultdict[str, deque[str]] = defaultdict(deque)
    for name in sorted(new.keys() - old.keys(), key=lambda name: (len(name), name)):
        spare[re.sub(r"\d+$", "", name)].append(name)
    for name in sorted(old.keys() - new.keys(), key=lambda name: (len(name), name)):
        if found := spare.get(re.sub(r"\d+$", "", name)):
            pairs[name] = found.popleft()
    return pairs


def _nested_graphs(old: Node, new: Node) -> Iterator[tuple[str, Graph, Graph]]:
    for key, value in old.attrs.items() if old.subgraphs else ():
        first, second = (side if type(side) is tuple else (side,) for side in (value, new.attrs.get(key)))
        for a, b in zip(first, second, strict=False):
            if isinstance(a, Graph) and isinstance(b, Graph):
                yield key, a, b


def _plain(value: Any, functions: Mapping[str, str]) -> Any:
    """An attribute's value in a form that does not depend on which model holds it."""
    if isinstance(value, Graph):
        return "a graph"
    if isinstance(value, Type):
        shape = value.shape and [dim if isinstance(dim, int) else dim.name or "?" for dim in value.shape]
        inner = _plain(value.element, functions) if value.element else f"{value.dtype}{shape}"
        return f"{value.kind.value}<{inner}>".replace("'", "")
    if isinstance(value, FunctionRef):
        attrs = {name: _plain(item, functions) for name, item in value.attrs.items()}
        return FunctionRef(functions.get(value.name, value.name), attrs)
    return tuple(_plain(item, functions) for item in value) if type(value) is tuple else value


def _same_unreadable(a: Any, b: Any, old: Node, new: Node, name: str) -> bool:
    """Tensors that gir cannot decode are compared by the bytes that they came as."""
    form = old.graph.dialect.text_form
    return _both_unreadable(a, b) and form.stored_attr(old, name) == form.stored_attr(new, name)


def _difference(old: Any, new: Any) -> str:
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.type == new.type and old.size > 8:
        if old.problem or new.problem or not (old.dtype.is_float or old.dtype.is_integer):
            return f"{old.type} has other values"
        a, b = old.numpy().reshape(-1), new.numpy().reshape(-1)
        with np.errstate(all="ignore"):
            gaps = (abs(a[i : i + _BLOCK].astype(float) - b[i : i + _BLOCK]) for i in range(0, a.size, _BLOCK))
            return f"{old.type} differs by up to {np.max([gap.max() for gap in gaps]):.3g}"
    return " -> ".join("absent" if value is None else f"{value!r:.200}" for value in (old, new))


def _signatures(model: Model) -> dict[str, Any]:
    return {
        key: tuple({name: pin.target and pin.target.name for name, pin in side.items()} for side in signature)
        for key, signature in model.signatures.items()
    }


def _entries(subject: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Change]:
    for key in sorted(old.keys() | new.keys()):
        if key not in old or key not in new:
            yield Change("added" if key in new else "removed", "", key, subject)
        elif comparable(a := old[key]) != comparable(b := new[key]) and not _both_unreadable(a, b):
            yield Change("changed", "", key, subject, [_difference(a, b)])


def _both_unreadable(a: Any, b: Any) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and bool(a.problem and b.problem) and a.type == b.type
