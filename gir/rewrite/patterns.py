"""Patterns over neutral operators.

    Mul.of("x", Sigmoid.of("x"))          a string is a wildcard, and binds; one name is one value; "_" binds nothing
    Add.of("x", const("bias"))            any constant
    Pow.of("x", 3)                        a number matches a constant with that one element, up to rounding
    Relu.of("x") | Tanh.of("x")           alternatives; a name that the winner leaves unbound is None
    Transpose.of("x").named("inner")      binds the operator's result
    Concat.of(..., axis=0)                `...` is any further operands; parameters must be equal, or pass a test
    Conv.of(...).used_once()              nothing else may need it
    Split.of("x").port(1)                 another result than the first

A commutative operator matches its operands in either order. A base class matches all its subclasses. Only pure nodes
match, except that a root may be an operator that is impure by nature, or one written with just `...`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, Self, TypeAlias

from gir.errors import Decline
from gir.ir.node import Node, Value
from gir.ops.base import Op
from gir.ops.sources import Constant

PatternLike: TypeAlias = "Pattern | str | float | EllipsisType | None"
Bindings: TypeAlias = dict[Any, Any]  # Names to values, and each matched node to None.
Kind: TypeAlias = type[Op] | None  # An operand's operator, Constant if its contents are known, None if it is absent.


class OneElement(Constant):
    """Marks a constant with one element in the index of rules."""


class Trait(enum.IntEnum):
    """What the index of rules knows of a node, beside its operator and its operands'."""

    CONTROLS = 0  # It has control edges.
    PINS = 1
    SIZES = 2  # An operand or a result holds symbolic sizes.
    CONSTANT = 3  # A result is constant, or all its operands are.


def is_used_once(value: Value) -> bool:
    return value.used_once


class Pattern:
    """Matches any value that passes its guards."""

    name: str | None = None
    guards: tuple[Callable[[Value], object], ...] = ()
    needs: Trait | None = None
    op: Any = object  # For `isinstance`: no value from another operator can match.

    def _twin(self) -> Self:
        twin = object.__new__(type(self))  # `copy.copy` is slow enough to show at start-up.
        vars(twin).update(vars(self))
        return twin

    def named(self, name: str) -> Self:
        twin = self._twin()
        twin.name = name
        return twin

    def where(self, guard: Callable[[Value], object]) -> Self:
        twin = self._twin()
        twin.guards = (*self.guards, guard)
        return twin

    def used_once(self) -> Self:
        return self.where(is_used_once)

    def parts(self) -> Iterator[Pattern]:
        """Itself, and every pattern within it."""
        yield self
        for inner in (*getattr(self, "options", ()), *getattr(self, "operands", ())):
            yield from inner.parts()

    def __or__(self, other: PatternLike) -> Pattern:
        return Either(self, as_pattern(other))

    def __ror__(self, other: PatternLike) -> Pattern:
        return Either(as_pattern(other), self)

    def match(self, value: Value | None, bound: Bindings) -> Sequence[Bindings]:
        """Each way to extend the bindings so that this matches the value."""
        found = self._match(value, bound)
        if not found:
            return found
        try:
            for guard in self.guards:
                if value is None or not guard(value):
                    return ()
        except Decline:  # It asked for what is not known.
            return ()
        if (name := self.name) is None:
            return found
        named = []
        for inner in found:
            if inner.get(name, value) is value:
                named.append({**inner, name: value})
        return named

    def _match(self, value: Value | None, bound: Bindings) -> Sequence[Bindings]:
        return (bound,)

    def match_root(self, node: Node) -> Sequence[Bindings]:
        """Like `match`, at the top of a rule."""
        return self.match(node.output, {}) if node.outputs else ()

    def admits(self, kind: Kind) -> bool:
        """Whether this could match a value from such an operator."""
        return True

    def for_kind(self, kind: Kind) -> Pattern:
        """The same, for a value that it admits."""
        return self

    def roots(self) -> list[OpPattern]:
        raise TypeError("a rule's pattern must start with an operator")

    def narrowed(self, op: type[Op], operand_kinds: tuple[Kind, ...]) -> Pattern | None:
        """What is left of it for a root with this operator and such operands."""
        return self


