"""Sampling images."""

from __future__ import annotations

from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.errors import require
from gir.ir.node import Value
from gir.ops.sampling import GridSample, RoiAlign
from gir.rewrite.builder import Builder


@onnx.views("GridSample")
def _grid_sample(n: Reading) -> View:
    return GridSample(n["mode"].removeprefix("bi"), n["padding_mode"], bool(n["align_corners"])), n[0], n[1]


@onnx.emits(GridSample)
def _emit_grid_sample(b: Builder, op: GridSample, x: Value, grid: Value) -> Value:
    require(b.opset >= 20 or x.rank == 4, "before opset 20 it is for images")
    mode = op.mode if b.opset >= 20 or op.mode == "nearest" else f"bi{op.mode}"
    return b.native("GridSample", x, grid, mode=mode, padding_mode=op.outside, align_corners=op.align_corners)


@onnx.views("RoiAlign")
def _roi_align(n: Reading) -> View:
    require(n["mode"] == "avg", "the runtimes disagree on its maximum")
    half_pixel = n.get("coordinate_transformation_mode") == "half_pixel"
    op = RoiAlign((n["output_height"], n["output_width"]), n["sampling_ratio"], n["spatial_scale"], half_pixel)
    return op, n[0], n[1], n[2]


@onnx.emits(RoiAlign)
def _emit_roi_align(b: Builder, op: RoiAlign, *operands: Value) -> Value:
    mode = "half_pixel" if op.half_pixel else "output_half_pixel" if b.opset >= 16 else None
    attrs = {"output_height": op.bins[0], "output_width": op.bins[1], "coordinate_transformation_mode": mode}
    return b.native("RoiAlign", *operands, sampling_ratio=op.samples, spatial_scale=op.scale, **attrs)
