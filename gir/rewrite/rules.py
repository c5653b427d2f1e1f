"""Rules, and running them to a fixed point."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from gir.errors import MISFIT, Decline, Final, GirError, RewriteError, did_you_mean
from gir.ir import checker
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Node
from gir.ops.base import Op
from gir.ops.sources import Constant
from gir.options import Options
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import Bindings, Kind, OneElement, Pattern, Search
from gir.rewrite.trace import Trace
from gir.rewrite.worklist import Worklist
from gir.targets import Target

_REWRITES_PER_NODE = 100  # Beyond this, rules are undoing each other.


class Rule:
    """A pattern, and a function from what it binds to the replacement.

    The function takes an `Edit`, then bound values by name; `op` is the root's operator and `node` the root. It
    returns a value for each result of the root (None for one to leave), or True if it told the edit itself what to
    replace. To decline it returns None or raises `Decline`.
    """

    def __init__(self, pattern: Pattern, function: Callable[..., Any], fast_math: bool = False) -> None:
        self.pattern = pattern
        self.root_ops = tuple(root.op for root in pattern.roots())
        self.function = function
        self.name = function.__name__
        self.fast_math = fast_math
        self.is_built_in = function.__module__.startswith("gir.")
        self.parameters = function.__code__.co_varnames[1 : function.__code__.co_argcount]

    def matches(self, node: Node, memory: dict[Any, Any]) -> Sequence[Bindings]:
        if isinstance(self.pattern, Search):
            found = self.pattern.find(node, memory) if isinstance(node.op, self.root_ops) else None
            return () if found is None else (found,)
        return self.pattern.match_root(node)

    def apply(self, node: Node, matches: Iterable[Bindings], options: Options, trace: Trace) -> Edit | bool:
        """Rewrite at this root by the first match that works. Returns the committed edit, or whether to try again."""
        may_yet_work = False
        for bound in matches:
            edit = Edit(node.graph, node, self.name, options)
            edit.is_proven = self.is_built_in
            bound["op"], bound["node"] = node.op, node
            try:
                result = self.function(edit, *map(bound.get, self.parameters))
                if result is None:
                    edit.discard()
                    may_yet_work = True
                    continue
                if result is not True:
                    edit.replace_results(node, result)
                edit.matched = [key for key in bound if type(key) is Node]
                trace.commit(edit)
            except Decline as reason:
                edit.discard()
                may_yet_work |= not isinstance(reason, Final)
                trace.declined(self.name, node, reason)
            except Exception as error:
                is_refusal = isinstance(error, GirError | MemoryError) and not isinstance(error, RewriteError)
                if checker.strict or edit.committed or is_refusal:
                    raise
                edit.discard()
                trace.failed(self.name, node, error)
            else:
                return edit
        return may_yet_work

    def __repr__(self) -> str:
        return f"<Rule {self.name}>"


def _check_parameters(rules: Sequence[Rule]) -> None:
    """A function may serve several patterns, and one of them must bind each of its parameters."""
    parts: defaultdict[object, list[Pattern]] = defaultdict(list)
    for rule in rules:
        parts[rule.function] += rule.pattern.parts()
    for rule in rules:
        names = {"op", "node", *(part.name for part in parts[rule.function] if part.name)}
        is_open = any(isinstance(part, Search) for part in parts[rule.function])
        for name in () if is_open else rule.parameters:
            if name not in names:
                hint = did_you_mean(name, names)
                raise GirError(f"the rule {rule.name} takes {name!r}, which its pattern does not bind{hint}")


Candidates = list[tuple[Rule, Pattern]]  # Each rule with what is left of its pattern for a kind of node.
# Asked once for each kind of node. If that needs rules which the earlier kinds did not, it gives all the rules anew.
MoreRules = Callable[[type[Op], tuple[Kind, ...], tuple[bool, ...]], Sequence[Rule]]


class Rewriter:
    """Runs rules over a model. A node meets only the rules that fit its operator and its operands' operators."""

    def __init__(
        self,
        rules: Sequence[Rule],
        options: Options,
        trace: Trace,
        more: MoreRules | None = None,
        among: Container[Node] | None = None,
    ) -> None:
        """It begins with every node, or with those `among` these."""
        self._options = options
        self._trace = trace
        self._more = more
        self._among = among
        self._index: dict[tuple[Any, ...], Candidates] = {}
        self._take(rules)

    def _take(self, rules: Sequence[Rule]) -> None:
        _check_parameters([rule for rule in rules if checker.strict or not rule.is_built_in])
        self._rules = [rule for rule in rules if self._options.fast_math or not rule.fast_math]
        self._by_root: dict[Kind, list[Rule]] = {}

    def run(self, model: Model) -> None:
        self.rewrite(model.graph)
        done: set[Graph] = set()
        while waiting := [name for name, body in model.functions.items() if body not in done]:
            for name in waiting:
                if (body := model.functions.get(name)) is not None:
                    done.add(body)
                    self.rewrite(body)

    def rewrite(self, graph: Graph) -> bool:
        """Rewrite a graph and those nested in it until no rule fires. Returns whether any did."""
        worklist = Worklist(graph, self._among)
        memory: defaultdict[Rule, dict[Any, Any]] = defaultdict(dict)
        fuel = _REWRITES_PER_NODE * (len(graph) + 100)
        retyped = graph.retyped = []
        kernels = Target.of(graph.model, self._options).kernels
        is_native = kernels is graph.dialect.kernels
        try:
            for node, only in worklist:
                if (node.subgraphs or is_native) and node.op_type in kernels.fragile and kernels.must_stay(node):
                    continue
                edit = self._visit(node, only or self._candidates(node), memory, worklist)
                if edit is not None:
                    worklist.note(edit)
                    if graph.owner or node._op.bodies or node._op.branches or node._op.joins:
                        self._trace.changed_flow = True
                    if worklist.changes > fuel:
                        culprits = " and ".join(name for name, _ in self._trace.fired.most_common(2))
                        raise RewriteError(f"the rules do not settle near {node!r}: {culprits} keep firing")
                elif only is None and (node.subgraphs or node._op.bodies) and self._rewrite_nested(node, worklist):
                    worklist.changes += 1
                if retyped:
                    worklist.wake(retyped)
                    retyped.clear()
        finally:
            graph.retyped = None
        return worklist.changes > 0

    def _rewrite_nested(self, node: Node, worklist: Worklist) -> bool:
        private = node.subgraphs or [body for body in node.op.bodies if body.owner is node]
        changed = [self.rewrite(body) for body in private]
        if any(changed):
            node.inferred = False
            worklist.wake([node])
        return any(changed)

    def _visit(
        self, node: Node, candidates: Candidates, memory: defaultdict[Rule, dict[Any, Any]], worklist: Worklist
    ) -> Edit | None:
        declined = []
        for candidate in candidates:
            rule, pattern = candidate
            try:
                if type(pattern) is Search:
                    if (found := pattern.find(node, memory[rule])) is None:
                        continue
                    matches: Sequence[Bindings] = (found,)
                elif not (matches := pattern.match_root(node)):
                    continue
            except (TypeError, LookupError, *MISFIT) as error:
                if checker.strict:
                    raise
                self._trace.failed(rule.name, node, error)
                continue
            outcome = rule.apply(node, matches, self._options, self._trace)
            if isinstance(outcome, Edit):
                return outcome
            if outcome:
                declined.append(candidate)
        if declined:
            worklist.defer(node, declined)
        return None

    def _candidates(self, node: Node) -> Candidates:
        op, outputs = type(node.op), node.outputs
        kinds: list[Kind] = []
        has_sizes, is_constant = False, True
        for operand in node._operands:
            if operand is None:
                kinds.append(None)
            elif (tensor := operand.tensor) is not None:
                kinds.append(OneElement if tensor.size == 1 else Constant)
            else:
                kinds.append(type(operand.node._op))
                has_sizes, is_constant = has_sizes or operand._entries is not None, False
        for result in outputs:
            has_sizes, is_constant = has_sizes or result._entries is not None, is_constant or result._tensor is not None
        traits = bool(node.controls), bool(node.pins), has_sizes, is_constant  # As `Trait` lists them.
        key = op, tuple(kinds[:8]), traits
        if (found := self._index.get(key)) is None:
            found = self._index[key] = self._narrowed(*key)
        return found

    def _narrowed(self, op: type[Op], kinds: tuple[Kind, ...], traits: tuple[bool, ...]) -> Candidates:
        if self._more and (more := self._more(op, kinds, traits)):
            self._take(more)
        if op not in self._by_root:
            self._by_root[op] = [rule for rule in self._rules if issubclass(op, rule.root_ops)]
        rules = (rule for rule in self._by_root[op] if rule.pattern.needs is None or traits[rule.pattern.needs])
        return [(rule, pattern) for rule in rules if (pattern := rule.pattern.narrowed(op, kinds))]
