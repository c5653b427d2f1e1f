"""What a conversion writes in place of a node that TensorFlow's kernels refuse."""

import numpy as np

from gir import dtypes
from gir.dialects.tf.dialect import tf
from gir.errors import known, require
from gir.ir import inference
from gir.ir.node import Node, Value
from gir.ir.types import Shape
from gir.ops import vectors
from gir.ops.elementwise import Add, Equal, Maximum, Mul, Neg, Sub, Where
from gir.ops.elementwise.base import in_wider_type
from gir.ops.padding import Pad, crop
from gir.ops.shapes import BroadcastShapes, Tile, Unsqueeze
from gir.ops.sources import Identity
from gir.rewrite.builder import Builder
from gir.targets.tf import scaled_operand


def _tiled(b: Builder, x: Value, sizes: Value, wanted: Shape) -> Value:
    x = b(Unsqueeze(tuple(range(len(wanted) - x.rank))), x) if x.rank < len(wanted) else x
    if x.dims != wanted:
        x = b(Tile, x, b(Where, b(Equal, vectors.shape_of(b, x), 1), sizes, b.constant(1)))
        inference.assume(x, x.type.with_shape(wanted))
    return x


@tf.works_around("broadcast_of_many_axes")
def _tile_the_operands(b: Builder, node: Node) -> Value:
    operands = [value for value in node.inputs if value is not None]
    whole = b(BroadcastShapes, *(vectors.shape_of(b, value) for value in operands))
    return b.native_node(node.op_type, [_tiled(b, x, whole, node.output.dims) for x in operands], node.attrs).output


@tf.works_around("expansion_of_many_axes")
def _tile(b: Builder, node: Node) -> Value:
    x, sizes = node.operands
    return _tiled(b, x, vectors.vector(b, sizes), node.output.dims)


@tf.works_around("exponent_of_higher_rank")
def _raise_the_rank_of_the_base(b: Builder, node: Node) -> Value:
    x, exponent = node.operands
    return b(node.op, b(Unsqueeze(tuple(range(exponent.rank - x.rank))), x), exponent)


@tf.works_around("tile_of_uint16")
def _tile_a_wider_type(b: Builder, node: Node) -> Value:
    return in_wider_type(b, node.op, *node.operands, data=slice(1))[0]


@tf.works_around("broadcast_after_bias")
def _subtract(b: Builder, node: Node) -> Value:
    biased, constant = sorted(node.operands, key=lambda value: value.node.op_type != "BiasAdd")
    return b(Sub, biased, b(Neg, constant))


@tf.works_around("scatter_into_nothing")
def _leave_empty(b: Builder, node: Node) -> Value:
    return b(Identity, node.operands[0])


@tf.works_around("second_factor_of_convolution")
def _scale_once(b: Builder, node: Node) -> Value:
    x, factor = node.output, b.constant(1, node.output.dtype)
    for _ in range(2):
        step, x = x.node, known(scaled_operand(x.node), "what it scales")
        factor = b(step.op, factor, step.operands[step.operands[0] is x])
    magnitudes = np.abs(factor.array())
    require(np.isfinite(magnitudes).all() and magnitudes.all(), "its factors overflow or underflow together")
    return b(Mul, x, factor)


@tf.works_around("convolution_of_padding")
def _pad_first(b: Builder, node: Node) -> Value:
    x, weights = node.inputs
    padded = b(Pad, x, np.reshape(node.attrs["explicit_paddings"], (-1, 2)))
    return b.native("Conv2D", padded, weights, **{**node.attrs, "padding": "VALID", "explicit_paddings": None})


@tf.works_around("explicit_padding_in_lite")
def _crop_afterwards(b: Builder, node: Node) -> Value:
    require(node.op_type == "Conv2DBackpropInput", "a pool's decomposition pads first")
    shape, weights, x = node.inputs
    pads = np.reshape(node.attrs["explicit_paddings"], (-1, 2))
    whole = b(Add, shape, b.constant(pads.sum(1), dtypes.int32))
    attrs = {**node.attrs, "padding": "VALID", "explicit_paddings": None}
    return crop(b, b.native(node.op_type, whole, weights, x, **attrs), b.constant(pads))


@tf.works_around("wide_abs_in_lite")
def _larger_of_both_signs(b: Builder, node: Node) -> Value:
    return b(Maximum, node.operands[0], b(Neg, node.operands[0]))
