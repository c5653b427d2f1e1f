"""Normalizing by stored statistics, by a tensor's own, or to a distribution."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gir import dtypes, sizes
from gir.errors import require
from gir.ir.tensor import Array
from gir.ir.types import Type, normalize_axis
from gir.ops import elementwise as ops
from gir.ops import vectors
from gir.ops.base import (
    Lane,
    LikeOperand,
    Perm,
    Permuted,
    Role,
    Types,
    Values,
    lanes_beside,
)
from gir.ops.padding import Pad
from gir.ops.reduction import ArgMax, ReduceL1, ReduceL2, ReduceMax, ReduceMean, ReduceSum
from gir.ops.shapes import Range, Unsqueeze
from gir.ops.spatial import Spatial
from gir.sizes import Dim

if TYPE_CHECKING:
    from gir.ir.node import Value
    from gir.ops.rows import Rows
    from gir.rewrite.builder import Builder

_LONGEST_SUM = 1 << 16


class Normalization(LikeOperand):
    """Unless it says otherwise, it has one result, which is like the first operand."""

    flops_per_element: ClassVar[int]
    passes_zeros = True

    def flops(self, result: Value, *operands: Any) -> Dim:
        return self.flops_per_element * sizes.product(result.dims)


def _standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array, Array]:
    """x with mean 0 and variance 1 over the axes, and the mean and variance that it had."""
    x = ops.at_least_single(x)
    mean = x.mean(axes, keepdims=True)
    variance = np.square(x - mean).mean(axes, keepdims=True)
    return (x - mean) / np.sqrt(variance + epsilon), mean, variance


def _wide(b: Builder, x: Value) -> Value:
    return ops.as_dtype(b, x, dtypes.float32) if x.dtype.bits < 32 else x


def _mean(b: Builder, x: Value, axes: tuple[int, ...]) -> Value:
    """A kernel may add one element after another, which loses digits over a large image, so that goes row by row."""
    if len(axes) > 1 and not sizes.at_most(sizes.product([x.dims[axis] for axis in axes]), _LONGEST_SUM):
        x, axes = b(ReduceMean(axes[-1:], True), x), axes[:-1]
    return b(ReduceMean(axes, True), x)


def standardize(b: Builder, x: Value, axes: tuple[int, ...], epsilon: float) -> tuple[Value, Value, Value]:
    """`_standardize`, as nodes."""
    x = _wide(b, x)
    mean = _mean(b, x, axes)
    centred = b(ops.Sub, x, mean)
    variance = _mean(b, b(ops.Square, centred), axes)
    return b(ops.Mul, centred, b(ops.Rsqrt, b(ops.Add, variance, epsilon))), mean, variance


def _rescaled(b: Builder, y: Value, like: Value, scale: Value, offset: Value | None) -> Value:
    y = b(ops.Mul, y, ops.as_dtype(b, scale, y.dtype))
    return ops.as_dtype(b, y if offset is None else b(ops.Add, y, ops.as_dtype(b, offset, y.dtype)), like.dtype)


class ChannelNorm(Spatial, Normalization):
    """Ends with a scale and an offset for each channel, which are its second and third operands."""

    epsilon: float

    def _rescale(self, x: Array, scale: Array, offset: Array) -> Any:
        return x * self.per_channel(scale, x.ndim) + self.per_channel(offset, x.ndim)

    def _rescaled(self, b: Builder, y: Value, like: Value, scale: Value, offset: Value) -> Value:
        rank = 2 if self.channels_last else y.rank
        return _rescaled(b, y, like, self.along_channels(b, scale, rank), self.along_channels(b, offset, rank))


class BatchNorm(ChannelNorm):
    """For inference. Operands: data, scale, offset, mean, variance."""

    flops_per_element = 2
    result_roles = (Role.DATA, *[Role.FIXED] * 5)
    affine = True
    per_image = True

    def evaluate(self, x: Array, scale: Array, offset: Array, mean: Array, variance: Array) -> Any:
        centred = ops.at_least_single(x) - self.per_channel(mean, x.ndim)
        return self._rescale(centred, scale / np.sqrt(ops.at_least_single(variance) + self.epsilon), offset)

    def decompose(self, b: Builder, x: Value, *others: Value) -> Value:
        y = _wide(b, x)
        scale, offset, mean, variance = (ops.as_dtype(b, other, y.dtype) for other in others)
        scale = b(ops.Mul, scale, b(ops.Rsqrt, b(ops.Add, variance, self.epsilon)))
        return self._rescaled(b, y, x, scale, b(ops.Sub, offset, b(ops.Mul, mean, scale)))


class TrainingBatchNorm(ChannelNorm):
    """Uses the batch's own statistics. Its further results are the running mean and variance, brought up to date."""

    momentum: float = 0.0  # The weight of the old statistics, which may be empty if it is 0.
    unbiased: bool = False  # Whether the running variance has Bessel's correction.

    flops_per_element = 7
    result_roles = BatchNorm.result_roles

    def infer(self, x: Value, *others: Any) -> Types:
        statistics = Type(others[2].dtype, others[0].shape)
        return Type(x.dtype, x.shape), statistics, statistics

    def evaluate(self, x: Array, scale: Array, offset: Array, *running: Array) -> tuple[Any, ...]:
        y, mean, variance = _standardize(x, (0, *self.spatial_axes(x.ndim)), self.epsilon)
        count = x.size // mean.size
        updated = [mean.reshape(-1), variance.reshape(-1) * (count / max(count - 1, 1) if self.unbiased else 1)]
        if self.momentum:
            pairs = zip(running, updated, strict=True)
            updated = [old * self.momentum + new * (1 - self.momentum) for old, new in pairs]
        return self._rescale(y, scale, offset), *updated

    def decompose(self, b: Builder, x: Value, scale: Value, offset: Value, *running: Value) -> Values:
        axes = (0, *self.spatial_axes(x.rank))
        y, *statistics = standardize(b, x, axes, self.epsilon)
        updated = [vectors.reshape(b, statistic, -1) for statistic in statistics]
        if self.unbiased:
            count = ops.as_dtype(b, vectors.count(b, x, axes), y.dtype)
            updated[1] = b(ops.Mul, updated[1], b(ops.Div, count, b(ops.Maximum, b(ops.Sub, count, 1), 1)))
        for i, old in enumerate(running):
            updated[i] = ops.as_dtype(b, updated[i], old.dtype)
            if self.momentum:
                updated[i] = b(ops.Add, b(ops.Mul, old, self.momentum), b(ops.Mul, updated[i], 1 - self.momentum))
        return self._rescaled(b, y, x, scale, offset), *updated

    def over_rows(self, b: Builder, rows: Rows, x: Value, scale: Value, offset: Value, *running: Any) -> Values:
        rows.shared(scale, offset)
        rank = rows.rank(x)
        y = standardize(b, x, rows.axes((0, *self.spatial_axes(rank))), self.epsilon)[0]
        return _rescaled(b, y, x, self.along_channels(b, scale, rank), self.along_channels(b, offset, rank))


