"""The Quantized kernels. They are read, and never written."""

from __future__ import annotations

import math

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.dialects.tf.ops.convolution import read_convolution
from gir.dialects.tf.ops.quantization import axis_of_ranges, mode_of
from gir.dialects.tf.ops.windows import read_window, spatial_part
from gir.dtypes import DType
from gir.errors import require
from gir.ops import eightbit as ops
from gir.ops.convolution import Conv
from gir.ops.linalg import MatMul
from gir.ops.pooling import AveragePool, MaxPool
from gir.ops.resize import Resize
from gir.ops.shapes import Reshape

_MAX_AVERAGED = 4096  # Elements. Of more, a mean in float32 may not show whether it is whole.


def _require_types(found: list[DType], *known: list[DType]) -> None:
    """The others have kernels only in oneDNN, whose arithmetic is its own."""
    require(found in known, f"gir does not model it for {', '.join(map(str, found))}")


def _require_widening(n: Reading, result: str, *also: DType) -> None:
    known = ([narrow, narrow, dtypes.qint32] for narrow in (dtypes.quint8, *also))
    _require_types([n[0].dtype, n[1].dtype, n[result]], *known)


@tf.views("QuantizeV2")
def _quantize(n: Reading) -> View:
    mode, to_even = mode_of(n), n["round_mode"] == "HALF_TO_EVEN"
    require(mode == "SCALED" or not to_even, "TensorFlow rounds to even only in the mode SCALED")
    require(mode == "MIN_FIRST" or n["T"].bits < 32, "its highest level overflows")
    return ops.RangeQuantize(
        n["T"], mode, to_even, n["narrow_range"], n["ensure_minimum_range"], axis_of_ranges(n)
    ), *n.inputs


tf.reads(ops.UsedRange, "RequantizationRange")


@tf.views("Requantize", "QuantizeDownAndShrinkRange")
def _requantize(n: Reading) -> View:
    _require_types([n[0].dtype, n["out_type"]], [dtypes.qint32, dtypes.quint8])
    return ops.Requantize(), *n.inputs


@tf.views("QuantizedRelu", "QuantizedRelu6")
def _relu(n: Reading) -> View:
    _require_types([n[0].dtype, n["out_type"]], [dtypes.quint8] * 2, [dtypes.qint32] * 2)
    return ops.RectifyLevels(6 if n.node.op_type == "QuantizedRelu6" else None), *n.inputs


tf.reads(ops.KeepingRange(Reshape()), "QuantizedReshape")


@tf.views("QuantizedMaxPool", "QuantizedAvgPool")
def _pool(n: Reading) -> View:
    _require_types([n[0].dtype], [dtypes.quint8])
    kind, kernel = MaxPool if n.node.op_type == "QuantizedMaxPool" else AveragePool, spatial_part(n, n["ksize"])
    require(kind is MaxPool or math.prod(kernel) <= _MAX_AVERAGED, "its window is too large to average exactly")
    return ops.KeepingRange(kind(**read_window(n), kernel=kernel)), *n.inputs


@tf.views("QuantizedResizeBilinear")
def _resize(n: Reading) -> View:
    _require_types([n[0].dtype], [dtypes.quint8])
    corners, centres = n["align_corners"], n["half_pixel_centers"]
    require(not (corners and centres), "it aligns both the corners and the centres")
    coordinates = "align_corners" if corners else "half_pixel" if centres else "asymmetric"
    return ops.KeepingRange(Resize(True, 4, (1, 2), "linear", coordinates, steps=True)), *n.inputs


@tf.views("QuantizedConcat")
def _concat(n: Reading) -> View:
    _require_types([n[1].dtype], [dtypes.quint8], [dtypes.qint32])
    return ops.ConcatLevels(n[0].item()), *n.inputs[1:]


@tf.views("QuantizedAdd", "QuantizedMul")
def _arithmetic(n: Reading) -> View:
    _require_widening(n, "Toutput")
    return ops.AddLevels() if n.node.op_type == "QuantizedAdd" else ops.MulLevels(), *n.inputs


@tf.views("QuantizedBiasAdd")
def _bias_add(n: Reading) -> View:
    _require_widening(n, "out_type", dtypes.qint8)
    return ops.BiasAddLevels(), *n.inputs


@tf.views("QuantizedMatMul")
def _matmul(n: Reading) -> View:
    _require_widening(n, "Toutput")
    n.ignore("Tactivation")
    return ops.ProductOfLevels(MatMul(n["transpose_a"], n["transpose_b"], matrices=True)), *n.inputs


@tf.views("QuantizedConv2D")
def _conv(n: Reading) -> View:
    _require_widening(n, "out_type")
    op = Conv(**read_convolution(n, n[0].shape, n[1].shape))
    require(op.groups == 1 and not op.dilated, "TensorFlow's kernel has no groups and no dilation")
    return ops.ProductOfLevels(op), *n.inputs
