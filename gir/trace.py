"""The record of a run: which rules fired and, if asked, on what and why others did not."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from gir.edit import Edit
from gir.errors import Decline, require
from gir.node import Node


class Rewrite(NamedTuple):
    rule: str
    graph: str
    matched: tuple[str, ...]
    replaced: tuple[tuple[str, str], ...]  # Old and new names of values.
    added: tuple[str, ...]


class LimitReached(Exception):
    """The run has made as many rewrites as it was allowed; the model is whole."""


class Trace:
    def __init__(self, detailed: bool = False, limit: int | None = None) -> None:
        """`detailed` keeps `rewrites` and `reasons`. With a `limit`, the next rewrite raises `LimitReached`."""
        self.fired: Counter[str] = Counter()
        self.rewrites: list[Rewrite] = []
        self.reasons: dict[str, dict[str, str]] = {}  # By node, then by rule.
        self.detailed = detailed
        self.limit = limit

    def commit(self, edit: Edit) -> None:
        require(edit.replacements or edit.pending or edit.steps, "there is nothing to change")
        if self.limit is not None and self.fired.total() >= self.limit:
            edit.discard()
            raise LimitReached
        if not self.detailed:
            edit.commit()
        else:
            matched = tuple(node.title for node in edit.matched or [edit.root] if node)
            old_names = [old.name for old in edit.replacements]
            edit.commit()
            replaced = tuple(zip(old_names, (new.name for new in edit.replacements.values()), strict=True))
            added = tuple(node.title for node in edit.added)
            self.rewrites.append(Rewrite(edit.rule, edit.graph.name, matched, replaced, added))
        self.fired[edit.rule] += 1

    def declined(self, rule: str, node: Node, reason: Decline) -> None:
        if self.detailed:
            self.reasons.setdefault(node.title, {})[rule] = str(reason)
