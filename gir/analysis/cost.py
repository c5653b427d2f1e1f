"""What each node costs: arithmetic, memory traffic, parameters, and the time that a device's roofline allows."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

from gir import dtypes, sizes
from gir.analysis.grouping import holds_weight
from gir.dialects.nesting import nesting_of
from gir.errors import Decline, require
from gir.ir.graph import Graph
from gir.ir.node import Node, Value
from gir.ir.types import Kind
from gir.ops.base import Op, Opaque
from gir.ops.convolution import Convolution
from gir.ops.dataflow import Dataflow, Dereference, NoOp
from gir.ops.indexing import Gather, Slice
from gir.ops.linalg import Einsum, Product
from gir.ops.sources import Input
from gir.ops.state import ReadVariable
from gir.ops.subscripts import Subscript
from gir.sizes import Dim, Size
from gir.targets.devices import Profile

UNKNOWN_SIZE = "a size is not known"
OPAQUE = "gir does not model the operator, so its arithmetic is not counted"
REPEATS = "its loop or branches are counted as running once"

_INSTANT = 1e-15  # Seconds that keep a node which costs nothing, such as a last reshape, on the critical path.


class Figures(NamedTuple):
    """For one node, or summed over several."""

    nodes: int = 0
    flops: int = 0  # A multiply-add counts as two.
    bytes: int = 0  # Read and written.
    parameters: int = 0  # Each weight counts at its first reader.
    lower_seconds: float = 0  # Arithmetic and traffic overlap fully.
    upper_seconds: float = 0  # They do not overlap at all.
    incomplete: int = 0  # How many of the nodes have a gap.

    @staticmethod
    def sum(figures: Iterable[Figures]) -> Figures:
        return Figures(*map(sum, zip(Figures(), *figures, strict=True)))


class Memory(NamedTuple):
    """The most that is alive at once, weights aside, if nodes run one at a time in the file's order."""

    peak_bytes: int
    at: Node | None
    tensors: list[tuple[Value, int]]  # Those alive then, largest first.


def passes_on(node: Node) -> bool:
    """Whether its first result is its first input's memory."""
    op = node.op
    return op.keeps_bytes or isinstance(op, Dataflow | Dereference | ReadVariable)


