"""Settling which tensors a model takes and gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gir import sizes
from gir.edit import Edit
from gir.errors import Decline, GirError
from gir.graph import Graph
from gir.node import Node, Value
from gir.ops.sources import Constant, Identity, Input
from gir.passes.registry import Context
from gir.types import Type


def settle_outputs(context: Context) -> None:
    """Pin what must survive: the named outputs, else those that the model declares, else every sink."""
    model, graph = context.model, context.model.graph
    if context.options.outputs:
        graph.set_outputs(
            dict.fromkeys(graph.find_value(name) or _effect(graph, name) for name in context.options.outputs)
        )
    elif not (graph.outputs or graph.control_outputs or model.signatures):
        context.outputs_named = False
        for node in graph.sinks():
            targets: Sequence[Value | Node] = [*node.outputs] or [node]
            for target in targets:
                graph.add_output(target)
    for name in context.options.inputs:
        value = graph.value(name)
        if not isinstance(value.op, Input) and not value.fed:
            # Named inputs are never constants, and keep their names, even if no pass cuts the graph there.
            value.fed, value.node.inferred = True, False
            value._tensor = value._entries = None
            graph.pin(value, "input", keeps=True)
            model.graph.forget_types()


def _effect(graph: Graph, name: str) -> Node:
    return graph.find_node(name.removeprefix("^")) or graph.value(name).node


def cut_at_inputs(context: Context, declared: Mapping[Value, Type] | None = None) -> None:
    """Make real inputs of the tensors named in `inputs`, with these types or else the inferred ones."""
    graph, options = context.model.graph, context.options
    named = [graph.value(name) for name in options.inputs]
    for node in dict.fromkeys(value.node for value in named if not isinstance(value.op, Input)):
        try:
            _cut(node, [value for value in node.outputs if value.fed], declared or {})
        except Decline as reason:
            raise GirError(f"cannot make an input of {node.title!r}: {reason}") from None
    if named and graph.dialect.names_values:
        first = [graph.value(name) for name in options.inputs]
        graph.inputs = first + [value for value in graph.inputs if value not in first]
    for name, shape in options.input_shapes.items():
        _set_shape(graph, graph.value(name), shape)


def _cut(node: Node, fed: list[Value], declared: Mapping[Value, Type]) -> None:
    graph = node.graph
    by_port = not graph.dialect.names_values and len(node.outputs) > 1 and fed != [node.output]
    others_needed = any(value.used and not value.fed for value in node.outputs)
    if (others_needed and not graph.dialect.names_values) or (by_port and node.op.branches):
        return  # The node must stay for its other results; the runtime accepts a feed for these all the same.
    with Edit(graph, node, "cut") as edit:
        edit.changes_types = edit.drops_order = True
        types = [declared.get(value) or Type(value.dtype, value.shape) for value in node.outputs]
        inputs = [edit.input(kind) if value.fed else None for value, kind in zip(node.outputs, types, strict=True)]
        if by_port:
            # Only a node with as many ports can bear a name such as `node:1`.
            ports = inputs[: fed[-1].index + 1]
            inputs = list(edit.native_node("IdentityN", [port or inputs[fed[0].index] for port in ports], {}).outputs)
        for value, new in zip(node.outputs, inputs, strict=False):
            if value.fed and new is not None:
                new.fed, new._type = by_port, types[value.index]
                edit.replace(value, new)
    for pin in [pin for new in edit.replacements.values() for pin in new.pins if pin.role == "input" and not by_port]:
        graph.unpin(pin)


def _set_shape(graph: Graph, value: Value, shape: Sequence[int | str]) -> None:
    if not isinstance(value.op, Input):
        raise GirError(f"{value.name!r} is not an input; name it in --inputs to cut the graph there")
    if value.shape is not None and len(value.shape) != len(shape):
        raise GirError(f"the input {value.name!r} is a {value.type}, which cannot take {len(shape)} sizes")
    dims = tuple(_size(size) for size in shape)
    graph.set_attrs(value.node, graph.dialect.make_input(graph, value.type.with_shape(dims)).attrs)
    graph.model.forget_types()


def _size(size: int | str) -> sizes.Dim:
    if isinstance(size, int):
        return size if size >= 0 else sizes.unknown()
    return sizes.unknown() if size in ("?", "", "None") else sizes.symbol(size)


def freeze_defaults(context: Context) -> None:
    """Turn inputs that have a default into that default, where the user has said that they will not be fed."""
    model, graph, options = context.model, context.model.graph, context.options
    fed = {graph.value(name) for name in options.inputs}
    if not options.inputs:
        fed = {pin.value for signature in model.signatures.values() for pin in signature.inputs.values()}
    if not (options.inputs or model.signatures or options.freeze_defaults):
        return
    for value in [value for value in graph.inputs if value not in fed and value.node.operands]:
        default = value.node.operands[0]
        if isinstance(default.op, Constant) and default.tensor is None:
            continue
        try:
            with Edit(graph, value.node, "freeze_default") as edit:
                edit.replace(value, default if default.node.graph is None else edit(Identity, default))
        except Decline:
            continue
