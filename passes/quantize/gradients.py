"""Gradients of neutral operators, on arrays. They only rank errors, so some are approximate."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from functools import singledispatch
from typing import Any, TypeAlias

import numpy as np

from gir.errors import require
from gir.evaluate.eager import Eager
from gir.ir.node import Value
from gir.ir.tensor import Array
from gir.ops import elementwise as ops
from gir.ops.base import Op
from gir.ops.convolution import Conv, ConvTranspose
from gir.ops.linalg import Einsum, Gemm, Product
from gir.ops.movement import Movement
from gir.ops.normalization import Softmax
from gir.ops.padding import BatchBlocks, DepthBlocks
from gir.ops.pooling import MaxPool
from gir.ops.reduction import Extreme, ReduceMean, ReduceSum, Reduction
from gir.ops.shapes import Reshaping, Transpose, inverse
from gir.ops.sources import Identity
from gir.passes.quantize.running import quickly

Gradients: TypeAlias = dict[int, Array]  # By position.

_NUDGE = 2e-3


def is_real(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype != object and ops.is_float(x)


@singledispatch
def pull_back(op: Op, xs: Sequence[Any], ys: Sequence[Any], gs: Gradients, wanted: Sequence[int]) -> Gradients:
    """The gradients of the `wanted` operands `xs`, from those of the results `ys`. This one follows `decompose`."""
    require(type(op).decompose is not Op.decompose, "it has no gradient")
    require(all(x is None or isinstance(x, np.ndarray) for x in xs), "an operand is not a tensor")
    with closing(_Recorder()) as b:
        return _through_parts(b, op, [x if x is None else b.holding(x) for x in xs], gs, wanted)


def _through_parts(
    b: _Recorder, op: Op, operands: list[Value | None], gs: Gradients, wanted: Sequence[int]
) -> Gradients:
    made = op.decompose(b, *operands)
    results = [made] if isinstance(made, Value) else made
    flowing, moving = {results[position]: g for position, g in gs.items()}, {operands[i] for i in wanted}
    for _, inputs, outputs in b.steps:
        moving.update(outputs if moving.intersection(inputs) else ())
    for step, inputs, outputs in reversed(b.steps):
        arriving = {position: flowing.pop(y) for position, y in enumerate(outputs) if y in flowing}
        needed = [position for position, x in enumerate(inputs) if x and x in moving and x.dtype.is_float]
        if arriving and needed:
            arrays = [x and x.array() for x in inputs], [y.array() for y in outputs]
            for position, g in pull_back(step, *arrays, arriving, needed).items():
                if x := inputs[position]:
                    flowing[x] = flowing[x] + g if x in flowing else g
    return {position: flowing[x] for position in wanted if (x := operands[position]) and x in flowing}


class _Recorder(Eager):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[Op, list[Value | None], list[Value]]] = []

    def results(self, op: Op | type[Op], *operands: Any) -> list[Value]:
        op, values = op() if isinstance(op, type) else op, self.as_values(operands)
        self.steps.append((op, values, super().results(op, *values)))
        return self.steps[-1][2]


def _summed_to(g: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting."""
    if g.shape == shape:
        return g
    padded = (1,) * (g.ndim - len(shape)) + shape
    total: Array = g.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)
    return total


@pull_back.register(ops.Elementwise)
def _elementwise(op: Op, xs: Sequence[Any], ys: Sequence[Any], gs: Gradients, wanted: Sequence[int]) -> Gradients:
    return {i: _summed_to(_times_slope(op, xs, ys[0], gs[0], i), xs[i].shape) for i in wanted}


def _times_slope(op: Op, xs: Sequence[Any], y: Array, g: Array, position: int) -> Any:
    if isinstance(op, ops.Add | ops.AddN | ops.Cast):
        return g
    if isinstance(op, ops.Mul):
        return g * xs[1 - position]
    if isinstance(op, ops.Relu):
        return g * (y > 0)
    if isinstance(op, ops.Div) and position == 0:
        return g / xs[1]
    nudged = list(xs)
    step = np.maximum(np.abs(xs[position]), 0.05) * np.float32(_NUDGE)
    nudged[position] = xs[position] + step
    slope = np.asarray(op.evaluate(*nudged) if (quick := quickly(op, nudged)) is None else quick) - y
    slope = g * slope / step
    return slope if np.isfinite(slope.sum()) else np.nan_to_num(slope, posinf=0, neginf=0)


@pull_back.register(Product)
def _product(op: Product, xs: Sequence[Any], ys: Sequence[Any], gs: Gradients, wanted: Sequence[int]) -> Gradients:
    a, b, g = xs[0], xs[1], gs[0] * np.float32(op.alpha) if isinstance(op, Gemm) else gs[0]
    a, b = a.swapaxes(-1, -2) if op.transpose_a else a, b.swapaxes(-1, -2) if op.transpose_b else b
    if b.ndim == 1:
        b, g = b[:, None], g[..., None]
    if a.ndim == 1:
        a, g = a[None], g[..., None, :]
    found = {2: _summed_to(gs[0], xs[2].shape)} if 2 in wanted else {}
    if 0 in wanted:
        left = _summed_to(Product(transpose_b=True).evaluate(g, b), a.shape)
        found[0] = (left.swapaxes(-1, -2) if op.transpose_a else left).reshape(xs[0].shape)
    if 1 in wanted:
        right = _summed_to(a.swapaxes(-1, -2) @ g, b.shape)
        found[1] = (right.swapaxes(-1, -2) if op.transpose_b else right).reshape(xs[1].shape)
    return found


