"""Two recurrent layers that run through one sequence in opposite directions, as one layer."""

from __future__ import annotations

from itertools import islice, zip_longest

from gir.errors import require
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ops import vectors
from gir.ops.indexing import Concat, Slice, Split
from gir.ops.recurrent import Recurrent
from gir.passes.manager.registry import RuleSet
from gir.rewrite.edit import Edit

fuse_directions = RuleSet("fuse_directions", "Join a forward and a backward recurrent layer into a bidirectional one.")

_LENGTHS = 4  # The operand that has no entry for each direction, beside the first.
_MAX_SEARCHED = 256


@fuse_directions.rule(Recurrent.of("x", ..., backward=(True,), batch_first=False))
def join_directions(b: Edit, node: Node, op: Recurrent, x: Value) -> bool | None:
    forward = op.replace(backward=(False,))
    twins = (other for other in x.consumers if other.op == forward and other.graph is node.graph)
    twin = next((other for other in twins if other.operands[0] is x and _fit(other, node)), None)
    if twin is None:
        return None
    require(node.pure and twin.pure, "the caller feeds one of them")
    pairs = enumerate(zip_longest(twin.operands, node.operands))
    operands = [p if at in (0, _LENGTHS) or p is None else b(Concat(0), p, q) for at, (p, q) in pairs]
    results = b.results(op.replace(backward=(False, True), activations=op.activations * 2), *operands)
    for at, both in enumerate(results):
        for layer, half in zip((twin, node), b.results(Split(int(at == 0), 2, even=True), both), strict=True):
            if at < len(layer.outputs) and layer.outputs[at].used:
                b.replace(layer.outputs[at], half)
    return True


@fuse_directions.rule(Slice.of(Slice.of(..., steps=(-1,)).named("inner"), ..., steps=(-1,)))
def cancel_reversals(b: Edit, node: Node, inner: Value) -> Value | None:
    """A backward layer gives its steps in the order of time, into which its readers may put them again."""
    return vectors.reversed_from(inner) if vectors.reversed_from(node.output) else None


def _fit(a: Node, c: Node) -> bool:
    """Whether they have the same operands but for their values, and neither needs the other."""
    pairs = list(zip_longest(a.operands, c.operands))
    if any((p is None) != (q is None) for p, q in pairs) or any(p is not q for p, q in pairs[_LENGTHS:][:1]):
        return False
    if any(value and value.tensor is None for pair in pairs[1:_LENGTHS] for value in pair):
        return False
    starts = [value.node for pair in pairs[_LENGTHS + 1 :] for value in pair if value]
    above = list(islice(reach(starts, Node.predecessors), _MAX_SEARCHED))
    return len(above) < _MAX_SEARCHED and a not in above and c not in above
