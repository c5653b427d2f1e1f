"""Convolutions and biases."""

from __future__ import annotations

from typing import Any

from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.ops.windows import auto_pad_is_reliable, emits_spatial, read_window, window_attrs
from gir.errors import known, require
from gir.ir.node import Value
from gir.ops.convolution import BiasAdd, Conv, ConvTranspose, Weights
from gir.ops.spatial import static_pads
from gir.rewrite.builder import Builder


def read_convolution(n: Reading, w: Value) -> dict[str, Any]:
    return read_window(n, len(n.get("kernel_shape") or w.dims[2:])) | {"groups": n["group"]}


@onnx.views("Conv")
def _conv(n: Reading) -> View:
    op = Conv(**read_convolution(n, n[1]))
    reliable = not isinstance(op.padding, str) or op.dilated or auto_pad_is_reliable(op, op.kernel_of(n[1]), 1)
    require(reliable, "the runtimes disagree on its padding")
    return op, n[0], n[1], n.get(2)


@emits_spatial(Conv)
def _emit_conv(b: Builder, op: Conv, x: Value, w: Value, bias: Value | None = None) -> Value:
    op, w = op.stored_as(b, w, Weights.OIHW)
    kernel = op.kernel_of(w)
    if b.lowering and static_pads(op.pads(op.space_of(x), kernel)) is None and not auto_pad_is_reliable(op, kernel):
        op, x = op.unpadded(), op.pad(b, x, kernel)
    return b.native("Conv", x, w, bias, group=op.groups, **window_attrs(op, op.space_of(x), kernel))


@onnx.views("ConvTranspose")
def _conv_transpose(n: Reading) -> View:
    op = ConvTranspose(**read_convolution(n, n[1]))
    space, kernel, axes = op.space_of(n[0]), op.kernel_of(n[1]), op.rank - 2
    extras = n.get("output_padding") or (0,) * axes
    wanted = n.get("output_shape", ())[-axes:]
    pads = []
    for axis, (reach, extra) in enumerate(zip(op.reach(space, kernel), extras, strict=True)):
        if not wanted and not isinstance(op.padding, str):
            before, after = op.padding[axis]
        else:
            total = reach + extra - (wanted[axis] if wanted else space[axis] * op.strides[axis])
            require(isinstance(total, int), "its padding depends on the sizes")
            require(wanted or total >= 0, "the runtimes disagree on its padding")
            before = max(total // 2 if op.padding == "same" else total - total // 2, 0)
            after = total - before
        pads.append((before, after - extra))
    return op.replace(padding=tuple(pads)), n[0], n[1], n.get(2), None


@emits_spatial(ConvTranspose)
def _emit_conv_transpose(
    b: Builder, op: ConvTranspose, x: Value, w: Value, bias: Value | None = None, shape: Value | None = None
) -> Value:
    pads = known(op.cuts(x, w, shape), "the padding")
    op, w = op.stored_as(b, w, Weights.OIHW)
    extras = tuple(max(-after, 0) for _, after in pads)
    require(all(extra < stride for extra, stride in zip(extras, op.strides, strict=True)), "the result is too long")
    cut = op.replace(padding=tuple((before, max(after, 0)) for before, after in pads))
    attrs = {"output_padding": extras if any(extras) else None} | window_attrs(cut, op.space_of(x), op.kernel_of(w))
    return b.native("ConvTranspose", x, w, bias, group=op.groups, **attrs)


@onnx.emits(BiasAdd)
def _emit_bias_add(b: Builder, op: BiasAdd, x: Value, bias: Value) -> Value:
    require(op.channels_last or b.lowering or bias.tensor is not None, "the bias would need another shape")
    return op.decompose(b, x, bias)
