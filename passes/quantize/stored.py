"""The integers that a float value is made from, and operators that compute on those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gir import dtypes
from gir.dtypes import DType
from gir.errors import known, require
from gir.ir.node import Node, Value
from gir.ir.tensor import Array, Tensor
from gir.ops.base import Op
from gir.ops.convolution import Conv, Convolution, ConvTranspose, Weights
from gir.ops.elementwise.base import emit_natively
from gir.ops.layers import Activated, Dense, unactivated
from gir.ops.linalg import Gemm, MatMul
from gir.ops.quantization import Dequantize
from gir.ops.quantized import Levels, Quantized, levels_of
from gir.ops.shapes import Transpose
from gir.ops.sources import Identity
from gir.rewrite.builder import Builder

BYTES = (dtypes.int8, dtypes.uint8)


class Stored(NamedTuple):
    integers: Value
    levels: Levels

    @staticmethod
    def behind(x: Value) -> Stored:
        require(isinstance(x.op, Dequantize), "it reads floats")
        levels, integers = levels_at(x.node), x.node.operands[0]
        require(integers.dtype in BYTES, f"it reads {integers.dtype}")
        return Stored(integers, levels)

    def real(self, b: Builder) -> Value:
        return self.levels.dequantize(b, self.integers)

    def requantized(self, b: Builder, levels: Levels, dtype: DType) -> Value:
        require(levels.scale.size == self.levels.scale.size == 1, "it has a scale for each channel")
        if dtype is self.integers.dtype and levels.grid == self.levels.grid:
            return self.integers
        return compute(b, Identity(), [self], [levels], [dtype])[0]

    def as_type(self, b: Builder, dtype: DType) -> Stored:
        """The same real numbers, in the other 8-bit type."""
        if dtype is self.integers.dtype:
            return self
        levels = self.levels.retyped(self.integers.dtype, dtype)
        if (tensor := self.integers.tensor) is None:
            return Stored(self.requantized(b, levels, dtype), levels)
        flipped = Tensor(dtype, tensor.shape, lambda: (tensor.numpy().view(np.uint8) ^ 128).view(dtype.numpy))
        return Stored(b.constant(flipped), levels)

    def along_axis(self, vector: Array) -> Array:
        """A number for each scale, arranged to broadcast against the integers."""
        return vector.reshape(-1, *[1] * (self.integers.rank - 1 - self.levels.axis) if vector.size > 1 else ())

    def centred(self) -> Array | None:
        """A constant's steps from its zero, if those fit int8."""
        array, zero = self.integers.array(), self.levels.zero.numpy()
        if array.dtype == np.int8 and not zero.any():
            return array
        steps = array - self.along_axis(zero.astype(np.int16))
        return steps.astype(np.int8) if steps.min(initial=0) >= -128 and steps.max(initial=0) <= 127 else None

    def symmetric(self, b: Builder) -> Stored:
        steps = known(self.centred(), "a form of its weights with no zero point")
        is_own = steps is self.integers.array()
        levels = Levels.of(self.levels.scale.numpy(), 0, self.levels.axis)
        return Stored(self.integers if is_own else b.constant(steps), levels)


def levels_at(node: Node) -> Levels:
    """Of a `Quantize` or a `Dequantize`."""
    x, scale, zero = (*node.operands, None)[:3]
    levels = levels_of(node.op, x, scale, zero)  # type: ignore[arg-type]
    scales = levels.scale.numpy()
    require(np.all((scales > 1e-30) & (scales < 1e30)), "a scale is extreme, or not positive")
    return levels


def real_constant(x: Value) -> Array:
    if isinstance(x.op, Dequantize):
        return x.op.evaluate(*(operand and operand.array() for operand in x.node.operands))  # type: ignore[no-any-return]
    return x.array()


def compute(
    b: Builder, op: Op, operands: Sequence[Any], results: Sequence[Levels | None], types: Sequence[DType]
) -> list[Value]:
    """The target's own operator, on operands of which some are `Stored`."""
    levels = tuple(x.levels if isinstance(x, Stored) else None for x in operands)
    values = b.as_values([x.integers if isinstance(x, Stored) else x for x in operands])
    b.lowering, was_lowering = True, b.lowering
    try:
        return emit_natively(b, Quantized(op, levels, tuple(results), tuple(types)), *values)
    finally:
        b.lowering = was_lowering


