"""Structured branches: those that are decided, negated or repeated."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import islice

from gir import dtypes
from gir.analysis.supposing import readers_fail
from gir.errors import Decline, require
from gir.ir import checker
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ops.base import Effect
from gir.ops.control import Choose, Conditional, If, passed_on
from gir.ops.elementwise import Not
from gir.ops.sources import Constant
from gir.passes.manager.registry import RuleSet
from gir.rewrite.edit import Edit
from gir.rewrite.splicing import copy_nodes, replace_by_branch

simplify_branches = RuleSet("simplify_branches", "Collapse branches on a constant, and merge those on one condition.")

_MAX_SEARCHED = 512
_MAX_SIBLINGS = 8


@simplify_branches.rule(Conditional.of(...))
def collapse_constant_branch(b: Edit, node: Node, op: Conditional) -> bool | None:
    selector, *arguments = node.operands
    if selector.tensor is None:
        return None
    try:
        chosen = op.chosen(selector.array())
    except ValueError:
        raise Decline("its condition is not one element") from None
    replace_by_branch(b, node, chosen, arguments)
    return True


@simplify_branches.rule(If.of(...))
def drop_failing_branch(b: Edit, node: Node, op: If) -> bool | None:
    """A branch that cannot run. The runtime may see that too, once shapes are constant, and refuse the whole model."""
    if not b.target.kernels.infers_untaken_branches:
        return None
    able = [body for body in op.bodies if not any(map(checker.misfit, body.sorted()))]
    if len(able) != 1:
        return None
    replace_by_branch(b, node, able[0], node.operands[1:])
    return True


@simplify_branches.rule(If.of(...))
def drop_unreadable_branch(b: Edit, node: Node, op: If) -> bool | None:
    """A branch whose results have ranks that what follows cannot take. PyTorch exports `squeeze` with one."""
    results = [[pin.value for pin in body.outputs] for body in op.bodies]
    ranks = ({len(x.shape) for x in pair if x.shape is not None} for pair in zip(*results, strict=True))
    if not b.dialect.runs_unused_nodes or not any(len(found) > 1 for found in ranks):
        return None
    able = [body for body, its in zip(op.bodies, results, strict=True) if not readers_fail(node, its)]
    if len(able) != 1:
        return None
    replace_by_branch(b, node, able[0], node.operands[1:])
    return True


@simplify_branches.rule(If.of(...))
def swap_negated_branches(b: Edit, node: Node, op: If) -> bool | None:
    negation = node.operands[0].node
    if not (isinstance(negation.op, Not) and negation.pure) or negation.controls:
        return None
    require(op.by_element or negation.output.shape == (), "its condition may not be a scalar")
    swapped = {"then_branch": node.attrs["else_branch"], "else_branch": node.attrs["then_branch"]}
    b.change(node, inputs=[negation.operands[0], *node.inputs[1:]], attrs=swapped)
    return True


@simplify_branches.rule(Conditional.of(...))
def forward_common_result(b: Edit, node: Node, op: Conditional) -> list[Value | None] | None:
    """A result that every branch takes from the same outer value, or that is the same constant in each."""
    if node.effect > Effect.FRESH:
        return None
    found: list[Value | None] = []
    for position, result in enumerate(node.outputs):
        first, *others = (_from_outside(body.outputs[position].value, body, node.operands[1:]) for body in op.bodies)
        if not result.used or first is None or not all(other and _same(first, other) for other in others):
            found.append(None)
        else:
            found.append(b.constant(first.tensor) if first.tensor and first.node.graph in op.bodies else first)
    b.relieved.append(node)
    return found if any(found) else None


def _from_outside(value: Value, body: Graph, arguments: Sequence[Value]) -> Value | None:
    value = passed_on(value)
    if value in body.inputs:
        return arguments[body.inputs.index(value)]
    return value if value.node.graph is not body or isinstance(value.op, Constant) else None


def _same(a: Value, b: Value) -> bool:
    return a is b or bool(a.tensor and b.tensor and a.tensor.equals(b.tensor))


@simplify_branches.rule(If.of("condition"))
def merge_sibling_branches(b: Edit, node: Node, op: If, condition: Value) -> bool | None:
    """Two Ifs on one condition, neither of which needs the other."""
    if not node.subgraphs or len(condition.uses) > _MAX_SIBLINGS:
        return None
    siblings = (other for other in condition.consumers if other is not node and other.graph is node.graph)
    twin = next((other for other in siblings if isinstance(other.op, If) and other.pure and _apart(node, other)), None)
    if twin is None or not node.pure:
        return None
    results = [*twin.outputs, *node.outputs]
    require(all(value.dtype is not dtypes.unknown for value in results), "the type of a result is not known")
    arms = (partial(_copy_branches, pair) for pair in zip(twin.op.bodies, op.bodies, strict=True))
    for old, new in zip(results, b.results(Choose(*arms), condition), strict=True):
        b.replace(old, new)
    return True


def _apart(a: Node, c: Node) -> bool:
    above = list(islice(reach([*a.predecessors(), *c.predecessors()], Node.predecessors), _MAX_SEARCHED))
    return len(above) < _MAX_SEARCHED and a not in above and c not in above


def _copy_branches(branches: Sequence[Graph], b: Edit) -> list[Value]:
    values: dict[Value, Value | None] = {}
    copy_nodes(b, [node for branch in branches for node in branch.sorted()], values)
    return [values.get(pin.value) or pin.value for branch in branches for pin in branch.outputs]
