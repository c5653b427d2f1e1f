"""Calls, If, Case and While. Their bodies are functions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gir import dtypes
from gir.dialects.base import CALL_BY_NAME, Reading, View
from gir.dialects.functional import Pile, as_functions, branches_of, repeat_by_while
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
from gir.ops.elementwise import Maximum, Minimum, Mul
from gir.ops.sources import Input
from gir.rewrite.builder import Builder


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


def make_if(b: Builder, selector: Value, branches: Sequence[Graph]) -> Node:
    refs, captured = as_functions(then_branch=branches[0], else_branch=branches[1])
    attrs = {**refs, "Tout": [pin.value.dtype for pin in branches[0].outputs]}
    return _owning(b, "If", [selector, *captured], attrs, branches)


def make_while(b: Builder, test: Graph, body: Graph, initial: Sequence[Value]) -> Node:
    """The node has further results, for the values that the graphs captured."""
    refs, captured = as_functions(cond=test, body=body)
    for value in body.inputs[len(initial) :]:
        body.add_output(value, f"{value.name}_out")
    return _owning(b, "While", [*initial, *captured], refs, [test, body])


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


tf.emits(Choose)(lambda b, op, condition: make_if(b, condition, branches_of(b, op)).outputs)


@tf.emits(Repeat)
def _emit_repeat(b: Builder, op: Repeat, *operands: Value | None) -> list[Value]:
    return repeat_by_while(b, op.replace(types=tuple(map(_as_carried, op.types))), operands, _List, make_while)


def _as_carried(kind: Type) -> Type:
    if kind.kind in (Kind.SEQUENCE, Kind.OPTIONAL):
        return Type(dtypes.variant, (), Kind.VARIANT, kind.element, kind.length)
    return kind


class _List(Pile):
    def __init__(self, entry: Type, limit: Value | None) -> None:
        super().__init__(entry, limit)
        self.types = [lists.list_type(Type(entry.dtype), None)]

    def _stated_shape(self, b: Builder) -> Value:
        shape = self.entry.shape
        return b.constant(-1 if shape is None else [dim if isinstance(dim, int) else -1 for dim in shape], dtypes.int32)

    def empty(self, b: Builder) -> list[Value]:
        length = vectors.cast(b, b(Maximum, self.limit or b.constant(0), 0), dtypes.int32)
        return [b(lists.NewList(self.entry.dtype), length, self._stated_shape(b))]

    def add(self, b: Builder, held: Sequence[Value], index: Value, item: Value) -> list[Value]:
        if self.limit is None:
            return [b(lists.ListPush, *held, item)]
        # The converter to TFLite takes only lists of a set length.
        return [b(lists.ListSet, *held, vectors.cast(b, index, dtypes.int32), item)]

    def stacked(self, b: Builder, held: Sequence[Value], count: Value) -> Value:
        """With no entry to go by, sizes that are not known are 0."""
        some, shape = b(Minimum, vectors.cast(b, count, dtypes.int32), 1), self._stated_shape(b)
        if self.entry.shape is not None and self.entry.static_shape is None:
            shape = b(Maximum, shape, b(Mul, some, -1))
        return b(lists.ListStack(self.entry.dtype), *held, shape)