class Absent(Pattern):
    def _match(self, value: Value | None, bound: Bindings) -> Sequence[Bindings]:
        return (bound,) if value is None else ()

    def admits(self, kind: Kind) -> bool:
        return kind is None


class ConstantPattern(Pattern):
    def __init__(self, number: float | None = None) -> None:
        self.number = number

    def _match(self, value: Value | None, bound: Bindings) -> Sequence[Bindings]:
        tensor = value.tensor if value else None
        if tensor is None:
            return ()
        if self.number is None:
            return (bound,)
        if tensor.size != 1 or not (tensor.dtype.is_float or tensor.dtype.is_integer):
            return ()
        # Whole numbers and halves are exact in every type; others were rounded when the model was written.
        tolerance = 0 if (2 * self.number) % 1 == 0 else 2e-6 if tensor.dtype.bits > 16 else 4e-3
        return (bound,) if math.isclose(tensor.numpy().item(), self.number, rel_tol=tolerance) else ()

    def admits(self, kind: Kind) -> bool:
        return kind is OneElement or (kind is Constant and self.number is None)


class Either(Pattern):
    def __init__(self, *options: Pattern) -> None:
        self.options: tuple[Pattern, ...] = ()
        for option in options:
            is_bare = isinstance(option, Either) and option.name is None and not option.guards
            self.options += option.options if is_bare else (option,)  # type: ignore[attr-defined]
        self.op = tuple(option.op for option in self.options)
        self._by_op: dict[type, list[Pattern]] = {}

    def among(self, options: Iterable[Pattern]) -> Either:
        """The same name and guards, on other options."""
        twin = Either(*options)
        twin.name, twin.guards = self.name, self.guards
        return twin

    def _fitting(self, op: type) -> list[Pattern]:
        if op not in self._by_op:
            self._by_op[op] = [option for option in self.options if issubclass(op, option.op)]
        return self._by_op[op]

    def _match(self, value: Value | None, bound: Bindings) -> Sequence[Bindings]:
        found: list[Bindings] = []
        for option in self._fitting(type(value and value.op)):
            found += option.match(value, bound)
        return found

    def match_root(self, node: Node) -> Sequence[Bindings]:
        if self.name is not None or self.guards:
            return super().match_root(node)
        return [bound for option in self.options for bound in option.match_root(node)]

    def admits(self, kind: Kind) -> bool:
        return any(option.admits(kind) for option in self._fitting(kind or object))

    def for_kind(self, kind: Kind) -> Pattern:
        # A constant may come from any operator.
        options = self.options if kind in (Constant, OneElement) else self._fitting(kind or object)
        return self._one_of(options)

    def _one_of(self, options: Sequence[Pattern]) -> Pattern:
        """A single option takes over the name and the guards, which saves a call for each match."""
        if len(options) > 1 or (self.name and options[0].name):
            return self.among(options)
        twin = options[0]._twin()
        twin.name, twin.guards = self.name or twin.name, twin.guards + self.guards
        return twin

    def roots(self) -> list[OpPattern]:
        return [root for option in self.options for root in option.roots()]

    def narrowed(self, op: type[Op], operand_kinds: tuple[Kind, ...]) -> Pattern | None:
        options = [left for option in self._fitting(op) if (left := option.narrowed(op, operand_kinds))]
        return self._one_of(options) if options else None


