"""Convolutions, and adding a bias to each channel."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from gir import dtypes, sizes
from gir.errors import known, require
from gir.ir.tensor import Array
from gir.ir.types import Shape, Type, unknown_shape
from gir.ops import vectors
from gir.ops.base import Lane, Perm, Permuted, Role, Values, lanes_beside
from gir.ops.elementwise import Add, Mul, Sub, at_least_single
from gir.ops.indexing import Gather, Stack, Unstack, with_size
from gir.ops.linalg import Einsum
from gir.ops.padding import Pad
from gir.ops.shapes import Transpose, Unsqueeze, inverse
from gir.ops.spatial import Pads, Spatial, Windowed, static_pads
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.ops.rows import Rows
    from gir.rewrite.builder import Builder

_MAX_PATCH_BYTES = 64 << 20  # A larger image is convolved one position of the window at a time.


class Weights(enum.Enum):
    """How the weights of a convolution from I channels to O are stored. HW stands for all the spatial axes."""

    OIHW = "[O, I / groups, *kernel]"
    HWIO = "[*kernel, I / groups, O]"
    HWIM = "[*kernel, I, O / I]"  # Depthwise: a group for each input channel.
    OHWI = "[O, *kernel, I / groups]"
    IHWO = "[I / groups, *kernel, O]"

    def __repr__(self) -> str:
        return self.name

    def axes(self, rank: int) -> Perm:
        """Which axis of OIHW each of its own is. HWIM counts as HWIO."""
        places = {"O": (0,), "I": (1,), "H": range(2, rank), "W": (), "M": (0,)}
        return tuple(axis for letter in self.name for axis in places[letter])


class Convolution(Windowed):
    """A convolution or one of its gradients. The parameters always describe the forward one."""

    weights: Weights = Weights.OIHW
    groups: int = 1
    passes_zeros = True

    def filter_dims(self, shape: Sequence[Any]) -> tuple[Any, Any, tuple[Any, ...]]:
        """From the weights' shape: the output channels, the input channels of one group, and the kernel."""
        if self.weights is Weights.OIHW:
            return shape[0], shape[1], tuple(shape[2:])
        if self.weights is Weights.HWIO:
            return shape[-1], shape[-2], tuple(shape[:-2])
        if self.weights is Weights.OHWI:
            return shape[0], shape[-1], tuple(shape[1:-1])
        if self.weights is Weights.IHWO:
            return shape[-1], shape[0], tuple(shape[1:-1])
        return shape[-2] * shape[-1], 1, tuple(shape[:-2])

    def kernel_of(self, w: Value) -> tuple[Any, ...]:
        return self.filter_dims(self.dims_of(w))[2]

    def per_output(self, vector: Array, shape: Sequence[int]) -> Array:
        """A number for each output channel, arranged to broadcast against weights of this shape."""
        if self.weights in (Weights.OIHW, Weights.OHWI):
            return vector.reshape(-1, *[1] * (self.rank - 1))
        return vector.reshape(-1, shape[-1])

    def per_input(self, vector: Array, shape: Sequence[int]) -> Array:
        """Likewise, for each input channel."""
        if self.weights is Weights.HWIM:
            return vector.reshape(-1, 1)
        outputs, inputs, _ = self.filter_dims(shape)
        by_group = vector.reshape(-1, inputs)
        matrix = by_group if len(by_group) == 1 else by_group.repeat(outputs // len(by_group), axis=0)
        return matrix.reshape(*matrix.shape, *[1] * (self.rank - 2)).transpose(self.weights.axes(self.rank))

    def sum_per_output(self, w: Array) -> Array:
        """The sum of the weights that lead to each output channel."""
        outputs = self.filter_dims(w.shape)[0]
        is_first = self.weights in (Weights.OIHW, Weights.OHWI)
        total: Array = w.reshape(outputs, -1).sum(1) if is_first else w.reshape(-1, outputs).sum(0)
        return total

    def stored_as(self, b: Builder, w: Value, weights: Weights) -> tuple[Self, Value]:
        """The operator and its weights, with those stored in another way."""
        if weights is self.weights:
            return self, w
        require(b.lowering, f"the target needs the weights as {weights.value}")
        space, own, wanted = range(self.rank - 2), self.weights.axes(self.rank), weights.axes(self.rank)
        if self.weights is Weights.HWIM:
            w = vectors.reshape(b, w, vectors.sizes_of(b, w, space), 1, -1)
        if own != wanted:
            w = b(Transpose(tuple(map(own.index, wanted))), w)
        if weights is Weights.HWIM:
            w = vectors.reshape(b, w, vectors.sizes_of(b, w, space), self.groups, -1)
        return self.replace(weights=weights), w

    def add_bias(self, b: Builder, result: Value, bias: Value) -> Value:
        """Add a bias with a node of its own."""
        if self.weights is Weights.HWIO and self.groups > 1:
            # TensorFlow would fuse a BiasAdd into a kernel that cannot do groups.
            return b(Add, result, self.along_channels(b, bias, self.rank))
        return b(BiasAdd(self.channels_last), result, bias)

    def _flops(self, outputs: Value, w: Value) -> Dim:
        _, inputs, kernel = self.filter_dims(w.dims)
        return 2 * sizes.product((*outputs.dims, inputs, *kernel))

    def _by_group(self, w: Array, groups: int) -> Array:
        """The weights as [*kernel, groups, inputs, outputs]."""
        _, inputs, kernel = self.filter_dims(w.shape)
        w = w.transpose([*map(self.weights.axes(self.rank).index, Weights.HWIO.axes(self.rank))])
        return at_least_single(w).reshape(*kernel, inputs, groups, -1).swapaxes(-2, -3)


def _mix_channels(x: Array, w: Array) -> Array:
    """Multiply the last axis of x by weights that are [groups, inputs, outputs]."""
    groups, inputs, _ = w.shape
    if inputs == 1:
        if w.shape[-1] == 1:
            scaled: Array = x * w[:, 0, 0]  # It keeps the order that x has in memory.
            return scaled
        product = x[..., None] * w[:, 0]
    else:
        product = (x.reshape(-1, groups, inputs).swapaxes(0, 1) @ w).swapaxes(0, 1)
    result: Array = product.reshape(*x.shape[:-1], -1)
    return result


class Conv(Convolution):
    """Operands: data, weights, and an optional bias."""

    is_layer = True
    per_image = True

    def infer(self, x: Value, w: Value, bias: Value | None = None) -> Type:
        batch, _, space = self.split(self.dims_of(x))
        channels, _, kernel = self.filter_dims(self.dims_of(w))
        return Type(x.dtype, self.join(batch, channels, self.result_space(space, kernel)))

    def evaluate(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        x, (channels, inputs, kernel) = at_least_single(x), self.filter_dims(w.shape)
        batch, width, space = self.split(x.shape)
        counts, groups = self.result_space(space, kernel), width // inputs
        result = np.zeros(self.join(batch, channels, counts), x.dtype)
        windows = self.windows(x, kernel) if result.size else []
        if windows and inputs > 1 and windows[0][0].nbytes * len(windows) <= _MAX_PATCH_BYTES:
            for image, out in enumerate(result):
                self._multiply_patches([window[image] for window in windows], w, groups, out)
        else:
            matrices = self._by_group(w, groups).reshape(math.prod(kernel), groups, inputs, channels // groups)
            total = self.channels_to_end(result)
            for window, matrix in zip(windows, matrices, strict=False):
                total += _mix_channels(self.channels_to_end(window), matrix)
        if bias is not None:
            result += self.per_channel(bias, result.ndim)
        return result

    def windows(self, x: Array, kernel: Sequence[int]) -> list[Array]:
        """For each position in the window, a view of the elements that it meets."""
        space = self.split(x.shape)[2]
        if any(map(any, pads := self.pads(space, kernel))):
            x = np.pad(x, self.join((0, 0), (0, 0), pads))
        taps = self.taps(kernel, self.result_space(space, kernel))
        return [x[self.join(index[0], index[0], index[1:])] for _, index in taps]

    def _multiply_patches(self, windows: list[Array], w: Array, groups: int, out: Array) -> None:
        """One image as a single product, in the order that spares the usual weights of its layout a transposition."""
        taps = len(windows)
        if self.channels_last:
            patches = np.stack(windows, -2) if taps > 1 else windows[0]
            patches = patches.reshape(-1, taps, groups, patches.shape[-1] // groups).transpose(2, 0, 1, 3)
            matrices = np.moveaxis(self._by_group(w, groups), -3, 0).reshape(groups, -1, out.shape[-1] // groups)
            by_group = out.reshape(patches.shape[1], groups, -1).swapaxes(0, 1)
            np.matmul(patches.reshape(*patches.shape[:2], -1), matrices, out=by_group)
        else:
            patches = (np.stack(windows, 1) if taps > 1 else windows[0]).reshape(groups, -1, out[0].size)
            w = at_least_single(w.transpose(inverse(self.weights.axes(self.rank))))
            matrices = w.reshape(groups, -1, patches.shape[1])
            np.matmul(matrices, patches, out=out.reshape(groups, -1, patches.shape[2]))

    def flops(self, result: Value, x: Value, w: Value, bias: Value | None = None) -> Dim:
        return self._flops(result, w) + (sizes.product(result.dims) if bias else 0)

    def decompose(self, b: Builder, x: Value, w: Value, bias: Value | None = None) -> Value:
        """A matrix product for each position in the window."""
        if not self.channels_last:
            perm = self.to_other_layout(self.rank)
            return b(Transpose(inverse(perm)), self.flipped(perm).decompose(b, b(Transpose(perm), x), w, bias))
        op, w = self.stored_as(b, w, Weights.HWIO)
        outputs, inputs, kernel = op.filter_dims(known(w.type.static_shape, "the weights' shape"))
        taps = list(self.tapped(b, self.pad(b, x, kernel), kernel))
        parts = b.results(Unstack(0, len(taps)), vectors.reshape(b, w, len(taps), inputs, self.groups, -1))
        leading = vectors.sizes_of(b, taps[0], range(self.rank - 1))
        products = (
            b(Einsum("ngi,igo->ngo"), vectors.reshape(b, tap, -1, self.groups, inputs), part)
            for tap, part in zip(taps, parts, strict=True)
        )
        result = vectors.reshape(b, functools.reduce(functools.partial(b, Add), products), leading, outputs)
        return result if bias is None else b(Add, result, bias)


class ConvTranspose(Convolution):
    """The gradient of a convolution with respect to its data. Operands: data, weights, optional bias, optional shape.

    `shape` is the result's, or just its spatial part. Without it the padding is explicit and is cut from the result;
    a negative amount at the end extends the result instead.
    """

    operand_roles = (Role.DATA, Role.FIXED, Role.FIXED, Role.PER_AXIS)
    is_layer = True

    def infer(self, x: Value, w: Value, bias: Value | None = None, shape: Value | None = None) -> Type:
        batch, _, space = self.split(self.dims_of(x))
        _, inputs, kernel = self.filter_dims(self.dims_of(w))
        wanted = None if shape is None else shape.as_shape() or unknown_shape(self.rank)
        return Type(x.dtype, self.join(batch, inputs * self.groups, self.grown_space(space, kernel, wanted)))

    def reach(self, space: Sequence[Dim], kernel: Sequence[Dim]) -> list[Any]:
        """The sizes of the result before any padding is cut."""
        return [(n - 1) * s + extent for n, s, extent in zip(space, self.strides, self.extents(kernel), strict=True)]

    def grown_space(self, space: Shape, kernel: Shape, shape: Sequence[Dim] | None) -> tuple[Any, ...]:
        if shape is not None:
            return self.split(shape)[2] if len(shape) == self.rank else tuple(shape)
        pads = self.pads(space, kernel)
        return tuple([size - sum(cut) for size, cut in zip(self.reach(space, kernel), pads, strict=True)])

    def evaluate(self, x: Array, w: Array, bias: Array | None = None, shape: Array | None = None) -> Array:
        x = self.channels_to_end(at_least_single(x))
        _, inputs, kernel = self.filter_dims(w.shape)
        w = self._by_group(w, self.groups).swapaxes(-1, -2)
        counts = x.shape[1:-1]
        space = self.grown_space(counts, kernel, None if shape is None else shape.tolist())
        kept = [slice(start, start + size) for (start, _), size in zip(self.pads(space, kernel), space, strict=True)]
        room = [max(size, part.stop) for size, part in zip(self.reach(counts, kernel), kept, strict=True)]
        result = np.zeros((len(x), *room, inputs * self.groups), x.dtype)
        for position, index in self.taps(kernel, counts) if x.size else ():
            result[index] += _mix_channels(x, w[position])
        result = result[:, *kept]
        return self.channels_from_end(result if bias is None else result + bias)

    def flops(self, result: Value, x: Value, w: Value, bias: Value | None = None, shape: Value | None = None) -> Dim:
        return self._flops(x, w) + (sizes.product(result.dims) if bias else 0)

    def cuts(self, x: Value, w: Value, shape: Value | None) -> Pads | None:
        """The explicit padding that gives the same result without a `shape`, if it does not depend on the sizes."""
        space, kernel = self.space_of(x), self.kernel_of(w)
        grown = self.split(self.infer(x, w, None, shape).shape or ())[2]
        axes = zip(self.pads(grown, kernel), self.reach(space, kernel), grown, strict=True)
        return static_pads([(before, reach - before - size) for (before, _), reach, size in axes])

    def grown(self, b: Builder, x: Value, w: Value, shape: Value | None) -> Value:
        """The spatial part of the result's shape, at run time."""
        if (cuts := self.cuts(x, w, shape)) is not None:
            extents = zip(self.extents(self.kernel_of(w)), self.strides, cuts, strict=True)
            gains = [extent - stride - sum(cut) for extent, stride, cut in extents]
            return b(Add, b(Mul, self.computed_space(b, x), self.strides), gains)
        shape = vectors.cast(b, known(shape, "the result's shape"), dtypes.int64)
        return shape if len(shape.entries()) < self.rank else b(Gather(0), shape, self.spatial_axes(self.rank))

    def decompose(self, b: Builder, x: Value, w: Value, bias: Value | None = None, shape: Value | None = None) -> Value:
        """A plain convolution, with mirrored weights, of the data spread out with zeros."""
        grown, axes = self.grown(b, x, w, shape), self.spatial_axes(self.rank)
        op, w = self.stored_as(b, w, Weights.OIHW)
        outputs, inputs, kernel = op.filter_dims(known(w.type.static_shape, "the weights' shape"))
        w = vectors.reshape(b, w, self.groups, outputs // self.groups, inputs, -1)
        w = vectors.take(b, b(Transpose((0, 2, 1, 3)), w), 3, step=-1)
        w = vectors.reshape(b, w, -1, outputs // self.groups, kernel)
        for axis, stride in zip(axes, self.strides, strict=True):
            if stride > 1:
                sizes_after = b(Mul, vectors.shape_of(b, x), [stride if i == axis else 1 for i in range(self.rank)])
                zeros = [(0, stride - 1 if i == axis + 1 else 0) for i in range(self.rank + 1)]
                x = vectors.reshape(b, b(Pad, b(Unsqueeze((axis + 1,)), x), zeros), sizes_after)
        cut = b(Gather(1), self.computed_pads(b, grown, kernel), b.constant(0))
        before = b(Sub, [extent - 1 for extent in self.extents(kernel)], cut)
        after = b(Add, b(Sub, grown, self.computed_space(b, x)), cut)
        plain = Conv(**vars(op)).unpadded().replace(strides=(1,) * len(axes))
        return b(plain, self.pad_space(b, x, b(Stack(1), before, after)), w, bias)

    def permuted(self, perm: Perm, *operands: Any) -> Permuted | None:
        permuted = super().permuted(perm, *operands)
        if permuted is None or len(operands) < 4 or operands[3] is None or operands[3].shape == (self.rank,):
            return permuted
        spatial_only = operands[3].shape == (self.rank - 2,)
        return permuted._replace(operands=(*permuted.operands[:3], Role.FIXED)) if spatial_only else None

    def lanes(self, x: Value, w: Value, bias: Value | None = None, shape: Value | None = None) -> list[Lane]:
        return [Lane((0,), (0,), stated=(3, 0) if shape and len(shape.entries()) == self.rank else None)]


class ConvWeightsGrad(Convolution):
    """The gradient of a convolution with respect to its weights. Operands: data, the result's gradient, their shape."""

    operand_roles = (Role.DATA, Role.DATA)
    result_roles = (Role.FIXED,)

    def infer(self, x: Value, gradient: Value, shape: Value) -> Type:
        return Type(x.dtype, shape.as_shape() or unknown_shape(self.rank))

    def evaluate(self, x: Array, gradient: Array, shape: Array) -> Array:
        require(self.weights is not Weights.OIHW, "no format has this gradient")
        x, gradient = (self.channels_to_end(at_least_single(array)) for array in (x, gradient))
        channels, inputs, kernel = self.filter_dims(shape.tolist())
        groups = x.shape[-1] // inputs
        x = np.pad(x, [(0, 0), *self.pads(x.shape[1:-1], kernel), (0, 0)])
        by_group = gradient.reshape(-1, groups, channels // groups)
        taps = (x[index].reshape(-1, groups, inputs) for _, index in self.taps(kernel, gradient.shape[1:-1]))
        return np.stack([np.einsum("ngi,ngo->igo", tap, by_group) for tap in taps]).reshape(shape)

    def flops(self, result: Value, x: Value, gradient: Value, shape: Value) -> Dim:
        return self._flops(gradient, result)


class BiasAdd(Spatial):
    """Adds an element of a vector to each channel."""

    passes_zeros = safe_in_half = affine = True

    def infer(self, x: Value, bias: Value) -> Type:
        if x.shape and bias.shape and isinstance(bias.shape[0], int):
            axis = self.channel_axis(x.rank)
            if not isinstance(x.shape[axis], int):
                return Type(x.dtype, with_size(x.shape, axis, bias.shape[0]))
        return Type(x.dtype, x.shape)

    def evaluate(self, x: Array, bias: Array) -> Any:
        return x + (bias if self.channels_last else self.per_channel(bias, x.ndim))

    def flops(self, result: Value, x: Value, bias: Value) -> Dim:
        return sizes.product(result.dims)

    def decompose(self, b: Builder, x: Value, bias: Value) -> Value:
        return b(Add, x, bias if self.channels_last else self.along_channels(b, bias, x.rank))

    def lanes(self, x: Value, bias: Value) -> list[Lane]:
        return lanes_beside([self.channel_axis(x.rank)], x.rank)

    def over_rows(self, b: Builder, rows: Rows, x: Value, bias: Value) -> Values:
        require(self.channels_last or bias not in rows, "its bias differs from row to row")
        return b(Add, x, rows.aligned(bias, rows.rank(x)) if bias in rows else self.along_channels(b, bias, x.rank - 1))
