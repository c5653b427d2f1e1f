"""Weights of a few bits, packed into bytes with the low bits first, and with a scale for each block of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.errors import require
from gir.ir.tensor import Array, Tensor
from gir.ir.types import Type, normalize_axis
from gir.ops import elementwise as ops
from gir.ops import vectors
from gir.ops.base import Lane, lanes_beside
from gir.ops.composed import Composed, plus, widened
from gir.ops.indexing import Gather
from gir.ops.linalg import MatMul
from gir.ops.padding import Pad
from gir.ops.quantization import Dequantize, in_whole_bytes
from gir.ops.reduction import ReduceMax
from gir.ops.shapes import Fill, Transpose, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

_SWAP = Transpose((1, 0))


def _fields(packed: Array, bits: int) -> Array:
    """The numbers in each byte, along a further axis."""
    return packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8((1 << bits) - 1)


def _unpacked(b: Builder, packed: Value, bits: int, length: int) -> Value:
    """The first so many numbers along the last axis, a byte each, looked up as the model runs."""
    if bits < 8:
        fields = b(Gather(0), _fields(np.arange(256, dtype=np.uint8), bits), b(ops.Cast(dtypes.int32), packed))
        leading = vectors.sizes_of(b, packed, range(packed.rank - 1))
        packed = vectors.reshape(b, fields, leading, b(ops.Mul, vectors.size_of(b, packed, -1), 8 // bits))
    return packed if packed.dims[-1] == length else vectors.take(b, packed, packed.rank - 1, 0, length)


def _middle(b: Builder, scale: Value, bits: int, dtype: DType) -> Value:
    """The zero points of unsigned numbers that are given none."""
    if (shape := scale.type.static_shape) is None:
        return b(Fill, vectors.shape_of(b, scale), b.constant(1 << bits - 1, dtype))
    return b.constant(Tensor(dtype, shape, lambda: np.full(shape, 1 << bits - 1, np.uint8).astype(dtype.numpy)))


class PackedMatMul(Composed):
    """x @ weights + bias, where the weights are [depth, columns] and are stored column by column.

    Operands: x, the weights, their scales, and optionally their zero points (packed alike, or floats), the block that
    each of the `depth` rows belongs to, and the bias.
    """

    depth: int
    columns: int
    bits: int
    block: int
    rounds_data: bool = False  # Each block of x is first rounded to 8 bits.

    def infer(self, x: Value, *others: Any) -> Type:
        return Type(x.dtype, x.shape and (*x.shape[:-1], self.columns))

    def flops(self, result: Value, x: Value, *others: Any) -> Dim:
        return sizes.product(result.dims) * (2 * self.depth + (others[-1] is not None))

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return lanes_beside([-1], x.rank)

    def decompose(self, b: Builder, x: Value, w: Value, scale: Value, zero: Any, groups: Any, bias: Any) -> Value:
        blocks = -(-self.depth // self.block)
        w, scale = self._matrix(b, w, self.depth), b(_SWAP, vectors.reshape(b, scale, self.columns, blocks))
        if zero is None:
            zero = _middle(b, scale, self.bits, w.dtype)
        elif zero.dtype.is_float:
            zero = b(_SWAP, vectors.reshape(b, zero, self.columns, blocks))
        else:
            zero = self._matrix(b, zero, blocks)
        if groups is not None:
            groups, w = vectors.take(b, groups, 0, 0, self.depth), in_whole_bytes(b, w)
            scale, zero = (b(Gather(0), in_whole_bytes(b, parameter), groups) for parameter in (scale, zero))
        weights = b(Dequantize(x.dtype, 0, 1 if groups else self.block), w, scale, zero)
        return plus(b, b(MatMul(), self._rounded(b, x, blocks) if self.rounds_data else x, weights), bias)

    def _matrix(self, b: Builder, packed: Value, rows: int) -> Value:
        """[rows, columns]. A constant is unpacked only as it is written, and keeps to four bits if those hold it."""
        if (tensor := packed.tensor) is None:
            return b(_SWAP, _unpacked(b, vectors.reshape(b, packed, self.columns, -1), self.bits, rows))
        dtype = dtypes.named("uint4") if self.bits <= 4 else dtypes.uint8

        def unpack() -> Array:
            return _fields(tensor.numpy(), self.bits).reshape(self.columns, -1)[:, :rows].T.astype(dtype.numpy)

        return b.constant(Tensor(dtype, (rows, self.columns), unpack))

    def _rounded(self, b: Builder, x: Value, blocks: int) -> Value:
        last, missing = x.rank - 1, blocks * self.block - self.depth
        y = b(Pad, widened(b, x), [[0, 0]] * last + [[0, missing]]) if missing else widened(b, x)
        leading = vectors.sizes_of(b, x, range(last))
        y = vectors.reshape(b, y, vectors.count(b, x, range(last)), blocks, self.block)
        peak = b(ReduceMax((2,), True), b(ops.Abs, y))
        steps = b(ops.Round, b(ops.Mul, y, b(ops.DivNoNan, 127, peak)))
        y = vectors.reshape(b, b(ops.Mul, steps, b(ops.Div, peak, 127)), leading, blocks * self.block)
        return ops.as_dtype(b, vectors.take(b, y, last, 0, self.depth) if missing else y, x.dtype)


class PackedGather(Composed):
    """Dequantizes only the entries that it takes. An index may count from the end, and one out of range takes zeros.

    Operands: the table, the indices, the scales, and optional zero points. A uint8 table is packed along its last axis.
    """

    axis: int
    blocked_axis: int
    bits: int
    block: int

    def _dims(self, table: Value) -> tuple[Dim, ...]:
        return *table.dims[:-1], table.dims[-1] * (8 // self.bits if table.dtype is dtypes.uint8 else 1)

    def infer(self, table: Value, indices: Value, scale: Value, zero: Value | None) -> Type:
        dims, axis = self._dims(table), normalize_axis(self.axis, table.rank)
        return Type(scale.dtype, (*dims[:axis], *indices.dims, *dims[axis + 1 :]))

    def flops(self, result: Value, *operands: Any) -> Dim:
        return 2 * sizes.product(result.dims)

    def decompose(self, b: Builder, table: Value, indices: Value, scale: Value, zero: Value | None) -> Value:
        axis, blocked = (normalize_axis(axis, table.rank) for axis in (self.axis, self.blocked_axis))
        size = vectors.cast(b, vectors.size_of(b, table, axis), indices.dtype)
        flat = vectors.from_front(b, vectors.reshape(b, indices, -1), size)
        rows = b(ops.Minimum, b(ops.Maximum, flat, 0), b(ops.Sub, size, 1))
        block_rows = b(ops.Div, rows, self.block) if axis == blocked else rows
        levels, scales = b(Gather(axis), in_whole_bytes(b, table), rows), b(Gather(axis), scale, block_rows)
        zeros = zero and b(Gather(axis), in_whole_bytes(b, zero), block_rows)
        if table.dtype is dtypes.uint8:
            require(axis < table.rank - 1, "it takes entries of the axis that is packed")
            levels = _unpacked(b, levels, self.bits, vectors.size_of(b, table, -1).item() * 8 // self.bits)
            zeros = _unpacked(b, zeros, self.bits, vectors.size_of(b, scale, -1).item()) if zeros else None
            zeros = zeros or _middle(b, scales, self.bits, dtypes.uint8)
        y = b(Dequantize(scale.dtype, blocked, 1 if axis == blocked else self.block), levels, scales, zeros)
        inside = b(ops.Equal, rows, flat)
        inside = b(Unsqueeze(tuple(range(1, y.rank - axis))), inside) if axis < y.rank - 1 else inside
        before, after = (vectors.sizes_of(b, y, axes) for axes in (range(axis), range(axis + 1, y.rank)))
        return vectors.reshape(b, b(ops.Where, inside, y, 0), before, vectors.shape_of(b, indices), after)
