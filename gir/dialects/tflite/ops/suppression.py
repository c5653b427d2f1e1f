"""Choosing among boxes."""

from __future__ import annotations

import numpy as np

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.errors import require
from gir.ir.node import Value
from gir.ops.suppression import SuppressOverlaps, SuppressOverlapsAndCount, SuppressOverlapsSoftly
from gir.rewrite.builder import Builder


@tflite.views("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _suppression(n: Reading) -> View:
    """The kernel also suppresses a box whose overlap equals the threshold."""
    boxes, scores, most, overlap, lowest, *sigma = n.inputs
    require(overlap.tensor is not None and 0 < overlap.item() <= 1, "its overlap is not a constant in (0, 1]")
    below = n.literal(np.nextafter(np.float32(overlap.item()), np.float32(0)), dtypes.float32)
    if all(value.tensor is not None and value.item() == 0 for value in sigma):
        return SuppressOverlapsAndCount(bool(sigma), True), boxes, scores, most, below, lowest
    return SuppressOverlapsSoftly(True, True, also_hard=True), boxes, scores, most, below, lowest, sigma[0]


@tflite.emits(SuppressOverlaps)
def _emit_suppression(b: Builder, op: SuppressOverlaps, *operands: Value) -> Value:
    """A loop, since the kernel leaves the order of equal scores to its C++ library."""
    require(b.lowering, "TFLite's suppression orders equal scores in its own way")
    return b(SuppressOverlapsSoftly(False, False), *operands, b.constant(0, dtypes.float32))