class StoredLayer(NamedTuple):
    """A convolution or a product whose weights are constant integers, and whose channels come last."""

    op: Op  # Perhaps `Activated`.
    data: Value
    weights: Stored
    axis: int  # Of the weights, along which the outputs lie.
    bias: Array | None
    others: Sequence[Value | None] = ()

    @staticmethod
    def at(b: Builder, node: Node) -> StoredLayer:
        op = unactivated(node.op)
        require(has_stored_weights(node), "its weights are not constant integers")
        (x, w), (bias, *others) = node.operands[:2], node.operands[2:] or [None]
        weights, axis = Stored.behind(w), 0
        if isinstance(op, Convolution):
            require(op.channels_last and op.weights in (Weights.OHWI, Weights.IHWO), "it has no integer kernel")
            axis = op.weights.axes(op.rank).index(int(isinstance(op, ConvTranspose)))
        elif isinstance(op, Gemm | MatMul):
            is_plain = not isinstance(op, Gemm) or op.alpha == op.beta == 1
            require(is_plain and not op.transpose_a and w.rank == 2 <= x.rank, "it is no product of rows by a matrix")
            if not op.transpose_b:
                levels = weights.levels
                levels = levels._replace(axis=1 - levels.axis) if levels.scale.size > 1 else levels
                weights = Stored(b(Transpose((1, 0)), weights.integers), levels)
            op = Dense(keeps_rank=x.rank > 2)
        op = node.op.replace(op=op) if isinstance(node.op, Activated) else op
        return StoredLayer(op, x, weights, axis, bias and real_constant(bias), others)

    @property
    def outputs(self) -> int:
        return int(self.weights.integers.dims[self.axis])  # type: ignore[arg-type]

    def plus(self, addend: Array) -> StoredLayer:
        bias = np.broadcast_to(addend, self.outputs)
        return self._replace(bias=bias if self.bias is None else self.bias + bias)

    def times(self, factors: Array) -> StoredLayer:
        levels = self.weights.levels
        require(levels.scale.size == 1 or levels.axis == self.axis, "its scales are not for its outputs")
        require(np.all((factors > 1e-10) & (factors < 1e10)), "a factor is extreme, or not positive")
        levels = Levels.of(levels.scale.numpy() * factors, levels.zero.numpy(), self.axis)
        bias = None if self.bias is None else self.bias * factors
        return self._replace(weights=self.weights._replace(levels=levels), bias=bias)

    def in_floats(self, b: Builder) -> Value:
        return b(self.op, self.data, self.weights.real(b), self.bias, *self.others)

    def in_integers(self, b: Builder, levels: Levels, dtype: DType) -> Value:
        x = Stored.behind(self.data).as_type(b, dtype)
        w = self.weights.symmetric(b) if dtype is dtypes.int8 else self.weights.as_type(b, dtype)
        require(w.levels.scale.size in (1, self.outputs), "its scales are not for its outputs")
        units = w.levels.scale.numpy() * np.float32(x.levels.grid[0])
        bias = np.zeros(self.outputs) if self.bias is None else self.bias.astype(np.float64)
        require(np.all(units > 1e-35), "a scale is extreme")
        counts = np.rint(bias / units)
        # The sums start from the bias, and need room above it.
        fits = np.all(np.abs(counts) <= 1.5 * 2**30) and np.all(np.abs(counts * units - bias) <= levels.grid[0] / 2)
        require(fits, "its bias is no int32 in the units of its sums")
        added = Stored(b.constant(counts.astype(np.int32)), Levels.of(units, 0))
        return compute(b, self.op, [x, w, added, *self.others], [levels], [dtype])[0]

    def as_hybrid(self, b: Builder) -> Value:
        """The kernel rounds the data as it runs, over the range that it finds."""
        w, bias = self.weights.symmetric(b), np.zeros(self.outputs, np.float32) if self.bias is None else self.bias
        return compute(b, self.op, [self.data, w, bias], [None], [dtypes.float32])[0]


def has_stored_weights(node: Node) -> bool:
    op = unactivated(node.op)
    if not isinstance(op, Conv | ConvTranspose | Dense | Gemm | MatMul):
        return False
    w = node.operands[1]
    is_matrix = not isinstance(op, MatMul) or len(w.shape or ()) == 2
    return is_matrix and isinstance(w.op, Dequantize) and w.node.operands[0].tensor is not None
