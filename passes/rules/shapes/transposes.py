"""Chains of transposes and reshapes, and reshapes that cancel across other operators.

No rule here moves a transpose past another operator: the layout solver decides that, for whole regions at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, cast

from gir import sizes
from gir.analysis.element_order import core, keeps_order, strides_of
from gir.errors import Decline, known, require
from gir.ir.node import Node, Value
from gir.ir.types import Shape, pad_rank
from gir.ops.base import Op, Perm
from gir.ops.elementwise import Elementwise
from gir.ops.indexing import Split, with_size
from gir.ops.movement import Movement
from gir.ops.shapes import Reshaping, Transpose
from gir.passes.manager.registry import RuleSet
from gir.passes.rules.shapes.reshapes import reshaped, waits_only_for
from gir.rewrite.edit import Edit
from gir.sizes import Dim

simplify_transposes = RuleSet(
    "simplify_transposes",
    "Shorten chains of transposes and reshapes, and cancel reshapes around elementwise operators and splits.",
)

_MAX_CHAIN = 8
_MAX_REGION = 16


def _rearranges(value: Value) -> bool:
    return keeps_order(value) or (isinstance(value.op, Transpose) and value.node.pure)


@simplify_transposes.rule(Transpose.of(Transpose.of("x").named("inner")))
def merge_transposes(b: Edit, node: Node, op: Transpose, inner: Value, x: Value) -> Value:
    perm = tuple(cast(Transpose, inner.op).perm[axis] for axis in op.perm)
    if list(perm) == sorted(perm):
        return x
    is_free = keeps_order(node.output) and not keeps_order(inner)
    require(inner.used_once or not is_free, "it moves nothing, and the first must stay")
    return b(Transpose(perm), x)


class Stretch(NamedTuple):
    """An axis of a rearranged tensor: how long it is, and how far apart its elements lie in the source."""

    size: Dim
    stride: Dim


def _joined(stretches: Sequence[Stretch]) -> list[Stretch]:
    """The same order of elements, in as few stretches as can be."""
    joined: list[Stretch] = []
    for size, stride in stretches:
        outer = joined.pop().size if joined and joined[-1].stride == size * stride else 1
        joined.append(Stretch(outer * size, stride))
    return joined


def _cut(stretches: Sequence[Stretch], shape: Shape) -> list[list[Stretch]]:
    """The stretches that make up each axis of this shape."""
    left, axes = list(stretches), []
    for dim in reversed(shape):
        parts: list[Stretch] = []
        while dim != 1:
            require(left, "the sizes do not line up")
            size, stride = left.pop()
            if sizes.exact_divide(dim, size) is None:
                left.append(Stretch(known(sizes.exact_divide(size, dim), "how the sizes line up"), stride * dim))
                size = dim
            parts.insert(0, Stretch(size, stride))
            dim = dim // size
        axes.append(parts)
    require(not left, "the sizes do not line up")
    return axes[::-1]


def _in_source_order(stretches: Sequence[Stretch]) -> Shape:
    by_stride, shape = {stride: size for size, stride in stretches}, []
    stride: Dim = 1
    for _ in stretches:
        shape.append(known(by_stride.get(stride), "how the sizes line up"))
        stride = stride * shape[-1]
    return tuple(reversed(shape))


def _permutation(stretches: Sequence[Stretch], shape: Shape, wanted: Shape) -> Perm:
    """How to transpose the source, seen in this shape, to get the stretches, and if possible the wanted shape."""
    by_stride = {stride: axis for axis, stride in enumerate(strides_of(shape))}
    perm: list[int] = []
    for size, stride in reversed(stretches):
        end = size * stride
        while stride != end:
            perm.insert(0, known(by_stride.pop(stride, None), "how the sizes line up"))
            stride = stride * shape[perm[0]]
    places = [axis for axis, dim in enumerate(wanted) if dim == 1] + [0] * len(shape)
    for place, axis in zip(places, (axis for axis, dim in enumerate(shape) if dim == 1), strict=False):
        perm.insert(place, axis)
    return tuple(perm)


def _shortest(b: Edit, chain: Sequence[Value], limit: int) -> Value:
    """What the chain gives, by fewer than `limit` nodes. Each of its values is made from the next."""
    result, source = chain[0], chain[-1].node.operands[0]
    require(core(source.dims) and 0 not in source.dims, "there is nothing to move")
    stretches = [Stretch(sizes.product(source.dims), 1)]
    for value in reversed(chain):
        if isinstance(value.op, Transpose):
            axes = _cut(stretches, value.node.operands[0].dims)
            stretches = _joined([part for axis in value.op.perm for part in axes[axis]])
    if len(stretches) == 1:
        require(limit > (source.shape != result.shape), "it is as short as can be")
        return reshaped(b, source, result.dims, result)
    for shape in _shapes_to_transpose(stretches, source.dims, result.dims):
        with suppress(Decline):
            perm = _permutation(stretches, shape, result.dims)
            if 1 + (shape != source.dims) + (tuple(shape[axis] for axis in perm) != result.dims) < limit:
                return reshaped(b, b(Transpose(perm), reshaped(b, source, shape)), result.dims, result)
    raise Decline("it is as short as can be")


def _shapes_to_transpose(stretches: Sequence[Stretch], source: Shape, result: Shape) -> Iterator[Shape]:
    """One that needs no reshape before the transpose, one that needs none after, and the one of lowest rank."""
    yield source
    with suppress(Decline):
        yield (1,) * result.count(1) + _in_source_order([part for axis in _cut(stretches, result) for part in axis])
    yield _in_source_order(stretches)


@simplify_transposes.rule(Movement.of(Movement.of(...).named("x").where(_rearranges), ...))
def shorten_rearrangements(b: Edit, node: Node, x: Value) -> Value | None:
    """Any chain of transposes and reshapes whose sizes line up is one transpose between two reshapes, or less."""
    if not _rearranges(node.output):
        return None
    chain, unshared = [node.output], 1
    while len(chain) < _MAX_CHAIN and _rearranges(x):
        unshared += unshared == len(chain) and x.used_once
        chain.append(x)
        x = x.node.operands[0]
    for length in range(len(chain), 1, -1):
        part, limit = chain[:length], min(unshared, length)
        same_rank = len(part[-1].node.operands[0].shape or ()) == len(node.output.shape or ())
        if any(isinstance(value.op, Transpose) for value in part) and (length > 2 or same_rank):
            with suppress(Decline):
                return _shortest(b, part, limit)
    return None


def _region(top: Value, root: Node) -> list[Node]:
    """The elementwise nodes that lead from some reshape to `root` and nowhere else, producers first."""
    inside, pending = {root}, [top]
    order: list[Node] = []
    while pending and len(order) < _MAX_REGION:
        node = (value := pending.pop()).node
        if node in inside or not isinstance(node.op, Elementwise) or not node.pure or node.pinned or node.followers:
            continue
        if all(reader in inside for reader, _ in value.uses):
            inside.add(node)
            order.append(node)
            pending += filter(None, node.operands)
    region: list[Node] = []
    for node in reversed(order):
        if any(x is not None and (x.node in region or keeps_order(x)) for x in node.operands):
            region.append(node)
    return region


def _regrouped(shape: Shape, before: Shape, after: Shape) -> Shape:
    """For an operand that is broadcast to `before`: the shape in which it means the same beside `after`."""
    shape = pad_rank(shape, len(before))
    if shape == before:
        return after
    require(0 not in before, "it is empty")
    require(all(own in (1, dim) for own, dim in zip(shape, before, strict=True)), "a size may be broadcast")
    result: list[Dim] = []
    new = list(after)
    axes = [(own != 1, dim) for own, dim in zip(shape, before, strict=True) if dim != 1]
    for kept, group in groupby(axes, key=itemgetter(0)):
        whole = sizes.product(dim for _, dim in group)
        while whole != 1:
            require(new, "the reshape mixes broadcast axes with others")
            dim = new.pop(0)
            whole = known(sizes.exact_divide(whole, dim), "how the reshape treats broadcast axes")
            result.append(dim if kept else 1)
    require(not core(new), "the sizes do not line up")
    return (*result, *new)


@simplify_transposes.rule(Reshaping.of(Elementwise.of(...).named("x"), ...))
def cancel_across_elementwise(b: Edit, node: Node, x: Value) -> Value | None:
    """Reshape the operands in place of the result, where that takes fewer nodes."""
    region = _region(x, node)
    if not region or x.symbolic is not None:
        return None
    moved: dict[Value, Value] = {}
    saved = 1
    for leaf in dict.fromkeys(v for inner in region for v in inner.operands if v and v.node not in region):
        source = new = leaf
        if leaf.shape != () or x.shape == ():
            source = leaf.node.operands[0] if keeps_order(leaf) else leaf
            new = reshaped(b, source, _regrouped(leaf.dims, x.dims, node.output.dims))
        unshared = not leaf.node.pinned and all(reader in region for reader, _ in leaf.uses)
        saved += (source is not leaf and unshared) - (new is not source and new.tensor is None)
        moved[leaf] = new
    require(saved > 0, "that would not take fewer nodes")
    for inner in region:
        moved[inner.output] = b(inner.op, *(value and moved[value] for value in inner.operands))
    return moved[x]


@simplify_transposes.rule(Elementwise.of(Reshaping.of("p", ...).named("first"), Reshaping.of("q", ...).named("second")))
def rearrange_once(b: Edit, op: Op, first: Value, second: Value, p: Value, q: Value) -> Value:
    """Two operands that are reshaped alike can be combined first."""
    require(first.used_once and second.used_once, "something else reads an operand")
    require(p.dims == q.dims and first.dims == second.dims, "the operands differ in shape")
    return b(first.op, b(op, p, q), *first.node.operands[1:])


@simplify_transposes.rule(Reshaping.of(Split.of(...).named("part"), ...))
def rearrange_before_split(b: Edit, part: Value) -> bool | None:
    """Where every part of a Split is reshaped alike, the whole can be."""
    split, whole = cast(Split, part.op), part.node
    if whole.pinned or whole.followers or split.count < 2:
        return None
    return split_after_reshaping(b, whole.operands[0], split.axis, whole.outputs) or None


def split_after_reshaping(b: Edit, x: Value, axis: int, parts: Sequence[Value]) -> bool:
    """Replace the reshapings of `parts`, the pieces of `x` along that axis, if nothing else reads them."""
    if any(len(part.uses) != 1 for part in parts):
        return False
    readers = [part.consumers[0] for part in parts]
    for reader, part in zip(readers, parts, strict=True):
        reshapes_it = isinstance(reader.op, Reshaping) and reader.operands[0] is part
        if not (reshapes_it and reader.used) or reader.graph is not b.graph or reader.device != b.device:
            return False
        require(waits_only_for(reader, part) and not reader.pinned, "a part is ordered or named")
    results = [reader.output for reader in readers]
    axis = _axis_after_reshape(x.dims[:axis], [value.dims for value in results])
    joined = reshaped(b, x, with_size(results[0].dims, axis, sum(value.dims[axis] for value in results)))
    replace_by_split(b, joined, axis, results)
    return True


def replace_by_split(b: Edit, x: Value, axis: int, parts: Sequence[Value]) -> None:
    pieces = b.results(Split(axis, len(parts)), x, [part.dims[axis] for part in parts])
    for part, piece in zip(parts, pieces, strict=True):
        b.replace(part, piece)


def _axis_after_reshape(outer: Shape, shapes: Sequence[Shape]) -> int:
    """An axis of fixed size in which alone the shapes differ, and which has as many elements before it as `outer`."""
    for axis in range(min(map(len, shapes))):
        fixed = all(isinstance(shape[axis], int) for shape in shapes)
        alike = len({with_size(shape, axis) for shape in shapes}) == 1
        if fixed and alike and sizes.product(shapes[0][:axis]) == sizes.product(outer):
            return axis
    raise Decline("the parts are reshaped differently")
