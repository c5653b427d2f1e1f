"""Small integer tensors that are made of sizes: each is spelled anew from where its sizes first appear.

Equal tensors are thus spelled alike, and become one. A source is always upstream of what it replaces, or an input of a
graph that runs as a whole, so no cycle arises and no output comes to need more than it did.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from typing import Any, NamedTuple

from gir import dtypes
from gir.dtypes import DType
from gir.edit import Edit
from gir.errors import Decline, require
from gir.node import Node, Value
from gir.ops.base import Op
from gir.ops.elementwise import Cast
from gir.ops.indexing import Concat, Gather
from gir.ops.shapes import Shape, Unsqueeze
from gir.passes.registry import RuleSet
from gir.patterns import Search
from gir.sizes import Dim, Size
from gir.types import Kind

share_size_arithmetic = RuleSet(
    "share_size_arithmetic", "Compute each vector of sizes once, in the fewest steps from where its sizes first appear."
)

_MAX_CONE = 64
_MAX_READERS = 64
_MAX_WAITING = 32


class Source(NamedTuple):
    """A tensor that holds sizes, as its shape or else as its elements."""

    value: Value
    as_shape: bool

    @property
    def dims(self) -> Sequence[Dim]:
        return self.value.dims if self.as_shape else self.value.entries()


class Memory:
    def __init__(self) -> None:
        self.origins: dict[tuple[Value, Dim], Value] = {}
        self.waiting: deque[Node] = deque(maxlen=_MAX_WAITING)  # Readers whose sizes may yet become cheaper to spell.

    def origin(self, x: Value, size: Dim) -> Value:
        """The earliest tensor upstream of `x` whose shape has this size."""
        path = []
        while not ((found := self.origins.get((x, size))) and found.node.alive and size in found.dims):
            path.append(x)
            if (earlier := _earlier_holder(x, size)) is None:
                found = _first_input_with(x, size)
                break
            x = earlier
        self.origins.update({(value, size): found for value in path})
        return found


def _earlier_holder(x: Value, size: Dim) -> Value | None:
    node = x.node
    for operand in node.operands if node.pure and not node.gated else ():
        if operand is not None and operand.node.graph is node.graph and _has_axis(operand, size):
            return operand  # type: ignore[no-any-return]
    for operand in node.operands if node.pure and not node.gated else ():
        if operand is not None and operand.symbolic is not None:
            for source in _sources(_cone(operand)):
                if source.as_shape and size in source.dims:
                    return source.value
    return None


def _has_axis(x: Value, size: Dim) -> bool:
    return x.type.kind is Kind.TENSOR and size in (x.shape or ())


def _first_input_with(x: Value, size: Dim) -> Value:
    """Inputs that share a named size are equally good sources, provided that all of them are always supplied."""
    graph = x.node.graph
    shared = graph.dialect.runs_unused_nodes and isinstance(size, Size) and size.name
    return next((value for value in graph.inputs if _has_axis(value, size)), x) if shared else x


def _cone(value: Value) -> list[Value]:
    """The value and the tensors of sizes that it is computed from, nearest first."""
    cone = [value]
    for member in cone:
        node = member.node
        if node.pure and node.graph is value.node.graph and not isinstance(node.op, Shape) and len(cone) < _MAX_CONE:
            cone += [x for x in dict.fromkeys(node.operands) if x and x.symbolic is not None and x not in cone]
    return cone


def _sources(cone: Sequence[Value]) -> list[Source]:
    """Where the sizes of a cone can be had, best first: shapes, then the tensors that are furthest upstream."""
    graph = cone[0].node.graph
    read = [value.node for value in cone if isinstance(value.op, Shape) and value.node.pure]
    tensors = dict.fromkeys(node.operands[0] for node in read if node.graph is graph)
    vectors = [Source(value, False) for value in reversed(cone) if value.rank <= 1]
    return [Source(x, True) for x in tensors] + vectors


def _sizes_in(value: Value) -> set[Dim]:
    return {entry for entry in value.entries() if isinstance(entry, Size)}


def _only_moves_sizes(node: Node) -> bool:
    """Whether its readers are better placed than it is to see what its operands are needed for."""
    if len(node.outputs) != 1 or node.output.symbolic is None or node.output.rank > 1 or not node.pure:
        return False
    given = [_sizes_in(x) for x in node.operands if x is not None and x.symbolic is not None]
    return _sizes_in(node.output) <= set().union(*given)


def _needed_sizes(node: Node, state: dict[Any, Any]) -> dict[str, Any] | None:
    found = [x for x in node.operands if x is not None and x.symbolic is not None]
    if found and _only_moves_sizes(node):
        found = []
    if node.pins:
        found += [value for value in node.outputs if value.symbolic is not None]
    found = [
        x for x in found if x.rank <= 1 and x.node.graph and x.node.pure and x.dtype in (dtypes.int32, dtypes.int64)
    ]
    if not found:
        return None
    return {"values": found, "memory": state.get(Memory) or state.setdefault(Memory, Memory())}


@share_size_arithmetic.rule(Search(_needed_sizes))
def respell_sizes(b: Edit, node: Node, values: list[Value], memory: Memory) -> bool | None:
    for value in values:
        if value.node.graph is b.graph and (better := _cheapest(b, value, memory)) is not None:
            b.replace(value, better)
            b.then(lambda: [node, *(memory.waiting.popleft() for _ in range(len(memory.waiting)))])
            return True
    if node not in memory.waiting:
        memory.waiting.append(node)
    return None


def _cheapest(b: Edit, value: Value, memory: Memory) -> Value | None:
    """A spelling that leaves fewer nodes; or as many, and starts further upstream or takes fewer steps."""
    cone, wanted = _cone(value), value.entries()
    sources = _sources(cone)
    near = {size: next(s for s in sources if size in s.dims) for size in _sizes_in(value)}
    far = {size: Source(memory.origin(s.value, size), True) if s.as_shape else s for size, s in near.items()}
    if any(source.value is value for source in far.values()):
        return None
    speller = Speller(b, value.dtype)
    best, best_cost = None, (0, False, len(cone))
    choices = [far] + [dict.fromkeys(far, s) for s in sources if s.as_shape and far.keys() <= set(s.dims)][:2]
    for i, chosen in enumerate(choices):
        for new in speller.spellings(wanted, chosen, value.rank) if chosen not in choices[:i] else ():
            steps = _cone(new)
            if value in steps:
                continue
            moves_upstream = chosen is far and far != near
            needs_identity = new.node.alive and value.node.pinned  # To bear the name of an output.
            cost = _change_in_nodes(value, steps) + needs_identity, -moves_upstream, len(steps)
            if cost < best_cost and (cost[0] < 0 or (chosen is far and not needs_identity)):
                best, best_cost = new, cost
    return best


def _change_in_nodes(old: Value, steps: Sequence[Value]) -> int:
    kept = {value.node for value in steps} | {x.node for value in steps for x in value.node.inputs if x}
    lost: Counter[Node] = Counter({old.node: len(old.uses)})
    pending, freed = [old.node], set()
    while pending and len(freed) < _MAX_CONE:
        node = pending.pop()
        stays = node in kept or not node.pure or node.followers or (node.pinned and node is not old.node)
        if not stays and node not in freed and lost[node] == sum(len(value.uses) for value in node.outputs):
            freed.add(node)
            read = [x.node for x in node.inputs if x is not None and x.tensor is None]
            lost.update(read)
            pending += read
    return sum(not value.node.alive for value in steps) - len(freed)


class Speller:
    """Builds tensors of sizes, and uses the nodes that are there already wherever they serve."""

    def __init__(self, b: Edit, dtype: DType) -> None:
        self._b = b
        self._dtype = dtype

    def spellings(self, wanted: Sequence[Dim], sources: dict[Dim, Source], rank: int) -> Iterator[Value]:
        ways: list[Callable[[Sequence[Dim], dict[Dim, Source], int], Value]] = [self._piece_by_piece]
        if len(wanted) > 1 and len(set(sources.values())) == 1:
            ways.append(self._from_pool)
        for way in ways:
            with suppress(Decline):
                yield way(wanted, sources, rank)

    def _piece_by_piece(self, wanted: Sequence[Dim], sources: dict[Dim, Source], rank: int) -> Value:
        pieces = [
            self._b.constant(list(dims), self._dtype) if source is None else self._picked(source, tuple(dims), rank)
            for source, dims in groupby(wanted, sources.get)
        ]
        return pieces[0] if len(pieces) == 1 else self._step(tuple(wanted), 1, Concat(0), *pieces)

    def _from_pool(self, wanted: Sequence[Dim], sources: dict[Dim, Source], rank: int) -> Value:
        """One Gather from the whole source, with any numbers that it lacks appended."""
        source = next(iter(sources.values()))
        extra = tuple(dict.fromkeys(dim for dim in wanted if dim not in source.dims))
        if not extra:
            return self._picked(source, tuple(wanted), rank)
        whole = self._picked(source, tuple(source.dims), 1)
        pool = self._step(whole.entries() + extra, 1, Concat(0), whole, self._b.constant(extra, self._dtype))
        return self._picked(Source(pool, False), tuple(wanted), rank)

    def _picked(self, source: Source, dims: tuple[Dim, ...], rank: int) -> Value:
        x = self._shape(source.value, dims, rank) if source.as_shape else source.value
        held = x.entries()
        if held != dims or x.rank != rank:
            positions = [held.index(dim) for dim in dims]
            if x.rank:
                x = self._step(dims, rank, Gather(0), x, self._b.constant(positions if rank else positions[0]))
            else:
                require(len(dims) == 1, "a scalar would have to be repeated")
                x = self._step(dims, rank, Unsqueeze((0,)), x)
        if x.dtype is not self._dtype:
            x = self._step(dims, rank, Cast(self._dtype), x)
        return x if x.dtype is self._dtype else self._b(Cast(self._dtype), x)

    def _shape(self, x: Value, dims: tuple[Dim, ...], rank: int) -> Value:
        """The shape of `x`, or just the wanted part of it where one node gives that."""
        start = x.dims.index(dims[0])
        if rank and x.dims[start : start + len(dims)] == dims != x.dims:
            with suppress(Decline):
                return self._step(dims, 1, Shape(self._dtype, start, start + len(dims)), x)
        with suppress(Decline):
            return self._step(x.dims, 1, Shape(self._dtype), x)
        return self._b(Shape, x)

    def _step(self, dims: tuple[Dim, ...], rank: int, op: Op, *operands: Value) -> Value:
        return self._existing(dims, rank, [x for x in operands if x.tensor is None]) or self._b(op, *operands)

    def _existing(self, dims: tuple[Dim, ...], rank: int, operands: Sequence[Value]) -> Value | None:
        """A value with these elements that is computed from these operands and constants alone."""
        readers = [reader for reader, _ in islice(min((x.uses for x in operands), key=len), _MAX_READERS)]
        found = [
            value
            for reader in readers
            if reader.graph is self._b.graph and not reader.controls
            for value in reader.outputs
            if value.symbolic is not None and value.rank == rank and value.entries() == dims
            if all(x is None or x in operands or (x.tensor and not x.node.gated) for x in reader.inputs)
        ]
        return min(found, key=lambda value: value.dtype is not self._dtype, default=None)