class Estimate:
    """The figures of a graph's working nodes. A size that is free and comes first in an input is taken as 1."""

    def __init__(self, graph: Graph, profile: Profile, nodes: Iterable[Node] | None = None) -> None:
        self.graph, self.profile = graph, profile
        firsts = [(value, value.shape[0]) for value in graph.inputs if value.shape]
        self.assumed = [value for value, size in firsts if isinstance(size, Size)]
        self.gaps: dict[Node, str] = {}  # Why a node's figures fall short.
        self.weights: dict[Value, int] = {}  # With their bytes.
        self._batch: Mapping[Size, Dim] = {size: 1 for _, size in firsts if isinstance(size, Size)}
        self._at_batch = cache(partial(sizes.substitute, values=self._batch))
        self._homes: dict[Value, Value] = {}  # The value whose memory another one is.
        self._entered: list[Graph] = []
        self._bodies: dict[Graph, Figures] = {}
        wanted = graph.nodes if nodes is None else set(nodes)
        self.order = [node for node in graph.sorted() if node in wanted]
        self.figures = self._estimate(self.order)

    @property
    def total(self) -> Figures:
        return Figures.sum(self.figures.values())

    def _estimate(self, nodes: Iterable[Node]) -> dict[Node, Figures]:
        found = {}
        for node in nodes:
            if passes_on(node) and node.outputs and (source := node.inputs[0]) is not None:
                shared = node.outputs if node.op.branches else node.outputs[:1]
                self._homes.update(dict.fromkeys(shared, self._home(source)))
                found[node] = Figures(nodes=1)
            elif not (holds_weight(node) or isinstance(node.op, Input | NoOp)):
                found[node] = self._figures(node)
        return found

    def _home(self, value: Value) -> Value:
        return self._homes.get(value, value)

    def _figures(self, node: Node) -> Figures:
        bodies = self._bodies_of(node)
        if bodies:
            if nesting_of(node.graph.model).callee(node) is None:
                self.gaps[node] = REPEATS
            inner = Figures.sum(map(self._body_figures, bodies))
            figures = inner._replace(nodes=1, parameters=inner.parameters + self._new_parameters(node))
            return figures._replace(incomplete=int(node in self.gaps or inner.incomplete > 0))
        if node.frame_depth:
            self.gaps[node] = REPEATS
        flops, moved = self._flops(node), self._traffic(node)
        profile = self.profile.for_node(node)
        data = next((value for value in (*node.operands, *node.outputs) if value and value.dtype.bits != 64), None)
        data = next((value for value in node.outputs if value.dtype.is_float), data)
        rate = profile.rate(data.dtype if data else dtypes.float32, isinstance(node.op, Convolution | Product | Einsum))
        times = flops / rate, moved / profile.bandwidth
        return Figures(1, flops, moved, self._new_parameters(node), max(times), sum(times), int(node in self.gaps))

    def _bodies_of(self, node: Node) -> list[Graph]:
        model = node.graph.model
        names = nesting_of(model).functions_named_by(node) if model.functions else ()
        return [*node.subgraphs, *(model.functions[name] for name in names if name in model.functions)]

    def _body_figures(self, body: Graph) -> Figures:
        if body in self._entered or len(self._entered) >= 64:
            return Figures(incomplete=1)
        if body not in self._bodies:
            self._entered.append(body)
            figures = Figures.sum(self._estimate(body.sorted()).values())
            self._bodies[self._entered.pop()] = figures._replace(parameters=0)
            return figures
        return self._bodies[body]

    def _flops(self, node: Node) -> int:
        if isinstance(node.op, Opaque):
            self.gaps[node] = OPAQUE
            return 0
        try:
            return self._number(node.op.flops(node.output, *node.operands)) if node.outputs else 0
        except Decline:
            self.gaps[node] = UNKNOWN_SIZE
            return 0

    def _traffic(self, node: Node) -> int:
        op = node.op
        written = sum(self._bytes(value, node) for value in node.outputs if value.used or not value.index)
        read = [value for value in dict.fromkeys(node.inputs) if value is not None]
        if type(op).contents is not Op.contents:  # It looks at shapes only.
            return written
        if isinstance(op, Gather | Slice | Subscript):  # It reads only what it picks.
            return 2 * written + sum(self._bytes(value, node) for value in read if value is not node.operands[0])
        return written + sum(self._bytes(value, node) for value in read)

    def _new_parameters(self, node: Node) -> int:
        count = 0
        for value in (self._home(value) for value in node.inputs if value is not None):
            kind = value.type.element or value.type
            # Wide integers are indices and shapes, and a lone constant is a coefficient.
            learned = kind.dtype.is_float or kind.dtype.is_quantized or (kind.dtype.is_integer and kind.dtype.bits <= 8)
            if learned and value not in self.weights and holds_weight(value.node):
                if (shape := kind.static_shape) is None:
                    self.gaps.setdefault(node, UNKNOWN_SIZE)
                elif shape or value.tensor is None:
                    self.weights[value] = kind.dtype.nbytes(math.prod(shape))
                    count += math.prod(shape)
        return count

    def _number(self, size: Dim) -> int:
        found = size if isinstance(size, int) else self._at_batch(size)
        if not isinstance(found, int):
            raise Decline(UNKNOWN_SIZE)
        return found

    def _bytes(self, value: Value, node: Node) -> int:
        if value.type.kind is Kind.RESOURCE:
            return 0
        try:
            require(value.type.kind in (Kind.TENSOR, Kind.REFERENCE) and value.dtype is not dtypes.unknown, "")
            return value.dtype.nbytes(math.prod(map(self._number, value.dims)))
        except Decline:
            self.gaps.setdefault(node, UNKNOWN_SIZE)
            return 0

    def critical_path(self) -> list[Node]:
        """The chain of dependent nodes with the largest lower bound, which no parallelism can beat."""
        import networkx

        chains = networkx.DiGraph()
        for node in self.order:
            seconds = self.figures.get(node, Figures()).lower_seconds + _INSTANT
            earlier: list[Hashable] = [other for other in node.predecessors() if other in chains]  # So no back edge.
            chains.add_weighted_edges_from((source, node, seconds) for source in earlier or ["start"])
        path = networkx.dag_longest_path(chains, topo_order=["start", *self.order])
        return [node for node in path if node in self.figures]

    def memory(self) -> Memory:
        spans: dict[Value, list[int]] = {}  # The first and last step at which each tensor is alive.
        end = len(self.order) - 1
        for step, node in enumerate(self.order):
            for home in map(self._home, node.reads()):
                if home in spans:
                    spans[home][1] = max(spans[home][1], step)
            for value in node.outputs if not holds_weight(node) else ():
                if (home := self._home(value)) is value and (value.used or not value.index):
                    spans[value] = [0 if isinstance(node.op, Input) else step, step]
                if home in spans and any(pin.role in ("output", "signature") for pin in value.pins):
                    spans[home][1] = step if isinstance(node.op, Input) else end
        size_of = {value: self._bytes(value, value.node) for value in spans}
        change = [0] * (end + 2)
        for value, (first, last) in spans.items():
            change[first] += size_of[value]
            change[last + 1] -= size_of[value]
        live = list(accumulate(change))
        peak = max(live)
        at = live.index(peak) if peak else -1
        alive = [(value, size_of[value]) for value, (first, last) in spans.items() if first <= at <= last]
        return Memory(peak, self.order[at] if alive else None, sorted(alive, key=lambda entry: -entry[1]))
