"""What the operators on images have in common: a data layout, and for some a window that slides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias, TypeVar

import numpy as np

from gir import sizes
from gir.errors import known, require
from gir.ir.tensor import Array
from gir.ir.types import Shape, unknown_shape
from gir.ops import vectors
from gir.ops.base import AnyLayout, Lane, Perm, Permuted, Role
from gir.ops.elementwise import Add, FloorDiv, Maximum, Mod, Sub
from gir.ops.indexing import Gather, Slice, Stack
from gir.ops.padding import Pad
from gir.ops.shapes import Transpose, Unsqueeze
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.rewrite.builder import Builder

T = TypeVar("T")
Pads: TypeAlias = tuple[tuple[int, int], ...]  # Before and after, for each spatial axis.
# "same" pads just enough for ceil(size / stride) results, with any odd element at the end; "same_lower", at the start.
Padding: TypeAlias = Pads | Literal["same", "same_lower"]

_WORK_PER_TAP = 2048
_MAX_TAPS = 512


def to_channels_first(rank: int) -> Perm:
    return 0, rank - 1, *range(1, rank - 1)


def to_channels_last(rank: int) -> Perm:
    return 0, *range(2, rank), 1


class Spatial(AnyLayout):
    """An operator whose data is [batch, channels, *space], or [batch, *space, channels] if `channels_last`."""

    channels_last: bool

    per_image: ClassVar[bool] = False  # Its result for one entry of the batch depends on no other.

    def channel_axis(self, rank: int) -> int:
        return rank - 1 if self.channels_last else 1

    def spatial_axes(self, rank: int) -> tuple[int, ...]:
        return self.split(range(rank))[2]

    def split(self, per_axis: Sequence[T]) -> tuple[T, T, tuple[T, ...]]:
        """The entries for the batch, the channels and the spatial axes."""
        if self.channels_last:
            return per_axis[0], per_axis[-1], tuple(per_axis[1:-1])
        return per_axis[0], per_axis[1], tuple(per_axis[2:])

    def join(self, batch: T, channels: T, space: Sequence[T]) -> tuple[T, ...]:
        return (batch, *space, channels) if self.channels_last else (batch, channels, *space)

    def to_other_layout(self, rank: int) -> Perm:
        return to_channels_first(rank) if self.channels_last else to_channels_last(rank)

    def per_channel(self, vector: Array, rank: int) -> Array:
        """The vector, shaped to broadcast along the channels."""
        return vector.reshape(self.join(1, -1, (1,) * (rank - 2)))

    def along_channels(self, b: Builder, vector: Value, rank: int) -> Value:
        """`per_channel` for a value."""
        return vector if self.channels_last or rank == 2 else b(Unsqueeze(tuple(range(1, rank - 1))), vector)

    def flipped(self, perm: Perm) -> Self:
        return self.replace(channels_last=not self.channels_last)

    def permuted(self, perm: Perm, *operands: Any) -> Permuted | None:
        flips = len(perm) >= 3 and perm == self.to_other_layout(len(perm))
        return AnyLayout.permuted(self.flipped(perm), perm, *operands) if flips else None

    def via_other_layout(self, b: Builder, rank: int, *operands: Value | None) -> list[Value]:
        """The results, computed in the other layout between transposes."""
        perm = self.to_other_layout(rank)
        other = self.flipped(perm)
        moved = list(operands)
        for position, role in enumerate(known(self.permuted(perm, *operands), "its other layout").operands):
            if (x := operands[position]) is not None and role is not Role.FIXED:
                moved[position] = b(Transpose(perm), x) if role is Role.DATA else b(Gather(0), x, perm)
        first, *rest = b.results(other, *moved)
        return [b(Transpose(other.to_other_layout(rank)), first), *rest]

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        return [Lane((0,), (0,))] * (self.per_image and x.rank > 1)


class Windowed(Spatial):
    """`strides`, `dilations` and explicit `padding` each have an entry for every spatial axis."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Padding

    @property
    def rank(self) -> int:
        """The rank of the data."""
        return len(self.strides) + 2

    @property
    def dilated(self) -> bool:
        return any(step != 1 for step in self.dilations)

    @property
    def strided(self) -> bool:
        return any(step != 1 for step in self.strides)

    @property
    def padded(self) -> bool:
        return isinstance(self.padding, str) or any(map(any, self.padding))

    def dims_of(self, x: Value) -> Shape:
        """The shape of an operand, whose rank the operator settles."""
        require(x.shape is None or len(x.shape) == self.rank, "an operand has the wrong rank")
        return x.shape or unknown_shape(self.rank)

    def space_of(self, x: Value) -> Shape:
        return self.split(self.dims_of(x))[2]

    def extents(self, kernel: Sequence[Dim]) -> list[Dim]:
        """How far the window reaches along each axis."""
        return [(size - 1) * step + 1 for size, step in zip(kernel, self.dilations, strict=True)]

    def pads(self, space: Sequence[Dim], kernel: Sequence[Dim]) -> tuple[tuple[Any, Any], ...]:
        """The padding before and after each axis, for data of these sizes."""
        if not isinstance(self.padding, str):
            return self.padding
        pads = []
        for size, extent, stride in zip(space, self.extents(kernel), self.strides, strict=True):
            total = 0 if extent == 1 else sizes.maximum(extent - 1 - (size - 1) % stride, 0)
            half = total // 2
            pads.append((half, total - half) if self.padding == "same" else (total - half, half))
        return tuple(pads)

    def result_space(self, space: Sequence[Dim], kernel: Sequence[Dim]) -> tuple[Any, ...]:
        if isinstance(self.padding, str):
            return tuple(map(sizes.ceil_divide, space, self.strides))
        axes = zip(space, self.padding, self.extents(kernel), self.strides, strict=True)
        result = tuple([(size + sum(pads) - extent) // stride + 1 for size, pads, extent, stride in axes])
        require(not any(isinstance(size, int) and size < 1 for size in result), "the window is larger than the data")
        return result

    def overhead(self, elements: int) -> int:
        """Evaluators pad the data. Where no weights pay for it, each position in the window is a step of Python."""
        pads = self.dilations if isinstance(self.padding, str) else [sum(map(abs, pair)) for pair in self.padding]
        growth = math.prod(max(pad + 1, stride) for pad, stride in zip(pads, self.strides, strict=False))
        return elements * growth + _WORK_PER_TAP * math.prod(getattr(self, "kernel", ()))

    def taps(self, kernel: Sequence[int], counts: Sequence[int]) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
        """Each position in the window, with the index of what it meets in padded channels-last data."""
        for position in itertools.product(*map(range, kernel)):
            axes = zip(position, self.dilations, self.strides, counts, strict=True)
            yield position, (slice(None), *(slice(p * d, p * d + (n - 1) * s + 1, s) for p, d, s, n in axes))

    def tapped(self, b: Builder, x: Value, kernel: Sequence[Dim]) -> Iterator[Value]:
        """For each position in the window, the elements that it meets in data that needs no padding."""
        counts = [size for size in kernel if isinstance(size, int)]
        require(len(counts) == len(kernel) and math.prod(counts) <= _MAX_TAPS, "its window is too large to spell out")
        extents = self.extents(counts)
        for position in itertools.product(*map(range, counts)):
            starts = [place * step for place, step in zip(position, self.dilations, strict=True)]
            stops = [start + 1 - extent or vectors.END for start, extent in zip(starts, extents, strict=True)]
            yield b(Slice(self.spatial_axes(self.rank), self.strides), x, starts, stops)

    def unpadded(self) -> Self:
        return self.replace(padding=((0, 0),) * len(self.strides))

    def with_unit_axis(self) -> Self:
        """The same, with a first spatial axis of size 1."""
        padding = self.padding if isinstance(self.padding, str) else ((0, 0), *self.padding)
        return self.replace(strides=(1, *self.strides), dilations=(1, *self.dilations), padding=padding)

    def computed_pads(self, b: Builder, space: Value, kernel: Sequence[Dim]) -> Value:
        """`pads` as a matrix, for sizes that are known only at run time."""
        if not isinstance(self.padding, str):
            return b.constant(self.padding)
        require(all(isinstance(size, int) for size in kernel), "the window's size is not known")
        slack = b(Mod, b(Add, space, [stride - 1 for stride in self.strides]), self.strides)
        total = b(Maximum, b(Sub, [extent - 1 for extent in self.extents(kernel)], slack), 0)
        half = b(FloorDiv, total, 2)
        rest = b(Sub, total, half)
        return b(Stack(1), *((half, rest) if self.padding == "same" else (rest, half)))

    def pad_space(self, b: Builder, x: Value, rows: Value, fill: Value | None = None) -> Value:
        """`x` with a row (before, after) of padding for each spatial axis."""
        return b(Pad, x, b(Pad, rows, [[1, 1] if self.channels_last else [2, 0], [0, 0]]), fill)

    def pad(self, b: Builder, x: Value, kernel: Sequence[Dim], fill: Value | None = None) -> Value:
        """`x` with the padding done by a node of its own."""
        if (pads := static_pads(self.pads(self.space_of(x), kernel))) is not None:
            return self.pad_space(b, x, b.constant(pads), fill) if any(map(any, pads)) else x
        return self.pad_space(b, x, self.computed_pads(b, self.computed_space(b, x), kernel), fill)

    def computed_space(self, b: Builder, x: Value) -> Value:
        first, *_, last = self.spatial_axes(self.rank) * 2
        return vectors.take(b, vectors.shape_of(b, x), 0, first, last + 1)

    def channels_to_end(self, x: Array) -> Array:
        return x if self.channels_last else np.moveaxis(x, 1, -1)

    def channels_from_end(self, x: Array) -> Array:
        return x if self.channels_last else np.moveaxis(x, -1, 1)


def static_pads(pads: Sequence[tuple[Dim, Dim]]) -> Pads | None:
    """The pads, if they do not depend on the sizes."""
    known = [(before, after) for before, after in pads if isinstance(before, int) and isinstance(after, int)]
    return tuple(known) if len(known) == len(pads) else None