class InstanceNorm(ChannelNorm):
    flops_per_element = 7
    per_image = True

    def evaluate(self, x: Array, scale: Array, offset: Array) -> Any:
        return self._rescale(_standardize(x, self.spatial_axes(x.ndim), self.epsilon)[0], scale, offset)

    def decompose(self, b: Builder, x: Value, scale: Value, offset: Value) -> Value:
        return self._rescaled(b, standardize(b, x, self.spatial_axes(x.rank), self.epsilon)[0], x, scale, offset)


class GroupNorm(ChannelNorm):
    groups: int

    flops_per_element = 7
    per_image = True

    def evaluate(self, x: Array, scale: Array, offset: Array) -> Any:
        axis = self.channel_axis(x.ndim)
        first = np.moveaxis(x, axis, 1)
        y = _standardize(first.reshape(len(x), self.groups, -1), (2,), self.epsilon)[0]
        return self._rescale(np.moveaxis(y.reshape(first.shape), 1, axis), scale, offset)

    def decompose(self, b: Builder, x: Value, scale: Value, offset: Value) -> Value:
        axis = self.channel_axis(x.rank)
        before, after = (vectors.sizes_of(b, x, axes) for axes in (range(axis), range(axis + 1, x.rank)))
        group = b(ops.FloorDiv, vectors.size_of(b, x, axis), self.groups)
        grouped = vectors.reshape(b, x, before, self.groups, group, after)
        y = standardize(b, grouped, tuple(i for i in range(1, x.rank + 1) if i != axis), self.epsilon)[0]
        return self._rescaled(b, vectors.reshape(b, y, vectors.shape_of(b, x)), x, scale, offset)


