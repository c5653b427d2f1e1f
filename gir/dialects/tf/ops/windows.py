"""The attributes that describe a data layout and a sliding window, in both directions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gir.dialects.base import Emitter, Reading
from gir.dialects.images import is_same_padding
from gir.dialects.tf.dialect import tf
from gir.errors import known, require
from gir.ir.node import Value
from gir.ops.base import Values
from gir.ops.spatial import Spatial, Windowed, static_pads
from gir.rewrite.builder import Builder
from gir.sizes import Dim

_CHANNELS_LAST = {"NHWC": True, "NDHWC": True, "NCHW": False, "NCDHW": False}


def channels_last(n: Reading) -> bool:
    return known(_CHANNELS_LAST.get(n.get("data_format", "NHWC")), "its data format")


def data_format(op: Spatial, rank: int = 4) -> str:
    return "".join(op.join("N", "C", "DHW" if rank == 5 else "HW"))


def spatial_part(n: Reading, per_axis: Sequence[Any], neutral: object = 1) -> tuple[Any, ...]:
    batch, channels, space = Spatial(channels_last(n)).split(per_axis)
    require(batch == channels == neutral, "its window moves over the batch or the channels")
    return space


def read_window(n: Reading, strides: Sequence[int] = ()) -> dict[str, Any]:
    """The parameters of a `Windowed` operator."""
    n.ignore("use_cudnn_on_gpu")
    strides = spatial_part(n, strides or n["strides"])
    dilations = spatial_part(n, n.get("dilations") or (1,) * (len(strides) + 2))
    padding: Any = {"SAME": "same", "VALID": ((0, 0),) * len(strides)}.get(n["padding"])
    if padding is None:
        flat = n["explicit_paddings"]
        padding = spatial_part(n, list(zip(flat[::2], flat[1::2], strict=True)), (0, 0))
    require(len(dilations) == len(strides) and min(*strides, *dilations) > 0, "its window is malformed")
    return {"channels_last": channels_last(n), "strides": strides, "dilations": dilations, "padding": padding}


def window_attrs(op: Windowed, space: Sequence[Dim], kernel: Sequence[Dim], explicit: bool) -> dict[str, Any]:
    """The attributes for a window over data of these sizes. `explicit` says if the operator takes any padding."""
    require(op.rank in (4, 5), "TensorFlow's windows have two or three axes")
    attrs: dict[str, Any] = {"data_format": data_format(op, op.rank), "strides": op.join(1, 1, op.strides)}
    if op.dilated:
        attrs["dilations"] = op.join(1, 1, op.dilations)
    if not op.padded:
        return attrs | {"padding": "VALID"}
    if is_same_padding(op, space, kernel):
        return attrs | {"padding": "SAME"}
    require(explicit, "TensorFlow has no explicit padding for it")
    pairs = op.join((0, 0), (0, 0), known(static_pads(op.pads(space, kernel)), "the padding"))
    return attrs | {"padding": "EXPLICIT", "explicit_paddings": [pad for pair in pairs for pad in pair]}


def emits_spatial(*ops: type[Spatial]) -> Callable[[Emitter], Emitter]:
    """Like `tf.emits`. A conversion is given channels-last, the only layout that the stock CPU kernels run."""

    def register(emitter: Emitter) -> Emitter:
        @tf.emits(*ops)
        def emit(b: Builder, op: Spatial, x: Value, *others: Value | None) -> Values:
            if b.lowering and not op.channels_last and (rank := getattr(op, "rank", None) or x.rank) > 2:
                return op.via_other_layout(b, rank, x, *others)
            return emitter(b, op, x, *others)

        return emitter

    return register
