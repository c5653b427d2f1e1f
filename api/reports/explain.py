"""What `optimize` does with one node: what becomes of it, what it is made from, and why no more was done."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from gir.api.loading import as_model
from gir.api.optimize import Job
from gir.errors import Decline, GirError, did_you_mean
from gir.ir.model import Model
from gir.ir.node import Node
from gir.ir.printing import node_text
from gir.ir.traversal import reach, within
from gir.ops.base import Opaque
from gir.ops.sources import Constant, Input
from gir.options import Options
from gir.passes.manager import registry
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import Bindings, Either, OpPattern, Pattern, Search, is_used_once
from gir.rewrite.rules import Rule
from gir.rewrite.trace import Trace
from gir.text import listed, printable

_PATTERN_DEPTH = 6  # How far below a node to look for the roots of patterns that cover it.
_MAX_ROOTS = 200
_MAX_LISTED = 12


class Explanation(NamedTuple):
    """One node before and after optimization, what happened between, and why no more did."""

    before: str | None  # The node as it was given; None if only the result has it.
    fate: list[str]  # What happened to it, in order.
    after: str | None  # The node that has its place in the result; None if nothing does.
    sources: list[str]  # The given nodes from which rules made that.
    rules: list[str]  # Those rules, in the order they first fired.
    reasons: list[str]  # Why that node was not folded or fused.

    def to_json(self) -> dict[str, Any]:
        return self._asdict()

    def __str__(self) -> str:
        lines = [f"before: {self.before}"] if self.before else []
        lines += [f"  {step}" for step in self.fate]
        lines.append(f"after:  {self.after or 'gone'}")
        if self.rules:
            lines.append(f"  made by {', '.join(self.rules)} from {listed(self.sources, _MAX_LISTED, quote=False)}")
        if self.reasons:
            lines += ["left alone because:", *(f"  {reason}" for reason in self.reasons)]
        return "\n".join(map(printable, lines))


def explain(model: Any, name: str, **keywords: Any) -> Explanation:
    """Optimize a copy of the model, with `optimize`'s keywords, and tell the story of a node of either version."""
    model = as_model(model).copy()
    given = {node: _label(node) for node in model.nodes()}
    node = _find(model, name)
    before = node_text(node) if node else None
    history = _History(node)
    job = Job.of(**keywords)._replace(trace=history)
    job.run(model)
    heir = history.followed if node else _find(model, name)
    if heir is None:
        titles = [node.title for node in (*given, *model.nodes())]
        raise GirError(f"there is no node {name!r}, before or after optimizing{did_you_mean(name, set(titles))}")
    if not heir.alive or heir.graph not in model.graphs():
        return Explanation(before, [*history.fate, "nothing needs it, so it was removed"], None, [], [], [])
    made_from, rules = history.ancestry(heir)
    sources = [label for source, label in given.items() if source in made_from]
    declined = list(_rule_reasons(heir, job.options))
    reasons = [*_plain_reasons(heir), *declined, *(_shared_values(heir) if declined else ())]
    return Explanation(before, history.fate, node_text(heir), sources, rules, list(dict.fromkeys(reasons)))


def _find(model: Model, name: str) -> Node | None:
    return next(filter(None, (graph.find_node(name) for graph in model.graphs())), None)


def _label(node: Node) -> str:
    return f"{node.title!r} ({node.op_type})"


class _History(Trace):
    """Follows one node through the rewrites. It holds nodes, not names, since a replacement inherits the name."""

    def __init__(self, followed: Node | None) -> None:
        super().__init__()
        self.followed = followed
        self.fate: list[str] = []
        self._makers: dict[Node, tuple[int, str, list[Node]]] = {}  # When, by which rule, from what.

    def commit(self, edit: Edit) -> None:
        node = self.followed
        was_alive = node is not None and node.alive
        super().commit(edit)
        matched = _consumed(edit)
        self._makers.update(dict.fromkeys(edit.added, (self.fired.total(), edit.rule, matched)))
        if node is None or not was_alive or node.alive or not edit.replacements:
            return
        heirs = [new for old, new in edit.replacements.items() if old.node is node] or [*edit.replacements.values()]
        self.followed = heir = heirs[0].node
        labels = listed([_label(other) for other in matched], _MAX_LISTED, quote=False)
        how = f"rewrote {labels} as" if heir in edit.added else f"replaced {labels} by the existing"
        self.fate.append(f"{edit.rule} {how} {_label(heir)}")

    def ancestry(self, node: Node) -> tuple[set[Node], list[str]]:
        """The nodes that went into this one, and the rules that did it."""
        seen = set(reach([node], lambda current: self._makers[current][2] if current in self._makers else ()))
        steps = [self._makers[each][:2] for each in seen if each in self._makers]
        steps += [(0, each.origin.rule) for each in seen if each.origin and each not in self._makers]
        return seen, list(dict.fromkeys(rule for _, rule in sorted(steps)))


