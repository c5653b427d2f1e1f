"""Resizing images."""

from __future__ import annotations

from gir import dtypes
from gir.builder import Builder
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.dialects.tf.windows import emits_spatial
from gir.errors import known, require
from gir.node import Value
from gir.ops.resize import Resize

_NEAREST, _LINEAR = "ResizeNearestNeighbor", "ResizeBilinear"
# By operator, `align_corners` and `half_pixel_centers`: how coordinates map, and how they are rounded.
_SAMPLING = {
    (_NEAREST, False, False): ("asymmetric", "floor"),
    (_NEAREST, True, False): ("align_corners", "round_prefer_ceil"),
    (_NEAREST, False, True): ("tf_half_pixel_for_nn", "floor"),
    (_LINEAR, False, False): ("asymmetric", Resize.rounding),
    (_LINEAR, True, False): ("align_corners", Resize.rounding),
    (_LINEAR, False, True): ("half_pixel", Resize.rounding),
}
_FLAGS = {(op_type, *sampling): flags for (op_type, *flags), sampling in _SAMPLING.items()}


@tf.views(_NEAREST, _LINEAR)
def _resize(n: Reading) -> View:
    op_type = n.node.op_type
    sampling = known(_SAMPLING.get((op_type, n["align_corners"], n["half_pixel_centers"])), "its sampling")
    op = Resize(True, 4, (1, 2), "nearest" if op_type == _NEAREST else "linear", *sampling)
    return op if op_type == _NEAREST or n[0].dtype is dtypes.float32 else op.replace(dtype=dtypes.float32), n[0], n[1]


@emits_spatial(Resize)
def _emit_resize(
    b: Builder, op: Resize, x: Value, new: Value | None, scales: Value | None = None, region: Value | None = None
) -> Value:
    require(op.rank == 4 and op.axes == (1, 2), "TensorFlow resizes the middle axes of NHWC")
    require(op.mode != "cubic" and not op.antialias and op.aspect == "stretch", "TensorFlow has no such resizing")
    require(op.mode == "nearest" or (op.dtype or x.dtype) is dtypes.float32, "ResizeBilinear gives float32")
    op_type = _NEAREST if op.mode == "nearest" else _LINEAR
    align_corners, half_pixel_centers = known(_FLAGS.get((op_type, op.coordinates, op.rounding)), "such sampling")
    return b.native(
        op_type, x, known(new, "the size"), align_corners=align_corners, half_pixel_centers=half_pixel_centers
    )
