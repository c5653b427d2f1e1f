"""Translating branches and loops: each becomes a `Choose` or a `Repeat`, whose bodies are translated on demand."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import Any, TypeAlias

from gir import dtypes, sizes
from gir.errors import Decline, known, require
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ir.types import Kind, Type, unknown_shape
from gir.ops import lists, vectors
from gir.ops.control import Choose, Conditional, If, Loop, Repeat, Trip, passed_on
from gir.ops.elementwise import Add, And, Equal, Greater, Less, Minimum, NotEqual, Or, Sub
from gir.ops.indexing import Concat, Gather
from gir.ops.sequences import moved_axis
from gir.ops.shapes import Rank, Reshape, Size
from gir.ops.sources import Identity
from gir.passes.translate.element_types import held_type
from gir.rewrite.builder import Builder

Translations: TypeAlias = Mapping[Value, Value]  # By the values of the source.
# Given where to build and the translations of some of a body's values: the translations of these others.
BodyTranslator: TypeAlias = Callable[[Builder, Translations, Graph, Sequence[Value]], list[Value]]


def translate_conditional(
    b: Builder, op: Conditional, operands: Sequence[Any], translate: BodyTranslator
) -> list[Value]:
    selector, *arguments = operands
    built: list[list[Value]] = []

    def arm(body: Graph) -> Callable[[Builder], list[Value]]:
        given = dict(zip(body.inputs, arguments, strict=True))
        return lambda b: held_alike(translate(b, given, body, [pin.value for pin in body.outputs]))

    def held_alike(results: list[Value]) -> list[Value]:
        built.append(results)
        _require_held_alike(built[0], results)
        return results

    def from_case(b: Builder, index: int) -> list[Value]:
        if index == len(op.bodies) - 1:
            return arm(op.bodies[index])(b)
        choice = Choose(arm(op.bodies[index]), lambda b: from_case(b, index + 1))
        return b.results(choice, b(Equal, lists.scalar(b, selector), index))

    if isinstance(op, If):
        return b.results(Choose(*map(arm, op.bodies)), _truth(b, selector, op.by_element))
    return from_case(b, 0)


def _require_held_alike(values: Sequence[Value], others: Sequence[Value]) -> None:
    for value, other in zip(values, others, strict=True):
        is_mixed = {value.type.kind, other.type.kind} == {Kind.TENSOR, Kind.SEQUENCE}
        require(not is_mixed, "a list whose entries differ in shape takes the place of another list")


def _truth(b: Builder, x: Value, by_element: bool) -> Value:
    """What `control.truth` computes, as a scalar."""
    if by_element:
        return lists.scalar(b, x)
    if x.shape:
        return b(Greater, b(Size, x), 0)
    require(x.dtype is not dtypes.string, "its condition is a string")
    x = x if x.dtype is dtypes.bool_ else b(NotEqual, x, 0)
    if x.shape == ():
        return x
    first = b(Gather(0), b(Concat(0), b(Reshape, x, [-1]), [False]), b.constant(0))
    return b(Or, first, b(And, b(Greater, b(Rank, x), 0), b(Greater, b(Size, x), 0)))


class LoopTranslation:
    """Only what has to be is carried. Invariants are captured, counters follow from the trip's number, and a list that
    is filled in order is a gathered result. A loop that only runs recurrent cells becomes the target's own layers."""

    def __init__(self, node: Node, op: Loop, operands: Sequence[Any], translate: BodyTranslator) -> None:
        self._node, self._op, self._translate = node, op, translate
        self._limit, self._start, *rest = operands
        self._initial: list[Value] = rest[: op.carried]
        self._scanned: list[Value] = rest[op.carried :]
        self._sources: Sequence[Value] = node.operands[2:]
        self._inputs, self._results = op.carried_inputs, op.body_results
        self._invariants = op.invariants()
        self._counters = [position for position in range(op.carried) if self._counts(position)]
        self._filled = {position: item for position in range(op.carried) if (item := self._appended(position))}
        idle = {*self._invariants, *self._filled, *(i for i in self._counters if not node.outputs[i].used)}
        self._carried = [position for position in range(op.carried) if position not in idle]
        self._bounds: list[Value] = []  # What a While's test compares a counter with.
        self._conditions = self._split_test(op.test) if op.test else []

    # What the source does

    def _counts(self, position: int) -> bool:
        first, following = self._sources[position], passed_on(self._results[position])
        if not (_is_scalar(first, 0) and first.dtype in (dtypes.int32, dtypes.int64) and isinstance(following.op, Add)):
            return False
        a, c = following.node.operands
        return any(passed_on(x) is self._inputs[position] and _is_scalar(one, 1) for x, one in ((a, c), (c, a)))

    def _appended(self, position: int) -> Value | None:
        """What each trip puts at the end of a new list, if that is all the loop does with the list."""
        items, first, write = self._inputs[position], self._sources[position], passed_on(self._results[position]).node
        if self._initial[position].type.kind is Kind.SEQUENCE:
            return None
        if not isinstance(first.op, lists.NewList) or items.consumers != [write] or write.operands[0] is not items:
            return None
        is_read = any(value.uses for reader in write.output.consumers for value in reader.outputs)
        is_given_once = [passed_on(result) for result in self._results].count(write.output) == 1 and not items.pins
        if is_read or not is_given_once or not all(isinstance(r.op, Identity) for r in write.output.consumers):
            return None
        if self._op.test and self._op.test.inputs[position].used:
            return None
        if isinstance(write.op, lists.ListSet):
            in_order = any(passed_on(write.operands[1]) is self._inputs[counter] for counter in self._counters)
        else:
            in_order = isinstance(write.op, lists.ListPush) and first.type.length == 0
        return write.operands[-1] if in_order else None

    def _split_test(self, test: Graph) -> list[Value]:
        """Note the test's bounds on the trips, and return the other conditions that must all hold."""
        others, pending = [], [test.outputs[0].value]
        outside = {test.inputs[position]: self._sources[position] for position in self._invariants}
        counters = [test.inputs[position] for position in self._counters]
        while pending:
            condition = passed_on(pending.pop())
            operands = [x and passed_on(x) for x in condition.node.operands]
            plain = condition.shape == () and not condition.node.gated
            compares_counter = plain and isinstance(condition.op, Less) and operands[0] in counters
            if plain and isinstance(condition.op, And):
                pending += operands
            elif compares_counter and (operands[1] in outside or operands[1].tensor is not None):
                self._bounds.append(outside.get(operands[1], operands[1]))
            else:
                others.append(condition)
        require(others or not test.control_outputs, "its test has effects")
        return others

    # What the target is given

    def build(self, b: Builder) -> list[Value]:
        self._limit = self._trip_limit(b)
        if self._bounds and self._limit and not self._conditions:
            from gir.passes.translate.recurrence import RecurrentLayers
            from gir.passes.translate.steps import Steps

            with suppress(Decline):
                steps = Steps(self._node, self._counters, self._filled)
                return RecurrentLayers(b, steps, self._initial, self._limit, self._bounds).results()
        start = (
            self._passes_test(b, self._initial) if self._conditions else self._start and lists.scalar(b, self._start)
        )
        types = tuple(self._carried_type(position) for position in self._carried)
        made = b.results(Repeat(self._trip, types), self._limit, start, *(self._initial[i] for i in self._carried))
        results = list(self._initial)
        for position, value in zip([*self._carried, *self._filled], made, strict=False):
            results[position] = self._whole_list(b, position, value) if position in self._filled else value
        for sweep, value in zip(self._op.gathered, made[len(types) + len(self._filled) :], strict=False):
            in_order = vectors.take(b, value, 0, step=-1) if sweep.backward else value
            results.append(moved_axis(b, in_order, 0, sweep.axis))
        return results

    def _trip_limit(self, b: Builder) -> Value | None:
        if self._scanned:
            return vectors.size_of(b, self._scanned[0], self._op.scanned[0].axis)
        translated = dict(zip(self._sources, self._initial, strict=True))
        limits = [b.constant(x.tensor) if x.tensor is not None else translated[x] for x in self._bounds]
        limits += [self._limit] if self._limit else []
        scalars = [vectors.cast(b, lists.scalar(b, limit), dtypes.int64) for limit in dict.fromkeys(limits)]
        return reduce(lambda p, q: b(Minimum, p, q), scalars) if scalars else None

    def _carried_type(self, position: int) -> Type:
        first = self._initial[position]
        kind = held_type(self._inputs[position].type, first.dtype.is_complex)
        if kind.kind is Kind.SEQUENCE and first.type.kind is Kind.TENSOR:  # It is held joined.
            return Type(first.dtype, unknown_shape(first.rank))
        if kind.kind is not Kind.VARIANT:
            return kind._replace(dtype=first.dtype) if kind.kind is Kind.TENSOR else kind
        if first.type.kind is Kind.SEQUENCE:
            return Type(kind=Kind.SEQUENCE, element=Type(known(first.type.element, "its entries' type").dtype))
        # A list's sizes that are 0 at first have yet to be filled in.
        dims = [dim if isinstance(dim, int) and dim else sizes.unknown() for dim in first.dims[1:]]
        return Type(first.dtype, (sizes.unknown() if kind.length is None else kind.length, *dims))

    def _state(self, b: Builder, index: Value, carried: Sequence[Value]) -> list[Value]:
        state = list(self._initial)
        for position in self._counters:
            state[position] = vectors.cast(b, index, state[position].dtype)
        for position, value in zip(self._carried, carried, strict=True):
            state[position] = value
        return state

    def _trip(self, b: Builder, index: Value, carried: Sequence[Value]) -> Trip:
        op, body = self._op, self._op.body
        fills = (index, b.constant(True))
        header = [b(Reshape, value, [1]) if shape else value for shape, value in zip(op.header, fills, strict=False)]
        slices = [
            b(Gather(sweep.axis), x, b(Sub, b(Sub, self._limit, 1), index) if sweep.backward else index)
            for x, sweep in zip(self._scanned, op.scanned, strict=True)
        ]
        given = dict(zip(body.inputs, [*header, *self._state(b, index, carried), *slices], strict=True))
        wanted = [*(self._results[i] for i in self._carried), *self._filled.values(), *self._results[op.carried :]]
        verdict = [] if op.always_goes_on() else [body.outputs[0].value]
        made = self._translate(b, given, body, wanted + verdict)
        following, goes_on = made[: len(carried)], lists.scalar(b, made[-1]) if verdict else None
        _require_held_alike(carried, following)
        if self._conditions:
            goes_on = self._passes_test(b, self._state(b, b(Add, index, 1), following))
        return Trip(following, made[len(carried) : len(wanted)], goes_on)

    def _passes_test(self, b: Builder, state: Sequence[Value]) -> Value:
        test = self._op.test
        assert test is not None
        made = self._translate(b, dict(zip(test.inputs, state, strict=True)), test, self._conditions)
        return reduce(lambda p, q: b(And, p, q), (_truth(b, value, False) for value in made))

    def _whole_list(self, b: Builder, position: int, gathered: Value) -> Value:
        """What was gathered, and zeros for the entries that no trip reached."""
        length, shape = self._sources[position].node.operands
        runs_through = not self._conditions and all(_at_most(length, bound) for bound in self._bounds)
        empty = self._initial[position]
        # After no trips at all, only a size that the body declares is more than 0.
        pairs = zip(empty.dims[1:], (gathered.shape or ())[1:], strict=False)
        is_declared = all(size == found for size, found in pairs if isinstance(size, int) and size)
        if shape.tensor is not None and is_declared and (runs_through or _is_scalar(length, 0)):
            return gathered
        return lists.padded_to(b, gathered, vectors.shape_of(b, empty))


def _is_scalar(value: Value, number: int) -> bool:
    return value.tensor is not None and value.shape == () and bool(value.item() == number)


def _at_most(a: Value, b: Value) -> bool:
    return a is b or (a.shape == b.shape == () and sizes.at_most(a.entries()[0], b.entries()[0]))
