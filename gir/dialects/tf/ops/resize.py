"""Resizing images."""

from __future__ import annotations

from gir import dtypes
from gir.dialects import images
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.dialects.tf.ops.windows import emits_spatial
from gir.errors import require
from gir.ir.node import Value
from gir.ops.resampling import FILTERS, AreaResampling, CubicResampling, ScaleAndTranslate
from gir.ops.resize import Resize
from gir.rewrite.builder import Builder

_NEAREST, _LINEAR = "ResizeNearestNeighbor", "ResizeBilinear"

tf.maps(CubicResampling, "ResizeBicubic", align_corners="align_corners", half_pixel="half_pixel_centers")
tf.maps(AreaResampling, "ResizeArea", align_corners="align_corners")


@tf.views("ScaleAndTranslate")
def _scale_and_translate(n: Reading) -> View:
    require(n["kernel_type"].lower() in FILTERS, "its kernel is not known")
    return ScaleAndTranslate(n["kernel_type"].lower(), n["antialias"]), *n.inputs


@tf.views(_NEAREST, _LINEAR)
def _resize(n: Reading) -> View:
    op_type = n.node.op_type
    op = images.read_resize(op_type == _NEAREST, n["align_corners"], n["half_pixel_centers"])
    return op if op_type == _NEAREST or n[0].dtype is dtypes.float32 else op.replace(dtype=dtypes.float32), n[0], n[1]


@emits_spatial(Resize)
def _emit_resize(
    b: Builder, op: Resize, x: Value, new: Value | None, scales: Value | None = None, region: Value | None = None
) -> Value:
    require(op.mode != "linear" or (op.dtype or x.dtype) is dtypes.float32, "ResizeBilinear gives float32")
    return images.emit_resize(b, _NEAREST if op.mode == "nearest" else _LINEAR, op, x, new, scales)
