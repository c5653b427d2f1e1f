"""Pools, their gradients, and patches."""

from __future__ import annotations

from gir.dialects.base import Reading, View
from gir.dialects.images import as_image
from gir.dialects.tf.dialect import tf
from gir.dialects.tf.ops.windows import emits_spatial, read_window, spatial_part, window_attrs
from gir.errors import require
from gir.ir.node import Value
from gir.ir.types import Shape
from gir.ops.gradients import AveragePoolGrad, MaxPoolGrad
from gir.ops.patches import Patches
from gir.ops.pooling import AveragePool, MaxPool, Pooling
from gir.rewrite.builder import Builder

# For two spatial axes, for three, and with the window's size and strides as operands.
_OP_TYPES: dict[type[Pooling], tuple[str, ...]] = {
    MaxPool: ("MaxPool", "MaxPool3D", "MaxPoolV2"),
    AveragePool: ("AvgPool", "AvgPool3D"),
    MaxPoolGrad: ("MaxPoolGrad", "MaxPool3DGrad", "MaxPoolGradV2"),
    AveragePoolGrad: ("AvgPoolGrad", "AvgPool3DGrad"),
}
_OPS = {op_type: op for op, op_types in _OP_TYPES.items() for op_type in op_types}


@tf.views(*_OPS)
def _pool(n: Reading) -> View:
    if n.node.op_type.endswith("V2"):
        operands, kernel, strides = n.inputs[:-2], n.inputs[-2].ints(), n.inputs[-1].ints()
    else:
        operands, kernel, strides = n.inputs, n["ksize"], n["strides"]
    return _OPS[n.node.op_type](**read_window(n, strides), kernel=spatial_part(n, kernel)), *operands


@tf.views("ExtractImagePatches")
def _patches(n: Reading) -> View:
    op = Patches(**read_window(n), kernel=spatial_part(n, n["ksizes"]))
    return op.replace(dilations=spatial_part(n, n["rates"])), n[0]


def _native(b: Builder, op: Pooling, data: Shape, *operands: Value) -> Value:
    require(not (op.dilated or op.ceil_mode), "TensorFlow's pools have no dilation and no ceil_mode")
    explicit = op.rank == 4 and isinstance(op, MaxPool | MaxPoolGrad)
    attrs = window_attrs(op, op.split(data)[2], op.kernel, explicit)
    return b.native(_OP_TYPES[type(op)][op.rank - 4], *operands, ksize=op.join(1, 1, op.kernel), **attrs)


@emits_spatial(MaxPool, AveragePool)
def _emit_pool(b: Builder, op: MaxPool | AveragePool, x: Value) -> Value:
    if b.lowering and op.rank == 3:
        return as_image(b, op, x)
    require(not (isinstance(op, AveragePool) and op.counts_padding and op.padded), "AvgPool never counts padding")
    return _native(b, op, op.dims_of(x), x)


@tf.emits(MaxPoolGrad, AveragePoolGrad)
def _emit_pool_grad(b: Builder, op: MaxPoolGrad | AveragePoolGrad, *operands: Value) -> Value:
    return _native(b, op, op.infer(*operands).shape or (), *operands)
