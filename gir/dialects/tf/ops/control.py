"""Calls, If, Case and While. Their bodies are functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gir import dtypes
from gir.dialects.base import CALL_BY_NAME, Reading, View
from gir.dialects.tf.dialect import tf
from gir.dialects.tf.format import codec
from gir.dialects.tf.format.functions import CALL_OP_TYPES, library
from gir.errors import Decline, require
from gir.ir.attributes import FunctionRef
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ir.types import Kind, Type
from gir.ops import lists, vectors
from gir.ops.base import Effect
from gir.ops.control import Call, Case, Choose, If, Loop, Repeat, give_to
from gir.ops.elementwise import Add, And, Less, Maximum, Minimum, Mul
from gir.ops.sources import Input
from gir.rewrite.bodies import build_body
from gir.rewrite.builder import Builder
from gir.rewrite.edit import Edit


def _body(n: Reading, ref: Any, arguments: int, results: int) -> Graph:
    body = n.node.graph.model.functions.get(ref.name) if isinstance(ref, FunctionRef) and not ref.attrs else None
    if body is None or (len(body.inputs), len(body.outputs)) != (arguments, results):
        raise Decline("it names a function that is missing, takes attributes, or does not fit it")
    if body.owner is not n.node:
        give_to(None, body)
    return body


def _declared(n: Reading) -> tuple[Type, ...]:
    n.ignore("Tout", "output_shapes")
    return tuple(tf.result_types(n.node))


@tf.views(*CALL_OP_TYPES, CALL_BY_NAME)
def _call(n: Reading) -> View:
    callee = library.callee(n.node)
    if callee is None:
        raise tf.unknown(n.node)
    n.ignore(*n.node.attrs)
    return Call(_body(n, FunctionRef(callee.body.name), len(n.inputs), len(n.node.outputs)), _declared(n)), *n.inputs


def _branches(n: Reading, refs: Sequence[Any]) -> tuple[Graph, ...]:
    require(refs, "it has no branch")
    return tuple(_body(n, ref, len(n.inputs) - 1, len(n.node.outputs)) for ref in refs)


@tf.views("If", "StatelessIf")
def _if(n: Reading) -> View:
    return If(_branches(n, [n["then_branch"], n["else_branch"]]), _declared(n)), *n.inputs


@tf.views("Case", "StatelessCase")
def _case(n: Reading) -> View:
    return Case(_branches(n, n["branches"]), _declared(n)), *n.inputs


@tf.views("While", "StatelessWhile")
def _while(n: Reading) -> View:
    n.ignore("parallel_iterations")
    count = len(n.inputs)
    body, test = _body(n, n["body"], count, count), _body(n, n["cond"], count, 1)
    operands = (None, None, *n.inputs)
    return Loop(body, count, test, declared=_declared(n)), *operands


# New control flow is built as nested graphs that capture outer values, which then become functions.


def make_if(b: Builder, selector: Value, branches: Sequence[Graph]) -> Node:
    captured = _captured(branches)
    then, otherwise = (as_function(branch, captured) for branch in branches)
    attrs = {"then_branch": then, "else_branch": otherwise, "Tout": [pin.value.dtype for pin in branches[0].outputs]}
    return _owning(b, "If", [selector, *captured], attrs, branches)


def make_while(b: Builder, test: Graph, body: Graph, initial: Sequence[Value]) -> Node:
    """The node has further results, for the values that the graphs captured."""
    captured = _captured([test, body])
    refs = {"cond": as_function(test, captured), "body": as_function(body, captured)}
    for value in body.inputs[len(initial) :]:
        body.add_output(value, f"{value.name}_out")
    return _owning(b, "While", [*initial, *captured], refs, [test, body])


def _captured(graphs: Sequence[Graph]) -> list[Value]:
    return list(dict.fromkeys(value for graph in graphs for value in graph.captured))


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


def _owning(
    b: Builder, op_type: str, inputs: Sequence[Value], attrs: Mapping[str, Any], bodies: Sequence[Graph]
) -> Node:
    pure = all(node.effect is Effect.PURE or isinstance(node.op, Input) for body in bodies for node in body.nodes)
    node = b.native_node("Stateless" * pure + op_type, inputs, attrs)
    for body in bodies:
        body.owner = node
    # Without these, TensorFlow would take a loop's first shapes for its last.
    node.attrs = {**node.attrs, "output_shapes": tuple(codec.shape_attr(value.shape) for value in node.outputs)}
    return node


@tf.emits(Choose)
def _emit_choose(b: Builder, op: Choose, condition: Value) -> list[Value]:
    then = build_body(b, "then", [], lambda inner, _: op.then(inner))
    otherwise = build_body(b, "else", [], lambda inner, _: op.otherwise(inner))
    return make_if(b, condition, [then, otherwise]).outputs


@tf.emits(Repeat)
def _emit_repeat(b: Builder, op: Repeat, limit: Value | None, start: Value | None, *initial: Value) -> list[Value]:
    """A While that carries the trip's number, whether to go on, the values, and a list for each gathered result."""
    types = [Type(dtypes.int64, ()), Type(dtypes.bool_, ()), *map(_as_carried, op.types)]
    slices: list[Type] = []
    stops = [start is not None]

    def trip(inner: Edit, inputs: list[Value]) -> list[Value]:
        index, goes_on, *carried = inputs
        made = op.step(inner, index, carried)
        stops.append(made.goes_on is not None)
        slices.extend(item.type for item in made.gathered)
        held = [inner.add_input(f"gathered{i}", _list_of(kind)) for i, kind in enumerate(slices)]
        pairs = zip(held, made.gathered, strict=True)
        if limit is None or any(stops):
            pushed = [inner(lists.ListPush, items, item) for items, item in pairs]
        else:  # The converter to TFLite takes only lists of a set length.
            pushed = [inner(lists.ListSet, items, vectors.cast(inner, index, dtypes.int32), x) for items, x in pairs]
        return [inner(Add, index, 1), made.goes_on or goes_on, *made.carried, *pushed]

    def test(inner: Edit, inputs: list[Value]) -> list[Value]:
        if limit is None:
            return [inputs[1]]
        within = inner(Less, inputs[0], limit)
        return [inner(And, within, inputs[1]) if any(stops) else within]

    body = build_body(b, "body", types, trip)
    length = b.constant(0) if limit is None or any(stops) else limit
    first = [b.constant(0), start or b.constant(True), *initial, *(_new_list(b, kind, length) for kind in slices)]
    condition = build_body(b, "test", [*types, *map(_list_of, slices)], test)
    count, _, *results = make_while(b, condition, body, first).outputs
    gathered = zip(results[len(initial) :], slices, strict=False)
    return results[: len(initial)] + [_stack(b, items, kind, count) for items, kind in gathered]


def _as_carried(kind: Type) -> Type:
    if kind.kind in (Kind.SEQUENCE, Kind.OPTIONAL):
        return Type(dtypes.variant, (), Kind.VARIANT, kind.element, kind.length)
    return kind


def _list_of(entry: Type) -> Type:
    return lists.list_type(Type(entry.dtype), None)


def _stated_shape(b: Builder, entry: Type) -> Value:
    sizes = -1 if entry.shape is None else [dim if isinstance(dim, int) else -1 for dim in entry.shape]
    return b.constant(sizes, dtypes.int32)


def _new_list(b: Builder, entry: Type, length: Value) -> Value:
    return b(lists.NewList(entry.dtype), vectors.cast(b, b(Maximum, length, 0), dtypes.int32), _stated_shape(b, entry))


def _stack(b: Builder, items: Value, entry: Type, count: Value) -> Value:
    """With no entry to go by, sizes that are not known are 0."""
    some = b(Minimum, vectors.cast(b, count, dtypes.int32), 1)
    shape = _stated_shape(b, entry)
    if entry.shape is not None and entry.static_shape is None:
        shape = b(Maximum, shape, b(Mul, some, -1))
    return b(lists.ListStack(entry.dtype), items, shape)
