"""New branches and loops for the formats whose bodies are functions.

They are built as nested graphs that capture outer values, which then become functions that are passed those.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import islice

from gir import dtypes
from gir.ir.attributes import FunctionRef
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ir.types import Type
from gir.ops.control import Choose, Repeat
from gir.ops.elementwise import Add, And, Less
from gir.rewrite.bodies import build_body
from gir.rewrite.builder import Builder
from gir.rewrite.edit import Edit


def as_function(graph: Graph, captured: Sequence[Value] = ()) -> FunctionRef:
    """Move a nested graph to the library, with further arguments in place of these outer values."""
    with Edit(graph) as edit:
        arguments = [edit.add_input(graph.fresh_name(f"captured{at}"), x.type) for at, x in enumerate(captured)]
    for outer, argument in zip(captured, arguments, strict=True):
        graph.bound[argument] = outer.type
        graph.redirect(outer, argument, [use for use in outer.uses if use[0].graph is graph])
    functions = graph.model.functions
    name = f"{graph.name}_{len(functions)}"
    while name in functions:
        name += "_"
    graph.name, graph.parent, graph.depth, functions[name] = name, None, 0, graph
    return FunctionRef(name)


def as_functions(**graphs: Graph) -> tuple[dict[str, FunctionRef], list[Value]]:
    """The bodies of one node by its attributes, and the further arguments that all of them now take."""
    captured = list(dict.fromkeys(value for graph in graphs.values() for value in graph.captured))
    return {attr: as_function(graph, captured) for attr, graph in graphs.items()}, captured


def branches_of(b: Builder, op: Choose) -> list[Graph]:
    then = build_body(b, "then", [], lambda inner, _: op.then(inner))
    return [then, build_body(b, "else", [], lambda inner, _: op.otherwise(inner))]


class Pile(ABC):
    """What a loop carries in order to gather a result."""

    types: Sequence[Type]

    def __init__(self, entry: Type, limit: Value | None) -> None:
        """There is a `limit` only if the loop always runs up to it."""
        self.entry, self.limit = entry, limit

    @abstractmethod
    def empty(self, b: Builder) -> list[Value]: ...

    @abstractmethod
    def add(self, b: Builder, held: Sequence[Value], index: Value, item: Value) -> list[Value]: ...

    @abstractmethod
    def stacked(self, b: Builder, held: Sequence[Value], count: Value) -> Value: ...


def repeat_by_while(
    b: Builder,
    op: Repeat,
    operands: Sequence[Value | None],
    make_pile: Callable[[Type, Value | None], Pile],
    make_while: Callable[[Builder, Graph, Graph, Sequence[Value]], Node],
) -> list[Value]:
    """A While that carries the trip's number, whether to go on, the values, and a pile for each gathered result."""
    limit, start, *initial = operands
    types = [Type(dtypes.int64, ()), Type(dtypes.bool_, ()), *op.types]
    piles: list[Pile] = []
    may_stop = start is not None

    def trip(inner: Edit, inputs: list[Value]) -> list[Value]:
        nonlocal may_stop
        index, goes_on, *carried = inputs
        made = op.step(inner, index, carried)
        may_stop = may_stop or made.goes_on is not None
        results = [inner(Add, index, 1), made.goes_on or goes_on, *made.carried]
        for item in made.gathered:
            piles.append(pile := make_pile(item.type, None if may_stop else limit))
            held = [inner.add_input(f"gathered{len(results) + at}", kind) for at, kind in enumerate(pile.types)]
            results += pile.add(inner, held, index, item)
        return results

    def test(inner: Edit, inputs: list[Value]) -> list[Value]:
        if limit is None:
            return [inputs[1]]
        within = inner(Less, inputs[0], limit)
        return [inner(And, within, inputs[1]) if may_stop else within]

    body = build_body(b, "body", types, trip)
    first = [b.constant(0), start or b.constant(True), *filter(None, initial)]
    first += [value for pile in piles for value in pile.empty(b)]
    condition = build_body(b, "test", [*types, *(kind for pile in piles for kind in pile.types)], test)
    count, _, *rest = make_while(b, condition, body, first).outputs
    results = iter(rest)
    carried = list(islice(results, len(initial)))
    return carried + [pile.stacked(b, list(islice(results, len(pile.types))), count) for pile in piles]
