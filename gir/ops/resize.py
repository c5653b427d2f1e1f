"""Resizing by interpolation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from gir import sizes
from gir.dtypes import DType
from gir.errors import require
from gir.ops.base import Perm
from gir.ops.spatial import Spatial
from gir.sizes import Dim
from gir.types import Type, unknown_shape

if TYPE_CHECKING:
    from gir.node import Value

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}


class Resize(Spatial):
    """Operands: the data, then for `axes` either their new sizes or their scales, then an optional region.

    The parameters have ONNX's meanings.
    """

    rank: int
    axes: tuple[int, ...]
    mode: Literal["nearest", "linear", "cubic"]
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    extrapolation: float = 0.0
    aspect: str = "stretch"
    dtype: DType | None = None  # The result's, if the data is first cast.

    def infer(self, x: Value, new: Value | None, scales: Value | None = None, region: Value | None = None) -> Type:
        shape = list(x.shape or unknown_shape(self.rank))
        require(len(shape) == self.rank, "the data has the wrong rank")
        resized = unknown_shape(len(self.axes))
        if new is not None and self.aspect == "stretch":
            resized = new.as_shape() or resized
        elif scales is not None and scales.tensor is not None and region is None:
            resized = tuple(
                [_scaled(shape[axis], scale) for axis, scale in zip(self.axes, scales.array(), strict=True)]
            )
        for axis, size in zip(self.axes, resized, strict=True):
            shape[axis] = size
        return Type(self.dtype or x.dtype, tuple(shape))

    def flops(self, result: Value, x: Value, *others: Any) -> Dim:
        taps: int = _TAPS[self.mode] ** sum(old != new for old, new in zip(x.dims, result.dims, strict=True))
        return 0 if self.mode == "nearest" else 2 * taps * sizes.product(result.dims)

    def flipped(self, perm: Perm) -> Self:
        return super().flipped(perm).replace(axes=tuple(map(perm.index, self.axes)))


def _scaled(size: Dim, scale: np.float32) -> Dim:
    if isinstance(size, int):
        return int(np.float32(size) * scale)
    numerator, denominator = float(scale).as_integer_ratio()
    return size * numerator // denominator if denominator <= 16 else sizes.unknown()
