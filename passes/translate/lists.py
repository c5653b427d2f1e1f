"""Whether a TensorFlow list can be held as one tensor, which is how it reaches a target without lists."""

from __future__ import annotations

from collections.abc import Iterator

from gir import sizes
from gir.errors import Decline, require
from gir.ir import inference
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ir.types import Shape, Type, unknown_shape
from gir.ops import lists
from gir.ops.base import Op
from gir.ops.bookkeeping import IdentityN
from gir.ops.control import Conditional, Loop
from gir.ops.sources import Identity


def as_stacked(origin: Node) -> Op:
    """The operator that makes a list, told the shape of its entries, or that they may differ."""
    op = origin.op
    accesses = _accesses(origin.output)
    reads = [node for node in accesses if isinstance(node.op, lists.ListRead)]
    written = [node.op.entry(node.operands[-1]).shape for node in accesses if isinstance(node.op, lists.ListWrite)]
    if isinstance(op, lists.ListOf):
        if not written:
            return op
        written.append(origin.operands[0].dims[1:])
    # Stacking demands one shape, but any other read allows entries to differ.
    is_stacked = all(isinstance(node.op, lists.ListStack) for node in reads)
    if not (is_stacked or _all_alike(written, origin)):
        _note_ranks(reads, written)
        return op.replace(uneven=True)
    if isinstance(op, lists.ListOf):
        return op
    declared = origin.operands[1]
    hints = [declared, *(node.operands[-1] for node in reads)]
    is_complete = declared.type.static_shape and all(sizes.at_most(0, dim) for dim in declared.entries())
    # A list that only grows has no unset entries, and `ListStack` sees to the shape of one that stays empty.
    only_pushes = all(isinstance(node.op, lists.ListPush) or node in reads for node in accesses)
    only_grows = origin.output.type.length == 0 and only_pushes
    has_constant_hints = all(hint is declared or hint.tensor is not None for hint in hints)
    settled = is_complete or (only_grows and is_stacked) or has_constant_hints
    require(settled, "the shape of its unset entries is given only where they are read")
    shapes = [hint.as_shape() for hint in hints if hint.shape] + written
    ranked = [shape for shape in shapes if shape is not None]
    require(len(set(map(len, ranked))) == 1, "the rank of its entries is not known")
    dims = (next((dim for dim in column if isinstance(dim, int)), None) for column in zip(*ranked, strict=True))
    return op.replace(settled=tuple(dims))


def _note_ranks(reads: list[Node], written: list[Shape | None]) -> None:
    """A list's type does not keep the rank of entries that are written in a loop."""
    if len(ranks := {None if shape is None else len(shape) for shape in written}) == 1 and None not in ranks:
        for node in reads:
            added = isinstance(node.op, lists.ListStack | lists.ListGather)
            result = node.outputs[isinstance(node.op, lists.ListPop)]
            if result.shape is None:
                inference.assume(result, Type(result.dtype, unknown_shape(len(written[0] or ()) + added)))


def _all_alike(shapes: list[Shape | None], origin: Node) -> bool:
    if not shapes:
        return True
    if shapes[0] is None or len(set(shapes)) > 1:
        return False
    # A size that is known only inside a loop may be another on each trip.
    free = {dim for dim in shapes[0] if not isinstance(dim, int)}
    outer = (dim for node in origin.graph.nodes for value in node.outputs for dim in value.shape or ())
    return not free or free.issubset(outer)


def _accesses(first: Value) -> list[Node]:
    """The list operators that see this list or a later state of it, in any branch or loop."""
    readers = (reader for items in reach([first], _next_states) for reader in items.consumers)
    return [reader for reader in dict.fromkeys(readers) if isinstance(reader.op, lists.ListOp)]


def _next_states(items: Value) -> Iterator[Value]:
    for reader, position in items.uses:
        op = reader.op
        if isinstance(op, lists.ListOp) and position == 0:
            yield from reader.outputs[: op.gives_list]
        elif isinstance(op, Identity | IdentityN):
            yield reader.outputs[position]
        elif isinstance(op, Conditional):
            yield from (body.inputs[position - 1] for body in op.bodies)
        elif isinstance(op, Loop):
            yield reader.outputs[position]
            yield from (body.inputs[position] for body in op.bodies)
        else:
            raise Decline(f"its list goes to {reader.op_type}")
    body = items.node.graph
    for position, pin in enumerate(body.outputs if items.node.pins else ()):
        if pin.target is items:
            if body.owner is None:
                raise Decline("its list is an output")
            yield body.owner.outputs[position]
            if isinstance(body.owner.op, Loop):
                yield from (inner.inputs[position] for inner in body.owner.op.bodies)
