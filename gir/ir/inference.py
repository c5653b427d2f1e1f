"""What each node means and what is known of its results, worked out on demand from the declared inputs.

Rewrites preserve values, so what was once known stays true: inferring a node again can only refine it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gir import dtypes, sizes
from gir.errors import MISFIT, Decline, Misfit, known, require, warn
from gir.evaluate import folding
from gir.ir import checker
from gir.ir.tensor import Array, Tensor
from gir.ir.types import Kind, Type
from gir.ops.base import OPAQUE, Effect, Op, Opaque
from gir.ops.sources import Constant, Input

if TYPE_CHECKING:
    from gir.ir.node import Node, Value

_UNKNOWN = Type()
_PURE, _READS, _REFERENCE = Effect.PURE, Effect.READS, Kind.REFERENCE


def infer(node: Node) -> None:
    """Infer a node, and first whatever it needs that is out of date."""
    for value in node.inputs:
        if value is not None and not value.node.inferred:
            return _infer_with_sources(node)
    if node.controls or node.subgraphs:
        return _infer_with_sources(node)
    return _infer_node(node)  # As is usual when nodes are visited in order.


def _infer_with_sources(node: Node) -> None:
    stack = [node]
    waiting: set[Node] = set()
    while stack:
        node = stack[-1]
        if not node.inferred:
            needed = [source for source in node.sources() if not source.inferred]
            if needed and node not in waiting:
                waiting.add(node)
                back_edges = node.graph.dialect.back_edge_op_types
                stack += [other for other in needed if other.op_type not in back_edges and other not in waiting]
                continue
            _infer_node(node)
        stack.pop()


def as_constant(node: Node, tensor: Tensor) -> Value:
    """Record that a node is this constant, and return its value."""
    node._op, node._effect, node.inferred = Constant(tensor), _PURE, True
    value = node.outputs[0]
    value._type, value._tensor = tensor.type, None if tensor.problem else tensor
    return value


def assume(value: Value, kind: Type) -> None:
    """Record what is known of a value from elsewhere, such as from the value that it is a copy of."""
    before = value._type
    value._type = kind if before is None else refine(before, kind, sizes.watermark())
    if value.uses and value._type != before:
        invalidate(_readers(value))


def entries_of(value: Value) -> Array:
    """The elements of a small integer tensor as `Dim`s, with a symbol for each that nothing is known of."""
    if value.symbolic is None:
        shape = known(value.type.static_shape, "the length")
        require(folding.may_hold_sizes(value.type), "not a small integer tensor")
        value._entries = entries = np.empty(shape, object)
        entries.flat[:] = [sizes.any_integer(value.dtype.bits) for _ in range(entries.size)]
    return known(value._entries, "the contents")


def refine(known_before: Type, new: Type, mark: int) -> Type:
    """Combine two true types of one value. Sizes that were made up after `mark` yield to older ones."""
    if known_before == new:
        return known_before
    old_shape, shape = known_before.shape, new.shape
    if shape is None:
        shape = old_shape
    elif old_shape is not None and len(old_shape) == len(shape):
        pairs = zip(old_shape, shape, strict=True)
        shape = tuple([old if isinstance(old, int) or sizes.made_since(dim, mark) else dim for old, dim in pairs])
    element = new.element or known_before.element
    if new.element and known_before.element:
        element = refine(known_before.element, new.element, mark)
    dtype = known_before.dtype if new.dtype is dtypes.unknown else new.dtype
    return Type(dtype, shape, new.kind, element, known_before.length if new.length is None else new.length)


def _infer_node(node: Node) -> None:
    graph, outputs = node.graph, node.outputs
    dialect = graph.dialect
    was_gated, mark = node.gated, 0

    # A cycle may lead back here, and must find something.
    node.inferred, node._op, node._operands = True, OPAQUE, tuple(node.inputs)
    before = []
    for value in outputs:
        before.append((value, value._type, value._tensor, value._entries))
        if value._type is None:
            value._type = _UNKNOWN
        else:
            mark = sizes.watermark()
    types = _meaning(node)
    op: Op = node.op
    effect = dialect.effect(node) if type(op) is Opaque else op.effects()
    if len(types) < len(outputs):
        types += dialect.result_types(node)[len(types) :]
    if graph.bound and type(op) is Input:
        types[0] = graph.bound.get(outputs[0], types[0])
    if dialect.has_control_edges:
        effect = _note_ordering(node, effect)
    for value, old, _, _ in before:
        new = types[value.index]
        if value.fed:
            effect = max(effect, Effect.FRESH)
            # What the caller feeds need not have the free sizes that its producer would give.
            new = new.with_shape(new.shape and tuple(d if isinstance(d, int) else sizes.unknown() for d in new.shape))
        value._type = new if old is None else refine(old, new, mark)
    node._effect = effect

    if type(op) is Constant:
        outputs[0]._tensor = None if op.tensor.problem or effect else op.tensor
    elif effect is _PURE and outputs and outputs[0]._tensor is None:
        folding.propagate(op, node._operands, outputs)

    if outputs and before[0][1] is not None:
        for value, old, tensor, entries in before:
            same_entries = entries is value._entries or np.array_equal(entries, value._entries)  # type: ignore[arg-type]
            if value._type != old or value._tensor is not tensor or not same_entries or was_gated != node.gated:
                invalidate(_readers(value))
    if was_gated != node.gated and node.followers:
        invalidate(list(node.followers))


def _meaning(node: Node) -> list[Type]:
    """View the node as a neutral operator, and return the result types that its shape rule can give."""
    try:
        view = node.graph.dialect.view(node)
        op, operands = view[0], view[1:]
        try:
            types = op.infer(*operands)
        except Decline:
            types = ()
    except Decline as reason:
        node._op = Opaque(str(reason), isinstance(reason, Misfit))
    except MISFIT as reason:
        node._op = Opaque(f"its operands do not fit: {reason}")
    except (TypeError, LookupError) as error:
        node._op = _after_fault(node, error)
    else:
        node._op, node._operands = op, tuple(operands)
        return [types] if isinstance(types, Type) else list(types)
    return []


def _after_fault(node: Node, error: Exception) -> Opaque:
    """Operators are written for valid nodes. On one of those, an exception is a fault in the operator."""
    if reason := checker.invalidity(node):
        return Opaque(reason)
    if checker.strict:
        raise error
    warn([f"{node.title!r} ({node.op_type}) is left as it is: either it is invalid, or gir is at fault for {error!r}"])
    return Opaque(f"reading it raised {error!r}")


def _note_ordering(node: Node, effect: Effect) -> Effect:
    gated, depth = bool(node.controls), 0
    for value in node.inputs:
        if value is not None:
            source = value.node
            if source.gated:
                gated, depth = True, max(depth, source.frame_depth)
            if value._type is not None and value._type.kind is _REFERENCE:
                effect = max(effect, _READS)  # It sees the variable as it is at that moment.
    for control in node.controls:
        depth = max(depth, control.frame_depth)
    node.gated, node.frame_depth = gated or effect >= _READS, depth + node._op.frame_step
    return effect


def _readers(value: Value) -> list[Node]:
    """The nodes that read a value, and those that hold the nested graphs which capture it."""
    found = [reader for reader, _ in value.uses]
    for reader in found:
        if reader.graph is not value.node.graph and reader.graph.owner is not None:
            found.append(reader.graph.owner)
    return found


def invalidate(nodes: list[Node]) -> None:
    for node in nodes:
        if node.inferred:
            node.inferred = False
            if node.graph.retyped is not None:
                node.graph.retyped.append(node)