def _consumed(edit: Edit) -> list[Node]:
    """The nodes that a committed edit matched or replaced, and the computations that went with them."""
    starts = [*(old.node for old in edit.replacements), *edit.matched]
    found = list(reach(starts, lambda node: (each for each in node.sources() if each.inputs and not each.alive)))
    return found[::-1]


def _plain_reasons(node: Node) -> Iterator[str]:
    if isinstance(node.op, Opaque):
        yield f"it is opaque: {node.op.reason}"
    elif isinstance(node.op, Constant | Input):
        return
    elif not node.pure:
        yield "it has an effect, reads state, or gives something new each time"
    elif varying := [value for value in node.operands if value is not None and value.tensor is None]:
        yield f"it cannot be folded: {varying[0].name!r} is not constant"


def _shared_values(node: Node) -> Iterator[str]:
    """Its operands and results that several nodes read, which is what most often keeps two nodes from fusing."""
    for value in (*node.inputs, *node.outputs):
        if value is not None and value.tensor is None and not isinstance(value.op, Input):
            first = node if value.node is not node else next(iter(value.consumers), None)
            if others := [reader for reader in value.consumers if reader is not first]:
                yield f"{value.name!r} has a second consumer, {others[0].title!r}"


class _Probe(Trace):
    """Collects the reason why a rule does not fire. Given an `obstacle`, that is the reason if there is no other."""

    def __init__(self, obstacle: str) -> None:
        super().__init__()
        self.obstacle = obstacle
        self.reason = ""

    def commit(self, edit: Edit) -> None:
        if self.obstacle:
            raise Decline(self.obstacle)
        super().commit(edit)

    def declined(self, rule: str, node: Node, reason: Decline) -> None:
        self.reason = str(reason)


def _rule_reasons(node: Node, options: Options) -> Iterator[str]:
    """Try each rule again wherever its pattern covers the node, even if it would want a result to be used once."""
    roots = [root for root in islice(within(_PATTERN_DEPTH, node, Node.successors), _MAX_ROOTS) if root.outputs]
    for rules in registry.default_rule_sets():
        for rule in rules.rules:
            barred = "it needs --fast-math" if rule.fast_math and not options.fast_math else ""
            barred = "it is skipped" if {rules.name, rule.name} & set(options.skip) else barred
            for root, bound, obstacle in _matches(rule, node, roots):
                probe = _Probe(barred or obstacle)
                rule.apply(root, [bound], options, probe)
                if probe.reason:
                    yield f"{rule.name}{'' if root is node else f' at {root.title!r}'}: {probe.reason}"


def _matches(rule: Rule, node: Node, roots: Sequence[Node]) -> Iterator[tuple[Node, Bindings, str]]:
    """Each match that covers or reads the node, with what keeps the real pattern from making it, if anything does."""
    if isinstance(rule.pattern, Search):
        yield from ((node, bound, "") for bound in rule.matches(node, {}))
        return
    lenient = Rule(_without_used_once(rule.pattern), rule.function)
    for root in roots:
        strict = list(rule.matches(root, {}))
        for bound in list(lenient.matches(root, {})):
            if node in bound or node in root.sources():
                yield root, bound, "" if bound in strict else _sharing(root, bound)


def _without_used_once(pattern: Pattern) -> Pattern:
    twin = copy.copy(pattern)
    twin.guards = tuple(guard for guard in pattern.guards if guard is not is_used_once)
    if isinstance(twin, OpPattern):
        twin.set_operands(list(map(_without_used_once, twin.operands)))
    elif isinstance(twin, Either):
        twin = twin.among(map(_without_used_once, twin.options))
    return twin


def _sharing(root: Node, bound: Bindings) -> str:
    for inner in (key for key in bound if isinstance(key, Node) and key is not root):
        if others := [successor for successor in inner.successors() if successor not in bound]:
            return f"{inner.title!r} has a second consumer, {others[0].title!r}"
        if inner.pinned:
            return f"{inner.title!r} is an output"
    return "one of its intermediate results is used twice"
