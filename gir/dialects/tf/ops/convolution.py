"""Convolutions, their gradients, and biases."""

from __future__ import annotations

from typing import Any

from gir import dtypes
from gir.dialects import images
from gir.dialects.base import Reading, View
from gir.dialects.tf.dialect import tf
from gir.dialects.tf.ops import windows
from gir.dialects.tf.ops.windows import channels_last, data_format, emits_spatial
from gir.errors import known, require
from gir.ir.node import Value
from gir.ir.types import Shape, unknown_shape
from gir.ops import vectors
from gir.ops.convolution import BiasAdd, Conv, Convolution, ConvTranspose, ConvWeightsGrad, Weights
from gir.ops.gradients import BiasAddGrad
from gir.ops.shapes import Unsqueeze
from gir.ops.spatial import Spatial, static_pads
from gir.rewrite.builder import Builder

# For two spatial axes, for three, and depthwise.
_OP_TYPES = {
    Conv: ("Conv2D", "Conv3D", "DepthwiseConv2dNative"),
    ConvTranspose: ("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput"),
    ConvWeightsGrad: ("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter"),
}


def read_convolution(n: Reading, data: Shape | None, weights: Shape | None) -> dict[str, Any]:
    """The parameters of the forward convolution, given the shapes of its operands."""
    window = windows.read_window(n)
    rank = len(window["strides"]) + 2
    require(data is None or len(data) == rank, "it has several batch axes")
    channels = Spatial(window["channels_last"]).split(data)[1] if data else None
    inputs = weights[-2] if weights else None
    if "Depthwise" in n.node.op_type:
        groups = inputs if isinstance(inputs, int) else channels
        require(isinstance(groups, int), "the number of channels is not known")
        return window | {"weights": Weights.HWIM, "groups": groups}
    groups = channels // inputs if isinstance(channels, int) and isinstance(inputs, int) and inputs else 1
    return window | {"weights": Weights.HWIO, "groups": groups}


def _takes_any_padding(op: Convolution) -> bool:
    # With oneDNN on, an explicitly padded depthwise convolution that has a bias brings the process down.
    return op.rank == 4 and op.weights is Weights.HWIO


def _native(b: Builder, op: Convolution, data: Shape, weights: Shape, *inputs: Value) -> Value:
    require(op.weights is not Weights.OIHW, "TensorFlow keeps a kernel's spatial axes first")
    require(op.weights is Weights.HWIO or op.rank == 4, "TensorFlow's depthwise convolution has two axes")
    attrs = windows.window_attrs(op, op.split(data)[2], op.filter_dims(weights)[2], _takes_any_padding(op))
    return b.native(_OP_TYPES[type(op)][2 if op.weights is Weights.HWIM else op.rank - 4], *inputs, **attrs)


@tf.views(*_OP_TYPES[Conv])
def _conv(n: Reading) -> View:
    return Conv(**read_convolution(n, n[0].shape, n[1].shape)), n[0], n[1], None


@emits_spatial(Conv)
def _emit_conv(b: Builder, op: Conv, x: Value, w: Value, bias: Value | None = None) -> Value:
    if b.lowering:
        return _lower_conv(b, op, x, w, bias)
    require(bias is None, "TensorFlow's convolutions take no bias")
    return _native(b, op, op.dims_of(x), op.dims_of(w), x, w)


def _lower_conv(b: Builder, op: Conv, x: Value, w: Value, bias: Value | None) -> Value:
    """Keeps to what the stock CPU kernels run."""
    if op.rank == 3:
        op, w = op.stored_as(b, w, Weights.HWIO)
        return images.as_image(b, op, x, b(Unsqueeze((0,)), w), bias)
    require(op.rank == 4 or (op.groups == 1 and not op.dilated), "TensorFlow's Conv3D has no groups and no dilation")
    _, inputs, kernel = op.filter_dims(op.dims_of(w))
    depthwise = op.groups > 1 and inputs == 1 and x.dtype.is_float and not op.dilated and len(set(op.strides)) == 1
    op, w = op.stored_as(b, w, Weights.HWIM if depthwise else Weights.HWIO)
    expressible = _takes_any_padding(op) and static_pads(op.pads(op.space_of(x), kernel)) is not None
    if not (expressible or images.is_same_padding(op, op.space_of(x), kernel)):
        op, x = op.unpadded(), op.pad(b, x, kernel)
    result = _native(b, op, op.dims_of(x), op.dims_of(w), x, w)
    return result if bias is None else op.add_bias(b, result, bias)