class LRN(Spatial, Normalization):
    """x / (bias + alpha * the sum of squares over the channels within `radius`) ** beta."""

    radius: int
    alpha: float
    beta: float
    bias: float

    per_image = True

    def evaluate(self, x: Array) -> Any:
        axis, x = self.channel_axis(x.ndim), ops.at_least_single(x)
        squares = np.pad(x * x, self.join((0, 0), (self.radius, self.radius), [(0, 0)] * (x.ndim - 2)))
        sums = np.lib.stride_tricks.sliding_window_view(squares, 2 * self.radius + 1, axis).sum(-1)
        return x / (self.bias + self.alpha * sums) ** self.beta

    def decompose(self, b: Builder, x: Value) -> Value:
        if x.dtype.bits < 32:
            return ops.as_dtype(b, b(self, _wide(b, x)), x.dtype)
        axis, size = self.channel_axis(x.rank), 2 * self.radius
        squares = b(Pad, b(ops.Square, x), self.join((0, 0), (self.radius, self.radius), [(0, 0)] * (x.rank - 2)))
        sums = b(ops.AddN, *(vectors.take(b, squares, axis, i, i - size or None) for i in range(size + 1)))
        return b(ops.Div, x, b(ops.Pow, b(ops.Add, b(ops.Mul, sums, self.alpha), self.bias), self.beta))

    def flops(self, result: Value, *operands: Any) -> Dim:
        return (2 * self.radius + 5) * sizes.product(result.dims)


class TrailingNorm(Normalization):
    """Normalizes over all the axes from `axis` on."""

    axis: int
    epsilon: float

    def axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(normalize_axis(self.axis, rank), rank))

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        reach = max(len(self.axes(x.rank)), *(other.rank for other in others if other))
        return lanes_beside(range(x.rank - reach, x.rank), x.rank, results=3)

    def over_rows(self, b: Builder, rows: Rows, x: Value, *others: Any) -> Values:
        return b.results(self.replace(axis=rows.axis(self.axis)), x, *rows.shared(*others))


class LayerNorm(TrailingNorm):
    """Operands: data, scale, optional offset. Its further results are the mean and 1 / the standard deviation."""

    flops_per_element = 7

    def infer(self, x: Value, *others: Any) -> Types:
        shape = x.shape and (*x.shape[: self.axis], *[1] * len(self.axes(x.rank)))
        return Type(x.dtype, x.shape), Type(dtypes.float32, shape), Type(dtypes.float32, shape)

    def evaluate(self, x: Array, scale: Array, offset: Array | None = None) -> tuple[Any, ...]:
        y, mean, variance = _standardize(x, self.axes(x.ndim), self.epsilon)
        return y * scale if offset is None else y * scale + offset, mean, 1 / np.sqrt(variance + self.epsilon)

    def decompose(self, b: Builder, x: Value, scale: Value, offset: Value | None = None) -> Values:
        y, mean, variance = standardize(b, x, self.axes(x.rank), self.epsilon)
        statistics = mean, b(ops.Rsqrt, b(ops.Add, variance, self.epsilon))
        return _rescaled(b, y, x, scale, offset), *(ops.as_dtype(b, value, dtypes.float32) for value in statistics)


class RMSNorm(TrailingNorm):
    """Operands: data, scale."""

    flops_per_element = 4

    def evaluate(self, x: Array, scale: Array) -> Any:
        x = ops.at_least_single(x)
        return x / np.sqrt(np.square(x).mean(self.axes(x.ndim), keepdims=True) + self.epsilon) * scale

    def decompose(self, b: Builder, x: Value, scale: Value) -> Value:
        y = _wide(b, x)
        power = b(ReduceMean(self.axes(x.rank), True), b(ops.Square, y))
        return _rescaled(b, b(ops.Mul, y, b(ops.Rsqrt, b(ops.Add, power, self.epsilon))), x, scale, None)


