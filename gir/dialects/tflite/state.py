"""What lasts between calls: resource variables, tables, and the variable tensors of fused recurrent layers.

A variable or a table is known by its name or number, so each subgraph has handles of its own. A CALL_ONCE sets them up.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress

from gir.dialects.tflite.format import tensors
from gir.dialects.tflite.format.envelope import HOME
from gir.dialects.tflite.format.functions import references
from gir.dialects.tflite.format.operators import GIVES_STATE, STATE_AT, VARIABLE
from gir.dialects.tflite.format.tensors import INPUT_LEVELS, OUTPUT_DTYPES, OUTPUT_LEVELS
from gir.errors import GirError, require
from gir.ir import effects
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ir.tensor import Tensor
from gir.ir.traversal import reach

_HANDLES = ("VAR_HANDLE", "HASHTABLE")


def resource_of(handle: Node) -> tuple[str, str] | None:
    """The same for all handles to one variable or table."""
    if handle.op_type == "HASHTABLE":
        return "table", str(handle.attrs.get("table_id", 0))
    names = (handle.attrs.get("container", ""), handle.attrs.get("shared_name", ""))
    return ("variable", repr(names)) if handle.op_type == "VAR_HANDLE" else None


def _bodies(node: Node) -> list[Graph]:
    functions = node.graph.model.functions
    return [functions[reference.name] for reference in references(node) if reference.name in functions]


def _within(node: Node) -> Iterator[Node]:
    """The node, and all that it runs."""
    return iter(reach([node], lambda each: [inner for body in _bodies(each) for inner in body.nodes]))


def _resources(node: Node) -> set[Hashable]:
    handles = (value.node for each in _within(node) for value in each.inputs if value)
    return set(filter(None, map(resource_of, handles)))


def live(graph: Graph, runs_effects: bool) -> set[Node]:
    """Effects go with the last signature of their subgraph. A cut keeps those that write what it reads."""
    model = graph.model
    if graph is not model.graph or not any(node.op_type in _HANDLES for node in model.nodes()):
        return effects.live(graph, runs_effects)
    wanted, writers = effects.live(graph, False), effects.writers(graph)
    entered = {node.attrs.get(HOME) for node in effects.kept(graph) if "value" not in node.attrs} | {None}
    writers = [node for node in writers if node.attrs.get(HOME) in entered]
    if runs_effects:
        return set(reach([*wanted, *writers], Node.predecessors))
    writing = defaultdict(list)
    for node in writers:
        for resource in _resources(node):
            writing[resource].append(node)

    def needs(node: Node) -> list[Node]:
        return [*node.predecessors(), *(writer for key in _resources(node) for writer in writing.pop(key, ()))]

    return set(reach(wanted, needs))


def _setups(model: Model) -> dict[Graph, list[Node]]:
    """Each function that sets things up, with the nodes that run it."""
    found = defaultdict(list)
    for node in model.graph:
        for body in _bodies(node) if node.op_type == "CALL_ONCE" else ():
            found[body].append(node)
    return found


def _assignments(setup: Graph) -> list[tuple[Hashable, Node]]:
    nodes = (node for node in setup.sorted() if node.op_type == "ASSIGN_VARIABLE")
    return [(resource_of(handle.node), node) for node in nodes if (handle := node.inputs[0])]


def first_values(model: Model, variables: Collection[Node]) -> dict[Node, Tensor]:
    from gir.evaluate import interpreter

    given = {key: node.inputs[1] for setup in _setups(model) for key, node in _assignments(setup)}
    found = {}
    for variable in variables:
        if (value := given.get(resource_of(variable))) is not None:
            with suppress(GirError):
                found[variable] = value.tensor or Tensor.of(interpreter.run(value.node.graph, {}, [value])[0])
    return found


def forget_variables(model: Model, variables: Collection[Node]) -> None:
    gone = set(map(resource_of, variables))
    for setup, calls in _setups(model).items():
        for key, node in _assignments(setup):
            if key in gone:
                sources = node.sources()
                setup.remove(node)
                setup.remove_unused(sources)
        for call in () if effects.writers(setup) else calls:
            model.graph.remove(call)
    for node in model.graph:
        is_shared = references(node) and not gone.isdisjoint(_resources(node))
        require(not is_shared, f"gir cannot follow what the subgraphs of the {node.op_type} {node.title!r} do with it")


def is_variable(value: Value) -> bool:
    return value.node.op_type == VARIABLE or bool(
        tensors.entry(value.node, tensors.NOTED, value.index, {}).get("is_variable")
    )


def starts_variable(node: Node) -> bool:
    """Whether it gives a variable tensor its first value, as in a model with float16 weights. It runs only once."""
    return not node.domain and node.op_type != "SELECT_V2" and any(map(is_variable, node.outputs))


def is_set_afresh(state: Value) -> bool:
    """Whether a variable tensor gets a new value on every call, as gir writes it, and has no other reader."""
    has_variable = any(value and value.node.op_type == VARIABLE for value in state.node.inputs)
    return state.node.op_type == "SELECT_V2" and has_variable and len(state.uses) == 1 and not state.pins


def give_last_state(node: Node) -> list[Value]:
    graph, count, places = node.graph, len(node.outputs), STATE_AT[node.op_type]
    states = list(filter(None, (node.inputs[place] for place in places)))
    attrs = {GIVES_STATE: len(states), OUTPUT_DTYPES: tuple(value.dtype for value in (*node.outputs, *states))}
    if INPUT_LEVELS in node.attrs:
        own = [tensors.entry(node, OUTPUT_LEVELS, index, ()) for index in range(count)]
        attrs[OUTPUT_LEVELS] = (*own, *(tensors.entry(node, INPUT_LEVELS, place, ()) for place in places))
    graph.add_results(node, len(states))
    for value in node.outputs[count:]:
        graph.rename(value, graph.fresh_name(f"{node.title}/state"))
    graph.set_attrs(node, attrs)
    return node.outputs[count:]