class OpPattern(Pattern):
    index = 0
    _orders = slice(0, 2)  # Which to try of the two orders of a commutative operator's operands.

    def __init__(self, op: type[Op], operands: Sequence[PatternLike], parameters: Mapping[str, Any]) -> None:
        self.op = op
        self.open_ended = ... in operands
        self.parameters = parameters
        self.set_operands([as_pattern(operand) for operand in operands if operand is not ...])

    def set_operands(self, operands: Sequence[Pattern]) -> None:
        self.operands = operands
        self._names: list[tuple[int, str]] = []  # Those of plain wildcards, which are bound with no call.
        self._demands: list[tuple[int, Pattern]] = []
        for position, operand in enumerate(operands):
            if type(operand) is not Pattern or operand.guards:
                self._demands.append((position, operand))
            elif operand.name is not None:
                self._names.append((position, operand.name))

    def port(self, index: int) -> Self:
        twin = self._twin()
        twin.index = index
        return twin

    def _match(self, value: Value | None, bound: Bindings) -> Sequence[Bindings]:
        if value is None or value.index != self.index or not isinstance(value.op, self.op) or not value.node.pure:
            return ()
        return self._match_node(value.node, bound)

    def match_root(self, node: Node) -> Sequence[Bindings]:
        if not isinstance(node.op, self.op):
            return ()
        if self.name is not None or self.guards:
            return super().match_root(node)
        return self._match_node(node, {}) if node.pure or self.op.effect or not self.operands else ()

    def _match_node(self, node: Node, bound: Bindings) -> Sequence[Bindings]:
        """For a node that has just been inferred."""
        op = node._op
        for name, wanted in self.parameters.items() if self.parameters else ():
            if not (wanted(getattr(op, name)) if callable(wanted) else wanted == getattr(op, name)):
                return ()
        matches: list[Bindings] = []
        for operands in self._arrangements(op.commutative, node._operands):
            own = {**bound, node: None}
            found: Sequence[Bindings] = (own,)
            for position, name in self._names:
                if own.setdefault(name, operands[position]) is not operands[position]:
                    found = ()
            for position, pattern in self._demands:
                partial, found = found, []
                for inner in partial:
                    found += pattern.match(operands[position], inner)
            matches += found
        return matches

    def _arrangements(self, commutative: bool, operands: tuple[Any, ...]) -> Sequence[tuple[Any, ...]]:
        missing = len(self.operands) - len(operands)
        if missing < 0 and not self.open_ended and any(operands[missing:]):
            return ()
        if commutative and len(operands) == 2 and self.operands:
            orders = (operands, operands[::-1])[self._orders]
            return [given + (None,) * missing for given in orders] if missing > 0 else orders
        return (operands + (None,) * missing,)

    def admits(self, kind: Kind) -> bool:
        return kind is not None and issubclass(kind, self.op)

    def narrowed(self, op: type[Op], operand_kinds: tuple[Kind, ...]) -> Pattern | None:
        arrangements = self._arrangements(op.commutative, operand_kinds) if issubclass(op, self.op) else ()
        fitting = [order for order, kinds in enumerate(arrangements) if self._admits_operands(kinds)]
        if len(fitting) != 1:
            return self if fitting else None
        twin, kinds = self._twin(), arrangements[fitting[0]]
        twin._orders = slice(fitting[0], fitting[0] + 1)
        twin.set_operands([operand.for_kind(kinds[position]) for position, operand in enumerate(self.operands)])
        return twin

    def _admits_operands(self, kinds: Sequence[Kind]) -> bool:
        return all(pattern.admits(kinds[position]) for position, pattern in enumerate(self.operands))

    def roots(self) -> list[OpPattern]:
        return [self]


class Search(Pattern):
    """In place of a pattern: a function that sees every node, and returns bindings for the rule, or None.

    It is also given a dict in which to remember things, which lasts while one graph is rewritten. To save time, it is
    not shown nodes of another operator than `op`, and perhaps not those that lack the trait which it `needs`.
    """

    def __init__(
        self, find: Callable[[Node, dict[Any, Any]], Bindings | None], op: type[Op] = Op, needs: Trait | None = None
    ) -> None:
        self.find, self.op, self.needs = find, op, needs

    def roots(self) -> list[OpPattern]:
        return [self.op.of(...)]


def const(name: str | None = None) -> Pattern:
    """Matches any constant."""
    return ConstantPattern().named(name) if name else ConstantPattern()


def wildcard(name: str | None = None) -> Pattern:
    """What a string stands for, as an object that can take guards."""
    return Pattern().named(name) if name and name != "_" else Pattern()


def as_pattern(like: PatternLike) -> Pattern:
    if isinstance(like, Pattern):
        return like
    if isinstance(like, str):
        return wildcard(like)
    if isinstance(like, int | float):
        return ConstantPattern(like)
    return Absent()