class AxisNorm(Normalization):
    """Works along one axis or, with `flattens`, along all those from it on as if they were one."""

    axis: int = -1
    flattens: bool = False

    def evaluate(self, x: Array) -> Any:
        if self.flattens:
            return self._along(ops.at_least_single(x).reshape(*x.shape[: self.axis], -1), -1).reshape(x.shape)
        return self._along(ops.at_least_single(x), self.axis) if x.size else x

    def _along(self, x: Array, axis: int) -> Any:
        raise NotImplementedError

    def decompose(self, b: Builder, x: Value) -> Value:
        axis = normalize_axis(self.axis, x.rank)
        if x.dtype.is_float and x.dtype.bits < 32:
            return ops.as_dtype(b, b(self, _wide(b, x)), x.dtype)
        if not self.flattens:
            return self.spell_out(b, x, (axis,))
        flat = vectors.reshape(b, x, vectors.count(b, x, range(axis)), vectors.count(b, x, range(axis, x.rank)))
        return vectors.reshape(b, b(self.replace(axis=1, flattens=False), flat), vectors.shape_of(b, x))

    def spell_out(self, b: Builder, x: Value, axes: tuple[int, ...]) -> Value:
        raise NotImplementedError

    def is_last(self, x: Value) -> bool:
        return self.axis == -1 or (x.shape is not None and self.axis == len(x.shape) - 1)

    def permuted(self, perm: Perm, x: Value) -> Permuted | None:
        if self.flattens:
            return None
        return Permuted(self.replace(axis=perm.index(self.axis % len(perm))), (Role.DATA,))

    def lanes(self, x: Value, *others: Any) -> list[Lane]:
        axis = normalize_axis(self.axis, x.rank)
        return lanes_beside(range(axis, x.rank if self.flattens else axis + 1), x.rank)

    def over_rows(self, b: Builder, rows: Rows, x: Value, *others: Any) -> Values:
        require(x.rank <= 5, "not every kernel takes more axes")
        return b.results(self.replace(axis=rows.axis(self.axis)), x, *rows.shared(*others))


class Softmax(AxisNorm):
    flops_per_element = 5
    never_negative_zero = True

    def _along(self, x: Array, axis: int) -> Any:
        powers = np.exp(x - x.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)

    def spell_out(self, b: Builder, x: Value, axes: tuple[int, ...]) -> Value:
        powers = b(ops.Exp, b(ops.Sub, x, b(ReduceMax(axes, True), x)))
        return b(ops.Div, powers, b(ReduceSum(axes, True), powers))


class LogSoftmax(AxisNorm):
    flops_per_element = 5
    blind_to_zeros = True

    def _along(self, x: Array, axis: int) -> Any:
        shifted = x - x.max(axis, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))

    def spell_out(self, b: Builder, x: Value, axes: tuple[int, ...]) -> Value:
        shifted = b(ops.Sub, x, b(ReduceMax(axes, True), x))
        return b(ops.Sub, shifted, b(ops.Log, b(ReduceSum(axes, True), b(ops.Exp, shifted))))


class Hardmax(AxisNorm):
    """1 at the first maximum, and 0 elsewhere."""

    flops_per_element = 1

    def _along(self, x: Array, axis: int) -> Any:
        result = np.zeros_like(x)
        np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
        return result

    def spell_out(self, b: Builder, x: Value, axes: tuple[int, ...]) -> Value:
        (axis,) = axes
        places = b(Range, 0, vectors.size_of(b, x, axis), 1)
        if axis < x.rank - 1:
            places = b(Unsqueeze(tuple(range(1, x.rank - axis))), places)
        return b(ops.Cast(x.dtype), b(ops.Equal, b(ArgMax(axis, True), x), places))


class LpNormalize(AxisNorm):
    """Divides by the 1-norm or the 2-norm, unless that is 0."""

    p: int = 2

    flops_per_element = 3

    def _along(self, x: Array, axis: int) -> Any:
        norm = np.linalg.norm(x, self.p, axis, keepdims=True)
        return np.where(norm == 0, 0, x / norm)

    def spell_out(self, b: Builder, x: Value, axes: tuple[int, ...]) -> Value:
        return b(ops.DivNoNan, x, b((ReduceL1 if self.p == 1 else ReduceL2)(axes, True), x))
