"""Which sizes suit a model's convolutions and pools. A runtime takes more than those, and each in its own way.

TensorFlow forms groups of a multiple of a convolution's channels, and makes an empty tensor where a window is larger
than its data. ONNX Runtime refuses both for a convolution, and gives a pool one element.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Node, Pin, Value
from gir.ir.traversal import reach
from gir.ir.types import Shape
from gir.ops.convolution import Conv
from gir.ops.pooling import Pooling
from gir.ops.sources import Input
from gir.options import Options
from gir.passes.inline import inline
from gir.passes.interface.boundary import declare_shape
from gir.passes.manager.context import Context
from gir.sizes import Dim, Size, substitute


class Fit(NamedTuple):
    shapes: Sequence[Shape]  # Of the inputs, with the sizes fixed that convolutions take as channels.
    symbols: Sequence[Shape] = ()  # The same, as the margins know them.
    margins: Iterable[Dim] = ()  # By how much each window is smaller than its data.

    def suits(self, shapes: Sequence[Sequence[int]]) -> bool:
        places = (zip(*pair, strict=False) for pair in zip(self.symbols, shapes, strict=False))
        sizes = {dim: size for place in places for dim, size in place if isinstance(dim, Size)}
        margins = (substitute(margin, sizes) for margin in self.margins)
        return not any(isinstance(margin, int) and margin < 0 for margin in margins)


class Fitter:
    """Fits the inputs of any number of calls to a model, on one copy of it, and looks only at what each call runs."""

    def __init__(self, model: Model, calls: Sequence[Sequence[Value]] = ()) -> None:
        """Each call is given by its outputs. With none, there is one that runs everything."""
        self._model, self._calls = model, calls

    @cached_property
    def _copy(self) -> tuple[Graph, list[list[Pin]]] | None:
        if not any(isinstance(node.op, Conv | Pooling) for node in self._model.nodes()):
            return None
        graph = self._model.copy().graph
        ends = [[graph.pin(graph.value(value.name), "output") for value in outputs] for outputs in self._calls]
        inline(Context(graph.model, Options()))
        graph.model.forget_types()
        return graph, ends

    def fit(self, inputs: Sequence[Value], shapes: Sequence[Shape], call: int = 0) -> Fit:
        """What the layers need of inputs of these shapes, in which some sizes are free."""
        if all(isinstance(size, int) for shape in shapes for size in shape[1:]) or self._copy is None:
            return Fit(shapes)
        graph, ends = self._copy
        twins = [graph.value(value.name) for value in inputs]
        for twin, shape in zip(twins, shapes, strict=True):
            if isinstance(twin.op, Input):
                declare_shape(twin, shape)
        nodes = graph.sorted() if len(ends) < 2 else [*reach((pin.value.node for pin in ends[call]), Node.predecessors)]
        for node in (*nodes, *(twin.node for twin in twins)):
            node.forget()
            for subgraph in node.subgraphs:
                subgraph.forget_types()
        symbols = [twin.shape or () for twin in twins]
        needed = {size: count for node in nodes for size, count in _channels(node)}
        places = (zip(*pair, strict=False) for pair in zip(shapes, symbols, strict=True))
        fixed = {dim: needed[own] for place in places for dim, own in place if own in needed}
        margins = {margin for node in nodes for margin in _margins(node)}
        return Fit([tuple(fixed.get(dim, dim) for dim in shape) for shape in shapes], symbols, margins)


def redeclared(model: Model, shapes: Mapping[Value, Shape]) -> Model:
    """A copy in which nothing has changed but the shapes that these inputs are declared with."""
    graph = (model := model.copy()).graph
    for value, shape in shapes.items():
        declare_shape(graph.value(value.name), shape)
    model.forget_types()
    return model


def _channels(node: Node) -> Iterator[tuple[Dim, int]]:
    if isinstance(op := node.op, Conv) and (x := node.operands[0].shape) and (w := node.operands[1].shape):
        size, needed = op.split(x)[1], op.filter_dims(w)[1] * op.groups
        if isinstance(size, Size) and isinstance(needed, int):
            yield size, needed


def _margins(node: Node) -> Iterator[Dim]:
    op = node.op.floored() if isinstance(node.op, Pooling) else node.op
    if isinstance(op, Conv | Pooling) and not isinstance(op.padding, str):
        x, *others = (value.shape for value in node.operands[:2])
        kernel = op.kernel if isinstance(op, Pooling) else others[0] and op.filter_dims(others[0])[2]
        if x and kernel and len(x) == op.rank:
            for size, pads, extent in zip(op.split(x)[2], op.padding, op.extents(kernel), strict=True):
                yield size + sum(pads) - extent
