"""Giving a copy of the model the forms of a plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ir.tensor import Array, Tensor
from gir.ops import elementwise as ops
from gir.ops.base import Op
from gir.ops.convolution import Weights as Filter
from gir.ops.elementwise.base import emit_natively
from gir.ops.indexing import Concat
from gir.ops.layers import Dense
from gir.ops.linalg import Gemm, MatMul
from gir.ops.quantization import Dequantize, DynamicQuantize, IntegerProduct, Quantize
from gir.ops.quantized import Levels
from gir.ops.reduction import ReduceMax
from gir.ops.shapes import Transpose
from gir.options import Options
from gir.passes.manager.context import Context
from gir.passes.prune import remove_unneeded
from gir.passes.quantize.integers import fuse_integers
from gir.passes.quantize.layers import Convolution, Layer
from gir.passes.quantize.ranges import Grid
from gir.passes.quantize.spool import Spooled
from gir.passes.quantize.stored import Stored, StoredLayer
from gir.passes.quantize.study import Study
from gir.passes.quantize.weights import Weights
from gir.rewrite.edit import Edit
from gir.targets.integers import Form

_SINGLE = dtypes.float32


def write(study: Study, forms: Mapping[Node, Form]) -> Model:
    writer = _Writer(study)
    for node in (node for graph in study.model.graph.walk() for node in graph.sorted()):
        if forms.get(node, Form.FLOAT) is not Form.FLOAT:
            writer.rewrite(node, forms[node])
    writer.shield()
    remove_unneeded(writer.model)
    if study.scheme.has_operators:
        fuse_integers(Context(writer.model, Options()))
    return writer.model


class _Writer:
    def __init__(self, study: Study) -> None:
        self.study, self.scheme, self.model = study, study.scheme, study.model.copy()
        self._twins = dict(zip(study.model.nodes(), self.model.nodes(), strict=True))
        self._grids = study.regions.grids
        self._made: dict[Hashable, Any] = {}  # What several layers can read.
        self._integers: set[Node] = set()  # What stands for the `INTEGER` nodes.
        self._rounded: set[Value] = set()  # Their results.

    def rewrite(self, original: Node, form: Form) -> None:
        node, layer = self._twins[original], self.study.layers.get(original)
        with _editing(node) as b:
            if layer is None:
                old = new = node.output
                for was, x in dict(zip(original.operands, node.operands, strict=True)).items():
                    if was in self._grids and (rounded := self._on_grid(b, x, self._grids[was])) is not x:
                        b.redirect(x, rounded, [use for use in x.uses if use[0] is node])
            else:
                old = self._twin(layer.result)
                new = ops.as_dtype(b, self._layer(b, layer, form), old.dtype)
                b.replace(old, new)
        if form is Form.INTEGER:
            self._integers.update([node, *(added for added in b.added if not isinstance(added.op, Quantize))])
            member = self.study.regions.members[original]
            result = new if member.result is member.before_clip else self._twin(member.result)
            grid = self._grids[member.result]
            is_implied = grid.ends[0] == 0 and grid.ends[1] <= member.ceiling * (1 + 1e-6)
            with _editing(result.node) as b:
                b.replace(result, rounded := _round_trip(b, new if is_implied else result, grid))
            self._rounded.add(rounded)

    def shield(self) -> None:
        """Keep the runtime's optimizer from undoing the plan."""
        scheme = self.scheme
        for node in [node for node in self.model.nodes() if node.inputs and node not in self._integers]:
            if isinstance(node.op, Quantize) and (source := node.operands[0].node) not in self._integers:
                self._separate(node, {*node.operands[:1]} if scheme.would_quantize_before(source) else set())
            if scheme.would_quantize_after(node):
                self._separate(node, self._rounded.intersection(node.operands))
            if isinstance(node.op, ops.Add) and scheme.would_misfuse(node):
                with _editing(node) as b:
                    b.replace(node.output, b(ops.AddN, *node.operands))

    def _separate(self, reader: Node, values: Collection[Value]) -> None:
        for x in (x for x in dict.fromkeys(reader.inputs) if x and x in values):
            with _editing(reader) as b:
                copy = self._once(b, (x, ops.AddN), partial(emit_natively, b, ops.AddN(), x))[0]
                b.redirect(x, copy, [(reader, position) for position, y in enumerate(reader.inputs) if y is x])

    def _twin(self, value: Value) -> Value:
        return self._twins[value.node].outputs[value.index]

    def _once(self, b: Edit, key: Hashable, make: Callable[[], Any]) -> Any:
        if (b.graph, key) not in self._made:
            self._made[b.graph, key] = make()
        return self._made[b.graph, key]

    def _on_grid(self, b: Edit, x: Value, grid: Grid) -> Any:
        if x in self._rounded and x.node.graph is b.graph:
            return x
        return self._once(b, (x, grid), lambda: _round_trip(b, x, grid))

    def _layer(self, b: Edit, layer: Layer, form: Form) -> Value:
        weights, bias = self.study.rounder.weights(layer, form), layer.bias()
        if layer.kind == "table":
            return self._lookup(b, layer, weights, b.root.operands[1])
        if weights.drift is not None:
            bias = weights.drift if bias is None else bias + weights.drift
        x, divisors = b.root.operands[0], self.study.evidence.divisors.get(layer.node)
        if x.dtype is not _SINGLE:
            x = self._once(b, (x, _SINGLE), lambda: b(ops.Cast(_SINGLE), x))
        if divisors is not None and form is not Form.STORED:
            x = self._once(b, (x, id(divisors)), lambda: b(ops.Mul, x, 1 / divisors))
        if form in (Form.DYNAMIC, Form.ROWS) and self.scheme.has_operators:
            return self._hybrid(b, layer, weights, x, bias)
        if form in (Form.DYNAMIC, Form.ROWS):
            return _biased(b, self._dynamic_product(b, layer, weights, x, form), bias)
        w = self._widened(b, layer, weights, divisors) if form is Form.STORED else self._dequantized(b, layer, weights)
        added: Value | Array | None = bias
        if form in (Form.STATIC, Form.INTEGER):
            grid = self.study.static_grids[layer.node] if form is Form.STATIC else self._grids[layer.data]
            x = (
                self._on_grid(b, x, grid)
                if form is Form.INTEGER
                else self._once(b, (grid, x), lambda: _round_trip(b, x, grid))
            )
            takes_bias = isinstance(layer, Convolution) or len(x.shape or ()) == 2 or form is Form.INTEGER
            if bias is not None and self.scheme.integer_bias and takes_bias:
                added = _in_units(b, bias, weights.scales().reshape(-1) * np.float32(grid.scale))
        if isinstance(layer, Convolution):
            op = (
                layer.op.replace(weights=Filter.HWIO, groups=layer.groups)
                if layer.op.weights is Filter.HWIM
                else layer.op
            )
            return b(op, x, w, added)
        is_static_matrix = form in (Form.STATIC, Form.INTEGER) and len(x.shape or ()) == 2
        return b(Gemm, x, w, added) if is_static_matrix and added is not None else _biased(b, b(MatMul, x, w), added)

    def _stored(self, layer: Layer, spooled: Spooled, dtype: DType) -> Value:
        """A constant beside the float weights, where all layers that shared those can read it."""
        if (key := (spooled.spool, spooled.start)) not in self._made:
            source = self._twin(layer.source)
            with _editing(source.node) as b:
                b.keep(constant := b.adopt(b.constant(_tensor(spooled, dtype))), f"{source.name}/{dtype}", exact=False)
            self._made[key] = constant
        return self._made[key]  # type: ignore[no-any-return]

    def _levels(self, b: Edit, layer: Layer, weights: Weights) -> Value:
        levels = self._stored(layer, weights.levels, dtypes.uint4 if weights.precision.bits == 4 else dtypes.int8)
        if weights.is_table and self.scheme.has_operators:  # Those take the weights as the table has them again.
            return b(Transpose((1, 0)), levels)
        return emit_natively(b, Transpose((1, 0)), levels)[0] if weights.is_table else levels

    def _dequantized(self, b: Edit, layer: Layer, weights: Weights) -> Value:
        levels = self._levels(b, layer, weights)
        if block := weights.precision.block:
            zeros = weights.zeros and self._stored(layer, weights.zeros, dtypes.uint4)
            return b(Dequantize(_SINGLE, 0, block), levels, self._stored(layer, weights.scales, _SINGLE), zeros)
        scales = weights.scales().reshape(-1)
        return b(Dequantize(_SINGLE, layer.output_axis), levels, scales, np.zeros(len(scales), np.int8))

    def _widened(self, b: Edit, layer: Layer, weights: Weights, divisors: Array | None) -> Value:
        """A runtime folds these nodes as it loads the model, which it never does to a `Dequantize`."""
        levels = self._levels(b, layer, weights)
        factors = [weights.scales().reshape(-1, *[1] * (levels.rank - 1 - layer.output_axis))]
        w = emit_natively(b, ops.Cast(_SINGLE), levels)[0]
        for factor in factors if divisors is None else [*factors, 1 / divisors[:, None]]:
            w = emit_natively(b, ops.Mul(), w, b.constant(factor))[0]
        return w

    def _hybrid(self, b: Edit, layer: Layer, weights: Weights, x: Value, bias: Array | None) -> Value:
        levels = self._levels(b, layer, weights)
        if isinstance(layer, Convolution):
            op: Op = layer.op
        else:
            op, levels = Dense(keeps_rank=x.shape is None or x.rank != 2), b(Transpose((1, 0)), levels)
        return StoredLayer(op, x, Stored(levels, Levels.of(weights.scales(), 0)), 0, bias).as_hybrid(b)

    def _dynamic_product(self, b: Edit, layer: Layer, weights: Weights, x: Value, form: Form) -> Value:
        def quantized() -> tuple[Value | None, list[Value]]:
            if form is Form.DYNAMIC:
                return None, b.results(DynamicQuantize, x)
            peaks = b(ops.Maximum, b(ReduceMax.over(x, [-1], True), b(ops.Abs, x)), 1e-30)
            return peaks, b.results(DynamicQuantize, b(ops.Div, x, peaks))

        peaks, (levels, scale, zero) = self._once(b, (x, form), quantized)
        sums = b(ops.Cast(_SINGLE), b(IntegerProduct(MatMul()), levels, self._levels(b, layer, weights), zero))
        product = b(ops.Mul, sums, b(ops.Mul, scale, weights.scales().reshape(-1)))
        return product if peaks is None else b(ops.Mul, product, peaks)

    def _lookup(self, b: Edit, layer: Layer, weights: Weights, indices: Value) -> Value:
        """Only the rows that are read are widened."""
        gather = layer.node.op
        scales = b(gather, self._stored(layer, weights.scales, _SINGLE), indices)
        if weights.zeros is None:
            rows = b(gather, self._stored(layer, weights.levels, dtypes.int8), indices)
            return b(ops.Mul, b(ops.Cast(_SINGLE), rows), scales)
        # Gather takes no 4-bit type, so a byte holds a weight from each half of its row.
        levels, half = weights.levels, layer.depth // 2

        def packed() -> Array:
            both = levels()
            return np.asarray(both[:, :half] | both[:, half:] << 4)

        table = self._once(
            b, levels.start, lambda: b.adopt(b.constant(Tensor(dtypes.uint8, (layer.width, half), packed)))
        )
        both = b(ops.Cast(_SINGLE), b(gather, table, indices))
        high = b(ops.Floor, b(ops.Mul, both, 1 / 16))
        rows = b(ops.Cast(dtypes.uint8), b(Concat(-1), b(ops.Sub, both, b(ops.Mul, high, 16)), high))
        zeros = b(gather, self._stored(layer, weights.zeros, dtypes.uint8), indices)
        return b(Dequantize(_SINGLE, -1, weights.precision.block), rows, scales, zeros)


def _editing(node: Node) -> Edit:
    edit = Edit(node.graph, node, "quantize", lowering=True)
    edit.is_proven = True  # New nodes read only what the old ones did.
    return edit


def _tensor(spooled: Spooled, dtype: DType) -> Tensor:
    return Tensor(dtype, spooled.shape, lambda: spooled().view(dtype.numpy))


def _round_trip(b: Edit, x: Value, grid: Grid) -> Value:
    scale, zero = b.constant(grid.scale, _SINGLE), b.constant(grid.zero, grid.dtype)
    return b(Dequantize(_SINGLE), b(Quantize(grid.dtype), x, scale, zero), scale, zero)


def _in_units(b: Edit, bias: Array, units: Array) -> Value:
    limit = np.iinfo(np.int32).max
    counts = np.clip(np.rint(bias.astype(np.float64) / units), -limit, limit).astype(np.int32)
    return b(Dequantize(_SINGLE, 0), counts, units)


def _biased(b: Edit, product: Value, bias: Value | Array | None) -> Value:
    return product if bias is None else b(ops.Add, product, bias)
