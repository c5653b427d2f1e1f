"""Following the nodes that the user names through optimization and conversion."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import islice

from gir.errors import GirError, did_you_mean
from gir.ir.model import Model
from gir.ir.node import Node
from gir.ir.traversal import upstream
from gir.ops.movement import Movement
from gir.ops.sources import Identity
from gir.rewrite.edit import Edit
from gir.rewrite.trace import Trace

_MAX_MERGED = 16  # Nodes that one rewrite is taken to replace, at most.


class Keeping(Trace):
    """A pattern names a node, a result or a scope, with `*` for anything. What is made from a kept node is kept."""

    def __init__(self, patterns: Sequence[str]) -> None:
        super().__init__()
        self._patterns, self._unused = patterns, dict.fromkeys(patterns)
        self._heirs: set[str] = set()

    def begin(self, name: str, model: Model) -> None:
        for node in model.nodes() if self._unused else ():
            self._is_named(node)

    def commit(self, edit: Edit) -> None:
        near = islice(upstream([edit.root]), _MAX_MERGED) if self._patterns and edit.root else ()
        kept = [node for node in near if self._is_kept(node)]
        moving = {node.op_type for node in kept if isinstance(node.op, Movement | Identity)}
        super().commit(edit)
        if gone := [node for node in kept if not node.alive]:
            # A layer that takes in a kept transpose owes it no arithmetic.
            computed = any(node.op_type not in moving for node in gone)
            self._heirs.update(node.title for node in edit.added if node.inputs and (computed or not node.op.is_layer))

    def nodes(self, model: Model) -> set[Node]:
        """Those of the model as it is now."""
        kept = set(filter(self._is_kept, model.nodes())) if self._patterns else set()
        for pattern in self._unused:
            hint = did_you_mean(pattern, [node.title for node in model.nodes()])
            raise GirError(f"--keep: there is no node {pattern!r}{hint}")
        return kept

    def _is_kept(self, node: Node) -> bool:
        # A translation that takes several nodes names them after the one that they stand for.
        return self._is_named(node) or not self._heirs.isdisjoint((node.title, node.title.rpartition("/")[0]))

    def _is_named(self, node: Node) -> bool:
        names = [node.title, f"{node.title}:0", *(value.name for value in node.outputs)]
        found = [p for p in self._patterns if any(n == p or n.startswith(f"{p}/") or fnmatchcase(n, p) for n in names)]
        for pattern in found:
            self._unused.pop(pattern, None)
        return bool(found)
