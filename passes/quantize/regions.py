"""The nodes that can pass integers from one to the next, and the tensors between them."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from gir import dtypes
from gir.ir.node import Node, Value
from gir.ir.traversal import reach
from gir.ops import elementwise as ops
from gir.ops.indexing import Concat, Stack
from gir.ops.movement import Movement
from gir.ops.pooling import MaxPool
from gir.passes.quantize.layers import Layer
from gir.targets.integers import Form, Scheme


class Member(NamedTuple):
    """A node that may be `INTEGER`."""

    node: Node
    data: list[Value]  # Its float operands, but for a layer's constants.
    before_clip: Value
    result: Value  # After the Relu or the Clip from 0 that follows it, which a range can stand in for.
    ceiling: float

    @property
    def keeps_grid(self) -> bool:
        """Whether its result's elements are among its data's."""
        is_choice = isinstance(self.node.op, Movement | MaxPool) and not isinstance(self.node.op, Concat | Stack)
        return is_choice and self.result is self.before_clip and len(self.data) == 1


def find_members(layers: Mapping[Node, Layer], scheme: Scheme, kept: Container[Node]) -> dict[Node, Member]:
    """The layers that have that form, and what is joined to them by other nodes that have it."""
    members: dict[Node, Member] = {}
    inner: set[Node] = set()

    def step(node: Node) -> Iterator[Node]:
        layer = layers.get(node)
        times = scheme.layer_times(layer.work(1)) if layer else scheme.other_times(node, 1)
        is_plain = node.pure and node.outputs and not any(x.used for x in node.outputs[1:])
        if Form.INTEGER not in times or node in kept or not is_plain or node.output.dtype is not dtypes.float32:
            return
        if node in inner or (node.op.is_layer and not layer and any(x and x.tensor for x in node.operands)):
            return
        data = [
            x
            for x in node.operands[: 1 if layer else None]
            if x and x.dtype.is_float and x is not (layer and layer.source)
        ]
        members[node] = member = _with_activation(node, data, layer.result if layer else node.output, kept)
        inner.update({member.before_clip.node, member.result.node} - {node})
        yield from member.result.consumers

    # Going forwards, a node is met before the bias or the activation that it takes in.
    starts = [node for node, layer in layers.items() if Form.INTEGER in scheme.layer_times(layer.work(1))]
    graphs = dict.fromkeys(node.graph for node in starts)
    musts = [node for graph in graphs for node in graph.sorted() if Form.FLOAT not in scheme.other_times(node, 1)]
    for _ in reach([*starts, *(node for node in musts if node.inputs)], lambda node: list(step(node))):
        pass
    return {node: members[node] for graph in graphs for node in graph.sorted() if node in members and node not in inner}


def _with_activation(node: Node, data: list[Value], result: Value, kept: Container[Node]) -> Member:
    reader = result.consumers[0] if result.used_once else None
    if reader is not None and reader.graph is node.graph and reader not in kept:
        if isinstance(reader.op, ops.Relu):
            return Member(node, data, result, reader.output, math.inf)
        if isinstance(reader.op, ops.Clip) and len(bounds := [x for x in reader.operands[1:] if x and x.tensor]) == 2:
            low, high = (x.item() for x in bounds)
            if low == 0 < high:
                return Member(node, data, result, reader.output, high)
    return Member(node, data, result, result, math.inf)
