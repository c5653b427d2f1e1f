"""Small integer tensors that are made of sizes: each is spelled anew from where its sizes first appear.

Equal tensors are thus spelled alike, and become one. Unless the graph always runs as a whole, a source is upstream of
what it replaces, so that no output comes to need more inputs than it did.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, TypeAlias

from gir import dtypes
from gir.dtypes import DType
from gir.errors import Decline, known, require
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ir.types import Kind
from gir.ops.base import Op
from gir.ops.elementwise import Cast
from gir.ops.indexing import Concat, Gather
from gir.ops.shapes import Shape, Unsqueeze
from gir.passes.manager.registry import RuleSet
from gir.rewrite.edit import Edit
from gir.rewrite.patterns import Search, Trait
from gir.sizes import Dim, Size

share_size_arithmetic = RuleSet(
    "share_size_arithmetic", "Compute each vector of sizes once, in the fewest steps from where its sizes first appear."
)

Sizes: TypeAlias = frozenset[Dim]

_SIZE_TYPES = (dtypes.int32, dtypes.int64)
_MAX_ANCESTORS = 256
_RENAMED = "inference has since renamed a size that it did not know"
_MAX_CONE = 64
_MAX_READERS = 64
_MAX_TIES = 3  # Spellings that save no node might otherwise go round in circles.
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
        self._origins: dict[tuple[Value, Sizes], Value] = {}
        self._holders: dict[Sizes, Value] = {}
        self.respelled: Counter[Node] = Counter()
        self.waiting: deque[Node] = deque(maxlen=_MAX_WAITING)  # Readers whose sizes may yet become cheaper to spell.

    def best_source(self, near: Source, wanted: Sizes, reader: Value) -> Source:
        """Where to read sizes that `near` has, so that all who need them read them in one place."""
        own = Source(self._origin(near.value, wanted), True) if near.as_shape else near
        graph = reader.node.graph
        if not graph.dialect.runs_unused_nodes:
            return own
        if not _has_axes(self._holders.get(wanted), wanted):
            first = next((x for x in graph.inputs if _has_axes(x, wanted)), own.value if own.as_shape else None)
            if first is None:
                return own
            self._holders[wanted] = first
        holder = self._holders[wanted]
        return own if holder is own.value or _may_need(holder.node, reader.node) else Source(holder, True)

    def _origin(self, x: Value, wanted: Sizes) -> Value:
        """The earliest tensor upstream of `x` whose shape has these sizes."""
        path = [x]
        while not _has_axes(self._origins.get((x, wanted)), wanted) and (earlier := _earlier_holder(x, wanted)):
            path.append(x := earlier)
        known = self._origins.get((x, wanted))
        found = known if known and _has_axes(known, wanted) else x
        self._origins.update({(value, wanted): found for value in path})
        return found


def _earlier_holder(x: Value, wanted: Sizes) -> Value | None:
    node = x.node
    if not node.pure or node.gated:
        return None
    operands = [operand for operand in node.operands if operand is not None and operand.node.graph is node.graph]
    read = (s.value for v in operands if v.symbolic is not None for s in _sources(_cone(v)) if s.as_shape)
    return next((earlier for earlier in chain(operands, read) if _has_axes(earlier, wanted)), None)


def _has_axes(x: Value | None, wanted: Sizes) -> bool:
    # A result that was replaced may linger, unused, on a node that has others.
    is_current = x is not None and x.node.alive and (len(x.node.outputs) == 1 or x.used)
    return x is not None and is_current and x.type.kind is Kind.TENSOR and wanted.issubset(x.shape or ())


def _may_need(node: Node, other: Node) -> bool:
    """Whether a short search fails to show that the node can run before the other."""
    above = list(islice(reach([node], Node.predecessors), _MAX_ANCESTORS))
    return len(above) == _MAX_ANCESTORS or other in above


def _cone(value: Value) -> list[Value]:
    """The value and the tensors of sizes that it is computed from, nearest first."""

    def step(member: Value) -> list[Value]:
        goes_on = member.node.pure and member.node.graph is value.node.graph and not isinstance(member.op, Shape)
        return [x for x in member.node.operands if x and x.symbolic is not None] if goes_on else []

    return list(islice(reach([value], step), _MAX_CONE))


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


def _is_output(value: Value) -> bool:
    """Whether it is one, or will be once an Identity has gone."""
    readers = islice(value.uses, _MAX_READERS)
    return bool(value.node.pins) or any(reader.pins and reader.op_type == "Identity" for reader, _ in readers)


def _needed_sizes(node: Node, state: dict[Any, Any]) -> dict[str, Any] | None:
    found = [x for x in node.operands if x is not None and x.symbolic is not None]
    if found and _only_moves_sizes(node):
        found = []
    found += [value for value in node.outputs if value.symbolic is not None and _is_output(value)]
    found = [x for x in found if x.rank <= 1 and x.node.graph and x.node.pure and x.dtype in _SIZE_TYPES]
    if not found:
        return None
    return {"values": found, "memory": state.get(Memory) or state.setdefault(Memory, Memory())}


@share_size_arithmetic.rule(Search(_needed_sizes, needs=Trait.SIZES))
def respell_sizes(b: Edit, node: Node, values: list[Value], memory: Memory) -> bool | None:
    for value in values:
        # An output is not respelled for a tie, or each run would do so again.
        may_tie = memory.respelled[node] < _MAX_TIES * len(values) and not value.node.pinned
        if value.node.graph is b.graph and (better := _cheapest(b, value, memory, may_tie)) is not None:
            memory.respelled[node] += 1
            b.replace(value, better)
            b.revisit(chain([node], (memory.waiting.popleft() for _ in range(len(memory.waiting)))))
            return True
    if node not in memory.waiting:
        memory.waiting.append(node)
    return None


def _cheapest(b: Edit, value: Value, memory: Memory, may_tie: bool) -> Value | None:
    """A spelling that leaves fewer nodes; or as many, and starts further upstream or takes fewer steps."""
    cone, wanted = _cone(value), value.entries()
    sources = _sources(cone)
    holders = {size: source for source in reversed(sources) for size in source.dims}
    near = {size: known(holders.get(size), "where a size comes from") for size in _sizes_in(value)}
    apart = {size: memory.best_source(source, frozenset([size]), value) for size, source in near.items()}
    if any(source.value is value for source in apart.values()):
        return None
    choices = [apart]
    if holder := next((s for s in sources if s.as_shape and near.keys() <= set(s.dims)), None):
        together = memory.best_source(holder, frozenset(near), value)
        choices += [dict.fromkeys(near, source) for source in (together, holder)]
    speller, best, best_cost = Speller(b, value.dtype), None, (0, 0, len(cone))
    read = {source for source in sources if source.as_shape}
    for i, chosen in enumerate(choices):
        now_read = {source for source in chosen.values() if source.as_shape}
        moves_upstream = i < 2 and bool(read - now_read) and bool(now_read - read)
        for new in () if chosen in choices[:i] else speller.spellings(wanted, chosen, value.rank):
            steps = _cone(new)
            if value not in steps:
                needs_identity = new.node.alive and value.node.pinned  # To bear the name of an output.
                cost = _change_in_nodes(value, steps) + needs_identity, -moves_upstream, len(steps)
                if cost < best_cost and (cost[0] < 0 or (may_tie and not needs_identity)):
                    best, best_cost = new, cost
    return best


def _change_in_nodes(old: Value, steps: Sequence[Value]) -> int:
    kept = {value.node for value in steps} | {x.node for value in steps for x in value.node.inputs if x}
    lost: Counter[Node] = Counter({old.node: len(old.uses)})
    pending = [old.node]
    freed: set[Node] = set()
    while pending and len(freed) < _MAX_CONE:
        node = pending.pop()
        stays = node in kept or not node.pure or node.followers or (node.pinned and node is not old.node)
        if not stays and node not in freed and lost[node] == sum(len(value.uses) for value in node.outputs):
            freed.add(node)
            read = [x.node for x in node.inputs if x is not None and x.tensor is None]
            lost.update(read)
            pending += read
    return sum(not value.node.alive for value in steps) - len(freed)


def _position(size: Dim, among: Sequence[Dim]) -> int:
    require(size in among, _RENAMED)
    return among.index(size)


class Speller:
    """Builds tensors of sizes, and uses the nodes that are there already wherever they serve."""

    def __init__(self, b: Edit, dtype: DType) -> None:
        self._b = b
        self._dtype = dtype

    def spellings(self, wanted: Sequence[Dim], sources: dict[Dim, Source], rank: int) -> Iterator[Value]:
        if not all(isinstance(dim, int) or dim in sources for dim in wanted):
            return  # See `_position`.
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
        require(all(isinstance(dim, int) for dim in extra), _RENAMED)
        whole = self._picked(source, tuple(source.dims), 1)
        pool = self._step(whole.entries() + extra, 1, Concat(0), whole, self._b.constant(extra, self._dtype))
        return self._picked(Source(pool, False), tuple(wanted), rank)

    def _picked(self, source: Source, dims: tuple[Dim, ...], rank: int) -> Value:
        x = self._shape(source.value, dims, rank) if source.as_shape else source.value
        held = x.entries()
        if held != dims or x.rank != rank:
            positions = [_position(dim, held) for dim in dims]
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
        start = _position(dims[0], x.dims)
        if rank and x.dims[start : start + len(dims)] == dims != x.dims:
            if part := self._existing(dims, 1, [x]):
                return part
            with suppress(Decline):
                return self._b(Shape(self._dtype, start, start + len(dims)), x)
        with suppress(Decline):
            return self._step(x.dims, 1, Shape(self._dtype), x)
        return self._b(Shape, x)

    def _step(self, dims: tuple[Dim, ...], rank: int, op: Op, *operands: Value) -> Value:
        return self._existing(dims, rank, [x for x in operands if x.tensor is None]) or self._b(op, *operands)

    def _existing(self, dims: tuple[Dim, ...], rank: int, operands: Sequence[Value]) -> Value | None:
        """A value with these elements that is computed from these operands and constants alone."""
        fewest = min((x.uses for x in operands), key=len, default=())
        readers = [reader for reader, _ in islice(fewest, _MAX_READERS)]
        found = [
            value
            for reader in readers
            if reader.graph is self._b.graph and not reader.controls
            for value in reader.outputs
            if value.symbolic is not None and value.rank == rank and value.entries() == dims
            if value.dtype.bits >= self._dtype.bits or isinstance(value.op, Shape) or value.exact_entries() == dims
            if all(x is None or x in operands or (x.tensor and not x.node.gated) for x in reader.inputs)
        ]
        return min(found, key=lambda value: value.dtype is not self._dtype, default=None)
