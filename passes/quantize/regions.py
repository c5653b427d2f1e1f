"""The nodes that can pass integers from one to the next, and the ranges of the tensors between them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from gir import dtypes
from gir.ir.node import Node, Value
from gir.ops import elementwise as ops
from gir.ops.shapes import Shape, Size
from gir.passes.quantize.calibration import Site
from gir.passes.quantize.evidence import Evidence
from gir.passes.quantize.layers import Layer
from gir.passes.quantize.ranges import Grid, static_range
from gir.passes.quantize.search import Joint
from gir.targets.integers import Form, Scheme

_INDICES = (dtypes.int32, dtypes.int64)
_CROSSING_NODES = 3  # A conversion, a transposition, and a copy that keeps the runtime from moving them.


class Member(NamedTuple):
    """A node that may be `INTEGER`."""

    node: Node
    data: list[Value]  # Its float operands, but for a layer's constants.
    before_clip: Value
    result: Value  # After the Relu or the Clip from 0 that follows it, which a range can stand in for.
    ceiling: float


class Regions:
    """The layers that have that form, what follows them and has it too, and whatever has no other."""

    def __init__(
        self, layers: Mapping[Node, Layer], scheme: Scheme, kept: Container[Node], known: Iterable[Site]
    ) -> None:
        """`known` tells where some tensors have their channels."""
        self.members: dict[Node, Member] = {}
        self.grids: dict[Value, Grid] = {}
        self.joints: list[Joint] = []
        self._scheme, self._axes = scheme, dict(known)
        self._roots: dict[Value, Value] = {}  # For each computed tensor of a member, the one whose grid it has.
        absorbed: set[Node] = set()
        nodes = [node for graph in dict.fromkeys(each.graph for each in layers) for node in graph.sorted()]
        exact = _about_positions(nodes) - layers.keys()
        for node in (node for node in nodes if node not in exact):
            if node not in kept and node not in absorbed and self._may_join(node, layer := layers.get(node)):
                self.members[node] = member = _member(node, layer, kept, scheme)
                absorbed |= {member.before_clip.node, member.result.node}
                self._roots |= {x: x for x in member.data if x not in self._roots and x.tensor is None}
                keeps_grid = scheme.keeps_grid(node) and member.result is member.before_clip and len(member.data) == 1
                source = member.data[0] if keeps_grid else None
                self._roots[member.result] = self._roots.get(source or member.result, member.result)
        self.sites = [*map(self._site, dict.fromkeys(self._roots.values()))]  # Those with a grid of their own.

    def _may_join(self, node: Node, layer: Layer | None) -> bool:
        is_plain = node.pure and node.inputs and node.outputs and not any(x.used for x in node.outputs[1:])
        if not is_plain or node.op.bodies or node.output.dtype is not dtypes.float32:
            return False
        if layer is not None:
            return Form.INTEGER in self._scheme.layer_times(layer.work(1))
        forms = self._scheme.other_times(node, 1)
        return Form.INTEGER in forms and (Form.FLOAT not in forms or any(x in self._roots for x in node.operands))

    def _site(self, value: Value) -> Site:
        shape = value.shape or ()
        sized = (axis for axis in (1 - len(shape), -1) if len(shape) > 1 and isinstance(shape[axis], int))
        return Site(value, self._axes.get(value) or next(sized, None))

    def drop(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            del self.members[node]

    def settle(self, evidence: Evidence, negligible: float) -> None:
        """Choose the grids, and make the joints."""
        for node, member in self.members.items():
            if any(x not in node.operands for x in member.data):  # Rescaling has replaced a constant.
                member.data[:] = [x for x in node.operands if x and x.dtype.is_float]
        scheme, makers = self._scheme, {member.result: member for member in self.members.values()}
        touching: defaultdict[Value, dict[Node, None]] = defaultdict(dict)
        for node, member in self.members.items():
            for x in (*member.data, member.result):
                touching[x][node] = None
        on_grid: defaultdict[Value, dict[Node, None]] = defaultdict(dict)
        for x, nodes in touching.items():
            if x.tensor is not None:
                self.grids[x] = Grid.over(x.array().min(initial=0), x.array().max(initial=0), scheme)
                continue
            on_grid[self._roots[x]] |= nodes
            each = scheme.crossing_time + sum(scheme.entry_time(n) for n in nodes if x in self.members[n].data)
            time = evidence.elements(self._site(self._roots[x])) * each
            time += _CROSSING_NODES * scheme.node_time * max(map(evidence.calls, nodes))
            is_inner = x in makers and not x.pins and all(n in nodes and n.graph is x.node.graph for n in x.consumers)
            self.joints.append(Joint([*nodes], 0, time, not is_inner))
        for root, nodes in on_grid.items():
            channels, maker = evidence.of_site(self._site(root)), makers.get(root)
            grid, harm = static_range(*channels, scheme, negligible, maker.ceiling if maker else math.inf)
            if maker and (fixed := scheme.fixed_grid(maker.node)):
                grid, harm = Grid(*fixed, grid.dtype), fixed[0] ** 2 / 12 * float(channels.sensitivity.sum())
            self.grids[root] = grid
            self.joints.append(Joint([*nodes], harm, 0, True))
        for node, member in reversed(self.members.items()):
            for x in member.data if scheme.shares_grid(node) else ():  # Spares them a second rounding.
                if x.used_once and self._roots.get(x) is x and not (x in makers and scheme.fixed_grid(makers[x].node)):
                    self.grids[x] = self.grids[member.result]
        self.grids |= {x: self.grids[self._roots[x]] for x in touching if x.tensor is None}


def _about_positions(nodes: Sequence[Node]) -> set[Node]:
    """Those whose floats are coordinates, not to be rounded: they come from sizes alone, or only become indices."""
    of_sizes: set[Node] = set()
    for node in nodes:
        sources = [x.node for x in node.operands if x and x.tensor is None]
        if isinstance(node.op, Shape | Size) or (sources and of_sizes.issuperset(sources)):
            of_sizes.add(node)
    for_indices: set[Node] = set()
    for node in reversed(nodes):
        readers = [reader for y in node.outputs for reader in y.consumers]
        is_cast = isinstance(node.op, ops.Cast) and node.op.dtype in _INDICES and node.operands[0].dtype.is_float
        if is_cast or (readers and not (node.pins or node.op.is_layer) and for_indices.issuperset(readers)):
            for_indices.add(node)
    return of_sizes | for_indices


def _member(node: Node, layer: Layer | None, kept: Container[Node], scheme: Scheme) -> Member:
    has_bounds = scheme.keeps_grid(node) or isinstance(node.op, ops.Clip)  # Those, or padding, get no range.
    operands = [layer.data] if layer else node.operands[: 1 if has_bounds else None]
    data = [x for x in operands if x and x.dtype.is_float]
    result = layer.result if layer else node.output
    reader = result.consumers[0] if result.used_once else None
    if reader is not None and reader.graph is node.graph and reader not in kept:
        if isinstance(reader.op, ops.Relu):
            return Member(node, data, result, reader.output, math.inf)
        if isinstance(reader.op, ops.Clip) and len(bounds := [x for x in reader.operands[1:] if x and x.tensor]) == 2:
            low, high = (x.item() for x in bounds)
            if low == 0 < high:
                return Member(node, data, result, reader.output, high)
    return Member(node, data, result, result, math.inf)
