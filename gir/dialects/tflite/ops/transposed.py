"""Writing transposed convolutions."""

from __future__ import annotations

from gir.dialects import images
from gir.dialects.tflite.ops.layers import emits_channels_last, window_attrs
from gir.dialects.tflite.ops.shapes import int32
from gir.errors import known, require
from gir.ir.node import Value
from gir.ops import vectors
from gir.ops.convolution import Conv, ConvTranspose, Weights
from gir.ops.padding import DepthToSpace, crop
from gir.ops.shapes import Tile, Transpose, Unsqueeze
from gir.ops.spatial import Pads
from gir.rewrite.builder import Builder


@emits_channels_last(ConvTranspose)
def _emit_conv_transpose(
    b: Builder, op: ConvTranspose, x: Value, w: Value, bias: Value | None = None, shape: Value | None = None
) -> Value:
    require(op.groups == 1 and not op.dilated, "TFLite's transposed convolutions have no groups and no dilation")
    if not b.lowering or op.cuts(x, w, shape) is None:
        require(shape is not None and shape.shape == (op.rank,), "TFLite needs the result's whole shape")
        return _native(b, op, x, w, bias, known(shape, "the result's shape"))
    cuts = known(op.cuts(x, w, shape), "the padding")
    op = op.replace(padding=cuts)
    require(all(-after < stride for (_, after), stride in zip(cuts, op.strides, strict=True)), "its result is too long")
    require(all(before >= 0 for before, _ in cuts), "its result begins too early")
    if op.rank == 3:
        op, w = op.stored_as(b, w, Weights.HWIO)
        return images.as_image(b, op, x, b(Unsqueeze((0,)), w), bias)
    grown, kernel = op.infer(x, w), op.kernel_of(w)
    if grown.static_shape is None and _has_phases(op, w, cuts):
        return _by_phases(b, op, x, w, bias, cuts)
    space = op.split(grown.shape or ())[2]
    same = op.replace(padding="same")
    is_same = same.result_space(space, kernel) == op.space_of(x)
    if is_same and all(own[0] == pads[0] for own, pads in zip(cuts, same.pads(space, kernel), strict=True)):
        return _native(b, same, x, w, bias, _whole_shape(b, op, x, w))
    extended = op.replace(padding=tuple((0, min(after, 0)) for _, after in cuts))
    whole = _native(b, op.unpadded(), x, w, bias, _whole_shape(b, extended, x, w))
    return crop(b, whole, b.constant([(before, max(after, 0)) for before, after in cuts]), 1)


def _whole_shape(b: Builder, op: ConvTranspose, x: Value, w: Value) -> Value:
    channels = vectors.size_of(b, w, op.weights.axes(op.rank).index(1))
    return vectors.vector(b, vectors.size_of(b, x, 0), op.grown(b, x, w, None), channels)


def _native(b: Builder, op: ConvTranspose, x: Value, w: Value, bias: Value | None, shape: Value) -> Value:
    op_type, weights = ("TRANSPOSE_CONV", Weights.IHWO) if op.rank == 4 else ("CONV_3D_TRANSPOSE", Weights.HWIO)
    attrs = window_attrs(op, op.split(shape.entries())[2], op.kernel_of(w))
    return b.native(op_type, int32(b, shape), op.stored_as(b, w, weights)[1], x, *filter(None, [bias]), **attrs)


def _has_phases(op: ConvTranspose, w: Value, cuts: Pads) -> bool:
    if op.rank != 4 or w.tensor is None or op.strides[0] != op.strides[1]:
        return False
    return all(size % op.strides[0] == 0 for size in op.kernel_of(w)) and min(map(min, cuts)) >= 0


def _by_phases(b: Builder, op: ConvTranspose, x: Value, w: Value, bias: Value | None, cuts: Pads) -> Value:
    """A plain convolution for each place within a stride, interleaved. That takes as many products, and no computed
    shape, which would keep the model from the delegates."""
    op, w = op.stored_as(b, w, Weights.HWIO)
    inputs, outputs, (height, width) = op.filter_dims(w.dims)
    stride = op.strides[0]
    rows, columns = height // stride, width // stride
    w = vectors.reshape(b, w, rows, stride, columns, stride, outputs, inputs)
    w = vectors.reshape(b, b(Transpose((1, 3, 4, 0, 2, 5)), w), -1, rows * columns, inputs)
    w = vectors.reshape(b, vectors.take(b, w, 1, step=-1), -1, rows, columns, inputs)
    plain = Conv(True, (1, 1), (1, 1), ((rows - 1,) * 2, (columns - 1,) * 2), Weights.OHWI)
    phases = b(plain, x, w, bias and b(Tile, bias, [stride**2]))
    return crop(b, b(DepthToSpace(stride, True), phases) if stride > 1 else phases, b.constant(cuts), 1)
