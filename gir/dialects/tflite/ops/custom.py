"""The custom operators that TFLite and MediaPipe publish."""

from __future__ import annotations

import struct
from typing import Any

from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format.operators import CUSTOM
from gir.dialects.tflite.ops.layers import require_alike
from gir.errors import Decline, require
from gir.ops.convolution import ConvTranspose, Weights
from gir.ops.detection import Detections

_TRANSPOSE_OPTIONS = struct.Struct("<iii")  # The runtime's own struct: the padding, and the strides across and down.
_SAME, _VALID = 1, 2


def _options(n: Reading) -> dict[str, Any]:
    from flatbuffers import flexbuffers

    try:
        options = flexbuffers.Loads(n["custom_options"])
    except (AssertionError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError, struct.error):
        options = None
    if not isinstance(options, dict):
        raise Decline("its options are not a FlexBuffer map")
    return options


@tflite.views(f"{CUSTOM}::TFLite_Detection_PostProcess")
def _detections(n: Reading) -> View:
    options = {"use_regular_nms": False, "detections_per_class": 100} | _options(n)

    def number(name: str) -> float:
        require(isinstance(value := options.get(name), int | float), f"its option {name} is not a number")
        return value  # type: ignore[return-value]

    require(len(n.inputs) == 3 and len(n.node.outputs) == 4, "it has the wrong number of inputs or outputs")
    require(number("max_classes_per_detection") == 1, "it gives several classes for each box")
    require_alike(n[0], n[1], n[2])
    op = Detections(
        int(number("max_detections")),
        int(number("num_classes")),
        tuple(float(number(f"{side}_scale")) for side in "yxhw"),
        float(number("nms_score_threshold")),
        float(number("nms_iou_threshold")),
        int(number("detections_per_class")) if number("use_regular_nms") else None,
    )
    require(min(op.most, op.classes) > 0 and (op.per_class is None or op.per_class > 0), "it detects nothing")
    return op, n[0], n[1], n[2]


@tflite.views(f"{CUSTOM}::Convolution2DTransposeBias")
def _transposed_convolution(n: Reading) -> View:
    x, w, bias, options = n[0], n[1], n[2], n["custom_options"]
    require(len(options) >= _TRANSPOSE_OPTIONS.size and len(n.node.outputs) == 1, "it is not as MediaPipe writes it")
    padding, across, down = _TRANSPOSE_OPTIONS.unpack_from(options)
    require(padding in (_SAME, _VALID) and min(across, down) > 0 and x.rank == w.rank == 4, "its window is malformed")
    require_alike(x, w, bias)
    cuts = []
    for size, kernel, stride in zip(x.dims[1:3], w.dims[1:3], (down, across), strict=True):
        # Its own kernel works the padding out from the input's size, and the delegates from the stride alone.
        total = kernel - stride if padding == _SAME else 0
        is_agreed = padding == _VALID or (isinstance(total, int) and total >= 0 and size % stride == 0)
        require(is_agreed, "its kernels disagree on its padding for this size")
        cuts.append((total // 2, total - total // 2))
    return ConvTranspose(True, (down, across), (1, 1), tuple(cuts), Weights.IHWO), x, w, bias, None
