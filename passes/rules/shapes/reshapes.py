"""Operators that only change a tensor's shape."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import cast

import numpy as np

from gir import sizes
from gir.analysis.element_order import core, keeps_order
from gir.errors import Decline, known, require
from gir.ir.node import Node, Value
from gir.ir.types import Shape
from gir.ops import shapes
from gir.ops.base import Op
from gir.ops.bookkeeping import EnsureShape, ShapeN
from gir.ops.indexing import Gather, Slice
from gir.ops.movement import Movement
from gir.ops.padding import Pad
from gir.ops.shapes import Expand, Flatten, Reshape, Reshaping, Squeeze, Transpose, Unsqueeze
from gir.passes.manager.registry import RuleSet
from gir.rewrite.builder import Builder
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import Search
from gir.sizes import Dim

simplify_reshapes = RuleSet(
    "simplify_reshapes",
    "Remove and merge operators that only change a shape, and give a Reshape a constant target where one will do.",
)

_MAX_CHAIN = 8


def reshaped(b: Builder, x: Value, shape: Shape, like: Value | None = None) -> Value:
    """`x` in this shape, by at most one node that computes no sizes. `like` is the value that it stands in for."""
    if x.shape == shape:
        return x
    for op, *operands in _spellings(x.shape, shape, _nonzero_sizes(like) if like else ()):
        with suppress(Decline):
            return b(op, x, *operands)
    raise Decline("no constant spells the shape")


def waits_only_for(node: Node, x: Value) -> bool:
    """Whether nothing but `x` orders it, so that it can merge with a sibling without coming to wait for itself."""
    others = (value.node for value in node.inputs if value is not None and value is not x)
    return node.pure and not node.controls and not any(other.gated for other in others)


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
    """The sizes that stand beside a -1 in a Reshape that copies zeros, which would fail if one were zero."""
    if value.op != Reshape(copies_zeros=True) or value.node.operands[1].type.static_shape is None:
        return ()
    target = value.node.operands[1].entries()
    return tuple(dim for dim, entry in zip(value.dims, target, strict=True) if entry != -1) if -1 in target else ()


def _idly_moved(node: Node, memory: object) -> dict[str, Value] | None:
    x = node.operands[0] if node.operands and node.outputs else None
    return {"x": x} if x and x.shape is not None and x.shape == node.output.shape and keeps_order(node.output) else None


@simplify_reshapes.rule(Search(_idly_moved, Movement))
def remove_idle_reshape(b: Edit, x: Value) -> Value:
    """A Reshape to the same shape, but also a Slice of everything or a Pad of nothing."""
    return x


@simplify_reshapes.rule(Reshape.of("x", shapes.Shape.of("x", start=0, end=None)))
@simplify_reshapes.rule(Expand.of("x", shapes.Shape.of("x", start=0, end=None)))
def remove_reshape_to_own_shape(b: Edit, x: Value) -> Value:
    return x


@simplify_reshapes.rule(Movement.of(Movement.of(...).named("x").where(keeps_order), ...))
def merge_reshapes(b: Edit, node: Node, op: Op, x: Value) -> Value | None:
    if not keeps_order(node.output):
        return None
    sources = [x]
    while len(sources) < _MAX_CHAIN and keeps_order(sources[-1]):
        sources.append(sources[-1].node.operands[0])
    for source in reversed(sources[1:]):
        with suppress(Decline):
            return reshaped(b, source, node.output.dims, node.output)
    require(isinstance(op, Reshape), "no constant spells the shape")
    source, target = sources[-1], node.operands[1]
    if isinstance(op, Reshape) and op.copies_zeros:
        entries = target.entries()
        require(op.spells_out(x, target), "its target may copy a size")
        if _harmless_zeros(entries, x) - _harmless_zeros(entries, source):
            op = Reshape()  # Such a size may be zero, and was copied harmlessly until now.
    merged = b(op, source, target)
    if op == Reshape() and target.type.static_shape and -1 in (entries := target.entries()):
        is_full = all(sizes.differ(entry, 0) for entry in entries)
        require(is_full or merged.shape == node.output.shape, "beside a 0, its -1 depends on the operand's shape")
    return merged


def _harmless_zeros(entries: tuple[Dim, ...], x: Value) -> set[tuple[int, Dim]]:
    """Each axis, with a size that makes both its entry and what that would copy zero."""
    pairs = enumerate(zip(entries, x.shape or (), strict=False))
    return {(axis, f) for axis, (entry, dim) in pairs for f in sizes.factors(entry) if sizes.vanishes_with(dim, f)}


@simplify_reshapes.rule(Squeeze.of(Unsqueeze.of("x").named("inner")) | Unsqueeze.of(Unsqueeze.of("x").named("inner")))
def merge_unit_axes(b: Edit, op: Squeeze | Unsqueeze, inner: Value, x: Value) -> Value | None:
    """What `merge_reshapes` cannot do because the rank is unknown."""
    first = cast(Unsqueeze, inner.op).axes
    if isinstance(op, Squeeze):
        return x if op.axes == first else None
    require(min(first + op.axes, default=0) >= 0, "the rank is not known")
    others = [axis for axis in range(max(first, default=0) + len(op.axes) + 1) if axis not in op.axes]
    return b(Unsqueeze(tuple(sorted([*op.axes, *(others[axis] for axis in first)]))), x)


@simplify_reshapes.rule(Reshaping.of((Pad.of(...) | Slice.of(...) | Gather.of(...)).named("middle").used_once(), ...))
def look_past_unit_axes(b: Edit, node: Node, middle: Value) -> Value | None:
    """Between two reshapes of which the first only adds or drops axes of size 1, an operator needs just the second."""
    op, (x, *others) = middle.op, middle.node.operands
    if not keeps_order(x) or core((source := x.node.operands[0]).dims) != core(x.dims) or x.symbolic is not None:
        return None
    place = dict(zip(*([axis for axis, dim in enumerate(v.dims) if dim != 1] for v in (x, source)), strict=True))
    if isinstance(op, Pad):
        rows = np.zeros((source.rank, 2), np.int64)
        rows[list(place.values())] = others[0].array()[list(place)]
        require(np.count_nonzero(rows) == np.count_nonzero(others[0].array()), "it pads an axis of size 1")
        result = b(op, source, rows, *others[1:])
    elif isinstance(op, Slice):
        result = b(op.replace(axes=tuple(known(place.get(axis), "its axis") for axis in op.axes)), source, *others)
    elif isinstance(op, Gather) and not op.batch_dims:
        result = b(op.replace(axis=known(place.get(op.axis), "its axis")), source, *others)
    else:
        return None
    require(x.used_once or result.shape == node.output.shape, "that would not take fewer nodes")
    return reshaped(b, result, node.output.dims, node.output)


@simplify_reshapes.rule(Reshape.of("x", "target"))
def make_reshape_target_constant(b: Edit, node: Node, x: Value, target: Value) -> Value | None:
    return None if target.tensor is not None else reshaped(b, x, node.output.dims, node.output)


@simplify_reshapes.rule(Transpose.of("x").where(keeps_order))
def turn_transpose_into_reshape(b: Edit, node: Node, op: Transpose, x: Value) -> Value:
    """It moves only axes of size 1."""
    return x if list(op.perm) == sorted(op.perm) else reshaped(b, x, node.output.dims)


@simplify_reshapes.rule((Expand.of("x", "_") | Gather.of("x", "_")).where(keeps_order))
def turn_copy_into_reshape(b: Edit, node: Node, x: Value) -> Value | None:
    return None if x.symbolic is not None else reshaped(b, x, node.output.dims)


@simplify_reshapes.rule(EnsureShape.of("x"))
def remove_met_shape_check(b: Edit, op: EnsureShape, x: Value) -> Value | None:
    return x if op.holds_for(x.shape) else None


@simplify_reshapes.rule(ShapeN.of(...))
def separate_shapes(b: Edit, node: Node, op: ShapeN) -> list[Value | None]:
    """Shapes that are constant leave a ShapeN, and so does the last one that is not."""
    used = [x if value.used else None for x, value in zip(node.operands, node.outputs, strict=True)]
    dynamic = [x for x in used if x is not None and x.type.static_shape is None]
    leaving = [None if len(dynamic) > 1 and x in dynamic else x for x in used]
    require(any(leaving), "its shapes are not constant")
    return [x and b(shapes.Shape(op.dtype), x) for x in leaving]
