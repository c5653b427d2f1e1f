"""State that lasts between calls: giving it to the caller to keep, and removing what no output depends on."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gir.errors import Decline, GirError
from gir.ir import effects
from gir.ir.model import Model
from gir.ir.node import Node, Pin, Value
from gir.ir.tensor import Tensor
from gir.ir.traversal import needed_for, reach
from gir.ir.types import Kind, Type
from gir.ops.control import Call, Conditional, Loop, is_private
from gir.ops.sources import Identity
from gir.ops.state import Variable
from gir.passes.inline import inline, inline_calls
from gir.passes.interface.layer_state import is_streaming, layers_with_state, pass_state_through
from gir.passes.interface.variables import Accesses, Key, Threading, given_by, unfollowed
from gir.passes.manager import registry
from gir.passes.manager.context import Context, State
from gir.passes.manager.registry import graph_pass
from gir.passes.prune import remove_unneeded
from gir.passes.standard import run_rules
from gir.rewrite.edit import Edit
from gir.text import listed

_TIDYING = ("remove_passthrough", "narrow_bodies", "remove_control_edges")


class _Threaded(NamedTuple):
    variable: str
    first: Value  # A new input.
    last: Pin
    initial: Tensor | None


@graph_pass(heeds=["expose_state"])
def expose_state(context: Context) -> None:
    """Turn each variable that changes into an input `NAME_in` and an output `NAME_out`, to be fed to the next call.

    One that no output depends on, in this call or a later one, is removed.
    """
    model = context.model
    if len(model.signatures) > 1:
        raise GirError(f"--expose-state needs one signature; choose with --signature: {', '.join(model.signatures)}")
    if not context.outputs_named and model.dialect.variable_op_types:
        raise GirError("--expose-state needs to know what a call runs; name that with --outputs")
    live = _thread(context, "--expose-state cannot pass {} in and out")
    live += _thread_layers(context)
    for each in live:
        _add_ports(context, each)
    if not live:
        context.note("no output depends on a variable that changes, so there is no state to expose")


@graph_pass()
def keep_updates(context: Context) -> None:
    """Where the outputs are cut out of a function, keep its assignments to the variables that they read.

    Calling the function ran those, although nothing that is left waits for them.
    """
    model, graph = context.model, context.model.graph
    keys = Accesses(graph, graph.nodes).keys
    updates = [node for node in effects.writers(graph) if node.origin and node.origin.rule == "inline"]
    while True:
        running = _running(model)
        read = {keys[value] for node in running for value in node.inputs if value in keys}
        found = [node for node in updates if node not in running and any(keys.get(x) in read for x in node.reads())]
        if not found:
            break
        for node in found:
            graph.add_output(node).fixed = False


@graph_pass()
def remove_unread_state(context: Context) -> None:
    """Remove variables that change although no output depends on them, for a format that has none. Refuse others."""
    live = _thread(context, "{} cannot be kept between calls, and --expose-state cannot pass that in and out")
    layers = layers_with_state(context.model.graph)
    streamed = [state.name for node, states in layers.items() if is_streaming(node) for state in states]
    if names := [each.variable for each in live] + streamed:
        raise GirError(
            f"the outputs depend on {_listing(names)}, whose state lasts between calls; "
            "--expose-state turns that into inputs and outputs"
        )
    if layers:
        context.note(
            "each call starts its sequence from zeros, as after `reset_all_variables()`; "
            "to go on from the last call, use --expose-state"
        )


def _thread_layers(context: Context) -> list[_Threaded]:
    """Likewise for the state that recurrent layers keep to themselves."""
    model, graph, threaded = context.model, context.model.graph, []
    layers = layers_with_state(graph)
    stems = _stems(model, {state: state.node for states in layers.values() for state in states})
    for node, states in layers.items():
        initial = [(state.name, Tensor.of(state.op.evaluate())) for state in states]
        try:
            ports = pass_state_through(context, node, {state: stems[state] for state in states})
        except Decline as reason:
            raise GirError(f"--expose-state cannot pass the state of {node.title!r} in and out: {reason}") from None
        for (name, tensor), (first, last) in zip(initial, ports, strict=True):
            threaded.append(_Threaded(name, first, graph.pin(last, "state"), tensor))
    return threaded


def _thread(context: Context, refusal: str) -> list[_Threaded]:
    """Pass the values of the variables that change through the model, and return those that matter."""
    model, graph = context.model, context.model.graph
    if not any(isinstance(node.op, Variable) for node in model.nodes()):
        return []
    _structure(context)
    accesses = Accesses(graph, _running(model))
    # Where there are no checkpoints, nothing has frozen the variables that are only read.
    preset = model.dialect.first_values(model, accesses.variables.values())
    variables = {key: node for key, node in accesses.variables.items() if key in accesses.written or node in preset}
    if not variables:
        return []
    initial = preset | _restored_values(model, variables)
    types = {key: _held_type(node) for key, node in variables.items()}
    stems = _stems(model, variables)
    try:
        with Edit(graph, None, "expose_state") as edit:
            first = {key: edit.add_input(f"{stems[key]}_in", kind) for key, kind in types.items()}
        last = Threading(accesses, types, context.trace).thread(graph, first)
        with Edit(graph, None, "expose_state") as edit:
            for key, value in last.items():
                edit.keep(edit(Identity, value), f"{stems[key]}_out")
        pins = {key: graph.pin(graph.value(f"{stem}_out"), "state") for key, stem in stems.items()}
        threaded = [_Threaded(node.title, first[key], pins[key], initial.get(node)) for key, node in variables.items()]
        model.forget_types(notes_hold=True)
        live = _drop_unread(context, threaded, {first[key] for key in variables if key in accesses.written})
        model.dialect.forget_variables(model, variables.values())
        _tidy(context)
        _require_gone(model, variables, live)
    except Decline as reason:
        raise GirError(f"{refusal.format(_listing([node.title for node in variables.values()]))}: {reason}") from None
    return live


def _structure(context: Context) -> None:
    """Have the saver read, and each branch and loop be one node with graphs of its own."""
    model = context.model
    if model.dialect.has_checkpoints:
        registry.find("remove_saver").function(context)
    inline(context)
    given_handles = (node for node in model.nodes() if any(x and x.type.kind is Kind.RESOURCE for x in node.inputs))
    inline_calls(context, [node for node in given_handles if isinstance(node.op, Call)])
    if model.dialect.back_edge_op_types and (model.functions or any(node.op.joins for node in model.graph)):
        options = context.options._replace(expose_state=True)
        registry.find("raise_control_flow").function(Context(model, options, context.trace))


def _running(model: Model, also: tuple[Value, ...] = ()) -> set[Node]:
    graph = model.graph
    targets = [*(pin.target for pin in given_by(graph) if pin.target is not None), *also]
    unasked = effects.writers(graph) if model.dialect.runs_unused_nodes else []
    return needed_for([*targets, *unasked], {value for node in graph for value in node.outputs if value.fed})


def _restored_values(model: Model, variables: Mapping[Key, Node]) -> dict[Node, Tensor]:
    if not model.dialect.has_checkpoints:
        return {}
    from gir.passes.tf.state.freeze import first_values

    return first_values(model, variables.values())


def _held_type(variable: Node) -> Type:
    op = variable.op
    assert isinstance(op, Variable)
    return op.holds


def _listing(names: list[str]) -> str:
    return f"the variable{'s' * (len(names) > 1)} {listed(names, 10)}"


def _stems(model: Model, variables: Mapping[Key, Node]) -> dict[Key, str]:
    """Names that every format takes, and that can be keywords in Python."""
    taken = {key for signature in model.signatures.values() for side in signature for key in side}
    stems = {}
    for key, variable in variables.items():
        base = re.sub(r"[^A-Za-z0-9]+", "_", variable.title).strip("_") or "state"
        base = stem = f"state_{base}" if base[0].isdigit() else base
        number = 0
        while any(name in taken or model.graph.has_name(name) for name in (f"{stem}_in", f"{stem}_out")):
            stem = f"{base}_{(number := number + 1)}"
        taken.add(f"{stem}_in")
        stems[key] = stem
    return stems


def _drop_unread(context: Context, threaded: list[_Threaded], changing: set[Value]) -> list[_Threaded]:
    model, graph = context.model, context.model.graph
    earlier = {each.first: each.last.value for each in threaded}
    nodes = [*_running(model), *(node for body in model.graphs() if body.owner for node in body)]
    roots = [pin.target for pin in given_by(graph) if isinstance(pin.target, Value)]
    roots += [value for node in effects.writers(nodes) if not node.op.bodies for value in node.reads()]
    roots += [x for node in effects.writers(nodes) if node.op.bodies for x in _steering(node)]
    read = changing.intersection(reach(roots, lambda value: [earlier[value]] if value in earlier else _origins(value)))
    unread = [each for each in threaded if each.first not in read]
    for each in unread:
        graph.unpin(each.last)
    for each in unread:
        kind = each.first.type
        zeros = np.zeros([size if isinstance(size, int) else 0 for size in kind.shape or ()], kind.dtype.numpy)
        with Edit(graph, None, "remove_unread_state") as edit:
            edit.redirect(each.first, edit.constant(each.initial or zeros))
            edit.remove([each.first.node])
    return [each for each in threaded if each.first in read]


def _steering(node: Node) -> Iterator[Value]:
    """What decides which of a node's graphs run, and how often."""
    op = node.op
    if isinstance(op, Loop):
        yield from filter(None, node.operands[:2])
        yield from (pin.value for pin in (op.test.outputs if op.test else op.body.outputs[: bool(op.header)]))
    elif isinstance(op, Conditional):
        yield node.operands[0]


