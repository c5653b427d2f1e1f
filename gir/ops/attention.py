"""Scaled dot-product attention, and the rotary embeddings that tell it the positions."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from gir import dtypes, sizes
from gir.dtypes import DType
from gir.ir.types import Shape, Type
from gir.ops import elementwise as ops
from gir.ops import vectors
from gir.ops.base import Lane, LikeOperand, Types, Values, broadcast_axis
from gir.ops.decomposed import Decomposed
from gir.ops.indexing import Concat, Gather, Stack
from gir.ops.linalg import MatMul
from gir.ops.normalization import Softmax
from gir.ops.reduction import ReduceMax
from gir.ops.shapes import Fill, Range, Transpose, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

HEADS_FIRST = Transpose((0, 2, 1, 3))


def above_lowest(dtype: DType) -> float:
    """The finite number that is next to the lowest."""
    return float(np.nextafter(*np.array([ops.finite_range(dtype)[0], 0], dtype.numpy)))


class Attention(Decomposed):
    """Operands: queries, keys, values, then optionally a mask, past keys, past values, and each batch entry's length.

    The first three are [batch, heads, sequence, size] or, given the numbers of heads, [batch, sequence, heads * size].
    Results: the attended values, all the keys, all the values, and the scores as they are at `stage`. A query that may
    attend to nothing gets zeros. A mask hides a key with False or minus infinity.
    """

    scale: float | None = None  # 1 / sqrt(size) unless given.
    query_heads: int | None = None
    key_heads: int | None = None
    causal: bool = False
    softcap: float = 0.0
    stage: int = 0  # 0: scaled, 1: capped, 2: masked, 3: probabilities.
    left_window: int = -1
    right_window: int = -1
    hides_lowest: bool = False  # A query also gets zeros if its mask has nothing above the lowest float.

    def _by_head(self, x: Value, heads: int | None) -> Shape:
        return x.dims if x.rank == 4 else (x.dims[0], heads or 1, x.dims[1], x.dims[2] // (heads or 1))

    def infer(self, q: Value, k: Value, v: Value, *others: Any) -> Types:
        batch, heads, queries, _ = self._by_head(q, self.query_heads)
        _, key_heads, keys, size = self._by_head(k, self.key_heads)
        width = self._by_head(v, self.key_heads)[3]
        keys += others[1].dims[2] if len(others) > 1 and others[1] else 0
        result = (batch, heads, queries, width) if q.rank == 4 else (batch, queries, heads * width)
        cached = [Type(k.dtype, (batch, key_heads, keys, size)), Type(v.dtype, (batch, key_heads, keys, width))]
        return Type(q.dtype, result), *cached, Type(q.dtype, (batch, heads, queries, keys))

    def flops(self, result: Value, q: Value, k: Value, v: Value, *others: Any) -> Dim:
        _, keys, values, scores = (kind.shape or () for kind in self.infer(q, k, v, *others))
        return sizes.product(scores) * (2 * keys[3] + 2 * values[3] + Softmax.flops_per_element)

    def decompose(self, b: Builder, q: Value, k: Value, v: Value, *others: Any) -> Values:
        mask, past_keys, past_values, lengths = (*others, None, None, None, None)[:4]
        joined, dtype = q.rank == 3, q.dtype
        if joined:
            q, k, v = _split_heads(b, q, self.query_heads), *(_split_heads(b, x, self.key_heads) for x in (k, v))
        if past_keys is not None:
            k, v = b(Concat(2), past_keys, k), b(Concat(2), past_values, v)
        wide = dtypes.float32 if dtype.bits < 32 else dtype
        q, keys, values = (ops.as_dtype(b, _for_each_head(b, x, q), wide) for x in (q, k, v))
        size = ops.as_dtype(b, vectors.size_of(b, q, 3), wide)
        stages = [b(MatMul(transpose_b=True), b(ops.Mul, q, self.scale or b(ops.Rsqrt, size)), keys)]
        capped = self.softcap and b(ops.Mul, b(ops.Tanh, b(ops.Div, stages[0], self.softcap)), self.softcap)
        stages.append(capped or stages[0])
        bias = self._bias(b, q, k, mask, past_keys, lengths)
        stages.append(stages[1] if bias is None else b(ops.Add, stages[1], bias))
        weights = b(Softmax(), stages[2])
        if bias is not None and (mask is not None or lengths is not None or self.left_window >= 0):
            visible = above_lowest(dtype) if self.hides_lowest else ops.finite_range(wide)[0]
            blind = b(ops.Less, b(ReduceMax((bias.rank - 1,), True), bias), visible)
            weights = b(ops.Where, blind, b.constant(0, wide), weights)
        y = ops.as_dtype(b, b(MatMul(), weights, values), dtype)
        if joined:
            width = vectors.count(b, y, (1, 3))
            y = vectors.reshape(b, b(HEADS_FIRST, y), vectors.sizes_of(b, y, (0, 2)), width)
        return y, k, v, ops.as_dtype(b, [*stages, weights][self.stage], dtype)

    def _bias(
        self, b: Builder, q: Value, k: Value, mask: Value | None, past: Value | None, lengths: Value | None
    ) -> Value | None:
        """What is added to the scores: the mask, and minus infinity where a query may not look."""
        queries, keys = vectors.size_of(b, q, 2), vectors.size_of(b, k, 2)
        zero, never = b.constant(0, q.dtype), b.constant(-math.inf, q.dtype)
        if mask is not None:
            mask = b(ops.Where, mask, zero, never) if mask.dtype is dtypes.bool_ else ops.as_dtype(b, mask, q.dtype)
            if mask.dims[-1] != k.dims[2]:
                missing = b(ops.Sub, keys, vectors.size_of(b, mask, -1))
                rest = vectors.vector(b, vectors.sizes_of(b, mask, range(mask.rank - 1)), missing)
                mask = b(Concat(mask.rank - 1), mask, b(Fill, rest, never))
        if not self.causal and lengths is None and max(self.left_window, self.right_window) < 0:
            return mask
        rows, columns = b(Unsqueeze((1,)), b(Range, 0, queries, 1)), b(Range, 0, keys, 1)
        allowed = []
        if lengths is not None:
            lengths = b(Unsqueeze((1, 2, 3)), lengths)
            allowed.append(b(ops.Less, columns, lengths))
        if past is not None or lengths is not None:
            rows = b(ops.Add, rows, vectors.size_of(b, past, 2) if past else b(ops.Sub, lengths, queries))
        if self.causal or self.right_window >= 0:
            allowed.append(b(ops.LessEqual, columns, rows if self.causal else b(ops.Add, rows, self.right_window)))
        if self.left_window >= 0:
            allowed.append(b(ops.GreaterEqual, columns, b(ops.Sub, rows, self.left_window)))
        return b(ops.Where, reduce(partial(b, ops.And), allowed), mask or zero, never)

    def lanes(self, q: Value, k: Value, v: Value, mask: Value | None = None, *others: Any) -> list[Lane]:
        return [Lane((0, 0, 0, broadcast_axis(mask, 0, 4), 0, 0, 0), (0, 0, 0, 0), broadcasts=(3,))]


class RotaryEmbedding(Decomposed, LikeOperand):
    """Turns pairs of each head's features. Operands: the data, cosines, sines, and optionally each token's position.

    The data is [batch, heads, sequence, size] or, given the number of heads, [batch, sequence, heads * size]. The
    tables are [batch, sequence, pairs] or, given positions, [positions, pairs].
    """

    interleaved: bool = False  # Neighbours make a pair; otherwise the two halves do.
    heads: int | None = None
    turned: int = 0  # How many features of each head are turned, if not all.

    def flops(self, result: Value, x: Value, cos: Value, *others: Any) -> Dim:
        heads = x.dims[:3] if x.rank == 4 else (*x.dims[:2], self.heads or 1)
        return 6 * sizes.product(heads) * cos.dims[-1]

    def decompose(self, b: Builder, x: Value, cos: Value, sin: Value, positions: Value | None = None) -> Value:
        wide, by_head = dtypes.float32 if x.dtype.bits < 32 else x.dtype, x if x.rank == 4 else _cut(b, x, self.heads)
        tables = (table if positions is None else b(Gather(0), table, positions) for table in (cos, sin))
        cos, sin = (b(Unsqueeze((1 if x.rank == 4 else 2,)), ops.as_dtype(b, table, wide)) for table in tables)
        width = b.constant(self.turned) if self.turned else vectors.size_of(b, by_head, 3)
        turned = ops.as_dtype(b, vectors.take(b, by_head, 3, 0, width) if self.turned else by_head, wide)

        # The two members of each pair get an axis of their own.
        leading, pairs, axis = vectors.sizes_of(b, by_head, range(3)), b(ops.Div, width, 2), 3 + self.interleaved
        paired = vectors.reshape(b, turned, leading, *((pairs, 2) if self.interleaved else (2, pairs)))
        real, imaginary = (b(Gather(axis), paired, b.constant(member)) for member in range(2))
        first = b(ops.Sub, b(ops.Mul, real, cos), b(ops.Mul, imaginary, sin))
        second = b(ops.Add, b(ops.Mul, real, sin), b(ops.Mul, imaginary, cos))
        y = ops.as_dtype(b, vectors.reshape(b, b(Stack(axis), first, second), leading, width), x.dtype)
        if self.turned not in (0, by_head.dims[3]):
            y = b(Concat(3), y, vectors.take(b, by_head, 3, self.turned))
        return y if x.rank == 4 else vectors.reshape(b, y, vectors.shape_of(b, x))

    def lanes(self, x: Value, cos: Value, sin: Value, positions: Value | None = None) -> list[Lane]:
        return [Lane((0, 0, 0) if positions is None else (0, None, None, 0), (0,))]


def _cut(b: Builder, x: Value, heads: int | None) -> Value:
    """[batch, sequence, heads, size]"""
    size = b(ops.FloorDiv, vectors.size_of(b, x, 2), heads or 1)
    return vectors.reshape(b, x, vectors.sizes_of(b, x, (0, 1)), heads or 1, size)


def _split_heads(b: Builder, x: Value, heads: int | None) -> Value:
    return b(HEADS_FIRST, _cut(b, x, heads))


def _for_each_head(b: Builder, x: Value, q: Value) -> Value:
    """Keys or values with each head repeated for the query heads that share it."""
    if x.dims[1] in (1, q.dims[1]):
        return x
    heads = vectors.size_of(b, q, 1)
    sharing = b(ops.FloorDiv, heads, vectors.size_of(b, x, 1))
    return b(Gather(1), x, b(ops.FloorDiv, b(Range, 0, heads, 1), sharing))