@tf.views(*_OP_TYPES[ConvTranspose])
def _conv_transpose(n: Reading) -> View:
    shape = n[0].as_shape()
    op = ConvTranspose(**read_convolution(n, shape if len(shape or ()) > 2 else None, n[1].shape))
    return op, n[2], n[1], None, n[0]


@emits_spatial(ConvTranspose)
def _emit_conv_transpose(
    b: Builder, op: ConvTranspose, x: Value, w: Value, bias: Value | None = None, shape: Value | None = None
) -> Value:
    if b.lowering:
        return _lower_conv_transpose(b, op, x, w, bias, shape)
    require(bias is None, "TensorFlow's transposed convolutions take no bias")
    return _native(b, op, op.infer(x, w, None, shape).shape or (), op.dims_of(w), known(shape, "the shape"), w, x)


def _lower_conv_transpose(
    b: Builder, op: ConvTranspose, x: Value, w: Value, bias: Value | None, shape: Value | None
) -> Value:
    require(op.groups == 1 and not op.dilated, "TensorFlow's CPU kernel has no groups and no dilation")
    cuts = known(op.cuts(x, w, shape), "the padding")
    require(all(-after < stride for (_, after), stride in zip(cuts, op.strides, strict=True)), "its result is too long")
    op, w = op.replace(padding=cuts).stored_as(b, w, Weights.HWIO)
    if op.rank == 3:
        return images.as_image(b, op, x, b(Unsqueeze((0,)), w), bias)
    batch = vectors.take(b, vectors.shape_of(b, x), 0, 0, 1)
    shape = vectors.vector(b, batch, op.grown(b, x, w, None), vectors.size_of(b, w, -2))
    forward = op.replace(padding=tuple((before, max(after, 0)) for before, after in cuts))
    result = _native(b, forward, op.infer(x, w).shape or (), op.dims_of(w), vectors.cast(b, shape, dtypes.int32), w, x)
    return result if bias is None else op.add_bias(b, result, bias)


@tf.views(*_OP_TYPES[ConvWeightsGrad])
def _conv_weights_grad(n: Reading) -> View:
    return ConvWeightsGrad(**read_convolution(n, n[0].shape, n[1].as_shape())), n[0], n[2], n[1]


@tf.emits(ConvWeightsGrad)
def _emit_conv_weights_grad(b: Builder, op: ConvWeightsGrad, x: Value, gradient: Value, shape: Value) -> Value:
    require(shape.dtype is dtypes.int32, "TensorFlow takes the weights' shape as int32")
    return _native(b, op, op.dims_of(x), shape.as_shape() or unknown_shape(op.rank), x, shape, gradient)


@tf.views("BiasAdd", "BiasAddV1")
def _bias_add(n: Reading) -> View:
    return BiasAdd(channels_last(n) or n[0].rank == 2), n[0], n[1]


@emits_spatial(BiasAdd)
def _emit_bias_add(b: Builder, op: BiasAdd, x: Value, bias: Value) -> Value:
    require(x.shape is None or x.rank > 1, "BiasAdd needs a batch axis")
    return b.native("BiasAdd", x, bias, data_format=data_format(op))


tf.views("BiasAddGrad")(lambda n: (BiasAddGrad(channels_last(n)), n[0]))
tf.emits(BiasAddGrad)(lambda b, op, gradient: b.native("BiasAddGrad", gradient, data_format=data_format(op)))
