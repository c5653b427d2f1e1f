"""The custom operators that TFLite and MediaPipe publish."""

from __future__ import annotations

import struct
from functools import partial
from typing import Any

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.format.operators import CUSTOM
from gir.dialects.tflite.ops.layers import require_alike
from gir.errors import Decline, require
from gir.ops.audio import AudioSpectrogram, Mfcc
from gir.ops.convolution import ConvTranspose, Weights
from gir.ops.detection import Detections
from gir.ops.tiles import MaxOfTiles, SpreadToTiles

_TRANSPOSE_OPTIONS = struct.Struct("<iii")  # The runtime's own struct: the padding, and the strides across and down.
_POOL_OPTIONS = struct.Struct("<6i")  # Likewise, then the window across and down, and the activation.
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


def _number(options: dict[str, Any], name: str) -> float:
    require(isinstance(value := options.get(name), int | float), f"its option {name} is not a number")
    return value  # type: ignore[return-value]


@tflite.views(f"{CUSTOM}::TFLite_Detection_PostProcess")
def _detections(n: Reading) -> View:
    number = partial(_number, {"use_regular_nms": False, "detections_per_class": 100} | _options(n))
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


def _tile(n: Reading, inputs: int, outputs: int) -> tuple[int, int]:
    options = n["custom_options"]
    is_whole = len(options) >= _POOL_OPTIONS.size and (len(n.inputs), len(n.node.outputs)) == (inputs, outputs)
    require(is_whole and all(x and x.dtype is dtypes.float32 for x in n.inputs), "it is not as MediaPipe writes it")
    padding, across, down, width, height, activation = _POOL_OPTIONS.unpack_from(options)
    require(padding in (_SAME, _VALID) and min(width, height) > 0 and n[0].rank == 4, "its window is malformed")
    require((down, across) == (height, width) and not activation, "its windows do not tile, or it has an activation")
    return height, width


@tflite.views(f"{CUSTOM}::MaxPoolingWithArgmax2D")
def _pool_with_places(n: Reading) -> View:
    tile = _tile(n, 1, 2)
    require(all(size % side == 0 for size, side in zip(n[0].dims[1:3], tile, strict=True)), "it may need padding")
    return MaxOfTiles(tile), n[0]


tflite.views(f"{CUSTOM}::MaxUnpooling2D")(lambda n: (SpreadToTiles(_tile(n, 2, 1)), n[0], n[1]))


def _whole_numbers(n: Reading, inputs: int, names: str) -> list[int]:
    """The audio kernels cut the fraction off every option."""
    require((len(n.inputs), len(n.node.outputs)) == (inputs, 1), "it has the wrong number of inputs or outputs")
    options = _options(n)
    return [int(_number(options, name)) for name in names.split()]


@tflite.views(f"{CUSTOM}::AudioSpectrogram")
def _spectrogram(n: Reading) -> View:
    window, stride, squared = _whole_numbers(n, 1, "window_size stride magnitude_squared")
    require(window > 1 and stride > 0, "its window is malformed")
    return AudioSpectrogram(window, stride, bool(squared)), n[0]


@tflite.views(f"{CUSTOM}::Mfcc")
def _mfcc(n: Reading) -> View:
    names = "lower_frequency_limit upper_frequency_limit filterbank_channel_count dct_coefficient_count"
    lower, upper, bands, coefficients = _whole_numbers(n, 2, names)
    require(0 <= lower < upper and 0 < coefficients <= bands, "its bands are malformed")
    rate = n[1] if n[1].tensor is None else n.literal(n[1].item(), n[1].dtype)
    return Mfcc(float(lower), float(upper), bands, coefficients), n[0], rate
