"""Resizing, and the cropping that early opsets had."""

from __future__ import annotations

import itertools

from gir import dtypes, sizes
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.ops.windows import emits_spatial
from gir.errors import known, require
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.arguments import normalize_axes
from gir.ops.indexing import Slice
from gir.ops.resize import CROP, Resize
from gir.rewrite.builder import Builder
from gir.sizes import Dim

_ATTRS = {
    "mode": "mode",
    "coordinates": "coordinate_transformation_mode",
    "rounding": "nearest_mode",
    "cubic_a": "cubic_coeff_a",
    "exclude_outside": "exclude_outside",
    "antialias": "antialias",
    "extrapolation": "extrapolation_value",
    "aspect": "keep_aspect_ratio_policy",
}
_COORDINATES = ("asymmetric", "half_pixel", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric", CROP)
_ROUNDINGS = ("floor", "round_prefer_floor", "round_prefer_ceil", "ceil")


def _laid_out(op: Resize, x: Value, new: Value | None, scales: Value | None, region: Value | None = None) -> View:
    """The view, in whichever layout has the resized axes for its spatial ones."""
    require(op.mode in ("nearest", "linear", "cubic") and op.rounding in _ROUNDINGS, "its mode is not known")
    require(op.coordinates in (*_COORDINATES, "tf_half_pixel_for_nn"), "its coordinates are not known")
    changes = op.changes(x, new, scales) or {}
    channels_last = op.rank > 3 and {1, 2} <= changes.keys() and op.rank - 1 not in changes
    return op.replace(channels_last=channels_last), x, new, scales, region


def _old_resize(n: Reading) -> View:
    scales = n.get(1) or n.literal(n.get("scales") or (1, 1, n["height_scale"], n["width_scale"]), dtypes.float32)
    mode = n["mode"].removeprefix("bi")
    enlarges = n.node.op_type == "Upsample" or mode != "nearest" or scales.array().min() >= 1
    require(enlarges, "before opset 11, which neighbour is nearest is not specified")
    rank = n[0].rank
    op = Resize(False, rank, tuple(range(rank)), mode, "asymmetric", "floor" if mode == "nearest" else Resize.rounding)
    return _laid_out(op, n[0], None, scales)


@onnx.views("Resize", "Upsample")
def _resize(n: Reading) -> View:
    if n.opset < 11:
        return _old_resize(n)
    # An empty tensor stands for an operand that is left out.
    region, scales, new = (None if (x := n.get(position)) is None or x.shape == (0,) else x for position in (1, 2, 3))
    require((scales is None) != (new is None), "it needs either scales or sizes")
    rank = n[0].rank
    parameters = {parameter: n.get(attr, getattr(Resize, parameter, None)) for parameter, attr in _ATTRS.items()}
    op = Resize(False, rank, normalize_axes(n.get("axes") or range(rank), rank), **parameters)
    op = op.replace(exclude_outside=bool(op.exclude_outside), antialias=bool(op.antialias))
    op = op if new else op.replace(aspect="stretch")
    return _laid_out(op, n[0], new, scales, region if op.coordinates == CROP else None)


def _in_own_terms(op: Resize, changes: dict[int, tuple[Dim, Dim]] | None) -> Resize:
    """An equal operator that maps and rounds positions as ONNX does."""
    if op.coordinates in _COORDINATES and not (op.steps and op.mode == "nearest"):
        return op
    pairs = known(changes, "how its sizes change").values()
    ways = itertools.product(_COORDINATES[:3], _ROUNDINGS[:3])
    others = (op.replace(coordinates=coordinates, rounding=rounding, steps=False) for coordinates, rounding in ways)
    equal = (other for other in others if all(op.samples_like(other, *pair) for pair in pairs))
    return known(next(equal, None), "a Resize that picks the same neighbours")


def _for_every_axis(b: Builder, op: Resize, x: Value, new: Value | None, scales: Value | None) -> list[Value | None]:
    if scales is not None:
        given = dict(zip(op.axes, scales.array().tolist(), strict=True))
        return [None, b.constant([given.get(axis, 1) for axis in range(op.rank)], dtypes.float32)]
    assert new is not None
    require(b.lowering or (new.tensor is not None and len(op.axes) == op.rank), "its sizes would have to be reordered")
    entries = {axis: vectors.take(b, new, 0, i, i + 1) for i, axis in enumerate(op.axes)}
    return [vectors.vector(b, *(entries.get(axis) or vectors.size_of(b, x, axis) for axis in range(op.rank))), None]


@emits_spatial(Resize)
def _emit_resize(
    b: Builder, op: Resize, x: Value, new: Value | None, scales: Value | None = None, region: Value | None = None
) -> Value:
    changes = op.changes(x, new, scales)
    op = _in_own_terms(op, changes)
    factors = {axis: sizes.exact_divide(after, before) for axis, (before, after) in (changes or {}).items()}
    if changes is not None and all(isinstance(factor, int) for factor in factors.values()):
        new, scales = None, b.constant([factors.get(axis, 1) for axis in op.axes], dtypes.float32)
    x, new = vectors.cast(b, x, op.dtype or x.dtype), new and vectors.cast(b, new, dtypes.int64)
    changed = (name for name in _ATTRS if getattr(op, name) != getattr(Resize, name, None))
    attrs = {_ATTRS[name]: getattr(op, name) for name in changed}
    if op.axes != tuple(range(op.rank)):
        require(region is None, "its region would have to be reordered")
        new, scales = _for_every_axis(b, op, x, new, scales)
    if b.opset < 11:
        plain = op.coordinates == "asymmetric" and (op.mode == "linear" or op.rounding == "floor")
        require(plain and scales is not None and scales.array().min() >= 1, "before opset 11 it has no such options")
        return b.native("Resize" if b.opset == 10 else "Upsample", x, scales, mode=op.mode)
    empty = b.constant([], dtypes.float32) if b.opset < 13 else None
    return b.native("Resize", x, region or empty, scales or empty, new, **attrs)


@onnx.views("Crop")
def _crop(n: Reading) -> View:
    left, top, right, bottom = n["border"]
    stops = [-bottom or vectors.END, -right or vectors.END]
    if size := n.get("scale"):
        stops = [top + size[0], left + size[1]]
    return Slice((2, 3), (1, 1)), n[0], n.literal([top, left]), n.literal(stops)
