"""Operators that only change a tensor's shape."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from gir import sizes
from gir.analysis.order import MAY_KEEP_ORDER, core, keeps_order
from gir.builder import Builder
from gir.edit import Edit
from gir.errors import Decline, require
from gir.node import Node, Value
from gir.ops import shapes
from gir.ops.base import Op
from gir.ops.bookkeeping import EnsureShape, IdentityN, ShapeN
from gir.ops.shapes import Expand, Flatten, Reshape, Squeeze, Transpose, Unsqueeze
from gir.passes.registry import RuleSet
from gir.patterns import Either
from gir.sizes import Dim
from gir.types import Shape

simplify_reshapes = RuleSet(
    "simplify_reshapes",
    "Remove and merge operators that only change a shape, and give a Reshape a constant target where one will do.",
)

# Any operator that does no more than reshape `x`: a Squeeze, but also a Slice of everything or a Stack of one.
RESHAPED = Either(*(op.of("x", ...).where(keeps_order) for op in MAY_KEEP_ORDER))

_MAX_CHAIN = 8


def reshaped(b: Builder, x: Value, shape: Shape, like: Value | None = None) -> Value:
    """`x` in this shape, by at most one node that computes no sizes. `like` is the value that it stands in for."""
    if x.shape == shape:
        return x
    for op, *operands in _spellings(x.shape, shape, _nonzero_sizes(like) if like else ()):
        with suppress(Decline):
            return b(op, x, *operands)
    raise Decline("no constant spells the shape")


def _spellings(own: Shape | None, shape: Shape, nonzero: Shape) -> Iterator[tuple[Op, *tuple[Shape, ...]]]:
    if own is not None and core(own) == core(shape):
        if (added := _added_axes(own, shape)) is not None:
            yield (Unsqueeze(added),)
        elif (dropped := _added_axes(shape, own)) is not None:
            yield (Squeeze(dropped),)
    for copies in (False, True) if own and 0 not in shape else (False,):
        copied = [axis for axis, dim in enumerate(shape) if copies and own and own[axis : axis + 1] == (dim,)]
        target = [dim if isinstance(dim, int) else 0 if axis in copied else -1 for axis, dim in enumerate(shape)]
        # Beside a size that is zero, -1 has no meaning.
        others = (dim for dim, entry in zip(shape, target, strict=True) if entry != -1)
        if -1 not in target or (target.count(-1) == 1 and all(d in nonzero or sizes.differ(d, 0) for d in others)):
            yield Reshape(copies), tuple(target)
    if own and len(shape) == 2:
        for axis in range(len(own) + 1):
            if shape == (sizes.product(own[:axis]), sizes.product(own[axis:])):
                yield (Flatten(axis),)


def _added_axes(shorter: Shape, longer: Shape) -> tuple[int, ...] | None:
    """Where to insert axes of size 1 to turn one shape into the other, which has the same core."""
    added: list[int] = []
    for axis, dim in enumerate(longer):
        if shorter[axis - len(added) :][:1] != (dim,):
            added.append(axis)
    fits = len(shorter) + len(added) == len(longer) and all(longer[axis] == 1 for axis in added)
    return tuple(added) if fits else None


def _nonzero_sizes(value: Value) -> Shape:
    """The sizes that stand beside a -1 in the value's Reshape, which would fail if one were zero."""
    if not isinstance(value.op, Reshape) or value.node.operands[1].type.static_shape is None:
        return ()
    target = value.node.operands[1].entries()
    return tuple(dim for dim, entry in zip(value.dims, target, strict=True) if entry != -1) if -1 in target else ()


@simplify_reshapes.rule(RESHAPED)
def remove_idle_reshape(b: Edit, node: Node, x: Value) -> Value | None:
    return x if x.shape is not None and x.shape == node.output.shape else None


@simplify_reshapes.rule(Reshape.of("x", shapes.Shape.of("x", start=0, end=None)))
@simplify_reshapes.rule(Expand.of("x", shapes.Shape.of("x", start=0, end=None)))
def remove_reshape_to_own_shape(b: Edit, x: Value) -> Value:
    return x


@simplify_reshapes.rule(RESHAPED)
def merge_reshapes(b: Edit, node: Node, op: Op, x: Value) -> Value | None:
    sources = [x]
    while len(sources) < _MAX_CHAIN and keeps_order(sources[-1]):
        sources.append(sources[-1].node.operands[0])
    if len(sources) == 1:
        return None
    for source in reversed(sources[1:]):
        with suppress(Decline):
            return reshaped(b, source, node.output.dims, node.output)
    require(isinstance(op, Reshape), "no constant spells the shape")
    source, target = sources[-1], node.operands[1]
    if op == Reshape(copies_zeros=True):
        entries = target.entries()
        require(all(dim == -1 or sizes.at_most(0, dim) for dim in entries), "its target may hold a 0 that copies")
        require(0 not in entries, "its target copies a size")
        if _matching_axes(entries, x) - _matching_axes(entries, source):
            op = Reshape()  # Such a size may be zero, and was copied harmlessly until now.
    return b(op, source, target)


def _matching_axes(entries: tuple[Dim, ...], x: Value) -> set[int]:
    pairs = enumerate(zip(entries, x.shape or (), strict=False))
    return {axis for axis, (entry, dim) in pairs if entry == dim and not sizes.differ(dim, 0)}


@simplify_reshapes.rule(Reshape.of("x", "target"))
def make_reshape_target_constant(b: Edit, node: Node, x: Value, target: Value) -> Value | None:
    return None if target.tensor is not None else reshaped(b, x, node.output.dims, node.output)


@simplify_reshapes.rule(Transpose.of("x").where(keeps_order))
def turn_transpose_into_reshape(b: Edit, node: Node, op: Transpose, x: Value) -> Value:
    """It moves only axes of size 1."""
    return x if list(op.perm) == sorted(op.perm) else reshaped(b, x, node.output.dims)


@simplify_reshapes.rule(EnsureShape.of("x"))
def remove_met_shape_check(b: Edit, op: EnsureShape, x: Value) -> Value | None:
    return x if op.holds_for(x.shape) else None


@simplify_reshapes.rule(IdentityN.of(...))
def remove_identity_n(b: Edit, node: Node) -> tuple[Value, ...]:
    require(not node.gated and not node.followers, "it makes its readers wait for all its operands")
    require(not node.pinned, "callers know it by its ports")
    require(all(x.node.device in ("", node.device) or not node.device for x in node.operands), "it crosses devices")
    return node.operands


@simplify_reshapes.rule(ShapeN.of(...))
def separate_shapes(b: Edit, node: Node, op: ShapeN) -> list[Value | None]:
    """Shapes that are constant leave a ShapeN, and so does the last one that is not."""
    used = [x if value.used else None for x, value in zip(node.operands, node.outputs, strict=True)]
    dynamic = [x for x in used if x is not None and x.type.static_shape is None]
    leaving = [None if len(dynamic) > 1 and x in dynamic else x for x in used]
    require(any(leaving), "its shapes are not constant")
    return [x and b(shapes.Shape(op.dtype), x) for x in leaving]
