"""Rounding weights, so that each makes up for the errors of those before it, as GPTQ does."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gir.ir.tensor import Array
from gir.passes.quantize.calibration import Moments

_CHUNK = 1 << 21  # Weights that are worked on at once.
_STRIDE = 32  # Inputs between two large products.
_SHRINKS = (1.0, 0.95, 0.9, 0.85)
MEAN_LEFT = 0.1  # The bias takes out the error at the mean, but other samples have another mean.


class Precision(NamedTuple):
    """Eight bits are symmetric. Four are unsigned, with a zero point."""

    bits: int = 8
    block: int = 0  # So many weights of a column share a scale, or all do.
    pair_limit: int | None = None  # As the `Scheme` has it.

    @property
    def reach(self) -> float:
        """About how many steps lie between 0 and the greatest weight."""
        return 8.5 if self.bits == 4 else 0.8 * 127 if self.pair_limit else 127

    def nbytes(self, columns: int, depth: int) -> float:
        blocks = -(-depth // (self.block or depth))
        return columns * (depth * self.bits / 8 + blocks * (4.5 if self.bits == 4 else 4 if self.block else 5))


class Rounded(NamedTuple):
    levels: Array  # [groups, depth, width]
    scales: Array  # [groups, blocks, width]
    zeros: Array | None
    drift: Array  # [groups, width]: what each output lacks, on average.
    noise: Array  # Likewise: the variance of its error.


class Correlations:
    """A layer's rows, as their covariance H = M' diag(pivots) M, with M lower triangular after ordering the inputs.

    An error E of the weights then costs sum(pivots * (M E) ** 2), where each term depends only on earlier inputs.
    """

    def __init__(self, moments: Moments, factors: Array, unseen: float, has_bias: bool) -> None:
        """The inputs are divided by `factors`, [groups, depth]. Before that, each has an `unseen` variance more."""
        self.moments, self.mean = moments, moments.mean / factors
        products, mean = moments.mean_products(), moments.in_blocks(moments.mean)
        if has_bias:
            products -= (1 - MEAN_LEFT) * mean[:, :, None] * mean[:, None, :]
        shrink = moments.in_blocks(1 / factors)
        variances = np.maximum(products.diagonal(0, 1, 2), 0) * shrink**2
        # Few rows show correlations that are not there.
        damping = 0.003 + 0.25 * moments.block / moments.count
        floor = 0.01 * np.median(variances, 1, keepdims=True) + 1e-6 * variances.max(1, keepdims=True) + 1e-30
        floor = floor + unseen * shrink**2
        self.order = np.argsort(-variances, 1, kind="stable")
        self.variances = moments.from_blocks(variances + floor)
        last_first, own = self.order[:, ::-1], np.arange(moments.block)
        shrink, extra = (np.take_along_axis(x, last_first, 1) for x in (shrink, damping * variances + floor))
        for block, order in zip(products, last_first, strict=True):
            block[:] = block.take(order, 0).take(order, 1, mode="clip")
        products *= shrink[:, :, None]
        products *= shrink[:, None, :]
        products[:, own, own] += extra
        try:
            factor = np.linalg.cholesky(products)[:, ::-1, ::-1]
        except np.linalg.LinAlgError:
            factor = np.sqrt(np.abs(products) * np.eye(moments.block, dtype=np.float32))[:, ::-1, ::-1]
        roots = factor[:, own, own]
        self.feedback, self.pivots = np.ascontiguousarray(factor / roots[:, None, :]).swapaxes(1, 2), roots**2

    def ordered(self, x: Array, fill: float = 0) -> Array:
        """[groups, depth, ...] as [blocks, block, ...], in the order of rounding."""
        blocks = self.moments.in_blocks(x, fill)
        return blocks[np.arange(len(blocks))[:, None], self.order]

    def restored(self, x: Array) -> Array:
        return self.moments.from_blocks(x[np.arange(len(x))[:, None], np.argsort(self.order, 1)])


def round_weights(
    w: Array, precision: Precision, known: Correlations | Array, least_scales: Array | float = 0
) -> Rounded:
    """Round [groups, depth, width]. Given only the variances of the inputs, each weight goes to the nearest level."""
    groups, depth, width = w.shape
    block = precision.block or depth
    levels = np.empty_like(w, np.int8 if precision.bits == 8 else np.uint8)
    scales, zeros = np.zeros((2, groups, -(-depth // block), width), np.float32)
    drift, noise = np.zeros((2, groups, width), np.float32)
    variances = known.variances if isinstance(known, Correlations) else known
    least = np.broadcast_to(np.maximum(least_scales, 1e-20), groups * width).reshape(groups, 1, width)
    for start in range(0, width, step := max(_CHUNK // (groups * depth), 256)):
        at = ..., slice(start, start + step)
        part = np.ascontiguousarray(w[at]) if isinstance(known, Correlations) else w[at]
        scales[at], zeros[at] = _scales(part, precision, variances)
        scales[at] = np.maximum(scales[at], least[at])
        steps, offsets = (x[at] if block >= depth else x[at].repeat(block, 1)[:, :depth] for x in (scales, zeros))
        if isinstance(known, Correlations):
            counts, noise[at] = _compensating(part, precision, steps, offsets, known)
        else:
            counts = np.clip(np.rint(part / steps), *_limits(precision, offsets))
        if precision.pair_limit:
            _limit_pairs(counts, precision.pair_limit)
        errors = part - counts * steps
        if isinstance(known, Correlations):
            drift[at] = (known.mean[:, None] @ errors)[:, 0]
        else:
            noise[at] = (variances[:, None] @ np.square(errors, out=errors))[:, 0]
        levels[at] = counts + offsets if precision.bits == 4 else counts
    return Rounded(levels, scales, zeros.astype(np.uint8) if precision.bits == 4 else None, drift, noise)


def _limits(precision: Precision, zeros: Array) -> tuple[Array | int, Array | int]:
    return (-zeros, 15 - zeros) if precision.bits == 4 else (-127, 127)


def _scales(w: Array, precision: Precision, variances: Array) -> tuple[Array, Array | int]:
    groups, depth, width = w.shape
    block = precision.block or depth
    if extra := -depth % block:
        w, variances = np.pad(w, [(0, 0), (0, extra), (0, 0)]), np.pad(variances, [(0, 0), (0, extra)])
    blocks = w.reshape(groups, -1, block, width)
    low, high = blocks.min(2, initial=0), blocks.max(2, initial=0)
    if precision.bits == 8:
        scales = np.maximum(high, -low) / 127
        if precision.pair_limit and depth > 1:
            pairs = np.abs(w[:, : depth - 1 : 2] + w[:, 1:depth:2]).max(1, keepdims=True)
            scales = np.maximum(scales, pairs / (precision.pair_limit - 1))
        return scales, 0
    # Clipping a block's largest weights makes the steps finer for the rest.
    weights = variances.reshape(groups, -1, 1, block)
    best, least = np.zeros((2, *low.shape), np.float32), np.full(low.shape, np.inf, np.float32)
    for shrink in _SHRINKS:
        scales = np.maximum((high - low) * np.float32(shrink / 15), 1e-20)
        zeros = np.clip(np.rint(7.5 - (high + low) / (2 * scales)), 0, 15)
        counts = blocks * (1 / scales)[:, :, None]
        inside = np.minimum(np.maximum(counts, -zeros[:, :, None]), 15 - zeros[:, :, None])
        counts -= np.rint(inside, out=inside)
        errors = (weights @ np.square(counts, out=counts))[:, :, 0] * scales**2
        best, least = np.where(errors < least, [scales, zeros], best), np.minimum(errors, least)
    return best[0], best[1]


def _compensating(
    w: Array, precision: Precision, steps: Array, zeros: Array, known: Correlations
) -> tuple[Array, Array]:
    """The steps from zero of each weight, and the variance of each output's error. All blocks advance together."""
    groups, _, width = w.shape
    w = known.ordered(w)
    if steps.shape[1] == 1:
        steps, zeros = (np.broadcast_to(x.repeat(len(w) // groups, 0), w.shape) for x in (steps, zeros))
    else:
        steps, zeros = known.ordered(steps, 1), known.ordered(zeros)
    counts, errors, noise = np.empty_like(w), np.empty_like(w), np.zeros((len(w), 1, width), np.float32)
    for start in range(0, w.shape[1], _STRIDE):
        span = slice(start, start + _STRIDE)
        feedback = np.ascontiguousarray(known.feedback[:, span, : span.stop])
        wanted = w[:, span] + feedback[..., :start] @ errors[:, :start]
        lows, highs = (np.broadcast_to(np.float32(x), wanted.shape) for x in _limits(precision, zeros[:, span]))
        for i in range(wanted.shape[1]):
            row, count, error = start + i, counts[:, start + i], errors[:, start + i]
            wanted[:, i] += (feedback[:, i : i + 1, start:row] @ errors[:, start:row])[:, 0]
            np.rint(np.divide(wanted[:, i], steps[:, row], out=count), out=count)
            np.minimum(np.maximum(count, lows[:, i], out=count), highs[:, i], out=count)
            np.subtract(w[:, row], np.multiply(count, steps[:, row], out=error), out=error)
        wanted -= counts[:, span] * steps[:, span]
        noise += known.pivots[:, None, span] @ np.square(wanted, out=wanted)
    return known.restored(counts), noise.reshape(groups, -1, width).sum(1)


def _limit_pairs(counts: Array, limit: int) -> None:
    """The scales leave room for rounding to the nearest level, but compensation may go further."""
    first, second = counts[:, : counts.shape[1] - 1 : 2], counts[:, 1::2]
    np.clip(second, -limit - first, limit - first, out=second)
