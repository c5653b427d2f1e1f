"""Other spellings of quantized computation as floats between `Dequantize` and `Quantize`.

That is the one form from which a target's integer operators are made.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np

from gir import dtypes
from gir.errors import Decline, require
from gir.ir.graph import Graph
from gir.ir.model import Model
from gir.ir.node import Node, Value
from gir.ops.base import Op
from gir.ops.convolution import Conv
from gir.ops.elementwise import Add, Clip, Mul
from gir.ops.fake_quantization import FakeQuantize
from gir.ops.linalg import MatMul
from gir.ops.movement import Movement
from gir.ops.padding import DepthBlocks, Pad
from gir.ops.pooling import MaxPool
from gir.ops.quantization import Dequantize, Quantize, QuantizedProduct
from gir.ops.quantized import Levels, levels_of
from gir.ops.quantized_layers import QuantizedMean, QuantizedSoftmax, Requantized, ScaledIntegerProduct
from gir.ops.reduction import ReduceMean
from gir.rewrite.builder import Builder


def prescribes_integers(model: Model) -> bool:
    """Whether its layers say what integers they give. Those between `Dequantize` and `Quantize` leave that open."""
    return any(isinstance(node.op, QuantizedProduct | ScaledIntegerProduct) for node in model.nodes())


class Spelling:
    def __init__(self) -> None:
        self._is_trained: dict[Graph, bool] = {}

    def results(self, b: Builder, node: Node, operands: list[Any]) -> list[Value] | None:
        """None for a node that is to be translated as it is."""
        if _spell.dispatch(type(node.op)) is _spell.dispatch(Op):
            return None
        if isinstance(node.op, FakeQuantize) and not self._has_quantized_layers(node.graph):
            return None
        try:
            return _spell(node.op, b, *operands)
        except Decline:
            return None

    def _has_quantized_layers(self, graph: Graph) -> bool:
        """Without them no kernel is gained, for which it would be worth rounding ties in another way."""
        if graph not in self._is_trained:
            rounded = (node.operands[0] for node in graph.nodes if isinstance(node.op, FakeQuantize))
            self._is_trained[graph] = any(x.tensor is not None and x.rank > 1 for x in rounded)
        return self._is_trained[graph]


@singledispatch
def _spell(op: Op, b: Builder, *operands: Any) -> list[Value]:
    raise NotImplementedError


def _padded(operands: Sequence[Any], count: int) -> list[Any]:
    return [*operands, *[None] * count][:count]


def _real(b: Builder, x: Value, scale: Value, zero: Value | None, axis: int = 0) -> Value:
    return levels_of(Dequantize(dtypes.float32, axis), x, scale, zero).dequantize(b, x)


def _real_bias(bias: Value, x_scale: Value, w_scale: Value) -> Any:
    return (bias.array() * (x_scale.array().reshape(-1).astype(np.float64) * w_scale.array())).astype(np.float32)


@_spell.register
def _product(op: QuantizedProduct, b: Builder, *operands: Any) -> list[Value]:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = _padded(operands, 9)
    require(x_scale.array().size == scale.array().size == 1 and w_scale.rank < 2, "it has a scale for each row")
    layer = op.sums.product
    reals = [_real(b, x, x_scale, x_zero), _real(b, w, w_scale, w_zero, 0 if isinstance(layer, Conv) else -1)]
    return [b(Quantize(op.dtype), b(layer, *reals, *[_real_bias(bias, x_scale, w_scale)] if bias else ()), scale, zero)]


@_spell.register
def _scaled_product(op: ScaledIntegerProduct, b: Builder, *operands: Any) -> list[Value]:
    x, x_scale, x_zero, w, w_scale, w_zero, bias, scale, zero = _padded(operands, 9)
    require(x_scale.array().size == 1 and w_scale.rank < 2 and isinstance(op.product, MatMul), "it has other scales")
    y = b(op.product, _real(b, x, x_scale, x_zero), _real(b, w, w_scale, w_zero, -2 if op.product.transpose_b else -1))
    y = b(Add, y, _real_bias(bias, x_scale, w_scale)) if bias else y
    y = y if op.alpha == 1 else b(Mul, y, op.alpha)
    return [y if scale is None or zero is None else b(Quantize(zero.dtype), y, scale, zero)]


@_spell.register
def _requantized(op: Requantized, b: Builder, *operands: Any) -> list[Value]:
    return [op.replace(shifts_first=False).decompose(b, *operands)]


@_spell.register
def _mean(op: QuantizedMean, b: Builder, x: Value, x_scale: Value, x_zero: Value, *result: Value) -> list[Value]:
    return [b(Quantize(x.dtype), b(ReduceMean(op.axes, True), _real(b, x, x_scale, x_zero)), *result)]


@_spell.register
def _softmax(op: QuantizedSoftmax, b: Builder, x: Value, x_scale: Value, x_zero: Any, *result: Any) -> list[Value]:
    scale, zero = result
    whole = np.floor(1 / scale.array().reshape(()))
    require(whole >= 1, "it has no steps")
    return [b(Quantize(x.dtype), b(op.softmax, _real(b, x, x_scale, x_zero)), b.constant(1 / whole), zero)]


@_spell.register(Movement | MaxPool | DepthBlocks)
def _on_integers(op: Op, b: Builder, x: Any, *others: Any) -> list[Value]:
    """Between such operators, those that only pick elements are given the integers as they are."""
    require(x.dtype in (dtypes.int8, dtypes.uint8) and isinstance(x.op, Quantize), "it has no scale")
    levels = levels_of(x.op, *_padded(x.node.operands, 3))
    scale, zero = levels.grid
    require(1e-30 < scale < 1e30, "its scale is extreme")
    if isinstance(op, Pad) and op.mode == "constant":
        level = others[1].item() if len(others) > 1 and others[1] else 0
        others = others[0], b.constant(np.float32(level - zero) * np.float32(scale))
    reals = [levels.dequantize(b, each) if each and each.dtype is x.dtype else each for each in (x, *others)]
    return [levels.quantize(b, y, x.dtype) if y.dtype.is_float else y for y in b.results(op, *reals)]


@_spell.register
def _fake(op: FakeQuantize, b: Builder, x: Value, low: Value, high: Value) -> list[Value]:
    require(op.bits <= 8 and x.dtype is dtypes.float32, "its levels do not fit a byte")
    first, last = int(op.narrow), 2**op.bits - 1
    scale = (high.array() - low.array()) / np.float32(last - first)
    require(np.all((scale > 1e-30) & (scale < 1e30)), "its range is empty")
    zero = np.floor(np.clip(first - low.array() / scale, first, last) + np.float32(0.5))
    levels = Levels.of(scale, zero - 128, x.rank - 1 if scale.size > 1 else 0)
    if x.tensor is not None:
        steps = np.rint(op.evaluate(x.array(), low.array(), high.array()) / scale)
        return [levels.dequantize(b, b.constant((steps + zero - 128).astype(np.int8)))]
    require(scale.size == 1, "it has a range for each channel")
    if (first, last) != (0, 255):
        x = b(Clip, x, *(float(((end - zero) * scale).item()) for end in (first, last)))
    return [levels.dequantize(b, levels.quantize(b, x, dtypes.int8))]
