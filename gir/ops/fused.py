"""Layers that a runtime's own tools have fused with their neighbours. They are understood by taking them apart."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gir import dtypes
from gir.ir.types import Type
from gir.ops import vectors
from gir.ops.base import Lane, Values
from gir.ops.composed import Composed, Sizeless, plus, widened
from gir.ops.convolution import BiasAdd, Conv
from gir.ops.elementwise import Add, Cast, Composite, Elementwise, Equal, Mul, as_dtype
from gir.ops.indexing import Gather
from gir.ops.linalg import MatMul
from gir.ops.normalization import TrailingNorm
from gir.ops.padding import Pad
from gir.ops.reduction import ReduceSum
from gir.ops.resize import Resize
from gir.ops.shapes import Fill, Range, Transpose
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


class ActivatedLayer(Composite):
    """Operands: data, weights, bias, then any further operands of the activation."""

    layer: Conv | MatMul
    activation: Elementwise | None

    def infer(self, x: Value, w: Value, *others: Any) -> Type:
        return self.layer.infer(x, w)

    def flops(self, result: Value, x: Value, w: Value, bias: Value, *others: Value) -> Dim:
        return self.layer.flops(result, x, w, bias) + (self.activation.flops(result) if self.activation else 0)

    def decompose(self, b: Builder, x: Value, w: Value, bias: Value, *others: Value) -> Value:
        y = b(BiasAdd(isinstance(self.layer, MatMul) or self.layer.channels_last), b(self.layer, x, w), bias)
        return y if self.activation is None else b(self.activation, y, *others)

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return [lane for lane in self.layer.lanes(x, others[0]) if lane.results == (0,)]


class PaddedConv(Composite):
    """Operands: data, paddings, weights, and the size to resize the data to first, if there is a `resize`."""

    conv: Conv
    pad: Pad
    resize: Resize | None

    def decompose(self, b: Builder, x: Value, pads: Value, w: Value, size: Value | None = None) -> Value:
        return b(self.conv, b(self.pad, b(self.resize, x, size) if self.resize else x, pads), w, None)


class ScaledProduct(Sizeless):
    """alpha * the product. Where `rows_first`, an operand's first axis is that of its matrices' rows."""

    product: MatMul
    alpha: float = 1.0
    rows_first: tuple[bool, bool] = (False, False)

    def decompose(self, b: Builder, *operands: Value) -> Value:
        x, y = (
            b(Transpose((*range(1, x.rank - 1), 0, x.rank - 1)), x) if moves else x
            for x, moves in zip(operands, self.rows_first, strict=True)
        )
        product = b(self.product, x, y)
        return product if self.alpha == 1 else b(Mul, product, self.alpha)


class ResidualNorm(Sizeless):
    """Normalizes x + skip + bias. Operands: x, skip, the optional bias, then the normalization's scale and offset.

    Results: the normalization's, made up to three, and the sum.
    """

    norm: TrailingNorm

    def decompose(self, b: Builder, x: Value, *others: Value | None) -> Values:
        skip, bias, *rescaling = (widened(b, other) for other in others)
        total = plus(b, b(Add, widened(b, x), skip), bias)
        y, *statistics = b.results(self.norm, total, *rescaling)
        unset = b.constant([], dtypes.float32)
        return as_dtype(b, y, x.dtype), *(statistics or [unset, unset]), as_dtype(b, total, x.dtype)


class NormalizedEmbedding(Composed):
    """Normalizes the sum of the embeddings of each token, its position and its optional segment.

    Operands: tokens, segments, the tables of words, positions and segments, scale, offset, and optionally a mask and
    the positions. Results: the normalized sum, how many ones each row of the mask has, and the sum.
    """

    norm: TrailingNorm

    def decompose(self, b: Builder, tokens: Value, *others: Any) -> Values:
        segments, by_word, by_position, by_segment, scale, offset, mask, positions = others
        positions = positions or b(Range, 0, vectors.size_of(b, tokens, 1), 1)
        total = b(Add, b(Gather(0), by_word, tokens), b(Gather(0), by_position, positions))
        total = plus(b, total, segments and b(Gather(0), by_segment, segments))
        if mask is None:
            lengths = b(Fill, vectors.sizes_of(b, tokens, [0]), b.constant(0, dtypes.int32))
        else:
            lengths = b(ReduceSum((1,)), b(Cast(dtypes.int32), b(Equal, mask, 1)))
        return b(self.norm, total, scale, offset), lengths, total
