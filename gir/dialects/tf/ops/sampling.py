"""Sampling images."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.errors import require
from gir.ops.sampling import CropAndResize, ProjectiveTransform


@tf.views("CropAndResize")
def _crop_and_resize(n: Reading) -> View:
    require(n["method"] in ("bilinear", "nearest"), "its method is not known")
    return CropAndResize(n["extrapolation_value"], n["method"] == "nearest"), *n.inputs


@tf.views("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def _projective_transform(n: Reading) -> View:
    require(n["interpolation"] in ("BILINEAR", "NEAREST"), "its interpolation is not known")
    require(n["fill_mode"] in ("CONSTANT", "NEAREST", "REFLECT", "WRAP"), "its fill mode is not known")
    op = ProjectiveTransform(n["fill_mode"].lower(), n["interpolation"] == "NEAREST")
    return op, n[0], n[1], n[2], n.get(3) or n.literal(0, dtypes.float32)
