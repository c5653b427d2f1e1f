"""Operators that run graphs: calls, branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from gir import dtypes, sizes
from gir.errors import require
from gir.ir import inference
from gir.ir.tensor import Array
from gir.ir.types import Kind, Type
from gir.ops.base import Effect, Op, Types
from gir.ops.indexing import stacked_type, with_size
from gir.ops.sources import Identity, Input
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.graph import Graph
    from gir.ir.node import Node, Value
    from gir.rewrite.builder import Builder
    from gir.rewrite.edit import Edit

Runner: TypeAlias = "Callable[[Graph, Sequence[Any]], list[Any]]"

_MAX_DEPTH = 64
_MAX_GUESSING_DEPTH = 4  # Each guess at a loop's shapes infers the loops inside it again.
_MAX_GUESSES = 4
_depth = ContextVar("depth", default=0)


class Nested(Op):
    """Runs graphs. An ONNX body captures outer values; a TensorFlow one is a function, and is passed all it needs."""

    foldable = False  # Constant operands say nothing of what a body captures.

    def infer(self, *operands: Any) -> Types:
        require(_depth.get() < _MAX_DEPTH, "it is nested too deep")
        with _deeper():
            return self.infer_through(*operands)

    def infer_through(self, *operands: Any) -> list[Type]:
        raise NotImplementedError

    def run(self, call: Runner, *arrays: Any) -> list[Any]:
        """Like `evaluate`, given a way to run a body."""
        raise NotImplementedError

    def effects(self) -> Effect:
        if _depth.get() >= _MAX_DEPTH:
            return Effect.WRITES
        with _deeper():
            found = {node.effect for body in self.bodies for node in body.nodes if not isinstance(node.op, Input)}
        # TF1 control flow in a function ends there.
        return max((Effect.FRESH if effect is Effect.FLOW else effect for effect in found), default=Effect.PURE)


@contextmanager
def _deeper() -> Iterator[None]:
    token = _depth.set(_depth.get() + 1)
    try:
        yield
    finally:
        _depth.reset(token)


def is_private(body: Graph) -> bool:
    """Whether one node alone runs it, so that it may be specialized to that node."""
    return body.parent is not None or body.owner is not None


def give_to(owner: Node | None, function: Graph) -> None:
    """Say which node alone runs a function; with None, forget all that followed from having had one."""
    if owner is None and function.owner is not None:
        function.forget_types()
    function.owner = owner


def passed_on(value: Value) -> Value:
    """The value before any Identity nodes, which a body may need to name its results."""
    while type(value.op) is Identity and value.node.pure and not value.node.controls:
        value = value.node.operands[0]
    return value


def _results(body: Graph, given: Sequence[Type]) -> list[Type]:
    """The types that a body gives for these arguments."""
    if not is_private(body):
        # Its symbols would be the same for every caller.
        return [outward(pin.value.type) for pin in body.outputs]
    types = []
    for value, kind in zip(body.inputs, given, strict=True):
        if kind.kind in (Kind.TENSOR, Kind.REFERENCE):
            declared = value.op.type if isinstance(value.op, Input) else Type()
            kind = declared if kind.dtype is dtypes.unknown else Type(kind.dtype, kind.shape)
        types.append(kind)
    body.bind(types)
    for node in body.sorted():  # What was refined since, such as a captured value, reaches the results.
        inference.infer(node)
    return [pin.value.type for pin in body.outputs]


def outward(kind: Type, holds_outside: Callable[[Dim], bool] = lambda dim: False) -> Type:
    """The type without the symbolic sizes that mean nothing outside one run of a body."""

    def keeps(dim: Dim | None) -> bool:
        return isinstance(dim, int) or (dim is not None and holds_outside(dim))

    shape = kind.shape and tuple(dim if keeps(dim) else sizes.unknown() for dim in kind.shape)
    element = kind.element and outward(kind.element, holds_outside)
    return Type(kind.dtype, shape, kind.kind, element, kind.length if keeps(kind.length) else None)


def widen(kind: Type, other: Type, loose: set[Dim]) -> Type:
    """A type that covers both. `loose` collects the sizes made up for that, which already cover anything."""

    def cover(dim: Dim, rival: Dim) -> Dim:
        if dim != rival and dim not in loose:
            loose.add(dim := sizes.unknown())
        return dim

    shape = None
    if kind.shape is not None and other.shape is not None and len(kind.shape) == len(other.shape):
        shape = tuple(map(cover, kind.shape, other.shape))
    element = widen(kind.element, other.element, loose) if kind.element and other.element else None
    if 0 in (kind.length, other.length):  # What is empty has elements of every shape.
        element = kind.element if other.length == 0 else other.element
    known = other if kind.dtype is dtypes.unknown and kind.kind is Kind.TENSOR else kind
    return Type(known.dtype, shape, known.kind, element, kind.length if kind.length == other.length else None)


def _or_declared(inferred: Sequence[Type], declared: Sequence[Type]) -> list[Type]:
    if not declared:
        return list(inferred)
    return [
        fallback if kind.dtype is not fallback.dtype else kind._replace(kind=fallback.kind)
        for kind, fallback in zip(inferred, declared, strict=True)
    ]


def _has_seeds(body: Graph) -> bool:
    return any(n.attrs.get("seed") or n.attrs.get("seed2") or any(map(_has_seeds, n.op.bodies)) for n in body.nodes)


class Call(Nested):
    body: Graph
    declared: tuple[Type, ...] = ()  # What the node itself says of its results.

    selectors = 0  # How many operands come before the arguments.

    @property
    def bodies(self) -> tuple[Graph, ...]:  # type: ignore[override]
        return (self.body,)

    def infer_through(self, *arguments: Value | None) -> list[Type]:
        return _or_declared(_results(self.body, [value.type for value in arguments if value]), self.declared)

    def effects(self) -> Effect:
        """The calls of one function share its generators, so what each draws depends on those before it."""
        effect = super().effects()
        is_shared = Effect.PURE < effect < Effect.WRITES and not is_private(self.body)
        return Effect.WRITES if is_shared and _has_seeds(self.body) else effect

    def run(self, call: Runner, *arrays: Any) -> list[Any]:
        return call(self.body, [*arrays, *[None] * (len(self.body.inputs) - len(arrays))])


class Conditional(Nested):
    """Runs the one branch that its first operand picks, on the other operands."""

    branches_to: tuple[Graph, ...]
    declared: tuple[Type, ...] = ()

    selectors = 1

    @property
    def bodies(self) -> tuple[Graph, ...]:  # type: ignore[override]
        return self.branches_to

    def chosen(self, selector: Array) -> Graph:
        raise NotImplementedError

    def infer_through(self, selector: Value, *arguments: Value) -> list[Type]:
        given = [value.type for value in arguments]
        types, *others = (_results(body, given) for body in self.bodies)
        for other in others:
            types = [widen(kind, rival, set()) for kind, rival in zip(types, other, strict=True)]
        return _or_declared(types, self.declared)

    def run(self, call: Runner, *arrays: Any) -> list[Any]:
        return call(self.chosen(arrays[0]), arrays[1:])


class If(Conditional):
    """The first branch if a scalar is not zero, or if a tensor of higher rank is not empty; else the second."""

    by_element: bool = False  # The selector has one element, whatever its rank, and that decides.

    def chosen(self, selector: Array) -> Graph:
        return self.bodies[0 if truth(selector, self.by_element) else 1]


def truth(array: Array, by_element: bool) -> bool:
    return bool(array.item() if by_element or array.ndim == 0 else array.size)


class Case(Conditional):
    """The branch at an index, or the last if the index is out of range."""

    def chosen(self, selector: Array) -> Graph:
        index = selector.item()
        return self.bodies[index if 0 <= index < len(self.bodies) else -1]


class Sweep(NamedTuple):
    """The axis along which a loop takes or leaves a slice on each trip."""

    axis: int = 0
    backward: bool = False


class Loop(Nested):
    """Operands: a limit on the trips, whether to start at all, the first carried values, and the scanned tensors.

    The body takes the carried values and a slice of each scanned tensor, and gives new carried values and a slice of
    each gathered result. With a `header`, it first takes the trip's number and true, and first gives whether to go on.
    A `test` decides that from the carried values, before each trip.
    """

    body: Graph
    carried: int
    test: Graph | None = None
    header: tuple[tuple[int, ...], ...] = ()  # The shapes of those two arguments: () or (1,).
    scanned: tuple[Sweep, ...] = ()
    gathered: tuple[Sweep, ...] = ()
    declared: tuple[Type, ...] = ()

    @property
    def bodies(self) -> tuple[Graph, ...]:  # type: ignore[override]
        return (self.body,) if self.test is None else (self.body, self.test)

    @property
    def carried_inputs(self) -> list[Value]:
        return self.body.inputs[len(self.header) :][: self.carried]

    @property
    def body_results(self) -> list[Value]:
        """The body's value for each result of the loop."""
        return [pin.value for pin in self.body.outputs[bool(self.header) :]]

    def invariants(self) -> list[int]:
        """The positions of the carried values that no trip changes."""
        pairs = zip(self.carried_inputs, self.body_results, strict=False)
        return [position for position, (given, result) in enumerate(pairs) if passed_on(result) is given]

    def always_goes_on(self) -> bool:
        """Whether the body's own verdict never ends the loop."""
        if not self.header:
            return True
        verdict = passed_on(self.body.outputs[0].value)
        return verdict is self.body.inputs[1] or is_true(verdict)

    def infer_through(self, limit: Value | None, start: Value | None, *rest: Value) -> list[Type]:
        state, scanned = [value.type for value in rest[: self.carried]], rest[self.carried :]
        header = [Type(dtypes.int64, self.header[0]), Type(dtypes.bool_)] if self.header else []
        slices = [
            Type(x.dtype, x.shape and with_size(x.shape, sweep.axis))
            for x, sweep in zip(scanned, self.scanned, strict=True)
        ]
        # Guess that the first shapes hold on every trip, and loosen them until the body agrees.
        loose: set[Dim] = set()
        guesses = _MAX_GUESSES if _depth.get() <= _MAX_GUESSING_DEPTH else 0
        for remaining in range(guesses, -1, -1):
            if not remaining:
                state = [Type(kind.dtype, None, kind.kind, kind.element and Type(kind.element.dtype)) for kind in state]
            results = _results(self.body, [*header, *state, *slices])[bool(header) :]
            wider = [widen(kind, result, loose) for kind, result in zip(state, results, strict=False)]
            if wider == state:
                break
            state = wider
        if self.test is not None:
            _results(self.test, state)
        trips = self._trips(limit, start, scanned)
        outer = self._outer_sizes(rest) if sizes.differ(trips, 0) or self.scanned else set()
        gathered = [
            stacked_type(outward(kind, outer.__contains__), trips, sweep.axis)
            for kind, sweep in zip(results[self.carried :], self.gathered, strict=True)
        ]
        return _or_declared([outward(kind, lambda dim: dim not in loose) for kind in state] + gathered, self.declared)

    def _trips(self, limit: Value | None, start: Value | None, scanned: Sequence[Value]) -> Dim:
        if scanned and scanned[0].shape is not None:
            return scanned[0].shape[self.scanned[0].axis]
        runs_to_limit = (start is None or is_true(start)) and self.always_goes_on()
        if runs_to_limit and limit is not None and limit.type.static_shape in ((), (1,)):
            return sizes.maximum(limit.entries()[0], 0)
        return sizes.unknown()

    def _outer_sizes(self, operands: Sequence[Value]) -> set[Dim]:
        return {dim for value in (*operands, *self.body.captured) for dim in value.shape or ()}

    def run(self, call: Runner, *arrays: Any) -> list[Any]:
        limit, start, *rest = arrays
        state, goes_on = rest[: self.carried], start is None or bool(start.item())
        pairs = zip(rest[self.carried :], self.scanned, strict=True)
        scanned = [np.moveaxis(x, sweep.axis, 0)[:: -1 if sweep.backward else 1] for x, sweep in pairs]
        limit = len(scanned[0]) if scanned else np.inf if limit is None else limit.item()
        trips: list[list[Array]] = []
        while goes_on and len(trips) < limit and (self.test is None or truth(call(self.test, state)[0], False)):
            header = [np.full(shape, fill) for shape, fill in zip(self.header, (len(trips), True), strict=False)]
            results = call(self.body, [*header, *state, *(x[len(trips), ...] for x in scanned)])
            goes_on = not header or bool(results.pop(0).item())
            state = results[: self.carried]
            trips.append(results[self.carried :])
        for position, (sweep, value) in enumerate(zip(self.gathered, self.body_results[self.carried :], strict=True)):
            slices = [trip[position] for trip in trips][:: -1 if sweep.backward else 1]
            empty = [0, *(dim if isinstance(dim, int) else 0 for dim in value.shape or ())]
            state.append(np.moveaxis(np.stack(slices) if slices else np.empty(empty, value.dtype.numpy), 0, sweep.axis))
        return state


def is_true(value: Value) -> bool:
    return value.tensor is not None and value.tensor.size == 1 and bool(value.item())


# What follows is emitted and never viewed: control flow whose bodies are still to be built, by these functions.

Arm: TypeAlias = "Callable[[Edit], Sequence[Value]]"


class Choose(Op):
    """An If on a scalar bool. The arms may use any outer value."""

    then: Arm
    otherwise: Arm

    effect = Effect.WRITES


class Trip(NamedTuple):
    carried: Sequence[Value]
    gathered: Sequence[Value] = ()
    goes_on: Value | None = None  # A scalar bool; None for always.


class Repeat(Op):
    """A Loop. Operands: an int64 scalar limit and a bool scalar start, either of them optional, and the carried values.

    `step` is given the trip's number as an int64 scalar, and the carried values, which keep to `types`. It may use any
    outer value. The results are the carried values, then the gathered ones, stacked along a new first axis.
    """

    step: Callable[[Builder, Value, Sequence[Value]], Trip]
    types: tuple[Type, ...]

    effect = Effect.WRITES
