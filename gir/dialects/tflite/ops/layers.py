"""Convolutions, pools, products, normalizations and resizing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gir import dtypes, sizes
from gir.dialects import images
from gir.dialects.base import Emitter, Reading, View
from gir.dialects.tflite.dialect import tflite
from gir.dialects.tflite.ops.activations import activated
from gir.dialects.tflite.ops.shapes import merged
from gir.errors import require
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.base import Values
from gir.ops.convolution import BiasAdd, Conv, ConvTranspose, Weights
from gir.ops.elementwise import Clip, Relu, Sigmoid
from gir.ops.layers import Dense, RootMeanSquare, ScaledSoftmax, UnitLength
from gir.ops.linalg import Gemm, MatMul
from gir.ops.normalization import LRN, AxisNorm, LogSoftmax, Softmax
from gir.ops.pooling import AveragePool, MaxPool
from gir.ops.resize import Resize
from gir.ops.sequences import moved_axis
from gir.ops.shapes import Reshaping, Transpose, Unsqueeze
from gir.ops.spatial import Spatial, Windowed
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


def window_attrs(op: Windowed, space: Sequence[Dim], kernel: Sequence[Dim]) -> dict[str, Any]:
    require(op.rank in (4, 5), "TFLite's windows have two or three axes")
    require(not op.padded or images.is_same_padding(op, space, kernel), "TFLite has no explicit padding")
    attrs: dict[str, Any] = {"padding": "SAME" if op.padded else "VALID"}
    for axis, stride, dilation in zip("dhw"[5 - op.rank :], op.strides, op.dilations, strict=True):
        attrs |= {f"stride_{axis}": stride} | ({f"dilation_{axis}_factor": dilation} if op.dilated else {})
    return attrs


def emits_channels_last(*ops: type[Spatial]) -> Callable[[Emitter], Emitter]:
    """Like `tflite.emits`. A conversion puts transposes around the others, which the layout pass then cancels."""

    def register(emitter: Emitter) -> Emitter:
        @tflite.emits(*ops)
        def emit(b: Builder, op: Spatial, x: Value, *others: Value | None) -> Values:
            if op.channels_last:
                return emitter(b, op, x, *others)
            require(b.lowering, "TFLite has its channels last")
            return op.via_other_layout(b, getattr(op, "rank", None) or x.rank, x, *others)

        return emitter

    return register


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


@emits_channels_last(Conv)
def _emit_conv(b: Builder, op: Conv, x: Value, w: Value, bias: Value | None = None) -> Value:
    if b.lowering and op.rank == 3:
        op, w = op.stored_as(b, w, Weights.OHWI)
        return images.as_image(b, op, x, b(Unsqueeze((1,)), w), bias)
    outputs, inputs, kernel = op.filter_dims(op.dims_of(w))
    require(op.rank == 4 or op.groups == 1, "TFLite's CONV_3D has no groups")
    if b.lowering and not images.is_same_padding(op, op.space_of(x), kernel):
        op, x = op.unpadded(), op.pad(b, x, kernel)
    attrs = window_attrs(op, op.space_of(x), kernel)
    if op.rank == 5:
        return b.native("CONV_3D", x, op.stored_as(b, w, Weights.HWIO)[1], *filter(None, [bias]), **attrs)
    require(isinstance(outputs, int), "the number of channels is not known")
    is_depthwise = inputs == 1 and (op.groups > 1 or op.weights is Weights.IHWO)
    op, w = op.stored_as(b, w, Weights.IHWO if is_depthwise else Weights.OHWI)
    attrs |= {"depth_multiplier": outputs // op.groups} if is_depthwise else {}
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


@emits_channels_last(MaxPool, AveragePool)
def _emit_pool(b: Builder, op: MaxPool | AveragePool, x: Value) -> Value:
    if b.lowering and op.rank != 4:
        return images.as_image(b, op, x) if op.rank == 3 else _pool_axis_by_axis(b, op, x)
    require(op.rank == 4 and not (op.dilated or op.ceil_mode), "TFLite's pools have no dilation and no ceil_mode")
    require(not (isinstance(op, AveragePool) and op.counts_padding and op.padded), "TFLite never counts padding")
    is_own = not op.padded or images.is_same_padding(op, op.space_of(x), op.kernel)
    if b.lowering and not is_own and isinstance(op, MaxPool) and _is_rectified(x):
        op, x = op.unpadded(), op.pad(b, x, op.kernel)  # Delegates pad only with zeros.
    attrs = window_attrs(op, op.space_of(x), op.kernel) | {"filter_height": op.kernel[0], "filter_width": op.kernel[1]}
    return b.native("MAX_POOL_2D" if isinstance(op, MaxPool) else "AVERAGE_POOL_2D", x, **attrs)


def _is_rectified(x: Value) -> bool:
    while isinstance(x.op, Transpose | Reshaping | MaxPool):
        x = x.node.operands[0]
    low = x.node.operands[1] if isinstance(x.op, Clip) else None
    return isinstance(x.op, Relu | Sigmoid) or bool(low and low.tensor is not None and low.item() >= 0)


def _pool_axis_by_axis(b: Builder, op: MaxPool | AveragePool, x: Value) -> Value:
    """Over the later axes, with the first as part of the batch, and then over the first."""

    def over(axes: slice) -> MaxPool | AveragePool:
        names = [name for name in ("strides", "dilations", "kernel", "padding") if type(getattr(op, name)) is tuple]
        return op.replace(**{name: getattr(op, name)[axes] for name in names})

    later = b(over(slice(1, None)), merged(b, x, [(0, 1), *zip(range(2, op.rank))]))
    rest = range(1, op.rank - 1)
    first = b(over(slice(1)), vectors.reshape(b, later, vectors.sizes_of(b, x, (0, 1)), vectors.count(b, later, rest)))
    return vectors.reshape(b, first, vectors.sizes_of(b, first, (0, 1)), vectors.sizes_of(b, later, rest))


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
    require(sizes.differ(w.dims[op.transpose_b], 0), "LiteRT leaves out the bias of a sum of nothing")
    w = _as_rows(b, w, op.transpose_b)
    if bias is not None and bias.tensor is not None and bias.dims[:-1] in ((), (1,)) and isinstance(w.dims[0], int):
        bias = bias if bias.shape == w.dims[:1] else b.constant(np.resize(bias.array(), w.dims[0]))
    require(bias is None or bias.shape == w.dims[:1], "TFLite's bias is a vector")
    return b(Dense(), x, w, bias)


@tflite.views("BATCH_MATMUL")
def _batch_matmul(n: Reading) -> View:
    n.ignore(*ROUNDING_OPTIONS)
    require_alike(n[0], n[1])
    return MatMul(n["adj_x"], n["adj_y"]), n[0], n[1]


@tflite.emits(MatMul)
def _emit_matmul(b: Builder, op: MatMul, x: Value, y: Value) -> Value:
    require(
        op.matrices or min(y.rank, 2 if y.tensor and x.shape is None else x.rank) > 1, "TFLite multiplies no vectors"
    )
    if y.tensor is not None and y.rank == 2 and not op.transpose_a:
        return b(Dense(not op.on_matrices(x, y)), x, _as_rows(b, y, op.transpose_b))
    return b.native("BATCH_MATMUL", x, y, adj_x=op.transpose_a, adj_y=op.transpose_b)


tflite.views("SOFTMAX")(lambda n: (Softmax(-1) if n["beta"] == 1 else ScaledSoftmax(n["beta"]), n[0]))
tflite.reads(LogSoftmax(-1), "LOG_SOFTMAX")
tflite.reads(UnitLength(_LEAST_LENGTH), "L2_NORMALIZATION")
tflite.views("LOCAL_RESPONSE_NORMALIZATION")(lambda n: (LRN(True, n["radius"], n["alpha"], n["beta"], n["bias"]), n[0]))


@tflite.emits(Softmax, LogSoftmax)
def _emit_softmax(b: Builder, op: AxisNorm, x: Value) -> Value:
    if not op.is_last(x):
        require(b.lowering and not op.flattens, "TFLite's softmax is along the last axis")
        axis, last = vectors.axis_of(x, op.axis), x.rank - 1
        return moved_axis(b, b(op.replace(axis=last), moved_axis(b, x, axis, last)), last, axis)
    return b.native("SOFTMAX", x, beta=1.0) if isinstance(op, Softmax) else b.native("LOG_SOFTMAX", x)


@emits_channels_last(LRN)
def _emit_lrn(b: Builder, op: LRN, x: Value) -> Value:
    require(x.rank == 4, "TFLite normalizes the channels of images")
    return b.native("LOCAL_RESPONSE_NORMALIZATION", x, radius=op.radius, alpha=op.alpha, beta=op.beta, bias=op.bias)


@tflite.views("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(n: Reading) -> View:
    is_nearest = n.node.op_type == "RESIZE_NEAREST_NEIGHBOR"
    require(is_nearest or n[0].dtype is dtypes.float32, "its data is an integer with no scale")
    return images.read_resize(is_nearest, n["align_corners"], n["half_pixel_centers"]), n[0], n[1]


@emits_channels_last(Resize)
def _emit_resize(
    b: Builder, op: Resize, x: Value, new: Value | None, scales: Value | None = None, region: Value | None = None
) -> Value:
    op_type = "RESIZE_NEAREST_NEIGHBOR" if op.mode == "nearest" else "RESIZE_BILINEAR"
    return images.emit_resize(b, op_type, op, vectors.cast(b, x, op.dtype or x.dtype), new, scales)
