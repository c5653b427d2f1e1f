"""Attention and rotary embeddings."""

from __future__ import annotations

from gir import dtypes
from gir.dialects.base import Reading, View
from gir.dialects.onnx.dialect import onnx
from gir.dialects.onnx.format import codec
from gir.errors import require
from gir.ir.node import Value
from gir.ops.attention import Attention, RotaryEmbedding, above_lowest
from gir.ops.base import Values
from gir.ops.elementwise import Equal, Where, finite_range
from gir.rewrite.builder import Builder

_ATTRS = {
    "scale": "scale",
    "query_heads": "q_num_heads",
    "key_heads": "kv_num_heads",
    "causal": "is_causal",
    "softcap": "softcap",
    "stage": "qk_matmul_output_mode",
    "left_window": "left_window_size",
    "right_window": "right_window_size",
}


@onnx.views("Attention")
def _attention(n: Reading) -> View:
    precision = codec.DTYPES.get(n.get("softmax_precision"), n[0].dtype)
    require(precision in (n[0].dtype, dtypes.float32), "its softmax has a precision of its own")
    op = Attention(**{name: n.get(attr, getattr(Attention, name)) for name, attr in _ATTRS.items()})
    require(n[0].rank == 4 or (op.query_heads and op.key_heads), "the numbers of heads are missing")
    require(op.scale != 0, "the runtimes disagree on a scale of 0")
    return op.replace(hides_lowest=onnx.kernels.attention_hides_lowest), *n.inputs


@onnx.emits(Attention)
def _emit_attention(b: Builder, op: Attention, q: Value, k: Value, v: Value, *others: Value | None) -> Values:
    mask, past, *rest = others + (None,) * (2 - len(others))
    if mask is not None and mask.dtype.is_float and onnx.kernels.attention_hides_lowest and not op.hides_lowest:
        require(b.lowering, "the runtime takes the lowest float in a mask for minus infinity")
        mask = b(Where, b(Equal, mask, finite_range(mask.dtype)[0]), above_lowest(mask.dtype), mask)
    given = {attr: getattr(op, name) for name, attr in _ATTRS.items() if getattr(op, name) != getattr(Attention, name)}
    # The runtime takes a past only if it may give the present.
    return b.native_node("Attention", (q, k, v, mask, past, *rest), given, outputs=3 if past else 1).outputs


@onnx.views("RotaryEmbedding")
def _rotary_embedding(n: Reading) -> View:
    op = RotaryEmbedding(n.get("interleaved") == 1, n.get("num_heads") or None, n.get("rotary_embedding_dim"))
    require(n.get("interleaved") in (0, 1) and op.turned >= 0 and op.turned % 2 == 0, "its features make no pairs")
    require(n[0].rank == 4 or op.heads, "the number of heads is missing")
    return op, *n.inputs


@onnx.emits(RotaryEmbedding)
def _emit_rotary_embedding(b: Builder, op: RotaryEmbedding, *operands: Value | None) -> Value:
    attrs = {"interleaved": op.interleaved, "num_heads": op.heads, "rotary_embedding_dim": op.turned}
    return b.native("RotaryEmbedding", *operands, **attrs)
