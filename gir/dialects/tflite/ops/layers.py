"""Convolutions, pools, products, normalizations and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.ops.activations import activated
from gir.errors import require
from gir.ir.node import Value
from gir.ops.convolution import BiasAdd, Conv, ConvTranspose, Weights
from gir.ops.layers import Dense, RootMeanSquare, ScaledSoftmax, UnitLength
from gir.ops.linalg import Gemm, MatMul
from gir.ops.normalization import LRN, AxisNorm, LogSoftmax, Softmax
from gir.ops.pooling import AveragePool, MaxPool
from gir.ops.resize import Resize
from gir.ops.shapes import Transpose
from gir.ops.spatial import Windowed
from gir.rewrite.builder import Builder
from gir.sizes import Dim

# They concern how a kernel for integers accumulates, and how a hybrid one rounds its data.
ROUNDING_OPTIONS = ("quantized_bias_type", "asymmetric_quantize_inputs")
_LEAST_LENGTH = 1e-6


def require_alike(*operands: Value | None) -> None:
    require(
        len({value.dtype for value in operands if value}) == 1, "it mixes element types, and has no scales for them"
    )


def _window(n: Reading, axes: str = "hw") -> dict[str, Any]:
    n.ignore(*ROUNDING_OPTIONS)
    strides = tuple(n[f"stride_{axis}"] for axis in axes)
    dilations = tuple(n.get(f"dilation_{axis}_factor", 1) for axis in axes)
    require(min(*strides, *dilations) > 0 and n["padding"] in ("SAME", "VALID"), "its window is malformed")
    padding = "same" if n["padding"] == "SAME" else ((0, 0),) * len(axes)
    return {"channels_last": True, "strides": strides, "dilations": dilations, "padding": padding}


def _window_attrs(op: Windowed, x: Value, kernel: Sequence[Dim]) -> dict[str, Any]:
    require(op.rank == 4, "TFLite's windows have two axes")
    space = op.space_of(x)
    is_same = op.padding == "same" or op.pads(space, kernel) == op.replace(padding="same").pads(space, kernel)
    require(is_same or not op.padded, "TFLite has no explicit padding")
    attrs = {"padding": "SAME" if op.padded else "VALID", "stride_h": op.strides[0], "stride_w": op.strides[1]}
    return attrs | ({"dilation_h_factor": op.dilations[0], "dilation_w_factor": op.dilations[1]} if op.dilated else {})


def _channels(x: Value) -> int | None:
    return x.shape[-1] if x.shape and isinstance(x.shape[-1], int) else None


@tflite.views("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
def _conv(n: Reading) -> View:
    x, w, bias = n[0], n[1], n.get(2)
    require_alike(x, w, bias)
    if n.node.op_type == "CONV_3D":
        op = Conv(**_window(n, "dhw"), weights=Weights.HWIO)
    elif n.node.op_type == "CONV_2D":
        op = Conv(**_window(n), weights=Weights.OHWI, groups=(_channels(x) or 0) // (_channels(w) or 1) or 1)
    else:
        multiplier = n["depth_multiplier"]  # The kernel goes by the shapes.
        groups = _channels(x) or (multiplier and (_channels(w) or 0) // multiplier)
        require(groups, "the number of channels is not known")
        op = Conv(**_window(n), weights=Weights.IHWO, groups=groups)
    return activated(n, op, x, w, bias)


@tflite.emits(Conv)
def _emit_conv(b: Builder, op: Conv, x: Value, w: Value, bias: Value | None = None) -> Value:
    if not op.channels_last:
        require(b.lowering, "TFLite has its channels last")
        return op.via_other_layout(b, op.rank, x, w, bias)[0]
    require(op.rank == 4, "gir writes TFLite's convolutions for two axes")
    outputs, inputs, kernel = op.filter_dims(op.dims_of(w))
    require(isinstance(outputs, int), "the number of channels is not known")
    is_depthwise = inputs == 1 and (op.groups > 1 or op.weights is Weights.IHWO)
    op, w = op.stored_as(b, w, Weights.IHWO if is_depthwise else Weights.OHWI)
    if b.lowering and op.padding != "same" and op.padded:
        space = op.space_of(x)
        if op.pads(space, kernel) != op.replace(padding="same").pads(space, kernel):
            op, x = op.unpadded(), op.pad(b, x, kernel)
    attrs = _window_attrs(op, x, kernel) | ({"depth_multiplier": outputs // op.groups} if is_depthwise else {})
    bias = bias or b.constant(np.zeros(outputs), x.dtype)  # The kernels need one.
    return b.native("DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D", x, w, bias, **attrs)


@tflite.views("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def _conv_transpose(n: Reading) -> View:
    require_alike(n[2], n[1], n.get(3))
    axes, weights = ("hw", Weights.IHWO) if n.node.op_type == "TRANSPOSE_CONV" else ("dhw", Weights.HWIO)
    return activated(n, ConvTranspose(**_window(n, axes), weights=weights), n[2], n[1], n.get(3), n[0])


@tflite.emits(BiasAdd)
def _emit_bias_add(b: Builder, op: BiasAdd, x: Value, bias: Value) -> Value:
    require(op.channels_last or b.lowering, "the bias would need another shape")
    return op.decompose(b, x, bias)


@tflite.views("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")
def _pool(n: Reading) -> View:
    require(n[0].dtype.is_float or n.node.op_type == "MAX_POOL_2D", "its data is an integer with no scale")
    parameters: dict[str, Any] = _window(n) | {"kernel": (n["filter_height"], n["filter_width"])}
    require(min(parameters["kernel"]) > 0, "its window is malformed")
    if n.node.op_type == "MAX_POOL_2D":
        return activated(n, MaxPool(**parameters), n[0])
    pool = AveragePool(**parameters)
    return activated(n, RootMeanSquare(pool) if n.node.op_type == "L2_POOL_2D" else pool, n[0])


@tflite.emits(MaxPool, AveragePool)
def _emit_pool(b: Builder, op: MaxPool | AveragePool, x: Value) -> Value:
    if not op.channels_last:
        require(b.lowering, "TFLite has its channels last")
        return op.via_other_layout(b, op.rank, x)[0]
    require(not (op.dilated or op.ceil_mode), "TFLite's pools have no dilation and no ceil_mode")
    require(not (isinstance(op, AveragePool) and op.counts_padding and op.padded), "TFLite never counts padding")
    attrs = _window_attrs(op, x, op.kernel) | {"filter_height": op.kernel[0], "filter_width": op.kernel[1]}
    return b.native("MAX_POOL_2D" if isinstance(op, MaxPool) else "AVERAGE_POOL_2D", x, **attrs)


@tflite.views("FULLY_CONNECTED")
def _fully_connected(n: Reading) -> View:
    n.ignore(*ROUNDING_OPTIONS)
    x, w, bias, keeps_rank = n[0], n[1], n.get(2), n["keep_num_dims"]
    require_alike(x, w, bias)
    require(w.rank == 2 and (bias is None or bias.shape is None or bias.rank == 1), "its weights are not a matrix")
    is_matrix = x.shape is not None and x.rank == 2 and x.dims[1] == w.dims[1]
    if keeps_rank and bias is None and not is_matrix and x.shape is not None and x.rank > 2:
        return activated(n, MatMul(transpose_b=True), x, w)
    return activated(n, Gemm(transpose_b=True) if is_matrix else Dense(keeps_rank), x, w, bias)


@tflite.emits(Dense)
def _emit_dense(b: Builder, op: Dense, x: Value, w: Value, bias: Value | None = None) -> Value:
    return b.native("FULLY_CONNECTED", x, w, bias, keep_num_dims=op.keeps_rank)


def _as_rows(b: Builder, w: Value, is_transposed: bool) -> Value:
    require(is_transposed or b.lowering or w.tensor is not None, "TFLite keeps weights as [outputs, inputs]")
    return w if is_transposed else b(Transpose((1, 0)), w)


@tflite.emits(Gemm)
def _emit_gemm(b: Builder, op: Gemm, x: Value, w: Value, bias: Value | None = None) -> Value:
    require(not op.transpose_a and op.alpha == 1 and (bias is None or op.beta == 1), "TFLite has no such product")
    w = _as_rows(b, w, op.transpose_b)
    require(bias is None or bias.shape == w.dims[:1], "TFLite's bias is a vector")
    return b(Dense(), x, w, bias)


@tflite.views("BATCH_MATMUL")
def _batch_matmul(n: Reading) -> View:
    n.ignore(*ROUNDING_OPTIONS)
    require_alike(n[0], n[1])
    return MatMul(n["adj_x"], n["adj_y"]), n[0], n[1]


@tflite.emits(MatMul)
def _emit_matmul(b: Builder, op: MatMul, x: Value, y: Value) -> Value:
    require(min(x.rank, y.rank) > 1, "TFLite multiplies no vectors")
    if y.tensor is not None and y.rank == 2 and not op.transpose_a:
        return b(Dense(x.rank > 2), x, _as_rows(b, y, op.transpose_b))
    return b.native("BATCH_MATMUL", x, y, adj_x=op.transpose_a, adj_y=op.transpose_b)


tflite.views("SOFTMAX")(lambda n: (Softmax(-1) if n["beta"] == 1 else ScaledSoftmax(n["beta"]), n[0]))
tflite.reads(LogSoftmax(-1), "LOG_SOFTMAX")
tflite.reads(UnitLength(_LEAST_LENGTH), "L2_NORMALIZATION")
tflite.views("LOCAL_RESPONSE_NORMALIZATION")(lambda n: (LRN(True, n["radius"], n["alpha"], n["beta"], n["bias"]), n[0]))


@tflite.emits(Softmax, LogSoftmax)
def _emit_softmax(b: Builder, op: AxisNorm, x: Value) -> Value:
    require(op.is_last(x), "TFLite's softmax is along the last axis")
    return b.native("SOFTMAX", x, beta=1.0) if isinstance(op, Softmax) else b.native("LOG_SOFTMAX", x)


@tflite.views("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(n: Reading) -> View:
    corners, centres = n["align_corners"], n["half_pixel_centers"]
    require(not (corners and centres), "it both aligns corners and has half-pixel centres")
    if n.node.op_type == "RESIZE_BILINEAR":
        require(n[0].dtype is dtypes.float32, "its data is an integer with no scale")
        sampling = "linear", "align_corners" if corners else "half_pixel" if centres else "asymmetric", Resize.rounding
    elif corners:
        sampling = "nearest", "align_corners", "round_prefer_ceil"
    else:
        sampling = "nearest", "tf_half_pixel_for_nn" if centres else "asymmetric", "floor"
    return Resize(True, 4, (1, 2), *sampling, steps=True), n[0], n[1]  # type: ignore[arg-type]