@pull_back.register(Einsum)
def _einsum(op: Einsum, xs: Sequence[Any], ys: Sequence[Any], gs: Gradients, wanted: Sequence[int]) -> Gradients:
    terms, result = op.labels([x.ndim for x in xs])
    swapped = {i: Einsum.spelled([result, *terms[:i], *terms[i + 1 :]], terms[i]) for i in wanted}
    return {i: _summed_to(each.evaluate(gs[0], *xs[:i], *xs[i + 1 :]), xs[i].shape) for i, each in swapped.items()}


@pull_back.register(Conv)
def _convolution(op: Conv, xs: Sequence[Any], ys: Sequence[Any], gs: Gradients, wanted: Sequence[int]) -> Gradients:
    return {0: ConvTranspose(**vars(op)).evaluate(gs[0], xs[1], None, np.array(xs[0].shape))} if 0 in wanted else {}


@pull_back.register(ConvTranspose)
def _upwards(
    op: ConvTranspose, xs: Sequence[Any], ys: Sequence[Any], gs: Gradients, wanted: Sequence[int]
) -> Gradients:
    g = Conv(**vars(op)).evaluate(gs[0], xs[1])
    require(g.shape == xs[0].shape, "its padding has no counterpart")
    return {0: g} if 0 in wanted else {}


@pull_back.register(MaxPool)
def _max_pool(op: MaxPool, xs: Sequence[Any], ys: Sequence[Any], gs: Gradients, wanted: Sequence[int]) -> Gradients:
    x, y, g = map(op.channels_to_end, (xs[0], ys[0], gs[0]))
    op = op.tightened(space := x.shape[1:-1])
    pads = op.pads(space, op.kernel)
    padded = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=-np.inf)
    total = np.zeros_like(padded)
    for _, index in op.taps(op.kernel, y.shape[1:-1]):
        total[index] += g * (padded[index] == y)
    inside = (slice(before, before + size) for (before, _), size in zip(pads, space, strict=True))
    return {0: op.channels_from_end(total[:, *inside])}


@pull_back.register(Softmax)
def _softmax(op: Softmax, xs: Sequence[Any], ys: Sequence[Any], gs: Gradients, wanted: Sequence[int]) -> Gradients:
    axes = tuple(range(op.axis % ys[0].ndim, ys[0].ndim)) if op.flattens else op.axis
    weighted = gs[0] * ys[0]
    return {0: weighted - ys[0] * weighted.sum(axes, keepdims=True)}


@pull_back.register(ReduceSum | ReduceMean | Extreme)
def _reduction(op: Reduction, xs: Sequence[Any], ys: Sequence[Any], gs: Gradients, wanted: Sequence[int]) -> Gradients:
    x, axes = xs[0], op.axes_for(xs[0].ndim)
    g, y = (array if op.keepdims else np.expand_dims(array, axes) for array in (gs[0], ys[0]))
    if isinstance(op, Extreme):
        return {0: g * (x == y)}
    return {0: np.broadcast_to(g * np.float32(y.size / x.size) if isinstance(op, ReduceMean) else g, x.shape)}


@pull_back.register(Reshaping | Identity)
def _reshaping(op: Op, xs: Sequence[Any], ys: Sequence[Any], gs: Gradients, wanted: Sequence[int]) -> Gradients:
    return {0: gs[0].reshape(xs[0].shape)}


@pull_back.register(Transpose)
def _transpose(op: Transpose, xs: Sequence[Any], ys: Sequence[Any], gs: Gradients, wanted: Sequence[int]) -> Gradients:
    return {0: gs[0].transpose(inverse(op.perm))}


@pull_back.register(Movement | DepthBlocks | BatchBlocks)
def _movement(op: Op, xs: Sequence[Any], ys: Sequence[Any], gs: Gradients, wanted: Sequence[int]) -> Gradients:
    """Moving the elements' numbers shows where each came from. Those of other operands are 0."""
    numbered, starts, count = [np.zeros(x.shape, np.intp) if is_real(x) else x for x in xs], {}, 1
    for i in wanted:
        numbered[i], starts[i] = np.arange(count, count + xs[i].size).reshape(xs[i].shape), count
        count += xs[i].size
    moved = op.evaluate(*numbered)
    moved = moved if isinstance(moved, tuple) else (moved,)
    total = np.zeros(count, np.float32)
    for position, g in gs.items():
        np.add.at(total, moved[position].reshape(-1), g.reshape(-1))
    return {i: total[start : start + xs[i].size].reshape(xs[i].shape) for i, start in starts.items()}
