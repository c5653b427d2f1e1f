"""Passes by name. gir's own and its users' are registered in the same way."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from gir.discovery import index_of
from gir.errors import GirError, did_you_mean
from gir.passes import rules as built_in_rules
from gir.rewrite.patterns import Pattern
from gir.rewrite.rules import Rule

Function = TypeVar("Function", bound=Callable[..., Any])

INDEX = index_of("gir.passes")
RULES_INDEX = index_of(built_in_rules.__name__)

_passes: dict[str, Pass] = {}


class Pass:
    """A function of a `Context`. Its keyword-only parameters are the pass's parameters."""

    def __init__(
        self,
        function: Callable[..., None],
        name: str | None = None,
        dialect: str | None = None,
        heeds: Collection[str] = (),
    ) -> None:
        self.function = function
        self.name: str = name or getattr(function, "__name__", repr(function))
        self.doc = function.__doc__ or ""
        self.dialect = dialect  # The only dialect that it makes sense for, if there is one.
        self.home = ""  # The module that registered it.
        self._heeds = heeds

    @property
    def is_built_in(self) -> bool:
        return self.home.startswith("gir.")

    @property
    def summary(self) -> str:
        return " ".join(self.doc.split("\n\n")[0].split())

    def heeds(self, option: str) -> bool:
        """Whether it acts on this field of `Options`. A user's own pass may act on any."""
        return option in self._heeds or not self.is_built_in


class Rules(Pass):
    """A pass that runs some rules to their common fixed point."""

    def __init__(self, name: str, doc: str, rules: Sequence[Rule] = (), heeds: Collection[str] = ()) -> None:
        super().__init__(lambda context: context.rewrite(*self.rules), name, heeds=("fast_math", *heeds))
        self.doc, self.rules = doc, list(rules)


class RuleSet(Rules):
    """Rules that are registered as a pass. Unless `default` is False, `optimize` runs them with all the others."""

    def __init__(
        self, name: str, doc: str, default: bool = True, heeds: Collection[str] = (), rules: Sequence[Rule] = ()
    ) -> None:
        super().__init__(name, doc, rules, heeds)
        self.default = default
        _register(self)

    def rule(self, pattern: Pattern, fast_math: bool = False) -> Callable[[Function], Function]:
        """Add the decorated function as a rule; see `Rule`."""

        def add(function: Function) -> Function:
            self.rules.append(Rule(pattern, function, fast_math))
            return function

        return add


def graph_pass(
    name: str | None = None, dialect: str | None = None, heeds: Collection[str] = ()
) -> Callable[[Function], Function]:
    """Register the decorated function as a pass, under its own name unless another is given."""

    def register(function: Function) -> Function:
        _register(Pass(function, name, dialect, heeds))
        return function

    return register


def rule(pattern: Pattern, fast_math: bool = False, default: bool = True) -> Callable[[Function], Function]:
    """Register the decorated function as a rule, and as a pass of the same name."""

    def register(function: Function) -> Function:
        earlier = _passes.get(function.__name__)
        others = [other for other in earlier.rules if other.function is function] if isinstance(earlier, Rules) else []
        RuleSet(function.__name__, function.__doc__ or "", default, rules=[*others, Rule(pattern, function, fast_math)])
        return function

    return register


def _register(entry: Pass) -> None:
    """A name is given once, except by the same module again, as when a notebook's cell is run twice."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals is globals():
        frame = frame.f_back
    entry.home = frame.f_globals.get("__name__", "")
    if not entry.is_built_in:
        _load(entry.name)
    if (earlier := _passes.get(entry.name)) is not None and earlier.home != entry.home:
        owner = "gir" if earlier.is_built_in else earlier.home
        raise GirError(f"the name {entry.name!r} is taken by a pass of {owner}; give yours another")
    _passes[entry.name] = entry


def default_rule_sets() -> list[RuleSet]:
    """In the order in which they are tried: gir's own as it lists them, then its users' as they were registered."""
    RULES_INDEX.load_all()
    return loaded_rule_sets()


def loaded_rule_sets() -> list[RuleSet]:
    """Those of them that have been imported."""
    entries = map(_passes.get, dict.fromkeys([*built_in_rules.ORDER, *_passes]))
    return [entry for entry in entries if isinstance(entry, RuleSet) and entry.default and entry.rules]


def all_passes() -> dict[str, Pass]:
    INDEX.load_all()
    return dict(sorted(_passes.items()))


def is_known(name: str) -> bool:
    """Whether there is such a pass. It imports as little as it can."""
    return bool(INDEX.homes("passes", name)) or _load(name) is not None


def find(name: str) -> Pass:
    if (entry := _load(name)) is None:
        raise GirError(f"the transform {name!r} is not recognized{did_you_mean(name, all_passes())}")
    return entry


def _load(name: str) -> Pass | None:
    INDEX.load("passes", name)
    if name not in _passes:
        INDEX.load_unlisted()
    elif isinstance(_passes[name], RuleSet):
        RULES_INDEX.load_unlisted()  # They may add to it.
    return _passes.get(name)


def pass_of(function: Callable[..., Any]) -> Pass:
    """What a function was registered as. Any other is a pass as it stands."""
    for entry in _passes.values():
        if isinstance(entry, Rules) and (own := [rule for rule in entry.rules if rule.function is function]):
            return Rules(function.__name__, function.__doc__ or "", own)
        if entry.function is function:
            return entry
    return Pass(function)
