"""Attention together with what surrounds it in a layer: projections, padding masks, rotation and caches.

Their data is [batch, sequence, heads * size], and their caches are [batch, heads, sequence, size].
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from gir import dtypes, sizes
from gir.ir.types import Type
from gir.ops import elementwise as ops
from gir.ops import vectors
from gir.ops.attention import HEADS_FIRST, Attention, RotaryEmbedding
from gir.ops.base import Op, Types, Values
from gir.ops.composed import Composed, plus
from gir.ops.indexing import Concat, Gather, Split, Stack
from gir.ops.normalization import Softmax
from gir.ops.padding import Pad
from gir.ops.shapes import Expand, Range, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


def _by_head(b: Builder, x: Value, heads: int) -> Value:
    if x.rank == 4:
        return x
    size = b(ops.Div, vectors.size_of(b, x, 2), heads)
    return b(HEADS_FIRST, vectors.reshape(b, x, vectors.sizes_of(b, x, (0, 1)), heads, size))


def _joined(b: Builder, x: Value) -> Value:
    return vectors.reshape(b, b(HEADS_FIRST, x), vectors.sizes_of(b, x, (0, 2)), vectors.count(b, x, (1, 3)))


def _places(b: Builder, x: Value, axis: int) -> Value:
    return b(Range, 0, vectors.size_of(b, x, axis), 1)


def _attended(b: Builder, op: Attention, q: Value, k: Value, v: Value, bias: Value | None) -> Value:
    """A kernel wants the bias spelled out for each query."""
    if bias is not None and bias.dims[-2] != q.dims[2]:
        bias = b(Expand, bias, vectors.vector(b, vectors.size_of(b, q, 2), 1))
    return _joined(b, b(op, q, k, v, bias))


def _rotated(b: Builder, op: RotaryEmbedding, x: Value, cos: Value, sin: Value, positions: Value) -> Value:
    """The positions may be shared by the batch."""
    if positions.dims != (x.dims[0], x.dims[-2]):
        positions = b(Expand, positions, vectors.sizes_of(b, x, (0, -2)))
    return b(op.replace(turned=0) if op.turned * (op.heads or 1) == x.dims[-1] else op, x, cos, sin, positions)


class RotaryLayer(Composed):
    """A rotary embedding. Operands: the data, each token's position or only the first one's, cosines and sines."""

    rotation: RotaryEmbedding

    def infer(self, x: Value, *others: Any) -> Type:
        return Type(x.dtype, x.shape)

    def decompose(self, b: Builder, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
        if positions.rank < 2:
            positions = b(ops.Add, b(Unsqueeze((0,)), _places(b, x, x.rank - 2)), positions)
        return _rotated(b, self.rotation, x, cos, sin, positions)


class MultiHeadAttention(Composed):
    """Operands: queries, keys, values, and optionally one bias for the three, a mask, a bias for the scores, past keys
    and past values. Keys and values that come split by head get no bias. Results: the attended, all keys, all values.

    The mask is positive where a key counts, as [batch, keys] or [batch, queries, keys]. A vector says instead where
    each batch entry's keys end and, if it is twice as long, then where they start.
    """

    heads: int
    scale: float | None
    causal: bool
    penalty: float  # What the mask adds to a score.

    def decompose(self, b: Builder, q: Value, k: Value, v: Value, *others: Any) -> Values:
        bias, mask, score_bias, past_keys, past_values = others
        if bias is not None:
            width = vectors.size_of(b, q, 2)
            q, twice = b(ops.Add, q, vectors.take(b, bias, 0, 0, width)), b(ops.Mul, width, 2)
            if k.rank == 3:
                k = b(ops.Add, k, vectors.take(b, bias, 0, width, twice))
                v = b(ops.Add, v, vectors.take(b, bias, 0, twice))
        q, k, v = (_by_head(b, x, self.heads) for x in (q, k, v))
        if past_keys is not None:
            k, v = b(Concat(2), past_keys, k), b(Concat(2), past_values, v)
        zero, lowest = b.constant(0, q.dtype), ops.finite_range(q.dtype)[0]
        penalty = max(self.penalty, lowest) if math.isfinite(self.penalty) else self.penalty
        added = mask and b(ops.Where, self._counted(b, mask, k), zero, penalty)
        if self.causal:
            rows = b(Unsqueeze((1,)), _places(b, q, 2))
            seen = b(ops.LessEqual, _places(b, k, 2), plus(b, rows, past_keys and vectors.size_of(b, past_keys, 2)))
            if past_keys is not None or k.dims[2] != q.dims[2]:  # The last query sees every key, however many.
                seen = b(ops.Or, seen, b(ops.Equal, rows, b(ops.Sub, vectors.size_of(b, q, 2), 1)))
            added = b(ops.Where, seen, added or zero, lowest)
        added = plus(b, added, score_bias) if added else score_bias
        return _attended(b, Attention(self.scale), q, k, v, added), k, v

    def _counted(self, b: Builder, mask: Value, k: Value) -> Value:
        if mask.rank > 1:
            return b(Unsqueeze((1, 2)[: 4 - mask.rank]), b(ops.Greater, mask, 0))
        batch, columns, bounds = vectors.size_of(b, k, 0), _places(b, k, 2), ops.as_dtype(b, mask, dtypes.int64)
        if mask.dims[0] == k.dims[0]:
            return b(ops.Less, columns, b(Unsqueeze((1, 2, 3)), bounds))
        twice = b(ops.Mul, batch, 2)
        has_starts = b(ops.Cast(dtypes.int64), b(ops.Equal, vectors.size_of(b, mask, 0), twice))
        starts = b(ops.Mul, vectors.take(b, b(Concat(0), bounds, bounds), 0, batch, twice), has_starts)
        starts, ends = (b(Unsqueeze((1, 2, 3)), x) for x in (starts, vectors.take(b, bounds, 0, 0, batch)))
        return b(ops.And, b(ops.LessEqual, starts, columns), b(ops.Less, columns, ends))


class SelfAttention(Composed):
    """Projects the data to queries, keys and values at once, and attends.

    Operands: optionally a bias, a mask, a bias for the scores and the past keys and values stacked; then those of the
    projection. Results: the attended, and all the keys and values stacked, if they are of one width.
    """

    projection: Op
    attention: MultiHeadAttention
    widths: tuple[int, ...] = ()  # Of the queries, the keys and the values. Equal unless given.

    def decompose(self, b: Builder, bias: Any, mask: Any, score_bias: Any, past: Any, *operands: Any) -> Values:
        projected = plus(b, b(self.projection, *operands), bias)
        parts = b.results(Split(2, 3, not self.widths), projected, *[self.widths] * bool(self.widths))
        pasts = (past and b(Gather(0), past, b.constant(i)) for i in range(2))
        y, k, v = b.results(self.attention, *parts, None, mask, score_bias, *pasts)
        return (y,) if len(set(self.widths)) > 1 else (y, b(Stack(0), k, v))


class CachedAttention(Composed):
    """Grouped-query attention over caches that each batch entry has filled to its own length.

    Operands: queries, keys and values (or the three in the first), past keys and values, each entry's last position,
    the longest length, then optionally cosines, sines, positions, a bias for the scores, and each head's sink (a score
    that attends to nothing). Results: the attended, and the two caches, which grow only if they must. A call whose
    queries are as many as the longest length starts afresh.
    """

    heads: int
    key_heads: int
    attention: Attention
    causal: bool = True
    window: int | None = None  # How many keys a query sees, its own among them.
    rotation: RotaryEmbedding | None = None

    def _head_size(self, q: Value, k: Value | None) -> Dim:
        return q.dims[2] // (self.heads if k else self.heads + 2 * self.key_heads)

    def infer(self, q: Value, k: Any, v: Any, past: Any, past_values: Any, last: Any, total: Value, *_: Any) -> Types:
        is_known = total.tensor is not None or total.symbolic is not None
        size, length = self._head_size(q, k), total.exact_entries()[0] if is_known else sizes.unknown()
        cache = Type(q.dtype, (q.dims[0], self.key_heads, sizes.maximum(length, past.dims[2] if past else 0), size))
        return Type(q.dtype, (*q.dims[:2], self.heads * size)), cache, cache

    def flops(self, result: Value, q: Value, k: Any, v: Any, past: Any, *others: Any) -> Dim:
        keys = q.dims[1] + (past.dims[2] if past else 0)
        return q.dims[0] * q.dims[1] * self.heads * keys * (4 * self._head_size(q, k) + Softmax.flops_per_element)

    def decompose(self, b: Builder, q: Value, k: Any, v: Any, *others: Any) -> Values:
        past_keys, past_values, last, total, cos, sin, positions, bias, sinks = others
        counts = [self.heads, self.key_heads, self.key_heads]
        if k is None:
            q, k, v = b.results(Split(1, 3), _by_head(b, q, sum(counts)), counts)
        q, k, v = (_by_head(b, x, heads) for x, heads in zip((q, k, v), counts, strict=True))

        count, total = vectors.size_of(b, q, 2), vectors.reshape(b, ops.as_dtype(b, total, dtypes.int64))
        ends = b(ops.Add, vectors.reshape(b, ops.as_dtype(b, last, dtypes.int64), -1, 1), 1)
        is_first = b(ops.Equal, count, total)
        starts = b(ops.Where, is_first, 0, b(ops.Sub, ends, count))
        rows = b(ops.Add, starts, _places(b, q, 2))
        if positions is not None:  # On starting afresh only the very first counts, and the others follow from it.
            first = vectors.take(b, vectors.reshape(b, positions, -1), 0, 0, 1)
            positions = b(ops.Where, is_first, b(ops.Add, rows, first), positions)
        if self.rotation is not None:
            q, k = (_rotated(b, self.rotation, x, cos, sin, positions or rows) for x in (q, k))
        length = b(ops.Maximum, total, vectors.size_of(b, past_keys, 2)) if past_keys else total
        columns = b(Range, 0, length, 1)
        caches = _written(b, columns, starts, (past_keys, k), (past_values, v))

        added = b(ops.Where, self._seen(b, rows, columns, ends), b.constant(0, q.dtype), b.constant(-math.inf, q.dtype))
        if bias is not None:
            added = b(ops.Add, added, b(Gather(3), bias, b(ops.Minimum, columns, b(ops.Sub, total, 1))))
        k, v = caches
        if sinks is not None:
            k, v = (b(Pad, x, [[0, 0], [0, 0], [0, 1], [0, 0]]) for x in caches)
            is_key = b(ops.Less, b(Range, 0, b(ops.Add, length, 1), 1), length)
            added = b(ops.Where, is_key, b(Pad, added, [[0, 0]] * 3 + [[0, 1]]), b(Unsqueeze((1, 2)), sinks))
        return _attended(b, self.attention, q, k, v, added), *caches

    def _seen(self, b: Builder, rows: Value, columns: Value, ends: Value) -> Value:
        """[batch, 1, queries, keys]"""
        rows, ends = (b(Unsqueeze((1, 3)), x) for x in (rows, ends))
        seen = b(ops.Less, columns, ends)
        if self.causal:
            seen = b(ops.And, seen, b(ops.LessEqual, columns, rows))
        if self.window is not None:
            seen = b(ops.And, seen, b(ops.Greater, columns, b(ops.Sub, rows, self.window)))
        return seen


def _written(b: Builder, columns: Value, starts: Value, *caches: tuple[Value | None, Value]) -> list[Value]:
    """For each pair of a past and new entries: the past up to each batch entry's start, the new ones, then zeros."""
    count, offsets = vectors.size_of(b, caches[0][1], 2), b(ops.Sub, columns, starts)
    sources = b(ops.Where, b(ops.Less, offsets, 0), b(ops.Add, columns, b(ops.Add, count, 1)), offsets)
    sources = b(ops.Where, b(ops.Less, offsets, count), sources, count)
    written = []
    for past, new in caches:
        new = b(Pad, new, [[0, 0], [0, 0], [0, 1], [0, 0]])
        written.append(b(Gather(2, batch_dims=1), b(Concat(2), new, past) if past else new, sources))
    return written
