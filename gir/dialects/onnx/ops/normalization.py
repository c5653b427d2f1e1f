"""Normalizations."""

from __future__ import annotations

from gir import dtypes, sizes
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.ops.windows import emits_spatial
from gir.errors import require
from gir.ir.node import Value
from gir.ops import normalization as ops
from gir.rewrite.builder import Builder

_SOFTMAXES = {op.__name__: op for op in (ops.Softmax, ops.LogSoftmax, ops.Hardmax)}

onnx.maps(ops.LpNormalize, "LpNormalization", axis="axis", p="p")
onnx.views("InstanceNormalization")(lambda n: (ops.InstanceNorm(False, n["epsilon"]), n[0], n[1], n[2]))


@onnx.views("BatchNormalization")
def _batch_norm(n: Reading) -> View:
    momentum = n["momentum"]
    require(n[0].shape is None or n[0].rank > 1, "its data has no channels")
    if n.get("training_mode"):
        return ops.TrainingBatchNorm(False, n["epsilon"], momentum), *n.inputs
    require(len(n.node.outputs) == 1 and n.get("is_test", 1), "it is in training mode")
    return ops.BatchNorm(False, n["epsilon"]), *n.inputs


@emits_spatial(ops.BatchNorm)
def _emit_batch_norm(b: Builder, op: ops.BatchNorm, *operands: Value) -> Value:
    require(len({operand.dtype for operand in operands}) == 1, "its operands have different element types")
    return b.native("BatchNormalization", *operands, epsilon=op.epsilon, is_test=1 if b.opset < 7 else None)


@onnx.views("ImageScaler")
def _image_scaler(n: Reading) -> View:
    require(n[0].shape is None or n[0].rank == 4, "it is given no images")
    bias = n["bias"]
    scale, mean, variance = (n.literal([value] * len(bias), n[0].dtype) for value in (n.get("scale", 1), 0, 1))
    return ops.BatchNorm(False, 0.0), n[0], scale, n.literal(bias, n[0].dtype), mean, variance


@emits_spatial(ops.InstanceNorm)
def _emit_instance_norm(b: Builder, op: ops.InstanceNorm, *operands: Value) -> Value:
    return b.native("InstanceNormalization", *operands, epsilon=op.epsilon)


@onnx.views("GroupNormalization")
def _group_norm(n: Reading) -> View:
    require(n.opset >= 21, "before opset 21 it scales by group")
    return ops.GroupNorm(False, n["epsilon"], n["num_groups"]), *n.inputs


@emits_spatial(ops.GroupNorm)
def _emit_group_norm(b: Builder, op: ops.GroupNorm, *operands: Value) -> Value:
    return b.native("GroupNormalization", *operands, epsilon=op.epsilon, num_groups=op.groups)


@onnx.views("LayerNormalization")
def _layer_norm(n: Reading) -> View:
    require(n.opset >= 17 or n[0].dtype is n[1].dtype, "it mixes element types")
    return ops.LayerNorm(n["axis"], n["epsilon"]), n[0], n[1], n.get(2)


@onnx.views("RMSNormalization")
def _rms_norm(n: Reading) -> View:
    require(n[0].dtype is n[1].dtype, "it mixes element types")
    return ops.RMSNorm(n["axis"], n["epsilon"]), n[0], n[1]


@onnx.emits(ops.RMSNorm, ops.LayerNorm)
def _emit_trailing_norm(b: Builder, op: ops.TrailingNorm, x: Value, *others: Value | None) -> Value:
    require(x.dtype is not dtypes.float64, "ONNX would take the statistics in float32")
    return b.native(f"{op.name}alization", x, *others, axis=op.axis, epsilon=op.epsilon)


@onnx.views("LRN")
def _lrn(n: Reading) -> View:
    require(n["size"] % 2, "its window has no centre")
    return ops.LRN(False, n["size"] // 2, n["alpha"] / n["size"], n["beta"], n["bias"]), n[0]


@emits_spatial(ops.LRN)
def _emit_lrn(b: Builder, op: ops.LRN, x: Value) -> Value:
    size = 2 * op.radius + 1
    require(op.alpha > 0 and op.beta > 0, "ONNX Runtime wants alpha and beta positive")
    return b.native("LRN", x, size=size, alpha=op.alpha * size, beta=op.beta, bias=op.bias)


@onnx.views(*_SOFTMAXES)
def _softmax(n: Reading) -> View:
    op = _SOFTMAXES[n.node.op_type](n["axis"])
    return op.replace(flattens=n.opset < 13 and not op.is_last(n[0])), n[0]


@onnx.emits(*_SOFTMAXES.values())
def _emit_softmax(b: Builder, op: ops.AxisNorm, x: Value) -> Value:
    needs_reshape = op.flattens and b.opset == 13 and b.lowering and not op.is_last(x)
    # Its Reshape could not give an empty tensor its sizes back.
    if needs_reshape and not isinstance(op, ops.Hardmax) and not all(sizes.differ(size, 0) for size in x.dims[1:]):
        return op.spell_out(b, x, tuple(range(op.axis % x.rank, x.rank)))
    require(op.flattens == (b.opset < 13) or op.is_last(x), "it flattens before opset 13, and only then")
    return b.native(op.name, x, axis=op.axis % x.rank if b.opset < 11 else op.axis)
