"""Reading attention backwards: from the product with the values, over the softmax, to that of queries and keys."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gir import dtypes
from gir.analysis.size_facts import SizeFacts
from gir.errors import Decline, require
from gir.ir.node import Node, Value
from gir.ir.types import Shape
from gir.ops import elementwise as ops
from gir.ops import shapes
from gir.ops.base import Perm
from gir.ops.linalg import Einsum, MatMul
from gir.ops.normalization import Softmax
from gir.ops.shapes import Reshaping, Transpose
from gir.passes.rules.operands import keeps_shape, uniform_value

_MAX_STEPS = 24
_MAX_TRIED = 128


class Placed(NamedTuple):
    """An operand, as it lines up with the scores at the point where it meets them."""

    value: Value
    axes: tuple[int | None, ...]  # Which of its own are the leading ones, the rows and the columns. It may lack some.
    leading: Shape  # The sizes of the scores' leading axes there.


class Does(enum.Enum):
    """What a step does to the scores, or to the weights after the softmax."""

    SCALE = enum.auto()  # By the number.
    MULTIPLY = enum.auto()  # By the operand.
    DIVIDE = enum.auto()
    TANH = enum.auto()
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    KEEP = enum.auto()  # Where the operand is true; the number goes elsewhere.
    DROP = enum.auto()  # The opposite.
    CLEAR = enum.auto()  # Multiplies by 0 where the operand is false.
    FLOOR = enum.auto()  # At the number.
    SOFTMAX = enum.auto()
    GUARD = enum.auto()  # Puts zeros for NaNs.


class Step(NamedTuple):
    does: Does
    operand: Placed | None = None
    number: float = 0.0


class Scores(NamedTuple):
    """The whole computation, with its steps in the order in which they run."""

    q: Placed
    k: Placed
    v: Placed
    result: Placed
    steps: tuple[Step, ...]
    inner: tuple[Value, ...]  # All that lies between the two products, from the weights up.
    stages: tuple[Shape, ...]  # The leading sizes, each time that they are grouped anew.
    arrival: Shape | None  # Those that the last Reshape gives, if they are broadcast after it.


class _Walk(NamedTuple):
    """A point on the way up, and what has been passed."""

    at: Value
    order: Perm  # Its leading axes, its queries and its keys.
    stages: tuple[Shape, ...]
    steps: tuple[Step, ...] = ()
    inner: tuple[Value, ...] = ()
    arrival: Shape | None = None

    def to(self, source: Value, *steps: Step) -> _Walk:
        require(source.rank == self.at.rank, "an operand adds axes to the scores")
        return self._replace(at=source, steps=(*steps, *self.steps), inner=(*self.inner, self.at))

    def place(self, operand: Value) -> Placed:
        missing = self.at.rank - operand.rank
        return Placed(operand, tuple(a - missing if a >= missing else None for a in self.order), self.stages[-1])

    def has(self, does: Does) -> bool:
        return any(step.does is does for step in self.steps)


def read_scores(root: Node, weights: Value, facts: SizeFacts) -> Scores:
    """Declines, with the reason from the way that led furthest, unless the root is the last product of attention."""
    (left, right), result = _labels(root)
    own, other, values = (
        (left, right, root.operands[1]) if root.operands[0] is weights else (right, left, root.operands[0])
    )
    keys, rows, columns = _only(own, result), _only(own, other, result), _only(other, own, result)
    require(len(keys) == 1 and keys in other and rows and columns, "it does not sum the values by the weights")
    query, width = rows[-1], columns[-1]
    leading = _only(result, query + width)
    require(set(own) == {*leading, query, keys} and set(other) <= {*leading, keys, width}, "the values add axes")
    lead = tuple(root.output.dims[result.index(label)] for label in leading)
    v = _placed(values, other, leading + keys + width, lead)
    attended = _placed(root.output, result, leading + query + width, lead)

    ways = [_Walk(weights, tuple(map(own.index, leading + query + keys)), (lead,))]
    furthest, reason = -1, Decline("its scores are no product of queries and keys")
    for _ in range(_MAX_TRIED):
        if not ways:
            break
        walk = ways.pop()
        try:
            require(walk.at.node.pure and not walk.at.node.gated, "its scores are no product of queries and keys")
            if isinstance(walk.at.op, MatMul | Einsum) and walk.has(Does.SOFTMAX):
                inner = (*walk.inner, walk.at)
                _require_private(inner, root)
                return Scores(*_queries_and_keys(walk), v, attended, walk.steps, inner, walk.stages, walk.arrival)
            require(len(walk.inner) < _MAX_STEPS, "too much is done to its scores")
            ways += list(_sources(walk, facts))[::-1]
        except Decline as declined:
            furthest, reason = max((furthest, reason), (len(walk.inner), declined), key=lambda pair: pair[0])
    raise reason


def _labels(node: Node) -> tuple[list[str], str]:
    assert isinstance(node.op, MatMul | Einsum)
    terms, result = node.op.labels([x.rank for x in node.operands])
    require(len(terms) == 2 and Einsum.is_product(terms[0], terms[1], result), "it is no matrix product")
    return terms, result


def _only(labels: str, without: str, among: str | None = None) -> str:
    return "".join(label for label in labels if label not in without and (among is None or label in among))


def _placed(x: Value, own: str, wanted: str, leading: Shape) -> Placed:
    return Placed(x, tuple(own.index(label) if label in own else None for label in wanted), leading)


def _queries_and_keys(walk: _Walk) -> tuple[Placed, Placed]:
    node = walk.at.node
    terms, result = _labels(node)
    *leading, query, key = (result[axis] for axis in walk.order)
    depth, first = _only(terms[0], result), int(query not in terms[0])
    (q, own), (k, other) = ((node.operands[side], terms[side]) for side in (first, 1 - first))
    require(len(depth) == 1 and key not in own and query not in other, "it does not compare each query with each key")
    require(k.tensor is None, "its keys are a layer's weights")
    lead = "".join(leading)
    return _placed(q, own, lead + query + depth, walk.stages[-1]), _placed(
        k, other, lead + key + depth, walk.stages[-1]
    )


def _require_private(inner: Sequence[Value], root: Node) -> None:
    own = {root, *(x.node for x in inner)}
    for x in inner:
        guards = (r for r in x.consumers if isinstance(r.op, ops.IsNaN) and r.output.used_once)
        allowed = own | {guard for guard in guards if guard.output.consumers[0] in own}
        is_private = all(reader in allowed or isinstance(reader.op, shapes.Shape) for reader in x.consumers)
        require(is_private and not x.node.pinned, "something else needs its scores or its weights")


def _sources(walk: _Walk, facts: SizeFacts) -> Iterator[_Walk]:
    """One step up, for each operand that may be the scores."""
    x, op, operands = walk.at, walk.at.op, walk.at.node.operands
    if isinstance(op, Transpose):
        yield walk.to(operands[0])._replace(order=tuple(op.perm[axis] for axis in walk.order))
    elif isinstance(op, Reshaping):
        source = operands[0]
        is_plain = walk.order == tuple(range(x.rank)) and facts.same(x.dims[-2:], source.dims[-2:])
        require(is_plain, "a reshape may mix its queries and keys with other axes")
        if not facts.same(x.dims[:-2], walk.stages[-1]):
            require(len(walk.stages) == 1 and x.rank == 4, "its scores may be broadcast between two reshapes")
            walk = walk._replace(arrival=x.dims[:2])
        stages = (*walk.stages, source.dims[:-2])
        yield _Walk(source, tuple(range(source.rank)), stages, walk.steps, (*walk.inner, x), walk.arrival)
    elif isinstance(op, ops.Cast):
        require(operands[0].dtype in (dtypes.float16, dtypes.float32), f"it computes in {operands[0].dtype}")
        yield walk.to(operands[0])
    elif isinstance(op, Softmax):
        is_along_keys = op.axis % x.rank == walk.order[-1] and (not op.flattens or op.is_last(x))
        require(is_along_keys and not walk.has(Does.SOFTMAX), "its softmax is not over the keys")
        yield walk.to(operands[0], Step(Does.SOFTMAX))
    elif isinstance(op, ops.Tanh):
        yield walk.to(operands[0], Step(Does.TANH))
    elif isinstance(op, ops.Where):
        yield _past_choice(walk, *operands)
    else:
        require(isinstance(op, ops.Add | ops.Sub | ops.Mul | ops.Div | ops.Maximum), "its scores are no product")
        for scores, other in (operands, operands[::-1])[: 1 + op.commutative]:
            if scores.tensor is None and scores.rank == x.rank and (step := _arithmetic(walk, scores, other)):
                yield walk.to(scores, step)


def _number(x: Value, beside: Value) -> float | None:
    """What all of it is, if it does not broadcast the other."""
    number = uniform_value(x)
    return float(number) if number is not None and keeps_shape(beside, x) else None


def _past_choice(walk: _Walk, condition: Value, chosen: Value, otherwise: Value) -> _Walk:
    if (number := _number(otherwise, chosen)) is not None:
        return walk.to(chosen, Step(Does.KEEP, walk.place(condition), number))
    if (number := _number(chosen, otherwise)) is None:
        raise Decline("it chooses between two tensors of scores")
    is_guard = number == 0 and isinstance(condition.op, ops.IsNaN) and condition.node.operands[0] is otherwise
    return walk.to(otherwise, Step(Does.GUARD) if is_guard else Step(Does.DROP, walk.place(condition), number))


def _arithmetic(walk: _Walk, scores: Value, other: Value) -> Step | None:
    op, number = walk.at.op, _number(other, scores)
    if isinstance(op, ops.Maximum):
        return None if number is None else Step(Does.FLOOR, number=number)
    if isinstance(op, ops.Add | ops.Sub):
        return Step(Does.ADD if isinstance(op, ops.Add) else Does.SUBTRACT, walk.place(other))
    if number is not None and 0 < number < math.inf:
        return Step(Does.SCALE, number=number if isinstance(op, ops.Mul) else 1 / number)
    if isinstance(op, ops.Mul) and isinstance(other.op, ops.Cast) and not walk.has(Does.SOFTMAX):
        truth = other.node.operands[0]
        return Step(Does.CLEAR, walk.place(truth)) if truth.dtype is dtypes.bool_ and other.node.pure else None
    return Step(Does.MULTIPLY if isinstance(op, ops.Mul) else Does.DIVIDE, walk.place(other))