def _origins(value: Value) -> Iterator[Value]:
    """The values that this one is computed from, port by port through calls, branches and loops."""
    node, body = value.node, value.node.graph
    op = node.op
    if body.owner is not None and value in body.inputs:
        owner, position = body.owner, body.inputs.index(value)
        yield owner.operands[len(owner.operands) - len(body.inputs) + position]
        if isinstance(owner.op, Loop):
            yield owner.op.body_results[position]
    elif isinstance(op, Call | Conditional | Loop) and all(map(is_private, op.bodies)):
        yield from _steering(node)
        if isinstance(op, Loop):
            yield op.carried_inputs[value.index]
        else:
            yield from (inner.outputs[value.index].value for inner in op.bodies)
    elif not value.fed:
        yield from node.reads()


def _tidy(context: Context) -> None:
    """Remove the handles that were passed along, and what sets the variables up."""
    remove_unneeded(context.model)
    run_rules(context, sets=_TIDYING)
    remove_unneeded(context.model)
    if context.model.dialect.has_checkpoints:
        registry.find("remove_saver").function(context)


def _require_gone(model: Model, variables: Mapping[Key, Node], live: list[_Threaded]) -> None:
    accesses = Accesses(model.graph, _running(model, tuple(each.last.value for each in live)))
    left = {value for value, key in accesses.keys.items() if key in variables}
    if left:
        nodes = [node for order in accesses.orders.values() for node in order]
        readers = (node for node in nodes if not left.isdisjoint(node.inputs) and left.isdisjoint(node.outputs))
        culprit = next((node for node in readers if node not in accesses.touched), None)
        raise Decline(unfollowed(culprit) if culprit else "its handle is an output, or is chosen as the model runs")


def _add_ports(context: Context, each: _Threaded) -> None:
    model, graph = context.model, context.model.graph
    state = State(each.first.name, each.last.name, each.initial.numpy() if each.initial else None)
    last = each.last.value
    if graph.outputs or not model.signatures:
        graph.add_output(last, state.output)
    graph.unpin(each.last)
    for signature in model.signatures.values():
        signature.inputs[state.input] = graph.pin(each.first, "signature")
        signature.outputs[state.output] = graph.pin(last, "signature")
    context.state.append(state)
    if state.initial is None:
        start = "the model does not say what it starts as"
    elif state.initial.size == 1:
        start = f"it starts as {state.initial.item()!r}"
    else:
        start = "--initial-state writes what it starts as" if state.initial.any() else "it starts as zeros"
    context.note(f"feed {state.input!r}, a {each.first.type}, with the last call's {state.output!r}; {start}")
