"""Transforms that trade the precision of weights for a smaller download."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import GirError, require
from gir.ir.node import Value
from gir.ir.tensor import Array, Tensor
from gir.ops.fake_quantization import RangeDequantize
from gir.ops.quantization import Dequantize
from gir.ops.sources import Constant
from gir.ops.state import Variable
from gir.passes.manager.context import Context
from gir.passes.manager.registry import graph_pass
from gir.rewrite.edit import Edit

_BLOCK = 1 << 18
_FEWEST_ROUNDED = 16


class Span(NamedTuple):
    """The floats that 256 levels stand for."""

    low: float
    high: float

    @classmethod
    def covering(cls, tensor: Tensor) -> Self:
        """The least range that holds the values and zero."""
        low, high = _extremes(tensor)
        low, high = min(low, 0.0), max(high, 0.0)
        return cls(low, high if high > low else 1.0)

    @property
    def zero_point(self) -> int:
        return int(-_round_half_away(np.array(self.low * (255 / (self.high - self.low)))))

    def quantize(self, tensor: Tensor, dtype: DType) -> Tensor:
        """The nearest levels, as TensorFlow's MIN_FIRST mode numbers them."""
        scale, zero_point = 255 / (self.high - self.low), self.zero_point
        return _mapped(tensor, dtype, lambda x: np.clip(_round_half_away(x.astype(float) * scale) + zero_point, 0, 255))


def _round_half_away(x: Array) -> Array:
    rounded: Array = np.trunc(x + np.copysign(0.5, x))
    return rounded


def _extremes(tensor: Tensor) -> tuple[float, float]:
    require(tensor.size, "it is empty")
    array = tensor.numpy()
    low, high = float(array.min()), float(array.max())
    require(high - low <= float(np.finfo(np.float32).max), "its range is not finite")
    return low, high


def _mapped(tensor: Tensor, dtype: DType, function: Callable[[Array], Array]) -> Tensor:
    """An elementwise function of a tensor, computed in blocks when it is written."""

    def compute() -> Array:
        source, result = tensor.numpy().reshape(-1), np.empty(tensor.size, dtype.numpy)
        for start in range(0, tensor.size, _BLOCK):
            result[start : start + _BLOCK] = function(source[start : start + _BLOCK])
        return result

    return Tensor(dtype, tensor.shape, compute)


def _weights(context: Context, name: str, fewest: int) -> list[tuple[Value, Tensor]]:
    """The float32 constants with so many elements, except any that is stored as a short list."""
    model = context.model
    constants = (node for node in model.nodes() if node.op_type in model.dialect.idle_op_types)
    found = [
        (node.output, tensor)
        for node in constants
        if isinstance(node.op, Constant) and (tensor := node.output.tensor) and tensor.dtype is dtypes.float32
        if fewest <= tensor.size < tensor.stored_bytes
    ]
    if any(isinstance(node.op, Variable) and node.op.holds.dtype is dtypes.float32 for node in model.graph.nodes):
        advice = "freeze the model first, with `freeze` in the script or `gir freeze`"
        if not found:
            raise GirError(f"the model's weights are variables, and {name} works on constants; {advice}")
        context.note(f"{name} left the variables as they are; {advice}")
    elif not found:
        context.note(f"{name} found no float32 constant of {fewest} or more elements")
    return found


@graph_pass()
def quantize_weights(context: Context, *, minimum_size: int = 1024) -> None:
    """Store each float32 constant of at least `minimum_size` elements in eight bits, with a node that restores it."""
    dequantized = _by_range if RangeDequantize in context.model.dialect.emitters else _by_scale
    excuse = "quantize_weights left some weights alone"
    for value, tensor in _weights(context, "quantize_weights", minimum_size):
        with context.attempt(Edit(value.node.graph, value.node, "quantize_weights"), excuse) as edit:
            edit.replace(value, dequantized(edit, value.name, tensor, Span.covering(tensor)))


def named_constant(b: Edit, name: str, data: Tensor | float, dtype: DType = dtypes.float32) -> Value:
    value = b.adopt(b.constant(data, dtype))
    b.keep(value, name, exact=False)
    return value


def _by_range(b: Edit, name: str, tensor: Tensor, span: Span) -> Value:
    levels = named_constant(b, f"{name}_quantized_const", span.quantize(tensor, dtypes.quint8))
    low = named_constant(b, f"{name}_quantized_min", span.low)
    high = named_constant(b, f"{name}_quantized_max", span.high)
    return b(RangeDequantize("MIN_FIRST"), levels, low, high)


def _by_scale(b: Edit, name: str, tensor: Tensor, span: Span) -> Value:
    levels = named_constant(b, f"{name}_quantized_const", span.quantize(tensor, dtypes.uint8))
    scale = named_constant(b, f"{name}_quantized_scale", (span.high - span.low) / 255)
    zero_point = named_constant(b, f"{name}_quantized_zero_point", span.zero_point, dtypes.uint8)
    return b(Dequantize(dtypes.float32), levels, scale, zero_point)


@graph_pass()
def round_weights(context: Context, *, num_steps: int = 256) -> None:
    """Snap each float32 constant of 16 or more elements to `num_steps` values, so that the file compresses better."""
    if num_steps < 1:
        raise GirError(f"round_weights needs a num_steps of at least 1, not {num_steps}")
    for value, tensor in _weights(context, "round_weights", _FEWEST_ROUNDED):
        with context.attempt(Edit(value.node.graph, value.node, "round_weights")) as edit:
            edit.replace(value, _rounded(tensor, num_steps))


def _rounded(tensor: Tensor, steps: int) -> Tensor:
    low, high = map(np.float32, _extremes(tensor))
    width = (high - low) / np.float32(steps)
    require(width > 0, "it has only one value")
    last = np.float32(steps - 1)
    return _mapped(tensor, tensor.dtype, lambda x: low + width * (np.minimum(np.floor((x - low) / width), last) + 0.5))
