"""Windows and resizing as TensorFlow has them, and TFLite after it."""

from __future__ import annotations

from collections.abc import Sequence

from gir import dtypes
from gir.errors import Decline, known, require
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.elementwise import Mul
from gir.ops.indexing import Gather
from gir.ops.resize import Resize
from gir.ops.shapes import Squeeze, Unsqueeze
from gir.ops.spatial import Windowed
from gir.rewrite.builder import Builder
from gir.sizes import Dim

# By mode, `align_corners` and `half_pixel_centers`: how coordinates map, and how they are rounded.
_SAMPLING = {
    ("nearest", False, False): ("asymmetric", "floor"),
    ("nearest", True, False): ("align_corners", "round_prefer_ceil"),
    ("nearest", False, True): ("tf_half_pixel_for_nn", "floor"),
    ("linear", False, False): ("asymmetric", Resize.rounding),
    ("linear", True, False): ("align_corners", Resize.rounding),
    ("linear", False, True): ("half_pixel", Resize.rounding),
}


def is_same_padding(op: Windowed, space: Sequence[Dim], kernel: Sequence[Dim]) -> bool:
    return op.padding == "same" or op.pads(space, kernel) == op.replace(padding="same").pads(space, kernel)


def as_image(b: Builder, op: Windowed, x: Value, *others: Value | None) -> Value:
    """The result of a channels-last operator with one spatial axis, from one with two."""
    return b(Squeeze((1,)), b(op.with_unit_axis(), b(Unsqueeze((1,)), x), *others))


def read_resize(is_nearest: bool, corners: bool, centres: bool) -> Resize:
    op = Resize(True, 4, (1, 2), "nearest" if is_nearest else "linear", steps=True)
    coordinates, rounding = known(_SAMPLING.get((op.mode, corners, centres)), "its sampling")
    return op.replace(coordinates=coordinates, rounding=rounding)


def emit_resize(b: Builder, op_type: str, op: Resize, x: Value, new: Value | None, scales: Value | None) -> Value:
    changes, title = known(op.changes(x, new, scales), "how its sizes change"), b.dialect.title
    require(op.rank == 4 and changes.keys() <= {1, 2}, f"{title} resizes the middle axes of NHWC")
    require(op.mode != "cubic" and not op.antialias, f"{title} has no such resizing")
    for (mode, corners, centres), (coordinates, rounding) in _SAMPLING.items():
        own = op.replace(coordinates=coordinates, rounding=rounding, steps=True)
        if mode == op.mode and all(op.samples_like(own, *change) for change in changes.values()):
            size = vectors.cast(b, _height_and_width(b, op, x, new, scales), dtypes.int32)
            return b.native(op_type, x, size, align_corners=corners, half_pixel_centers=centres)
    raise Decline(f"{title} samples other positions")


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
