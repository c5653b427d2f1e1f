"""Tensors whose channels can be rescaled for free, because constants before them and layers after them can undo it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from gir import dtypes
from gir.errors import Decline, require
from gir.ir.node import Node, Value
from gir.ir.tensor import Array
from gir.ops import elementwise as ops
from gir.ops.normalization import ChannelNorm, LayerNorm, RMSNorm, TrainingBatchNorm
from gir.ops.padding import Pad, amounts
from gir.ops.pooling import AveragePool, MaxPool
from gir.ops.reduction import ReduceMean
from gir.ops.shapes import Reshaping, Shape, Transpose
from gir.passes.quantize.calibration import Site
from gir.passes.quantize.layers import Convolution, Dense, Layer
from gir.rewrite.edit import Edit


class Web(NamedTuple):
    """Dividing each channel of the `sites` by a factor changes no answer, if the rest follows."""

    sites: list[Site]
    sources: list[Layer]  # Their outputs' weights are divided.
    constants: list[tuple[Node, Value, int]]  # So are these, along the axis that is given from the end.
    sinks: list[Layer]  # Their inputs' weights are multiplied.


def find_webs(layers: Mapping[Node, Layer], kept: Container[Node]) -> Iterator[Web]:
    scalable = {node: layer for node, layer in layers.items() if _is_scalable(layer) and node not in kept}
    results, seen = {layer.result: layer for layer in scalable.values()}, set[Site]()
    for layer in scalable.values():
        if Site(layer.data, layer.axis) not in seen:
            finder = _Finder(scalable, results, kept, layer)
            is_closed = finder.close()
            seen.update(finder.web.sites)
            if is_closed:
                yield finder.web


def _is_scalable(layer: Layer) -> bool:
    weights = layer.node.operands[layer.position]
    return (
        layer.kind != "table" and weights.tensor is not None and weights.dtype is dtypes.float32 and not layer.is_shared
    )


class _Finder:
    def __init__(
        self, layers: Mapping[Node, Layer], results: Mapping[Value, Layer], kept: Container[Node], first: Layer
    ) -> None:
        self.layers, self.results, self.kept = layers, results, kept
        self.web, self._axes = Web([Site(first.data, first.axis)], [], [], []), {first.data: first.axis}
        self.size = first.inputs

    def close(self) -> bool:
        """Find all of it, and tell whether every end can take a factor."""
        is_closed = True
        for value, axis in self.web.sites:
            assert axis is not None
            try:
                require(not value.pins and not value.fed and value.dims[axis] == self.size, "it is not free to change")
                self._follow_producer(value, axis)
                for reader in value.consumers:
                    self._follow_reader(reader, value, axis)
            except (Decline, IndexError):
                is_closed = False
        return is_closed

    def _add(self, value: Value, axis: int) -> None:
        if value not in self._axes:
            self._axes[value] = axis
            self.web.sites.append(Site(value, axis))
        require(self._axes[value] == axis, "its channels lie along two axes")

    def _add_constant(self, node: Node, constant: Value, axis: int) -> None:
        fits = constant.tensor is not None and constant.tensor.size == constant.dims[axis] == self.size
        require(fits and constant in node.inputs, "it has no constant for each channel")
        self.web.constants.append((node, constant, axis))

    def _follow_producer(self, value: Value, axis: int) -> None:
        node, op = value.node, value.op
        require(node not in self.kept and not value.index, "it must stay")
        constants = [x for x in node.operands if x is not None and x.tensor is not None]
        if (layer := self.results.get(value)) is not None:
            require(layer.axis == axis, "its channels lie elsewhere")
            self.web.sources.append(layer)
            if (bias := layer.bias_value) is not None:
                is_aligned = layer.adder is not None and isinstance(layer.adder.op, ops.Add)
                self._add_constant(node, bias, axis if is_aligned else -1)
        elif isinstance(op, LayerNorm | RMSNorm | ChannelNorm) and not isinstance(op, TrainingBatchNorm):
            channels = op.channel_axis(value.rank) - value.rank if isinstance(op, ChannelNorm) else -1
            require(axis == channels and len(set(node.operands)) == len(node.operands), "its constants do not fit")
            for constant in filter(None, node.operands[1:3]):
                self._add_constant(node, constant, -1)
        elif isinstance(op, ops.Mul) and constants:
            self._add_constant(node, constants[0], axis)
        elif isinstance(op, ops.Mul):  # A gate: one side takes the factor.
            sides = [x for x in node.operands if x.used_once and x in self.results]
            require(sides, "neither side is a layer's own")
            self._add(sides[0], axis)
        else:
            carried, axes = _carried(node)
            before = next((old for old, new in axes.items() if new == axis), 0)
            require(before, "it mixes channels")
            for x in carried:
                self._add_constant(node, x, before) if x in constants else self._add(x, before)

    def _follow_reader(self, reader: Node, value: Value, axis: int) -> None:
        if (layer := self.layers.get(reader)) is not None:
            require(layer.data is value and layer.axis == axis, "its channels lie elsewhere")
            self.web.sinks.append(layer)
        elif isinstance(reader.op, ops.Mul):
            is_gate = reader.output in self._axes and value.used_once and all(x.tensor is None for x in reader.operands)
            require(is_gate and sum(x in self._axes for x in reader.operands) == 1, "it would square the factor")
        elif not isinstance(reader.op, Shape):
            carried, axes = _carried(reader)
            require(
                axis in axes and value in carried and not any(x.used for x in reader.outputs[1:]), "it mixes channels"
            )
            self._add(reader.output, axes[axis])


def _carried(node: Node) -> tuple[Iterable[Value], dict[int, int]]:
    """The operands whose positive factors pass to the result, and for which axes, with where each of those goes."""
    op = node.op
    require(node.operands and node.pure, "it makes something new")
    x, result = node.operands[0], node.output
    axes = range(-x.rank, 0)
    if isinstance(op, ops.Add | ops.Sub):
        return node.operands, {axis: axis for axis in range(-result.rank, 0)}
    if isinstance(op, ops.Relu | ops.LeakyRelu):
        return [x], {axis: axis for axis in axes}
    if isinstance(op, MaxPool | AveragePool):
        return [x], {(axis := op.channel_axis(x.rank) - x.rank): axis}
    if isinstance(op, Transpose):
        return [x], {old - x.rank: new - x.rank for new, old in enumerate(op.perm)}
    if isinstance(op, ReduceMean):
        left = [axis for axis in axes if axis + x.rank not in op.axes_for(x.rank)]
        return [x], {axis: axis if op.keepdims else place - len(left) for place, axis in enumerate(left)}
    if isinstance(op, Pad) and (len(node.operands) < 3 or node.operands[2] is None or node.operands[2].item() == 0):
        return [x], {axis: axis for axis, pads in zip(axes, amounts(node.operands[1]), strict=True) if pads == (0, 0)}
    require(isinstance(op, Reshaping), "a factor does not pass it")
    old, new = (max((axis for axis in range(-y.rank, 0) if y.dims[axis] != 1), default=0) for y in (x, result))
    return [x], {old: new} if old and new and x.dims[old] == result.dims[new] else {}


def rescale(web: Web, factors: Array) -> None:
    """The new weights are computed only as they are read."""
    for layer in web.sinks:
        _multiply(layer.node, layer.node.operands[1], _spread(layer, factors, is_output=False))
    for layer in web.sources:
        _multiply(layer.node, layer.node.operands[1], _spread(layer, 1 / factors, is_output=True))
    for node, constant, axis in web.constants:
        _multiply(node, constant, (1 / factors).reshape(-1, *[1] * (-1 - axis)))


def _spread(layer: Layer, factors: Array, is_output: bool) -> Array:
    if isinstance(layer, Convolution):
        return (layer.op.per_output if is_output else layer.op.per_input)(factors, layer.shape)
    assert isinstance(layer, Dense)
    return factors if is_output != layer.is_transposed else factors[:, None]


def _multiply(node: Node, constant: Value, factors: Array) -> None:
    with Edit(node.graph, node, "balance") as b:
        b.is_proven = True
        uses = [(node, position) for position, x in enumerate(node.inputs) if x is constant]
        b.redirect(constant, b(ops.Mul, constant, factors.astype(np.float32)), uses)
