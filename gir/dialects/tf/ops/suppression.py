"""Choosing among boxes."""

from __future__ import annotations

import math

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.ops.suppression import BestDetections, SuppressOverlaps, SuppressOverlapsAndCount, SuppressOverlapsSoftly

tf.maps(SuppressOverlaps, "NonMaxSuppressionV3")
tf.reads(BestDetections, "CombinedNonMaxSuppression", pad_per_class="pad_per_class", clip="clip_boxes")


@tf.views("NonMaxSuppression", "NonMaxSuppressionV2")
def _old_suppression(n: Reading) -> View:
    overlap = n.get(3) or n.literal(n["iou_threshold"], dtypes.float32)
    return SuppressOverlaps(), n[0], n[1], n[2], overlap, n.literal(-math.inf, overlap.dtype)


@tf.views("NonMaxSuppressionV4", "NonMaxSuppressionV5")
def _counted_suppression(n: Reading) -> View:
    sigma, padded = n.get(5), n["pad_to_max_output_size"]
    if sigma is None or (sigma.tensor is not None and sigma.item() == 0):
        return SuppressOverlapsAndCount(sigma is not None, padded), *n.inputs[:5]
    return SuppressOverlapsSoftly(True, padded), *n.inputs
