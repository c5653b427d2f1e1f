"""What the samples show of a float model, in memory that does not grow with their number."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ir.tensor import Array
from gir.ops.convolution import Conv
from gir.ops.linalg import Product
from gir.passes.quantize.layers import Layer
from gir.passes.quantize.running import Foreign, Runner
from gir.passes.quantize.spool import Spool, Spooled

_SLOTS = 24  # Later samples share the slots of earlier ones.
_ROWS = {"product": 3072, "convolution": 2048}  # About so many are enough for a layer's moments.
_FEWEST_ROWS_A_RUN = 64
_WAITING_ROWS = 1280
_BLOCKS = (256, 768)  # The least and the most inputs of a layer whose correlations are kept together.
_ROWS_PER_INPUT = 2


class Site(NamedTuple):
    """A tensor, and the axis of its channels from the end. With None it is one channel."""

    value: Value
    axis: int | None

    def by_channel(self, x: Array) -> Array:
        """As [before, channels, after]."""
        if self.axis is None:
            return x.reshape(1, 1, x.size)
        return x.reshape(math.prod(x.shape[: self.axis]), x.shape[self.axis], math.prod(x.shape[self.axis :][1:]))


class Extremes:
    """The least and the greatest element of each channel in each sample, with 0 between them."""

    def __init__(self) -> None:
        self._slots: list[Array] = []
        self.count = self.elements = 0

    @staticmethod
    def of(x: Array) -> Array:
        return np.stack([x.min((0, 2), initial=0), x.max((0, 2), initial=0)]).astype(np.float32)

    def add(self, found: Array, elements: int) -> None:
        self.elements += elements
        if self.count < _SLOTS:
            self._slots.append(found)
        else:
            low, high = self._slots[self.count % _SLOTS]
            np.minimum(low, found[0], out=low)
            np.maximum(high, found[1], out=high)
        self.count += 1

    @property
    def bounds(self) -> Array:
        """[low or high, samples, channels]."""
        return np.stack(self._slots, 1)


class Moments:
    """The sums of a layer's rows, and of their outer products within blocks of inputs. Those wait on disk."""

    def __init__(self, layer: Layer, rows: int, spool: Spool) -> None:
        """About so many `rows` will come. More inputs than they can tell apart would only cost time."""
        parts = math.ceil(layer.depth / np.clip(rows // _ROWS_PER_INPUT, *_BLOCKS))
        self.groups, self.depth, self.block = layer.groups, layer.depth, math.ceil(layer.depth / parts)
        self.count, self._spool = 0, spool
        self.sums, self.squares = np.zeros((2, layer.groups * layer.depth))
        self._products: Spooled | None = None
        self._queue, self._waiting = spool.reserve((_WAITING_ROWS, len(self.sums)), np.dtype(np.float32)), 0

    def in_blocks(self, x: Array, fill: float = 0) -> Array:
        """[groups, depth, ...] as [blocks, block, ...]."""
        if extra := -self.depth % self.block:
            x = np.pad(x, [(0, 0), (0, extra)] + [(0, 0)] * (x.ndim - 2), constant_values=fill)
        return x.reshape(x.shape[0] * x.shape[1] // self.block, self.block, *x.shape[2:])

    def from_blocks(self, x: Array) -> Array:
        return x.reshape(self.groups, -1, *x.shape[2:])[:, : self.depth]

    def add(self, rows: Array) -> None:
        """Rows wait until there are enough for an efficient product."""
        self.sums += rows.sum(0)
        self.squares += np.einsum("rk,rk->k", rows, rows)
        self.count += len(rows)
        if (stop := self._waiting + len(rows)) <= _WAITING_ROWS:
            self._spool.put(rows, self._queue.rows(self._waiting, stop))
            self._waiting = stop
        else:
            self._products = self._spool.put(self._all_products(rows), self._products)
            self._waiting = 0

    def _all_products(self, *more: Array) -> Array:
        rows = np.concatenate([self._queue.rows(0, self._waiting)(), *more])
        blocks = self.in_blocks(rows.T.reshape(self.groups, self.depth, len(rows)))
        products: Array = blocks @ blocks.swapaxes(1, 2)
        if self._products is not None:
            products += self._products()
        return products

    @property
    def mean(self) -> Array:
        """[groups, depth]."""
        return (self.sums / self.count).astype(np.float32).reshape(self.groups, -1)

    @property
    def mean_square(self) -> Array:
        return (self.squares / self.count).astype(np.float32).reshape(self.groups, -1)

    def mean_products(self) -> Array:
        products = self._all_products()
        products /= self.count
        return products


class Calibration(Runner):
    """Watches the sites and the layers as the model runs, and counts every node's work."""

    def __init__(
        self, model: Model, foreign: Foreign | None, sites: Iterable[Site], layers: Mapping[Node, Layer], samples: int
    ) -> None:
        """Moments are gathered for so many `samples` to come, or not at all if that is 0."""
        super().__init__(model, foreign)
        self.extremes: dict[Site, Extremes] = {}
        self.moments: dict[Hashable, Moments] = {}
        self.lookups: dict[Node, Array] = {}  # How often each row of a table was read.
        self.calls: defaultdict[Node, int] = defaultdict(int)
        self.elements: defaultdict[Node, float] = defaultdict(
            float
        )  # Of its largest tensor or, for a layer, its result.
        self.flops: defaultdict[Node, float] = defaultdict(float)  # Of a product or a convolution that is no `Layer`.
        self.energies: defaultdict[Node, float] = defaultdict(
            float
        )  # The mean square of a layer's data, for each call.
        self._layers, self._samples = layers, samples
        self._gatherers = {layer.patches: layer for layer in reversed([*layers.values()]) if layer.kind != "table"}
        self._spool, self._rng = Spool(), np.random.default_rng(0)
        self._sites: defaultdict[Value, list[Site]] = defaultdict(list)
        for site in dict.fromkeys(sites):
            self._sites[site.value].append(site)

    def step(self, node: Node, operands: list[list[Any]]) -> list[list[Any]]:
        results = super().step(node, operands)
        self.calls[node] += len(results)
        for position, value in enumerate(node.operands):
            if value in self._sites and _comes_from_outside(value):
                self._watch(value, [arrays[position] for arrays in operands])
        for position, value in enumerate(node.outputs):
            if value in self._sites:
                self._watch(value, [arrays[position] for arrays in results])
        layer = self._layers.get(node)
        for arrays, made in zip(operands, results, strict=True):
            computed = (x for x, value in zip(arrays, node.operands, strict=False) if value and value.tensor is None)
            tensors = made[:1] if layer else (*made, *computed)
            self.elements[node] += max((getattr(x, "size", 0) for x in tensors), default=0)
            if layer is None and isinstance(node.op, Product):
                self.flops[node] += 2 * made[0].size * arrays[0].shape[-2 if node.op.transpose_a else -1]
            elif layer is None and isinstance(node.op, Conv):
                self.flops[node] += 2 * made[0].size * arrays[1].size / node.op.filter_dims(arrays[1].shape)[0]
            elif layer and layer.kind != "table" and (layer.is_shared or not self._samples) and arrays[0].size:
                self.energies[node] += float(np.square(arrays[0], dtype=np.float64).mean())
        if layer is not None and layer.kind == "table":
            rows = np.concatenate([arrays[1].reshape(-1) for arrays in operands]).astype(np.intp) % layer.width
            self.lookups[node] = self.lookups.get(node, 0) + np.bincount(rows, minlength=layer.width)
        elif layer is not None and self._samples and self._gatherers[layer.patches] is layer:
            self._gather(layer, [arrays[0] for arrays in operands if arrays[0].size])
        return results

    def _watch(self, value: Value, arrays: list[Array]) -> None:
        for site in self._sites[value]:
            extremes = self.extremes.setdefault(site, Extremes())
            found = self.each(lambda row: Extremes.of(*row), [[site.by_channel(x)] for x in arrays])
            for own, x in zip(found, arrays, strict=True):
                extremes.add(own, x.size)

    def _gather(self, layer: Layer, data: list[Array]) -> None:
        most = max(math.ceil(_ROWS[layer.kind] / self._samples), _FEWEST_ROWS_A_RUN)
        runs = [[x, most, rng] for x, rng in zip(data, self._rng.spawn(len(data)), strict=True)]
        if parts := self.each(lambda run: layer.rows(*run).astype(np.float32, copy=False), runs):
            if layer.patches not in self.moments:
                self.moments[layer.patches] = Moments(layer, len(parts[0]) * self._samples, self._spool)
            with np.errstate(all="ignore"):
                self.moments[layer.patches].add(np.concatenate(parts))


def _comes_from_outside(value: Value) -> bool:
    """Whether no step makes it, so that it must be watched as it is read."""
    return not value.node.inputs or bool(value.op.bodies) or value in value.node.graph.inputs
