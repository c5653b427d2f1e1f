"""Raising TensorFlow 1's control flow to If and While, which other formats and most rules can work with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gir.dialects.functional import as_function
from gir.dialects.tf.dialect import tf
from gir.dialects.tf.ops.control import make_if, make_while
from gir.errors import Decline, require
from gir.evaluate.frames import Frame, frames_of
from gir.ir.attributes import FunctionRef
from gir.ir.effects import writers
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ir.types import Kind, Type
from gir.ops import dataflow
from gir.ops.control import Conditional, Loop
from gir.ops.sources import Input
from gir.passes.inline import drop_unused_functions
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass
from gir.passes.prune import remove_unneeded
from gir.passes.tf.control.conds import Cond, innermost_conds
from gir.passes.tf.control.tensor_arrays import arrays_to_lists
from gir.rewrite.bodies import build_body
from gir.rewrite.builder import Builder
from gir.rewrite.edit import Edit
from gir.rewrite.splicing import copy_nodes

_MAX_COPIED_NODES = 100_000
_SIDES = ((1, "then"), (0, "else"))


@graph_pass(dialect="tf")
def raise_control_flow(context: Context) -> None:
    """Turn Switch and Merge into If, loop frames into While, and TensorArrays into TensorLists.

    Each If, Case and While also gets its own copy of the functions that it shares. What has no structured form stays.
    """
    model = context.model
    for graph in list(model.graphs()):
        arrays_to_lists(context, graph)
        _raise_loops(context, graph)
    done: set[Graph] = set()
    while waiting := [graph for graph in model.graphs() if graph not in done]:
        done.update(waiting)
        for graph in waiting:
            _raise_conds(context, graph)
    remove_unneeded(model)
    _unshare(model)


def _outline(
    b: Builder,
    name: str,
    arguments: Sequence[Sequence[Value]],
    outer: Mapping[Value, Value],
    nodes: Sequence[Node],
    results: Sequence[Value],
    effects: Iterable[Node] = (),
) -> Graph:
    """A nested graph of copies. Each argument takes the place of a few values, and so does each `outer` value."""
    copies: dict[Node, Node] = {}

    def build(edit: Edit, inputs: list[Value]) -> list[Value]:
        values: dict[Value, Value | None] = dict(outer)
        values.update((old, new) for olds, new in zip(arguments, inputs, strict=True) for old in olds)
        copies.update(copy_nodes(edit, nodes, values))
        return [values.get(result) or result for result in results]

    require(all(tf.signature_in(b.graph, node.op_type) for node in nodes), "it holds a custom operator")
    body = build_body(b, name, [Type(first.dtype, None, first.type.kind) for first, *_ in arguments], build)
    for node in dict.fromkeys(effects):
        if node in copies:
            body.add_output(copies[node])
    return body


def _replace(edit: Edit, pairs: Iterable[tuple[Value, Value]], gone: Iterable[Node]) -> None:
    edit.changes_types = edit.drops_order = True
    for old, new in pairs:
        edit.replace(old, new)
    edit.remove(gone)


def _require_movable(edit: Edit, nodes: Iterable[Node]) -> None:
    for node in nodes:
        is_fed = isinstance(node.op, Input) or any(value.fed for value in node.outputs)
        require(not (node.pinned or is_fed), f"{node.title!r} is an input or an output")
        # No function takes a reference, but none is left once the state is exposed.
        is_plain = edit.options.expose_state or not any(x and x.type.kind is Kind.REFERENCE for x in node.inputs)
        require(is_plain, "it uses a reference variable")


# Loops


class _Variable(NamedTuple):
    first: Value
    current: list[Value]  # The Merge's result and, if there is a Switch, its side that stays in the loop.
    following: Node  # The NextIteration.
    exits: list[Node]


def _raise_loops(context: Context, graph: Graph) -> None:
    if not any(isinstance(node.op, dataflow.Enter) for node in graph.nodes):
        return
    for depth in range(max(map(len, frames_of(graph.sorted()).values())), 0, -1):
        members: defaultdict[Frame, list[Node]] = defaultdict(list)
        for node, frame in frames_of(graph.sorted()).items():
            if len(frame) >= depth:
                members[frame[:depth]].append(node)
        for frame, nodes in members.items():
            excuse = f"the loop {frame[-1]!r} was not raised"
            with context.attempt(Edit(graph, None, "raise_loop", context.options), excuse) as edit:
                _raise_loop(edit, frame[-1], nodes)


def _raise_loop(edit: Edit, name: str, members: Sequence[Node]) -> None:
    verdicts = [node for node in members if isinstance(node.op, dataflow.LoopCond)]
    require(len(verdicts) == 1, "it does not have exactly one LoopCond")
    enters = {node: node.op for node in members if isinstance(node.op, dataflow.Enter)}
    outer = {node.output: node.operands[0] for node, op in enters.items() if op.invariant}
    variables = [_variable(node, verdicts[0]) for node, op in enters.items() if not op.invariant]
    exits = [node for variable in variables for node in variable.exits]
    steering = {*verdicts, *enters, *exits, *(variable.following for variable in variables)}
    steering.update(value.node for variable in variables for value in variable.current)
    _require_movable(edit, (node for node in members if node not in exits))
    work = [node for node in members if node not in steering]
    readable = {*outer, *(value for variable in variables for value in variable.current)}
    for node in work:
        require(not node.op.frame_step, "its frame is entered or left in an unusual way")
        require(all(x.node not in steering or x in readable for x in node.inputs if x), "it reads its own steering")

    effects = [control for variable in variables for control in variable.following.controls]
    following, verdict = [variable.following.operands[0] for variable in variables], verdicts[0].operands[0]
    in_test = _above([verdict.node], work)
    in_body = _above([*effects, *(value.node for value in following)], work)
    require(all(node.pure for node in set(in_test).intersection(in_body)), "its test and its body share an effect")
    arguments = [variable.current for variable in variables]
    test = _outline(edit, "test", arguments, outer, in_test, [verdict])
    body = _outline(edit, "body", arguments, outer, in_body, following, effects)
    loop = make_while(edit, test, body, [variable.first for variable in variables])
    loop.name, loop.controls = name, tuple(dict.fromkeys(c for node in enters for c in node.controls))
    pairs = [(node.output, result) for v, result in zip(variables, loop.outputs, strict=False) for node in v.exits]
    _replace(edit, pairs, members)


def _variable(enter: Node, verdict: Node) -> _Variable:
    merge, *others = enter.output.consumers or [enter]
    require(not others and merge.op.joins and len(merge.inputs) == 2, f"{enter.title!r} does not lead to one Merge")
    following = merge.operands[merge.operands[0] is enter.output].node
    require(isinstance(following.op, dataflow.NextIteration), f"{merge.title!r} has no NextIteration")
    switches = [node for node in merge.output.consumers if node.op.branches and node.operands[1] is verdict.output]
    exits = [node for switch in switches for node in switch.outputs[0].consumers]
    require(all(isinstance(node.op, dataflow.Exit) and not node.controls for node in exits), "it works after its end")
    return _Variable(enter.operands[0], [merge.output, *(switch.outputs[1] for switch in switches)], following, exits)


def _above(roots: Iterable[Node], among: Sequence[Node]) -> list[Node]:
    """Those of some nodes, in running order, that the roots are or need."""
    inside = set(among)
    needed = set(reach(roots, lambda node: node.sources() if node in inside else ()))
    return [node for node in among if node in needed]


# Conditionals


def _raise_conds(context: Context, graph: Graph) -> None:
    progress = any(node.op.joins for node in graph.nodes)
    while progress:
        progress = False
        for cond in innermost_conds(graph):
            excuse = f"the branch that ends at {cond.merges[0].title!r} was not raised"
            with context.attempt(Edit(graph, None, "raise_cond", context.options), excuse) as edit:
                _raise_cond(edit, cond)
            progress |= edit.committed


def _raise_cond(edit: Edit, cond: Cond) -> None:
    inside = dict.fromkeys([*cond.switches, *cond.sides[0], *cond.sides[1]])
    _require_movable(edit, inside)
    require(not any(merge.outputs[1].used or merge.controls for merge in cond.merges), "it uses more of a Merge")
    outer = {port: switch.operands[0] for switch in cond.switches for port in switch.outputs}
    branches = [_outline(edit, name, [], outer, cond.sides[side], cond.results(side)) for side, name in _SIDES]
    choice = make_if(edit, cond.switches[0].operands[1], branches)
    choice.controls = tuple(dict.fromkeys(other for node in inside for other in node.controls if other not in inside))
    # Pivots and constants may serve other conditionals too, so the rest goes only as it loses its readers.
    working = list(reach(writers(inside), lambda node: filter(inside.__contains__, node.successors())))
    _replace(edit, zip((merge.output for merge in cond.merges), choice.outputs, strict=True), working)
    edit.loose += inside


# Shared functions


def _unshare(model: Model) -> None:
    drop_unused_functions(model)
    pending, room = [model.graph], _MAX_COPIED_NODES
    while pending and room > 0:
        for node in pending.pop():
            if isinstance(node.op, Conditional | Loop):
                for name, value in node.attrs.items():
                    refs = value if type(value) is tuple else (value,)
                    if refs and isinstance(refs[0], FunctionRef):
                        own = tuple(_own_copy(node, ref) for ref in refs)
                        node.graph.set_attrs(node, {name: own if refs is value else own[0]})
                        pending += [model.functions[ref.name] for ref in own]
                        room -= sum(len(model.functions[new.name]) for new in own if new not in refs)
    drop_unused_functions(model)


def _own_copy(user: Node, ref: FunctionRef) -> FunctionRef:
    body = user.graph.model.functions[ref.name]
    if body.owner is user:
        return ref
    nodes = [node for node in body.sorted() if not isinstance(node.op, Input)]
    results, effects = [pin.value for pin in body.outputs], [pin.node for pin in body.control_outputs if pin.node]
    arguments = [[value] for value in body.inputs]
    try:
        return as_function(_outline(Builder(user.graph), "copy", arguments, {}, nodes, results, effects))
    except Decline:
        return ref
