"""Normalizing by stored statistics, by a tensor's own, or to a distribution."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from gir import dtypes, sizes
from gir.ops.base import Op, Perm, Permuted, Role, Types
from gir.ops.spatial import Spatial, widened
from gir.sizes import Dim
from gir.tensor import Array
from gir.types import Type, normalize_axis

if TYPE_CHECKING:
    from gir.node import Value


class Normalization(Op):
    """The first result is like the first operand."""

    flops_per_element: ClassVar[int]

    def infer(self, x: Value, *others: Any) -> Types:
        return Type(x.dtype, x.shape)

    def flops(self, result: Value, *operands: Any) -> Dim:
        return self.flops_per_element * sizes.product(result.dims)


def _standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array, Array]:
    """x with mean 0 and variance 1 over the axes, and the mean and variance that it had."""
    x = widened(x)
    mean = x.mean(axes, keepdims=True)
    variance = np.square(x - mean).mean(axes, keepdims=True)
    return (x - mean) / np.sqrt(variance + epsilon), mean, variance


class ChannelNorm(Spatial, Normalization):
    """Ends with a scale and an offset for each channel, which are its second and third operands."""

    epsilon: float

    def _rescale(self, x: Array, scale: Array, offset: Array) -> Any:
        return x * self.per_channel(scale, x.ndim) + self.per_channel(offset, x.ndim)


class BatchNorm(ChannelNorm):
    """For inference. Operands: data, scale, offset, mean, variance."""

    flops_per_element = 2
    result_roles = (Role.DATA, *[Role.FIXED] * 5)

    def evaluate(self, x: Array, scale: Array, offset: Array, mean: Array, variance: Array) -> Any:
        centred = widened(x) - self.per_channel(mean, x.ndim)
        return self._rescale(centred, scale / np.sqrt(widened(variance) + self.epsilon), offset)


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
            updated = [
                old * self.momentum + new * (1 - self.momentum) for old, new in zip(running, updated, strict=True)
            ]
        return self._rescale(y, scale, offset), *updated


class InstanceNorm(ChannelNorm):
    flops_per_element = 7

    def evaluate(self, x: Array, scale: Array, offset: Array) -> Any:
        return self._rescale(_standardize(x, self.spatial_axes(x.ndim), self.epsilon)[0], scale, offset)


class GroupNorm(ChannelNorm):
    groups: int

    flops_per_element = 7

    def evaluate(self, x: Array, scale: Array, offset: Array) -> Any:
        axis = self.channel_axis(x.ndim)
        first = np.moveaxis(x, axis, 1)
        y = _standardize(first.reshape(len(x), self.groups, -1), (2,), self.epsilon)[0]
        return self._rescale(np.moveaxis(y.reshape(first.shape), 1, axis), scale, offset)


class LRN(Spatial, Normalization):
    """x / (bias + alpha * the sum of squares over the channels within `radius`) ** beta."""

    radius: int
    alpha: float
    beta: float
    bias: float

    def evaluate(self, x: Array) -> Any:
        axis, x = self.channel_axis(x.ndim), widened(x)
        squares = np.pad(x * x, self.join((0, 0), (self.radius, self.radius), [(0, 0)] * (x.ndim - 2)))
        sums = np.lib.stride_tricks.sliding_window_view(squares, 2 * self.radius + 1, axis).sum(-1)
        return x / (self.bias + self.alpha * sums) ** self.beta

    def flops(self, result: Value, *operands: Any) -> Dim:
        return (2 * self.radius + 5) * sizes.product(result.dims)


class TrailingNorm(Normalization):
    """Normalizes over all the axes from `axis` on."""

    axis: int = -1
    epsilon: float

    def axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(normalize_axis(self.axis, rank), rank))


class LayerNorm(TrailingNorm):
    """Operands: data, scale, optional offset. Its further results are the mean and 1 / the standard deviation."""

    flops_per_element = 7

    def infer(self, x: Value, *others: Any) -> Types:
        shape = x.shape and (*x.shape[: self.axis], *[1] * len(self.axes(x.rank)))
        return Type(x.dtype, x.shape), Type(dtypes.float32, shape), Type(dtypes.float32, shape)

    def evaluate(self, x: Array, scale: Array, offset: Array | None = None) -> tuple[Any, ...]:
        y, mean, variance = _standardize(x, self.axes(x.ndim), self.epsilon)
        return y * scale if offset is None else y * scale + offset, mean, 1 / np.sqrt(variance + self.epsilon)


class RMSNorm(TrailingNorm):
    """Operands: data, scale."""

    flops_per_element = 4

    def evaluate(self, x: Array, scale: Array) -> Any:
        x = widened(x)
        return x / np.sqrt(np.square(x).mean(self.axes(x.ndim), keepdims=True) + self.epsilon) * scale


class AxisNorm(Normalization):
    """Works along one axis or, with `flattens`, along all those from it on as if they were one."""

    axis: int = -1
    flattens: bool = False

    def evaluate(self, x: Array) -> Any:
        if self.flattens:
            return self._along(widened(x).reshape(*x.shape[: self.axis], -1), -1).reshape(x.shape)
        return self._along(widened(x), self.axis) if x.size else x

    def _along(self, x: Array, axis: int) -> Any:
        raise NotImplementedError

    def is_last(self, x: Value) -> bool:
        return self.axis == -1 or (x.shape is not None and self.axis == len(x.shape) - 1)

    def permuted(self, perm: Perm, x: Value) -> Permuted | None:
        if self.flattens:
            return None
        return Permuted(self.replace(axis=perm.index(self.axis % len(perm))), (Role.DATA,))


class Softmax(AxisNorm):
    flops_per_element = 5

    def _along(self, x: Array, axis: int) -> Any:
        powers = np.exp(x - x.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)


class LogSoftmax(AxisNorm):
    flops_per_element = 5

    def _along(self, x: Array, axis: int) -> Any:
        shifted = x - x.max(axis, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


class Hardmax(AxisNorm):
    """1 at the first maximum, and 0 elsewhere."""

    flops_per_element = 1

    def _along(self, x: Array, axis: int) -> Any:
        result = np.zeros_like(x)
        np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
        return result


class LpNormalize(AxisNorm):
    """Divides by the 1-norm or the 2-norm, unless that is 0."""

    p: int = 2

    flops_per_element = 3

    def _along(self, x: Array, axis: int) -> Any:
        norm = np.linalg.norm(x, self.p, axis, keepdims=True)
        return np.where(norm == 0, 0, x / norm)
