"""Resizing images."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.dialects.tf.ops.windows import emits_spatial
from gir.errors import Decline, known, require
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.elementwise import Mul
from gir.ops.indexing import Gather
from gir.ops.resampling import FILTERS, AreaResampling, CubicResampling, ScaleAndTranslate
from gir.ops.resize import Resize
from gir.rewrite.builder import Builder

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

tf.maps(CubicResampling, "ResizeBicubic", align_corners="align_corners", half_pixel="half_pixel_centers")
tf.maps(AreaResampling, "ResizeArea", align_corners="align_corners")


@tf.views("ScaleAndTranslate")
def _scale_and_translate(n: Reading) -> View:
    require(n["kernel_type"].lower() in FILTERS, "its kernel is not known")
    return ScaleAndTranslate(n["kernel_type"].lower(), n["antialias"]), *n.inputs


@tf.views(_NEAREST, _LINEAR)
def _resize(n: Reading) -> View:
    op_type = n.node.op_type
    sampling = known(_SAMPLING.get((op_type, n["align_corners"], n["half_pixel_centers"])), "its sampling")
    op = Resize(True, 4, (1, 2), "nearest" if op_type == _NEAREST else "linear", *sampling, steps=True)
    return op if op_type == _NEAREST or n[0].dtype is dtypes.float32 else op.replace(dtype=dtypes.float32), n[0], n[1]


@emits_spatial(Resize)
def _emit_resize(
    b: Builder, op: Resize, x: Value, new: Value | None, scales: Value | None = None, region: Value | None = None
) -> Value:
    changes = known(op.changes(x, new, scales), "how its sizes change")
    require(op.rank == 4 and changes.keys() <= {1, 2}, "TensorFlow resizes the middle axes of NHWC")
    require(op.mode != "cubic" and not op.antialias, "TensorFlow has no such resizing")
    require(op.mode == "nearest" or (op.dtype or x.dtype) is dtypes.float32, "ResizeBilinear gives float32")
    for (op_type, corners, centres), (coordinates, rounding) in _SAMPLING.items():
        own = op.replace(coordinates=coordinates, rounding=rounding, steps=True)
        if (op_type == _NEAREST) == (op.mode == "nearest") and all(op.samples_like(own, *c) for c in changes.values()):
            size = vectors.cast(b, _height_and_width(b, op, x, new, scales), dtypes.int32)
            return b.native(op_type, x, size, align_corners=corners, half_pixel_centers=centres)
    raise Decline("TensorFlow samples other positions")


def _height_and_width(b: Builder, op: Resize, x: Value, new: Value | None, scales: Value | None) -> Value:
    if new is not None and op.axes == (1, 2):
        return new
    size = known(op.infer(x, new, scales).shape, "the shape")[1:3]
    if all(isinstance(length, int) for length in size):
        return b.constant(size)
    require(b.lowering and {1, 2} <= set(op.axes), "its size would have to be computed")
    positions = [op.axes.index(1), op.axes.index(2)]
    if new is not None:
        return b(Gather(0), new, positions)
    factors = known(scales, "the scale").array()[positions]
    require(not (factors % 1).any(), "its scales are not whole")
    return b(Mul, vectors.sizes_of(b, x, (1, 2)), factors.astype(int))
