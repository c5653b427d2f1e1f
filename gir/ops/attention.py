"""Scaled dot-product attention."""

from __future__ import annotations

import math
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from gir import dtypes, sizes
from gir.ir.types import Shape, Type
from gir.ops import elementwise as ops
from gir.ops import vectors
from gir.ops.base import Lane, Types, Values, broadcast_axis
from gir.ops.decomposed import Decomposed
from gir.ops.indexing import Concat, Gather
from gir.ops.linalg import MatMul
from gir.ops.normalization import Softmax
from gir.ops.padding import Pad
from gir.ops.reduction import ReduceMax
from gir.ops.shapes import Range, Transpose, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

HEADS_FIRST = Transpose((0, 2, 1, 3))


class Attention(Decomposed):
    """Operands: queries, keys, values, then optionally a mask, past keys, past values, and each batch entry's length.

    The first three are [batch, heads, sequence, size] or, given the numbers of heads, [batch, sequence, heads * size].
    Results: the attended values, all the keys, all the values, and the scores as they are at `stage`. A query that may
    attend to nothing gets zeros.
    """

    scale: float | None = None  # 1 / sqrt(size) unless given.
    query_heads: int | None = None
    key_heads: int | None = None
    causal: bool = False
    softcap: float = 0.0
    stage: int = 0  # 0: scaled, 1: capped, 2: masked, 3: probabilities.
    left_window: int = -1
    right_window: int = -1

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
            blind = b(ops.Equal, b(ReduceMax((bias.rank - 1,), True), bias), -math.inf)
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
                pads = vectors.reshape(b, vectors.vector(b, [0] * (2 * mask.rank - 1), missing), -1, 2)
                mask = b(Pad, mask, pads, never)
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
        return b(ops.Where, reduce(partial(b, ops.And), allowed), mask or zero, never) if allowed else mask

    def lanes(self, q: Value, k: Value, v: Value, mask: Value | None = None, *others: Any) -> list[Lane]:
        return [Lane((0, 0, 0, broadcast_axis(mask, 0, 4), 0, 0, 0), (0, 0, 0, 0), broadcasts=(3,))]


def _split_heads(b: Builder, x: Value, heads: int | None) -> Value:
    size = b(ops.FloorDiv, vectors.size_of(b, x, 2), heads or 1)
    return b(HEADS_FIRST, vectors.reshape(b, x, vectors.sizes_of(b, x, (0, 1)), heads or 1, size))


def _for_each_head(b: Builder, x: Value, q: Value) -> Value:
    """Keys or values with each head repeated for the query heads that share it."""
    if x.dims[1] in (1, q.dims[1]):
        return x
    heads = vectors.size_of(b, q, 1)
    sharing = b(ops.FloorDiv, heads, vectors.size_of(b, x, 1))
    return b(Gather(1), x, b(ops.FloorDiv, b(Range, 0, heads, 1), sharing))
