"""Random draws."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.ops.elementwise import element_type
from gir.errors import require
from gir.ir.node import Node, Value
from gir.ops import vectors
from gir.ops.padding import Pad
from gir.ops.random import InferenceDropout, Multinomial, Random, RandomLike
from gir.ops.shapes import Fill
from gir.ops.sources import Identity
from gir.rewrite.builder import Builder


@onnx.views("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", "Bernoulli")
def _random(n: Reading) -> View:
    distribution = n.node.op_type.removeprefix("Random").removesuffix("Like").lower()
    dtype = n[0].dtype if n.get("dtype") is None else element_type(n["dtype"])
    draw = Random(distribution, dtype, seeded=n.get("seed") is not None)
    if distribution == "uniform":
        draw = draw.replace(offset=n["low"], scale=n["high"] - n["low"])
    elif distribution == "normal":
        draw = draw.replace(offset=n["mean"], scale=n["scale"])
    return (RandomLike(draw), n[0]) if n.inputs else (draw, n.literal(n["shape"], dtypes.int64))


@onnx.emits(Random)
def _emit_random(b: Builder, op: Random, shape: Value, *parameters: Value) -> Value:
    require(not op.seeded, "another runtime would draw other numbers from its seed")
    require(op.dtype in (dtypes.float32, dtypes.float64), f"ONNX Runtime draws no {op.dtype}")
    if op.distribution == "uniform":
        op_type, attrs = "RandomUniform", {"low": op.offset, "high": op.offset + op.scale}
    else:
        require(op.distribution == "normal", f"ONNX has no {op.distribution} distribution")
        op_type, attrs = "RandomNormal", {"mean": op.offset, "scale": op.scale}
    if shape.tensor is not None and shape.tensor.size:
        return b.native(op_type, shape=shape.ints(), dtype=op.dtype, **attrs)
    require(b.lowering, "its shape is not constant")
    return b.native(f"{op_type}Like", b(Fill, shape, b.constant(0, op.dtype)), dtype=op.dtype, **attrs)


@onnx.views("Multinomial")
def _multinomial(n: Reading) -> View:
    op = Multinomial(element_type(n["dtype"]), seeded=n.get("seed") is not None)
    return op, n[0], n.literal(n["sample_size"], dtypes.int32)


@onnx.emits(Multinomial)
def _emit_multinomial(b: Builder, op: Multinomial, logits: Value, count: Value) -> Value:
    require(not op.seeded, "another runtime would draw other numbers from its seed")
    require(count.item() > 0, "it draws nothing")
    return b.native("Multinomial", vectors.cast(b, logits, dtypes.float32), dtype=op.dtype, sample_size=count.item())


@onnx.works_around("draw_for_no_rows")
def _draw_for_a_spare_row(b: Builder, node: Node) -> Value:
    logits, count = node.operands
    return vectors.take(b, b(node.op, b(Pad, logits, [[0, 1], [0, 0]]), count), 0, 0, -1)


@onnx.views("Dropout")
def _dropout(n: Reading) -> View:
    n.ignore("ratio", "seed")
    ratio, training = n.get(1), n.get(2)
    drops_nothing = ratio is not None and ratio.tensor is not None and ratio.item() == 0
    infers = n.get("is_test", 1) and (training is None or (training.tensor is not None and not training.item()))
    require(infers or drops_nothing, "it may be in training mode")
    if not any(mask.used for mask in n.node.outputs[1:]):
        return Identity(), n[0]
    require(n.opset >= 12, "its mask is not defined in inference mode")
    return InferenceDropout(), n[0]
