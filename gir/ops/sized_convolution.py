"""A transposed convolution whose padding is known only at run time."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gir.ir.types import Type
from gir.ops import vectors
from gir.ops.composed import Composed
from gir.ops.convolution import BiasAdd, ConvTranspose
from gir.ops.elementwise import Add, Div, Maximum, Sub
from gir.ops.indexing import Slice, Stack
from gir.ops.padding import Pad

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder


class SizedConvTranspose(Composed):
    """A transposed convolution that is cut on both sides, or filled at the end, to given sizes, whatever its data's."""

    conv: ConvTranspose  # With no padding.
    space: tuple[int, ...]
    extras: tuple[int, ...]  # Entries added at the end before it is cut.
    cuts_end_more: bool  # Where the odd entry goes from.

    def infer(self, x: Value, w: Value, bias: Value | None) -> Type:
        batch, channels, _ = self.conv.split(self.conv.infer(x, w, None, None).shape or ())
        return Type(x.dtype, self.conv.join(batch, channels, self.space))

    def decompose(self, b: Builder, x: Value, w: Value, bias: Value | None) -> Value:
        y = b(self.conv, x, w, None, None)
        axes = self.conv.spatial_axes(y.rank)
        reach = vectors.sizes_of(b, y, axes)
        cut = b(Maximum, b(Sub, b(Add, reach, self.extras), self.space), 0)
        starts = b(Div, cut if self.cuts_end_more else b(Add, cut, 1), 2)
        stops = b(Add, starts, self.space)
        parts: tuple[vectors.Part, ...] = self.conv.join(0, 0, [b(Maximum, b(Sub, stops, reach), 0)])
        missing = vectors.vector(b, *parts)
        y = b(Slice(axes, (1,) * len(axes)), b(Pad, y, b(Stack(1), [0] * y.rank, missing)), starts, stops)
        return y if bias is None else b(BiasAdd(self.conv.channels_last), y, bias)
