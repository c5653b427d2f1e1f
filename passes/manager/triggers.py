"""Importing a default rule set only once a node turns up at which one of its patterns might match.

A trigger names an operator, and perhaps what else the node needs: `Add`, `Add of Mul`, or `Op with SIZES`.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from functools import cache
from itertools import compress

from gir.discovery import import_modules
from gir.ir.node import Node
from gir.ops.base import Op
from gir.ops.sources import Constant
from gir.passes.manager import registry
from gir.passes.manager.context import Context
from gir.rewrite.patterns import ConstantPattern, Either, Kind, OneElement, OpPattern, Pattern, Trait
from gir.rewrite.rules import Rule

_TRAITS = tuple(Trait)


def triggers_of(pattern: Pattern) -> Iterator[str]:
    """Wherever the pattern matches, the node has one of these."""
    for root in pattern.roots():
        demands = filter(None, map(_admitted, root.operands))
        if pattern.needs is not None:
            yield _trigger(root.op, pattern.needs)
        elif rarest := min(demands, key=lambda kinds: (Constant in kinds, OneElement in kinds), default=None):
            yield from (_trigger(root.op, kind) for kind in rarest)
        else:
            yield _trigger(root.op, None)


def _admitted(operand: Pattern) -> list[type[Op]]:
    """The operators that it must come from. There are none if it may come from any."""
    if isinstance(operand, Either):
        options = list(map(_admitted, operand.options))
        return [kind for option in options for kind in option] if all(options) else []
    if isinstance(operand, ConstantPattern):
        return [Constant if operand.number is None else OneElement]
    return [operand.op] if isinstance(operand, OpPattern) else []


def _trigger(op: type, detail: type | Trait | None) -> str:
    if isinstance(detail, Trait):
        return f"{op.__name__} with {detail.name}"
    return f"{op.__name__} of {detail.__name__}" if detail else op.__name__


@cache
def _homes(op: type[Op], detail: Kind | Trait) -> list[str]:
    details = detail.__mro__[:-1] if isinstance(detail, type) else [detail]
    triggers = (_trigger(base, each) for base in op.__mro__[:-1] for each in details)
    return [home for trigger in triggers for home in registry.RULES_INDEX.homes("triggers", trigger)]


def run_default_rules(context: Context, among: Container[Node] | None = None) -> None:
    """With the results that all of them would give, in their order."""
    imported: set[str] = set()

    def loaded() -> list[Rule]:
        chosen = (entry for entry in registry.loaded_rule_sets() if context.runs(entry.name))
        return [rule for entry in chosen for rule in entry.rules if context.runs(rule.name)]

    def more(op: type[Op], kinds: tuple[Kind, ...], traits: tuple[bool, ...]) -> list[Rule]:
        details: tuple[Kind | Trait, ...] = (None, *kinds, *compress(_TRAITS, traits))
        homes = (home for detail in details for home in _homes(op, detail))  # type: ignore[arg-type]
        new = dict.fromkeys(home for home in homes if home not in imported)
        import_modules(new)
        imported.update(new)
        return loaded() if new else []

    registry.RULES_INDEX.load_unlisted()
    context.rewrite(*loaded(), more=more, among=among)
