"""Keeping the order of effects, and TF1's branches and loop frames, when a value is replaced."""

from __future__ import annotations

from collections.abc import Collection

from gir.errors import Decline, require
from gir.ir.node import Node, Value
from gir.ops.base import OPAQUE

_MAX_BYPASSED = 32
_MAX_FORWARDED_EDGES = 64


def inherited_controls(root: Node, still_read: Collection[Value]) -> list[Node]:
    """What a replacement that reads only `still_read` must wait for, to run when and only when `root` would have."""
    found: dict[Node, None] = {}
    seen, pending = {root}, [root]
    while pending:
        node = pending.pop()
        dropped = [v.node for v in node.inputs if v is not None and v.node.gated and v not in still_read]
        if any(source.op.branches for source in dropped):
            require(node is not root, "it is what ties its readers to one side of a branch")
            found[node] = None
            continue
        found.update(dict.fromkeys(node.controls))
        for source in dropped:
            if source not in seen:
                seen.add(source)
                if source.pure and len(seen) <= _MAX_BYPASSED:
                    pending.append(source)
                else:
                    found[source] = None
    implied = {value.node for value in still_read}
    return [node for node in found if node not in implied]


def frame_anchor(root: Node, still_read: Collection[Value]) -> Node:
    """A node that a new constant can wait for, so as to be in the same loop frame as `root`."""
    for value in still_read:
        if value.node.frame_depth == root.frame_depth and not value.op.branches:
            return value.node
    raise Decline("a new constant could not be placed in its loop")


def check_forwardable(controls: list[Node], readers: Collection[Node]) -> None:
    require(not any(map(_joins, readers)), "its control edges cannot move onto a Merge")
    # Or a chain would hand an ever longer list from each link to the next.
    require(len(controls) <= _MAX_FORWARDED_EDGES or not readers, "it gathers too many control edges to move")
    require(
        min(len(controls), len(readers)) <= 1 or len(controls) * len(readers) <= _MAX_FORWARDED_EDGES,
        "moving its control edges would multiply them",
    )


def wait_for(node: Node, controls: Collection[Node]) -> list[Node]:
    """The node's controls with these added, less those that its inputs already imply."""
    return not_implied(node, (*node.controls, *controls))


def not_implied(node: Node, controls: Collection[Node]) -> list[Node]:
    implied = {value.node for value in node.inputs if value is not None} if node.inputs and not _joins(node) else ()
    return [control for control in dict.fromkeys(controls) if control not in implied]


def _joins(node: Node) -> bool:
    """Other edges do not change that, so a node that has very many is not inferred again for each that moves."""
    is_wide = len(node.controls) + len(node.inputs) > _MAX_FORWARDED_EDGES
    return (node._op if is_wide and node._op is not OPAQUE else node.op).joins
