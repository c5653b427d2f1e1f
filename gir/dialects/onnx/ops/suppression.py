"""Choosing among boxes."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.onnx.dialect import onnx
from gir.errors import require
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.elementwise import Cast
from gir.ops.indexing import Gather
from gir.ops.shapes import Unsqueeze
from gir.ops.suppression import SuppressOverlaps, SuppressOverlapsByClass
from gir.rewrite.builder import Builder

onnx.maps(SuppressOverlapsByClass, "NonMaxSuppression", centred="center_point_box")


@onnx.emits(SuppressOverlaps)
def _emit_suppress_overlaps(b: Builder, op: SuppressOverlaps, boxes: Value, scores: Value, *limits: Value) -> Value:
    require(b.lowering, "ONNX suppresses overlaps by class")
    require(boxes.dtype is dtypes.float32, f"ONNX measures overlaps in float32, and its boxes are {boxes.dtype}")
    most, *thresholds = (b(Unsqueeze((0,)), limit) for limit in limits)
    lists = b(Unsqueeze((0,)), boxes), b(Unsqueeze((0, 1)), scores)
    rows = b(SuppressOverlapsByClass(), *lists, vectors.cast(b, most, dtypes.int64), *thresholds)
    return b(Cast(dtypes.int32), b(Gather(1), rows, b.constant(2)))
